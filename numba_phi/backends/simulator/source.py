"""Turn a typed kernel into a Python generator, which yields wherever its thread may wait."""

import ast
import functools
import inspect
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numba import literal_unroll
from numba.core import analysis, types

from ...compiler.aliases import NumbaType, Signature
from ...compiler.body.calls import TypedCall, call_of, callee_of, dtype_of
from ...compiler.body.interpreter import Source, Step
from ...compiler.body.pipeline import Node, Pipeline
from ...compiler.body.writes import updated_array
from ...compiler.compile_errors import place
from ...compiler.kernel_cache import compiling
from ...compiler.rules.scalars import Interpreted
from . import statements
from .accesses import ThreadAccesses, field
from .functions import arithmetic
from .functions.arithmetic import converter, converting, unchanged
from .functions.callees import Intrinsic
from .functions.intrinsics import CUDA
from .names import DeviceFunction
from .threads import running
from .typer import BitCount, Method

_SWAPS = {"cuda.atomic.cas", "cuda.atomic.compare_and_swap"}
_GROUP = 6
_BINARY = {
    **{"add": ast.Add, "sub": ast.Sub, "mul": ast.Mult, "truediv": ast.Div, "mod": ast.Mod},
    **{"floordiv": ast.FloorDiv, "lshift": ast.LShift, "rshift": ast.RShift, "xor": ast.BitXor},
    **{"and_": ast.BitAnd, "or_": ast.BitOr},
}
_COMPARISONS = {
    "eq": ast.Eq,
    "ne": ast.NotEq,
    "lt": ast.Lt,
    "le": ast.LtE,
    "gt": ast.Gt,
    "ge": ast.GtE,
}


def _is_real(kind: NumbaType) -> bool:
    """Tell whether NumPy has operators of its own for a type."""
    return isinstance(kind, types.Integer | types.Float | types.Boolean)


def _in_groups(branches: list[ast.stmt], labels: list[int]) -> list[ast.stmt]:
    """Put the blocks' tests under a few others, so that a jump passes over many at once."""
    if len(branches) <= _GROUP:
        return branches
    groups, highest = list[ast.stmt](), []
    for k in range(0, len(branches), _GROUP):
        highest.append(labels[k : k + _GROUP][-1])
        test = ast.Compare(ast.Name(".block", ast.Load()), [ast.LtE()], [ast.Constant(highest[-1])])
        groups.append(ast.If(test, branches[k : k + _GROUP], []))
    return _in_groups(groups, highest)


def _load(variable: Node) -> ast.expr:
    return ast.Name(f"${variable.name}", ast.Load())


class ThreadSource(Source):
    """Unlike a body, a kernel has no rules: its operators and calls mean what they do in Numba."""

    def __init__(self, pipeline: Pipeline, function: DeviceFunction) -> None:
        super().__init__(pipeline)
        self._original, self._options = function.original, function.options
        self._attributes = pipeline.state.typingctx.attributes
        self._graph = analysis.compute_cfg_from_blocks(pipeline.state.func_ir.blocks)
        self.ahead, self.start = functools.cache(self._ahead), functools.cache(self._start)

    def _start(self, is_watched: bool) -> Step:
        """Return the generator function. The scheduler finds the rest in its frames' globals.

        One that `is_watched` reports its accesses, and counts its visits to each basic block.
        """
        with compiling():
            self._is_watched = is_watched
            function = self.function(self._original, ThreadAccesses(is_watched))
        function.__globals__.update({".function": self._original, ".source": self})
        return function

    def loops(self, label: int) -> list[int]:
        """List the first blocks of the loops that this one is in."""
        return [loop.header for loop in self._graph.in_loops(label)]

    def _ahead(self, label: int, is_called: bool, is_repeated: bool) -> list[int | None]:
        """List the blocks with work in them that no thread may enter more often than one in this.

        Outside all loops, those are all that may follow. Otherwise, they are the ones that each
        thread in this block will come to, once. None stands for the return to a caller.
        """
        graph, loops = self._graph, self._graph.in_loops(label)
        if is_repeated:
            later = graph.post_dominators().get(label, set()) - {label}
            later = {x for x in later if all(loop in loops for loop in graph.in_loops(x))}
        else:
            later, new = set(), {label}  # Numba's `descendents` fails on some graphs
            while new := {x for each in new for x, _ in graph.successors(each)} - later:
                later |= new
        working = [x for x in sorted(later) if not all(map(self._is_idle, self._blocks[x]))]
        return [*working, *[None] * is_called]

    def _is_idle(self, statement: Node) -> bool:
        ir, value = self._ir, getattr(statement, "value", None)
        if isinstance(statement, ir.Assign):
            return isinstance(value, ir.Const | ir.Var) or getattr(value, "op", None) == "cast"
        return isinstance(statement, ir.Jump | ir.Return)

    def _of_thread(self, name: str) -> ast.expr:
        thread = ast.Attribute(self._known(running), "thread", ast.Load())
        return ast.Attribute(thread, name, ast.Load())

    def _counting(self, label: int | None) -> ast.stmt:
        key = ast.Tuple([ast.Name(".path", ast.Load()), ast.Constant(label)], ast.Load())
        count = ast.Subscript(self._of_thread("visits"), key, ast.Store())
        return ast.AugAssign(count, ast.Add(), ast.Constant(1))

    def _loop(self) -> ast.While:
        loop = super()._loop()
        for branch, (label, block) in zip(loop.body, self._blocks.items(), strict=True):
            assert isinstance(branch, ast.If)
            if self._is_watched:
                branch.body.insert(0, self._counting(label))
                if isinstance(block[-1], self._ir.Return):
                    branch.body.insert(-1, self._counting(None))
            if any(target <= label for target in block[-1].get_targets()):  # a turn of a loop ends
                for end in ast.Expr(ast.Yield()), ast.Continue():
                    located = ast.copy_location(end, branch.body[-1])
                    branch.body.append(ast.fix_missing_locations(located))
        path = ast.Assign([ast.Name(".path", ast.Store())], self._of_thread("path"))
        first = loop.body[0]  # Numba's first block, to which nothing jumps
        assert isinstance(first, ast.If)
        first.body[:0] = [path] * self._is_watched
        loop.body = _in_groups(loop.body, list(self._blocks))
        loop.orelse.append(ast.Expr(ast.Yield()))  # never runs, but makes any function a generator
        return loop

    def _converted(self, value: ast.expr, source: NumbaType, kind: NumbaType) -> ast.expr:
        """Convert a value, which is known to have the type `source` unless that is None."""
        convert = converter(kind)
        is_same = source is not None and types.unliteral(source) == types.unliteral(kind)
        return value if is_same or convert is unchanged else self._apply(convert, value)

    def _cast(self, variable: Node, kind: NumbaType) -> ast.expr:
        if isinstance(literal := self._types[variable.name], types.IntegerLiteral):
            return self._known(converter(kind)(literal.literal_value))
        return self._converted(_load(variable), self._types[variable.name], kind)

    def _statement(self, statement: Node) -> list[ast.stmt]:
        ir, line = self._ir, statement.loc.line
        if isinstance(statement, ir.Assign):
            target, kind = statement.target, self._types[statement.target.name]
            names = [f"${target.name}", *[target.unversioned_name] * (not target.is_temp)]
            value, source = self._typed_value(statement.value, kind, line) or (
                self._value(statement.value, kind, line),
                self._sure_type(statement.value),
            )
            stores: list[ast.expr] = [ast.Name(name, ast.Store()) for name in names]
            return [ast.Assign(stores, self._converted(value, source, kind))]
        if isinstance(statement, ir.Return):
            return [ast.Return(self._cast(statement.value, self._result))]
        if isinstance(statement, ir.StaticRaise | ir.DynamicRaise):
            given = [
                x if isinstance(x, ir.Var) else self._known(x) for x in statement.exc_args or ()
            ]
            return [
                ast.Expr(self._apply(statements.throw, self._known(statement.exc_class), *given))
            ]
        if isinstance(statement, ir.Print):
            return [
                ast.Expr(self._call(self._known(statements.show), statement.args, statement.vararg))
            ]
        if not isinstance(statement, ir.SetAttr | ir.SetItem | ir.StaticSetItem):
            return super()._statement(statement)
        write = self._of_record(statement.target, statement, statement.value)
        read = [ast.Expr(self._used("reads", statement.value, line))] * self._is_watched
        return [*read, ast.Expr(write or self._store(statement))]

    def _store(self, statement: Node) -> ast.expr:
        kind = self._types[statement.target.name]
        kind = kind.type if isinstance(kind, types.Optional) else kind
        is_static = isinstance(statement, self._ir.StaticSetItem)
        index = self._known(statement.index) if is_static else statement.index
        value = _load(statement.value)
        if not isinstance(self._types[statement.value.name], types.Array | types.BaseTuple):
            value = self._cast(statement.value, getattr(kind, "array_type", kind).dtype)
        write = self._access("writes", statement.target, statement.loc.line)
        return self._apply(write, statement.target, index, value)

    def _is_array(self, variable: Node) -> bool:
        kind = self._types[variable.name]
        kind = kind.type if isinstance(kind, types.Optional) else kind
        return isinstance(kind, types.Array | types.NumpyFlatType)

    def _of_record(self, variable: Node, access: Node, *value: Node) -> ast.expr | None:
        """Return a read or a write of a field, or None if the variable is not a record."""
        if not isinstance(kind := self._types[variable.name], types.Record):
            return None
        is_attribute = (
            isinstance(access, self._ir.SetAttr) or getattr(access, "op", "") == "getattr"
        )
        name = access.attr if is_attribute else access.index
        name = self._types[name.name].literal_value if isinstance(name, self._ir.Var) else name
        name = name if isinstance(name, str) else list(kind.fields)[name]
        label = f"{self._label(variable)}.{name}\n{place(self._original, access.loc.line)}"
        return self._apply(functools.partial(field, label, name), variable, *value)

    @functools.cached_property
    def _guesses(self) -> set[Node]:
        """The reads of an array that come before a compare-and-swap on it, on every path there."""
        reads: list[tuple[int, Node]] = []
        found = set()
        for label in self._graph.topo_order():
            for statement in self._blocks[label]:
                value: Node = getattr(statement, "value", None)
                op = getattr(value, "op", None)
                callee = callee_of(self._types[value.func.name]) if op == "call" else None
                if op in ("getitem", "static_getitem") and self._is_array(value.value):
                    reads.append((label, value))
                elif callee and callee.name in _SWAPS:
                    name, before = (
                        self._label(updated_array(value)),
                        self._graph.dominators()[label],
                    )
                    found |= {x for at, x in reads if at in before and self._label(x.value) == name}
        return found

    @staticmethod
    def _items(read: Step, array: np.ndarray) -> Iterator[Interpreted]:
        for k in range(len(array)):
            running.thread.items += 1
            yield read(array, k)

    def _typed_value(
        self, value: Node, kind: NumbaType, line: int
    ) -> tuple[ast.expr, NumbaType] | None:
        """Return an expression with the type that it is sure to have, if there is a short one."""
        ir, op = self._ir, getattr(value, "op", None)
        if isinstance(value, ir.Const | ir.Global | ir.FreeVar):
            return self._known(converter(kind)(value.value)), kind
        if isinstance(value, ir.Arg):
            return super()._value(value, kind, line), self._args[value.index]
        if isinstance(value, ir.Var) or op == "cast":
            return self._cast(value.value if op else value, kind), kind
        if op == "build_tuple" and isinstance(kind, types.Tuple | types.UniTuple):
            return ast.Tuple(list(map(self._cast, value.items, kind)), ast.Load()), kind
        if op in ("binop", "inplace_binop"):
            return self._inline(value)
        if op == "call" and getattr(self._types[value.func.name], "typing_key", 0) is isinstance:
            return self._known(np.bool_(self._signatures[value].return_type.literal_value)), kind
        if op == "call" and len(value.args) == 1 and not (value.kws or value.vararg):
            callee, result = self._types[value.func.name], self._signatures[value].return_type
            function = getattr(callee, "typing_key", None)
            is_cast = isinstance(callee, types.NumberClass) or any(
                function is x for x in (int, float, bool)
            )
            if is_cast and _is_real(self._types[value.args[0].name]):
                return self._cast(value.args[0], result), result
        return None

    def _sure_type(self, value: Node) -> NumbaType:
        """Return the type that an expression's value has with no conversion, or None."""
        if value.op == "call":
            call = call_of(self._signatures[value])
            return call.result if call and call.function else None
        if value.op not in ("getitem", "static_getitem", "exhaust_iter"):
            return None
        whole = self._types[value.value.name]
        if isinstance(whole, types.Tuple | types.UniTuple):
            if value.op == "exhaust_iter":
                return whole
            return whole[value.index] if type(value.index) is int else None
        is_element = isinstance(whole, types.Array) and value.op != "exhaust_iter"
        return whole.dtype if is_element else None

    def _checks_zero(self, function: Step, signature: Signature) -> bool:
        """With `debug=True` a division by zero raises, unless it is the fast one of float32."""
        is_fast = self._options.get("fastmath") and signature.return_type == types.float32
        is_fast = is_fast and function in (operator.truediv, operator.itruediv)
        return bool(self._options.get("debug")) and function in arithmetic.DIVISIONS and not is_fast

    def _inline(self, value: Node) -> tuple[ast.expr, NumbaType] | None:
        """Leave an operator on real numbers to Python, which is most of a kernel's time."""
        signature = self._signatures[value]
        function = value.immutable_fn if value.op == "inplace_binop" else value.fn
        name, kinds = function.__name__, arithmetic.operand_types(function, signature)
        if call_of(signature) or not all(map(_is_real, kinds)):
            return None
        if self._checks_zero(function, signature):
            return None
        left, right = self._cast(value.lhs, kinds[0]), self._cast(value.rhs, kinds[1])
        if name in _COMPARISONS:
            return ast.Compare(left, [_COMPARISONS[name]()], [right]), types.boolean
        if name in _BINARY:
            return ast.BinOp(left, _BINARY[name](), right), signature.return_type
        return None

    def _operation(self, value: Node, line: int) -> ast.expr:
        signature, function = self._signatures[value], value.fn
        operands = [value.value] if value.op == "unary" else [value.lhs, value.rhs]
        if call := call_of(signature):
            return self._device_call(call, operands)
        is_power = function in (operator.pow, operator.ipow)
        has_arrays = any(map(self._is_array, operands))
        step = arithmetic.power_for(signature) if is_power and not has_arrays else function
        if self._checks_zero(function, signature):
            step = arithmetic.refusing_zero(step)
        kinds = arithmetic.operand_types(function, signature)
        result = self._apply(step, *map(self._cast, operands, kinds))
        if function in (operator.is_, operator.is_not) or not has_arrays:
            return result
        return self._using(operands, result, operands[: value.op == "inplace_binop"], line)

    def _value(self, value: Node, kind: NumbaType, line: int) -> ast.expr:
        op = value.op
        if op in ("binop", "inplace_binop", "unary"):
            return self._operation(value, line)
        if op == "call":
            return self._function_call(value, line) or super()._value(value, kind, line)
        if op == "getattr" and isinstance(callee_of(kind), Method | BitCount):
            return _load(value.value)
        if op not in ("getattr", "getitem", "static_getitem"):
            return super()._value(value, kind, line)
        owner = types.unliteral(self._types[value.value.name])
        if op == "getattr" and (call := self._attributes.get((owner, value.attr))):
            return self._device_call(call, [value.value])
        is_table = isinstance(owner, types.Array) and isinstance(owner.dtype, types.Record)
        if op == "getattr" and is_table and value.attr in owner.dtype.fields:
            return self._apply(operator.getitem, value.value, ast.Constant(value.attr))
        is_tuple = op == "getitem" and isinstance(owner, types.UniTuple)
        if op != "getattr" and (is_tuple or self._is_array(value.value)):
            index = self._known(value.index) if op == "static_getitem" else value.index
            verb = "guesses" if value in self._guesses else "reads"
            return self._apply(self._access(verb, value.value, line), value.value, index)
        return self._of_record(value.value, value) or super()._value(value, kind, line)

    def _device_call(
        self, call: TypedCall, args: Sequence[Node], rest: Node = None, keywords: Any = ()
    ) -> ast.expr:
        """Return the call of a function that the simulator interprets too."""
        parameters = inspect.signature(call.function.function.original, follow_wrapped=False)
        start = call.function.source.start
        is_plain = all(x.kind is not x.VAR_POSITIONAL for x in parameters.parameters.values())
        if is_plain and len(args) == len(call.args) and not (rest or self._is_watched):
            return ast.YieldFrom(self._apply(start(False), *map(self._cast, args, call.args)))
        entry = statements.entering(start(self._is_watched), parameters, call.args)
        path = ast.Name(".path", ast.Load()) if self._is_watched else ast.Constant("")
        return ast.YieldFrom(self._call(self._known(entry), [path, *args], rest, keywords))

    def _function_call(self, value: Node, line: int) -> ast.expr | None:
        """Return a call, or None if it is the same as in a body."""
        signature, callee = self._signatures[value], self._types[value.func.name]
        own, call = callee_of(callee), call_of(signature)

        def calling(function: Step, args: Any = value.args) -> ast.expr:
            return self._call(self._known(function), args, value.vararg, value.kws)

        if isinstance(own, BitCount):
            return calling(CUDA.popc.run, [value.func])
        if isinstance(own, Intrinsic):
            if isinstance(signature.return_type, types.Module):
                return self._known(own.run())
            site = functools.cache(functools.partial(self._site, self._access, value.args, line))
            made = calling(functools.partial(own.run, site) if own.needs_site else own.run)
            return ast.Yield(made) if own.waits else made
        if call and call.function:
            args = [value.func] * isinstance(own, Method) + list(value.args)
            return self._device_call(call, args, value.vararg, value.kws)
        if own and call:
            access = functools.partial(self._site, self._access, [updated_array(value)], line)
            return calling(statements.atomic(own.name.removeprefix("cuda.atomic."), call, access))
        function: Any = getattr(callee, "typing_key", None)
        if function is literal_unroll:  # Numba has unrolled the loop by now
            return calling(unchanged)
        if function is range:
            bounds = statements.stepped_range if len(signature.args) == 3 else range
            if not value.vararg:
                return calling(bounds, list(map(self._cast, value.args, signature.args)))
            return calling(converting(bounds, signature.args))
        if isinstance(callee, types.NumberClass) or any(function is x for x in (int, float, bool)):
            return calling(converter(signature.return_type)) if value.args else None
        method: Node = self._definitions.get(value.func.name)
        owner = [method.value] if isinstance(callee, types.BoundFunction) else []
        if owner and method.attr == "view":  # which may be given a type of Numba's
            return calling(statements.view, [*owner, *value.args])
        if any(map(self._is_array, [*owner, *value.args])):
            return None
        result = signature.return_type
        numbers = result if isinstance(result, types.BaseTuple) else [result]
        if value.kws or function is len or not isinstance(callee, types.Function):
            return None
        if any(dtype_of(x) is None for x in numbers):
            return None
        step = arithmetic.function_of_numbers(function, signature)
        is_division = self._checks_zero(function, signature)
        return calling(arithmetic.refusing_zero(step) if is_division else step)

    @staticmethod
    def _site(access: Any, args: Sequence[Node], line: int, verb: str) -> Step:
        return access(verb, args[0], line)
