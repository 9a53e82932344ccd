"""The quantile of the standard normal distribution, at three levels of accuracy."""

import math

import numpy as np

from ..compiler.aliases import Float
from ..compiler.jit import jitable
from ..compiler.primitives.floats import (
    erfc,
    exp,
    fast_log2,
    fused,
    log,
    polynomial,
    reciprocal,
    sqrt,
)
from ._logarithm import log1p_fast

# With L = -log2(4 u (1 - u)), the quantile over 2u - 1 is smooth in L, as M. Giles observed in
# "Approximating the erfinv function" (2011). These are the coefficients, in powers of L - 6, of
# a least-squares fit on Chebyshev points of 0 <= L <= 16. Its relative error is 4e-8.
_FIT = (
    2.6797619,
    0.221583777,
    -0.00496077058,
    -6.22352004e-05,
    3.48729111e-05,
    -3.39823471e-06,
    1.01928328e-07,
    1.57858328e-08,
    -2.26437671e-09,
    7.86245706e-11,
    7.84530937e-12,
    -8.57857989e-13,
    2.45279815e-14,
)
_FIT_CENTRE, _FIT_END = np.float32(6), np.float32(16)

# This is a Chebyshev fit over the same range, with L as a natural logarithm and in powers of
# L - 5.5. Its error is 6e-14.
_DOUBLE_FIT = (
    3.089868750665469, 0.29211860515836485, -0.00990208152023657,
    0.0003002990479958842, 4.264786217873317e-05, -1.0811358961042787e-05,
    1.2485686590785518e-06, -5.978250267280103e-08, -7.0993477284676205e-09,
    1.9059902249823327e-09, -2.0066681918437943e-10, 5.460621100096327e-12,
    1.8531575161049976e-12, -3.55719078827473e-13, 2.901747418307517e-14,
    1.3036266241381288e-16, -3.653079679602554e-16, 6.682373903595181e-17,
    -7.388361466474764e-18, -2.866304859125956e-19, 2.0534489021832207e-19,
    -1.312587472952941e-20, -1.9233265790286214e-21, 2.0716557882747418e-22,
    6.905704475171586e-24, -1.008108779911616e-24,
)  # fmt: skip
_ROOT_TWO_PI = math.sqrt(2 * math.pi)


@jitable
def normal_quantile_fast(u: Float) -> tuple[Float, bool]:
    """Return a float32, and whether it is valid, which takes `min(u, 1 - u)` above 3.9e-6."""
    centred = 2.0 * u - 1.0
    depth = -fast_log2(np.float32(1.0 - centred * centred))
    return np.float32(centred) * polynomial(depth - _FIT_CENTRE, _FIT), depth < _FIT_END


@jitable
def double_normal_quantile_fast(u: Float) -> tuple[Float, bool]:
    """Return a float64 within 1e-13 and whether it is valid, over the same range of u."""
    centred, product = fused(u, 2, -1), 4.0 * u * (1.0 - u)
    depth = log1p_fast(centred * centred * reciprocal(product, False))
    return centred * polynomial(depth - 5.5, _DOUBLE_FIT), product > 2.0**-16


@jitable
def normal_quantile(u: Float) -> Float:
    """Return a float64 within 1e-12, by Newton's method on the logarithm of the nearer tail."""
    tail = np.float64(max(min(u, 1.0 - u), 1e-300))
    guess, is_valid = normal_quantile_fast(tail)
    w = np.float64(guess) if is_valid else -sqrt(-2.0 * log(tail))
    for _ in range(10):
        cdf = 0.5 * erfc(-w * math.sqrt(0.5))
        step = log(cdf / tail) * cdf * _ROOT_TWO_PI * exp(0.5 * w * w)
        w -= step
        if abs(step) < 1e-6:  # the error is now below half its square
            break
    return w if u < 0.5 else -w
