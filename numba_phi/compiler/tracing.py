"""Run the helper layer's own Python at compile time, with values that emit code.

Numba spends some 50 ms on each function it compiles, and the loop around a body is made of
dozens of small ones. So that loop is traced instead. It is ordinary Python, whose tuples,
loops and `if`s are resolved while the kernel is built, and whose arithmetic on a `Value` emits
LLVM IR. The simulator runs the very same Python on numbers. Kernel bodies are never traced:
`call` has Numba compile them. The rules of their operations are traced too (see `rules`).

Traced code cannot apply `if` to a run-time value. It uses `branch`, `when` or `select`.
"""

import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeAlias, TypeVar, cast

import numpy as np
from numba.core import cgutils, types
from numba.np.numpy_support import as_dtype, from_dtype

from .aliases import Int, IRValue, NumbaType
from .jit import Emitter, Typed, primitive

F = TypeVar("F", bound=Callable[..., Any])
Traced: TypeAlias = Any  # a `Value` or a Python number, or a tuple of those
Action = Callable[[], None]


class _Current(threading.local):
    emitter: Any = None  # while code is being emitted
    code_of: Any = None  # and then in a rule, the status code of each error
    may_overflow = True  # False for the arithmetic of an index, which then compiles to less
    errors: list[Any] | None = None  # while a rule runs only to show its types and errors


current = _Current()


@contextlib.contextmanager
def tracing(emitter: Emitter | None, **state: object) -> Iterator[None]:
    """Emit code in this block, or with None compute. `state` sets other fields of `current`."""
    before = vars(current).copy()
    vars(current).clear()
    vars(current).update(state, emitter=emitter)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        vars(current).clear()
        vars(current).update(before)


def traced(emit: Callable[..., Any]) -> Callable[[F], F]:
    """Send the calls made while tracing to `emit(emitter, *args)` in place of the Python body."""

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def either(*args: Traced) -> Any:
            emitter = current.emitter
            return function(*args) if emitter is None else emit(emitter, *args)

        return cast(F, either)

    return decorate


def as_type(e: Emitter, item: Traced, to: NumbaType) -> IRValue:
    """Return a value, or a Python number as a constant, in some type."""
    if isinstance(item, Typed):
        return item.value if item.type == to else e.cast(item, to)
    number = int(item) if isinstance(to, types.Integer) else as_dtype(to).type(item).item()
    return e.context.get_constant_generic(e.builder, to, number)


def _unified(e: Emitter, a: Traced, b: Traced) -> tuple[NumbaType, IRValue, IRValue]:
    """Return the wider type, and both values in it. A Python number takes the other's type."""
    known = [item.type for item in (a, b) if isinstance(item, Value)]
    common = max(known, key=lambda each: getattr(each, "bitwidth", 1))
    return common, as_type(e, a, common), as_type(e, b, common)


def _instruction(signed: str, unsigned: str = "", floating: str = "") -> tuple[Any, Any]:
    """Return the method for `value sign other`, and the one for `other sign value`."""

    def apply(a: Traced, b: Traced) -> "Value":
        common, left, right = _unified(e := current.emitter, a, b)
        kind = as_dtype(common).kind
        emit = getattr(e.builder, {"f": floating, "u": unsigned or signed}.get(kind, signed))
        flags = () if current.may_overflow or kind != "i" else ("nsw",)
        return Value(common, emit(left, right, flags=flags))

    return apply, lambda a, b: apply(b, a)


def _comparison(sign: str) -> Callable[..., Any]:
    def apply(a: Traced, b: Traced) -> "Value":
        common, left, right = _unified(e := current.emitter, a, b)
        floating = "fcmp_unordered" if sign == "!=" else "fcmp_ordered"
        name = {"f": floating, "i": "icmp_signed"}.get(as_dtype(common).kind, "icmp_unsigned")
        return Value(types.boolean, getattr(e.builder, name)(sign, left, right))

    return apply


def by_numba(function: Callable[..., Any]) -> Callable[..., "Value"]:
    """Return Numba's form of a function whose arguments and result all have the first's type."""

    def apply(a: "Value", *others: Traced) -> "Value":
        e, kind = current.emitter, a.type
        result = e.call(function, [Typed(kind, as_type(e, x, kind)) for x in (a, *others)])
        return Value(kind, e.cast(result, kind))

    return apply


class Value(Typed):
    """A run-time value. Its arithmetic keeps the wider operand's type, and wraps."""

    __array_ufunc__ = None

    __add__, __radd__ = _instruction("add", "", "fadd")
    __sub__, __rsub__ = _instruction("sub", "", "fsub")
    __mul__, __rmul__ = _instruction("mul", "", "fmul")
    __truediv__, __rtruediv__ = _instruction("", "", "fdiv")
    __and__, __rand__ = _instruction("and_")
    __or__, __ror__ = _instruction("or_")
    __xor__, __rxor__ = _instruction("xor")
    __lshift__, __rlshift__ = _instruction("shl")
    __rshift__, __rrshift__ = _instruction("ashr", "lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = _comparison("=="), _comparison("!=")  # type: ignore[assignment]
    __floordiv__, __mod__ = by_numba(operator.floordiv), by_numba(operator.mod)
    __neg__, __invert__, __abs__ = by_numba(operator.neg), by_numba(operator.invert), by_numba(abs)

    @classmethod
    def of(cls, dtype: np.dtype, value: IRValue) -> Self:
        return cls(from_dtype(dtype), value)

    @functools.cached_property
    def dtype(self) -> np.dtype:
        return as_dtype(self.type)

    def __bool__(self) -> bool:
        raise AssertionError("traced code must use branch, when or select on a run-time value")

    def _part(self, position: int) -> "Value":
        part = current.emitter.builder.extract_value(self.value, position)
        return Value(self.type.underlying_float, part)

    real, imag = property(lambda z: z._part(0)), property(lambda z: z._part(1))


def boxed(e: Emitter, item: Traced) -> Typed:
    """Turn a value, a Python number, or a tuple of those into one LLVM value."""
    if isinstance(item, Typed):
        return item
    if isinstance(item, tuple):
        members = [boxed(e, member) for member in item]
        numba_type = types.BaseTuple.from_types([member.type for member in members], type(item))
        return Typed(numba_type, e.tuple([member.value for member in members], numba_type))
    numba_type = e.context.typing_context.resolve_value_type(item)
    return Typed(numba_type, e.context.get_constant_generic(e.builder, numba_type, item))


def unboxed(e: Emitter, item: Typed) -> Any:
    if isinstance(item.type, types.BaseTuple):
        members = [unboxed(e, member) for member in e.members(item)]
        named = getattr(item.type, "instance_class", None)
        return named(*members) if named else tuple(members)
    numba_type = types.unliteral(item.type)
    return Value(numba_type, e.cast(item, numba_type))


def _emit_call(e: Emitter, function: Callable[..., Any], *args: Traced) -> Any:
    if getattr(function, "is_traced", False):
        return function(*args)
    return unboxed(e, e.call(function, [boxed(e, arg) for arg in args]))


@traced(_emit_call)
def call(function: Callable[..., Any], *args: Traced) -> Any:
    """Call a function that Numba compiles, unless it says that it `is_traced`."""
    return function(*args)


def for_bodies(result: Callable[..., Any]) -> Callable[[F], F]:
    """Let compiled bodies call a traced function, whose result type is `result(*types)`."""

    def decorate(function: F) -> F:
        def emit(e: Emitter, *args: Typed) -> Any:
            with tracing(e):
                returned = function(*(unboxed(e, arg) for arg in args))
            return None if returned is None else e.cast(boxed(e, returned), e.result_type)

        return primitive(lambda typing, *args: result(*args), emit)(function)

    return decorate


def same_type(first: NumbaType, *others: NumbaType) -> NumbaType:
    """Tell `for_bodies` that the result has the first argument's type."""
    return first


def no_result(*args: NumbaType) -> NumbaType:
    """Tell `for_bodies` that there is no result."""
    return types.none


def element_type(pointer: NumbaType, *others: NumbaType) -> NumbaType:
    """Tell `for_bodies` that the result is what the first argument points to."""
    return pointer.dtype


def pair_type(pointer: NumbaType, *others: NumbaType) -> NumbaType:
    """Tell `for_bodies` that the result is two of the first argument's elements."""
    return types.UniTuple(pointer.dtype, 2)


def quad_type(pointer: NumbaType, *others: NumbaType) -> NumbaType:
    """Tell `for_bodies` that the result is four of the first argument's elements."""
    return types.UniTuple(pointer.dtype, 4)


def one_index_more(index: NumbaType, items: NumbaType) -> NumbaType:
    """Tell `for_bodies` that the result is an int64 for each of the items, and one more."""
    return types.UniTuple(types.int64, len(items) + 1)


def _emit_branch(
    e: Emitter, condition: Traced, then: Action, otherwise: Action | None = None
) -> None:
    with e.builder.if_else(boxed(e, condition).value) as (taken, not_taken):
        with taken:
            then()
        with not_taken:
            if otherwise is not None:
                otherwise()


@traced(_emit_branch)
def branch(condition: Traced, then: Action, otherwise: Action | None = None) -> None:
    """Call `then` if the condition holds, and else `otherwise`."""
    if condition:
        then()
    elif otherwise is not None:
        otherwise()


def _emit_loop(e: Emitter, start: Int, stop: Int, step: Int, body: Callable[[Int], None]) -> None:
    numba_type, first, end = _unified(e, start, stop)
    stride = e.cast(step, numba_type) if isinstance(step, Value) else first.type(step)
    with cgutils.for_range_slice(e.builder, first, end, stride, first.type) as (index, _):
        body(Value(numba_type, index))


@traced(_emit_loop)
def loop(start: Int, stop: Int, step: Int, body: Callable[[Any], None]) -> None:
    """Run `for index in range(start, stop, step): body(index)`, as a loop at run time."""
    for index in range(start, stop, step):
        body(index)


def _emit_carry(
    e: Emitter, start: Int, stop: Int, step: Int, state: Traced, body: Callable[..., Traced]
) -> Traced:
    b, first = e.builder, boxed(e, state)
    slot = cgutils.alloca_once(b, first.value.type)
    b.store(first.value, slot)

    def latest() -> Traced:
        return unboxed(e, Typed(first.type, b.load(slot)))

    def advance(index: Value) -> None:
        b.store(e.cast(boxed(e, body(index, latest())), first.type), slot)

    _emit_loop(e, start, stop, step, advance)
    return latest()


@traced(_emit_carry)
def carry(start: Int, stop: Int, step: Int, state: Traced, body: Callable[..., Traced]) -> Traced:
    """Set `state = body(index, state)` in a `loop`, and return the last state."""
    for index in range(start, stop, step):
        state = body(index, state)
    return state


def every(count: Int, test: Callable[[Int], Traced]) -> Traced:
    """Return `all(test(index) for index in range(count))`, as a loop with no early exit."""
    return carry(0, count, 1, True, lambda index, so_far: test(index) & so_far)


def _emit_when(
    e: Emitter, condition: Traced, compute: Callable[[], Traced], default: Traced
) -> Any:
    builder, skipped = e.builder, boxed(e, default)
    before = builder.block
    with builder.if_then(boxed(e, condition).value):
        computed, after = e.cast(boxed(e, compute()), skipped.type), builder.block
    result = builder.phi(computed.type)
    result.add_incoming(computed, after)
    result.add_incoming(skipped.value, before)
    return unboxed(e, Typed(skipped.type, result))


@traced(_emit_when)
def when(condition: Traced, compute: Callable[[], Any], default: Traced) -> Any:
    """Return `compute() if condition else default`."""
    return compute() if condition else default


def _emit_select(e: Emitter, condition: Value, if_true: Traced, if_false: Traced) -> Value:
    common, left, right = _unified(e, if_true, if_false)
    return Value(common, e.builder.select(condition.value, left, right))


@traced(_emit_select)
def select(condition: Traced, if_true: Traced, if_false: Traced) -> Any:
    """Return `if_true if condition else if_false`, with both computed."""
    return if_true if condition else if_false


def smaller(a: Int, b: Int) -> Int:
    return select(a < b, a, b)


@traced(lambda e, example, value: Value(example.type, e.cast(boxed(e, value), example.type)))
def index_like(example: Int, value: Int) -> Any:
    """Convert an index to the width of `example`, which must be able to hold it."""
    return int(value)
