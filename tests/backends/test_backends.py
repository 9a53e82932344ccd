"""Choosing a backend, importing quietly, and the CPU's threads."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import numba_phi as phi
from numba_phi.backends.cpu import thread_pool
from numba_phi.compiler import compat
from numba_phi.core.backend import chosen
from support import ROOT, assert_same_bits, run_python, sample


def test_backend_nests_and_is_local_to_a_thread():
    default = chosen.get()
    with phi.backend("cuda"):
        with phi.backend("cpu"), ThreadPoolExecutor(1) as pool:
            assert (chosen.get(), pool.submit(chosen.get).result()) == ("cpu", default)
        assert chosen.get() == "cuda"
    with pytest.raises(ValueError, match='"cpu" or "cuda", got \'tpu\''):
        phi.backend("tpu")


def test_with_no_gpu_cuda_says_what_is_missing_and_the_cpu_serves():
    printed = run_python(
        """
        import sys
        sys.modules["numba.cuda"] = None  # as if it could not be imported
        import numba_phi as phi
        try:
            phi.backend("cuda")
        except RuntimeError as error:
            print(error)
        print(repr(phi.flip(phi.to_device([1, 2]), 0)))
        """,
        NUMBA_ENABLE_CUDASIM=0,
    )
    assert 'pip install ".[cu13]"' in printed
    assert "array([2, 1])" in printed


def test_importing_compiles_nothing_and_a_call_changes_no_setting():
    run_python(
        """
        import sys, warnings, numba.cuda
        from numba.core import event
        before = {name: value for name, value in vars(numba.config).items() if name.isupper()}
        with event.install_recorder("numba:compile") as recorder:
            import numba_phi as phi
        assert not recorder.buffer and not {"torch", "cupy", "jax"} & sys.modules.keys()
        warnings.simplefilter("error")
        phi.to_numpy(phi.flip(phi.to_device([1.0]), 0))
        assert all(getattr(numba.config, name) == value for name, value in before.items())
        """
    )


def test_arrays_on_two_devices_are_refused():
    with pytest.raises(ValueError, match=r"one device, got the host and (cuda:0|the simulator)"):
        phi.partial_sum([np.ones((1, 1)), phi.to_device(np.ones((1, 1)))])


def test_eight_threads_at_once_first_compile_included(device):
    kernel = phi.ElementwiseKernel(lambda x, y: x - y)

    def work(seed):
        x = sample(device.size(20, 1 << 19), "i4", seed)
        with phi.backend("cpu"):
            there = device.put(x)
            assert_same_bits(phi.to_numpy(kernel(phi.flip(there, 0), there)), x[::-1] - x)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(16)))


@pytest.mark.parametrize("threads", [1, 3])
def test_numba_num_threads_caps_the_pool(threads):
    printed = run_python(
        """
        import threading, numpy as np, numba_phi as phi
        for _ in range(9):
            phi.flip(np.zeros(1 << 23), 0)
        print(threading.active_count())
        """,
        NUMBA_NUM_THREADS=threads,
        NUMBA_PHI_BACKEND="cpu",
    )
    assert min(threads, 2) <= int(printed) <= threads


def test_chunks_cover_the_range_and_a_failure_waits_for_the_others(monkeypatch):
    monkeypatch.setattr(thread_pool, "size", 2)
    done, started = [], threading.Event()
    thread_pool.run_chunks(lambda *ends: done.extend(range(*ends)), 101, 1 << 16)
    assert sorted(done) == list(range(101))

    def work(start, stop):
        if threading.current_thread().name.startswith("numba_phi"):
            started.set()
            threading.Event().wait(0.05)
            done.clear()
        elif started.wait(10):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        thread_pool.run_chunks(work, 101, 1 << 16)
    assert not done


@pytest.mark.parametrize("name", compat.SUPPORTED)
def test_a_version_that_does_not_fit_is_named_with_the_range_in_setup_cfg(name):
    low, high = compat.SUPPORTED[name]
    bounds = re.findall(rf"^ +{name}(?:\[.*\])?(>[^;\s]*)", (ROOT / "setup.cfg").read_text(), re.M)
    assert set(bounds) == {f">={low},<{high}"}
    compat.check_version(name, f"{low}.1")
    for version in "0.9.0", f"{high}.0rc1", "1.0":
        with pytest.raises(ImportError, match=f'{version}: pip install "{name}>={low},<{high}"'):
            compat.check_version(name, version)
