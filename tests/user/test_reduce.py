"""`ReduceKernel`, against NumPy and SciPy."""

import math
import operator
import pickle

import numpy as np
import pytest
import scipy.special
from hypothesis import given, settings
from hypothesis import strategies as st

import numba_phi as phi
from fold_table import compose_along, composed, moments, reduction, same
from support import (
    BFLOAT16,
    EVERY_DTYPE,
    LAYOUTS,
    assert_close,
    assert_same_bits,
    force,
    sample,
    strided_like,
)

NAMES = "sum", "mean", "prod", "max", "min", "argmax", "argmin", "any", "all", "logsumexp"


def oracle(name, x, axis=None, **options):
    """NumPy's answer in double precision, and the dtype that ours should have."""
    is_exact = x.dtype.kind in "biu"
    wide = x if is_exact else x.astype("c16" if x.dtype.kind == "c" else "f8")
    if name == "logsumexp":
        want = scipy.special.logsumexp(wide.astype("f8"), axis, **options)
    else:
        want = getattr(np, name)(wide, axis, **options)
    want = np.asarray(want)
    if name in ("sum", "prod") and x.dtype.kind == "u" and x.itemsize < 8:
        want = want.astype("i8")
    return want, want.dtype if is_exact or want.dtype.kind in "bi" else x.dtype


def assert_matches(got, name, x, axis=None, **options):
    with np.errstate(all="ignore"):
        want, dtype = oracle(name, x, axis, **options)
    assert got.dtype == dtype
    if dtype.kind in "biu" or name in ("max", "min"):
        np.testing.assert_array_equal(got.astype(want.dtype), want, strict=True)
    else:
        count = x.size // max(want.size, 1)
        size = float(np.abs(x[np.isfinite(x)].astype("c16")).max(initial=0))
        floor = {"sum": size * math.sqrt(count), "mean": size, "logsumexp": 1}.get(name, 0)
        assert_close(got, want, 4 + (count if name == "prod" else 0), floor)


@pytest.mark.parametrize("name", NAMES)
def test_each_name_on_rows_and_columns(device, name):
    x = sample((37, 12), "f4") * (sample((37, 12), bool, 1) if name in ("any", "all") else 1)
    x[5], x[:, 2] = name != "any", name != "any"
    for axis in 0, 1:
        assert_matches(device.call(reduction(name), x, axis=axis), name, x, axis)


@pytest.mark.parametrize("dtype", EVERY_DTYPE, ids=str)
@pytest.mark.parametrize("name", ["sum", "mean", "argmin", "max"])
def test_each_dtype(device, name, dtype):
    x = sample((48, 16), dtype)
    if dtype.kind == "c" and name in ("argmin", "max"):
        with pytest.raises(TypeError, match="needs real numbers"):
            device.call(reduction(name), x)
        return
    axis = 0 if name in ("sum", "argmin") else 1
    assert_matches(device.call(reduction(name), x, axis=axis), name, x, axis)


@st.composite
def arrays_and_axes(draw, most):
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 4, 8, 13, 32, 70]), max_size=4))
    while math.prod(shape) > most:
        shape.pop(0)
    axes = [k for k in range(len(shape)) if draw(st.booleans())]
    values = sample(shape, "i4", draw(st.integers(0, 9)), 0, 10**6)
    return draw(strided_like(values)), tuple(draw(st.permutations(axes)))


@pytest.mark.parametrize("kernel", ["sum", "ordered"])
@settings(max_examples=20)
@given(data=st.data())
def test_random_shapes_axes_and_strides(device, kernel, data):
    x, axes = data.draw(arrays_and_axes(device.size(600, 200_000)))
    keepdims = data.draw(st.booleans())
    if kernel == "sum":
        got = device.call(reduction("sum"), x, axis=axes, keepdims=keepdims)
        return assert_matches(got, "sum", x, axes, keepdims=keepdims)
    last = np.moveaxis(x, sorted(axes), range(x.ndim - len(axes), x.ndim))
    rows = last.reshape(*last.shape[: x.ndim - len(axes)], -1)
    want = [np.asarray(each[..., -1]) for each in compose_along(rows, -1)]
    assert_same_bits(device.call(composed, x, axis=axes), [each.astype("i4") for each in want])


@pytest.mark.parametrize("width", [32, 64])
@pytest.mark.parametrize(
    "shape", [(1, 4099, 1), (2, 700, 1), (2, 601, 3), (1, 300, 12), (40, 5, 2)]
)
def test_long_chains_are_split_and_keep_their_order(device, shape, width):
    x = sample(shape, "i8", 0, 0, 10**6)
    with force(capacity=64 if device.name == "cpu" else 8, index_width=width):
        assert_same_bits(device.call(reduction("sum"), x, axis=1), x.sum(1))
        assert_same_bits(device.call(composed, x, axis=1), [a[:, -1] for a in compose_along(x, 1)])


@pytest.mark.parametrize("dtype", ["i4", "u1"])
def test_rows_that_start_anywhere_are_read_in_vectors(device, dtype):
    kernel, length = (
        phi.ReduceKernel("sum")(lambda x, y, w: x - y * w),
        64 * 16 // np.dtype(dtype).itemsize,
    )
    x, y = (sample((4, length + 9), dtype, seed) for seed in (0, 1))
    w, want_dtype = sample((4, 1), dtype, 2), np.int64
    for start, shift, extra in (0, 0, 1), (1, 0, 3), (3, 0, 0), (2, 1, 2):
        left, right = (z[:, at : at + length + extra] for z, at in ((x, start), (y, start + shift)))
        want = (left.astype(want_dtype) - right.astype(want_dtype) * w).sum(1)
        assert_same_bits(device.call(kernel, left, right, w, axis=1), want)
    flat = x.ravel()[1:]
    assert device.call(reduction("argmax"), flat) == flat.argmax()


@pytest.mark.parametrize("shape", [(1 << 22, 1), (1 << 19, 7), (8192, 512)])
def test_a_sum_is_as_accurate_as_a_pairwise_one_and_repeats(device, shape):
    x = np.full((device.size(600, shape[0]), min(shape[1], device.size(2, 512))), 0.1, "f4")
    got = device.call(reduction("sum"), x, axis=0)
    assert_close(got, x.astype("f8").sum(0), 3)
    x = device.put(sample(x.shape))
    assert_same_bits(*(phi.to_numpy(reduction("sum")(x, axis=0)) for _ in range(2)))


@pytest.mark.parametrize("name", ["max", "min", "argmax", "argmin", "logsumexp", "any", "all"])
def test_nan_infinities_and_ties_follow_numpy(device, name):
    x = np.round(sample((37, 12), "f4"))
    x[0], x[1, 3:], x[2, [4, 9]], x[3, [2, 7]] = -np.inf, -np.inf, np.nan, np.inf
    x[4], x[5, -1], x[6, [0, 1]], x[7] = 0, np.nan, (np.inf, np.nan), [0] + [-40] * 11
    for axis in 0, 1:
        assert_matches(device.call(reduction(name), x, axis=axis), name, x, axis)
    if name == "logsumexp":
        assert_close(device.call(reduction(name), x, axis=1)[7:8], [11 * math.exp(-40)], 64)


def test_positions_count_in_row_major_order_whatever_the_layout(device):
    x = LAYOUTS["fortran"](np.round(sample((5, 4, 6))))
    assert device.call(reduction("argmax"), x) == x.argmax()
    want = x.transpose(1, 0, 2).reshape(4, -1).argmax(1)
    assert_same_bits(device.call(reduction("argmax"), x, axis=(2, 0)), want)


@pytest.mark.parametrize("name", NAMES)
def test_empty_axes(device, name):
    x = np.zeros((0, 3), "f4")
    assert device.call(reduction(name), x, axis=1).shape == (0,)
    if name.endswith(("max", "min")):
        with pytest.raises(ValueError, match=f"{name} of no elements"):
            device.call(reduction(name), x, axis=0)
        return
    want = {"sum": 0, "mean": np.nan, "prod": 1, "any": False, "all": True, "logsumexp": -np.inf}
    np.testing.assert_array_equal(device.call(reduction(name), x, axis=0), [want[name]] * 3)


def test_a_body_over_operands_that_broadcast_with_names_and_out(device):
    @phi.ReduceKernel("mean", like="x")
    def huber(x, y, delta=1.0, scale=1):
        error = abs(x - y)
        return scale * (error * error / 2 if error < delta else delta * (error - delta / 2)), x

    x, y = sample((6, 1, 8)), sample((5, 8), "f8", 1)
    error = abs(x - y.astype("f4")).astype("f8")
    want = 3 * np.where(error < 1, error**2 / 2, error - 0.5).mean((0, 2))
    out = device.put((np.zeros(10, "f4")[::2], np.zeros(5, "f4")))
    got = huber(device.put(x), scale=3, y=device.put(y), axis=[0, -1], out=out)
    assert all(map(operator.is_, got, out))
    assert_close(phi.to_numpy(out[0]), want, 4)
    assert_close(phi.to_numpy(out[1]), [x.mean(dtype="f8")] * 5, 4, 1)


def test_half_types_and_integers_accumulate_wider(device):
    assert device.call(reduction("sum"), np.ones(512, BFLOAT16)) == 512
    wide = phi.ReduceKernel("sum", out_dtypes="f4")(lambda x: x * x)
    assert_same_bits(device.call(wide, np.full(8, 300, "f2")), np.array(720000, "f4"))
    squares = phi.ReduceKernel("sum")(lambda x: x * x + 300)
    assert_same_bits(device.call(squares, np.full(16, 200, "u1")), np.array(16 * 40300, "i8"))


def test_integers_are_compared_before_they_wrap(device):
    x, distance = np.uint8([116, 101]), lambda x, c: (x - c) ** 2
    assert device.call(phi.ReduceKernel("argmin")(distance), x, 100) == 1
    assert_same_bits(device.call(phi.ReduceKernel("min")(distance), x, 100), np.array(1, "u1"))
    assert device.call(phi.ReduceKernel("max", out_dtypes="u8")(same), np.array([-1, 5])) == 5
    highest = phi.ScanKernel("max")(lambda x: x - 100)
    assert device.call(highest, x.view("i1"), exclusive=True).tolist() == [-128, 16]


def test_mean_and_variance_in_one_pass(device):
    x = sample((device.size(99, 50_001), 3)) + 1000
    count, mean, squares = device.call(moments, x, axis=0)
    assert_same_bits(count, np.full(3, len(x)))
    assert_close(mean, x.mean(0, "f8"), 2)
    np.testing.assert_allclose(squares / len(x), x.var(0, "f8"), 1e-4)
    assert [each.tolist() for each in device.call(moments, x[:0], axis=0)] == [[0] * 3] * 3


def test_any_callable_combines_and_a_state_widens_to_its_result(device):
    assert device.call(phi.ReduceKernel(max, -math.inf)(same), np.int32([-5, -3, -9])) == -3
    assert device.call(phi.ReduceKernel(max, -math.inf)(same), np.int8([])) == -128
    bits = phi.ReduceKernel(operator.or_, 0, out_dtypes=float)(same)
    assert_same_bits(device.call(bits, np.array([1, 4, 5])), np.array(5.0))
    positives = phi.ReduceKernel(operator.add, 0)(lambda x: x > 0)
    assert_same_bits(device.call(positives, np.float32([1, -1, 2, 3])), np.array(3))


TABLE = np.arange(20_000) % 7


def _checked_sum(a, b):
    if a < 0 or b < 0:
        raise OverflowError("negative")
    return a + b + TABLE[0]


def test_errors_and_tables_of_both_functions(device):
    def body(k):
        if k == 13:
            raise ValueError("unlucky")
        return TABLE[k] if k >= 0 else k

    kernel = phi.ReduceKernel(_checked_sum, 0)(body)
    assert device.call(kernel, np.array([6, 19_999, 8])) == 7
    with pytest.raises(ValueError, match="unlucky"):
        device.call(kernel, np.array([6, 13, 8]))
    with pytest.raises(OverflowError, match="negative"):
        device.call(kernel, np.array([6, -1, 8]))


STEP = 1


def test_a_change_to_combine_is_noticed_and_a_kernel_pickles(monkeypatch):
    kernel, x = phi.ReduceKernel(lambda a, b: a + b + STEP, -1)(same), np.arange(4)
    with phi.backend("cpu"):
        assert kernel(x) == 9
        monkeypatch.setitem(globals(), "STEP", 2)
        assert kernel(x) == pickle.loads(pickle.dumps(kernel))(x) == 12


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "axis must be in", lambda x: reduction("sum")(x, axis=2)),
        (ValueError, "each axis once", lambda x: reduction("sum")(x, axis=(1, -1))),
        (TypeError, "axis must be an integer", lambda x: reduction("sum")(x, axis=1.0)),
        (TypeError, "keepdims must be", lambda x: reduction("sum")(x, keepdims=None)),
        (ValueError, "out must have shape", lambda x: reduction("sum")(x, axis=0, out=x[:, 0])),
        (ValueError, "one of sum, mean", lambda x: phi.ReduceKernel("total")),
        (TypeError, "body comes after", lambda x: phi.ReduceKernel(same)),
        (TypeError, "identity of its own", lambda x: phi.ReduceKernel("sum", 1)),
        (TypeError, "a number or a tuple", lambda x: phi.ReduceKernel(max, ((0, 1), 2))),
        (ValueError, "must be one number", lambda x: phi.ReduceKernel(max, (0, 0))(same)(x)),
        (ValueError, "must fit int64", lambda x: phi.ReduceKernel(max, 0.5)(same)(x)),
        (TypeError, "300 positions", lambda x: _narrow_argmax(np.ones(300))),
        (TypeError, r"no max of one(.|\n)*x.max", lambda x: _shifted(x)),
        (TypeError, "two values", lambda x: phi.ReduceKernel(same, 0)(same)(x)),
        (TypeError, "return one number", lambda x: phi.ReduceKernel(divmod, 0)(same)(x)),
        (TypeError, r"no zeros(.|\n)*np.zeros", lambda x: _allocating(x)),
    ],
)
def test_bad_input_is_refused(error, message, call):
    with pytest.raises(error, match=message):
        call(np.ones((2, 3), int))


_narrow_argmax = phi.ReduceKernel("argmax", out_dtypes="u1")(same)
_shifted = phi.ReduceKernel("sum")(lambda x: x - x.max())
_allocating = phi.ReduceKernel(lambda a, b: a + np.zeros(2)[0], 0)(same)


def test_check_allows_for_a_sum_that_cancels():
    x = sample((4, 100))
    x[:, -1] -= x.sum(1)
    report = phi.testing.check(reduction("sum"), x, axis=(1,))
    assert report["cpu"] == "passed"
    with pytest.raises(IndexError, match=r"TABLE\[20000\]"):
        phi.testing.check(
            phi.ReduceKernel("sum")(lambda i: TABLE[i * 10_000]), phi.lazy.index(shape=3)
        )
