"""Type a snapshot's functions for one compiler, and then lower them or interpret them."""

import dataclasses
import functools
import inspect
from collections.abc import Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from numba.core import types

from .. import compat
from ..aliases import IRValue, NumbaContext, NumbaType, Signature
from ..compile_errors import located
from ..jit import Emitter, Typed
from ..kernel_cache import compiling
from ..launch import is_library_function
from . import arithmetic, array_functions, calls, composed, duals, interpreter, refusals, scalars
from .calls import Call, Callee, Failure, Function, RuleCall, call_of, dtype_of
from .duals import DualType, has_duals
from .guards import Fact, guards
from .pipeline import Capability, Node, Pipeline
from .rewrite import Precision, Rewrite
from .snapshot import Snapshot
from .writes import written_and_updated

# Numba's functions that only pass the members of a tuple on.
_TAKE_DUALS = {"len", "zip", "enumerate", "getitem", "static_getitem", "is_", "is_not", "tuple"}
_TAKE_DUALS |= {"iter", "next", "literal_unroll", "add", "iadd"}


class _Typing:
    """A typing context that keeps a variable of integers an integer, and lacks what a GPU lacks."""

    def __init__(self, context: NumbaContext) -> None:
        self._context = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def resolve_function_type(
        self, callee: NumbaType, args: Sequence[NumbaType], keywords: Mapping
    ) -> Signature:
        if isinstance(callee, types.Function | types.BoundFunction):
            refusals.check_call(callee, args)
            if has_duals(args) and refusals.origin(callee)[1] not in _TAKE_DUALS:
                raise TypeError(f"there is no derivative of {refusals.origin(callee)[1]}")
        return self._context.resolve_function_type(callee, args, keywords)

    def resolve_setitem(self, target: NumbaType, index: NumbaType, value: NumbaType) -> Signature:
        if has_duals(value):
            raise TypeError("there is no derivative through an array: keep the values in variables")
        return self._context.resolve_setitem(target, index, value)

    def unify_types(self, *kinds: NumbaType) -> NumbaType:
        return type(self._context).unify_types(self, *kinds)

    def unify_pairs(self, first: NumbaType, second: NumbaType) -> NumbaType:
        cls = getattr(first, "instance_class", None)
        if has_duals([first, second]) and cls and cls is getattr(second, "instance_class", None):
            members = list(map(self.unify_pairs, first, second))
            return None if None in members else types.BaseTuple.from_types(members, cls)
        dtypes = [dtype_of(getattr(kind, "number", kind)) for kind in (first, second)]
        if first == second or dtypes[0] is None or dtypes[1] is None:
            return type(self._context).unify_pairs(self, first, second)
        a, b = map(calls.example_of, (first, second))
        return calls.type_of(duals.union(a, b, arithmetic.join(*dtypes)))


class Program:
    """A snapshot at one precision, for a GPU of some capability or, with None, for the CPU."""

    def __init__(self, snapshot: Snapshot, precision: Precision, gpu: Capability | None) -> None:
        self.snapshot, self.precision, self.gpu = snapshot, precision, gpu
        self.accesses = interpreter.Accesses()
        self._typed: dict[tuple[Function, tuple[NumbaType, ...]], TypedFunction] = {}
        self._staged: dict[object, Function] = {}

    @functools.cached_property
    def codegen(self) -> Any:
        return None if self.gpu else compat.new_codegen()

    def staged(
        self, stages: Sequence[composed.Stage], omitted: Mapping[int, NumbaType]
    ) -> Function:
        return self._staged.setdefault((*stages, *omitted), composed.staged(stages, omitted))

    def typed(self, function: Function, args: Sequence[NumbaType]) -> "TypedFunction":
        key = function, tuple(args)
        if key not in self._typed:
            if any(each.function is function for each in calls.typing_stack):
                raise TypeError(f"{function.name} calls itself, and a body cannot have recursion")
            with located(function.original):
                self._typed[key] = TypedFunction(self, function, args)
        return self._typed[key]

    def call(self, function: Function, args: Sequence[NumbaType], keywords: Mapping) -> Call:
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
        call = Call(
            kinds, typed.result, typed.emit, typed.interpret, parameters, typed.failures, typed
        )
        return call if not results or any(x is None for x in results) else converting(call, results)


def _as_declared(kind: NumbaType, declared: NumbaType) -> NumbaType:
    if not isinstance(kind, DualType):
        return declared
    dtype: Any = dtype_of(declared)
    if dtype.kind not in "fc":
        raise TypeError(f"there is no derivative through a parameter that is declared {declared}")
    return calls.type_of(duals.as_dtype(calls.example_of(kind), dtype))


def converting(call: Call, dtypes: Sequence[np.dtype]) -> Call:
    """Return the same call with its results converted."""

    def emit(e: Emitter, args: Sequence[Typed]) -> IRValue:
        result = Typed(call.result, call.emit(e, args))
        with scalars.emitting(e, hash):
            return calls.from_symbols(e, calls.converted(calls.to_symbols(e, result), dtypes))

    def interpret(*args: Any) -> Any:
        return calls.converted(call.interpret(*args), dtypes)

    result = calls.type_of(calls.converted(calls.example_of(call.result), dtypes))
    return Call(call.args, result, emit, interpret, call.parameters, call.failures, call.function)


class _LargeConstant(Callee):
    """A large table, or a tuple that holds one. Its memory comes as a function's last argument."""

    name = "table"

    def __init__(self, value: object, kind: NumbaType, offsets: Mapping[int, int]) -> None:
        self._value, self._kind, self._offsets = value, kind, offsets

    def resolve(self, args: Sequence[NumbaType], keywords: Mapping[str, NumbaType]) -> Call:
        emit = lambda e, args: self._emit(e, self._value, self._kind)  # noqa: E731
        return Call((), self._kind, emit, lambda: self._value)

    def _emit(self, e: Emitter, value: Any, kind: NumbaType) -> IRValue:
        context, builder = e.context, e.builder
        if isinstance(value, tuple):
            return e.tuple([self._emit(e, *pair) for pair in zip(value, kind, strict=True)], kind)
        if id(value) not in self._offsets:
            return context.get_constant_generic(builder, kind, value)
        array, base = context.make_array(kind)(context, builder), builder.function.args[-1]
        address = builder.add(base, base.type(self._offsets[id(value)]))
        shape, strides = (list(map(base.type, each)) for each in (value.shape, value.strides))
        data = builder.inttoptr(address, array.data.type)
        context.populate_array(
            array, data=data, shape=shape, strides=strides, itemsize=value.itemsize, meminfo=None
        )
        return array._getvalue()


class TypedFunction:
    """One function with the types of its arguments and variables."""

    def __init__(self, program: Program, function: Function, args: Sequence[NumbaType]) -> None:
        self.program, self.function, self._lowered = program, function, None
        self.calls: list[Call] = []
        self.pipeline = pipeline = Pipeline(self._named_clone(), args, program.gpu)
        state, typing = pipeline.state, pipeline.state.typingctx
        state.locals, state.flags.forceinline = (
            function.pinned,
            is_library_function(function.original),
        )
        calls.typing_stack.append(self)
        try:
            pipeline.run("GenericRewrites")
            Rewrite(pipeline, function, program.precision).apply()
            state.typingctx = _Typing(typing)
            pipeline.run("NopythonTypeInference")
            state.typingctx = typing
            refusals.check_types(pipeline, function.original)
            self._add_typed_rules()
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
        copy.__qualname__ = (
            f"f{self.function.number}_{program.precision:d}_{program.snapshot.digest}"
        )
        return copy

    def _add_typed_rules(self) -> None:
        """Add the rules that only the types call for: guards, conversions, large tables."""
        pipeline, ir, offsets = self.pipeline, self.pipeline.ir, self.program.snapshot.offsets

        def is_large(value: object) -> bool:
            return any(map(is_large, value)) if isinstance(value, tuple) else id(value) in offsets

        def rule(function: Any, parameter: object, operand: Node) -> Node:
            callee = RuleCall(functools.partial(function, parameter), statement.loc.line)
            return self._typed_call(callee, [operand], statement.loc)

        def to(dtype: np.dtype, x: scalars.Scalar) -> scalars.Scalar:
            return arithmetic.convert(x, dtype)

        definitions = pipeline.definitions()
        for statement in pipeline.rebuilding():
            loc = statement.loc
            for guard, operands in guards(pipeline, statement, definitions):
                facts = [
                    self._typed_call(Fact(), [x], loc)
                    if isinstance(pipeline.type_of(x), types.Array | types.Optional)
                    else x
                    for x in operands
                ]
                self._typed_call(RuleCall(guard, loc.line), facts, loc)
            if isinstance(statement, ir.SetItem | ir.StaticSetItem):
                target = pipeline.type_of(statement.target)
                element = getattr(getattr(target, "array_type", target), "dtype", None)
                if _rounds(pipeline.type_of(statement.value), element):
                    statement.value = rule(to, dtype_of(element), statement.value)
                    signature = pipeline.state.calltypes[statement]
                    args = *signature.args[:2], pipeline.type_of(statement.value)
                    typing = pipeline.state.typingctx
                    pipeline.retype(statement, typing.resolve_setitem(*args))
            if not isinstance(statement, ir.Assign):
                continue
            value, op = statement.value, getattr(statement.value, "op", None)
            kind = pipeline.type_of(statement.target)
            if isinstance(value, ir.Global | ir.FreeVar) and is_large(value.value):
                table = _LargeConstant(value.value, pipeline.constant_type(value.value), offsets)
                table.name = value.name
                statement.value = self._typed_call(table, [], statement.loc)
            elif op == "call" and len(value.args) == 1 and dtype_of(kind) is not None:
                callee, [operand] = pipeline.type_of(value.func), value.args
                is_cast = (
                    isinstance(callee, types.NumberClass) or getattr(callee, "typing_key", 0) is int
                )
                if is_cast and dtype_of(pipeline.type_of(operand)) is not None:
                    result = pipeline.state.calltypes[value].return_type
                    statement.value = rule(to, dtype_of(result), operand)

    def _typed_call(self, callee: Callee, args: list[Node], loc: Node) -> Node:
        pipeline, ir = self.pipeline, self.pipeline.ir
        call = callee.resolve(list(map(pipeline.type_of, args)), {})
        assert call is not None
        function = pipeline.assign(ir.Global(callee.name, callee, loc), callee._numba_type_)
        expression = ir.Expr.call(function, args, (), loc)
        pipeline.retype(expression, calls.signature_of(call, pipeline.on_gpu))
        return pipeline.assign(expression, call.result)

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


def _rounds(value: NumbaType, element: NumbaType) -> bool:
    """Whether storing the value in such an element needs more than Numba's own cast."""
    if dtype_of(value) is None or element is None:
        return False
    is_truncated = isinstance(value, types.Float) and isinstance(element, types.Integer)
    return is_truncated or (element == types.float16 and value != types.float32)
