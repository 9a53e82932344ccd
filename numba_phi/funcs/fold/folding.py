"""The host's side of what reductions and scans share: the order of the axes, and a launch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from ...compiler.aliases import Number
from ...compiler.launch import Constant, Grid, Launch, Tree, constants, scalar_type
from ...core.context import DeviceContext
from ...core.dtypes import FLOAT64, UINT8, compute_dtype
from ...core.tensor import Argument, DenseTensor, Shape, contiguous_strides, scalar
from ..operands import (
    Cast,
    Computed,
    Condition,
    Deferred,
    Index,
    View,
    Windowed,
    broadcast,
    views_of,
)
from ..space import Axes, Planner
from ..variants import Variant
from ..vectors import Body
from . import blocks, tiling
from .monoids import Accumulator
from .tiling import Cut, Extents


class Finisher(NamedTuple):
    """Makes a scan's outputs of each element's first inputs and the last numbers of its total."""

    function: Body
    inputs: int
    numbers: int
    extras: Sequence[Tree]  # the function's last arguments
    outputs: Sequence[DenseTensor]


class FoldSource(NamedTuple):
    """What is folded: a function of inputs, as for `map_elements`, or with None their states."""

    function: Body | None
    inputs: Sequence[Tree]
    shape: Shape
    position: Index | None = None  # of each element among the folded axes
    order: Sequence[int] = ()  # of the axes, innermost first
    stepped: Sequence[int] = ()  # those along which a tile's rows run
    stores: Sequence[DenseTensor] = ()  # take the function's first values, which are not folded
    finisher: Finisher | None = None

    @classmethod
    def of_states(cls, states: Sequence[DenseTensor]) -> Self:
        """Take contiguous states, whose axes are `(outer, row, column)`."""
        shape = states[0].shape
        return cls(None, [broadcast(x, shape) for x in states], shape, None, (2, 1, 0), (1,))

    def flipped(self, axes: Sequence[int]) -> Self:
        def flip(item: Tree) -> Tree:
            if isinstance(item, Cast) and isinstance(item.source, DenseTensor):
                return replace(item, source=item.source.flipped(axes))
            if isinstance(item, Windowed):
                return Windowed(flip(item.source), tuple(map(flip, item.conditions)), item.whole)
            if isinstance(item, Condition):
                return item._replace(depth=flip(item.depth))
            if isinstance(item, Deferred):
                return replace(item, source=flip(item.source))
            if isinstance(item, Computed):
                return replace(item, index=flip(item.index))
            if not isinstance(item, Index):
                return item
            strides = tuple(-step if k in axes else step for k, step in enumerate(item.strides))
            shift = sum((self.shape[k] - 1) * item.strides[k] for k in axes)
            return Index(strides, item.offset + shift)

        last = self.finisher
        last = last and last._replace(outputs=[x.flipped(axes) for x in last.outputs])
        inputs = [flip(broadcast(x, self.shape)) for x in self.inputs]
        return self._replace(inputs=inputs, finisher=last)

    def views(self) -> list[View]:
        items = *self.inputs, self.position, *self.stores
        items += tuple(self.finisher.outputs if self.finisher else ())
        return [view for item in items for view in views_of(item)]

    def leader(self) -> DenseTensor | None:
        """Return the first tensor that is not broadcast, whose layout decides the order."""
        moving = [axis for axis, length in enumerate(self.shape) if length > 1]
        tensors = (x for x in self.views() if isinstance(x, DenseTensor))
        return next((x for x in tensors if all(x.strides[axis] for axis in moving)), None)

    def arranged(self, folded: Sequence[int], commutes: bool) -> tuple[Self, Extents]:
        """Order the axes to follow memory. Unless the monoid commutes, folded ones keep theirs."""
        source = self._replace(inputs=[broadcast(x, self.shape) for x in self.inputs])
        shape, leader = self.shape, source.leader()
        strides = leader.strides if leader else contiguous_strides(shape)
        moving = [axis for axis in reversed(range(len(shape))) if shape[axis] > 1]
        by_stride = sorted(moving, key=lambda axis: abs(strides[axis]))
        rows = [axis for axis in (by_stride if commutes else moving) if axis in folded]
        inner = by_stride[: by_stride.index(rows[0])] if rows else by_stride
        columns = [axis for axis in inner if axis not in folded]
        outer = [axis for axis in by_stride if axis not in rows + columns]
        extents = (math.prod(shape[axis] for axis in group) for group in (outer, rows, columns))
        return source._replace(order=columns + rows + outer, stepped=rows), Extents(*extents)

    def axes(self) -> Axes:
        return Axes(self.shape, self.views(), self.order)

    def is_straight(self) -> bool:
        return len(Axes(self.shape, self.views(), self.stepped).lengths) == 1

    def across_chains(self) -> Self:
        """Let a tile's rows run on from one chain into the next."""
        first = self.order.index(self.stepped[0]) if self.stepped else len(self.order)
        return self._replace(stepped=self.order[first:])


class Sink(NamedTuple):
    """Where the states go: to results of so many `elements` each, or with None as they are."""

    outputs: Sequence[DenseTensor]
    order: Sequence[int]
    elements: int | None = None

    @classmethod
    def scratch(cls, dev_ctx: DeviceContext, accumulator: Accumulator, extents: Extents) -> Self:
        return cls([dev_ctx.empty(tuple(extents), x) for x in accumulator.dtypes], (2, 1, 0))

    def axes(self) -> Axes:
        return Axes(self.outputs[0].shape, self.outputs, self.order)


def known(value: Number, dtype: np.dtype) -> Argument:
    """Pass a number that the host knows, which may be complex."""
    value = dtype.type(value).item()
    parts = (value.real, value.imag) if dtype.kind == "c" else (value,)
    return Argument(scalar_type(dtype, False), parts)


class Pass:
    """One launch of a reduction or a scan, whose indices count vectors of `lanes` elements."""

    def __init__(
        self,
        dev_ctx: DeviceContext,
        accumulator: Accumulator,
        source: FoldSource,
        sink: Sink,
        lanes: tuple[int, int] = (1, 1),
        extent: int = 0,
        is_ragged: bool = False,
    ) -> None:
        """`lanes` is for the source and the sink, and `extent` bounds any further indices."""
        self.dev_ctx, self.accumulator, self.source, self.sink = dev_ctx, accumulator, source, sink

        def planner(axes: Axes, lanes: int, is_ragged: bool = False) -> Planner:
            variant = Variant(lanes, piece=not dev_ctx.target.is_cuda, is_ragged=is_ragged)
            return Planner(dev_ctx.target, axes, variant, axes.size + extent)

        self.reading = planner(source.axes(), lanes[0], is_ragged)
        self.writing = planner(sink.axes(), lanes[1])

    def _terms(self) -> blocks.Terms:
        source, planner = self.source, self.reading
        position = planner.reader(source.position or Constant(None))
        inputs = tuple(map(planner.reader, source.inputs))
        is_straight = self.dev_ctx.target.is_cuda and source.is_straight()
        function, straight = constants(source.function, is_straight)
        stores = tuple(planner.operand(x, x.dtype) for x in source.stores)
        last: Tree = Constant(None)
        if own := source.finisher:
            outputs = tuple(planner.operand(x, compute_dtype(x.dtype)) for x in own.outputs)
            last = blocks.Finishing(*constants(*own[:3]), tuple(own.extras), outputs)  # type: ignore[call-arg]
        return blocks.Terms(planner.space(), function, inputs, position, straight, stores, last)

    def _results(self) -> blocks.Results:
        sink, planner = self.sink, self.writing
        outputs = tuple(planner.operand(x, compute_dtype(x.dtype)) for x in sink.outputs)
        count = Constant(None) if sink.elements is None else scalar(sink.elements, FLOAT64)
        return blocks.Results(planner.space(), outputs, count)

    def launch(
        self,
        name: str,
        body: Callable[..., None],
        extents: Extents,
        cut: Cut,
        sizes: tuple[int, int, int],
        *args: Tree,
    ) -> None:
        """`sizes` are the job's capacity and unroll, and the bytes that a block needs."""
        cut_up, count = tiling.tiling(extents, cut, self.reading.width)
        parts = self.accumulator.argument(), self._terms(), self._results()
        job = blocks.FoldJob(cut_up, *parts, *constants(*sizes[:2]))
        threads, cost = cut.depth * cut.height * cut.width, cut.depth * cut.span * cut.width
        launch = Launch(name, body, (job, *args), UINT8)
        self.dev_ctx.launch(launch, Grid(count, threads, sizes[2], cost))
