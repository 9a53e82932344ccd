"""Sum groups of gradients, to the same bits in any order.

They are added as 64-bit integers, which is exact. The unit is set for each column of a group by
its largest term: about 2**-62 of that, times the number of terms.
"""

from typing import NamedTuple

import numpy as np

from ...compiler.aliases import Float, Int, Ptr
from ...compiler.jit import jitable
from ...compiler.launch import Constant
from ...compiler.primitives.atomics import atomic_add, atomic_max
from ...compiler.primitives.floats import float32_bits, frexp, rint
from ...compiler.primitives.memory import pointer_at
from ...core.context import DeviceContext
from ...device._series import power_of_two
from ...funcs.indexing import Divisor, unravel
from ...funcs.loops import for_range
from .slots import matrix_axes

CHUNK = 32  # the members of a group that one thread sums
INFINITY_BITS = 0x7F800000


class Groups(NamedTuple):
    """The gradients of each repeated key, in chunks. Results go to its first chunk, the leader."""

    members: Ptr  # addresses of gradients, group after group
    chunks: Ptr  # four for each: its leader, first member, number of members, and group's size
    tops: Ptr  # for each column, the bits of the largest magnitude
    sums: Ptr
    merged: Ptr
    length: Ptr  # one number: the chunks in use


@jitable
def write_chunk(chunks: Ptr, chunk: Int, leader: Int, member: Int, left: Int, terms: Int) -> None:
    chunks[4 * chunk], chunks[4 * chunk + 1] = leader, member
    chunks[4 * chunk + 2], chunks[4 * chunk + 3] = min(left, CHUNK), terms


@jitable
def open_group(groups: Groups, leader: Int, start: Int, terms: Int, size: int) -> None:
    write_chunk(groups.chunks, leader, leader, start, terms, terms)
    if terms > CHUNK:
        for cell in range(leader * size, (leader + 1) * size):
            groups.tops[cell], groups.sums[cell] = 0, 0


@jitable
def _term(groups: Groups, member: Int, column: int) -> Float:
    return pointer_at(groups.members[member], groups.merged, column + 1)[column]


@jitable
def _largest(groups: Groups, first: Int, count: Int, column: int) -> Int:
    top = np.int32(0)
    for member in range(first, first + count):
        top = max(top, float32_bits(abs(_term(groups, member, column))))
    return top


@jitable
def unit_of(top: Int, terms: Int) -> int:
    """Return the exponent of a unit in which so many terms, none above `top`, stay under 2**62."""
    return int(top >> 23) - 126 + frexp(np.float64(terms))[1] - 62


@jitable
def _total(groups: Groups, first: Int, count: Int, column: int, top: Int, terms: Int) -> Int:
    total, scale = np.int64(0), power_of_two(-unit_of(top, terms))
    for member in range(first, first + (count if top < INFINITY_BITS else 0)):
        total += np.int64(rint(np.float64(_term(groups, member, column)) * scale))
    return total


@jitable
def rounded(total: Int, top: Int, terms: Int) -> Float:
    return np.float64(total) * power_of_two(unit_of(top, terms)) if top < INFINITY_BITS else np.nan


@jitable
def _reduce(
    i: int, groups: Groups, size: int, axes: tuple[Divisor, ...], threads: int, stage: int
) -> None:
    """Reduce a column of a chunk. Stage 0 finds the largest term, 1 adds, and 2 rounds to float32.

    A group of one chunk does all three at stage 0.
    """
    while i < np.int64(groups.length[0]) * size:
        chunk, column = unravel(i, axes)
        leader, first = np.int64(groups.chunks[4 * chunk]), np.int64(groups.chunks[4 * chunk + 1])
        count, terms = np.int64(groups.chunks[4 * chunk + 2]), groups.chunks[4 * chunk + 3]
        cell = leader * size + column
        if stage == 0:
            top = _largest(groups, first, count, column)
            if terms <= CHUNK:
                total = _total(groups, first, count, column, top, terms)
                groups.merged[cell] = rounded(total, top, terms)
            elif top > groups.tops[cell]:
                atomic_max(groups.tops, cell, top)
        elif terms > CHUNK and stage == 1:
            total = _total(groups, first, count, column, groups.tops[cell], terms)
            atomic_add(groups.sums, cell, total)
        elif terms > CHUNK and chunk == leader:
            groups.merged[cell] = rounded(groups.sums[cell], groups.tops[cell], terms)
        i += threads


def sum_groups(dev_ctx: DeviceContext, groups: Groups, size: int) -> None:
    """Fill `groups.merged`, with a fixed number of threads: the host does not know the chunks."""
    threads, axes = groups.members.size, matrix_axes(groups.chunks.size // 4, size)
    for stage in range(3):
        for_range(dev_ctx, _reduce, threads, groups, size, axes, threads, Constant(stage))
