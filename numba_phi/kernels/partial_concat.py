"""partial_concat: set one window of columns of several matrices side by side."""

from collections.abc import Sequence

from ..core import checks
from ..core.context import DeviceContext
from ..core.tensor import Array, DenseTensor, Meta, Shape, Size
from ..ops.op import Op
from . import _window
from ._joining import join_columns, parts_of


def partial_concat_infer_meta(op: str, input: list[Meta], start: Size, length: Size) -> Meta:
    one = _window.window_meta(op, input, start, length)
    return Meta((one.shape[0], len(input) * one.shape[1]), one.dtype)


def partial_concat_grad_infer_meta(
    op: str, out_grad: Meta, count: int, shape: Shape, start: Size, length: Size
) -> list[Meta]:
    _, length = _window.window(op, shape[1], start, length)
    checks.shape(op, "out_grad", out_grad.shape, (shape[0], count * length))
    return [Meta(shape, out_grad.dtype)] * count


def partial_concat_kernel(
    dev_ctx: DeviceContext, input: list[DenseTensor], start: int, length: int, out: DenseTensor
) -> None:
    join_columns(dev_ctx, _window.windows(dev_ctx.op, input, start, length), out)


PARTIAL_CONCAT = Op(
    "partial_concat",
    partial_concat_infer_meta,
    partial_concat_kernel,
    autocast="mixed",
    vjp=lambda grad, input_shape, start, length: [
        PARTIAL_CONCAT_GRAD(grad, len(input_shape), tuple(input_shape[0]), start, length)
    ],
    batch=_window.batch,
    chunks=lambda blocks, *args: blocks.concatenate(_window.lazy_windows(*args), 1),
)
PARTIAL_CONCAT_GRAD: Op = Op(
    "partial_concat_grad",
    partial_concat_grad_infer_meta,
    lambda dev_ctx, grad, count, shape, start, length, out: _window.spread(
        dev_ctx, parts_of(grad, count), start, out
    ),
    vjp=lambda grad, start, length: [PARTIAL_CONCAT(grad, start, length)],
    batch=_window.batch_grad,
)


def _as_window(op: str, start_index: int, length: int) -> tuple[int, int]:
    start, length = _window.as_window(op, start_index, length)
    return start, max(length, -1)


def partial_concat(
    input: Sequence[Array], start_index: int = 0, length: int = -1, *, out: Array = None
) -> Array:
    """Set `x[:, start_index : start_index + length]` of some `[B, W]` arrays side by side.

    A negative start counts from the end, and a negative length runs to the end.

    >>> phi.partial_concat([np.array([[1, 2, 3]]), np.array([[10, 20, 30]])], -2)
    array([[ 2,  3, 20, 30]])
    """
    op = "partial_concat"
    return PARTIAL_CONCAT(_window.as_list(op, input), *_as_window(op, start_index, length), out=out)


def partial_concat_grad(
    input: Sequence[Array], out_grad: Array, start_index: int = 0, length: int = -1
) -> list[Array]:
    """Return for each input its part of `out_grad` and zeros around it. No input is read.

    >>> phi.partial_concat_grad([np.zeros((1, 2))] * 2, [[5.0, 6.0]], 1)
    [array([[0., 5.]]), array([[0., 6.]])]
    """
    op = "partial_concat_grad"
    window = _as_window(op, start_index, length)
    return PARTIAL_CONCAT_GRAD(out_grad, *_window.count_and_shape(op, input), *window)
