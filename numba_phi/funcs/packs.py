"""The device side of `map_elements`: load packs, apply the function, store the results.

A pack is a few adjacent elements of the output, one in each lane. This module is traced (see
`backends.tracing`), so its loops and its `if`s cost nothing at run time.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..backends.primitives import memory
from ..backends.primitives.conversion import decode, encode
from ..backends.tracing import branch, call, index_like, loop, select, when
from .indexing import Divisor, divide
from .variants import WARP, Access, Walk

Lanes = Sequence[Any]
CARRY_BITS = 16


class Space(NamedTuple):
    """The merged axes of a launch, and the variant that walks them."""

    size: int
    axes: tuple[Divisor, ...]  # the elements in a row, in a plane, and so on
    run: Divisor  # a regular pack lies inside one run of this many elements
    carry: tuple[int, ...]  # for Walk.CARRY: the columns to skip, and a small reciprocal
    lanes: int
    careful_lanes: int  # for the packs that are not regular
    parts: int
    walk: Walk


class Pack(NamedTuple):
    index: int  # of the first lane, in the whole output
    regular: bool  # known at compile time
    space: Space


class Positions(NamedTuple):
    """Element i is at `origin + i * step + sum(i // axes[k] * steps[k])`: no remainders."""

    origin: int
    step: int
    steps: tuple[int, ...]

    def of(self, index: int, space: Space) -> int:
        jumps = (
            divide(axis, index) * step for axis, step in zip(space.axes, self.steps, strict=True)
        )
        return sum(jumps, self.origin + index * self.step)

    def read(self, at: Pack) -> Lanes:
        """The position of each lane."""
        space, lanes = at.space, range(at.space.lanes)
        if not at.regular:  # lanes beyond the end repeat the last element
            last = space.size - 1
            return [self.of(select(at.index + j < last, at.index + j, last), space) for j in lanes]
        if space.walk is Walk.EXACT:
            return [self.of(at.index + j, space) for j in lanes]
        first = self.of(at.index, space)
        if space.walk is Walk.ROW:
            return [first + j * self.step for j in lanes]
        # Only the end of a row matters to a pack, so a small multiplier can count the rows.
        row, (skipped, reciprocal) = space.axes[0], space.carry
        column = at.index - divide(row, at.index) * row.value - skipped
        column = select(column > 0, column, 0)
        rows = [(column + j) * reciprocal >> CARRY_BITS for j in lanes]
        return [first + j * self.step + rows[j] * self.steps[0] for j in lanes]


class Operand(NamedTuple):
    """An array to read or write."""

    data: Any
    positions: Positions
    access: Access
    stored: Any
    wanted: Any

    def _access(self, at: Pack) -> Access:
        return self.access if at.regular else Access.GATHER

    def _first(self, at: Pack) -> int:
        if self.access is Access.FLAT:
            return self.positions.origin + at.index
        return self.positions.of(at.index, at.space)

    def read(self, at: Pack) -> Lanes:
        access, lanes = self._access(at), at.space.lanes
        if access is Access.GATHER:
            values: Lanes = [memory.load(self.data, offset) for offset in self.positions.read(at)]
        elif access is Access.SPLAT:
            values = [memory.load(self.data, self._first(at))] * lanes
        elif access is Access.BACKWARD:
            values = memory.load_vector(self.data, self._first(at) - (lanes - 1), lanes)[::-1]
        else:
            values = memory.load_vector(self.data, self._first(at), lanes)
        return [decode(value, self.stored, self.wanted) for value in values]

    def write(self, at: Pack, results: Lanes) -> None:
        values = [encode(result, self.stored) for result in results]
        if self._access(at) in (Access.FLAT, Access.FORWARD):
            memory.store_vector(self.data, self._first(at), values)
            return
        for lane, offset in enumerate(self.positions.read(at)):
            store = functools.partial(memory.store, self.data, offset, values[lane])
            if at.regular:
                store()
            else:
                branch(at.index + lane < at.space.size, store)


class MaskedOperand(NamedTuple):
    """See `mapping.Masked`."""

    source: Operand
    depth: Positions
    limit: Any

    def read(self, at: Pack) -> Lanes:
        x, zero = self.source, memory.zero_for(self.source.data)
        depths = self.depth.read(at)
        keep = [d >= 0 if self.limit is None else (d >= 0) & (d < self.limit) for d in depths]
        if self.limit is None and x._access(at) is not Access.GATHER:
            any_kept = functools.reduce(operator.or_, keep)
            values = when(any_kept, lambda: tuple(x.read(at)), (zero,) * len(keep))
            return [select(kept, value, zero) for kept, value in zip(keep, values, strict=True)]
        loads = [functools.partial(memory.load, x.data, offset) for offset in x.positions.read(at)]
        return [when(kept, load, zero) for kept, load in zip(keep, loads, strict=True)]


class ScalarOperand(NamedTuple):
    value: Any
    stored: Any
    wanted: Any

    def read(self, at: Pack) -> Lanes:
        return [decode(self.value, self.stored, self.wanted)] * at.space.lanes


class Job(NamedTuple):
    space: Space
    function: Callable[..., Any] | None
    group: int
    inputs: tuple[Any, ...]
    outputs: tuple[Operand, ...]

    def compute(self, at: Pack) -> list[Lanes]:
        """The lanes of each output."""
        lanes, group = at.space.lanes, self.group
        loaded = [x.read(at) if hasattr(x, "read") else None for x in self.inputs]
        if self.function is None:
            copies = [each or [x] * lanes for x, each in zip(self.inputs, loaded, strict=True)]
            return copies * (len(self.outputs) // len(copies))
        results: list[list[Any]] = [[] for _ in self.outputs]
        for j in range(0, lanes, group):
            args = [
                x if each is None else each[j] if group == 1 else tuple(each[j : j + group])
                for x, each in zip(self.inputs, loaded, strict=True)
            ]
            returned = call(self.function, *args)
            is_one = not isinstance(returned if group == 1 else returned[0], tuple)
            for result, value in zip(results, [returned] if is_one else returned, strict=True):
                result += [value] if group == 1 else value
        return list(results)

    def run(self, starts: Sequence[int], regular: bool) -> None:
        """All loads come before the first store, so that they are in flight together."""
        packs = [Pack(start, regular, self.space) for start in starts]
        for at, results in zip(packs, list(map(self.compute, packs)), strict=True):
            for output, lanes in zip(self.outputs, results, strict=True):
                output.write(at, lanes)


def _run(job: Job, starts: Sequence[int]) -> None:
    space, run = job.space, job.space.run

    def in_small_steps() -> None:
        """With fewer lanes, this rare path takes little code and few registers."""
        small = job._replace(space=space._replace(lanes=space.careful_lanes))
        for start in starts:
            stop = select(start + space.lanes < space.size, start + space.lanes, space.size)
            loop(start, stop, space.careful_lanes, lambda index: small.run([index], False))

    fits = [start - divide(run, start) * run.value + space.lanes <= run.value for start in starts]
    regular = functools.reduce(operator.and_, fits, starts[-1] < space.size)
    branch(regular, lambda: job.run(starts, True), in_small_steps)


def run_in_order(thread: int, job: Job) -> None:
    """In each of its parts, a warp takes adjacent packs."""
    space = job.space
    first = index_like(space.size, thread)
    if space.parts > 1:
        first = (first & -WARP) * space.parts + (first & (WARP - 1))
    _run(job, [(first + part * WARP) * space.lanes for part in range(space.parts)])


def run_in_tiles(thread: int, job: Job, row_length: int, across: Divisor, *bits: int) -> None:
    """Neighbouring threads go down a few rows, so a transposed input is read in whole sectors.

    A pack belongs to the row in which it starts. That keeps stores aligned for any row length.
    """
    space, (pack_bits, row_bits) = job.space, bits
    thread = index_like(space.size, thread)
    strip = thread >> pack_bits
    tile = strip >> row_bits
    band = divide(across, tile)
    row = strip + ((band - tile) << row_bits)
    pack = thread + ((tile - band * across.value - strip) << pack_bits)
    row_start = row * row_length
    start = ((row_start + (space.lanes - 1)) & -space.lanes) + pack * space.lanes
    branch(start < row_start + row_length, lambda: _run(job, [start]))
