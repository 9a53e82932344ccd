"""The partial derivatives of every function in `rules` whose result can be a float.

Each entry takes the result and then the arguments, as `chain_rule.Term`s. A real result of a
complex argument z changes by the real part of `partial * dz`.
"""

import builtins
import cmath
import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numba.np.numpy_support import from_dtype

from ..primitives.conversion import BFLOAT16, FLOAT16
from . import arithmetic
from .chain_rule import (
    MASKS,
    OWN_RULES,
    PARTIALS,
    POLES,
    Partial,
    Summand,
    Tangent,
    apply,
    by_quotient,
    times,
)
from .duals import without_duals
from .linearity import SCALINGS
from .rules import RULES, Rule, no_duals
from .scalars import BOOL, INT64, cast, constant, literal, rounding_of_square, select

_LN2, _LN10 = math.log(2), math.log(10)
_SINC_TERMS = 12  # of a series that holds to an ulp where |pi x| < 2


def _named(names: str) -> Iterator[object]:
    """Yield all the functions of these names."""
    for name in names.split():
        found = [vars(each).get(name) for each in (builtins, math, cmath, np, operator)]
        yield from (each for each in (*found, vars(operator).get(f"i{name}")) if each in RULES)


def _define(names: str, partials: Callable[..., Any]) -> None:
    PARTIALS.update(dict.fromkeys(_named(names), partials))


def _partials(names: str) -> Callable[[Callable[..., Any]], None]:
    return functools.partial(_define, names)


sqrt, exp, log, where = (functools.partial(apply, f) for f in (np.sqrt, np.exp, np.log, np.where))


def only(condition: Summand) -> Partial:
    """Return the partial that is 1 where a condition holds, and else 0."""
    return lambda t: where(condition, t, 0)


def is_same(x: Summand, y: Summand) -> Summand:
    return (x == y) | (x != x) & (y != y)


def _is_normal(x: Summand) -> Summand:
    size = apply(abs, x)
    return (size > float(np.finfo(x.value.dtype).tiny)) & (size < math.inf)


# ---- Arithmetic ----

_define("floor ceil trunc fix rint round around sign floordiv floor_divide", lambda y, *xs: 0)
_define("add sum", lambda y, *xs: (1,) * len(xs))
_define("sub subtract", lambda y, a, b: (1, -1))
_define("mul multiply", lambda y, a, b: (b, a))
_define("pos positive float real nextafter", lambda y, *xs: 1)
_define("neg negative", lambda y, x: -1)
_define("square", lambda y, x: x + x)
_define("reciprocal", lambda y, x: lambda t: t.over(x).times(-y))
_define("truediv divide", by_quotient)
_define("degrees rad2deg", lambda y, x: 180 / math.pi)
_define("radians deg2rad", lambda y, x: math.pi / 180)
_define("ldexp", lambda y, x, n: lambda t: apply(np.ldexp, t, n.given))
_define("frexp", lambda y, x: (lambda t: apply(np.ldexp, t, -y[1]), 0))
_define("modf", lambda y, x: (1, 0))
_define("copysign", lambda y, a, b: apply(np.sign, a) * apply(np.copysign, 1, b))


def _remainder(y: Summand, a: Summand, b: Summand) -> Partial:
    return 1, apply(np.rint, y / b - a / b)


_define("mod remainder fmod", _remainder)
_define("divmod", lambda y, a, b: (0, _remainder(y[1], a, b)))


@_partials("pow power float_power")
def _power(y: Summand, a: Summand, b: Summand) -> Partial:
    """An integer exponent stays one, and a constant stays constant, so that both multiply."""

    def by_base(t: Tangent) -> Summand:
        n = b.given.value
        if arithmetic.is_integer(n):
            known = literal(n)
            less = Summand(cast(n, INT64) - 1 if known is None else constant(known - 1, INT64))
            plain = t.times(times(b, apply(operator.pow, a, less)))
            if known is not None and known >= 0:
                return plain
            is_relative = (b < 0) & _is_normal(a)
        else:  # `b - 1` is rounded, so it serves only where the result does not tell enough
            is_told = _is_normal(y) & (a != 0)
            slope = where(apply(abs, b) < 1, b * y / a, y / a * b)
            plain = t.times(where(is_told, slope, times(b, apply(operator.pow, a, b - 1))))
            is_relative = (apply(np.real, b) < 0) & _is_normal(a)
        return where(is_relative & _is_normal(b * y), t.over(a).times(b * y), plain)

    def by_exponent(t: Tangent) -> Summand:
        base = where((a == 0) & (b == 0), 1, a)  # so that `0 ** 0` has 0, as in the frameworks
        return t.times(times(y, log(apply(complex, base) if y.is_complex else base)))

    return by_base, by_exponent


# ---- Choices ----

_define("where", lambda y, c, a, b: (0, only(c.given), lambda t: where(c.given, 0, t)))
_define("heaviside", lambda y, x, at_zero: (0, only(x.given == 0)))


@_partials("clip")
def _first_that_is_chosen(y: Summand, *xs: Summand | None) -> Partial:
    partials, is_open = list[Partial](), Summand(constant(True, BOOL))
    for x in xs:
        partials.append(0 if x is None else only(is_open & is_same(x, y)))
        is_open = is_open if x is None else is_open & ~is_same(x, y)
    return tuple(partials)


@_partials("max min maximum minimum fmax fmin")
def _shared_in_a_tie(y: Summand, *xs: Summand) -> Partial:
    """With 0 for `abs`, this makes `max(x, 0) + log1p(exp(-abs(x)))` right at 0."""

    def share(t: Summand) -> Summand:
        if len(xs) == 2:
            return where(xs[0] == xs[1], t * 0.5, t)
        return t / functools.reduce(operator.add, (where(is_same(x, y), 1, 0) for x in xs))

    return tuple(lambda t, x=x: where(is_same(x, y), share(t), 0) for x in xs)


@_partials("nan_to_num")
def _nan_to_num(y: Summand, x: Summand, *others: Summand) -> Partial:
    return only(apply(np.isfinite, x)), only(x != x), only(x == math.inf), only(x == -math.inf)


# ---- Functions of the C library, and their complex forms ----


def _side(function: object, y: Summand, a: Summand, b: Summand) -> Summand:
    """Return `sqrt(a * b)`, which a function of a complex result gives on the right branch."""
    return apply(function, y) if y.is_complex else sqrt(a) * sqrt(b)


def _polar(y: Summand, a: Summand, b: Summand) -> tuple[Summand, Summand, Summand, Summand]:
    """Return `a / y`, `b / y`, the length `y` scaled into the normal range, and that scale."""
    shift, one = 2.0 ** (np.finfo(y.value.dtype).maxexp // 2), Summand(constant(1, y.value.dtype))
    scale = where(y < 1 / shift, shift, where(y > shift, 1 / shift, one))
    scale = where(apply(np.isinf, a) | apply(np.isinf, b), 0, scale)
    a, b = (where(apply(np.isinf, x), apply(np.sign, x), x * scale) for x in (a, b))
    length = apply(np.hypot, a, b)
    return where(length == 0, 0, a / length), where(length == 0, 0, b / length), length, scale


def _tanh(x: Summand) -> Partial:
    """`1 - y * y` would cancel. The complex `cosh` has no usable overflow."""
    if not x.is_complex:
        cosh = apply(np.cosh, x)
        return lambda t: t.over(cosh).over(cosh)
    decay = exp(where(apply(np.real, x) < 0, x, -x) * 2)
    return 4 * decay / ((1 + decay) * (1 + decay))


def _bell(x: Summand) -> Summand:
    """Return `exp(-x * x)`, and make up for the rounding of the square."""
    lost = rounding_of_square(without_duals(x.value))
    return exp(-(x * x)) * (1 - Summand(select(abs(lost) < 1, lost, 0)))


def _shares(function: object, log_of_base: float, y: Summand, a: Summand, b: Summand) -> Partial:
    """Share a derivative between the terms of a sum of two powers. One of -inf has no share."""
    first, second = without_duals((a.value, b.value))
    taken = first - (first - second)  # Knuth's two-sum gives what the difference lost
    lost = (first - ((first - second) + taken)) + (taken - second)
    gap = where(apply(np.isinf, a) & (a == b), 0, a - b)
    is_first, mend = gap > 0, Summand(select(abs(lost) < 1, lost, 0)) * log_of_base
    ratio = apply(function, where(is_first, -gap, gap)) * where(is_first, 1 - mend, 1 + mend)
    larger = where(y == -math.inf, 0, 1 / (1 + ratio))
    return where(is_first, larger, ratio * larger), where(is_first, ratio * larger, larger)


_define("exp", lambda y, x: y)
_define("expm1", lambda y, x: exp(x))
_define("exp2", lambda y, x: y * _LN2)
_define("log2", lambda y, x: lambda t: t.over_unbounded(x) * (1 / _LN2))
_define("log10", lambda y, x: lambda t: t.over_unbounded(x) * (1 / _LN10))
_define("log1p", lambda y, x: lambda t: t.over_unbounded(1 + x))
_define("logaddexp", functools.partial(_shares, np.exp, 1))
_define("logaddexp2", functools.partial(_shares, np.exp2, _LN2))
_define("sqrt", lambda y, x: lambda t: t.over_unbounded(y + y))
_define("cbrt", lambda y, x: lambda t: t.over_unbounded(3 * y * y))
_define("hypot", lambda y, a, b: _polar(y, a, b)[:2])
_define("sin", lambda y, x: apply(np.cos, x))
_define("cos", lambda y, x: -apply(np.sin, x))
_define("tan", lambda y, x: _tanh(x * 1j) if x.is_complex else 1 + y * y)
_define("sinh", lambda y, x: apply(np.cosh, x))
_define("cosh", lambda y, x: apply(np.sinh, x))
_define("tanh", lambda y, x: _tanh(x))
_define("asin", lambda y, x: 1 / _side(np.cos, y, 1 - x, 1 + x))
_define("acos", lambda y, x: -1 / _side(np.sin, y, 1 - x, 1 + x))
_define("acosh", lambda y, x: lambda t: t.over_unbounded(_side(np.sinh, y, x - 1, x + 1)))
_define("atanh", lambda y, x: lambda t: t.over(1 - x).over(1 + x))
_define("erf", lambda y, x: _bell(x) * (2 / math.sqrt(math.pi)))
_define("erfc", lambda y, x: _bell(x) * (-2 / math.sqrt(math.pi)))


@_partials("asinh")
def _asinh(y: Summand, x: Summand) -> Partial:
    if y.is_complex:
        return lambda t: t.over_unbounded(apply(np.cosh, y))
    size = apply(np.absolute, x)
    cosh = where(size > 1e18, size, apply(np.hypot, 1, x))  # a GPU's overflows at the very top
    return lambda t: t.over_unbounded(cosh)


@_partials("atan")
def _atan(y: Summand, x: Summand) -> Partial:
    """Divide by `1 + x * x` in two steps, since it may overflow."""
    if x.is_complex:
        return lambda t: t.over(1 + x * 1j).over(1 - x * 1j)
    is_large = apply(abs, x) > 2**30
    return lambda t: t.over(where(is_large, x, 1 + x * x)).over(where(is_large, x, 1))


@_partials("log")
def _log(y: Summand, x: Summand, base: Summand | None = None) -> Partial:
    if base is None:
        return lambda t: t.over_unbounded(x)
    scale = 1 / log(apply(complex, base) if y.is_complex else base)
    return lambda t: t.over_unbounded(x).times(scale), lambda t: t.over(base).times(-y * scale)


def _angle(y: Summand, a: Summand, b: Summand) -> Partial:
    sine, cosine, length, scale = _polar(apply(np.hypot, a, b), a, b)

    def along(x: Summand, part: Summand, t: Tangent) -> Summand:
        """Multiply by `x / hypot(a, b) ** 2`, where the `part` of it may have underflowed."""
        early = t.over(length).over(length).times(x * scale)
        is_early = ~_is_normal(part) & (length < 1)
        return t.like(where(is_early, early, t.times(part).over(length))).times(scale)

    return functools.partial(along, b, cosine), functools.partial(along, -a, -sine)


@_partials("sinc")
def _sinc(y: Summand, x: Summand) -> Partial:
    angle, series = x * math.pi, 0
    for k in range(_SINC_TERMS, 0, -1):
        series = angle * angle * series + (-1) ** k * 2 * k / math.factorial(2 * k + 1)  # type: ignore[assignment]
    turn = (x - 2 * apply(np.rint, x * 0.5)) * math.pi  # whole turns drop out exactly
    far = (apply(np.cos, turn) - apply(np.sin, turn) / angle) / x
    return where(apply(abs, angle) < 2, angle * series * math.pi, far)


# ---- The parts of a complex number ----


def _absolute(y: Summand, x: Summand) -> Partial:
    if not x.is_complex:
        return apply(np.sign, x)
    return apply(complex, *_polar(y, apply(np.real, x), -apply(np.imag, x))[:2])


def _phase(y: Summand, x: Summand) -> Partial:
    if not x.is_complex:
        return 0
    by_imag, by_real = _angle(y, apply(np.imag, x), apply(np.real, x))
    return lambda t: by_imag(t.like(apply(np.imag, t))) + by_real(t.like(apply(np.real, t)))


_define("abs absolute fabs", _absolute)
_define("atan2", _angle)
_define("phase angle", _phase)
_define("polar", lambda y, x: (_absolute(y[0], x), _phase(y[1], x)))
_define("rect", lambda y, length, angle: (apply(cmath.rect, 1, angle), y * 1j))
_define("complex", lambda y, *parts: (1, 1j))
_define("imag", lambda y, x: (lambda t: apply(np.imag, t)) if x.is_complex else 0)
_define("conjugate", lambda y, x: lambda t: apply(np.conjugate, t))

# ---- Singular points, masks, and what is linear ----

for _names, _pole in {
    "sqrt cbrt log log2 log10 reciprocal gamma lgamma": (0, lambda x, *base: x == 0),
    "log1p": (0, lambda x: x == -1),
    "asin acos acosh atanh": (0, lambda x: (x == 1) | (x == -1)),
    "pow power float_power": (0, lambda a, b: (a == 0) & (b != 0) & (apply(np.real, b) < 1)),
    "truediv divide": (1, lambda a, b: b == 0),
}.items():
    POLES.update(dict.fromkeys(_named(_names), _pole))  # type: ignore[arg-type]
MASKS.update(dict.fromkeys(_named("mul multiply"), {0: 1, 1: 0}))  # noqa: RUF024
MASKS.update(dict.fromkeys(_named("truediv divide"), {1: 0}))  # noqa: RUF024
SCALINGS.update(_named("truediv divide pos positive neg negative float real imag conjugate"))
SCALINGS.update(_named("ldexp degrees rad2deg radians deg2rad"))

# ---- Conversions, which Numba types itself unless it meets a dual ----

for _code in "?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8", "c8", "c16":
    _dtype = np.dtype(_code)
    for _name in _dtype.type, from_dtype(_dtype), *[bool] * (_code == "?"):
        OWN_RULES[_name] = Rule(functools.partial(arithmetic.convert, dtype=_dtype))
        PARTIALS[_name] = PARTIALS[float]
        SCALINGS.add(_name)
PARTIALS[FLOAT16.type] = PARTIALS[BFLOAT16.type] = PARTIALS[float]
PARTIALS[no_duals] = PARTIALS[round]
OWN_RULES[operator.not_] = RULES[np.logical_not]
