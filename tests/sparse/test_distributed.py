"""`ShardedTable`, with a process for each rank on loopback. The ranks run `sharded_ranks.py`."""

import itertools
import os
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import numba_phi as phi
from ranks import INTERFACE, ON_LOOPBACK, run_ranks
from support import ROOT, assert_same_bits, gradients, run_python

torch = pytest.importorskip("torch")
wire_for = pytest.importorskip("numba_phi.nn.shards").wire_for


def torchrun_on_two_cpus(*program):
    options = "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
    command = "-m", "torch.distributed.run", *options, "--local-addr=127.0.0.1", *program
    no_gpu = {"CUDA_VISIBLE_DEVICES": "", "NUMBA_ENABLE_CUDASIM": 0}
    return run_python(None, *command, **ON_LOOPBACK, **no_gpu)


def assert_base_and_delta_give_the_export(folder):
    table = phi.SparseTable.load(folder / "base", device="cpu")
    table.load_delta(folder / "delta")
    with np.load(folder / "export.npz") as want:
        assert_same_bits(table.export(), (want["keys"], want["rows"]))


@pytest.mark.parametrize(
    ("writers", "readers"), [pytest.param(2, 3, marks=pytest.mark.slow), (3, 2)]
)
def test_ranks_train_one_table_whose_checkpoint_outlives_them(tmp_path, writers, readers):
    run_ranks("first", tmp_path, writers)
    run_ranks("resume,die", tmp_path, readers)
    assert_base_and_delta_give_the_export(tmp_path)


@pytest.mark.slow
def test_a_sharded_module_trains_under_ddp_and_the_compiler(tmp_path):
    run_ranks("train_a_module", tmp_path, 3)


@pytest.mark.parametrize(
    ("scenario", "ranks"),
    [
        ("layers", 2),
        ("layers", 3),
        pytest.param("layers_on_a_device", 2, marks=[pytest.mark.gpu, pytest.mark.unsanitized]),
    ],
)
def test_sharded_layers_equal_a_dense_table(tmp_path, scenario, ranks):
    run_ranks(scenario, tmp_path, ranks)


@pytest.mark.slow
def test_shards_on_a_device_over_gloo(tmp_path):
    run_ranks("on_a_device,on_a_device", tmp_path, 2)
    assert len(list((tmp_path / "base").iterdir())) == 3  # the first save's shards are gone


@pytest.mark.gpu
@pytest.mark.unsanitized
@pytest.mark.parametrize("scenario", ["nccl", "unnamed"])
def test_nccl_with_one_rank(tmp_path, scenario):
    run_ranks(scenario, tmp_path, 1)
    assert_base_and_delta_give_the_export(tmp_path)


@pytest.mark.parametrize(
    ("config", "wires"),
    [
        ("cuda:nccl", ["cuda", "cuda:1"]),  # also what naming no backend gives on a GPU
        ("cpu:gloo,cuda:gloo", ["cpu", "cpu"]),
        ("cpu:gloo,cuda:nccl", ["cpu", "cuda:1"]),
        ("cpu:gloo", ["cpu", "cpu"]),
    ],
)
def test_tensors_travel_where_the_group_has_a_backend(config, wires):
    devices = map(torch.device, ["cpu", "cuda:1"])
    assert [str(wire_for(config, device)) for device in devices] == wires


@pytest.fixture
def lone_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", INTERFACE)
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    tables = [phi.distributed.ShardedTable(size, device="cpu") for size in (3, 4)]
    for table in tables:
        phi.push_box_sparse(table, [9], gradients(1, table.size), batch_size=1)
    yield tables
    torch.distributed.destroy_process_group()


def test_a_delta_never_replaces_a_whole_folder(lone_rank, tmp_path):
    lone_rank[0].save(tmp_path / "base")
    (tmp_path / "link").symlink_to("base")
    for table, name in itertools.product(lone_rank, ["base", "base/", "link"]):
        with pytest.raises(ValueError, match="holds a table's file"):
            table.save_delta(f"{tmp_path}/{name}")
    assert len(phi.SparseTable.load(tmp_path / "base", device="cpu")) == 1


def test_a_save_removes_dead_shards_at_once_and_spares_running_ones(lone_rank, tmp_path):
    def save_the_other(*_):
        assert not dead.exists()
        lone_rank[1].save(tmp_path)

    (dead := tmp_path / "shard-7-0123456789abcdef.npz").touch()
    lone_rank[0].save(tmp_path, progress=save_the_other)
    assert (phi.SparseTable.load(tmp_path, device="cpu").size, len(os.listdir(tmp_path))) == (3, 2)


def test_a_forked_child_is_refused(lone_rank):
    for call in len, lambda table: phi.pull_box_sparse(table, [9]):
        with mock.patch("os.getpid", lambda: 1 << 30), pytest.raises(RuntimeError, match="forked"):
            call(lone_rank[0])


def test_without_a_process_group_it_says_how_to_start_one():
    with pytest.raises(RuntimeError, match="torchrun"):
        phi.distributed.ShardedTable(3)


@pytest.mark.slow
def test_the_script_in_the_docs_runs_under_torchrun(tmp_path, monkeypatch):
    page = (ROOT / "docs" / "scaling.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(page.split("```python")[1].split("```")[0])
    torchrun_on_two_cpus("train.py")
    assert phi.SparseTable.load("checkpoint").export()[1][:, 0].sum() == 512


@pytest.mark.slow
def test_the_benchmark_keeps_its_ranks_in_step():
    title, *lines = torchrun_on_two_cpus("-m", "numba_phi.bench.sharded").splitlines()
    assert "2 ranks" in title
    assert [line.split()[0] for line in lines] == ["pull", "push"] * 3 + ["step"]
