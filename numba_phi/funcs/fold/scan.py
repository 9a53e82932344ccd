"""`scan_elements`: each block scans a tile, and puts the total of the splits above in front.

On a GPU that total comes from other blocks of the same launch (see `look_back`). A CPU's thread
must not wait for one that may be asleep, so there the splits are reduced and scanned first.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from ...compiler.aliases import Int, Ptr
from ...compiler.launch import Constant, Tree, constants
from ...compiler.primitives.integers import opaque_min
from ...compiler.tracing import Traced, branch, index_like, loop, smaller, when
from ...core.context import DeviceContext
from ...core.dtypes import UINT64
from ...core.symbols import unguarded
from ...core.tensor import DenseTensor
from ..indexing import ceil_div
from ..variants import WARP
from . import look_back, tiling
from .blocks import Cells, FoldJob, Loops, Threads, barrier, choose, scan_rows
from .folding import FoldSource, Pass, Sink, known
from .look_back import Board
from .monoids import Accumulator, State
from .reduce import totals_of_splits
from .tiling import Extents

# The rows that a thread may take. Odd numbers put the threads' rows in different banks of shared
# memory, and these leave little over from a power of two.
_STRETCHES = 33, 17, 9, 3, 1
_SKEWS = 5, 6, 7
_CONFLICTS = 4  # threads in one bank, up to which skipping cells costs more than it saves
_OVERHEAD = 6  # of a thread, in rows
_BATCH = 9  # of states that a thread holds in registers
_SMALL_BATCH = 4  # beside a long body of several inputs, which would leave few blocks resident


def scan_elements(
    dev_ctx: DeviceContext,
    source: FoldSource,
    axes: Sequence[int],
    accumulator: Accumulator,
    outputs: Sequence[DenseTensor],
    exclusive: bool,
    finishes: bool,
    name: str,
) -> None:
    """Scan axes, in row-major order, into `outputs`. Unless it `finishes`, they take states.

    A source with a finisher has outputs of its own instead.
    """
    if 0 in source.shape:
        return
    source, extents = source.arranged(axes, False)
    identity = tuple(map(known, accumulator.identity, accumulator.dtypes))
    outputs = source.finisher.outputs if source.finisher else outputs
    sink = Sink(outputs, source.order, 1 if finishes else None)
    scan = _scan_on_gpu if dev_ctx.target.is_cuda else _scan_on_cpu
    scan(dev_ctx, accumulator, source, extents, sink, name, identity if exclusive else ())


# ---- On a GPU ----


@unguarded
def _stretch(rows: int, nbytes: int) -> int:
    """Choose the rows for a thread that fit in shared memory, and leave it least idle."""
    least = {n: 256 if n > _BATCH else 64 for n in _STRETCHES}  # of threads in a block
    fitting = [n for n in _STRETCHES if least[n] * (n + 1) * nbytes <= tiling.SHARED_BYTES]
    return min(fitting, key=lambda n: ceil_div(rows, n) * (n + _OVERHEAD), default=1)


@unguarded
@functools.lru_cache(maxsize=1024)
def _skew(rows: int, height: int, width: int, unroll: int) -> int:
    """Choose after what power of two a tile skips a cell, so that its chains differ in bank.

    With 0 it skips none.
    """
    places = (divmod(thread, width) for thread in range(WARP))
    firsts = [(row // height * rows + row % height * unroll) * width + x for row, x in places]

    if max(Counter(at % WARP for at in firsts).values()) <= _CONFLICTS:
        return 0

    def conflicts(bits: int) -> int:
        steps = ([at + k * width for at in firsts] for k in (0, unroll // 2))
        return sum(max(Counter((at + (at >> bits)) % WARP for at in x).values()) for x in steps)

    return min(_SKEWS, key=conflicts)


def _room(cells: int, is_skewed: bool) -> int:
    return cells + (cells >> min(_SKEWS)) if is_skewed else cells


def _scan_on_gpu(
    dev_ctx: DeviceContext,
    accumulator: Accumulator,
    source: FoldSource,
    extents: Extents,
    sink: Sink,
    name: str,
    identity: tuple[Tree, ...],
) -> None:
    unroll = int(_stretch(extents.rows, accumulator.nbytes))
    threads = tiling.capacity(dev_ctx.target, (unroll + 1) * accumulator.nbytes)
    cut = tiling.scan_on_gpu(extents, threads, unroll, sink.outputs[0].dtype.itemsize)
    splits, board, words = ceil_div(extents.rows, cut.span), Constant(None), 0
    if splits > 1:
        layout = look_back.layout(splits, cut.height)
        words = 1 + extents.outer * layout[0] * extents.columns * look_back.words(accumulator)
    is_one_chain = bool(cut.depth == 1)
    source = source if is_one_chain else source.across_chains()
    run = Pass(dev_ctx, accumulator, source, sink, extent=words)
    if splits > 1:
        slots = dev_ctx.clear(dev_ctx.empty(words, UINT64))
        board = Board(slots, *run.reading.indices(layout[0], layout[1]))  # type: ignore[assignment]
    bits = 0 if is_one_chain else _skew(extents.rows, cut.height, cut.width, unroll)
    is_skewed = bool(bits > 0)
    nbytes = look_back.TICKET_BYTES + sum(
        Cells.nbytes(accumulator.dtypes, n) for n in (threads, _room(threads * unroll, is_skewed))
    )
    skew = run.reading.indices(bits)[0] if is_skewed else Constant(None)
    is_long = len(source.inputs) > 1 and getattr(source.function, "calls_functions", False)
    args = (
        identity,
        board,
        Constant(is_one_chain),
        skew,
        Constant(_SMALL_BATCH if is_long else _BATCH),
    )
    run.launch(name, scan_with_threads, extents, cut, (threads, unroll, nbytes), *args)


def _batches(count: int, size: int) -> list[range]:
    return [range(first, min(first + size, count)) for first in range(0, count, size)]


def _stripes(
    job: FoldJob, first: Int, rows: Int, size: int, afresh: bool = False
) -> Iterator[dict[int, Int]]:
    """Yield batches of the rows that a thread moves, by number. Past the end, the last repeats.

    Neighbouring threads take neighbouring elements, so that a warp moves whole sectors.
    """
    step = job.tiling.depth * job.tiling.height.value
    first = opaque_min(first, step + int(afresh))  # or the compiler keeps each load's address
    for batch in _batches(job.unroll, size):
        yield {k: smaller(first + k * step, rows - 1) for k in batch}


def _running_totals(job: FoldJob, size: int, read: Callable[[int], State]) -> Iterator[State]:
    """Yield the totals of a thread's stretch of rows, which it reads a batch at a time."""
    so_far, combine = None, job.monoid.combine
    for batch in _batches(job.unroll, size):
        for total in itertools.accumulate(list(map(read, batch)), combine):
            yield (last := combine(so_far, total) if so_far else total)
        so_far = last


def scan_with_threads(
    block: Int,
    thread: Int,
    threads: Int,
    shared: Ptr,
    job: FoldJob,
    identity: State,
    board: Board | None,
    is_one_chain: bool,
    skew: Int | None,
    batch_size: int,
) -> None:
    """Scan a tile in shared memory, a stretch for each thread. An `identity` makes it exclusive."""
    cut, monoid = job.tiling, job.monoid
    thread, threads = index_like(cut.span, thread), index_like(cut.span, threads)
    tile = cut.tile(board.ticket(shared, thread) if board else block)
    (z, y, x), width, height = cut.place(thread), cut.width.value, cut.height.value
    start = look_back.TICKET_BYTES + Cells.nbytes(monoid.dtypes, job.capacity)
    totals = Cells.inside(shared, look_back.TICKET_BYTES, monoid.dtypes, job.capacity)
    room = _room(job.capacity * job.unroll, skew is not None)
    cells = Cells.inside(shared, start, monoid.dtypes, room)._replace(skew=skew)

    # The tile's chains follow each other. Threads beyond its last column repeat that one's work.
    column, rows = tile.column + smaller(x, tile.columns - 1), tile.chains * tile.rows
    origin = (tile.outer * cut.extents.rows + tile.row) * cut.extents.columns + column
    vector_at = job.terms.down_from(origin, cut.extents.columns)
    loads = min(len(job.terms.inputs), 3) if job.terms.finishing else len(job.terms.inputs)
    for batch in _stripes(job, z * height + y, rows, 2 * batch_size // loads or 1):
        states = job.terms.read(monoid, list(map(vector_at, batch.values())))
        for k, [state] in zip(batch, states, strict=True):
            cells.set(thread + k * threads, state)
    barrier()

    # A chain's last thread reads past its end, but no other thread needs that one's total.
    first = (z * tile.rows + y * job.unroll) * width + x
    *_, own = _running_totals(job, batch_size, lambda k: cells.get(first + k * width))
    totals.set(thread, own)
    barrier()
    team = Threads(monoid, [totals], thread, y, width)
    team.scan(height)
    has_prefix, prefix = y > 0, when(y > 0, lambda: team.before(y), own)
    if board:
        above, inside = board.exchange(team, cut, tile, column), prefix
        both = choose(has_prefix, monoid.combine(above, inside), above)
        has_prefix, prefix = has_prefix | (tile.split > 0), choose(tile.split > 0, both, inside)

    def is_own(k: int) -> Traced:
        return is_one_chain or y * job.unroll + k < tile.rows

    def reread(k: int) -> State:
        return when(is_own(k), partial(cells.get, again + k * width), own)

    again = opaque_min(first, threads * job.unroll)
    previous = choose(has_prefix, prefix, identity) if identity else ()
    for k, total in enumerate(_running_totals(job, batch_size, reread)):
        result = choose(has_prefix, monoid.combine(prefix, total), total)
        branch(is_own(k), partial(cells.set, again + k * width, previous or result))
        previous = identity and result
    barrier()

    for batch in _stripes(job, z * height + y, rows, batch_size, bool(job.terms.finishing)):
        if job.terms.finishing:
            reads = [partial(cells.get, row * width + x) for row in batch.values()]
            job.terms.finish(list(map(vector_at, batch.values())), reads)
            continue
        results = [(row, cells.get(row * width + x)) for row in batch.values()]
        for row, result in results:
            job.results.write(monoid, origin + row * cut.extents.columns, [result])


# ---- On a CPU ----


def _scan_on_cpu(
    dev_ctx: DeviceContext,
    accumulator: Accumulator,
    source: FoldSource,
    extents: Extents,
    sink: Sink,
    name: str,
    identity: tuple[Tree, ...],
) -> None:
    cells = tiling.capacity(dev_ctx.target, accumulator.nbytes)
    cut, above = tiling.on_cpu(extents, cells, is_scan=True), Constant(None)
    if extents.rows > cut.span:
        totals = totals_of_splits(dev_ctx, accumulator, source, extents, cut, name)
        shape = Extents(*totals[0].shape)
        again = FoldSource.of_states(totals), shape, Sink(totals, (2, 1, 0))
        _scan_on_cpu(dev_ctx, accumulator, *again, "scan_splits", ())
        above = Cells(tuple(totals), *constants(accumulator.dtypes, None))  # type: ignore[assignment]
    sizes = cells, 1, Cells.nbytes(accumulator.dtypes, 2 * cells)
    Pass(dev_ctx, accumulator, source, sink).launch(
        name, scan_with_loops, extents, cut, sizes, identity, above
    )


def scan_with_loops(
    block: Int,
    thread: Int,
    threads: Int,
    shared: Ptr,
    job: FoldJob,
    identity: State,
    above: Cells | None,
) -> None:
    """Scan in cells that have a spare row in front, from which an exclusive scan is written."""
    cut, monoid = job.tiling, job.monoid
    tile, cells = cut.tile(block), Cells.inside(shared, 0, monoid.dtypes, 2 * job.capacity)
    loops = Loops(job, cells, tile.columns, tile, tile.rows)

    def start_from_above(x: Int) -> None:
        assert above is not None
        band = tile.outer * cut.splits.value + tile.split - 1
        cells.set(x, above.get(band * cut.extents.columns + tile.column + x))
        cells.absorb(monoid, tile.columns + x, x)

    def start_from_nothing(z: Int) -> None:
        loop(0, tile.columns, 1, lambda x: cells.set(loops.cell(z, -1) + x, identity))

    loops.fill(tile.row)
    if above:
        branch(tile.split > 0, lambda: loop(0, tile.columns, 1, start_from_above))
    scan_rows(loops, tile.rows, cut.levels)
    if identity:
        branch(tile.split < 1, lambda: loop(0, tile.chains, 1, start_from_nothing))
    (loops._replace(origin=0) if identity else loops).drain(tile.row)
