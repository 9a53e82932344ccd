"""Type promotion. The arrays of PyTorch, JAX and Paddle follow their library, and others NumPy."""

import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ..core import dtypes
from ..core.dispatch import is_autocasting
from ..core.dtypes import BFLOAT16, COMPLEXES, FLOAT32, FLOAT64, FLOATS, compute_dtype
from ..core.tensor import Array

# How much an argument counts: an array, a 0-d tensor, and a Python number.
STRONG, ZERO_D, WEAK = range(3)
INEXACT = FLOATS + COMPLEXES
_LIBRARIES = {"torch": "torch", "paddle": "paddle", "jax": "jax", "jaxlib": "jax"}  # by package


class ArrayKind(NamedTuple):
    """The argument type of an array."""

    library: str = ""  # whose rules the call follows, if not NumPy's
    default: np.dtype = FLOAT64  # that library's float, for a result that no argument gives one
    is_autocast: bool = False
    strength: int = STRONG  # unless its shape makes it a 0-d tensor


ARRAY = ArrayKind()


def as_dtype(dtype: DTypeLike) -> np.dtype:
    """Return NumPy's form of a dtype, which may be any framework's."""
    if type(dtype).__module__.partition(".")[0] in ("torch", "paddle"):
        dtype = str(dtype).rpartition(".")[2]
    return BFLOAT16 if isinstance(dtype, str) and dtype == "bfloat16" else np.dtype(dtype)


@functools.lru_cache(maxsize=256)
def library_of(cls: type) -> str:
    """Name the framework whose array this is, if it is one's."""
    packages = (str(each.__module__).partition(".")[0] for each in cls.__mro__)
    return next((_LIBRARIES[name] for name in packages if name in _LIBRARIES), "")


def default_of(library: str) -> Callable[[], Any]:
    """Return a quick function whose value changes whenever the library's default float does."""
    if library == "jax":
        config = sys.modules["jax"].config
        return lambda: "float64" if config.jax_enable_x64 else "float32"
    return sys.modules[library].get_default_dtype if library else type(None)


@functools.cache
def kind_in(library: str, default: Any) -> ArrayKind:
    return ArrayKind(library, as_dtype(default)) if library else ARRAY


def under_autocast(arrays: Sequence[Array], library: str) -> bool:
    if library == "paddle":
        return sys.modules[library].amp.is_autocast_enabled()
    if library != "torch" or not is_autocasting():
        return False
    first = next(x for x in arrays if library_of(x.__class__))
    return sys.modules[library].is_autocast_enabled(first.device.type)


def _is_inexact(dtype: np.dtype) -> bool:
    return dtype in INEXACT


def _category(dtype: np.dtype) -> int:
    return 2 if dtype in FLOATS else "bi.c".index(dtype.kind.replace("u", "i"))


def real_of(dtype: np.dtype) -> np.dtype | None:
    """Return the float dtype of a number, or of its parts."""
    return dtype if dtype in FLOATS else np.finfo(dtype).dtype if dtype.kind == "c" else None


def common_dtype(arguments: Iterable[tuple[np.dtype, int]], kind: ArrayKind) -> np.dtype:
    """Return T, given the dtype and the strength of each argument.

    In a framework an integer does not widen a float. A 0-d tensor counts only if it is of a
    higher kind than the arrays, as in PyTorch's "Type promotion" under `torch.dtype`.
    """
    groups: list[list[np.dtype]] = [[], [], []]
    for dtype, strength in arguments:
        groups[strength].append(dtype)
    strong, zero_d, weak = groups
    if kind.library:
        strong, zero_d = ([*filter(_is_inexact, each)] or each for each in (strong, zero_d))
    if zero_d and not (strong and max(map(_category, zero_d)) <= max(map(_category, strong))):
        is_float = any(map(_is_inexact, strong))
        strong, weak = (strong, weak + zero_d) if is_float else (zero_d, weak)
    if not (strong or weak):
        return dtypes.INT64
    found = dtypes.result_type(strong, [x.type(1).item() for x in weak])
    if kind.library == "jax" and kind.default == FLOAT32 and any(map(_is_inexact, strong)):
        singles = {FLOAT64: FLOAT32, COMPLEXES[1]: COMPLEXES[0]}  # JAX has no doubles
        return singles.get(found, found)
    return found


def float_dtype(
    arguments: Iterable[tuple[np.dtype, int]], common: np.dtype, kind: ArrayKind
) -> np.dtype:
    """Return the dtype of a float result."""
    has_one = any(_is_inexact(dtype) and strength != WEAK for dtype, strength in arguments)
    real = real_of(common) if has_one else None
    real = kind.default if real is None else real
    return compute_dtype(real) if kind.is_autocast else real
