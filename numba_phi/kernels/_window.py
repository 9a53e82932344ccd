"""What partial_sum and partial_concat share: a window of columns in a list of matrices."""

from collections.abc import Sequence

from ..core import adapters, checks
from ..core.context import DeviceContext
from ..core.tensor import Array, DenseTensor, Meta, Shape
from ..funcs.copy import copy_many
from ..funcs.operands import Index, where
from ..ops.definition import Args, as_rows

MAX_INPUTS = 4096


def as_list(op: str, input: Array) -> Sequence[Array]:
    """Check a list of inputs. A lone array counts as a list of one."""
    arrays = input if isinstance(input, list | tuple) else [input]
    if not arrays:
        raise ValueError(f"{op}: input must hold at least one array, got an empty list")
    checks.at_most(op, "the number of inputs", len(arrays), MAX_INPUTS)
    return arrays


def as_window(op: str, start_index: int, length: int) -> tuple[int, int]:
    return checks.integer(op, "start_index", start_index), checks.integer(op, "length", length)


def count_and_shape(op: str, input: Array) -> tuple[int, Shape]:
    """Return the number of inputs and their one shape, for a gradient."""
    shapes = [adapters.shape_of(x) for x in as_list(op, input)]
    return len(shapes), _one_shape(op, shapes)


def _one_shape(op: str, shapes: Sequence[Shape]) -> Shape:
    checks.shape(op, "input[0]", shapes[0], "BW")
    for k, shape in enumerate(shapes):
        checks.shape(op, f"input[{k}]", shape, shapes[0])
    return shapes[0]


def window(op: str, width: int, start_index: int, length: int) -> tuple[int, int]:
    """Return the first column and the number of columns."""
    start = checks.axis(op, "start_index", start_index, width)
    if not -1 <= length <= width - start:
        raise ValueError(f"{op}: length must be -1 or from 0 to {width - start}, got {length}")
    return start, width - start if length == -1 else length


def window_meta(op: str, input: Sequence[Meta], start_index: int, length: int) -> Meta:
    """Check that the inputs are alike, and describe the window of one."""
    rows, width = _one_shape(op, [x.shape for x in input])
    _, length = window(op, width, start_index, length)
    for k, x in enumerate(input):
        checks.dtype(op, f"input[{k}]", x.dtype, [input[0].dtype])
    return Meta((rows, length), input[0].dtype)


def windows(op: str, input: Sequence[DenseTensor], start: int, length: int) -> list[DenseTensor]:
    start, length = window(op, input[0].shape[1], start, length)
    return [x.narrowed(1, start, length) for x in input]


def lazy_windows(input: Sequence[Array], start: int, length: int) -> list[Array]:
    start, length = window("", input[0].shape[1], start, length)
    return [x[:, start : start + length] for x in input]


def spread(
    dev_ctx: DeviceContext, parts: Sequence[DenseTensor], start: int, grads: Sequence[DenseTensor]
) -> None:
    """Fill each gradient with its part, or the only one, in the window, and zeros around it."""
    length, width = parts[0].shape[1], grads[0].shape[1]
    start, _ = window(dev_ctx.op, width, start, length)
    inside = Index.along(grads[0], 1).within(start, length)
    copy_many(dev_ctx, [where(inside, x.narrowed(1, -start, width)) for x in parts], grads)


def batch(size: int, input: Sequence[Array], start: int, length: int) -> Args:
    return [as_rows(x) for x in input], start, length


def batch_grad(size: int, out_grad: Array, count: int, shape: Shape, *window: int) -> Args:
    return as_rows(out_grad), count, (size * shape[0], shape[1]), *window
