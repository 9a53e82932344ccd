"""Simulated shared and local memory, and the checks on each access of a thread."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...compiler.faults import KernelError
from ...compiler.rules.scalars import Interpreted
from .findings import Findings, Spot
from .new_arrays import NewArray
from .races import ATOMIC, STORES, Clock, History, MemoryAccess, elements
from .threads import Thread, joined, running

FILLER = 0xFF  # for bytes that CUDA leaves open. It shows, as NaN in a float and -1 in an integer.
RACE_IN = "a race in {} memory: nothing orders these accesses"


class Region:
    """One allocation of shared or local memory."""

    def __init__(self, space: str, memory: np.ndarray) -> None:
        self.space, self.start, self.is_written = space, memory.ctypes.data, bytearray(memory.size)
        self.history: History | None = None


class Scratch(np.ndarray):
    """An array in a `Region`, or a view of one."""

    region: Region

    def __array_finalize__(self, parent: Any) -> None:
        if isinstance(parent, Scratch):
            self.region = parent.region


def allocate(space: str, size: int, alignment: int | None = None) -> Scratch:
    whole = np.full(size + (alignment or 0), FILLER, np.uint8)
    memory = (whole[-whole.ctypes.data % alignment :][:size] if alignment else whole).view(Scratch)
    memory.region = Region(space, memory)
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

    def __init__(
        self,
        findings: Findings,
        allowance: float,
        is_backwards: bool = False,
        filler: int = FILLER,
        new: Sequence[NewArray] = (),
    ) -> None:
        self.findings, self.allowance, self.watched = findings, allowance, 0
        self.is_backwards, self.filler, self._new = is_backwards, filler, new
        # This is a fault if the results change with the bytes that such a shuffle reads.
        self.absent_lane: KernelError | None = None
        self._global = History(RACE_IN.format("global"), findings)
        self._passed: dict[tuple[int, object], Clock] = {}  # by address and scope
        # These wait for the launch's end, since the cause may turn out to be a race with the write.
        self._unwritten: dict[Spot, KernelError] = {}

    @property
    def depends_on_the_order(self) -> bool:
        return bool(self._passed)

    @property
    def is_spent(self) -> bool:
        return self.watched >= self.allowance

    def note(self, thread: Thread, array: Interpreted, index: Interpreted, *what: str) -> None:
        whole = array.base if isinstance(array, np.flatiter) else array
        if not isinstance(whole, np.ndarray):
            return
        region = whole.region if isinstance(whole, Scratch) else None
        if not (region and region.space == "local"):
            thread.visits_at_last_access = thread.visits.copy()
        if not whole.flags.writeable:
            self.watched += 1
            return
        access = MemoryAccess(thread, thread.block.grid.time, *what)
        for address, element in elements(array, index):
            self.watched += 1
            if address % element.dtype.alignment:
                problem = f"an address is misaligned for {element.dtype}"
                self.findings.add(KernelError(f"{problem}\n{access}"))
            is_last = access.verb in ATOMIC and self._synchronize(thread, address)
            if not region:
                self._check_new(access, address, element.tobytes())
                self._global.note(access, address, element.tobytes(), is_last)
                continue
            own = self._check_written(access, region, address - region.start, element.itemsize)
            if region.space == "shared":
                region.history = region.history or History(RACE_IN.format("shared"), self.findings)
                region.history.note(own, address, element.tobytes(), is_last)

    def _check_written(
        self, access: MemoryAccess, region: Region, start: int, size: int
    ) -> MemoryAccess:
        """Return the access. A first store is a change, even if its bytes are the filler's."""
        if 0 not in region.is_written[start : start + size]:
            return access
        if access.verb in (*STORES, "exchanges"):
            region.is_written[start : start + size] = b"\1" * size
            return access._replace(verb="writes") if access.verb == "keeps" else access
        self._note_unwritten(region.space, access)
        return access

    def _check_new(self, access: MemoryAccess, start: int, value: bytes) -> None:
        """Blame only an atomic. A right kernel may copy such memory, or fill it bit by bit."""
        for new in self._new:
            if start in new.span and access.verb in (*STORES, *ATOMIC):
                if access.verb == "updates" and new.is_unwritten(start, value):
                    self._note_unwritten("global", access)
                new.note_write(start, start + len(value))

    def _note_unwritten(self, space: str, access: MemoryAccess) -> None:
        if access.spot not in self._unwritten:
            self._unwritten[access.spot] = KernelError(
                f"{space} memory was never written\n{access}"
            )

    @property
    def has_read_garbage(self) -> bool:
        return bool(self._unwritten)

    def finish(self) -> None:
        for spot, error in self._unwritten.items():
            if not self.findings.has_race_at(spot):
                self.findings.add(error, "unwritten", spot)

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
    if (checker := thread.block.grid.checker) and not checker.is_spent:
        checker.note(thread, as_array(array), index, verb, label)
