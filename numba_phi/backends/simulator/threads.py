"""A simulated thread: where it is, what it waits for, and what it knows of other threads."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from .races import Accessor, Clock

WARP_SIZE = 32
Lanes = dict[int, Any]  # a value for each lane that takes part
Visits = dict[tuple[str, int | None], int]  # by a function's path and a basic block's label


class Thrown(Exception):
    """Carries an exception that the kernel's own code raises, which ends its thread."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Wait(NamedTuple):
    """What a thread yields when it needs others."""

    name: str  # of the function in `cuda`
    scope: str  # "grid", "block", "warp", or "active" for the lanes that are at the same place
    mask: int = 0  # of a warp's lanes
    result: Callable[[int, Lanes], Any] | None = None  # for a lane, from each lane's `value`
    value: Any = None
    orders: bool = True  # whether it orders the threads' accesses to memory


Steps = Generator[Wait | None, Any, Any]  # it yields None in each turn of a loop


def position(number: int, sizes: Sequence[int]) -> tuple[np.int32, ...]:
    """Return x, y and z from a linear index, in which x runs fastest."""
    x, y, _ = sizes
    return np.int32(number % x), np.int32(number // x % y), np.int32(number // (x * y))


def describe(number: int, sizes: Sequence[int]) -> str:
    """Name a thread or a block by as many coordinates as the launch has."""
    rank = next(k for k in (1, 2, 3) if math.prod(sizes[k:]) == 1)
    coordinates = ", ".join(map(str, position(number, sizes)[:rank]))
    return coordinates if rank == 1 else f"({coordinates})"


def joined(clocks: Iterable[Clock]) -> dict[object, int]:
    """Return the clock that knows all that these do."""
    result: dict[object, int] = {}
    for clock in {id(each): each for each in clocks}.values():
        result.update({key: time for key, time in clock.items() if time > result.get(key, 0)})
    return result


class Thread(Accessor):
    def __init__(self, block: Any, number: int, steps: Steps) -> None:
        """Make a thread of one of the scheduler's blocks."""
        super().__init__("", (block, block.grid))
        self.block, self.number, self.lane = block, number, number % WARP_SIZE
        self.index = block.grid.positions[number]
        self.steps: Steps | None = steps  # None once it has ended
        self.wait: Wait | None = None
        self.reply: Any = None
        self.path = ""  # names the chain of calls by which it last entered a function
        # In a checked launch, this counts its entries to each basic block.
        self.visits: Visits = defaultdict(int)
        self.visits_at_last_access: Visits = {}  # to memory that other threads can reach
        self.items = 0  # how many items its loops have taken from arrays
        self.locals: dict[object, np.ndarray] = {}
        self.released: Mapping[object, Clock] = {}  # what fences have covered, for each scope

    @property
    def name(self) -> str:
        return f"thread {describe(self.number, self.block.grid.block_dim)} of {self.block.name}"

    def frames(self) -> Iterator[FrameType]:
        """Yield the frame of the kernel, and those of the device functions that it is in."""
        steps: Any = self.steps
        while steps is not None:
            yield steps.gi_frame
            steps = steps.gi_yieldfrom


class _Running(threading.local):
    thread: Thread = None  # type: ignore[assignment]


running = _Running()
