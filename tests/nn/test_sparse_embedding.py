"""A `SparseEmbedding` counts samples whatever its loss is, against pushes made by hand."""

import math

import numpy as np
import pytest

import numba_phi as phi
from numba_phi.kernels._offsets import CountsPassedBack
from support import assert_same_bits

torch = pytest.importorskip("torch")

from torch.utils.checkpoint import checkpoint  # noqa: E402

IDS, LABELS = np.array([[1, 2], [1, 3], [4, 2]]), np.float32([1, 0, 1])
COUNTS = np.stack([np.ones(3, "f4"), LABELS], 1)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    return request.param


def layer_on(place):
    return phi.nn.SparseEmbedding(phi.SparseTable(4, embedx_threshold=0, device=place))


def assert_took(layer, *slopes, clicks=LABELS):
    """Check for one step for each slope, which is the derivative of each sample's loss."""
    table = phi.SparseTable(4, embedx_threshold=0, device="cpu")
    for slope in slopes:
        grads = np.float32([[1, click, slope / 3, slope / 3] for click in np.repeat(clicks, 2)])
        phi.push_box_sparse(table, IDS.ravel(), grads, batch_size=3)
    for got, want in zip(layer.table.export(), table.export(), strict=True):
        np.testing.assert_allclose(got, want, 1e-5, 1e-8)


def as_slots(layer, ids, counts):
    rows = layer(list(ids.T))
    return rows, lambda: phi.fused_seqpool_cvm(rows, [[0, 1, 2, 3]] * 2, use_cvm=False, cvm=counts)


def as_columns(layer, ids, counts):
    rows = layer(ids)
    return [rows], lambda: [phi.cvm(rows[:, k], False, cvm=counts) for k in range(2)]


def as_matrix(layer, ids, counts):
    rows = layer(ids).flatten(0, 1)
    return [rows], lambda: [phi.cvm(rows, False, cvm=counts.repeat_interleave(2, 0))]


def as_bags(layer, ids, counts):
    rows = layer(ids.flatten())
    return [rows], lambda: [phi.fused_seqpool_cvm(rows, [0, 2, 4, 6], use_cvm=False, cvm=counts)]


def as_reversed_slots(layer, ids, counts):
    rows = layer(list(ids.T))[::-1]
    return rows, lambda: phi.fused_seqpool_cvm(rows, None, use_cvm=False, cvm=counts)


FORMS = [as_slots, as_columns, as_matrix, as_bags, as_reversed_slots]


def forward(form, layer, place, samples=slice(None)):
    rows, pool = form(layer, *(torch.tensor(x[samples], device=place) for x in (IDS, COUNTS)))
    return rows, lambda: sum(each.sum() for each in pool()) / len(IDS[samples])


@pytest.mark.parametrize("form", FORMS[:2])
def test_a_second_backward_pass_steps_and_counts_nothing_again(place, form):
    rows, loss = forward(form, layer := layer_on(place), place)
    sum(x.sum() for x in rows).backward(retain_graph=True)
    (twice := loss()).backward(retain_graph=True)
    before = layer.table.export()[1]
    twice.backward()
    after = layer.table.export()[1]
    assert before[:, :2].tolist() == after[:, :2].tolist() == [[2, 1], [2, 2], [1, 0], [1, 1]]
    assert (after[:, 2] < before[:, 2]).all()


@pytest.mark.parametrize(
    "wrap",
    [lambda f: f, lambda f: torch.compile(f, backend="aot_eager", fullgraph=True)],
    ids=["eager", "compiled"],
)
def test_rows_without_cvm_and_counts_that_take_a_detour(place, wrap):
    def through_a_copy(layer, calls, penalty):
        rows = layer(ids).flatten(0, 1) * 1
        pooled = sum(phi.cvm(rows, False, cvm=counts).sum() for _ in range(calls))
        return pooled / 3 + penalty * rows[:, 0].sum()

    ids, counts = (torch.tensor(x, device=place) for x in (IDS, COUNTS.repeat(2, 0)))
    wrap(lambda layer: layer(ids).sum() * 2 / 3)(layer := layer_on(place)).backward()
    assert_took(layer, 2, clicks=np.zeros(3))
    wrap(through_a_copy)(layer := layer_on(place), 2, 0).backward()
    assert_took(layer, 2)
    layer = layer_on(place)
    with pytest.warns(RuntimeWarning, match="an estimate"):
        for _ in range(2):
            wrap(through_a_copy)(layer, 1, 1e-3).backward()
            shows = layer.table.export()[1][:, 0]
    assert shows.tolist() == [4, 4, 2, 2]


def test_counts_from_a_replayed_graph_are_read_from_the_gradient(monkeypatch):
    monkeypatch.setattr(CountsPassedBack, "may_be_replayed", False)
    with monkeypatch.context() as patch, phi.backend("cpu"):
        patch.setattr(phi.backends.driver, "is_capturing", lambda stream: True)
        replayed = phi.cvm_grad(torch.full((6, 2), 1 / 3), torch.tensor(COUNTS.repeat(2, 0)), False)
    ids = torch.tensor(IDS)
    (layer := layer_on("cpu"))(ids).backward(replayed.view(3, 2, 4))
    assert_took(layer, 1)
    ((layer := layer_on("cpu"))(ids)[..., 2:].sum() / 3).backward()
    assert_took(layer, 1, clicks=np.zeros(3))
    with pytest.warns(RuntimeWarning, match="an estimate"):
        layer(ids).sin().sum().backward()


def test_a_recorded_pull_counts_once_in_two_backward_passes(place):
    layer, ids = layer_on(place), torch.tensor([5, 5, 6], device=place)
    loss = torch.export.export(layer, (ids,)).module()(ids).mean()
    for _ in range(2):
        loss.backward(retain_graph=True)
    assert layer.table.export()[1][:, 0].tolist() == [2, 1]


@pytest.mark.parametrize("use_cvm", [False, True])
def test_pooling_all_slots_at_once_equals_the_operator(place, use_cvm):
    layer, offsets = layer_on(place), [[0, 0, 2, 3], [0, 1, 1, 1], [0, 0, 0, 0]]
    forward(as_slots, layer, place)[1]().backward()
    slots = [torch.tensor(x, device=place).long() for x in ([1, 2, 1], [4], [])]
    rows, results = layer(slots, batch_size=3), []
    for inputs in rows, [x.detach().requires_grad_() for x in rows]:
        for given, twice in (offsets, False), (list(torch.tensor(offsets, device=place)), True):
            out = torch.cat(phi.fused_seqpool_cvm(inputs, given, 0.5, use_cvm, cvm=COUNTS))
            grads = torch.autograd.grad(out.sin().sum(), inputs, create_graph=twice)
            results.append([phi.to_numpy(x) for x in (out, *grads)])
    assert_same_bits(results[:2], results[2:])
    with pytest.raises(ValueError, match=r"offsets\[1\] must rise"):
        phi.fused_seqpool_cvm(rows, [offsets[0]] * 3)


def test_flattened_ids_and_a_scaler_without_a_table_step_warn(place):
    layer, ids = layer_on(place), torch.tensor(IDS, device=place)
    with pytest.warns(RuntimeWarning, match="flattened matrix"):
        layer(ids.flatten()).sum().backward()
    scaler = torch.amp.GradScaler(place, enabled=False)
    scaler.scale(layer_on(place)(ids).sum()).backward()
    scaler = torch.amp.GradScaler(place)
    with pytest.warns(RuntimeWarning, match="TableStep"):
        scaler.scale(layer_on(place)(ids).sum()).backward()
    del scaler


def test_a_table_step_unscales_skips_accumulates_and_clips(place):
    layer = layer_on(place).to(place)
    optimizer, scaler = phi.optim.TableStep(layer), torch.amp.GradScaler(place)
    for factor in 1, math.inf, 2:
        layer.zero_grad()
        for samples, share in (slice(1), 1 / 3), (slice(1, 3), 2 / 3):
            loss = forward(as_columns, layer, place, samples)[1]() * share * factor / 2
            scaler.scale(loss).backward(retain_graph=True)
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    optimizer.step()  # with nothing left
    del scaler
    forward(as_slots, layer, place)[1]().backward()
    norm = math.sqrt(2 * (4 + 4 + 1 + 1)) / 3
    assert optimizer.clip_grad_norm_(norm / 4).item() == pytest.approx(norm)
    optimizer.step()
    assert_took(layer, 1, 2, 0.25)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointed_pulls_of_one_backward_pass_are_the_same_samples(place, is_reentrant):
    def column(one, k):
        return (layer(torch.tensor(IDS[:, k], device=place))[:, 2:] * one).sum() / 3

    layer, one = layer_on(place), torch.ones((), requires_grad=True)
    optimizer = phi.optim.TableStep(layer)
    sum(checkpoint(column, one, k, use_reentrant=is_reentrant) for k in range(2)).backward()
    optimizer.step()
    assert_took(layer, 1, clicks=np.zeros(3))


def test_a_table_step_keeps_the_gradient_of_a_layer_in_float16():
    layer = layer_on("cpu").half()
    optimizer = phi.optim.TableStep(layer)
    for _ in range(2):
        (layer(torch.tensor(IDS)).sum() / 3).backward()
        torch.nn.utils.clip_grad_norm_(layer.parameters(), 1)
        optimizer.step()
    assert_took(layer, 1, 1, clicks=np.zeros(3))


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # which the compiler reads at a break
def test_a_scheduler_scales_the_tables_rates_also_under_the_compiler():
    layer = layer_on("cpu")
    optimizer = phi.optim.TableStep(layer)
    torch.optim.lr_scheduler.ConstantLR(optimizer, 0.5)
    torch.compile(lambda ids: layer(ids).sum(), backend="aot_eager")(torch.tensor([7])).backward()
    assert len(layer.table) == 0
    optimizer.step()
    np.testing.assert_allclose(layer.table.export()[1][0, :3], [1, 0, -0.025])


@pytest.mark.filterwarnings("ignore:The .grad attribute", "ignore::UserWarning:torch")
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
@pytest.mark.parametrize("form", FORMS[:2])
@pytest.mark.unsanitized
def test_the_backward_pass_and_the_step_may_be_in_a_compiled_function(form):
    layer, backward = layer_on("cpu"), torch.compile(lambda x: x.backward(), backend="eager")
    torch.compiler.reset()
    backward(forward(form, layer, "cpu")[1]())
    optimizer = phi.optim.TableStep(layer)
    backward(forward(form, layer, "cpu")[1]())
    torch.compile(optimizer.step, backend="eager")()
    assert_took(layer, 1, 1)


@pytest.mark.gpu
def test_ids_on_the_host_train_a_table_on_a_gpu():
    layer = layer_on("cuda")
    forward(as_slots, layer, "cpu")[1]().backward()
    optimizer = phi.optim.TableStep(layer)
    forward(as_matrix, layer, "cpu")[1]().backward()
    optimizer.clip_grad_norm_(99)
    optimizer.step()
    assert_took(layer, 1, 1)
