"""`ShardedTable`: a sparse table spread over the ranks of a `torch.distributed` group."""

import contextlib
import functools
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from .core.context import DeviceContext
from .core.dtypes import FLOAT32, INT64
from .nn import tensor_bags
from .nn.memory import context_for, dense, device_of, one_slot
from .nn.shards import Route, Sharded
from .nn.tensor_bags import TensorBags
from .sparse.box.optimizers import EMBED_W, Batch
from .sparse.box.table import SparseTable
from .sparse.files.files import PathLike, Progress
from .sparse.keys import routing
from .sparse.keys.slots import SlotList

__all__ = ["ShardedTable"]


class ShardedTable(Sharded, SparseTable):
    """A `SparseTable` in which each rank of `group` keeps the keys that hash to it.

    It takes the same settings. Every call is collective: all ranks make it, in the same order,
    each with its own keys and its own `batch_size`. `save` and `save_delta` write a folder.

    >>> import torch.distributed as dist
    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    >>> table = phi.distributed.ShardedTable(3)
    >>> phi.push_box_sparse(table, [9], [[1.0, 0, -1]], batch_size=1)
    >>> len(table), phi.pull_box_sparse(table, [9])
    (1, array([[1.  , 0.  , 0.05]], dtype=float32))
    >>> dist.destroy_process_group()
    """

    def __init__(
        self,
        size: int,
        *,
        group: dist.ProcessGroup | None = None,
        device: str | None = None,
        **settings: Any,
    ) -> None:
        create = functools.partial(SparseTable.__init__, self, size, **settings)
        self._join("ShardedTable", group, device, lambda place: create(device=place))

    def __repr__(self) -> str:
        place = f"{self._target.name}, rank {self._rank} of {self._ranks}"
        return f"<ShardedTable of size {self.size} on {place}>"

    def _on_stream(self, dev_ctx: DeviceContext) -> contextlib.AbstractContextManager[None]:
        """Make our stream PyTorch's current one, which its collectives follow."""
        self._refuse_exchange(dev_ctx.stream)
        if dev_ctx.gpu is None:
            return contextlib.nullcontext()
        if dev_ctx.stream:
            return torch.cuda.stream(
                torch.cuda.ExternalStream(dev_ctx.stream, device_of(self._target))
            )
        return torch.cuda.stream(torch.cuda.default_stream(device_of(self._target)))

    def _pull(self, dev_ctx: DeviceContext, slots: SlotList, out: int) -> None:
        def look_up(keys: Tensor) -> Tensor:
            rows = ctx.tensor((len(keys), self.size), FLOAT32)
            SparseTable._pull(self, ctx, one_slot(keys), rows.data_ptr())
            return rows

        with self._on_stream(dev_ctx):
            ctx = context_for(self._target)
            ids = ctx.tensor((slots.positions,), INT64)
            routing.join(ctx, slots, dense(ids))
            self._pool_from_owners(
                ctx, TensorBags(ids, len(ids), padding=0), self.size, look_up, out
            )

    def _push(self, dev_ctx: DeviceContext, slots: SlotList, batch: Batch) -> None:
        with self._on_stream(dev_ctx):
            ctx, n = context_for(self._target), slots.positions
            ids, grads = ctx.tensor((n,), INT64), ctx.tensor((n, self.size), FLOAT32)
            routing.join(ctx, slots, dense(ids), dense(grads))
            merged = tensor_bags.merge(ctx, TensorBags(ids, n, padding=0), grads)
            route = Route(self, ctx, merged.keys, min(int(batch.samples), 2**63 - 1))
            keys = route.keys_to_owners(False)
            grads = route.to_owners(merged.values[:, : self.size])
            largest = max(route.notes)
            for part, own in zip(grads.split(route.receive), route.notes, strict=True):
                if own != largest:  # each is the gradient of a mean over its own rank's batch
                    part[:, EMBED_W:] *= own / largest
            super()._push(ctx, one_slot(keys, grads), batch._replace(samples=float(largest)))

    @classmethod
    def load(
        cls,
        path: PathLike,
        *,
        group: dist.ProcessGroup | None = None,
        device: str | None = None,
        max_device_bytes: int | None = None,
        progress: Progress = False,
    ) -> Self:
        """Load the table that any number of ranks, or a plain `SparseTable`, saved.

        >>> import torch.distributed as dist
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> phi.SparseTable(11).save("table.npz")
        >>> phi.distributed.ShardedTable.load("table.npz", device="cpu")
        <ShardedTable of size 11 on cpu, rank 0 of 1>
        >>> dist.destroy_process_group()
        """
        return cls._load(
            path, progress, group=group, device=device, max_device_bytes=max_device_bytes
        )
