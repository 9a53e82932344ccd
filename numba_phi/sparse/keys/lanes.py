"""Vectors of four floats, which is what one thread takes of a row."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from ...compiler.aliases import Int, Ptr
from ...compiler.jit import jitable
from ...compiler.launch import Constant
from ...core.context import DeviceContext
from ...core.symbols import minimum
from ...funcs.access import load_quad, store_vector
from ...funcs.indexing import ceil_div

LANES = 4
Lanes: TypeAlias = tuple[Any, ...]
ZEROS = (np.float32(0),) * LANES
_MOST_THREADS = 1 << 21


def padded(columns: int) -> int:
    """Round some columns up to whole vectors."""
    return ceil_div(columns, LANES) * LANES


def threads_for(dev_ctx: DeviceContext, most: int) -> int:
    """Return the threads that stride over up to so many items, whose number the device has."""
    return minimum(most, _MOST_THREADS) if dev_ctx.target.is_cuda else most


@jitable
def lanewise(function: Callable[..., Any], a: Lanes, b: Lanes, c: Lanes, shared: Any) -> Lanes:
    """Apply `function(a, b, c, shared)` in each lane."""
    return (
        function(a[0], b[0], c[0], shared),
        function(a[1], b[1], c[1], shared),
        function(a[2], b[2], c[2], shared),
        function(a[3], b[3], c[3], shared),
    )


@jitable
def load_in_row(
    matrix: Ptr, row: Int, column: int, columns: int, is_whole: Constant | bool
) -> Lanes:
    """Read a vector of a contiguous matrix on 16 bytes, whose rows may be whole vectors.

    Past the end of its row, it is zeros.
    """
    at, left = row * columns + column, columns - column
    if is_whole:
        return load_quad(matrix, at)
    return (
        matrix[at],
        matrix[at + 1] if left > 1 else ZEROS[0],
        matrix[at + 2] if left > 2 else ZEROS[0],
        matrix[at + 3] if left > 3 else ZEROS[0],
    )


@jitable
def store_in_row(matrix: Ptr, row: Int, column: int, columns: int, values: Lanes) -> None:
    """Write as much of a vector as its row has room for."""
    at = row * columns + column
    if columns % LANES == 0:
        store_vector(matrix, at, values)
    else:
        for lane in range(LANES):
            if column + lane < columns:
                matrix[at + lane] = values[lane]
