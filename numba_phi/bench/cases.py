"""A case for each operator: our call, its least traffic, its check, and the peers' calls."""

import functools
import importlib
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import numpy as np
import scipy.special

import numba_phi as phi

from ..core import adapters
from ..core.tensor import Array
from . import exact, references
from .machines import library

Runner = Callable[..., Array]
_SAMPLES = 1 << 14  # elements checked where the oracle is slow


@dataclass
class Case:
    """`ours` and each peer take `arrays`. `check` takes our result and the arrays, in NumPy."""

    arrays: Sequence[Array]
    ours: Callable[..., Any]
    traffic: float
    check: Callable[..., bool]
    peers: dict[str, Callable[..., Any]] = field(default_factory=dict)
    per_call: bool = False  # time the host's cost of a call, and not the kernel
    wall_too: bool = False  # also time a loop of calls, since the host may be what limits them
    calls: int = 1  # that one run of such a case makes; 0 if this machine cannot run it
    exact: bool = False  # every peer gives the same bits
    rivals: dict[str, Callable[[], Any]] = field(default_factory=dict)  # peers that need no set-up
    notes: dict[str, Any] = field(default_factory=dict)  # to report beside the times
    measured: tuple[float, dict[str, float]] | None = None  # ours and the peers', if it took them


def itemsize(x: Array) -> int:
    return adapters.inspect("bench", adapters.values_of("bench", x))[1].dtype.itemsize


def nbytes(x: Array) -> int:
    return math.prod(x.shape) * itemsize(x)


def positions(x: np.ndarray) -> np.ndarray:
    return np.linspace(0, x.size - 1, min(x.size, _SAMPLES)).astype(np.int64)


def is_close(got: np.ndarray, want: np.ndarray, ulps: float, floor: float = 0) -> bool:
    if got.shape != want.shape:
        return False
    with np.errstate(invalid="ignore"):
        limit = ulps * np.finfo(got.dtype).eps * np.maximum(abs(want), floor)
        is_near = np.isfinite(want) & (abs(got - want) <= limit)
    return bool((is_near | (got == want) | np.isnan(got) & np.isnan(want)).all())


def _moving(
    arrays: Sequence[Array], ours: Runner, traffic: float, on: Runner, with_torch: Runner
) -> Case:
    """Make a case that moves data. `on(xp, *arrays)` does that in a module like NumPy."""
    peers: dict[str, Runner] = {
        "numpy": functools.partial(on, np),
        "torch": with_torch,
        "compile": with_torch,
        "cupy": lambda *xs: on(library("cupy"), *xs),
        "jax": lambda *xs: on(library("jax").numpy, *xs),
    }
    return Case(
        arrays, ours, traffic, lambda got, *xs: np.array_equal(got, on(np, *xs)), peers, exact=True
    )


def flip(x: Array, axes: tuple[int, ...]) -> Case:
    return _moving(
        [x],
        lambda x: phi.flip(x, axes),
        2 * nbytes(x),
        lambda xp, x: xp.flip(x, axes).copy(),
        lambda x: x.flip(axes),
    )


def tril(x: Array, diagonal: int = 0, lower: bool = True) -> Case:
    rows, columns = x.shape[-2:]
    below = np.clip(np.arange(rows) + diagonal + lower, 0, columns).sum() / (rows * columns)
    name, kept = ("tril", below) if lower else ("triu", 1 - below)
    ours = getattr(phi, name)
    return _moving(
        [x],
        lambda x: ours(x, diagonal),
        (1 + kept) * nbytes(x),
        lambda xp, x: getattr(xp, name)(x, diagonal),
        (lambda x: x.tril(diagonal)) if lower else (lambda x: x.triu(diagonal)),
    )


def flatten(x: Array, start: int) -> Case:
    shape = (*x.shape[:start], -1)
    return _moving(
        [x],
        lambda x: phi.flatten(x, start, copy=True),
        2 * nbytes(x),
        lambda xp, x: x.copy().reshape(shape),
        lambda x: x.new_empty(x.shape).copy_(x).view(shape),
    )


def partial_sum(xs: Sequence[Array], start: int, length: int) -> Case:
    def total(*xs: Array) -> Array:
        first, *others = (x[:, start : start + length] for x in xs)
        return sum(others, first)

    traffic = (len(xs) + 1) * xs[0].shape[0] * length * itemsize(xs[0])
    return _moving(
        xs,
        lambda *xs: phi.partial_sum(xs, start, length),
        traffic,
        lambda xp, *xs: total(*xs),
        total,
    )


def partial_concat(xs: Sequence[Array], start: int, length: int) -> Case:
    def joined(xp: ModuleType, *xs: Array) -> Array:
        return xp.concatenate([x[:, start : start + length] for x in xs], 1)

    traffic = 2 * len(xs) * xs[0].shape[0] * length * itemsize(xs[0])
    return _moving(
        xs,
        lambda *xs: phi.partial_concat(xs, start, length),
        traffic,
        joined,
        lambda *xs: sys.modules["torch"].cat([x[:, start : start + length] for x in xs], 1),
    )


_axpy = phi.ElementwiseKernel(lambda a, x, y: a * x + y)


@functools.cache
def _cupy_axpy() -> Any:
    return library("cupy").ElementwiseKernel("T x, T y", "T z", "z = T(0.5) * x + y", "axpy")


def axpy(x: Array, y: Array) -> Case:
    def check(got: np.ndarray, x: np.ndarray, y: np.ndarray) -> bool:
        at = np.unravel_index(positions(got), got.shape)
        left, right = (each[at].astype(float) for each in np.broadcast_arrays(x, y))
        return is_close(got[at], 0.5 * left + right, 1, np.finfo(got.dtype).tiny)

    peers = {
        "numpy": lambda x, y: 0.5 * x + y,
        "torch": lambda x, y: y.add(x, alpha=0.5),
        "compile": lambda x, y: 0.5 * x + y,
        "cupy": lambda x, y: _cupy_axpy()(x, y),
    }
    return Case([x, y], lambda x, y: _axpy(0.5, x, y), 2 * nbytes(x) + nbytes(y), check, peers)


def polygamma(x: Array, n: int) -> Case:
    def check(got: np.ndarray, x: np.ndarray) -> bool:
        at = positions(got)
        return bool(exact.is_polygamma(got.flat[at], n, x.flat[at]).all())

    peers = {
        "scipy": lambda x: scipy.special.polygamma(n, x),
        "torch": lambda x: x.polygamma(n),
        "cupy": lambda x: importlib.import_module("cupyx.scipy.special").polygamma(
            library("cupy").asarray(n), x
        ),
        "jax": lambda x: library("jax").scipy.special.polygamma(n, x),
    }
    return Case([x], lambda x: phi.polygamma(x, n), 2 * nbytes(x), check, peers)


def polygamma_grad(x: Array, grad: Array, n: int) -> Case:
    def check(got: np.ndarray, x: np.ndarray, grad: np.ndarray) -> bool:
        at = positions(got)
        return bool(exact.is_polygamma(got.flat[at], n + 1, x.flat[at], grad.flat[at]).all())

    peers = {
        "scipy": lambda x, grad: grad * scipy.special.polygamma(n + 1, x),
        "torch": lambda x, grad: grad * x.polygamma(n + 1),
    }
    return Case(
        [x, grad], lambda x, grad: phi.polygamma_grad(x, grad, n), 3 * nbytes(x), check, peers
    )


def _is_sample(got: np.ndarray, u: np.ndarray, rate: np.ndarray) -> np.ndarray:
    """Check Poisson samples. Above a rate of 1e5, the oracle is the Cornish-Fisher series."""
    with np.errstate(invalid="ignore"):
        w, wide = scipy.special.ndtri(u), rate.astype(float)
        distance = abs(got - wide - np.sqrt(wide) * w - (w * w - 1) / 6)
        is_near = (distance <= 0.51 + np.spacing(got)) | np.isinf(rate) & (got == rate)
        is_exact = references.is_poisson_quantile(got, u, np.minimum(rate, 1e5))
    return np.where(rate > 1e5, is_near, np.where(rate >= 0, is_exact, np.isnan(got)))


def poisson(x: Array) -> Case:
    generator, rng = phi.Generator(1), np.random.default_rng(0)

    def check(got: np.ndarray, x: np.ndarray) -> bool:
        at = positions(got)
        u = references.uniforms(generator.seed, generator.offset - 20, at)
        return bool(_is_sample(got.flat[at], u, x.flat[at]).all())

    cupy_rng = functools.cache(lambda: library("cupy").random.default_rng(0))
    peers: dict[str, Callable[..., Any]] = {
        "numpy": rng.poisson,
        "torch": lambda x: library("torch").poisson(x),
        "cupy": lambda x: library("cupy").random.poisson(x),
        "cupy generator": lambda x: cupy_rng().poisson(x),
        "jax": lambda x: library("jax").random.poisson(library("jax").random.key(0), x),
    }
    return Case([x], lambda x: phi.poisson(x, generator=generator), 2 * nbytes(x), check, peers)


def box_coder(prior: Array, target: Array, decode: bool) -> Case:
    variance, code = [0.125, 0.125, 0.25, 0.25], f"{'de' if decode else 'en'}code_center_size"

    def check(got: np.ndarray, prior: np.ndarray, target: np.ndarray) -> bool:
        rows = [0, len(target) // 2, -1]
        want = references.box_coder(
            prior.astype(float), variance, target[rows].astype(float), decode
        )
        return is_close(got[rows], want, 64, 1)

    traffic = nbytes(prior) * (1 + target.shape[0]) + nbytes(target)
    peers = {
        "numpy": lambda prior, target: references.box_coder(
            prior, np.array(variance, np.float32), target, decode
        )
    }
    return Case(
        [prior, target], lambda p, t: phi.box_coder(p, variance, t, code), traffic, check, peers
    )


def psroi_pool(x: Array, boxes: Array, counts: Array, scale: float, grad: Array = None) -> Case:
    """With `grad`, make the gradient's case. The check covers the first image's finite boxes."""
    each, total = boxes.shape[0] // x.shape[0], boxes.shape[0] * x.shape[1]

    @functools.cache
    def for_torchvision() -> tuple[Any, Any, Any]:
        torch = library("torch")
        images = torch.arange(len(boxes), device="cuda")[:, None] // each
        rois, ops = torch.cat([images.float(), boxes], 1), torch.ops.torchvision
        return ops, rois, ops.ps_roi_pool(x, rois, scale, 7, 7)[1]

    def forward(*_: Array) -> Array:
        ops, rois, _mapping = for_torchvision()
        return ops.ps_roi_pool(x, rois, scale, 7, 7)

    def backward(*_: Array) -> Array:
        ops, rois, mapping = for_torchvision()
        return ops._ps_roi_pool_backward(grad, rois, mapping, scale, 7, 7, *x.shape)

    def check(
        got: np.ndarray, x: np.ndarray, boxes: np.ndarray, _: Array, grad: Array = None
    ) -> bool:
        if grad is None:
            finite = np.flatnonzero(np.isfinite(boxes[:each]).all(1))
            with np.errstate(invalid="ignore"):
                want = references.psroi_pool(x, boxes[finite], [finite.size], (7, 7), scale)
            return is_close(got[finite], want, 8, 1)
        want = references.psroi_pool_grad((1, *x.shape[1:]), boxes[:each], [each], grad, scale)
        return is_close(got[:1], want, 16, 1)

    arrays, traffic = [x, boxes, counts], nbytes(x) + total * itemsize(x)
    if grad is None:
        return Case(
            arrays,
            functools.partial(phi.psroi_pool, output_size=7, spatial_scale=scale),
            traffic,
            check,
            {"torchvision": forward},
        )
    return Case(
        [*arrays, grad],
        functools.partial(phi.psroi_pool_grad, output_size=7, spatial_scale=scale),
        traffic,
        check,
        {"torchvision": backward},
    )


def ssd300(image: Array, maps: Sequence[Array]) -> Case:
    """Make SSD300's 8,732 priors in six calls."""
    sizes = 30.0, 60.0, 111.0, 162.0, 213.0, 264.0, 315.0
    ratios = [[2.0], [2.0, 3.0], [2.0, 3.0], [2.0, 3.0], [2.0], [2.0]]

    def ours(image: Array, *maps: Array) -> list[Any]:
        return [
            phi.prior_box(cells, image, [sizes[i]], [sizes[i + 1]], ratios[i], flip=True)[0]
            for i, cells in enumerate(maps)
        ]

    def in_numpy(image: Array, *maps: Array) -> list[np.ndarray]:
        return [
            references.prior_box(
                cells.shape[2:], image.shape[2:], sizes[i], sizes[i + 1], ratios[i]
            )
            for i, cells in enumerate(maps)
        ]

    @functools.cache
    def for_torchvision() -> tuple[Any, Any]:
        detection = library("torchvision").models.detection
        generator = detection.anchor_utils.DefaultBoxGenerator(
            ratios, steps=[8, 16, 32, 64, 100, 300]
        )
        return generator, detection.image_list.ImageList(image, [(300, 300)])

    def check(got: list[np.ndarray], *arrays: np.ndarray) -> bool:
        return all(is_close(a, b, 4, 1) for a, b in zip(got, in_numpy(*arrays), strict=True))

    peers = {
        "numpy": in_numpy,
        "torchvision": lambda image, *maps: for_torchvision()[0](for_torchvision()[1], list(maps)),
    }
    return Case([image, *maps], ours, 0, check, peers, per_call=True)
