"""`map_elements`: merge the axes, pick a variant, and launch the loop in `vectors`."""

import math
from collections.abc import Sequence
from typing import Any

from ..compiler.launch import Constant, Grid, Launch, Tree, constants
from ..core.context import DeviceContext
from ..core.tensor import DenseTensor
from . import cpu_loops, variants, vectors
from .formula import Formula
from .indexing import ceil_div, divisor
from .operands import Cast, Computed, Index, Masked, broadcast, shifted_views, views_of
from .space import Axes, Planner
from .variants import Variant
from .vectors import Body


def map_elements(
    dev_ctx: DeviceContext,
    function: Body | None,
    inputs: Sequence[Tree],
    outputs: Sequence[DenseTensor],
    group: int = 1,
    name: str | None = None,
    fast_path: Body | None = None,
    registers: int | None = None,
    across: int | None = None,
) -> None:
    """Fill `outputs`, which share a shape, from a compilable function. None copies.

    Each `DenseTensor`, `Cast`, `Index`, `Masked` and `Computed` among the inputs arrives an
    element at a time, half types as float32. Anything else arrives as it is. With a `group`,
    the function takes and returns tuples of that many elements, adjacent in row-major order.

    A `fast_path` takes what `function` takes, and returns a result and whether that is exact.
    Where it is not, `function` runs, out of the hot code.

    `registers` is the most that a GPU thread may use, in place of the variant's own limit. A thread
    takes the whole of the short axis `across`, along which the function has much to share.
    """
    shape = outputs[0].shape
    if 0 in shape:
        return
    inputs = [broadcast(item, shape) for item in inputs]
    views = [view for item in inputs for view in views_of(item)]
    order = list(reversed(range(len(shape))))
    if group == 1:  # follow the output through memory
        order.sort(key=lambda axis: abs(outputs[0].strides[axis]))
    order.sort(key=lambda axis: axis != across)
    axes = Axes(shape, [*views, *outputs], order)
    shifted = shifted_views(inputs)
    read = axes.layouts([x for x in views if x not in shifted])
    read += [x._replace(address_mod_16=0) for x in axes.layouts(shifted)]
    layouts = read, axes.layouts(outputs)
    traits = fast_path is not None, any(map(_has_one_edge, inputs))
    variant = variants.choose(dev_ctx.target, axes.lengths, *layouts, group, *traits)
    if across is not None:
        variant = Variant(int(shape[across]))
    elif shifted and dev_ctx.target.is_cuda and variant.lanes <= 4 and not variant.tile:
        variant = variant._replace(unroll=max(variant.unroll, 2))  # since shifts read nothing new
    variant = variant._replace(fixes_steps=isinstance(function, Formula) and variant.lanes > 1)
    if any(isinstance(item, Computed) for item in inputs):  # whose slow lanes need many registers
        variant = variant._replace(tail_width=group)
    steps = variant.tile.steps if variant.tile else variant.unroll
    per_thread = variant.piece or variant.lanes * steps
    threads = _threads(axes, variant, per_thread)
    planner = Planner(dev_ctx.target, axes, variant, threads * per_thread)
    readers = tuple(map(planner.reader, inputs))
    writers = tuple(planner.operand(out, out.dtype) for out in outputs)
    job = planner.space(), *constants(function, fast_path, group), readers, writers
    loop, extra = _loop(planner, function is None and _is_plain_copy(axes, inputs, outputs))
    args, cost = (vectors.Job._make(job), *extra), max(len(inputs), len(outputs))
    launch = Launch(name or dev_ctx.op, loop, args, registers=registers or variant.registers)
    dev_ctx.launch(launch, Grid(threads, cost=per_thread * cost))


def _has_one_edge(item: Tree) -> bool:
    return isinstance(item, Masked) and item.condition.limit is None


def _tile_counts(axes: Axes, tile: variants.MapTile, lanes: int) -> tuple[int, int, int]:
    """Return the length of a row, the width of a tile, and the tiles across a row."""
    row_length = math.prod(axes.lengths[: min(tile.order)])
    width = lanes * tile.vectors * tile.steps
    return row_length, width, ceil_div(ceil_div(row_length, tile.alignment) * tile.alignment, width)


def _threads(axes: Axes, variant: Variant, per_thread: int) -> int:
    if tile := variant.tile:
        row_length, _, across = _tile_counts(axes, tile, variant.lanes)
        return ceil_div(axes.size, row_length * tile.rows) * across * tile.rows * tile.vectors
    together = variants.WARP if variant.unroll > 1 else 1
    return ceil_div(axes.size, per_thread * together) * together


def _is_plain_copy(axes: Axes, inputs: Sequence[Tree], outputs: Sequence[DenseTensor]) -> bool:
    """Tell whether one array goes to another unchanged, and both have contiguous rows."""
    if len(outputs) > 1 or not (isinstance(inputs[0], Cast) and views_of(inputs[0])):
        return False
    pair: Any = inputs[0].source, outputs[0]
    return all(x.dtype == inputs[0].dtype and axes.strides[x][0] == 1 for x in pair)


def _loop(planner: Planner, is_plain_copy: bool) -> tuple[Body, tuple[Tree, ...]]:
    """Return what each thread runs, and its arguments after the job."""
    variant = planner.variant
    if variant.piece:
        return cpu_loops.run_in_rows, (*planner.indices(variant.piece), Constant(is_plain_copy))
    if variant.tile:
        return vectors.run_in_tiles, (_tiles(planner, variant.tile),)
    return vectors.run_in_order, ()


def _tiles(planner: Planner, tile: variants.MapTile) -> vectors.Tiles:
    lengths = planner.axes.lengths
    row_length, width, across = _tile_counts(planner.axes, tile, planner.variant.lanes)
    starts = Index(tuple(math.prod(lengths[:axis]) for axis in range(len(lengths))))
    down = Axes(tuple(lengths), [starts], tile.order)
    bits = tile.vectors.bit_length() - 1
    return vectors.Tiles._make(
        (
            *planner.indices(row_length, math.prod(down.lengths)),
            planner.placed(*down.positions(starts)),
            planner.divisors(down.lengths),
            *(divisor(count, planner.width) for count in (tile.rows, across)),
            *planner.indices(bits, width, tile.alignment),
        )
    )
