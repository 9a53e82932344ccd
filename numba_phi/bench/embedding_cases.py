"""Whole training steps of the embedding layers, with the host's time, on power-law keys."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import numba_phi as phi

from ..core.tensor import Array
from .cases import Case
from .machines import Machine, library, to_host
from .table_model import TableModel

_FEATURES, _VOCABULARY, _RATE, _CHECKED = 26, 20_000_000, 0.1, 100
_NEEDS_PYTORCH = Case([], list, 0, bool, calls=0)


def _zipf(seed: int, *shape: int) -> Array:
    ids = np.random.default_rng(seed).zipf(1.05, shape) % _VOCABULARY + 1
    return library("torch").as_tensor(ids, device="cuda")


def _training(
    layer: Any, optimizer: Any, batches: Sequence[Array], grad: Array
) -> Callable[[], Any]:
    turns = itertools.cycle(batches)

    def step() -> list[Array]:
        optimizer.zero_grad()
        layer(next(turns)).backward(grad)
        optimizer.step()
        return []

    return step


def _takes_a_step_of_sgd(layer: Any, optimizer: Any, ids: Array, grad: Array) -> bool:
    """Check the first keys of ids `[B, L]` in summed bags, or `[B, F]` with F features."""
    some, is_bag = ids[:_CHECKED], grad.ndim == 2
    asked = some[:, :1] if is_bag else some
    before = layer(asked).detach().double()
    _training(layer, optimizer, [ids], grad)()
    if is_bag:
        sums = [(ids == key).sum(1).double() @ grad.double() for key in asked[:, 0]]
    else:
        sums = [(grad * (ids == keys)[..., None]).sum(0, dtype=before.dtype) for keys in asked]
    want = before - _RATE * library("torch").stack(sums)
    return np.allclose(to_host(layer(asked)), to_host(want), 1e-5, 1e-4)


def bag_step(batch: int, dim: int, length: int, m: Machine) -> Case:
    """Time the two passes and a step of SGD, beside a dense table that needs no hashing."""
    if "torch" not in m.peers:
        return _NEEDS_PYTORCH
    torch = library("torch")
    batches = [_zipf(seed, batch * _FEATURES, length) for seed in range(8)]
    grad = m.random((batch * _FEATURES, dim), np.float32, -1, 1)
    layer = phi.nn.EmbeddingBag(dim, mode="sum")
    dense = torch.nn.EmbeddingBag(_VOCABULARY + 1, dim, mode="sum", sparse=True, device="cuda")
    optimizer = phi.optim.SGD(layer, _RATE)
    return Case(
        [],
        _training(layer, optimizer, batches, grad),
        0,
        lambda _: _takes_a_step_of_sgd(layer, optimizer, batches[1], grad),
        {"torch": _training(dense, torch.optim.SGD(dense.parameters(), _RATE), batches, grad)},
        per_call=True,
        notes={"keys": batches[0].numel(), "distinct": len(batches[0].unique())},
    )


def power_law_step(is_tiered: bool, m: Machine) -> Case:
    """Time a step on 2**20 keys of 10 full tables, with a quarter of their memory if `is_tiered`.

    The keys follow the law of DynamicEmb's benchmark, in NVIDIA/recsys-examples: a density of
    `x**-1.05` from 1 to a table's size, rounded down. No batch comes again within 256 steps.
    """
    if "torch" not in m.peers:
        return _NEEDS_PYTORCH
    torch, tables, rows, dim, power = library("torch"), 10, 1 << 20, 128, 1 - 1.05
    budget = tables * rows * 4 * dim // 4 if is_tiered else None
    layer = phi.nn.Embedding(dim, features=tables, max_device_bytes=budget)
    optimizer, shape = phi.optim.SGD(layer, _RATE), (2**20 // tables, tables)
    grad = m.random((*shape, dim), np.float32, -1, 1)
    every_id = torch.randperm(rows, device="cuda")[:, None].expand(-1, tables)
    for ids in every_id.split(len(grad)):
        _training(layer, optimizer, [ids], grad[: len(ids)])()
    draws = (m.random(shape, np.float64, 0, 1) for _ in range(256))
    batches = [((u * (rows**power - 1) + 1) ** (1 / power)).long() for u in draws]
    stats = layer.table.stats()
    notes = {"keys": batches[0].numel(), "rows": stats["rows"], "MB": stats["bytes"] >> 20}
    notes["MB on the GPU"] = stats.get("device_bytes", stats["bytes"]) >> 20
    return Case(
        [],
        _training(layer, optimizer, batches, grad),
        0,
        lambda _: _takes_a_step_of_sgd(layer, optimizer, batches[1], grad),
        per_call=True,
        notes=notes,
    )


def box_step(batch: int, m: Machine) -> Case:
    """Time `SparseEmbedding` and `fused_seqpool_cvm` on 26 slots, beside a dense Adagrad."""
    if "torch" not in m.peers:
        return _NEEDS_PYTORCH
    torch, dim = library("torch"), 16
    ids, grad = _zipf(0, _FEATURES, batch), m.random((batch, _FEATURES * dim), np.float32, -1, 1)
    slots, offsets = list(ids), [torch.arange(batch + 1, device="cuda")] * _FEATURES
    layer = phi.nn.SparseEmbedding(phi.SparseTable(dim + 2, embedx_threshold=0))
    dense = torch.nn.Embedding(_VOCABULARY + 1, dim, sparse=True, device="cuda")
    clicks, table_step = torch.ones(batch, device="cuda"), phi.optim.TableStep(layer)

    def ours() -> list[Array]:
        rows = layer(slots, clicks=clicks, offsets=offsets)
        torch.cat(phi.fused_seqpool_cvm(rows, offsets, use_cvm=False), 1).backward(grad)
        table_step.step()
        return []

    def check(_: Array) -> bool:
        keys, model = to_host(ids).ravel(), TableModel(dim + 2, phi.SparseAdagrad(), 0)
        grads = to_host(grad.view(batch, _FEATURES, dim).transpose(0, 1)).reshape(-1, dim)
        own = np.isin(keys, asked := to_host(slots[0][:_CHECKED]))  # the model is slow
        rows = np.pad(grads[own], [(0, 0), (2, 0)], constant_values=1)
        model.push(keys[own].tolist(), rows, batch)
        got = to_host(layer(slots[0][:_CHECKED]))
        return np.allclose(got, model.pull(asked.tolist()), 1e-4, 1e-5)

    optimizer = torch.optim.Adagrad(dense.parameters())
    theirs = _training(lambda x: dense(x.T).flatten(1), optimizer, [ids], grad)
    return Case([], ours, 0, check, {"torch": theirs}, per_call=True)
