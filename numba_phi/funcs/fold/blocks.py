"""A block's reduction and scan, in traced code, and how states get in and out of a block.

Both work on cells in the block's own memory, and keep the order of the rows. A GPU gives each cell
a thread, and a CPU loops over them. A reduction is a sweep up a binary tree. A CPU's scan adds the
sweep down of Brent and Kung, "A regular layout for parallel adders" (1982).
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

from ...compiler.aliases import Float, Int, Ptr
from ...compiler.primitives import memory
from ...compiler.primitives.conversion import decode, encode, storage_dtype
from ...compiler.tracing import Traced, branch, call, carry, index_like, loop, select, smaller, when
from ..cpu_loops import each_row, row_from
from ..indexing import ceil_div
from ..vectors import Body, Offsets, Operand, Space, Vector
from .monoids import Dtypes, Monoid, State
from .tiling import Tile, Tiling

_GROUP_BITS, _RAKED = 4, 4
_VECTORISED = 8  # columns, from which a CPU's inner loop should run across them


def choose(condition: Traced, a: State, b: State) -> State:
    return tuple(select(condition, x, y) for x, y in zip(a, b, strict=True))


def barrier() -> None:
    call(memory.barrier)


class Cells(NamedTuple):
    """An array of states, with a pointer for each of their numbers."""

    pointers: tuple[Ptr, ...]
    dtypes: Dtypes
    skew: Int | None = None  # a cell is skipped after each `2**skew`

    @staticmethod
    def nbytes(dtypes: Dtypes, count: int) -> int:
        return sum(ceil_div(count * dtype.itemsize, 16) * 16 for dtype in dtypes)

    @classmethod
    def inside(cls, shared: Ptr, start: int, dtypes: Dtypes, count: int) -> Self:
        """Place `count` states in a block's bytes."""
        starts = (start + cls.nbytes(dtypes[:k], count) for k in range(len(dtypes)))
        pairs = zip(starts, map(storage_dtype, dtypes), strict=True)
        return cls(tuple(memory.region(shared, at, dtype, count) for at, dtype in pairs), dtypes)

    def _place(self, at: Int) -> Int:
        return at if self.skew is None else at + (at >> self.skew)

    def get(self, at: Int) -> State:
        at, pairs = self._place(at), zip(self.pointers, self.dtypes, strict=True)
        return tuple(decode(memory.load(pointer, at), dtype, dtype) for pointer, dtype in pairs)

    def set(self, at: Int, state: State) -> None:
        at = self._place(at)
        for pointer, dtype, value in zip(self.pointers, self.dtypes, state, strict=True):
            memory.store(pointer, at, encode(value, dtype))

    def absorb(self, monoid: Monoid, at: Int, earlier: Int) -> None:
        self.set(at, monoid.combine(self.get(earlier), self.get(at)))


class Finishing(NamedTuple):
    """A `folding.Finisher` in traced code."""

    function: Body
    inputs: int
    numbers: int
    extras: tuple[Int, ...]
    outputs: tuple[Operand, ...]


class Terms(NamedTuple):
    """The states that a loop starts from: a body's values, or with no body the inputs."""

    space: Space
    function: Body | None
    inputs: tuple[Any, ...]
    position: Offsets | None  # among the folded axes, for a monoid that needs it
    is_straight: bool  # whether every input has one stride from row to row of a tile
    stores: tuple[Operand, ...]  # for the body's first values, which are not folded
    finishing: Finishing | None

    def down_from(self, origin: Int, stride: Int) -> Callable[[Int], Vector]:
        """Return what finds the vector at `origin + row * stride`, if it can with no division."""
        space = self.space
        if not self.is_straight:
            return lambda row: Vector(origin + row * stride, True, space)
        firsts, seconds = (row_from(space, at).positions for at in (origin, origin + stride))

        def vector(row: Int) -> Vector:
            pairs = zip(firsts, seconds, strict=True)
            moved = (a._replace(origin=a.origin + row * (b.origin - a.origin)) for a, b in pairs)
            return Vector(0, True, space._replace(axes=(), positions=tuple(moved)))

        return vector

    def read(
        self, monoid: Monoid, vectors: Sequence[Vector], are_new: Sequence[Traced] = ()
    ) -> list[list[State]]:
        """Return the lanes of some vectors, by default all of them read for the first time.

        All loads come first, and so are in flight together.
        """
        lanes = self.space.lanes
        loaded = [
            [x.read(at) if hasattr(x, "read") else [x] * lanes for x in self.inputs]
            for at in vectors
        ]
        states = [list(zip(*each, strict=True)) for each in loaded]
        if self.function is None:
            return states
        for at, each, is_new in zip(
            vectors, states, are_new or itertools.repeat(True), strict=False
        ):
            positions = self.position.read(at) if self.position else [0] * lanes
            values = [call(self.function, *args) for args in each]
            for store in self.stores:
                branch(is_new, functools.partial(store.write, at, [x[0] for x in values]))
                values = [x[1:] for x in values]
            each[:] = map(monoid.lift, values, positions)
        return states

    def finish(self, vectors: Sequence[Vector], totals: Sequence[Callable[[], State]]) -> None:
        """Write what the finisher makes of some elements. All loads come first."""
        last: Any = self.finishing
        loaded = [[x.read(at)[0] for x in self.inputs[: last.inputs]] for at in vectors]
        for at, args, total in zip(vectors, loaded, totals, strict=True):
            values = call(last.function, *args, *total()[-last.numbers :], *last.extras)
            for output, value in zip(last.outputs, values, strict=True):
                output.write(at, [value])


class Results(NamedTuple):
    """Where a loop's states go: to results, or with None for `elements` as they are."""

    space: Space
    outputs: tuple[Operand, ...]
    elements: Float | None  # behind each result

    def write(self, monoid: Monoid, start: Int, lanes: Sequence[State]) -> None:
        if self.elements is not None:
            dtypes = tuple(output.stored for output in self.outputs)
            lanes = [monoid.finish(state, self.elements, dtypes) for state in lanes]
        at = Vector(index_like(self.space.size, start), True, self.space)
        for output, values in zip(self.outputs, zip(*lanes, strict=True), strict=True):
            output.write(at, values)


class FoldJob(NamedTuple):
    tiling: Tiling
    monoid: Monoid
    terms: Terms
    results: Results
    capacity: int  # the most threads in a block, or cells on a CPU
    unroll: int


class Threads(NamedTuple):
    """A GPU's block, as one thread sees it. The thread has a cell in each plane."""

    monoid: Monoid
    planes: Sequence[Cells]
    thread: Int
    row: Int
    width: Int

    def sweep(self, first: Int, distance: Int, count: Int) -> None:
        """Let every second `distance` of rows, from `first` on, absorb the row that far above."""

        def absorb() -> None:
            for cells in self.planes:
                cells.absorb(self.monoid, self.thread, self.thread - distance * self.width)

        is_turn = ((self.row - first) & (2 * distance - 1)) < 1
        branch(is_turn & (self.row >= first) & (self.row < count), absorb)
        barrier()

    def _cell(self, row: Int) -> Int:
        return self.thread + (row - self.row) * self.width

    def _rake(self, first: Int, step: Int, count: Int) -> None:
        """Scan `count` rows that are `step` apart, alone, with a few loads in flight."""
        [cells], combine = self.planes, self.monoid.combine

        def batch(start: Int, so_far: State) -> State:
            ks = [start + k for k in range(_RAKED)]
            places = [self._cell(first + smaller(k, count - 1) * step) for k in ks]
            sums = itertools.accumulate(list(map(cells.get, places)), combine)
            sums = [combine(so_far, each) for each in sums]  # type: ignore[assignment]
            for k, place, each in zip(ks, places, sums, strict=True):
                branch(k < count, functools.partial(cells.set, place, each))
            return each

        carry(1, count, _RAKED, cells.get(self._cell(first)), batch)

    def scan(self, count: Int) -> None:
        """Prepare `before` for up to 256 rows: scan them in groups, and then the groups' totals.

        Few threads take part, which leaves a multiprocessor to the other blocks.
        """
        first, size, groups = self.row << _GROUP_BITS, 1 << _GROUP_BITS, count >> _GROUP_BITS

        def of_groups() -> None:
            branch(self.row < 1, lambda: self._rake(size - 1, size, groups))
            barrier()

        branch(first < count, lambda: self._rake(first, 1, smaller(count - first, size)))
        barrier()
        branch(groups > 1, of_groups)

    def before(self, row: Int) -> State:
        """Return the total of the rows above one that is not the first, after `scan`."""
        [cells], start = self.planes, row >> _GROUP_BITS << _GROUP_BITS
        near = cells.get(self._cell(row - 1))
        return when(
            (start > 0) & (start < row),
            lambda: self.monoid.combine(cells.get(self._cell(start - 1)), near),
            near,
        )


class Loops(NamedTuple):
    """A CPU's block, whose cells hold `rows` rows of each chain from `origin` on."""

    job: FoldJob
    cells: Cells
    origin: Int
    tile: Tile
    rows: Int

    def cell(self, chain: Int, row: Int) -> Int:
        return self.origin + (chain * self.rows + row) * self.tile.columns

    def sweep(self, first: Int, distance: Int, count: Int) -> None:
        """Do as `Threads.sweep` does, with the longest of the three loops innermost."""
        chains, columns = (0, self.tile.chains, 1), (0, self.tile.columns, 1)
        rows = first, count, 2 * distance

        def absorb(z: Int, y: Int, x: Int) -> None:
            at = self.cell(z, y) + x
            self.cells.absorb(self.job.monoid, at, at - distance * self.tile.columns)

        def across() -> None:
            _nested((chains, rows, columns), absorb)

        def along() -> None:
            _nested((columns, chains, rows), lambda x, z, y: absorb(z, y, x))

        def among() -> None:
            _nested((columns, rows, chains), lambda x, y, z: absorb(z, y, x))

        is_short = count < self.tile.chains * distance
        branch(self.tile.columns >= _VECTORISED, across, lambda: branch(is_short, among, along))

    def _each_element(self, space: Space, row: Int, visit: Callable[..., None]) -> None:
        """Call `visit(straight space, index, cell)` in plain loops, for the tile from a row on."""
        tile, extents = self.tile, self.job.tiling.extents
        rows, is_dense = tile.chains * self.rows, tile.columns >= extents.columns
        length = select(is_dense, rows * tile.columns, tile.columns)

        def run(k: Int) -> None:
            start = (tile.outer * extents.rows + row + k) * extents.columns + tile.column
            each_element(space, start, length, self.cell(0, k), visit)

        loop(0, select(is_dense, 1, rows), 1, run)

    def fill(self, row: Int) -> None:
        monoid, terms = self.job.monoid, self.job.terms

        def read(space: Space, j: Int, at: Int) -> None:
            self.cells.set(at, terms.read(monoid, [Vector(j, True, space)])[0][0])

        self._each_element(terms.space, row, read)

    def write(self, space: Space, j: Int, at: Int) -> None:
        self.job.results._replace(space=space).write(self.job.monoid, j, [self.cells.get(at)])

    def drain(self, row: Int) -> None:
        terms = self.job.terms

        def finish(space: Space, j: Int, at: Int) -> None:
            terms.finish([Vector(j, True, space)], [lambda: self.cells.get(at)])

        if terms.finishing:
            return self._each_element(terms.space, row, finish)
        self._each_element(self.job.results.space, row, self.write)


def each_element(
    space: Space, start: Int, count: Int, cell: Int, visit: Callable[..., None]
) -> None:
    """Call `visit(straight space, index, cell)` for adjacent elements and as many cells."""

    def run(first: Int, length: Int) -> None:
        straight, at = row_from(space, first), cell + (first - start)
        loop(0, length, 1, lambda j: visit(straight, j, at + j))

    each_row(space, start, start + count, run)


def _nested(ranges: Sequence[tuple[Int, Int, Int]], body: Callable[..., None], *outer: Int) -> None:
    if not ranges:
        return body(*outer)
    loop(*ranges[0], functools.partial(_nested, ranges[1:], body, *outer))


def _sweep(block: Threads | Loops, first: Int, distance: Int, count: Int) -> None:
    branch(first < count, lambda: block.sweep(first, distance, count))


def reduce_rows(block: Threads | Loops, count: Int, levels: Int) -> None:
    """Leave the total of a block's first `count` rows in the last of them."""

    def up(level: Int) -> None:
        distance = 1 << level
        _sweep(block, distance + ((count - 1 - distance) & (2 * distance - 1)), distance, count)

    loop(0, levels, 1, up)


def scan_rows(block: Loops, count: Int, levels: Int) -> None:
    """Replace each of a block's first `count` rows by the total up to it."""

    def up_or_down(step: Int) -> None:
        is_up = step < levels
        distance = 1 << select(is_up, step, 2 * levels - 1 - step)
        _sweep(block, select(is_up, 2 * distance, 3 * distance) - 1, distance, count)

    loop(0, 2 * levels, 1, up_or_down)
