"""`EmbeddingTable`: the table behind `phi.nn.Embedding` and `EmbeddingBag`."""

import functools
import secrets
import zlib
from typing import Any, Self

import numpy as np

from ...backends.gpu import driver
from ...compiler.aliases import Ptr
from ...compiler.jit import jitable
from ...compiler.launch import Target, Tree
from ...core import checks
from ...core.context import DeviceContext
from ...core.dtypes import INT64
from ...core.saved import restore
from ...core.tensor import DenseTensor
from ...funcs.loops import for_range
from ...ops.replay import packed
from ..files import checkpoints
from ..files.checkpoints import Saved
from ..files.files import PathLike, Progress, Settings
from ..keys import admission
from ..keys.bags import bags_at
from ..keys.hash_index import has_duplicates
from ..keys.lanes import padded
from ..storage.host_memory import HostContext
from ..storage.rows import Rows, row_at
from ..storage.store import Coefficients, Counters, Store
from ..storage.table import Table, as_budget, in_range, number, target_for, unpickled
from ..storage.tiers import new_store
from . import pooling, updates
from .pooling import FirstRows
from .updates import SGD, Admission, RowLayout, StepNumbers

MAX_DIM, MAX_FEATURES = 1 << 16, 1 << 24
_CELL_BYTES = 8 * admission.CELLS
_LARGEST = float(np.finfo(np.float32).max)


def _first_rows(op: str, seed: int, init_range: float, dim: int) -> FirstRows:
    if not 0 <= (bound := number(op, "init_range", init_range)) <= _LARGEST:
        raise ValueError(f"{op}: init_range must be from 0 to the largest float32, got {bound}")
    return FirstRows(np.uint64(checks.word(op, "seed", seed)), np.float32(bound), dim)


@jitable
def _note_assigned(i: int, rows: Rows, numbers: Ptr, columns: int) -> None:
    row = row_at(rows, numbers[i])
    row[columns - 1], row[columns] = max(row[columns - 1], np.float32(1)), 1


class EmbeddingTable(Table):
    """The rows of an embedding layer, with their optimizer's moments, under (feature, id) keys."""

    _moments = SGD  # the rule whose moments the rows have room for
    # Whose moments the rows hold, and after how many of its steps. A file of version 2 has neither.
    _moments_name: int | None = None
    _moments_steps: int | None = None

    def __init__(
        self,
        dim: int,
        *,
        features: int | None,
        init_range: float,
        seed: int,
        min_count: int,
        device: str | None,
        max_device_bytes: int | None,
        op: str = "Embedding",
    ) -> None:
        if features is not None:
            features = in_range(op, "features", features, 1, MAX_FEATURES)
        self._dim, self._features = in_range(op, "dim", dim, 1, MAX_DIM), features
        self._min_count = in_range(op, "min_count", min_count, 1, admission.MAX_COUNT)
        self._first = _first_rows(op, seed, init_range, self._dim)
        self._budget, self._pitch = as_budget(op, max_device_bytes), padded(self._dim)
        store = self._new_store(target_for(op, device), SGD)
        self._admission: Admission = self._new_admission(store)
        super().__init__(store)

    def __repr__(self) -> str:
        return f"<embedding table of dim {self._dim} on {self._target.name}>"

    def _arguments(self) -> dict[str, Any]:
        first = {"init_range": float(self._first.init_range), "seed": int(self._first.seed)}
        return {"dim": self._dim, "features": self._features, "min_count": self._min_count, **first}

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle all the rows. A sharded table comes back as a plain one."""
        return restore, ("embedding table", *self._pickled())

    # ---- Memory ----

    @property
    def _device_cell_bytes(self) -> int:
        """The counts for admission stay on the host if they would take much of the budget."""
        fits = self._budget is None or self._budget >= 4 * _CELL_BYTES
        return _CELL_BYTES * (fits and self._min_count > 1)

    def _columns_for(self, moments: int) -> int:
        return (1 + moments) * self._pitch + 1

    def _new_store(self, target: Target, moments: int) -> Store:
        budget = None if self._budget is None else self._budget - self._device_cell_bytes
        return new_store(target, self._columns_for(moments), 2, budget)

    def _new_admission(self, store: Store) -> Admission:
        dev_ctx = store.dev_ctx
        memory = dev_ctx if self._device_cell_bytes else HostContext(dev_ctx.target)
        cells = memory.empty(admission.CELLS * (self._min_count > 1), INT64)
        return Admission(dev_ctx.clear(cells), self._min_count)

    def _settle(self, store: Store, rule: Admission | None = None) -> None:
        super()._settle(store)
        self._admission = rule or self._admission
        self._packed_admission = packed(self._target, self._admission)
        self._packed_first = packed(self._target, self._first)

    def _start_moments(self, moments: int, room: int = 0) -> None:
        """Give every row the moments of a rule, which start as zeros."""

        def convert(old: np.ndarray) -> np.ndarray:
            rows = np.zeros((len(old), new.columns), np.float32)
            rows[:, : self._pitch], rows[:, -1] = old[:, : self._pitch], old[:, -1]
            return rows

        with self._synchronized() as store:
            new = self._new_store(self._target, moments)
            self._settle(store.copy_to(new, room, convert))
            self._moments = moments

    def _move(self, device: str) -> None:
        """Move to another device. The next delta then holds every row."""
        new = self._new_store(target_for("to", device), self._moments)
        with self._guard.changing(), self._synchronized() as store:
            rule = self._new_admission(new)
            new.dev_ctx.upload(store.dev_ctx.download(self._admission.cells), rule.cells)
            store.copy_to(new, 0, np.asarray)
            self._settle(new, rule)

    # ---- Look-ups and steps ----

    def _look_up(self, dev_ctx: DeviceContext, form: Tree, places: Tree, out: int) -> None:
        """Pool the rows of `bags_at(form, places)`, into an address that is on 16 bytes."""
        store, stream = self._store, dev_ctx.stream
        driver.refuse_capture("Embedding", stream, "the table may move before a replay")
        if store.budget is not None:
            args = dev_ctx, *bags_at(form, places), store.index
            self._promote(dev_ctx, lambda: pooling.find_keys(*args))
        sizes = form, store.packed, self._packed_first
        self._order.run(stream, pooling.look_up, dev_ctx, sizes, (self._dim,), places, out)

    def _check_moments(self, rule: int, steps: int, name: int | None) -> None:
        """Refuse an optimizer that has taken so many steps, unless the rows hold its moments."""
        is_same = None in (name, self._moments_name) or name == self._moments_name
        is_own = rule == self._moments and is_same and self._moments_steps in (None, steps)
        if steps and rule != SGD and not is_own:
            raise RuntimeError(
                f"step: the layer's rows lack the moments of this optimizer's step {steps}. They "
                "are saved with the layer, so load both states from one checkpoint, or make a new "
                "optimizer. Two optimizers with moments cannot take turns on a layer"
            )

    def _step(
        self,
        dev_ctx: DeviceContext,
        gradient: tuple[int, int, tuple[int, int]],
        rule: int,
        step: StepNumbers,
        steps: int,
    ) -> None:
        """Update the rows, after so many steps. An optimizer's first starts its moments anew.

        `gradient` is the `n`, the `room` and the `addresses` of `update_rows`.
        """
        driver.refuse_capture("step", dev_ctx.stream, "a replay could not grow the table")
        with self._guard.changing():
            if rule != SGD and not steps:
                self._start_moments(rule)
                self._moments_name, self._moments_steps, self._is_modified = None, 0, True
            if rule != SGD and self._moments_name is None:
                self._moments_name = self._on_each_shard(lambda: secrets.randbits(63))[0]
            if gradient[0]:
                self._update(dev_ctx, *gradient, rule, step)
            if rule != SGD:
                self._moments_steps = steps + 1

    def _update(
        self, dev_ctx: DeviceContext, n: int, room: int, places: Tree, rule: int, step: StepNumbers
    ) -> None:
        store, run, stream = self._store, self._order.run, dev_ctx.stream
        sizes = n, room, store.packed, self._packed_admission, self._packed_first, self._report
        layout = RowLayout(rule, self._pitch, store.columns, self._min_count > 1)
        values = places, step, self._pushed + n
        if make_room := self._room_maker(n):
            run(stream, updates.update_rows, dev_ctx, *sizes, layout, *values, make_room)
        else:
            run(stream, updates.update, dev_ctx, sizes, (layout,), *values)
        self._note_change(n)

    # ---- Upkeep ----

    def _counts(self) -> dict[str, int]:
        counts = super()._counts()
        counts["bytes"] += self._admission.cells.nbytes
        if self._budget is not None:
            counts["device_bytes"] += self._device_cell_bytes
        return counts

    def export(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the ascending uint64 ids, or pairs of a feature and an id, and their rows."""
        keys, rows = self._guard.run("export", self._export, self._dim, only_reads=True)
        keys[:, 0] -= np.uint64(1)
        return keys if self._features else keys[:, 1].copy(), rows

    def _assign(self, keys: np.ndarray, rows: np.ndarray) -> None:
        """Set the weights of `[N, 2]` tagged keys. A row that exists keeps its moments."""

        def prepare() -> None:
            if has_duplicates(keys):
                raise ValueError("assign: keys must not hold a key twice")
            with self._guard.changing():
                store.reserve(store.count() + store.count_new(keys[own]))

        def note(numbers: DenseTensor) -> None:
            args = store.rows, numbers, store.columns
            for_range(store.dev_ctx, _note_assigned, numbers.size, *args)

        if (
            self._is_collective
            and len(set(self._on_each_shard(lambda: zlib.crc32(keys.tobytes())))) > 1
        ):
            raise ValueError("assign: all ranks must give the same keys and rows")
        with self._synchronized() as store:
            own, length = np.flatnonzero(self._owns(keys)), store.chunk_rows
            chunks = (rows[own[start : start + length]] for start in range(0, own.size, length))
            self._on_each_shard(prepare)
            with self._guard.changing():
                store.write(store.no_keys, keys[own], chunks, note)
                self._note_change(0)

    def _counters(self) -> Counters:
        return Counters(self._store.columns - 1, -1, Coefficients(1.0, 0.0))

    # ---- Files ----

    def _settings(self) -> Settings:
        owner = {"moments_name": self._moments_name, "moments_steps": self._moments_steps}
        return {**self._arguments(), "moments": self._moments, **owner}

    def _follows_from(self, settings: Settings) -> bool:
        return True  # its parent's name is enough, since an optimizer may have added moments

    def _columns_in(self, saved: Saved) -> int:
        if not saved.is_a_layers:
            saved.refuse("is a SparseTable's file: use SparseTable.load")
        op, settings = saved.op, saved.header.settings
        with saved.expecting_damage():
            got = settings["dim"], settings["features"]
            moments = range(3).index(settings["moments"])
            _first_rows(op, settings["seed"], settings["init_range"], self._dim)
            if (saved.joined("candidates")[:, 1].view(np.uint64) >= admission.CELLS).any():
                raise ValueError("a candidate has no cell")
        if got != (wanted := (self._dim, self._features)):
            raise ValueError(f"{op}: needs a table whose dim and features are {wanted}, got {got}")
        return self._columns_for(moments)

    def _read_keys(self, saved: Saved) -> None:
        super()._read_keys(saved)
        tags = (keys.view(np.uint64)[:, 0] for keys in (saved.keys, saved.evicted))
        if any(each.max(initial=0) > (self._features or 1) for each in tags):
            saved.refuse("is corrupt: a key's feature is out of range")

    def _prepare_for(self, saved: Saved, rows: int) -> None:
        moments = int(saved.header.settings["moments"])
        if moments == self._moments:
            self._store.reserve(rows)
        else:
            self._start_moments(moments, rows)

    def _take_all_but_rows(self, saved: Saved) -> None:
        """Take the keys' first rows, as a dense table takes all its weights, and the counts."""
        settings, cells = saved.header.settings, self._admission.cells
        self._first = _first_rows("load", settings["seed"], settings["init_range"], self._dim)
        self._packed_first = packed(self._target, self._first)
        self._moments_name = settings.get("moments_name")
        self._moments_steps = settings.get("moments_steps")
        if cells.size:
            (values, places), own = saved.joined("candidates").T, np.zeros(cells.size, np.int64)
            own[places] = values * (places // admission.CELLS_IN_REGION % self._ranks == self._rank)
            self._store.dev_ctx.upload(own, cells)

    def _candidates(self) -> np.ndarray:
        cells = self._store.dev_ctx.download(self._admission.cells)
        places = np.flatnonzero(cells)
        return np.stack([cells[places], places], axis=1)

    def load(self, path: PathLike, *, progress: Progress = False) -> Self:
        """Replace the rows with those that `save` wrote on any number of ranks, and return self."""

        def load() -> None:
            with checkpoints.opened("load", path) as saved:
                saved.refuse_delta()
                self._apply(saved, progress)

        self._guard.run("load", load)
        return self


unpickled_table = functools.partial(unpickled, EmbeddingTable)
