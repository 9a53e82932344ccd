"""`Sharded`: what makes a table one shard among the ranks of a `torch.distributed` group."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ..backends.gpu import driver
from ..backends.gpu import target as gpu
from ..core.dtypes import INT32
from ..sparse.files import checkpoints
from ..sparse.files.files import Settings
from ..sparse.keys import routing
from ..sparse.keys.distinct import keys_at
from ..sparse.keys.lanes import padded
from ..sparse.storage.table import Table
from . import tensor_bags
from .memory import TorchContext, dense, device_of
from .tensor_bags import TensorBags, TensorKeys

T = TypeVar("T")
PULL = -1  # in place of what a rank tells the others about a push


def wire_for(config: str, device: torch.device) -> torch.device:
    """Choose where tensors are exchanged, for a group with backends like "cpu:gloo,cuda:nccl"."""
    if device.type == "cuda" and "cuda:nccl" in config:
        return device
    return torch.device("cpu" if "cpu:" in config else "cuda")


class Sharded(Table):
    _is_collective = True

    def _repr_markdown_(self) -> None:
        """Show Jupyter no counts, since every rank would have to ask for them."""

    def _join(
        self,
        op: str,
        group: dist.ProcessGroup | None,
        device: str | None,
        create: Callable[[str | None], None],
    ) -> None:
        """Create this rank's shard on a device, by default PyTorch's current GPU."""
        if not dist.is_initialized() or dist.get_rank(group) < 0:
            raise RuntimeError(
                f"{op}: this process must be in the group: start it with torchrun, and call "
                "torch.distributed.init_process_group first"
            )
        self._group, self._rank, self._name = group, dist.get_rank(group), op
        self._ranks, self._pid = dist.get_world_size(group), os.getpid()
        # `get_backend` says only "undefined" if PyTorch chose the backend.
        self._backends, self._sent_bytes = dist.get_backend_config(group), 0
        if device is None and torch.cuda.is_available() and not gpu.why_unusable():
            device = f"cuda:{torch.cuda.current_device()}"

        def settings() -> Settings:
            create(device)
            return self._settings()

        everyone = self._on_each_shard(settings)
        if any(each != everyone[0] for each in everyone):
            raise ValueError(f"{op}: all ranks must give the same size and settings")

    def _placement(self) -> dict[str, Any]:
        return {**super()._placement(), "group": self._group}

    def _refuse_forked_child(self) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError(
                f"{self._name}: a forked child is no rank, so it cannot use the table"
            )

    # ---- Exchanges ----

    def _refuse_exchange(self, stream: int) -> None:
        self._refuse_forked_child()
        driver.refuse_capture(self._name, stream, "the host has to see the counts")

    def _exchange(self, sent: Tensor, send: list[int], receive: list[int]) -> Tensor:
        """Send and receive so many rows for each rank."""
        wire = wire_for(self._backends, sent.device)
        landing = sent.new_empty(sum(receive), *sent.shape[1:], device=wire)
        dist.all_to_all_single(landing, sent.to(wire).contiguous(), receive, send, self._group)
        self._sent_bytes += sent.nbytes
        return landing.to(sent.device)

    def _pool_from_owners(
        self,
        ctx: TorchContext,
        bags: TensorBags,
        dim: int,
        look_up: Callable[[Tensor], Tensor],
        out: int,
    ) -> tuple[Tensor, Tensor]:
        """Fetch each distinct key's row from its owner's `look_up`, and pool them.

        Returns those rows after one of zeros, and each position's number among them.
        """
        keys, numbers = tensor_bags.number_keys(ctx, bags)
        route = Route(self, ctx, keys, PULL)
        found = look_up(route.keys_to_owners(bags.features > 1))
        rows = found.new_zeros(1 + len(route.order), padded(dim))
        rows[1:, :dim].index_copy_(0, route.order, self._exchange(found, route.receive, route.send))
        tensor_bags.pool(ctx, bags, numbers, rows, dim, out)
        return rows, numbers

    # ---- Upkeep and files, where `Table` does the work ----

    def _on_each_shard(self, work: Callable[[], T]) -> list[T]:
        """Do some work on every rank, and return all results. If one rank fails, all raise."""
        self._refuse_forked_child()
        own: tuple[T | None, Exception | None]
        try:
            own = work(), None
        except Exception as error:
            error.add_note(f"This happened on rank {self._rank}.")
            own = None, error
        outcomes: list[Any] = [None] * self._ranks
        dist.all_gather_object(outcomes, own, self._group)
        for _, failure in own, *outcomes:
            if failure is not None:
                raise failure
        return [result for result, _ in outcomes]

    def _owns(self, keys: np.ndarray) -> np.ndarray:
        return routing.owners_of(keys, self._ranks) == self._rank

    def _write(self, path: Path, write: Callable[[IO[bytes]], None]) -> None:
        self._on_each_shard(lambda: None if self._rank else checkpoints.remove_unused_shards(path))
        with contextlib.ExitStack() as locks:
            args = locks, path, self._rank, write
            names = self._on_each_shard(lambda: checkpoints.write_shard(*args))
            self._on_each_shard(lambda: None if self._rank else checkpoints.commit(path, names))


class Route:
    """Where one call's distinct keys go. Making it waits for the device and for the other ranks."""

    def __init__(self, table: Sharded, ctx: TorchContext, keys: TensorKeys, note: int) -> None:
        """Exchange the numbers of keys, and a `note` that is `PULL` or else not negative."""
        table._refuse_exchange(ctx.stream)
        self._table, self._keys, ranks = table, keys.keys, table._ranks
        row, ones = np.array([0, note], np.int64).view(np.int32), [1] * ranks
        own = torch.from_numpy(np.tile(row, (ranks, 1))).to(device_of(ctx.target))
        distinct, places = keys_at(keys.memory.data_ptr(), keys.room), ctx.empty(keys.length, INT32)
        routing.count_for_each(ctx, distinct, dense(own), ranks, places)
        both = torch.stack([own, table._exchange(own, ones, ones)]).view(torch.int64)
        (self.send, _), (self.receive, self.notes) = both.mT.tolist()
        if min(self.notes) == PULL < max(self.notes):
            raise RuntimeError(f"{table._name}: some ranks called pull while others called push")
        self.order = self._keys.new_empty(sum(self.send))
        routing.sort(ctx, distinct, self.send, places, dense(self.order))

    def to_owners(self, rows: Tensor) -> Tensor:
        """Send a row for each distinct key, and return those that the ranks sent here."""
        return self._table._exchange(rows.index_select(0, self.order), self.send, self.receive)

    def keys_to_owners(self, with_tags: bool) -> Tensor:
        return self.to_owners(self._keys if with_tags else self._keys[:, 1])
