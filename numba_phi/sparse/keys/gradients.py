"""An embedding layer's backward pass: from each bag's gradient to each distinct key's."""

import numpy as np

from ...compiler.aliases import Ptr
from ...compiler.jit import jitable
from ...compiler.launch import Tree
from ...compiler.primitives.floats import float32_bits
from ...core.context import DeviceContext
from ...core.dtypes import FLOAT32, INT32
from ...core.tensor import vector_at
from ...funcs.access import store_vector
from ...funcs.loops import for_range
from ...ops.replay import Replay
from .bags import PADDING, Bags, bag_of, bags_at, key_at, weight_at
from .distinct import (
    DISTINCT,
    LOW_HALF,
    KeyPositions,
    Keys,
    group,
    join_keys,
    key_of,
    keys_at,
    memory_for,
    nominate,
)
from .hash_index import encoded
from .lanes import LANES, padded, threads_for
from .sums import finish_keys, sum_groups


@jitable
def _read_bags(i: int, at: KeyPositions, bags: Bags, is_backward: bool) -> None:
    bag = bag_of(bags, i)
    key, tag = key_at(bags, bag, i)
    word, rest = encoded(key, tag)
    word = word if tag else np.int64(0)
    weight = bags.shares[bag] if bags.is_mean and is_backward else weight_at(bags, i)
    store_vector(at.keys, 2 * i, (word, rest))
    at.gradients[i] = bag << 32 | np.int64(float32_bits(weight)) & LOW_HALF
    nominate(at, i, word, rest)


@jitable
def _number_keys(i: int, at: KeyPositions, out: Keys, totals: Ptr, numbers: Ptr) -> None:
    if i == 0:
        out.total[0] = totals[DISTINCT]
    owner = at.owners[i] if at.owners[i] >= 0 else i
    numbers[i] = 1 + at.ranks[owner] if key_of(at, i)[0] != 0 else PADDING


@Replay
def merge_gradients(
    dev_ctx: DeviceContext, form: Tree, dim: int, places: Tree, grad: int, keys: int, values: int
) -> None:
    """List the distinct keys of some bags, and put their gradients in rows of whole vectors.

    The last three arguments are addresses. The bags must have a position.
    """
    (n, bags), pitch = bags_at(form, places), padded(dim)
    memory, out = dev_ctx.carve(*memory_for(n, pitch, True)), keys_at(keys, n)
    grouping = group(dev_ctx, memory, pitch, out, True, _read_bags, bags, True)
    for_range(dev_ctx, join_keys, n, grouping, out)
    rows = vector_at(values, n * pitch, FLOAT32, None)
    args = sum_groups(
        dev_ctx, grouping, out, dim, rows, vector_at(grad, bags.size * dim, FLOAT32, None)
    )
    threads = threads_for(dev_ctx, n * (pitch // LANES))
    for_range(dev_ctx, finish_keys, threads, grouping, *args, threads)


@Replay
def number_keys(dev_ctx: DeviceContext, form: Tree, places: Tree, keys: int, numbers: int) -> None:
    """List the distinct keys of some bags, and give each position its key's place, from 1."""
    n, bags = bags_at(form, places)
    memory, out = dev_ctx.carve(*memory_for(n, 0, True)), keys_at(keys, n)
    grouping = group(dev_ctx, memory, 0, out, True, _read_bags, bags, False)
    args = grouping.at, out, grouping.totals, vector_at(numbers, n, INT32, None)
    for_range(dev_ctx, _number_keys, n, *args)
