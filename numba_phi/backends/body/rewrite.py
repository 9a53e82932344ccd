"""Change a function's IR, before its types are inferred, so that it calls the rules.

This is also what keeps float32 in float32. Numba types `0.5` as float64 and `2` as int64, and
either one widens a float32. So the rules narrow their operands, and float literals that share a
variable with a float32 are narrowed here.
"""

import contextlib
import enum
import functools
import math
import operator
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from types import CellType, FunctionType, ModuleType
from typing import Any, cast

import numba
import numpy as np
from numba.core import types

from ..aliases import NumbaType
from ..compile_errors import Refusal
from ..compilers import cuda
from ..disk_cache import meaning
from . import array_functions, cuda_calls, rules
from .calls import Call, Callee, Function, RuleCall, own_rule_of, rule_of
from .duals import DualType, has_duals
from .joined import JOINED
from .pipeline import Node, Pipeline

SINGLES = types.float32, types.complex64
_ARITHMETIC = {
    getattr(operator, prefix + name)
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
    for prefix in ("", "i")
}
_SUMS_AND_PRODUCTS = {getattr(operator, i + f) for f in ("add", "sub", "mul") for i in ("", "i")}
_BITWISE = {
    getattr(operator, f"__{prefix}{name}__")
    for name in ("and", "or", "xor", "lshift", "rshift")
    for prefix in ("", "i")
} | {np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.left_shift, np.right_shift}
_KEPT_AS_TYPES = int, float, complex  # `isinstance` takes them too
_PARTS = {"real": np.real, "imag": np.imag}
_UNKNOWN = object()


class Precision(enum.IntEnum):
    AS_NUMBA = 0  # something asks for float64
    NARROW = 1
    SINGLE = 2  # as NARROW, in a kernel that has a float32 or complex64 argument


class _Widen(Callee):
    """Makes a float32 of what a GPU loads from a float16 array, and passes anything else on."""

    name = "widen"

    def resolve(self, args: Sequence[NumbaType], keywords: Mapping[str, NumbaType]) -> Call:
        result = types.float32 if args[0] == types.float16 else args[0]
        return Call(args, result, lambda e, values: e.cast(values[0], result), np.float32)


_WIDEN, _LOADS = _Widen(), ("getitem", "static_getitem", "pair_first")


def _is_float_tuple(item: object) -> bool:
    """Whether a tuple holds only Python floats in the range of float32, or only such tuples."""
    if type(item) is float:
        return not math.isfinite(item) or item == 0 or 1e-37 < abs(item) < 1e38
    return type(item) is tuple and bool(item) and all(map(_is_float_tuple, item))


def _as_singles(item: object) -> object:
    return tuple(map(_as_singles, item)) if isinstance(item, tuple) else np.float32(item)  # type: ignore[arg-type]


class Rewrite:
    """The changes to one function."""

    def __init__(self, pipeline: Pipeline, function: Function, precision: Precision) -> None:
        self._pipeline, self._ir, self._function = pipeline, pipeline.ir, function
        self._precision = precision if function.narrows else Precision.AS_NUMBA
        self._has_duals = has_duals(pipeline.state.args)
        self._definitions: dict[str, list[Node]] = {}
        self._returned: list[str] = []
        for statement in pipeline.statements():
            if isinstance(statement, self._ir.Assign):
                self._definitions.setdefault(statement.target.name, []).append(statement.value)
                if getattr(statement.value, "op", None) == "cast":  # of a `return`
                    self._returned.append(statement.value.value.name)
        self._from_singles = self._find_names_from_singles() if self._precision else set()
        self._used: set[str] = set()
        self._indices = self._find_indices()

    def _constant(self, item: Node) -> object:
        """Return the value of a variable or an expression, if it is known at compile time."""
        ir = self._ir
        if isinstance(item, ir.Var):
            definitions = self._definitions.get(item.name, [])
            return self._constant(definitions[0]) if len(definitions) == 1 else _UNKNOWN
        if isinstance(item, ir.Const | ir.Global | ir.FreeVar):
            return cuda_calls.own_form(item.value)
        if isinstance(item, ir.Arg):
            kind = self._pipeline.state.args[item.index]
            is_data = isinstance(kind, types.Omitted) and isinstance(kind.value, tuple | np.ndarray)
            return kind.value if is_data else _UNKNOWN
        op = getattr(item, "op", None)
        if op in ("getattr", "static_getitem", "exhaust_iter"):
            whole = self._constant(item.value)
            if op == "getattr" and whole is cuda and item.attr in cuda_calls.NAMESPACES:
                return cuda_calls.NAMESPACES[item.attr]
            if op == "getattr" and isinstance(whole, ModuleType | tuple):
                return getattr(whole, item.attr, _UNKNOWN)
            with contextlib.suppress(IndexError, TypeError):
                if isinstance(whole, tuple):
                    return whole[item.index] if op == "static_getitem" else whole
        elif op == "build_tuple":
            members = tuple(map(self._constant, item.items))
            return members if _is_float_tuple(members) else _UNKNOWN
        elif op == "binop" and item.fn in _ARITHMETIC:
            return self._folded(item.fn, [item.lhs, item.rhs])
        elif op == "unary" and item.fn is operator.neg:
            return self._folded(item.fn, [item.value])
        elif op == "call" and not (item.vararg or item.kws):
            function = self._constant(item.func)
            if rule_of(function) and getattr(function, "__module__", None) == "math":
                return self._folded(function, item.args)
            if isinstance(function, np.ufunc) and len(item.args) == 1 and rule_of(function):
                with np.errstate(all="ignore"):
                    number = self._folded(function, item.args)
                return float(number) if type(number) is np.float64 else _UNKNOWN
        return _UNKNOWN

    def _folded(self, function: object, operands: list[Node]) -> object:
        numbers = list(map(self._constant, operands))
        if all(type(number) in (int, float) for number in numbers):
            with contextlib.suppress(ArithmeticError, TypeError, ValueError):
                result = function(*numbers)  # type: ignore[operator]
                is_power = function is operator.pow  # where Python may turn to floats or complex
                if not (is_power and type(result) not in map(type, numbers)):
                    return result
        return _UNKNOWN

    def _find_names_from_singles(self) -> set[str]:
        found: set[str] = set()

        def derives(value: Node) -> bool:
            if isinstance(value, self._ir.Arg):
                kind = self._pipeline.state.args[value.index]
                return getattr(kind, "number", kind) in SINGLES
            used = value.list_vars() if isinstance(value, self._ir.Expr) else [value]
            return any(isinstance(each, self._ir.Var) and each.name in found for each in used)

        while new := {n for n, v in self._definitions.items() if any(map(derives, v))} - found:
            found |= new
        return found

    def _find_indices(self) -> set[str]:
        """Find the sums and products that only serve as indices, and so must not overflow."""
        ir, feeds = self._ir, defaultdict(set)  # for each name, those computed from it
        for statement in self._pipeline.statements():
            is_assign = isinstance(statement, ir.Assign)
            node = statement.value if is_assign else statement
            used = [node] if isinstance(node, ir.Var) else getattr(node, "list_vars", list)()
            op = getattr(node, "op", None)
            if op == "getitem" or isinstance(node, ir.SetItem):
                used = [node.value] if op else [node.target, node.value]
            passes_on = isinstance(node, ir.Var) or op == "build_tuple"
            passes_on |= op in ("binop", "inplace_binop") and node.fn in _SUMS_AND_PRODUCTS
            for variable in used:
                feeds[variable.name].add(statement.target.name if passes_on else "")
        self._used = set(feeds)
        others = {""}  # which stands for any other use
        while new := {name for name, fed in feeds.items() if fed & others} - others:
            others |= new
        return self._definitions.keys() - others

    def apply(self) -> None:
        ir, pipeline = self._ir, self._pipeline
        has_halves = "float16" in str(pipeline.state.args)
        if self._has_duals:  # the forward pass has printed
            pipeline.drop(ir.Print)
        for statement in pipeline.rebuilding():
            if isinstance(statement, ir.Assign):
                statement.value = value = self._expression(statement.target, statement.value)
                if has_halves and getattr(value, "op", None) in _LOADS:
                    widen = pipeline.assign(ir.Global("widen", _WIDEN, value.loc))
                    statement.value = ir.Expr.call(widen, [pipeline.assign(value)], (), value.loc)
            elif isinstance(statement, ir.StaticRaise) and statement.exc_class:
                fail = functools.partial(rules.fail, statement.exc_class, statement.exc_args or ())
                pipeline.assign(self._call(fail, [], statement.loc))
                statement.exc_class, statement.exc_args = RuntimeError, None  # never reached
            elif isinstance(statement, ir.Raise | ir.StaticRaise):
                reason = "the arguments of an exception must be constants"
                raise Refusal(reason, self._function.original, statement.loc.line)

    def _expression(self, target: Node, value: Node) -> Node:
        """Return what takes the place of an assignment's right side."""
        ir, op, known = self._ir, getattr(value, "op", None), self._constant(value)
        shares_a_name = target.name in self._from_singles  # as in `x if x > 0 else 0.0`
        if shares_a_name and op != "call" and (single := self._single_literal(value)):
            return single
        if self._precision is Precision.SINGLE and type(known) is tuple and _is_float_tuple(known):
            return ir.Global("coefficients", _as_singles(known), value.loc)
        if self._has_duals and (on_duals := self._on_duals(value)):
            return on_duals
        if op == "binop" and value.fn is operator.contains and value.lhs.is_temp:
            members = self._definition(value.lhs)  # as in `x in {0, 3}`
            if getattr(members, "op", None) in ("build_set", "build_list"):
                members.op = "build_tuple"
        if callable(known) and any(known is each for each in array_functions.FUNCTIONS):
            return self._own(array_functions.FUNCTIONS[known], value.loc)
        is_namespace = any(known is each for each in cuda_calls.NAMESPACES.values())
        if is_namespace or isinstance(known, cuda_calls.Atomic | cuda_calls.LocalArray):
            return ir.Global("cuda", known, value.loc)
        if self._is_draw(value):  # its call takes the object in place of the method
            return value.value
        if op == "make_function" and target.name in self._used:
            return self._inner_function(value)
        if op in ("getiter", "getitem") and self._is_mixed_tuple(value.value):
            rule = functools.partial(rules.one_type, self._precision is Precision.SINGLE)
            value.value = self._pipeline.assign(self._call(rule, [value.value], value.loc))
        elif op in ("getiter", "getitem") and self._has_duals:
            value.value = self._joined(value.value)
        if known is numba.literal_unroll and self._pipeline.on_gpu:
            from numba.cuda.misc.special import literal_unroll

            return ir.Global("literal_unroll", literal_unroll, value.loc)
        if rule_of(known) and not any(known is each for each in _KEPT_AS_TYPES):
            return self._callee(known, value.loc)
        is_indirect = op in ("getattr", "static_getitem") or isinstance(value, ir.Arg)
        if is_indirect and isinstance(known, np.ndarray | tuple | float | Function):
            return ir.Global(value.attr if op == "getattr" else "array", known, value.loc)
        if op in ("binop", "inplace_binop") and rule_of(value.fn):
            multiplies = value.fn in (operator.pow, operator.ipow)
            multiplies &= type(self._constant(value.rhs)) is int
            is_index = value.fn in _SUMS_AND_PRODUCTS and target.name in self._indices
            return self._call(value.fn, [value.lhs, value.rhs], value.loc, not multiplies, is_index)
        if op == "unary" and rule_of(value.fn):
            return self._call(value.fn, [value.value], value.loc)
        if op == "call":
            return self._rewritten_call(value, known)
        returns_single = op == "cast" and self._from_singles.intersection(self._returned)
        if returns_single and (single := self._single_literal(value.value)):
            value.value = self._pipeline.assign(single)
        return value

    def _on_duals(self, value: Node) -> Node | None:
        """Return the call of a rule, for an expression that Numba could not type for a dual."""
        op = getattr(value, "op", None)
        if op == "unary" and value.fn is operator.not_:
            return self._call(value.fn, [value.value], value.loc)
        if op == "getattr" and self._constant(value.value) is _UNKNOWN:
            if value.attr in _PARTS:
                return self._call(_PARTS[value.attr], [value.value], value.loc)
            return value.value if value.attr == "conjugate" else None
        if op != "call":
            return None
        method = self._definition(value.func)
        if (
            getattr(method, "attr", None) == "conjugate"
            and self._constant(method.value) is _UNKNOWN
        ):
            return self._call(np.conjugate, [value.func], value.loc)
        if own_rule_of(function := self._constant(value.func)):
            own = function.original if isinstance(function, Function) else function
            value.func = self._pipeline.assign(self._callee(own, value.loc, narrows=False))
            return value
        if function is zip or function is enumerate:
            value.args = [self._joined(x) for x in value.args]
        elif function is np.searchsorted or function is isinstance:
            k = int(function is np.searchsorted)
            for x in value.args[k : k + 1]:
                value.args[k] = self._pipeline.assign(self._call(rules.no_duals, [x], value.loc))
        return None

    def _joined(self, variable: Node) -> Node:
        """Return a variable for a loop or an index, which needs a tuple's duals to be alike."""
        made = self._definition(variable)
        maker = self._constant(made.func) if getattr(made, "op", None) == "call" else None
        is_other = any(maker is each for each in (range, zip, enumerate, numba.literal_unroll))
        if is_other or self._constant(variable) is not _UNKNOWN:
            return variable
        ir, assign, loc = self._ir, self._pipeline.assign, variable.loc
        return assign(ir.Expr.call(assign(ir.Global("joined", JOINED, loc)), [variable], (), loc))

    def _rewritten_call(self, call: Node, known: object) -> Node:
        ir, assign, function = self._ir, self._pipeline.assign, self._constant(call.func)
        if self._precision and type(known) is float:  # NVVM would keep `math.log(2)`
            return ir.Const(known, call.loc)
        method = self._definition(call.func)
        if self._is_draw(method):
            draw = assign(self._callee(rules.DRAWS[method.attr], call.loc, narrows=False))
            return ir.Expr.call(draw, [call.func, *call.args], call.kws, call.loc, call.vararg)
        if (
            getattr(method, "op", None) == "getattr"
            and method.attr in array_functions.METHODS
            and not (call.args or call.kws or call.vararg)
        ):
            own = self._own(array_functions.METHODS[method.attr], call.loc)
            call.func, call.args = assign(own), [method.value]
        elif (
            function is int
            and len(call.args) == 1
            and self._bounds(call.args[0]) != list(call.args)
        ):
            return self._call(
                rules.bounded_int, [*call.args, *self._bounds(call.args[0])], call.loc
            )
        elif isinstance(function, cuda_calls.LocalArray):
            sized = cuda_calls.LocalArray(self._shape(dict(call.kws).get("shape", *call.args[:1])))
            call.func = assign(ir.Global("local", sized, call.loc))
        elif any(function is each for each in _KEPT_AS_TYPES):
            call.func = assign(self._callee(function, call.loc))
        elif function is range and not call.vararg:
            bounds = assign(self._call(rules.range_arguments, call.args, call.loc))
            places = range(len(call.args))
            call.args = [assign(ir.Expr.static_getitem(bounds, k, None, call.loc)) for k in places]
        return call

    def _shape(self, variable: Node) -> object:
        built = variable and self._definition(variable)
        if getattr(built, "op", None) == "build_tuple":
            return tuple(map(self._constant, built.items))
        return self._constant(variable)

    def _is_draw(self, value: Node) -> bool:
        """Tell whether an expression is `d.uniform` or `d.normal`, in a function that has draws."""
        return (
            getattr(value, "op", None) == "getattr"
            and value.attr in rules.DRAWS
            and self._constant(value.value) is _UNKNOWN
            and f"{rules.Draws.__name__}(" in str(self._pipeline.state.args)
            and any(value is method for method in self._called())
        )

    def _called(self) -> list[Node]:
        values = (value for each in self._definitions.values() for value in each)
        return [self._definition(x.func) for x in values if getattr(x, "op", None) == "call"]

    def _definition(self, variable: Node) -> Node:
        """Return the one expression that gives a variable its value, or None."""
        found = self._definitions.get(variable.name, [])
        value = found[0] if len(found) == 1 else None
        return self._definition(value) if isinstance(value, self._ir.Var) else value

    def _bounds(self, variable: Node) -> list[Node]:
        """Return the operands that decide how large an integer is: only `n`, for `h % n + 1`."""
        value = self._definition(variable)
        op = getattr(value, "op", None)
        if op == "unary" and value.fn is operator.neg:
            return self._bounds(value.value)
        if op != "binop":
            return [variable]
        left, right = (self._constant(x) for x in (value.lhs, value.rhs))
        if value.fn in _SUMS_AND_PRODUCTS:
            return self._bounds(value.lhs) + self._bounds(value.rhs)
        if value.fn is operator.and_ and type(left) is int:
            return [value.lhs] if left >= 0 else [variable]
        if value.fn is operator.mod or (
            value.fn is operator.and_ and not (type(right) is int and right < 0)
        ):
            return self._bounds(value.rhs)
        least = {operator.rshift: 1, operator.floordiv: 2}.get(value.fn)
        return [] if least and type(right) is int and right >= least else [variable]

    def _is_mixed_tuple(self, variable: Node) -> bool:
        """Tell whether a constant or an argument is a tuple of numbers of several types."""
        value, known = self._definition(variable), self._constant(variable)
        if type(known) is tuple:
            return set(map(type, known)) == {int, float}
        kind = self._pipeline.state.args[value.index] if isinstance(value, self._ir.Arg) else None
        numbers = types.Number, DualType
        return isinstance(kind, types.Tuple) and all(isinstance(x, numbers) for x in kind)

    def _own(self, function: Any, loc: Node) -> Node:
        callee = Function(function, function, function.__name__, narrows=False)
        return self._ir.Global(callee.name, callee, loc)

    def _inner_function(self, made: Node) -> Node:
        """Return a lambda or an inner function that is used as a value, under the same rules."""
        owner, code = self._function, made.code

        def constants(variable: Node) -> tuple[object, ...]:
            known = variable if isinstance(variable, tuple | None) else self._constant(variable)
            items = self._definition(variable).items if known is _UNKNOWN else known or ()
            values = tuple(
                self._constant(x) if isinstance(x, self._ir.Var) else x for x in cast(Any, items)
            )
            if any(each is _UNKNOWN for each in values):
                reason = (
                    "an inner function that is passed on can read only constants of the outer one"
                )
                raise Refusal(reason, owner.original, made.loc.line)
            return values

        cells = tuple(map(CellType, constants(made.closure)))
        inner = FunctionType(
            code, owner.clone.__globals__, None, constants(made.defaults) or None, cells
        )
        place = code.co_firstlineno - owner.clone.__code__.co_firstlineno, meaning(code)
        number = f"{owner.number}_{zlib.crc32(repr(place).encode())}"
        return self._ir.Global("inner", Function(inner, inner, number, owner.narrows), made.loc)

    def _single_literal(self, item: Node) -> Node | None:
        number = self._constant(item)
        single = {float: np.float32, complex: np.complex64}.get(type(number))
        with np.errstate(all="ignore"):
            return single and self._ir.Global("literal", single(number), item.loc)

    def _callee(
        self, function: object, loc: Node, narrows: bool = True, is_index: bool = False
    ) -> Node:
        narrows &= bool(self._precision) and function not in _BITWISE
        return self._ir.Global("rule", RuleCall(function, loc.line, narrows, is_index), loc)

    def _call(self, function: object, args: list[Node], loc: Node, *options: bool) -> Node:
        callee = self._pipeline.assign(self._callee(function, loc, *options))
        return self._ir.Expr.call(callee, list(args), (), loc)
