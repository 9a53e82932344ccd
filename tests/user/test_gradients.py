"""The derivatives of users' kernels, through `kernel.grad`."""

import cmath
import math
import operator
import pickle
from typing import NamedTuple

import numba
import numpy as np
import pytest
import scipy.special
from hypothesis import given, settings
from hypothesis import strategies as st

import numba_phi as phi
from numba_phi.compiler.body import calls
from numba_phi.compiler.compilers import cuda
from numba_phi.compiler.rules import chain_rule, rules, scalars
from smooth_bodies import SmoothBody
from support import BFLOAT16, fetch, sample

E = phi.ElementwiseKernel
X = np.array([-1.5, 0.0, 0.75, 2.0])


def grad(device, kernel, *args, out_grad=1.0, **options):
    found = kernel.grad(*device.put(args), out_grad=device.put(out_grad), **options)
    return [None if x is None else fetch(x) for x in found]


@pytest.mark.parametrize("seed", range(8))
def test_random_bodies_have_the_oracles_first_and_second_derivatives(device, seed):
    pytest.importorskip("torch")
    assert not SmoothBody(seed).differences(device.backend)


def _calls_on_floats():
    """Yield each function that has a rule, with each list of arguments that gives it a float."""
    real, other, z = np.float64(0.6), np.float64(0.25), np.complex128(0.6 + 0.3j)
    choices = [real], [real + 1], [z], [real, other], [z, z / 2], [real, np.int64(3)]
    for function, rule in rules.RULES.items():
        in_a_tuple = [[(real, other)]] * (function in (max, min, sum))
        for args in *choices, [real, other, real + 1], *in_a_tuple:
            try:
                with scalars.rehearsing([]):
                    rule.function(*args)
            except (TypeError, AttributeError):
                continue
            yield function, rule.function, args


def test_each_function_has_the_derivative_of_its_own_rule():
    """This runs the rules alone, as the simulator does. Conversions to half types are steps."""
    checked = set()
    for function, plain, args in _calls_on_floats():
        flat = list(args[0]) if isinstance(args[0], tuple) else args
        if function in (reversed, np.float16, BFLOAT16.type):
            continue
        for k, direction in enumerate(1 + 2j if x.dtype.kind == "c" else 1.0 for x in flat):
            if flat[k].dtype.kind == "i":
                continue

            def at(x, call, k=k, flat=flat, args=args):
                moved = (*flat[:k], x, *flat[k + 1 :])
                result = call(*([moved] if isinstance(args[0], tuple) else moved))
                return result if isinstance(result, tuple) else (result,)

            with np.errstate(all="ignore"):
                dual = calls.Dual(1, flat[k], {0: flat[k].dtype.type(direction)})
                got = at(dual, lambda *xs, f=function, p=plain: chain_rule.differentiated(f, p, xs))
                ends = zip(
                    *(at(flat[k] + h * direction, plain) for h in (1e-6, -1e-6)), strict=True
                )
            for y, (above, below) in zip(got, ends, strict=True):
                if y.dtype.kind in "fc" and np.isfinite(above):
                    tangent = getattr(y, "tangents", {0: 0})[0]
                    tangent = getattr(tangent, "value", tangent)
                    want = (above - below) / 2e-6
                    assert tangent == pytest.approx(want, 1e-6, 1e-8), (function, args, k)
                    checked.add(function)
    assert checked > {math.lgamma, cmath.polar, np.clip, divmod, operator.ipow, np.frexp, sum}


def test_lgamma_leads_to_polygamma(device):
    x = np.array([-2.5, 0.01, 3.0, 400.0])
    [got] = grad(device, E(lambda x: math.lgamma(x) + phi.polygamma(x, 2)), x)
    want = scipy.special.digamma(x) + scipy.special.polygamma(3, x)
    np.testing.assert_allclose(got, want, 1e-13)


@numba.njit("float32(float32)")
def declared(x):
    return x * x


@cuda.jit(device=True)
def on_device(x, scale=3):
    return scale * x, x > 0


class Pair(NamedTuple):
    a: float
    b: float


def over_tuples(x):
    total, pair = 0.0, Pair(x, 2.0) if x > 0 else Pair(1.0, x * x)
    for k, (a, b) in enumerate(zip((x, x * x), (1.0, 2.0))):  # noqa: B905
        total += (k + 1) * a * b
    for a, b in (x, 1.0), (2.0, x):
        total += a * b
    for a in reversed((x, x * x)):
        total += a
    return total + pair.a * pair.b


TABLE = np.array([0.0, 1.0, 4.0])
HALF_SQUARE = E(lambda x: x * x, out_dtypes="float16")
IDIOMS = {
    "a guarded root": (lambda x: math.sqrt(x) if x > 0 else 0.0, [0, 0, 0.5 / 0.75**0.5, 8**-0.5]),
    "a root in np.where": (lambda x: np.where(x > 1, np.sqrt(x), x), [1, 1, 1, 8**-0.5]),
    "a root of a maximum": (lambda x: max(0.5, x) ** 0.5, [0, 0, 0.5 / 0.75**0.5, 8**-0.5]),
    "a stable softplus": (
        lambda x: max(x, 0) + math.log1p(math.exp(-abs(x))),
        1 / (1 + np.exp(-X)),
    ),
    "ties of three": (lambda x: max(x, 0, 2 * x) + min((x, 1.5, 1.0)), [1, 2, 3, 2]),
    "an overflow in a sigmoid": (lambda x: 1 / (1 + math.exp(1e4 * (x - 1))), [0, 0, 0, 0]),
    "a power of zero": (lambda x: x**0 + x**1 + x**2.0, 1 + 2 * X),
    "ties": (lambda x: np.maximum(x, 0) + 2 * max(x, 0) + 4 * abs(x), [-4, 1.5, 7, 7]),
    "truth and casts": (
        lambda x: np.float32(x) * int(x) if x and not (x - 2) else float(x),
        [1, 1, 1, 2],
    ),
    "jitted helpers": (lambda x: declared(x) + on_device(x)[0], 2 * X + 3),
    "a table": (lambda x: np.interp(x, TABLE, TABLE) + TABLE[int(x > 1) + 1] * x, [1, 1, 2, 5]),
    "a search": (lambda x: np.searchsorted(TABLE, x) * x * isinstance(x, float), [0, 0, 1, 2]),
    "tuples of unlike duals": (over_tuples, 5 + 10 * X + np.where(X > 0, 2, 2 * X)),
    "another kernel": (lambda x: HALF_SQUARE(x), 2 * X),
    "a sample": (lambda x: phi.device.poisson_quantile(0.5, abs(x) + 3) * x, [4, 3, 4, 5]),
}


@pytest.mark.parametrize("name", IDIOMS)
def test_idiom(device, name):
    body, want = IDIOMS[name]
    np.testing.assert_allclose(grad(device, E(body), X)[0], want, 1e-14)


def test_only_float_arrays_get_gradients_in_their_own_shapes_and_dtypes(device):
    @E(like="x")
    def body(x, scale, n, u, skipped=2.0, bias=0.0):
        return x * scale * n * u * skipped + bias * x

    x, n, bias = sample((3, 4), "f2"), np.arange(4), sample((3, 1), "f8")
    u = phi.lazy.uniform(generator=phi.Generator(1))
    noise = E(lambda x, u: u)(np.float32(x), u)
    got = grad(device, body, x, 0.5, n, u, bias=device.put(bias))
    assert [None if each is None else each.dtype for each in got] == ["f2", *[None] * 4, "f8"]
    np.testing.assert_allclose(got[0], n * noise + bias, 1e-3)
    np.testing.assert_allclose(got[5], x.sum(1, "f8", keepdims=True), 1e-6)


PRODUCT = E(lambda a, b, c: a * b * c)


@settings(max_examples=12)
@given(st.lists(st.sampled_from([0, 1, 2, 3, 4, 8, 9]), max_size=3), st.integers(0, 2**16))
def test_any_broadcast_is_summed(device, shape, seed):
    rng = np.random.default_rng(seed)
    shapes = [[n if rng.random() < 0.6 else 1 for n in shape][rng.integers(2) :] for _ in range(3)]
    xs = [sample(each[::-1], "f8", k).T for k, each in enumerate(shapes)]
    out_grad = sample(np.broadcast_shapes(*shapes), "f8", 4)
    for k, got in enumerate(grad(device, PRODUCT, *xs, out_grad=out_grad)):
        want = out_grad * math.prod(xs[:k] + xs[k + 1 :])
        want = want.sum(tuple(range(want.ndim - got.ndim)))
        want = want.sum(tuple(a for a, n in enumerate(xs[k].shape) if n == 1), keepdims=True)
        np.testing.assert_allclose(got, want, 1e-12, 1e-13, strict=True)


@pytest.mark.parametrize("shape", [(3, 5, 1031), (1029, 8, 4), (70, 3, 256)])
def test_a_whole_gradient_is_written_while_another_is_summed(device, shape):
    shape = device.size(tuple(min(n, 20 + n % 4) for n in shape), shape)
    x, out_grad = sample(shape, "f4"), sample(shape, "f4", 1)
    for a in sample((shape[1], 1), "f4", 2), sample(shape[2], "f4", 2):
        for_x, for_a, _ = grad(device, PRODUCT, x, a, 1.0, out_grad=out_grad)
        np.testing.assert_array_equal(for_x, out_grad * a)
        want = np.sum(np.float64(out_grad) * x, (0, 2) if a.ndim > 1 else (0, 1))
        np.testing.assert_allclose(for_a.ravel(), want, 0, 1e-4)


FOLDS = {
    "max": ([[1, 3, 3], [np.nan, 1, 2]], [[0, 0.5, 0.5], [1, 0, 0]]),
    "prod": ([[2, 0, 3], [0, 0, 3], [2, 5, 3]], [[0, 6, 0], [0, 0, 0], [15, 6, 10]]),
    "logsumexp": ([[200, 200, -np.inf]], [[0.5, 0.5, 0]]),
    "mean": ([[1, 2, 3, 4]], [[0.25] * 4]),
}


@pytest.mark.parametrize("name", FOLDS)
def test_ties_zeros_and_rounded_results(device, name):
    x, want = np.array(FOLDS[name][0], BFLOAT16), FOLDS[name][1]
    kernel, ones = phi.ReduceKernel(name)(lambda x: x * 1.0001), np.ones(len(x), BFLOAT16)
    assert grad(device, kernel, x, axis=1, out_grad=ones)[0].tolist() == want


def test_a_logsumexp_scan_spans_any_range(device):
    x, kernel = np.array([-np.inf, -900, 900, 900.0]), phi.ScanKernel("logsumexp")(lambda x: x)
    [got] = grad(device, kernel, x, out_grad=np.array([0, 1, -2, 4.0]))
    np.testing.assert_allclose(got, [0, 1, 0, 2], 1e-12, 1e-12)


def test_a_fold_of_halves_keeps_float32_between_its_steps(device):
    scan, product = phi.ScanKernel("logsumexp")(lambda x: x), phi.ReduceKernel("prod")(lambda x: x)
    [got] = grad(device, scan, np.float16([1000] * 3), out_grad=np.float16([0, 0, 1]))
    np.testing.assert_array_equal(got, np.float16([1 / 3] * 3), strict=True)
    assert grad(device, product, np.float16([2**-14, 2**-14, 1]))[0].tolist() == [2**-14, 2**-14, 0]


def test_a_truth_value_that_is_stored_as_a_float_has_no_gradient(device):
    kernel = phi.ReduceKernel("any", out_dtypes="float64")(lambda x: x)
    assert grad(device, kernel, np.array([1.0, 0.0]))[0].tolist() == [0, 0]


def test_a_power_of_zero_is_constant_in_its_exponent(device):
    assert grad(device, E(lambda a, b: a**b), 0.0, np.arange(3.0))[1].tolist() == [0, 0, 0]


def test_an_integer_result_carries_a_given_gradient_into_another_body(device):
    rounded = E(lambda x: round(x), like="x", grad=lambda x, g: g)
    assert grad(device, E(lambda x: rounded(x) * x), X)[0].tolist() == [*(X + np.round(X))]


def test_a_given_gradient_replaces_the_derived_one_wherever_the_kernel_runs(device):
    straight = E(lambda x, step=0.5: round(x / step) * step, grad=lambda x, step, g: (g, None))
    assert grad(device, pickle.loads(pickle.dumps(straight)), X, out_grad=X)[0].tolist() == [*X]
    assert grad(device, E(lambda x: straight(3 * x, 1.0) * x), X)[0].tolist() == [-8.5, 0, 4.25, 12]
    clipped = phi.ReduceKernel("mean", grad=lambda x, g: min(g * x, 0.25))(lambda x: x * x / 2)
    assert grad(device, clipped, X)[0].tolist() == [-0.375, 0, 0.1875, 0.25]


def test_what_has_no_derivative_is_refused_by_name():
    @E
    def through_memory(x):
        scratch = cuda.local.array(1, np.float64)
        scratch[0] = x
        return scratch[0]

    square = E(lambda x: x * x)
    for error, message, call in [
        (
            TypeError,
            r"no derivative through an array.*\n.*\n.*scratch\[0\] = x",
            lambda: through_memory.grad(X, out_grad=X),
        ),
        (
            TypeError,
            "for each of the 2 parameters",
            lambda: E(lambda x, y: x, grad=lambda x, y, g: g).grad(X, X, out_grad=X),
        ),
        (TypeError, "1 parameters and then out_grad", lambda: E(lambda x: x, grad=lambda x: x)),
        (ValueError, r"out_grad must have shape \[4\]", lambda: square.grad(X, out_grad=X[:2])),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_check_compares_a_given_gradient_with_the_derived_one():
    def body(x, a):
        return a * math.tanh(x)

    xs = np.float32(X), np.float32([[1], [3]])
    right = E(body, grad=lambda x, a, g: (g * a / math.cosh(x) ** 2, g * math.tanh(x)))
    assert phi.testing.check(right, *xs)["gradient"] == "passed"
    wrong = phi.ReduceKernel("sum", grad=lambda x, a, g: (g * a / math.cosh(x) ** 2, None))(body)
    with pytest.raises(AssertionError, match="differs from the derived gradient for argument 1"):
        phi.testing.check(wrong, *xs)
