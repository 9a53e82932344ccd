"""Calls follow the caller's stream without blocking, and memory lasts until the kernels end."""

import contextlib

import numpy as np
import pytest

import numba_phi as phi
from numba_phi.compiler.compilers import cuda
from operator_table import TABLE
from support import assert_same_bits, fetch, gradients, sample

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.gpu, pytest.mark.unsanitized]


def pooled(x):
    return phi.fused_seqpool_cvm([x, x], [[0, 2, 6], [0, 0, 6]], use_cvm=False)


CALLS = {f"{op.name} {k}": (op.call, op.arrays(op.shape, "f4")) for k, op in enumerate(TABLE)}
CALLS["fused_seqpool_cvm"] = pooled, [sample((6, 4))]
CALLS["a user's kernel"] = phi.ElementwiseKernel(lambda x: x + 1), [sample(9)]


class Side:
    """A side stream, on which one library's arrays work. It ignores the default stream."""

    def __init__(self, kind):
        self.kind, self.stream = kind, torch.cuda.Stream()
        self.cupy = pytest.importorskip("cupy")
        self.for_numba = cuda.external_stream(self.stream.cuda_stream)

    def current(self):
        if self.kind == "numba":
            return contextlib.nullcontext()
        if self.kind == "torch":
            return torch.cuda.stream(self.stream)
        return self.cupy.cuda.Stream.from_external(self.stream)

    def view(self, tensor):
        if self.kind != "numba":
            return tensor if self.kind == "torch" else self.cupy.asarray(tensor)
        array = cuda.as_cuda_array(tensor)
        array.stream = self.for_numba
        return array

    def fill_late(self, tensors, sources):
        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream):
            torch.cuda._sleep(400_000_000)
            for tensor, source in zip(tensors, sources, strict=True):
                tensor.copy_(source)


@pytest.fixture(params=["torch", "cupy", "numba"])
def side(request):
    return Side(request.param)


@pytest.mark.parametrize("name", CALLS)
def test_work_follows_the_callers_stream_without_blocking(side, name):
    """On any other stream the call would run before its inputs are filled, and read zeros."""
    call, arrays = CALLS[name]
    sources = [torch.tensor(x, device="cuda") for x in arrays]
    tensors, want = list(map(torch.zeros_like, sources)), fetch(call(*sources))
    given = list(map(side.view, tensors))
    with side.current():
        call(*given)
        side.fill_late(tensors, sources)
        result = call(*given)
        assert not side.stream.query()
        assert_same_bits(fetch(result), want)


def test_inputs_and_scratch_memory_may_be_dropped_at_once(side):
    """Each result is the next input, and the default stream overwrites all that it can get."""
    x = sample((3, 8, 9, 8), "f2")
    boxes = np.float32([[0, 0, 5, 7]] * 3)

    def chain(x, boxes):
        for _ in range(4):
            x = phi.psroi_pool_grad(x, boxes, [1] * 3, phi.psroi_pool(x, boxes, [1] * 3, 2), 2)
            x = phi.flip(x, [0, 3])
        return x

    given = [side.view(torch.tensor(each, device="cuda")) for each in (x, boxes)]
    with side.current():
        want = fetch(chain(*given))
        side.fill_late([], [])
        result = chain(*given)
    for size in 8, 96, 512, x.nbytes, 2 * x.nbytes:
        litter = [torch.full((size,), 255, dtype=torch.uint8, device="cuda") for _ in range(9)]
        litter += [side.cupy.full(size, 255, "u1") for _ in range(9)]
        litter += [phi.to_device(np.full(size, 255, "u1")) for _ in range(9)]
    with side.current():
        assert_same_bits(fetch(result), want)


def test_a_push_follows_the_callers_stream(side):
    table, ids = phi.SparseTable(3), torch.arange(1, 9, device="cuda")
    sources = [ids, torch.tensor(gradients(8, 3), device="cuda")]
    tensors = list(map(torch.zeros_like, sources))
    given = list(map(side.view, tensors))
    with side.current():
        for _ in range(2):  # the first round compiles and allocates
            side.fill_late(tensors, sources)
            phi.push_box_sparse(table, *given, batch_size=1)
            rows = phi.pull_box_sparse(table, given[0])
            is_waiting, shows = not side.stream.query(), fetch(rows)[:, 0].tolist()
            for tensor in tensors:
                tensor.zero_()
    assert (is_waiting, shows) == (True, [2] * 8)


def test_to_device_has_read_pinned_memory_when_it_returns():
    pinned = torch.ones(1 << 20).pin_memory()
    torch.cuda._sleep(200_000_000)
    there = phi.to_device(pinned)
    pinned.zero_()
    assert fetch(there).all()


def test_a_table_keeps_order_across_streams_without_blocking():
    table, ids = phi.SparseTable(3), torch.arange(1, 9, device="cuda")
    grads, streams = torch.ones(8, 3, device="cuda"), [torch.cuda.Stream() for _ in range(2)]
    for pushes in 1, 2:  # the first round compiles and allocates
        torch.cuda.synchronize()
        with torch.cuda.stream(streams[0]):
            torch.cuda._sleep(200_000_000)
            phi.push_box_sparse(table, ids, grads, batch_size=1)
        with torch.cuda.stream(streams[1]):
            rows = phi.pull_box_sparse(table, ids)
            assert pushes == 1 or not streams[0].query()
            assert rows[:, 0].tolist() == [pushes] * 8


def test_the_first_array_decides_the_kind_and_waits_for_the_others():
    cupy = pytest.importorskip("cupy")
    first, second = cupy.ones((1, 2), "f4"), torch.zeros(1, 2, device="cuda")
    phi.partial_sum([first, second])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        total = phi.partial_sum([first, second.fill_(2)])
    assert isinstance(total, cupy.ndarray)
    assert total.tolist() == [[3, 3]]


def test_box_counts_on_either_side_do_not_block_the_host():
    x, boxes = torch.ones(2, 1, 4, 4, device="cuda"), torch.ones(3, 4, device="cuda")
    for counts in [1, 2], torch.tensor([1, 2], device="cuda"):
        phi.psroi_pool(x, boxes, counts, 1)
        torch.cuda._sleep(200_000_000)
        pooled = phi.psroi_pool(x, boxes, counts, 1)
        assert not torch.cuda.current_stream().query()
        assert pooled.ravel().tolist() == [1, 1, 1]
