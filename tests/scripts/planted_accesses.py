"""Faults that `.ci/sanitize` must report, before its silence on the real tests counts.

Each is named after the tool that should see it. Only that script runs these, under that tool.
"""

import numpy as np
import pytest

import numba_phi as phi
from numba_phi.backends.gpu import target as gpu
from numba_phi.compiler.jit import jitable
from numba_phi.core.context import DeviceContext
from numba_phi.core.dtypes import INT32
from numba_phi.funcs.loops import for_blocks, for_range

pytestmark = pytest.mark.gpu
SIZE = 7  # which any pool would round up


def memcheck_beyond_a_result(i, x):
    x[i + 1] = 0


def memcheck_beyond_a_tensor(i, x):
    x[i + 1] = 0


def memcheck_beyond_a_cupy_array(i, x):
    x[i + 1] = 0


@jitable
def memcheck_before_a_buffer(i, first, second):
    first[i] = second[i - 1]


@jitable
def initcheck_of_a_buffer(i, first, second):
    first[i] = second[i]


@jitable
def racecheck_without_a_barrier(block, thread, threads, shared, out):
    shared[thread] = thread
    out[thread] = shared[threads - 1 - thread]


@pytest.mark.parametrize(
    ("body", "library"),
    [
        (memcheck_beyond_a_result, "numpy"),
        (memcheck_beyond_a_tensor, "torch"),
        (memcheck_beyond_a_cupy_array, "cupy"),
    ],
)
def test_on_an_array(body, library):
    xp = pytest.importorskip(library)
    x = xp.ones(SIZE, device="cuda") if library == "torch" else xp.ones(SIZE)
    result = phi.flip(phi.to_device(x) if xp is np else x, 0)
    phi.ForRange(body)(SIZE, result)
    assert phi.to_numpy(result)[0] == 1


@pytest.mark.parametrize("body", [memcheck_before_a_buffer, initcheck_of_a_buffer])
def test_on_buffers(body):
    dev_ctx = DeviceContext(gpu.gpu(0))
    first, second = dev_ctx.carve((SIZE, INT32), (SIZE, INT32))
    for_range(dev_ctx, body, SIZE, first, second)
    assert dev_ctx.download(first).size == SIZE


@pytest.mark.parametrize("body", [racecheck_without_a_barrier])
def test_in_shared_memory(body):
    dev_ctx = DeviceContext(gpu.gpu(0))
    out = dev_ctx.empty(1024, INT32)
    for_blocks(dev_ctx, body, 1, out, shared=(1024, INT32))
    assert dev_ctx.download(out).size == 1024
