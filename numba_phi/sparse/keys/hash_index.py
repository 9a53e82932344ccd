"""The hash index, from a key to a row number.

A key is a 64-bit id and a tag. The tag is 0 in a `SparseTable`, which never stores id 0, and in an
embedding layer's table it is 1 more than the feature.

The index has open addressing with linear probing, and is at most half full. An entry is a key and
its row, which one 16-byte load reads. A first word of 0 marks a free entry, and row 0 is the zeros
that an absent key reads. Nothing is ever removed: after evictions the index is built again.
"""

from typing import NamedTuple

import numpy as np

from ...compiler.aliases import Int, Ptr
from ...compiler.jit import jitable
from ...compiler.primitives.atomics import atomic_add, atomic_claim
from ...compiler.primitives.integers import low_word, multiply_wide, unsigned
from ...funcs.access import load_pair

# The finaliser of SplitMix64 (Steele, Lea and Flood, 2014).
_MULTIPLIERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
_27, _30, _32 = map(np.uint64, (27, 30, 32))
ROW_BITS = 0xFFFFFFFF


class HashIndex(NamedTuple):
    entries: Ptr
    length: int  # in entries
    keys: Ptr  # of each row: its id, after its tag if there are two words
    words: int  # for each row. The first is 0 only in a row that is not in use.
    count: Ptr  # one number: the last row in use


@jitable
def mixed(key: Int) -> Int:
    """Hash a word to a uint64, whose upper bits are the best."""
    bits = unsigned(key)
    bits = (bits ^ (bits >> _30)) * _MULTIPLIERS[0]
    return (bits ^ (bits >> _27)) * _MULTIPLIERS[1]


@jitable
def home(key: Int, length: int) -> int:
    """Return the bucket where a word's probes start, among up to 2**32 entries."""
    return int(np.int64(multiply_wide(low_word(mixed(key) >> _32), low_word(length)) >> _32))


@jitable
def following(at: int, length: int) -> int:
    return at + 1 if at + 1 < length else 0


@jitable
def encoded(key: Int, tag: Int) -> tuple[Int, Int]:
    """Return a key as a word that is never 0, and the 32 bits that tell the rest."""
    is_zero = np.int64(key == 0)
    return np.int64(key) + is_zero, 2 * np.int64(tag) + is_zero


@jitable
def folded(word: Int, rest: Int) -> Int:
    """Fold an encoded key into the one word that is hashed."""
    return unsigned(word) + unsigned(rest) * _MULTIPLIERS[1]


@jitable
def key_in(keys: Ptr, words: int, i: Int) -> tuple[Int, Int]:
    """Return the id and the tag of key i, in a list like `HashIndex.keys`."""
    return keys[words * i + words - 1], keys[words * i] if words > 1 else np.int64(0)


@jitable
def set_key(index: HashIndex, row: Int, key: Int, tag: Int) -> None:
    index.keys[index.words * row] = tag
    index.keys[index.words * row + index.words - 1] = key


@jitable
def _probe(index: HashIndex, key: Int, tag: Int) -> tuple[int, Int]:
    """Return the place of a key's entry and its row, or else a free entry's place and 0."""
    word, rest = encoded(key, tag)
    at = home(folded(word, rest), index.length)
    while True:
        held, value = load_pair(index.entries, at)
        if held == 0 or (held == word and value >> 32 == rest):
            return at, value & ROW_BITS if held else 0
        at = following(at, index.length)


@jitable
def find(index: HashIndex, key: Int, tag: Int) -> Int:
    """Return the row of a key, or 0."""
    return _probe(index, key, tag)[1]


@jitable
def move(index: HashIndex, key: Int, tag: Int, row: Int) -> None:
    """Give a key that is present another row."""
    index.entries[2 * _probe(index, key, tag)[0] + 1] = encoded(key, tag)[1] << 32 | row
    set_key(index, row, key, tag)


@jitable
def find_or_insert(index: HashIndex, key: Int, tag: Int, row: int) -> Int:
    """Return the row of a key. A new key gets `row`, or for 0 the next free one.

    The threads of a launch must bring distinct keys.
    """
    word, rest = encoded(key, tag)
    at = home(folded(word, rest), index.length)
    while True:
        held, value = load_pair(index.entries, at)
        if held == word and value >> 32 == rest:
            return value & ROW_BITS
        if held == 0 and atomic_claim(index.entries, 2 * at, word) == 0:
            break
        at = following(at, index.length)
    if row == 0:
        row = atomic_add(index.count, 0, 1) + 1
        set_key(index, row, key, tag)
    index.entries[2 * at + 1] = rest << 32 | row
    return row


def has_duplicates(keys: np.ndarray) -> bool:
    """Tell whether some int64 keys on the host, `[N]` or `[N, 2]`, hold one twice."""
    words = keys if keys.ndim == 1 else keys[:, 1] + keys[:, 0] * _MULTIPLIERS[1].view(np.int64)
    ordered = np.sort(words)
    suspects = keys[np.isin(words, ordered[1:][ordered[1:] == ordered[:-1]])]
    return len(np.unique(suspects, axis=0)) < len(suspects)
