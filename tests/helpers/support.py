"""Helpers that the tests share."""

import contextlib
import gc
import math
import os
import subprocess
import sys
import textwrap
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

import numba_phi as phi
from numba_phi.backends.gpu import numba_arrays
from numba_phi.core import context
from numba_phi.funcs import variants
from numba_phi.funcs.fold import scan, tiling
from numba_phi.ops.op import Op, registry

ROOT = Path(__file__).parents[2]
DATA, SCRIPTS = ROOT / "tests" / "data", ROOT / "tests" / "scripts"
HAS_GPU = os.environ["NUMBA_ENABLE_CUDASIM"] == "0"
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = [np.dtype("float16"), BFLOAT16, np.dtype("float32"), np.dtype("float64")]
INTEGERS = [np.dtype(f"{sign}{size}") for sign in "iu" for size in (1, 2, 4, 8)]
EVERY_DTYPE = [np.dtype(bool), *INTEGERS, *FLOATS, np.dtype("complex64"), np.dtype("complex128")]


class Device:
    """A backend under test: "cpu", "simulator" or "gpu"."""

    def __init__(self, name):
        self.name = name
        self.backend = "cpu" if name == "cpu" else "cuda"

    def table(self, size, **settings):
        return phi.SparseTable(size, **settings, device=self.backend)

    def put(self, x):
        """`x` on this device, with its strides and its alignment. Lists go item by item."""
        if isinstance(x, list | tuple):
            return type(x)(map(self.put, x))
        if not isinstance(x, np.ndarray) or self.name == "cpu":
            return x
        if self.name == "simulator":
            return numba_arrays.simulated(x)
        if x.size == 0:
            return phi.to_device(x)
        low, high = np.lib.array_utils.byte_bounds(x)
        padding = low % 16
        span = np.zeros(padding + high - low, np.uint8)
        start = padding + x.ctypes.data - low
        np.ndarray(x.shape, x.dtype, span, start, x.strides)[...] = x
        memory = phi.to_device(span).gpu_data.view(start)
        return type(phi.to_device(0))(x.shape, x.strides, x.dtype, gpu_data=memory)

    def view(self, flat, shape, start):
        """Some elements of a flat array from `put`, in another shape."""
        if self.name == "simulator":
            flat = numba_arrays.simulated_memory(flat)
        part = flat[start : start + math.prod(shape)].reshape(shape)
        return numba_arrays.simulated(part) if self.name == "simulator" else part

    def call(self, function, *args, **kwargs):
        """Run on this device, from NumPy arrays to NumPy arrays."""
        return fetch(function(*self.put(args), **{k: self.put(v) for k, v in kwargs.items()}))

    def size(self, simulated, compiled):
        """A problem size that this backend gets through quickly."""
        return simulated if self.name == "simulator" else compiled


def fetch(result):
    if result is None:
        return None
    if isinstance(result, list | tuple):
        return type(result)(map(fetch, result))
    return phi.to_numpy(result)


def listed(result):
    return list(result) if isinstance(result, list | tuple) else [result]


def sample(shape, dtype="float32", seed=0, low=None, high=None):
    """Seeded values: uniform between bounds, or else spread over the dtype."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if low is not None:
        return np.asarray(rng.uniform(low, high, shape)).astype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.kind in "iu":
        return np.asarray(
            rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True)
        )
    values = rng.standard_normal(shape) + (
        1j * rng.standard_normal(shape) if dtype.kind == "c" else 0
    )
    return np.asarray(values).astype(dtype)


def gradients(count, size, seed=0):
    """For a push: one show each, some clicks, and small derivatives."""
    grads = sample((count, size), "f4", seed, -0.5, 0.5)
    grads[:, 0], grads[:, 1] = 1, grads[:, 1] > 0.1
    return grads


def _in_memory(x, steps, order, start):
    """The values of `x`, with its axes in `order` and `steps` apart, from byte `start` on."""
    shape = [x.shape[axis] * abs(steps[axis]) for axis in order]
    memory = np.zeros(math.prod(shape) * x.itemsize + 32, np.uint8)
    whole = np.ndarray(shape, x.dtype, memory, -memory.ctypes.data % 16 + start)
    view = whole.transpose(np.argsort(order))[(..., *(slice(None, None, s) for s in steps))]
    view[...] = x
    return view


def _read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


LAYOUTS = {
    "fortran": np.asfortranarray,
    "sliced": lambda x: _in_memory(x, [2] * x.ndim, range(x.ndim), 0),
    "reversed": lambda x: _in_memory(x, [-1] * x.ndim, range(x.ndim), 0),
    "late start": lambda x: _in_memory(x, [1] * x.ndim, range(x.ndim), x.itemsize),
    "misaligned": lambda x: _in_memory(x, [1] * x.ndim, range(x.ndim), 1),
    "broadcast": lambda x: np.broadcast_to(x[:1], x.shape),
    "swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "read-only": _read_only,
}


@st.composite
def strided_like(draw, x):
    """For hypothesis: the same values in any layout."""
    steps = [draw(st.sampled_from([1, 1, -1, 2])) for _ in x.shape]
    order, start = draw(st.permutations(range(x.ndim))), draw(st.integers(0, 1))
    return _in_memory(x, steps, order, start * x.itemsize)


def assert_same_bits(got, want):
    if isinstance(want, list | tuple):
        for pair in zip(got, want, strict=True):
            assert_same_bits(*pair)
        return
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    if got.tobytes() != want.tobytes():
        np.testing.assert_array_equal(got, want)
        raise AssertionError(f"equal values with different bits:\n{got}\n{want}")


def assert_close(got, want, ulps, floor=0.0):
    """Within some ulps of `got`'s dtype, measured at the larger of `want` and `floor`."""
    assert got.shape == np.shape(want)
    eps = float(ml_dtypes.finfo(got.dtype).eps)
    wide = np.complex128 if got.dtype.kind == "c" else np.float64
    np.testing.assert_allclose(
        got.astype(wide), np.asarray(want, wide), ulps * eps, ulps * eps * floor
    )


def _noting_each_op(post_init=Op.__post_init__):
    ops = weakref.WeakSet(registry.values())
    Op.__post_init__ = lambda op: (ops.add(op), post_init(op))[1]
    return ops


_OPS = _noting_each_op()
_RULES = {
    "lanes": (variants, "_lanes"),
    "piece": (variants, "_piece"),
    "unroll": (variants, "_unroll"),
    "mode": (variants, "_offset_mode"),
    "index_width": (variants, "index_width"),
    "capacity": (tiling, "capacity"),
    "stretch": (scan, "_stretch"),
    "in_shared": (sys.modules["numba_phi.kernels.psroi_pool"], "_pays_to_share"),
}


@contextlib.contextmanager
def force(**choices):
    """Make some rules that pick a kernel's variant give these answers."""

    def forget_plans():
        for op in _OPS:
            op.forget_plans()

    with contextlib.ExitStack() as stack:
        stack.callback(forget_plans)
        for name, choice in choices.items():
            stack.enter_context(mock.patch.object(*_RULES[name], lambda *_, c=choice: c))
        forget_plans()
        yield


@contextlib.contextmanager
def launches(**forced):
    """Force some rules, and list the launches that are recorded meanwhile."""
    made, prepare = [], context._prepare

    def noting(target, launch, *options):
        made.append(launch)
        return prepare(target, launch, *options)

    with force(**forced), mock.patch.object(context, "_prepare", noting):
        yield made


def on_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@contextlib.contextmanager
def capturing(stream=None):
    """Capture a graph of PyTorch's, out of the reach of the tests that have used JAX.

    JAX queries its streams from a thread of its own every five seconds, which spoils a capture in
    the global mode. Freeing one of its compiled functions spoils a capture on the same thread.
    """
    import torch

    gc.collect()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        yield graph


def run_python(code, *args, **environment):
    """Run code, or with None the arguments alone, in a new interpreter. Returns what it printed."""
    command = [sys.executable, *(["-c", textwrap.dedent(code)] if code else []), *args]
    env = {**os.environ, **{key: str(value) for key, value in environment.items()}}
    done = subprocess.run(
        command, env=env, capture_output=True, text=True, timeout=600, check=False
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout
