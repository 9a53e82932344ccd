"""Conversions, operators and Python's functions of numbers, as a GPU computes them."""

import enum
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numba.core import types
from numba.core.typeconv import Conversion
from numba.np.numpy_support import as_dtype

from ....compiler.aliases import NumbaContext, NumbaType, Signature
from ....compiler.body import interpreter
from ....compiler.body.calls import dtype_of, is_rest
from ....compiler.body.interpreter import Step
from ....compiler.compilers import HAS_GPU_COMPILER, cuda
from ....compiler.primitives.conversion import BFLOAT16, FLOAT16
from ....compiler.rules.scalars import Interpreted, on_the_cpu
from ..threads import Thrown

DIVISIONS = {
    *(operator.truediv, operator.floordiv, operator.mod, divmod),
    *(operator.itruediv, operator.ifloordiv, operator.imod),
}
# Python computes these in float64, within a rounding or so, and raises at their poles.
_PYTHONS: dict[Step, Step] = {
    getattr(math, name): getattr(np, name.replace("a", "arc", 1) if name[0] == "a" else name)
    for name in (
        *("sqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "fabs", "copysign"),
        *("sin", "cos", "tan", "sinh", "cosh", "tanh", "hypot", "isnan", "isinf", "isfinite"),
        *("asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh"),
    )
} | {math.pow: np.power}


class _Bfloat16(types.Number):
    """Stands in for numba-cuda's type, where that is missing."""

    bitwidth = 16

    def can_convert_to(self, context: NumbaContext, other: NumbaType) -> Conversion | None:
        is_single = other == types.float32
        return Conversion.safe if is_single else context.can_convert(types.float32, other)

    def can_convert_from(self, context: NumbaContext, other: NumbaType) -> Conversion | None:
        return Conversion.unsafe if is_real(other) else None

    def unify(self, context: NumbaContext, other: NumbaType) -> NumbaType:
        return context.unify_pairs(types.float32, other)


BRAIN_FLOAT = cuda.types.bfloat16 if HAS_GPU_COMPILER else _Bfloat16("__nv_bfloat16")
HALVES = {types.float16: FLOAT16, BRAIN_FLOAT: BFLOAT16}


def is_real(kind: NumbaType) -> bool:
    return isinstance(kind, types.Integer | types.Float | types.Boolean) or kind == BRAIN_FLOAT


def unchanged(x: Interpreted) -> Interpreted:
    return x


def number_dtype(kind: NumbaType) -> np.dtype | None:
    """Return the dtype in which the simulator holds a number of this type, or None."""
    return HALVES[kind] if kind in HALVES else dtype_of(kind)


def to_integer(x: Interpreted, dtype: np.dtype) -> np.generic:
    """Convert a float as PTX's `cvt.rzi` does, which saturates. It has no form for one byte."""
    bounds = np.iinfo(f"{dtype.kind}{max(dtype.itemsize, 2)}")
    if x != x:
        is_wide = dtype.itemsize == 8 or np.asarray(x).itemsize == 8
        whole = is_wide << (bounds.bits - 1)
    else:
        whole = int(max(bounds.min, min(float(x), bounds.max)))
    return np.uint64(whole % 2**64).astype(dtype)


@functools.cache
def _number_converter(dtype: np.dtype) -> Step:
    scalar, is_integer = dtype.type, dtype.kind in "iu"
    plain = {int, bool, np.bool_, *(np.dtype(code).type for code in np.typecodes["AllInteger"])}
    plain |= set() if is_integer else {float, np.float16, np.float32, np.float64}

    def convert(x: Interpreted) -> Any:
        if (cls := type(x)) is scalar or x is None:
            return x
        if cls is BFLOAT16.type:
            return convert(np.float32(x))
        try:
            if cls in plain:
                return scalar(x)
            if is_integer and isinstance(x, float | np.floating):
                return scalar(int(x))
        except (OverflowError, ValueError):
            if isinstance(x, float | np.floating):
                return to_integer(x, dtype)
        return np.asarray(x.value if isinstance(x, enum.Enum) else x).astype(dtype)[()]

    return convert


def _leaf_converter(kind: NumbaType) -> Step:
    """Unlike a body, a plain kernel computes in the half types, and has dates."""
    if kind.name.startswith(("datetime64[", "timedelta64[")):
        return lambda x: np.asarray(x).astype(as_dtype(kind))[()]
    dtype = number_dtype(kind)
    return unchanged if dtype is None else _number_converter(dtype)


@functools.lru_cache(maxsize=1024)
def converter(kind: NumbaType) -> Step:
    return interpreter.converter(kind, _leaf_converter)


def converting(function: Step, kinds: Any) -> Step:
    """Return a function that gives its arguments these types first."""
    converters = list(map(converter, kinds))
    return lambda *args: function(*map(operator.call, converters, args))


def operand_types(function: Step, signature: Signature) -> list[NumbaType]:
    """Numba converts the operands of arithmetic to the type of the result, and NumPy does not."""
    kinds, result = list(signature.args), signature.return_type
    is_arithmetic = all(dtype_of(x) is not None for x in kinds) and isinstance(result, types.Number)
    if function in (operator.pow, operator.ipow, pow) or not is_arithmetic:
        return kinds
    return [result] * len(kinds)


def _any_power(base: Interpreted, exponent: Interpreted) -> Interpreted:
    try:
        return on_the_cpu(operator.pow)(base, exponent)
    except ZeroDivisionError:  # The CPU's negative power of zero raises, and a GPU's is infinite.
        return 1 / base**-exponent


def power_for(signature: Signature) -> Step:
    """Return `**` for two types. A small whole exponent multiplies, as in compiled code."""
    one = (convert := converter(signature.return_type))(1)

    def by_squaring(base: Interpreted, exponent: Interpreted) -> Interpreted:
        if not 0 <= (count := int(exponent)) <= 64:
            return _any_power(base, exponent)
        result, base = one, convert(base)
        while count:
            if count & 1:
                result = result * base
            if count := count >> 1:
                base = base * base
        return result

    if all(isinstance(kind, types.Float) for kind in signature.args):
        return _pythons(math.pow)
    return by_squaring if isinstance(signature.args[1], types.Integer) else _any_power


def refusing_zero(divide: Step) -> Step:
    """Give a division Python's error, which Numba keeps in a function with `debug=True`."""

    def checked(a: Interpreted, b: Interpreted) -> Interpreted:
        if isinstance(b, np.generic) and b == 0:
            raise Thrown(ZeroDivisionError("division by zero"))
        return divide(a, b)

    return checked


def _round(x: Interpreted, digits: Interpreted = None) -> Interpreted:
    """Round to the nearest even. With digits, a GPU scales even a float32 in float64."""
    if digits is None:
        return np.rint(x) if isinstance(x, np.floating) else x
    return on_the_cpu(round)(np.float64(x), digits)


def _pythons(function: Callable[..., float]) -> Step:
    def run(*args: Interpreted) -> Interpreted:
        try:
            return function(*args)
        except (ValueError, OverflowError):
            return _PYTHONS[function](*map(np.float64, args))

    return run


def _extreme(function: Step, result: NumbaType) -> Step:
    """Of two floats, a GPU's `max` and `min` skip a NaN."""
    convert, is_beyond = converter(result), operator.gt if function is max else operator.lt

    def run(a: Interpreted, b: Interpreted) -> Interpreted:
        a, b = convert(a), convert(b)
        return b if is_beyond(b, a) or a != a else a

    return run


def function_of_numbers(function: Step, signature: Signature) -> Step:
    """Return the GPU's form of a function of Numba's, which takes and returns numbers."""
    kinds = [y for x in signature.args for y in (x if is_rest(x) else [x])]
    result = signature.return_type
    are_real = all(map(is_real, kinds))
    if function is pow and len(kinds) == 2:
        return converting(power_for(signature), kinds)
    if are_real and function in (max, min) and len(kinds) == 2:
        return _extreme(function, result)
    if are_real and function in _PYTHONS:
        return _pythons(function)
    if are_real and (function is abs or (function is round and isinstance(kinds[0], types.Float))):
        return abs if function is abs else _round
    compiled = on_the_cpu(function)
    return lambda *args: compiled(
        *(np.float32(x) if type(x) in (np.float16, BFLOAT16.type) else x for x in args)
    )
