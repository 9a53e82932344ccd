"""The GPU target: load what `numba.cuda.jit` compiled, and launch it through the driver."""

import contextlib
import ctypes
import functools
import itertools
import re
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_void_p

from ...compiler import compat, compilers, disk_cache
from ...compiler.aliases import Number
from ...compiler.kernel_cache import KernelCache, compiling
from ...compiler.launch import Grid, Launch, Launcher, parameter_layout
from ..simulator.session import current_session
from . import driver, gpu_compiler
from .device import Device

_MAX_BLOCKS = 2**31 - 1
_MAX_PARAMETER_BYTES = 32764
_DEFAULT_SHARED_BYTES = 48 << 10
_HEADER, _PLAIN_HEADER = "7IQQI4x", "7IQ16x"  # a CUlaunchConfig, and one with no attributes
_CLUSTER_DIMENSION = 4  # a CUlaunchAttributeID


class _Buffers(threading.local):
    """Each thread's room for one launch: the parameters' size, the header, and the parameters."""

    def __init__(self) -> None:
        header = struct.calcsize("Q" + _HEADER)
        buffer = (ctypes.c_uint64 * ((header + _MAX_PARAMETER_BYTES) // 8 + 1))()
        start = ctypes.addressof(buffer)
        # CU_LAUNCH_PARAM_BUFFER_POINTER, CU_LAUNCH_PARAM_BUFFER_SIZE, CU_LAUNCH_PARAM_END
        extra = (c_void_p * 5)(1, start + header, 2, start, 0)
        self.all = memoryview(buffer).cast("B"), ctypes.byref(buffer, 8), ctypes.byref(extra)


_buffers = _Buffers()


@functools.cache
def _cluster_of(blocks: int) -> ctypes.Array[ctypes.c_uint32]:
    """Return the CUlaunchAttribute for clusters of this size: an ID, padding, and 64 bytes."""
    return (ctypes.c_uint32 * 18)(_CLUSTER_DIMENSION, 0, blocks, 1, 1)


class Gpu:
    is_cuda = True

    def __init__(self, ordinal: int) -> None:
        self.name = f"cuda:{ordinal}"
        self.device = Device(ordinal)
        self.shared_bytes = driver.attribute(ordinal, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.capability = driver.capability(ordinal)
        self.cache = KernelCache(self._build)

    def _build(self, launch: Launch) -> c_void_p:
        name = disk_cache.entry_name(launch, self.hardware())
        with self.device.current():
            function = self.load(name, lambda: gpu_compiler.compile_image(launch))
            if launch.shared is not None:
                self.allow_shared(function, self.shared_bytes)
        return c_void_p(function)

    def hardware(self) -> object:
        """Return what the disk cache has to know of this GPU and its tools."""
        return self.capability, driver.version(), gpu_compiler.versions()

    def load(self, name: str | None, compile_image: Callable[[], tuple[str, bytes]]) -> int:
        """Load a kernel from the disk cache or else the compiler. The context must be current."""
        record = disk_cache.load(name)
        if record is None:
            symbol, image = compile_image()
            record = symbol.encode() + b"\n" + image
            disk_cache.store(name, record)
        entry, _, image = record.partition(b"\n")
        module = driver.call("cuModuleLoadData", image)
        return int(driver.call("cuModuleGetFunction", module, entry))

    def allow_shared(self, function: int, size: int) -> None:
        """Let a kernel take more dynamic shared memory than CUDA allows by default."""
        if self.shared_bytes > _DEFAULT_SHARED_BYTES:
            attributes = compilers.bindings.CUfunction_attribute
            limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            driver.call("cuFuncSetAttribute", function, limit, size)

    def prepare(self, launch: Launch, fields: str = "") -> Launcher:
        """Return a launcher, which takes all the values, or else these `fields` of `prepack`."""
        parameters = parameter_layout(gpu_compiler.parameters(launch))
        self.check_parameters(launch.name, parameters.size)
        return self.launcher(
            self.cache.get(launch), parameters, fields or _HEADER + parameters.format
        )

    def check_parameters(self, name: str, size: int) -> None:
        if size > (limit := gpu_compiler.max_parameter_bytes(driver.version())):
            newer = ", or use a driver and a compiler of CUDA 12.1" * (limit < _MAX_PARAMETER_BYTES)
            raise ValueError(
                f"{name}: the arguments take {size} bytes, and this GPU takes {limit}: "
                f"pass fewer arrays, or arrays with fewer axes{newer}"
            )

    def launcher(self, function: c_void_p, parameters: struct.Struct, fields: str = "") -> Launcher:
        size, device = parameters.size, self.device
        pack = struct.Struct("Q" + (fields or _PLAIN_HEADER + parameters.format)).pack_into
        launch_kernel = driver.library().cuLaunchKernelEx
        is_alone, is_current = device.is_alone, device.is_current

        def run(values: Sequence[Number]) -> None:
            memory, config, extra = _buffers.all
            pack(memory, 0, size, *values)
            # With one GPU its context is nearly always current, and a launch fails in any other.
            if not (is_alone or is_current()) or launch_kernel(config, function, None, extra):
                device.call("cuLaunchKernelEx", config, function, None, extra)

        return run

    def prepack(
        self, launch: Launch, changes: Sequence[bool]
    ) -> tuple[str, Callable[..., list[bytes]]]:
        """Let a plan pack once the values that do not change between its calls.

        Returns the fields that each call then packs, which are bytes and changing values in turn,
        and a function from all the values to those bytes.
        """
        whole = _HEADER + parameter_layout(gpu_compiler.parameters(launch)).format
        codes = re.sub(r"(\d+)(\w)", lambda found: int(found[1]) * found[2], whole)
        places = [k for k, code in enumerate(codes) if code != "x"]
        fields, parts, start = "", [], 0
        for k in itertools.compress(places, changes):
            end = struct.calcsize(codes[: k + 1])
            parts.append(slice(start, end - struct.calcsize(codes[k])))
            fields, start = f"{fields}{parts[-1].stop - start}s{codes[k]}", end
        layout = struct.Struct(whole)
        parts.append(slice(start, layout.size))

        def fixed(*values: Number) -> list[bytes]:
            return list(map(layout.pack(*values).__getitem__, parts))

        return f"{fields}{layout.size - start}s", fixed

    def header(self, launch: Launch, grid: Grid, stream: int) -> Sequence[int]:
        """Return the fields of a CUlaunchConfig, and the kernel's first parameter."""
        if launch.shared is None:
            blocks, shared = -(-grid.size // grid.threads), 0
        else:
            blocks, shared = grid.size, grid.shared * launch.shared.itemsize
            if shared > self.shared_bytes:
                raise ValueError(
                    f"{launch.name}: needs {shared} bytes of shared memory in a block, and this "
                    f"GPU has {self.shared_bytes}: use a smaller size, or the CPU"
                )
        if blocks > _MAX_BLOCKS:
            raise ValueError(
                f"{launch.name}: needs {blocks} blocks, and a GPU takes {_MAX_BLOCKS}: "
                "split the work into several calls"
            )
        attributes = (
            (ctypes.addressof(_cluster_of(grid.cluster)), 1) if grid.cluster > 1 else (0, 0)
        )
        return blocks, 1, 1, grid.threads, 1, 1, shared, stream, *attributes, grid.size

    @contextlib.contextmanager
    def typing(self) -> Iterator[None]:
        with compiling(), compat.pretend_device(self.capability):
            yield


def why_unusable(ordinal: int | None = None) -> str | None:
    """Say why kernels cannot run on a GPU and what to do about it, or return None if they can."""
    if compilers.SIMULATED:
        return "NUMBA_ENABLE_CUDASIM is set, so Numba's simulator stands in for the GPU"
    reasons = []
    try:
        if not driver.device_count():
            reasons.append("the NVIDIA driver finds no GPU")
    except OSError:
        reasons.append("no NVIDIA driver is installed")
    except driver.DriverError as error:
        reasons.append(f"the NVIDIA driver does not start ({error})")
    if not compilers.HAS_GPU_COMPILER:
        missing = compilers.import_failure or "numba-cuda is not installed"
        reasons.append(f"{missing}: {compilers.INSTALL_HINT}")
    elif not reasons and not has_nvvm():
        reasons.append(f"the CUDA compiler (NVVM) is missing: {compilers.INSTALL_HINT}")
    if reasons:
        return "; ".join(reasons)
    capability = driver.capability(driver.current_ordinal() if ordinal is None else ordinal)
    return gpu_compiler.why_unfit(capability, driver.version())


def has_nvvm() -> bool:
    from numba.cuda.cudadrv import nvvm

    return bool(nvvm.is_available())


@functools.cache
def gpu(ordinal: int) -> Gpu:
    if reason := why_unusable(ordinal):
        raise RuntimeError(f"cannot use the GPU: {reason}")
    return Gpu(ordinal)


def current_gpu() -> Gpu:
    """Return the GPU whose context is current in this thread, or else the first."""
    return gpu(driver.current_ordinal())


def capability_for_ptx() -> tuple[int, int]:
    """Return the capability of a session's card, or else the current GPU's, or else an H100's."""
    if session := current_session():
        return session.card.capability
    return (9, 0) if why_unusable() else current_gpu().capability
