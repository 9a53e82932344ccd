"""`DeviceContext`: what an operator allocates and launches through.

An operator's host function runs once for each combination of layouts and attributes. The
context records what it asks for, and later calls replay the record.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..backends.launch import Launch, Scalar, Target
from . import checks
from .dtypes import UINT8
from .tensor import DenseTensor, Shape, contiguous_strides, strides_like


class Allocation(NamedTuple):
    slot: int
    shape: Shape
    strides: Shape  # dense, and in elements
    dtype: np.dtype


class Destination(NamedTuple):
    """An array that the caller gave as `out`."""

    shape: Shape
    dtype: np.dtype
    tensor: DenseTensor | None  # None if no kernel may write to it while the inputs are needed
    is_an_input: bool  # the very same view, and no other overlap


class DeviceContext:
    def __init__(
        self, op: str, target: Target, free_slot: int, destinations: Sequence[Destination] = ()
    ) -> None:
        self.op, self.target = op, target
        self.slots = free_slot
        self.destinations = destinations
        self.outputs: list[DenseTensor] = []
        self.allocations: list[Allocation] = []
        self.launches: list[Launch] = []
        self.scalar_slots = slice(0, 0)

    def scalars(self, *dtypes: Any) -> list[Scalar]:
        """Placeholders for all the scalars that each call brings, in their order."""
        first, scalars = self.slots, []
        for dtype in map(np.dtype, dtypes):
            scalars.append(Scalar(self.slots, dtype))
            self.slots += 2 if dtype.kind == "c" else 1
        self.scalar_slots = slice(first, self.slots)
        return scalars

    def output(
        self,
        shape: Sequence[int],
        dtype: np.dtype,
        in_place: bool = False,
        like: DenseTensor | None = None,
    ) -> DenseTensor:
        """The next result: a new array, or the caller's `out`, with any strides.

        Pass `in_place` if each element depends only on the inputs' elements at its own position.
        A new array is row-major, or keeps the order that the axes of `like` have in memory.
        """
        shape, tensor = tuple(shape), None
        if not self.destinations:
            strides = strides_like(shape, like.strides) if like else contiguous_strides(shape)
            tensor = self._allocate(shape, strides, dtype)
        else:
            given = self.destinations[len(self.outputs)]
            checks.shape(self.op, "out", given.shape, shape)
            checks.dtype(self.op, "out", given.dtype, [dtype])
            tensor = given.tensor if in_place or not given.is_an_input else None
        self.outputs.append(tensor or self.scratch(shape, dtype))
        return self.outputs[-1]

    def scratch(self, shape: Sequence[int], dtype: np.dtype) -> DenseTensor:
        """Contiguous memory that lasts until the call's kernels end."""
        memory = self._allocate((math.prod(shape) * dtype.itemsize,), (1,), UINT8)
        return replace(memory, dtype=dtype).reshaped(shape)

    def _allocate(self, shape: Shape, strides: Shape, dtype: np.dtype) -> DenseTensor:
        self.allocations.append(Allocation(self.slots, shape, strides, dtype))
        self.slots += 1
        bounds = 0, math.prod(shape) * dtype.itemsize
        return DenseTensor(shape, strides, dtype, self.slots - 1, bounds)

    def launch(self, launch: Launch) -> None:
        if launch.count > 0:
            self.launches.append(launch)
