"""Many arrays of changing lengths in one launch, which finds them in a table of addresses."""

from collections.abc import Sequence

import numpy as np

from ..compiler.launch import Tree
from ..core.context import DeviceContext
from ..core.tensor import DenseTensor, Meta, view_strides
from ..funcs.copy import convert
from .replay import Replay


@Replay
def _convert(
    dev_ctx: DeviceContext, layouts: Tree, dtypes: Sequence[np.dtype], addresses: Sequence[int]
) -> None:
    source, target = (
        DenseTensor(shape, dtypes[k], strides, addresses[k], bounds, None, mod_16)
        for k, (shape, strides, bounds, mod_16) in enumerate(layouts)
    )
    convert(dev_ctx, source, target)


def converted(dev_ctx: DeviceContext, source: DenseTensor, target: DenseTensor) -> DenseTensor:
    """Do as `copy.convert` does, but through a plan, for a host function that is not recorded."""
    assert not (source.offset or target.offset)
    layouts = tuple([(x.shape, x.strides, x.bounds, x.address & 15) for x in (source, target)])
    dtypes = source.dtype, target.dtype
    _convert(dev_ctx, (layouts,), (dtypes,), (source.address, target.address))
    return target


def step_of(x: Meta, rows: bool) -> int | None:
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
    steps, itemsize = [], dtypes[0].itemsize
    for k, x in enumerate(tensors):
        step = step_of(x, rows)
        if step is None or x.dtype not in dtypes:
            dtype = x.dtype if x.dtype in dtypes else dtypes[0]
            tensors[k] = converted(dev_ctx, x, dev_ctx.empty(x.shape, dtype))
            step = x.shape[-1] if rows else 1
        steps.append(step * itemsize)
    return [x.address for x in tensors], steps
