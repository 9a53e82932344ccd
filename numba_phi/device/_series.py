"""The series for polygamma's tail, and powers.

A few terms of zeta(n + 1, x) are added directly. With z = x + terms - 1/2, the rest is an integral
(DLMF 25.11), in which a polynomial with coefficients b_j can stand for f(t):

    n! zeta(n + 1, z + 1/2) = integral of t**(n - 1) exp(-z t) f(t),   f(t) = (t/2) / sinh(t/2)
                            ~ (n - 1)! / z**n * sum over j >= 0 of b_j (n)_2j / z**2j

Taylor's coefficients would give the Euler-Maclaurin series. Ours minimise the largest error in f,
weighted by `exp((1/2 - terms) t) (1 - exp(-t)) / t`. That bounds the result's relative error for
every n and x, so fixed counts serve every order, and no loop depends on x.
"""

from typing import NamedTuple

from ..compiler.aliases import Float
from ..compiler.jit import jitable
from ..compiler.primitives.floats import Floats, float64_from_bits, products, shortened

ORDERS = 1024  # one more than the highest order


class SeriesStep(NamedTuple):
    """What leads from coefficient j - 1 of zeta's series to coefficient j."""

    shift: float  # 2j - 2
    ratio: float  # of b_j to the one before
    is_minor: bool  # whether the term is so small that 21 bits will do for its coefficient


def _steps(first_minor: int, *ratios: float) -> tuple[SeriesStep, ...]:
    return tuple(
        SeriesStep(2.0 * j - 2, ratio, j >= first_minor) for j, ratio in enumerate(ratios, 1)
    )


# These come from Remez's algorithm. The bounds are 4e-8 with 2 direct terms, and 5e-17 with 7.
SINGLE_STEPS = _steps(
    1, -0.041665978663567665, -0.029133635058090954, -0.025842886266180132, -0.022425754220153204,
    -0.016145701197226546, -0.009000959150423963, -0.003485341404410442,
)  # fmt: skip
DOUBLE_TERMS, DOUBLE_STEPS = 7, _steps(
    5, -0.04166666666665474, -0.02916666665828399, -0.02636054219971004, -0.025604641849311917,
    -0.025392992406142404, -0.02516574784635498, -0.023452220733206613, -0.015839476091121987,
)  # fmt: skip


@jitable
def next_coefficient(previous: Float, step: SeriesStep, n: Float, scale: Float) -> Float:
    """Return the next coefficient of zeta's series in powers of `1 / (scale * z**2)`.

    With a constant n, the compiler works all the coefficients out.
    """
    value = previous * ((n + step.shift) * (n + (step.shift + 1.0)) * (step.ratio * scale))
    return shortened(value) if step.is_minor else value


@jitable
def power_of_two(exponent: int) -> Float:
    """Return `2.0**exponent`, which must be a normal float64."""
    return float64_from_bits((1023 + exponent) << 52)


@jitable
def power(x: Floats, n: int) -> Floats:
    """Return `x**n` for n >= 1 by squaring, within n - 1 roundings.

    A constant n unrolls the loops. Otherwise the floats of a tuple share their overhead.
    """
    while not n & 1:
        x, n = products(x, x), n >> 1
    result = x
    while n > 1:
        x, n = products(x, x), n >> 1
        if n & 1:
            result = products(result, x)
    return result
