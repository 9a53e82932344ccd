"""`SparseTable`: its settings, its pull and push, and its own public methods."""

import dataclasses
import itertools
import sys
import traceback
import warnings
from typing import Any, Self

import numpy as np

from ...backends.gpu import driver
from ...compiler.launch import Constant
from ...core import checks
from ...core.context import DeviceContext
from ...core.saved import restore
from ...ops.replay import packed
from ..files import checkpoints, files
from ..files.checkpoints import Saved
from ..files.files import PathLike, Progress, Settings
from ..keys.slots import SlotList
from ..storage.live import ALARM
from ..storage.store import Coefficients, Counters
from ..storage.table import Table, as_budget, in_range, number, target_for
from ..storage.tiers import new_store
from .optimizers import (
    CLICK,
    EMBED_W,
    MOMENTS,
    NO_SHOW,
    NOT_FINITE,
    SHOW,
    AdamRule,
    Batch,
    SparseAdagrad,
    SparseAdam,
    TableRule,
)
from .pull import look_up, pull, pull_latest
from .push import push, push_keys

MIN_SIZE, MAX_SIZE = 3, 1027
_OPTIMIZERS = {each.__name__: each for each in (SparseAdagrad, SparseAdam)}
_DEFAULT_OPTIMIZER = SparseAdagrad()
_SETTINGS = {"size", "optimizer", "embedx_threshold", "seed", "nonclk_coeff", "clk_coeff"}
_SETTINGS |= {"device", "max_device_bytes", "group", *vars(SparseAdagrad()), *vars(SparseAdam())}


class SparseTable(Table):
    """Rows `[show, click, embed_w, embedx...]` of float32 under 64-bit keys. It grows by itself.

    A key's embedx is created once `nonclk_coeff * (show - click) + clk_coeff * click` reaches
    `embedx_threshold`. `device` is "cpu", "cuda" or "cuda:N"; the default is a GPU if there is one.
    With `max_device_bytes`, the rows that do not fit there live in the host's memory.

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
        max_device_bytes: int | None = None,
    ) -> None:
        op = "SparseTable"
        size, seed = in_range(op, "size", size, MIN_SIZE, MAX_SIZE), checks.word(op, "seed", seed)
        if type(optimizer) not in _OPTIMIZERS.values():
            raise TypeError(
                f"{op}: optimizer must be a SparseAdagrad or a SparseAdam, got {optimizer!r}"
            )
        self._optimizer, self._budget = optimizer, as_budget(op, max_device_bytes)
        nonclk, clk = number(op, "nonclk_coeff", nonclk_coeff), number(op, "clk_coeff", clk_coeff)
        rule = TableRule(
            Constant(optimizer.moments > 0),
            size,
            optimizer._block_rule(""),
            optimizer._block_rule("mf_"),
            AdamRule(*(getattr(optimizer, name, 0.0) for name in AdamRule._fields)),
            Coefficients(nonclk, clk),
            number(op, "embedx_threshold", embedx_threshold, may_be_infinite=True),
            np.float32(optimizer.mf_initial_range),
            np.uint64(seed),
        )
        columns = size + MOMENTS + optimizer.moments * (size - EMBED_W)
        super().__init__(new_store(target_for(op, device), columns, 1, self._budget))
        self._rule, self._packed_rule, self._has_warned = rule, packed(self._target, rule), False

    def __repr__(self) -> str:
        return f"<SparseTable of size {self.size} on {self._target.name}>"

    def __setattr__(self, name: str, value: object) -> None:
        if name in _SETTINGS:
            raise AttributeError(
                f"{type(self).__name__}: {name} is fixed when a table is made. To change it, make "
                "another, and move the rows with the state_dict of a SparseEmbedding"
            )
        object.__setattr__(self, name, value)

    def _arguments(self) -> dict[str, Any]:
        return {**self._settings(), "optimizer": self._optimizer}

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle all the rows. A sharded table comes back as a plain one."""
        return restore, ("table", SparseTable, *self._pickled())

    @property
    def size(self) -> int:
        """The numbers in a row."""
        return self._rule.size

    # ---- Pull and push ----

    def _run_pull(self, dev_ctx: DeviceContext, slots: SlotList, out: int) -> None:
        self._guard.run("pull_box_sparse", self._pull, dev_ctx, slots, out, only_reads=True)
        self._warn_of_skipped_keys()

    def _run_push(self, dev_ctx: DeviceContext, slots: SlotList, batch: Batch) -> None:
        self._guard.run("push_box_sparse", self._push, dev_ctx, slots, batch)
        self._warn_of_skipped_keys()

    def _pull(self, dev_ctx: DeviceContext, slots: SlotList, out: int) -> None:
        """Copy the rows to an address, which is on 16 bytes."""
        store, size, stream = self._store, self._rule.size, dev_ctx.stream
        if store.budget is not None:
            driver.refuse_capture("pull_box_sparse", stream, "rows move between the tiers")
            self._promote(dev_ctx, lambda: look_up(dev_ctx, slots, store.index))
        if driver.is_capturing(stream):
            dev_ctx.keep_for_graph(self)
            args = dev_ctx, slots, store.descriptor, store.width, size, out
            self._order.run(stream, pull_latest, *args, is_captured=True)
        else:
            sizes = slots.positions, slots.length, store.packed
            self._order.run(stream, pull, dev_ctx, sizes, (size,), slots.fields, out)

    def _push(self, dev_ctx: DeviceContext, slots: SlotList, batch: Batch) -> None:
        store, (n, length, fields), stream = self._store, slots, dev_ctx.stream
        driver.refuse_capture("push_box_sparse", stream, "a replay could not grow the table")
        if not n:
            return
        with self._guard.changing():
            sizes = n, length, store.packed, self._packed_rule, self._report
            layout = self._rule.size, store.columns, store.width
            values = fields, batch, self._pushed + n
            if make_room := self._room_maker(n):
                self._order.run(stream, push_keys, dev_ctx, *sizes, layout, *values, make_room)
            else:
                self._order.run(stream, push, dev_ctx, sizes, (layout,), *values)
            self._note_change(n)

    def _warn_of_skipped_keys(self) -> None:
        if self._status[ALARM] and not self._has_warned:
            self._has_warned = True
            scopes = (frame.f_globals for frame, _ in traceback.walk_stack(sys._getframe()))
            # The frames of generated code belong to no module.
            names = (scope.get("__name__", "numba_phi").partition(".")[0] for scope in scopes)
            ours = list(itertools.takewhile("numba_phi".__eq__, names))
            warnings.warn(
                "push_box_sparse skipped keys whose merged show was not positive or whose gradient "
                "was not finite; table.stats() counts them. Columns 0 and 1 of a gradient must be "
                "the show and click counts, which cvm_grad puts there.",
                RuntimeWarning,
                stacklevel=1 + len(ours),
            )

    # ---- Upkeep, which waits for the device ----

    def _counts(self) -> dict[str, int]:
        skipped = self._store.dev_ctx.download(self._skipped).tolist()
        return {
            **super()._counts(),
            "skipped_no_show": skipped[NO_SHOW],
            "skipped_not_finite": skipped[NOT_FINITE],
        }

    def stats(self) -> dict[str, int]:
        """Count the rows, the capacity, the bytes, and the steps skipped by this table object.

        >>> phi.SparseTable(3).stats()["rows"]
        0
        """
        totals = super().stats()
        self._warn_of_skipped_keys()
        return totals

    def export(self) -> tuple[np.ndarray, np.ndarray]:
        """Return all keys as ascending uint64, and their `[N, size]` rows, in NumPy.

        >>> table = phi.SparseTable(3)
        >>> phi.push_box_sparse(table, [9], [[1.0, 0, 0]], batch_size=1)
        >>> table.export()
        (array([9], dtype=uint64), array([[1., 0., 0.]], dtype=float32))
        """
        return self._guard.run("export", self._export, self.size, only_reads=True)

    def _counters(self) -> Counters:
        return Counters(SHOW, CLICK, self._rule.coefficients)

    # ---- Files ----

    def _settings(self) -> Settings:
        rule, optimizer = self._rule, self._optimizer
        return {
            "size": rule.size,
            "optimizer": [type(optimizer).__name__, dataclasses.asdict(optimizer)],
            "embedx_threshold": rule.embedx_threshold,
            "seed": int(rule.seed),
            "nonclk_coeff": rule.coefficients.nonclk,
            "clk_coeff": rule.coefficients.clk,
        }

    def _columns_in(self, saved: Saved) -> int:
        """Let the table keep its own settings, such as its learning rates."""
        _refuse_a_layers_file(saved)
        with saved.expecting_damage():
            both = self._settings(), saved.header.settings
            wanted, got = ((each["size"], each["optimizer"][0]) for each in both)
        if got != wanted:
            raise ValueError(
                f"{saved.op}: needs a whole table of size and optimizer {wanted}, got {got}"
            )
        return self._store.columns

    @classmethod
    def load(
        cls,
        path: PathLike,
        *,
        device: str | None = None,
        max_device_bytes: int | None = None,
        progress: Progress = False,
    ) -> Self:
        """Load the table that `save` wrote, on any backend and from any number of shards.

        >>> phi.SparseTable(11).save("table.npz")
        >>> phi.SparseTable.load("table.npz", device="cpu")
        <SparseTable of size 11 on cpu>
        """
        return cls._load(path, progress, device=device, max_device_bytes=max_device_bytes)

    @classmethod
    def _load(cls, path: PathLike, progress: Progress, **options: Any) -> Self:
        def fill() -> None:
            table._read_keys(saved)
            with table._synchronized() as store:
                chunks, count = saved.chunks(store.columns, store.chunk_rows), len(saved.keys)
                store.reserve(count)
                chunks = files.with_progress(op, chunks, count, progress)
                store.write(store.no_keys, saved.keys, chunks)
                table._now_equals(saved.header, saved.path)

        op = "load"
        target_for(op, options["device"])
        with checkpoints.opened(op, path) as saved:
            _refuse_a_layers_file(saved)
            saved.refuse_delta()
            with saved.expecting_damage():
                name, values = saved.header.settings["optimizer"]
                settings = {**saved.header.settings, "optimizer": _OPTIMIZERS[name](**values)}
                SparseTable(**settings, device="cpu")  # so that bad settings count as damage
            table = cls(**settings, **options)
            table._on_each_shard(fill)
        return table


def _refuse_a_layers_file(saved: Saved) -> None:
    if saved.is_a_layers:
        with saved.expecting_damage():
            dim = saved.header.settings["dim"]
        saved.refuse(
            f"is the table of an Embedding or an EmbeddingBag of dim {dim}: load it with that "
            "layer's table.load"
        )
