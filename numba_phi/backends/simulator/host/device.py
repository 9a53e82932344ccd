"""The device that Numba's host code finds, with the attributes of the session's card."""

from typing import Any

from ....compiler.compilers import HAS_GPU_COMPILER
from ...gpu.arguments import MAX_STATIC_BYTES
from ..session import current_card
from ..threads import WARP_SIZE

MEMORY_BYTES = 16 << 30
_NAME = "numba_phi simulator"
_ATTRIBUTES = {
    **{"MAX_BLOCK_DIM_X": 1024, "MAX_BLOCK_DIM_Y": 1024, "MAX_BLOCK_DIM_Z": 64},
    **{"MAX_GRID_DIM_X": 2**31 - 1, "MAX_GRID_DIM_Y": 65535, "MAX_GRID_DIM_Z": 65535},
    **{"MAX_THREADS_PER_BLOCK": 1024, "WARP_SIZE": WARP_SIZE, "TOTAL_CONSTANT_MEMORY": 64 << 10},
    **{"MAX_REGISTERS_PER_BLOCK": 64 << 10, "MAX_REGISTERS_PER_MULTIPROCESSOR": 64 << 10},
    **{"MAX_SHARED_MEMORY_PER_BLOCK": MAX_STATIC_BYTES, "L2_CACHE_SIZE": 4 << 20},
    **{"CLOCK_RATE": 1_500_000, "MEMORY_CLOCK_RATE": 1_500_000, "GLOBAL_MEMORY_BUS_WIDTH": 384},
    **{"ASYNC_ENGINE_COUNT": 2, "SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO": 2},
    **dict.fromkeys(("CAN_MAP_HOST_MEMORY", "UNIFIED_ADDRESSING", "MANAGED_MEMORY"), 1),
    **dict.fromkeys(("CONCURRENT_KERNELS", "CONCURRENT_MANAGED_ACCESS", "COOPERATIVE_LAUNCH"), 1),
    **dict.fromkeys(("PCI_BUS_ID", "PCI_DEVICE_ID", "PCI_DOMAIN_ID", "MULTI_GPU_BOARD"), 0),
    **dict.fromkeys(("KERNEL_EXEC_TIMEOUT", "TCC_DRIVER", "INTEGRATED", "COMPUTE_MODE"), 0),
    "ECC_ENABLED": 0,
}


def attribute(device: object, name: str) -> Any:
    """Return an attribute of the device. Those of its clocks and its memory are nominal."""
    card = current_card()
    known = {
        **_ATTRIBUTES,
        "id": 0,
        "name": _NAME if HAS_GPU_COMPILER else _NAME.encode(),
        "uuid": "GPU-00000000-0000-0000-0000-000000000000",
        "compute_capability": card.capability,
        "supports_float16": True,
        "supports_bfloat16": card.capability >= (8, 0),
        "supports_fp8": card.capability >= (8, 9),
        "COMPUTE_CAPABILITY_MAJOR": card.capability[0],
        "COMPUTE_CAPABILITY_MINOR": card.capability[1],
        "MULTIPROCESSOR_COUNT": card.multiprocessors,
        "MAX_THREADS_PER_MULTI_PROCESSOR": card.threads,
        "MAX_THREADS_PER_MULTIPROCESSOR": card.threads,
        "MAX_BLOCKS_PER_MULTIPROCESSOR": card.blocks,
        "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": card.shared_bytes,
        "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": card.shared_bytes_of_a_multiprocessor,
    }
    if name not in known:
        raise AttributeError(f"the simulator has no attribute {name} of a device")
    return known[name]


class SimulatedDevice:
    """It also stands for the member of `cuda.gpus`, which a `with` statement selects."""

    __getattr__ = attribute

    def __init__(self, context: object) -> None:
        self._context = context

    def get_primary_context(self) -> object:
        return self._context

    def reset(self) -> None:
        pass

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        pass

    def __repr__(self) -> str:
        return f"<CUDA device 0 '{_NAME}'>"
