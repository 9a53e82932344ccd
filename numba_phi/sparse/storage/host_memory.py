"""Memory on the host that a device's kernels can reach, and how much of it is left."""

import contextlib
import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ...core.context import DeviceContext

_MEMINFO, _CGROUP = Path("/proc/meminfo"), Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
# For the controller of cgroups v2 and of v1: the limit, the use, and how the cache's fields start.
_NAMES = {"": ("max", "current", ""), "memory": ("limit_in_bytes", "usage_in_bytes", "total_")}
_MARGIN_BYTES = 64 << 20  # left to the rest of the program


def _field(path: Path, name: str) -> int:
    return int(re.findall(rf"^{name}:? +(\d+)", path.read_text(), re.MULTILINE)[0])


def _cgroups() -> Iterator[tuple[Path, str]]:
    """Yield the folders of this process's cgroup and of all above it, with their controller."""
    with contextlib.suppress(OSError):
        for controller, own in re.findall(r"(?m)^\d+:(|memory):/(.*)", _OWN_CGROUPS.read_text()):
            for each in Path(own), *Path(own).parents:
                yield _CGROUP / controller / each, controller


def available_bytes() -> float:
    """Return what Linux can give without killing a process. It would not refuse an allocation."""
    limits = [math.inf]
    with contextlib.suppress(OSError, IndexError):
        limits.append(1024 * _field(_MEMINFO, "MemAvailable"))
    for folder, controller in _cgroups():
        *ends, start = _NAMES[controller]
        with contextlib.suppress(OSError, IndexError, ValueError):  # the limit may read "max"
            most, used = (int((folder / f"memory.{end}").read_text()) for end in ends)
            fields = f"{start}active_file", f"{start}inactive_file"
            limits.append(most - used + sum(_field(folder / "memory.stat", x) for x in fields))
    return min(limits)


def require(size: int) -> None:
    """Raise MemoryError unless the host has so many bytes to spare."""
    if size >= 1 << 20 and size + _MARGIN_BYTES > (left := available_bytes()):
        raise MemoryError(f"the table needs {size} more bytes on the host, which has {left} left")


class HostContext(DeviceContext):
    """Allocates on the host: for a GPU, pinned memory that its kernels reach over the bus."""

    def allocate(self, size: int) -> tuple[object, int]:
        require(size)
        memory = self.gpu.pool.pinned(size) if self.gpu and size else np.empty(size, np.uint8)
        return memory, memory.ctypes.data
