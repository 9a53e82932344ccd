"""The scenarios of `sharded_ranks.py` in which the ranks train `Embedding` and `EmbeddingBag`."""

import copy
import itertools
import math
import random

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import numba_phi as phi
from dense_twin import RULES, Twins, loss_of, place_of
from support import assert_same_bits


def drawn_layers():
    """Draw the same layers on every rank, for each rule with and without the host tier."""
    choose = random.Random(0).choice
    choices = {"dim": [1, 4, 6], "features": [None, 1, 3], "padding": [None, 1]}
    for rule, budget, mode in itertools.product(RULES, [None, 1500], [None, "sum", "mean"]):
        options = {name: choose(values) for name, values in choices.items()}
        yield rule, mode, {**options, "max_device_bytes": budget}


def equal_pytorchs(rank, ranks, device):
    """A dense table takes the mean of the ranks' losses. They take turns to have no samples."""
    for rule, mode, options in drawn_layers():
        twins = Twins(rule, mode=mode, **options, device=device, group=dist.group.WORLD)
        for step in range(4):
            for _, optimizer in twins.sides():
                optimizer.zero_grad()
            for seed in range(step, step + 1 + step % 2):
                batches = [twins.batch(seed + 6 * k, 3 * (k != step)) for k in range(ranks)]
                loss_of(twins.hashed(*batches[rank])).backward()
                (sum(loss_of(twins.dense(*batch)) for batch in batches) / ranks).backward()
            norm = twins.weight.grad.to_dense().norm()
            torch.testing.assert_close(twins.ours.clip_grad_norm_(1).cpu(), norm)
            twins.weight.grad *= min(1 / (norm + 1e-6), 1)
            for _, optimizer in twins.sides():
                optimizer.step()
            twins.assert_equal()


def start(device, **options):
    torch.manual_seed(0)
    layer = phi.nn.Embedding(2, min_count=2, device=device, **options)
    model = torch.nn.Sequential(layer, torch.nn.Linear(2, 1, device=place_of(layer)))
    return model, [torch.optim.SGD(model.parameters(), 0.1), phi.optim.Adagrad(model, 0.1)]


def batch(step, rank, model):
    return (torch.arange(8, device=place_of(model[0])) * (rank + 1) + step) % 23


def train_under_ddp(folder, rank, ranks, device):
    (model, optimizers), (whole, references) = start(device, group=dist.group.WORLD), start(device)
    parallel = DistributedDataParallel(model, gradient_as_bucket_view=True)
    scaler = torch.amp.GradScaler(place_of(model[0]).type)
    for step in range(4):
        model.zero_grad(set_to_none=step % 2)
        with parallel.no_sync():
            scaler.scale(parallel(batch(step, rank, model)).mean() / 2).backward()
        overflow = math.inf if (step, rank) == (1, ranks - 1) else 1
        scaler.scale(parallel(batch(step + 9, rank, model)).mean() / 2 * overflow).backward()
        for each in optimizers:
            scaler.step(each)
        scaler.update()
        whole.zero_grad()
        whole(
            torch.cat([batch(step + k, r, model) for r in range(ranks) for k in (0, 9)])
        ).mean().backward()
        for each in references * (step != 1):
            each.step()
    torch.testing.assert_close(model[0].export()[1], whole[0].export()[1])
    assert ranks == 1 or 0 < model[0].table._store.count() < len(whole[0]) == len(model[0])

    model[0].assign([0, 99, 100], torch.ones(3, 2))
    assert model[0](torch.tensor([0, 99, 100])).eq(1).all()
    model[0].table.save(folder / "layer")
    dcp.save(model.state_dict(), checkpoint_id=folder / "dcp")
    loaded, restored = start(device)[0][0], start(device, group=dist.group.WORLD)[0]
    loaded.table.load(folder / "layer")
    dcp.load(state := restored.state_dict(), checkpoint_id=folder / "dcp")
    restored.load_state_dict(state)
    for each in loaded, restored[0], copy.deepcopy(model)[0]:
        assert_same_bits(each.export(), model[0].export())
        waiting = each.table._on_each_shard(each.table._candidates)
        assert sum(map(len, waiting)) == len(whole[0].table._candidates())
    if ranks > 1:
        with pytest.raises(ValueError, match="the same keys"):
            model[0].assign([rank], [[1.0, 2]])
        alone = [dist.new_group([each]) for each in range(ranks)][rank]
        for unshared in whole, start(device, group=alone)[0]:
            with pytest.raises(RuntimeError, match="would have different tables"):
                DistributedDataParallel(unshared)
        if device == "cpu":
            with pytest.raises(RuntimeError, match="ignored_params"):
                fully_shard(model, mesh=init_device_mesh("cpu", (ranks,)))


def step_a_sharded_table(rank, ranks, device):
    """One rank's overflow makes all skip, and equal keys travel once."""
    layer = phi.nn.SparseEmbedding(phi.distributed.ShardedTable(3, device=device))
    optimizer, scaler = phi.optim.TableStep(layer), torch.amp.GradScaler("cpu")
    for overflow in math.inf, 1:
        optimizer.zero_grad()
        rows = layer(torch.full((10_000, 1), 7), clicks=torch.zeros(10_000))
        loss = rows[:, 2].mean() * (1 if rank else overflow)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        if overflow == 1:
            assert optimizer.clip_grad_norm_(9).item() == pytest.approx(1)
        scaler.step(optimizer)
        scaler.update()
    torch.testing.assert_close(layer.table.export()[1].tolist(), [[10_000.0 * ranks, 0.0, -0.05]])
    assert layer.table._sent_bytes < 1000


def accumulate_on_a_sharded_table(rank, ranks, device):
    """Each sample's loss has its rank plus 1 as its slope. A norm joins the ranks' gradients."""

    def train(sizes, takes_norms):
        layer = phi.nn.SparseEmbedding(phi.distributed.ShardedTable(3, device=device))
        for size in sizes:
            rows = layer(torch.full((size, 1), 7), clicks=torch.zeros(size))
            (rows[:, 2].sum() * (rank + 1) / sum(sizes)).backward()
            if takes_norms:
                layer.weight.grad.norm()
        phi.optim.TableStep(layer).step()
        return layer.table.export()[1][0, 2]

    uneven, want = (3, 1) if rank else (1, 3), -0.05 * (ranks + 1) / 2
    assert train(uneven, False) == pytest.approx(want)
    assert train((1, 3), True) == pytest.approx(want)
    if ranks > 1:
        with pytest.raises(RuntimeError, match="after the last backward pass"):
            train(uneven, True)


def run(folder, rank, ranks, device):
    equal_pytorchs(rank, ranks, device)
    train_under_ddp(folder, rank, ranks, device)
    step_a_sharded_table(rank, ranks, device)
    accumulate_on_a_sharded_table(rank, ranks, device)
