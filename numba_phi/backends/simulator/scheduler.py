"""Run the threads of a launch in turns, on one Python thread, and let them meet at barriers.

Each run takes the same turns. Threads that can never meet raise a `KernelError`.
"""

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ...compiler.compile_errors import place
from ...compiler.faults import KernelError, OutOfBounds, Race
from ..gpu.arguments import Config
from .memory import FILLER, Checker, Scratch, allocate
from .threads import WARP_SIZE, Steps, Thread, Wait, describe, joined, position, running

SHARED_BYTES = 227 << 10  # as on an H100
_TURNS = 100  # of its loops, after which a thread lets the others run
_MEETINGS = 100  # of its threads, after which a block does


def _advance(thread: Thread, steps: Steps) -> None:
    """Run a thread until it waits, ends or has had its turns."""
    running.thread, reply, thread.reply = thread, thread.reply, None
    try:
        for _ in range(_TURNS):
            if wait := steps.send(reply):
                thread.wait = wait
                return
            reply = None
    except StopIteration:
        thread.steps = None
    except OutOfBounds as error:
        error.args = (f"{thread.name}: {error}",)
        raise
    except Exception as error:
        if not isinstance(error, KernelError):
            error.add_note(f"in {thread.name}")
        raise


def _where(thread: Thread) -> list[tuple[object, int]]:
    return [(frame.f_code, frame.f_lasti) for frame in thread.frames()]


def _doing(thread: Thread) -> str:
    lines = [place(frame.f_globals[".function"], frame.f_lineno) for frame in thread.frames()]
    action = f"waits at {thread.wait.name}" if thread.wait else "loops"
    if thread.wait and thread.wait.scope == "warp":
        action += f" with the mask {thread.wait.mask:#010x}"
    return "\n".join([f"{thread.name} {action}", *lines])


def _missed(waiting: Thread, other: str) -> KernelError:
    return KernelError(f"some live threads do not reach a barrier\n{_doing(waiting)}\n{other}")


def from_absent_lane(lane: int, dtype: np.dtype) -> np.generic:
    """Return what the running thread's shuffle reads from a lane that takes no part."""
    checker = running.thread.block.grid.checker
    if checker and not checker.absent_lane:
        checker.absent_lane = KernelError(
            f"the results depend on shuffles from lanes that take no part, such as lane {lane}\n"
            + _doing(running.thread)
        )
    return np.full(8, checker.filler if checker else FILLER, np.uint8).view(dtype)[0]


def _check_none_went_around(waiting: Thread, others: Sequence[Thread]) -> None:
    """Raise if a thread has already run code that lies beyond the waiting one's barrier.

    A thread that ended before that code is no longer live, and a GPU does not wait for it.
    """
    places = [
        (frame.f_globals[".source"], frame.f_locals[".path"], frame.f_locals[".block"])
        for frame in waiting.frames()
    ]
    loops = [[(path, x) for x in source.loops(label)] for source, path, label in places]
    # A live thread is at the same barrier, so it can only have gone around in an earlier turn.
    turns = {key: waiting.visits[key] for key in itertools.chain(*loops)}
    others = [x for x in others if not x.steps or any(x.visits[k] != turns[k] for k in turns)]
    for depth, (source, path, label) in enumerate(places if others else ()):
        for key in ((path, x) for x in source.ahead(label, depth > 0, any(loops[: depth + 1]))):
            visits = waiting.visits[key]
            for other in others:
                if other.visits[key] > visits:
                    raise _missed(waiting, f"{other.name} went around it")
                if other.visits[key] < visits and other.steps:
                    raise _missed(other, f"{waiting.name} went around it")


def _share_fences(threads: Sequence[Thread]) -> None:
    """After a barrier, any thread's atomic passes on what the others' fences have covered."""
    scopes = {scope for each in threads for scope in each.released}
    released = {scope: joined(x.released.get(scope, {}) for x in threads) for scope in scopes}
    for each in threads:
        each.released = released


def _meet_at_barrier(threads: Sequence[Thread], group: "Block | ThreadGrid") -> None:
    """Release all the live threads of a block or a grid, which all wait at some barrier."""
    live = [each for each in threads if each.steps]
    where = _where(live[0])
    for each in live:
        if _where(each) != where:
            raise _missed(live[0], _doing(each))
    _check_none_went_around(live[0], threads)
    _share_fences(threads)
    clock = joined(each.clock for each in threads)
    clock = {key: time for key, time in clock.items() if group not in getattr(key, "keys", ())}
    clock[group] = live[0].block.grid.tick()
    wait, values = _wait_of(live[0]), dict(enumerate(_wait_of(each).value for each in live))
    reply = wait.result and wait.result(0, values)
    for each in live:
        each.wait, each.reply, each.clock = None, reply, clock


def _wait_of(thread: Thread) -> Wait:
    assert thread.wait
    return thread.wait


def _meet_in_warp(lanes: Sequence[Thread]) -> None:
    """Release each group of a warp's lanes that is complete."""
    groups: dict[tuple[object, ...], list[Thread]] = defaultdict(list)
    for each in lanes:
        if each.wait and each.wait.scope == "warp":
            groups[each.wait.name, each.wait.mask].append(each)
        elif each.wait and each.wait.scope == "active":
            groups[tuple(_where(each))].append(each)
    for group in groups.values():
        wait = _wait_of(group[0])
        if wait.scope == "warp":
            for each in group:
                if not wait.mask >> each.lane & 1:
                    raise KernelError(f"a mask leaves out its own thread\n{_doing(each)}")
            named = [each for each in lanes if wait.mask >> each.lane & 1]
            ended = [each for each in named if not each.steps]
            if len(group) + len(ended) < len(named):
                continue
            if ended:
                _check_none_went_around(group[0], ended)
        values = {each.lane: _wait_of(each).value for each in group}
        if wait.orders:
            _share_fences(named)
            clock = joined(each.clock for each in named)
            clock.update(dict.fromkeys(named, group[0].block.grid.tick()))
        for each in group:
            running.thread = each
            each.reply = wait.result and wait.result(each.lane, values)
            each.wait, each.clock = None, clock if wait.orders else each.clock


class Block:
    def __init__(self, grid: "ThreadGrid", number: int, start: Callable[[], Steps]) -> None:
        self.grid, self.index = grid, position(number, grid.grid_dim)
        self.name = f"block {describe(number, grid.grid_dim)}"
        self.dynamic = allocate("shared", grid.dynamic_bytes)
        self.static: dict[object, Scratch] = {}
        self.threads = [Thread(self, k, start()) for k in range(math.prod(grid.block_dim))]

    def live(self) -> list[Thread]:
        return [each for each in self.threads if each.steps]

    def advance(self) -> None:
        """Run until the block ends, waits for the grid, or has had its turns."""
        for _ in range(_MEETINGS):
            for each in self.threads[:: self.grid.direction]:
                if each.steps and not each.wait:
                    _advance(each, each.steps)
            live = self.live()
            scopes = {each.wait and each.wait.scope for each in live}
            if scopes <= {"grid"}:
                return
            if scopes == {"block"}:
                _meet_at_barrier(self.threads, self)
            for first in range(0, len(self.threads), WARP_SIZE):
                _meet_in_warp(self.threads[first : first + WARP_SIZE])
            if all(each.wait for each in live):
                raise _stuck(live)
            if None in scopes:
                return


def _stuck(live: Sequence[Thread]) -> KernelError:
    """Report threads that can go no further, by two that are at different places if there are."""
    first = next((each for each in live if each.wait), None)
    if first is None:
        return KernelError(f"the kernel never ends\n{_doing(live[0])}")
    own = _where(first), _wait_of(first).mask
    other = next((x for x in live if (_where(x), x.wait and x.wait.mask) != own), live[-1])
    return _missed(first, _doing(other))


class ThreadGrid:
    """One launch. A block starts when the one before it has ended, or has had its turns."""

    def __init__(
        self, name: str, config: Config, written: Sequence[np.ndarray], checker: Checker | None
    ) -> None:
        self.name, self.checker, self._written = name, checker, written
        self.grid_dim, self.block_dim, self.dynamic_bytes = config[:3], config[3:6], config[6]
        self.time, self.direction = 0, -1 if checker and checker.is_backwards else 1

    def tick(self) -> int:
        """Return a time that is later than all accesses so far, and no later than any to come."""
        self.time += 1
        return self.time

    def run(self, start: Callable[[], Steps]) -> None:
        outer = running.thread  # a signal's handler may launch too
        try:
            with np.errstate(all="ignore"):
                for _ in self._rounds(start):
                    if self.checker and self.checker.unwritten:
                        raise self.checker.unwritten
        except KernelError as error:
            if self.checker and self.checker.unwritten and not isinstance(error, Race):
                raise self.checker.unwritten from None
            raise
        finally:
            running.thread = outer

    def _rounds(self, start: Callable[[], Steps]) -> Iterator[None]:
        numbers, states = iter(range(math.prod(self.grid_dim))[:: self.direction]), set()
        blocks: list[Block] = []
        ended = None
        while blocks or operator.length_hint(numbers):
            blocks += [Block(self, k, start) for k in itertools.islice(numbers, 1)]
            for block in blocks:
                block.advance()
                yield
            ended = ended or next((block for block in blocks if not block.live()), None)
            blocks = [block for block in blocks if block.live()]
            if not blocks or operator.length_hint(numbers):
                continue
            live = [each for block in blocks for each in block.live()]
            if all(each.wait and each.wait.scope == "grid" for each in live):
                if ended:  # a GPU counts the blocks that arrive, and so would wait for ever
                    raise _missed(live[0], f"{ended.name} has ended")
                _meet_at_barrier([each for block in blocks for each in block.threads], self)
            elif (state := hash(tuple(self._state(blocks)))) in states:
                raise _stuck(live)
            else:
                states.add(state)

    def _state(self, blocks: Sequence[Block]) -> Iterator[object]:
        """Yield all that decides what happens next. If it ever comes again, nothing will end."""
        yield from (array.tobytes() for array in self._written)
        for block in blocks:
            yield from (array.tobytes() for array in (block.dynamic, *block.static.values()))
            for thread in block.live():
                yield from (thread.number, thread.items, _frozen(thread.reply))
                yield from (array.tobytes() for array in thread.locals.values())
                for frame in thread.frames():
                    yield frame.f_lasti, *map(_frozen, frame.f_locals.values())


def _frozen(value: object) -> object:
    if isinstance(value, tuple):
        return tuple(map(_frozen, value))
    if isinstance(value, np.generic):
        return value.tobytes()
    if isinstance(value, np.ndarray):
        return value.ctypes.data, value.shape
    if isinstance(value, Iterator):
        return operator.length_hint(value)
    return repr(value) if isinstance(value, int | float) else None
