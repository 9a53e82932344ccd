"""An embedding layer's step: give the new keys rows, and update each row from its gradient.

A row holds its weights, then each of the rule's moments, all in whole vectors, and then how often
steps have seen its key. The rules are those of `torch.optim.SGD`, `Adagrad` and `SparseAdam`.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...compiler.aliases import Float, Ptr
from ...compiler.jit import jitable
from ...compiler.launch import Constant
from ...compiler.primitives.atomics import atomic_count
from ...compiler.primitives.floats import sqrt, unfused_product
from ...core.context import DeviceContext
from ...core.dtypes import FLOAT32, INT32
from ...core.tensor import vector_at
from ...funcs.access import load_pair, load_quad, store_vector
from ...funcs.indexing import Divisor, unravel
from ...funcs.loops import for_range
from ...ops.replay import Replay, like
from ..keys import admission
from ..keys.distinct import Keys, keys_at
from ..keys.hash_index import HashIndex, find, find_or_insert
from ..keys.lanes import LANES, ZEROS, lanewise, threads_for
from ..keys.slots import matrix_axes
from ..storage.live import UNUSED, Report
from ..storage.rows import Rows, row_at
from .pooling import FirstRows, first_values

SGD, ADAGRAD, ADAM = range(3)  # each is also its rule's number of moments
_NEW, _WAITING = 0, -1  # in place of a row number. A row that was just made is -1 - its number.


class StepNumbers(NamedTuple):
    """The numbers of one step, in float32."""

    rate: Float
    eps: Float = ZEROS[0]
    initial_square: Float = ZEROS[0]  # Adagrad's
    mean_gain: Float = ZEROS[0]  # Adam's 1 - beta1
    square_gain: Float = ZEROS[0]


class _Gradient(NamedTuple):
    keys: Keys
    values: Ptr  # a row of whole vectors for each key


class Admission(NamedTuple):
    cells: Ptr
    min_count: int


class RowLayout(NamedTuple):
    """What a step's plan depends on."""

    rule: int
    pitch: int  # the weights of a row
    columns: int
    counts_keys: bool  # `min_count` is above 1


class Found(NamedTuple):
    numbers: Ptr  # of each key's row
    seen: Ptr  # how often steps have seen it, since its row was last updated


@jitable
def _find_rows(j: int, keys: Keys, index: HashIndex, rule: Admission, out: Found) -> None:
    if j < keys.total[0]:
        tag, key = load_pair(keys.keys, j)
        number, seen = find(index, key, tag), np.int64(keys.counts[j])
        if number == _NEW and rule.min_count > 1:
            seen += admission.recall(rule.cells, key, tag)
            number = _NEW if seen >= rule.min_count else _WAITING
        out.numbers[j], out.seen[j] = number, min(seen, 2**31 - 1)


@jitable
def _count_new(j: int, keys: Keys, found: Found, total: Ptr) -> None:
    if j < keys.total[0] and found.numbers[j] == _NEW:
        atomic_count(total, 0)


@jitable
def _count_waiting(j: int, keys: Keys, rule: Admission, found: Found, stage: int) -> None:
    if j < keys.total[0] and found.numbers[j] <= _NEW:
        tag, key = load_pair(keys.keys, j)
        if stage == 0:
            admission.vacate(rule.cells, key, tag, found.numbers[j] == _NEW)
        elif found.numbers[j] == _WAITING:
            admission.note(rule.cells, key, tag, found.seen[j])


@jitable
def _admit(j: int, keys: Keys, index: HashIndex, found: Found) -> None:
    if j < keys.total[0] and found.numbers[j] == _NEW:
        tag, key = load_pair(keys.keys, j)
        found.numbers[j] = -1 - find_or_insert(index, key, tag, 0)


@jitable
def _find_and_admit(j: int, keys: Keys, index: HashIndex, rule: Admission, found: Found) -> None:
    _find_rows(j, keys, index, rule, found)
    _admit(j, keys, index, found)


@jitable
def _descend(w: Float, g: Float, _: Float, step: StepNumbers) -> Float:
    return w - unfused_product(step.rate, g)


@jitable
def _add_square(total: Float, g: Float, _: Float, __: StepNumbers) -> Float:
    return total + unfused_product(g, g)


@jitable
def _follow_mean(mean: Float, g: Float, _: Float, step: StepNumbers) -> Float:
    return mean + unfused_product(g - mean, step.mean_gain)


@jitable
def _follow_square(square: Float, g: Float, _: Float, step: StepNumbers) -> Float:
    return square + unfused_product(unfused_product(g, g) - square, step.square_gain)


@jitable
def _adapt(w: Float, g: Float, square: Float, step: StepNumbers) -> Float:
    return w - unfused_product(step.rate, g / (sqrt(square + step.initial_square) + step.eps))


@jitable
def _update_rows(
    i: int,
    gradient: _Gradient,
    found: Found,
    rows: Rows,
    first: FirstRows,
    step: StepNumbers,
    report: Report,
    pushed: int,
    sizes: tuple[int, int, int],
    axes: tuple[Divisor, ...],
    rule: int,
) -> None:
    pitch, columns, threads = sizes
    if i == 0:
        report.status[UNUSED] = pushed - report.rows[0]
    end = np.int64(gradient.keys.total[0]) * (pitch // LANES)
    while i < end:
        j, vector = unravel(i, axes)
        number, column, g = found.numbers[j], LANES * vector, load_quad(gradient.values, LANES * i)
        if number != _WAITING:
            row = row_at(rows, number if number > 0 else -1 - number)
            seen = row[columns - 1] if column == 0 else np.float32(0)
            if number > 0:
                w = load_quad(row, column)
            else:
                tag, key = load_pair(gradient.keys.keys, j)
                w = first_values(first, key, tag, column)
            if rule == SGD:
                w = lanewise(_descend, w, g, ZEROS, step)
            else:
                square = load_quad(row, rule * pitch + column)
                if rule == ADAGRAD:
                    square = lanewise(_add_square, square, g, ZEROS, step)
                else:
                    square = lanewise(_follow_square, square, g, ZEROS, step)
                    g = lanewise(_follow_mean, load_quad(row, pitch + column), g, ZEROS, step)
                    store_vector(row, pitch + column, g)
                store_vector(row, rule * pitch + column, square)
                w = lanewise(_adapt, w, g, square, step)
            store_vector(row, column, w)
            if column == 0:  # the count and the mark
                store_vector(row, columns - 1, (seen + np.float32(found.seen[j]), np.float32(1)))
        i += threads


def update_rows(
    dev_ctx: DeviceContext,
    n: int,
    room: int,
    stored: tuple[HashIndex, Rows],
    rule: Admission,
    first: FirstRows,
    report: Report,
    layout: RowLayout,
    addresses: tuple[int, int],
    step: StepNumbers,
    pushed: int,
    make_room: Callable[[int], tuple[HashIndex, Rows]] | None = None,
) -> None:
    """Take a step for at most n keys, from the addresses of `keys_at` and of their gradients.

    If the keys might not fit, this waits for the number of new rows and calls `make_room` with it.
    """
    keys, vectors = keys_at(addresses[0], room), layout.pitch // LANES
    gradient = _Gradient(keys, vector_at(addresses[1], n * layout.pitch, FLOAT32, None))
    numbers, seen, total = dev_ctx.carve((n, INT32), (n, INT32), (1, INT32))
    found = Found(numbers, seen)
    if make_room or layout.counts_keys:
        for_range(dev_ctx, _find_rows, n, keys, stored[0], rule, found, cost=8)
        if make_room:
            for_range(dev_ctx, _count_new, n, keys, found, dev_ctx.clear(total))
            stored = make_room(int(dev_ctx.download(total)[0]))
        for stage in range(2 * layout.counts_keys):
            for_range(dev_ctx, _count_waiting, n, keys, rule, found, stage, cost=8)
        for_range(dev_ctx, _admit, n, keys, stored[0], found, cost=8)
    else:
        for_range(dev_ctx, _find_and_admit, n, keys, stored[0], rule, found, cost=8)
    threads = threads_for(dev_ctx, n * vectors)
    args = gradient, found, stored[1], first, like(StepNumbers(ZEROS[0]), step), report, pushed
    last = (layout.pitch, layout.columns, threads), matrix_axes(n, vectors), Constant(layout.rule)
    for_range(dev_ctx, _update_rows, threads, *args, *last, cost=4)


update = Replay(update_rows)
