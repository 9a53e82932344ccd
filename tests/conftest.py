"""Pick the backends: the CPU, and a GPU if there is one or else Numba's simulator."""

import ctypes
import importlib.util
import os
import re
import signal
import sys
import tempfile
from pathlib import Path

import hypothesis
import pytest


def _gpu_is_usable():
    try:
        driver, count = (
            ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1"),
            ctypes.c_int(),
        )
    except OSError:
        return False
    found = (
        not driver.cuInit(0) and not driver.cuDeviceGetCount(ctypes.byref(count)) and count.value
    )
    return bool(found and importlib.util.find_spec("numba_cuda"))


# Numba reads this when it is imported.
os.environ.setdefault("NUMBA_ENABLE_CUDASIM", "0" if _gpu_is_usable() else "1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
HAS_GPU = os.environ["NUMBA_ENABLE_CUDASIM"] == "0"
if not HAS_GPU:
    sys.setswitchinterval(2e-4)  # the simulator's main thread spins while the others work
if "NUMBA_PHI_CACHE_DIR" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="numba_phi_tests_")
    os.environ["NUMBA_PHI_CACHE_DIR"] = _cache.name
_TESTS = Path(__file__).parent
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(_TESTS.parent), str(_TESTS / "helpers"), os.environ.get("PYTHONPATH")])
)

if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:  # as in a shell's background job
    signal.signal(signal.SIGINT, signal.default_int_handler)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--sanitized", action="store_true", help="for .ci/sanitize")


def pytest_configure(config):
    importlib.import_module("numba_phi")  # first, as it hides a warning from `import numba.cuda`
    if config.getoption("sanitized"):
        import unpooled

        unpooled.install()


def _is_on_gpu(item):
    return item.get_closest_marker("gpu") or re.search(r"[\[-]gpu[]-]", item.name)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    lines = (_TESTS / "slow_cases.txt").read_text().splitlines()
    slow = re.compile("|".join(line for line in lines if line and not line.startswith("#")))
    for item in items:
        if slow.match(item.name) and not _is_on_gpu(item):
            item.add_marker("slow")
    if config.getoption("sanitized"):
        items[:] = [x for x in items if _is_on_gpu(x) and not x.get_closest_marker("unsanitized")]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _unseeded():
    """Keep one test's `phi.seed` from choosing the generator of the next."""
    from numba_phi.core import generator

    yield
    generator.default_generator.is_seeded = False
    generator._bequest().pop(generator._SEEDED, None)


@pytest.fixture(params=["cpu", "gpu" if HAS_GPU else "simulator"])
def device(request):
    """Each backend in turn. Under the CUDA ones, `device.put` makes device arrays."""
    import numba_phi as phi
    from support import Device

    device = Device(request.param)
    with phi.backend(device.backend):
        yield device
