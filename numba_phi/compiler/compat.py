"""Patches of Numba and numba-cuda, and shared access to their private parts.

These, like the compiler passes and intrinsics elsewhere in `backends`, hold only for the versions
in `SUPPORTED`, which setup.cfg repeats.
"""

import contextlib
import functools
import math
import pickle
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, SimpleNamespace
from typing import Any, TypeAlias

import numba
import numpy as np
from llvmlite.binding import newpassmanagers
from numba.core import sigutils
from numba.core.ccallback import CFunc
from numba.core.codegen import JITCPUCodegen
from numba.core.typing.templates import Signature as Declared
from numba.np.ufunc.dufunc import DUFunc

from .aliases import NumbaType, Signature

Dispatcher: TypeAlias = Any  # what `njit` or `cuda.jit` returns
DeviceArray: TypeAlias = Any  # a Numba device array, or its stand-in in the simulator
Shape = tuple[int, ...]
PassManager: TypeAlias = Any  # of LLVM, through llvmlite

SUPPORTED = {"numba": ("0.62", "0.69"), "numba-cuda": ("0.30.4", "0.31")}  # from, and below
_MAX_LAYOUTS = 256


def check_version(distribution: str, version: str) -> None:
    """Raise ImportError unless this module fits that version."""
    low, high = SUPPORTED[distribution]
    first, own, end = ([*map(int, re.findall(r"\d+", each))] for each in (low, version, high))
    if not first <= own < end:
        raise ImportError(
            f"numba_phi relies on internals of {distribution} and does not fit version {version}: "
            f'pip install "{distribution}>={low},<{high}"'
        )


check_version("numba", numba.__version__)


def adopt_numba_cuda() -> None:
    """Check numba-cuda's version, and supply `np.row_stack`, which it reads and NumPy 2.5 lacks."""
    check_version("numba-cuda", sys.modules["numba_cuda"].__version__)
    vars(np).setdefault("row_stack", lambda *args, **kwargs: np.vstack(*args, **kwargs))


@contextlib.contextmanager
def _patched(owner: object, name: str, value: object) -> Iterator[None]:
    """Replace an attribute under Numba's lock, so that no other compile sees the change."""
    with numba.core.compiler_lock.global_compiler_lock:
        real = getattr(owner, name)
        setattr(owner, name, value)
        try:
            yield
        finally:
            setattr(owner, name, real)


def without_fma() -> contextlib.AbstractContextManager[None]:
    """Stop NVVM from fusing products with sums. numba-cuda has no option for that."""
    from numba.cuda.cudadrv import nvvm

    return _patched(nvvm, "compile_ir", functools.partial(nvvm.compile_ir, fma=False))


def pretend_device(capability: tuple[int, int]) -> contextlib.AbstractContextManager[None]:
    """Stand in for the GPU that numba-cuda asks about whenever a kernel calls a function."""
    from numba.cuda import dispatcher

    device = SimpleNamespace(compute_capability=capability)
    return _patched(dispatcher, "get_current_device", lambda: device)


def ptx_and_cubin(kernel: Dispatcher, signature: tuple[NumbaType, ...]) -> tuple[str, bytes]:
    """Return a GPU kernel's code. From sm_90 on, `inspect_asm` would compile it a second time."""
    library = kernel.overloads[signature].library
    return library.get_asm_str(), bytes(library.get_cubin().code)


def kernel_options(kernel: Dispatcher) -> dict[str, Any] | None:
    """Return the options of what `cuda.jit` made, or None for any other object."""
    if type(kernel).__name__ == "FakeCUDAKernel":
        return {"device": kernel._device, "extensions": kernel.extensions, "debug": kernel._debug}
    is_cuda = any(base.__name__ == "CUDADispatcher" for base in type(kernel).__mro__)
    return kernel.targetoptions if is_cuda else None


def kernel_handle(overload: Any) -> int:
    """Return the `CUkernel` of a kernel that Numba has compiled, loaded for the current GPU."""
    overload.bind()
    return int(overload.library.get_cufunc().handle)


def launch_as_numba(overload: Any, args: Sequence[object], config: Shape, stream: int) -> None:
    """Launch a compiled kernel through Numba, but with no warning of a small grid."""
    core_stream = numba.cuda.cudadrv.driver.ExperimentalStream.from_handle(stream)
    overload.launch(args, config[:3], config[3:6], core_stream, config[6])


def keep_simulated_signatures(cuda: Any) -> None:
    """Make the simulator's `cuda.jit` remember the signatures that it is given, as a GPU's does."""
    real = cuda.jit

    @functools.wraps(real)
    def jit(func_or_sig: object = None, *args: object, **options: object) -> object:
        made = real(func_or_sig, *args, **options)
        listed = func_or_sig if isinstance(func_or_sig, list) else [func_or_sig]
        if not all(map(sigutils.is_signature, listed)):
            return made

        def decorate(function: Callable[..., object]) -> Dispatcher:
            kernel, pairs = made(function), map(sigutils.normalize_signature, listed)
            kernel.declared = [Declared(result, args, None) for args, result in pairs]
            return kernel

        return decorate

    cuda.jit = jit


def unwrap_jitted(item: Dispatcher) -> tuple[Any, list[Signature], dict[str, NumbaType]] | None:
    """Return the function, the declared signatures and the `locals` of what Numba has wrapped."""
    if isinstance(item, CFunc):
        return item._pyfunc, [item._sig], {}
    is_closed = isinstance(item, DUFunc) and item._frozen
    item = item._dispatcher if isinstance(item, DUFunc) else item
    if not isinstance(getattr(item, "py_func", None), FunctionType):
        return None
    signatures = getattr(item, "declared", [])
    if is_closed or not getattr(item, "_can_compile", True):
        compiled = item.overloads.values()  # of which the simulator may have put some off
        signatures = [getattr(each, "declared", None) or each.signature for each in compiled]
    return item.py_func, signatures, getattr(item, "locals", {})


def disposing(manager: PassManager) -> PassManager:
    """Make an LLVM pass manager free its passes. In llvmlite a base class hides that method."""
    manager._dispose = functools.partial(newpassmanagers.NewPassManager._dispose, manager)
    return manager


class _Codegen(JITCPUCodegen):
    def _module_pass_manager(self, **options: object) -> tuple[PassManager, object]:
        manager, builder = super()._module_pass_manager(**options)
        return disposing(manager), builder

    def _function_pass_manager(self, **options: object) -> tuple[PassManager, object]:
        manager, builder = super()._function_pass_manager(**options)
        return disposing(manager), builder


def new_codegen() -> Any:
    """Make a JIT engine, which goes with its last user. Numba's shared one never frees code."""
    return _Codegen("numba_phi")


def compile_cpu_kernel(function: Callable[..., Any], signature: Signature) -> tuple[bytes, bool]:
    """Compile a function that releases the GIL, into a record as in Numba's own cache.

    Also tell whether the record is free of this process's addresses.
    """
    target, flags = numba.core.registry.cpu_target, numba.core.compiler.Flags()
    flags.release_gil = flags.nrt = flags.no_cfunc_wrapper = True
    flags.error_model = "numpy"
    library = new_codegen().create_library(function.__name__)
    library.enable_object_caching()
    contexts = target.typing_context, target.target_context
    types = signature.args, signature.return_type
    compiled = numba.core.compiler.compile_extra(*contexts, function, *types, flags, {}, library)
    target.target_context.remove_user_function(compiled.entry_point)
    return numba.core.serialize.dumps(compiled._reduce()), not library.has_dynamic_globals


def load_cpu_kernel(record: bytes) -> Callable[..., Any]:
    """Return the function in a record from `compile_cpu_kernel`."""
    context = numba.core.registry.cpu_target.target_context
    context.refresh()
    own = context.subtarget(_internal_codegen=new_codegen())
    return numba.core.compiler.CompileResult._rebuild(own, *pickle.loads(record)).entry_point


class _LazyLayout:
    """Stands in for the layout object of a Numba array, which is slow to make and seldom used."""

    def __init__(self, shape: Shape, strides: Shape, itemsize: int) -> None:
        self._description = 0, shape, strides, itemsize

    def __getattr__(self, name: str) -> object:
        make = numba.cuda.cudadrv.dummyarray.Array.from_desc
        if make.cache_info().currsize > _MAX_LAYOUTS:  # it keeps 1 KB for each layout ever made
            make.cache_clear()
        return getattr(make(*self._description), name)


def array_maker(
    shape: Shape, strides: Shape, dtype: np.dtype, span: int
) -> Callable[[object, object], DeviceArray]:
    """Return a function from memory of `span` bytes and a stream to a Numba array in a layout.

    It sets the fields that `DeviceNDArray` would, several times quicker.
    """
    cls = numba.cuda.cudadrv.devicearray.DeviceNDArray
    layout = _LazyLayout(shape, strides, dtype.itemsize)
    fields = {"shape": shape, "strides": strides, "dtype": dtype, "ndim": len(shape)}
    fields.update(size=math.prod(shape), alloc_size=span, _dummy=layout)

    def make(memory: object, stream: object) -> DeviceArray:
        array = object.__new__(cls)
        array.__dict__.update(fields, gpu_data=memory, stream=stream)
        return array

    return make


def watched_pointer_type() -> Any:
    """Make a `MemoryPointer` that marks its owner as shared when anyone asks for the address.

    Numba's launches, copies and views all ask, and so does `__cuda_array_interface__`.
    """
    driver = numba.cuda.cudadrv.driver

    class WatchedPointer(driver.MemoryPointer):  # type: ignore[name-defined]
        is_managed, refct = False, 1

        def __init__(self, context: object, address: int, size: int, owner: Any) -> None:
            self.context, self.address, self._owner = context, address, owner
            self.size = self._cuda_memsize_ = size
            self.stream = owner.stream_owner

        @property
        def device_pointer(self) -> object:
            self._owner.is_shared = True
            return driver.binding.CUdeviceptr(self.address)

        handle = device_pointer

    return WatchedPointer


def simulated_memory(array: DeviceArray) -> np.ndarray:
    """Return the NumPy array behind one of the simulator's device arrays."""
    return array._ary
