"""Run a table's kernels on contiguous tensors, in PyTorch's stream and with its allocator."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..backends.gpu.target import Gpu
from ..compiler.launch import Target
from ..core import checks
from ..core.adapters import HOST, Allocator
from ..core.context import DeviceContext
from ..core.dtypes import FLOAT32, INT32, INT64, UINT8
from ..core.tensor import DenseTensor, Shape, contiguous_strides
from ..interop.torch.torch_arrays import ADAPTER
from ..interop.torch.torch_private import is_zero_tensor, stream_getter
from ..sparse.keys.slots import MAX_POSITIONS, SlotList

_DTYPES = {torch.int32: INT32, torch.int64: INT64, torch.float32: FLOAT32}


def _device_of(target: Target) -> torch.device:
    """Return where a target's tensors are. The simulator's are on the CPU."""
    return torch.device(target.name if isinstance(target, Gpu) else "cpu")


device_of: Callable[..., torch.device] = functools.cache(_device_of)


def dense(x: Tensor) -> DenseTensor:
    """View a contiguous tensor as a vector for kernels."""
    size = x.numel()
    return DenseTensor((size,), _DTYPES[x.dtype], (1,), x.data_ptr(), (0, size), x)


def plain(x: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return `x`, or else a copy of it, that is contiguous and starts on 16 bytes."""
    if not x.untyped_storage().nbytes() and x.numel() and not is_zero_tensor(x):
        raise ValueError(f"the storage of a tensor of shape {list(x.shape)} has been freed")
    if x.dtype is not dtype or x.device != device:
        x = x.to(device, dtype)
    if x.is_contiguous() and not x.is_neg() and (at := x.data_ptr()) and not at % 16:
        return x
    return torch.empty(x.shape, dtype=dtype, device=device).copy_(x)


@functools.lru_cache(maxsize=256)
def _allocator(ordinal: int | None, shape: Shape, dtype: np.dtype) -> Allocator:
    device = HOST if ordinal is None else ordinal
    return ADAPTER.allocator(device, shape, contiguous_strides(shape), dtype)


def one_slot(keys: Tensor, grads: Tensor | None = None) -> SlotList:
    """Describe contiguous int64 keys, and any float32 gradients, for a pull or a push."""
    checks.at_most("a table", "the number of keys in a call", n := keys.numel(), MAX_POSITIONS)
    fields = [0, keys.data_ptr(), 8]
    fields += [] if grads is None else [grads.data_ptr(), 4 * grads.shape[1]]
    return SlotList(n, 1, fields)


class TorchContext(DeviceContext):
    def __init__(self, target: Target, stream: int) -> None:
        super().__init__(target, stream)
        self.device = device_of(target)
        self._ordinal = self.device.index

    def allocate(self, size: int) -> tuple[object, int]:
        return _allocator(self._ordinal, (size,), UINT8)(None)

    def tensor(self, shape: Shape, dtype: np.dtype) -> Tensor:
        """Allocate a contiguous tensor."""
        return _allocator(self._ordinal, shape, dtype)(None)[0]


_contexts: Callable[..., TorchContext] = functools.lru_cache(maxsize=64)(TorchContext)


def context_for(target: Target) -> TorchContext:
    """Return a context for PyTorch's current stream."""
    ordinal = device_of(target).index
    return _contexts(target, 0 if ordinal is None else stream_getter()(ordinal))
