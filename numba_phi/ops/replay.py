"""`Replay`: plans for a host function whose kernels take memory that is no array of the call.

An `Op` finds its plan by the layouts of its arrays. A table's kernels take its index and its rows,
which move as it grows, so here the caller states what a plan depends on.
"""

import functools
import itertools
from collections.abc import Callable, Hashable
from typing import Any

from ..backends.simulator.target import SIMULATOR
from ..compiler.launch import Constant, PointerType, Target, Tree, map_leaves, scalar_type
from ..core.context import DeviceContext, flatten
from ..core.dtypes import INT64
from ..core.symbols import Tape, Term
from ..core.tensor import Argument
from .plans import Recordings

_MAX_PLANS = 1024  # each table has its own
_Fixed = tuple[Hashable, ...]


def packed(target: Target, tree: Tree) -> Any:
    """Flatten a kernel's argument once. It can then be one of the sizes of a `Replay`."""
    values: list[Any] = []
    return Argument(flatten(tree, values, target is SIMULATOR), tuple(values))


def like(example: Tree, values: Term) -> Any:
    """Pass a call's tuple of numbers to a kernel, with the types of an example."""
    return Argument(flatten(example, [], False), tuple(values[k] for k in range(len(example))))


class Replay:
    """Records `function(dev_ctx, *sizes, *fixed, *values)`, and then replays it.

    A recording is for one `fixed`, and a plan for one `sizes`, which holds numbers, results of
    `packed` and tuples of those. Each call brings its own `values`, such as addresses.
    """

    def __init__(self, function: Callable[..., object]) -> None:
        self._function = function
        self._plans: Callable[..., Any] = functools.lru_cache(_MAX_PLANS)(self._plan)
        self._recordings = Recordings()

    def __call__(self, dev_ctx: DeviceContext, sizes: Tree, fixed: _Fixed, *values: Any) -> None:
        plan = self._plans(dev_ctx.target, sizes, fixed, len(values))
        plan(None, None, (dev_ctx.stream, dev_ctx.allocate, *values))

    def _plan(self, target: Target, sizes: Tree, fixed: _Fixed, count: int) -> Callable[..., None]:
        numbers: list[Any] = []
        types = flatten(sizes, numbers, target is SIMULATOR)
        key: Any = target, types, fixed, count
        return self._recordings.plan(key, numbers, functools.partial(self._record, *key))

    def _record(
        self, target: Target, types: Tree, fixed: _Fixed, count: int, tape: Tape
    ) -> Callable[..., Any]:
        def symbolic(leaf: Tree) -> Tree:
            if leaf is scalar_type(INT64, True):
                return next(symbols)
            if isinstance(leaf, Constant):
                return leaf
            has_bounds = target is SIMULATOR and isinstance(leaf, PointerType)
            return Argument(leaf, tuple(itertools.islice(symbols, 3 if has_bounds else 1)))

        name, symbols = self._function.__name__, iter(tape.sizes)
        stream, allocate, *values = (tape.scalars[k] for k in range(2 + count))
        dev_ctx = DeviceContext(target, stream, name, tape)
        dev_ctx.allocate = functools.partial(tape.call, allocate)  # type: ignore
        self._function(dev_ctx, *map_leaves(symbolic, types), *fixed, *values)
        return tape.finish(name, None)
