"""The GPU's half of `nms`, as plain CUDA kernels.

The boxes are sorted, and then taken a chunk at a time. Many blocks compare a chunk with itself and
with the boxes kept so far, and one block then decides which of it to keep. So only one chunk's
overlaps are ever in memory.
"""

from collections.abc import Callable

import numpy as np

from ..compiler.aliases import Float, Int
from ..compiler.compilers import cuda
from ..core.context import DeviceContext
from ..core.dtypes import BOOL, INT32
from ..core.symbols import minimum
from ..core.tensor import Array, DenseTensor, scalar
from ..funcs.indexing import ceil_div
from ..funcs.variants import WARP
from ..user.plain_kernel import Kernel
from ._nms_overlap import Box, overlaps

ALL_LANES = 0xFFFFFFFF
BLOCK = MAX_BLOCK = 256  # the threads in a block, and so the boxes in a tile that it sorts
CHUNK = 1024  # the most threads that a block can have
MAX_KEPT_GROUPS = 256  # the rows of blocks that share out the boxes kept so far


@cuda.jit(device=True)
def precedes(score: Float, index: Int, other_score: Float, other_index: Int) -> bool:
    """Order boxes by falling score, with NaN first, and then by index."""
    is_nan, other_is_nan = score != score, other_score != other_score
    is_tie = (score == other_score) | (is_nan & other_is_nan)  # `or` and `and` would branch
    return (score > other_score) | (is_nan & ~other_is_nan) | (is_tie & (index < other_index))


@Kernel
@cuda.jit
def sort_tiles(scores: Array, tile_scores: Array, tile_indices: Array) -> None:
    """Sort each tile of boxes. A box's place is the number of those that precede it."""
    shared = cuda.shared.array(MAX_BLOCK, scores.dtype)
    thread, first = cuda.threadIdx.x, cuda.blockIdx.x * cuda.blockDim.x
    size = min(cuda.blockDim.x, len(scores) - first)
    if thread >= size:
        return
    shared[thread] = score = scores[first + thread]
    cuda.syncthreads()
    place = first
    for other in range(size):
        place += precedes(shared[other], other, score, thread)
    tile_scores[place], tile_indices[place] = score, first + thread


@Kernel
@cuda.jit
def merge_tiles(
    tile_scores: Array,
    tile_indices: Array,
    labels: Array,
    categories: Array,
    order: Array,
    dropped: Array,
) -> None:
    """Find each box's place among all by bisecting each tile, and drop unlisted categories."""
    i, n = cuda.grid(1), len(order)
    if i >= n:
        return
    score, index, place = tile_scores[i], tile_indices[i], 0
    for first in range(0, n, cuda.blockDim.x):
        low, high = first, min(first + cuda.blockDim.x, n)
        while low < high:
            middle = (low + high) >> 1
            if precedes(tile_scores[middle], tile_indices[middle], score, index):
                low = middle + 1
            else:
                high = middle
        place += low - first
    is_listed = False
    for category in categories:
        is_listed |= category == labels[index]
    order[place], dropped[place] = index, not is_listed


@cuda.jit(device=True)
def box_at(boxes: Array, i: Int) -> Box:
    return boxes[i, 0], boxes[i, 1], boxes[i, 2], boxes[i, 3]


@cuda.jit(device=True)
def overlap_bits(boxes: Array, labels: Array, threshold: Float, own: Int, group: Array) -> Int:
    """Return a bit for each of up to 32 boxes that overlaps box `own`. A whole block calls it."""
    shared_boxes = cuda.shared.array((WARP, 4), boxes.dtype)
    shared_labels = cuda.shared.array(WARP, labels.dtype)
    box, label, thread = box_at(boxes, own), labels[own], cuda.threadIdx.x
    if thread < len(group):
        shared_labels[thread] = labels[group[thread]]
        for k in range(4):
            shared_boxes[thread, k] = boxes[group[thread], k]
    cuda.syncthreads()
    bits = 0
    for k in range(len(group)):
        if shared_labels[k] == label and overlaps(box_at(shared_boxes, k), box, threshold):
            bits |= 1 << k
    cuda.syncthreads()
    return bits


@Kernel
@cuda.jit
def compare_chunk(
    boxes: Array,
    labels: Array,
    threshold: Float,
    order: Array,
    kept: Array,
    count: Array,
    masks: Array,
    dropped: Array,
    start: Int,
) -> None:
    """Compare a box in each thread with a group of 32 others in each row of blocks.

    The first rows take the chunk's own groups, and fill `masks`. The others take the kept boxes.
    """
    i, row, groups = cuda.grid(1), cuda.blockIdx.y, len(masks)
    chunk = order[start : start + groups * WARP]
    own = chunk[min(i, len(chunk) - 1)]  # threads past the end still help to load each group
    if row < groups:
        bits = overlap_bits(boxes, labels, threshold, own, chunk[row * WARP : (row + 1) * WARP])
        if i < len(chunk):
            masks[row, i] = bits
        return
    for first in range((row - groups) * WARP, count[0], (cuda.gridDim.y - groups) * WARP):
        group = kept[first : min(first + WARP, count[0])]
        if overlap_bits(boxes, labels, threshold, own, group) and i < len(chunk):
            dropped[start + i] = True


@Kernel
@cuda.jit
def keep_chunk(
    order: Array, masks: Array, dropped: Array, kept: Array, count: Array, start: Int
) -> None:
    """Append the chunk's survivors to `kept`. One block runs, and its warps decide in turn."""
    decided = cuda.shared.array(WARP, np.int32)  # for each warp, a bit for each box that it keeps
    i, earlier_lanes, end = cuda.threadIdx.x, cuda.lanemask_lt(), count[0]
    is_open = start + i < len(order) and not dropped[start + i]
    own, upcoming = (order[start + i], masks[0, i]) if is_open else (0, 0)
    for warp in range(len(masks)):
        rivals = upcoming
        if is_open and warp < i // WARP:  # load a turn early, so that no turn waits for memory
            upcoming = masks[warp + 1, i]
        if warp == i // WARP:
            # Each round settles at least one more lane, so this ends with the greedy choice.
            after = cuda.ballot_sync(ALL_LANES, is_open)
            while True:
                stays = is_open and not rivals & earlier_lanes & after
                before, after = after, cuda.ballot_sync(ALL_LANES, stays)
                if before == after:
                    break
            if stays:
                kept[end + cuda.popc(np.int32(after & earlier_lanes))] = own
            if cuda.laneid == 0:
                decided[warp] = after
        cuda.syncthreads()
        is_open = is_open and warp < i // WARP and not rivals & decided[warp]
        end += cuda.popc(decided[warp])
    if i == 0:
        count[0] = end


def _each_chunk(n: int, size: int, *launches: Callable[[int], None]) -> None:
    for start in range(0, n, size):
        for launch in launches:
            launch(start)


def suppress(
    dev_ctx: DeviceContext,
    boxes: DenseTensor,
    scores: DenseTensor,
    labels: DenseTensor,
    categories: DenseTensor,
    threshold: float,
    kept: DenseTensor,
    count: DenseTensor,
) -> None:
    n = boxes.shape[0]
    groups = ceil_div(minimum(n, CHUNK), WARP)
    tiles, size = (ceil_div(n, BLOCK), 1), groups * WARP
    tile_scores, tile_indices, order, dropped, masks = dev_ctx.carve(
        (n, scores.dtype), (n, INT32), (n, INT32), (n, BOOL), (groups * size, INT32)
    )
    sort = sort_tiles._launcher(dev_ctx, tiles, BLOCK, scores, tile_scores, tile_indices)
    dev_ctx.call(sort)
    merged = tile_scores, tile_indices, labels, categories, order, dropped
    dev_ctx.call(merge_tiles._launcher(dev_ctx, tiles, BLOCK, *merged))

    masks, limit = masks.reshaped((groups, size)), scalar(threshold, boxes.dtype)
    grid = ceil_div(size, BLOCK), groups + minimum((n - 1) // size * groups, MAX_KEPT_GROUPS)
    compared = boxes, labels, limit, order, kept, count, masks, dropped, 0
    compare = compare_chunk._launcher(dev_ctx, grid, BLOCK, *compared)
    keep = keep_chunk._launcher(dev_ctx, (1, 1), size, order, masks, dropped, kept, count, 0)
    dev_ctx.call(_each_chunk, n, size, compare, keep)
