"""Round exact values once, in each of the four directions that a GPU has."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import ml_dtypes
import numpy as np

TO_WHOLE: dict[str, Callable[[Any], Any]] = {
    "rn": np.rint,
    "rz": np.trunc,
    "ru": np.ceil,
    "rd": np.floor,
}
_EXACTLY: dict[str, Callable[[Fraction], int]] = {
    "rn": round,
    "rz": math.trunc,
    "ru": math.ceil,
    "rd": math.floor,
}


def rounded(exact: Fraction, dtype: np.dtype, mode: str = "rn") -> np.generic:
    """Round a value that is not zero to a float."""
    info, size, sign = ml_dtypes.finfo(dtype), abs(exact), 1 if exact > 0 else -1
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= size < Fraction(2) ** exponent
    unit = Fraction(2) ** (max(exponent, int(info.minexp)) - int(info.nmant))
    result = abs(_EXACTLY[mode](exact / unit) * unit)
    if result > float(info.max):
        is_outwards = mode in ("rn", "ru" if sign > 0 else "rd")
        return dtype.type(sign * (math.inf if is_outwards else float(info.max)))
    return dtype.type(sign * float(result))


def fused(a: Any, b: Any, c: Any, dtype: np.dtype, mode: str = "rn") -> np.generic:
    """Return `a * b + c` with one rounding."""
    x, y, z = float(a), float(b), float(c)
    if not (math.isfinite(x) and math.isfinite(y)):
        return dtype.type(x * y + z)
    if not math.isfinite(z):
        return dtype.type(z)
    if exact := Fraction(x) * Fraction(y) + Fraction(z):
        return rounded(exact, dtype, mode)
    return dtype.type(-(-x * y - z) if mode == "rd" else x * y + z)  # a zero has a sign
