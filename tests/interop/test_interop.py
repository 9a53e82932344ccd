"""PyTorch, CuPy and Numba arrays: no copies, their own kind back, and the caller's stream."""

import numpy as np
import pytest

import numba_phi as phi
from numba_phi.compiler.compilers import cuda
from operator_table import TABLE
from support import (
    BFLOAT16,
    EVERY_DTYPE,
    HAS_GPU,
    assert_same_bits,
    fetch,
    gradients,
    listed,
    sample,
)

LIBRARIES = ["torch cpu", *(pytest.param(n, marks=pytest.mark.gpu) for n in ("torch cuda", "cupy"))]


@pytest.fixture(params=LIBRARIES)
def wrap(request):
    """From NumPy to another library."""
    name, _, place = request.param.partition(" ")
    library = pytest.importorskip(name)
    with phi.backend("cpu"):
        yield (lambda x: library.tensor(x, device=place)) if place else library.asarray


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("op", TABLE, ids=lambda op: op.name)
def test_each_operator_gives_its_kind_back(wrap, op):
    arrays = op.arrays(op.shape, "f4")
    theirs = list(map(wrap, arrays))
    got, want = op.call(*theirs), op.call(*arrays)
    for part, wanted in zip(listed(got), listed(want), strict=True):
        assert (type(part), part.device) == (type(theirs[0]), theirs[0].device)
        np.testing.assert_allclose(phi.to_numpy(part), wanted, 1e-5, 1e-6)


def test_dtypes_and_transposed_views(wrap):
    for dtype in set(EVERY_DTYPE) - {BFLOAT16}:
        x = sample((4, 6), dtype)
        assert_same_bits(fetch(phi.flip(wrap(x)[1:, ::2].T, 1)), x[:0:-1, ::2].T)


def test_views_and_out_share_memory(wrap):
    x = wrap(np.zeros((2, 3), "f4"))
    flat = phi.flatten(x)
    phi.flip(wrap(np.float32([1, 2, 3])), 0, out=x[1])
    assert flat.tolist() == [0, 0, 0, 3, 2, 1]


def test_zero_dimensions_and_no_elements(wrap):
    assert phi.digamma(wrap(np.array(np.inf))).shape == ()
    assert phi.tril(wrap(np.zeros((0, 2)))).shape == (0, 2)


def test_a_table_and_pooling_give_their_kind_back(wrap):
    ids, grads = wrap(np.array([[3, 4], [3, 0]])), wrap(gradients(4, 5).reshape(2, 10))
    for place in {"cuda", "cpu" if str(ids.device) == "cpu" else "cuda"}:
        table, slots = phi.SparseTable(5, device=place), [ids[:, :1], ids[:, 1]]
        phi.push_box_sparse(table, slots, [grads[:, :5], grads[:, 5:]], batch_size=2)
        rows = phi.pull_box_sparse(table, slots)
        pooled = phi.fused_seqpool_cvm(rows, [[0, 2], [0, 2]], use_cvm=False)
        assert {(type(x), str(x.device)) for x in rows + pooled} == {(type(ids), str(ids.device))}
        assert [x[:, 0].tolist() for x in rows] == [[2, 2], [1, 0]]


def test_torch_bfloat16(torch):
    x = torch.rand(9, device="cuda" if HAS_GPU else "cpu").bfloat16() + 1
    assert torch.equal(phi.polygamma(x, 1), phi.polygamma(x.float(), 1).bfloat16())


def test_autograd_notices_a_write_through_out(torch):
    x, saved = torch.ones(2, requires_grad=True), torch.ones(2)
    product = (x * saved).sum()
    phi.flip(torch.zeros(2), 0, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


@pytest.mark.gpu
def test_numba_can_use_the_arrays_that_come_back():
    x = sample((3, 4))
    result = phi.flip(cuda.to_device(x, cuda.stream()), 0)
    row = result[1]
    assert_same_bits(phi.to_numpy(result), x[::-1])
    del result
    assert_same_bits(phi.to_numpy(phi.flip(row, 0)), x[1, ::-1])
    assert_same_bits(phi.flip(cuda.to_device(x.T), 0).copy_to_host(), x.T[::-1])
