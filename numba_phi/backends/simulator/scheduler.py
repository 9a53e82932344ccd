"""Run the threads of a launch in turns, on one Python thread, and let them meet at barriers.

Each run takes the same turns. Threads that can never meet raise a `KernelError`. So does a fault
that a GPU may run past, unless the launch has a list of findings to put it in.
"""

import functools
import itertools
import math
import operator
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ...compiler.compile_errors import place
from ...compiler.faults import KernelError
from ..gpu.arguments import Config
from .findings import Findings
from .memory import FILLER, Checker, Scratch, allocate
from .threads import WARP_SIZE, Steps, Thread, Thrown, Wait, describe, joined, position, running

_TURNS = 100  # of its loops, after which a thread lets the others run
_MEETINGS = 100  # of its threads, after which a block does
_ROUNDS_BETWEEN_STATES = 64  # since it is slow to look for a state that came before
_TRIAL_SECONDS, _MOST_SECONDS = 5, 3600  # after the first, a launch's whole time is estimated
_ROUNDS_ON_GARBAGE = 1000  # after which a launch that has read a meaningless value is stopped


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
    except Thrown as thrown:
        thread.steps = None
        thread.block.grid.on_raise(thrown.error.with_traceback(thrown.__traceback__), thread)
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


def _went_around(waiting: Thread, others: Sequence[Thread]) -> KernelError | None:
    """Look for a thread that has already run code that lies beyond the waiting one's barrier.

    A GPU does not wait for a thread that has ended, so that one is at fault only if it touched
    memory beyond the barrier. In a loop, though, all of a block's threads must take each barrier.
    """
    places = [
        (frame.f_globals[".source"], frame.f_locals[".path"], frame.f_locals[".block"])
        for frame in waiting.frames()
    ]
    loops = [[(path, x) for x in source.loops(label)] for source, path, label in places]
    is_strict = any(loops) and _wait_of(waiting).scope != "warp"
    # A live thread is at the same barrier, so it can only have gone around in an earlier turn.
    turns = {key: waiting.visits[key] for key in itertools.chain(*loops)}
    others = [x for x in others if not x.steps or any(x.visits[k] != turns[k] for k in turns)]
    for depth, (source, path, label) in enumerate(places if others else ()):
        for key in ((path, x) for x in source.ahead(label, depth > 0, any(loops[: depth + 1]))):
            visits = waiting.visits[key]
            for other in others:
                theirs = other.visits if other.steps or is_strict else other.visits_at_last_access
                if theirs.get(key, 0) > visits:
                    return _missed(waiting, f"{other.name} went around it")
                if other.visits[key] < visits and other.steps:
                    return _missed(other, f"{waiting.name} went around it")
    return None


def _check_none_went_around(waiting: Thread, others: Sequence[Thread]) -> None:
    grid = waiting.block.grid
    if grid.checker and not grid.checker.is_spent and (error := _went_around(waiting, others)):
        grid.report(error)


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
    if elsewhere := next((each for each in live if _where(each) != where), None):
        live[0].block.grid.report(_missed(live[0], _doing(elsewhere)))
    else:
        _check_none_went_around(live[0], threads)
    _share_fences(threads)
    clock = joined(each.clock for each in threads)
    clock = {key: time for key, time in clock.items() if group not in getattr(key, "keys", ())}
    clock[group] = live[0].block.grid.tick()
    values = {k: _wait_of(each).value or 0 for k, each in enumerate(live)}
    replies = {x: x and x(0, values) for x in {_wait_of(each).result for each in live}}
    for each in live:
        each.wait, each.reply, each.clock = None, replies[_wait_of(each).result], clock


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
            if outside := [each for each in group if not wait.mask >> each.lane & 1]:
                error = KernelError(f"a mask leaves out its own thread\n{_doing(outside[0])}")
                outside[0].block.grid.report(error)
            named = [each for each in lanes if wait.mask >> each.lane & 1] + outside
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
        self.grid, self.number, self.index = grid, number, position(number, grid.grid_dim)
        self.dynamic = allocate("shared", grid.dynamic_bytes)
        self.static: dict[object, Scratch] = {}
        self.threads = [Thread(self, k, start()) for k in range(math.prod(grid.block_dim))]

    @property
    def name(self) -> str:
        return f"block {describe(self.number, self.grid.grid_dim)}"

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
                continue
            for first in range(0, len(self.threads), WARP_SIZE) if scopes != {None} else ():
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


@functools.lru_cache(maxsize=16)
def _positions(sizes: Config) -> list[tuple[np.int32, ...]]:
    return [position(number, sizes) for number in range(math.prod(sizes))]


class ThreadGrid:
    """One launch. A block starts when the one before it has ended, or has had its turns."""

    def __init__(
        self,
        name: str,
        config: Config,
        written: Sequence[np.ndarray],
        on_raise: Callable[[Exception, Thread], None],
        findings: Findings | None = None,
        checker: Checker | None = None,
        is_quiet: bool = False,
    ) -> None:
        """A launch that `is_quiet` repeats another, and so prints nothing."""
        self.name, self.checker, self._written = name, checker, written
        self.on_raise, self._findings, self.is_quiet = on_raise, findings, is_quiet
        self.grid_dim, self.block_dim, self.dynamic_bytes = config[:3], config[3:6], config[6]
        self.positions = _positions(self.block_dim)
        self.time, self.direction = 0, -1 if checker and checker.is_backwards else 1
        self.has_strayed = False  # outside an array

    def report(self, error: KernelError) -> None:
        """Tell of a fault that a GPU may run past."""
        if self._findings is None:
            raise error
        self._findings.add(error)

    def tick(self) -> int:
        """Return a time that is later than all accesses so far, and no later than any to come."""
        self.time += 1
        return self.time

    def run(self, start: Callable[[], Steps]) -> None:
        outer = running.thread  # a signal's handler may launch too
        try:
            with np.errstate(all="ignore"):
                self._run(start)
        finally:
            running.thread = outer
            if self.checker:
                self.checker.finish()

    def _run(self, start: Callable[[], Steps]) -> None:
        order = range(math.prod(self.grid_dim))[:: self.direction]
        numbers, left, states = iter(order), len(order), set()
        blocks: list[Block] = []
        ended, rounds, began, is_tried = None, 0, time.thread_time(), False
        while blocks or left:
            if not is_tried and left and (spent := time.thread_time() - began) > _TRIAL_SECONDS:
                estimate = spent / max(len(order) - left, 1) * left
                if is_tried := estimate > _MOST_SECONDS:
                    blocks.append(late := Block(self, order[-1 - left // 8], start))
                    self._refuse_if_slow(late, left, estimate)
                    numbers, left = filter(late.number.__ne__, numbers), left - 1
            if left:
                blocks.append(Block(self, next(numbers), start))
                left -= 1
            for block in blocks:
                block.advance()
            ended = ended or next((block for block in blocks if not block.live()), None)
            blocks = [block for block in blocks if block.live()]
            if not blocks or left:
                continue
            live = [each for block in blocks for each in block.live()]
            if all(each.wait and each.wait.scope == "grid" for each in live):
                if ended:  # a GPU counts the blocks that arrive, and so would wait for ever
                    raise _missed(live[0], f"{ended.name} has ended")
                _meet_at_barrier([each for block in blocks for each in block.threads], self)
            elif (rounds := rounds + 1) % _ROUNDS_BETWEEN_STATES == 0:
                if (state := hash(tuple(self._state(blocks)))) in states:
                    raise _stuck(live)
                states.add(state)
                is_lost = self.has_strayed or (self.checker and self.checker.has_read_garbage)
                if is_lost and rounds > _ROUNDS_ON_GARBAGE:
                    reason = "the kernel was stopped, since it loops on after a bad access"
                    raise KernelError(f"{reason}\n{_doing(live[0])}")

    def _refuse_if_slow(self, late: Block, left: int, estimate: float) -> None:
        """Time a late block too, since the first ones may be the only ones with work to do."""
        began = time.thread_time()
        late.advance()
        if (seconds := min((time.thread_time() - began) * left, estimate)) > _MOST_SECONDS:
            raise ValueError(
                f"{self.name}: the simulator has no time for so large a launch: it would take "
                f"{seconds / 3600:.1f} hours or more, and the limit is one. Use smaller arrays"
            )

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
