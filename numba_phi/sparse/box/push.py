"""Push: merge the gradients of equal keys, and take one step for each distinct key.

A block copies a few rows and their gradients into shared memory, with all its threads side by
side. There one thread steps each row, and then all copy the rows back.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...compiler.aliases import Ptr
from ...compiler.jit import jitable
from ...compiler.primitives.atomics import atomic_add
from ...compiler.primitives.memory import barrier, pointer_at, start_copy
from ...core.context import DeviceContext
from ...core.dtypes import FLOAT32, INT32, INT64
from ...funcs.indexing import ceil_div
from ...funcs.loops import for_blocks, for_range
from ...ops.replay import Replay, like
from ..keys.distinct import (
    CHUNKS,
    DISTINCT,
    Grouping,
    KeyPositions,
    group,
    join_keys,
    keys_at,
    memory_for,
    nominate,
)
from ..keys.hash_index import HashIndex, find_or_insert
from ..keys.lanes import padded
from ..keys.slots import FIELDS, Slots, gradient_at, key_at, on_device, slot_of
from ..keys.sums import Sums, finish_groups, sum_groups
from ..storage.live import ALARM, UNUSED, Report
from ..storage.rows import Rows, row_at
from .optimizers import STEPPED, Batch, TableRule, step

_TEAM = 8  # threads that copy one row, a sector at a time
_REGISTERS = 32  # so that the rare rounding leaves room for all threads that probe the index


class _Tile(NamedTuple):
    together: int  # the keys of one block
    pitch: int  # floats of shared memory for each: its row, and then its gradient
    mark: int  # the column that says that a row has changed


class _Distinct(NamedTuple):
    keys: Ptr
    gradients: Ptr  # the address of each key's merged gradient
    numbers: Ptr  # of its row
    total: Ptr


@jitable
def _read_slots(i: int, at: KeyPositions, slots: Slots) -> None:
    slot = slot_of(slots, i)
    key = key_at(slots, slot, i)
    at.keys[i], at.gradients[i] = key, gradient_at(slots, slot, i)
    nominate(at, i, key, 0)


@jitable
def _find_rows(
    j: int, grouping: Grouping, sums: Sums, address: int, index: HashIndex, out: _Distinct
) -> None:
    """Find or insert a key. If it is repeated, its gradient is in the sums at `address`."""
    finish_groups(j, grouping, sums, grouping.at.length)
    if j < out.total[0]:
        if sums.keys.counts[j] > 1:
            out.gradients[j] = address + 4 * sums.pitch * (out.gradients[j] >> 32)
        out.numbers[j] = find_or_insert(index, out.keys[j], 0, 0)


@jitable
def _teams(thread: int, threads: int) -> tuple[int, int, int, int]:
    """Return this thread's team and the number of teams, then its lane and the number of lanes."""
    if threads < _TEAM:
        return 0, 1, thread, threads
    return thread // _TEAM, threads // _TEAM, thread % _TEAM, _TEAM


@jitable
def _copy_in(shared: Ptr, to: int, source: Ptr, count: int, lane: int, lanes: int) -> None:
    while lane < count:
        start_copy(shared, to + lane, source, lane)
        lane += lanes


@jitable
def _step_rows(
    block: int,
    thread: int,
    threads: int,
    shared: Ptr,
    distinct: _Distinct,
    rows: Rows,
    tile: _Tile,
    batch: Batch,
    rule: TableRule,
    report: Report,
    pushed: int,
) -> None:
    (together, pitch, mark), width = tile, rows.width
    first, size = block * together, rule.size
    count = min(together, distinct.total[0] - first)
    if block == 0 and thread == 0:
        report.status[UNUSED] = pushed - report.rows[0]
    if count <= 0:
        return
    team, teams, lane, lanes = _teams(thread, threads)
    k = team
    while k < count:
        row, address = row_at(rows, distinct.numbers[first + k]), distinct.gradients[first + k]
        _copy_in(shared, k * pitch, row, width, lane, lanes)
        _copy_in(shared, k * pitch + width, pointer_at(address, rows.hot, size), size, lane, lanes)
        k += teams
    barrier()
    k = thread
    while k < count:
        at = k * pitch
        outcome = step(shared, at, at + width, distinct.keys[first + k], batch, rule)
        shared[at + mark] = 1
        if outcome != STEPPED:
            atomic_add(report.skipped, outcome, 1)
            report.status[ALARM] = 1
        k += threads
    barrier()
    k = team
    while k < count:
        row, column = row_at(rows, distinct.numbers[first + k]), lane
        while column < width:
            row[column] = shared[k * pitch + column]
            column += lanes
        k += teams


def push_keys(
    dev_ctx: DeviceContext,
    n: int,
    length: int,
    stored: tuple[HashIndex, Rows],
    rule: TableRule,
    report: Report,
    layout: tuple[int, int, int],
    fields: Sequence[int],
    batch: Batch,
    pushed: int,
    make_room: Callable[[int], tuple[HashIndex, Rows]] | None = None,
) -> None:
    """Push the n positions of a `SlotList`. `layout` is a row's size, columns and width.

    If the keys might not fit, this waits for their number and calls `make_room` with it, and the
    memory of the sums follows that number too.
    """
    (size, columns, width), padded_size = layout, padded(layout[0])
    room, listed, numbers, values, *memory = dev_ctx.carve(
        *((FIELDS * length, INT64), (3 * n + 1, INT32), (n, INT32)),
        (0 if make_room else n // 2 * padded_size, FLOAT32),
        *memory_for(n, padded_size, False),
    )
    slots, keys = on_device(dev_ctx, length, fields, room, True), keys_at(listed.address, n, False)
    grouping = group(dev_ctx, memory, padded_size, keys, False, _read_slots, slots)
    for_range(dev_ctx, join_keys, n, grouping, keys)
    if make_room:
        totals = dev_ctx.download(grouping.totals).tolist()
        stored = make_room(totals[DISTINCT])
        values = dev_ctx.empty(totals[CHUNKS] * padded_size, FLOAT32)
    (index, rows), (_, sums) = stored, sum_groups(dev_ctx, grouping, keys, size, values)
    distinct = _Distinct(keys.keys, grouping.sources, numbers, keys.total)
    finding = grouping, sums, values.address, index, distinct
    for_range(dev_ctx, _find_rows, n, *finding, cost=8, registers=_REGISTERS)
    pitch = (width + size) | 1  # odd, so that the threads' rows start in all banks
    together = max(min((18 << 10) // (4 * pitch), 128), 1)  # so that a dozen blocks share an SM
    tile, blocks = _Tile(together, pitch, columns), ceil_div(n, together)
    args = distinct, rows, tile, like(Batch(0.0), batch), rule, report, pushed
    for_blocks(dev_ctx, _step_rows, blocks, *args, shared=(together * pitch, FLOAT32))


push = Replay(push_keys)
