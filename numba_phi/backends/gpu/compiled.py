"""Have Numba compile a plain kernel, for a GPU that is present or for one that is not."""

import functools
import io
import math
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_void_p
from typing import Any

import numpy as np
from numba import cloudpickle

from ...compiler import compat, compile_errors, disk_cache
from ...compiler.aliases import Number
from ...compiler.binding import bind
from ...compiler.compat import Dispatcher
from ...compiler.compilers import bindings, cuda
from ...compiler.kernel_cache import compiling
from ...compiler.launch import (
    ArrayType,
    Launcher,
    Tree,
    is_library_function,
    map_leaves,
    parameter_layout,
)
from ..simulator.cards import H100
from ..simulator.findings import Findings
from ..simulator.host.patches import Patches
from ..simulator.host.pretence import pretend_a_gpu
from ..simulator.session import Session, for_the_process
from . import driver, gpu_compiler, numba_arrays, offline
from .arguments import Config, ObjectType, Types, bound_argument, check_shared, signature
from .device import Device
from .target import Gpu, capability_for_ptx


class Loaded:
    """A kernel on one GPU, for arguments of some types."""

    def __init__(self, target: Gpu, kernel: Dispatcher, kinds: Types, args: Tree) -> None:
        self._target, self._name, self._args = target, kernel.__name__, args
        self._overload: Any = None  # Numba's own object, which owns the code
        parameters = parameter_layout(args)
        target.check_parameters(self._name, parameters.size)
        with compiling(), target.device.current():
            function = self._load(kernel, kinds)
            self._threads = _attribute(function, "MAX_THREADS_PER_BLOCK")
            self._static = _attribute(function, "SHARED_SIZE_BYTES")
            target.allow_shared(function, target.shared_bytes - self._static)
        self.launch: Launcher = target.launcher(c_void_p(function), parameters)
        if self._overload:
            is_special = self._overload.debug or self._overload.cooperative
            launch = self._launch_as_numba if is_special else self.launch
            self.launch = _keeping(target.device, self._overload, launch)

    def _load(self, kernel: Dispatcher, kinds: Types) -> int:
        target, function = self._target, kernel.py_func
        if is_library_function(function):  # its results must equal the CPU's, so nothing is fused
            key = target.hardware(), function.__module__, kinds
            with compat.without_fma():
                compile_image = functools.partial(gpu_compiler.image_of, function, kinds)
                return target.load(disk_cache.name_for(self._name, key), compile_image)
        with compile_errors.explained(self._name, function):
            self._overload = kernel.compile(kinds)
        return int(driver.call("cuKernelGetFunction", compat.kernel_handle(self._overload)))

    def check(self, config: Config) -> None:
        """Refuse a launch that is past the limits of this kernel on this GPU."""
        check_shared(self._name, self._static, config[6], "this GPU", self._target.shared_bytes)
        if (threads := math.prod(config[3:6])) > self._threads:
            raise ValueError(
                f"{self._name}: its registers or its launch bounds allow {self._threads} threads "
                f"in a block, got {threads}"
            )

    def _launch_as_numba(self, values: Sequence[Number]) -> None:
        """Leave it to Numba to report a kernel's exceptions, or to start all its blocks at once."""
        config, stream, rest = tuple(values[:7]), values[7], iter(values[8:])
        if self._overload.debug:
            driver.refuse_capture(self._name, stream, "debug=True makes the host wait for it")
            self._target.device.order(stream, 0)
            stream = 0  # Numba reads the error on this stream, whichever one it launched on
        with self._target.device.current():
            args = map_leaves(lambda leaf: self._argument(leaf, rest), self._args)
            compat.launch_as_numba(self._overload, args, config, stream)

    def _argument(self, leaf: Tree, values: Iterator[Number]) -> object:
        if isinstance(leaf, ObjectType) and isinstance(leaf.of, np.dtype):
            return numba_arrays.over(self._target, next(values), (), (), leaf.of, None)
        if isinstance(leaf, ObjectType):
            return bound_argument(leaf, values)
        if not isinstance(leaf, ArrayType):
            number: Any = bind(leaf, values)
            return number.item()
        return numba_arrays.over(self._target, *leaf.layout(values), leaf.dtype, None)


def _keeping(device: Device, code: object, launch: Launcher) -> Launcher:
    """Make a graph that captures the launch hold its code, and the device arrays that it names."""

    def run(values: Sequence[Number]) -> None:
        if stream := values[7]:
            device.keep_for_graph(stream, code)
        launch(values)

    return run


def _attribute(function: int, name: str) -> int:
    code = getattr(bindings.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
    return driver.call("cuFuncGetAttribute", code, function)


# ---- With no GPU ----


_OPTIONS = "debug", "opt", "lineinfo", "fastmath", "launch_bounds"


class _Pickler(cloudpickle.Pickler):
    """Turns the simulator's kernels and device functions into those of the process that loads."""

    def reducer_override(self, item: Any) -> Any:
        if type(item).__name__ == "FakeCUDAKernel":
            return _jit, (item.py_func,)
        return super().reducer_override(item)


def _jit(function: Callable[..., object]) -> Dispatcher:
    return cuda.jit(function)


class _Compile:
    """The job of compiling a kernel to PTX, which may travel to a child process."""

    def __init__(self, kernel: Dispatcher, kinds: Types, capability: tuple[int, int]) -> None:
        given = compat.kernel_options(kernel) or {}
        options = {name: given[name] for name in _OPTIONS if given.get(name) is not None}
        options.setdefault("opt", not options.get("debug"))
        self._job = kernel.py_func, kinds, capability, options

    def __getstate__(self) -> bytes:
        _Pickler(file := io.BytesIO()).dump(self._job)
        return file.getvalue()

    def __setstate__(self, pickled: bytes) -> None:
        with Patches() as patches:  # a module that is imported now may ask for a GPU
            pretend_a_gpu(patches)
            with for_the_process(Session(H100, Findings("ptx"), is_checking=False)):
                self._job = offline.loads(pickled)

    def __call__(self) -> str:
        function, kinds, capability, options = self._job
        explained = compile_errors.explained(function.__name__, function)
        with compiling(), compat.pretend_device(capability), explained:
            return cuda.compile_ptx(function, kinds, cc=capability, **options)[0]


def ptx_job(kernel: Dispatcher, args: Tree) -> Callable[[], str]:
    """Compile for the session's card, or else for the GPU that is present, or else for an H100."""
    capability = capability_for_ptx()
    kinds, _ = signature(kernel, args)
    return _Compile(kernel, kinds, capability)
