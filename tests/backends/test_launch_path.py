"""Launches, streams and memory as the driver sees them, with no GPU. The checks are in a script."""

import importlib.util
import json
import re
import shutil
import sys

import pytest

from support import SCRIPTS, run_python

SCRIPT = SCRIPTS / "on_a_fake_driver.py"


@pytest.mark.skipif(
    not (sys.platform == "linux" and shutil.which("cc") and importlib.util.find_spec("numba_cuda")),
    reason="needs Linux, a C compiler and numba-cuda",
)
@pytest.mark.parametrize("gpus", [1, 8])
def test_the_launch_path_on_a_fake_driver(tmp_path, gpus):
    printed = run_python(None, str(SCRIPT), str(tmp_path), str(gpus), NUMBA_ENABLE_CUDASIM=0)
    outcomes = json.loads(printed)
    assert list(outcomes) == re.findall(r"^def (check_\w+)", SCRIPT.read_text(), re.M)
    assert not any(outcomes.values()), "\n".join(filter(None, outcomes.values()))
