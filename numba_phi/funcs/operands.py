"""The inputs that a loop takes an element at a time, besides plain tensors."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from ..compiler.launch import Tree
from ..core.dtypes import compute_dtype
from ..core.tensor import Argument, DenseTensor, Meta, Shape

MAX_OPERANDS = 64  # of each direction, which keeps the parameters near a GPU's 4 KB


@dataclass(frozen=True, eq=False)
class Index:
    """An input with no memory, whose value is `offset + sum(coordinates * strides)`."""

    strides: Shape
    offset: int = 0

    @classmethod
    def along(cls, x: Meta, axis: int) -> Self:
        """Return the coordinate along one axis of an array like `x`."""
        return cls(tuple(int(k == axis % x.ndim) for k in range(x.ndim)))

    def __sub__(self, other: "Index | int") -> "Index":
        if not isinstance(other, Index):
            return Index(self.strides, self.offset - other)
        strides = map(operator.sub, self.strides, other.strides)
        return Index(tuple(strides), self.offset - other.offset)

    def __ge__(self, low: int) -> "Condition":
        return Condition(self - low)

    def __le__(self, high: int) -> "Condition":
        return Condition(Index(tuple(-stride for stride in self.strides), high - self.offset))

    def within(self, start: int, length: int) -> "Condition":
        return Condition(self - start, length)


class Condition(NamedTuple):
    """`0 <= depth < limit`, or with no limit `0 <= depth`. With a limit, it may be an input."""

    depth: Index
    limit: int | None = None


@dataclass(frozen=True, eq=False)
class Cast:
    """An input that arrives as `dtype`."""

    source: DenseTensor | Argument
    dtype: np.dtype


@dataclass(frozen=True, eq=False)
class Masked:
    """An input that is `source` where a condition holds, and zero elsewhere.

    A GPU's vector with nothing to keep reads nothing, but a CPU's loop over a row reads it all.
    With a limit, no masked element is read anywhere, so `source` may stick out of its memory.
    """

    condition: Condition
    source: DenseTensor

    def as_bits(self) -> Self:
        return replace(self, source=self.source.as_bits())


@dataclass(frozen=True, eq=False)
class Windowed:
    """An input that is `source` inside some limits, and elsewhere any element of `whole`."""

    source: Cast
    conditions: tuple[Condition, ...]
    whole: DenseTensor  # which `source` is a view of


@dataclass(frozen=True, eq=False)
class Deferred:
    """An input that arrives as a function, which reads `source` at a further offset."""

    source: Cast
    steps: Shape  # of which that offset is a sum of multiples


@dataclass(frozen=True, eq=False)
class Computed:
    """An input that `reader(offsets, in_order, operands, *args)` computes from an index.

    `in_order` tells it that each vector has adjacent indices, from a multiple of its length on.
    """

    index: Index
    reader: Callable[..., Tree]
    args: tuple[Tree, ...] = ()
    operands: tuple[Cast, ...] = ()


where = Masked
View = DenseTensor | Index


def broadcast(item: Tree, shape: Shape) -> Tree:
    """Give an input the strides of this shape. A plain tensor becomes a `Cast`."""
    if isinstance(item, DenseTensor):
        item = Cast(item, compute_dtype(item.dtype))
    if isinstance(item, Cast | Masked) and isinstance(item.source, DenseTensor):
        return replace(item, source=item.source.broadcast_to(shape))
    if isinstance(item, Computed):
        return replace(item, operands=tuple(broadcast(x, shape) for x in item.operands))
    return item


def views_of(item: Tree) -> list[View]:
    """Return the parts of an input that have strides."""
    if isinstance(item, Masked):
        return [item.source, item.condition.depth]
    if isinstance(item, Windowed):
        return [*views_of(item.source), *(x.depth for x in item.conditions)]
    if isinstance(item, Condition | Deferred):
        return views_of(item.depth if isinstance(item, Condition) else item.source)
    if isinstance(item, Computed):
        return [item.index, *(view for x in item.operands for view in views_of(x))]
    item = item.source if isinstance(item, Cast) else item
    return [item] if isinstance(item, View) else []


def shifted_views(inputs: Sequence[Tree]) -> list[View]:
    """Return the views that are read in whole vectors wherever they start."""
    return [views_of(x)[0] for x in inputs if isinstance(x, Windowed) and x.conditions]
