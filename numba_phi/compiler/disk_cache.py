"""Compiled kernels, kept between processes.

An entry's name is a digest of the package's code, the compilers' versions and settings, the
hardware, the kernel's types and any user's code in it, so nothing stale is ever found. A missing,
damaged or unwritable entry only costs a compile.
"""

import contextlib
import functools
import hashlib
import os
import re
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType

import llvmlite
import numba
import numpy as np

from . import FOLDERS_OF_KERNELS, SOURCES_AT_IMPORT, compilers, source_stamps
from .launch import Launch

MAX_BYTES = 512 << 20  # beyond this, the entries that have gone unused the longest are removed
_CHECKSUM_BYTES = 32
_TALLY, _TALLY_UNIT = "numba_phi.tally", 1024  # a file with a byte for so many bytes of entries
_OUR_FILE = re.compile(r".+_[0-9a-f]{32}(\.[0-9a-f]+\.part)?")

# What changes the code, among the settings in `numba.config`.
_SETTINGS = re.findall(
    r"\w+",
    """OPT LOOP_VECTORIZE SLP_VECTORIZE ENABLE_AVX DISABLE_INTEL_SVML BOUNDSCHECK DEBUGINFO_DEFAULT
    EXTEND_VARIABLE_LIFETIMES LLVM_REFPRUNE_PASS LLVM_REFPRUNE_FLAGS ENABLE_PROFILING DEBUG_JIT
    DEBUG_NRT FULL_TRACEBACKS FORCE_CUDA_CC CUDA_DEBUGINFO_DEFAULT
    CUDA_ENABLE_NRT CUDA_NRT_STATS""",
)


def directory() -> Path:
    """Return `NUMBA_PHI_CACHE_DIR`, or `numba_phi` in the user's cache folder."""
    chosen = os.environ.get("NUMBA_PHI_CACHE_DIR")
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(chosen) if chosen else Path(base, "numba_phi")


def _settings() -> str:
    numba.config.reload_config()  # as each compile does
    return repr([getattr(numba.config, name, None) or None for name in _SETTINGS])


_SETTINGS_AT_IMPORT = _settings()


def meaning(code: object) -> object:
    """Return what a code object or a constant does, without its place in a file.

    The result has the same `repr` in every process.
    """
    if isinstance(code, frozenset):
        return sorted(map(repr, code))
    if not isinstance(code, CodeType):
        return code
    names = code.co_qualname, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    arguments = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    return names, arguments, code.co_code, code.co_exceptiontable, [*map(meaning, code.co_consts)]


@functools.cache
def _build_digest() -> str:
    """Digest the versions, and the bytecode that an import gets, which may be from a stale .pyc."""
    versions = [sys.version, np.__version__, numba.__version__, llvmlite.__version__]
    versions.append(getattr(sys.modules.get("numba_cuda"), "__version__", ""))
    digest = hashlib.sha256(repr((versions, compilers.SIMULATED, _SETTINGS_AT_IMPORT)).encode())
    for path in sorted(SOURCES_AT_IMPORT):
        code = SourceFileLoader(path.stem, str(path)).get_code(path.stem)
        digest.update(repr((path.parts[-2:], meaning(code))).encode())
    return digest.hexdigest()


def _is_as_imported() -> bool:
    """Tell whether the files and the settings still describe the code in this process."""
    return (source_stamps(), _settings()) == (SOURCES_AT_IMPORT, _SETTINGS_AT_IMPORT)


def entry_name(launch: Launch, hardware: object) -> str | None:
    """Name a launch's kernel on some hardware, or return None if it cannot be kept."""
    key = repr(launch.key())
    folders = set(re.findall(r"numba_phi\.(\w+)", key))
    is_digested = launch.is_portable() and folders <= FOLDERS_OF_KERNELS
    return name_for(launch.name, (hardware, key)) if is_digested else None


def name_for(label: str, key: object) -> str | None:
    """Name an entry that depends on the key and on the package, or return None if it cannot be."""
    if not SOURCES_AT_IMPORT:
        return None
    try:
        identity = repr((_build_digest(), key))
        if _is_as_imported():  # which comes second, in case a file changes while it is read
            return f"{label}_{hashlib.sha256(identity.encode()).hexdigest()[:32]}"
    except (OSError, SyntaxError):  # a source file is being replaced
        pass
    return None


def load(name: str | None) -> bytes | None:
    if name is None:
        return None
    path, content = directory() / name, b""
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        os.utime(path)
    checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    return payload if hashlib.sha256(payload).digest() == checksum else None


def store(name: str | None, payload: bytes) -> None:
    if name is None:
        return
    with contextlib.suppress(OSError):
        folder = directory()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = folder / f"{name}.{os.urandom(8).hex()}.part"
        draft.write_bytes(hashlib.sha256(payload).digest() + payload)
        draft.replace(folder / name)
        _count(folder, _CHECKSUM_BYTES + len(payload))


def _units(size: int) -> int:
    return -(-size // _TALLY_UNIT)


def _count(folder: Path, size: int) -> None:
    """Add an entry to the tally, which all processes append to, and list the folder only if full.

    The tally may be too high, since an entry may be written twice or removed by hand.
    """
    with open(folder / _TALLY, "ab", buffering=0) as tally:
        is_new = not tally.tell()
        tally.write(bytes(_units(size)))
        counted = tally.tell()
        if is_new or counted * _TALLY_UNIT > MAX_BYTES:
            left = _evict(folder)
            added_since = max(os.fstat(tally.fileno()).st_size - counted, 0)
            tally.truncate(left + added_since)


def _evict(folder: Path) -> int:
    """Keep the newest entries in 7/8 of the limit, and return their units. Leave others' files."""
    total, left, entries = 0, 0, []
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):  # another process may be evicting too
            if _OUR_FILE.fullmatch(path.name):
                entries.append(((status := path.stat()).st_mtime_ns, status.st_size, path))
    for _, size, path in sorted(entries, reverse=True):
        if (total := total + _units(size)) * _TALLY_UNIT > MAX_BYTES // 8 * 7:
            path.unlink(missing_ok=True)
        else:
            left = total
    return left
