"""Every way to save a model with a table gives a run that equals an unbroken one."""

import copy
import io
import pickle
import tracemalloc

import numpy as np
import pytest

import numba_phi as phi
from support import DATA, assert_same_bits

torch = pytest.importorskip("torch")

import torch.distributed.checkpoint as dcp  # noqa: E402
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")


def start(kind, place, seed=0):
    if kind == "box":
        layer = phi.nn.SparseEmbedding(phi.SparseTable(3, device=place))
        return torch.nn.Sequential(layer), phi.optim.TableStep(layer)
    options = {
        "features": 2,
        "min_count": 2,
        "max_device_bytes": 2000 if kind == "tiered" else None,
    }
    model = torch.nn.Sequential(phi.nn.Embedding(3, **options, seed=seed, device=place))
    return model, phi.optim.Adam(model, lr=0.1)


def rows_of(model, ids):
    is_box = isinstance(model[0], phi.nn.SparseEmbedding)
    return model[0](torch.tensor(ids), **{"clicks": ids[:, 0] % 2} if is_box else {})


def train(model, optimizer, *steps):
    for step in steps:
        optimizer.zero_grad()
        rows_of(model, np.random.default_rng(step).integers(0, 9, (6, 2))).sin().sum().backward()
        optimizer.step()
    return model[0].table.export()


def through_a_file(x, **options):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


def state_dicts(old, new, folder):
    for source, target in zip(old, new, strict=True):
        target.load_state_dict(through_a_file(source.state_dict(), weights_only=True))
    return new


def distributed(old, new, folder, save=dcp.save):
    save(dict(zip("mo", get_state_dict(*old), strict=True)), checkpoint_id=folder)
    dcp.load(state := dict(zip("mo", get_state_dict(*new), strict=True)), checkpoint_id=folder)
    set_state_dict(*new, model_state_dict=state["m"], optim_state_dict=state["o"])
    return new


def in_place(old, new, folder):
    dcp.save(old[0].state_dict(), checkpoint_id=folder)
    dcp.load(new[0].state_dict(), checkpoint_id=folder)
    new[1].load_state_dict(old[1].state_dict())
    return new


def stateful(old, new, folder):
    dcp.save(dict(zip("mo", old, strict=True)), checkpoint_id=folder)
    dcp.load(dict(zip("mo", new, strict=True)), checkpoint_id=folder)
    return new


def plain_into_detached(old, new, folder):
    """The table that is loaded into has a file of the same size."""
    new = copy.deepcopy(old)
    new[0][0].table.shrink(decay=0.5, delete_threshold=0)
    if isinstance(layer := new[0][0], phi.nn.Embedding):
        layer.assign(layer.export()[0], layer.export()[1] + 1)
    dcp.save(through_a_file(old[0].state_dict()), checkpoint_id=folder)
    dcp.load({k: x.detach() for k, x in new[0].state_dict().items()}, checkpoint_id=folder)
    return new


def into_an_earlier_state(old, new, folder):
    new = copy.deepcopy(old)
    dcp.save(state := new[0].state_dict(), checkpoint_id=folder)
    train(*new, 7)
    dcp.load(state, checkpoint_id=folder)
    new[1].load_state_dict(old[1].state_dict())
    return new


def safetensors(old, new, folder):
    pytest.importorskip("safetensors")
    dcp.save(old[0].state_dict(), storage_writer=dcp.HuggingFaceStorageWriter(str(folder)))
    dcp.load(new[0].state_dict(), storage_reader=dcp.HuggingFaceStorageReader(str(folder)))
    new[1].load_state_dict(old[1].state_dict())
    return new


WAYS = {
    "plain into detached": plain_into_detached,
    "into an earlier state": into_an_earlier_state,
    "safetensors": safetensors,
    "stateful": stateful,
    "in place": in_place,
    "state_dict": state_dicts,
    "distributed": distributed,
    "async": lambda *args: distributed(*args, lambda *x, **y: dcp.async_save(*x, **y).result()),
    "deepcopy": lambda old, *_: copy.deepcopy(old),
    "torch.save": lambda old, *_: through_a_file(old, weights_only=False),
    "optimizer first": lambda old, *_: pickle.loads(pickle.dumps(old[::-1]))[::-1],
}


@pytest.mark.parametrize("kind", ["whole", "tiered", "box"])
@pytest.mark.parametrize("way", WAYS)
def test_a_resumed_run_equals_an_unbroken_one(device, kind, way, tmp_path):
    old = start(kind, device.backend)
    train(*old, 0, 1)
    new = WAYS[way](old, start(kind, device.backend, seed=5), tmp_path)
    assert_same_bits(train(*new, 2, 3), train(*old, 2, 3))


def test_an_optimizer_that_is_made_after_a_load_with_assign_has_a_named_state():
    model = start("whole", "cpu")[0]
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    train(model, optimizer := phi.optim.Adam(model), 0)
    assert get_state_dict(model, optimizer)[1]["state"]["0.weight"]["step"] == 1


def test_the_state_of_another_rule_is_refused():
    model, adam = start("whole", "cpu")
    with pytest.raises(ValueError, match="another kind of optimizer"):
        phi.optim.Adagrad(model).load_state_dict(adam.state_dict())


@pytest.mark.parametrize("kind", ["whole", "box"])
def test_a_layer_that_is_frozen_before_the_backward_pass_takes_no_step(kind):
    model, optimizer = start(kind, "cpu")
    loss = rows_of(model, np.ones((4, 2), int)).sum()
    model.requires_grad_(False)
    loss.backward()
    optimizer.step()
    assert len(model[0].table) == 0


def test_moments_of_another_optimizer_or_step_are_refused():
    model, optimizer = start("whole", "cpu")
    train(model, optimizer, 0)
    older = copy.deepcopy(optimizer.state_dict())
    rows, without = train(model, optimizer, 1), start("whole", "cpu")
    without[0][0].assign(*rows)
    without[1].load_state_dict(optimizer.state_dict())
    (behind := copy.deepcopy((model, optimizer)))[1].load_state_dict(older)
    train(model, phi.optim.Adam(model, lr=0), 0, 1)
    for run in without, behind, (model, optimizer):
        before = run[0][0].export()
        with pytest.raises(RuntimeError, match="lack the moments"):
            train(*run, 2)
        assert_same_bits(run[0][0].export(), before)


def test_a_delta_needs_the_file_that_it_follows(tmp_path):
    (model, optimizer), resumed = start("whole", "cpu"), start("whole", "cpu")[0]
    model[0].table.save(tmp_path / "base")
    train(model, optimizer, 0)
    resumed.load_state_dict(model.state_dict())
    with pytest.raises(ValueError, match="would follow no file"):
        resumed[0].table.save_delta(tmp_path / "delta")
    assert not (tmp_path / "delta").exists()


def test_loading_a_state_takes_little_memory_beside_the_table():
    full, empty = (phi.nn.Embedding(32, device="cpu") for _ in range(2))
    full.assign(np.arange(50_000), np.ones((50_000, 32)))
    empty.load_state_dict(phi.nn.Embedding(32, device="cpu").state_dict())
    state = full.state_dict()
    copy.deepcopy(full)  # which compiles what a load needs
    tracemalloc.start()
    empty.load_state_dict(state)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(empty) == 50_000
    assert peak < empty.table.stats()["bytes"] + 2 * state["_extra_state"].nbytes


def test_a_file_whose_feature_is_out_of_range_is_refused(tmp_path):
    with np.load(DATA / "table_v2.npz") as file:
        arrays = dict(file)
    arrays["keys"][0, 0] = 3
    np.savez(tmp_path / "bad.npz", **arrays)
    with pytest.raises(ValueError, match="feature is out of range"):
        start("whole", "cpu")[0][0].table.load(tmp_path / "bad.npz")


def test_a_state_that_is_mixed_with_a_dense_optimizers_is_refused():
    """Both states have the weight's name, so one would overwrite the other's learning rate."""
    model, optimizer = start("whole", "cpu")
    both = [torch.optim.SGD(model.parameters(), 0.5), optimizer]
    model_state, mixed = get_state_dict(model, both)
    with pytest.raises(ValueError, match="each optimizer by itself"):
        set_state_dict(model, both, model_state_dict=model_state, optim_state_dict=mixed)


@pytest.mark.parametrize("kind", ["whole", "tiered"])
def test_a_base_and_its_deltas_cover_new_moments_evictions_and_waiting_keys(device, kind, tmp_path):
    (model, optimizer), (other, resumed) = start(kind, device.backend), start("whole", "cpu", 5)
    model[0].assign([[1, 77], [0, 0]], np.ones((2, 3)))
    model[0].table.save(tmp_path / "0")
    train(model, optimizer, 0)
    model[0].table.save_delta(tmp_path / "1")
    assert model[0].table.shrink(decay=1, delete_threshold=2) > 0
    train(model, optimizer, 1)
    model[0].table.save_delta(tmp_path / "2")
    assert other[0].table.load(tmp_path / "0") is other[0].table
    with pytest.raises(ValueError, match="out of order"):
        other[0].table.load_delta(tmp_path / "2")
    for name in "12":
        other[0].table.load_delta(tmp_path / name)
    resumed.load_state_dict(optimizer.state_dict())
    assert_same_bits(train(other, resumed, 2, 3), train(model, optimizer, 2, 3))


@pytest.mark.parametrize("name", ["table_v2", "layer_v3"])
def test_files_of_each_version_load_and_train_on(name):
    """They hold `train` with step 0, and then step 1."""
    (model, optimizer), (loaded, resumed) = start("whole", "cpu"), start("whole", "cpu", 5)
    loaded[0].table.load(DATA / f"{name}.npz").load_delta(DATA / f"{name}_delta.npz")
    train(model, optimizer, 0, 1)
    state = optimizer.state_dict()
    del state["state"][0]["moments"]  # which names those of this run
    resumed.load_state_dict(state)
    for got, want in zip(train(loaded, resumed, 2), train(model, optimizer, 2), strict=True):
        np.testing.assert_allclose(got, want, 1e-5)


def test_a_state_dict_of_release_0_1_loads():
    layer = phi.nn.SparseEmbedding(phi.SparseTable(5, optimizer=phi.SparseAdam()))
    content = torch.tensor(list((DATA / "table_v1.npz").read_bytes()), dtype=torch.uint8)
    layer.load_state_dict({"anchor": torch.zeros(1), "_extra_state": content})
    assert_same_bits(layer.table.export(), phi.SparseTable.load(DATA / "table_v1.npz").export())


def test_a_file_of_another_table_is_refused_and_so_is_a_step_without_moments():
    model, optimizer = start("whole", "cpu")
    empty, before = model.state_dict(), train(model, optimizer, 0)
    for message, load, name in [
        ("SparseTable's file", model[0].table.load, "table_v1.npz"),
        ("is a delta", model[0].table.load, "table_v2_delta.npz"),
        ("that layer's table.load", phi.SparseTable.load, "table_v2.npz"),
        ("dim and features", phi.nn.Embedding(3).table.load, "table_v2.npz"),
    ]:
        with pytest.raises(ValueError, match=message):
            load(DATA / name)
    assert_same_bits(model[0].export(), before)
    model.load_state_dict(empty)
    with pytest.raises(RuntimeError, match="lack the moments"):
        train(model, optimizer, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["whole", "tiered"])
def test_to_moves_the_rows_and_a_waiting_gradient(kind):
    runs = start(kind, "cpu"), start(kind, "cpu")
    for (model, optimizer), places in zip(
        runs, (["cuda", "cpu", "cuda"], ["cpu"] * 3), strict=True
    ):
        for step, place in enumerate(places):
            train(model, optimizer, step)
            model.to(place)
            optimizer.step()
            assert place in repr(model)
    assert_same_bits(*(model[0].export() for model, _ in runs))
    on_cpu = through_a_file(runs[0][0], weights_only=False, map_location="cpu")
    assert "cpu" in repr(on_cpu)
