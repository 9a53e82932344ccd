"""digamma, with full relative accuracy at its positive root.

With x0 that root, digamma(x) = digamma(x) - digamma(x0), and the difference of the two series
has the factor x - x0. What is left has no cancellation.
"""

from fractions import Fraction
from typing import Any

import numpy as np

from ..backends.jit import jitable, subroutine
from ..backends.primitives.control import call_rarely, fold
from ..backends.primitives.floats import is_single, like, log, log1p, polynomial, reciprocal, rint
from ._series import DOUBLE_DEGREE, DOUBLE_TERMS, SINGLE_DEGREE, SINGLE_TERMS, midpoint_bernoulli

_ROOT = Fraction("1.461632144968362341262659542325721328468196204")
_ROOT_HIGH = float(_ROOT)
_ROOT_LOW = float(_ROOT - Fraction(_ROOT_HIGH))
_SMALLEST, _LARGEST = 2.0**-900, 2.0**100  # between these, nothing below overflows


def _constants(terms: int, degree: int) -> tuple[Any, ...]:
    """The last direct term, the others, and the series divided by its value's distance from x0's."""
    *direct, last = ((float(k), float(1 / (_ROOT + k))) for k in range(terms))
    z0 = _ROOT + terms - Fraction(1, 2)
    series = [midpoint_bernoulli(j) / (2 * j) for j in range(1, degree + 1)]
    divided = [sum(c / z0 ** (2 * i + 2) for i, c in enumerate(series[j:])) for j in range(degree)]
    return last, tuple(reversed(direct)), terms - 0.5, float(z0), tuple(map(float, divided))


_SINGLE, _DOUBLE = _constants(SINGLE_TERMS, SINGLE_DEGREE), _constants(DOUBLE_TERMS, DOUBLE_DEGREE)


@jitable
def _add_fraction(total: Any, term: Any, x: Any) -> Any:
    (numerator, denominator), (k, weight) = total, term
    return numerator * (x + k) + weight * denominator, denominator * (x + k)


@jitable
def _in_range(x: Any, constants: Any) -> Any:
    (k, weight), direct, shift, z0, series = constants
    wide, rough = np.float64(x), is_single(x)
    distance, z = (wide - _ROOT_HIGH) - _ROOT_LOW, wide + shift
    numerator, denominator = fold(_add_fraction, (weight, wide + k), direct, wide)
    u = reciprocal(z * z, rough)
    slope = numerator * reciprocal(denominator, rough) + (z + z0) * u * polynomial(u, series)
    return log1p(like(x, distance * (1 / z0))) + like(x, distance * slope)


@subroutine
def _positive(x: Any) -> Any:
    if x <= _SMALLEST:
        return -1 / x
    return log(x) if x >= _LARGEST else _in_range(x, _DOUBLE)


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
    if like(x, _SMALLEST) < x < like(x, _LARGEST):
        return _in_range(x, _SINGLE) if is_single(x) else _in_range(x, _DOUBLE)
    return like(x, call_rarely(_anywhere, np.float64(x)))
