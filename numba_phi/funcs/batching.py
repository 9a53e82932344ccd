"""`JoinedLaunch`: many launches of loops as one, whose threads read their arguments from a table.

Each launch takes some blocks. The table has each launch's first block, and then a row for each: the
number of its loop, its size, the indices of one thread, and a word for each of its values. Last
comes a guide, which names the launch at evenly spaced blocks, so that most blocks need no search.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..backends.simulator.target import SIMULATOR
from ..compiler.aliases import Number, Ptr
from ..compiler.binding import from_words
from ..compiler.launch import Constant, Grid, Launch, PointerType, Target, Tree, leaves, map_leaves
from ..compiler.primitives.memory import load
from ..compiler.tracing import branch, call, loop, smaller
from ..core.context import DeviceContext, flatten
from ..core.dtypes import INT64
from .indexing import ceil_div, segment_of

MAX_LOOPS = 8  # that one kernel holds, which bounds its time to compile
_HEAD = 3
_GPU_REPEATS = 4  # over which a thread spreads the search for its row
_CPU_ELEMENTS = 4096
_GUIDES = 2  # for each launch, at most


@dataclass(frozen=True)
class Blank:
    """Stands for a value that each call brings."""

    source: str  # "addresses" or "scalars"
    place: int  # among those of its own launch


class Held(NamedTuple):
    """A launch that has not run, with the types of its arguments."""

    launch: Launch
    grid: Grid
    values: Sequence[Number | Blank]


class HoldingContext(DeviceContext):
    """Keeps the launch that it is given, which must have no shared memory."""

    held: Held | None = None

    def launch(self, launch: Launch, grid: Grid) -> None:
        values: list[Any] = []
        types = flatten(launch.args, values, self.target is SIMULATOR)
        self.held = Held(launch._replace(args=types), grid, values)


def _run(i: int, table: Ptr, count: int, width: int, shift: int, bits: int, loops: Tree) -> None:
    block = i >> bits
    guide = count * (1 + width) + (block >> shift)
    k = call(segment_of, table, load(table, guide), load(table, guide + 1) + 1, block)
    row = count + k * width
    which, size, repeats = (load(table, row + j) for j in range(_HEAD))
    first = ((block - load(table, k)) * repeats << bits) + (i & (1 << bits) - 1)

    def run(body: Any, types: Tree) -> None:
        args = from_words(table, row + _HEAD, types)
        loop(first, smaller(size, first + (repeats << bits)), 1 << bits, lambda j: body(j, *args))

    for number, each in enumerate(loops):
        branch(which == number, lambda each=each: run(*each))  # type: ignore[misc]


def _dtypes(types: Tree, has_bounds: bool) -> list[np.dtype]:
    """Return the dtype of each value that arguments of these types take."""
    found = []
    for leaf in (x for x in leaves(types) if not isinstance(x, Constant)):
        if isinstance(leaf, PointerType):
            found += [INT64] * (3 if has_bounds else 1)
        else:
            found += [np.finfo(leaf.dtype).dtype] * 2 if leaf.dtype.kind == "c" else [leaf.dtype]
    return found


class JoinedLaunch:
    """Launches that have at most `MAX_LOOPS` different loops."""

    def __init__(
        self, target: Target, launches: Sequence[Held], places: Sequence[dict[str, Sequence[int]]]
    ) -> None:
        """`places` tells for each launch where its blanks are among a call's values."""
        self._bits = 2 if target is SIMULATOR else 8 if target.is_cuda else 0
        count, width = len(launches), _HEAD + max(len(x.values) for x in launches)
        self._table = np.zeros(count * (1 + width), INT64)
        loops = {key: x.launch for x in launches for key in [x.launch.key()]}
        numbers = {key: k for k, key in enumerate(sorted(loops, key=repr))}
        self._loops = tuple(
            (
                Constant(x.body),
                map_leaves(lambda y: y if type(y) is Constant else Constant(y), x.args),
            )
            for x in map(loops.__getitem__, numbers)
        )
        rows = {id(x): self._row(target, x, numbers[x.launch.key()]) for x in _distinct(launches)}
        blanks, blocks = defaultdict[Any, list[tuple[int, int]]](list), [0]
        for k, (each, own) in enumerate(zip(launches, places, strict=True)):
            (words, gaps), start = rows[id(each)], count + k * width
            self._table[start : start + len(words)] = words
            blocks.append(blocks[-1] + ceil_div(each.grid.size, int(words[2]) << self._bits))
            for at, dtype, blank in gaps:
                step = 8 // dtype.itemsize
                blanks[blank.source, dtype].append(
                    ((start + at) * step, own[blank.source][blank.place])
                )
        self._table[:count] = blocks[:-1]
        shift = int(blocks[-1] // (_GUIDES * count)).bit_length()
        spaced = np.arange((blocks[-1] >> shift) + 2) << shift
        self._table = np.append(self._table, np.searchsorted(blocks[:-1], spaced, "right") - 1)
        self._layout = count, width, shift
        self._blanks = []
        for (source, dtype), pairs in blanks.items():
            at, wanted = np.transpose(pairs)
            used, which = np.unique(wanted, return_inverse=True)
            self._blanks.append(
                (source, dtype, at, wanted if source == "addresses" else which, used)
            )
        limits = [x.registers for x in loops.values()]
        self._registers = None if None in limits else max(limits)  # type: ignore[type-var]
        self._name, self._grid = (
            launches[0].launch.name,
            Grid(blocks[-1] << self._bits, cost=_CPU_ELEMENTS),
        )
        self._launcher: Any = None

    def _row(self, target: Target, held: Held, number: int) -> tuple[np.ndarray, list[Any]]:
        """Return a launch's words, and the place, the dtype and the blank of those it lacks."""
        repeats = _GPU_REPEATS if target.is_cuda else max(_CPU_ELEMENTS // held.grid.cost, 1)
        words, gaps = np.zeros(_HEAD + len(held.values), INT64), []
        words[:_HEAD] = number, held.grid.size, repeats
        dtypes = _dtypes(held.launch.args, target is SIMULATOR)
        for at, value, dtype in zip(itertools.count(_HEAD), held.values, dtypes):
            if isinstance(value, Blank):
                gaps.append((at, dtype, value))
            else:
                words[at:].view(dtype)[0] = value
        return words, gaps

    def run(self, dev_ctx: DeviceContext, addresses: np.ndarray, scalars: Sequence[Number]) -> None:
        table = self._table.copy()
        for source, dtype, at, which, used in self._blanks:
            values = (
                addresses if source == "addresses" else np.array([scalars[k] for k in used], dtype)
            )
            table.view(dtype)[at] = values[which]
        args = dev_ctx.upload(table), *self._layout
        numbers: list[Number] = []
        types = (
            *flatten(args, numbers, dev_ctx.target is SIMULATOR),
            Constant(self._bits),
            self._loops,
        )
        launch = Launch(self._name, _run, types, None, self._registers)
        self._launcher = self._launcher or dev_ctx.target.prepare(launch)
        self._launcher((*dev_ctx.target.header(launch, self._grid, dev_ctx.stream), *numbers))


def _distinct(launches: Sequence[Held]) -> list[Held]:
    return list({id(x): x for x in launches}.values())
