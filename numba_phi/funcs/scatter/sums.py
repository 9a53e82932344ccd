"""`scatter_elements`: add terms up by their keys, with no atomics on floats.

An *entry* is a key with a row of terms. The entries are sorted by key, and the threads of each key
then compute and add its terms, in an order that depends on the keys alone. A long run of one key
is first added up in a tree of aligned chunks. The kernels are traced, like `vectors`.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...backends.simulator.target import SIMULATOR
from ...compiler.aliases import Int, Number, Ptr
from ...compiler.launch import Constant, Grid, Launch, Tree, constants
from ...compiler.primitives import memory
from ...compiler.primitives.conversion import decode
from ...compiler.rules.scalars import constant
from ...compiler.tracing import branch, call, carry, index_like, select, smaller, when
from ...core.context import DeviceContext
from ...core.dtypes import INT64
from ...core.symbols import unguarded
from ...core.tensor import DenseTensor, Shape
from ..formula import Formula
from ..indexing import Divisor, ceil_div, divide, divisor
from ..operands import views_of
from ..space import Axes, Planner
from ..variants import Variant
from ..vectors import Lanes, Operand, Space, Vector
from .sorting import sort_by_bits

_CHUNK_BITS = 5  # a chunk has 32 entries, or as many chunks of the level below
_WORD_BITS = 63  # for a key, and below it the number of its entry
_WARP_BITS = 5


class _Values(NamedTuple):
    """A formula on a space whose index is `entry * row + column`."""

    space: Space
    formula: Formula
    inputs: tuple[Any, ...]
    row: int

    def at(self, entry: Int, column: Int) -> Lanes:
        space = self.space
        at = Vector(index_like(space.size, entry) * self.row + column, True, space, {})
        loaded = [x.read(at) if hasattr(x, "read") else [x] * space.lanes for x in self.inputs]
        return self.formula.on_lanes(loaded, space.lanes)[0]


def _pack(entry: Int, keys: _Values, words: Ptr, entry_bits: int) -> None:
    memory.store(words, entry, keys.at(entry, 0)[0] << entry_bits | entry)


def _find_start(key: Int, words: Ptr, count: int, entry_bits: int, starts: Ptr) -> None:
    """Count the entries with a lower key, by a binary search."""

    def halve(k: Int, below: Int) -> Int:
        more = below + ((1 << entry_bits) >> k)
        is_below = memory.load(words, smaller(more, count) - 1) >> entry_bits < key
        return select((more <= count) & is_below, more, below)

    memory.store(starts, key, carry(0, entry_bits + 1, 1, index_like(key, 0), halve))


@dataclass(frozen=True)
class _Layout:
    dtype: np.dtype
    chunk_bits: int
    together_bits: int  # of the neighbouring keys or chunks that a GPU's neighbouring threads take


class _Sums(NamedTuple):
    layout: _Layout
    terms: _Values
    words: Ptr  # sorted
    entries: int
    entry_bits: int
    vectors: Divisor  # in a row of terms
    partials: Ptr  # a row for each chunk, level after level

    def place(self, thread: Int) -> tuple[Int, Int]:
        """Return a thread's key or chunk, and its first column."""
        bits, thread = self.layout.together_bits, index_like(self.vectors.value, thread)
        group = divide(self.vectors, thread >> bits)
        column = ((thread >> bits) - group * self.vectors.value) * self.terms.space.lanes
        own = (group << bits) + (thread & ((1 << bits) - 1))
        return index_like(self.entries, own), index_like(self.terms.row, column)

    def zeros(self) -> tuple[Number, ...]:
        return (constant(0, self.layout.dtype),) * self.terms.space.lanes

    def term(self, k: Int, column: Int) -> Lanes:
        return self.terms.at(memory.load(self.words, k) & ((1 << self.entry_bits) - 1), column)

    def partial(self, row: Int, column: Int) -> Lanes:
        own, at = self.layout.dtype, row * self.terms.row + column
        values = memory.load_vector(self.partials, at, self.terms.space.lanes)
        return [decode(x, own, own) for x in values]

    def added(self, totals: Lanes, count: Int, read: Callable[[Int], Lanes]) -> Lanes:
        add = operator.add if self.layout.dtype.kind != "c" else lambda *xs: call(operator.add, *xs)
        return carry(0, count, 1, totals, lambda k, xs: tuple(map(add, xs, read(k))))

    def with_ends(self, totals: Lanes, low: Int, high: Int, read: Callable[[Int], Lanes]) -> Any:
        """Add the part of a range that fills no chunk, and return the chunks of the rest."""
        bits = self.layout.chunk_bits
        up = smaller(((low + (1 << bits) - 1) >> bits) << bits, high)
        skipped = ((high - up) >> bits) << bits

        def one(k: Int) -> Lanes:
            return read(select(low + k < up, low + k, low + k + skipped))

        return self.added(totals, high - low - skipped, one), up >> bits, (up + skipped) >> bits


def _sum_chunk(thread: Int, sums: _Sums, level: int, below: int | None, first_row: int) -> None:
    """Add up a chunk if it has one key. `below` is the first row of the level that it reads."""
    (chunk, column), bits = sums.place(thread), sums.layout.chunk_bits

    def key(k: Int) -> Int:
        return memory.load(sums.words, k) >> sums.entry_bits

    def read(k: Int) -> Lanes:
        k = (chunk << bits) + k
        return sums.term(k, column) if below is None else sums.partial(below + k, column)

    def add() -> None:
        totals = sums.added(sums.zeros(), index_like(chunk, 1 << bits), read)
        memory.store_vector(sums.partials, (first_row + chunk) * sums.terms.row + column, totals)

    first, stop = chunk << bits * level, (chunk + 1) << bits * level
    branch(when(stop <= sums.entries, lambda: key(first) == key(stop - 1), False), add)


def _sum_key(
    thread: Int, sums: _Sums, starts: Ptr, keys: int, levels: int, space: Space, out: Operand
) -> None:
    key, column = sums.place(thread)

    def climb(level: Int, state: Any) -> Any:
        totals, low, high, first = state
        found = sums.with_ends(totals, low, high, lambda k: sums.partial(first + k, column))
        return *found, first + (sums.entries >> sums.layout.chunk_bits * (level + 1))

    def add() -> None:
        ends = memory.load(starts, key), memory.load(starts, key + 1)
        totals, low, high = sums.with_ends(sums.zeros(), *ends, lambda k: sums.term(k, column))
        state = totals, low, high, index_like(low, 0)
        totals = when(low < high, lambda: carry(0, levels, 1, state, climb)[0], totals)
        out.write(
            Vector(index_like(space.size, key * sums.terms.row + column), True, space), totals
        )

    branch(key < keys, add)


@unguarded
def _bits_for(count: int) -> int:
    return (count - 1).bit_length()


def _values(planner: Planner, formula: Formula, inputs: Sequence[Tree], row: int) -> _Values:
    readers = tuple(map(planner.reader, inputs))
    return _Values._make((planner.space(), Constant(formula), readers, *planner.indices(row)))


def scatter_elements(
    dev_ctx: DeviceContext,
    terms: Formula,
    keys: Formula,
    inputs: Sequence[Tree],
    shape: Shape,
    columns: Sequence[int],
    dtype: np.dtype,
    out: DenseTensor,
    name: str,
) -> None:
    """Fill `out` with sums in `dtype`. The inputs of both formulas are those of `map_elements`.

    The keys must not change along the axes `columns`, which are also the last ones of `out`.
    A key is a row-major index among its other axes.
    """
    target, rank = dev_ctx.target, out.ndim - len(columns)
    inner = sorted(range(len(columns)), key=lambda k: abs(out.strides[rank + k]))
    order = [columns[k] for k in inner] + [k for k in range(len(shape))[::-1] if k not in columns]
    reading = Axes(shape, [view for x in inputs for view in views_of(x)], order)
    writing = Axes(out.shape, [out], [rank + k for k in inner] + list(range(rank))[::-1])
    row, key_count = math.prod(out.shape[rank:]), math.prod(out.shape[:rank])
    count = reading.size // row
    entry_bits, key_bits = _bits_for(count), _bits_for(key_count)
    if entry_bits + key_bits > _WORD_BITS:
        raise ValueError(f"{dev_ctx.op}: cannot scatter {count:,} indices to {key_count:,} places")

    words, starts = dev_ctx.carve((count, INT64), (key_count + 1, INT64))
    packing = _values(Planner(target, reading, Variant(), reading.size), keys, inputs, row)
    dev_ctx.launch(Launch("scatter_keys", _pack, (packing, words, entry_bits)), Grid(count))
    words = sort_by_bits(dev_ctx, words, entry_bits, key_bits)
    finding = Launch("find_keys", _find_start, (words, count, entry_bits, starts))
    dev_ctx.launch(finding, Grid(key_count + 1, cost=8))

    has_rows = row > 1 and abs(writing.strides[out][0]) == 1
    widest = 16 // max(min(out.dtype.itemsize, 8), 2) if has_rows and target.is_cuda else 8
    lengths = row, reading.lengths[0], writing.lengths[0]
    lanes = next(n for n in (8, 4, 2, 1) if n <= widest and all(k % n == 0 for k in lengths))
    chunk_bits = 1 if target is SIMULATOR else _CHUNK_BITS
    together = _WARP_BITS if dev_ctx.gpu or target.capability else 1
    layout = _Layout(dtype, chunk_bits, 0 if has_rows else together)
    variant, vectors = Variant(lanes, fixes_steps=lanes > 1), row // lanes
    reader, writer = (Planner(target, x, variant, x.size) for x in (reading, writing))

    def grid(items: int, cost: int) -> Grid:
        size = 1 << layout.together_bits
        return Grid(ceil_div(items, size) * size * vectors, cost=cost * lanes)

    rows = [0]
    while count >= (size := 1 << chunk_bits * len(rows)):
        rows.append(rows[-1] + count // size)
    width = 32 if grid(count + key_count, 1).size < 2**31 else 64
    partials = dev_ctx.empty(rows[-1] * row + lanes, dtype)
    values = _values(reader, terms, inputs, row)
    sums = _Sums(
        constants(layout)[0], values, words, count, entry_bits, divisor(vectors, width), partials
    )
    for level in range(1, len(rows)):
        args = sums, level, rows[level - 2] if level > 1 else Constant(None), rows[level - 1]
        dev_ctx.launch(
            Launch("sum_chunks", _sum_chunk, args), grid(rows[level] - rows[level - 1], 8)
        )
    result = writer.operand(out, out.dtype)
    launch = Launch(
        name, _sum_key, (sums, starts, key_count, len(rows) - 1, writer.space(), result)
    )
    dev_ctx.launch(launch, grid(key_count, 1 + count // key_count))
