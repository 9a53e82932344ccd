"""Gathers and scatters, against NumPy."""

import math

import numpy as np
import pytest

import numba_phi as phi
from frameworks import Torch
from numba_phi.backends.simulator.target import SIMULATOR
from numba_phi.core.backend import using
from support import BFLOAT16, HAS_GPU, LAYOUTS, assert_same_bits, launches, sample


def added(x, terms, *index):
    total = x.copy()
    np.add.at(total, index, terms)
    return total


def segment_sum(x, ids, count):
    total = np.zeros_like(x, shape=(count, *x.shape[ids.ndim :]))
    np.add.at(total, ids, x)
    return total


SEGMENT_SUM = phi.FusedKernel(segment_sum)
RNG = np.random.default_rng(0)
I, J = RNG.integers(-4, 4, (2, 6))  # noqa: E741


def at(index, terms):
    def body(x, y, i, j):
        total = x * 2
        np.add.at(total, index(i, j), terms(y))
        return total

    return body


SCATTERS = {
    "a middle axis": at(lambda i, j: np.s_[:, i], lambda y: y[:, None]),
    "two indices apart": at(lambda i, j: np.s_[i, 1:4, j], lambda y: y[:, None]),
    "indices that broadcast": at(lambda i, j: np.s_[..., i[:, None], j], lambda y: y),
    "a number among them": at(lambda i, j: np.s_[2, i, ::-2], lambda y: 1.5),
    "one in each row": at(lambda i, j: (np.arange(4), i[:4], j[:4]), lambda y: y[:4]),
    "only slices": at(lambda i, j: np.s_[1:, None, -1], lambda y: y[:4]),
    "no index at all": at(lambda i, j: i[:0], lambda y: 1),
}


@pytest.mark.parametrize("name", SCATTERS)
def test_add_at_means_what_it_does_in_numpy(name):
    args = sample((4, 5, 4), "f8"), sample(6, "f8", 1), I, J
    np.testing.assert_allclose(phi.FusedKernel(SCATTERS[name])(*args), SCATTERS[name](*args), 1e-14)


@pytest.mark.parametrize(
    ("simulated", "compiled"),
    [
        ((40, 20, 4), (70_001, 3000, 16)),
        ((30, 3, 1), (200_000, 70_000, 1)),
        ((9, 1, 3), (5000, 1, 3)),
    ],
)
def test_most_indices_may_be_equal(device, simulated, compiled):
    count, places, width = device.size(simulated, compiled)
    ids = np.where(RNG.random(count) < 0.7, places // 2, RNG.integers(-places, places, count))
    x = RNG.integers(-9, 9, (count, width)).astype("f4")  # whose sums are exact
    assert_same_bits(device.call(SEGMENT_SUM, x, ids, places), segment_sum(x, ids, places))


@pytest.mark.parametrize("dtype", ["?", "u1", "i8", "f2", BFLOAT16, "c8"])
def test_a_scatter_of_any_dtype(device, dtype):
    x, ids = RNG.integers(0, 200 if dtype == "u1" else 4, (12, 2)).astype(dtype), np.arange(12) % 5
    assert_same_bits(device.call(SEGMENT_SUM, x, ids.astype("i2"), 7), segment_sum(x, ids, 7))


def test_each_sum_is_as_accurate_as_its_own_terms_allow(device):
    count = device.size(24, 300_000)
    ids, scales = RNG.integers(4, size=count), np.float32([1e-30, 1, 1e30, 1])
    x = (RNG.random(count) * scales[ids]).astype("f4")
    x[np.flatnonzero(ids == 3)[0]] = np.inf
    found = device.call(SEGMENT_SUM, x, ids, 4)
    np.testing.assert_allclose(found, [math.fsum(x[ids == k]) for k in range(4)], 4e-7)
    assert_same_bits(device.call(SEGMENT_SUM, x, ids, 4), found)


@pytest.mark.parametrize("layout", ["fortran", "sliced", "reversed", "late start"])
def test_a_look_up_and_its_gradient_in_any_layout(device, layout):
    kernel, (rows, width) = phi.FusedKernel(lambda x, ids: x[ids]), device.size((5, 4), (300, 64))
    x, grad = (LAYOUTS[layout](sample(shape)) for shape in [(rows, width), (2, rows, width)])
    ids = LAYOUTS[layout](RNG.integers(-rows, rows, (2, rows)))
    assert_same_bits(device.call(kernel, x, ids), x[ids])
    found = device.call(kernel.grad, x, ids, out_grad=grad)[0]
    np.testing.assert_allclose(found, segment_sum(grad.astype("f8"), ids, rows), 0, 2e-6)


def test_an_index_out_of_range(device):
    x, ids = sample((3, 2)), np.array([0, 3, -4])
    for index in ids, np.uint64([0, 1, 2**64 - 1]):
        with pytest.raises(IndexError, match="out of bounds"):
            device.call(SEGMENT_SUM, x, index, 3)
    take = phi.FusedKernel(lambda x, ids: x[ids])
    if HAS_GPU and device.name != "cpu":
        assert np.isnan(device.call(take, x, ids)).tolist() == [[0, 0], [1, 1], [1, 1]]
    with pytest.raises(IndexError, match="out of bounds"):
        device.call(take, x.astype("i4"), ids)


@pytest.mark.parametrize(
    ("index", "is_proved"),
    [
        (lambda k, n: k % n, True),
        (lambda k, n: np.clip(k, 0, n - 2) + 1, True),
        (lambda k, n: np.where(k > 3, -n, k.astype("u1") // 32), True),
        (lambda k, n: np.clip(k, 0, n - 1) + 1, False),
        (lambda k, n: np.minimum(np.maximum(k, 0) * 2, n - 1), False),  # which may wrap
        (lambda k, n: (k % n + 125).astype("i1"), False),
    ],
)
def test_an_index_that_is_proved_in_range_is_not_checked(index, is_proved):
    kernel, x = phi.FusedKernel(lambda x, k: x[index(k, x.shape[0])]), np.arange(8)
    assert ("indexing" not in kernel.explain(x, x)) == is_proved


def test_the_reads_of_an_interpolation_share_one_sort():
    def lerp(x, at):
        low = np.floor(at).astype(int)
        return x[low] * (low + 1 - at)[:, None] + x[low + 1] * (at - low)[:, None]

    kernel, x, at = phi.FusedKernel(lerp), sample((9, 4), "f8"), RNG.uniform(0, 8, 20)
    assert kernel.explain(x, at).count("a sort of 40 indices") == 1
    f, grad = Torch(), sample((20, 4), "f8", 1)
    plain = lambda x, at: x[at.long()] + x.diff(dim=0)[at.long()] * at.frac()[:, None]  # noqa: E731
    wanted = f.get(f.vjp(plain, [f.put(v).requires_grad_() for v in (x, at)], [f.put(grad)]))
    for got, want in zip(kernel.grad(x, at, out_grad=grad), wanted, strict=True):
        np.testing.assert_allclose(got, want, 1e-12, 1e-14)


@pytest.mark.parametrize(
    ("error", "reason", "body"),
    [
        (TypeError, "cannot change an argument", lambda x, k: np.add.at(x, k, 1) or x),
        (TypeError, "in place", lambda x, k: added(k, x, k)),
        (TypeError, "an index", lambda x, k: added(x, x, x)),
        (ValueError, "terms", lambda x, k: added(x, x[:, None], k)),
    ],
)
def test_a_scatter_that_numpy_would_not_do_is_refused(error, reason, body):
    with pytest.raises(error, match=reason):
        phi.FusedKernel(body)(np.ones(3), np.arange(3))


def test_the_sort_has_no_race():
    phi.testing.check(SEGMENT_SUM, sample((40, 2)), RNG.integers(30, size=40), 30)


def test_a_cpu_computes_the_factor_of_a_row_once_beside_a_gather():
    def scaled(x, table, ids):
        picked = table[ids][:, None]
        return x * np.log1p(np.exp(np.sin(picked) * np.cos(picked) + 1))

    x, table, ids = sample((40, 512), "f8"), sample(7, "f8", 1), np.arange(40) % 7
    kernel = phi.FusedKernel(scaled)
    with phi.backend("cpu"):
        with launches() as made:
            np.testing.assert_allclose(kernel(x, table, ids), scaled(x, table, ids), 1e-13)
        assert len(made) == 2
        with pytest.raises(IndexError):
            kernel(x, table, ids + 1)


def test_an_index_does_not_wrap_before_it_is_checked(device):
    kernel, codes = phi.FusedKernel(lambda x, k: x[k + k]), np.uint8([3, 199])
    for length in 400, 600:  # of which only the first needs a check
        assert device.call(kernel, np.arange(length), codes).tolist() == [6, 398]
    with pytest.raises(IndexError, match="out of bounds"):
        device.call(kernel, np.arange(300), codes)


def test_an_empty_shard_of_the_indices_gives_a_gradient_of_zeros():
    kernel, x, ids = phi.FusedKernel(lambda x, ids: x[ids]), sample((4, 3)), np.array([1, 2, 0])
    version, call = kernel._present(), kernel._arguments((x, ids), {}, None, None)
    signature = version.in_chunks([x, ids], call.signature, [(1, 0)])
    args, op = ([x, ids[:0]], signature, (3, *call.sizes), call.scalars), version.op
    with using(SIMULATOR):  # which checks each access
        found = op.gradients([y := op(*args)], op.residuals(args, y), [True, False], np)
    assert_same_bits(found[0], np.zeros_like(x))
