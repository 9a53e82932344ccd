"""Find races from the accesses to memory and from what orders them, whatever order they ran in."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..faults import OutOfBounds, Race
from .cuda_calls import Local
from .entry import Entry
from .scalars import Interpreted, Raised

# A vector clock: for a thread, or for a group of them, the time before which all its accesses are
# known to be done. Many threads may share one, so none is ever changed.
Clock = Mapping[object, int]
ATOMIC = "updates", "exchanges"
_WORD = 8


class Accessor:
    """A thread, or an index of a `ForRange`."""

    def __init__(self, name: str, groups: Sequence[object] = ()) -> None:
        self.name, self.keys = name, (self, *groups)
        self.clock: Clock = {}

    def follows(self, access: "Access") -> bool:
        """Tell whether an access comes before this thread's next one in every possible run."""
        clock, (other, time, *_) = self.clock, access
        return other is self or any(clock.get(key, 0) > time for key in other.keys)


class Access(NamedTuple):
    by: Accessor
    time: int
    verb: str  # "reads", "writes", or one of `ATOMIC`
    label: str  # the element and the line

    def __str__(self) -> str:
        return f"{self.by.name} {self.verb} {self.label}"


def elements(array: Interpreted, index: Interpreted) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the address of each element that an index selects, and a view of that element."""
    if isinstance(array, np.flatiter):
        array, index = array.base, np.unravel_index(index % len(array), array.base.shape)
    parts = index if isinstance(index, tuple) else (index,)
    view = np.asarray(array)[parts if ... in parts else (*parts, ...)]
    for element in (view[(*at, ...)] for at in np.ndindex(view.shape)) if view.ndim else [view]:
        yield element.ctypes.data, element


class History:
    """The accesses to some memory that a later one could still race with.

    Accesses of one kind never race with each other. A kind is a verb and a range of bytes, and for
    a write also the value. Each word of memory keeps each thread's last access of each kind.
    """

    def __init__(self, complaint: str) -> None:
        self._complaint = complaint
        self._words: dict[int, dict[tuple[int, int, str, bytes], dict[Accessor, Access]]] = {}

    def note(self, access: Access, start: int, element: np.ndarray) -> None:
        by, end = access.by, start + element.itemsize
        verb = "updates" if access.verb in ATOMIC else access.verb
        own = start, end, verb, element.tobytes() if verb == "writes" else b""
        for word in range(start // _WORD, -(-end // _WORD)):
            kinds = self._words.setdefault(word, {})
            for kind, accesses in kinds.items():
                if kind[0] < end and start < kind[1] and kind != own and not _commute(kind, own):
                    for earlier in accesses.values():
                        if not by.follows(earlier):
                            raise Race(f"{self._complaint}\n{earlier}\n{access}")
            # Two values are enough to keep, since a later write differs from one of them.
            accesses = kinds.pop(own, {})
            for kind in [x for x in kinds if x[:3] == own[:3]][:-1]:
                del kinds[kind]
            kinds[own], accesses[by] = accesses, access


def _commute(first: tuple[object, ...], second: tuple[object, ...]) -> bool:
    return first[2] == second[2] != "writes"


def check_accesses(entry: Entry, calls: Iterable[Sequence[object]]) -> None:
    """Run an entry on each list of arguments, where compiled code would not check its accesses."""
    typed = entry.typed()
    history = History("a race: two indices, which run in no order, share an element")

    def watch(array: Interpreted, index: Interpreted, verb: str, label: str) -> None:
        whole = array.base if isinstance(array, np.flatiter) else array
        if whole.flags.writeable and not isinstance(whole, Local):
            for address, element in elements(array, index):
                history.note(Access(current, 0, verb, label), address, element)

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
