"""A `SparseEmbedding`'s two passes, and a table's pull and push as custom operators.

The custom operators, which compilers and tracers record, reach the table through its handle.
"""

import gc
import itertools
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _python_dispatch as modes

from ..backends.cpu import CPU
from ..core import handles
from ..core.dispatch import is_compiling
from ..core.dtypes import FLOAT32
from ..funcs.op import Args, Result
from ..kernels._offsets import CountsPassedBack
from ..sparse.box_sparse import PULL, PUSH, split_rows
from ..sparse.optimizers import EMBED_W, Batch
from ..sparse.slots import MAX_POSITIONS
from ..sparse.table import SparseTable
from . import torch_bags
from .torch_arrays import mode_is_tracing
from .torch_autograd import Context
from .torch_bags import TensorBags
from .torch_counts import Pull, detour_to
from .torch_layer import Gatherer, finite_or_one, warn_if_replicated
from .torch_library import define, fake, with_metas
from .torch_memory import TorchContext, dense, device_of, one_slot, plain
from .torch_shards import Route, Sharded

_serials, _CPU = itertools.count(), torch.device("cpu")
_checked_for_scalers: weakref.WeakSet[SparseTable] = weakref.WeakSet()


def _warn_of_a_scaler(table: SparseTable) -> None:
    """Look once for a `GradScaler` in use, since a backward pass cannot tell that it is scaled."""
    if table not in _checked_for_scalers:
        _checked_for_scalers.add(table)
        kinds = torch.amp.GradScaler, *torch.amp.GradScaler.__subclasses__()
        if any(
            type(x) in kinds and getattr(x, "_scale", None) is not None
            for x in gc.get_referrers(*kinds)
        ):
            warnings.warn(
                "SparseEmbedding: a GradScaler is in use, and this layer steps in the backward "
                "pass, with the scaled gradient. Make a phi.optim.TableStep(model), and give that "
                "to scaler.step too",
                RuntimeWarning,
                stacklevel=2,
            )


# ---- In a graph ----


def _pull_with_ticket(
    anchor: Tensor | None, handle: Tensor, ids: list[Tensor], size: int, batch_size: int
) -> tuple[Tensor, Tensor]:
    """The ticket holds `CountsPassedBack.calls` as of now."""
    table = handles.owner(handle)
    if anchor is not None:
        detour_to(table, ids[0].device)
        warn_if_replicated(table)
    return PULL(ids, size, table), torch.tensor([CountsPassedBack.calls], device="cpu")


def _push(handle: Tensor, ids: list[Tensor], grads: list[Tensor], batch_size: int) -> None:
    table = handles.owner(handle)
    PUSH(ids, grads, table.size, batch_size, (), table)


def _push_for_anchor(
    anchor: Tensor, serial: int, handle: Tensor, ids: list[Tensor], grad: Tensor, *rest: Any
) -> Tensor:
    table, (ticket, batch_size) = handles.owner(handle), rest
    _warn_of_a_scaler(table)
    # The compiler may merge equal pulls, which then share a ticket but each count their shows.
    pushes = vars(ticket.untyped_storage()).setdefault("numba_phi_pushes", {})
    is_new, calls = serial not in pushes, pushes.get(serial, ticket.item())
    pushes[serial] = CountsPassedBack.calls
    grad = torch.cat(
        [
            detour_to(table, grad.device).counts_in(grad, CountsPassedBack.calls - calls),
            grad[:, EMBED_W:],
        ],
        1,
    )
    if not is_new:
        grad[:, 1] = 0
    PUSH(ids, split_rows(grad, ids, table.size), table.size, batch_size, (is_new,), table)
    return torch.zeros_like(anchor)


_pull = define(
    PULL.name,
    "(Tensor? anchor, Tensor handle, Tensor[] ids, int size, SymInt batch_size) "
    "-> (Tensor, Tensor)",
    _pull_with_ticket,
    lambda anchor, handle, ids, size, _: (fake(PULL, ids, size, None), handle.new_empty(1)),
    pure=False,
)
_push_in_order = define(
    PUSH.name,
    "(Tensor(a!) handle, Tensor[] ids, Tensor[] grads, SymInt batch_size) -> ()",
    _push,
    lambda *args: None,
    pure=False,
)
# A backward pass must not change the handle, which other backward passes have saved. So this push
# stays in a graph by giving the anchor's gradient, and `serial` keeps equal ones from being merged.
_pull_grad = define(
    "pull_box_sparse_grad",
    "(Tensor anchor, int serial, Tensor handle, Tensor[] ids, Tensor grad, Tensor ticket, "
    "SymInt batch_size) -> Tensor",
    _push_for_anchor,
    lambda anchor, *others: torch.empty_like(anchor),
    pure=False,
)


def _setup_context(ctx: Context, inputs: Args, output: tuple[Tensor, Tensor]) -> None:
    anchor, ctx.handle, ids, _, ctx.batch_size = inputs
    ctx.save_for_backward(anchor, output[1], *ids)
    ctx.serial = next(_serials)


def _backward(ctx: Context, grad: Tensor, _: Tensor) -> Args:
    anchor, ticket, *ids = ctx.saved_tensors
    args = ctx.handle, ids, grad.detach(), ticket, ctx.batch_size
    return _pull_grad(anchor.detach(), ctx.serial, *args), None, [None] * len(ids), None, None


_pull.register_autograd(_backward, setup_context=_setup_context)


def is_traced() -> bool:
    """Tell whether a tracer or a transform has to see the calls."""
    if modes._is_in_torch_dispatch_mode and mode_is_tracing():
        return True
    return torch._C._is_tracing() or torch._C._are_functorch_transforms_active()


def pull_in_graph(
    table: SparseTable, ids: Sequence[Tensor], anchor: Tensor | None, batch_size: int
) -> Tensor:
    """Pull the joined rows. If the unused `anchor` requires grad, the backward pass is a push."""
    if table._is_collective and is_compiling():  # which would drop the pull of an empty batch
        return _pull_outside_the_graph(table, ids, anchor, batch_size)
    return _pull(anchor, table._handle, ids, table.size, batch_size)[0]


_pull_outside_the_graph = torch.compiler.disable(pull_in_graph)

CALLS: dict[str, Callable[..., Result]] = {
    PULL.key: lambda ids, size, table: pull_in_graph(table, ids, None, 0),
    PUSH.key: lambda ids, grads, size, n, _, table: _push_in_order(table._handle, ids, grads, n),
}

# ---- In eager mode ----


class _Part(NamedTuple):
    pull: Pull
    grad: Tensor
    task: int  # which backward pass it is from


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([x.to(parts[0].device) for x in parts]) if parts[1:] else parts[0]


def _push_joined(table: SparseTable, ids: Tensor, grad: Tensor, batch: Batch) -> None:
    """Push contiguous tensors. Those on the table's device need none of the operator's work."""
    if ids.device != device_of(table._target):
        return PUSH([ids], [grad], table.size, int(batch.samples), batch[1:], table)
    context = TorchContext(table._target)
    table._guard.run(PUSH.name, table._push, context, one_slot(context, ids, grad), batch)
    table._warn_of_skipped_keys(stacklevel=2)


def _push_parts(parts: Sequence[_Part], rate: float = 1.0) -> None:
    """Take one step for some pulls. Those of one backward pass are for the same samples."""
    grads: dict[Pull, Tensor] = {}
    samples: dict[int, int] = {}
    for pull, grad, task in parts:
        if pull not in grads:
            samples[task] = max(samples.get(task, 0), pull.samples)
        grads[pull] = grads[pull] + grad if pull in grads else grad
    for is_new in True, False:
        if pulls := [pull for pull in grads if (pull.pushed is None) == is_new]:
            ids = _joined([pull.ids for pull in pulls])
            grad = _joined([pull.for_push(grads.pop(pull)) for pull in pulls])
            batch = Batch(float(sum(samples.values())), is_new, rate)
            _push_joined(pulls[0].table, ids, grad, batch)
            for pull in pulls:
                pull.pushed = pull.counts


class Pushes(NamedTuple):
    """The gradient of a `SparseEmbedding` that waits for a `TableStep`."""

    parts: list[_Part]
    scale: Tensor

    @classmethod
    def of(cls, part: _Part) -> "Pushes":
        table, is_bad = part.pull.table, ~part.grad[:, EMBED_W:].isfinite().all()[None]
        if isinstance(table, Sharded):
            is_bad = table._sum_over_ranks(is_bad.int()) > 0
        return cls([part], torch.where(is_bad, torch.inf, 1.0).float())

    def _times(self, factor: Tensor) -> list[_Part]:
        return [part._replace(grad=part.grad * factor.to(part.grad.device)) for part in self.parts]

    def plus(self, others: list["Pushes"], factor: Tensor | None) -> "Pushes":
        parts = self.parts if factor is None else self._times(factor)
        scales = torch.stack([each.scale.to(self.scale.device) for each in (self, *others)])
        scale = torch.where(scales.isfinite().all(0), 1.0, torch.inf).float()
        return Pushes([*parts, *(part for each in others for part in each.parts)], scale)

    def squared_norm(self) -> Tensor:
        table = self.parts[0].pull.table
        ids = _joined([part.pull.ids for part in self.parts])
        ctx = TorchContext(table._target if ids.is_cuda else CPU)
        grad = _joined([part.grad[:, EMBED_W:] for part in self.parts])
        grad = plain(grad, ctx.device, torch.float32)
        merged = torch_bags.merge(ctx, TensorBags(ids, len(ids), padding=0), grad)
        if not isinstance(table, Sharded):
            return merged.squared_norm()
        route = Route(table, ctx, merged.keys, 0)
        bags = TensorBags.of_keys(route.keys_to_owners(False))
        merged = torch_bags.merge(ctx, bags, route.to_owners(merged.values) / table._ranks)
        return table._sum_over_ranks(merged.squared_norm()[None])[0]

    def push(self, scale: Tensor, rate: float) -> None:
        _push_parts(self._times(finite_or_one(scale)), rate)


class _PullRows(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, anchor: Tensor, gatherer: Gatherer, pull: Pull, was_flat: bool
    ) -> Tensor:
        ctx.anchor, ctx.gatherer, ctx.pull, ctx.was_flat = anchor, gatherer, pull, was_flat
        table, ids = pull.table, pull.ids
        if ids.device != device_of(table._target):
            return PULL([ids], table.size, table)
        context = TorchContext(table._target)
        rows = context.tensor((ids.numel(), table.size), FLOAT32)
        args = context, one_slot(context, ids), dense(rows)
        table._guard.run(PULL.name, table._pull, *args, only_reads=True)
        return rows

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        gatherer, pull = ctx.gatherer, ctx.pull
        if ctx.was_flat and pull.guessed_samples:
            warnings.warn(
                f"SparseEmbedding: the ids are a flattened matrix, and count as {pull.samples} "
                "samples. Pass ids of [B, F] as they are, or give batch_size",
                RuntimeWarning,
                stacklevel=2,
            )
        task = pull.outer_task if pull.outer_task >= 0 else torch._C._current_graph_task_id()
        part = _Part(pull, grad.detach(), task)
        pull.count(part.grad)
        if gatherer.has_optimizer:
            if not ctx.anchor.requires_grad:  # after a freeze since the forward pass
                return None, None, None, None
            gatherer.watch(ctx.anchor)
            return gatherer.gather(Pushes.of(part)), None, None, None
        _warn_of_a_scaler(pull.table)
        _push_parts([part])
        return torch.zeros_like(ctx.anchor), None, None, None


def _joined_ids(table: SparseTable, slots: Sequence[Tensor]) -> tuple[Tensor, list[int]]:
    """Copy the slots into one, which costs the host less than many, and return their lengths."""
    first, lengths = slots[0].device, [x.numel() for x in slots]
    is_flat = all([x.dtype is torch.int64 and x.ndim == 1 and x.device == first for x in slots])
    if not is_flat or sum(lengths) > MAX_POSITIONS:
        PULL.infer_meta(PULL.name, *with_metas(PULL, (slots, table.size, None)))
        slots = [x.view(torch.int64).flatten() for x in slots]
    places = {first} if is_flat else {x.device for x in slots}
    if len(places) > 1 or first not in (_CPU, device_of(table._target)):
        names = " and ".join(sorted(map(str, places)))
        raise ValueError(
            f"{PULL.name}: the arrays must be on the host or on {table._target.name}, got {names}"
        )
    return torch.cat(slots), lengths


def pull_for_training(
    anchor: Tensor,
    gatherer: Gatherer,
    table: SparseTable,
    slots: Sequence[Tensor],
    samples: int,
    is_guess: bool,
) -> Tensor:
    """Pull the joined rows. The backward pass pushes, or gathers the gradient for a `TableStep`."""
    warn_if_replicated(table)
    pull, base = Pull(table, *_joined_ids(table, slots), samples), slots[0]._base
    pull.guessed_samples = is_guess
    was_flat = base is not None and base.numel() == samples and samples not in base.shape
    return _PullRows.apply(anchor, gatherer, pull, was_flat)
