"""`simulate`: run a Numba project's unchanged code on a machine that has no GPU."""

import contextlib
import functools
from collections.abc import Iterable, Iterator

from ..backends.simulator.cards import card_named
from ..backends.simulator.findings import Findings, Waiver
from ..backends.simulator.host.launches import redirect_launches, redirect_simulated_launches
from ..backends.simulator.host.patches import Patches
from ..backends.simulator.host.pretence import pretend_a_gpu
from ..backends.simulator.session import Session, current_session, for_the_process, is_simulating
from ..compiler.compilers import SIMULATED
from ..core.dispatch import is_compiling
from ..core.tensor import Array
from ..user.for_range import ForRange
from .copies import on_copies


@contextlib.contextmanager
def simulate(
    check: bool = False, *, allow: Waiver | Iterable[Waiver] = (), gpu: str | None = None
) -> Iterator[Findings]:
    """Stand in for a GPU inside a `with` block, where every `@cuda.jit` launch is simulated.

    Numba's device arrays, streams and events work too. With `check`, the block gives a list that
    gets a `KernelError` for each distinct fault, and that prints as a report. Nothing is raised
    for a fault that a GPU would run past. `allow` waives the races on lines such as
    `"kernels.py:12"`, and `gpu="sm_86"` stands for that card and not for an H100.

    With `check`, an index out of bounds reaches the element at that address if it is in the same
    array, and else reads zero and writes nothing. Without `check` it raises, as it always does in a
    `ForRange`. As on a GPU, a kernel with one declared signature takes an array's bytes as the
    declared dtype. Device arrays work only inside the block. `skipped`, an attribute of the list,
    tells what was left out.

    >>> from numba import cuda
    >>> with phi.testing.simulate(check=True) as findings:
    ...     @cuda.jit
    ...     def count(total):
    ...         total[0] += 1
    ...     count.forall(128, tpb=1)(cuda.to_device(np.zeros(1)))
    >>> print(str(findings[0]).splitlines()[0])
    a race in global memory: nothing orders these accesses
    """
    findings = Findings("simulate", allow, names_tests=True)
    session = Session(card_named("simulate", gpu), findings, bool(check), has_budget=True)
    with Patches() as patches:
        if not is_simulating():
            pretend_a_gpu(patches)
            (redirect_simulated_launches if SIMULATED else redirect_launches)(patches)
            _check_for_ranges(patches)
        with for_the_process(session):
            yield findings


def _check_for_ranges(patches: Patches) -> None:
    """Interpret a `ForRange` on copies before each of its calls, wherever that then runs."""
    call = ForRange.__call__

    @functools.wraps(call)
    def checked(kernel: ForRange, /, *args: Array, **named: Array) -> None:
        session = None if is_compiling() else current_session()
        if session and session.is_checking and session.has_budget:
            try:
                on_copies(kernel._check_accesses, args, named, "cpu")
            except (TypeError, ValueError, RuntimeError):  # the call says so too, if it is a fault
                session.findings.skip(f"{kernel!r} got arguments that cannot be checked")
        return call(kernel, *args, **named)

    patches.set(ForRange, __call__=checked)
