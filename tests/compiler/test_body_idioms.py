"""Things that people write in a body, each of which once lost its meaning on some backend."""

import builtins
import enum
import functools
import importlib.util
import math

import numba
import numpy as np
import pytest

import numba_phi as phi
from numba_phi.compiler.compilers import cuda
from support import fetch

EK = phi.ElementwiseKernel
KEYS = np.uint64([2**63 + 5, 2**64 - 1])
XS, YS, MIXED = np.array([0.0, 1, 3]), np.array([10.0, 20, 0]), (1, 0.5, 0.25)


class Mode(enum.IntEnum):
    DOUBLE = 2


def _apply(function, value):
    return function(value)


def _horner(x, coefficients):
    total = 0.0
    for each in coefficients:
        total = total * x + each
    return total


def test_int_of_a_small_uint64_is_signed(device):
    def body(h):
        bucket = h % 1000
        return (
            int(bucket) - 500,
            2 * int(h & 1) - 1,
            int(h >> 8) - 1,
            -1 if h else int(h // 2),
        )

    keys = np.uint64([0, 2**63 + 2**12])
    got = device.call(EK(body, out_dtypes=["f8"] * 4), keys)
    assert np.transpose(got).tolist() == [list(map(float, body(h))) for h in keys.tolist()]


def test_small_idioms(device):
    def body(k, x):
        members = k in {0, 3}, np.add(x > 0, x > 0), (k, 1) == (2**62, 1), (x, 1) < (x, 2)
        tuples = _horner(x, MIXED), MIXED[k % 3], _horner(x, reversed(MIXED))
        return (*members, *tuples, XS[k % 2 - 1], Mode.DOUBLE.value, np.interp(x, XS, YS))

    k, x = np.uint64([0, 2**62 + 1]), np.array([2.5, -1])
    got = device.call(EK(body), k, x)
    assert np.transpose(got).tolist() == [
        list(body(*pair)) for pair in zip(k.tolist(), x, strict=True)
    ]


def test_reductions_of_a_row(device):
    @phi.ForRange
    def reduce(i, m, out):
        out[i, 0], out[i, 1], out[i, 2] = m[i].max(), np.min(m[i]), m[i].sum()

    m, out = np.float32([[1e8] + [1] * 99, [1, np.nan] * 50]), device.put(np.zeros((2, 3)))
    reduce(2, device.put(m), out)
    np.testing.assert_array_equal(fetch(out), [[1e8, 1, 1e8], [np.nan] * 3])


def test_an_inner_function_that_is_passed_on_follows_the_rules(device):
    def body(k):
        base = 10

        def digit(v, offset=0):
            if v == 7:
                raise KeyError("seven")
            return v % base + offset

        return _apply(digit, k), _apply(lambda v: v % 10, k)

    assert np.array(device.call(EK(body), KEYS)).tolist() == [[3, 5]] * 2
    with pytest.raises(KeyError, match="seven"):
        device.call(EK(body), np.uint64([7]))


def test_a_wrapper_is_not_mistaken_for_what_it_wraps(device):
    def doubled(function):
        return functools.wraps(function)(lambda x: 2 * function(x))

    jitted, kernel = doubled(numba.njit(lambda x: x + 1)), doubled(EK(lambda x: x + 2))
    assert device.call(EK(lambda x: (jitted(x), kernel(x))), np.ones(1)) == (4, 6)
    assert device.call(EK(jitted), np.ones(1)) == 4


def test_declared_signatures_convert_on_every_backend(device):
    declared = cuda.jit("int32(int32)", device=True)(lambda k: k + 1)
    compiled = numba.cfunc("int8(int64)")(lambda k: k + 129)
    got = device.call(EK(lambda k: (declared(k), compiled(k))), np.array([2**31 - 1]))
    assert got == (-(2**31), -128)


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("numba_cuda"), reason="needs numba-cuda")
def test_check_compiles_a_helper_that_the_simulator_wrapped():
    helper = cuda.jit("int32(int32)", device=True)(lambda k: k + 1)
    assert set(phi.testing.check(EK(lambda k: helper(k)), np.arange(2)).values()) == {"passed"}


def _positive(v):
    if v > 0:
        return v


def _adds_to_none(i, m):
    m[i, 0] = _positive(m[i, 0]) + 1


def _unpacks(i, m):
    a, b = m[i]
    m[i, 0] = a + b


@pytest.mark.parametrize(
    ("error", "body"),
    [
        (TypeError, _adds_to_none),
        (ValueError, _unpacks),
        (ValueError, lambda i, m: m.fill(m[i, :i].argmax())),
        (ValueError, lambda i, m: m.fill(m[i, :i].max())),
        (ValueError, lambda i, m: m.fill(m.reshape(2, -1)[0, 0])),
        (ValueError, lambda i, m: m.fill(m[0, ::i][0])),
    ],
)
def test_numbas_own_errors_reach_the_caller(device, error, body):
    with pytest.raises(error) as caught:
        phi.ForRange(body)(1, device.put(np.zeros((1, 3))))
    assert str(caught.traceback[-1].path).endswith(("idioms.py", "array_functions.py"))


def _counts_down(n):
    j, total = n - 1, 0
    while j >= 0:
        j, total = j - 1, total + 1
    return total


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (_counts_down, "never negative"),
        (lambda k: _apply(lambda v: v + k, k), "only constants"),
        (lambda k: _apply(math, k), "takes a module"),
    ],
)
def test_refusals(device, body, reason):
    with pytest.raises(TypeError, match=reason):
        device.call(EK(body), np.uint64([2]))


def test_unusual_places_for_a_constant_are_never_stale(monkeypatch):
    records, cells = np.zeros(1, [("a", "f8")]), {"math": math, "nan": math.nan}
    cells["record"] = records[0]
    exec("def body(x): return SCALE + math.own + record['a'] + math.copysign(x, nan)", cells)
    monkeypatch.setattr(builtins, "SCALE", 0, raising=False)
    monkeypatch.setattr(math, "own", 0, raising=False)
    kernel, results = EK(cells["body"]), []
    for place, name, value in (
        (vars(builtins), "SCALE", 10),
        (vars(math), "own", 100),
        (records, "a", 1000),
        (cells, "nan", -math.nan),
        (vars(builtins), "SCALE", 20),
    ):
        place[name] = value
        with phi.backend("cpu"):
            results.append(kernel(1.0))
    assert results == [11, 111, 1111, 1109, 1119]


def test_a_kernel_that_uses_an_extension_of_numba_stays_off_the_disk(monkeypatch, tmp_path):
    numba.extending.overload_method(numba.types.Float, "tripled")(lambda x: lambda x: 3 * x)
    monkeypatch.setenv("NUMBA_PHI_CACHE_DIR", str(tmp_path))
    with phi.backend("cpu"):
        assert EK(lambda x: x.tripled())(2.0) == 6
    assert not list(tmp_path.iterdir())


def test_the_inputs_of_a_ufunc_are_not_written(device):
    x, out = np.broadcast_to(np.zeros(1), 2), np.ones(2)
    phi.ForRange(lambda i, x, out: (np.hypot(x, x, out), None)[1])(1, x, out)
    assert out.tolist() == [0, 0]


def _increments(i, a, b):
    a[i] = b[i] + 1


def test_check_sees_races_through_views_and_fill():
    z = np.zeros(4)
    with pytest.raises(AssertionError, match=r"(?s)writes a\[0\].*reads b\[1\]"):
        phi.testing.check(phi.ForRange(_increments), 3, z[1:], z[:-1])
    with pytest.raises(AssertionError, match=r"writes out\[\.\.\.\]"):
        phi.testing.check(phi.ForRange(lambda i, out: out.fill(i)), 2, z)
    table = np.zeros(9000)
    with pytest.raises(IndexError, match=r"table\[9000\]"):
        phi.testing.check(EK(lambda k: table[k]), np.array([9000]))


def test_a_conversion_to_the_type_of_a_number_has_a_gradient(device):
    kernel = EK(numba.njit(lambda x: type(x)(0.5) * x * type(x)(x * 2.0)))
    x = device.put(np.float32([3]))
    assert fetch(kernel(x))[0] == 9
    assert fetch(kernel.grad(x, out_grad=1.0)[0])[0] == 6


def test_a_pointer_to_the_hosts_code_is_refused_everywhere(device):
    halve = numba.cfunc("float64(float64)")(lambda v: v / 2)

    class Pointer(numba.types.WrapperAddressProtocol):
        def __wrapper_address__(self):
            return halve.address

        def signature(self):
            return numba.float64(numba.float64)

    pointer = Pointer()
    with pytest.raises(TypeError, match="cannot be compiled"):
        device.call(EK(lambda x: pointer(x)), np.ones(1))
