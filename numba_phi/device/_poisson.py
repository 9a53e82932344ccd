"""The exact quantile of the Poisson distribution.

The fast path, mostly in float32, gives an answer together with a bound on its own error. Only when
`u` is too near a step of the CDF for that bound does the slow path decide, in float64.
The idea is M. Giles's, from "Algorithm 955: approximation of the
inverse Poisson cumulative distribution function" (ACM TOMS, 2016).
"""

import math
from typing import NamedTuple

import numpy as np

from ..compiler.aliases import Float, Int
from ..compiler.jit import device_function, jitable, subroutine
from ..compiler.primitives.control import call_rarely, fold, fold_while
from ..compiler.primitives.floats import (
    as_float,
    exp,
    fast_exp2,
    fast_rsqrt,
    float32_bits,
    floor,
    fused,
    like,
    log1p,
    polynomial,
    reciprocal,
    sqrt,
)
from ..compiler.rules import scalars
from ..compiler.rules.chain_rule import OWN_RULES, PARTIALS
from ..compiler.rules.rules import Rule
from ._normal import double_normal_quantile_fast, normal_quantile, normal_quantile_fast

LARGE_RATE = 10.0
_HUGE_RATE = 2.0**20  # from here on, a short expansion in float64 can settle what float32 cannot
_DOUBLE_RATE = 2.0**28  # from here on, float32 would too often be unsure to be worth trying
_VAST_RATE = 2.0**120  # from here on, every sample rounds to its rate

# ---- Small rates: sum the CDF ----

_INVERSE_FACTORIALS = tuple(
    tuple(np.float32(1 / math.factorial(k)) for k in range(first, first + 4))
    for first in range(1, 33, 4)
)
_MINUS_LOG2_E = np.float32(-1 / math.log(2))
_SUM_ERROR = np.float32(3e-6)  # up to 1e-6 each from the exponential, the powers and the sums


class _Sum(NamedTuple):
    """The CDF, summed up to some k."""

    power: Float  # exp(-rate) * rate**k
    gap: Float  # the CDF minus u
    steps: Int  # how many of the earlier gaps were negative
    nearest: Float  # the smallest magnitude of any gap


@jitable
def _add_term(state: _Sum, inverse_factorial: Float, rate: Float) -> _Sum:
    """Add the next probability, and count the last step from the sign bit of its gap."""
    power, gap, steps, nearest = state
    steps = np.int32(steps - (float32_bits(gap) >> 31))
    power *= rate
    gap += power * inverse_factorial
    return _Sum(power, gap, steps, min(nearest, abs(gap)))


@jitable
def _add_terms(state: _Sum, inverse_factorials: tuple[Float, ...], rate: Float) -> _Sum:
    return fold(_add_term, state, inverse_factorials, rate)


@jitable
def _is_below(state: _Sum) -> bool:
    return state.gap < np.float32(0)


@jitable
def _by_sum_fast(u: Float, rate: Float) -> tuple[Float, bool]:
    single = np.float32(rate)
    first = fast_exp2(single * _MINUS_LOG2_E)
    gap = first - np.float32(u)
    state = _Sum(first, gap, np.int32(0), abs(gap))
    _, gap, steps, nearest = fold_while(_is_below, _add_terms, state, _INVERSE_FACTORIALS, single)
    return like(rate, steps), min(gap, nearest) > _SUM_ERROR


# ---- Large rates: expand about the normal quantile w ----

# The sample is the floor of the x that solves Q(x, rate) = u, with Q the upper incomplete gamma
# function. Inverting the Cornish-Fisher series of the gamma distribution gives
# x = rate + sqrt(rate) w + the sum of T_m(w) / rate**(m/2). These are the coefficients of T_m in
# powers of w**2, with a factor w left out for odd m. Giles gives the first two.
_T0 = 1 / 3, 1 / 6
_T1 = -1 / 36, -1 / 72
_T2 = -8 / 405, 7 / 810, 1 / 270
_T3 = 671 / 38880, -137 / 38880, -23 / 17280
_T4 = -16 / 25515, -5189 / 408240, 5 / 3024, 19 / 34020


@jitable
def expansion(w: Float, root: Float, inverse_root: Float) -> tuple[Float, Float]:
    """Return `x - rate` and a bound on the series' error. Errors reach 0.85 of that bound."""
    square, odd, even = w * w, w * inverse_root, inverse_root * inverse_root
    later = polynomial(square, _T2) + odd * polynomial(square, _T3) + even * polynomial(square, _T4)
    correction = polynomial(square, _T0) + odd * polynomial(square, _T1) + even * later
    size = like(w, 0.025) + like(w, 0.001) * abs(w) * square * square * square
    return root * w + correction, size * even * even * inverse_root


@jitable
def _is_clear(position: Float, error: Float) -> bool:
    """Return whether no integer lies within `error` of `position`. A NaN gives False."""
    half = like(position, 0.5)
    return abs(position - floor(position) - half) < half - error


@jitable
def _by_expansion_fast(u: Float, rate: Float) -> tuple[Float, bool]:
    w, is_valid = normal_quantile_fast(u)
    single, whole = np.float32(rate), floor(rate)
    inverse_root = fast_rsqrt(single)
    excess, error = expansion(w, single * inverse_root, inverse_root)
    position = excess + np.float32(rate - whole)
    error += np.float32(1e-6) * abs(excess) + np.float32(4e-6)  # all that float32 rounds away
    return whole + like(rate, floor(position)), is_valid & _is_clear(position, error)


@jitable
def _by_double_expansion(u: Float, rate: Float) -> tuple[Float, bool]:
    """Expand for a huge rate, where only the term `sqrt(rate) * w` needs float64.

    Where this result holds, the slow path would give the same one.
    """
    w, is_valid = double_normal_quantile_fast(u)
    wide, whole = np.float64(rate), np.float64(floor(rate))
    single, inverse_root = np.float32(w), fast_rsqrt(np.float32(rate))
    square, odd = single * single, single * inverse_root
    correction = polynomial(square, _T0) + odd * polynomial(square, _T1)
    root, half = wide * inverse_root, 0.5 * np.float64(inverse_root)
    for _ in range(2):  # Newton's method
        root = fused(fused(root, -root, wide), half, root)
    position = fused(root, w, correction + (wide - whole))
    error = 1e-5 + 2e-12 * root  # of the correction, and of w both here and in the slow path
    low, high = whole + floor(position - error), whole + floor(position + error)
    return like(rate, low), is_valid & (low == high)  # above 2**53, two counts may round alike


@jitable
def poisson_quantile_fast(u: Float, rate: Float) -> tuple[Float, bool]:
    """Return a sample in the type of `rate`, and whether it is certain to be the exact one.

    Each method is inlined once for each lane. A second copy of one costs up to a third more time.
    """
    if (rate >= like(rate, LARGE_RATE)) & (rate < like(rate, _DOUBLE_RATE)):
        sample, is_exact = _by_expansion_fast(u, rate)
        if is_exact:
            return sample, True
    elif (rate >= like(rate, 0)) & (rate < like(rate, LARGE_RATE)):
        return _by_sum_fast(u, rate)
    if (rate >= like(rate, _HUGE_RATE)) & (rate < like(rate, _VAST_RATE)):
        return _by_double_expansion(u, rate)
    is_special = not (rate >= 0) & (rate < like(rate, _VAST_RATE))
    return rate if rate > 0 else like(rate, np.nan), is_special & (u > 0) & (u < 1)


# ---- The slow path ----

_STIRLING = 1 / 12, -1 / 360, 1 / 1260  # of ln k!, in odd powers of 1/k (DLMF 5.11.1)


@jitable
def _probability_of_mode(rate: Float) -> Float:
    mode = floor(rate)
    if mode < 32:
        power, factorial = exp(-rate), 1.0
        for k in range(1, int(mode) + 1):
            power, factorial = power * rate, factorial * k
        return power / factorial
    exponent = mode * log1p((rate - mode) / mode) - (rate - mode)
    return exp(exponent - polynomial(1 / (mode * mode), _STIRLING) / mode) / sqrt(
        2 * math.pi * mode
    )


@jitable
def _exact_by_sum(u: Float, rate: Float) -> Float:
    """Walk from the mode out to where the nearer tail is negligible, then add it up inwards."""
    k, p, inverse = floor(rate), _probability_of_mode(rate), 1 / rate
    tail = max(min(u, 1.0 - u), 1e-290)
    if u <= 0.5:
        while k > 0 and p > 1e-14 * tail:
            p, k = p * k * inverse, k - 1
        total = p
        while total < tail:
            p, k = p * rate * reciprocal(k + 1, False), k + 1
            total += p
        return k
    while p > 1e-14 * tail:
        p, k = p * rate * reciprocal(k + 1, False), k + 1
    total = p
    while total <= tail and k > 0:
        p, k = p * k * inverse, k - 1
        total += p
    return k


@subroutine
def _exact(u: Float, rate: Float) -> Float:
    if not (rate >= 0 and 0 <= u <= 1):
        return np.float64(np.nan)
    if rate < 2.0**-54 or u == 0:  # no float64 below 1 is above exp(-rate)
        return np.float64(0)
    if rate == np.inf or u == 1:
        return np.float64(np.inf)
    if rate >= LARGE_RATE:
        root, whole = sqrt(rate), floor(rate)
        excess, error = expansion(normal_quantile(u), root, 1 / root)
        position = excess + (rate - whole)
        # The second test keeps sums short: such an error moves u by less than 1e-10 of its tail.
        is_exact = _is_clear(position, error) or error < 1e-12 * root
        if is_exact and whole + position >= LARGE_RATE:  # nearer to 0, the bound can fail
            return whole + floor(position)
    return _exact_by_sum(u, rate)


@device_function
def poisson_quantile(u: Float, rate: Float) -> Float:
    """Return the smallest k with `P(X <= k) >= u` for `X ~ Poisson(rate)`, where `0 < u < 1`.

    The result is a float32 if `rate` is, and otherwise a float64. Within `1e-10 * min(u, 1 - u)`
    of a step of the CDF, it may be either side. A negative or NaN rate gives NaN.

    >>> float(phi.device.poisson_quantile(0.5, 1000.0))
    1000.0
    """
    probability, mean = np.float64(u), as_float(rate)
    sample, is_exact = poisson_quantile_fast(probability, mean)
    if is_exact:
        return sample
    return like(mean, call_rarely(_exact, probability, np.float64(mean)))


# In the derivative of a user's body, a sample is a step function of u and of the rate.
_in_a_tuple = jitable(lambda u, rate: (poisson_quantile(u, rate),))
OWN_RULES[poisson_quantile] = Rule(lambda u, rate: scalars.library(_in_a_tuple, u, rate)[0])
PARTIALS[poisson_quantile] = lambda y, u, rate: 0
