"""NumPy's maps, folds and views, for a `GraphArray`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..core import checks
from ..core.dtypes import BOOL, HALVES, INT64, UINT64, compute_dtype
from ..core.tensor import Shape
from ..user.promotion import WEAK, as_dtype, real_of
from .arrays import ROUTINES, GraphArray, Tracer
from .functions import Stop
from .variables import class_of, concrete, is_number, term_of, variable

Routine = Callable[..., Any]


def routine(*functions: Any) -> Callable[[Routine], Routine]:
    def define(own: Routine) -> Routine:
        ROUTINES.update(dict.fromkeys(functions, own))
        return own

    return define


def tracer_of(*args: Any) -> Tracer:
    return next(x.tracer for x in args if type(x) is GraphArray)


def is_listed(x: Any) -> bool:
    return np.iterable(x)


def axis_of(x: GraphArray, axis: Any, more: int = 0) -> int:
    return checks.axis(
        x.tracer.op, "axis", checks.integer(x.tracer.op, "axis", axis), x.ndim + more
    )


def axes_of(x: GraphArray, axis: Any, more: int = 0) -> list[int]:
    given = range(x.ndim) if axis is None else axis if is_listed(axis) else [axis]
    if len(set(axes := [axis_of(x, k, more) for k in given])) < len(axes):
        raise ValueError(f"{x.tracer.op}: axis must name each axis once, got {axis}")
    return axes


def shape_of(op: str, shape: Any, least: int = 0) -> Shape:
    """Check a shape, and keep its sizes symbolic."""
    lengths = term_of(list(shape) if is_listed(shape) else [shape])
    lengths = [n if class_of(n) is int else checks.integer(op, "a length", n) for n in lengths]
    if any(n < least for n in lengths):
        raise ValueError(f"{op}: a length cannot be negative, got {lengths}")
    return tuple(lengths)


# ---- Maps ----

for _name in "real imag angle sinc fix isposinf isneginf".split():  # noqa: SIM905
    ROUTINES[getattr(np, _name)] = functools.partial(
        lambda name, x: x.tracer.mapped(name, x), _name
    )


@routine(np.where)
def _where(condition: Any, *choices: Any) -> GraphArray:
    if len(choices) != 2:
        raise TypeError("np.where needs both choices, since a shape cannot depend on values")
    tracer = tracer_of(condition, *choices)
    return tracer.mapped("where", tracer.array(condition).astype(BOOL), *choices)


@routine(np.clip)
def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = a_min if min is None else min, a_max if max is None else max
    if low is not None and high is not None:
        return tracer_of(a, low, high).mapped("clip", a, low, high)
    return +a if low is high else np.minimum(a, high) if low is None else np.maximum(a, low)


@routine(np.round, np.around)
def _round(a: GraphArray, decimals: Any = 0) -> GraphArray:
    if not (decimals := concrete(decimals)):
        return a.tracer.mapped("round", a)
    return ROUTINES["failing"](a.tracer, "round", a, decimals)


@routine(np.nan_to_num)
def _nan_to_num(
    x: GraphArray, copy: Any = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    if not copy:
        raise TypeError("np.nan_to_num cannot change an array: write x = np.nan_to_num(x)")
    if real_of(x.dtype) is None:
        return x.copy()
    limit = {"float16": 65504.0, "bfloat16": float.fromhex("0x1.fep127")}.get(x.dtype.name)
    limit = limit or float(np.finfo(x.dtype).max)
    ends = limit if posinf is None else posinf, -limit if neginf is None else neginf
    return x.tracer.mapped("nan_to_num", x, nan, *ends)


@routine(np.isclose)
def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8) -> GraphArray:
    return tracer_of(a, b).mapped("isclose", a, b, rtol * 1.0, atol * 1.0)


ROUTINES[np.astype] = GraphArray.astype
ROUTINES[np.copy] = lambda a: a.like(a.usable)
ROUTINES[np.shape], ROUTINES[np.ndim] = lambda a: a.shape, lambda a: a.ndim
ROUTINES[np.size] = lambda a, axis=None: a.size if axis is None else a.shape[axis]
ROUTINES[np.iscomplexobj] = lambda x: x.dtype.kind == "c"
ROUTINES[np.result_type] = lambda *xs: np.result_type(
    *(x.dtype if type(x) is GraphArray else x for x in concrete(xs))
)


# ---- New arrays ----


def full(tracer: Tracer, shape: Any, fill_value: Any, dtype: Any = None) -> GraphArray:
    """Without a dtype it is a constant, which gives way to the arrays that it meets."""
    is_float = dtype is not None and real_of(dtype := as_dtype(dtype)) is not None
    x = tracer.array(fill_value, dtype if is_float else None)
    x = x if dtype is None else x.astype(dtype)
    return _broadcast_to(x, shape).copy()


@routine(np.full_like)
def _full_like(a: GraphArray, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Any:
    x = full(a.tracer, a.shape if shape is None else shape, fill_value, dtype or a.dtype)
    return x if dtype else a.like(x.node)


for _function, _value in (np.zeros_like, 0), (np.empty_like, 0), (np.ones_like, 1):
    ROUTINES[_function] = functools.partial(
        lambda value, a, dtype=None, *, shape=None: _full_like(a, value, dtype, shape=shape), _value
    )


def arange(tracer: Tracer, *args: Any, dtype: Any = None, **named: Any) -> Any:
    terms = term_of(args)
    if named or not 0 < len(terms) < 4 or any(class_of(x) is not int for x in terms):
        return np.arange(*concrete(args), dtype=dtype, **{k: concrete(x) for k, x in named.items()})
    start, stop, step = (0, *terms, 1) if len(terms) == 1 else (*terms, 1)[:3]
    count = -((start - stop) // step)
    count = count if count >= 0 else 0
    x = GraphArray(
        tracer, tracer.graph.make("index", (), (count,), INT64, ((step,), start)), INT64, WEAK
    )
    return x if dtype is None else x.astype(dtype)


# ---- Folds ----


def _kept(x: GraphArray, axes: Sequence[int], keepdims: Any) -> GraphArray:
    shape = tuple(n for k, n in enumerate(x.node.shape) if k not in axes)
    return x if keepdims else x.like(x.tracer.graph.reshape(x.node, shape))


def _summand(a: GraphArray, dtype: Any) -> GraphArray:
    """Return an array as a sum or a product takes it, with the dtype of their result."""
    a = a if dtype is None else a.astype(dtype)
    wide = UINT64 if a.dtype.kind == "u" else INT64 if a.dtype.kind in "bi" else a.dtype
    own = (
        a.dtype if dtype is not None else compute_dtype(wide) if a.tracer.kind.is_autocast else wide
    )
    return a.like(a.tracer.graph.convert(a.usable, compute_dtype(wide)), own)


def _inexact(a: GraphArray, dtype: Any = None) -> GraphArray:
    is_whole = dtype is None and real_of(a.dtype) is None
    return _summand(
        a.like(a.astype(x := a.tracer.real(a.strength)).node, x) if is_whole else a, dtype
    )


@routine("reduce")
def reduced(
    monoid: str, a: GraphArray, axis: Any = None, dtype: Any = None, *, keepdims: Any = False
) -> GraphArray:
    if monoid in ("mean", "logsumexp"):
        return (_mean if monoid == "mean" else _logsumexp)(a, axis, dtype, keepdims=keepdims)
    axes, op = axes_of(a, axis), a.tracer.op
    if monoid in ("sum", "prod"):
        a = _summand(a, dtype)
    elif dtype is not None:
        raise TypeError(f"{monoid} takes no dtype: use .astype")
    elif monoid not in ("any", "all"):
        if a.dtype.kind == "c":
            raise TypeError(f"{monoid} needs real numbers")
        if any(a.node.shape[k] == 0 for k in axes):
            raise ValueError(
                f"{op}: {monoid} of no elements has no value: the shape is "
                f"{list(a.shape)}, and the axes are {axes}"
            )
    node = a.tracer.graph.fold(monoid, a.usable, axes)
    return _kept(a.like(node, node.dtype if monoid[0] == "a" else a.dtype), axes, keepdims)


def _mean(a: GraphArray, axis: Any = None, dtype: Any = None, *, keepdims: Any = False) -> Any:
    axes, a = axes_of(a, axis), _inexact(a, dtype)
    total = a.like(a.tracer.graph.fold("sum", a.node, axes))
    mean = total / math.prod(a.shape[k] for k in axes)
    a.tracer.means.update([mean.node] * (total.node is not a.node))
    return _kept(a.like(mean.node), axes, keepdims)


@routine(np.var)
def _var(
    a: GraphArray,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: Any = 0,
    keepdims: Any = False,
    correction: Any = None,
) -> GraphArray:
    """Subtract the mean, and then the mean of what its rounding has left."""
    axes, is_half, a = axes_of(a, axis), a.dtype in HALVES, _inexact(a, dtype)
    rest = a - _stopped(_mean(a, axes, keepdims=True))
    rest = (
        rest - _mean(rest, axes, keepdims=True)
        if not is_half
        else a - _mean(a, axes, keepdims=True)
    )
    squares = rest * rest if a.dtype.kind != "c" else rest.real**2 + rest.imag**2
    count = term_of(
        math.prod(a.shape[k] for k in axes) - (ddof if correction is None else correction)
    )
    return squares.sum(axes, keepdims=keepdims) / variable(count if count > 0 else 0)


def _stopped(x: GraphArray) -> GraphArray:
    return x.like(x.tracer.graph.apply(Stop(), x.node))


def _logsumexp(a: GraphArray, axis: Any, dtype: Any = None, *, keepdims: Any = False) -> Any:
    axes, a = axes_of(a, axis), _inexact(a, dtype)
    if any(a.node.shape[k] == 0 for k in axes):
        return a.sum(axes, keepdims=keepdims) - math.inf
    top: Any = _stopped(a.max(axes, keepdims=True))
    top = np.where(np.isinf(top), 0, top)
    total = np.exp(a - top).sum(axes, keepdims=True)
    return _kept(np.where(total == 0, -math.inf, np.log(total) + top), axes, keepdims)  # type: ignore[arg-type]


@routine("accumulate")
def scanned(monoid: str, a: GraphArray, axis: Any = None, dtype: Any = None, *flags: bool) -> Any:
    if monoid in ("any", "all"):
        return scanned("max" if monoid == "any" else "min", a.astype(BOOL), axis)
    a, axis = (a.flatten(), 0) if axis is None else (a, axis)
    if monoid not in ("max", "min"):
        a = (_inexact if monoid == "logsumexp" else _summand)(a, dtype)
    return a.like(a.tracer.graph.scan(monoid, a.usable, axis_of(a, axis), *flags))


for _name in "sum mean prod max min argmax argmin any all".split():  # noqa: SIM905
    ROUTINES[getattr(np, _name)] = functools.partial(reduced, _name)
ROUTINES[np.amax], ROUTINES[np.amin] = ROUTINES[np.max], ROUTINES[np.min]
ROUTINES[np.cumsum], ROUTINES[np.cumprod] = (functools.partial(scanned, x) for x in ("sum", "prod"))
ROUTINES[np.std] = lambda *args, **named: np.sqrt(_var(*args, **named))
ROUTINES[np.count_nonzero] = lambda a, axis=None, **named: (a != 0).sum(axis, **named)


@routine(np.linalg.norm)
def _norm(x: GraphArray, ord: Any = None, axis: Any = None, keepdims: Any = False) -> GraphArray:
    if not (ord is None or (ord == 2 and len(axes_of(x, axis)) == 1)):
        raise TypeError(
            "np.linalg.norm gives only the Euclidean norm: write others with sum or max"
        )
    x = _inexact(abs(x) if x.dtype.kind == "c" else x)
    return np.sqrt((x * x).sum(axis, keepdims=keepdims))  # type: ignore[return-value]


# ---- Views ----


def _arranged(a: GraphArray, axes: Sequence[int | None], flipped: Sequence[int] = ()) -> GraphArray:
    shape = [1 if k is None else a.node.shape[k] for k in axes]
    return a.viewed(a.tracer.graph.arrange(a.usable, shape, axes, flipped))


@routine(np.reshape)
def _reshape(a: GraphArray, shape: Any, order: str = "C") -> GraphArray:
    if order != "C":
        raise TypeError("reshape takes only the order C: use transpose for another")
    lengths, size = list(shape_of(a.tracer.op, shape, -1)), a.node.size
    free = [k for k, n in enumerate(lengths) if n < 0]
    known = math.prod(n for k, n in enumerate(lengths) if k not in free)
    if len(free) == 1 and known != 0:
        lengths[free[0]] = _quotient(
            a.node.shape, [n for k, n in enumerate(lengths) if k not in free]
        )
    if math.prod(lengths) != size or any(n < 0 for n in lengths):
        raise ValueError(f"{a.tracer.op}: cannot reshape {list(a.shape)} to {shape}")
    return a.viewed(a.tracer.graph.reshape(a.usable, tuple(lengths)))


def _quotient(shape: Shape, known: Sequence[int]) -> int:
    """Cancel the very same symbols first, so that a size which stays is the same term."""
    left, divisors = list(shape), []
    for n in known:
        place = next((k for k, own in enumerate(left) if own is n), None)
        divisors.append(n) if place is None else left.pop(place)
    return math.prod(left) // math.prod(divisors)


@routine(np.transpose)
def _transpose(a: GraphArray, axes: Any = None) -> GraphArray:
    order = axes_of(a, range(a.ndim)[::-1] if axes is None else axes)
    if len(order) != a.ndim:
        raise ValueError(f"{a.tracer.op}: axes must name each of {a.ndim} axes, got {axes}")
    return _arranged(a, order)


@routine(np.swapaxes)
def _swapaxes(a: GraphArray, axis1: Any, axis2: Any) -> GraphArray:
    i, j = axis_of(a, axis1), axis_of(a, axis2)
    return _arranged(a, [{i: j, j: i}.get(k, k) for k in range(a.ndim)])


@routine(np.moveaxis)
def _moveaxis(a: GraphArray, source: Any, destination: Any) -> GraphArray:
    moved = dict(zip(axes_of(a, destination), axes_of(a, source), strict=True))
    others = (k for k in range(a.ndim) if k not in moved.values())
    return _arranged(a, [moved[k] if k in moved else next(others) for k in range(a.ndim)])


@routine(np.expand_dims)
def _expand_dims(a: GraphArray, axis: Any) -> GraphArray:
    new, own = axes_of(a, axis, len(axis) if is_listed(axis) else 1), iter(range(a.ndim))
    return _arranged(a, [None if k in new else next(own) for k in range(a.ndim + len(new))])


@routine(np.squeeze)
def _squeeze(a: GraphArray, axis: Any = None) -> GraphArray:
    axes = [k for k, n in enumerate(a.shape) if n == 1] if axis is None else axes_of(a, axis)
    if any(a.shape[k] != 1 for k in axes):
        raise ValueError(f"{a.tracer.op}: cannot squeeze axis {axis} of {list(a.shape)}")
    return _arranged(a, [k for k in range(a.ndim) if k not in axes])


@routine(np.broadcast_to)
def _broadcast_to(array: GraphArray, shape: Any) -> GraphArray:
    op = array.tracer.op
    if checks.broadcast(op, [array.node.shape, shape := shape_of(op, shape)]) != shape:
        raise ValueError(f"{op}: cannot broadcast {list(array.shape)} to {list(shape)}")
    return array.viewed(array.tracer.graph.broadcast(array.usable, shape))


@routine(np.broadcast_arrays)
def _broadcast_arrays(*args: Any) -> tuple[GraphArray, ...]:
    arrays = list(map(tracer_of(*args).array, args))
    nodes = arrays[0].tracer.broadcast([x.usable for x in arrays])
    return tuple(map(GraphArray.viewed, arrays, nodes))


@routine(np.repeat)
def _repeat(a: GraphArray, repeats: Any, axis: Any = None) -> GraphArray:
    if not is_number(term_of(repeats)):
        raise TypeError("np.repeat takes one count for all the elements")
    a, k = (a.flatten(), 0) if axis is None else (a, axis_of(a, axis))
    before, after = a.shape[:k], a.shape[k + 1 :]
    spread = _broadcast_to(_expand_dims(a.copy(), k + 1), (*before, a.shape[k], repeats, *after))
    return spread.reshape(*before, a.shape[k] * repeats, *after).copy()


def _triangle(is_lower: bool, m: GraphArray, k: Any = 0) -> GraphArray:
    rows, columns = (arange(m.tracer, n) for n in (m.shape if m.ndim > 1 else m.shape * 2)[-2:])
    depth = columns - rows[:, None]
    return np.where(depth <= k if is_lower else depth >= k, m, np.zeros_like(m, shape=()))  # type: ignore[return-value]


ROUTINES[np.tril], ROUTINES[np.triu] = (functools.partial(_triangle, x) for x in (True, False))
ROUTINES[np.outer] = lambda a, b: np.ravel(a)[:, None] * np.ravel(b)
ROUTINES[np.flip] = lambda m, axis=None: _arranged(m, range(m.ndim), axes_of(m, axis))
ROUTINES[np.ravel] = lambda a: _reshape(a, a.size)
