"""Many arrays of changing lengths in one launch, which finds them in a table of addresses."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..core import adapters
from ..core.adapters import HOST, Adapter, Place, Spec
from ..core.context import DeviceContext
from ..core.tensor import DenseTensor, Meta, view_strides
from ..funcs.copy import convert
from .op import Op


class _Operand(NamedTuple):
    """A tensor of a running call, as an array that another operator can take."""

    dev_ctx: DeviceContext
    tensor: DenseTensor


class _OperandAdapter(Adapter):
    def describe(self, x: _Operand) -> tuple[Spec, int]:
        dev_ctx, tensor = x
        assert not tensor.offset
        strides = tuple(stride * tensor.dtype.itemsize for stride in tensor.strides)
        device, address = dev_ctx.gpu.ordinal if dev_ctx.gpu else HOST, tensor.address
        layout = tensor.shape, strides, tensor.dtype, device, address & 15
        return (self, *layout, True, dev_ctx.target), address

    def stream(self, device: Place) -> Callable[[_Operand], int]:
        return lambda x: x.dev_ctx.stream


def _convert_infer_meta(op: str, x: Meta, dtype: np.dtype) -> Meta:
    return x.astype(dtype)


adapters.by_type[_Operand] = _OperandAdapter()
_CONVERT = Op("convert", _convert_infer_meta, lambda ctx, x, dtype, out: convert(ctx, x, out))


def converted(dev_ctx: DeviceContext, source: DenseTensor, target: DenseTensor) -> DenseTensor:
    """Do as `copy.convert` does, but through a plan, for a host function that is not recorded."""
    _CONVERT(_Operand(dev_ctx, source), target.dtype, out=_Operand(dev_ctx, target))
    return target


def _step(x: DenseTensor, rows: bool) -> int | None:
    """Return the stride between all elements, or between contiguous rows, or None if it varies."""
    shape, strides = x.shape, x.strides
    if rows and strides[-1] != 1 and shape[-1] > 1:
        return None
    if len(shape) == 1 + rows:
        return strides[0]
    merged = view_strides(shape, strides, 0, len(shape) - 1 - rows)
    return merged[0] if merged else None


def locate(
    dev_ctx: DeviceContext, tensors: list[DenseTensor], dtypes: Sequence[np.dtype], rows: bool
) -> tuple[list[int], list[int]]:
    """Return the tensors' addresses, and the bytes between their elements or contiguous `rows`.

    A tensor with no such layout, or with none of the dtypes, is replaced in the list by a copy.
    """
    steps, rank, itemsize = [], 1 + rows, dtypes[0].itemsize
    for k, x in enumerate(tensors):
        strides = x.strides
        step = strides[0] if len(strides) == rank and strides[-1] == 1 else _step(x, rows)
        if step is None or x.dtype not in dtypes:
            dtype = x.dtype if x.dtype in dtypes else dtypes[0]
            tensors[k] = converted(dev_ctx, x, dev_ctx.empty(x.shape, dtype))
            step = x.shape[-1] if rows else 1
        steps.append(step * itemsize)
    return [x.address for x in tensors], steps
