"""`DenseTensor`: an array as a plan sees it, with a layout but no address yet."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ..backends.launch import Array, Pointer
from ..backends.primitives.conversion import storage_dtype
from .dtypes import bits_dtype

Shape = tuple[int, ...]


def contiguous_strides(shape: Sequence[int], itemsize: int = 1) -> Shape:
    strides = []
    for length in reversed(shape):
        strides.append(itemsize)
        itemsize *= length
    return tuple(reversed(strides))


def strides_like(shape: Shape, strides: Shape) -> Shape:
    """Dense strides with the same order of axes, or row-major ones if some axis is broadcast."""
    moving = [axis for axis, length in enumerate(shape) if length > 1]
    order = sorted(moving, key=lambda axis: -abs(strides[axis]))
    if order == moving or 0 in shape or not all(strides[axis] for axis in moving):
        return contiguous_strides(shape)
    dense = dict(zip(order, contiguous_strides([shape[axis] for axis in order]), strict=True))
    return tuple(dense.get(axis, 1) for axis in range(len(shape)))


def reach(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, int]:
    """The lowest and highest offset of an element from the first."""
    ends = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    return sum(end for end in ends if end < 0), sum(end for end in ends if end > 0)


def view_strides(shape: Shape, strides: Shape, start: int, stop: int) -> Shape | None:
    """The strides once axes `start` to `stop` are merged, or None if that needs a copy."""
    run = [(n, s) for n, s in zip(shape[start : stop + 1], strides[start:], strict=False) if n != 1]
    pairs = itertools.pairwise(run)
    if 0 not in shape and any(outer != n * inner for (_, outer), (n, inner) in pairs):
        return None
    return (*strides[:start], run[-1][1] if run else strides[stop], *strides[stop + 1 :])


@dataclass(frozen=True)
class DenseTensor:
    """A strided view of the memory whose address a call puts in `slot`.

    Strides and `offset` count elements. `phase` is that address modulo 16, and `bounds` is the
    range of bytes around it that belongs to the array.
    """

    shape: Shape
    strides: Shape
    dtype: np.dtype
    slot: int
    bounds: tuple[int, int]
    phase: int = 0
    offset: int = 0
    writable: bool = True

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def is_contiguous(self) -> bool:
        layout = zip(self.shape, self.strides, contiguous_strides(self.shape), strict=True)
        return all(length == 1 or got == want for length, got, want in layout)

    def view(self, shape: Iterable[int], strides: Iterable[int], shift: int = 0) -> Self:
        return replace(self, shape=tuple(shape), strides=tuple(strides), offset=self.offset + shift)

    def reshaped(self, shape: Sequence[int]) -> Self:
        """Of a contiguous tensor only."""
        return self.view(shape, contiguous_strides(shape))

    def flipped(self, axes: Sequence[int]) -> Self:
        shift = sum((self.shape[axis] - 1) * self.strides[axis] for axis in axes)
        strides = [-stride if axis in axes else stride for axis, stride in enumerate(self.strides)]
        return self.view(self.shape, strides, shift)

    def narrowed(self, axis: int, start: int, length: int) -> Self:
        """A window along one axis. It may stick out, if the kernel never touches that part."""
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        return self.view(shape, self.strides, start * self.strides[axis])

    def expanded(self, axis: int) -> Self:
        """With a new axis of length 1."""
        shape, strides = self.shape, self.strides
        return self.view((*shape[:axis], 1, *shape[axis:]), (*strides[:axis], 0, *strides[axis:]))

    def broadcast_to(self, shape: Shape) -> Self:
        own = [0 if n == 1 else stride for n, stride in zip(self.shape, self.strides, strict=True)]
        return self.view(shape, [0] * (len(shape) - self.ndim) + own)

    def as_bits(self) -> Self:
        """Retyped so that all dtypes of one size share a kernel, and NaNs keep their bits."""
        return replace(self, dtype=bits_dtype(self.dtype.itemsize))

    def pointer(self) -> Pointer:
        """The address in `slot`, to which a kernel adds `offset` itself."""
        low, high = (bound // self.dtype.itemsize for bound in self.bounds)
        return Pointer(self.slot, storage_dtype(self.dtype), low, high)

    def array(self) -> Array:
        """The tensor as an array for a kernel."""
        assert self.offset == 0
        strides = tuple(stride * self.dtype.itemsize for stride in self.strides)
        return Array(
            self.slot, self.dtype, self.shape, strides, self.is_contiguous(), self.writable
        )
