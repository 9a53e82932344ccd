"""Give each id of some slots the show and the click of its sample."""

from collections.abc import Sequence

import numpy as np

from ...compiler.aliases import Ptr
from ...compiler.jit import jitable
from ...core.context import DeviceContext
from ...core.dtypes import FLOAT32, INT32, INT64
from ...core.tensor import vector_at
from ...funcs.loops import for_range
from ...kernels._offsets import rows_of
from ...ops.replay import Replay


@jitable
def _spread(
    i: int,
    samples: int,
    has: tuple[bool, bool],
    starts: Ptr,
    offsets: Ptr,
    shows: Ptr,
    clicks: Ptr,
    out: Ptr,
    is_wrong: Ptr,
) -> None:
    """Fill the rows of the sample at one offset, and flag a bad offset and bad counts."""
    (slot, sample), (has_offsets, has_shows) = divmod(i, samples + 1), has
    start, rows = starts[slot], starts[slot + 1] - starts[slot]
    if has_offsets:
        first, last = offsets[i], offsets[i + 1] if sample < samples else rows
        if first > last or (sample == 0 and first != 0) or (sample == samples and first != rows):
            is_wrong[0] = 1
    else:
        width = rows // max(samples, 1)
        first, last = sample * width, (sample + 1) * width
    if sample < samples:
        show, click = shows[sample] if has_shows else np.float32(1), clicks[sample]
        if not 0 <= click <= show < np.inf:
            is_wrong[1] = 1
        low, high = rows_of(sample, samples, first, last, rows)
        for row in range(start + low, start + high):
            out[2 * row], out[2 * row + 1] = show, click


@Replay
def spread_counts(
    dev_ctx: DeviceContext,
    n: int,
    slots: int,
    samples: int,
    has: tuple[bool, bool],
    starts: Sequence[int],
    addresses: Sequence[int],
) -> None:
    """Fill a pair for each of n ids. `starts` has each slot's first id, and then n.

    The addresses are those of `_spread`'s last five arguments. Without offsets, a slot's samples
    have equally many ids.
    """
    threads = slots * (samples + 1)
    parts = (threads, INT64), (samples, FLOAT32), (samples, FLOAT32), (2 * n, FLOAT32), (2, INT32)
    *others, is_wrong = (vector_at(addresses[k], *x, None) for k, x in enumerate(parts))
    table = dev_ctx.upload(starts, dev_ctx.empty(slots + 1, INT64))
    for_range(dev_ctx, _spread, threads, samples, has, table, *others, dev_ctx.clear(is_wrong))
