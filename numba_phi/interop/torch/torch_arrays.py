"""PyTorch tensors, on the CPU and on GPUs."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad

from ...backends.gpu import target as gpu
from ...core import dtypes
from ...core.adapters import (
    HOST,
    Adapter,
    Allocator,
    ArrayInfo,
    Place,
    Spec,
    ViewRule,
    Watcher,
    listed,
)
from ...core.backend import chosen
from ...core.dispatch import Redispatch, hooks, is_dtensor
from ...core.tensor import Array, Meta, Shape
from ...ops.definition import Args, Attrs, Result
from ...ops.op import Op
from ...ops.plans import Plan
from . import torch_private
from .torch_private import (
    is_strided,
    is_tracing,
    is_zero_tensor,
    may_be_watched,
    mode_is_tracing,
    outside_transforms,
)

TO_TORCH = {dtype: getattr(torch, dtype.name) for dtype in dtypes.ALL}
_FROM_TORCH = {theirs: ours for ours, theirs in TO_TORCH.items()}
TorchDtype: TypeAlias = "torch.dtype"

# A tensor with no memory has its offset for an address. Real memory seldom lies as low as this.
_LOW_ADDRESS = 1 << 40
# From this many tensors on, loops watch them faster than code that is written out for each.
_MANY = 256


def numpy_dtype(dtype: TorchDtype) -> np.dtype:
    if dtype not in _FROM_TORCH:
        raise TypeError(f"tensors of {dtype} are not supported")
    return _FROM_TORCH[dtype]


def _record(op: Op, args: Args, out: Array) -> Result:
    return hooks.torch_ops().record(op, args, out)  # which loads PyTorch's compiler


def _differentiate(op: Op, args: Args, out: Array) -> Result:
    return hooks.interop("torch.torch_ops").differentiate(op, args, out)


def _resolve(op: Op, args: Args, out: Array) -> Result:
    return hooks.interop("torch.torch_operands").resolved(op, args, out)


def _move(op: Op, args: Args, out: Array) -> Result:
    return op(*hooks.interop("torch.torch_operands").on_one_device(op, args, out), out=out)


def _check_storage(x: Tensor) -> None:
    if is_zero_tensor(x) or torch_private.is_functional(x):
        raise Redispatch(_record)  # PyTorch's dispatcher gives these their memory
    if is_tracing():
        return
    last = x.storage_offset() + sum((n - 1) * s for n, s in zip(x.shape, x.stride(), strict=True))
    if x.numel() and x.untyped_storage().nbytes() < (last + 1) * x.element_size():
        raise ValueError(f"the storage of a tensor of shape {list(x.shape)} has been freed")


def has_tangent(x: Tensor) -> bool:
    """Look at a tensor in forward mode. One from inference mode has none, and must not be asked."""
    return not x.is_inference() and forward_ad.unpack_dual(x).tangent is not None


def _may_have_tangent(x: Tensor) -> bool:
    return torch_private.dual_level() >= 0 and (torch_private.is_batched(x) or has_tangent(x))


# A layout's test ends the process if a tensor has no strides, so nested ones and those with no
# address are turned away before it.
_WATCHER = """
def make(tests, classes, low_bits, grad_mode, backend):
    {tests}, {classes}, {bits} = tests, classes, low_bits
    def addresses_if_alike(arrays):
        if len(arrays) != {count} or {may_be_watched} or is_tracing():
            return None
        {names} = arrays
        try:{each}
        except RuntimeError:
            return None
        if {are_alike} and is_grad_enabled() is grad_mode and chosen.get() is backend:{stored}
            return {addresses}
    return addresses_if_alike
"""
_EACH = """
            if type(x{k}) is not class{k} or x{k}.is_nested: return None
            if (at{k} := x{k}.data_ptr()) & 15 != bits{k}: return None"""
_STORED = """
            if at{k} < _LOW_ADDRESS: _check_storage(x{k})"""


@functools.lru_cache(maxsize=256)
def _watchers(count: int, are_distinct: bool) -> Callable[..., Watcher]:
    """Write out the watchers of so many tensors. One test takes them all, unless one repeats."""

    def numbered(name: str, count: int = count) -> str:
        return listed(f"{name}{k}" for k in range(count))

    groups = ["*arrays"] if are_distinct else [f"x{k}" for k in range(count)]
    scope = globals() | torch_private.WATCHED_NAMES
    source = _WATCHER.format(
        count=count,
        may_be_watched=torch_private.MAY_BE_WATCHED,
        tests=numbered("test", len(groups)),
        classes=numbered("class"),
        bits=numbered("bits"),
        names=numbered("x"),
        addresses=numbered("at"),
        are_alike=" and ".join(f"test{k}({group})" for k, group in enumerate(groups)),
        each="".join(_EACH.format(k=k) for k in range(count)),
        stored="".join(_STORED.format(k=k) for k in range(count)),
    )
    exec(compile(source, "<a watcher>", "exec"), scope)
    return scope["make"]


def _watcher_of_many(first: Sequence[Tensor]) -> Watcher:
    """Make the tests of `_WATCHER` in loops, for distinct tensors."""
    test, classes = torch_private.test_of_layouts(first), list(map(type, first))
    bits, is_nested = [x.data_ptr() & 15 for x in first], operator.attrgetter("is_nested")
    grad_mode, backend = is_grad_enabled(), chosen.get()

    def addresses_if_alike(arrays: Sequence[Tensor]) -> Sequence[int] | None:
        if may_be_watched() or is_tracing() or list(map(type, arrays)) != classes:
            return None
        try:
            addresses = [x.data_ptr() for x in arrays]
        except RuntimeError:
            return None
        if any(map(is_nested, arrays)) or [at & 15 for at in addresses] != bits:
            return None
        if not (test(*arrays) and is_grad_enabled() is grad_mode and chosen.get() is backend):
            return None
        if min(addresses) < _LOW_ADDRESS:
            for x, at in zip(arrays, addresses, strict=True):
                if at < _LOW_ADDRESS:
                    _check_storage(x)
        return addresses

    return addresses_if_alike


class TorchAdapter(Adapter):
    def describe(self, x: Tensor) -> tuple[Spec, int]:
        if may_be_watched() and (mode_is_tracing() or _may_have_tangent(x)):
            raise Redispatch(_record)
        try:
            address, shape = x.data_ptr(), x.shape
        except RuntimeError:
            _check_layout(x)
            raise Redispatch(_record) from None  # as under `torch.vmap`
        if not shape and is_tracing():
            raise Redispatch(_record)
        if address < _LOW_ADDRESS:
            _check_storage(x)
        dtype, device = (
            x.dtype,
            x.get_device() if x.is_cuda else (x.is_cpu or x.device, chosen.get()),
        )
        if x.is_neg() or (dtype.is_complex and x.is_conj()):
            raise Redispatch(_resolve)
        adapter = _TRACKING if x.requires_grad and is_grad_enabled() else self
        return (adapter, shape, x.stride(), dtype, device, address & 15), address

    def watcher(self, arrays: Sequence[Tensor]) -> Watcher | None:
        if may_be_watched() or is_tracing():
            return None
        are_distinct = len(set(map(id, arrays))) == len(arrays)
        if are_distinct and len(arrays) >= _MANY:
            return _watcher_of_many(arrays)
        groups = [arrays] if are_distinct else [[x] for x in arrays]
        tests, bits = (
            map(torch_private.test_of_layouts, groups),
            [x.data_ptr() & 15 for x in arrays],
        )
        make = _watchers(len(arrays), are_distinct)
        return make(tests, map(type, arrays), bits, is_grad_enabled(), chosen.get())

    def info(self, spec: Spec) -> ArrayInfo:
        _, shape, strides, their_dtype, device, address_mod_16 = spec
        if is_tracing():  # `torch.jit.trace` makes tensors of the sizes, so no plan is ever found
            raise Redispatch(_record)
        dtype = numpy_dtype(their_dtype)
        layout = tuple(shape), tuple([stride * dtype.itemsize for stride in strides]), dtype
        if isinstance(device, int):
            return ArrayInfo(*layout, device, address_mod_16)
        if device[0] is not True:
            raise TypeError(
                f"a tensor must be on the CPU or a CUDA device, not on {device[0].type}"
            )
        return ArrayInfo(*layout, HOST, address_mod_16, backend=device[1])

    def allocator(self, device: Place, shape: Shape, strides: Shape, dtype: np.dtype) -> Allocator:
        empty, their_dtype = _empty_on(device), TO_TORCH[dtype]

        def allocate(beside: Tensor) -> tuple[Tensor, int]:
            try:
                tensor = empty(shape, strides, their_dtype)
            except torch.OutOfMemoryError:  # which only a GPU raises
                gpu.gpu(device).device.pool.release_idle_memory()
                tensor = empty(shape, strides, their_dtype)
            return tensor, tensor.data_ptr()

        return allocate

    def stream(self, device: Place) -> Callable[[Tensor], int]:
        if isinstance(device, str):
            return super().stream(device)
        current = torch_private.stream_getter()
        return lambda x: current(device)

    def view(self, op: str, x: Tensor, rule: ViewRule) -> Tensor | None:
        _check_layout(x)
        layout = rule(tuple(x.shape), x.stride())
        return layout and x.view(layout[0])

    def split(self, joined: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
        if max(map(len, shapes)) == min(map(len, shapes)) == 2:
            return list(joined.split_with_sizes([shape[0] for shape in shapes]))
        rows = [math.prod(shape[:-1]) for shape in shapes]
        pairs = zip(joined.split_with_sizes(rows), shapes, strict=True)
        return [part if len(shape) == 2 else part.view(shape) for part, shape in pairs]

    def meta(self, op: str, x: Tensor) -> Meta:
        return Meta(tuple(x.shape), numpy_dtype(x.dtype))

    def with_shape(self, x: Tensor, shape: Shape) -> Tensor:
        return x.reshape(shape)

    def values(self, x: Tensor) -> Tensor:
        with outside_transforms():  # which would wrap even a constant
            x = x.detach().resolve_conj().resolve_neg()
            return x.clone() if is_zero_tensor(x) else x

    def host_view(self, x: Tensor) -> np.ndarray:
        with outside_transforms():
            if x.dtype == torch.bfloat16:
                return x.detach().view(torch.int16).numpy().view(dtypes.BFLOAT16)
            return x.detach().numpy()

    def check_devices(self, inputs: Sequence[Spec], outs: Sequence[Spec]) -> None:
        """A 0-d input on the host may go beside tensors on a GPU."""
        has_gpu = any(x[0] is self and type(x[4]) is int for x in (*inputs, *outs))
        of_scalars = [x[4] for x in inputs if x[0] is self and not x[1]]
        if has_gpu and any(type(x) is tuple and x[0] is True for x in of_scalars):
            raise Redispatch(_move)

    def mark_written(self, *arrays: Tensor) -> None:
        torch_private.increment_versions(arrays)  # which passes over inference tensors


class _TrackingAdapter(Adapter):
    """Stands in the spec of a tensor that requires grad."""

    is_tracking = True

    def info(self, spec: Spec) -> ArrayInfo:
        raise Redispatch(_record if is_tracing() else _differentiate)

    def tracked(self, op: Op, attrs: Attrs, specs: Sequence[Spec], plan_for: Any) -> Plan:
        is_plain = op.vjp and not (op.unread or op.stops_gradient)
        if not (is_plain and all(spec[0] in (self, ADAPTER) for spec in specs)):
            self.info(specs[0])
        plan = plan_for([(ADAPTER, *spec[1:]) for spec in specs])
        shapes = [spec[1] for spec in specs]
        hooks.torch_ops()  # which defines the operators that an exported program names
        return hooks.interop("torch.torch_autograd").tracking(op, attrs, shapes, plan, _record)


class _SubclassAdapter(TorchAdapter):
    """For a class that intercepts PyTorch's operators, as its compiler's do, and must see ours."""

    def describe(self, x: Tensor) -> tuple[Spec, int]:
        raise Redispatch(_record)

    def values(self, x: Tensor) -> Tensor:
        raise TypeError(f"the values of a {type(x).__name__} cannot be read")

    def view(self, op: str, x: Tensor, rule: ViewRule) -> Tensor | None:
        """A `DTensor` has a view only if each of its shards stays in one piece."""
        if not is_dtensor(x):
            return super().view(op, x, rule)
        try:
            found: Any = super().view(op, x, rule)
        except RuntimeError:
            return None
        return None if found is None or any(map(is_strided, found.placements)) else found


def _check_layout(x: Tensor) -> None:
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(f"numba_phi needs strided tensors that are not nested, got {x.layout}")


def _empty_on(device: Place) -> Callable[[Shape, Shape, TorchDtype], Tensor]:
    """Return what allocates a plain tensor, past the dispatcher and whatever modes it is in."""
    if device == HOST or gpu.gpu(device).device.is_alone:
        return torch_private.empty_on_host if device == HOST else torch_private.empty_on_gpu
    current = torch_private.device_getter()

    def empty(shape: Shape, strides: Shape, dtype: TorchDtype) -> Tensor:
        if current() == device:
            return torch_private.empty_on_gpu(shape, strides, dtype)
        with torch.cuda.device(device):
            return torch_private.empty_on_gpu(shape, strides, dtype)

    return empty


ADAPTER, _TRACKING, _SUBCLASS = TorchAdapter(), _TrackingAdapter(), _SubclassAdapter()


def adapter_for(cls: type[Tensor]) -> Adapter:
    return ADAPTER if cls.__torch_dispatch__ is Tensor.__torch_dispatch__ else _SUBCLASS
