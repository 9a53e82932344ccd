"""The choice of where host arrays are computed."""

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar

from ..backends.cpu.target import CPU
from ..backends.gpu import target as gpu
from ..backends.simulator.session import is_simulating
from ..backends.simulator.target import SIMULATOR
from ..compiler.compilers import SIMULATED
from ..compiler.launch import Target

_DEFAULT = os.environ.get("NUMBA_PHI_BACKEND") or ("cuda" if SIMULATED else "cpu")

# A name, or a target itself, which is how kernels are compiled for a GPU that is not there.
chosen: ContextVar[str | Target] = ContextVar("numba_phi_backend", default=_DEFAULT)


def is_simulated() -> bool:
    """Tell whether the `cuda` backend is the simulator."""
    return SIMULATED or is_simulating()


def host_target(choice: str | Target) -> Target:
    if not isinstance(choice, str):
        return choice
    if choice == "cpu":
        return CPU
    if choice == "cuda":
        return SIMULATOR if is_simulated() else gpu.current_gpu()
    raise ValueError(f'the backend (or NUMBA_PHI_BACKEND) must be "cpu" or "cuda", got {choice!r}')


def current_target() -> Target:
    """Return the target of host arrays. Inside a shape rule, it is the target of that call."""
    return host_target(chosen.get())


def has_cuda() -> bool:
    """Tell whether the `cuda` backend works, on a GPU or in the simulator."""
    return is_simulated() or gpu.why_unusable() is None


@contextlib.contextmanager
def using(choice: str | Target) -> Iterator[None]:
    token = chosen.set(choice)
    try:
        yield
    finally:
        chosen.reset(token)


def backend(name: str) -> contextlib.AbstractContextManager[None]:
    """Choose where host arrays are computed, `"cpu"` or `"cuda"`, inside a `with` block.

    With `"cuda"` they are copied to the GPU and back. Device arrays always run on their own GPU.
    `NUMBA_PHI_BACKEND` sets the default.

    >>> with phi.backend("cpu"):
    ...     phi.flip([1, 2, 3], 0)
    array([3, 2, 1])
    """
    if not isinstance(name, str):
        raise TypeError(f'backend: name must be "cpu" or "cuda", got {name!r}')
    target = host_target(name)
    # Plans are kept by this choice, and "cuda" means the GPU again once a simulation has ended.
    return using(target if target is SIMULATOR and not SIMULATED else name)
