"""A user's function as a kernel sees it, and its `Entry` for some argument types."""

import ctypes
import enum
import functools
import json
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numba.core import types
from numba.np.numpy_support import from_dtype

from .. import disk_cache
from ..aliases import IRValue, NumbaType, Number
from ..compile_errors import raise_at
from ..jit import Emitter, Typed
from ..kernel_cache import compiling
from ..launch import Target
from ..primitives.halves import HALF_TYPES
from ..rules.rules import Draws
from ..rules.scalars import FLOAT32, RAISE_MARK, Interpreted, Raised
from . import calls, interpreter, origins
from .calls import FIRST_CODE, Callee, TypedCall
from .composed import Stage
from .program import Program, TypedFunction, converting, result_types
from .rounded import RoundedType
from .snapshot import Snapshot

_status_lock = threading.Lock()


class ArgumentType(NamedTuple):
    """An array, a scalar or a tuple."""

    dtype: np.dtype
    ndim: int | None = None  # of an array
    members: tuple[np.dtype, ...] | None = None  # of a tuple, in a tuple of its class
    bits: int = 0  # of an integer that is never negative: how many it has at most


class Absent(enum.Enum):
    """In place of an `ArgumentType`, for a parameter whose value is compiled in."""

    DEFAULT = enum.auto()
    NONE = enum.auto()


class Summary(NamedTuple):
    """What a host function must know of a typed body. It is kept on disk beside the kernel."""

    result: str  # the type, for messages
    kinds: str  # NumPy's kind letter for each number returned, or "" for any other result
    is_tuple: bool
    written: Sequence[int]  # the positions of the arrays that it may write
    can_raise: bool
    own: Sequence[str]  # the dtype of each number returned, before any conversion
    is_portable: bool  # whether the digest covers all that it calls
    # For each result, if some are integers: `Origin.made_from`, `limits` and `is_int64`.
    origins: Sequence[tuple[Sequence[int], int, int, bool]]


class UserFunction:
    """A function's latest snapshot, and all that was made from snapshots of that content."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.tables: dict[Target, object] = {}  # where each target holds the large tables
        self._programs: dict[object, Program] = {}
        self._summaries: dict[str, Summary] = {}

    def refresh(self) -> bool:
        """Take a new snapshot, and tell whether it has the same content. If not, drop the body."""
        snapshot = self.snapshot.again()
        if snapshot.digest != self.snapshot.digest:
            return False
        self.snapshot, self._programs = snapshot, {}
        return True

    def program(self, target: Target, narrows: bool, bits: Mapping[int, int]) -> Program:
        narrows &= not self.snapshot.names_double
        made = Program(self.snapshot, narrows, bits, target.capability)
        return self._programs.setdefault((narrows, *bits.items(), target.capability), made)

    def summary(self, entry: "Entry") -> Summary:
        key = entry.typing_key
        with compiling():
            if key not in self._summaries:
                name = disk_cache.name_for("types", key) if self.snapshot.is_portable else None
                if saved := disk_cache.load(name):
                    self._summaries[key] = Summary(*json.loads(saved))
                else:
                    self._summaries[key] = summary = entry.summarize()
                    disk_cache.store(
                        name if summary.is_portable else None, json.dumps(summary).encode()
                    )
            return self._summaries[key]


class Entry(Callee):
    """What a launch calls in place of the user's function.

    After the function's own arguments it takes the address of the large tables, if there are any,
    and then that of an int32 status, if it can raise. An error leaves its code in the status.
    """

    def __init__(
        self,
        body: UserFunction,
        target: Target,
        args: Sequence[ArgumentType | Absent],
        narrows: bool = False,
        results: Sequence[np.dtype] = (),
        stages: Sequence[Stage] = (),
        added: Sequence[ArgumentType] = (),
        combine: UserFunction | None = None,
    ) -> None:
        """`results` are the dtypes in which the results will be stored, if that is known.

        The function runs through the `stages`, whose `added` arguments follow its own, and which
        may call the `combine` of its fold.
        """
        self.body, self.target, self.name = body, target, body.snapshot.root.name
        self._args, self._results, self._stages, self._added = args, results, stages, added
        self._mode = narrows, {k: n for k, x in enumerate(args) if (n := getattr(x, "bits", 0))}
        self._combine, snapshots = combine, [x.snapshot for x in (body, combine) if x]
        digests = [x.digest for x in snapshots]
        self.typing_key = repr((*digests, args, narrows, target.capability, stages, added))
        self.content_key = f"{self.typing_key}{results}"
        self.summary = body.summary(self)
        self.is_portable = all(x.is_portable for x in snapshots) and self.summary.is_portable
        self.extras = bool(body.snapshot.offsets) + self.summary.can_raise
        self._interpreted: tuple[TypedCall, list[interpreter.Step]] | None = None
        self._calls: list[TypedCall] = []

    def _numba_type(self, arg: ArgumentType) -> NumbaType:
        if arg.members:
            return types.BaseTuple.from_types(list(map(from_dtype, arg.members)), type(arg.members))
        if arg.ndim is None:
            return from_dtype(FLOAT32 if arg.dtype in HALF_TYPES else arg.dtype)
        return types.Array(HALF_TYPES.get(arg.dtype) or from_dtype(arg.dtype), arg.ndim, "C")

    def _call(self, given: Sequence[NumbaType] | None = None) -> TypedCall:
        """Type the function for the arguments that are given, by default those described."""
        program = self.body.program(self.target, *self._mode)
        root = program.snapshot.root
        described = [x for x in (*self._args, *self._added) if isinstance(x, ArgumentType)]
        # The host has checked what is written. Only a body's own tables are typed as read-only.
        args = [
            x.copy(readonly=False) if isinstance(x, types.Array) else x
            for x in given or map(self._numba_type, described)
        ]
        values, count = root.clone.__defaults__ or (), root.clone.__code__.co_argcount
        defaults = dict(enumerate(values, count - len(values)))
        omitted = {
            k: types.Omitted(None if x is Absent.NONE else defaults[k])
            for k, x in enumerate([*self._args, *[Absent.DEFAULT] * (count - len(self._args))])
            if x is Absent.NONE or (x is Absent.DEFAULT and k in defaults)
        }
        if self._stages:
            combining: Any = self._combine and functools.partial(
                self._combine.program, self.target, bits={}
            )
            root = program.staged(self._stages, omitted, combining)
        else:
            for position, kind in omitted.items():
                args.insert(position, kind)
        with self.target.typing():
            return program.call(root, args, {})

    @property
    def calls_functions(self) -> bool:
        """Whether the body names anything, such as `math.exp`, and so is probably long."""
        return bool(self.body.snapshot.root.clone.__code__.co_names)

    def typed(self) -> TypedFunction:
        return self._call().function

    def carried(self) -> list[np.dtype | None]:
        """Do as `Program.carried` does, for a function with no stage."""
        program, call = self.body.program(self.target, *self._mode), self._call()
        with self.target.typing():
            return program.carried(program.snapshot.root, call)

    def summarize(self) -> Summary:
        typed = (call := self._call()).function
        dtypes = list(map(calls.dtype_of, result_types(call)))
        kinds = "".join(x.kind.replace("u", "i") for x in dtypes if x is not None)
        named = typed.function.clone.__code__.co_argcount  # the position of any `*rest`
        arrays = [k for k, arg in enumerate(self._args) if getattr(arg, "ndim", None) is not None]
        written = [k for k in arrays if min(k, named) in typed.written]
        is_draws = getattr(call.result, "instance_class", None) is Draws
        kinds = kinds if len(kinds) == len(dtypes) and not is_draws else ""
        found = typed.flow.result(origins.of_arguments(call.args)) if "i" in kinds else ()
        return Summary(
            str(call.result),
            kinds,
            isinstance(call.result, types.BaseTuple),
            written,
            self._can_raise(typed),
            list(map(str, dtypes)),
            typed.is_portable,
            [(sorted(x.made_from), *x.limits(), x.is_int64) for x in origins.leaves(found)],
        )

    def _can_raise(self, typed: TypedFunction) -> bool:
        """Tell whether an error is left after LLVM has simplified the code, as in `k ** 2`."""
        if not typed.failures:
            return False
        with self.target.typing():
            typed.lowered()
            return RAISE_MARK in typed.pipeline.optimized()

    def raise_error(self, status: np.ndarray) -> None:
        """Raise the error whose code a launch left in its status, if it left one."""
        if code := int(status[0]):
            (kind, args), function, line = self.typed().failures[code]
            raise_at(kind(*args), function, line)

    def _storing(self, call: TypedCall) -> TypedCall:
        """Add the conversions between floats and integers that a plain store would not make."""
        dtypes: list[Any] = [np.dtype(x) for x in self.summary.own if self.summary.kinds]
        for k, (kind, to) in enumerate(zip(result_types(call), self._results, strict=False)):
            if dtypes[k].kind == "f" and to.kind in "iu":
                dtypes[k] = to
            elif isinstance(kind, RoundedType) and to.kind not in "biu":
                dtypes[k] = FLOAT32 if to in HALF_TYPES else to
        is_ready = not dtypes or result_types(call) == list(map(from_dtype, dtypes))
        return call if is_ready else converting(call, dtypes)

    # ---- For the compilers ----

    def resolve(self, args: Sequence[NumbaType], keywords: Mapping[str, NumbaType]) -> TypedCall:
        count = len(args) - self.extras
        inner = self._call(args[:count])
        typed: TypedFunction = inner.function

        def catching(e: Emitter, values: Sequence[Typed]) -> IRValue:
            given, extras = [x.value for x in values[:count]], [x.value for x in values[count:]]
            bound = calls.bound(inner, given, e.context.get_constant_null, e.tuple)
            address = extras.pop() if self.summary.can_raise else None
            status, result = typed.emit_with_status(e, bound + extras)
            is_lost = status.is_error
            if address is not None:
                is_ours = e.builder.icmp_signed(">=", status.code, status.code.type(FIRST_CODE))
                with e.builder.if_then(is_ours, likely=False):
                    word = e.builder.inttoptr(address, status.code.type.as_pointer())
                    e.builder.atomic_rmw("max", word, status.code, "monotonic")
                is_lost = e.builder.and_(is_lost, e.builder.not_(is_ours))
            typed.pipeline.propagate(e, status, is_lost)
            return result

        self._calls.append(self._storing(TypedCall(args, typed.result, catching, typed.interpret)))
        return self._calls[-1]

    # ---- For the simulator ----

    def interpret(self, *args: Interpreted) -> Any:
        """Run the function in Python on its own arguments. An error leaves as `Raised`."""
        if not self._interpreted:
            with compiling():
                call = self._storing(self._call())
                self._interpreted = call, list(map(interpreter.converter, call.args))
        call, converters = self._interpreted
        bound = calls.bound(call, args, lambda kind: kind.value, lambda rest, kind: rest)
        return call.interpret(*(convert(x) for convert, x in zip(converters, bound, strict=True)))

    def __call__(self, *args: Number) -> Any:
        try:
            return self.interpret(*args[: len(args) - self.extras])
        except Raised as raised:
            with _status_lock:
                status = ctypes.c_int32.from_address(args[-1])
                status.value = max(status.value, raised.code)
        zeros = (np.False_,) * len(self.summary.kinds)
        return zeros if self.summary.is_tuple or not zeros else zeros[0]
