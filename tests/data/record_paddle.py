"""Record golden cases from real PaddlePaddle (CPU, eager mode).

    python record_paddle.py OUT.npz --seed N

Needs paddlepaddle, numpy and mpmath. Key ``index`` of OUT.npz is a JSON list:

    {"id", "op", "args", "out": [keys], "rtol", "atol"}    a result
    ... plus "out_grad": key, "grads": [keys]              with a gradient
    {"id", "op", "args", "raises": true}                   a refusal

An argument is a JSON value, {"array": key} or {"arrays": [keys]}; one that is
left out takes its default. "bfloat16": true on an array reference says that it
and every other array of the case are bfloat16 bits stored as uint16. "grads"
are for ``x``, or for each member of ``input``. A result matches when shape and
dtype are equal and |got - want| <= atol + rtol * |want|, NaN matching NaN.
Ids containing "-unit-" follow Paddle's unit tests (the largest are shrunk).
"""

import argparse
import collections
import itertools
import json
import math
from fractions import Fraction

import mpmath
import numpy as np
import paddle
from paddle.incubate.layers import partial_concat, partial_sum
from paddle.vision.ops import box_coder, nms, prior_box, psroi_pool

OPS = {
    "flip": paddle.flip,
    "tril": paddle.tril,
    "triu": paddle.triu,
    "flatten": paddle.flatten,
    "partial_sum": partial_sum,
    "partial_concat": partial_concat,
    "polygamma": paddle.polygamma,
    "prior_box": prior_box,
    "psroi_pool": psroi_pool,
    "box_coder": box_coder,
    "nms": nms,
}
FLOATS = ["float32", "float64"]
INTS = ["int32", "int64"]
SMALL_INTS = ["int8", "uint8", "int16"]
COMPLEX = ["complex64", "complex128"]
ENCODE, DECODE = "encode_center_size", "decode_center_size"
EXACT = (0.0, 0.0)


def is_array_list(value):
    return isinstance(value, list) and bool(value) and isinstance(value[0], np.ndarray)


def to_paddle(value):
    """Convert arrays to tensors; Paddle reads uint16 as bfloat16."""
    if is_array_list(value):
        return [to_paddle(v) for v in value]
    if isinstance(value, np.ndarray):
        tensor = paddle.to_tensor(value)
        assert tuple(tensor.shape) == value.shape
        return tensor
    return value


def call(op, args):
    return OPS[op](**{name: to_paddle(value) for name, value in args.items()})


class Recorder:
    """Draws random inputs, runs Paddle and collects the cases."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.cases, self.arrays = [], {}
        self.counts = collections.Counter()

    def int(self, low, high):
        """An integer from low to high, both included."""
        return int(self.rng.integers(low, high + 1))

    def real(self, low, high):
        return round(float(self.rng.uniform(low, high)), 3)

    def coin(self):
        return bool(self.int(0, 1))

    def pick(self, items):
        return items[self.int(0, len(items) - 1)]

    def shape(self, rank, limit=300):
        dims = [1] * rank
        for i in self.rng.permutation(rank):
            room = limit // math.prod(dims)
            dims[i] = min(room, self.int(2, 13 if rank <= 2 else 5 if rank <= 4 else 3))
        return tuple(dims)

    def empty_shape(self, rank):
        dims = list(self.shape(rank))
        dims[self.int(0, rank - 1)] = 0
        return tuple(dims)

    def values(self, shape, dtype="float32"):
        if dtype == "bfloat16":
            return np.asarray(self.values(shape).view(np.uint32) >> 16, np.uint16)
        dtype = np.dtype(dtype)
        if dtype.kind == "b":
            return np.asarray(self.rng.random(shape) < 0.6)
        if dtype.kind in "iu":
            info = np.iinfo(dtype)
            return np.asarray(self.rng.integers(info.min, info.max, shape, dtype, True))
        data = self.rng.standard_normal(shape)
        if dtype.kind == "c":
            data = data + 1j * self.rng.standard_normal(shape)
        return np.asarray(data, dtype)

    def coarse(self, shape, dtype, levels=256):
        """Values from a small set, so that large arrays compress well."""
        return (self.rng.integers(1, levels + 1, shape) / 8).astype(dtype)

    def _store(self, array):
        key = f"a{len(self.arrays)}"
        self.arrays[key] = np.array(array, order="C")
        return key

    def _reference(self, value):
        if is_array_list(value):
            return {"arrays": [self._store(v) for v in value]}
        if not isinstance(value, np.ndarray):
            return value
        mark = {"bfloat16": True} if value.dtype == np.uint16 else {}
        return {"array": self._store(value), **mark}

    def _new_case(self, op, tag, args):
        self.counts[op, tag] += 1
        refs = {name: self._reference(value) for name, value in args.items()}
        case = {"id": f"{op}-{tag}-{self.counts[op, tag]}", "op": op, "args": refs}
        self.cases.append(case)
        return case

    def add(self, op, tag, args, tol=EXACT, grad=False):
        """Record a result, and the gradient too if asked and the dtype has one."""
        tensors = {name: to_paddle(value) for name, value in args.items()}
        leaves = []
        if grad:
            leaves = [tensors["x"]] if "x" in args else tensors["input"]
            leaves = [t for t in leaves if t.is_floating_point() or t.is_complex()]
        for leaf in leaves:
            leaf.stop_gradient = False
        result = OPS[op](**tensors)
        outs = result if isinstance(result, (tuple, list)) else [result]
        case = self._new_case(op, tag, args)
        case["out"] = [self._store(out.numpy()) for out in outs]
        if leaves:
            out = result.numpy()
            if out.size > 500 and out.dtype.kind == "f":
                out_grad = self.coarse(out.shape, out.dtype)
            else:
                out_grad = self.values(
                    out.shape, "bfloat16" if out.dtype == np.uint16 else out.dtype
                )
            grads = paddle.grad([result], leaves, [to_paddle(out_grad)])
            case["out_grad"] = self._store(out_grad)
            case["grads"] = [self._store(g.numpy()) for g in grads]
        case["rtol"], case["atol"] = tol
        return case

    def refuse(self, op, tag, **args):
        try:
            call(op, args)
        except (ValueError, TypeError, IndexError, AssertionError, RuntimeError):
            self._new_case(op, f"error-{tag}", args)["raises"] = True
        else:
            raise SystemExit(f"Paddle accepted {op} ({tag})")

    def save(self, path):
        np.savez_compressed(path, index=np.array(json.dumps(self.cases)), **self.arrays)


def with_specials(r, shape):
    x = r.values(shape, r.pick(FLOATS))
    mask = r.rng.random(shape) < 0.5
    x[mask] = r.rng.choice([np.nan, np.inf, -np.inf, -0.0], mask.sum())
    return x


def record_flip(r):
    def add(tag, x, axis):
        r.add("flip", tag, dict(x=x, axis=axis), grad=True)

    def axes(rank):
        chosen = r.rng.permutation(rank)[: r.int(1, rank)]
        return [int(a) - rank * r.coin() for a in chosen]

    for shape, axis in [
        ((6, 4, 2, 3), [0, 1]),
        ((2, 4, 4), [0]),
        ((4, 4, 6, 3), [0, 2]),
        ((4, 3, 1), [0, 1, 2]),
        ((6, 4, 2, 2), [0, 1, 2, 3]),
        ((6, 4, 2, 2), []),
        ((6, 4, 2, 2), [-1]),
        ((3, 4, 0), 0),
        ((3, 4, 0, 3, 4), -1),
    ]:
        add("unit", r.values(shape, "float64"), axis)
    for dtype in FLOATS + INTS + COMPLEX + ["bool"]:
        rank = r.int(2, 4)
        add(dtype, r.values(r.shape(rank, 120), dtype), axes(rank))
    for rank in (1, 5, 7, 9):
        add(f"rank{rank}", r.values(r.shape(rank, 600)), axes(rank))
    add("int-axis", r.values(r.shape(3)), r.int(-3, 2))
    add("odd-width", r.values((r.int(1, 2), 2 * r.int(128, 150) + 1)), [-1])
    add("specials", with_specials(r, r.shape(2)), axes(2))
    add("0d", r.values(()), [])
    add("empty", r.values(r.empty_shape(3), "int32"), axes(3))

    rank = r.int(2, 4)
    x, a = r.values(r.shape(rank, 24)), r.int(0, rank - 1)
    r.refuse("flip", "axis-high", x=x, axis=[0, rank])
    r.refuse("flip", "axis-low", x=x, axis=-rank - 1)
    r.refuse("flip", "axis-repeated", x=x, axis=[a, a])
    r.refuse("flip", "axis-nested", x=x, axis=[[0]])
    r.refuse("flip", "axis-float", x=x, axis=[0.5])
    r.refuse("flip", "0d-axis", x=r.values(()), axis=[0])
    r.refuse("flip", "empty-axis-high", x=r.values(r.empty_shape(2)), axis=[2])


def record_triangle(r, op):
    def add(tag, x, **attrs):
        r.add(op, tag, dict(x=x, **attrs), grad=True)

    add("unit", np.arange(1.0, 101.0).reshape(10, 10))
    for shape, diagonals in [
        ((2, 2, 3, 4, 5), [-100, -3, -1, 0, 2, 4, 100]),
        ((10, 10, 1, 1), [-100, -1, 0, 1, 100]),
    ]:
        for diagonal in diagonals:
            add("unit", r.coarse(shape, "float64"), diagonal=diagonal)
    for dtype in ["float16", *FLOATS, *INTS, *COMPLEX, "bool"]:
        shape = r.shape(r.int(2, 3), 100)
        add(dtype, r.values(shape, dtype), diagonal=r.int(2 - shape[-2], shape[-1] - 2))
    add("rank9", r.values((*r.shape(7, 40), r.int(2, 3), r.int(2, 4))), diagonal=r.int(-1, 1))
    add("odd-width", r.values((3, 2 * r.int(32, 50) + 1)), diagonal=r.int(1, 60))
    add("specials", with_specials(r, r.shape(2)), diagonal=r.int(-1, 1))
    add("far-diagonal", r.values(r.shape(2, 30)), diagonal=r.pick([2**31 - 1, -(2**31)]))
    add("empty", r.values(r.empty_shape(3)), diagonal=r.int(-1, 1))

    r.refuse(op, "rank1", x=r.values(r.shape(1)))
    r.refuse(op, "0d", x=r.values(()))
    for diagonal in ("2020", [20], 20.2):
        r.refuse(op, "diagonal-type", x=r.values(r.shape(2, 12)), diagonal=diagonal)


def record_flatten(r):
    def add(tag, x, *span):
        args = dict(x=x, **dict(zip(("start_axis", "stop_axis"), span, strict=False)))
        r.add("flatten", tag, args, grad=True)

    def span(rank):
        return [a - rank * r.coin() for a in sorted(r.int(0, rank - 1) for _ in "ab")]

    for start, stop in [(0, -1), (1, 2), (0, 1), (0, 2), (-2, -1), (2, 2)]:
        add("unit", r.coarse((3, 2, 5, 4), "float64"), start, stop)
    add("unit", r.values((), "float64"), 0, -1)
    add("unit", r.coarse((3, 2, 3, 2, 4, 4), "float64"), 3, 5)
    for dtype in ["float16", "bfloat16", "bool", *FLOATS, *SMALL_INTS, *INTS, *COMPLEX]:
        rank = r.int(2, 5)
        add(dtype, r.values(r.shape(rank, 60), dtype), *span(rank))
    add("defaults", r.values(r.shape(3)))
    add("rank9", r.values(r.shape(9)), *span(9))
    add("0d", r.values(()), -1, 0)
    for rank in (3, 4):
        add("empty", r.values(r.empty_shape(rank)), *span(rank))

    x = r.values(r.shape(4, 24))
    for tag, start, stop in [
        ("reversed", 3, 1),
        ("reversed", -1, 0),
        ("start-high", 4, -1),
        ("start-low", -5, 1),
        ("stop-high", 2, 4),
        ("stop-low", 0, -5),
        ("axis-float", 1.5, 3),
    ]:
        r.refuse("flatten", tag, x=x, start_axis=start, stop_axis=stop)
    r.refuse("flatten", "0d-axis", x=r.values(()), start_axis=0, stop_axis=1)


def record_partial(r, op):
    summing = op == "partial_sum"

    def add(tag, count, shape, dtype, *window):
        draw = r.coarse if tag in ("unit", "many") else r.values
        inputs = [draw(shape, dtype) for _ in range(count)]
        tol = EXACT
        if summing and dtype in FLOATS:
            tol = (2e-6, 2e-6) if dtype == "float32" else (1e-14, 1e-14)
        elif summing:
            inputs = [x // count for x in inputs]  # the total must not overflow
        args = dict(input=inputs, **dict(zip(("start_index", "length"), window, strict=False)))
        r.add(op, tag, args, tol, grad=True)

    def window(width):
        start = r.int(0, width - 1)
        return start, r.int(1, width - start)

    w = r.int(101, 200)
    if summing:
        unit = [(r.int(1, 3), *window(w)), (3, r.int(0, w - 1), -1), (2, w - 1, 1), (1, w - 1, 1)]
    else:
        unit = [(r.int(1, 3), r.int(0, w - 1), -1), (3, -5, -1), (2, 10, 20), (1, -1, -1)]
    for count, start, length in unit:
        add("unit", count, (r.int(2, 3), w), "float64", start, length)
    for dtype in FLOATS + INTS + ([] if summing else COMPLEX):
        shape = r.shape(2, 60)
        add(dtype, r.int(2, 4), shape, dtype, *window(shape[1]))
    w = 2 * r.int(2, 8) + 1
    add("defaults", 2, (r.int(1, 4), w), "float32")
    add("to-end", 3, (r.int(2, 4), w), "float32", r.int(1, w - 1))
    add("many", r.int(9, 17), (2, w), "float32", *window(w))
    add("one-column", 2, (r.int(2, 9), 1), "float64", 0, 1)
    add("length0", 2, (r.int(1, 4), w), "float32", r.int(0, w - 1), 0)
    add("empty", 2, (0, w), "float32", *window(w))
    if not summing:
        add("negative-start", 2, (3, w), "float32", -w, r.int(1, w))
        add("negative-length", 2, (3, w), "float32", r.int(0, w - 1), -r.int(2, 9))

    x = r.values((r.int(1, 3), w))
    r.refuse(op, "no-inputs", input=[])
    r.refuse(op, "rank1", input=[x[0]])
    r.refuse(op, "rank3", input=[x[None]])
    r.refuse(op, "widths-differ", input=[x, x[:, 1:].copy()], start_index=0, length=1)
    r.refuse(op, "batches-differ", input=[x, np.vstack([x, x])])
    r.refuse(op, "dtypes-differ", input=[x, x.astype("float64")])
    r.refuse(op, "start-high", input=[x], start_index=w)
    r.refuse(op, "window-too-long", input=[x], start_index=1, length=w)
    if summing:
        r.refuse(op, "length-negative", input=[x], start_index=0, length=-2)
    else:
        r.refuse(op, "start-low", input=[x], start_index=-w - 1)


def true_polygamma(n, x):
    """mpmath's value, with Paddle's conventions at the poles."""
    x = float(x)
    if math.isnan(x):
        return x
    if x <= 0 and x.is_integer():
        if n == 0:
            return -math.copysign(math.inf, x) if x == 0 else math.nan
        return math.inf if n % 2 else -math.inf
    with mpmath.workdps(60):
        return float(mpmath.psi(n, mpmath.mpf(x)))


def record_polygamma(r):
    def add(tag, x, n, grad=True):
        """Record a case and insist that Paddle used under a third of the tolerance."""
        x = np.asarray(x)
        rtol = 1e-11 if x.dtype == np.float64 else 2e-5
        atol = rtol / 5 if n == 0 else 0.0  # digamma has roots among the inputs
        case = r.add("polygamma", tag, dict(x=x, n=n), (rtol, atol), grad)
        checks = [(case["out"][0], n, 1.0)]
        if "grads" in case:
            checks.append((case["grads"][0], n + 1, r.arrays[case["out_grad"]]))
        for key, order, factor in checks:
            truth = np.reshape([true_polygamma(order, v) for v in x.flat], x.shape)
            np.testing.assert_allclose(
                r.arrays[key], truth * factor, rtol / 3, atol / 3, err_msg=case["id"]
            )

    def positive(shape, low, high, dtype):
        return np.asarray(np.exp(r.rng.uniform(math.log(low), math.log(high), shape)), dtype)

    def negative(size, depth):
        """Clear of the half-integers, where even orders cancel badly."""
        offset = r.rng.uniform(0.02, 0.4, size) * r.rng.choice([-1, 1], size)
        return offset - r.rng.integers(1, depth + 1, size)

    row, counting = [2, 3, 5, 2.25, 7, 7.25], [0.0, 1, 2, 3, 4, 5]
    for dtype in FLOATS:
        for n in (1, 2, 3):
            add("unit", np.array(row, dtype), n)
    block = [[-2, *row[1:]], counting]
    add("unit", block, 1, grad=False)
    add("unit", [block, [[6, 7, 8, 9, 1, 2], counting]], 2, grad=False)
    mixed = [negative(20, 3), r.rng.uniform(0.01, 3, 20), r.rng.integers(1, 100, 40)]
    add("unit", np.concatenate(mixed), 1)
    for dtype in FLOATS:
        for n in (0, 1, r.int(2, 3), r.int(4, 7)):
            add("positive", positive(r.shape(r.int(1, 3), 30), 0.02, 200, dtype), n)
        for n in (0, 1, r.int(2, 6)):
            # Paddle's float32 digamma gradient is wrong below about -6.
            grad = (dtype, n) != ("float32", 0)
            add("negative", negative(r.int(9, 17), 40).astype(dtype), n, grad)
        add("extreme", positive(15, 1e-9, 1e9, dtype), r.int(0, 1))
        add("poles", np.array([0, -r.int(1, 9), np.nan, r.real(1, 9)], dtype), r.int(1, 4), False)
    add("poles", np.array([0, -0.0, -r.int(1, 9), np.nan, np.inf], r.pick(FLOATS)), 0, False)
    add("negative", negative(r.int(5, 9), 3).astype("float32"), 0)
    add("half-integers", 0.5 - r.rng.integers(1, 30, 8), r.pick([1, 3, 5]), grad=False)
    add("far-negative", negative(4, 900), r.int(0, 3))
    add("high-order", positive(12, 0.5, 20, "float32"), r.int(8, 14))
    add("high-order", positive(12, 0.3, 80, "float64"), r.int(15, 40))
    add("high-order", positive(12, 1.0, 60, "float64"), r.int(60, 120))
    for dtype in SMALL_INTS + INTS:
        add(dtype, r.rng.integers(1, 120, r.shape(2, 12)).astype(dtype), r.int(0, 3))
    add("rank9", positive(r.shape(9, 48), 0.1, 20, "float32"), r.int(0, 3))
    add("0d", positive((), 0.1, 20, "float64"), r.int(0, 3))
    add("empty", r.values(r.empty_shape(3)), r.int(0, 3))

    x = positive(3, 1, 9, "float32")
    r.refuse("polygamma", "n-negative", x=x, n=-r.int(1, 5))
    r.refuse("polygamma", "n-float", x=x, n=1.0)
    r.refuse("polygamma", "complex", x=x.astype("complex64"), n=1)


def record_prior_box(r):
    def add(tag, dtype, feature, image, **attrs):
        args = dict(input=np.zeros(feature, dtype), image=np.zeros(image, dtype), **attrs)
        # Paddle holds the attributes in float32 whatever the output dtype is.
        r.add("prior_box", tag, args, (2e-6, 2e-6) if dtype == "float32" else (1e-6, 1e-6))

    def maps():
        return (1, 1, r.int(1, 4), r.int(1, 5)), (1, r.int(1, 3), r.int(17, 40), r.int(17, 40))

    def sizes(count):
        low = [r.real(2, 16) for _ in range(count)]
        return low, [round(s + r.real(0.5, 14), 3) for s in low]

    unit = dict(
        min_sizes=[2.0, 4.0], aspect_ratios=[2.0, 3.0], flip=True, clip=True, steps=[1.25, 1.25]
    )
    shapes = (2, 2, 4, 4), (2, 3, 5, 5)
    add("unit", "float32", *shapes, max_sizes=[5.0, 10.0], **unit)
    add("unit", "float32", *shapes, max_sizes=[], **unit)
    add("unit", "float32", *shapes, max_sizes=[5.0, 10.0], min_max_aspect_ratios_order=True, **unit)
    add("unit", "float32", (2, 2, 8, 8), (2, 2, 10, 10), min_sizes=[2.0, 4.0], clip=True, flip=True)
    for bits in range(16):
        has_max, order, flip, clip = (bool(bits >> i & 1) for i in range(4))
        low, high = sizes(r.int(1, 2) + (bits % 5 == 0))
        add(
            "random",
            r.pick(FLOATS),
            *maps(),
            min_sizes=low,
            max_sizes=high if has_max else None,
            aspect_ratios=[r.real(0.3, 3.5) for _ in range(r.int(1, 2))],
            variance=[r.real(0.05, 0.5) for _ in range(4)],
            flip=flip,
            clip=clip,
            steps=[r.real(2, 9), r.real(2, 9)] if r.coin() else [0.0, 0.0],
            offset=r.pick([0.5, 0.0, r.real(0, 1)]),
            min_max_aspect_ratios_order=order,
        )
    for tag, attrs in [
        ("repeated-ratios", dict(aspect_ratios=[2.0, 1.0, 0.5, 2.0, 3.0], flip=True)),
        ("repeated-ratios", dict(aspect_ratios=[0.5, 2.0, 1.0000005, 0.5, 2.00001])),
        ("no-ratios", dict(aspect_ratios=[])),
        ("one-step-zero", dict(steps=[0.0, r.real(2, 9)])),
        ("one-step-zero", dict(steps=[r.real(2, 9), 0.0])),
    ]:
        add(tag, r.pick(FLOATS), *maps(), min_sizes=sizes(1)[0], **attrs)
    add("scalars", "float32", *maps(), min_sizes=r.int(2, 9), aspect_ratios=r.real(1.5, 3))
    feature, image = maps()
    add("empty-map", "float32", (1, 1, 0, feature[3]), image, min_sizes=sizes(2)[0])
    add("empty-batch", "float32", (0, *feature[1:]), image, min_sizes=sizes(1)[0])
    add("empty-image", "float64", feature, (1, 3, image[2], 0), min_sizes=sizes(1)[0])

    low, high = sizes(2)
    good = dict(input=np.zeros(feature, "float32"), image=np.zeros(image, "float32"), min_sizes=low)
    for tag, change in [
        ("input-rank", dict(input=good["input"][0])),
        ("image-rank", dict(image=good["image"][0])),
        ("max-count", dict(max_sizes=high[:1])),
        ("max-below-min", dict(max_sizes=[high[0], low[1] - 1])),
        ("max-equals-min", dict(max_sizes=low)),
        ("steps-count", dict(steps=[1.0, 2.0, 3.0])),
    ]:
        r.refuse("prior_box", tag, **{**good, **change})


def bin_bounds(low, high, scale, bins, dtype, fuse_size=0, fuse_edge=False):
    """Unclipped bin bounds along one axis, with or without fused multiply-adds."""

    def rounded(value):
        return Fraction(float(np.dtype(dtype).type(float(value))))

    def nearest(value):
        return int(math.copysign(math.floor(abs(float(value)) + 0.5), value))

    scale = Fraction(float(np.float32(scale)))
    exact_start, exact_end = nearest(low) * scale, (nearest(high) + 1) * scale
    start, end = rounded(exact_start), rounded(exact_end)
    size = [end - start, exact_end - start, end - exact_start][fuse_size]
    step = rounded(max(rounded(size), rounded(0.1)) / bins)
    edges = [
        rounded((i * step if fuse_edge else rounded(i * step)) + start) for i in range(bins + 1)
    ]
    return [(math.floor(a), math.ceil(b)) for a, b in itertools.pairwise(edges)]


def fusion_proof(box, scale, size, dtype):
    """Whether every compiler gives this box the same bins, so CPU and GPU agree."""
    for low, high, bins in [(box[0], box[2], size[1]), (box[1], box[3], size[0])]:
        plain = bin_bounds(low, high, scale, bins, dtype)
        variants = [(s, e) for s in range(3) for e in (False, True)]
        if any(bin_bounds(low, high, scale, bins, dtype, *v) != plain for v in variants):
            return False
    return True


def record_psroi_pool(r):
    def add(tag, x, boxes, counts, size, scale=None, grad=True):
        args = dict(x=x, boxes=np.array(boxes, x.dtype).reshape(-1, 4))
        args.update(boxes_num=np.array(counts, "int32"), output_size=size)
        if scale is not None:
            args["spatial_scale"] = scale
        r.add(
            "psroi_pool", tag, args, (1e-5, 1e-5) if x.dtype == np.float32 else (1e-12, 1e-12), grad
        )

    def draw_box(kind, extent, size, scale, dtype):
        while True:
            low, high = np.sort(r.rng.uniform(0, 1, (2, 2)), axis=0) * extent
            if kind == "outside":
                low, high = np.sort(r.rng.uniform(-1, 2, (2, 2)), axis=0) * extent
            elif kind == "half":
                low, high = np.floor(low) - r.int(0, 2) + 0.5, np.floor(high) + 0.5
            elif kind == "integer":
                low, high = np.floor(low), np.ceil(high)
            elif kind == "degenerate":
                low, high = r.pick([(high, low), (low, low), (high, [*low, extent[0], 0])])
            box = np.concatenate([low, high]).astype(dtype)
            if fusion_proof(box, scale, size, dtype):
                return box

    def random_case(tag, kind, dtype, counts):
        size = [r.int(1, 3), r.int(1, 3)]
        channels = r.int(2, 3 if size[0] * size[1] <= 4 else 2) * size[0] * size[1]
        height, width = r.int(3, 6), r.pick([3, 5, 7])
        scale = r.pick([1.0, 0.5] if kind == "half" else [1.0, 0.25, 0.0625, r.real(0.2, 1.4)])
        extent = np.array([width, height]) / scale
        boxes = [draw_box(kind, extent, size, scale, dtype) for _ in range(sum(counts))]
        x = r.values(
            (len(counts), channels, height, width), "float32" if dtype == "float32" else "float16"
        )
        add(tag, x.astype(dtype), boxes, counts, size[0] if size[0] == size[1] else size, scale)

    boxes = [draw_box("integer", np.array([16, 24]), [2, 2], 0.25, "float64") for _ in range(6)]
    add("unit", r.coarse((3, 12, 6, 4), "float64"), boxes, [1, 2, 3], [2, 2], 0.25)
    boxes = [[1, 5, 8, 10], [4, 2, 6, 7], [12, 12, 19, 21]]
    assert all(fusion_proof(box, 1.0, [7, 7], "float32") for box in boxes)
    add("unit", r.coarse((2, 98, 14, 14), "float32", 8), boxes, [1, 2], 7, grad=False)
    boxes = [[3, 5, 6, 13], [7, 4, 22, 18], [4, 5, 7, 10], [5, 3, 25, 21]]
    assert all(fusion_proof(box, 1.1, [8, 8], "float32") for box in boxes)
    add("unit", r.coarse((2, 128, 12, 12), "float32", 8), boxes, [2, 2], 8, 1.1, grad=False)
    for dtype in FLOATS:
        for kind in ("inside", "integer", "half", "half", "outside", "outside", "degenerate"):
            random_case(kind, kind, dtype, [r.int(2, 4) for _ in range(r.int(1, 2))])
        counts = r.rng.permutation([0, 0, r.int(1, 3), r.int(1, 3)]).tolist()
        random_case("boxless-images", "inside", dtype, counts)
    random_case("overlapping", "inside", "float32", [r.int(15, 25)])
    random_case("no-boxes", "inside", "float32", [0] * r.int(1, 2))
    for dtype in FLOATS:  # floor(v + 0.5) rounds the number just below one half the wrong way
        below = np.nextafter(np.dtype(dtype).type(0.5), 0, dtype=dtype)
        boxes = [[below, below, 2.5, 1.5], [-0.5, -1.5, below, 2.5]]
        add("below-half", r.values((1, 2, 4, r.int(4, 6)), dtype), boxes, [2], [1, 1])
    while True:  # a float32 box whose bins would differ in float64 arithmetic
        scale, bins, low, high = (
            r.pick([0.1, 0.2, 0.3, 0.6, 0.7]),
            r.int(2, 3),
            r.int(0, 9),
            r.int(9, 19),
        )
        box = [low, 0, high, 1]
        differs = bin_bounds(low, high, scale, bins, "float32") != bin_bounds(
            low, high, scale, bins, "float64"
        )
        if differs and fusion_proof(box, scale, [1, bins], "float32"):
            break
    add("float32-edges", r.values((1, 2 * bins, 2, 17)), [box], [1], [1, bins], scale)
    add("empty-map", r.values((1, 8, 0, r.int(1, 5))), [[0, 0, 2, 2]], [1], 2)
    add("empty-batch", r.values((0, 8, 3, r.int(1, 5))), [], [], 2)

    good = dict(x=r.coarse((2, 8, 2, 3), "float32"), boxes=r.coarse((3, 4), "float32", 16))
    good.update(boxes_num=np.array([1, 2], "int32"), output_size=2)
    call("psroi_pool", good)
    for tag, change in [
        ("count-sum", dict(boxes_num=np.array([1, r.int(3, 6)], "int32"))),
        ("count-length", dict(boxes_num=np.array([1, 1, 1], "int32"))),
        ("count-rank", dict(boxes_num=np.array([[1, 2]], "int32"))),
        ("channels", dict(output_size=[1, 3])),
        ("size-zero", dict(output_size=0)),
        ("size-negative", dict(output_size=-2)),
        ("x-rank", dict(x=good["x"][0])),
        ("boxes-width", dict(boxes=r.coarse((3, 5), "float32"))),
        ("scale-zero", dict(spatial_scale=0.0)),
        ("scale-negative", dict(spatial_scale=-r.real(0.1, 2))),
    ]:
        r.refuse("psroi_pool", tag, **{**good, **change})


def record_box_coder(r):
    def boxes(count, dtype, normalized=True, inverted=False):
        corner, size = r.rng.uniform(-0.1, 0.7, (count, 2)), r.rng.uniform(0.1, 0.5, (count, 2))
        if inverted:
            size *= r.rng.choice([-1, 1], size.shape)
        return (np.hstack([corner, corner + size]) * (1 if normalized else 40)).astype(dtype)

    def add(tag, dtype, code, rows, cols, listed, normalized=True, axis=0, inverted=False):
        count = rows if code == DECODE and axis == 1 else cols
        variance = [r.real(0.1, 0.9) for _ in range(4)]
        if not listed:
            variance = r.rng.uniform(0.1, 0.9, (count, 4)).astype(dtype)
        if code == ENCODE:
            target = boxes(rows, dtype, normalized, inverted)
        else:
            target = r.rng.uniform(-1.5, 1.5, (rows, cols, 4)).astype(dtype)
        args = dict(
            prior_box=boxes(count, dtype, normalized, inverted),
            prior_box_var=variance,
            target_box=target,
        )
        if tag != "defaults":
            args.update(code_type=code, box_normalized=normalized, axis=axis)
        # A listed variance is rounded to float32 even for float64 boxes.
        tol = (1e-5, 3e-5) if dtype == "float32" else (1e-6, 1e-12) if listed else (1e-12, 1e-12)
        case = r.add("box_coder", tag, args, tol)
        if dtype == "float32":  # float64 arithmetic must pass as well
            wide = dict(args, prior_box_var=np.broadcast_to(variance, (count, 4)).copy())
            wide = {
                k: v.astype("float64") if isinstance(v, np.ndarray) else v for k, v in wide.items()
            }
            want = call("box_coder", wide).numpy()
            np.testing.assert_allclose(r.arrays[case["out"][0]], want, tol[0] / 2, tol[1] / 2)

    add("unit", "float32", DECODE, 3, 81, False, False)
    add("unit", "float32", ENCODE, 10, 20, False, inverted=True)
    add("unit", "float32", DECODE, 30, 7, False, False, axis=1)
    add("unit", "float32", DECODE, 30, 7, True, False, axis=1)
    for dtype in FLOATS:
        for normalized in (True, False):
            for listed in (True, False):
                add(
                    "encode",
                    dtype,
                    ENCODE,
                    r.int(1, 7),
                    r.int(2, 7),
                    listed,
                    normalized,
                    r.int(0, 1),
                )
            for axis in (0, 1):
                # Paddle's CPU kernel misreads a listed variance when decoding float64.
                listed = dtype == "float32" and normalized != bool(axis)
                add("decode", dtype, DECODE, r.int(2, 7), r.int(2, 7), listed, normalized, axis)
    add("defaults", "float32", ENCODE, r.int(1, 7), r.int(1, 7), True)
    add("inverted", "float64", ENCODE, r.int(3, 7), r.int(3, 7), False, inverted=True)
    side = r.int(3, 6)
    add("square", "float32", DECODE, side, side, False, axis=1)
    add("empty", "float32", ENCODE, 0, r.int(1, 7), False)
    add("empty", "float32", ENCODE, r.int(1, 7), 0, True)
    add("empty", "float64", DECODE, r.int(1, 7), 0, False, axis=1)

    m = r.int(2, 4)
    encode = dict(
        prior_box=boxes(m, "float32"),
        prior_box_var=[0.1, 0.1, 0.2, 0.2],
        target_box=boxes(5, "float32"),
    )
    decode = dict(encode, target_box=r.values((5, m, 4)), code_type=DECODE)
    for tag, good, change in [
        ("code-type", encode, dict(code_type="corner")),
        ("variance-count", encode, dict(prior_box_var=[0.1, 0.1, 0.2])),
        ("variance-shape", encode, dict(prior_box_var=r.values((m + 1, 4)))),
        ("prior-width", encode, dict(prior_box=r.values((m, 5)))),
        ("encode-target-rank", encode, dict(target_box=decode["target_box"])),
        ("encode-target-width", encode, dict(target_box=r.values((5, 3)))),
        ("decode-target-rank", decode, dict(target_box=boxes(m, "float32"))),
        ("decode-axis0-count", decode, dict(target_box=r.values((m, 5, 4)))),
        ("decode-axis1-count", decode, dict(axis=1)),
        ("decode-axis", decode, dict(axis=2)),
    ]:
        r.refuse("box_coder", tag, **{**good, **change})


def record_nms(r):
    def boxes(n, dtype):
        corners, sizes = r.rng.uniform(0, 10, (n, 2)), r.rng.uniform(2, 8, (n, 2))
        return np.hstack([corners, corners + sizes]).astype(dtype)

    def scores(n, dtype):  # with no ties, which Paddle leaves open
        return (r.rng.permutation(n) / n - 0.5).astype(dtype)

    for dtype, n in itertools.product(FLOATS, [1, 33, 70]):
        args = {"boxes": boxes(n, dtype), "iou_threshold": r.real(0.1, 0.7)}
        r.add("nms", "in-order", args)
        r.add("nms", "scores", args := {**args, "scores": scores(n, dtype)})
        args = {**args, "category_idxs": r.rng.integers(0, 4, n), "categories": [0, 1, 2, 3, 7]}
        r.add("nms", "categories", args)
        if n > 1:
            r.add("nms", "top-k", {**args, "categories": [3, 1], "top_k": r.pick([3, n])})
    for dtype, threshold in zip(FLOATS * 3, [0.0, 0.1, 0.2, 0.7, 1.0, 0.5], strict=True):
        # Whole corners give IoUs that equal the threshold, and flat and inverted boxes.
        corners = r.rng.integers(0, 4, (60, 2))
        whole = np.hstack([corners, corners + r.rng.integers(-1, 6, (60, 2))]).astype(dtype)
        whole[7, 2], whole[11, 0] = np.inf, np.nan
        r.add("nms", "degenerate", {"boxes": whole, "iou_threshold": threshold})
    r.add("nms", "default", {"boxes": boxes(40, "float32")})
    good = {"boxes": boxes(4, "float32"), "scores": scores(4, "float32")}
    r.refuse("nms", "no-categories", **good, category_idxs=np.zeros(4, "int64"))
    r.refuse("nms", "rank", boxes=good["boxes"][0])
    r.refuse("nms", "dtype", boxes=good["boxes"].astype("int32"))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", help="the .npz file to write")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    paddle.set_device("cpu")
    r = Recorder(options.seed)
    record_flip(r)
    record_triangle(r, "tril")
    record_triangle(r, "triu")
    record_flatten(r)
    record_partial(r, "partial_sum")
    record_partial(r, "partial_concat")
    record_polygamma(r)
    record_prior_box(r)
    record_psroi_pool(r)
    record_box_coder(r)
    record_nms(r)
    r.save(options.out)
    errors = sum("raises" in case for case in r.cases)
    print(
        f"Paddle {paddle.__version__}: {len(r.cases) - errors} results, "
        f"{errors} refusals -> {options.out}"
    )


if __name__ == "__main__":
    main()
