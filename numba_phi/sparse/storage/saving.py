"""`SavableTable`: which file a table equals, and how its shards' rows get to one and back."""

import abc
import contextlib
import io
import itertools
import secrets
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple, TypeVar

import numpy as np

from ...compiler import interrupts
from ..files import checkpoints, drafts, files
from ..files.checkpoints import Saved
from ..files.files import Header, PathLike, Progress, Settings
from ..keys.hash_index import has_duplicates
from .live import LiveTable
from .store import Store, chunk_rows

T = TypeVar("T")
EMPTY = "empty"  # the state of a table that no file holds


class _Rows(NamedTuple):
    keys: np.ndarray
    chunks: Iterable[np.ndarray]

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Read all the chunks, since another shard cannot read them lazily."""
        return _Rows, (self.keys, list(self.chunks))


class SavableTable(LiveTable, abc.ABC):
    _state = EMPTY  # as of the last save or load
    _file: Path | None = None  # that it last saved or loaded

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self._evicted = store.no_keys  # since the last save or load

    # ---- What each kind of table does in its own way ----

    @abc.abstractmethod
    def _settings(self) -> Settings:
        """Return the settings as a file holds them."""

    @abc.abstractmethod
    def _columns_in(self, saved: Saved) -> int:
        """Return the columns of a file's rows, and refuse a file that this table cannot take."""

    def _prepare_for(self, saved: Saved, rows: int) -> None:
        """Make room for so many rows, like those of a file that has been checked."""
        self._store.reserve(rows)

    def _take_all_but_rows(self, saved: Saved) -> None:
        """Take what a file holds beside its rows."""

    def _candidates(self) -> np.ndarray | None:
        """Return this shard's counts of keys that wait for a row, if its files hold those."""
        return None

    # ---- What a sharded table does in its own way ----

    _is_collective, _rank, _ranks = False, 0, 1

    def _on_each_shard(self, work: Callable[[], T]) -> list[T]:
        """Do some work on every shard, and return all their results."""
        return [work()]

    def _owns(self, keys: np.ndarray) -> np.ndarray:
        return np.ones(len(keys), bool)

    def _write(self, path: Path, write: Callable[[IO[bytes]], None]) -> None:
        checkpoints.refuse_part_of_folder(path)
        with drafts.replacing(path) as file:
            write(file)

    # ---- Writing and reading ----

    def _everything(self, columns: int) -> tuple[np.ndarray, Iterator[np.ndarray]]:
        """Return the keys of all shards, and their rows in chunks."""
        shards = self._on_each_shard(lambda: _Rows(*self._store.read(True, columns)))
        keys = np.concatenate([shard.keys for shard in shards])
        return keys, itertools.chain.from_iterable(shard.chunks for shard in shards)

    def _header(self, is_delta: bool) -> Header:
        """Make the header of a file. An unchanged table keeps the name of its state."""
        is_known = not self._is_modified and (is_delta or self._state != EMPTY)
        names = self._on_each_shard(lambda: None if is_known else secrets.token_hex(16))
        state = next(filter(None, names), self._state)
        return Header(self._settings(), state, self._state if is_delta else None)

    def _now_equals(self, header: Header, path: Path | None) -> None:
        """Note that the table equals a file, so that the next delta starts from there."""
        self._store.mark(0)
        self._state, self._is_modified, self._evicted = header.state, False, self._store.no_keys
        self._file = path or self._file

    def _check_parent_of_delta(self, path: Path) -> None:
        """Look for the file that a delta would follow: where it was, or else beside the delta."""
        beside = path.parent.glob("*")
        for each in itertools.chain([self._file] if self._file else [], beside):
            with contextlib.suppress(OSError, ValueError):
                if (header := checkpoints.header_at(each)) and header.state == self._state:
                    return
        raise ValueError(
            "save_delta: the delta would follow no file on the disk, since the last one is gone or "
            "the rows came from a state_dict or a copy. Call save first"
        )

    def _save(self, name: PathLike, progress: Progress, is_delta: bool) -> None:
        def check_place() -> None:
            if checkpoints.header_at(path):
                raise ValueError(
                    f"save_delta: {path} holds a table's file, which a delta never replaces: give "
                    "each delta a path of its own"
                )

        def write(file: IO[bytes]) -> None:
            keys, chunks = store.read(not is_delta, store.columns)
            chunks = files.with_progress(op, chunks, len(keys), progress)
            evicted = self._evicted if is_delta else store.no_keys
            files.write(file, header, evicted, keys, store.columns, chunks, self._candidates())
            if is_delta:
                check_place()  # another process may have saved there meanwhile
            to_the_end.enter_context(interrupts.deferred())

        op, path = "save_delta" if is_delta else "save", Path(name).resolve()
        with contextlib.ExitStack() as to_the_end, self._synchronized() as store:
            if is_delta:
                self._on_each_shard(check_place)
            if is_delta and self._state != EMPTY:
                self._on_each_shard(lambda: self._check_parent_of_delta(path))
            header = self._header(is_delta)
            self._write(path, write)
            with self._guard.changing():
                self._now_equals(header, path)

    def _read_keys(self, saved: Saved) -> None:
        saved.keep(self._owns)
        if has_duplicates(saved.keys) or has_duplicates(saved.evicted):
            saved.refuse("is corrupt: it holds a key twice")

    def _apply(self, saved: Saved, progress: Progress) -> None:
        """Apply a delta or a whole table. Nothing changes until every shard has read all of it.

        The rows are read a second time, and not kept, unless they come from the disk to a table
        that has no budget.
        """
        columns, is_whole = self._columns_in(saved), saved.header.parent is None
        is_streamed = saved.path is None or self._store.budget is not None
        kept: list[np.ndarray] = []

        def chunks() -> Iterator[np.ndarray]:
            return saved.chunks(columns, min(chunk_rows(columns), len(saved.keys) // 8 + 256))

        def read() -> None:
            self._read_keys(saved)
            for chunk in files.with_progress(saved.op, chunks(), len(saved.keys), progress):
                kept.extend([] if is_streamed else [chunk])

        def prepare() -> None:
            store, keys = self._store, saved.keys
            with self._guard.changing():
                self._prepare_for(
                    saved, len(keys) if is_whole else store.count() + store.count_new(keys)
                )

        with self._synchronized():
            self._on_each_shard(read)
            self._on_each_shard(prepare)
            with self._guard.changing():
                store = self._store
                evicted = store.read(True, 0)[0] if is_whole else saved.evicted
                store.write(evicted, saved.keys, chunks() if is_streamed else kept)
                self._take_all_but_rows(saved)
                self._now_equals(saved.header, saved.path)
                if evicted.size:
                    store.trim()

    def _to_bytes(self) -> memoryview:
        """Return what `save` would write to one file. The next delta is not affected."""
        with self._synchronized() as store:
            file, header = io.BytesIO(), self._header(is_delta=False)
            keys, chunks = self._everything(store.columns)
            found = [each for each in self._on_each_shard(self._candidates) if each is not None]
            candidates = np.concatenate(found) if found else None
            files.write(file, header, store.no_keys, keys, store.columns, chunks, candidates)
        return file.getbuffer()

    def _from_bytes(self, op: str, content: memoryview) -> None:
        """Replace the rows with those from `_to_bytes`."""
        saved = Saved(op, None, [files.InMemory(content)])
        saved.refuse_delta()
        self._apply(saved, False)
