"""Move arrays to and from the device."""

import numpy as np

from ..core import adapters
from ..core.adapters import HOST, SIMULATED_DEVICE
from ..core.backend import has_cuda, host_target
from ..core.context import DeviceContext
from ..core.dtypes import native
from ..core.tensor import Array, DenseTensor, Meta, contiguous_strides
from ..funcs.copy import copy
from .execution import target_of
from .op import Op


def _clone_infer_meta(op: str, x: Meta) -> Meta:
    return Meta(x.shape, x.dtype)


clone = Op("to_numpy", _clone_infer_meta, copy)  # makes a contiguous copy, in the same library


def to_numpy(x: Array) -> np.ndarray:
    """Return the values of any array. A host array is not copied, and a device is waited for.

    >>> phi.to_numpy(phi.to_device([1.5, 2.5]))
    array([1.5, 2.5])
    """
    op = "to_numpy"
    x = adapters.values_of(op, x)
    adapter, info, address = adapters.inspect(op, x)
    if isinstance(info.device, str):
        return adapter.host_view(x) if info.device == HOST else adapter.host_view(x).copy()
    dtype = native(info.dtype)
    if info.strides != contiguous_strides(info.shape, dtype.itemsize) or dtype != info.dtype:
        x = clone(x)
        address = adapters.inspect(op, x)[2]
    dev_ctx = DeviceContext(target_of(info), adapter.stream(info.device)(x))
    tensor = DenseTensor(info.shape, dtype, address=address)
    return dev_ctx.download(tensor, np.empty(info.shape, info.dtype))


def to_device(x: Array) -> Array:
    """Copy any array to a Numba device array, or to NumPy if there is no GPU or simulator.

    A Numba device array is returned as it is.

    >>> phi.to_device([[1, 2, 3]]).shape == (1, 3)
    True
    """
    x = adapters.values_of("to_device", x)
    if adapters.inspect("to_device", x)[0] in (adapters.DEVICE, adapters.IN_SIMULATOR):
        return x
    values = to_numpy(x)
    if not has_cuda():
        return values
    dev_ctx, shape, dtype = DeviceContext(host_target("cuda")), values.shape, native(values.dtype)
    adapter = adapters.DEVICE if dev_ctx.gpu else adapters.IN_SIMULATOR
    device = dev_ctx.gpu.ordinal if dev_ctx.gpu else SIMULATED_DEVICE
    array, address = adapter.allocator(device, shape, contiguous_strides(shape), dtype)(None)
    dev_ctx.upload(values, DenseTensor(shape, dtype, address=address))
    if dev_ctx.gpu:  # the caller's own memory may be pinned, and is then read later
        dev_ctx.gpu.wait(0)
    return array
