"""`cuda.fp16` and `cuda.bf16`, written from the definitions in NVIDIA's CUDA Math API."""

import functools
import operator
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from numba.core import types
from numba.np.numpy_support import from_dtype

from ....compiler.aliases import NumbaType
from .arithmetic import HALVES, converter, is_real, number_dtype
from .callees import Intrinsic
from .libdevice import conversion
from .rounding import fused

Rule = Callable[..., Any]
_CTYPES = {
    **{"double": "f8", "float": "f4", "half": "f2", "char": "i1", "uchar": "u1"},
    **{"short": "i2", "ushort": "u2", "int": "i4", "uint": "u4", "ll": "i8", "ull": "u8"},
}
_COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"
# These compute in float64, where a sum or a product of two halves is exact.
_UNARY: dict[str, Rule] = {
    **{x: getattr(np, x) for x in ("abs", "ceil", "floor", "trunc", "rint", "sqrt", "sin", "cos")},
    **{x: getattr(np, x) for x in ("exp", "exp2", "log", "log2", "log10", "tanh")},
    **{"neg": operator.neg, "tanh_approx": np.tanh, "rcp": np.reciprocal},
    "exp10": lambda x: np.power(10.0, x),
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
_BINARY: dict[str, Rule] = {
    **{x: getattr(operator, x) for x in ("add", "sub", "mul")},
    **{"div": operator.truediv, "max": np.fmax, "min": np.fmin},
    **{"max_nan": np.maximum, "min_nan": np.minimum},
}
_ENDINGS: dict[str, Rule] = {
    "_rn": lambda x: x,
    "_sat": lambda x: min(x, 1) if x > 0 else 0,
    "_relu": lambda x: 0 if x < 0 else x,
}


def _of_halves(name: str, own: NumbaType) -> tuple[int, NumbaType, Rule] | None:
    """Return the number of arguments, the result's type and the rule, for a name after its h."""
    if name in _UNARY or name in _BINARY:
        return 1 + (name in _BINARY), own, _UNARY.get(name) or _BINARY[name]
    if name == "fma":
        return 3, own, functools.partial(fused, dtype=HALVES[own])
    if name == "isnan":
        return 1, types.boolean, np.isnan
    if name == "isinf":
        return 1, types.int32, lambda x: np.isinf(x) and np.sign(x)
    if name.removesuffix("u") in _COMPARISONS:  # with a u it is true of a NaN, and else false
        compare, of_nan = getattr(operator, name[:2]), name.endswith("u")
        return 2, types.boolean, lambda a, b: compare(a, b) if a == a and b == b else of_nan
    stem, separator, ending = name.partition("_")
    finish = _ENDINGS.get(separator + ending)
    if finish and (found := _of_halves(stem, own)):
        return found[0], found[1], lambda *args: finish(found[2](*args))
    return None


def _conversion(name: str, own: NumbaType) -> tuple[int, NumbaType, Rule] | None:
    """Describe a function with a name such as `float2half_rz` or `bfloat16_as_short`."""
    kinds = {**{c: from_dtype(np.dtype(x)) for c, x in _CTYPES.items()}, "own": own}
    found = re.fullmatch(r"([a-z]+)(2|_as_)([a-z]+)(?:_(r.))?", name.replace("bfloat16", "own"))
    if not (found and found[1] in kinds and found[3] in kinds):
        return None
    taken, result = converter(kinds[found[1]]), kinds[found[3]]
    source, target = (np.dtype(number_dtype(kinds[found[k]])) for k in (1, 3))
    if found[2] == "_as_":
        return 1, result, lambda x: np.asarray(taken(x)).view(target)[()]
    if target.itemsize == 1:
        bounds = np.iinfo(target.name)
        return 1, result, lambda x: np.clip(np.nan_to_num(float(x)), bounds.min, bounds.max)
    rule = conversion(source, target, found[4] or "rn")
    return 1, result, lambda x: rule(taken(x))


def _described(name: str, own: NumbaType) -> tuple[int, NumbaType, Rule] | None:
    if name == "half":
        return 1, types.float16, lambda x: x
    if not (name.startswith("h") and (described := _of_halves(name[1:], own))):
        return _conversion(name, own)
    (count, result, rule), taken = described, converter(own)
    return count, result, lambda *args: rule(*(np.float64(taken(x)) for x in args))


@functools.cache
def half_function(name: str, own: NumbaType = types.float16) -> Intrinsic | None:
    if (described := _described(name.removeprefix("__"), own)) is None:
        return None
    count, kind, rule = described

    def result(*given: NumbaType) -> NumbaType:
        return kind if all(map(is_real, given)) and len(given) == count else None

    intrinsic = Intrinsic(result, lambda *args: rule(*args))
    intrinsic.name = name
    return intrinsic
