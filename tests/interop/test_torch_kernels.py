"""Users' kernels and random state under PyTorch's transforms."""

import math

import numpy as np
import pytest

import numba_phi as phi
from kernel_table import snake
from support import SCRIPTS, capturing, run_python

torch = pytest.importorskip("torch")
from torch.utils.checkpoint import checkpoint  # noqa: E402

pytestmark = [
    pytest.mark.unsanitized,
    *(
        pytest.mark.filterwarnings(f"ignore::{category}:torch")
        for category in ("DeprecationWarning", "FutureWarning", "UserWarning")
    ),
]
close = torch.testing.assert_close
noisy = phi.ElementwiseKernel(lambda x, u: x * u)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    with phi.backend("cpu"):
        yield request.param


def leaf(place, *shape):
    values = np.random.default_rng(shape).uniform(0.5, 2, shape)
    return torch.tensor(values, device=place, requires_grad=True)


def plain_snake(x, a, p=1.0):
    return x + p * torch.sin(a * x) ** 2 / a


def compiled(function, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=True, backend=backend)


def test_hessians_and_gradients_for_each_sample(place):
    x, a = leaf(place, 2, 3).detach(), leaf(place, 3).detach()
    for transform in (
        lambda f: torch.func.hessian(lambda a: f(x, a).sum())(a),
        lambda f: torch.func.jacfwd(torch.func.jacfwd(lambda a: f(x, a).sum()))(a),
        lambda f: torch.vmap(torch.func.grad(lambda a, x: f(x, a).sum()), (None, 0))(a, x),
    ):
        close(transform(snake), transform(plain_snake))


@pytest.mark.parametrize("name", ["sum", "logsumexp"])
def test_the_hessian_of_a_scan_by_every_route(place, name):
    x, scan, func = leaf(place, 3).detach(), phi.ScanKernel(name)(lambda x: x * x), torch.func
    plain = torch.cumsum if name == "sum" else torch.logcumsumexp
    want = func.hessian(lambda x: plain(x * x, 0).square().sum())(x)
    for transform in func.hessian, lambda f: func.jacfwd(func.jacfwd(f)):
        close(transform(lambda x: scan(x).square().sum())(x), want)
    assert torch.autograd.gradgradcheck(lambda x: scan(x, exclusive=True)[1:], x.requires_grad_())


def test_the_second_derivative_of_a_product_holds_at_zeros(place):
    product = phi.ReduceKernel("prod")(lambda x: x)
    for values in [2.0, 0.0, 3.0], [0.0, 0.0, 3.0]:
        x, hessian = torch.tensor(values, device=place), torch.autograd.functional.hessian
        close(hessian(product, x), hessian(lambda x: x[0] * x[1] * x[2], x))


def test_constants_inside_func_grad_and_dual_tensors(place):
    x, constant = leaf(place, 3).detach(), torch.arange(3.0, device=place)
    counts, boxes = torch.tensor([1]), torch.tensor([[0.0, 0, 1, 1]], device=place)

    def loss(x):
        pooled = phi.psroi_pool(torch.ones(1, 1, 2, 2, device=place), boxes, counts, 1)
        return (x * phi.flip(constant, 0) * phi.flip(constant + 1, 0) * pooled).sum()

    assert torch.func.grad(loss)(x).tolist() == [6, 2, 0]
    with (forward_ad := torch.autograd.forward_ad).dual_level():
        dual = phi.digamma(forward_ad.make_dual(x, x))
        close(forward_ad.unpack_dual(dual).tangent, x * phi.polygamma(x, 1))


def test_one_graph_serves_every_size_and_draws_what_eager_calls_would(place):
    loss = phi.ReduceKernel("mean")(lambda x, u, n, fixed: x * x * u * n + fixed)
    fixed = phi.lazy.normal(generator=phi.Generator(2**64 - 1))

    def step(x, a, generator):
        u = phi.lazy.uniform(generator=generator)
        return loss(snake(x, a, p=0.5), u, x.shape[0], fixed, axis=0).sum()

    fast, generators = compiled(step), [phi.Generator(2**63) for _ in range(2)]
    for k, size in enumerate(range(3, 6)):
        xs = leaf(place, size, size + 4), leaf(place, size + 4)
        with torch.compiler.set_stance("fail_on_recompile" if k else "default"):
            ys = [f(*xs, each) for f, each in zip((fast, step), generators, strict=True)]
        close(*ys)
        close(*(torch.autograd.grad(y, xs) for y in ys))


def test_compile_around_func_grad_vmap_and_a_checkpoint(place):
    x, a = leaf(place, 2, 3).detach(), leaf(place, 3).detach()
    per_sample = torch.vmap(torch.func.grad(lambda x: phi.digamma(snake(x, a)).sum()))
    close(compiled(lambda x: per_sample(x))(x), per_sample(x))
    x, generator = leaf(place, 9), phi.Generator(1)

    def dropped(x):
        return noisy(x, phi.lazy.uniform(generator=generator)) * 2

    y = compiled(lambda x: checkpoint(dropped, x, use_reentrant=False))(x)
    close(torch.autograd.grad(y.sum(), x)[0] * x, y)


def test_forward_mode_holds_under_the_tracers(place):
    x, forward_ad = leaf(place, 3).detach(), torch.autograd.forward_ad
    want = x * (2 * x + torch.polygamma(1, x))

    def f(x):
        return noisy(x, x) + phi.digamma(x)

    def with_duals(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x))).tangent

    def with_jvp(x):
        return torch.func.jvp(f, (x,), (x,))[1]

    close(compiled(with_duals)(x), want)
    close(compiled(with_jvp)(x), want)
    close(torch.func.linearize(f, x)[1](x), want)
    with pytest.raises(TypeError, match="no forward mode under"):
        torch.func.functionalize(with_jvp)(x)


def test_autograd_may_batch_or_conjugate_the_gradient_that_it_gives(place):
    x, a, functional = leaf(place, 2, 3), leaf(place, 3), torch.autograd.functional

    def derivatives(f):
        for_x, for_a = functional.jacobian(f, (x, a), create_graph=True, vectorize=True)
        return for_x, for_a, torch.autograd.grad(for_x.sum() + for_a.sum(), (x, a))

    close(derivatives(snake), derivatives(plain_snake))
    z = a * (1 + 2j)
    losses = [(f(z, z).conj() * 3j).real.sum() for f in (noisy, torch.mul)]
    close(*(torch.autograd.grad(loss, z) for loss in losses))


def test_a_compiled_graph_follows_a_changed_global(place):
    scale, x = 2.0, leaf(place, 3)
    fast = compiled(phi.ElementwiseKernel(lambda x: scale * x).__call__)
    close(fast(x), 2 * x)
    scale = 3.0
    close(fast(x), 3 * x)


def test_inductor_keeps_kernels_apart_in_its_cache(place, tmp_path):
    script = """
        import sys, torch, numba_phi as phi
        kernel = phi.ReduceKernel("mean", out_dtypes=sys.argv[2])(lambda x, u, p: p * x * x + 0 * u)
        x = torch.rand(5, 4, device=sys.argv[1]).T.requires_grad_()
        model = lambda x: kernel(x + 1, phi.lazy.uniform(), 0.5, axis=0) * 2
        y = torch.compile(model, fullgraph=True, dynamic=True)(x)
        y.sum().backward()
        torch.testing.assert_close(y.float(), ((x + 1) ** 2).mean(0))
        torch.testing.assert_close(x.grad, (x + 1) / 2)
        """
    for dtype in "float32", "float64":
        run_python(
            script, place, dtype, NUMBA_PHI_BACKEND="cpu", TORCHINDUCTOR_CACHE_DIR=str(tmp_path)
        )


def test_an_exported_program_draws_each_time(place):
    class Model(torch.nn.Module):
        def forward(self, x):
            return noisy(x, phi.lazy.uniform())

    x = torch.ones(4, device=place)
    program = torch.export.export(Model(), (x,)).module()
    assert not torch.equal(program(x), program(x))


def test_autocast_keeps_boxes_in_float32(place):
    features, targets = (
        torch.ones(1, 1, 38, 38, device=place),
        torch.tensor([[0.1, 0.1, 0.5, 0.6]], device=place),
    )
    weight, image = leaf(place, 4, 4).float(), np.empty((1, 3, 300, 300))
    want = phi.prior_box(features, image, [30.0])[0].view(-1, 4)
    with torch.autocast(place, torch.bfloat16):
        priors, low = (
            phi.prior_box(features.bfloat16(), image, [30.0])[0].view(-1, 4),
            targets @ weight,
        )
        assert torch.equal(priors, want)
        assert phi.box_coder(priors, None, low.sort().values).dtype == torch.float32
        assert phi.partial_concat([low, targets]).dtype == torch.float32
        assert phi.partial_sum([low, low]).dtype == snake(low, 2.0).dtype == torch.bfloat16
        y = snake(low, weight[0])
    assert torch.autograd.grad(y.sum(), weight)[0].isfinite().all()


@pytest.mark.parametrize("reentrant", [(False, False), (True, True), (True, False), (False, True)])
def test_a_checkpoint_recomputes_the_same_noise(place, reentrant):
    rates, w = torch.full((16,), 50.0, device=place), leaf(place, 16)

    def model(wrap):
        def inner(x):
            local = phi.lazy.uniform(generator=phi.Generator(3))
            return noisy(noisy(x, local) * phi.poisson(rates), phi.lazy.uniform())

        def outer(x):
            return wrap(inner, x * phi.poisson(rates), reentrant[1]) * phi.poisson(rates)

        phi.seed(7)
        w.grad, y = None, wrap(outer, w, reentrant[0]) + wrap(outer, w, reentrant[0])
        y.sum().backward(retain_graph=True)
        y.sum().backward()
        return y, w.grad, phi.poisson(rates)

    close(model(lambda f, x, how: checkpoint(f, x, use_reentrant=how)), model(lambda f, x, _: f(x)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_repeats_any_generator_and_leaves_it_as_it_was(place, reentrant):
    w, ours, theirs = leaf(place, 8), phi.Generator(1), torch.Generator(place)
    default = torch.default_generator if place == "cpu" else torch.cuda.default_generators[0]

    def noise(x):
        for generator in ours.spawn(1)[0], theirs, default:
            x = noisy(x, phi.lazy.uniform(generator=generator))
        return noisy(x * torch.rand_like(x), ours.increment_offset(4)[1] + 1.0)

    y = checkpoint(noise, w, use_reentrant=reentrant)
    before = ours.get_state(), theirs.get_state()
    y.sum().backward()
    close(w.grad * w, y)
    close((ours.get_state(), theirs.get_state()), before)


def test_a_recomputation_cannot_draw_what_the_forward_pass_did_not():
    operands = iter([lambda: 0.5, phi.lazy.uniform])
    y = checkpoint(lambda x: noisy(x, next(operands)()), leaf("cpu", 8), use_reentrant=False)
    with pytest.raises(RuntimeError, match="its forward pass was not seen to"):
        y.sum().backward()


def test_a_torch_generator_supplies_the_state(place):
    rates, generator = torch.full((64,), 1e4, device=place), torch.Generator(place)

    def draw():
        u = phi.lazy.uniform(generator=generator)
        return torch.stack([phi.poisson(rates, generator=generator), noisy(rates, u)])

    generator.manual_seed(5)
    first, second = draw(), draw()
    generator.manual_seed(5)
    assert torch.equal(first, draw())
    assert (first != second).any(1).all()


def test_vmap_decides_whether_samples_share_their_noise(place):
    def of_sample(x):
        y, pull_back = torch.func.vjp(lambda x: noisy(x, phi.lazy.uniform()), x)
        return y, *pull_back(torch.ones_like(x))

    x = torch.ones(3, 8, device=place)
    for randomness, distinct in ("same", 1), ("different", 3):
        y, grad = torch.vmap(of_sample, randomness=randomness)(x)
        assert torch.equal(y, grad)
        assert len(y.unique(dim=0)) == distinct
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(of_sample)(x)


def test_a_compiled_vmap_draws_what_an_eager_one_would(place):
    x, rates = torch.ones(3, 8, device=place), torch.full((8,), 1e6, device=place)

    def of_sample(x):
        return noisy(x, phi.lazy.uniform()), phi.poisson(rates)

    batch, results = torch.vmap(of_sample, randomness="different"), []
    for f in batch, compiled(lambda x: batch(x)):
        phi.seed(1)
        results.append(f(x))
    close(*results)
    assert [len(y.unique(dim=0)) for y in results[0]] == [3, 3]
    with pytest.raises(RuntimeError, match="randomness"):
        compiled(lambda x: torch.vmap(of_sample)(x))(x)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_seeded_loader_repeats(method):
    run_python(None, str(SCRIPTS / "seeded_loader.py"), method)


@pytest.mark.gpu
def test_a_cuda_graph_replays_a_training_step_with_fresh_noise():
    x, a, generator = leaf("cuda", 64, 8), leaf("cuda", 8), torch.cuda.default_generators[0]
    loss = phi.ReduceKernel("logsumexp")(lambda x, a: math.sin(x * a))

    def step():
        y = noisy(x, phi.lazy.uniform(generator=generator))
        return y.detach(), *torch.autograd.grad(y.sum(), x), *torch.autograd.grad(loss(x, a), a)

    step()
    with capturing() as graph:
        y, noise, for_a = step()
    graph.replay()
    before = noise.clone()
    a.data.mul_(1.5)
    graph.replay()
    assert not torch.equal(noise, before)
    close(y, x * noise)
    close(for_a, torch.autograd.grad(torch.sin(x * a).logsumexp((0, 1)), a)[0])
