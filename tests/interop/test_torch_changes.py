"""A graph runs the body that Python would see, and a backward pass that of its forward pass."""

import gc

import numpy as np
import pytest

import numba_phi as phi

torch = pytest.importorskip("torch")

pytestmark = [
    pytest.mark.unsanitized,
    *(
        pytest.mark.filterwarnings(f"ignore::{category}:torch")
        for category in ("DeprecationWarning", "FutureWarning", "UserWarning")
    ),
]
close = torch.testing.assert_close
SCALE = 1.0


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def x(request):
    torch.compiler.reset()
    with phi.backend("cpu"):
        yield torch.arange(1.0, 4, device=request.param, requires_grad=True)


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def gradient(y, x):
    return torch.autograd.grad(y.sum(), x)[0]


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_each_backward_pass_has_the_constants_of_its_forward_pass(x, backend):
    scale = 0.0
    kernel = phi.ElementwiseKernel(lambda x: x * x * scale)
    fast, results = compiled(lambda x: kernel(x), backend), {}
    for scale in 1.0, 2.0, 3.0:
        with torch.compiler.set_stance("fail_on_recompile" if scale > 2 else "default"):
            results[scale] = fast(x)
    scale = 4.0
    kernel(x.detach())
    gc.collect()
    for seen, y in results.items():
        close((y, gradient(y, x)), (seen * x * x, 2 * seen * x))


def test_a_fold_in_a_compiled_checkpoint_keeps_its_constants(x):
    scale = 0.0
    kernel = phi.ReduceKernel("logsumexp")(lambda x: x * scale)

    def model(x):
        return torch.utils.checkpoint.checkpoint(lambda x: kernel(x).sin(), x, use_reentrant=False)

    fast, results = compiled(model), {}
    for scale in 1.0, 2.0:
        results[scale] = fast(x)
    scale = 3.0
    for seen, y in results.items():
        close(gradient(y, x), gradient((x * seen).logsumexp(0).sin(), x))


def test_a_graph_follows_a_table_and_a_change_of_dtype(x):
    table, factor = np.ones(1, "f4"), 1.0
    kernel = phi.ElementwiseKernel(lambda x: x * table[0] * factor)
    fast, x = compiled(lambda x: kernel(x) + 1), x.detach()
    for table[0], factor in (1, 1.0), (2, 1.0), (2, 1j):
        close(fast(x), x * float(table[0]) * factor + 1)


def test_an_exported_program_follows_its_kernel(x):
    scale = 1.0
    kernel = phi.ElementwiseKernel(lambda x: x * x * scale)

    class Model(torch.nn.Module):
        def forward(self, x):
            return kernel(x)

    program, results = torch.export.export(Model(), (x,)).module(), {}
    for scale in 1.0, 2.0:
        results[scale] = program(x)
    for seen, y in results.items():
        close((y, gradient(y, x)), (seen * x * x, 2 * seen * x))
    scale = 1j
    with pytest.raises(TypeError, match="the dtypes of its results have changed"):
        program(x)


def test_linearize_keeps_the_constants_of_its_forward_pass(x):
    scale, x = 2.0, x.detach()
    _, push = torch.func.linearize(phi.ElementwiseKernel(lambda x: x * x * scale), x)
    scale = 3.0
    close(push(torch.ones_like(x)), 4 * x)


@pytest.mark.parametrize("name", ["kernel", "digamma"])
def test_a_hessian_compiles_and_leaves_forward_mode_whole(x, name):
    cube, x = phi.ElementwiseKernel(lambda x: x * x * x), x.detach()
    ours, theirs = (cube, lambda x: x**3) if name == "kernel" else (phi.digamma, torch.digamma)
    hessian, want = (torch.func.hessian(lambda x, f=f: f(x).sum()) for f in (ours, theirs))
    close(compiled(hessian)(x), want(x))
    close(torch.func.jvp(ours, (x,), (x,)), torch.func.jvp(theirs, (x,), (x,)))


def test_only_a_call_that_the_host_need_not_wait_for_may_be_replayed(x):
    weights, operators = (1.0, 2.0, 4.0), []
    look_up = phi.ElementwiseKernel(lambda x, label: x * weights[label], like="x")
    double = phi.ElementwiseKernel(lambda x: 2 * x)

    def note(graph, inputs):
        traced = torch.fx.experimental.proxy_tensor.make_fx(graph)(*inputs)
        operators.extend(x.target for x in traced.graph.nodes if "kernel" in str(x.target))
        return graph

    compiled(lambda x, k: double(look_up(x, k)), note)(x.detach(), x.long() - 1)
    assert [torch.Tag.cudagraph_unsafe in each.tags for each in operators] == [True, False]


@pytest.mark.gpu
def test_reduce_overhead_sees_a_changed_global():
    global SCALE
    torch.compiler.reset()
    kernel = phi.ElementwiseKernel(lambda x: x * SCALE)
    fast = torch.compile(lambda x: kernel(x) + 1, mode="reduce-overhead")
    x = torch.ones(64, device="cuda", requires_grad=True)
    for SCALE in [1.0] * 4 + [5.0] * 4 + [7.0] * 2:
        y = fast(x)
        assert y.unique().tolist() == [SCALE + 1]
        assert gradient(y, x).unique().tolist() == [SCALE]
        del y


@pytest.mark.gpu
def test_reduce_overhead_takes_a_body_that_can_raise():
    torch.compiler.reset()
    weights = 1.0, 2.0, 4.0
    kernel = phi.ElementwiseKernel(lambda x, label: x * weights[label], like="x")
    fast = torch.compile(lambda x, label: kernel(x, label) + 1, mode="reduce-overhead")
    x, label = torch.ones(63, device="cuda"), torch.arange(63, device="cuda") % 3
    for _ in range(5):
        close(fast(x, label), 2.0**label + 1)
    with pytest.raises(IndexError):
        fast(x, label + 1)


STEP = 0


def test_a_compiled_function_may_set_what_its_kernel_reads():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.step, self.calls = 0, 0
            self.kernel = phi.ElementwiseKernel(lambda x: x * self.step)

        def forward(self, x):
            self.calls += 1
            return self.kernel(x)

    def attribute(x):
        model.step += 1
        return model(x)

    def item(x):
        settings["step"] += 1
        return by_item(x)

    def cell(x):
        nonlocal step
        step += 1
        return by_cell(x)

    def by_name(x):
        global STEP
        STEP += 1
        return by_global(x)

    model, settings, step, x = Model(), {"step": 0}, 0, torch.ones(1)
    by_item = phi.ElementwiseKernel(lambda x: x * settings["step"])
    by_cell = phi.ElementwiseKernel(lambda x: x * step)
    by_global = phi.ElementwiseKernel(lambda x: x * STEP)
    with phi.backend("cpu"):
        for function in attribute, item, cell, by_name:
            compiled = torch.compile(function, backend="aot_eager")
            assert [compiled(x).item() for _ in range(3)] == [1, 2, 3], function
        assert torch.compile(model, backend="aot_eager", fullgraph=True)(x).item() == 3
