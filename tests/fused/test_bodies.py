"""What a body may contain, what it means, and what is refused."""

import dataclasses
import enum
import functools
import math
import pickle
import random
import types
import typing

import numpy as np
import pytest
import scipy.special

import numba_phi as phi
from frameworks import along
from numba_phi.fused import tracing
from support import BFLOAT16, assert_close, assert_same_bits, fetch, listed, sample

X, IDS = sample((3, 4), "f8"), np.array([[2], [-1], [0]])
TABLE = np.array([1.0, 2.0, 3.0, 4.0])


def grows(x):
    y = x * 2
    alias = y
    y += 1
    return alias


def two_parts(x):
    total = first = x[0].sum()
    total += x[1].sum()
    return total, first


def smoothed(x):
    return x + 0.1 * (np.roll(x, 1, 0) + np.roll(x, -1, 0) + np.roll(x, 1, 1) + np.roll(x, -1, 1))


def loops(x):
    for k in range(x.shape[0]):
        x = x + k
    return (
        x / math.sqrt(x.shape[-1])
        if isinstance(x.shape[0], int) and isinstance(x, np.ndarray)
        else None
    )


def hops(x):
    at = x.argmax(0)
    y = x[at]
    at += 1
    y += y[0, 0]
    np.subtract.at(y, at, at.astype("u8"))
    np.subtract.at(y, [1, 1], [1, 2, 3, 4])
    return y


BODIES = {
    "folds": lambda x: (x.prod(0), x.std(ddof=1), x.argmin(), (x > 0).any(1), np.all(x < 2)),
    "counts": lambda x: ((x > 0).sum(0), (x > 0).mean(), np.linalg.norm(x, axis=1)),
    "ufuncs' folds": lambda x: (np.logaddexp.reduce(x, 1), np.maximum.accumulate(x), np.cumprod(x)),
    "constants": lambda x: (
        x * TABLE + np.arange(1, 2 * x.shape[1], 2) + np.ones(x.shape) / np.sqrt(x.size)
    ),
    "new arrays": lambda x: (np.zeros_like(x), np.full_like(x, 3, "i2"), np.arange(x.shape[0])),
    "views": lambda x: (
        x.T[None, ..., ::-1],
        np.moveaxis(np.broadcast_to(x, (2, 3, 4)), 0, -1),
        x.repeat(2, 1),
    ),
    "triangles": lambda x: np.tril(x, 1) - np.triu(x[0], -1)[:3],
    "shifts": lambda x: (
        *np.split(x, [1], 1),
        np.diff(x),
        np.roll(x, 5),
        np.pad(x, 1, constant_values=(2, 3)),
    ),
    "gathers": lambda x: (
        x[IDS],
        x[IDS, IDS.T],
        np.take(x, IDS, 1),
        x[:, [1, 1]],
        x[1, IDS],
        x[IDS, None, 0],
    ),
    "look-ups in constants": lambda x: (
        TABLE[x.argmax(1)] * TABLE.sum(),
        np.cos(TABLE)[np.arange(x.shape[0])],
        np.array([[1, 2], [3, x.shape[0]]])[:, (x > 0) * 1],
        np.take(np.eye(4), x.argmin(1), 0) + TABLE.take([0, 0, 1, 2]) * TABLE.take(x.argmin(0)),
    ),
    "other indices": lambda x: (
        x[range(3), [0, x.shape[1] - 1, 1]],
        x[[]],
        *(np.take(x, x.argmax(0) * 7 - 6, 1, mode=mode) for mode in ("wrap", "clip")),
    ),
    "differences": lambda x: (
        np.diff(x > 0),
        np.diff(x, 2, 0, prepend=0, append=x[:2]),
        np.diff(x, 0, prepend=1),
    ),
    "a ufunc's method by another name": lambda x, running=np.maximum.accumulate: running(x),
    "changes after a gather": hops,
    "integers": lambda x: (
        ((x * 9).astype("i4") // 2) ** 2 % 5,
        abs(x.argmax(0) - 5) ** x.argmin(0),
    ),
    "several results": lambda x: (*np.divmod(x, 0.3), np.round(x, 1), np.isclose(x, x + 1e-9)),
    "complex": lambda x: (abs((x + 1j).sum(0)), (x * 1j).imag),
    "bits": lambda x: ~(x * 50 + 128).astype("u1") / 255,
    "a running mean": lambda x: (
        np.cumsum(x, 1) / np.cumsum(np.ones_like(x), 1) + np.outer(np.arange(3), TABLE)
    ),
    "a loss of two parts": two_parts,
    "in place": grows,
    "Python": loops,
}


@pytest.mark.parametrize("name", BODIES)
def test_a_body_means_what_it_does_in_numpy(name):
    for got, want in zip(
        listed(phi.FusedKernel(BODIES[name])(X)), listed(BODIES[name](X)), strict=True
    ):
        np.testing.assert_allclose(got, want, 1e-13, 1e-13, strict=True)


@phi.ElementwiseKernel
def leaky(x, slope):
    if x > 0:
        return x
    return slope * x


def test_kernels_and_operators_in_a_body(device):
    squares = phi.ReduceKernel("mean")(lambda x, y: x * y)
    decayed = phi.ScanKernel(lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), (1.0, 0.0))(
        lambda a, b: (a, b)
    )

    def body(x, slope):
        y = phi.softmax(leaky(x, slope=slope)) + squares(x, x, axis=1, keepdims=True)
        z = phi.flip(phi.tril(y), 1) + phi.polygamma(abs(x) + 1, 1) + phi.digamma(y)
        return phi.flatten(z), decayed(0.5, y, axis=0)[1]

    for got, want in zip(
        device.call(phi.FusedKernel(body), X, 0.1),
        fetch(device.call(body, X, 0.1)) if device.name == "cpu" else body(X, 0.1),
        strict=True,
    ):
        assert_close(got, want, 64, 1)


def test_a_call_on_constants_is_computed_where_the_kernel_is_only_compiled():
    pytest.importorskip("numba_cuda")

    def body(x):
        if phi.flip(TABLE, 0).tolist() != [4, 3, 2, 1]:
            raise ValueError("it has not run")
        return x * leaky(-TABLE, 0.5)

    assert ".entry" in phi.FusedKernel(body).ptx(X)


def test_a_kernels_own_gradient_is_used():
    rounded = phi.ElementwiseKernel(lambda x: np.rint(x), grad=lambda x, g: (3 * g,))
    kernel = phi.FusedKernel(lambda x: (rounded(x) + leaky(x, 0.5) + phi.digamma(x * x)).sum())
    wanted = 3 + np.where(X > 0, 1, 0.5) + 2 * X * scipy.special.polygamma(1, X * X)
    assert_close(kernel.grad(X, out_grad=1.0)[0], wanted, 64, 1)


def test_half_types_round_only_in_results_and_casts(device):
    kernel = phi.FusedKernel(
        lambda x: (x + 1 - 1, (x + 1).astype(x.dtype) - 1, x * TABLE[:1] / np.sqrt(4))
    )
    x = np.array([2**-10], BFLOAT16)
    found = device.call(kernel, x)
    assert [(y.dtype, float(y[0])) for y in found] == [(BFLOAT16, y) for y in (2**-10, 0, 2**-11)]


def test_a_cast_to_an_integer_stops_at_its_limits(device):
    x = np.float32([np.nan, -1e10, 1e10, -3.7, 200.5])
    found = device.call(
        phi.FusedKernel(lambda x: (x.astype("i1"), x.astype("u1"), x.astype("i4"))), x
    )
    assert [y.tolist() for y in found] == [
        [0, -128, 127, -3, 127],
        [0, 0, 255, 0, 200],
        [0, -(2**31), 2**31 - 1, -3, 200],
    ]


def test_numbers_that_decide_the_graph_and_numbers_that_do_not():
    @phi.FusedKernel
    def kernel(x, axis, scale=2.0, *, mode="sum"):
        y = x.sum(axis) if mode == "sum" else x.max(axis)
        return y / scale if scale != 1 else -y

    for axis, scale in (
        (0, 3.0),
        (1, 3.0),
        (1, 1.0),
        (1, 4),
        (-1, 0.0),
        (-1, -0.0),
        ((0, 1), math.nan),
    ):
        for mode in "sum", "max":
            with np.errstate(divide="ignore"):
                wanted = kernel.__wrapped__(X, axis, scale, mode=mode)
            assert_close(kernel(X, axis, scale=scale, mode=mode), wanted, 4)


@dataclasses.dataclass
class Settings:
    scale: float
    weights: list

    def scaled(self, x):
        return x * self.scale + self.weights[0]


def test_a_call_sees_the_constants_and_the_kernels_of_its_moment():
    settings, table, shift = Settings(2.0, [0.0]), np.zeros(4), 0.0
    shifted = phi.ElementwiseKernel(lambda x: x + shift)
    inner = phi.FusedKernel(functools.wraps(grows)(lambda x: x + table))
    kernel = phi.FusedKernel(lambda x: settings.scaled(inner(shifted(x))))
    assert_close(kernel(X), X * 2, 1)
    settings.scale = 3.0
    assert_close(kernel(X), X * 3, 1)
    settings.weights[0], table[1] = 1.0, 5
    assert_close(kernel(X), (X + table) * 3 + 1, 1)
    shift = 0.5
    assert_close(kernel(X), (X + 0.5 + table) * 3 + 1, 1)
    assert_same_bits(pickle.loads(pickle.dumps(kernel))(X), kernel(X))


def test_a_call_sees_a_change_behind_any_kind_of_value():
    class Config:
        dtype, scale = np.float32, 1.0

    class Pair(typing.NamedTuple):
        first: float

        def product(self):
            return self.first * self.second

        second = property(lambda self: plain["scale"])

    class Mode(enum.Enum):
        ON = 1

        def scale(self):
            return plain["scale"]

    class Options(dict):
        factor = 1.0

        def __missing__(self, key):
            return plain[key]

    plain, records, options = {"scale": 1.0}, np.ones(1, [("scale", "f8")]), Options()
    proxy, record, pair, mode = types.MappingProxyType(plain), records[0], Pair(1.0), Mode.ON
    bodies = [
        lambda x: x * Config.scale,
        lambda x: x * record["scale"],
        lambda x: x * proxy["scale"],
        lambda x: x * pair.product(),
        lambda x: x * mode.scale(),
        lambda x: x * Mode.ON.scale(),
        lambda x: x * options.scale,
        lambda x: x * options.factor,
        lambda x: x * options["scale"],
    ]
    kernels = list(map(phi.FusedKernel, bodies))
    for scale in 2.0, 3.0:
        Config.scale = plain["scale"] = records["scale"] = options.scale = Options.factor = scale
        assert [kernel(np.ones(1)).item() for kernel in kernels] == [scale] * len(kernels)
    with pytest.raises(TypeError, match="takes arrays, numbers"):
        phi.FusedKernel(lambda x, config: x * config.scale)(X, Config)


@pytest.mark.parametrize("kind", ["fused", "operator"])
@pytest.mark.parametrize("base", [typing.NamedTuple("Empty", []), dict, enum.Enum])
def test_a_backward_pass_never_reads_a_later_value_through_a_method(kind, base):
    torch, scale = pytest.importorskip("torch"), 2.0

    class Config(base):
        ON = 1

        def factor(self):
            return scale

    config, times = (
        Config.ON if base is enum.Enum else Config(),
        phi.ElementwiseKernel(lambda a, b: a * b),
    )
    kernel = phi.FusedKernel(lambda x: x * config.factor())
    if kind == "operator":
        kernel = phi.Operator(lambda x: x)(lambda x, *, out: times(x, config.factor(), out=out))
        kernel.gradient(lambda x, *, out_grad: [times(out_grad, config.factor())])
    x = torch.ones(1, requires_grad=True)
    y, scale = kernel(x), 3.0
    with pytest.raises(RuntimeError, match="has changed since the call was made"):
        torch.autograd.grad(y, x)
    assert torch.autograd.grad(kernel(x), x)[0].item() == 3


@pytest.mark.parametrize("value", [np.ma.array([1, 5], mask=[0, 1]), bytearray(2), {0: 1}.values()])
def test_a_value_that_cannot_be_copied_is_refused(value):
    with pytest.raises(TypeError, match=r"lose its mask|only the attributes"):
        phi.FusedKernel(lambda x: x * sum(value))(X)


def test_nan_to_num_takes_its_arguments_in_numpys_order():
    x = np.array([np.nan, np.inf])
    assert phi.FusedKernel(lambda x: np.nan_to_num(x, True, 5, 7))(x).tolist() == [5, 7]
    with pytest.raises(TypeError, match="cannot change an array"):
        phi.FusedKernel(lambda x: np.nan_to_num(x, False))(x)


def test_random_operands_have_the_samples_of_other_kernels(device):
    x, plain = abs(sample((3, 4))) * 5, phi.ElementwiseKernel(lambda x, u: u)
    given = phi.FusedKernel(lambda x, u: u + 0 * x.sum(-1, keepdims=True))
    wanted = plain(x, phi.lazy.uniform(generator=phi.Generator(1)))
    assert_same_bits(device.call(given, x, phi.lazy.uniform(generator=phi.Generator(1))), wanted)
    drawing = phi.FusedKernel(lambda x: (phi.lazy.normal() + 0 * x, phi.poisson(x)))
    phi.seed(5)
    found = [device.call(drawing, x) for _ in range(2)]
    phi.seed(5)
    for normal, counts in found:
        assert_same_bits(normal, plain(x, phi.lazy.normal()))
        assert_same_bits(counts, phi.poisson(x))


def test_out_may_be_an_argument(device):
    x = device.put(X.copy())
    phi.FusedKernel(lambda x: x[::-1] - x.mean(0))(x, out=x)
    assert_close(fetch(x), X[::-1] - X.mean(0), 4, 1)


def test_a_masked_value_brings_no_nan_into_a_gradient():
    kernel = phi.FusedKernel(
        lambda x: np.where(x > 0, np.log(x) + np.sqrt(x), 0).sum() + (1 / (1 + np.exp(-x))).sum()
    )
    [found] = kernel.grad(np.float32([0, -200, 4]), out_grad=1.0)
    assert_close(found, [0.25, 0, 0.5 + math.exp(-4) / (1 + math.exp(-4)) ** 2], 4, 1e-30)


def assigns(x):
    x[0] = 1
    return x


def changes(x):
    x += 1
    return x


@pytest.mark.parametrize(
    ("body", "advice"),
    [
        (lambda x: x if x.sum() > 0 else -x, "use np.where"),
        (lambda x: math.exp(x), "ElementwiseKernel"),
        (lambda x: x[x > 0], "use np.where"),
        (lambda x: np.sort(x), "has no numpy.sort"),
        (lambda x: x @ x.T, r"\(a \* b\).sum"),
        (lambda x: scipy.special.erf(x), "ElementwiseKernel"),
        (lambda x: x.exp(), "no exp: write NumPy code"),
        (lambda x: x * np.random.rand(), "phi.lazy.uniform"),
        (lambda x: x * random.random(), "phi.lazy.uniform"),
        (lambda x: phi.partial_sum([x, x]), "cannot call partial_sum"),
        (assigns, "use np.where"),
        (changes, r"write x = x \+ y"),
    ],
)
def test_a_body_that_cannot_be_traced_names_its_line(body, advice):
    with pytest.raises(TypeError, match=f"(?s){advice}.*test_bodies.py.*line \\d+"):
        phi.FusedKernel(body)(X)


def test_a_body_with_a_state_of_its_own_is_refused():
    counter = iter(range(100))
    with pytest.raises(TypeError, match="two runs on the same arguments"):
        phi.FusedKernel(lambda x: x * next(counter))(X)


@pytest.mark.parametrize(
    ("kind", "parameters"), [(phi.FusedKernel, "x"), (phi.Operator(lambda x: x), "x, *, out")]
)
@pytest.mark.parametrize(
    "line",
    [
        "import settings",
        "from settings import scale",
        "from .math import scale",
        "import os",
        "import random",
        "from numpy import random",
        "import numpy as np; np.random.rand()",
    ],
)
def test_an_import_that_could_go_stale_is_refused(kind, parameters, line):
    scope = {"__name__": "model"}
    exec(f"def body({parameters}):\n    {line}\n    return x", scope)
    with pytest.raises(TypeError, match="import that outside"):
        kind(scope["body"])(np.ones(2))


def test_a_body_may_import_a_library_of_functions():
    @phi.FusedKernel
    def body(x):
        import math

        from numpy import exp

        return exp(x) * math.pi

    assert_close(body(np.zeros(2)), np.full(2, math.pi), 1)


def test_a_graph_has_a_limit(monkeypatch):
    monkeypatch.setattr(tracing, "MAX_NODES", 50)
    kernel = phi.FusedKernel(lambda x, n: functools.reduce(lambda y, _: np.sin(y), range(n), x))
    with pytest.raises(ValueError, match="at most 50 nodes"):
        kernel(X, 10**9)


def test_check_compares_a_kernel_with_its_body_on_numpy():
    kernel = phi.FusedKernel(lambda x, axis: x - x.mean(axis, keepdims=True))
    assert phi.testing.check(kernel, sample((3, 5), BFLOAT16), 1)["numpy"] == "passed"
    with pytest.raises(AssertionError, match="differs from its body on NumPy"):
        phi.testing.check(phi.FusedKernel(lambda x: x + x > 0), np.int8([100]))


HARD_GRADIENTS = {
    "a shift against itself": lambda x: (m := x.sum(-1))[:, None] - m[None, :],
    "an element of each row": lambda x: x[np.arange(len(x)), IDS[:, 0]] * x[0, :3],
    "two steps of a stencil": lambda x: smoothed(smoothed(x)),
    "a reversed shift": lambda x: x - (m := x.max(-1, keepdims=True)) + m[::-1],
    "a sum that is a mean's too": lambda x: (
        (e := np.exp(x - x.sum(-1, keepdims=True))) / e.sum(-1, keepdims=True)
        + x.mean(-1, keepdims=True)
    ),
    "many inputs": lambda x: sum(
        np.sin(x * k).T.reshape(-1)[k % 12] * x.reshape(-1)[k % 11] for k in range(60)
    ),
    "a reshape of a transpose": lambda x: np.sin(x.T.reshape(3, 4)) * x - x.T.reshape(3, 4).sum(0),
    "many slices": lambda x: sum(np.pad(x, 30)[k : k + 3, 60 - k : 64 - k] for k in range(60)),
}


@pytest.mark.parametrize("name", HARD_GRADIENTS)
def test_a_gradient_that_a_shortcut_could_spoil(name):
    kernel, direction = phi.FusedKernel(body := HARD_GRADIENTS[name]), sample(X.shape, "f8", 1)
    assert_close(kernel(X), body(X), 64, 1)
    [found] = kernel.grad(X, out_grad=(grad := sample(np.shape(body(X)), "f8", 2)))
    assert (found * direction).sum() == pytest.approx(
        (grad * along(body, [X], [direction])[0]).sum()
    )


def test_arithmetic_on_the_calls_numbers_is_pythons():
    kernel = phi.FusedKernel(lambda x, a, n: (x * (a // 1), x * 2**n))
    for n in 2, 3, -1:
        assert [y.tolist() for y in kernel(np.array([4]), 2.5, n)] == [[8], [4 * 2**n]]


def test_a_number_has_its_own_type():
    kernel = phi.FusedKernel(lambda x, a: x * a if type(a) is not int else -x.astype(int))
    assert [kernel(np.uint8([200]), a).item() for a in (2, np.int64(2), 2.0)] == [-200, 400, 400]


def test_an_object_that_could_go_stale_is_refused():
    class Layer:
        eps = 1.0

        def __call__(self, x):
            return x + self.eps

    layer, name = Layer(), "eps"
    for body in lambda x: layer(x), lambda x: x + getattr(layer, name, 0):
        with pytest.raises(TypeError, match="attribute"):
            phi.FusedKernel(body)(X)
    kernel = phi.FusedKernel(
        lambda x: layer.__call__(x) if isinstance(layer.eps, float) and layer else x
    )
    assert_close(kernel(X), X + 1, 1)
    layer.eps = 2.0
    assert_close(kernel(X), X + 2, 1)
