"""The slots of one call as one list of positions, which kernels read through a small table."""

import functools
from typing import NamedTuple

from ...compiler.aliases import Int, Ptr
from ...compiler.jit import jitable
from ...compiler.primitives.memory import pointer_at
from ...funcs.indexing import Divisor, divisors, segment_of

# The table's rows: each slot's first position, the addresses and steps of its ids, and for a push
# those of its gradient.
IDS, GRADS = 1, 3
MAX_POSITIONS = 2**28


class Slots(NamedTuple):
    table: Ptr
    length: int
    positions: int


_divisors = functools.cache(divisors)


def matrix_axes(rows: int, columns: int) -> tuple[Divisor, ...]:
    """Return a matrix's `divisors` from a cache. Its rows only decide the width of an index."""
    return _divisors((1 if rows * columns < 2**31 else 2**31, columns))


@jitable
def slot_of(slots: Slots, position: int) -> int:
    return segment_of(slots.table, slots.length, position)


@jitable
def address_at(slots: Slots, slot: int, which: int, position: int) -> int:
    at = which * slots.length + slot
    return slots.table[at] + (position - slots.table[slot]) * slots.table[at + slots.length]


@jitable
def key_at(slots: Slots, slot: int, position: int) -> Int:
    return pointer_at(address_at(slots, slot, IDS, position), slots.table, 1)[0]
