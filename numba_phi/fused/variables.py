"""`Variable`: a size or a number of the call, as a body sees it while it is traced.

It passes for an int or a float. Arithmetic stays symbolic, and any other use takes its value, which
the recording then guards. So a new value never gives a wrong result, and seldom a new trace.
"""

import enum
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ..core.symbols import Symbol, Term
from ..user.promotion import library_of
from ..user.signature import SYMBOLIC

_SYMBOLIC = "add sub mul truediv floordiv mod pow"
_FLAGS = (
    bool,
    int,
    float,
    complex,
    str,
    type(None),
    type(...),
    slice,
    range,
    np.dtype,
    np.ufunc,
    enum.Enum,
    np.generic,
)
_CONCRETE = "and or xor lshift rshift"


def class_of(term: Term) -> type:
    """Return the class of a number, which may be a symbol of ours or of a framework's tracer."""
    cls = type(term.value if type(term) is Symbol else term)
    return SYMBOLIC.get(cls, cls)


def is_symbolic(term: Term) -> bool:
    return type(term) is Symbol or type(term) in SYMBOLIC


def variable(term: Term) -> Any:
    return Variable(term) if is_symbolic(term) else term


def term_of(x: Any) -> Term:
    """Undo `variable`, in a list too. NumPy's float64 counts as Python's float."""
    if type(x) in (tuple, list):
        return type(x)(map(term_of, x))
    return x.term if type(x) is Variable else x.item() if type(x) is np.float64 else x


def concrete(x: Any) -> Any:
    """Return the values of any variables or symbols."""
    if type(x) in (tuple, list):
        return type(x)(map(concrete, x))
    term = x.term if type(x) is Variable else x
    term = term.__index__() if type(term) is Symbol else term
    return SYMBOLIC[type(term)](term) if type(term) in SYMBOLIC else term


def is_number(term: Term) -> bool:
    return class_of(term) in (bool, int, float, complex)


def is_flag(x: Any) -> bool:
    """Tell whether a value can never change, so that a graph may depend on it."""
    if isinstance(x, tuple):
        return all(map(is_flag, x))
    if isinstance(x, type):  # which may name a dtype, as `jnp.float32` does
        cls: type = type(x)
        return issubclass(x, int | float | complex | np.generic) or library_of(cls) == "jax"
    return isinstance(x, _FLAGS) or type(x).__name__ in ("dtype", "DataType")


def _method(function: Callable[..., Any], is_symbolic: bool, is_reflected: bool = False) -> Any:
    def method(*args: Any) -> Any:
        terms = term_of(args[::-1] if is_reflected else args)
        is_plain = is_symbolic and all(class_of(x) in (int, float) for x in terms)
        if is_plain and function is operator.pow:  # whose result's class depends on their signs
            is_plain = terms[0] > 0 and (float in map(class_of, terms) or terms[1] >= 0)
        if is_plain:
            result = function(*terms)
            return bool(result) if class_of(result) is bool else variable(result)
        if any(hasattr(type(x), "__array_function__") for x in terms):
            return NotImplemented
        return function(*concrete(terms))

    return method


class Variable:
    __slots__ = ("term",)

    def __init__(self, term: Term) -> None:
        self.term = term

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return class_of(self.term)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.__class__, name):
            raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")
        return getattr(concrete(self), name)

    def __array__(self, dtype: Any = None, copy: object = None) -> np.ndarray:
        return np.array(concrete(self), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **named: Any) -> Any:
        if any(hasattr(type(x), "tracer") for x in args):
            return NotImplemented
        return getattr(ufunc, method)(*concrete(args), **named)


def _define() -> None:
    for name in [*_SYMBOLIC.split(), *_CONCRETE.split()]:
        function = getattr(operator, f"__{name}__")
        setattr(Variable, f"__{name}__", _method(function, name in _SYMBOLIC.split()))
        setattr(Variable, f"__r{name}__", _method(function, name in _SYMBOLIC.split(), True))
    for name in "lt", "le", "gt", "ge", "eq", "ne", "neg", "abs":
        setattr(Variable, f"__{name}__", _method(getattr(operator, name), True))
    Variable.__bool__ = _method(lambda x: x != 0, True)  # type: ignore[attr-defined]
    Variable.__rdivmod__ = _method(divmod, False, True)  # type: ignore[attr-defined]
    others: list[Any] = [int, float, complex, hash, round, repr, format, divmod, operator.index]
    for function in *others, operator.pos, operator.invert, math.floor, math.ceil, math.trunc:
        setattr(Variable, f"__{function.__name__}__", _method(function, False))


_define()
