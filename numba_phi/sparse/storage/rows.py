"""Where a kernel finds a row from its number: on the device, or in a page of the host's memory."""

from typing import NamedTuple

import numpy as np

from ...compiler.aliases import Int, Ptr
from ...compiler.jit import jitable
from ...compiler.launch import Constant
from ...compiler.primitives.memory import pointer_at, pointer_into
from ...core.dtypes import INT64
from ...core.tensor import DenseTensor, vector_at

_ON_THE_DEVICE = Constant(False)


class Rows(NamedTuple):
    hot: Ptr  # the first rows, on the device
    width: int  # floats from one row to the next
    is_tiered: Constant | bool
    resident: int  # the rows in `hot`
    pages: Ptr  # the address of each page, whose rows count from row 0
    shift: int  # a page has 2**shift rows


def rows_in(matrix: DenseTensor, width: int) -> Rows:
    """Describe rows that all lie in one matrix."""
    no_pages = vector_at(matrix.address, 0, INT64, None)
    return Rows(matrix, width, _ON_THE_DEVICE, matrix.size // width, no_pages, 0)


@jitable
def row_at(rows: Rows, number: Int) -> Ptr:
    at = np.int64(number)
    if rows.is_tiered and at >= rows.resident:
        within = at & ((1 << rows.shift) - 1)
        address = rows.pages[at >> rows.shift] + 4 * within * rows.width
        return pointer_at(address, rows.hot, rows.width)
    return pointer_into(rows.hot, at * rows.width, rows.width)
