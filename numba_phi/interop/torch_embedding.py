"""The forward pass, the backward pass and the step of `Embedding` and `EmbeddingBag`."""

import functools
import warnings
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..core.dtypes import FLOAT32
from ..sparse import updates
from ..sparse.embedding_table import EmbeddingTable
from ..sparse.lanes import padded
from . import torch_bags
from .torch_autograd import Context, quick_apply
from .torch_bags import Merged, TensorBags, TensorKeys
from .torch_layer import Gatherer
from .torch_memory import TorchContext, dense, plain
from .torch_shards import Route, Sharded


class ShardedEmbeddingTable(Sharded, EmbeddingTable):
    def __init__(
        self, dim: int, *, group: dist.ProcessGroup, device: str | None, **settings: Any
    ) -> None:
        create = functools.partial(EmbeddingTable.__init__, self, dim, **settings)
        self._join(settings.get("op", "Embedding"), group, device, lambda on: create(device=on))


class LayerGradient(NamedTuple):
    """The gradient of the keys that this rank owns."""

    table: EmbeddingTable
    merged: Merged

    @property
    def scale(self) -> Tensor:
        return self.merged.scale

    def plus(self, others: list["LayerGradient"], factor: Tensor | None) -> "LayerGradient":
        table, parts = self.table, [each.merged.trimmed() for each in (self, *others)]
        counted = [part.counted(table._dim) for part in parts]
        if factor is not None:
            counted[0][:, :-1] *= factor
        keys = [part.keys.keys for part in parts]
        return _agreed(table, torch_bags.merge_counted(TorchContext(table._target), keys, counted))

    def squared_norm(self) -> Tensor:
        own, table = self.merged.squared_norm(), self.table
        return table._sum_over_ranks(own[None])[0] if isinstance(table, Sharded) else own

    def to(self, device: torch.device) -> "LayerGradient":
        keys, values, scale = self.merged.trimmed()
        moved = TensorKeys(*(each.to(device) for each in keys))
        return LayerGradient(self.table, Merged(moved, values.to(device), scale.to(device)))


def _agreed(table: EmbeddingTable, merged: Merged) -> LayerGradient:
    """Let all ranks know if one's gradient is not finite, so that they skip the step together."""
    if isinstance(table, Sharded):
        merged = merged._replace(scale=table._sum_over_ranks(merged.scale - 1) + 1)
    return LayerGradient(table, merged)


def _own_rows(table: EmbeddingTable, ctx: TorchContext, keys: Tensor) -> Tensor:
    rows = ctx.tensor((len(keys), table._dim), FLOAT32)
    table._look_up(ctx, TensorBags.of_keys(keys).for_kernels(), len(keys), dense(rows))
    return rows


def _pool(
    table: EmbeddingTable, bags: TensorBags, shape: tuple[int, ...], keeps_rows: bool
) -> tuple[Tensor, ...]:
    """Return the result, and with `keeps_rows` the distinct rows and each position's number."""
    ctx, dim = TorchContext(table._target), table._dim
    out = ctx.tensor((*shape, dim), FLOAT32)
    if isinstance(table, Sharded):
        look_up = functools.partial(_own_rows, table, ctx)
        kept = table._pool_from_owners(ctx, bags, dim, look_up, dense(out))
        return (out, *kept) if keeps_rows else (out,)
    if not keeps_rows:
        table._look_up(ctx, bags.for_kernels(), bags.positions, dense(out))
        return (out,)
    keys, numbers = torch_bags.number_keys(ctx, bags)
    found = _own_rows(table, ctx, keys.keys[: int(keys.total)])
    rows = torch.nn.functional.pad(found, (0, padded(dim) - dim, 1, 0))
    torch_bags.pool(ctx, bags, numbers, rows, dim, dense(out))
    return out, rows, numbers


def _table_gradient(table: EmbeddingTable, bags: TensorBags, grad: Tensor) -> LayerGradient:
    """Merge a gradient. Over several ranks it is their mean, as `DistributedDataParallel` takes."""
    ctx = TorchContext(table._target)
    merged = torch_bags.merge(ctx, bags, plain(grad, ctx.device, torch.float32))
    if isinstance(table, Sharded):
        route = Route(table, ctx, merged.keys, 0)
        keys = route.keys_to_owners(bags.features > 1)
        counted = route.to_owners(merged.counted(table._dim))
        counted[:, :-1] /= table._ranks
        merged = torch_bags.merge_counted(ctx, [keys], [counted])
    return _agreed(table, merged)


def _weights_gradient(bags: TensorBags, grad: Tensor, rows: Tensor, numbers: Tensor) -> Tensor:
    lengths = bags.offsets.diff() if bags.offsets is not None else bags.length
    spread = grad.repeat_interleave(lengths, 0, output_size=bags.positions)
    return (spread * rows[numbers.clamp(min=0), : grad.shape[1]]).sum(1)


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, anchor: Tensor, weights: Tensor | None, call: Any) -> Tensor:
        ctx.gatherer, ctx.table, ctx.bags, shape = call
        args = ctx.table, ctx.bags, shape, ctx.needs_input_grad[1]
        out, *kept = ctx.table._guard.run("Embedding", _pool, *args, only_reads=True)
        ctx.save_for_backward(ctx.bags.ids, weights, *kept)  # so that autograd sees a later write
        return out

    @staticmethod
    @torch.compiler.disable  # or a `backward()` in a compiled function would trace the library
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        (ids, weights, *kept), bags = ctx.saved_tensors, ctx.bags
        for_anchor = for_weights = None
        if ids is not bags.ids or weights is not bags.weights:  # a hook has kept its own copies
            device = bags.ids.device
            weights = None if weights is None else plain(weights.detach(), device, torch.float32)
            bags = bags._replace(ids=plain(ids, device, torch.int64), weights=weights)
        if ctx.needs_input_grad[0]:
            for_anchor = ctx.gatherer.gather(_table_gradient(ctx.table, bags, grad.detach()))
        if kept:
            for_weights = _Final.apply(_weights_gradient(bags, grad, *kept), ctx.gatherer._anchor)
            for_weights = for_weights.view(weights.shape)
        return for_anchor, for_weights, None


_recorded_look_up = quick_apply(_LookUp)


class _Final(torch.autograd.Function):
    """Marks a gradient that depends on the rows, through which no second derivative can go."""

    @staticmethod
    def forward(ctx: Context, grad: Tensor, anchor: Tensor) -> Tensor:
        return grad

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> None:
        raise RuntimeError("EmbeddingBag: per_sample_weights have no second derivative")


def look_up(
    anchor: Tensor, gatherer: Gatherer, table: EmbeddingTable, bags: TensorBags, *shape: int
) -> Tensor:
    """Return the pooled rows as `[*shape, dim]`, and record the call for autograd."""
    weights = bags.weights
    if torch.is_grad_enabled() and (anchor.requires_grad or getattr(weights, "requires_grad", 0)):
        if anchor.requires_grad:
            gatherer.watch(anchor)
        return _recorded_look_up(anchor, weights, (gatherer, table, bags, shape))
    return table._guard.run("Embedding", _pool, table, bags, shape, False, only_reads=True)[0]


def step(
    table: EmbeddingTable, gatherer: Gatherer, rule: int, numbers: updates.Step, count: int
) -> None:
    """Apply a layer's gradient, which may be all zeros, in an optimizer's step number `count`."""
    if count > 1 and rule not in (updates.SGD, table._moments):
        warnings.warn(
            "step: the layer's rows lack this optimizer's moments, which start again from zero. "
            "They are saved with the layer, so load its state from the same checkpoint",
            RuntimeWarning,
            stacklevel=6,
        )
    ctx, gradient = TorchContext(table._target), gatherer.gradient()
    if gradient:
        keys, values, _ = gradient.merged
    else:
        keys, values = TensorKeys.with_room(ctx, 0), ctx.tensor((0,), FLOAT32)
    ready = updates.Gradient(keys.for_kernels(), dense(values), dense(gatherer.factor))
    table._guard.run("step", table._step, ctx, ready, rule, numbers, count == 1)
