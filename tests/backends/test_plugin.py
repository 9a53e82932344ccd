"""`pytest -p numba_phi.pytest_plugin` on a small project that knows nothing of this library."""

import os
import subprocess
import sys

import pytest

KERNELS = """\
from numba import cuda
assert cuda.is_available() and cuda.get_current_device().compute_capability == (8, 6)

@cuda.jit("void(f8[:], f8[:])")
def tally(last, total):
    last[0] = cuda.threadIdx.x
    total[0] += 1
"""
TESTS = """\
import numpy as np, pytest
from kernels import tally

@pytest.mark.parametrize("threads", [1, 2, 3])
def test_tally(threads):
    tally[1, threads](np.zeros(1), np.zeros(1))
"""
# Many projects do this for their CI. It comes too late to matter, and must do no harm.
CONFTEST = 'import os; os.environ["NUMBA_ENABLE_CUDASIM"] = "1"; import kernels'


def run(folder, allow, *options):
    files = {"kernels.py": KERNELS, "test_it.py": TESTS, "conftest.py": CONFTEST}
    for name, text in (files | {"pytest.ini": f"[pytest]\nphi_allow = {allow}"}).items():
        (folder / name).write_text(text)
    command = [sys.executable, "-m", "pytest", "-p", "numba_phi.pytest_plugin", "--phi-gpu=sm_86"]
    env = {**os.environ, "NUMBA_ENABLE_CUDASIM": "0"}
    done = subprocess.run([*command, *options], cwd=folder, env=env, capture_output=True, text=True)
    return done.returncode, done.stderr + done.stdout


@pytest.mark.unsanitized
@pytest.mark.parametrize("options", [[], pytest.param(["-n", "2"], marks=pytest.mark.slow)])
def test_a_finding_fails_a_run_whose_tests_pass(tmp_path, options):
    status, printed = run(tmp_path, "kernels.py:6", *options)
    assert status == 1, printed
    assert printed.count("a race in global memory") == 1
    assert "total[0] += 1\nreached by test_it.py::test_tally[" in printed
    assert "1 finding. Of 3 launches, 3 were checked in full" in printed
    assert "3 passed" in printed.splitlines()[-1]
    assert "1 kernel finding" in printed.splitlines()[-1]


@pytest.mark.slow
def test_a_run_with_no_finding_passes_and_a_bad_option_is_named(tmp_path):
    assert run(tmp_path, "kernels.py:6\n  kernels.py:7")[0] == 0
    status, printed = run(tmp_path, "kernels.py")
    assert (status, "needs a file and a line" in printed) == (4, True)
