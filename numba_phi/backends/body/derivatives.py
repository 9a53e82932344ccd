"""The partial derivatives of every function in `rules` whose result can be a float.

Each entry takes the result and then the arguments, as `chain_rule.Term`s. A real result of a
complex argument z changes by the real part of `partial * dz`.
"""

import builtins
import cmath
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numba.np.numpy_support import from_dtype

from ..primitives.conversion import BFLOAT16, FLOAT16
from . import arithmetic
from .chain_rule import OWN_RULES, PARTIALS, Partial, Term, apply, times
from .rules import RULES, Rule, no_duals
from .scalars import BOOL, INT64, cast, constant, literal

_LN2, _LN10 = math.log(2), math.log(10)
_SINC_TERMS = 8  # of a series that holds to an ulp where |pi x| < 1/2


def _define(names: str, partials: Callable[..., Any]) -> None:
    """Give the same partials to all the functions of these names."""
    for name in names.split():
        found = [vars(each).get(name) for each in (builtins, math, cmath, np, operator)]
        found.append(vars(operator).get(f"i{name}"))
        PARTIALS.update({function: partials for function in found if function in RULES})


def _partials(names: str) -> Callable[[Callable[..., Any]], None]:
    return functools.partial(_define, names)


sqrt, exp, log, where = (functools.partial(apply, f) for f in (np.sqrt, np.exp, np.log, np.where))


def only(condition: Term) -> Partial:
    """Return the partial that is 1 where a condition holds, and else 0."""
    return lambda t: where(condition, t, 0)


def is_same(x: Term, y: Term) -> Term:
    return (x == y) | (x != x) & (y != y)


# ---- Arithmetic ----

_define("floor ceil trunc fix rint round around sign floordiv floor_divide", lambda y, *xs: 0)
_define("add sum", lambda y, *xs: (1,) * len(xs))
_define("sub subtract", lambda y, a, b: (1, -1))
_define("mul multiply", lambda y, a, b: (b, a))
_define("pos positive float real nextafter", lambda y, *xs: 1)
_define("neg negative", lambda y, x: -1)
_define("square", lambda y, x: x + x)
_define("reciprocal", lambda y, x: -y * y)
_define("degrees rad2deg", lambda y, x: 180 / math.pi)
_define("radians deg2rad", lambda y, x: math.pi / 180)
_define("ldexp", lambda y, x, n: lambda t: apply(np.ldexp, t, n.given))
_define("frexp", lambda y, x: (lambda t: apply(np.ldexp, t, -y[1]), 0))
_define("modf", lambda y, x: (1, 0))
_define("copysign", lambda y, a, b: apply(np.sign, a) * apply(np.copysign, 1, b))


@_partials("truediv divide")
def _quotient(y: Term, a: Term, b: Term) -> Partial:
    inverse = 1 / b
    return inverse, -y * inverse


def _remainder(y: Term, a: Term, b: Term) -> Partial:
    return 1, apply(np.rint, (y - a) / b)


_define("mod remainder fmod", _remainder)
_define("divmod", lambda y, a, b: (0, _remainder(y[1], a, b)))


@_partials("pow power float_power")
def _power(y: Term, a: Term, b: Term) -> Partial:
    """An integer exponent stays one, and a constant stays constant, so that both multiply."""

    def by_base(t: Term) -> Term:
        less, n = b - 1, b.given.value
        if arithmetic.is_integer(n):
            known = literal(n)
            less = Term(cast(n, INT64) - 1 if known is None else constant(known - 1, INT64))
        return times(t, times(b, apply(operator.pow, a, less)))

    def by_exponent(t: Term) -> Term:
        base = where((a == 0) & (b == 0), 1, a)  # so that `0 ** 0` has 0, as in the frameworks
        return times(t, times(y, log(apply(complex, base) if y.is_complex else base)))

    return by_base, by_exponent


# ---- Choices ----

_define("where", lambda y, c, a, b: (0, only(c.given), lambda t: where(c.given, 0, t)))
_define("heaviside", lambda y, x, at_zero: (0, only(x.given == 0)))


@_partials("clip")
def _first_that_is_chosen(y: Term, *xs: Term | None) -> Partial:
    partials, is_open = list[Partial](), Term(constant(True, BOOL))
    for x in xs:
        partials.append(0 if x is None else only(is_open & is_same(x, y)))
        is_open = is_open if x is None else is_open & ~is_same(x, y)
    return tuple(partials)


@_partials("max min maximum minimum fmax fmin")
def _shared_in_a_tie(y: Term, *xs: Term) -> Partial:
    """With 0 for `abs`, this makes `max(x, 0) + log1p(exp(-abs(x)))` right at 0."""

    def share(t: Term) -> Term:
        if len(xs) == 2:
            return where(xs[0] == xs[1], t * 0.5, t)
        return t / functools.reduce(operator.add, (where(is_same(x, y), 1, 0) for x in xs))

    return tuple(lambda t, x=x: where(is_same(x, y), share(t), 0) for x in xs)


@_partials("nan_to_num")
def _nan_to_num(y: Term, x: Term, *others: Term) -> Partial:
    return only(apply(np.isfinite, x)), only(x != x), only(x == math.inf), only(x == -math.inf)


# ---- Functions of the C library, and their complex forms ----


def _side(function: object, y: Term, a: Term, b: Term) -> Term:
    """Return `sqrt(a * b)`, which a function of a complex result gives on the right branch."""
    return apply(function, y) if y.is_complex else sqrt(a) * sqrt(b)


_define("exp", lambda y, x: y)
_define("expm1", lambda y, x: exp(x))
_define("exp2", lambda y, x: y * _LN2)
_define("log2", lambda y, x: 1 / _LN2 / x)
_define("log10", lambda y, x: 1 / _LN10 / x)
_define("log1p", lambda y, x: 1 / (1 + x))
_define("logaddexp", lambda y, a, b: (1 / (1 + exp(b - a)), 1 / (1 + exp(a - b))))
_define("logaddexp2", lambda y, a, b: tuple(1 / (1 + apply(np.exp2, d)) for d in (b - a, a - b)))
_define("sqrt", lambda y, x: 0.5 / y)
_define("cbrt", lambda y, x: 1 / (3 * y * y))
_define("hypot", lambda y, a, b: (times(a, 1 / y), times(b, 1 / y)))
_define("sin", lambda y, x: apply(np.cos, x))
_define("cos", lambda y, x: -apply(np.sin, x))
_define("tan", lambda y, x: 1 + y * y)
_define("sinh", lambda y, x: apply(np.cosh, x))
_define("cosh", lambda y, x: apply(np.sinh, x))
_define("tanh", lambda y, x: 1 - y * y)
_define("asin", lambda y, x: 1 / _side(np.cos, y, 1 - x, 1 + x))
_define("acos", lambda y, x: -1 / _side(np.sin, y, 1 - x, 1 + x))
_define("atan", lambda y, x: 1 / (1 + x * x))
_define("asinh", lambda y, x: 1 / apply(np.cosh, y))
_define("acosh", lambda y, x: 1 / _side(np.sinh, y, x - 1, x + 1))
_define("atanh", lambda y, x: 1 / ((1 - x) * (1 + x)))
_define("erf", lambda y, x: exp(-x * x) * (2 / math.sqrt(math.pi)))
_define("erfc", lambda y, x: exp(-x * x) * (-2 / math.sqrt(math.pi)))


@_partials("log")
def _log(y: Term, x: Term, base: Term | None = None) -> Partial:
    if base is None:
        return 1 / x
    scale = 1 / log(apply(complex, base) if y.is_complex else base)
    return scale / x, -y * scale / base


@_partials("atan2")
def _atan2(y: Term, a: Term, b: Term) -> Partial:
    inverse = 1 / apply(np.hypot, a, b)
    return times(times(b, inverse), inverse), times(times(-a, inverse), inverse)


@_partials("sinc")
def _sinc(y: Term, x: Term) -> Partial:
    angle, series = x * math.pi, 0
    for k in range(_SINC_TERMS, 0, -1):
        series = angle * angle * series + (-1) ** k * 2 * k / math.factorial(2 * k + 1)  # type: ignore[assignment]
    is_near = apply(abs, angle) < 0.5
    return where(is_near, angle * series * math.pi, (apply(np.cos, angle) - y) / x)


# ---- The parts of a complex number ----


def _absolute(y: Term, x: Term) -> Partial:
    return times(apply(np.conjugate, x), 1 / y) if x.is_complex else apply(np.sign, x)


def _phase(y: Term, x: Term) -> Partial:
    return -1j / x if x.is_complex else 0


_define("abs absolute fabs", _absolute)
_define("phase angle", _phase)
_define("polar", lambda y, x: (_absolute(y[0], x), _phase(y[1], x)))
_define("rect", lambda y, length, angle: (apply(cmath.rect, 1, angle), y * 1j))
_define("complex", lambda y, *parts: (1, 1j))
_define("imag", lambda y, x: (lambda t: apply(np.imag, t)) if x.is_complex else 0)
_define("conjugate", lambda y, x: lambda t: apply(np.conjugate, t))

# ---- Conversions, which Numba types itself unless it meets a dual ----

for _code in "?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8", "c8", "c16":
    _dtype = np.dtype(_code)
    for _name in _dtype.type, from_dtype(_dtype), *[bool] * (_code == "?"):
        OWN_RULES[_name] = Rule(functools.partial(arithmetic.convert, dtype=_dtype))
        PARTIALS[_name] = PARTIALS[float]
PARTIALS[FLOAT16.type] = PARTIALS[BFLOAT16.type] = PARTIALS[float]
PARTIALS[no_duals] = PARTIALS[round]
OWN_RULES[operator.not_] = RULES[np.logical_not]
