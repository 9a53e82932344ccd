"""The dtypes that operators take, and the rules between them."""

from collections.abc import Iterable

import numpy as np

from ..compiler.primitives.conversion import BFLOAT16, FLOAT16

BOOL, UINT8, UINT32, UINT64 = map(np.dtype, ("bool", "uint8", "uint32", "uint64"))
INT32, INT64, FLOAT32, FLOAT64 = map(np.dtype, ("int32", "int64", "float32", "float64"))

HALVES = (FLOAT16, BFLOAT16)
FLOATS = (*HALVES, FLOAT32, FLOAT64)
INTEGERS = tuple(np.dtype(f"{sign}{size}") for sign in "iu" for size in (1, 2, 4, 8))
COMPLEXES = (np.dtype("complex64"), np.dtype("complex128"))
ALL = (BOOL, *INTEGERS, *FLOATS, *COMPLEXES)


def native(dtype: np.dtype) -> np.dtype:
    """Return the dtype in this machine's byte order."""
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def compute_dtype(dtype: np.dtype) -> np.dtype:
    """Return the dtype to compute in: float32 for a half type, and else the dtype itself."""
    return FLOAT32 if dtype in HALVES else dtype


def bits_dtype(itemsize: int) -> np.dtype:
    """Return a dtype that moves elements of this size unchanged."""
    return np.dtype("complex128" if itemsize == 16 else f"u{itemsize}")


def result_type(dtypes: Iterable[np.dtype], weak: Iterable[complex] = ()) -> np.dtype:
    """Promote as NumPy does. bfloat16 promotes as float16 does, and the two meet in float32."""
    strong = list(dtypes)
    result = np.result_type(*(FLOAT16 if dtype == BFLOAT16 else dtype for dtype in strong), *weak)
    if result == FLOAT16 and BFLOAT16 in strong:
        return FLOAT32 if FLOAT16 in strong else BFLOAT16
    return result
