"""`Scope`: a snapshot of a body, whose copies Python itself can run."""

import copy
import enum
import functools
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from types import (
    BuiltinFunctionType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NoReturn

import numpy as np

from ..compiler import compat
from ..compiler.body import snapshot
from ..compiler.body.snapshot import Named, Snapshot
from ..compiler.compile_errors import Refusal
from ..core import adapters
from ..core.dispatch import body_tracer
from ..core.generator import Generator
from ..user.base import Pinned, UserKernel
from ..user.lazy import Lazy
from ..user.promotion import library_of
from . import routines
from .calls import as_operands
from .variables import concrete, is_flag

_STATEFUL = "random", "numpy.random", "time", "secrets"
_IMPORTABLE = {"numpy", "numba", "scipy", "numba_phi", "torch", "jax", "paddle", "cupy"}
_IMPORTABLE |= {"math", "cmath", "operator", "functools", "itertools", "logging", "warnings"}
_UNNAMED = "__call__", "__getattr__", "__getitem__", "__missing__"  # which syntax calls
_SAMPLERS = {"poisson", "uniform", "normal", "draws"}


def _arange(*args: Any, **named: Any) -> Any:
    return routines.arange(body_tracer.get().tracer, *args, **named)


def _full(shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    return routines.full(body_tracer.get().tracer, shape, fill_value, dtype)


def _zeros(shape: Any, dtype: Any = None) -> Any:
    return _full(shape, 0.0 if dtype is None else 0, dtype)


def _ones(shape: Any, dtype: Any = None) -> Any:
    return _full(shape, 1.0 if dtype is None else 1, dtype)


def _is_traced(x: Any) -> bool:
    return any(map(_is_traced, x)) if type(x) in (tuple, list) else hasattr(type(x), "tracer")


def _take(a: Any, indices: Any, *args: Any, **named: Any) -> Any:
    a = body_tracer.get().tracer.array(a) if _is_traced(indices) else _asarray(a)
    return np.take(np.asarray(a) if type(a) is _Table else a, indices, *args, **named)


class _Table(np.ndarray):
    """A constant array, which a body may index with the arrays that are being traced."""

    take = _take

    def __getitem__(self, index: Any) -> Any:
        if _is_traced(index):
            return body_tracer.get().tracer.array(self)[index]
        return super().__getitem__(index)

    def __array_wrap__(self, array: Any, *args: Any) -> Any:
        return array.view(_Table) if array.ndim else array[()]


def _array(object: Any, *args: Any, **named: Any) -> _Table:
    return np.array(concrete(object), *args, **named).view(_Table)


def _asarray(a: Any, dtype: Any = None) -> Any:
    if not _is_traced(a):
        return np.asarray(concrete(a), dtype).view(_Table)
    x = body_tracer.get().tracer.array(a)
    return x if dtype is None else x.astype(dtype, copy=False)


# NumPy makes these with no array to dispatch on. Ours take symbolic sizes, and no memory.
_MAKERS: dict[Any, Any] = {np.arange: _arange, np.full: _full, np.ones: _ones, np.asarray: _asarray}
_MAKERS |= {np.zeros: _zeros, np.empty: _zeros, np.array: _array, np.take: _take}


def _call_in_graph(kernel: Pinned, /, *args: Any, **named: Any) -> Any:
    options = {name: concrete(named.pop(name)) for name in kernel._CALL_OPTIONS if name in named}
    operands = as_operands([*args, *named.values()])
    named = dict(zip(named, operands[len(args) :], strict=True))
    return kernel(*operands[: len(args)], **named, **options)


class StandIn(SimpleNamespace):
    """A module or an object, with those of its attributes that the functions name."""

    attributes = property(vars)
    _others: Sequence[str] = ()
    _class: type | None = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return self._class or StandIn

    def __reduce__(self) -> tuple[Any, ...]:
        return SimpleNamespace.__new__, (StandIn,), vars(self)

    def __getattr__(self, name: str) -> NoReturn:
        if name in self._others and not name.startswith("__"):
            raise TypeError(f"it must name the attribute in its code, as in x.{name}")
        raise AttributeError(name)

    def __bool__(self) -> bool:
        return self._refuse() if {"__bool__", "__len__"} & {*self._others} else True

    def _refuse(self, *args: object, **named: object) -> NoReturn:
        name = self.__class__.__name__
        raise TypeError(f"it can use only the attributes and the named methods of a {name}")

    __call__ = __getitem__ = __iter__ = __len__ = _refuse

    def __eq__(self, other: object) -> bool:
        if other is not self and other is not None:
            raise TypeError("it cannot compare objects: compare their attributes")
        return other is self


def is_stateful(item: Named) -> bool:
    owner = getattr(item, "__self__", None)
    names = [getattr(item, "__module__", None), type(item).__module__, type(owner).__module__]
    names += [item.__name__] if isinstance(item, ModuleType) else []
    return any(map(_has_state, names))


def _has_state(module: str | None) -> bool:
    return any(f"{module}.".startswith(f"{x}.") for x in _STATEFUL)


def _is_pythons(item: Named) -> bool:
    return snapshot.package_of(item) in sys.stdlib_module_names


def _is_holder(item: Named, attributes: list[str]) -> bool:
    """Tell whether an object has a state of the user's, which Python must not read in secret."""
    if is_flag(item) or isinstance(
        item, Generator | Iterator | enum.EnumMeta | FunctionType | Lazy
    ):
        return False
    if item is np.s_ or (isinstance(item, type) and issubclass(item, tuple | BaseException)):
        return False
    if isinstance(item, type) and (hasattr(item, "__array__") or library_of(item)):
        return False  # as in `isinstance(x, torch.Tensor)`
    if isinstance(item, type | BuiltinFunctionType) and _is_pythons(item):
        return False
    is_users = not (snapshot.is_known(item) or compat.unwrap_jitted(item))
    may_change = isinstance(item, Collection) and not isinstance(item, bytes)
    return is_users or may_change or snapshot.is_object(item, attributes)


def _users_member(cls: type, name: str, member: Any) -> object:
    """Return a constant of a class or the function of a method, if the user wrote it."""
    function = member.__func__ if isinstance(member, classmethod | staticmethod) else member
    function = member.fget if isinstance(member, property) else function
    if isinstance(function, FunctionType):
        return None if _is_pythons(function) else function
    is_pythons = name[0] == name[-1] == "_" or name.startswith("_field")
    return None if is_pythons or hasattr(member, "__get__") or type(member) is cls else member


def _watch_member(cls: type, name: str, member: object) -> Callable[[], bool]:
    return lambda: vars(cls).get(name) is not member


def _type(x: Any) -> type:
    return x.__class__


def _is_operators(function: FunctionType) -> bool:
    return function.__globals__.get("__package__") == "numba_phi.kernels"


class Scope(Snapshot):
    def __init__(self, function: FunctionType, gradient: FunctionType | None = None) -> None:
        self.is_operator = _is_operators(function)
        self._classes: list[Any] = []  # the members that are named, of those that are not copied
        super().__init__(function, gradient)
        self.reads_classes = any(x.attributes for x in self._classes)
        self.may_draw = bool(_SAMPLERS & {*self._attributes, *self.globals})

    def _is_copied(self, function: FunctionType) -> bool:
        if snapshot.is_ours(function):
            return self.is_operator and _is_operators(function)
        return not snapshot.is_known(function)

    def _adopt(self, item: Named, attributes: list[str], narrows: bool) -> object:
        def adopted(items: Any) -> Any:
            return [self._adopt(x, attributes, narrows) for x in items]

        if is_stateful(item):
            reason = "it is traced once, so it cannot use a clock or draw: use phi.lazy.uniform()"
            raise self._refusal(reason)
        if isinstance(item, ModuleType):
            return self._module(item, attributes, narrows)
        if isinstance(item, UserKernel):
            return self._kernel(item)
        if isinstance(item, np.ndarray):
            return self._table(item)
        if adapters.find(item):
            kind = type(item).__name__
            reason = f"it names a {kind}, whose changes and gradient would be lost: pass that to it"
            raise self._refusal(reason)
        if isinstance(item, tuple | list | dict | enum.Enum | enum.EnumMeta):
            self._watch_class(item if isinstance(item, type) else type(item), narrows)
        if isinstance(item, FunctionType) and self._is_copied(item):
            return self._clone(item, narrows).clone
        if isinstance(item, MethodType) and isinstance(item.__func__, FunctionType):
            return functools.partial(*adopted([item.__func__, item.__self__]))
        if isinstance(item, BuiltinFunctionType) and isinstance(item.__self__, np.ufunc):
            self._note(item.__self__.__name__, item.__name__)  # such as `np.add.at`
            return item
        if isinstance(item, functools.partial):
            self._note("partial", len(item.args))
            return functools.partial(
                *adopted([item.func, *item.args]), **adopted([item.keywords])[0]
            )
        if isinstance(item, tuple):
            self._note(self._describe(type(item)), len(item))
            return getattr(item, "_make", tuple)(adopted(item))
        if isinstance(item, list | set | frozenset | dict | MappingProxyType):
            return self._container(item, adopted)
        if _is_holder(item, attributes):
            return self._object(item, narrows, StandIn(_others=dir(item), _class=type(item)))
        if compat.unwrap_jitted(item):
            raise self._refusal(
                "it cannot call a compiled function on arrays: make an ElementwiseKernel of that"
            )
        self._watch_value(item.__name__ if isinstance(item, np.ufunc) else item)
        return next((own for theirs, own in _MAKERS.items() if theirs is item), item)

    def _watch_class(self, cls: type, narrows: bool) -> None:
        """Watch a class's members and what its methods read, for a value that keeps its class."""
        if (key := (cls, "members")) not in self._copies:
            own = self._copies[key] = SimpleNamespace()
            for base in (x for x in cls.__mro__[::-1] if not _is_pythons(x)):
                for name, member in vars(base).items():
                    if (found := _users_member(cls, name, member)) is not None:
                        setattr(own, "unnamed_" * (name in _UNNAMED) + name, found)
                        self.tests.append(_watch_member(base, name, member))
            self._attributes.update(x for x in vars(own) if x.startswith("unnamed_"))
        if vars(self._copies[key]):
            self._classes.append(self._object(self._copies[key], narrows, StandIn()))

    def check_classes(self, op: str) -> None:
        """Refuse to run the copies if they would read a class that may have changed since."""
        if self.reads_classes and any(test() for test in self.tests):
            raise RuntimeError(
                f"{op}: something that it reads has changed since the call was made, and it uses "
                "a method or a constant of an enum or a container, whose old value is lost. Change "
                "it after the backward pass, or keep the method in a plain class"
            )

    def _container(self, item: Any, adopted: Any) -> Any:
        self._watch_container(item)
        self._note(type(item).__name__, len(item))
        if isinstance(item, dict | MappingProxyType):
            found = copy.copy(item) if isinstance(item, dict) else {}
            adopted(item)
            found.update(zip(item, adopted(item.values()), strict=True))
        else:
            found = type(item)(adopted(item))
        if (own := getattr(item, "__dict__", None)) and own is not item:  # of a subclass
            vars(found).update(*adopted([own]))
        return found

    def _kernel(self, kernel: UserKernel) -> object:
        if kernel.IS_OPERATOR:
            raise self._refusal(f"it cannot call the Operator {kernel._name}: call that outside")
        if kernel.IS_TRACED:  # whose function may be the one that is being copied
            return self._adopt(kernel._function, [], False)
        return functools.partial(_call_in_graph, self._pinned(kernel))

    def _pinned(self, kernel: UserKernel) -> Pinned:
        """Watch a kernel's present version. All that name it get one, so equal calls merge."""
        version = kernel._present()
        own = version.snapshots()
        self.tests.append(lambda: kernel._present() is not version)
        self._note(version.content())
        for each in own:
            self.is_portable &= each.is_portable
            self.globals |= each.globals
            for key, names in each.holders.items():
                self.holders.setdefault(key, set()).update(names)
        return self._copies.setdefault(version, Pinned.at(type(kernel), version))

    def _tuple(self, items: tuple[object, ...], attributes: list[str], narrows: bool) -> object:
        return self._adopt(items, attributes, narrows)

    def _table(self, array: np.ndarray) -> object:
        self._watch_table(array)
        (own := array.copy().view(_Table)).flags.writeable = False
        return own

    def _module(self, module: ModuleType, attributes: list[str], narrows: bool) -> object:
        if module is not np and not snapshot.is_ours(module):
            return super()._module(module, attributes, narrows)
        self._note(module.__name__)
        if module is not np:
            return module
        found = {name: getattr(np, name) for name in attributes if name in dir(np)}
        own = {name: self._adopt(x, attributes, narrows) for name, x in found.items()}
        return StandIn(_others=np.__all__, **own)

    def _fill(self, clone: FunctionType, function: FunctionType, narrows: bool) -> None:
        super()._fill(clone, function, narrows)
        for name in [] if _is_pythons(function) else snapshot.imports_of(function.__code__):
            draws = name == "numpy" and "random" in function.__code__.co_names
            if draws or _has_state(name) or name.partition(".")[0] not in _IMPORTABLE:
                reason = f"it imports {name}, whose changes would be lost: import that outside"
                raise Refusal(reason, function)
        clone.__globals__.setdefault("type", _type)  # to which a `Variable` is an int or a float
        if function.__kwdefaults__:
            clone.__kwdefaults__ = self._adopt(
                function.__kwdefaults__, sorted(self._attributes), narrows
            )  # type: ignore[assignment]
