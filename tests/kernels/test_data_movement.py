"""What is particular to flip, tril, flatten, partial_sum and partial_concat."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import numba_phi as phi
from support import LAYOUTS, Device, assert_same_bits, fetch, launches, sample


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "c16"])
def test_flip_along_every_set_of_axes(device, dtype):
    x = sample(device.size((2, 4, 3), (5, 64, 3)), dtype)
    for count in range(4):
        for axes in itertools.combinations(range(3), count):
            assert_same_bits(device.call(phi.flip, x, axes), np.flip(x, axes))


def test_axes_may_be_a_numpy_array():
    assert phi.flip([[1, 2], [3, 4]], np.array([0, 1])).tolist() == [[4, 3], [2, 1]]


def test_a_masked_array_is_refused():
    masked = np.ma.masked_array([1, 2], [True, False])
    with pytest.raises(TypeError, match="out must be an array"):
        phi.flip([1, 2], 0, out=masked)
    with pytest.raises(TypeError, match=r"^flip: a masked array would lose its mask"):
        phi.flip(masked, 0)


def test_nans_keep_their_bits(device):
    for bits in np.uint16([0x7C01, 0xFDFF]), np.uint32([0x7F800001, 0xFFBFFFFF]):
        x = bits.view(f"f{bits.itemsize}")
        assert_same_bits(device.call(phi.flip, x, 0), x[::-1])


@pytest.mark.parametrize("diagonal", [-(10**30), -4, -3, 0, 4, 5, 2**31, 10**30])
def test_any_diagonal_and_masked_nans_become_plus_zero(device, diagonal):
    x = np.full((4, 5), np.nan, "f4")
    clamped = max(-9, min(diagonal, 9))
    assert_same_bits(device.call(phi.tril, x, diagonal), np.tril(x, clamped))
    assert_same_bits(device.call(phi.triu, x, diagonal), np.triu(x, clamped))


@pytest.mark.parametrize("dtype", ["u1", "f2"])
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_triangles_of_narrow_elements_in_any_order_of_axes(device, order, dtype):
    for shape in (3, 37, 7), (2, 5, 41), (16, 2, 15):
        x = sample([shape[k] for k in order], dtype).transpose(np.argsort(order))
        for diagonal in -20, 0, 3:
            assert_same_bits(device.call(phi.tril, x, diagonal), np.tril(x, diagonal))
            assert_same_bits(device.call(phi.triu, x, diagonal), np.triu(x, diagonal))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["u1", "f2"])
@pytest.mark.parametrize("layout", ["late start", "reversed", "sliced", "fortran"])
def test_triangles_of_narrow_elements_at_every_small_width(layout, dtype):
    for height, width in itertools.product((3, 16, 301), (*range(1, 35), 4099)):
        x = LAYOUTS[layout](sample((3, height, width), dtype))
        for diagonal in -2, width // 2:
            assert_same_bits(Device("gpu").call(phi.tril, x, diagonal), np.tril(x, diagonal))
            assert_same_bits(Device("gpu").call(phi.triu, x, diagonal), np.triu(x, diagonal))


def test_flatten_is_a_view_when_it_can_be(device):
    base = sample((2, 3, 8))
    x = device.put(base[..., ::2])
    view, copy = phi.flatten(x, 0, 1, copy=False), phi.flatten(x, 0, 1, copy=True)
    assert_same_bits(fetch(view), base[..., ::2].reshape(6, 4))
    phi.poisson_grad(x, out=x)
    assert not fetch(view).any()
    assert fetch(copy).all()


def test_flatten_copies_or_refuses_when_no_view_exists(device):
    x = sample((2, 3, 4)).transpose(0, 2, 1)
    assert_same_bits(device.call(phi.flatten, x, 1), x.reshape(2, 12))
    with pytest.raises(ValueError, match="allow no view"):
        device.call(phi.flatten, x, 1, copy=False)


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4"])
def test_any_transposition(device, dtype):
    rng = np.random.default_rng(0)
    for _ in range(device.size(6, 8)):
        shares = rng.dirichlet(np.ones(rng.integers(2, 5)))
        shape = np.maximum(device.size(1500, 10**6) ** shares, 2).astype(int)
        x = sample(tuple(shape), dtype).transpose(rng.permutation(len(shape)))[::-1]
        assert_same_bits(device.call(phi.flatten, x), x.ravel())


def test_a_result_keeps_the_inputs_order_of_axes():
    x = sample((2, 3, 4, 5)).transpose(0, 3, 1, 2)
    with phi.backend("cpu"):
        results = (
            phi.flip(x, 1),
            phi.tril(x),
            phi.digamma(x),
            phi.ElementwiseKernel(lambda v: -v)(x),
        )
    assert {result.strides for result in results} == {x.strides}


@given(data=st.data())
def test_any_window(device, data):
    width = data.draw(st.integers(1, 12))
    start = data.draw(st.integers(-width, width - 1))
    length = data.draw(st.integers(-1, width - start % width))
    xs = [sample((5, width), "i4", seed) for seed in range(2)]
    window = np.s_[:, start % width : None if length < 0 else start % width + length]
    total, joined = xs[0][window] + xs[1][window], np.hstack([x[window] for x in xs])
    assert_same_bits(device.call(phi.partial_sum, xs, start, length), total)
    assert_same_bits(device.call(phi.partial_concat, xs, start, length), joined)
    grads = np.zeros((2, 5, width), "i4")
    for grad, x in zip(grads, xs, strict=True):
        grad[window] = x[window]
    assert_same_bits(device.call(phi.partial_concat_grad, xs, joined, start, length), list(grads))


@pytest.mark.parametrize(("count", "expected"), [(1, 1), (64, 1), (65, 2)])
def test_up_to_64_inputs_take_one_launch(device, count, expected):
    xs = [sample((3, 5), "f2", seed) for seed in range(count)]
    total = np.add.accumulate(np.float32(xs))[-1, :, 1:4].astype("f2")
    joined, padded = np.hstack([x[:, 1:4] for x in xs]), np.pad(total, [(0, 0), (1, 1)])
    for function, args, want in (
        (phi.partial_sum, [], total),
        (phi.partial_concat, [], joined),
        (phi.partial_sum_grad, [total], [padded] * count),
    ):
        with launches() as made:
            assert_same_bits(device.call(function, xs, *args, 1, 3), want)
        assert len(made) == expected
