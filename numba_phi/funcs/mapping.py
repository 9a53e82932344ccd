"""`map_elements`: merge the axes, pick a variant, and launch the loop in `packs`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ..backends.launch import Constant, Launch, Scalar, Target
from ..core.context import DeviceContext
from ..core.dtypes import compute_dtype
from ..core.tensor import DenseTensor, Shape, reach
from . import packs, variants
from .indexing import divisor, index_of, merge_axes
from .variants import Layout, Walk

MAX_OPERANDS = 64  # of each direction, which keeps the parameters near a GPU's 4 KB
_CARRY_COLUMNS = 64  # more than any pack has lanes


@dataclass(frozen=True)
class Ramp:
    """An input with no memory, whose value is `offset + sum(coordinates * strides)`."""

    strides: Shape
    offset: int = 0


@dataclass(frozen=True)
class Cast:
    """An input that arrives as `dtype`."""

    source: DenseTensor | Scalar
    dtype: np.dtype


@dataclass(frozen=True)
class Masked:
    """`source` where `0 <= depth < limit`, and zero elsewhere. Half types stay as bits.

    A pack with nothing to keep reads nothing. With a `limit`, no masked element is read at all,
    so `source` may stick out of its memory.
    """

    source: DenseTensor
    depth: Ramp
    limit: int | None = None

    def as_bits(self) -> Self:
        return replace(self, source=self.source.as_bits())


def map_elements(
    dev_ctx: DeviceContext,
    function: Callable[..., Any] | None,
    inputs: Sequence[Any],
    outputs: Sequence[DenseTensor],
    group: int = 1,
    name: str | None = None,
    registers: int | None = None,
) -> None:
    """Fill `outputs`, which share a shape, from a compilable function. None copies.

    Each `DenseTensor`, `Cast`, `Ramp` and `Masked` among the inputs is broadcast and arrives an
    element at a time, half types as float32. Anything else arrives as it is. With a `group`,
    the function takes and returns tuples of that many elements, adjacent in row-major order.
    """
    shape = outputs[0].shape
    if 0 in shape:
        return
    inputs = [_broadcast(item, shape) for item in inputs]
    planner = _Planner(dev_ctx.target, [v for item in inputs for v in _views(item)], outputs, group)
    job = packs.Job(
        planner.space(),
        Constant(function),
        Constant(group),
        tuple(map(planner.reader, inputs)),
        tuple(planner.operand(out, out.dtype) for out in outputs),
    )
    variant = planner.variant
    loop, extra = (
        (packs.run_in_tiles, planner.tiling()) if variant.tile else (packs.run_in_order, ())
    )
    cost = variant.lanes * variant.parts * max(len(inputs), len(outputs))
    args = job, *extra
    limits = {"threads": variant.threads, "cost": cost, "registers": variants.registers(registers)}
    dev_ctx.launch(Launch(name or dev_ctx.op, loop, planner.threads, args, **limits))


def _broadcast(item: Any, shape: Shape) -> Any:
    if isinstance(item, DenseTensor):
        item = Cast(item, compute_dtype(item.dtype))
    if isinstance(item, Cast | Masked) and isinstance(item.source, DenseTensor):
        return replace(item, source=item.source.broadcast_to(shape))
    return item


def _views(item: Any) -> list[DenseTensor | Ramp]:
    """The parts of an input that have strides."""
    if isinstance(item, Masked):
        return [item.source, item.depth]
    item = item.source if isinstance(item, Cast) else item
    return [item] if isinstance(item, DenseTensor | Ramp) else []


class _Planner:
    """The merged axes of one launch, and the kernel arguments that follow from them."""

    def __init__(
        self,
        target: Target,
        inputs: Sequence[DenseTensor | Ramp],
        outputs: Sequence[DenseTensor],
        group: int,
    ) -> None:
        shape, views = outputs[0].shape, [*inputs, *outputs]
        order = list(reversed(range(len(shape))))
        if group == 1:  # follow the output through memory
            order.sort(key=lambda axis: abs(outputs[0].strides[axis]))
        self.lengths, merged = merge_axes(shape, [view.strides for view in views], order)
        self.strides = dict(zip(views, merged, strict=True))
        self.target, self.size = target, math.prod(shape)
        read = [self._layout(view) for view in inputs if isinstance(view, DenseTensor)]
        written = [self._layout(view) for view in outputs]
        self.variant = variant = variants.choose(target, self.lengths, read, written, group)
        if tile := variant.tile:
            self.across = -(-tile.row_length // (variant.lanes * tile.packs))
            bands = -(-self.size // (tile.row_length * tile.rows))
            self.threads = bands * self.across * tile.rows * tile.packs
        else:
            together = variants.WARP if variant.parts > 1 else 1
            self.threads = -(-self.size // (variant.lanes * variant.parts * together)) * together
        numbers = [self.threads * variant.lanes * variant.parts]
        for view in views:
            numbers += [view.offset + end for end in reach(shape, view.strides)] + self._steps(view)
        self.width = variants.index_width(target, max(map(abs, numbers)))

    def _layout(self, view: DenseTensor) -> Layout:
        size = view.dtype.itemsize
        return Layout(self.strides[view], size, (view.phase + view.offset * size) % 16)

    def _steps(self, view: DenseTensor | Ramp) -> list[int]:
        """How far the offset jumps, beyond the inner axes' steps, when each coordinate grows."""
        strides = self.strides[view]
        outer = zip(strides[1:], self.lengths, strides, strict=False)
        return [strides[0], *(stride - length * inner for stride, length, inner in outer)]

    def _indices(self, *values: int) -> tuple[Any, ...]:
        return tuple(index_of(value, self.width) for value in values)

    def _positions(self, view: DenseTensor | Ramp) -> packs.Positions:
        origin, step, *steps = self._indices(view.offset, *self._steps(view))
        return packs.Positions(origin, step, tuple(steps))

    def space(self) -> Any:
        lengths, variant = self.lengths, self.variant
        walk = variant.walk if len(lengths) > 1 else Walk.ROW
        run = math.prod(lengths[: {Walk.ROW: 1, Walk.CARRY: 2, Walk.EXACT: None}[walk]])
        columns = min(lengths[0], _CARRY_COLUMNS)
        fixed: Any = map(Constant, (variant.lanes, variant.careful_lanes, variant.parts, walk))
        return packs.Space(
            index_of(self.size, self.width),
            tuple(divisor(math.prod(lengths[:n]), self.width) for n in range(1, len(lengths))),
            divisor(run, self.width),
            self._indices(lengths[0] - columns, (1 << packs.CARRY_BITS) // columns + 1),
            *fixed,
        )

    def tiling(self) -> tuple[Any, ...]:
        tile = self.variant.tile
        assert tile is not None
        row_length, *bits = self._indices(
            tile.row_length, tile.packs.bit_length() - 1, tile.rows.bit_length() - 1
        )
        return row_length, divisor(self.across, self.width), *bits

    def operand(self, view: DenseTensor, wanted: np.dtype) -> packs.Operand:
        access = variants.access(self.target, self.lengths, self._layout(view), self.variant)
        fixed: Any = map(Constant, (access, view.dtype, wanted))
        return packs.Operand(view.pointer(), self._positions(view), *fixed)

    def reader(self, item: Any) -> Any:
        """What stands for an input in the kernel's arguments."""
        if isinstance(item, Ramp):
            return self._positions(item)
        if isinstance(item, Masked):
            limit = Constant(None) if item.limit is None else index_of(item.limit, self.width)
            source = self.operand(item.source, item.source.dtype)
            return packs.MaskedOperand(source, self._positions(item.depth), limit)
        if not isinstance(item, Cast):
            return item
        if isinstance(item.source, Scalar):
            return packs.ScalarOperand(
                item.source, Constant(item.source.dtype), Constant(item.dtype)
            )
        return self.operand(item.source, item.dtype)
