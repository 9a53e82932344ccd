"""psroi_pool: R-FCN's position-sensitive average pooling.

Each plane of the feature map serves one bin of every box of its image. So a block takes a plane,
and its threads take the boxes. Every bin is summed directly from its own pixels, which keeps it
free of NaNs and large values elsewhere.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..backends.jit import jitable
from ..backends.launch import Constant
from ..backends.primitives.floats import like
from ..backends.primitives.memory import barrier, start_copy
from ..core import kinds
from ..core.context import DeviceContext
from ..core.tensor import DenseTensor
from ..funcs import variants
from ..funcs.copy import plain_input, plain_output
from ..funcs.indexing import divisors, unravel
from ..funcs.loops import for_blocks
from ..funcs.operators import Operator
from ._roi_bins import NO_BOX, as_attrs, counts_beside, find_bins, output_shape


@jitable
def _mean(data: Any, origin: int, width: int, rows: Any, columns: Any, zero: Any) -> Any:
    (top, bottom), (left, right) = rows, columns
    total = zero
    for row in range(top, bottom):
        subtotal, start = zero, origin + row * width
        for column in range(left, right):
            subtotal += data[start + column]
        total += subtotal
    area = like(zero, bottom - top) * like(zero, right - left)
    return total / area if area > 0 else zero


@jitable
def _psroi_pool(
    plane: int,
    thread: int,
    threads: int,
    shared: Any,
    x: Any,
    out: Any,
    rows: Any,
    columns: Any,
    starts: Any,
    planes: Any,
    size: Any,
    staged: bool,
) -> None:
    image, channel, p, q = unravel(plane, planes)
    first, last, (pixels, width) = starts[image], starts[image + 1], size
    if first == last:
        return
    data, origin = x, plane * pixels
    if staged:
        for pixel in range(thread, pixels, threads):
            start_copy(shared, pixel, x, origin + pixel)
        data, origin = shared, 0
        barrier()
    zero, counts_are_wrong = out.dtype.type(0), starts[starts.size - 1] != 0
    for r in range(first + thread, last, threads):
        ys, xs = (rows[p, r, 0], rows[p, r, 1]), (columns[q, r, 0], columns[q, r, 1])
        mean = _mean(data, origin, width, ys, xs, zero)
        out[r, channel, p, q] = like(zero, np.nan) if counts_are_wrong or ys[0] == NO_BOX else mean


def psroi_pool_kernel(
    dev_ctx: DeviceContext,
    x: DenseTensor,
    boxes: DenseTensor,
    counts: DenseTensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
) -> DenseTensor:
    shape = output_shape(dev_ctx.op, x.shape, x.dtype, boxes, pooled_height, pooled_width)
    bins = find_bins(dev_ctx, x.shape, boxes, counts, shape[2:], spatial_scale)
    out = dev_ctx.output(shape, x.dtype)
    if not out.size:
        return out
    (images, channels, height, width), x = x.shape, plain_input(dev_ctx, x)
    pixels, boxes_per_image = height * width, shape[0] // images + 1
    staged = variants.stages_planes(dev_ctx.target, pixels * x.dtype.itemsize, boxes_per_image)
    with plain_output(dev_ctx, out) as result:
        args = x.pointer(), result, *bins, divisors((images, *shape[1:])), (pixels, width)
        shared, cost = (pixels if staged else 0, x.dtype), 16 * boxes_per_image
        for_blocks(
            dev_ctx,
            _psroi_pool,
            images * channels,
            *args,
            Constant(staged),
            shared=shared,
            cost=cost,
        )
    return out


_operator = Operator("psroi_pool", psroi_pool_kernel)


def psroi_pool(
    x: Any,
    boxes: Any,
    boxes_num: Any,
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    *,
    out: Any = None,
) -> Any:
    """Pool `[N, Co * PH * PW, H, W]` features over `[R, 4]` boxes into `[R, Co, PH, PW]`.

    Boxes are `(x1, y1, x2, y2)`, and `spatial_scale` turns them into pixels of `x`. `boxes_num`
    counts the boxes of each image. It may stay on the host, or be None for one image. A box that
    holds a NaN gives NaN, and so do all boxes if counts on a device are wrong.

    >>> x = np.arange(16.0).reshape(1, 1, 4, 4)
    >>> phi.psroi_pool(x, [[0.0, 0.0, 1.0, 1.0]], None, 1)
    array([[[[2.5]]]])
    """
    op = "psroi_pool"
    attrs, boxes = as_attrs(op, output_size, spatial_scale), kinds.as_array(op, boxes)
    counts = counts_beside(op, boxes, boxes_num, kinds.shape_of(x))
    return _operator.run((x, boxes, counts), attrs, out)
