"""A body means the same on every backend: docs/semantics.md, case by case and at random."""

import cmath
import collections
import importlib.util
import math
import random
import sys

import numba
import numpy as np
import pytest
import scipy.special

import numba_phi as phi
from numba_phi.compiler.compilers import cuda
from random_bodies import Batch
from support import (
    BFLOAT16,
    HAS_GPU,
    SCRIPTS,
    assert_close,
    assert_same_bits,
    capturing,
    fetch,
    run_python,
)

EK = phi.ElementwiseKernel
NAN, INF, LOW, HIGH = math.nan, math.inf, -(2**63), 2**63 - 1
KEYS = np.uint64([2**63 + 5, 2**64 - 1])


def defined(source, **scope):
    """Run source text that defines `body`, which pytest's rewriting of `assert` then misses."""
    scope |= {"np": np, "math": math}
    exec(compile(source, "<cell>", "exec"), scope)
    return scope["body"]


def assert_equal(got, want):
    for pair in zip(got, want, strict=True):
        np.testing.assert_array_equal(*pair)


@pytest.mark.parametrize("seed", [0, 4, 16])
def test_random_bodies_follow_the_documented_rules(device, seed):
    batch = Batch(seed, 4)
    assert batch.differences(device.backend) == [], batch.source


@pytest.mark.slow
def test_many_random_bodies():
    assert "0 failures" in run_python(None, str(SCRIPTS / "check_random_bodies.py"), "200")


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("numba_cuda"), reason="needs numba-cuda")
def test_random_bodies_compile_for_a_gpu():
    args = str(SCRIPTS / "check_random_bodies.py"), "100", "--backends", "ptx"
    assert "0 failures" in run_python(None, *args, NUMBA_ENABLE_CUDASIM=0)


# ---- Numbers ----


def test_uint64_stays_uint64_and_compares_exactly(device):
    def body(k, n):
        total = 0
        for _ in range(2):
            total += k
        return k % 10, k // 3, total, k if k & 2 else 1, max(k, -1), k > n, k == 2**63 + 4

    got = device.call(EK(body, out_dtypes=["u8"] * 5 + ["?"] * 2), KEYS, np.int64([HIGH, -1]))
    want = [body(*pair) for pair in zip(KEYS.tolist(), [HIGH, -1], strict=True)]
    assert [x.tolist() for x in got] == [
        [x % 2**64 for x in each] for each in zip(*want, strict=True)
    ]
    assert_same_bits(device.call(EK(lambda k: k % 10), KEYS), np.uint64([3, 5]))


def test_integer_edge_cases_are_numpys(device):
    a, b = np.int64([7, -7, LOW, -7, 1, -8, 5]), np.int64([0, 0, -1, 2, 64, 70, -1])
    kernel = EK(lambda a, b: (a // b, a % b, np.fmod(a, b), a << b, a >> b, a - 1 < a, a**40))
    with np.errstate(all="ignore"):
        assert_same_bits(device.call(kernel, a, b), kernel.__wrapped__(a, b))


def test_narrow_integers_widen_until_a_cast_wraps_them(device):
    @phi.ForRange
    def body(i, a, b, out):
        v = np.uint32(b[i]) << 24
        out[0], out[1] = a[i] - b[i], a[i] + b[i] - 300
        out[2], out[3] = np.uint32(v << 4), np.uint32(v) * np.uint32(v) >> 32

    out = device.put(np.zeros(4))
    body(1, *device.put((np.uint8([3]), np.uint8([255]))), out)
    assert fetch(out).tolist() == [-252, -42, 0xF0000000, 0xFF000000**2 >> 32]


def test_a_float_becomes_the_nearest_integer_that_fits_and_nan_becomes_zero(device):
    x = np.float32([INF, -INF, NAN, 1e30, -2.7, 300])
    kernel = EK(lambda x: (int(x), math.floor(x), np.uint8(x), x), out_dtypes=["i8"] * 3 + ["i1"])
    assert [each.tolist() for each in device.call(kernel, x)] == [
        [HIGH, LOW, 0, HIGH, -2, 300],
        [HIGH, LOW, 0, HIGH, -3, 300],
        [255, 0, 0, 255, 0, 255],
        [127, -128, 0, 127, -2, 127],
    ]


def test_division_by_zero_gives_inf_or_nan_in_that_element_alone(device):
    z = np.complex64([2, 0, 4, 1])
    for got, power in zip(device.call(EK(lambda z: (1 / z, z**-2)), z), (1, 2), strict=True):
        assert np.isfinite(got).tolist() == [True, False, True, True]
        assert_close(got[[0, 2, 3]], z[[0, 2, 3]] ** -power, 2)
    x = np.array([2.0, 0.0, 1e17])
    with np.errstate(all="ignore"):
        want = 1 / (x * x), 1 // x, 1 % x, x % 3
    assert_equal(device.call(EK(lambda x: (x**-2, 1 // x, 1 % x, x % 3)), x), want)


def test_max_and_min_are_pythons_and_numpys_keep_any_nan(device):
    x, y = np.float32([NAN, 1, 2]), np.float32([1, NAN, 3])
    kernel = EK(lambda x, y: (max(x, y), min(x, y), np.maximum(x, y), np.fmin(x, y)))
    want = [NAN, 1, 3], [NAN, 1, 2], [NAN, NAN, 3], [1, 1, 2]
    assert_equal(device.call(kernel, x, y), want)


def test_max_and_min_keep_the_sign_of_a_zero(device):
    kernel = EK(lambda x: (min(0.0, x), max(x, 0.0), np.where(x < 0, x, 0.0)))
    got = device.call(kernel, np.float32([-0.0]))
    assert np.signbit(got).tolist() == [[False], [True], [False]]


def test_a_python_integer_must_fit_an_integer_result(device):
    add, x = EK(lambda a, b: a + b), np.uint8([3])
    assert device.call(add, x, 252) == 255
    for array, number in (x, 1000), (x, -1), (KEYS, -1), (np.int64([1]), 2**63):
        with pytest.raises(OverflowError, match=f"{number} out of bounds for {array.dtype}"):
            device.call(add, array, number)
    assert device.call(EK(lambda a, b: (a / b, a < b)), x, 1000) == (0.003, True)


def test_float16_arrays_are_computed_in_float32(device):
    @phi.ForRange
    def body(i, x, out):
        out[i] = x[i] * x[i] / x[i] if x[i] else 1

    out = device.put(np.zeros(2, "f2"))
    body(2, device.put(np.float16([1000, 0])), out)
    assert fetch(out).tolist() == [1000, 1]


# ---- Errors ----


class Negative(ValueError):
    pass


def _checked(x):
    if x < 0:
        raise Negative("x is negative", 7)
    return x


def test_the_caller_gets_what_a_body_raises(device):
    kernel = EK(lambda x: 2 * _checked(x))
    with pytest.raises(Negative) as caught:
        device.call(kernel, np.array([1, -1, 2, 3]))
    assert caught.value.args == ("x is negative", 7)
    assert "raise Negative" in str(caught.traceback[-1].statement)
    assert device.call(kernel, np.arange(4)).tolist() == [0, 2, 4, 6]


def test_an_assertion_in_a_for_range(device):
    kernel = phi.ForRange(defined("def body(i, x):\n assert x[i] < 5, 'too big'\n x[i] += 5"))
    x = device.put(np.zeros(device.size(9, 100_000)))
    kernel(x.size, x)
    with pytest.raises(AssertionError, match=r"^too big$"):
        kernel(x.size, x)


@pytest.mark.parametrize(
    ("error", "message", "body"),
    [
        (ValueError, "negative integer powers", lambda k: 2**k),
        (IndexError, "tuple index", lambda k: (1, 2, 3)[4 * k]),
        (ValueError, "must not be zero", lambda k: len(range(0, 5, k + 1))),
        (ValueError, "multiple of 4", lambda k: phi.device.uniform(1, 2, k)),
    ],
)
def test_an_operation_may_raise(device, error, message, body):
    kernel = EK(body)
    assert device.call(kernel, np.array([0])) == body(0)
    with pytest.raises(error, match=message):
        device.call(kernel, np.array([0, -1]))


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_only_a_kernel_that_can_raise_waits_for_the_gpu():
    torch = pytest.importorskip("torch")
    k, coefficients = torch.arange(4, device="cuda"), (1, 2, 3)
    never = EK(lambda k: k**2 + coefficients[k % 3] + int(phi.device.uniform(1, k, 4 * k)))
    may = EK(_checked)
    never(k), may(k)
    with capturing() as graph:
        result = never(k)
        with pytest.raises(RuntimeError, match=r"cannot be captured.*can raise"):
            may(k)
    graph.replay()
    assert result.tolist() == [1, 3, 7, 10]


def _catches(x):
    try:
        return _checked(x)
    except Exception:
        return 0


def _formats(x):
    raise ValueError(f"got {x}")


def _recurs(x):
    return x if x < 1 else _recurs(x - 1)


@pytest.mark.parametrize(
    ("body", "reason", "source"),
    [
        (_catches, "no `try`", "except"),
        (_formats, "must be constants", "raise ValueError"),
        (_recurs, "recursion", "_recurs(x - 1)"),
        (lambda x: np.zeros(2)[0], "no zeros", "np.zeros"),
        (lambda x: [x, x][0], "no lists", "[x, x]"),
        (lambda x: random.random(), "no random", "random.random"),
        (lambda x: np.exp(KEYS)[0], "no exp", "np.exp"),
        (lambda x: KEYS.cumsum()[0], "no cumsum", "KEYS.cumsum"),
        (lambda x: phi.device.polygamma(1, x), "not SciPy's", "polygamma(1, x)"),
    ],
)
def test_every_backend_refuses_what_one_cannot_do(device, body, reason, source):
    with pytest.raises(TypeError, match=f"cannot be compiled: .*{reason}") as caught:
        device.call(EK(body), np.ones(1))
    assert source in str(caught.value).split("\n")[-1]


# ---- Calls ----

UNARY = """exp exp2 expm1 log log2 log10 log1p sqrt cbrt sin cos tan arcsin arccos arctan sinh cosh
tanh arcsinh arctanh fabs abs floor ceil trunc rint round sign square reciprocal negative degrees
radians isnan isinf isfinite isposinf signbit sinc nan_to_num logical_not real imag conj angle"""
BINARY = """add subtract multiply divide floor_divide mod fmod power float_power maximum minimum
fmax fmin arctan2 hypot copysign nextafter heaviside logaddexp logaddexp2 less equal isclose
logical_xor"""


def test_numpys_scalar_functions(device):
    calls = [f"np.{name}(x)" for name in UNARY.split()]
    others = [f"np.{name}(x, y)" for name in BINARY.split()]
    others += ["np.where(x > y, x, 0.5)", "np.clip(x, a_min=-0.5, a_max=y)", "np.round(x, 1)"]
    others += ["np.clip(x, None, y)", "np.ldexp(x, 3)", "np.modf(x)[0]", "np.frexp(x)[0]"]
    x, y = np.meshgrid([-2.5, -0.75, 0, 0.375, 3, INF, NAN], [-1.5, 0, 0.375, 2, -INF, NAN])
    for listed in calls, others:
        body = defined(f"def body(x, y): return {', '.join(listed)}")
        with np.errstate(all="ignore"):
            want = body(x, y)
        for call, got, expected in zip(listed, device.call(EK(body), x, y), want, strict=True):
            np.testing.assert_allclose(got, expected, 2e-15, 1e-16, err_msg=call)


def test_math_and_cmath(device):
    def real(x, n):
        whole = (
            math.gcd(n, 12),
            math.lcm(n, 4),
            round(x),
            math.trunc(x),
            sum((n, n, 1)),
            n in (6, 7),
        )
        special = math.erf(x), math.gamma(x), math.lgamma(x), math.remainder(x, 2), math.log(n, 3)
        return whole + special + (math.fmod(x, 2), math.isclose(x, 2.5), round(x / 3, 2))

    def imaginary(z, n):
        circular = cmath.sin(z), cmath.tanh(z), cmath.acos(z), cmath.asinh(z), cmath.atan(z)
        powers = cmath.exp(z), cmath.log(z, 2), cmath.sqrt(z), z**0.5, 2**z, z**n, z / (z + n)
        return circular + powers + (cmath.rect(*cmath.polar(z)), abs(z), z.conjugate())

    for body, xs in (real, [2.5, -3.5]), (imaginary, [1 + 2j, -0.5 - 0.25j]):
        got = device.call(EK(body), np.array(xs), np.array([6, 9]))
        np.testing.assert_allclose(np.transpose(got), list(map(body, xs, [6, 9])), 1e-14)


@cuda.jit(device=True)
def _last_digit(k):
    return k % 10


@numba.njit
def _first_digits(k, base=10):
    return k // base


@numba.njit("uint8(uint64)")
def _declared(k):
    return k + 1


_wrapping = EK(lambda k: k + 2, out_dtypes="u1")


def _twice(function, k):
    return function(function(k))


def test_helpers_of_every_kind_follow_the_same_rules(device):
    kernel = EK(lambda k: (_last_digit(k), _twice(_first_digits, k), _declared(k), _wrapping(k)))
    assert_equal(device.call(kernel, KEYS), ([3, 5], KEYS // 100, [6, 0], [7, 1]))


def test_a_body_may_call_digamma_and_polygamma(device):
    x = np.array([0.5, 7.0])
    got = device.call(EK(lambda x: phi.digamma(x) + phi.polygamma(x, n=1)), x)
    assert_close(got, scipy.special.digamma(x) + scipy.special.polygamma(1, x), 16)


# ---- Constants ----

TABLE, HALVES = np.sqrt(np.arange(20_000.0)), np.arange(40_000).reshape(200, 200).astype(BFLOAT16).T
Tables = collections.namedtuple("Tables", "small large")
BOTH = Tables(np.arange(3), TABLE)


def _look_up(k, table=TABLE):
    return table[k]


def test_look_up_tables_of_any_size(device):
    kernel = EK(
        lambda k: (TABLE[k], _look_up(k), BOTH.large[k] + BOTH.small[2], HALVES[k % 200, 7])
    )
    k = np.array([0, 19_999, -3, 1234])
    want = TABLE[k], TABLE[k], TABLE[k] + 2, HALVES[k % 200, 7].astype("f8")
    assert_same_bits(device.call(kernel, k), want)


# ---- The simulator ----


@pytest.mark.skipif(HAS_GPU, reason="needs the simulator")
def test_print_and_breakpoints_work_in_the_simulator(capsys, monkeypatch):
    @EK
    def body(x):
        y = x * 2
        print("y is", y)
        breakpoint()
        return y

    def stop():
        frame = sys._getframe(1)
        stops.append((frame.f_code.co_filename, frame.f_lineno, frame.f_locals["y"]))

    stops = []
    monkeypatch.setattr(sys, "breakpointhook", stop)
    with phi.backend("cuda"):
        assert body(np.float32([1.5])) == 3
    assert set(stops) == {(__file__, body.__wrapped__.__code__.co_firstlineno + 4, 3)}
    assert "y is 3.0\n" in capsys.readouterr().out
