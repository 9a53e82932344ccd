"""A pass is one loop: a map, a loop over rows, a reduction, a scan or a scatter."""

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...core.context import DeviceContext
from ...core.tensor import DenseTensor, Shape, contiguous_strides
from ...funcs.fold.folding import FoldSource
from ...funcs.fold.monoids import NAMED, Accumulator
from ...funcs.fold.reduce import reduce_elements
from ...funcs.fold.scan import scan_elements
from ...funcs.formula import Total
from ...funcs.mapping import map_elements
from ...funcs.operands import Index, views_of
from ...funcs.rows.kernel import Spread
from ...funcs.rows.launch import RowLoop
from ...funcs.scatter.sums import scatter_elements
from ...user.version import launching
from ..graph import Node, is_one
from .forms import Form, Split, Taken, combined
from .lowering import Coordinates, Given, Lowering, Spill

Arrays = Mapping[Node, DenseTensor]
_SHARING_LANES = 8, 4, 2


class Output(NamedTuple):
    """A node that is written to memory. Its array is either a call's result or else its own."""

    node: Node
    place: int | None = None  # among the call's results
    array: Any = None  # that result, in the node's shape
    reshaped: Node | None = None  # the stored node whose array this fills, if it is another

    @property
    def stored(self) -> Node:
        return self.reshaped or self.node

    @property
    def is_own(self) -> bool:
        """Whether it fills the array of its own node."""
        return self.place is None and self.reshaped is None


class Placed(NamedTuple):
    """How a result lies in a loop. Each of its axes is one or more factors, as in a reshape."""

    result: Output
    factors: Sequence[Shape]
    are_columns: Sequence[bool]  # for each factor
    length: int = 1  # of a row
    spread: Spread = Spread.ELEMENT

    @classmethod
    def along(cls, result: Output, shape: Shape, columns: Sequence[int]) -> "Placed":
        are_columns = [k in columns for k in range(len(shape))]
        return cls(result, [(n,) for n in shape], are_columns, math.prod(shape[k] for k in columns))

    def lengths(self, are_columns: bool) -> Shape:
        pairs = zip(itertools.chain(*self.factors), self.are_columns, strict=True)
        return tuple(n for n, is_column in pairs if is_column == are_columns)

    def pattern(self) -> list[bool]:
        """Tell in which order rows and columns come."""
        pairs = zip(itertools.chain(*self.factors), self.are_columns, strict=True)
        return [x for x, _ in itertools.groupby(flag for n, flag in pairs if not is_one(n))]

    def forms(self, lowering: Lowering, rank: int) -> list[Form]:
        """Return the coordinates along the result's own axes."""
        rows = iter(lowering.unraveled(range(rank), self.lengths(False)))
        columns = iter(
            lowering.unraveled(range(rank, len(lowering.lengths)), self.lengths(True))
            if any(self.are_columns)
            else ()
        )
        each = (next(columns if is_column else rows) for is_column in self.are_columns)
        return [
            combined([next(each) for _ in own], contiguous_strides(own)) for own in self.factors
        ]


def lowered(
    dev_ctx: DeviceContext, lengths: Shape, rank: int | None, stored: Arrays, lower: Any
) -> tuple[Lowering, Any]:
    """Return `lower(lowering)`, for a loop whose axes are split as far as that needs."""
    while True:
        lowering = Lowering(dev_ctx, lengths, rank, stored)
        try:
            return lowering, lower(lowering)
        except Split as split:
            axis, inner = split.args
            lengths = (*lengths[:axis], lengths[axis] // inner, inner, *lengths[axis + 1 :])
            rank = rank and rank + (axis < rank)


class GraphPass:
    """It is made from arrays that have layouts but no memory, and is launched on the real ones."""

    lowering: Lowering
    results: Sequence[Output]

    def accesses(self) -> Counter[Node]:
        """Count the ways in which each stored node is read."""
        return Counter(x.stored for x in self.lowering.sources if x.stored)

    def reads(self) -> set[Node]:
        return self.lowering.reads

    def launch(
        self,
        dev_ctx: DeviceContext,
        arrays: Arrays,
        scalars: Any,
        outputs: Sequence[DenseTensor],
        name: str,
    ) -> None:
        with contextlib.ExitStack() as stack:
            entries = self.lowering.entries.items()
            extras = {key: stack.enter_context(launching(dev_ctx, x)) for key, x in entries}
            self._launch(
                dev_ctx, self.lowering.inputs(Given(arrays, extras, scalars, [])), outputs, name
            )

    def _launch(
        self, dev_ctx: DeviceContext, inputs: Any, outputs: Sequence[DenseTensor], name: str
    ) -> None:
        raise NotImplementedError

    def loop(self) -> str:
        """Describe the loop."""
        raise NotImplementedError


class Sweep(GraphPass):
    """A map, or with folds a loop over rows."""

    def __init__(self, dev_ctx: DeviceContext, parts: Sequence[Placed], stored: Arrays) -> None:
        first = next((x for x in parts if x.spread is not Spread.ROW), parts[0])
        rows, columns = first.lengths(False), first.lengths(True) or (first.length,)
        self.parts, self.results, self._target = parts, [x.result for x in parts], dev_ctx.target
        own = {
            x.result.stored
            for x in parts
            if x.result.place is None and x.spread is not Spread.COLUMN
        }
        stored = {node: array for node, array in stored.items() if node not in own}
        self.lowering, self._lowered = lowered(
            dev_ctx, (*rows, *columns), len(rows), stored, self._lower
        )
        self.formula = self.lowering.formula([step for step, _, _ in self._lowered])
        self.is_map = all(x.spread is Spread.ELEMENT for x in parts) and not self.lowering.folds
        lengths, self._rank = self.lowering.lengths, self.lowering.rank or 0
        if self.is_map:
            self._rank = max((k for k, n in enumerate(lengths) if not is_one(n)), default=0)
        inputs = self.lowering.layouts()
        self.layout: RowLoop | None = self._layout(inputs, [x.array for x in self.results])
        if self.is_map and (self._across is not None or not self.layout.beats_a_map()):
            self.layout = None

    def _lower(self, lowering: Lowering) -> list[tuple[int, bool, list[Form]]]:
        found = []
        for part in self.parts:
            (node, _, array, _), forms = part.result, part.forms(lowering, lowering.rank or 0)
            if part.spread is Spread.COLUMN:
                own = [Form() if k in node.detail.axes else x for k, x in enumerate(forms)]
                found.append((lowering.lower(node.operands[0], Coordinates(forms)), False, own))
            else:
                found.append((*lowering.result(node, Coordinates(forms), array.dtype), forms))
        self._across = None if lowering.folds else self._shared_axis(lowering, found[0][2])
        return found

    def _shared_axis(self, lowering: Lowering, forms: Sequence[Form]) -> int | None:
        """Find a short axis along which gathers keep their indices, if the result's rows are none.

        One thread then takes the whole of that axis, and computes the indices once.
        """
        moving, lengths = lowering.moving(), lowering.lengths
        if not moving or any(x.spread is not Spread.ELEMENT for x in self.parts):
            return None
        strides = lowering.view(self.results[0].array, forms).strides
        axes = sorted(
            (k for k, n in enumerate(lengths) if not is_one(n)), key=lambda k: abs(strides[k])
        )
        for k in (k for k in axes if k not in moving and axes[0] in moving and lengths[k] % 2 == 0):
            lanes = next(n for n in _SHARING_LANES if lengths[k] % n == 0)
            if lengths[k] == lanes:
                return k
            raise Split(k, lanes)
        return None

    def _views(self, outputs: Sequence[DenseTensor]) -> list[DenseTensor]:
        each = zip(outputs, self._lowered, strict=True)
        return [
            self.lowering.view(x.as_bits() if is_bits else x, forms)
            for x, (_, is_bits, forms) in each
        ]

    def _layout(self, inputs: Any, outputs: Sequence[DenseTensor]) -> RowLoop:
        shape, rank, spreads = self.lowering.lengths, self._rank, [x.spread for x in self.parts]
        return RowLoop(
            self._target, self.formula, shape, rank, inputs, self._views(outputs), spreads
        )

    def suits(self) -> bool:
        return self.is_map or not self.layout or self.layout.suits(self._target)

    def _launch(
        self, dev_ctx: DeviceContext, inputs: Any, outputs: Sequence[DenseTensor], name: str
    ) -> None:
        if self.layout is None:
            map_elements(
                dev_ctx, self.formula, inputs, self._views(outputs), name=name, across=self._across
            )
        else:
            self._layout(inputs, outputs).launch(dev_ctx, name)

    def loop(self) -> str:
        if self.layout is None:
            return f"a map of {math.prod(self.lowering.lengths):,} elements"
        g, totals = self.layout.geometry, [x.function for x in self.formula.steps]
        folds = ", ".join(x.monoid for x in totals if isinstance(x, Total)) or "no fold"
        team = f"{g.threads} thread{'s' * (g.threads > 1)}" + f" in each of {g.cluster} blocks" * (
            g.cluster > 1
        )
        how = "held by" if g.is_resident else "read for each level by"
        sums = sum(x.spread is Spread.COLUMN for x in self.parts)
        across = f", and {sums} sum{'s' * (sums > 1)} across them" * bool(sums)
        rows = f"{self.layout.count:,} rows of {self.layout.length:,}"
        return f"{rows} ({folds}), each {how} {team}{across}"


class Folds(GraphPass):
    """Folds of one shape and one monoid, whose operands have no fold of their own."""

    def __init__(self, dev_ctx: DeviceContext, results: Sequence[Output], stored: Arrays) -> None:
        self.results, first = results, results[0].node
        self._folding, self._shape = first.detail, first.operands[0].shape
        is_named = isinstance(first.detail.monoid, str)
        self._operands = [x.node.operands[0] for x in results] if is_named else first.operands
        self.lowering, steps = lowered(dev_ctx, self._shape, None, stored, self._lower)
        self.formula = self.lowering.formula(steps)

    def _lower(self, lowering: Lowering) -> list[int]:
        self._forms = lowering.unraveled(range(len(lowering.lengths)), self._shape)
        return [lowering.lower(x, Coordinates(self._forms)) for x in self._operands]

    @property
    def axes(self) -> list[int]:
        """The loop's axes that are folded. One of length 1 stands for any other."""
        found: Any = (k for axis in self._folding.axes for k in self._forms[axis].terms)
        return sorted(found) or [k for k, n in enumerate(self.lowering.lengths) if is_one(n)][:1]

    def _launch(
        self, dev_ctx: DeviceContext, inputs: Any, outputs: Sequence[DenseTensor], name: str
    ) -> None:
        (monoid, folded, scan, _), lengths, axes = self._folding, self.lowering.lengths, self.axes
        if not any(map(views_of, inputs)):  # the loops find their axes from some input
            inputs = [*inputs, Index(contiguous_strides(lengths))]
        source, count = (
            FoldSource(self.formula, inputs, lengths),
            math.prod(lengths[k] for k in axes),
        )
        with contextlib.ExitStack() as stack:
            if isinstance(monoid, str):
                states = sum((NAMED[monoid].states(x.dtype) for x in self._operands), ())
                accumulator = Accumulator.named(
                    monoid, states, tuple(x.node.dtype for x in self.results)
                )
            else:
                version, dtypes = monoid
                accumulator = stack.enter_context(version.accumulator(dev_ctx, dtypes))
                own = {x.node.detail.which: y for x, y in zip(self.results, outputs, strict=True)}
                outputs = [
                    own.get(k) or dev_ctx.empty(outputs[0].shape, x)
                    for k, x in enumerate(dtypes.results)
                ]
            forms = [Form() if k in folded and not scan else x for k, x in enumerate(self._forms)]
            views = [self.lowering.view(x, forms) for x in outputs]
            if scan:
                if scan[0]:
                    source, views = source.flipped(axes), [x.flipped(axes) for x in views]
                return scan_elements(dev_ctx, source, axes, accumulator, views, scan[1], True, name)
            kept = [1 if k in axes else n for k, n in enumerate(lengths)]
            if str(monoid).startswith("arg"):
                steps = dict(zip(axes, contiguous_strides([lengths[k] for k in axes]), strict=True))
                source = source._replace(
                    position=Index(tuple(steps.get(k, 0) for k in range(len(kept))))
                )
            reduce_elements(
                dev_ctx,
                source,
                axes,
                accumulator,
                [x.view(kept, x.strides) for x in views],
                count,
                name,
            )

    def loop(self) -> str:
        monoid, axes, scan, _ = self._folding
        name = monoid if isinstance(monoid, str) else monoid[0].name
        kind = "scan" if scan else "reduction"
        return f"a {kind} ({name}) of {list(self._shape)} along {list(axes)}"


class Scatter(GraphPass):
    """Sums of terms at the places that some indices give."""

    def __init__(self, dev_ctx: DeviceContext, result: Output, stored: Arrays) -> None:
        self.results, self._node = [result], result.node
        shape = self._node.operands[0].shape
        self.lowering, steps = lowered(dev_ctx, shape, None, stored, self._lower)
        if self.lowering.folds:
            raise Spill(*{fold for fold, _ in self.lowering.folds})
        self._terms, self._keys = (self.lowering.formula([k]).pruned() for k in steps)

    def _lower(self, lowering: Lowering) -> tuple[int, int]:
        """Return the steps of a term and of its key, which counts the places that have sums."""
        node, lengths = self._node, lowering.lengths
        self._forms = lowering.unraveled(range(len(lengths)), node.operands[0].shape)
        term, *indices = (lowering.lower(x, Coordinates(self._forms)) for x in node.operands)
        kept = [k for j in node.detail if j is not None for k in self._forms[j].terms]
        moving, digits = lowering.moving(indices), iter(indices)
        self._shared: Any = [k for k in kept if k not in moving]
        self._places: list[tuple[int, Any]] = []  # the result's axis for each digit, and its term
        for k, j in enumerate(node.detail):
            own = [Taken(next(digits))] if j is None else sorted(self._forms[j].terms)  # type: ignore[type-var]
            self._places += [(k, key) for key in own if key not in self._shared]
        self._counts = [
            node.shape[k] if isinstance(x, Taken) else lengths[x] for k, x in self._places
        ]
        digit_forms = [Form(0, {key: 1}) for _, key in self._places]
        return term, lowering.value(combined(digit_forms, contiguous_strides(self._counts)))

    def _launch(
        self, dev_ctx: DeviceContext, inputs: Any, outputs: Sequence[DenseTensor], name: str
    ) -> None:
        [out], lengths = outputs, self.lowering.lengths
        own = self.lowering.view(
            out, [Form() if j is None else self._forms[j] for j in self._node.detail]
        )
        steps = [
            out.strides[k] if isinstance(x, Taken) else own.strides[x] for k, x in self._places
        ]
        view = own.view(
            [*self._counts, *(lengths[k] for k in self._shared)],
            [*steps, *(own.strides[k] for k in self._shared)],
        )
        formulas, dtype = (self._terms, self._keys), self._node.dtype
        scatter_elements(dev_ctx, *formulas, inputs, lengths, self._shared, dtype, view, name)

    def loop(self) -> str:
        lengths = self.lowering.lengths
        each = math.prod(lengths[k] for k in self._shared)
        count = math.prod(lengths) // each
        return f"a sort of {count:,} indices, and sums of {each:,} term{'s' * (each > 1)} for each"
