"""`Store`: the rows and their index in a device's memory, and the work that keeps them in order.

Rows 1 to `count` are in use, and all others hold zeros. A row is `columns` numbers, then a mark
that it has changed since the last save, then padding to whole sectors. All of this waits for the
device, unlike pull and push. On the host, keys are int64 `[N]`, or with tags `[N, 2]`.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Self

import numpy as np

from ...compiler.aliases import Float, Ptr
from ...compiler.jit import jitable
from ...compiler.launch import Target
from ...compiler.primitives.atomics import atomic_add
from ...compiler.primitives.floats import unfused_product
from ...core.context import DeviceContext
from ...core.dtypes import FLOAT32, INT32, INT64
from ...core.tensor import DenseTensor
from ...funcs.indexing import Divisor, ceil_div, unravel
from ...funcs.loops import for_range
from ...ops.replay import packed
from ..keys.hash_index import HashIndex, find, find_or_insert, key_in, set_key
from ..keys.slots import matrix_axes
from .gather import gather
from .rows import Rows, row_at, rows_in

MAX_ROWS = 2**31 - 2
CHUNK_BYTES = 32 << 20  # of rows, on their way to or from the host
_GROWTH = 1.5


def chunk_rows(columns: int) -> int:
    return max(CHUNK_BYTES // (4 * columns), 1)


class Coefficients(NamedTuple):
    nonclk: float  # of shows without a click
    clk: float


@jitable
def score(show: Float, click: Float, coefficients: Coefficients) -> Float:
    """Weigh a row's counts, rounding alike on every backend: thresholds are often met exactly."""
    misses, clicks = np.float64(show) - np.float64(click), np.float64(click)
    return unfused_product(misses, coefficients.nonclk) + unfused_product(clicks, coefficients.clk)


class Counters(NamedTuple):
    """The columns that `shrink` decays, and how they make a score."""

    show: int
    click: int  # or -1 if there is none
    coefficients: Coefficients


@jitable
def _reindex(i: int, index: HashIndex) -> None:
    key, tag = key_in(index.keys, index.words, i + 1)
    find_or_insert(index, key, tag, i + 1)


@jitable
def _decay(
    i: int,
    index: HashIndex,
    rows: Rows,
    mark: int,
    decay: float,
    threshold: float,
    counters: Counters,
    evicted: Ptr,
    count: Ptr,
) -> None:
    row, (show, click, coefficients), words = row_at(rows, i + 1), counters, index.words
    if decay != 1:
        row[show], row[mark] = np.float64(row[show]) * decay, 1
        if click >= 0:
            row[click] = np.float64(row[click]) * decay
    if score(row[show], row[click] if click >= 0 else np.float32(0), coefficients) < threshold:
        j = atomic_add(count, 0, 1)
        for word in range(words):
            evicted[words * j + word] = index.keys[words * (i + 1) + word]
        set_key(index, i + 1, 0, 0)


@jitable
def _count_present(i: int, index: HashIndex, keys: Ptr, evicts: bool, tally: Ptr) -> None:
    key, tag = key_in(keys, index.words, i)
    row = find(index, key, tag)
    if row != 0:
        atomic_add(tally, 0, 1)
        if evicts:
            set_key(index, row, 0, 0)


@jitable
def _list_holes(i: int, index: HashIndex, holes: Ptr, tally: Ptr) -> None:
    if index.keys[index.words * (i + 1)] == 0:
        holes[atomic_add(tally, 1, 1)] = i + 1


@jitable
def _choose_hole(i: int, index: HashIndex, kept: int, holes: Ptr, chosen: Ptr, tally: Ptr) -> None:
    chosen[i] = 0
    if index.keys[index.words * (kept + 1 + i)] != 0:
        key, tag = key_in(index.keys, index.words, kept + 1 + i)
        chosen[i] = holes[atomic_add(tally, 2, 1)]
        set_key(index, np.int64(chosen[i]), key, tag)


@jitable
def _fill_hole(i: int, rows: Rows, kept: int, chosen: Ptr, axes: tuple[Divisor, ...]) -> None:
    k, column = unravel(i, axes)
    row = row_at(rows, kept + 1 + k)
    if chosen[k] != 0:
        row_at(rows, chosen[k])[column] = row[column]
    row[column] = 0


@jitable
def _select(
    i: int,
    index: HashIndex,
    rows: Rows,
    mark: int,
    everything: bool,
    numbers: Ptr,
    keys: Ptr,
    count: Ptr,
) -> None:
    if everything or row_at(rows, i + 1)[mark] != 0:
        j, words = i if everything else atomic_add(count, 0, 1), index.words
        numbers[j] = i + 1
        for word in range(words):
            keys[words * j + word] = index.keys[words * (i + 1) + word]


@jitable
def _set_mark(i: int, rows: Rows, mark: int, value: int) -> None:
    row_at(rows, i + 1)[mark] = value


@jitable
def _insert(i: int, index: HashIndex, keys: Ptr, numbers: Ptr) -> None:
    key, tag = key_in(keys, index.words, i)
    numbers[i] = find_or_insert(index, key, tag, 0)


@jitable
def _put(i: int, rows: Rows, numbers: Ptr, values: Ptr, axes: tuple[Divisor, ...]) -> None:
    k, column = unravel(i, axes)
    row_at(rows, numbers[k])[column] = values[i]


class Store:
    budget: int | None = None  # the most bytes that it may keep on the device
    device_bytes = 0  # how much of a budget is in use

    def __init__(self, target: Target, columns: int, words: int) -> None:
        self.dev_ctx = dev_ctx = DeviceContext(target, pooled=False)
        dev_ctx.stream = dev_ctx.gpu.own_stream if dev_ctx.gpu else 0
        self._bulk = dev_ctx  # which allocates the scratch that is in proportion to the rows
        self.columns, self.width, self.capacity = columns, ceil_div(columns + 1, 8) * 8, 0
        self.row_bytes = 4 * self.width + 8 * words + 32  # with its key, and two entries
        self.chunk_rows = chunk_rows(columns)
        self.no_keys = np.empty((0, words) if words > 1 else 0, np.int64)
        entries, keys, count = (dev_ctx.clear(dev_ctx.empty(n, INT64)) for n in (2, words, 1))
        rows = rows_in(dev_ctx.clear(dev_ctx.empty(self.width, FLOAT32)), self.width)
        self.descriptor = dev_ctx.empty(4, INT64)
        self._publish(HashIndex(entries, 1, keys, words, count), rows)

    def _publish(self, index: HashIndex, rows: Rows) -> None:
        """Use this index and these rows, and keep their addresses where a kernel can read them."""
        self.index, self.rows, target = index, rows, self.dev_ctx.target
        self.packed = packed(target, index), packed(target, rows)  # for a `Replay`
        values = index.entries.address, index.length, rows.hot.address, rows.hot.size
        self.dev_ctx.upload(values, self.descriptor)

    @property
    def nbytes(self) -> int:
        return self.rows.hot.nbytes + self.index.entries.nbytes + self.index.keys.nbytes

    def count(self) -> int:
        return int(self.dev_ctx.download(self.index.count)[0])

    # ---- Capacity ----

    def reserve(self, needed: int, wanted: int = 0) -> None:
        """Make room for `wanted` rows or more if memory allows, and else for those `needed`."""
        if needed > MAX_ROWS:
            raise MemoryError(f"a table holds at most {MAX_ROWS} rows, and may need {needed}")
        if max(needed, wanted) <= self.capacity:
            return
        ample = min(max(needed, wanted, int(self.capacity * _GROWTH)), self._most_for(needed))
        for capacity in ample, (ample + 7 * needed) // 8, needed:
            try:
                return self._resize(capacity) if capacity > self.capacity else None
            except MemoryError:
                if capacity == needed:
                    raise

    def _most_for(self, needed: int) -> int:
        """Return the capacity that spare rows must not take the store past."""
        return MAX_ROWS

    def trim(self) -> None:
        """Give memory back if half of it is unused, and there is room for the move."""
        if max(self.capacity, self.rows.resident - 1) > 2 * (count := self.count()):
            with contextlib.suppress(MemoryError):
                self.capacity = min(self.capacity, int(count * _GROWTH))
                self._resize(self.capacity)
        if (gpu := self.dev_ctx.gpu) and gpu.pool.handle:  # which keeps the scratch of past pushes
            gpu.cold_call("cuMemPoolTrimTo", gpu.pool.handle.value, 0)

    def _resize(self, capacity: int) -> None:
        """Move the rows and then the index, for a lower peak. The store is whole at each step."""
        count, dev_ctx, width = self.count(), self.dev_ctx, self.width
        if self.rows.resident <= capacity or capacity == self.capacity:
            sizes = (count + 1) * width, (capacity + 1) * width
            self._publish(self.index, rows_in(self._resized(dev_ctx, self.rows.hot, *sizes), width))
        self._publish(self._resized_index(dev_ctx, count, capacity), self.rows)
        self.capacity = capacity

    def _resized_index(self, memory: DeviceContext, count: int, capacity: int) -> HashIndex:
        old, length, words = self.index, max(2 * capacity, 1), self.index.words
        keys = self._resized(memory, old.keys, (count + 1) * words, (capacity + 1) * words)
        index = HashIndex(memory.empty(2 * length, INT64), length, keys, words, old.count)
        if length == old.length:
            self.dev_ctx.copy(old.entries, index.entries)
        else:
            self._rebuild(index, count)
        return index

    def _resized(
        self, memory: DeviceContext, buffer: DenseTensor, used: int, size: int
    ) -> DenseTensor:
        new = memory.empty(size, buffer.dtype)
        self.dev_ctx.copy(buffer.part(0, used), new)
        self.dev_ctx.clear(new.part(used, size - used))
        return new

    def _rebuild(self, index: HashIndex, count: int) -> None:
        self.dev_ctx.clear(index.entries)
        for_range(self.dev_ctx, _reindex, count, index, cost=8)

    def copy_to(self, new: Self, room: int, convert: Callable[[np.ndarray], np.ndarray]) -> Self:
        """Fill an empty store with the converted rows, all marked, and `room` for so many."""
        keys, chunks = self.read(True, self.columns)
        new.reserve(max(len(keys), room))
        new.write(self.no_keys, keys, map(convert, chunks))
        new.mark(1)
        new.count()  # which waits, since the new store may be on another device
        return new

    # ---- Removing rows ----

    def shrink(self, decay: float, threshold: float, counters: Counters) -> np.ndarray:
        """Decay the counters, evict the rows that score too low, and return their keys."""
        dev_ctx, count, words = self.dev_ctx, self.count(), self.index.words
        evicted, tally = self._bulk.empty(count * words, INT64), dev_ctx.empty(3, INT64)
        holes = self._bulk.empty(count, INT32)
        keys = np.empty(count * words, np.int64)  # all memory is taken before anything changes
        args = self.index, self.rows, self.columns, decay, threshold, counters
        for_range(dev_ctx, _decay, count, *args, evicted, dev_ctx.clear(tally), cost=8)
        size = self._compact(count, holes, tally) * words
        return self._as_keys(dev_ctx.download(evicted.part(0, size), keys[:size]).copy())

    def _compact(self, count: int, holes: DenseTensor, tally: DenseTensor) -> int:
        """Move the last rows into the places of the `tally[0]` rows whose keys were zeroed.

        `holes` needs room for `count` numbers, or for two for each such row.
        """
        dev_ctx, index = self.dev_ctx, self.index
        if gone := int(dev_ctx.download(tally)[0]):
            kept, axes = count - gone, matrix_axes(gone, self.width)
            chosen = holes.part(min(gone, kept), gone)
            for_range(dev_ctx, _list_holes, kept, index, holes, tally)
            for_range(dev_ctx, _choose_hole, gone, index, kept, holes, chosen, tally)
            for_range(dev_ctx, _fill_hole, gone * self.width, self.rows, kept, chosen, axes)
            dev_ctx.upload([kept], index.count)
            self._rebuild(index, kept)
        return gone

    # ---- To and from the host ----

    def _as_keys(self, words: np.ndarray) -> np.ndarray:
        return words.reshape(-1, *self.no_keys.shape[1:])

    def read(self, everything: bool, columns: int) -> tuple[np.ndarray, Iterator[np.ndarray]]:
        """Return the keys of all rows or of the changed ones, and their first columns in chunks."""
        dev_ctx, count, words = self.dev_ctx, self.count(), self.index.words
        numbers, keys = self._bulk.carve((count, INT32), (count * words, INT64))
        tally = dev_ctx.clear(dev_ctx.empty(1, INT64))
        args = self.index, self.rows, self.columns, everything, numbers, keys, tally
        for_range(dev_ctx, _select, count, *args)
        count = count if everything else int(dev_ctx.download(tally)[0])

        def chunks() -> Iterator[np.ndarray]:
            out = dev_ctx.empty(min(self.chunk_rows, count) * columns, FLOAT32)
            for start in range(0, count, self.chunk_rows):
                some = numbers.part(start, min(self.chunk_rows, count - start))
                gather(dev_ctx, self.rows, some, columns, out)
                yield dev_ctx.download(out.part(0, some.size * columns)).reshape(-1, columns)

        return self._as_keys(dev_ctx.download(keys.part(0, count * words))), chunks()

    def mark(self, value: int) -> None:
        """Mark all rows as changed with 1, or as saved with 0."""
        for_range(self.dev_ctx, _set_mark, self.count(), self.rows, self.columns, value)

    def count_new(self, keys: np.ndarray) -> int:
        """Count the keys that have no row."""
        tally = self.dev_ctx.clear(self.dev_ctx.empty(1, INT64))
        self._look_for(keys, self._bulk.empty(keys.size, INT64), False, tally)
        return len(keys) - int(self.dev_ctx.download(tally)[0])

    def _look_for(
        self, keys: np.ndarray, room: DenseTensor, evicts: bool, tally: DenseTensor
    ) -> None:
        args = self.index, self.dev_ctx.upload(keys, room), evicts, tally
        for_range(self.dev_ctx, _count_present, len(keys), *args, cost=8)

    def write(
        self,
        evicted: np.ndarray,
        keys: np.ndarray,
        chunks: Iterable[np.ndarray],
        then: Callable[[DenseTensor], None] | None = None,
    ) -> None:
        """Remove some keys, and then set the first columns of others, for which there must be room.

        `then` gets the row numbers of each chunk. All memory is taken before anything changes.
        """
        dev_ctx, count, start = self.dev_ctx, self.count(), 0
        length = min(self.chunk_rows, len(keys))
        gone, holes = self._bulk.carve((evicted.size, INT64), (2 * len(evicted), INT32))
        new, numbers, values, tally = dev_ctx.carve(
            (length * self.index.words, INT64),
            (length, INT32),
            (length * self.columns, FLOAT32),
            (3, INT64),
        )
        self._look_for(evicted, gone, True, dev_ctx.clear(tally))
        self._compact(count, holes, tally)
        for chunk in chunks:
            dev_ctx.upload(keys[start : start + len(chunk)], new)
            for_range(dev_ctx, _insert, len(chunk), self.index, new, numbers, cost=8)
            args = self.rows, numbers, dev_ctx.upload(chunk, values), matrix_axes(*chunk.shape)
            for_range(dev_ctx, _put, chunk.size, *args)
            if then:
                then(numbers.part(0, len(chunk)))
            start += len(chunk)
