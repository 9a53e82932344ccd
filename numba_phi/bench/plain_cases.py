"""Cases for plain CUDA kernels: the cost of a launch, and `nms`."""

import warnings

import numpy as np

import numba_phi as phi

from ..compiler.compilers import cuda
from ..core.tensor import Array
from . import references
from .cases import Case
from .machines import Machine, library

_THRESHOLD = 0.5
_MAX_PEERS_BOXES = 50_000  # torchvision keeps a bit for each pair


def plain_launch(m: Machine) -> Case:
    if "torch" not in m.peers:
        return Case([], list, 0, bool, calls=0)

    @cuda.jit
    def add(a: Array, b: Array, out: Array) -> None:
        i = cuda.grid(1)
        if i < a.size:
            out[i] = a[i] + b[i]

    kernel = phi.Kernel(add)
    with warnings.catch_warnings(action="ignore"):  # of the small grid
        numbas = add[4, 256]

    def ours(x: Array, out: Array) -> Array:
        kernel[4, 256](x, x, out)
        return out

    peers = {
        "torch": lambda x, out: library("torch").add(x, x),
        "torch through Numba": lambda x, out: numbas(x, x, out),
    }
    arrays = [m.random((1024,), np.float32, 1, 2) for _ in range(2)]
    return Case(arrays, ours, 0, lambda got, x, _: (got == x + x).all(), peers, per_call=True)


def nms(count: int, m: Machine) -> Case:
    """Time a whole call, with its wait, on boxes of 20 to 170 pixels in an image of 800."""
    rng = np.random.default_rng(count)
    centres, sizes = rng.uniform(0, 800, (count, 2)), rng.uniform(20, 170, (count, 2))
    boxes = np.hstack([centres - sizes / 2, centres + sizes / 2])
    arrays = [m.put(x.astype(np.float32)) for x in (boxes, rng.random(count))]

    def ours(boxes: Array, scores: Array) -> Array:
        return phi.nms(boxes, _THRESHOLD, scores)

    def theirs(boxes: Array, scores: Array) -> Array:
        return library("torchvision").ops.nms(boxes, scores, _THRESHOLD)

    def check(got: np.ndarray, boxes: np.ndarray, scores: np.ndarray) -> bool:
        return got.tolist() == references.nms(boxes, scores, _THRESHOLD)

    peers = {"torchvision": theirs} if count <= _MAX_PEERS_BOXES else {}
    return Case(arrays, ours, 0, check, peers, per_call=m.on_gpu)
