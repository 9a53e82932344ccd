"""Numba device arrays over pooled memory, and their stand-ins in the simulator."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from . import driver
from .compilers import SIMULATED, cuda
from .gpu import Gpu


def handle(stream: Any) -> int:
    """The driver's handle for a Numba stream, which may be given as 0."""
    return stream and int(stream.handle)


class _Allocation:
    """Owns pooled memory, and returns it in the order of the stream it was taken on."""

    __slots__ = ("address", "device", "stream")

    def __init__(self, device: driver.Device, size: int, stream: Any) -> None:
        self.address = 0
        self.device, self.stream = device, stream  # the reference keeps the stream alive
        self.address = device.allocate(size, handle(stream))

    def __del__(self) -> None:
        if self.address:
            with contextlib.suppress(Exception):  # at exit or after a fork the driver is gone
                self.device.free(self.address, handle(self.stream))


def allocator(
    target: Gpu, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype
) -> Callable[[Any], tuple[Any, int]]:
    """A function from a Numba stream to a new dense array on it, and its address."""
    size = int(np.prod(shape, dtype=np.int64)) * dtype.itemsize
    with target.device.current():
        context = cuda.current_context()
    array_type = cuda.cudadrv.devicearray.DeviceNDArray
    memory_type = cuda.cudadrv.driver.MemoryPointer
    as_pointer = cuda.cudadrv.driver.binding.CUdeviceptr

    def allocate(stream: Any) -> tuple[Any, int]:
        if not size:
            with target.device.current():
                return array_type(shape, strides, dtype, stream), 0
        owner = _Allocation(target.device, size, stream)
        memory = memory_type(context, as_pointer(owner.address), size, owner)
        return array_type(shape, strides, dtype, stream, memory), owner.address

    return allocate


def restrided(array: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    """A view of the same memory."""
    return type(array)(shape, strides, array.dtype, array.stream, array.gpu_data)


def simulated(array: np.ndarray) -> Any:
    """The simulator's device array over this very memory."""
    assert SIMULATED
    return cuda.devicearray.FakeCUDAArray(array)


def simulated_memory(array: Any) -> np.ndarray:
    """The NumPy array behind one of the simulator's device arrays."""
    return array._ary
