"""An embedding layer's look-up: find each key's row, and add up the rows of each bag."""

from typing import NamedTuple

import numpy as np

from ...compiler.aliases import Float, Int, Ptr
from ...compiler.jit import jitable
from ...compiler.launch import Tree
from ...compiler.primitives.floats import unfused_product
from ...compiler.primitives.integers import unsigned
from ...core.context import DeviceContext
from ...core.dtypes import FLOAT32, INT32
from ...core.tensor import DenseTensor, vector_at
from ...device import philox
from ...funcs.access import load_quad
from ...funcs.indexing import Divisor, ceil_div, unravel
from ...funcs.loops import for_range
from ...ops.replay import Replay
from ..keys.bags import PADDING, Bags, bag_of, bags_at, key_at, positions_of, weight_at
from ..keys.hash_index import HashIndex, find
from ..keys.lanes import LANES, ZEROS, Lanes, lanewise, store_in_row
from ..keys.slots import matrix_axes
from ..storage.rows import Rows, row_at

_REGISTERS = 48  # so that more threads wait for rows at once, while little but Philox spills
_FEW_VALUES = 1 << 21  # a GPU pools so many in about the time that the host takes for a launch


class FirstRows(NamedTuple):
    """What decides a key's row until a step or an assignment changes it."""

    seed: Int
    init_range: Float
    dim: int


@jitable
def _first_value(word: Int, lane: int, left: int, init_range: Float) -> Float:
    odd = 2 * (np.int64(word) >> 8) + 1 - (1 << 24)
    value = unfused_product(np.float32(odd) * np.float32(2.0**-24), init_range)
    return value if lane < left else np.float32(0)


@jitable
def first_values(first: FirstRows, key: Int, tag: Int, column: int) -> Lanes:
    """Return a vector of a key's first row. docs/embeddings.md defines it."""
    words, left = philox(first.seed, key, ((tag - 1) << 32) + column), first.dim - column
    return lanewise(_first_value, words, (0, 1, 2, 3), (left, left, left, left), first.init_range)


@jitable
def _find_keys(i: int, bags: Bags, index: HashIndex, numbers: Ptr) -> None:
    key, tag = key_at(bags, bag_of(bags, i) if bags.features > 1 else 0, i)
    numbers[i] = find(index, key, tag) if tag else PADDING


@jitable
def _add(total: Float, value: Float, _: Float, weight: Float) -> Float:
    return total + unfused_product(value, weight)


@jitable
def _divide(total: Float, _: Float, __: Float, count: Float) -> Float:
    return total / count


@jitable
def _pool(
    i: int,
    bags: Bags,
    numbers: Ptr,
    rows: Rows,
    first: FirstRows,
    out: Ptr,
    axes: tuple[Divisor, ...],
) -> None:
    """Pool two vectors of a bag, half a row apart, which keeps more loads in flight."""
    bag, vector = unravel(i, axes)
    left, right = LANES * vector, LANES * (vector + axes[0].value)
    right = right if right < first.dim else left
    (at, stop), a, b, keys = positions_of(bags, bag), ZEROS, ZEROS, 0
    while at < stop:
        number = numbers[at]
        while number > 0:  # a loop of its own, which needs none of Philox's many registers
            row, weight = row_at(rows, number), weight_at(bags, at)
            x, y, at, keys = load_quad(row, left), load_quad(row, right), at + 1, keys + 1
            number = numbers[at] if at < stop else np.int32(PADDING)
            a, b = lanewise(_add, a, x, ZEROS, weight), lanewise(_add, b, y, ZEROS, weight)
        if number == 0:
            (key, tag), weight, keys = key_at(bags, bag, at), weight_at(bags, at), keys + 1
            # Adding this 0 keeps the compiler from expanding the seed ahead of the loops.
            own = FirstRows(first.seed + unsigned(at >> 62), first.init_range, first.dim)
            a = lanewise(_add, a, first_values(own, key, tag, left), ZEROS, weight)
            b = lanewise(_add, b, first_values(own, key, tag, right), ZEROS, weight)
        at += 1
    if bags.is_mean:
        count = np.float32(max(keys, 1))
        a, b = lanewise(_divide, a, ZEROS, ZEROS, count), lanewise(_divide, b, ZEROS, ZEROS, count)
        if left == 0:
            bags.shares[bag] = np.float32(1) / count
    store_in_row(out, bag, left, first.dim, a)
    store_in_row(out, bag, right, first.dim, b)


@jitable
def _find_and_pool(
    i: int,
    index: HashIndex,
    bags: Bags,
    numbers: Ptr,
    rows: Rows,
    first: FirstRows,
    out: Ptr,
    axes: tuple[Divisor, ...],
) -> None:
    """Do both for a bag of one key. All its threads write the same number."""
    _find_keys(int(np.int64(unravel(i, axes)[0])), bags, index, numbers)
    _pool(i, bags, numbers, rows, first, out, axes)


def find_keys(dev_ctx: DeviceContext, n: int, bags: Bags, index: HashIndex) -> DenseTensor:
    """Return the row number of each of the n positions, which is 0 for a key with no row."""
    numbers = dev_ctx.empty(n, INT32)
    for_range(dev_ctx, _find_keys, n, bags, index, numbers, cost=8)
    return numbers


def pool(
    dev_ctx: DeviceContext,
    dim: int,
    bags: Bags,
    numbers: DenseTensor,
    rows: Rows,
    first: FirstRows,
    out: int,
    index: HashIndex | None = None,
) -> None:
    """Fill a contiguous row of the result for each bag, from an address that is on 16 bytes.

    With an index, each bag has one key, and this finds its number too.
    """
    pairs, result = ceil_div(dim, 2 * LANES), vector_at(out, bags.size * dim, FLOAT32, None)
    args: Tree = bags, numbers, rows, first, result, matrix_axes(bags.size, pairs)
    body, args = (_pool, args) if index is None else (_find_and_pool, (index, *args))
    for_range(dev_ctx, body, bags.size * pairs, *args, registers=_REGISTERS)


@Replay
def look_up(
    dev_ctx: DeviceContext,
    form: Tree,
    stored: tuple[HashIndex, Rows],
    first: FirstRows,
    dim: int,
    places: Tree,
    out: int,
) -> None:
    """Do `find_keys` and `pool`, for the arguments of `bags_at`."""
    (n, bags), (index, rows) = bags_at(form, places), stored
    if dev_ctx.target.is_cuda and bags.length == 1 and n * dim <= _FEW_VALUES:
        pool(dev_ctx, dim, bags, dev_ctx.empty(n, INT32), rows, first, out, index)
    else:
        pool(dev_ctx, dim, bags, find_keys(dev_ctx, n, bags, index), rows, first, out)
