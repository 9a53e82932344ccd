"""A CUDA context whose memory is the host's. Numba's own device arrays work on top of it."""

import contextlib
import ctypes
import functools
import importlib
from typing import Any, NoReturn

import numpy as np

from ....compiler.compilers import cuda
from ...gpu import numba_arrays
from .. import new_arrays
from .device import MEMORY_BYTES, SimulatedDevice
from .patches import Patches
from .streams import event_type, stream_type

_ALIGNMENT = 256
_LEGACY_STREAM, _PER_THREAD_STREAM = 1, 2


def _zeros(size: int) -> np.ndarray:
    whole = np.zeros(size + _ALIGNMENT, np.uint8)
    return whole[-whole.ctypes.data % _ALIGNMENT :][:size]


def _refuse(owner: object, name: str) -> NoReturn:
    if name.startswith("_"):
        raise AttributeError(name)
    raise NotImplementedError(f"the simulator has no {name}, which needs a driver")


class SimulatedContext:
    __getattr__ = _refuse

    def __init__(self, driver: Any) -> None:
        self.device, self.extras = SimulatedDevice(self), dict[object, object]()
        self._driver, self._stream, self.create_event = (
            driver,
            stream_type(driver),
            event_type(driver),
        )
        self._shared = type("HostMemory", (driver.MemoryPointer, driver.mviewbuf.MemAlloc), {})

    def memalloc(self, size: int) -> Any:
        memory = _zeros(size)
        return self._driver.MemoryPointer(self, ctypes.c_void_p(memory.ctypes.data), size, memory)

    def mempin(self, owner: object, pointer: int, size: int, mapped: bool = False) -> Any:
        """Return memory that is a device's pointer and a host's buffer at once."""
        memory = self._shared(self, ctypes.c_void_p(pointer), size, np.asarray(owner))
        memory.host_pointer = memory._bufptr_ = pointer
        memory._buflen_ = size
        return memory

    def memhostalloc(self, size: int, *flags: bool, **named: bool) -> Any:
        memory = _zeros(size)
        return self.mempin(memory, memory.ctypes.data, size)

    memallocmanaged = memhostalloc

    def get_memory_info(self) -> tuple[int, int]:
        return self._driver.MemoryInfo(MEMORY_BYTES, MEMORY_BYTES)

    def create_stream(self) -> object:
        return self._stream()

    def create_external_stream(self, handle: int) -> object:
        if not isinstance(handle, int):
            raise TypeError(f"an external stream's handle must be an int, got {handle!r}")
        return self._stream(handle, external=True)

    def get_default_stream(self) -> object:
        return self._stream(0)

    def get_legacy_default_stream(self) -> object:
        return self._stream(_LEGACY_STREAM)

    def get_per_thread_default_stream(self) -> object:
        return self._stream(_PER_THREAD_STREAM)

    def defer_cleanup(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def _nothing(self) -> None:
        pass

    synchronize = reset = push = pop = _nothing

    @property
    def deallocations(self) -> list[object]:
        """Memory is freed at once, so none waits."""
        return []


def _module(name: str) -> Any:
    return importlib.import_module(f"numba.cuda.{name}")


@functools.cache
def _context() -> SimulatedContext:
    return SimulatedContext(_module("cudadrv.driver"))


def _assigning(rank: int) -> object:
    """Stand in for the kernel behind `device_array[index] = value`, which is not the user's."""

    def assign(target: object, source: object) -> None:
        view = numba_arrays.simulated_view(target)
        view[...] = numba_arrays.simulated_view(source)
        new_arrays.note_write(*np.lib.array_utils.byte_bounds(view))

    return type("Assignment", (), {"forall": staticmethod(lambda *args, **named: assign)})


def replace_the_driver(patches: Patches) -> None:
    driver, devices, context = _module("cudadrv.driver"), _module("cudadrv.devices"), _context()
    on_device, on_host, gpus = numba_arrays.simulated_address, driver.host_pointer, [context.device]

    def copier(target_of: Any, source_of: Any) -> Any:
        def copy(dst: object, src: object, size: int, stream: object = 0) -> None:
            ctypes.memmove(start := target_of(dst), source_of(src), size)
            new_arrays.note_write(start, start + size)

        return copy

    def checked_stream(stream: object) -> object:
        if stream and not isinstance(stream, driver.Stream):
            raise TypeError(f"a launch needs one of Numba's streams or 0, got {stream!r}")
        return stream or context.get_default_stream()

    def context_of(number: int | None) -> object:
        return gpus[int(number or 0)].get_primary_context()

    patches.set(
        driver,
        host_to_device=copier(on_device, functools.partial(on_host, readonly=True)),
        device_to_host=copier(on_host, on_device),
        device_to_device=copier(on_device, on_device),
        device_memset=lambda dst, val, size, stream=0: ctypes.memset(on_device(dst), val, size),
        _to_core_stream=checked_stream,
    )
    patches.set(
        type(driver.driver),
        __getattr__=_refuse,
        is_available=True,
        get_version=lambda _: (13, 0),
        get_device_count=lambda _: 1,
        get_device=lambda _, devnum=0: gpus[devnum],
        cuProfilerStart=lambda _: None,
        cuProfilerStop=lambda _: None,
    )
    patches.set(
        devices._runtime,
        get_or_create_context=context_of,
        ensure_context=contextlib.nullcontext,
        reset=lambda: None,
    )
    patches.set(type(devices.gpus), lst=property(lambda _: gpus), current=context.device)
    patches.set(_module("cudadrv.devicearray"), _assign_kernel=_assigning)
    patches.set(
        cuda,
        is_available=lambda: True,
        cuda_error=lambda: None,
        event_elapsed_time=lambda start, end: start.elapsed_time(end),
    )
