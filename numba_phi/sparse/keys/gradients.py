"""An embedding layer's backward pass: from each bag's gradient to each distinct key's.

A key's terms are added as in `sums`, so that their order changes no bit. A group's members
go in chunks, and one thread adds up a vector of a chunk. Only a group of several needs atomics.
"""

from typing import NamedTuple

import numpy as np

from ...compiler.aliases import Float, Int, Ptr
from ...compiler.jit import jitable
from ...compiler.launch import Constant
from ...compiler.primitives.atomics import atomic_add, atomic_max
from ...compiler.primitives.floats import float32_bits, float32_from_bits, rint, unfused_product
from ...core.context import DeviceContext
from ...core.dtypes import INT32, INT64
from ...core.tensor import DenseTensor
from ...device._series import power_of_two
from ...funcs.access import load_quad, store_vector
from ...funcs.indexing import Divisor, ceil_div, unravel
from ...funcs.loops import for_blocks, for_range
from ...ops.replay import Replay
from .bags import PADDING, Bags, bag_of, key_at, weight_at
from .distinct import (
    CHUNKS,
    DISTINCT,
    MEMBERS,
    SHARED,
    SPAN,
    TOTALS,
    KeyPositions,
    find_owners,
    join_group,
    key_of,
    lead_group,
    memory_for,
    nominate,
    share_of,
    share_out,
    terms_of,
)
from .hash_index import encoded
from .lanes import LANES, ZEROS, Lanes, lanewise, load_in_row, padded, threads_for
from .slots import matrix_axes
from .sums import CHUNK, INFINITY_BITS, rounded, unit_of

_LOW_HALF, _NO_CELLS = 0xFFFFFFFF, -1
_NO_TOPS, _NO_SUMS = (np.int32(0),) * LANES, (np.int64(0),) * LANES


class Keys(NamedTuple):
    """The distinct keys of some bags, in no order. There is room for one for each position."""

    keys: Ptr  # a tag and an id for each
    counts: Ptr  # of its positions
    total: Ptr  # one int32: the number of keys


class _Grouping(NamedTuple):
    at: KeyPositions  # whose gradients are terms: a bag in the upper half, a weight in the lower
    members: Ptr  # terms, group after group
    chunks: Ptr  # four for each: its key's place, its first member, their number, and its cells
    tops: Ptr  # for each group of several chunks, a row of cells as in `sums.Groups`
    sums: Ptr
    sources: Ptr  # a lone key's term, or its group's first chunk (upper half) and first member
    totals: Ptr


class _Source(NamedTuple):
    grad: Ptr  # contiguous, and on 16 bytes
    dim: int
    is_whole: Constant  # its rows are whole vectors
    members: Ptr


class _Output(NamedTuple):
    keys: Keys
    values: Ptr
    pitch: int
    axes: tuple[Divisor, ...]  # of the values, in vectors


@jitable
def _read_bags(i: int, bags: Bags, at: KeyPositions, is_backward: bool) -> None:
    bag = bag_of(bags, i)
    key, tag = key_at(bags, bag, i)
    word, rest = encoded(key, tag)
    word = word if tag else np.int64(0)
    weight = bags.shares[bag] if bags.is_mean and is_backward else weight_at(bags, i)
    store_vector(at.keys, 2 * i, (word, rest))
    at.gradients[i] = bag << 32 | np.int64(float32_bits(weight)) & _LOW_HALF
    nominate(at, i, word, rest)


@jitable
def _write_chunk(grouping: _Grouping, j: Int, source: Int, rank: Int, terms: Int) -> None:
    """Describe the chunk that starts at a rank in its group.

    Groups of several chunks start more than a chunk apart, which gives each its own row of cells.
    """
    start, chunk = source & _LOW_HALF, (source >> 32) + rank // CHUNK
    count, cells = min(terms - rank, CHUNK), start // CHUNK if terms > CHUNK else _NO_CELLS
    fields = np.int32(j), np.int32(start + rank), np.int32(count), np.int32(cells)
    store_vector(grouping.chunks, 4 * chunk, fields)


@jitable
def _list_keys(
    block: int, thread: int, threads: int, shared: Ptr, grouping: _Grouping, out: Keys, pitch: int
) -> None:
    at = grouping.at
    share_out(block, thread, threads, shared, at, grouping.totals)
    for k in range(thread, min(SPAN, at.length - block * SPAN), threads):
        i = block * SPAN + k
        terms, source, (word, rest) = terms_of(at, i), at.gradients[i], key_of(at, i)
        if terms > 0:
            j = share_of(shared, k, DISTINCT)
            if terms > 1:
                start = share_of(shared, k, MEMBERS)
                source = share_of(shared, k, CHUNKS) << 32 | start
                lead_group(at, i, grouping.members, start)
                _write_chunk(grouping, j, source, 0, terms)
                for column in range(0, pitch if terms > CHUNK else 0, LANES):
                    store_vector(grouping.tops, start // CHUNK * pitch + column, _NO_TOPS)
                    store_vector(grouping.sums, start // CHUNK * pitch + column, _NO_SUMS)
            store_vector(out.keys, 2 * j, (rest >> 1, word - (rest & 1)))
            out.counts[j], grouping.sources[j], at.ranks[i] = terms, source, j


@jitable
def _join_keys(i: int, grouping: _Grouping, out: Keys) -> None:
    """Add a duplicate's term to its group. The first member of a chunk describes the chunk."""
    at = grouping.at
    if i == 0:
        out.total[0] = grouping.totals[DISTINCT]
    if at.owners[i] >= 0:
        j = at.ranks[at.owners[i]]
        source = grouping.sources[j]
        rank = join_group(at, i, grouping.members) - (source & _LOW_HALF)
        if rank % CHUNK == 0:
            _write_chunk(grouping, j, source, rank, out.counts[j])


@jitable
def _number_keys(i: int, at: KeyPositions, out: Keys, totals: Ptr, numbers: Ptr) -> None:
    if i == 0:
        out.total[0] = totals[DISTINCT]
    owner = at.owners[i] if at.owners[i] >= 0 else i
    numbers[i] = 1 + at.ranks[owner] if key_of(at, i)[0] != 0 else PADDING


# ---- The sums ----


@jitable
def _weighted(value: Float, _: Float, __: Float, weight: Float) -> Float:
    return unfused_product(value, weight)


@jitable
def _term(source: _Source, term: Int, column: int) -> Lanes:
    values = load_in_row(source.grad, term >> 32, column, source.dim, source.is_whole)
    return lanewise(_weighted, values, ZEROS, ZEROS, float32_from_bits(np.uint32(term & _LOW_HALF)))


@jitable
def _four_terms(source: _Source, member: Int, last: Int, column: int) -> tuple[Lanes, ...]:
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
def _tops(source: _Source, first: Int, last: Int, column: int) -> Lanes:
    tops = _NO_TOPS
    while first <= last:
        a, b, c, d = _four_terms(source, first, last, column)
        tops, first = lanewise(_largest, lanewise(_largest, tops, a, b, 0), c, d, 0), first + 4
    return tops


@jitable
def _units_in_one(top: Int, _: Float, __: Float, terms: Int) -> Float:
    return power_of_two(-unit_of(top, terms)) if top < INFINITY_BITS else 0.0


@jitable
def _add_units(total: Int, value: Float, units: Float, counts: bool) -> Int:
    return total + np.int64(rint(np.float64(value if counts & (units != 0) else ZEROS[0]) * units))


@jitable
def _sums(source: _Source, first: Int, last: Int, column: int, tops: Lanes, terms: Int) -> Lanes:
    sums, units = _NO_SUMS, lanewise(_units_in_one, tops, ZEROS, ZEROS, terms)
    while first <= last:
        a, b, c, d = _four_terms(source, first, last, column)
        sums = lanewise(_add_units, sums, a, units, first <= last)
        sums = lanewise(_add_units, sums, b, units, first + 1 <= last)
        sums = lanewise(_add_units, sums, c, units, first + 2 <= last)
        sums, first = lanewise(_add_units, sums, d, units, first + 3 <= last), first + 4
    return sums


@jitable
def _as_float(total: Int, top: Int, _: Float, terms: Int) -> Float:
    return np.float32(rounded(total, top, terms))


@jitable
def _put(out: _Output, j: Int, column: int, values: Lanes) -> None:
    at: Int = np.int64(j) * out.pitch + column
    store_vector(out.values, at, values)


@jitable
def _sum_chunks(
    i: int, grouping: _Grouping, source: _Source, out: _Output, threads: int, stage: int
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
            if cells == _NO_CELLS:
                sums = _sums(source, first, last, column, tops, count)
                _put(out, j, column, lanewise(_as_float, sums, tops, ZEROS, count))
            else:
                known = load_quad(grouping.tops, cell)
                for lane in range(LANES):
                    if tops[lane] >> 23 > known[lane] >> 23:  # only the exponent matters
                        atomic_max(grouping.tops, cell + lane, tops[lane])
        elif cells != _NO_CELLS:
            tops = load_quad(grouping.tops, cell)
            sums = _sums(source, first, last, column, tops, out.keys.counts[j])
            for lane in range(LANES):  # each lane's sums lie together, for fewer sectors
                at = cell - column + lane * (out.pitch // LANES) + vector
                atomic_add(grouping.sums, at, sums[lane])
        i += threads


@jitable
def _finish_keys(i: int, grouping: _Grouping, source: _Source, out: _Output, threads: int) -> None:
    """Copy a vector of a lone key's term, or round that of a group of several chunks."""
    vectors, sums = out.pitch // LANES, grouping.sums
    end = np.int64(out.keys.total[0]) * vectors
    while i < end:
        j, vector = unravel(i, out.axes)
        terms, term, column = out.keys.counts[j], grouping.sources[j], LANES * vector
        if terms == 1:
            _put(out, j, column, _term(source, term, column))
        elif terms > CHUNK:
            row = (term & _LOW_HALF) // CHUNK * out.pitch
            at, tops = row + vector, load_quad(grouping.tops, row + column)
            totals = sums[at], sums[at + vectors], sums[at + 2 * vectors], sums[at + 3 * vectors]
            _put(out, j, column, lanewise(_as_float, totals, tops, ZEROS, terms))
        i += threads


def _group(
    dev_ctx: DeviceContext, n: int, pitch: int, bags: Bags, out: Keys, is_backward: bool
) -> _Grouping:
    cells = n // CHUNK * pitch
    *memory, totals = dev_ctx.carve(
        *((n, INT64), (2 * n, INT32), (cells, INT32), (cells, INT64), (n, INT64)),
        *memory_for(n, has_tags=True),
        (TOTALS, INT32),
    )
    at = KeyPositions._make([*memory[5:], n, Constant(True)])
    grouping = _Grouping._make([at, *memory[:5], totals])
    dev_ctx.clear(at.joined, at.seen, totals)
    for_range(dev_ctx, _read_bags, n, bags, at, is_backward)
    for_range(dev_ctx, find_owners, n, at, cost=8)
    for_blocks(dev_ctx, _list_keys, ceil_div(n, SPAN), grouping, out, pitch, shared=SHARED)
    return grouping


@Replay
def merge_gradients(
    dev_ctx: DeviceContext,
    n: int,
    dim: int,
    bags: Bags,
    grad: DenseTensor,
    keys: Keys,
    values: DenseTensor,
) -> None:
    """List the distinct keys of n positions, and put their gradients in rows of whole vectors.

    n must not be 0.
    """
    pitch = padded(dim)
    grouping, vectors = _group(dev_ctx, n, pitch, bags, keys, True), pitch // LANES
    source = _Source(grad, dim, Constant(dim == pitch), grouping.members)
    args = grouping, source, _Output(keys, values, pitch, matrix_axes(n, vectors))
    for_range(dev_ctx, _join_keys, n, grouping, keys)
    threads = threads_for(dev_ctx, (n // 8 + 1) * vectors)
    for stage in range(2):
        for_range(dev_ctx, _sum_chunks, threads, *args, threads, Constant(stage), cost=8)
    threads = threads_for(dev_ctx, n * vectors)
    for_range(dev_ctx, _finish_keys, threads, *args, threads)


@Replay
def number_keys(dev_ctx: DeviceContext, n: int, bags: Bags, keys: Keys, out: DenseTensor) -> None:
    """List the distinct keys of n positions, and give each position its key's place, from 1."""
    grouping = _group(dev_ctx, n, 0, bags, keys, False)
    for_range(dev_ctx, _number_keys, n, grouping.at, keys, grouping.totals, out)
