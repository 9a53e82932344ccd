"""Find the distinct keys among a call's positions, and group the others. Nothing is sorted.

One position of each key gets into a small hash table and becomes its owner, and the others join
its group. A GPU serves about one write every 2 ns to a line of memory, and a hot key may come
hundreds of thousands of times. So its positions avoid writing to one place.

There is one race on purpose, where any of several writes may win. It is in global memory, which
racecheck does not watch.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ...compiler.aliases import Int, Ptr
from ...compiler.jit import jitable
from ...compiler.launch import Constant, Tree
from ...compiler.primitives.atomics import atomic_add, atomic_claim, atomic_count
from ...compiler.primitives.memory import barrier
from ...core.context import DeviceContext
from ...core.dtypes import INT32, INT64
from ...core.tensor import DenseTensor, vector_at
from ...funcs.access import load_pair, store_vector
from ...funcs.indexing import ceil_div
from ...funcs.loops import for_blocks, for_range
from ...funcs.variants import WARP
from .hash_index import folded, following, home
from .lanes import LANES

CHUNK = 32  # the members of a group that one thread sums
LOW_HALF, NO_CELLS = 0xFFFFFFFF, -1
NO_TOPS, NO_SUMS = (np.int32(0),) * LANES, (np.int64(0),) * LANES
_COUNTERS = 4  # for each key, far apart, among which its duplicates spread
_SPAN = 512  # the positions of one block of `_share_out`
DISTINCT, CHUNKS, MEMBERS, TOTALS = range(4)


class KeyPositions(NamedTuple):
    keys: Ptr  # 0 for padding. With tags, each key is the two words of `encoded`.
    gradients: Ptr  # a term, which is a word that tells where the position's gradient is
    owners: Ptr  # -1 for an owner, and for padding
    ranks: Ptr  # a duplicate's index within its counter. An owner's place in `Keys`.
    joined: Ptr  # each owner's counters of duplicates; later, their offsets in `Grouping.members`
    seen: Ptr  # the hash table, of positions plus 1
    length: int
    has_tags: Constant


class Keys(NamedTuple):
    """The distinct keys of a call, in no order. There is room for one for each position."""

    keys: Ptr  # an id for each, after its tag if there are tags
    counts: Ptr  # of its positions
    total: Ptr  # one int32: the number of keys


def keys_at(address: int, room: int, has_tags: bool = True) -> Keys:
    """Lay out `Keys` in `5 * room + 1` int32, or without tags in `3 * room + 1`."""
    words = (1 + has_tags) * room
    counts = vector_at(address + 8 * words, room + 1, INT32, None)
    return Keys(vector_at(address, words, INT64, None), counts.part(0, room), counts.part(room, 1))


class Grouping(NamedTuple):
    at: KeyPositions
    members: Ptr  # terms, group after group
    chunks: Ptr  # four for each: its key's place, its first member, their number, and its cells
    tops: Ptr  # for each group of several chunks, a row of cells: the bits of the largest magnitude
    sums: Ptr  # and a row of cells for its sums
    sources: Ptr  # a lone key's term, or its group's first chunk (upper half) and first member
    leaders: Ptr  # for each row of cells, its group's first chunk and its terms, or else zeros
    totals: Ptr


def memory_for(n: int, pitch: int, has_tags: bool) -> list[tuple[int, np.dtype]]:
    """List the memory of a `Grouping`, whose last four parts must start as zeros."""
    cells = n // CHUNK * pitch
    return [
        *((n, INT64), (2 * n, INT32), (cells, INT32), (cells, INT64), (n, INT64)),
        *(((1 + has_tags) * n, INT64), (n, INT64), (n, INT32), (n, INT32)),
        *((_COUNTERS * n, INT32), (2 * n, INT32), (n // CHUNK * 2, INT32), (TOTALS, INT32)),
    ]


@jitable
def key_of(at: KeyPositions, i: Int) -> tuple[Int, Int]:
    return load_pair(at.keys, i) if at.has_tags else (at.keys[i], np.int64(0))


@jitable
def nominate(at: KeyPositions, i: int, word: Int, rest: Int) -> None:
    """Let every 32nd key write its position to its hash bucket, without an atomic.

    Any winner is valid. So a hot key has its owner before all its positions try to claim a bucket.
    """
    place = home(folded(word, rest), 2 * at.length)
    if i % WARP == 0 and word != 0 and at.seen[place] == 0:
        at.seen[place] = i + 1


@jitable
def _counter(at: KeyPositions, owner: Int, i: int) -> Int:
    return i // WARP % _COUNTERS * at.length + owner


@jitable
def _find_owners(i: int, at: KeyPositions) -> None:
    (word, rest), owner = key_of(at, i), np.int64(-1)
    place = home(folded(word, rest), 2 * at.length)
    while word != 0:
        owner = np.int64(at.seen[place] or atomic_claim(at.seen, place, i + 1) or i + 1) - 1
        if owner == i:
            break
        other_word, other_rest = key_of(at, owner)
        if other_word == word and other_rest == rest:
            break
        place = following(place, 2 * at.length)
    if owner < 0 or owner == i:
        at.owners[i] = -1
    else:
        at.owners[i], at.ranks[i] = owner, atomic_count(at.joined, _counter(at, owner, i))


@jitable
def _terms_of(at: KeyPositions, i: int) -> int:
    """Return the size of the group that a position owns, or 0."""
    terms = 1
    for k in range(_COUNTERS):
        terms += at.joined[k * at.length + i]
    return terms * ((key_of(at, i)[0] != 0) & (at.owners[i] < 0))


@jitable
def _share_out(
    block: int, thread: int, threads: int, shared: Ptr, at: KeyPositions, totals: Ptr
) -> None:
    """Reserve a place for each owner of a block, and members and chunks for its group.

    There are two levels: shared atomics for each key, and then one global atomic for each block and
    total. `shared` holds the three totals, and then three offsets a position.
    """
    first, count = block * _SPAN, min(_SPAN, at.length - block * _SPAN)
    for total in range(thread, TOTALS, threads):
        shared[total] = 0
    barrier()
    for k in range(thread, count, threads):
        terms, own = _terms_of(at, first + k), (k + 1) * TOTALS
        if terms > 0:
            shared[own + DISTINCT] = atomic_add(shared, DISTINCT, 1)
        if terms > 1:
            shared[own + MEMBERS] = atomic_add(shared, MEMBERS, terms)
            shared[own + CHUNKS] = atomic_add(shared, CHUNKS, (terms + CHUNK - 1) // CHUNK)
    barrier()
    for total in range(thread, TOTALS, threads):
        shared[total] = atomic_add(totals, total, shared[total])
    barrier()


@jitable
def _share_of(shared: Ptr, k: int, total: int) -> Int:
    """Return the first place of one kind that `_share_out` reserved for a block's position k."""
    return np.int64(shared[total] + shared[(k + 1) * TOTALS + total])


@jitable
def _lead_group(at: KeyPositions, i: int, members: Ptr, member: Int) -> None:
    """Make an owner the first member of its group, and give each of its counters an offset."""
    members[member] = at.gradients[i]
    for part in range(_COUNTERS):
        counter = part * at.length + i
        at.joined[counter], member = member + 1, member + at.joined[counter]


@jitable
def _join_group(at: KeyPositions, i: int, members: Ptr) -> Int:
    """Add a duplicate's gradient to its owner's group, and return its place among the members."""
    member = at.joined[_counter(at, at.owners[i], i)] + at.ranks[i]
    members[member] = at.gradients[i]
    return member


@jitable
def _write_chunk(grouping: Grouping, j: Int, source: Int, rank: Int, terms: Int) -> None:
    """Describe the chunk that starts at a rank in its group.

    Groups of several chunks start more than a chunk apart, which gives each its own row of cells.
    """
    start, chunk = source & LOW_HALF, (source >> 32) + rank // CHUNK
    count, cells = min(terms - rank, CHUNK), start // CHUNK if terms > CHUNK else NO_CELLS
    fields = np.int32(j), np.int32(start + rank), np.int32(count), np.int32(cells)
    store_vector(grouping.chunks, 4 * chunk, fields)


@jitable
def _list_keys(
    block: int, thread: int, threads: int, shared: Ptr, grouping: Grouping, out: Keys, pitch: int
) -> None:
    at = grouping.at
    _share_out(block, thread, threads, shared, at, grouping.totals)
    for k in range(thread, min(_SPAN, at.length - block * _SPAN), threads):
        i = block * _SPAN + k
        terms, source, (word, rest) = _terms_of(at, i), at.gradients[i], key_of(at, i)
        if terms > 0:
            j = _share_of(shared, k, DISTINCT)
            if terms > 1:
                start = _share_of(shared, k, MEMBERS)
                source = _share_of(shared, k, CHUNKS) << 32 | start
                _lead_group(at, i, grouping.members, start)
                _write_chunk(grouping, j, source, 0, terms)
                if terms > CHUNK:
                    leader = np.int32(source >> 32), np.int32(terms)
                    store_vector(grouping.leaders, start // CHUNK * 2, leader)
                for column in range(0, pitch if terms > CHUNK else 0, LANES):
                    store_vector(grouping.tops, start // CHUNK * pitch + column, NO_TOPS)
                    store_vector(grouping.sums, start // CHUNK * pitch + column, NO_SUMS)
            if at.has_tags:
                store_vector(out.keys, 2 * j, (rest >> 1, word - (rest & 1)))
            else:
                out.keys[j] = word
            out.counts[j], grouping.sources[j] = terms, source
            if terms > 1 or pitch == 0:
                at.ranks[i] = j


@jitable
def join_keys(i: int, grouping: Grouping, out: Keys) -> None:
    """Add a duplicate's term to its group. The first member of a chunk describes the chunk."""
    at = grouping.at
    if i == 0:
        out.total[0] = grouping.totals[DISTINCT]
    if at.owners[i] >= 0:
        j = at.ranks[at.owners[i]]
        source = grouping.sources[j]
        rank = _join_group(at, i, grouping.members) - (source & LOW_HALF)
        if rank % CHUNK == 0:
            _write_chunk(grouping, j, source, rank, out.counts[j])


def group(
    dev_ctx: DeviceContext,
    memory: Sequence[DenseTensor],
    pitch: int,
    out: Keys,
    has_tags: bool,
    read: Callable[..., None],
    *args: Tree,
) -> Grouping:
    """List the distinct keys, and open a group for each repeated one, which `join_keys` fills.

    `read(i, at, *args)` writes a position's key and term, and nominates it. With a `pitch` of 0
    nothing is to be summed, and the owners of lone keys note their places too.
    """
    n = out.counts.size
    at = KeyPositions._make([*memory[5:-2], n, Constant(has_tags)])
    grouping = Grouping._make([at, *memory[:5], *memory[-2:]])
    dev_ctx.clear(*memory[-4:])
    for_range(dev_ctx, read, n, at, *args)
    for_range(dev_ctx, _find_owners, n, at, cost=8)
    shared = (_SPAN + 1) * TOTALS, INT32
    for_blocks(dev_ctx, _list_keys, ceil_div(n, _SPAN), grouping, out, pitch, shared=shared)
    return grouping
