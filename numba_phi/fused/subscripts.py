"""NumPy's subscripts, shifts, gathers and scatters, for a `GraphArray`."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core import checks
from ..core.dtypes import BOOL, INT64, INTEGERS
from ..user.promotion import real_of
from .arrays import ROUTINES, GraphArray, assigned, held
from .functions import Convert, Literal
from .graph import Node, ancestors
from .ranges import value_range
from .routines import axis_of, is_listed, routine, tracer_of
from .transposes import transposed
from .variables import class_of, concrete, term_of, variable

_where: Any = np.where  # whose stub promises NumPy's own arrays
_broadcast_to: Any = np.broadcast_to


def _window(x: GraphArray, axis: int, start: Any, length: Any) -> Any:
    return x.like(x.tracer.graph.window(x.usable, axis, term_of(start), term_of(length)))


def _integer(x: GraphArray, name: str, value: Any) -> Any:
    is_plain = class_of(term_of(value)) is int
    return variable(term_of(value)) if is_plain else checks.integer(x.tracer.op, name, value)


def _placed(x: GraphArray, axis: int, start: Any, rest: Any) -> Any:
    """Return a window with the shape of `rest`, whose elements stand where it lies beyond `x`."""
    is_inside = x.tracer.graph.is_inside(x.node.shape[axis], term_of(start), rest.node.shape, axis)
    return _where(x.like(is_inside, BOOL), _window(x, axis, start, rest.shape[axis]), rest)


# ---- Slices ----


def _sliced(x: GraphArray, axis: int, part: slice) -> GraphArray:
    n, step = x.shape[axis], 1 if part.step is None else int(_integer(x, "a step", part.step))
    if step == 0:
        raise ValueError(f"{x.tracer.op}: a slice's step cannot be zero")

    def end(given: Any, default: Any) -> Any:
        """Count from the side at which the slice starts."""
        if given is None:
            return default
        k = _integer(x, "each end of a slice", given)
        k = k + n if k < 0 else k
        k = k if step > 0 else n - 1 - k
        return 0 if k < 0 else n if k > n else k

    start, stop = end(part.start, 0), end(part.stop, n)
    x, step = x if step > 0 else np.flip(x.copy(), axis), abs(step)
    count = (stop - start + (step - 1)) // step if stop > start else 0
    if step == 1 or count <= 1:
        return _window(x, axis, start, count)
    # Take the whole steps that lie inside the array if there are such, and else pad the last one.
    skipped = start % step if start - start % step + count * step <= n else 0
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    steps = _window(x, axis, start - skipped, count * step).reshape(*before, count, step, *after)
    return _window(steps, axis + 1, skipped, 1).reshape(*before, count, *after)


@routine("subscript")
def _subscript(x: GraphArray, index: Any) -> GraphArray:
    op, items = x.tracer.op, list(index) if type(index) is tuple else [index]
    dots = [k for k, each in enumerate(items) if each is ...] or [len(items)]
    has_dots = dots[0] < len(items)
    left = x.ndim - sum(each is not None and each is not ... for each in items)
    if any(
        np.result_type(each).kind == "b" for each in items if isinstance(each, np.ndarray | bool)
    ):
        raise TypeError("a shape cannot depend on a mask's values: use np.where")
    if left < 0 or len(dots) > 1:
        raise IndexError(f"{op}: too many indices for an array of shape {list(x.shape)}")
    is_array = [isinstance(each, np.ndarray | list | tuple | range) for each in items]
    places = [
        k for k, each in enumerate(items) if is_array[k] or isinstance(each, int | np.integer)
    ]
    items[dots[0] : dots[0] + 1] = [slice(None)] * left
    result, axis, taken = x.copy(), 0, {}
    for each in items:
        if each is None:
            result = np.expand_dims(result, axis)
        elif isinstance(each, slice):
            result = _sliced(result, axis, each)
        elif any(is_array):
            taken[axis] = _indices(x, each)
        else:
            k, n = _integer(x, "an index", each), result.shape[axis]
            if not -n <= k < n:
                raise IndexError(f"{op}: index {k} is out of bounds for an axis of length {n}")
            result, axis = _window(result, axis, k + n if k < 0 else k, 1).squeeze(axis), axis - 1
        axis += 1
    if not taken:
        return x.viewed(result.node) if result.ndim or has_dots else result  # a scalar is a copy
    return _gathered(result, taken, min(taken) if places[-1] - places[0] < len(places) else 0)


# ---- Gathers and scatters ----


def _indices(x: GraphArray, given: Any) -> GraphArray:
    """Return a copy, so that no view of it keeps the body from changing its own array."""
    is_empty = isinstance(given, list | tuple | range) and not given
    return x.tracer.array(np.zeros(0, INT64) if is_empty else given).copy()


def _taken(x: GraphArray, indices: Sequence[GraphArray], axes: Sequence[int | None]) -> Any:
    """Read `x` at indices of one shape. `axes` tells which of them each axis follows, if any."""
    graph, shape = x.tracer.graph, indices[0].node.shape
    pairs = list(zip(indices, [k for k, own in enumerate(axes) if own is None], strict=True))
    for each in indices:
        checks.dtype(x.tracer.op, "an index", each.dtype, INTEGERS)
    if math.prod(shape) == 0:
        return x.like(graph.number(0, x.usable.dtype, shape))
    if any(x.shape[k] == 0 for _, k in pairs):
        raise IndexError(f"{x.tracer.op}: cannot take an element from an axis of length 0")
    is_float, nodes, tests = real_of(x.dtype) is not None, [], []
    for index, k in pairs:
        n, (low, high) = x.shape[k], map(variable, value_range(index.usable))
        if not (low >= -n and high < n):
            index = ROUTINES["checked"](index, n, is_float)
            tests.append(is_inside := (index >= -n) & (index < n))
            index = _where(is_inside, index, 0)
        nodes.append(
            graph.convert((_where(index < 0, index + n, index) if low < 0 else index).node, INT64)
        )
    found = x.like(graph.make("take", [x.usable, *nodes], shape, x.node.dtype, tuple(axes)))
    is_masked = is_float and tests
    return _where(functools.reduce(np.logical_and, tests), found, math.nan) if is_masked else found


def _gathered(x: GraphArray, indices: dict[int, GraphArray], at: int) -> GraphArray:
    """Index some axes with arrays, whose shape takes the place `at` among the other axes."""
    arrays = np.broadcast_arrays(*indices.values())
    others = [k for k in range(x.ndim) if k not in indices]
    own, after = arrays[0].shape, len(others) - at
    shape = (*(x.shape[k] for k in others[:at]), *own, *(x.shape[k] for k in others[at:]))
    spread = [_broadcast_to(each.reshape((*own, *[1] * after)), shape) for each in arrays]
    places = {k: j if j < at else j + len(own) for j, k in enumerate(others)}
    taken = dict(zip(indices, spread, strict=True))
    for k in indices:  # as in `x[np.arange(len(x)), labels]`, which takes one element in each row
        j = _counted_axis(taken[k].node)
        if len(taken) > 1 and j not in (None, *places.values()) and x.shape[k] == shape[j]:
            places[k] = j
            del taken[k]
    return _taken(x, list(taken.values()), [places.get(k) for k in range(x.ndim)])


def _counted_axis(index: Node) -> Any:
    """Return the axis whose coordinate an index is, if there is one."""
    is_view = index.kind == "arrange" and not index.detail[1]
    own, axes = (index.operands[0], index.detail[0]) if is_view else (index, (0,))
    return axes.index(0) if own.kind == "index" and own.detail == ((1,), 0) and 0 in axes else None


@routine(np.take)
def _take(a: Any, indices: Any, axis: Any = None, *, mode: str = "raise") -> GraphArray:
    a = tracer_of(a, indices).array(a)
    a, k = (a.flatten(), 0) if axis is None else (a, axis_of(a, axis))
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"{a.tracer.op}: mode must be raise, wrap or clip, got {mode!r}")
    index: Any = _indices(a, indices)
    if mode != "raise" and (n := a.shape[k]) > 0:
        index = index % n if mode == "wrap" else np.clip(index, 0, n - 1)
    return _gathered(a, {k: index}, k)


@routine(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> GraphArray:
    arr, indices = map(tracer_of(arr, indices).array, (arr, indices))
    arr, k = (arr.flatten(), 0) if axis is None else (arr, axis_of(arr, axis))
    if indices.ndim != arr.ndim:
        raise ValueError(f"{arr.tracer.op}: the indices must have the array's {arr.ndim} axes")
    shape = checks.broadcast(
        arr.tracer.op, [(*arr.shape[:k], 1, *arr.shape[k + 1 :]), indices.shape]
    )
    arr = _broadcast_to(arr.copy(), (*shape[:k], arr.shape[k], *shape[k + 1 :]))
    axes = [None if j == k else j for j in range(arr.ndim)]
    return _taken(arr, [_broadcast_to(indices.copy(), shape)], axes)


def _add_at(name: str, a: Any, indices: Any, b: Any) -> None:
    """Read an array of integers at the indices, and send the terms back the way that they came."""
    tracer = tracer_of(a, b, *(indices if type(indices) is tuple else [indices]))
    graph, target = tracer.graph, tracer.array(a)
    start = graph.input(None, target.node.shape, INT64)
    read = _subscript(GraphArray(tracer, start, INT64), indices)
    own = _broadcast_to(np.zeros_like(target, shape=()), read.shape)
    terms = tracer.mapped(name, own, b)
    checks.shape(tracer.op, "the terms, once they are broadcast,", terms.shape, read.shape)
    wide = INT64 if terms.dtype == BOOL else terms.node.dtype
    node, values = read.node, graph.convert(terms.node, wide)
    while node is not start and start in ancestors([node]):
        node, values = node.operands[0], transposed(graph, node, values)
    if node is start:
        values, base = graph.convert(values, terms.node.dtype), target.usable
        is_zero = all(x.kind == "arrange" or _is_zeroing(x) for x in ancestors([base]))
        assigned(
            a, terms.like(values) if is_zero else tracer.mapped("add", target, terms.like(values))
        )


def _is_zeroing(x: Node) -> bool:
    return isinstance(x.detail, Convert) or (isinstance(x.detail, Literal) and x.detail.value == 0)


for _ufunc in np.add, np.subtract:
    ROUTINES[_ufunc, "at"] = functools.partial(_add_at, _ufunc.__name__)


# ---- Shifts, which are made of windows ----


@routine(np.concatenate)
def _concatenate(arrays: Sequence[Any], axis: Any = 0) -> GraphArray:
    tracer = tracer_of(*arrays)
    parts = [tracer.array(x).flatten() if axis is None else tracer.array(x) for x in arrays]
    k, (dtype, strength) = axis_of(parts[0], axis or 0), tracer.common(parts)
    for x in parts:
        checks.shape(
            tracer.op, "each array", x.shape, (*parts[0].shape[:k], "n", *parts[0].shape[k + 1 :])
        )
    parts = [
        GraphArray(tracer, tracer.graph.convert(x.usable, held(dtype)), dtype, strength)
        for x in parts
    ]
    ends = list(itertools.accumulate(x.shape[k] for x in parts))
    result = _window(parts[-1], k, parts[-1].shape[k] - ends[-1], ends[-1])
    for x, start in zip(parts[:-1], [0, *ends], strict=False):
        result = _placed(x, k, -start, result)
    return result


@routine(np.stack)
def _stack(arrays: Sequence[Any], axis: Any = 0) -> GraphArray:
    parts = [tracer_of(*arrays).array(x).copy() for x in arrays]
    for x in parts:
        checks.shape(x.tracer.op, "each array", x.shape, parts[0].shape)
    return _concatenate([np.expand_dims(x, axis) for x in parts], axis)


@routine(np.split)
def _split(ary: GraphArray, indices_or_sections: Any, axis: Any = 0) -> list[GraphArray]:
    n = ary.shape[k := axis_of(ary, axis)]
    if is_listed(cuts := indices_or_sections):
        ends = [0, *cuts, n]
    elif (count := int(_integer(ary, "the number of parts", cuts))) > 0 and n % count == 0:
        ends = [n // count * j for j in range(count + 1)]
    else:
        raise ValueError(f"{ary.tracer.op}: cannot split a length of {n} into {count} equal parts")
    return [ary.viewed(_sliced(ary, k, slice(*pair)).node) for pair in itertools.pairwise(ends)]


@routine(np.roll)
def _roll(a: GraphArray, shift: Any, axis: Any = None) -> GraphArray:
    if axis is None:
        return _roll(a.flatten(), shift, 0).reshape(a.shape).copy()
    shifts, axes = (list(x) if is_listed(x) else [x] for x in (shift, axis))
    count, a = max(len(shifts), len(axes)), a.copy()
    for by, own in zip(*(x * count if len(x) == 1 else x for x in (shifts, axes)), strict=True):
        n = a.shape[k := axis_of(a, own)]
        by = _integer(a, "shift", by)
        if n > 0 and (by := by if -n < by < n else by % n) != 0:
            a = _placed(a, k, -by, _window(a, k, n - by if by > 0 else -n - by, n))
    return a


def _pairs(a: GraphArray, name: str, given: Any) -> list[tuple[Any, Any]]:
    """Return what `np.pad` takes as a number, a pair, or a pair for each axis or for some."""
    if isinstance(given, dict):
        named = {axis_of(a, k): x if is_listed(x) else [x] for k, x in given.items()}
        given = [named.get(k, [0]) for k in range(a.ndim)]
    rows = given if is_listed(given) and len(given) and is_listed(given[0]) else [given]
    rows = [list(x) if is_listed(x) else [x] for x in rows]
    if len(rows) not in (1, a.ndim) or any(len(x) not in (1, 2) for x in rows):
        raise ValueError(f"{a.tracer.op}: {name} must give a pair for each axis, got {given}")
    return [(x[0], x[-1]) for x in rows] * (a.ndim if len(rows) == 1 else 1)


@routine(np.pad)
def _pad(
    array: GraphArray, pad_width: Any, mode: str = "constant", constant_values: Any = 0
) -> Any:
    if mode not in ("constant", "edge", "reflect", "wrap"):
        raise TypeError(f"np.pad takes the modes constant, edge, reflect and wrap, got {mode!r}")
    x, values = array.copy(), _pairs(array, "constant_values", constant_values)
    for k, widths in enumerate(_pairs(array, "pad_width", pad_width)):
        (low, high), n = (_integer(x, "each width", each) for each in widths), x.shape[k]
        if low < 0 or high < 0 or (n == 0 and mode != "constant" and low + high > 0):
            raise ValueError(f"{x.tracer.op}: cannot pad a length of {n} by {widths}")
        if low + high == 0:
            continue
        if mode == "constant" or mode == "edge" or n == 1:
            ends: list[Any] = [_window(x, k, 0, 1), _window(x, k, n - 1, 1)]
            if mode == "constant":
                ends = [None if _is_zero(v) else np.full_like(x, v, shape=()) for v in values[k]]
            x, shape = _window(x, k, -low, low + n + high), list(x.shape)
            for shape[k], start, end in zip((low, high), (0, -low - n), ends, strict=True):
                x = x if end is None else _placed(_broadcast_to(end, shape), k, start, x)
        else:
            x = _periodic(x, k, low, high, mode == "reflect")
    return x


def _is_zero(value: Any) -> bool:
    return isinstance(value, int | float) and repr(concrete(value)) in ("0", "0.0", "False")


def _periodic(x: GraphArray, k: int, low: int, high: int, is_reflected: bool) -> GraphArray:
    """Continue an axis on both sides, with copies of it or with its mirror images in turn."""
    n, parts = x.shape[k], [x]
    period, mirror = n - is_reflected, np.flip(x.copy(), k) if is_reflected else x
    for is_before, width in (True, low), (False, high):
        for source in itertools.cycle([mirror, x]):
            if not width > 0:
                break
            count = width if width < period else period
            part = _window(source, k, period - count if is_before else int(is_reflected), count)
            parts, width = [part, *parts] if is_before else [*parts, part], width - count
    return _concatenate(parts, k)


@routine(np.diff)
def _diff(a: Any, n: Any = 1, axis: Any = -1, prepend: Any = None, append: Any = None) -> Any:
    a = tracer_of(a, prepend, append).array(a)
    if (n := _integer(a, "n", n)) < 0:
        raise ValueError(f"{a.tracer.op}: the order of a difference cannot be negative, got {n}")
    k = axis_of(a, axis)
    parts = [a.tracer.array(x) for x in (prepend, a, append) if x is not None]
    if n > 0 and len(parts) > 1:
        end = *a.shape[:k], 1, *a.shape[k + 1 :]
        a = _concatenate([x if x.ndim else _broadcast_to(x.copy(), end) for x in parts], k)
    difference = np.not_equal if a.dtype == BOOL else np.subtract
    for _ in range(n):
        a = difference(_sliced(a, k, slice(1, None)), _sliced(a, k, slice(-1)))
    return a
