"""The kernels that a target has compiled in this process."""

import contextlib
import gc
import os
import weakref
from collections.abc import Callable, Hashable, Iterator, MutableMapping
from typing import Any, Generic, TypeVar

from numba.core.compiler_lock import global_compiler_lock

from . import interrupts
from .launch import Launch

K = TypeVar("K")
_A_COMPILES_OBJECTS = 1000

if hasattr(os, "register_at_fork"):
    # A child forked during another thread's compile would wait for this lock forever.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Hold Numba's lock, and pause the garbage collector, which would take a third of the time.

    Ctrl-C waits for the end: inside Numba it can strand a lock or end a registry's generator,
    and then nothing compiles again. A second Ctrl-C takes that risk.
    """
    is_outermost = not global_compiler_lock.is_locked()
    with interrupts.deferred(once=True), global_compiler_lock:
        if was_on := gc.isenabled():
            gc.disable()
        before = gc.get_count()[0]
        try:
            yield
        finally:
            if is_outermost and gc.get_count()[0] > before + _A_COMPILES_OBJECTS:
                gc.collect(0)  # the errors that Numba caught are cycles with the caller's frames
            if was_on:
                gc.enable()


class KernelCache(Generic[K]):
    """Builds each kernel once, however many threads ask for it."""

    def __init__(self, build: Callable[[Launch], K], frees: bool = False) -> None:
        """If the cache `frees`, a user's kernel stays only while a launcher holds it."""
        self._build = build
        self.kernels: dict[Hashable, K] = {}
        self._users: MutableMapping[Hashable, K] = (
            weakref.WeakValueDictionary() if frees else self.kernels
        )

    def get(self, launch: Launch) -> K:
        key, kernels = launch.key(), self.kernels if launch.is_library_code() else self._users
        if (kernel := kernels.get(key)) is None:
            with compiling():
                if (kernel := kernels.get(key)) is None:
                    kernel = kernels[key] = self._build(launch)
        return kernel


def renamed(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Give an entry point the name that profilers will show."""
    function.__name__ = function.__qualname__ = name
    return function
