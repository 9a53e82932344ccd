"""Run the launches of Numba's own kernels in the simulator."""

import functools
import importlib
import operator
import os
import traceback
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any

import numba
import numpy as np
from numba.core import types

from ....compiler import compat
from ....compiler.aliases import NumbaType
from ....compiler.compat import Dispatcher
from ....compiler.compilers import SIMULATED, cuda
from ....compiler.launch import map_leaves
from ...gpu import numba_arrays
from ...gpu.arguments import Types, configuration, declared_types, forall_configuration
from .. import new_arrays
from ..functions.intrinsics import numpy_dtype
from ..session import current_session
from ..simulated import Simulated
from ..threads import Thread
from .deferred import can_compile
from .patches import Patches

Later = list[Callable[[], object]]  # what is done after a launch

_simulated: weakref.WeakKeyDictionary[object, dict[Types, Simulated]] = weakref.WeakKeyDictionary()


def _hint_of(value: object) -> str:
    """Tell whether an argument is in a `cuda.In`, a `cuda.Out` or a `cuda.InOut`."""
    return type(value).__name__ if any(x.__name__ == "ArgHint" for x in type(value).__mro__) else ""


def _is_one_region(array: np.ndarray) -> bool:
    """Tell whether the elements, less any that are broadcast, fill the bytes from the first on."""
    if not array.size:
        return True
    core = array[(*(slice(None) if stride else 0 for stride in array.strides), ...)]
    start = core.ctypes.data
    return np.lib.array_utils.byte_bounds(core) == (start, start + core.nbytes)


def _copy_of(name: str, host: np.ndarray | np.void, hint: str, later: Later) -> Any:
    """Copy an array or a record, as Numba does. So two arguments on the host never overlap."""
    array = np.asarray(host)
    if not _is_one_region(array):  # Numba refuses it or copies the wrong bytes, by its version
        raise ValueError(
            f"{name}: Numba cannot copy a non-contiguous host array to a GPU, got the shape "
            f"{array.shape} with the strides {array.strides}; use np.ascontiguousarray"
        )
    copy = np.zeros_like(array) if hint == "Out" else np.array(array, order="A")
    if hint == "Out":
        new_arrays.track(copy, copy)
    elif isinstance(host, np.ndarray) and not SIMULATED:
        copy = numba_arrays.simulated_view(cuda.devicearray.auto_device(copy)[0])  # which may warn
    if hint != "In" and array.flags.writeable:
        later.append(functools.partial(np.copyto, array, copy))
    return copy


def _as_declared(name: str, array: np.ndarray, kind: NumbaType) -> np.ndarray:
    """Numba does not check the arrays of a kernel with one signature, and takes their bytes."""
    dtype = numpy_dtype(kind.dtype) if isinstance(kind.dtype, types.Number) else array.dtype
    is_dense = kind.layout == "A" or array.flags[kind.layout]
    if not (array.ndim == kind.ndim and is_dense and array.itemsize == dtype.itemsize):
        raise TypeError(f"{name} is declared for {kind}, and would misread {numba.typeof(array)}")
    is_misread = dtype != array.dtype and not {dtype.kind, array.dtype.kind} <= set("biu")
    if is_misread and (session := current_session()):
        session.findings.skip(f"{name} took the bytes of an array of {array.dtype} as {dtype}")
    return array.view(dtype)


def _argument(name: str, kind: NumbaType, value: Any, later: Later) -> Any:
    """Return what the simulator takes for an argument, which for an array is a new view."""
    if isinstance(kind, types.BaseTuple):
        members = [_argument(name, *pair, later) for pair in zip(kind, value, strict=True)]
        return tuple.__new__(type(value), members)
    if isinstance(kind, types.CPointer):
        raise TypeError("the simulator has no raw pointers as arguments: pass an array")
    if isinstance(kind, types.Integer | types.Float):  # which refuse what Numba's launch does
        return operator.index(value) if isinstance(kind, types.Integer) else float(value)
    if not isinstance(kind, types.Array | types.Record):
        return value
    value = value.value if (hint := _hint_of(value)) else value
    if numba_arrays.is_device_array(value):
        array = numba_arrays.simulated_view(value).view()
    elif isinstance(value, np.ndarray | np.void) or not hasattr(value, "__dlpack__"):
        array = _copy_of(name, value, hint, later)
    else:
        array = np.from_dlpack(value).view()
    return array[()] if isinstance(kind, types.Record) else _as_declared(name, array, kind)


def _on_raise(name: str, is_debug: bool, error: Exception, thread: Thread) -> None:
    """Without `debug=True`, an exception ends its thread and never reaches the host."""
    if is_debug:
        own, block = ([int(x) for x in each[::-1]] for each in (thread.index, thread.block.index))
        steps = traceback.walk_tb(error.__traceback__)
        *_, (code, line) = ((x.f_code, n) for x, n in steps if ".function" in x.f_globals)
        path = os.path.abspath(code.co_filename)
        where = f"In function {code.co_name!r}, file {path}, line {line}, tid={own} ctaid={block}"
        error.args = (f"{where}: {error.args[0]}", *error.args[1:]) if error.args else (where,)
        raise error from None
    if session := current_session():
        session.findings.skip(f"{name} raised {error!r}, which a GPU drops without debug=True")


def _is_deferred(kernel: object) -> bool:
    return hasattr(type(kernel), "compile_now")


def _kernel_for(owner: Any, function: FunctionType, options: Mapping, kinds: Types) -> Simulated:
    known = _simulated.setdefault(owner, {})
    if kinds not in known:
        try:
            known[kinds] = Simulated(function, options, kinds)
        except TypeError as error:
            failure = error
        else:
            return known[kinds]
        if not (_is_deferred(owner) and can_compile()):
            raise failure
        owner.compile_now()  # which raises Numba's own error, if the kernel is at fault
        raise TypeError(
            str(failure).replace("cannot be compiled", "the simulator cannot run it", 1)
        )
    return known[kinds]


def _launch(
    owner: Any,
    options: Mapping[str, Any],
    kinds: Types,
    args: Sequence[object],
    config: Sequence[Any],
) -> None:
    function, (grid, block, stream, shared) = owner.py_func, config
    name, session = function.__name__, current_session()
    grid, block = (tuple(x) if isinstance(x, list) else x for x in (grid, block))
    sizes = configuration(name, grid, block, shared)
    if session and session.is_checking and can_compile(session) and _is_deferred(owner):
        owner.compile_now()
    kernel, values, later = _kernel_for(owner, function, options, kinds), [], Later()
    for kind, value in zip(kinds, args, strict=True):
        for extension in reversed(options["extensions"]):
            kind, value = extension.prepare_args(kind, value, stream=stream, retr=later)
        values.append(_argument(name, kind, value, later))
    kernel.run(sizes, tuple(values), functools.partial(_on_raise, name, bool(options["debug"])))
    for step in later:
        step()


def _launch_compiled(
    kernel: Any, args: Sequence[object], grid: Any, block: Any, stream: Any = 0, shared: int = 0
) -> None:
    options = {x: getattr(kernel, x, None) for x in ("debug", "launch_bounds", "extensions")}
    options["fastmath"] = _is_deferred(kernel) and kernel._options.get("fastmath")
    _launch(kernel, options, tuple(kernel.argument_types), args, (grid, block, stream, shared))


def _threads_of_forall(forall: Any, dispatcher: Dispatcher) -> int:
    bounds = dispatcher.targetoptions.get("launch_bounds")
    return forall_configuration("forall", 1, forall.thread_per_block, bounds)[1]


def redirect_launches(patches: Patches) -> None:
    """Leave Numba's dispatcher to type the arguments and to pick the signature."""
    module = importlib.import_module("numba.cuda.dispatcher")
    real = next(x for x in module._Kernel.__mro__ if x.__name__ == "_Kernel")
    patches.set(real, launch=_launch_compiled)
    patches.set(module.ForAll, _compute_thread_per_block=_threads_of_forall)
    forget = module.CUDADispatcher.configure.cache_clear  # what it keeps has a stream in it
    forget()
    patches.callback(forget)


# ---- Where NUMBA_ENABLE_CUDASIM has replaced the dispatcher ----


def _type_of(value: Any) -> NumbaType:
    value = value.value if _hint_of(value) else value
    if numba_arrays.is_device_array(value):
        value = numba_arrays.simulated_view(value)
        value = value[()] if value.dtype.names and not value.ndim else value
    elif hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
        value = np.from_dlpack(value)
    return numba.typeof(value)


def _tuple_type(tree: Any) -> NumbaType:
    if not isinstance(tree, tuple):
        return tree
    return types.BaseTuple.from_types(list(map(_tuple_type, tree)), type(tree))


def _configured(kernel: Dispatcher, config: tuple[Any, ...]) -> Callable[..., None]:
    if not 2 <= len(config) <= 4:
        raise ValueError(f"{kernel.__name__}: a launch needs at least its grid and its block")
    cuda.errors.normalize_kernel_dimensions(*config[:2])

    def launch(*args: object) -> None:
        kinds = declared_types(kernel, tuple(map(_tuple_type, map_leaves(_type_of, args))))
        _launch(kernel, compat.kernel_options(kernel) or {}, kinds, args, (*config, 0, 0)[:4])

    return launch


def _forall(
    kernel: Dispatcher, ntasks: int, tpb: int = 0, stream: Any = 0, sharedmem: int = 0
) -> Callable[..., None]:
    blocks, threads = forall_configuration(kernel.__name__, ntasks, tpb, None)
    return kernel[blocks, threads, stream, sharedmem] if blocks else lambda *args: None


def redirect_simulated_launches(patches: Patches) -> None:
    kernel = importlib.import_module("numba.cuda.simulator.kernel").FakeCUDAKernel
    patches.set(kernel, __getitem__=_configured, forall=_forall)
