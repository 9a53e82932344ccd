"""Random graphs against their bodies on NumPy, and their derivatives against differences."""

import numpy as np
import pytest

import numba_phi as phi
from frameworks import Torch, along
from random_graphs import random_graph
from support import LAYOUTS, fetch, sample


def seeds(quick, count):
    return [pytest.param(k, marks=[pytest.mark.slow] * (k >= quick)) for k in range(count)]


def inner(xs, ys):
    return sum(float(np.sum(x * y)) for x, y in zip(xs, ys, strict=True))


def like(arrays, seed):
    return [sample(np.shape(x), "f8", seed + k) for k, x in enumerate(arrays)]


@pytest.mark.parametrize("seed", seeds(12, 120))
def test_a_random_graph_and_its_gradient(device, seed):
    body, source, args = random_graph(seed, 7, device.size(4, 20), device.size(100, 20_000))
    layouts = [lambda x: x, *(LAYOUTS[x] for x in ("fortran", "sliced", "reversed", "late start"))]
    given = device.put([layouts[(seed >> k) % 5](x) for k, x in enumerate(args)])
    kernel, wanted = phi.FusedKernel(body), body(*args)
    for got, want in zip(fetch(kernel(*given)), wanted, strict=True):
        np.testing.assert_allclose(got, want, 1e-11, 1e-11, err_msg=source, strict=True)
    grads, directions = like(wanted, 10), like(args, 20)
    found = fetch(kernel.grad(*given, out_grad=tuple(device.put(grads))))
    expected = inner(grads, along(body, args, directions, 1e-7))
    assert inner(found, directions) == pytest.approx(expected, 1e-5, 1e-5), source


def sinkhorn(x, steps):
    u, v = np.zeros_like(x[:, :1]), np.zeros_like(x[:1])
    for _ in range(steps):
        u = -np.log(np.exp(x + v).sum(1, keepdims=True))
        v = -np.log(np.exp(x + u).sum(0, keepdims=True))
    return np.exp(x + u + v)


def residual_scans(x, steps):
    for _ in range(steps):
        x = np.tanh(np.cumsum(x, 1)) / 8 + x
        x = np.tanh(np.cumsum(x, 0)) / 8 + x
    return x


@pytest.mark.parametrize(("body", "most"), [(sinkhorn, 6), (residual_scans, 4)])
def test_each_fold_of_a_long_loop_takes_a_few_passes(body, most):
    explained = phi.FusedKernel(body).explain(np.empty((512, 256), "f4"), 16)
    assert 32 <= explained.count("reads") <= 32 * most


@pytest.mark.slow
@pytest.mark.parametrize("body", [sinkhorn, residual_scans])
def test_a_long_loop_of_folds_and_its_gradient(device, body):
    x, grad, direction = like([np.empty((3, 4))] * 3, 0)
    kernel = phi.FusedKernel(body)
    np.testing.assert_allclose(device.call(kernel, x, 30), body(x, 30), 1e-11, 1e-11)
    found, _ = fetch(kernel.grad(*device.put([x]), 30, out_grad=device.put([grad])[0]))
    expected = inner([grad], along(lambda x: [body(x, 30)], [x], [direction], 1e-7))
    assert inner([found], [direction]) == pytest.approx(expected, 1e-5, 1e-5)


@pytest.mark.parametrize("seed", seeds(5, 60))
def test_the_second_derivative_of_a_random_graph(seed):
    body, source, args = random_graph(1000 + seed, 5)
    kernel, f = phi.FusedKernel(body), Torch()
    grads, first, second = like(body(*args), 10), like(args, 20), like(args, 30)
    xs = [f.put(x).requires_grad_() for x in args]

    def gradient(*xs):
        return f.vjp(kernel, xs, list(map(f.put, grads)))

    found = f.get(f.vjp(gradient, xs, list(map(f.put, first))))
    expected = along(lambda *xs: along(body, xs, first, 2e-5), args, second, 2e-5)
    assert inner(found, second) == pytest.approx(inner(grads, expected), 1e-4, 1e-4), source
