"""Philox4x32-10, with cuRAND's layout of key and counter.

The generator is from Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3"
(2011).
"""

import numpy as np

from ..compiler.aliases import Float, Int
from ..compiler.jit import device_function, double_precision, jitable
from ..compiler.primitives.floats import float64_from_bits
from ..compiler.primitives.integers import low_word, multiply_wide, unsigned

_MULTIPLIERS = np.uint32(0xD2511F53), np.uint32(0xCD9E8D57)
_KEY_STEPS = np.uint64(0x9E3779B9), np.uint64(0xBB67AE85)
_ROUNDS = 10
_1, _2, _12, _32 = map(np.uint64, (1, 2, 12, 32))  # beside a signed shift, uint64 turns signed
_BITS_OF_ONE = 0x3FF << 52


@device_function
def philox(seed: int, subsequence: Int, offset: int) -> tuple[Int, Int, Int, Int]:
    """Return the block of four words that holds word `offset` of a subsequence."""
    key, low, high = unsigned(seed), unsigned(offset) >> _2, unsigned(subsequence)
    key0, key1 = low_word(key), low_word(key >> _32)
    a, b, c, d = low_word(low), low_word(low >> _32), low_word(high), low_word(high >> _32)
    for _ in range(_ROUNDS):
        first, second = multiply_wide(_MULTIPLIERS[0], a), multiply_wide(_MULTIPLIERS[1], c)
        a, b = low_word(low_word(second >> _32) ^ b ^ key0), low_word(second)
        c, d = low_word(low_word(first >> _32) ^ d ^ key1), low_word(first)
        key0, key1 = low_word(key0 + _KEY_STEPS[0]), low_word(key1 + _KEY_STEPS[1])
    return a, b, c, d


@jitable
def _uniform_from_words(high: Int, low: Int) -> Float:
    """Return `(((high << 32 | low) >> 12) + 0.5) / 2**52`, with no integer conversion."""
    mantissa = (np.uint64(high) << _32 | np.uint64(low)) >> _12
    return float64_from_bits(np.int64(mantissa) | _BITS_OF_ONE) - (1 - 2.0**-53)


@jitable
def uniform_pair(seed: int, index: int, offset: int) -> tuple[Float, Float]:
    """Return the uniform numbers of the two elements that share a Philox block with `index`."""
    a, b, c, d = philox(seed, unsigned(index) >> _1, offset)
    return _uniform_from_words(a, b), _uniform_from_words(c, d)


@double_precision
@device_function
def uniform(seed: int, index: int, offset: int) -> Float:
    """Return the u of element `index`, from the block that holds word `offset`."""
    even, odd = uniform_pair(seed, index, offset)
    return odd if unsigned(index) & _1 else even
