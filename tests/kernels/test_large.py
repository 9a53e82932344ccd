"""More than 2**31 elements, and more than 2**32. It takes a GPU with 60 GB free.

Most inputs repeat a small one an odd number of rows at a time, so an index that wraps lands on
other values. Other tests hold the small results to their oracles.
"""

import contextlib
import math
import tempfile
from pathlib import Path

import numpy as np
import pytest

import numba_phi as phi
from fold_table import reduction, same
from numba_phi.bench import references
from operator_table import TABLE, boxes
from support import fetch, force, gradients, listed, sample

torch = pytest.importorskip("torch")
fcntl = pytest.importorskip("fcntl")
pytestmark = [pytest.mark.gpu, pytest.mark.unsanitized]

BY_ROWS = [op for op in TABLE if not op.name.startswith(("prior", "box", "psroi", "roi"))]
BY_ROWS = [op for op in BY_ROWS if op.name not in ("poisson", "flatten_with_xshape")]


@contextlib.contextmanager
def alone():
    """The workers of xdist take turns, since each needs most of the memory."""
    if torch.cuda.mem_get_info()[1] < 60e9:
        pytest.skip("needs 60 GB")
    with open(Path(tempfile.gettempdir(), "numba_phi_large_tests.lock"), "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            torch.cuda.empty_cache()


def put(x):
    return torch.tensor(x, device="cuda")


def tiled(x, times):
    return x.expand(times, *x.shape).reshape(times * len(x), *x.shape[1:])


def assert_repeats(call, arrays, beyond=2**31):
    """`call(times, *arrays)`, on arrays tiled until its smallest result is large enough."""
    with force(index_width=64):  # compile before taking a turn
        wanted = listed(call(1, *arrays))
    times = beyond // min(x.numel() for x in wanted) + 2

    def agrees():
        results = listed(call(times, *(tiled(x, times) for x in arrays)))
        pairs = zip(results, wanted, strict=True)
        return all((got.view(times, -1) == want.view(-1)).all() for got, want in pairs)

    with alone():
        assert agrees()


@pytest.mark.parametrize("op", BY_ROWS, ids=lambda op: op.name)
def test_operators_that_work_by_rows(op):
    is_huge = op.name in ("flip", "tril")
    arrays = op.arrays((101, *op.shape[1:]), "u1" if op.dtypes[0].kind == "b" else "f2")
    assert_repeats(lambda _, *xs: op.call(*xs), list(map(put, arrays)), 2 ** (31 + is_huge))


def test_a_transposition_and_one_huge_triangle():
    def agrees():
        r, c = put(sample((65537, 1), "u1")), put(sample(65539, "u1", 1))
        result = phi.triu(phi.flip(r + c, [0, 1]))
        for row in 0, 32769, 65536:
            assert torch.equal(result[row], (r[-1 - row] + c.flip(0)) * (put(np.r_[:65539]) >= row))
        return torch.equal(phi.flatten_with_xshape(result.T)[0].view(65539, -1), result.T)

    with alone():
        assert agrees()


def test_users_kernels():
    add = phi.ElementwiseKernel(lambda x, y: x + y)

    @phi.ForRange
    def negate(i, x, out):
        out[i] = -x[i]

    def call(times, x):
        negate(len(x), x, out := torch.zeros_like(x))
        return add(x, out.flip(0))

    assert_repeats(call, [put(sample(1001, "i1"))], 2**32)


def test_poisson():
    size, rates = 2**32 + 1003, sample(1001, "f2", 0, 0, 300)
    places = np.r_[0:500, 2**31 - 500 : 2**31 + 500, 2**32 - 500 : size]

    def samples():
        x = tiled(put(rates), size // 1001 + 1)[:size]
        return fetch(phi.poisson(x, generator=phi.Generator(3))[put(places)]).astype("f8")

    with alone():
        got = samples()
    u = references.uniforms(3, 0, places)
    assert references.is_poisson_quantile(got, u, rates[places % 1001].astype("f8")).all()


def test_prior_box():
    rows, columns = 2**14 + 1, 2**13 + 1
    feature, image = (
        torch.empty(1, 1, 1, 1, device="cuda"),
        np.broadcast_to(0, (1, 3, rows, columns)),
    )

    def agrees():
        found, variances = phi.prior_box(feature.expand(1, 1, rows, columns), image, [2, 4, 6, 8])
        assert found.numel() > 2**31
        assert (variances == put(np.float32([0.1, 0.1, 0.2, 0.2]))).all()
        for axis, count in (0, columns), (1, rows):
            centres = (put(np.arange(count, dtype="f4")) + 0.5).view(-1, *[1] * (1 + axis))
            want = (centres.double() + put(np.float64([1, 2, 3, 4]))) / count
            if not (found[..., 2 + axis] == want.float()).all():
                return False
        return True

    with alone():
        assert agrees()


@pytest.mark.parametrize("code_type", ["encode_center_size", "decode_center_size"])
def test_box_coder(code_type):
    priors = put(boxes(1001, "f2", 0))
    target = boxes(3, "f2", 1) if "encode" in code_type else sample((3, 1001, 4), "f2", 1, -1, 1)
    assert_repeats(lambda _, x: phi.box_coder(priors, None, x, code_type), [put(target)])


@pytest.mark.parametrize("each", [1, 600], ids=["large features", "many boxes"])
def test_psroi_pool_and_its_gradient(each):
    x, rois = put(sample((3, 28, 23, 25))), put(3 * boxes(3 * each, "f4", 0))
    grad = phi.psroi_pool(x, rois, [each] * 3, 2)

    def forward(times, x, rois):
        return phi.psroi_pool(x, rois, [each] * 3 * times, 2)

    def backward(times, grad, rois):
        shaped = np.broadcast_to(0, (3 * times, *x.shape[1:]))
        return phi.psroi_pool_grad(shaped, rois, [each] * 3 * times, grad, 2)

    assert_repeats(forward, [x, rois], 2**31 * min(grad.numel(), x.numel()) // x.numel())
    assert_repeats(backward, [grad, rois])


def test_fused_seqpool_cvm_and_its_gradient():
    x, counts = put(sample((101, 11), "f4", 0, 0, 9)), put(sample((101, 2)))

    def offsets(x):
        return torch.arange(len(x) + 1, device="cuda")

    assert_repeats(lambda _, x: phi.fused_seqpool_cvm(x, offsets(x)), [x])
    assert_repeats(lambda _, x, c: phi.fused_seqpool_cvm_grad(x, offsets(x), c, x), [x, counts])


def test_a_table_and_its_calls():
    size, period = 515, 1001
    small, grads = phi.SparseTable(size, embedx_threshold=math.inf), put(gradients(period, size))
    ids, times = put(np.arange(1, period + 1)), 2**31 // (size * period) + 2
    phi.push_box_sparse(small, ids, grads, batch_size=1)
    want = phi.pull_box_sparse(small, ids)

    def agrees():
        table = phi.SparseTable(size, embedx_threshold=math.inf)
        keys = torch.arange(1, times * period + 1, device="cuda")
        table._store.reserve(len(keys))  # with no spare room
        phi.push_box_sparse(table, keys, tiled(grads, times), batch_size=1)
        torch.cuda.empty_cache()
        return (phi.pull_box_sparse(table, keys).view(times, -1) == want.view(-1)).all()

    with alone():
        assert agrees()


def test_after_running_out_of_memory_the_next_call_works():
    table, generator, one = phi.SparseTable(1027), phi.Generator(0), phi.to_device(np.ones(1))
    phi.push_box_sparse(table, [7], gradients(1, 1027), batch_size=1)
    before, huge = table.export()[1], type(one)((2**37,), (0,), one.dtype, gpu_data=one.gpu_data)
    ids, grads = torch.arange(2**26, device="cuda"), put(gradients(1, 1027)).expand(2**26, -1)
    for error, call in (
        (MemoryError, lambda: phi.poisson(huge, generator=generator)),
        (torch.OutOfMemoryError, lambda: phi.flip(put([1.0]).expand(2**37), 0)),
        (MemoryError, lambda: phi.push_box_sparse(table, ids, grads, batch_size=1)),
    ):
        with pytest.raises(error):
            call()
        assert fetch(phi.flip(one, 0)) == 1
    assert generator.offset == 0
    np.testing.assert_array_equal(table.export()[1], before)


def test_reductions_and_scans_of_more_than_2_to_the_32_elements():
    row, times = sample(1001, "u1", 0, 0, 200), 2**32 // 1001 + 9
    with alone():
        x = put(row).repeat(times, 1)
        assert reduction("sum")(x.view(-1)).view(torch.int64) == int(row.sum()) * times
        np.testing.assert_array_equal(fetch(reduction("sum")(x, axis=0)), row.astype("u8") * times)
        assert (reduction("max")(x, axis=1) == int(row.max())).all()
        running = phi.ScanKernel("sum", out_dtypes="u1")(same)(x.view(-1)).view(times, -1)
        for k in 0, times // 2 + 3, times - 1:
            want = (k * int(row.sum()) + row.cumsum()).astype("u1")
            np.testing.assert_array_equal(fetch(running[k]), want)
        x[-1, -2] = 255
        assert reduction("argmax")(x) == x.numel() - 2
        del x, running


def test_an_estimate_from_ten_billion_samples():
    inside, generator = phi.ReduceKernel("mean")(lambda x, y: x * x + y * y < 1), phi.Generator(1)
    x, y = (phi.lazy.uniform(generator=generator, shape=10**10) for _ in range(2))
    with phi.backend("cuda"):
        assert abs(4 * inside(x, y) - math.pi) < 4 * 1.65e-5
        assert reduction("max")(phi.lazy.index(shape=2**33 + 1)) == 2**33
