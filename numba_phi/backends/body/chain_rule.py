"""Apply a rule to duals, given its partial derivatives.

In the chain rule, a factor that is exactly zero wins over one that is infinite or NaN. So a value
that a result does not depend on never brings a NaN, and neither does `1 / (1 + exp(x))` once the
exponential has overflowed.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import arithmetic
from .duals import ONE, Dual, as_dtype, dual, explicit, level_of, primal_of, tangents_of
from .rules import RULES, Rule
from .scalars import COMPLEX64, Scalar, Scalars, constant, select

# A partial derivative is a `Term`, a Python number, or a linear function of a tangent.
Partial = Any

# For each function, what gives the partials from the result and the arguments. There is one for
# each number among the arguments, and for a tuple of results there is a row of them for each.
PARTIALS: dict[object, Callable[..., Any]] = {}
OWN_RULES: dict[object, Rule] = {}  # for what the rules only take over where there are duals


class NoDerivative(TypeError):
    pass


def _operator(function: object, is_reflected: bool = False) -> Callable[..., Any]:
    return lambda *xs: apply(function, *(xs[::-1] if is_reflected else xs))


class Term:
    """A number or a dual with Python's operators, in which partial derivatives are written."""

    __array_ufunc__ = None

    def __init__(self, value: Scalar, given: Scalar = None) -> None:
        self.value = value
        self._given = value if given is None else given

    @property
    def given(self) -> "Term":
        """An argument before it was converted to the result's precision."""
        return Term(self._given)

    @property
    def is_complex(self) -> bool:
        return self.value.dtype.kind == "c"

    __add__, __radd__ = _operator(operator.add), _operator(operator.add, True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, True)
    __truediv__, __rtruediv__ = _operator(operator.truediv), _operator(operator.truediv, True)
    __neg__, __invert__ = _operator(operator.neg), _operator(operator.invert)
    __and__, __or__ = _operator(operator.and_), _operator(operator.or_)
    __lt__, __eq__ = _operator(operator.lt), _operator(operator.eq)  # type: ignore[assignment]
    __ne__ = _operator(operator.ne)  # type: ignore[assignment]


def _in_precision(dtype: np.dtype, is_complex: bool) -> np.dtype:
    real = np.finfo(dtype).dtype
    return np.result_type(real, COMPLEX64) if is_complex else real


def apply(function: object, *args: Term | complex) -> Term:
    """Call a function that has a rule. Python's numbers take the precision of the terms."""
    dtypes = [x.value.dtype for x in args if isinstance(x, Term)]
    inexact = [dtype for dtype in dtypes if dtype.kind in "fc"]

    def value(x: Term | complex) -> Scalar:
        if isinstance(x, Term):
            return x.value
        own = _in_precision(inexact[0], isinstance(x, complex)) if inexact else dtypes[0]
        return constant(x, own)

    rule = RULES.get(function) or OWN_RULES[function]
    return Term(differentiated(function, rule.function, tuple(map(value, args))))


def _product(a: Scalar, b: Scalar) -> Scalar:
    is_zero = (arithmetic.equal(x, constant(0, x.dtype)) for x in (a, b))
    product = arithmetic.multiply(a, b)
    return select(operator.or_(*is_zero), constant(0, product.dtype), product)


OWN_RULES[_product], PARTIALS[_product] = Rule(_product), lambda y, a, b: (b, a)


def times(a: Term, b: Term) -> Term:
    """Multiply two factors of the chain rule."""
    return apply(_product, a, b)


def _numbers(args: Sequence[Any]) -> list[Any]:
    return [x for arg in args for x in (_numbers(arg) if isinstance(arg, tuple) else [arg])]


def term(x: Scalar, dtype: np.dtype) -> Any:
    """Make a term in the precision of a dtype. What is not a scalar stays as it is."""
    if not hasattr(x, "dtype"):
        return x
    return Term(as_dtype(x, _in_precision(dtype, x.dtype.kind == "c")), x)


def _is_inexact(y: Scalar) -> bool:
    return hasattr(y, "dtype") and y.dtype.kind in "fc"


def chained(level: int, y: Scalar, args: Scalars, partials: Partial) -> Scalar:
    """Give a result the derivatives of one level that follow from those of its arguments."""
    if not _is_inexact(y):
        return y
    found: dict[int, list[Scalar]] = {}
    for x, partial in zip(
        args, partials if isinstance(partials, tuple) else [partials], strict=False
    ):
        is_number = isinstance(partial, int | float | complex)
        for k, tangent in tangents_of(x, level).items() if not is_number or partial else ():
            t = term(explicit(tangent, x.dtype), y.dtype)
            if is_number:
                part = tangent if partial == 1 else (t * partial).value
            elif isinstance(partial, Term):
                part = (partial if tangent is ONE else times(t, partial)).value
            else:
                part = partial(t).value
            found.setdefault(k, []).append(as_dtype(part, y.dtype))

    def total(a: Scalar, b: Scalar) -> Scalar:
        return (Term(explicit(a, y.dtype)) + Term(explicit(b, y.dtype))).value

    return dual(level, y, {k: functools.reduce(total, parts) for k, parts in found.items()})


def differentiated(function: object, plain: Callable[..., Any], args: Scalars) -> Any:
    """Return `plain(*args)`, which is the rule of a function, for arguments that may be duals."""
    if not (level := level_of(args)):
        return plain(*args)
    primals = primal_of(args, level)
    y = differentiated(function, plain, primals)
    results = y if isinstance(y, tuple) else (y,)
    if not (inexact := list(filter(_is_inexact, results))):
        return y
    if function not in PARTIALS:
        raise NoDerivative(f"there is no derivative of {getattr(function, '__name__', function)}")
    terms, numbers = [term(x, inexact[0].dtype) for x in _numbers(primals)], tuple(_numbers(args))
    if not isinstance(y, tuple):
        return chained(level, y, numbers, PARTIALS[function](Term(y), *terms))
    rows = PARTIALS[function](tuple(map(Term, y)), *terms)
    return tuple(chained(level, each, numbers, row) for each, row in zip(y, rows, strict=True))


def convert(x: Scalar, dtype: np.dtype) -> Scalar:
    """Do as `arithmetic.convert` does, for a dual too."""
    if not isinstance(x, Dual):
        return arithmetic.convert(x, dtype)
    return chained(x.level, convert(x.primal, dtype), (x,), 1)
