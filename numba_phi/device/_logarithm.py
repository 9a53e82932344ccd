"""A logarithm without branches or calls, so that a warp stays together and a CPU can vectorise."""

import math

from ..compiler.aliases import Float
from ..compiler.jit import jitable
from ..compiler.primitives.floats import binade, fused, is_single, like, polynomial, reciprocal

# With s = f / (2 + f), ln(1 + f) is 2 atanh(s) (DLMF 4.6.4). These are its coefficients after 2s.
_DOUBLE_SERIES = tuple(2 / k for k in range(3, 21, 2))
_SINGLE_SERIES = _DOUBLE_SERIES[:4]
_ROOT_TWO, _LOG_TWO = math.sqrt(2), math.log(2)


@jitable
def log1p_fast(x: Float) -> Float:
    """Return `ln(1 + x)` within 1.5 ulp, for x from -0.5 to an eighth of the largest float."""
    exponent, scale = binade(fused(x, _ROOT_TWO, _ROOT_TWO))
    f = fused(x, scale, scale - like(x, 1))  # 1 + f is now within a factor of sqrt(2) of 1
    s = f * reciprocal(f + like(x, 2), is_single(x))
    square = s * s
    rest = (
        polynomial(square, _SINGLE_SERIES) if is_single(x) else polynomial(square, _DOUBLE_SERIES)
    )
    # Since 2s = f - s f, the rounding errors of s reach only the smaller term.
    return fused(exponent, _LOG_TWO, fused(s, fused(square, rest, -f), f))
