"""Run the helper layer's own Python at compile time, with values that emit code.

Numba spends some 50 ms on each function it compiles, and the loop around a body is made of
dozens of small ones. So that loop is traced instead. It is ordinary Python, whose tuples,
loops and `if`s are resolved while the kernel is built, and whose arithmetic on a `Value` emits
LLVM IR. The simulator runs the very same Python on numbers. Kernel bodies are never traced:
`call` has Numba compile them.

Traced code cannot apply `if` to a run-time value. It uses `branch`, `when` or `select`.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar, cast

from numba.core import cgutils, types

from .aliases import Int, IRValue, NumbaType
from .jit import Emitter, Typed, primitive

F = TypeVar("F", bound=Callable[..., Any])
Traced: TypeAlias = Any  # a `Value` or a Python number, or a tuple of those
Action = Callable[[], None]


class _Current(threading.local):
    emitter: Any = None


_current = _Current()


@contextlib.contextmanager
def tracing(emitter: Emitter) -> Iterator[None]:
    outer, _current.emitter = _current.emitter, emitter
    try:
        yield
    finally:
        _current.emitter = outer


def traced(emit: Callable[..., Any]) -> Callable[[F], F]:
    """Send the calls made while tracing to `emit(emitter, *args)` in place of the Python body."""

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def either(*args: Traced) -> Any:
            emitter = _current.emitter
            return function(*args) if emitter is None else emit(emitter, *args)

        return cast(F, either)

    return decorate


def _unified(e: Emitter, a: Traced, b: Traced) -> tuple[NumbaType, IRValue, IRValue]:
    """Return the wider type, and both values in it. A Python number takes the other's type."""
    known = [item.type for item in (a, b) if isinstance(item, Value)]
    common = max(known, key=lambda each: getattr(each, "bitwidth", 1))
    return common, e.cast(boxed(e, a), common), e.cast(boxed(e, b), common)


def _arithmetic(instruction: str, swapped: bool = False) -> Callable[[Any, Any], "Value"]:
    def apply(a: Traced, b: Traced) -> "Value":
        e = _current.emitter
        common, left, right = _unified(e, *((b, a) if swapped else (a, b)))
        return Value(common, getattr(e.builder, instruction)(left, right))

    return apply


def _comparison(symbol: str) -> Callable[[Any, Any], "Value"]:
    def apply(a: Traced, b: Traced) -> "Value":
        e = _current.emitter
        return Value(types.boolean, e.builder.icmp_signed(symbol, *_unified(e, a, b)[1:]))

    return apply


class Value(Typed):
    """A run-time value. Integer arithmetic is signed, and keeps the wider operand's width."""

    __add__ = __radd__ = _arithmetic("add")
    __mul__ = __rmul__ = _arithmetic("mul")
    __and__ = __rand__ = _arithmetic("and_")
    __or__ = __ror__ = _arithmetic("or_")
    __sub__, __rsub__ = _arithmetic("sub"), _arithmetic("sub", swapped=True)
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("ashr")
    __rlshift__ = _arithmetic("shl", swapped=True)
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))

    def __bool__(self) -> bool:
        raise TypeError("traced code must use branch, when or select on a run-time value")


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


@traced(lambda e, function, *args: unboxed(e, e.call(function, [boxed(e, arg) for arg in args])))
def call(function: Callable[..., Any], *args: Traced) -> Any:
    """Call a function that Numba compiles."""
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

    def current() -> Traced:
        return unboxed(e, Typed(first.type, b.load(slot)))

    def advance(index: Value) -> None:
        b.store(e.cast(boxed(e, body(index, current())), first.type), slot)

    _emit_loop(e, start, stop, step, advance)
    return current()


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
