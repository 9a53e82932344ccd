"""The limits of devices and compilers are named, and long work stops on Ctrl-C."""

import gc
import importlib.util
import json
import math
import signal
import threading
import time

import numba
import numpy as np
import pytest

import numba_phi as phi
from numba_phi.backends.cpu import thread_pool
from support import run_python


@phi.ForRange
def spin(i, steps, visits):
    x = 0.0
    for _ in range(steps):
        x = math.cos(x)
    visits[i % visits.size] += 1 if x < 2 else 0


def press_ctrl_c_once_begun(visits):
    """Returns a list that gets the time of the press."""
    pressed = []

    def press():
        while not visits.any():
            time.sleep(0.01)
        pressed.append(time.monotonic())
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=press, daemon=True).start()
    return pressed


@pytest.mark.parametrize(
    ("backend", "threads", "count", "steps"),
    [
        ("cpu", 1, 10**11, 1),
        ("cpu", 2, 10**11, 1),
        ("cpu", 2, 3000, 10**6),  # too few indices for threads, of some 20 ms each
        ("cpu", 2, 10**6, 10**6),
        ("cuda", 1, 10**11, 1),
    ],
)
def test_long_work_stops_on_ctrl_c(backend, threads, count, steps, monkeypatch):
    if backend == "cuda" and not numba.config.ENABLE_CUDASIM:
        pytest.skip("a GPU's kernel cannot be stopped")
    monkeypatch.setattr(thread_pool, "size", threads)
    visits = np.zeros(64, np.int64)
    pressed = press_ctrl_c_once_begun(visits)
    with phi.backend(backend), pytest.raises(KeyboardInterrupt):
        spin(count, steps, visits)
    assert time.monotonic() - pressed[0] < 10  # the whole would take a minute or more
    at_the_end = visits.sum()
    time.sleep(0.1)
    assert visits.sum() == at_the_end < count


@pytest.mark.parametrize(
    ("backend", "count", "steps"), [("cpu", 30, 400_000), ("cpu", 1 << 18, 60), ("cuda", 300, 3000)]
)
def test_each_index_runs_once_across_pauses_and_a_harmless_ctrl_c(backend, count, steps):
    if backend == "cuda" and not numba.config.ENABLE_CUDASIM:
        pytest.skip("a GPU's kernel does not pause")
    visits, handled = np.zeros(count, np.int64), threading.Event()
    before = signal.signal(signal.SIGINT, lambda *_: handled.set())
    try:
        press_ctrl_c_once_begun(visits)
        with phi.backend(backend):
            spin(count, steps, visits)
        assert handled.wait(10)
    finally:
        signal.signal(signal.SIGINT, before)
    assert (visits == 1).all()


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs timers")
@pytest.mark.parametrize(("backend", "threads"), [("cpu", 1), ("cpu", 2), ("cuda", 1)])
def test_a_signals_handler_may_call_an_operator_in_the_middle_of_another(
    backend, threads, monkeypatch
):
    is_simulated = backend == "cuda" and numba.config.ENABLE_CUDASIM
    x, seen = np.arange(8 if is_simulated else 1 << 18), []
    monkeypatch.setattr(thread_pool, "size", threads)

    def handler(*_):
        seen.append(phi.flip(x, 0)[0])
        signal.setitimer(signal.ITIMER_REAL, 0.002 if len(seen) < 20 else 5)
        if len(seen) >= 20:  # a lost exception then fails the test, and does not hang it
            raise TimeoutError

    before = signal.signal(signal.SIGALRM, handler)
    gc.disable()  # Python drops what a handler raises inside a callback of the collector
    try:
        with phi.backend(backend), pytest.raises(TimeoutError):
            phi.flip(x, 0)
            signal.setitimer(signal.ITIMER_REAL, 0.002)
            while True:
                assert phi.flip(x, 0)[-1] == 0
        assert signal.getsignal(signal.SIGALRM) is handler
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
        gc.enable()
    assert seen == [x[-1]] * 20


def test_a_failure_on_one_thread_stops_the_others(monkeypatch):
    monkeypatch.setattr(thread_pool, "size", 2)

    def work(start, stop):
        if threading.current_thread() is not threading.main_thread():
            raise ZeroDivisionError
        return start  # it would never end

    with pytest.raises(ZeroDivisionError):
        thread_pool.run_chunks(work, 10**11, 1)


def test_disabling_the_jit_is_refused_with_the_remedy(monkeypatch):
    monkeypatch.setattr(numba.config, "DISABLE_JIT", 1)
    calls = phi.ElementwiseKernel(lambda x: x), lambda x: phi.ForRange(lambda i, x: None)(1, x)
    for call in calls:
        with phi.backend("cpu"), pytest.raises(RuntimeError, match=r"NUMBA_DISABLE_JIT.*unset it"):
            call(np.ones(1))


@pytest.mark.skipif(not importlib.util.find_spec("numba_cuda"), reason="needs numba-cuda")
def test_an_unfit_gpu_or_driver_is_named_with_the_remedy():
    program = """
        import json
        from numba_phi.backends.gpu.gpu_compiler import max_parameter_bytes, versions, why_unfit
        pairs = ((6, 1), (99, 0)), ((9, 0), (11, 8)), ((9, 0), (99, 0)), ((25, 0), (99, 0))
        limits = [max_parameter_bytes(driver) for driver in ((12, 0), (12, 1))]
        print(json.dumps([*(why_unfit(*pair) for pair in pairs), limits, versions()]))
    """
    old_gpu, old_driver, fine, new_gpu, limits, versions = json.loads(
        run_python(program, NUMBA_ENABLE_CUDASIM=0)
    )
    assert "capability 6.1, and the lowest supported is 7." in old_gpu and "newer GPU" in old_gpu
    assert "runs CUDA 11" in old_driver and "update the driver" in old_driver
    assert f"25.0, which CUDA {versions[0]} lacks" in new_gpu and "newer CUDA" in new_gpu
    assert (fine, limits, versions[0].count(".")) == (None, [4096, 32764], 2)
