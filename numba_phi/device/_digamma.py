"""digamma, with full relative accuracy at its positive root.

A few terms of its defining sum are added directly. The rest is the Euler-Maclaurin series about the
midpoint z = x + terms - 1/2, which has even powers only (DLMF 5.11.8):

    digamma(z + 1/2) ~ ln z - sum over j >= 1 of B_2j(1/2) / (2j z**2j)

With x0 the root, digamma(x) = digamma(x) - digamma(x0), and the difference of the two series
has the factor x - x0. What is left has no cancellation.
"""

import functools
import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from ..compiler.aliases import Float
from ..compiler.jit import jitable
from ..compiler.primitives.control import by_precision, fold
from ..compiler.primitives.floats import (
    copysign,
    fused,
    is_single,
    like,
    log,
    polynomial,
    reciprocal,
    rint,
)
from ._logarithm import log1p_fast
from ._reflection import cotangent

_ROOT = Fraction("1.461632144968362341262659542325721328468196204")

Pair = tuple[Float, Float]


class _Constants(NamedTuple):
    """The formula's constants, all in one type."""

    root: Pair  # x0 is the sum of the two
    inverse_root: Float
    last_term: Pair  # k and 1 / (x0 + k)
    other_terms: tuple[Pair, ...]  # the same, down to k = 1
    shift: Float  # z - x
    z0: Float
    inverse_z0: Float
    series: tuple[Float, ...]  # the divided difference of the series, in powers of 1 / z**2
    smallest: Float  # between these two bounds, nothing in the formula overflows
    largest: Float


@functools.cache
def _bernoulli(m: int) -> Fraction:
    if m == 0:
        return Fraction(1)
    return Fraction(-sum(math.comb(m + 1, k) * _bernoulli(k) for k in range(m)), m + 1)


def _constants(number: type, terms: int, degree: int, *bounds: float) -> _Constants:
    last, *others = ((number(k), number(1 / (_ROOT + k))) for k in range(terms - 1, 0, -1))
    z0 = _ROOT + terms - Fraction(1, 2)
    # B_2j(1/2) follows from the Bernoulli numbers by DLMF 24.4.27.
    series = [
        (Fraction(2) ** (1 - 2 * j) - 1) * _bernoulli(2 * j) / (2 * j) for j in range(1, degree + 1)
    ]
    divided = [sum(c / z0 ** (2 * i + 2) for i, c in enumerate(series[j:])) for j in range(degree)]
    return _Constants(
        (number(_ROOT), number(_ROOT - Fraction(float(number(_ROOT))))),
        number(1 / _ROOT),
        last,
        tuple(others),
        number(terms - 0.5),
        number(z0),
        number(1 / z0),
        tuple(map(number, divided)),
        *map(number, bounds),
    )


# These counts of direct terms and of the series' terms leave out less than an ulp.
_SINGLE = _constants(np.float32, 3, 5, 2.0**-120, 2.0**60)
_DOUBLE = _constants(np.float64, 8, 9, 2.0**-900, 2.0**100)


@jitable
def _add_fraction(total: Pair, term: Pair, x: Float) -> Pair:
    (numerator, denominator), (k, weight) = total, term
    return fused(numerator, x + k, weight * denominator), denominator * (x + k)


@jitable
def _positive(x: Float, c: _Constants) -> Float:
    """Evaluate the formula. The first direct term stays apart, since it can dwarf the others."""
    (high, low), (k, weight) = c.root, c.last_term
    distance, z = (x - high) - low, x + c.shift
    numerator, denominator = fold(_add_fraction, (weight, x + k), c.other_terms, x)
    u = reciprocal(z * z, True)
    tail = (z + c.z0) * u * polynomial(u, c.series)
    slope = fused(numerator, reciprocal(denominator, False), tail)
    rest = fused(distance, slope, log1p_fast(distance * c.inverse_z0))
    first = fused(x - high, c.inverse_root, -low * c.inverse_root)  # distance / x0, rounded less
    return fused(first, reciprocal(x, False), rest)


@jitable
def _in_range(x: Float, c: _Constants) -> tuple[Float, bool]:
    is_plain = not (x <= c.smallest) | (x >= c.largest)  # a NaN stays a NaN in the formula
    value = _positive(x if is_plain else like(x, 1) - x, c)
    if is_plain:
        return value, True
    r, infinity = x - rint(x), like(x, np.inf)
    if abs(r) > 0:
        return fused(cotangent(r, is_single(x)), -1, value), x < -c.smallest
    at_pole = copysign(infinity, -x) if x == 0 else x if x > 0 else like(x, np.nan)
    return at_pole, (x <= 0) | (x == infinity)


@jitable
def _single_in_range(x: Float) -> tuple[Float, bool]:
    return _in_range(x, _SINGLE)


@jitable
def _double_in_range(x: Float) -> tuple[Float, bool]:
    return _in_range(x, _DOUBLE)


@jitable
def digamma_fast(x: Float) -> tuple[Float, bool]:
    """Return digamma and whether that value holds, as it does unless x is tiny or huge."""
    return by_precision(_single_in_range, _double_in_range, x)


@jitable
def digamma(x: Float) -> Float:
    """Return digamma of a float32 or a float64, in the same type."""
    value, is_exact = digamma_fast(x)
    return value if is_exact else log(x) if x > 1 else like(x, -1) / x
