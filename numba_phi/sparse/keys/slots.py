"""The slots of one call as one list of positions, which kernels read through a small table."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from ...compiler.aliases import Int, Ptr
from ...compiler.jit import jitable
from ...compiler.primitives.memory import pointer_at
from ...core.context import DeviceContext
from ...core.tensor import DenseTensor
from ...funcs.indexing import Divisor, divisors, segment_of

# The table's rows: each slot's first position, the addresses and steps of its ids, and for a push
# those of its gradient.
_IDS, _GRADS, FIELDS = 1, 3, 5
MAX_POSITIONS = 2**28


class SlotList(NamedTuple):
    """A call's slots, on the host."""

    positions: int
    length: int
    fields: Sequence[int]  # the table, row after row


class _Run(NamedTuple):
    address: int
    step: int


class Slots(NamedTuple):
    table: Ptr
    length: int
    ids: _Run  # of a lone slot, which needs no table
    grads: _Run


def on_device(
    dev_ctx: DeviceContext, length: int, fields: Sequence[int], room: DenseTensor, is_push: bool
) -> Slots:
    """Hand a `SlotList` to kernels, with room for `FIELDS` int64 for each slot."""
    if length > 1:
        return Slots(dev_ctx.upload(fields, room), length, _Run(0, 0), _Run(0, 0))
    ids, grads = (_Run(fields[k], fields[k + 1]) for k in (_IDS, _GRADS if is_push else _IDS))
    return Slots(room, 1, ids, grads)


_divisors = functools.cache(divisors)


def matrix_axes(rows: int, columns: int) -> tuple[Divisor, ...]:
    """Return a matrix's `divisors` from a cache. Its rows only decide the width of an index."""
    return _divisors((1 if rows * columns < 2**31 else 2**31, columns))


@jitable
def slot_of(slots: Slots, position: int) -> int:
    return segment_of(slots.table, 0, slots.length, position)


@jitable
def _address_at(slots: Slots, slot: int, which: int, lone: _Run, position: int) -> int:
    if slots.length == 1:
        return lone.address + position * lone.step
    at = which * slots.length + slot
    return slots.table[at] + (position - slots.table[slot]) * slots.table[at + slots.length]


@jitable
def gradient_at(slots: Slots, slot: int, position: int) -> int:
    return _address_at(slots, slot, _GRADS, slots.grads, position)


@jitable
def key_at(slots: Slots, slot: int, position: int) -> Int:
    return pointer_at(_address_at(slots, slot, _IDS, slots.ids, position), slots.table, 1)[0]
