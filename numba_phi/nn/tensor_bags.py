"""Bags of ids as tensors: their distinct keys, their pooled rows, and their merged gradients."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ..compiler.launch import Tree
from ..core.dtypes import FLOAT32, INT32
from ..sparse.embedding import pooling
from ..sparse.keys import gradients
from ..sparse.keys.bags import bags_at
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

    def described(self) -> tuple[Tree, Tree]:
        """Return the arguments of `bags_at`."""
        ids, size, length, words, features, padding, offsets, weights, shares = self
        flags = padding is not None, weights is not None, shares is not None
        return (ids.numel() // words, words, size, length, features, padding or 0, *flags), (
            ids.data_ptr(),
            0 if offsets is None else offsets.data_ptr(),
            0 if weights is None else weights.data_ptr(),
            0 if shares is None else shares.data_ptr(),
        )


class TensorKeys(NamedTuple):
    """`Keys` in one tensor, as `keys_at` lays them out."""

    memory: Tensor
    room: int
    length: int  # of the views, which no key is past

    @classmethod
    def with_room(cls, ctx: TorchContext, n: int) -> Self:
        memory = ctx.tensor((5 * n + 1,), INT32)
        return cls(memory if n else memory.zero_(), n, n)

    @property
    def keys(self) -> Tensor:
        return self.memory[: 4 * self.length].view(torch.int64).view(self.length, 2)

    @property
    def counts(self) -> Tensor:
        return self.memory.narrow(0, 4 * self.room, self.length)

    @property
    def total(self) -> Tensor:
        return self.memory[-1]


class Merged(NamedTuple):
    """The gradient of each distinct key. Only the device knows how many rows are in use."""

    keys: TensorKeys
    values: Tensor  # in rows that may be padded to whole vectors

    def counted(self, dim: int) -> Tensor:
        """Return the gradients, each with its key's count after it."""
        return torch.cat([self.values[:, :dim], self.keys.counts[:, None].float()], 1)

    def trimmed(self) -> "Merged":
        """Wait for the number of keys, and view only the rows in use."""
        n = int(self.keys.total)
        return Merged(self.keys._replace(length=n), self.values[:n])

    def to(self, device: torch.device) -> "Merged":
        """Copy only the rows in use, since nothing has written the others."""
        keys, values = self.trimmed()
        memory = torch.cat([keys.memory[: 4 * keys.length], keys.counts, keys.total[None]])
        return Merged(TensorKeys(memory.to(device), keys.length, keys.length), values.to(device))


def number_keys(ctx: TorchContext, bags: TensorBags) -> tuple[TensorKeys, Tensor]:
    """Return the distinct keys, and each position's place among them, from 1. Padding has -1."""
    n = bags.positions
    keys, numbers = TensorKeys.with_room(ctx, n), ctx.tensor((n,), INT32)
    if n:
        form, places = bags.described()
        gradients.number_keys(ctx, (form,), (), places, keys.memory.data_ptr(), numbers.data_ptr())
    return keys, numbers


def pool(
    ctx: TorchContext, bags: TensorBags, numbers: Tensor, rows: Tensor, dim: int, out: int
) -> None:
    """Pool the numbered rows of a matrix, whose rows are whole vectors."""
    args = dense(numbers), rows_in(dense(rows), padded(dim)), _NO_ROWS._replace(dim=dim)
    pooling.pool(ctx, dim, bags_at(*bags.described())[1], *args, out)


def merge(ctx: TorchContext, bags: TensorBags, grad: Tensor, clears: bool = False) -> Merged:
    """Merge the gradients of the bags, which are `plain` float32, into those of their keys.

    With `clears`, the rows of values that no key uses are zeros, so that they may be read.
    """
    (form, places), dim = bags.described(), grad.shape[-1]
    n = form[0]
    keys, values = TensorKeys.with_room(ctx, n), ctx.tensor((n, padded(dim)), FLOAT32)
    if not n:
        return Merged(keys, values)
    if clears:
        values.zero_()
    addresses = grad.data_ptr(), keys.memory.data_ptr(), values.data_ptr()
    gradients.merge_gradients(ctx, (form,), (dim,), places, *addresses)
    return Merged(keys, values)


def merge_counted(ctx: TorchContext, keys: Sequence[Tensor], counted: Sequence[Tensor]) -> Merged:
    """Merge keys again, with their results of `Merged.counted`."""
    bags = TensorBags.of_keys(torch.cat(keys))
    found, values = merge(ctx, bags, torch.cat(counted), clears=True)
    dim = counted[0].shape[1] - 1
    found.counts.copy_(values[:, dim].clamp(0, 2**30))
    values[:, dim] = 0
    return Merged(found, values[:, : padded(dim)].contiguous())
