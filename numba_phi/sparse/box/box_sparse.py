"""pull_box_sparse and push_box_sparse: check the slots, and hand them to the table."""

import functools
import itertools
import math
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...backends.gpu.target import Gpu
from ...compiler.launch import Target
from ...core import adapters, checks
from ...core.adapters import HOST, Adapter, Allocator, Place, Spec
from ...core.context import DeviceContext
from ...core.dtypes import FLOAT32, FLOATS, INT64, UINT64
from ...core.tensor import Array, DenseTensor, Meta, Shape, Size
from ...ops import ragged
from ...ops.definition import PerCall
from ...ops.execution import CallArray, target_of
from ...ops.op import Op
from ...ops.plans import Plan
from ..keys.slots import MAX_POSITIONS, SlotList
from .optimizers import Batch
from .table import SparseTable

_KEY_DTYPES = INT64, UINT64


def as_slots(op: str, table: SparseTable, ids: Array) -> tuple[list[Array], bool]:
    """Return the slots, and whether they came as a list. A list of integers is one slot.

    No slots count as one empty slot, since the other ranks of a sharded table may have keys.
    """
    if not isinstance(table, SparseTable):
        raise TypeError(f"{op}: table must be a SparseTable, got {type(table).__name__}")
    is_list = isinstance(ids, list | tuple) and not (ids and isinstance(ids[0], numbers.Number))
    slots = (ids or [[]]) if is_list else [ids]
    return [as_keys(op, slot) if type(slot) is list else slot for slot in slots], is_list


def as_batch_size(value: int, keys: int) -> int:
    """Check a batch size, which may be 0 if there are no keys."""
    size = checks.integer("push_box_sparse", "batch_size", value)
    if not min(keys, 1) <= size < 2**63:
        raise ValueError(f"push_box_sparse: batch_size must be from 1 to 2**63 - 1, got {size}")
    return size


def as_keys(op: str, slot: Array) -> np.ndarray:
    """Make an array of keys. NumPy would turn a list that holds both -1 and 2**63 into floats."""
    items = np.array(slot, object)
    keys = [checks.integer(op, "each id", key) for key in items.flat]
    if keys and not -(2**63) <= min(keys) <= max(keys) < 2**64:
        raise ValueError(f"{op}: each id must fit 64 bits, got {min(keys)} to {max(keys)}")
    return np.array([key % 2**64 for key in keys], np.uint64).reshape(items.shape)


def _rows_shape(ids: Shape, size: int) -> Shape:
    return (*(ids[:-1] or ids), size)


# Arrays of one layout share a `Meta`, so slots of the lengths that were just seen are checked once.
@functools.lru_cache(maxsize=16)
def _count_keys(op: str, ids: tuple[Meta, ...], grads: tuple[Meta, ...], size: int) -> int:
    """Check the slots and any gradients, and return the number of keys."""
    keys = 0
    for k, slot in enumerate(ids):
        shape = slot.shape
        if slot.dtype not in _KEY_DTYPES:
            checks.dtype(op, f"ids[{k}]", slot.dtype, _KEY_DTYPES)
        if not shape or (len(shape) > 1 and shape[-1] != 1):
            raise ValueError(f"{op}: ids[{k}] must have shape [N] or [..., 1], got {list(shape)}")
        keys += slot.size
    if keys > MAX_POSITIONS:
        raise ValueError(f"{op}: ids must hold at most 2**28 keys, got {keys}")
    for k, (slot, grad) in enumerate(zip(ids, grads, strict=bool(grads))):
        if grad.shape != (shape := _rows_shape(slot.shape, size)) or grad.dtype != FLOAT32:
            checks.shape(op, f"grads[{k}]", grad.shape, shape)
            checks.dtype(op, f"grads[{k}]", grad.dtype, FLOATS)
    return keys


def pull_infer_meta(op: str, ids: list[Meta], size: int, table: PerCall) -> Meta:
    """Describe the slots' rows, which lie one after the other in one matrix."""
    return Meta((_count_keys(op, tuple(ids), (), size), size), FLOAT32)


def push_infer_meta(
    op: str,
    ids: list[Meta],
    grads: list[Meta],
    size: int,
    batch_size: Size,
    table: PerCall,
) -> None:
    as_batch_size(batch_size, _count_keys(op, tuple(ids), tuple(grads), size))


def _slots(dev_ctx: DeviceContext, ids: list[DenseTensor], grads: list[DenseTensor]) -> SlotList:
    *starts, positions = itertools.accumulate([slot.size for slot in ids], initial=0)
    addresses, steps = ragged.locate(dev_ctx, ids, _KEY_DTYPES, rows=False)
    fields = starts + addresses + steps
    if grads:
        addresses, steps = ragged.locate(dev_ctx, grads, [FLOAT32], rows=True)
        fields += addresses + steps
    return SlotList(positions, len(ids), fields)


def pull_kernel(
    dev_ctx: DeviceContext, ids: list[DenseTensor], size: int, table: SparseTable, out: DenseTensor
) -> None:
    table._run_pull(dev_ctx, _slots(dev_ctx, ids, []), out.address)


def push_kernel(
    dev_ctx: DeviceContext,
    ids: list[DenseTensor],
    grads: list[DenseTensor],
    size: int,
    batch_size: int,
    table: SparseTable,
) -> None:
    table._run_push(dev_ctx, _slots(dev_ctx, ids, grads), Batch(float(batch_size)))


class _Form(NamedTuple):
    """A slot's ids or gradients, but for the length of the first axis."""

    place: tuple[Adapter, Place, Target | None]  # with no target on the host
    keys: int  # for each index of the first axis
    step: int  # in bytes, from one key's id or gradient to the next
    inner: Shape  # the axes between the first and the last
    columns: int


@functools.lru_cache(maxsize=256)
def _form(op: str, is_grad: bool, adapter: Adapter, shape: Shape, rest: Spec) -> _Form | None:
    """Return None unless the array is valid, and kernels can read it where it lies."""
    info = adapters.read_spec(op, (adapter, (2, *shape), *rest))
    x = CallArray.of(adapter, info).meta
    if is_grad:
        is_valid = x.dtype == FLOAT32 and len(shape) > 0
    else:
        is_valid = x.dtype in _KEY_DTYPES and x.shape[1:][-1:] in ((), (1,))
    if not (is_valid and x.strides) or (step := ragged.step_of(x, is_grad)) is None:
        return None
    place = adapter, info.device, None if info.device == HOST else target_of(info)
    inner = x.shape[1:-1]
    return _Form(place, math.prod(inner), step * x.dtype.itemsize, inner, x.shape[-1])


def _planner(
    attrs: Sequence[range], specs: Sequence[Spec], general: Callable[[], Plan]
) -> Plan | None:
    """Return a plan that only reads addresses, if the arrays are of one kind and need no copy.

    The slots' lengths change with each batch, so little here may depend on them.
    """
    count, is_push = len(attrs[0]), len(attrs) > 1
    op, lengths = (PUSH if is_push else PULL).name, [x[1][0] if x[1] else None for x in specs]
    if set(map(type, lengths)) != {int}:  # `torch.jit.trace` makes tensors of them
        return None
    forms: list[Any] = [_form(op, k >= count, x[0], x[1][1:], x[2:]) for k, x in enumerate(specs)]
    if None in forms:
        return None
    places, keys, steps, inner, columns = zip(*forms, strict=True)
    *starts, n = itertools.accumulate(map(operator.mul, lengths[:count], keys), initial=0)
    are_alike = (lengths[:count], inner[:count]) == (lengths[count:], inner[count:])
    if len(set(places)) > 1 or n > MAX_POSITIONS or (is_push and not are_alike):
        return None
    (adapter, device, own), widths = places[0], set(columns[count:])
    stream_of = adapter.stream(device)

    def plan(arrays: Sequence[Array], addresses: Sequence[int], scalars: Sequence[Any]) -> Array:
        size, table, stream = scalars[0], scalars[-1], stream_of(arrays[0])
        is_beside = table._target is own if own else not isinstance(table._target, Gpu)
        is_in_order = adapter.shares_streams or set(map(stream_of, arrays)) == {stream}
        if not (is_beside and is_in_order and widths <= {size}):
            return general()(arrays, addresses, scalars)
        fields = [*starts, *addresses[:count], *steps[:count], *addresses[count:], *steps[count:]]
        dev_ctx, slots = DeviceContext(table._target, stream), SlotList(n, count, fields)
        if is_push:
            return table._run_push(dev_ctx, slots, Batch(float(as_batch_size(scalars[1], n))))
        out, address = _allocator(adapter, device, n, size)(arrays[0])
        table._run_pull(dev_ctx, slots, address)
        return out

    return plan


@functools.lru_cache(maxsize=64)
def _allocator(adapter: Adapter, device: Place, n: int, size: int) -> Allocator:
    return adapter.allocator(device, (n, size), (size, 1), FLOAT32)


_ON_THE_TABLE: dict[str, Any] = {"target": lambda *args: args[-1]._target, "recorded": False}
_ON_THE_TABLE["planner"] = _planner
PULL = Op("pull_box_sparse", pull_infer_meta, pull_kernel, **_ON_THE_TABLE)
PUSH = Op("push_box_sparse", push_infer_meta, push_kernel, stops_gradient=True, **_ON_THE_TABLE)


def split_rows(joined: Array, slots: Sequence[Array], size: int) -> list[Array]:
    """View the rows of each slot in a pull's one matrix."""
    own = [getattr(slot, "shape", None) or adapters.shape_of(slot) for slot in slots]
    shapes = [(shape[0], size) if len(shape) < 3 else _rows_shape(shape, size) for shape in own]
    return adapters.of(joined).split(joined, shapes)


def pull_box_sparse(table: SparseTable, ids: Array) -> Array:
    """Return the float32 rows of one slot of int64 or uint64 keys, or of each in a list of slots.

    A slot `[N]` gives `[N, size]`, and `[..., 1]` gives `[..., size]`. Key 0, which is padding, and
    unknown keys give zeros. The table does not change.

    >>> [rows.shape for rows in phi.pull_box_sparse(phi.SparseTable(11), [[5, 0], [2**63]])]
    [(2, 11), (1, 11)]
    """
    (slots, is_list), size = as_slots("pull_box_sparse", table, ids), table.size
    rows = split_rows(PULL(slots, size, table), slots, size)
    return rows[: len(ids)] if is_list else rows[0]


def push_box_sparse(table: SparseTable, ids: Array, grads: Array, *, batch_size: int) -> None:
    """Insert unknown keys, add up the gradients of equal ones, and take one step for each key.

    `grads` is shaped like the result of the pull. Its columns 0 and 1 are counts of shows and
    clicks, as `cvm_grad` makes them. The others are derivatives of a mean loss over `batch_size`.

    >>> table = phi.SparseTable(3)
    >>> phi.push_box_sparse(table, [[9], [9]], [[[1.0, 1, -3]], [[1.0, 0, -7]]], batch_size=1)
    >>> phi.pull_box_sparse(table, [9])
    array([[2.  , 1.  , 0.25]], dtype=float32)
    """
    op = "push_box_sparse"
    slots, is_list = as_slots(op, table, ids)
    if is_list and not (isinstance(grads, list | tuple) and len(grads) == len(ids)):
        raise ValueError(f"{op}: grads must be a list of {len(ids)} arrays, one for each slot")
    grads = (grads or [np.empty((0, table.size), FLOAT32)]) if is_list else [grads]
    PUSH(slots, grads, table.size, as_batch_size(batch_size, 0), table)
