"""`ScanKernel`, against NumPy and a plain loop."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import numba_phi as phi
from fold_table import compose_along, compositions, same, scan
from support import EVERY_DTYPE, assert_close, assert_same_bits, force, sample, strided_like

UFUNCS = {
    "sum": (np.add, 0),
    "prod": (np.multiply, 1),
    "max": (np.maximum, -np.inf),
    "min": (np.minimum, np.inf),
    "logsumexp": (np.logaddexp, -np.inf),
}


def shifted(inclusive, axis, identity):
    result = np.roll(inclusive, 1, axis)
    np.moveaxis(result, axis, 0)[:1] = identity
    return result


def expected(x, axis, reverse=False, exclusive=False):
    flip = (lambda y: np.flip(y, axis)) if reverse else same
    pairs = zip(compose_along(flip(x), axis), (1, 0), strict=True)
    return [flip(shifted(y, axis, one) if exclusive else y).astype(x.dtype) for y, one in pairs]


@pytest.mark.parametrize("name", UFUNCS)
def test_each_name(device, name):
    (ufunc, identity), x = UFUNCS[name], sample((70, 5), "f4", 0, 0.8, 1.25)
    x[40, 1], x[:9, 2], x[50, 3] = np.nan, 0 if name == "prod" else -np.inf, np.inf
    with np.errstate(invalid="ignore"):
        want = shifted(ufunc.accumulate(x.astype("f8"), 0), 0, identity)
    assert_close(device.call(scan(name), x, axis=0, exclusive=True), want, 8)


@pytest.mark.parametrize("dtype", EVERY_DTYPE, ids=str)
def test_each_dtype_travels_between_blocks(device, dtype):
    x = sample(device.size(150, 9000), dtype, 0, *([0, 1] if dtype.kind in "fV" else []))
    got = device.call(scan("sum"), x)
    if dtype.kind in "biu":
        assert_same_bits(got, x.cumsum(dtype="u8" if dtype == "u8" else "i8"))
        assert_same_bits(device.call(scan("min"), x), np.minimum.accumulate(x))
    else:
        assert got.dtype == dtype
        wide = x.astype("c16")
        real, imag = (
            np.array([*map(float, itertools.accumulate(map(Fraction, part)))])
            for part in (wide.real, wide.imag)
        )
        want = real + 1j * imag if dtype.kind == "c" else real
        assert_close(got, want, 4, math.sqrt(x.size) * (dtype.kind == "c"))


@settings(max_examples=20)
@given(data=st.data())
def test_random_shapes_axes_and_strides(device, data):
    lengths = st.sampled_from([1, 2, 3, 7, 8, 16, 31, 70, 300])
    shape = data.draw(st.lists(lengths, min_size=1, max_size=4))
    while math.prod(shape) > device.size(500, 200_000):
        shape.pop(0)
    x = data.draw(strided_like(sample(shape, "i4", 0, 0, 10**6)))
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    flags = {name: data.draw(st.booleans()) for name in ("reverse", "exclusive")}
    assert_same_bits(device.call(compositions, x, axis=axis, **flags), expected(x, axis, **flags))


@pytest.mark.parametrize("width", [32, 64])
@pytest.mark.parametrize("shape", [(1, 400, 1), (2, 50, 1), (2, 53, 3), (1, 24, 9), (19, 5, 2)])
def test_long_chains_pass_their_totals_through_several_levels(device, shape, width):
    x = sample((shape[0], shape[1] * device.size(1, 11), shape[2]), "i8", 0, 0, 10**6)
    with force(capacity=64 if device.name == "cpu" else 8, stretch=3, index_width=width):
        got = device.call(compositions, x, axis=1, exclusive=width == 64)
    assert_same_bits(got, expected(x, 1, exclusive=width == 64))


@pytest.mark.parametrize("shape", [(1 << 22, 1), (1 << 17, 7), (9000, 300)])
def test_a_long_sum_stays_accurate_and_repeats(device, shape):
    x = np.full((device.size(300, shape[0]), min(shape[1], device.size(2, 512))), 0.1, "f4")
    assert_close(device.call(scan("sum"), x, axis=0), x.astype("f8").cumsum(0), 4)
    x = device.put(sample(x.shape))
    assert_same_bits(*(phi.to_numpy(scan("sum")(x, axis=0)) for _ in range(2)))


@pytest.mark.parametrize("length", [8, 32, 64])
def test_short_rows_that_would_share_a_bank(device, length):
    k = sample((device.size(11, 1001), length), "i4", low=0, high=10**6)
    np.testing.assert_array_equal(device.call(compositions, k), compose_along(k, 1))


def test_discounted_returns_are_a_reversed_recurrence(device):
    @phi.ScanKernel(lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), (1.0, 0.0))
    def returns(reward, done, gamma):
        return 0.0 if done else gamma, reward

    rewards, done = sample((3, 50)), sample((3, 50), "f4", 1) > 1.5
    want = np.zeros((3, 51))
    for t in reversed(range(50)):
        want[:, t] = rewards[:, t] + 0.9 * ~done[:, t] * want[:, t + 1]
    got = device.call(returns, rewards, done, gamma=0.9, reverse=True)[1]
    assert_close(got, want[:, :-1], 16, 1)


def test_in_place_with_a_lazy_operand_and_on_nothing(device):
    kernel, x = phi.ScanKernel("sum")(lambda x, i: x * i), np.arange(24.0).reshape(4, 6)
    want = (x * np.arange(24).reshape(4, 6))[::-1].cumsum(0)[::-1]
    y = device.put(x)
    assert kernel(y, phi.lazy.index(), axis=0, reverse=True, out=y) is y
    assert_same_bits(phi.to_numpy(y), want)
    assert device.call(kernel, x[:, :0], phi.lazy.index()).shape == (4, 0)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "axis must be in", lambda x: scan("sum")(x, axis=-3)),
        (ValueError, "needs an axis", lambda x: scan("sum")(1.0)),
        (TypeError, "axis must be an integer", lambda x: scan("sum")(x, axis=None)),
        (TypeError, "reverse must be", lambda x: scan("sum")(x, reverse="yes")),
        (ValueError, "one of sum, prod", lambda x: phi.ScanKernel("mean")),
        (ValueError, "a tuple of 2", lambda x: phi.ScanKernel(max, 0)(lambda x: (x, x))(x)),
    ],
)
def test_bad_input_is_refused(error, message, call):
    with pytest.raises(error, match=message):
        call(np.ones((2, 3)))
