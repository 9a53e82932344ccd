"""The slots of one call as one list of positions, which kernels read through a small table."""

from typing import Any, NamedTuple

from ..backends.jit import jitable
from ..backends.primitives.memory import pointer_at

# A slot's entry: its first position, then an address and a step for its ids and for its gradient.
START, IDS, GRADS, FIELDS = 0, 1, 3, 5


class Slots(NamedTuple):
    entries: Any
    length: int
    positions: int


@jitable
def entry_of(slots: Slots, position: int) -> int:
    """Where the entry of the slot that holds a position starts."""
    low, high = 0, slots.length
    while high - low > 1:
        middle = (low + high) >> 1
        if slots.entries[middle * FIELDS + START] <= position:
            low = middle
        else:
            high = middle
    return low * FIELDS


@jitable
def address_at(slots: Slots, entry: int, field: int, position: int) -> int:
    entries = slots.entries
    return entries[entry + field] + (position - entries[entry + START]) * entries[entry + field + 1]


@jitable
def key_at(slots: Slots, entry: int, position: int) -> Any:
    return pointer_at(address_at(slots, entry, IDS, position), slots.entries, 1)[0]
