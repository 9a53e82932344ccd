"""Floating-point functions that keep their argument's type and never raise, on every target."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types

from ..jit import Emitter, Typed, primitive
from .integers import ptx

_F32 = ir.FloatType()


def _first_type(typing: Any, x: Any, *others: Any) -> Any:
    return x


def _emit_math(function: Any) -> Callable[..., Any]:
    return lambda e, *args: e.cast(e.call(function, args), e.result_type)


def _emit_llvm(e: Emitter, name: str, *args: Any) -> Any:
    kind = args[0].type
    signature = ir.FunctionType(kind, [kind] * len(args))
    name = f"llvm.{name}.{kind.intrinsic_name}"
    return e.builder.call(cgutils.get_or_insert_function(e.builder.module, signature, name), args)


def _unary(name: str, interpreted: Callable[[Any], Any], emit: Any) -> Callable[[Any], Any]:
    def function(x: Any) -> Any:
        return interpreted(x)

    function.__name__ = function.__qualname__ = name
    return primitive(_first_type, emit)(function)


def _rounding(name: str, mode: str) -> Callable[[Any], Any]:
    def emit(e: Emitter, x: Typed) -> Any:
        if not e.on_gpu:
            return _emit_llvm(e, name, x.value)
        bits, register = x.type.bitwidth, "f" if x.type == types.float32 else "d"
        return ptx(
            e, f"cvt.{mode}.f{bits}.f{bits}", f"={register},{register}", x.value.type, x.value
        )

    return _unary(name, getattr(np, name), emit)


def _approximate(name: str, instruction: str, exact: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """One instruction on a GPU, good to about 2**-22, for normal float32 values only."""

    def emit(e: Emitter, x: Typed) -> Any:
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


def _emit_fast_rsqrt(e: Emitter, x: Typed) -> Any:
    if e.on_gpu:
        return ptx(e, "rsqrt.approx.ftz.f32", "=f,f", _F32, x.value)
    return e.builder.fdiv(_F32(1), e.call(math.sqrt, [x]).value)


fast_rsqrt = _unary("fast_rsqrt", lambda x: 1 / np.sqrt(x), _emit_fast_rsqrt)


@primitive(_first_type, lambda e, example, value: e.cast(value, example.type))
def like(example: Any, value: Any) -> Any:
    """`value` in the type of `example`. A bare literal would turn float32 into float64."""
    return type(example)(value)


@primitive(
    lambda typing, x: types.boolean,
    lambda e, x: e.context.get_constant(types.boolean, x.type == types.float32),
)
def is_single(x: Any) -> bool:
    """Whether `x` is a float32. Known at compile time."""
    return isinstance(x, np.float32)


def _emit_as_float(e: Emitter, x: Typed) -> Any:
    return e.cast(x, e.result_type)


@primitive(lambda typing, x: x if x == types.float32 else types.float64, _emit_as_float)
def as_float(x: Any) -> Any:
    """A float32 as it is, and any other real number as a float64."""
    return x if isinstance(x, np.float32) else np.float64(x)


def _emit_unfused_product(e: Emitter, a: Typed, b: Typed) -> Any:
    other = e.cast(b, a.type)
    if not e.on_gpu:
        return e.builder.fmul(a.value, other)
    constraints = "=f,f,f" if a.type == types.float32 else "=d,d,d"
    return ptx(e, f"mul.rn.f{a.type.bitwidth}", constraints, other.type, a.value, other)


@primitive(_first_type, _emit_unfused_product)
def unfused_product(a: Any, b: Any) -> Any:
    """`a * b`, rounded to the type of `a` even if an addition follows."""
    return a * type(a)(b)


def _emit_fused(e: Emitter, *args: Typed) -> Any:
    values = (e.cast(arg, e.result_type) for arg in args)
    return _emit_llvm(e, "fma" if e.on_gpu else "fmuladd", *values)


@primitive(_first_type, _emit_fused)
def fused(a: Any, b: Any, c: Any) -> Any:
    """`a * b + c` in the type of `a`, rounded once where the hardware can.

    Given a sum of two products, a compiler may fuse either, and not the same one in each variant.
    """
    return type(a)(np.float64(a) * b + c)


def _emit_polynomial(e: Emitter, x: Typed, coefficients: Typed) -> Any:
    *lower, total = e.members(coefficients)
    for coefficient in reversed(lower):
        total = Typed(x.type, _emit_fused(e, total, x, coefficient))
    return e.cast(total, x.type)


@primitive(_first_type, _emit_polynomial)
def polynomial(x: Any, coefficients: tuple[Any, ...]) -> Any:
    """The sum of `coefficients[k] * x**k` by Horner's rule, in the type of `x`."""
    *lower, total = map(type(x), coefficients)
    for coefficient in reversed(lower):
        total = fused(total, x, coefficient)
    return total


def _emit_reciprocal(e: Emitter, x: Typed, rough: Typed) -> Any:
    b = e.builder
    if not e.on_gpu:
        return b.fdiv(x.value.type(1), x.value)
    kind, single = x.value.type, x.type == types.float32
    constraints = "=f,f" if single else "=d,d"
    estimate = ptx(e, f"rcp.approx.ftz.f{x.type.bitwidth}", constraints, kind, x.value)
    error = _emit_llvm(e, "fma", b.fsub(kind(-0.0), x.value), estimate, kind(1))
    better = _emit_llvm(e, "fma", estimate, error, estimate)
    if single:
        return b.select(rough.value, estimate, better)
    best = _emit_llvm(e, "fma", estimate, _emit_llvm(e, "fma", error, error, error), estimate)
    return b.select(rough.value, better, best)


@primitive(_first_type, _emit_reciprocal)
def reciprocal(x: Any, rough: bool) -> Any:
    """`1 / x` where both are normal numbers, without a division's range checks.

    The error is about one rounding. If `rough`, it is an ulp in float32 and 2**-38 in float64.
    """
    return 1 / as_float(x)


def _emit_quotient(e: Emitter, a: Typed, b: Typed) -> Any:
    if e.on_gpu and a.type == types.float32:
        return ptx(e, "div.full.f32", "=f,f,f", _F32, a.value, b.value)
    return e.builder.fdiv(a.value, b.value)


@primitive(_first_type, _emit_quotient)
def quick_quotient(a: Any, b: Any) -> Any:
    """`a / b` for any two floats of one type. On a GPU, a float32 may be 2 ulp off."""
    return a / b


@primitive(
    lambda typing, x: types.Tuple([types.float64, types.int64]),
    lambda e, x: e.cast(e.call(math.frexp, [x]), e.result_type),
)
def frexp(x: Any) -> tuple[Any, int]:
    """A float64 as a mantissa of magnitude in [0.5, 1) and an exponent."""
    mantissa, exponent = math.frexp(x)
    return np.float64(mantissa), exponent


@primitive(
    _first_type,
    lambda e, x, n: e.call(math.ldexp, [x, Typed(types.int32, e.cast(n, types.int32))]).value,
)
def ldexp(x: Any, exponent: int) -> Any:
    """`x * 2**exponent` for a float64."""
    return np.ldexp(np.float64(x), np.int32(exponent))


def _bit_cast(name: str, source: Any, target: Any) -> Callable[[Any], Any]:
    def function(x: Any) -> Any:
        return np.dtype(source.name).type(x).view(target.name)

    def emit(e: Emitter, x: Typed) -> Any:
        return e.builder.bitcast(e.cast(x, source), e.context.get_value_type(target))

    function.__name__ = function.__qualname__ = name
    return primitive(lambda typing, x: target, emit)(function)


float32_bits = _bit_cast("float32_bits", types.float32, types.int32)
float32_from_bits = _bit_cast("float32_from_bits", types.uint32, types.float32)
float64_from_bits = _bit_cast("float64_from_bits", types.int64, types.float64)
