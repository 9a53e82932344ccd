"""layer_norm and rms_norm, as a user would write them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..fused.kernel import FusedKernel

Array = Any
_FLOATS = "float16", "bfloat16", "float32", "float64"


def _check_dtype(op: str, name: str, x: Array) -> None:
    if x.dtype.name not in _FLOATS:
        choice = ", ".join(_FLOATS)
        raise TypeError(f"{op}: the dtype of {name} must be one of {choice}, got {x.dtype}")


def _axes(op: str, x: Array, shape: Sequence[int]) -> tuple[int, ...]:
    _check_dtype(op, "x", x)
    if not all(isinstance(n, int | np.integer) for n in shape):
        raise TypeError(f"{op}: normalized_shape must hold integers, got {list(shape)}")
    if not 0 < len(shape) <= x.ndim or x.shape[-len(shape) :] != shape:
        raise ValueError(
            f"{op}: the shape of x must end in normalized_shape, "
            f"got {list(x.shape)} and {list(shape)}"
        )
    return tuple(range(-len(shape), 0))


def _parameter(op: str, name: str, given: Array, shape: Sequence[int]) -> Array:
    """Take a weight or a bias that is flat, as Paddle's is, or has the normalized shape."""
    _check_dtype(op, name, given)
    if given.shape != (wanted := (math.prod(shape),) if given.ndim == 1 else shape):
        raise ValueError(f"{op}: {name} must have shape {list(wanted)}, got {list(given.shape)}")
    return given.reshape(shape)


def _scaled(
    op: str, x: Array, weight: Array, bias: Array, eps: float, shape: Sequence[int]
) -> Array:
    if isinstance(eps, bool) or not isinstance(eps, int | float | np.integer):
        raise TypeError(f"{op}: epsilon must be a real number, got {eps!r}")
    if not eps >= 0:
        raise ValueError(f"{op}: epsilon must not be negative, got {eps}")
    squares = (x * x).mean(_axes(op, x, shape), keepdims=True)
    y = x * (1 / np.sqrt(squares + eps))
    y = y if weight is None else y * _parameter(op, "weight", weight, shape)
    y = y if bias is None else y + _parameter(op, "bias", bias, shape)
    return y.astype(squares.dtype)  # which is that of x, or float32 under autocast


def _layer_norm(x: Array, weight: Array, bias: Array, eps: float, *shape: int) -> Array:
    axes = _axes("layer_norm", x, shape)
    for _ in range(1 if x.itemsize == 2 else 2):  # the first mean's rounding may matter
        x = x - x.mean(axes, keepdims=True)
    return _scaled("layer_norm", x, weight, bias, eps, shape)


def _rms_norm(x: Array, weight: Array, eps: float, *shape: int) -> Array:
    return _scaled("rms_norm", x, weight, None, eps, shape)


_layer_norm.__name__, _rms_norm.__name__ = "layer_norm", "rms_norm"
_LAYER_NORM, _RMS_NORM = FusedKernel(_layer_norm), FusedKernel(_rms_norm)


def _lengths(shape: Any) -> Sequence[int]:
    return shape if isinstance(shape, list | tuple) else [shape]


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
    return _LAYER_NORM(x, weight, bias, epsilon, *_lengths(normalized_shape), out=out)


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
    return _RMS_NORM(input, weight, eps, *_lengths(normalized_shape), out=out)
