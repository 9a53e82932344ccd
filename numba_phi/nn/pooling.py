"""`fused_seqpool_cvm` on all the slots of one pull, with little work on the host for each slot."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..backends.cpu.target import CPU
from ..backends.gpu import target as gpu
from ..backends.simulator.target import SIMULATOR
from ..compiler.launch import Target
from ..core.backend import current_target
from ..core.context import DeviceContext
from ..core.dtypes import FLOAT32
from ..core.tensor import DenseTensor
from ..interop.torch.torch_autograd import Context, as_tensor, quick_apply
from ..interop.torch.torch_table import is_traced
from ..kernels import _offsets
from ..kernels import fused_seqpool_cvm as seqpool
from .memory import context_for, dense, plain


class Uploaded(NamedTuple):
    """Offsets that a pull has checked and copied to the device, on the stream of a context."""

    context: DeviceContext
    values: np.ndarray
    copy: DenseTensor


class Pooling(NamedTuple):
    lengths: list[int]  # of the slots
    offsets: Tensor  # int64, with a row for each slot
    uploaded: Uploaded | None  # if it has the same values
    cvm: Any
    pad_value: float
    use_cvm: bool


def _target_for(x: Tensor) -> Target:
    """Choose the operator's own target, unless that would have to copy the tensor to a GPU."""
    if x.is_cuda:
        return gpu.gpu(x.get_device())
    return SIMULATOR if current_target() is SIMULATOR else CPU


class _PoolSlots(torch.autograd.Function):
    """`fused_seqpool_cvm` on all the slots of a pull, which the host handles as one matrix."""

    @staticmethod
    def forward(ctx: Context, call: Pooling, *slots: Tensor) -> Tensor:
        ctx.call, ctx.target = call, _target_for(slots[0])
        joined, context = slots[0]._base, context_for(ctx.target)
        (count, ends), size = call.offsets.shape, joined.shape[1]
        if call.uploaded and call.uploaded.context is context:
            offsets = call.uploaded.copy
        elif call.offsets.device == context.device:
            offsets = dense(call.offsets)
        else:
            offsets = context.upload(call.offsets.numpy())
        ctx.parts = seqpool.Parts(call.lengths, ends - 1, size, offsets, call.use_cvm)
        out = context.tensor((count * (ends - 1), size - 2 * (not call.use_cvm)), FLOAT32)
        seqpool.pool_parts(context, ctx.parts, joined.data_ptr(), call.pad_value, out.data_ptr())
        ctx.save_for_backward(call.cvm, out if call.use_cvm and call.cvm is None else None)
        return out

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        call, parts, (cvm, logs) = ctx.call, ctx.parts, ctx.saved_tensors
        context, lengths, counts = context_for(ctx.target), call.lengths, 2
        if logs is not None:
            grad, counts = _offsets.log_counts_grad(torch, grad, logs[:, :2].cumsum(1).expm1()), 0
        cvm = grad.new_zeros(parts.samples, counts) if cvm is None else cvm
        cvm = plain(cvm, grad.device, torch.float32)
        if torch.is_grad_enabled():  # for a second derivative
            grads = list(grad.split(parts.samples))
            attrs = tuple(lengths), parts.columns, call.use_cvm and counts > 0, counts
            out = seqpool.FUSED_SEQPOOL_CVM_GRAD(grads, list(call.offsets), cvm, *attrs)
        else:
            out = context.tensor((sum(lengths), parts.columns), FLOAT32)
            grad = plain(grad, grad.device, torch.float32)
            seqpool.pool_parts_grad(context, parts, grad.data_ptr(), dense(cvm), out.data_ptr())
        return None, *out.split_with_sizes(lengths)


_pool_slots = quick_apply(_PoolSlots)


def pool(slots: list[Tensor], offsets: list[Any], cvm: Any, *attrs: Any) -> Tensor:
    """Do what the operator does, and more quickly for the rows of a `SparseEmbedding`."""
    base = slots[0]._base
    lengths = [] if base is None else getattr(base.grad_fn, "slot_lengths", [])
    is_quick = lengths and attrs[2] == 2 and not is_traced()
    if not is_quick or (found := _stacked_offsets(lengths, slots, offsets)) is None:
        return seqpool.FUSED_SEQPOOL_CVM(slots, offsets, cvm, *attrs)
    cvm = None if cvm is None else as_tensor(cvm).detach()
    return _pool_slots(Pooling(lengths, *found, cvm, *attrs[:2]), *slots)


def _stacked_offsets(
    lengths: Any, slots: Sequence[Tensor], offsets: Sequence[Any]
) -> tuple[Tensor, Uploaded | None] | None:
    """Stack the offsets, if they are right and the slots are all those of the pull in order."""
    split = slots[0].grad_fn
    if (
        len(slots) != len(lengths)
        or not split
        or split.next_functions[0][0] is not slots[0]._base.grad_fn
    ):
        return None
    for k, x in enumerate(slots):
        if getattr(x, "grad_fn", None) is not split or x.output_nr != k or x.ndim != 2:
            return None
    if (joined := stacked(offsets)) is None or joined.shape[1] < 2:
        return None
    if not joined.is_cpu:
        return (joined, None) if joined.device == slots[0].device else None
    uploaded, values = slots[0]._base.grad_fn.uploaded, joined.numpy()
    if uploaded and np.array_equal(uploaded.values, values):
        return joined, uploaded
    return (joined, None) if _offsets.are_rising(values, lengths) else None


def stacked(offsets: Sequence[Any]) -> Tensor | None:
    """Copy vectors of int32 or int64 to the rows of an int64 matrix, unless they are not alike."""
    try:
        rows = [x if type(x) is Tensor else as_tensor(x) for x in offsets]
        [shape] = {x.shape for x in rows}
        joined = torch.cat(rows).view(len(rows), *shape)  # `stack` would first view each of them
    except (RuntimeError, TypeError, ValueError):  # which the caller's slower way explains
        return None
    if joined.ndim != 2 or joined.dtype not in (torch.int32, torch.int64):
        return None
    return joined if joined.dtype is torch.int64 else joined.long()


seqpool.POOLS[Tensor] = pool
