"""Bound the values of an integer node, so that an index which is in range needs no check."""

import math
from collections.abc import Sequence

import numpy as np

from ..core.symbols import maximum, minimum
from .functions import Convert, Literal, Ufunc
from .graph import Node, ancestors

Range = tuple[int, int]  # the lowest and the highest, which may be symbolic


def _whole(dtype: np.dtype) -> Range:
    return (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def _spanning(*values: int) -> Range:
    return minimum(*values), maximum(*values)


def _of_ufunc(name: str, ranges: Sequence[Range]) -> Range | None:
    (a, b), (c, d) = ranges[0], ranges[-1]
    match name:
        case "add":
            return a + c, b + d
        case "subtract":
            return a - d, b - c
        case "negative":
            return -b, -a
        case "multiply":
            return _spanning(a * c, a * d, b * c, b * d)
        case "floor_divide" if c > 0:
            return _spanning(a // c, a // d, b // c, b // d)
        case "remainder" if c > 0:
            return 0, d - 1
        case "bitwise_and" if a >= 0 or c >= 0:
            return 0, d if c >= 0 else b
        case "maximum":
            return maximum(a, c), maximum(b, d)
        case "minimum":
            return minimum(a, c), minimum(b, d)
        case "clip":
            return minimum(maximum(a, ranges[1][0]), c), minimum(maximum(b, ranges[1][1]), d)
        case "where":
            return _spanning(*ranges[1], c, d)
    return None


def _of_node(node: Node, ranges: Sequence[Range | None]) -> Range | None:
    detail, first = node.detail, ranges[0] if ranges else None
    if node.kind == "number" or isinstance(detail, Literal):
        value = detail.value if isinstance(detail, Literal) else detail
        return (value, value) if node.dtype.kind != "b" else None
    if node.kind == "table" and node.size:
        return int(detail.values.min()), int(detail.values.max())
    if node.kind == "index":
        moves = [(n - 1) * step for n, step in zip(node.shape, detail[0], strict=True)]
        low, high = (sum(pick(x, 0) for x in moves) for pick in (minimum, maximum))
        return detail[1] + low, detail[1] + high
    if node.kind == "fold":
        count = math.prod(node.operands[0].shape[k] for k in detail.axes)
        if detail.monoid in ("argmax", "argmin"):
            return 0, count - 1
        if detail.monoid == "sum" and first:
            return _spanning(0, count * first[0], count * first[1])
    if node.kind in ("arrange", "reshape", "take") or isinstance(detail, Convert):
        return first
    if node.kind == "window" and first:
        return _spanning(*first, 0)
    if isinstance(detail, Ufunc) and detail.which is None and None not in ranges:
        return _of_ufunc(detail.name, ranges)  # type: ignore[arg-type]
    return None


def value_range(node: Node) -> Range:
    known: dict[Node, Range] = {}
    for x in ancestors([node]):
        if x.dtype.kind in "biu" and x.kind != "call":
            found, (low, high) = _of_node(x, [known.get(y) for y in x.operands]), _whole(x.dtype)
            known[x] = found if found and low <= found[0] and found[1] <= high else (low, high)
    return known[node]
