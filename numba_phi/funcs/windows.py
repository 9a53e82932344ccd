"""Read an array at other places than a vector's own. This module is traced, like `vectors`.

A shift along a row is compiled in. Each of an array's shifts then takes its lanes from the same few
aligned vectors, the *pieces*, so what neighbouring lanes share is computed only once.
No load waits behind a branch: one that would leave the array reads its start instead.
"""

import functools
import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from ..compiler.aliases import Int, Number
from ..compiler.primitives import memory
from ..compiler.primitives.conversion import decode
from ..compiler.tracing import select
from .variants import Access, OffsetMode
from .vectors import Lanes, Offsets, Operand, Vector

WHOLE = Access.FLAT, Access.FORWARD


def _shared(at: Vector, key: Hashable, compute: Callable[[], Any]) -> Any:
    known = {} if at.known is None else at.known
    if key not in known:
        known[key] = compute()
    return known[key]


def _offset(offsets: Offsets, at: Vector, lane: int, shift: int) -> Int:
    step = at.space.positions[offsets.which].step
    return _shared(at, offsets, lambda: offsets.read(at))[lane] + shift * step


def _name(at: Vector, lane: int, shift: int) -> Hashable:
    """Return what is equal for the shifts and lanes that reach the same element."""
    return lane + shift if at.regular and at.space.mode is OffsetMode.ROW else (lane, shift)


class Within(NamedTuple):
    """Tells whether `0 <= depth < limit`. See `operands.Condition`."""

    depth: Offsets  # without the shift
    limit: int  # its place among the space's shared values
    shift: int
    lanes: int  # of a piece, which lies wholly inside or wholly outside; or 0
    holds_unshifted: bool

    def of(self, at: Vector, lane: int) -> Any:
        def test() -> Any:
            depth = _offset(self.depth, at, lane, shift)
            return (depth >= 0) & (depth < at.space.shared[self.limit])

        shift = self.shift
        if at.regular and at.space.lanes == self.lanes:
            lane, shift = 0, (lane + shift) // self.lanes * self.lanes
        if self.holds_unshifted and _name(at, lane, shift) in range(at.space.lanes):
            return True
        return _shared(at, ("inside", *self[:2], _name(at, lane, shift)), test)

    def read(self, at: Vector) -> Lanes:
        return [self.of(at, lane) for lane in range(at.space.lanes)]


class WindowedOperand(NamedTuple):
    """An array to read inside some limits. See `operands.Windowed`."""

    source: Operand  # without the shift. Its data is a place among the space's shared values
    tests: tuple[Within, ...]
    start: int  # likewise, of the offset of the array's first element in memory
    shift: int
    lanes: int  # of a piece, or 0 to read each lane by itself

    def _of(self, at: Vector, lane: int) -> Number:
        def load() -> Lanes:
            offset, data = _offset(x.offsets, at, lane, shift), at.space.shared[x.data]
            if checks := [each for each in tests if each is not True]:
                is_inside = functools.reduce(operator.and_, checks)
                offset = select(is_inside, offset, at.space.shared[self.start])
            values = (
                memory.load_vector(data, offset, width)
                if width > 1
                else [memory.load(data, offset)]
            )
            return [decode(value, x.stored, x.wanted) for value in values]

        x, shift, tests = self.source, self.shift, [each.of(at, lane) for each in self.tests]
        width, place = 1, 0
        if at.regular and at.space.lanes == self.lanes:
            width, place = self.lanes, (lane + shift) % self.lanes
            lane, shift = 0, lane + shift - place
        own = (each[:2] for each, test in zip(self.tests, tests, strict=True) if test is not True)
        return _shared(at, (x.data, x.offsets, width, _name(at, lane, shift), *own), load)[place]

    def read(self, at: Vector) -> Lanes:
        return [self._of(at, lane) for lane in range(at.space.lanes)]


class DeferredOperand(NamedTuple):
    """Gives each lane a function that reads at a further offset. See `operands.Deferred`."""

    source: Operand

    def read(self, at: Vector) -> list[Callable[[Int], Number]]:
        x, lanes = self.source, at.space.lanes

        def load(own: Int, lane: int | None, further: Int) -> Number:
            """Lanes with the same offset share one load. Otherwise the compiler narrows each."""
            if lane is None:
                return decode(memory.load(x.data, further + own), x.stored, x.wanted)
            return decode(
                memory.load_vector(x.data, further + own, lanes)[lane], x.stored, x.wanted
            )

        if at.regular and x.access in WHOLE and lanes > 1:
            first = x.first(at)
            return [functools.partial(load, first, lane) for lane in range(lanes)]
        return [functools.partial(load, own, None) for own in x.offsets.read(at)]
