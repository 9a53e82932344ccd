"""Conversion between dtypes. Compiled code holds half types and stored bools as their bits."""

import ml_dtypes
import numpy as np
from llvmlite import ir
from numba.core import types
from numba.np.numpy_support import from_dtype

from ..aliases import Float, Int, IRBuilder, IRValue, Number
from ..jit import Emitter, Typed, jitable
from ..tracing import Value, boxed, current, traced
from .floats import float32_bits, float32_from_bits
from .integers import ptx

FLOAT16, BFLOAT16 = np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)
_WORD = ir.IntType(32)
_STORAGE: dict[np.dtype, np.dtype] = {
    FLOAT16: np.dtype("u2"),
    BFLOAT16: np.dtype("u2"),
    np.dtype(bool): np.dtype("u1"),
}


def storage_dtype(dtype: np.dtype) -> np.dtype:
    """Return the dtype that a pointer to such elements has."""
    return _STORAGE.get(dtype, dtype)


def _from_bfloat16(b: IRBuilder, bits: IRValue) -> IRValue:
    return b.bitcast(b.shl(b.zext(bits, _WORD), _WORD(16)), ir.FloatType())


def _to_bfloat16(b: IRBuilder, x: IRValue) -> IRValue:
    bits = b.bitcast(x, _WORD)
    is_odd = b.and_(b.lshr(bits, _WORD(16)), _WORD(1))
    nearest_even = b.lshr(b.add(b.add(bits, _WORD(0x7FFF)), is_odd), _WORD(16))
    return b.trunc(
        b.select(b.fcmp_ordered("==", x, x), nearest_even, _WORD(0x7FC0)), ir.IntType(16)
    )


@jitable
def _from_float16(bits: Int) -> Float:
    """Widen a float16 in integer arithmetic, since not every CPU has the instruction."""
    sign, rest = (np.int64(bits) & 0x8000) << 16, np.int64(bits) & 0x7FFF
    if rest < 0x400:
        return float32_from_bits(sign | float32_bits(np.float32(rest) * np.float32(2.0**-24)))
    rebias = 0x70000000 if rest >= 0x7C00 else 0x38000000
    return float32_from_bits(sign | ((rest << 13) + rebias))


@jitable
def _to_float16(x: Float) -> Int:
    sign, rest = (np.int64(float32_bits(x)) >> 16) & 0x8000, np.int64(float32_bits(abs(x)))
    if rest >= 0x47800000:  # 2**16 and beyond, or NaN
        return np.uint16(sign | (0x7C00 if x == x else 0x7E00))
    if rest < 0x38800000:  # below 2**-14, adding one half rounds to a multiple of 2**-24
        return np.uint16(sign | (float32_bits(abs(x) + np.float32(0.5)) - 0x3F000000))
    return np.uint16(sign | ((rest - 0x38000000 + 0xFFF + ((rest >> 13) & 1)) >> 13))


def _emit_decode(e: Emitter, item: Typed, stored: np.dtype, wanted: np.dtype) -> Value:
    if stored == FLOAT16 and e.on_gpu:
        item = Typed(types.float32, ptx(e, "cvt.f32.f16", "=f,h", ir.FloatType(), item.value))
    elif stored == FLOAT16:
        item = e.call(_from_float16, [item])
    elif stored == BFLOAT16:
        item = Typed(types.float32, _from_bfloat16(e.builder, e.cast(item, types.uint16)))
    return Value(from_dtype(wanted), e.cast(item, from_dtype(wanted)))


@traced(_emit_decode)
def decode(value: Number, stored: np.dtype, wanted: np.dtype) -> Number:
    """Turn what was loaded into a number of a dtype that Numba computes in."""
    if stored == wanted == storage_dtype(stored):
        return stored.type(value)
    return np.array(value, storage_dtype(stored)).view(stored).astype(wanted)[()]


def _emit_encode(e: Emitter, value: Number, stored: np.dtype) -> Value:
    item, storage = boxed(e, value), from_dtype(storage_dtype(stored))
    if stored not in (FLOAT16, BFLOAT16):
        exact = Typed(from_dtype(stored), e.cast(item, from_dtype(stored)))
        return Value(storage, e.cast(exact, storage))
    single = Typed(types.float32, e.cast(item, types.float32))
    if stored == FLOAT16 and e.on_gpu:
        return Value(storage, ptx(e, "cvt.rn.f16.f32", "=h,f", ir.IntType(16), single.value))
    if stored == FLOAT16:
        return Value(storage, e.call(_to_float16, [single]).value)
    return Value(storage, _to_bfloat16(e.builder, single.value))


def saturated(x: Value, dtype: np.dtype) -> Value:
    """Truncate a float32 on a GPU. Up to 32 bits, `cvt` stops at the limits, and makes NaN 0."""
    e, name = current.emitter, f"{dtype.kind.replace('i', 's')}{8 * dtype.itemsize}"
    word = ptx(e, f"cvt.rzi.{name}.f32", "=r,f", ir.IntType(32), x.value)
    return Value.of(dtype, e.builder.trunc(word, ir.IntType(8 * dtype.itemsize)))


def round_to_bfloat16(x: Value) -> Value:
    """Do as `encode` does for a float32, in the instruction that GPUs have from sm_80 on."""
    return Value(
        types.uint16, ptx(current.emitter, "cvt.rn.bf16.f32", "=h,f", ir.IntType(16), x.value)
    )


@traced(_emit_encode)
def encode(value: Number, stored: np.dtype) -> Number:
    """Round a number to a dtype, ready for storing."""
    result = np.asarray(value)
    if stored in (FLOAT16, BFLOAT16):
        result = result.astype(np.float32)
    return result.astype(stored).view(storage_dtype(stored))[()]
