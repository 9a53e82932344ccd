"""`check`: test your own kernel on a machine that has no GPU."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import ml_dtypes
import numpy as np

from ..backends.gpu.offline import NoCompilerError
from ..backends.simulator.cards import card_named
from ..backends.simulator.findings import Findings, Waiver
from ..backends.simulator.session import Session, for_this_call
from ..compiler.faults import KernelError
from ..core.backend import backend, has_cuda, is_simulated
from ..core.dtypes import COMPLEXES, FLOAT32, FLOAT64, FLOATS, compute_dtype
from ..core.tensor import Array
from ..fused.variables import is_flag
from ..ops.definition import Result
from ..ops.transfer import to_numpy
from ..user.base import UserKernel
from ..user.elementwise import ElementwiseKernel
from ..user.lazy import Lazy
from ..user.plain_arguments import flatten
from ..user.plain_kernel import Configured, Kernel
from ..user.reduce_kernel import ReduceKernel


def check(
    kernel: UserKernel | Configured,
    /,
    *args: Array,
    ulps: float = 16,
    allow: Waiver | Iterable[Waiver] = (),
    gpu: str | None = None,
    **named: Array,
) -> dict[str, str]:
    """Run `kernel(*args)` on each backend present, compare the results, and compile it for a GPU.

    A body that uses arrays is interpreted first, where a race or an index out of bounds raises
    `KernelError`. So is `kernel[grid, block]` of a `Kernel`, where a barrier that threads miss
    and a read of memory never written do too. It is then compiled, but not run on a GPU. The
    error tells of every distinct fault. `allow` waives the races on lines such as
    `"kernels.py:12"`, and `gpu="sm_86"` takes that card's limits and compiles for it.

    Floats may differ by `ulps` roundings of the element, or of the median magnitude if that is
    larger, and `ulps=math.inf` compares no values. A `ForRange` works on copies, which are compared
    afterwards. A difference raises `AssertionError`. Returns each step, as "passed" or as "skipped"
    with the reason. A kernel's `grad=` must match the derived gradient to half of the digits.
    A `FusedKernel` must also match its body, run on NumPy with half types as float32.

    >>> report = phi.testing.check(phi.ElementwiseKernel(lambda x: x * 0.5), np.float32([1, 2]))
    >>> report["cpu"]
    'passed'
    """
    session = Session(card_named("check", gpu), Findings("check", allow), is_checking=True)
    if isinstance(kernel, Configured):
        return _check_launch(kernel, args, named, session)
    if not isinstance(kernel, UserKernel):
        kinds = "an ElementwiseKernel, a ReduceKernel, a ScanKernel, a FusedKernel, a ForRange"
        launch = "kernel[grid, block]" + " of a phi.Kernel" * (not isinstance(kernel, Kernel))
        raise TypeError(f"check: kernel must be {kinds} or {launch}, got {kernel!r}")
    options = {name: named.pop(name) for name in kernel._CALL_OPTIONS if name in named}
    call, other = functools.partial(kernel, **options), "simulator" if is_simulated() else "gpu"
    with _finding_faults(session):
        _on_copies(kernel._check_accesses, args, named, "cpu")
        session.findings.raise_all()  # before compiled code can write out of bounds
        expected = _on_copies(call, args, named, "cpu")
    report = {"cpu": "passed", other: "passed", "compile": "passed"}
    floors = _rounding_scales(kernel, args, named, expected)
    if kernel.IS_TRACED:
        report["numpy"], floors = _check_on_numpy(kernel, args, named, expected, ulps)
    if has_cuda():
        with _finding_faults(session):
            found = zip(_on_copies(call, args, named, "cuda"), expected, floors, strict=True)
        for k, each in enumerate(found):
            _compare(*each, ulps, f"{kernel!r}: array {k} differs between the {other} and the cpu")
    else:
        report[other] = "skipped: there is none; set NUMBA_ENABLE_CUDASIM=1 to use the simulator"
    try:
        with for_this_call(session) if gpu else contextlib.nullcontext():
            kernel.ptx(*args, **options, **named)
    except NoCompilerError as error:
        report["compile"] = f"skipped: {error}"
    if kernel._options.get("grad"):
        report["gradient"] = _check_gradient(kernel, args, named, ulps)
    return report


@contextlib.contextmanager
def _finding_faults(session: Session) -> Iterator[None]:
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


def _check_on_numpy(
    kernel: UserKernel,
    args: Sequence[Array],
    named: dict[str, Array],
    found: list[np.ndarray],
    ulps: float,
) -> tuple[str, list[float]]:
    """Also return for each result a size whose rounding is the error that NumPy makes in it."""
    if kernel._present().snapshots()[0].may_draw or any(
        type(x) is Lazy for x in (*args, *named.values())
    ):
        return "skipped: NumPy cannot repeat its random numbers", [0.0] * len(found)

    def body(least: np.dtype, /, *args: Array, **named: Array) -> Result:
        def widened(x: Array) -> Array:
            is_float = isinstance(x, np.ndarray) and x.dtype in FLOATS
            return x.astype(np.result_type(compute_dtype(x.dtype), least)) if is_float else x

        with np.errstate(all="ignore"):
            return kernel._function(
                *map(widened, args), **{k: widened(x) for k, x in named.items()}
            )

    runs = (_on_copies(functools.partial(body, x), args, named, "cpu") for x in (FLOAT32, FLOAT64))
    floors = []
    for k, (got, plain, exact) in enumerate(zip(found, *runs, strict=True)):
        floors.append(0.0)
        with np.errstate(all="ignore"):
            if got.dtype in FLOATS + COMPLEXES:
                errors = np.ravel(np.abs(np.subtract(plain, exact)))
                floors[k] = float(
                    errors[np.isfinite(errors)].max(initial=0) / ml_dtypes.finfo(got.dtype).eps
                )
            plain = np.asarray(plain).astype(got.dtype)
        _compare(
            got, plain, floors[k], ulps, f"{kernel!r}: array {k} differs from its body on NumPy"
        )
    return "passed", floors


def _check_gradient(
    kernel: UserKernel, args: Sequence[Array], named: dict[str, Array], ulps: float
) -> str:
    """Compare `grad=` with the derived gradient, an element at a time, so that no sum cancels."""
    options = {name: kernel._options.get(name) for name in ("like", "grad")}
    given, derived = (
        ElementwiseKernel(kernel._function, **options | x) for x in ({}, {"grad": None})
    )
    results, rng = _on_copies(derived, args, named, "cpu"), np.random.default_rng(0)
    grads = [np.asarray(rng.uniform(0.5, 2, x.shape)).astype(x.dtype) for x in results]

    def gradients(body: ElementwiseKernel, /, *args: Array, **named: Array) -> Result:
        def spread(x: Array) -> Array:
            return np.broadcast_to(x, grads[0].shape) if isinstance(x, np.ndarray) else x

        out_grad = tuple(grads) if isinstance(body(*args, **named), tuple) else grads[0]
        return body.grad(
            *map(spread, args), out_grad=out_grad, **{k: spread(x) for k, x in named.items()}
        )

    found = _on_copies(functools.partial(gradients, given), args, named, "cpu")
    try:
        expected = _on_copies(functools.partial(gradients, derived), args, named, "cpu")
    except TypeError as error:
        return f"skipped: {error}"
    for k, (got, want) in enumerate(zip(found, expected, strict=True)):
        if want is not None:
            message = f"{kernel!r}: grad differs from the derived gradient for argument {k}"
            _compare(
                got, want, 0.0, max(ulps, float(ml_dtypes.finfo(want.dtype).eps) ** -0.5), message
            )
    return "passed"


def _check_launch(
    launch: Configured, args: Sequence[Array], named: object, session: Session
) -> dict[str, str]:
    if named:
        raise TypeError(f"check: {launch!r} takes its arguments by position")
    arrays: list[Array] = []
    numbers: list[complex] = []
    kinds = flatten(launch.kernel._name, args, arrays, numbers)
    with _finding_faults(session):
        _on_copies(lambda *copies: launch.simulate(copies, kinds, numbers), arrays, {}, "cpu")
    try:
        with for_this_call(session):
            launch.kernel.ptx(*args)
    except NoCompilerError as error:
        return {"simulator": "passed", "compile": f"skipped: {error}"}
    return {"simulator": "passed", "compile": "passed"}


def _rounding_scales(
    kernel: UserKernel, args: Sequence[Array], named: dict[str, Array], results: list[np.ndarray]
) -> list[float]:
    """Return the size that each sum or mean would have, if its terms had random signs.

    Backends add in different orders, so a sum that cancels differs by roundings of that size.
    """
    if not isinstance(kernel, ReduceKernel) or kernel._options["combine"] not in ("sum", "mean"):
        return [0.0] * len(results)
    body, scales = ElementwiseKernel(kernel._function, like=kernel._options.get("like")), []
    for terms, result in zip(_on_copies(body, args, named, "cpu"), results, strict=True):
        sizes = np.abs(terms[np.isfinite(terms)]).astype(np.float64)
        count = max(terms.size // max(result.size, 1), 1)
        norm = float(np.hypot.reduce(sizes, initial=0)) / math.sqrt(max(result.size, 1))
        scales.append(norm / count if kernel._options["combine"] == "mean" else norm)
    return scales


def _on_copies(
    function: Callable[..., Result], args: Sequence[Array], named: dict[str, Array], name: str
) -> list[np.ndarray]:
    """Call a function on host copies of the arrays, and return its results or else the copies."""
    everything = [*args, *named.values()]
    arrays = {id(x): x for x in everything if not (type(x) is Lazy or is_flag(x))}
    on_host = [x if isinstance(x, np.ndarray) else to_numpy(x) for x in arrays.values()]
    copies = dict(zip(arrays, _copied(on_host), strict=True))
    with backend(name):
        named = {key: copies.get(id(x), x) for key, x in named.items()}
        result = function(*(copies.get(id(x), x) for x in args), **named)
    if result is None:
        return list(copies.values())
    return list(result) if isinstance(result, tuple) else [result]


def _copied(arrays: list[np.ndarray]) -> list[np.ndarray]:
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


def _compare(
    got: np.ndarray, expected: np.ndarray, floor: float, ulps: float, message: str
) -> None:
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
