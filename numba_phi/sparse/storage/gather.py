"""Copy numbered rows, with whole warps side by side."""

from typing import NamedTuple

from ...compiler.aliases import Float, Ptr
from ...compiler.jit import jitable
from ...compiler.launch import Tree
from ...core.context import DeviceContext
from ...core.tensor import DenseTensor
from ...funcs.access import store_vector
from ...funcs.indexing import Divisor, ceil_div, unravel
from ...funcs.loops import for_range
from ...funcs.variants import WARP
from ..keys.slots import matrix_axes
from .rows import Rows, row_at


class _Source(NamedTuple):
    rows: Rows
    numbers: Ptr  # each position's row
    axes: tuple[Divisor, ...]  # of the result
    last: int  # its last element


@jitable
def _element(at: int, source: _Source) -> Float:
    position, column = unravel(min(at, source.last), source.axes)
    return row_at(source.rows, source.numbers[position])[column]


@jitable
def _vector(at: int, source: _Source) -> tuple[Float, ...]:
    a, b = _element(at, source), _element(at + 1, source)
    return a, b, _element(at + 2, source), _element(at + 3, source)


@jitable
def _store(out: Ptr, at: int, last: int, values: tuple[Float, ...]) -> None:
    if at + 3 <= last:
        store_vector(out, at, values)
    else:
        for j in range(3):
            if at + j <= last:
                out[at + j] = values[j]


@jitable
def gather_vectors(
    i: int, out: Ptr, rows: Rows, numbers: Ptr, axes: tuple[Divisor, ...], last: int
) -> None:
    """Copy two vectors of four floats. Both are read first, to keep more loads in flight."""
    at, source = 4 * (i + (i & -WARP)), _Source(rows, numbers, axes, last)
    first, second = _vector(at, source), _vector(at + 4 * WARP, source)
    _store(out, at, last, first)
    _store(out, at + 4 * WARP, last, second)


def over_vectors(numbers: DenseTensor, columns: int) -> tuple[int, tuple[Tree, ...]]:
    """Return the threads of a gather, and its last arguments."""
    axes, last = matrix_axes(numbers.size, columns), numbers.size * columns - 1
    return ceil_div(last + 1, 8 * WARP) * WARP, (numbers, axes, last)


def gather(
    dev_ctx: DeviceContext, rows: Rows, numbers: DenseTensor, columns: int, out: DenseTensor
) -> None:
    """Copy the first columns of the numbered rows to `out`, which starts on 16 bytes."""
    threads, args = over_vectors(numbers, columns)
    for_range(dev_ctx, gather_vectors, threads, out, rows, *args)
