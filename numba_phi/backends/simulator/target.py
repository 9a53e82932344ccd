"""The simulator target: the library's kernels for a GPU, run as Python.

Pointers check bounds and alignment. A block's threads are Python threads, which take turns
between its barriers. In a session that checks, their races are found too.
"""

import contextlib
import itertools
import os
import threading
from collections.abc import Callable, Sequence

import numpy as np

from ...compiler import interrupts
from ...compiler.aliases import Number
from ...compiler.binding import bind
from ...compiler.launch import Grid, Launch, Launcher, Tree, map_leaves
from ...compiler.primitives.memory import CheckedPointer
from ..cpu.target import CPU
from .memory import FILLER
from .pointers import PointerChecker
from .session import current_session

_one_at_a_time = threading.Lock()  # as on one stream
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_one_at_a_time.acquire,
        after_in_parent=_one_at_a_time.release,
        after_in_child=_one_at_a_time.release,
    )


def _run(launch: Launch, count: int, args: Tree) -> None:
    remaining = itertools.chain(range(1, count, 2), range(0, count, 2))  # CUDA promises no order
    is_paused = True
    while is_paused:  # a signal's handler waits for a pause, since it may launch too
        with interrupts.deferred(once=True) as interrupted, _one_at_a_time:
            for i in remaining:
                launch.body(i, *args)
                if interrupted:
                    break
            is_paused = bool(interrupted)


class _Abandoned(BaseException):
    """Ends a thread whose block has failed."""


class _BlockThread(threading.Thread):
    """It runs only within `advance`, until its next barrier or its end."""

    def __init__(self, work: Callable[[], None]) -> None:
        super().__init__(daemon=True)
        self._work, self._turn, self._pause = work, threading.Lock(), threading.Lock()
        self._turn.acquire()
        self._pause.acquire()
        self.error: BaseException | None = None
        self.is_live, self._is_abandoned = True, False

    def run(self) -> None:
        try:
            with np.errstate(all="ignore"):
                self._work()
        except BaseException as error:
            self.error = error
        self.is_live = False
        if not self._is_abandoned:
            self._pause.release()

    def syncthreads(self) -> None:
        """Wait for the block's live threads. The primitive `barrier` calls this."""
        self._pause.release()
        self._turn.acquire()
        if self._is_abandoned:
            raise _Abandoned

    def advance(self) -> None:
        self._turn.release() if self.ident else self.start()
        self._pause.acquire()
        if self.error:
            raise self.error

    def abandon(self) -> None:
        self._is_abandoned = True
        if self.ident and self.is_live and self._turn.locked():
            self._turn.release()


def _run_block(
    launch: Launch, i: int, count: int, args: Tree, checker: PointerChecker | None
) -> None:
    def work(thread: int) -> Callable[[], None]:
        def run() -> None:
            if checker:
                checker.watch(thread)
            launch.body(i, thread, count, *args)

        return run

    # The order changes from block to block, so that a missing barrier shows in the results.
    threads = [_BlockThread(work(k)) for k in range(count)][:: 1 if i % 2 else -1]
    try:
        while live := [each for each in threads if each.is_live]:
            for each in live:
                each.advance()
            if checker:
                checker.pass_barrier()
    finally:
        for each in threads:
            each.abandon()


def _run_blocks(launch: Launch, count: int, threads: int, elements: int, args: Tree) -> None:
    dtype, session = np.dtype(launch.shared), current_session()
    allowance = session.allowance(launch.name, threads) if session else 0
    checker = PointerChecker(session.findings, allowance) if session and allowance else None
    for i in reversed(range(count)):  # CUDA promises no order
        memory = np.full(-(-elements * dtype.itemsize // 16) * 16, FILLER, np.uint8)
        shared = CheckedPointer(memory.ctypes.data, dtype, 0, elements)
        if checker:
            checker.start_block(i, memory)
        with interrupts.deferred(once=True), _one_at_a_time:
            _run_block(launch, i, threads, (shared, *args), checker)
    if session:
        session.charge(launch.name, launch.name, allowance, checker.watched if checker else 0)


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
