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
from ..compiler.body.entry import Absent, ArgumentType, Entry, Summary
from ..compiler.body.program import check_carried
from ..compiler.launch import Target, Tree
from ..core import checks, dtypes
from ..core.backend import current_target, using
from ..core.context import DeviceContext
from ..core.dtypes import FLOAT32, FLOAT64, HALVES, INT64, UINT64, compute_dtype
from ..core.tensor import Array, DenseTensor, Meta, Shape
from ..funcs.operands import MAX_OPERANDS, Cast
from ..ops.op import Args, Result, as_list
from . import lazy, promotion
from .base import (
    NO_ARRAYS,
    ArgumentTypes,
    LargeInt,
    NegativeInt,
    UserKernel,
    arguments,
    array_places,
    bits_of,
    given,
    metas_of,
    own_types,
    scalar_dtype,
    stages_among,
)
from .lazy import Lazy, LazyType
from .promotion import ARRAY, STRONG, WEAK, ZERO_D, ArrayKind, real_of

OutDtypes = DTypeLike | Sequence[DTypeLike] | None
DOUBLES = FLOAT64, np.dtype("complex128")
_ALWAYS_FIT = {int: (INT64, UINT64), NegativeInt: (INT64,), LargeInt: (UINT64,)}


def _operands(arrays: Sequence[Meta], types: ArgumentTypes) -> list[Meta]:
    """Return the arrays that are arguments, and neither a key's words nor a stand-in for none."""
    return [arrays[place] for place in array_places(types).values()]


def _kind_among(types: ArgumentTypes) -> ArrayKind:
    for cls in types:
        if type(cls) is ArrayKind:
            return cls
    return ARRAY


class _Promoted(NamedTuple):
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


class ScalarKernel(UserKernel):
    """A function of scalars over arguments that broadcast. Its `Op` takes what `_split` returns."""

    _AUTOCASTS = False  # whether half types give float32 results under autocast

    def __init__(
        self,
        function: Callable[..., Any] | None,
        out_dtypes: OutDtypes,
        like: str | None,
        grad: Callable[..., Any] | None,
    ) -> None:
        super().__init__(function)
        if grad is not None:
            self._gradient = self._options["grad"] = _gradient_for(self._function, grad)
        self._out_dtypes: list[np.dtype] = []
        if out_dtypes is not None:
            listed: Any = out_dtypes if isinstance(out_dtypes, list | tuple) else [out_dtypes]
            self._out_dtypes = list(map(promotion.as_dtype, listed))
            for dtype in self._out_dtypes:
                checks.dtype(type(self).__name__, "each of out_dtypes", dtype, dtypes.ALL)
            self._options["out_dtypes"] = self._out_dtypes
        self._like: int | None = None
        if like is not None:
            name, code = self._function.__name__, self._function.__code__
            if like not in (names := code.co_varnames[: code.co_argcount]):
                raise ValueError(f"{name}: like must name one of {', '.join(names)}, got {like!r}")
            self._like, self._options["like"] = names.index(like), like
        parameters = inspect.signature(self._function, follow_wrapped=False).parameters
        self._namesakes = [x for x in enumerate(parameters) if x[1] in ("out", *self._CALL_OPTIONS)]

    def _check_namesakes(self, count: int, out: Array, options: Args) -> None:
        """Refuse a call in which a keyword could mean an option or the function's parameter."""
        for name in (name for place, name in self._namesakes if place >= count):
            own = inspect.signature(self._function, follow_wrapped=False).parameters[name].default
            is_clear = out is None
            if name != "out":  # an option that is left out looks like one that has its default
                default = inspect.signature(self.__call__).parameters[name].default
                usual = self._how_from(self._default_options())[0]
                is_clear = own == default and getattr(options[0], name) == getattr(usual, name)
            if not is_clear:
                raise TypeError(
                    f"{self._op.name}: {name} is both a parameter and an option of the call: "
                    "give the parameter by position, or rename it"
                )

    def _default_options(self) -> dict[str, Any]:
        call = inspect.signature(self.__call__).parameters
        return {name: call[name].default for name in self._CALL_OPTIONS}

    def _how_from(self, options: dict[str, Any]) -> tuple[object, ...]:
        """Return the attributes that a call's options give."""
        return ()

    def _arguments(self, args: Args, named: dict[str, Array], out: Array, options: Args) -> Args:
        """Return the arguments of the `Op`."""
        if self._namesakes:
            self._check_namesakes(len(args), out, options)
        if named:
            args = self._in_order(args, named)
        arrays, scalars, types = self._split(args, out)
        if self._AUTOCASTS and promotion.under_autocast(arrays, _kind_among(types).library):
            types = tuple(
                x._replace(is_autocast=True) if type(x) is ArrayKind else x for x in types
            )
        arrays = arrays or (NO_ARRAYS if out is None else as_list(out))[:1]
        return arrays, types, lazy.sizes_of(args), *options, scalars

    def _run(self, args: Args, named: dict[str, Array], out: Array, *options: object) -> Result:
        call = self._arguments(args, named, out, options)  # which may replace the operator
        return self._op(*call, out=None if out is None else tuple(as_list(out)))

    def _listing(self, args: Args, named: dict[str, Array], *options: object) -> str:
        ordered = self._in_order(args, named) if named else args
        arrays, _, types = self._split(ordered)
        return self._ptx(arrays, (types, lazy.sizes_of(ordered), *options))

    def _of_window(self, call: Args, origin: Shape, *chunks: Array) -> Result:
        """Run a call on one chunk. It has the lazy operands' positions in place of their sizes."""
        types, positions, *others = call
        in_window = lazy.in_window(types, positions, origin, chunks[0].shape)
        return self._op(chunks, *in_window, *others)

    def _promoted(self, arrays: Sequence[Meta], types: ArgumentTypes) -> _Promoted:
        """T is the dtype of the argument that `like` names, or else that of them all."""
        op, metas, kind = self._op.name, iter(_operands(arrays, types)), _kind_among(types)
        own, found = own_types(types), dict[int, tuple[np.dtype, int]]()
        for k, cls in enumerate(types):
            if type(cls) is ArrayKind:
                found[k] = (x := next(metas)).dtype, _strength(cls, x, kind.library)
            elif isinstance(cls, LazyType):
                found[k] = INT64 if cls.kind == "index" else FLOAT64, STRONG
            elif given((cls,)):
                dtype = np.dtype(cls) if issubclass(cls, np.generic) else scalar_dtype(op, cls)
                found[k] = dtype, _strength(cls, None, kind.library)
        places = [k for k, cls in enumerate(own) if k in found and not isinstance(cls, LazyType)]
        if self._like is not None:
            if self._like not in found or self._like >= len(own):
                raise TypeError(f"{op}: needs {self._options['like']}, which like names")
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
        has_doubles = any(x.dtype in DOUBLES for x in seen[: len(given(own))]) and not is_single
        narrows = not (has_doubles or any(x in DOUBLES for x in self._out_dtypes))
        return _Promoted(common, promotion.float_dtype(counted, common, kind), seen, narrows)

    def _entry(
        self,
        target: Target,
        arrays: Sequence[Meta],
        types: ArgumentTypes,
        results: Sequence[np.dtype] = (),
    ) -> Entry:
        _, _, seen, narrows = self._promoted(arrays, types)
        each = iter(seen)
        args = [cls if isinstance(cls, Absent) else next(each) for cls in own_types(types)]
        with self._explaining():
            return Entry(self._body(), target, args, narrows, results, stages_among(types), [*each])

    def _shape(self, arrays: Sequence[Meta], types: ArgumentTypes, sizes: Shape) -> Shape:
        """Return the broadcast shape."""
        op, shapes = self._op.name, [x.shape for x in _operands(arrays, types)]
        shapes += lazy.own_shapes(types, sizes)
        if lazy.among(types) and not shapes:
            raise ValueError(
                f"{op}: a lazy operand needs a shape: give it shape=, or pass an array"
            )
        shape = checks.broadcast(op, shapes)
        lazy.positions(op, types, sizes, shape)  # which checks an index's axis
        return shape

    def _values(self, arrays: Sequence[Meta], types: ArgumentTypes, sizes: Shape) -> Values:
        """Check a call's arguments, and what the function makes of them."""
        op = self._op.name
        self._check_arguments(len(own_types(types)))
        if not types:
            raise TypeError(f"{op}: needs at least one argument")
        checks.at_most(op, "the number of arguments", len(types), MAX_OPERANDS)
        shape = self._shape(arrays, types, sizes)
        summary = (entry := self._entry(current_target(), arrays, types)).summary
        returned, kinds, is_tuple, *_ = summary
        if not kinds:
            raise TypeError(f"{op}: must return a number or a tuple of numbers, got {returned}")
        checks.at_most(op, "the number of results", len(kinds), MAX_OPERANDS)
        strides = next((x.strides for x in _operands(arrays, types) if x.shape == shape), ())
        own = list(map(np.dtype, summary.own))
        (common, real, seen, _), is_staged = (
            self._promoted(arrays, types),
            bool(stages_among(types)),
        )
        # The numbers of the arguments as the summary counts them, without positions and draws.
        classes = [cls for cls, x in zip(given(types), seen, strict=True) for _ in x.members or [x]]
        numbers = {k for k, cls in enumerate(classes) if not isinstance(cls, LazyType)}
        pairs = zip(made_from(summary, numbers, common), own, strict=True)
        are_common = [is_made or dtype == common for is_made, dtype in pairs]
        values = Values(shape, strides, kinds, own, is_tuple, common, real, are_common, is_staged)
        stored = self._out_dtypes or self._result_dtypes(values)
        if self._gradient and not is_staged and any(x.kind in "biu" for x in stored):
            with self._explaining():
                carried = entry.carried()
            check_carried(op, carried, stored)
        return values

    def _result_dtypes(self, values: Values) -> list[np.dtype]:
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

    def _stored_dtypes(self, own: Sequence[np.dtype]) -> Sequence[np.dtype]:
        """Return `out_dtypes` if they fit results of these dtypes, and by default those."""
        op, stored = self._op.name, self._out_dtypes or own
        stored = [*stored] * (len(own) if len(stored) == 1 else 1)
        if len(stored) != len(own):
            raise ValueError(f"{op}: returns {len(own)} values, but out_dtypes has {len(stored)}")
        for value, dtype in zip(own, stored, strict=True):
            if value.kind == "c" and dtype.kind != "c":
                raise TypeError(
                    f"{op}: out_dtypes must be complex for a complex result, got {dtype}"
                )
        return stored

    @contextlib.contextmanager
    def _inputs(
        self,
        dev_ctx: DeviceContext,
        entry: Entry,
        args: tuple[Sequence[DenseTensor], ArgumentTypes, Shape, Args],
        results: Sequence[np.dtype],
    ) -> Iterator[list[Tree]]:
        """Yield the inputs of a loop that calls the entry, and then raise any error of the body."""
        op, (tensors, types, sizes, scalars) = dev_ctx.op, args
        values: list[Any] = arguments(op, tensors, types, scalars)
        (common, _, seen, _), shape = (
            self._promoted(tensors, types),
            self._shape(tensors, types, sizes),
        )
        wraps = common.kind in "iu" and "i" in entry.summary.kinds and common in results
        positions, inputs = iter(lazy.positions(op, types, sizes, shape)), list[Tree]()
        for cls, value, (dtype, *_) in zip(given(types), values, seen, strict=True):
            if isinstance(cls, LazyType):
                inputs.append(lazy.operand(cls.kind, dtype, next(positions), value))
                continue
            inputs.append(Cast(value, dtype))
            if wraps and not self._out_dtypes and common not in _ALWAYS_FIT.get(cls, [common]):
                limits = np.iinfo(common).min, np.iinfo(common).max
                dev_ctx.call(_check_fits, op, value.values[0], *limits, common)
        if any(each.is_seeded for each in lazy.among(types)):
            reason = "each replay would repeat the samples"
            dev_ctx.call(driver.refuse_capture, op, dev_ctx.stream, reason)
        with self._launching(dev_ctx, entry) as addresses, self._explaining():
            yield [*inputs, *addresses]

    def _check_accesses(self, /, *args: Array, **named: Array) -> None:
        ordered = self._in_order(args, named) if named else args
        (arrays, _, types), sizes = self._split(ordered), lazy.sizes_of(ordered)
        metas = metas_of(self._op.name, arrays)
        with using(CPU):
            shape = self._values(metas, types, sizes).shape
        positions = iter(lazy.positions(self._op.name, types, sizes, shape))
        values = [x for x, cls in zip(ordered, types, strict=True) if not isinstance(cls, Absent)]
        elements = [
            lazy.values(x, dtype, next(positions), shape)
            if isinstance(x, Lazy)
            else np.broadcast_to(x, shape).flat
            for x, (dtype, *_) in zip(values, self._promoted(metas, types).seen, strict=True)
        ]
        check_accesses(self._entry(CPU, metas, types), zip(*elements, strict=True))
