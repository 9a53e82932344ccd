"""polygamma for any order n >= 1 and any x, through the Hurwitz zeta function.

polygamma(x, n) = (-1)**(n + 1) n! zeta(n + 1, x). Either factor can be out of range when the
product is not, so both are held as a mantissa and a separate exponent until the end.
"""

import itertools
import math
import operator
from typing import Any

import numpy as np

from ..backends.jit import jitable, subroutine
from ..backends.primitives.control import fold
from ..backends.primitives.floats import frexp, ldexp, reciprocal, rint
from ._series import DOUBLE_DEGREE, DOUBLE_TERMS, SINGLE_TERMS, midpoint_bernoulli, power

ORDERS = 1024

Scaled = tuple[Any, int]  # a mantissa and an exponent
_ZERO_EXPONENT = -(1 << 28)

_FACTORIALS = list(itertools.accumulate(range(1, ORDERS), operator.mul, initial=1))
_FACTORIAL_EXPONENTS = np.array([f.bit_length() for f in _FACTORIALS], np.int16)
_FACTORIAL_MANTISSAS = np.array([f / (1 << f.bit_length()) for f in _FACTORIALS])

# For Horner's rule, last first: 2j - 2, and the ratio of B_2j(1/2) / (2j)! to the one before.
_RATIOS = tuple(
    (2.0 * j - 2, float(midpoint_bernoulli(j) / midpoint_bernoulli(j - 1) / (2 * j * (2 * j - 1))))
    for j in range(DOUBLE_DEGREE, 0, -1)
)


@jitable
def _horner_step(total: Any, term: Any, n: Any, u: Any) -> Any:
    shift, ratio = term
    return 1.0 + ratio * (n + shift) * (n + shift + 1.0) * u * total


@jitable
def _inverse_power(x: Any, shift: float, exponent: int, n: int) -> Any:
    """`((x + shift) / 2**exponent)**-n`, with the rounding of the sum made good."""
    total = x + shift
    lost = min(x, shift) - (total - max(x, shift))
    return (1.0 - n * lost * reciprocal(total, True)) / power(ldexp(total, -exponent), n)


@subroutine
def _zeta(x: Any, n: int, terms: int) -> Scaled:
    """zeta(n + 1, x) for finite x > 0."""
    mantissa, exponent = frexp(x)
    if mantissa < math.sqrt(0.5):  # then the powers of x / 2**exponent stay within 2**512
        mantissa, exponent = 2.0 * mantissa, exponent - 1
    head = np.float64(0)
    for k in range(terms - 1, 0, -1):
        head += _inverse_power(x, np.float64(k), exponent, n + 1)
    head += 1.0 / power(mantissa, n + 1)
    shift = np.float64(terms - 0.5)
    series = fold(_horner_step, 1.0, _RATIOS, np.float64(n), 1.0 / ((x + shift) * (x + shift)))
    tail = _inverse_power(x, shift, exponent, n) * series / n
    if exponent > 0:
        return ldexp(head, -exponent) + tail, -exponent * n
    return head + ldexp(tail, exponent), -exponent * (n + 1)


@jitable
def _normalised(value: Scaled) -> Scaled:
    mantissa, exponent = frexp(value[0])
    return mantissa, exponent + value[1] if mantissa != 0 else _ZERO_EXPONENT


@subroutine
def _add(a: Scaled, sign: float, b: Scaled) -> Scaled:
    """`a + sign * b`."""
    (first, first_exponent), (second, second_exponent) = _normalised(a), _normalised(b)
    top = max(first_exponent, second_exponent)
    return ldexp(first, first_exponent - top) + sign * ldexp(second, second_exponent - top), top


def _odd_power_sum(s: int) -> float:
    """The sum of k**-s over odd k, which is zeta(s, 1/2) / 2**s."""
    head = math.fsum(np.arange(1.0, 4000, 2) ** -s)
    return head + 4000.0 ** (1 - s) / (2 * (s - 1)) - s * 4000.0 ** (-1 - s) / 12


_ODD_POWER_SUMS = np.array([_odd_power_sum(max(s, 2)) for s in range(40)])  # and 1 from there on


@jitable
def _near_half(distance: Any, s: int) -> Scaled:
    """zeta(s, 1/2 - distance) - zeta(s, 1/2 + distance), as a Taylor series of positive terms."""
    term, total = 2.0 * distance * s, np.float64(0)
    for j in range(1, 27, 2):
        total += term * _ODD_POWER_SUMS[min(s + j, _ODD_POWER_SUMS.size - 1)]
        term *= 4.0 * distance * distance * ((s + j) * (s + j + 1)) / ((j + 1) * (j + 2))
    return total, s + 1


@jitable
def _reflected(x: Any, offset: Any, n: int, terms: int) -> Scaled:
    """zeta(n + 1, x) for x < 0: the sum over all integers, less the part left of x.

    The sum over all integers depends only on the `offset` of x from the nearest one.
    """
    a, parity = abs(offset), 1.0 if n & 1 else -1.0
    if parity < 0 and (n + 1) * (0.5 - a) < 0.25:
        whole, exponent = _near_half(0.5 - a, n + 1)
    else:
        whole, exponent = _add(_zeta(a, n, terms), parity, _zeta(1.0 - a, n, terms))
    return _add(
        (whole if offset > 0 else parity * whole, exponent), -parity, _zeta(1.0 - x, n, terms)
    )


@subroutine
def polygamma_anywhere(x: Any, n: int, factor: Any, single: bool) -> Any:
    """`factor * polygamma(x, n)` in float64, to float32's accuracy only if `single`."""
    if not 0 < n < ORDERS or x != x:
        return np.float64(np.nan)
    sign, offset = 1.0 if n & 1 else -1.0, x - rint(x)
    if x == np.inf:
        return sign * 0.0 * factor
    if x <= 0 and not abs(offset) > 0:
        return sign * np.inf * factor
    terms = SINGLE_TERMS if single else DOUBLE_TERMS
    zeta, exponent = _zeta(x, n, terms) if x > 0 else _reflected(x, offset, n, terms)
    mantissa, factor_exponent = frexp(factor)
    exponent += factor_exponent + int(_FACTORIAL_EXPONENTS[n])
    return ldexp(sign * _FACTORIAL_MANTISSAS[n] * zeta * mantissa, exponent)
