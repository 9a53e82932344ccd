"""Every function that a body may call on numbers, and the rule that gives its meaning."""

import cmath
import functools
import math
import operator
import pdb
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..primitives.conversion import BFLOAT16, FLOAT16
from . import arithmetic as ar
from .arithmetic import Binary, convert, inexact, is_integer, takes, where
from .scalars import (
    BOOL,
    COMPLEX64,
    FLOAT32,
    FLOAT64,
    INT64,
    UINT64,
    Scalar,
    Scalars,
    cast,
    constant,
    from_parts,
    libm,
    numbas,
    repeat,
    require,
    select,
)

Unary = Callable[[Scalar], Scalar]


class Rule(NamedTuple):
    function: Callable[..., object]
    mixes: slice = slice(0)  # the arguments that become float32 when one of them is


class Draws(NamedTuple):
    """What a body gets for `phi.lazy.draws`."""

    seed: Scalar
    offset: Scalar
    position: Scalar
    example: Scalar  # of the samples' dtype


RULES: dict[object, Rule] = {}
DRAWS: dict[str, Binary] = {}  # the methods of `Draws`, which `device._samples` defines
_ALL = slice(None)


def _define(function: Callable[..., object], *names: object, mixes: slice = slice(0)) -> None:
    RULES.update(dict.fromkeys(names, Rule(function, mixes)))


def _rule(*names: object, mixes: slice = slice(0)) -> Callable[[Callable], Callable]:
    def decorate(function: Callable) -> Callable:
        _define(function, *names, mixes=mixes)
        return function

    return decorate


def _floats(*xs: Scalar) -> list[Scalar]:
    takes("biuf", *xs)
    return inexact(*xs)


def _given(x: Scalar, like: Scalar) -> Scalar:
    """Return an option, which is still a Python number if the call left it out, as a scalar."""
    return convert(x, like.dtype) if hasattr(x, "dtype") else constant(x, like.dtype)


def _of_bools(logical: Binary, otherwise: Binary) -> Binary:
    return lambda a, b: (logical if a.dtype == b.dtype == BOOL else otherwise)(a, b)


# ---- Operators ----

for _name, _function, _twin in [
    ("add", ar.add, np.add),
    ("sub", ar.subtract, np.subtract),
    ("mul", ar.multiply, np.multiply),
    ("truediv", ar.divide, np.divide),
    ("floordiv", ar.floor_divide, np.floor_divide),
    ("mod", ar.remainder, np.remainder),
    ("pow", ar.power, np.power),
    ("lt", ar.less, np.less),
    ("le", ar.less_equal, np.less_equal),
    ("gt", ar.greater, np.greater),
    ("ge", ar.greater_equal, np.greater_equal),
    ("eq", ar.equal, np.equal),
    ("ne", ar.not_equal, np.not_equal),
    ("and", ar.bitwise_and, np.bitwise_and),
    ("or", ar.bitwise_or, np.bitwise_or),
    ("xor", ar.bitwise_xor, np.bitwise_xor),
    ("lshift", ar.left_shift, np.left_shift),
    ("rshift", ar.right_shift, np.right_shift),
]:
    _plain = getattr(operator, f"__{_name}__")
    _define(_function, _plain, getattr(operator, f"__i{_name}__", _plain), _twin, mixes=_ALL)

_define(_of_bools(ar.bitwise_or, ar.add), np.add, mixes=_ALL)
_define(_of_bools(ar.bitwise_and, ar.multiply), np.multiply, mixes=_ALL)
_define(lambda items: tuple(reversed(items)), reversed)
_define(ar.power, pow, mixes=_ALL)
_define(ar.floor_divmod, divmod, np.divmod, mixes=_ALL)
_define(ar.fmod, np.fmod, mixes=_ALL)
_define(ar.largest, max, mixes=_ALL)
_define(ar.smallest, min, mixes=_ALL)
_define(ar.where, np.where, mixes=slice(1, None))
_define(ar.negative, operator.neg, np.negative)
_define(ar.positive, operator.pos, np.positive)
_define(ar.invert, operator.invert, np.invert)
_define(ar.absolute, abs, operator.abs, np.absolute)
_define(lambda x: ar.multiply(x, x), np.square)
_define(lambda x: ~convert(x, BOOL), np.logical_not)
_define(lambda a, b: convert(a, BOOL) & convert(b, BOOL), np.logical_and)
_define(lambda a, b: convert(a, BOOL) | convert(b, BOOL), np.logical_or)
_define(lambda a, b: convert(a, BOOL) ^ convert(b, BOOL), np.logical_xor)
_define(lambda: None, breakpoint, pdb.set_trace)  # the simulator makes the real call


@_rule(operator.contains)
def _contains(items: Scalars, x: Scalar) -> Scalar:
    return functools.reduce(operator.or_, (ar.equal(x, each) for each in items), constant(0, BOOL))


@_rule(sum)
def _sum(items: Scalars, start: Scalar = None) -> Scalar:
    return functools.reduce(ar.add, items, constant(0, INT64) if start is None else start)


@_rule(np.reciprocal)
def _reciprocal(x: Scalar) -> Scalar:
    takes("fc", x)
    return ar.divide(constant(1, x.dtype), x)


# ---- Conversions and rounding ----

_define(lambda x: _floats(x)[0], float)
_define(lambda x: convert(x, FLOAT16), FLOAT16.type)
_define(lambda x: convert(x, BFLOAT16), BFLOAT16.type)
_define(lambda x: x.real if x.dtype.kind == "c" else x, np.real)
_define(lambda x: x.imag if x.dtype.kind == "c" else constant(0, x.dtype), np.imag)
_define(lambda x: from_parts(x.real, -x.imag) if x.dtype.kind == "c" else x, np.conjugate)


@_rule(int)
def _int(x: Scalar) -> Scalar:
    if x.dtype == UINT64:
        require(x < 2**63, OverflowError, "int() of a uint64 must fit an int64")
    return convert(x, INT64)


@_rule(complex, mixes=_ALL)
def _complex(real: Scalar, imag: Scalar = None) -> Scalar:
    if imag is None:
        return cast(real, np.result_type(inexact(real)[0].dtype, COMPLEX64))
    takes("biuf", real, imag)
    dtype = FLOAT32 if real.dtype == imag.dtype == FLOAT32 else FLOAT64
    return from_parts(cast(real, dtype), cast(imag, dtype))


def _whole(name: str) -> Unary:
    return lambda x: x if is_integer(x) else libm(name, *_floats(x))


def _whole_as_int(name: str) -> Unary:
    return lambda x: ar.positive(x) if is_integer(x) else convert(_whole(name)(x), INT64)


for _name in "floor", "ceil", "trunc":
    _define(_whole_as_int(_name), getattr(math, _name))
    _define(_whole(_name), getattr(np, _name))
_define(_whole("trunc"), np.fix)


@_rule(np.round, np.around)
def _round_to(a: Scalar, decimals: Scalar = None) -> Scalar:
    """Round as NumPy does: scale, round to even, and scale back. The work is in float64."""
    if decimals is None:
        return _whole("rint")(a)
    [a] = _floats(a)
    takes("iu", decimals)
    x, digits = cast(a, FLOAT64), cast(decimals, FLOAT64)
    scale = ar.power(constant(10, FLOAT64), ar.magnitude(decimals))
    scaled = select(digits < 0, x / scale, x * scale)
    whole = libm("rint", scaled)
    back = select(digits < 0, select(whole == 0, whole, whole * scale), whole / scale)
    return cast(select(_is_finite(scaled), back, x), a.dtype)


@_rule(round)
def _round(number: Scalar, ndigits: Scalar = None) -> Scalar:
    return _whole_as_int("rint")(number) if ndigits is None else _round_to(number, ndigits)


# ---- Functions of the C library, and their complex forms ----


def _of_floats(name: str) -> Unary:
    return lambda x: libm(name, *_floats(x))


def _of_two_floats(name: str) -> Binary:
    return lambda a, b: libm(name, *_floats(a, b))


def _of_complex(name: str) -> Unary:
    return lambda x: numbas(getattr(cmath, name), z := _complex(x), z.dtype)[0]


def _of_either(name: str) -> Unary:
    return lambda x: (_of_complex if x.dtype.kind == "c" else _of_floats)(name)(x)


def _logarithm(log: Unary) -> Callable[..., Scalar]:
    return lambda x, base=None: log(x) if base is None else ar.divide(log(x), log(base))


_CIRCULAR = [f"{a}{f}{h}" for a in ("", "a") for f in ("sin", "cos", "tan") for h in ("", "h")]
for _name in "exp", "log", "log10", "sqrt", *_CIRCULAR:
    _define(_of_floats(_name), getattr(math, _name))
    _define(_of_complex(_name), getattr(cmath, _name))
    _define(_of_either(_name), getattr(np, _name))
for _name in "exp2 expm1 log2 log1p cbrt fabs rint erf erfc gamma lgamma".split():  # noqa: SIM905
    _define(_of_floats(_name), *(vars(m)[_name] for m in (math, np) if _name in vars(m)))
for _name in "atan2", "hypot", "copysign", "nextafter":
    _define(_of_two_floats(_name), getattr(math, _name), getattr(np, _name), mixes=_ALL)
for _name in "pow", "fmod", "remainder":
    _define(_of_two_floats(_name), getattr(math, _name), mixes=_ALL)
_define(_logarithm(_of_floats("log")), math.log, mixes=_ALL)
_define(_logarithm(_of_complex("log")), cmath.log, mixes=_ALL)
_define(lambda a, b: ar.power(*inexact(a, b, constant(0, FLOAT64))[:2]), np.float_power)
_define(lambda x: _floats(x)[0] * (180 / math.pi), math.degrees, np.degrees, np.rad2deg)
_define(lambda x: _floats(x)[0] * (math.pi / 180), math.radians, np.radians, np.deg2rad)
_define(lambda x: (ar.absolute(_complex(x)), _phase(x)), cmath.polar)
_define(lambda x: numbas(math.frexp, y := _floats(x)[0], y.dtype, INT64), math.frexp, np.frexp)


@_rule(cmath.phase, np.angle)
def _phase(x: Scalar) -> Scalar:
    return libm("atan2", _complex(x).imag, _complex(x).real)


@_rule(cmath.rect, mixes=_ALL)
def _rect(length: Scalar, angle: Scalar) -> Scalar:
    length, angle = _floats(length, angle)
    imag = select(angle == 0, angle, length * libm("sin", angle))
    return from_parts(length * libm("cos", angle), imag)


@_rule(math.ldexp, np.ldexp)
def _ldexp(x: Scalar, exponent: Scalar) -> Scalar:
    takes("iu", exponent)
    limited = _clip(exponent, constant(-4096, INT64), constant(4096, INT64))
    return libm("ldexp", *_floats(x), cast(limited, np.dtype("i4")))


@_rule(math.modf, np.modf)
def _modf(x: Scalar) -> Scalars:
    whole = libm("trunc", x := _floats(x)[0])
    return libm("copysign", select(_is_inf(x), 0, x - whole), x), whole


# ---- Tests of a number ----


def _of_parts(test: Unary, combine: Binary) -> Unary:
    def rule(x: Scalar) -> Scalar:
        return combine(test(x.real), test(x.imag)) if x.dtype.kind == "c" else test(*_floats(x))

    return rule


_is_nan = _of_parts(lambda x: x != x, operator.or_)
_is_inf = _of_parts(lambda x: abs(x) == math.inf, operator.or_)
_is_finite = _of_parts(lambda x: abs(x) < math.inf, operator.and_)
_define(_is_nan, math.isnan, cmath.isnan, np.isnan)
_define(_is_inf, math.isinf, cmath.isinf, np.isinf)
_define(_is_finite, math.isfinite, cmath.isfinite, np.isfinite)
_define(lambda x: _is_inf(x) & (_floats(x)[0] > 0), np.isposinf)
_define(lambda x: _is_inf(x) & (_floats(x)[0] < 0), np.isneginf)
_define(lambda x: libm("copysign", constant(1, _floats(x)[0].dtype), *_floats(x)) < 0, np.signbit)


@_rule(np.isclose, mixes=slice(2))
def _is_close(a: Scalar, b: Scalar, rtol: Scalar = 1e-5, atol: Scalar = 1e-8) -> Scalar:
    a, b = inexact(a, b)
    gap, size = ar.absolute(ar.subtract(a, b)), ar.absolute(b)
    return (gap <= _given(atol, gap) + _given(rtol, gap) * size) & _is_finite(b) | ar.equal(a, b)


@_rule(math.isclose, cmath.isclose, mixes=slice(2))
def _are_close(a: Scalar, b: Scalar, rel_tol: Scalar = 1e-9, abs_tol: Scalar = 0.0) -> Scalar:
    a, b = inexact(a, b)
    gap, size = ar.absolute(ar.subtract(a, b)), ar.largest(ar.absolute(a), ar.absolute(b))
    limit = ar.largest(_given(rel_tol, gap) * size, _given(abs_tol, gap))
    return (gap <= limit) & _is_finite(size) | ar.equal(a, b)


# ---- NumPy's other functions ----


def _choosing(beats: Binary, keeps_nan: bool) -> Binary:
    return lambda a, b: where(beats(a, b) | _is_nan(a if keeps_nan else b), a, b)


_maximum, _minimum = _choosing(ar.greater, True), _choosing(ar.less, True)
_define(_maximum, np.maximum, mixes=_ALL)
_define(_minimum, np.minimum, mixes=_ALL)
_define(_choosing(ar.greater, False), np.fmax, mixes=_ALL)
_define(_choosing(ar.less, False), np.fmin, mixes=_ALL)


@_rule(np.clip, mixes=_ALL)
def _clip(a: Scalar, a_min: Scalar = None, a_max: Scalar = None) -> Scalar:
    a = a if a_min is None else _maximum(a, a_min)
    return a if a_max is None else _minimum(a, a_max)


@_rule(np.sign)
def _sign(x: Scalar) -> Scalar:
    takes("biuf", x)
    x = ar.positive(x)
    rest = x if x.dtype == UINT64 else select(x < 0, -1, select(x == 0, 0, x))
    return select(x > 0, 1, rest)


@_rule(np.heaviside, mixes=_ALL)
def _heaviside(x: Scalar, at_zero: Scalar) -> Scalar:
    x, at_zero = _floats(x, at_zero)
    return select(x == 0, at_zero, select(x > 0, 1, select(x < 0, 0, x)))


def _log_of_sum(exp: str, scale: float) -> Binary:
    def rule(a: Scalar, b: Scalar) -> Scalar:
        a, b = _floats(a, b)
        gap = select(a == b, 0, -abs(a - b))
        return _maximum(a, b) + libm("log1p", libm(exp, gap)) * scale

    return rule


_define(_log_of_sum("exp", 1), np.logaddexp, mixes=_ALL)
_define(_log_of_sum("exp2", math.log2(math.e)), np.logaddexp2, mixes=_ALL)


@_rule(np.sinc)
def _sinc(x: Scalar) -> Scalar:
    angle = _floats(x)[0] * math.pi
    return select(angle == 0, 1, libm("sin", angle) / angle)


@_rule(np.nan_to_num)
def _nan_to_num(x: Scalar, nan: Scalar = 0, posinf: Scalar = None, neginf: Scalar = None) -> Scalar:
    if is_integer(x):
        return x
    takes("f", x)
    limit = float(np.finfo(x.dtype).max)
    finite = select(x == math.inf, _given(limit if posinf is None else posinf, x), x)
    finite = select(x == -math.inf, _given(-limit if neginf is None else neginf, x), finite)
    return select(x == x, finite, _given(nan, x))


@_rule(math.gcd, np.gcd)
def _gcd(a: Scalar, b: Scalar) -> Scalar:
    takes("biu", a, b)
    found = repeat(lambda x, y: y != 0, lambda x, y: (y, x % y), *map(ar.magnitude, (a, b)))[0]
    return cast(found, ar.promoted(a, b)[0].dtype)


@_rule(math.lcm, np.lcm)
def _lcm(a: Scalar, b: Scalar) -> Scalar:
    divisor = _gcd(a, b)
    return cast(ar.magnitude(a) // cast(divisor, UINT64) * ar.magnitude(b), divisor.dtype)


@_rule(np.bitwise_count)
def _bitwise_count(x: Scalar) -> Scalar:
    takes("biu", x)
    start = ar.magnitude(x), constant(0, INT64)
    return repeat(lambda x, n: x != 0, lambda x, n: (x & (x - 1), n + 1), *start)[1]


# ---- What the rewrite adds to a function ----


def range_arguments(*args: Scalar) -> Scalars:
    """Make `range` count in signed integers, unless it goes from one uint64 to another."""
    takes("biu", *args)
    if len(args) == 3:
        require(convert(args[2], BOOL), ValueError, "range() arg 3 must not be zero")
    if [x.dtype for x in args] == [UINT64, UINT64]:
        return args
    return tuple(x if x.dtype.kind == "i" else cast(x, INT64) for x in args)


def low_bits(count: int, x: Scalar) -> Scalar:
    """Give an integer that has only so many bits, or a tuple of them, and tell LLVM of that."""
    return tuple(low_bits(count, n) for n in x) if isinstance(x, tuple) else x & 2**count - 1


def no_duals(x: Scalar) -> Scalar:
    """Give a number without its derivatives, since its partial derivative is 0."""
    return x


def fail(kind: type[BaseException], args: tuple[object, ...]) -> None:
    require(constant(False, BOOL), kind, *args)
