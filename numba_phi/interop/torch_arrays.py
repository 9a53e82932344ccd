"""PyTorch tensors, on the CPU and on GPUs."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor, is_grad_enabled
from torch._C import _DisableFuncTorch, _is_tracing
from torch.autograd import forward_ad
from torch.utils import _python_dispatch as modes

from ..backends import gpu
from ..core import dtypes
from ..core.adapters import HOST, Adapter, Allocator, ArrayInfo, Device, Spec, ViewRule
from ..core.backend import chosen
from ..core.dispatch import Redispatch, hooks
from ..core.tensor import Array, Meta, Shape
from ..funcs.op import Args, Op, Result

TO_TORCH = {dtype: getattr(torch, dtype.name) for dtype in dtypes.ALL}
_FROM_TORCH = {theirs: ours for ours, theirs in TO_TORCH.items()}
TorchDtype: TypeAlias = "torch.dtype"

# A tensor with no memory has its offset for an address. Real memory seldom lies as low as this.
_LOW_ADDRESS = 1 << 40
_TRACERS = [getattr(torch._C._TorchDispatchModeKey, key) for key in ("PROXY", "FAKE", "FUNCTIONAL")]


def numpy_dtype(dtype: TorchDtype) -> np.dtype:
    if dtype not in _FROM_TORCH:
        raise TypeError(f"tensors of {dtype} are not supported")
    return _FROM_TORCH[dtype]


def _record(op: Op, args: Args, out: Array) -> Result:
    return hooks.torch_ops().record(op, args, out)  # which loads PyTorch's compiler


def _differentiate(op: Op, args: Args, out: Array) -> Result:
    return hooks.interop("torch_ops").differentiate(op, args, out)


def mode_is_tracing() -> bool:
    """Tell whether a mode such as that of `make_fx` needs to see every operator in this thread."""
    before_dispatch = torch._C.DispatchKey.PreDispatch
    return any(map(torch._C._get_dispatch_mode, _TRACERS)) or (
        torch._C._dispatch_tls_is_dispatch_key_included(before_dispatch)
        and not torch._C._dispatch_tls_is_dispatch_key_excluded(before_dispatch)
        and torch._ops._len_torch_dispatch_stack_pre_dispatch() > 0
    )


def _check_storage(x: Tensor) -> None:
    if x._is_zerotensor() or torch._is_functional_tensor(x):
        raise Redispatch(_record)  # PyTorch's dispatcher gives these their memory
    if _is_tracing():
        return
    last = x.storage_offset() + sum((n - 1) * s for n, s in zip(x.shape, x.stride(), strict=True))
    if x.numel() and x.untyped_storage().nbytes() < (last + 1) * x.element_size():
        raise ValueError(f"the storage of a tensor of shape {list(x.shape)} has been freed")


class TorchAdapter(Adapter):
    def describe(self, x: Tensor) -> tuple[Spec, int]:
        if modes._is_in_torch_dispatch_mode and mode_is_tracing():
            raise Redispatch(_record)
        if forward_ad._current_level >= 0 and (
            torch._C._functorch.is_batchedtensor(x) or forward_ad.unpack_dual(x).tangent is not None
        ):
            raise Redispatch(_record)
        if x.requires_grad and is_grad_enabled():
            raise Redispatch(_record if _is_tracing() else _differentiate)
        try:
            address, shape = x.data_ptr(), x.shape
        except RuntimeError:
            _check_layout(x)
            raise Redispatch(_record) from None  # as under `torch.vmap`
        if not shape and _is_tracing():
            raise Redispatch(_record)
        if address < _LOW_ADDRESS:
            _check_storage(x)
        dtype, device = (
            x.dtype,
            x.get_device() if x.is_cuda else (x.is_cpu or x.device, chosen.get()),
        )
        lazy = x.is_neg() or (dtype.is_complex and x.is_conj())
        return (self, shape, x.stride(), dtype, device, address & 15, lazy), address

    def info(self, spec: Spec) -> ArrayInfo:
        _, shape, strides, their_dtype, device, address_mod_16, lazy = spec
        if _is_tracing():  # `torch.jit.trace` makes tensors of the sizes, so no plan is ever found
            raise Redispatch(_record)
        if lazy:
            raise TypeError("a tensor is a lazy view: pass x.resolve_conj().resolve_neg()")
        dtype = numpy_dtype(their_dtype)
        layout = tuple(shape), tuple([stride * dtype.itemsize for stride in strides]), dtype
        if isinstance(device, int):
            return ArrayInfo(*layout, device, address_mod_16)
        if device[0] is not True:
            raise TypeError(
                f"a tensor must be on the CPU or a CUDA device, not on {device[0].type}"
            )
        return ArrayInfo(*layout, HOST, address_mod_16, backend=device[1])

    def allocator(self, device: Device, shape: Shape, strides: Shape, dtype: np.dtype) -> Allocator:
        empty, their_dtype = _empty_on(device), TO_TORCH[dtype]

        def allocate(beside: Tensor) -> tuple[Tensor, int]:
            try:
                tensor = empty(shape, strides, their_dtype)
            except torch.OutOfMemoryError:  # which only a GPU raises
                gpu.gpu(device).device.pool.release_idle_memory()
                tensor = empty(shape, strides, their_dtype)
            return tensor, tensor.data_ptr()

        return allocate

    def stream(self, device: Device) -> Callable[[Tensor], int]:
        if device == HOST:
            return super().stream(device)
        current = torch._C._cuda_getCurrentRawStream
        return lambda x: current(device)

    def view(self, op: str, x: Tensor, rule: ViewRule) -> Tensor | None:
        _check_layout(x)
        layout = rule(tuple(x.shape), x.stride())
        return layout and x.view(layout[0])

    def split(self, joined: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
        rows = [math.prod(shape[:-1]) for shape in shapes]
        pairs = zip(joined.split_with_sizes(rows), shapes, strict=True)
        return [part if len(shape) == 2 else part.view(shape) for part, shape in pairs]

    def meta(self, op: str, x: Tensor) -> Meta:
        return Meta(tuple(x.shape), numpy_dtype(x.dtype))

    def with_shape(self, x: Tensor, shape: Shape) -> Tensor:
        return x.reshape(shape)

    def values(self, x: Tensor) -> Tensor:
        with _DisableFuncTorch():  # which would wrap even a constant
            x = x.detach().resolve_conj().resolve_neg()
            return x.clone() if x._is_zerotensor() else x

    def host_view(self, x: Tensor) -> np.ndarray:
        with _DisableFuncTorch():
            if x.dtype == torch.bfloat16:
                return x.detach().view(torch.int16).numpy().view(dtypes.BFLOAT16)
            return x.detach().numpy()

    def mark_written(self, x: Tensor) -> None:
        if not x.is_inference():
            torch.autograd.graph.increment_version(x)


class _SubclassAdapter(TorchAdapter):
    """For a class that intercepts PyTorch's operators, as its compiler's do, and must see ours."""

    def describe(self, x: Tensor) -> tuple[Spec, int]:
        raise Redispatch(_record)

    def values(self, x: Tensor) -> Tensor:
        raise TypeError(f"the values of a {type(x).__name__} cannot be read")


def _check_layout(x: Tensor) -> None:
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(f"numba_phi needs strided tensors that are not nested, got {x.layout}")


@functools.cache
def _empty_on(device: Device) -> Callable[[Shape, Shape, TorchDtype], Tensor]:
    """Return what allocates a plain tensor, past the dispatcher and whatever modes it is in."""
    guards = torch._C._dynamo.guards
    if device == HOST or torch.cuda.device_count() == 1:
        return guards._empty_strided_cpu if device == HOST else guards._empty_strided_cuda

    def empty(shape: Shape, strides: Shape, dtype: TorchDtype) -> Tensor:
        with torch.cuda.device(device):
            return guards._empty_strided_cuda(shape, strides, dtype)

    return empty


ADAPTER, _SUBCLASS = TorchAdapter(), _SubclassAdapter()


def adapter_for(cls: type[Tensor]) -> Adapter:
    return ADAPTER if cls.__torch_dispatch__ is Tensor.__torch_dispatch__ else _SUBCLASS
