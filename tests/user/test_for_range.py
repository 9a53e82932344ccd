"""`ForRange` on users' functions."""

import math

import numpy as np
import pytest

import numba_phi as phi
from support import BFLOAT16, LAYOUTS, assert_same_bits, fetch, sample


@phi.ForRange
def transpose(i, x, out):
    row, column = i // x.shape[1], i % x.shape[1]
    out[column, row] = x[row, column]


@phi.ForRange
def count(i, counts, step):
    counts[i] += step


def test_each_index_runs_once(device):
    for n in 0, 1, device.size(70, 300_001):
        counts = device.put(np.zeros(n + 3, "i4"))
        count(np.int64(n), counts, 2)
        assert fetch(counts).tolist() == [2] * n + [0] * 3


def test_arguments_by_name(device):
    @phi.ForRange
    def fill(i, out, unused=None, n=1):
        out[i] = n

    out = device.put(np.zeros(3, "i4"))
    fill(2, n=5, out=out)
    count(n=3, step=1, counts=out)
    assert fetch(out).tolist() == [6, 6, 1]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_body_sees_shapes_and_strides(device, layout):
    x = LAYOUTS[layout](sample((3, 5)))
    writable = "sliced" if layout in ("broadcast", "read-only") else layout
    out = device.put(LAYOUTS[writable](np.zeros((5, 3), "f4")))
    transpose(15, device.put(x), out)
    np.testing.assert_array_equal(fetch(out), x.T)


@pytest.mark.parametrize("dtype", ["?", "u1", "f2", BFLOAT16, "c8"], ids=str)
def test_writes_reach_host_arrays(device, dtype):
    x, out = sample((3, 5), dtype), np.zeros((5, 6), dtype)
    transpose(15, x, out[:, ::2])
    assert_same_bits(out[:, ::2], x.T)
    assert not out[:, 1::2].any()


def test_scalars_of_each_kind_and_a_helper(device):
    def norm(z):
        return math.hypot(z.real, z.imag)

    @phi.ForRange
    def fill(i, flag, z, out, single):
        out[i] = norm(z) * i + single if flag else -1

    out = device.put(np.zeros(3))
    fill(3, True, 3 + 4j, out, np.float32(0.5))
    assert fetch(out).tolist() == [0.5, 5.5, 10.5]


@pytest.mark.parametrize(
    ("error", "message", "args"),
    [
        (ValueError, "n must not be negative", (-1, np.zeros(1), 1)),
        (TypeError, "n must be an integer", (1.0, np.zeros(1), 1)),
        (TypeError, "missing a required argument", (1, np.zeros(1))),
    ],
)
def test_errors(device, error, message, args):
    with pytest.raises(error, match=f"^count: {message}"):
        count(*args)


def test_a_variable_may_be_named_block(device):
    @phi.ForRange
    def steps(i, out):
        block = i // 2
        for k in range(2):
            out[i] += block + k

    steps(4, out := device.put(np.zeros(4, int)))
    assert phi.to_numpy(out).tolist() == [1, 1, 3, 3]
