"""CuPy arrays."""

from collections.abc import Callable

import cupy
import numpy as np

from ..backends.gpu import target as gpu
from ..core.adapters import Adapter, Allocator, Place, Spec
from ..core.tensor import Array, Shape, contiguous_strides


class CupyAdapter(Adapter):
    pool_knows_graphs = False

    def describe(self, x: Array) -> tuple[Spec, int]:
        memory = x.data
        address = memory.ptr
        return (self, x.shape, x.strides, x.dtype, memory.device_id, address & 15), address

    def allocator(self, device: Place, shape: Shape, strides: Shape, dtype: np.dtype) -> Allocator:
        current_device = cupy.cuda.runtime.getDevice
        is_row_major = strides == contiguous_strides(shape)
        has_neighbours = cupy.cuda.runtime.getDeviceCount() > 1
        steps = tuple(stride * dtype.itemsize for stride in strides)

        def allocate(beside: Array) -> tuple[Array, int]:
            if has_neighbours and current_device() != device:
                with cupy.cuda.Device(device):
                    return allocate(beside)
            try:
                array = cupy.ndarray(shape, dtype)
            except MemoryError:
                gpu.gpu(device).device.pool.release_idle_memory()
                array = cupy.ndarray(shape, dtype)
            memory = array.data
            return array if is_row_major else cupy.ndarray(shape, dtype, memory, steps), memory.ptr

        return allocate

    def stream(self, device: Place) -> Callable[[Array], int]:
        current_stream = cupy.cuda.get_current_stream
        return lambda x: current_stream(device).ptr


_ADAPTER = CupyAdapter()


def adapter_for(cls: type) -> Adapter:
    return _ADAPTER
