"""The checks of an `Operator`: each launch inside, the memory that they fill, and the gradient."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from ..backends.gpu.offline import NoCompilerError, with_gpu_compiler
from ..backends.simulator.session import Session, for_this_call
from ..compiler.body.entry import Absent
from ..compiler.faults import KernelError
from ..core.backend import backend, has_cuda, using
from ..core.dtypes import BFLOAT16, FLOATS
from ..core.tensor import Array
from ..custom.operator import Operator
from ..custom.version import INEXACT, Launches, arguments_of
from ..custom.views import Inspection, View, inspection, on_host
from ..ops.definition import Args, Result, as_list
from ..ops.op import Op
from ..ops.transfer import to_numpy
from ..ops.transforms import packed
from ..user.for_range import Loop
from ..user.plain_kernel import Kernel
from ..user.promotion import ArrayKind, library_of
from ..user.signature import Arguments, scalar_dtype
from .copies import compare, copied, finding_faults, new_report

Job = Callable[[], object]

_STEPS = 1e-6, 1e-3, 1e-8, 1e-4, 1e-2  # relative to each element, until one agrees
_DIRECTIONS = 2
_FILLERS = 0xFF, 0x7F, 0xFE  # for new memory: NaN, a huge number and a huge negative one


class _Inspector:
    """Gets each call that a body makes, and checks it before it runs."""

    def __init__(self, session: Session) -> None:
        self.session, self.jobs = session, dict[object, Job]()  # which compile for a GPU

    def __call__(self, op: Op, args: Args, out: Array) -> Result:
        views = [x for x in (*op.arrays_in(args), *as_list(out)) if isinstance(x, View)]
        hosts = op.map_arrays(lambda _, x: on_host(x) if isinstance(x, View) else x, args)
        if isinstance(op.owner, Loop):
            _check_accesses(op.owner, Arguments(*hosts))
            self.session.findings.raise_all()  # before compiled code can write out of bounds
        frame = views[0].frame
        frame.binding = None
        try:
            with using("cpu"):  # where a `Kernel` is simulated
                result = op(*args, out=out)
        finally:
            frame.binding = self
        forms = tuple((x.shape, x.strides, x.dtype) for x in op.arrays_in(hosts))
        if op.owner and (job := _job(op, hosts)):
            self.jobs[op, forms, *args[1:3]] = job
        return result


def _check_accesses(loop: Loop, call: Arguments) -> None:
    arrays = copied(list(call.arrays))
    rest, scalars = iter(arrays), iter(call.scalars)

    def value(kind: Any) -> Any:
        if type(kind) is ArrayKind or isinstance(kind, Absent):
            return kind if isinstance(kind, Absent) else next(rest)
        is_complex = scalar_dtype(loop.name, kind).kind == "c"
        number = complex(next(scalars), next(scalars)) if is_complex else next(scalars)
        return kind(number) if issubclass(kind, np.generic) else number

    loop.check_accesses(list(map(value, call.signature.own)), call._replace(arrays=arrays))


def _job(op: Op, args: Args) -> Job | None:
    """An `Operator` has no code but that of the launches inside."""
    if isinstance(op.owner, Kernel):
        return op.owner._ptx_job(args[0], args[2], args[4])
    call = Arguments(*args)
    has_work = call.sizes[-1] if isinstance(op.owner, Loop) else all(x.size for x in call.arrays)
    is_plain = op.key == "op" and not isinstance(op.owner, Launches)
    return op.owner.ptx_job(call) if is_plain and has_work else None


def _run_all(jobs: Sequence[Job]) -> None:
    for job in jobs:
        job()


@contextlib.contextmanager
def _inspecting(filler: int, inspector: _Inspector | None = None) -> Iterator[None]:
    token = inspection.set(Inspection(filler, inspector))
    try:
        with backend("cpu"):
            yield
    finally:
        inspection.reset(token)


def _check_written(name: str, first: Args, second: Args, filler: int, is_exact: bool) -> None:
    """Compare the results of two runs, whose new memory held zeros and the filler."""
    for k, (a, b) in enumerate(zip(first, second, strict=True)):
        if a is None:
            continue
        a, b = (np.array(x, order="C", ndmin=1) for x in (a, b))
        bits = [x.view(np.uint8).reshape(*x.shape, x.itemsize) for x in (a, b)]
        is_bad = (bits[0] == 0).all(-1) & (bits[1] == filler).all(-1)
        problem = "was never written"
        if is_exact and not is_bad.any():
            is_bad, problem = a != b, "depends on memory that was never written"
            if a.dtype in INEXACT:  # sums by atomics may differ, but by far less
                floor = np.nan_to_num(abs(_wide(a)), posinf=0).max(initial=0) / 100
                with np.errstate(all="ignore"):
                    is_bad = ~np.isclose(_wide(b), _wide(a), 0, floor, equal_nan=True)
        if is_bad.any():
            raise KernelError(
                f"{name}: element {np.argwhere(is_bad)[0].tolist()} of result {k} {problem} "
                f"({is_bad.sum()} of {is_bad.size} are so): write all of it, or start from zeros"
            )


@contextlib.contextmanager
def _copying_to(library: str) -> Iterator[Callable[[np.ndarray], Array]]:
    """Yield what copies an array to a framework, on the host, since a gradient may call that."""
    xp = sys.modules.get(library)
    if xp is None:
        yield np.array
    elif library == "jax":
        with xp.enable_x64(), xp.default_device(xp.devices("cpu")[0]):
            yield xp.numpy.array
    else:
        make = xp.from_numpy if library == "torch" else functools.partial(xp.to_tensor, place="cpu")
        yield (
            lambda x: (
                make(x.astype("f4")).to(xp.bfloat16) if x.dtype == BFLOAT16 else make(np.array(x))
            )
        )


def check_operator(
    kernel: Operator, args: Args, named: dict[str, Array], ulps: float, session: Session
) -> dict[str, str]:
    version: Launches = kernel._present()
    call, inspector = kernel._arguments(args, named, None, None), _Inspector(session)
    arrays = copied([to_numpy(x) for x in call.arrays])
    library = next(map(library_of, map(type, call.arrays)))

    def forward(arrays: Args) -> Result:
        return version.op(arrays, *call[1:])

    def checked(name: str, run: Any) -> list[Array]:
        """Run with every check, and then on the other backend."""
        with finding_faults(session), _inspecting(0, inspector):
            expected = as_list(run())
        for filler in _FILLERS:
            with finding_faults(session), _inspecting(filler, inspector):
                _check_written(name, expected, as_list(run()), filler, ulps < math.inf)
        if has_cuda():
            with backend("cuda"):
                found = as_list(run())
            for k, pair in enumerate(zip(found, expected, strict=True)):
                message = f"{name}: array {k} differs between the {other} and the cpu"
                if pair[1] is not None:
                    compare(pair[0], pair[1], 0.0, ulps, message)
        return expected

    def backward(arrays: Args, out: Result, grads: Args) -> list[Array]:
        with _copying_to(library) as put:
            own, *results = (
                [x if x is None else put(x) for x in each] for each in (arrays, as_list(out), grads)
            )
            args = arguments_of(call.signature, own, call.sizes)
            found = version.pull_back(args, *(packed(each, out) for each in results))
        return [x if x is None else np.array(to_numpy(x)) for x in found]

    report, other = new_report()
    checked(repr(kernel), lambda: forward(arrays))
    if version.gradient:
        with backend("cpu"):
            out = forward(arrays)
        checked(f"{kernel!r}.gradient", lambda: backward(arrays, out, _weights(out)))
        places = [k for k, kind in enumerate(call.signature.own) if type(kind) is ArrayKind]
        names = [f"{kernel!r}: the gradient for {version.parameter(k)}" for k in places]

        def gradients(*args: Any) -> list[Array]:
            entries = backward(*args)
            return [entries[k] for k in places]

        with backend("cpu"):
            report["gradient"] = (
                "skipped: ulps is infinite"
                if ulps == math.inf
                else _check_gradient(forward, gradients, arrays, names)
            )
    try:
        with for_this_call(session):  # one child process serves them all
            with_gpu_compiler(functools.partial(_run_all, list(inspector.jobs.values())))
    except NoCompilerError as error:
        report["compile"] = f"skipped: {error}"
    return report


# ---- Finite differences ----


def _normal(rng: np.random.Generator, x: np.ndarray) -> np.ndarray:
    parts = rng.normal(size=(2, *x.shape))
    return parts[0] + 1j * parts[1] if x.dtype.kind == "c" else parts[0]


def _weights(out: Result) -> list[Array]:
    """Return a gradient for each result. An element that is not finite gets 0."""
    rng = np.random.default_rng(0)
    return [
        np.where(np.isfinite(x), _normal(rng, x), 0).astype(x.dtype) if x.dtype in INEXACT else None
        for x in as_list(out)
    ]


def _wide(x: np.ndarray) -> np.ndarray:
    return x.astype("f8" if x.dtype in FLOATS else "c16") if x.dtype in INEXACT else x


def _terms(weights: Args, values: Args) -> np.ndarray:
    """Return the terms of an inner product, without those whose weight is 0."""
    terms = [np.zeros(0)]
    for w, x in zip(weights, values, strict=True):
        if w is not None:
            w, x = _wide(np.asarray(w)), _wide(np.asarray(x))
            terms.append((w[w != 0].conj() * x[w != 0]).real)
    return np.concatenate(terms)


def _check_gradient(forward: Any, backward: Any, given: Args, names: Sequence[str]) -> str:
    """Compare slopes along random directions, in double precision if the launches take that."""
    arrays = list(map(_wide, given))
    try:
        found = backward(arrays, out := forward(arrays), grads := _weights(out))
    except TypeError:
        arrays = list(given)
        found = backward(arrays, out := forward(arrays), grads := _weights(out))
    dtypes = [x.dtype for x in (*arrays, *as_list(out)) if x.dtype in INEXACT]
    eps = max([0.0, *(float(ml_dtypes.finfo(x).eps) for x in dtypes)])
    if eps > 1e-6:
        return "skipped: finite differences need float32 or float64"
    if all(x is None for x in found) or all(x is None for x in grads):
        return "skipped: no array has one"
    rng, tolerance = np.random.default_rng(1), 1e-3 if eps < 1e-8 else 1e-2
    for k in [k for k, x in enumerate(found) if x is not None] * _DIRECTIONS:
        sizes = np.nan_to_num(abs(_wide(x := arrays[k])), posinf=0)
        typical = float(sizes.mean()) if sizes.any() else 1.0
        direction = _normal(rng, x) * np.where(x == 0, typical, sizes)

        def results(moved: np.ndarray, k: int = k) -> list[np.ndarray]:
            return list(map(_wide, as_list(forward([*arrays[:k], moved, *arrays[k + 1 :]]))))

        misses = []
        for step in (step for step in _STEPS if step > 50 * eps):
            with np.errstate(all="ignore"):
                ends = [np.asarray(x + h * direction).astype(x.dtype) for h in (step, -step)]
                above, below = (_terms(grads, results(end)) for end in ends)
                move = np.nan_to_num(_wide(ends[0]) - _wide(ends[1]))
                own = _terms([move], [found[k]])
                gap = abs(own.sum() - (above - below).sum())
                scale = np.linalg.norm(own) + np.linalg.norm(above - below)
            if gap <= tolerance * scale + 2 * eps * np.linalg.norm(above[above != below]):
                break
            misses.append((gap / scale, own.sum() / (2 * step), (above - below).sum() / (2 * step)))
        else:
            _, slope, measured = min(misses)
            raise AssertionError(
                f"{names[k]} differs from finite differences: along a random direction it gives "
                f"the slope {slope:.6g}, and they give {measured:.6g}. If the arguments lie at a "
                "tie or a jump, move them"
            )
    return "passed"
