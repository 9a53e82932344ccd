"""The series that digamma and polygamma share, and exact constants for it.

Both add a few terms of their defining sum directly. The rest is the Euler-Maclaurin series about
the midpoint z = x + terms - 1/2, which has even powers only (DLMF 5.11.8 and its derivatives):

    digamma(z + 1/2)     ~ ln z - sum over j >= 1 of B_2j(1/2) / (2j z**2j)
    zeta(n + 1, z + 1/2) ~ sum over j >= 0 of B_2j(1/2) (n)_2j / ((2j)! n z**(n + 2j))

The first term left out is largest near x = n / 4, and there it is bounded as n grows. So fixed
counts serve every order, and no loop depends on x.
"""

import functools
import math
from fractions import Fraction
from typing import Any

from ..backends.jit import jitable
from ..backends.primitives.floats import float64_from_bits

# Direct terms, and series terms after the first. They leave 1e-7 and 6e-17 of the result.
SINGLE_TERMS, SINGLE_DEGREE = 3, 5
DOUBLE_TERMS, DOUBLE_DEGREE = 8, 9


@functools.cache
def _bernoulli(m: int) -> Fraction:
    if m == 0:
        return Fraction(1)
    return Fraction(-sum(math.comb(m + 1, k) * _bernoulli(k) for k in range(m)), m + 1)


def midpoint_bernoulli(j: int) -> Fraction:
    """B_2j(1/2), by DLMF 24.4.27."""
    return (Fraction(2) ** (1 - 2 * j) - 1) * _bernoulli(2 * j)


@jitable
def power_of_two(exponent: int) -> Any:
    """A normal float64."""
    return float64_from_bits((1023 + exponent) << 52)


@jitable
def power(x: Any, n: int) -> Any:
    """`x**n` for n >= 1 by squaring, within n - 1 roundings. A constant n unrolls it."""
    result = x if n & 1 else 1.0
    while n > 1:
        x, n = x * x, n >> 1
        if n & 1:
            result *= x
    return result
