"""Read an array at other places than a vector's own. This module is traced, like `vectors`.

A shift along a row is compiled in. Each of an array's shifts then takes its lanes from the same few
aligned vectors, the *pieces*, and the compiler computes only once what neighbouring lanes share.
No load waits behind a branch: one that would leave the array reads its start instead.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..compiler.aliases import Int, Number
from ..compiler.primitives import memory
from ..compiler.primitives.conversion import decode
from ..compiler.tracing import select
from .variants import Access
from .vectors import Lanes, Offsets, Operand, Vector

WHOLE = Access.FLAT, Access.FORWARD


def _moved(offsets: Offsets, at: Vector, shift: int) -> list[Int]:
    step = at.space.positions[offsets.which].step
    return [x + shift * step if shift else x for x in offsets.read(at)]


def _where_all(tests: Sequence[Any], offset: Int, otherwise: Int) -> Int:
    tests = [x for x in tests if x is not True]
    return select(functools.reduce(operator.and_, tests), offset, otherwise) if tests else offset


class Within(NamedTuple):
    """Tells whether `0 <= depth < limit`. See `operands.Condition`."""

    depth: Offsets  # without the shift
    limit: int  # its place among the space's shared values
    shift: int
    lanes: int  # of a piece, which lies wholly inside or wholly outside
    holds_unshifted: bool

    def _test(self, at: Vector, depth: Int) -> Any:
        return (depth >= 0) & (depth < at.space.shared[self.limit])

    def of_piece(self, at: Vector, piece: int) -> Any:
        if self.holds_unshifted and piece == 0:
            return True
        step = at.space.positions[self.depth.which].step
        return self._test(at, self.depth.of(at.start, at.space) + piece * self.lanes * step)

    def read(self, at: Vector) -> Lanes:
        if at.regular and at.space.lanes == self.lanes:
            return [self.of_piece(at, (j + self.shift) // self.lanes) for j in range(self.lanes)]
        return [self._test(at, depth) for depth in _moved(self.depth, at, self.shift)]


class WindowedOperand(NamedTuple):
    """An array to read inside some limits. See `operands.Windowed`."""

    source: Operand  # without the shift. Its data is a place among the space's shared values
    tests: tuple[Within, ...]
    start: int  # likewise, of the offset of the array's first element in memory
    shift: int
    lanes: int  # of a piece, or 0 to read each lane by itself

    def read(self, at: Vector) -> Lanes:
        shared, lanes = at.space.shared, at.space.lanes
        x, start = self.source._replace(data=shared[self.source.data]), shared[self.start]

        @functools.cache
        def piece(k: int) -> Lanes:
            tests = [each.of_piece(at, k) for each in self.tests]
            offset = _where_all(tests, x.first(at) + k * lanes, start)
            return memory.load_vector(x.data, offset, lanes)

        if not self.tests:
            return x.read(at)
        if at.regular and lanes == self.lanes:
            values = [
                piece((j + self.shift) // lanes)[(j + self.shift) % lanes] for j in range(lanes)
            ]
        else:
            tests = zip(*(each.read(at) for each in self.tests), strict=True)
            pairs = zip(tests, _moved(x.offsets, at, self.shift), strict=True)
            values = [memory.load(x.data, _where_all(*pair, start)) for pair in pairs]
        return [decode(value, x.stored, x.wanted) for value in values]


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
