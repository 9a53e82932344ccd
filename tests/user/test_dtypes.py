"""The dtypes of arguments and results, and numbers that must not wrap or round on the way."""

import importlib.util
import itertools
import math
import tracemalloc

import numpy as np
import pytest

import numba_phi as phi
from frameworks import FRAMEWORKS
from support import BFLOAT16, HAS_GPU, assert_same_bits

E, R, S = phi.ElementwiseKernel, phi.ReduceKernel, phi.ScanKernel
product = E(lambda x, y: x * y)


@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_python_floats_stay_doubles_until_they_meet_an_array(device, dtype):
    x = np.ones(2, dtype)
    cases = [
        (lambda x, t0, t1: x * (t1 - t0), (1.7e9, 1.7e9 + 30)),
        (lambda x, decay: (1 - decay) * 1000 * x, (0.999999,)),
        (lambda x, a, b: x * (a < b), (1.0, 1.0 + 1e-12)),
        (lambda x, big: x * math.log(big), (1e300,)),
        (lambda x, n: x * (n / 3 - 11184811), (2**25 + 3,)),
    ]
    for body, args in cases:
        assert_same_bits(device.call(E(body), x, *args), body(x, *args))


@pytest.mark.usefixtures("device")
def test_an_integer_result_has_the_dtype_of_its_sources():
    image, table = np.full(300, 200, "u1"), np.arange(256) * 1000
    at = phi.lazy.index()
    cases = [
        (E(lambda v: v // 2 + 1)(image), "u1", 101),
        (E(lambda v: min(v + 100, 255))(image), "u1", 255),
        (E(lambda v: v if v > 250 else 0)(image), "u1", 0),
        (E(lambda v: v if v > 250 else -1)(image), "i8", -1),
        (E(lambda v, i: i if v else -1)(image, at), "i8", 299),
        (E(lambda v: round(v * 1.5))(image), "i8", 300),
        (E(lambda v: table[v])(image), "i8", 200_000),
        (E(lambda v: 1000 * (v > 0))(image), "i8", 1000),
        (R(lambda p, q: p + q, 0)(lambda v: 1)(image), "i8", 300),
        (S(lambda p, q: p + q, 0)(lambda v: int(v > 0))(image), "i8", 300),
        (R(max, 0)(lambda v: v)(image), "u1", 200),
        (R("sum")(lambda a, b: a - b)(image, image + 1), "i8", -300),
        (R("prod")(lambda a: a - 201)(image[:3]), "i8", -1),
        (R("sum")(lambda h: h)(np.uint64([2**63, 5])), "u8", 2**63 + 5),
    ]
    got = [(y.dtype, int(np.ravel(y)[-1])) for y, _, _ in cases]
    assert got == [(np.dtype(dtype), value) for _, dtype, value in cases]


def test_int_of_a_uint64_is_signed_however_it_was_computed(device):
    def digit(h):
        return h % 10

    h = np.uint64([7, 2**63 + 9])
    for body in (lambda h: int(h % 10) - 500), (lambda h: int(digit(h)) - 500):
        assert_same_bits(device.call(E(body), h), np.int64([-493, -493]))
    assert_same_bits(device.call(E(lambda h, n: int(h % n) - 5), h, 3), np.int64([-4, -3]))
    with pytest.raises(OverflowError):
        device.call(E(lambda h: int(h)), h)


@pytest.mark.skipif(not importlib.util.find_spec("numba_cuda"), reason="needs numba-cuda")
def test_an_error_that_cannot_happen_makes_no_wait():
    table = np.arange(256)
    bodies = [
        (lambda h, n: int(h % 1000) + int(h >> 1) + int(h % n), np.uint64([1]), 3),
        (lambda v, n: table[v], np.uint8([1]), 3),
        (
            lambda k, n: table[k & 255] + table[k % 256] + table[k % 99],
            np.int32([1]),
            3,
        ),
        (lambda k, n: table[min(max(k, 0), 255)], np.int32([1]), 3),
    ]
    for body, *args in bodies:
        assert "atom" not in E(body).ptx(*args)


@pytest.mark.parametrize("rounding", [round, math.floor, math.ceil, math.trunc])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_rounded_float_keeps_what_no_integer_holds(device, rounding, dtype):
    x = np.array([np.nan, np.inf, -np.inf, 2.0**100, 1.25], dtype)
    want = np.array([*x[:4], rounding(2.5) / 2], dtype)

    def through_branches(x):
        n = rounding(x * 2) + 1 if x != 7 else 0
        return (n - 1) / 2

    assert_same_bits(
        device.call(E(lambda x, step: step * rounding(x / step)), x, 0.5)[1:], want[1:]
    )
    for kernel in E(through_branches), E(lambda x: rounding(x * 2), out_dtypes=dtype):
        got = device.call(kernel, x)
        np.testing.assert_array_equal(got[:3], want[:3])
        assert got[3] >= 2.0**100
    assert np.isnan(device.call(R("mean")(lambda x: rounding(x)), x))
    assert_same_bits(device.call(E(lambda x: rounding(x)), x[4:]), np.int64([rounding(1.25)]))


@pytest.mark.parametrize("dtype", [np.dtype("f2"), BFLOAT16])
def test_a_for_range_rounds_each_store_of_a_half_type(device, dtype):
    @phi.ForRange
    def split(i, x, high, low):
        high[i] = x[i]
        low[i] = x[i] - high[i]

    x = np.float32([1.0003, 3.14159])
    high, low = device.put([np.zeros(2, dtype), np.zeros(4, dtype)[::2]])
    split(2, device.put(x), high, low)
    assert_same_bits(phi.to_numpy(high), x.astype(dtype))
    assert_same_bits(phi.to_numpy(low), (x - x.astype(dtype).astype("f4")).astype(dtype))


def test_a_for_range_makes_no_copy_of_a_half_array():
    @phi.ForRange
    def bump(i, table):
        table[i] += 1

    with phi.backend("cpu"):
        bump(8, table := np.zeros(1 << 22, "f2"))
        tracemalloc.start()
        bump(8, table)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < table.nbytes / 10
    assert table[:9].tolist() == [2] * 8 + [0]


def test_none_stands_for_an_argument_that_is_left_out(device):
    affine = E(lambda x, a=None, b=None: x * (1 if a is None else a) + (0 if b is None else b))
    x = np.float32([1, 2])
    assert_same_bits(device.call(affine, x, None, x), 2 * x)
    assert_same_bits(device.call(affine, x, a=x, b=None), x * x)
    assert [y is None for y in affine.grad(x, None, x, out_grad=x)] == [False, True, False]


def test_one_out_dtype_serves_every_result(device):
    results = device.call(E(lambda x: (x, x > 1), out_dtypes="f2"), np.float32([1, 2]))
    assert_same_bits(results, (np.float16([1, 2]), np.float16([0, 1])))


def test_a_parameter_that_is_named_like_an_option_takes_no_keyword():
    x = np.ones(2)
    shifted, scanned = E(lambda x, out=0.0: x + out), S("sum")(lambda x, reverse=True: x * reverse)
    assert shifted(x, x).tolist() == [2, 2]
    assert scanned(x, 2.0, reverse=True).tolist() == [4, 2]
    for call in (lambda: shifted(x, out=x)), (lambda: scanned(x, reverse=False)):
        with pytest.raises(TypeError, match="both a parameter and an option"):
            call()
    assert x.tolist() == [1, 1]


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_a_list_of_tensors_is_refused(name):
    x = FRAMEWORKS[name]().put(np.float32([1]))
    with pytest.raises(TypeError, match="foreach"):
        product([x, x], 2.0)


def test_pytorchs_tensors_are_promoted_as_pytorch_does():
    torch = pytest.importorskip("torch")
    names = "uint8", "int64", "float16", "float32", "float64"
    tensors = [torch.ones(shape, dtype=getattr(torch, x)) for x in names for shape in ((), (2,))]
    for x, y in itertools.product(tensors[1::2], [*tensors, 2, 0.5]):
        assert (x.dtype, y, product(x, y).dtype) == (x.dtype, y, (x * y).dtype)
    ratio = E(lambda x, y: x / y)
    assert ratio(tensors[3], tensors[3]).dtype == torch.float32
    batched = torch.vmap(product)(torch.ones(3, 2, dtype=torch.half), torch.ones(3))
    assert batched.dtype == torch.half


def test_jaxs_arrays_are_promoted_as_jax_does():
    jax = pytest.importorskip("jax")
    jnp = jax.numpy
    arrays = [jnp.ones(2, x) for x in ("int32", "bfloat16", "float16", "float32")]
    for x, y in itertools.product(arrays, [arrays[0], jnp.float32(2), jnp.sqrt(4.0), 0.5]):
        assert product(x, y).dtype == jax.jit(product)(x, y).dtype == (x * y).dtype


def test_paddles_integers_do_not_widen_a_float():
    xp = FRAMEWORKS["paddle"]().xp
    x = xp.ones([2], "float32")
    for y in xp.ones([2], "int64"), xp.ones([], "float64"):
        assert product(x, y).dtype == xp.float32


def test_numpys_arrays_are_promoted_as_numpy_does():
    x = np.ones(2, "f4")
    for y in np.int64([0, 1]), np.array(2.0), np.float64(2):
        assert product(x, y).dtype == np.float64


@pytest.mark.parametrize("name", ["torch", "paddle"])
def test_out_dtypes_takes_a_frameworks_dtype(name):
    framework = FRAMEWORKS[name]()
    for dtype in framework.xp.bfloat16, framework.xp.float64:
        assert E(lambda x: x, out_dtypes=dtype)(framework.put(np.float32([1]))).dtype == dtype


def test_a_reduction_under_autocast_gives_float32():
    torch = pytest.importorskip("torch")
    where, loss = "cuda" if HAS_GPU else "cpu", R("sum")(lambda x, y: (x - y) ** 2)
    x = torch.ones(100_000, dtype=torch.float16, device=where, requires_grad=True)
    with phi.backend("cuda" if HAS_GPU else "cpu"):
        for call in loss, torch.compile(lambda *xs: loss(*xs), backend="aot_eager", fullgraph=True):
            with torch.autocast(where, torch.float16):
                total = call(x, 0.0)
            assert (total.dtype, total.item()) == (torch.float32, 100_000)
            assert torch.autograd.grad(total, x)[0].unique().tolist() == [2]
            assert call(x.detach()[:4], 0.0).dtype == torch.float16


def test_a_result_whose_gradient_is_given_is_a_float(device):
    x, straight = np.float32([0.3, 1.7]), lambda x, g: g
    for body in (lambda x: round(x)), (lambda x: x > 1), (lambda x: 1 if x > 1 else 0):
        kernel = E(body, grad=straight)
        assert_same_bits(device.call(kernel, x), np.float32(list(map(body, x))))
        assert_same_bits(device.call(kernel.grad, x, out_grad=x), (x,))
        tripled = (lambda inner: E(lambda x: 3 * inner(x)))(kernel)
        assert_same_bits(device.call(tripled.grad, x, out_grad=x), (3 * x,))
    pair = E(lambda x: (x * 2, int(x)), grad=lambda x, g: 2 * g[0])
    assert [y.dtype for y in device.call(pair, x)] == [np.float32, np.int64]
    with pytest.raises(TypeError, match="give that result a float dtype"):
        device.call(E(lambda x: round(x), grad=straight, out_dtypes="i1"), x)


def test_a_stated_width_is_not_narrowed_again(device):
    starts, byte, word = np.array([0, 3_000_000_000]), np.uint8([200]), np.int32([100_000])
    for body, x in [
        (lambda a: np.int64(a) * a, word),
        (lambda a: np.int32(a) << 16 | a, byte),
        (lambda a: a + np.int64(1000), byte),
        (lambda a: starts[a & 1 ^ 1] + a, word),
    ]:
        assert_same_bits(device.call(E(body), x), np.int64(body(x)))
    assert_same_bits(
        device.call(E(lambda a: np.uint8(np.int32(a) * a >> 8)), byte), np.uint8([156])
    )
