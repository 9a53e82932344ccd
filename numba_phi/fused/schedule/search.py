"""`Schedule`: share a graph out among few passes.

A node is computed wherever it is used, until a pass asks for it to be stored. It is then the result
of an earlier pass, and the search starts again. Results that have the same rows share a pass.
"""

import functools
import graphlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...core.context import DeviceContext
from ...core.tensor import DenseTensor, contiguous_strides
from ...funcs.rows.kernel import Spread
from ...user.version import constant_on
from ..graph import Node, ancestors, is_one
from .forms import NotLinear
from .lowering import Coordinates, Lowering, Spill
from .passes import Folds, GraphPass, Output, Placed, Scatter, Sweep, lowered

_MOST_JOINED = 16  # results in one pass
_MOST_TRIED = 4  # passes that a result may join: those with which it shares most
_LONG = 100  # functions of scalars
_LARGE = 1 << 20  # elements, from which another launch costs less than repeated arithmetic
_LARGE_ON_CPU = 1 << 14
_HEAVY = 6  # functions of scalars


def _layout_of(node: Node, dtype: Any = None) -> DenseTensor:
    return DenseTensor(node.shape, dtype or node.dtype, contiguous_strides(node.shape))


def _peeled(node: Node, array: DenseTensor) -> tuple[Node, DenseTensor]:
    """Move the views that end a result over to its array."""
    while True:
        if node.kind == "reshape" and array.is_contiguous():
            array = array.reshaped(node.operands[0].shape)
        elif node.kind == "arrange" and all(
            k is not None or is_one(n) for k, n in zip(node.detail[0], node.shape, strict=True)
        ):
            (axes, flipped), shape = node.detail, node.operands[0].shape
            strides = dict(zip(axes, (array := array.flipped(flipped)).strides, strict=True))
            array = array.view(shape, [strides.get(k, 0) for k in range(len(shape))])
        else:
            return node, array
        node = node.operands[0]


def _has_own_loop(node: Node) -> bool:
    """Tell whether a node is one that no loop over rows computes."""
    if node.kind != "fold":
        return node.kind == "scatter"
    (monoid, _, scan, _), x = node.detail, node.operands[0]
    return bool(scan or not isinstance(monoid, str) or x.dtype.kind == "c" or x.size == 0)


def _is_between(first: GraphPass, then: GraphPass) -> bool:
    """Tell whether a pass can never share a loop with a later one."""
    if isinstance(first, Sweep) and isinstance(then, Sweep) and not (first.is_map or then.is_map):
        a, b = (
            {(x.operands[0].ndim, x.detail.axes) for x, _ in y.lowering.folds}
            for y in (first, then)
        )
        is_across = a.isdisjoint(b) and {rank for rank, _ in a} == {rank for rank, _ in b}
        return is_across or first.parts[0].length != then.parts[0].length
    return not isinstance(first, Sweep)


def _shared(a: GraphPass, b: GraphPass) -> int:
    """Count the nodes that two passes both read or compute."""
    return len(a.reads() & b.reads()) + len(a.lowering.computed.keys() & b.lowering.computed.keys())


def _makers(passes: Sequence[GraphPass]) -> dict[Node, GraphPass]:
    return {x.stored: each for each in passes for x in each.results if x.place is None}


def _needs_itself(joined: GraphPass, makers: Mapping[Node, GraphPass]) -> bool:
    """Tell whether a pass reads one of its own results, if only through other passes."""
    own, seen, pending = _makers([joined]).keys(), set[GraphPass](), [joined]
    while pending:
        if not own.isdisjoint(reads := pending.pop().reads()):
            return True
        pending += (found := {makers[x] for x in reads if x in makers} - seen)
        seen |= found
    return False


def _ordered(passes: Sequence[GraphPass]) -> list[GraphPass]:
    """Put each pass after those whose results it reads."""
    makers = _makers(passes)
    before = {
        each: [makers[x] for x in sorted(each.reads(), key=lambda x: x.number) if x in makers]
        for each in passes
    }
    return list(graphlib.TopologicalSorter(before).static_order())


def _as_sum_across_rows(result: Output) -> Placed | None:
    node = result.node
    is_sum = node.kind == "fold" and node.detail[::2] == ("sum", None) and node.dtype.kind == "f"
    if not (is_sum and result.is_own):
        return None
    kept = [k for k in range(node.ndim) if k not in node.detail.axes]
    return Placed.along(result, node.operands[0].shape, kept)._replace(spread=Spread.COLUMN)


class Schedule:
    def __init__(
        self,
        dev_ctx: DeviceContext,
        results: Sequence[Node],
        inputs: Sequence[DenseTensor],
        outputs: Sequence[DenseTensor],
        scalars: Any,
    ) -> None:
        self._dev_ctx, self._scalars, nodes = dev_ctx, scalars, ancestors(results)
        self._stored = {x: inputs[x.detail] for x in nodes if x.kind == "input"}
        self._stored |= {
            x: _layout_of(x, x.detail.values.dtype) for x in nodes if x.kind == "table"
        }
        peeled = itertools.starmap(_peeled, zip(results, outputs, strict=True))
        self._results = [Output(x, k, array) for k, (x, array) in enumerate(peeled) if x.size != 0]
        self._made: dict[tuple[Node, int | None], GraphPass] = {}  # the pass of each result alone
        self._apart: set[Node] = set()  # the folds that no loop over rows suits
        own = (x for x in nodes if (x.size == 0 and x.kind != "call") or _has_own_loop(x))
        self._spill([x for x in own if x not in self._stored])
        self._cut_chains(nodes)
        self.passes = self._retried(lambda: _ordered(self._grouped()))

    def _retried(self, search: Callable[[], Any]) -> Any:
        while True:
            try:
                return search()
            except Spill as spill:
                self._spill(spill.args)

    def _cut_chains(self, nodes: Sequence[Node]) -> None:
        """Cut each long chain from its start on, so that no search has to go down all of it."""
        depths, limit = dict[Node, int](), _LONG
        for x in nodes:
            depths[x] = max((depths[y] for y in x.operands if y not in self._stored), default=0)
            if x.kind == "apply" and x.operands and x.size != 0:
                depths[x] += 1
                if depths[x] > limit:
                    count = len(self._stored)
                    self._retried(functools.partial(self._cut_below, x))
                    depths[x], limit = 0, _LONG if len(self._stored) > count else 2 * limit

    def _cut_below(self, node: Node) -> None:
        if node not in self._stored:
            Sweep(self._dev_ctx, [self._part(Output(node, 0, _layout_of(node)))], self._stored)

    def _spill(self, nodes: Sequence[Node]) -> None:
        for key in [
            k for k, own in self._made.items() if any(x in own.lowering.computed for x in nodes)
        ]:
            del self._made[key]
        for x in nodes:
            assert x not in self._apart
            self._apart.update([x] * (x in self._stored))
            self._stored.setdefault(x, _layout_of(x))

    # ---- A pass for one result ----

    def _probe(self, node: Node, is_root: bool) -> tuple[Lowering, list[tuple[int, ...]]]:
        """Lower a node as far as its folds, and give the loop's axes in each of its own."""

        def lower(lowering: Lowering) -> list[Any]:
            forms = lowering.unraveled(range(len(lowering.lengths)), node.shape)
            lowering.lower(node, Coordinates(forms), is_root)
            return [tuple(sorted(x.terms)) for x in forms]  # type: ignore[type-var]

        return lowered(self._dev_ctx, node.shape, None, self._stored, lower)

    def _part(self, result: Output) -> Placed:
        """Take the rows of the largest fold that a result can keep on the chip."""
        lowering, axes = self._probe(result.node, result.is_own)
        factors = [tuple(lowering.lengths[k] for k in own) for own in axes]
        order, fitting = [k for own in axes for k in own], []
        for fold, at in lowering.folds:
            used = at.terms
            length = math.prod(fold.operands[0].shape[k] for k in fold.detail.axes)
            own = math.prod(lowering.lengths[k] for k in order if k not in used)
            if not (is_one(own) or own == length):
                raise Spill(fold)
            spread = Spread.ROW if is_one(own) else Spread.ELEMENT
            fitting.append(Placed(result, factors, [k not in used for k in order], length, spread))
        self._spill_repeated(lowering, bool(fitting))
        plain = Placed(result, factors, [False] * len(order))
        return max(fitting, key=lambda x: x.spread is Spread.ELEMENT, default=plain)

    def _spill_repeated(self, lowering: Lowering, has_rows: bool) -> None:
        """Store a small node that is long to compute, and that a large map broadcasts."""
        size, is_cuda = math.prod(lowering.lengths), self._dev_ctx.target.is_cuda
        if has_rows or size < (_LARGE if is_cuda else _LARGE_ON_CPU):
            return
        if is_cuda and lowering.moving():  # whose lanes share such a node
            return
        for x in (y.operands[0] for y in lowering.computed if y.kind == "arrange"):
            if x.kind == "apply" and x not in self._stored and 16 * x.size <= size:
                own = [y for y in ancestors([x]) if y in lowering.computed and y.operands]
                if sum(_HEAVY if y.kind == "call" else y.kind == "apply" for y in own) >= _HEAVY:
                    raise Spill(x)

    def _alone(self, result: Output) -> GraphPass:
        if result.node.kind == "scatter" and result.is_own:
            return Scatter(self._dev_ctx, result, self._stored)
        if result.is_own and (result.node in self._apart or _has_own_loop(result.node)):
            found = Folds(self._dev_ctx, [result], self._stored)
            if found.lowering.folds:
                raise Spill(*{fold for fold, _ in found.lowering.folds})
            return found
        return Sweep(self._dev_ctx, [self._part(result)], self._stored)

    # ---- Passes for several ----

    def _parts_beside(self, loop: Sweep, guest: GraphPass) -> Iterator[Placed]:
        """Yield the ways in which a result could lie in another's loop."""
        [result], host = (
            guest.results,
            next((x for x in loop.parts if x.spread is Spread.ELEMENT), loop.parts[0]),
        )
        node, count = result.node, math.prod(host.lengths(False))
        if isinstance(guest, Sweep):
            [own] = guest.parts
            is_alike = Spread.ROW in (own.spread, host.spread) or own.pattern() == host.pattern()
            if is_alike and math.prod(own.lengths(False)) == count and own.length == host.length:
                yield own
            elif guest.is_map and not loop.is_map:
                if node.size == count:
                    yield own._replace(length=host.length, spread=Spread.ROW)
                for folded, axes in {
                    (x.operands[0], x.detail.axes): 0 for x, _ in loop.lowering.folds
                }:
                    if folded.shape == node.shape and node.size == count * host.length:
                        yield Placed.along(result, node.shape, axes)
        part = _as_sum_across_rows(result)
        if part and not loop.is_map and part.pattern() == host.pattern():
            yield from [part] * (
                (math.prod(part.lengths(False)), node.size) == (count, host.length)
            )

    def _loops_with(self, host: Sweep, guest: GraphPass) -> Iterator[list[Placed]]:
        yield from ([*host.parts, part] for part in self._parts_beside(host, guest))
        if host.is_map and (part := _as_sum_across_rows(guest.results[0])):  # which gives it rows
            shape = part.result.node.operands[0].shape
            if part.pattern() == [False, True] and all(x.node.shape == shape for x in host.results):
                yield [
                    *(part._replace(result=x, spread=Spread.ELEMENT) for x in host.results),
                    part,
                ]

    def _joined(self, host: GraphPass, guest: GraphPass) -> GraphPass | None:
        """Return one pass that does the work of two, if that pays."""
        if len(host.results) >= _MOST_JOINED:
            return None
        try:
            if isinstance(host, Folds):
                a, b = host.results[0].node, guest.results[0].node
                is_alike = (
                    isinstance(guest, Folds)
                    and a.detail[:3] == b.detail[:3]
                    and a.operands[0].shape == b.operands[0].shape
                )
                if is_alike and (isinstance(a.detail.monoid, str) or a.operands == b.operands):
                    return Folds(self._dev_ctx, [*host.results, *guest.results], self._stored)
            elif isinstance(host, Sweep) and not isinstance(guest, Scatter):
                for parts in self._loops_with(host, guest):
                    loop = Sweep(self._dev_ctx, parts, self._stored)
                    if loop.suits() and loop.accesses() <= host.accesses() | guest.accesses():
                        return loop
        except (Spill, NotLinear):
            pass
        return None

    def _to_store(self, node: Node) -> Output:
        """A reshape is stored by a copy of its operand, whose indices need no division."""
        if node.kind != "reshape":
            return Output(node, None, self._stored[node])
        return Output(x := node.operands[0], None, self._stored[node].reshaped(x.shape), node)

    def _needed(self) -> list[GraphPass]:
        """Make a pass for each result, and for each stored node that one of them reads."""
        pending, seen, passes = list(self._results), set[Node](), []
        while pending:
            result = pending.pop(0)
            if (key := (result.stored, result.place)) not in self._made:
                self._made[key] = self._alone(result)
            passes.append(self._made[key])
            for x in sorted(passes[-1].reads() - seen, key=lambda x: x.number):
                seen.add(x)
                if x.kind not in ("input", "table") and x.size != 0:
                    pending.append(self._to_store(x))
        return passes

    def _without_copies(self, passes: list[GraphPass]) -> list[GraphPass]:
        """Let a stored node go straight to a result, unless that would round what others read."""
        self.aliases: dict[Node, Output] = {}
        for copy in passes:
            [result] = copy.results
            if (
                result.place is not None
                and result.node.kind in ("fold", "scatter")
                and result.node in self._stored
            ):
                is_only = sum(result.node in x.reads() for x in passes) == 1
                is_alike = result.array.dtype == result.node.dtype and result.array.is_contiguous()
                if is_only or is_alike:
                    self.aliases.setdefault(result.node, result)
        return [x for x in passes if not any(x.results[0] is y for y in self.aliases.values())]

    def _far_apart(self, passes: Sequence[GraphPass]) -> dict[GraphPass, set[Node]]:
        """Find the results that each pass cannot join, since another fold's pass lies between."""
        makers = _makers(passes)
        earlier, beyond = dict[GraphPass, set[GraphPass]](), dict[GraphPass, set[GraphPass]]()
        far = {x: set[Node]() for x in passes}
        for each in _ordered(passes):
            read = [makers[x] for x in each.reads() if x in makers]
            earlier[each] = set(read).union(*(earlier[x] for x in read))
            sets = ((earlier if _is_between(x, each) else beyond)[x] for x in read)
            beyond[each] = set[GraphPass]().union(*sets)
            for other in beyond[each]:
                far[each].add(other.results[0].stored)
                far[other].add(each.results[0].stored)
        return far

    def _grouped(self) -> list[GraphPass]:
        def rank(x: GraphPass) -> int:
            """Loops with the most to share come first, and take in the others."""
            if isinstance(x, Sweep) and not x.is_map:
                return 0 if x.parts[0].spread is Spread.ELEMENT else 1
            return 2 if isinstance(x, Sweep) else 3

        groups: list[GraphPass] = []
        waiting = sorted(
            self._without_copies(self._needed()),
            key=lambda x: (rank(x), -len(x.lowering.folds), x.results[0].node.number),
        )
        far, makers = self._far_apart(waiting), _makers(waiting)
        while waiting:
            guest = waiting.pop(0)
            near = (
                k
                for k, x in enumerate(groups)
                if all(y.stored not in far[guest] for y in x.results)
            )
            shares = {k: n for k in near if (n := _shared(groups[k], guest))}
            for k in sorted(sorted(shares, key=lambda k: -shares[k])[:_MOST_TRIED]):
                joined = self._joined(groups[k], guest)
                if joined and not _needs_itself(joined, makers):
                    groups[k] = joined
                    makers |= _makers([joined])
                    break
            else:
                groups.append(guest)
        unsuited = [
            (x.results[0].node, {y for y, _ in x.lowering.folds})
            for x in groups
            if isinstance(x, Sweep) and not x.suits()
        ]
        if unsuited:
            raise Spill(
                *{x for node, folds in unsuited for x in folds - {node} or [node]} - self._apart
            )
        return groups

    def launch(self, name: str) -> None:
        dev_ctx, arrays = self._dev_ctx, dict(self._stored)
        for x in {x for each in self.passes for x in each.reads() if x.kind == "table"}:
            arrays[x] = replace(
                arrays[x],
                address=constant_on(dev_ctx, x.detail.copies, x.detail.values),
                bounds=(0, x.size),
            )
        for each in self.passes:
            for x in (result.stored for result in each.results if result.place is None):
                arrays[x] = (
                    self.aliases[x].array if x in self.aliases else dev_ctx.empty(x.shape, x.dtype)
                )
            outputs = [x.array if x.place is not None else arrays[x.stored] for x in each.results]
            pairs = zip(each.results, outputs, strict=True)
            outputs = [y.reshaped(x.node.shape) if x.reshaped else y for x, y in pairs]
            each.launch(dev_ctx, arrays, self._scalars, outputs, name)

    def array_of(self, result: Output) -> DenseTensor:
        return self.aliases.get(result.node, result).array if result.place is None else result.array

    def stored(self, node: Node) -> DenseTensor:
        return self._stored[node]
