"""Compiled library kernels, kept between processes.

An entry's name is a digest of the package's sources, the compilers' versions, the hardware and
the kernel's types, so nothing stale is ever found. A missing, damaged or unwritable entry only
costs a compile.
"""

import contextlib
import functools
import hashlib
import os
import sys
import tempfile
from pathlib import Path

import llvmlite
import numba
import numpy as np

from . import compilers
from .launch import Launch

PACKAGE = Path(__file__).resolve().parent.parent
_CHECKSUM_BYTES = 32


def directory() -> Path:
    """`NUMBA_PHI_CACHE_DIR`, or `numba_phi` in the user's cache folder."""
    chosen = os.environ.get("NUMBA_PHI_CACHE_DIR")
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(chosen) if chosen else Path(base, "numba_phi")


@functools.cache
def _build_digest() -> str:
    versions = [sys.version, np.__version__, numba.__version__, llvmlite.__version__]
    versions.append(getattr(sys.modules.get("numba_cuda"), "__version__", ""))
    digest = hashlib.sha256(repr((versions, compilers.SIMULATED)).encode())
    for source in sorted(PACKAGE.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()


def entry_name(launch: Launch, hardware: object) -> str | None:
    """The name of a launch's kernel on some hardware, or None if it holds a user's code."""
    if not launch.is_library_code():
        return None
    identity = repr((_build_digest(), hardware, launch.key()))
    return f"{launch.name}_{hashlib.sha256(identity.encode()).hexdigest()[:32]}"


def load(name: str | None) -> bytes | None:
    if name is None:
        return None
    try:
        content = (directory() / name).read_bytes()
    except OSError:
        return None
    checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    return payload if hashlib.sha256(payload).digest() == checksum else None


def store(name: str | None, payload: bytes) -> None:
    if name is None:
        return
    with contextlib.suppress(OSError):
        folder = directory()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            draft = Path(scratch, name)
            draft.write_bytes(hashlib.sha256(payload).digest() + payload)
            draft.replace(folder / name)
