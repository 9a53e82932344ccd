"""Dual numbers, which carry their derivatives through a body, and their type in Numba.

A body whose arguments are duals is typed like any other, so the derivatives follow its branches,
loops and helpers. A second derivative is a dual of a higher level, whose parts are duals.
"""

import enum
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numba.core import types

from ..aliases import NumbaType
from ..jit import COMPILERS
from .scalars import Scalar, cast, constant


class Known(enum.Enum):
    ONE = 1  # the tangent of an argument itself, which takes no register and no multiplication


ONE = Known.ONE


class Dual:
    """A number, and its derivative in each direction that it depends on."""

    __slots__ = "dtype", "level", "primal", "tangents"

    def __init__(self, level: int, primal: Scalar, tangents: Mapping[int, Scalar]) -> None:
        self.level, self.primal, self.dtype = level, primal, primal.dtype
        self.tangents = dict(sorted(tangents.items()))

    def stored(self) -> tuple[Scalar, ...]:
        return self.primal, *(t for t in self.tangents.values() if t is not ONE)


def dual(level: int, primal: Scalar, tangents: Mapping[int, Scalar]) -> Scalar:
    return Dual(level, primal, tangents) if tangents else primal


def like(items: tuple[Any, ...], members: list[Any]) -> tuple[Any, ...]:
    """Return a tuple of the same class as another."""
    return items._make(members) if hasattr(items, "_make") else tuple(members)


def numbers_in(items: tuple[Any, ...]) -> list[Any]:
    """Return the members of a tuple, and of the tuples in it."""
    return [x for item in items for x in (numbers_in(item) if isinstance(item, tuple) else [item])]


def level_of(x: Scalar) -> int:
    """Return the highest level in a number or a tuple, which is 0 with no dual."""
    if isinstance(x, tuple):
        return max(map(level_of, x), default=0)
    return x.level if isinstance(x, Dual) else 0


def primal_of(x: Scalar, level: int) -> Scalar:
    """Drop the derivatives of one level from a number or a tuple."""
    if isinstance(x, tuple):
        return like(x, [primal_of(each, level) for each in x])
    return x.primal if level_of(x) == level > 0 else x


def without_duals(x: Scalar) -> Scalar:
    """Drop the derivatives of all levels from a number or a tuple."""
    return without_duals(primal_of(x, level)) if (level := level_of(x)) else x


def tangents_of(x: Scalar, level: int) -> dict[int, Scalar]:
    return x.tangents if level_of(x) == level else {}


def explicit(tangent: Scalar, dtype: np.dtype) -> Scalar:
    """Make a number of a tangent that may be `ONE`, or None for zero."""
    return constant(tangent is ONE, dtype) if tangent is ONE or tangent is None else tangent


def as_dtype(x: Scalar, dtype: np.dtype) -> Scalar:
    """Convert a number with its derivatives. A real dtype takes the real part."""
    if isinstance(x, Dual):
        tangents = {k: as_dtype(t, dtype) for k, t in x.tangents.items()}
        return Dual(x.level, as_dtype(x.primal, dtype), tangents)
    if x is ONE:
        return x
    return cast(x.real if x.dtype.kind == "c" and dtype.kind != "c" else x, dtype)


def union(a: Scalar, b: Scalar, dtype: np.dtype) -> Scalar:
    """Return an example of the dual that can hold either of two numbers."""
    if not (level := level_of((a, b))):
        return ONE if a is ONE and b is ONE else dtype.type(1)
    first, second = tangents_of(a, level), tangents_of(b, level)
    tangents = {k: union(first.get(k), second.get(k), dtype) for k in first | second}
    return Dual(level, union(primal_of(a, level), primal_of(b, level), dtype), tangents)


def conform(x: Scalar, example: Scalar) -> Scalar:
    """Give a number the dtype and the directions of an example that can hold it."""
    if not isinstance(example, Dual):
        return ONE if example is ONE else cast(x, example.dtype)
    own, primal = tangents_of(x, example.level), primal_of(x, example.level)
    tangents = {k: conform(explicit(own.get(k), x.dtype), t) for k, t in example.tangents.items()}
    return Dual(example.level, conform(primal, example.primal), tangents)


class DualLayout(NamedTuple):
    level: int
    directions: tuple[tuple[int, bool], ...]  # each with whether its tangent is `ONE`


class DualType(types.Type):
    """A dual in compiled code, where it is a tuple of its stored parts."""

    def __init__(self, layout: DualLayout, stored: NumbaType) -> None:
        self.layout, self.stored = layout, stored
        directions = "".join(f"{'ds'[is_one]}{k}" for k, is_one in layout.directions)
        super().__init__(f"dual{layout.level}{directions}[{', '.join(map(str, stored))}]")

    @property
    def number(self) -> NumbaType:
        """The type without its derivatives."""
        return getattr(self.stored[0], "number", self.stored[0])

    def holding(self, stored: tuple[Scalar, ...]) -> Dual:
        (level, directions), parts = self.layout, iter(stored[1:])
        return Dual(
            level, stored[0], {k: ONE if is_one else next(parts) for k, is_one in directions}
        )


def layout_of(x: Dual) -> DualLayout:
    return DualLayout(x.level, tuple((k, t is ONE) for k, t in x.tangents.items()))


def has_duals(kind: NumbaType) -> bool:
    """Tell whether a type, or a tuple of types, holds a dual."""
    if isinstance(kind, types.BaseTuple | tuple | list):
        return any(map(has_duals, kind))
    return isinstance(getattr(kind, "type", kind), DualType)


for _compiler in COMPILERS:
    _compiler.extending.register_model(DualType)(lambda models, kind: models[kind.stored])
