"""`ElementwiseKernel` on users' functions."""

import math
import pickle
import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import numba_phi as phi
from support import BFLOAT16, assert_close, assert_same_bits, fetch, launches, sample, strided_like

add = phi.ElementwiseKernel(lambda x, y: x + y)


def square(x):
    return x * x


@given(data=st.data())
def test_broadcasting_and_strides_match_numpy(device, data):
    shapes = data.draw(mutually_broadcastable_shapes(num_shapes=2, max_dims=3, max_side=5))
    x, y = (data.draw(strided_like(sample(s, "f4", k))) for k, s in enumerate(shapes.input_shapes))
    assert_same_bits(device.call(add, x, y), np.asarray(x + y))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("f4", "f8"),
        ("f2", "f2"),
        ("f2", "i2"),
        ("i1", "u1"),
        ("u1", "u1"),
        ("u8", "u8"),
        ("i4", "f4"),
        ("?", "i4"),
        ("c8", "f8"),
        ("f4", 0.1),
        ("f2", 3),
        ("i2", 2.5),
        ("u1", 200),
        ("i4", -7),
        ("u8", 2**63 + 1),
        ("f4", 1j),
        ("f4", True),
        ("f4", np.float64(0.1)),
        ("f2", np.float16(0.1)),
        ("i1", np.int32(1000)),
    ],
    ids=repr,
)
def test_promotion_is_numpys(device, first, second):
    x, y = sample(19, first), sample(19, second, 1) if isinstance(second, str) else second
    assert_same_bits(device.call(add, x, y), x + y)


def test_bfloat16_is_computed_in_float32(device):
    x, y = sample(19, BFLOAT16), sample(19, BFLOAT16, 1)
    assert_same_bits(device.call(add, x, y), (x.astype("f4") + y.astype("f4")).astype(BFLOAT16))
    assert device.call(add, x, sample(19, "f2")).dtype == np.float32


@pytest.mark.parametrize("half", [np.dtype("f2"), BFLOAT16], ids=str)
def test_rounding_to_half_types(device, half):
    bits = np.arange(0, 1 << 16, device.size(257, 1), dtype="u2")
    with np.errstate(all="ignore"):
        exact = bits.view(half).astype("f4")
        x = np.r_[exact, exact / 2 + (bits + 1).view(half).astype("f4") / 2, 1e38, 65519.9].astype(
            "f4"
        )
        got = device.call(phi.ElementwiseKernel(lambda v: v, out_dtypes=half), x)
        np.testing.assert_array_equal(got.astype("f4"), x.astype(half).astype("f4"))


def test_several_results_of_each_kind(device):
    kernel = phi.ElementwiseKernel(lambda x, y: (x / y, math.floor(x / y), x < y))
    x, y = np.int16([7, -7, 3]), np.int16([2, 2, 4])
    assert_same_bits(device.call(kernel, x, y), (x / y, np.int64(x // y), x < y))
    halves, whole = x.astype("f4"), y.astype("f4")
    assert_same_bits(device.call(kernel, halves, whole), (halves / whole, np.int64(x // y), x < y))


def test_out_dtypes_and_a_tuple_for_out(device):
    kernel = phi.ElementwiseKernel(lambda x: (x + 1, -x), out_dtypes=["i2", "f8"])
    outs = device.put((np.zeros(3, "i2"), np.zeros(6)[::2]))
    result = kernel(device.put(np.float32([1, 2, 3])), out=outs)
    assert all(a is b for a, b in zip(result, outs, strict=True))
    assert_same_bits(fetch(outs), (np.int16([2, 3, 4]), -np.arange(1.0, 4)))


def test_an_out_that_is_an_input_needs_no_copy(device):
    x = device.put(np.arange(9.0))
    with launches() as made:
        add(x, x, out=x)
    assert len(made) == 1
    assert_same_bits(fetch(x), 2 * np.arange(9.0))


def test_scalars_and_lists_count_as_numpy(device):
    assert_same_bits(add(1, 2.5), np.array(3.5))
    assert_same_bits(add([1, 2], [[10], [20]]), np.array([[11, 12], [21, 22]]))


def test_a_repeated_call_takes_scalars_as_the_first_did(device):
    kernel, x = phi.ElementwiseKernel(lambda a, x: a / x), np.float32([2])
    for a in (
        3,
        3,
        -3,
        2**63,
        3,
        0.5,
        0.25,
        np.float32(0.5),
        np.float32(3),
        np.float64(3),
        True,
        True,
    ):
        assert_same_bits(device.call(kernel, a, x), a / x)


def test_many_inputs(device):
    kernel = phi.ElementwiseKernel(
        lambda a, b, c, d, e, f, g, h, i, j: a + b + c + d + e + f + g + h + i - j
    )
    xs = [sample((3, 7), "i8", seed).T for seed in range(10)]
    assert_same_bits(device.call(kernel, *xs), sum(xs[:9]) - xs[9])


def test_helpers_closures_and_math(device):
    offset, helpers = 0.5, types.ModuleType("helpers")
    helpers.halve = lambda x: x / 2

    @phi.ElementwiseKernel
    def kernel(x, power=3):
        return helpers.halve(math.exp(-square(x))) + math.sqrt(abs(x)) ** power + offset

    x = sample(20, "f8")
    assert_close(device.call(kernel, x), np.exp(-x * x) / 2 + abs(x) ** 1.5 + 0.5, 8)


def test_arguments_by_name_and_options_in_a_decorator(device):
    @phi.ElementwiseKernel(out_dtypes="f4")
    def scale(x, weights=(1, 2), factor=2.0):
        return x * weights[1] * factor

    x = np.arange(3.0)
    assert_same_bits(device.call(scale, x, factor=3.0), np.float32(6 * x))
    assert_same_bits(device.call(scale, factor=x, x=1), np.float32(2 * x))


@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_like_names_the_argument_that_decides_the_dtype(device, dtype):
    @phi.ElementwiseKernel(like="x")
    def smooth(weight, x, label, eps=0.1):
        return weight * x * (1 - eps) + label * eps + 1e-10, label, label > 0

    x, labels = np.array([0.5, 0.25], dtype), np.array([0, 1])
    got = device.call(pickle.loads(pickle.dumps(smooth)), np.ones(2), x, labels, eps=0.25)
    assert_same_bits(got, (np.array([0.375, 0.4375], dtype), labels.astype(dtype), labels > 0))


def test_math_never_raises(device):
    kernel = phi.ElementwiseKernel(lambda x: (math.log(x), 1 / x, math.exp(-1000 * x)))
    got = device.call(kernel, np.array([0.0, -1.0]))
    np.testing.assert_array_equal(got, [[-np.inf, np.nan], [np.inf, -1], [1, np.inf]])


def test_a_notebook_cell_and_a_redefined_helper(device):
    cells = {"phi": phi, "__name__": "__main__"}
    exec("def f(x): return x + 1\nkernel = phi.ElementwiseKernel(lambda x: f(x))", cells)
    assert device.call(cells["kernel"], np.ones(1)) == 2
    exec("def f(x): return x + 2", cells)
    assert device.call(cells["kernel"], np.ones(1)) == 3


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, r"must broadcast, got \[2\], \[3\]", lambda: add(np.ones(2), np.ones(3))),
        (TypeError, "missing a required argument", lambda: add(np.ones(2))),
        (TypeError, "dtype of an array", lambda: add(np.ones(2), "text")),
        (ValueError, "must fit 64 bits", lambda: add(np.ones(2), 2**64)),
        (ValueError, "out has 2", lambda: add(1, 2, out=(np.ones(()), np.ones(())))),
        (TypeError, "must return a number", lambda: phi.ElementwiseKernel(lambda x: None)(1.0)),
        (TypeError, "unexpected keyword argument 'z'", lambda: add(1, 2, z=3)),
        (TypeError, "multiple values for argument 'x'", lambda: add(1, x=3)),
        (ValueError, "like must name one of x", lambda: phi.ElementwiseKernel(square, like="y")),
        (TypeError, "keyword-only", lambda: phi.ElementwiseKernel(lambda x, *, k=1: x)(1.0)),
        (TypeError, "needs a plain function", lambda: phi.ElementwiseKernel(math.exp)),
        (TypeError, "out_dtypes", lambda: phi.ElementwiseKernel(square, out_dtypes=str)),
    ],
)
def test_errors(device, error, message, call):
    with pytest.raises(error, match=message):
        call()
