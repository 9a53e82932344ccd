"""Copy a user's function with all that it reads, digest the copy, and notice later changes.

The functions are cloned, with their globals pointing at each other's clones, so the user's own
objects are never registered with Numba or changed.
"""

import builtins
import dis
import enum
import functools
import hashlib
import operator
import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Self, TypeAlias, cast

import numba
import numpy as np

from .. import compat
from ..compile_errors import Refusal
from ..disk_cache import meaning
from ..jit import IS_DOUBLE, REGISTERED, SCALAR_FORM, ScalarForm
from ..primitives.conversion import BFLOAT16, FLOAT16
from .calls import Function, RuleCall, rule_of
from .constants import PROPERTIES
from .stand_ins import Attributes, Dictionary, PartialStandIn

Named: TypeAlias = Any  # anything that a function may name

_MISSING = object()
_KNOWN = {"numpy", "numba", "numba_cuda", "scipy", "ml_dtypes"}
_KNOWN |= {"builtins", "math", "cmath", "operator", "_operator", "random", "pdb"}
_DOUBLES = np.float64, np.complex128, numba.float64, numba.complex128
_PLAIN = bool, int, float, complex, str, bytes, type(None), type(...), slice, np.dtype
_CONSTANTS = "pi", "e", "tau", "euler_gamma", "inf", "nan", "infj", "nanj", "newaxis"
_COMPILED_IN_BYTES = 32 << 10  # half of a GPU's constant memory
_TABLE_ALIGNMENT = 16
_LONGEST_TUPLE = 256  # a longer list of numbers becomes a table
_MOST_OBJECTS = 1000


def _watch_array(array: np.ndarray, content: bytes) -> Callable[[], bool]:
    """Return a test of whether an array has changed since it held this content."""
    shape, dtype = array.shape, array.dtype
    if len(content) > 4096 and array.flags.c_contiguous and dtype.kind in "biufc":
        strides, holds = array.strides, cast(Any, content.startswith)  # which makes no copy
        layout = shape, strides, dtype
        return lambda: (array.shape, array.strides, array.dtype) != layout or not holds(array)
    return lambda: array.tobytes() != content or array.shape != shape or array.dtype is not dtype


def _watch_cell(cell: CellType, value: object) -> Callable[[], bool]:
    return lambda: cell.cell_contents is not value


def _watch_members(members: Callable[[], Collection[object]]) -> Callable[[], bool]:
    held = list(members())
    return lambda: len(now := members()) != len(held) or not all(map(operator.is_, now, held))


def _is_same(a: Named, b: Named) -> bool:
    """Compare two values of an attribute, which a property or a method makes anew each time."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(_is_same, a, b))
    if isinstance(a, float | complex | np.generic):
        return bool(a == b) and (bool(a) or repr(a) == repr(b))
    return isinstance(a, int | str | MethodType) and a == b


def _as_table(numbers: list[int | float], function: FunctionType) -> np.ndarray:
    """Make an array of a list. NumPy would round integers on both sides of 2**63 to floats."""
    if float in set(map(type, numbers)):
        return np.array(numbers, np.float64)
    try:
        return np.array(numbers, np.int64 if max(numbers) < 2**63 else np.uint64)
    except OverflowError:
        reason = "the integers of a long list must all fit int64, or all fit uint64"
        raise Refusal(reason, function) from None


def is_object(item: Named, attributes: list[str]) -> bool:
    """Tell whether the item is a holder of attributes, of which Numba knows nothing."""
    if isinstance(item, (*_PLAIN, FunctionType, enum.Enum, enum.EnumMeta, np.generic)):
        return False
    if any(hasattr(type(item), name) for name in ("__len__", "__bool__")):
        return False
    if callable(item) and (is_known(item) or not any(hasattr(item, x) for x in attributes)):
        return False
    try:
        numba.typeof(item)
    except ValueError:
        return not type(item).__module__.startswith("numba")
    return False


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def imports_of(code: CodeType) -> list[str]:
    """Name the modules that a function imports as it runs. A relative name starts with a dot."""
    steps = [x for x in _instructions(code) if x.opname != "EXTENDED_ARG"]
    found = []
    for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            module = "." * level.argval + step.argval
            found += [module, *(f"{module}.{x}" for x in names.argval or ())]
    return found


def package_of(item: object) -> str:
    """Name the package that defines a module, a function, a class, or an object's class."""
    scope = vars(item) if isinstance(item, ModuleType) else getattr(item, "__globals__", None)
    module = getattr(item, "__module__", type(item).__module__)
    return str(scope.get("__name__") if isinstance(scope, dict) else module).partition(".")[0]


def is_known(item: object) -> bool:
    """Tell whether the item is part of Python, NumPy or Numba, and not the user's own."""
    return package_of(item) in _KNOWN


def is_ours(item: FunctionType | ModuleType) -> bool:
    """Tell whether it was written in this package, which a clone of a user's function was not."""
    scope = vars(item) if isinstance(item, ModuleType) else item.__globals__
    return str(scope.get("__package__")).partition(".")[0] == "numba_phi"


def _is_double(item: object) -> bool:
    """Whether naming this object asks for double precision."""
    if isinstance(item, np.ndarray | np.generic):
        item = item.dtype
    if isinstance(item, np.dtype):
        item = item.type
    return any(item is each for each in _DOUBLES) or getattr(item, IS_DOUBLE, None) is True


class Snapshot:
    """A function and everything that it names, at one moment. It pickles by value, whole.

    Lists, dictionaries, objects and partial functions become constants of compiled code too.
    """

    may_draw = False  # whether running the function may advance a generator

    def __init__(self, function: FunctionType, gradient: FunctionType | None = None) -> None:
        self._objects: list[tuple[object, Attributes, bool]] = []  # each with whether it narrows
        self._attributes: set[str] = set()  # that any of the functions names
        self.names_double = False
        self.is_portable = True  # whether the digest means the same in another process
        self.functions: list[Function] = []
        self.offsets: dict[int, int] = {}  # of each large table in `large_tables`, by its `id`
        self.large_tables = bytearray()  # these are too big to compile in
        self._copies: dict[object, Named] = {}
        self._small_bytes = 0
        self._hash = hashlib.sha256()
        self.tests: list[Callable[[], bool]] = []  # one is true once something has changed
        self.globals: set[str] = set()  # the names of those that are watched
        self.holders: dict[int, set[str]] = {}  # by an object's `id`, its attributes that are
        self.root = self._clone(function, narrows=True)
        self._add_gradient(self.root, gradient)
        self._read_attributes()
        self.digest = self._hash.hexdigest()[:32]

    def again(self) -> Self:
        gradient = self.root.gradient.original if self.root.gradient else None
        return type(self)(self.root.original, gradient)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: x for name, x in vars(self).items() if not name.startswith("_")}
        large = [(x, self.offsets[id(x)]) for x in self._copies.values() if id(x) in self.offsets]
        return {**state, "offsets": large, "tests": [], "holders": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _copies={id(x): x for x, _ in state["offsets"]})
        self.offsets = {id(x): offset for x, offset in state["offsets"]}

    def _add_gradient(self, function: Function, gradient: FunctionType | None) -> Function:
        self._note(gradient is None)
        function.gradient = gradient and self._clone(gradient, function.narrows)
        return function

    def _note(self, *facts: object) -> None:
        self._hash.update(repr(facts).encode())

    def _refusal(self, reason: str) -> Refusal:
        return Refusal(reason, self.functions[-1].original)

    def _watch_container(self, item: Collection[object]) -> None:
        self.holders[id(item)] = set()
        if isinstance(item, Mapping):
            self.tests += _watch_members(item.keys), _watch_members(item.values)
        else:
            self.tests.append(_watch_members(lambda: item))

    def _watch_table(self, array: np.ndarray) -> bytes:
        """Watch an array, add it to the digest, and return its content."""
        if isinstance(array, np.ma.MaskedArray):
            raise self._refusal("a masked array would lose its mask: name its filled() or its data")
        self.tests.append(_watch_array(array, content := array.tobytes()))
        self._note(array.shape, array.dtype)
        self._hash.update(content)
        return content

    def _watch_value(self, item: Named) -> None:
        """Add to the digest what stands for itself."""
        if isinstance(item, np.void):  # a record, which may be a view of an array
            content = item.tobytes()
            self.tests.append(lambda: item.tobytes() != content)
        self._note(self._describe(item))

    def _global(self, scope: dict[str, object], name: str, *context: object) -> object:
        value = scope.get(name, _MISSING)
        if str(scope.get("__package__")).partition(".")[0] != "numba_phi":
            self.tests.append(lambda: scope.get(name, _MISSING) is not value)
            self.globals.add(name)
        self._note(name, value is _MISSING)
        return value if value is _MISSING else self._adopt(value, *context)  # type: ignore[arg-type]

    def _adopt(self, item: Named, attributes: list[str], narrows: bool) -> object:
        """Return what stands for the item in compiled code, and add it to the digest."""
        self.names_double |= narrows and _is_double(item)
        if isinstance(item, ModuleType):
            return self._module(item, attributes, narrows)
        if isinstance(item, tuple):
            return self._tuple(item, attributes, narrows)
        if isinstance(item, np.ndarray):
            return self._table(item)
        # `functools.wraps` copies attributes, so we ignore those of a user's plain function.
        if isinstance(item, FunctionType) and not (is_known(item) or is_ours(item)):
            if hasattr(item, "__wrapped__") or not hasattr(item, REGISTERED):
                return self._clone(item, narrows)
        elif self._is_helper(item):
            return self._clone(item, narrows)
        elif isinstance(form := getattr(item, SCALAR_FORM, None), ScalarForm):
            self._note(form.results)
            function = self._clone(form.function, narrows, item, results=form.results)
            return self._add_gradient(function, form.gradient)
        elif jitted := compat.unwrap_jitted(item):
            wrapped, signatures, pinned = jitted
            self._note(signatures, pinned)
            return self._clone(wrapped, False, item, signatures=signatures, pinned=pinned)
        if (found := self._stand_in(item, attributes, narrows)) is not None:
            return found
        self._watch_value(item)
        return item.astype("f4") if type(item) in (FLOAT16.type, BFLOAT16.type) else item

    def _is_helper(self, item: Named) -> bool:
        """Tell whether it is a plain function beside a kernel that we wrote as a user would."""
        scope = self.functions[0].original.__globals__
        is_beside = isinstance(item, FunctionType) and item.__globals__ is scope
        return is_beside and scope.get("__package__") == "numba_phi.kernels" and not vars(item)

    def _stand_in(self, item: Named, attributes: list[str], narrows: bool) -> object:
        """Return a constant for what Numba would refuse, or None if the item needs none."""

        def adopted(items: Any) -> Any:
            return self._tuple(tuple(items), attributes, narrows)

        if isinstance(item, list | set | frozenset):
            self._watch_container(item)
            if len(item) > _LONGEST_TUPLE and set(map(type, item)) <= {int, float}:
                return self._table(_as_table(list(item), self.functions[-1].original))
            return adopted(item)
        if isinstance(item, Mapping):
            self._watch_container(item)
            self._note("dictionary")
            pairs = zip(adopted(item), adopted(item.values()), strict=True)
            return Dictionary(dict(pairs), self._hash.hexdigest()[:8])
        if isinstance(item, MethodType) and isinstance(item.__func__, FunctionType):
            item = functools.partial(item.__func__, item.__self__)
        if isinstance(item, functools.partial):
            self._note("partial", list(item.keywords))
            self._watch_container(item.keywords)
            [function], args = adopted([item.func]), adopted(item.args)
            keywords = dict(zip(item.keywords, adopted(item.keywords.values()), strict=True))
            function = function.original if isinstance(function, RuleCall) else function
            return PartialStandIn(function, args, keywords, self._hash.hexdigest()[:8], narrows)
        if not is_object(item, attributes):
            return None
        name = getattr(item, "__name__", type(item).__name__)
        return self._object(item, narrows, Attributes(name))

    def _object(self, item: object, narrows: bool, blank: Any) -> object:
        """Return an object's one stand-in, which gets its `attributes` at the end."""
        if (key := (id(item), narrows)) not in self._copies:
            self._copies[key] = blank
            self._objects.append((item, blank, narrows))
        self._note("object", list(self._copies).index(key))
        return self._copies[key]

    def _attribute(self, item: object, name: str, attributes: list[str], narrows: bool) -> object:
        value = getattr(item, name, _MISSING)
        self._note(name, value is _MISSING)
        if value is _MISSING:
            return value
        self.holders.setdefault(id(item), set()).add(name)
        self.tests.append(lambda: not _is_same(getattr(item, name, _MISSING), value))
        return self._adopt(value, attributes, narrows)

    def _read_attributes(self) -> None:
        """Give each object the attributes that any function names, since a helper may take it."""
        done: set[tuple[int, str]] = set()
        while pending := [
            (k, name)
            for k in range(len(self._objects))
            for name in sorted(self._attributes)
            if (k, name) not in done
        ]:
            if len(self._objects) > _MOST_OBJECTS:
                reason = f"it reaches over {_MOST_OBJECTS} objects: name the values that it needs"
                raise Refusal(reason, self.root.original)
            for k, name in pending:
                item, stand_in, narrows = self._objects[k]
                value = self._attribute(item, name, sorted(self._attributes), narrows)
                if value is not _MISSING:
                    stand_in.attributes[name] = value
            done.update(pending)

    def _describe(self, item: Named) -> object:
        if isinstance(item, enum.Enum):
            return self._describe(type(item)), item.name
        if isinstance(item, np.generic | float | complex):  # whose repr hides the sign of a NaN
            return type(item).__name__, np.asarray(item).dtype, np.asarray(item).tobytes()
        if isinstance(item, (*_PLAIN, numba.types.Number, numba.types.Boolean)):
            return type(item).__name__, item
        if isinstance(item, enum.EnumMeta):
            return item.__name__, [(k, v.value) for k, v in item.__members__.items()]  # type: ignore[var-annotated]
        if isinstance(item, type) and issubclass(item, tuple | BaseException):
            fields = getattr(item, "_fields", None), getattr(item, "_field_defaults", None)
            return item.__module__, item.__qualname__, fields
        name = getattr(item, "__qualname__", None) or getattr(item, "__name__", None)
        module = sys.modules.get(getattr(item, "__module__", type(item).__module__))
        if module and vars(module).get(str(name)) is item and (is_known(module) or is_ours(module)):
            return module.__name__, name
        self.is_portable = False
        return os.urandom(16)

    def _tuple(self, items: tuple[object, ...], attributes: list[str], narrows: bool) -> object:
        self._note(self._describe(type(items)), len(items))
        members = [self._adopt(item, attributes, narrows) for item in items]
        members = [RuleCall(x) if rule_of(x) and not isinstance(x, type) else x for x in members]
        if not hasattr(items, "_make"):
            return tuple(members)
        cls: Any = type(items)
        names = [x for x in attributes if x not in cls._fields and not hasattr(tuple, x)]
        if names := [x for x in names if hasattr(cls, x)]:
            key = id(items), narrows
            if key not in self._copies:  # a method leads back to its tuple
                self._copies[key] = items, {}
            found = self._copies[key][1]
            for name in (x for x in names if x not in found):
                found[name] = None
                found[name] = self._attribute(items, name, attributes, narrows)
            cls = type(cls.__name__, (cls,), {PROPERTIES: found})
        return cls._make(members)

    def _table(self, array: np.ndarray) -> object:
        if id(array) not in self._copies:
            content, copy = self._watch_table(array), array
            if not array.dtype.hasobject:
                dtype = (
                    "f4" if array.dtype in (FLOAT16, BFLOAT16) else array.dtype.newbyteorder("=")
                )
                copy = np.ndarray(array.shape, array.dtype, content).astype(dtype, copy=False)
            if self._small_bytes + copy.nbytes <= _COMPILED_IN_BYTES:
                self._small_bytes += copy.nbytes
            else:
                self.offsets[id(copy)] = len(self.large_tables)
                self.large_tables += copy.tobytes() + bytes(-copy.nbytes % _TABLE_ALIGNMENT)
            self._copies[id(array)], self._copies[id(array), "held"] = copy, array
        self._note(list(self._copies).index(id(array)))
        return self._copies[id(array)]

    def _module(self, module: ModuleType, attributes: list[str], narrows: bool) -> object:
        """Return a stand-in for a user's module, with the adopted attributes that are in use."""
        scope = vars(module)
        self._note(module.__name__)
        if is_known(module):
            self.names_double |= narrows and any(_is_double(scope.get(k)) for k in attributes)
            for name in attributes:
                is_data = isinstance(scope.get(name), (*_PLAIN, tuple, np.ndarray, np.generic))
                if is_data and name not in _CONSTANTS:  # which someone has put there
                    self._global(scope, name, attributes, False)
            return module
        key = module, tuple(attributes), narrows
        self.holders.setdefault(id(module), set()).update(attributes)
        if key not in self._copies:
            self._copies[key] = copy = ModuleType(f"{module.__name__}_for_kernels")
            for name in attributes:
                if (value := self._global(scope, name, attributes, narrows)) is not _MISSING:
                    setattr(copy, name, value)
        return self._copies[key]

    def _clone(
        self, function: FunctionType, narrows: bool, wrapper: object = None, **options: Named
    ) -> Function:
        key = function, narrows, id(wrapper)
        if key not in self._copies:
            cells = tuple(CellType() for _ in function.__closure__ or ())
            scope = {"__builtins__": vars(builtins), "__name__": __name__}
            clone = FunctionType(function.__code__, scope, function.__name__, None, cells)
            self._copies[key] = Function(function, clone, len(self.functions), narrows, **options)
            self.functions.append(self._copies[key])
            self._fill(clone, function, narrows)
        self._note(self._copies[key].number, narrows)
        return self._copies[key]

    def _fill(self, clone: FunctionType, function: FunctionType, narrows: bool) -> None:
        code, defaults = function.__code__, function.__defaults__
        self.tests.append(  # a reloader replaces these
            lambda: function.__code__ is not code or function.__defaults__ is not defaults
        )
        self._note(meaning(code), code.co_linetable)  # an error's code depends on its line
        steps = list(_instructions(code))
        attributes = sorted({s.argval for s in steps if s.opname in ("LOAD_ATTR", "LOAD_METHOD")})
        self._attributes.update(attributes)
        clone.__defaults__ = self._tuple(defaults or (), attributes, narrows) or None  # type: ignore[assignment]
        for name in sorted({step.argval for step in steps if step.opname == "LOAD_GLOBAL"}):
            value = self._global(function.__globals__, name, attributes, narrows)
            inherited = vars(builtins).get(name)
            if value is _MISSING:  # `torch.export` wraps `max` and `min` while it traces
                value = getattr(inherited, "keywords", {}).get("real_callable", value)
            if value is _MISSING and not (callable(inherited) and is_known(inherited)):
                value = self._global(vars(builtins), name, attributes, narrows)
            if value is not _MISSING:
                clone.__globals__[name] = value
        cells = zip(
            code.co_freevars, clone.__closure__ or (), function.__closure__ or (), strict=True
        )
        for name, cell, original in cells:
            try:
                value = original.cell_contents
            except ValueError:
                raise Refusal(f"name '{name}' is not defined", function) from None
            self.tests.append(_watch_cell(original, value))
            self.holders[id(original)] = set()
            cell.cell_contents = self._adopt(value, attributes, narrows)
