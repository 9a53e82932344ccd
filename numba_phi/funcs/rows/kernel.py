"""The loop over rows. This module is traced (see `compiler.tracing`).

The folds of a row run level by level. At each, a thread folds its own elements, a warp shuffles its
threads' totals together, and the warps of a block or a cluster meet in shared memory.
"""

import enum
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...compiler.aliases import Int, Number, Ptr
from ...compiler.primitives import memory, warps
from ...compiler.primitives.conversion import decode, encode, storage_dtype
from ...compiler.rules import scalars
from ...compiler.tracing import (
    branch,
    call,
    carry,
    index_like,
    select,
    smaller,
)
from ..fold.monoids import State
from ..formula import Formula, Read, Total, once
from ..indexing import Divisor
from ..variants import Access
from ..vectors import Lanes, Operand, Positions, Space, Vector
from ..windows import WindowedOperand
from .folders import Folder, folder_of
from .geometry import Geometry

SLOT_BYTES = 8


class Spread(enum.Enum):
    """What an input or an output has a value for."""

    ROW = "each row"
    COLUMN = "each column, as a weight does, or a sum across the rows"
    ELEMENT = "each element"


class RowJob(NamedTuple):
    geometry: Geometry
    formula: Formula
    spreads: tuple[Spread, ...]  # of the inputs, and then of the outputs
    space: Space  # of a row's columns
    starts: tuple[Positions, ...]  # for each of the space's positions, its origin in each row
    row_axes: tuple[Divisor, ...]
    skew: Positions  # of each row's first element, from an aligned vector
    rows: int
    bands: int  # of as many rows as a block takes
    sweepers: int  # the blocks or clusters, if each takes several bands
    inputs: tuple[Any, ...]
    outputs: tuple[Operand, ...]


class _Piece(NamedTuple):
    """A vector of a row. One beyond the row's end repeats another, and does not count."""

    at: Vector
    counts: Any
    values: dict[int, Lanes]  # of the formula's steps so far


class _Row:
    """One thread's work on one row."""

    def __init__(self, job: RowJob, row: Int, part: Int) -> None:
        self.job, self._part, geometry = job, part, job.geometry
        origins = (start.of(row, job.row_axes) for start in job.starts)
        positions = (
            x._replace(origin=y) for x, y in zip(job.space.positions, origins, strict=True)
        )
        self._space = job.space._replace(positions=tuple(positions))
        self._single = self._space._replace(lanes=1)
        self._team, lanes, length = (
            geometry.threads * geometry.cluster,
            geometry.lanes,
            job.space.size,
        )
        self._head = index_like(length, 0)
        if geometry.is_ragged:
            self._head = (0 - job.skew.of(row, job.row_axes)) & (lanes - 1)
        self._first = Vector(index_like(length, 0), True, self._single)
        self._vectors = (length - self._head) >> (lanes.bit_length() - 1)
        inputs = job.spreads[: len(job.inputs)]
        self.varies = job.formula.varying([each is not Spread.ROW for each in inputs])
        self.known: dict[int, Number] = {}  # the steps that do not vary
        self.held = self._held() if geometry.is_resident else []

    # ---- The thread's pieces ----

    def _vector(self, k: Int) -> _Piece:
        start = self._head + smaller(k, self._vectors - 1) * self._space.lanes
        return _Piece(Vector(start, True, self._space, {}), k < self._vectors, {})

    def _edge(self, k: Int) -> _Piece:
        """Take one of the elements before the first vector, or after the last."""
        column = select(k < self._head, k, k + self._vectors * self._space.lanes)
        at = Vector(smaller(column, self._space.size - 1), True, self._single, {})
        return _Piece(at, column < self._space.size, {})

    def _chunk(self, first: Int, step: int) -> list[_Piece]:
        return [self._vector(first + k * step) for k in range(self.job.geometry.steps)]

    def _held(self) -> list[_Piece]:
        most = 2 * (self._space.lanes - 1) * self.job.geometry.is_ragged
        return self._chunk(self._part, self._team) + [
            self._edge(self._part + k) for k in range(0, most, self._team)
        ]

    def through(self, state: Any, visit: Callable[[list[_Piece], Any], Any]) -> Any:
        """Set `state = visit(pieces, state)` until all the thread's pieces have been seen."""
        geometry, team = self.job.geometry, self._team
        if geometry.is_resident:
            return visit(self.held, state)

        def chunk(k: Int, state: Any) -> Any:
            if geometry.is_cpu:
                return visit([_Piece(Vector(k, True, self._space, {}), True, {})], state)
            return visit(self._loaded(self._chunk(k, geometry.warp)), state)

        lane = self._part & (geometry.warp - 1)  # a warp's vectors adjoin, so it ends as a whole
        first = (self._part - lane) * geometry.steps + lane
        state = carry(first, self._vectors, team * geometry.steps, state, chunk)
        if not geometry.is_ragged:
            return state
        edges = self._space.size - self._vectors * geometry.lanes
        return carry(0, edges, team, state, lambda k, x: visit([self._edge(k + self._part)], x))

    # ---- Values ----

    def _streams(self) -> Iterator[tuple[int, Any]]:
        """Yield the steps that read an array which has a value for each element, and its reader."""
        for k, (function, _) in enumerate(self.job.formula.steps):
            if isinstance(function, Read) and self.job.spreads[function.place] is Spread.ELEMENT:
                reader = self.job.inputs[function.place]
                yield from [(k, reader)] * isinstance(reader, Operand | WindowedOperand)

    def _loaded(self, pieces: list[_Piece]) -> list[_Piece]:
        """Read before anything is computed, so that all the loads are in flight together."""
        for k, reader in self._streams():
            for piece in (x for x in pieces if k not in x.values):
                piece.values[k] = reader.read(piece.at)
        return pieces

    def _fetched(self) -> Iterator[tuple[int, Operand, _Piece | None]]:
        """Yield the reads of whole vectors, and with no piece those of the row's own numbers."""
        for k, (function, _) in enumerate(self.job.formula.steps):
            if isinstance(function, Read) and isinstance(
                x := self.job.inputs[function.place], Operand
            ):
                spread, size = self.job.spreads[function.place], x.stored.itemsize
                if spread is Spread.ROW:
                    yield k, x, None
                elif (
                    spread is Spread.ELEMENT
                    and x.access is Access.FORWARD
                    and size * self._space.lanes >= 4
                ):
                    yield from ((k, x, piece) for piece in self.held)

    def fetch(self) -> tuple[Lanes, ...]:
        """Start this row's loads. Narrow elements stay packed, so that nothing waits for them."""

        def packed(x: Operand, at: Vector) -> Lanes:
            values = memory.load_vector(x.data, x.first(at), at.space.lanes)
            return memory.to_words(values) if x.stored.itemsize < 4 else values

        each = self._fetched() if self.job.geometry.reads_ahead else ()
        return tuple(
            packed(x, piece.at) if piece else tuple(x.read(self._first)) for _, x, piece in each
        )

    def load(self, fetched: Sequence[Lanes] = ()) -> None:
        for (k, x, piece), values in zip(self._fetched(), fetched, strict=False):
            if piece is None:
                [self.known[k]] = values
            else:
                if x.stored.itemsize < 4:
                    values = memory.from_words(values, memory.zero_for(x.data))
                piece.values[k] = [decode(value, x.stored, x.wanted) for value in values]
        self._loaded(self.held)

    def settle(self, steps: Sequence[int]) -> None:
        """Compute those of some steps that do not vary, but for totals."""
        for k in (k for k in steps if not self.varies[k] and k not in self.known):
            function, operands = self.job.formula.steps[k]
            if isinstance(function, Read):
                x = self.job.inputs[function.place]
                self.known[k] = x.read(self._first)[0] if hasattr(x, "read") else x
            else:
                self.known[k] = function(*(self.known[j] for j in operands))

    def lanes(self, wanted: int, piece: _Piece) -> Lanes:
        steps, values, count = self.job.formula.steps, piece.values, piece.at.space.lanes
        known: Any = piece.at.known
        needed, pending = set[int](), [wanted]
        while pending:
            if (k := pending.pop()) not in values and k not in needed:
                needed.add(k)
                pending += steps[k].operands if self.varies[k] else ()
        for k in sorted(needed):
            function, operands = steps[k]
            if not self.varies[k]:
                values[k] = [self.known[k]] * count
            elif isinstance(function, Read):
                values[k] = self.job.inputs[function.place].read(piece.at)
            else:
                values[k] = list(
                    map(
                        functools.partial(once, known, function),
                        *(values[j] for j in operands),
                    )
                )
        return values[wanted]

    def write(self, piece: _Piece, counts: Any, outputs: Sequence[tuple[Operand, Lanes]]) -> None:
        branch(counts, lambda: [x.write(piece.at, lanes) for x, lanes in outputs])  # type: ignore[arg-type]

    def store(self, pieces: list[_Piece], is_inside: Any) -> None:
        for piece in pieces:
            outputs = [(x, self.lanes(k, piece)) for k, x in _outputs(self.job, Spread.ELEMENT)]
            self.write(piece, piece.counts & is_inside, outputs)

    def own_totals(self, folders: dict[int, Folder], is_inside: Any = None) -> Sequence[State]:
        """Fold the thread's own elements. Given whether the row counts, store its results too."""

        def visit(pieces: list[_Piece], states: Sequence[State]) -> Sequence[State]:
            found = []
            for (k, folder), state in zip(folders.items(), states, strict=True):
                operands = self.job.formula.steps[k].operands
                terms = [(x.counts, [self.lanes(j, x) for j in operands]) for x in pieces]
                found.append(folder.added(None if self.job.geometry.is_resident else state, terms))
            if is_inside is not None:
                self.store(pieces, is_inside)
            return tuple(found)

        return self.through(tuple(x.identity() for x in folders.values()), visit)


class _Team:
    """The threads that share a row, and the shared memory in which they meet."""

    def __init__(self, job: RowJob, shared: Ptr, thread: Int, rank: Int) -> None:
        self._geometry, self._shared, self._thread = (g := job.geometry), shared, thread
        first = g.rows if g.is_transposed else g.threads
        low, high = thread & (first - 1), thread >> (first.bit_length() - 1)
        if g.rows == 1:  # whose threads need not be a power of two
            low, high = (
                (index_like(thread, 0), thread)
                if g.is_transposed
                else (thread, index_like(thread, 0))
            )
        self.row, own = (low, high) if g.is_transposed else (high, low)
        self.part = own + rank * g.threads
        self.taken = 0  # the regions of shared memory that the row's totals have so far

    def _region(self, number: Int, dtype: np.dtype) -> Ptr:
        size = region_bytes(self._geometry)
        return memory.region(self._shared, number * size, storage_dtype(dtype), size // SLOT_BYTES)

    def _shuffled(self, folder: Folder, state: State, count: int) -> State:
        for mask in (1 << bit for bit in range(count.bit_length() - 1)):
            others = (warps.shuffle(x, mask, self._region(0, x.dtype), self._thread) for x in state)
            state = folder.combine(state, tuple(others))
        return state

    def _publish(self, places: Sequence[Ptr], folder: Folder, state: State) -> None:
        g = self._geometry
        slot, lane = self.part >> (g.warp.bit_length() - 1), self.part & (g.warp - 1)
        at = slot * g.rows + self.row

        def store() -> None:
            for place, x in zip(places, map(encode, state, folder.dtypes), strict=True):
                warps.store_in_block(lane, place, at, x) if g.cluster > 1 else memory.store(
                    place, at, x
                )

        branch(lane < g.cluster, store)

    def _collected(self, places: Sequence[Ptr], folder: Folder) -> State:
        g = self._geometry
        together = (
            min(g.warp, 1 << (g.slots - 1).bit_length()) if g.slots > 8 else 1
        )  # threads, which then shuffle

        def read(slot: Int) -> State:
            values = (memory.load(place, slot * g.rows + self.row) for place in places)
            return tuple(map(decode, values, folder.dtypes, folder.dtypes))

        def read_any(k: int) -> State:
            if k + together <= g.slots:
                return read(first + k)
            pairs = zip(read(smaller(first + k, g.slots - 1)), folder.identity(), strict=True)
            return tuple(select(first + k < g.slots, *pair) for pair in pairs)

        first = self.part & (together - 1)
        state = folder.in_pairs(list(map(read_any, range(0, g.slots, together))))
        return self._shuffled(folder, state, together)

    def totals(self, folders: Sequence[Folder], states: Sequence[State], turn: Int) -> list[Number]:
        """Give every thread the row's totals. Rows that follow each other take the two turns."""
        g = self._geometry
        states = [self._shuffled(*each, g.warp) for each in zip(folders, states, strict=True)]
        if g.slots > 1:
            places = [[self._place(dtype, turn) for dtype in x.dtypes] for x in folders]
            for each in zip(places, folders, states, strict=True):
                self._publish(*each)
            if g.cluster > 1:
                warps.arrive_in_cluster()
                warps.wait_in_cluster()
            else:
                call(memory.barrier)
            states = list(map(self._collected, places, folders))
        return [x.finish(state) for x, state in zip(folders, states, strict=True)]

    def _place(self, dtype: np.dtype, turn: Int) -> Ptr:
        self.taken += 2
        return self._region(self.taken - turn, dtype)


def region_bytes(geometry: Geometry) -> int:
    """Return the shared memory for one number of a total. The first region is for shuffles."""
    return SLOT_BYTES * max(geometry.slots * geometry.rows, 4)


def shared_bytes(geometry: Geometry, formula: Formula) -> int:
    totals = [x.function for x in formula.steps if isinstance(x.function, Total)]
    numbers = sum(len(folder_of(each, False).dtypes) for each in totals)
    return region_bytes(geometry) * (1 + 2 * numbers)


def stores_last(formula: Formula, spreads: Sequence[Spread]) -> bool:
    """Tell whether some output has to wait for the last fold, and so to see the row once more."""
    levels, each = formula.levels(), zip(formula.results, spreads, strict=True)
    return any(spread is Spread.ELEMENT and levels[k] == max(levels) for k, spread in each)


def _stores_early(job: RowJob) -> bool:
    spreads = job.spreads[len(job.inputs) :]
    is_read_again = Spread.ELEMENT in spreads and not job.geometry.is_resident
    return is_read_again and not stores_last(job.formula, spreads)


def _fold(
    row: _Row, team: _Team, turn: Int, is_inside: Any, after: Callable[[list[int]], None]
) -> None:
    """Compute all that does not vary along the row. `after` gets the steps of each level."""
    formula = row.job.formula
    levels = formula.levels()
    for level in range(max(levels) + 1):
        steps = [k for k, own in enumerate(levels) if own == level]
        totals = {k: x for k in steps if isinstance(x := formula.steps[k].function, Total)}
        if folders := {k: folder_of(x, row.job.geometry.is_cpu) for k, x in totals.items()}:
            stores = level == max(levels) and _stores_early(row.job)
            own = row.own_totals(folders, is_inside if stores else None)
            found = team.totals(list(folders.values()), own, turn)
            row.known.update(zip(folders, found, strict=True))
        row.settle(steps)
        after(steps)


def _outputs(job: RowJob, spread: Spread) -> list[tuple[int, Operand]]:
    """Return the outputs of one kind, each after the step that gives its values."""
    each = zip(job.formula.results, job.outputs, job.spreads[len(job.inputs) :], strict=True)
    return [(k, output) for k, output, own in each if own is spread]


def _store(row: _Row, is_inside: Any, is_first: Any) -> None:
    def visit(pieces: list[_Piece], state: int) -> int:
        row.store(pieces, is_inside)
        return state

    if totals := _outputs(row.job, Spread.ROW):
        row.write(row._edge(0), is_inside & is_first, [(x, [row.known[k]]) for k, x in totals])
    if _outputs(row.job, Spread.ELEMENT) and not _stores_early(row.job):
        row.through(0, visit)


def run_rows(block: Int, thread: Int, threads: Int, shared: Ptr, job: RowJob) -> None:
    """Run a thread's part of one row, or with sums across the rows of one in each of some bands."""
    g, like = job.geometry, functools.partial(index_like, job.rows)
    first = like(block) if g.cluster == 1 else like(like(block) // g.cluster)
    rank, is_cluster = like(block) - first * g.cluster, g.cluster > 1
    team, sums = _Team(job, shared, like(thread), rank), _outputs(job, Spread.COLUMN)

    def row_in(band: Int) -> _Row:
        return _Row(job, smaller(band * g.rows + team.row, job.rows - 1), team.part)

    def run(
        band: Int, turn: Int, totals: list[Lanes], fetched: Sequence[Lanes] = ()
    ) -> list[Lanes]:
        row, is_inside = row_in(band), band * g.rows + team.row < job.rows

        def add(steps: list[int]) -> None:
            """Take each term as early as it is known, which frees its registers."""
            for j, k in ((j, k) for j, (k, _) in enumerate(sums) if k in steps):
                terms = [x for piece in row.held for x in row.lanes(k, piece)]
                pairs = zip(totals[j], terms, strict=True)
                totals[j] = tuple(
                    x + y if g.rows == 1 else select(is_inside, x + y, x) for x, y in pairs
                )

        row.load(fetched)
        team.taken = 0
        if is_cluster and not sums:
            warps.wait_in_cluster()
        _fold(row, team, turn, is_inside, add)
        _store(row, is_inside, team.part < 1)
        return totals

    if is_cluster:  # no block may be written to before it has started
        warps.arrive_in_cluster(orders_memory=False)
    if not sums:
        run(first, 0, [])
        return

    def sweep(band: Int, state: Any) -> Any:
        (turn, totals, fetched), ahead = state, row_in(band + job.sweepers).fetch()
        return 1 - turn, tuple(run(band, turn, list(totals), fetched)), ahead

    if is_cluster:
        warps.wait_in_cluster()
    zeros = tuple((scalars.constant(0, x.stored),) * (g.steps * g.lanes) for _, x in sums)
    start = like(0), zeros, row_in(first).fetch()
    totals = itertools.chain(*carry(first, job.bands, job.sweepers, start, sweep)[1])
    partial = first * g.rows + team.row
    for _, output in sums:
        for piece in row_in(first).held:
            at, lanes = (
                partial * job.space.size + piece.at.start,
                [next(totals) for _ in range(g.lanes)],
            )
            branch(piece.counts, functools.partial(memory.store_vector, output.data, at, lanes))
