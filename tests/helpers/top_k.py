"""The k largest of each row and their places, as a user's `Operator` of a plain kernel."""

import numpy as np
from numba import cuda

import numba_phi as phi


@phi.Kernel
@cuda.jit
def rank_rows(x, values, places):
    row = cuda.blockIdx.x
    for j in range(cuda.threadIdx.x, x.shape[1], cuda.blockDim.x):
        rank = 0
        for other in range(x.shape[1]):
            if x[row, other] > x[row, j] or (x[row, other] == x[row, j] and other < j):
                rank += 1
        if rank < values.shape[1]:
            values[row, rank], places[row, rank] = x[row, j], j


@phi.ForRange
def move(i, wide, places, narrow):
    row, k = divmod(i, places.shape[1])
    narrow[row, k] = wide[row, places[row, k]]


@phi.ForRange
def move_back(i, narrow, places, wide):
    row, k = divmod(i, places.shape[1])
    wide[row, places[row, k]] = narrow[row, k]


def rows(x):
    return x.reshape(-1, x.shape[-1])


def top_meta(x, k):
    if not 0 < k <= x.shape[-1]:
        raise ValueError("k is out of range")
    return phi.Meta((*x.shape[:-1], k), x.dtype), phi.Meta((*x.shape[:-1], k), "int32")


@phi.Operator(top_meta)
def top(x, k=2, *, out):
    rank_rows[len(rows(x)), 2](rows(x), *map(rows, out))


@phi.Operator(lambda narrow, places, shape: phi.Meta(shape, narrow.dtype), zeroed=True)
def spread(narrow, places, shape, *, out):
    move_back(places.size, rows(narrow), rows(places), rows(out))


@phi.Operator(lambda wide, places: phi.Meta(places.shape, wide.dtype))
def pick(wide, places, *, out):
    move(places.size, rows(wide), rows(places), rows(out))


@top.gradient
def _(x, k, *, out, out_grad):
    return spread(out_grad[0], out[1], x.shape), None


@spread.gradient
def _(narrow, places, shape, *, out_grad):
    return pick(out_grad, places), None, None


@pick.gradient
def _(wide, places, *, out_grad):
    return spread(out_grad, places, wide.shape), None


def reference(x, k=2):
    places = np.argsort(-x, -1, "stable")[..., :k]
    return np.take_along_axis(x, places, -1), places.astype("int32")
