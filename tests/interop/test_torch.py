"""Autograd, `torch.compile`, `opcheck`, CUDA graphs and `SparseEmbedding`."""

import io
from unittest import mock

import numpy as np
import pytest

import numba_phi as phi
from operator_table import TABLE
from support import HAS_GPU, assert_same_bits, capturing, gradients, listed, run_python, sample

torch = pytest.importorskip("torch")
torch_table = pytest.importorskip("numba_phi.interop.torch.torch_table")
pytestmark = [
    pytest.mark.filterwarnings(f"ignore::{category}:torch")
    for category in ("DeprecationWarning", "FutureWarning", "UserWarning")
]

NOT_DERIVATIVES = "cvm", "poisson"  # cvm by design, and a sample can jump
OFFSETS = [[0, 2, 2, 5], [0, 1, 2, 3]]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    with phi.backend("cpu"):
        yield request.param


def each(condition=lambda op: True):
    return pytest.mark.parametrize("op", list(filter(condition, TABLE)), ids=lambda op: op.name)


def leaves(arrays, place):
    return [torch.tensor(x, device=place, requires_grad=True) for x in arrays]


def with_gradients(call, tensors):
    results = listed(call(*tensors))
    used = [x for x in results if x.requires_grad]
    weights = [torch.tensor(sample(x.shape, "f8"), dtype=x.dtype, device=x.device) for x in used]
    return results, used and torch.autograd.grad(used, tensors, weights, allow_unused=True)


def compiled(function, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def pooled(first, second, counts, use_cvm=True):
    return phi.fused_seqpool_cvm([first, second], OFFSETS, 0.5, use_cvm, cvm=counts.detach())


def spread(first, second, counts):
    slots = [np.empty((5, 4)), np.empty((3, 4))]
    return phi.fused_seqpool_cvm_grad(slots, OFFSETS, counts, [first[:3], second])


def slots(place, dtype="f4"):
    return leaves([sample(shape, dtype, 0, 0, 3) for shape in ((5, 4), (3, 4), (3, 2))], place)


@each()
def test_requiring_grad_changes_no_value(place, op):
    tensors = leaves(op.arrays(op.shape, "f4"), place)
    got, want = listed(op.call(*tensors)), listed(op.call(*(x.detach() for x in tensors)))
    torch.testing.assert_close(got, want, rtol=0, atol=0, check_stride=True)
    assert got[0].requires_grad == (op.name != "prior_box")


@each(lambda op: op.name not in (*NOT_DERIVATIVES, "prior_box"))
@pytest.mark.unsanitized
def test_gradcheck_and_gradgradcheck(place, op):
    def call(*tensors):
        return tuple(listed(op.call(*tensors)))

    tensors = leaves(op.arrays(op.shape, "f8"), place)
    if op.name == "roi_align":
        tensors[1].requires_grad_(False)
    assert torch.autograd.gradcheck(call, tensors)
    assert torch.autograd.gradgradcheck(call, tensors, fast_mode=True)


def test_gradcheck_of_views_shared_variances_and_ragged_gradients(place):
    prior, target = leaves(sample((2, 3, 4), "f8", 0, 0, 1) + np.array([0, 0, 2, 2]), place)
    check, (first, second, counts) = torch.autograd.gradcheck, slots(place, "f8")
    assert check(lambda *xs: phi.box_coder(xs[0], [0.1, 0.1, 0.2, 0.2], xs[1]), [prior, target])
    assert check(lambda x: (phi.flatten(x), phi.flatten(x.T)), [prior])
    assert phi.flatten(prior).data_ptr() == prior.data_ptr()
    assert check(lambda *xs: tuple(spread(*xs)), [first, second, counts])
    assert check(lambda *xs: phi.cvm_grad(*xs, False, offsets=OFFSETS[0]), [first, counts])


def test_the_gradient_of_poisson_is_zero(place):
    [rates] = leaves([np.full(4, 3.0)], place)
    phi.poisson(rates).sum().backward()
    assert rates.grad.tolist() == [0] * 4


@pytest.mark.parametrize("use_cvm", [True, False])
def test_the_gradients_of_the_cvm_operators_carry_the_counts(place, use_cvm):
    first, second, counts = slots(place)
    sum(x.sum() for x in pooled(first, second, counts, use_cvm)).backward()
    assert first.grad.tolist() == [[*counts[b].tolist(), 1, 1] for b in (0, 0, 2, 2, 2)]
    [grad] = torch.autograd.grad(phi.cvm(second, use_cvm, cvm=counts).sum(), second)
    assert grad.tolist() == [[*row, 1, 1] for row in counts.tolist()]


def test_a_gradient_is_never_dropped_in_silence(place):
    x, out = torch.ones(2, device=place, requires_grad=True), torch.zeros(2, device=place)
    kernel, loop = phi.ElementwiseKernel(lambda v: v), phi.ForRange(lambda i, v: None)
    for call in (
        lambda: phi.flip(x, 0, out=out),
        lambda: phi.flip(out, 0, out=x),
        lambda: kernel(x, out=out),
        lambda: loop(1, x),
    ):
        with pytest.raises(TypeError, match=r"^(flip|<lambda>): a tensor requires grad"):
            call()
    with torch.no_grad():
        assert phi.flip(kernel(x), 0, out=out).tolist() == [1, 1]


@each()
def test_errors_are_the_same_with_a_gradient(place, op):
    tensors = leaves(op.arrays(op.shape, "f4"), place)
    for error, message, call in op.errors:
        with pytest.raises(error, match=f"^{op.name}: .*{message}"):
            call(*tensors)


def test_vmap_and_sparse_tensors(place):
    x = torch.arange(6.0, device=place).view(2, 3)
    assert torch.equal(torch.vmap(lambda row: phi.flip(row, 0))(x), x.flip(1))
    rates, sample = (
        torch.full((2, 9), 1e4, device=place),
        torch.vmap(phi.poisson, randomness="different"),
    )
    assert not torch.equal(*sample(rates))
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(phi.poisson)(rates)
    with pytest.raises(TypeError, match="strided"):
        phi.flip(x.to_sparse(), 0)


class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "numba_phi":
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


@pytest.mark.unsanitized
def test_opcheck_passes_for_every_operator_that_calls_reach(place):
    generator, table = phi.Generator(1), phi.SparseTable(4, device=place)
    as_a_tracer = mock.patch(
        "numba_phi.interop.torch.torch_arrays.mode_is_tracing",
        lambda: torch.utils._python_dispatch._get_current_dispatch_mode() is recorder,
    )
    with Recorder() as recorder, as_a_tracer:
        for op in TABLE:
            arrays = [np.asfortranarray(x) for x in op.arrays(op.shape, "f4")]
            call = (
                op.call if op.name != "poisson" else lambda x: phi.poisson(x, generator=generator)
            )
            with_gradients(call, leaves(arrays, place))
        for call in pooled, spread:
            with_gradients(call, slots(place))
        with mock.patch.object(torch_table, "is_traced", lambda: True):
            phi.nn.SparseEmbedding(table)(torch.tensor([1, 2], device=place))
        push = [torch.tensor([1], device=place), *leaves([gradients(1, 4)], place)]
        phi.push_box_sparse(table, *push, batch_size=1)
    calls = dict(recorder.calls)
    named = {op.name for op in TABLE if "tril_triu" not in op.name} - {"roi_align"}
    assert {op._opname for op in calls} >= named
    assert {op._opname for op in calls} >= {
        "fused_seqpool_cvm_grad",
        "pull_box_sparse",
        "push_box_sparse",
    }
    for op, args in calls.items():
        checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
        repeats = op._opname != "draw"  # the last check runs it twice, and compares
        torch.library.opcheck(op, args, test_utils=checks + ["test_aot_dispatch_dynamic"] * repeats)


@each(lambda op: op.name != "poisson")
@pytest.mark.unsanitized
def test_compile_captures_the_whole_graph(place, op):
    tensors = leaves(op.arrays(op.shape, "f4"), place)
    torch.testing.assert_close(
        with_gradients(compiled(op.call), tensors), with_gradients(op.call, tensors)
    )


@pytest.mark.unsanitized
def test_a_compiled_call_with_an_empty_attribute_has_a_gradient():
    def ours(x):
        return phi.flip(x, [])

    tensors = leaves([sample((2, 3), "f4")], "cpu")
    torch.testing.assert_close(
        with_gradients(compiled(ours), tensors), with_gradients(lambda x: x.flip([]), tensors)
    )


def test_one_compiled_graph_serves_every_size(place):
    def model(x):
        y = phi.partial_concat([phi.tril(phi.flip(x, 0), 1), phi.polygamma(x, 1)], 1)
        pooled = phi.fused_seqpool_cvm([phi.cvm(x)], [[0, 1, x.shape[0]]])
        return phi.flatten(phi.partial_sum([y, y], -2), copy=True), phi.flatten(x), *pooled

    fast = compiled(model, dynamic=True)
    for step, size in enumerate(range(3, 7)):
        tensors = leaves([sample((size, size + 5), "f4", 0, 1, 2)], place)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            torch.testing.assert_close(
                with_gradients(fast, tensors), with_gradients(model, tensors)
            )


def test_compiled_poisson_draws_what_eager_calls_would(place):
    def twice(x, generator):
        return phi.poisson(x, generator=generator), phi.poisson(x, generator=generator)

    rates, fast = torch.full((8,), 1e4, device=place), compiled(twice)
    ours, eager = phi.Generator(2**63, 4), phi.Generator(2**63, 4)
    for _ in range(2):
        torch.testing.assert_close(fast(rates, ours), twice(rates, eager), rtol=0, atol=0)
    assert ours.offset == 84


def test_compile_takes_out_and_breaks_the_graph_at_a_users_kernel(place):
    x, kernel = torch.arange(3.0, device=place), phi.ElementwiseKernel(lambda v: v + 1)
    out = torch.zeros_like(x)
    compiled(lambda: phi.flip(x, 0, out=out))()
    assert torch.compile(lambda v: kernel(2 * v), backend="eager")(out).tolist() == [5, 3, 1]


@pytest.mark.unsanitized
def test_inductor_in_a_process_whose_first_call_is_compiled(place):
    run_python(
        """
        import sys, torch, numba_phi as phi
        table = phi.SparseTable(3, device=sys.argv[1])
        x = (torch.rand(4, 5, device=sys.argv[1]) + 1).T.requires_grad_()
        model = lambda x: phi.tril(phi.polygamma(x, 1)) + phi.poisson(x * 0)
        torch.compile(model, fullgraph=True)(x).sum().backward()
        torch.testing.assert_close(x.grad, torch.polygamma(2, x).tril())
        embedding = phi.nn.SparseEmbedding(table).requires_grad_(False)
        phi.push_box_sparse(table, [5], [[2.0, 1, 0]], batch_size=1)
        twice = torch.compile(lambda ids: embedding(ids) + embedding(ids), fullgraph=True)
        assert twice(torch.tensor([5, 6], device=sys.argv[1]))[:, 0].tolist() == [4, 0]
        """,
        place,
        NUMBA_PHI_BACKEND="cpu",
    )


def test_compiled_pulls_and_pushes_keep_their_order(place):
    def step(table, ids, grads):
        before = phi.pull_box_sparse(table, ids)
        phi.push_box_sparse(table, ids, grads, batch_size=2)
        return before[0], phi.pull_box_sparse(table, ids)[0]

    ids, fast = [torch.tensor([[[3], [4]]], device=place)], compiled(step)
    grads = [torch.tensor(gradients(2, 3), device=place).view(1, 2, 3)]
    for table in phi.SparseTable(3, device=place), phi.SparseTable(3, device=place):
        assert [x[0, :, 0].tolist() for x in fast(table, ids, grads)] == [[0, 0], [1, 1]]


def test_a_compiled_embedding_needs_no_graph_break_in_inference_mode(place):
    embedding = phi.nn.SparseEmbedding(phi.SparseTable(3, device=place))
    phi.push_box_sparse(embedding.table, [4], [[2.0, 1, 1]], batch_size=1)
    fast = compiled(lambda ids: phi.cvm(embedding(ids), False) + phi.poisson(0.0 * ids))
    with torch.inference_mode():
        assert fast(torch.tensor([4], device=place)).item() == pytest.approx(-0.025)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_embedding_reads_its_own_table(place, strict):
    embedding, ids = (
        phi.nn.SparseEmbedding(phi.SparseTable(3, device=place)),
        torch.tensor([4], device=place),
    )
    exported = torch.export.export(embedding, (ids,), strict=strict).module()
    phi.push_box_sparse(embedding.table, [4], [[2.0, 1, 0]], batch_size=1)
    assert exported(ids).tolist() == [[2, 1, 0]]


def captured(call):
    with capturing() as graph:
        result = call()
    return graph, listed(result)


@pytest.mark.gpu
@each(lambda op: op.name != "poisson")
@pytest.mark.unsanitized
def test_a_cuda_graph_replays_on_new_values(op):
    tensors = [torch.tensor(x, device="cuda") for x in op.arrays(op.shape, "f4")]
    graph, results = captured(lambda: op.call(*tensors))
    _litter = [np.full(2, -1) for _ in range(999)]  # over the host memory that the call let go
    for x in tensors:
        x *= 1.25
    for x in results:
        x.fill_(7)
    graph.replay()
    torch.testing.assert_close(results, listed(op.call(*tensors)), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_a_captured_pull_follows_the_table_and_what_cannot_be_replayed_refuses():
    table, ids = phi.SparseTable(4), torch.arange(1, 9, device="cuda")
    generator, grads = phi.Generator(0), torch.ones(8, 4, device="cuda")

    def forward():
        return phi.fused_seqpool_cvm(phi.pull_box_sparse(table, [ids, ids[:3]]), [[0, 8], [0, 3]])

    graph, results = captured(forward)
    for count in 8, 5000:
        keys = torch.arange(1, count + 1, device="cuda")
        phi.push_box_sparse(table, keys, torch.ones(count, 4, device="cuda"), batch_size=1)
        graph.replay()
        torch.testing.assert_close(results, forward(), rtol=0, atol=0)
    assert results[0].any()
    for call in (
        lambda: phi.poisson(grads + 1, generator=generator),
        lambda: phi.push_box_sparse(table, ids, grads + 1, batch_size=1),
    ):
        with pytest.raises(RuntimeError, match="cannot be captured in a CUDA graph"):
            captured(call)
    assert (generator.offset, phi.pull_box_sparse(table, ids)[0, 0]) == (0, 2)


def click_model(place, **settings):
    table = phi.SparseTable(4, embedx_threshold=0, device=place, **settings)
    return torch.nn.ModuleList([phi.nn.SparseEmbedding(table), torch.nn.Linear(4, 1)]).to(place)


IDS = [np.array([1, 2, 1, 0, -5]), np.array([2, 9, 9])]
COUNTS = np.float32([[1, 0], [1, 1], [1, 0]])


def train(model, place):
    ids = [torch.tensor(slot, device=place) for slot in IDS]
    rows = model[0](ids, clicks=COUNTS[:, 1], offsets=OFFSETS)
    model[1](sum(phi.fused_seqpool_cvm(rows, OFFSETS))).mean().backward()
    phi.optim.TableStep(model).step()


def test_an_embeddings_step_on_ragged_slots_is_the_push_that_one_would_make_by_hand(place):
    model, by_hand = click_model(place), click_model(place)[0].table
    grad = np.tile(phi.to_numpy(model[1].weight) / 3, (3, 1))
    for _ in range(2):
        train(model, place)
        rows = phi.pull_box_sparse(by_hand, IDS)
        grads = phi.fused_seqpool_cvm_grad(rows, OFFSETS, COUNTS, [grad, grad])
        phi.push_box_sparse(by_hand, IDS, grads, batch_size=3)
    for got, want in zip(model[0].table.export(), by_hand.export(), strict=True):
        np.testing.assert_allclose(got, want, 1e-6)


def test_a_frozen_embedding(place):
    model = click_model(place)
    model[0].requires_grad_(False)
    train(model, place)
    assert len(model[0].table) == 0
    assert model[0]([]) == []


def test_a_state_dict_holds_the_table_and_its_optimizer(place, tmp_path):
    model, resumed = (click_model(place, optimizer=phi.SparseAdam()) for _ in range(2))
    model[0].table.save(tmp_path / "base")
    train(model, place)
    phi.push_box_sparse(resumed[0].table, [77], gradients(1, 4), batch_size=1)
    torch.save(model.state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    resumed.load_state_dict(state)
    for each_model in model, resumed:
        train(each_model, place)
    assert_same_bits(resumed[0].table.export(), model[0].table.export())

    model[0].table.save_delta(tmp_path / "delta")  # of all since the base
    (chained := phi.SparseTable.load(tmp_path / "base")).load_delta(tmp_path / "delta")
    assert_same_bits(chained.export(), model[0].table.export())

    with pytest.raises(ValueError, match="needs a whole table of size and optimizer"):
        click_model(place).load_state_dict(state)
    state["0._extra_state"][999] ^= 1
    with pytest.raises(ValueError, match="corrupt"):
        resumed.load_state_dict(state)
    assert_same_bits(resumed[0].table.export(), model[0].table.export())


@pytest.mark.skipif(HAS_GPU, reason="the GPU's own test captures a graph")
def test_the_pull_for_graphs_reads_the_table_where_it_is_now(device, monkeypatch):
    table, keys = device.table(4), np.arange(1, 40)
    for count in 3, 39:
        phi.push_box_sparse(table, keys[:count], gradients(count, 4), batch_size=1)
        want = phi.pull_box_sparse(table, keys)
        with monkeypatch.context() as patch:
            patch.setattr(phi.backends.gpu.driver, "is_capturing", lambda stream: True)
            assert_same_bits(phi.pull_box_sparse(table, keys), want)


def test_folds_and_lazy_operands_run_outside_a_compiled_graph():
    kept = phi.ReduceKernel("sum")(lambda x, u: x if u < 0.5 else 0.0)
    running = phi.ScanKernel("sum")(lambda x, i: x + i)

    def step(x, generator):
        return (
            kept(running(x, phi.lazy.index(1)), phi.lazy.uniform(generator=generator), axis=1) + 1
        )

    x, first, second = torch.ones(3, 8), phi.Generator(1), phi.Generator(1)
    compiled = torch.compile(step, backend="eager")
    for _ in range(2):
        assert torch.equal(compiled(x, first), step(x, second))


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_a_graph_replays_folds_and_refuses_random_operands():
    total, running = (cls("sum")(lambda x: x) for cls in (phi.ReduceKernel, phi.ScanKernel))
    x, u = torch.ones(10**6, dtype=torch.int64, device="cuda"), phi.lazy.uniform()
    noisy = phi.ElementwiseKernel(lambda x, u: x + u)
    total(running(x)), noisy(x, u)
    with capturing() as graph:
        result = total(running(x))
        with pytest.raises(RuntimeError, match="repeat the samples"):
            noisy(x, u)
    for k in 2, 3:
        x.fill_(k)
        graph.replay()
        assert result == x.cumsum(0).sum()
