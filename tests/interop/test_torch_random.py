"""Whose generator a call draws from, and what a recomputation gets."""

import copy
import pickle

import numpy as np
import pytest

import numba_phi as phi
from support import capturing, run_python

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
def x(request):
    with phi.backend("cpu"):
        yield torch.ones(64, device=request.param, requires_grad=True)


def noise(x, generator=None):
    counts = phi.poisson(x.detach() * 1e4, generator=generator)
    return noisy(x, phi.lazy.uniform(generator=generator)) * counts


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def after_manual_seed(function, seed=0):
    torch.manual_seed(seed)
    return function()


def test_the_default_is_pytorchs_generator_for_the_tensors_device(x):
    theirs = torch.Generator(x.device).manual_seed(3)
    want = [noise(x, theirs), noise(x, theirs), torch.rand(4, generator=theirs, device=x.device)]
    close(after_manual_seed(lambda: [noise(x), noise(x), torch.rand(4, device=x.device)], 3), want)
    assert not torch.equal(*want[:2])


def test_out_picks_the_generator_too(x):
    def fill():
        return noisy(1.0, phi.lazy.uniform(shape=64), out=torch.empty_like(x, dtype=torch.float64))

    close(after_manual_seed(fill), after_manual_seed(fill))


def test_numpy_arrays_leave_pytorchs_generator_alone():
    first, second = (after_manual_seed(lambda: noisy(np.ones(8), phi.lazy.uniform())) for _ in "ab")
    assert (first != second).all()
    close(torch.rand(4), after_manual_seed(lambda: torch.rand(4)))


def test_our_seed_takes_over_and_keeps_its_samples(x):
    fast, early = compiled(noise), phi.lazy.uniform()
    fast(x)
    for f in noise, fast:
        phi.seed(5)
        noisy(x, early)
        close(after_manual_seed(lambda f=f: f(x)), noise(x, phi.Generator(5)))
        close(torch.rand(4), after_manual_seed(lambda: torch.rand(4)))


def test_an_operand_is_one_value_in_every_call_and_copy(x):
    u = phi.lazy.uniform()
    twin, fast = copy.deepcopy(u), compiled(lambda x, u: noisy(x, u))
    want = after_manual_seed(lambda: fast(x, u))
    close(want, after_manual_seed(lambda: noisy(x, phi.lazy.uniform())))
    for each in u, twin, pickle.loads(pickle.dumps(u)):
        close(noisy(x, each), want)
    close(fast(x, u), want)
    close(torch.tensor(noisy(np.ones(64, "f4"), u)), want.cpu())


def test_graphs_and_batches_draw_what_eager_calls_would(x):
    class Model(torch.nn.Module):
        def forward(self, x):
            return noise(x)

    rows, batch = x.detach().view(4, 16), torch.vmap(noise, randomness="different")
    exported = torch.export.export(Model(), (rows,)).module()
    for eager, fast in (noise, None), (noise, exported), (batch, None):
        fast = fast or compiled(lambda x, eager=eager: eager(x))
        got, want = (after_manual_seed(lambda f=f: (f(rows), f(rows))) for f in (fast, eager))
        close(got, want)
        assert len(torch.cat(got).unique(dim=0)) == 8


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("preserve", [False, True])
def test_a_checkpoint_repeats_the_default_generator(x, reentrant, preserve):
    def run(wrap):
        outer, x.grad = phi.lazy.uniform(), None
        y = wrap(lambda x: noise(noisy(x, outer)))
        y.sum().backward()
        return y, x.grad, preserve and noise(x)  # without it, a recomputation moves the generator

    options = {"use_reentrant": reentrant, "preserve_rng_state": preserve}
    got = after_manual_seed(lambda: run(lambda f: checkpoint(f, x, **options)))
    close(got, after_manual_seed(lambda: run(lambda f: f(x))))


def test_a_compiled_checkpoint_repeats_the_default_generator(x):
    y = compiled(lambda x: checkpoint(noise, x, use_reentrant=False))(x)
    close(torch.autograd.grad(y.sum(), x)[0], y)


class Recompute(torch.autograd.Function):
    """A checkpoint as training libraries write it, which restores what it is told to."""

    @staticmethod
    def forward(ctx, x, function, get_state, set_state):
        ctx.saved = x.detach(), function, get_state, set_state, get_state()
        return function(x)

    @staticmethod
    def backward(ctx, grad):
        x, function, get_state, set_state, state = ctx.saved
        later = get_state()
        set_state(state)
        with torch.enable_grad():
            y = function(x.requires_grad_())
        set_state(later)
        return *torch.autograd.grad(y, x, grad), None, None, None


def test_any_recomputation_gets_the_same_noise_or_an_error(x):
    module, ours = torch.cuda if x.is_cuda else torch, phi.Generator(1)

    def step(function, get_state=module.get_rng_state, set_state=module.set_rng_state):
        y = Recompute.apply(x, function, get_state, set_state)
        close(torch.autograd.grad(y.sum(), x)[0], y)

    def refused(*args):
        with pytest.raises(RuntimeError, match="would get other random numbers"):
            step(*args)

    for _ in range(2):
        after_manual_seed(lambda: step(noise))
        step(lambda x: noise(x, ours), ours.get_state, ours.set_state)
    refused(noise, tuple, len)
    refused(lambda x: noise(x, ours))
    for _ in range(2):
        phi.seed(1)
        refused(noise)


class RecomputeWithSetup(Recompute):
    @staticmethod
    def forward(x, function, get_state, set_state):
        RecomputeWithSetup.state = get_state()
        return function(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.saved = inputs[0].detach(), *inputs[1:], RecomputeWithSetup.state


@pytest.mark.parametrize("kind", [Recompute, RecomputeWithSetup])
def test_a_state_is_kept_for_its_backward_pass_when_the_generator_is_set_back(x, kind):
    ours = phi.Generator(1)
    options = (lambda x: noise(x, ours)), ours.get_state, ours.set_state
    start = ours.get_state()
    kind.apply(x, *options)
    y = kind.apply(x, *options)
    ours.set_state(start)
    kind.apply(x, *options)
    close(torch.autograd.grad(y.sum(), x)[0], y)


def test_a_backward_pass_may_draw_noise_of_its_own(x):
    with torch.no_grad():
        noise(x)
    y = x * 1
    y.register_hook(noise)
    assert len(torch.autograd.grad(y.sum(), x)[0].unique()) > 60


def test_manual_seed_alone_repeats_a_loader_on_tensors_and_on_numpy():
    script = """
        import numpy as np, torch, numba_phi as phi
        def collate(_):
            on_numpy = torch.tensor(phi.poisson(np.full(3, 1e6)))
            return torch.stack([on_numpy, phi.poisson(torch.full((3,), 1e6).double())])
        def run():
            torch.manual_seed(1)
            options = dict(num_workers=2, collate_fn=collate, multiprocessing_context="fork")
            loader = torch.utils.data.DataLoader(range(2), **options)
            return torch.cat([batch for _ in range(2) for batch in loader])
        collate(0)
        first = run()
        assert torch.equal(first, run()) and len(first.unique(dim=0)) == 8
        """
    run_python(script, NUMBA_PHI_BACKEND="cpu")


@pytest.mark.gpu
def test_a_cuda_graph_draws_from_the_default_generator_at_each_replay():
    x = torch.ones(64, device="cuda")
    noise(x)
    with capturing() as graph:
        y = noise(x)

    def replays():
        return [(graph.replay(), y.clone())[1] for _ in range(2)]

    first = after_manual_seed(replays)
    assert not torch.equal(*first)
    close(after_manual_seed(replays), first)
