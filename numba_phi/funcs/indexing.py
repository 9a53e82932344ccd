"""Index arithmetic: merging axes on the host, and division by multiplication on the device."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..backends.primitives.integers import multiply_high
from ..backends.tracing import for_bodies, index_like, one_index_more


class Divisor(NamedTuple):
    value: Any
    multiplier: Any
    shift: Any


def index_of(value: int, width: int) -> Any:
    """A kernel argument of `width` bits."""
    return np.int32(value) if width == 32 else np.int64(value)


def divisor(value: int, width: int) -> Divisor:
    """Prepare to divide numbers below `2**(width - 1)` by `value`.

    The method is Granlund and Montgomery's, "Division by invariant integers using
    multiplication" (1994).
    """
    shift = (value - 1).bit_length()
    multiplier = -(-(1 << (width - 1 + shift)) // value)
    return Divisor(
        index_of(value, width), np.dtype(f"u{width // 8}").type(multiplier), np.int32(shift)
    )


def divide(by: Divisor, index: int) -> int:
    return multiply_high(2 * index, by.multiplier) >> by.shift


@functools.lru_cache(maxsize=256)
def divisors(shape: tuple[int, ...]) -> tuple[Divisor, ...]:
    """What `unravel` needs to split the indices of this shape, which is not empty."""
    width = 32 if math.prod(shape) < 2**31 else 64
    return tuple(divisor(length, width) for length in shape[1:])


@for_bodies(one_index_more)
def unravel(index: int, by: tuple[Divisor, ...]) -> tuple[int, ...]:
    """The coordinates of a row-major index."""
    rest, coordinates = index_like(by[0].value, index), []
    for axis in reversed(by):
        quotient = divide(axis, rest)
        coordinates.append(rest - quotient * axis.value)
        rest = quotient
    return rest, *reversed(coordinates)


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
