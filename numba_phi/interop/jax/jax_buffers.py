"""Run a call on XLA's buffers, inside a function that JAX has compiled.

XLA calls Python back with the addresses of its buffers and with its stream, so the kernels run in
its order, and nothing passes through the host.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from ...backends.gpu import target as gpu
from ...backends.gpu.pool import Allocation
from ...core import adapters
from ...core.adapters import HOST, Adapter, Allocator, Place, Spec
from ...core.backend import chosen
from ...core.dtypes import BFLOAT16
from ...core.tensor import Array, Meta, Shape, contiguous_strides
from ...ops.definition import Args, Outputs, as_list
from ...ops.op import Op
from ...ops.transforms import Call
from .. import dlpack
from .jax_narrowing import check_fits, narrowing, surely_fitting


@dataclass(slots=True)
class _Buffer:
    spec: Spec
    address: int
    stream: int
    owner: object = None


class _BufferAdapter(Adapter):
    def describe(self, x: _Buffer) -> tuple[Spec, int]:
        return x.spec, x.address

    def allocator(self, device: Place, shape: Shape, strides: Shape, dtype: np.dtype) -> Allocator:
        steps, size = (
            tuple(n * dtype.itemsize for n in strides),
            Meta(shape, dtype).size * dtype.itemsize,
        )

        def allocate(beside: _Buffer) -> tuple[_Buffer, int]:
            owner: Any = np.empty(size, np.uint8) if device == HOST else None
            if owner is None:
                owner = Allocation(gpu.gpu(device).device.pool, size, beside.stream)
            address = owner.ctypes.data if device == HOST else owner.address
            spec = self, shape, steps, dtype, device, 0, *beside.spec[-2:]
            return _Buffer(spec, address, beside.stream, owner), address

        return allocate

    def stream(self, device: Place) -> Callable[[_Buffer], int]:
        return lambda x: x.stream

    def host_view(self, x: _Buffer) -> np.ndarray:
        _, shape, strides, dtype, *_ = x.spec
        return (
            dlpack.Memory(x.address, shape, strides, dtype, HOST, False, x)
            .as_numpy(False)
            .view(dtype)
        )


_BUFFERS = adapters.by_type[_Buffer] = _BufferAdapter()


class Layouts:
    """The buffers of a callback: the inputs, and then results of these shapes and dtypes."""

    def __init__(self, inputs: Sequence[Meta], own: Sequence[Meta]) -> None:
        dtypes = [jax.dtypes.canonicalize_dtype(x.dtype) for x in own]
        self.results = list(map(jax.ShapeDtypeStruct, [x.shape for x in own], dtypes))
        self.is_narrowed = [x.dtype for x in own] != dtypes
        self._layouts = [
            (_BUFFERS, x.shape, contiguous_strides(x.shape, x.dtype.itemsize), x.dtype)
            for x in (*inputs, *self.results)
        ]

    def run(
        self, op: Op, args_of: Callable[[Args], Args], context: Any, outputs: Args, inputs: Args
    ) -> None:
        """Fill XLA's outputs. `args_of` makes the operator's arguments from its inputs."""
        kind, ordinal = outputs[0].__dlpack_device__()
        device, stream = (HOST, 0) if kind == dlpack.CPU else (ordinal, context.stream)
        arrays, backend = [], chosen.get() if device == HOST else None
        for layout, x in zip(self._layouts, (*inputs, *outputs), strict=True):
            if device == HOST or layout[3] == BFLOAT16:  # which the CUDA Array Interface lacks
                address = dlpack.address_in(x.__dlpack__())
            else:
                address = x.__cuda_array_interface__["data"][0]
            arrays.append(_Buffer((*layout, device, address & 15, True, backend), address, stream))
        args, out = args_of(arrays), Outputs(arrays[len(inputs) :])
        if not self.is_narrowed:
            op(*args, out=out)
            return
        results, fitting = as_list(op(*args)), surely_fitting(op, args)
        for k, (wide, narrow) in enumerate(zip(results, out, strict=True)):
            if k not in fitting:
                check_fits(wide, narrow.spec[3])
            narrowing(narrow.spec[3])(wide, out=narrow)


def callback(call: Call, metas: Sequence[Meta]) -> Callable[..., list[Array]]:
    """Return a function that JAX can compile, and that runs the call on arrays like these."""
    layouts, backend = Layouts(metas, as_list(call.infer_meta(metas))), chosen.get()

    def run(context: Any, outputs: list[Any], *inputs: Any) -> None:
        token = chosen.set(backend)
        try:
            layouts.run(call.op, call.args, context, outputs, inputs)
        finally:
            chosen.reset(token)

    return buffer_callback(run, layouts.results)
