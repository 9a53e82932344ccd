"""Index arithmetic: merging axes on the host, and division by multiplication on the device."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..compiler.aliases import Int, Ptr
from ..compiler.jit import jitable
from ..compiler.launch import scalar_type
from ..compiler.primitives.integers import multiply_high
from ..compiler.tracing import for_bodies, index_like, one_index_more
from ..core.dtypes import INT32, INT64, UINT32, UINT64
from ..core.symbols import unguarded
from ..core.tensor import Argument, scalar


class Divisor(NamedTuple):
    value: Int
    multiplier: Int
    shift: Int


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def index_of(value: int, width: int) -> Int:
    """Pass an index to a kernel in `width` bits."""
    return Argument(scalar_type(INT32 if width == 32 else INT64, True), (value,))


@unguarded
def _multiplier_and_shift(value: int, width: int) -> tuple[int, int]:
    shift = (value - 1).bit_length()
    return ceil_div(1 << (width - 1 + shift), value), shift


def divisor(value: int, width: int) -> Divisor:
    """Prepare to divide numbers below `2**(width - 1)` by `value`.

    The method is Granlund and Montgomery's, "Division by invariant integers using
    multiplication" (1994).
    """
    magic = _multiplier_and_shift(value, width)
    multiplier = scalar(magic[0], UINT32 if width == 32 else UINT64)
    return Divisor(index_of(value, width), multiplier, index_of(magic[1], 32))


def divide(by: Divisor, index: int) -> int:
    return multiply_high(2 * index, by.multiplier) >> by.shift


def divisors(shape: tuple[int, ...]) -> tuple[Divisor, ...]:
    """Return what `unravel` needs to split the indices of this shape, which is not empty."""
    width = 32 if math.prod(shape) < 2**31 else 64
    return tuple(divisor(length, width) for length in shape[1:])


@for_bodies(one_index_more)
def unravel(index: int, by: tuple[Divisor, ...]) -> tuple[int, ...]:
    """Return the coordinates of a row-major index."""
    rest, coordinates = index_like(by[0].value, index), []
    for axis in reversed(by):
        quotient = divide(axis, rest)
        coordinates.append(rest - quotient * axis.value)
        rest = quotient
    return rest, *reversed(coordinates)


@jitable
def segment_of(starts: Ptr, first: int, stop: int, position: int) -> int:
    """Find the last segment in `range(first, stop)` that starts at or before a position."""
    low, high = first, stop
    while high - low > 1:
        middle = (low + high) >> 1
        if starts[middle] <= position:
            low = middle
        else:
            high = middle
    return low


def merge_axes(
    shape: Sequence[int], strides: Sequence[Sequence[int]], order: Sequence[int]
) -> tuple[list[int], list[list[int]]]:
    """Visit axes in `order`, innermost first, and join those that every operand steps across.

    Returns the merged lengths and each operand's strides, innermost first, with at least one axis.
    """
    lengths: list[int] = []
    merged: list[list[int]] = [[] for _ in strides]
    pairs = list(zip(strides, merged, strict=True))
    for axis in order:
        if shape[axis] == 1:
            continue
        if lengths and all(old[axis] == new[-1] * lengths[-1] for old, new in pairs):
            lengths[-1] *= shape[axis]
            continue
        lengths.append(shape[axis])
        for old, new in pairs:
            new.append(old[axis])
    return (lengths, merged) if lengths else ([1], [[1] for _ in strides])
