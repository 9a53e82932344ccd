"""Seeded random cases with awkward shapes, layouts and values, to find cliffs in speed."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..core.tensor import Array, Shape, contiguous_strides
from . import cases, fold_cases, row_cases
from .cases import Case
from .machines import Machine
from .workloads import Filler, Workload

_MEGABYTES = 64, 256
_MOVED = "uint8", "float16", "float32", "float32", "float64", "int64"
_OPERATORS = {  # each with its dtypes, and as often as it is drawn
    "flip": (_MOVED, 3),
    "tril": (_MOVED, 1),
    "triu": (_MOVED, 1),
    "flatten": (_MOVED, 2),
    "partial_sum": (("float32", "float64", "int32"), 1),
    "partial_concat": (_MOVED, 1),
    "axpy": (("float16", "float32", "float64"), 1),
}
_LAYOUTS = "contiguous", "contiguous", "offset", "sliced", "stepped", "permuted"
_VALUED = "float16", "float32", "float32", "float64"
_ORDERS = 0, 0, 1, 1, 2, 3, 6, 12, 13, 30, 60
_ODD_FACTORS = -1.0, -1.0, 0.0, math.inf, math.nan


def _shape(rng: np.random.Generator, rank: int, size: int) -> Shape:
    """Draw lengths of 2 or more, mostly not round, with at least `size` elements in all."""
    shares = rng.dirichlet(np.full(rank, 2.0))
    shape = [max(2, int(size**share)) for share in shares]
    longest = int(np.argmax(shape))
    shape[longest] = -(-size * shape[longest] // math.prod(shape))
    return tuple(shape)


def _array(
    m: Machine, rng: np.random.Generator, shape: Shape, dtype: str, layout: str, high: float = 200
) -> Array:
    """Make an array that starts late, pads its rows, steps along an axis or mixes its axes."""
    whole, order, step, offset = list(shape), list(range(len(shape))), [1] * len(shape), 0
    if layout in ("offset", "sliced"):
        offset = int(rng.integers(1, 8))
        whole[-1] += offset * (layout == "sliced")
    elif layout == "stepped":
        axis = int(rng.integers(max(len(shape) - 1, 1)))
        whole[axis], step[axis] = 2 * whole[axis], 2
    elif layout == "permuted":
        order = list(rng.permutation(len(shape)))
    stored = contiguous_strides([whole[axis] for axis in order])
    strides = tuple(stored[order.index(axis)] * step[axis] for axis in range(len(shape)))
    return m.view(m.random((math.prod(whole) + offset,), dtype, 0, high), shape, strides, offset)


def _case(
    op: str, shape: Shape, dtype: str, layout: str, extra: Any, seed: int, m: Machine
) -> Case:
    def array() -> Array:
        return _array(m, np.random.default_rng(seed), shape, dtype, layout)

    if op.startswith("partial"):
        return getattr(cases, op)([array() for _ in range(extra[0])], *extra[1:])
    if op in ("tril", "triu"):
        return cases.tril(array(), extra, op == "tril")
    if op == "axpy":
        return cases.axpy(array(), m.random(extra, dtype))
    return getattr(cases, op)(array(), extra)


def _draw(rng: np.random.Generator) -> tuple[str, Shape, str, str, Any]:
    op = str(rng.choice([name for name, (_, weight) in _OPERATORS.items() for _ in range(weight)]))
    dtype, layout = str(rng.choice(_OPERATORS[op][0])), str(rng.choice(_LAYOUTS))
    size = int(rng.uniform(*_MEGABYTES) * 2**20) // np.dtype(dtype).itemsize
    if op.startswith("partial"):
        count, width = int(rng.integers(2, 33)), int(2 ** rng.uniform(3, 10))
        length = int(rng.integers(width // 2, width + 1))
        window = count, int(rng.integers(width - length + 1)), length
        return op, (-(-size // (count * length)), width), dtype, layout, window
    shape = _shape(rng, int(rng.integers(2 if op in ("tril", "triu") else 1, 6)), size)
    chosen = rng.random(len(shape)) < 0.5
    extras = {
        "flip": tuple(np.flatnonzero(chosen).tolist()) or (len(shape) - 1,),
        "flatten": int(rng.integers(len(shape))),
        "axpy": tuple(np.where(chosen, 1, shape).tolist()),
    }
    return op, shape, dtype, layout, extras.get(op, int(rng.integers(-2, 3)))


def _value_case(op: str, dtype: str, n: int, values: Filler, size: int, m: Machine) -> Case:
    if op == "psroi_pool":
        return _psroi_case(values, size, m)
    x = values.array(m, (size,), dtype)
    if op == "polygamma":
        return cases.polygamma(x, n)
    if op == "polygamma_grad":
        return cases.polygamma_grad(x, m.random((size,), dtype, -1, 1), n)
    return replace(cases.poisson(x), peers={})  # the peers refuse such rates, or abort on them


def _psroi_case(values: Filler, size: int, m: Machine) -> Case:
    """Pool planes that hold odd values, over boxes of which the same share have an odd corner."""
    images, each = -(-size // (490 * 38 * 63)), 128
    corners = np.sort(np.random.default_rng(0).uniform(0, 600, (images * each, 2, 2)), 1)
    corners[:: values.period, 1] *= values.odd
    boxes, counts = m.put(np.float32(corners).reshape(-1, 4)), m.put(np.full(images, each))
    x = values.array(m, (images, 490, 38, 63), "float32")
    return replace(cases.psroi_pool(x, boxes, counts, 1 / 16), peers={})


def _draw_values(rng: np.random.Generator) -> tuple[str, str, int, Filler]:
    op = str(rng.choice(["polygamma"] * 4 + ["polygamma_grad", "poisson"] * 2 + ["psroi_pool"]))
    odd, period = float(rng.choice(_ODD_FACTORS)), int(rng.choice([3, 50, 1000]))
    if op == "psroi_pool":
        return op, "float32", 0, Filler(0.25, True, 0.0, period, math.inf if odd < 0 else math.nan)
    dtype = str(rng.choice(_VALUED[1:] if op == "poisson" else _VALUED))
    n = 0 if op == "poisson" else int(rng.choice(_ORDERS))
    # Far below 0, PyTorch's polygamma takes a step for each integer.
    decades = (-12, 18) if op == "poisson" else (-2, 2) if odd < 0 else (-2, 4)
    signed = odd < 0 and bool(rng.integers(2))
    return op, dtype, n, Filler(10.0 ** int(rng.integers(*decades)), signed, 0.0, period, odd)


def _fold_case(
    op: str, shape: Shape, dtype: str, layout: str, axes: tuple[int, ...], seed: int, m: Machine
) -> Case:
    high = 2**-10 if dtype == "float16" and op.endswith("sum") else 200  # so that sums are finite
    x = _array(m, np.random.default_rng(seed), shape, dtype, layout, high)
    return fold_cases.cumsum(x, *axes) if op == "cumsum" else fold_cases.reduce(op, x, axes)


def _draw_fold(rng: np.random.Generator) -> tuple[str, Shape, str, str, tuple[int, ...]]:
    op = str(rng.choice(["sum"] * 3 + ["mean", "max", "argmax"] + ["cumsum"] * 3))
    dtype, layout = str(rng.choice(_VALUED if op == "mean" else _MOVED)), str(rng.choice(_LAYOUTS))
    size = int(rng.uniform(*_MEGABYTES) * 2**20) // np.dtype(dtype).itemsize
    shape = _shape(rng, int(rng.integers(1, 5)), size)
    axes = tuple(np.flatnonzero(rng.random(len(shape)) < 0.5).tolist())
    is_one = op in ("argmax", "cumsum") or not axes
    return op, shape, dtype, layout, (int(rng.integers(len(shape))),) if is_one else axes


def _row_case(
    op: str, shape: Shape, dtype: str, layout: str, how: tuple[int, str], seed: int, m: Machine
) -> Case:
    x = _array(m, np.random.default_rng(seed), shape, dtype, layout, 4)
    return row_cases.swept(m, op, x, how[0], how[1] == "both")


def _draw_row(rng: np.random.Generator) -> tuple[str, Shape, str, str, tuple[int, str]]:
    op, dtype = str(rng.choice(list(row_cases.SWEPT))), str(rng.choice(["bfloat16", *_VALUED]))
    size = int(rng.uniform(*_MEGABYTES) * 2**20) // np.dtype(dtype).itemsize
    shape = _shape(rng, int(rng.integers(2, 5)), size)
    axis = len(shape) - 1 if rng.integers(2) else int(rng.integers(len(shape)))
    return op, shape, dtype, str(rng.choice(_LAYOUTS)), (axis, str(rng.choice(["forward", "both"])))


def _name(i: int, op: str, shape: Shape, dtype: str, layout: str, extra: object) -> str:
    return f"{i} {op} {dtype} {'x'.join(map(str, shape))} {layout} {extra}".replace(", ", ",")


def sweep(seed: int, count: int) -> dict[str, Workload]:
    """Draw `count` cases of layouts, and fewer of "values", "folds" and "rows"."""
    rng = np.random.default_rng(seed)
    workloads: dict[str, Workload] = {}
    for i in range(count):
        drawn = _draw(rng)
        workloads[_name(i, *drawn)] = partial(_case, *drawn, int(rng.integers(1 << 32)))
    rng = np.random.default_rng([seed, 1])
    for i in range(count // 5):
        op, dtype, n, values = _draw_values(rng)
        size = int(rng.uniform(*_MEGABYTES) * 2**20) // np.dtype(dtype).itemsize
        name = f"values {i} {op} {dtype}" + f" n={n}" * op.startswith("polygamma")
        name += f" {'+-' * values.signed}{values.scale:g} 1/{values.period} times {values.odd:g}"
        workloads[name] = partial(_value_case, op, dtype, n, values, size)
    rng = np.random.default_rng([seed, 2])
    for i in range(count // 3):
        drawn = _draw_fold(rng)
        workloads[f"folds {_name(i, *drawn)}"] = partial(_fold_case, *drawn, i)
    rng = np.random.default_rng([seed, 3])
    for i in range(count // 5):
        row = _draw_row(rng)
        workloads[f"rows {_name(i, *row)}"] = partial(_row_case, *row, i)
    return workloads
