"""Bags of ids as tensors: their distinct keys, their pooled rows, and their merged gradients."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ..core.dtypes import FLOAT32, INT32, INT64
from ..core.tensor import DenseTensor, vector_at
from ..sparse.embedding import pooling
from ..sparse.keys import gradients
from ..sparse.keys.bags import Bags
from ..sparse.keys.lanes import padded
from ..sparse.storage.rows import rows_in
from .memory import TorchContext, dense

_NO_ROWS = pooling.FirstRows(np.uint64(0), np.float32(0), 0)


class TensorBags(NamedTuple):
    """A call's `Bags`. The tensors are contiguous, and on the table's device."""

    ids: Tensor
    size: int
    length: int = 1
    words: int = 1
    features: int = 1
    padding: int | None = None
    offsets: Tensor | None = None
    weights: Tensor | None = None
    shares: Tensor | None = None

    @classmethod
    def of_keys(cls, keys: Tensor) -> Self:
        """Make a bag of each key, which is an id of feature 0 or else a tag and an id."""
        return cls(keys, len(keys), words=keys.ndim)

    @property
    def positions(self) -> int:
        return self.ids.numel() // self.words

    def for_kernels(self) -> Bags:
        ids, weights, shares = dense(self.ids), self.weights, self.shares
        no_floats = vector_at(ids.address, 0, FLOAT32, None)
        return Bags(
            *(ids, self.words, self.size, self.length),
            ids if self.offsets is None else dense(self.offsets),
            *(self.features, self.padding or 0, self.padding is not None),
            *(no_floats if weights is None else dense(weights), weights is not None),
            *(no_floats if shares is None else dense(shares), shares is not None),
        )


class TensorKeys(NamedTuple):
    """`gradients.Keys` as tensors."""

    keys: Tensor
    counts: Tensor
    total: Tensor

    @classmethod
    def with_room(cls, ctx: TorchContext, n: int) -> Self:
        total = ctx.tensor((1,), INT32)
        return cls(
            ctx.tensor((n, 2), INT64), ctx.tensor((n,), INT32), total if n else total.zero_()
        )

    def for_kernels(self) -> gradients.Keys:
        return gradients.Keys(dense(self.keys), dense(self.counts), dense(self.total))


class Merged(NamedTuple):
    """The gradient of each distinct key. Only the device knows how many rows are in use."""

    keys: TensorKeys
    values: Tensor  # in rows that may be padded to whole vectors

    def counted(self, dim: int) -> Tensor:
        """Return the gradients, each with its key's count after it."""
        return torch.cat([self.values[:, :dim], self.keys.counts[:, None].float()], 1)

    def trimmed(self) -> "Merged":
        """Wait for the number of keys, and view only the rows in use."""
        (keys, counts, total), n = self.keys, int(self.keys.total)
        return Merged(TensorKeys(keys[:n], counts[:n], total), self.values[:n])


def number_keys(ctx: TorchContext, bags: TensorBags) -> tuple[TensorKeys, Tensor]:
    """Return the distinct keys, and each position's place among them, from 1. Padding has -1."""
    n = bags.positions
    keys, numbers = TensorKeys.with_room(ctx, n), ctx.tensor((n,), INT32)
    if n:
        gradients.number_keys(ctx, (n,), (), bags.for_kernels(), keys.for_kernels(), dense(numbers))
    return keys, numbers


def pool(
    ctx: TorchContext, bags: TensorBags, numbers: Tensor, rows: Tensor, dim: int, out: DenseTensor
) -> None:
    """Pool the numbered rows of a matrix, whose rows are whole vectors."""
    args = dense(numbers), rows_in(dense(rows), padded(dim)), _NO_ROWS._replace(dim=dim)
    pooling.pool(ctx, bags.size, dim, bags.for_kernels(), *args, out)


def merge(ctx: TorchContext, bags: TensorBags, grad: Tensor, clears: bool = False) -> Merged:
    """Merge the gradients of the bags, which are `plain` float32, into those of their keys.

    With `clears`, the rows of values that no key uses are zeros, so that they may be read.
    """
    n, dim = bags.positions, grad.shape[-1]
    keys, values = TensorKeys.with_room(ctx, n), ctx.tensor((n, padded(dim)), FLOAT32)
    if not n:
        return Merged(keys, values)
    if clears:
        values.zero_()
    outputs = keys.for_kernels(), dense(values)
    gradients.merge_gradients(ctx, (n,), (dim,), bags.for_kernels(), dense(grad), *outputs)
    return Merged(keys, values)


def merge_counted(ctx: TorchContext, keys: Sequence[Tensor], counted: Sequence[Tensor]) -> Merged:
    """Merge keys again, with their results of `Merged.counted`."""
    bags = TensorBags.of_keys(torch.cat(keys))
    found, values = merge(ctx, bags, torch.cat(counted), clears=True)
    dim = counted[0].shape[1] - 1
    counts = values[:, dim].clamp(0, 2**30).int()
    values[:, dim] = 0
    return Merged(found._replace(counts=counts), values[:, : padded(dim)].contiguous())
