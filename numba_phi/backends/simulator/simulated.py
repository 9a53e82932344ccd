"""Type a plain kernel with the CPU's compiler, and run it in our own simulator.

Numba's simulator runs untyped Python on real threads. This one has the types of compiled code and
takes turns in a fixed order, and so it needs neither NUMBA_ENABLE_CUDASIM nor numba-cuda.
"""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from numba.core import types

from ...compiler.aliases import NumbaType, Number
from ...compiler.binding import bind
from ...compiler.body import calls, refusals
from ...compiler.body.calls import Function, TypedCall
from ...compiler.body.interpreter import converter
from ...compiler.body.pipeline import Node, Pipeline
from ...compiler.body.snapshot import Snapshot
from ...compiler.body.writes import written_and_updated
from ...compiler.compile_errors import explained, located
from ...compiler.kernel_cache import compiling
from ...compiler.launch import Tree, leaves, map_leaves
from ..gpu.arguments import Config, Types, check_shared
from .intrinsics import replacements, returning
from .memory import Checker
from .races import watch_only
from .scheduler import SHARED_BYTES, ThreadGrid
from .source import ThreadSource
from .threads import Steps

_checked: ContextVar[list[Tree] | None] = ContextVar("numba_phi_checked", default=None)
# These bytes make a huge number, a hugely negative one and zero. A `min` or a `max` shows one.
_OTHER_FILLERS = 0x7F, 0xFE, 0x00


def _widened(kind: NumbaType) -> NumbaType:
    """Put float32 in place of a half type, in which the CPU's compiler cannot compute."""
    if isinstance(kind, types.BaseTuple):
        cls = getattr(kind, "instance_class", tuple)
        return types.BaseTuple.from_types(list(map(_widened, kind)), cls)
    if isinstance(kind, types.Array):
        return kind.copy(dtype=_widened(kind.dtype))
    return types.float32 if kind.name in ("float16", "__nv_bfloat16") else kind


def _use_simulated_cuda(pipeline: Pipeline) -> None:
    """Replace `cuda` and its members, by whatever name a function reaches them."""
    ir, named = pipeline.ir, dict[str, object]()
    for statement in pipeline.rebuilding():
        value: Node = statement.value if isinstance(statement, ir.Assign) else None
        if isinstance(value, ir.Global | ir.FreeVar):
            item, name = value.value, value.name
        elif getattr(value, "op", None) == "getattr" and value.value.name in named:
            item, name = vars(named[value.value.name]).get(value.attr), value.attr
        else:
            continue
        own = replacements().get(id(item))
        if isinstance(own, ModuleType):  # from a call, or Numba would fold `threadIdx.x` to 0
            getter = pipeline.assign(ir.Global(name, returning(own), value.loc))
            statement.value = ir.Expr.call(getter, [], (), value.loc)
        elif own is not None:
            statement.value = ir.Global(name, own, value.loc)
        elif isinstance(item, ModuleType):
            named[statement.target.name] = item


class _Typed:
    """The kernel, or a device function, with the types of its arguments and variables."""

    def __init__(self, program: "Simulated", function: Function, args: Types, result: Any) -> None:
        self.program, self.function, self.calls = program, function, list[TypedCall]()
        self.pipeline = pipeline = Pipeline(function.clone, args, None)
        pipeline.state.locals, pipeline.state.return_type = function.pinned, result
        calls.typing_stack.append(self)
        try:
            pipeline.run("InlineClosureLikes")
            _use_simulated_cuda(pipeline)
            pipeline.run("NopythonTypeInference")
        finally:
            calls.typing_stack.pop()
        self.result: NumbaType = pipeline.state.return_type
        self.written, self.updated = written_and_updated(pipeline, function.original)
        pipeline.run("PreLowerStripPhis")
        self.source = ThreadSource(pipeline, function.original)

    def start(self, *args: object) -> Steps:
        return self.source.start(*args)


class Simulated:
    """A kernel for arguments of some types, with its globals as they are now."""

    def __init__(self, function: FunctionType, kinds: Types, args: Tree) -> None:
        self._name, self._args = function.__name__, args
        self._typed: dict[tuple[Function, Types], _Typed] = {}
        with compiling(), explained(self._name, function):
            self._snapshot = Snapshot(function)
            self._call = self.call(self._snapshot.root, kinds, {})
        if self._call.result != types.none:
            raise TypeError(f"{self._name}: a kernel must return nothing, got {self._call.result}")
        last = function.__code__.co_argcount  # the position of any `*rest`
        self.written = [min(k, last) in self._call.function.written for k in range(len(args))]

    def call(self, function: Function, args: Sequence[NumbaType], keywords: Mapping) -> TypedCall:
        """Return the call of a function with arguments of these types."""
        refusals.check_code(function.original)
        parameters, result = inspect.signature(function.clone), None
        kinds = tuple(calls.fold(parameters, args, keywords))
        if function.signatures:
            typing = calls.typing_stack[-1].pipeline.state.typingctx
            found = typing.resolve_overload(function.name, function.signatures, kinds, {})
            if found is None:
                raise TypeError(f"no signature of {function.name} takes {kinds}")
            kinds, result = found.args, found.return_type and _widened(found.return_type)
        kinds = tuple(map(_widened, kinds))
        if (function, kinds) not in self._typed:
            if any(each.function is function for each in calls.typing_stack):
                raise TypeError(f"{function.name} calls itself, and the simulator has no recursion")
            with located(function.original):
                self._typed[function, kinds] = _Typed(self, function, kinds, result)
        typed = self._typed[function, kinds]
        return TypedCall(kinds, typed.result, typed.start, typed.start, parameters, function=typed)

    def check(self, config: Config) -> None:
        check_shared(self._name, 0, config[6], "the simulator", SHARED_BYTES)

    def launch(self, values: Sequence[Number]) -> None:
        """Run the kernel. The values are those that a GPU's launcher takes."""
        config, rest = tuple(values[:7]), iter(values[8:])
        args = map_leaves(lambda leaf: bind(leaf, rest), self._args)
        written = _arrays(tuple(itertools.compress(args, self.written)))
        watch_only(written, _arrays(args))
        assert self._call.parameters is not None
        given = self._call.parameters.bind(*args)
        given.apply_defaults()
        pairs = zip(self._call.args, given.arguments.values(), strict=True)
        converted = [converter(kind)(value) for kind, value in pairs]

        def run(checker: Checker | None) -> None:
            ThreadGrid(self._name, config, written, checker).run(
                lambda: self._call.interpret(*converted)
            )

        if (checked := _checked.get()) is None:
            return run(None)
        checked.append(self._args)
        _check(run, written)


def _check(run: Callable[[Checker], None], written: Sequence[np.ndarray]) -> None:
    """Run a launch, and run it again for each choice that CUDA leaves open and that it met."""
    originals = [x.copy() for x in written]

    def results(checker: Checker) -> list[bytes]:
        for x, original in zip(written, originals, strict=True):
            x[...] = original
        run(checker)
        return [x.tobytes() for x in written]

    expected = results(first := Checker())
    if first.absent_lane and any(results(Checker(filler=x)) != expected for x in _OTHER_FILLERS):
        raise first.absent_lane
    if first.depends_on_the_order:
        results(Checker(is_backwards=True))


def _arrays(args: Tree) -> list[np.ndarray]:
    return [x for x in leaves(args) if isinstance(x, np.ndarray)]


@contextlib.contextmanager
def checking() -> Iterator[list[Tree]]:
    """Check the accesses of each simulated launch, and list the types of their arguments."""
    token = _checked.set(launches := list[Tree]())
    try:
        yield launches
    finally:
        _checked.reset(token)
