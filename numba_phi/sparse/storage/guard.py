"""`Guard`: lets threads, signal handlers, finalizers and forks see a table only between calls."""

import _signal  # type: ignore[import-not-found]  # without `signal`'s enums, ten times as quick
import contextlib
import gc
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import TypeVar

from ...compiler.interrupts import Holder, handled_signals

T = TypeVar("T")


class Guard:
    """One lock for a table's calls, and one for the changes in them, which a fork waits for."""

    def __init__(self) -> None:
        self._call_lock, self._change_lock = threading.RLock(), threading.RLock()
        self._running, self._is_changing, self._pauses_gc = "", False, False
        self.is_nested = False  # the present call runs inside another, so it must move no row
        with _fork_lock:
            _guards.add(self)

    def run(self, op: str, work: Callable[..., T], *args: object, only_reads: bool = False) -> T:
        """Run one call on the table, while other threads, signal handlers and the collector wait.

        Code that still runs inside the call, such as a progress callback, may only read.
        """
        numbers = handled_signals()
        if numbers and _signal.getsignal(_signal.SIGINT) is _signal.default_int_handler:
            numbers.remove(_signal.SIGINT)  # which uses no table, and may well stop a long save
        held = Holder(numbers) if numbers else None
        try:
            if held:
                held.hold()
            with self._call_lock:
                if self._running:
                    if only_reads and not self._is_changing:
                        return self._run_nested(work, args)
                    raise RuntimeError(
                        f"{op}: the table is in the middle of {self._running}, which has to return "
                        "first"
                    )
                try:
                    self._running, self._pauses_gc = op, gc.isenabled()
                    if self._pauses_gc:
                        gc.disable()
                    return work(*args)
                finally:
                    self._end_call()
        finally:
            if held:
                held.release()

    def _run_nested(self, work: Callable[..., T], args: tuple[object, ...]) -> T:
        was_nested, self.is_nested = self.is_nested, True
        try:
            return work(*args)
        finally:
            self.is_nested = was_nested

    def _end_call(self) -> None:
        self._running, self.is_nested = "", False
        if self._pauses_gc:
            self._pauses_gc = False
            gc.enable()

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """Mark the part of a call in which the table is not whole. Ctrl-C and forks wait for it."""
        is_main = threading.get_ident() == threading.main_thread().ident
        can_come = is_main and callable(_signal.getsignal(_signal.SIGINT))
        ctrl_c = Holder([_signal.SIGINT] if can_come else [])
        try:
            ctrl_c.hold()
            with self._change_lock:
                self._is_changing = True
                try:
                    yield
                finally:
                    self._is_changing = False
        finally:
            ctrl_c.release()


_guards: weakref.WeakSet[Guard] = weakref.WeakSet()
_fork_lock, _locked_for_fork = threading.RLock(), contextlib.ExitStack()


def _before_fork() -> None:
    _fork_lock.acquire()
    for guard in list(_guards):
        _locked_for_fork.enter_context(guard._change_lock)


def _after_fork() -> None:
    _locked_for_fork.close()
    _fork_lock.release()


def _end_calls_of_lost_threads() -> None:
    for guard in _guards:
        if guard._call_lock.acquire(blocking=False):
            guard._call_lock.release()
        elif not guard._is_changing:
            guard._call_lock = threading.RLock()
            guard._end_call()


if hasattr(os, "register_at_fork"):
    # This `before` runs ahead of those in backends/, whose locks a change may still need.
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
    os.register_at_fork(after_in_child=_end_calls_of_lost_threads)
