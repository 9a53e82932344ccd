"""Test your own kernels, or a whole Numba project, on a machine that has no GPU."""

from ..compiler.faults import KernelError
from .checks import check
from .simulation import simulate

__all__ = ["KernelError", "check", "simulate"]
