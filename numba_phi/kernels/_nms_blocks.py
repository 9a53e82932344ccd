"""The GPU's half of `nms`, as plain CUDA kernels.

The boxes are sorted, and then taken a chunk at a time. Many blocks compare a chunk with itself and
with the boxes kept so far, and one block then decides which of it to keep. So only one chunk's
overlaps are ever in memory.
"""

import numpy as np

from ..backends.aliases import Float, Int
from ..backends.compilers import cuda
from ..core.context import DeviceContext
from ..core.dtypes import BOOL, FLOAT32, INT32
from ..core.symbols import minimum
from ..core.tensor import Array, DenseTensor, scalar
from ..funcs.plain_kernel import Kernel
from ._nms_overlap import Box, overlaps

WARP, ALL_LANES = 32, 0xFFFFFFFF
TILE = 256  # the threads in a block, and so the boxes that one block sorts
CHUNK = 1024  # the most threads that a block can have
MAX_KEPT_GROUPS = 256  # the rows of blocks that share out the boxes kept so far


@cuda.jit(device=True)
def precedes(score: Float, index: Int, other_score: Float, other_index: Int) -> bool:
    """Order boxes by falling score, with NaN first, and then by index."""
    if score != score:
        return other_score == other_score or index < other_index
    return score > other_score or (score == other_score and index < other_index)


@Kernel
@cuda.jit
def sort_tiles(scores: Array, tile_scores: Array, tile_indices: Array) -> None:
    """Sort each tile of boxes. A box's place is the number of those that precede it."""
    shared = cuda.shared.array(TILE, scores.dtype)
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
    chunk: Array,
    kept: Array,
    count: Array,
    masks: Array,
    dropped: Array,
) -> None:
    """Compare a box in each thread with a group of 32 others in each row of blocks.

    The first rows take the chunk's own groups, and fill `masks`. The others take the kept boxes.
    """
    i, row, groups = cuda.grid(1), cuda.blockIdx.y, len(masks)
    own = chunk[min(i, len(chunk) - 1)]  # threads past the end still help to load each group
    if row < groups:
        bits = overlap_bits(boxes, labels, threshold, own, chunk[row * WARP : (row + 1) * WARP])
        if i < len(chunk):
            masks[row, i] = bits
        return
    for first in range((row - groups) * WARP, count[0], (cuda.gridDim.y - groups) * WARP):
        group = kept[first : min(first + WARP, count[0])]
        if overlap_bits(boxes, labels, threshold, own, group) and i < len(chunk):
            dropped[i] = True


@Kernel
@cuda.jit
def keep_chunk(chunk: Array, masks: Array, dropped: Array, kept: Array, count: Array) -> None:
    """Append the chunk's survivors to `kept`. One block runs, and its warps decide in turn."""
    decided = cuda.shared.array(WARP, np.int32)  # for each warp, a bit for each box that it keeps
    i, earlier_lanes = cuda.threadIdx.x, cuda.lanemask_lt()
    is_kept, end = i < len(chunk) and not dropped[i], count[0]
    for warp in range(len(masks)):
        rivals = masks[warp, i] if is_kept else 0
        if warp == i // WARP:
            # Each round settles at least one more lane, and few boxes need more than three.
            after = cuda.ballot_sync(ALL_LANES, is_kept)
            while True:
                stays = is_kept and not rivals & earlier_lanes & after
                before, after = after, cuda.ballot_sync(ALL_LANES, stays)
                if before == after:
                    break
            if stays:
                kept[end + cuda.popc(np.int32(after & earlier_lanes))] = chunk[i]
            if cuda.laneid == 0:
                decided[warp] = after
        cuda.syncthreads()
        is_kept = is_kept and warp < i // WARP and not rivals & decided[warp]
        end += cuda.popc(decided[warp])
    if i == 0:
        count[0] = end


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
    tile_scores, tile_indices, order, dropped, words = dev_ctx.carve(
        (n, scores.dtype), (n, INT32), (n, INT32), (n, BOOL), (CHUNK * CHUNK // WARP, INT32)
    )
    tiles = -(-n // TILE), 1
    sort_tiles._launch(dev_ctx, tiles, TILE, scores, tile_scores, tile_indices)
    merged = tile_scores, tile_indices, labels, categories, order, dropped
    merge_tiles._launch(dev_ctx, tiles, TILE, *merged)
    for start in (k * CHUNK for k in range(-(-n // CHUNK))):
        size = minimum(CHUNK, n - start)
        groups, chunk, flags = -(-size // WARP), order.part(start, size), dropped.part(start, size)
        masks = words.view((groups, CHUNK), (CHUNK, 1))
        grid = -(-size // TILE), groups + min(start // WARP, MAX_KEPT_GROUPS)
        args = boxes, labels, scalar(threshold, FLOAT32), chunk, kept, count, masks, flags
        compare_chunk._launch(dev_ctx, grid, TILE, *args)
        keep_chunk._launch(dev_ctx, (1, 1), groups * WARP, chunk, masks, flags, kept, count)
