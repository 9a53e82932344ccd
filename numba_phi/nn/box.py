"""A `SparseEmbedding`'s two passes, and its step."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core import checks
from ..core.dtypes import FLOAT32, INT32
from ..interop.torch.torch_autograd import Context, as_tensor, quick_apply
from ..interop.torch.torch_library import with_metas
from ..interop.torch.torch_private import backward_pass_id, version_of
from ..kernels._offsets import are_rising
from ..sparse.box.box_sparse import PULL, PUSH
from ..sparse.box.counts import spread_counts
from ..sparse.box.optimizers import EMBED_W, Batch
from ..sparse.box.table import SparseTable
from ..sparse.keys.slots import MAX_POSITIONS
from .keyed import Keyed, LayerCall, Pull, original
from .lookup import final
from .memory import context_for, device_of, one_slot, plain
from .pooling import Uploaded, stacked
from .weight import Weight

UPGRADE = (
    "call it as layer(ids, clicks=labels), with offsets= for flat slots and no batch_size=, and "
    "step a phi.optim.TableStep(model) after the backward pass"
)


class _PullRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, weight: Weight, ids: Tensor, *others: Any) -> Tensor:
        ctx.call, ctx.slot_lengths, ctx.uploaded, device = others
        ctx.weight, table = weight, weight.table
        # A reentrant checkpoint pulls inside a backward pass, and starts another for its part.
        ctx.outer_task = backward_pass_id()  # or -1
        context = context_for(table._target)
        rows = context.tensor((ids.numel(), table.size), FLOAT32)
        args = context, one_slot(ids), rows.data_ptr()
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
        own = grad.detach()[:, EMBED_W:].to(call.ids.device)
        pull = Pull(call, task, torch.cat([call.counts, own], 1))
        return final(weight.passed_back(Keyed(weight.table, (), (pull,))), grad), *[None] * 5


_pull_rows = quick_apply(_PullRows)


def _joined_ids(table: SparseTable, slots: Sequence[Tensor]) -> tuple[Tensor, list[int]]:
    """Copy the slots into one, which costs the host less than many, and return their lengths."""
    first, lengths = slots[0].device, list(map(Tensor.numel, slots))
    is_flat = {(x.dtype, x.ndim, x.device) for x in slots} == {(torch.int64, 1, first)}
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


def _per_sample(values: Any, device: torch.device) -> Tensor:
    x = as_tensor(values)
    x = x.detach() if x.requires_grad else x
    return plain(x[:, 0] if x.shape[1:] == (1,) else x, device, torch.float32)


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


def _all_offsets(slots: Sequence[Tensor], offsets: Sequence[Any], samples: int) -> Tensor | None:
    """Return a row of offsets for each slot, or None if the slots' shapes tell their samples."""
    if all([each is None for each in offsets]):
        if all([len(x) == samples for x in slots]):
            return None
    elif (joined := stacked(offsets)) is not None and joined.shape[1] == samples + 1:
        return joined
    rows = [_offsets(k, x, offsets[k], samples) for k, x in enumerate(slots)]
    is_mixed = any(x.device != rows[0].device for x in rows)
    return torch.stack([x.cpu() for x in rows] if is_mixed else rows)


def _batch_of(clicks: Any) -> object:
    """Name some clicks by their memory, which their views share, and by the writes to it.

    On the host the values count too, since PyTorch sees no write by NumPy. Of another array there,
    the tensor may be a copy.
    """
    x = as_tensor(clicks)
    values = x.is_cpu and x.detach().float().numpy().tobytes()
    if x is clicks or not x.is_cpu:
        return x.data_ptr(), x.shape[0], x.stride(0), x.is_inference() or version_of(x), values
    place = clicks.ctypes.data if isinstance(clicks, np.ndarray) else id(clicks)
    return place, getattr(clicks, "strides", ())[:1], values


def _counts(
    table: SparseTable, lengths: list[int], clicks: Tensor, shows: Tensor | None, offsets: Any
) -> tuple[Tensor, Callable[[], None], Uploaded | None]:
    """Repeat each sample's show and click for its ids, slot after slot, and return their check.

    On a GPU the step makes that check, unless the offsets are there too, which makes this wait.
    """

    def check() -> None:
        if done is not None:
            done.synchronize()
        if is_wrong[1]:
            raise ValueError(
                "SparseEmbedding: each sample's clicks must be from 0 to its shows, which must be "
                "finite. Give labels of 0 or 1, or give shows= too"
            )

    ctx, starts = context_for(table._target), list(itertools.accumulate(lengths, initial=0))
    out, is_wrong = ctx.tensor((starts[-1], 2), FLOAT32), ctx.tensor((2,), INT32)
    address, has, uploaded = 0, (offsets is not None, shows is not None), None
    if is_beside := offsets is not None and offsets.device == ctx.device:
        address = offsets.data_ptr()
    elif offsets is not None:
        uploaded = Uploaded(ctx, offsets := offsets.cpu().numpy(), ctx.upload(offsets))
        address = uploaded.copy.address
    inputs = address, 0 if shows is None else shows.data_ptr(), clicks.data_ptr()
    sizes = starts[-1], len(lengths), clicks.shape[0], has
    spread_counts(ctx, sizes, (), starts, (*inputs, out.data_ptr(), is_wrong.data_ptr()))
    is_wrong, done = is_wrong.to("cpu", non_blocking=True), None
    if out.is_cuda:
        done = torch.accelerator.current_stream(ctx.device.index).record_event()
    if is_beside or done is None:
        check()
    if offsets is not None and (is_wrong[0] if is_beside else not are_rising(offsets, lengths)):
        raise ValueError(f"SparseEmbedding: offsets must rise from 0 to the lengths {lengths}")
    return out, check, uploaded


def pull_for_training(
    weight: Weight, slots: Sequence[Tensor], clicks: Any, shows: Any, offsets: Sequence[Any]
) -> Tensor:
    """Pull the joined rows. The backward pass gives the weight their gradient, with the counts."""
    (ids, lengths), call, uploaded = _joined_ids(weight.table, slots), None, None
    if (given := clicks) is not None:
        clicks = _per_sample(clicks, ids.device)
        checks.shape("SparseEmbedding", "clicks", clicks.shape, "B")
        if shows is not None:
            shows = _per_sample(shows, ids.device)
            checks.shape("SparseEmbedding", "shows", shows.shape, clicks.shape)
        bounds = _all_offsets(slots, offsets, samples := clicks.shape[0])
        counts, check, uploaded = _counts(weight.table, lengths, clicks, shows, bounds)
        call = original(LayerCall(ids, counts, samples, _batch_of(given), given, check), ids)
    return _pull_rows(weight, ids, call, lengths, uploaded, slots[0].device)


def prepare_step(content: Keyed, rate: float) -> Callable[[], None]:
    """Check the calls behind a gradient, and return what then pushes it with their counts."""

    def step() -> None:
        ids, counts = [x.ids for x in calls], [x.counts for x in calls]
        if is_raw:
            rows = _joined([x.rows for x in content.pulls])
        else:
            keys, values = content.merged().terms[0].trimmed()
            ids.append(keys.keys[:, 1])
            rows = torch.block_diag(_joined(counts), values[:, : table.size - EMBED_W])
        ctx, batch = context_for(table._target), Batch(float(samples), not is_counted, rate)
        joined = _joined(ids)
        table._guard.run(PUSH.name, table._push, ctx, one_slot(joined, rows), batch)
        for call in calls:
            call.is_counted = True
        table._warn_of_skipped_keys()

    calls = list(dict.fromkeys(each.call for each in content.pulls))
    if not calls:
        return lambda: None
    for call in calls:
        call.check()
    table, is_counted = content.table, calls[0].is_counted
    is_raw = not content.terms and len(content.pulls) == len(calls)
    samples = content.samples() if is_raw else _samples_of_all_ranks(content)
    if any(call.is_counted != is_counted for call in calls):
        raise RuntimeError("TableStep: an earlier step took only some of these calls: step apart")
    return step


def _samples_of_all_ranks(content: Keyed) -> int:
    """Count them, and refuse terms in which the ranks have other shares than in the whole step."""
    total = sum(samples := content.samples_of_ranks())
    for earlier in {x.weighed_by for x in content.pulls} - {(), samples}:
        if [n * total for n in earlier] != [n * sum(earlier) for n in samples]:
            raise RuntimeError(
                "TableStep: a norm or another operator joined the ranks' gradients before their "
                "shares of the samples were final. Use it only after the last backward pass"
            )
    return total


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat(parts) if parts[1:] else parts[0]
