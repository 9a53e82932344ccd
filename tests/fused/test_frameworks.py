"""A `FusedKernel` in PyTorch, JAX, Paddle and Dask, and under their transforms."""

import weakref

import numpy as np
import pytest

import numba_phi as phi
from frameworks import FRAMEWORKS, Torch, along
from support import assert_close, assert_same_bits, capturing, run_python, sample


def body(x, w, eps=0.1):
    y = x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * w
    powers = np.exp(y - y.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True), y[..., 1:].sum()


KERNEL = phi.FusedKernel(body)
ARGS = [sample((3, 5), "f8"), sample(5, "f8", 1)]
GRADS, DIRECTIONS = (
    [sample((3, 5), "f8", 2), np.array(0.7)],
    [sample((3, 5), "f8", 3), sample(5, "f8", 4)],
)
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture
def f(request):
    framework = FRAMEWORKS[request.param]()
    with framework.context():
        yield framework


def in_each(*names):
    return pytest.mark.parametrize("f", names, indirect=True)


def inner(xs, ys):
    return sum(np.sum(x * y) for x, y in zip(xs, ys, strict=True))


def check_training(f, function):
    xs = list(map(f.put, ARGS))
    for got, want in zip(f.get(function(*xs)), body(*ARGS), strict=True):
        assert_close(got, want, 16, 1)
    for _ in range(2):  # the second call is a generated one
        found = f.get(f.vjp(function, xs, list(map(f.put, GRADS))))
        assert inner(found, DIRECTIONS) == pytest.approx(
            inner(GRADS, along(body, ARGS, DIRECTIONS))
        )


@in_each("torch", "jax", "paddle")
def test_it_trains(f):
    check_training(f, KERNEL)


@in_each("torch", "jax")
def test_it_trains_when_compiled(f):
    check_training(f, f.compile(lambda x, w: KERNEL(x, w, eps=0.1)))


@in_each("torch", "jax")
def test_forward_mode(f):
    found = f.get(f.jvp(KERNEL, list(map(f.put, ARGS)), list(map(f.put, DIRECTIONS))))
    for got, want in zip(found, along(body, ARGS, DIRECTIONS), strict=True):
        np.testing.assert_allclose(got, want, 1e-6, 1e-8)


@in_each("torch", "jax")
def test_gradients_of_each_sample_and_of_a_batch(f):
    batch, w = sample((4, 3, 5), "f8"), ARGS[1]
    grad = f.xp.func.grad if isinstance(f, Torch) else f.jax.grad

    def loss(w, x):
        probabilities, total = KERNEL(x, w)
        return probabilities[0, 0] + total

    first = np.zeros((3, 5))
    first[0, 0] = 1
    wanted = np.stack([KERNEL.grad(x, w, out_grad=(first, 1.0))[1] for x in batch])
    assert_close(*f.get(f.vmap(grad(loss), (None, 0))(f.put(w), f.put(batch))), wanted, 64, 1)
    total = grad(lambda w: f.vmap(loss, (None, 0))(w, f.put(batch)).sum())(f.put(w))
    assert_close(*f.get(total), wanted.sum(0), 64, 1)


def test_a_compiled_graph_takes_new_sizes_and_numbers():
    f = Torch()

    def loss(x, w, label, eps):
        return (
            phi.cross_entropy(phi.layer_norm(x, x.shape[-1], w, epsilon=eps), label)
            + KERNEL(x, w, eps)[1]
        )

    compiled = f.compile(loss)
    for rows, eps in (3, 0.1), (6, 0.2), (7, 0.3):
        xs = [
            f.put(sample((rows, 5), "f8")).requires_grad_(),
            f.put(ARGS[1]),
            f.put(np.arange(rows) % 5),
        ]
        ours, theirs = (f.xp.autograd.grad(each(*xs, eps), xs[0]) for each in (compiled, loss))
        f.xp.testing.assert_close(ours, theirs)


def test_the_backward_pass_keeps_only_inputs_and_folds_and_its_own_constants():
    f, scale, sizes = Torch(), 2.0, []
    kernel = phi.FusedKernel(lambda x: np.exp(x * scale) / np.exp(x).sum(-1, keepdims=True))
    x = f.put(ARGS[0]).requires_grad_()
    [wanted] = f.xp.autograd.grad(kernel(x).sum(), x)
    with f.xp.autograd.graph.saved_tensors_hooks(
        lambda t: sizes.append(t.numel()) or t, lambda t: t
    ):
        y = kernel(x)
    scale = 3.0
    assert sizes == [15, 3] and not kernel(x).equal(y)
    assert f.xp.autograd.grad(y.sum(), x)[0].equal(wanted)


def test_noise_follows_pytorchs_seed_and_is_the_same_in_both_passes():
    f = Torch()
    dropout = phi.FusedKernel(lambda x: np.where(phi.lazy.uniform() > 0.5, x, 0) / x.max())
    x, found = f.put(np.ones(64)).requires_grad_(), []
    for seed in 1, 2, 1:
        f.xp.manual_seed(seed)
        found.append(dropout(x))
    assert found[0].equal(found[2]) and not found[0].equal(found[1])
    [grad] = f.xp.autograd.grad(found[0].sum(), x)
    f.xp.testing.assert_close(grad, found[0] - found[0].mean())


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_both_passes_in_a_cuda_graph():
    f, grads = Torch(), None
    xs, grads = [f.put(x).requires_grad_() for x in ARGS], list(map(f.put, GRADS))
    with f.xp.cuda.stream(stream := f.xp.cuda.Stream()):
        f.vjp(KERNEL, [x.detach() for x in xs], grads)
    f.xp.cuda.synchronize()
    with capturing(stream) as graph:
        found = f.xp.autograd.grad(KERNEL(*xs), xs, grads)
    xs[0].detach().mul_(2)
    graph.replay()
    for got, want in zip(
        f.get(found), KERNEL.grad(ARGS[0] * 2, ARGS[1], out_grad=tuple(GRADS)), strict=True
    ):
        assert_close(got, want, 64, 1)


def test_dask_runs_on_chunks_that_split_no_folded_axis():
    da, table = pytest.importorskip("dask.array"), np.arange(7.0)[:, None] ** 2

    @phi.FusedKernel
    def kernel(x, w, u):
        groups = x.reshape(len(x), 2, -1)
        y = (groups - groups.mean(-1, keepdims=True)).reshape(x.shape) * w + u
        return y * np.arange(x.shape[0])[:, None] / x.shape[0] + table, y.max(1), w * 2

    x, w = sample((7, 6), "f8"), sample(6, "f8")
    u = phi.lazy.uniform(generator=phi.Generator(3))
    for got, want in zip(kernel(da.from_array(x, (3, 6)), w, u), kernel(x, w, u), strict=True):
        assert_same_bits(got.compute(), want)
    with pytest.raises(ValueError, match=r"rechunk\(\{1: -1\}\)"):
        kernel(da.from_array(x, 3), w, u)


@in_each("jax")
def test_equal_numbers_do_not_change_what_is_saved(f):
    def body(x, a, b):
        return (np.log(np.exp(x * a).sum(-1)) + np.log(np.exp(x * b).sum(-1))).sum()

    kernel = phi.FusedKernel(body)
    found = f.jax.jit(f.jax.grad(lambda x: kernel(x, 0.3, 0.3)))(f.put(ARGS[0]))
    assert_close(*f.get(found), 0.6 * phi.softmax(ARGS[0] * 0.3), 16)


def test_a_compiled_norm_takes_a_parameter_of_a_static_length():
    f = Torch()
    w, x = f.xp.nn.Parameter(f.put(ARGS[1])), f.put(ARGS[0])
    f.xp.testing.assert_close(
        f.compile(lambda x: phi.rms_norm(x, [5], w))(x), phi.rms_norm(x, 5, w)
    )


@pytest.mark.slow
def test_paddle_trains_with_no_pytorch_imported():
    FRAMEWORKS["paddle"]()
    code = "import paddle, numba_phi as phi; x = paddle.ones([2]); x.stop_gradient = False\n"
    assert "[0.25, -0.25]" in run_python(
        code + "phi.softmax(x)[0].backward(); print(x.grad.tolist())"
    )


def test_jupyter_shows_the_launches_of_a_call_and_keeps_no_array():
    pretty = pytest.importorskip("IPython.lib.pretty").pretty
    kernel = phi.FusedKernel(lambda x, w, shift: (x - x.mean(-1, keepdims=True)) * w + shift)
    assert pretty(kernel) == repr(kernel)
    x, w = np.ones((6, 40), "f4"), np.ones(40, "f4")
    with phi.backend("cpu"):
        kernel(x, w, 0.5)
        kernel.grad(x, w, 0.5, out_grad=x)
    want, alive = kernel.explain(x, w, 0.5), weakref.ref(x)
    del x
    assert alive() is None
    first, arrays, launches = pretty(kernel).split("\n", 2)
    assert (first, launches) == (repr(kernel), want)
    assert "float32[6, 40], float32[40]" in arrays


def test_a_body_may_name_a_frameworks_classes_but_not_its_tensors():
    torch, jnp = pytest.importorskip("torch"), pytest.importorskip("jax.numpy")
    cls, scale = torch.Tensor, torch.ones(())
    cast = phi.FusedKernel(lambda x, dtype: None if isinstance(x, cls) else x.astype(dtype))
    assert cast(ARGS[0], jnp.float32).dtype == np.float32
    with pytest.raises(TypeError, match="it names a Tensor"):
        phi.FusedKernel(lambda x: x * scale.item())(ARGS[0])


def test_a_compiled_function_may_change_what_one_of_two_kernels_reads():
    class Config:
        scale, shift = 1.0, 0.0

    torch, config = pytest.importorskip("torch"), Config()
    scaled = phi.ElementwiseKernel(lambda x: x * config.scale)
    shifted = phi.ElementwiseKernel(lambda x: x + config.shift)
    kernel = phi.FusedKernel(lambda x: shifted(scaled(x)))

    @torch.compile(backend="aot_eager")
    def model(x):
        config.scale = 3.0
        return kernel(x)

    assert model(torch.ones(1)).item() == 3
