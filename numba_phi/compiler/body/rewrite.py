"""Change a function's IR, before its types are inferred, so that it calls the rules.

This is also what keeps float32 in float32. Numba types `0.5` as float64 and `2` as int64, and
either one would widen a float32, so the rules are told to narrow their operands.
"""

import functools
import operator
import zlib
from collections import defaultdict
from collections.abc import Mapping
from types import CellType, FunctionType
from typing import Any, cast

import numba
import numpy as np

from ..compile_errors import Refusal
from ..disk_cache import meaning
from ..rules import rules
from ..rules.duals import has_duals
from ..rules.scalars import FLOAT64, UINT64, Scalar, constant
from . import array_functions, cuda_calls
from .calls import Callee, ConversionLike, Function, RuleCall, own_rule_of, rule_of
from .constants import UNKNOWN, Constants, is_huge
from .pipeline import Node, Pipeline, field
from .stand_ins import Attributes, Dictionary

_SUMS_AND_PRODUCTS = {getattr(operator, i + f) for f in ("add", "sub", "mul") for i in ("", "i")}
_LOGICAL = {getattr(operator, f"__{i}{name}__") for name in ("and", "or", "xor") for i in ("", "i")}
_BITWISE = _LOGICAL | {operator.lshift, operator.ilshift, operator.rshift, operator.irshift}
_BITWISE |= {np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.left_shift, np.right_shift}
_KEPT_AS_TYPES = int, float, complex  # `isinstance` takes them too
_PARTS = {"real": np.real, "imag": np.imag}
_OPERATIONS = "binop", "inplace_binop"


def _huge_beside(number: int, function: object, refusal: Refusal, other: Scalar) -> Scalar:
    """Give an integer of over 64 bits as a float, or wrapped where the result wraps to the same."""
    is_float = other.dtype.kind in "fc" or function in (operator.truediv, operator.itruediv)
    if is_float and abs(number) < 2**1023:
        return constant(float(number), FLOAT64)
    if other.dtype == UINT64 and function in _SUMS_AND_PRODUCTS | _LOGICAL:
        return constant(number % 2**64, UINT64)
    raise refusal


class Rewrite:
    """The changes to one function. `bits` tells, by position, how many an argument has at most."""

    def __init__(
        self, pipeline: Pipeline, function: Function, narrows: bool, bits: Mapping[int, int]
    ) -> None:
        self._pipeline, self._ir, self._function = pipeline, pipeline.ir, function
        self._narrows, self._bits = narrows, bits
        self._has_duals = has_duals(pipeline.state.args)
        self._has_draws = f"{rules.Draws.__name__}(" in str(pipeline.state.args)
        constants = Constants(pipeline)
        self._constant, self._definition = constants.of, constants.definition
        values = (each.value for each in pipeline.statements() if hasattr(each, "value"))
        calls = (x for x in values if getattr(x, "op", None) == "call")
        self._called = {id(self._definition(x.func)) for x in calls}
        self._used: set[str] = set()
        self._indices = self._find_indices()

    def _find_indices(self) -> set[str]:
        """Find the sums and products that only serve as indices, and so must not overflow."""
        ir = self._ir
        sources = defaultdict[str, set[str]](set)  # for each name, those that it is computed from
        for statement in self._pipeline.statements():
            node = statement.value if isinstance(statement, ir.Assign) else statement
            used, op = self._pipeline.operands(statement), getattr(node, "op", None)
            if op == "getitem" or isinstance(node, ir.SetItem):
                used = [node.value] if op else [node.target, node.value]
            passes_on = isinstance(node, ir.Var) or op == "build_tuple"
            passes_on |= op in _OPERATIONS and node.fn in _SUMS_AND_PRODUCTS
            sources[statement.target.name if passes_on else ""].update(x.name for x in used)
        self._used = set().union(*sources.values())
        pending = [""]  # which stands for any other use
        while pending:
            pending += sources.pop(pending.pop(), ())
        return set(sources)

    def apply(self) -> None:
        ir, pipeline = self._ir, self._pipeline
        if self._has_duals:  # the forward pass has printed
            pipeline.drop(ir.Print)
        for statement in pipeline.rebuilding():
            self._take_huge_constants(statement)
            if isinstance(statement, ir.Assign):
                statement.value = self._expression(statement.target, statement.value)
            elif isinstance(statement, ir.StaticRaise) and statement.exc_class:
                fail = functools.partial(rules.fail, statement.exc_class, statement.exc_args or ())
                pipeline.assign(self._call(fail, [], statement.loc))
                statement.exc_class, statement.exc_args = RuntimeError, None  # never reached
            elif isinstance(statement, ir.Raise | ir.StaticRaise):
                reason = "the arguments of an exception must be constants"
                raise self._refusal(reason, statement)

    def _refusal(self, reason: str, node: Node) -> Refusal:
        return Refusal(reason, self._function.original, node.loc.line)

    def _take_huge_constants(self, statement: Node) -> None:
        """Convert or refuse an integer of over 64 bits, unless it only makes another constant."""
        is_assign = isinstance(statement, self._ir.Assign)
        node = statement.value if is_assign else statement
        huge = [x for x in self._pipeline.operands(statement) if is_huge(self._constant(x))]
        if is_assign and type(known := self._constant(node)) in (int, float):
            if not is_huge(known) or self._constant(statement.target) is not UNKNOWN:
                return
        elif not huge:
            return
        reason = "an integer constant does not fit 64 bits: make it a float, or mask it"
        refusal = self._refusal(reason, statement)
        if len(huge) != 1 or getattr(node, "op", None) not in _OPERATIONS:
            raise refusal
        side, other = ("lhs", node.rhs) if huge[0] is node.lhs else ("rhs", node.lhs)
        rule = functools.partial(_huge_beside, self._constant(huge[0]), node.fn, refusal)
        number = self._pipeline.assign(self._call(rules.no_duals, [other], node.loc))
        setattr(node, side, self._pipeline.assign(self._call(rule, [number], node.loc)))

    def _expression(self, target: Node, value: Node) -> Node:
        """Return what takes the place of an assignment's right side."""
        ir, op, known = self._ir, getattr(value, "op", None), self._constant(value)
        if type(known) in (bool, int, float) and (number := self._number(value, known)):
            return number
        if isinstance(value, ir.Arg) and value.index in self._bits:
            rule = functools.partial(rules.low_bits, self._bits[value.index])
            return self._call(rule, [self._pipeline.assign(value)], value.loc)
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
        if known is numba.literal_unroll and self._pipeline.on_gpu:
            from numba.cuda.misc.special import literal_unroll

            return ir.Global("literal_unroll", literal_unroll, value.loc)
        if rule_of(known) and not any(known is each for each in _KEPT_AS_TYPES):
            return self._callee(known, value.loc)
        if op and (found := self._of_stand_in(value, known)):
            return found
        is_indirect = op in ("getattr", "static_getitem") or isinstance(value, ir.Arg)
        if is_indirect and isinstance(known, np.ndarray | tuple | float | Callee):
            return ir.Global(value.attr if op == "getattr" else "array", known, value.loc)
        if op in _OPERATIONS and rule_of(value.fn):
            multiplies = value.fn in (operator.pow, operator.ipow)
            multiplies &= type(self._constant(value.rhs)) is int
            is_index = value.fn in _SUMS_AND_PRODUCTS and target.name in self._indices
            return self._call(value.fn, [value.lhs, value.rhs], value.loc, not multiplies, is_index)
        if op == "unary" and rule_of(value.fn):
            return self._call(value.fn, [value.value], value.loc)
        return self._rewritten_call(value) if op == "call" else value

    def _number(self, value: Node, known: float) -> Node | None:
        """Return a number that Python has computed. It is a uint64 if one of its operands is."""
        ir, op = self._ir, getattr(value, "op", None)
        if is_huge(known):  # which `_take_huge_constants` has seen to
            return ir.Const(0, value.loc)
        if not op:
            return None
        if type(known) is int and op in (*_OPERATIONS, "unary"):
            operands = [self._constant(x) for x in value.list_vars()]
            if known >= 0 and any(2**63 <= x < 2**64 for x in operands):
                return ir.Global("constant", np.uint64(known), value.loc)
        return ir.Const(known, value.loc)

    def _of_stand_in(self, value: Node, known: object) -> Node | None:
        """Return what takes the place of a use of an object or a dictionary."""
        ir, op, assign = self._ir, value.op, self._pipeline.assign
        if op == "call":
            method = self._definition(value.func)
            is_found = field(method, "attr") == "get" and known is not UNKNOWN
            return ir.Global("value", known, value.loc) if is_found else None
        part = "lhs" if op == "binop" and value.fn is operator.contains else "value"
        whole = self._constant(field(value, part))
        if op == "getattr" and isinstance(whole, Attributes | tuple) and known is not UNKNOWN:
            return ir.Global(value.attr, known, value.loc)
        if op == "getattr" and isinstance(whole, Attributes):
            raise self._refusal(f"a {whole.name} has no attribute {value.attr!r}", value)
        if not isinstance(whole, Dictionary):
            return None
        if op in ("getitem", "static_getitem"):
            key = value.index if op == "getitem" else value.index_var
            if known is not UNKNOWN:
                return ir.Global("value", known, value.loc)
            if key is None or self._constant(key) is not UNKNOWN:
                raise self._refusal("the dictionary has no such key", value)
            search = assign(ir.Global("subscript", whole.subscript, value.loc))
            return ir.Expr.call(search, [key], (), value.loc)
        if op in ("binop", "getiter", "exhaust_iter"):
            setattr(value, part, assign(ir.Global("keys", tuple(whole.items), value.loc)))
        return None

    def _on_duals(self, value: Node) -> Node | None:
        """Return the call of a rule, for an expression that Numba could not type for a dual."""
        op = getattr(value, "op", None)
        if op == "unary" and value.fn is operator.not_:
            return self._call(value.fn, [value.value], value.loc)
        if op == "getattr" and self._constant(value.value) is UNKNOWN:
            if value.attr in _PARTS:
                return self._call(_PARTS[value.attr], [value.value], value.loc)
            return value.value if value.attr == "conjugate" else None
        if op != "call":
            return None
        method = self._definition(value.func)
        if field(method, "attr") == "conjugate" and self._constant(method.value) is UNKNOWN:
            return self._call(np.conjugate, [value.func], value.loc)
        if own_rule_of(function := self._constant(value.func)):
            own = function.original if isinstance(function, Function) else function
            value.func = self._pipeline.assign(self._callee(own, value.loc, narrows=False))
            return value
        if field(method, "func") and self._constant(method.func) is type and len(value.args) == 1:
            like = self._pipeline.assign(self._ir.Global("type", ConversionLike(), value.loc))
            return self._ir.Expr.call(like, [*value.args, *method.args], (), value.loc)
        if function is np.searchsorted or function is isinstance or function is type:
            k = int(function is np.searchsorted)
            for x in value.args[k : k + 1]:
                value.args[k] = self._pipeline.assign(self._call(rules.no_duals, [x], value.loc))
        return None

    def _rewritten_call(self, call: Node) -> Node:
        ir, assign, function = self._ir, self._pipeline.assign, self._constant(call.func)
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
            self._has_draws
            and getattr(value, "op", None) == "getattr"
            and value.attr in rules.DRAWS
            and self._constant(value.value) is UNKNOWN
            and id(value) in self._called
        )

    def _own(self, function: Any, loc: Node) -> Node:
        callee = Function(function, function, function.__name__, narrows=False)
        return self._ir.Global(callee.name, callee, loc)

    def _inner_function(self, made: Node) -> Node:
        """Return a lambda or an inner function that is used as a value, under the same rules."""
        owner, code = self._function, made.code

        def constants(variable: Node) -> tuple[object, ...]:
            known = variable if isinstance(variable, tuple | None) else self._constant(variable)
            items = self._definition(variable).items if known is UNKNOWN else known or ()
            values = tuple(
                self._constant(x) if isinstance(x, self._ir.Var) else x for x in cast(Any, items)
            )
            if any(each is UNKNOWN for each in values):
                reason = (
                    "an inner function that is passed on can read only constants of the outer one"
                )
                raise self._refusal(reason, made)
            return values

        cells = tuple(map(CellType, constants(made.closure)))
        inner = FunctionType(
            code, owner.clone.__globals__, None, constants(made.defaults) or None, cells
        )
        place = code.co_firstlineno - owner.clone.__code__.co_firstlineno, meaning(code)
        number = f"{owner.number}_{zlib.crc32(repr(place).encode())}"
        return self._ir.Global("inner", Function(inner, inner, number, owner.narrows), made.loc)

    def _callee(
        self, function: object, loc: Node, narrows: bool = True, is_index: bool = False
    ) -> Node:
        narrows &= self._narrows and function not in _BITWISE
        return self._ir.Global("rule", RuleCall(function, loc.line, narrows, is_index), loc)

    def _call(self, function: object, args: list[Node], loc: Node, *options: bool) -> Node:
        callee = self._pipeline.assign(self._callee(function, loc, *options))
        return self._ir.Expr.call(callee, list(args), (), loc)
