"""Apply a rule to duals, given its partial derivatives.

A direction's number tells how its tangent is multiplied:

- In a *careful* one, a factor that is exactly zero wins over one that is infinite or NaN. So a
  value that a result does not depend on never brings a NaN, and neither does `1 / (1 + exp(x))`
  once the exponential has overflowed.
- Zero must not win over the infinity of a singular point, as in `cos(sqrt(x))` at 0. So each
  careful direction may have a *mark*, which is NaN from such a point on, and else 0. Only a choice
  or a mask drops it.
- A *quick* one has the machine's arithmetic. Where that ends in a finite number, so do the others.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from . import arithmetic, linearity
from .duals import ONE, Dual, as_dtype, dual, explicit, level_of, numbers_in, primal_of, tangents_of
from .linearity import NoDerivative
from .rules import RULES, Rule
from .scalars import COMPLEX64, Scalar, Scalars, constant, select

CAREFUL, MARK, QUICK = 0, 1000, 2000  # the first direction of each kind

# A partial derivative is a `Summand`, a Python number, or a linear function of a `Tangent`.
Partial = Any

# For each function, what gives the partials from the result and the arguments. There is one for
# each number among the arguments, and for a tuple of results there is a row of them for each.
PARTIALS: dict[object, Callable[..., Any]] = {}
OWN_RULES: dict[object, Rule] = {}  # for what the rules only take over where there are duals
# For a function with singular points: which argument has them, and a test of the arguments.
POLES: dict[object, tuple[int, Callable[..., "Summand"]]] = {}
# For a product or a quotient: for an argument, the other one that masks it by being zero.
MASKS: dict[object, Mapping[int, int]] = {}


def _operator(function: object, is_reflected: bool = False) -> Callable[..., Any]:
    return lambda *xs: apply(function, *(xs[::-1] if is_reflected else xs))


class Summand:
    """A number or a dual with Python's operators, in which partial derivatives are written."""

    __array_ufunc__ = None

    def __init__(self, value: Scalar, given: Scalar = None) -> None:
        self.value = value
        self._given = value if given is None else given

    @property
    def given(self) -> "Summand":
        """An argument before it was converted to the result's precision."""
        return Summand(self._given)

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
    __gt__, __ne__ = _operator(operator.gt), _operator(operator.ne)  # type: ignore[assignment]


def _in_precision(dtype: np.dtype, is_complex: bool) -> np.dtype:
    real = np.finfo(dtype).dtype
    return np.result_type(real, COMPLEX64) if is_complex else real


def apply(function: object, *args: Summand | complex) -> Summand:
    """Call a function that has a rule. Python's numbers take the precision of the terms."""
    dtypes = [x.value.dtype for x in args if isinstance(x, Summand)]
    inexact = [dtype for dtype in dtypes if dtype.kind in "fc"]

    def value(x: Summand | complex) -> Scalar:
        if isinstance(x, Summand):
            return x.value
        own = _in_precision(inexact[0], isinstance(x, complex)) if inexact else dtypes[0]
        return constant(x, own)

    rule = RULES.get(function) or OWN_RULES[function]
    return Summand(differentiated(function, rule.function, tuple(map(value, args))))


def _product(a: Scalar, b: Scalar) -> Scalar:
    is_zero = (arithmetic.equal(x, constant(0, x.dtype)) for x in (a, b))
    product = arithmetic.multiply(a, b)
    return select(operator.or_(*is_zero), constant(0, product.dtype), product)


def _ratio(a: Scalar, b: Scalar) -> Scalar:
    is_zero = arithmetic.equal(a, constant(0, a.dtype)) | RULES[np.isinf].function(b)
    ratio = arithmetic.divide(a, b)
    return select(is_zero, constant(0, ratio.dtype), ratio)


OWN_RULES[_product], PARTIALS[_product] = Rule(_product), lambda y, a, b: (b, a)
OWN_RULES[_ratio], MASKS[_product], MASKS[_ratio] = Rule(_ratio), {0: 1, 1: 0}, {1: 0}


def by_quotient(y: Summand, a: Summand, b: Summand) -> Partial:
    """`t / b` is a relative change, which is in range where `y / b` is not, as in a sigmoid."""
    return lambda t: t.over(b), lambda t: t.over(b).times(-y)


PARTIALS[_ratio] = by_quotient


def times(a: Summand, b: Summand) -> Summand:
    """Multiply two factors of the chain rule, with care."""
    return apply(_product, a, b)


class Tangent(Summand):
    """A derivative in some kind of direction, on its way through a rule."""

    def __init__(self, value: Scalar, kind: int, is_one: bool = False) -> None:
        super().__init__(value)
        self._kind, self._is_one = kind, is_one

    def like(self, x: Summand) -> "Tangent":
        return Tangent(x.value, self._kind)

    def times(self, factor: Summand) -> "Tangent":
        if self._kind == MARK:
            return self
        if self._is_one:
            return Tangent(factor.value, self._kind)
        product = self * factor if self._kind == QUICK else times(self, factor)
        return Tangent(product.value, self._kind)

    def over(self, divisor: Summand) -> "Tangent":
        """Quick directions share one reciprocal, and careful ones cannot let it overflow."""
        if self._kind == CAREFUL:
            return Tangent(apply(_ratio, self, divisor).value, CAREFUL)
        return self.times(1 / divisor)

    def over_unbounded(self, divisor: Summand) -> "Tangent":
        """Divide for a function that never levels off. Two overflows then give NaN, and not 0."""
        if self._kind != CAREFUL:
            return self.over(divisor)
        return Tangent(apply(np.where, self == 0, 0, self / divisor).value, CAREFUL)


def term(x: Scalar, dtype: np.dtype) -> Any:
    """Make a term in the precision of a dtype. What is not a scalar stays as it is."""
    if not hasattr(x, "dtype"):
        return x
    return Summand(as_dtype(x, _in_precision(dtype, x.dtype.kind == "c")), x)


def _is_inexact(y: Scalar) -> bool:
    return hasattr(y, "dtype") and y.dtype.kind in "fc"


def _total(dtype: np.dtype, a: Scalar, b: Scalar) -> Scalar:
    return (Summand(explicit(a, dtype)) + Summand(explicit(b, dtype))).value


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
            own = term(explicit(tangent, x.dtype), y.dtype).value
            t = Tangent(own, k - k % MARK, tangent is ONE)
            if is_number:
                part = tangent if partial == 1 else (t * partial).value
            else:
                part = (t.times(partial) if isinstance(partial, Summand) else partial(t)).value
            found.setdefault(k, []).append(as_dtype(part, y.dtype))
    total = functools.partial(_total, y.dtype)
    return dual(level, y, {k: functools.reduce(total, parts) for k, parts in found.items()})


def _masked(level: int, x: Scalar, mask: Scalar) -> Scalar:
    """Drop the marks of a number where its factor is zero, unless that is singular too."""
    own, others, kept = tangents_of(x, level), tangents_of(mask, level), {}
    for k in (k for k in own if MARK <= k < QUICK):
        is_masked = Summand(mask) == 0
        is_masked = is_masked & (Summand(others[k]) == 0) if k in others else is_masked
        kept[k] = apply(np.where, is_masked, 0, Summand(own[k])).value
    return Dual(level, x.primal, own | kept) if kept else x


def _marked(level: int, y: Scalar, x: Scalar, is_pole: Callable[[], Summand]) -> Scalar:
    """Mark a result where it is singular, in the careful directions in which `x` moves."""
    tangents = dict(tangents_of(y, level))
    for k, tangent in tangents_of(x, level).items():
        if k < MARK:
            moves = Summand(explicit(tangent, x.dtype)) != 0
            mark = Summand(explicit(tangents.get(MARK + k), y.dtype))
            tangents[MARK + k] = apply(np.where, is_pole() & moves, math.nan, mark).value
    return dual(level, primal_of(y, level), tangents)


def differentiated(function: object, plain: Callable[..., Any], args: Scalars) -> Any:
    """Return `plain(*args)`, which is the rule of a function, for arguments that may be duals."""
    if not (level := level_of(args)):
        return plain(*args)
    if level == linearity.LEVEL:
        return linearity.probed(function, plain, args)
    primals = primal_of(args, level)
    y = differentiated(function, plain, primals)
    results = y if isinstance(y, tuple) else (y,)
    if not (inexact := list(filter(_is_inexact, results))):
        return y
    if function not in PARTIALS:
        raise NoDerivative(f"there is no derivative of {getattr(function, '__name__', function)}")
    terms, masks = [term(x, inexact[0].dtype) for x in numbers_in(primals)], MASKS.get(function, {})
    numbers = tuple(
        _masked(level, x, args[masks[k]]) if k in masks else x
        for k, x in enumerate(numbers_in(args))
    )
    if isinstance(y, tuple):
        rows = PARTIALS[function](tuple(map(Summand, y)), *terms)
        return tuple(chained(level, each, numbers, row) for each, row in zip(y, rows, strict=True))
    y = chained(level, y, numbers, PARTIALS[function](Summand(y), *terms))
    if function not in POLES:
        return y
    place, test = POLES[function]
    return _marked(level, y, numbers[place], functools.partial(test, *terms))


def convert(x: Scalar, dtype: np.dtype) -> Scalar:
    """Do as `arithmetic.convert` does, for a dual too."""
    if not isinstance(x, Dual):
        return arithmetic.convert(x, dtype)
    if x.level == linearity.LEVEL:
        return linearity.probed(dtype.type, lambda x: arithmetic.convert(x, dtype), (x,))
    return chained(x.level, convert(x.primal, dtype), (x,), 1)
