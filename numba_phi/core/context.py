"""`DeviceContext`: what every operator allocates, copies and launches through."""

import ctypes
import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ..backends.gpu import driver
from ..backends.gpu.device import Device
from ..backends.gpu.pool import Allocation
from ..backends.gpu.target import Gpu
from ..backends.simulator.target import SIMULATOR
from ..compiler.aliases import Number
from ..compiler.launch import (
    Constant,
    Grid,
    Launch,
    Launcher,
    Target,
    Tree,
    pointer_type,
    scalar_type,
)
from ..compiler.primitives.conversion import storage_dtype
from .dtypes import INT64
from .generator import Generator
from .symbols import Symbol, Tape, Term, is_per_call, unguarded
from .tensor import Argument, Array, DenseTensor, Shape, contiguous_strides, vector_at

_ALIGNMENT = 256


class DeviceContext:
    """A target and, on a GPU, a stream. Work runs in order, and memory is freed in that order.

    With a `tape`, the work is recorded for a plan, and sizes, addresses and the stream are symbols.
    Either way, all that has an effect goes through `dev_ctx.call(function, *args)`.
    """

    def __init__(
        self,
        target: Target,
        stream: int = 0,
        op: str = "",
        tape: Tape | None = None,
        pooled: bool = True,
    ) -> None:
        """Memory that is not `pooled` is slow to take and to free, but goes back to the driver."""
        self.target, self.stream, self.op, self._pooled = target, stream, op, pooled
        self.gpu = target.device if isinstance(target, Gpu) else None
        self.call: Callable[..., Any] = tape.call if tape else operator.call
        self._tape = tape
        self.has_host_arrays = self.gpu is None  # so the call waits for its results anyway

    # ---- Memory ----

    def allocate(self, size: int) -> tuple[object, int]:
        """Take some bytes, and return what keeps them alive and their address."""
        return self.call(_allocate, self.gpu, self.stream if self._pooled else None, size)

    def allocator(self) -> Callable[[int], tuple[object, int]]:
        """Return what does as `allocate` does, for code that runs in each call of a plan."""
        stream = self.stream if self._pooled else None
        return self.call(functools.partial, _allocate, self.gpu, stream)

    def empty(self, shape: Shape | int, dtype: np.dtype) -> DenseTensor:
        """Allocate a contiguous tensor, which lasts while it is in use, or for a plan's call."""
        shape = shape if isinstance(shape, tuple) else (shape,)
        size = math.prod(shape)
        memory = self.allocate(size * dtype.itemsize)
        return DenseTensor(shape, dtype, contiguous_strides(shape), memory[1], (0, size), memory[0])

    def carve(self, *wanted: tuple[int, np.dtype]) -> list[DenseTensor]:
        """Allocate a vector for each size and dtype, all at once."""
        starts = [0]
        for size, dtype in wanted:
            starts.append(starts[-1] - (-size * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT)
        memory = self.allocate(starts[-1])
        pairs = zip(starts, wanted, strict=False)
        return [vector_at(memory[1] + at, *each, memory[0]) for at, each in pairs]

    def pinned(self, size: int) -> tuple[DenseTensor, np.ndarray]:
        """Allocate int64 zeros that kernels can write, and that the host reads without waiting."""
        values = self.gpu.pool.pinned(8 * size).view(INT64) if self.gpu else np.empty(size, INT64)
        values[:] = 0
        return vector_at(values.ctypes.data, size, INT64, values), values

    def keep_for_graph(self, owner: object) -> None:
        """If this work is captured in a CUDA graph, keep an object alive as long as that graph."""
        if self.gpu:
            self.call(self.gpu.keep_for_graph, self.stream, owner)

    def clear(self, first: DenseTensor, *others: DenseTensor) -> DenseTensor:
        """Zero a contiguous tensor and any that follow it in one `carve`, and return the first."""
        last = others[-1] if others else first
        size = last.address + last.nbytes - first.address
        self.call(_clear, self.gpu, first.address, size, self.stream)
        return first

    def copy(self, source: DenseTensor, target: DenseTensor) -> None:
        """Copy a contiguous tensor to the start of another."""
        self.call(_copy, self.gpu, target.address, source.address, source.nbytes, self.stream)

    def upload(self, values: Array, into: DenseTensor | None = None) -> DenseTensor:
        """Copy a host array into a contiguous tensor of its size, by default a new one."""
        into = into or self.empty(values.shape, values.dtype)
        self.call(_upload, self.gpu, into.address, values, into.dtype, self.stream)
        return into

    def download(self, tensor: DenseTensor, into: np.ndarray | None = None) -> np.ndarray:
        """Wait for the work so far, and copy a contiguous tensor into a host array of its shape."""
        into = self.call(np.empty, tensor.shape, tensor.dtype) if into is None else into
        self.call(_download, self.gpu, into, tensor.address, tensor.dtype, self.stream)
        return into

    # ---- Random numbers and launches ----

    def philox(self, generator: Generator, increment: int) -> tuple[int, int]:
        """Return the generator's seed and offset, and advance it, as PHI's IncrementOffset does."""
        state = self.call(_draw, self.op, generator, increment, self.stream)
        return state[0], state[1]

    def launch(self, launch: Launch, grid: Grid) -> None:
        """Run a kernel, whose arguments are tensors, numbers, constants and tuples of those."""
        if grid.size > 0:
            values = list(self.target.header(launch, grid, self.stream))
            types = flatten(launch.args, values, self.target is SIMULATOR)
            typed = Launch(launch.name, launch.body, types, launch.shared, launch.registers)
            if self._tape and isinstance(self.target, Gpu):
                self.call(*_prepacked(self.target, typed, values))
            else:
                prepare: Callable[..., Launcher] = _prepare if self._tape else _prepare_once
                self.call(prepare(self.target, typed), tuple(values))


def flatten(tree: Tree, values: list[Number], with_bounds: bool) -> Tree:
    """Return the tree of the arguments' types, and append their values to `values`."""
    types: list[Tree] = []
    for item in tree:
        cls: Any = type(item)
        if cls is int:
            values.append(item)
            item = _INDEX
        elif cls is DenseTensor:
            values += (item.address, *item.bounds) if with_bounds else (item.address,)
            item = _pointer_to(item.dtype)
        elif cls is Argument:
            values += item.values
            item = item.type
        elif isinstance(item, tuple):
            item = flatten(item, values, with_bounds)
        elif cls is not Constant:
            values.append(item)
            item = _type_of(cls)
        types.append(item)
    return tuple.__new__(type(tree), types)


@functools.cache
def _pointer_to(dtype: np.dtype) -> Tree:
    return pointer_type(storage_dtype(dtype))


@functools.cache
def _type_of(cls: type) -> Tree:
    dtype = INT64 if cls is Symbol else np.dtype(cls)
    return scalar_type(dtype, dtype.kind == "i")


_INDEX = _type_of(int)


def _prepare(target: Target, launch: Launch, *options: str) -> Launcher:
    return target.prepare(launch, *options)


def _prepacked(target: Gpu, launch: Launch, values: list[Number]) -> tuple[Launcher, Term]:
    """Record the packing of a launch's sizes for each new shape, and not for each call."""
    changes = [is_per_call(value) for value in values]
    fields, pack = target.prepack(launch, changes)
    fixed = unguarded(pack)(
        *[0 if skip else value for skip, value in zip(changes, values, strict=True)]
    )
    args = [fixed[0]]
    for k, value in enumerate(itertools.compress(values, changes), 1):
        args += value, fixed[k]
    return _prepare(target, launch, fields), tuple(args)


_prepare_once = functools.lru_cache(maxsize=256)(_prepare)


def _allocate(gpu: Device | None, stream: int | None, size: int) -> tuple[object, int]:
    if gpu:
        allocation = Allocation(gpu.pool, size, stream)
        return allocation, allocation.address
    array = np.empty(size, np.uint8)
    return array, array.ctypes.data


def _clear(gpu: Device | None, address: int, size: int, stream: int) -> None:
    if size:
        gpu.clear(address, size, stream) if gpu else ctypes.memset(address, 0, size)


def _copy(gpu: Device | None, target: int, source: int, size: int, stream: int) -> None:
    if size:
        gpu.copy(target, source, size, stream) if gpu else ctypes.memmove(target, source, size)


def _upload(gpu: Device | None, to: int, values: Array, dtype: np.dtype, stream: int) -> None:
    packed = np.asarray(values, dtype, "C")
    if packed.size:
        args = to, packed.ctypes.data, packed.nbytes
        gpu.upload(*args, stream) if gpu else ctypes.memmove(*args)


def _download(gpu: Device | None, to: Array, at: int, dtype: np.dtype, stream: int) -> None:
    packed = to if to.flags.c_contiguous and to.dtype == dtype else np.empty(to.shape, dtype)
    if packed.size:
        args = packed.ctypes.data, at, packed.nbytes
        gpu.download(*args, stream) if gpu else ctypes.memmove(*args)
    if packed is not to:
        to[...] = packed


def _draw(op: str, generator: Generator, increment: int, stream: int) -> tuple[int, int]:
    if stream:
        driver.refuse_capture(op, stream, "each replay would repeat the samples")
    return generator._draw(increment)
