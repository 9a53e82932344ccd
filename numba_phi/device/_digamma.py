"""digamma, with full relative accuracy at its positive root.

With x0 that root, digamma(x) = digamma(x) - digamma(x0), and the difference of the two series
has the factor x - x0. What is left has no cancellation.
"""

from fractions import Fraction
from typing import Any

import numpy as np

from ..backends.jit import jitable, subroutine
from ..backends.primitives.control import call_rarely, fold
from ..backends.primitives.floats import (
    fused,
    is_single,
    like,
    log,
    log1p,
    polynomial,
    reciprocal,
    rint,
)
from ._series import DOUBLE_DEGREE, DOUBLE_TERMS, SINGLE_DEGREE, SINGLE_TERMS, midpoint_bernoulli

_ROOT = Fraction("1.461632144968362341262659542325721328468196204")


def _constants(number: Any, terms: int, degree: int, smallest: float, largest: float) -> Any:
    """All in one type. Between the two bounds, nothing in the short formula overflows."""
    root = number(_ROOT), number(_ROOT - Fraction(float(number(_ROOT))))
    first, *others, last = ((number(k), number(1 / (_ROOT + k))) for k in range(terms))
    z0 = _ROOT + terms - Fraction(1, 2)
    series = [midpoint_bernoulli(j) / (2 * j) for j in range(1, degree + 1)]
    divided = [sum(c / z0 ** (2 * i + 2) for i, c in enumerate(series[j:])) for j in range(degree)]
    tail = number(terms - 0.5), number(z0), number(1 / z0), tuple(map(number, divided))
    return (
        root,
        (first[1], tuple(reversed(others)), last),
        tail,
        (number(smallest), number(largest)),
    )


_SINGLE = _constants(np.float32, SINGLE_TERMS, SINGLE_DEGREE, 2.0**-120, 2.0**60)
_DOUBLE = _constants(np.float64, DOUBLE_TERMS, DOUBLE_DEGREE, 2.0**-900, 2.0**100)


@jitable
def _add_fraction(total: Any, term: Any, x: Any) -> Any:
    (numerator, denominator), (k, weight) = total, term
    return fused(numerator, x + k, weight * denominator), denominator * (x + k)


@jitable
def _short_formula(x: Any, constants: Any) -> tuple[Any, bool]:
    """The first direct term stays apart from the others' fraction, since it can dwarf them."""
    (high, low), (first, others, (k, last)), (shift, z0, inverse_z0, series), bounds = constants
    distance, z = (x - high) - low, x + shift
    numerator, denominator = fold(_add_fraction, (last, x + k), others, x)
    u = reciprocal(z * z, True)
    slope = fused(numerator, reciprocal(denominator, False), (z + z0) * u * polynomial(u, series))
    rest = fused(distance, slope, log1p(distance * inverse_z0))
    weight = fused(x - high, first, -low * first)  # distance * first, rounded less
    return fused(weight, reciprocal(x, False), rest), (bounds[0] < x) & (x < bounds[1])


@jitable
def usual_digamma(x: Any) -> tuple[Any, bool]:
    """digamma in the type of x, and whether x is in the range where that value holds."""
    if is_single(x):
        value, holds = _short_formula(np.float32(x), _SINGLE)
        return like(x, value), holds
    wide, holds = _short_formula(np.float64(x), _DOUBLE)
    return like(x, wide), holds


@subroutine
def _positive(x: Any) -> Any:
    value, holds = _short_formula(x, _DOUBLE)
    return value if holds else log(x) if x > 1 else -1 / x


@subroutine
def _anywhere(x: Any) -> Any:
    if not x < 0:
        return _positive(x)
    # The reflection formula (DLMF 5.5.4), with pi cot(pi a) = digamma(1 - a) - digamma(a).
    offset = x - rint(x)
    if not abs(offset) > 0:
        return np.float64(np.nan)
    cotangent = _positive(1 - abs(offset)) - _positive(abs(offset))
    return _positive(1 - x) - (cotangent if offset > 0 else -cotangent)


@jitable
def digamma(x: Any) -> Any:
    """Of a float32 or a float64."""
    value, holds = usual_digamma(x)
    return value if holds else like(x, call_rarely(_anywhere, np.float64(x)))
