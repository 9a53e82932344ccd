"""Turn a typed function back into Python, which is what the simulator runs.

Each statement of Numba's IR becomes one statement on NumPy scalars, with the types that compiled
code has. It keeps the user's file, line and variable names, so tracebacks and breakpoints work.
"""

import ast
import copy
import enum
import operator
import pdb
import types as python_types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numba.core import types

from ..aliases import NumbaType
from ..compile_errors import place
from ..faults import OutOfBounds
from ..primitives.halves import HALF_TYPES
from ..rules.duals import Dual, DualType
from ..rules.scalars import Interpreted, Rounded, on_the_cpu
from .calls import TypedCall, call_of, callee_of, conform, dtype_of, example_of
from .pipeline import Node, Pipeline
from .refusals import origin
from .rounded import RoundedType
from .writes import updated_array

Step = Callable[..., Any]


class Accesses:
    """Every read and write of an array's elements goes through here, so a checker can watch."""

    def __init__(self) -> None:
        self.watch: Callable[[np.ndarray, Any, str, str], None] | None = None

    def step(self, verb: str, name: str, place: str) -> Step:
        """Return an access that "reads", "writes", or "updates", which reads for an atomic."""

        def access(array: np.ndarray, index: Interpreted, *value: Interpreted) -> Any:
            index = tuple(map(_plain, index)) if isinstance(index, tuple) else _plain(index)
            try:
                before = array[index] if value and self.watch else None
                result = array.__setitem__(index, *value) if value else array[index]
            except (IndexError, OverflowError):
                shape = getattr(array, "shape", len(array))
                where = f"{name}[{_text(index)}] is out of bounds"
                raise OutOfBounds(f"{where}: {name} has the shape {shape}\n{place}") from None
            if self.watch and not isinstance(result, np.ndarray | np.void):  # these are views
                is_number = isinstance(before, np.number | np.bool_)
                done = "keeps" if is_number and before.tobytes() == array[index].tobytes() else verb  # type: ignore[union-attr]
                self.watch(array, index, done, f"{name}[{_text(index)}]\n{place}")
            return result

        return access

    def whole(self, verb: str, label: str, array: np.ndarray) -> np.ndarray:
        """Note that a function reads or writes all of an array."""
        if self.watch:
            self.watch(array, ..., verb, label)
        return array


def _plain(index: Interpreted) -> Any:
    return int(index) if isinstance(index, np.integer) else index


def _text(index: Interpreted) -> str:
    if isinstance(index, slice):
        parts = index.start, index.stop, *[index.step] * (index.step is not None)
        return ":".join("" if part is None else str(part) for part in parts)
    return (
        ", ".join(map(_text, index))
        if isinstance(index, tuple)
        else "..."
        if index is ...
        else str(index)
    )


def _as_compiled(function: Step) -> Step:
    """Return Numba's form of a function of arrays, since NumPy's adds in another order."""
    return lambda *args: on_the_cpu(function)(
        *(x.astype("f4") if getattr(x, "dtype", None) in HALF_TYPES else x for x in args)
    )


def _leaf_converter(kind: NumbaType) -> Step:
    if isinstance(kind, DualType | RoundedType):
        example, number = example_of(kind), _leaf_converter(kind.number)
        return lambda x: (
            x if x is None else conform(x if isinstance(x, Dual | Rounded) else number(x), example)
        )
    if (dtype := dtype_of(kind)) is None:
        return lambda x: x
    scalar = dtype.type

    def convert(x: Interpreted) -> Any:
        if type(x) is scalar or x is None:
            return x
        if isinstance(x, Rounded):
            return conform(x, scalar(0))
        return np.asarray(x.value if isinstance(x, enum.Enum) else x).astype(dtype)[()]

    return convert


def converter(kind: NumbaType, of_leaf: Callable[[NumbaType], Step] = _leaf_converter) -> Step:
    """Return what makes a value into one of this type, as an assignment in compiled code does.

    `of_leaf` does that for a type that is no tuple and not optional.
    """
    if isinstance(kind, types.Optional):
        return converter(kind.type, of_leaf)
    if isinstance(kind, types.BaseTuple):
        members = [converter(each, of_leaf) for each in kind]
        make = getattr(getattr(kind, "instance_class", None), "_make", tuple)
        return lambda x: make(map(operator.call, members, x)) if isinstance(x, tuple | list) else x
    return of_leaf(kind)


def _next_pair(iterator: Interpreted) -> tuple[Any, bool]:
    for item in iterator:
        return item, True
    return None, False


def unpacked(items: Interpreted, count: int) -> tuple[Any, ...]:
    if len(items := tuple(items)) != count:
        raise ValueError(f"expected {count} values to unpack, got {len(items)}")
    return items


def _calling(call: TypedCall, *first: Step) -> Step:
    converters, parameters = list(map(converter, call.args)), call.parameters

    def step(*args: Interpreted, **keywords: Interpreted) -> Any:
        if parameters:
            bound = parameters.bind(*args, **keywords)
            bound.apply_defaults()
            args = tuple(bound.arguments.values())
        return call.interpret(*first, *map(operator.call, converters, args))

    return step


_SUMS = {prefix + name for name in ("sum", "prod", "mean", "var", "std") for prefix in ("", "nan")}
_VIEWS = {"len", "view", "reshape", "ravel", "transpose", "shape", "size", "ndim", "fill"}
_ITERATORS = {"iter", "enumerate", "zip"}
_STEPS: dict[str, Step] = {
    "cast": lambda x: x,
    "build_tuple": lambda *items: items,
    "iternext": _next_pair,
    "pair_first": operator.itemgetter(0),
    "pair_second": operator.itemgetter(1),
}


class Source:
    """A typed function's statements, as they were before lowering changed them."""

    def __init__(self, pipeline: Pipeline) -> None:
        state, self._ir = pipeline.state, pipeline.ir
        blocks = sorted(state.func_ir.blocks.items())
        self._blocks = {label: list(map(copy.copy, block.body)) for label, block in blocks}
        self._types, self._signatures = dict(state.typemap), dict(state.calltypes)
        self._args, self._result = state.args, state.return_type
        self._definitions = pipeline.definitions()

    def function(self, original: python_types.FunctionType, accesses: Accesses) -> Any:
        """Build the Python function: a loop over blocks, in which `.block` names the next one."""
        code = original.__code__
        self._scope: dict[str, Any] = dict(original.__globals__)
        self._access = lambda verb, array, line: accesses.step(
            verb, self._label(array), place(original, line)
        )
        self._original, self._accesses = original, accesses
        loop = self._loop()
        start = _store([".block"], ast.Constant(min(self._blocks)))
        parameters = [ast.arg(f"${k}") for k in range(len(self._args))]
        arguments = ast.arguments([], parameters, None, [], [], None, [])
        definition = ast.FunctionDef(code.co_name, arguments, [start, loop], [], None)
        module = ast.Module([_at(definition, code.co_firstlineno)], [])
        constants = compile(module, code.co_filename, "exec").co_consts
        [built] = (each for each in constants if isinstance(each, python_types.CodeType))
        return python_types.FunctionType(built, self._scope)

    def _loop(self) -> ast.While:
        loop = ast.While(ast.Constant(True), [], [])
        for label, statements in self._blocks.items():
            is_next = ast.Compare(_load(".block"), [ast.Eq()], [ast.Constant(label)])
            lines = [_at(x, each.loc.line) for each in statements for x in self._statement(each)]
            loop.body.append(ast.If(is_next, lines, []))
        return loop

    def _label(self, variable: Node) -> str:
        """Return the user's name for an array, which may be a row of a named one."""
        value: Node = self._definitions.get(variable.name)
        if not variable.is_temp:
            return variable.unversioned_name
        if isinstance(value, self._ir.Global | self._ir.FreeVar):
            return value.name
        op = getattr(value, "op", None)
        if op == "call" and not value.args:  # of a large table
            return self._label(value.func)
        if op in ("getitem", "static_getitem", "getattr"):
            return self._label(value.value) + (f".{value.attr}" if op == "getattr" else "[...]")
        return self._label(value) if isinstance(value, self._ir.Var) else "array"

    def _known(self, value: object) -> ast.expr:
        self._scope[name := f".global{len(self._scope)}"] = value
        return _load(name)

    def _apply(self, step: Step, *args: Node | ast.expr) -> ast.expr:
        return ast.Call(self._known(step), [_operand(x) for x in args], [])

    # ---- The accesses that no subscript makes ----

    def _is_array(self, variable: Node) -> bool:
        return isinstance(self._types[variable.name], types.Array | types.NumpyFlatType)

    @staticmethod
    def _items(read: Step, array: np.ndarray) -> Iterator[Interpreted]:
        return (read(array, k) for k in range(len(array)))

    def _iterated(self, variable: Node, line: int) -> Node:
        if not self._is_array(variable):
            return variable
        read = self._known(self._access("reads", variable, line))
        return self._apply(self._items, read, variable)

    def _used(self, verb: str, variable: Node, line: int) -> Node:
        """Return a variable as an operand. An array or a record is then read or written in full."""
        if not (self._is_array(variable) or isinstance(self._types[variable.name], types.Record)):
            return _operand(variable)
        label = f"{self._label(variable)}[...]\n{place(self._original, line)}"
        return self._apply(self._accesses.whole, ast.Constant(verb), ast.Constant(label), variable)

    def _using(self, read: list[Node], result: ast.expr, written: list[Node], line: int) -> Node:
        """Return an expression that reads and writes whole arrays."""
        before = [self._used("reads", x, line) for x in read]
        after = [self._used("writes", x, line) for x in written]
        return self._apply(lambda *steps: steps[len(before)], *before, result, *after)

    # ---- Statements and expressions ----

    def _statement(self, statement: Node) -> list[ast.stmt]:
        ir = self._ir
        if isinstance(statement, ir.Assign):
            target, kind = statement.target, self._types[statement.target.name]
            names = [f"${target.name}", *[target.unversioned_name] * (not target.is_temp)]
            return [
                _store(
                    names,
                    self._apply(
                        converter(kind), self._value(statement.value, kind, statement.loc.line)
                    ),
                )
            ]
        if isinstance(statement, ir.SetItem | ir.StaticSetItem):
            is_static = isinstance(statement, ir.StaticSetItem)
            index = self._known(statement.index) if is_static else statement.index
            kind = self._types[statement.target.name]
            element = converter(getattr(kind, "array_type", kind).dtype)
            step = self._access("writes", statement.target, statement.loc.line)
            return [
                ast.Expr(
                    self._apply(
                        step, statement.target, index, self._apply(element, statement.value)
                    )
                )
            ]
        if isinstance(statement, ir.Print):
            return [ast.Expr(self._call(self._known(print), statement.args, statement.vararg))]
        if isinstance(statement, ir.Return):
            return [ast.Return(self._apply(converter(self._result), statement.value))]
        if isinstance(statement, ir.Jump):
            return [_store([".block"], ast.Constant(statement.target))]
        if isinstance(statement, ir.Branch):
            labels = ast.Constant(statement.truebr), ast.Constant(statement.falsebr)
            return [_store([".block"], ast.IfExp(_operand(statement.cond), *labels))]
        if isinstance(statement, ir.StaticRaise):  # a rule has raised by now
            return [ast.Pass()]
        raise TypeError(f"the simulator cannot run `{statement}`")

    def _call(
        self,
        function: ast.expr,
        args: Sequence[Node],
        rest: Node,
        keywords: Sequence[tuple[str, Node]] = (),
    ) -> ast.expr:
        starred = [ast.Starred(_operand(rest), ast.Load())] if rest else []
        named = [ast.keyword(name, _operand(each)) for name, each in keywords]
        return ast.Call(function, [*map(_operand, args), *starred], named)

    def _watched_call(self, value: Node, line: int) -> ast.expr:
        """Return a call. One of Numba's functions reads all of each array that it is given."""
        call, callee = call_of(self._signatures[value]), self._types[value.func.name]
        method: Node = self._definitions.get(value.func.name)
        is_method = (
            isinstance(callee, types.BoundFunction) and getattr(method, "op", 0) == "getattr"
        )
        owner, callee = [method.value] if is_method else [], call.numbas if call else callee
        name = origin(callee)[1]
        if callee is None or name in _VIEWS or not any(map(self._is_array, [*owner, *value.args])):
            return self._bare_call(value, callee, owner, line)
        if name in _ITERATORS:
            args = [self._iterated(x, line) for x in value.args]
            return self._call(self._known(callee.typing_key), args, value.vararg, value.kws)
        inputs = getattr(callee.typing_key, "nin", len(value.args))  # a ufunc writes the others
        result = self._bare_call(value, callee, owner, line)
        return self._using([*owner, *value.args[:inputs]], result, value.args[inputs:], line)

    def _bare_call(self, value: Node, callee: NumbaType, owner: list[Node], line: int) -> ast.expr:
        call, function = call_of(self._signatures[value]), _operand(value.func)
        original = getattr(callee_of(self._types[value.func.name]), "original", None)
        package, name = origin(callee)
        if (package, name) == ("numpy", "fill") and owner:
            element = self._apply(converter(self._types[owner[0].name].dtype), *value.args)
            write = self._access("writes", owner[0], line)
            return self._apply(write, *owner, self._known(...), element)
        is_sum = package in ("numpy", "builtins") and name in _SUMS and not value.kws
        if is_sum and (owner or not isinstance(callee, types.BoundFunction)):
            reduce = _as_compiled(sum if package == "builtins" else getattr(np, name))
            return self._call(self._known(reduce), [*owner, *value.args], value.vararg)
        if original is breakpoint or original is pdb.set_trace:
            function = self._known(original)
        elif call and call.is_atomic:
            access = self._access("updates", updated_array(value), line)
            function = self._known(_calling(call, access))
        elif call:
            function = self._known(_calling(call))
        return self._call(function, value.args, value.vararg, value.kws)

    def _value(self, value: Node, kind: NumbaType, line: int) -> ast.expr:
        ir = self._ir
        if isinstance(value, ir.Var):
            return _operand(value)
        if isinstance(value, ir.Arg):
            return _load(f"${value.index}")
        if isinstance(value, ir.Const | ir.Global | ir.FreeVar):
            return self._known(value.value)
        if value.op == "call":
            return self._watched_call(value, line)
        if value.op in ("getitem", "static_getitem", "typed_getitem"):
            index = self._known(value.index) if value.op == "static_getitem" else value.index
            is_array = isinstance(self._types[value.value.name], types.Array | types.NumpyFlatType)
            step = self._access("reads", value.value, line) if is_array else operator.getitem
            return self._apply(step, value.value, index)
        if value.op == "getattr" and isinstance(self._types[value.value.name], types.Record):
            return self._apply(operator.getitem, value.value, ast.Constant(value.attr))
        if value.op == "getattr" and isinstance(self._types[value.value.name], types.IntEnumMember):
            return _operand(value.value)  # which is held as its `value`
        if value.op == "getattr":
            return ast.Attribute(_operand(value.value), value.attr, ast.Load())
        if value.op in ("binop", "inplace_binop"):
            return self._apply(value.fn, value.lhs, value.rhs)
        if value.op == "exhaust_iter":
            return self._apply(
                unpacked, self._iterated(value.value, line), ast.Constant(value.count)
            )
        if value.op in ("null", "undef"):
            return ast.Constant(None if dtype_of(kind) is None else 0)
        if value.op == "getiter":
            return self._apply(iter, self._iterated(value.value, line))
        operands = value.items if value.op == "build_tuple" else [value.value]
        return self._apply(value.fn if value.op == "unary" else _STEPS[value.op], *operands)


def _load(name: str) -> ast.expr:
    return ast.Name(name, ast.Load())


def _operand(item: Node) -> ast.expr:
    return item if isinstance(item, ast.expr) else _load(f"${item.name}")


def _store(names: list[str], value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store()) for name in names], value)


def _at(tree: Any, line: int) -> Any:
    """Put the nodes that have no line yet on this one."""
    for node in ast.walk(tree):
        if not hasattr(node, "lineno"):
            vars(node).update(
                lineno=line or 1, end_lineno=line or 1, col_offset=0, end_col_offset=0
            )
    return tree
