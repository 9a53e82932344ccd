"""Find races from the accesses to memory and from what orders them, whatever order they ran in."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...compiler.body.cuda_calls import Local
from ...compiler.body.entry import Entry
from ...compiler.faults import OutOfBounds, Race
from ...compiler.rules.scalars import Interpreted, Raised

# A vector clock: for a thread, or for a group of them, the time before which all its accesses are
# known to be done. Many threads may share one, so none is ever changed.
Clock = Mapping[object, int]
ATOMIC = "updates", "exchanges"
_Kind = tuple[int, int, str, bytes]  # the start and the end of some bytes, a verb and a value
_WORD = 8


class Accessor:
    """A thread, or an index of a `ForRange`."""

    def __init__(self, name: str, groups: Sequence[object] = ()) -> None:
        self.name, self.keys = name, (self, *groups)
        self.clock: Clock = {}


class MemoryAccess(NamedTuple):
    by: Accessor
    time: int
    verb: str  # "reads", "writes", one of `ATOMIC`, or "guesses", a read that a swap will verify
    label: str  # the element and the line

    def precedes(self, clock: Clock) -> bool:
        """Tell whether a thread with this clock comes after the access in every possible run."""
        return any(clock.get(key, 0) > self.time for key in self.by.keys)

    def __str__(self) -> str:
        return f"{self.by.name} {self.verb} {self.label}"


def elements(array: Interpreted, index: Interpreted) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the address of each element that an index selects, and a view of that element."""
    if isinstance(array, np.flatiter):
        flat, array = array, array.base
        index = index if index is ... else np.unravel_index(index % len(flat), array.shape)
    parts = index if isinstance(index, tuple) else (index,)
    view = np.asarray(array)[parts if ... in parts else (*parts, ...)]
    for element in (view[(*at, ...)] for at in np.ndindex(view.shape)) if view.ndim else [view]:
        if not element.dtype.names:
            yield element.ctypes.data, element
        for name in element.dtype.names or ():  # which leaves out a record's padding
            yield from elements(element[name], ...)


class _Latest(dict[Accessor, MemoryAccess]):
    """Each thread's last access of one kind."""

    # They all precede this clock. A barrier gives its threads one, so only the first has to look.
    _done: Clock | None = None

    def add(self, access: MemoryAccess) -> None:
        self[access.by], self._done = access, None

    def unordered(self, by: Accessor) -> MemoryAccess | None:
        """Return an access that need not come before this thread's next one, if there is any."""
        if by.clock is self._done:
            return None
        unknown = [x for x in self.values() if not x.precedes(by.clock)]
        if not unknown:
            self._done = by.clock
        return next((x for x in unknown if x.by is not by), None)


class History:
    """The accesses to some memory that a later one could still race with.

    Accesses of one kind never race with each other. A kind is a verb and a range of bytes, and for
    a write also the value. Each word of memory keeps each thread's last access of each kind.
    """

    def __init__(self, complaint: str) -> None:
        self._complaint = complaint
        self._words: dict[int, dict[_Kind, _Latest]] = {}

    def note(
        self, access: MemoryAccess, start: int, element: np.ndarray, is_last: bool = False
    ) -> None:
        """Check an access and keep it. If it `is_last`, it follows all others of its kind."""
        end = start + element.itemsize
        verb = "updates" if access.verb in ATOMIC else access.verb
        own = start, end, verb, element.tobytes() if verb == "writes" else b""
        for word in range(start // _WORD, -(-end // _WORD)):
            kinds = self._words.setdefault(word, {})
            for kind, accesses in kinds.items():
                if _conflict(kind, own) and (earlier := accesses.unordered(access.by)):
                    raise Race(f"{self._complaint}\n{earlier}\n{access}")
            # Two values are enough to keep, since a later write differs from one of them.
            accesses = kinds.pop(own, _Latest())
            if is_last:
                accesses.clear()
            for kind in [x for x in kinds if x[:3] == own[:3]][:-1]:
                del kinds[kind]
            kinds[own] = accesses
            accesses.add(access)


def _conflict(first: _Kind, second: _Kind) -> bool:
    """Tell whether accesses of two kinds race if nothing orders them."""
    if first == second or first[1] <= second[0] or second[1] <= first[0]:
        return False
    verbs = {first[2], second[2]}
    return "writes" in verbs or verbs == {"reads", "updates"}


def watch_only(written: Sequence[np.ndarray], arrays: Iterable[np.ndarray]) -> None:
    """Make read-only the arrays that share no memory with a written one, so none watches them."""
    for x in arrays:
        x.flags.writeable = any(x is each or np.may_share_memory(x, each) for each in written)


def check_accesses(entry: Entry, calls: Iterable[Sequence[object]]) -> None:
    """Run an entry on each list of arguments, where compiled code would not check its accesses."""
    typed = entry.typed()
    history = History("a race: two indices, which run in no order, share an element")

    def watch(array: Interpreted, index: Interpreted, verb: str, label: str) -> None:
        whole = array.base if isinstance(array, np.flatiter) else array
        if whole.flags.writeable and not isinstance(whole, Local):
            for address, element in elements(array, index):
                history.note(MemoryAccess(current, 0, verb, label), address, element)

    if not typed.has_arrays:
        return
    typed.program.accesses.watch = watch
    try:
        with np.errstate(all="ignore"):
            for i, args in enumerate(calls):
                current = Accessor(f"i = {i}")
                try:
                    entry.interpret(*args)
                except Raised:  # the compiled run reports it
                    continue
                except OutOfBounds as error:
                    error.args = (f"{current.name}: {error}",)
                    raise
    finally:
        typed.program.accesses.watch = None
