"""The forward pass, the backward pass and the step of `Embedding` and `EmbeddingBag`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..core.dtypes import FLOAT32
from ..interop.torch.torch_autograd import Context, quick_apply
from ..sparse.embedding import updates
from ..sparse.embedding.embedding_table import EmbeddingTable
from ..sparse.keys.lanes import padded
from . import tensor_bags
from .keyed import Keyed, merge_on_owners, original
from .memory import TorchContext, context_for, plain
from .shards import Sharded
from .tensor_bags import TensorBags
from .weight import Weight


class ShardedEmbeddingTable(Sharded, EmbeddingTable):
    def __init__(
        self,
        dim: int,
        *,
        group: dist.ProcessGroup,
        device: str | None,
        is_seed_drawn: bool = False,  # then all ranks take the first one's
        **settings: Any,
    ) -> None:
        def create(place: str | None) -> None:
            seeds = self._on_each_shard(lambda: settings["seed"])
            seed = seeds[0] if is_seed_drawn else settings["seed"]
            EmbeddingTable.__init__(self, dim, **{**settings, "seed": seed}, device=place)

        self._join(settings.get("op", "Embedding"), group, device, create)


def _own_rows(table: EmbeddingTable, ctx: TorchContext, keys: Tensor) -> Tensor:
    rows = ctx.tensor((len(keys), table._dim), FLOAT32)
    table._look_up(ctx, *TensorBags.of_keys(keys).described(), rows.data_ptr())
    return rows


def _pool(
    table: EmbeddingTable, bags: TensorBags, shape: tuple[int, ...], keeps_rows: bool
) -> tuple[Tensor, ...]:
    """Return the result, and with `keeps_rows` the distinct rows and each position's number."""
    ctx, dim = context_for(table._target), table._dim
    out = ctx.tensor((*shape, dim), FLOAT32)
    if isinstance(table, Sharded):
        look_up = functools.partial(_own_rows, table, ctx)
        kept = table._pool_from_owners(ctx, bags, dim, look_up, out.data_ptr())
        return (out, *kept) if keeps_rows else (out,)
    if not keeps_rows:
        table._look_up(ctx, *bags.described(), out.data_ptr())
        return (out,)
    keys, numbers = tensor_bags.number_keys(ctx, bags)
    found = _own_rows(table, ctx, keys.keys[: int(keys.total)])
    rows = torch.nn.functional.pad(found, (0, padded(dim) - dim, 1, 0))
    tensor_bags.pool(ctx, bags, numbers, rows, dim, out.data_ptr())
    return out, rows, numbers


def _weights_gradient(bags: TensorBags, grad: Tensor, rows: Tensor, numbers: Tensor) -> Tensor:
    lengths = bags.offsets.diff() if bags.offsets is not None else bags.length
    spread = grad.repeat_interleave(lengths, 0, output_size=bags.positions)
    return (spread * rows[numbers.clamp(min=0), : grad.shape[1]]).sum(1)


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, weight: Weight, weights: Tensor | None, call: Any) -> Tensor:
        ctx.weight, (ctx.table, ctx.bags, shape) = weight, call
        ctx.look_ups = original(frozenset([object()]), ctx.bags.ids)
        args = ctx.table, ctx.bags, shape, ctx.needs_input_grad[1]
        out, *kept = ctx.table._guard.run("Embedding", _pool, *args, only_reads=True)
        ctx.save_for_backward(ctx.bags.ids, weights, *kept)  # so that autograd sees a later write
        return out

    @staticmethod
    @torch.compiler.disable  # or a `backward()` in a compiled function would trace the library
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        (ids, weights, *kept), bags = ctx.saved_tensors, ctx.bags
        for_table = for_weights = None
        if ids is not bags.ids or weights is not bags.weights:  # a hook has kept its own copies
            device = bags.ids.device
            weights = None if weights is None else plain(weights.detach(), device, torch.float32)
            bags = bags._replace(ids=plain(ids, device, torch.int64), weights=weights)
        if ctx.needs_input_grad[0]:
            table = ctx.table  # whose ranks take their mean, as `DistributedDataParallel` does
            term = merge_on_owners(table, bags, grad.detach(), table._ranks)
            content = Keyed(table, (term,), look_ups=ctx.look_ups)
            for_table = final(ctx.weight.passed_back(content), grad)
        if kept:
            for_weights = final(_weights_gradient(bags, grad, *kept), ctx.weight)
            for_weights = for_weights.view(weights.shape)
        return for_table, for_weights, None


_recorded_look_up = quick_apply(_LookUp)


class _Final(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, grad: Tensor, source: Tensor) -> Tensor:
        return grad.clone()

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> None:
        raise RuntimeError("the rows of a phi.nn layer have no second derivative")


def final(grad: Tensor, source: Tensor) -> Tensor:
    """Mark a gradient that depends on a source, to which no second derivative can go."""
    return _Final.apply(grad, source) if torch.is_grad_enabled() and source.requires_grad else grad


def look_up(
    weight: Weight, trains: bool, table: EmbeddingTable, bags: TensorBags, *shape: int
) -> Tensor:
    """Return the pooled rows as `[*shape, dim]`, and record the call for autograd."""
    if trains or (torch.is_grad_enabled() and getattr(bags.weights, "requires_grad", False)):
        return _recorded_look_up(weight, bags.weights, (table, bags, shape))
    return table._guard.run("Embedding", _pool, table, bags, shape, False, only_reads=True)[0]


def prepare_step(
    content: Keyed, rule: int, numbers: updates.StepNumbers, state: dict[str, int]
) -> Callable[[], None]:
    """Check an optimizer's state for a table, and return what then takes the step."""

    def step() -> None:
        ctx, (keys, values) = context_for(table._target), content.merged().terms[0]
        if missing := table._pitch - values.shape[1]:
            values = torch.nn.functional.pad(values, (0, missing))
        gradient = keys.length, keys.room, (keys.memory.data_ptr(), values.data_ptr())
        table._guard.run("step", table._step, ctx, gradient, rule, numbers, state["step"])
        if rule != updates.SGD:
            state["moments"] = table._moments_name

    table = content.table
    table._check_moments(rule, state["step"], state.get("moments"))
    return step
