"""A table's files: whole, atomic, and refused clearly when they are not right."""

import errno
import os
import shutil
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

import numba_phi as phi
from numba_phi.bench.table_model import TableModel
from numba_phi.sparse.storage import store
from support import DATA, assert_same_bits, gradients

ADAM = phi.SparseAdam(beta1=0.8, mf_learning_rate=0.1)
SETTINGS = {"optimizer": ADAM, "embedx_threshold": 1.0, "seed": 3}


def train(table, seed):
    ids, grads = np.arange(12) % 9 + 4 * seed - 3, gradients(12, 5, seed)
    if isinstance(table, TableModel):
        table.push(ids.view("u8").tolist(), grads, 4)
    else:
        phi.push_box_sparse(table, ids, grads, batch_size=4)


@pytest.fixture
def table(device):
    table = device.table(5, **SETTINGS)
    train(table, 0)
    return table


def rewrite(path, **changes):
    with np.load(path, allow_pickle=False) as archive:
        arrays = dict(archive)
    np.savez(path, **{name: changes.get(name, lambda x: x)(x) for name, x in arrays.items()})


@pytest.mark.parametrize("name", ["table_v1", "table_v3"])
def test_files_of_each_version_load_and_train_on(device, name):
    """They hold `train` with seeds 0 and 1, and then a shrink and `train` with seed 2."""
    model = TableModel(5, ADAM, 1.0, 3)
    table = phi.SparseTable.load(DATA / f"{name}.npz", device=device.backend)
    table.load_delta(DATA / f"{name}_delta.npz")
    for seed in range(3):
        if seed == 2:
            model.shrink(0.5, 0.3)
        train(model, seed)
    for each in model, table:
        train(each, 1)
    keys, rows = table.export()
    assert keys.tolist() == sorted(model.rows)
    np.testing.assert_allclose(rows, model.pull(keys.tolist()), 1e-5, 1e-7)


def test_a_file_moves_between_backends(table, device, tmp_path):
    table.save(tmp_path / "no_suffix")
    other = phi.SparseTable.load(
        tmp_path / "no_suffix", device="cuda" if device.name == "cpu" else "cpu"
    )
    assert_same_bits(other.export(), table.export())


def test_a_delta_holds_only_the_changes_and_training_resumes_exactly(table, device, tmp_path):
    table.save(tmp_path / "base.npz")
    assert table.shrink(decay=1, delete_threshold=0.15) > 0
    phi.push_box_sparse(table, [77], gradients(1, 5), batch_size=1)
    table.save_delta(tmp_path / "delta.npz")
    with np.load(tmp_path / "delta.npz", allow_pickle=False) as archive:
        assert (archive["format_version"], archive["keys"].tolist()) == (3, [77])
    loaded = phi.SparseTable.load(tmp_path / "base.npz", device=device.backend)
    loaded.load_delta(tmp_path / "delta.npz")
    for each in table, loaded:
        train(each, 0)
    assert_same_bits(loaded.export(), table.export())


def test_a_delta_holds_the_evictions_of_every_shrink(table, device, tmp_path):
    table.save(tmp_path / "base")
    assert all(table.shrink(decay=1, delete_threshold=limit) for limit in (0.15, 1.05))
    table.save_delta(tmp_path / "delta")
    loaded = phi.SparseTable.load(tmp_path / "base", device=device.backend)
    loaded.load_delta(tmp_path / "delta")
    assert_same_bits(loaded.export(), table.export())


def test_a_first_delta_applies_to_a_new_table(table, device, tmp_path):
    table.save_delta(tmp_path / "delta.npz")
    with pytest.raises(ValueError, match="from another table"):
        device.table(5).load_delta(tmp_path / "delta.npz")
    new = device.table(5, **SETTINGS)
    new.load_delta(tmp_path / "delta.npz")
    assert_same_bits(new.export(), table.export())


def test_progress_over_several_chunks(device, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(store, "CHUNK_BYTES", 3 * 4 * 14)
    table, seen = device.table(5, **SETTINGS), []
    train(table, 0)
    table.save(tmp_path / "t.npz", progress=lambda *pair: seen.append(pair))
    assert seen == [(3, 8), (6, 8), (8, 8)]
    loaded = phi.SparseTable.load(tmp_path / "t.npz", device=device.backend, progress=True)
    assert capsys.readouterr().err.endswith("load: 8 of 8 rows\n")
    assert_same_bits(loaded.export(), table.export())


def test_files_out_of_order_are_refused(table, device, tmp_path):
    base, first, second = (tmp_path / f"{k}.npz" for k in range(3))
    table.save(base)
    for seed, path in enumerate((first, second), 1):
        train(table, seed)
        table.save_delta(path)
    with pytest.raises(ValueError, match="is a delta"):
        phi.SparseTable.load(first)
    loaded = phi.SparseTable.load(base, device=device.backend)
    with pytest.raises(ValueError, match="out of order"):
        loaded.load_delta(second)
    loaded.load_delta(first)
    before = loaded.export()
    for path, message in (first, "out of order"), (base, "a whole table"):
        with pytest.raises(ValueError, match=message):
            loaded.load_delta(path)
    assert_same_bits(loaded.export(), before)
    train(loaded, 5)
    with pytest.raises(ValueError, match="has changed"):
        loaded.load_delta(second)


def test_a_damaged_file_is_refused_or_loads_whole(tmp_path):
    """Some bytes of an archive, such as its dates, do not matter."""
    path, content = tmp_path / "damaged.npz", (DATA / "table_v1.npz").read_bytes()
    want, refused = phi.SparseTable.load(DATA / "table_v1.npz", device="cpu").export(), 0
    places = [*range(0, len(content), 7), *range(len(content) - 350, len(content))]
    flipped = [content[:at] + bytes([content[at] ^ 0x11]) + content[at + 1 :] for at in places]
    for damaged in flipped + [content[:at] for at in places[::9]]:
        path.write_bytes(damaged)
        try:
            assert_same_bits(phi.SparseTable.load(path, device="cpu").export(), want)
        except ValueError as error:
            assert "truncated, corrupt or not a table's file" in str(error)
            refused += 1
    assert refused > len(flipped) // 2


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("format version 4, and this release reads up to 3", {"format_version": lambda x: x + 1}),
        ("a key twice", {"keys": lambda x: x[np.arange(x.size) // 2]}),
        ("corrupt", {"keys": lambda x: 0 * x}),
        ("corrupt", {"rows": lambda x: x[:-1]}),
        ("corrupt", {"rows": lambda x: x.astype(object)}),
        ("corrupt", {"header": lambda x: np.array("[]")}),
    ],
)
def test_a_newer_or_inconsistent_file_changes_nothing(table, device, tmp_path, message, changes):
    base, delta = tmp_path / "base.npz", tmp_path / "delta.npz"
    table.save(base)
    loaded = phi.SparseTable.load(base, device=device.backend)
    before = loaded.export()
    table.shrink(delete_threshold=0.15)
    table.save_delta(delta)
    for path, load in (base, phi.SparseTable.load), (delta, loaded.load_delta):
        rewrite(path, **changes)
        with pytest.raises(ValueError, match=message):
            load(path)
    assert_same_bits(loaded.export(), before)


def test_a_full_disk_loses_neither_the_old_file_nor_the_changes(table, device, tmp_path):
    base = tmp_path / "base.npz"
    table.save(base)
    content = base.read_bytes()
    train(table, 1)
    full = OSError(errno.ENOSPC, "No space left on device")
    with mock.patch.object(os, "fsync", side_effect=full), pytest.raises(OSError, match="No space"):
        table.save(base)
    assert (base.read_bytes(), list(tmp_path.iterdir())) == (content, [base])
    table.save_delta(tmp_path / "delta.npz")
    loaded = phi.SparseTable.load(base, device=device.backend)
    loaded.load_delta(tmp_path / "delta.npz")
    assert_same_bits(loaded.export(), table.export())


def test_a_push_that_ran_out_of_memory_is_no_change(table, device, tmp_path):
    table.save(tmp_path / "base.npz")
    loaded = phi.SparseTable.load(tmp_path / "base.npz", device=device.backend)
    with (
        mock.patch("numba_phi.sparse.box.table.push_keys", side_effect=MemoryError),
        pytest.raises(MemoryError),
    ):
        train(loaded, 1)
    train(table, 1)
    table.save_delta(tmp_path / "delta.npz")
    loaded.load_delta(tmp_path / "delta.npz")
    assert_same_bits(loaded.export(), table.export())


def test_a_path_that_cannot_be_a_file_is_refused_at_once(table, tmp_path):
    for error, path in (IsADirectoryError, tmp_path), (FileNotFoundError, tmp_path / "no" / "t"):
        with pytest.raises(error, match="table"):
            table.save(path, progress=pytest.fail)


@pytest.mark.slow
def test_a_kill_during_a_save_leaves_the_old_file_and_the_next_save_clears_up(tmp_path):
    path, content = tmp_path / "table.npz", (DATA / "table_v1.npz").read_bytes()
    path.write_bytes(content)
    program = (
        "import os, sys, numba_phi as phi;"
        "phi.SparseTable.load(sys.argv[1], device='cpu')"
        ".save(sys.argv[1], progress=lambda *_: os._exit(9))"
    )
    assert subprocess.run([sys.executable, "-c", program, path], check=False).returncode == 9
    assert (path.read_bytes(), len(os.listdir(tmp_path))) == (content, 2)
    phi.SparseTable(3).save(path)
    assert os.listdir(tmp_path) == [path.name]


def test_a_save_removes_the_drafts_of_killed_saves_and_nothing_else(table, device, tmp_path):
    (tmp_path / ".step-1.npz.0123abcd.part").write_bytes((DATA / "table_v1.npz").read_bytes()[:99])
    (tmp_path / ".step-2.npz.89abcdef.part").touch()
    (tmp_path / ".film.0123abcd.part").write_text("another program's")
    table.save(tmp_path / "t", progress=lambda *_: device.table(3).save(tmp_path / "t"))
    assert sorted(os.listdir(tmp_path)) == [".film.0123abcd.part", "t"]
    assert len(phi.SparseTable.load(tmp_path / "t", device=device.backend)) == len(table)


SPELLINGS = {
    "the same": lambda path: path,
    "relative": lambda path: path.name,
    "a trailing slash": lambda path: f"{path}/",
    "a detour": lambda path: f"nowhere/../{path.name}",
    "a symlink": lambda path: os.symlink(path, "link") or "link",
    "a linked folder": lambda path: os.symlink(path.parent, "link") or f"link/{path.name}",
    "a hard link": lambda path: os.link(path, "link") or "link",
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_delta_never_replaces_the_only_whole_table(tmp_path, monkeypatch, spelling):
    monkeypatch.chdir(tmp_path)
    base, table = tmp_path / "base", phi.SparseTable(5, **SETTINGS, device="cpu")
    table.save(base)
    train(table, 0)
    (stranger := phi.SparseTable(5, device="cpu")).save("its own base")
    loaded, name = phi.SparseTable.load(base, device="cpu"), SPELLINGS[spelling](base)
    for each in table, loaded, stranger:
        with pytest.raises(ValueError, match="holds a table's file"):
            each.save_delta(name, progress=pytest.fail)
    table.save_delta("delta")
    (loaded := phi.SparseTable.load(base, device="cpu")).load_delta("delta")
    assert_same_bits(loaded.export(), table.export())


def test_a_delta_replaces_neither_an_older_base_nor_a_delta(table, tmp_path):
    old, new, delta = (tmp_path / name for name in ("old", "new", "delta"))
    for seed, path in enumerate([old, new, delta]):
        train(table, seed)
        (table.save_delta if path is delta else table.save)(path)
    for path in old, delta:
        content = path.read_bytes()
        with pytest.raises(ValueError, match="holds a table's file"):
            table.save_delta(path)
        assert path.read_bytes() == content


def test_a_table_that_is_saved_while_a_delta_is_written_stays(table, device, tmp_path):
    with pytest.raises(ValueError, match="holds a table's file"):
        table.save_delta(tmp_path / "t", progress=lambda *_: device.table(3).save(tmp_path / "t"))
    assert phi.SparseTable.load(tmp_path / "t", device="cpu").size == 3


def test_a_save_keeps_out_of_a_sharded_checkpoint(table, tmp_path):
    folder = shutil.copytree(DATA / "sharded_v1", tmp_path / "base")
    for path in folder, *folder.iterdir():
        for save in table.save, table.save_delta:
            with pytest.raises((ValueError, IsADirectoryError), match="table"):
                save(path)
    assert_same_bits(phi.SparseTable.load(folder, device="cpu").export()[0], table.export()[0])


def test_a_sharded_checkpoint_of_version_1_loads(device):
    """Three ranks wrote `train` with seed 0, and then a delta of a shrink and seed 2."""
    model = TableModel(5, ADAM, 1.0, 3)
    table = phi.SparseTable.load(DATA / "sharded_v1", device=device.backend)
    table.load_delta(DATA / "sharded_v1_delta")
    train(model, 0)
    model.shrink(0.5, 0.3)
    train(model, 2)
    keys, rows = table.export()
    assert keys.tolist() == sorted(model.rows)
    np.testing.assert_allclose(rows, model.pull(keys.tolist()), 1e-5, 1e-7)


def test_a_checkpoint_that_is_not_whole_is_refused(tmp_path):
    folder = shutil.copytree(DATA / "sharded_v1", tmp_path / "base")
    manifest, shard = folder / "manifest.json", min(folder.glob("shard-*"))
    for message, damage in (
        ("different saves", lambda: shutil.copy(min(DATA.glob("sharded_v1_delta/sh*")), shard)),
        ("a shard is missing", shard.unlink),
        ("upgrade numba_phi", lambda: manifest.write_text('{"format_version": 2}')),
        ("corrupt", lambda: manifest.write_text("{")),
        ("no save to this folder has finished", manifest.unlink),
    ):
        damage()
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            phi.SparseTable.load(folder)
