"""Count the keys that wait for a row, in a fixed amount of memory.

A key has four cells in its region of a table, and each holds its fingerprint and its count. A key
that comes later takes a cell over. So no key is admitted early, and a key's count is forgotten only
if it loses all four cells between two steps that see it. A shard keeps whole regions, so the number
of shards changes no outcome.
"""

import numpy as np

from ...compiler.aliases import Int, Ptr
from ...compiler.jit import jitable
from ...compiler.primitives.atomics import atomic_max
from ...compiler.primitives.integers import unsigned
from .hash_index import encoded, folded, home, mixed

REGIONS, CELLS_IN_REGION, _COPIES = 1 << 14, 256, 4
CELLS = REGIONS * CELLS_IN_REGION
MAX_COUNT = (1 << 16) - 1
_17, _32 = np.uint64(17), np.uint64(32)


@jitable
def region_of(key: Int, tag: Int) -> int:
    word, rest = encoded(key, tag)
    return home(~folded(word, rest), REGIONS)


@jitable
def _cells_of(key: Int, tag: Int) -> tuple[int, int, int]:
    """Return the region's first cell, a byte for the place of each copy, and the fingerprint."""
    word, rest = encoded(key, tag)
    bits = mixed(mixed(folded(word, rest)) + unsigned(word))
    places, fingerprint = np.int64(mixed(bits) >> _32), np.int64(bits >> _17) << 16
    return region_of(key, tag) * CELLS_IN_REGION, int(places), int(fingerprint)


@jitable
def recall(cells: Ptr, key: Int, tag: Int) -> int:
    """Return how often a key has been seen, or 0 if it has been forgotten."""
    (region, places, fingerprint), count = _cells_of(key, tag), 0
    for k in range(_COPIES):
        cell = cells[region + (places >> 8 * k & 255)]
        if cell & ~MAX_COUNT == fingerprint:
            count = max(count, cell & MAX_COUNT)
    return count


@jitable
def vacate(cells: Ptr, key: Int, tag: Int, only_own: bool) -> None:
    """Empty a key's cells, in a launch between `recall` and `note`."""
    region, places, fingerprint = _cells_of(key, tag)
    for k in range(_COPIES):
        at = region + (places >> 8 * k & 255)
        if not only_own or cells[at] & ~MAX_COUNT == fingerprint:
            cells[at] = 0


@jitable
def note(cells: Ptr, key: Int, tag: Int, count: Int) -> None:
    """Write a key's count. Of two keys in one launch, the larger fingerprint keeps a cell."""
    region, places, fingerprint = _cells_of(key, tag)
    for k in range(_COPIES):
        atomic_max(cells, region + (places >> 8 * k & 255), fingerprint | np.int64(count))
