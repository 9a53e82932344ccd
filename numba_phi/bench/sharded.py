"""Time a `ShardedTable` beside a plain one: `torchrun --standalone -m numba_phi.bench.sharded`."""

import functools

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

import numba_phi as phi

from ..distributed import ShardedTable
from . import machines

_SLOTS, _ROWS = 26, 1 << 22


def _times(
    machine: machines.Machine, table: phi.SparseTable, ids: list[Tensor], grads: list[Tensor]
) -> list[float]:
    pull = functools.partial(phi.pull_box_sparse, table, ids)
    push = functools.partial(phi.push_box_sparse, table, ids, grads, batch_size=len(ids[0]))
    count = 25 if isinstance(table, ShardedTable) else 0  # every rank must make as many calls
    push_time = machine.time_calls([push], count)[0]  # first, so that the pulls find their keys
    return [*machine.time_calls([pull], count), push_time]


def _report_bytes(place: str, batch: int, size: int) -> None:
    """Count what a rank sends in a pull and a push of power-law keys, and would send unmerged."""
    ranks = np.random.default_rng(dist.get_rank()).zipf(1.05, _SLOTS * batch)
    ids, table = torch.as_tensor(ranks % 20_000_000 + 1, device=place), ShardedTable(size)
    phi.push_box_sparse(table, ids, phi.pull_box_sparse(table, ids) + 1, batch_size=batch)
    sent, unmerged = table._sent_bytes / 1e6, len(ids) * (16 + 8 * size) / 1e6
    _report(
        f"step of {len(ids)} power-law keys, size {size}: {sent:.1f} MB, unmerged {unmerged:.1f}"
    )


def _report(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def main() -> None:
    place = "cuda" if torch.cuda.is_available() else "cpu"
    if place == "cuda":
        torch.cuda.set_device(dist.get_node_local_rank())
    dist.init_process_group("nccl" if place == "cuda" else "gloo")
    machine = machines.best_machine(place == "cpu", [])
    _report(f"{machine.description()}, {dist.get_world_size()} ranks. Wall microseconds.")
    torch.manual_seed(dist.get_rank())
    large = 65536 if machine.on_gpu else 2048
    for size, batch in (11, large // 64), (11, large), (67, large):
        ids = list(torch.randint(1, _ROWS, (_SLOTS, batch), device=place))
        grads = list(torch.rand(_SLOTS, batch, size, device=place))
        plain, sharded = (
            _times(machine, cls(size, embedx_threshold=0), ids, grads)
            for cls in (phi.SparseTable, ShardedTable)
        )
        for step, alone, shared in zip(("pull", "push"), plain, sharded, strict=True):
            call = f"{step} of {_SLOTS * batch} keys, size {size}"
            _report(f"{call}: plain {alone:.0f}, sharded {shared:.0f}")
    _report_bytes(place, large, 11)
    dist.barrier()  # or gloo's threads may still be at work when Python exits
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
