"""Limits, memory, interrupts and child processes."""

import contextlib
import gc
import itertools
import signal
import sys
import threading
import tracemalloc
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import numba_phi as phi
from numba_phi.backends.cpu import thread_pool
from numba_phi.backends.gpu import driver
from numba_phi.backends.gpu import target as gpu
from numba_phi.compiler.kernel_cache import compiling
from numba_phi.core.context import DeviceContext
from operator_table import IMAGE, TABLE
from support import SCRIPTS, assert_same_bits, gradients, listed, run_python, sample


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("rank of an array must be at most 32, got 33", lambda: phi.flip(np.ones([1] * 33), 0)),
        ("n must be from 0 to 1000", lambda: phi.polygamma([1.0], 10**9)),
        ("inputs must be at most 4096", lambda: phi.partial_sum([np.ones((1, 1))] * 10**6)),
        ("inputs must be at most 4096", lambda: phi.fused_seqpool_cvm([IMAGE] * 4097, None)),
        ("arguments must be at most 64", lambda: phi.ElementwiseKernel(lambda *x: 0)(*[1.0] * 65)),
        ("arguments must be at most 64", lambda: phi.ForRange(lambda *x: 0)(*[1] * 66)),
        ("cell must be at most 1024", lambda: phi.prior_box(IMAGE, IMAGE, np.arange(1.0, 1026))),
        ("cell must be at most", lambda: phi.prior_box(IMAGE, IMAGE, 1, None, np.arange(1e5) + 1)),
        ("size must be from 3 to 1027", lambda: phi.SparseTable(1028)),
    ],
)
def test_beyond_a_stated_limit_nothing_is_launched(message, call):
    with mock.patch.object(DeviceContext, "launch") as launch:
        with pytest.raises(ValueError, match=message):
            call()
        assert not launch.called
        phi.fused_seqpool_cvm(IMAGE[0, 0], None)
        assert launch.called  # so the patch sees what it should


def test_the_limits_themselves_work(device):
    x = sample((2, 3, *[1] * 29, 2))
    assert_same_bits(device.call(phi.flip, x, [0, -1]), x[::-1, ..., ::-1])
    cell = np.ones((1, 1, 1, 1))
    assert device.call(phi.prior_box, cell, IMAGE, list(range(1, 1025)))[0].shape[2] == 1024
    if device.name != "simulator":
        assert device.call(phi.partial_sum, [np.ones((1, 1))] * 4096) == 4096


@pytest.mark.parametrize("op", TABLE, ids=lambda op: op.name)
def test_a_call_takes_little_memory_beyond_its_arrays(op, monkeypatch):
    monkeypatch.setattr(thread_pool, "size", 1)  # each thread takes a little too
    arrays = op.arrays((20_000, *op.shape[1:]), "f4")
    with phi.backend("cpu"):
        results = listed(op.call(*arrays))
        tracemalloc.start()
        try:
            op.call(*arrays)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    returned, given = (sum(x.nbytes for x in each) for each in (results, arrays))
    scratch = 3 * given if op.name.startswith("psroi") else 0  # for the bins, and their shares
    if op.name == "roi_align":  # for the result with its channels last, and each box's taps
        scratch = returned + 240 * len(arrays[1])
    assert returned <= peak <= returned + scratch + 20_000


@contextlib.contextmanager
def ctrl_c_at_launch(number):
    launches, launch = itertools.count(), DeviceContext.launch

    def interrupting(*args):
        if next(launches) == number:
            signal.raise_signal(signal.SIGINT)
        launch(*args)

    with mock.patch.object(DeviceContext, "launch", interrupting):
        yield


CHANGES = {
    "push": lambda table, _: phi.push_box_sparse(
        table, np.arange(40) % 30, gradients(40, 4), batch_size=1
    ),
    "shrink": lambda table, _: table.shrink(delete_threshold=0.5),
    "load_delta": lambda table, folder: table.load_delta(folder / "delta"),
    "save": lambda table, folder: table.save(folder / "base"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_ctrl_c_at_any_launch_leaves_a_table_as_before_or_as_after(device, tmp_path, name):
    def fresh():
        return phi.SparseTable.load(tmp_path / "base", device=device.backend)

    def contents(table):
        keys, rows = table.export()
        return keys.tolist(), rows.tolist(), phi.pull_box_sparse(table, np.arange(31)).tolist()

    source, change = device.table(4), CHANGES[name]
    phi.push_box_sparse(source, np.arange(1, 7), gradients(6, 4), batch_size=1)
    source.save(tmp_path / "base")
    for step in "shrink", "push":
        CHANGES[step](source, tmp_path)
    source.save_delta(tmp_path / "delta")
    change(finished := fresh(), tmp_path)
    allowed = contents(fresh()), contents(finished)
    for number in itertools.count():
        table = fresh()
        try:
            with ctrl_c_at_launch(number):
                change(table, tmp_path)
            break
        except KeyboardInterrupt:
            assert contents(table) in allowed
    assert number > 2
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.unsanitized
def test_after_ctrl_c_in_a_compile_or_a_kernel_the_next_call_works(device):
    script, size = str(SCRIPTS / "interrupted_calls.py"), device.size(8, 1 << 18)
    run_python(None, script, str(size), NUMBA_PHI_BACKEND=device.backend, NUMBA_NUM_THREADS=3)


def test_work_goes_on_after_a_ctrl_c_whose_handler_raises_nothing(monkeypatch):
    monkeypatch.setattr(thread_pool, "size", 2)
    done, handled, pressed = [], [], threading.Event()

    def work(start, stop):
        if threading.current_thread() is threading.main_thread() and not pressed.is_set():
            signal.raise_signal(signal.SIGINT)
            pressed.set()
        assert pressed.wait(10)
        done.extend(range(start, stop))

    before = signal.signal(signal.SIGINT, lambda *_: handled.append(len(done)))
    try:
        thread_pool.run_chunks(work, 80, 1 << 16)
    finally:
        signal.signal(signal.SIGINT, before)
    assert handled in ([10], [20])  # after one chunk of each thread, or of the caller alone
    assert sorted(done) == list(range(80))


def test_a_second_ctrl_c_stops_a_compile_however_deep():
    steps = []

    def press_twice():
        with compiling(), compiling():
            for step in range(2):
                signal.raise_signal(signal.SIGINT)
                steps.append(step)

    with pytest.raises(KeyboardInterrupt):
        press_twice()
    assert steps == [0]


@pytest.mark.parametrize(
    "method", ["fork", "spawn", pytest.param("forkserver", marks=pytest.mark.slow)]
)
def test_workers_neither_hang_nor_share_samples(method):
    script = str(SCRIPTS / "random_workers.py")
    lines = run_python(None, script, method, NUMBA_PHI_BACKEND="cpu").splitlines()
    assert len(set(lines)) == len(lines) >= 3


def memory_in_use(device):
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    pooled = 0
    if device.name == "gpu":
        reserved = driver.bindings.CUmemPool_attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT
        pooled = driver.call("cuMemPoolGetAttribute", gpu.gpu(0).device.pool.handle.value, reserved)
    return np.array([pages * 4096, sys.getallocatedblocks(), int(pooled)])


@pytest.mark.slow
@pytest.mark.unsanitized
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_200_000_calls_over_changing_shapes_leave_memory_flat(device):
    """The first half fills the caches, and a new shape comes every ten rounds of five calls."""
    if device.name == "simulator":
        pytest.skip("it would take hours")
    add, table = phi.ElementwiseKernel(lambda x, y: x + y), device.table(3)
    flat, keys = device.put(np.ones(1 << 16, "f4")), device.put(np.arange(1 << 14) % 999)
    # numba-cuda keeps the layout of every view that it makes, so all of them are made first.
    shapes = [((17 + k % 61, 17 + k // 61), (100 + k, 3)) for k in range(4000)]
    views = [(device.view(flat, a, 0), keys[: b[0]], device.view(flat, b, 0)) for a, b in shapes]
    marks = []
    for step, (x, ids, grads) in enumerate(views):
        for _ in range(10):
            phi.poisson(add(phi.flip(x, 1), x))
            phi.pull_box_sparse(table, ids)
            phi.push_box_sparse(table, ids, grads, batch_size=1)
        if step in (2200, 3999):
            table.stats()
            marks.append(memory_in_use(device))
    resident, blocks, pooled = marks[1] - marks[0]
    assert resident < 16 << 20
    assert blocks < 20_000
    assert pooled <= 0
