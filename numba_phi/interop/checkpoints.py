"""Give a function that a framework recomputes the random states that it drew the first time.

A framework restores only its own generators. So we read the frames of its checkpoints, where both
passes hold the same object, and keep the states in that object.
"""

import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, TypeVar

AnyState = TypeVar("AnyState")
# A checkpoint's object, and what tells its recomputations apart or else None in its forward pass.
Checkpoint = tuple[object, object]
_LOG = "numba_phi_log"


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


def has_drawn(holder: object) -> bool:
    return _LOG in vars(holder)


def repeatably(
    checkpoints: Iterable[Checkpoint],
    generator: object,
    draw: Callable[[], AnyState],
    is_restored: bool = False,
) -> AnyState:
    """Draw from a generator, unless a checkpoint is recomputing what it gave before."""
    recording, logged = [], None
    for holder, replay in checkpoints:
        log = vars(holder).setdefault(_LOG, _Log())
        if replay is not None:
            logged = next(log.replays.setdefault(replay, itertools.cycle(log.drawn)), None)
            break
        recording.append(log)
    # A generator that the function has made anew, or the framework has restored, must move again.
    if not logged or logged[0] is not generator or is_restored:
        fresh = draw()
    state = logged[1] if logged else fresh
    for log in recording:
        log.drawn.append((generator, state))
    return state


def _paddles() -> Iterator[Checkpoint]:
    """Paddle recomputes a whole function each time, so one cycle through its states serves."""
    for frame in frames_of("paddle.distributed.fleet.recompute"):
        name, known = frame.f_code.co_name, frame.f_locals
        if (holder := known.get("ctx", known.get("storage"))) is not None:
            yield holder, 0 if name in ("backward", "unpack") else None


def beside_paddle(generator: object, draw: Callable[[], AnyState]) -> AnyState:
    return repeatably(_paddles(), generator, draw)
