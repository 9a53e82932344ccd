"""Which shard owns a key, and where a call's distinct keys go once they are sorted by that."""

import numpy as np

from ...backends.cpu.target import CPU
from ...compiler.aliases import Int, Ptr
from ...compiler.jit import jitable
from ...compiler.primitives.atomics import atomic_count
from ...compiler.primitives.memory import pointer_at
from ...core.context import DeviceContext
from ...core.dtypes import INT32, INT64
from ...core.tensor import DenseTensor
from ...funcs.indexing import Divisor, unravel
from ...funcs.loops import for_range
from .admission import region_of
from .distinct import Keys
from .hash_index import key_in
from .slots import FIELDS, SlotList, Slots, gradient_at, key_at, matrix_axes, on_device, slot_of


@jitable
def _owner(keys: Ptr, words: int, i: Int, shards: int) -> int:
    """Return a key's shard. A `SparseTable`'s keys count as those of feature 0."""
    key, tag = key_in(keys, words, i)
    return region_of(key, max(tag, 1)) % shards


@jitable
def _list_owners(i: int, keys: Ptr, words: int, shards: int, owners: Ptr) -> None:
    owners[i] = _owner(keys, words, i, shards)


def owners_of(keys: np.ndarray, shards: int) -> np.ndarray:
    """Return the shard of each key on the host."""
    dev_ctx = DeviceContext(CPU)
    owners = dev_ctx.empty(len(keys), INT32)
    for_range(dev_ctx, _list_owners, len(keys), dev_ctx.upload(keys), keys.ndim, shards, owners)
    return dev_ctx.download(owners)


@jitable
def _count(j: int, keys: Keys, shards: int, counts: Ptr, step: int, places: Ptr) -> None:
    if j < keys.total[0]:
        places[j] = atomic_count(counts, step * _owner(keys.keys, 2, j, shards))


@jitable
def _place(j: int, keys: Keys, shards: int, starts: Ptr, places: Ptr, order: Ptr) -> None:
    places[j] += starts[_owner(keys.keys, 2, j, shards)]
    order[places[j]] = j


def count_for_each(
    dev_ctx: DeviceContext, keys: Keys, counts: DenseTensor, shards: int, places: DenseTensor
) -> None:
    """Add each shard's keys to the first column of `counts`, and begin the keys' `places`."""
    for_range(dev_ctx, _count, places.size, keys, shards, counts, counts.size // shards, places)


def sort(
    dev_ctx: DeviceContext, keys: Keys, counts: list[int], places: DenseTensor, order: DenseTensor
) -> None:
    """Finish each key's place among the sorted ones, and write the key of each place to `order`."""
    starts = dev_ctx.upload(np.cumsum([0, *counts[:-1]], dtype=np.int32))
    for_range(dev_ctx, _place, order.size, keys, len(counts), starts, places, order)


@jitable
def _copy_keys(i: int, slots: Slots, out: Ptr) -> None:
    out[i] = key_at(slots, slot_of(slots, i), i)


@jitable
def _copy_gradients(i: int, slots: Slots, out: Ptr, axes: tuple[Divisor, ...]) -> None:
    row, column = unravel(i, axes)
    out[i] = pointer_at(gradient_at(slots, slot_of(slots, row), row), out, column + 1)[column]


def join(
    dev_ctx: DeviceContext, given: SlotList, keys: DenseTensor, grads: DenseTensor | None = None
) -> None:
    """Copy the slots' keys, and for a push their gradients, one slot after the other."""
    room = dev_ctx.empty(FIELDS * given.length, INT64)
    slots = on_device(dev_ctx, given.length, given.fields, room, grads is not None)
    for_range(dev_ctx, _copy_keys, keys.size, slots, keys)
    if grads and grads.size:
        axes = matrix_axes(keys.size, grads.size // keys.size)
        for_range(dev_ctx, _copy_gradients, grads.size, slots, grads, axes)
