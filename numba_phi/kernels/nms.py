"""nms: keep the best of each set of overlapping boxes."""

import itertools
from collections.abc import Sequence

import numpy as np

from ..compiler.aliases import Float
from ..compiler.binding import array_at
from ..compiler.jit import jitable
from ..core import checks
from ..core.context import DeviceContext
from ..core.dispatch import Redispatch, hooks, is_compiling
from ..core.dtypes import BOOL, FLOATS, INT64, INTEGERS, compute_dtype
from ..core.tensor import Array, DenseTensor, HostArray, Meta, Real, scalar
from ..funcs.copy import convert, plain_input
from ..funcs.loops import for_range
from ..ops.op import Op
from ..ops.transfer import to_numpy
from ._nms_overlap import overlaps

MAX_BOXES = 1 << 21  # The time grows with the square of the number.
_CPU_CHUNKS, _MAX_SERIAL_BOXES = 32, 2048


def nms_infer_meta(
    op: str,
    boxes: Meta,
    scores: Meta | None,
    labels: Meta | None,
    categories: Meta | None,
    threshold: Real,
) -> tuple[Meta, Meta]:
    """Return the indices of the kept boxes, in room for all, and their count beside a zero."""
    checks.dtype(op, "boxes", boxes.dtype, FLOATS)
    checks.shape(op, "boxes", boxes.shape, ["N", 4])
    checks.at_most(op, "the number of boxes", n := boxes.shape[0], MAX_BOXES)
    for name, x, allowed in ("scores", scores, FLOATS), ("category_idxs", labels, INTEGERS):
        if x is not None:
            checks.shape(op, name, x.shape, [n])
            checks.dtype(op, name, x.dtype, allowed if n else [x.dtype])  # `[]` is float64
    return Meta((n,), INT64), Meta((2,), INT64)


# ---- On the CPU ----


def _sort_on_host(*layouts: tuple[int, tuple[int], tuple[int], np.dtype]) -> None:
    scores, labels, categories, order, dropped = (array_at(*each) for each in layouts)
    order[:] = np.lexsort((-scores, ~np.isnan(scores)))
    dropped[:] = ~np.isin(labels[order], categories)


@jitable
def _is_suppressed(boxes: Array, labels: Array, threshold: Float, i: int, others: Array) -> bool:
    box = boxes[i, 0], boxes[i, 1], boxes[i, 2], boxes[i, 3]
    for k in others:
        other = boxes[k, 0], boxes[k, 1], boxes[k, 2], boxes[k, 3]
        if labels[k] == labels[i] and overlaps(other, box, threshold):
            return True
    return False


@jitable
def _compare_chunk(
    i: int,
    boxes: Array,
    labels: Array,
    threshold: Float,
    chunk: Array,
    dropped: Array,
    kept: Array,
    count: Array,
) -> None:
    dropped[i] = dropped[i] or _is_suppressed(boxes, labels, threshold, chunk[i], kept[: count[0]])


@jitable
def _keep_chunk(
    _: int,
    boxes: Array,
    labels: Array,
    threshold: Float,
    chunk: Array,
    dropped: Array,
    kept: Array,
    count: Array,
) -> None:
    start = end = count[0]
    for i in range(len(chunk)):
        if not (dropped[i] or _is_suppressed(boxes, labels, threshold, chunk[i], kept[start:end])):
            kept[end] = chunk[i]
            end += 1
    count[0] = end


def _suppress_on_cpu(
    dev_ctx: DeviceContext,
    boxes: DenseTensor,
    scores: DenseTensor,
    labels: DenseTensor,
    categories: DenseTensor,
    threshold: float,
    kept: DenseTensor,
    count: DenseTensor,
) -> None:
    """All cores compare a chunk with the boxes kept so far, and one decides within the chunk."""
    n = boxes.shape[0]
    order, dropped = dev_ctx.carve((n, INT64), (n, BOOL))
    vectors = scores, labels, categories, order, dropped
    layouts = [(x.address, x.shape, (x.strides[0] * x.dtype.itemsize,), x.dtype) for x in vectors]
    dev_ctx.call(_sort_on_host, *layouts)
    limit = scalar(threshold, boxes.dtype)
    chunks = _CPU_CHUNKS if n > _MAX_SERIAL_BOXES else 1
    for start, stop in itertools.pairwise(k * n // chunks for k in range(chunks + 1)):
        size = stop - start
        rest = order.part(start, size), dropped.part(start, size), kept, count
        args = boxes.array(), labels.array(), limit, *(x.array() for x in rest)
        for_range(dev_ctx, _compare_chunk, size, *args, cost=start // 8 + 1)
        for_range(dev_ctx, _keep_chunk, 1, *args)


# ---- The operator ----


def nms_kernel(
    dev_ctx: DeviceContext,
    boxes: DenseTensor,
    scores: DenseTensor | None,
    labels: DenseTensor | None,
    categories: HostArray | None,
    threshold: float,
    out: tuple[DenseTensor, DenseTensor],
) -> None:
    (kept, count), n = out, boxes.shape[0]
    dev_ctx.clear(kept)
    dev_ctx.clear(count)
    if n == 0:
        return
    # With no scores all boxes tie, and with no categories all are of category 0.
    zero = count.part(1, 1)
    if labels is not None and labels.dtype != INT64:
        labels = convert(dev_ctx, labels, dev_ctx.empty(n, INT64))
    if scores is None:
        scores = DenseTensor((n,), compute_dtype(boxes.dtype), (0,), zero.address)
    elif scores.dtype != compute_dtype(scores.dtype):
        scores = plain_input(dev_ctx, scores)
    listed = (
        zero
        if categories is None
        else dev_ctx.upload(categories.values, dev_ctx.empty(categories.shape, INT64))
    )
    suppress = _suppress_on_cpu
    if dev_ctx.target.is_cuda:  # which alone needs `numba.cuda`
        from ._nms_blocks import suppress
    inputs = plain_input(dev_ctx, boxes), scores, labels or zero.broadcast_to((n,)), listed
    suppress(dev_ctx, *inputs, threshold, kept, count)


NMS = Op("nms", nms_infer_meta, nms_kernel, stops_gradient=True, on_host=("categories",))


def _categories(op: str, categories: Array) -> np.ndarray:
    if categories is None:
        raise ValueError(f"{op}: category_idxs needs categories, the list of those to keep")
    listed = to_numpy(categories)
    checks.shape(op, "categories", listed.shape, ["C"])
    if listed.size and listed.dtype.kind not in "iu":
        raise TypeError(f"{op}: categories must be integers, got {listed.dtype}")
    return listed.astype(INT64)


def nms(
    boxes: Array,
    iou_threshold: float = 0.3,
    scores: Array = None,
    category_idxs: Array = None,
    categories: Sequence[int] | None = None,
    top_k: int | None = None,
) -> Array:
    """Return the int64 indices of the boxes that non-maximum suppression keeps, best first.

    `boxes` is `[N, 4]`, with rows of `x1, y1, x2, y2`. They are taken by falling `scores`, or with
    none in their order, and each is dropped if its IoU with one kept is over `iou_threshold`. With
    `category_idxs`, only boxes of the listed `categories` are kept, and each category suppresses
    only its own. At most `top_k` indices come back. The call waits for the GPU, to learn how many.

    >>> boxes = [[0.0, 0.0, 2.0, 2.0], [0.0, 0.0, 2.0, 1.5], [3.0, 3.0, 4.0, 4.0]]
    >>> phi.nms(boxes, 0.5, [0.6, 0.9, 0.1])
    array([1, 2])
    >>> phi.nms(boxes, 0.5, [0.6, 0.9, 0.1], [0, 1, 1], [0, 1], top_k=2)
    array([1, 0])
    """
    if is_compiling():  # the length of the result depends on the data
        args = boxes, iou_threshold, scores, category_idxs, categories, top_k
        return hooks.torch_ops().outside_the_graph(nms, *args)
    op, threshold = "nms", checks.real("nms", "iou_threshold", iou_threshold)
    if not 0 <= threshold <= 1:
        raise ValueError(f"{op}: iou_threshold must be in [0, 1], got {threshold}")
    if top_k is not None and (top_k := checks.integer(op, "top_k", top_k)) < 0:
        raise ValueError(f"{op}: top_k must not be negative, got {top_k}")
    listed = None if category_idxs is None else _categories(op, categories)
    kept, count = NMS(boxes, scores, category_idxs, listed, threshold)
    try:
        length = int(to_numpy(count)[0])
    except (Redispatch, AttributeError):  # it is PyTorch's or JAX's tracer, and has no memory
        raise TypeError(
            f"{op}: the length of the result depends on the data, so it cannot be traced or batched"
        ) from None
    return kept[: length if top_k is None else min(length, top_k)]
