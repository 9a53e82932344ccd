"""`Embedding`, `EmbeddingBag` and `phi.optim`, against PyTorch's dense layers and optimizers."""

import copy
import importlib
import math

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import numba_phi as phi
from numba_phi.bench import references
from numba_phi.sparse.keys import admission
from support import LAYOUTS, assert_same_bits

torch = pytest.importorskip("torch")

from torch.utils.checkpoint import checkpoint  # noqa: E402

from dense_twin import IDS, RULES, Twins, loss_of, place_of  # noqa: E402


@pytest.mark.parametrize("budgets", [[None], [0, 1500, 3000]], ids=["whole", "tiered"])
@pytest.mark.parametrize("rule", RULES)
def test_each_rule_equals_pytorchs(device, rule, budgets):
    @hypothesis.settings(max_examples=device.size(3, 20))
    @hypothesis.given(
        dim=st.sampled_from([1, 4, 6]),
        mode=st.sampled_from([None, "sum", "mean"]),
        features=st.sampled_from([None, 1, 3]),
        padding=st.sampled_from([None, 0, 1]),
        budget=st.sampled_from(budgets),
        steps=st.lists(
            st.lists(st.integers(0, 99), min_size=1, max_size=2), min_size=2, max_size=4
        ),
        samples=st.sampled_from([1, 3, device.size(4, 150)]),
    )
    def check(budget, steps, samples, **options):
        twins = Twins(rule, **options, device=device.backend, max_device_bytes=budget)
        for seeds in steps:
            for layer, optimizer in twins.sides():
                optimizer.zero_grad()
                for seed in seeds:
                    (loss_of(layer(*twins.batch(seed, samples))) / samples).backward()
                optimizer.step()
            twins.assert_equal()

    check()


@hypothesis.given(
    budget=st.sampled_from([0, 3000, 20_000]),
    min_count=st.sampled_from([1, 2]),
    history=st.lists(st.sampled_from(["read", "shrink", "assign", "grow"]), min_size=4, max_size=8),
)
@hypothesis.settings(max_examples=12)
def test_rows_may_move_between_the_backward_pass_and_the_step(budget, min_count, history):
    """The reference has no budget, and does the same upkeep before its backward pass."""

    def upkeep(layer, call, ids):
        if call == "shrink":
            layer.table.shrink(decay=0.5)
        elif call == "read":
            layer(ids + 1)
        else:
            keys = np.unique(ids) if call == "assign" else -np.arange(1, 3 * len(layer) + 2)
            layer.assign(keys[:900], np.ones((len(keys[:900]), 5)))

    results = []
    for limit in budget, None:
        options = {"min_count": min_count, "max_device_bytes": limit, "seed": 0}
        layer = phi.nn.Embedding(5, **options, device="cpu")
        optimizer, rng = phi.optim.Adam(layer, lr=0.1), np.random.default_rng(0)
        for call in history:
            ids, grad = rng.zipf(1.1, 200), torch.tensor(rng.normal(size=(200, 5)))
            optimizer.zero_grad()
            if limit is None:
                upkeep(layer, call, ids)
            layer(ids).backward(grad)
            if limit is not None:
                upkeep(layer, call, ids)
            optimizer.step()
        results.append(layer.export())
    assert_same_bits(*results)


def test_first_rows_follow_their_definition_and_a_look_up_stores_nothing(device):
    layer = phi.nn.Embedding(6, features=2, init_range=0.25, seed=2**63 + 1, device=device.backend)
    ids, optimizer = IDS[:, None].expand(-1, 2), phi.optim.SGD(layer, lr=0)
    before, keys = layer(ids), IDS.numpy().view("u8")
    for feature in range(2):
        blocks = [references.philox(2**63 + 1, (feature << 32) + at, keys) for at in (0, 4)]
        words = np.reshape(blocks, (8, -1))[:6].T
        want = np.float32(((words >> np.uint64(8)) + 0.5) / 2**23 - 1) * np.float32(0.25)
        assert_same_bits(before[:, feature].detach().numpy(), want)
    before.sum().backward()
    assert len(layer) == 0
    optimizer.step()
    assert len(layer) == ids.numel()
    assert torch.equal(layer(ids), before)


def test_hot_keys_are_summed_exactly_in_any_order(device):
    count, results = device.size(80, 200_000), []
    rng = np.random.default_rng(0)
    ids, grad = (
        rng.zipf(1.8, count),
        np.float32(rng.normal(size=(count, 5)) * 10 ** rng.uniform(-6, 0, (count, 5))),
    )
    for order in np.arange(count), rng.permutation(count):
        layer = phi.nn.Embedding(5, init_range=0, device=device.backend)
        optimizer = phi.optim.SGD(layer, lr=1)
        layer(ids[order]).backward(torch.tensor(grad[order]))
        norm = optimizer.clip_grad_norm_(math.inf)
        optimizer.step()
        results.append((*layer.export(), norm.cpu().numpy()))
    assert_same_bits(*results)
    keys, rows, _ = results[0]
    want = [[-math.fsum(column) for column in grad[ids == key].T.tolist()] for key in keys[:9]]
    np.testing.assert_allclose(rows[:9], want, 2e-7)


def test_weights_get_their_gradient_also_from_a_frozen_layer(device):
    twins = Twins("SGD", 5, "sum", 2, 1, device=device.backend)
    for seed, trains in (3, True), (6, True), (3, False):
        twins.layer.requires_grad_(trains)
        numbers, offsets, weights = twins.batch(seed)
        weights.requires_grad_()
        losses = (loss_of(layer(numbers, offsets, weights)) for layer, _ in twins.sides())
        torch.testing.assert_close(*(torch.autograd.grad(loss, weights) for loss in losses))


def scheduled(layer, optimizer, model, batches):
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.5, 9, cycle_momentum=False)
    for batch in batches:
        optimizer.step(lambda: (optimizer.zero_grad(), loss_of(layer(*batch)).backward()))  # noqa: B023
        schedule.step()


def scaled(layer, optimizer, model, batches):
    """The second step overflows, and the third is unscaled by hand."""
    scaler = torch.amp.GradScaler(next(model.parameters()).device.type, 1024.0)
    for k, batch in enumerate(batches):
        model.zero_grad()
        loss = loss_of(layer(*batch)).to(next(model.parameters()).device)
        scaler.scale(loss * (math.inf if k == 1 else 1)).backward()
        if k == 2:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 512


def several_passes(layer, optimizer, model, batches):
    first, second = (loss_of(layer(*batch)) for batch in batches[:2])
    (first + second).backward(retain_graph=True)
    first.backward()
    layer(*batches[2])  # which no loss uses
    torch.autograd.grad(loss_of(layer(*batches[3])), list(model.parameters()))
    optimizer.step()


def cleared_or_not(layer, optimizer, model, batches):
    loss_of(layer(*batches[3])).backward()
    optimizer.step()
    for owner in model, optimizer:
        for set_to_none in False, True:
            loss_of(layer(*batches[0])).backward()
            owner.zero_grad(set_to_none)
            optimizer.step()
            loss_of(layer(*batches[1])).backward()
            owner.zero_grad(set_to_none)
            loss_of(layer(*batches[2])).backward()
            optimizer.step()
    optimizer.step()  # with the same gradient again


def checkpointed(layer, optimizer, model, batches):
    for batch, is_reentrant in zip(batches, (False, True), strict=False):
        one = torch.ones((), requires_grad=True)
        with torch.autocast("cpu"):
            out = checkpoint(
                lambda x, batch: (x * layer(*batch)).sin(), one, batch, use_reentrant=is_reentrant
            )
        loss_of(out + layer(*batch)).backward()
    optimizer.step()


def clipped(layer, optimizer, model, batches):
    for batch in batches[:2]:
        loss_of(layer(*batch)).backward()
        if hasattr(optimizer, "clip_grad_norm_"):
            optimizer.clip_grad_norm_(0.1)
        else:
            [weight] = model.parameters()
            weight.grad *= 0.1 / (weight.grad.to_dense().norm() + 1e-6)
    optimizer.step()


@pytest.mark.parametrize(
    "train", [scheduled, scaled, several_passes, cleared_or_not, checkpointed, clipped]
)
def test_a_training_loop_does_what_it_does_for_a_dense_table(device, train):
    for rule, mode in [("Adam", "mean"), ("SGD", None), ("Adagrad", "sum")][: device.size(1, 3)]:
        twins = Twins(rule, mode=mode, device=device.backend)
        models = twins.layer, torch.nn.ParameterList([twins.weight])
        for side, model in zip(twins.sides(), models, strict=True):
            train(*side, model, [twins.batch(seed) for seed in range(4)])
        twins.assert_equal()


def test_a_dense_optimizer_over_the_whole_model_unscales_and_clips_once(device):
    def train(is_scaled):
        torch.manual_seed(0)
        layer = phi.nn.Embedding(4, device=device.backend)
        model = torch.nn.Sequential(layer, torch.nn.Linear(4, 1, device=place_of(layer)))
        optimizers = torch.optim.SGD(model.parameters(), 0.1), phi.optim.SGD(model, 0.1)
        scaler = torch.amp.GradScaler(place_of(layer).type, enabled=is_scaled)
        scaler.scale(model(IDS.to(place_of(layer))).sum()).backward()
        for each in optimizers:
            scaler.unscale_(each)
        norms = [
            len(IDS) ** 0.5 * model[1].weight.norm(),
            *(x.grad.norm() for x in model[1].parameters()),
        ]
        torch.testing.assert_close(
            optimizers[1].clip_grad_norm_(1, model.parameters()), torch.stack(norms).norm()
        )
        for each in optimizers:
            scaler.step(each)
        return layer.export()[1], phi.to_numpy(model[1].weight)

    assert_same_bits(train(True), train(False))


def zeros():
    return phi.nn.Embedding(1, init_range=0, device="cpu")


@pytest.mark.parametrize("set_to_none", [False, True])
def test_an_overflow_in_a_layer_that_then_goes_unused_skips_one_step(set_to_none):
    model = torch.nn.ModuleList([zeros(), zeros()])
    optimizer, scaler = phi.optim.SGD(model, 1), torch.amp.GradScaler("cpu", 1024.0)
    for layer, factor in (model[0], math.inf), (model[1], 1), (model[1], 1):
        model.zero_grad(set_to_none)
        scaler.scale(layer([1]).sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (model[1]([1]).item(), scaler.get_scale()) == (-2, 512)


@pytest.mark.parametrize("clear", [torch.Tensor.zero_, lambda x: x.fill_(0)])
def test_a_gradient_that_is_cleared_after_a_nan_keeps_no_key(clear):
    layer = zeros()
    layer([1]).sum().backward()
    clear(layer.weight.grad.mul_(math.nan))
    layer([2]).sum().backward()
    phi.optim.Adam(layer).step()
    assert layer.export()[0].tolist() == [2]


def test_an_overflow_in_the_dense_parameters_clips_a_table_to_nothing():
    layer, weight = zeros(), torch.nn.Parameter(torch.ones(1))
    optimizer, scaler = phi.optim.SGD(layer, 1), torch.amp.GradScaler("cpu")
    scaler.scale(layer([1]).sum() + weight.sum() * math.nan).backward()
    scaler.unscale_(optimizer)
    assert optimizer.clip_grad_norm_(1, [weight]).isnan()
    scaler.step(optimizer)
    assert layer([1]).item() == 0


def test_a_write_to_the_result_of_autograd_grad_reaches_no_other_layer():
    first, second = zeros(), zeros()
    torch.autograd.grad(first([1]), list(first.parameters()))[0].zero_()
    optimizer = phi.optim.SGD(second, lr=1)
    for key in 1, 2, 2:
        second([key]).backward()
    optimizer.step()
    assert second([1, 2]).tolist() == [[-1], [-2]]


@pytest.mark.unsanitized
def test_hooks_and_the_profiler_see_a_step():
    optimizer, seen = phi.optim.SGD(phi.nn.Embedding(4, device="cpu")), []
    hooks = importlib.import_module("torch.optim.optimizer")
    for count, register in enumerate(
        [
            optimizer.register_step_pre_hook,
            optimizer.register_step_post_hook,
            hooks.register_optimizer_step_pre_hook,
            hooks.register_optimizer_step_post_hook,
        ]
    ):
        with register(lambda *_: seen.append(None)):
            optimizer.step()
        optimizer.step()
        assert len(seen) == count + 1
    with torch.autograd.profiler.profile() as profile:
        optimizer.step()
    assert "Optimizer.step#SGD.step" in [event.name for event in profile.function_events]


def test_an_optimizer_may_step_in_a_hook_of_the_backward_pass():
    twins = Twins("Adagrad", device="cpu")
    for (layer, optimizer), x in zip(
        twins.sides(), (twins.layer.weight, twins.weight), strict=True
    ):
        x.register_post_accumulate_grad_hook(lambda _, o=optimizer: o.step() or o.zero_grad())
        for seed in range(3):
            loss_of(layer(*twins.batch(seed))).backward()
    twins.assert_equal()


@pytest.mark.parametrize("is_sparse", [False, True])
def test_training_goes_on_after_pytorch_swaps_the_parameters(monkeypatch, is_sparse):
    def train(swaps):
        monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", swaps)
        layer = phi.nn.SparseEmbedding(phi.SparseTable(3, device="cpu")) if is_sparse else zeros()
        optimizer = phi.optim.TableStep(layer) if is_sparse else phi.optim.SGD(layer, lr=1)
        for _ in range(4):
            train_on(layer, optimizer, torch.tensor([[1]]), **{"clicks": [0]} if is_sparse else {})
            layer.load_state_dict(layer.state_dict())
            layer.to("cpu")
        return layer.table.export()

    assert_same_bits(train(True), train(False))


@pytest.mark.parametrize("rule", RULES)
def test_a_schedule_may_round_its_last_rate_to_below_zero(rule):
    twins = Twins(rule, device="cpu")
    for layer, optimizer in twins.sides():
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1 / 3, 0.0, 10)
        for seed in range(12):
            optimizer.zero_grad()
            loss_of(layer(*twins.batch(seed))).backward()
            optimizer.step()
            schedule.step()
    assert twins.ours.param_groups[0]["lr"] < 0
    twins.assert_equal()
    twins.ours.param_groups[0]["lr"] = -1e-3
    with pytest.raises(ValueError, match="lr must be"):
        twins.ours.step()


def test_a_new_optimizer_starts_with_new_moments(device):
    twins = Twins("Adagrad", device=device.backend)
    for rule in "Adagrad", "Adagrad", "SGD", "Adam":
        theirs, settings = RULES[rule]
        twins.ours = getattr(phi.optim, rule)(twins.layer, **settings)
        twins.theirs = theirs([twins.weight], **settings)
        for layer, optimizer in twins.sides():
            optimizer.zero_grad()
            loss_of(layer(*twins.batch(0))).backward()
            optimizer.step()
    twins.assert_equal()


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # which the compiler reads at a break
def test_groups_shared_layers_and_the_compiler():
    first, second = zeros(), zeros()
    groups = [{"params": torch.nn.ModuleList([first, first])}, {"params": [second], "lr": 2}]
    optimizer = phi.optim.SGD(groups, lr=1)
    torch.compile(lambda ids: (first(ids) + second(ids)).sum(), backend="aot_eager")(
        IDS[:1]
    ).backward()
    optimizer.step()
    assert (first(0).item(), second(0).item()) == (-1, -2)


@pytest.mark.filterwarnings("ignore:The .grad attribute", "ignore::UserWarning:torch")
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
@pytest.mark.parametrize("compiles_autograd", [False, True])
@pytest.mark.unsanitized
def test_a_whole_step_may_be_in_a_compiled_function(compiles_autograd):
    def step(ids):
        optimizer.zero_grad()
        layer(ids).sum().backward()
        optimizer.clip_grad_norm_(1)
        optimizer.step()

    layer = zeros()
    optimizer = phi.optim.SGD(layer, lr=1)
    torch.compiler.reset()
    with torch._dynamo.config.patch(compiled_autograd=compiles_autograd):
        for _ in range(3):
            torch.compile(step, backend="eager")(torch.tensor([1, 1]))
    assert layer([1]).item() == pytest.approx(-3)


def train_on(layer, optimizer, ids, **counts):
    optimizer.zero_grad()
    layer(ids, **counts).sum().backward()
    optimizer.step()


@pytest.mark.parametrize("budget", [None, 2000])
def test_min_count_admits_a_key_once_steps_have_seen_it_so_often(device, budget):
    options = {"min_count": 3, "init_range": 0, "max_device_bytes": budget}
    layer, seen, want = phi.nn.Embedding(1, **options, device=device.backend), {}, {}
    optimizer, rng = phi.optim.SGD(layer, lr=1), np.random.default_rng(0)
    for _ in range(4):
        ids = rng.integers(0, device.size(12, 3000), device.size(8, 2000))
        layer(ids).sum().backward()  # which no step sees
        train_on(layer, optimizer, ids)
        for key, count in zip(*np.unique(ids, return_counts=True), strict=True):
            seen[key] = seen.get(key, 0) + count
            if seen[key] >= 3:
                want[key] = want.get(key, 0) - count
        keys, rows = layer.export()
        assert dict(zip(keys.tolist(), rows[:, 0].tolist(), strict=True)) == want
    assert layer.table.shrink(delete_threshold=math.inf) == len(want) > 0
    train_on(layer, optimizer, keys)
    assert len(layer) == 0


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("checkpoints", [(), (True,), (True, True), (True, False, True)])
def test_a_call_counts_its_ids_once_however_many_gradients_it_has(checkpoints):
    def rows(one, are_reentrant):
        if are_reentrant:
            return checkpoint(rows, one, are_reentrant[1:], use_reentrant=are_reentrant[0])
        return layer([5, 6, 6]) * layer([7]) * layer([7]) * one

    layer, one = phi.nn.Embedding(2, min_count=2, device="cpu"), torch.ones((), requires_grad=True)
    out = rows(one, checkpoints)
    for k in range(3):
        out.sum().backward(retain_graph=True)
        if k == 0:
            layer.zero_grad()
    first, second, third = (
        torch.autograd.grad(layer([k]).sum(), layer.weight)[0] for k in (8, 8, 9)
    )
    layer.weight.grad.add_(first, alpha=0.5).sub_(second).add_(third * third + third)
    phi.optim.SGD(layer).step()
    assert layer.export()[0].tolist() == [6, 7, 8]


def test_a_flood_of_rare_keys_takes_no_memory_and_gets_no_rows():
    layer = phi.nn.Embedding(1, min_count=2, device="cpu")
    optimizer, count = phi.optim.SGD(layer), admission.CELLS // 8
    size = layer.table.stats()["bytes"]
    for step in range(4):
        train_on(layer, optimizer, torch.arange(count) + step * count)
    assert (len(layer), layer.table.stats()["bytes"]) == (0, size)
    for _ in range(2):
        train_on(layer, optimizer, -torch.arange(1, 100))
    assert len(layer) == 99


def test_shrink_goes_by_counts_and_assign_keeps_the_moments(device):
    layer = phi.nn.Embedding(2, device=device.backend)
    optimizer, first = phi.optim.Adagrad(layer, lr=1), layer([0, 5]).detach()
    train_on(layer, optimizer, [0, 0, 0, 5])
    layer.assign([0, 9], np.zeros((2, 2)))
    assert layer.table.shrink(decay=1, delete_threshold=1) == 0
    assert layer.table.shrink(decay=0.5) == 2
    train_on(layer, optimizer, [0] * 4)
    torch.testing.assert_close(layer([0, 5]), torch.stack([torch.full((2,), -4 / 5), first[1]]))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ids_in_any_form(layout):
    layer, ids = phi.nn.Embedding(3, device="cpu"), LAYOUTS[layout](np.arange(-2, 4).reshape(2, 3))
    clean = torch.tensor(ids.astype("i8"))
    forms = ids, ids.tolist(), ids.astype("u8"), clean.int(), clean.T.contiguous().T
    for form in forms:
        assert torch.equal(layer(form), layer(clean))


def test_empty_calls_and_other_dtypes(device):
    bag = phi.nn.EmbeddingBag(3, device=device.backend).to(torch.bfloat16)
    optimizer, nothing = phi.optim.Adam(bag), torch.zeros(0, dtype=torch.int64)
    for args, size in [
        ((nothing.view(0, 2),), 0),
        ((nothing.view(2, 0),), 2),
        (([], [0]), 1),
        (([], []), 0),
    ]:
        out = bag(*args)
        assert (out.shape, out.dtype, bool(out.any())) == ((size, 3), torch.bfloat16, False)
        out.sum().backward()
        optimizer.step()
    train_on(bag, optimizer, [[4]])
    assert (len(bag), len(copy.deepcopy(bag))) == (1, 1)


def test_ids_that_change_before_the_backward_pass_are_refused():
    ids = torch.tensor([1, 2])
    out = phi.nn.Embedding(1, device="cpu")(ids)
    ids += 1
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        out.sum().backward()


def test_the_backward_pass_reads_the_copies_that_a_hook_has_saved():
    def strided_copy(x):
        return torch.stack([x, x], -1).detach()[..., 0]

    ours = phi.nn.EmbeddingBag(1, "sum", init_range=0, device="cpu")
    theirs, optimizer = torch.nn.EmbeddingBag(5, 1, mode="sum"), phi.optim.SGD(ours, lr=1)
    for layer, pack in (ours, strided_copy), (theirs, torch.clone):
        ids, weights = torch.tensor([[1, 2]]), torch.tensor([[2.0, 3.0]])
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
            loss = layer(ids, per_sample_weights=weights).sum()
        ids += 2
        weights *= 5
        loss.backward()
    optimizer.step()
    assert torch.equal(ours(torch.arange(5)[:, None]), -theirs.weight.grad)


def bag(mode="sum", **options):
    return phi.nn.EmbeddingBag(2, mode, **options)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "dim must be from 1", lambda: phi.nn.Embedding(0)),
        (ValueError, "mode must be", lambda: bag("max")),
        (ValueError, "min_count must be", lambda: bag(min_count=2**16)),
        (ValueError, "init_range must be", lambda: bag(init_range=-1)),
        (ValueError, "must not be negative", lambda: bag(max_device_bytes=-1)),
        (ValueError, "must fit 64 bits", lambda: bag(padding_idx=2**64)),
        (RuntimeError, "torchrun", lambda: bag(group=object())),
        (TypeError, "int32, int64 or uint64", lambda: bag()(torch.ones(1, 1))),
        (ValueError, r"at most 2\*\*28", lambda: bag()(IDS[:1].expand(2**15, 2**14))),
        (ValueError, r"shape \[..., 2\]", lambda: phi.nn.Embedding(1, features=2)([1, 2, 3])),
        (ValueError, "multiple of 2 features", lambda: bag(features=2)([[1]])),
        (ValueError, "without offsets", lambda: bag()([1, 2])),
        (ValueError, "offsets must rise", lambda: bag()([1, 2], [1])),
        (ValueError, "offsets must rise", lambda: bag()([1, 2], [0, 3])),
        (ValueError, "offsets must rise", lambda: bag()([1, 2], [0, 2, 1])),
        (ValueError, "offsets must rise", lambda: bag()([1, 2], [])),
        (ValueError, 'need mode "sum"', lambda: bag("mean")([[1]], None, [[1.0]])),
        (ValueError, "per_sample_weights must have", lambda: bag()([[1]], None, [1.0])),
        (ValueError, "a key twice", lambda: bag().assign([1, 1], np.ones((2, 2)))),
        (ValueError, "rows must have shape", lambda: bag().assign([1], np.ones((1, 3)))),
        (ValueError, "feature must be", lambda: bag(features=2).assign([[2, 1]], [[1.0, 1]])),
        (ValueError, "device must be", lambda: bag().to("meta")),
        (RuntimeError, "no tracer", lambda: torch.vmap(bag())(IDS.view(2, 2, 3))),
        (ValueError, "found no phi.nn.Sparse", lambda: phi.optim.TableStep(bag())),
        (ValueError, "lr must be", lambda: phi.optim.Adagrad(bag(), lr=math.nan)),
        (ValueError, "betas must be", lambda: phi.optim.Adam(bag(), betas=(0.9, 1))),
        (TypeError, "no setting", lambda: phi.optim.SGD([{"params": bag(), "momentum": 0.9}])),
    ],
)
def test_errors(error, message, call):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_steps_on_any_stream_run_ahead_of_the_gpu_and_agree_with_the_cpu():
    layers, stream = (
        [phi.nn.EmbeddingBag(16, seed=0, device=on) for on in ("cpu", "cuda")],
        torch.cuda.Stream(),
    )
    for layer in layers:
        optimizer = phi.optim.Adam(layer, lr=0.1)
        for step in range(12):
            ids = torch.tensor(np.random.default_rng(step).zipf(1.1, (20_000, 3)))
            with torch.cuda.stream(stream if step % 3 else None):
                train_on(layer, optimizer, ids.to(place_of(layer)))
    assert_same_bits(*(layer.export() for layer in layers))
