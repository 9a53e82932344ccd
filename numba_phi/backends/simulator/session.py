"""What simulated launches run under: a card, and for checks a list of findings and a budget."""

import contextlib
import math
from collections import Counter
from collections.abc import Hashable, Iterator
from contextvars import ContextVar

from .cards import H100, Card
from .findings import Findings, current_test

ACCESSES_PER_TEST = 200_000  # that are watched for each kernel
ACCESSES_OF_A_NEW_LAUNCH = 20_000  # beyond those, for a grid, a block and types that are new
_LEAST_CHARGE = 2_000  # for a launch, which bounds the number of small ones


class Session:
    def __init__(
        self, card: Card, findings: Findings, is_checking: bool, has_budget: bool = False
    ) -> None:
        self.card, self.findings, self.is_checking = card, findings, is_checking
        self.has_budget = has_budget
        self.compiled: set[Hashable] = set()  # the kernels that a GPU's compiler has been given
        self._test, self._spent = "", Counter[Hashable]()
        self._met: set[Hashable] = set()

    def allowance(self, kernel: Hashable, launch: Hashable) -> float:
        """Return how many accesses of a launch may be watched."""
        if not (self.is_checking and self.has_budget):
            return math.inf if self.is_checking else 0
        if self._test != (test := current_test()):
            self._test, self._spent = test, Counter()
        is_new = (kernel, launch) not in self._met
        self._met.add((kernel, launch))
        return max(ACCESSES_PER_TEST - self._spent[kernel], ACCESSES_OF_A_NEW_LAUNCH * is_new)

    def charge(self, kernel: Hashable, name: str, allowance: float, watched: int) -> None:
        """Record a launch. It was cut short if it came to the end of its allowance."""
        self._spent[kernel] += max(watched, _LEAST_CHARGE)
        extent = "in full" if watched < allowance else "in part" if allowance else "not at all"
        self.findings.count_launch(extent)
        if self.is_checking and extent != "in full":
            fate = "checked only in part" if allowance else "not checked"
            self.findings.skip(f"{name} used up its budget, so a launch was {fate}")


_of_this_call: ContextVar[Session | None] = ContextVar("numba_phi_session", default=None)
_of_the_process: list[Session] = []


def current_session() -> Session | None:
    return _of_this_call.get() or (_of_the_process[-1] if _of_the_process else None)


def current_card() -> Card:
    session = current_session()
    return session.card if session else H100


def is_simulating() -> bool:
    """Tell whether the simulator stands in for the GPU, as inside `phi.testing.simulate`."""
    return bool(_of_the_process)


@contextlib.contextmanager
def for_this_call(session: Session) -> Iterator[None]:
    token = _of_this_call.set(session)
    try:
        yield
    finally:
        _of_this_call.reset(token)


@contextlib.contextmanager
def for_the_process(session: Session) -> Iterator[None]:
    _of_the_process.append(session)
    try:
        yield
    finally:
        _of_the_process.remove(session)
