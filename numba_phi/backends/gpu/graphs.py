"""Keep what a captured launch points to for as long as its CUDA graph can run.

CUDA calls the destructor of a *user object* when the graph, its copies and its executables are all
gone and their replays have ended. It does so on a thread of its own, perhaps while Python exits. So
the destructor is a C function that only opens a lock, and `sweep` later looks for open locks.
"""

import ctypes
import threading
from ctypes import PYFUNCTYPE, c_int, c_void_p, pythonapi
from typing import Any

from ...compiler.compilers import bindings
from .driver import PrimaryContext

_new_lock = PYFUNCTYPE(c_void_p)(("PyThread_allocate_lock", pythonapi))
_acquire = PYFUNCTYPE(c_int, c_void_p, c_int)(("PyThread_acquire_lock", pythonapi))
_free_lock = PYFUNCTYPE(None, c_void_p)(("PyThread_free_lock", pythonapi))
_RELEASE = ctypes.cast(pythonapi.PyThread_release_lock, c_void_p).value
_NO_WAIT = 0


class Graph:
    """What one graph holds."""

    def __init__(self) -> None:
        self.lock = _new_lock()  # which is shut while the graph lives
        _acquire(self.lock, _NO_WAIT)
        self.spares: dict[object, list[Any]] = {}  # memory that the capture may use again
        self._kept: dict[int, object] = {}

    def keep(self, owner: object) -> None:
        self._kept[id(owner)] = owner


class Graphs:
    """The living graphs on one GPU that hold anything of ours."""

    def __init__(self, device: PrimaryContext) -> None:
        self._device, self._changing = device, threading.RLock()
        self._graphs: dict[tuple[int, int], Graph] = {}  # by the capture's number and the handle

    def __len__(self) -> int:
        return len(self._graphs)

    def current(self, stream: int) -> Graph:
        """Return the graph that a stream is being captured into."""
        call = self._device.cold_call
        _, number, handle, *_ = call("cuStreamGetCaptureInfo", stream)
        with self._changing:
            if (key := (int(number), int(handle))) not in self._graphs:
                graph = Graph()
                no_sync = bindings.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
                move = bindings.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE
                owner = call("cuUserObjectCreate", graph.lock, _RELEASE, 1, no_sync)
                call("cuGraphRetainUserObject", handle, owner, 1, move)
                self._graphs[key] = graph
                self._device.in_background(self.sweep)  # which wakes the thread that goes on
            return self._graphs[key]

    def sweep(self) -> None:
        """Drop all that destroyed graphs have held."""
        with self._changing:
            keys = [key for key, graph in self._graphs.items() if _acquire(graph.lock, _NO_WAIT)]
            dead = [self._graphs.pop(key) for key in keys]
        for graph in dead:
            _free_lock(graph.lock)
