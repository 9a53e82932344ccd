"""Every operator and each kind of user's kernel, under the transforms of each framework."""

import math

import numpy as np
import pytest
import scipy.optimize
import scipy.special
import scipy.stats
from numba import cuda

import numba_phi as phi
from frameworks import FRAMEWORKS, along
from kernel_table import KERNELS
from operator_table import TABLE, Op
from support import FLOATS, HAS_GPU, listed, sample

pytestmark = [
    pytest.mark.unsanitized,
    *(
        pytest.mark.filterwarnings(f"ignore::{category}:(torch|paddle)")
        for category in ("DeprecationWarning", "FutureWarning", "UserWarning")
    ),
]
OFFSETS = [[0, 2, 2, 5], [0, 1, 3, 5]]
_POOLED = Op(
    "fused_seqpool_cvm",
    lambda *xs: phi.fused_seqpool_cvm(list(xs), OFFSETS, use_cvm=False, cvm=np.zeros((3, 2))),
    lambda *xs: [
        np.diff(np.cumsum(np.vstack([0 * x[0], x]), 0)[at], axis=0)[:, 2:]
        for x, at in zip(xs, OFFSETS, strict=True)
    ],
    FLOATS,
    lambda shape, dtype: [sample(shape, dtype, seed) for seed in range(2)],
    (5, 4),
)
_VIEW = Op("flatten_view", lambda x: phi.flatten(x, 1), lambda x: x.reshape(len(x), -1), FLOATS)
RECORDS = [op for op in (*TABLE, _POOLED, _VIEW, *KERNELS) if op.name != "poisson"]
every = pytest.mark.parametrize("op", RECORDS, ids=lambda op: op.name)
derivable = pytest.mark.parametrize(
    "op", [op for op in RECORDS if op.name != "cvm"], ids=lambda op: op.name
)


def _label(name):
    return f"{name}-gpu" if HAS_GPU else name


def only(*names):
    return pytest.mark.parametrize("fw", names, indirect=True, ids=_label)


@pytest.fixture(params=list(FRAMEWORKS), ids=_label)
def fw(request):
    framework = FRAMEWORKS[request.param]()
    with phi.backend("cpu"), framework.context():
        yield framework


def like(arrays, seed):
    return [sample(x.shape, "f8", seed + k) for k, x in enumerate(arrays)]


def dot(xs, ys):
    return sum(np.vdot(x, y) for x, y in zip(xs, ys, strict=True))


def case(op):
    """Return arrays, a direction that keeps the boxes in their bins, and the results' gradients."""
    xs = op.arrays(op.shape, "f8")
    directions = like(xs, 10)
    if "roi" in op.name:
        directions[1] *= 0
    return xs, directions, like(listed(op.reference(*xs)), 20)


@derivable
def test_the_gradient_matches_differences_of_the_reference(fw, op):
    xs, directions, grads = case(op)
    got = fw.get(fw.vjp(op.call, [*map(fw.put, xs)], [*map(fw.put, grads)]))
    assert [x.shape for x in got] == [x.shape for x in xs]
    want = dot(along(op.reference, xs, directions), grads)
    assert dot(got, directions) == pytest.approx(want, rel=1e-6, abs=1e-7)


@only("torch", "jax")
@derivable
def test_the_second_derivative_matches_differences_of_the_first(fw, op):
    xs, directions, grads = case(op)
    inputs, moves, weights = [*xs, *grads], [*directions, *like(grads, 30)], like(xs, 40)

    def first(*inputs):
        return fw.vjp(op.call, inputs[: len(xs)], inputs[len(xs) :])

    got = fw.get(fw.vjp(first, [*map(fw.put, inputs)], [*map(fw.put, weights)]))
    want = dot(along(lambda *xs: fw.get(first(*map(fw.put, xs))), inputs, moves), weights)
    assert dot(got, moves) == pytest.approx(want, rel=1e-6, abs=1e-7)


@only("torch", "jax")
@derivable
def test_forward_mode_matches_differences_of_the_reference(fw, op):
    xs, directions, _ = case(op)
    got = fw.get(fw.jvp(op.call, [*map(fw.put, xs)], [*map(fw.put, directions)]))
    for a, b in zip(got, along(op.reference, xs, directions), strict=True):
        np.testing.assert_allclose(a, b, 1e-6, 1e-6)


@only("torch", "jax")
@every
def test_a_batch_and_its_gradient_equal_those_of_the_samples(fw, op):
    (first, *others), _, grads = case(op)
    samples, others = [first, first * 1.01], [*map(fw.put, others)]
    batched = fw.vmap(op.call, (1 % (first.ndim + 1), *[None] * len(others)))
    xs, both = [fw.put(np.stack(samples, 1)), *others], [fw.put(np.stack([g, g])) for g in grads]
    results = [fw.get(op.call(fw.put(x), *others)) for x in samples]
    for got, *want in zip(fw.get(batched(*xs)), *results, strict=True):
        np.testing.assert_allclose(got, want, 1e-13)
    got = fw.get(fw.vjp(batched, xs, both))
    own = [fw.get(fw.vjp(op.call, [fw.put(x), *others], [*map(fw.put, grads)])) for x in samples]
    for k, (a, b) in enumerate(zip(*own, strict=True)):
        np.testing.assert_allclose(got[k], a + b if k else np.stack([a, b], 1), 1e-10, 1e-12)


@every
def test_a_compiled_call_and_its_gradient_equal_the_eager_ones(fw, op):
    xs, _, grads = ([*map(fw.put, each)] for each in case(op))
    compiled = fw.compile(op.call)
    for run in (lambda f: f(*xs)), (lambda f: fw.vjp(f, xs, grads)):
        for got, want in zip(fw.get(run(compiled)), fw.get(run(op.call)), strict=True):
            np.testing.assert_allclose(got, want, 1e-13)


@phi.ReduceKernel("mean")
def negative_binomial(k, log_mean, log_size):
    size, total = math.exp(log_size), np.logaddexp(log_mean, log_size)
    count = math.lgamma(k + size) - math.lgamma(size) - math.lgamma(k + 1)
    return -(count + size * (log_size - total) + k * (log_mean - total))


def test_a_negative_binomial_regression_reaches_the_maximum_of_scipys_likelihood(fw):
    rng = np.random.default_rng(0)
    x = np.column_stack([np.ones(400), rng.normal(size=(400, 2))])
    counts = rng.negative_binomial(3, 3 / (3 + np.exp(x @ [1, 0.5, -0.3])))

    def likelihood(p):
        size = np.exp(p[3])
        return -scipy.stats.nbinom.logpmf(counts, size, size / (size + np.exp(x @ p[:3]))).mean()

    features, k, one = fw.put(x), fw.put(counts), [fw.put(np.ones(()))]
    parameters = [fw.put(np.zeros(3)), fw.put(np.zeros(1))]
    for _ in range(120):
        grads = fw.vjp(lambda w, s: negative_binomial(k, features @ w, s), parameters, one)
        steps = zip(fw.get(parameters), fw.get(grads), (0.4, 4), strict=True)
        parameters = [fw.put(p - rate * grad) for p, grad, rate in steps]
    best = scipy.optimize.minimize(likelihood, np.zeros(4), jac="3-point", tol=1e-10).x
    np.testing.assert_allclose(np.concatenate(fw.get(parameters)), best, atol=1e-6)


def test_a_result_that_is_not_used_brings_no_nan(fw):
    both = phi.ElementwiseKernel(lambda x: (2 * x, math.sqrt(x), x > 0))
    x, ones = fw.put(np.array([-1.0, 0.0])), [fw.put(np.ones(2))]
    assert fw.get(fw.vjp(lambda x: both(x)[0], [x], ones))[0].tolist() == [2, 2]


def test_a_gradient_keeps_the_closure_that_its_forward_pass_read(fw):
    scale = 0.0
    kernel = phi.ElementwiseKernel(lambda x: scale * x)

    def twice(x):
        nonlocal scale
        scale = 1.0
        first = kernel(x)
        scale = 10.0
        return first + kernel(x)

    x = fw.put(np.ones(2))
    assert fw.get(fw.vjp(twice, [x], [x]))[0].tolist() == [11, 11]


@only("torch", "jax")
def test_complex_gradients_follow_the_frameworks_own_convention(fw):
    kernel = phi.ElementwiseKernel(lambda z, w: z * z * w.conjugate() + abs(z))
    xs, grads = [fw.put(sample(3, "c16", seed)) for seed in (1, 2)], [fw.put(sample(3, "c16"))]
    want = fw.vjp(lambda z, w: z * z * w.conj() + abs(z), xs, grads)
    np.testing.assert_allclose(fw.get(fw.vjp(kernel, xs, grads)), fw.get(want), 1e-13)


@only("paddle")
def test_paddle_follows_its_own_rules_for_gradients(fw):
    paddle = fw.xp
    x = paddle.to_tensor(np.ones((1, 2, 2, 2), "f4"), stop_gradient=False)
    assert phi.prior_box(x, x, [1.0])[0].stop_gradient
    with paddle.no_grad():
        assert phi.digamma(x).stop_gradient
    with pytest.raises(TypeError, match="would be lost with out="):
        phi.flip(x, 0, out=x.detach().clone())
    phi.poisson(x).sum().backward()
    assert not x.grad.numpy().any()
    half = x.astype("bfloat16")
    KERNELS[0].call(half, half).astype("float32").sum().backward()
    np.testing.assert_allclose(x.grad.numpy(), 1 + math.sin(2) - math.sin(1) ** 2 / 2, 1e-2)


@only("paddle")
def test_paddle_refuses_a_second_backward_pass_and_does_not_crash(fw):
    x = fw.xp.to_tensor(np.ones(2), stop_gradient=False)
    first, second = (y.sum() for y in phi.ElementwiseKernel(lambda x: (2 * x, 3 * x))(x))
    first.backward(retain_graph=True)
    with pytest.raises(Exception, match="only one backward pass"):
        second.backward()
    assert x.grad.tolist() == [2, 2]


@only("paddle")
def test_paddle_differentiates_a_gradient_that_reads_the_result(fw):
    def penalized(total):
        x = fw.xp.to_tensor(np.array([0.5, 2.0, -1.0]), stop_gradient=False)
        [grad] = fw.xp.grad(total(x), x, create_graph=True)
        (grad * grad).sum().backward()
        return x.grad.numpy()

    p = scipy.special.softmax([0.5, 2.0, -1.0])
    want = 2 * p * (p - p @ p)
    np.testing.assert_allclose(penalized(phi.ReduceKernel("logsumexp")(lambda x: x)), want, 1e-12)


@only("paddle")
def test_paddle_refuses_a_gradient_whose_tensors_have_changed(fw):
    total = phi.ReduceKernel("logsumexp")(lambda x: x)

    def clear(i, x):
        x[i] = 0

    plain = phi.Kernel(cuda.jit(clear))
    for change in (
        lambda x, y: phi.ForRange(clear)(1, x.detach()),
        lambda x, y: plain[1, 1](0, x.detach()),
        lambda x, y: phi.ForRange(clear)(1, y.detach().reshape([1])),
        lambda x, y: x.scale_(2.0),
        lambda x, y: y.scale_(2.0),
        lambda x, y: phi.flip(np.zeros(2), 0, out=x.detach()),
    ):
        x = fw.xp.to_tensor(np.ones(2), stop_gradient=False) * 2
        change(x, y := total(x))
        with pytest.raises(Exception, match="changed in place"):
            y.backward()


@only("paddle")
@pytest.mark.parametrize("reentrant", [False, True])
def test_paddle_recomputes_the_same_noise(fw, reentrant):
    from paddle.distributed.fleet.utils import recompute

    noisy = phi.ElementwiseKernel(lambda x, u: x * u)

    def noise(x):
        return noisy(x, phi.lazy.uniform()) * phi.poisson(x.detach() * 1e4)

    x = fw.xp.to_tensor(np.ones(8), stop_gradient=False)
    y = recompute(noise, x, use_reentrant=reentrant, preserve_rng_state=False)
    y.sum().backward()
    np.testing.assert_allclose(x.grad.numpy(), y.numpy(), 1e-15)
