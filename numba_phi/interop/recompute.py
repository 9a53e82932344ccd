"""Give a function that a framework recomputes the random states that it drew the first time.

A framework restores only its own generators. So we read the frames of its checkpoints, where both
passes hold the same object, and keep the states in that object. Any other recomputation has to
restore its generators itself, and we check that it did.
"""

import inspect
import itertools
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from types import FrameType
from typing import Any, TypeVar

from ..core.generator import State

AnyState = TypeVar("AnyState")
# A checkpoint's object, and what tells its recomputations apart or else None in its forward pass.
Checkpoint = tuple[object, object]
_LOG = "numba_phi_log"
_LIBRARIES = "numba_phi.", "torch.", "paddle."
_REMEMBERED = 1 << 16  # states


class _Log:
    def __init__(self) -> None:
        self.drawn: list[tuple[object, Any]] = []  # each state, after its generator
        self.replays: dict[object, Iterator[tuple[object, Any]]] = {}


def frames_of(prefix: str) -> Iterator[FrameType]:
    """Yield the frames around this call whose module's name starts so, innermost first."""
    frame: FrameType | None = inspect.currentframe()
    while frame := frame and frame.f_back:
        if str(frame.f_globals.get("__name__")).startswith(prefix):
            yield frame


def _caller() -> Hashable:
    """Name the user's function that is drawing. The code of a compiled graph has no module."""
    frame: FrameType | None = inspect.currentframe()
    while frame := frame and frame.f_back:
        if (module := frame.f_globals.get("__name__")) and not module.startswith(_LIBRARIES):
            return frame.f_code.co_filename, frame.f_code.co_name
    return None


class _History:
    """The latest states that were drawn in what may be recomputed, and who drew them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._callers: set[Hashable] = set()
        self._seeds: OrderedDict[State, Hashable] = OrderedDict()  # of each state's generator
        self._awaited: set[State] = set()  # by a backward pass that has yet to come

    def add(self, state: State, seed: Hashable = None, is_awaited: bool = False) -> None:
        """Note a forward pass's state. `seed` is that of a generator whose states lack it."""
        seeds, seed = self._seeds, state[0] if seed is None else seed
        self._callers.add(_caller())
        with self._lock:
            if state in seeds:  # its generator was set back, so what that gave later is void
                seed = seeds[state]
                later = itertools.takewhile(state.__ne__, reversed(seeds))
                for each in [x for x in later if seeds[x] == seed and x not in self._awaited]:
                    del seeds[each]
                del seeds[state]
            seeds[state] = seed
            if is_awaited:
                self._awaited.add(state)
            if len(seeds) > _REMEMBERED:
                self._awaited.discard(seeds.popitem(last=False)[0])

    def check(self, state: State) -> None:
        """Refuse a new state to a recomputation."""
        self._awaited.discard(state)
        if state not in self._seeds and _caller() in self._callers:
            raise RuntimeError(
                "numba_phi: a function that is recomputed in a backward pass would get other "
                "random numbers than in its forward pass, and so a wrong gradient. Restore the "
                "generator's state before you recompute, or use the framework's own checkpoint. "
                "For new noise in a backward pass, draw it with gradients turned off"
            )


history = _History()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=history.__init__)  # type: ignore[misc]


def repeatably(
    checkpoints: Iterable[Checkpoint],
    generator: object,
    draw: Callable[[], AnyState],
    watch: Callable[[State], None] | None,
    is_restored: bool,
) -> AnyState:
    """Draw from a generator, unless a checkpoint is recomputing what it gave before.

    `watch` is a method of `history`, which gets any state that no checkpoint has repeated.
    """
    recording, logged = [], None
    for holder, replay in checkpoints:
        log = vars(holder).setdefault(_LOG, _Log())
        if replay is not None:
            logged = next(log.replays.setdefault(replay, itertools.cycle(log.drawn)), None)
            if not logged:
                raise RuntimeError(
                    "numba_phi: a checkpoint's recomputation draws random numbers, but its forward "
                    "pass was not seen to: the two differ, or this kind of checkpoint is unknown"
                )
            break
        recording.append(log)
    # A generator that the function has made anew, or the framework has restored, must move again.
    if not logged or logged[0] is not generator or is_restored:
        fresh = draw()
    state: Any = logged[1] if logged else fresh
    for log in recording:
        log.drawn.append((generator, state))
    if watch and not logged and type(state) is tuple:  # a key's words may be on a device
        watch(state)
    return state
