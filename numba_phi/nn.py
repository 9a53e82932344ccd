"""`SparseEmbedding`: a sparse table as a layer of a PyTorch model."""

import torch

from .core.tensor import Array
from .interop import torch_autograd, torch_table
from .sparse.box_sparse import as_batch_size, as_slots, split_rows
from .sparse.table import SparseTable

__all__ = ["SparseEmbedding"]


class SparseEmbedding(torch.nn.Module):
    """The forward pass pulls, and the backward pass pushes, so the table's optimizer trains it.

    Pass the rows through `cvm` or `fused_seqpool_cvm`, whose gradients carry the show and click
    counts. `requires_grad_(False)` freezes the table, and `state_dict` holds all of it.

    >>> import torch
    >>> embedding = phi.nn.SparseEmbedding(phi.SparseTable(3))
    >>> weights = phi.cvm(embedding(torch.tensor([7, 7])), False, cvm=[[1, 1], [1, 0]])
    >>> weights.mean().backward()
    >>> embedding.table.export()[1]
    array([[ 2.  ,  1.  , -0.05]], dtype=float32)
    """

    def __init__(self, table: SparseTable) -> None:
        if not isinstance(table, SparseTable):
            raise TypeError(f"SparseEmbedding: table must be a SparseTable, got {table!r}")
        super().__init__()
        self.table = table
        # Autograd visits only parameters, and the compiler would drop an empty one's gradient.
        self.anchor = torch.nn.Parameter(torch.zeros(1))

    def forward(self, ids: Array, *, batch_size: int | None = None) -> Array:
        """Return the rows, as from `pull_box_sparse`.

        The loss should be a mean over `batch_size` samples. That is by default the length of the
        slots, so ragged ones need it.

        >>> import torch
        >>> phi.nn.SparseEmbedding(phi.SparseTable(3))(torch.tensor([7, 8, 7]), batch_size=2).shape
        torch.Size([3, 3])
        """
        slots, is_list = as_slots("SparseEmbedding", self.table, ids)
        slots, anchor, samples = [torch_autograd.as_tensor(slot) for slot in slots], None, 0
        if self.anchor.requires_grad and torch.is_grad_enabled():
            lengths = [(*slot.shape, 0)[0] for slot in slots]
            if batch_size is None and any(length != lengths[0] for length in lengths):
                raise ValueError(f"SparseEmbedding: slots of lengths {lengths} need a batch_size")
            samples = as_batch_size(lengths[0] if batch_size is None else batch_size, sum(lengths))
            anchor = self.anchor
        joined = torch_table.pull(self.table, slots, anchor, samples)
        rows = split_rows(joined, slots, self.table.size)
        return rows[: len(ids)] if is_list else rows[0]

    def extra_repr(self) -> str:
        return repr(self.table)

    def get_extra_state(self) -> torch.Tensor:
        """Return the bytes of the file that `save` would write."""
        content = self.table._guard.run("state_dict", self.table._to_bytes, only_reads=True)
        return torch.frombuffer(content, dtype=torch.uint8)

    def set_extra_state(self, state: torch.Tensor) -> None:
        """Replace the table's rows. Its size and its kind of optimizer must be the same."""
        op = "load_state_dict"
        if not isinstance(state, torch.Tensor) or state.dtype != torch.uint8:
            raise TypeError(f"{op}: the state of a SparseEmbedding must be a uint8 tensor")
        self.table._guard.run(op, self.table._from_bytes, op, state.cpu().contiguous().numpy().data)
