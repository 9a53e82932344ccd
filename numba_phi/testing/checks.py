"""`check`: test your own kernel on a machine that has no GPU."""

import contextlib
import functools
import math
from collections.abc import Iterable, Sequence

import ml_dtypes
import numpy as np

from ..backends.gpu.offline import NoCompilerError
from ..backends.simulator.cards import card_named
from ..backends.simulator.findings import Findings, Waiver
from ..backends.simulator.session import Session, for_this_call
from ..core.backend import has_cuda
from ..core.dtypes import COMPLEXES, FLOAT32, FLOAT64, FLOATS, compute_dtype
from ..core.tensor import Array
from ..custom.operator import Operator
from ..ops.definition import Result
from ..user.base import UserKernel
from ..user.elementwise import ElementwiseKernel
from ..user.lazy import Lazy
from ..user.plain_arguments import flatten
from ..user.plain_kernel import Configured, Kernel
from ..user.reduce_kernel import ReduceKernel
from .copies import compare, finding_faults, new_report, on_copies
from .operators import check_operator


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
    An `Operator` has each launch inside checked. It must write all of each result, and its
    gradient must match finite differences.

    >>> report = phi.testing.check(phi.ElementwiseKernel(lambda x: x * 0.5), np.float32([1, 2]))
    >>> report["cpu"]
    'passed'
    """
    session = Session(card_named("check", gpu), Findings("check", allow), is_checking=True)
    if isinstance(kernel, Configured):
        return _check_launch(kernel, args, named, session)
    if isinstance(kernel, Operator):
        return check_operator(kernel, args, named, ulps, session)
    if not isinstance(kernel, UserKernel):
        kinds = "an ElementwiseKernel, a ReduceKernel, a ScanKernel, a FusedKernel, a ForRange"
        kinds += ", an Operator"
        launch = "kernel[grid, block]" + " of a phi.Kernel" * (not isinstance(kernel, Kernel))
        raise TypeError(f"check: kernel must be {kinds} or {launch}, got {kernel!r}")
    options = {name: named.pop(name) for name in kernel._CALL_OPTIONS if name in named}
    call = functools.partial(kernel, **options)
    with finding_faults(session):
        on_copies(kernel._check_accesses, args, named, "cpu")
        session.findings.raise_all()  # before compiled code can write out of bounds
        expected = on_copies(call, args, named, "cpu")
    report, other = new_report()
    floors = _rounding_scales(kernel, args, named, expected)
    if kernel.IS_TRACED:
        report["numpy"], floors = _check_on_numpy(kernel, args, named, expected, ulps)
    if has_cuda():
        with finding_faults(session):
            found = zip(on_copies(call, args, named, "cuda"), expected, floors, strict=True)
        for k, each in enumerate(found):
            compare(*each, ulps, f"{kernel!r}: array {k} differs between the {other} and the cpu")
    try:
        with for_this_call(session) if gpu else contextlib.nullcontext():
            kernel.ptx(*args, **options, **named)
    except NoCompilerError as error:
        report["compile"] = f"skipped: {error}"
    if kernel._options.get("grad"):
        report["gradient"] = _check_gradient(kernel, args, named, ulps)
    return report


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

    runs = (on_copies(functools.partial(body, x), args, named, "cpu") for x in (FLOAT32, FLOAT64))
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
        compare(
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
    results, rng = on_copies(derived, args, named, "cpu"), np.random.default_rng(0)
    grads = [np.asarray(rng.uniform(0.5, 2, x.shape)).astype(x.dtype) for x in results]

    def gradients(body: ElementwiseKernel, /, *args: Array, **named: Array) -> Result:
        def spread(x: Array) -> Array:
            return np.broadcast_to(x, grads[0].shape) if isinstance(x, np.ndarray) else x

        out_grad = tuple(grads) if isinstance(body(*args, **named), tuple) else grads[0]
        return body.grad(
            *map(spread, args), out_grad=out_grad, **{k: spread(x) for k, x in named.items()}
        )

    found = on_copies(functools.partial(gradients, given), args, named, "cpu")
    try:
        expected = on_copies(functools.partial(gradients, derived), args, named, "cpu")
    except TypeError as error:
        return f"skipped: {error}"
    for k, (got, want) in enumerate(zip(found, expected, strict=True)):
        if want is not None:
            message = f"{kernel!r}: grad differs from the derived gradient for argument {k}"
            compare(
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
    with finding_faults(session):
        on_copies(lambda *copies: launch.simulate(copies, kinds, numbers), arrays, {}, "cpu")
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
    for terms, result in zip(on_copies(body, args, named, "cpu"), results, strict=True):
        sizes = np.abs(terms[np.isfinite(terms)]).astype(np.float64)
        count = max(terms.size // max(result.size, 1), 1)
        norm = float(np.hypot.reduce(sizes, initial=0)) / math.sqrt(max(result.size, 1))
        scales.append(norm / count if kernel._options["combine"] == "mean" else norm)
    return scales
