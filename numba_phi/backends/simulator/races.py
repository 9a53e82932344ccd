"""Find races from the accesses to memory and from what orders them, whatever order they ran in."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...compiler.body.cuda_calls import Local
from ...compiler.body.entry import Entry
from ...compiler.faults import OutOfBounds, Race
from ...compiler.rules.scalars import Interpreted, Raised
from .cards import H100
from .findings import Findings, Spot
from .session import Session, current_session

# A vector clock: for a thread, or for a group of them, the time before which all its accesses are
# known to be done. Many threads may share one, so none is ever changed.
Clock = Mapping[object, int]
ATOMIC = "updates", "exchanges", "masks"  # the second sets all bits, and the third some of them
STORES = "writes", "keeps"  # the second stores the bytes that were already there
_WORD = 8


class Accessor:
    """A thread, or an index of a `ForRange`."""

    def __init__(self, name: str, groups: Sequence[object] = ()) -> None:
        self._name, self.keys = name, (self, *groups)
        self.clock: Clock = {}

    @property
    def name(self) -> str:
        return self._name


class MemoryAccess(NamedTuple):
    by: Accessor
    time: int
    verb: str  # one of `STORES` or `ATOMIC`, "reads", or "guesses", a read that a swap will verify
    label: str  # the element and the line

    def precedes(self, clock: Clock) -> bool:
        """Tell whether a thread with this clock comes after the access in every possible run."""
        return any(clock.get(key, 0) > self.time for key in self.by.keys)

    @property
    def spot(self) -> Spot:
        element, _, place = self.label.partition("\n")
        return element.partition("[")[0], place

    def __str__(self) -> str:
        verb = {"keeps": "writes", "masks": "updates"}.get(self.verb, self.verb)
        return f"{self.by.name} {verb} {self.label}"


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


class _Kind(NamedTuple):
    """Accesses of one kind never race with each other."""

    start: int
    end: int
    verb: str
    spot: Spot
    value: bytes  # what was read or stored, or nothing for an atomic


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

    Each word of memory keeps each thread's last access of each kind.
    """

    def __init__(self, complaint: str, findings: Findings) -> None:
        self._complaint, self._findings = complaint, findings
        self._words: dict[int, dict[_Kind, _Latest]] = {}
        self._authors: dict[tuple[int, int], set[Accessor]] = {}  # who stored the present value

    def note(self, access: MemoryAccess, start: int, value: bytes, is_last: bool = False) -> None:
        """Check an access and keep it. If it `is_last`, it follows all others of its kind."""
        end, verb = start + len(value), access.verb
        if verb in ATOMIC:
            verb, value = "updates", b""
            self._authors.pop((start, end), None)
        elif verb == "writes":
            self._authors[start, end] = {access.by}
        elif verb == "keeps":
            self._authors.setdefault((start, end), set()).add(access.by)
        own = _Kind(start, end, verb, access.spot, value)
        for word in range(start // _WORD, -(-end // _WORD)):
            kinds = self._words.setdefault(word, {})
            for kind, accesses in kinds.items():
                if self._may_race(kind, own, access.by) and (
                    other := accesses.unordered(access.by)
                ):
                    race = Race(f"{self._complaint}\n{other}\n{access}")
                    self._findings.add_race(race, kind.spot, own.spot)
            accesses = kinds.pop(own, _Latest())
            if not accesses:
                # Two values are enough to keep, since a later one differs from one of them.
                for kind in [x for x in kinds if x[:4] == own[:4]][:-1]:
                    del kinds[kind]
            elif is_last:
                accesses.clear()
            kinds[own] = accesses
            accesses.add(access)

    def _may_race(self, old: _Kind, new: _Kind, by: Accessor) -> bool:
        """Tell whether two kinds make a race that is still unknown, if nothing orders them."""
        if old.verb == new.verb and new.verb not in STORES:
            return False
        start, end = max(old.start, new.start), min(old.end, new.end)
        verbs = {old.verb, new.verb}
        if start >= end or verbs in ({"guesses", "reads"}, {"guesses", "updates"}):
            return False
        first, second = (x.value[start - x.start : end - x.start] for x in (old, new))
        if "updates" not in verbs and first == second:
            # A read of what another thread has changed is safe if the reader stored that too.
            is_own = new.verb != "writes" and by in self._authors.get(new[:2], ())
            if "writes" not in verbs or verbs <= {*STORES} or is_own:
                return False
        return not self._findings.is_settled(old.spot, new.spot)


def watch_only(written: Sequence[np.ndarray], arrays: Iterable[np.ndarray]) -> None:
    """Make read-only the arrays that share no memory with a written one, so none watches them."""
    for x in arrays:
        x.flags.writeable = any(x is each or np.may_share_memory(x, each) for each in written)


def check_accesses(entry: Entry, calls: Iterable[Sequence[object]]) -> None:
    """Run an entry on each list of arguments, where compiled code would not check its accesses.

    An index out of bounds always raises, even if the session knows of it, since compiled code
    must not run next.
    """
    typed, outer = entry.typed(), current_session()
    session = outer or Session(H100, Findings("check"), is_checking=True)
    original, watched, stray = typed.function.original, 0, None
    history = History(
        "a race: two indices, which run in no order, share an element", session.findings
    )

    def watch(array: Interpreted, index: Interpreted, verb: str, label: str) -> None:
        nonlocal watched
        whole = array.base if isinstance(array, np.flatiter) else array
        if whole.flags.writeable and not isinstance(whole, Local):
            for address, element in elements(array, index):
                history.note(MemoryAccess(current, 0, verb, label), address, element.tobytes())
                watched += 1

    if not typed.has_arrays:
        return
    allowance = session.allowance(original.__code__, None)
    typed.program.accesses.watch = watch
    try:
        with np.errstate(all="ignore"):
            for i, args in enumerate(calls):
                if (watched := max(watched, i)) >= allowance:
                    break
                current = Accessor(f"i = {i}")
                try:
                    entry.interpret(*args)
                except Raised:  # the compiled run reports it
                    continue
                except OutOfBounds as error:
                    error.args = (f"{current.name}: {error}",)
                    session.findings.add(error)
                    stray = stray or error
    finally:
        typed.program.accesses.watch = None
        session.charge(original.__code__, original.__name__, allowance, watched)
    if not outer:
        session.findings.raise_all()
    if stray:
        raise stray
