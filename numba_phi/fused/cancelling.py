"""Find the values that a graph subtracts only to keep its numbers in range, as a softmax does.

The results do not depend on such a *shift*, so its gradient is 0, and is not computed. The proof
follows what happens to each node when d is added to the shift: it gains `k * d`, or a factor of
`exp(k * d)`, for some constant k. Anything else ends the proof.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ..core.dtypes import HALVES
from .functions import Convert, Stop, Ufunc
from .graph import ArrayGraph, Node, ancestors


class Change(NamedTuple):
    added: int = 0
    exponent: int = 0  # of the factor
    axes: tuple[int, ...] = ()  # for each axis along which d varies, the one that it is here


_NONE = Change()


def _of_ufunc(name: str, changes: Sequence[Change]) -> tuple[int, int] | None:
    (a, x, _), (b, y, _) = changes[0], changes[-1]
    if name in ("add", "subtract"):
        return (a + b if name == "add" else a - b, x) if x == y else None
    if name in ("multiply", "divide") and not (a or b):
        return 0, x + y if name == "multiply" else x - y
    if name in ("maximum", "minimum", "logaddexp") and not (x or y):
        return (a, 0) if a == b else None
    if name == "negative":
        return -a, x
    return (0, a) if name == "exp" and not x else (x, 0) if name == "log" and not a else None


def _change(node: Node, changes: Sequence[Change]) -> Change | None:
    first, (axes, *others) = changes[0], {x.axes for x in changes if x != _NONE}
    if others:  # as in `d[i] - d[j]`
        return None
    if node.kind == "arrange":
        moved = tuple(map(node.detail[0].index, axes))
        return None if set(moved) & set(node.detail[1]) else first._replace(axes=moved)
    if node.kind == "reshape":
        return None if axes else first
    if node.kind == "fold":
        monoid, folded, scan, _ = node.detail
        is_kept = monoid in ("max", "min") or (monoid == "sum" and not first.added)
        return first if is_kept and not scan and set(axes).isdisjoint(folded) else None
    if isinstance(node.detail, Convert):
        return first if node.dtype.kind == "f" and node.detail.dtype not in HALVES else None
    if not isinstance(node.detail, Ufunc) or node.detail.exponent is not None:
        return None
    if node.detail.name == "where" and changes[0] == _NONE and changes[1][:2] == changes[2][:2]:
        return changes[1]
    found = _of_ufunc(node.detail.name, changes)
    return found and (Change(*found, axes) if any(found) else _NONE)


def _cancels(shift: Node, nodes: Sequence[Node], results: Sequence[Node], means: set[Node]) -> bool:
    moving = tuple(k for k, n in enumerate(shift.shape) if n != 1)
    known: dict[Node, Change | None] = {shift: Change(1, 0, moving)}
    for node in (x for x in nodes if x.number > shift.number):
        changes = [known.get(x, _NONE) for x in node.operands]
        if node in means:  # which is a sum over a count
            total = node.operands[0]
            own = known.get(total.operands[0], _NONE)
            is_kept = own and total is not shift and set(own.axes).isdisjoint(total.detail.axes)
            known[node] = own if is_kept else None
        elif any(x != _NONE for x in changes):
            known[node] = None if None in changes else _change(node, changes)  # type: ignore[arg-type]
    return all(known.get(x, _NONE) == _NONE for x in results if x.dtype.kind == "f")


def without_shifts(graph: ArrayGraph, results: Sequence[Node], means: set[Node]) -> list[Node]:
    """Stop the gradient of each shift. `means` are the quotients that make a mean of a sum."""
    nodes, folded = ancestors(results), set[Node]()
    for x in nodes:
        folded.update([x] * (x.kind == "fold" or any(each in folded for each in x.operands)))
    subtracted = (
        x.operands[1] for x in nodes if x.kind == "apply" and x.detail == Ufunc("subtract")
    )
    candidates = {x.operands[0] for x in subtracted if x.kind == "arrange" and x in folded}
    shifts = {x for x in candidates if x.dtype.kind == "f" and _cancels(x, nodes, results, means)}

    def stopped(x: Node, operands: list[Node]) -> Node | None:
        if x not in shifts:
            return None
        return graph.apply(Stop(), graph.make(x.kind, operands, x.shape, x.dtype, x.detail))

    return graph.rewritten(results, stopped) if shifts else list(results)
