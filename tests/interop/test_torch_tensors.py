"""Tensors with no ordinary storage, tracers, batching, and writes that autograd must know of."""

import functools

import pytest

import numba_phi as phi
from numba_phi.core import adapters
from numba_phi.ops.calls import _REPEATS
from numba_phi.ops.op import registry
from operator_table import TABLE
from support import fetch, listed, sample

torch = pytest.importorskip("torch")
pytestmark = [
    pytest.mark.filterwarnings(f"ignore::{category}")
    for category in (
        "DeprecationWarning",
        "FutureWarning",
        "UserWarning",
        "torch.jit.TracerWarning",
    )
]
double = phi.ElementwiseKernel(lambda v: 2 * v)
UNTIL_WATCHED = _REPEATS + 3  # calls, of which a kernel's first takes another way


@phi.ForRange
def fill(i, x, out):
    out[i] = x[i]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def x(request):
    with phi.backend("cpu"):
        yield torch.arange(1.0, 5, device=request.param)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autograd_knows_what_a_loop_wrote_and_what_it_only_read(x, dtype):
    weight, x = x.clone().requires_grad_(), x.to(dtype)
    loss = (weight * x).sum()
    fill(4, x, torch.zeros_like(x))
    loss.backward(retain_graph=True)
    fill(4, torch.zeros_like(x), x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_zeros_that_autograd_left_without_memory(x):
    [zeros] = torch.autograd.grad(x.requires_grad_().sgn().sum(), x)
    assert zeros._is_zerotensor()
    for got in phi.flip(zeros, 0), double(zeros), phi.flatten(zeros), phi.to_numpy(zeros):
        assert fetch(got).tolist() == [0] * 4
    assert phi.polygamma_grad(x.detach(), zeros, 1).tolist() == [0] * 4
    fill(4, zeros, out := torch.ones_like(x))
    assert out.tolist() == [0] * 4
    for write in lambda: fill(4, out, zeros), lambda: phi.flip(out, 0, out=zeros):
        with pytest.raises((TypeError, RuntimeError), match=r"immutable|writable"):
            write()


def test_a_constant_from_inference_mode_in_forward_mode(x):
    """Inside that mode, PyTorch 2.11 gives zeros for the tangents of its own operators too."""

    def pushed(multiply):
        found = torch.func.jvp(lambda v: multiply(constant, v), (x,), (2 * x,))
        return [each.tolist() for each in found]

    product = phi.ElementwiseKernel(lambda a, b: a * b)
    with torch.inference_mode():
        constant = x + 1
        assert pushed(product) == pushed(torch.mul)
    assert pushed(product) == [[2, 6, 12, 20], [4, 12, 24, 40]]


def test_functionalize_and_constants_inside_a_transform(x):
    def model(v):
        return phi.flip(v.add(1).mul_(2), 0) + phi.flip(x, 0) + double(x)

    want = model(x).tolist()
    assert torch.func.functionalize(model)(x).tolist() == want
    assert torch.func.grad(lambda v: (v * phi.flip(x, 0)).sum())(x).tolist() == [4, 3, 2, 1]
    assert torch.func.functionalize(double)(x).tolist() == [2, 4, 6, 8]
    with pytest.raises(TypeError, match="a kernel that writes needs tensors that have memory"):
        torch.func.functionalize(lambda v: fill(1, [1.0], v))(x)


@pytest.mark.parametrize("start", [0, 2])
def test_a_tensor_whose_storage_was_freed(x, start):
    view = x[start:]
    x.untyped_storage().resize_(0)
    for call in lambda v: phi.flip(v, 0), double, phi.to_numpy, lambda v: fill(1, [1.0], v):
        with pytest.raises(ValueError, match="has been freed"):
            call(view)
    with pytest.raises(ValueError, match="has been freed"):
        phi.flip(torch.ones_like(view), 0, out=view)


def test_meta_and_nested_tensors(x):
    with pytest.raises(TypeError, match="not on meta"):
        phi.flip(x.to("meta"), 0)
    with pytest.raises(TypeError, match="strided tensors"):
        phi.flip(torch.nested.nested_tensor([x, x[:2]]), 0)


def make_fx(**options):
    return lambda f, x: torch.fx.experimental.proxy_tensor.make_fx(f, **options)(x)


needs_jit = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="PyTorch has removed it")
TRACERS = {
    "jit": lambda f, x: torch.jit.trace(f, x),
    "make_fx": make_fx(),
    "make_fx before dispatch": make_fx(pre_dispatch=True),
    "make_fx on symbols": make_fx(tracing_mode="symbolic"),
}


@pytest.mark.parametrize(
    "tracer", [pytest.param(name, marks=needs_jit if name == "jit" else ()) for name in TRACERS]
)
@pytest.mark.unsanitized
def test_a_tracer_records_operators_and_users_kernels(x, tracer):
    def model(v):
        rows = phi.tril(phi.flip(v, 0).view(2, 2))
        return phi.flatten(phi.partial_sum([rows, rows]))

    traced = TRACERS[tracer](model, x)
    assert traced(x + 1).tolist() == [10, 0, 6, 4]
    if tracer != "jit":
        assert TRACERS[tracer](lambda v: double(v), x)(x + 1).tolist() == [4, 6, 8, 10]


@needs_jit
def test_what_jit_cannot_record_is_refused():
    for call in lambda v: phi.flatten_grad(v, v), lambda v: double(v):
        with pytest.raises(TypeError, match=r"torch\.jit\.trace cannot record it"):
            torch.jit.trace(call, torch.ones(2))


def test_symbolic_tracing_is_refused():
    for call in lambda v: phi.flip(v, 0), lambda v: double(v), lambda v: phi.flatten(v):
        with pytest.raises(ValueError, match="Proxy"):
            torch.fx.symbolic_trace(call)


def test_a_mode_that_only_watches_changes_nothing(x):
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False):
        assert double(phi.flip(x, 0)).tolist() == [8, 6, 4, 2]


BATCHED = [op for op in TABLE if op.name != "poisson"]


@pytest.mark.parametrize("op", BATCHED, ids=lambda op: op.name)
def test_vmap_equals_a_loop_over_the_samples(x, op):
    arrays = [torch.tensor(each, device=x.device) for each in op.arrays(op.shape, "f4")]
    batches = [torch.stack([each, 1.25 * each, 1.5 * each], 1) for each in arrays]
    for batched in {(True,) * len(arrays), (False,) * (len(arrays) - 1) + (True,)}:
        given = [b if on else a for a, b, on in zip(arrays, batches, batched, strict=True)]
        axes = tuple(1 if on else None for on in batched)
        samples = [
            [v[:, k] if on else v for v, on in zip(given, batched, strict=True)] for k in range(3)
        ]
        want = map(torch.stack, zip(*(listed(op.call(*each)) for each in samples), strict=True))
        got = listed(torch.vmap(op.call, axes)(*given))
        torch.testing.assert_close(got, list(want), rtol=0, atol=0)


def test_vmap_checks_each_samples_counts_and_takes_an_empty_batch(x):
    maps, counts = torch.ones(2, 1, 1, 2, 3, device=x.device), torch.tensor([[1], [3]])
    with pytest.raises(ValueError, match="add up to the 2 boxes"):
        torch.vmap(lambda v, n: phi.psroi_pool(v, x.expand(2, 4), n, 1))(maps, counts)
    flat, xshape = torch.vmap(phi.flatten_with_xshape)(maps[:0])
    assert (flat.shape, xshape.shape) == ((0, 6), (0, 0, 1, 1, 2, 3))


@pytest.fixture(params=["written_out", "looping"])
def either_watcher(request, monkeypatch):
    if request.param == "looping":
        monkeypatch.setattr("numba_phi.interop.torch.torch_arrays._MANY", 1)


def test_a_call_like_a_recent_one_misses_no_change(x, either_watcher):
    """Each variant follows enough plain calls for their quick test to see it first."""
    kernel = phi.ElementwiseKernel(lambda x, y: x - 2 * y)
    memory = torch.arange(40.0, device=x.device)
    x, y = memory[:16].view(4, 4), memory[16:32].view(4, 4).clone()
    variants = [x.T, memory[1:17].view(4, 4), x.double(), x[:1].expand(4, 4), x[:1], y]
    variants += [torch.complex(x, x).conj().imag, torch._neg_view(x), torch.nn.Parameter(x.clone())]
    for variant in variants:
        for _ in range(UNTIL_WATCHED):
            kernel(x, y)
        got = kernel(variant, y)
        assert torch.equal(got, variant - 2 * y) and got.requires_grad == variant.requires_grad
    for _ in range(UNTIL_WATCHED):
        with torch.no_grad():
            assert not kernel(variant, y).requires_grad
    assert kernel(variant, y).requires_grad
    for _ in range(UNTIL_WATCHED):
        kernel(x, y, out=torch.empty_like(x))
    expected, out = x - 2 * y, memory[4:20].view(4, 4)
    assert torch.equal(kernel(x, y, out=out), expected) and out._version == 1


def test_a_call_like_a_recent_one_misses_no_mode(x, either_watcher):
    def watched():
        for _ in range(UNTIL_WATCHED):
            double(x)
        return double

    double = phi.ElementwiseKernel(lambda v: 2 * v)
    x, dual = x.clone(), torch.autograd.forward_ad
    watched()
    with dual.dual_level():
        assert torch.equal(dual.unpack_dual(double(dual.make_dual(x, x + 1))).tangent, 2 * x + 2)
    assert torch.equal(torch.vmap(watched())(torch.stack([x, -x]))[1], -2 * x)
    watched()
    with pytest.raises(TypeError, match="cannot record it"):
        torch.jit.trace(lambda v: double(v), x)
    watched()
    assert torch.equal(make_fx()(lambda v: double(v), x)(x + 1), 2 * x + 2)
    watched()
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="has been freed"):
        double(x)


def test_a_long_list_like_a_recent_one_misses_no_change(x):
    kernel, memory = phi.ElementwiseKernel(lambda x: x + 1), torch.arange(40.0, device=x.device)
    items, last = [memory[:16].view(4, 4) + k for k in range(300)], memory[:16].view(4, 4)
    for variant in last.T, memory[1:17].view(4, 4), last.double(), last[:3], -last, items[0]:
        for given in *UNTIL_WATCHED * [[*items, last]], [*items, variant]:
            got = kernel.foreach(given)
        assert all(torch.equal(y, x + 1) for x, y in zip(given, got, strict=True))


def test_a_watcher_asks_a_subclass_for_its_address(x, either_watcher):
    class Elsewhere(torch.Tensor):
        def data_ptr(self):
            return x.data_ptr()

    kernel, given = phi.ElementwiseKernel(lambda x: x + 1), (0 * x).as_subclass(Elsewhere)
    for _ in range(UNTIL_WATCHED):
        assert kernel.foreach([given])[0].tolist() == [2, 3, 4, 5]


def test_only_a_run_of_like_calls_is_watched(x, monkeypatch):
    made, kernel = [], phi.ElementwiseKernel(lambda x: x + 1)
    counted = functools.partial(noting, made, "watcher", adapters.watcher_of)
    monkeypatch.setattr(adapters, "watcher_of", counted)
    for size in UNTIL_WATCHED * [1, 2, 3]:
        kernel(x[:size])
    assert not made
    for _ in range(3 * UNTIL_WATCHED):
        kernel(x)
    assert len(made) == 1


def test_a_tensor_with_no_strides_is_refused_after_a_plain_one(x, either_watcher):
    kernel, x = phi.ElementwiseKernel(lambda x: x + 1), x.view(2, 2)
    for call in kernel, lambda x: kernel.foreach([x]):
        for other in torch.nested.nested_tensor(list(x)), x.to_sparse(), x.to_sparse_csr():
            for _ in range(UNTIL_WATCHED):
                call(x)
            with pytest.raises(TypeError, match="strided tensors that are not nested"):
                call(other)


def noting(calls, name, plans, *key):
    calls.append(name)
    return plans(*key)


def test_a_batch_is_one_call(x, monkeypatch):
    calls = []
    for op in registry.values():
        monkeypatch.setattr(op, "plans", functools.partial(noting, calls, op.name, op.plans))
    slots = torch.tensor(sample((5, 3, 4), "f4", 0, 0, 1), device=x.device)

    def model(v):
        pooled = phi.fused_seqpool_cvm([phi.cvm(phi.tril(v)), v], [[0, 1, 3], [0, 3, 3]])
        return phi.flatten(phi.partial_concat(pooled), copy=True)

    got = torch.vmap(model)(slots)
    assert calls == ["tril", "cvm", "fused_seqpool_cvm", "partial_concat", "flatten"]
    assert torch.equal(got, torch.stack(list(map(model, slots))))
    with pytest.raises(ValueError, match="rank 2 or more"):
        torch.vmap(phi.tril)(slots[0])


RELEASED_SCHEMAS = """
flip(Tensor x, int[] axis) -> Tensor
tril(Tensor x, SymInt diagonal) -> Tensor
triu_grad(Tensor x, SymInt diagonal) -> Tensor
flatten(Tensor x, int start_axis, int stop_axis) -> Tensor
flatten_grad(Tensor out_grad, SymInt[] shape) -> Tensor
partial_sum(Tensor[] input, SymInt start, SymInt length) -> Tensor
partial_concat(Tensor[] input, SymInt start, SymInt length) -> Tensor
polygamma(Tensor x, int n) -> Tensor
polygamma_grad(Tensor x, Tensor out_grad, int n) -> Tensor
prior_box(Tensor input, SymInt[] image, float[] min_sizes, float[] max_sizes, \
float[] aspect_ratios, float[] variance, float[] steps, float offset, bool flip, bool clip, \
bool order) -> (Tensor, Tensor)
box_coder(Tensor prior, Tensor? variance, Tensor target, float[]? shared, str code_type, \
bool normalized, int axis) -> Tensor
psroi_pool(Tensor x, Tensor boxes, Tensor? boxes_num, int[] size, float scale) -> Tensor
cvm(Tensor x, Tensor? cvm, bool use_cvm) -> Tensor
fused_seqpool_cvm(Tensor[] input, Tensor?[] offsets, Tensor? cvm, float pad_value, bool use_cvm, \
int cvm_offset) -> Tensor
"""


def test_the_schemas_that_exported_programs_name_stay_as_they_are():
    phi.flip(torch.ones(1, requires_grad=True), 0)
    for schema in RELEASED_SCHEMAS.strip().splitlines():
        op = getattr(torch.ops.numba_phi, schema.partition("(")[0]).default
        assert str(op._schema) == f"numba_phi::{schema}"
