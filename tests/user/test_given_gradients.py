"""A `grad=` in forward mode and in a calling body: right if it is linear, and else refused."""

import math

import numpy as np
import pytest

import numba_phi as phi
from frameworks import Jax, Torch

from .test_gradients import X, grad

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
E = phi.ElementwiseKernel
STRAIGHT = E(lambda x: x, grad=lambda x, g: 7 * g)


def scaled(g, factor):
    return g * factor


def in_a_loop(x, g):
    total = 0.0
    for k in range(int(abs(x)) + 1):
        total += scaled(g, math.exp(x * 0) + k)
    return total


LINEAR = {
    "a mask": (lambda x, g: g if x > 0 else 0.0, [0, 0, 1, 1]),
    "a where": (lambda x, g: np.where(x > 0, -g / 2, 0) + g * x, X - (X > 0) / 2),
    "a loop": (in_a_loop, [3, 1, 1, 6]),
    "a kernel": (lambda x, g: STRAIGHT(np.float32(g)), [1] * 4),
    "a zero": (lambda x, g: 0.0, [0] * 4),
}
NOT_LINEAR = {
    "a clip": lambda x, g: min(max(g, -1.0), 1.0),
    "a guide": lambda x, g: g if x > 0 and g > 0 else 0.0,
    "a square": lambda x, g: scaled(g, g),
    "a divisor": lambda x, g: x / g,
    "a truth value": lambda x, g: x if g else 0.0,
    "a rounding": lambda x, g: np.float16(g),
    "a decay": lambda x, g: g + 0.1 * x,
    "a constant on one path": lambda x, g: g if x < 1 else 1.0,
}


def calling(gradient):
    inner = E(lambda x: x, grad=gradient)
    return E(lambda x: 100 * inner(x))


@pytest.mark.parametrize("name", LINEAR)
def test_a_linear_gradient_serves_a_calling_body_which_never_waits(device, name, monkeypatch):
    gradient, want = LINEAR[name]
    monkeypatch.delattr("numba_phi.compiler.body.entry.Entry.raise_error")
    assert grad(device, calling(gradient), X)[0].tolist() == [100 * x for x in want]


@pytest.mark.parametrize("name", NOT_LINEAR)
def test_a_calling_body_refuses_any_other(device, name):
    with pytest.raises(TypeError, match="linear in out_grad"):
        grad(device, calling(NOT_LINEAR[name]), X)


@pytest.mark.parametrize("framework", [Torch, Jax])
@pytest.mark.parametrize("kind", [E, phi.ReduceKernel, phi.ScanKernel])
def test_forward_mode_takes_only_a_linear_gradient(framework, kind):
    def tangent(gradient):
        make = E(grad=gradient) if kind is E else kind("sum", grad=gradient)
        return xp.get(xp.jvp(make(lambda x: x), [xp.put(X)], [xp.put(np.ones(4))]))[0]

    xp = framework()
    with xp.context():
        assert tangent(LINEAR["a mask"][0]).ravel()[-1] == (1 if kind is E else 2)
        with pytest.raises(TypeError, match="linear in out_grad"):
            tangent(NOT_LINEAR["a guide"])


@pytest.mark.parametrize("framework", [Torch, Jax])
def test_a_gradient_that_clips_has_a_derivative_in_reverse_mode(framework):
    xp, kernel = framework(), E(lambda x: x * x, grad=lambda x, g: min(2 * x * g, 2.0))
    with xp.context():
        x, ones = xp.put(X), xp.put(np.ones(4))
        got = xp.get(xp.vjp(lambda x, g: xp.vjp(kernel, [x], [g])[0], [x, ones], [ones]))
    assert [each.tolist() for each in got] == [[2, 2, 2, 0], [-3, 0, 1.5, 0]]


def test_an_integer_among_several_results_carries_its_gradient(device):
    parts = E(lambda x: (round(x), x * x, int(x > 0)), grad=lambda x, g: g[0] + 2 * x * g[1])

    @E
    def body(x):
        whole, square, place = parts(x)
        return whole + square * (1.0, 3.0)[place]

    assert grad(device, body, X)[0].tolist() == [-2, 1, 5.5, 13]


def test_a_complex_gradient_serves_a_calling_body(device):
    def plain(z):
        return z * z + 3 * z.conjugate()

    given = E(plain, grad=lambda z, g: 2 * z.conjugate() * g + 3 * g.conjugate())
    z, g = X + 1j, X[::-1] - 2j
    [got] = grad(device, E(lambda z: given(z * 1j)), z, out_grad=g)
    np.testing.assert_allclose(got, -2 * z.conj() * g - 3j * g.conj())
