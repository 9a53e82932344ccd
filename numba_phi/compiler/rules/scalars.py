"""The few machine operations in which `rules` are written.

A rule is a Python function of scalars. The simulator gives it NumPy scalars, and it computes. A
compiler gives it `Value`s, and the same Python emits LLVM IR. Both operands of an operator have
one dtype, or else the second is a Python number. A rule may use `if` on dtypes, but not on values.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.np.numpy_support import as_dtype, from_dtype

from ..aliases import IRValue
from ..jit import Emitter, Typed
from ..primitives import conversion
from ..primitives.integers import ptx
from ..tracing import Value, as_type, by_numba, current, tracing

Scalar: TypeAlias = Any  # a NumPy scalar or a `Value`
Interpreted: TypeAlias = Any  # what a variable holds in the simulator: a scalar, an array, a tuple
Scalars: TypeAlias = tuple[Scalar, ...]

BOOL, UINT32, INT64, UINT64, FLOAT32, FLOAT64 = map(np.dtype, ("?", "u4", "i8", "u8", "f4", "f8"))
COMPLEX64 = np.dtype("c8")
RAISE_MARK = 'asm sideeffect "", "n"'  # no instruction, but in the IR wherever a rule can fail


class Error(NamedTuple):
    """An exception that a body may raise."""

    kind: type[BaseException]
    args: tuple[object, ...]


class Raised(Exception):
    """Carries an `Error` out of interpreted code. The call that raised it fills in its code."""

    def __init__(self, error: Error) -> None:
        self.error, self.code = error, 0


def emitting(
    e: Emitter, code_of: Callable[[Error], int], may_overflow: bool = True
) -> contextlib.AbstractContextManager:
    """Let rules emit code. A rule that fails returns `code_of(error)` as the function's status."""
    return tracing(e, code_of=code_of, may_overflow=may_overflow)


def rehearsing(errors: list[Error]) -> contextlib.AbstractContextManager:
    """Let rules run on examples, which shows their result types and lists their errors."""
    return tracing(None, errors=errors)


class Rounded:
    """An int64 that was made by rounding a float, and that still has it. See `rounded`."""

    whole: Scalar  # the float, which counts only where the integer does not fit
    fits: Scalar


class _RoundedValue(Value, Rounded):
    pass


class _RoundedInt(np.int64, Rounded):
    pass


def rounded(n: Scalar, whole: Scalar, fits: Scalar) -> Scalar:
    x = _RoundedValue.of(INT64, n.value) if isinstance(n, Value) else _RoundedInt(n)
    x.whole, x.fits = whole, fits
    return x


def plain(x: Scalar) -> Scalar:
    """Return a number without the float that it may carry."""
    if not isinstance(x, Rounded):
        return x
    return Value.of(INT64, x.value) if isinstance(x, Value) else np.int64(int(x))  # type: ignore[call-overload]


def _value(x: Scalar, dtype: np.dtype) -> IRValue:
    assert not isinstance(x, Value) or x.dtype == dtype
    return as_type(current.emitter, x, from_dtype(dtype))


def typed(x: Scalar) -> Typed:
    return Typed(from_dtype(x.dtype), _value(x, x.dtype))


def constant(number: complex, dtype: np.dtype) -> Scalar:
    return Value.of(dtype, _value(number, dtype)) if current.emitter else dtype.type(number)


def literal(x: Scalar) -> int | None:
    """Return the value of an integer that is a constant of compiled code, and else None."""
    return int(x.value.constant) if isinstance(getattr(x, "value", None), ir.Constant) else None


def cast(x: Scalar, dtype: np.dtype) -> Scalar:
    """Convert as C does, so a float must fit an integer dtype. A half type comes as float32."""
    if x.dtype == dtype:
        return x
    if dtype in (conversion.FLOAT16, conversion.BFLOAT16):
        return _rounded_to_half(cast(x, FLOAT32), dtype)
    if isinstance(x, Rounded):
        n = cast(plain(x), dtype)
        return select(x.fits, n, cast(x.whole, dtype)) if dtype.kind in "fc" else n
    if e := current.emitter:
        return Value.of(dtype, e.cast(typed(x), from_dtype(dtype)))
    return x.astype(dtype)


def _rounded_to_half(x: Scalar, dtype: np.dtype) -> Scalar:
    if not current.emitter:
        return x.astype(dtype).astype(FLOAT32)
    return conversion.decode(conversion.encode(x, dtype), dtype, FLOAT32)


def reinterpret(x: Scalar, dtype: np.dtype) -> Scalar:
    """Read the bits of a real number as another dtype of the same size."""
    if e := current.emitter:
        return Value.of(
            dtype, e.builder.bitcast(x.value, e.context.get_value_type(from_dtype(dtype)))
        )
    return x.view(dtype)


def from_parts(real: Scalar, imag: Scalar) -> Scalar:
    """Make a complex number of two floats of one dtype."""
    dtype = np.result_type(real.dtype, COMPLEX64)
    if e := current.emitter:
        return Value.of(dtype, cgutils.make_anonymous_struct(e.builder, [real.value, imag.value]))
    return dtype.type(complex(real, imag))


def select(condition: Scalar, a: Scalar, b: Scalar) -> Scalar:
    """Return `a if condition else b`, where one of the two may be a Python number."""
    dtype = (a if hasattr(a, "dtype") else b).dtype
    if e := current.emitter:
        if dtype.kind == "c":
            return from_parts(select(condition, a.real, b.real), select(condition, a.imag, b.imag))
        return Value.of(
            dtype, e.builder.select(condition.value, _value(a, dtype), _value(b, dtype))
        )
    return dtype.type(a if condition else b)


def select_exactly(condition: Scalar, a: Scalar, b: Scalar) -> Scalar:
    """Like `select`. NVVM would make that a minimum or a maximum, and lose the sign of a zero."""
    e = current.emitter
    if not (e and e.on_gpu and a.dtype.kind == "f"):
        return select(condition, a, b)
    # slct gives its first operand where its third is not negative.
    operands = b.value, a.value, e.builder.sext(condition.value, ir.IntType(32))
    name, registers = ("f32", "=f,f,f,r") if a.dtype == FLOAT32 else ("f64", "=d,d,d,r")
    return Value.of(a.dtype, ptx(e, f"slct.{name}.s32", registers, a.value.type, *operands))


def rounding_of_square(x: Scalar) -> Scalar:
    """Return what `x * x` loses to rounding. Every GPU has a fused product, and not every CPU."""
    e, limits = current.emitter, np.finfo(x.dtype)
    if e and e.on_gpu:
        name, registers = ("f32", "=f,f,f,f") if x.dtype == FLOAT32 else ("f64", "=d,d,d,d")
        operands = x.value, x.value, (-(x * x)).value
        return Value.of(x.dtype, ptx(e, f"fma.rn.{name}", registers, x.value.type, *operands))
    bits, dropped = np.dtype(f"u{limits.bits // 8}"), limits.nmant // 2 + 1
    high = reinterpret(reinterpret(x, bits) & (1 << limits.bits) - (1 << dropped), x.dtype)
    return (high * high - x * x) + (x - high) * (x + high)


def when(condition: Scalar, then: Callable[[], Scalar], otherwise: Callable[[], Scalar]) -> Scalar:
    """Return `then() if condition else otherwise()`, and compute only that one."""
    if not current.emitter:
        return then() if condition else otherwise()
    builder, results = current.emitter.builder, []
    with builder.if_else(condition.value) as branches:
        for branch, compute in zip(branches, (then, otherwise), strict=True):
            with branch:
                results.append((compute(), builder.block))
    joined = builder.phi(results[0][0].value.type)
    for result, block in results:
        joined.add_incoming(result.value, block)
    return Value.of(results[0][0].dtype, joined)


def repeat(test: Callable[..., Scalar], step: Callable[..., Scalars], *state: Scalar) -> Scalars:
    """Do `state = step(*state)` while `test(*state)` holds, and return the last state."""
    if not current.emitter:
        while test(*state):
            state = step(*state)
        return state
    builder = current.emitter.builder
    before = builder.block
    head, body, end = map(builder.append_basic_block, ("test", "step", "done"))
    builder.branch(head)
    builder.position_at_end(head)
    latest = tuple(Value.of(x.dtype, builder.phi(x.value.type)) for x in state)
    builder.cbranch(test(*latest).value, body, end)
    builder.position_at_end(body)
    for joined, first, following in zip(latest, state, step(*latest), strict=True):
        joined.value.add_incoming(first.value, before)
        joined.value.add_incoming(following.value, builder.block)
    builder.branch(head)
    builder.position_at_end(end)
    return latest


def require(condition: Scalar, kind: type[BaseException], *args: object) -> None:
    """Leave the body with `kind(*args)` unless the condition holds."""
    error = Error(kind, args)
    if current.errors is not None:
        current.errors.append(error)
    elif e := current.emitter:
        with e.builder.if_then(e.builder.not_(condition.value), likely=False):
            code = ir.IntType(32)(current.code_of(error))
            e.builder.asm(ir.FunctionType(ir.VoidType(), [code.type]), "", "n", [code], True)
            e.builder.ret(code)
    elif not condition:
        raise Raised(error)


# ---- The C library ----

_NOT_IN_BOTH_NUMBAS = "cbrt", "exp2", "fmod", "remainder", "nextafter", "ldexp"
_ROUNDINGS = "floor", "ceil", "trunc", "rint"  # those of `math` give integers on a CPU


def _interpreted(name: str, *args: Scalar) -> Scalar:
    if name not in ("erf", "erfc", "gamma", "lgamma", "remainder"):
        return getattr(np, {"pow": "power"}.get(name, name))(*args)
    try:
        return getattr(math, name)(*args)
    except (ValueError, OverflowError) as error:  # where C gives inf or NaN
        if name == "gamma" and (args[0] == 0 or isinstance(error, OverflowError)):
            return math.copysign(math.inf, args[0])
        return math.inf if name == "lgamma" else math.nan


def _power_of_two(power: Value, terms: int) -> Value:
    """Sum a Taylor series around the nearest whole power, whose result has to be normal."""
    dtype, limits = power.dtype, np.finfo(power.dtype)
    # Adding this rounds to a whole number, and leaves its biased exponent in the lowest bits.
    shift = 1.5 * 2.0**limits.nmant + limits.maxexp - 1
    rounded, bits = power + shift, np.dtype(f"u{dtype.itemsize}")
    rest, series = (
        (power - (rounded - shift)) * math.log(2),
        constant(1 / math.factorial(terms - 1), dtype),
    )
    for k in reversed(range(terms - 1)):
        series = series * rest + 1 / math.factorial(k)
    return series * reinterpret(reinterpret(rounded, bits) << limits.nmant, dtype)


def libm(name: str, x: Scalar, *others: Scalar) -> Scalar:
    """Call a function of floats, which has its name in `math` and never raises."""
    e = current.emitter
    if not e:
        return x.dtype.type(_interpreted(name, x, *others))
    if name == "exp" and x.dtype == FLOAT32 and not e.on_gpu:  # a call would not be vectorised
        power = cast(x, FLOAT64) * math.log2(math.e)
        power = select(power < -200, -200, select(power > 200, 200, power))
        return cast(_power_of_two(power, 9), FLOAT32)
    if name not in _NOT_IN_BOTH_NUMBAS + _ROUNDINGS:
        return by_numba(getattr(math, name))(x, *others)
    values = [each.value for each in (x, *others)]
    if name == "fmod" and not e.on_gpu:  # LLVM can vectorise this, but a GPU's is not exact
        return Value.of(x.dtype, e.builder.frem(*values))
    signature = ir.FunctionType(x.value.type, [value.type for value in values])
    symbol = "__nv_" * e.on_gpu + name + "f" * (x.dtype == FLOAT32)
    function = cgutils.get_or_insert_function(e.builder.module, signature, symbol)
    pure = () if e.on_gpu else ("readnone", "nounwind")
    return Value.of(x.dtype, e.builder.call(function, values, attrs=pure))


def quick_exp(x: Scalar) -> Scalar:
    """Return `exp(x)` for x <= 0 or NaN, within an ulp of 1, in code that a CPU vectorises."""
    e, limits = current.emitter, np.finfo(x.dtype)
    if not e or (e.on_gpu and x.dtype == FLOAT64):
        return libm("exp", x)
    power = x * math.log2(math.e)
    if e.on_gpu:
        return Value.of(x.dtype, ptx(e, "ex2.approx.ftz.f32", "=f,f", x.value.type, power.value))
    return select(power < limits.minexp, 0, _power_of_two(power, 8 if x.dtype == FLOAT32 else 14))


def fused(a: Scalar, b: Scalar, c: float) -> Scalar:
    """Return `a * b + c` for finite float32, rounded once on every target."""
    if e := current.emitter:
        values = [_value(x, FLOAT32) for x in (a, b, c)]
        signature = ir.FunctionType(values[0].type, [x.type for x in values])
        function = cgutils.get_or_insert_function(e.builder.module, signature, "llvm.fma.f32")
        return Value.of(FLOAT32, e.builder.call(function, values))
    # The product is exact in float64. A sum that is rounded to odd then rounds to float32 as the
    # exact one does (Boldo and Melquiond, "Emulation of FMA and correctly rounded sums", 2008).
    terms = float(a) * float(b), float(np.float32(c))
    total = math.fsum(terms)
    if (error := math.fsum((*terms, -total))) and not np.float64(total).view(INT64) & 1:
        total = math.nextafter(total, math.copysign(math.inf, error))
    return np.float32(total)


def library(function: Callable[..., Scalars], *args: Scalar) -> Scalars:
    """Call a `jitable` function that returns a tuple of numbers."""
    if e := current.emitter:
        members = e.members(e.call(function, list(map(typed, args))))
        return tuple(Value.of(as_dtype(each.type), each.value) for each in members)
    return function(*args)


@functools.cache
def on_the_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return Numba's own form of a function, for the simulator to call."""
    return numba.njit(error_model="numpy")(lambda *args: function(*args))


def numbas(function: Callable[..., Any], x: Scalar, *results: np.dtype) -> Scalars:
    """Call Numba's own form of a function, which the simulator borrows from the CPU."""
    if e := current.emitter:
        result = e.call(function, [typed(x)])
        members = e.members(result) if len(results) > 1 else [result]
        pairs = zip(members, results, strict=True)
        return tuple(Value.of(dtype, e.cast(item, from_dtype(dtype))) for item, dtype in pairs)
    if current.errors is not None:
        return tuple(dtype.type(1) for dtype in results)
    result = on_the_cpu(function)(x)
    numbers = result if len(results) > 1 else [result]
    return tuple(dtype.type(number) for number, dtype in zip(numbers, results, strict=True))
