"""`Table`: the public methods that every kind of table has, which wait for the device."""

import abc
import math
import re
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from ...backends.gpu import driver
from ...backends.gpu import target as gpu
from ...compiler.launch import Target
from ...core import checks
from ...core.backend import has_cuda, host_target, is_simulated
from ..files import checkpoints
from ..files.files import PathLike, Progress, Settings
from .saving import EMPTY, SavableTable
from .store import Counters


def target_for(op: str, device: str | None) -> Target:
    if device is None:
        return host_target("cuda" if has_cuda() else "cpu")
    if not isinstance(device, str) or not re.fullmatch(r"cpu|cuda(:\d+)?", device):
        raise ValueError(f'{op}: device must be None, "cpu", "cuda" or "cuda:N", got {device!r}')
    name, _, ordinal = device.partition(":")
    target = host_target(name)
    if ordinal and int(ordinal) >= (count := 1 if is_simulated() else driver.device_count()):
        raise ValueError(f"{op}: device must name one of the {count} GPUs, got {device!r}")
    return gpu.gpu(int(ordinal)) if ordinal and not is_simulated() else target


def number(op: str, name: str, value: float, may_be_infinite: bool = False) -> float:
    number = checks.real(op, name, value)
    if math.isnan(number) or (math.isinf(number) and not may_be_infinite):
        raise ValueError(
            f"{op}: {name} must be {'a number' if may_be_infinite else 'finite'}, got {number}"
        )
    return number


def in_range(op: str, name: str, value: int, least: int, most: int) -> int:
    if not least <= (whole := checks.integer(op, name, value)) <= most:
        raise ValueError(f"{op}: {name} must be from {least} to {most}, got {whole}")
    return whole


def as_budget(op: str, max_device_bytes: int | None) -> int | None:
    if max_device_bytes is None:
        return None
    if (budget := checks.integer(op, "max_device_bytes", max_device_bytes)) < 0:
        raise ValueError(f"{op}: max_device_bytes must not be negative, got {budget}")
    return budget


def unpickled(
    cls: Callable[..., "Table"], arguments: Settings, placement: Settings, content: bytes
) -> "Table":
    """Make a table again from `_pickled`, on the default device if this machine lacks its own."""
    try:
        target_for("pickle", device := placement["device"])
    except (RuntimeError, ValueError):
        device = None
    table = cls(**arguments, device=device, max_device_bytes=placement["max_device_bytes"])
    table._guard.run("pickle", table._from_bytes, "pickle", memoryview(content))
    return table


class Table(SavableTable):
    _budget: int | None  # its `max_device_bytes`

    # ---- Copies ----

    @abc.abstractmethod
    def _arguments(self) -> dict[str, Any]:
        """Return the arguments that make an empty table like this one, but for its place."""

    def _placement(self) -> dict[str, Any]:
        """Return the arguments that say where the table lives."""
        device = self._target.name.replace("simulator", "cuda")
        return {"device": device, "max_device_bytes": self._budget}

    def _content(self, op: str) -> memoryview:
        return self._guard.run(op, self._to_bytes, only_reads=True)

    def _pickled(self) -> tuple[Settings, Settings, bytes]:
        return self._arguments(), Table._placement(self), bytes(self._content("pickle"))

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        copy = type(self)(**self._arguments(), **self._placement())
        copy._guard.run("deepcopy", copy._from_bytes, "deepcopy", self._content("deepcopy"))
        return copy

    # ---- Counting, exporting and shrinking ----

    def _counts(self) -> dict[str, int]:
        """Return this shard's part of `stats`."""
        store = self._store
        counts = {"rows": store.count(), "capacity": store.capacity, "bytes": store.nbytes}
        return counts if store.budget is None else counts | {"device_bytes": store.device_bytes}

    def _totals(self) -> dict[str, int]:
        with self._synchronized():
            shards = self._on_each_shard(self._counts)
        return {name: sum(shard.get(name, 0) for shard in shards) for name in shards[0]}

    def __len__(self) -> int:
        return self._guard.run("len", self._totals, only_reads=True)["rows"]

    def stats(self) -> dict[str, int]:
        """Count the rows, the capacity and the bytes, and with a budget those on the device."""
        return self._guard.run("stats", self._totals, only_reads=True)

    def _repr_markdown_(self) -> str | None:
        """Show Jupyter the counts too, which `repr` leaves out since they wait for the device."""
        counts = self.stats()
        lines = counts, ["--:"] * len(counts), [f"{count:,}" for count in counts.values()]
        return f"`{self!r}`\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines)

    def _export(self, columns: int) -> tuple[np.ndarray, np.ndarray]:
        """Return all keys as ascending uint64, and the first columns of their rows."""
        with self._synchronized():
            signed, chunks = self._everything(columns)
            keys = signed.view(np.uint64)
            order = np.argsort(keys) if keys.ndim == 1 else np.lexsort(keys.T[::-1])
            places, rows, start = np.empty_like(order), np.empty((len(keys), columns), "f4"), 0
            places[order] = np.arange(len(keys))
            for chunk in chunks:
                rows[places[start : start + len(chunk)]] = chunk
                start += len(chunk)
        return keys[order], rows

    @abc.abstractmethod
    def _counters(self) -> Counters:
        """Describe the columns that `shrink` decays."""

    def shrink(self, *, decay: float = 0.98, delete_threshold: float = 0.8) -> int:
        """Multiply the counts by `decay`, and evict the rows that then score below the threshold.

        A `SparseTable`'s counts are show and click. In a layer's table, a key's count and score is
        how often steps have seen it, and an evicted key has its first row again. Returns how many
        were evicted. Memory is given back if half of the capacity is then unused.

        >>> table = phi.SparseTable(3)
        >>> phi.push_box_sparse(table, [9], [[1.0, 0, 0]], batch_size=1)
        >>> table.shrink(), len(table)
        (1, 0)
        """
        decay = checks.real("shrink", "decay", decay)
        threshold = number("shrink", "delete_threshold", delete_threshold, may_be_infinite=True)
        if not 0 <= decay <= 1:
            raise ValueError(f"shrink: decay must be from 0 to 1, got {decay}")

        def shrink() -> int:
            with self._guard.changing(), self._synchronized() as store:
                evicted = store.shrink(decay, threshold, self._counters())
                self._is_modified = True
                if self._state != EMPTY:
                    gone = np.concatenate([self._evicted, evicted])
                    self._evicted = np.unique(gone, axis=0 if gone.ndim > 1 else None)
                store.trim()
            return len(evicted)

        return sum(self._guard.run("shrink", self._on_each_shard, shrink))

    # ---- Files ----

    def _follows_from(self, settings: Settings) -> bool:
        """Tell whether a delta with these settings can be of this table."""
        return settings == self._settings()

    def save(self, path: PathLike, *, progress: Progress = False) -> None:
        """Write every row and its optimizer state. If that fails, the old file stays whole.

        `progress` is True to print it, or a function of the rows done and their total.

        >>> phi.SparseTable(3).save("table.npz")
        """
        self._guard.run("save", self._save, path, progress, False)

    def save_delta(self, path: PathLike, *, progress: Progress = False) -> None:
        """Write every change since the last save or load of either kind, evictions included.

        A path that holds a table's file is refused, and so is a delta whose parent file is gone.

        >>> table = phi.SparseTable(3)
        >>> table.save("base.npz")
        >>> phi.push_box_sparse(table, [9], [[1.0, 0, 0]], batch_size=1)
        >>> table.save_delta("delta.npz")
        """
        self._guard.run("save_delta", self._save, path, progress, True)

    def load_delta(self, path: PathLike, *, progress: Progress = False) -> None:
        """Apply the next file from `save_delta`. A file that is refused changes nothing.

        >>> table, copy = phi.SparseTable(3), phi.SparseTable(3)
        >>> phi.push_box_sparse(table, [9], [[1.0, 0, 0]], batch_size=1)
        >>> table.save_delta("delta.npz")
        >>> copy.load_delta("delta.npz")
        >>> len(copy)
        1
        """
        self._guard.run("load_delta", self._load_delta, path, progress)

    def _load_delta(self, path: PathLike, progress: Progress) -> None:
        op = "load_delta"
        with checkpoints.opened(op, path) as saved:
            header = saved.header
            if header.parent is None:
                saved.refuse("is a whole table: use load")
            if any(self._on_each_shard(lambda: self._is_modified)):
                raise ValueError(f"{op}: the table has changed since it was last loaded or saved")
            if header.parent != self._state or not self._follows_from(header.settings):
                saved.refuse(
                    "is out of order, or from another table: load the base, and then each delta "
                    "once, in the order that they were saved"
                )
            self._apply(saved, progress)
