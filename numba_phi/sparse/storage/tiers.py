"""`TieredStore`: a store that keeps to a budget on the device, with its other rows on the host.

The rows with the lowest numbers are on the device. Kernels read and write the others where they
lie, so no result depends on a row's place. A look-up swaps each row that it finds on the host with
one that has long gone unused, and the two keys swap their numbers.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Self

import numpy as np

from ...compiler.aliases import Ptr
from ...compiler.jit import jitable
from ...compiler.launch import Constant, Target
from ...compiler.primitives.atomics import atomic_count, atomic_max
from ...core.context import DeviceContext
from ...core.dtypes import FLOAT32, INT32, INT64
from ...core.tensor import DenseTensor
from ...funcs.access import load_quad, store_vector
from ...funcs.indexing import Divisor, unravel
from ...funcs.loops import for_range
from ..keys.hash_index import HashIndex, home, key_in, move
from ..keys.lanes import LANES, threads_for
from ..keys.slots import matrix_axes
from . import host_memory
from .rows import Rows, row_at
from .store import MAX_ROWS, Store

PAGE_BYTES = 1 << 20, 64 << 20  # the least and the most. Between them, a page is like the budget.
_INDEX_SHARE = 0.75  # of the budget. A larger index goes to the host.
_CANDIDATES = 4  # rows drawn at random, of which the longest unused leaves the device


@jitable
def _copy_rows(i: int, old: Rows, new: Rows, axes: tuple[Divisor, ...]) -> None:
    number, vector = unravel(i, axes)
    values = load_quad(row_at(old, number), LANES * vector)
    store_vector(row_at(new, number), LANES * vector, values)


@jitable
def _stamp(i: int, numbers: Ptr, resident: int, stamps: Ptr, now: int) -> None:
    if 0 < numbers[i] < resident and stamps[numbers[i]] != now:
        stamps[numbers[i]] = now


@jitable
def _choose(i: int, numbers: Ptr, resident: int, stamps: Ptr, now: int, victims: Ptr) -> None:
    """Choose the row that makes way. All the positions of one key choose the same."""
    victim, oldest, number = 0, now, np.int64(numbers[i])
    for k in range(_CANDIDATES if number >= resident else 0):
        candidate = 1 + home(((now & 0xFFFFFF) * _CANDIDATES + k) << 32 | number, resident - 1)
        if stamps[candidate] < oldest:
            victim, oldest = candidate, stamps[candidate]
    victims[i] = victim


@jitable
def _swap_keys(
    i: int, numbers: Ptr, victims: Ptr, stamps: Ptr, now: int, index: HashIndex, swaps: Ptr
) -> None:
    """Let one position claim each victim. `swaps` counts the winners, and then lists them."""
    cold, hot = np.int64(numbers[i]), np.int64(victims[i])
    if hot != 0 and atomic_max(stamps, hot, now) < now:
        swaps[1 + atomic_count(swaps, 0)] = i
        key, tag = key_in(index.keys, index.words, cold)
        other_key, other_tag = key_in(index.keys, index.words, hot)
        move(index, key, tag, hot)
        move(index, other_key, other_tag, cold)


@jitable
def _swap_rows(
    i: int,
    numbers: Ptr,
    victims: Ptr,
    swaps: Ptr,
    rows: Rows,
    axes: tuple[Divisor, ...],
    threads: int,
) -> None:
    while i < np.int64(swaps[0]) * (rows.width // LANES):
        k, vector = unravel(i, axes)
        cold, hot = row_at(rows, numbers[swaps[1 + k]]), row_at(rows, victims[swaps[1 + k]])
        coming, going = load_quad(cold, LANES * vector), load_quad(hot, LANES * vector)
        store_vector(hot, LANES * vector, coming)
        store_vector(cold, LANES * vector, going)
        i += threads


class TieredStore(Store):
    budget: int

    def __init__(self, target: Target, columns: int, words: int, budget: int) -> None:
        super().__init__(target, columns, words)
        self.budget, self._now = budget, 0
        self._bulk = host_memory.HostContext(target, self.dev_ctx.stream)
        page_bytes = min(max(budget, PAGE_BYTES[0]), PAGE_BYTES[1])
        self._shift = max(page_bytes // (4 * self.width), 1).bit_length() - 1
        self._pages: dict[int, DenseTensor] = {}
        self._place(0, budget, {})

    @property
    def nbytes(self) -> int:
        others = *self._pages.values(), self.rows.pages, self._stamps
        return super().nbytes + sum(each.nbytes for each in others)

    # ---- Capacity ----

    def _layout(self, capacity: int, budget: int) -> tuple[int, int]:
        """Return the bytes of index on the device, all or none, and the rows that fit beside it."""
        index = 16 * max(2 * capacity, 1) + 8 * self.index.words * (capacity + 1)
        index += 8 * ((capacity >> self._shift) + 1)
        fits = index + (capacity + 1) * self._hot_row_bytes <= budget
        index *= index <= _INDEX_SHARE * budget or fits
        return index, min(capacity + 1, (budget - index) // self._hot_row_bytes)

    def _most_for(self, needed: int) -> int:
        """Keep spare rows from pushing the index off the device."""
        fitting = int(_INDEX_SHARE * self.budget) // (33 + 8 * self.index.words) - 1
        return min(fitting, MAX_ROWS) if needed <= fitting else MAX_ROWS

    @property
    def _hot_row_bytes(self) -> int:
        return 4 * self.width + 8  # with its stamp

    def _pages_for(
        self, capacity: int, resident: int, spare: dict[int, DenseTensor]
    ) -> dict[int, DenseTensor]:
        """Return the pages of the rows that are not resident, and allocate those that are new."""
        shift, known = self._shift, spare | self._pages
        numbers = range(resident >> shift, (capacity >> shift) + 1) if resident <= capacity else ()
        size = self.width << shift
        host_memory.require(4 * size * sum(k not in known for k in numbers))
        return {
            k: known.get(k) or self.dev_ctx.clear(self._bulk.empty(size, FLOAT32)) for k in numbers
        }

    def _place(self, capacity: int, budget: int, spare: dict[int, DenseTensor]) -> None:
        """Move to another layout. All its memory is taken before anything changes."""
        dev_ctx, old, count = self.dev_ctx, self.rows, self.count()
        index_bytes, resident = self._layout(capacity, budget)
        pages = self._pages_for(capacity, resident, spare)
        memory = dev_ctx if index_bytes else self._bulk
        addresses = np.zeros((capacity >> self._shift) + 1, np.int64)
        addresses[list(pages)] = [page.address for page in pages.values()]
        directory = dev_ctx.upload(addresses, memory.empty(addresses.size, INT64))
        hot = dev_ctx.clear(dev_ctx.empty(resident * self.width, FLOAT32))
        stamps = dev_ctx.clear(dev_ctx.empty(resident, INT64))
        index = self._resized_index(memory, count, capacity)
        new = Rows(hot, self.width, Constant(True), resident, directory, self._shift)
        moved = min(count + 1, max(resident, old.resident))
        axes = matrix_axes(moved, self.width // LANES)
        for_range(dev_ctx, _copy_rows, moved * self.width // LANES, old, new, axes)
        if shared := pages.get(resident >> self._shift):  # its first rows are on the device now
            dev_ctx.clear(shared.part(0, resident % (1 << self._shift) * self.width))
        self.count()  # which waits, so that the old memory is free to go
        self._publish(index, new)
        self._pages, self._stamps, self.capacity = pages, stamps, capacity
        self.device_bytes = index_bytes + resident * self._hot_row_bytes

    @contextlib.contextmanager
    def _off_the_device(self, spare: dict[int, DenseTensor]) -> Iterator[None]:
        """Keep everything on the host during a block, and come back if that fails."""
        self._place(self.capacity, 0, spare)
        try:
            yield
        except BaseException:
            with contextlib.suppress(MemoryError):
                self._place(self.capacity, self.budget, {})
            raise

    def _resize(self, capacity: int) -> None:
        """Go by way of the host if the old and the new layout would not fit the budget together."""
        index_bytes, resident = self._layout(capacity, self.budget)
        fits = self.device_bytes + index_bytes + resident * self._hot_row_bytes <= self.budget
        try:
            spare = self._pages_for(capacity, resident, {})
            with contextlib.nullcontext() if fits else self._off_the_device(spare):
                self._place(capacity, self.budget, spare)
        finally:
            if self.dev_ctx.gpu:
                self.dev_ctx.gpu.pool.reclaim()  # which frees the pinned memory that was dropped

    def copy_to(self, new: Self, room: int, convert: Callable[[np.ndarray], np.ndarray]) -> Self:
        with self._off_the_device({}):
            return super().copy_to(new, room, convert)

    # ---- Hot rows ----

    @property
    def has_cold_rows(self) -> bool:
        return 1 < self.rows.resident <= self.capacity

    def promote(self, dev_ctx: DeviceContext, numbers: DenseTensor) -> None:
        """Note the use of some rows, and bring most of those on the host to the device.

        The numbers are then out of date. Any below 1 are ignored.
        """
        n, rows, vectors = numbers.size, self.rows, self.width // LANES
        victims, swaps = dev_ctx.carve((n, INT32), (n + 1, INT32))
        dev_ctx.clear(swaps.part(0, 1))
        self._now += 1
        recency, threads = (self._stamps, self._now), threads_for(dev_ctx, n * vectors)
        for_range(dev_ctx, _stamp, n, numbers, rows.resident, *recency)
        for_range(dev_ctx, _choose, n, numbers, rows.resident, *recency, victims)
        for_range(dev_ctx, _swap_keys, n, numbers, victims, *recency, self.index, swaps, cost=8)
        args = numbers, victims, swaps, rows, matrix_axes(n, vectors), threads
        for_range(dev_ctx, _swap_rows, threads, *args)


def new_store(target: Target, columns: int, words: int, budget: int | None) -> Store:
    if budget is None:
        return Store(target, columns, words)
    return TieredStore(target, columns, words, budget)
