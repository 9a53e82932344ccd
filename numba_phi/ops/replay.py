"""`Replay`: plans for a host function whose kernels take memory that is no array of the call.

An `Op` finds its plan by the layouts of its arrays. A table's kernels take its index and its rows,
which move as it grows, so here every argument is a value that each call brings.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

from ..backends.simulator.target import SIMULATOR
from ..compiler.launch import Constant, PointerType, Target, Tree, map_leaves
from ..core.context import DeviceContext, flatten
from ..core.symbols import Tape
from ..core.tensor import Argument, Shape

MAX_PLANS = 256
_Fixed = tuple[Hashable, ...]


def packed(target: Target, tree: Tree) -> Any:
    """Flatten a kernel's argument once, for many launches on one target."""
    values: list[Any] = []
    return Argument(flatten(tree, values, target is SIMULATOR), tuple(values))


class Replay:
    """Records `function(dev_ctx, *sizes, *fixed, *args)` for symbolic sizes, and then replays it.

    The function may only hand the leaves of `args` to its kernels, and it returns nothing.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        self._plans: Callable[..., Any] = functools.lru_cache(MAX_PLANS)(self._plan)
        self._recordings: defaultdict[object, list[Callable[..., Any]]] = defaultdict(list)

    def __call__(self, dev_ctx: DeviceContext, sizes: Shape, fixed: _Fixed, *args: Tree) -> None:
        target, values = dev_ctx.target, list[Any]((dev_ctx.stream, dev_ctx.allocate))
        types = flatten(args, values, target is SIMULATOR)
        self._plans(target, sizes, fixed, types)(None, None, values)

    def _plan(
        self, target: Target, sizes: Shape, fixed: _Fixed, types: Tree
    ) -> Callable[..., None]:
        recordings = self._recordings[target, fixed, types]
        for build in recordings:
            if not isinstance(plan := build(sizes), int):
                return plan
        recordings.append(build := self._record(target, sizes, fixed, types))
        return build(sizes)

    def _record(
        self, target: Target, sizes: Shape, fixed: _Fixed, types: Tree
    ) -> Callable[..., Any]:
        def symbolic(leaf: Tree) -> Tree:
            if isinstance(leaf, Constant):
                return leaf
            has_bounds = target is SIMULATOR and isinstance(leaf, PointerType)
            return Argument(leaf, tuple(itertools.islice(values, 3 if has_bounds else 1)))

        tape, name = Tape(sizes), self._function.__name__
        values = (tape.scalars[k] for k in itertools.count())
        dev_ctx = DeviceContext(target, next(values), name, tape)
        dev_ctx.allocate = functools.partial(tape.call, next(values))  # type: ignore
        self._function(dev_ctx, *tape.sizes, *fixed, *map_leaves(symbolic, types))
        return tape.finish(name, None)
