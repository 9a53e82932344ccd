"""`Embedding`, `EmbeddingBag` and `SparseEmbedding`."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ..compiler.compilers import SIMULATED
from ..core import adapters, checks
from ..core.dispatch import is_compiling
from ..core.tensor import Array
from ..interop.torch import torch_table
from ..interop.torch.torch_autograd import as_tensor
from ..interop.torch.torch_private import is_transforming
from ..kernels.fused_seqpool_cvm import offsets_for_each
from ..ops.transfer import to_numpy
from ..sparse.box.box_sparse import as_keys, as_slots, split_rows
from ..sparse.box.table import SparseTable
from ..sparse.embedding.embedding_table import EmbeddingTable
from ..sparse.keys.bags import RAGGED
from ..sparse.keys.slots import MAX_POSITIONS
from . import box, lookup
from .layer import TableLayer
from .lookup import ShardedEmbeddingTable
from .memory import device_of, plain
from .tensor_bags import TensorBags

_ID_DTYPES = torch.int64, torch.int32, torch.uint64


@torch.compiler.disable
def _outside_the_graph(function: Callable[..., Tensor], *args: object, **named: object) -> Tensor:
    return function(*args, **named)


@torch.compiler.assume_constant_result  # PyTorch 2.11 would read it as true in any compile
def _is_exporting() -> bool:
    return torch.compiler.is_exporting()


def _integers(op: str, name: str, values: Array) -> Tensor:
    """Return some ids or offsets as a tensor of int32 or int64."""
    if not isinstance(values, Tensor):
        if isinstance(values, list | tuple | int):
            values = as_keys(op, values)
        if isinstance(values := adapters.as_array(op, values), np.ndarray):
            values = values.astype(values.dtype.newbyteorder("="), copy=False)
        values = as_tensor(values)
    if values.layout != torch.strided or values.is_nested:
        raise TypeError(f"{op}: {name} must be a dense array, and not a sparse or nested one")
    if values.dtype not in _ID_DTYPES:
        raise TypeError(f"{op}: {name} must be of int32, int64 or uint64, got {values.dtype}")
    return values.view(torch.int64) if values.dtype is torch.uint64 else values


class _Rows(TableLayer):
    """What `Embedding` and `EmbeddingBag` share."""

    table: EmbeddingTable

    def __init__(
        self,
        dim: int,
        *,
        features: int | None = None,
        padding_idx: int | None = None,
        init_range: float = 0.05,
        seed: int | None = None,
        min_count: int = 1,
        device: str | torch.device | int | None = None,
        max_device_bytes: int | None = None,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        op = type(self).__name__
        if padding_idx is not None:
            padding_idx = checks.integer(op, "padding_idx", padding_idx)
            padding_idx = int(as_keys(op, padding_idx).view(np.int64))
        if isinstance(device, torch.device | int):
            device = str(device) if isinstance(device, torch.device) else f"cuda:{device}"
        if device is None and not (SIMULATED or torch.cuda.is_available()):
            device = "cpu"  # since a GPU is of no use to a PyTorch that was built without CUDA
        if is_drawn := seed is None:
            seed = int(torch.randint(2**63 - 1, (), device="cpu"))
        settings: dict[str, Any] = {"features": features, "min_count": min_count, "seed": seed}
        settings.update(init_range=init_range, device=device, max_device_bytes=max_device_bytes)
        if group is None:
            table = EmbeddingTable(dim, op=op, **settings)
        else:
            table = ShardedEmbeddingTable(
                dim, op=op, group=group, is_seed_drawn=is_drawn, **settings
            )
        super().__init__(table)
        self.padding_idx, self._dtype = padding_idx, torch.get_default_dtype()

    __init__.__qualname__ = "Embedding.__init__"  # which Python's errors about arguments name

    @property
    def embedding_dim(self) -> int:
        """The numbers in a row."""
        return self.table._dim

    def __len__(self) -> int:
        return len(self.table)

    def __bool__(self) -> bool:
        return True  # as any module is, and without a wait for `len`

    def export(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the stored keys as ascending uint64, and their `[N, dim]` rows, in NumPy.

        The keys are ids `[N]`, or with `features` pairs `[N, 2]` of a feature and an id.

        >>> embedding = phi.nn.Embedding(1, features=2)
        >>> embedding.assign([[1, 7], [0, 7]], [[0.5], [2.0]])
        >>> [each.tolist() for each in embedding.export()]
        [[[0, 7], [1, 7]], [[2.0], [0.5]]]
        """
        return self.table.export()

    def assign(self, keys: Array, rows: Array) -> None:
        """Store rows under distinct keys, which are as `export` gives them.

        >>> embedding = phi.nn.Embedding(2)
        >>> embedding.assign([0, -1], [[1.0, 2.0], [3.0, 4.0]])
        >>> embedding([2**64 - 1]).tolist(), len(embedding)
        ([[3.0, 4.0]], 2)
        """
        op, table = "assign", self.table
        keys, rows = _integers(op, "keys", keys).cpu().long().numpy(), to_numpy(rows)
        checks.shape(op, "keys", keys.shape, ["N", 2] if table._features else ["N"])
        checks.shape(op, "rows", rows.shape, [len(keys), table._dim])
        if not np.can_cast(rows.dtype, np.float32, "same_kind"):
            raise TypeError(f"{op}: rows must be of real numbers, got {rows.dtype}")
        features, ids = keys.T if table._features else (np.zeros_like(keys), keys)
        if ((features < 0) | (features >= (table._features or 1))).any():
            raise ValueError(f"{op}: each key's feature must be from 0 to {table._features} - 1")
        table._guard.run(op, table._assign, np.stack([features + 1, ids], 1), rows)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow `to` and its like. The rows stay float32, and only the results change dtype."""
        super()._apply(fn, recurse)
        self._dtype = fn(torch.zeros(1, dtype=self._dtype, device=self.weight.device)).dtype
        return self

    def _ids(self, ids: Array) -> tuple[Tensor, torch.device]:
        """Return the ids as the kernels take them, and the device that they came from."""
        op = type(self).__name__
        if torch_table.is_traced():
            raise RuntimeError(f"{op}: no tracer or transform but torch.compile can run this layer")
        ids = _integers(op, "ids", ids)
        if ids.numel() > MAX_POSITIONS:
            raise ValueError(f"{op}: ids must hold at most 2**28 keys, got {ids.numel()}")
        return plain(ids, device_of(self.table._target), torch.int64), ids.device

    def _look_up(self, bags: TensorBags, device: torch.device, *shape: int) -> Tensor:
        out = lookup.look_up(self.weight, self._trains(), self.table, bags, *shape)
        if out.dtype is self._dtype and out.device == device:
            return out
        return out.to(device, self._dtype)


class Embedding(_Rows):
    """`torch.nn.Embedding` for any int32, int64 or uint64 ids. A `phi.optim` optimizer trains it.

    A key has a row of `dim` floats, uniform on `(-init_range, init_range)` at first, which is
    stored once steps have seen the key `min_count` times. With `features=F`, the last axis of the
    ids has F features, each with keys of its own. With `max_device_bytes`, the rows that do not fit
    live in the host's memory, and with a `group` they are sharded over its ranks. With no `seed`,
    one is drawn from PyTorch's generator.

    >>> import torch
    >>> embedding = phi.nn.Embedding(4)
    >>> optimizer = phi.optim.SGD(embedding, lr=0.1)
    >>> embedding(torch.tensor([[0, 2**62], [0, -5]])).sum().backward()
    >>> optimizer.step()
    >>> len(embedding)
    3
    """

    def forward(self, ids: Array) -> Tensor:
        """Return the rows as `[..., dim]`, on the device of the ids. Nothing is stored.

        >>> phi.nn.Embedding(4, features=3)([[1, 1, 2]]).shape
        torch.Size([1, 3, 4])
        """
        if is_compiling():
            return _outside_the_graph(Embedding.forward, self, ids)
        (ids, device), features = self._ids(ids), self.table._features
        if features and ids.shape[-1:] != (features,):
            raise ValueError(
                f"Embedding: ids must have shape [..., {features}], got {list(ids.shape)}"
            )
        bags = TensorBags(ids, ids.numel(), 1, 1, features or 1, self.padding_idx)
        return self._look_up(bags, device, *ids.shape)


class EmbeddingBag(_Rows):
    """`torch.nn.EmbeddingBag` for raw ids, with `mode` "mean" or "sum", and `Embedding`'s options.

    With `features=F`, bag b belongs to feature `b % F`.

    >>> bag = phi.nn.EmbeddingBag(1, mode="sum")
    >>> bag.assign([5, 6], [[1.0], [10.0]])
    >>> bag([[5, 6], [6, 6]]).tolist()
    [[11.0], [20.0]]
    """

    def __init__(self, dim: int, mode: str = "mean", **options: Any) -> None:
        if mode not in ("mean", "sum"):
            hint = ": there is no num_embeddings, so dim comes first" * isinstance(mode, int)
            raise ValueError(f'EmbeddingBag: mode must be "mean" or "sum", got {mode!r}{hint}')
        super().__init__(dim, **options)
        self.mode = mode

    def forward(
        self, ids: Array, offsets: Array = None, per_sample_weights: Array = None
    ) -> Tensor:
        """Return `[B, dim]` for ids of `[B, L]`, or for flat ids and the B places where bags start.

        Offsets on a GPU make the call wait for their check, and those on the host do not.

        >>> bag = phi.nn.EmbeddingBag(1)
        >>> bag.assign([5, 6], [[1.0], [10.0]])
        >>> bag([5, 6, 6], [0, 2, 2]).tolist()
        [[5.5], [0.0], [10.0]]
        """
        if is_compiling():
            return _outside_the_graph(EmbeddingBag.forward, self, ids, offsets, per_sample_weights)
        op, (ids, device), features = "EmbeddingBag", self._ids(ids), self.table._features or 1
        if ids.ndim != (2 if offsets is None else 1):
            raise ValueError(
                f"{op}: ids must be [B, L] without offsets or [N] with them, got {list(ids.shape)}"
            )
        offsets = None if offsets is None else _bounds(op, offsets, ids)
        size, length = ids.shape if offsets is None else (len(offsets) - 1, RAGGED)
        if size % features:
            raise ValueError(
                f"{op}: the bags must be a multiple of {features} features, got {size}"
            )
        weights = None if per_sample_weights is None else self._weights(per_sample_weights, ids)
        shares = ids.new_empty(size, dtype=torch.float32) if self.mode == "mean" else None
        bags = TensorBags(
            ids, size, length, 1, features, self.padding_idx, offsets, weights, shares
        )
        return self._look_up(bags, device, size)

    def _weights(self, weights: Array, ids: Tensor) -> Tensor:
        op, weights = "EmbeddingBag", as_tensor(weights)
        if self.mode != "sum":
            raise ValueError(f'{op}: per_sample_weights need mode "sum", got {self.mode!r}')
        if weights.is_complex():
            raise TypeError(f"{op}: per_sample_weights must be real, got {weights.dtype}")
        checks.shape(op, "per_sample_weights", weights.shape, ids.shape)
        return plain(weights, ids.device, torch.float32)


def _bounds(op: str, offsets: Array, ids: Tensor) -> Tensor:
    """Check where the bags start, and return that with the end of the last, beside the ids."""
    starts = _integers(op, "offsets", offsets)
    checks.shape(op, "offsets", starts.shape, "B")
    bounds = torch.nn.functional.pad(starts.long(), (0, 1), value=len(ids))
    if (bounds[0] != 0) | (bounds[1:] < bounds[:-1]).any():
        raise ValueError(f"{op}: offsets must rise from 0 to at most {len(ids)}, got {starts}")
    if bounds.is_cpu and ids.is_cuda:
        return bounds.pin_memory().to(ids.device, non_blocking=True)
    return bounds.to(ids.device)


class SparseEmbedding(TableLayer):
    """A `SparseTable` as a layer. A `phi.optim.TableStep` trains it, by the table's own rule.

    Layers on one table share their `weight`, and `requires_grad_(False)` freezes it.

    >>> import torch
    >>> embedding = phi.nn.SparseEmbedding(phi.SparseTable(3))
    >>> optimizer = phi.optim.TableStep(embedding)
    >>> embedding(torch.tensor([[7], [7]]), clicks=[1, 0])[:, 2].mean().backward()
    >>> optimizer.step()
    >>> embedding.table.export()[1]
    array([[ 2.  ,  1.  , -0.05]], dtype=float32)
    """

    table: SparseTable

    def __init__(self, table: SparseTable) -> None:
        if not isinstance(table, SparseTable):
            raise TypeError(f"SparseEmbedding: table must be a SparseTable, got {table!r}")
        super().__init__(table)

    def forward(
        self,
        ids: Array,
        *,
        clicks: Array = None,
        offsets: Array = None,
        shows: Array = None,
        **no: Any,
    ) -> Array:
        """Return the rows as from `pull_box_sparse`, and for ids of `[B, F]` as `[B, F, size]`.

        To train, give each sample's `clicks`, and its `shows` unless they are 1. The loss should be
        a mean over those samples. Flat slots also need the `offsets` of `fused_seqpool_cvm`.

        >>> import torch
        >>> phi.nn.SparseEmbedding(phi.SparseTable(3))(torch.tensor([[7, 8], [7, 9]])).shape
        torch.Size([2, 2, 3])
        """
        op, table = "SparseEmbedding", self.table
        if no:
            raise TypeError(f"{op}: there is no argument {min(no)!r}: {box.UPGRADE}")
        if is_compiling():
            if torch.is_grad_enabled() and not _is_exporting() and self.weight.requires_grad:
                named = {"clicks": clicks, "offsets": offsets, "shows": shows}
                return _outside_the_graph(SparseEmbedding.forward, self, ids, **named)
            trains = False
        elif torch_table.is_traced():
            trains = False
            if is_transforming() and self._trains():
                raise RuntimeError(f"{op}: under torch.func, the layer must be frozen")
        else:
            trains = self._trains()
        slots, is_list = as_slots(op, table, ids)
        slots = [x if type(x) is Tensor else as_tensor(x) for x in slots]
        shapes = [slot.shape for slot in slots]
        is_flat = all([len(shape) == 1 for shape in shapes])
        if not is_flat:
            slots = [x[..., None] if x.ndim > 1 and x.shape[-1] != 1 else x for x in slots]
        if not trains:
            joined = torch_table.pull_in_graph(table, slots)
        elif clicks is not None and offsets is None and any(x.ndim == 1 and len(x) for x in slots):
            raise ValueError(f"{op}: flat slots need offsets=, or else the shape [B, 1]")
        else:
            each = offsets_for_each(op, slots if is_list else slots[0], offsets)
            joined = box.pull_for_training(self.weight, slots, clicks, shows, each)
        if is_flat:
            rows = list(joined.split_with_sizes([shape[0] for shape in shapes]))
        else:
            rows = split_rows(joined, slots, table.size)
        return rows[: len(ids)] if is_list else rows[0]
