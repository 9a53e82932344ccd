"""An array that is dropped after a call is freed at once, with the cyclic collector off."""

import contextlib
import gc
import threading
import weakref

import numpy as np
import pytest
from numba import cuda

import numba_phi as phi
from frameworks import _imported
from numba_phi.backends.gpu import target as gpu
from support import HAS_GPU, listed

from .test_foreign_arrays import Exporter

pytestmark = [pytest.mark.unsanitized, pytest.mark.filterwarnings("ignore:.*is cut to int32")]
double = phi.ElementwiseKernel(lambda x, a: x * a)
noisy = phi.ElementwiseKernel(lambda x, u: x * u)
FOLDS = {name: phi.ReduceKernel(name)(lambda x: x) for name in ("sum", "max", "logsumexp")}
FOLDS["cumsum"] = phi.ScanKernel("sum")(lambda x: x)
look = phi.ForRange(lambda i, x: None)


@phi.Kernel
@cuda.jit
def plain(pair):
    pass


def refused(x):
    with pytest.raises(ValueError, match="axis"):
        phi.flip(x, 7)


DIFFERENTIABLE = {
    "map": lambda x: double(x, 2.0),
    "noise": lambda x: noisy(x, phi.lazy.uniform()),
    **{name: lambda x, fold=fold: fold(x, axis=1) for name, fold in FOLDS.items()},
    "flip": lambda x: phi.flip(x, 0),
    "flatten": phi.flatten,
    "list": lambda x: phi.partial_sum([x, x]),
    "slots": lambda x: phi.fused_seqpool_cvm([x, x], [[0, 2], [0, 2]]),
}
CALLS = {
    **DIFFERENTIABLE,
    "grad": lambda x: double.grad(x, 2.0, out_grad=x)[0],
    "loop": lambda x: look(1, x),
    "plain": lambda x: plain[1, 1]((x, 1)),
    "nms": phi.nms,
    "to_numpy": phi.to_numpy,
    "error": refused,
}


def _torch(values):
    _imported("torch._dynamo")  # whose import leaves the importing frames in a cycle
    return _imported("torch").tensor(values, device="cuda" if HAS_GPU else "cpu")


LIBRARIES = {
    "numpy": np.array,
    "numba": phi.to_device,
    "torch": _torch,
    "jax": lambda values: _imported("jax").numpy.array(values),
    "paddle": lambda values: _imported("paddle").to_tensor(values),
    "cupy": lambda values: _imported("cupy").array(values),
    "xarray": lambda values: _imported("xarray").DataArray(values.copy()),
    "dlpack": lambda values: Exporter(values.copy()),
}


@contextlib.contextmanager
def no_collector():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def wait_for_the_kernels():
    if HAS_GPU:
        gpu.gpu(0).device.in_background((done := threading.Event()).set)
        assert done.wait(20)


def survivors(make, calls):
    """Name the calls whose input or result outlives its last reference, in two rounds."""
    found = set()
    with no_collector(), phi.backend("cpu"):
        for name, call in [*calls.items()] * 2:
            x = make(np.ones((2, 4), "f4"))
            alive = [weakref.ref(each) for each in (x, *listed(call(x))) if each is not None]
            del x
            wait_for_the_kernels()
            found |= {name for each in alive if each() is not None}
    return found


@pytest.mark.parametrize("library", LIBRARIES)
def test_inputs_and_results_are_freed_at_once(library):
    lacking = {"xarray": ["grad"], "numba": [] if HAS_GPU else ["nms"]}.get(library, [])
    calls = {name: call for name, call in CALLS.items() if name not in lacking}
    if library in ("numpy", "numba", "torch", "paddle", "cupy", "dlpack"):
        calls["out"] = lambda x: double(x, 2.0, out=x)
    assert not survivors(LIBRARIES[library], calls)


@pytest.mark.parametrize("library", ["torch", "paddle"])
@pytest.mark.parametrize("goes_back", [False, True])
def test_what_a_gradient_needs_is_freed_with_the_result(library, goes_back):
    def make(values):
        leaf = LIBRARIES[library](values)
        if library == "torch":
            return leaf.requires_grad_() * 2
        leaf.stop_gradient = False
        return leaf * 2

    def step(call):
        return lambda x: sum(y.sum() for y in listed(call(x))).backward()

    calls = {name: step(call) if goes_back else call for name, call in DIFFERENTIABLE.items()}
    assert not survivors(make, calls)


def test_what_jaxs_gradient_needs_is_freed_with_it():
    jax = _imported("jax")

    def step(call):
        return lambda x: jax.grad(lambda x: sum(y.sum() for y in listed(call(x))))(x)

    calls = {name: step(call) for name, call in DIFFERENTIABLE.items()}
    assert not survivors(LIBRARIES["jax"], calls)


@pytest.mark.gpu
def test_a_managed_array_is_freed_at_once():
    def make(values):
        (x := cuda.managed_array(values.shape, values.dtype))[:] = values
        return x

    there = phi.to_device(np.ones(4, "f4"))
    assert not survivors(make, {"alone": CALLS["map"], "beside": lambda x: double(x, there)})
