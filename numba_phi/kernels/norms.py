"""layer_norm and rms_norm, as a user would write them."""

import math
from collections.abc import Sequence

import numpy as np

from ..core import checks
from ..core.dtypes import FLOATS, HALVES
from ..core.tensor import Array
from ..fused.kernel import FusedKernel


def _axes(op: str, x: Array, shape: Sequence[int]) -> tuple[int, ...]:
    checks.dtype(op, "x", x.dtype, FLOATS)
    if not 0 < len(shape) <= x.ndim or x.shape[-len(shape) :] != shape:
        raise ValueError(
            f"{op}: the shape of x must end in normalized_shape, "
            f"got {list(x.shape)} and {list(shape)}"
        )
    return tuple(range(-len(shape), 0))


def _parameter(op: str, name: str, given: Array, shape: Sequence[int]) -> Array:
    """Take a weight or a bias that is flat, as Paddle's is, or has the normalized shape."""
    checks.dtype(op, name, given.dtype, FLOATS)
    checks.shape(op, name, given.shape, [math.prod(shape)] if given.ndim == 1 else shape)
    return given.reshape(shape)


def _scaled(
    op: str, x: Array, weight: Array, bias: Array, eps: float, shape: Sequence[int]
) -> Array:
    if not eps >= 0:
        raise ValueError(f"{op}: epsilon must not be negative, got {eps}")
    squares = (x * x).mean(_axes(op, x, shape), keepdims=True)
    y = x * (1 / np.sqrt(squares + eps))
    y = y if weight is None else y * _parameter(op, "weight", weight, shape)
    y = y if bias is None else y + _parameter(op, "bias", bias, shape)
    return y.astype(squares.dtype)  # which is that of x, or float32 under autocast


def _layer_norm(x: Array, weight: Array, bias: Array, eps: float, *shape: int) -> Array:
    axes = _axes("layer_norm", x, shape)
    for _ in range(1 if x.dtype in HALVES else 2):  # the first mean's rounding may matter
        x = x - x.mean(axes, keepdims=True)
    return _scaled("layer_norm", x, weight, bias, eps, shape)


def _rms_norm(x: Array, weight: Array, eps: float, *shape: int) -> Array:
    return _scaled("rms_norm", x, weight, None, eps, shape)


_layer_norm.__name__, _rms_norm.__name__ = "layer_norm", "rms_norm"
_LAYER_NORM, _RMS_NORM = FusedKernel(_layer_norm), FusedKernel(_rms_norm)


def _lengths(op: str, shape: int | Sequence[int]) -> list[int]:
    each = shape if isinstance(shape, list | tuple) else [shape]
    return [checks.integer(op, "each of normalized_shape", n) for n in each]


def layer_norm(
    x: Array,
    normalized_shape: int | Sequence[int],
    weight: Array = None,
    bias: Array = None,
    epsilon: float = 1e-5,
    name: str | None = None,
    *,
    out: Array = None,
) -> Array:
    """Compute `(x - mean) / sqrt(variance + epsilon) * weight + bias` over the last axes.

    The variance is the biased one. The result has the dtype of `x`, whatever that of the weight.

    >>> phi.layer_norm([[1.0, 3.0]], 2, bias=[0.0, 10.0], epsilon=0.0)
    array([[-1., 11.]])
    """
    checks.label(op := "layer_norm", name)
    epsilon = checks.real(op, "epsilon", epsilon)
    return _LAYER_NORM(x, weight, bias, epsilon, *_lengths(op, normalized_shape), out=out)


def rms_norm(
    input: Array,
    normalized_shape: int | Sequence[int],
    weight: Array = None,
    eps: float = 1e-5,
    name: str | None = None,
    *,
    out: Array = None,
) -> Array:
    """Compute `input / sqrt(mean(input ** 2) + eps) * weight` over the last axes.

    >>> phi.rms_norm([[2.0, -2.0]], 2, [1.0, 3.0], eps=0.0)
    array([[ 1., -3.]])
    """
    checks.label(op := "rms_norm", name)
    eps = checks.real(op, "eps", eps)
    return _RMS_NORM(input, weight, eps, *_lengths(op, normalized_shape), out=out)
