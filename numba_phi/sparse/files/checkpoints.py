"""A saved table as a whole: one file, or a folder with a file for each shard and a manifest.

docs/sparse.md describes the format.
"""

import contextlib
import errno
import json
import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, NoReturn

import numpy as np

from . import drafts, files
from .files import Header, PathLike

MANIFEST, MANIFEST_VERSION = "manifest.json", 1
_SHARD = re.compile(r"shard-\d+-[0-9a-f]{16}\.npz")

KeyFilter = Callable[[np.ndarray], np.ndarray]  # from keys to a mask of those to keep


def remove_unused_shards(folder: Path) -> None:
    """Remove the shards that belong to neither the manifest nor a running save."""
    manifest = folder / MANIFEST

    def is_waste(shard: Path) -> bool:  # read anew, since another save may just have finished
        return not manifest.exists() or shard.name.encode() not in manifest.read_bytes()

    drafts.remove_unlocked(folder, _SHARD, is_waste)


def write_shard(
    locks: contextlib.ExitStack, folder: Path, rank: int, write: Callable[[IO[bytes]], None]
) -> str:
    """Write a shard under a new name, so that the last checkpoint stays whole. Return that name."""
    if folder.is_file():
        raise NotADirectoryError(errno.ENOTDIR, "a sharded table is saved to a folder", str(folder))
    folder.mkdir(exist_ok=True)
    path = drafts.create_locked(locks, lambda: folder / f"shard-{rank}-{secrets.token_hex(8)}.npz")
    try:
        with drafts.writing(path) as file:
            write(file)
    except BaseException:
        path.unlink()
        raise
    return path.name


def commit(folder: Path, names: Sequence[str]) -> None:
    """Make these shards the folder's checkpoint, and then remove those of earlier saves."""
    if not all((folder / name).is_file() for name in names):
        raise FileNotFoundError(errno.ENOENT, "all ranks must share the folder", str(folder))
    with drafts.replacing(folder / MANIFEST) as file:
        file.write(json.dumps({"format_version": MANIFEST_VERSION, "shards": names}).encode())
    remove_unused_shards(folder)


def refuse_part_of_folder(path: Path) -> None:
    if (path.name == MANIFEST or _SHARD.fullmatch(path.name)) and header_at(path.parent):
        raise ValueError(f"{path} is a part of a sharded table's checkpoint: save to another path")


def _shards_in(op: str, folder: Path) -> list[Path]:
    if not (folder / MANIFEST).is_file():
        raise FileNotFoundError(errno.ENOENT, "no save to this folder has finished", str(folder))
    with files.expecting_damage(op, folder):
        manifest = json.loads((folder / MANIFEST).read_bytes())
        version = int(manifest["format_version"])
    files.check_version(op, folder, version, MANIFEST_VERSION)
    with files.expecting_damage(op, folder):
        names = manifest["shards"]
        if not names or not all(_SHARD.fullmatch(n) and (folder / n).is_file() for n in names):
            raise ValueError("a shard is missing")
    return [folder / name for name in names]


class Saved:
    """The header, the keys and the rows of some open files, as if they were one.

    `op` is the call that reads them. The bytes of a `state_dict` or a pickle have no `path`.
    """

    def __init__(self, op: str, path: PathLike | None, opened: Sequence[IO[bytes]]) -> None:
        self.op, self._name = op, "the state" if path is None else path
        self.path = None if path is None else Path(path).resolve()
        self._readers = [files.Reader(op, self._name, file) for file in opened]
        self.header, self.is_a_layers = kind = self._readers[0].header, self._readers[0].is_a_layers
        if any((each.header, each.is_a_layers) != kind for each in self._readers):
            self.refuse("is corrupt: its shards are from different saves")

    def refuse(self, reason: str) -> NoReturn:
        raise ValueError(f"{self.op}: {self._name} {reason}")

    def refuse_delta(self) -> None:
        if self.header.parent is not None:
            self.refuse("is a delta: load its base, and then use load_delta")

    def expecting_damage(self) -> contextlib.AbstractContextManager[None]:
        return files.expecting_damage(self.op, self._name)

    def keep(self, wanted: KeyFilter) -> None:
        """Read `evicted`, and those `keys` that are wanted. `chunks` then gives their rows."""
        keys = [reader.keys("keys") for reader in self._readers]
        self._masks = list(map(wanted, keys))
        pairs = zip(keys, self._masks, strict=True)
        self.keys = np.concatenate([some if mask.all() else some[mask] for some, mask in pairs])
        self.evicted = self.joined("evicted")

    def joined(self, name: str) -> np.ndarray:
        return np.concatenate([reader.keys(name) for reader in self._readers])

    def chunks(self, columns: int, length: int) -> Iterator[np.ndarray]:
        """Read the rows, at most `length` at a time."""
        for reader, mask in zip(self._readers, self._masks, strict=True):
            if mask.any() or not mask.size:
                for k, chunk in enumerate(reader.chunks(mask.size, columns, length)):
                    some = mask[k * length : (k + 1) * length]
                    yield chunk if some.all() else chunk[some]


@contextlib.contextmanager
def opened(op: str, path: PathLike) -> Iterator[Saved]:
    paths = _shards_in(op, Path(path)) if Path(path).is_dir() else [path]
    with contextlib.ExitStack() as stack:
        yield Saved(op, path, [stack.enter_context(open(each, "rb")) for each in paths])


def header_at(path: Path) -> Header | None:
    """Return the header of the table or the delta at a path, if there is one."""
    if path.is_file() or path.is_dir():
        with contextlib.suppress(FileNotFoundError, files.DamageError), opened("save", path) as old:
            return old.header
    return None
