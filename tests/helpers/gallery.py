"""Six textbook CUDA kernels, each with a launch and a NumPy reference."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import cuda, float32, int32

import numba_phi as phi

FULL, BINS, RADIUS = 0xFFFFFFFF, 16, 2


@phi.Kernel
@cuda.jit
def transpose(x, out):
    tile = cuda.shared.array((32, 33), float32)
    tx, ty = cuda.threadIdx.x, cuda.threadIdx.y
    left, top = cuda.blockIdx.x * 32, cuda.blockIdx.y * 32
    for k in range(ty, 32, cuda.blockDim.y):
        if top + k < x.shape[0] and left + tx < x.shape[1]:
            tile[k, tx] = x[top + k, left + tx]
    cuda.syncthreads()  # the tile is full
    for j in range(ty, 32, cuda.blockDim.y):
        if left + j < out.shape[0] and top + tx < out.shape[1]:
            out[left + j, top + tx] = tile[tx, j]


@phi.Kernel
@cuda.jit
def matmul(a, b, c):
    left, right = cuda.shared.array((8, 8), float32), cuda.shared.array((8, 8), float32)
    column, row = cuda.grid(2)
    tx, ty = cuda.threadIdx.x, cuda.threadIdx.y
    total = cuda.local.array(1, float32)
    total[0] = 0
    for start in range(0, a.shape[1], 8):
        left[ty, tx] = a[row, start + tx] if row < len(a) and start + tx < len(b) else 0
        right[ty, tx] = b[start + ty, column] if start + ty < len(b) and column < c.shape[1] else 0
        cuda.syncthreads()  # the tiles are loaded
        for k in range(8):
            total[0] += left[ty, k] * right[k, tx]
        cuda.syncthreads()  # the tiles are used
    if row < c.shape[0] and column < c.shape[1]:
        c[row, column] = total[0]


@cuda.jit(device=True)
def warp_sum(value):
    for delta in (16, 8, 4, 2, 1):
        value += cuda.shfl_down_sync(FULL, value, delta)
    return value


@phi.Kernel
@cuda.jit
def reduction(x, out):
    sums = cuda.shared.array(32, float32)
    lane, warp = cuda.laneid, cuda.threadIdx.x // cuda.warpsize
    own = float32(0)
    for i in range(cuda.grid(1), x.size, cuda.gridsize(1)):
        own += x[i]
    own = warp_sum(own)
    if lane == 0:
        sums[warp] = own
    cuda.syncthreads()  # each warp has a sum
    if warp == 0:
        own = warp_sum(sums[lane] if lane < cuda.blockDim.x // 32 else float32(0))
        if lane == 0:
            cuda.atomic.add(out, 0, own)


@phi.Kernel
@cuda.jit
def scan(x, out):
    """Scan each block's part: within warps first, which only `syncwarp` orders."""
    partial = cuda.shared.array(0, int32)
    t, i = cuda.threadIdx.x, cuda.grid(1)
    partial[t] = x[i]
    cuda.syncwarp()  # the warp's values are there
    for step in (1, 2, 4, 8, 16):
        before = partial[t - step] if cuda.laneid >= step else 0
        cuda.syncwarp()  # all have read
        partial[t] += before
        cuda.syncwarp()  # all have written
    cuda.syncthreads()  # each warp is scanned
    result = partial[t]
    for last in range(31, t // 32 * 32, 32):
        result += partial[last]
    out[i] = result


@phi.Kernel
@cuda.jit
def histogram(x, bins):
    counts = cuda.shared.array(BINS, int32)
    t = cuda.threadIdx.x
    if t < BINS:
        counts[t] = 0
    cuda.syncthreads()  # the counts are zero
    for i in range(cuda.grid(1), x.size, cuda.gridsize(1)):
        cuda.atomic.add(counts, x[i] % BINS, 1)
    cuda.syncthreads()  # all are counted
    if t < len(bins):
        cuda.atomic.add(bins, t, counts[t])


@phi.Kernel
@cuda.jit
def stencil(x, out):
    """Sum each window of five, where `x` has two more elements than `out` at each end."""
    window = cuda.shared.array(68, float32)
    t, i = cuda.threadIdx.x, cuda.grid(1)
    if i >= len(x):
        return
    window[t] = x[i]
    if t < 2 * RADIUS and i + 64 < len(x):
        window[t + 64] = x[i + 64]
    cuda.syncthreads()  # the window and its halo are loaded
    if i < len(out):
        out[i] = window[t : t + 2 * RADIUS + 1].sum()


class Example(NamedTuple):
    config: tuple
    inputs: list[np.ndarray]
    reference: Callable[..., np.ndarray]

    def arrays(self):
        """New copies of the inputs, and zeros for the output."""
        return [*map(np.copy, self.inputs), np.zeros_like(self.reference(*self.inputs), order="C")]


def _whole(shape, dtype="f4"):
    """Whole numbers, so that sums are exact in any order."""
    return np.random.default_rng(0).integers(1, 1000, shape).astype(dtype)


EXAMPLES = {
    "transpose": Example(((2, 2), (32, 4)), [_whole((40, 50))], np.transpose),
    "matmul": Example(((2, 2), (8, 8)), [_whole((10, 12)), _whole((12, 11)) % 9], np.matmul),
    "reduction": Example((2, 96), [_whole(500)], lambda x: x.sum(keepdims=True)),
    "scan": Example(
        (2, 96, 0, 384), [_whole(192, "i4")], lambda x: x.reshape(2, 96).cumsum(1, "i4").ravel()
    ),
    "histogram": Example((2, 64), [_whole(300, "i4")], lambda x: np.bincount(x % 16).astype("i4")),
    "stencil": Example((2, 64), [_whole(104)], lambda x: np.convolve(x, np.ones(5, "f4"), "valid")),
}
