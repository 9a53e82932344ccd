"""Take a plain kernel's arguments apart for its `Op`, and put them together again for a launch."""

import enum
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..backends.gpu import numba_arrays
from ..backends.gpu.arguments import ObjectType, fortran_type, object_type
from ..compiler.aliases import Number
from ..compiler.launch import ArrayType, ScalarType, Tree, array_type, scalar_type
from ..core import adapters, checks, dtypes
from ..core.adapters import DEVICE, NUMPY, by_type
from ..core.context import DeviceContext
from ..core.dtypes import BFLOAT16
from ..core.tensor import Argument, Array, DenseTensor, Meta, ReadOnly, contiguous_strides, scalar
from ..ops.definition import Args
from .for_range import as_argument

# For each argument: None, `_TRANSPOSED` or `Records` for an array, the name of a number's dtype, an
# `ObjectType`, or for a tuple its class and then its members' kinds.
Kinds = tuple[Any, ...]

_TRANSPOSED = ...  # a column-major host array, which so stays column-major on its way to a GPU
_PYTHON_NUMBERS = {bool: "bool", int: "int64", float: "float64", complex: "complex128"}
_NUMBERS = [dtype for dtype in dtypes.ALL if dtype != BFLOAT16]


@dataclass(frozen=True)
class Records:
    """An array of records, such as the states of `numba.cuda.random`. It travels as bytes."""

    dtype: np.dtype
    is_one: bool = False  # a record that is passed by itself


def flatten(op: str, args: Args, arrays: list[Array], numbers: list[Number]) -> Kinds:
    """Append each argument to the arrays or the numbers, and return the arguments' kinds."""
    kinds: list[Any] = []
    for x in args:
        if adapter := by_type.get(type(x)):
            if (adapter is NUMPY or adapter is DEVICE) and x.dtype.names:
                kinds.append(Records(x.dtype))
                x = numba_arrays.as_bytes(x)
            elif adapter is NUMPY and x.flags.fnc:
                kinds.append(_TRANSPOSED)
                x = x.T
            else:
                kinds.append(None)
            arrays.append(x)
        elif kind := _PYTHON_NUMBERS.get(type(x)):
            kinds.append("uint64" if kind == "int64" and x >> 63 > 0 else kind)
            numbers.append(x)
        elif x is None or isinstance(x, enum.Enum):
            kinds.append(_object_type(op, None if x is None else type(x)))
            numbers.append(0 if x is None else x.value)
        elif getattr(getattr(x, "dtype", None), "names", None) and _is_record(x):
            kinds.append(Records(x.dtype, is_one=True))
            arrays.append(numba_arrays.as_bytes(np.asarray(x) if isinstance(x, np.void) else x))
        elif isinstance(x, np.generic):
            kinds.append(_name_of(op, x.dtype))
            numbers.append(x.item())
        elif isinstance(x, tuple):
            kinds.append((type(x), *flatten(op, x, arrays, numbers)))
        else:
            cls = next((each for each in _PYTHON_NUMBERS if isinstance(x, each)), None)
            x = cls(x) if cls else x if adapters.find(x) else as_argument(op, x)
            kinds += flatten(op, [x], arrays, numbers)
    return tuple(kinds)


def _is_record(x: object) -> bool:
    return isinstance(x, np.void) or type(x).__name__ == "DeviceRecord"


@functools.cache
def _object_type(op: str, cls: Any) -> ObjectType:
    if cls is None:  # which Numba passes as a pointer
        return object_type(np.dtype(np.uint64), False, None)
    classes = {type(member.value) for member in cls}
    if len(classes) != 1 or (dtype := np.dtype(classes.pop())).kind not in "biuf":
        raise TypeError(f"{op}: the values of {cls.__name__} must be real numbers of one type")
    return object_type(dtype, False, cls)


_names: dict[np.dtype, str] = {dtype: dtype.name for dtype in _NUMBERS}  # `name` is slow


def _name_of(op: str, dtype: np.dtype) -> str:
    if dtype not in _names:
        checks.dtype(op, "a scalar", dtype, _NUMBERS)
    return _names[dtype]


def assembled(kinds: Kinds, arrays: Sequence[Meta], numbers: Args) -> Tree:
    """Undo `flatten`, with a `Meta` or a tensor for an array and an `Argument` for a number."""
    return _member((tuple, *kinds), iter(arrays), (numbers[k] for k in itertools.count()))


def _member(kind: Any, tensors: Iterator[Meta], numbers: Iterator[Number]) -> Tree:
    if isinstance(kind, tuple):
        return tuple.__new__(kind[0], [_member(each, tensors, numbers) for each in kind[1:]])
    if isinstance(kind, str):
        return scalar(next(numbers), np.dtype(kind))
    if isinstance(kind, ObjectType):
        return Argument(kind, (next(numbers),))
    x = next(tensors)
    if kind is _TRANSPOSED:
        strides = x.strides or contiguous_strides(x.shape)
        return replace(x, shape=x.shape[::-1], strides=strides[::-1])
    return x if kind is None else (_Record if kind.is_one else _RecordArray).of(x, kind.dtype)


@dataclass(slots=True, eq=False)
class _RecordArray(DenseTensor):
    """Its strides count bytes, since they need not be whole records."""

    @classmethod
    def of(cls, x: Meta, dtype: np.dtype) -> "_RecordArray":
        address, writable = getattr(x, "address", 0), getattr(x, "writable", True)
        address += getattr(x, "offset", 0)
        return cls(x.shape[:-1], dtype, x.strides[:-1], address, writable=writable)


class _Record(_RecordArray):
    """One record, which a kernel takes by its address."""


def metas_of(op: str, arrays: Args) -> list[Meta]:
    """Describe arrays without launching."""
    metas = list[Meta]()
    for x in arrays:
        info = adapters.inspect(op, adapters.values_of(op, x))[1]
        strides = tuple(stride // info.dtype.itemsize for stride in info.strides)
        metas.append(
            (Meta if info.writable else ReadOnly)(info.shape, dtypes.native(info.dtype), strides)
        )
    return metas


def _byte_strides(x: Meta) -> Sequence[int]:
    if not x.strides:  # it will be staged
        return contiguous_strides(x.shape, x.dtype.itemsize)
    return x.strides if isinstance(x, _RecordArray) else [s * x.dtype.itemsize for s in x.strides]


def is_row_major(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> bool:
    layout = zip(shape, strides, contiguous_strides(shape, itemsize), strict=True)
    return 0 in shape or all(length == 1 or got == want for length, got, want in layout)


def type_of(x: Meta | Argument | int, is_guarded: bool = False) -> ArrayType | ScalarType:
    """Type an argument as Numba does, but as read-only only if the kernel `is_guarded`."""
    if not isinstance(x, Meta):
        return x.type if isinstance(x, Argument) else scalar_type(dtypes.INT64, False)
    if isinstance(x, _Record):
        return object_type(np.dtype(np.uint64), False, x.dtype)
    strides, size = _byte_strides(x), x.dtype.itemsize
    writable = not is_guarded or getattr(x, "writable", True)
    if is_row_major(x.shape, strides, size):
        return array_type(x.dtype, x.ndim, True, writable)
    is_fortran = is_row_major(x.shape[::-1], strides[::-1], size)
    return (fortran_type if is_fortran else array_type)(x.dtype, x.ndim, False, writable)


def values_of(dev_ctx: DeviceContext, x: Any, kind: ArrayType | ScalarType) -> Iterator[Number]:
    """Yield the values of an argument for a parameter of this type."""
    if isinstance(x, _Record):
        yield x.address
    elif isinstance(x, DenseTensor):
        size = x.dtype.itemsize
        yield from (0, 0, math.prod(x.shape), size, x.address + x.offset * size)
        yield from (*x.shape, *_byte_strides(x))
    elif not isinstance(x, Argument):
        yield x
    elif kind.dtype.kind == "c":
        yield from (dev_ctx.call(getattr, *x.values, part) for part in ("real", "imag"))
    elif kind is x.type and kind.dtype.kind not in "iu":
        yield from x.values
    else:
        bounds = np.iinfo(kind.dtype) if kind.dtype.kind in "iu" else None
        span = bounds and range(bounds.min, bounds.max + 1)
        yield dev_ctx.call(_fitted, dev_ctx.op, kind.dtype, span, *x.values)


def _fitted(op: str, dtype: np.dtype, span: range | None, value: Number) -> Number:
    """Refuse a number that a parameter would truncate. Its bits may take either sign."""
    if span and isinstance(value, int) and value not in span:
        size = span.stop - span.start
        if -size // 2 <= value < size:
            return (value - span.start) % size + span.start
    if isinstance(value, complex) or (span and (isinstance(value, float) or value not in span)):
        raise ValueError(f"{op}: the argument {value} does not fit its parameter's type, {dtype}")
    return value
