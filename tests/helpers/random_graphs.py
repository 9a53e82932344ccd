"""Seeded bodies for a `FusedKernel`, as source that NumPy runs too."""

import numpy as np

import numba_phi as phi

_UNARY = [
    "np.tanh({})",
    "np.sin({})",
    "-{}",
    "{} * 0.3 + 1",
    "1 / (1 + {0} * {0})",
    "np.exp(-abs({}))",
]
_UNARY += ["np.sqrt({} ** 2 + 1)", "np.clip({}, -0.77, 0.91)", "np.log1p(np.square({}))"]
_BINARY = ["{} + {}", "{} - {}", "{} * np.cos({})", "{} / (2 + np.sin({}))", "np.logaddexp({}, {})"]
_BINARY += ["np.where({0} > 0.123, {1}, {0} * 2)", "np.maximum({}, {} + 0.0137)"]
_FOLDS = ["sum", "mean", "max", "min", "var"]


def added(x, index, terms):
    np.add.at(x, index, terms)
    return x


@phi.ScanKernel(lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), (1.0, 0.0))
def _affine(a, b):
    return a, b


def recurrence(a, b, axis):
    if hasattr(a, "tracer"):
        return _affine(a, b, axis=axis)[1]
    h, found = 0, []
    for factor, term in zip(np.moveaxis(a, axis, 0), np.moveaxis(b, axis, 0), strict=True):
        found.append(h := factor * h + term)
    return np.stack(found, axis)


_NAMES = {"np": np, "added": added, "recurrence": recurrence}


def _steps(rng, x, shape):
    """Yield the source of operations on an array, with NumPy's meaning."""
    pick, rank = lambda items: items[rng.integers(len(items))], len(shape)
    yield pick(_UNARY).format(x)
    yield f"{x}[None] + np.arange({x}.size).reshape({x}.shape) / {x}.size"
    if not rank:
        return
    k = int(rng.integers(rank))
    n, axes = shape[k], tuple(j for j in range(rank) if j == k or rng.random() < 0.3)
    before = ":, " * k
    for _ in range(3):
        yield f"{x} - {x}.{pick(_FOLDS)}({pick([axes, k, -1])}, keepdims=True) * 0.7"
    powers = f"np.exp({x} - {x}.max({k}, keepdims=True))"
    yield f"{powers} / {powers}.sum({k}, keepdims=True)"
    yield f"{x}.{pick(_FOLDS)}({axes}, keepdims={pick([True, False])})"
    yield f"(1 + np.tanh({x}) / 4).prod({k})"
    yield pick([f"np.cumsum({x}, {k}) / 3", f"np.cumprod(1 + np.sin({x}) / 8, {k})"])
    yield pick([f"np.maximum.accumulate({x}, {k})", f"recurrence(np.sin({x}), {x}, {k})"])
    yield f"{x}.transpose({rng.permutation(rank).tolist()})"
    yield pick([f"np.flip({x}, {k})", f"{x}.reshape(-1, {n})", f"{x}.reshape({n}, -1)"])
    ends = (pick(["", int(rng.integers(-n - 1, n + 2))]) for _ in range(2))
    yield f"{x}[{before}{next(ends)}:{next(ends)}:{pick([1, 1, -1, 2, -3])}]"
    yield f"{x}[{before}{rng.integers(-n, n)}]"
    yield f"np.roll({x}, {rng.integers(-n, n + 1)}, {k})"
    yield f"np.concatenate([{x}[{before}{n // 2}:], np.sin({x})], {k})"
    yield f"np.stack([{x}, {x} * 2], {k})"
    widths = [tuple(rng.integers(0, 4, 2).tolist()) if j == k else (0, 0) for j in range(rank)]
    yield f"np.pad({x}, {widths}, {pick(['constant', 'edge', 'reflect', 'wrap'])!r})"
    yield f"np.take_along_axis({x}, np.sin({x} * 7).argmax({k}, keepdims=True), {k})"
    indices = rng.integers(-n, n, pick([(n + 2,), (2, 2), (3 * n,)])).tolist()
    yield pick([f"{x}[{before}np.array({indices})]", f"np.take({x}, {indices}, {k})"])
    places = f"(np.cos({x} * 5) * {n}).astype(int) % {n}"
    yield f"np.take_along_axis({x}, {places}, {k}) * np.take_along_axis({x}, -1 - {places}, {k})"
    yield f"added(np.zeros_like({x}), np.s_[{before}{rng.integers(-n, n, n).tolist()}], {x})"
    yield f"added(np.cos({x}.reshape(-1)), {places}, {x})"


def random_graph(seed, length=6, largest=7, most=3000):
    """Return a function, its source, and float64 arguments for it."""
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(2, largest + 1, rng.integers(1, 4)).tolist())
    other = tuple(n if rng.random() < 0.6 else 1 for n in shape)[rng.integers(len(shape)) :]
    values = {
        name: rng.standard_normal(own)
        for name, own in zip("xyw", (shape, shape, other), strict=True)
    }
    args, lines = list(values.values()), []
    while len(lines) < length:
        names = list(values)
        x = names[-1] if lines and rng.random() < 0.7 else names[rng.integers(len(names))]
        steps = list(_steps(rng, x, values[x].shape))
        steps += [
            _BINARY[rng.integers(len(_BINARY))].format(x, rng.choice(names)) for _ in range(9)
        ]
        source = steps[rng.integers(len(steps))]
        try:
            value = np.asarray(eval(source, {**_NAMES}, values))
        except ValueError:  # the shapes do not broadcast
            continue
        if 0 < value.size <= most and value.ndim < 5:
            values[name := f"v{len(lines)}"] = value
            lines.append(f"    {name} = {source}")
    results = dict.fromkeys([f"v{length - 1}", f"v{rng.integers(length)}"])
    source = "\n".join(["def body(x, y, w):", *lines, f"    return {', '.join(results)},"])
    exec(source, scope := {**_NAMES, "__name__": __name__})
    return scope["body"], source, args
