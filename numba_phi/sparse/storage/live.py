"""`LiveTable`: a `Store` whose calls take effect in their order, mostly without waiting."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ...backends.gpu import driver
from ...compiler.aliases import Ptr
from ...core import handles
from ...core.context import DeviceContext
from ...core.dtypes import INT64
from ...core.tensor import DenseTensor
from ...ops.replay import packed
from .guard import Guard
from .store import Store
from .tiers import TieredStore

# The spare rows that a table on a GPU may keep: so many for each key, or else so many bytes. The
# larger figure is for a table whose last push had to do without.
SPARE_PER_KEY, SPARE_BYTES, MOST_SPARE_BYTES = 8, 32 << 20, 1 << 30
UNUSED, ALARM = range(2)


class Report(NamedTuple):
    """What a push tells the host, which reads `status` without waiting for the device."""

    skipped: Ptr  # a count for each reason that `step` gives
    status: Ptr  # UNUSED: positions pushed that did not become rows. ALARM: a key was skipped.
    rows: Ptr  # the index's count


class _Order:
    """Puts a stream's work after a table's earlier calls, and before its later ones."""

    def __init__(self, last_use: driver.Event | None) -> None:
        self._last_use = last_use
        # The default stream need not wait for itself, unless a graph's replay may record the event.
        # Any other handle may name a new stream in each call.
        self._was_default = self._is_in_graph = False

    def enter(self, stream: int, is_captured: bool = False) -> None:
        if self._last_use and (stream or not self._was_default):
            self._is_in_graph |= is_captured
            self._last_use.block(stream, is_captured)

    def leave(self, stream: int, is_captured: bool = False) -> None:
        if self._last_use:
            self._was_default = False
            self._last_use.record(stream, is_captured)
            self._was_default = not (stream or self._is_in_graph)

    def run(
        self, stream: int, work: Callable[..., object], *args: object, is_captured: bool = False
    ) -> None:
        self.enter(stream, is_captured)
        try:
            work(*args)
        finally:
            self.leave(stream, is_captured)


class LiveTable:
    """Its methods, and the private ones of its subclasses, expect to run in `_guard.run`."""

    _handle: handles.Handle

    def __init__(self, store: Store) -> None:
        self._guard, self._is_modified = Guard(), False  # since the last save or load
        self._settle(store)
        handles.register(self)

    def _settle(self, store: Store) -> None:
        """Use a store from now on, which may be on another device than the last."""
        dev_ctx = store.dev_ctx
        skipped, (pinned, status) = dev_ctx.clear(dev_ctx.empty(3, INT64)), dev_ctx.pinned(2)
        self._pushed = store.count()  # which waits for the memory to be ready
        self._store, self._target, self._skipped = store, dev_ctx.target, skipped
        self._report = packed(dev_ctx.target, Report(skipped, pinned, store.index.count))
        self._status = status.data  # which keeps the pinned memory alive
        self._runs_ahead = dev_ctx.gpu is not None and store.budget is None
        self._spare_bytes = SPARE_BYTES
        self._order = _Order(driver.Event(dev_ctx.gpu) if dev_ctx.gpu else None)

    @contextlib.contextmanager
    def _synchronized(self) -> Iterator[Store]:
        """Give the store to work that waits for the device, and then note the number of rows."""
        order, stream = self._order, self._store.dev_ctx.stream
        try:
            order.enter(stream)
            try:
                yield self._store
            finally:
                order.leave(stream)
        finally:
            self._status[UNUSED] = self._pushed - self._store.count()

    def _promote(self, dev_ctx: DeviceContext, look_up: Callable[[], DenseTensor]) -> None:
        """Bring the rows that a call is about to read to the device, if the table has two tiers."""
        store = self._store
        if isinstance(store, TieredStore) and store.has_cold_rows and not self._guard.is_nested:
            with self._guard.changing():
                self._order.run(dev_ctx.stream, lambda: store.promote(dev_ctx, look_up()))

    # ---- Room for new keys ----

    def _room_maker(self, positions: int) -> Callable[[int], Any] | None:
        """Return None if each position may become a row, and else what makes room for the keys."""
        store = self._store
        fits = self._pushed - self._status[UNUSED] + positions <= store.capacity
        if self._runs_ahead and not fits:
            with self._synchronized():
                fits = store.count() + _room_to_run_ahead(positions) <= store.capacity
        return None if fits else functools.partial(self._make_room, positions)

    def _make_room(self, positions: int, keys: int) -> Any:
        """Grow for some keys, and return the store's `packed` index and rows.

        On a GPU it grows further, so that the next pushes need not wait.
        """
        with self._synchronized() as store:
            count, spare = store.count(), 0
            if self._runs_ahead:
                limit = max(SPARE_PER_KEY * (count + keys), self._spare_bytes // store.row_bytes)
                spare = min(_room_to_run_ahead(positions), limit) if limit >= positions else 0
                self._spare_bytes = self._spare_bytes if spare else MOST_SPARE_BYTES
            store.reserve(count + keys, count + spare)
        return store.packed

    def _note_change(self, positions: int) -> None:
        """Note that a change by so many positions has been launched, and so has not failed."""
        self._pushed, self._is_modified = self._pushed + positions, True


def _room_to_run_ahead(positions: int) -> int:
    """Return the rows for a few pushes. Until a push ends, each position may be a new key."""
    return positions + min(3 * positions, 1 << 23)
