"""Files that take their place only once they are whole, and the removal of those that never did.

A save locks its file. The lock ends with the process, so a draft with none was left by a kill.
"""

import contextlib
import errno
import os
import re
import secrets
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

if sys.platform != "win32":  # where a file that is open can be neither removed nor renamed
    import fcntl

_DRAFT = re.compile(r"\..+\.[0-9a-f]{8}\.part", re.DOTALL)


def create_locked(locks: contextlib.ExitStack, new_path: Callable[[], Path]) -> Path:
    """Create an empty file, which `remove_unlocked` leaves alone until `locks` is closed."""
    while True:
        (path := new_path()).touch(exist_ok=False)
        if sys.platform != "win32":
            with contextlib.suppress(OSError):  # with no locks, nothing gets removed either
                fcntl.flock(locks.enter_context(path.open("r+b")), fcntl.LOCK_EX)
        if path.exists():  # or else it was removed just before it was locked
            return path


def remove_unlocked(folder: Path, name: re.Pattern[str], is_waste: Callable[[Path], bool]) -> None:
    """Remove the files with such a name that are waste, and that no running save has locked."""
    for path in folder.glob("*"):
        if name.fullmatch(path.name):
            with contextlib.suppress(OSError), contextlib.ExitStack() as locks:
                if sys.platform != "win32":
                    fcntl.flock(locks.enter_context(path.open("rb")), fcntl.LOCK_SH | fcntl.LOCK_NB)
                if is_waste(path):
                    path.unlink()


def _is_ours(draft: Path) -> bool:
    with draft.open("rb") as file:
        start = file.read(64)
    return not start or b"format_version" in start


def _flush_to_disk(descriptor: int) -> None:
    if sys.platform == "darwin":  # whose `fsync` leaves the data in the drive's cache
        with contextlib.suppress(OSError):  # not every file system can do more
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[IO[bytes]]:
    """Open a file, all of which is on the disk once the block ends."""
    with path.open("r+b") as file:
        yield file
        file.flush()
        _flush_to_disk(file.fileno())


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Open a draft, which takes the place of `path` only once all of it is on the disk."""
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, "a table is saved to a file", str(path))
    if not path.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "no folder to save the table in", str(path.parent))
    remove_unlocked(path.parent, _DRAFT, _is_ours)
    with contextlib.ExitStack() as locks:
        name = path.name[:50]
        draft = create_locked(locks, lambda: path.with_name(f".{name}.{secrets.token_hex(4)}.part"))
        locks.callback(draft.unlink, missing_ok=True)
        with writing(draft) as file:
            yield file
        if path.exists():
            draft.chmod(path.stat().st_mode)
        os.replace(draft, path)
    with contextlib.suppress(OSError):  # not every system can flush a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            _flush_to_disk(folder)
        finally:
            os.close(folder)
