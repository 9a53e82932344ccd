"""Run a job that needs the GPU's compiler, in a child process if the simulator has replaced it."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...compiler import compilers
from ...compiler.pickles import dumps, loads
from . import target as gpu

_PACKAGE_PARENT = str(Path(__file__).resolve().parents[3])


class NoCompilerError(RuntimeError):
    """numba-cuda or NVVM is missing."""


def with_gpu_compiler(job: Callable[[], Any]) -> Any:
    """The job's result, or its error."""
    if compilers.SIMULATED and compilers.installed_version("numba-cuda"):
        return _in_a_child(job)
    if not (compilers.HAS_GPU_COMPILER and gpu.has_nvvm()):
        raise NoCompilerError(f"compiling for a GPU needs numba-cuda: {compilers.INSTALL_HINT}")
    return job()


def _in_a_child(job: Callable[[], Any]) -> Any:
    """Numba reads NUMBA_ENABLE_CUDASIM once, when it is imported."""
    paths = os.pathsep.join([*(path or os.curdir for path in sys.path), _PACKAGE_PARENT])
    environment = {**os.environ, "NUMBA_ENABLE_CUDASIM": "0", "PYTHONPATH": paths}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "job")
        file.write_bytes(dumps(job))
        command = [sys.executable, "-c", f"from {__name__} import _serve; _serve()", str(file)]
        child = subprocess.run(command, env=environment, capture_output=True, text=True)
        if child.returncode:
            raise RuntimeError(
                f"the process that compiles for a GPU failed:\n{child.stderr[-2000:]}"
            )
        result, error = loads(file.read_bytes())
    if error is not None:
        raise error
    return result


def _serve() -> None:
    file = Path(sys.argv[1])
    job = loads(file.read_bytes())
    outcome: tuple[Any, Exception | None]
    try:
        outcome = with_gpu_compiler(job), None
    except (TypeError, ValueError, NoCompilerError) as error:
        outcome = None, error
    file.write_bytes(dumps(outcome))
