"""What all of a user's kernels share: a user's function, kept fresh and compilable."""

import contextlib
import functools
import inspect
import itertools
import operator
import re
import secrets
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, NoneType
from typing import Any, NamedTuple, Self

import numpy as np

from ..backends.gpu import driver, offline
from ..backends.gpu import target as gpu
from ..backends.gpu.gpu_compiler import PtxTarget
from ..compiler import compile_errors, pickles
from ..compiler.aliases import Number
from ..compiler.body.composed import Stage
from ..compiler.body.entry import Absent, Entry, UserFunction
from ..compiler.body.snapshot import Snapshot
from ..compiler.kernel_cache import compiling
from ..compiler.launch import Launch, Launcher, Target, scalar_type
from ..core import adapters, checks, dtypes
from ..core.adapters import HOST, NUMPY, ArrayInfo
from ..core.context import DeviceContext
from ..core.saved import restore
from ..core.tensor import Argument, Array, DenseTensor, Meta
from ..ops.op import Args, Op, Result
from ..ops.plans import Attrs, Recorder
from . import promotion
from .lazy import Lazy, LazyType
from .promotion import ArrayKind

SYMBOLIC: dict[type, type] = {}  # for the classes of a tracer's scalars, those of Python's
# Each entry is an `ArrayKind`, a scalar's type, a `LazyType`, an `Absent` or a `Stage`.
ArgumentTypes = tuple[Any, ...]
NO_ARRAYS = (np.empty(()),)  # stands in when every argument is a scalar, and picks the backend
_INT64_LIMIT = 1 << 63


by_token: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


class NegativeInt(int):
    """The argument type of a Python int that only a signed type can hold."""


class LargeInt(int):
    """The argument type of a Python int that only uint64 can hold."""


class _Sorter(NamedTuple):
    """Sorts arguments of known classes, none of which needs converting."""

    arrays: Callable[[Args], Args]
    scalars: Callable[[Args], Args]
    types: ArgumentTypes
    default_now: Callable[[], object]  # the types hold as long as this gives `default`
    default: object


def _picker(places: list[int]) -> Callable[[Args], Args]:
    """Return a function that takes these items out of a tuple, as a tuple."""
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def signature_of(function: Callable[..., Any]) -> str:
    """Return a function's name and its parameters, without their annotations or defaults."""
    parameters = inspect.signature(function).parameters.values()
    names = ("*" * (each.kind is each.VAR_POSITIONAL) + each.name for each in parameters)
    return f"{function.__name__.strip('<>')}({', '.join(names)})"


def _shown(option: object) -> str:
    if isinstance(option, tuple | list):
        return f"({', '.join(map(_shown, option))})"
    return str(getattr(option, "__name__", option)).strip("<>")


class UserKernel:
    """A user's function as an operator. A subclass makes the `Op`."""

    _op: Op
    _gradient: Any = None  # which replaces the function's derivative
    _CALL_OPTIONS: Sequence[str] = ()  # the keywords of a call that are not the function's
    __call__: Callable[..., Result]
    ptx: Callable[..., str]

    def __init__(self, function: Callable[..., Any] | None) -> None:
        if not inspect.isfunction(function):  # Numba may have wrapped it already
            function = getattr(function, "py_func", function)
        if not inspect.isfunction(function):
            raise TypeError(f"{type(self).__name__}: needs a plain function, got {function!r}")
        if (
            function.__code__.co_kwonlyargcount
            or function.__code__.co_flags & inspect.CO_VARKEYWORDS
        ):
            raise TypeError(f"{function.__name__}: a kernel cannot have keyword-only parameters")
        functools.update_wrapper(self, function, updated=())  # type: ignore[arg-type]
        self._function, self._token = function, secrets.token_hex(8)
        by_token[self._token] = self  # a graph that `torch.compile` is making names it so
        self._symbol = re.sub(r"\W", "", function.__name__, flags=re.ASCII) or "kernel"
        self._sorters: dict[tuple[type, ...], _Sorter] = {}
        self._frozen: UserKernel | None = None
        self._pickled = b""  # of a frozen kernel
        self._options: dict[str, Any] = {}
        self._orders: dict[tuple[object, ...], list[str]] = {}
        self._latest: dict[
            FunctionType, UserFunction
        ] = {}  # for the function, and any that combines
        self._tests: Sequence[Callable[[], bool]] = ()  # those of their snapshots

    def _maker(self) -> Callable[..., "UserKernel"]:
        """Return what makes such a kernel of a function and the options."""
        return type(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle by value, so that a kernel from a notebook cell can travel to a worker."""
        if self._frozen is not self:
            parts = self._maker(), self._function, self._options
            return restore, ("kernel", pickles.dumps(parts))
        self._pickled = self._pickled or pickles.dumps(self._frozen_parts())
        return _thawed, (self._pickled,)

    def __copy__(self) -> Self:
        """A copy is the kernel itself, as for a function, and so follows the same globals."""
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def _freeze(self) -> "UserKernel":
        """Return a kernel that keeps, in any process, the code and constants of the latest call."""
        with compiling():
            self._frozen = self._frozen or _from_parts(*self._frozen_parts())
            return self._frozen

    def _functions(self) -> dict[str, FunctionType]:
        """Return the functions that are compiled beside the kernel's own, by their options."""
        return {}

    def _frozen_parts(self) -> tuple[Any, ...]:
        with self._explaining():
            own, others = self._body().snapshot, self._functions().items()
            snapshots = {name: self._body(function).snapshot for name, function in others}
        options = {**self._options, **{name: x.root.clone for name, x in snapshots.items()}}
        if own.root.gradient:
            options["grad"] = own.root.gradient.clone
        return self._maker(), options, [own, *snapshots.values()]

    def __repr__(self) -> str:
        options = "".join(f", {k}={_shown(x)}" for k, x in self._options.items() if x is not None)
        return f"<{type(self).__name__} {signature_of(self._function)}{options}>"

    def _body(self, function: FunctionType | None = None) -> UserFunction:
        """Return a function with all that it reads, as the first call since a change saw it."""
        function = function or self._function
        with compiling():  # so that all threads get one body
            if function not in self._latest:
                is_own = function is self._function
                self._latest[function] = UserFunction(
                    Snapshot(function, self._gradient if is_own else None, stands_in=True)
                )
            if self._frozen is not self:
                self._tests = [
                    test for body in self._latest.values() for test in body.snapshot.tests
                ]
            return self._latest[function]

    def _refresh(self) -> None:
        """Forget the plans, unless the change left the bodies with the same content."""
        with compiling():
            for function, body in list(self._latest.items()):
                with self._explaining(function):
                    if not body.refresh():
                        del self._latest[function]
                        self._frozen = None
                        self._forget_plans()
                    self._body(function)

    def _content(self) -> object:
        """Return all that decides the results' shapes and dtypes, alike in every process."""
        options = {name: x for name, x in self._options.items() if not callable(x)}
        return type(self).__name__, self._body().snapshot.digest, options

    def _forget_plans(self) -> None:
        self._op.forget_plans()

    def _explaining(
        self, function: FunctionType | None = None
    ) -> contextlib.AbstractContextManager[None]:
        """Turn the compilers' errors in the block into ones that name the user's line."""
        return compile_errors.explained(self._op.name, function or self._function)

    @contextlib.contextmanager
    def _launching(self, dev_ctx: DeviceContext, entry: Entry) -> Iterator[list[int]]:
        """Yield the entry's last arguments for a launch, and then raise any error of the body."""
        addresses, tables = [], entry.body.snapshot.large_tables
        if tables:
            memory = _tables_on(dev_ctx.target, entry.body)
            dev_ctx.keep_for_graph(memory)
            addresses.append(dev_ctx.call(getattr, memory, "address"))
        if entry.summary.can_raise:
            reason = "its body can raise an exception, which the host has to wait for"
            dev_ctx.call(driver.refuse_capture, dev_ctx.op, dev_ctx.stream, reason)
            status = dev_ctx.clear(dev_ctx.empty(1, dtypes.INT32))
            addresses.append(status.address)
        yield addresses
        if entry.summary.can_raise:
            dev_ctx.call(entry.raise_error, dev_ctx.download(status))

    def _in_order(self, args: Args, named: dict[str, object], skipped: int = 0) -> Args:
        """Put named arguments after the others. The function's first `skipped` are not given."""
        key = len(args), *named
        if key not in self._orders:
            names = checks.arguments(self._op.name, self._function, skipped + len(args), named)
            self._orders[key] = names[skipped + len(args) : max(map(names.index, named)) + 1]
        return *args, *[named.get(name, Absent.DEFAULT) for name in self._orders[key]]

    def _ptx(self, arrays: Args, attrs: Attrs) -> str:
        infos = [_info_for_ptx(self._op.name, x) for x in arrays or NO_ARRAYS]
        capability = gpu.capability_for_ptx()
        attrs = range(len(infos)), *attrs
        job = functools.partial(_compile, self._op, infos, attrs, capability)
        return offline.with_gpu_compiler(job)

    def _check_accesses(self, *args: Array, **named: Array) -> None:
        """Interpret the body on host arrays, to find its accesses out of bounds and its races."""
        raise NotImplementedError

    def _check_arguments(self, count: int) -> None:
        checks.arguments(self._op.name, self._function, count)

    def _notice_changes(self) -> None:
        for has_changed in self._tests:
            if has_changed():
                return self._refresh()

    def _split(self, args: Args, out: Array = None) -> tuple[Args, Args, ArgumentTypes]:
        """Sort a call's arguments. Every call starts here, so a redefined helper is noticed."""
        self._notice_changes()
        return self._sorted(args, out)

    def _sorted(self, args: Args, out: Array = None) -> tuple[Args, Args, ArgumentTypes]:
        """Return the arrays, the scalars, and the type of each argument."""
        classes = tuple(map(type, args))
        if sorter := self._sorters.get(classes):
            pick_arrays, pick_scalars, known, default_now, default = sorter
            if default_now() == default:
                return pick_arrays(args), pick_scalars(args), known
        library = next(filter(None, map(promotion.library_of, classes)), "")
        default = (default_now := promotion.default_of(library))()
        kind = promotion.kind_in(library, default)
        arrays: list[Array] = []
        scalars: list[Number] = []
        types: list[Any] = []
        for arg in args:
            if isinstance(arg, int | float | complex | np.generic) or type(arg) in SYMBOLIC:
                types.append(self._add_scalar(arg, scalars))
            elif arg is None or arg is Absent.DEFAULT:
                types.append(arg or Absent.NONE)
            elif type(arg) is Lazy:
                arg = arg.beside(*args, out)
                types.append(arg.type)
                scalars += arg.state
                arrays += arg.key
            else:
                arrays.append(self._checked_array(arg))
                types.append(kind)
        if all(each in (float, bool, NoneType) or each in adapters.by_type for each in classes):
            self._sorters[classes] = _Sorter(
                _picker([k for k, each in enumerate(types) if each is kind]),
                _picker([k for k, each in enumerate(types) if each in (float, bool)]),
                tuple(types),
                default_now,
                default,
            )
        return arrays, scalars, tuple(types)

    def _checked_array(self, x: Array) -> Array:
        """Refuse a list of tensors, which NumPy would take away from their device and autograd."""
        items = x if isinstance(x, list | tuple) else ()
        while items and isinstance(items[0], list | tuple):
            items = [each for row in items for each in (row if type(row) in (list, tuple) else ())]
        for cls in set(map(type, items)):
            if promotion.library_of(cls) or hasattr(cls, "__cuda_array_interface__"):
                raise TypeError(
                    f"{self._op.name}: got a list of arrays in place of one array: stack them, "
                    "or apply an ElementwiseKernel to each with its method foreach"
                )
        return x

    def _add_scalar(self, value: Number, scalars: list[Number]) -> type:
        """Append a scalar, or a complex one's two parts, and return its argument type."""
        cls: type
        if isinstance(value, np.generic):
            cls, value = type(value), value.item()
        elif type(value) in SYMBOLIC:
            cls = SYMBOLIC[type(value)]
        else:
            cls = next(base for base in (bool, int, float, complex) if isinstance(value, base))
        if cls is int and not 0 <= value < _INT64_LIMIT:
            if not -_INT64_LIMIT <= value < 2 * _INT64_LIMIT:
                raise ValueError(f"{self._op.name}: an integer must fit 64 bits, got {value}")
            cls = NegativeInt if value < 0 else LargeInt
        scalars += (value.real, value.imag) if isinstance(value, complex) else (value,)
        return cls


def _unpickled(pickled: bytes) -> UserKernel:
    """Rebuild a kernel. A worker gets it with every task, so keep the one that has the plans."""
    make, function, options = pickles.loads(pickled)
    kernel = make(function, **options)
    try:
        digests = [each.digest for each in kernel._frozen_parts()[-1]]
    except TypeError:  # which its first call reports
        return kernel
    return _slot(pickled, *digests).setdefault("kernel", kernel)


@functools.lru_cache(maxsize=64)
def _slot(*key: object) -> dict[str, UserKernel]:
    return {}


@functools.lru_cache(maxsize=64)
def _thawed(pickled: bytes) -> UserKernel:
    kernel = _from_parts(*pickles.loads(pickled))
    kernel._pickled = pickled
    return kernel


def _from_parts(
    make: Callable[..., UserKernel], options: dict[str, Any], snapshots: list[Snapshot]
) -> UserKernel:
    kernel = make(snapshots[0].root.clone, **options)
    kernel._frozen, kernel._latest = kernel, {x.root.clone: UserFunction(x) for x in snapshots}
    return kernel


def _tables_on(target: Target, body: UserFunction) -> object:
    """Return a tensor of the body's large tables, which are copied to a target once."""
    with compiling():
        if target not in body.tables:
            dev_ctx = DeviceContext(target, pooled=False)
            if dev_ctx.gpu:  # a capture may bar the default stream
                dev_ctx.stream = dev_ctx.gpu.own_stream
            body.tables[target] = dev_ctx.upload(np.frombuffer(body.snapshot.large_tables, "u1"))
            if dev_ctx.gpu:
                dev_ctx.gpu.wait(dev_ctx.stream)
        return body.tables[target]


def _info_for_ptx(op: str, x: Array) -> ArrayInfo:
    """Describe an array, or for a dtype a long contiguous one."""
    if not isinstance(x, type | np.dtype):
        return adapters.inspect(op, adapters.values_of(op, x))[1]._replace(backend=None)
    return ArrayInfo((1 << 20,), (np.dtype(x).itemsize,), np.dtype(x), HOST, 0)


class _UsersPtx(PtxTarget):
    """Compiles only the user's own kernel, and not the copies around it."""

    def prepare(self, launch: Launch) -> Launcher:
        return (lambda values: None) if launch.is_library_code() else super().prepare(launch)


def _compile(op: Op, infos: list[ArrayInfo], attrs: Attrs, capability: tuple[int, int]) -> str:
    target = _UsersPtx(capability)
    specs = [(NUMPY, *info._replace(device=HOST, backend=target)) for info in infos]
    Recorder(op).plan(attrs, None, *specs)
    if not target.listings:
        raise ValueError(f"{op.name}: these arguments leave nothing to compute, and so no code")
    return target.listings[0]


def scalar_dtype(op: str, cls: type) -> np.dtype:
    """Return the dtype in which a scalar of this argument type travels to the kernel."""
    dtype = np.dtype(np.int64 if cls is NegativeInt else np.uint64 if cls is LargeInt else cls)
    checks.dtype(op, "a scalar", dtype, dtypes.ALL)
    return dtypes.compute_dtype(dtype)


def bits_of(cls: object, dtype: np.dtype) -> int:
    """Return `ArgumentType.bits` for an argument that has this dtype before any conversion."""
    return (
        63 if cls is int else 8 * dtype.itemsize if dtype.kind == "u" and dtype.itemsize < 8 else 0
    )


def metas_of(op: str, arrays: Sequence[np.ndarray]) -> list[Meta]:
    for x in arrays:
        checks.dtype(op, "an array", dtypes.native(x.dtype), dtypes.ALL)
    return [Meta(x.shape, dtypes.native(x.dtype)) for x in arrays]


def given(types: ArgumentTypes) -> ArgumentTypes:
    """Return the types of the arguments that a call gives."""
    return tuple([cls for cls in types if not isinstance(cls, Absent | Stage)])


def stages_among(types: ArgumentTypes) -> list[Any]:
    return [each for each in types if isinstance(each, Stage)]


def own_types(types: ArgumentTypes) -> ArgumentTypes:
    """Return the types of the function's own arguments, which come before any stage."""
    return tuple(itertools.takewhile(lambda each: not isinstance(each, Stage), types))


@functools.lru_cache(maxsize=1024)
def array_places(types: ArgumentTypes) -> dict[int, int]:
    """Return the place in a call's arrays of each given argument that is one."""
    places, count = {}, 0
    for k, cls in enumerate(given(types)):
        if type(cls) is ArrayKind:
            places[k] = count
        count += 1 if k in places else 2 * getattr(cls, "is_keyed", False)
    return places


def arguments(
    op: str, tensors: Sequence[DenseTensor], types: ArgumentTypes, scalars: Args
) -> list[DenseTensor | Argument | Args]:
    """Put the tensors, the scalars and the lazy operands' states back in the parameters' order."""
    found: list[DenseTensor | Argument | Args] = []
    arrays, used = iter(tensors), 0
    for cls in given(types):
        if type(cls) is ArrayKind:
            found.append(next(arrays))
            continue
        if isinstance(cls, LazyType):
            key = itertools.islice(arrays, 2 * cls.is_keyed)
            found.append((scalars[used], scalars[used + 1], *key))
            used += 2
            continue
        dtype = scalar_dtype(op, cls)
        parts = tuple(scalars[used + k] for k in range(1 + (dtype.kind == "c")))
        found.append(Argument(scalar_type(dtype, False), parts))
        used += len(parts)
    return found
