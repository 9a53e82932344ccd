"""Control over what the compiler unrolls and inlines, for use in compiled functions."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from llvmlite import ir
from numba.core import types

from ..aliases import Float, IRValue, NumbaContext, NumbaType
from ..jit import Emitter, Typed, primitive, result_of
from .floats import is_single

AnyArgument: TypeAlias = Any  # whatever the function that is passed with it takes
T = TypeVar("T")


def _emit_rare_call(e: Emitter, function: Typed, *args: Typed) -> IRValue:
    block, entry = e.builder.block, e.builder.function.entry_basic_block
    result = e.call(function.type, args)
    *_, call = (step for step in block.instructions if isinstance(step, ir.CallInstr))
    call.attributes.add("noinline")
    if block is not entry:
        # Numba clears the result's slot here and also on entry, which is a store on the hot path.
        entry.instructions[:] = [
            step
            for step in entry.instructions
            if not (isinstance(step, ir.StoreInstr) and step.operands[1] is call.args[0])
        ]
    return result.value


@primitive(lambda typing, function, *args: result_of(typing, function, args), _emit_rare_call)
def call_rarely(function: Callable[..., T], *args: AnyArgument) -> T:
    """Call a `subroutine` out of line, which keeps a slow path out of the hot code."""
    return function(*args)


def _emit_pinned(e: Emitter, x: Typed) -> IRValue:
    if not e.on_gpu:
        return x.value
    signature = ir.FunctionType(x.value.type, [x.value.type])
    return e.builder.asm(signature, "mov.f32 $0, $1;", "=f,f", [x.value], side_effect=True)


@primitive(lambda typing, x: x if x == types.float32 else None, _emit_pinned)
def pinned(x: Float) -> Float:
    """Return a float32 that is computed by this point, so that its inputs' registers come free.

    NVVM would otherwise put off the last steps of each lane until the vector is stored.
    """
    return x


def _type_by_precision(
    typing: NumbaContext, single: NumbaType, double: NumbaType, *args: NumbaType
) -> NumbaType:
    return result_of(typing, single if args[0] == types.float32 else double, args)


def _emit_by_precision(e: Emitter, single: Typed, double: Typed, *args: Typed) -> IRValue:
    function = single if args[0].type == types.float32 else double
    return e.cast(e.call(function.type, args), e.result_type)


@primitive(_type_by_precision, _emit_by_precision)
def by_precision(
    single: Callable[..., T], double: Callable[..., T], x: Float, *args: AnyArgument
) -> T:
    """Call `single(x, *args)` for a float32 and else `double`. Only that one is compiled."""
    return (single if is_single(x) else double)(x, *args)


def _emit_totals(
    e: Emitter, function: Typed, total: Typed, items: Typed, *args: Typed
) -> list[Typed]:
    totals = [total]
    for item in e.members(items):
        totals.append(e.call(function.type, (totals[-1], item, *args)))
    return totals


def _type_fold(
    typing: NumbaContext, function: NumbaType, total: NumbaType, items: NumbaType, *args: NumbaType
) -> NumbaType:
    for item in items:
        total = result_of(typing, function, (total, item, *args))
    return types.unliteral(total)


@primitive(_type_fold, lambda e, *args: _emit_totals(e, *args)[-1].value)
def fold(
    function: Callable[..., T], total: T, items: tuple[AnyArgument, ...], *args: AnyArgument
) -> T:
    """Set `total = function(total, item, *args)` for each item in order, always unrolled."""
    return accumulate(function, total, items, *args)[-1]


@primitive(
    lambda typing, *args: types.UniTuple(_type_fold(typing, *args), len(args[2]) + 1),
    lambda e, *args: e.tuple([each.value for each in _emit_totals(e, *args)], e.result_type),
)
def accumulate(
    function: Callable[..., T], total: T, items: tuple[AnyArgument, ...], *args: AnyArgument
) -> tuple[T, ...]:
    """Run `fold`, and return the first total and every later one, which must share a type."""
    totals = [total]
    for item in items:
        totals.append(function(totals[-1], item, *args))
    return tuple(totals)


def _emit_fold_while(
    e: Emitter, test: Typed, function: Typed, total: Typed, items: Typed, *args: Typed
) -> IRValue:
    b, end, exits = e.builder, e.builder.append_basic_block("folded"), []
    value = e.cast(total, e.result_type)
    for item in e.members(items):
        total, step = Typed(e.result_type, value), b.append_basic_block("step")
        b.cbranch(e.call(test.type, [total]).value, step, end)
        exits.append((value, b.block))
        b.position_at_end(step)
        value = e.cast(e.call(function.type, (total, item, *args)), e.result_type)
    exits.append((value, b.block))
    b.branch(end)
    b.position_at_end(end)
    result = b.phi(value.type)
    for each in exits:
        result.add_incoming(*each)
    return result


@primitive(lambda typing, test, *args: _type_fold(typing, *args), _emit_fold_while)
def fold_while(
    test: Callable[[T], bool],
    function: Callable[..., T],
    total: T,
    items: tuple[AnyArgument, ...],
    *args: AnyArgument,
) -> T:
    """Run `fold`, but stop as soon as `test(total)` fails."""
    for item in items:
        if not test(total):
            break
        total = function(total, item, *args)
    return total
