"""Turn a launch into a CUDA kernel, for a GPU that is present or for one that is not."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numba.core import types

from ...compiler import compat
from ...compiler.aliases import IRValue
from ...compiler.body.calls import Emitted
from ...compiler.compilers import cuda
from ...compiler.jit import Emitter, Typed
from ...compiler.kernel_cache import KernelCache, compiling, renamed
from ...compiler.launch import Grid, Launch, Launcher, parameter_type, scalar_type, traced_arguments
from ...compiler.primitives.memory import shared_memory
from ...compiler.tracing import Value, branch, tracing

_LOWEST_CAPABILITY = 7, 0  # `atomic_count` needs match.any
_EMPTY_MODULE = """target triple = "nvptx64-nvidia-cuda"
!nvvmir.version = !{!0}
!0 = !{i32 2, i32 0}"""


def parameters(launch: Launch) -> tuple[Any, ...]:
    """The arguments of the entry point."""
    return scalar_type(np.dtype(np.int64), True), *launch.args


def _entry_point(launch: Launch) -> Callable[..., None]:
    def emit(e: Emitter, values: Sequence[Typed]) -> IRValue:
        *position, packed = values
        block, thread, threads = (Value(types.int64, e.cast(x, types.int64)) for x in position)
        count, *args = traced_arguments(e, parameters(launch), packed)
        with tracing(e):
            if launch.shared is not None:
                launch.body(block, thread, threads, shared_memory(e, launch.shared), *args)
            else:
                i = block * threads + thread
                branch(i < count, lambda: launch.body(i, *args))
        return e.context.get_dummy_value()

    run: Any = Emitted(types.void(*[types.uint32] * 3, *_signature(launch)), emit)

    def kernel(packed: tuple[object, ...]) -> None:
        run(cuda.blockIdx.x, cuda.threadIdx.x, cuda.blockDim.x, packed)

    return renamed(kernel, launch.name)


def _signature(launch: Launch) -> tuple[Any, ...]:
    return (parameter_type(parameters(launch)),)


@contextlib.contextmanager
def _settings_for(launch: Launch) -> Iterator[None]:
    """Keep a user's products apart from sums, which each variant would fuse in its own way."""
    if launch.is_library_code():
        yield
    else:
        with compat.without_fma():
            yield


@functools.cache
def versions() -> tuple[str, ...]:
    """Return NVVM's release, which only its output tells, and that of the linker."""
    from cuda.bindings import nvjitlink
    from numba.cuda.cudadrv import nvvm

    empty = f'target datalayout = "{nvvm.NVVM().data_layout}"\n{_EMPTY_MODULE}'
    [release] = re.findall(r"release .* V([\d.]+)", nvvm.compile_ir(empty).decode())
    try:
        return release, "{}.{}".format(*nvjitlink.version())
    except RuntimeError:  # numba-cuda then links with the driver
        return (release,)


def _links_for(capability: tuple[int, int]) -> bool:
    """Tell whether the linker knows a GPU. It can then make its code from an older one's PTX."""
    from cuda.bindings import nvjitlink

    if len(versions()) == 1:  # the driver links
        return True
    try:
        nvjitlink.destroy(nvjitlink.create(1, ["-arch=sm_{}{}".format(*capability)]))
    except nvjitlink.nvJitLinkError:
        return False
    return True


@functools.cache
def why_unfit(capability: tuple[int, int], driver: tuple[int, int]) -> str | None:
    """Say why the compiler cannot serve a GPU and its driver, and what to do, or return None."""
    from numba.cuda.cudadrv import nvrtc

    compiler = int(versions()[0].partition(".")[0])
    lowest = max(nvrtc.get_lowest_supported_cc(), _LOWEST_CAPABILITY)
    older = 'in a clone of numba_phi and a new environment run pip install ".[cu12]"'
    if capability < lowest:
        remedy = older if capability >= _LOWEST_CAPABILITY else "use a newer GPU, or the CPU"
        limit = "the GPU has compute capability {}.{}, and the lowest supported is {}.{}"
        return f"{limit.format(*capability, *lowest)} with CUDA {compiler}: {remedy}"
    if capability not in nvrtc.get_supported_ccs() and not _links_for(capability):
        newer = 'in a clone of numba_phi and a new environment run pip install ".[cu13]"'
        limit = "the GPU has compute capability {}.{}".format(*capability)
        return f"{limit}, which CUDA {versions()[0]} lacks: for a newer CUDA compiler, {newer}"
    if driver[0] < compiler:
        remedy = "update the driver" + (f", or {older}" if driver[0] == 12 else "")
        return f"the driver runs CUDA {driver[0]}, and the compiler is of CUDA {compiler}: {remedy}"
    return None


def max_parameter_bytes(driver: tuple[int, int]) -> int:
    """Return the limit on a kernel's parameters, which CUDA 12.1 raised for every GPU we serve."""
    compiler = tuple(map(int, versions()[0].split(".")[:2]))
    return 32764 if min(driver, compiler) >= (12, 1) else 4096


def compile_image(launch: Launch) -> tuple[str, bytes]:
    """Return the kernel's symbol, and an image that the driver can load on the current GPU."""
    with _settings_for(launch):
        return image_of(_entry_point(launch), _signature(launch), launch.registers)


def image_of(
    function: Callable[..., None], signature: tuple[Any, ...], registers: int | None = None
) -> tuple[str, bytes]:
    """Do as `compile_image` does, for a function that `cuda.jit` takes."""
    options = {"max_registers": registers, "lto": False}  # LTO would compile it all twice
    kernel = cuda.jit(types.void(*signature), **options)(function)
    assembly, image = compat.ptx_and_cubin(kernel, signature)
    return re.findall(r"\.entry\s+([\w$]+)", assembly)[0], image


class PtxTarget:
    """Plans as a GPU would and compiles to PTX, but runs nothing. It needs no GPU."""

    name = "ptx"
    is_cuda = True
    shared_bytes = 64 << 10

    def __init__(self, capability: tuple[int, int]) -> None:
        self.capability = capability
        self.listings: list[str] = []  # one for each launch prepared
        self._cache = KernelCache(self._build)

    def _build(self, launch: Launch) -> str:
        with compat.pretend_device(self.capability), _settings_for(launch):
            return cuda.compile_ptx(_entry_point(launch), _signature(launch), cc=self.capability)[0]

    def prepare(self, launch: Launch) -> Launcher:
        self.listings.append(self._cache.get(launch))
        return lambda values: None

    def header(self, launch: Launch, grid: Grid, stream: int) -> Sequence[int]:
        return grid

    @contextlib.contextmanager
    def typing(self) -> Iterator[None]:
        with compiling(), compat.pretend_device(self.capability):
            yield
