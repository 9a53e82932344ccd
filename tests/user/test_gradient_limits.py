"""Derivatives where a function saturates, a number is tiny or huge, or a value is masked."""

import math

import mpmath as mp
import numpy as np
import pytest

import numba_phi as phi
from frameworks import Jax, Torch
from numba_phi.bench import derivatives
from support import BFLOAT16

from .test_gradients import grad

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
E, R, S = phi.ElementwiseKernel, phi.ReduceKernel, phi.ScanKernel
INF = math.inf
PRODUCT = R("prod")(lambda x: x)
QUICK = "a / b", "a ** b", "hypot", "logaddexp", "atan2", "tanh", "asinh", "erfc"


def singles(*values):
    return np.float32(values)


@pytest.mark.parametrize(
    "name",
    [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in derivatives.CASES],
)
def test_a_derivative_holds_over_the_whole_range(device, name):
    for dtype in "f4", "f8":
        error, point = derivatives.worst(name, dtype, device.size(160, 800))
        assert error <= derivatives.CASES[name].limit, (dtype, point)


FAR = {
    "tanh": (lambda x: math.tanh(x), [8, 9.5, 200], [4.501406e-7, 2.241119e-8, 0]),
    "complex tanh": (lambda x: np.tanh(x + 0j).real, [9.5, -200], [2.241119e-8, 0]),
    "hypot": (lambda x: math.hypot(x, 0), [1e-40, 0, -INF], [1, 0, -1]),
    "a sigmoid as a power": (lambda x: (1 + math.exp(x)) ** -1, [60, 200], [-math.exp(-60), 0]),
    "a steep softplus": (lambda x: math.log1p(math.exp(1024 * x)), [85 / 1024], [1024]),
    "a steep sigmoid": (
        lambda x: 1 / (1 + math.exp(1024 * x)),
        [85 / 1024, 1],
        [-1024 * math.exp(-85), 0],
    ),
    "an entropy": (lambda p: p * math.log(p), [2.0**-140], [1 - 140 * math.log(2)]),
    "a Gumbel tail": (lambda x: math.exp(-math.exp(x)), [200], [0]),
    "a flat start": (lambda x: math.exp(-1 / x), [1e-30], [0]),
    "a masked root": (lambda x: (x > 0) * math.sqrt(x) + x, [0], [1]),
    "a root that is outweighed": (lambda x: x * math.sqrt(x) + x, [0], [1]),
    "a clamped logarithm": (lambda x: max(math.log(x), -100) + x, [0], [1]),
    "a root of a clamp": (lambda x: math.cos(math.sqrt(max(x, 0))), [-1], [0]),
    "a pole": (lambda x: math.sqrt(x) + math.log(x), [0], [INF]),
    "two masked terms": (lambda x: np.logaddexp(x, 2 * x), [-INF], [0]),
}


@pytest.mark.parametrize("name", FAR)
def test_a_far_point(device, name):
    body, x, want = FAR[name]
    np.testing.assert_allclose(grad(device, E(body), singles(*x))[0], want, 2e-6, 1e-40)


SINGULAR = {
    "cos": lambda x: math.cos(math.sqrt(x)),
    "power": lambda x: (x**0.5) ** 2,
    "product": lambda x: math.sqrt(x) * math.sqrt(x),
    "acos": lambda x: math.acos(1 - x) ** 2,
    "log": lambda x: math.exp(math.log(x)),
    "quotient": lambda x: math.atan(1 / x),
}


@pytest.mark.parametrize("name", SINGULAR)
def test_a_singular_point_gives_nan_unless_its_result_is_not_used(device, name):
    [got] = grad(device, E(SINGULAR[name]), np.zeros(2), out_grad=np.array([1.0, 0.0]))
    np.testing.assert_array_equal(got, [math.nan, 0])


@pytest.mark.parametrize("framework", [Torch, Jax])
def test_a_singular_point_gives_nan_in_forward_mode(framework):
    xp = framework()
    with xp.context():
        [got] = xp.get(xp.jvp(E(SINGULAR["cos"]), [xp.put(np.zeros(1))], [xp.put(np.ones(1))]))
    assert np.isnan(got).all()


@pytest.mark.parametrize(("dtype", "top"), [("f4", 85), ("f8", 705)])
def test_a_tangent_may_leave_the_range_before_it_meets_out_grad(device, dtype, top):
    kernel, t = R("sum")(lambda s, t: math.exp(s / t)), np.array([2.0**-7], dtype)
    s = np.array([top, 1], dtype) * t
    got = grad(device, kernel, s, t, out_grad=math.exp(-top))[1]
    np.testing.assert_allclose(got, [-top * 2**7], 1e-6)
    small = E(lambda x: math.exp(x * 2.0**-40))
    [got] = grad(device, small, np.array([-top * 2.0**40], dtype), out_grad=math.exp(top))
    np.testing.assert_allclose(got, [2.0**-40], 1e-6)


@pytest.mark.parametrize("dtype", ["f4", "f8", BFLOAT16], ids=str)
def test_a_logsumexp_shares_its_gradient_though_its_result_is_rounded(device, dtype):
    x = np.array([[-1e9] * 4, [3e30] * 4, [INF, 0, INF, -INF]], dtype)
    [got] = grad(device, R("logsumexp")(lambda x: x * 1.001), x, axis=1)
    want = np.array([[0.25] * 4, [0.25] * 4, [0.5, 0, 0.5, 0]]) * 1.001
    np.testing.assert_allclose(np.float64(got), want, 2e-3 if dtype is BFLOAT16 else 1e-6)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("exclusive", [False, True])
def test_a_logsumexp_scan_does_so_too(device, reverse, exclusive):
    order, x = slice(None, None, -1 if reverse else 1), singles(-INF, -INF, -1e9, -1e9, -1e9)
    options = {"reverse": reverse, "exclusive": exclusive, "out_grad": np.ones(5, "f4")}
    [got] = grad(device, S("logsumexp")(lambda x: x), x[order], **options)
    want = [0, 0, 3 / 2, 1 / 2, 0] if exclusive else [0, 0, 11 / 6, 5 / 6, 1 / 3]
    np.testing.assert_allclose(got[order], want, 1e-6)


@pytest.mark.parametrize("kind", [R, S])
def test_a_masked_row_adds_nothing_to_the_gradient_of_a_weight(device, kind):
    kernel, x = kind("logsumexp")(lambda x, w: x * w), singles([2, -INF], [-INF, -INF])
    ones = np.ones(2 if kind is R else (2, 2), "f4")
    for_x, for_w = grad(device, kernel, x, singles(1), axis=1, out_grad=ones)
    uses = ones.size // 2
    assert (for_x.tolist(), for_w.tolist()) == ([[uses, 0], [0, 0]], [2 * uses])


def test_a_product_has_its_gradient_though_it_is_out_of_range(device):
    x = singles([1e30, 1e20, 2], [1e-30, -1e-20, 2], [1e30, 1e30, 0], [1e-40, 1e20, 1e20])
    want = [[mp.fprod(np.delete(row, k).tolist()) for k in range(3)] for row in x]
    with np.errstate(over="ignore"):
        want = np.array(want, float).astype("f4")
    np.testing.assert_allclose(grad(device, PRODUCT, x, axis=1)[0], want, 1e-6)
    [got] = grad(device, PRODUCT, np.complex64([1e30j, 1e20]))
    np.testing.assert_allclose(got, [1e20, -1e30j], 1e-6)
    [got] = grad(device, PRODUCT, np.repeat(singles(4, 0.25), 100))
    assert got.tolist() == [0.25] * 100 + [4] * 100


def mixed_derivative(*values):
    """Differentiate a product by each of its values but the last."""
    torch = pytest.importorskip("torch")
    y = PRODUCT(x := torch.tensor(values, dtype=torch.float64, requires_grad=True))
    for k in range(len(values) - 1):
        y = torch.autograd.grad(y, x, create_graph=True)[0][k]
    return y.item()


def test_a_product_has_its_third_derivative_at_zeros():
    for values in (0, 0, 0, 2), (0, 3, 0, 2), (5, 3, 7, 2), (0, 0, 0, 0):
        assert mixed_derivative(*values) == pytest.approx(values[-1])


@pytest.mark.slow
def test_its_fourth_derivative_is_right_or_refused():
    assert mixed_derivative(0, 0, 3, 5, 2) == pytest.approx(2)
    with pytest.raises(ValueError, match="no derivative of order 4 where three values are zero"):
        mixed_derivative(0, 0, 0, 0, 2)


@pytest.mark.parametrize("name", ["sum", "logsumexp"])
def test_a_scan_takes_none_for_a_result_that_is_not_used(device, name):
    kernel, zeros = S(name)(lambda a, b: (a, b)), np.zeros(2)
    got = kernel.grad(zeros, zeros, out_grad=(np.ones(2), None))
    assert [x.tolist() for x in got] == [[2, 1] if name == "sum" else [1.5, 0.5], [0, 0]]
