"""The cases for pull and push: 26 slots of keys, drawn from a table that is already full."""

import functools
from dataclasses import replace

import numpy as np

import numba_phi as phi

from ..core.tensor import Array
from .cases import Case
from .machines import Machine, library, to_host
from .table_model import TableModel

_SLOTS, _CHECKED = 26, 200
_SPREAD = 0x9E3779B97F4A7C15 - 2**64  # odd, so that the keys differ
_key_of = phi.ElementwiseKernel(lambda number, first: (number + first + 1) * _SPREAD)
_with_counts = phi.ElementwiseKernel(lambda x, column: x if column > 1 else 1.0 - column)


class _Setting:
    """A batch, and a full table whose row k took one push, of gradient row `k % n`."""

    def __init__(self, m: Machine, size: int, rows: int, batch: int, is_zipf: bool) -> None:
        if not m.on_gpu:
            rows, batch = rows >> 6, batch >> 3
        self.machine, self.size, self.rows, self.batch, n = m, size, rows, batch, _SLOTS * batch
        self.table = phi.SparseTable(size, embedx_threshold=0, device="cuda" if m.on_gpu else "cpu")
        noise = m.random((n, size), np.float32, -1 / batch, 1 / batch)
        self.grad = _with_counts(noise, m.put(np.arange(size, dtype=np.int16)))
        positions = m.put(np.arange(n))
        for first in range(0, rows, n):
            some = slice(min(n, rows - first))
            keys = _key_of(positions[some], first)
            phi.push_box_sparse(self.table, keys, self.grad[some], batch_size=batch)
        rng = np.random.default_rng(0)
        ranks = rng.zipf(1.1, n) if is_zipf else rng.integers(0, rows, n)
        self.numbers = ranks % rows * 1_000_000_007 % rows  # the hot rows lie far apart
        self.keys = _key_of(m.put(self.numbers), 0)
        parts = [slice(k * batch, (k + 1) * batch) for k in range(_SLOTS)]
        self.ids = [self.keys[part] for part in parts]
        self.grads = [self.grad[part] for part in parts]

    def agrees(self, got: np.ndarray, pushed: bool) -> bool:
        """Tell whether the first pulled rows are the model's, after one more push if `pushed`."""
        keys, grad = to_host(self.keys).view(np.uint64), to_host(self.grad)
        model = TableModel(self.size, phi.SparseAdagrad(), 0)
        checked, first = np.unique(keys[:_CHECKED], return_index=True)
        model.push(checked.tolist(), grad[self.numbers[first] % keys.size], self.batch)
        if pushed:
            merged = np.array([grad[keys == key].sum(0, float) for key in checked])
            model.push(checked.tolist(), merged, self.batch)
        return np.allclose(got[:_CHECKED], model.pull(keys[:_CHECKED].tolist()), 1e-5, 1e-7)

    @functools.cached_property
    def in_torch(self) -> tuple[Array, Array, Array]:
        """Make sorted keys, weights and sums of squares, since PyTorch has no hash table."""
        torch = library("torch")
        keys = _key_of(torch.arange(self.rows, device="cuda"), 0).sort().values
        return (
            keys,
            torch.randn(self.rows, self.size, device="cuda"),
            torch.zeros_like(keys).float(),
        )

    def torch_pull(self) -> Array:
        keys, weights, _ = self.in_torch
        return weights[library("torch").searchsorted(keys, self.keys)]

    def torch_push(self) -> None:
        (keys, weights, g2sums), torch = self.in_torch, library("torch")
        distinct, inverse = self.keys.unique(return_inverse=True)
        at = torch.searchsorted(keys, distinct)
        merged = self.grad.new_zeros(len(at), self.size).index_add_(0, inverse, self.grad)
        g2sum = g2sums[at]
        weights[at] = (weights[at] - 0.05 * merged * (3 / (3 + g2sum)).sqrt()[:, None]).clamp_(
            -10, 10
        )
        g2sums[at] = g2sum + (merged * merged).mean(1)


def sparse(steps: str, size: int, rows: int, batch: int, is_zipf: bool, m: Machine) -> Case:
    """Make the case for `steps`, which is "pull", "push" or "both"."""
    s = _Setting(m, size, rows, batch, is_zipf)
    pulls, pushes = steps != "push", steps != "pull"

    def ours() -> Array:
        pulled = phi.pull_box_sparse(s.table, s.ids)[0] if pulls else None
        if pushes:
            phi.push_box_sparse(s.table, s.ids, s.grads, batch_size=s.batch)
        return [] if pulled is None else pulled

    def with_torch() -> None:
        if pulls:
            s.torch_pull()
        if pushes:
            s.torch_push()

    def check(got: Array) -> bool:
        return s.agrees(
            got if pulls else to_host(phi.pull_box_sparse(s.table, s.ids[0])), not pulls
        )

    traffic = s.numbers.size * (pulls * (8 + 8 * size) + pushes * (8 + 12 * size))
    stats = s.table.stats()
    notes = {
        "keys": s.numbers.size,
        "rows": stats["rows"],
        "bytes per row": stats["bytes"] // stats["rows"],
    }
    return Case([], ours, traffic, check, {"torch": with_torch}, wall_too=True, notes=notes)


def small_batch(steps: str, m: Machine) -> Case:
    """Make a case of 2048 keys in each slot, whose time is the host's."""
    return replace(sparse(steps, 11, 1 << 22, 2048, False, m), traffic=0, per_call=True)
