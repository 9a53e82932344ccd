"""`DeviceContext`: what an operator allocates and launches through.

An operator's host function runs once for each combination of layouts and attributes. The
context records what it asks for, and later calls replay the record.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..backends.launch import Launch, Scalar, Target
from . import checks
from .dtypes import UINT8
from .tensor import DenseTensor, Shape, contiguous_strides


class Allocation(NamedTuple):
    slot: int
    shape: Shape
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

    def output(self, shape: Sequence[int], dtype: np.dtype, in_place: bool = False) -> DenseTensor:
        """The next result: a new contiguous array, or the caller's `out`, with any strides.

        Pass `in_place` if each element depends only on the inputs' elements at its own position.
        """
        shape, tensor = tuple(shape), None
        if not self.destinations:
            tensor = self._allocate(shape, dtype, Allocation(self.slots, shape, dtype))
        else:
            given = self.destinations[len(self.outputs)]
            checks.shape(self.op, "out", given.shape, shape)
            checks.dtype(self.op, "out", given.dtype, [dtype])
            tensor = given.tensor if in_place or not given.is_an_input else None
        self.outputs.append(tensor or self.scratch(shape, dtype))
        return self.outputs[-1]

    def scratch(self, shape: Sequence[int], dtype: np.dtype) -> DenseTensor:
        """Contiguous memory that lasts until the call's kernels end."""
        size = math.prod(shape) * dtype.itemsize
        return self._allocate(tuple(shape), dtype, Allocation(self.slots, (size,), UINT8))

    def _allocate(self, shape: Shape, dtype: np.dtype, allocation: Allocation) -> DenseTensor:
        self.allocations.append(allocation)
        self.slots += 1
        bounds = 0, math.prod(shape) * dtype.itemsize
        return DenseTensor(shape, contiguous_strides(shape), dtype, allocation.slot, bounds)

    def launch(self, launch: Launch) -> None:
        if launch.count > 0:
            self.launches.append(launch)
