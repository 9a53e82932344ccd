"""Cases for the other ways to call: with `out=`, with a gradient, on JAX's arrays, and on lists."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import scipy.special

import numba_phi as phi

from ..backends.gpu import target as gpu
from ..core.tensor import Array, Shape
from .cases import Case, is_close, nbytes
from .machines import Machine, library, to_host

_SMALL = 32, 32
_RATE, _DECAY, _CORRECTIONS = 1e-3, 0.01, (0.1, 0.001)  # the corrections are the first step's
_GPT2_LAYER = [(768, 2304), (768, 768), (768, 3072), (3072, 768), (2304,), (3072,), *6 * [(768,)]]

_axpy = phi.ElementwiseKernel(lambda a, x, y: a * x + y)
_sum = phi.ReduceKernel("sum")(lambda x: x)
_cumsum = phi.ScanKernel("sum")(lambda x: x)


class SmallCall(NamedTuple):
    """`ours` and `with_torch` take an array, and `out` if the case has one."""

    ours: Callable[..., Array]
    with_torch: Callable[..., Array]
    oracle: Callable[[np.ndarray], np.ndarray]

    def check(self, got: np.ndarray, x: np.ndarray, *_: np.ndarray) -> bool:
        return is_close(got, self.oracle(x.astype(float)), 8)


SMALL_CALLS = {
    "flip": SmallCall(
        lambda x, out=None: phi.flip(x, (1,), out=out),
        lambda x, out=None: x.flip((1,)),  # which takes no out
        np.fliplr,
    ),
    "tril": SmallCall(
        lambda x, out=None: phi.tril(x, out=out),
        lambda x, out=None: library("torch").tril(x, out=out),
        np.tril,
    ),
    "polygamma": SmallCall(
        lambda x, out=None: phi.polygamma(x, 1, out=out),
        lambda x, out=None: library("torch").polygamma(1, x, out=out),
        lambda x: scipy.special.polygamma(1, x),
    ),
    "axpy": SmallCall(
        lambda x, out=None: _axpy(0.5, x, x, out=out),
        lambda x, out=None: library("torch").add(x, x, alpha=0.5, out=out),
        lambda x: 1.5 * x,
    ),
    "reduce": SmallCall(
        lambda x, out=None: _sum(x, axis=1, out=out),
        lambda x, out=None: library("torch").sum(x, 1, out=out),
        lambda x: x.sum(1),
    ),
    "scan": SmallCall(
        lambda x, out=None: _cumsum(x, axis=1, out=out),
        lambda x, out=None: library("torch").cumsum(x, 1, out=out),
        lambda x: x.cumsum(1),
    ),
}


def with_out(call: SmallCall, m: Machine) -> Case:
    x = m.random(_SMALL, np.float32, 1, 2)
    arrays = [x, m.random(call.oracle(to_host(x)).shape, np.float32)]
    return Case(arrays, call.ours, 0, call.check, {"torch": call.with_torch}, per_call=True)


def among_gpus(m: Machine) -> Case:
    """Time a call that has to look at the thread's GPU, as it does where there are several."""
    if "torch" not in m.peers:
        return Case([], list, 0, bool, calls=0)
    x = m.random(_SMALL, np.float32, 1, 2)
    call, kernel = SMALL_CALLS["axpy"], phi.ElementwiseKernel(lambda a, x, y: a * x + y)
    with mock.patch.object(gpu.gpu(x.get_device()).device, "is_alone", False):
        kernel(0.5, x, x)  # which makes the plan
    return Case(
        [],
        lambda: kernel(0.5, x, x),
        0,
        lambda got: call.check(got, to_host(x)),
        {"torch": lambda: x.add(x, alpha=0.5)},
        per_call=True,
    )


def with_gradient(call: SmallCall, m: Machine) -> Case:
    """Time a forward pass that autograd records."""
    if "torch" not in m.peers:
        return Case([], list, 0, bool, calls=0)
    x = m.random(_SMALL, np.float32, 1, 2).requires_grad_()
    return Case(
        [],
        lambda: call.ours(x),
        0,
        lambda got: call.check(got, to_host(x)),
        {"torch": lambda: call.with_torch(x)},
        per_call=True,
    )


def jax_eager(m: Machine) -> Case:
    """Time a call outside `jax.jit`, beside JAX's own jitted function."""
    if "jax" not in m.peers:
        return Case([], list, 0, bool, calls=0)
    jax, x = library("jax"), m.given_to("jax", m.random(_SMALL, np.float32, 1, 2))
    jitted = jax.jit(lambda x: jax.scipy.special.polygamma(1, x))
    return Case(
        [],
        lambda: phi.polygamma(x, 1),
        0,
        lambda got: SMALL_CALLS["polygamma"].check(got, np.asarray(x)),
        per_call=True,
        rivals={"jax": lambda: jitted(x)},
    )


@phi.ElementwiseKernel
def _adamw(
    p: float, g: float, m: float, v: float, rate: float, c1: float, c2: float
) -> tuple[float, float, float]:
    m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
    return p * (1 - rate * _DECAY) - rate * m / c1 / (math.sqrt(v / c2) + 1e-8), m, v


def _adamw_step(shapes: list[Shape], machine: Machine) -> Case:
    """Time a step in place by the wall clock. The check covers the start of each tensor."""
    p, g, m, v = ([machine.random(x, np.float32, 0.5, 1) for x in shapes] for _ in range(4))

    def starts(*lists: list[Array]) -> list[np.ndarray]:
        return [np.concatenate([to_host(x.reshape(-1)[:64]) for x in own]) for own in lists]

    before = np.array(starts(p, g, m, v), float)

    def ours() -> Array:
        return _adamw.foreach(p, g, m, v, _RATE, *_CORRECTIONS, out=(p, m, v))[0][-1]

    def check(_: np.ndarray) -> bool:
        (weight, grad, mean, square), (c1, c2) = before, _CORRECTIONS
        mean, square = 0.9 * mean + 0.1 * grad, 0.999 * square + 0.001 * grad**2
        weight = weight * (1 - _RATE * _DECAY) - _RATE * mean / c1 / (np.sqrt(square / c2) + 1e-8)
        return is_close(np.array(starts(p, m, v)), np.array([weight, mean, square]), 8)

    rivals: dict[str, Callable[[], Any]] = {}
    if "torch" in machine.peers:
        weights = [x.clone() for x in p]
        for weight, grad in zip(weights, g, strict=True):
            weight.grad = grad
        rivals["torch fused"] = library("torch").optim.AdamW(weights, _RATE, fused=True).step
    return Case([], ours, 7 * sum(map(nbytes, p)), check, per_call=True, rivals=rivals)


def adamw_gpt2(m: Machine) -> Case:
    layers = m.shrunk((12, sum(map(math.prod, _GPT2_LAYER))))[0]
    shapes: list[Shape] = [(50257, 768), (1024, 768), *layers * _GPT2_LAYER]
    return _adamw_step(list(map(m.shrunk, shapes)), m)


def adamw_lora(m: Machine) -> Case:
    count, *shape = m.shrunk((448, 16, 4096))
    return _adamw_step(count * [tuple(shape)], m)
