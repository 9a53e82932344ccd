"""`join_columns`: set matrices of one shape side by side, bit for bit.

Where the parts do not start on 16 bytes, a GPU would write them an element at a time, in pieces of
sectors. So a block reads a tile of each part into shared memory, where the elements lie as they
will in the target, and writes the tile in aligned vectors. The block's code is traced.

A *part* is one source's place in the target. Column-major sources are read downwards, in *tall*
tiles, whose height is a multiple of `least` rows. For other sources `least` is 1.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..backends.simulator.target import SIMULATOR
from ..compiler.aliases import Int, Ptr
from ..compiler.launch import Grid, Launch, constants
from ..compiler.primitives import memory
from ..compiler.primitives.memory import VECTOR_BYTES
from ..compiler.tracing import branch, call, index_like, loop, select, smaller
from ..core.context import DeviceContext
from ..core.symbols import maximum, minimum, unguarded
from ..core.tensor import DenseTensor, Shape, reach
from ..funcs import variants
from ..funcs.copy import copy_many
from ..funcs.fold.tiling import even_parts
from ..funcs.indexing import Divisor, ceil_div, divide, divisor, index_of
from ..funcs.operands import MAX_OPERANDS

_TILE_BYTES = 16 << 10
_TALL_TILE_BYTES = 32 << 10
_TALL_BYTES = 64  # each column of a tall tile has at least this many
_TALL_PARTS = 8  # a launch takes this many parts even if their whole rows do not fit a tall tile
_LOADS = 16  # a thread keeps this many in flight
_LONG_PART = 16  # from this many columns on, aligned parts are as quick to write directly


class JoinCut(NamedTuple):
    """The size of a tile in one part, and where its elements lie in shared memory."""

    height: Int
    width: Int
    row_step: Int  # these two steps equal the target's, modulo a vector
    part_step: Int
    run_parts: Int  # a run is a stretch that is contiguous both there and in the target
    run_rows: Int


class Matrix(NamedTuple):
    """Where the elements of a matrix are, from its pointer."""

    origin: Int
    down: Int
    right: Int

    def at(self, row: Int, column: Int) -> Int:
        return self.origin + row * self.down + column * self.right


class Join(NamedTuple):
    """The arguments of one launch."""

    sources: tuple[Ptr, ...]
    source_layout: Matrix
    target: Ptr
    target_layout: Matrix
    skew: Int  # the elements by which the target's address is past a vector's start
    rows: Int
    columns: Int  # of one part
    cut: JoinCut
    across: Divisor  # the tiles side by side
    quickest: Divisor  # the side of a tile along which neighbouring threads read
    row_runs: Divisor  # the runs in a row of a tile
    run_vectors: Divisor  # a run has at most this many vectors
    goes_down: bool
    lanes: int
    unroll: int


class _Tile(NamedTuple):
    rows: Int
    columns: Int
    source: Int  # the offsets of its first element
    target: Int
    shared: Int


def _tile(block: Int, join: Join) -> _Tile:
    band, (height, width, *_) = divide(join.across, block), join.cut
    row, column = band * height, (block - band * join.across.value) * width
    size = smaller(height, join.rows - row), smaller(width, join.columns - column)
    source, target = join.source_layout.at(row, column), join.target_layout.at(row, column)
    return _Tile(*size, source, target, (target + join.skew) & (join.lanes - 1))


def _read(tile: _Tile, thread: Int, threads: Int, shared: Ptr, join: Join) -> None:
    _, down, right = join.source_layout

    def load(item: Int) -> Callable[[], None]:
        """Load one element of each part, and return what stores them."""
        slow = divide(join.quickest, item)
        quick = item - slow * join.quickest.value
        row, column = (quick, slow) if join.goes_down else (slow, quick)
        is_inside = (row < tile.rows) & (column < tile.columns)
        offset = tile.source + select(is_inside, row * down + column * right, 0)
        values = [memory.load(source, offset) for source in join.sources]

        def store() -> None:
            first = tile.shared + row * join.cut.row_step + column
            for k, value in enumerate(values):
                memory.store(shared, first + k * join.cut.part_step, value)

        return lambda: branch(is_inside, store)

    def step(item: Int) -> None:
        for store in [load(item + k * threads) for k in range(join.unroll)]:
            store()

    count = join.quickest.value * (tile.columns if join.goes_down else tile.rows)
    loop(thread, count, threads * join.unroll, step)


def _write(tile: _Tile, thread: Int, threads: Int, shared: Ptr, join: Join) -> None:
    cut, lanes, bits = join.cut, join.lanes, join.lanes.bit_length() - 1
    rows = smaller(cut.run_rows, tile.rows)
    runs = select(rows > 1, 1, tile.rows * join.row_runs.value)
    length = rows * cut.run_parts * tile.columns

    def locate(run: Int) -> tuple[Int, Int, Int]:
        """Return a run's offsets in shared memory and the target, and its misaligned elements."""
        row = divide(join.row_runs, run)
        part = run - row * join.row_runs.value
        at = tile.shared + row * cut.row_step + part * cut.part_step
        to = tile.target + row * join.target_layout.down + part * join.columns
        return at, to, (0 - at) & (lanes - 1)

    def write_vector(item: Int) -> None:
        run = divide(join.run_vectors, item)
        at, to, head = locate(run)
        j = head + (item - run * join.run_vectors.value) * lanes

        def move() -> None:
            memory.store_vector(join.target, to + j, memory.load_vector(shared, at + j, lanes))

        branch(j + lanes <= length, move)

    def write_end(item: Int) -> None:
        """Write one of the elements before a run's first vector or after its last."""
        (at, to, head), k = locate(item >> (bits + 1)), item & (2 * lanes - 1)
        j = select((k < head) | (length < head), k, k + ((length - head) & -lanes))
        branch(j < length, lambda: memory.store(join.target, to + j, memory.load(shared, at + j)))

    loop(thread, runs * join.run_vectors.value, threads, write_vector)
    loop(thread, runs * 2 * lanes, threads, write_end)


def _join_tile(block: Int, thread: Int, threads: Int, shared: Ptr, join: Join) -> None:
    block, thread, threads = (index_like(join.rows, n) for n in (block, thread, threads))
    tile = _tile(block, join)
    _read(tile, thread, threads, shared, join)
    call(memory.barrier)
    _write(tile, thread, threads, shared, join)


@unguarded
def _cut(shape: Shape, parts: int, pitch: int, room: int, least: int, lanes: int) -> JoinCut:
    """Fill `room` elements with whole rows if `least` of them fit, and else with that many rows."""
    rows, columns = shape

    def padded(length: int) -> int:
        step = length + (pitch - length) % lanes
        has_few_banks = least > 1 and step % (4 * lanes) == 0  # for a column's elements
        return step + lanes * has_few_banks

    height = min(max(room // padded(parts * columns) // least, 1) * least, rows)
    width = even_parts(columns, max(room // (parts * height), 1), lanes)
    part_step = width + (columns - width) % lanes
    row_step, is_whole = padded(parts * part_step), width == columns
    is_dense = is_whole and row_step == pitch == parts * columns
    run = parts if is_whole else 1, height if is_dense else 1
    return JoinCut(height, width, row_step, part_step, *run)


@unguarded
def _threads(elements: int) -> int:
    """Choose a block's size from the elements that its tile has in each part."""
    return 256 if elements > 160 else 128


def _room(dev_ctx: DeviceContext, least: int, itemsize: int) -> int:
    """Return the elements of a tile, which are few in the simulator so that it tests many tiles."""
    if dev_ctx.target is SIMULATOR:
        return 256 // itemsize
    return (_TALL_TILE_BYTES if least > 1 else _TILE_BYTES) // itemsize


def _launch(
    dev_ctx: DeviceContext, sources: Sequence[DenseTensor], target: DenseTensor, least: int
) -> None:
    x, parts, size = sources[0], len(sources), target.dtype.itemsize
    lanes, pitch = VECTOR_BYTES // size, target.strides[0]
    sizes = _cut(x.shape, parts, pitch, _room(dev_ctx, least, size), least, lanes)
    s = JoinCut._make(sizes[k] for k in range(len(JoinCut._fields)))
    ends = [each.offset + end for each in (x, target) for end in reach(each.shape, each.strides)]
    bits = variants.index_width(dev_ctx.target, *ends, *x.strides)

    def indices(*values: int) -> tuple[Int, ...]:
        return tuple(index_of(value, bits) for value in values)

    across = ceil_div(x.shape[1], s.width)
    run_vectors = maximum(s.run_rows * s.run_parts * s.width // lanes, 1)
    counts = across, s.height if least > 1 else s.width, parts // s.run_parts, run_vectors
    join = Join._make(
        (
            tuple(sources),
            Matrix(*indices(x.offset, *x.strides)),
            target,
            Matrix(*indices(target.offset, *target.strides)),
            *indices(target.address_mod_16 // size, *x.shape),
            JoinCut(*indices(*s)),
            *(divisor(count, bits) for count in counts),
            *constants(least > 1, lanes, ceil_div(_LOADS, parts)),
        )
    )
    blocks, shared = ceil_div(x.shape[0], s.height) * across, s.height * s.row_step + lanes
    threads = 3 if dev_ctx.target is SIMULATOR else _threads(s.height * s.width)
    launch = Launch(dev_ctx.op, _join_tile, (join,), target.dtype)
    dev_ctx.launch(launch, Grid(blocks, threads, shared))


def _is_aligned(x: DenseTensor, columns: int) -> bool:
    """Tell whether each stretch of so many columns is made of aligned vectors."""
    size = x.dtype.itemsize
    starts = x.address_mod_16 + x.offset * size, x.strides[0] * size, columns * size
    return x.strides[1] == 1 and all(start % VECTOR_BYTES == 0 for start in starts)


def _pays_to_share(sources: Sequence[DenseTensor], target: DenseTensor) -> bool:
    x, columns = sources[0], sources[0].shape[1]
    return (
        x.dtype.itemsize < VECTOR_BYTES
        and 0 not in x.shape
        and target.strides[1] == 1
        and all(y.strides == x.strides and y.offset == x.offset for y in sources)
        and (columns < _LONG_PART or not all(_is_aligned(y, columns) for y in (target, *sources)))
    )


def parts_of(joined: DenseTensor, count: int) -> list[DenseTensor]:
    """View each of the matrices that lie side by side in `joined`."""
    length = joined.shape[1] // count
    return [joined.narrowed(1, k * length, length) for k in range(count)]


def join_columns(
    dev_ctx: DeviceContext, sources: Sequence[DenseTensor], target: DenseTensor
) -> None:
    """Fill a target that is as wide as all the sources together."""
    x, count = sources[0], len(sources)
    columns, size = x.shape[1], x.dtype.itemsize
    if not (dev_ctx.target.is_cuda and _pays_to_share(sources, target)):
        copy_many(dev_ctx, sources, parts_of(target, count))
        return
    # A tall tile holds fewer parts, so that its runs stay long.
    least, most = 1, MAX_OPERANDS
    if 0 < abs(x.strides[0]) < abs(x.strides[1]):
        least = _TALL_BYTES // size
        most = minimum(maximum(_room(dev_ctx, least, size) // (least * columns), _TALL_PARTS), most)
    together = int(ceil_div(count, ceil_div(count, most)))
    for first in range(0, count, together):
        group = [y.as_bits() for y in sources[first : first + together]]
        window = target.narrowed(1, first * columns, len(group) * columns)
        _launch(dev_ctx, group, window.as_bits(), least)
