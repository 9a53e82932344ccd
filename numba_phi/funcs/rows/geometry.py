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
_MOST_THREADS = 512
_MOST_BLOCKS = 8  # in a cluster, which every GPU that has them allows
_SUMMING_THREADS = 132 * 512  # that keep partial sums. It is fixed, so that all GPUs add alike
_LEAST_SWEEPS = 4  # over which such a thread spreads the writing of its sums
_CPU_LANES = 8


class Needs(NamedTuple):
    """What a formula asks of a thread."""

    lanes: int  # the widest vector that its arrays allow
    is_ragged: bool  # a row has elements before or after its aligned vectors
    is_transposed: bool  # neighbouring rows, and not a row's elements, are adjacent in memory
    kept: int  # the 32-bit registers for each element that outlast a fold
    has_sums: bool  # across the rows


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

    @property
    def slots(self) -> int:
        """The partial results of a row that meet in shared memory."""
        return self.threads // self.warp * self.cluster


def cpu_lanes(length: int) -> int:
    return _CPU_LANES if length >= 2 * _CPU_LANES else 1


def _elements(needs: Needs) -> int:
    """Return how many elements a thread can hold."""
    return 32 if needs.kept <= 1 else 16 if needs.kept <= 4 else 8


def choose(target: Target, length: int, needs: Needs) -> Geometry:
    lanes, is_ragged, is_transposed, *_ = needs
    if not target.is_cuda:
        return Geometry(lanes, 1, 1, 1, 1, 1, False, lanes > 1, False, True)
    warp, block, most_threads, most_steps = WARP, _BLOCK, _MOST_THREADS, _elements(needs) // lanes
    if target is SIMULATOR:
        warp, block, most_threads, most_steps = 2, 4, 4, 2
    has_clusters = (target.capability or (0,))[0] >= 9 and not is_transposed
    most_threads = max(most_threads // warp, 1) if is_transposed else most_threads
    vectors, most_steps, total = length // lanes, max(most_steps, 1), 1
    most = most_threads * (_MOST_BLOCKS if has_clusters else 1)
    while total < most and total * most_steps < vectors:
        total *= 2
    is_resident = total * most_steps >= vectors
    # A warp's access should take whole cache lines.
    while (
        not is_transposed and total < min(warp, 128 // (4 * min(lanes, 4))) and 2 * total <= vectors
    ):
        total *= 2
    steps = next(n for n in _STEPS if n >= most_steps or n * total >= vectors)
    threads = min(total, most_threads)
    rows = max(block // threads, warp if is_transposed else 1)
    in_warp = 1 if is_transposed else min(threads, warp)
    flags = is_resident, is_ragged, is_transposed
    return Geometry(lanes, steps, threads, rows, total // threads, in_warp, *flags)


def sweepers(target: Target, geometry: Geometry, bands: int) -> int:
    """Count the blocks or clusters that go through all the bands of rows, and keep their sums."""
    size = geometry.threads * geometry.rows * geometry.cluster
    most = 2 if target is SIMULATOR else maximum(_SUMMING_THREADS // size, 1)
    return minimum(ceil_div(bands, _LEAST_SWEEPS), most)
