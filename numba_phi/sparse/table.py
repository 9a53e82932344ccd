"""`SparseTable`: settings, growth, upkeep and files, around a `Store`."""

import contextlib
import dataclasses
import math
import os
import re
import secrets
import threading
import warnings
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from ..backends import driver, gpu
from ..backends.compilers import SIMULATED
from ..backends.launch import Constant, Target
from ..core import checks
from ..core.backend import has_cuda, host_target
from ..core.dtypes import INT64
from ..funcs.queue import Buffer, Queue
from . import files
from .files import Header, Progress
from .optimizers import (
    EMBED_W,
    MOMENTS,
    NO_SHOW,
    NOT_FINITE,
    Optimizer,
    Rule,
    SparseAdagrad,
    SparseAdam,
)
from .pull import pull
from .push import ALARM, UNUSED, Report, push
from .slots import Slots
from .store import Store

MIN_SIZE, MAX_SIZE = 3, 1027
_OPTIMIZERS = {each.__name__: each for each in (SparseAdagrad, SparseAdam)}
_EMPTY = "empty"  # the state of a table that no file holds
_DEFAULT_OPTIMIZER = SparseAdagrad()
_NO_KEYS = np.empty(0, np.int64)

Path = str | os.PathLike[str]


def _target(op: str, device: Any) -> Target:
    if device is None:
        return host_target("cuda" if has_cuda() else "cpu")
    if not isinstance(device, str) or not re.fullmatch(r"cpu|cuda(:\d+)?", device):
        raise ValueError(f'{op}: device must be None, "cpu", "cuda" or "cuda:N", got {device!r}')
    name, _, ordinal = device.partition(":")
    target = host_target(name)
    if ordinal and int(ordinal) >= (count := 1 if SIMULATED else driver.device_count()):
        raise ValueError(f"{op}: device must name one of the {count} GPUs, got {device!r}")
    return gpu.gpu(int(ordinal)) if ordinal and not SIMULATED else target


def _number(op: str, name: str, value: Any, may_be_infinite: bool = False) -> float:
    number = checks.real(op, name, value)
    if math.isnan(number) or (math.isinf(number) and not may_be_infinite):
        raise ValueError(
            f"{op}: {name} must be {'a number' if may_be_infinite else 'finite'}, got {number}"
        )
    return number


class SparseTable:
    """Rows `[show, click, embed_w, embedx...]` of float32 under 64-bit keys. It grows by itself.

    A key's embedx is created once `nonclk_coeff * (show - click) + clk_coeff * click` reaches
    `embedx_threshold`. `device` is "cpu", "cuda" or "cuda:N"; the default is a GPU if there is one.

    >>> table = phi.SparseTable(4)
    >>> phi.push_box_sparse(table, [7, 7], np.float32([[1, 0, -2, 0], [1, 1, 0, 0]]), batch_size=2)
    >>> len(table), phi.pull_box_sparse(table, [7]).tolist()[0][:2]
    (1, [2.0, 1.0])
    """

    def __init__(
        self,
        size: int,
        *,
        optimizer: SparseAdagrad | SparseAdam = _DEFAULT_OPTIMIZER,
        embedx_threshold: float = 10.0,
        seed: int = 0,
        nonclk_coeff: float = 0.1,
        clk_coeff: float = 1.0,
        device: str | None = None,
    ) -> None:
        op = "SparseTable"
        size, seed = checks.integer(op, "size", size), checks.word(op, "seed", seed)
        if not MIN_SIZE <= size <= MAX_SIZE:
            raise ValueError(f"{op}: size must be from {MIN_SIZE} to {MAX_SIZE}, got {size}")
        if type(optimizer) not in _OPTIMIZERS.values():
            raise TypeError(
                f"{op}: optimizer must be a SparseAdagrad or a SparseAdam, got {optimizer!r}"
            )
        self._optimizer: Optimizer = optimizer
        self._rule = Rule(
            Constant(optimizer.moments > 0),
            size,
            optimizer.block_rule(""),
            optimizer.block_rule("mf_"),
            optimizer.adam_rule(),
            (_number(op, "nonclk_coeff", nonclk_coeff), _number(op, "clk_coeff", clk_coeff)),
            _number(op, "embedx_threshold", embedx_threshold, may_be_infinite=True),
            np.float32(optimizer.mf_initial_range),
            np.uint64(seed),
        )
        self._target = _target(op, device)
        self._store = Store(self._target, size + MOMENTS + optimizer.moments * (size - EMBED_W))
        queue = self._store.queue
        self._skipped = queue.clear(queue.empty(3, INT64))
        self._mailbox, self._mail = queue.mailbox(2)
        self._pushed, self._has_warned, self._lock = 0, False, threading.RLock()
        self._state, self._is_modified, self._evicted = _EMPTY, False, _NO_KEYS
        self._store.count()  # waits for the memory to be ready
        self._last_use: Any = queue.gpu and driver.Event(queue.gpu)

    def __repr__(self) -> str:
        return f"<SparseTable of size {self.size} on {self._target.name}>"

    def __reduce__(self) -> Any:
        raise TypeError("a SparseTable cannot be pickled or copied: use save and load")

    @property
    def size(self) -> int:
        """The numbers in a row."""
        return self._rule.size

    # ---- Pull and push, which do not wait for the device ----

    @contextlib.contextmanager
    def _turn(self, queue: Queue) -> Iterator[None]:
        """Calls take effect in the order that they were made, on whatever streams."""
        with self._lock:
            if self._last_use:
                self._last_use.block(queue.stream)
            try:
                yield
            finally:
                if self._last_use:
                    self._last_use.record(queue.stream)

    def _pull(self, queue: Queue, slots: Slots, out: Buffer) -> None:
        with self._turn(queue):
            store = self._store
            pull(queue, slots, store.index, store.rows, store.width, self.size, out)

    def _push(self, queue: Queue, slots: Slots, batch_size: int) -> None:
        store, new = self._store, slots.positions
        with self._lock:
            if self._pushed - int(self._mail[UNUSED]) + new > store.capacity:
                with self._upkeep():
                    count = store.count()  # the spare room lets the host run some pushes ahead
                    store.reserve(count + new, count + new + min(3 * new, 1 << 23))
            with self._turn(queue):
                self._pushed += new
                was_modified, self._is_modified = self._is_modified, True
                report = Report(self._skipped, self._mailbox, self._pushed, store.index.count)
                try:
                    push(queue, slots, store, batch_size, self._rule, report)
                except MemoryError:  # a push takes its memory before its first launch
                    self._is_modified = was_modified
                    raise

    def _warn_of_skipped_keys(self) -> None:
        if self._mail[ALARM] and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "push_box_sparse skipped keys whose merged show was not positive or whose gradient "
                "was not finite; table.stats() counts them. Columns 0 and 1 of a gradient must be "
                "the show and click counts, which the gradient of cvm puts there.",
                RuntimeWarning,
                stacklevel=3,
            )

    # ---- Upkeep, which does ----

    @contextlib.contextmanager
    def _upkeep(self) -> Iterator[Store]:
        """Afterwards the host knows the exact number of rows."""
        with self._lock:
            try:
                with self._turn(self._store.queue):
                    yield self._store
            finally:
                self._mail[UNUSED] = self._pushed - self._store.count()

    def __len__(self) -> int:
        with self._upkeep() as store:
            return store.count()

    def stats(self) -> dict[str, int]:
        """Its rows, capacity and bytes, and the steps skipped since it was made or loaded."""
        with self._upkeep() as store:
            skipped = store.queue.download(self._skipped).tolist()
            stats = {"rows": store.count(), "capacity": store.capacity, "bytes": store.nbytes}
        self._warn_of_skipped_keys()
        return stats | {
            "skipped_no_show": skipped[NO_SHOW],
            "skipped_not_finite": skipped[NOT_FINITE],
        }

    def export(self) -> tuple[np.ndarray, np.ndarray]:
        """All keys as ascending uint64, and their `[N, size]` rows, in NumPy."""
        with self._upkeep() as store:
            keys, chunks = store.read(True, self.size)
            order = np.argsort(keys.view(np.uint64))
            places, rows, start = np.empty_like(order), np.empty((keys.size, self.size), "f4"), 0
            places[order] = np.arange(keys.size)
            for chunk in chunks:
                rows[places[start : start + len(chunk)]] = chunk
                start += len(chunk)
        return keys.view(np.uint64)[order], rows

    def shrink(self, *, decay: float = 0.98, delete_threshold: float = 0.8) -> int:
        """Multiply show and click by `decay`, and evict rows that then score below the threshold.

        Returns how many were evicted. New keys take their space.
        """
        decay = checks.real("shrink", "decay", decay)
        threshold = _number("shrink", "delete_threshold", delete_threshold, may_be_infinite=True)
        if not 0 <= decay <= 1:
            raise ValueError(f"shrink: decay must be from 0 to 1, got {decay}")
        with self._upkeep() as store:
            self._is_modified = True
            evicted = store.shrink(decay, threshold, self._rule.coefficients)
            if self._state != _EMPTY:
                self._evicted = np.union1d(self._evicted, evicted)
        return evicted.size

    # ---- Files ----

    def _settings(self) -> dict[str, Any]:
        rule, optimizer = self._rule, self._optimizer
        return {
            "size": rule.size,
            "optimizer": [type(optimizer).__name__, dataclasses.asdict(optimizer)],
            "embedx_threshold": rule.embedx_threshold,
            "seed": int(rule.seed),
            "nonclk_coeff": rule.coefficients[0],
            "clk_coeff": rule.coefficients[1],
        }

    def _save(self, op: str, path: Path, progress: Progress, is_delta: bool) -> None:
        with self._upkeep() as store:
            is_known = not self._is_modified and (is_delta or self._state != _EMPTY)
            state = self._state if is_known else secrets.token_hex(16)
            header = Header(self._settings(), state, self._state if is_delta else None)
            keys, chunks = store.read(not is_delta, store.columns)
            chunks = files.with_progress(op, chunks, keys.size, progress)
            evicted = self._evicted if is_delta else _NO_KEYS
            files.write(path, header, evicted, keys, store.columns, chunks)
            self._state, self._is_modified, self._evicted = state, False, _NO_KEYS
            store.unmark()

    def save(self, path: Path, *, progress: Progress = False) -> None:
        """Write every row and its optimizer state. If that fails, the old file stays whole.

        `progress` is True to print it, or a function of the rows done and their total.
        """
        self._save("save", path, progress, is_delta=False)

    def save_delta(self, path: Path, *, progress: Progress = False) -> None:
        """Write every change since the last save or load of either kind, evictions included."""
        self._save("save_delta", path, progress, is_delta=True)

    @classmethod
    def load(cls, path: Path, *, device: str | None = None, progress: Progress = False) -> Self:
        """The table in a file from `save`, which may come from any backend."""
        _target("load", device)
        with open(path, "rb") as file:
            reader = files.Reader("load", path, file)
            if reader.header.parent is not None:
                raise ValueError(f"load: {path} is a delta: load its base, and then use load_delta")
            with reader.expecting_damage():
                settings = dict(reader.header.settings)
                name, options = settings.pop("optimizer")
                table = cls(**settings, optimizer=_OPTIMIZERS[name](**options), device=device)
            with table._upkeep() as store:
                chunks = reader.chunks(store.columns, store.chunk_rows)
                keys = reader.keys
                store.write(
                    _NO_KEYS, keys, files.with_progress("load", chunks, keys.size, progress)
                )
        if len(table) != keys.size:
            raise ValueError(f"load: {path} is corrupt: it holds a key twice")
        table._state = reader.header.state
        return table

    def load_delta(self, path: Path, *, progress: Progress = False) -> None:
        """Apply the next file from `save_delta`. A file that is refused changes nothing."""
        op = "load_delta"
        with open(path, "rb") as file, self._upkeep() as store:
            reader = files.Reader(op, path, file)
            header, keys = reader.header, reader.keys
            if header.parent is None:
                raise ValueError(f"{op}: {path} is a whole table: use SparseTable.load")
            if self._is_modified:
                raise ValueError(f"{op}: the table has changed since it was last loaded or saved")
            if header.parent != self._state or header.settings != self._settings():
                raise ValueError(
                    f"{op}: {path} is out of order, or from another table: load the base, and then "
                    "each delta once, in the order that they were saved"
                )
            if any(np.unique(each).size < each.size for each in (keys, reader.evicted)):
                raise ValueError(f"{op}: {path} is corrupt: it holds a key twice")
            chunks = reader.chunks(store.columns, store.chunk_rows)
            store.write(
                reader.evicted, keys, list(files.with_progress(op, chunks, keys.size, progress))
            )
            self._state = header.state
