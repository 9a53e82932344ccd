"""Copies from the host that do not wait for the GPU, and whose source may change at once.

The driver takes a small copy of pageable memory along with the command. A large one would block
the host until the stream reached it, so it goes through pinned buffers, which are reused.
"""

import ctypes
import threading
from collections import defaultdict, deque
from ctypes import c_size_t, c_uint64, c_void_p
from functools import partial
from typing import NamedTuple

import numpy as np

from .driver import Event, PrimaryContext
from .graphs import Graphs
from .pool import Pool

_MAX_DIRECT_BYTES, _MAX_BUFFER_BYTES, _HUGE_BYTES = 16 << 10, 1 << 20, 32 << 20
_MAX_PINNED_BYTES = 512 << 20  # a host that is this far ahead of the GPU waits
_BATCH_SIZE, _MAX_BATCHES = 256, 128


class _Buffer(NamedTuple):
    memory: np.ndarray
    last_read: Event


class Uploader:
    def __init__(self, device: PrimaryContext, pool: Pool, graphs: Graphs) -> None:
        self._device, self._pool, self._graphs, self._pinned_bytes = device, pool, graphs, 0
        self._buffers: defaultdict[int, deque[_Buffer]] = defaultdict(deque)  # by size
        self._sources: dict[tuple[int, int], list[bytes]] = {}  # by stream and thread

    def upload(self, address: int, source: int, size: int, stream: int) -> None:
        if size <= _MAX_DIRECT_BYTES:
            return self._upload_small(address, ctypes.string_at(source, size), stream)
        if size >= _HUGE_BYTES and self._device.is_idle(stream):  # the driver's own way is quicker
            self._copy(address, c_void_p(source), size, stream)
            return self._device.wait(stream)
        for start in range(0, size, _MAX_BUFFER_BYTES):
            length = min(size - start, _MAX_BUFFER_BYTES)
            buffer = self._idle_buffer(1 << (length - 1).bit_length())
            pinned = c_void_p(buffer.memory.ctypes.data)
            ctypes.memmove(pinned, source + start, length)
            self._copy(address + start, pinned, length, stream)
            buffer.last_read.record(stream)
            self._buffers[buffer.memory.size].append(buffer)

    def upload_in_graph(self, address: int, source: int, size: int, stream: int) -> None:
        """Copy from memory that lasts as long as the graph being captured, which rereads it."""
        self._graphs.current(stream).keep(copy := ctypes.string_at(source, size))
        self._copy(address, copy, size, stream)

    def _upload_small(self, address: int, copy: bytes, stream: int) -> None:
        """CUDA may read the source after the call, so keep it until its batch has been read."""
        key = stream, threading.get_ident()  # the per-thread stream has one handle in all threads
        if key not in self._sources and len(self._sources) >= _MAX_BATCHES:
            batches, self._sources = self._sources, {}  # most are of streams that have gone
            self._device.in_background(partial(lambda kept: self._pool.reclaim(), batches))
        self._copy(address, copy, len(copy), stream)
        (batch := self._sources.setdefault(key, [])).append(copy)
        if len(batch) >= _BATCH_SIZE:
            self._device.keep_until_done(stream, batch.copy())
            batch.clear()

    def _copy(self, address: int, source: c_void_p | bytes, size: int, stream: int) -> None:
        args = c_uint64(address), source, c_size_t(size), c_void_p(stream)
        self._device.relaxed_call("cuMemcpyHtoDAsync_v2", *args)

    def _idle_buffer(self, size: int) -> _Buffer:
        buffers = self._buffers[size]
        try:
            oldest = buffers.popleft()
        except IndexError:
            pass
        else:
            if oldest.last_read.is_done():
                return oldest
            if self._pinned_bytes >= _MAX_PINNED_BYTES:
                oldest.last_read.wait()
                return oldest
            buffers.append(oldest)  # at the back, so that one slow stream holds up no other
        self._pinned_bytes += size
        return _Buffer(self._pool.pinned(size), self._device.event())
