"""Check, with rules of our own, what Numba's code would fail on without telling a GPU's host."""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence

from numba.core import types

from ..aliases import IRValue, NumbaType
from ..jit import Emitter, Typed
from ..rules import arithmetic
from ..rules.scalars import BOOL, INT64, Scalar, Scalars, constant, require
from .calls import Callee, TypedCall, call_of
from .pipeline import Node, Pipeline
from .refusals import origin
from .typing_context import for_numba

Precondition = tuple[
    Callable[..., None], list[Node]
]  # a rule, and the variables whose facts it takes

_NEED_ELEMENTS = {"argmin", "argmax", "min", "max", "mean", "var", "std"}
_TAKE_NONE = "cast", "phi", "build_tuple", "pair_first"


class Fact(Callee):
    """Gives a rule what it can take of a value: an array's shape, or whether it is not None."""

    name = "fact"

    def resolve(self, args: Sequence[NumbaType], keywords: Mapping[str, NumbaType]) -> TypedCall:
        [kind] = args
        is_array = isinstance(kind, types.Array)

        def emit(e: Emitter, values: Sequence[Typed]) -> IRValue:
            fields = e.context.make_helper(e.builder, kind, values[0].value)
            return fields.shape if is_array else fields.valid

        if is_array:
            return TypedCall(args, types.UniTuple(types.int64, kind.ndim), emit, lambda x: x.shape)
        return TypedCall(args, types.boolean, emit, lambda x: x is not None)


def _is_integer(kind: NumbaType) -> bool:
    return isinstance(for_numba(kind), types.Integer)


def _size(shape: Scalars) -> Scalar:
    return functools.reduce(arithmetic.multiply, shape, constant(1, INT64))


def _is_a_value(is_valid: Scalar) -> None:
    require(is_valid, TypeError, "a value is None, where a number or an array is needed")


def _has_elements(shape: Scalars) -> None:
    require(_size(shape) != 0, ValueError, "an empty array has no such reduction")


def _has_length(count: int, shape: Scalars) -> None:
    require(shape[0] == count, ValueError, f"expected {count} values to unpack")


def _can_reshape(shape: Scalars, *new: Scalar) -> None:
    own, wanted = (
        _size(shape),
        arithmetic.convert(_size(new[0] if isinstance(new[0], tuple) else new), INT64),
    )
    fits = (wanted == own) | (wanted < 0) & (own % wanted == 0)
    require(fits, ValueError, "an array cannot take a shape of another size")


def _is_a_step(step: Scalar) -> None:
    require(arithmetic.convert(step, BOOL), ValueError, "slice step cannot be zero")


def _is_in_tuple(length: int, index: Scalar) -> None:
    is_inside = arithmetic.greater_equal(index, constant(-length, INT64))
    is_inside &= arithmetic.less(index, constant(length, INT64))
    require(is_inside, IndexError, "tuple index out of range")


def guards(
    pipeline: Pipeline, statement: Node, definitions: Mapping[str, Node]
) -> Iterator[Precondition]:
    """Yield the checks that must come before a statement of a typed function."""
    ir, type_of = pipeline.ir, pipeline.type_of
    node = statement.value if isinstance(statement, ir.Assign) else statement
    op = getattr(node, "op", None)
    if not (op or isinstance(node, ir.SetItem | ir.StaticSetItem)):
        return
    call = call_of(pipeline.state.calltypes[node]) if op == "call" else None
    package, name = (
        origin(call.numbas if call else type_of(node.func)) if op == "call" else ("", "")
    )
    takes_none = op in _TAKE_NONE or (call and call.function) or name == "bool"
    if not (
        takes_none
        or (op in ("binop", "unary") and node.fn in (operator.is_, operator.is_not, operator.not_))
    ):
        yield from (
            (_is_a_value, [x]) for x in node.list_vars() if isinstance(type_of(x), types.Optional)
        )
    if op == "exhaust_iter" and isinstance(type_of(node.value), types.Array):
        yield functools.partial(_has_length, node.count), [node.value]
    if op == "getitem" and isinstance(items := type_of(node.value), types.BaseTuple):
        if _is_integer(type_of(node.index)):
            yield functools.partial(_is_in_tuple, len(items)), [node.index]
    elif op == "call":
        method = definitions.get(node.func.name)
        is_method = (
            isinstance(type_of(node.func), types.BoundFunction)
            and getattr(method, "op", 0) == "getattr"
        )
        args = [method.value, *node.args] if method and is_method else node.args
        if name == "slice" and len(args) == 3 and _is_integer(type_of(args[2])):
            yield _is_a_step, args[2:]
        elif package and args and isinstance(type_of(args[0]), types.Array):
            if name in _NEED_ELEMENTS:
                yield _has_elements, args[:1]
            elif name == "reshape" and args[1:]:
                yield _can_reshape, args
