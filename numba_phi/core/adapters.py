"""Adapters for the arrays that go in and out with no copy, and their registry."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ..backends.gpu import numba_arrays
from ..backends.gpu import target as gpu
from ..backends.simulator.session import is_simulating
from ..compiler.compilers import SIMULATED
from . import checks, dtypes
from .backend import chosen
from .dispatch import Binding, Redispatch, hooks, is_compiling
from .tensor import Array, Meta, Shape, contiguous_strides

Spec = tuple[Any, ...]  # an adapter, a shape, and all else that a plan depends on, in any terms
Place = int | str  # a GPU's ordinal, or one of the two names below
Allocator = Callable[[Array], tuple[Array, int]]
ViewLayout = tuple[Shape, Shape] | None  # the shape and the strides of a view, if there is one
ViewRule = Callable[[Shape, Shape], ViewLayout]
Watcher = Callable[[Sequence[Array]], Sequence[int] | None]

HOST, SIMULATED_DEVICE = "the host", "the simulator's device"
MAX_RANK = 32


class ArrayInfo(NamedTuple):
    """A spec in terms that all libraries share."""

    shape: Shape
    strides: Shape  # in bytes
    dtype: np.dtype
    device: Place
    address_mod_16: int
    writable: bool = True
    backend: Any = None  # for a host array, the backend chosen when it was described


class Adapter:
    """How to read and make one library's arrays."""

    shares_streams = True  # whether all its arrays on one GPU use the same stream
    pool_knows_graphs = True  # whether memory from during a capture is set aside for that graph
    is_tracking = False  # whether its arrays are those that need a gradient

    def describe(self, x: Array) -> tuple[Spec, int]:
        """Return an array's spec and its address. This runs on every call."""
        raise NotImplementedError

    def watcher(self, arrays: Sequence[Array]) -> Watcher | None:
        """Return a quick test of whether other objects have the specs of these, if there is one.

        It gives their addresses if so.
        """
        return None

    def info(self, spec: Spec) -> ArrayInfo:
        """Translate a spec."""
        return ArrayInfo(*spec[1:])

    def allocator(self, device: Place, shape: Shape, strides: Shape, dtype: np.dtype) -> Allocator:
        """Return a function from an array to a new one beside it, and the new one's address.

        The strides are dense, and count elements.
        """
        raise NotImplementedError

    def stream(self, device: Place) -> Callable[[Array], int]:
        """Return a function from an array to the handle of the stream that it works on."""
        return lambda x: 0

    def view(self, op: str, x: Array, rule: ViewRule) -> Array | None:
        """View `x` in the shape that the rule gives, or return None if the rule does."""
        x = as_array(op, x)
        info = read_spec(op, self.describe(x)[0])
        layout = rule(info.shape, info.strides or (info.dtype.itemsize,))
        return layout and self.reshaped(x, *layout)

    def reshaped(self, x: Array, shape: Shape, strides: Shape) -> Array:
        """Return a view, which the caller knows to exist and to have these strides."""
        return x.reshape(shape)

    def split(self, joined: Array, shapes: Sequence[Shape]) -> list[Array]:
        """View the rows of a new matrix as several arrays, one after the other."""
        starts = itertools.accumulate(map(math.prod, shapes), initial=0)
        return [self._part(joined, *each) for each in zip(starts, shapes, strict=False)]

    def _part(self, joined: Array, start: int, shape: Shape) -> Array:
        return joined.ravel()[start : start + math.prod(shape)].reshape(shape)

    def values(self, x: Array) -> Array:
        """Return `x` as an array that kernels can read, without a gradient or a task graph."""
        return x

    def meta(self, op: str, x: Array) -> Meta:
        info = inspect(op, values_of(op, x))[1]
        return Meta(info.shape, dtypes.native(info.dtype))

    def with_shape(self, x: Array, shape: Shape) -> Array:
        """View `x` with more axes of length 1."""

        def rule(own: Shape, strides: Shape) -> ViewLayout:
            moving = iter([stride for n, stride in zip(own, strides, strict=True) if n != 1])
            return shape, tuple(strides[-1] if n == 1 else next(moving) for n in shape)

        return self.view("reshape", x, rule)

    def host_view(self, x: Array) -> np.ndarray:
        """Return the memory of an array that is not on a GPU."""
        return np.asarray(x)

    def check_devices(self, inputs: Sequence[Spec], outs: Sequence[Spec]) -> None:
        """Raise `Redispatch` if the library would move one of these arrays to the others."""

    def mark_written(self, *arrays: Array) -> None:
        """Tell the library, if it keeps such a record, that a kernel wrote into some arrays."""

    def tracked(self, op: Any, attrs: Any, specs: Sequence[Spec], plan_for: Any) -> Any:
        """Return a plan that also records its call for the gradient, given `plan_for(specs)`."""
        raise NotImplementedError


class RedispatchAdapter(Adapter):
    """For arrays that no kernel takes as they are. The binding gets every call that has one."""

    binding: Binding

    def describe(self, x: Array) -> NoReturn:
        raise Redispatch(self.binding)


class NumpyAdapter(Adapter):
    def describe(self, x: Array) -> tuple[Spec, int]:
        address, writable = x.ctypes.data, x.flags.writeable
        spec = self, x.shape, x.strides, x.dtype, HOST, address & 15, writable, chosen.get()
        return spec, address

    def allocator(self, device: Place, shape: Shape, strides: Shape, dtype: np.dtype) -> Allocator:
        steps = [stride * dtype.itemsize for stride in strides]

        def allocate(beside: Array) -> tuple[Array, int]:
            array = np.ndarray(shape, dtype, None, 0, steps)
            return self._wrapped(array), array.ctypes.data

        return allocate

    def _wrapped(self, x: np.ndarray) -> Array:
        return x

    def reshaped(self, x: Array, shape: Shape, strides: Shape) -> Array:
        return self._wrapped(self.host_view(x).reshape(shape))

    def _part(self, joined: Array, start: int, shape: Shape) -> Array:
        return self._wrapped(super()._part(self.host_view(joined), start, shape))


class SimulatedAdapter(NumpyAdapter):
    """For the simulator's device arrays, which wrap host memory."""

    def describe(self, x: Array) -> tuple[Spec, int]:
        (*layout, _, address_mod_16, writable, _), address = super().describe(self.host_view(x))
        return (*layout, SIMULATED_DEVICE, address_mod_16, writable), address

    def _wrapped(self, x: np.ndarray) -> Array:
        return numba_arrays.simulated(x)

    def host_view(self, x: Array) -> np.ndarray:
        return numba_arrays.simulated_view(x)


class NumbaAdapter(Adapter):
    shares_streams = False

    def describe(self, x: Array) -> tuple[Spec, int]:
        if is_simulating() and numba_arrays.is_simulated(x):
            return IN_SIMULATOR.describe(x)
        address = numba_arrays.address_of(x)
        device = numba_arrays.device_of(x, address)
        return (self, x.shape, x.strides, x.dtype, device, address & 15), address

    def allocator(self, device: Place, shape: Shape, strides: Shape, dtype: np.dtype) -> Allocator:
        steps = tuple(stride * dtype.itemsize for stride in strides)
        return numba_arrays.allocator(gpu.gpu(device), shape, steps, dtype)

    def stream(self, device: Place) -> Callable[[Array], int]:
        return numba_arrays.stream_of

    def reshaped(self, x: Array, shape: Shape, strides: Shape) -> Array:
        return numba_arrays.restrided(x, shape, strides)

    def _part(self, joined: Array, start: int, shape: Shape) -> Array:
        size = joined.dtype.itemsize
        return numba_arrays.part(joined, start * size, shape, contiguous_strides(shape, size))


NUMPY = NumpyAdapter()
IN_SIMULATOR = SimulatedAdapter()
DEVICE: Adapter = IN_SIMULATOR if SIMULATED else NumbaAdapter()

by_type: dict[type, Adapter] = {np.ndarray: NUMPY}

# What makes the adapter when the first array of a class comes. It is found by the package and the
# name of a base class, or else by an attribute.
Loader = Callable[[type], Adapter]
loaders: dict[tuple[str, str], Loader] = {("numpy", "ndarray"): lambda cls: NUMPY}
protocols: dict[str, Loader] = {}
for _package in "numba", "numba_cuda":
    loaders[_package, "FakeCUDAArray" if SIMULATED else "DeviceNDArray"] = lambda cls: DEVICE


def find(x: object) -> Adapter | None:
    """Return the adapter for `x`, or None if it is not an array that we know."""
    cls = type(x)
    if cls not in by_type:
        if cls in (list, tuple) or isinstance(x, np.ma.MaskedArray | np.generic | type):
            return None
        names = ((base.__module__.partition(".")[0], base.__name__) for base in cls.__mro__)
        found = [loaders[name] for name in names if name in loaders]
        own = getattr(x, "__dict__", ())  # a property may raise, so none is read here
        found += [each for name, each in protocols.items() if hasattr(cls, name) or name in own]
        if not found:
            return None
        by_type[cls] = found[0](cls)
    return by_type[cls]


def watcher_of(arrays: Sequence[Array]) -> Watcher | None:
    """Return the `watcher` of some arrays that have just been described, if they share one."""
    own = {by_type[type(x)] for x in arrays}
    return own.pop().watcher(arrays) if len(own) == 1 else None


def listed(names: Iterable[str]) -> str:
    """Return the source of a tuple."""
    return f"({''.join(f'{name}, ' for name in names)})"


def is_collection(x: object) -> bool:
    """Tell whether `x` yields items in order and is no array, as a `ParameterList` does."""
    if isinstance(x, list | tuple):
        return True
    if hasattr(type(x), "__array__") or isinstance(x, str | memoryview | Mapping | Set):
        return False
    return isinstance(x, Iterable) and find(x) is None


def as_array(op: str, x: Array) -> Array:
    """Return `x` itself if it has an adapter, and else make a NumPy array of it."""
    if find(x) is not None:
        return x
    if isinstance(x, np.ma.MaskedArray):
        raise TypeError(f"{op}: a masked array would lose its mask: pass x.filled() or x.data")
    try:
        return np.asarray(x)
    except ValueError as error:
        raise ValueError(f"{op}: cannot make an array of a {type(x).__name__}: {error}") from None


def of(x: Array) -> Adapter:
    """Return the adapter for an argument, in a way that `torch.compile` can follow."""
    return hooks.torch_ops().adapter_of(x) if is_compiling() else find(x) or NUMPY


def values_of(op: str, x: Array) -> Array:
    """Do as `as_array` does, for a call that is never redispatched."""
    x = as_array(op, x)
    return as_array(op, by_type[type(x)].values(x))


def check_array(op: str, shape: Shape, dtype: np.dtype) -> None:
    checks.dtype(op, "an array", dtypes.native(dtype), dtypes.ALL)
    checks.at_most(op, "the rank of an array", len(shape), MAX_RANK)


def read_spec(op: str, spec: Spec) -> ArrayInfo:
    """Translate a spec, and check that its array is one that kernels can take."""
    try:
        info = spec[0].info(spec)
    except TypeError as error:
        raise TypeError(f"{op}: {error}") from None
    check_array(op, info.shape, info.dtype)
    return info


def inspect(op: str, x: Array) -> tuple[Adapter, ArrayInfo, int]:
    """Return the adapter, the layout and the address of a result of `values_of`."""
    spec, address = by_type[type(x)].describe(x)
    return spec[0], read_spec(op, spec), address


def meta_of(op: str, x: Array) -> Meta:
    """Return the shape and the dtype of an array, which need have no memory."""
    x = as_array(op, x)
    meta = by_type[type(x)].meta(op, x)
    check_array(op, meta.shape, meta.dtype)
    return meta


def reshaped(x: Array, shape: Shape) -> Array:
    """Add axes of length 1 to an array, in a way that its library can differentiate."""
    return by_type[type(x := as_array("reshape", x))].with_shape(x, shape)


def shape_of(x: Array) -> Shape:
    """Return the shape of an argument whose values are never read, wherever it lives."""
    if (shape := getattr(x, "shape", None)) is not None:
        return tuple(shape)
    if isinstance(x, list | tuple) or find(x) is None:
        return np.shape(x)
    return inspect("shape", values_of("shape", x))[1].shape
