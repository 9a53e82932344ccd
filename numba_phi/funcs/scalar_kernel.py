"""What maps, reductions and scans share: a function of scalars, and the dtypes that it sees."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ..backends import driver
from ..backends.body.checker import check_accesses
from ..backends.body.entry import ArgumentType, Entry
from ..backends.cpu import CPU
from ..backends.launch import Target, Tree
from ..core import checks, dtypes
from ..core.backend import current_target, using
from ..core.context import DeviceContext
from ..core.dtypes import FLOAT64, FLOATS, INT64, UINT64, compute_dtype
from ..core.tensor import Array, DenseTensor, Meta, Shape
from . import lazy
from .lazy import Lazy, LazyType
from .op import Args, Result, as_list
from .operands import MAX_OPERANDS, Cast
from .user_kernel import (
    ARRAY,
    ARRAYS,
    NO_ARRAYS,
    WEAK,
    ArgumentTypes,
    LargeInt,
    NegativeInt,
    Omitted,
    UserKernel,
    arguments,
    array_places,
    given,
    metas_of,
    own_types,
    scalar_dtype,
    stages_among,
)

OutDtypes = DTypeLike | Sequence[DTypeLike] | None
DOUBLES = FLOAT64, np.dtype("complex128")
_ALWAYS_FIT = {int: (INT64, UINT64), NegativeInt: (INT64,), LargeInt: (UINT64,)}


def _operands(arrays: Sequence[Meta], types: ArgumentTypes) -> list[Meta]:
    """Return the arrays that are arguments, and neither a key's words nor a stand-in for none."""
    return [arrays[place] for place in array_places(types).values()]


def _common_dtype(arrays: Sequence[Meta], types: ArgumentTypes) -> np.dtype:
    """Return NumPy's result type, in which Python's scalars are weak."""
    strong, weak, dtypes_of = [], list[Any](), (x.dtype for x in arrays)
    cls: Any
    for cls in given(types):
        if isinstance(cls, LazyType):
            continue
        if cls is ARRAY or issubclass(cls, np.generic):
            strong.append(next(dtypes_of) if cls is ARRAY else np.dtype(cls))
        elif cls is WEAK:
            weak.append(next(dtypes_of).type(1).item())
        else:
            weak.append(1 if issubclass(cls, int) and cls is not bool else cls(1))
    return dtypes.result_type(strong, weak) if strong or weak else INT64


def _argument_dtype(own: np.dtype, cls: type, common: np.dtype) -> np.dtype:
    """Return the dtype in which the function sees an argument."""
    if own in FLOATS or own.kind == "c":
        real = np.finfo(common).dtype if common.kind == "c" else common
        if real not in FLOATS:  # as `like` may make it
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


def result_dtype(kind: str, common: np.dtype, is_like: bool) -> np.dtype:
    if kind == "b":
        return dtypes.BOOL
    if is_like and kind != "c" and common.kind != "c":
        return common
    if kind == "i":
        return common if common.kind in "iu" else INT64
    real = common if common in FLOATS else np.finfo(common).dtype if common.kind == "c" else FLOAT64
    return real if kind == "f" else np.result_type(compute_dtype(real), np.complex64)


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
    is_staged: bool  # they are a step of a gradient


class ScalarKernel(UserKernel):
    """A function of scalars over arguments that broadcast. Its `Op` takes what `_split` returns."""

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
            self._out_dtypes = [np.dtype(dtype) for dtype in listed]
            for dtype in self._out_dtypes:
                checks.dtype(type(self).__name__, "each of out_dtypes", dtype, dtypes.ALL)
            self._options["out_dtypes"] = self._out_dtypes
        self._like: int | None = None
        if like is not None:
            name, code = self._function.__name__, self._function.__code__
            if like not in (names := code.co_varnames[: code.co_argcount]):
                raise ValueError(f"{name}: like must name one of {', '.join(names)}, got {like!r}")
            self._like, self._options["like"] = names.index(like), like

    def _arguments(self, args: Args, named: dict[str, Array], out: Array, options: Args) -> Args:
        """Return the arguments of the `Op`."""
        if named:
            args = self._in_order(args, named)
        arrays, scalars, types = self._split(args, out)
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

    def _dtype(self, arrays: Sequence[Meta], types: ArgumentTypes) -> np.dtype:
        """Return T: the dtype of the argument that `like` names, or else that of them all."""
        arrays, types = _operands(arrays, types), own_types(types)
        if self._like is None:
            return _common_dtype(arrays, types)
        if not given(own := types[self._like : self._like + 1]):
            raise TypeError(f"{self._op.name}: needs {self._options['like']}, which like names")
        if lazy.among(own):
            raise TypeError(f"{self._op.name}: like names a lazy operand, which has no dtype")
        return _common_dtype(arrays[len(array_places(types[: self._like])) :], own)

    def _seen(self, arrays: Sequence[Meta], types: ArgumentTypes) -> list[np.dtype]:
        """Return the dtypes in which the function sees the arguments that are given."""
        op, metas, common = (
            self._op.name,
            iter(_operands(arrays, types)),
            self._dtype(arrays, types),
        )

        def own(cls: Any) -> np.dtype:
            if isinstance(cls, LazyType):
                return INT64 if cls.kind == "index" else FLOAT64
            return next(metas).dtype if cls in ARRAYS else scalar_dtype(op, cls)

        mine, added = given(own_types(types)), given(types[len(own_types(types)) :])
        seen = [_argument_dtype(own(cls), cls, common) for cls in mine]
        return seen + [compute_dtype(own(cls)) for cls in added]

    def _entry(
        self,
        target: Target,
        arrays: Sequence[Meta],
        types: ArgumentTypes,
        results: Sequence[np.dtype] = (),
    ) -> Entry:
        seen, own = self._seen(arrays, types), own_types(types)
        narrows = not any(x in DOUBLES for x in seen[: len(given(own))] + self._out_dtypes)
        each = iter(seen)

        def described(cls: object) -> ArgumentType | None:
            if isinstance(cls, LazyType):
                return lazy.argument_type(cls, next(each))
            return None if cls is Omitted else ArgumentType(next(each))

        args, added = list(map(described, own)), list(map(ArgumentType, each))
        with self._explaining():
            return Entry(self._body(), target, args, narrows, results, stages_among(types), added)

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
        summary = self._entry(current_target(), arrays, types).summary
        returned, kinds, is_tuple, *_ = summary
        if not kinds:
            raise TypeError(f"{op}: must return a number or a tuple of numbers, got {returned}")
        checks.at_most(op, "the number of results", len(kinds), MAX_OPERANDS)
        strides = next((x.strides for x in _operands(arrays, types) if x.shape == shape), ())
        own = list(map(np.dtype, summary.own))
        common, is_staged = self._dtype(arrays, types), bool(stages_among(types))
        return Values(shape, strides, kinds, own, is_tuple, common, is_staged)

    def _result_dtypes(self, kinds: str, common: np.dtype) -> list[np.dtype]:
        return [result_dtype(kind, common, self._like is not None) for kind in kinds]

    def _stored_dtypes(self, own: Sequence[np.dtype]) -> Sequence[np.dtype]:
        """Return `out_dtypes` if they fit results of these dtypes, and by default those."""
        op, stored = self._op.name, self._out_dtypes or own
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
        common, shape = self._dtype(tensors, types), self._shape(tensors, types, sizes)
        wraps = common.kind in "iu" and "i" in entry.summary.kinds and common in results
        positions, inputs = iter(lazy.positions(op, types, sizes, shape)), list[Tree]()
        for cls, value, dtype in zip(given(types), values, self._seen(tensors, types), strict=True):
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
        values = [x for x, cls in zip(ordered, types, strict=True) if cls is not Omitted]
        elements = [
            lazy.values(x, dtype, next(positions), shape)
            if isinstance(x, Lazy)
            else np.broadcast_to(x, shape).flat
            for x, dtype in zip(values, self._seen(metas, types), strict=True)
        ]
        check_accesses(self._entry(CPU, metas, types), zip(*elements, strict=True))
