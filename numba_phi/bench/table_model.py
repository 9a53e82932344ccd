"""The embedding table again as a plain dictionary, in float64, to check results against."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..sparse.box.optimizers import Optimizer
from . import references


@dataclass
class RowBlock:
    """Weights, and the state of either optimizer."""

    weights: np.ndarray
    g2sum: float = 0
    steps: int = 0
    mean: np.ndarray | float = 0
    square: np.ndarray | float = 0


@dataclass
class ModelRow:
    show: np.float32
    click: np.float32
    embed_w: RowBlock
    embedx: RowBlock | None = None


class TableModel:
    """Takes `SparseTable`'s settings, with the default coefficients. Keys are unsigned ints."""

    def __init__(
        self, size: int, optimizer: Optimizer, embedx_threshold: float, seed: int = 0
    ) -> None:
        self.size, self.optimizer = size, optimizer
        self.threshold, self.seed = embedx_threshold, seed
        self.rows: dict[int, ModelRow] = {}

    def pull(self, keys: Sequence[int]) -> np.ndarray:
        out = np.zeros((len(keys), self.size))
        for values, key in zip(out, keys, strict=True):
            if row := self.rows.get(key):
                values[:3] = row.show, row.click, row.embed_w.weights[0]
                values[3:] = row.embedx.weights if row.embedx else 0
        return out

    def push(self, keys: Sequence[int], grads: np.ndarray, batch_size: int) -> None:
        merged: dict[int, np.ndarray] = {}
        for key, grad in zip(keys, grads.astype(float), strict=True):
            merged[key] = merged.get(key, 0) + grad
        merged.pop(0, None)
        for key, grad in merged.items():
            row = self.rows.setdefault(
                key, ModelRow(np.float32(0), np.float32(0), RowBlock(np.zeros(1)))
            )
            if grad[0] <= 0 or not np.isfinite(grad).all():
                continue
            row.show, row.click = row.show + np.float32(grad[0]), row.click + np.float32(grad[1])
            v = -batch_size * grad[2:] / grad[0]
            self._step(row.embed_w, v[:1], "")
            if row.embedx:
                self._step(row.embedx, v[1:], "mf_")
            elif self.size > 3 and self._score(row) >= self.threshold:
                blocks = range(0, self.size - 3, 4)
                words = np.ravel(
                    [references.philox(self.seed, at, np.array([key], "u8")) for at in blocks]
                )
                fractions = ((words[: self.size - 3] >> np.uint64(8)) + 1) / 2**24
                row.embedx = RowBlock(fractions * self.optimizer.mf_initial_range)

    def _step(self, block: RowBlock, v: np.ndarray, prefix: str) -> None:
        settings = vars(self.optimizer)
        if "beta1" in settings:
            b1, b2 = settings["beta1"], settings["beta2"]
            block.steps += 1
            block.mean = b1 * block.mean + (1 - b1) * v
            block.square = b2 * block.square + (1 - b2) * v * v
            move = block.mean / (np.sqrt(block.square) + settings["eps"])
            move *= np.sqrt(1 - b2**block.steps) / (1 - b1**block.steps)
        else:
            start = settings[f"{prefix}initial_g2sum"]
            move = np.sqrt(start / (start + block.g2sum)) * v
            block.g2sum += float(np.mean(v * v))
        moved = block.weights + settings[f"{prefix}learning_rate"] * move
        block.weights = moved.clip(settings[f"{prefix}min_bound"], settings[f"{prefix}max_bound"])

    @staticmethod
    def _score(row: ModelRow) -> float:
        return 0.1 * (float(row.show) - float(row.click)) + float(row.click)

    def shrink(self, decay: float, delete_threshold: float) -> None:
        for row in self.rows.values():
            row.show, row.click = (
                np.float32(float(each) * decay) for each in (row.show, row.click)
            )
        self.rows = {k: row for k, row in self.rows.items() if self._score(row) >= delete_threshold}
