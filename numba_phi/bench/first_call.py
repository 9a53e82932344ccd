"""Time the first call of a norm and of its backward pass, in a process with empty caches."""

import os
import subprocess
import sys
import tempfile
import time
from typing import Any

import numba_phi as phi

from .cases import Case
from .machines import Machine, library
from .row_cases import rms_norm

_CACHES = "NUMBA_PHI_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"


def _seconds(is_ours: bool) -> float:
    """Another function goes first, and pays for the imports."""
    torch = library("torch")
    x, w = (torch.randn(n, device="cuda").bfloat16().requires_grad_() for n in [(4096,) * 2, 4096])
    plain: Any = lambda x, w: torch.nn.functional.rms_norm(x, w.shape, w, 1e-6)  # noqa: E731
    for function in lambda x, w: x * x + w.sum(), rms_norm if is_ours else plain:
        start = time.perf_counter()
        y = (phi.FusedKernel if is_ours else torch.compile)(function)(x, w)
        torch.autograd.grad(y, (x, w), y.detach())
        torch.cuda.synchronize()
    return time.perf_counter() - start


def _in_a_child(is_ours: bool) -> float:
    with tempfile.TemporaryDirectory() as folder:
        code = f"from {__name__} import _seconds; print(_seconds({is_ours}))"
        environment = os.environ | dict.fromkeys(_CACHES, folder)
        printed = subprocess.check_output([sys.executable, "-c", code], env=environment)
    return float(printed.split()[-1]) * 1e6


def first_call(m: Machine) -> Case:
    if "compile" not in m.peers:
        return Case([], list, 0, bool, calls=0)
    return Case([], list, 0, bool, measured=(_in_a_child(True), {"compile": _in_a_child(False)}))
