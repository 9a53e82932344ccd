"""The device side of `map_elements`: load vectors, apply the function, store the results.

A vector is a few adjacent elements of the output, one in each lane. This module is traced (see
`compiler.tracing`), so its loops and its `if`s cost nothing at run time.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from ..compiler.aliases import Number, Ptr
from ..compiler.primitives import memory
from ..compiler.primitives.conversion import decode, encode
from ..compiler.primitives.integers import opaque_min
from ..compiler.tracing import branch, call, index_like, loop, select, smaller, when
from . import masks
from .formula import Formula, Known
from .indexing import Divisor, divide
from .variants import MANY_LANES, WARP, Access, OffsetMode

Body = Callable[..., Any]
Lanes = Sequence[Number]
CARRY_BITS = 16
_COPY_REGISTERS = 64  # that a copy of many arrays may fill between its loads and its stores


class Positions(NamedTuple):
    """Element i is at `origin + i * step + sum(i // axes[k] * steps[k])`: no remainders."""

    origin: int
    step: int
    steps: tuple[int, ...]

    def of(self, index: int, axes: Sequence[Divisor]) -> int:
        jumps = (divide(axis, index) * jump for axis, jump in zip(axes, self.steps, strict=True))
        return sum(jumps, self.origin + index * self.step)


class Space(NamedTuple):
    """The merged axes of a launch, and the variant that steps through them."""

    size: int
    axes: tuple[Divisor, ...]  # the elements in a row, in a plane, and so on
    stretch: Divisor  # a regular vector lies inside one stretch of this many elements
    carry: tuple[int, ...]  # for OffsetMode.CARRY: the columns to skip, and a small reciprocal
    positions: tuple[Positions, ...]  # operands that are laid out alike share one
    lanes: int
    tail_width: int  # for the vectors that are not regular
    unroll: int
    mode: OffsetMode
    evict_first: bool
    ragged_axes: int
    shared: tuple[Any, ...] = ()  # arguments that the compiler has to know several operands share


class Vector(NamedTuple):
    start: int  # the first lane's index in the whole output
    regular: bool  # it lies in one stretch and before the end; known at compile time
    space: Space
    known: Known | None = None  # the loads and the tests that its operands share


class Offsets(NamedTuple):
    """Where an operand's elements are. On its own, it is the operand of a `operands.Index`."""

    which: int  # of the space's positions

    def of(self, index: int, space: Space) -> int:
        return space.positions[self.which].of(index, space.axes)

    def upper_bound(self, at: Vector) -> int:
        """Return a number that no offset of a regular vector exceeds, from its two ends."""
        space, last = at.space, at.start + at.space.lanes - 1
        _, step, steps = space.positions[self.which]
        moves = [step * (space.lanes - 1)]
        for axis, jump in zip(space.axes, steps, strict=True):
            moves.append((divide(axis, last) - divide(axis, at.start)) * jump)
        return sum((select(move > 0, move, 0) for move in moves), self.of(at.start, space))

    def read(self, at: Vector, lanes: Lanes = ()) -> Lanes:
        """Return the offset of each lane, by default in order."""
        space, lanes = at.space, lanes or range(at.space.lanes)
        if not at.regular:  # lanes beyond the end repeat the last element
            last = space.size - 1
            return [self.of(select(at.start + j < last, at.start + j, last), space) for j in lanes]
        if space.mode is OffsetMode.EXACT:
            return [self.of(at.start + j, space) for j in lanes]
        first, (_, step, steps) = self.of(at.start, space), space.positions[self.which]
        if space.mode is OffsetMode.ROW:
            if isinstance(step, int) and step == 0:
                return [first] * len(lanes)
            return [first + j * step for j in lanes]
        row, (skipped, reciprocal) = space.axes[0], space.carry
        column = at.start - divide(row, at.start) * row.value
        if space.mode is OffsetMode.TWO_ROWS:
            last, left = space.lanes - 1, row.value - column
            second = self.of(at.start + last, space) - last * step
            return [select(left > j, first, second) + j * step for j in lanes]
        # A 16-bit reciprocal counts the row ends before each lane. Only the last columns cross one.
        column = select(column > skipped, column - skipped, 0)
        rows = [(column + j) * reciprocal >> CARRY_BITS for j in lanes]
        return [first + j * step + n * steps[0] for j, n in zip(lanes, rows, strict=True)]


class Operand(NamedTuple):
    """An array to read or write."""

    data: Ptr
    offsets: Offsets
    access: Access
    stored: np.dtype
    wanted: np.dtype

    def _access(self, at: Vector) -> Access:
        return self.access if at.regular else Access.GATHER

    def first(self, at: Vector) -> int:
        if self.access in (Access.FLAT, Access.MISALIGNED):
            return at.space.positions[self.offsets.which].origin + at.start
        return self.offsets.of(at.start, at.space)

    def _rotated(self, at: Vector) -> Lanes:
        """Let load j of every thread read a column that is j modulo the lanes, and undo that.

        A column of a transposed input is contiguous, so a warp's load takes few cache lines.
        """
        row, mask = at.space.axes[at.space.ragged_axes - 1], at.space.lanes - 1
        first = (at.start - divide(row, at.start) * row.value) & mask
        offsets = self.offsets.read(at, [(j - first) & mask for j in range(at.space.lanes)])
        return memory.rotated([memory.load(self.data, offset) for offset in offsets], first)

    def read(self, at: Vector) -> Lanes:
        access, lanes = self._access(at), at.space.lanes
        if access is Access.GATHER:
            offsets, evict_first = self.offsets.read(at), at.space.evict_first
            values: Lanes = [memory.load(self.data, offset, evict_first) for offset in offsets]
        elif access is Access.MISALIGNED:
            first = call(memory.pointer_into, self.data, self.first(at), lanes)
            values = [memory.load(first, j, at.space.evict_first) for j in range(lanes)]
        elif access is Access.ROTATED:
            values = self._rotated(at)
        elif access is Access.SPLAT:
            return [
                decode(memory.load(self.data, self.first(at)), self.stored, self.wanted)
            ] * lanes
        elif access is Access.BACKWARD:
            values = memory.load_vector(self.data, self.first(at) - (lanes - 1), lanes)[::-1]
        else:
            values = memory.load_vector(self.data, self.first(at), lanes)
        return [decode(value, self.stored, self.wanted) for value in values]

    def write(self, at: Vector, results: Lanes) -> None:
        values = [encode(result, self.stored) for result in results]
        if self._access(at) in (Access.FLAT, Access.FORWARD):
            memory.store_vector(self.data, self.first(at), values)
            return
        for lane, offset in enumerate(self.offsets.read(at)):
            store = functools.partial(memory.store, self.data, offset, values[lane])
            if at.regular:
                store()
            else:
                branch(at.start + lane < at.space.size, store)


class MaskedOperand(NamedTuple):
    """An array to read where a condition holds. See `operands.Masked`."""

    source: Operand
    depth: Offsets
    limit: int | None
    reads_all: bool  # and masks afterwards, which keeps branches out of a CPU's loops
    slope: int  # of the depth along a row
    rows: int  # the most that a regular vector touches, if it is masked by words, and else 0

    def _kept_lanes(self, at: Vector) -> int:
        space, lanes = at.space, at.space.lanes

        def in_row_of(lane: int) -> int:
            depth = self.depth.of(at.start + lane, space) - lane * self.slope
            return masks.kept_lanes(depth, self.slope, lanes)

        kept = in_row_of(0)
        for k in range(1, self.rows):
            row = space.axes[0]
            lane = (divide(row, at.start) + k) * row.value - at.start
            kept = masks.spliced(kept, in_row_of(lane), lane, lanes)
        return kept

    def read(self, at: Vector) -> Lanes:
        x, zero = self.source, memory.zero_for(self.source.data)
        if at.regular and self.rows:
            return masks.masked(lambda: x.read(at), self._kept_lanes(at), [zero] * at.space.lanes)
        depths = self.depth.read(at)
        keep = [d >= 0 if self.limit is None else (d >= 0) & (d < self.limit) for d in depths]
        if self.limit is None and (self.reads_all or x._access(at) is not Access.GATHER):
            any_kept = self.reads_all or functools.reduce(operator.or_, keep)
            values = when(any_kept, lambda: tuple(x.read(at)), (zero,) * len(keep))
            return [select(kept, value, zero) for kept, value in zip(keep, values, strict=True)]
        loads = [functools.partial(memory.load, x.data, offset) for offset in x.offsets.read(at)]
        return [when(kept, load, zero) for kept, load in zip(keep, loads, strict=True)]


class ScalarOperand(NamedTuple):
    value: Number
    stored: np.dtype
    wanted: np.dtype

    def read(self, at: Vector) -> Lanes:
        return [decode(self.value, self.stored, self.wanted)] * at.space.lanes


class Job(NamedTuple):
    space: Space
    function: Body | None  # None copies
    fast_path: Body | None
    group: int
    inputs: tuple[Any, ...]
    outputs: tuple[Operand, ...]

    def _compute(self, at: Vector, function: Body) -> list[Lanes]:
        """Return each output's lanes. `function` takes the arguments for one group of lanes."""
        lanes, group = at.space.lanes, self.group
        loaded = [x.read(at) if hasattr(x, "read") else None for x in self.inputs]
        if self.function is None or isinstance(self.function, Formula):
            copies = [each or [x] * lanes for x, each in zip(self.inputs, loaded, strict=True)]
            if self.function:
                return self.function.on_lanes(copies, lanes)
            return copies * (len(self.outputs) // len(copies))
        results: list[list[Any]] = [[] for _ in self.outputs]
        for j in range(0, lanes, group):
            args = [
                x if each is None else each[j] if group == 1 else tuple(each[j : j + group])
                for x, each in zip(self.inputs, loaded, strict=True)
            ]
            returned = function(*args)
            is_one = not isinstance(returned if group == 1 else returned[0], tuple)
            for result, value in zip(results, [returned] if is_one else returned, strict=True):
                result += [value] if group == 1 else value
        return list(results)

    def attempt(self, starts: Sequence[int], regular: bool) -> tuple[Any, Callable[[], None]]:
        """Compute some vectors, and return whether they are exact and what stores them.

        All loads come before the first store, so that they are in flight together.
        """
        vectors, checks = [Vector(start, regular, self.space, {}) for start in starts], []

        def apply(*args: Number) -> Any:
            if not (regular and self.fast_path):
                return call(cast(Body, self.function), *args)
            result, is_exact = call(self.fast_path, *args)
            checks.append(is_exact)
            return result

        def store() -> None:
            for at, each in zip(vectors, results, strict=True):
                for output, lanes in zip(self.outputs, each, strict=True):
                    output.write(at, lanes)

        results = [self._compute(at, apply) for at in vectors]
        return functools.reduce(operator.and_, checks, True), store

    def _copy_or_clear(self, start: int, x: MaskedOperand) -> bool:
        """Copy a regular vector, or store zeros if its ends show that the mask keeps nothing."""
        jobs = self, self._replace(inputs=(memory.zero_for(x.source.data),))
        may_keep = x.depth.upper_bound(Vector(start, True, self.space)) >= 0
        branch(may_keep, *(lambda job=job: job.attempt([start], True)[1]() for job in jobs))
        return True

    def run(self, starts: Sequence[int], regular: bool) -> Any:
        """Store the vectors if all are exact, and return whether they were."""
        if regular and self.function is None and self.space.lanes >= MANY_LANES:
            (x, *others), is_one = self.inputs, len(starts) == 1
            has_one_edge = isinstance(x, MaskedOperand) and x.limit is None
            if is_one and not others and has_one_edge and not x.rows:
                return self._copy_or_clear(starts[0], x)
        batch = _COPY_REGISTERS // min(self.space.lanes, 4)
        if self.function is None and len(self.inputs) > batch:
            for part in slice(batch), slice(batch, None):
                self._replace(inputs=self.inputs[part], outputs=self.outputs[part]).run(
                    starts, regular
                )
            return True
        all_exact, store = self.attempt(starts, regular)
        branch(all_exact, store)
        return all_exact


def _run(job: Job, starts: Sequence[int]) -> None:
    space, stretch = job.space, job.space.stretch

    def tail() -> None:
        """Run the rare vectors a few lanes at a time, which takes little code and few registers."""
        small = job._replace(space=space._replace(lanes=space.tail_width))
        for start in starts:
            ends = opaque_min(start, space.size), opaque_min(start + space.lanes, space.size)
            loop(*ends, space.tail_width, lambda index: small.run([index], False))

    regular = starts[-1] + space.lanes <= space.size
    for start in starts if space.axes else ():
        regular &= start - divide(stretch, start) * stretch.value + space.lanes <= stretch.value
    branch(when(regular, lambda: job.run(starts, True), False), lambda: None, tail)


def run_in_order(thread: int, job: Job) -> None:
    """Run a thread's vectors. In each unrolled step, a warp takes adjacent ones."""
    space = job.space
    first = index_like(space.size, thread)
    if space.unroll > 1:
        first = (first & -WARP) * space.unroll + (first & (WARP - 1))
    _run(job, [(first + part * WARP) * space.lanes for part in range(space.unroll)])


class Tiles(NamedTuple):
    """A `variants.Tile` at run time."""

    row_length: int
    total_rows: int
    starts: Positions  # where each row begins in the output
    axes: tuple[Divisor, ...]  # for those positions
    rows: Divisor  # in a band
    across: Divisor  # the tiles in a band
    vector_bits: int
    width: int  # of a tile, in elements
    alignment: int


def run_in_tiles(thread: int, job: Job, tiles: Tiles) -> None:
    """Run a thread's vectors. Neighbours go down rows, and so read a transpose in whole sectors.

    Each row is moved forward to a multiple of `alignment`, so that the output is written in whole
    sectors too, for any row length.
    """
    space, bits, alignment = job.space, tiles.vector_bits, tiles.alignment
    thread = index_like(space.size, thread)
    strip = thread >> bits
    tile = divide(tiles.rows, strip)
    band = divide(tiles.across, tile)
    row = strip + (band - tile) * tiles.rows.value
    ahead = tiles.starts.of(row, tiles.axes) + alignment - 1
    first, last = (n & (0 - alignment) for n in (ahead, ahead + tiles.row_length))
    left = first + (tile - band * tiles.across.value) * tiles.width
    start = left + (thread - (strip << bits)) * space.lanes
    stop = select(row < tiles.total_rows, smaller(left + tiles.width, last), start)
    loop(start, stop, index_like(start, space.lanes) << bits, lambda at: _run(job, [at]))
