"""The rules that pick a variant of `map_elements`. They depend on the layout alone.

A thread handles `unroll` vectors of `lanes` adjacent output elements. The rules choose those
numbers, how a vector finds its elements, and the order in which threads take vectors.

- Usually a thread takes 16 bytes of the output, with one access for each aligned operand.
- For ragged or misaligned rows, stores stay 16 bytes wide, and loads go an element at a time.
- Narrow elements in tiny planes, or with gaps between them, get 4 or 8 lanes, which need fewer
  divisions or touch fewer cache lines.
- With scattered outputs or many gathered inputs, neighbouring threads take neighbouring elements.
- For a transposed input, threads go down a tile's rows in the input's order, so both sides move in
  whole sectors. If its elements are narrow and its rows ragged, all threads of a warp read the same
  few columns at once, and then rotate their lanes into place.
- With a fast path, only a vector where the short formula is not exact takes the long one.
"""

import enum
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ..compiler.launch import Target
from ..compiler.primitives.memory import VECTOR_BYTES
from ..core.symbols import maximum, unguarded
from .indexing import ceil_div

WARP = 32
MANY_LANES = 16  # from which a test of each lane's mask takes longer than storing zeros
_MAX_LANES = 16
_MAX_GATHERED = 8  # inputs, whose lanes would all need registers
_CACHE_LINE = 64
_SECTOR = 32  # bytes. Writing part of one makes a GPU read the rest.
_BAND = 512  # bytes of a transposed input that a strip of tiles reads in one piece
_MAX_32_BIT = 2**31 - 2**20  # leaves room for the threads beyond the last element


class OffsetMode(enum.Enum):
    """How the lanes of a vector find their offsets. Vectors that do not fit take a slow path."""

    ROW = "the vector lies in one row"
    CARRY = "the vector may run on into the next rows of one plane"
    TWO_ROWS = "the vector may run on into the next row, wherever that is"
    EXACT = "each lane divides its own index"


class Access(enum.Enum):
    """How a vector reaches one operand's memory."""

    FLAT = "one access, at the vector's own index"
    FORWARD = "one access"
    BACKWARD = "one access, reversed"
    SPLAT = "one element, repeated"
    GATHER = "an element for each lane"
    ROTATED = "likewise, from the lane that keeps all threads in the same few columns"
    MISALIGNED = "an element for each lane of a dense operand, from the vector's own index on"


class Layout(NamedTuple):
    """An operand on the merged axes, innermost first."""

    strides: Sequence[int]
    itemsize: int
    address_mod_16: int  # of the first element


class MapTile(NamedTuple):
    """Threads go down `rows` rows, `vectors` wide, and each takes `steps` such strips across."""

    order: tuple[int, ...]  # of the axes that count the rows, quickest first. The rest are a row.
    rows: int
    vectors: int
    steps: int
    alignment: int  # in elements


class Variant(NamedTuple):
    lanes: int = 1
    tail_width: int = 1  # the lanes of the slow path
    unroll: int = 1
    mode: OffsetMode = OffsetMode.ROW
    tile: MapTile | None = None
    registers: int | None = None  # the most that a GPU thread may use
    evict_first: bool = False  # whether gathered inputs should leave the cache first
    piece: int = 0  # if not 0, a thread loops over the rows of this many elements, with no vectors
    is_ragged: bool = False  # the kernel itself finds where each row's aligned vectors start
    ragged_axes: int = 0  # the inner axes of a transposition's rows, if vectors start anywhere
    fixes_steps: bool = False  # steps of 0 and 1 are compiled in, so that lanes can share work


def choose(
    target: Target,
    lengths: Sequence[int],
    inputs: Sequence[Layout],
    outputs: Sequence[Layout],
    group: int,
    has_fast_path: bool,
    has_one_edge: bool,
) -> Variant:
    """Pick the variant. `has_one_edge` tells that an input has a mask such as tril's."""
    streams = [x for x in inputs if all(x.strides) or not target.is_cuda]  # the rest is in a cache
    widest = max(operand.itemsize for operand in (*streams, *outputs))
    widest_lanes = min((VECTOR_BYTES if target.is_cuda else _CACHE_LINE) // widest, _MAX_LANES)
    loads, stores = (_gathered(target, lengths, each, widest_lanes) for each in (inputs, outputs))
    lanes = max(_lanes(target, widest_lanes, loads, stores), group)
    tile = _tile(target, lengths, inputs, lanes, stores > 0)
    is_long = target.is_cuda and lanes >= 8
    masks_dense = is_long and has_one_edge and all(is_dense(lengths, x) for x in inputs)
    if is_long and group == 1 and not (tile or masks_dense):
        lanes = _fewer_lanes(target, lengths, inputs, lanes)
    if group == 1 and (piece := _piece(target, lengths, max(loads, stores), tile, has_fast_path)):
        return Variant(piece=piece)
    may_clear = has_one_edge and lanes >= MANY_LANES  # a vector beyond the edge just stores zeros
    unroll = 1 if tile or may_clear else _unroll(target, inputs, lanes, loads > 0 and widest <= 2)
    tail_width = max(min(lanes, 4) if target.is_cuda and not has_fast_path else 1, group)
    # The code behind a fast path is long and rare, so it should spill rather than cost occupancy.
    # With many inputs, a high limit makes the compiler keep more of their loads in flight.
    registers = 32 if has_fast_path else 128 if len(inputs) >= _MAX_GATHERED else None
    evict_first = loads > _MAX_GATHERED and not (stores or tile)
    mode = _offset_mode(target, lengths, lanes)
    if is_long and has_one_edge and mode is OffsetMode.CARRY:
        mode = _mode_for_words(lengths[0], lanes, masks_dense)
    variant = Variant(lanes, tail_width, unroll, mode, tile, registers, evict_first)
    return variant._replace(ragged_axes=_ragged_axes(target, lengths, inputs, variant))


def _mode_for_words(row: int, lanes: int, masks_dense: bool) -> OffsetMode:
    """Replace CARRY, whose slow path would cost more than a mask that is applied by words.

    A dense input needs no offsets for its lanes, so EXACT costs it nothing. But each row that a
    vector touches costs some arithmetic. So very short rows keep CARRY, in whose long planes most
    warps lie beyond the edge or before it.
    """
    if 8 <= lanes <= row + 1:
        return OffsetMode.TWO_ROWS
    return OffsetMode.EXACT if masks_dense and lanes <= 4 * row else OffsetMode.CARRY


def masked_rows(lengths: Sequence[int], variant: Variant) -> int:
    """Count the rows that a regular vector may touch, or return 0 if words would not pay."""
    if variant.lanes < 4 or (variant.mode is OffsetMode.CARRY and variant.lanes >= MANY_LANES):
        return 0
    if variant.mode is OffsetMode.ROW or len(lengths) == 1:
        return 1
    return int(ceil_div(variant.lanes - 1, lengths[0])) + 1


def _lanes(target: Target, widest: int, loads: int, stores: int) -> int:
    """Choose one lane where a GPU's neighbouring threads should touch neighbouring elements."""
    return 1 if target.is_cuda and (stores or loads > _MAX_GATHERED) else widest


def _fewer_lanes(
    target: Target, lengths: Sequence[int], inputs: Sequence[Layout], lanes: int
) -> int:
    """Shorten a vector if that saves a division in each lane, or cache lines in each load."""
    is_stepped = any(abs(x.strides[0]) > 1 for x in inputs)
    if is_stepped and not any(is_transposed(x, k) for x in inputs for k in range(1, len(lengths))):
        lanes = 8
    cheap = (n for n in (lanes, 8, 4) if _offset_mode(target, lengths, n) is not OffsetMode.EXACT)
    return next(cheap, lanes)


def _piece(
    target: Target, lengths: Sequence[int], gathered: int, tile: MapTile | None, has_fast_path: bool
) -> int:
    """Choose how many elements a CPU's thread takes in plain loops, or 0 for vectors."""
    if target.is_cuda:
        return 0
    in_rows = gathered > _MAX_GATHERED or (not tile and (not lengths[1:] or lengths[0] >= 16))
    return 0 if not in_rows else 256 if has_fast_path else 4096


def _gathered(target: Target, lengths: Sequence[int], each: Sequence[Layout], lanes: int) -> int:
    """Count the operands that a vector would have to reach an element at a time."""
    mode = _offset_mode(target, lengths, lanes)
    return sum(access(target, lengths, x, lanes, mode) is Access.GATHER for x in each)


def _unroll(target: Target, inputs: Sequence[Layout], lanes: int, gathers_narrow: bool) -> int:
    """Keep 16 bytes of loads in flight in each GPU thread, and more if they are slow.

    A broadcast input does not count, since it comes from the cache.
    """
    if not (target.is_cuda and inputs):
        return 1
    loaded = lanes * sum(x.itemsize for x in inputs if all(x.strides))
    return max(min(VECTOR_BYTES * (2 if gathers_narrow else 1) // max(loaded, 1), 4), 1)


def _offset_mode(target: Target, lengths: Sequence[int], lanes: int) -> OffsetMode:
    """Choose the cheapest mode that leaves few warps with a vector that does not fit."""
    long = lanes * (8 * WARP if target.is_cuda else 4)
    for mode, axes in (OffsetMode.ROW, 1), (OffsetMode.CARRY, 2):
        stretch = math.prod(lengths[:axes])
        if len(lengths) <= axes or stretch >= long or stretch % lanes == 0:
            return mode
    return OffsetMode.TWO_ROWS if 8 <= lanes <= lengths[0] + 1 else OffsetMode.EXACT


def is_dense(lengths: Sequence[int], operand: Layout) -> bool:
    return all(stride == math.prod(lengths[:axis]) for axis, stride in enumerate(operand.strides))


def is_transposed(operand: Layout, axis: int) -> bool:
    """Tell whether a step along an axis stays in a cache line, and is less than an inner one."""
    step, inner = abs(operand.strides[axis]), operand.strides[:axis]
    return 0 < step * operand.itemsize < _CACHE_LINE and any(step < abs(each) for each in inner)


def _tile(
    target: Target, lengths: Sequence[int], inputs: Sequence[Layout], lanes: int, scatters: bool
) -> MapTile | None:
    """Choose a tile if some input is dense along an outer axis, which the plain order wastes.

    That order suits short rows, since a warp then spans many. Where many inputs leave a thread one
    lane, a warp has to span four rows, or it uses too little of each sector that it reads.
    """
    for x, axis in itertools.product(inputs, range(1, len(lengths))):
        short = _CACHE_LINE // x.itemsize
        short = min(short, WARP // 4) if lanes == 1 and not scatters else short
        if is_transposed(x, axis) and math.prod(lengths[:axis]) > short:
            return _tile_shape(target, lengths, x, axis, lanes, scatters)
    return None


@unguarded
def _band(limit: int, lengths: Sequence[int], strides: Sequence[int]) -> int:
    """Split the rows that lie close together in the input into even bands of up to `limit`."""
    rows = lengths[0]
    for length, stride in zip(lengths[1:], strides[1:], strict=True):
        rows *= length if stride <= 2 * rows * strides[0] else 1
    return ceil_div(rows, ceil_div(rows, limit))


def _tile_shape(
    target: Target, lengths: Sequence[int], x: Layout, axis: int, lanes: int, scatters: bool
) -> MapTile:
    """Take the rows in the input's order, in strips that are two sectors wide.

    Scattered stores are dearer than those reads, and get a wide strip. The reads of many inputs
    outweigh the stores, and get a narrow one.
    """
    strides = [abs(stride) for stride in x.strides]
    order = tuple(sorted(range(axis, len(lengths)), key=lambda k: (not strides[k], strides[k])))
    down = [lengths[k] for k in order], [strides[k] for k in order]
    step = strides[order[0]]
    if not target.is_cuda:
        return MapTile(order, _band(128, *down), 1, 1, lanes)
    rows = _band(maximum(_BAND // (step * x.itemsize), 128), *down)
    per_sector = min(max(_SECTOR // (lanes * x.itemsize), 1), 4 if lanes > 1 or scatters else 2)
    vectors = 16 if scatters else per_sector * (2 if lanes > 1 else 1)
    is_regular = x.itemsize >= 4 and math.prod(lengths[:axis]) * x.itemsize % _SECTOR == 0
    steps = 1 if is_regular or lanes == 1 else _steps(rows)
    return MapTile(order, rows, vectors, steps, lanes * per_sector)


@unguarded
def _steps(rows: int) -> int:
    """Give each thread of a tall tile two strips, since neighbouring strips share sectors."""
    return 2 if rows >= WARP else 1


def _ragged_axes(
    target: Target, lengths: Sequence[int], inputs: Sequence[Layout], variant: Variant
) -> int:
    """Count the axes of a transposition's rows, if a warp's many loads would each go far apart."""
    if not target.is_cuda or variant.lanes < 8:
        return 0
    axes = (k for k in range(1, len(lengths)) if any(is_transposed(x, k) for x in inputs))
    axis = min(variant.tile.order) if variant.tile else next(axes, 0)
    return axis if axis and math.prod(lengths[:axis]) % variant.lanes else 0


def access(
    target: Target, lengths: Sequence[int], operand: Layout, lanes: int, mode: OffsetMode
) -> Access:
    """Choose the widest access that the operand's strides and alignment allow."""
    strides, itemsize, address = operand
    unit = min(lanes * itemsize, VECTOR_BYTES) if target.is_cuda else 1
    if lanes == 1 and unit < VECTOR_BYTES:
        return Access.GATHER
    if is_dense(lengths, operand) and address % unit == 0:
        return Access.FLAT
    if mode is not OffsetMode.ROW:
        return Access.GATHER
    if strides[0] == 0:
        return Access.SPLAT
    row_steps = [lengths[0], *strides[1:]] if len(lengths) > 1 else []
    if all(step * itemsize % unit == 0 for step in row_steps):
        if strides[0] == 1 and address % unit == 0:
            return Access.FORWARD
        if strides[0] == -1 and (address + itemsize) % unit == 0:
            return Access.BACKWARD
    return Access.GATHER


@unguarded
def _largest(*numbers: int) -> int:
    return max(map(abs, numbers))


def index_width(target: Target, *numbers: int) -> int:
    """Choose 32 bits where every index and offset fits, since a GPU has no 64-bit integer unit."""
    return 32 if target.is_cuda and _largest(*numbers) < _MAX_32_BIT else 64
