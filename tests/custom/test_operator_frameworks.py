"""An `Operator` under the gradients, batches and compilers of each framework."""

import numpy as np
import pytest

import numba_phi as phi
from frameworks import FRAMEWORKS
from support import HAS_GPU, sample
from top_k import reference, top

pytestmark = [
    pytest.mark.unsanitized,
    *(
        pytest.mark.filterwarnings(f"ignore::{category}:(torch|paddle)")
        for category in ("DeprecationWarning", "FutureWarning", "UserWarning")
    ),
]


def _label(name):
    return f"{name}-gpu" if HAS_GPU else name


def only(*names):
    return pytest.mark.parametrize("fw", names, indirect=True, ids=_label)


@pytest.fixture(params=list(FRAMEWORKS), ids=_label)
def fw(request):
    framework = FRAMEWORKS[request.param]()
    with phi.backend("cpu"), framework.context():
        yield framework


def gradients(fw, f, *xs):
    xs = [*map(fw.put, xs)]
    return fw.get(fw.vjp(f, xs, [fw.put(np.ones_like(*fw.get(f(*xs))))]))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_top_k_trains(fw, is_compiled):
    x, target, weight = sample((4, 3), "f8"), sample((4, 2), "f8", 1), sample((3, 5), "f8", 2)
    data, goal, ours = map(fw.put, (x, target, weight))

    def loss(weight):
        return ((top(data @ weight)[0] - goal) ** 2).mean()

    step, losses = fw.compile(loss) if is_compiled else loss, []
    for _ in range(4):
        values, places = reference(x @ weight)
        scores_grad = np.zeros((4, 5))
        np.put_along_axis(scores_grad, places, 2 * (values - target) / values.size, -1)
        losses.append(((values - target) ** 2).mean())
        np.testing.assert_allclose(*fw.get(step(ours)), losses[-1], 1e-12)
        rate = 0.1 / (x * x).mean()
        weight = weight - rate * x.T @ scores_grad
        ours = fw.put(*fw.get(ours - rate * fw.vjp(step, [ours], [fw.put(np.array(1.0))])[0]))
    assert (np.diff(losses) < 0).all()


@only("torch", "jax")
def test_batches_forward_mode_and_a_second_derivative(fw):
    x, direction, weights = (sample((3, 2, 5), "f8", seed) for seed in range(3))
    values, places = fw.get(fw.vmap(lambda x: top(x, k=3), 1)(fw.put(x)))
    np.testing.assert_equal((values, places), reference(x.swapaxes(0, 1), 3))

    def cubes(x):
        return top(x)[0] ** 3

    def first(x):
        return fw.vjp(fw.vmap(cubes, 0), [x], [fw.put(np.ones((3, 2, 2)))])

    with pytest.raises(TypeError, match="no forward mode"):
        fw.jvp(cubes, [fw.put(x)], [fw.put(direction)])
    is_top = x >= reference(x)[0][..., -1:]
    [second] = fw.get(fw.vjp(first, [fw.put(x)], [fw.put(weights)]))
    np.testing.assert_allclose(second, 6 * x * weights * is_top, 1e-12)


@only("torch")
def test_one_graph_serves_each_size_and_each_k(fw):
    compiled = fw.compile(lambda x, k: top(x, k)[0])
    for count, (shape, k) in enumerate([((4, 7), 3), ((6, 9), 2), ((5, 8), 4)]):
        x = sample(shape, "f8")
        with fw.xp.compiler.set_stance("fail_on_recompile" if count else "default"):
            compiled(there := fw.put(x).requires_grad_(), k).sum().backward()
        np.testing.assert_equal(*fw.get(there.grad), x >= reference(x, k)[0][:, -1:])


def scaling(factors):
    scale = phi.ElementwiseKernel(lambda x: x * factors["kernel"])

    @phi.Operator(lambda x: phi.Meta((factors["rule"], *x.shape), x.dtype))
    def scaled(x, *, out):
        out[...] = scale(x)

    @scaled.gradient
    def _(x, *, out_grad):
        return scale(out_grad.sum(0)) * factors["gradient"]

    return scaled


def test_a_backward_pass_runs_what_its_call_saw(fw):
    scaled = scaling(factors := {"kernel": 2, "rule": 1, "gradient": 1})

    def changing(x):
        y = scaled(x)
        factors.update({name: value + 1 for name, value in factors.items()})
        return y

    for slope, count in (2, 1), (3 * 2 * 2, 2):
        [got] = fw.get(fw.vjp(changing, [fw.put(np.ones(1))], [fw.put(np.ones((count, 1)))]))
        assert got.tolist() == [slope]


@only("torch")
def test_a_compiled_graph_sees_each_change(fw):
    scaled = scaling(factors := {"kernel": 2, "rule": 1, "gradient": 1})
    compiled = fw.compile(lambda x: scaled(x))
    for name, slope in ("gradient", 2), ("rule", 4), ("kernel", 8), ("kernel", 12):
        x = fw.put(np.ones(2)).requires_grad_()
        y = compiled(x)
        assert y.tolist() == [[factors["kernel"]] * 2] * factors["rule"]
        factors[name] += 1
        y.sum().backward()
        assert x.grad.tolist() == [slope] * 2


@only("torch")
def test_a_gradient_keeps_a_kernel_that_the_graph_follows(fw):
    factor = [2.0]
    scale = phi.ElementwiseKernel(lambda x: x * factor[0])
    scaled = phi.Operator(lambda x: x)(lambda x, *, out: scale(x, out=out))
    scaled.gradient(lambda x, *, out_grad: scale(out_grad))
    compiled = fw.compile(lambda x: 0 * scale(x) + scaled(x))
    for _ in range(3):
        y = compiled(x := fw.put(np.ones(())).requires_grad_())
        factor[0] += 1
        y.backward()
        assert y.item() == x.grad.item() == factor[0] - 1


@only("torch")
def test_a_first_call_may_be_exported_and_a_rule_cannot_go_stale(fw):
    torch, floor = fw.xp, phi.ElementwiseKernel(lambda x: max(x, 0.5))
    rule = phi.Operator(lambda x: x.astype(torch.get_default_dtype()))
    floored = rule(lambda x, *, out: out.fill(floor(x)))

    class Model(torch.nn.Module):
        def forward(self, x):
            return floored(x)

    x = fw.put(np.arange(2.0))
    assert torch.export.export(Model(), (x,)).module()(x).tolist() == [0.5, 1]
    torch.set_default_dtype(torch.float64)
    try:
        with pytest.raises(ValueError, match="its shape rule has changed"):
            floored(x)
    finally:
        torch.set_default_dtype(torch.float32)


@phi.Operator(lambda x, y, n: (x, y))
def both(x, y, n, *, out):
    out[0][...], out[1][...] = x, y


def with_gradient(function):
    operator = phi.Operator(lambda x, y, n: (x, y))(both.__wrapped__)
    operator.gradient(lambda x, y, n, *, out_grad: function(*out_grad))
    return lambda x, y: operator(x, y, 1)[0]


def test_an_unused_result_has_zeros_for_its_gradient(fw):
    got = gradients(fw, with_gradient(lambda a, b: (a + 2, b + 5, None)), np.ones(2), np.ones(3))
    assert [x.tolist() for x in got] == [[3] * 2, [5] * 3]


def test_one_array_may_be_the_gradient_of_two_arguments(fw):
    f = with_gradient(lambda a, b: (a, a, None))
    got = gradients(fw, lambda x, y: 5 * x + 2 * y + f(x, y), np.ones(2), np.ones(2))
    assert [x.tolist() for x in got] == [[6] * 2, [3] * 2]


def test_a_check_gives_the_gradient_the_callers_arrays(fw, monkeypatch):
    monkeypatch.setattr("numba_phi.testing.operators.with_gpu_compiler", lambda job: None)
    xp, sine = getattr(fw, "xp", None) or fw.jax.numpy, phi.ElementwiseKernel(lambda x: np.sin(x))
    operator = phi.Operator(lambda x: x)(lambda x, *, out: sine(x, out=out))
    operator.gradient(lambda x, *, out_grad: xp.cos(x) * out_grad)
    assert phi.testing.check(operator, fw.put(sample(5)))["gradient"] == "passed"


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (lambda a, b: None, "an entry for each of the 3 arguments, got 1"),
        (lambda a, b: (a, b), "an entry for each of the 3 arguments, got 2"),
        (lambda a, b: (a, None, None), "no gradient for y, which needs one"),
        (lambda a, b: (b, a, None), r"the entry for x must have shape \[2\]"),
        (lambda a, b: (a, 0.0, None), "the entry for y must be an array"),
        (lambda a, b: (a, b > 0, None), "the dtype of the entry for y"),
        (lambda a, b: (a, b, b), "the entry for n must be None"),
        (None, "both: has no gradient"),
    ],
)
def test_a_missing_or_malformed_gradient_is_an_error(fw, function, text):
    f = with_gradient(function) if function else lambda x, y: both(x, y, 1)[0]
    with pytest.raises((TypeError, ValueError, OSError), match=text):  # Paddle raises the last
        gradients(fw, f, np.ones(2), np.ones(3))


@only("torch")
def test_a_gradient_may_use_its_framework_but_no_tensor_may_be_named(fw):
    torch, weight = fw.xp, fw.put(np.ones(2)).requires_grad_()
    f = with_gradient(lambda a, b: (torch.nn.functional.relu(a).float(), torch.ones_like(b), None))
    assert [x.tolist() for x in gradients(fw, f, np.ones(1), np.ones(1))] == [[1], [1]]

    @phi.Operator(lambda x: x)
    def hidden(x, *, out):
        phi.flip(weight, 0, out=out)

    with pytest.raises(TypeError, match="names a Tensor"):
        hidden(weight)
