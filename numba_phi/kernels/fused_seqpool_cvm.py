"""fused_seqpool_cvm: sum each sample's rows in every slot and apply cvm, in one launch.

The slots' lengths change with each batch, so there is no plan. A thread takes one column of one
sample of one slot, and finds that slot's arrays in a small table of addresses.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import NamedTuple

import numpy as np

from ..compiler.aliases import Float, Number, Ptr
from ..compiler.jit import jitable
from ..compiler.primitives.memory import pointer_at
from ..core import adapters, checks
from ..core.context import DeviceContext
from ..core.dispatch import is_compiling
from ..core.dtypes import FLOAT32, FLOATS, INT64, compute_dtype
from ..core.tensor import Array, DenseTensor, HostArray, Meta, Shape, Size, scalar, vector_at
from ..funcs.indexing import Divisor, divisors, unravel
from ..funcs.loops import for_range
from ..ops import ragged
from ..ops.definition import Args
from ..ops.op import Op
from ..ops.replay import Replay
from . import _offsets
from ._offsets import log_counts, rows_of
from ._window import as_list

# A slot has six int64 in the table: its matrix's address and row stride, its offsets' address and
# stride, its number of rows, and the number of rows in earlier slots.
_MATRIX, _OFFSETS, _ROWS, _EARLIER_ROWS, _FIELDS = 0, 2, 4, 5, 6
SlotOffsets = Sequence[DenseTensor | HostArray | None]


def _check_slots(
    op: str, shapes: Sequence[Shape], offsets: list[Meta | None], use_cvm: bool, cvm_offset: int
) -> Shape:
    """Check the slots' shapes and offsets, and return the shape of one slot's result."""
    checks.shape(op, "input[0]", shapes[0], "NE")
    columns, least, counts = shapes[0][1], 2 * use_cvm, []
    if not least <= cvm_offset <= columns:
        raise ValueError(f"{op}: cvm_offset must be from {least} to {columns}, got {cvm_offset}")
    for k, shape in enumerate(shapes):
        checks.shape(op, f"input[{k}]", shape, ["N", columns])
        counts.append(_offsets.count_samples(op, f"offsets[{k}]", offsets[k], shape[0]))
    if any(count != counts[0] for count in counts):
        listed = sorted(set(counts))
        raise ValueError(f"{op}: all slots must have the same number of samples, got {listed}")
    return counts[0], columns - cvm_offset * (not use_cvm)


def _one_dtype(op: str, name: str, arrays: Sequence[Meta]) -> np.dtype:
    checks.dtype(op, name, arrays[0].dtype, FLOATS)
    for x in arrays:
        checks.dtype(op, "each array", x.dtype, [arrays[0].dtype])
    return arrays[0].dtype


def fused_seqpool_cvm_infer_meta(
    op: str,
    input: list[Meta],
    offsets: list[Meta | None],
    cvm: Meta | None,
    pad_value: float,
    use_cvm: bool,
    cvm_offset: int,
) -> Meta:
    """Describe the slots' results, which lie one after the other in one matrix."""
    samples, columns = _check_slots(op, [x.shape for x in input], offsets, use_cvm, cvm_offset)
    return Meta((len(input) * samples, columns), _one_dtype(op, "input", input))


def fused_seqpool_cvm_grad_infer_meta(
    op: str,
    out_grad: list[Meta],
    offsets: list[Meta | None],
    cvm: Meta,
    rows: Shape,
    columns: Size,
    use_cvm: bool,
    cvm_offset: int,
) -> Meta:
    shape = _check_slots(op, [(count, columns) for count in rows], offsets, use_cvm, cvm_offset)
    for k, grad in enumerate(out_grad):
        checks.shape(op, f"out_grad[{k}]", grad.shape, shape)
    checks.shape(op, "cvm", cvm.shape, (shape[0], cvm_offset))
    return Meta((sum(rows), columns), _one_dtype(op, "out_grad", [*out_grad, cvm]))


class _Sizes(NamedTuple):
    space: tuple[Divisor, ...]  # of [slots, samples, columns]
    samples: int
    columns: int
    dropped: int  # the first columns of a slot, which its result lacks


@jitable
def _item(table: Ptr, at: int, row: int, column: int, example: Ptr) -> Number:
    return pointer_at(table[at] + row * table[at + 1], example, column + 1)[column]


@jitable
def _sample_rows(table: Ptr, entry: int, sample: int, samples: int) -> tuple[int, int]:
    first = _item(table, entry + _OFFSETS, sample, 0, table)
    last = _item(table, entry + _OFFSETS, sample + 1, 0, table)
    return rows_of(sample, samples, first, last, table[entry + _ROWS])


@jitable
def _seqpool_cvm(i: int, out: Ptr, table: Ptr, n: _Sizes, pad: Float, use_cvm: bool) -> None:
    slot, sample, column = unravel(i, n.space)
    entry, total, show = slot * _FIELDS, pad, pad
    start, stop = _sample_rows(table, entry, sample, n.samples)
    for row in range(start, stop):
        total += _item(table, entry + _MATRIX, row, n.dropped + column, out)
        if use_cvm and column == 1:
            show += _item(table, entry + _MATRIX, row, 0, out)
    out[i] = log_counts(total, show, column) if use_cvm else total


@jitable
def _seqpool_cvm_grad(
    i: int, out: Ptr, table: Ptr, n: _Sizes, cvm: int, cvm_stride: int, counts: int
) -> None:
    slot, sample, column = unravel(i, n.space)
    entry = slot * _FIELDS
    if column < counts:
        value = pointer_at(cvm + sample * cvm_stride, out, counts)[column]
    else:
        value = _item(table, entry + _MATRIX, sample, column - n.dropped, out)
    start, stop = _sample_rows(table, entry, sample, n.samples)
    for row in range(start, stop):
        out[(table[entry + _EARLIER_ROWS] + row) * n.columns + column] = value


@contextlib.contextmanager
def _table_and_output(
    dev_ctx: DeviceContext,
    matrices: list[DenseTensor],
    offsets: SlotOffsets,
    rows: Sequence[int],
    out: DenseTensor,
) -> Iterator[tuple[DenseTensor, DenseTensor]]:
    """Upload the table, and give the launch in the block an output that is not of a half type."""
    on_device = [each for each in offsets if isinstance(each, DenseTensor)]
    from_host = {
        k: each.values if each else np.arange(rows[k] + 1)
        for k, each in enumerate(offsets)
        if not isinstance(each, DenseTensor)
    }
    stacked = np.array(list(from_host.values()), INT64)
    if from_host and not _offsets.are_rising(stacked, [rows[k] for k in from_host]):
        for k, values in from_host.items():
            _offsets.checked_offsets(dev_ctx.op, f"offsets[{k}]", values, rows[k])
    uploaded, wide = dev_ctx.upload(stacked), compute_dtype(out.dtype)
    host = zip(itertools.count(uploaded.address, 8 * uploaded.shape[-1]), itertools.repeat(8))
    device = zip(*ragged.locate(dev_ctx, on_device, [INT64], rows=False), strict=True)
    own = zip(*ragged.locate(dev_ctx, matrices, [wide], rows=True), strict=True)
    table: list[int] = []
    for each, count, end in zip(offsets, rows, itertools.accumulate(rows), strict=True):
        table += *next(own), *next(device if isinstance(each, DenseTensor) else host)
        table += count, end - count
    result = out if out.dtype == wide else dev_ctx.empty(out.shape, wide)
    yield dev_ctx.upload(np.array(table, INT64)), result
    if result is not out:
        ragged.converted(dev_ctx, result, out)


def fused_seqpool_cvm_kernel(
    dev_ctx: DeviceContext,
    input: list[DenseTensor],
    offsets: SlotOffsets,
    cvm: None,
    pad_value: float,
    use_cvm: bool,
    cvm_offset: int,
    out: DenseTensor,
) -> None:
    rows, space = (
        [x.shape[0] for x in input],
        (len(input), out.shape[0] // len(input), out.shape[1]),
    )
    with _table_and_output(dev_ctx, input, offsets, rows, out) as (table, result):
        if out.size:
            n = _sizes(space, cvm_offset * (not use_cvm))
            pad = result.dtype.type(np.float32(pad_value))
            for_range(dev_ctx, _seqpool_cvm, out.size, result, table, n, pad, use_cvm, cost=4)


def fused_seqpool_cvm_grad_kernel(
    dev_ctx: DeviceContext,
    out_grad: list[DenseTensor],
    offsets: SlotOffsets,
    cvm: DenseTensor,
    rows: Shape,
    columns: int,
    use_cvm: bool,
    cvm_offset: int,
    out: DenseTensor,
) -> None:
    space, counts = (len(rows), cvm.shape[0], columns), [cvm]
    with _table_and_output(dev_ctx, out_grad, offsets, rows, out) as (table, result):
        if out.size:
            [address], [stride] = ragged.locate(dev_ctx, counts, [result.dtype], rows=True)
            n = _sizes(space, cvm_offset * (not use_cvm))
            args = result, table, n, address, stride, cvm_offset
            for_range(dev_ctx, _seqpool_cvm_grad, space[0] * space[1] * columns, *args, cost=4)


class Parts(NamedTuple):
    """Float32 slots that lie one after the other in a matrix, with counts in two columns.

    The host then has no array to check or to locate for each of them.
    """

    rows: list[int]  # of each
    samples: int
    columns: int
    offsets: DenseTensor  # contiguous int64, slot after slot
    use_cvm: bool


def _table_of_parts(parts: Parts, matrix: int, is_pooled: bool) -> list[int]:
    """List the table for the matrix at an address, which has the slots' rows or their samples."""
    rows, samples, columns, offsets, use_cvm = parts
    stride, earlier = 4 * (columns - 2 * (is_pooled and not use_cvm)), 0
    table: list[int] = []
    for k, count in enumerate(rows):
        start = matrix + stride * (k * samples if is_pooled else earlier)
        table += start, stride, offsets.address + 8 * k * (samples + 1), 8, count, earlier
        earlier += count
    return table


def _sizes(space: Shape, dropped: int) -> _Sizes:
    _, samples, columns = space
    return _Sizes(divisors(space), samples, columns, dropped)


@Replay
def _over_parts(
    dev_ctx: DeviceContext,
    space: Shape,
    rows: int,
    use_cvm: bool,
    body: Callable[..., None],
    fields: list[int],
    out: int,
    *others: Number,
) -> None:
    """Run one of the two bodies, for a result of so many rows."""
    table = dev_ctx.upload(fields, dev_ctx.empty(_FIELDS * space[0], INT64))
    args = vector_at(out, rows * space[2], FLOAT32, None), table, _sizes(space, 2 * (not use_cvm))
    last = (scalar(others[0], FLOAT32), use_cvm) if body is _seqpool_cvm else others
    for_range(dev_ctx, body, space[0] * space[1] * space[2], *args, *last, cost=4)


def pool_parts(dev_ctx: DeviceContext, parts: Parts, input: int, pad: float, out: int) -> None:
    """Pool the matrix at one address into that at another."""
    rows, samples, columns, _, use_cvm = parts
    sizes = (len(rows), samples, columns - 2 * (not use_cvm)), len(rows) * samples
    fields = _table_of_parts(parts, input, False)
    _over_parts(dev_ctx, sizes, (use_cvm, _seqpool_cvm), fields, out, np.float32(pad))


def pool_parts_grad(
    dev_ctx: DeviceContext, parts: Parts, out_grad: int, cvm: DenseTensor, out: int
) -> None:
    """Spread a gradient over the rows. `cvm` has two columns, or else none."""
    rows, samples, columns, _, use_cvm = parts
    sizes, fields = (
        ((len(rows), samples, columns), sum(rows)),
        _table_of_parts(parts, out_grad, True),
    )
    counts = cvm.address, 8, cvm.size // samples
    _over_parts(dev_ctx, sizes, (use_cvm, _seqpool_cvm_grad), fields, out, *counts)


def _split(joined: Array, rows: Sequence[int]) -> list[Array]:
    return adapters.of(joined).split(joined, [(count, joined.shape[1]) for count in rows])


def _gradient(
    grad: Array,
    xp: ModuleType,
    input: list[Array],
    offsets: list[Array],
    cvm: Array,
    pad_value: float,
    use_cvm: bool,
    cvm_offset: int,
) -> list[Array]:
    if cvm is None and use_cvm:
        sums = FUSED_SEQPOOL_CVM([x[:, :2] for x in input], offsets, None, pad_value, False, 0)
        grad, use_cvm, cvm_offset = _offsets.log_counts_grad(xp, grad, sums), False, 0
    rows, slots = tuple(x.shape[0] for x in input), len(input)
    grads = _split(grad, [grad.shape[0] // slots] * slots)
    counts = _offsets.counts_for(xp, cvm, grads[0], cvm_offset)
    args = grads, offsets, counts, rows, input[0].shape[1], use_cvm, cvm_offset
    return [_split(FUSED_SEQPOOL_CVM_GRAD(*args), rows)]


def _second_gradient(
    grad: Array, xp: ModuleType, offsets: list[Array], rows: Shape, use_cvm: bool, cvm_offset: int
) -> list[Array]:
    sums = FUSED_SEQPOOL_CVM(_split(grad, rows), offsets, None, 0.0, False, 0)
    sums = sums.reshape(len(rows), sums.shape[0] // len(rows), sums.shape[1])
    for_counts, rest = _offsets.counts_and_rest(xp, sums, use_cvm, cvm_offset)
    return [[rest[k] for k in range(len(rows))], None, for_counts.sum(0)]


def _as_slots(size: int, *lists: list[Array]) -> Args:
    """Take a batch as more slots."""
    return [[None if x is None else x[b] for b in range(size) for x in each] for each in lists]


FUSED_SEQPOOL_CVM: Op = Op(
    "fused_seqpool_cvm",
    fused_seqpool_cvm_infer_meta,
    fused_seqpool_cvm_kernel,
    vjp=_gradient,
    batch=lambda size, input, offsets, *rest: (*_as_slots(size, input, offsets), *rest),
    unbatched=("cvm",),
    on_host=("offsets",),
    unread=("cvm",),
    recorded=False,
)
FUSED_SEQPOOL_CVM_GRAD = Op(
    "fused_seqpool_cvm_grad",
    fused_seqpool_cvm_grad_infer_meta,
    fused_seqpool_cvm_grad_kernel,
    vjp=_second_gradient,
    batch=lambda size, out_grad, offsets, cvm, rows, *rest: (
        (*_as_slots(size, out_grad, offsets), cvm, rows * size, *rest)
    ),
    unbatched=("cvm",),
    on_host=("offsets",),
    recorded=False,
)


def offsets_for_each(op: str, input: Array, offsets: Array) -> list[Array]:
    count = len(as_list(op, input))
    is_listed = isinstance(input, list | tuple) and offsets is not None
    if is_listed and (not hasattr(offsets, "__len__") or len(offsets) != count):
        raise ValueError(f"{op}: offsets must have an item for each of {count} slots")
    return [offsets[k] if is_listed else offsets for k in range(count)]


def _as_attrs(op: str, use_cvm: bool, cvm_offset: int) -> tuple[bool, int]:
    return checks.flag(op, "use_cvm", use_cvm), checks.integer(op, "cvm_offset", cvm_offset)


# For a class of arrays, a quicker way to do what the operator does.
POOLS: dict[type, Callable[..., Array]] = {}


def fused_seqpool_cvm(
    input: Array,
    offsets: Array,
    pad_value: float = 0.0,
    use_cvm: bool = True,
    cvm_offset: int = 2,
    *,
    cvm: Array = None,
) -> Array:
    """Add up each sample's rows and `pad_value` in each `[N, E]` slot, and then apply `cvm`.

    `offsets` has B + 1 row numbers for each slot, and may stay on the host. None makes each row a
    sample. Each result is `[B, E]`, or without `use_cvm` drops the first `cvm_offset` columns.
    Autograd gives the true derivative, or with each sample's counts as `cvm`, PHI's gradient.

    >>> phi.fused_seqpool_cvm([np.ones((3, 3))], [[0, 2, 2, 3]], use_cvm=False)
    [array([[2.],
           [0.],
           [1.]])]
    """
    op = "fused_seqpool_cvm"
    slots, offsets = as_list(op, input), offsets_for_each(op, input, offsets)
    attrs = checks.real(op, "pad_value", pad_value), *_as_attrs(op, use_cvm, cvm_offset)
    pool = FUSED_SEQPOOL_CVM if is_compiling() else POOLS.get(type(slots[0]), FUSED_SEQPOOL_CVM)
    joined = pool(slots, offsets, cvm, *attrs)
    samples = adapters.shape_of(joined)[0] // len(slots)
    if cvm is not None:
        checks.shape(op, "cvm", adapters.shape_of(cvm), (samples, cvm_offset))
    return _split(joined, [samples] * len(slots)) if isinstance(input, list | tuple) else joined


def fused_seqpool_cvm_grad(
    input: Array,
    offsets: Array,
    cvm: Array,
    out_grad: Array,
    use_cvm: bool = True,
    cvm_offset: int = 2,
) -> Array:
    """Return a gradient for each slot, whose values are not read.

    Every row of sample b gets `cvm[b]` in its first `cvm_offset` columns, and that sample's
    `out_grad` in the rest.

    >>> phi.fused_seqpool_cvm_grad([np.ones((2, 3))], [[0, 2]], [[1.0, 0.0]], [[[0.5]]], False)
    [array([[1. , 0. , 0.5],
           [1. , 0. , 0.5]])]
    """
    op, is_list = "fused_seqpool_cvm_grad", isinstance(input, list | tuple)
    shapes = [adapters.shape_of(x) for x in as_list(op, input)]
    for k, shape in enumerate(shapes):
        checks.shape(op, f"input[{k}]", shape, ["N", shapes[0][1]] if k else "NE")
    grads, rows = out_grad if is_list else [out_grad], tuple(shape[0] for shape in shapes)
    if not isinstance(grads, list | tuple) or len(grads) != len(rows):
        raise ValueError(f"{op}: out_grad must be a list of {len(rows)} arrays, one for each slot")
    offsets, attrs = offsets_for_each(op, input, offsets), _as_attrs(op, use_cvm, cvm_offset)
    joined = FUSED_SEQPOOL_CVM_GRAD(grads, offsets, cvm, rows, shapes[0][1], *attrs)
    return _split(joined, rows) if is_list else joined
