"""Merge the gradients of equal keys, to the same bits whatever the order of the threads.

The first thread to bring a key to a small hash table becomes its owner, and the others join its
group. A group is summed in 64-bit integers, which add exactly. Their unit is set for each column
by its largest term: 2**-62 of that, times the group's size. Nothing is sorted.
"""

from typing import Any, NamedTuple

import numpy as np

from ..backends.jit import jitable
from ..backends.launch import Constant
from ..backends.primitives.atomics import atomic_add, atomic_claim, atomic_max
from ..backends.primitives.floats import float32_bits, frexp, rint
from ..backends.primitives.memory import pointer_at
from ..core.dtypes import FLOAT32, INT32, INT64
from ..device._series import power_of_two
from ..funcs.indexing import divisors, unravel
from ..funcs.queue import Queue
from .index import Index, find_or_insert, following, home
from .slots import GRADS, Slots, address_at, entry_of, key_at

_CHUNK = 16  # the members of a group that one thread sums
_GROUPS, _MEMBERS, _CHUNKS = range(3)  # the running totals
_INFINITY_BITS = 0x7F800000


class Batch(NamedTuple):
    """For each position. Only an owner has a row number that is not 0."""

    keys: Any
    gradients: Any  # the address of its gradient; for an owner, in the end, of the merged one
    numbers: Any


class _Groups(NamedTuple):
    owners: Any  # of each position, or -1 if it has no other owner than itself
    ranks: Any  # of a position in its group; for an owner, where its group starts in `members`
    joined: Any  # for each owner, how many others
    totals: Any
    members: Any  # addresses of gradients, group after group
    chunks: Any  # for each: its group, its first member, its members, and its group's size
    tops: Any  # for each group and column, the bits of the largest magnitude
    sums: Any
    merged: Any


@jitable
def _read_slots(i: int, slots: Slots, batch: Batch) -> None:
    entry = entry_of(slots, i)
    batch.keys[i], batch.gradients[i] = key_at(slots, entry, i), address_at(slots, entry, GRADS, i)


@jitable
def _claim_keys(
    i: int, batch: Batch, groups: _Groups, seen: Any, length: int, index: Index
) -> None:
    key, owner, number = batch.keys[i], np.int64(-1), 0
    at = home(key, length)
    while key != 0:
        owner = np.int64(seen[at] or atomic_claim(seen, at, i + 1)) - 1
        if owner < 0 or batch.keys[owner] == key:
            break
        at = following(at, length)
    if owner >= 0:
        groups.ranks[i] = atomic_add(groups.joined, owner, 1) + 1
    elif key != 0:
        number = find_or_insert(index, key, 0)
    groups.owners[i], batch.numbers[i] = owner, number


@jitable
def _open_groups(i: int, batch: Batch, groups: _Groups, merged: int, row_bytes: int) -> None:
    """An owner takes room for its group. Then `joined` holds the group's first chunk."""
    count = np.int64(groups.joined[i]) + 1
    if count > 1:
        group = atomic_add(groups.totals, _GROUPS, 1)
        start = atomic_add(groups.totals, _MEMBERS, count)
        chunk = np.int64(atomic_add(groups.totals, _CHUNKS, (count + _CHUNK - 1) // _CHUNK))
        groups.ranks[i], groups.joined[i], groups.members[start] = start, chunk, batch.gradients[i]
        groups.chunks[4 * chunk], groups.chunks[4 * chunk + 1] = group, start
        groups.chunks[4 * chunk + 2], groups.chunks[4 * chunk + 3] = min(count, _CHUNK), count
        batch.gradients[i] = merged + np.int64(group) * row_bytes


@jitable
def _join_groups(i: int, batch: Batch, groups: _Groups, size: int, threads: int) -> None:
    """Each of the others enters its gradient, and its chunk if it is the first of one."""
    owner, chunks = groups.owners[i], groups.chunks
    if owner >= 0:
        rank, first = np.int64(groups.ranks[i]), 4 * np.int64(groups.joined[owner])
        member = groups.ranks[owner] + rank
        groups.members[member] = batch.gradients[i]
        if rank % _CHUNK == 0:
            at, count = first + 4 * (rank // _CHUNK), chunks[first + 3]
            chunks[at], chunks[at + 1] = chunks[first], member
            chunks[at + 2], chunks[at + 3] = min(count - rank, _CHUNK), count
    while i < np.int64(groups.totals[_GROUPS]) * size:
        groups.tops[i], groups.sums[i] = 0, 0
        i += threads


@jitable
def _unit_exponent(top: Any, count: Any) -> int:
    """`count` terms, none with larger bits than `top`, add up to under 2**62 such units."""
    return int(top >> 23) - 126 + frexp(np.float64(count))[1] - 62


@jitable
def _reduce(i: int, groups: _Groups, size: int, axes: Any, threads: int, stage: int) -> None:
    """A column of a chunk. Stage 0 finds the largest term, 1 adds, and 2 rounds to float32."""
    while i < np.int64(groups.totals[_CHUNKS]) * size:
        chunk, column = unravel(i, axes)
        at = np.int64(groups.chunks[4 * chunk]) * size + column
        first, count = groups.chunks[4 * chunk + 1], groups.chunks[4 * chunk + 2]
        top, total = np.int32(0) if stage == 0 else groups.tops[at], np.int64(0)
        unit = _unit_exponent(top, groups.chunks[4 * chunk + 3])
        if stage == 2:  # every chunk of a group writes the same number
            value = np.float64(groups.sums[at]) * power_of_two(unit)
            groups.merged[at] = value if top < _INFINITY_BITS else np.nan
        elif top < _INFINITY_BITS:
            for member in range(first, first + count):
                term = pointer_at(groups.members[member], groups.merged, size)[column]
                if stage == 0:
                    top = max(top, float32_bits(abs(term)))
                else:
                    total += np.int64(rint(np.float64(term) * power_of_two(-unit)))
            if stage == 0:
                atomic_max(groups.tops, at, top)
            else:
                atomic_add(groups.sums, at, total)
        i += threads


def merge(queue: Queue, slots: Slots, index: Index, size: int) -> Batch:
    """Find or insert each distinct key, and merge its gradients."""
    n, cells = slots.positions, slots.positions // 2 * size
    most_chunks = n // 2 + 1
    *buffers, zeroed = queue.carve(
        *[(n, dtype) for dtype in (INT64, INT64, INT32, INT32, INT32, INT64)],
        (4 * most_chunks, INT32),
        *[(cells, dtype) for dtype in (INT32, INT64, FLOAT32)],
        (3 * n + 3, INT32),
    )
    queue.clear(zeroed)
    seen, joined, totals = zeroed.part(0, 2 * n), zeroed.part(2 * n, n), zeroed.part(3 * n, 3)
    batch, groups = (
        Batch(*buffers[:3]),
        _Groups._make([*buffers[3:5], joined, totals, *buffers[5:]]),
    )
    queue.for_range(_read_slots, n, slots, batch)
    queue.for_range(_claim_keys, n, batch, groups, seen, 2 * n, index, cost=8)
    queue.for_range(_open_groups, n, batch, groups, groups.merged.address, 4 * size)
    queue.for_range(_join_groups, n, batch, groups, size, n)
    axes = divisors((most_chunks, size))
    for stage in range(3):
        queue.for_range(_reduce, n, groups, size, axes, n, Constant(stage))
    return batch
