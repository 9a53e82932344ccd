"""Type a plain kernel with the CPU's compiler, and run it in our own simulator.

Numba's simulator runs untyped Python on real threads. This one has the types of compiled code and
takes turns in a fixed order, and so it needs neither NUMBA_ENABLE_CUDASIM nor numba-cuda.
"""

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any

import numpy as np
from numba.core import types

from ...compiler import compat
from ...compiler.aliases import NumbaType, Number
from ...compiler.body import calls, refusals
from ...compiler.body.calls import TypedCall
from ...compiler.body.pipeline import Pipeline
from ...compiler.body.writes import written_and_updated
from ...compiler.compat import Dispatcher
from ...compiler.compile_errors import explained, located
from ...compiler.faults import KernelError
from ...compiler.kernel_cache import compiling
from ...compiler.launch import Tree, is_library_function, leaves, map_leaves
from ...compiler.primitives.conversion import BFLOAT16
from ..gpu import compiled, offline
from ..gpu.arguments import Config, Types, bound_argument, check_shared
from . import new_arrays
from .functions.arithmetic import BRAIN_FLOAT, converter
from .host.deferred import can_compile
from .memory import Checker
from .names import DeviceFunction, Names, device_function
from .races import watch_only
from .scheduler import ThreadGrid
from .session import current_card, current_session
from .source import ThreadSource
from .threads import Thread
from .typer import KernelTyping, replacing

OnRaise = Callable[[Exception, Thread], None]

# These bytes make a huge number, a hugely negative one and zero. A `min` or a `max` shows one.
_OTHER_FILLERS = 0x7F, 0xFE, 0x00
_MOST_THREADS = 2**31
_PAUSES = "InlineClosureLikes", "MakeFunctionToJitFunction"  # after each, there are new names


class _Typed:
    """The kernel, or a device function, with the types of its arguments and variables."""

    def __init__(
        self, program: "Simulated", function: DeviceFunction, args: Types, result: NumbaType
    ) -> None:
        self.program, self.function, self.calls = program, function, list[TypedCall]()
        self.pipeline = pipeline = Pipeline(function.original, args, None)
        state = pipeline.state
        state.locals, state.return_type = function.pinned, result
        state.typingctx = program.typing = program.typing or KernelTyping(state.typingctx)
        calls.typing_stack.append(self)
        try:
            has_closures = any(map(inspect.iscode, function.original.__code__.co_consts))
            if not has_closures:
                pipeline.skip("InlineClosureLikes")
            for step in _PAUSES if has_closures else ["WithLifting"]:
                pipeline.run(step)
                program.names.replace_in(pipeline)
            pipeline.run("NopythonTypeInference")
        finally:
            calls.typing_stack.pop()
        self.result: NumbaType = state.return_type
        self.written, self.updated = written_and_updated(pipeline, function.original)
        pipeline.run("PreLowerStripPhis")
        self.source = ThreadSource(pipeline, function)


def _reraise(error: Exception, thread: Thread) -> None:
    error.add_note(f"in {thread.name}")
    raise error from None


class Simulated:
    """A kernel for arguments of some types, with its globals as they are now."""

    def __init__(self, function: FunctionType, options: Mapping[str, Any], kinds: Types) -> None:
        self.name, self._code, self._kinds = function.__name__, function.__code__, kinds
        self._bounds = options.get("launch_bounds")
        self._typed: dict[tuple[DeviceFunction, Types], _Typed] = {}
        self.names = Names()
        self.typing: KernelTyping | None = None
        with compiling(), explained(self.name, function):
            root = device_function(function, **options)
            self._call = self._typed_call(root, kinds, {}, ())
        if self._call.result != types.none:
            raise TypeError(f"{self.name}: a kernel must return nothing, got {self._call.result}")
        last = function.__code__.co_argcount  # the position of any `*rest`
        self.written = [min(k, last) in self._call.function.written for k in range(len(kinds))]

    def call(
        self, function: DeviceFunction, args: Sequence[NumbaType], keywords: Mapping
    ) -> TypedCall:
        """Return the call of a function with arguments of these types."""
        return self._typed_call(function, args, keywords, function.signatures)

    def _typed_call(
        self,
        function: DeviceFunction,
        args: Sequence[NumbaType],
        keywords: Mapping,
        signatures: Sequence[object],
    ) -> TypedCall:
        refusals.check_code(function.original)
        parameters, result = inspect.signature(function.original, follow_wrapped=False), None
        kinds = tuple(calls.fold(parameters, args, keywords))
        if signatures:
            typing = calls.typing_stack[-1].pipeline.state.typingctx
            found = typing.resolve_overload(function.name, signatures, kinds, {})
            if found is None:
                raise TypeError(f"no signature of {function.name} takes {kinds}")
            kinds, result = found.args, found.return_type
        if (function, kinds) not in self._typed:
            if any(each.function is function for each in calls.typing_stack):
                raise TypeError(f"{function.name} calls itself, and the simulator has no recursion")
            with located(function.original):
                self._typed[function, kinds] = _Typed(self, function, kinds, result)
        typed = self._typed[function, kinds]
        start = typed.source.start
        return TypedCall(kinds, typed.result, start, start, parameters, function=typed)

    def check(self, config: Config) -> None:
        """Refuse a launch that is past the limits of this kernel on the simulated card."""
        card = current_card()
        check_shared(self.name, 0, config[6], f"an {card.name}", card.shared_bytes)
        if (total := math.prod(config[:6])) > _MOST_THREADS:
            raise ValueError(
                f"{self.name}: the simulator has no time for so large a launch: {total} threads"
            )
        most = self._bounds[0] if isinstance(self._bounds, tuple) else self._bounds
        if most and (threads := math.prod(config[3:6])) > most:
            raise ValueError(
                f"{self.name}: its launch bounds allow {most} threads in a block, got {threads}"
            )

    def run(self, config: Config, args: Tree, on_raise: OnRaise = _reraise) -> None:
        """Run a launch on views of arrays that belong to it, since it changes their flags."""
        self.check(config)
        written = _arrays(tuple(itertools.compress(args, self.written))) + self.names.device_arrays
        watch_only(written, _arrays(args))
        assert self._call.parameters is not None
        given = self._call.parameters.bind(*args)
        given.apply_defaults()
        pairs = zip(self._call.args, given.arguments.values(), strict=True)
        converted = [converter(kind)(value) for kind, value in pairs]
        session = current_session()
        findings = session.findings if session and session.is_checking else None

        def run(checker: Checker | None, is_quiet: bool = False) -> None:
            start = functools.partial(self._call.interpret(checker is not None), *converted)
            ThreadGrid(self.name, config, written, on_raise, findings, checker, is_quiet).run(start)

        if session is None:
            return run(None)
        allowance = session.allowance(self._code, (config, self._kinds))
        spans = [np.lib.array_utils.byte_bounds(x) for x in written]
        new = [x for span in spans for x in new_arrays.among(*span)]
        checker = Checker(session.findings, allowance, new=new) if allowance else None
        try:
            _check(run, checker, written) if checker else run(None)
        except KernelError as error:
            if findings is not None:
                findings.add(error)
            raise
        finally:
            for span in spans if not checker or checker.is_spent else ():
                new_arrays.note_write(*span)
            session.charge(self._code, self.name, allowance, checker.watched if checker else 0)


class Launchable:
    """A simulated kernel that takes the values that a GPU's launcher does."""

    def __init__(self, kernel: Dispatcher, kinds: Types, args: Tree) -> None:
        self._kernel, self._args = kernel, args
        kinds = tuple(  # with no GPU compiler, bfloat16 has the type of float16
            replacing(kind, "float16", BRAIN_FLOAT)
            if any(x.dtype == BFLOAT16 for x in leaves([arg]))
            else kind
            for kind, arg in zip(kinds, args, strict=True)
        )
        self._simulated = Simulated(kernel.py_func, compat.kernel_options(kernel) or {}, kinds)
        self.written, self.check = self._simulated.written, self._simulated.check

    def launch(self, values: Sequence[Number]) -> None:
        rest, session = iter(values[8:]), current_session()
        is_due = session and session.is_checking and session.has_budget
        if session and is_due and self not in session.compiled:
            if not is_library_function(self._kernel.py_func) and can_compile(session):
                offline.with_gpu_compiler(compiled.ptx_job(self._kernel, self._args))
            session.compiled.add(self)
        args = map_leaves(lambda leaf: bound_argument(leaf, rest), self._args)
        self._simulated.run(tuple(values[:7]), args)


def _check(run: Callable[..., None], first: Checker, written: Sequence[np.ndarray]) -> None:
    """Run a launch, and run it again for each choice that CUDA leaves open and that it met."""
    originals = [x.copy() for x in written]
    run(first)
    if first.is_spent or not (first.absent_lane or first.depends_on_the_order):
        return
    results = [x.copy() for x in written]

    def restore(values: Sequence[np.ndarray]) -> None:
        for x, value in zip(written, values, strict=True):
            x[...] = value

    def differs(**choice: int) -> bool:
        restore(originals)
        run(Checker(first.findings, first.allowance, **choice), is_quiet=True)  # type: ignore[arg-type]
        return any(x.tobytes() != y.tobytes() for x, y in zip(written, results, strict=True))

    try:
        if first.absent_lane and any(differs(filler=x) for x in _OTHER_FILLERS):
            first.findings.add(first.absent_lane)
        if first.depends_on_the_order:
            differs(is_backwards=True)
    finally:
        restore(results)


def _arrays(args: Tree) -> list[np.ndarray]:
    """List the arrays among the arguments, and those that the records are in."""
    found = (x.base if isinstance(x, np.void) else x for x in leaves(args))
    return [x for x in found if isinstance(x, np.ndarray)]
