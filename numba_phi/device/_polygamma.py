"""polygamma: a short formula without branches for the usual arguments, and a way out for the rest.

From order 1 on, float32 is evaluated in float64 with fewer terms. Raising to the power n + 1
multiplies every rounding error by n + 1, which float32 arithmetic could not absorb.
"""

import math
from typing import Any

import numpy as np

from ..backends.jit import device_function, jitable
from ..backends.primitives.control import call_rarely
from ..backends.primitives.floats import (
    as_float,
    fused,
    is_single,
    like,
    reciprocal,
)
from ._digamma import digamma
from ._series import (
    DOUBLE_DEGREE,
    DOUBLE_TERMS,
    SINGLE_DEGREE,
    SINGLE_TERMS,
    midpoint_bernoulli,
    power,
    power_of_two,
)
from ._zeta import polygamma_anywhere

FAST_ORDERS = 12


def _coefficient(n: int, j: int) -> float:
    scale = (-1) ** (n + 1) * math.factorial(n + 2 * j - 1)
    return float(scale * midpoint_bernoulli(j) / math.factorial(2 * j))


# Row n - 1 is the series of polygamma(z + 1/2, n) * z**n, in powers of 1 / z**2.
_SERIES = np.array(
    [[_coefficient(n, j) for j in range(DOUBLE_DEGREE + 1)] for n in range(1, FAST_ORDERS + 1)]
)


@jitable
def _in_range(x: Any, n: int, single: bool) -> Any:
    """The direct terms are added as one fraction, so that they share a division."""
    terms, degree = (SINGLE_TERMS, SINGLE_DEGREE) if single else (DOUBLE_TERMS, DOUBLE_DEGREE)
    numerator, denominator = np.float64(1), power(x + (terms - 1), n + 1)
    for k in range(terms - 2, -1, -1):
        term = power(x + k if k else x, n + 1)
        numerator, denominator = fused(numerator, term, denominator), denominator * term
    head = numerator * reciprocal(denominator, single) * (n * _SERIES[n - 1, 0])

    z = x + (terms - 0.5)
    square, z_to_n = z * z, power(z, n)
    inverse = reciprocal(z_to_n * square, single)
    u, series = inverse * z_to_n, _SERIES[n - 1, degree]
    for j in range(degree - 1, -1, -1):
        series = fused(series, u, _SERIES[n - 1, j])
    if not single:  # make good the rounding of z
        series = fused((z - (terms - 0.5) - x) * (z * u), n * _SERIES[n - 1, 0], series)
    return fused(series, inverse * square, head)


@jitable
def _power_of_two(example: Any, exponent: int) -> Any:
    return like(example, power_of_two(exponent))


@jitable
def usual_polygamma_times(x: Any, n: int, factor: Any) -> tuple[Any, bool]:
    """The short formula, for orders from 1 to `FAST_ORDERS`, and whether it holds at x."""
    # Between these bounds no product in the formula leaves the range of float64.
    degree = (SINGLE_TERMS if is_single(x) else DOUBLE_TERMS) * (n + 1) + 3
    holds = (_power_of_two(x, -(900 // (n + 1))) < x) & (x < _power_of_two(x, 1000 // degree))
    return like(x, _in_range(np.float64(x), n, is_single(x)) * factor), holds


@jitable
def polygamma_times(x: Any, n: int, factor: Any) -> Any:
    """`factor * polygamma(x, n)` for n > 0, even where polygamma alone is out of range."""
    if 0 < n <= FAST_ORDERS:
        value, holds = usual_polygamma_times(x, n, factor)
        if holds:
            return value
    wide, single = np.float64(x), is_single(x)
    return like(x, call_rarely(polygamma_anywhere, wide, n, np.float64(factor), single))


@device_function
def polygamma(x: Any, n: int) -> Any:
    """The n-th derivative of digamma at x: a float32 if x is, and otherwise a float64.

    Orders outside 0 to 1023 give NaN. An order that is a constant compiles to the fastest code.

    >>> round(float(phi.device.polygamma(1.0, 1)), 12)  # pi**2 / 6
    1.644934066848
    """
    return polygamma_times(as_float(x), int(n), 1.0) if n else digamma(as_float(x))
