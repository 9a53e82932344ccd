"""Give a graph one more axis in front, for `vmap`."""

from collections.abc import Mapping, Sequence
from typing import Any

from .graph import ArrayGraph, Node, is_one


def _detail(x: Node) -> Any:
    def moved(axes: Sequence[int | None]) -> tuple[int | None, ...]:
        return tuple(k if k is None else k + 1 for k in axes)

    match x.kind:
        case "fold":
            return x.detail._replace(axes=moved(x.detail.axes))
        case "arrange":
            return (0, *moved(x.detail[0])), moved(x.detail[1])
        case "window":
            return x.detail[0] + 1, x.detail[1]
        case "take" | "scatter":
            return 0, *moved(x.detail)
        case "random":
            return *x.detail[:3], (0, *x.detail[3]), x.detail[4]
    return x.detail


def batched(graph: ArrayGraph, results: Sequence[Node], inputs: Mapping[Node, Node]) -> list[Node]:
    """Replace each sample's input by the batch's. What no batch reaches is computed once."""
    size = next((x.shape[0] for x in inputs.values() if not is_one(x.shape[0])), 1)
    has_batch = {x for x, given in inputs.items() if not is_one(given.shape[0])}

    def spread(old: Node, new: Node) -> Node:
        return new if old in has_batch else graph.broadcast(new, (size, *new.shape))

    def rule(x: Node, operands: list[Node]) -> Node | None:
        if x in inputs:
            return inputs[x] if x in has_batch else graph.reshape(inputs[x], x.shape)
        if has_batch.isdisjoint(x.operands):
            return None
        has_batch.add(x)
        operands = list(map(spread, x.operands, operands))
        return graph.make(x.kind, operands, (size, *x.shape), x.dtype, _detail(x))

    return list(map(spread, results, graph.rewritten(results, rule)))
