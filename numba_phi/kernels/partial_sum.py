"""partial_sum: add up one window of columns of several matrices."""

import operator
from collections.abc import Sequence

from ..compiler.aliases import Number
from ..compiler.jit import jitable
from ..compiler.primitives.control import fold
from ..core import checks
from ..core.context import DeviceContext
from ..core.dtypes import FLOATS, INT32, INT64, compute_dtype
from ..core.tensor import Array, DenseTensor, Meta, Shape, Size, scalar
from ..funcs.mapping import map_elements
from ..funcs.operands import MAX_OPERANDS
from ..ops.definition import Blocks
from ..ops.op import Op
from . import _window

_DTYPES = (*FLOATS, INT32, INT64)


def partial_sum_infer_meta(op: str, input: list[Meta], start: Size, length: Size) -> Meta:
    checks.dtype(op, "input", input[0].dtype, _DTYPES)
    return _window.window_meta(op, input, start, length)


def partial_sum_grad_infer_meta(
    op: str, out_grad: Meta, count: int, shape: Shape, start: Size, length: Size
) -> list[Meta]:
    _, length = _window.window(op, shape[1], start, length)
    checks.dtype(op, "out_grad", out_grad.dtype, _DTYPES)
    checks.shape(op, "out_grad", out_grad.shape, (shape[0], length))
    return [Meta(shape, out_grad.dtype)] * count


@jitable
def _add_in_order(first: Number, *others: Number) -> Number:
    return fold(operator.add, first, others)


def partial_sum_kernel(
    dev_ctx: DeviceContext, input: list[DenseTensor], start: int, length: int, out: DenseTensor
) -> None:
    terms, wide = _window.windows(dev_ctx.op, input, start, length), compute_dtype(out.dtype)
    total = scalar(0, wide)
    while len(terms) > MAX_OPERANDS:
        subtotal = dev_ctx.empty(out.shape, wide)
        map_elements(dev_ctx, _add_in_order, [total, *terms[:MAX_OPERANDS]], [subtotal])
        total, terms = subtotal, terms[MAX_OPERANDS:]
    map_elements(dev_ctx, _add_in_order, [total, *terms], [out])


def _sum_of_chunks(*chunks: Array) -> Array:
    return partial_sum(chunks) if chunks[0].shape[1] else chunks[0]


def _chunks(blocks: Blocks, input: list[Array], start: int, length: int) -> Array:
    return blocks.map(_sum_of_chunks, *_window.lazy_windows(input, start, length))


PARTIAL_SUM = Op(
    "partial_sum",
    partial_sum_infer_meta,
    partial_sum_kernel,
    autocast="mixed",
    vjp=lambda grad, input_shape, start, length: [
        PARTIAL_SUM_GRAD(grad, len(input_shape), tuple(input_shape[0]), start, length)
    ],
    batch=_window.batch,
    chunks=_chunks,
)
PARTIAL_SUM_GRAD: Op = Op(
    "partial_sum_grad",
    partial_sum_grad_infer_meta,
    lambda dev_ctx, grad, count, shape, start, _, out: _window.spread(dev_ctx, [grad], start, out),
    vjp=lambda grad, start, length: [PARTIAL_SUM(grad, start, length)],
    batch=_window.batch_grad,
)


def partial_sum(
    input: Sequence[Array], start_index: int = 0, length: int = -1, *, out: Array = None
) -> Array:
    """Add up `x[:, start_index : start_index + length]` over a list of `[B, W]` arrays.

    A negative start counts from the end, and length -1 runs to the end. The sum is in list order.

    >>> phi.partial_sum([np.array([[1, 2, 3]]), np.array([[10, 20, 30]])], 1)
    array([[22, 33]])
    """
    op = "partial_sum"
    window = _window.as_window(op, start_index, length)
    return PARTIAL_SUM(_window.as_list(op, input), *window, out=out)


def partial_sum_grad(
    input: Sequence[Array], out_grad: Array, start_index: int = 0, length: int = -1
) -> list[Array]:
    """Return for each input `out_grad` in the window and zeros around it. No input is read.

    >>> phi.partial_sum_grad([np.zeros((1, 3))], [[5.0, 6.0]], 1)
    [array([[0., 5., 6.]])]
    """
    op = "partial_sum_grad"
    window = _window.as_window(op, start_index, length)
    return PARTIAL_SUM_GRAD(out_grad, *_window.count_and_shape(op, input), *window)
