"""softmax and log_softmax, as a user would write them.

PHI's CPU kernel clips `x - max` at -64, and this one does not: a masked element gets exactly 0.
"""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..fused.kernel import FusedKernel

Array = Any
_FLOATS = "float16", "bfloat16", "float32", "float64"


def _shifted(op: str, x: Array, axis: int, dtype: DTypeLike | None) -> tuple[Array, Any]:
    """Return `x` less the largest element of each of its rows, and their axis."""
    x, rank = x if dtype is None else x.astype(dtype), max(x.ndim, 1)
    if x.dtype.name not in _FLOATS:
        raise TypeError(f"{op}: the dtype of x must be one of {', '.join(_FLOATS)}, got {x.dtype}")
    if isinstance(axis, bool) or not isinstance(axis, int | np.integer):
        raise TypeError(f"{op}: axis must be an integer, got {axis!r}")
    if not -rank <= axis < rank:
        raise ValueError(f"{op}: axis must be in [{-rank}, {rank}), got {axis}")
    along = axis if x.ndim else None
    return x - x.max(along, keepdims=True) if x.size else x, along


def _softmax(x: Array, axis: int, dtype: DTypeLike) -> Array:
    x, axis = _shifted("softmax", x, axis, dtype)
    powers = np.exp(x)
    return powers * (1 / powers.sum(axis, keepdims=True))


def _log_softmax(x: Array, axis: int, dtype: DTypeLike) -> Array:
    x, axis = _shifted("log_softmax", x, axis, dtype)
    return x - np.log(np.exp(x).sum(axis, keepdims=True))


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
    return _SOFTMAX(x, axis, dtype, out=out)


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
    return _LOG_SOFTMAX(x, axis, dtype, out=out)
