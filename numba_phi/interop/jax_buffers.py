"""JAX's memory: its arrays outside a trace, and XLA's buffers inside a compiled function.

XLA calls Python back with the addresses of its buffers and with its stream, so the kernels run in
its order, and nothing passes through the host.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from ..backends import driver, gpu
from ..core import adapters
from ..core.adapters import HOST, Adapter, Allocator, Device, Spec
from ..core.backend import chosen, using
from ..core.dtypes import BFLOAT16
from ..core.tensor import Array, Meta, Shape, contiguous_strides
from ..funcs.elementwise import ElementwiseKernel
from ..funcs.op import Outputs, as_list
from ..funcs.transfer import clone
from . import dlpack
from .foreign_arrays import ALIGNMENT, Borrowed, given_back
from .transforms import Call


def warn_if_narrowed(dtype: np.dtype) -> None:
    if (narrow := jax.dtypes.canonicalize_dtype(dtype)) != dtype:
        message = f"a result of {dtype} is cut to {narrow}, since jax_enable_x64 is off"
        warnings.warn(f"numba_phi: {message}", stacklevel=1)


def _imported(device: Any, x: Borrowed) -> Array:
    if x.memory.address % ALIGNMENT:
        return given_back(clone(x))
    warn_if_narrowed(x.memory.dtype)
    result = jax.dlpack.from_dlpack(x)
    return result if result.device == device else jax.device_put(result, device)


def borrowed(x: Array) -> Borrowed:
    """Borrow an array, which is immutable whatever it reports. Results go to its device."""
    memory = dlpack.borrow(x)._replace(writable=False)
    return Borrowed(memory, functools.partial(_imported, *x.devices()), x)


@dataclass(slots=True)
class _Buffer:
    spec: Spec
    address: int
    stream: int
    owner: object = None


class _BufferAdapter(Adapter):
    def describe(self, x: _Buffer) -> tuple[Spec, int]:
        return x.spec, x.address

    def allocator(self, device: Device, shape: Shape, strides: Shape, dtype: np.dtype) -> Allocator:
        steps, size = (
            tuple(n * dtype.itemsize for n in strides),
            Meta(shape, dtype).size * dtype.itemsize,
        )

        def allocate(beside: _Buffer) -> tuple[_Buffer, int]:
            owner: Any = np.empty(size, np.uint8) if device == HOST else None
            if owner is None:
                owner = driver.Allocation(gpu.gpu(device).device, size, beside.stream)
            address = owner.ctypes.data if device == HOST else owner.address
            spec = self, shape, steps, dtype, device, 0, *beside.spec[-2:]
            return _Buffer(spec, address, beside.stream, owner), address

        return allocate

    def stream(self, device: Device) -> Callable[[_Buffer], int]:
        return lambda x: x.stream

    def host_view(self, x: _Buffer) -> np.ndarray:
        _, shape, strides, dtype, *_ = x.spec
        return (
            dlpack.Memory(x.address, shape, strides, dtype, HOST, False, x)
            .as_numpy(False)
            .view(dtype)
        )


_BUFFERS = adapters.by_type[_Buffer] = _BufferAdapter()


@functools.cache
def _narrowing(dtype: np.dtype) -> ElementwiseKernel:
    return ElementwiseKernel(lambda x: x, out_dtypes=dtype)


def callback(call: Call, metas: Sequence[Meta]) -> Callable[..., list[Array]]:
    """Return a function that JAX can compile, and that runs the call on arrays like these."""
    own, backend = as_list(call.infer_meta(metas)), chosen.get()
    results = [Meta(x.shape, jax.dtypes.canonicalize_dtype(x.dtype)) for x in own]
    is_narrowed = [x.dtype for x in own] != [x.dtype for x in results]
    layouts = [
        (_BUFFERS, x.shape, contiguous_strides(x.shape, x.dtype.itemsize), x.dtype)
        for x in (*metas, *results)
    ]

    def run(context: Any, outputs: list[Any], *inputs: Any) -> None:
        kind, ordinal = outputs[0].__dlpack_device__()
        device, stream = (HOST, 0) if kind == dlpack.CPU else (ordinal, context.stream)
        arrays, chosen_here = [], backend if device == HOST else None
        for layout, x in zip(layouts, (*inputs, *outputs), strict=True):
            if device == HOST or layout[3] == BFLOAT16:  # which the CUDA Array Interface lacks
                address = dlpack.address_in(x.__dlpack__())
            else:
                address = x.__cuda_array_interface__["data"][0]
            arrays.append(
                _Buffer((*layout, device, address & 15, True, chosen_here), address, stream)
            )
        args, out = call.args(arrays), Outputs(arrays[len(inputs) :])
        if not is_narrowed:
            call.op(*args, out=out)
            return
        with using(backend):
            for wide, narrow in zip(as_list(call.op(*args)), out, strict=True):
                _narrowing(narrow.spec[3])(wide, out=narrow)

    return buffer_callback(run, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results])
