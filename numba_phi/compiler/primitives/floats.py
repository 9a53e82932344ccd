"""Floating-point functions that keep their argument's type and never raise, on every target."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types

from ..aliases import Float, Int, IRValue, NumbaContext, NumbaType, Number
from ..jit import Emitter, Typed, primitive
from ..tracing import Value, current
from .integers import ptx

Floats: TypeAlias = Any  # a float, or a tuple of floats of one type
Unary: TypeAlias = Callable[[Float], Float]
Emit: TypeAlias = Callable[..., IRValue]

_F32 = ir.FloatType()


def _first_type(typing: NumbaContext, x: NumbaType, *others: NumbaType) -> NumbaType:
    return x


def _emit_math(function: Callable[..., float]) -> Emit:
    return lambda e, *args: e.cast(e.call(function, args), e.result_type)


def _emit_llvm(e: Emitter, name: str, *args: IRValue) -> IRValue:
    ir_type = args[0].type
    signature = ir.FunctionType(ir_type, [ir_type] * len(args))
    name = f"llvm.{name}.{ir_type.intrinsic_name}"
    return e.builder.call(cgutils.get_or_insert_function(e.builder.module, signature, name), args)


def _unary(name: str, interpreted: Unary, emit: Emit) -> Unary:
    def function(x: Float) -> Float:
        return interpreted(x)

    function.__name__ = function.__qualname__ = name
    return primitive(_first_type, emit)(function)


def _rounding(name: str, mode: str) -> Unary:
    def emit(e: Emitter, x: Typed) -> IRValue:
        if not e.on_gpu:
            return _emit_llvm(e, name, x.value)
        bits, register = x.type.bitwidth, "f" if x.type == types.float32 else "d"
        return ptx(
            e, f"cvt.{mode}.f{bits}.f{bits}", f"={register},{register}", x.value.type, x.value
        )

    return _unary(name, getattr(np, name), emit)


def _approximate(name: str, instruction: str, exact: Unary) -> Unary:
    """Define a function that is one GPU instruction, good to about 2**-22 for normal float32."""

    def emit(e: Emitter, x: Typed) -> IRValue:
        if e.on_gpu and x.type == types.float32:
            return ptx(e, f"{instruction}.approx.ftz.f32", "=f,f", _F32, x.value)
        return e.call(exact, [x]).value

    return _unary(name, exact, emit)


exp = _unary("exp", np.exp, _emit_math(math.exp))
log = _unary("log", np.log, _emit_math(math.log))
log1p = _unary("log1p", np.log1p, _emit_math(math.log1p))
sqrt = _unary("sqrt", np.sqrt, _emit_math(math.sqrt))
erfc = _unary("erfc", lambda x: type(x)(math.erfc(x)), _emit_math(math.erfc))
floor = _rounding("floor", "rmi")
ceil = _rounding("ceil", "rpi")
trunc = _rounding("trunc", "rzi")
rint = _rounding("rint", "rni")
fast_exp2 = _approximate("fast_exp2", "ex2", np.exp2)
fast_log2 = _approximate("fast_log2", "lg2", np.log2)


def _emit_fast_rsqrt(e: Emitter, x: Typed) -> IRValue:
    if e.on_gpu:
        return ptx(e, "rsqrt.approx.ftz.f32", "=f,f", _F32, x.value)
    return e.builder.fdiv(_F32(1), e.call(math.sqrt, [x]).value)


fast_rsqrt = _unary("fast_rsqrt", lambda x: 1 / np.sqrt(x), _emit_fast_rsqrt)


@primitive(_first_type, lambda e, example, value: e.cast(value, example.type))
def like(example: Float, value: Number) -> Float:
    """Cast `value` to the type of `example`. A bare literal would turn float32 into float64."""
    return type(example)(value)


@primitive(
    lambda typing, x: types.boolean,
    lambda e, x: e.context.get_constant(types.boolean, x.type == types.float32),
)
def is_single(x: Float) -> bool:
    """Return whether `x` is a float32, which is known at compile time."""
    return isinstance(x, np.float32)


def _emit_as_float(e: Emitter, x: Typed) -> IRValue:
    return e.cast(x, e.result_type)


@primitive(lambda typing, x: x if x == types.float32 else types.float64, _emit_as_float)
def as_float(x: Number) -> Float:
    """Return a float32 as it is, and any other real number as a float64."""
    return x if isinstance(x, np.float32) else np.float64(x)


@primitive(_first_type, _emit_math(math.copysign))
def copysign(x: Float, sign: Float) -> Float:
    """Return the magnitude of `x` with the sign bit of `sign`."""
    return type(x)(math.copysign(x, sign))


def _emit_unfused_product(e: Emitter, a: Typed, b: Typed) -> IRValue:
    other = e.cast(b, a.type)
    if not e.on_gpu:
        return e.builder.fmul(a.value, other)
    constraints = "=f,f,f" if a.type == types.float32 else "=d,d,d"
    return ptx(e, f"mul.rn.f{a.type.bitwidth}", constraints, other.type, a.value, other)


@primitive(_first_type, _emit_unfused_product)
def unfused_product(a: Float, b: Number) -> Float:
    """Return `a * b`, rounded to the type of `a` even if an addition follows."""
    return a * type(a)(b)


def _emit_products(e: Emitter, a: Typed, b: Typed) -> IRValue:
    if not isinstance(a.type, types.BaseTuple):
        return e.builder.fmul(a.value, b.value)
    pairs = zip(e.members(a), e.members(b), strict=True)
    return e.tuple([_emit_products(e, *pair) for pair in pairs], a.type)


@primitive(_first_type, _emit_products)
def products(a: Floats, b: Floats) -> Floats:
    """Multiply two floats, or two tuples of floats item by item."""
    return tuple(map(products, a, b)) if isinstance(a, tuple) else a * b


def _emit_fused(e: Emitter, *args: Typed) -> IRValue:
    values = (e.cast(arg, e.result_type) for arg in args)
    return _emit_llvm(e, "fma" if e.on_gpu else "fmuladd", *values)


@primitive(_first_type, _emit_fused)
def fused(a: Float, b: Number, c: Number) -> Float:
    """Return `a * b + c` in the type of `a`, rounded once where the hardware can.

    Given a sum of two products, a compiler may fuse either, and not the same one in each variant.
    """
    return type(a)(np.float64(a) * b + c)


def _emit_polynomial(e: Emitter, x: Typed, coefficients: Typed) -> IRValue:
    *lower, total = e.members(coefficients)
    for coefficient in reversed(lower):
        total = Typed(x.type, _emit_fused(e, total, x, coefficient))
    return e.cast(total, x.type)


@primitive(_first_type, _emit_polynomial)
def polynomial(x: Float, coefficients: tuple[Float, ...]) -> Float:
    """Return the sum of `coefficients[k] * x**k` by Horner's rule, in the type of `x`."""
    *lower, total = map(type(x), coefficients)
    for coefficient in reversed(lower):
        total = fused(total, x, coefficient)
    return total


def _emit_reciprocal(e: Emitter, x: Typed, fast: Typed) -> IRValue:
    b = e.builder
    if not e.on_gpu:
        return b.fdiv(x.value.type(1), x.value)
    ir_type, single = x.value.type, x.type == types.float32
    constraints = "=f,f" if single else "=d,d"
    estimate = ptx(e, f"rcp.approx.ftz.f{x.type.bitwidth}", constraints, ir_type, x.value)
    error = _emit_llvm(e, "fma", b.fsub(ir_type(-0.0), x.value), estimate, ir_type(1))
    better = _emit_llvm(e, "fma", estimate, error, estimate)
    if single:
        return b.select(fast.value, estimate, better)
    best = _emit_llvm(e, "fma", estimate, _emit_llvm(e, "fma", error, error, error), estimate)
    return b.select(fast.value, better, best)


@primitive(_first_type, _emit_reciprocal)
def reciprocal(x: Float, fast: bool) -> Float:
    """Return `1 / x` where both are normal numbers, without a division's range checks.

    The error is about one rounding. If `fast`, it is an ulp in float32 and 2**-38 in float64.
    """
    return 1 / as_float(x)


def _emit_quotient(e: Emitter, a: Typed, b: Typed) -> IRValue:
    if e.on_gpu and a.type == types.float32:
        return ptx(e, "div.full.f32", "=f,f,f", _F32, a.value, b.value)
    return e.builder.fdiv(a.value, b.value)


@primitive(_first_type, _emit_quotient)
def quick_quotient(a: Float, b: Float) -> Float:
    """Return `a / b` for any two floats of one type. On a GPU, a float32 may be 2 ulp off."""
    return a / b


@primitive(
    lambda typing, x: types.Tuple([types.float64, types.int64]),
    lambda e, x: e.cast(e.call(math.frexp, [x]), e.result_type),
)
def frexp(x: Float) -> tuple[Float, int]:
    """Split a float64 into a mantissa of magnitude in [0.5, 1) and an exponent."""
    mantissa, exponent = math.frexp(x)
    return np.float64(mantissa), exponent


@primitive(
    _first_type,
    lambda e, x, n: e.call(math.ldexp, [x, Typed(types.int32, e.cast(n, types.int32))]).value,
)
def ldexp(x: Float, exponent: int) -> Float:
    """Return `x * 2**exponent` for a float64."""
    return np.ldexp(np.float64(x), np.int32(exponent))


def _emit_shortened(e: Emitter, x: Typed) -> IRValue:
    b, word = e.builder, ir.IntType(64)
    return b.bitcast(b.and_(b.bitcast(x.value, word), word(-1 << 32)), x.value.type)


@primitive(_first_type, _emit_shortened)
def shortened(x: Float) -> Float:
    """Cut a float64 to its leading 21 bits. Such a constant fits inside a GPU's instruction."""
    return (np.float64(x).view(np.int64) & -1 << 32).view(np.float64)


def _emit_binade(e: Emitter, x: Typed) -> IRValue:
    b, word, info = e.builder, ir.IntType(x.type.bitwidth), np.finfo(x.type.name)
    bias, shift = info.maxexp - 1, word(info.nmant)
    field = b.and_(b.bitcast(x.value, word), word((2 * bias + 1) << info.nmant))
    exponent = b.sub(b.trunc(b.lshr(field, shift), ir.IntType(32)), ir.IntType(32)(bias))
    scale = b.bitcast(b.sub(word(2 * bias << info.nmant), field), x.value.type)
    return e.tuple([b.sitofp(exponent, x.value.type), scale], e.result_type)


@primitive(lambda typing, x: types.UniTuple(x, 2), _emit_binade)
def binade(x: Float) -> tuple[Float, Float]:
    """Return `k = floor(log2(x))` and `2**-k` in the type of `x`, if `x` and `2**-k` are normal."""
    exponent = math.frexp(x)[1] - 1
    return type(x)(exponent), np.ldexp(type(x)(1), -exponent)


def _bit_cast(name: str, source: NumbaType, target: NumbaType) -> Callable[[Number], Number]:
    def function(x: Float | Int) -> Float | Int:
        return np.dtype(source.name).type(x).view(target.name)

    def emit(e: Emitter, x: Typed) -> IRValue:
        return e.builder.bitcast(e.cast(x, source), e.context.get_value_type(target))

    function.__name__ = function.__qualname__ = name
    return primitive(lambda typing, x: target, emit)(function)


float32_bits = _bit_cast("float32_bits", types.float32, types.int32)
float32_from_bits = _bit_cast("float32_from_bits", types.uint32, types.float32)
float64_from_bits = _bit_cast("float64_from_bits", types.int64, types.float64)


def in_any_order(name: str, a: Value, b: Value) -> Value:
    """Emit a "sum", a "max" or a "min" that LLVM may reorder, to vectorise a CPU's loop."""
    builder, kind = current.emitter.builder, a.value.type
    if name == "sum":
        return Value(a.type, builder.fadd(a.value, b.value, flags=("reassoc",)))
    function = builder.module.declare_intrinsic(
        f"llvm.{name}imum", [kind], ir.FunctionType(kind, [kind] * 2)
    )
    return Value(a.type, builder.call(function, [a.value, b.value]))
