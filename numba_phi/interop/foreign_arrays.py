"""Arrays of any library that has DLPack or `__cuda_array_interface__`.

The call is made again on `Borrowed` views of them, and its results go back through DLPack.
"""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ..backends.gpu import driver, numba_arrays
from ..backends.gpu import target as gpu
from ..backends.gpu.pool import Allocation
from ..core import adapters
from ..core.adapters import HOST, Adapter, Allocator, Place, RedispatchAdapter, Spec, ViewRule
from ..core.backend import chosen
from ..core.tensor import Array, Shape, contiguous_strides
from ..ops.definition import Args, Result, as_list
from ..ops.op import Op
from . import dlpack
from .dlpack import Memory

ALIGNMENT = 64  # JAX takes memory without a copy only if it is aligned so
_UNKNOWN_STREAM = -1


@dataclass(frozen=True)
class Borrowed:
    """An array on its way from or to another library. Its work is on the default stream."""

    memory: Memory
    importer: Callable[[Any], Any] | None  # that library's `from_dlpack`
    original: Array = None  # if this is the whole of an array that it gave us
    their_stream: int = 0  # which has to wait for our work on the original, or `_UNKNOWN_STREAM`

    @property
    def shape(self) -> Shape:
        return self.memory.shape

    def with_memory(self, **changes: Any) -> Self:
        return replace(self, memory=self.memory._replace(**changes), original=None)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.device_of(self.memory)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: dlpack.Version | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if copy or (dl_device and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("numba_phi exports an array only where it is, and makes no copy")
        if isinstance(self.memory.device, int) and stream != dlpack.NO_STREAM:
            gpu.gpu(self.memory.device).device.order(0, stream or 0)
        return dlpack.export(self.memory, max_version)


class BorrowedAdapter(Adapter):
    def describe(self, x: Array) -> tuple[Spec, int]:
        address, *layout, device, writable, _ = x.memory
        backend = chosen.get() if device == HOST else None
        return (self, *layout, device, address & 15, writable, backend), address

    def allocator(self, device: Place, shape: Shape, strides: Shape, dtype: np.dtype) -> Allocator:
        size, steps = math.prod(shape) * dtype.itemsize, tuple(s * dtype.itemsize for s in strides)

        def allocate(beside: Borrowed) -> tuple[Any, int]:
            owner: Any
            if device == HOST:
                owner = np.empty(size + ALIGNMENT, np.uint8)
                address = owner.ctypes.data + -owner.ctypes.data % ALIGNMENT
            else:
                owner = Allocation(gpu.gpu(device).device.pool, size, 0)
                address = owner.address
            memory = Memory(address, shape, steps, dtype, device, True, owner)
            return Borrowed(memory, beside.importer), address

        return allocate

    def reshaped(self, x: Array, shape: Shape, strides: Shape) -> Any:
        return x.with_memory(shape=shape, strides=strides)

    def _part(self, flat: Borrowed, start: int, shape: Shape) -> Any:
        size = flat.memory.dtype.itemsize
        address, strides = flat.memory.address + start * size, contiguous_strides(shape, size)
        return flat.with_memory(address=address, shape=shape, strides=strides)

    def host_view(self, x: Array) -> np.ndarray:
        return x.memory.as_numpy(x.memory.writable).view(x.memory.dtype)

    def mark_written(self, *arrays: Array) -> None:
        for x in (each.original for each in arrays if each.original is not None):
            adapters.by_type[type(x)].mark_written(x)


def _importer(x: Array) -> Callable[[Any], Any] | None:
    packages = [base.__module__.partition(".")[0] for base in type(x).__mro__]
    libraries: list[Any] = list(map(sys.modules.get, packages))
    if hasattr(x, "__array_namespace__"):
        libraries.append(x.__array_namespace__())
    return next((each.from_dlpack for each in libraries if hasattr(each, "from_dlpack")), None)


def _from_interface(x: Array) -> tuple[Memory, int]:
    """Read the memory and the stream in version 2 or 3 of the CUDA Array Interface."""
    interface = x.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise TypeError("a masked array would lose its mask")
    (address, is_read_only), dtype = interface["data"], np.dtype(interface["typestr"])
    address, shape = address or 0, tuple(interface["shape"])
    strides = tuple(interface.get("strides") or contiguous_strides(shape, dtype.itemsize))
    gpu.gpu(0)  # says what is missing, if there is none
    memory = Memory(address, shape, strides, dtype, driver.device_of(address), not is_read_only, x)
    return memory, interface.get("stream") or 0


def _release(borrowed: list[Borrowed]) -> None:
    """Keep the producers from reading, writing or reusing their arrays until our work is done.

    DLPack has a producer wait for nothing, and does not name its stream, so there all streams wait.
    """
    for device in {x.memory.device for x in borrowed} - {HOST}:
        handle = gpu.gpu(device).device
        for stream in {x.their_stream for x in borrowed if x.memory.device == device} - {0}:
            handle.order_before_all(0) if stream == _UNKNOWN_STREAM else handle.order(0, stream)
        handle.keep_until_done(0, borrowed)


def given_back(x: Array) -> Any:
    """Make a result an array of its library if that can import one, and else NumPy's or Numba's."""
    if isinstance(x, list | tuple):
        return type(x)(map(given_back, x))
    if not isinstance(x, Borrowed):
        return x
    if x.original is not None:
        return x.original
    if isinstance(x.memory.owner, Allocation):
        x.memory.owner.is_shared = True
    if x.importer is not None:
        return x.importer(x)
    address, shape, strides, dtype, device, _, owner = x.memory
    if device == HOST:
        return _BORROWED.host_view(x)
    return numba_arrays.over(gpu.gpu(device), address, shape, strides, dtype, owner)


class _Loan:
    """The foreign arrays of one call. It is in no cycle, so they are free when the call ends."""

    def __init__(self, name: str, arrays: Sequence[Array] = ()) -> None:
        self._name, self._arrays, self._borrowed = name, arrays, list[Borrowed]()

    def borrow(self, x: Array) -> Any:
        if type(x) in (list, tuple):
            return type(x)(map(self.borrow, x))
        if not isinstance(adapter := adapters.find(x), ForeignAdapter):
            return x
        try:
            own = adapter.borrowed(x)
        except (AttributeError, BufferError, TypeError) as error:
            message = f"{self._name}: cannot take this {type(x).__name__}: {error}"
            raise TypeError(message) from None
        if not own.memory.address and own.memory.device != HOST:
            own = self._beside_the_others(own)
        self._borrowed.append(own)
        return own

    def _beside_the_others(self, empty: Borrowed) -> Borrowed:
        """Put an array with no memory, and so on no GPU that its address could tell, on theirs."""
        for x in self._arrays:
            if adapters.find(x) and 0 not in adapters.shape_of(x):
                device = adapters.inspect(self._name, adapters.values_of(self._name, x))[1].device
                if isinstance(device, int):
                    return replace(empty, memory=empty.memory._replace(device=device))
        return empty

    def end(self, result: Result) -> Result:
        _release(self._borrowed)
        return given_back(result)


class ForeignAdapter(RedispatchAdapter):
    def borrowed(self, x: Array) -> Borrowed:
        if hasattr(x, "__dlpack__"):
            return Borrowed(dlpack.borrow(x), _importer(x), x, _UNKNOWN_STREAM)
        memory, stream = _from_interface(x)
        if stream:
            gpu.gpu(memory.device).device.order(stream, 0)
        return Borrowed(memory, _importer(x), x, stream)

    def binding(self, op: Op, args: Args, out: Array) -> Result:  # type: ignore[override]
        loan = _Loan(op.name, [*op.arrays_in(args), *as_list(out)])
        return loan.end(op(*op.map_arrays(lambda _, x: loan.borrow(x), args), out=loan.borrow(out)))

    def values(self, x: Array) -> Borrowed:
        return self.borrowed(x)

    def view(self, op: str, x: Array, rule: ViewRule) -> Array | None:
        loan = _Loan(op)
        return loan.end(_BORROWED.view(op, loan.borrow(x), rule))

    def split(self, joined: Array, shapes: Sequence[Shape]) -> list[Array]:
        loan = _Loan("split")
        return loan.end(_BORROWED.split(loan.borrow(joined), shapes))


_BORROWED, _FOREIGN = BorrowedAdapter(), ForeignAdapter()
adapters.by_type[Borrowed] = _BORROWED


def adapter_for(cls: type) -> Adapter:
    return _FOREIGN
