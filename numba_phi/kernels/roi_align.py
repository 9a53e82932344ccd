"""roi_align, as a user would write it: an `Operator` of `ForRange`s, on public names only.

Bilinear sampling is separable. So along each axis, a bin's samples become a short list of *taps*:
the lines of pixels that they touch, each with its total weight. A bin then reads each of its pixels
once. The gradient gathers, for each pixel, from the bins that tap it, in the order of the boxes.
That needs no sums by atomics, so its bits are the same on every run.

The kernels get views whose last axis is the channels. A *lane* is a thread's share of those. Only
the forward pass may make a copy, when its boxes are so wide that the bins lie far apart.
"""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..compiler.compilers import cuda
from ..core.tensor import Meta
from ..custom.operator import Operator
from ..ops.transfer import to_numpy
from ..user.for_range import ForRange

Array = Any
Counts = Any  # an array, or a tuple of integers
Pair = tuple[int, int]

_FLOATS = "float16", "bfloat16", "float32", "float64"
_FAR = np.float32(1e37)  # an infinite box still has a finite extent
_POOLED, _GATHERED = 8, 16  # channels of a thread, in the forward and the backward pass
_RUN = 8  # pixels that a thread copies
_HIGH, _WIDE = 4, 8  # a warp's tile of pixels, which meets fewer boxes than a row would
_MAX_RATIO = 4096
_WORD = 64  # boxes in one word of a mask
_NO_BOX = 2**32 - 1  # both ends of each bin's taps, for a box that holds a NaN

# ---- The shape rules ----


def _check(name: str, x: Meta, dtypes: Sequence[str], rank: int, shape: str) -> None:
    if x.dtype.name not in dtypes:
        choice = ", ".join(dtypes)
        raise TypeError(f"roi_align: the dtype of {name} must be one of {choice}, got {x.dtype}")
    if x.ndim != rank or (name == "boxes" and x.shape[1] != 4):
        raise ValueError(f"roi_align: {name} must have shape {shape}, got {list(x.shape)}")


def _check_counts(counts: Sequence[int], total: int) -> None:
    if any(count < 0 for count in counts) or sum(counts) != total:
        raise ValueError(
            f"roi_align: boxes_num must be counts that add up to the {total} boxes, "
            f"got {list(counts)}"
        )


def _pooled_meta(x: Meta, boxes: Meta, counts: Counts, size: Pair, scale: float, *_: int) -> Meta:
    _check("x", x, _FLOATS, 4, "[N, C, H, W]")
    _check("boxes", boxes, _FLOATS, 2, "[R, 4]")
    if isinstance(counts, Meta):
        integers = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
        _check("boxes_num", counts, integers, 1, "[N]")
    else:
        _check_counts(counts, boxes.shape[0])
    (images, channels, height, width), total = x.shape, boxes.shape[0]
    if (given := counts.size if isinstance(counts, Meta) else len(counts)) != images:
        raise ValueError(f"roi_align: boxes_num must count for {images} images, got {given}")
    if images == 0 and total > 0:
        raise ValueError(f"roi_align: x must hold an image for the {total} boxes, got none")
    if size[0] <= 0 or size[1] <= 0:
        raise ValueError(f"roi_align: output_size must be positive, got {list(size)}")
    if height > 2**30 or width > 2**30:
        raise ValueError("roi_align: the height and width of x must be at most 2**30")
    if not 1e-45 < scale < 3.4e38:
        raise ValueError(f"roi_align: spatial_scale must be positive and finite, got {scale}")
    return Meta((total, channels, *size), x.dtype)


# ---- The taps ----


def _add_up(counts: Array, starts: Array, total: int) -> None:
    """Image n has the boxes `range(starts[n], starts[n + 1])`. Wrong counts give -1 throughout."""
    starts[0] = end = 0
    for n in range(counts.size):
        count: Any = np.int64(counts[n])
        end = end + count if end >= 0 and 0 <= count <= total else -1
        starts[n + 1] = end
    if end != total:
        starts.fill(-1)


@ForRange
def _find_taps(
    i: int,
    boxes: Array,
    counts: Array,
    starts: Array,
    spans: Array,
    lines: Array,
    weights: Array,
    height: int,
    width: int,
    down: int,
    across: int,
    scale: float,
    ratio: int,
    aligned: bool,
) -> None:
    """List the taps of bin p of box r along one axis, in the slots `range(*spans[axis, r, p])`.

    Neighbouring bins share at most two lines, so a bin's slots can start at `line + 2 * p`.
    """
    if i == 0:
        _add_up(counts, starts, boxes.shape[0])
        return
    r, p = divmod(i - 1, down + across)
    axis, p, bins, length = (0, p, down, height) if p < down else (1, p - down, across, width)
    box = boxes[r]
    if box[0] != box[0] or box[1] != box[1] or box[2] != box[2] or box[3] != box[3]:
        spans[axis, r, p, 0] = spans[axis, r, p, 1] = _NO_BOX
        return
    # These steps round as Paddle's do, or a bin could get another number of samples.
    shift, least = np.float32(0.5 * aligned), np.float32(not aligned)
    start = max(-_FAR, min(box[1 - axis] * scale - shift, _FAR))
    extent = max(max(-_FAR, min(box[3 - axis] * scale - shift, _FAR)) - start, least)
    samples = np.float64(ratio if ratio > 0 else max(np.ceil(extent / np.float32(bins)), 1))
    first, count = p * samples, max(ratio, 1)
    if ratio <= 0 and samples > 1:  # a box may be huge, so skip what lies far outside the image
        step = extent / (bins * samples)
        last = min(first + samples, np.ceil((length - np.float64(start)) / step) + 1)
        first = max(first, np.floor((-1 - np.float64(start)) / step) - 1)
        count = min(int(last - first), 2 * length + 8)
    begin = end = 0
    for k in range(count if length else 0):
        at = start + (first + k + 0.5) * extent / (bins * samples)
        if -1 <= at <= length:
            at = min(max(at, 0.0), length - 1.0)
            if end == 0:
                begin = end = int(at) + 2 * p
            for line in range(int(at), math.ceil(at) + 1):
                slot = end
                while slot > begin and lines[axis, r, slot - 1] >= line:
                    slot -= 1
                if slot == end:
                    lines[axis, r, slot], weights[axis, r, slot] = line, 0
                    end += 1
                weights[axis, r, slot] += (1 - abs(at - line)) / samples
    spans[axis, r, p, 0], spans[axis, r, p, 1] = begin, end


def _taps(x: Array, boxes: Array, counts: Counts, size: Pair, scale: float, *rest: int) -> Array:
    """Return `starts`, `spans`, `lines` and `weights`, for features in the shape and dtype of x."""
    (images, _, *plane), total = x.shape, len(boxes)
    if isinstance(counts, tuple):
        counts = np.full_like(x, counts, np.int64, shape=images)
    elif counts.device == "cpu":
        _check_counts(to_numpy(counts).tolist(), total)
    slots = 2, total, max(plane) + 2 * max(size)
    taps = (
        np.empty_like(x, np.int64, shape=images + 1),
        np.empty_like(x, np.uint32, shape=(2, total, max(size), 2)),
        np.empty_like(x, np.uint32, shape=slots),
        np.empty_like(x, np.float32 if x.itemsize == 2 else x.dtype, shape=slots),
    )
    _find_taps(1 + total * sum(size), boxes, counts, *taps, *plane, *size, np.float32(scale), *rest)
    return taps


# ---- The threads of both passes ----


def _lanes(channels: int, together: int) -> int:
    """Return the number of threads that share a pixel."""
    return (channels + together - 1) // together if channels >= together else channels


def _channels(lane: Any, count: int, together: int) -> tuple[Any, Any, Any]:
    """Return a thread's first channel, the step to its next, and the first that it must write.

    So that no read needs a check, the last lane may overlap the one before it. With few channels,
    each lane repeats a single one.
    """
    if count < together:
        return np.int64(lane), 0, 0
    own = np.int64(lane) * together
    return min(own, count - together), 1, own


def _digits(i: Any, *lengths: int) -> tuple[Any, ...]:
    """Unravel an index into four axes, given the last three. A GPU is quicker with no sign."""
    rest, fourth = divmod(np.uint64(i), np.uint64(lengths[2]))
    rest, third = divmod(rest, np.uint64(lengths[1]))
    first, second = divmod(rest, np.uint64(lengths[0]))
    return first, second, third, fourth


def _add(sums: Array, weight: Any, pixel: Array, lane: int) -> None:
    first, step, _ = _channels(lane, len(pixel), len(sums))
    for k in range(len(sums)):
        sums[k] += weight * pixel[np.uint64(first + k * step)]


def _write(sums: Array, is_nan: bool, pixel: Array, lane: int) -> None:
    first, step, own = _channels(lane, len(pixel), len(sums))
    for k in range(len(sums)):
        if first + k * step >= own:
            pixel[np.uint64(first + k * step)] = np.float32(np.nan) if is_nan else sums[k]


# ---- The forward pass ----


@ForRange
def _weigh(
    r: int, boxes: Array, x: Array, scale: float, across: int, most_taps: int, gain: Array
) -> None:
    """Add to `gain` the time that a copy of x would save box r, over the time that the copy takes.

    This is a line through two timings on an H100: a copy saves nothing at 4 pixels a bin, and at
    20, two taps pay for a pixel's copy.

    The sum may vary from run to run, but the result has the same bits with or without a copy.
    """
    images, rows, columns, _ = x.shape
    left, top, right, bottom = boxes[r, 0], boxes[r, 1], boxes[r, 2], boxes[r, 3]
    width = min(right * scale, columns) - max(left * scale, 0)
    height = min(bottom * scale, rows) - max(top * scale, 0)
    if width > 4 * across and height > 0:
        saved = min(width * height, most_taps) * min((width / across - 4) / 16, 1) / 2
        cuda.atomic.add(gain, 0, saved / (images * rows * columns))


@ForRange
def _copy(i: int, x: Array, gain: Array, out: Array) -> None:
    """Copy x if that pays. Otherwise `out` stays unwritten, and `_pool` does not read it."""
    if gain[0] > 1:
        _, rows, columns, channels = x.shape
        n, y, run, channel = _digits(i, rows, (columns + _RUN - 1) // _RUN, channels)
        for k in range(_RUN):
            column = np.uint64(run * _RUN + k)
            if column < columns:
                out[n, y, column, channel] = x[n, y, column, channel]


@ForRange
def _pool(
    i: int,
    x: Array,
    copy: Array,
    gain: Array,
    starts: Array,
    spans: Array,
    lines: Array,
    weights: Array,
    out: Array,
) -> None:
    """Sum the taps of a bin. Neighbouring threads take the lanes or the bins that are closer."""
    features, lanes = copy if gain[0] > 1 else x, _lanes(x.shape[3], _POOLED)
    if abs(features.strides[3]) < abs(features.strides[2]):
        r, p, q, lane = _digits(i, out.shape[1], out.shape[2], lanes)
    else:
        r, lane, p, q = _digits(i, lanes, out.shape[1], out.shape[2])
    sums = cuda.local.array(_POOLED, weights.dtype)
    is_nan = starts[0] < 0 or spans[0, r, p, 0] == _NO_BOX
    if not is_nan:
        image = features[np.searchsorted(starts, np.int64(r), "right") - 1]
        j = spans[0, r, p, 0]
        while j < spans[0, r, p, 1]:
            row, k = image[lines[0, r, j]], spans[1, r, q, 0]
            while k < spans[1, r, q, 1]:
                _add(sums, weights[0, r, j] * weights[1, r, k], row[lines[1, r, k]], lane)
                k = np.uint32(k + 1)
            j = np.uint32(j + 1)
    _write(sums, is_nan, out[r, p, q], lane)


def _forward(
    x: Array,
    boxes: Array,
    counts: Counts,
    size: Pair,
    scale: float,
    ratio: int,
    aligned: bool,
    *,
    out: Array,
) -> None:
    """Only the device knows the boxes, so it decides whether the copy is made."""
    taps = _taps(x, boxes, counts, size, scale, ratio, aligned)
    x = copy = x.transpose(0, 2, 3, 1)
    (images, rows, columns, channels), gain = x.shape, np.zeros_like(x, np.float32, shape=1)
    is_apart = abs(x.strides[3]) > abs(x.strides[2])
    if is_apart and 0 < x.size < 16 * out.size:  # a few boxes pay for no copy
        most_taps = math.prod(size) * (2 * ratio) ** 2 if ratio else rows * columns
        _weigh(len(boxes), boxes, x, scale, size[1], most_taps, gain)
        copy, runs = np.empty_like(x), (columns + _RUN - 1) // _RUN
        _copy(images * rows * runs * channels, x, gain, copy)
    threads = len(boxes) * math.prod(size) * _lanes(channels, _POOLED)
    _pool(threads, x, copy, gain, *taps, out.transpose(0, 2, 3, 1))


# ---- The backward pass ----


@ForRange
def _by_line(
    i: int,
    spans: Array,
    lines: Array,
    weights: Array,
    masks: Array,
    ends: Array,
    bins: Array,
    shares: Array,
    down: int,
    across: int,
) -> None:
    """Note the taps of one bin under their lines.

    Box r taps a line if its bit in `masks[axis, line]` is set. `ends[axis, r]` is the range of
    those lines, and `bins[axis, r, line]` that of the bins which tap one.
    """
    r, p = divmod(i, down + across)
    axis, p = (0, p) if p < down else (1, p - down)
    for slot in range(spans[axis, r, p, 0], spans[axis, r, p, 1]):
        line = lines[axis, r, slot]
        shares[axis, r, line + 2 * p] = weights[axis, r, slot]
        cuda.atomic.or_(masks, (axis, line, r // _WORD), 1 << r % _WORD)
        _widen(ends[axis, r], line)
        _widen(bins[axis, r, line], p)


def _widen(pair: Array, k: int) -> None:
    """Make `range(~pair[0], pair[1])` hold k. The start is inverted, so that zeros are empty."""
    cuda.atomic.max(pair, 0, ~np.uint32(k))
    cuda.atomic.max(pair, 1, k + 1)


def _add_box(sums: Array, grad: Array, bins: Array, shares: Array, at: Sequence[Any]) -> None:
    """Add what box r gives to the pixel (y, x)."""
    r, y, x, lane = at
    p = ~bins[0, r, y, 0]
    while p < bins[0, r, y, 1]:
        q, share = ~bins[1, r, x, 0], shares[0, r, np.uint32(y + 2 * p)]
        while q < bins[1, r, x, 1]:
            _add(sums, share * shares[1, r, np.uint32(x + 2 * q)], grad[r, p, q], lane)
            q = np.uint32(q + 1)
        p = np.uint32(p + 1)


def _corner(ends: Array, r: Any, grad: Array) -> tuple[Any, Any, bool]:
    """Return a box's first row and column, and whether it has no more of those than bins."""
    top, left = ~ends[0, r, 0], ~ends[1, r, 0]
    fits = ends[0, r, 1] - top <= grad.shape[1], ends[1, r, 1] - left <= grad.shape[2]
    return top, left, fits[0] & fits[1]


@ForRange
def _sum_small(i: int, grad: Array, ends: Array, bins: Array, shares: Array, out: Array) -> None:
    """Sum each small box by itself, or one thread would add all the bins of a pile of them."""
    lanes = _lanes(out.shape[3], _GATHERED)
    r, thread = divmod(np.uint64(i), np.uint64(out.shape[1] * out.shape[2] * lanes))
    top, left, is_small = _corner(ends, r, grad)
    if is_small and top < ends[0, r, 1] and left < ends[1, r, 1]:
        is_spare, lane, j, k = _digits(thread, lanes, ends[0, r, 1] - top, ends[1, r, 1] - left)
        if not is_spare:  # the threads that a box needs come first, so they fill their warps
            sums = cuda.local.array(_GATHERED, shares.dtype)
            _add_box(sums, grad, bins, shares, (r, top + j, left + k, lane))
            _write(sums, False, out[r, j, k], lane)


def _tiles(out: Array) -> tuple[int, int, int]:
    """Count a pixel's lanes, and an image's rows and columns of tiles."""
    _, rows, columns, channels = out.shape
    return _lanes(channels, _GATHERED), (rows + _HIGH - 1) // _HIGH, (columns + _WIDE - 1) // _WIDE


@ForRange
def _gather(
    i: int,
    grad: Array,
    small: Array,
    starts: Array,
    masks: Array,
    ends: Array,
    bins: Array,
    shares: Array,
    out: Array,
) -> None:
    tile, within = divmod(i, _HIGH * _WIDE)
    n, lane, j, k = _digits(tile, *_tiles(out))
    y, x = np.uint32(j * _HIGH + within // _WIDE), np.uint32(k * _WIDE + within % _WIDE)
    if y >= out.shape[1] or x >= out.shape[2]:
        return
    sums = cuda.local.array(_GATHERED, shares.dtype)
    first, last = starts[n], starts[n + 1]
    word = np.uint32(max(first, 0) // _WORD)
    while word * _WORD < last:
        tapping = masks[0, y, word] & masks[1, x, word]
        while tapping:
            bit = math.frexp(np.float32(tapping & -tapping))[1] - 1  # the lowest that is set
            r, tapping = np.uint32(word * _WORD + bit), tapping & (tapping - 1)
            if first <= r < last:  # a word may hold boxes of other images
                top, left, is_small = _corner(ends, r, grad)
                if is_small:
                    pixel = small[r, np.uint32(y - top), np.uint32(x - left)]
                    _add(sums, np.float32(1), pixel, lane)
                else:
                    _add_box(sums, grad, bins, shares, (r, y, x, lane))
        word = np.uint32(word + 1)
    _write(sums, first < 0, out[n, y, x], lane)


def _backward(grad: Array, shape: Sequence[int], boxes: Array, *args: Any, out: Array) -> None:
    starts, spans, lines, weights = _taps(out, boxes, *args)
    (total, _, *size), length = grad.shape, max(shape[2:])
    masks = np.zeros_like(out, np.int64, shape=(2, length, (total + _WORD - 1) // _WORD))
    tables = (
        np.zeros_like(out, np.uint32, shape=(2, total, 2)),
        np.zeros_like(out, np.uint32, shape=(2, total, length, 2)),
        np.zeros_like(weights),
    )
    _by_line(total * sum(size), spans, lines, weights, masks, *tables, *size)
    small = np.empty_like(grad, weights.dtype)
    grad, small, out = (x.transpose(0, 2, 3, 1) for x in (grad, small, out))
    _sum_small(total * math.prod(size) * _lanes(shape[1], _GATHERED), grad, *tables, small)
    threads = len(out) * math.prod(_tiles(out)) * _HIGH * _WIDE
    _gather(threads, grad, small, starts, masks, *tables, out)


# ---- The operators, each of which is the other's gradient ----

_forward.__name__, _backward.__name__ = "roi_align", "roi_align_grad"
_ROI_ALIGN: Any = Operator(_pooled_meta)(_forward)
_ROI_ALIGN_GRAD: Any = Operator(lambda grad, shape, *_: Meta(shape, grad.dtype))(_backward)


@_ROI_ALIGN.gradient
def _(x: Array, *args: Any, out_grad: Array) -> Sequence[Array]:
    return _ROI_ALIGN_GRAD(out_grad, x.shape, *args), *[None] * len(args)


@_ROI_ALIGN_GRAD.gradient
def _(grad: Array, shape: Sequence[int], *args: Any, out_grad: Array) -> Sequence[Array]:
    return _ROI_ALIGN(out_grad, *args), None, *[None] * len(args)


def _integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"roi_align: {name} must be an integer, got {value!r}")
    return value  # type: ignore[return-value]


def roi_align(
    x: Array,
    boxes: Array,
    boxes_num: Array,
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = True,
    name: str | None = None,
    *,
    out: Array = None,
) -> Array:
    """Average bilinear samples of `[N, C, H, W]` features over `[R, 4]` boxes, as `[R, C, PH, PW]`.

    Boxes are `(x1, y1, x2, y2)`, and `spatial_scale` turns them into pixels of `x`. They have no
    gradient. `boxes_num` counts the boxes of each image. It may stay on the host, or be None for
    one image. A bin has `sampling_ratio` samples along each axis, or by default one for each pixel.
    If `aligned`, a pixel's centre is at 0.5, and otherwise a box is at least 1 by 1.

    A reversed box has no extent from its first corner. A box that holds a NaN gives NaN, and so do
    all boxes if counts on a device are wrong.

    >>> x = np.arange(16.0).reshape(1, 1, 4, 4)
    >>> phi.roi_align(x, [[0.0, 0.0, 4.0, 2.0]], None, (1, 2))
    array([[[[2.5, 4.5]]]])
    """
    sizes = output_size if isinstance(output_size, list | tuple) else (output_size, output_size)
    if len(sizes) != 2:
        raise ValueError(f"roi_align: output_size must be an integer or a pair, got {output_size}")
    if isinstance(spatial_scale, bool) or not isinstance(spatial_scale, numbers.Real):
        raise TypeError(f"roi_align: spatial_scale must be a real number, got {spatial_scale!r}")
    if aligned not in (False, True):
        raise TypeError(f"roi_align: aligned must be True or False, got {aligned!r}")
    if boxes_num is None:
        boxes_num = (boxes.shape[0] if hasattr(boxes, "shape") else len(boxes),)
    elif isinstance(boxes_num, list | tuple | np.ndarray):
        listed = boxes_num.tolist() if isinstance(boxes_num, np.ndarray) else boxes_num
        boxes_num = tuple([_integer("each of boxes_num", count) for count in listed])
    elif isinstance(boxes_num, numbers.Number):
        raise TypeError(f"roi_align: boxes_num must have a count for each image, got {boxes_num}")
    elif hasattr(boxes_num, "to") and hasattr(x, "to"):  # a tensor, perhaps on the host
        boxes_num = boxes_num.to(x.device)
    size = _integer("output_size", sizes[0]), _integer("output_size", sizes[1])
    if _integer("sampling_ratio", sampling_ratio) > _MAX_RATIO:
        raise ValueError(f"roi_align: sampling_ratio must be at most {_MAX_RATIO}")
    options = spatial_scale, max(sampling_ratio, 0), bool(aligned)
    return _ROI_ALIGN(x, boxes, boxes_num, size, *options, out=out)
