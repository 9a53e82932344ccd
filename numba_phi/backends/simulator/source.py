"""Turn a typed kernel into a Python generator, which yields wherever its thread may wait."""

import ast
import functools
import operator
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import numpy as np
from numba import literal_unroll
from numba.core import analysis, types

from ...compiler.aliases import NumbaType, Signature
from ...compiler.body.calls import TypedCall, call_of, callee_of, dtype_of
from ...compiler.body.interpreter import Accesses, Source, Step, converter
from ...compiler.body.pipeline import Node, Pipeline
from ...compiler.body.writes import updated_array
from ...compiler.compile_errors import place
from ...compiler.kernel_cache import compiling
from ...compiler.rules.scalars import Interpreted, on_the_cpu
from . import memory
from .intrinsics import Intrinsic, numpy_dtype
from .threads import Steps, running

_ACCESSES = Accesses()
_ACCESSES.watch = memory.watch
_SWAPS = {"cuda.atomic.cas", "cuda.atomic.compare_and_swap"}


def _converting(function: Step, kinds: Any) -> Step:
    """Return a function that gives its arguments these types first."""
    converters = list(map(converter, kinds))
    if len(converters) == 2:  # which is most of a kernel's time
        first, second = converters
        return lambda a, b: function(first(a), second(b))
    return lambda *args: function(*map(operator.call, converters, args))


def _power(base: Interpreted, exponent: Interpreted) -> Interpreted:
    try:
        return on_the_cpu(operator.pow)(base, exponent)
    except ZeroDivisionError:  # The CPU's negative power of zero raises, and a GPU's is infinite.
        return 1 / base**-exponent


def _operator(function: Step, signature: Signature) -> Step:
    """Numba converts the operands of arithmetic to the type of the result, and NumPy does not."""
    if function in (operator.pow, operator.ipow):
        return _converting(_power, signature.args)
    kinds, result = signature.args, signature.return_type
    is_arithmetic = all(dtype_of(x) is not None for x in kinds) and isinstance(result, types.Number)
    return _converting(function, [result] * len(kinds) if is_arithmetic else kinds)


def _field(label: str, name: str, record: np.void, *value: Interpreted) -> Interpreted:
    """Read or write a record's field. One that is an array or a record is only viewed."""
    view = memory.as_array(record)[name]
    if value:
        view[...] = np.asarray(value[0]).astype(view.dtype)
    if value or not (view.ndim or view.dtype.names):
        memory.watch(view, ..., "writes" if value else "reads", label)
    return view[()]


def _entering(call: TypedCall) -> Step:
    """Return what starts a device function's generator, from its caller's path and arguments."""
    start, parameters = _converting(call.interpret, call.args), call.parameters
    assert parameters is not None
    is_plain = all(x.kind is not x.VAR_POSITIONAL for x in parameters.parameters.values())

    def step(path: str, /, *args: Interpreted, **keywords: Interpreted) -> Steps:
        running.thread.path = f"{path}/{id(step)}"
        if is_plain and len(args) == len(call.args):
            return start(*args)
        bound = parameters.bind(*args, **keywords)
        bound.apply_defaults()
        return start(*bound.arguments.values())

    return step


def _raise(kind: type[Exception] | None, args: tuple[object, ...] | None) -> None:
    raise (kind or RuntimeError)(*args or ())


class ThreadSource(Source):
    """Unlike a body, a kernel has no rules: its operators and calls mean what they do in Numba."""

    def __init__(self, pipeline: Pipeline, original: FunctionType) -> None:
        super().__init__(pipeline)
        self._original = original
        self._graph = analysis.compute_cfg_from_blocks(pipeline.state.func_ir.blocks)
        self.ahead = functools.cache(self._ahead)

    @functools.cached_property
    def start(self) -> Step:
        """The generator function. The scheduler finds the rest in its frames' globals."""
        with compiling():
            function = self.function(self._original, _ACCESSES)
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
        for branch, (label, statements) in zip(loop.body, self._blocks.items(), strict=True):
            assert isinstance(branch, ast.If)
            branch.body.insert(0, self._counting(label))
            last = statements[-1]
            if isinstance(last, self._ir.Return):
                branch.body.insert(-1, self._counting(None))
            if any(target <= label for target in last.get_targets()):  # a turn of a loop ends
                branch.body.append(ast.copy_location(ast.Expr(ast.Yield()), branch.body[-1]))
                ast.fix_missing_locations(branch.body[-1])
        path = ast.Assign([ast.Name(".path", ast.Store())], self._of_thread("path"))
        first = loop.body[0]  # Numba's first block, to which nothing jumps
        assert isinstance(first, ast.If)
        first.body.insert(0, path)
        loop.orelse.append(ast.Expr(ast.Yield()))  # never runs, but makes any function a generator
        return loop

    def _statement(self, statement: Node) -> list[ast.stmt]:
        ir = self._ir
        if isinstance(statement, ir.StaticRaise):
            kind, args = self._known(statement.exc_class), self._known(statement.exc_args)
            return [ast.Expr(self._apply(_raise, kind, args))]
        if not isinstance(statement, ir.SetAttr | ir.SetItem | ir.StaticSetItem):
            return super()._statement(statement)
        read = ast.Expr(self._used("reads", statement.value, statement.loc.line))
        write = self._of_record(statement.target, statement, statement.value)
        return [read, *([ast.Expr(write)] if write else super()._statement(statement))]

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
        return self._apply(functools.partial(_field, label, name), variable, *value)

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

    def _value(self, value: Node, kind: NumbaType, line: int) -> ast.expr:
        ir, op = self._ir, getattr(value, "op", None)
        if isinstance(value, ir.Const | ir.Global | ir.FreeVar):
            return self._known(converter(kind)(value.value))
        if op in ("binop", "inplace_binop", "unary"):
            operands = [value.value] if op == "unary" else [value.lhs, value.rhs]
            result = self._apply(_operator(value.fn, self._signatures[value]), *operands)
            if value.fn in (operator.is_, operator.is_not) or not any(
                map(self._is_array, operands)
            ):
                return result
            return self._using(operands, result, [value.lhs] if op == "inplace_binop" else [], line)
        if op and value in self._guesses:
            index = self._known(value.index) if op == "static_getitem" else value.index
            return self._apply(self._access("guesses", value.value, line), value.value, index)
        if op == "getitem" and isinstance(self._types[value.value.name], types.UniTuple):
            return self._apply(self._access("reads", value.value, line), value.value, value.index)
        if op in ("getattr", "getitem", "static_getitem"):
            return self._of_record(value.value, value) or super()._value(value, kind, line)
        found = self._function_call(value, line) if op == "call" else None
        return found or super()._value(value, kind, line)

    def _function_call(self, value: Node, line: int) -> ast.expr | None:
        """Return a call, or None if it is the same as in a body."""
        signature, callee = self._signatures[value], self._types[value.func.name]

        def calling(function: Step, args: Any = value.args) -> ast.expr:
            return self._call(self._known(function), args, value.vararg, value.kws)

        if isinstance(own := callee_of(callee), Intrinsic):
            site = functools.cache(lambda verb: self._access(verb, value.args[0], line))
            made = calling(functools.partial(own.run, site) if own.needs_site else own.run)
            return ast.Yield(made) if own.waits else made
        if call := call_of(signature):
            if own and own.name == "cuda.atomic.exch":  # which needs no earlier write
                access = self._access("exchanges", value.args[0], line)
                return calling(functools.partial(call.interpret, access))
            args = [ast.Name(".path", ast.Load()), *value.args]
            return ast.YieldFrom(calling(_entering(call), args)) if call.function else None
        function: Any = getattr(callee, "typing_key", None)
        if function is literal_unroll:  # Numba has unrolled the loop by now
            return calling(lambda items: items)
        if function is pow and len(value.args) == 2:
            return calling(_operator(operator.pow, signature))
        if isinstance(callee, types.NumberClass) or any(function is x for x in (int, float, bool)):
            return calling(converter(signature.return_type)) if value.args else None
        method: Node = self._definitions.get(value.func.name)
        owner = [method.value] if isinstance(callee, types.BoundFunction) else []
        if owner and method.attr == "view":  # which may be given a type of Numba's
            return calling(_view, [*owner, *value.args])
        if any(map(self._is_array, [*owner, *value.args])):
            return None
        if function in (max, min) and isinstance(signature.return_type, types.Float):
            extreme = np.fmax if function is max else np.fmin  # as a GPU's, which skip a NaN
            if len(value.args) == 2:
                return calling(_converting(extreme, [signature.return_type] * 2))
        result = signature.return_type
        numbers = result if isinstance(result, types.BaseTuple) else [result]
        if isinstance(callee, types.Function) and all(dtype_of(x) is not None for x in numbers):
            return None if value.kws else calling(on_the_cpu(function))
        return None


def _view(x: np.ndarray | np.generic, dtype: Any) -> Interpreted:
    return x.view(numpy_dtype(dtype))
