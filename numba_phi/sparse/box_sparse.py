"""pull_box_sparse and push_box_sparse: check the slots, and hand them to the table."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core import checks
from ..core.dtypes import FLOAT32, FLOATS, INT64, UINT64
from ..core.tensor import Shape
from ..funcs.ragged import Operands
from .slots import Slots
from .table import SparseTable

_KEY_DTYPES = INT64, UINT64
_MAX_POSITIONS = 2**30


def _as_slots(op: str, table: Any, ids: Any) -> tuple[list[Any], bool]:
    """The slots, and whether they came as a list. A list of integers is one slot."""
    if not isinstance(table, SparseTable):
        raise TypeError(f"{op}: table must be a SparseTable, got {type(table).__name__}")
    is_list = isinstance(ids, list | tuple) and not (ids and isinstance(ids[0], numbers.Number))
    slots = ids if is_list else [ids]
    return [_as_keys(op, slot) if type(slot) is list else slot for slot in slots], is_list


def _as_keys(op: str, slot: list[Any]) -> np.ndarray:
    """NumPy would turn a list that holds both -1 and 2**63 into floats."""
    items = np.array(slot, object)
    keys = [checks.integer(op, "each id", key) for key in items.flat]
    if keys and not -(2**63) <= min(keys) <= max(keys) < 2**64:
        raise ValueError(f"{op}: each id must fit 64 bits, got {min(keys)} to {max(keys)}")
    return np.array([key % 2**64 for key in keys], np.uint64).reshape(items.shape)


def _row_shapes(op: str, operands: Operands, count: int, size: int) -> list[Shape]:
    shapes = []
    for k, (shape, _, dtype, *_) in enumerate(operands.infos[:count]):
        if dtype not in _KEY_DTYPES:
            checks.dtype(op, f"ids[{k}]", np.dtype(dtype.type), _KEY_DTYPES)
        if not shape or (len(shape) > 1 and shape[-1] != 1):
            raise ValueError(f"{op}: ids[{k}] must have shape [N] or [..., 1], got {list(shape)}")
        shapes.append((*(shape[:-1] or shape), size))
    return shapes


def _slots(op: str, operands: Operands, shapes: Sequence[Shape]) -> Slots:
    """The gradients, if any, follow the ids among the operands."""
    entries: list[int] = []
    start, has_gradients = 0, len(operands.infos) > len(shapes)
    for k, shape in enumerate(shapes):
        gradient = operands.locate(len(shapes) + k, (FLOAT32,), True) if has_gradients else (0, 0)
        entries += start, *operands.locate(k, _KEY_DTYPES, False), *gradient
        start += math.prod(shape) // shape[-1]
    if start > _MAX_POSITIONS:
        raise ValueError(f"{op}: ids must hold at most 2**30 keys, got {start}")
    return Slots(operands.queue.upload(np.array(entries, np.int64)), len(shapes), start)


def pull_box_sparse(table: SparseTable, ids: Any) -> Any:
    """The float32 rows of one slot of int64 or uint64 keys, or of each in a list of slots.

    A slot `[N]` gives `[N, size]`, and `[..., 1]` gives `[..., size]`. Key 0, which is padding, and
    unknown keys give zeros. The table does not change.

    >>> [rows.shape for rows in phi.pull_box_sparse(phi.SparseTable(11), [[5, 0], [2**63]])]
    [(2, 11), (1, 11)]
    """
    op = "pull_box_sparse"
    arrays, is_list = _as_slots(op, table, ids)
    if not arrays:
        return []
    operands = Operands(op, arrays, table._target)
    shapes = _row_shapes(op, operands, len(arrays), table.size)
    slots = _slots(op, operands, shapes)
    out = operands.output(slots.positions * table.size, FLOAT32)
    with operands.in_order() as queue:
        table._pull(queue, slots, out)
    table._warn_of_skipped_keys()
    rows = operands.results(shapes, FLOAT32)
    return rows if is_list else rows[0]


def push_box_sparse(table: SparseTable, ids: Any, grads: Any, *, batch_size: int) -> None:
    """Insert unknown keys, add up the gradients of equal ones, and take one step for each key.

    `grads` is shaped like the result of the pull. Its columns 0 and 1 are counts of shows and
    clicks, as `cvm_grad` makes them. The others are derivatives of a mean loss over `batch_size`.

    >>> table = phi.SparseTable(3)
    >>> phi.push_box_sparse(table, [[9], [9]], [[[1.0, 1, -3]], [[1.0, 0, -7]]], batch_size=1)
    >>> phi.pull_box_sparse(table, [9])
    array([[2.  , 1.  , 0.25]], dtype=float32)
    """
    op = "push_box_sparse"
    arrays, is_list = _as_slots(op, table, ids)
    if not 0 < (batch_size := checks.integer(op, "batch_size", batch_size)) < 2**63:
        raise ValueError(f"{op}: batch_size must be from 1 to 2**63 - 1, got {batch_size}")
    if is_list and not (isinstance(grads, list | tuple) and len(grads) == len(arrays)):
        raise ValueError(f"{op}: grads must be a list of {len(arrays)} arrays, one for each slot")
    if not arrays:
        return
    operands = Operands(op, [*arrays, *(grads if is_list else [grads])], table._target)
    shapes = _row_shapes(op, operands, len(arrays), table.size)
    for k, (shape, info) in enumerate(zip(shapes, operands.infos[len(arrays) :], strict=True)):
        if info.shape != shape or info.dtype != FLOAT32:
            checks.shape(op, f"grads[{k}]", info.shape, shape)
            checks.dtype(op, f"grads[{k}]", np.dtype(info.dtype.type), FLOATS)
    slots = _slots(op, operands, shapes)
    if slots.positions:
        with operands.in_order() as queue:
            table._push(queue, slots, batch_size)
    table._warn_of_skipped_keys()
