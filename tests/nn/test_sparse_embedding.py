"""A `SparseEmbedding` takes its counts as data and steps once, against pushes made by hand."""

import copy
import math

import numpy as np
import pytest

import numba_phi as phi
from support import assert_same_bits

torch = pytest.importorskip("torch")

from torch.utils.checkpoint import checkpoint  # noqa: E402

from numba_phi.nn.memory import context_for  # noqa: E402

IDS, LABELS = np.array([[1, 2], [1, 3], [4, 2]]), np.float32([1, 0, 1])
COUNTS = np.stack([np.ones(3, "f4"), LABELS], 1)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    return request.param


def start(place):
    layer = phi.nn.SparseEmbedding(phi.SparseTable(4, embedx_threshold=0, device=place))
    return layer, phi.optim.TableStep(layer)


def assert_took(layer, *slopes, shows=(1, 1, 1)):
    """Check for one step for each slope, which is the derivative of each sample's loss."""
    table = phi.SparseTable(4, embedx_threshold=0, device="cpu")
    counts = np.repeat(np.stack([shows, LABELS], 1), 2, 0)
    for slope in slopes:
        grads = np.float32([[*each, slope / 3, slope / 3] for each in counts])
        phi.push_box_sparse(table, IDS.ravel(), grads, batch_size=3)
    for got, want in zip(layer.table.export(), table.export(), strict=True):
        np.testing.assert_allclose(got, want, 1e-5, 1e-8)


def as_slots(layer, ids, clicks):
    offsets = [list(range(len(ids) + 1))] * 2
    rows = layer(list(ids.T), clicks=clicks, offsets=offsets)
    return phi.fused_seqpool_cvm(rows, offsets, use_cvm=False)


def as_columns(layer, ids, clicks):
    return [phi.cvm(rows, False) for rows in layer(ids, clicks=clicks[:, None]).unbind(1)]


def as_bags(layer, ids, clicks):
    offsets = torch.arange(len(ids) + 1, device=ids.device) * 2
    rows = layer(ids.flatten(), clicks=clicks.tolist(), offsets=offsets)
    return [phi.fused_seqpool_cvm(rows, offsets, use_cvm=False)]


def with_no_cvm(layer, ids, clicks):
    return layer(list(ids.split(1, 1)), clicks=clicks.bool())


def with_phis_gradient(layer, ids, clicks):
    rows = layer(ids, clicks=clicks).flatten(0, 1)
    return [phi.cvm(rows, False, cvm=torch.full_like(rows[:, :2], 9))]


FORMS = [as_slots, as_columns, as_bags, with_no_cvm, with_phis_gradient]


def loss_of(form, layer, place, samples=slice(None)):
    results = form(layer, *(torch.tensor(x[samples], device=place) for x in (IDS, LABELS)))
    return sum(each.sum() for each in results) / len(IDS[samples])


@pytest.mark.parametrize("form", FORMS)
def test_a_step_is_the_push_that_one_would_make_by_hand(place, form):
    layer, optimizer = start(place)
    for _ in range(2):
        loss_of(form, layer, place).backward()
        optimizer.step()
    assert_took(layer, 1, 1)


def test_shows_are_data_and_dropout_loses_no_click(place):
    (layer, optimizer), ids = start(place), torch.tensor(IDS, device=place)
    (layer(ids, clicks=LABELS, shows=[2, 5, 1]).sum() / 3).backward()
    optimizer.step()
    assert_took(layer, 1, shows=(2, 5, 1))
    rows = layer(torch.full((1000, 1), 7, device=place), clicks=torch.ones(1000))
    phi.cvm(torch.nn.functional.dropout(rows, 0.75)).mean().backward()
    optimizer.step()
    assert phi.pull_box_sparse(layer.table, [7])[0, :2].tolist() == [1000, 1000]


def test_only_a_step_changes_the_table(place):
    layer, optimizer = start(place)
    torch.autograd.grad(loss_of(as_slots, layer, place), layer.weight)
    loss_of(as_slots, copy.deepcopy(layer), place).backward()
    optimizer.step()
    loss_of(as_slots, layer.eval(), place).backward()
    ids = torch.tensor([5, 5, 6], device=place)
    assert not torch.export.export(layer, (ids,)).module()(ids).requires_grad
    assert len(layer.table) == 0


def test_a_second_backward_pass_counts_nothing_again(place):
    layer, optimizer = start(place)
    loss, rows = loss_of(as_slots, layer, place), []
    for _ in range(2):
        loss.backward(retain_graph=True)
        optimizer.step()
        rows.append(layer.table.export()[1])
    assert rows[0][:, :2].tolist() == rows[1][:, :2].tolist() == [[2, 1], [2, 2], [1, 0], [1, 1]]
    assert (rows[1][:, 2] < rows[0][:, 2]).all()


def test_layers_on_one_table_take_one_step_as_tied_weights_do(place):
    first = start(place)[0]
    layers = torch.nn.ModuleList([first, phi.nn.SparseEmbedding(first.table)])
    optimizer, columns = phi.optim.TableStep(layers), torch.tensor(IDS, device=place).split(1, 1)
    rows = [layer(ids, clicks=LABELS) for layer, ids in zip(layers, columns, strict=True)]
    (torch.cat(rows).sum() / 3).backward()
    optimizer.step()
    assert_took(first, 1)


@pytest.mark.parametrize("use_cvm", [False, True])
def test_cvm_has_its_true_derivative(use_cvm):
    x = torch.rand(4, 4, dtype=torch.float64).add(0.5).requires_grad_()
    for call in (
        lambda x: phi.cvm(x, use_cvm),
        lambda x: phi.fused_seqpool_cvm(x, [0, 1, 1, 4], 0.5, use_cvm),
    ):
        with phi.backend("cpu"):
            assert torch.autograd.gradcheck(call, [x])
            assert torch.autograd.gradgradcheck(call, [x])


@pytest.mark.parametrize("cvm", [None, COUNTS], ids=["true", "phi"])
@pytest.mark.parametrize("use_cvm", [False, True])
def test_pooling_all_slots_at_once_equals_the_operator(place, use_cvm, cvm):
    (layer, optimizer), offsets = start(place), [[0, 0, 2, 3], [0, 1, 1, 1], [0, 0, 0, 0]]
    loss_of(as_slots, layer, place).backward()
    optimizer.step()
    slots = [torch.tensor(x, device=place).long() for x in ([1, 2, 1], [4], [])]
    rows, results = layer(slots, clicks=LABELS, offsets=offsets), []
    for inputs in rows, [x.detach().requires_grad_() for x in rows]:
        for given, twice in (offsets, False), (list(torch.tensor(offsets, device=place)), True):
            out = torch.cat(phi.fused_seqpool_cvm(inputs, given, 0.5, use_cvm, cvm=cvm))
            results.append([out, *torch.autograd.grad(out.sin().sum(), inputs, create_graph=twice)])
    torch.testing.assert_close(results[:2], results[2:])
    with pytest.raises(ValueError, match=r"offsets\[1\] must rise"):
        phi.fused_seqpool_cvm(rows, [offsets[0]] * 3)


@pytest.mark.parametrize(
    "wrong", [[1, 1, 2], [0, 1, 1], [0, 1, 3], [0, -(2**40), 2], [0, 2**40, 2]]
)
def test_offsets_that_do_not_rise_are_refused_on_either_device(place, wrong):
    layer, slots = start(place)[0], [torch.tensor([1, 2], device=place)] * 2
    for device in "cpu", place:
        offsets = list(torch.tensor([[0, 0, 2], wrong], device=device))
        with pytest.raises(ValueError, match="must rise"):
            layer(slots, clicks=[0, 1], offsets=offsets)


def test_offsets_are_uploaded_to_a_table_on_another_device(device, monkeypatch):
    """Without a GPU, the table's device gets a name that no tensor has."""
    layer, optimizer = start(device.backend)
    if (ctx := context_for(layer.table._target)).device.type == "cpu":
        monkeypatch.setattr(ctx, "device", torch.device("cpu", 0))
    ids = torch.tensor(IDS, device=ctx.device)
    with pytest.raises(ValueError, match="must rise"):
        layer(ids.flatten(), clicks=LABELS, offsets=[0, 4, 2, 6])
    (sum(x.sum() for x in as_slots(layer, ids, torch.tensor(LABELS))) / 3).backward()
    optimizer.step()
    assert_took(layer, 1)
    offsets = torch.tensor([0, 2, 4, 6])
    rows = layer(ids.flatten(), clicks=LABELS, offsets=offsets)
    for end in 2, 1:  # a write through NumPy, which no version counter sees
        offsets.numpy()[1] = end
        expected = torch.stack([x[:, 2:].sum(0) for x in (rows[:end], rows[end:4], rows[4:])])
        torch.testing.assert_close(phi.fused_seqpool_cvm(rows, offsets, use_cvm=False), expected)


def test_a_program_that_gives_no_counts_is_told_what_to_change():
    (layer, _), ids = start("cpu"), torch.tensor(IDS)
    for error, message, call in [
        (RuntimeError, "clicks=labels", lambda: layer(ids).sum().backward()),
        (TypeError, "clicks=labels", lambda: layer(ids, batch_size=3)),
        (ValueError, "flat slots need offsets", lambda: layer(ids.flatten(), clicks=LABELS)),
        (ValueError, "has 3 samples, and clicks has 2", lambda: layer(ids, clicks=[0, 1])),
        (ValueError, "must rise", lambda: layer(ids[0], clicks=[0, 1], offsets=[0, 3, 2])),
        (ValueError, "shows must have", lambda: layer(ids, clicks=LABELS, shows=[1])),
    ]:
        with pytest.raises(error, match=message):
            call()
    layer = phi.nn.SparseEmbedding(table := phi.SparseTable(3, device="cpu"))
    layer(ids, clicks=LABELS).sum().backward()
    with pytest.raises(RuntimeError, match=r"add a phi\.optim\.TableStep"):
        torch.optim.Adam(layer.parameters()).step()
    assert len(table) == 0


@pytest.mark.parametrize(
    ("click", "show"), [(-1, 1), (2, 1), (math.nan, 1), (0, -1), (0, math.inf), (0, math.nan)]
)
def test_counts_that_cannot_be_are_refused(place, click, show):
    (layer, optimizer), ids = start(place), torch.tensor(IDS, device=place)

    def train():
        layer(ids, clicks=[0, click, 1], shows=[1, show, 1]).sum().backward()
        optimizer.step()

    with pytest.raises(ValueError, match="from 0 to its shows"):
        train()
    assert len(layer.table) == 0


def test_a_step_never_guesses_which_calls_have_the_same_samples():
    (layer, optimizer), ids, clicks = start("cpu"), torch.tensor(IDS), torch.tensor(LABELS)
    for passes in [[clicks, clicks.clone()]], [[clicks], [clicks]]:
        for calls in passes:
            sum(layer(ids, clicks=each).sum() for each in calls).backward()
        with pytest.raises(ValueError, match="one clicks tensor and one backward pass"):
            optimizer.step()
        optimizer.zero_grad()
    buffer = torch.empty(1)
    for k in range(3):
        buffer.fill_(LABELS[k])
        rows = layer(ids[k, :1, None], clicks=buffer) + layer(
            ids[k, 1:, None], clicks=buffer[:, None]
        )
        (rows.sum() / 3).backward()
    optimizer.step()
    assert_took(layer, 1)


@pytest.mark.parametrize("kind", [np.float32, list, torch.tensor])
def test_clicks_of_any_kind_name_their_batches(kind):
    (layer, optimizer), ids = start("cpu"), torch.tensor(IDS)
    first, second = (layer(ids, clicks=kind([0, 0, 0])).sum() for _ in range(2))
    buffer, third = kind([0, 0, 0]), 0
    for buffer[0] in 0, 1:
        third += layer(ids, clicks=buffer).sum()
    for loss in first + second, third:
        loss.backward()
        with pytest.raises(ValueError, match="one clicks tensor and one backward pass"):
            optimizer.step()
        optimizer.zero_grad()
    for samples in slice(0), slice(0), slice(1), slice(1, 2), slice(2, 3):
        clicks = kind(LABELS[samples].tolist())
        (sum(layer(x, clicks=clicks).sum() for x in ids[samples].split(1, 1)) / 3).backward()
    optimizer.step()
    assert_took(layer, 1)


def test_clicks_that_numpy_refills_are_another_batch():
    (layer, optimizer), buffer = start("cpu"), np.zeros(3, "f4")
    clicks, loss = torch.from_numpy(buffer), 0
    for buffer[0] in 0, 1:
        loss += layer(torch.tensor(IDS), clicks=clicks).sum()
    loss.backward()
    with pytest.raises(ValueError, match="one clicks tensor and one backward pass"):
        optimizer.step()


def test_a_table_step_refuses_settings_that_it_would_ignore():
    layer = start("cpu")[0]
    with pytest.raises(TypeError, match="no setting 'learning_rate'"):
        phi.optim.TableStep([{"params": layer, "learning_rate": 9}])
    loss_of(as_slots, layer, "cpu").backward()
    with pytest.raises(ValueError, match="no weight_decay"):
        phi.optim.TableStep([{"params": layer, "weight_decay": 0.5}]).step()
    assert len(layer.table) == 0


def test_a_table_step_unscales_skips_accumulates_and_clips(place):
    (layer, optimizer), scaler = start(place), torch.amp.GradScaler(place)
    for factor in 1, math.inf, 2:
        layer.zero_grad()
        for samples, share in (slice(1), 1 / 3), (slice(1, 3), 2 / 3):
            loss = loss_of(as_columns, layer, place, samples) * share * factor / 2
            scaler.scale(loss).backward(retain_graph=True)
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    optimizer.step()  # with nothing left
    loss_of(as_slots, layer, place).backward()
    norm = math.sqrt(2 * (4 + 4 + 1 + 1)) / 3
    assert torch.nn.utils.clip_grad_norm_(layer.parameters(), norm / 4).item() == pytest.approx(
        norm
    )
    optimizer.step()
    assert_took(layer, 1, 2, 0.25)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointed_pulls_of_one_backward_pass_are_the_same_samples(place, is_reentrant):
    def column(one, k):
        return (layer(torch.tensor(IDS[:, k, None], device=place), clicks=LABELS) * one).sum() / 3

    (layer, optimizer), one = start(place), torch.ones((), requires_grad=True)
    loss = sum(checkpoint(column, one, k, use_reentrant=is_reentrant) for k in range(2))
    for _ in range(2):
        (loss / 2).backward(retain_graph=True)
    optimizer.step()
    assert_took(layer, 1)


@pytest.mark.filterwarnings("ignore:The .grad attribute", "ignore::UserWarning:torch")
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
@pytest.mark.unsanitized
def test_a_scheduled_step_may_be_in_a_compiled_function():
    @torch.compile(backend="aot_eager")
    def step(ids):
        layer(ids, clicks=torch.zeros(1)).sum().backward()
        optimizer.step()

    layer, optimizer = start("cpu")
    torch.optim.lr_scheduler.ConstantLR(optimizer, 0.5)
    step(torch.tensor([[7]]))
    np.testing.assert_allclose(layer.table.export()[1][0, :3], [1, 0, -0.025])


def test_counts_keep_adding_past_what_a_float32_can(device, tmp_path):
    table = device.table(3)
    phi.push_box_sparse(table, [7], np.float32([[2**25, 2**24, 0]]), batch_size=1)
    for k in range(12):
        phi.push_box_sparse(table, [7], np.float32([[1, 1, 0]]), batch_size=1)
        if k == 4:
            table.save(tmp_path / "table")
            table = phi.SparseTable.load(tmp_path / "table", device=device.backend)
    assert_same_bits(table.export()[1][0, :2], np.float32([2**25 + 12, 2**24 + 12]))


@pytest.mark.gpu
def test_ids_on_the_host_train_a_table_on_a_gpu():
    layer, optimizer = start("cuda")
    for form in as_slots, as_columns:
        loss_of(form, layer, "cpu").backward()
        optimizer.clip_grad_norm_(99)
        optimizer.step()
    assert_took(layer, 1, 1)
