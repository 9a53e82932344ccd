"""The first half of a push: list its distinct keys, and merge the gradients of equal ones."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...compiler.aliases import Ptr
from ...compiler.jit import jitable
from ...compiler.launch import Constant
from ...core.context import DeviceContext
from ...core.dtypes import FLOAT32, INT32, INT64
from ...funcs.indexing import ceil_div
from ...funcs.loops import for_blocks, for_range
from .distinct import (
    CHUNKS,
    DISTINCT,
    MEMBERS,
    SHARED,
    SPAN,
    TOTALS,
    KeyPositions,
    count_owners,
    find_owners,
    join_group,
    lead_group,
    memory_for,
    nominate,
    share_of,
    share_out,
    terms_of,
)
from .slots import GRADS, Slots, address_at, key_at, slot_of
from .sums import CHUNK, Groups, open_group, sum_groups, write_chunk


class Distinct(NamedTuple):
    """The distinct keys of a push, in no order."""

    keys: Ptr
    gradients: Ptr  # the address of its merged gradient
    numbers: Ptr  # room for its row
    totals: Ptr  # of distinct keys, of chunks and of members
    merged: Ptr  # where those addresses point for repeated keys, which this keeps alive


@jitable
def _read_slots(i: int, slots: Slots, at: KeyPositions) -> None:
    slot = slot_of(slots, i)
    key = key_at(slots, slot, i)
    at.keys[i], at.gradients[i] = key, address_at(slots, slot, GRADS, i)
    nominate(at, i, key, 0)


@jitable
def _list_owners(
    block: int,
    thread: int,
    threads: int,
    shared: Ptr,
    at: KeyPositions,
    groups: Groups,
    out: Distinct,
    size: int,
    merged_address: int,
) -> None:
    """List the distinct keys, and open a group for each repeated one."""
    share_out(block, thread, threads, shared, at, out.totals)
    for k in range(thread, min(SPAN, at.length - block * SPAN), threads):
        i = block * SPAN + k
        terms, key, gradient = terms_of(at, i), at.keys[i], at.gradients[i]
        if terms > 1:
            leader, member = share_of(shared, k, CHUNKS), share_of(shared, k, MEMBERS)
            open_group(groups, leader, member, terms, size)
            lead_group(at, i, groups.members, member)
            at.ranks[i], gradient = leader, merged_address + 4 * leader * size
        if terms > 0:
            j = share_of(shared, k, DISTINCT)
            out.keys[j], out.gradients[j] = key, gradient


@jitable
def _join_groups(i: int, at: KeyPositions, groups: Groups) -> None:
    """Add a duplicate's gradient to its group. The first member of a chunk describes the chunk."""
    owner = at.owners[i]
    if owner >= 0:
        leader = np.int64(at.ranks[owner])
        start, terms = groups.chunks[4 * leader + 1], groups.chunks[4 * leader + 3]
        member = join_group(at, i, groups.members)
        rank = member - start
        if rank % CHUNK == 0:
            write_chunk(groups.chunks, leader + rank // CHUNK, leader, member, terms - rank, terms)


def _for_groups(chunks: int, size: int) -> list[tuple[int, np.dtype]]:
    """List the memory of `Groups.chunks`, `tops`, `sums` and `merged`."""
    cells = chunks * size
    return [(4 * chunks, INT32), (cells, INT32), (cells, INT64), (cells, FLOAT32)]


def merge(
    dev_ctx: DeviceContext,
    n: int,
    size: int,
    slots: Slots,
    make_room: Callable[[int], None] | None = None,
) -> Distinct:
    """Merge the gradients of each distinct key among the slots' n positions.

    If the keys might not fit, this waits for their number and calls `make_room` with it, and the
    scratch memory follows that number too.
    """
    memory = dev_ctx.carve(
        *((n, INT64), (n, INT64), (n, INT32), (n, INT64)),
        *_for_groups(0 if make_room else n // 2 + 1, size),
        *memory_for(n, has_tags=False),
        (TOTALS + 1, INT32),
    )
    (keys, gradients, numbers, members), for_groups, totals = memory[:4], memory[4:8], memory[-1]
    at = KeyPositions._make([*memory[8:-1], n, Constant(False)])
    dev_ctx.clear(at.joined, at.seen, totals)
    for_range(dev_ctx, _read_slots, n, slots, at)
    for_range(dev_ctx, find_owners, n, at, cost=8)
    if make_room:
        total = totals.part(TOTALS, 1)
        for_range(dev_ctx, count_owners, ceil_div(2 * n, SPAN), at, total, cost=SPAN // 8)
        make_room(distinct := int(dev_ctx.download(total)[0]))
        for_groups = dev_ctx.carve(*_for_groups(min(n // 2, distinct + n // CHUNK) + 1, size))
    groups = Groups._make([members, *for_groups, totals.part(CHUNKS, 1)])
    out = Distinct(keys, gradients, numbers, totals, groups.merged)
    args = at, groups, out, size, groups.merged.address
    for_blocks(dev_ctx, _list_owners, ceil_div(n, SPAN), *args, shared=SHARED)
    for_range(dev_ctx, _join_groups, n, at, groups)
    sum_groups(dev_ctx, groups, size)
    return out
