"""The simulator target: the GPU's kernels, interpreted by Numba's CUDA simulator.

A simulated thread is a Python thread, so a few of them share out the GPU's threads. Pointers
check bounds and alignment.
"""

import contextlib
import operator
import os
import threading
from collections.abc import Sequence

import numpy as np

from ...compiler import interrupts
from ...compiler.aliases import Number
from ...compiler.binding import bind
from ...compiler.compilers import cuda
from ...compiler.launch import Grid, Launch, Launcher, Tree, map_leaves
from ...compiler.primitives.memory import CheckedPointer
from ..cpu.target import CPU

_THREADS = 2
_one_at_a_time = threading.Lock()  # the simulator keeps the running kernel in a global
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_one_at_a_time.acquire,
        after_in_parent=_one_at_a_time.release,
        after_in_child=_one_at_a_time.release,
    )


def _run(launch: Launch, count: int, args: Tree) -> None:
    remaining = [iter(range(k, count, _THREADS)) for k in range(min(_THREADS, count))]

    def threads() -> None:
        with np.errstate(all="ignore"):
            for i in remaining[cuda.grid(1)]:
                launch.body(i, *args)
                if interrupted:
                    return

    # A signal's handler waits for a pause, since the threads would outlive its exception.
    while any(map(operator.length_hint, remaining)):
        with interrupts.deferred(once=True) as interrupted, _one_at_a_time:
            cuda.jit(threads)[1, len(remaining)]()


def _run_blocks(launch: Launch, count: int, threads: int, elements: int, args: Tree) -> None:
    dtype = np.dtype(launch.shared)

    def block(i: int, shared: CheckedPointer) -> None:
        with np.errstate(all="ignore"):
            launch.body(i, cuda.threadIdx.x, cuda.blockDim.x, shared, *args)

    for i in reversed(range(count)):  # CUDA promises no order
        # All ones is NaN as a float, which shows a read of what was never written.
        memory = np.full(-(-elements * dtype.itemsize // 16) * 16, 0xFF, np.uint8)
        shared = CheckedPointer(memory.ctypes.data, dtype, 0, elements)
        with interrupts.deferred(once=True), _one_at_a_time:
            cuda.jit(block)[1, threads](i, shared)


class Simulator:
    name = "simulator"
    is_cuda = True
    shared_bytes = 48 << 10
    capability = None

    def prepare(self, launch: Launch) -> Launcher:
        def run(values: Sequence[Number]) -> None:
            (count, threads, elements), rest = values[:3], iter(values[3:])
            with np.errstate(all="ignore"):
                args = map_leaves(lambda leaf: bind(leaf, rest), launch.args)
                if launch.shared is None:
                    _run(launch, count, args)
                else:
                    _run_blocks(launch, count, threads, elements, args)

        return run

    def header(self, launch: Launch, grid: Grid, stream: int) -> Sequence[int]:
        return grid.size, grid.threads, grid.shared

    def typing(self) -> contextlib.AbstractContextManager[None]:
        return CPU.typing()


SIMULATOR = Simulator()
