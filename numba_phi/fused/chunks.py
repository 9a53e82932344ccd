"""Run a graph on the chunks of its arrays, for Dask and for the shards of a `DTensor`.

The body is traced on the whole shapes, so `x.shape` and positions mean what they do in NumPy. Axes
that move together get one *label*, and a chunk has a shorter length for the labels that are split.
"""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from .graph import ArrayGraph, Node, ancestors, is_one

Axis = tuple[Node, int]
WHOLE = None  # the label of the axes that no chunk may split


def _links(x: Node) -> Iterator[tuple[Axis, Axis | None]]:
    """Yield the pairs of axes that move together, and with None those that must stay whole."""
    for y in x.operands:
        pairs: Mapping[Any, int] = {k: k for k in range(x.ndim)}  # by the operand's axis
        if x.kind == "fold":
            pairs = {k: k for k in pairs if k not in x.detail.axes}
        elif x.kind == "window":
            pairs = {k: k for k in pairs if k != x.detail[0]}
        elif x.kind == "arrange":
            pairs = {k: j for j, k in enumerate(x.detail[0]) if j not in x.detail[1]}
        elif x.kind == "take" and y is x.operands[0]:
            pairs = {k: j for k, j in enumerate(x.detail) if j is not None}
        elif x.kind == "scatter":
            pairs = {j: k for k, j in enumerate(x.detail) if j is not None}
        elif x.kind == "reshape":
            own = {(math.prod(x.shape[:j]), n): j for j, n in enumerate(x.shape)}
            keys = ((math.prod(y.shape[:k]), n) for k, n in enumerate(y.shape))
            pairs = {k: own[key] for k, key in enumerate(keys) if key in own}
        elif x.kind not in ("apply", "call", "random", "take"):
            pairs = {}
        yield from (((y, k), (x, pairs[k]) if k in pairs else WHOLE) for k in range(y.ndim))
        if x.kind != "take":
            new = [j for j, k in enumerate(x.detail[0]) if k is None] if x.kind == "arrange" else []
            yield from (((x, j), WHOLE) for j in range(x.ndim) if j not in (*pairs.values(), *new))


def labels(results: Sequence[Node], marks_whole: bool = True) -> dict[Node, list[Hashable]]:
    """Give each axis of each node a label."""
    parents: dict[Any, Any] = {}

    def root(axis: Any) -> Any:
        while axis in parents:
            parents[axis] = parents.get(parents[axis], parents[axis])
            axis = parents[axis]
        return axis

    def join(a: Any, b: Any) -> None:
        if (marks_whole or b is not WHOLE) and (a := root(a)) != (b := root(b)):
            parents.update({b: a} if a is WHOLE else {a: b})

    nodes = ancestors(results)
    for a, b in (pair for x in nodes for pair in _links(x)):
        if not is_one(a[0].shape[a[1]]):
            join(a, b)
    for x in nodes:  # as in `x + x.T`, where a chunk would need another
        own = [root((x, k)) for k in range(x.ndim)]
        for each in own:
            join(each, WHOLE if own.count(each) > 1 else each)
    return {x: [root((x, k)) for k in range(x.ndim)] for x in nodes}


def resized(
    graph: ArrayGraph,
    results: Sequence[Node],
    inputs: Mapping[Node, Node],
    origins: Mapping[Axis, int],
) -> list[Node]:
    """Replace each whole input by its chunk, which starts at `origins` along the split axes."""
    found = labels(results)
    split = {
        found[x][k]: (start, inputs[x].shape[k]) for (x, k), start in origins.items() if x in found
    }

    def rule(x: Node, operands: list[Node]) -> Node:
        if x in inputs:
            return inputs[x]
        parts = [split.get(label, (0, n)) for label, n in zip(found[x], x.shape, strict=True)]
        detail, shape = x.detail, tuple(n for _, n in parts)
        if x.kind == "table":
            for k, part in enumerate(parts):
                x = graph.window(x, k, *part)
            return x
        if x.kind in ("index", "random"):
            moves = (start * step for (start, _), step in zip(parts, detail[-2], strict=True))
            detail = *detail[:-1], sum(moves, detail[-1])
        return graph.make(x.kind, operands, shape, x.dtype, detail)

    return graph.rewritten(results, rule)
