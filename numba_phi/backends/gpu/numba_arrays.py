"""Numba device arrays over pooled memory, and their stand-ins in the simulator."""

import ctypes
import functools
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from ...compiler import compat
from ...compiler.compat import DeviceArray, Shape, simulated_memory
from ...compiler.compilers import HAS_GPU_COMPILER, SIMULATED, cuda
from . import driver
from .pool import Allocation
from .target import Gpu

_WatchedPointer: Any = HAS_GPU_COMPILER and compat.watched_pointer_type()


@functools.cache
def _numbas_context(target: Gpu) -> object:
    with target.device.current():
        return cuda.current_context()


def address_of(array: DeviceArray) -> int:
    """Return an array's address. Memory of ours stays private while it keeps to its stream."""
    memory = array.gpu_data
    if type(memory) is _WatchedPointer and memory.stream is array.stream:
        return memory.address
    return int(memory.device_pointer)


def device_of(array: DeviceArray, address: int) -> int:
    """Return the ordinal of an array's GPU. An empty array has no address that could tell."""
    if driver.device_count() == 1:
        return 0
    if type(memory := array.gpu_data) is _WatchedPointer:
        return memory.owner.pool.ordinal
    return driver.device_of(address) if address else int(memory.context.device.id)


def stream_of(array: DeviceArray) -> int:
    """Return the driver's handle for an array's stream."""
    return array.stream and int(array.stream.handle)


def allocator(
    target: Gpu, shape: Shape, strides: Shape, dtype: np.dtype
) -> Callable[[Any], tuple[Any, int]]:
    """Return a function from an array, or None, to a new one on its stream, and its address."""
    size, device = math.prod(shape) * dtype.itemsize, target.device
    context = _numbas_context(target)
    make = compat.array_maker(shape, strides, dtype, size)

    def allocate(beside: DeviceArray) -> tuple[Any, int]:
        stream: Any = 0 if beside is None else beside.stream
        owner = Allocation(device.pool, size, stream and int(stream.handle), stream)
        return make(_WatchedPointer(context, owner.address, size, owner), stream), owner.address

    return allocate


def over(
    target: Gpu,
    address: int,
    shape: Shape,
    strides: Shape,
    dtype: np.dtype,
    owner: object,
) -> Any:
    """Make an array on the default stream, over memory that `owner` keeps alive."""
    reach = sum((n - 1) * abs(stride) for n, stride in zip(shape, strides, strict=True))
    span, api = reach + dtype.itemsize if all(shape) else 0, cuda.cudadrv.driver
    memory = api.MemoryPointer(
        _numbas_context(target), api.binding.CUdeviceptr(address), span, owner
    )
    return compat.array_maker(shape, strides, dtype, span)(memory, 0)


def restrided(array: DeviceArray, shape: Shape, strides: Shape) -> DeviceArray:
    """View the same elements in another layout."""
    make = compat.array_maker(shape, strides, array.dtype, array.alloc_size)
    return make(array.gpu_data, array.stream)


def part(joined: DeviceArray, start: int, shape: Shape, strides: Shape) -> DeviceArray:
    """View a new array from `allocator`, from byte `start` on."""
    whole, size = joined.gpu_data, math.prod(shape) * joined.dtype.itemsize
    memory = _WatchedPointer(whole.context, size and whole.address + start, size, whole.owner)
    return compat.array_maker(shape, strides, joined.dtype, size)(memory, joined.stream)


def as_bytes(records: DeviceArray) -> DeviceArray:
    """View a NumPy or Numba array of records as bytes, along a new last axis."""
    if isinstance(records, np.ndarray):
        return records[..., None].view(np.uint8)
    if SIMULATED:
        return simulated(as_bytes(simulated_memory(records)))
    layout = (*records.shape, records.dtype.itemsize), (*records.strides, 1), np.dtype(np.uint8)
    return compat.array_maker(*layout, records.alloc_size)(records.gpu_data, records.stream)


# ---- In a simulator, where a device's memory is the host's ----


def simulated(array: np.ndarray) -> Any:
    """Make a device array of the simulator over this very memory."""
    if SIMULATED:
        return cuda.devicearray.FakeCUDAArray(array)
    pointer = ctypes.c_void_p(array.ctypes.data)
    memory = cuda.MemoryPointer(cuda.current_context(), pointer, array.nbytes, array)
    return cuda.devicearray.DeviceNDArray(array.shape, array.strides, array.dtype, 0, memory)


def is_device_array(x: object) -> bool:
    return hasattr(type(x), "__cuda_ndarray__") or hasattr(x, "__cuda_array_interface__")


@functools.cache
def _has_gpu() -> bool:
    try:
        return driver.device_count() > 0
    except (OSError, driver.DriverError):
        return False


def is_simulated(x: Any) -> bool:
    """Tell whether a device array, or its memory, is the simulator's and not a real GPU's."""
    owner = getattr(getattr(x, "gpu_data", x), "owner", None)
    if isinstance(owner, np.ndarray) or not _has_gpu():
        return True
    return hasattr(owner, "gpu_data") and is_simulated(owner)


def simulated_address(x: Any) -> int:
    if not is_simulated(x):
        raise TypeError(
            "the simulator has no way to reach a real GPU's memory: make the array in it"
        )
    if hasattr(x, "device_ctypes_pointer"):
        return x.device_ctypes_pointer.value or 0
    return x.__cuda_array_interface__["data"][0]


def simulated_view(x: Any) -> np.ndarray:
    """Return the memory of one of the simulator's device arrays, which the view keeps alive."""
    if isinstance(x, np.ndarray):  # a mapped or a managed array
        return np.ndarray.view(x, np.ndarray)
    if hasattr(x, "_ary"):
        return np.asarray(simulated_memory(x))
    if hasattr(x, "gpu_data"):
        shape, strides, dtype = x.shape, x.strides, x.dtype
    else:
        given = x.__cuda_array_interface__
        shape, strides, dtype = given["shape"], given.get("strides"), np.dtype(given["typestr"])
    if 0 in shape:
        return np.empty(shape, dtype)
    layout = {"shape": shape, "strides": strides, "typestr": f"|V{dtype.itemsize}", "version": 3}
    interface = {**layout, "data": (simulated_address(x), False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=x)).view(dtype)
