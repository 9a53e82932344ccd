"""Find the races of the library's own block kernels, from the accesses of their pointers."""

import sys
from types import FrameType, SimpleNamespace
from typing import Any

import numpy as np

from ...compiler.compile_errors import place
from ...compiler.primitives.memory import CheckedPointer, watcher
from .findings import Findings
from .memory import RACE_IN
from .races import Accessor, History, MemoryAccess

_PLUMBING = "numba_phi.compiler.", __name__


def _place_of(frame: FrameType) -> str:
    """Return the innermost line that is a kernel's own, and not a primitive's."""
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_PLUMBING):
        frame = frame.f_back
    code = frame.f_code
    function: Any = SimpleNamespace(__code__=code, __name__=code.co_name, __globals__={})
    return place(function, frame.f_lineno)


class PointerChecker:
    """Watches one launch. Only a block's barriers order its accesses."""

    def __init__(self, findings: Findings, allowance: float) -> None:
        self._findings, self._allowance, self.watched = findings, allowance, 0
        self._global = History(RACE_IN.format("global"), findings)
        self._time = 0

    def start_block(self, number: int, shared: np.ndarray) -> None:
        self._block, self._threads = number, list[Accessor]()
        self._span = range(shared.ctypes.data, shared.ctypes.data + shared.nbytes)
        self._shared = History(RACE_IN.format("shared"), self._findings)

    def pass_barrier(self) -> None:
        self._time += 1
        clock = {self._block: self._time}
        for each in self._threads:
            each.clock = clock  # type: ignore[assignment]

    def watch(self, thread: int) -> None:
        """Watch the accesses of the calling Python thread, which stands for one of the block's."""
        own = Accessor(f"thread {thread} of block {self._block}", [self._block])
        self._threads.append(own)

        def note(pointer: CheckedPointer, offset: int, values: np.ndarray, verb: str) -> None:
            if self.watched >= self._allowance:
                return
            size, where = pointer.dtype.itemsize, _place_of(sys._getframe(1))
            for k in range(len(values)):
                address = pointer.address + (int(offset) + k) * size
                is_shared = address in self._span
                name = "shared" if is_shared else "memory"
                access = MemoryAccess(own, self._time, verb, f"{name}[{offset + k}]\n{where}")
                history = self._shared if is_shared else self._global
                history.note(access, address, values[k].tobytes())
            self.watched += len(values)

        watcher.note = note
