"""polygamma for any order, in the precision of its argument."""

import math

import numpy as np

from ..compiler.aliases import Float
from ..compiler.jit import device_function, jitable
from ..compiler.primitives.control import by_precision
from ..compiler.primitives.floats import as_float, like
from ..compiler.primitives.integers import order
from ..compiler.rules import scalars
from ..compiler.rules.chain_rule import OWN_RULES, PARTIALS, Summand, apply
from ..compiler.rules.rules import Rule
from ._digamma import digamma
from ._polygamma_double import double_polygamma
from ._polygamma_single import single_polygamma
from ._series import ORDERS


@jitable
def polygamma_times(x: Float, n: int, factor: Float) -> Float:
    """Return `factor * polygamma(x, n)` for n > 0, even where polygamma alone is out of range."""
    if not 0 < n < ORDERS:
        return like(x, np.nan)
    return by_precision(single_polygamma, double_polygamma, x, n, factor)


@device_function
def polygamma(x: Float, n: int) -> Float:
    """Return the n-th derivative of digamma at x: a float32 if x is, and otherwise a float64.

    The order must be an integer, and one outside 0 to 1023 gives NaN. An order that is a constant
    compiles to the fastest code.

    >>> round(float(phi.device.polygamma(1.0, 1)), 12)  # pi**2 / 6
    1.644934066848
    """
    n = order(n)
    return polygamma_times(as_float(x), n, 1.0) if n else digamma(as_float(x))


# ---- In the derivative of a user's body ----


@jitable
def _in_a_tuple(x: Float, n: int) -> tuple[Float]:
    return (polygamma(x, n),)


def _rule(x: scalars.Scalar, n: scalars.Scalar) -> scalars.Scalar:
    return scalars.library(_in_a_tuple, x, n)[0]


def _digamma_of(x: Summand) -> Summand:
    return apply(polygamma, x, Summand(scalars.constant(0, scalars.INT64)))


OWN_RULES[polygamma] = Rule(_rule)
PARTIALS[polygamma] = lambda y, x, n: apply(polygamma, x, n.given + 1)
PARTIALS[math.lgamma] = lambda y, x: _digamma_of(x)
PARTIALS[math.gamma] = lambda y, x: y * _digamma_of(x)
