"""The ids of a call to an embedding layer, as bags of positions. `Embedding` has bags of one."""

from typing import NamedTuple

import numpy as np

from ...compiler.aliases import Float, Int, Ptr
from ...compiler.jit import jitable
from ...compiler.launch import Tree
from ...core.dtypes import FLOAT32, INT64
from ...core.tensor import vector_at
from ...funcs.indexing import segment_of
from .hash_index import key_in

RAGGED = -1  # in place of the bags' length
PADDING = -1  # in place of a row number


class Bags(NamedTuple):
    ids: Ptr
    words: int  # 2 if each id comes after its tag, which otherwise follows from its bag
    size: int  # in bags
    length: int  # of each
    offsets: Ptr  # if they are ragged, `size + 1` positions that rise from 0 to the end
    features: int
    padding: int  # the id that is no key
    has_padding: bool
    weights: Ptr  # for each position
    has_weights: bool
    shares: Ptr  # for each bag, 1 over the number of its keys, which the look-up writes
    is_mean: bool


def bags_at(form: Tree, places: Tree) -> tuple[int, Bags]:
    """Return the positions and the `Bags`, from their numbers and flags and their four addresses.

    An address may be 0 if the form has no use for it.
    """
    n, words, size, length, features, padding, has_padding, has_weights, is_mean = form
    parts = (n * words, INT64), (size + 1, INT64), (n, FLOAT32), (size, FLOAT32)
    ids, offsets, weights, shares = (vector_at(places[k], *x, None) for k, x in enumerate(parts))
    options = features, padding, has_padding, weights, has_weights, shares, is_mean
    return n, Bags(ids, words, size, length, offsets, *options)


@jitable
def bag_of(bags: Bags, i: int) -> int:
    if bags.length != RAGGED:
        return i if bags.length == 1 else i // bags.length
    return segment_of(bags.offsets, 0, bags.size, i)


@jitable
def positions_of(bags: Bags, bag: int) -> tuple[Int, Int]:
    if bags.length == RAGGED:
        return bags.offsets[bag], bags.offsets[bag + 1]
    return bag * bags.length, (bag + 1) * bags.length


@jitable
def key_at(bags: Bags, bag: int, i: Int) -> tuple[Int, Int]:
    """Return the id at a position of a bag, and its tag, which is 0 for padding."""
    key, tag = key_in(bags.ids, bags.words, i)
    if bags.words == 1 and not (bags.has_padding and key == bags.padding):
        tag = np.int64(1 if bags.features == 1 else 1 + bag % bags.features)
    return key, tag


@jitable
def weight_at(bags: Bags, i: Int) -> Float:
    return bags.weights[i] if bags.has_weights else np.float32(1)
