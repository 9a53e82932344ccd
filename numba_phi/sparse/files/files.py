"""A table's files: `.npz` archives that are written in chunks and read with checks.

docs/sparse.md describes the format.
"""

import contextlib
import functools
import io
import json
import os
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from ...core.tensor import Shape

FORMAT_VERSION = 3
_KEYS, _VALUES = np.dtype("<u8"), np.dtype("<f4")

PathLike = str | os.PathLike[str]
Progress = bool | Callable[[int, int], None]
Settings = dict[str, Any]  # the arguments of the table, as JSON


class DamageError(ValueError):
    """A file is not a table's, or no longer."""


class Header(NamedTuple):
    settings: Settings
    state: str  # names what the table holds once this file is loaded
    parent: str | None  # for a delta, the state that it applies to


class InMemory(io.BytesIO):
    """Reads some bytes as a file, without the copy that its base class would make."""

    def __init__(self, content: memoryview) -> None:
        self._content, self._at = content.cast("B"), 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(offset + (0, self._at, len(self._content))[whence], 0)
        return self._at

    def tell(self) -> int:
        return self._at

    def read(self, size: int | None = -1) -> bytes:
        part = self._content[self._at :][: None if size is None or size < 0 else size]
        self._at += len(part)
        return bytes(part)


def with_progress(
    op: str, chunks: Iterable[np.ndarray], total: int, progress: Progress
) -> Iterator[np.ndarray]:
    done = 0
    for chunk in chunks:
        yield chunk
        done += len(chunk)
        if callable(progress):
            progress(done, total)
        elif progress:
            end = "\n" if done == total else ""
            print(f"\r{op}: {done:,} of {total:,} rows", end=end, file=sys.stderr, flush=True)


def write(
    file: IO[bytes],
    header: Header,
    evicted: np.ndarray,
    keys: np.ndarray,
    columns: int,
    chunks: Iterable[np.ndarray],
    candidates: np.ndarray | None,
) -> None:
    """Write a `SparseTable`'s file, or with the `candidates` for admission a layer's."""
    whole = {
        "format_version": np.array(FORMAT_VERSION, "<i8"),
        "header": np.array(json.dumps(header._asdict())),
        "evicted": evicted.view(_KEYS),
        "keys": keys.view(_KEYS),
    }
    if candidates is not None:
        whole["candidates"] = candidates.view(_KEYS)
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in whole.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, array, allow_pickle=False)
        with archive.open("rows.npy", "w", force_zip64=True) as member:
            shape = len(keys), columns
            npy.write_array_header_1_0(
                member, {"descr": _VALUES.str, "fortran_order": False, "shape": shape}
            )
            for chunk in chunks:
                member.write(chunk.data.cast("B"))


@contextlib.contextmanager
def expecting_damage(op: str, path: PathLike) -> Iterator[None]:
    damage = zipfile.BadZipFile, zlib.error, EOFError, KeyError, RuntimeError, OSError
    try:
        yield
    except (*damage, TypeError, ValueError) as error:
        raise DamageError(
            f"{op}: {path} is truncated, corrupt or not a table's file ({error})"
        ) from None


def check_version(op: str, path: PathLike, version: int, newest: int) -> None:
    if version > newest:
        raise ValueError(
            f"{op}: {path} has format version {version}, and this release reads up to {newest}: "
            "upgrade numba_phi"
        )


class Reader:
    """An open file. The archive's checksums are verified as each part is read to its end."""

    def __init__(self, op: str, path: PathLike, file: IO[bytes]) -> None:
        self._expecting_damage = functools.partial(expecting_damage, op, path)
        with self._expecting_damage():
            self._archive = zipfile.ZipFile(file)
            version = int(self._whole("format_version", "i", 0))
        check_version(op, path, version, FORMAT_VERSION)
        with self._expecting_damage():
            self.header = Header(**json.loads(str(self._whole("header", "U", 0))))
        self.is_a_layers = "candidates.npy" in self._archive.namelist()

    @contextlib.contextmanager
    def _member(
        self, name: str, kind: str, rank: int
    ) -> Iterator[tuple[IO[bytes], Shape, np.dtype]]:
        """Open an array, and check its shape and dtype against the size in the archive."""
        with self._archive.open(f"{name}.npy") as member:
            npy.read_magic(member)
            try:
                shape, is_fortran, dtype = npy.read_array_header_1_0(member)
            except Exception as error:  # its parser has errors of many types
                raise ValueError(f"{name} has a bad header") from error
            size = member.tell() + int(np.prod(shape, dtype=object)) * dtype.itemsize
            fits = size == self._archive.getinfo(f"{name}.npy").file_size
            if not fits or is_fortran or dtype.kind != kind or len(shape) != rank:
                raise ValueError(f"{name} has the wrong layout")
            yield member, shape, dtype

    def _whole(self, name: str, kind: str, rank: int) -> np.ndarray:
        with self._member(name, kind, rank) as (member, shape, dtype):
            return np.frombuffer(member.read(), dtype).reshape(shape)

    def keys(self, name: str) -> np.ndarray:
        """Read "keys", "evicted" or "candidates", as int64: `[N]`, or a layer's `[N, 2]`."""
        with self._expecting_damage():
            keys = self._whole(name, "u", 2 if self.is_a_layers else 1)
            firsts = keys[:, :1] if self.is_a_layers else keys
            if keys.dtype != _KEYS or keys.shape[1:] not in ((), (2,)) or not firsts.all():
                raise ValueError(f"{name} must be of uint64 and not 0")
        return keys.view(np.int64)

    def chunks(self, rows: int, columns: int, length: int) -> Iterator[np.ndarray]:
        """Read the rows, `length` at a time."""
        with self._expecting_damage(), self._member("rows", "f", 2) as (member, shape, dtype):
            if shape != (rows, columns) or dtype != _VALUES:
                raise ValueError("rows has the wrong layout")
            for start in range(0, shape[0], length):
                count = min(length, shape[0] - start)
                yield np.frombuffer(member.read(4 * count * columns), dtype).reshape(count, columns)
