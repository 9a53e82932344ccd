"""Turn Python into code for any target, and cache it. Only this and `backends` import Numba."""

from pathlib import Path

FOLDERS_OF_KERNELS = {
    *("compiler", "backends", "core", "device", "funcs"),
    *("ops", "user", "fused", "kernels", "sparse"),
}


def source_stamps() -> dict[Path, tuple[int, int, int]]:
    """Return the times and the size of each file that may go into the library's kernels."""
    package = Path(__file__).parent.parent
    paths = (path for name in FOLDERS_OF_KERNELS for path in (package / name).rglob("[!.]*.py"))
    return {path: ((s := path.stat()).st_mtime_ns, s.st_ctime_ns, s.st_size) for path in paths}


# The disk cache compares with these. They are taken here, where the import of those files begins.
SOURCES_AT_IMPORT = source_stamps()
