"""Control over what the compiler unrolls and inlines, for use in compiled functions."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import types

from ..jit import Emitter, Typed, primitive, result_of


def _emit_rare_call(e: Emitter, function: Typed, *args: Typed) -> Any:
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
def call_rarely(function: Callable[..., Any], *args: Any) -> Any:
    """Call a `subroutine` out of line, which keeps a slow path out of the hot code."""
    return function(*args)


def _emit_fold(e: Emitter, function: Typed, total: Typed, items: Typed, *args: Typed) -> Any:
    for item in e.members(items):
        total = e.call(function.type, (total, item, *args))
    return total.value


def _type_fold(typing: Any, function: Any, total: Any, items: Any, *args: Any) -> Any:
    for item in items:
        total = result_of(typing, function, (total, item, *args))
    return types.unliteral(total)


@primitive(_type_fold, _emit_fold)
def fold(function: Callable[..., Any], total: Any, items: tuple[Any, ...], *args: Any) -> Any:
    """`total = function(total, item, *args)` for each item in order, always unrolled."""
    for item in items:
        total = function(total, item, *args)
    return total


def _emit_fold_while(
    e: Emitter, test: Typed, function: Typed, total: Typed, items: Typed, *args: Typed
) -> Any:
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
    test: Callable[..., Any], function: Callable[..., Any], total: Any, items: Any, *args: Any
) -> Any:
    """Like `fold`, but it ends as soon as `test(total)` fails."""
    for item in items:
        if not test(total):
            break
        total = function(total, item, *args)
    return total
