"""polygamma of a float32, for every order from 1 on and every x, with no slow path.

It is evaluated in float64. Raising to the power n + 1 multiplies every rounding error by n + 1,
which float32 arithmetic could not absorb. Each term n! / y**(n + 1) is found as a power of
`root / y`, where `root**(n + 1) = n!`, so nothing leaves the range unless the result does.
"""

import math

import numpy as np

from ..compiler.aliases import Float
from ..compiler.jit import jitable
from ..compiler.primitives.control import accumulate, pinned
from ..compiler.primitives.floats import copysign, fused, polynomial, reciprocal, rint
from ._reflection import COTANGENT_ORDERS, all_poles, two_poles
from ._series import ORDERS, SINGLE_STEPS, next_coefficient, power

_ROOTS = np.array([math.exp(math.lgamma(n + 1) / (n + 1)) for n in range(ORDERS)])

# Nearer to a pole than this, the result is above 2**320, and overflows with any factor but 0.
_NEAREST = (_ROOTS * 2 ** (-320 / np.arange(1, ORDERS + 1))).astype(np.float32)
_HUGE, _TINY = 2.0**500, 2.0**-500  # these keep `inf * 0` out of the product with the factor


@jitable
def _positive(y: Float, n: int) -> Float:
    """Return `|polygamma(y, n)|` from two direct terms and the series, which share a division."""
    root, order, pair, z = _ROOTS[n], np.float64(n), fused(y, y, y), y + 1.5
    shared = root * reciprocal(pair * z, True)
    over_pair = shared * z
    bases = fused(over_pair, y, over_pair), over_pair * y, shared * pair  # over y, y + 1 and z
    powers = power(bases, n)
    series = accumulate(next_coefficient, root / order, SINGLE_STEPS, order, 1 / (root * root))
    tail = fused(powers[2], polynomial(bases[2] * bases[2], series), _TINY)
    return fused(powers[0], bases[0], fused(powers[1], bases[1], tail))


@jitable
def _periodic(r: Float, n: int) -> Float:
    if n <= COTANGENT_ORDERS:
        return all_poles(np.float64(copysign(max(abs(r), _NEAREST[n]), r)), n, True)
    wide = np.float64(r)
    nearest = power(_ROOTS[n] * reciprocal(abs(wide), True), n + 1)
    return min(nearest, _HUGE) * two_poles(wide, n)


@jitable
def single_polygamma(x: Float, n: int, factor: Float) -> Float:
    """Return `factor * polygamma(x, n)` as a float32, for 0 < n < `ORDERS`."""
    sign, nearest = 1.0 if n & 1 else -1.0, _NEAREST[n]
    is_plain = not (x <= 0) | (x == np.inf)  # a NaN stays a NaN in the formula
    y = np.float64(nearest if abs(x) < nearest else abs(x))
    size = _positive(y + (0.0 if is_plain else 1.0), n)
    if not is_plain:
        r = x - rint(x)
        size = fused(size, -sign, _periodic(r, n))
        size = size if abs(r) > 0 else 0.0 if x > 0 else np.inf
    return pinned(np.float32(size * (sign * factor)))
