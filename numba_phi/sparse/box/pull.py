"""Pull: find the row of each key, and then copy the rows."""

from collections.abc import Sequence

from ...compiler.aliases import Ptr
from ...compiler.jit import jitable
from ...compiler.launch import Tree
from ...compiler.primitives.memory import pointer_at
from ...core.context import DeviceContext
from ...core.dtypes import FLOAT32, INT32, INT64
from ...core.tensor import DenseTensor, vector_at
from ...funcs.loops import for_range
from ...ops.replay import Replay
from ..keys.hash_index import HashIndex, find
from ..keys.slots import FIELDS, SlotList, Slots, key_at, on_device, slot_of
from ..storage.gather import gather, gather_vectors, over_vectors
from ..storage.rows import Rows


@jitable
def _look_up(i: int, slots: Slots, index: HashIndex, numbers: Ptr) -> None:
    numbers[i] = find(index, key_at(slots, slot_of(slots, i), i), 0)


def _prepare(dev_ctx: DeviceContext, given: SlotList) -> tuple[Slots, DenseTensor]:
    """Return the slots for kernels, and room for each position's row number."""
    room, numbers = dev_ctx.carve((FIELDS * given.length, INT64), (given.positions, INT32))
    return on_device(dev_ctx, given.length, given.fields, room, False), numbers


def look_up(dev_ctx: DeviceContext, given: SlotList, index: HashIndex) -> DenseTensor:
    """Return the row numbers of the slots' positions."""
    slots, numbers = _prepare(dev_ctx, given)
    for_range(dev_ctx, _look_up, given.positions, slots, index, numbers, cost=8)
    return numbers


@Replay
def pull(
    dev_ctx: DeviceContext,
    n: int,
    length: int,
    stored: tuple[HashIndex, Rows],
    size: int,
    fields: Sequence[int],
    out: int,
) -> None:
    """Copy the rows of a `SlotList` to the address `out`."""
    numbers = look_up(dev_ctx, SlotList(n, length, fields), stored[0])
    gather(dev_ctx, stored[1], numbers, size, vector_at(out, n * size, FLOAT32, None))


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
    dev_ctx: DeviceContext, given: SlotList, where: DenseTensor, width: int, size: int, out: int
) -> None:
    """Pull in a CUDA graph, through `Store.descriptor`: the table may move before a replay."""
    slots, numbers = _prepare(dev_ctx, given)
    for_range(dev_ctx, _look_up_latest, given.positions, slots, where, numbers, cost=8)
    threads, args = over_vectors(numbers, size)
    rows = vector_at(out, given.positions * size, FLOAT32, None)
    for_range(dev_ctx, _gather_latest, threads, rows, where, width, *args)
