"""What cvm and fused_seqpool_cvm share: the log transform, and offsets that group rows."""

from types import ModuleType

import numpy as np

from ..compiler.aliases import Float, Int
from ..compiler.jit import jitable
from ..compiler.primitives.floats import log1p
from ..core import checks
from ..core.dtypes import INTEGERS
from ..core.tensor import Array, Meta


@jitable
def log_counts(value: Float, show: Float, column: int) -> Float:
    """Turn a row `[show, click, ...]` into `[ln(show + 1), ln(click + 1) - ln(show + 1), ...]`."""
    if column > 1:
        return value
    return log1p(value) - log1p(show) if column else log1p(value)


@jitable
def rows_of(sample: int, samples: int, first: Int, last: Int, rows: int) -> tuple[int, int]:
    """Return a sample's rows. Whatever the offsets hold, these stay inside and cover all rows."""
    start = min(max(int(np.int64(first)), 0), rows) if sample else 0
    return start, min(max(int(np.int64(last)), 0), rows) if sample + 1 < samples else rows


def count_samples(op: str, name: str, offsets: Meta | None, rows: int) -> int:
    """Check the shape and dtype of some offsets, and count their samples."""
    if offsets is None:
        return rows
    checks.shape(op, name, offsets.shape, ["B + 1"])
    [length] = offsets.shape
    if length < 2 and (length == 0 or rows > 0):
        raise ValueError(f"{op}: {name} must run from 0 to the {rows} rows, got {length} items")
    checks.dtype(op, name, offsets.dtype, INTEGERS)
    return length - 1


def are_rising(offsets: np.ndarray, rows: list[int]) -> bool:
    """Tell whether each row of some int64 offsets rises from 0 to its number of rows."""
    falls = (offsets[:, 1:] < offsets[:, :-1]).any()
    return not (falls or offsets[:, 0].any()) and offsets[:, -1].tolist() == rows


def checked_offsets(op: str, name: str, offsets: np.ndarray, rows: int) -> np.ndarray:
    """Check the values of offsets that are on the host."""
    offsets = offsets.astype(np.int64)
    if not are_rising(offsets[None], [rows]):
        raise ValueError(f"{op}: {name} must rise from 0 to the {rows} rows, got {offsets}")
    return offsets


def counts_for(xp: ModuleType, cvm: Array, grad: Array, columns: int) -> Array:
    """Return the first columns of a gradient for the rows: the given counts, or else zeros."""
    if cvm is not None:
        return xp.astype(cvm, grad.dtype, device=xp.device_of(grad))
    zeros = xp.zeros((1, columns), dtype=grad.dtype, device=xp.device_of(grad))
    return xp.broadcast_to(zeros, (grad.shape[0], columns))


def log_counts_grad(xp: ModuleType, grad: Array, x: Array) -> Array:
    """Return the true gradient of `log_counts` at rows that start with a show and a click."""
    for_show, for_click = grad[:, :1] - grad[:, 1:2], grad[:, 1:2]
    return xp.concat([for_show / (x[:, :1] + 1), for_click / (x[:, 1:2] + 1), grad[:, 2:]], axis=1)


def counts_and_rest(xp: ModuleType, grad: Array, use_cvm: bool, counts: int) -> tuple[Array, Array]:
    """Split a gradient for the rows into one for the counts and one for `out_grad`."""
    first, rest = grad[..., :counts], grad[..., counts:]
    return first, xp.concat([xp.zeros_like(first), rest], axis=-1) if use_cvm else rest
