"""`Lowering`: turn nodes into the formula and the inputs of one loop.

A node is lowered at some `Coordinates`. A view only changes those, so that it ends in the strides
of the arrays that are read. A fold is part of the formula if its result is the same along a row.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...compiler.body.entry import Entry
from ...compiler.launch import Tree, scalar_type
from ...core.context import DeviceContext
from ...core.dtypes import BFLOAT16, INT64
from ...core.tensor import Argument, DenseTensor, Shape, contiguous_strides
from ...funcs.formula import SHIFTED_SUM, Formula, FormulaStep, Read, Total
from ...funcs.operands import Cast, Condition, Deferred, Index, Windowed, views_of
from ...funcs.rows import geometry
from ...user import lazy
from ..functions import (
    COMPARISONS,
    Alone,
    Called,
    Convert,
    Gather,
    IndexTest,
    Literal,
    OrZero,
    Stop,
    ToBfloat16,
    Ufunc,
    Widen,
)
from ..graph import Node, is_one, name_of, rounded
from .forms import Form, NotLinear, Taken, combined, reach, reshaped

_MOST_VISITS = 9  # at which one node is computed, before it is stored instead
_MOST_INPUTS = 48
_MOST_FOLDS = 8  # of earlier passes, through which a chain of maps is computed again


class Spill(Exception):
    """Asks for some nodes to be stored by a pass of their own."""


class Coordinates(NamedTuple):
    forms: Sequence[Form]  # for each of a node's axes
    is_masked: bool = False  # they may lie beyond the node, where its value does not count

    def name(self) -> Hashable:
        return tuple(x.name() for x in self.forms)

    @property
    def terms(self) -> set[Hashable]:
        return {key for form in self.forms for key in form.terms}


Bounds = Sequence[tuple[Form, int]]  # each has to be in `range(limit)`


class Given(NamedTuple):
    """What the inputs of a loop are made from."""

    arrays: Mapping[Node, DenseTensor]  # of the stored nodes
    extras: Mapping[str, Sequence[int]]  # the addresses that each entry takes
    scalars: Any  # of the call
    inputs: list[Any]  # so far


class LoopInput(NamedTuple):
    """An input of the loop, before there is any memory."""

    stored: Node | None  # whose array it reads
    make: Callable[[Given], Tree]


Lowered = Generator[tuple[Node, Coordinates], int, int]  # asks for operands, and gives a step


class Lowering:
    def __init__(
        self,
        dev_ctx: DeviceContext,
        lengths: Shape,
        rank: int | None,
        stored: Mapping[Node, DenseTensor],
    ) -> None:
        """The first `rank` axes count the rows. With None, folds are only noted in `folds`."""
        self.lengths, self.rank, self._dev_ctx = lengths, rank, dev_ctx
        self._stored = stored
        self._roots: set[Node] = set()  # which no other pass could compute with less
        self._extents = dict(enumerate(lengths))
        self.sources: list[LoopInput] = []
        self.entries: dict[str, Entry] = {}
        self.folds: list[tuple[Node, Coordinates]] = []
        self.computed: Counter[Node] = Counter()
        self._steps: dict[FormulaStep, int] = {}
        self._indices: dict[int, int] = {}  # for a step that widens an index, the one that reads it
        self._known: dict[Hashable, int] = {}
        self.reads: set[Node] = set()
        self._folds_read: dict[Node, frozenset[Node]] = {}  # the stored ones that each node needs
        self._finished: set[Node] = set()  # the maps that could be stored
        self._windowed: set[Node] = set()  # the stored nodes that are read beyond their ends
        self._gathers: list[int] = []  # the steps that give their offsets

    def flat(self, axes: range) -> Form:
        """Return the row-major index among some of the loop's axes."""
        steps = contiguous_strides([self.lengths[k] for k in axes])
        return Form(
            0, {k: x for k, x in zip(axes, steps, strict=True) if not is_one(self.lengths[k])}
        )

    def unraveled(self, axes: range, shape: Shape) -> list[Form]:
        own = [Form(0, {} if is_one(self.lengths[k]) else {k: 1}) for k in axes]
        lengths = tuple(self.lengths[k] for k in axes)
        return own if lengths == shape else reshaped(own, lengths, shape, self._extents)

    def formula(self, results: Sequence[int]) -> Formula:
        return Formula(list(self._steps), results)

    def view(self, x: DenseTensor, forms: Sequence[Form]) -> DenseTensor:
        """View an array in the loop's shape."""
        index = self._index(combined(forms, x.strides))
        return x.view(self.lengths, index.strides, index.offset)

    # ---- Steps ----

    def _step(self, function: Any, *operands: int) -> int:
        return self._steps.setdefault(FormulaStep(function, operands), len(self._steps))

    def _read(self, key: Hashable, make: Callable[[Any], Tree], stored: Node | None = None) -> int:
        if key not in self._known:
            self._known[key] = self._step(Read(len(self.sources)))
            self.sources.append(LoopInput(stored, make))
            self.reads.update([stored] if stored else ())
        return self._known[key]

    def _index(self, form: Form) -> Index:
        return Index(tuple(form.terms.get(k, 0) for k in range(len(self.lengths))), form.offset)

    def _number(self, value: Any, dtype: np.dtype) -> int:
        parts = (value.real, value.imag) if dtype.kind == "c" else (value,)
        argument = Cast(Argument(scalar_type(dtype, False), parts), dtype)
        return self._read(("number", name_of(value), dtype), lambda _: argument)

    def _taken(self, form: Form) -> list[int]:
        """Compute the terms of a form that are not the loop's own."""
        each = ((x.step, n) for x, n in form.terms.items() if isinstance(x, Taken))
        return [self._step(Ufunc("multiply"), k, self._number(n, INT64)) for k, n in each]

    def _sum(self, steps: Sequence[int]) -> int:
        return functools.reduce(functools.partial(self._step, Ufunc("add")), steps)

    def value(self, form: Form, dtype: np.dtype = INT64) -> int:
        """Compute a form."""
        index, taken = self._index(form), self._taken(form)
        read = self._read(("index", name_of((index.strides, index.offset))), lambda _: index)
        self._indices[own := self._step(Widen(INT64 if taken else dtype), read)] = read
        return self._step(Convert(dtype), self._sum([*taken, own])) if taken else own

    def _is_inside(self, form: Form, limit: int) -> int:
        if form.is_taken:
            low = self._step(Ufunc("greater_equal"), at := self.value(form), self._number(0, INT64))
            high = self._step(Ufunc("less"), at, self._number(limit, INT64))
            return self._step(Ufunc("logical_and"), low, high)
        condition = Condition(self._index(form), limit)
        return self._read(("inside", form.name(), name_of(limit)), lambda _: condition)

    def _or_zero(self, bounds: Bounds, value: int) -> int:
        for each in bounds:
            value = self._step(OrZero(), self._is_inside(*each), value)
        return value

    def _unproved(self, forms: Sequence[Form], shape: Shape) -> Bounds:
        def is_inside(form: Form, limit: int) -> bool:
            low, high = reach(form, self._extents)
            return low >= 0 and high < limit

        return [x for x in zip(forms, shape, strict=True) if x[0].is_taken or not is_inside(*x)]

    def _load(self, node: Node, at: Coordinates, is_flat: bool = False) -> int:
        """Read a stored node, or with `is_flat` a contiguous one at its row-major index."""
        shape, strides = (
            ((node.size,), (1,)) if is_flat else (node.shape, self._stored[node].strides)
        )
        offset, bounds = (
            combined(at.forms, strides),
            at.is_masked and self._unproved(at.forms, shape),
        )
        is_gather = any(x.is_taken for x in at.forms)
        index = self._index(Form() if is_gather and bounds else offset)

        def source(given: Given) -> Cast:
            return Cast(
                given.arrays[node].view(self.lengths, index.strides, index.offset), node.dtype
            )

        if is_gather:
            steps = (
                (1,)
                if bounds
                else tuple(n for x, n in offset.terms.items() if isinstance(x, Taken))
            )
            key = node, name_of((index.strides, index.offset, steps))
            load = self._read(key, lambda given: Deferred(source(given), steps), node)
            terms = (
                [self.value(offset)] if bounds else self._taken(offset) or [self._number(0, INT64)]
            )
            self._gathers.append(further := self._or_zero(bounds or (), self._sum(terms)))
            return self._step(Gather(), load, further)
        conditions = tuple(Condition(self._index(form), limit) for form, limit in bounds or ())
        self._windowed.update([node] * bool(conditions))

        def make(given: Given) -> Tree:
            if node not in self._windowed:
                return source(given)
            return Windowed(source(given), conditions, given.arrays[node])

        return self._read((node, at.name()), make, node)

    def moving(self, steps: Sequence[int] | None = None) -> set[int]:
        """Return the loop's axes along which some steps change, by default the gathers' offsets."""
        formula = self.formula(self._gathers if steps is None else steps).pruned()
        inputs = self.layouts()
        reads = (x.function for x in formula.steps if isinstance(x.function, Read))
        views = [view for x in reads for view in views_of(inputs[x.place])]
        lengths = enumerate(self.lengths)
        return {k for k, n in lengths if not is_one(n) and any(x.strides[k] != 0 for x in views)}

    def result(self, node: Node, at: Coordinates, dtype: np.dtype) -> tuple[int, bool]:
        """Return the step for an output of some dtype, and whether that gives the output's bits."""
        self._roots.add(node)
        if (
            node.kind == "apply"
            and node.detail == Convert(dtype)
            and node.dtype.kind == node.operands[0].dtype.kind
            and node not in self._stored
        ):
            node = node.operands[0]  # since a store rounds too
        step = self.lower(node, at)
        is_bits = dtype == BFLOAT16 and node.dtype.kind == "f"
        return self._step(ToBfloat16(), step) if is_bits else step, is_bits

    # ---- Nodes ----

    def lower(self, node: Node, at: Coordinates, is_root: bool = False) -> int:
        """Return the step that gives a node. A root is computed even though it is stored."""
        self._roots.add(node)
        stack, step = [(self._lowered(node, at) if is_root else self._visit(node, at))], None
        while stack:  # a deep graph would overflow Python's own
            try:
                stack.append(self._visit(*stack[-1].send(step)))  # type: ignore[arg-type]
                step = None
            except StopIteration as end:
                stack.pop()
                step = end.value
        return step  # type: ignore[return-value]

    def _visit(self, node: Node, at: Coordinates) -> Lowered:
        if node in self._stored:
            self._folds_read[node] = frozenset([node] * (node.kind == "fold"))
            return self._load(node, at)
        if (key := (node.number, at.name())) not in self._known:
            self._known[key] = yield from self._lowered(node, at)
            below = (self._folds_read.get(x, ()) for x in node.operands)
            folds = self._folds_read[node] = frozenset[Node]().union(*below)
            if node not in self._roots and node.kind == "apply" and node.operands:
                if len(self.sources) > _MOST_INPUTS or len(folds) > _MOST_FOLDS:
                    raise Spill(node)
                if self.computed[node] > _MOST_VISITS:
                    raise Spill(self._highest_above(node))
                self._finished.add(node)
        return self._known[key]

    def _highest_above(self, node: Node) -> Node:
        """Return the last node that needs this one, and that was finished within the limits."""
        above = {node}
        for x in sorted(self.computed, key=lambda x: x.number):
            above.update([x] * (not above.isdisjoint(x.operands)))
        return max(above & self._finished, key=lambda x: x.number, default=node)

    def _lowered(self, node: Node, at: Coordinates) -> Lowered:
        self.computed[node] += 1
        return (yield from getattr(self, f"_of_{node.kind}")(node, at))

    def _operands(
        self, node: Node, at: Coordinates
    ) -> Generator[tuple[Node, Coordinates], int, list[int]]:
        steps = []
        for x in node.operands:
            steps.append((yield x, at))
        return steps

    def _of_number(self, node: Node, at: Coordinates) -> Lowered:
        yield from ()
        return self._number(rounded(node.detail, node.dtype), node.dtype)

    def _of_index(self, node: Node, at: Coordinates) -> Lowered:
        yield from ()
        return self.value(combined(at.forms, *node.detail), node.dtype)

    def _of_random(self, node: Node, at: Coordinates) -> Lowered:
        kind, seed, offset, *index = node.detail
        position = combined(at.forms, *index)
        if position.is_taken or (at.is_masked and node.operands):
            raise Spill(node)
        words = [list(self._steps)[k].function.place for k in (yield from self._operands(node, at))]

        def make(given: Given) -> Tree:
            state = (
                given.scalars[seed],
                given.scalars[offset],
                *(given.inputs[k].source for k in words),
            )
            return lazy.operand(kind, node.dtype, self._index(position), state)

        return self._read((node, position.name()), make)

    def _of_apply(self, node: Node, at: Coordinates) -> Lowered:
        steps = yield from self._operands(node, at)
        if getattr(node.detail, "name", "") in COMPARISONS and {x.dtype for x in node.operands} == {
            INT64
        }:
            for k in (k for k in range(2) if steps[k] in self._indices):
                return self._step(
                    IndexTest(node.detail.name, k), self._indices[steps[k]], steps[1 - k]
                )
        return self._step(node.detail, *steps)

    def _of_call(self, node: Node, at: Coordinates) -> Lowered:
        if node.detail.is_on_host and not self._dev_ctx.has_host_arrays:
            return self._step(Alone(), (yield node.operands[0], at))
        entry = node.detail.entry(self._dev_ctx.target)
        entry = self.entries.setdefault(entry.content_key, entry)
        if at.is_masked and entry.summary.can_raise:  # on a value that does not count
            raise Spill(*(x for x in self.computed if node in x.operands))
        steps = yield from self._operands(node, at)
        extras = (
            self._read((entry.content_key, k), functools.partial(_extra, entry.content_key, k))
            for k in range(entry.extras)
        )
        return self._step(Called(entry), *steps, *extras)

    def _of_fold(self, node: Node, at: Coordinates) -> Lowered:
        (monoid, axes, _, _), x = node.detail, node.operands[0]
        used = at.terms
        if any(isinstance(key, Taken) for key in used):
            raise Spill(node)
        self.folds.append((node, at))
        if self.rank is None:
            return self._step(Literal(0, node.dtype))
        columns, lengths = range(self.rank, len(self.lengths)), tuple(x.shape[k] for k in axes)
        rows = {k for k in range(self.rank) if not is_one(self.lengths[k])}
        if used != rows or math.prod(lengths) != math.prod(self.lengths[self.rank :]):
            raise Spill(node)
        try:
            own = dict(zip(axes, self.unraveled(columns, lengths), strict=True))
        except NotLinear:
            raise Spill(node) from None
        at = at._replace(forms=[own.get(k, form) for k, form in enumerate(at.forms)])
        is_long = geometry.is_long(self._dev_ctx.target, math.prod(lengths))
        if is_long and (shifted := _shifted(node)) and shifted[1] not in self._stored:
            pair = (yield shifted[0], at), (yield shifted[1].operands[0], at)
            return self._step(Total(SHIFTED_SUM, x.dtype), *pair)
        step = yield x, at
        dtype = INT64 if x.dtype.kind in "iu" and x.dtype.itemsize < 8 else x.dtype
        position = [self.value(self.flat(columns))] if monoid.startswith("arg") else []
        total = self._step(Total(monoid, dtype), self._step(Convert(dtype), step), *position)
        return self._step(Convert(node.dtype), total)

    def _of_arrange(self, node: Node, at: Coordinates) -> Lowered:
        (axes, flipped), [x] = node.detail, node.operands
        own = {
            k: combined([form], [-1], n - 1) if j in flipped else form
            for j, (k, form, n) in enumerate(zip(axes, at.forms, node.shape, strict=True))
        }
        return (yield x, at._replace(forms=[own.get(k, Form()) for k in range(x.ndim)]))

    def _of_reshape(self, node: Node, at: Coordinates) -> Lowered:
        [x] = node.operands
        if x in self._stored and _is_contiguous(x.shape, self._stored[x].strides):
            flat = combined(at.forms, contiguous_strides(node.shape))
            return self._load(x, at._replace(forms=[flat]), True)
        try:
            forms = reshaped(at.forms, node.shape, x.shape, self._extents)
        except NotLinear:
            raise Spill(node if x in self._stored else x) from None
        return (yield x, at._replace(forms=forms))

    def _of_window(self, node: Node, at: Coordinates) -> Lowered:
        (axis, start), [x], forms = node.detail, node.operands, list(at.forms)
        forms[axis] = moved = combined([forms[axis]], [1], start)
        if start >= 0 and start + node.shape[axis] <= x.shape[axis]:
            return (yield x, at._replace(forms=forms))
        if not moved.is_taken:
            low, high = reach(moved, self._extents)
            if high < 0 or low >= x.shape[axis]:
                return self._step(Literal(0, node.dtype))
        bounds = self._unproved([moved], (x.shape[axis],))
        step = yield x, Coordinates(forms, at.is_masked or bool(bounds))
        return self._or_zero(bounds, step)

    def _of_take(self, node: Node, at: Coordinates) -> Lowered:
        (x, *indices), forms = node.operands, []
        for k in node.detail:
            forms.append(
                Form(0, {Taken((yield indices.pop(0), at)): 1}) if k is None else at.forms[k]
            )
        return (yield x, at._replace(forms=forms))

    def layouts(self) -> list[Tree]:
        """Return the inputs as they are before there is any memory."""
        return self.inputs(Given(self._stored, {}, range(1 << 16), []))

    def inputs(self, given: Given) -> list[Tree]:
        given = given._replace(inputs=[])
        for source in self.sources:
            given.inputs.append(source.make(given))
        return given.inputs


def _shifted(total: Node) -> tuple[Node, Node] | None:
    """Return `a` and the maximum, for a sum of `exp(a - max(b))` where `a` is `b` or -inf."""
    [x] = total.operands
    if total.detail.monoid != "sum" or x.detail != Ufunc("exp"):
        return None
    if x.operands[0].detail != Ufunc("subtract") or x.operands[0].operands[1].kind != "arrange":
        return None
    a, spread = x.operands[0].operands
    top = spread.operands[0]
    top = top.operands[0] if isinstance(top.detail, Stop) else top
    if top.kind != "fold" or top.detail != total.detail._replace(monoid="max"):
        return None
    is_in_line = (
        all(k in (None, j) for j, k in enumerate(spread.detail[0])) and not spread.detail[1]
    )
    choices = a.operands[1:] if a.detail == Ufunc("where") and a is not top.operands[0] else [a]
    lowest = Literal(-math.inf, a.dtype)
    is_below = all(
        y is top.operands[0] or (y.kind == "arrange" and y.operands[0].detail == lowest)
        for y in choices
    )
    return (a, top) if is_in_line and is_below and top.operands[0].shape == a.shape else None


def _extra(key: str, place: int, given: Given) -> int:
    return given.extras[key][place] if given.extras else 0


def _is_contiguous(shape: Shape, strides: Shape) -> bool:
    each = zip(shape, strides, contiguous_strides(shape), strict=True)
    return all(is_one(n) or got == want for n, got, want in each)
