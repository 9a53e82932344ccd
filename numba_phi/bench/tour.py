"""Run each operator on the best backend present, and check it against NumPy or SciPy."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.ndimage
import scipy.special

import numba_phi as phi

from ..backends.gpu import target as gpu
from ..compiler.compilers import SIMULATED
from . import references
from .table_model import TableModel

Step = tuple[str, str, Callable[[], Any], Any]  # name, oracle, our call, the result it should give


def _steps() -> Iterator[Step]:
    rng, put = np.random.default_rng(0), phi.to_device
    host = rng.uniform(0.5, 9, (2, 8, 6, 5)).astype(np.float32)
    x, rows = put(host), list(host[0, :3])
    yield "flip", "NumPy", lambda: phi.flip(x, [1, 3]), np.flip(host, (1, 3))
    yield "tril", "NumPy", lambda: phi.tril(x, 1), np.tril(host, 1)
    yield "triu", "NumPy", lambda: phi.triu(x), np.triu(host)
    yield "flatten", "NumPy", lambda: phi.flatten(x, 1, copy=True), host.reshape(2, -1)
    windows, inputs = [row[:, 1:4] for row in rows], list(map(put, rows))
    yield "partial_sum", "NumPy", lambda: phi.partial_sum(inputs, 1, 3), sum(windows)
    yield "partial_concat", "NumPy", lambda: phi.partial_concat(inputs, 1, 3), np.hstack(windows)
    wide = host.astype(np.float64)
    yield "digamma", "SciPy", lambda: phi.digamma(x), scipy.special.digamma(wide)
    yield "polygamma", "SciPy", lambda: phi.polygamma(x, 3), scipy.special.polygamma(3, wide)
    logs = scipy.special.log_softmax(wide, -1)
    yield "softmax", "SciPy", lambda: phi.softmax(x), np.exp(logs)
    yield "log_softmax", "SciPy", lambda: phi.log_softmax(x), logs
    labels = put(np.full(host.shape[:-1], 2))
    yield "cross_entropy", "SciPy", lambda: phi.cross_entropy(x, labels), -logs[..., 2].mean()
    points = np.stack(np.meshgrid(np.linspace(-1, 1, 9), np.linspace(-1, 1, 6)), -1)
    grid, zoomed = (
        put(np.array([points] * 2, "f4")),
        scipy.ndimage.zoom(wide, (1, 1, 1, 9 / 5), order=1),
    )
    yield "grid_sample", "SciPy", lambda: phi.grid_sample(x, grid), zoomed
    centered = wide - wide.mean(-1, keepdims=True)
    for norm, y in (phi.layer_norm, centered), (phi.rms_norm, wide):
        unit = y / np.sqrt((y * y).mean(-1, keepdims=True) + 1e-5)
        yield norm.__name__, "NumPy", functools.partial(norm, x, 5), unit
    u = references.uniforms(7, 0, np.arange(host.size)).reshape(host.shape)
    counts = (scipy.special.pdtr(np.arange(60), wide[..., None]) < u[..., None]).sum(-1)
    yield "poisson", "SciPy", lambda: phi.poisson(x, generator=phi.Generator(7)), counts
    priors, image = references.prior_box((6, 5), (60, 50), 8, 20, [2]), np.empty((1, 3, 60, 50))
    yield (
        "prior_box",
        "NumPy",
        lambda: phi.prior_box(x, image, [8], [20], [2], flip=True)[0],
        priors,
    )
    prior, variance = priors[0, 0], [0.5, 0.5, 0.25, 0.25]
    code = references.box_coder(prior, variance, priors[1, 2], decode=False)
    yield "box_coder", "NumPy", lambda: phi.box_coder(put(prior), variance, put(priors[1, 2])), code
    boxes = np.array([[0, 0, 3, 4], [1, 2, 4, 5], [2, 1, 3, 3]], np.float32)
    pooled = references.psroi_pool(host, boxes, [2, 1], (2, 2), 1)
    yield "psroi_pool", "NumPy", lambda: phi.psroi_pool(x, put(boxes), [2, 1], 2), pooled
    aligned = references.roi_align(wide, boxes, [2, 1], (2, 2), 1)
    yield "roi_align", "NumPy", lambda: phi.roi_align(x, put(boxes), [2, 1], 2), aligned
    scores = np.array([0.2, 0.9, 0.5], np.float32)
    kept = np.array(references.nms(boxes, scores, 0.15))
    yield "nms", "NumPy", lambda: phi.nms(put(boxes), 0.15, put(scores)), kept
    ids, grads = np.array([7, 2**40, 7, 0, -1, 7]), np.c_[np.ones(6), rows[0][:, 1:]].astype("f4")
    table, model = phi.SparseTable(5, embedx_threshold=0), TableModel(5, phi.SparseAdagrad(), 0)
    model.push(ids.view("u8").tolist(), grads, 2)
    pulled = model.pull(ids.view("u8").tolist())

    def push_and_pull() -> Any:
        phi.push_box_sparse(table, put(ids), put(grads), batch_size=2)
        return phi.pull_box_sparse(table, put(ids))

    yield "push and pull", "a dict", push_and_pull, pulled
    logs = np.log1p(wide[0, 0, :, :2])
    features = np.c_[logs[:, 0], np.diff(logs), rows[0][:, 2:]]
    yield "cvm", "NumPy", lambda: phi.cvm(inputs[0]), features
    sums = np.add.reduceat(wide[0, 0, :, 2:], [0, 4])
    yield (
        "fused_seqpool_cvm",
        "NumPy",
        lambda: phi.fused_seqpool_cvm(inputs[0], [0, 4, 6], 0, False),
        sums,
    )
    axpy = phi.ElementwiseKernel(lambda a, x, y: a * x + y)
    yield "ElementwiseKernel", "NumPy", lambda: axpy(0.5, x, put(rows[0])), 0.5 * wide + rows[0]
    norm, along = phi.ReduceKernel("sum")(lambda x: x * x), (0, 2, 3)
    yield "ReduceKernel", "NumPy", lambda: norm(x, axis=along), (wide * wide).sum(along)
    running = phi.ScanKernel("sum")(lambda x, i: x * i)
    weighted = (wide[0, 0] * np.arange(5)).cumsum(1)
    yield "ScanKernel", "NumPy", lambda: running(inputs[0], phi.lazy.index(1)), weighted

    @phi.ForRange
    def shift(i: int, source: Any, target: Any) -> None:
        target[i] = source[(i + 1) % source.size]

    def shifted() -> Any:
        target = put(np.zeros(5, np.float32))
        shift(5, put(rows[0][0]), target)
        return target

    yield "ForRange", "NumPy", shifted, np.roll(rows[0][0], -1)


def tour() -> bool:
    """Print the table, and return whether every result was right."""
    if SIMULATED:
        place = "Numba's CUDA simulator"
    else:
        place = "the CPU" if gpu.why_unusable() else gpu.current_gpu().device.name()
    print(f"numba_phi {phi.__version__} on {place}. A first call includes its compile.\n")
    print(f"{'operator':18} {'result':22} {'oracle':7} {'error':>8} {'first call':>11}")
    all_right = True
    for name, oracle, call, want in _steps():
        start = time.perf_counter()
        got = phi.to_numpy(call())
        seconds = time.perf_counter() - start
        error = (
            np.max(abs(got - want) / np.maximum(abs(want), 1))
            if got.shape == want.shape
            else np.inf
        )
        all_right &= bool(error < 1e-6)
        verdict, result = "ok" if error < 1e-6 else "WRONG", f"{got.dtype}{list(got.shape)}"
        print(
            f"{name:18} {result:22} {oracle:7} {error:8.1e} {seconds:9.2f} s  {verdict}", flush=True
        )
    return all_right
