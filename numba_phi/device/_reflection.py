"""The periodic part of polygamma, which carries its values from 1 - x over to a negative x.

With s = n + 1, and r the offset of x from the nearest integer (DLMF 5.5.4 and 5.15.6):

    digamma(x)    = digamma(1 - x) - pi cot(pi r)
    n! zeta(s, x) = n! (sum over all integers k of (r + k)**-s) - (-1)**s n! zeta(s, 1 - x)

The sum over all poles is a derivative of the cotangent, and so a polynomial in it. At high orders,
only the two nearest poles matter.
"""

from fractions import Fraction

import numpy as np

from ..compiler.aliases import Float
from ..compiler.jit import jitable
from ..compiler.primitives.control import fold
from ..compiler.primitives.floats import copysign, fused, polynomial, reciprocal, unfused_product

COTANGENT_ORDERS = 32  # above this order, the third pole adds less than 1e-16

# These are fits of (pi r cot(pi r) / (1 - 4 r**2) - 1) / r**2, in powers of r**2 for
# |r| <= 1/2. They leave relative errors of 9e-10 and 4e-17 in the cotangent. The first has
# coefficients of 21 bits, which fit inside a GPU's instructions and so need no registers.
_SINGLE_FIT = tuple(
    k / 2**21 for k in (1489254, 1417465, 1401378, 1419949, 1207876, 2419620, -1690555, 5911088)
)
_DOUBLE_FIT = (
    0.710131866303547, 0.6758809977921142, 0.6688378671463836, 0.6671967617297753,
    0.6667975930638937, 0.666708249422339, 0.6664929756568403, 0.669170110853051,
    0.642872739218587, 0.8243652456199546, -0.05444251798698222, 2.8673076278603067,
    -3.484323181804111, 4.6457642455156725,
)  # fmt: skip
_PI = Fraction("3.1415926535897932384626433832795")


def _derivative_table() -> np.ndarray:
    """Tabulate (-1)**n times derivative n of c = pi cot(pi r), using dc/dr = -(pi**2 + c**2).

    Row n has the coefficients in powers of c**2, with a factor c left out for even n.
    """
    table, integers = np.zeros((COTANGENT_ORDERS + 1, COTANGENT_ORDERS // 2 + 1)), [0, 1]
    for n, row in enumerate(table):
        for k in range(n + 1, -1, -2):
            row[k // 2] = integers[k] * _PI ** (n + 1 - k)
        slopes = [k * integer for k, integer in enumerate(integers)][1:]
        integers = [a + b for a, b in zip([*slopes, 0, 0], [0, 0, *slopes], strict=True)]
    return table


_DERIVATIVES = _derivative_table()
_DEGREES = tuple(reversed(range(COTANGENT_ORDERS // 2)))


@jitable
def cotangent(r: Float, single: bool) -> Float:
    """Return `pi cot(pi r)` for a normal |r| <= 1/2, to float32's accuracy only if `single`.

    The relative error stays small at the zero, r = 1/2.
    """
    square, size = r * r, abs(r)
    fit = polynomial(square, _SINGLE_FIT) if single else polynomial(square, _DOUBLE_FIT)
    zero_at_half = fused(size, -2, 1) * fused(size, 2, 1)
    return zero_at_half * fused(r, fit, reciprocal(r, single))


@jitable
def _horner_step(total: Float, degree: int, square: Float, n: int) -> Float:
    return fused(total, square, _DERIVATIVES[n, degree]) if 2 * degree < n else total


@jitable
def all_poles(r: Float, n: int, single: bool) -> Float:
    """Return n! times the sum over all poles, for a float64 r and n up to `COTANGENT_ORDERS`."""
    c = cotangent(r, single)
    total = fold(_horner_step, _DERIVATIVES[n, (n + 1) >> 1], _DEGREES, c * c, n)
    return total if n & 1 else unfused_product(total, c)


@jitable
def two_poles(r: Float, n: int) -> Float:
    """Return the sum over the two nearest poles, divided by `|r|**-(n + 1)`, for a float64 r.

    The second pole's share q**(n + 1) is held as its gap below 1, since near r = 1/2 the two
    poles cancel for even n.
    """
    step = unfused_product(fused(abs(r), -2, 1), reciprocal(1 - abs(r), False))
    gap, bits = np.float64(0), n + 1
    while bits:
        if bits & 1:
            gap = fused(step, 1 - gap, gap)
        step, bits = fused(step, 1 - step, step), bits >> 1
    return 2 - gap if n & 1 else copysign(gap, r)
