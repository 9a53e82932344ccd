"""Simulated shared and local memory, and the checks on each access of a thread."""

from typing import Any

import numpy as np

from ...compiler.faults import KernelError
from ...compiler.rules.scalars import Interpreted
from .races import ATOMIC, Clock, History, MemoryAccess, elements
from .threads import Thread, joined, running

FILLER = 0xFF  # for bytes that CUDA leaves open. It shows, as NaN in a float and -1 in an integer.


class Region:
    """One allocation of shared or local memory."""

    def __init__(self, space: str, size: int) -> None:
        self.space, self.is_written = space, bytearray(size)
        self.history = History(f"a race in {space} memory: nothing orders these accesses")


class Scratch(np.ndarray):
    """An array in a `Region`, or a view of one."""

    region: Region
    start: int  # the region's address

    def __array_finalize__(self, parent: Any) -> None:
        if isinstance(parent, Scratch):
            self.region, self.start = parent.region, parent.start


def allocate(space: str, size: int) -> Scratch:
    memory = np.full(size, FILLER, np.uint8).view(Scratch)
    memory.region, memory.start = Region(space, size), memory.ctypes.data
    return memory


def as_array(x: Interpreted) -> Interpreted:
    """View a record as an array of no axes, which stays in its `Region`. Leave all else alone."""
    if not isinstance(x, np.void):
        return x
    view = np.asarray(x).view(Scratch if isinstance(x.base, Scratch) else np.ndarray)
    view.__array_finalize__(x.base)
    return view


class Checker:
    """Watches the accesses of one launch.

    An atomic passes on what its thread knew at its last fence, to each thread that later applies an
    atomic to the same element. That is how locks and counters of finished blocks order memory.
    Which thread is later depends on the run, so a launch can also run its threads backwards.
    """

    def __init__(self, is_backwards: bool = False, filler: int = FILLER) -> None:
        self.is_backwards, self.filler = is_backwards, filler
        # This is raised if the results change with the bytes that such a shuffle reads.
        self.absent_lane: KernelError | None = None
        self._global = History("a race in global memory: nothing orders these accesses")
        self._passed: dict[tuple[int, object], Clock] = {}  # by address and scope
        # This is raised a little later, since the cause may turn out to be a race with the write.
        self.unwritten: KernelError | None = None

    @property
    def depends_on_the_order(self) -> bool:
        return bool(self._passed)

    def note(self, thread: Thread, array: Interpreted, index: Interpreted, *what: str) -> None:
        whole = array.base if isinstance(array, np.flatiter) else array
        if not (isinstance(whole, np.ndarray) and whole.flags.writeable):
            return
        access = MemoryAccess(thread, thread.block.grid.time, *what)
        for address, element in elements(array, index):
            if address % element.dtype.alignment:
                raise KernelError(f"an address is misaligned for {element.dtype}\n{access}")
            is_last = access.verb in ATOMIC and self._synchronize(thread, address)
            if isinstance(whole, Scratch):
                whole.region.history.note(access, address, element, is_last)
                self._check_written(access, whole.region, address - whole.start, element.itemsize)
            else:
                self._global.note(access, address, element, is_last)

    def _check_written(self, access: MemoryAccess, region: Region, start: int, size: int) -> None:
        if access.verb in ("writes", "exchanges"):
            region.is_written[start : start + size] = b"\1" * size
        elif 0 in region.is_written[start : start + size] and not self.unwritten:
            self.unwritten = KernelError(f"{region.space} memory was never written\n{access}")

    def _synchronize(self, thread: Thread, address: int) -> bool:
        """Trade clocks with an element, and tell whether it passes any on."""
        scopes = thread.block, thread.block.grid
        for scope in scopes:
            passed = self._passed.get((address, scope))
            if passed:
                thread.clock = joined([thread.clock, passed])
            if released := thread.released.get(scope):
                self._passed[address, scope] = joined([passed or {}, released])
        return any((address, scope) in self._passed for scope in scopes)


def watch(array: Interpreted, index: Interpreted, verb: str, label: str) -> None:
    """Tell the running launch's checker, if it has one, of an access."""
    thread = running.thread
    if checker := thread.block.grid.checker:
        checker.note(thread, as_array(array), index, verb, label)
