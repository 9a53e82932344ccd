"""Run the tests that numba-cuda ships through our pytest plugin, and judge those that launch.

Usage: numba_cuda_tests.py [pytest's options]. It needs cffi, filecheck and psutil, and no GPU.
It fails on a wrong result, on a false alarm, and if under 90% of the tests pass.
"""

import os
import re
import sys
import tempfile
import time
from collections import defaultdict
from unittest import mock

import pytest

os.environ["NUMBA_ENABLE_CUDASIM"] = "0"

FOLDERS = "cudapy", "cudadrv", "doc_examples", "nrt"
IN_PROCESS = "not multiprocess and not ipc"  # the others wait for children that have no GPU
SECONDS = 20  # of simulating, after which a test is cut short
# The tests that are cut short, and what each did when it ran to its end.
LONG = {
    r"matrix_row|test_transpose$|test_1d(_async)?$|ex_laplace|ex_montecarlo": "passes in minutes",
    r"test_laplace_small": "passes in an hour",
}
PASSED, DRIVER = "passed", "needs a driver"
# Tests that do not pass for a reason that their message does not give. Each was read.
KNOWN = {
    r"test_raise_causing_warp_diverge": "a real fault: threads race on y",
    r"TestException::test_exception$": "a real fault: it indexes past a tuple, on purpose",
    r"test_freevar$|test_issue_2393|TestSharedMemoryCreation": "a real fault: unwritten memory",
    r"test_raise_in_device_function": "expected to fail on a GPU, which loses the exception",
    r"test_launch_bounds_|test_launch_sync|test_module_callbacks|test_caching": DRIVER,
}


class TooLarge(Exception):
    pass


class Judge:
    def __init__(self):
        self.verdicts = defaultdict(list)
        self._failures, self._is_skipped = [], False

    @pytest.fixture(scope="class")
    def initialize_from_pytest_config(self, request):
        """Their tests ask for this fixture, which their package leaves out."""
        request.cls._dump_failed_filechecks = False

    def pytest_runtest_logreport(self, report):
        self._failures += [report.longreprtext] * report.failed
        self._is_skipped |= report.skipped and not hasattr(report, "wasxfail")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item):
        from numba_phi.backends.simulator.host import launches
        from numba_phi.backends.simulator.scheduler import Block
        from numba_phi.backends.simulator.session import current_session

        findings, real, count = current_session().findings, launches._launch, 0
        known, self._failures, self._is_skipped = len(findings), [], False

        def counted(*args):
            nonlocal count
            count += 1
            return real(*args)

        def timed(block):
            nonlocal spent
            if spent > SECONDS:
                raise TooLarge
            start = time.process_time()
            advance(block)
            spent += time.process_time() - start

        advance, spent = Block.advance, 0
        with (
            mock.patch.object(launches, "_launch", counted),
            mock.patch.object(Block, "advance", timed),
        ):
            result = yield
        if count and not self._is_skipped:
            text = "\n".join([*self._failures, *map(str, findings[known:])])
            verdict = self._verdict(item.nodeid, len(findings) > known)
            self.verdicts[verdict].append((item.nodeid, text))
        return result

    def _verdict(self, name, has_findings):
        if not (self._failures or has_findings):
            return PASSED
        for pattern, verdict in KNOWN.items():
            if re.search(pattern, name):
                return verdict
        verdicts = {_reason(name, text) for text in self._failures}
        return None if has_findings or None in verdicts else min(verdicts)


def _reason(name, text):
    if "which needs a driver" in text:
        return DRIVER
    if "TooLarge" in text:
        return "cut short: " + next((x for k, x in LONG.items() if re.search(k, name)), "too large")
    refusal = re.search(r"the simulator has no (.+?)(, such as|:|$)", text, re.MULTILINE)
    return refusal and f"refused: {refusal[1]}"


def main():
    judge, packages = Judge(), [f"numba.cuda.tests.{name}" for name in FOLDERS]
    plugins = "-p", "numba_phi.pytest_plugin", "-p", "no:cacheprovider"
    options = "-q", "--tb=short", "--no-summary", "-Wignore", "--import-mode=importlib"
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        collect = "--continue-on-collection-errors", "-k", IN_PROCESS, "--pyargs", *packages
        status = pytest.main([*plugins, *options, *collect, *sys.argv[1:]], [judge])
    for name, text in (wrong := judge.verdicts.pop(None, [])):
        print(f"\nWRONG: {name}\n{text[-1200:]}")
    for verdict, tests in sorted(judge.verdicts.items()):
        names = [name.rpartition("::")[2] for name, _ in tests if verdict != PASSED]
        print(f"{len(tests):5} {verdict}", *names[:12])
    judge.verdicts.pop(DRIVER, None)
    passed, total = len(judge.verdicts[PASSED]), len(wrong) + sum(map(len, judge.verdicts.values()))
    print(
        f"{passed} of the {total} tests that launch and need no driver pass; {len(wrong)} are wrong"
    )
    has_ended = status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
    return not has_ended or bool(wrong) or not total or passed < 0.9 * total


if __name__ == "__main__":
    sys.exit(main())
