"""Signal handlers, callbacks, finalizers and forked children see a table only between changes."""

import contextlib
import gc
import itertools
import os
import signal
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import numba_phi as phi
from numba_phi.core.context import DeviceContext
from numba_phi.ops.replay import Replay
from support import gradients

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs fork and SIGUSR1")


def push(table, count=12):
    phi.push_box_sparse(table, np.arange(count) % (count - 3), gradients(count, 4), batch_size=1)


def contents(table):
    keys, rows = table.export()
    return keys.tolist(), rows.tolist(), phi.pull_box_sparse(table, np.arange(10)).tolist()


CALLS = {
    "push": lambda table, _: push(table),
    "pull": lambda table, _: phi.pull_box_sparse(table, [1, 2]),
    "shrink": lambda table, _: table.shrink(delete_threshold=0.5),
    "load_delta": lambda table, folder: table.load_delta(folder / "delta"),
    "save": lambda table, folder: table.save(folder / "other"),
}


@pytest.fixture
def fresh(tmp_path):
    """Load a small table, to which the file "delta" applies."""
    source = phi.SparseTable(4, device="cpu")
    push(source, 8)
    source.save(tmp_path / "base")
    for name in "shrink", "push":
        CALLS[name](source, tmp_path)
    source.save_delta(tmp_path / "delta")
    return lambda device="cpu": phi.SparseTable.load(tmp_path / "base", device=device)


@contextlib.contextmanager
def at_launch(number, action):
    launches, launch = itertools.count(), DeviceContext.launch

    def interrupted(*args):
        if next(launches) == number:
            action()
        launch(*args)

    def unrecorded(replay, dev_ctx, sizes, fixed, *args):
        replay._function(dev_ctx, *sizes, *fixed, *args)

    with (
        mock.patch.object(DeviceContext, "launch", interrupted),
        mock.patch.object(Replay, "__call__", unrecorded),
    ):
        yield


@contextlib.contextmanager
def handling(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
        assert signal.getsignal(number) is handler
    finally:
        signal.signal(number, before)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGUSR1"])
def test_a_signal_handler_runs_after_the_call(device, fresh, tmp_path, name, signal_name):
    def handler(*_):
        table.save(tmp_path / "saved")
        other.submit(push, table).result(30)

    number = getattr(signal, signal_name)
    CALLS[name](want := fresh(device.backend), tmp_path)
    for launch in range(device.size(1, 20)):
        table, action = fresh(device.backend), mock.Mock(wraps=lambda: signal.raise_signal(number))
        with ThreadPoolExecutor(1) as other, handling(number, handler), at_launch(launch, action):
            CALLS[name](table, tmp_path)
        if action.called:
            saved = phi.SparseTable.load(tmp_path / "saved", device=device.backend)
            assert contents(saved) == contents(want)
            push(saved)
            assert contents(saved) == contents(table)
        assert action.called or launch > 0


def test_every_held_handler_runs_though_one_raises(fresh):
    def both():
        signal.raise_signal(signal.SIGUSR1)
        signal.raise_signal(signal.SIGUSR2)

    table, first, second = fresh(), mock.Mock(side_effect=TimeoutError), mock.Mock()
    with (
        handling(signal.SIGUSR1, first),
        handling(signal.SIGUSR2, second),
        at_launch(6, both),
        pytest.raises(TimeoutError),
    ):
        push(table)
    push(want := fresh())
    assert (second.call_count, contents(table)) == (1, contents(want))


@pytest.mark.parametrize("name", ["push", "shrink", "load_delta", "save"])
def test_a_progress_callback_may_read_but_not_change(device, fresh, tmp_path, name):
    def progress(*_):
        seen.append(contents(table))
        with pytest.raises(RuntimeError, match=r"in the middle of (save|load_delta)"):
            CALLS[name](table, tmp_path)

    table, seen = fresh(device.backend), []
    before = contents(table)
    table.save(tmp_path / "again", progress=progress)
    table.load_delta(tmp_path / "delta", progress=progress)
    assert seen == [before] * 2


def test_a_finalizer_runs_after_the_push(fresh):
    class Garbage:
        def __del__(self):
            seen.append(contents(table))

    def litter():
        garbage = Garbage()
        garbage.cycle = garbage
        del garbage
        return [[] for _ in range(10 * gc.get_threshold()[0])]

    table, seen = fresh(), []
    with at_launch(6, litter):
        push(table)
    assert gc.isenabled()
    gc.collect()
    assert seen == [contents(table)]


def test_code_that_runs_inside_a_change_is_refused(fresh):
    """As a finalizer does, if something collects garbage on purpose."""

    def look():
        with pytest.raises(RuntimeError, match="middle of push"):
            table.export()

    table, action = fresh(), mock.Mock(wraps=look)
    with at_launch(6, action):
        push(table)
    assert action.called


def holds_in_a_child(check):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of forking with threads
        child = os.fork()
    if not child:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)
            os._exit(0 if check() else 1)
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


@pytest.mark.unsanitized
@pytest.mark.parametrize("name", CALLS)
def test_a_child_forked_during_another_threads_call_has_a_whole_table(fresh, tmp_path, name):
    """A fork waits for a change, but not for a save, which here waits for the fork."""

    def pause():
        inside.set()
        return forked.wait(30 if name in ("pull", "save") else 0.1)

    def check():
        is_whole = contents(table) in allowed
        push(table)
        return is_whole and gc.isenabled()

    CALLS[name](after := fresh(), tmp_path)
    table, inside, forked = fresh(), threading.Event(), threading.Event()
    allowed = contents(table), contents(after)
    with at_launch({"push": 8, "load_delta": 3}.get(name, 1), pause), ThreadPoolExecutor(1) as pool:
        call = pool.submit(CALLS[name], table, tmp_path)
        assert inside.wait(30)
        assert holds_in_a_child(check)
        forked.set()
        call.result()


def test_ctrl_c_as_the_file_takes_its_place_keeps_the_chain(fresh, tmp_path):
    def replace_and_interrupt(*paths):
        replace(*paths)
        signal.raise_signal(signal.SIGINT)

    table, replace = fresh(), os.replace
    push(table)
    with mock.patch.object(os, "replace", replace_and_interrupt), pytest.raises(KeyboardInterrupt):
        table.save(tmp_path / "base")
    push(table)
    table.save_delta(tmp_path / "next")
    (loaded := fresh()).load_delta(tmp_path / "next")
    assert contents(loaded) == contents(table)
