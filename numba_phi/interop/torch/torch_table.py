"""A table's pull and push as custom operators, which reach the table through its handle."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...core import handles
from ...core.dispatch import is_compiling
from ...ops.definition import Result
from ...sparse.box.box_sparse import PULL, PUSH
from ...sparse.box.table import SparseTable
from .torch_library import define, fake
from .torch_private import is_transforming, mode_is_tracing


def _push(handle: Tensor, ids: list[Tensor], grads: list[Tensor], batch_size: int) -> None:
    table = handles.owner(handle)
    PUSH(ids, grads, table.size, batch_size, table)


# Exported programs name this schema. Its anchor, batch size and second result are not used.
_pull = define(
    PULL.name,
    "(Tensor? anchor, Tensor handle, Tensor[] ids, int size, SymInt batch_size) "
    "-> (Tensor, Tensor)",
    lambda _, handle, ids, size, __: (PULL(ids, size, handles.owner(handle)), handle.clone()),
    lambda _, handle, ids, size, __: (fake(PULL, ids, size, None), handle.clone()),
    pure=False,
)
_push_in_order = define(
    PUSH.name,
    "(Tensor(a!) handle, Tensor[] ids, Tensor[] grads, SymInt batch_size) -> ()",
    _push,
    lambda *args: None,
    pure=False,
)


def is_traced() -> bool:
    """Tell whether a tracer or a transform has to see the calls."""
    return mode_is_tracing() or torch.jit.is_tracing() or is_transforming()


def pull_in_graph(table: SparseTable, ids: Sequence[Tensor]) -> Tensor:
    """Pull the joined rows, which have no gradient."""
    if table._is_collective and is_compiling():  # which would drop the pull of an empty batch
        return _pull_outside_the_graph(table, ids)
    return _pull(None, table._handle, ids, table.size, 0)[0]


_pull_outside_the_graph = torch.compiler.disable(pull_in_graph)

CALLS: dict[str, Callable[..., Result]] = {
    PULL.key: lambda ids, size, table: pull_in_graph(table, ids),
    PUSH.key: lambda ids, grads, size, n, table: _push_in_order(table._handle, ids, grads, n),
}
