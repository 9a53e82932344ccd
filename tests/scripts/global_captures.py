"""Tests of captures in CUDA's global mode, which a call on any thread can spoil.

They need a process in which JAX has not used the GPU. See `support.capturing`.
"""

import contextlib
import gc
import math
import weakref

import cupy
import numpy as np
import pytest
import torch

import numba_phi as phi
from numba_phi.backends.gpu import target as gpu
from support import fetch, gradients, on_another_thread


@contextlib.contextmanager
def capture_that_must_survive(kind):
    """Capture a flip in the strictest mode, on a stream that blocks the default one or not."""
    x, out = cupy.arange(8.0), cupy.zeros(8)
    phi.flip(x, 0, out=cupy.zeros(8))
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=kind == "non-blocking") as stream:
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        try:
            yield stream
            phi.flip(x, 0, out=out)
        finally:
            graph = stream.end_capture()
        graph.launch(stream)
        assert out.tolist() == x.tolist()[::-1]


def exported(array):
    assert array.__cuda_array_interface__
    return array


GARBAGE = {
    "a table": lambda: phi.SparseTable(4),
    "a small result": lambda: phi.to_device(np.ones(1000)),
    "a large result": lambda: phi.to_device(np.ones(1 << 20)),
    "an exported result": lambda: exported(phi.to_device(np.ones(1000))),
}


@pytest.mark.parametrize("kind", ["non-blocking", "blocking"])
@pytest.mark.parametrize("thread", ["this thread", "another thread"])
@pytest.mark.parametrize("name", GARBAGE)
def test_anything_may_be_collected_during_a_capture(kind, thread, name):
    garbage = [GARBAGE[name]()]
    gc.collect()

    def collect():
        garbage.clear()
        gc.collect(0)
        gpu.gpu(0).device.pool.reclaim()

    with capture_that_must_survive(kind):
        collect() if thread == "this thread" else on_another_thread(collect)


@pytest.mark.parametrize("kind", ["non-blocking", "blocking"])
def test_another_thread_may_make_and_grow_a_table_during_a_capture(kind):
    ids, grads = np.arange(1, 50_001), gradients(50_000, 4)

    def grow():
        table = phi.SparseTable(4)
        for count in 10, 50_000:
            phi.push_box_sparse(table, ids[:count], grads[:count], batch_size=1)
        return len(table), phi.pull_box_sparse(table, ids[9:11])[:, 0].tolist()

    grow()
    with capture_that_must_survive(kind):
        assert on_another_thread(grow) == (50_000, [2, 1])


def test_another_thread_may_call_on_numba_arrays_during_a_capture():
    def call():
        return fetch(phi.flip(phi.to_device(np.arange(1 << 20)), 0))[0]

    call()
    with capture_that_must_survive("non-blocking"):
        assert on_another_thread(call) == (1 << 20) - 1


@pytest.mark.filterwarnings("ignore:::torch")
def test_pytorch_captures_a_first_pull_and_a_backward_pass_on_its_own_thread():
    table, ids = phi.SparseTable(4), torch.arange(1, 9, device="cuda")
    x, a = (torch.rand(shape, device="cuda", requires_grad=True) for shape in [(4096, 8), 8])
    loss = phi.ReduceKernel("logsumexp")(lambda x, a: math.sin(x * a))
    torch.autograd.grad(loss(x, a), a)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        rows = phi.pull_box_sparse(table, ids)
        [for_a] = torch.autograd.grad(loss(x, a), a)
    phi.push_box_sparse(table, ids, torch.ones(8, 4, device="cuda"), batch_size=1)
    a.data.mul_(1.5)
    graph.replay()
    assert rows[:, 0].tolist() == [1] * 8
    want = torch.autograd.grad(torch.sin(x * a).logsumexp((0, 1)), a)[0]
    torch.testing.assert_close(for_a, want)


def test_a_captured_pull_keeps_its_table():
    table, ids = phi.SparseTable(4), torch.arange(1, 9, device="cuda")
    phi.push_box_sparse(table, ids, torch.ones(8, 4, device="cuda"), batch_size=1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        rows = phi.pull_box_sparse(table, ids)
    table = weakref.ref(table)
    gc.collect()
    assert table() is not None
    graph.replay()
    assert rows[:, 0].tolist() == [1] * 8
