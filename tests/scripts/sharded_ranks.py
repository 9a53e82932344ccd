"""What each rank of `test_distributed.py` runs: a scenario, a folder, a rank and their number."""

import datetime
import os
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import sharded_layers
import torch
import torch.distributed as dist

import numba_phi as phi
from support import assert_same_bits, fetch, gradients

SETTINGS = {"optimizer": phi.SparseAdam(), "embedx_threshold": 0.3, "seed": 4}
SIZE, STEPS = 5, 4


def batch(step, rank):
    """Ranks share keys, and take turns to have none, or a batch of another size."""
    count = 0 if (step + rank) % 4 == 3 else 20 + 7 * rank
    ids = np.random.default_rng([step, rank]).integers(-9, 40, count)
    return ids, gradients(count, SIZE, 10 * step + rank), 0 if not count else 8 + step % 2 * rank


def joined_table(ranks, steps=STEPS):
    """One table, fed all the ranks' batches as one."""
    table = phi.SparseTable(SIZE, **SETTINGS, device="cpu")
    for step in range(steps):
        ids, grads, sizes = zip(*(batch(step, rank) for rank in range(ranks)), strict=True)
        total = max(sum(sizes), 1)
        for grad, size in zip(grads, sizes, strict=True):
            grad[:, 2:] *= size / total
        phi.push_box_sparse(table, np.concatenate(ids), np.vstack(grads), batch_size=total)
    return table


def assert_same_rows(table, other):
    (keys, rows), (other_keys, other_rows) = table.export(), other.export()
    assert_same_bits(keys, other_keys)
    np.testing.assert_allclose(rows, other_rows, 1e-4, 1e-6)


def push(table, step, rank, put=np.asarray):
    ids, grads, size = batch(step, rank)
    slots = [[put(part) for part in np.split(each, [3])] for each in (ids, grads)]
    phi.push_box_sparse(table, *(slots if size else ([], [])), batch_size=size)


def train(folder, rank, ranks, device="cpu", put=np.asarray):
    table = phi.distributed.ShardedTable(SIZE, **SETTINGS, device=device)
    for step in range(STEPS):
        push(table, step, rank, put)
        if step == 1:
            table.save(folder / "base")
    whole, asked = joined_table(ranks), np.arange(-12, 44)[: 56 * (rank != 1)]
    assert_same_rows(table, whole)
    got = fetch(phi.pull_box_sparse(table, [put(asked[:5]), put(asked[5:, None])]))
    np.testing.assert_allclose(np.vstack(got), phi.pull_box_sparse(whole, asked), 1e-4, 1e-6)
    assert len(table) == table.stats()["rows"] == len(whole)
    assert ranks == 1 or 0 < table._store.count() < 0.7 * len(whole)
    assert table.shrink(delete_threshold=0.5) == whole.shrink(delete_threshold=0.5) > 0
    if rank == 0:  # a delta never replaces that of an earlier scenario
        shutil.rmtree(folder / "delta", ignore_errors=True)
    dist.barrier()
    table.save_delta(folder / "delta")
    keys, rows = table.export()
    if rank == 0:
        np.savez(folder / "export.npz", keys=keys, rows=rows)


def train_a_module(folder, rank, ranks):
    class Model(torch.nn.Sequential):
        def forward(self, ids):
            return self[1](phi.cvm(self[0](ids[:, None], clicks=ids % 2), False))

    def model(table):
        torch.manual_seed(0)
        return Model(phi.nn.SparseEmbedding(table), torch.nn.Linear(3, 1))

    sharded = model(phi.distributed.ShardedTable(SIZE, device="cpu"))
    plain, parallel = model(phi.SparseTable(SIZE, device="cpu")), DDP(sharded)
    batches = [torch.arange(1, 4 + 2 * k)[: 99 * (k != 1)] for k in range(ranks)]
    for forward in parallel, torch.compile(sharded, backend="aot_eager"):
        (forward(batches[rank]).sum() / max(len(batches[rank]), 1)).backward()
        plain(torch.cat(batches)).mean().backward()
        for each in sharded, plain:
            phi.optim.TableStep(each).step()
    assert_same_rows(sharded[0].table, plain[0].table)
    restored = model(phi.distributed.ShardedTable(SIZE, device="cpu"))
    restored.load_state_dict(state := sharded.state_dict())
    plain.load_state_dict(state)
    assert_same_bits(restored[0].table.export(), plain[0].table.export())
    assert_same_bits(restored[0].table.export(), sharded[0].table.export())


def refuse(folder, rank):
    with pytest.raises(ValueError, match="same size and settings"):
        phi.distributed.ShardedTable(SIZE, seed=rank)
    table = phi.distributed.ShardedTable.load(folder / "base", device="cpu")
    with pytest.raises(RuntimeError, match="some ranks called pull"):
        push(table, 0, 0) if rank else phi.pull_box_sparse(table, [1])

    def full_disk(done, total):
        if rank == 1:
            raise OSError("no space")

    push(table, 0, rank)
    with pytest.raises(OSError, match="no space"):
        table.save(folder / "base", progress=full_disk)


def first(folder, rank, ranks):
    train(folder, rank, ranks)
    refuse(folder, rank)


def resume(folder, rank, ranks):
    table = phi.distributed.ShardedTable.load(folder / "base", device="cpu")
    table.load_delta(folder / "delta")
    with np.load(folder / "export.npz") as want:
        assert_same_bits(table.export(), (want["keys"], want["rows"]))
    assert_same_bits(phi.pull_box_sparse(table, table.export()[0]), table.export()[1])


def die(folder, rank, ranks):
    """The last rank dies halfway through a save."""
    table = phi.distributed.ShardedTable.load(folder / "base", device="cpu")
    push(table, 2, rank)
    started = time.monotonic()
    with pytest.raises(RuntimeError):
        table.save(folder / "base", progress=lambda *_: rank == ranks - 1 and os._exit(0))
    with pytest.raises(RuntimeError):
        phi.pull_box_sparse(table, [1])
    assert time.monotonic() - started < 2 * TIMEOUT + 30
    os._exit(0)


def layers(folder, rank, ranks):
    sharded_layers.run(folder, rank, ranks, "cpu")


def nccl(folder, rank, ranks):
    import cupy

    with torch.cuda.stream(torch.cuda.Stream()):
        train(folder, rank, ranks, None, lambda x: torch.tensor(x, device="cuda"))
    with cupy.cuda.Stream(non_blocking=True):
        train(folder, rank, ranks, None, cupy.asarray)
    sharded_layers.run(folder, rank, ranks, "cuda")
    train(folder, rank, ranks, "cpu")


def unnamed(folder, rank, ranks):
    """With a GPU and no backend named, PyTorch starts NCCL alone."""
    train(folder, rank, ranks, None, lambda x: torch.tensor(x, device="cuda"))
    train(folder, rank, ranks, "cpu")


def layers_on_a_device(folder, rank, ranks):
    sharded_layers.run(folder, rank, ranks, "cuda")


def on_a_device(folder, rank, ranks):
    train(folder, rank, ranks, "cuda", phi.to_device)


DDP, TIMEOUT = torch.nn.parallel.DistributedDataParallel, 90

if __name__ == "__main__":
    scenarios, folder, *place = sys.argv[1:]
    rank, ranks = map(int, place)
    dist.init_process_group(
        {"nccl": "nccl", "unnamed": None}.get(scenarios, "gloo"),
        f"file://{folder}/meeting-{scenarios}",
        datetime.timedelta(seconds=TIMEOUT),
        ranks,
        rank,
    )
    for scenario in scenarios.split(","):
        globals()[scenario](Path(folder), rank, ranks)
    dist.barrier()
    dist.destroy_process_group()
