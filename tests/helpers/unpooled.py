"""Give every array and buffer its own allocation, so that a sanitizer sees where each one ends."""

import contextlib
import importlib.util
import os
import threading

from numba_phi.backends.gpu.device import Device
from numba_phi.core.context import DeviceContext


def install():
    os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    if importlib.util.find_spec("cupy"):
        importlib.import_module("cupy").cuda.set_allocator(None)
    Device.has_pools = property(lambda device: False, lambda device, value: None)
    carve, clear = DeviceContext.carve, DeviceContext.clear

    def carve_apart(dev_ctx, *wanted):
        return [carve(dev_ctx, each)[0] for each in wanted]

    def clear_apart(dev_ctx, *buffers):
        first, *_ = (clear(dev_ctx, each) for each in buffers)
        return first

    DeviceContext.carve, DeviceContext.clear = carve_apart, clear_apart
    importlib.import_module(DeviceContext.__module__)._ALIGNMENT = 1
    _keep_launches_trackable()


def _keep_launches_trackable():
    """racecheck loses a launch that is tried without a context, or beside another thread's call."""
    current, call, lock = Device.current, Device.call, threading.RLock()

    @contextlib.contextmanager
    def current_alone(device):
        with lock, current(device):
            yield

    def call_alone(device, *args):
        with current_alone(device):
            call(device, *args)

    if importlib.util.find_spec("torch"):  # whose backward passes have a thread of their own
        importlib.import_module("torch").autograd.set_multithreading_enabled(False)
    Device.current, Device.call = current_alone, call_alone
    Device.is_alone = property(lambda device: False, lambda device, value: None)
