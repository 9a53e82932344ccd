"""Run a call on copies of its arrays, gather its faults, and compare its results."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

import ml_dtypes
import numpy as np

from ..backends.simulator.session import Session, for_this_call
from ..compiler.faults import KernelError
from ..core.backend import backend, has_cuda, is_simulated
from ..core.dtypes import COMPLEXES, FLOATS
from ..core.tensor import Array
from ..fused.variables import is_flag
from ..ops.definition import Result
from ..ops.transfer import to_numpy
from ..user.lazy import Lazy


def new_report() -> tuple[dict[str, str], str]:
    """Return the report of a check that passes, and the name of its step beside the CPU's."""
    other = "simulator" if is_simulated() else "gpu"
    skipped = "skipped: there is none; set NUMBA_ENABLE_CUDASIM=1 to use the simulator"
    return {"cpu": "passed", other: "passed" if has_cuda() else skipped, "compile": "passed"}, other


@contextlib.contextmanager
def finding_faults(session: Session) -> Iterator[None]:
    """Check each simulated launch inside, and then raise one error for all the faults found."""
    try:
        with for_this_call(session):
            yield
    except KernelError as error:  # a fault that ended its launch, which is among the findings
        if not session.findings:
            raise error
    except Exception:
        session.findings.raise_all()  # these may be the cause
        raise
    session.findings.raise_all()


def on_copies(
    function: Callable[..., Result], args: Sequence[Array], named: dict[str, Array], name: str
) -> list[np.ndarray]:
    """Call a function on host copies of the arrays, and return its results or else the copies."""
    everything = [*args, *named.values()]
    arrays = {id(x): x for x in everything if not (type(x) is Lazy or is_flag(x))}
    on_host = [x if isinstance(x, np.ndarray) else to_numpy(x) for x in arrays.values()]
    copies = dict(zip(arrays, copied(on_host), strict=True))
    with backend(name):
        named = {key: copies.get(id(x), x) for key, x in named.items()}
        result = function(*(copies.get(id(x), x) for x in args), **named)
    if result is None:
        return list(copies.values())
    return list(result) if isinstance(result, tuple) else [result]


def copied(arrays: list[np.ndarray]) -> list[np.ndarray]:
    """Copy arrays. Those that overlap become views of one block, and so overlap as before."""
    spans = [np.lib.array_utils.byte_bounds(x) for x in arrays]
    copies, groups = [np.array(x) for x in arrays], list[list[int]]()
    for k in sorted(range(len(arrays)), key=spans.__getitem__):
        if not groups or spans[k][0] >= max(spans[j][1] for j in groups[-1]):
            groups.append([])
        groups[-1].append(k)
    for group in groups:
        start, end = spans[group[0]]
        if len(group) == 1 and end - start >= arrays[group[0]].nbytes:  # or it overlaps itself
            continue
        low = start // 16 * 16
        block = np.zeros(max(spans[k][1] for k in group) - low, np.uint8)
        for k, x in ((k, arrays[k]) for k in group):
            copies[k] = np.ndarray(x.shape, x.dtype, block, x.ctypes.data - low, x.strides)
            copies[k][...] = x
    for copy, x in zip(copies, arrays, strict=True):
        copy.flags.writeable = x.flags.writeable
    return copies


def compare(got: np.ndarray, expected: np.ndarray, floor: float, ulps: float, message: str) -> None:
    if got.dtype != expected.dtype:
        raise AssertionError(f"{message}: its dtype is {got.dtype} and {expected.dtype}")
    if ulps == math.inf:
        return
    if expected.dtype not in FLOATS + COMPLEXES:
        np.testing.assert_array_equal(got, expected, message)
        return
    tolerance = ulps * float(ml_dtypes.finfo(expected.dtype).eps)
    wide = np.complex128 if expected.dtype in COMPLEXES else np.float64
    got, expected = got.astype(wide), expected.astype(wide)
    sizes = np.abs(expected[np.isfinite(expected)])
    typical = max(float(np.median(sizes)) if sizes.size else 0.0, floor)
    np.testing.assert_allclose(got, expected, tolerance, tolerance * typical, err_msg=message)
