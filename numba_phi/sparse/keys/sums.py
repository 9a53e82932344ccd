"""Sum the gradients of each repeated key, to the same bits in any order.

They are added as 64-bit integers, which is exact. The unit is set for each column of a group by
its largest term: about 2**-62 of that, times the number of terms. A group's members go in chunks,
and one thread adds up a vector of a chunk. Only a group of several chunks needs atomics.
"""

from typing import NamedTuple

import numpy as np

from ...compiler.aliases import Float, Int, Ptr
from ...compiler.jit import jitable
from ...compiler.launch import Constant
from ...compiler.primitives.atomics import atomic_add, atomic_max
from ...compiler.primitives.floats import (
    float32_bits,
    float32_from_bits,
    frexp,
    rint,
    unfused_product,
)
from ...compiler.primitives.memory import pointer_at
from ...core.context import DeviceContext
from ...core.tensor import DenseTensor
from ...device._series import power_of_two
from ...funcs.access import load_pair, load_quad, store_vector
from ...funcs.indexing import Divisor, unravel
from ...funcs.loops import for_range
from .distinct import CHUNK, CHUNKS, LOW_HALF, NO_CELLS, NO_SUMS, NO_TOPS, Grouping, Keys
from .lanes import LANES, ZEROS, Lanes, lanewise, load_in_row, padded, threads_for
from .slots import matrix_axes

_INFINITY_BITS = 0x7F800000


class TermSource(NamedTuple):
    """How to read a term, which has a row of `grad` in its upper half and a weight in its lower."""

    grad: Ptr  # contiguous, and on 16 bytes
    dim: int
    is_whole: Constant  # its rows are whole vectors
    are_addresses: Constant  # a term is instead the address of its gradient
    members: Ptr


class Sums(NamedTuple):
    keys: Keys
    values: Ptr  # whole vectors for each key, or with addresses for each group's first chunk
    pitch: int
    axes: tuple[Divisor, ...]  # of the values, in vectors


@jitable
def _weighted(value: Float, _: Float, __: Float, weight: Float) -> Float:
    return unfused_product(value, weight)


@jitable
def _term(source: TermSource, term: Int, column: int) -> Lanes:
    if source.are_addresses:
        return load_in_row(pointer_at(term, source.grad, source.dim), 0, column, source.dim, False)
    values = load_in_row(source.grad, term >> 32, column, source.dim, source.is_whole)
    return lanewise(_weighted, values, ZEROS, ZEROS, float32_from_bits(np.uint32(term & LOW_HALF)))


@jitable
def _four_terms(source: TermSource, member: Int, last: Int, column: int) -> tuple[Lanes, ...]:
    """Read the terms of four members at once. The last one repeats past the end."""
    members = source.members
    a, b = members[member], members[min(member + 1, last)]
    c, d = members[min(member + 2, last)], members[min(member + 3, last)]
    first, second = _term(source, a, column), _term(source, b, column)
    return first, second, _term(source, c, column), _term(source, d, column)


@jitable
def _largest(top: Int, a: Float, b: Float, _: int) -> Int:
    return max(top, max(float32_bits(abs(a)), float32_bits(abs(b))))


@jitable
def _tops(source: TermSource, first: Int, last: Int, column: int) -> Lanes:
    tops = NO_TOPS
    while first <= last:
        a, b, c, d = _four_terms(source, first, last, column)
        tops, first = lanewise(_largest, lanewise(_largest, tops, a, b, 0), c, d, 0), first + 4
    return tops


@jitable
def _unit_of(top: Int, terms: Int) -> int:
    """Return the exponent of a unit in which so many terms, none above `top`, stay under 2**62."""
    return int(top >> 23) - 126 + frexp(np.float64(terms))[1] - 62


@jitable
def _units_in_one(top: Int, _: Float, __: Float, terms: Int) -> Float:
    return power_of_two(-_unit_of(top, terms)) if top < _INFINITY_BITS else 0.0


@jitable
def _add_units(total: Int, value: Float, units: Float, counts: bool) -> Int:
    return total + np.int64(rint(np.float64(value if counts & (units != 0) else ZEROS[0]) * units))


@jitable
def _sums(source: TermSource, first: Int, last: Int, column: int, tops: Lanes, terms: Int) -> Lanes:
    sums, units = NO_SUMS, lanewise(_units_in_one, tops, ZEROS, ZEROS, terms)
    while first <= last:
        a, b, c, d = _four_terms(source, first, last, column)
        sums = lanewise(_add_units, sums, a, units, first <= last)
        sums = lanewise(_add_units, sums, b, units, first + 1 <= last)
        sums = lanewise(_add_units, sums, c, units, first + 2 <= last)
        sums, first = lanewise(_add_units, sums, d, units, first + 3 <= last), first + 4
    return sums


@jitable
def _as_float(total: Int, top: Int, _: Float, terms: Int) -> Float:
    if top >= _INFINITY_BITS:
        return np.float32(np.nan)
    return np.float32(np.float64(total) * power_of_two(_unit_of(top, terms)))


@jitable
def _put(out: Sums, row: Int, column: int, values: Lanes) -> None:
    at: Int = np.int64(row) * out.pitch + column
    store_vector(out.values, at, values)


@jitable
def _sum_chunks(
    i: int, grouping: Grouping, source: TermSource, out: Sums, threads: int, stage: int
) -> None:
    """Reduce a vector of a chunk. Stage 0 finds the largest terms, and stage 1 adds.

    A group of one chunk is finished at stage 0.
    """
    end = np.int64(grouping.totals[CHUNKS]) * (out.pitch // LANES)
    while i < end:
        chunk, vector = unravel(i, out.axes)
        j, start, count, cells = load_quad(grouping.chunks, 4 * chunk)
        first, last, column = np.int64(start), np.int64(start) + count - 1, LANES * vector
        cell = np.int64(cells) * out.pitch + column
        if stage == 0:
            tops = _tops(source, first, last, column)
            if cells == NO_CELLS:
                sums = _sums(source, first, last, column, tops, count)
                row = np.int64(chunk) if source.are_addresses else np.int64(j)
                _put(out, row, column, lanewise(_as_float, sums, tops, ZEROS, count))
            else:
                known = load_quad(grouping.tops, cell)
                for lane in range(LANES):
                    if tops[lane] >> 23 > known[lane] >> 23:  # only the exponent matters
                        atomic_max(grouping.tops, cell + lane, tops[lane])
        elif cells != NO_CELLS:
            tops = load_quad(grouping.tops, cell)
            sums = _sums(source, first, last, column, tops, out.keys.counts[j])
            for lane in range(LANES):  # each lane's sums lie together, for fewer sectors
                at = cell - column + lane * (out.pitch // LANES) + vector
                atomic_add(grouping.sums, at, sums[lane])
        i += threads


def sum_groups(
    dev_ctx: DeviceContext,
    grouping: Grouping,
    keys: Keys,
    dim: int,
    values: DenseTensor,
    grad: DenseTensor | None = None,
) -> tuple[TermSource, Sums]:
    """Add up the groups, whose terms are addresses if there is no `grad`.

    The caller's next launch completes the values, with `finish_keys` or `finish_groups`.
    """
    n, pitch = keys.counts.size, padded(dim)
    is_whole, vectors = Constant(grad is not None and dim == pitch), pitch // LANES
    source = TermSource(grad or values, dim, is_whole, Constant(grad is None), grouping.members)
    args = source, Sums(keys, values, pitch, matrix_axes(n, vectors))
    threads = threads_for(dev_ctx, (n // 8 + 1) * vectors)
    for stage in range(2):
        for_range(dev_ctx, _sum_chunks, threads, grouping, *args, threads, Constant(stage), cost=8)
    return args


@jitable
def _round(grouping: Grouping, out: Sums, to: Int, cells: Int, vector: int, terms: Int) -> None:
    vectors, sums, row = out.pitch // LANES, grouping.sums, np.int64(cells) * out.pitch
    at, tops = row + vector, load_quad(grouping.tops, row + LANES * vector)
    totals = sums[at], sums[at + vectors], sums[at + 2 * vectors], sums[at + 3 * vectors]
    _put(out, to, LANES * vector, lanewise(_as_float, totals, tops, ZEROS, terms))


@jitable
def finish_keys(i: int, grouping: Grouping, source: TermSource, out: Sums, threads: int) -> None:
    """Copy a vector of a lone key's term, or round that of a group of several chunks."""
    end = np.int64(out.keys.total[0]) * (out.pitch // LANES)
    while i < end:
        j, vector = unravel(i, out.axes)
        terms, term = out.keys.counts[j], grouping.sources[j]
        if terms == 1:
            _put(out, j, LANES * vector, _term(source, term, LANES * vector))
        elif terms > CHUNK:
            _round(grouping, out, j, (term & LOW_HALF) // CHUNK, vector, terms)
        i += threads


@jitable
def finish_groups(i: int, grouping: Grouping, out: Sums, threads: int) -> None:
    """Only round, for a caller that reads the term of a lone key where it lies."""
    while i < grouping.at.length // CHUNK * (out.pitch // LANES):
        cells, vector = unravel(i, out.axes)
        chunk, terms = load_pair(grouping.leaders, cells)
        if terms:
            _round(grouping, out, chunk, cells, vector, terms)
        i += threads
