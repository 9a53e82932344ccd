"""`pytest -p numba_phi.pytest_plugin` runs a whole test run inside `phi.testing.simulate`.

Its findings are reported at the end, and they fail the run.
"""

import contextlib
from typing import Any

import pytest

from .backends.simulator.findings import Findings
from .testing import simulate

__all__: list[str] = []
_FINDINGS = pytest.StashKey[Findings]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("numba_phi", "simulating a GPU")
    group.addoption("--phi-gpu", metavar="sm_XY", help="the card to stand for (default: sm_90)")
    parser.addini("phi_allow", "lines whose races are waived, each as file:line", "linelist")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Start before any conftest.py, which may import the project and so declare its kernels."""
    _start(early_config, early_config.known_args_namespace.phi_gpu)


def pytest_configure(config: pytest.Config) -> None:
    """Start now if a conftest.py has named this plugin."""
    if _FINDINGS not in config.stash:
        _start(config, config.getoption("phi_gpu"))


def _start(config: pytest.Config, gpu: str | None) -> None:
    stack, allow = contextlib.ExitStack(), config.getini("phi_allow")
    try:
        config.stash[_FINDINGS] = stack.enter_context(simulate(True, allow=allow, gpu=gpu))
    except ValueError as error:
        raise pytest.UsageError(str(error)) from None
    config.add_cleanup(stack.close)


def pytest_sessionfinish(session: pytest.Session) -> None:
    findings = session.config.stash[_FINDINGS]
    if (output := getattr(session.config, "workeroutput", None)) is not None:
        output["numba_phi"] = findings.exported()
    elif findings and session.exitstatus in (
        pytest.ExitCode.OK,
        pytest.ExitCode.NO_TESTS_COLLECTED,
    ):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    """Gather the findings of a worker of pytest-xdist."""
    if exported := getattr(node, "workeroutput", {}).get("numba_phi"):
        node.config.stash[_FINDINGS].merge(*exported)


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    findings = config.stash[_FINDINGS]
    terminalreporter.section("numba_phi", red=bool(findings))
    terminalreporter.line(str(findings))
    if findings:  # so that pytest's last line does not say only "passed"
        terminalreporter._add_stats(
            f"kernel finding{'s' * (len(findings) > 1)}", [_Counted()] * len(findings)
        )


class _Counted:
    count_towards_summary = True
