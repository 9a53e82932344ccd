"""Hold back signals while their handlers could break something, or wait for a lock that we hold.

A handler may raise, as Ctrl-C's does, and it may call an operator.
"""

import _signal  # type: ignore[import-not-found]  # without `signal`'s enums, ten times as quick
import contextlib
import itertools
import os
import threading
from collections.abc import Iterator
from types import FrameType

_SIGNALS = sorted(_signal.valid_signals())

Held = dict[int, FrameType | None]  # the signals that wait, and where each came


def handled_signals() -> list[int]:
    """List the signals that would run Python code on this thread."""
    if threading.get_ident() != threading.main_thread().ident:
        return []
    return list(itertools.compress(_SIGNALS, map(callable, map(_signal.getsignal, _SIGNALS))))


class Holder:
    """Stands in for the handlers of some signals, from `hold` until `release`."""

    def __init__(self, numbers: list[int], once: bool = False) -> None:
        self.handlers = {number: _signal.getsignal(number) for number in numbers}
        self.held: Held = {}
        self._once, self._pid = once, os.getpid()  # a forked child may never get to `release`

    def hold(self) -> None:
        for number in self.handlers:
            _signal.signal(number, self)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        is_second = self._once and number == _signal.SIGINT and number in self.held
        if self._pid == os.getpid() and not is_second:
            self.held[number] = frame
        else:
            self.held.pop(number, None)
            self.handlers[number](number, frame)

    def release(self) -> None:
        """Put the handlers back, and run those whose signals came, even if one of them raises."""
        try:
            for number, handler in self.handlers.items():
                if _signal.getsignal(number) is self:
                    _signal.signal(number, handler)
        finally:
            self._pid = 0  # from now on it passes signals on, should it have stayed in place
            if self.held:
                with contextlib.ExitStack() as calls:
                    for number, frame in reversed(list(self.held.items())):
                        calls.callback(self.handlers[number], number, frame)


@contextlib.contextmanager
def deferred(once: bool = False) -> Iterator[Held]:
    """Hold signals until the block ends. With `once`, a second Ctrl-C is not held back.

    Yields a dictionary that is empty until a signal waits, so that long work can pause.
    """
    is_held_already = once and isinstance(_signal.getsignal(_signal.SIGINT), Holder)
    holder = Holder([] if is_held_already else handled_signals(), once)
    try:
        holder.hold()
        yield holder.held
    finally:
        holder.release()
