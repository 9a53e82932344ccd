"""Replace what a kernel names, such as `cuda` or a device function, with the simulator's form."""

import enum
import functools
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from numba.core import types

from ...compiler import compat
from ...compiler.aliases import NumbaType
from ...compiler.body.calls import Callee, Function, TypedCall
from ...compiler.body.pipeline import Node, Pipeline
from ...compiler.compilers import cuda
from ...compiler.jit import REGISTERED
from ...compiler.primitives.conversion import BFLOAT16
from ..gpu import numba_arrays
from . import overloads
from .functions.arithmetic import BRAIN_FLOAT
from .functions.callees import Intrinsic, Missing
from .functions.halves import half_function
from .functions.intrinsics import CUDA, MATH, returning
from .functions.libdevice import libdevice_function

_LIBRARIES: dict[str, Callable[[str], Intrinsic | None]] = {
    "libdevice": libdevice_function,
    "fp16": half_function,
    "_internal.cuda_bf16": functools.partial(half_function, own=BRAIN_FLOAT),
}
_PLAIN_CLASSES = tuple, BaseException, enum.Enum, np.generic
_NUMBAS_OWN = "numpy", "scipy", "builtins", "math", "cmath", "operator", "collections"


class DeviceFunction(Function):
    """A function that the simulator interprets."""

    options: Mapping[str, Any]  # of its `cuda.jit`


def device_function(function: FunctionType, signatures: Any = (), **options: Any) -> DeviceFunction:
    made = DeviceFunction(function, function, 0, False, signatures, options.get("locals") or {})
    made.options = options
    return made


class Overloaded(Callee):
    """A function whose code depends on its arguments' types. A method also has an owner."""

    def __init__(self, name: str, templates: Sequence[overloads.Template], *owner: NumbaType):
        self.name, self._templates, self.owner = name, templates, owner
        self._functions: dict[object, DeviceFunction | None] = {}

    def resolve(
        self, args: Sequence[NumbaType], keywords: Mapping[str, NumbaType]
    ) -> TypedCall | None:
        args = *self.owner, *args
        if (key := (args, tuple(keywords.items()))) not in self._functions:
            found = overloads.implementation(self._templates, args, keywords)
            self._functions[key] = found and device_function(found[0], [found[1]] * bool(found[1]))
        function = self._functions[key]
        return function.resolve(args, keywords) if function else None


@functools.cache
def _members_by_id() -> dict[int, object]:
    """Return our form of each function that a kernel may have imported by name."""
    found: dict[int, object] = {id(getattr(math, name)): own for name, own in MATH.items()}

    def add(theirs: object, ours: ModuleType) -> None:
        for name, own in vars(type(ours)).items():
            item = vars(theirs).get(name)
            if item and not (name.startswith("_") or isinstance(own, property)):
                found[id(item)] = getattr(ours, name)
                if isinstance(own, ModuleType):
                    add(item, own)

    if cuda:
        found[id(cuda)] = CUDA
        add(cuda, CUDA)
    return found


def _from_a_library(item: object) -> Intrinsic | None:
    for library, find in _LIBRARIES.items():
        if module := sys.modules.get(f"numba.cuda.{library}"):
            for name, member in vars(module).items():
                if member is item and (own := find(name)):
                    return own
    return None


class Names:
    """What the functions of one kernel name. Arrays are copied, since Numba compiles them in."""

    def __init__(self) -> None:
        self._forms: dict[int, tuple[object, object]] = {}  # with the item, which keeps its `id`
        self.device_arrays: list[np.ndarray] = []

    def form_of(self, item: Any, name: str) -> Any:
        if id(item) not in self._forms:
            self._forms[id(item)] = item, self._form(item, name)
        return self._forms[id(item)][1]

    def _form(self, item: Any, name: str) -> Any:
        if isinstance(item, tuple):
            return getattr(item, "_make", tuple)(self.form_of(x, name) for x in item)
        if isinstance(item, np.ndarray | np.generic) and item.dtype == BFLOAT16:
            item = item.astype(np.float32)
        if isinstance(item, np.ndarray) and not numba_arrays.is_device_array(item):
            (item := np.array(item)).flags.writeable = False
            return item
        if isinstance(item, types.Type) or not (callable(item) or hasattr(item, "__dict__")):
            return item
        if (own := _members_by_id().get(id(item)) or _from_a_library(item)) is not None:
            return own
        if type(item).__name__ == "ExternFunction":
            return Missing(f"linked code, such as {name}")
        if str(getattr(item, "__module__", "")).endswith("cuda_fp8"):
            return Missing(f"8-bit floats, such as {name}")
        if type(item).__module__.startswith("cuda.bindings."):
            return Missing(f"enums of cuda.bindings, such as {name}")
        if not callable(item):
            return self._device_array(item) if numba_arrays.is_device_array(item) else item
        if jitted := compat.unwrap_jitted(item):
            options = compat.kernel_options(item) or {}
            return device_function(*jitted[:2], **{**options, "locals": jitted[2]})
        return self._callable(item, name)

    def _device_array(self, item: Any) -> "_Captured":
        self.device_arrays.append(array := numba_arrays.simulated_view(item))
        return _Captured(numba.typeof(array), lambda: array)

    def _callable(self, item: Any, name: str) -> Any:
        module = str(getattr(item, "__module__", "") or type(item).__module__)
        if type(item).__name__ == "_Intrinsic" and not module.startswith("numba_phi."):
            return Missing(f"intrinsics that emit their own code, such as {name}")
        if module.startswith("numba.") and (same := vars(numba).get(name)) and "special" in module:
            return same  # numba-cuda has its own copy of `literal_unroll` and its kin
        if isinstance(item, type) and not issubclass(item, _PLAIN_CLASSES):
            templates = overloads.templates_of(item)
            if templates and module.partition(".")[0] not in _NUMBAS_OWN:
                return Missing(f"types that an extension defines, such as {name}")
        is_ours = module.startswith("numba_phi.") and hasattr(item, REGISTERED)
        if not isinstance(item, FunctionType) or module.partition(".")[0] in _NUMBAS_OWN or is_ours:
            return item
        if templates := overloads.overloads_of(item):
            return Overloaded(name, templates)
        if overloads.templates_of(item) or module.startswith("numba.cuda._internal"):
            return Missing(f"extensions that emit their own code, such as {name}")
        return Missing(name, f"{name} is a plain Python function: give it @cuda.jit(device=True)")

    def _attribute(self, module: ModuleType, name: str) -> tuple[Any, bool]:
        """Return a module's attribute, and whether the kernel must be told of it."""
        library = module.__name__.removeprefix("numba.cuda.")
        if library in _LIBRARIES:
            if isinstance(kind := vars(module).get(name), types.Type):
                return kind, True
            return _LIBRARIES[library](name) or Missing(f"cuda.{library}.{name}"), True
        if module is cuda and name in _LIBRARIES:  # which Numba's simulator may lack
            return ModuleType(f"numba.cuda.{name}"), True
        if module is cuda and isinstance(vars(type(CUDA)).get(name), property):
            return None, False
        if module is cuda and name in vars(type(CUDA)):
            return getattr(CUDA, name), True
        if not hasattr(module, name):
            return None, False
        item = getattr(module, name)
        own = self.form_of(item, name)
        if module is cuda and own is item and callable(item) and not isinstance(item, types.Type):
            return Missing(f"cuda.{name}"), True
        return own, module is cuda or own is not item or isinstance(item, ModuleType)

    def replace_in(self, pipeline: Pipeline) -> None:
        ir, modules = pipeline.ir, dict[str, ModuleType]()
        for statement in pipeline.rebuilding():
            value: Node = statement.value if isinstance(statement, ir.Assign) else None
            if isinstance(value, ir.Global | ir.FreeVar):
                item, name = value.value, value.name
                own = item if isinstance(item, Callee) else self.form_of(item, name)
                is_new = own is not item
            elif getattr(value, "op", None) == "getattr" and value.value.name in modules:
                name = value.attr
                own, is_new = self._attribute(modules[value.value.name], name)
            else:
                continue
            is_simulated = type(own).__name__ == "Namespace" and isinstance(own, ModuleType)
            is_once = len(pipeline.state.func_ir._definitions[statement.target.name]) == 1
            if is_once and (own is CUDA or (isinstance(own, ModuleType) and not is_simulated)):
                modules[statement.target.name] = cuda if own is CUDA else own
            if is_simulated or (is_new and isinstance(own, _Captured)):
                # It comes from a call, or Numba would fold `threadIdx.x` to 0 or freeze the array.
                getter = returning(own) if is_simulated else own
                function = pipeline.assign(ir.Global(name, getter, value.loc))
                statement.value = ir.Expr.call(function, [], (), value.loc)
            elif is_new:
                statement.value = ir.Global(name, own, value.loc)


class _Captured(Intrinsic):
    """Returns a device array that a kernel names, which Numba compiles in by its address."""
