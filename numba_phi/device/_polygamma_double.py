"""polygamma of a float64, through the Hurwitz zeta function.

polygamma(x, n) = (-1)**(n + 1) n! zeta(n + 1, x). Low orders have a fast path for all but extreme
x. Elsewhere either factor can be out of range when the product is not, so both are held as a
mantissa and a separate exponent until the end.
"""

import itertools
import math
import operator

import numpy as np

from ..compiler.aliases import Float
from ..compiler.jit import jitable, subroutine
from ..compiler.primitives.control import accumulate, call_rarely, fold
from ..compiler.primitives.floats import frexp, fused, ldexp, polynomial, reciprocal, rint
from ._reflection import COTANGENT_ORDERS, all_poles, two_poles
from ._series import DOUBLE_STEPS, DOUBLE_TERMS, ORDERS, next_coefficient, power, power_of_two

FAST_ORDERS = 12

Scaled = tuple[Float, int]  # a mantissa and an exponent

_FACTORIALS = list(itertools.accumulate(range(1, ORDERS), operator.mul, initial=1))
_SMALL_FACTORIALS = np.array(_FACTORIALS[: FAST_ORDERS + 1], float)
_FACTORIAL_EXPONENTS = np.array([f.bit_length() for f in _FACTORIALS], np.int16)
_FACTORIAL_MANTISSAS = np.array([f / (1 << f.bit_length()) for f in _FACTORIALS])
_SHIFT = DOUBLE_TERMS - 0.5  # z - x

# ---- Low orders ----

_FAR = 256.0  # from here on the series needs no direct terms, whose product could overflow


@jitable
def _positive(x: Float, n: int) -> Float:
    """Return `|polygamma(x, n)|`. The direct terms are one fraction, so they share a division."""
    numerator, denominator = np.float64(1), power(x + (DOUBLE_TERMS - 1), n + 1)
    for k in range(DOUBLE_TERMS - 2, -1, -1):
        term = power(x + k if k else x, n + 1)
        numerator, denominator = fused(numerator, term, denominator), denominator * term
    head = numerator * reciprocal(denominator, False) * _SMALL_FACTORIALS[n]
    head, shift = (head, _SHIFT) if x < _FAR else (np.float64(0), -0.5)

    z = x + shift
    square, z_to_n = z * z, power(z, n)
    inverse = reciprocal(z_to_n * square, False)
    u, first = inverse * z_to_n, _SMALL_FACTORIALS[n - 1]
    series = polynomial(u, accumulate(next_coefficient, first, DOUBLE_STEPS, np.float64(n), 1.0))
    series = fused((z - x - shift) * (z * u), _SMALL_FACTORIALS[n], series)  # for z's rounding
    return fused(series, inverse * square, head)


@jitable
def _bounds(n: int) -> tuple[Float, Float]:
    """Between these, no product in the formula leaves the range of float64."""
    return power_of_two(-(900 // (n + 1))), power_of_two(1000 // (n + 2))


@jitable
def low_order_polygamma_positive(x: Float, n: int, factor: Float) -> tuple[Float, bool]:
    """Do as `low_order_polygamma_fast` does for x > 0, with no branch, which a CPU vectorises."""
    (smallest, largest), sign = _bounds(n), 1.0 if n & 1 else -1.0
    return _positive(x, n) * (sign * factor), not (x <= smallest) | (x >= largest)


@jitable
def low_order_polygamma_fast(x: Float, n: int, factor: Float) -> tuple[Float, bool]:
    """Return `factor * polygamma(x, n)` for 0 < n <= `FAST_ORDERS`, and whether it holds at x."""
    smallest, largest = _bounds(n)
    is_exact = is_plain = not (x <= smallest) | (x >= largest)  # a NaN stays a NaN in the formula
    sign, size = 1.0 if n & 1 else -1.0, _positive(x if is_plain else 1 - x, n)
    if not is_plain:
        r = x - rint(x)
        size = fused(size, -sign, all_poles(r, n, False))
        size = size if abs(r) > 0 else 0.0 if x > 0 else np.inf
        is_exact = (x < -smallest) | (x == 0) | (x == np.inf)
    return size * (sign * factor), is_exact


@jitable
def _times(size: Float, exponent: int, factor: Float) -> Float:
    """Return `size * 2**exponent * factor`, which overflows only if the whole product does."""
    mantissa, factor_exponent = frexp(factor)
    return ldexp(size * mantissa, exponent + factor_exponent)


@jitable
def low_order_polygamma(x: Float, n: int, factor: Float) -> Float:
    """Return `factor * polygamma(x, n)` for 0 < n <= `FAST_ORDERS` and every x."""
    value, is_exact = low_order_polygamma_fast(x, n, factor)
    if is_exact:
        return value
    # A huge x leaves only the term (n - 1)! / x**n, and a tiny one only n! / x**(n + 1).
    mantissa, exponent = frexp(x)
    size = _SMALL_FACTORIALS[n - 1] * reciprocal(power(mantissa, n), False)
    size, degree = (size, n) if x > 1 else (size * n * reciprocal(mantissa, False), n + 1)
    return _times(size, -exponent * degree, (1.0 if n & 1 else -1.0) * factor)


# ---- High orders ----

_STEPS = (1.0,) * (DOUBLE_TERMS - 2)  # these lead from x + 1 to the last direct term
_HUGE = 2.0**1000


@jitable
def _split(x: Float) -> Scaled:
    """Split x > 0 so that every power of the mantissa, up to `ORDERS`, is within 2**512 of 1."""
    mantissa, exponent = frexp(x)
    return (2 * mantissa, exponent - 1) if mantissa < math.sqrt(0.5) else (mantissa, exponent)


@jitable
def _add_step(base: Float, step: float, unit: Float) -> Float:
    return fused(unit, step, base)


@jitable
def _add_inverse(total: Float, term: Float) -> Float:
    return total + reciprocal(min(term, _HUGE), False)


@jitable
def _scaled_positive(x: Float, n: int) -> Scaled:
    """Return zeta(n + 1, x) for finite x > 0, summed in units of x's power of two."""
    mantissa, exponent = _split(x)
    unit = power_of_two(max(min(-exponent, 64), -200))  # beyond these, one term is all there is
    # The later terms start from x rounded as z is, which makes all their sums exact.
    z = fused(unit, _SHIFT, mantissa)
    second, order = fused(unit, 1 - _SHIFT, z), np.float64(n)
    powers = power((mantissa, *accumulate(_add_step, second, _STEPS, unit), z), n + 1)
    ratio = unit * reciprocal(z, False)
    series = accumulate(next_coefficient, 1 / order, DOUBLE_STEPS, order, 1.0)
    tail = polynomial(ratio * ratio, series) * z * reciprocal(min(powers[-1], _HUGE), False)
    later = fused(fold(_add_inverse, np.float64(0), powers[-2:0:-1]), unit, tail)
    rounding = fused(unit, -_SHIFT, z - mantissa) * reciprocal(second, True)
    later = fused(later * rounding, order + 1, later)
    total = fused(reciprocal(powers[0], False), unit, later)
    return total, max(-exponent - 64, 0) - exponent * n


@jitable
def _scaled_periodic(r: Float, n: int) -> Scaled:
    """Return n! times the sum over all poles."""
    if n <= COTANGENT_ORDERS and abs(r) > power_of_two(-(800 // (n + 1))):
        return all_poles(r, n, False), 0
    mantissa, exponent = _split(abs(r))
    nearest = _FACTORIAL_MANTISSAS[n] * reciprocal(power(mantissa, n + 1), False)
    return nearest * two_poles(r, n), int(_FACTORIAL_EXPONENTS[n]) - exponent * (n + 1)


@jitable
def high_order_polygamma(x: Float, n: int, factor: Float) -> Float:
    """Return `factor * polygamma(x, n)` for `FAST_ORDERS` < n < `ORDERS`."""
    sign, r = 1.0 if n & 1 else -1.0, x - rint(x)
    if not (0 < x < np.inf or abs(r) > 0):
        return (np.inf if x <= 0 else 0.0 if x > 0 else x) * (sign * factor)
    size, exponent = _scaled_positive(x if x > 0 else 1 - x, n)
    size, exponent = size * _FACTORIAL_MANTISSAS[n], exponent + int(_FACTORIAL_EXPONENTS[n])
    if x < 0:  # the periodic part is the larger, except within a few ulp of its zeros
        periodic, larger = _scaled_periodic(r, n)
        larger = larger if periodic else exponent
        size, exponent = fused(ldexp(size, exponent - larger), -sign, periodic), larger
    return _times(size, exponent, sign * factor)


@subroutine
def _out_of_line(x: Float, n: int, factor: Float) -> Float:
    return high_order_polygamma(x, n, factor)


@jitable
def double_polygamma(x: Float, n: int, factor: Float) -> Float:
    """Return `factor * polygamma(x, n)` for 0 < n < `ORDERS`, where n may vary at run time."""
    if n <= FAST_ORDERS:
        return low_order_polygamma(x, n, factor)
    return call_rarely(_out_of_line, x, n, np.float64(factor))
