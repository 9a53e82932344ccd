"""The one pool of threads behind the CPU backend.

Numba's `parallel=True` is not used: its layers abort under several calling threads or after a
fork.
"""

import contextlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

import numba

from ...compiler import interrupts

_MIN_CHUNK_COST = 1 << 16  # in elements; below this, waking a thread takes longer than the work
_CHUNKS_PER_THREAD = 4
_POLL_SECONDS = 0.05

# Does the indices from `start` to `stop`. It may pause for Ctrl-C, and then returns the next one.
Work = Callable[[int, int], int | None]

size: int = numba.config.NUMBA_NUM_THREADS


def _renew() -> None:
    global _pool, _caller
    _caller = threading.Lock()
    _pool = ThreadPoolExecutor(max(size - 1, 1), "numba_phi")  # one caller is a worker too


_pool: ThreadPoolExecutor
_caller: threading.Lock
_renew()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew)


def run_chunks(work: Work, count: int, cost: int) -> None:
    """Call `work(start, stop)` on ranges that cover `count`, and return when all have ended.

    However many threads call at once, as Dask's do, at most `size` work on large jobs.
    """
    if count * cost < 2 * _MIN_CHUNK_COST:
        start: int | None = 0
        while start is not None:
            start = work(start, count)
        return
    chunks = min(count, count * cost // _MIN_CHUNK_COST, size * _CHUNKS_PER_THREAD)
    pending = [(count * k // chunks, count * (k + 1) // chunks) for k in reversed(range(chunks))]
    failed = threading.Event()

    def drain() -> None:
        while not (interrupted or failed.is_set()):
            try:
                start, stop = pending.pop()
            except IndexError:
                return
            try:
                if (paused_at := work(start, stop)) is not None:
                    pending.append((paused_at, stop))
            except BaseException:
                failed.set()
                raise

    # A signal's handler that ran here could strand a lock, wait for one or lose track of a helper,
    # so it waits until each thread pauses. If it raises nothing, the work goes on.
    while pending:
        with interrupts.deferred() as interrupted:
            _share(drain, len(pending), interrupted)


def _share(drain: Callable[[], None], chunks: int, interrupted: interrupts.Held) -> None:
    """Run `drain` on several threads, of which the caller is one unless another caller is."""
    helpers: list[Future[None]] = []
    joins_in = _caller.acquire(timeout=_POLL_SECONDS if size == 1 else 0)
    if size == 1 and not joins_in:
        return
    try:
        with contextlib.suppress(RuntimeError):  # at exit the pool takes no work
            for _ in range(min(size - 1, chunks - joins_in)):
                helpers.append(_pool.submit(drain))
        while helpers and not (joins_in or interrupted):
            if wait(helpers, _POLL_SECONDS, FIRST_COMPLETED).done:
                return
        drain()
    finally:
        if joins_in:
            _caller.release()
        _join(helpers)


def _join(helpers: list[Future[None]]) -> None:
    """Outlast every helper even when interrupted: they write through raw addresses."""
    failure: BaseException | None = None
    for helper in helpers:
        while not helper.cancel():
            try:
                helper.result()
            except BaseException as error:
                failure = failure or error
            if helper.done():
                break
    if failure is not None:
        raise failure
