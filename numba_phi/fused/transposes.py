"""Send values back through a view, a shift or a take, to the elements that it reads."""

import functools
from collections.abc import Sequence

from .graph import ArrayGraph, Node, is_one

_ALIKE = 8  # functions, through which stacked terms are still computed as one


def transposed(graph: ArrayGraph, node: Node, values: Node) -> Node:
    """Return for each element of a node's first operand the sum of the values where it is read."""
    x = node.operands[0]
    if node.kind == "reshape":
        return graph.reshape(values, x.shape)
    if node.kind == "window":
        axis, start = node.detail
        return graph.window(values, axis, -start, x.shape[axis])
    if node.kind == "take":
        return _scattered(graph, node, values)
    axes, flipped = node.detail
    total = graph.fold("sum", values, [j for j, k in enumerate(axes) if k is None])
    back = [axes.index(k) if k in axes else None for k in range(x.ndim)]
    return graph.arrange(total, x.shape, back, [axes[j] for j in flipped])


def _scattered(graph: ArrayGraph, take: Node, terms: Node) -> Node:
    (x, *indices), axes = take.operands, take.detail
    if terms.size == 0:  # as for an empty shard of the indices
        return graph.number(0, terms.dtype, x.shape)
    if not all(j in axes or is_one(n) for j, n in enumerate(take.shape)):
        return graph.make("scatter", [terms, *indices], x.shape, terms.dtype, axes)
    # Each row takes one element, which is found by its position, with no sort.
    found, each = graph.arrange(terms, x.shape, axes), iter(indices)
    for k in (k for k, own in enumerate(axes) if own is None):
        is_taken = graph.ufunc(
            "equal", graph.index(x.shape, k), graph.arrange(next(each), x.shape, axes)
        )
        found = graph.ufunc("where", is_taken, found, 0)
    return found


def _stacked(graph: ArrayGraph, nodes: Sequence[Node], depth: int = _ALIKE) -> Node:
    """Stack along a new last axis. What the nodes compute alike follows the choice among them."""
    first, shape = nodes[0], (*nodes[0].shape, len(nodes))
    spread = [graph.arrange(x, shape, [*range(x.ndim), None]) for x in nodes]
    if len(set(nodes)) == 1:
        return spread[0]
    kinds = {
        (x.kind, x.kind == "apply" and x.detail, *(y.dtype for y in x.operands)) for x in nodes
    }
    is_plain = first.kind == "apply" and all(y.kind != "call" for x in nodes for y in x.operands)
    if depth and len(kinds) == 1 and is_plain and first.operands:
        each = zip(*(x.operands for x in nodes), strict=True)
        return graph.apply(first.detail, *(_stacked(graph, xs, depth - 1) for xs in each))
    found, place = spread[0], graph.index(shape, first.ndim)
    for k, x in enumerate(spread[1:], 1):
        found = graph.ufunc("where", graph.ufunc("equal", place, k), x, found)
    return found


def total(graph: ArrayGraph, nodes: Sequence[Node]) -> Node:
    """Add some nodes. Scatters of one layout, as an interpolation's are, share one sort."""
    groups: list[list[Node]] = []

    def is_alike(a: Node, b: Node) -> bool:
        is_pair = a.kind == b.kind == "scatter" and a.detail == b.detail
        return is_pair and a.operands[0].shape == b.operands[0].shape

    for x in nodes:
        own = next((group for group in groups if is_alike(group[0], x)), None)
        own.append(x) if own else groups.append([x])

    def merged(group: list[Node]) -> Node:
        x, each = group[0], zip(*(y.operands for y in group), strict=True)
        operands = [_stacked(graph, xs) for xs in each]
        return graph.make("scatter", operands, x.shape, x.dtype, x.detail)

    sums = (merged(group) if len(group) > 1 else group[0] for group in groups)
    return functools.reduce(functools.partial(graph.ufunc, "add"), sums)
