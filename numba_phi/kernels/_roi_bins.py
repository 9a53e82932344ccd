"""What psroi_pool and its gradient share: the checks, and the pixels that each bin covers."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..compiler.aliases import Float, Int, KernelArray, Ptr
from ..compiler.jit import jitable
from ..compiler.primitives.floats import ceil, floor, is_single, like, trunc, unfused_product
from ..core import checks
from ..core.context import DeviceContext
from ..core.dtypes import FLOATS, INT32, INT64, INTEGERS, compute_dtype
from ..core.symbols import unguarded
from ..core.tensor import Array, DenseTensor, HostArray, Meta, Real, Shape, scalar
from ..funcs.copy import convert
from ..funcs.loops import for_range
from ..ops.definition import Args, as_rows

NO_BOX = -1  # both edges of each bin of a box that holds a NaN
_MAX_LENGTH = 2**30
Pooled = tuple[int, ...]  # the bins down and across a box


class Bins(NamedTuple):
    """Bin (p, q) of box r covers `range(*rows[p, r])` by `range(*columns[q, r])`.

    Image n has the boxes `range(starts[n], starts[n + 1])`. If the counts were wrong, the last
    item of `starts` is 1 and not 0, and image 0 has all the boxes.
    """

    rows: Ptr
    columns: Ptr
    starts: Ptr


def as_attrs(op: str, output_size: int | Sequence[int], scale: float) -> tuple[Pooled, float]:
    sizes = output_size if isinstance(output_size, list | tuple) else (output_size, output_size)
    if len(sizes) != 2:
        raise ValueError(f"{op}: output_size must be an integer or a pair, got {output_size}")
    pooled = tuple([checks.integer(op, "output_size", size) for size in sizes])
    return pooled, checks.real(op, "spatial_scale", scale)


@unguarded
def _as_float32(scale: float) -> float:
    """Round the scale, as Paddle holds it."""
    with np.errstate(over="ignore"):
        return float(np.float32(scale))


def pooled_meta(
    op: str, x: Meta, boxes: Meta, boxes_num: Meta | None, size: Pooled, scale: Real
) -> Meta:
    """Check the arguments of the forward pass, and describe its result."""
    checks.dtype(op, "x", x.dtype, FLOATS)
    checks.shape(op, "x", x.shape, "NCHW")
    checks.dtype(op, "boxes", boxes.dtype, list(dict.fromkeys([x.dtype, compute_dtype(x.dtype)])))
    checks.shape(op, "boxes", boxes.shape, ["R", 4])
    (images, channels, *plane), count = x.shape, boxes.shape[0]
    if boxes_num is not None:
        if boxes_num.size:  # an empty list has no integer dtype
            checks.dtype(op, "boxes_num", boxes_num.dtype, INTEGERS)
        checks.shape(op, "boxes_num", boxes_num.shape, [images])
    elif images != 1:
        raise ValueError(f"{op}: boxes_num may be None for one image only, got {images} images")
    if images == 0 and count > 0:
        raise ValueError(f"{op}: x must hold an image for the {count} boxes, got none")
    if min(size) <= 0:
        raise ValueError(f"{op}: output_size must be positive, got {list(size)}")
    if channels % math.prod(size) or channels == 0:
        rule = f"a positive multiple of {size[0]} * {size[1]}"
        raise ValueError(f"{op}: the channels of x must be {rule}, got {channels}")
    if any(length > _MAX_LENGTH for length in plane):
        raise ValueError(f"{op}: the height and width of x must be at most 2**30, got {plane}")
    if not 0 < _as_float32(scale) < math.inf:
        raise ValueError(f"{op}: spatial_scale must be positive and finite, got {scale}")
    return Meta((count, channels // math.prod(size), *size), x.dtype)


def batch(size: int, first: Array, boxes: Array, boxes_num: Array) -> Args:
    """Take a batch that shares its counts as more images and more boxes."""
    counts: Array = [boxes.shape[1]] * size
    if boxes_num is not None:
        counts = boxes_num[np.tile(np.arange(len(boxes_num)), size)]
    return as_rows(first), as_rows(boxes), counts


@jitable
def _round_half_away(x: Float) -> Float:
    whole = trunc(x)
    if abs(x - whole) >= like(x, 0.5):
        return whole + like(x, 1 if x > 0 else -1)
    return whole


@jitable
def _clamped(edge: Float, length: int) -> Int:
    return np.int32(min(np.float64(edge), np.float64(length)) if edge > 0 else 0.0)


@jitable
def _write_edges(
    edges: KernelArray, r: int, k: int, low: Float, high: Float, scale: Float, length: int
) -> None:
    """Find one bin's edges. Each step rounds as Paddle's does, or an edge could move a pixel."""
    far = like(low, 1e37 if is_single(low) else 1e307)  # an infinite box still has a finite extent
    start = max(-far, min(unfused_product(_round_half_away(low), scale), far))
    end = max(-far, min(unfused_product(_round_half_away(high) + like(low, 1), scale), far))
    step = max(end - start, like(low, 0.1)) / like(low, edges.shape[0])
    edges[k, r, 0] = _clamped(floor(unfused_product(step, k) + start), length)
    edges[k, r, 1] = _clamped(ceil(unfused_product(step, k + 1) + start), length)


@jitable
def _write_starts(counts: KernelArray, starts: KernelArray, total: int) -> None:
    images, end, wrong = counts.size, 0, False
    starts[0] = 0
    for n in range(images):
        count: Int = np.int64(counts[n])
        wrong |= not 0 <= count <= total
        end += 0 if wrong else count
        starts[n + 1] = end
    wrong |= end != total
    if wrong:
        for n in range(images):
            starts[n + 1] = total
    starts[images + 1] = wrong


@jitable
def _roi_bins(
    i: int,
    boxes: KernelArray,
    counts: KernelArray,
    rows: KernelArray,
    columns: KernelArray,
    starts: KernelArray,
    scale: Float,
    plane: Shape,
) -> None:
    """Find one row or column of one box's bins. Index 0 adds up the counts instead."""
    if i == 0:
        _write_starts(counts, starts, boxes.shape[0])
        return
    k, r = divmod(i - 1, boxes.shape[0])
    x1, y1, x2, y2 = boxes[r, 0], boxes[r, 1], boxes[r, 2], boxes[r, 3]
    edges, low, high, length = rows, y1, y2, plane[0]
    if k >= rows.shape[0]:
        edges, low, high, length, k = columns, x1, x2, plane[1], k - rows.shape[0]
    if x1 != x1 or y1 != y1 or x2 != x2 or y2 != y2:
        edges[k, r, 0] = edges[k, r, 1] = NO_BOX
    else:
        _write_edges(edges, r, k, low, high, scale, length)


def _checked_counts(op: str, counts: Array, total: int) -> np.ndarray:
    listed = counts.tolist()
    if min(listed, default=0) < 0 or sum(listed) != total:
        raise ValueError(
            f"{op}: boxes_num must be counts that add up to the {total} boxes, got {counts}"
        )
    return counts


def find_bins(
    dev_ctx: DeviceContext,
    x_shape: Shape,
    boxes: DenseTensor,
    boxes_num: DenseTensor | HostArray | None,
    size: Pooled,
    scale: float,
) -> Bins:
    """Launch the kernel that finds the bins. Counts from the host are checked on the way."""
    dtype, total, counts = compute_dtype(boxes.dtype), boxes.shape[0], boxes_num
    if not isinstance(counts, DenseTensor):
        given = (
            dev_ctx.call(_checked_counts, dev_ctx.op, counts.values, total) if counts else [total]
        )
        counts = dev_ctx.upload(given, dev_ctx.empty(x_shape[0], INT64))
    if boxes.dtype != dtype:
        boxes = convert(dev_ctx, boxes, dev_ctx.empty(boxes.shape, dtype))
    rows, columns = (dev_ctx.empty((count, total, 2), INT32) for count in size)
    bins = Bins(rows, columns, dev_ctx.empty(x_shape[0] + 2, INT64))
    arrays = (each.array() for each in (boxes, counts, *bins))
    factor = scalar(_as_float32(scale), dtype)
    for_range(dev_ctx, _roi_bins, 1 + sum(size) * total, *arrays, factor, x_shape[2:])
    return bins
