"""Apply a mask with one edge to a vector of narrow elements, a word at a time.

A test of each lane would take longer than moving the vector. But along a row, the mask's depth has
a slope of -1, 0 or 1. So the lanes that are kept lie together, and one shift marks them all. A set
of lanes is an integer with bit j for lane j. This module is traced.
"""

from collections.abc import Callable, Sequence

from ..compiler.aliases import Int, Number
from ..compiler.primitives.memory import from_words, to_words
from ..compiler.tracing import index_like, select, smaller, when


def _first_lanes(count: Int, lanes: int) -> Int:
    """Return the set of the first `count` lanes, for a count of any size or sign."""
    return (1 << smaller(select(count > 0, count, 0), lanes)) - 1


def kept_lanes(depth: Int, slope: int, lanes: int) -> Int:
    """Return the set of each lane j in which `depth + j * slope` is not negative."""
    every = index_like(depth, (1 << lanes) - 1)
    if slope > 0:
        return every - _first_lanes(0 - depth, lanes)
    return _first_lanes(depth + 1, lanes) if slope else select(depth >= 0, every, 0)


def spliced(before: Int, after: Int, lane: Int, lanes: int) -> Int:
    """Return the set that is like one set before a lane, and like another from that lane on."""
    first = _first_lanes(lane, lanes)
    return (before & first) | (after & (-1 - first))


def masked(
    read: Callable[[], Sequence[Number]], kept: Int, zeros: Sequence[Number]
) -> list[Number]:
    """Return the lanes of `read()` that are kept, and zeros. With none kept, nothing is read."""
    words = when(kept > 0, lambda: to_words(read()), to_words(zeros))
    count = len(zeros) // len(words)
    width = 32 // count
    # Bit j has to move up by j * (width - 1) to reach the start of element j. One product makes
    # those moves, and a second fills each element from its lowest bit.
    spread, starts = (sum(1 << j * step for j in range(count)) for step in (width - 1, width))
    sets = (kept >> k * count & (1 << count) - 1 for k in range(len(words)))
    masks = ((each * spread & starts) * ((1 << width) - 1) for each in sets)
    return from_words([word & mask for word, mask in zip(words, masks, strict=True)], zeros[0])
