"""Find the array arguments that a function may write, or may update atomically."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from types import FunctionType

import numpy as np
from numba.core import types

from ..aliases import NumbaType
from ..compile_errors import Refusal
from .calls import TypedCall, call_of
from .pipeline import Node, Pipeline
from .refusals import READERS, origin

_LOCAL = "a local array"  # which no variable is named


def _may_hold_array(kind: NumbaType) -> bool:
    if isinstance(kind, types.BaseTuple):
        return any(map(_may_hold_array, kind))
    plain = types.Number | types.Boolean | types.NoneType | types.RangeType | types.DTypeSpec
    return not isinstance(kind, plain)


def updated_array(expression: Node) -> Node:
    """Return the variable that the call of an atomic operation updates."""
    return dict(expression.kws).get("ary", *expression.args[:1]) or expression.vararg


def _passed(call: TypedCall, expression: Node, positions: Iterable[int]) -> list[Node]:
    """Return the variables that a call gives for the parameters at some positions."""
    if expression.vararg or not call.parameters:
        return expression.list_vars() if positions else []
    given = call.parameters.bind(*expression.args, **dict(expression.kws)).arguments
    names = list(call.parameters.parameters)
    found = [given.get(names[position], ()) for position in positions]
    return [x for each in found for x in (each if isinstance(each, tuple) else [each])]


def _updated_by(call: TypedCall | None, expression: Node) -> list[Node]:
    if call and call.function:
        return _passed(call, expression, call.function.updated)
    return [updated_array(expression)] if call and call.is_atomic else []


def _written_by(typed: Pipeline, expression: Node) -> list[Node]:
    """Return the variables that a call may write. An unknown function may write them all."""
    call, keywords = call_of(typed.state.calltypes[expression]), dict(expression.kws)
    if call and call.function:
        return _passed(call, expression, call.function.written)
    if call and not (call.function or call.numbas):
        return _updated_by(call, expression)
    callee = call.numbas if call else typed.type_of(expression.func)
    if isinstance(ufunc := getattr(callee, "typing_key", None), np.ufunc):
        return expression.args[ufunc.nin :]
    package, name = origin(callee)
    only_reads = package == "builtins" or (package == "numpy" and name in READERS)
    return [] if only_reads and "out" not in keywords else expression.list_vars()


def _loops_with_local_arrays(typed: Pipeline) -> Iterator[tuple[list[Node], list[Node]]]:
    """Yield the variables that each loop carries, and those that get a local array inside it."""

    def assigned(labels: Iterable[int], op: str) -> list[Node]:
        statements = (x for label in labels for x in blocks[label].body)
        return [x for x in statements if getattr(getattr(x, "value", None), "op", None) == op]

    blocks, signatures = typed.state.func_ir.blocks, typed.state.calltypes
    for loop in typed.loops():
        calls = ((x.target, call_of(signatures[x.value])) for x in assigned(loop.body, "call"))
        if made := [target for target, call in calls if call and call.is_local]:
            yield [x.target for x in assigned([loop.header], "phi")], made


def written_and_updated(
    typed: Pipeline, function: FunctionType
) -> tuple[frozenset[int], frozenset[int]]:
    """Return the positions of the parameters whose memory is written, and is updated atomically.

    A local array is refused where a GPU would crash on it.
    """
    ir, written, updated, returned = typed.ir, [], [], []
    sources: dict[str | int, set[str | int]] = defaultdict(set)  # a name, or a parameter's position
    for statement in typed.statements():
        if isinstance(statement, ir.SetItem | ir.StaticSetItem | ir.SetAttr):
            written.append(statement.target)
        returned += [statement.value] if isinstance(statement, ir.Return) else []
        if not isinstance(statement, ir.Assign):
            continue
        value, op = statement.value, getattr(statement.value, "op", None)
        used = value.list_vars() if op else [value] if isinstance(value, ir.Var) else []
        names = [value.index] if isinstance(value, ir.Arg) else [each.name for each in used]
        if op == "inplace_binop" and isinstance(typed.type_of(value.lhs), types.Array):
            written.append(value.lhs)
        if op == "call":
            call = call_of(typed.state.calltypes[value])
            written += _written_by(typed, value)
            updated += _updated_by(call, value)
            names = [_LOCAL] if call and call.is_local else names
        if _may_hold_array(typed.type_of(statement.target)):
            sources[statement.target.name].update(names)

    def reached(variables: list[Node]) -> set[str | int]:
        found: set[str | int] = {each.name for each in variables}
        while new := set().union(*(sources[name] for name in found)) - found:
            found |= new
        return found

    for variables, misuse in (updated, "updated atomically"), (returned, "returned"):
        for each in variables:
            if _LOCAL in reached([each]):
                raise Refusal(f"a local array cannot be {misuse}", function, each.loc.line)
    for phis, made in _loops_with_local_arrays(typed):
        for each in (x for x in made if x.name in reached(phis)):
            reason = "a local array cannot outlive its turn of a loop: make it before the loop"
            raise Refusal(reason, function, each.loc.line)
    writes, updates = (reached(each) for each in (written, updated))
    return tuple(frozenset(x for x in each if isinstance(x, int)) for each in (writes, updates))  # type: ignore[return-value]
