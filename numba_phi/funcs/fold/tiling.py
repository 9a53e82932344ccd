"""How a reduction or a scan is cut into tiles, one for each block.

The axes fall into three groups: outer ones that are kept, those that are folded, and inner ones
that are kept. So an element is `(outer, row, column)`, and a *chain* is all the rows of one outer
index. A tile has some columns of several whole chains, or else of one *split* of a long chain.
"""

from typing import NamedTuple

from ...backends.simulator.target import SIMULATOR
from ...compiler.aliases import Int
from ...compiler.launch import Target
from ...compiler.tracing import index_like, smaller
from ...core.symbols import unguarded
from ..indexing import Divisor, ceil_div, divide, divisor, index_of
from ..variants import WARP

SHARED_BYTES = 36 << 10  # of a GPU's block, so that several fit a multiprocessor
_CPU_BYTES = 64 << 10
_CPU_ROWS = 32  # that a CPU's tile should have, however many columns there are
_MAX_STEPS = 16  # that are added one after another, as in NumPy's pairwise sum
_FEW_STEPS = 8
_ENOUGH_BLOCKS = 4096
_ENOUGH_THREADS = 1 << 17  # below which a step costs the whole latency of memory


class Extents(NamedTuple):
    outer: int
    rows: int
    columns: int


class Cut(NamedTuple):
    """A block has `depth * height * width` threads, or on a CPU that many cells."""

    depth: int
    height: int
    width: int
    span: int  # the rows of a split


class Tile(NamedTuple):
    outer: Int
    split: Int
    row: Int
    column: Int
    chains: Int
    rows: Int  # in each of its chains
    columns: Int


class Tiling(NamedTuple):
    """The extents and their cut, in traced code."""

    extents: Extents
    depth: Int
    height: Divisor
    width: Divisor
    span: Int
    splits: Divisor
    across: Divisor  # the tiles side by side
    levels: Int  # of a tree over the height

    def tile(self, block: Int) -> Tile:
        """Blocks go across first and then down, so each comes after the splits above it."""
        block, extents, width = index_like(self.span, block), self.extents, self.width.value
        band = divide(self.across, block)
        group = divide(self.splits, band)
        split, column = band - group * self.splits.value, (block - band * self.across.value) * width
        outer, row = group * self.depth, split * self.span
        left = (end - start for start, end in zip((outer, row, column), extents, strict=True))
        return Tile(outer, split, row, column, *map(smaller, (self.depth, self.span, width), left))

    def place(self, thread: Int) -> tuple[Int, Int, Int]:
        """Return a thread's chain, row and column in its block."""
        stripe = divide(self.width, thread)
        z = divide(self.height, stripe)
        return z, stripe - z * self.height.value, thread - stripe * self.width.value


@unguarded
def _levels(height: int) -> int:
    return (height - 1).bit_length()


def tiling(extents: Extents, cut: Cut, bits: int) -> tuple[Tiling, int]:
    """Return the kernel's argument, with indices of so many bits, and the number of blocks."""
    splits, across = ceil_div(extents.rows, cut.span), ceil_div(extents.columns, cut.width)
    made = Tiling(
        Extents(*(index_of(n, bits) for n in extents)),
        index_of(cut.depth, bits),
        divisor(cut.height, bits),
        divisor(cut.width, bits),
        index_of(cut.span, bits),
        divisor(splits, bits),
        divisor(across, bits),
        index_of(_levels(cut.height), bits),
    )
    return made, ceil_div(extents.outer, cut.depth) * splits * across


# ---- The rules that choose a cut ----


def capacity(target: Target, nbytes: int) -> int:
    """Return the most threads in a block, or cells on a CPU, where each needs so many bytes."""
    if not target.is_cuda:
        return _CPU_BYTES // nbytes
    return 8 if target is SIMULATOR else min(256, SHARED_BYTES // nbytes // 8 * 8)


def even_parts(length: int, most: int, multiple: int) -> int:
    """Return a size of at most `most` that cuts a length into parts that are nearly equal."""
    if length <= most:
        return length
    most = most // multiple * multiple or most
    return min(ceil_div(ceil_div(length, ceil_div(length, most)), multiple) * multiple, most)


def _filled(extents: Extents, room: int, height: int, least_width: int) -> tuple[int, int, int]:
    """Share out a block among rows up to a height, then among columns, and then among chains."""
    least_width = min(extents.columns, max(least_width, 2))
    width = even_parts(extents.columns, room // min(height, room // least_width), 8)
    height = min(height, room // width)
    return min(extents.outer, room // (height * width)), height, width


def _cut(sizes: tuple[int, ...]) -> Cut:
    return Cut(*(sizes[k] for k in range(len(Cut._fields))))


@unguarded
def _reduce_on_gpu(sizes: tuple[int, ...], threads: int, unroll: int, lanes: int) -> Cut:
    """A warp reads adjacent memory, and then each thread gets a few steps before the tree."""
    extents, least_width = Extents(*sizes), threads // (8 if lanes > 1 else 4)
    loads = ceil_div(extents.rows, unroll)
    few = min(max(loads * extents.outer * extents.columns // _ENOUGH_THREADS, 1), _FEW_STEPS)
    height = max(min(loads, WARP // extents.columns), ceil_div(loads, few))
    if extents.columns == 1 and height > WARP:
        height = ceil_div(height, WARP) * WARP
    depth, height, width = _filled(extents, threads, height, least_width)
    steps = ceil_div(loads, height)
    tiles = ceil_div(extents.outer, depth) * ceil_div(extents.columns, width)
    most = min(max(steps * tiles // _ENOUGH_BLOCKS, _FEW_STEPS), _MAX_STEPS)
    return Cut(depth, height, width, even_parts(steps, most, 1) * unroll * height)


@unguarded
def _scan_on_gpu(sizes: tuple[int, ...], threads: int, unroll: int, itemsize: int) -> Cut:
    extents = Extents(*sizes)
    wanted = ceil_div(extents.rows, unroll)
    if extents.columns == 1 and wanted > 4 * WARP:  # so that the stripes start on whole sectors
        wanted = ceil_div(wanted, WARP) * WARP
    depth, height, width = _filled(extents, threads, wanted, threads // (8 if itemsize > 2 else 4))
    if wanted > height or width < extents.columns:
        depth, height = 1, even_parts(wanted, height, WARP if width == 1 else 1)
    return Cut(depth, height, width, height * unroll)


@unguarded
def _on_cpu(sizes: tuple[int, ...], cells: int, steps: int) -> Cut:
    extents = Extents(*sizes)
    depth, height, width = _filled(extents, cells, extents.rows, cells // _CPU_ROWS)
    is_whole = height == extents.rows and width == extents.columns
    return Cut(depth if is_whole else 1, height, width, height * steps)


def reduce_on_gpu(extents: Extents, threads: int, unroll: int, lanes: int) -> Cut:
    return _cut(_reduce_on_gpu(tuple(extents), threads, unroll, lanes))


def scan_on_gpu(extents: Extents, threads: int, unroll: int, itemsize: int) -> Cut:
    return _cut(_scan_on_gpu(tuple(extents), threads, unroll, itemsize))


def on_cpu(extents: Extents, cells: int, is_scan: bool) -> Cut:
    return _cut(_on_cpu(tuple(extents), cells, 1 if is_scan else _MAX_STEPS))
