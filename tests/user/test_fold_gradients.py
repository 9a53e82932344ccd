"""The gradients of any fold, against a plain loop under PyTorch's autograd."""

import functools
import itertools
import math
import operator
from typing import Any, NamedTuple

import numpy as np
import pytest

import numba_phi as phi
from fold_table import welford
from frameworks import FRAMEWORKS
from support import BFLOAT16, HAS_GPU, assert_same_bits, fetch, listed, sample

torch = pytest.importorskip("torch")
pytestmark = [
    pytest.mark.filterwarnings(f"ignore::{category}:(torch|paddle)")
    for category in ("DeprecationWarning", "FutureWarning", "UserWarning")
]
R, S, slow = phi.ReduceKernel, phi.ScanKernel, pytest.mark.slow


def then(p, q):
    return p[0] * q[0], p[1] * q[0] + q[1]


def matmul(p, q):
    (a, b, c, d), (e, f, g, h) = p, q
    return a * e + b * g, a * f + b * h, c * e + d * g, c * f + d * h


def attend(p, q):
    top = max(p[0], q[0])
    a, b = math.exp(p[0] - top), math.exp(q[0] - top)
    return top, p[1] * a + q[1] * b, p[2] * a + q[2] * b


def _attend(p, q):
    top = torch.maximum(p[0], q[0])
    a, b = (p[0] - top).exp(), (q[0] - top).exp()
    return top, p[1] * a + q[1] * b, p[2] * a + q[2] * b


class Fold(NamedTuple):
    """`body` runs on tensors too, and so does `combine` unless there is an `oracle`."""

    combine: Any
    identity: Any
    body: Any
    oracle: Any = None
    dtype: str = "f8"

    def loop(self, *xs, axis=-1, reverse=False, exclusive=False):
        """Return each result of the scan, one step after another."""
        values = listed(self.body(*torch.broadcast_tensors(*xs)))
        values = torch.broadcast_tensors(*map(torch.as_tensor, values))
        steps = list(zip(*(x.unbind(axis) for x in values), strict=True))[:: 1 - 2 * reverse]
        combine = self.oracle or self.combine
        each = combine if len(values) > 1 else lambda p, q: [combine(*p, *q)]
        totals = list(itertools.accumulate(steps, each))
        if exclusive:
            totals = [[torch.zeros_like(x) for x in steps[0]], *totals[:-1]]
        return [torch.stack(x[:: 1 - 2 * reverse], axis) for x in zip(*totals, strict=True)]


FOLDS = {
    "recurrence": Fold(then, (1.0, 0.0), lambda a, b: (a, a * b)),
    "prod": Fold("prod", None, lambda a, b: a * b, operator.mul),
    "max": Fold("max", None, lambda a, b: a * b, lambda a, b: torch.where(b >= a, b, a)),
    "min": Fold("min", None, lambda a, b: a * b, lambda a, b: torch.where(b <= a, b, a)),
    "ties": Fold(max, -math.inf, lambda a, b: a * b, torch.maximum),
    "moments": Fold(welford, (0, 0.0, 0.0), lambda a, b: (1, a * b, 0.0)),
    "matrices": Fold(matmul, (1.0, 0.0, 0.0, 1.0), lambda a, b: (a, b / 4, a * b / 4, 0.5)),
    "attention": Fold(attend, (-math.inf, 0.0, 0.0), lambda a, b: (a, 1.0, b), _attend),
    "complex": Fold(then, (1.0, 0.0), lambda a, b: (a / 2, a * b), dtype="c16"),
}
QUICK = "recurrence", "max", "moments"
every = pytest.mark.parametrize(
    "name", [x if x in QUICK else pytest.param(x, marks=slow) for x in FOLDS]
)


@functools.cache
def kernel(cls, name):
    return cls(*FOLDS[name][:2])(FOLDS[name].body)


def with_zeros(shape, dtype="f8", seed=0):
    """Return multiples of 1/2, so that many values are zero and many are equal."""
    return np.round(sample(shape, dtype, seed) * 1.5) / 2


def expected(f, xs, grads):
    xs = [torch.tensor(x, requires_grad=True) for x in xs]
    pairs = [(y, torch.tensor(g)) for y, g in zip(f(*xs), grads, strict=True) if g is not None]
    ys, grads = zip(*(x for x in pairs if x[0].requires_grad), strict=True)
    return [x.numpy() for x in torch.autograd.grad(ys, xs, grads, materialize_grads=True)]


def found(device, f, xs, grads, **options):
    grads = device.put(tuple(grads))
    return fetch(f.grad(*device.put(xs), out_grad=grads if grads[1:] else grads[0], **options))


def assert_alike(got, want, tolerance=1e-11):
    for a, b in zip(got, want, strict=True):
        assert a.shape == b.shape
        np.testing.assert_allclose(a, b, tolerance, tolerance * abs(b).max(initial=0), False)


def out_grads(fold, shape):
    return [sample(shape, fold.dtype, 10 + k) for k in range(np.size(fold.identity))]


@every
def test_a_scan_has_the_gradient_of_its_loop(device, name):
    fold, shape = FOLDS[name], (2, device.size(11, 70), 3)
    xs = [with_zeros(shape, fold.dtype, seed) for seed in range(2)]
    grads = out_grads(fold, shape)
    for reverse, exclusive in (False, False), (True, True):
        options = {"axis": 1, "reverse": reverse, "exclusive": exclusive}
        want = expected(functools.partial(fold.loop, **options), xs, grads)
        assert_alike(found(device, kernel(S, name), xs, grads, **options), want)


@slow
@pytest.mark.parametrize("name", ["recurrence", "moments", "attention"])
@pytest.mark.parametrize(
    ("shapes", "axis"),
    [([(3, 5), (5,)], 1), ([(4, 1), (2, 4, 3)], 1), ([(1, 3), (1, 3)], 0), ([(40,), ()], 0)],
)
def test_arguments_broadcast_and_results_may_go_unused(device, name, shapes, axis):
    fold, shape = FOLDS[name], np.broadcast_shapes(*shapes)
    xs = [np.asarray(with_zeros(each, seed=seed)) for seed, each in enumerate(shapes)]
    grads = [*[None] * (len(fold.identity) - 1), sample(shape, "f8")]
    for reverse, exclusive in [(True, False), (False, shape[axis] > 1)]:
        options = {"axis": axis, "reverse": reverse, "exclusive": exclusive}
        if shape[axis] > 1 or name != "moments":
            want = expected(functools.partial(fold.loop, **options), xs, grads)
            assert_alike(found(device, kernel(S, name), xs, grads, **options), want)


def _reduced(fold, axes, *xs):
    xs = [x.movedim(axes, tuple(range(len(axes)))).flatten(0, len(axes) - 1) for x in xs]
    return [x[-1] for x in fold.loop(*xs, axis=0)]


@pytest.mark.parametrize(
    ("name", "axes"),
    [
        ("recurrence", (0, 2)),
        *(pytest.param(x, (1,), marks=slow) for x in FOLDS if callable(FOLDS[x].combine)),
        pytest.param("moments", (0, 1, 2), marks=slow),
    ],
)
def test_a_reduction_has_the_gradient_of_its_loop(device, name, axes):
    fold, shape = FOLDS[name], (3, 4, 2)
    xs = [with_zeros(shape, fold.dtype, seed) for seed in range(2)]
    grads = out_grads(fold, tuple(n for k, n in enumerate(shape) if k not in axes))
    want = expected(functools.partial(_reduced, fold, axes), xs, grads)
    assert_alike(found(device, kernel(R, name), xs, grads, axis=axes), want)


@every
def test_a_fused_body_has_those_gradients_too(device, name):
    fold, shape, scan = FOLDS[name], (3, 4, 2), kernel(S, name)
    if fold.dtype != "f8" or (device.name != "cpu" and name != "recurrence" and not HAS_GPU):
        pytest.skip("a FusedKernel has no complex gradient, and the simulator is slow")
    xs = [with_zeros(shape, seed=seed) for seed in range(2)]

    def body(scan, reduce, a, b):
        totals = listed(scan(a, b * 2, axis=1, reverse=True))
        return sum(totals) + (sum(x[:, None] for x in listed(reduce(b, a))) if reduce else 0)

    reduce = functools.partial(kernel(R, name), axis=(0, 2)) if callable(fold.combine) else None
    loop, grads = reduce and functools.partial(_reduced, fold, (0, 2)), [sample(shape, "f8")]
    want = expected(lambda a, b: [body(fold.loop, loop, a, b)], xs, grads)
    assert_alike(
        found(device, phi.FusedKernel(lambda a, b: body(scan, reduce, a, b)), xs, grads), want
    )


@pytest.fixture(params=list(FRAMEWORKS), ids=lambda name: name + "-gpu" * HAS_GPU)
def fw(request):
    framework = FRAMEWORKS[request.param]()
    with phi.backend("cpu"), framework.context():
        yield framework


def test_a_linear_recurrence_trains(fw):
    scan, x = kernel(S, "recurrence"), sample((4, 30), "f8")
    goal, decay = fw.put(scan(0.8, x)[1]), np.full(1, 0.3)
    for _ in range(40):
        inputs = [fw.put(decay), fw.put(x)]
        error = scan(*inputs)[1] - goal
        decay = decay - 0.0004 * fw.get(fw.vjp(lambda *xs: scan(*xs)[1], inputs, [error]))[0]
    assert abs(decay - 0.8) < 1e-3


def _tensors(*arrays):
    return [
        torch.tensor(x, device="cuda" if HAS_GPU else "cpu", requires_grad=True) for x in arrays
    ]


def _derivatives(f, xs, order):
    """Differentiate some function of the results, and then of its gradients, and so on."""
    ys = [y for y in listed(f(*xs)) if y.requires_grad]
    for _ in range(order):
        total = sum(y.sin().real.sum() for y in ys)
        ys = torch.autograd.grad(total, xs, create_graph=True, materialize_grads=True)
    return [y.detach().cpu().resolve_conj().numpy() for y in ys]


@pytest.mark.parametrize(
    ("name", "kind", "order"),
    [
        ("recurrence", "scan", 2),
        *(pytest.param(x, "scan", 2, marks=slow) for x in FOLDS if x not in ("recurrence", "ties")),
        *(pytest.param(x, "reduce", 2, marks=slow) for x in ("recurrence", "moments")),
        *(pytest.param(x, "fused", 2, marks=slow) for x in ("recurrence", "moments", "prod")),
        pytest.param("prod", "scan", 3, marks=slow),
    ],
)
def test_higher_derivatives_are_those_of_the_loop(name, kind, order):
    fold, scan = FOLDS[name], kernel(S, name)
    xs = [with_zeros(shape, fold.dtype, seed) for seed, shape in enumerate([(2, 7), (7,)])]
    xs[0] = xs[0] + sample((2, 7), "f8") * (name == "attention")  # which has a kink at a tie
    ours, loop = scan if kind == "scan" else phi.FusedKernel(lambda a, b: scan(a, b)), fold.loop
    if kind == "reduce":
        ours = functools.partial(kernel(R, name), axis=1)
        loop = lambda *xs: [x[:, -1] for x in fold.loop(*xs)]  # noqa: E731
    want = _derivatives(loop, [torch.tensor(x, requires_grad=True) for x in xs], order)
    assert_alike(_derivatives(ours, _tensors(*xs), order), want)


@slow
@pytest.mark.parametrize("name", ["prod", "moments"])
def test_long_rows_of_float32_keep_their_digits_and_their_bits(device, name):
    n = device.size(300, 3_000_000)
    x, one = sample(n, "f4", low=1, high=2), np.float32(1)
    if name == "moments":
        run = functools.partial(found, device, kernel(R, name), [x, one], [None, float(n), 1.0])
        want = 1 + 2 * (x - x.mean(dtype="f8"))
    else:
        x = np.float32([2, 0.5] * (n // 2))
        run = functools.partial(found, device, kernel(S, name), [x, one], [np.ones(n, "f4")])
        want = np.cumprod(x, dtype="f8")[::-1].cumsum()[::-1] / x
    assert_alike([got := run()[0]], [want], 1e-6)
    assert_same_bits(run()[0], got)


@slow
def test_small_rates_compound_without_drift(device):
    x = np.full(n := device.size(200, 200_000), -1e-5, "f4")
    [got] = found(device, R(lambda a, b: a + b + a * b, 0.0)(lambda x: x), [x], [1.0])
    np.testing.assert_allclose(got, (1 + np.float64(x[0])) ** (n - 1), 4e-6)  # `1 + total` cancels


@slow
def test_the_identity_is_never_combined(device):
    def positive(a, b):
        if min(a, b) <= 0:
            raise ValueError("not positive")
        return a + b

    [got] = found(device, S(positive, 0.0)(lambda x: x), [np.ones(3)], [np.ones(3)])
    assert got.tolist() == [3, 2, 1]


@slow
@pytest.mark.parametrize("is_fused", [False, True])
def test_a_count_that_is_stored_as_a_float_has_no_part_in_the_gradient(is_fused):
    scan = S(welford, (0, 0.0, 0.0), out_dtypes="f8")(lambda x: (1, x, 0.0))
    f = phi.FusedKernel(lambda x: scan(x)) if is_fused else scan
    x = np.arange(3.0)
    assert f.grad(x, out_grad=(x, None, None))[0].tolist() == [0, 0, 0]
    got = _derivatives(lambda x: math.prod(f(x)[:2]), _tensors(x), 2)
    assert_alike(got, _derivatives(lambda x: x.cumsum(0), _tensors(x), 2))


@slow
def test_a_fused_logsumexp_scan_shares_evenly_among_large_values(device):
    x, grad = np.float32([-np.inf, 1e6, 1e6, 1e6]), np.float32([0, 0, 0, 3])
    [got] = found(device, phi.FusedKernel(lambda x: np.logaddexp.accumulate(x)), [x], [grad])
    np.testing.assert_allclose(got, [0, 1, 1, 1], 1e-6)


@slow
def test_half_types_are_differentiated_before_they_round(device):
    a, b, grad = (sample((2, 40), BFLOAT16, k, 0.8, 1) for k in range(3))
    want = expected(
        FOLDS["recurrence"].loop, [a.astype("f8"), b.astype("f8")], [None, grad.astype("f8")]
    )
    got = found(device, kernel(S, "recurrence"), [a, b], [None, grad])
    for x, y in zip(got, want, strict=True):
        np.testing.assert_allclose(x.astype("f8"), y, 2**-8)


@slow
def test_what_comes_after_the_last_gradient_brings_no_nan(device):
    a, grad = np.array([0.5, 2, np.inf, np.nan]), np.array([1.0, 1, 0, 0])
    got = found(device, kernel(S, "recurrence"), [a, np.ones(4)], [None, grad])
    assert_alike(got, [np.array([3, 1.5, 0, 0]), np.array([1.5, 2, 0, 0])])


def test_no_elements_have_no_gradient(device):
    xs = [np.zeros((2, 0)), np.ones((2, 1))]
    got = found(device, kernel(R, "recurrence"), xs, [1.0, 1.0], axis=1)
    assert_alike(got, [xs[0], np.zeros((2, 1))])
