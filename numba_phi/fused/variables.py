"""`Variable`: a size or a number of the call, as a body sees it while it is traced.

It passes for an int or a float. Arithmetic stays symbolic, and any other use takes its value, which
the recording then guards. So a new value never gives a wrong result, and seldom a new trace.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ..core.symbols import Symbol, Term
from ..user.signature import SYMBOLIC

_SYMBOLIC = "add sub mul truediv floordiv mod pow"
_CONCRETE = "and or xor lshift rshift"


def class_of(term: Term) -> type:
    """Return the class of a number, which may be a symbol of ours or of a framework's tracer."""
    return type(term.value) if type(term) is Symbol else SYMBOLIC.get(type(term), type(term))


def is_symbolic(term: Term) -> bool:
    return type(term) is Symbol or type(term) in SYMBOLIC


def variable(term: Term) -> Any:
    return Variable(term) if is_symbolic(term) else term


def term_of(x: Any) -> Term:
    """Undo `variable`, in a list too. NumPy's int64 and float64 count as Python's numbers."""
    if type(x) in (tuple, list):
        return type(x)(map(term_of, x))
    return x.term if type(x) is Variable else x.item() if type(x) in (np.int64, np.float64) else x


def concrete(x: Any) -> Any:
    """Return the values of any variables or symbols."""
    if type(x) in (tuple, list):
        return type(x)(map(concrete, x))
    term = x.term if type(x) is Variable else x
    if type(term) is Symbol:
        return term.__index__()
    return SYMBOLIC[type(term)](term) if type(term) in SYMBOLIC else term


def is_number(term: Term) -> bool:
    return class_of(term) in (bool, int, float, complex)


def _method(function: Callable[..., Any], is_symbolic: bool, is_reflected: bool = False) -> Any:
    def method(*args: Any) -> Any:
        terms = term_of(args[::-1] if is_reflected else args)
        if is_symbolic and all(class_of(x) in (int, float) for x in terms):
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
