"""The quantile of the standard normal distribution, rough and exact."""

import math
from typing import Any

import numpy as np

from ..backends.jit import jitable
from ..backends.primitives.floats import erfc, exp, fast_log2, log, polynomial, sqrt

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
_ROOT_TWO_PI = math.sqrt(2 * math.pi)


@jitable
def rough_normal_quantile(u: Any) -> tuple[Any, bool]:
    """A float32, and whether it is valid: that takes `min(u, 1 - u)` above 3.9e-6."""
    centred = 2.0 * u - 1.0
    depth = -fast_log2(np.float32(1.0 - centred * centred))
    return np.float32(centred) * polynomial(depth - _FIT_CENTRE, _FIT), depth < _FIT_END


@jitable
def normal_quantile(u: Any) -> Any:
    """A float64 within 1e-12, by Newton's method on the logarithm of the nearer tail."""
    tail = np.float64(max(min(u, 1.0 - u), 1e-300))
    guess, is_valid = rough_normal_quantile(tail)
    w = np.float64(guess) if is_valid else -sqrt(-2.0 * log(tail))
    for _ in range(10):
        cdf = 0.5 * erfc(-w * math.sqrt(0.5))
        step = log(cdf / tail) * cdf * _ROOT_TWO_PI * exp(0.5 * w * w)
        w -= step
        if abs(step) < 1e-6:  # the error is now below half its square
            break
    return w if u < 0.5 else -w
