"""Import Numba's CPU and CUDA compilers, and record why one is missing."""

import importlib
import importlib.metadata
import sys
import warnings
from typing import Any

import numba

from . import compat

INSTALL_HINT = (
    'in a clone of numba_phi run pip install ".[cu13]" (or ".[cu12]" for a CUDA 12 driver)'
)
if sys.platform == "darwin" or sys.version_info >= (3, 15):  # as in the markers of setup.cfg
    INSTALL_HINT = (
        f"numba-cuda needs Linux or Windows and Python 3.14 or older; there, {INSTALL_HINT}"
    )
SIMULATED = bool(numba.config.ENABLE_CUDASIM)

cuda: Any = None
bindings: Any = None  # the driver's API in `cuda.bindings`, which comes with numba-cuda
import_failure = ""
try:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # numba-cuda 0.30 under NumPy 2.5
        cuda = importlib.import_module("numba.cuda")
    if SIMULATED:
        compat.keep_simulated_signatures(cuda)
    elif getattr(cuda, "implementation", "") == "NVIDIA":
        compat.adopt_numba_cuda()
        bindings = importlib.import_module("cuda.bindings.driver")
except Exception as error:  # numba-cuda raises several types when a CUDA library is missing
    import_failure = f"numba.cuda does not import ({error})"

HAS_GPU_COMPILER = bindings is not None  # the CUDA target in plain Numba is only our simulator


def installed_version(distribution: str) -> str | None:
    """Return the version of an installed distribution, without importing it."""
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None
