"""What maps, reductions and scans share: a function of scalars, and the dtypes that it sees."""

import contextlib
import inspect
from collections.abc import Callable, Container, Iterator, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ..backends.cpu.target import CPU
from ..backends.gpu import driver
from ..backends.simulator.races import check_accesses
from ..compiler.body.entry import Absent, ArgumentType, Entry, Summary, UserFunction
from ..compiler.body.program import check_carried
from ..compiler.launch import Target, Tree
from ..core import checks, dtypes
from ..core.backend import current_target, using
from ..core.context import DeviceContext
from ..core.dtypes import FLOAT32, FLOAT64, HALVES, INT64, UINT64, compute_dtype
from ..core.tensor import Array, Meta, Shape
from ..funcs.operands import MAX_OPERANDS, Cast
from ..ops.definition import Args, Result
from . import lazy, promotion
from .lazy import Lazy, LazyType
from .promotion import STRONG, WEAK, ZERO_D, ArrayKind, real_of
from .signature import Arguments, LargeInt, NegativeInt, Signature, bits_of, scalar_dtype
from .version import Bodies, Version, launching, metas_of

OutDtypes = DTypeLike | Sequence[DTypeLike] | None
DOUBLES = FLOAT64, np.dtype("complex128")
_ALWAYS_FIT = {int: (INT64, UINT64), NegativeInt: (INT64,), LargeInt: (UINT64,)}


def _operands(arrays: Sequence[Meta], signature: Signature) -> list[Meta]:
    """Return the arrays that are arguments, and neither a key's words nor a stand-in for none."""
    return [arrays[place] for place in signature.places.values()]


class Promoted(NamedTuple):
    """The dtypes that follow from those of a call's arguments."""

    common: np.dtype  # T
    real: np.dtype  # of a float result
    seen: list[ArgumentType]  # the arguments that are given, as the function gets them
    narrows: bool  # whether its doubles are only Python's floats, which give way to a float32


def _strength(cls: Any, x: Meta | None, library: str) -> int:
    if type(cls) is not ArrayKind and not issubclass(cls, np.generic):
        return WEAK
    is_zero_d = library in ("torch", "paddle") and not (x and x.shape)
    return getattr(cls, "strength", STRONG) or (ZERO_D if is_zero_d else STRONG)


def _argument_dtype(own: np.dtype, cls: type, strength: int, common: np.dtype) -> np.dtype:
    """Return the dtype in which the function sees an argument."""
    if real_of(own) is not None:
        real = real_of(common)
        if real is None or (strength != STRONG and own in DOUBLES):  # `like` may name an integer
            return compute_dtype(own)
        return np.result_type(compute_dtype(real), np.complex64 if own.kind == "c" else np.float32)
    if common == UINT64 and (own.kind == "u" or cls is int):
        return UINT64
    # A narrow unsigned integer arrives as a signed one, so that its arithmetic is signed.
    return np.dtype(f"i{2 * own.itemsize}") if own.kind == "u" and own != UINT64 else own


def _check_fits(op: str, value: int, low: int, high: int, dtype: np.dtype) -> None:
    if not low <= value <= high:
        raise OverflowError(
            f"{op}: Python integer {value} out of bounds for {dtype}, the result's dtype"
        )


class _FitsIn(NamedTuple):
    """Checks that a Python integer fits the dtype of a result."""

    dtype: np.dtype
    place: int  # among the scalars

    def __call__(self, dev_ctx: DeviceContext, scalars: Args) -> None:
        limits = np.iinfo(self.dtype)
        dev_ctx.call(
            _check_fits, dev_ctx.op, scalars[self.place], limits.min, limits.max, self.dtype
        )


def refuse_capture(dev_ctx: DeviceContext, scalars: Args) -> None:
    reason = "each replay would repeat the samples"
    dev_ctx.call(driver.refuse_capture, dev_ctx.op, dev_ctx.stream, reason)


def made_from(summary: Summary, arguments: Container[int], common: np.dtype) -> list[bool]:
    """Tell which results are made from some integer arguments alone, and so may have dtype T."""
    if common.kind not in "iu" or not summary.origins:
        return [False] * len(summary.kinds)
    limits = np.iinfo(common)
    return [
        bool(sources)
        and all(k in arguments for k in sources)
        and limits.min <= low <= high <= limits.max
        and not is_int64
        for sources, low, high, is_int64 in summary.origins
    ]


def _gradient_for(function: FunctionType, grad: Any) -> FunctionType:
    plain = getattr(grad, "py_func", None) or getattr(grad, "_function", grad)
    if not inspect.isfunction(plain):
        raise TypeError(f"{function.__name__}: grad must be a plain function, got {grad!r}")
    count = function.__code__.co_argcount
    if not (
        plain.__code__.co_argcount == count + 1 or plain.__code__.co_flags & inspect.CO_VARARGS
    ):
        raise TypeError(
            f"{function.__name__}: grad must take the function's {count} parameters and then "
            f"out_grad, got {inspect.signature(plain)}"
        )
    return plain


class Values(NamedTuple):
    """What the function returns over the broadcast shape."""

    shape: Shape
    strides: Shape  # of an array of that shape among the arguments, if there is one
    kinds: str  # NumPy's kind letter for each number
    own: Sequence[np.dtype]  # and its dtype, before any conversion
    is_tuple: bool
    common: np.dtype  # T
    real: np.dtype  # of a float result
    are_common: Sequence[bool]  # for each number, whether it has the dtype T if it is an integer
    is_staged: bool  # they are a step of a gradient


def scalar_options(
    op: str, function: FunctionType, out_dtypes: OutDtypes, like: str | None, grad: Any
) -> dict[str, Any]:
    """Check the options that are given of those that maps and folds share, and return them."""
    options: dict[str, Any] = {} if grad is None else {"grad": _gradient_for(function, grad)}
    if out_dtypes is not None:
        listed: Any = out_dtypes if isinstance(out_dtypes, list | tuple) else [out_dtypes]
        options["out_dtypes"] = list(map(promotion.as_dtype, listed))
        for dtype in options["out_dtypes"]:
            checks.dtype(op, "each of out_dtypes", dtype, dtypes.ALL)
    if like is not None:
        if like not in (names := function.__code__.co_varnames[: function.__code__.co_argcount]):
            raise ValueError(
                f"{function.__name__}: like must name one of {', '.join(names)}, got {like!r}"
            )
        options["like"] = like
    return options


class ScalarVersion(Version):
    """A function of scalars over arguments that broadcast."""

    def __init__(self, function: FunctionType, options: dict[str, Any], bodies: Bodies) -> None:
        super().__init__(function, options, bodies)
        self._out_dtypes: list[np.dtype] = options.get("out_dtypes", [])
        names = function.__code__.co_varnames
        self._like = names.index(options["like"]) if "like" in options else None

    def _of_window(self, call: Args, origin: Shape, *chunks: Array) -> Result:
        """Run a call on one chunk. It has the lazy operands' positions in place of their sizes."""
        signature, positions, scalars = call
        return self.op(chunks, *signature.in_window(positions, origin, chunks[0].shape), scalars)

    def promoted(self, arrays: Sequence[Meta], signature: Signature) -> Promoted:
        """T is the dtype of the argument that `like` names, or else that of them all."""
        op, metas, kind = self.name, iter(_operands(arrays, signature)), signature.array_kind
        own, found = signature.own, dict[int, tuple[np.dtype, int]]()
        for k, cls in enumerate((*own, *signature.added)):
            if type(cls) is ArrayKind:
                found[k] = (x := next(metas)).dtype, _strength(cls, x, kind.library)
            elif isinstance(cls, LazyType):
                found[k] = INT64 if cls.kind == "index" else FLOAT64, STRONG
            elif not isinstance(cls, Absent):
                dtype = np.dtype(cls) if issubclass(cls, np.generic) else scalar_dtype(op, cls)
                found[k] = dtype, _strength(cls, None, kind.library)
        places = [k for k, cls in enumerate(own) if k in found and not isinstance(cls, LazyType)]
        if self._like is not None:
            if self._like not in found or self._like >= len(own):
                raise TypeError(f"{op}: needs {self.options['like']}, which like names")
            if self._like not in places:
                raise TypeError(f"{op}: like names a lazy operand, which has no dtype")
            places = [self._like]
        for k in places:
            checks.dtype(op, "a scalar", found[k][0], dtypes.ALL)
        counted = [found[k] for k in places]
        common, seen = promotion.common_dtype(counted, kind), []
        for k, (dtype, strength) in found.items():
            if k >= len(own):
                seen.append(ArgumentType(compute_dtype(dtype)))
                continue
            wide = _argument_dtype(dtype, own[k], strength, common)
            is_lazy = isinstance(own[k], LazyType)
            plain = ArgumentType(wide, bits=bits_of(own[k], dtype))
            seen.append(lazy.argument_type(own[k], wide) if is_lazy else plain)
        is_single = real_of(common) in (*HALVES, FLOAT32)
        has_doubles = (
            any(x.dtype in DOUBLES for x in seen[: len(seen) - len(signature.added)])
            and not is_single
        )
        narrows = not (has_doubles or any(x in DOUBLES for x in self._out_dtypes))
        return Promoted(common, promotion.float_dtype(counted, common, kind), seen, narrows)

    def entry(
        self,
        target: Target,
        arrays: Sequence[Meta],
        signature: Signature,
        results: Sequence[np.dtype] = (),
        more: Sequence[ArgumentType] = (),
    ) -> Entry:
        """The last stage takes `more` arguments than the signature has."""
        _, _, seen, narrows = self.promoted(arrays, signature)
        each = iter(seen)
        args = [cls if isinstance(cls, Absent) else next(each) for cls in signature.own]
        with self.explaining():
            stages, added = signature.stages, [*each, *more]
            second = self._for_stages() if stages else None
            return Entry(self.body(), target, args, narrows, results, stages, added, second)

    def _for_stages(self) -> UserFunction | None:
        """Return any second function that a stage may call."""
        return None

    def _shape(self, arrays: Sequence[Meta], signature: Signature, sizes: Shape) -> Shape:
        """Return the broadcast shape."""
        op, shapes = self.name, [x.shape for x in _operands(arrays, signature)]
        shapes += lazy.own_shapes(signature.own, sizes)
        if signature.lazies and not shapes:
            raise ValueError(
                f"{op}: a lazy operand needs a shape: give it shape=, or pass an array"
            )
        shape = checks.broadcast(op, shapes)
        signature.positions(op, sizes, shape)  # which checks an index's axis
        return shape

    def can_raise(self, arrays: Sequence[Meta], signature: Signature, sizes: Shape) -> bool:
        """Tell whether the host has to wait for a call."""
        return self.entry(current_target(), arrays, signature).summary.can_raise

    def values(self, arrays: Sequence[Meta], signature: Signature, sizes: Shape) -> Values:
        """Check a call's arguments, and what the function makes of them."""
        op = self.name
        self._check_arguments(len(signature.own))
        if not signature.own:
            raise TypeError(f"{op}: needs at least one argument")
        checks.at_most(
            op, "the number of arguments", len(signature.own + signature.added), MAX_OPERANDS
        )
        shape = self._shape(arrays, signature, sizes)
        summary = (entry := self.entry(current_target(), arrays, signature)).summary
        returned, kinds, is_tuple, *_ = summary
        if not kinds:
            raise TypeError(f"{op}: must return a number or a tuple of numbers, got {returned}")
        checks.at_most(op, "the number of results", len(kinds), MAX_OPERANDS)
        strides = next((x.strides for x in _operands(arrays, signature) if x.shape == shape), ())
        own = list(map(np.dtype, summary.own))
        common, real, seen, _ = self.promoted(arrays, signature)
        is_staged = bool(signature.stages)
        # The numbers of the arguments as the summary counts them, without positions and draws.
        classes = [
            cls for cls, x in zip(signature.given, seen, strict=True) for _ in x.members or [x]
        ]
        numbers = {k for k, cls in enumerate(classes) if not isinstance(cls, LazyType)}
        pairs = zip(made_from(summary, numbers, common), own, strict=True)
        are_common = [is_made or dtype == common for is_made, dtype in pairs]
        values = Values(shape, strides, kinds, own, is_tuple, common, real, are_common, is_staged)
        stored = self._out_dtypes or self.result_dtypes(values)
        if self.gradient and not is_staged and any(x.kind in "biu" for x in stored):
            with self.explaining():
                carried = entry.carried()
            check_carried(op, carried, stored)
        return values

    def result_dtypes(self, values: Values) -> list[np.dtype]:
        common, real = values.common, values.real

        def of(kind: str, is_common: bool) -> np.dtype:
            if kind == "b":
                return dtypes.BOOL
            if self._like is not None and kind != "c" and common.kind != "c":
                return common if real_of(common) is None else real
            if kind == "i":
                return common if is_common and common.kind in "iu" else INT64
            return real if kind == "f" else np.result_type(compute_dtype(real), np.complex64)

        return list(map(of, values.kinds, values.are_common))

    def stored_dtypes(self, own: Sequence[np.dtype]) -> Sequence[np.dtype]:
        """Return `out_dtypes` if they fit results of these dtypes, and by default those."""
        op, stored = self.name, self._out_dtypes or own
        stored = [*stored] * (len(own) if len(stored) == 1 else 1)
        if len(stored) != len(own):
            raise ValueError(f"{op}: returns {len(own)} values, but out_dtypes has {len(stored)}")
        for value, dtype in zip(own, stored, strict=True):
            if value.kind == "c" and dtype.kind != "c":
                raise TypeError(
                    f"{op}: out_dtypes must be complex for a complex result, got {dtype}"
                )
        return stored

    def operands(self, op: str, call: Arguments) -> list[Tree]:
        """Return the inputs of a loop that calls the entry, but for those of `launching`."""
        tensors, signature, sizes, scalars = call
        values: list[Any] = signature.values(op, tensors, scalars)
        positions = iter(signature.positions(op, sizes, self._shape(tensors, signature, sizes)))
        seen = self.promoted(tensors, signature).seen
        return [
            lazy.operand(kind.kind, x.dtype, next(positions), value)
            if isinstance(kind, LazyType)
            else Cast(value, x.dtype)
            for kind, value, x in zip(signature.given, values, seen, strict=True)
        ]

    def checks(
        self, op: str, entry: Entry, call: Arguments, results: Sequence[np.dtype]
    ) -> list[Callable[[DeviceContext, Args], None]]:
        """Return what has to be checked before each launch, given its context and its scalars."""
        signature, common = call.signature, self.promoted(*call[:2]).common
        found: list[Any] = [refuse_capture] * any(each.is_seeded for each in signature.lazies)
        wraps = common.kind in "iu" and "i" in entry.summary.kinds and common in results
        places: list[Any] = signature.values(op, call.arrays, range(2 * len(signature.given)))
        for kind, place in zip(signature.given, places, strict=True):
            if wraps and not self._out_dtypes and common not in _ALWAYS_FIT.get(kind, [common]):
                found.append(_FitsIn(common, place.values[0]))
        return found

    @contextlib.contextmanager
    def _inputs(
        self, dev_ctx: DeviceContext, entry: Entry, args: Args, results: Sequence[np.dtype]
    ) -> Iterator[list[Tree]]:
        """Yield the inputs of a loop that calls the entry, and then raise any error of the body."""
        inputs = self.operands(dev_ctx.op, call := Arguments(*args))
        for check in self.checks(dev_ctx.op, entry, call, results):
            check(dev_ctx, call.scalars)
        with launching(dev_ctx, entry) as addresses, self.explaining():
            yield [*inputs, *addresses]

    def check_accesses(self, args: Args, call: Arguments) -> None:
        metas, signature, sizes = metas_of(self.name, call.arrays), call.signature, call.sizes
        with using(CPU):
            shape = self.values(metas, signature, sizes).shape
        positions = iter(signature.positions(self.name, sizes, shape))
        values = [
            x for x, cls in zip(args, signature.own, strict=True) if not isinstance(cls, Absent)
        ]
        elements = [
            lazy.values(x, dtype, next(positions), shape)
            if isinstance(x, Lazy)
            else np.broadcast_to(x, shape).flat
            for x, (dtype, *_) in zip(values, self.promoted(metas, signature).seen, strict=True)
        ]
        check_accesses(self.entry(CPU, metas, signature), zip(*elements, strict=True))
