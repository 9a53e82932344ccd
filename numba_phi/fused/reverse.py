"""The reverse pass of a graph, as more nodes of that graph.

A scalar function's derivative comes from the duals that every kernel uses. Where a choice has
left a value out, or a later function has levelled off, its gradient stays 0 beside an infinite
derivative. The test for that is made only where that can happen.
"""

import enum
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..compiler.rules import duals
from ..compiler.rules.chain_rule import POLES
from ..user.pullback import Pullback
from . import adjoints, transposes
from .functions import (
    Convert,
    MaskedProduct,
    MaskedRatio,
    Pick,
    Quick,
    Slope,
    Stop,
    Ufunc,
    rehearsed,
)
from .graph import ArrayGraph, Node, ancestors

_LINEAR = {"add", "subtract", "multiply", "negative", "positive"}
_CHOICES = {"where", "clip", "maximum", "minimum", "fmax", "fmin", "nan_to_num", "heaviside"}


class Zeros(enum.IntEnum):
    """Why a gradient may be 0 although the value that it belongs to is not finite."""

    NEVER = 0
    LEVELLED = 1  # a later function has levelled off, as `1 / x` does
    UNUSED = 2  # a later choice has not taken the value


class Cotangent(NamedTuple):
    """A gradient, or with a `scale` the product of two factors that could underflow by itself."""

    node: Node
    zeros: Zeros = Zeros.NEVER
    scale: Node | None = None


def _name(node: Node) -> str:
    return node.detail.name if node.kind == "apply" and isinstance(node.detail, Ufunc) else ""


class _Reverse:
    def __init__(self, graph: ArrayGraph, op: str) -> None:
        self._graph, self._op, self._ufunc = graph, op, graph.ufunc

    def _masked(self, a: Node, b: Node) -> Node:
        return self._graph.apply(MaskedProduct(), a, b)

    def whole(self, grad: Cotangent) -> Node:
        return self._masked(grad.node, grad.scale) if grad.scale else grad.node

    def total(self, grads: Sequence[Cotangent]) -> Cotangent:
        if len(grads) == 1:
            return grads[0]
        node = transposes.total(self._graph, list(map(self.whole, grads)))
        return Cotangent(node, max(x.zeros for x in grads))

    # ---- Functions of scalars ----

    def _factor(self, x: Node, depth: int = 4) -> Node:
        """Return a product or a quotient as a derivative needs it, which is not to the last bit."""
        if not depth or _name(x) not in ("multiply", "divide"):
            return x
        function = Quick("divide") if _name(x) == "divide" else x.detail
        return self._graph.apply(function, *(self._factor(y, depth - 1) for y in x.operands))

    def _times(self, grad: Cotangent, slope: Node, is_masked: bool) -> Node:
        if grad.scale:
            return self._masked(grad.node, self._ufunc("multiply", slope, grad.scale))
        return (
            self._masked(grad.node, slope)
            if is_masked
            else self._ufunc("multiply", grad.node, slope)
        )

    def _of_quotient(self, node: Node, grad: Cotangent, place: int) -> Cotangent:
        inverse = self._graph.apply(Quick("reciprocal"), node.operands[1])
        is_masked = grad.zeros is Zeros.UNUSED
        if place == 0:
            return Cotangent(self._times(grad, inverse, is_masked), grad.zeros)
        relative = self._times(
            grad, self._ufunc("negative", self._factor(node)), grad.zeros > Zeros.NEVER
        )
        if node.operands[1].kind == "arrange":  # which is summed, and so needs no later scale
            product = self._times(Cotangent(relative), inverse, is_masked)
            return Cotangent(product, max(grad.zeros, Zeros.LEVELLED))
        return Cotangent(relative, max(grad.zeros, Zeros.LEVELLED), inverse)

    def apply(self, node: Node, grad: Cotangent, place: int) -> Cotangent | None:
        name, operands, slope = _name(node), node.operands, Slope(node.detail, place)
        if isinstance(node.detail, Convert) or name == "where":
            found = self.whole(grad)
            if name:
                found = self._ufunc("where", operands[0], *[(found, 0), (0, found)][place - 1])
            zeros = Zeros.UNUSED if name else grad.zeros
            return Cotangent(self._graph.convert(found, operands[place].dtype), zeros)
        if name == "log":  # whose slope overflows at a subnormal number
            found = self._graph.apply(MaskedRatio(), self.whole(grad), operands[0])
            return Cotangent(found, max(grad.zeros, Zeros.LEVELLED))
        if name == "divide":
            return self._of_quotient(node, grad, place)
        tangent = rehearsed(slope.tangent, *(x.dtype for x in operands))[0]
        if tangent is None or tangent is duals.ONE:
            return tangent and grad
        if name in ("subtract", "negative"):
            return grad._replace(node=self._ufunc("negative", grad.node))
        is_choice = name in _CHOICES or isinstance(node.detail, MaskedProduct | MaskedRatio)
        least = Zeros.UNUSED if name and getattr(np, name) in POLES else Zeros.LEVELLED
        is_product = name == "multiply"
        factor = (
            self._factor(operands[1 - place]) if is_product else self._graph.apply(slope, *operands)
        )
        factor = self._graph.convert(factor, node.dtype)
        found = self._times(grad, factor, is_choice or grad.zeros >= least)
        own = Zeros.UNUSED if is_choice else Zeros.NEVER if name in _LINEAR else Zeros.LEVELLED
        return Cotangent(self._graph.convert(found, operands[place].dtype), max(grad.zeros, own))

    def call(
        self, node: Node, grads: Mapping[int, Node], places: Sequence[int]
    ) -> Iterator[Cotangent]:
        """Run a user's function through the stage that its own kernel would use."""
        graph, count = self._graph, len(node.detail.signature.given)
        stage = Pullback(count, tuple(places), tuple(grads))
        detail = node.detail.through(stage, [x.dtype for x in grads.values()])
        called = graph.make(
            "call", [*node.operands, *grads.values()], node.shape, node.dtype, detail
        )
        for k, x in enumerate(node.operands[place] for place in places):
            yield Cotangent(
                graph.make("apply", [called], x.shape, x.dtype, Pick(k, x.dtype)), Zeros.UNUSED
            )

    # ---- Folds ----

    def _others(self, x: Node, axes: Sequence[int]) -> Node:
        """Return the product of each element's fellows, which is exact where some are zero."""
        graph, ufunc = self._graph, self._ufunc
        is_zero = ufunc("equal", x, 0)
        rest, zero = ufunc("where", is_zero, 1, x), ufunc("where", is_zero, x, 0)
        own = graph.convert(is_zero, x.dtype)
        count, total = (
            ufunc("subtract", graph.fold("sum", each, axes), each) for each in (own, zero)
        )
        product = ufunc("divide", graph.fold("prod", rest, axes), rest)
        beside_a_zero = ufunc("where", ufunc("equal", count, 1), self._masked(product, total), 0)
        return ufunc("where", ufunc("equal", count, 0), product, beside_a_zero)

    def fold(self, node: Node, grad: Node) -> tuple[Node, Zeros]:
        (monoid, axes, scan, _), [x, *_] = node.detail, node.operands
        graph, ufunc = self._graph, self._ufunc
        if scan:
            return graph.scan(monoid, grad, axes[0], not scan[0], scan[1]), Zeros.NEVER
        if monoid == "sum":
            return graph.broadcast(grad, x.shape), Zeros.NEVER
        if monoid == "prod":
            return self._masked(graph.broadcast(grad, x.shape), self._others(x, axes)), Zeros.UNUSED
        is_chosen = ufunc("logical_or", ufunc("equal", x, node), ufunc("isnan", x))
        share = ufunc("divide", grad, graph.fold("sum", graph.convert(is_chosen, x.dtype), axes))
        return ufunc("where", is_chosen, share, 0), Zeros.UNUSED

    def step(self, node: Node, grad: Cotangent, place: int) -> Cotangent | None:
        """Return what one operand gets of a node's gradient."""
        if node.kind == "apply":
            return self.apply(node, grad, place)
        if node.kind == "fold":
            found, zeros = self.fold(node, self.whole(grad))
            return Cotangent(found, max(zeros, grad.zeros))
        zeros = Zeros.UNUSED if node.kind in ("window", "take") else grad.zeros
        whole, x = self.whole(grad), node.operands[0]
        if node.kind == "scatter":
            own = whole, *node.operands[1:]
            return Cotangent(self._graph.make("take", own, x.shape, x.dtype, node.detail), zeros)
        return Cotangent(transposes.transposed(self._graph, node, whole), zeros)


def gradients(
    graph: ArrayGraph, op: str, seeds: Sequence[tuple[Node, Node]], inputs: Sequence[Node]
) -> list[Node]:
    """Return the gradients of some inputs, given pairs of a result and its gradient."""
    nodes, moving, reverse = ancestors(y for y, _ in seeds), set(inputs), _Reverse(graph, op)
    for x in nodes:
        if (x.dtype.kind in "fc" or x.kind == "call") and not isinstance(x.detail, Stop):
            moving.update([x] * any(each in moving for each in x.operands))
    grads = defaultdict[Node, list[Cotangent]](list)
    picked = defaultdict[Node, dict[int, Node]](dict)
    folds = [x for x in reversed(nodes) if x in moving and adjoints.has_adjoint(x)]
    firsts = {adjoints.fold_of(x): x for x in folds}  # each gathers its fellows' gradients
    for y, grad in seeds:
        grads[y].append(Cotangent(graph.convert(grad, y.dtype)))
    for node in (x for x in reversed(nodes) if x in moving and (grads[x] or picked[x])):
        places = [k for k, x in enumerate(node.operands) if x in moving]
        if any(x.dtype.kind == "c" for x in (node, *(node.operands[k] for k in places))):
            raise TypeError(f"{op}: a FusedKernel has no gradient through complex numbers")
        found: Sequence[Cotangent | None] = []
        if node.kind == "call":
            found = list(reverse.call(node, dict(sorted(picked[node].items())), places))
        elif isinstance(node.detail, Pick):
            picked[node.operands[0]][node.detail.which] = reverse.whole(reverse.total(grads[node]))
        elif adjoints.has_adjoint(node):
            gathered = picked[first := firsts[adjoints.fold_of(node)]]
            if grads[node]:
                gathered[node.detail.which] = reverse.whole(reverse.total(grads[node]))
            if node is first:
                own = adjoints.gradients(graph, node, dict(sorted(gathered.items())), places)
                found = [Cotangent(x, Zeros.UNUSED) for x in own]
        elif places:
            total = reverse.total(grads[node])
            found = [reverse.step(node, total, k) for k in places]
        for k, each in zip(places, found, strict=False):
            grads[node.operands[k]] += [each] * (each is not None)  # type: ignore[list-item]
    return [
        reverse.whole(reverse.total(grads[x])) if grads[x] else graph.number(0, x.dtype, x.shape)
        for x in inputs
    ]
