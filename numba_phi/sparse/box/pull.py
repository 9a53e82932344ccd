"""Pull: find the row of each key, and then copy the rows with whole warps side by side."""

from typing import NamedTuple

from ...compiler.aliases import Float, Ptr
from ...compiler.jit import jitable
from ...compiler.launch import Tree
from ...compiler.primitives.memory import pointer_at
from ...core.context import DeviceContext
from ...core.dtypes import INT32
from ...core.tensor import DenseTensor
from ...funcs.access import store_vector
from ...funcs.indexing import Divisor, ceil_div, unravel
from ...funcs.loops import for_range
from ...funcs.variants import WARP
from ...ops.replay import Replay
from ..keys.hash_index import HashIndex, find
from ..keys.slots import Slots, key_at, matrix_axes, slot_of
from ..storage.rows import Rows, row_at


class _Source(NamedTuple):
    rows: Rows
    numbers: Ptr  # each position's row
    axes: tuple[Divisor, ...]  # of the result
    last: int  # its last element


@jitable
def _look_up(i: int, slots: Slots, index: HashIndex, numbers: Ptr) -> None:
    numbers[i] = find(index, key_at(slots, slot_of(slots, i), i), 0)


@jitable
def _element(at: int, source: _Source) -> Float:
    position, column = unravel(min(at, source.last), source.axes)
    return row_at(source.rows, source.numbers[position])[column]


@jitable
def _vector(at: int, source: _Source) -> tuple[Float, ...]:
    a, b = _element(at, source), _element(at + 1, source)
    return a, b, _element(at + 2, source), _element(at + 3, source)


@jitable
def _store(out: Ptr, at: int, last: int, values: tuple[Float, ...]) -> None:
    if at + 3 <= last:
        store_vector(out, at, values)
    else:
        for j in range(3):
            if at + j <= last:
                out[at + j] = values[j]


@jitable
def _gather(
    i: int, out: Ptr, rows: Rows, numbers: Ptr, axes: tuple[Divisor, ...], last: int
) -> None:
    """Copy two vectors of four floats. Both are read first, to keep more loads in flight."""
    at, source = 4 * (i + (i & -WARP)), _Source(rows, numbers, axes, last)
    first, second = _vector(at, source), _vector(at + 4 * WARP, source)
    _store(out, at, last, first)
    _store(out, at + 4 * WARP, last, second)


def _over_vectors(numbers: DenseTensor, columns: int) -> tuple[int, tuple[Tree, ...]]:
    """Return the threads of a gather, and its last arguments."""
    axes, last = matrix_axes(numbers.size, columns), numbers.size * columns - 1
    return ceil_div(last + 1, 8 * WARP) * WARP, (numbers, axes, last)


def gather(
    dev_ctx: DeviceContext, rows: Rows, numbers: DenseTensor, columns: int, out: DenseTensor
) -> None:
    """Copy the first columns of the numbered rows to `out`, which starts on 16 bytes."""
    threads, args = _over_vectors(numbers, columns)
    for_range(dev_ctx, _gather, threads, out, rows, *args)


def look_up(dev_ctx: DeviceContext, n: int, slots: Slots, index: HashIndex) -> DenseTensor:
    """Return the row numbers of the slots' n positions."""
    numbers = dev_ctx.empty(n, INT32)
    for_range(dev_ctx, _look_up, n, slots, index, numbers, cost=8)
    return numbers


@Replay
def pull(
    dev_ctx: DeviceContext,
    n: int,
    size: int,
    slots: Slots,
    index: HashIndex,
    rows: Rows,
    out: DenseTensor,
) -> None:
    gather(dev_ctx, rows, look_up(dev_ctx, n, slots, index), size, out)


@jitable
def _look_up_latest(i: int, slots: Slots, where: Ptr, numbers: Ptr) -> None:
    entries = pointer_at(where[0], where, 2 * where[1])
    _look_up(i, slots, HashIndex(entries, where[1], entries, 1, entries), numbers)


@jitable
def _gather_latest(i: int, out: Ptr, where: Ptr, width: int, *others: Tree) -> None:
    _gather(i, out, Rows(pointer_at(where[2], out, where[3]), width, False, 0, where, 0), *others)


def pull_latest(
    dev_ctx: DeviceContext,
    slots: Slots,
    descriptor: DenseTensor,
    width: int,
    size: int,
    out: DenseTensor,
) -> None:
    """Pull in a CUDA graph, through `Store.descriptor`: the table may move before a replay."""
    numbers = dev_ctx.empty(slots.positions, INT32)
    for_range(dev_ctx, _look_up_latest, slots.positions, slots, descriptor, numbers, cost=8)
    threads, args = _over_vectors(numbers, size)
    for_range(dev_ctx, _gather_latest, threads, out, descriptor, width, *args)
