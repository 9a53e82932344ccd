"""Make Numba find a GPU where there is none, short of launching on it."""

import functools
import importlib
from typing import Any

import numba

from ....compiler.compilers import SIMULATED, cuda, import_failure
from ...gpu.numba_arrays import simulated_view
from .. import new_arrays
from .context import replace_the_driver
from .deferred import defer_compiles
from .device import attribute
from .patches import Patches


def _hold_the_setting(patches: Patches) -> None:
    """Numba rereads its variables at each compile, though its modules cannot follow this one."""
    reloader = numba.config._env_reloader
    read = reloader.process_environ
    held = {"NUMBA_ENABLE_CUDASIM": str(int(SIMULATED))}
    patches.set(reloader, process_environ=lambda variables: read(variables | held))


def _track_new_arrays(patches: Patches) -> None:
    allocate = cuda.device_array

    @functools.wraps(allocate)
    def device_array(*args: Any, **named: Any) -> Any:
        array = allocate(*args, **named)
        if (view := simulated_view(array)).size:
            new_arrays.track(view, view if SIMULATED else array.gpu_data.owner)
        return array

    for module in cuda, importlib.import_module(allocate.__module__):  # for `device_array_like`
        patches.set(module, device_array=device_array)


def pretend_a_gpu(patches: Patches) -> None:
    if cuda is None:
        raise RuntimeError(f"simulate: {import_failure}")
    _hold_the_setting(patches)
    _track_new_arrays(patches)
    if not SIMULATED:
        replace_the_driver(patches)
        defer_compiles(patches)
        return
    # Numba's simulator keeps its arrays and its streams, but its device has few attributes.
    devices = importlib.import_module("numba.cuda.simulator.cudadrv.devices")
    capability = property(lambda device: attribute(device, "compute_capability"))
    for cls in devices.FakeCUDADevice, devices.FakeCUDAContext:
        patches.set(cls, __getattr__=attribute, compute_capability=capability)
    patches.set(cuda, get_current_device=lambda: cuda.gpus[0].device)
