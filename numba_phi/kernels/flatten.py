"""flatten: merge a range of axes. It is a view where the strides allow one, and else a copy."""

import math

from ..core import adapters, checks
from ..core.adapters import ViewLayout
from ..core.context import DeviceContext
from ..core.tensor import Array, DenseTensor, Meta, Shape, view_strides
from ..funcs.copy import copy as copy_tensor
from ..ops.op import Op


def _merged(op: str, shape: Shape, start_axis: int, stop_axis: int) -> tuple[Shape, int, int]:
    """Return the result's shape, and the two axes counted from the front."""
    shape = shape or (1,)
    start = checks.axis(op, "start_axis", start_axis, len(shape))
    stop = checks.axis(op, "stop_axis", stop_axis, len(shape))
    if start > stop:
        raise ValueError(
            f"{op}: start_axis must not come after stop_axis, got {start_axis} and {stop_axis}"
        )
    return (*shape[:start], math.prod(shape[start : stop + 1]), *shape[stop + 1 :]), start, stop


def flatten_infer_meta(op: str, x: Meta, start_axis: int, stop_axis: int) -> Meta:
    return Meta(_merged(op, x.shape, start_axis, stop_axis)[0], x.dtype)


def flatten_grad_infer_meta(op: str, out_grad: Meta, shape: Shape) -> Meta:
    if out_grad.size != math.prod(shape):
        raise ValueError(
            f"{op}: out_grad must have as many elements as x, "
            f"got shapes {list(out_grad.shape)} and {list(shape)}"
        )
    return Meta(shape, out_grad.dtype)


def xshape_infer_meta(op: str, x: Meta) -> Meta:
    return Meta((0, *x.shape), x.dtype)


def reshape_kernel(dev_ctx: DeviceContext, x: DenseTensor, out: DenseTensor) -> None:
    if out.is_contiguous():
        copy_tensor(dev_ctx, x, out.reshaped(x.shape))
    else:
        between = copy_tensor(dev_ctx, x, dev_ctx.empty(x.shape, x.dtype))
        copy_tensor(dev_ctx, between.reshaped(out.shape), out)


FLATTEN = Op(
    "flatten",
    flatten_infer_meta,
    lambda dev_ctx, x, start_axis, stop_axis, out: reshape_kernel(dev_ctx, x, out),
    vjp=lambda grad, x_shape: [grad.reshape(x_shape)],
    batch=lambda size, x, start_axis, stop_axis: (x, 0, -1),
    chunks=lambda blocks, x, start_axis, stop_axis: blocks.reshape(x),
    in_graph=lambda result, x, start_axis, stop_axis: x.reshape(result.shape),
)
FLATTEN_GRAD = Op(
    "flatten_grad",
    flatten_grad_infer_meta,
    lambda dev_ctx, out_grad, shape, out: reshape_kernel(dev_ctx, out_grad, out),
    vjp=lambda grad, out_grad_shape: [grad.reshape(out_grad_shape)],
    batch=lambda size, out_grad, shape: (out_grad, (size, *shape)),
)
FLATTEN_WITH_XSHAPE = FLATTEN.alias("flatten_with_xshape")
XSHAPE = Op(
    "flatten_with_xshape",
    xshape_infer_meta,
    lambda dev_ctx, x, out: None,
    stops_gradient=True,
    batch=lambda size, x: [x[0]],
    key="xshape",
)


def _as_axes(op: str, start_axis: int, stop_axis: int) -> tuple[int, int]:
    return checks.integer(op, "start_axis", start_axis), checks.integer(op, "stop_axis", stop_axis)


def flatten(
    x: Array = None,
    start_axis: int = 0,
    stop_axis: int = -1,
    name: str | None = None,
    *,
    copy: bool | None = None,
    out: Array = None,
    input: Array = None,
    start_dim: int | None = None,
    end_dim: int | None = None,
) -> Array:
    """Merge the axes from `start_axis` to `stop_axis`, both included.

    The result is a view when it can be. `copy=True` always copies, and `copy=False` refuses to.
    `input`, `start_dim` and `end_dim` are Paddle's other names for the first three.

    >>> phi.flatten(np.zeros((2, 3, 4)), 1).shape
    (2, 12)
    """
    op = "flatten"
    checks.label(op, name)
    x = checks.either(op, "x and input", x, input)
    start_axis = checks.either(op, "start_axis and start_dim", start_axis, start_dim, 0)
    axes = _as_axes(
        op, start_axis, checks.either(op, "stop_axis and end_dim", stop_axis, end_dim, -1)
    )
    copy = None if copy is None else checks.flag(op, "copy", copy)

    def layout(shape: Shape, strides: Shape) -> ViewLayout:
        merged, start, stop = _merged(op, shape, *axes)
        steps = view_strides(shape or (1,), strides or (1,), start, stop)
        return steps and (merged, steps)  # type: ignore[return-value]

    if not copy and out is None and (view := adapters.of(x).view(op, x, layout)) is not None:
        return view
    if copy is False:
        cause = "the strides of x allow no view" if out is None else "out is given"
        raise ValueError(f"{op}: copy must not be False when {cause}")
    return FLATTEN(x, *axes, out=out)


def flatten_with_xshape(x: Array, start_axis: int = 0, stop_axis: int = -1) -> tuple[Array, Array]:
    """Return a flattened copy, and an empty array `[0, *x.shape]` that remembers the shape.

    >>> out, xshape = phi.flatten_with_xshape(np.zeros((2, 3)))
    >>> out.shape, xshape.shape
    ((6,), (0, 2, 3))
    """
    axes = _as_axes("flatten_with_xshape", start_axis, stop_axis)
    return FLATTEN_WITH_XSHAPE(x, *axes), XSHAPE(x)


def flatten_grad(x: Array, out_grad: Array, *, out: Array = None) -> Array:
    """Copy `out_grad` into the shape of `x`, whose values are not read.

    >>> phi.flatten_grad(np.zeros((2, 1)), [3.0, 4.0])
    array([[3.],
           [4.]])
    """
    return FLATTEN_GRAD(out_grad, adapters.shape_of(x), out=out)
