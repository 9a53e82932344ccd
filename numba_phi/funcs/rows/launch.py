"""`RowLoop`: find the layout of a formula's rows, and launch the loop in `kernel`."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ...compiler.launch import Constant, Grid, Launch, Target, Tree, constants
from ...compiler.primitives.memory import VECTOR_BYTES
from ...core.context import DeviceContext
from ...core.dtypes import UINT8, compute_dtype
from ...core.tensor import DenseTensor, Shape
from .. import vectors
from ..fold.folding import FoldSource
from ..fold.monoids import Accumulator
from ..fold.reduce import reduce_elements
from ..formula import Formula, Total
from ..indexing import ceil_div
from ..operands import Condition, Deferred, Index, View, shifted_views, views_of
from ..space import Axes, Planner
from ..variants import Access, Variant
from . import geometry
from .geometry import Needs
from .kernel import RowJob, Spread, run_rows, shared_bytes, stores_last

_RAGGED_VECTORS = 16  # in a row, from which it pays to take its two ends apart
_ENOUGH_THREADS = 1 << 15  # to keep a GPU's memory busy
_MAP_THREADS = 128  # of a row, from which a map pays for its row only once
_SMALL = 1 << 20  # elements, up to which one launch beats several that use all of a GPU


def _kept(formula: Formula, varies: Sequence[bool]) -> int:
    """Estimate the registers for each element that outlast a fold."""
    levels, steps = formula.levels(), formula.steps
    top = max(levels)
    first, last = [top] * len(steps), [0] * len(steps)  # the levels at which each step is used
    for k in formula.results:
        last[k] = top
    for k in reversed(range(len(steps))):
        is_total = isinstance(steps[k].function, Total)
        level = levels[k] - 1 if is_total else first[k]
        for j in steps[k].operands if is_total or varies[k] else ():
            first[j], last[j] = min(first[j], level), max(last[j], level)
    spans = [range(first[k], last[k]) for k in range(len(steps)) if varies[k]]
    return max(Counter(itertools.chain(*spans)).values(), default=0)


class RowLoop:
    """A formula over a shape whose first `rank` axes count the rows.

    Its inputs are those of `map_elements`. An output in `Spread.COLUMN` takes sums across the rows.
    """

    def __init__(
        self,
        target: Target,
        formula: Formula,
        shape: Shape,
        rank: int,
        inputs: Sequence[Tree],
        outputs: Sequence[DenseTensor],
        spreads: Sequence[Spread],
    ) -> None:
        self._formula, self._inputs, self._outputs = formula, inputs, outputs
        pairs = list(zip(outputs, spreads, strict=True))
        stored = [x for x, spread in pairs if spread is not Spread.COLUMN]
        views = [*(view for item in inputs for view in views_of(item)), *stored]
        self.count, self.length = math.prod(shape[:rank]), math.prod(shape[rank:])

        def spread(item: Tree) -> Spread:
            moves = [
                any(x.strides[k] != 0 and shape[k] > 1 for x in views_of(item))
                for k in range(len(shape))
            ]
            if not any(moves[rank:]):
                return Spread.ROW
            return Spread.ELEMENT if any(moves[:rank]) else Spread.COLUMN

        self._spreads = *map(spread, inputs), *spreads
        arrays = [x for x in views if isinstance(x, DenseTensor) and spread(x) is not Spread.ROW]
        full = [x for x in arrays if spread(x) is Spread.ELEMENT] or arrays
        shifted = shifted_views(inputs)
        full.sort(key=lambda x: x in shifted)
        self._leader: Any = full[0] if full else None

        def inner_first(axes: range) -> list[int]:
            order = list(reversed(axes))
            return (
                sorted(order, key=lambda k: abs(full[0].strides[k]) or math.inf) if full else order
            )

        self._rows = Axes(shape, views, inner_first(range(rank)))
        self._columns = Axes(shape, views, inner_first(range(rank, len(shape))))
        self._order = inner_first(range(rank, len(shape)))
        self._shape, self._rank, sums = shape, rank, sum(x is Spread.COLUMN for x in spreads)
        varies = formula.varying([x is not Spread.ROW for x in self._spreads])
        own = zip(inputs, self._spreads, strict=False)
        streams = sum(
            y is Spread.ELEMENT and not (isinstance(x, Condition) or shifted_views([x]))
            for x, y in own
        )
        kept = max(_kept(formula, varies) + sums, 2 * streams - 1 + len(shifted) // 3)
        reads = max(formula.levels()) + stores_last(formula, spreads)
        needs = Needs(
            *self._vectors(target, full, sums > 0),
            kept,
            sums > 0,
            reads,
            sum(varies),
            self.count == 1,
        )
        self.geometry = geometry.choose(target, self.length, needs)

    def _vectors(
        self, target: Target, full: Sequence[DenseTensor], has_sums: bool
    ) -> tuple[int, bool, bool]:
        """Return the lanes, whether the rows are ragged, and whether they are transposed."""
        leader, (inner, *others) = self._leader, self._columns.lengths
        step = abs(self._columns.strides[leader][0]) if full else 1
        if full and self.count > 1 and 0 < abs(self._rows.strides[leader][0]) < step:
            return 1, False, True
        lanes = VECTOR_BYTES // min((max(x.dtype.itemsize, 2) for x in full[:1]), default=4)
        if not (full and target.is_cuda) or self._columns.strides[leader][0] != 1:
            return 1, False, False
        while lanes > 1:
            if inner % lanes == 0 and self._is_aligned(leader, lanes, False):
                return lanes, False, False
            if not (others or has_sums) and inner >= _RAGGED_VECTORS * lanes:
                return lanes, True, False
            lanes //= 2
        return 1, False, False

    def _phases(self, x: View) -> list[int]:
        """Return the numbers of elements that decide whether a view's vectors are aligned."""
        start = x.offset + (
            x.address_mod_16 // x.dtype.itemsize if isinstance(x, DenseTensor) else 0
        )
        steps = self._rows.strides[x] if self.count > 1 else [0]
        return [start, *steps, *self._columns.strides[x][1:]]

    def _is_aligned(self, x: View, lanes: int, is_ragged: bool) -> bool:
        """Tell whether its vectors start on multiples of their length, as far as 16 bytes."""
        unit = min(lanes, VECTOR_BYTES // x.dtype.itemsize) if isinstance(x, DenseTensor) else lanes
        own = self._phases(x)
        skews = self._phases(self._leader) if is_ragged else [0] * len(own)
        return all((a - b) % unit == 0 for a, b in zip(own, skews, strict=True))

    def suits(self, target: Target) -> bool:
        """Tell whether one launch is the quicker way, and can keep any sums in registers."""
        g, outputs = self.geometry, self._spreads[len(self._inputs) :]
        if Spread.COLUMN in outputs and not (g.is_resident and target.is_cuda):
            return False
        only_folds = max(self._formula.levels()) == 1 and Spread.ELEMENT not in outputs
        if self.count * self.length <= _SMALL and self.length <= _SMALL >> 4:
            return True
        if not target.is_cuda:
            return (
                self.count > 1
                and abs(self._columns.strides[self._leader][0] if self._leader else 1) <= 1
            )
        has_gathers = any(isinstance(x, Deferred) for x in self._inputs)  # whose indices rows share
        if only_folds and g.is_transposed and not has_gathers:
            return False
        is_enough = self.count * g.threads * g.cluster >= _ENOUGH_THREADS
        return is_enough or (g.is_resident and not only_folds)

    def beats_a_map(self) -> bool:
        """Tell whether a formula with no fold gains from what each of its long rows has alone."""
        g, inputs = self.geometry, zip(self._inputs, self._spreads, strict=False)
        has_own = any(views_of(x) and spread is Spread.ROW for x, spread in inputs)
        is_wide = g.lanes > 1 and not g.is_cpu and g.threads >= _MAP_THREADS
        return has_own and is_wide and self.count * g.threads * g.cluster >= _ENOUGH_THREADS

    def launch(self, dev_ctx: DeviceContext, name: str) -> None:
        g, target, outputs = self.geometry, dev_ctx.target, list(self._outputs)
        bands = sweepers = ceil_div(self.count, g.rows)
        sums = [k for k, x in enumerate(self._spreads[len(self._inputs) :]) if x is Spread.COLUMN]
        if sums:
            sweepers = geometry.sweepers(target, g, bands)
        planner = _RowPlanner(self, target, (bands + sweepers) * g.rows + self.length)
        partials = {k: self._partials(dev_ctx, sweepers * g.rows, outputs[k]) for k in sums}
        writers = [
            vectors.Operand(partials[k], *constants(None, None, partials[k].dtype, None))
            if k in sums
            else planner.operand(x, x.dtype)
            for k, x in enumerate(outputs)
        ]
        readers = tuple(map(planner.reader, self._inputs))
        job = RowJob._make(
            (
                *constants(g, self._formula, self._spreads),
                planner.space(),
                *planner.of_rows(),
                *planner.indices(self.count, bands, sweepers),
                readers,
                tuple(writers),
            )
        )
        shared, cost = (
            shared_bytes(g, self._formula),
            self.length * len(self._formula.steps) // 4 + 1,
        )
        grid = Grid(
            sweepers * g.cluster,
            g.threads * g.rows,
            shared,
            cost,
            g.cluster,
        )
        dev_ctx.launch(
            Launch(name, run_rows, (job,), UINT8, geometry.registers(g, bool(sums))), grid
        )
        for k, x in partials.items():
            accumulator = Accumulator.named("sum", (x.dtype,), (x.dtype,))
            total = outputs[k].view((1, *x.shape[1:]), (0, *outputs[k].strides[self._rank :]))
            source = FoldSource(None, [x], x.shape)
            reduce_elements(dev_ctx, source, [0], accumulator, [total], x.shape[0], "sum_rows")

    def _partials(self, dev_ctx: DeviceContext, count: int, total: DenseTensor) -> DenseTensor:
        """Allocate a row of sums for each thread's rows, with the columns in the loop's order."""
        strides, size = {}, 1
        for axis in self._order:
            strides[axis], size = size, size * self._shape[axis]
        memory = dev_ctx.empty(count * size, compute_dtype(total.dtype))
        return memory.view(
            (count, *self._shape[self._rank :]), (size, *(strides[k] for k in sorted(strides)))
        )


class _RowPlanner(Planner):
    """Plans the columns. Two operands share their positions only if their rows begin alike too."""

    def __init__(self, layout: RowLoop, target: Target, extent: int) -> None:
        self._layout, g = layout, layout.geometry
        variant = Variant(g.lanes, piece=g.is_cpu, fixes_steps=g.lanes > 1)
        super().__init__(
            target, layout._columns, variant, extent + g.threads * g.cluster * g.steps * g.lanes
        )

    def _key(self, view: View) -> tuple[Any, ...]:
        return self.axes.positions(view), self._layout._rows.positions(view)

    def _moved(self, view: Any, shift: int) -> Any:
        moved, rows = super()._moved(view, shift), self._layout._rows
        rows.strides[moved] = rows.strides[view]
        return moved

    def of_rows(self) -> tuple[Tree, ...]:
        """Return the starts, the axes and the skew of a `RowJob`."""
        rows, leader = self._layout._rows, self._layout._leader
        starts = tuple(self.placed(*x) for _, x in self._positions)
        skew: Any = Constant(None)
        if self._layout.geometry.is_ragged and leader is not None:
            skew = self.placed(self._layout._phases(leader)[0], *rows.positions(leader)[1:])
        return starts, self.divisors(rows.lengths), skew

    def operand(self, view: DenseTensor, wanted: Any) -> vectors.Operand:
        g, step = self._layout.geometry, self.axes.strides[view][0]
        access = Access.SPLAT if step == 0 else Access.GATHER
        if g.lanes > 1 and step == 1 and self._layout._is_aligned(view, g.lanes, g.is_ragged):
            access = Access.FORWARD
        return vectors.Operand(view, self.offsets(view), *constants(access, view.dtype, wanted))

    def _is_in_order(self, index: Index) -> bool:
        g = self._layout.geometry
        is_aligned = not g.is_ragged and self._layout._is_aligned(index, g.lanes, False)
        return g.lanes > 1 and self.axes.strides[index][0] == 1 and is_aligned
