"""Merge the gradients of equal keys, to the same bits whatever the order of the threads.

The first thread to bring a key to a small hash table becomes its owner, and the others join its
group. A group is summed in 64-bit integers, which add exactly. Their unit is set for each column
by its largest term: about 2**-62 of that, times the group's size. Nothing is sorted.
"""

from typing import Any, NamedTuple

import numpy as np

from ..backends.jit import jitable
from ..backends.launch import Constant
from ..backends.primitives.atomics import atomic_add, atomic_claim, atomic_count, atomic_max
from ..backends.primitives.floats import float32_bits, frexp, rint
from ..backends.primitives.memory import pointer_at
from ..core.dtypes import FLOAT32, INT32, INT64
from ..device._series import power_of_two
from ..funcs.indexing import divisors, unravel
from ..funcs.queue import Queue
from .index import Index, find_or_insert, following, home
from .slots import GRADS, Slots, address_at, entry_of, key_at

_CHUNK = 16  # the members of a group that one thread sums
_INFINITY_BITS = 0x7F800000


class Distinct(NamedTuple):
    """For each distinct key, in no order."""

    keys: Any
    gradients: Any  # the address of its merged gradient
    numbers: Any  # its row
    count: Any


class _Positions(NamedTuple):
    keys: Any
    gradients: Any  # addresses
    owners: Any  # -1 for an owner, and for padding
    ranks: Any  # in its group; for an owner, where its group starts among the members
    joined: Any  # for an owner, how many others; later, its group's first chunk


class _Groups(NamedTuple):
    """Keys that come more than once. A group's results are kept at its first chunk."""

    members: Any  # addresses of gradients, group after group
    chunks: Any  # for each: its group's first chunk, its first member, its members, the group's
    tops: Any  # for each column, the bits of the largest magnitude
    sums: Any
    merged: Any
    taken: Any  # chunks in the high half and members in the low, so that one atomic takes both


@jitable
def _read_slots(i: int, slots: Slots, at: _Positions) -> None:
    entry = entry_of(slots, i)
    at.keys[i], at.gradients[i] = key_at(slots, entry, i), address_at(slots, entry, GRADS, i)


@jitable
def _find_owners(i: int, at: _Positions, seen: Any, length: int) -> None:
    key, owner = at.keys[i], np.int64(-1)
    place = home(key, length)
    while key != 0:
        owner = np.int64(seen[place] or atomic_claim(seen, place, i + 1)) - 1
        if owner < 0 or at.keys[owner] == key:
            break
        place = following(place, length)
    at.owners[i] = owner
    if owner >= 0:
        at.ranks[i] = atomic_count(at.joined, owner) + 1


@jitable
def _write_chunk(chunks: Any, chunk: Any, first: Any, member: Any, left: Any, count: Any) -> None:
    chunks[4 * chunk], chunks[4 * chunk + 1] = first, member
    chunks[4 * chunk + 2], chunks[4 * chunk + 3] = min(left, _CHUNK), count


@jitable
def _list_owners(
    i: int, at: _Positions, groups: _Groups, out: Distinct, index: Index, size: int, merged: int
) -> None:
    """An owner finds its row, and takes room for its group. `merged` is that buffer's address."""
    key, gradient, count = at.keys[i], at.gradients[i], np.int64(at.joined[i]) + 1
    if key == 0 or at.owners[i] >= 0:
        return
    j = atomic_add(out.count, 0, 1)
    if count > 1:
        taken = atomic_add(groups.taken, 0, ((count + _CHUNK - 1) // _CHUNK << 32) + count)
        chunk, start = taken >> 32, taken & 0xFFFFFFFF
        at.ranks[i], at.joined[i], groups.members[start] = start, chunk, gradient
        _write_chunk(groups.chunks, chunk, chunk, start, count, count)
        for cell in range(chunk * size, (chunk + (count > _CHUNK)) * size):
            groups.tops[cell], groups.sums[cell] = 0, 0
        gradient = merged + 4 * chunk * size
    out.keys[j], out.gradients[j], out.numbers[j] = key, gradient, find_or_insert(index, key, 0)


@jitable
def _join_groups(i: int, at: _Positions, groups: _Groups) -> None:
    """Each of the others enters its gradient, and its chunk if it is the first of one."""
    owner = at.owners[i]
    if owner >= 0:
        rank = np.int64(at.ranks[i])
        member = at.ranks[owner] + rank
        groups.members[member] = at.gradients[i]
        if rank % _CHUNK == 0:
            first = np.int64(at.joined[owner])
            count = groups.chunks[4 * first + 3]
            _write_chunk(groups.chunks, first + rank // _CHUNK, first, member, count - rank, count)


@jitable
def _term(groups: _Groups, member: Any, column: int) -> Any:
    return pointer_at(groups.members[member], groups.merged, column + 1)[column]


@jitable
def _largest(groups: _Groups, first: Any, count: Any, column: int) -> Any:
    top = np.int32(0)
    for member in range(first, first + count):
        top = max(top, float32_bits(abs(_term(groups, member, column))))
    return top


@jitable
def _unit(top: Any, terms: Any) -> int:
    """The exponent of a unit in which so many terms, none above `top`, stay under 2**62."""
    return int(top >> 23) - 126 + frexp(np.float64(terms))[1] - 62


@jitable
def _total(groups: _Groups, first: Any, count: Any, column: int, top: Any, terms: Any) -> Any:
    total, scale = np.int64(0), power_of_two(-_unit(top, terms))
    for member in range(first, first + (count if top < _INFINITY_BITS else 0)):
        total += np.int64(rint(np.float64(_term(groups, member, column)) * scale))
    return total


@jitable
def _rounded(total: Any, top: Any, terms: Any) -> Any:
    return np.float64(total) * power_of_two(_unit(top, terms)) if top < _INFINITY_BITS else np.nan


@jitable
def _reduce(i: int, groups: _Groups, size: int, axes: Any, threads: int, stage: int) -> None:
    """A column of a chunk. Stage 0 finds the largest term, 1 adds, and 2 rounds to float32.

    A group of one chunk does all three at stage 0.
    """
    while i < (groups.taken[0] >> 32) * size:
        chunk, column = unravel(i, axes)
        leader, first = np.int64(groups.chunks[4 * chunk]), np.int64(groups.chunks[4 * chunk + 1])
        count, terms = np.int64(groups.chunks[4 * chunk + 2]), groups.chunks[4 * chunk + 3]
        cell = leader * size + column
        if stage == 0:
            top = _largest(groups, first, count, column)
            if terms <= _CHUNK:
                total = _total(groups, first, count, column, top, terms)
                groups.merged[cell] = _rounded(total, top, terms)
            elif top > groups.tops[cell]:
                atomic_max(groups.tops, cell, top)
        elif terms > _CHUNK and stage == 1:
            total = _total(groups, first, count, column, groups.tops[cell], terms)
            atomic_add(groups.sums, cell, total)
        elif terms > _CHUNK and chunk == leader:
            groups.merged[cell] = _rounded(groups.sums[cell], groups.tops[cell], terms)
        i += threads


def merge(queue: Queue, slots: Slots, index: Index, size: int) -> Distinct:
    """Find or insert each distinct key, and merge its gradients."""
    n, chunks = slots.positions, slots.positions // 2 + 1
    buffers = queue.carve(
        *[(n, dtype) for dtype in (INT64, INT64, INT32, INT64, INT64, INT32, INT32)],
        *[(n, INT64), (4 * chunks, INT32)],
        *[(chunks * size, dtype) for dtype in (INT32, INT64, FLOAT32)],
        *[(1, INT64), (1, INT64), (n, INT32), (2 * n, INT32)],
    )
    taken, count, joined, seen = buffers[-4:]
    queue.clear(taken.through(seen))
    out, at = Distinct._make([*buffers[:3], count]), _Positions._make([*buffers[3:7], joined])
    groups = _Groups._make([*buffers[7:12], taken])
    queue.for_range(_read_slots, n, slots, at)
    queue.for_range(_find_owners, n, at, seen, 2 * n, cost=8)
    queue.for_range(_list_owners, n, at, groups, out, index, size, groups.merged.address, cost=8)
    queue.for_range(_join_groups, n, at, groups)
    axes = divisors((chunks, size))
    for stage in range(3):
        queue.for_range(_reduce, n, groups, size, axes, n, Constant(stage))
    return out
