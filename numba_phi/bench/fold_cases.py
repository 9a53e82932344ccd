"""Cases for the reductions, scans and random operands that a user would write."""

import functools
import importlib
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import ml_dtypes
import numpy as np
import scipy.special

import numba_phi as phi

from ..core.tensor import Array
from . import references
from .cases import Case, is_close, itemsize, nbytes, positions
from .machines import library

FoldedAxes = tuple[int, ...]
_PLAIN = {name: phi.ReduceKernel(name)(lambda x: x) for name in ("sum", "mean", "max", "argmax")}
_squared_error = phi.ReduceKernel("sum")(lambda x, y: (x - y) ** 2)
_logsumexp = phi.ReduceKernel("logsumexp")(lambda x: x * 0.5)
_cumsum = phi.ScanKernel("sum")(lambda x: x)
_dropout = phi.ElementwiseKernel(lambda x, u: x / 0.9 if u >= 0.1 else 0.0)
_noise = phi.ElementwiseKernel(lambda x, z: x + 0.1 * z)


def _peers(on: Callable[..., Array], with_torch: Callable[..., Array]) -> dict[str, Any]:
    """`on(xp, *arrays)` is the expression in a module like NumPy."""
    return {
        "numpy": functools.partial(on, np),
        "torch": with_torch,
        "compile": with_torch,
        "jax": lambda *xs: on(library("jax").numpy, *xs),
    }


def _is_right(
    got: np.ndarray, oracle: Callable[..., Array], axes: FoldedAxes, *xs: np.ndarray
) -> bool:
    """Check the first few places along the longest axis that is not folded, or else all."""
    kept = [axis for axis in range(xs[0].ndim) if axis not in axes]
    if kept:
        axis = max(kept, key=xs[0].shape.__getitem__)
        part = slice(max(xs[0].shape[axis] // 64, 1))
        xs = tuple(x[(slice(None),) * axis + (part,)] for x in xs)
        got = got[(slice(None),) * (axis if got.ndim > len(kept) else kept.index(axis)) + (part,)]
    if got.dtype.kind in "iu":
        return np.array_equal(got, oracle(*xs))
    wide = np.longdouble if got.itemsize == 8 else np.float64  # NumPy adds columns one by one
    want, limits = oracle(*(x.astype(wide) for x in xs)), ml_dtypes.finfo(got.dtype)
    error, ulps = abs(got.astype(np.float64) - want), 8 if got.itemsize > 2 else 1
    return bool(np.all(error <= ulps * float(limits.eps) * want + float(limits.smallest_subnormal)))


def _result_bytes(x: Array, axes: FoldedAxes, size: int) -> int:
    return size * math.prod(n for axis, n in enumerate(x.shape) if axis not in axes)


@functools.cache
def _cupy_squared_error() -> Any:
    terms = "T x, T y", "T z", "(x - y) * (x - y)", "a + b", "z = a", "0", "squared_error"
    return library("cupy").ReductionKernel(*terms)


def squared_error(x: Array, y: Array, axes: FoldedAxes) -> Case:
    def on(xp: ModuleType | None, x: Array, y: Array) -> Array:
        return ((x - y) ** 2).sum(axes)

    def check(got: np.ndarray, x: np.ndarray, y: np.ndarray) -> bool:
        return _is_right(got, functools.partial(on, np), axes, x, y)

    peers = _peers(on, lambda x, y: on(None, x, y))
    if "bfloat16" not in str(x.dtype):  # which CuPy's kernels lack
        peers["cupy"] = lambda x, y: _cupy_squared_error()(x, y, axis=axes)
    return Case([x, y], lambda x, y: _squared_error(x, y, axis=axes), 2 * nbytes(x), check, peers)


def logsumexp(x: Array) -> Case:
    def on(xp: ModuleType, x: Array) -> Array:
        top = (half := x * 0.5).max(1, keepdims=True)
        return xp.log(xp.exp(half - top).sum(1)) + top[:, 0]

    def check(got: np.ndarray, x: np.ndarray) -> bool:
        return _is_right(got, lambda x: scipy.special.logsumexp(x * 0.5, 1), (1,), x)

    peers = _peers(on, lambda x: (x * 0.5).logsumexp(1))
    peers["cupy"] = lambda x: importlib.import_module("cupyx.scipy.special").logsumexp(x * 0.5, 1)
    return Case([x], lambda x: _logsumexp(x, axis=1), nbytes(x), check, peers)


def reduce(name: str, x: Array, axes: FoldedAxes) -> Case:
    """Make a case with no arithmetic to fuse, where a peer's own kernel does the whole job."""
    axis = axes[0] if name == "argmax" else axes

    def on(xp: ModuleType, x: Array) -> Array:
        return getattr(xp, name)(x, axis)

    def check(got: np.ndarray, x: np.ndarray) -> bool:
        return _is_right(got, functools.partial(on, np), axes, x)

    peers = _peers(on, lambda x: getattr(x, "amax" if name == "max" else name)(axis))
    is_wide = name == "argmax" or (name == "sum" and "int" in str(x.dtype))
    traffic = nbytes(x) + _result_bytes(x, axes, 8 if is_wide else itemsize(x))
    return Case([x], lambda x: _PLAIN[name](x, axis=axes), traffic, check, peers)


def cumsum(x: Array, axis: int) -> Case:
    def on(xp: ModuleType, x: Array) -> Array:
        return xp.cumsum(x, axis)

    def check(got: np.ndarray, x: np.ndarray) -> bool:
        return _is_right(got, functools.partial(on, np), (axis,), x)

    peers = _peers(on, lambda x: x.cumsum(axis))
    peers["cupy"] = lambda x: x.cumsum(axis)
    traffic = nbytes(x) + _result_bytes(x, (), 8 if "int" in str(x.dtype) else itemsize(x))
    return Case([x], lambda x: _cumsum(x, axis=axis), traffic, check, peers)


def _random(
    x: Array,
    ours: Callable[[Array, phi.Generator], Array],
    oracle: Callable[[np.ndarray, np.ndarray], np.ndarray],
    peers: dict[str, Any],
) -> Case:
    """`oracle(x, words)` gives the result from each element's word of Philox."""
    generator = phi.Generator(1)

    def check(got: np.ndarray, x: np.ndarray) -> bool:
        at = positions(got)
        words = references.words(generator.seed, generator.offset - 4, at)
        return is_close(got[at], oracle(x[at].astype(np.float64), words), 4, 1)

    peers["compile"] = peers["torch"]
    return Case([x], lambda x: ours(x, generator), 2 * nbytes(x), check, peers)


def _key() -> Array:
    return library("jax").random.key(0)


def dropout(x: Array) -> Case:
    def on(xp: ModuleType, x: Array, u: Array) -> Array:
        return xp.where(u >= 0.1, x / 0.9, 0)

    rng = np.random.default_rng(0)
    peers = {
        "numpy": lambda x: on(np, x, rng.random(x.shape, np.float32)),
        "torch": lambda x: library("torch").nn.functional.dropout(x, 0.1),
        "cupy": lambda x: on(xp := library("cupy"), x, xp.random.random(x.shape, np.float32)),
        "jax": lambda x: on(
            library("jax").numpy, x, library("jax").random.uniform(_key(), x.shape, x.dtype)
        ),
    }
    return _random(
        x,
        lambda x, generator: _dropout(x, phi.lazy.uniform(generator=generator)),
        lambda x, words: on(np, x, ((words >> 9) + 0.5) / 2**23),
        peers,
    )


def noise(x: Array) -> Case:
    rng = np.random.default_rng(0)
    peers = {
        "numpy": lambda x: x + 0.1 * rng.standard_normal(x.shape, np.float32),
        "torch": lambda x: x + 0.1 * library("torch").randn_like(x),
        "cupy": lambda x: x + 0.1 * library("cupy").random.standard_normal(x.shape, np.float32),
        "jax": lambda x: x + 0.1 * library("jax").random.normal(_key(), x.shape, x.dtype),
    }
    return _random(
        x,
        lambda x, generator: _noise(x, phi.lazy.normal(generator=generator)),
        lambda x, words: x + 0.1 * scipy.special.ndtri((words + 0.5) / 2**32),
        peers,
    )
