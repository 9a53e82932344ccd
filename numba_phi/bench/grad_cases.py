"""Cases that train with a user's kernel: a forward and a backward pass, and calls in `jax.jit`."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.special

import numba_phi as phi

from ..core.dtypes import BFLOAT16
from ..core.tensor import Array, Shape
from .cases import Case, is_close, nbytes, positions
from .machines import Machine, library, to_host

_NEEDS_A_GPU = Case([], list, 0, bool, calls=0)
_JAX_CALLS = 20

_swiglu = phi.ElementwiseKernel(lambda a, b: a / (1 + math.exp(-a)) * b)
_snake = phi.ElementwiseKernel(lambda x, a: x + math.sin(a * x) ** 2 / a)
_bias_gelu = phi.ElementwiseKernel(lambda x, b: 0.5 * (x + b) * (1 + math.erf((x + b) * 0.5**0.5)))


@phi.ScanKernel(lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), (1.0, 0.0))
def _recurrence(a: float, b: float) -> tuple[float, float]:
    return a, b


@phi.ScanKernel(lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), (1.0, 0.0))
def _gated(z: float, h: float) -> tuple[float, float]:
    gate = 1 / (1 + math.exp(-z))
    return 1 - gate, gate * h


@phi.ReduceKernel("sum")
def _negbin(k: float, r: float, p: float) -> float:
    return math.lgamma(k + r) - math.lgamma(r) + r * math.log1p(-p / 2) + k * math.log(p / 2)


def _welford(p: Any, q: Any) -> tuple[float, float, float]:
    n, delta = p[0] + q[0], q[1] - p[1]
    return n, p[1] + delta * q[0] / n, p[2] + q[2] + delta * delta * p[0] * q[0] / n


_moments = phi.ReduceKernel(_welford, (0, 0.0, 0.0))(lambda x: (1, x, 0.0))


def _training(
    m: Machine,
    kernel: Callable[..., Array],
    plain: Callable[..., Array],
    xs: list[Array],
    passes: int,
) -> Case:
    """The floor counts each large array once for each pass that must touch it."""
    torch = library("torch")
    out_grad = torch.ones_like(kernel(*xs))

    def step(function: Callable[..., Array], *xs: Array, grad: Array = out_grad) -> list[Array]:
        return list(torch.autograd.grad(function(*xs), [x for x in xs if x.requires_grad], grad))

    def check(got: Sequence[np.ndarray]) -> bool:
        wide = [x.detach().float().requires_grad_(x.requires_grad) for x in xs]
        pairs = zip(got, step(plain, *wide, grad=out_grad.float()), strict=True)
        tolerance = 1e-2 if xs[0].itemsize == 2 else 1e-4
        return all(
            np.allclose(np.float32(a[:99]), to_host(b[:99]), tolerance, tolerance) for a, b in pairs
        )

    peers: dict[str, Any] = {"torch": functools.partial(step, plain, *xs)}
    if "compile" in m.peers:
        peers["torch compiled"] = functools.partial(step, torch.compile(plain, dynamic=False), *xs)
    return Case([], functools.partial(step, kernel, *xs), passes * nbytes(xs[0]), check, peers)


def _leaves(m: Machine, *shapes: Shape, dtype: Any = np.float32) -> list[Array]:
    return [m.random(shape, dtype, 0.5, 1.5).requires_grad_() for shape in shapes]


def _with_torch(make: Callable[[Machine, Any], Case]) -> Callable[[Machine], Case]:
    return lambda m: make(m, library("torch")) if "torch" in m.peers else _NEEDS_A_GPU


@_with_torch
def swiglu(m: Machine, torch: Any) -> Case:
    xs = _leaves(m, (16384, 14336), (16384, 14336), dtype=BFLOAT16)
    return _training(m, _swiglu, lambda a, b: torch.nn.functional.silu(a) * b, xs, 8)


@_with_torch
def snake(m: Machine, torch: Any) -> Case:
    xs = _leaves(m, (64, 512, 8192), (512, 1))
    return _training(m, _snake, lambda x, a: x + torch.sin(a * x) ** 2 / a, xs, 5)


@_with_torch
def bias_gelu(m: Machine, torch: Any) -> Case:
    xs = _leaves(m, (65536, 4096), (4096,))
    return _training(m, _bias_gelu, lambda x, b: torch.nn.functional.gelu(x + b), xs, 5)


@_with_torch
def negbin(m: Machine, torch: Any) -> Case:
    def plain(k: Array, r: Array, p: Array) -> Array:
        return ((k + r).lgamma() - r.lgamma() + r * (-p / 2).log1p() + k * (p / 2).log()).sum()

    counts = m.random((16384, 8192), np.float32, 10, 30).floor()
    return _training(m, _negbin, plain, [counts, *_leaves(m, (8192,), (16384, 8192))], 5)


@_with_torch
def welford(m: Machine, torch: Any) -> Case:
    xs = _leaves(m, (16384, 4096))
    return _training(m, lambda x: _moments(x, axis=1)[2], lambda x: x.var(1) * 4095, xs, 3)


def recurrence(
    shape: Shape, axis: int, m: Machine, dtype: Any = np.float32, is_gated: bool = False
) -> Case:
    """Run `h = a * h + b`. The peer is the form in logarithms that people use without a kernel."""
    if "torch" not in m.peers:
        return _NEEDS_A_GPU

    def plain(a: Array, b: Array) -> Array:
        a, b = (1 - a.sigmoid(), a.sigmoid() * b) if is_gated else (a, b)
        decays = a.log().cumsum(axis)
        return (decays + (b.log() - decays).logcumsumexp(axis)).exp()

    def check(got: Sequence[np.ndarray]) -> bool:
        first = [x.detach()[:1].double().requires_grad_() for x in xs]
        pairs = zip(got, library("torch").autograd.grad(plain(*first).sum(), first), strict=True)
        tolerance = 1e-2 if xs[0].itemsize == 2 else 1e-5
        return all(
            np.allclose(np.float32(a[:1]), to_host(b), tolerance, tolerance) for a, b in pairs
        )

    xs = [m.random(shape, dtype, 0.4, 0.9).requires_grad_() for _ in range(2)]
    kernel = _gated if is_gated else _recurrence
    case = _training(m, lambda a, b: kernel(a, b, axis=axis)[1], plain, xs, 8)
    return replace(case, check=check)


def jax_jit(shape: Shape, m: Machine) -> Case:
    """Time trigamma by the wall clock, over a run of calls."""
    if "jax" not in m.peers:
        return _NEEDS_A_GPU
    jax, x = library("jax"), m.given_to("jax", m.random(shape, np.float32, 0.1, 9.1))

    def run(function: Callable[[Array], Array]) -> Array:
        for _ in range(_JAX_CALLS):
            result = function(x)
        return result.block_until_ready()

    def check(got: np.ndarray) -> bool:
        at, values = positions(got), np.asarray(x).ravel()
        return is_close(got.ravel()[at], scipy.special.polygamma(1, np.float64(values[at])), 8)

    ours = functools.partial(run, jax.jit(lambda x: phi.polygamma(x, 1)))
    theirs = functools.partial(run, jax.jit(lambda x: jax.scipy.special.polygamma(1, x)))
    traffic = 2 * x.nbytes * (x.size > 2**20)
    return Case([], ours, traffic, check, per_call=True, calls=_JAX_CALLS, rivals={"jax": theirs})
