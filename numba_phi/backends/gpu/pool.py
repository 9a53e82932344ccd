"""GPU memory of our own, and when it may be freed or reused.

Memory that only one stream has used is freed in that stream's order. Neither DLPack nor the CUDA
Array Interface tells an owner which streams a consumer uses, so memory that anyone else has seen
is *retired*: it waits until all the GPU's work so far has ended, as Numba's own memory does.
Memory is also retired if its stream may have been destroyed, or differs from thread to thread.
Memory that is taken during a capture lasts as long as the graph, and only that capture reuses it.

The collector may free memory at any moment and on any thread. So freeing takes no lock, and never
calls cuCtxSynchronize, which would spoil any capture of a graph on that GPU.
"""

import contextlib
import gc
import sys
import threading
import weakref
from collections import deque
from ctypes import byref, c_char, c_int, c_size_t, c_uint64, c_void_p
from typing import Any, NamedTuple

import numpy as np

from ...compiler.compilers import bindings, cuda
from .driver import PrimaryContext, library
from .graphs import Graph, Graphs

_PER_THREAD_STREAM = 2
_MAX_SPARE_BYTES, _MAX_SPARE_LISTS, _MAX_SPARES_IN_LIST = 1 << 20, 128, 8
_WORTH_A_CAPTURE_BYTES = 128 << 20
_MIN_RETIRED_BYTES = 256 << 10  # what a block counts for at least, which bounds their number

_SpareKey = tuple[int, int, int]  # a stream's handle, its ID, and the size of the blocks


class Allocation:
    """Owns GPU memory, and frees it once the work that may use it is done.

    It comes from the pool in the order of `stream`, or with None from the driver itself.
    `is_shared` must be set before any other stream gets the address.
    """

    __slots__ = (
        "address",
        "backing",
        "is_shared",
        "key",
        "pool",
        "size",
        "stream",
        "stream_owner",
        "thread",
    )

    def __init__(
        self, pool: "Pool", size: int, stream: int | None, stream_owner: object = None
    ) -> None:
        self.address = 0
        self.backing: _Backing | None = None  # which is set if the block is a graph's
        self.key: _SpareKey | None = None  # which is set if the block may become a spare
        self.pool, self.size, self.is_shared = pool, size, False
        self.stream, self.stream_owner, self.thread = stream, stream_owner, threading.get_ident()
        if size:
            self.pool.allocate(self)

    def __del__(self) -> None:
        if self.address:
            try:  # noqa: SIM105 (contextlib.suppress would cost as much as the call)
                self.pool.free(self)
            except Exception:  # at exit or after a fork the driver is gone
                pass


class _Backing(NamedTuple):
    memory: Allocation  # which the graph holds too
    graph: "weakref.ref[Graph]"


class _Retired(NamedTuple):
    address: int
    size: int
    free: str  # the driver's function for it


class Pool:
    """Allocates and frees on one GPU. It keeps up to an eighth of the memory when idle."""

    def __init__(self, device: PrimaryContext, graphs: Graphs) -> None:
        self._device, self._graphs = device, graphs
        self._is_capturing = library().cuStreamIsCapturing
        self.ordinal = device.ordinal
        self.handle = self._create() if device.has_pools else None
        self._spares: dict[_SpareKey, list[int]] = {}
        self._retired: deque[_Retired] = deque()
        self._retired_bytes, self.max_retired_bytes = 0, device.total_bytes // 32
        self._reclaiming = threading.RLock()
        self._token = device.cold_call("cuMemAlloc", 1)  # see `reclaim`

    def pinned(self, size: int) -> np.ndarray:
        """Allocate bytes on the host that kernels reach at the same address."""
        flags = bindings.CU_MEMHOSTALLOC_PORTABLE | bindings.CU_MEMHOSTALLOC_DEVICEMAP
        address = int(self._device.cold_call("cuMemHostAlloc", size, flags))
        memory: Any = (c_char * size).from_address(address)
        weakref.finalize(memory, self.retire, address, size, "cuMemFreeHost").atexit = False
        return np.frombuffer(memory, np.uint8)

    def _create(self) -> c_void_p:
        properties = bindings.CUmemPoolProps()
        properties.allocType = bindings.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = bindings.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self._device.ordinal
        pool = self._device.cold_call("cuMemPoolCreate", properties)
        threshold = bindings.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        kept = bindings.cuuint64_t(self._device.total_bytes // 8)
        self._device.cold_call("cuMemPoolSetAttribute", pool, threshold, kept)
        return c_void_p(int(pool))

    def _is_barred(self, stream: int) -> bool:
        """Tell whether a stream is in a capture, or is the default one and a capture bars that."""
        return bool(self._is_capturing(c_void_p(stream), byref(status := c_int())) or status.value)

    def _stream_id(self, stream: int) -> int:
        """Return the number that is unique to a stream, which must not be in a capture.

        A new stream can get the handle of a destroyed one whose kernels are still running.
        """
        self._device.relaxed_call("cuStreamGetId", c_void_p(stream), byref(number := c_uint64()))
        return number.value

    # ---- Allocating ----

    def allocate(self, block: Allocation) -> None:
        """Give a block its address. A small one is rounded up, so that it can be reused."""
        stream = block.stream
        if stream:
            self._is_capturing(c_void_p(stream), byref(status := c_int()))
            if status.value:
                return self._allocate_for_graph(block, stream)
        is_reusable = self.handle and stream != _PER_THREAD_STREAM
        if stream is not None and is_reusable and block.size <= _MAX_SPARE_BYTES:
            block.size = 1 << (block.size - 1).bit_length()
            stream_id = self._stream_id(stream) if stream > _PER_THREAD_STREAM else 0
            key = block.key = stream, stream_id, block.size
            if (spares := self._spares.get(key)) is None:
                if len(self._spares) >= _MAX_SPARE_LISTS:  # most are of streams that have gone
                    self._retire_spares()
                spares = self._spares.setdefault(key, [])
            try:
                block.address = spares.pop()
                return
            except IndexError:
                pass
        try:
            block.address = self._allocate(block.size, stream)
        except MemoryError:
            self.release_idle_memory()
            block.address = self._allocate(block.size, stream)

    def _allocate_for_graph(self, block: Allocation, stream: int) -> None:
        """Give a block memory that outlives a replay, which memory from the pool would not."""
        graph = self._graphs.current(stream)
        if spares := graph.spares.get((stream, block.size)):
            memory = spares.pop()
        else:  # with no `release_idle_memory` on failure, which would spoil the capture
            memory = Allocation(self, 0, None)
            memory.address, memory.size = self._allocate(block.size, None), block.size
            memory.is_shared = True
            graph.keep(memory)
        block.address, block.backing = memory.address, _Backing(memory, weakref.ref(graph))

    def _allocate(self, size: int, stream: int | None) -> int:
        if self.handle is None or stream is None:
            return int(self._device.cold_call("cuMemAlloc", size))
        address = c_uint64()
        args = byref(address), c_size_t(size), self.handle, c_void_p(stream)
        self._device.relaxed_call("cuMemAllocFromPoolAsync", *args)
        return address.value

    def release_idle_memory(self) -> None:
        """Give the driver all that lies unused, in our pool and in the libraries' caches."""
        gc.collect()
        self._graphs.sweep()
        with self._device.current():
            if (torch := sys.modules.get("torch")) is not None:
                torch.cuda.empty_cache()
            if (cupy := sys.modules.get("cupy")) is not None:
                cupy.get_default_memory_pool().free_all_blocks()
            cuda.current_context().deallocations.clear()
        self._retire_spares()
        self.reclaim()
        # The pool gives up a block only after a wait on the stream that freed it. A wait on all
        # streams spoils any capture, so it is the last resort.
        if self.handle and not self._is_barred(0):
            self._device.wait(0)
        if self.handle and self._trim() >= _WORTH_A_CAPTURE_BYTES:
            with contextlib.suppress(RuntimeError):
                self._device.cold_call("cuCtxSynchronize")
            self._trim()

    def _trim(self) -> int:
        """Shrink the pool, and return the bytes that it still holds unused."""
        assert self.handle
        call, pool, names = self._device.cold_call, self.handle.value, bindings.CUmemPool_attribute
        call("cuMemPoolTrimTo", pool, 0)
        held = call("cuMemPoolGetAttribute", pool, names.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)
        used = call("cuMemPoolGetAttribute", pool, names.CU_MEMPOOL_ATTR_USED_MEM_CURRENT)
        return int(held) - int(used)

    # ---- Freeing ----

    def free(self, block: Allocation) -> None:
        address, size, stream = block.address, block.size, block.stream
        spares = block.key and self._spares.get(block.key)
        if block.backing:
            if not block.is_shared and (graph := block.backing.graph()):
                graph.spares.setdefault((stream, size), []).append(block.backing.memory)
        elif block.is_shared:
            self.retire(address, size)
        elif self.handle is None or stream is None:
            self._device.cold_call("cuMemFree", address)  # which waits for all the GPU's work
        elif spares is not None and len(spares) < _MAX_SPARES_IN_LIST:
            spares.append(address)
        elif self._can_free_in_order(block, stream):
            self._device.relaxed_call("cuMemFreeAsync", c_uint64(address), c_void_p(stream))
        else:
            self.retire(address, size)

    def _can_free_in_order(self, block: Allocation, stream: int) -> bool:
        """Tell whether it is safe to queue the block's free on its stream now."""
        if block.thread != threading.get_ident():  # its own thread may be about to begin a capture
            return False
        # The per-thread handle names another stream in each thread that has used the block, and
        # another library may have destroyed its stream.
        is_external = stream > _PER_THREAD_STREAM and getattr(block.stream_owner, "external", False)
        return not (stream == _PER_THREAD_STREAM or is_external or self._is_barred(stream))

    def _retire_spares(self) -> None:
        lists, self._spares = self._spares, {}
        for (_, _, size), spares in list(lists.items()):
            with contextlib.suppress(IndexError):  # another thread may take some
                while True:
                    self.retire(spares.pop(), size)

    def retire(self, address: int, size: int, free: str = "cuMemFree") -> None:
        """Free memory later, when all the work that is now queued on the GPU has ended."""
        self._retired.append(_Retired(address, size, free))
        self._retired_bytes += max(size, _MIN_RETIRED_BYTES)  # a race only shifts the next batch
        if self._retired_bytes > self.max_retired_bytes:
            self._retired_bytes = 0
            self._device.in_background(self.reclaim)

    def reclaim(self) -> None:
        """Wait for all the GPU's work so far, and free what was retired before.

        Freeing unpooled memory is the one such wait that leaves captures alone, so a byte is kept
        for that. The driver holds up other threads' calls meanwhile, so batches are large.

        CUDA's documentation says only that cuMemFree may wait. That it does is observed behaviour,
        which `tests/interop/test_gpu_memory.py` checks on a GPU.
        """
        with self._reclaiming, self._device.current():
            count, token = len(self._retired), self._token
            self._token = None
            self._device.cold_call("cuMemFree", token or self._device.cold_call("cuMemAlloc", 1))
            for _ in range(count):
                address, _, free = self._retired.popleft()
                getattr(bindings, free)(address)
            with contextlib.suppress(MemoryError):
                self._token = self._device.cold_call("cuMemAlloc", 1)
