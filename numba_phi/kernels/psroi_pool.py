"""psroi_pool: R-FCN's position-sensitive average pooling.

Each plane of the feature map serves one bin of every box of its image. So a block takes a plane,
and its threads take the boxes. Every bin is summed directly from its own pixels, which keeps it
free of NaNs and large values elsewhere.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..compiler.aliases import Float, Int, Ptr
from ..compiler.jit import jitable
from ..compiler.launch import Constant, Target
from ..compiler.primitives.floats import like
from ..core import checks
from ..core.context import DeviceContext
from ..core.tensor import Array, DenseTensor, HostArray
from ..funcs.access import STRIP, copy_to_shared, load_pair, sum_strip
from ..funcs.copy import plain_input, plain_output
from ..funcs.indexing import Divisor, divisors, unravel
from ..funcs.loops import for_blocks
from ..funcs.variants import WARP
from ..ops.op import Op
from ._roi_bins import NO_BOX, Bins, Pooled, as_attrs, batch, find_bins, pooled_meta


class _Sizes(NamedTuple):
    planes: tuple[Divisor, ...]  # of [images, output channels, bins down, bins across]
    images: int
    boxes: int
    channels: int
    pixels: int  # in a plane
    width: int


@jitable
def _mean(data: Ptr, origin: int, width: int, rows: Pooled, columns: Pooled) -> Float:
    """Average a bin, in strips of columns, so that a thread with a narrow bin waits little."""
    (top, bottom), (left, right) = rows, columns
    total = zero = sum_strip(data, 0, 0)
    column: Int = left
    row: Int
    while column < right:
        strip, row = zero, top
        while row < bottom:
            at = origin + np.int64(row) * width + column
            strip += sum_strip(data, at, np.int32(right - column))
            row = np.int32(row + 1)
        total, column = total + strip, np.int32(column + STRIP)
    area = like(zero, bottom - top) * like(zero, right - left)
    return total / area if area > 0 else zero


@jitable
def _psroi_pool(
    plane: int,
    thread: int,
    threads: int,
    shared: Ptr,
    x: Ptr,
    out: Ptr,
    bins: Bins,
    n: _Sizes,
    in_shared: bool,
) -> None:
    """Pool one plane for all boxes of its image. This is PHI's GPUPSROIPoolForward."""
    image, _, p, q = unravel(plane, n.planes)
    first, last = bins.starts[image], bins.starts[image + 1]
    counts_are_wrong = bins.starts[n.images + 1]
    if first == last:
        return
    data, origin = x, plane * n.pixels
    if in_shared:
        copy_to_shared(shared, x, origin, n.pixels, thread, threads)
        data, origin = shared, 0
    r = first + thread
    while r < last:
        ys, xs = load_pair(bins.rows, p * n.boxes + r), load_pair(bins.columns, q * n.boxes + r)
        mean = _mean(data, origin, n.width, ys, xs)
        is_nan = counts_are_wrong or ys[0] == NO_BOX
        out[(r - image) * n.channels + plane] = like(mean, np.nan) if is_nan else mean
        r += threads


def _pays_to_share(target: Target, boxes_per_image: int) -> bool:
    """Tell whether a block should copy its plane into shared memory first."""
    return target.is_cuda and boxes_per_image >= WARP


def psroi_pool_kernel(
    dev_ctx: DeviceContext,
    x: DenseTensor,
    boxes: DenseTensor,
    boxes_num: DenseTensor | HostArray | None,
    size: Pooled,
    scale: float,
    out: DenseTensor,
) -> None:
    bins = find_bins(dev_ctx, x.shape, boxes, boxes_num, size, scale)
    if not out.size:
        return
    (images, channels, height, width), x = x.shape, plain_input(dev_ctx, x)
    pixels, per_image, target = height * width, out.shape[0] // images + 1, dev_ctx.target
    fits = 0 < pixels * x.dtype.itemsize <= target.shared_bytes
    in_shared = fits and _pays_to_share(target, per_image)
    n = _Sizes(divisors((images, *out.shape[1:])), images, out.shape[0], channels, pixels, width)
    with plain_output(dev_ctx, out) as result:
        args, shared = (
            (x, result, bins, n, Constant(in_shared)),
            (pixels if in_shared else 0, x.dtype),
        )
        for_blocks(
            dev_ctx, _psroi_pool, images * channels, *args, shared=shared, cost=16 * per_image
        )


# Its gradient is in psroi_pool_grad.py.
PSROI_POOL = Op(
    "psroi_pool",
    pooled_meta,
    psroi_pool_kernel,
    batch=lambda size, *args: (*batch(size, *args[:3]), *args[3:]),
    unbatched=("boxes_num",),
    on_host=("boxes_num",),
)


def psroi_pool(
    x: Array,
    boxes: Array,
    boxes_num: Array,
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    name: str | None = None,
    *,
    out: Array = None,
) -> Array:
    """Pool `[N, Co * PH * PW, H, W]` features over `[R, 4]` boxes into `[R, Co, PH, PW]`.

    Boxes are `(x1, y1, x2, y2)`, and `spatial_scale` turns them into pixels of `x`. `boxes_num`
    counts the boxes of each image. It may stay on the host, or be None for one image. A box that
    holds a NaN gives NaN, and so do all boxes if counts on a device are wrong.

    >>> x = np.arange(16.0).reshape(1, 1, 4, 4)
    >>> phi.psroi_pool(x, [[0.0, 0.0, 1.0, 1.0]], None, 1)
    array([[[[2.5]]]])
    """
    checks.label("psroi_pool", name)
    attrs = as_attrs("psroi_pool", output_size, spatial_scale)
    return PSROI_POOL(x, boxes, boxes_num, *attrs, out=out)
