"""pull, push and shrink, against a plain dictionary."""

import inspect
import math
import tempfile
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import hypothesis
import numpy as np
import pytest
from hypothesis import stateful
from hypothesis import strategies as st

import numba_phi as phi
from numba_phi.bench.table_model import TableModel
from numba_phi.core import context
from numba_phi.sparse.storage import live, store
from support import BFLOAT16, LAYOUTS, assert_same_bits, fetch, gradients, sample

KEYS = [0, 1, 2, 2**64 - 1, 2**63, 2**63 - 1, *(k << 40 for k in range(1, 7))]
OPTIMIZERS = [
    phi.SparseAdagrad(),
    phi.SparseAdam(),
    phi.SparseAdagrad(learning_rate=1, mf_initial_g2sum=0.5, max_bound=0.25, mf_min_bound=-0.01),
    phi.SparseAdam(mf_learning_rate=0.2, beta1=0.5, beta2=0.9, eps=0.1, mf_initial_range=1),
]


def assert_agrees(table, model):
    keys, rows = table.export()
    assert keys.tolist() == sorted(model.rows)
    assert len(table) == len(model.rows)
    np.testing.assert_allclose(rows, model.pull(keys.tolist()), 1e-5, 1e-6)


def push(device, table, ids, grads, batch_size=1):
    phi.push_box_sparse(table, device.put(ids), device.put(grads), batch_size=batch_size)


def pull(device, table, ids):
    return fetch(phi.pull_box_sparse(table, device.put(ids)))


def test_any_history_agrees_with_a_dictionary(device):
    keys = st.lists(st.sampled_from(KEYS) | st.integers(0, 2**64 - 1), max_size=12)
    slots = st.lists(keys.map(lambda some: np.array(some, "u8")), min_size=1, max_size=3)

    class History(stateful.RuleBasedStateMachine):
        @stateful.initialize(size=st.sampled_from([3, 4, 9]), optimizer=st.sampled_from(OPTIMIZERS))
        def start(self, size, optimizer):
            self.table = device.table(size, optimizer=optimizer, embedx_threshold=1.5, seed=2**63)
            self.model = TableModel(size, optimizer, 1.5, 2**63)
            self.folder, self.files = tempfile.TemporaryDirectory(), []

        def teardown(self):
            if hasattr(self, "folder"):
                self.folder.cleanup()

        @stateful.rule(ids=slots, seed=st.integers(0, 99), signed=st.booleans())
        def push(self, ids, seed, signed):
            grads = [gradients(len(slot), self.model.size, seed + k) for k, slot in enumerate(ids)]
            push(
                device, self.table, [slot.view("i8") if signed else slot for slot in ids], grads, 2
            )
            self.model.push(np.concatenate(ids).tolist(), np.concatenate(grads), 2)

        @stateful.rule(seed=st.integers(0, 3))
        def grow(self, seed):
            self.push([sample(device.size(30, 300), "u8", seed)], seed, False)

        @stateful.rule(ids=slots)
        def pull(self, ids):
            for slot, rows in zip(ids, pull(device, self.table, ids), strict=True):
                np.testing.assert_allclose(rows, self.model.pull(slot.tolist()), 1e-5, 1e-6)

        @stateful.rule(decay=st.sampled_from([1, 0.98, 0.5]), limit=st.sampled_from([0, 0.8, 2]))
        def shrink(self, decay, limit):
            before = len(self.model.rows)
            self.model.shrink(decay, limit)
            evicted = self.table.shrink(decay=decay, delete_threshold=limit)
            assert evicted == before - len(self.model.rows)

        @stateful.rule(whole=st.booleans(), resume=st.booleans())
        def save_and_perhaps_load(self, whole, resume):
            path = Path(self.folder.name, f"{len(list(Path(self.folder.name).iterdir()))}.npz")
            self.files = [path] if whole or not self.files else [*self.files, path]
            (self.table.save_delta if self.files[1:] else self.table.save)(path)
            loaded = phi.SparseTable.load(self.files[0], device=device.backend)
            for delta in self.files[1:]:
                loaded.load_delta(delta)
            assert_same_bits(loaded.export(), self.table.export())
            self.table = loaded if resume else self.table

        @stateful.invariant()
        def agrees(self):
            assert_agrees(self.table, self.model)

    settings = hypothesis.settings(max_examples=device.size(15, 60), stateful_step_count=14)
    stateful.run_state_machine_as_test(History, settings=settings)


def test_two_adagrad_steps_worked_out_on_paper(device):
    table = device.table(5, embedx_threshold=1.2, optimizer=phi.SparseAdagrad(mf_initial_range=0))
    ids, grads = (
        np.array([4, 4, 4]),
        np.float32([[1, 1, -1, 9, 9], [1, 0, -2, 9, 9], [1, 0, 0, 9, 9]]),
    )
    push(device, table, ids, grads, 3)
    np.testing.assert_allclose(pull(device, table, ids[:1]), [[3, 1, 0.15, 0, 0]], 1e-6)
    push(device, table, ids[:1], np.float32([[1, 0, -1, -2, 4]]))
    np.testing.assert_allclose(pull(device, table, ids[:1]), [[4, 1, 0.175, 0.1, -0.2]], 1e-6)


@pytest.mark.parametrize("optimizer", OPTIMIZERS[:2], ids=["adagrad", "adam"])
@pytest.mark.parametrize("size", [11, 67, 1027])
def test_row_sizes_with_hot_keys(device, optimizer, size):
    count = device.size(max(1500 // size, 3), (200_000 if device.name == "gpu" else 20_000) // size)
    table, model = (
        device.table(size, optimizer=optimizer, embedx_threshold=0),
        TableModel(size, optimizer, 0),
    )
    for seed in range(3):
        ids, grads = np.random.default_rng(seed).zipf(1.3, count), gradients(count, size, seed)
        push(device, table, ids, grads)
        model.push(ids.tolist(), grads, 1)
    assert_agrees(table, model)


def test_one_key_many_times_is_summed_exactly(device):
    count = device.size(100, 1_000_000)
    table, grads = (
        device.table(3, optimizer=phi.SparseAdagrad(learning_rate=1)),
        gradients(count, 3),
    )
    grads[:2, 2] = 1000, -1000
    push(device, table, np.full(count, -1), grads)
    want = [count, grads[:, 1].sum(), -math.fsum(grads[:, 2].tolist()) / count]
    np.testing.assert_allclose(pull(device, table, np.array([-1]))[0], want, 3e-7)


def test_the_order_of_arrival_changes_no_bit(device):
    count, exports = device.size(60, 300_000), []
    ids = np.random.default_rng(0).zipf(1.2, count)
    grads = gradients(count, 6)
    grads[:, 2:] *= 10 ** sample((count, 4), "f4", 1, -6, 0)
    for seed in range(3):
        table, order = (
            device.table(6, embedx_threshold=0),
            np.random.default_rng(seed).permutation(count),
        )
        for _ in range(2):
            push(
                device,
                table,
                np.array_split(ids[order], seed + 1),
                np.array_split(grads[order], seed + 1),
            )
        exports.append(table.export())
    assert_same_bits(exports[1:], exports[:1] * 2)


def test_shapes_padding_and_unknown_keys(device):
    table = device.table(4)
    push(device, table, np.array([[0], [5]]), gradients(2, 4))
    ids = [np.array([5, 0, 6]), np.full((2, 3, 1), 5, "u8"), np.zeros((0, 1), "i8")]
    result = phi.pull_box_sparse(table, device.put(ids))
    assert {type(rows) for rows in result} == {type(device.put(ids[0]))}
    flat, cube, empty = fetch(result)
    assert (flat.shape, cube.shape, empty.shape, flat.dtype) == ((3, 4), (2, 3, 4), (0, 4), "f4")
    assert flat[0, 0] == 1
    assert not flat[1:].any()
    assert (cube == flat[0]).all()
    assert len(table) == 1
    assert phi.pull_box_sparse(table, []) == []


def test_host_arrays_and_lists_reach_a_table_anywhere(device):
    table = device.table(3)
    phi.push_box_sparse(table, [-1, 2**63], [[1.0, 0, 0], [2, 1, 0]], batch_size=1)
    rows = phi.pull_box_sparse(table, np.array([2**63, 2**64 - 1], "u8"))
    assert_same_bits(rows, np.float32([[2, 1, 0], [1, 0, 0]]))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(device, layout):
    ids, grads = LAYOUTS[layout](np.arange(6).reshape(2, 3, 1)), gradients(6, 5).reshape(2, 3, 5)
    results = []
    for pair in (
        (ids, LAYOUTS[layout](grads)),
        (ids.astype("i8", "C"), LAYOUTS[layout](grads).astype("f4", "C")),
    ):
        table = device.table(5)
        push(device, table, *pair)
        results.append(pull(device, table, pair[0]))
    assert_same_bits(*results)
    assert results[0].any()


def test_columns_of_a_batch_and_gradients_of_other_floats(device):
    batch, joined = np.arange(1, 7).reshape(3, 2), gradients(6, 3).astype(BFLOAT16).reshape(3, 6)
    table, model = device.table(3), TableModel(3, OPTIMIZERS[0], 10)
    push(device, table, [batch[:, 0], batch[:, 1]], [joined.astype("f4")[:, :3], joined[:, 3:]])
    model.push(batch.ravel().tolist(), joined.reshape(6, 3), 1)
    assert_agrees(table, model)


def test_bad_gradients_keep_their_rows_and_warn_once(device):
    table, ids = device.table(4, embedx_threshold=0), np.array([1, 2, 2, 3, 4, 4, 5, 6])
    push(device, table, ids[:-1], gradients(7, 4))
    before, grads = pull(device, table, ids), gradients(8, 4)
    grads[0, 0], grads[1, 0], grads[3, 3], grads[4, 2], grads[7, 0] = 0, -1, np.nan, np.inf, -2
    with pytest.warns(RuntimeWarning, match="cvm") as caught:
        push(device, table, ids, grads)
        stats = table.stats()
        push(device, table, ids[:1], grads[:1])
        after = pull(device, table, ids)
    assert [each.filename for each in caught] == [__file__]
    assert (stats["rows"], stats["skipped_no_show"], stats["skipped_not_finite"]) == (6, 3, 2)
    assert_same_bits(after[ids != 5], before[ids != 5])
    assert after[6, 0] == 2


@pytest.mark.parametrize("optimizer", OPTIMIZERS[:2], ids=["adagrad", "adam"])
def test_a_huge_gradient_leaves_a_finite_row(device, optimizer):
    table = device.table(3, optimizer=optimizer)
    for value in 1e30, -1e30, 0:
        push(device, table, np.array([1]), np.float32([[1, 0, value]]))
    assert (abs(table.export()[1]) <= 10).all()


def test_shrink_gives_memory_back(device):
    table, count = device.table(3), device.size(20, 5000)
    empty, grads = table.stats()["bytes"], gradients(count, 3)
    grads[:, 1] = np.arange(count) < 2
    for generation in range(3):
        ids = np.arange(count) + 1 + generation * count
        push(device, table, ids, grads)
        before = pull(device, table, ids)
        assert table.shrink(decay=1) == count - 2
        assert table.stats()["bytes"] <= empty + 3 * 72
        assert_same_bits(pull(device, table, ids), np.where(grads[:, 1:2], before, 0))
        assert table.shrink(delete_threshold=math.inf) == 2
        assert table.stats()["bytes"] == empty


def test_memory_follows_the_keys_and_not_the_batch(device):
    table, count = device.table(67), device.size(40, 200_000)
    ids, grads = np.arange(count) % 10 + 1, gradients(count, 67)
    push(device, device.table(67), ids[:20], grads[:20])  # which compiles
    tracemalloc.start()
    try:
        push(device, table, ids, grads)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert table.stats()["bytes"] < 4000
    assert device.name != "cpu" or peak < grads.nbytes / 2
    assert pull(device, table, ids[:10])[:, 0].tolist() == [count // 10] * 10


@pytest.mark.parametrize(
    ("keys", "count", "capacities", "waits"),
    [
        (5000, 5000, [20_000] * 3, 1),  # spare rows in proportion to the keys
        (10, 1000, [4000] * 3, 1),  # or few in any case
        (10, 5000, [10, 20_010, 20_010], 2),  # or more, once the batch has come twice
        (10, 50_000, [10, 20, 20], 3),  # but never very many
    ],
)
def test_spare_rows_spare_a_gpu_the_wait(monkeypatch, keys, count, capacities, waits):
    monkeypatch.setattr(live, "SPARE_BYTES", 4000 * 72)
    monkeypatch.setattr(live, "MOST_SPARE_BYTES", 40_000 * 72)
    table, seen = phi.SparseTable(3, device="cpu"), []
    table._runs_ahead, table._synchronized = True, mock.Mock(wraps=table._synchronized)
    for _ in range(3):
        phi.push_box_sparse(table, np.arange(count) % keys + 1, gradients(count, 3), batch_size=1)
        seen.append(table._store.capacity)
    assert (seen, table._synchronized.call_count) == (capacities, 2 * waits)


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_a_huge_batch_of_few_keys_leaves_the_gpu_free():
    torch = pytest.importorskip("torch")
    table, ids = phi.SparseTable(1027), torch.arange(2_200_000, device="cuda") % 1000 + 1
    grads = torch.ones(1, 1027, device="cuda").expand(len(ids), -1)
    for _ in range(3):
        phi.push_box_sparse(table, ids, grads, batch_size=1)
    assert table.stats()["bytes"] < 16 << 20
    assert table.shrink(decay=1) == 0
    assert table.export()[1][:, 0].tolist() == [6600] * 1000


@pytest.mark.parametrize("allowed", [*range(4), pytest.param(4, marks=pytest.mark.unsanitized)])
def test_running_out_of_memory_leaves_the_table_as_it_was(device, allowed):
    """The merge takes one allocation, growing three, and the sums one more."""
    table, allocate, large = device.table(5), context._allocate, []
    push(device, table, np.arange(1, 4), gradients(3, 5))
    before, more = table.export(), (np.arange(120) % 60 + 1, gradients(120, 5))

    def scarce(gpu, stream, size):
        if size >= 60 * 8 and (stream is None or size > 60 * 5 * 4):  # and not for the arguments
            large.append(size)
            if len(large) > allowed:
                raise MemoryError
        return allocate(gpu, stream, size)

    with mock.patch.object(context, "_allocate", scarce), pytest.raises(MemoryError):
        push(device, table, *more)
    assert_same_bits(table.export(), before)
    push(device, table, *more)
    assert pull(device, table, more[0][:60])[:, 0].tolist() == [3] * 3 + [2] * 57


def test_shrink_works_with_no_memory_to_move_the_rows_to(device):
    table = device.table(3)
    push(device, table, np.arange(1, 10), gradients(9, 3))
    with mock.patch.object(store.Store, "_resized", side_effect=MemoryError):
        assert table.shrink(delete_threshold=math.inf) == 9
    push(device, table, np.arange(1, 4), gradients(3, 3))
    assert pull(device, table, np.arange(5))[:, 0].tolist() == [0, 1, 1, 1, 0]


def test_no_setting_can_be_assigned():
    table = phi.SparseTable(3)
    for name in *inspect.signature(phi.SparseTable).parameters, "learning_rate", "beta1":
        with pytest.raises(AttributeError, match=f"{name} is fixed"):
            setattr(table, name, phi.SparseAdam())
    table.note = "a program's own"
    assert table.note == "a program's own"


def test_threads_may_share_a_table(device):
    table, ids = device.table(3), np.arange(1, device.size(9, 3000))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda k: push(device, table, ids * k, gradients(ids.size, 3)), range(1, 9)))
    assert table.export()[1][:, 0].sum() == 8 * ids.size


@pytest.mark.parametrize(
    ("error", "message", "ids", "grads", "batch_size"),
    [
        (TypeError, r"dtype of ids\[0\]", np.ones(2, "i4"), np.ones((2, 3)), 1),
        (TypeError, "each id must be an integer", [1.5], np.ones((1, 3)), 1),
        (ValueError, "must fit 64 bits", [2**64], np.ones((1, 3)), 1),
        (ValueError, r"shape \[N\] or", np.ones((2, 2), "i8"), np.ones((2, 3)), 1),
        (ValueError, r"shape \[N\] or", np.array(1), np.ones(3), 1),
        (
            ValueError,
            r"grads\[1\] must have shape \[1, 3\]",
            [[1], [2]],
            [np.ones((1, 3)), np.ones((1, 4))],
            1,
        ),
        (ValueError, "a list of 2 arrays", [[1], [2]], [np.ones((1, 3))], 1),
        (TypeError, r"dtype of grads\[0\]", [1], np.ones((1, 3), "i8"), 1),
        (ValueError, "batch_size must be", [1], np.ones((1, 3)), 0),
        (TypeError, "batch_size must be", [1], np.ones((1, 3)), 1.0),
    ],
)
def test_a_bad_push_changes_nothing(device, error, message, ids, grads, batch_size):
    table = device.table(3)
    with pytest.raises(error, match=f"^push_box_sparse: .*{message}"):
        phi.push_box_sparse(table, ids, grads, batch_size=batch_size)
    assert len(table) == 0


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "size must be from 3 to 1027", lambda: phi.SparseTable(2)),
        (ValueError, "size must be from 3 to 1027", lambda: phi.SparseTable(1028)),
        (ValueError, "seed must be", lambda: phi.SparseTable(3, seed=-1)),
        (ValueError, "device must be", lambda: phi.SparseTable(3, device="gpu")),
        (ValueError, "device must name one", lambda: phi.SparseTable(3, device="cuda:99")),
        (ValueError, "clk_coeff must be finite", lambda: phi.SparseTable(3, clk_coeff=math.inf)),
        (TypeError, "optimizer must be", lambda: phi.SparseTable(3, optimizer=phi.SparseAdam)),
        (ValueError, "learning_rate must be", lambda: phi.SparseAdam(learning_rate=math.nan)),
        (ValueError, "beta2 must be", lambda: phi.SparseAdam(beta2=1)),
        (ValueError, "initial_g2sum must be", lambda: phi.SparseAdagrad(initial_g2sum=0)),
        (ValueError, "below mf_max_bound", lambda: phi.SparseAdagrad(mf_min_bound=11)),
        (ValueError, "initial_range must be 0", lambda: phi.SparseAdagrad(initial_range=0.1)),
        (ValueError, "decay must be", lambda: phi.SparseTable(3).shrink(decay=1.5)),
        (TypeError, "table must be", lambda: phi.pull_box_sparse({}, [1])),
        (
            ValueError,
            "on the host or on cpu",
            lambda: phi.pull_box_sparse(phi.SparseTable(3, device="cpu"), phi.to_device([1])),
        ),
    ],
)
def test_errors(error, message, call):
    with pytest.raises(error, match=message):
        call()


def test_jupyter_shows_a_tables_counts():
    table = phi.SparseTable(3, device="cpu")
    phi.push_box_sparse(table, np.arange(1, 1201), np.ones((1200, 3), "f4"), batch_size=1)
    title, _, names, _, counts = table._repr_markdown_().splitlines()
    assert title == "`<SparseTable of size 3 on cpu>`"
    assert dict(zip(names.split(), counts.split(), strict=True))["rows"] == "1,200"
