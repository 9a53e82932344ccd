"""`Version`: a user's functions with all that they read at one time, and their `Op`.

When any of that changes, the kernel takes a new version. So a call that a framework holds, for its
backward pass or in a trace, keeps its meaning.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any, ClassVar, Self

import numpy as np

from ..backends.gpu import driver, offline
from ..backends.gpu import target as gpu
from ..backends.gpu.gpu_compiler import PtxTarget
from ..compiler import compile_errors, pickles
from ..compiler.body.entry import Entry, UserFunction
from ..compiler.body.snapshot import Snapshot
from ..compiler.kernel_cache import compiling
from ..compiler.launch import Launch, Launcher, Target
from ..core import adapters, checks, dtypes
from ..core.adapters import HOST, NUMPY, ArrayInfo
from ..core.context import DeviceContext
from ..core.tensor import Array, Meta, Shape
from ..ops.definition import Args, Attrs
from ..ops.op import Op
from ..ops.plans import Recorder
from .promotion import WEAK, ArrayKind
from .signature import NO_ARRAYS, Arguments, Signature

Bodies = dict[FunctionType, UserFunction]


class Version:
    """A subclass makes `op`, whose parameters are the fields of `Arguments`."""

    op: Op
    kernel: Callable[[], Any] = staticmethod(lambda: None)  # that this was made for, if it lives
    AUTOCASTS: ClassVar[bool] = False  # whether half types give float32 results under autocast
    CAN_BE_FOLLOWED: ClassVar[bool] = True  # its results' shapes do not depend on what it reads
    SNAPSHOT: ClassVar[type[Snapshot]] = Snapshot

    def __init__(self, function: FunctionType, options: dict[str, Any], bodies: Bodies) -> None:
        """A function that has no body yet gets one at its first use."""
        self.function, self.options, self._bodies = function, options, bodies
        self.name, self.gradient = function.__name__, options.get("grad")
        self.symbol = re.sub(r"\W", "", self.name, flags=re.ASCII) or "kernel"
        self.tests: list[Callable[[], bool]] = []  # each tells whether something has changed
        self._frozen: Self | None = None
        self._pickled = b""
        self._watch()

    # ---- Bodies ----

    def _watch(self) -> None:
        self.tests[:] = [test for body in self._bodies.values() for test in body.snapshot.tests]

    def body(self, function: FunctionType | None = None) -> UserFunction:
        """Return a function with all that it reads, by default the kernel's own."""
        function = function or self.function
        with compiling():  # so that all threads get one body
            if function not in self._bodies:
                gradient = self.gradient if function is self.function else None
                self._bodies[function] = UserFunction(self.SNAPSHOT(function, gradient))
                self._watch()
            return self._bodies[function]

    def refreshed(self) -> Self:
        """Return the version that holds now, which is this one if its content is the same."""
        kept = {}
        for function, body in self._bodies.items():
            with self.explaining(function):
                if body.refresh():
                    kept[function] = body
        if len(kept) == len(self._bodies):
            self._watch()
            return self
        later = type(self)(self.function, self.options, kept)
        for function in self._bodies:
            with self.explaining(function):
                later.body(function)
        return later

    def _functions(self) -> dict[str, FunctionType]:
        """Return the functions that are compiled beside the kernel's own, by their options."""
        return {}

    def snapshots(self) -> list[Snapshot]:
        with self.explaining():
            return [self.body(x).snapshot for x in (self.function, *self._functions().values())]

    def content(self) -> object:
        """Return all that decides the results' shapes and dtypes, alike in every process."""
        options = {name: x for name, x in self.options.items() if not callable(x)}
        return type(self).__name__, [x.digest for x in self.snapshots()], options

    def frozen(self) -> Self:
        """Return a version that has the same code and constants in any process."""
        with compiling():
            self._frozen = self._frozen or _from_parts(*self._parts())
            return self._frozen

    def _parts(self) -> tuple[Any, ...]:
        own, *others = snapshots = self.snapshots()
        clones = {name: x.root.clone for name, x in zip(self._functions(), others, strict=True)}
        if own.root.gradient:
            clones["grad"] = own.root.gradient.clone
        return type(self), {**self.options, **clones}, snapshots

    def __reduce__(self) -> tuple[Any, ...]:
        frozen = self.frozen()
        frozen._pickled = frozen._pickled or pickles.dumps(frozen._parts())
        return _thawed, (frozen._pickled,)

    def weakened(self, args: Args, are_weak: Sequence[bool]) -> Args:
        """Take some arrays out of type promotion, unless that would leave none."""
        arrays, signature, *rest = args
        marked = signature.marked(are_weak, WEAK)
        has_others = any(type(x) is ArrayKind and x.strength != WEAK for x in marked.given)
        return arrays, marked if has_others and not signature.stages else signature, *rest

    # ---- Compiling and launching ----

    def explaining(
        self, function: FunctionType | None = None
    ) -> contextlib.AbstractContextManager[None]:
        """Turn the compilers' errors in the block into ones that name the user's line."""
        return compile_errors.explained(self.name, function or self.function)

    def _check_arguments(self, count: int) -> None:
        checks.arguments(self.name, self.function, count)

    def fitting_int32(self, arrays: Sequence[Meta], signature: Signature, sizes: Shape) -> set[int]:
        """Return the places of the results that fit an int32 whatever the arrays hold."""
        return set()

    def check_accesses(self, args: Args, call: Arguments) -> None:
        """Interpret the body on host arrays, to find its accesses out of bounds and its races."""
        raise NotImplementedError

    def ptx(self, call: Arguments) -> list[str]:
        """Return the GPU's code for each launch that runs the user's."""
        return offline.with_gpu_compiler(self.ptx_job(call))

    def ptx_job(self, call: Arguments) -> Callable[[], list[str]]:
        infos = [_info_for_ptx(self.name, x) for x in call.arrays or NO_ARRAYS]
        attrs = range(len(infos)), call.signature, call.sizes
        return functools.partial(_compile, self.op, infos, attrs, gpu.capability_for_ptx())


@contextlib.contextmanager
def launching(dev_ctx: DeviceContext, entry: Entry) -> Iterator[list[int]]:
    """Yield the entry's last arguments for a launch, and then raise any error of the body."""
    addresses, tables = [], entry.body.snapshot.large_tables
    if tables:
        addresses.append(constant_on(dev_ctx, entry.body.tables, np.frombuffer(tables, "u1")))
    if entry.summary.can_raise:
        reason = "its body can raise an exception, which the host has to wait for"
        dev_ctx.call(driver.refuse_capture, dev_ctx.op, dev_ctx.stream, reason)
        status = dev_ctx.clear(dev_ctx.empty(1, dtypes.INT32))
        addresses.append(status.address)
    yield addresses
    if entry.summary.can_raise:
        dev_ctx.call(entry.raise_error, dev_ctx.download(status))


@functools.lru_cache(maxsize=64)
def _thawed(pickled: bytes) -> Version:
    version = _from_parts(*pickles.loads(pickled))
    version._pickled = pickled
    return version


def _from_parts(cls: type[Version], options: dict[str, Any], snapshots: list[Snapshot]) -> Any:
    bodies = {x.root.clone: UserFunction(x) for x in snapshots}
    version = cls(snapshots[0].root.clone, options, bodies)
    version._frozen = version
    return version


def constant_on(dev_ctx: DeviceContext, copies: dict[Target, Any], values: np.ndarray) -> int:
    """Return the address of a constant, which is copied to each target once."""
    with compiling():
        if dev_ctx.target not in copies:
            own = DeviceContext(dev_ctx.target, pooled=False)
            if own.gpu:  # a capture may bar the default stream
                own.stream = own.gpu.own_stream
            copies[own.target] = own.upload(values)
            if own.gpu:
                own.gpu.wait(own.stream)
    dev_ctx.keep_for_graph(copies[dev_ctx.target])
    return dev_ctx.call(getattr, copies[dev_ctx.target], "address")


def _info_for_ptx(op: str, x: Array) -> ArrayInfo:
    """Describe an array, or for a dtype a long contiguous one."""
    if not isinstance(x, type | np.dtype):
        return adapters.inspect(op, adapters.values_of(op, x))[1]._replace(backend=None)
    return ArrayInfo((1 << 20,), (np.dtype(x).itemsize,), np.dtype(x), HOST, 0)


class _UsersPtx(PtxTarget):
    """Compiles only the user's own kernel, and not the copies around it."""

    def prepare(self, launch: Launch) -> Launcher:
        return (lambda values: None) if launch.is_library_code() else super().prepare(launch)


def _compile(
    op: Op, infos: list[ArrayInfo], attrs: Attrs, capability: tuple[int, int]
) -> list[str]:
    target = _UsersPtx(capability)
    specs = [(NUMPY, *info._replace(device=HOST, backend=target)) for info in infos]
    Recorder(op).recorded(attrs, specs)
    if not target.listings:
        raise ValueError(f"{op.name}: these arguments leave nothing to compute, and so no code")
    return target.listings


def metas_of(op: str, arrays: Sequence[np.ndarray]) -> list[Meta]:
    for x in arrays:
        checks.dtype(op, "an array", dtypes.native(x.dtype), dtypes.ALL)
    return [Meta(x.shape, dtypes.native(x.dtype)) for x in arrays]
