"""`cuda.atomic.*` and `cuda.local.array` in a `ForRange`."""

import numpy as np
import pytest
from numba import cuda

import numba_phi as phi
from support import BFLOAT16, assert_same_bits, sample


def run(device, kernel, n, *arrays):
    moved = device.put([x.copy() for x in arrays])
    kernel(n, *moved)
    return [phi.to_numpy(x) for x in moved]


@phi.ForRange
def on_numbers(i, x, out):
    cuda.atomic.add(out, (0, i % 3), x[i])
    cuda.atomic.sub(out, (1, i % 3), x[i])
    cuda.atomic.max(out, (2, i % 3), x[i])
    cuda.atomic.min(out[3], i % 3 - 3, x[i])
    cuda.atomic.nanmax(out, (4, i % 3), x[i])
    cuda.atomic.nanmin(out, (5, i % 3), x[i])


@pytest.mark.parametrize("dtype", ["f4", "f8", "i4", "i8", "u4", "u8"])
def test_no_update_of_a_number_is_lost(device, dtype):
    shape = device.size(9, 100_000), 3
    x = np.round(sample(shape, dtype) * 9) if dtype[0] == "f" else sample(shape, dtype)
    start, sums = np.full((6, 3), 5, dtype), x.sum(0, dtype)
    extremes = [x.max(0, initial=5), x.min(0, initial=5)]
    want = np.array([start[0] + sums, start[0] - sums, *extremes, *extremes])
    assert_same_bits(run(device, on_numbers, x.size, x.ravel(), start)[1], want)


def test_nan_is_treated_as_numba_does(device):
    start = np.tile(np.float32([np.nan, 1, np.nan]), (6, 1))
    got = run(device, on_numbers, 3, np.float32([2, np.nan, np.nan]), start)[1]
    np.testing.assert_array_equal(got[2:], [[np.nan, 1, np.nan]] * 2 + [[2, 1, np.nan]] * 2)


@phi.ForRange
def on_bits(i, x, out, olds):
    cuda.atomic.and_(out, 0, x[i] | 6)
    cuda.atomic.or_(out, 1, x[i] & ~6)
    cuda.atomic.xor(out, 2, x[i])
    cuda.atomic.inc(out, 3, 6)
    cuda.atomic.dec(out, 4, 6)
    olds[0, i] = cuda.atomic.exch(out, 5, i + 8)
    olds[1, i] = cuda.atomic.cas(out, 6, 7, i + 8)
    olds[2, i] = cuda.atomic.compare_and_swap(out[7:], 7, i + 8)
    olds[3, i] = cuda.atomic.add(ary=out, idx=8, val=1)


@pytest.mark.parametrize("dtype", ["u4", "u8"])
def test_each_operation_on_bits_returns_the_old_value(device, dtype):
    x = sample(n := device.size(20, 2000), dtype)
    _, out, olds = run(device, on_bits, n, x, np.full(9, 7, dtype), np.zeros((4, n), dtype))
    assert out[0] == np.bitwise_and.reduce(x | 6) & 7
    assert out[1] == np.bitwise_or.reduce(x) | 7
    assert out[2:5].tolist() == [np.bitwise_xor.reduce(x) ^ 7, (n - 1) % 7, -n % 7]
    assert sorted([*olds[0], out[5]]) == list(range(7, n + 8))
    for seen, last in zip(olds[1:3], out[6:8], strict=True):
        assert sorted(seen) == [7] + [last] * (n - 1)
        assert seen[last - 8] == 7
    assert sorted(olds[3]) == list(range(7, n + 7))


WINDOW = 2


def _insert(ordered, count, value):
    while count and ordered[count - 1] > value:
        ordered[count] = ordered[count - 1]
        count -= 1
    ordered[count] = value


@phi.ForRange
def medians(i, x, out):
    ordered = cuda.local.array(2 * WINDOW + 1, x.dtype)
    untouched = cuda.local.array(shape=(2, WINDOW), dtype=np.int32)
    for k in range(len(ordered)):
        fresh = cuda.local.array(1, x.dtype)
        fresh[0] += x[i + k]
        _insert(ordered, k, fresh[0])
    out[i] = ordered[WINDOW] + untouched[1, i % 2]
    untouched[1, i % 2] = 99


def test_local_arrays_belong_to_one_index_and_start_as_zeros(device):
    x = sample(device.size(20, 5000))
    want = np.median(np.lib.stride_tricks.sliding_window_view(x, 5), 1)
    assert_same_bits(run(device, medians, len(want), x, 0 * want)[1], want)


def _count(bins, k):
    cuda.atomic.add(bins, k, 1)


@phi.ForRange
def histogram(i, x, bins):
    _count(bins, int(x[i]))


@phi.ForRange
def peeks(i, x, bins):
    x[i] = bins[0]
    cuda.atomic.add(bins, 0, 1)


def test_the_checker_knows_atomics_and_local_arrays():
    x, bins = np.float32([0, 1, 1, 2, 1, 0]), np.zeros(3, "i4")
    for kernel, args in (histogram, (6, x, bins)), (medians, (2, x, np.zeros(2, "f4"))):
        kernel._check_accesses(*args)
    phi.ForRange(lambda i, rows: _count(rows[i % 2], 0))._check_accesses(4, np.zeros((2, 2)))
    assert bins.tolist() == [2, 3, 1]
    with pytest.raises(IndexError, match=r"bins\[3\] is out of bounds"):
        phi.testing.check(histogram, 6, x + 1, bins)
    with pytest.raises(AssertionError, match=r"i = 0 updates bins\[0\](.|\n)*i = 1 reads"):
        phi.testing.check(peeks, 6, x, bins)


def _made():
    return cuda.local.array(2, np.int32)


def _keeps_the_last(i, x, out):
    last = cuda.local.array(1, np.int32)
    for _ in range(out.size):
        new = cuda.local.array(1, np.int32)
        new[0], last = last[0] + 1, new
    out[i] = last[0]


TABLE = np.zeros(3, "i4")


@pytest.mark.parametrize(
    ("message", "body", "dtype"),
    [
        ("array of one of int32", histogram._function, "i2"),
        ("float16", histogram._function, "f2"),
        ("bfloat16", histogram._function, BFLOAT16),
        ("array of one of int32", lambda i, x, out: cuda.atomic.xor(out, 0, 1), "f4"),
        ("one integer for each", lambda i, x, out: cuda.atomic.add(out, x[i], 1), "i4"),
        ("not a table", lambda i, x, out: _count(TABLE, 0), "i4"),
        ("constant shape", lambda i, x, out: cuda.local.array(i, np.int32)[0], "i4"),
        ("outlive its turn", _keeps_the_last, "i4"),
        ("at most", lambda i, x, out: cuda.local.array(10**6, np.int32)[0], "i4"),
        ("cannot be returned|Only accept returning", lambda i, x, out: _made()[0], "i4"),
        ("atomically", lambda i, x, out: _count(cuda.local.array(2, np.int32), 0), "i4"),
    ],
)
def test_what_a_gpu_cannot_do_is_refused_everywhere(device, message, body, dtype):
    with pytest.raises(TypeError, match=message):
        phi.ForRange(body)(1, np.zeros(3, "f4"), np.zeros(3, dtype))
