"""The rules of docs/semantics.md, written from that page and sharing no code with the package.

Integers are Python's own, and wrap once the exact result is known. Floats are NumPy's scalars.
Each operation takes the operands' dtypes, and returns the result's dtype with a function of their
values, or None if the page does not allow those dtypes.
"""

import math
import operator

import numpy as np

B, I8, U4, U8, F4, F8, C8, C16 = map(np.dtype, "? i8 u4 u8 f4 f8 c8 c16".split())  # noqa: SIM905


class Unspecified(Exception):
    """The rules leave this value open."""


def is_whole(*dtypes):
    return all(dtype.kind in "biu" for dtype in dtypes)


def convert(value, dtype):
    if dtype == B:
        return bool(value != 0)
    if dtype.kind not in "iu":
        return np.array(value).astype(dtype)[()]
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    if isinstance(value, int):
        return (value - low) % (high - low + 1) + low
    if math.isnan(value):
        return 0
    return min(max(int(min(max(float(value), -1e30), 1e30)), low), high)


def join(*dtypes):
    return U8 if is_whole(*dtypes) and U8 in dtypes else np.result_type(*dtypes)


def arithmetic(*dtypes):
    return join(*dtypes) if not is_whole(*dtypes) else U8 if U8 in dtypes else I8


def _floating(*dtypes):
    return F8 if is_whole(*dtypes) else join(*dtypes)


def _in(dtype, function, result=None):
    """Compute on operands of a float dtype, or exactly on integers, and convert the result."""

    def compute(*values):
        operands = map(int, values) if is_whole(dtype) else (convert(x, dtype) for x in values)
        return convert(function(*operands), result or dtype)

    return result or dtype, compute


def _real(*dtypes):
    return all(dtype.kind != "c" for dtype in dtypes)


def _product(a, b):
    if isinstance(a, np.complexfloating):
        return complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)
    return a * b


def _division(exact, of_floats):
    def rule(a, b):
        if is_whole(a, b):
            return _in(arithmetic(a, b), lambda x, y: exact(x, y) if y else 0)
        return _in(join(a, b), of_floats) if _real(a, b) else None

    return rule


def _power(x, y):
    if y < 0:
        raise ValueError("Integers to negative integer powers are not allowed.")
    return pow(x, y, 2**64)


def _bitwise(function):
    def rule(a, b):
        if is_whole(a, b):
            return _in(a if a == b and a in (B, U4) else arithmetic(a, b), function)

    return rule


def _left_shift(a, b):
    if is_whole(a, b):
        return _in(U8 if a == U4 else arithmetic(a, b), lambda x, n: x << n if 0 <= n < 64 else 0)


def _right_shift(a, b):
    if is_whole(a, b):
        return _in(a if a == U4 else arithmetic(a), lambda x, n: x >> (n if 0 <= n < 64 else 64))


def _comparison(function):
    def rule(a, b):
        if _real(a, b) or function in (operator.eq, operator.ne):
            return _in(join(a, b), function, B)

    return rule


def _choice(function):
    return lambda *dtypes: _in(join(*dtypes), function) if _real(*dtypes) else None


def _maximum(a, b):
    return a if a > b or a != a else b


def _minimum(a, b):
    return a if a < b or a != a else b


def _clip(x, low, high):
    if _real(x, low, high):
        first, larger = _in(join(x, low), _maximum)
        second, smaller = _in(join(first, high), _minimum)
        return second, lambda x, low, high: smaller(larger(x, low), high)


def _copysign(a, b):
    if b != b:
        raise Unspecified
    return np.copysign(a, b)


def _of_floats(function, result=None):
    return lambda *dtypes: _in(_floating(*dtypes), function, result) if _real(*dtypes) else None


def _int(a):
    def signed(x):
        if x >= 2**63:
            raise OverflowError
        return x

    if is_whole(a):
        return _in(I8, signed)
    return _in(a, np.trunc, I8) if _real(a) else None


def _to_int(function):
    def rounded(x):
        if not abs(x) < 2**63:
            raise Unspecified  # it depends on how the result is used
        return function(x)

    def rule(a):
        if is_whole(a):
            return _in(arithmetic(a), operator.pos)
        return _in(a, rounded, I8) if _real(a) else None

    return rule


def _rounding(function):
    return lambda a: _in(a, operator.pos if is_whole(a) else function) if _real(a) else None


def _cast(dtype):
    return lambda a: (dtype, lambda x: convert(x, dtype)) if _real(a) or dtype.kind == "c" else None


# Each form of source text, with its rule. A float32 among the operands narrows the others in these.
MIXING = {
    "({} + {})": lambda a, b: _in(arithmetic(a, b), operator.add),
    "({} - {})": lambda a, b: _in(arithmetic(a, b), operator.sub),
    "({} * {})": lambda a, b: _in(U8 if a == b == U4 else arithmetic(a, b), _product),
    "({} / {})": _of_floats(operator.truediv),
    "({} // {})": _division(operator.floordiv, np.floor_divide),
    "({} % {})": _division(operator.mod, np.remainder),
    "np.fmod({}, {})": _division(lambda x, y: abs(x) % abs(y) * (-1 if x < 0 else 1), np.fmod),
    "({} ** {})": lambda a, b: _in(arithmetic(a, b), _power) if is_whole(a, b) else None,
    "({} < {})": _comparison(operator.lt),
    "({} <= {})": _comparison(operator.le),
    "({} > {})": _comparison(operator.gt),
    "({} >= {})": _comparison(operator.ge),
    "({} == {})": _comparison(operator.eq),
    "({} != {})": _comparison(operator.ne),
    "max({}, {})": _choice(max),
    "min({}, {})": _choice(min),
    "max({}, {}, {})": _choice(max),
    "np.maximum({}, {})": _choice(_maximum),
    "np.minimum({}, {})": _choice(_minimum),
    "np.clip({}, {}, {})": _clip,
    "math.copysign({}, {})": _of_floats(_copysign),
}
MIXING["divmod({}, {})[0]"] = MIXING["np.floor_divide({}, {})"] = MIXING["({} // {})"]
MIXING["divmod({}, {})[1]"] = MIXING["np.mod({}, {})"] = MIXING["({} % {})"]
PLAIN = {
    "({} & {})": _bitwise(operator.and_),
    "({} | {})": _bitwise(operator.or_),
    "({} ^ {})": _bitwise(operator.xor),
    "({} << {})": _left_shift,
    "({} >> {})": _right_shift,
    "(-{})": lambda a: _in(arithmetic(a), operator.neg),
    "(~{})": lambda a: _in(I8 if a.kind == "i" else a, operator.invert) if a.kind in "iu" else None,
    "(not {})": lambda a: (B, lambda x: not x != 0),  # noqa: SIM202
    "abs({})": lambda a: _in(I8 if a.kind == "i" else a, abs) if _real(a) else None,
    "int({})": _int,
    "round({})": _to_int(np.rint),
    "math.floor({})": _to_int(np.floor),
    "math.ceil({})": _to_int(np.ceil),
    "math.trunc({})": _to_int(np.trunc),
    "np.floor({})": _rounding(np.floor),
    "np.round({})": _rounding(np.rint),
    "float({})": _of_floats(operator.pos),
    "math.sqrt({})": _of_floats(np.sqrt),
    "np.sqrt({})": _of_floats(np.sqrt),
    "math.isnan({})": _of_floats(np.isnan, B),
    "np.isfinite({})": _of_floats(np.isfinite, B),
    "np.sign({})": lambda a: (
        _in(arithmetic(a), lambda x: x if x != x else int(x > 0) - int(x < 0))
        if a.kind in "iuf"
        else None
    ),
    "({}).imag": lambda a: (np.finfo(a).dtype, np.imag) if a.kind == "c" else None,
    "np.real({})": lambda a: (np.finfo(a).dtype, np.real) if a.kind == "c" else None,
}
CASTS = {
    f"np.{dtype.name}({{}})": _cast(dtype)
    for dtype in map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f4 f8 c8 c16".split())  # noqa: SIM905
}


def _approximate(function, takes_complex=False):
    """The backends round these in their own ways, so a body may only return them."""

    def rule(*dtypes):
        dtype = _floating(*dtypes)

        def compute(*values):
            wide = [convert(convert(x, dtype), join(dtype, F8)) for x in values]
            if dtype.kind == "c" and not all(0.01 < abs(z) < 5 and z.imag for z in wide):
                raise Unspecified
            return convert(function(*wide), dtype)

        return (dtype, compute) if takes_complex or _real(dtype) else None

    return rule


APPROXIMATE = {
    **{f"math.{f}({{}})": _approximate(getattr(np, f)) for f in ("exp", "log", "tanh", "cbrt")},
    **{f"np.{f}({{}})": _approximate(getattr(np, f)) for f in ("log1p", "arctan", "exp2")},
    **{f"np.{f}({{}})": _approximate(getattr(np, f), True) for f in ("exp", "sin", "sqrt")},
    "math.atan2({}, {})": _approximate(np.arctan2),
    "np.hypot({}, {})": _approximate(np.hypot),
    "math.pow({}, {})": _approximate(lambda x, y: np.float_power(x, y)),
    "np.divide({}, {})": _approximate(np.divide, True),
    **{
        f"({{}} ** {n})": lambda a, n=n: (
            None if is_whole(a) else _approximate(lambda x: x**n, True)(a)
        )
        for n in (2, 3, -2)
    },
}
