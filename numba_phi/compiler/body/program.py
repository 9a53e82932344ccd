"""Type a snapshot's functions for one compiler, and then lower them or interpret them."""

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from numba.core import types
from numba.np.numpy_support import from_dtype

from .. import compat
from ..aliases import IRValue, NumbaType
from ..compile_errors import located
from ..jit import Emitter, Typed
from ..kernel_cache import compiling
from ..launch import is_library_function
from ..rules import duals, scalars
from ..rules.duals import DualType, has_duals
from . import array_functions, calls, composed, interpreter, origins, refusals, unbound
from .calls import Failure, Function, TypedCall, call_of, dtype_of
from .pipeline import Capability, Pipeline
from .rewrite import Rewrite
from .snapshot import Snapshot
from .typed_rules import add_typed_rules
from .typing_context import TypingContext
from .writes import written_and_updated


class Program:
    """A snapshot for a GPU of some capability or, with None, for the CPU.

    If it `narrows`, a double that meets a float32 becomes one. `bits` tells, by position, how many
    some integer arguments of the root have at most.
    """

    def __init__(
        self, snapshot: Snapshot, narrows: bool, bits: Mapping[int, int], gpu: Capability | None
    ) -> None:
        self.snapshot, self.narrows, self.bits, self.gpu = snapshot, narrows, bits, gpu
        self.accesses = interpreter.Accesses()
        self._typed: dict[tuple[Function, tuple[NumbaType, ...]], TypedFunction] = {}
        self._staged: dict[object, Function] = {}

    @functools.cached_property
    def codegen(self) -> Any:
        return None if self.gpu else compat.new_codegen()

    def staged(
        self,
        stages: Sequence[composed.Stage],
        omitted: Mapping[int, NumbaType],
        combining: composed.Combining | None,
    ) -> Function:
        made = composed.staged(stages, omitted, combining)
        return self._staged.setdefault((made.number, *omitted.items()), made)

    def typed(self, function: Function, args: Sequence[NumbaType]) -> "TypedFunction":
        key = function, tuple(args)
        if key not in self._typed:
            if any(each.function is function for each in calls.typing_stack):
                raise TypeError(f"{function.name} calls itself, and a body cannot have recursion")
            with located(function.original):
                self._typed[key] = TypedFunction(self, function, args)
        return self._typed[key]

    def call(self, function: Function, args: Sequence[NumbaType], keywords: Mapping) -> TypedCall:
        """Return the call of a function with arguments of these types."""
        refusals.check_code(function.original)
        parameters = inspect.signature(function.clone)
        results: Sequence[Any] = function.results
        try:
            kinds = calls.fold(parameters, args, keywords)
        except TypeError as error:
            raise TypeError(f"{function.name}: {error}") from None
        if any(
            isinstance(getattr(x, "pymod", getattr(x, "value", None)), ModuleType) for x in kinds
        ):
            raise TypeError(f"{function.name} takes a module: pass it the functions that it needs")
        if function.original in array_functions.METHODS.values() and dtype_of(kinds[0]) is not None:
            raise TypeError(f"there is no {function.name[1:]} of one number, but only of an array")
        if function.gradient and has_duals(kinds):
            rule = functools.partial(composed.by_given_gradient, function)
            return dataclasses.replace(composed.composed(self, rule, kinds), parameters=parameters)
        if function.signatures:
            typing = calls.typing_stack[-1].pipeline.state.typingctx
            numbers = [getattr(kind, "number", kind) for kind in kinds]
            found = typing.resolve_overload(function.name, function.signatures, numbers, {})
            if not found:
                raise TypeError(f"no signature of {function.name} takes {tuple(kinds)}")
            kinds, returned = (
                [*map(_as_declared, kinds, found.args)],
                found.return_type or types.none,
            )
            results = list(
                map(dtype_of, returned if isinstance(returned, types.BaseTuple) else [returned])
            )
        typed = self.typed(function, kinds)
        call = TypedCall(
            kinds, typed.result, typed.emit, typed.interpret, parameters, typed.failures, typed
        )
        if function.gradient:
            results = self._carrying(function, call, results)
        return call if not results or any(x is None for x in results) else converting(call, results)

    def carried(self, function: Function, call: TypedCall) -> list[np.dtype | None]:
        """For each result whose gradient `grad=` reads, return a float dtype that can carry it."""
        args = [x for kind in call.args for x in (kind if calls.is_rest(kind) else [kind])]
        floats = [
            np.finfo(x).dtype for x in map(dtype_of, args) if x is not None and x.kind in "fc"
        ]
        count = len(result_types(call))
        if not (floats and function.gradient):
            return [None] * count
        real = min(floats) if self.narrows else max(floats)
        grad = from_dtype(real)
        grad = types.UniTuple(grad, count) if isinstance(call.result, types.BaseTuple) else grad
        gradient = self.call(function.gradient, [*args, grad], {})
        given = origins.of_arguments(gradient.args)
        read = origins.any_of([gradient.function.flow.result(given)]).reads
        return [real if x.reads & read else None for x in list(origins.leaves(given))[-count:]]

    def _carrying(
        self, function: Function, call: TypedCall, results: Sequence[Any]
    ) -> Sequence[Any]:
        """Return the results' dtypes. No integer or bool could carry a gradient that is given."""
        own: list[Any] = list(map(dtype_of, result_types(call)))
        if any(x is None for x in own) or all(x.kind not in "biu" for x in results or own):
            return results
        carried = self.carried(function, call)
        check_carried(function.name, carried, results)
        pairs = zip(own, carried, strict=True)
        return results or [x if real is None or x.kind in "fc" else real for x, real in pairs]


def result_types(call: TypedCall) -> list[NumbaType]:
    return list(call.result) if isinstance(call.result, types.BaseTuple) else [call.result]


def check_carried(name: str, carried: Sequence[object], stored: Sequence[np.dtype]) -> None:
    for real, dtype in zip(carried, itertools.cycle(stored)):
        if real is not None and dtype.kind in "biu":
            raise TypeError(
                f"{name}: grad= reads the gradient of a result of dtype {dtype}, which cannot "
                "have one: give that result a float dtype"
            )


def _as_declared(kind: NumbaType, declared: NumbaType) -> NumbaType:
    if not isinstance(kind, DualType):
        return declared
    dtype: Any = dtype_of(declared)
    if dtype.kind not in "fc":
        raise TypeError(f"there is no derivative through a parameter that is declared {declared}")
    return calls.type_of(duals.as_dtype(calls.example_of(kind), dtype))


def converting(call: TypedCall, dtypes: Sequence[np.dtype]) -> TypedCall:
    """Return the same call with its results converted."""

    def emit(e: Emitter, args: Sequence[Typed]) -> IRValue:
        result = Typed(call.result, call.emit(e, args))
        with scalars.emitting(e, hash):
            return calls.from_symbols(e, calls.converted(calls.to_symbols(e, result), dtypes))

    def interpret(*args: Any) -> Any:
        return calls.converted(call.interpret(*args), dtypes)

    result = calls.type_of(calls.converted(calls.example_of(call.result), dtypes))
    return TypedCall(
        call.args, result, emit, interpret, call.parameters, call.failures, call.function
    )


class TypedFunction:
    """One function with the types of its arguments and variables."""

    def __init__(self, program: Program, function: Function, args: Sequence[NumbaType]) -> None:
        self.program, self.function, self._lowered = program, function, None
        self.calls: list[TypedCall] = []
        self.pipeline = pipeline = Pipeline(self._named_clone(), args, program.gpu)
        state, typing = pipeline.state, pipeline.state.typingctx
        state.locals, state.flags.forceinline = (
            function.pinned,
            is_library_function(function.original),
        )
        calls.typing_stack.append(self)
        try:
            pipeline.run("GenericRewrites")
            unbound.guard_reads(pipeline)
            narrows, is_root = (
                program.narrows and function.narrows,
                function is program.snapshot.root,
            )
            Rewrite(pipeline, function, narrows, program.bits if is_root else {}).apply()
            state.typingctx = TypingContext(typing, narrows)
            pipeline.run("NopythonTypeInference")
            refusals.check_types(pipeline, function.original)
            self.flow = origins.Flow(pipeline)
            add_typed_rules(pipeline, function.original, program.snapshot.offsets)
            state.typingctx = typing
        finally:
            calls.typing_stack.pop()
        made = [call for call in map(call_of, pipeline.signatures()) if call]
        self.result: NumbaType = state.return_type
        self.failures: dict[int, Failure] = {k: v for x in made for k, v in x.failures.items()}
        self.written, self.updated = written_and_updated(pipeline, function.original)
        self.has_arrays: bool = any(isinstance(x, types.Array) for x in state.typemap.values())
        self.has_arrays |= any(call.function.has_arrays for call in made if call.function)
        self.is_portable: bool = not pipeline.uses_foreign_overloads()
        self.is_portable &= all(call.function.is_portable for call in made if call.function)
        pipeline.run("PreLowerStripPhis")
        if program.gpu is None:
            self._source = interpreter.Source(pipeline)

    def _named_clone(self) -> FunctionType:
        """The name becomes a symbol, which must differ between kernels that come from the disk."""
        clone, program = self.function.clone, self.program
        copy = FunctionType(clone.__code__, clone.__globals__, None, None, clone.__closure__)
        copy.__defaults__ = clone.__defaults__
        mode = "_".join(map(str, [int(program.narrows), *sum(program.bits.items(), ())]))
        copy.__qualname__ = f"f{self.function.number}_{mode}_{program.snapshot.digest}"
        return copy

    def lowered(self) -> Any:
        """Return Numba's record of the function as LLVM IR."""
        if self._lowered is None:
            if self.program.snapshot.offsets:
                self.pipeline.add_argument("$tables", types.int64)
            if codegen := self.program.codegen:
                self.pipeline.state.library = codegen.create_library(self.function.name)
            with located(self.function.original):
                self.pipeline.run()
            self._lowered = self.pipeline.state.cr
        return self._lowered

    def emit_with_status(self, e: Emitter, args: Sequence[IRValue]) -> tuple[Any, IRValue]:
        """Emit a call whose errors are left to the caller. `args` ends with the large tables."""
        lowered = self.lowered()
        e.context.active_code_library.add_linking_library(lowered.library)
        return self.pipeline.emit_call(e, args)

    def emit(self, e: Emitter, args: Sequence[Typed]) -> IRValue:
        tables = e.builder.function.args[-1:] if self.program.snapshot.offsets else ()
        status, result = self.emit_with_status(e, [*(x.value for x in args), *tables])
        self.pipeline.propagate(e, status, status.is_error)
        return result

    @functools.cached_property
    def _interpreted(self) -> FunctionType:
        with compiling():  # the simulator's threads all get here at once
            return self._source.function(self.function.original, self.program.accesses)

    def interpret(self, *args: Any) -> Any:
        return self._interpreted(*args)
