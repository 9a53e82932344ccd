"""flip: reverse an array along some axes.

PHI's FlipCudaKernel divides each index by each axis. Here it is a copy from a view with negative
strides, and `copy` finds the fastest way through memory.
"""

import functools
from collections.abc import Sequence

import numpy as np

from ..core import checks
from ..core.context import DeviceContext
from ..core.tensor import Array, DenseTensor, Meta
from ..funcs.copy import copy
from ..ops.definition import Blocks
from ..ops.op import Op

AxisOrAxes = tuple[int, ...]


def flip_infer_meta(op: str, x: Meta, axis: AxisOrAxes) -> Meta:
    if len({checks.axis(op, "axis", each, x.ndim) for each in axis}) < len(axis):
        raise ValueError(f"{op}: axis must name each axis once, got {list(axis)}")
    return x


def flip_kernel(dev_ctx: DeviceContext, x: DenseTensor, axis: AxisOrAxes, out: DenseTensor) -> None:
    copy(dev_ctx, x.flipped([each % x.ndim for each in axis]), out)


def _chunks(blocks: Blocks, x: Array, axis: AxisOrAxes) -> Array:
    return blocks.map(functools.partial(flip, axis=()), blocks.reverse(x, axis))


FLIP = Op(
    "flip",
    flip_infer_meta,
    flip_kernel,
    vjp=lambda grad, axis: [flip_grad(grad, axis)],
    steps=lambda rank, x, axis: [-1 if k in axis or k - rank in axis else 1 for k in range(rank)],
    batch=lambda size, x, axis: (x, tuple(each + (each >= 0) for each in axis)),
    chunks=_chunks,
    in_graph=lambda result, x, axis: np.flip(x, axis),
)
FLIP_GRAD = FLIP.alias("flip_grad")


def _as_axes(op: str, axis: Array) -> AxisOrAxes:
    if type(axis) is not tuple:
        axis = axis.tolist() if isinstance(axis, np.ndarray) else axis
        axis = tuple(axis) if isinstance(axis, list | tuple | range) else (axis,)
    for each in axis:
        if type(each) is not int:
            return tuple(checks.integer(op, "axis", each) for each in axis)
    return axis


def flip(
    x: Array, axis: int | Sequence[int], name: str | None = None, *, out: Array = None
) -> Array:
    """Reverse `x` along one axis or a list of them. An empty list copies.

    >>> phi.flip([[1, 2], [3, 4]], -1)
    array([[2, 1],
           [4, 3]])
    """
    checks.label("flip", name)
    return FLIP(x, _as_axes("flip", axis), out=out)


def flip_grad(out_grad: Array, axis: int | Sequence[int], *, out: Array = None) -> Array:
    """Compute the gradient of `flip`, which is the same flip.

    >>> phi.flip_grad([1.0, 2.0], 0)
    array([2., 1.])
    """
    return FLIP_GRAD(out_grad, _as_axes("flip_grad", axis), out=out)
