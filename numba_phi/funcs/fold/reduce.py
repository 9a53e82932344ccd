"""`reduce_elements`: each block reduces a tile, and further launches reduce the splits' totals.

No atomics take part, so the order of the additions depends only on the layout.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from ...compiler.aliases import Int, Ptr
from ...compiler.launch import Constant, Target, Tree
from ...compiler.primitives.memory import VECTOR_BYTES
from ...compiler.tracing import Traced, branch, carry, index_like, loop, select, smaller, when
from ...core.context import DeviceContext
from ...core.dtypes import compute_dtype
from ...core.symbols import minimum
from ...core.tensor import DenseTensor
from .. import variants
from ..indexing import ceil_div
from ..mapping import map_elements
from ..operands import Cast, Computed
from ..variants import Access, OffsetMode
from ..vectors import Offsets, Vector
from . import tiling
from .blocks import Cells, FoldJob, Loops, Threads, barrier, choose, each_element, reduce_rows
from .folding import FoldSource, Pass, Sink, known
from .monoids import Accumulator, Monoid, State
from .tiling import Cut, Extents, Tile

_STATE_BYTES = 64  # that a thread's lanes may hold together
_RAGGED_VECTORS = 64  # in a chain, from which it pays to take its two ends apart
_HALVED = 32  # cells, from which a CPU's loop over half of a chain is worth vectorising


def reduce_elements(
    dev_ctx: DeviceContext,
    source: FoldSource,
    axes: Sequence[int],
    accumulator: Accumulator,
    outputs: Sequence[DenseTensor],
    count: int | None,
    name: str,
) -> None:
    """Reduce some axes into `outputs`, in which they have length 1.

    `count` is the number of elements behind a result. With None, the outputs take states.
    """
    if 0 in outputs[0].shape:
        return
    if 0 in source.shape:
        dtypes = tuple(compute_dtype(x.dtype) for x in outputs)
        values = map(known, accumulator.of_nothing(dtypes), dtypes)
        return map_elements(dev_ctx, None, list(map(Cast, values, dtypes)), outputs)
    source, extents = source.arranged(axes, accumulator.commutes)
    sink = Sink(outputs, source.order, count)
    reduce = _reduce_on_gpu if dev_ctx.target.is_cuda else _reduce_on_cpu
    while (totals := reduce(dev_ctx, accumulator, source, extents, sink, name)) is not sink:
        source, name = FoldSource.of_states(totals.outputs), "reduce_splits"
        extents = Extents(*source.shape)


def _sink_for(
    dev_ctx: DeviceContext, accumulator: Accumulator, extents: Extents, splits: int, last: Sink
) -> Sink:
    if splits == 1:
        return last
    return Sink.scratch(dev_ctx, accumulator, extents._replace(rows=splits))


def _first_output(job: FoldJob, tile: Tile, chain: Int) -> Int:
    band = (tile.outer + chain) * job.tiling.splits.value + tile.split
    return band * job.tiling.extents.columns + tile.column


# ---- On a GPU ----


def _lanes(target: Target, source: FoldSource, extents: Extents, sink: Sink, nbytes: int) -> int:
    """Choose whole vectors if the rows, or else the columns, are made of them."""
    axes, leader, lanes = source.axes(), source.leader(), _widest(source)
    lengths = [axes.lengths[0], extents.rows]
    if extents.columns > 1:
        lengths[1:] = extents.columns, sink.axes().lengths[0]
        while lanes > 1 and lanes * nbytes > _STATE_BYTES:
            lanes //= 2
    if any(length % lanes for length in lengths):
        return 1
    if leader is None:
        return lanes
    access = variants.access(target, axes.lengths, axes.layout(leader), lanes, OffsetMode.ROW)
    return 1 if access is Access.GATHER else lanes


def _widest(source: FoldSource) -> int:
    itemsizes = [x.dtype.itemsize for x in source.views() if isinstance(x, DenseTensor)]
    return VECTOR_BYTES // max(itemsizes, default=4)


def _is_ragged(source: FoldSource, extents: Extents) -> bool:
    """Tell whether chains are dense and long, and their inputs reach an alignment together."""
    axes, leader, lanes = source.axes(), source.leader(), _widest(source)
    if leader is None or extents.columns > 1 or extents.rows < _RAGGED_VECTORS * lanes:
        return False
    if any(isinstance(item, Computed) for item in source.inputs) or not source.is_straight():
        return False
    strides, itemsize, address = axes.layout(leader)
    return strides[0] == 1 and all(
        x.strides[0] == 0
        or (
            x.strides == strides
            and (x.address_mod_16 // x.itemsize - address // itemsize) % lanes == 0
        )
        for x in axes.layouts(source.views())
    )


class Ends(NamedTuple):
    """The elements of a ragged chain that lie before its first aligned vector or after its last."""

    leader: Offsets
    phase: Int  # the elements by which the leader's pointer is past an alignment
    length: Int  # of a chain, in elements

    def head(self, job: FoldJob, chain: Int) -> Int:
        space = job.terms.space
        return (0 - self.phase - self.leader.of(chain * self.length, space)) & (space.lanes - 1)

    def add(self, job: FoldJob, chain: Int, first: Int, step: Int, total: State) -> State:
        """Add every `step`th of them to a total."""
        single = job.terms._replace(space=job.terms.space._replace(lanes=1))
        head, inside = self.head(job, chain), job.tiling.extents.rows * job.terms.space.lanes

        def one(k: Int, total: State) -> State:
            at = Vector(chain * self.length + select(k < head, k, k + inside), False, single.space)
            return job.monoid.combine(total, single.read(job.monoid, [at])[0][0])

        return carry(first, self.length - inside, step, total, one)


def _unroll(source: FoldSource, rows: int, lanes: int) -> int:
    """Keep 32 to 64 bytes of an input in flight in each thread, if a chain has that many."""
    if source.stores:  # such a body is long, and has several inputs in flight already
        return 1 if lanes > 1 else 4
    leader = source.leader()
    is_narrow = leader is not None and leader.dtype.itemsize < 4
    unroll = min(4, 32 // lanes) if lanes > 1 else 16 if is_narrow else 8
    while unroll > 2 and (rows <= unroll // 2 or unroll * lanes * len(source.inputs) > 96):
        unroll //= 2
    return unroll


def _reduce_on_gpu(
    dev_ctx: DeviceContext,
    accumulator: Accumulator,
    source: FoldSource,
    extents: Extents,
    last: Sink,
    name: str,
) -> Sink:
    target, (outer, rows, columns) = dev_ctx.target, extents
    lanes = _lanes(target, source, extents, last, accumulator.nbytes)
    if is_ragged := lanes == 1 and accumulator.commutes and _is_ragged(source, extents):
        lanes = _widest(source)
        rows -= lanes - 1  # so that the same number of vectors fits in every chain
    planes = lanes if columns > 1 else 1
    vectors = Extents(outer, rows // (lanes // planes), columns // planes)
    threads = tiling.capacity(target, planes * accumulator.nbytes)
    unroll = _unroll(source, vectors.rows, lanes)
    cut = tiling.reduce_on_gpu(vectors, threads, unroll, lanes)
    splits = ceil_div(vectors.rows, cut.span)
    sink = _sink_for(dev_ctx, accumulator, extents, splits, last)
    run = Pass(dev_ctx, accumulator, source, sink, (lanes, planes), is_ragged=is_ragged)
    # Threads take a split's rows in turns, or else each takes a stretch of them.
    stretch = 1 if accumulator.commutes else cut.span // cut.height
    last_height = minimum(cut.height, ceil_div(vectors.rows - (splits - 1) * cut.span, stretch))
    sizes = threads, unroll, planes * Cells.nbytes(accumulator.dtypes, threads)
    args = *run.reading.indices(stretch, last_height), Constant(accumulator.commutes)
    ends: Tree = Constant(None)
    if is_ragged and (leader := source.leader()):
        phase, length = leader.address_mod_16 // leader.dtype.itemsize, extents.rows
        ends = Ends(run.reading.offsets(leader), *run.reading.indices(phase, length))
    run.launch(name, reduce_with_threads, vectors, cut, sizes, *args, ends)
    return sink


def _pairwise(monoid: Monoid, states: Sequence[State], are_valid: Sequence[Traced] = ()) -> State:
    """Combine states in a tree. The valid ones come first, and by default that is all."""
    if len(states) == 1:
        return states[0]
    half = len(states) // 2
    left = _pairwise(monoid, states[:half], are_valid[:half])
    both = monoid.combine(left, _pairwise(monoid, states[half:], are_valid[half:]))
    return choose(are_valid[half], both, left) if are_valid else both


def _thread_totals(
    job: FoldJob, origin: Int, first: Int, stop: Int, step: Int
) -> tuple[State, ...]:
    """Reduce the rows from `first` on that are `step` apart, for each lane that is kept."""
    monoid, lanes, planes = job.monoid, job.terms.space.lanes, job.results.space.lanes
    vector_at = job.terms.down_from(origin, job.tiling.extents.columns * lanes)

    def advance(row: Int, totals: tuple[State, ...]) -> tuple[State, ...]:
        # A row past the end reads the last one again, so that no load waits behind a branch.
        rows = [row + u * step for u in range(job.unroll)]
        are_valid = [] if monoid.is_idempotent else [True, *(r < stop for r in rows[1:])]
        vectors = job.terms.read(monoid, [vector_at(smaller(r, stop - 1)) for r in rows], are_valid)
        if planes < lanes:
            vectors = [[_pairwise(monoid, each)] for each in vectors]
        new = tuple(_pairwise(monoid, each, are_valid) for each in zip(*vectors, strict=True))
        return when(row > first, lambda: tuple(map(monoid.combine, totals, new)), new)

    return carry(first, stop, job.unroll * step, (monoid.zeros(),) * planes, advance)


def reduce_with_threads(
    block: Int,
    thread: Int,
    threads: Int,
    shared: Ptr,
    job: FoldJob,
    stretch: Int,
    last_height: Int,
    commutes: bool,
    ends: Ends | None,
) -> None:
    cut, monoid, lanes = job.tiling, job.monoid, job.results.space.lanes
    tile, thread = cut.tile(block), index_like(cut.span, thread)
    (z, y, x), size = cut.place(thread), Cells.nbytes(monoid.dtypes, job.capacity)
    planes = [Cells.inside(shared, k * size, monoid.dtypes, job.capacity) for k in range(lanes)]
    height = select(tile.split < cut.splits.value - 1, cut.height.value, last_height)
    y = select((z < tile.chains) & (x < tile.columns), y, height)  # which leaves the thread idle

    def accumulate() -> None:
        chain, first, size = tile.outer + z, y * stretch, job.terms.space.lanes
        if ends:
            origin = chain * ends.length + ends.head(job, chain) + tile.row * size
        else:
            row = chain * cut.extents.rows + tile.row
            origin = (row * cut.extents.columns + tile.column + x) * size
        stop = tile.rows if commutes else smaller(first + stretch, tile.rows)
        totals = _thread_totals(job, origin, first, stop, cut.height.value if commutes else 1)
        if ends:
            add = functools.partial(ends.add, job, chain, y, height, totals[0])
            totals = (when(tile.split < 1, add, totals[0]),)
        for cells, total in zip(planes, totals, strict=True):
            cells.set(thread, total)

    def write() -> None:
        start = (_first_output(job, tile, z) + x) * lanes
        job.results.write(monoid, start, [cells.get(thread) for cells in planes])

    branch(y < height, accumulate)
    barrier()
    reduce_rows(Threads(monoid, planes, thread, y, cut.width.value), height, cut.levels)
    branch((y >= height - 1) & (y < height), write)


# ---- On a CPU ----


def _reduce_on_cpu(
    dev_ctx: DeviceContext,
    accumulator: Accumulator,
    source: FoldSource,
    extents: Extents,
    last: Sink,
    name: str,
    cut: Cut | None = None,
) -> Sink:
    cells = tiling.capacity(dev_ctx.target, accumulator.nbytes)
    # Out of their order, the factors of a scan could overflow though no running product does.
    commutes = accumulator.commutes and not (cut and accumulator.name == "prod")
    cut = cut or tiling.on_cpu(extents, cells, is_scan=False)
    sink = _sink_for(dev_ctx, accumulator, extents, ceil_div(extents.rows, cut.span), last)
    sizes = cells, 1, Cells.nbytes(accumulator.dtypes, 2 * cells)
    Pass(dev_ctx, accumulator, source, sink).launch(
        name, reduce_with_loops, extents, cut, sizes, Constant(commutes)
    )
    return sink


def totals_of_splits(
    dev_ctx: DeviceContext,
    accumulator: Accumulator,
    source: FoldSource,
    extents: Extents,
    cut: Cut,
    name: str,
) -> Sequence[DenseTensor]:
    """Reduce each split of a CPU's cut that has several."""
    return _reduce_on_cpu(dev_ctx, accumulator, source, extents, Sink((), ()), name, cut).outputs


def _halve(block: Loops, levels: Int) -> None:
    """Do as `reduce_rows` does, in any order: the last half of the rows absorbs the first."""

    def chain(z: Int) -> None:
        def level(_: Int, left: Int) -> Int:
            half = left >> 1
            first, last = block.cell(z, block.rows - left), block.cell(z, block.rows - half)
            absorb, monoid = block.cells.absorb, block.job.monoid
            loop(0, half * block.tile.columns, 1, lambda j: absorb(monoid, last + j, first + j))
            return left - half

        carry(0, levels, 1, block.rows, level)

    loop(0, block.tile.chains, 1, chain)


def reduce_with_loops(
    block: Int, thread: Int, threads: Int, shared: Ptr, job: FoldJob, commutes: bool
) -> None:
    cut, monoid, totals = job.tiling, job.monoid, job.capacity
    tile, cells = cut.tile(block), Cells.inside(shared, 0, monoid.dtypes, 2 * job.capacity)

    def step(row: Int) -> None:
        def gather(z: Int, is_first: bool) -> None:
            def add(x: Int) -> None:
                at, new = totals + z * tile.columns + x, cells.get(last + x)
                cells.set(at, new if is_first else monoid.combine(cells.get(at), new))

            last = loops.cell(z, loops.rows - 1)
            loop(0, tile.columns, 1, add)

        def in_order() -> None:
            reduce_rows(loops, loops.rows, cut.levels)

        loops = Loops(job, cells, 0, tile, smaller(cut.height.value, tile.rows - row))
        loops.fill(tile.row + row)
        if commutes:
            is_long = loops.rows * tile.columns >= _HALVED
            branch(is_long, lambda: _halve(loops, cut.levels), in_order)
        else:
            in_order()
        branch(
            row > 0,
            lambda: gather(0, False),
            lambda: loop(0, tile.chains, 1, lambda z: gather(z, True)),
        )

    loop(0, tile.rows, cut.height.value, step)
    write, start = Loops(job, cells, 0, tile, 1).write, _first_output(job, tile, 0)
    each_element(job.results.space, start, tile.chains * tile.columns, totals, write)
