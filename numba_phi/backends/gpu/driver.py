"""The CUDA driver, which lets a launch take any library's stream and memory.

Calls go through `cuda.bindings`, but for those of every launch and allocation, which are quicker
through ctypes. `library` and `device_count` work without the bindings.

Stream 0 is the legacy default stream. An environment variable can make the bindings take it for the
per-thread one, so they are given `stream or LEGACY_STREAM`.

While any thread captures a graph, CUDA takes an allocation, a free or a wait on any other for a
mistake, and spoils the capture. Ours are no part of that graph, so we make them in the *relaxed*
capture mode, which allows them.
"""

import contextlib
import ctypes
import functools
import queue
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

from ...compiler.compilers import bindings

LEGACY_STREAM = 1


class DriverError(RuntimeError):
    """A call to the CUDA driver failed."""


@functools.cache
def library() -> ctypes.CDLL:
    """Load and start the driver. Raises OSError if there is none, or DriverError."""
    driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    if status := driver.cuInit(0):
        raise _error(driver, status, "cuInit")
    return driver


def _error(driver: ctypes.CDLL, status: int, name: str) -> Exception:
    text = c_char_p()
    driver.cuGetErrorString(status, byref(text))
    message = f"{name} failed: {(text.value or b'unknown error').decode()} ({status})"
    is_memory = bindings and status == bindings.CUresult.CUDA_ERROR_OUT_OF_MEMORY
    return MemoryError(message) if is_memory else DriverError(message)


def call(name: str, *args: object) -> Any:
    """Call a function of `cuda.bindings`, and return its result, or a list if not just one."""
    status, *results = getattr(bindings, name)(*args)
    if status:
        raise _error(library(), int(status), name)
    return results[0] if len(results) == 1 else results


@functools.cache
def device_count() -> int:
    library().cuDeviceGetCount(byref(count := c_int()))
    return count.value


@functools.cache
def version() -> tuple[int, int]:
    """Return the newest version of CUDA that the driver supports."""
    return divmod(call("cuDriverGetVersion") // 10, 100)


def current_ordinal() -> int:
    """Return the ordinal of the GPU whose context is current in this thread, or else 0."""
    ordinal = c_int()
    with contextlib.suppress(OSError, DriverError):
        library().cuCtxGetDevice(byref(ordinal))
    return ordinal.value


def attribute(ordinal: int, name: str) -> int:
    """Return what the driver calls `CU_DEVICE_ATTRIBUTE_<name>`, for a GPU."""
    code = getattr(bindings.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return call("cuDeviceGetAttribute", code, call("cuDeviceGet", ordinal))


@functools.cache
def capability(ordinal: int) -> tuple[int, int]:
    major, minor = (attribute(ordinal, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
    return major, minor


def device_of(address: int) -> int:
    """Return the ordinal of the GPU that owns an address, or for a null one the current GPU."""
    if device_count() == 1:
        return 0
    if not address:
        return current_ordinal()
    # Some versions of `cuda.bindings` give 0 for this attribute, whatever the driver has written.
    code = int(bindings.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
    if status := library().cuPointerGetAttribute(byref(found := c_int()), code, c_uint64(address)):
        raise _error(library(), status, "cuPointerGetAttribute")
    return found.value


def is_capturing(stream: int) -> bool:
    """Tell whether work on a stream goes into a CUDA graph. The default stream's never does."""
    if stream <= LEGACY_STREAM:
        return False
    # A bad stream fails in the launch, where the error says more.
    library().cuStreamIsCapturing(c_void_p(stream), byref(status := c_int()))
    return bool(status.value)


def refuse_capture(op: str, stream: int, reason: str) -> None:
    if is_capturing(stream):
        raise RuntimeError(f"{op}: cannot be captured in a CUDA graph, since {reason}")


class _Room(threading.local):
    """Each thread's room for the driver to write a context's handle in."""

    def __init__(self) -> None:
        self.all = (handle := c_void_p()), byref(handle)


_room = _Room()


class PrimaryContext:
    """The context of one GPU that Numba, PyTorch and CuPy all use."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self._library, self.is_alone = library(), device_count() == 1
        self._handle = call("cuDeviceGet", ordinal)
        self._context = int(call("cuDevicePrimaryCtxRetain", self._handle))
        self._get_context = self._library.cuCtxGetCurrent
        self._relaxed = bindings.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        self.total_bytes = call("cuDeviceTotalMem", self._handle)
        self.has_pools = attribute(ordinal, "MEMORY_POOLS_SUPPORTED")
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self.in_background = self._jobs.put  # which is safe in a destructor

    @functools.cached_property
    def own_stream(self) -> int:
        """Make a stream that, unlike the default one, stays usable whatever is being captured."""
        return int(self.cold_call("cuStreamCreate", bindings.CUstream_flags.CU_STREAM_NON_BLOCKING))

    def name(self) -> str:
        return call("cuDeviceGetName", 256, self._handle).partition(b"\0")[0].decode()

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Make this GPU's context the thread's current one, in the relaxed capture mode."""
        call("cuCtxPushCurrent", self._context)
        mode = call("cuThreadExchangeStreamCaptureMode", self._relaxed)
        try:
            yield
        finally:
            call("cuThreadExchangeStreamCaptureMode", mode)
            call("cuCtxPopCurrent")

    def is_current(self) -> bool:
        found, pointer = _room.all
        self._get_context(pointer)
        return found.value == self._context

    def call(self, name: str, *args: object) -> None:
        """Make a call through ctypes, in this GPU's context.

        A thread with no context is on GPU 0 for every library, so there it keeps that GPU's. Any
        other thread gets back the context that it had, which is its choice of GPU.
        """
        driver, (found, pointer) = self._library, _room.all
        self._get_context(pointer)
        if (context := found.value) == self._context:
            status = getattr(driver, name)(*args)
        elif context is None and not self.ordinal:
            status = driver.cuCtxSetCurrent(c_void_p(self._context)) or getattr(driver, name)(*args)
        elif not (status := driver.cuCtxPushCurrent_v2(c_void_p(self._context))):
            try:
                status = getattr(driver, name)(*args)
            finally:
                driver.cuCtxPopCurrent_v2(pointer)
        if status:
            raise _error(driver, status, name)

    def relaxed_call(self, name: str, *args: object) -> None:
        """Do as `call` does, in the relaxed capture mode."""
        exchange = self._library.cuThreadExchangeStreamCaptureMode
        exchange(mode := byref(c_int(self._relaxed)))
        try:
            self.call(name, *args)
        finally:
            exchange(mode)

    def cold_call(self, name: str, *args: object) -> Any:
        """Make a call through `cuda.bindings`, in this GPU's context."""
        with self.current():
            return call(name, *args)

    def download(self, target: int, address: int, size: int, stream: int) -> None:
        """Copy to the host after the stream's work so far, and wait for that."""
        self.cold_call("cuMemcpyDtoHAsync", target, address, size, stream or LEGACY_STREAM)
        self.wait(stream)

    def wait(self, stream: int) -> None:
        self.cold_call("cuStreamSynchronize", stream or LEGACY_STREAM)

    def is_idle(self, stream: int) -> bool:
        with self.current():
            return not bindings.cuStreamQuery(stream or LEGACY_STREAM)[0]

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        """Queue a copy within the GPU."""
        args = c_uint64(target), c_uint64(source), c_size_t(size), c_void_p(stream)
        self.call("cuMemcpyDtoDAsync_v2", *args)

    def clear(self, address: int, size: int, stream: int) -> None:
        self.call("cuMemsetD8Async", c_uint64(address), 0, c_size_t(size), c_void_p(stream))

    def event(self) -> "Event":
        return Event(self)

    def order(self, first: int, then: int) -> None:
        """Make later work on stream `then` wait for the work now queued on stream `first`."""
        event = Event(self)
        event.record(first)
        event.block(then)

    def order_before_all(self, first: int) -> None:
        """Make later work on every stream wait for the work now queued on stream `first`."""
        if version() < (12, 5):  # which brought cuCtxWaitEvent
            return self.wait(first)
        event = Event(self)
        event.record(first)
        self.cold_call("cuCtxWaitEvent", self._context, event.handle.value)

    def keep_until_done(self, stream: int, objects: object) -> None:
        """Hold a reference until the stream's work so far has ended, without waiting for that."""
        event = Event(self, sleeps=True)
        event.record(stream)
        self.in_background(functools.partial(lambda kept: event.wait(), objects))


class Event:
    """A point in a stream's work. While a graph is captured, `external` ties its replays to it."""

    def __init__(self, device: PrimaryContext, sleeps: bool = False) -> None:
        """Make an event. With `sleeps`, a thread that waits for it does not spin."""
        self._device, self.handle, flags = device, c_void_p(), bindings.CUevent_flags
        options = flags.CU_EVENT_DISABLE_TIMING | sleeps * flags.CU_EVENT_BLOCKING_SYNC
        device.call("cuEventCreate", byref(self.handle), options)
        weakref.finalize(self, library().cuEventDestroy_v2, self.handle)

    def record(self, stream: int, external: bool = False) -> None:
        self._device.call("cuEventRecordWithFlags", self.handle, c_void_p(stream), int(external))

    def block(self, stream: int, external: bool = False) -> None:
        """Make the stream's later work wait for the point last recorded."""
        self._device.call("cuStreamWaitEvent", c_void_p(stream), self.handle, int(external))

    def wait(self) -> None:
        self._device.cold_call("cuEventSynchronize", self.handle.value)

    def is_done(self) -> bool:
        try:
            self._device.relaxed_call("cuEventQuery", self.handle)
        except DriverError:  # that it is not ready, or else one that the next launch reports
            return False
        return True
