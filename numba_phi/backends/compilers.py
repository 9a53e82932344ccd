"""Import Numba's CPU and CUDA compilers, and record why one is missing."""

import importlib
import importlib.metadata
import warnings
from typing import Any

import numba
import numpy as np

INSTALL_HINT = (
    'in a clone of numba_phi run pip install ".[cu13]" (or ".[cu12]" for a CUDA 12 driver)'
)
SIMULATED = bool(numba.config.ENABLE_CUDASIM)

cuda: Any = None
import_failure = ""
try:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # numba-cuda 0.30 under NumPy 2.5
        cuda = importlib.import_module("numba.cuda")
except Exception as error:  # numba-cuda raises several types when a CUDA library is missing
    import_failure = f"numba.cuda does not import ({error})"

# The CUDA target inside plain Numba serves us as a simulator only.
HAS_GPU_COMPILER = not SIMULATED and getattr(cuda, "implementation", "") == "NVIDIA"

if HAS_GPU_COMPILER and "row_stack" not in vars(np):
    # numba-cuda 0.30 reads this name on its first compile, and NumPy 2.5 removed it.
    def _row_stack(*args: Any, **kwargs: Any) -> Any:
        return np.vstack(*args, **kwargs)

    vars(np)["row_stack"] = _row_stack


def installed_version(distribution: str) -> str | None:
    """The version of an installed distribution, without importing it."""
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None
