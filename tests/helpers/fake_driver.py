"""A CUDA driver in Python, which `cuda.bindings`, numba-cuda and our ctypes calls take for libcuda.

It records calls, keeps the device's memory on the host, runs no kernel, and applies CUDA's rules
for captures. `install` must come before the first import of `cuda.bindings`.
"""

import collections
import ctypes
import functools
import itertools
import subprocess
import threading
import traceback
from ctypes import CFUNCTYPE, c_char_p, c_int, c_uint64, c_void_p
from pathlib import Path
from types import SimpleNamespace

# cuda.bindings finds every other function through this one, so it has to be in a real library.
_LIBRARY = """
int (*find)(const char*, void**);
int cuGetProcAddress_v2(const char* name, void** function) { return find(name, function); }
"""
_FUNCTION = CFUNCTYPE(c_int, *[c_uint64] * 6)
_OUT_OF_MEMORY, _NO_CONTEXT, _NOT_READY, _UNSUPPORTED, _IMPLICIT = 2, 201, 600, 900, 906
_BAD_HANDLE, CONTEXT, _RELAXED = 400, 0xC0, 2  # GPU k has the context CONTEXT + k
_UNSAFE = "cuMemAlloc", "cuMemFree", "cuMemHostAlloc", "cuEventQuery", "Synchronize"


def _set(address, value, ctype=c_uint64):
    if address:
        ctype.from_address(address).value = value


class _Thread(threading.local):
    def __init__(self):
        self.contexts, self.mode = [], 0


class Driver:
    def __init__(self, gpus):
        self.gpus, self.owners = gpus, {}  # the context of each address and each handle
        self.capture, self.user_objects = 77, []  # the latest capture's number, and what it holds
        self.calls, self.launches, self.errors = [], [], []
        self.memory, self.capacity = {}, 1 << 30
        self.captured, self.capture_blocks, self.is_busy = None, False, False
        self.stream_ids = {}  # by handle, for the streams whose ID is not their handle
        self.attributes = collections.defaultdict(lambda: 1, {75: 9, 76: 0, 97: 227 << 10})
        self._thread, self._handles = _Thread(), itertools.count(0x1000, 16)

    def names(self, *wanted):
        """The recorded calls that have one of these names."""
        return [name for name, _ in self.calls if name in wanted]

    def arguments(self, wanted):
        return [args for name, args in self.calls if name == wanted]

    @functools.cache  # noqa: B019 (the callbacks have to last)
    def function(self, name):
        def call(*args):
            self.calls.append((name, args))
            is_unsafe = any(word in name for word in _UNSAFE) and self._thread.mode != _RELAXED
            is_captured = name.endswith("Async") and self.captured in args[1:4]
            if self.captured and (name == "cuCtxSynchronize" or (is_unsafe and not is_captured)):
                self.errors.append(f"{name} spoiled a capture")
                return _UNSUPPORTED
            try:
                return getattr(self, name, lambda *_: 0)(*args) or 0
            except Exception:
                self.errors.append(traceback.format_exc())
                return 1

        return ctypes.cast(_FUNCTION(call), CFUNCTYPE(c_int))

    def _new_handle(self, out, *_):
        _set(out, handle := next(self._handles))
        self.owners[handle] = self.context

    cuMemPoolCreate = cuEventCreate = cuStreamCreate = _new_handle
    cuModuleLoadData = cuModuleGetFunction = cuLibraryLoadData = cuLibraryGetKernel = _new_handle
    cuKernelGetFunction = _new_handle

    def cuFuncGetAttribute(self, out, code, *_):
        _set(out, 0 if c_int(code).value else 1024, c_int)  # 0 asks for the most threads

    # ---- The device and its context ----

    @property
    def context(self):
        """The thread's current context, or 0."""
        return self._thread.contexts[-1] if self._thread.contexts else 0

    def cuGetErrorString(self, status, out, *_):
        _set(out, b"fake error", c_char_p)

    def cuDriverGetVersion(self, out, *_):
        _set(out, 13050, c_int)

    def cuDeviceGetCount(self, out, *_):
        _set(out, self.gpus, c_int)

    def cuDeviceGet(self, out, ordinal, *_):
        _set(out, ordinal, c_int)

    def cuDeviceGetName(self, out, *_):
        ctypes.memmove(out, b"Fake\0", 5)

    def cuDeviceGetAttribute(self, out, code, *_):
        _set(out, self.attributes[c_int(code).value], c_int)

    def cuDeviceTotalMem(self, out, *_):
        _set(out, self.capacity)

    def cuDevicePrimaryCtxRetain(self, out, ordinal, *_):
        _set(out, CONTEXT + c_int(ordinal).value)

    def cuCtxPushCurrent(self, context, *_):
        self._thread.contexts.append(context)

    def cuCtxPopCurrent(self, out, *_):
        _set(out, self._thread.contexts.pop())

    def cuCtxSetCurrent(self, context, *_):
        self._thread.contexts[-1:] = [context] if context else []

    def cuCtxGetCurrent(self, out, *_):
        _set(out, self.context)

    def cuCtxGetDevice(self, out, *_):
        return _set(out, self.context - CONTEXT, c_int) if self.context else _NO_CONTEXT

    # ---- Memory ----

    def cuMemAlloc(self, out, size, *_):
        if size + sum(map(len, self.memory.values())) > self.capacity:
            return _OUT_OF_MEMORY
        block = (ctypes.c_char * (size + 256))()
        address = ctypes.addressof(block) + -ctypes.addressof(block) % 256
        self.memory[address], self.owners[address] = block, self.context
        return _set(out, address)

    def cuMemFree(self, address, *_):
        del self.memory[address]

    def cuPointerGetAttribute(self, out, code, address, *_):
        assert c_int(code).value == 9, "only a pointer's GPU is known"
        _set(out, self.owners[max(at for at in self.memory if at <= address)] - CONTEXT, c_int)

    def _copy(self, target, source, size, *_):
        ctypes.memmove(target, source, size)

    cuMemAllocFromPoolAsync = cuMemHostAlloc = cuMemAllocManaged = cuMemAlloc
    cuMemFreeAsync = cuMemFreeHost = cuMemFree
    cuMemcpyHtoDAsync = cuMemcpyDtoHAsync = cuMemcpyDtoDAsync = cuMemcpyDtoH = _copy

    def cuMemsetD8Async(self, address, value, size, *_):
        ctypes.memset(address, value & 255, size)

    # ---- Streams and launches ----

    def cuThreadExchangeStreamCaptureMode(self, address, *_):
        mode = c_int.from_address(address)
        mode.value, self._thread.mode = self._thread.mode, mode.value

    def cuStreamIsCapturing(self, stream, out, *_):
        if stream <= 1 and self.captured and self.capture_blocks:
            return _IMPLICIT
        return _set(out, stream == self.captured, c_int)

    def cuStreamGetId(self, stream, out, *_):
        assert stream != self.captured, "cuStreamGetId spoiled a capture"
        _set(out, self.stream_ids.get(stream, stream))

    def cuStreamGetCaptureInfo(self, stream, status, number, graph, *_):
        _set(number, self.capture)
        _set(graph, 0x6A)
        return self.cuStreamIsCapturing(stream, status)

    def cuUserObjectCreate(self, out, pointer, destructor, *_):
        self._new_handle(out)
        self.user_objects.append(functools.partial(CFUNCTYPE(None, c_void_p)(destructor), pointer))

    def destroy_graphs(self):
        """Call the destructors of all user objects. The next capture is of another graph."""
        self.capture += 1
        while self.user_objects:
            self.user_objects.pop()()

    def cuEventQuery(self, *_):
        return _NOT_READY * self.is_busy

    cuStreamQuery = cuEventQuery

    def cuMemPoolGetAttribute(self, pool, attribute, out, *_):
        _set(out, 0)

    def cuLaunchKernelEx(self, config, function, parameters, extra, *_):
        """Reads the launch as the bindings' own struct and constants say."""
        from cuda.bindings import driver as api

        if not self._thread.contexts:
            return _NO_CONTEXT
        if not extra:  # Numba's own launch
            return None
        if self.owners[function] != self.context:
            return _BAD_HANDLE
        own, items = api.CUlaunchConfig(config), (c_uint64 * 5).from_address(extra)
        entries = dict(zip(items[:4:2], items[1:4:2], strict=True))
        size = c_uint64.from_address(entries[api.CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT]).value
        packed = ctypes.string_at(entries[api.CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT], size)
        assert (parameters, items[4], own.numAttrs) == (0, api.CU_LAUNCH_PARAM_END_AS_INT, 0)
        grid, block = (
            [getattr(own, f"{part}Dim{axis}") for axis in "XYZ"] for part in ("grid", "block")
        )
        fields = {"shared": own.sharedMemBytes, "stream": int(own.hStream), "parameters": packed}
        fields["gpu"] = self.context - CONTEXT
        return self.launches.append(SimpleNamespace(grid=grid, block=block, **fields))


def install(folder, gpus=1):
    """Build the library in a folder with the C compiler, load it, and return its `Driver`."""
    path, driver = str(Path(folder, "libcuda.so.1")), Driver(gpus)
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", path, "-xc", "-"]
    subprocess.run(command, input=_LIBRARY, text=True, check=True)

    def lookup(name):
        return driver.function(name.removesuffix("_v2"))

    @CFUNCTYPE(c_int, c_char_p, c_void_p)
    def find(name, out):
        _set(out, ctypes.cast(lookup(name.decode()), c_void_p).value)
        return 0

    driver.find = find
    library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    c_void_p.in_dll(library, "find").value = ctypes.cast(find, c_void_p).value
    real = ctypes.CDLL.__getitem__
    ctypes.CDLL.__getitem__ = lambda self, name: (
        lookup(name) if self._name == "libcuda.so.1" and "Proc" not in name else real(self, name)
    )
    return driver
