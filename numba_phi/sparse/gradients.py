"""An embedding layer's backward pass: from each bag's gradient to each distinct key's.

A key's terms are added as in `sums`, so that their order changes no bit. One thread adds up a
vector of a small group, and a large group goes in chunks first.
"""

from typing import NamedTuple

import numpy as np

from ..backends.aliases import Float, Int, Ptr
from ..backends.jit import jitable
from ..backends.launch import Constant
from ..backends.primitives.atomics import atomic_add, atomic_max
from ..backends.primitives.floats import float32_bits, float32_from_bits, rint, unfused_product
from ..core.context import DeviceContext
from ..core.dtypes import INT32, INT64
from ..core.replay import Replay
from ..core.tensor import DenseTensor
from ..device._series import power_of_two
from ..funcs.access import load_quad, store_vector
from ..funcs.indexing import Divisor, unravel
from ..funcs.loops import for_blocks, for_range
from .bags import PADDING, Bags, bag_of, key_at, weight_at
from .distinct import (
    CHUNKS,
    DISTINCT,
    MEMBERS,
    SHARED,
    SPAN,
    TOTALS,
    Positions,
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
from .sums import CHUNK, INFINITY_BITS, Groups, open_group, rounded, unit_of, write_chunk

_LOW_HALF = 0xFFFFFFFF
_NO_TOPS, _NO_SUMS = (np.int32(0),) * LANES, (np.int64(0),) * LANES


class Keys(NamedTuple):
    """The distinct keys of some bags, in no order. There is room for one for each position."""

    keys: Ptr  # a tag and an id for each
    counts: Ptr  # of its positions
    total: Ptr  # one int32: the number of keys


class _Grouping(NamedTuple):
    at: Positions  # whose gradients are terms: a bag in the upper half, and a weight in the lower
    groups: Groups
    sources: Ptr  # a lone key's term, or its group's first chunk (upper half) and first member
    totals: Ptr


class _Source(NamedTuple):
    grad: Ptr  # contiguous, and on 16 bytes
    dim: int
    members: Ptr


@jitable
def _read_bags(i: int, bags: Bags, at: Positions, is_backward: bool) -> None:
    bag = bag_of(bags, i)
    key, tag = key_at(bags, bag, i)
    word, rest = encoded(key, tag)
    word = word if tag else np.int64(0)
    weight = bags.shares[bag] if bags.is_mean and is_backward else weight_at(bags, i)
    store_vector(at.keys, 2 * i, (word, rest))
    at.gradients[i] = bag << 32 | np.int64(float32_bits(weight)) & _LOW_HALF
    nominate(at, i, word, rest)


@jitable
def _list_keys(
    block: int, thread: int, threads: int, shared: Ptr, grouping: _Grouping, out: Keys, pitch: int
) -> None:
    at, groups, sources, totals = grouping
    share_out(block, thread, threads, shared, at, totals, CHUNK + 1)
    for k in range(thread, min(SPAN, at.length - block * SPAN), threads):
        i = block * SPAN + k
        terms, source = terms_of(at, i), at.gradients[i]
        if terms > 1:
            source = share_of(shared, k, MEMBERS)
            lead_group(at, i, groups.members, source)
        if terms > CHUNK:
            leader = share_of(shared, k, CHUNKS)
            open_group(groups, leader, source, terms, pitch)
            source |= leader << 32
        if terms > 0:
            j, (word, rest) = share_of(shared, k, DISTINCT), key_of(at, i)
            store_vector(out.keys, 2 * j, (rest >> 1, word - (rest & 1)))
            out.counts[j], sources[j], at.ranks[i] = terms, source, j


@jitable
def _join_keys(i: int, grouping: _Grouping, out: Keys, scale: Ptr) -> None:
    """Add a duplicate's term to its group. The first member of a chunk describes the chunk."""
    at, groups, sources, totals = grouping
    if i == 0:
        out.total[0], scale[0] = totals[DISTINCT], 1
    if at.owners[i] >= 0:
        j = at.ranks[at.owners[i]]
        terms, source = out.counts[j], sources[j]
        member = join_group(at, i, groups.members)
        leader, rank = source >> 32, member - (source & _LOW_HALF)
        if terms > CHUNK and rank % CHUNK == 0:
            write_chunk(groups.chunks, leader + rank // CHUNK, leader, member, terms - rank, terms)


@jitable
def _number_keys(i: int, at: Positions, out: Keys, totals: Ptr, numbers: Ptr) -> None:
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
    values = load_in_row(source.grad, term >> 32, column, source.dim)
    return lanewise(_weighted, values, ZEROS, ZEROS, float32_from_bits(np.uint32(term & _LOW_HALF)))


@jitable
def _larger(top: Int, value: Float, _: Float, __: int) -> Int:
    return max(top, float32_bits(abs(value)))


@jitable
def _tops(source: _Source, first: Int, count: Int, column: int) -> Lanes:
    tops = _NO_TOPS
    for member in range(first, first + count):
        tops = lanewise(_larger, tops, _term(source, source.members[member], column), ZEROS, 0)
    return tops


@jitable
def _units_in_one(top: Int, _: Float, __: Float, terms: Int) -> Float:
    return power_of_two(-unit_of(top, terms)) if top < INFINITY_BITS else 0.0


@jitable
def _add_units(total: Int, value: Float, units: Float, _: int) -> Int:
    return total + np.int64(rint(np.float64(value) * units)) if units != 0 else total


@jitable
def _sums(source: _Source, first: Int, count: Int, column: int, tops: Lanes, terms: Int) -> Lanes:
    sums, units = _NO_SUMS, lanewise(_units_in_one, tops, ZEROS, ZEROS, terms)
    for member in range(first, first + count):
        sums = lanewise(_add_units, sums, _term(source, source.members[member], column), units, 0)
    return sums


@jitable
def _as_float(total: Int, top: Int, _: Float, terms: Int) -> Float:
    return np.float32(rounded(total, top, terms))


@jitable
def _sum_chunks(
    i: int,
    groups: Groups,
    source: _Source,
    pitch: int,
    axes: tuple[Divisor, ...],
    threads: int,
    stage: int,
) -> None:
    """Reduce a vector of a chunk. Stage 0 finds the largest terms, and stage 1 adds."""
    while i < np.int64(groups.length[0]) * (pitch // LANES):
        chunk, vector = unravel(i, axes)
        leader, first, count, terms = load_quad(groups.chunks, 4 * chunk)
        column = LANES * vector
        cell = np.int64(leader) * pitch + column
        known = load_quad(groups.tops, cell)
        if stage == 0:
            tops = _tops(source, first, count, column)
            for lane in range(LANES):
                if tops[lane] > known[lane]:
                    atomic_max(groups.tops, cell + lane, tops[lane])
        else:
            sums = _sums(source, first, count, column, known, terms)
            for lane in range(LANES):
                atomic_add(groups.sums, cell + lane, sums[lane])
        i += threads


@jitable
def _sum_keys(
    i: int,
    grouping: _Grouping,
    source: _Source,
    keys: Keys,
    out: Ptr,
    scale: Ptr,
    pitch: int,
    axes: tuple[Divisor, ...],
    threads: int,
) -> None:
    groups, end = grouping.groups, np.int64(keys.total[0]) * (pitch // LANES)
    while i < end:
        j, vector = unravel(i, axes)
        terms, first, column = keys.counts[j], grouping.sources[j], LANES * vector
        if terms == 1:
            values = _term(source, first, column)
        else:
            if terms <= CHUNK:
                tops = _tops(source, first, terms, column)
                sums = _sums(source, first, terms, column, tops, terms)
            else:
                cell = (first >> 32) * pitch + column
                tops, sums = load_quad(groups.tops, cell), load_quad(groups.sums, cell)
            values = lanewise(_as_float, sums, tops, ZEROS, terms)
        store_vector(out, LANES * i, values)
        a, b, c, d = lanewise(_larger, _NO_TOPS, values, ZEROS, 0)
        if max(max(a, b), max(c, d)) >= INFINITY_BITS:
            scale[0] = np.inf
        i += threads


def _group(
    dev_ctx: DeviceContext, n: int, pitch: int, bags: Bags, out: Keys, is_backward: bool
) -> _Grouping:
    chunks = n // (CHUNK // 2) + 1
    *memory, totals = dev_ctx.carve(
        *((n, INT64), (n, INT64)),
        *((4 * chunks, INT32), (chunks * pitch, INT32), (chunks * pitch, INT64)),
        *memory_for(n, has_tags=True),
        (TOTALS, INT32),
    )
    at = Positions._make([*memory[5:], n, Constant(True)])
    groups = Groups._make([*memory[1:5], memory[4], totals.part(CHUNKS, 1)])
    grouping = _Grouping(at, groups, memory[0], totals)
    dev_ctx.clear(at.joined, at.seen, totals)
    for_range(dev_ctx, _read_bags, n, bags, at, is_backward)
    for_range(dev_ctx, find_owners, n, at, cost=8)
    for_blocks(dev_ctx, _list_keys, -(-n // SPAN), grouping, out, pitch, shared=SHARED)
    return grouping


@Replay
def merge_gradients(
    dev_ctx: DeviceContext,
    n: int,
    dim: int,
    bags: Bags,
    grad: DenseTensor,
    keys: Keys,
    out: DenseTensor,
    scale: DenseTensor,
) -> None:
    """List the distinct keys of n positions, and put their gradients in rows of whole vectors.

    `scale` gets 1 if they are all finite, and else infinity. n must not be 0.
    """
    pitch = padded(dim)
    grouping, vectors = _group(dev_ctx, n, pitch, bags, keys, True), pitch // LANES
    source, axes = _Source(grad, dim, grouping.groups.members), matrix_axes(n, vectors)
    for_range(dev_ctx, _join_keys, n, grouping, keys, scale)
    threads = threads_for(dev_ctx, (n // CHUNK) * vectors)
    for stage in range(2):
        args = grouping.groups, source, pitch, axes, threads, Constant(stage)
        for_range(dev_ctx, _sum_chunks, threads, *args, cost=CHUNK)
    threads = threads_for(dev_ctx, n * vectors)
    outputs = keys, out, scale
    for_range(dev_ctx, _sum_keys, threads, grouping, source, *outputs, pitch, axes, threads, cost=4)


@Replay
def number_keys(dev_ctx: DeviceContext, n: int, bags: Bags, keys: Keys, out: DenseTensor) -> None:
    """List the distinct keys of n positions, and give each position its key's place, from 1."""
    grouping = _group(dev_ctx, n, 0, bags, keys, False)
    for_range(dev_ctx, _number_keys, n, grouping.at, keys, grouping.totals, out)
