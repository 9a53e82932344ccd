"""Atomic updates of integers in memory. Each returns what was there before."""

import threading
from collections.abc import Callable

import numpy as np
from llvmlite import ir
from numba.core import types

from ..aliases import Int, IRValue, NumbaContext, NumbaType, Ptr
from ..jit import Emitter, Typed, primitive
from ..tracing import Value, traced
from .memory import address_of, in_space

_lock = threading.Lock()


def _element_type(typing: NumbaContext, pointer: NumbaType, *others: NumbaType) -> NumbaType:
    return pointer.dtype


def _emit_update(operation: str) -> Callable[..., IRValue]:
    def emit(e: Emitter, pointer: Typed, offset: Typed, value: Typed) -> IRValue:
        place, operand = address_of(e, pointer, offset), e.cast(value, e.result_type)
        return e.builder.atomic_rmw(operation, place, operand, "monotonic")

    return emit


def _update(pointer: Ptr, offset: Int, change: Callable[[Int], Int]) -> Int:
    with _lock:
        return pointer.update(offset, change)


@primitive(_element_type, _emit_update("add"))
def atomic_add(pointer: Ptr, offset: Int, value: Int) -> Int:
    return _update(pointer, offset, lambda before: before + value)


@primitive(_element_type, _emit_update("max"))
def atomic_max(pointer: Ptr, offset: Int, value: Int) -> Int:
    return _update(pointer, offset, lambda before: max(before, value))


# The threads of a warp that name one element send a single update, and then share out the numbers.
_COUNT_TOGETHER = """{
.reg .b32 active, peers, count, earlier, leader, lane, first;
.reg .pred leads;
activemask.b32 active;
cvt.u32.u64 lane, $1;
match.any.sync.b32 peers, lane, active;
popc.b32 count, peers;
bfind.u32 leader, peers;
mov.u32 lane, %laneid;
setp.eq.u32 leads, lane, leader;
mov.u32 first, 0;
@leads atom.global.add.u32 first, [$1], count;
shfl.sync.idx.b32 first, first, leader, 31, active;
mov.u32 earlier, %lanemask_lt;
and.b32 earlier, earlier, peers;
popc.b32 earlier, earlier;
add.u32 $0, first, earlier;
}"""


def _emit_count(e: Emitter, pointer: Typed, offset: Typed) -> IRValue:
    place, word = address_of(e, pointer, offset), ir.IntType(32)
    if not e.on_gpu:
        return e.builder.atomic_rmw("add", place, word(1), "monotonic")
    address = in_space(e, place, 1)
    signature = ir.FunctionType(word, [address.type])
    assembly = ir.InlineAsm(signature, _COUNT_TOGETHER, "=r,l,~{memory}", True)
    return e.builder.call(assembly, [address], attrs=("convergent",))


@primitive(_element_type, _emit_count)
def atomic_count(pointer: Ptr, offset: Int) -> Int:
    """Add 1 to an int32 in an array of under 4 GB. It stays quick when many threads count one."""
    return atomic_add(pointer, offset, 1)


def _emit_claim(e: Emitter, pointer: Typed, offset: Typed, value: Typed) -> IRValue:
    place, new = address_of(e, pointer, offset), e.cast(value, e.result_type)
    pair = e.builder.cmpxchg(place, new.type(0), new, "monotonic", "monotonic")
    return e.builder.extract_value(pair, 0)


@primitive(_element_type, _emit_claim)
def atomic_claim(pointer: Ptr, offset: Int, value: Int) -> Int:
    """Store `value` if the element is zero."""
    return _update(pointer, offset, lambda before: before or value)


# ---- A word that one GPU block passes to others, in a uint64 that starts as zero ----

_READY = 1 << 32  # It travels with the word, so that no fence is needed.


def _emit_publish(e: Emitter, slots: Typed, offset: Typed, word: Typed) -> None:
    place, wide = in_space(e, address_of(e, slots, offset), 1), ir.IntType(64)
    value = e.builder.or_(e.builder.zext(word.value, wide), wide(_READY))
    signature = ir.FunctionType(ir.VoidType(), [wide, wide])
    e.builder.asm(signature, "st.relaxed.gpu.global.b64 [$0], $1;", "l,l", [place, value], True)


@traced(_emit_publish)
def publish(slots: Ptr, offset: Int, word: Int) -> None:
    """Store a uint32 for `await_word`, in traced code."""
    _update(slots, offset, lambda before: _READY | int(word))


def _emit_await_word(e: Emitter, slots: Typed, offset: Typed) -> Value:
    b, place, wide = e.builder, in_space(e, address_of(e, slots, offset), 1), ir.IntType(64)
    again, done = b.append_basic_block("waiting"), b.append_basic_block("ready")
    b.branch(again)
    b.position_at_end(again)
    signature = ir.FunctionType(wide, [wide])
    value = b.asm(signature, "ld.relaxed.gpu.global.b64 $0, [$1];", "=l,l", [place], True)
    b.cbranch(b.icmp_unsigned("<", value, wide(_READY)), again, done)
    b.position_at_end(done)
    return Value(types.uint32, b.trunc(value, ir.IntType(32)))


@traced(_emit_await_word)
def await_word(slots: Ptr, offset: Int) -> Int:
    """Wait for the word that a block which has already started will `publish`."""
    word = _update(slots, offset, lambda before: before)
    if word < _READY:  # the simulator runs one block at a time
        raise RuntimeError("a block waits for one that has not started")
    return np.uint32(int(word) - _READY)
