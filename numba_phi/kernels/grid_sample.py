"""grid_sample, as a user would write it. Its gradient is a scatter, and repeats bit for bit."""

from typing import Any

import numpy as np

from ..fused.kernel import FusedKernel

Array = Any
_FLOATS = "float16", "bfloat16", "float32", "float64"

_OP = "grid_sample"


def _check(x: Array, grid: Array, mode: str, padding_mode: str, align_corners: bool) -> None:
    for name, dtype in ("x", x.dtype), ("grid", grid.dtype):
        if dtype.name not in _FLOATS:
            raise TypeError(f"{_OP}: the dtype of {name} must be a float type, got {dtype}")
    if x.ndim != 4:
        raise ValueError(f"{_OP}: x must have shape [N, C, H, W], got {list(x.shape)}")
    if grid.ndim != 4 or grid.shape[::3] != (x.shape[0], 2):
        raise ValueError(
            f"{_OP}: grid must have shape [{x.shape[0]}, H, W, 2], got {list(grid.shape)}"
        )
    if 0 in x.shape[2:]:
        raise ValueError(f"{_OP}: x must have a pixel to sample, got the shape {list(x.shape)}")
    if mode not in ("bilinear", "nearest"):
        raise ValueError(f"{_OP}: mode must be bilinear or nearest, got {mode!r}")
    if padding_mode not in ("zeros", "border", "reflection"):
        raise ValueError(
            f"{_OP}: padding_mode must be zeros, border or reflection, got {padding_mode!r}"
        )
    if align_corners not in (False, True):
        raise TypeError(f"{_OP}: align_corners must be True or False, got {align_corners!r}")


def _pixel(at: Array, size: int, padding_mode: str, align_corners: bool) -> Array:
    """Turn a coordinate from -1 to 1 into one that counts pixels, and apply the padding."""
    span, edge = (size - 1, 0.0) if align_corners else (size, -0.5)
    at = (at + 1) * (span / 2) + edge
    if padding_mode == "zeros":
        return np.clip(at, -2, size + 1)  # so that an infinity is just one more place outside
    if padding_mode == "reflection" and span > 0:
        distance = abs(at - edge) % (2 * span)
        at = np.where(distance > span, 2 * span - distance, distance) + edge
    return np.where(at <= 0, 0, np.where(at >= size - 1, size - 1, at))


def _taps(at: Array, size: int, mode: str) -> list[tuple[Array, Array, Array]]:
    """Return the index of each pixel that a sample reads, whether it is inside, and its weight."""
    if mode == "nearest":
        taps = [(np.rint(at), np.where(np.isnan(at), np.nan, np.ones_like(at)))]
    else:
        low = np.floor(at)
        taps = [(low, (low + 1) - at), (low + 1, at - low)]
    return [(np.clip(k.astype("i8"), 0, size - 1), (k >= 0) & (k < size), w) for k, w in taps]


def _grid_sample(x: Array, grid: Array, mode: str, padding_mode: str, align_corners: bool) -> Array:
    _check(x, grid, mode, padding_mode, align_corners)
    dtype = np.result_type(x.dtype, grid.dtype) if x.dtype == np.float64 else grid.dtype
    columns, rows = (
        _taps(_pixel(grid[..., k].astype(dtype), size, padding_mode, align_corners), size, mode)
        for k, size in enumerate(x.shape[:1:-1])
    )
    image = np.arange(x.shape[0])[:, None, None]
    terms = [
        np.where((has_row & has_column)[..., None], x[image, :, row, column], 0)
        * (u * v)[..., None]
        for row, has_row, u in rows
        for column, has_column, v in columns
    ]
    dtype = x.sum(-1).dtype  # which is that of x, or float32 under autocast
    return np.moveaxis(sum(terms[1:], terms[0]), -1, 1).astype(dtype)


_grid_sample.__name__ = _OP
_GRID_SAMPLE = FusedKernel(_grid_sample)


def grid_sample(
    x: Array,
    grid: Array,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = True,
    name: str | None = None,
    *,
    out: Array = None,
) -> Array:
    """Sample images of shape [N, C, H, W] at the points (x, y) of a grid of shape [N, H', W', 2].

    The coordinates -1 and 1 are the centres of the outer pixels, or without `align_corners` their
    outer edges. `mode` is "bilinear" or "nearest". Beyond the image, `padding_mode` gives "zeros",
    the "border", or a "reflection". A coordinate that is NaN gives NaN.

    >>> phi.grid_sample([[[[1.0, 2.0], [3.0, 4.0]]]], [[[[0.0, 0.0], [1.0, -1.0]]]])
    array([[[[2.5, 2. ]]]])
    """
    return _GRID_SAMPLE(x, grid, mode, padding_mode, align_corners, out=out)
