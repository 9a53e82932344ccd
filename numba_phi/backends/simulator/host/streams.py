"""Streams and events. All work is done by the time that its call returns, so none of them waits."""

import ctypes
import itertools
import time
from collections.abc import Callable
from typing import Any

from ....compiler.compilers import bindings

_handles = itertools.count(0x100)  # CUDA gives the lowest ones to its default streams


def stream_type(driver: Any) -> type:
    """Return a subclass of the `Stream` in Numba's module for the driver."""

    class SimulatedStream(driver.Stream):
        def __init__(self, handle: int | None = None, external: bool = False) -> None:
            self._number = next(_handles) if handle is None else handle
            self.handle = (bindings.CUstream if bindings else ctypes.c_void_p)(self._number)
            self.external = external

        def __int__(self) -> int:
            return self._number

        def __cuda_stream__(self) -> tuple[int, int]:
            return 0, self._number

        def synchronize(self) -> None:
            pass

        def add_callback(self, callback: Callable[..., None], arg: object = None) -> None:
            callback(self, 0, arg)

    return SimulatedStream


def event_type(driver: Any) -> type:
    class SimulatedEvent(driver.Event):
        def __init__(self, timing: bool = True) -> None:
            self.handle, self._timing = next(_handles), timing
            self._time: float | None = None

        def record(self, stream: object = 0) -> None:
            self._time = time.perf_counter() if self._timing else None

        def query(self) -> bool:
            return True

        def synchronize(self) -> None:
            pass

        def wait(self, stream: object = 0) -> None:
            pass

        def elapsed_time(self, end: "SimulatedEvent") -> float:
            """Return the simulator's own milliseconds, which say nothing of a GPU's."""
            if self._time is None or end._time is None:
                raise driver.CudaAPIError(400, "both events must be recorded, with timing")
            return 1000 * (end._time - self._time)

    return SimulatedEvent
