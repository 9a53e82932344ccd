"""`View`: what the body of an `Operator` gets for an array, whichever library that is from."""

import contextvars
import ctypes
import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from ..backends.gpu.target import Gpu
from ..backends.simulator.target import SIMULATOR
from ..compiler.binding import array_at
from ..compiler.launch import Target
from ..core import adapters, checks
from ..core.adapters import HOST, SIMULATED_DEVICE, Adapter, Allocator, Place, Spec, ViewRule
from ..core.backend import chosen
from ..core.context import DeviceContext
from ..core.dispatch import Binding, Redispatch
from ..core.dtypes import native
from ..core.tensor import Array, DenseTensor, Meta, Shape, contiguous_strides, vector_at
from ..funcs.copy import convert, copy
from ..ops.op import Op
from ..user.plain_arguments import is_row_major
from ..user.promotion import as_dtype


@dataclass(frozen=True)
class Inspection:
    """How `phi.testing.check` runs a body on the host."""

    filler: int  # each byte of new memory
    binding: Binding | None = None  # which gets each launch


inspection = contextvars.ContextVar[Inspection | None]("inspection", default=None)


class Frame:
    """One run of a body, whose views are valid until it is closed."""

    def __init__(self, op: str, target: Target, stream: int, allocate: Callable[..., Any]) -> None:
        self.op, self.target, self.stream, self._allocate = op, target, stream, allocate
        self.device: Place = SIMULATED_DEVICE if target is SIMULATOR else HOST
        if isinstance(target, Gpu):
            self.device = target.device.ordinal
        self.inspection = inspection.get() if self.device == HOST else None
        self.binding = self.inspection and self.inspection.binding
        self.is_open = True

    def view(self, shape: Shape, strides: Shape, dtype: np.dtype, address: int) -> "View":
        """View an argument, which is read-only."""
        return View(self, shape, strides, dtype, address, None, False)

    def fresh(self, shape: Shape, dtype: np.dtype, address: int, owner: object = None) -> "View":
        """View new memory as a row-major array."""
        strides = contiguous_strides(shape, dtype.itemsize)
        block = SimpleNamespace(owner=owner, is_written=False)
        if self.inspection and 0 not in shape:
            ctypes.memset(address, self.inspection.filler, math.prod(shape) * dtype.itemsize)
        return View(self, shape, strides, dtype, address, block, True)

    def empty(self, shape: Shape, dtype: np.dtype) -> "View":
        owner, address = self._allocate(math.prod(shape) * dtype.itemsize)
        return self.fresh(shape, dtype, address, owner)

    def context(self) -> DeviceContext:
        return DeviceContext(self.target, self.stream, self.op)


@dataclass(slots=True, eq=False, repr=False)
class View:
    """An array that kernels take. Python sees its layout, and never its values."""

    frame: Frame
    shape: Shape
    strides: Shape  # in bytes
    dtype: np.dtype
    address: int
    block: Any  # the memory that its views share, or None for an argument's
    writable: bool

    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: math.prod(self.shape))
    itemsize = property(lambda self: self.dtype.itemsize)
    T = property(lambda self: self.transpose())

    @property
    def device(self) -> str:
        place = self.frame.device
        return "cpu" if place == HOST else f"cuda:{place if isinstance(place, int) else 0}"

    def __repr__(self) -> str:
        return f"<{self.dtype}{list(self.shape)} on {self.device}>"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"{self.frame.op}: an array with no axes has no length")
        return self.shape[0]

    # ---- Views ----

    def __getitem__(self, index: Any) -> "View":
        items = list(index) if isinstance(index, tuple) else [index]
        if not all(x is None or x is ... or isinstance(x, slice) or _is_index(x) for x in items):
            raise TypeError(f"{self.frame.op}: a subscript may hold integers, slices, None and ...")
        np.broadcast_to(False, self.shape)[*items]  # which raises NumPy's errors
        items += [...] * (... not in items)
        at, count = items.index(...), sum(x is not None for x in items) - 1
        items[at : at + 1] = [slice(None)] * (self.ndim - count)
        axes, address = zip(self.shape, self.strides, strict=True), self.address
        kept: list[tuple[int, int]] = []
        for item in items:
            length, stride = (1, 0) if item is None else next(axes)
            part = range(length)[slice(None) if item is None else item]
            if isinstance(part, range):
                kept.append((len(part), part.step * stride if len(part) > 1 else 0))
            address += stride * (part if isinstance(part, int) else part.start if part else 0)
        shape, strides = (tuple(each[k] for each in kept) for k in (0, 1))
        return replace(self, shape=shape, strides=strides, address=address)

    def transpose(self, *axes: Any) -> "View":
        order, rank = _listed(axes) or range(len(self.shape))[::-1], len(self.shape)
        if sorted([k + rank if k < 0 else k for k in order]) != list(range(rank)):
            raise ValueError(f"{self.frame.op}: transpose needs each of {rank} axes, got {order}")
        shape, strides = [self.shape[k] for k in order], [self.strides[k] for k in order]
        return self._laid_out(tuple(shape), tuple(strides))

    def _laid_out(self, shape: Shape, strides: Shape) -> "View":
        return View(self.frame, shape, strides, self.dtype, self.address, self.block, self.writable)

    def reshape(self, *shape: Any) -> "View":
        """An argument that is not row-major is copied."""
        new = np.broadcast_to(False, self.shape).reshape(_listed(shape)).shape
        if _is_dense(self):
            return self._laid_out(new, contiguous_strides(new, self.itemsize))
        if self.writable:
            raise ValueError(
                f"{self.frame.op}: reshape would copy this array, and writes to the copy would be "
                "lost: reshape before you slice or transpose, or call copy() first"
            )
        return replace(self.copy().reshape(new), writable=False)

    def ravel(self) -> "View":
        return self.reshape(-1)

    # ---- Launches ----

    def __setitem__(self, index: Any, value: Array) -> None:
        frame, target = self.frame, self if index is ... else self[index]
        if not self.writable:
            raise TypeError(f"{frame.op}: its arguments are read-only: write to out, or to a copy")
        if not isinstance(value, View):
            values = np.asarray(value, self.dtype)
            fits = values.shape == target.shape and _is_dense(target) and frame.is_open
            value = target if fits else frame.empty(values.shape, self.dtype)
            frame.context().upload(values, _vector(value))
            value.block.is_written = True
        if value is not target:
            _ASSIGN(value, target.shape, target.dtype, out=target)

    def fill(self, value: complex) -> None:
        self[...] = value

    def astype(self, dtype: DTypeLike, copy: bool = True) -> "View":
        if not copy and as_dtype(dtype) == self.dtype:
            return self
        return _ASSIGN(self, self.shape, as_dtype(dtype))

    def copy(self) -> "View":
        """The copy is row-major."""
        return self.astype(self.dtype)

    # ---- NumPy ----

    def __array_function__(self, function: Any, types: Any, args: Any, named: Any) -> Any:
        if function not in _ROUTINES:
            self._refuse()
        return _ROUTINES[function](*args, **named)

    def _refuse(self, *args: object, **named: object) -> NoReturn:
        raise TypeError(
            f"{self.frame.op}: only kernels can compute with the arrays in the body of an "
            "Operator: use an ElementwiseKernel or a FusedKernel"
        )

    __array__ = __array_ufunc__ = __bool__ = __index__ = __float__ = __neg__ = _refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __pow__ = __matmul__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = _refuse


def _is_dense(x: View) -> bool:
    return is_row_major(x.shape, x.strides, x.itemsize)


def _is_index(x: object) -> bool:
    return isinstance(x, int | np.integer) and not isinstance(x, bool)


def _listed(args: Sequence[Any]) -> Sequence[int]:
    return args[0] if len(args) == 1 and isinstance(args[0], tuple | list) else args


def _vector(x: View) -> DenseTensor:
    return vector_at(x.address, x.size, x.dtype, x)


def clear(x: View) -> View:
    """Zero a new array."""
    x.frame.context().clear(_vector(x))
    return x


def _empty_like(x: View, dtype: Any = None, *, shape: Any = None) -> View:
    lengths = x.shape if shape is None else tuple(map(operator.index, _listed([shape])))
    if min(lengths, default=0) < 0:
        raise ValueError(f"{x.frame.op}: a length must not be negative, got {lengths}")
    return x.frame.empty(lengths, x.dtype if dtype is None else _known_dtype(x.frame.op, dtype))


@functools.lru_cache(maxsize=256, typed=True)
def _known_dtype(op: str, dtype: Any) -> np.dtype:
    adapters.check_array(op, (), own := native(as_dtype(dtype)))
    return own


def _full_like(x: View, fill_value: Array, *args: Any, **named: Any) -> View:
    (made := _empty_like(x, *args, **named))[...] = fill_value
    return made


_ROUTINES: dict[object, Callable[..., Any]] = {
    np.empty_like: _empty_like,
    np.zeros_like: lambda *args, **named: clear(_empty_like(*args, **named)),
    np.ones_like: lambda x, *args, **named: _full_like(x, 1, *args, **named),
    np.full_like: _full_like,
    np.shape: lambda x: x.shape,
    np.ndim: lambda x: x.ndim,
}


def _assign_infer_meta(op: str, x: Meta, shape: Shape, dtype: np.dtype) -> Meta:
    if x.dtype.kind == "c" and dtype.kind != "c":
        raise TypeError(f"{op}: an array of {dtype} would drop the imaginary parts of {x.dtype}")
    checks.shape(op, "the value", checks.broadcast(op, [x.shape, shape]), shape)
    return Meta(shape, dtype)


def _assign_kernel(
    dev_ctx: DeviceContext, x: DenseTensor, shape: Shape, dtype: np.dtype, out: DenseTensor
) -> None:
    (copy if x.dtype == dtype else convert)(dev_ctx, x.broadcast_to(out.shape), out)


_ASSIGN = Op("assignment", _assign_infer_meta, _assign_kernel, in_place=True)


class _ViewAdapter(Adapter):
    def describe(self, x: View) -> tuple[Spec, int]:
        frame = x.frame
        if not frame.is_open:
            raise ValueError(f"{frame.op}: the arrays in its body last only as long as their call")
        if frame.binding:
            raise Redispatch(frame.binding)
        place = frame.device, x.address & 15, x.writable
        backend = chosen.get() if frame.device == HOST else None
        return (self, x.shape, x.strides, x.dtype, *place, backend), x.address

    def allocator(self, device: Place, shape: Shape, strides: Shape, dtype: np.dtype) -> Allocator:
        steps = tuple(stride * dtype.itemsize for stride in strides)

        def allocate(beside: View) -> tuple[View, int]:
            made = beside.frame.empty(shape, dtype)
            made.strides = steps
            return made, made.address

        return allocate

    def stream(self, device: Place) -> Callable[[View], int]:
        return lambda x: x.frame.stream

    def view(self, op: str, x: View, rule: ViewRule) -> View | None:
        layout = rule(x.shape, x.strides or (x.itemsize,))
        return layout and x._laid_out(*layout)

    def values(self, x: View) -> Array:
        return self.host_view(x) if x.frame.binding and x.frame.is_open else x

    def host_view(self, x: View) -> np.ndarray:
        """It is a copy, as it would be from a GPU."""
        return on_host(x).copy()

    def mark_written(self, *arrays: View) -> None:
        for x in arrays:
            x.block.is_written = True


def on_host(x: View) -> np.ndarray:
    """Return the memory of a view that is not on a GPU."""
    return array_at(x.address, x.shape, x.strides, x.dtype)


adapters.by_type[View] = _ViewAdapter()
