"""Add the rules that only a function's types call for: guards, conversions and tables."""

import functools
import operator
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

import numpy as np
from numba.core import types

from ..aliases import NumbaType
from ..launch import is_library_function
from ..rules import arithmetic, rules
from ..rules.scalars import Scalar
from . import calls, tables
from .calls import Callee, RuleCall, dtype_of
from .guards import Fact, guards
from .pipeline import Node, Pipeline
from .rounded import RoundedType


def _to(dtype: np.dtype, x: Scalar) -> Scalar:
    return arithmetic.convert(x, dtype)


def _needs_rule(value: NumbaType, element: NumbaType) -> bool:
    """Whether storing the value in such an element needs more than Numba's own cast."""
    is_truncated = isinstance(value, types.Float) and isinstance(element, types.Integer)
    return is_truncated or (isinstance(value, RoundedType) and dtype_of(element) is not None)


class _Editor:
    def __init__(self, pipeline: Pipeline, offsets: Mapping[int, int]) -> None:
        self._pipeline, self._ir, self._offsets = pipeline, pipeline.ir, offsets
        self._type_of, self._definitions = pipeline.type_of, pipeline.definitions()
        self._has_uint64 = types.uint64 in pipeline.state.typemap.values()

    def _call(self, callee: Callee, args: list[Node], loc: Node) -> Node:
        pipeline, ir = self._pipeline, self._ir
        call = callee.resolve(list(map(self._type_of, args)), {})
        assert call is not None
        function = pipeline.assign(ir.Global(callee.name, callee, loc), callee._numba_type_)
        expression = ir.Expr.call(function, args, (), loc)
        pipeline.retype(expression, calls.signature_of(call, pipeline.on_gpu))
        return pipeline.assign(expression, call.result)

    def _rule(self, rule: Callable[..., Any], parameter: object, operand: Node, loc: Node) -> Node:
        return self._call(RuleCall(functools.partial(rule, parameter), loc.line), [operand], loc)

    def guard(self, statement: Node) -> None:
        loc, type_of = statement.loc, self._type_of
        for rule, operands in guards(self._pipeline, statement, self._definitions):
            facts = [
                self._call(Fact(), [x], loc)
                if isinstance(type_of(x), types.Array | types.Optional)
                else x
                for x in operands
            ]
            self._call(RuleCall(rule, loc.line), facts, loc)

    def store(self, statement: Node) -> None:
        pipeline, target = self._pipeline, self._type_of(statement.target)
        element = getattr(getattr(target, "array_type", target), "dtype", None)
        if _needs_rule(self._type_of(statement.value), element):
            statement.value = self._rule(_to, dtype_of(element), statement.value, statement.loc)
            args = *pipeline.state.calltypes[statement].args[:2], self._type_of(statement.value)
            pipeline.retype(statement, pipeline.state.typingctx.resolve_setitem(*args))

    def _is_large(self, value: object) -> bool:
        if isinstance(value, tuple):
            return any(map(self._is_large, value))
        return id(value) in self._offsets

    def value(self, statement: Node, checks_tables: bool) -> Node:
        """Return what takes the place of an assignment's right side."""
        pipeline, ir, loc, value = self._pipeline, self._ir, statement.loc, statement.value
        op, kind = getattr(value, "op", None), self._type_of(statement.target)
        if isinstance(value, ir.Global | ir.FreeVar) and self._is_large(value.value):
            own = pipeline.constant_type(value.value)
            table = tables.LargeConstant(value.value, own, self._offsets)
            table.name = value.name
            return self._call(table, [], loc)
        if op in ("getitem", "static_getitem") and tables.is_table(self._type_of(value.value)):
            return self._from_table(value, loc) if checks_tables else value
        is_call = op == "call" and len(value.args) == 1
        callee = is_call and self._type_of(value.func)
        key = getattr(callee, "typing_key", None)
        is_cast = isinstance(callee, types.NumberClass) or key is int
        if is_cast and all(dtype_of(x) is not None for x in (kind, self._type_of(*value.args))):
            result = pipeline.state.calltypes[value].return_type
            return self._rule(_to, dtype_of(result), value.args[0], loc)
        is_size = key is len or (op == "getattr" and value.attr in ("size", "shape"))
        if is_size and self._has_uint64:  # so that `int(h % x.size)` cannot raise
            [whole] = value.args if is_call else [value.value]
            if isinstance(self._type_of(whole), types.Array):
                own = types.int64 if is_call or value.attr == "size" else kind
                return self._rule(rules.low_bits, 63, pipeline.assign(value, own), loc)
        return value

    def _from_table(self, value: Node, loc: Node) -> Node:
        pipeline, table = self._pipeline, value.value
        index = value.index if value.op == "getitem" else value.index_var
        signature = pipeline.state.calltypes.get(value)
        if is_flat := isinstance(self._type_of(table), types.NumpyFlatType):
            while isinstance(made := self._definitions[table.name], self._ir.Var):
                table = made
            table = made.value if getattr(made, "op", None) == "getattr" else None
        if not (table and index and signature):
            return value
        is_inside = self._call(tables.IsInside(signature.args[1], is_flat), [table, index], loc)
        if pipeline.on_gpu and isinstance(signature.return_type, types.Float):
            read = tables.ReadOrNan(pipeline.constant_type(operator.getitem), signature)
            return self._call(read, [is_inside, value.value, index], loc)
        self._call(RuleCall(tables.must_be_inside, loc.line), [is_inside], loc)
        return value


def add_typed_rules(pipeline: Pipeline, function: FunctionType, offsets: Mapping[int, int]) -> None:
    """`offsets` gives the place of each large table, by its `id`."""
    ir, editor = pipeline.ir, _Editor(pipeline, offsets)
    checks_tables = not is_library_function(function)
    for statement in pipeline.rebuilding():
        editor.guard(statement)
        if isinstance(statement, ir.SetItem | ir.StaticSetItem):
            editor.store(statement)
        elif isinstance(statement, ir.Assign):
            statement.value = editor.value(statement, checks_tables)
