"""softmax and log_softmax, as a user would write them.

PHI's CPU kernel clips `x - max` at -64, and this one does not: a masked element gets exactly 0.
"""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..core import checks
from ..core.dtypes import FLOATS
from ..core.tensor import Array
from ..fused.kernel import FusedKernel


def shifted(
    op: str, x: Array, axis: int, dtype: DTypeLike | None = None
) -> tuple[Array, Array, int]:
    """Return `x`, the largest element of each of its rows, and their axis."""
    x = x if dtype is None else x.astype(dtype)
    checks.dtype(op, "x", x.dtype, FLOATS)
    axis = checks.axis(op, "axis", int(axis), max(x.ndim, 1))
    along: Any = axis if x.ndim else None
    return x, x.max(along, keepdims=True) if x.size else x.sum(along, keepdims=True), along


def _softmax(x: Array, axis: int, dtype: DTypeLike) -> Array:
    x, top, axis = shifted("softmax", x, axis, dtype)
    powers = np.exp(x - top)
    return powers * (1 / powers.sum(axis, keepdims=True))


def _log_softmax(x: Array, axis: int, dtype: DTypeLike) -> Array:
    x, top, axis = shifted("log_softmax", x, axis, dtype)
    return x - top - np.log(np.exp(x - top).sum(axis, keepdims=True))


_softmax.__name__, _log_softmax.__name__ = "softmax", "log_softmax"
_SOFTMAX, _LOG_SOFTMAX = FusedKernel(_softmax), FusedKernel(_log_softmax)


def softmax(
    x: Array,
    axis: int = -1,
    dtype: DTypeLike | None = None,
    name: str | None = None,
    *,
    out: Array = None,
) -> Array:
    """Compute `exp(x) / exp(x).sum(axis)`, after any cast to `dtype`.

    A row that has NaN or +inf, or only -inf, is all NaN.

    >>> phi.softmax([0.0, 0.0, -np.inf])
    array([0.5, 0.5, 0. ])
    """
    checks.label("softmax", name)
    return _SOFTMAX(x, checks.integer("softmax", "axis", axis), dtype, out=out)


def log_softmax(
    x: Array,
    axis: int = -1,
    dtype: DTypeLike | None = None,
    name: str | None = None,
    *,
    out: Array = None,
) -> Array:
    """Compute the logarithm of `softmax`, which stays finite where that has underflowed.

    >>> phi.log_softmax([0.0, -1000.0])
    array([    0., -1000.])
    """
    checks.label("log_softmax", name)
    return _LOG_SOFTMAX(x, checks.integer("log_softmax", "axis", axis), dtype, out=out)
