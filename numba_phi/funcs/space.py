"""The iteration space that maps, reductions and scans share, as a kernel's arguments."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..compiler.aliases import Int
from ..compiler.launch import Constant, Target, Tree, constants
from ..compiler.primitives.memory import VECTOR_BYTES
from ..core.symbols import maximum, minimum
from ..core.tensor import Argument, DenseTensor, Shape, reach
from . import variants, vectors, windows
from .indexing import Divisor, divisor, index_of, merge_axes
from .operands import Cast, Computed, Condition, Deferred, Index, Masked, View, Windowed
from .variants import Access, Layout, OffsetMode, Variant

_CARRY_COLUMNS = 64  # more than any vector has lanes
_NEAR = 64  # elements, up to which a shift that the body spells out is compiled in


class Axes:
    """A shape's axes in some order, innermost first, and merged where all the views allow it."""

    def __init__(self, shape: Shape, views: Sequence[View], order: Sequence[int]) -> None:
        self.shape, self.size = shape, math.prod(shape)
        self.lengths, merged = merge_axes(shape, [view.strides for view in views], order)
        self.strides = dict(zip(views, merged, strict=True))

    def layouts(self, views: Sequence[View]) -> list[Layout]:
        """Describe the views that have memory."""
        return [self.layout(view) for view in views if isinstance(view, DenseTensor)]

    def layout(self, view: DenseTensor) -> Layout:
        size = view.dtype.itemsize
        return Layout(self.strides[view], size, (view.address_mod_16 + view.offset * size) % 16)

    def positions(self, view: View) -> tuple[int, ...]:
        """Return the origin, the step and the further steps of `vectors.Positions`."""
        strides = self.strides[view]
        outer = zip(strides[1:], self.lengths, strides, strict=False)
        return view.offset, strides[0], *(step - length * inner for step, length, inner in outer)


class Planner:
    """The kernel arguments that follow from some axes and a variant."""

    def __init__(self, target: Target, axes: Axes, variant: Variant, extent: int) -> None:
        """`extent` bounds the indices that the kernel computes, which may pass the last element."""
        self.target, self.axes, self.variant = target, axes, variant
        self._positions: list[Any] = []  # operands that are laid out alike share one
        self._shared: list[tuple[object, Tree]] = []  # each argument after what it is known by
        for view in axes.strides:
            self.offsets(view)
        ends = [x.offset + end for x in axes.strides for end in reach(axes.shape, x.strides)]
        steps = [number for key in self._positions for each in key for number in each]
        self.width = variants.index_width(target, extent, *ends, *steps)

    def _key(self, view: View) -> tuple[Any, ...]:
        """Return a view's positions, and any others that have to be alike for it to share them."""
        return (self.axes.positions(view),)

    def indices(self, *values: int) -> tuple[Int, ...]:
        return tuple(index_of(value, self.width) for value in values)

    def offsets(self, view: View) -> vectors.Offsets:
        if (key := self._key(view)) not in self._positions:
            self._positions.append(key)
        return vectors.Offsets(*constants(self._positions.index(key)))

    def placed(self, origin: int, step: int, *steps: int) -> vectors.Positions:
        first, stride = self.indices(origin, step)
        v = self.variant
        if (v.piece or v.fixes_steps) and abs(step) <= 1:  # LLVM vectorises only for a known step
            stride = Constant(int(step))
        each = zip(steps, self.indices(*steps), strict=True)
        jumps = (Constant(0) if v.fixes_steps and n == 0 else x for n, x in each)
        return vectors.Positions(first, stride, tuple(jumps))  # type: ignore[arg-type]

    def divisors(self, lengths: Sequence[int]) -> tuple[Divisor, ...]:
        """Return the elements in a row of these axes, in a plane, and so on."""
        return tuple(divisor(math.prod(lengths[:n]), self.width) for n in range(1, len(lengths)))

    def space(self) -> vectors.Space:
        """Return the space, once all the readers have been made."""
        lengths, v = self.axes.lengths, self.variant
        mode = v.mode if len(lengths) > 1 else OffsetMode.ROW
        stretch = lengths[: {OffsetMode.ROW: 1, OffsetMode.CARRY: 2}.get(mode)]
        columns = minimum(lengths[0], _CARRY_COLUMNS)
        parts = (
            index_of(math.prod(lengths), self.width),
            self.divisors(lengths),
            divisor(math.prod(stretch), self.width),
            self.indices(lengths[0] - columns, (1 << vectors.CARRY_BITS) // columns + 1),
            tuple(self.placed(*each[0]) for each in self._positions),
            *constants(v.lanes, v.tail_width, v.unroll, mode, v.evict_first, v.ragged_axes),
            tuple(argument for _, argument in self._shared),
        )
        return vectors.Space._make(parts)

    def operand(self, view: DenseTensor, wanted: np.dtype) -> vectors.Operand:
        lengths, layout, v = self.axes.lengths, self.axes.layout(view), self.variant
        access = variants.access(self.target, lengths, layout, v.lanes, v.mode)
        if v.is_ragged:
            access = Access.FORWARD if layout.strides[0] else Access.SPLAT
        elif access is Access.GATHER and v.lanes >= 8 and variants.is_dense(lengths, layout):
            access = Access.MISALIGNED
        elif v.ragged_axes and access is Access.GATHER:
            is_transposed = variants.is_transposed(layout, v.ragged_axes)
            access = Access.ROTATED if is_transposed else access
        return vectors.Operand(view, self.offsets(view), *constants(access, view.dtype, wanted))

    def _is_in_order(self, index: Index) -> bool:
        """Tell whether each vector has adjacent indices, from a multiple of its length on."""
        lanes, (step, *steps) = self.variant.lanes, self.axes.strides[index]
        starts = index.offset, *steps, *self.axes.lengths[:1] * bool(steps)
        return lanes > 1 and step == 1 and all(start % lanes == 0 for start in starts)

    def _by_words(self, item: Masked) -> tuple[int, int]:
        """Return a mask's slope and the rows that a vector touches, or zeros to test each lane."""
        (depth, limit), dtype = item.condition, item.source.dtype
        slope, is_narrow = self.axes.strides[depth][0], dtype.kind == "u" and dtype.itemsize <= 2
        if not (self.target.is_cuda and is_narrow and limit is None and abs(slope) <= 1):
            return 0, 0
        return slope, variants.masked_rows(self.axes.lengths, self.variant)

    # ---- Windows and gathers ----

    def _share(self, name: object, argument: Tree) -> Any:
        if name not in (names := [each for each, _ in self._shared]):
            self._shared.append((name, argument))
        return Constant([*names, name].index(name))

    def _clipped(self, end: int) -> int:
        """Fit an array's end into an index. The loop itself never comes that far."""
        return end if self.width == 64 else maximum(-(2**31), minimum(end, 2**31 - 1))

    def _moved(self, view: Any, shift: int) -> Any:
        """Return a view whose elements are `shift` places earlier in their rows."""
        moved = replace(view, offset=view.offset - shift * self.axes.strides[view][0])
        self.axes.strides[moved] = self.axes.strides[view]
        return moved

    def _has_pieces(self, depth: Index, limit: int | None) -> bool:
        """Tell whether a condition can only change between aligned vectors."""
        v = self.variant
        if self.axes.strides[depth][0] == 0:
            return v.mode is OffsetMode.ROW
        return not v.is_ragged and self._is_in_order(depth) and (limit or 0) % v.lanes == 0

    def _shift(self, conditions: Sequence[Condition]) -> int:
        """Choose the shift to compile in: a near one, or else what aligns the rest."""
        moving = [x for x in conditions if self.axes.strides[x.depth][0] != 0]
        if not moving or self.variant.lanes == 1 or self.axes.strides[moving[0].depth][0] != 1:
            return 0
        (depth, limit), offset = moving[0], moving[0].depth.offset
        if type(offset) is int and abs(offset) <= _NEAR:
            return offset
        is_aligned = self._has_pieces(self._moved(depth, offset), limit)
        return int(offset % self.variant.lanes) if is_aligned else 0

    def _within(self, condition: Condition, shift: int) -> windows.Within:
        depth, limit = self._moved(condition.depth, shift), condition.limit or 0
        lanes, holds = self.variant.lanes * self._has_pieces(depth, limit), False
        if shift:
            low, high = reach(self.axes.shape, depth.strides)
            holds = depth.offset + low >= 0 and depth.offset + high < limit
        place = self._share(limit, index_of(self._clipped(limit), self.width))
        return windows.Within(self.offsets(depth), place, *constants(shift, lanes, holds))

    def _takes_whole(self, x: vectors.Operand, view: DenseTensor, steps: Sequence[int]) -> bool:
        """Tell whether an operand's vectors are aligned, also after some steps."""
        unit = min(self.variant.lanes, VECTOR_BYTES // view.dtype.itemsize or 1)
        access: Any = x.access
        return access.value in windows.WHOLE and all(step % unit == 0 for step in steps)

    def _windowed(self, item: Windowed) -> windows.WindowedOperand:
        shift, whole, lanes = self._shift(item.conditions), item.whole, self.variant.lanes
        view = self._moved(item.source.source, shift)
        source = self.operand(view, item.source.dtype)
        tests: Any = tuple(self._within(x, shift) for x in item.conditions)
        low, high = (whole.offset + x for x in reach(whole.shape, whole.strides))
        low = self._clipped(low)
        phase = low + whole.address_mod_16 // whole.dtype.itemsize
        is_whole = all(x.lanes.value for x in tests) and self._takes_whole(source, view, [phase])
        return windows.WindowedOperand(
            source._replace(data=self._share(whole, whole)),
            tests,
            self._share(low, index_of(low, self.width)),
            *constants(shift, lanes * (is_whole and high - low >= lanes - 1)),
        )

    def _deferred(self, item: Deferred) -> windows.DeferredOperand:
        view: Any = item.source.source
        source, by_lane = self.operand(view, item.source.dtype), constants(Access.GATHER)[0]
        is_whole = self._takes_whole(source, view, item.steps)
        return windows.DeferredOperand(source if is_whole else source._replace(access=by_lane))

    def reader(self, item: Tree) -> Tree:
        """Return what stands for an input in the kernel's arguments."""
        if isinstance(item, Index):
            return self.offsets(item)
        if isinstance(item, Computed):
            in_order = Constant(self._is_in_order(item.index))
            operands = tuple(map(self.reader, item.operands))
            return item.reader(self.offsets(item.index), in_order, operands, *item.args)
        if isinstance(item, Masked):
            (depth, limit), source = item.condition, self.operand(item.source, item.source.dtype)
            end: Any = Constant(None) if limit is None else index_of(limit, self.width)
            how = constants(self.variant.piece > 0, *self._by_words(item))
            return vectors.MaskedOperand(source, self.offsets(depth), end, *how)
        if isinstance(item, Windowed):
            return self._windowed(item)
        if isinstance(item, Condition):
            return self._within(item, self._shift([item]))
        if isinstance(item, Deferred):
            return self._deferred(item)
        if not isinstance(item, Cast):
            return item
        if isinstance(item.source, Argument):
            dtypes = constants(item.source.type.dtype, item.dtype)
            return vectors.ScalarOperand(item.source, *dtypes)
        return self.operand(item.source, item.dtype)
