"""Numba's managed and mapped arrays, which are NumPy arrays that a GPU can reach too.

They count as host arrays, unless the call also has an array on a GPU. Such a call waits for its
kernels, since the host may touch these arrays at any time. Any other call first waits for the
array's stream, as the CUDA Array Interface asks of a consumer.
"""

import numpy as np

from ..backends.gpu import driver, numba_arrays
from ..backends.gpu import target as gpu
from ..backends.gpu.device import Device
from ..core import adapters
from ..core.adapters import NUMPY, Adapter, RedispatchAdapter, ViewRule
from ..core.tensor import Array
from ..ops.definition import Args, Result
from ..ops.op import Op
from . import dlpack
from .foreign_arrays import Borrowed, given_back


def _is_on_gpu(x: Array) -> bool:
    if type(x) in (list, tuple):
        return any(map(_is_on_gpu, x))
    if isinstance(x, np.ndarray):
        return False
    if hasattr(x, "__dlpack_device__"):
        return x.__dlpack_device__()[0] in (dlpack.CUDA, dlpack.CUDA_MANAGED)
    return hasattr(x, "__cuda_array_interface__")


def _allocation_under(x: Array) -> Array | None:
    """Find the array that `x` is a view of. A copy has the same class, but ordinary memory."""
    while isinstance(x, np.ndarray) and not hasattr(x, "gpu_data"):
        x = x.base
    return x if isinstance(x, np.ndarray) else None


def _on_host(x: Array) -> np.ndarray:
    """View `x` as a NumPy array, once the work on its stream has ended, if it has a stream."""
    if (whole := _allocation_under(x)) is not None and whole.stream:
        stream = numba_arrays.stream_of(whole)
        if not driver.is_capturing(stream):  # a wait would spoil the capture
            gpu.gpu(driver.device_of(whole.ctypes.data)).device.wait(stream)
    return np.asarray(x)


def _viewed(x: Array, devices: set[Device] | None) -> Array:
    """View managed arrays on their GPUs, which are added to the set, or with None on the host."""
    if type(x) in (list, tuple):
        return type(x)(_viewed(each, devices) for each in x)
    if adapters.find(x) is not _ADAPTER:
        return x
    if devices is None or (whole := _allocation_under(x)) is None:
        return _on_host(x)
    address, layout = x.ctypes.data, (x.shape, x.strides, x.dtype)
    devices.add(device := gpu.gpu(driver.device_of(address)).device)
    device.order(numba_arrays.stream_of(whole), 0)
    return Borrowed(dlpack.Memory(address, *layout, device.ordinal, x.flags.writeable, x), None, x)


class _ManagedAdapter(RedispatchAdapter):
    @staticmethod
    def binding(op: Op, args: Args, out: Array) -> Result:
        devices = set[Device]() if _is_on_gpu([op.arrays_in(args), out]) else None
        result = op(
            *op.map_arrays(lambda _, x: _viewed(x, devices), args), out=_viewed(out, devices)
        )
        for device in devices or ():
            device.wait(0)
        return given_back(result) if out is None else out

    def values(self, x: Array) -> np.ndarray:
        return _on_host(x)

    def view(self, op: str, x: Array, rule: ViewRule) -> Array | None:
        return NUMPY.view(op, _on_host(x), rule)


_ADAPTER = _ManagedAdapter()


def adapter_for(cls: type) -> Adapter:
    return _ADAPTER
