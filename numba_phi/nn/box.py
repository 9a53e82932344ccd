"""A `SparseEmbedding`'s two passes, and its step."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..core import checks
from ..core.dtypes import FLOAT32
from ..interop.torch.torch_autograd import Context, as_tensor, quick_apply
from ..interop.torch.torch_library import with_metas
from ..interop.torch.torch_private import backward_pass_id
from ..sparse.box.box_sparse import PULL, PUSH
from ..sparse.box.optimizers import EMBED_W, Batch
from ..sparse.box.table import SparseTable
from ..sparse.keys.slots import MAX_POSITIONS
from .keyed import Keyed, LayerCall, Pull
from .lookup import final
from .memory import TorchContext, dense, device_of, one_slot
from .weight import Weight

UPGRADE = (
    "call it as layer(ids, clicks=labels), with offsets= for flat slots and no batch_size=, and "
    "step a phi.optim.TableStep(model) after the backward pass"
)


class _PullRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, weight: Weight, ids: Tensor, *others: Any) -> Tensor:
        ctx.weight, (ctx.call, ctx.slot_lengths, device), table = weight, others, weight.table
        # A reentrant checkpoint pulls inside a backward pass, and starts another for its part.
        ctx.outer_task = backward_pass_id()  # or -1
        context = TorchContext(table._target)
        rows = context.tensor((ids.numel(), table.size), FLOAT32)
        args = context, one_slot(context, ids), dense(rows)
        table._guard.run(PULL.name, table._pull, *args, only_reads=True)
        return rows.to(device)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, call = ctx.weight, ctx.call
        if call is None:
            raise RuntimeError(
                f"SparseEmbedding: to train the layer, {UPGRADE}. To freeze it, use "
                "requires_grad_(False)"
            )
        task = ctx.outer_task if ctx.outer_task >= 0 else backward_pass_id()
        pull = Pull(call, task, grad.detach()[:, EMBED_W:].to(call.ids.device, copy=True))
        return final(weight.passed_back(Keyed(weight.table, (), (pull,))), grad), *[None] * 4


_pull_rows = quick_apply(_PullRows)


def _joined_ids(table: SparseTable, slots: Sequence[Tensor]) -> tuple[Tensor, list[int]]:
    """Copy the slots into one, which costs the host less than many, and return their lengths."""
    first, lengths = slots[0].device, [x.numel() for x in slots]
    is_flat = all([x.dtype is torch.int64 and x.ndim == 1 and x.device == first for x in slots])
    if not is_flat or sum(lengths) > MAX_POSITIONS:
        PULL.infer_meta(PULL.name, *with_metas(PULL, (slots, table.size, None)))
        slots = [x.view(torch.int64).flatten() for x in slots]
    places = {first} if is_flat else {x.device for x in slots}
    if len(places) > 1 or first not in (torch.device("cpu"), device_of(table._target)):
        names = " and ".join(sorted(map(str, places)))
        raise ValueError(
            f"{PULL.name}: the arrays must be on the host or on {table._target.name}, got {names}"
        )
    return torch.cat(slots).to(device_of(table._target)), lengths


def _counts(clicks: Any, shows: Any, device: torch.device) -> Tensor:
    """Return each sample's show and click."""
    given = [as_tensor(x).detach() for x in ([clicks] if shows is None else [shows, clicks])]
    given = [(x[:, 0] if x.shape[1:] == (1,) else x).to(device, torch.float32) for x in given]
    checks.shape("SparseEmbedding", "clicks", given[-1].shape, "B")
    checks.shape("SparseEmbedding", "shows", given[0].shape, given[-1].shape)
    return torch.stack([torch.ones_like(given[0]) if shows is None else given[0], given[-1]], 1)


def _offsets(k: int, slot: Tensor, offsets: Any, samples: int) -> Tensor:
    """Return where each sample's ids start in a slot, and where the last one's end."""
    op = "SparseEmbedding"
    if offsets is None:
        if len(slot) != samples:
            raise ValueError(f"{op}: ids[{k}] has {len(slot)} samples, and clicks has {samples}")
        return torch.arange(samples + 1, device=slot.device) * (slot.numel() // max(samples, 1))
    offsets = as_tensor(offsets)
    if offsets.shape != (samples + 1,) or offsets.is_floating_point():
        raise ValueError(f"{op}: offsets[{k}] must be {samples + 1} integers, one more than clicks")
    return offsets if offsets.dtype is torch.int64 else offsets.long()


def _for_each_id(counts: Tensor, offsets: list[Tensor], lengths: list[int]) -> Tensor:
    """Repeat each sample's counts for its ids, slot after slot."""
    if any(x.device != offsets[0].device for x in offsets):
        offsets = [x.cpu() for x in offsets]
    repeats = (stacked := torch.stack(offsets)).diff()
    ends = torch.stack([stacked[:, -1], repeats.abs().sum(1), stacked[:, 0]]).tolist()
    if ends != [lengths, lengths, [0] * len(lengths)]:
        raise ValueError(f"SparseEmbedding: offsets must rise from 0 to the lengths {lengths}")
    repeats = repeats.flatten().to(counts.device)
    return counts.repeat(len(lengths), 1).repeat_interleave(repeats, 0, output_size=sum(lengths))


def pull_for_training(
    weight: Weight, slots: Sequence[Tensor], clicks: Any, shows: Any, offsets: Sequence[Any]
) -> Tensor:
    """Pull the joined rows. The backward pass gives the weight their gradient, with the counts."""
    (ids, lengths), call = _joined_ids(weight.table, slots), None
    if clicks is not None:
        samples = len(counts := _counts(clicks, shows, ids.device))
        bounds = [_offsets(k, x, offsets[k], samples) for k, x in enumerate(slots)]
        if all(each is None for each in offsets):  # which needs no check, and so no wait
            spread = torch.cat([counts.repeat_interleave(n // max(samples, 1), 0) for n in lengths])
        else:
            spread = _for_each_id(counts, bounds, lengths)
        call = LayerCall(ids, spread, samples)
    return _pull_rows(weight, ids, call, lengths, slots[0].device)


def prepare_step(content: Keyed, rate: float) -> Callable[[], None]:
    """Check the calls behind a gradient, and return what then pushes it with their counts."""

    def step() -> None:
        ids, counts = [x.ids for x in calls], [x.counts for x in calls]
        grads, total = [x.grad for x in content.pulls], samples
        if not content.terms and len(grads) == len(calls):
            rows = torch.cat([_joined(counts), _joined(grads)], 1)
        else:
            keys, values = content.merged().terms[0].trimmed()
            ids, total = [*ids, keys.keys[:, 1]], content.samples(over_ranks=True)
            rows = torch.block_diag(_joined(counts), values[:, : table.size - EMBED_W])
        ctx, batch = TorchContext(table._target), Batch(float(total), not is_counted, rate)
        joined = _joined(ids)
        table._guard.run(PUSH.name, table._push, ctx, one_slot(ctx, joined, rows), batch)
        for call in calls:
            call.is_counted = True
        table._warn_of_skipped_keys(stacklevel=2)

    calls = list(dict.fromkeys(each.call for each in content.pulls))
    if not calls:
        return lambda: None
    table, samples, is_counted = content.table, content.samples(), calls[0].is_counted
    if any(call.is_counted != is_counted for call in calls):
        raise RuntimeError("TableStep: an earlier step took only some of these calls: step apart")
    return step


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat(parts) if parts[1:] else parts[0]
