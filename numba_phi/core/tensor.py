"""`Meta`, which is an array's shape and dtype, and `DenseTensor`, which adds its memory."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Self, TypeAlias

import numpy as np

from ..compiler.aliases import Number
from ..compiler.launch import ArrayType, ScalarType, array_type, scalar_type
from .dtypes import bits_dtype

Array: TypeAlias = Any  # an array of any library, or something that NumPy can make one of
Size = Annotated[int, "size"]  # an integer that may be symbolic, and so may change freely
Shape = tuple[Size, ...]
Real = Annotated[float, "real"]  # likewise a float


def contiguous_strides(shape: Sequence[int], itemsize: int = 1) -> Shape:
    strides = []
    for length in reversed(shape):
        strides.append(itemsize)
        itemsize *= length
    return tuple(reversed(strides))


def reach(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, int]:
    """Return the lowest and the highest offset of an element from the first."""
    low = high = 0
    for length, stride in zip(shape, strides, strict=True):
        if stride < 0:
            low += (length - 1) * stride
        else:
            high += (length - 1) * stride
    return low, high


def view_strides(shape: Shape, strides: Shape, start: int, stop: int) -> Shape | None:
    """Return the strides once axes `start` to `stop` are merged, or None if that needs a copy."""
    run = [(n, s) for n, s in zip(shape[start : stop + 1], strides[start:], strict=False) if n != 1]
    pairs = itertools.pairwise(run)
    if 0 not in shape and any(outer != n * inner for (_, outer), (n, inner) in pairs):
        return None
    return (*strides[:start], run[-1][1] if run else strides[stop], *strides[stop + 1 :])


@dataclass(slots=True, eq=False)
class Argument:
    """A kernel's argument whose type is stated, since its values may be symbolic."""

    type: ScalarType | ArrayType
    values: tuple[Number, ...]


def scalar(value: Number, dtype: np.dtype) -> Any:
    """Pass a real number to a kernel in this dtype."""
    return Argument(scalar_type(dtype, False), (value,))


@dataclass(slots=True, eq=False)
class Meta:
    """An array's shape and dtype, which a shape rule takes and returns, like PHI's MetaTensor.

    >>> phi.Meta((2, 3), np.float32).size
    6
    """

    shape: Shape
    dtype: np.dtype
    # These count elements. A new result keeps their order of axes, or without any is row-major.
    strides: Shape = field(default=(), repr=False)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def astype(self, dtype: np.dtype) -> "Meta":
        """Return the same shape with another dtype.

        >>> phi.Meta((2, 3), "float32").astype("int32")
        Meta(shape=(2, 3), dtype='int32')
        """
        return Meta(self.shape, dtype, self.strides)

    def dense_strides(self) -> Shape:
        """Return the strides of a new array like this one. It is row-major if this is broadcast.

        >>> phi.Meta((2, 3), "float32").dense_strides()
        (3, 1)
        """
        shape, strides = self.shape, self.strides
        moving = [axis for axis in range(len(strides)) if shape[axis] > 1]
        order = sorted(moving, key=lambda axis: -abs(strides[axis]))
        if order == moving or 0 in shape or not all(strides[axis] for axis in moving):
            return contiguous_strides(shape)
        dense = dict(zip(order, contiguous_strides([shape[axis] for axis in order]), strict=True))
        return tuple(dense.get(axis, 1) for axis in range(len(shape)))


class ReadOnly(Meta):
    """An argument that no kernel may write."""


@dataclass(slots=True, eq=False)
class HostArray(Meta):
    """A small array that the caller left on the host, where a kernel may check its values."""

    values: Array = None


@dataclass(slots=True, eq=False)
class DenseTensor(Meta):
    """A strided view of memory that the kernels of a `DeviceContext` can reach.

    As a kernel's argument it is a pointer to `address`, and the kernel adds `offset` itself.
    """

    address: int = 0
    bounds: tuple[int, int] = (0, 0)  # the elements around the address that belong to the array
    owner: object = None  # which keeps the memory alive
    address_mod_16: int = 0
    offset: int = 0
    writable: bool = True

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def is_contiguous(self) -> bool:
        layout = zip(self.shape, self.strides, contiguous_strides(self.shape), strict=True)
        return all(length == 1 or got == want for length, got, want in layout)

    def view(self, shape: Iterable[int], strides: Iterable[int], shift: int = 0) -> Self:
        return replace(self, shape=tuple(shape), strides=tuple(strides), offset=self.offset + shift)

    def reshaped(self, shape: Sequence[int]) -> Self:
        """View a contiguous tensor in another shape."""
        return self.view(shape, contiguous_strides(shape))

    def part(self, start: int, size: int) -> "DenseTensor":
        """View some elements of a contiguous tensor as a vector with an address of its own."""
        skipped = start * self.dtype.itemsize
        part = vector_at(self.address + skipped, size, self.dtype, self.owner)
        part.address_mod_16 = (self.address_mod_16 + skipped) % 16
        return part

    def flipped(self, axes: Sequence[int]) -> Self:
        shift = sum((self.shape[axis] - 1) * self.strides[axis] for axis in axes)
        strides = [-stride if axis in axes else stride for axis, stride in enumerate(self.strides)]
        return self.view(self.shape, strides, shift)

    def narrowed(self, axis: int, start: int, length: int) -> Self:
        """View a window along one axis. It may stick out, if the kernel never touches that part."""
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        return self.view(shape, self.strides, start * self.strides[axis])

    def expanded(self, axis: int) -> Self:
        """View the tensor with a new axis of length 1."""
        shape, strides = self.shape, self.strides
        return self.view((*shape[:axis], 1, *shape[axis:]), (*strides[:axis], 0, *strides[axis:]))

    def broadcast_to(self, shape: Shape) -> Self:
        own = [0 if n == 1 else stride for n, stride in zip(self.shape, self.strides, strict=True)]
        return self.view(shape, [0] * (len(shape) - self.ndim) + own)

    def as_bits(self) -> Self:
        """Retype the tensor so that all dtypes of one size share a kernel, and NaNs keep bits."""
        return replace(self, dtype=bits_dtype(self.dtype.itemsize))

    def array(self) -> Argument:
        """Pass the tensor to a kernel as an array with a shape, and not as a pointer."""
        size = self.dtype.itemsize
        address, strides = self.address + self.offset * size, [s * size for s in self.strides]
        return Argument(
            array_type(self.dtype, self.ndim, self.is_contiguous(), self.writable),
            (0, 0, self.size, size, address, *self.shape, *strides),
        )


def vector_at(address: int, size: int, dtype: np.dtype, owner: object) -> DenseTensor:
    """Return a tensor of `size` adjacent elements."""
    return DenseTensor((size,), dtype, (1,), address, (0, size), owner)
