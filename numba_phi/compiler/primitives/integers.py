"""Integer operations of a fixed width. Numba itself widens every sum and product to 64 bits."""

import numpy as np
from llvmlite import ir
from numba.core import types

from ..aliases import Int, IRValue, NumbaContext, NumbaType
from ..jit import Emitter, Typed, primitive
from ..tracing import Value, traced

_I64 = ir.IntType(64)


def ptx(e: Emitter, instruction: str, constraints: str, result: ir.Type, *args: IRValue) -> IRValue:
    """Emit one PTX instruction that has no side effect."""
    operands = ", ".join(f"${i}" for i in range(len(args) + 1))
    signature = ir.FunctionType(result, [arg.type for arg in args])
    assembly = ir.InlineAsm(signature, f"{instruction} {operands};", constraints)
    return e.builder.call(assembly, args, attrs=("readnone", "nounwind"))


def _emit_multiply_high(e: Emitter, a: Typed, b: Typed) -> Value:
    builder, width = e.builder, b.type.bitwidth
    signed, left = types.Integer.from_bitwidth(width), e.cast(a, b.type)
    if e.on_gpu:
        constraints = "=r,r,r" if width == 32 else "=l,l,l"
        return Value(signed, ptx(e, f"mul.hi.u{width}", constraints, left.type, left, b.value))
    double = ir.IntType(2 * width)
    product = builder.mul(builder.zext(left, double), builder.zext(b.value, double))
    return Value(signed, builder.trunc(builder.lshr(product, double(width)), left.type))


@traced(_emit_multiply_high)
def multiply_high(a: int, b: Int) -> int:
    """Return the upper half of an unsigned product, in traced code. `b` sets the width."""
    width = 8 * b.itemsize
    return int(a) % (1 << width) * int(b) >> width


def _emit_opaque_min(e: Emitter, a: Typed, b: Typed) -> Value:
    left, width = e.cast(a, b.type), b.type.bitwidth
    if not e.on_gpu:
        return Value(
            b.type, e.builder.select(e.builder.icmp_signed("<", left, b.value), left, b.value)
        )
    constraints = "=r,r,r" if width == 32 else "=l,l,l"
    return Value(b.type, ptx(e, f"min.s{width}", constraints, left.type, left, b.value))


@traced(_emit_opaque_min)
def opaque_min(a: int, b: int) -> int:
    """Return `min(a, b)` in traced code, as a value that a GPU's compiler cannot relate to `a`.

    The compiler spills a register where it is set. A slow path that starts from this value
    therefore adds no spills to the fast path.
    """
    return min(a, b)


def _emit_multiply_wide(e: Emitter, a: Typed, b: Typed) -> IRValue:
    left, right = e.cast(a, types.uint32), e.cast(b, types.uint32)
    if e.on_gpu:
        return ptx(e, "mul.wide.u32", "=l,r,r", _I64, left, right)
    return e.builder.mul(e.builder.zext(left, _I64), e.builder.zext(right, _I64))


@primitive(lambda typing, a, b: types.uint64, _emit_multiply_wide)
def multiply_wide(a: Int, b: Int) -> np.uint64:
    """Return the 64-bit product of two uint32."""
    return np.uint64(int(a) * int(b))


@primitive(lambda typing, value: types.uint32, lambda e, value: e.cast(value, types.uint32))
def low_word(value: Int) -> np.uint32:
    """Return the low 32 bits of an integer."""
    return np.uint32(int(value) & 0xFFFFFFFF)


@primitive(lambda typing, value: types.uint64, lambda e, value: e.cast(value, types.uint64))
def unsigned(value: Int) -> np.uint64:
    """Return an integer modulo 2**64, as a uint64."""
    return np.uint64(int(value) % (1 << 64))


_NO_ORDER = "polygamma: the arguments are (x, n), not SciPy's (n, x): n must be an integer, got {}"


def _type_order(typing: NumbaContext, n: NumbaType) -> NumbaType:
    if not isinstance(n, types.Integer | types.Boolean):
        raise TypeError(_NO_ORDER.format(n))
    return types.int64


@primitive(_type_order, lambda e, n: e.cast(n, types.int64))
def order(n: Int) -> int:
    """Return the order of a polygamma function as an int64, and refuse a float."""
    if not isinstance(n, int | np.integer | np.bool_):
        raise TypeError(_NO_ORDER.format(type(n).__name__))
    return int(n)


def _emit_lowest_bit(e: Emitter, word: Typed) -> IRValue:
    position = e.builder.cttz(e.cast(word, types.uint32), ir.IntType(1)(1))
    return e.builder.zext(position, _I64)


@primitive(lambda typing, word: types.int64, _emit_lowest_bit)
def lowest_bit(word: Int) -> int:
    """Return the position of the lowest set bit of a 32-bit word that is not zero."""
    return (int(word) & -int(word)).bit_length() - 1


def _emit_count_bits(e: Emitter, word: Typed) -> IRValue:
    return e.builder.zext(e.builder.ctpop(e.cast(word, types.uint32)), _I64)


@primitive(lambda typing, word: types.int64, _emit_count_bits)
def count_bits(word: Int) -> int:
    """Count the set bits of a 32-bit word."""
    return (int(word) & 0xFFFFFFFF).bit_count()
