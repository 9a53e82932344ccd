"""CUDA's vector types, such as `cuda.float32x4`, which the simulator holds as named tuples."""

import collections
import ctypes

from numba.core import types

from ....compiler.aliases import NumbaType
from ....compiler.rules.scalars import Interpreted
from .arithmetic import is_real
from .callees import Intrinsic

_LONG = 8 * ctypes.sizeof(ctypes.c_long)
_INTEGERS = {"char": 8, "short": 16, "int": 32, "long": _LONG, "longlong": 64}
_C_NAMES = {
    **{f"{u}{name}": f"{u}int{bits}" for u in ("", "u") for name, bits in _INTEGERS.items()},
    **{"float": "float32", "double": "float64"},
}


def _constructor(element: str, count: int) -> Intrinsic:
    """Make a function that takes numbers and shorter vectors, and lays them end to end."""
    cls = collections.namedtuple(f"{element}x{count}", list("xyzw"[:count]))  # type: ignore[misc]
    kind = types.NamedUniTuple(getattr(types, element), count, cls)

    def result(*parts: NumbaType) -> NumbaType:
        members = [y for x in parts for y in (x if isinstance(x, types.NamedUniTuple) else [x])]
        return kind if all(map(is_real, members)) and len(members) == count else None

    def run(*parts: Interpreted) -> list[Interpreted]:
        return [y for x in parts for y in (x if isinstance(x, tuple) else [x])]

    return Intrinsic(result, run)


VECTORS = {f"{x}x{n}": _constructor(x, n) for x in set(_C_NAMES.values()) for n in (1, 2, 3, 4)}
VECTORS |= {f"{c}{n}": VECTORS[f"{x}x{n}"] for c, x in _C_NAMES.items() for n in (1, 2, 3, 4)}
