"""How the blocks of a GPU's scan pass their totals on, in one launch and in a fixed order.

As in Merrill and Garland's "Single-pass parallel prefix scan with decoupled look-back" (2016), a
block publishes its total and reads those before it. Theirs adds whichever totals are ready, so its
rounding varies. Here the splits of a chain form a tree, whose radix is the block's height: the last
split of a group publishes the group's total, and a block reads its earlier siblings at each level.

A block takes its tile by a ticket, so it waits only for blocks that have started. CUDA's execution
model promises that those make progress.
"""

import functools
from typing import NamedTuple

import numpy as np

from ...compiler.aliases import Int, Ptr
from ...compiler.body.calls import apply_rule
from ...compiler.primitives import memory
from ...compiler.primitives.atomics import atomic_add, await_word, publish
from ...compiler.rules.scalars import Scalar, Scalars, cast, from_parts, reinterpret
from ...compiler.tracing import Traced, branch, call, carry, when
from ...core.dtypes import UINT32, UINT64
from ...core.symbols import unguarded
from ..indexing import ceil_div, divide
from .blocks import Threads, barrier, choose
from .monoids import Accumulator, Monoid, State
from .tiling import Tile, Tiling

TICKET_BYTES = 16  # at the start of a block's shared memory


@unguarded
def layout(splits: int, radix: int) -> tuple[int, int]:
    """Return the number of totals that a chain's tree has, and of its levels."""
    levels = next(n for n in range(1, 64) if radix**n >= splits)
    return sum(splits // radix**n for n in range(levels + 1)), levels


def words(monoid: Accumulator | Monoid) -> int:
    """Return the number of 32-bit words in which a state travels."""
    return sum(ceil_div(dtype.itemsize, 4) for dtype in monoid.dtypes)


def _to_words(x: Scalar) -> Scalars:
    if x.dtype.kind == "c":
        return *_to_words(x.real), *_to_words(x.imag)
    if x.dtype.itemsize < 8:
        return (reinterpret(x, UINT32) if x.dtype.kind == "f" else cast(x, UINT32),)
    bits = reinterpret(x, UINT64)
    return cast(bits, UINT32), cast(bits >> 32, UINT32)


def _from_words(dtype: np.dtype, parts: Scalars) -> Scalar:
    if dtype.kind == "c":
        real, half = np.finfo(dtype).dtype, len(parts) // 2
        return from_parts(_from_words(real, parts[:half]), _from_words(real, parts[half:]))
    if dtype.itemsize < 8:
        return (reinterpret if dtype.kind == "f" else cast)(parts[0], dtype)
    return reinterpret(cast(parts[0], UINT64) | cast(parts[1], UINT64) << 32, dtype)


class Board(NamedTuple):
    """Global memory that starts as zeros: the next ticket, and then the totals of each chain."""

    slots: Ptr
    per_chain: Int
    levels: Int

    def ticket(self, shared: Ptr, thread: Int) -> Int:
        """Return the number of blocks that asked before this one."""
        word = memory.region(shared, 0, UINT64, 1)
        branch(thread < 1, lambda: memory.store(word, 0, call(atomic_add, self.slots, 0, 1)))
        barrier()
        return memory.load(word, 0)

    def _publish(self, monoid: Monoid, at: Int, state: State) -> None:
        for k, word in enumerate(sum((apply_rule(_to_words, x) for x in state), ())):
            publish(self.slots, at * words(monoid) + 1 + k, word)

    def _await(self, monoid: Monoid, at: Int) -> State:
        state, first = [], at * words(monoid) + 1
        for dtype in monoid.dtypes:
            count = ceil_div(dtype.itemsize, 4)
            parts = tuple(await_word(self.slots, first + k) for k in range(count))
            state.append(apply_rule(functools.partial(_from_words, dtype), parts))
            first += count
        return tuple(state)

    def exchange(self, team: Threads, cut: Tiling, tile: Tile, column: Int) -> State:
        """Publish the total of the team's scanned rows, and return that of the splits above."""
        monoid, [cells], y, radix = team.monoid, team.planes, team.row, cut.height
        own = team.before(radix.value)

        def place(slot: Int) -> Int:
            return (tile.outer * self.per_chain + slot) * cut.extents.columns + column

        def level(_: Int, so_far: Traced) -> Traced:
            index, first, count, ends_group, has_total, total = so_far
            group = divide(radix, index)
            siblings = index - group * radix.value

            def read() -> None:
                cells.set(team.thread, self._await(monoid, place(first + index - siblings + y)))

            def with_siblings() -> State:
                barrier()
                branch(y < siblings, read)
                barrier()
                team.scan(siblings)
                earlier = team.before(siblings)
                return choose(has_total, monoid.combine(earlier, total), earlier)

            longer = when(siblings > 0, with_siblings, total)
            ends_group &= siblings >= radix.value - 1
            at = place(first + count + group)
            branch(ends_group, lambda: self._publish(monoid, at, monoid.combine(longer, own)))
            parents = divide(radix, count)
            return group, first + count, parents, ends_group, has_total | (siblings > 0), longer

        branch(y < 1, lambda: self._publish(monoid, place(tile.split), own))
        start = tile.split, tile.split * 0, cut.splits.value, y < 1, False, own
        return carry(0, self.levels, 1, start, level)[-1]
