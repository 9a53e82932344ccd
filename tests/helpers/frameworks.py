"""PyTorch, JAX and Paddle behind one interface, so that a test runs in each."""

import contextlib
import warnings

import numpy as np
import pytest

import numba_phi as phi
from support import HAS_GPU, listed


def _imported(name):
    with warnings.catch_warnings(action="ignore"):  # Paddle warns of a missing ccache
        return pytest.importorskip(name)


class Framework:
    """`vjp(f, xs, grads)` gives a gradient for each array, and can be differentiated again."""

    def context(self):
        return contextlib.nullcontext()

    def get(self, results):
        return [phi.to_numpy(x) for x in listed(results)]


class Torch(Framework):
    def __init__(self):
        self.xp = _imported("torch")

    def put(self, x):
        return self.xp.tensor(x, device="cuda" if HAS_GPU else "cpu")

    def vjp(self, f, xs, grads):
        again = any(x.requires_grad for x in (*xs, *grads))
        xs = [x if x.requires_grad else x.detach().requires_grad_() for x in xs]
        pairs = [pair for pair in zip(listed(f(*xs)), grads, strict=True) if pair[0].requires_grad]
        if not pairs:
            return [x * 0 for x in xs]
        ys, grads = zip(*pairs, strict=True)
        return self.xp.autograd.grad(ys, xs, grads, create_graph=again, materialize_grads=True)

    def jvp(self, f, xs, tangents):
        return self.xp.func.jvp(lambda *xs: listed(f(*xs)), tuple(xs), tuple(tangents))[1]

    def vmap(self, f, axes):
        return self.xp.vmap(f, axes, randomness="different")

    def compile(self, f):
        self.xp.compiler.reset()
        return self.xp.compile(f, fullgraph=True, dynamic=True, backend="aot_eager")


class Jax(Framework):
    def __init__(self):
        self.jax = _imported("jax")
        self.put, self.vmap, self.compile = self.jax.numpy.asarray, self.jax.vmap, self.jax.jit

    def context(self):
        return self.jax.enable_x64()

    def vjp(self, f, xs, grads):
        return self.jax.vjp(lambda *xs: listed(f(*xs)), *xs)[1](list(grads))

    def jvp(self, f, xs, tangents):
        return self.jax.jvp(lambda *xs: listed(f(*xs)), list(xs), list(tangents))[1]


class Paddle(Framework):
    def __init__(self):
        self.xp = _imported("paddle")
        self.put = self.xp.to_tensor

    def vjp(self, f, xs, grads):
        xs = [self.xp.to_tensor(x.numpy(), stop_gradient=False) for x in xs]
        pairs = [
            pair for pair in zip(listed(f(*xs)), grads, strict=True) if not pair[0].stop_gradient
        ]
        if pairs:
            self.xp.autograd.backward(*map(list, zip(*pairs, strict=True)))
        return [x.detach() * 0 if x.grad is None else x.grad for x in xs]

    def compile(self, f):
        from paddle.jit.sot import psdb

        @self.xp.jit.marker.force_dynamic
        def dynamic(xs):
            psdb.fallback(recursive=True)
            return f(*xs)

        static = self.xp.jit.to_static(lambda xs: dynamic(xs))
        return lambda *xs: static(xs)


FRAMEWORKS = {"torch": Torch, "jax": Jax, "paddle": Paddle}


def along(f, xs, directions, step=1e-6):
    """Return the central differences of a NumPy function's results in one direction."""
    ends = ([x + sign * step * d for x, d in zip(xs, directions, strict=True)] for sign in (1, -1))
    above, below = (listed(f(*end)) for end in ends)
    return [(np.asarray(a) - b) / (2 * step) for a, b in zip(above, below, strict=True)]
