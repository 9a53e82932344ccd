"""Training programs, each run on a model with our layer and on its dense twin.

A program either leaves both with the same weights, or raises on ours with the rows unchanged. It
takes the model, and the module whose optimizers it is to use.
"""

import copy
import gc
import math
import threading

import pytest

import numba_phi as phi
from support import assert_same_bits

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.optim import swa_utils  # noqa: E402

from numba_phi.nn import keyed as torch_keyed  # noqa: E402

ALL, IDS = torch.arange(12), torch.tensor([1, 2, 2, 5, 7, 7, 7, 11])
TARGETS = torch.linspace(-3, 3, len(IDS))[:, None]
PROGRAMS = []


def program(refusal=None, marks=()):
    def add(train):
        PROGRAMS.append(pytest.param(train, refusal, marks=marks, id=train.__name__))
        return train

    return add


def with_framework(refusal=None):
    return program(refusal, [pytest.mark.slow, pytest.mark.filterwarnings("ignore")])


def place_of(model):
    return model[1].weight.device


def loss_of(model, part=slice(None)):
    ids, targets = (x[part].to(place_of(model)) for x in (IDS, TARGETS))
    return (model(ids) - targets).square().mean()


def steps(model, optimizer, between=lambda: None):
    for _ in range(3):
        optimizer.zero_grad()
        loss_of(model).backward()
        between()
        optimizer.step()


def grads(model):
    return [x.grad for x in model.parameters()]


@program()
def one_sgd(model, optim):
    steps(model, optim.SGD(model.parameters(), lr=0.1))


@program()
def one_adagrad_with_groups(model, optim):
    groups = [{"params": model[0].parameters()}, {"params": model[1].parameters(), "lr": 0.01}]
    groups[1]["weight_decay"] = 0.1
    steps(model, optim.Adagrad(groups, lr=0.1, lr_decay=0.1, initial_accumulator_value=0.5))


@program()
def one_adam(model, optim):
    steps(model, optim.Adam(model.named_parameters(), lr=0.1))


@program()
def two_optimizers_that_each_step_and_clear(model, optim):
    is_ours = optim is phi.optim
    dense = torch.optim.AdamW((model if is_ours else model[1]).parameters())
    for_rows = optim.Adagrad(model if is_ours else model[0].parameters(), 0.1)
    for _ in range(3):
        loss_of(model).backward()
        for optimizer in dense, for_rows:
            optimizer.step()
            optimizer.zero_grad()


def two_optimizers(model, optim, rule=torch.optim.SGD, **options):
    """Beside our layer, PyTorch's optimizer holds the weight too."""
    dense = rule((model if optim is phi.optim else model[1]).parameters(), 0.1, **options)
    return dense, optim.SGD(model[0].parameters(), 0.1)


@program()
def two_optimizers_and_a_closure(model, optim):
    dense, for_rows = two_optimizers(model, optim)
    for _ in range(2):
        dense.step(lambda: loss_of(model).backward())
        dense.zero_grad()
        for_rows.step()
        for_rows.zero_grad()


@program()
def two_optimizers_of_which_one_clears_for_both(model, optim):
    dense, for_rows = two_optimizers(model, optim)
    clear = (dense if optim is phi.optim else model).zero_grad
    for set_to_none in True, False, True:
        dense.step(lambda: (clear(set_to_none), loss_of(model).backward()))  # noqa: B023
        for_rows.step()


@program()
def two_optimizers_with_clipping_or_clearing_between_them(model, optim):
    dense, for_rows = two_optimizers(model, optim)
    for between in model.zero_grad, lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.01):
        loss_of(model).backward()
        dense.step()
        dense.zero_grad()
        between()
        for_rows.step()


@program()
def two_optimizers_and_a_scaler(model, optim):
    scaler = torch.amp.GradScaler(place_of(model).type)
    for fused in False, True:
        optimizers = two_optimizers(model, optim, torch.optim.AdamW, fused=fused)
        for factor, set_to_none in (math.inf, True), (1, False), (math.inf, False), (1, True):
            scaler.scale(loss_of(model) * factor).backward()
            for optimizer in optimizers:
                scaler.step(optimizer)
                optimizer.zero_grad(set_to_none)
            scaler.update()


@program()
def a_scaler_and_gradients_that_are_written_to_a_buffer(model, optim):
    params, scaler = list(model.parameters()), torch.amp.GradScaler(place_of(model).type)
    optimizer = optim.SGD(params, lr=0.1)
    for x in params:
        x.grad = torch.zeros_like(x)
    for write in [
        lambda x, new: x.mul_(0).add_(new, alpha=0.5),
        lambda x, new: x.lerp_(new, 1),
    ] * 2:
        news = torch.autograd.grad(scaler.scale(loss_of(model)), params)
        for x, new in zip(params, news, strict=True):
            write(x.grad, new)
        scaler.step(optimizer)
        scaler.update()


@program()
def clipping_by_norm(model, optim):
    norms = []
    for order, foreach in (2, None), (2, False), (1, None), (math.inf, None):
        clip = lambda: norms.append(  # noqa: E731
            nn.utils.clip_grad_norm_(model.parameters(), 0.05, order, True, foreach)  # noqa: B023
        )
        steps(model, optim.SGD(model.parameters(), lr=1), clip)
    return norms


@program()
def clipping_by_value(model, optim):
    optimizer = optim.SGD(model.parameters(), lr=1)
    steps(model, optimizer, lambda: nn.utils.clip_grad_value_(model.parameters(), 0.01))


@program()
def accumulation_and_a_division(model, optim):
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    for k in range(4):
        loss_of(model, slice(k, None, 4)).backward()
    for grad in grads(model):
        grad.div_(8)
        grad.data *= 2
    optimizer.step()


@program()
def a_guard_against_nan(model, optim):
    optimizer, seen = optim.SGD(model.parameters(), lr=0.1), []
    for factor in math.nan, math.inf, 1:
        model.zero_grad()
        (model[0](IDS).sum() * factor + loss_of(model).cpu()).backward()
        seen += [x.isnan().any() for x in grads(model) if factor != math.inf]
        seen += [x.isfinite().all() for x in grads(model)]
        if all(x.isfinite().all() for x in grads(model)):
            optimizer.step()
    return seen


@program()
def mixed_precision(model, optim):
    # A table follows SparseAdam, whose eps has another place than Adam's. Small gradients show it.
    optimizer, place = optim.Adam(model.parameters(), lr=0.1, eps=1e-15), place_of(model).type
    scaler = torch.amp.GradScaler(place, 1024.0)
    for factor in 1, math.inf, 1:
        optimizer.zero_grad()
        with torch.autocast(place, torch.float16):
            loss = loss_of(model) * factor
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
    return scaler.get_scale()


@program()
def projected_gradients_of_two_tasks(model, optim):
    params = list(model.parameters())
    first, second = (torch.autograd.grad(loss_of(model, slice(k, None, 2)), params) for k in (0, 1))
    dot = sum((a * b).sum() for a, b in zip(first, second, strict=True))
    square = sum(b.square().sum() for b in second)
    for x, a, b in zip(params, first, second, strict=True):
        x.grad = a - dot / square * b
    optim.SGD(params, lr=0.1).step()


@program(marks=[pytest.mark.torch_threads])
def backward_passes_on_four_threads(model, optim):
    def work():
        for _ in range(10):
            loss_of(model).backward()

    threads = [threading.Thread(target=work) for _ in range(4)]
    for action in "start", "join":
        for thread in threads:
            getattr(thread, action)()
    optim.SGD(model.parameters(), lr=0.01).step()


@program()
def tied_layers(model, optim):
    twin = copy.deepcopy(model[0])
    twin.weight = model[0].weight
    optimizer = optim.Adagrad(nn.ModuleList([model, twin]).parameters(), lr=0.1)
    (loss_of(model).cpu() + twin(IDS[:3]).sum().cpu()).backward()
    optimizer.step()


@program("use phi.optim.Adam")
def only_pytorchs_optimizer(model, optim):
    steps(model, torch.optim.AdamW(model.parameters()))


@program("no phi.optim optimizer has")
def pytorchs_optimizer_beside_one_that_is_not_used(model, optim):
    unused = optim.SGD(model.parameters())
    steps(model, torch.optim.SGD(model.parameters(), lr=0))
    del unused


@program("no phi.optim optimizer has")
def a_gradient_that_only_the_other_optimizer_clears(model, optim):
    dense, for_rows = two_optimizers(model, optim)
    for _ in range(2):
        dense.zero_grad()
        loss_of(model).backward()
    for_rows.step()


def another_state(model, optim):
    optimizer = optim.SGD((other := copy.deepcopy(model))[0].parameters(), lr=0.1)
    steps(other, optimizer)
    return other.state_dict()


@program("is a placeholder")
def a_moving_average_in_the_state(model, optim):
    other = another_state(model, optim)
    for key, x in model.state_dict().items():
        if x.is_floating_point():
            x.lerp_(other[key], 0.5)


@program("is a placeholder")
def an_edit_of_a_view_of_the_state(model, optim):
    model.state_dict()["0.weight"].data[0, :1] *= 0.5


@program("is a placeholder")
def a_soup_of_saved_states(model, optim):
    torch.save([model.state_dict(), another_state(model, optim)], "states.pt")
    a, b = torch.load("states.pt")
    model.load_state_dict({k: (x + b[k]) / 2 if x.is_floating_point() else x for k, x in a.items()})


@program("is a placeholder")
def a_warm_start_from_the_entries_of_the_same_shape(model, optim):
    own, other = model.state_dict(), another_state(model, optim)
    model.load_state_dict(own | {k: x for k, x in other.items() if x.shape == own[k].shape})


@program("is a placeholder")
def a_warm_start_from_the_parameters_alone(model, optim):
    other = another_state(model, optim)
    model.load_state_dict({k: other[k] for k, _ in model.named_parameters()}, strict=False)


@program()
def a_state_in_half_precision(model, optim):
    state = another_state(model, optim)
    if optim is phi.optim:  # whose rows stay float32
        state["0.weight"] = state["0.weight"].bfloat16().float()
    model.load_state_dict(state)


@program("out of averages")
def an_average_of_the_weights(model, optim):
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5))
    for _ in range(2):
        average.update_parameters(model)


@program("penalties")
def a_penalty_on_all_parameters(model, optim):
    sum(x.square().sum() for x in model.parameters()).backward()


@program("initializers")
def an_initializer(model, optim):
    nn.init.normal_(model[0].weight)


@program("no weight_decay")
def weight_decay_for_all(model, optim):
    steps(model, optim.SGD([{"params": model.parameters(), "weight_decay": 0.1}], lr=0.1))


@program("no setting 'momentum'")
def momentum_that_is_set_later(model, optim):
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    optimizer.param_groups[0]["momentum"] = 0.9
    steps(model, optimizer)


@program("every id's row")
def an_offset_for_each_gradient(model, optim):
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    steps(model, optimizer, lambda: [x.add_(0.1) for x in grads(model)])


@program("cannot run on the gradient")
def noise_for_each_gradient(model, optim):
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    steps(model, optimizer, lambda: [x.add_(torch.randn_like(x)) for x in grads(model)])


# ---- Frameworks that own the loop ----


def fit_with_lightning(model, configure):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def training_step(self, batch, _):
            return loss_of(self.model, batch.cpu())

        def configure_optimizers(self):
            return configure(self.parameters())

    module, place = Module(), place_of(model)
    module.model = model
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    options = {"gradient_clip_val": 0.5, "accumulate_grad_batches": 2, "max_epochs": 2}
    loader = torch.utils.data.DataLoader(range(len(IDS)), 2)
    try:
        lightning.Trainer(accelerator=place.type, devices=1, **quiet, **options).fit(module, loader)
    finally:
        model.to(place)  # since the trainer ends by moving it to the CPU


@with_framework()
def lightning(model, optim):
    fit_with_lightning(model, lambda params: optim.Adagrad(params, lr=0.1))


@with_framework("use phi.optim.Adam")
def lightning_with_pytorchs_optimizer(model, optim):
    fit_with_lightning(model, torch.optim.Adam)


def fresh_accelerate():
    """It keeps the first device that it was given for the rest of the process."""
    module = pytest.importorskip("accelerate")
    module.state.AcceleratorState._reset_state(reset_partial_state=True)
    return module


@with_framework()
def accelerate(model, optim):
    accelerator = fresh_accelerate().Accelerator(
        cpu=place_of(model).type == "cpu", gradient_accumulation_steps=2
    )
    prepared, optimizer = accelerator.prepare(model, optim.Adagrad(model.parameters(), lr=0.1))
    for k in range(4):
        with accelerator.accumulate(prepared):
            accelerator.backward(loss_of(prepared, slice(k, None, 4)))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(prepared.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()


class Tower(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, labels):
        return {"loss": (self.model(ids) - labels).square().mean()}


def train_with_the_trainer(model, optimizer, resumes=False):
    transformers = pytest.importorskip("transformers")
    fresh_accelerate()
    options = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 3, "report_to": []}
    options["use_cpu"] = place_of(model).type == "cpu"
    arguments = transformers.TrainingArguments("run", **options)
    data = [{"ids": x, "labels": y} for x, y in zip(IDS, TARGETS, strict=True)]
    options = {"train_dataset": data, "optimizers": (optimizer, None)}
    transformers.Trainer(Tower(model), arguments, **options).train(resumes and "run/checkpoint-2")


@with_framework()
def the_trainer_and_its_checkpoints(model, optim):
    for resumes in False, True:
        train_with_the_trainer(model, optim.Adagrad(model.parameters(), lr=0.1), resumes)


@with_framework("use phi.optim.Adam")
def the_trainer_with_its_own_optimizer(model, optim):
    train_with_the_trainer(model, None)


# ---- The comparison ----


def weights(model):
    return [model[0](ALL.to(place_of(model))).detach(), *model[1].parameters()]


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("train", "refusal"), PROGRAMS)
def test_a_program_agrees_with_the_twin_or_raises(train, refusal, place, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    ours = nn.Sequential(phi.nn.Embedding(4, device=place), nn.Linear(4, 1, device=place))
    before = copy.deepcopy(weights(ours))
    twin = nn.Sequential(nn.Embedding.from_pretrained(before[0].clone(), False), nn.Linear(4, 1))
    twin[1] = copy.deepcopy(ours[1])
    twin[0].register_forward_pre_hook(lambda _, ids: ids[0].to(place))
    found = train(twin, torch.optim)
    if refusal:
        with pytest.raises((RuntimeError, ValueError), match=refusal):
            train(ours, phi.optim)
        assert_same_bits(*([phi.to_numpy(x) for x in each] for each in (weights(ours), before)))
    else:
        torch.testing.assert_close(train(ours, phi.optim), found, check_device=False)
        torch.testing.assert_close(weights(ours), weights(twin))
        assert not torch.equal(weights(ours)[0].cpu(), before[0].cpu())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_from_pretrained_gives_a_layer_that_trains_on(tmp_path):
    transformers = pytest.importorskip("transformers")

    class Pretrained(transformers.PreTrainedModel):
        config_class = transformers.PretrainedConfig

        def __init__(self, config):
            super().__init__(config)
            self.net = nn.Sequential(phi.nn.Embedding(4, device="cpu"), nn.Linear(4, 1))
            self.post_init()

    saved = Pretrained(transformers.PretrainedConfig())
    steps(saved.net, phi.optim.SGD(saved.parameters(), lr=0.1))
    saved.save_pretrained(tmp_path)
    loaded = Pretrained.from_pretrained(tmp_path)
    for model in saved, loaded:
        steps(model.net, phi.optim.SGD(model.parameters(), lr=0.1))
    torch.testing.assert_close(weights(loaded.net), weights(saved.net), rtol=0, atol=0)


def test_layers_start_differently_unless_pytorchs_seed_repeats():
    def rows():
        return phi.nn.Embedding(4, device="cpu")(ALL)

    torch.manual_seed(0)
    first, second = rows(), rows()
    torch.manual_seed(0)
    assert torch.equal(rows(), first)
    assert not torch.equal(first, second)


def test_a_failed_backward_pass_leaves_nothing_behind():
    def fail(_):
        raise MemoryError

    def tensors_after(failures):
        for _ in range(failures):
            (early := layer(IDS)).register_hook(fail)
            with pytest.raises(MemoryError):
                (early * layer(IDS)).sum().backward()
            layer.zero_grad()
        gc.collect()
        return sum(type(x) is torch.Tensor for x in gc.get_objects())

    layer = phi.nn.Embedding(4, device="cpu")
    assert tensors_after(2) == tensors_after(20)


def test_accumulation_merges_each_key_a_bounded_number_of_times(monkeypatch):
    def counted(ctx, keys, values):
        merged.append(sum(map(len, keys)))
        return merge(ctx, keys, values)

    merged, merge = [], torch_keyed.tensor_bags.merge_counted
    monkeypatch.setattr(torch_keyed.tensor_bags, "merge_counted", counted)
    monkeypatch.setattr(torch_keyed, "_WAITING_BYTES", 4096)
    layer = phi.nn.Embedding(4, init_range=0, device="cpu")
    for k in range(200):
        layer(torch.arange(100) + 100 * k).sum().backward()
    phi.optim.SGD(layer, 1).step()
    assert (len(layer), set(layer.export()[1].flat)) == (20_000, {-1})
    assert sum(merged) < 3 * 20_000
