"""Find the distinct keys among a call's positions, and group the others. Nothing is sorted.

One position of each key gets into a small hash table and becomes its owner, and the others join
its group. A GPU serves about one write every 2 ns to a line of memory, and a hot key may come
hundreds of thousands of times. So its positions avoid writing to one place.
"""

from typing import NamedTuple

import numpy as np

from ...compiler.aliases import Int, Ptr
from ...compiler.jit import jitable
from ...compiler.launch import Constant
from ...compiler.primitives.atomics import atomic_add, atomic_claim, atomic_count
from ...compiler.primitives.memory import barrier
from ...core.dtypes import INT32, INT64
from ...funcs.access import load_pair
from ...funcs.variants import WARP
from .hash_index import folded, following, home
from .sums import CHUNK

_COUNTERS = 4  # for each key, far apart, among which its duplicates spread
SPAN = 512  # the positions of one block of `share_out`
DISTINCT, CHUNKS, MEMBERS, TOTALS = range(4)
SHARED = (SPAN + 1) * TOTALS, INT32


class KeyPositions(NamedTuple):
    keys: Ptr  # 0 for padding. With tags, each key is the two words of `encoded`.
    gradients: Ptr  # a word that tells where the position's gradient is
    owners: Ptr  # -1 for an owner, and for padding
    ranks: Ptr  # a duplicate's index within its counter. An owner's is for the caller to use.
    joined: Ptr  # each owner's counters of duplicates; later, their offsets in `Groups.members`
    seen: Ptr  # the hash table, of positions plus 1
    length: int
    has_tags: Constant


def memory_for(n: int, has_tags: bool) -> list[tuple[int, np.dtype]]:
    """List the memory of `KeyPositions`, whose last two parts must start as zeros."""
    words = [((1 + has_tags) * n, INT64), (n, INT64)]
    return [*words, (n, INT32), (n, INT32), (_COUNTERS * n, INT32), (2 * n, INT32)]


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
def find_owners(i: int, at: KeyPositions) -> None:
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
def count_owners(i: int, at: KeyPositions, total: Ptr) -> None:
    count = 0
    for bucket in range(i * SPAN, min((i + 1) * SPAN, 2 * at.length)):
        count += at.seen[bucket] != 0
    atomic_add(total, 0, count)


@jitable
def terms_of(at: KeyPositions, i: int) -> int:
    """Return the size of the group that a position owns, or 0."""
    terms = 1
    for k in range(_COUNTERS):
        terms += at.joined[k * at.length + i]
    return terms * ((key_of(at, i)[0] != 0) & (at.owners[i] < 0))


@jitable
def share_out(
    block: int, thread: int, threads: int, shared: Ptr, at: KeyPositions, totals: Ptr
) -> None:
    """Reserve a place for each owner of a block, and members and chunks for its group.

    There are two levels: shared atomics for each key, and then one global atomic for each block and
    total. `shared` holds the three totals, and then three offsets a position.
    """
    first, count = block * SPAN, min(SPAN, at.length - block * SPAN)
    for total in range(thread, TOTALS, threads):
        shared[total] = 0
    barrier()
    for k in range(thread, count, threads):
        terms, own = terms_of(at, first + k), (k + 1) * TOTALS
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
def share_of(shared: Ptr, k: int, total: int) -> Int:
    """Return the first place of one kind that `share_out` reserved for a block's position k."""
    return np.int64(shared[total] + shared[(k + 1) * TOTALS + total])


@jitable
def lead_group(at: KeyPositions, i: int, members: Ptr, member: Int) -> None:
    """Make an owner the first member of its group, and give each of its counters an offset."""
    members[member] = at.gradients[i]
    for part in range(_COUNTERS):
        counter = part * at.length + i
        at.joined[counter], member = member + 1, member + at.joined[counter]


@jitable
def join_group(at: KeyPositions, i: int, members: Ptr) -> Int:
    """Add a duplicate's gradient to its owner's group, and return its place among the members."""
    member = at.joined[_counter(at, at.owners[i], i)] + at.ranks[i]
    members[member] = at.gradients[i]
    return member
