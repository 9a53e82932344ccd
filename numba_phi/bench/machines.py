"""Where a benchmark runs: how to make arrays there, hand them to peers, and time a call."""

import functools
import importlib
import math
import os
import platform
import statistics
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

import numba_phi as phi

from ..backends.cpu import thread_pool
from ..backends.gpu import target as gpu
from ..compiler.compilers import cuda
from ..core import adapters
from ..core.tensor import Array, Shape

GPU_PEERS = "torch", "compile", "torchvision", "cupy", "jax"
CPU_PEERS = "numpy", "scipy"
_MODULES = {"compile": "torch"}


@functools.cache
def library(peer: str) -> Any:
    """Import a peer's module, or return None if it is not installed."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    try:
        module = importlib.import_module(_MODULES.get(peer, peer))
    except ImportError:
        return None
    if peer == "jax":
        module.config.update("jax_enable_x64", True)
        return module if module.default_backend() == "gpu" else None
    return module if module.__name__ != "torch" or module.cuda.is_available() else None


def to_host(result: Array) -> Any:
    """Copy a result, or a list of them, to NumPy."""
    return list(map(to_host, result)) if isinstance(result, list) else phi.to_numpy(result)


@phi.ForRange
def _fill_uniform(i: int, out: Any, seed: int, low: float, high: float, exponent: bool) -> None:
    value = low + (high - low) * phi.device.uniform(seed, i, 0)
    out[i] = 10.0**value if exponent else value


@phi.ForRange
def _read_all(i: int, words: Any) -> None:
    if words[i] == 1:
        words[0] = 0


def _median_wall_us(function: Callable[[], Any], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


class Machine:
    """The CPU backend, beside NumPy and SciPy."""

    on_gpu = False
    known_peers: tuple[str, ...] = CPU_PEERS

    def __init__(self, wanted_peers: Collection[str] | None = None) -> None:
        names = [p for p in self.known_peers if wanted_peers is None or p in wanted_peers]
        self.peers = [peer for peer in names if library(peer)]
        self._seed = 0

    def description(self) -> str:
        return f"{platform.machine()} CPU, {thread_pool.size} threads"

    def shrunk(self, shape: Shape) -> Shape:
        """Cut a workload's shape to this machine's scale, which for a CPU is 2**23 elements."""
        factor = max(math.prod(shape) >> 23, 1)
        return max(shape[0] // factor, 1), *shape[1:]

    def empty(self, size: int, dtype: DTypeLike) -> Any:
        return np.empty(size, dtype)

    def put(self, x: np.ndarray) -> Any:
        return x

    def random(
        self,
        shape: Shape,
        dtype: DTypeLike,
        low: float = 0,
        high: float = 200,
        exponent: bool = False,
    ) -> Any:
        """Draw uniform values, or with `exponent` their powers of ten."""
        self._seed += 1
        flat = self.empty(math.prod(shape), dtype)
        _fill_uniform(math.prod(shape), flat, self._seed, float(low), float(high), exponent)
        return flat.reshape(shape)

    def view(self, x: Array, shape: Shape, strides: Shape, offset: int = 0) -> Any:
        """View a contiguous array, with strides and offset in elements."""
        size = x.dtype.itemsize
        return np.ndarray(shape, x.dtype, x, offset * size, [stride * size for stride in strides])

    def given_to(self, peer: str, x: Array) -> Any:
        return x

    def histogram(self, counts: Array) -> np.ndarray:
        """Count how often each whole number occurs in a result, whether ours or a peer's."""
        return np.bincount(to_host(counts).astype(np.int64))

    def time(self, function: Callable[[], Any], peer: str = "") -> float:
        """Return the median microseconds of a call."""
        first = _median_wall_us(function, 1)
        return _median_wall_us(function, 3 if first > 3e5 else 15)

    def time_calls(self, functions: Sequence[Callable[[], Any]], count: int = 0) -> list[float]:
        """Return the wall microseconds of a call of each function, the median of nine rounds.

        They take turns, since a host's speed drifts. By default a turn takes about 30 ms.
        """

        def turn(function: Callable[[], Any], count: int) -> float:
            start = time.perf_counter()
            for _ in range(count):
                function()
            self.synchronize()
            return (time.perf_counter() - start) * 1e6 / count

        counts = [
            count or int(np.clip(3e4 / min(turn(f, 20), turn(f, 20)), 20, 2000)) for f in functions
        ]
        rounds = [list(map(turn, functions, counts)) for _ in range(9)]
        return np.median(rounds, 0).tolist()

    def synchronize(self) -> None:
        """Wait for the calls so far, which on a CPU have already ended."""

    def release_memory(self) -> None:
        """Have the peers' pools give back what they hold."""

    @functools.cached_property
    def bytes_per_us(self) -> float:
        """The speed of a large copy, counting what is read and what is written."""
        source = self.random((1 << 25,), np.float32)
        target = source.copy()
        return 2 * source.nbytes / self.time(lambda: np.copyto(target, source))


class GpuMachine(Machine):
    """A GPU. Our calls get PyTorch's tensors if it is among the peers, and else Numba's arrays."""

    on_gpu = True
    known_peers = GPU_PEERS

    def __init__(self, wanted_peers: Collection[str] | None = None) -> None:
        super().__init__(wanted_peers)
        self.torch = (
            library("torch") if {"torch", "compile", "torchvision"} & {*self.peers} else None
        )
        self._flushed = cuda.device_array(1 << 26, np.float64)
        self._events = cuda.event(), cuda.event()
        self._quickest_flush = math.inf

    def description(self) -> str:
        return gpu.current_gpu().device.name()

    def shrunk(self, shape: Shape) -> Shape:
        return shape

    def empty(self, size: int, dtype: DTypeLike) -> Any:
        if self.torch:
            return self.torch.empty(
                size, dtype=getattr(self.torch, np.dtype(dtype).name), device="cuda"
            )
        return cuda.device_array(size, dtype)

    def put(self, x: np.ndarray) -> Any:
        return self.torch.tensor(x, device="cuda") if self.torch else phi.to_device(x)

    def view(self, x: Array, shape: Shape, strides: Shape, offset: int = 0) -> Any:
        if self.torch:
            return x.as_strided(shape, strides, offset)
        size = x.dtype.itemsize
        tail = x.reshape(-1)[offset:]
        return adapters.DEVICE.reshaped(tail, shape, tuple(stride * size for stride in strides))

    def given_to(self, peer: str, x: Array) -> Any:
        if peer == "cupy":
            return library("cupy").asarray(x)
        if peer == "jax":
            return (
                library("jax").numpy.from_dlpack(x)
                if self.torch
                else library("jax").numpy.asarray(phi.to_numpy(x))
            )
        return cuda.as_cuda_array(x) if peer == "numba" else x

    def histogram(self, counts: Array) -> np.ndarray:
        if self.torch:
            return to_host(self.torch.from_dlpack(counts).long().bincount())
        return super().histogram(counts)

    def time(self, function: Callable[[], Any], peer: str = "") -> float:
        """Time a call between events, after a cache flush that also hides the host's dispatch."""
        if peer == "jax":  # it has a stream of its own, so it gets the wall time of a few calls
            finish = library("jax").block_until_ready
            finish(function())
            return _median_wall_us(lambda: finish([function() for _ in range(5)]), 3) / 5
        function()
        self._wait_for_idle_memory()
        times: list[float] = []
        while len(times) < 15 and (len(times) < 3 or sum(times) < 3e4):
            times.append(self._time_once(function))
        return statistics.median(times)

    def _flush(self) -> None:
        phi.poisson_grad(self._flushed, out=self._flushed)
        _read_all(self._flushed.size, self._flushed)

    def _time_once(self, function: Callable[[], Any]) -> float:
        start, end = self._events
        for _ in range(12):  # about 4 ms, so that even a slow host has queued the whole call
            self._flush()
        start.record()
        function()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3

    def _wait_for_idle_memory(self) -> None:
        """Wait until the flush runs at full speed, which it does not after gigabytes are freed."""
        for _ in range(200):
            took = statistics.median(self._time_once(self._flush) for _ in range(5))
            self._quickest_flush = min(self._quickest_flush, took)
            if took < 1.02 * self._quickest_flush:
                return

    def synchronize(self) -> None:
        cuda.synchronize()

    def release_memory(self) -> None:
        if self.torch:
            self.torch.cuda.empty_cache()
        if "cupy" in self.peers:
            library("cupy").get_default_memory_pool().free_all_blocks()

    @functools.cached_property
    def bytes_per_us(self) -> float:
        source, target = (cuda.device_array(1 << 28, np.float32) for _ in range(2))
        _fill_uniform(source.size, source, 0, 0.0, 1.0, False)
        to, at = (adapters.inspect("bench", x)[2] for x in (target, source))
        copy = functools.partial(gpu.current_gpu().device.copy, to, at, source.nbytes, 0)
        return 2 * source.nbytes / self.time(copy)


def best_machine(force_cpu: bool, wanted_peers: Collection[str] | None) -> Machine:
    on_cpu = force_cpu or gpu.why_unusable()
    return Machine(wanted_peers) if on_cpu else GpuMachine(wanted_peers)
