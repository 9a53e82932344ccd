"""The few machine operations in which `rules` are written.

A rule is a Python function of scalars. The simulator gives it NumPy scalars, and it computes. A
compiler gives it `Symbol`s, and the same Python emits LLVM IR. Both operands of an operator have
one dtype, or else the second is a Python number. A rule may use `if` on dtypes, but not on values.
"""

import contextlib
import functools
import math
import operator
import threading
from collections.abc import Callable, Iterator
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
from ..tracing import tracing

Scalar: TypeAlias = Any  # a NumPy scalar or a `Symbol`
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


class _Mode(threading.local):
    emitter: Any = None  # while a rule emits code
    code_of: Any = None  # and then, the status code of each error
    may_overflow = True  # False for the arithmetic of an index, which then compiles to less
    errors: list[Error] | None = None  # while a rule runs only to show its types and errors


_mode = _Mode()


@contextlib.contextmanager
def _entered(**state: object) -> Iterator[None]:
    before = vars(_mode).copy()
    vars(_mode).clear()
    vars(_mode).update(state)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        vars(_mode).clear()
        vars(_mode).update(before)


def emitting(
    e: Emitter, code_of: Callable[[Error], int], may_overflow: bool = True
) -> contextlib.AbstractContextManager:
    """Let rules emit code. A rule that fails returns `code_of(error)` as the function's status."""
    return _entered(emitter=e, code_of=code_of, may_overflow=may_overflow)


def rehearsing(errors: list[Error]) -> contextlib.AbstractContextManager:
    """Let rules run on examples, which shows their result types and lists their errors."""
    return _entered(errors=errors)


def _instruction(signed: str, unsigned: str = "", floating: str = "") -> Callable[..., "Symbol"]:
    def apply(a: "Symbol", b: Scalar) -> "Symbol":
        name = {"f": floating, "u": unsigned or signed}.get(a.dtype.kind, signed)
        flags = () if _mode.may_overflow or a.dtype.kind != "i" else ("nsw",)
        emit = getattr(_mode.emitter.builder, name)
        return Symbol(a.dtype, emit(a.value, _value(b, a.dtype), flags=flags))

    return apply


def _comparison(sign: str) -> Callable[..., Any]:
    def apply(a: "Symbol", b: Scalar) -> "Symbol":
        floating = "fcmp_unordered" if sign == "!=" else "fcmp_ordered"
        name = {"f": floating, "i": "icmp_signed"}.get(a.dtype.kind, "icmp_unsigned")
        compare = getattr(_mode.emitter.builder, name)
        return Symbol(BOOL, compare(sign, a.value, _value(b, a.dtype)))

    return apply


def _numbas(function: Callable[..., Any]) -> Callable[..., "Symbol"]:
    def apply(a: "Symbol", *others: Scalar) -> "Symbol":
        e, kind = _mode.emitter, from_dtype(a.dtype)
        result = e.call(function, [Typed(kind, _value(x, a.dtype)) for x in (a, *others)])
        return Symbol(a.dtype, e.cast(result, kind))

    return apply


class Symbol:
    """A scalar of compiled code. Unlike Numba's, its signed arithmetic may overflow, and wraps."""

    __array_ufunc__ = None

    def __init__(self, dtype: np.dtype, value: IRValue) -> None:
        self.dtype, self.value = dtype, value

    __add__, __sub__ = _instruction("add", "", "fadd"), _instruction("sub", "", "fsub")
    __mul__, __truediv__ = _instruction("mul", "", "fmul"), _instruction("", "", "fdiv")
    __and__, __or__, __xor__ = map(_instruction, ("and_", "or_", "xor"))
    __lshift__, __rshift__ = _instruction("shl"), _instruction("ashr", "lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = _comparison("=="), _comparison("!=")  # type: ignore[assignment]
    __floordiv__, __mod__ = _numbas(operator.floordiv), _numbas(operator.mod)
    __neg__, __invert__, __abs__ = _numbas(operator.neg), _numbas(operator.invert), _numbas(abs)

    def __bool__(self) -> bool:
        raise AssertionError("a rule must use `select` or `when` on a value")

    def _part(self, position: int) -> "Symbol":
        part = _mode.emitter.builder.extract_value(self.value, position)
        return Symbol(np.finfo(self.dtype).dtype, part)

    real, imag = property(lambda z: z._part(0)), property(lambda z: z._part(1))


class Rounded:
    """An int64 that was made by rounding a float, and that still has it. See `rounded`."""

    whole: Scalar  # the float, which counts only where the integer does not fit
    fits: Scalar


class _RoundedSymbol(Symbol, Rounded):
    pass


class _RoundedInt(np.int64, Rounded):
    pass


def rounded(n: Scalar, whole: Scalar, fits: Scalar) -> Scalar:
    x = _RoundedSymbol(INT64, n.value) if isinstance(n, Symbol) else _RoundedInt(n)
    x.whole, x.fits = whole, fits
    return x


def plain(x: Scalar) -> Scalar:
    """Return a number without the float that it may carry."""
    if not isinstance(x, Rounded):
        return x
    return Symbol(INT64, x.value) if isinstance(x, Symbol) else np.int64(int(x))  # type: ignore[call-overload]


def _value(x: Scalar, dtype: np.dtype) -> IRValue:
    if isinstance(x, Symbol):
        assert x.dtype == dtype
        return x.value
    e = _mode.emitter
    return e.context.get_constant_generic(e.builder, from_dtype(dtype), dtype.type(x).item())


def typed(x: Scalar) -> Typed:
    return Typed(from_dtype(x.dtype), _value(x, x.dtype))


def constant(number: complex, dtype: np.dtype) -> Scalar:
    return Symbol(dtype, _value(number, dtype)) if _mode.emitter else dtype.type(number)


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
    if e := _mode.emitter:
        return Symbol(dtype, e.cast(typed(x), from_dtype(dtype)))
    return x.astype(dtype)


def _rounded_to_half(x: Scalar, dtype: np.dtype) -> Scalar:
    if not _mode.emitter:
        return x.astype(dtype).astype(FLOAT32)
    with tracing(_mode.emitter):
        bits = conversion.encode(typed(x), dtype)
        return Symbol(FLOAT32, conversion.decode(bits, dtype, FLOAT32).value)


def reinterpret(x: Scalar, dtype: np.dtype) -> Scalar:
    """Read the bits of a real number as another dtype of the same size."""
    if e := _mode.emitter:
        return Symbol(
            dtype, e.builder.bitcast(x.value, e.context.get_value_type(from_dtype(dtype)))
        )
    return x.view(dtype)


def from_parts(real: Scalar, imag: Scalar) -> Scalar:
    """Make a complex number of two floats of one dtype."""
    dtype = np.result_type(real.dtype, COMPLEX64)
    if e := _mode.emitter:
        return Symbol(dtype, cgutils.make_anonymous_struct(e.builder, [real.value, imag.value]))
    return dtype.type(complex(real, imag))


def select(condition: Scalar, a: Scalar, b: Scalar) -> Scalar:
    """Return `a if condition else b`, where one of the two may be a Python number."""
    dtype = (a if hasattr(a, "dtype") else b).dtype
    if e := _mode.emitter:
        if dtype.kind == "c":
            return from_parts(select(condition, a.real, b.real), select(condition, a.imag, b.imag))
        return Symbol(dtype, e.builder.select(condition.value, _value(a, dtype), _value(b, dtype)))
    return dtype.type(a if condition else b)


def select_exactly(condition: Scalar, a: Scalar, b: Scalar) -> Scalar:
    """Like `select`. NVVM would make that a minimum or a maximum, and lose the sign of a zero."""
    e = _mode.emitter
    if not (e and e.on_gpu and a.dtype.kind == "f"):
        return select(condition, a, b)
    # slct gives its first operand where its third is not negative.
    operands = b.value, a.value, e.builder.sext(condition.value, ir.IntType(32))
    name, registers = ("f32", "=f,f,f,r") if a.dtype == FLOAT32 else ("f64", "=d,d,d,r")
    return Symbol(a.dtype, ptx(e, f"slct.{name}.s32", registers, a.value.type, *operands))


def when(condition: Scalar, then: Callable[[], Scalar], otherwise: Callable[[], Scalar]) -> Scalar:
    """Return `then() if condition else otherwise()`, and compute only that one."""
    if not _mode.emitter:
        return then() if condition else otherwise()
    builder, results = _mode.emitter.builder, []
    with builder.if_else(condition.value) as branches:
        for branch, compute in zip(branches, (then, otherwise), strict=True):
            with branch:
                results.append((compute(), builder.block))
    joined = builder.phi(results[0][0].value.type)
    for result, block in results:
        joined.add_incoming(result.value, block)
    return Symbol(results[0][0].dtype, joined)


def repeat(test: Callable[..., Scalar], step: Callable[..., Scalars], *state: Scalar) -> Scalars:
    """Do `state = step(*state)` while `test(*state)` holds, and return the last state."""
    if not _mode.emitter:
        while test(*state):
            state = step(*state)
        return state
    builder = _mode.emitter.builder
    before = builder.block
    head, body, end = map(builder.append_basic_block, ("test", "step", "done"))
    builder.branch(head)
    builder.position_at_end(head)
    current = tuple(Symbol(x.dtype, builder.phi(x.value.type)) for x in state)
    builder.cbranch(test(*current).value, body, end)
    builder.position_at_end(body)
    for joined, first, following in zip(current, state, step(*current), strict=True):
        joined.value.add_incoming(first.value, before)
        joined.value.add_incoming(following.value, builder.block)
    builder.branch(head)
    builder.position_at_end(end)
    return current


def require(condition: Scalar, kind: type[BaseException], *args: object) -> None:
    """Leave the body with `kind(*args)` unless the condition holds."""
    error = Error(kind, args)
    if _mode.errors is not None:
        _mode.errors.append(error)
    elif e := _mode.emitter:
        with e.builder.if_then(e.builder.not_(condition.value), likely=False):
            code = ir.IntType(32)(_mode.code_of(error))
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


def libm(name: str, x: Scalar, *others: Scalar) -> Scalar:
    """Call a function of floats, which has its name in `math` and never raises."""
    e = _mode.emitter
    if not e:
        return x.dtype.type(_interpreted(name, x, *others))
    if name not in _NOT_IN_BOTH_NUMBAS + _ROUNDINGS:
        return _numbas(getattr(math, name))(x, *others)
    values = [each.value for each in (x, *others)]
    if name == "fmod" and not e.on_gpu:  # LLVM can vectorise this, but a GPU's is not exact
        return Symbol(x.dtype, e.builder.frem(*values))
    signature = ir.FunctionType(x.value.type, [value.type for value in values])
    symbol = "__nv_" * e.on_gpu + name + "f" * (x.dtype == FLOAT32)
    function = cgutils.get_or_insert_function(e.builder.module, signature, symbol)
    pure = () if e.on_gpu else ("readnone", "nounwind")
    return Symbol(x.dtype, e.builder.call(function, values, attrs=pure))


def quick_exp(x: Scalar) -> Scalar:
    """Return `exp(x)` for x <= 0 or NaN, within an ulp of 1, in code that a CPU vectorises."""
    e, limits = _mode.emitter, np.finfo(x.dtype)
    if not e or (e.on_gpu and x.dtype == FLOAT64):
        return libm("exp", x)
    power = x * math.log2(math.e)
    if e.on_gpu:
        return Symbol(x.dtype, ptx(e, "ex2.approx.ftz.f32", "=f,f", x.value.type, power.value))
    # Adding this rounds to a whole number, and leaves its biased exponent in the lowest bits.
    shift = 1.5 * 2.0**limits.nmant + limits.maxexp - 1
    rounded, bits = power + shift, np.dtype(f"u{x.dtype.itemsize}")
    rest, series = (power - (rounded - shift)) * math.log(2), constant(0, x.dtype)
    for k in reversed(range(8 if x.dtype == FLOAT32 else 14)):
        series = series * rest + 1 / math.factorial(k)
    scale = reinterpret(reinterpret(rounded, bits) << limits.nmant, x.dtype)
    return select(power < limits.minexp, 0, series * scale)


def fused(a: Scalar, b: Scalar, c: float) -> Scalar:
    """Return `a * b + c` for finite float32, rounded once on every target."""
    if e := _mode.emitter:
        values = [_value(x, FLOAT32) for x in (a, b, c)]
        signature = ir.FunctionType(values[0].type, [x.type for x in values])
        function = cgutils.get_or_insert_function(e.builder.module, signature, "llvm.fma.f32")
        return Symbol(FLOAT32, e.builder.call(function, values))
    # The product is exact in float64. A sum that is rounded to odd then rounds to float32 as the
    # exact one does (Boldo and Melquiond, "Emulation of FMA and correctly rounded sums", 2008).
    terms = float(a) * float(b), float(np.float32(c))
    total = math.fsum(terms)
    if (error := math.fsum((*terms, -total))) and not np.float64(total).view(INT64) & 1:
        total = math.nextafter(total, math.copysign(math.inf, error))
    return np.float32(total)


def library(function: Callable[..., Scalars], *args: Scalar) -> Scalars:
    """Call a `jitable` function that returns a tuple of numbers."""
    if e := _mode.emitter:
        members = e.members(e.call(function, list(map(typed, args))))
        return tuple(Symbol(as_dtype(each.type), each.value) for each in members)
    return function(*args)


@functools.cache
def on_the_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return Numba's own form of a function, for the simulator to call."""
    return numba.njit(error_model="numpy")(lambda *args: function(*args))


def numbas(function: Callable[..., Any], x: Scalar, *results: np.dtype) -> Scalars:
    """Call Numba's own form of a function, which the simulator borrows from the CPU."""
    if e := _mode.emitter:
        result = e.call(function, [typed(x)])
        members = e.members(result) if len(results) > 1 else [result]
        pairs = zip(members, results, strict=True)
        return tuple(Symbol(dtype, e.cast(item, from_dtype(dtype))) for item, dtype in pairs)
    if _mode.errors is not None:
        return tuple(dtype.type(1) for dtype in results)
    result = on_the_cpu(function)(x)
    numbers = result if len(results) > 1 else [result]
    return tuple(dtype.type(number) for number, dtype in zip(numbers, results, strict=True))
