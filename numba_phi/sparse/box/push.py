"""The second half of a push: take one step for each distinct key, from its merged gradient.

A block copies a few rows and their gradients into shared memory, with all its threads side by
side. There one thread steps each row, and then all copy the rows back.
"""

from typing import NamedTuple

from ...compiler.aliases import Ptr
from ...compiler.jit import jitable
from ...compiler.launch import Tree
from ...compiler.primitives.atomics import atomic_add
from ...compiler.primitives.memory import barrier, pointer_at, start_copy
from ...core.context import DeviceContext
from ...core.dtypes import FLOAT32
from ...funcs.indexing import ceil_div
from ...funcs.loops import for_blocks, for_range
from ...ops.replay import Replay
from ..keys.hash_index import HashIndex, find_or_insert
from ..keys.merge import Distinct, merge
from ..keys.slots import Slots
from ..storage.live import ALARM, UNUSED, Report
from ..storage.rows import Rows, row_at
from .optimizers import STEPPED, Batch, TableRule, step

_TEAM = 8  # threads that copy one row, a sector at a time


class _Tile(NamedTuple):
    together: int  # the keys of one block
    pitch: int  # floats of shared memory for each: its row, and then its gradient
    mark: int  # the column that says that a row has changed


@jitable
def _find_rows(j: int, distinct: Distinct, index: HashIndex) -> None:
    if j < distinct.totals[0]:
        distinct.numbers[j] = find_or_insert(index, distinct.keys[j], 0, 0)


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
    distinct: Distinct,
    rows: Rows,
    tile: _Tile,
    batch: Batch,
    rule: TableRule,
    report: Report,
) -> None:
    (together, pitch, mark), width = tile, rows.width
    first, size = block * together, rule.size
    count = min(together, distinct.totals[0] - first)
    if block == 0 and thread == 0:
        report.status[UNUSED] = report.pushed - report.rows[0]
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


def step_rows(
    dev_ctx: DeviceContext,
    keys: Distinct,
    layout: tuple[int, int, int],
    index: HashIndex,
    rows: Rows,
    batch: Batch,
    rule: TableRule,
    report: Report,
) -> None:
    """Find or insert each key, and step its row. `layout` is a row's size, columns and width."""
    (size, columns, width), n = layout, keys.numbers.size
    pitch = (width + size) | 1  # odd, so that the threads' rows start in all banks
    together = max(min((18 << 10) // (4 * pitch), 128), 1)  # so that a dozen blocks share an SM
    args = keys, rows, _Tile(together, pitch, columns), batch, rule, report
    for_range(dev_ctx, _find_rows, n, keys, index, cost=8)
    blocks = ceil_div(n, together)
    for_blocks(dev_ctx, _step_rows, blocks, *args, shared=(together * pitch, FLOAT32))


@Replay
def push(
    dev_ctx: DeviceContext, n: int, layout: tuple[int, int, int], slots: Slots, *others: Tree
) -> None:
    """Do both halves of a push for which there is room. The other arguments are `step_rows`'s."""
    step_rows(dev_ctx, merge(dev_ctx, n, layout[0], slots), layout, *others)
