"""How the shows and clicks that `cvm` and `fused_seqpool_cvm` are given reach a pull's push.

They travel in the first two columns of the gradient, where autograd adds the derivatives of any
other use of the rows. So where one of the two operators takes the rows of a pull as they are, its
backward pass hands the counts to that `Pull` itself.
"""

import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends import gpu
from ..backends.cpu import CPU
from ..core.dtypes import FLOAT32
from ..funcs.op import Args, Op, Result
from ..kernels import _offsets
from ..kernels import fused_seqpool_cvm as seqpool
from ..kernels.cvm import CVM
from ..sparse.optimizers import EMBED_W
from ..sparse.table import SparseTable
from .torch_autograd import Context, as_tensor
from .torch_memory import TorchContext, dense, plain

_FUSED = seqpool.FUSED_SEQPOOL_CVM
_alarms: weakref.WeakKeyDictionary[SparseTable, Tensor | None] = weakref.WeakKeyDictionary()


def counts_in(table: SparseTable, grad: Tensor, calls: int) -> Tensor:
    """Read the counts from a gradient, after so many backward calls of the two operators.

    With one such call and whole shows, they are as it put them there. Otherwise each position is
    one show, and its clicks are in the proportion that the gradient has.
    """
    if calls <= 0:
        return torch.eye(1, 2, dtype=grad.dtype, device=grad.device).expand(len(grad), 2)
    shows, clicks = grad[:, :2].unbind(1)
    is_mixed = ((shows != shows.round()) | (shows < 0)).any() & grad.isfinite().all()
    _warn_if_mixed(table, is_mixed)
    rates = torch.where(shows > 0, clicks / shows, 0).nan_to_num(0).clamp(0, 1)
    single = torch.stack([torch.ones_like(rates), rates], 1)
    return torch.where(is_mixed, single, grad[:, :2]) if calls == 1 else single


def _warn_if_mixed(table: SparseTable, is_mixed: Tensor) -> None:
    """Warn once, perhaps in a later call, since this does not wait for the device."""
    if table not in _alarms:
        _alarms[table] = torch.zeros(
            (), dtype=torch.bool, device="cpu", pin_memory=is_mixed.is_cuda
        )
    if (alarm := _alarms[table]) is not None and (alarm or alarm.copy_(is_mixed, True)):
        _alarms[table] = None
        warnings.warn(
            "SparseEmbedding: other gradients were added to the counts that cvm passed back, so "
            "each id counts as one show and its clicks are an estimate. For exact clicks, give cvm "
            "the layer's rows or views of them, outside torch.compile",
            RuntimeWarning,
            stacklevel=2,
        )


class Pull:
    """One forward call of a `SparseEmbedding` that autograd has recorded."""

    def __init__(self, table: SparseTable, ids: Tensor, lengths: list[int], samples: int) -> None:
        self.table, self.ids, self.lengths, self.samples = table, ids, lengths, samples
        self.guessed_samples = False  # from slots that may be ragged, so pooling knows better
        self.counts: Tensor | None = None  # the most that any backward pass has brought
        self.pushed: Tensor | None = None  # the counts that the table has taken
        self._notes: list[tuple[slice, Tensor]] = []
        self._calls = _offsets.gradient_calls[0]

    def note(self, positions: slice, grad: Tensor) -> None:
        self._notes.append((positions, grad.detach()[:, :2]))

    def note_samples(self, samples: int) -> None:
        if self.guessed_samples and samples:
            self.samples, self.guessed_samples = samples, False

    def count(self, grad: Tensor) -> None:
        """Update `counts` at the end of a backward pass."""
        notes, self._notes = self._notes, []
        calls, self._calls = _offsets.gradient_calls[0] - self._calls, _offsets.gradient_calls[0]
        if len(notes) == 1 and notes[0][0] == slice(0, len(grad), 1):
            counts = notes[0][1]
        elif notes:
            counts = grad.new_full((len(grad), 2), -torch.inf)
            for positions, some in notes:
                counts[positions] = counts[positions].maximum(some)
            is_left = counts.isneginf()
            counts = counts.where(~is_left, counts_in(self.table, grad * is_left[:, :1], calls))
        else:
            counts = counts_in(self.table, grad, calls)
        self.counts = counts if self.counts is None else counts.maximum(self.counts)

    def for_push(self, grad: Tensor) -> Tensor:
        """Put the counts in a gradient. Its clicks are those that the table has yet to take."""
        counts, pushed = self.counts, self.pushed
        assert counts is not None
        if pushed is not None:
            counts = torch.stack([counts[:, 0], counts[:, 1] - pushed[:, 1]], 1)
        return torch.cat([counts, grad[:, EMBED_W:]], 1)


def _pull_of(x: object) -> Pull | None:
    base = getattr(x, "_base", None)
    return None if base is None else getattr(base.grad_fn, "pull", None)


def _place_of(x: Tensor) -> tuple[Pull, slice] | None:
    """Return the pull and its positions, if a tensor is a view of whole rows of one."""
    if (pull := _pull_of(x)) and x.requires_grad and x.ndim == 2 and len(x):
        size, (step, inner) = pull.table.size, x.stride()
        start, step = x.storage_offset(), step if len(x) > 1 else size
        if (x.shape[1], inner, start % size, step % size) == (size, 1, 0, 0) and step:
            return pull, slice(
                start // size, (start + (len(x) - 1) * step) // size + 1, step // size
            )
    return None


class _Watch(torch.autograd.Function):
    """Passes rows on to one operator, and notes the counts that come back from it."""

    @staticmethod
    def forward(ctx: Context, places: list[Any], *rows: Tensor) -> tuple[Tensor, ...]:
        ctx.places = places
        ctx.mark_non_differentiable(*(x for x in rows if not x.requires_grad))
        return rows

    @staticmethod
    def backward(ctx: Context, *grads: Tensor) -> tuple[Tensor | None, ...]:
        pairs = list(zip(ctx.places, grads, strict=True))
        _offsets.gradient_calls[0] -= all(place or not len(grad) for place, grad in pairs)
        for place, grad in pairs:
            if place:
                place[0].note(place[1], grad)
        return None, *grads


class _Pooling(NamedTuple):
    pull: Pull
    offsets: Tensor  # int64, with a row for each slot
    cvm: Any
    pad_value: float
    use_cvm: bool


def _context_for(x: Tensor) -> TorchContext:
    return TorchContext(gpu.gpu(x.get_device()) if x.is_cuda else CPU)


class _PoolSlots(torch.autograd.Function):
    """`fused_seqpool_cvm` on all the slots of a pull, which the host handles as one matrix."""

    @staticmethod
    def forward(ctx: Context, call: _Pooling, *slots: Tensor) -> Tensor:
        joined, context = slots[0]._base, _context_for(slots[0])
        (count, ends), size = call.offsets.shape, joined.shape[1]
        offsets = dense(call.offsets)
        if call.offsets.device != context.device:
            offsets = context.upload(call.offsets.numpy())
        ctx.call, ctx.parts = (
            call,
            seqpool.Parts(call.pull.lengths, ends - 1, size, offsets, call.use_cvm),
        )
        ctx.save_for_backward(call.cvm)
        out = context.tensor((count * (ends - 1), size - 2 * (not call.use_cvm)), FLOAT32)
        seqpool.pool_parts(context, ctx.parts, dense(joined), call.pad_value, dense(out))
        return out

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        call, parts, [cvm], context = ctx.call, ctx.parts, ctx.saved_tensors, _context_for(grad)
        if cvm is None:
            cvm = torch.eye(1, 2, device=grad.device).expand(parts.samples, 2)
        cvm, lengths = plain(cvm, grad.device, torch.float32), call.pull.lengths
        if torch.is_grad_enabled():  # for a second derivative
            grads, attrs = (
                grad.split(parts.samples),
                (tuple(lengths), parts.columns, call.use_cvm, 2),
            )
            out = seqpool.FUSED_SEQPOOL_CVM_GRAD(list(grads), list(call.offsets), cvm, *attrs)
            _offsets.gradient_calls[0] -= 1
        else:
            out, grad = (
                context.tensor((sum(lengths), parts.columns), FLOAT32),
                plain(grad, grad.device, torch.float32),
            )
            seqpool.pool_parts_grad(context, parts, dense(grad), dense(cvm), dense(out))
        call.pull.note(slice(0, len(out), 1), out)
        return None, *out.split_with_sizes(lengths)


def _stacked_offsets(pull: Pull, slots: Sequence[Tensor], offsets: Sequence[Any]) -> Tensor | None:
    """Stack the offsets, if they are right and the slots are all those of the pull in order."""
    split, lengths = slots[0].grad_fn, pull.lengths
    if (
        len(slots) != len(lengths)
        or not split
        or split.next_functions[0][0] is not slots[0]._base.grad_fn
    ):
        return None
    for k, x in enumerate(slots):
        if getattr(x, "grad_fn", None) is not split or x.output_nr != k or x.ndim != 2:
            return None
    try:
        stacked = torch.stack([as_tensor(each) for each in offsets])
    except (RuntimeError, TypeError, ValueError):  # which the operator itself explains
        return None
    if stacked.dtype not in (torch.int32, torch.int64) or stacked.ndim != 2 or stacked.shape[1] < 2:
        return None
    if stacked.is_cpu:
        return stacked.long() if _offsets.are_rising(stacked.numpy(), lengths) else None
    return stacked.long() if stacked.device == slots[0].device else None


def on_pulled_rows(op: Op, args: Args, run: Callable[[Op, Args], Result]) -> Result:
    """Run a call of any operator under autograd, and see to its counts if it passes some back."""
    if op is not CVM and op is not _FUSED:
        return run(op, args)
    slots = args[0] if op is _FUSED else args[:1]
    if op is _FUSED and (pull := _pull_of(slots[0])) and args[-1] == 2:
        offsets = _stacked_offsets(pull, slots, args[1])
        if offsets is not None:
            cvm = None if args[2] is None else as_tensor(args[2]).detach()
            pull.note_samples(offsets.shape[1] - 1)
            return _PoolSlots.apply(_Pooling(pull, offsets, cvm, *args[3:5]), *slots)
    places = list(map(_place_of, slots))
    if not any(places) or (op is _FUSED and args[-1] < 2):
        return run(op, args)
    watched = _Watch.apply(places, *map(as_tensor, slots))
    result = run(op, (list(watched) if op is _FUSED else watched[0], *args[1:]))
    for place, x in zip(places, slots, strict=True):
        if op is _FUSED and place and len(x) in place[0].lengths:
            place[0].note_samples(len(result) // len(slots))
    return result
