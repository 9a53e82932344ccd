"""A table with `max_device_bytes` equals one that fits, and keeps to its budget."""

import contextlib
import tracemalloc
import weakref
from unittest import mock

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import numba_phi as phi
from numba_phi.core import context
from numba_phi.sparse.keys import hash_index
from numba_phi.sparse.storage import host_memory, store, tiers
from support import assert_same_bits, gradients


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(tiers, "PAGE_BYTES", (256, 4096))


def push(table, ids, seed=0):
    phi.push_box_sparse(table, ids, gradients(len(ids), table.size, seed), batch_size=2)


def test_any_history_gives_the_bits_of_a_table_that_fits(device, tmp_path):
    count = device.size(12, 300)
    calls = st.tuples(
        st.sampled_from(["push", "push", "pull", "shrink", "reload"]), st.integers(0, 9)
    )

    @hypothesis.settings(max_examples=device.size(5, 30))
    @hypothesis.given(
        st.sampled_from([0, 60, 200, 10**4]), st.lists(calls, min_size=5, max_size=12)
    )
    def check(bytes_per_key, history):
        budget, settings = (
            count * bytes_per_key,
            {"optimizer": phi.SparseAdam(), "embedx_threshold": 1},
        )
        whole, tiered = (
            device.table(5, **settings, max_device_bytes=each) for each in (None, budget)
        )
        tiered.save(tmp_path / "base")
        for call, seed in history:
            ids = np.random.default_rng(seed).zipf(1.1, count)
            if call == "push":
                push(whole, ids, seed), push(tiered, ids, seed)
            elif call == "pull":
                assert_same_bits(*(phi.pull_box_sparse(each, ids) for each in (tiered, whole)))
            elif call == "shrink":
                assert (
                    len({x.shrink(decay=0.9, delete_threshold=seed / 8) for x in (whole, tiered)})
                    == 1
                )
            else:
                tiered.save_delta(tmp_path / "delta")
                options = {"device": device.backend, "max_device_bytes": budget}
                tiered = phi.SparseTable.load(tmp_path / "base", **options)
                tiered.load_delta(tmp_path / "delta")
                (tmp_path / "delta").unlink()
                tiered.save(tmp_path / "base")
            assert tiered.stats()["device_bytes"] <= budget
        assert_same_bits(tiered.export(), whole.export())

    check()


def test_rows_in_use_come_to_the_device_but_not_in_the_middle_of_a_save(
    device, tmp_path, monkeypatch
):
    monkeypatch.setattr(store, "CHUNK_BYTES", 2000)
    count = device.size(60, 4000)
    table, ids = device.table(27, max_device_bytes=80 * count), np.arange(1, count + 1)
    push(table, ids)
    before, tier = table.export(), table._store

    def on_the_device():
        keys = tier.dev_ctx.download(tier.index.keys)[: tier.rows.resident]
        return np.isin(hot, keys).mean()

    hot = tier.dev_ctx.download(tier.index.keys)[-count // 12 :]
    table.save(tmp_path / "t", progress=lambda *_: phi.pull_box_sparse(table, hot[:2]))
    assert on_the_device() == 0
    for _ in range(5):
        phi.pull_box_sparse(table, np.tile(hot, 2))
    assert on_the_device() > 0.95
    assert_same_bits(table.export(), before)
    assert_same_bits(phi.SparseTable.load(tmp_path / "t", device="cpu").export(), before)


def test_growth_keeps_to_the_budget_at_every_moment(device):
    def counting(self, size):
        owner, address = allocate(self, size)
        holder = mock.Mock(spec=[], owner=owner)
        if self is table._store.dev_ctx:
            live[holder] = size
            peaks.append(sum(live.values()))
        return holder, address

    count, allocate = device.size(8, 500), context.DeviceContext.allocate
    table, live, peaks = (
        device.table(27, max_device_bytes=800 * count),
        weakref.WeakKeyDictionary(),
        [],
    )
    with mock.patch.object(context.DeviceContext, "allocate", counting):
        for step in range(24):
            push(table, np.arange(count) + 1 + step * count)
    assert 700 * count < max(peaks) <= 800 * count
    assert table.stats()["bytes"] > 4 * 800 * count


@pytest.mark.parametrize("allowed", range(8))
def test_running_out_of_host_memory_raises_and_loses_nothing(device, allowed):
    def scarce(self, size):
        calls.append(size)
        if len(calls) > allowed:
            raise MemoryError
        return allocate(self, size)

    tables, calls = [device.table(5, max_device_bytes=each) for each in (1500, None)], []
    allocate, more = host_memory.HostContext.allocate, np.arange(5, 120)
    for table in tables:
        push(table, np.arange(1, 20))
    with mock.patch.object(host_memory.HostContext, "allocate", scarce), pytest.raises(MemoryError):
        push(tables[0], more)
    assert_same_bits(*(table.export() for table in tables))
    for table in tables:
        push(table, more[: device.size(20, 120)])
    assert_same_bits(*(table.export() for table in tables))


def test_growth_past_what_the_host_has_is_refused_before_it_is_taken(tmp_path, monkeypatch):
    monkeypatch.setattr(host_memory, "_CGROUP", tmp_path)
    files = {"max": 80 << 20, "current": 30 << 20, "stat": "active_file 0\ninactive_file 15000000"}
    for name, text in files.items():
        (tmp_path / f"memory.{name}").write_text(f"{text}\n")
    table = phi.SparseTable(1027, device="cpu", max_device_bytes=0)
    with pytest.raises(MemoryError, match="more bytes on the host"):
        push(table, np.arange(1, 500))
    assert len(table) == 0


def test_files_and_shrink_take_little_memory_beside_the_table(tmp_path, monkeypatch):
    @contextlib.contextmanager
    def in_little_memory():
        tracemalloc.start()
        try:
            yield
            now, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert peak - now < size / 4

    monkeypatch.setattr(store, "CHUNK_BYTES", 1 << 16)
    monkeypatch.setattr(tiers, "PAGE_BYTES", (1 << 16, 1 << 16))
    for count in 3, 20_000:  # the first round compiles
        table, size = phi.SparseTable(259, device="cpu", max_device_bytes=1 << 20), 1000 * count
        push(table, np.arange(count) + 1)
        with in_little_memory() if count > 3 else contextlib.nullcontext():
            table.save(tmp_path / "base")
            table.shrink(delete_threshold=0)
            table.save_delta(tmp_path / "delta")  # with every row
            loaded = phi.SparseTable.load(tmp_path / "base", device="cpu", max_device_bytes=1 << 20)
            loaded.load_delta(tmp_path / "delta")
        (tmp_path / "delta").unlink()
    assert_same_bits(loaded.export(), table.export())


def test_keys_that_hash_alike_are_no_duplicates():
    step = int(hash_index._MULTIPLIERS[1].view(np.int64))
    assert not hash_index.has_duplicates(np.array([[1, step], [2, 0]]))
    assert hash_index.has_duplicates(np.array([[1, step], [2, 0], [1, step]]))
