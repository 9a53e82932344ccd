"""`cuda.libdevice`, written from the definitions in NVIDIA's "libdevice User's Guide".

Numba gives each function's types. The fast and the approximate ones are computed in full.
"""

import functools
import importlib
import math
import operator
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np
from numba.core import types
from numba.np.numpy_support import as_dtype

from ....compiler.aliases import NumbaType
from .arithmetic import converter, is_real, to_integer
from .callees import Intrinsic
from .rounding import TO_WHOLE, fused, rounded

Rule = Callable[..., Any]
_CTYPES = {"double": "f8", "float": "f4", "int": "i4", "uint": "u4", "ll": "i8", "ull": "u8"}
_ARITHMETIC: dict[str, Rule] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul")},
    "div": operator.truediv,
    "rcp": lambda x: 1 / x,
}
_IN_NUMPY = {
    *("cos", "cosh", "sin", "sinh", "tan", "tanh", "cbrt", "sqrt", "exp", "exp2", "expm1", "fabs"),
    *("log", "log10", "log1p", "log2", "ceil", "floor", "trunc", "rint", "copysign", "hypot"),
    *("fmax", "fmin", "fmod", "modf", "frexp", "ldexp", "isnan", "isinf", "isfinite", "signbit"),
}
_IN_SCIPY = {
    **{x: x for x in ("erf", "erfc", "erfcinv", "erfcx", "erfinv", "j0", "j1", "y0", "y1", "yn")},
    **{"jn": "jv", "lgamma": "gammaln", "tgamma": "gamma", "normcdf": "ndtr"},
    "normcdfinv": "ndtri",
}


def _sinpi(x: np.float64) -> np.float64:
    whole = np.rint(x)
    if x - whole == 0:
        return np.copysign(0, x)
    return np.sin(np.pi * (x - whole)) * (1 - 2 * (whole % 2))


def _cospi(x: np.float64) -> np.float64:
    whole = np.rint(x)
    return np.sin(np.pi * (0.5 - abs(x - whole))) * (1 - 2 * (whole % 2)) + 0.0


def _round(x: np.float64) -> np.float64:
    """Round a tie away from zero."""
    whole = np.trunc(x)
    return whole + np.sign(x) if abs(x - whole) >= 0.5 else whole


def remainder(x: float, y: float) -> float:
    return math.remainder(x, y) if y and math.isfinite(x) else math.nan


def _remquo(x: float, y: float) -> tuple[float, int]:
    """The quotient keeps its sign and its three lowest bits."""
    if not (math.isfinite(x) and math.isfinite(y) and y):
        return remainder(x, y), 0
    quotient = round(Fraction(x) / Fraction(y))
    return remainder(x, y), abs(quotient) % 8 * (-1 if quotient < 0 else 1)


def _logb(x: np.float64) -> float:
    return math.frexp(x)[1] - 1 if x and math.isfinite(x) else np.log(abs(x))


_OF_FLOATS: dict[str, Rule] = {
    **{name: getattr(np, name) for name in _IN_NUMPY},
    **{f"a{x}": getattr(np, f"arc{x}") for x in ("cos", "cosh", "sin", "sinh", "tan", "tanh")},
    **dict.fromkeys(("pow", "powi"), np.power),
    **dict.fromkeys(("nearbyint", "llrint"), np.rint),
    **dict.fromkeys(("round", "llround"), _round),
    **{"atan2": np.arctan2, "scalbn": np.ldexp, "fdivide": np.divide, "finite": np.isfinite},
    **{"sinpi": _sinpi, "cospi": _cospi, "remainder": remainder, "remquo": _remquo, "logb": _logb},
    "ilogb": lambda x: _logb(x) if x == x else -math.inf,
    "exp10": lambda x: np.power(10.0, x),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "rcbrt": lambda x: 1 / np.cbrt(x),
    "fdim": lambda x, y: 0 if x <= y else x - y,
    "saturate": lambda x: min(x, 1) if x > 0 else 0,
    "sincos": lambda x: (np.sin(x), np.cos(x)),
    "sincospi": lambda x: (_sinpi(x), _cospi(x)),
}


def _signed(x: int, bits: int) -> int:
    return (x + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


def _byte_perm(x: int, y: int, selector: int) -> int:
    both = (y % 2**32) << 32 | x % 2**32
    return sum((both >> 8 * (selector >> 4 * k & 7) & 0xFF) << 8 * k for k in range(4))


# These take the width in bits, and then Python's integers. A name with a u in front is unsigned.
_OF_INTEGERS: dict[str, Rule] = {
    "abs": lambda n, x: abs(x),
    "max": lambda n, x, y: max(x, y),
    "min": lambda n, x, y: min(x, y),
    "brev": lambda n, x: int(f"{x % 2**n:0{n}b}"[::-1], 2),
    "clz": lambda n, x: n - (x % 2**n).bit_length(),
    "ffs": lambda n, x: (x & -x).bit_length(),
    "popc": lambda n, x: (x % 2**n).bit_count(),
    "hadd": lambda n, x, y: x + y >> 1,
    "rhadd": lambda n, x, y: x + y + 1 >> 1,
    "mulhi": lambda n, x, y: x * y >> n,
    "mul24": lambda n, x, y: _signed(x, 24) * _signed(y, 24),
    "umul24": lambda n, x, y: x % 2**24 * (y % 2**24),
    "sad": lambda n, x, y, z: abs(x - y) + z,
    "byte_perm": lambda n, *args: _byte_perm(*args),
}
_OF_BITS: dict[str, Rule] = {
    "double_as_longlong": lambda x: x.view(np.int64),
    "longlong_as_double": lambda x: x.view(np.float64),
    "float_as_int": lambda x: x.view(np.int32),
    "int_as_float": lambda x: x.view(np.float32),
    "double2hiint": lambda x: x.view(np.int64) >> 32,
    "double2loint": lambda x: x.view(np.int64),
    "hiloint2double": lambda hi, lo: (np.int64(hi) << 32 | np.uint32(lo)).view(np.float64),
    "float2half_rn": lambda x: np.float16(x).view(np.int16),
    "half2float": lambda x: x.view(np.float16),
    "nextafter": np.nextafter,
    "nextafterf": np.nextafter,
    "frsqrt_rn": lambda x: 1 / np.sqrt(np.float64(x)),
}


def conversion(source: np.dtype, target: np.dtype, mode: str) -> Rule:
    """Return a conversion between two dtypes, which rounds as "rn", "rz", "ru" or "rd" says."""
    if target.kind in "iu":
        return lambda x: to_integer(TO_WHOLE[mode](x), target)

    def run(x: np.generic) -> np.generic:
        exact = int(x.astype(source)) if source.kind in "iu" else float(x)  # type: ignore[arg-type]
        return rounded(Fraction(exact), target, mode) if exact and math.isfinite(exact) else x

    return run


def _directed(name: str, dtype: np.dtype, mode: str) -> Rule:
    """Return an operation whose exact result is rounded once."""

    def run(*args: np.generic) -> Any:
        rough = np.sqrt(args[0]) if name == "sqrt" else _ARITHMETIC[name](*args)
        numbers = [float(x) for x in args]  # type: ignore[arg-type]
        if not all(map(math.isfinite, numbers)) or rough != rough or not numbers[-1]:
            return rough
        exact = [Fraction(x) for x in numbers]
        if name == "sqrt":  # an odd last bit stands for all that follow it
            root = math.isqrt(scaled := int(exact[0] * 4**1200))
            return rounded(Fraction(2 * root + (root * root != scaled), 2**1201), dtype, mode)
        if result := _ARITHMETIC[name](*exact):
            return rounded(result, dtype, mode)
        return -0.0 if mode == "rd" and name in ("add", "sub") else rough

    return run


def _integer_rule(name: str, bits: int) -> Rule | None:
    name = name.replace("ll", "").replace("64", "")
    rule = _OF_INTEGERS.get(name) or _OF_INTEGERS.get(name.removeprefix("u"))

    def run(*args: np.integer) -> np.uint64:
        numbers = [int(x) % 2**bits if name[0] == "u" else int(x) for x in args]
        return np.uint64(rule(bits, *numbers) % 2**64)  # type: ignore[misc]

    return rule and run


def _rule(name: str, first: np.dtype) -> Rule | None:
    if name in _OF_BITS:
        return _OF_BITS[name]
    if found := re.fullmatch(r"([a-z]+)2([a-z]+)_(r.)", name):
        return conversion(np.dtype(_CTYPES[found[1]]), np.dtype(_CTYPES[found[2]]), found[3])
    if found := re.fullmatch(r"fmaf?(?:_(r.))?", name):
        return functools.partial(fused, dtype=first, mode=found[1] or "rn")
    if found := re.fullmatch(r"[df]([a-z]+)_(r.)", name):
        return _directed(found[1], first, found[2])
    for stem in (name := name.removeprefix("fast_")), re.sub("[df]$", "", name):
        if stem in _IN_SCIPY or stem in _OF_FLOATS:
            special = stem in _IN_SCIPY and importlib.import_module("scipy.special")
            rule = getattr(special, _IN_SCIPY[stem]) if special else _OF_FLOATS[stem]
            return lambda *args: rule(*(np.float64(x) if x.dtype.kind == "f" else x for x in args))
    return _integer_rule(name, 8 * first.itemsize)


@functools.cache
def libdevice_function(name: str) -> Intrinsic | None:
    table = importlib.import_module("numba.cuda.libdevicefuncs").functions
    if f"__nv_{name}" not in table:
        return None
    returned, parameters = table[f"__nv_{name}"]
    kinds = [x.ty for x in parameters if not x.is_ptr]
    results = [returned] * (returned != types.void) + [x.ty for x in parameters if x.is_ptr]
    if (rule := _rule(name, as_dtype(kinds[0]))) is None:
        return None
    converters = list(map(converter, kinds))

    def result(*given: NumbaType) -> NumbaType:
        if all(map(is_real, given)) and len(given) == len(kinds):
            return types.Tuple(results) if results[1:] else results[0]
        return None

    intrinsic = Intrinsic(result, lambda *args: rule(*map(operator.call, converters, args)))
    intrinsic.name = f"cuda.libdevice.{name}"
    return intrinsic
