"""psroi_pool_grad: each pixel gathers from the bins that cover it, in the order of the boxes.

That needs no atomics, so the bits are the same on every run, and a pixel in no box is exactly
zero. To find its boxes quickly, a pixel ANDs two bit masks: the boxes whose bin covers its row,
and those whose bin covers its column. All output channels share the masks, so a thread takes
several.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..compiler.aliases import Float, Int, Ptr
from ..compiler.jit import jitable
from ..compiler.primitives.floats import like
from ..compiler.primitives.integers import lowest_bit
from ..core import adapters, checks
from ..core.context import DeviceContext
from ..core.dtypes import UINT32
from ..core.tensor import Array, DenseTensor, HostArray, Meta, Real, Shape
from ..funcs.access import add_vector, load_pair
from ..funcs.copy import plain_input, plain_output
from ..funcs.indexing import Divisor, ceil_div, divisors, unravel
from ..funcs.loops import for_range
from ..funcs.mapping import map_elements
from ..funcs.operands import Index, where
from ..ops.definition import Args
from ..ops.op import Op
from ._roi_bins import Bins, Pooled, as_attrs, batch, find_bins, pooled_meta
from .poisson import poisson_grad as zeros_like
from .psroi_pool import PSROI_POOL

_WORD = 32  # boxes in one word of a mask


def psroi_pool_grad_infer_meta(
    op: str,
    out_grad: Meta,
    boxes: Meta,
    boxes_num: Meta | None,
    size: Pooled,
    scale: Real,
    shape: Shape,
) -> Meta:
    x = Meta(shape, out_grad.dtype)
    out = pooled_meta(op, x, boxes, boxes_num, size, scale)
    checks.shape(op, "out_grad", out_grad.shape, out.shape)
    return x


@jitable
def _cover_masks(i: int, edges: Ptr, masks: Ptr, boxes: int, axes: tuple[Divisor, ...]) -> None:
    """Set bit b of `masks[k, word, line]` if bin k of box `32 * word + b` covers that line."""
    k, word, line = unravel(i, axes)
    mask, first = 0, word * _WORD
    for bit in range(_WORD):
        if first + bit < boxes:
            low, high = load_pair(edges, k * boxes + first + bit)
            mask |= int((low <= line) & (line < high)) << bit
    masks[i] = mask


def _masks(dev_ctx: DeviceContext, edges: DenseTensor, lines: int) -> DenseTensor:
    bins, boxes, _ = edges.shape
    masks = dev_ctx.empty((bins, ceil_div(boxes, _WORD), lines), UINT32)
    if masks.size:
        args = edges, masks, boxes, divisors(masks.shape)
        for_range(dev_ctx, _cover_masks, masks.size, *args, cost=_WORD)
    return masks


@jitable
def _per_pixel(grad: Float, top: Int, bottom: Int, left: Int, right: Int) -> Float:
    return grad / max(like(grad, bottom - top) * like(grad, right - left), like(grad, 1))


def _shares(dev_ctx: DeviceContext, grad: DenseTensor, bins: Bins, together: int) -> DenseTensor:
    """Find what a bin gives each pixel, as `[R, groups, PH, PW, together]` padded with zeros."""
    (count, channels, height, width), (box, channel, row, column) = grad.shape, grad.strides
    shape = count, ceil_div(channels, together), height, width, together
    grouped = grad.view(shape, (box, together * channel, row, column, channel))
    padded = where(Index((0, together, 0, 0, 1)).within(0, channels), grouped)
    edges = [bins.rows.view(shape, (2, 0, 2 * count, 0, 0), end) for end in (0, 1)]
    edges += [bins.columns.view(shape, (2, 0, 0, 2 * count, 0), end) for end in (0, 1)]
    shares = dev_ctx.empty(shape, grad.dtype)
    map_elements(dev_ctx, _per_pixel, [padded, *edges], [shares])
    return shares


class _Sizes(NamedTuple):
    space: tuple[Divisor, ...]  # of [images, groups, bins down, bins across, height, width]
    images: int
    channels: int  # of the output
    groups: int  # of channels that a thread takes together
    words: int  # in a mask
    bins_across: int
    bins: int
    height: int
    width: int


@jitable
def _psroi_pool_grad(
    i: int,
    x_grad: Ptr,
    shares: Ptr,
    row_masks: Ptr,
    column_masks: Ptr,
    starts: Ptr,
    n: _Sizes,
    zeros: tuple[Float, ...],
) -> None:
    """Sum one pixel's gradient, in as many channels as there are `zeros`."""
    image, group, p, q, y, x = unravel(i, n.space)
    together, totals = len(zeros), zeros
    first, last, bin = starts[image], starts[image + 1], p * n.bins_across + q
    word = first // _WORD
    row, column = (p * n.words + word) * n.height + y, (q * n.words + word) * n.width + x
    while word * _WORD < last:
        covering = np.int64(row_masks[row] & column_masks[column])
        while covering:
            r = word * _WORD + lowest_bit(covering)
            covering &= covering - 1
            if first <= r < last:  # a word may hold boxes of the next image
                at = ((r * n.groups + group) * n.bins + bin) * together
                totals = add_vector(totals, shares, at)
        word, row, column = word + 1, row + n.height, column + n.width
    spoiled, channel = like(zeros[0], np.nan if starts[n.images + 1] else 0.0), group * together
    at = (((image * n.channels + channel) * n.bins + bin) * n.height + y) * n.width + x
    for j in range(together):
        if channel + j < n.channels:
            x_grad[at + j * n.bins * n.height * n.width] = totals[j] + spoiled


def psroi_pool_grad_kernel(
    dev_ctx: DeviceContext,
    out_grad: DenseTensor,
    boxes: DenseTensor,
    boxes_num: DenseTensor | HostArray | None,
    size: Pooled,
    scale: float,
    shape: Shape,
    x_grad: DenseTensor,
) -> None:
    bins = find_bins(dev_ctx, shape, boxes, boxes_num, size, scale)
    if not x_grad.size:
        return
    (images, _, height, width), (count, channels, _, _) = shape, out_grad.shape
    # A thread takes the number of channels, in whole vectors, that makes the least work.
    together = min((4, 8, 12), key=lambda some: ceil_div(channels, some) * (some + 8))
    masks = _masks(dev_ctx, bins.rows, height), _masks(dev_ctx, bins.columns, width)
    shares = _shares(dev_ctx, plain_input(dev_ctx, out_grad), bins, together)
    groups, words = shares.shape[1], ceil_div(count, _WORD)
    zeros = (shares.dtype.type(0),) * together
    space = images, groups, *size, height, width
    n = _Sizes(
        divisors(space), images, channels, groups, words, size[1], math.prod(size), *shape[2:]
    )
    with plain_output(dev_ctx, x_grad) as result:
        args = result, shares, *masks, bins.starts, n, zeros
        for_range(dev_ctx, _psroi_pool_grad, math.prod(space), *args, cost=together)


def _batch(size: int, out_grad: Array, boxes: Array, boxes_num: Array, *attrs: Shape) -> Args:
    *others, (images, *rest) = attrs
    return *batch(size, out_grad, boxes, boxes_num), *others, (size * images, *rest)


# Each of the two is the other's gradient. Boxes are rounded to pixels, so theirs is zero.
PSROI_POOL_GRAD = Op(
    "psroi_pool_grad",
    psroi_pool_grad_infer_meta,
    psroi_pool_grad_kernel,
    vjp=lambda grad, boxes, boxes_num, size, scale, wanted: [
        PSROI_POOL(grad, boxes, boxes_num, size, scale),
        zeros_like(boxes) if wanted[1] else None,
    ],
    batch=_batch,
    unbatched=("boxes_num",),
    on_host=("boxes_num",),
)
PSROI_POOL.vjp = lambda grad, x_shape, boxes, boxes_num, size, scale, wanted: [
    PSROI_POOL_GRAD(grad, boxes, boxes_num, size, scale, tuple(x_shape)),
    zeros_like(boxes) if wanted[1] else None,
]


def psroi_pool_grad(
    x: Array,
    boxes: Array,
    boxes_num: Array,
    out_grad: Array,
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    *,
    out: Array = None,
) -> Array:
    """Compute the gradient of `psroi_pool` for `x`, which is not read. Its bits never vary.

    >>> phi.psroi_pool_grad(np.zeros((1, 1, 2, 3)), [[0.0, 0, 1, 1]], None, [[[[1.0]]]], 1)
    array([[[[0.25, 0.25, 0.  ],
             [0.25, 0.25, 0.  ]]]])
    """
    attrs = as_attrs("psroi_pool_grad", output_size, spatial_scale)
    return PSROI_POOL_GRAD(out_grad, boxes, boxes_num, *attrs, adapters.shape_of(x), out=out)
