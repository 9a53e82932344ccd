"""The meaning of Python's operators and conversions, written once for all three targets.

A rule raises `TypeError` for dtypes that it does not take.
"""

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

from .scalars import (
    BOOL,
    COMPLEX64,
    FLOAT32,
    FLOAT64,
    INT64,
    UINT32,
    UINT64,
    Scalar,
    Scalars,
    cast,
    constant,
    from_parts,
    libm,
    literal,
    repeat,
    require,
    select,
    select_exactly,
    when,
)

Binary = Callable[[Scalar, Scalar], Scalar]

_LONGEST_PRODUCT = 1 << 16  # a float to a larger integer power uses `pow`
_LONGEST_COMPLEX_PRODUCT = 100  # as in NumPy, for a whole exponent that is not of an integer type

# ---- Types ----


def is_integer(*xs: Scalar) -> bool:
    return all(x.dtype.kind in "biu" for x in xs)


def takes(kinds: str, *xs: Scalar) -> None:
    if any(x.dtype.kind not in kinds for x in xs):
        raise TypeError


@functools.cache
def join(*dtypes: np.dtype) -> np.dtype:
    """Return the dtype of a value that may be of any of these: NumPy's, but integers stay so."""
    are_integers = all(dtype.kind in "biu" for dtype in dtypes)
    return UINT64 if are_integers and UINT64 in dtypes else np.result_type(*dtypes)


def joined(*xs: Scalar) -> list[Scalar]:
    dtype = join(*(x.dtype for x in xs))
    return [cast(x, dtype) for x in xs]


def promoted(*xs: Scalar) -> list[Scalar]:
    """Convert operands to the dtype of their arithmetic, which for integers has 64 bits."""
    dtype = join(*(x.dtype for x in xs))
    return [cast(x, INT64 if dtype.kind in "biu" and dtype != UINT64 else dtype) for x in xs]


def inexact(*xs: Scalar) -> list[Scalar]:
    """Convert operands to their common float or complex dtype, which for integers is float64."""
    return [cast(x, FLOAT64) for x in xs] if is_integer(*xs) else joined(*xs)


def narrowed(*xs: Scalar) -> Scalars:
    """Convert all operands to single precision if one of them has it."""
    if not any(x.dtype in (FLOAT32, COMPLEX64) for x in xs):
        return xs
    return tuple(cast(x, COMPLEX64 if x.dtype.kind == "c" else FLOAT32) for x in xs)


def convert(x: Scalar, dtype: np.dtype) -> Scalar:
    """Convert a number. An integer wraps. A float stops at an integer's limits, and NaN is 0."""
    if dtype == BOOL:
        return not_equal(x, constant(0, x.dtype))
    if dtype.kind != "c":
        takes("biuf", x)
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return cast(x, dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    inside = select(x == x, cast(x, dtype), 0)
    return select(x >= float(high + 1), high, select(x <= float(low), low, inside))


# ---- Sums, products and quotients ----


def _by_parts(function: Binary) -> Binary:
    def rule(a: Scalar, b: Scalar) -> Scalar:
        a, b = promoted(a, b)
        if a.dtype.kind == "c":
            return from_parts(function(a.real, b.real), function(a.imag, b.imag))
        return function(a, b)

    return rule


add, subtract = _by_parts(operator.add), _by_parts(operator.sub)


def positive(x: Scalar) -> Scalar:
    return promoted(x)[0]


def negative(x: Scalar) -> Scalar:
    return from_parts(-x.real, -x.imag) if x.dtype.kind == "c" else -positive(x)


def absolute(x: Scalar) -> Scalar:
    if x.dtype.kind == "c":
        return libm("hypot", x.real, x.imag)
    return x if x.dtype.kind in "bu" else abs(positive(x))


def multiply(a: Scalar, b: Scalar) -> Scalar:
    if a.dtype == b.dtype == UINT32:  # int64 cannot hold the product
        a = cast(a, UINT64)
    a, b = promoted(a, b)
    if a.dtype.kind == "c":
        reals, imags, first, second = (
            a.real * b.real,
            a.imag * b.imag,
            a.real * b.imag,
            a.imag * b.real,
        )
        return from_parts(reals - imags, first + second)
    return a * b


def divide(a: Scalar, b: Scalar) -> Scalar:
    """Divide. Complex numbers go by Smith's method (Algorithm 116, CACM 5, 1962)."""
    a, b = inexact(a, b)
    if a.dtype.kind != "c":
        return a / b

    def by_real() -> Scalar:
        ratio = select(b.real == 0, 0, b.imag / b.real)
        scale = select(b.real == 0, 0, b.real + b.imag * ratio)
        real = select(b.real == 0, a.real, a.real + a.imag * ratio)
        imag = select(b.real == 0, a.imag, a.imag - a.real * ratio)
        return from_parts(real / scale, imag / scale)

    def by_imag() -> Scalar:
        ratio = b.real / b.imag
        scale = b.real * ratio + b.imag
        return from_parts((a.real * ratio + a.imag) / scale, (a.imag * ratio - a.real) / scale)

    return when(abs(b.real) >= abs(b.imag), by_real, by_imag)


def _is_negative(x: Scalar) -> Scalar:
    return x < 0 if x.dtype.kind == "i" else constant(False, BOOL)


def magnitude(x: Scalar) -> Scalar:
    """Return the absolute value of an integer as a uint64, which holds that of -2**63 too."""
    return select(_is_negative(x), -cast(x, UINT64), cast(x, UINT64))


def _mixes_signs(a: Scalar, b: Scalar) -> bool:
    return UINT64 in (a.dtype, b.dtype) and "i" in (a.dtype.kind, b.dtype.kind) and is_integer(a, b)


def floor_divmod(a: Scalar, b: Scalar) -> Scalars:
    """Return `a // b` and `a % b`: Python's values, or NumPy's for a divisor of zero."""
    takes("biuf", a, b)
    if _mixes_signs(a, b):
        size, quotient, rest = magnitude(b), *floor_divmod(magnitude(a), magnitude(b))
        differ = _is_negative(a) ^ _is_negative(b)
        steps_down = differ & (rest != 0)
        quotient, rest = quotient + cast(steps_down, UINT64), select(steps_down, size - rest, rest)
        return select(differ, -quotient, quotient), select(_is_negative(b), -rest, rest)
    a, b = promoted(a, b)
    if is_integer(a):
        return floor_divide(a, b), remainder(a, b)
    rest = libm("fmod", a, b)
    steps_down = (rest != 0) & ((b < 0) ^ (rest < 0))
    near = (a - rest) / b
    near = select(steps_down, near - 1, near)
    whole, zero = libm("floor", near), constant(0, a.dtype)
    whole = select(near - whole > 0.5, whole + 1, whole)
    quotient = select(b == 0, a / b, select(near == 0, libm("copysign", zero, a / b), whole))
    return quotient, select(
        rest == 0, libm("copysign", zero, b), select(steps_down, rest + b, rest)
    )


def floor_divide(a: Scalar, b: Scalar) -> Scalar:
    if _mixes_signs(a, b) or not is_integer(a, b):
        return floor_divmod(a, b)[0]
    a, b = promoted(a, b)
    if a.dtype == UINT64:
        return a // b
    overflows = (a == -(2**63)) & (b == -1)  # where Numba gives 0
    return a // b | select(overflows, a, 0)


def remainder(a: Scalar, b: Scalar) -> Scalar:
    if _mixes_signs(a, b) or not is_integer(a, b):
        return floor_divmod(a, b)[1]
    size, (a, b) = literal(b) or 0, promoted(a, b)
    if size <= 0 or a.dtype == UINT64:
        return a % b
    # In these forms the compiler sees the result's range, and drops the check of a table's index.
    if not size & (size - 1):
        return a & (size - 1)
    rest = cast(a % b, UINT64)
    return cast(select(rest < size - 1, rest, size - 1), INT64)


def fmod(a: Scalar, b: Scalar) -> Scalar:
    """Return the remainder that has the sign of `a`."""
    takes("biuf", a, b)
    if not is_integer(a, b):
        return libm("fmod", *joined(a, b))
    rest = magnitude(a) % magnitude(b)
    return cast(select(_is_negative(a), -rest, rest), promoted(a, b)[0].dtype)


# ---- Powers ----


def _by_squaring(base: Scalar, exponent: Scalar) -> Scalar:
    def step(total: Scalar, square: Scalar, left: Scalar) -> Scalars:
        total = select((left & 1) != 0, multiply(total, square), total)
        return total, multiply(square, square), left >> 1

    total = one = constant(1, base.dtype)
    if (known := literal(exponent)) is None:
        total = repeat(lambda *state: state[2] != 0, step, one, base, magnitude(exponent))[0]
    else:
        for bit in reversed(f"{abs(known):b}"):
            total, base = multiply(total, base) if bit == "1" else total, multiply(base, base)
    if is_integer(base) or (known or 0) > 0:
        return total
    return when(_is_negative(exponent), lambda: divide(one, total), lambda: total)


def _complex_power(a: Scalar, b: Scalar) -> Scalar:
    def polar() -> Scalar:
        size, angle = absolute(a), libm("atan2", a.imag, a.real)
        length = libm("pow", size, b.real) / libm("exp", angle * b.imag)
        phase = angle * b.real + select(b.imag == 0, 0, b.imag * libm("log", size))
        of_zero = select(b.real > 0, constant(0, size.dtype), math.nan)
        parts = (select(size == 0, of_zero, length * libm(f, phase)) for f in ("cos", "sin"))
        return from_parts(*parts)

    is_small = (b.imag == 0) & (abs(b.real) <= _LONGEST_COMPLEX_PRODUCT)
    is_whole = is_small & (libm("floor", b.real) == b.real)
    return when(is_whole, lambda: _by_squaring(a, cast(b.real, INT64)), polar)


def power(a: Scalar, b: Scalar) -> Scalar:
    if is_integer(a, b):
        if b.dtype.kind == "i":
            require(b >= 0, ValueError, "Integers to negative integer powers are not allowed.")
        return _by_squaring(promoted(a, b)[0], b)
    if is_integer(b):
        if abs(literal(b) or math.inf) <= _LONGEST_PRODUCT:
            return _by_squaring(a, b)
        is_short = magnitude(b) <= _LONGEST_PRODUCT
        return when(is_short, lambda: _by_squaring(a, b), lambda: power(a, cast(b, a.dtype)))
    a, b = joined(a, b)
    return _complex_power(a, b) if a.dtype.kind == "c" else libm("pow", a, b)


# ---- Bits ----


def _bitwise(function: Binary) -> Binary:
    def rule(a: Scalar, b: Scalar) -> Scalar:
        takes("biu", a, b)
        keeps_dtype = a.dtype == b.dtype and a.dtype in (BOOL, UINT32)
        return function(a, b) if keeps_dtype else function(*promoted(a, b))

    return rule


bitwise_and, bitwise_or, bitwise_xor = map(_bitwise, (operator.and_, operator.or_, operator.xor))


def invert(x: Scalar) -> Scalar:
    takes("biu", x)
    return ~positive(x) if x.dtype.kind == "i" else ~x


def left_shift(a: Scalar, count: Scalar) -> Scalar:
    """Shift left. A negative count acts as one of 64 or more, as in NumPy."""
    takes("biu", a, count)
    a, count = cast(a, UINT64) if a.dtype == UINT32 else promoted(a, count)[0], cast(count, UINT64)
    return select(count < 64, a << cast(count & 63, a.dtype), 0)


def right_shift(a: Scalar, count: Scalar) -> Scalar:
    takes("biu", a, count)
    wide, count = positive(a), cast(count, UINT64)
    shifted = wide >> cast(select(count < 64, count, 63), wide.dtype)
    if wide.dtype == UINT64:
        return select(count < 64, shifted, 0)
    return cast(shifted, UINT32) if a.dtype == UINT32 else shifted


# ---- Comparisons ----


def _comparison(function: Binary) -> Binary:
    def rule(a: Scalar, b: Scalar) -> Scalar:
        if isinstance(a, tuple):  # the first pair that differs decides
            result = constant(function(len(a), len(b)), BOOL)
            for x, y in reversed(list(zip(a, b, strict=False))):
                result = select(equal(x, y), result, rule(x, y))
            return result
        x, y = joined(a, b)
        if x.dtype.kind == "c":
            if function not in (operator.eq, operator.ne):
                raise TypeError
            is_same = (x.real == y.real) & (x.imag == y.imag)
            return is_same if function is operator.eq else ~is_same
        if not _mixes_signs(a, b):
            return function(x, y)
        if a.dtype == UINT64:
            return select(b < 0, function(1, 0), function(x, y))
        return select(a < 0, function(0, 1), function(x, y))

    return rule


less, less_equal, equal = map(_comparison, (operator.lt, operator.le, operator.eq))
greater, greater_equal, not_equal = map(_comparison, (operator.gt, operator.ge, operator.ne))


def where(condition: Scalar, a: Scalar, b: Scalar) -> Scalar:
    return select_exactly(convert(condition, BOOL), *joined(a, b))


def _extreme(beats: Binary) -> Callable[..., Scalar]:
    def rule(first: Scalar, *others: Scalar) -> Scalar:
        """Python's rule: the first stays unless a later one compares beyond it."""
        if isinstance(first, tuple) == bool(others):
            raise TypeError
        items = (first, *others) if others else first
        if not is_integer(*items):
            items = joined(*items)
        return functools.reduce(lambda best, x: where(beats(x, best), x, best), items)

    return rule


largest, smallest = _extreme(greater), _extreme(less)
