"""cross_entropy, as a user would write it. No pass stores the probabilities."""

from typing import Any

import numpy as np

from ..fused.kernel import FusedKernel

Array = Any
_FLOATS = "float16", "bfloat16", "float32", "float64"
_OP = "cross_entropy"


def _check(name: str, x: Array, shape: tuple[int, ...], is_float: bool = True) -> None:
    if not (x.dtype.name in _FLOATS if is_float else x.dtype.kind in "iu"):
        kind = "a float" if is_float else "an integer"
        raise TypeError(f"{_OP}: the dtype of {name} must be {kind} type, got {x.dtype}")
    if x.shape != shape:
        raise ValueError(f"{_OP}: {name} must have shape {list(shape)}, got {list(x.shape)}")


def _check_options(rank: int, reduction: str, smoothing: float, **options: Any) -> None:
    for name in "axis", "ignore_index":
        if isinstance(x := options[name], bool) or not isinstance(x, int | np.integer):
            raise TypeError(f"{_OP}: {name} must be an integer, got {x!r}")
    for name in "soft_label", "use_softmax":
        if options[name] not in (False, True):
            raise TypeError(f"{_OP}: {name} must be True or False, got {options[name]!r}")
    if not -rank <= options["axis"] < rank:
        raise ValueError(f"{_OP}: axis must be in [{-rank}, {rank}), got {options['axis']}")
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"{_OP}: reduction must be mean, sum or none, got {reduction!r}")
    if not (isinstance(smoothing, int | float) and 0 <= smoothing <= 1):
        raise ValueError(f"{_OP}: label_smoothing must be from 0 to 1, got {smoothing!r}")


def _top(x: Array) -> Array:
    return x.max(-1, keepdims=True) if x.size else x.sum(-1, keepdims=True)


def _logarithms(x: Array, use_softmax: bool) -> Array:
    if not use_softmax:
        return np.log(x)
    x = x - _top(x)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def _hard(x: Array, label: Array, use_softmax: bool) -> Array:
    """Sum the other classes apart, so that a confident row keeps its tiny loss and gradient."""
    own = np.take_along_axis(x, label, -1)
    if not use_softmax:
        return -np.log(own)
    top = _top(x)
    others = np.where(np.arange(x.shape[-1]) == label, -np.inf, x)
    return np.logaddexp(0, np.log(np.exp(others - top).sum(-1, keepdims=True)) + (top - own))


def _soft(x: Array, label: Array, use_softmax: bool) -> Array:
    logarithms = _logarithms(x, use_softmax)
    is_left_out = (label == 0) & (logarithms == -np.inf)
    return -(label * np.where(is_left_out, 0, logarithms)).sum(-1, keepdims=True)


def _cross_entropy(
    x: Array,
    label: Array,
    weight: Array,
    ignore_index: int,
    reduction: str,
    soft_label: bool,
    axis: int,
    use_softmax: bool,
    smoothing: float,
) -> Array:
    _check("input", x, x.shape)
    flags = {"soft_label": soft_label, "use_softmax": use_softmax}
    _check_options(x.ndim, reduction, smoothing, axis=axis, ignore_index=ignore_index, **flags)
    axis = int(axis) % x.ndim
    classes, shape = x.shape[axis], (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    has_axis = soft_label or label.ndim == x.ndim
    expected = x.shape if soft_label else shape if has_axis else shape[:axis] + shape[axis + 1 :]
    _check("label", label, expected, soft_label)
    if weight is not None:
        _check("weight", weight, (classes,))
    x, label = (
        np.moveaxis(each, axis, -1) for each in (x, label if has_axis else label.reshape(shape))
    )
    if soft_label:
        label = (1 - smoothing) * label + smoothing / classes if smoothing else label
        loss, counts = _soft(x, label, use_softmax), np.ones((*x.shape[:-1], 1), bool)
        share = 1 if weight is None else (label * weight).sum(-1, keepdims=True)
    else:
        counts = label != ignore_index
        label = np.where(counts, np.where(label < 0, classes, label), 0)  # which must not wrap
        loss, share = _hard(x, label, use_softmax), 1 if weight is None else weight[label]
        if smoothing:
            spread = -_logarithms(x, use_softmax).mean(-1, keepdims=True)
            loss = (1 - smoothing) * loss + smoothing * spread
            share = 1 if weight is None else (1 - smoothing) * share + smoothing * weight.mean()
    dtype, loss = x.sum(-1).dtype, np.where(counts, loss * share, 0)  # float32 under autocast
    if reduction == "none":
        return (np.moveaxis(loss, -1, axis) if has_axis else loss[..., 0]).astype(dtype)
    if reduction == "sum":
        return loss.sum().astype(dtype)
    total = np.where(counts, share, np.zeros_like(loss)).sum()
    return (loss.sum() / (np.where(total == 0, 1, total) if loss.size else total)).astype(dtype)


_cross_entropy.__name__ = _OP
_CROSS_ENTROPY = FusedKernel(_cross_entropy)


def cross_entropy(
    input: Array,
    label: Array,
    weight: Array = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    soft_label: bool = False,
    axis: int = -1,
    use_softmax: bool = True,
    label_smoothing: float = 0.0,
    name: str | None = None,
    *,
    out: Array = None,
) -> Array:
    """Compute the cross entropy of logits, or without `use_softmax` of probabilities.

    A hard label is a class along `axis`, and a soft one has the shape of the input. The mean
    divides by the weights of the rows that are not ignored, and is 0 if all are. A label out of
    range is an `IndexError` on the host, and gives NaN on a GPU.

    >>> phi.cross_entropy([[0.0, 0.0], [5.0, 1.0]], [1, -100]).round(4)
    np.float64(0.6931)
    """
    options = ignore_index, reduction, soft_label, axis, use_softmax, label_smoothing
    return _CROSS_ENTROPY(input, label, weight, *options, out=out)
