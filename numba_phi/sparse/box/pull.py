"""Pull: find the row of each key, and then copy the rows."""

from ...compiler.aliases import Ptr
from ...compiler.jit import jitable
from ...compiler.launch import Tree
from ...compiler.primitives.memory import pointer_at
from ...core.context import DeviceContext
from ...core.dtypes import INT32
from ...core.tensor import DenseTensor
from ...funcs.loops import for_range
from ...ops.replay import Replay
from ..keys.hash_index import HashIndex, find
from ..keys.slots import Slots, key_at, slot_of
from ..storage.gather import gather, gather_vectors, over_vectors
from ..storage.rows import Rows


@jitable
def _look_up(i: int, slots: Slots, index: HashIndex, numbers: Ptr) -> None:
    numbers[i] = find(index, key_at(slots, slot_of(slots, i), i), 0)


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
    gather_vectors(
        i, out, Rows(pointer_at(where[2], out, where[3]), width, False, 0, where, 0), *others
    )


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
    threads, args = over_vectors(numbers, size)
    for_range(dev_ctx, _gather_latest, threads, out, descriptor, width, *args)
