"""The rules that share a row out among threads. They depend on the layout and the formula alone.

A thread takes `steps` vectors of a row. Where that covers the row, it is *resident*: it is read
once, and stays in registers. A longer row is read again for each level of its folds.
"""

from typing import NamedTuple

from ...backends.simulator.target import SIMULATOR
from ...compiler.launch import Target
from ...core.symbols import maximum, minimum
from ..indexing import ceil_div
from ..variants import WARP

_STEPS = 1, 2, 3, 4, 6, 8, 12, 16, 20, 24, 32  # that are compiled
_BLOCK = 128  # threads, unless one row needs more
_SHARING_BLOCK = 256  # threads, where other blocks of the multiprocessor hide its waits
_MOST_THREADS = 512
_MOST_BLOCKS = 8  # in a cluster, which every GPU that has them allows
_HELD = 64  # registers that a thread may fill with its elements
_MOST_ELEMENTS = 32  # of a thread
_LEAST_ELEMENTS = 4  # of a thread, unless the row is tiny
_CODE = 1024  # steps of the formula in a thread, for all its elements
_SUMMING_THREADS = 132 * 512  # that keep partial sums. It is fixed, so that all GPUs add alike
_LEAST_SWEEPS = 4  # over which such a thread spreads the writing of its sums
_REREAD_ELEMENTS = 64  # of a thread, with which few enough rows are under way to stay in the cache
_AHEAD_WORK = 24  # steps of a formula, up to which there are registers for the next row


class Needs(NamedTuple):
    """What a formula asks of a thread."""

    lanes: int  # the widest vector that its arrays allow
    is_ragged: bool  # a row has elements before or after its aligned vectors
    is_transposed: bool  # neighbouring rows, and not a row's elements, are adjacent in memory
    kept: int  # the 32-bit registers for each element that outlast a fold
    has_sums: bool  # across the rows
    reads: int  # of a row that is not resident: once for each level of folds, and once to store
    work: int  # the formula's steps for each element
    is_alone: bool  # there is one row, which should take as many threads as it can


class Geometry(NamedTuple):
    lanes: int
    steps: int
    threads: int  # of a block, for one row
    rows: int  # in a block
    cluster: int  # the blocks for one row
    warp: int  # the threads of a row that can shuffle
    is_resident: bool
    is_ragged: bool
    is_transposed: bool
    is_cpu: bool = False
    reads_ahead: bool = False  # a loop with sums loads its next row while it works on one

    @property
    def capacity(self) -> int:
        return self.lanes * self.steps * self.threads * self.cluster

    @property
    def slots(self) -> int:
        """The partial results of a row that meet in shared memory."""
        return self.threads // self.warp * self.cluster


def is_long(target: Target, length: int) -> bool:
    """Tell whether one block cannot hold a row, so that each level of folds costs much."""
    return target.is_cuda and length > (
        32 if target is SIMULATOR else _MOST_THREADS * _MOST_ELEMENTS
    )


def _elements(needs: Needs) -> int:
    """Return how many elements a thread can hold."""
    scale = 3 if needs.has_sums else 1  # which has more registers, and pays more for each row
    most = min(scale * _HELD // max(needs.kept, 1), scale * _CODE // max(needs.work, 1))
    most = min(most, _MOST_ELEMENTS // 2 if needs.has_sums else _MOST_ELEMENTS)
    return max(1 << max(most.bit_length() - 1, 0), needs.lanes)


def _crowd(geometry: Geometry) -> int:
    """Return by how much more threads that hold little have to keep sums, to hide their waits."""
    return 2 if geometry.lanes * geometry.steps <= 6 and geometry.cluster == 1 else 1


def registers(geometry: Geometry, has_sums: bool) -> int:
    """Return the most that a thread may use, if enough blocks are to share a multiprocessor."""
    return 128 // _crowd(geometry) if has_sums else 64


def _team(vectors: int, steps: int, most: int, block: int) -> int:
    """Count a row's threads: a power of two, or beyond one block at most a quarter too many."""
    total = 1
    while total < most and total * steps < vectors:
        total *= 2
    if total > block >= _BLOCK:
        return next((n for n in (total // 8 * k for k in (5, 6, 7)) if n * steps >= vectors), total)
    return total


def choose(target: Target, length: int, needs: Needs) -> Geometry:
    """Halve the vectors of a loop with sums, if that leaves fewer of its threads idle."""
    found = _choose(target, length, needs)
    if needs.has_sums and needs.lanes >= 4 and found.is_resident and length < 0.8 * found.capacity:
        other = _choose(target, length, needs._replace(lanes=needs.lanes // 2))
        found = other if other.is_resident and other.capacity < found.capacity else found
    return found._replace(reads_ahead=needs.has_sums and needs.work <= _AHEAD_WORK)


def _choose(target: Target, length: int, needs: Needs) -> Geometry:
    lanes, is_ragged, is_transposed, *_ = needs
    if not target.is_cuda:
        return Geometry(1, 1, 1, 1, 1, 1, False, False, False, True)  # LLVM vectorises its loops
    warp, block, most_threads, most_steps = WARP, _BLOCK, _MOST_THREADS, _elements(needs) // lanes
    if target is SIMULATOR:
        warp, block, most_threads, most_steps = 2, 4, 4, 2
    has_clusters = (target.capability or (0,))[0] >= 9 and not is_transposed
    most_threads = most_threads // warp if is_transposed else most_threads
    gains = needs.reads > 1 or needs.has_sums or needs.is_alone
    most_blocks, vectors = _MOST_BLOCKS if has_clusters and gains else 1, length // lanes
    if vectors > most_blocks * most_threads * most_steps and not needs.is_alone:
        enough = (n for n in (block, 2 * block) if length <= n * most_blocks * _REREAD_ELEMENTS)
        if most_blocks > 1 or needs.reads == 1:
            most_threads = min(
                most_threads, next(enough, most_threads) if most_blocks > 1 else block
            )
    total = _team(vectors, 1 if needs.is_alone else most_steps, most_threads * most_blocks, block)
    # A warp's access should take whole cache lines, but each thread also pays for its row's folds.
    widest = 1 if is_transposed else min(warp, 32 // min(lanes, 4))
    least = _LEAST_ELEMENTS if length >= 4 * _LEAST_ELEMENTS else _LEAST_ELEMENTS // 2
    while total < widest and 2 * total <= min(vectors, length // least):
        total *= 2
    steps = next(n for n in _STEPS if n >= most_steps or n * total >= vectors)
    cluster = 1
    if total > most_threads:
        fitting = [n for n in range(2, most_blocks + 1) if total % (n * warp) == 0]
        fitting = [n for n in fitting if total // n <= most_threads]
        shared = [n for n in fitting if total // n <= _SHARING_BLOCK and not needs.has_sums]
        cluster = (shared or fitting)[0]
    threads = total // cluster
    rows = max(block // threads, warp if is_transposed else 1)
    flags = total * steps >= vectors, is_ragged, is_transposed
    return Geometry(
        lanes, steps, threads, rows, cluster, 1 if is_transposed else min(threads, warp), *flags
    )


def sweepers(target: Target, geometry: Geometry, bands: int) -> int:
    """Count the blocks or clusters that go through all the bands of rows, and keep their sums."""
    size = geometry.threads * geometry.rows * geometry.cluster
    most = 2 if target is SIMULATOR else maximum(_SUMMING_THREADS * _crowd(geometry) // size, 1)
    if geometry.cluster > 2:  # some multiprocessors are left over in each group of a GPU's
        most = most * 7 // 8
    return minimum(ceil_div(bands, _LEAST_SWEEPS), most)
