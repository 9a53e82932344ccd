"""One run of an operator: make tensors of its arrays, run its kernel, and hand back the results.

An array that kernels cannot use where it lies is *staged*: it is copied to scratch memory, and
copied back if it is written.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from ..backends.gpu import target as gpu
from ..backends.gpu.device import Device
from ..backends.simulator.target import SIMULATOR
from ..compiler.binding import array_at
from ..compiler.launch import Target
from ..core import checks
from ..core.adapters import HOST, SIMULATED_DEVICE, Adapter, Allocator, ArrayInfo, Place
from ..core.backend import host_target, using
from ..core.context import DeviceContext
from ..core.dtypes import UINT8, native
from ..core.symbols import Tape, Term, unguarded
from ..core.tensor import (
    Array,
    DenseTensor,
    HostArray,
    Meta,
    ReadOnly,
    Shape,
    contiguous_strides,
    reach,
)
from ..funcs.copy import convert, copy
from .definition import Attrs, Definition, Parameter


class Aliasing(NamedTuple):
    """How the arrays of a call lie in memory, where the call writes to some of them."""

    outs: int  # the last so many arrays are `out`
    pairs: tuple[tuple[int, int], ...]  # the positions j < k of arrays whose spans of bytes meet
    distances: tuple[int, ...]  # for each pair, the address of k less that of j


class CallArray(NamedTuple):
    """An array of a call, without its address."""

    adapter: Adapter
    info: ArrayInfo
    meta: Meta  # with no strides if the elements are misaligned or byte-swapped
    span: tuple[int, int]  # the bytes that it covers, from its address
    is_addressable: bool
    tensor: Callable[[int], DenseTensor]  # views it at an address

    @classmethod
    def of(cls, adapter: Adapter, info: ArrayInfo) -> "CallArray":
        shape, size = info.shape, info.dtype.itemsize
        strides = [stride if n > 1 else 0 for n, stride in zip(shape, info.strides, strict=True)]
        low, high = (0, -size) if 0 in shape else reach(shape, strides)
        is_aligned = not (info.address_mod_16 % min(size, 8) or any(s % size for s in strides))
        is_addressable = is_aligned and info.dtype.isnative
        steps = tuple(stride // size for stride in strides) if is_addressable else ()
        meta = (Meta if info.writable else ReadOnly)(shape, native(info.dtype), steps)
        dtype, bounds, mod_16 = meta.dtype, (low // size, high // size + 1), info.address_mod_16

        def tensor(address: int) -> DenseTensor:
            return DenseTensor(shape, dtype, steps, address, bounds, None, mod_16, 0, info.writable)

        return cls(adapter, info, meta, (low, high + size), is_addressable, tensor)

    def bytes(self, address: int) -> DenseTensor:
        """View it with two more axes: an element's parts, and a part's bytes in native order."""
        info, parts = self.info, 2 if self.info.dtype.kind == "c" else 1
        size = info.dtype.itemsize // parts
        shape, strides = (*info.shape, parts, size), (*info.strides, size, 1)
        tensor = DenseTensor(shape, UINT8, strides, address, self.span, None, info.address_mod_16)
        return tensor if info.dtype.isnative else tensor.flipped([tensor.ndim - 1])

    def overlaps_itself(self) -> bool:
        """Tell whether two of its elements might share memory."""
        shape, span = self.info.shape, self.info.dtype.itemsize
        for stride, length in sorted(zip(map(abs, self.info.strides), shape, strict=True)):
            if length > 1 and stride < span and 0 not in shape:
                return True
            span += (length - 1) * stride
        return False


def target_of(info: ArrayInfo) -> Target:
    if info.device == HOST:
        return host_target(info.backend)
    return SIMULATOR if info.device == SIMULATED_DEVICE else gpu.gpu(info.device)


class Execution:
    """With a tape, `arrays`, `addresses` and the operands' sizes are symbols."""

    def __init__(
        self,
        op: Definition,
        operands: Sequence[CallArray],
        aliasing: Aliasing | None,
        arrays: Term,
        addresses: Term,
        tape: Tape | None,
    ) -> None:
        self.op, self.operands, self.tape = op, operands, tape
        self.arrays, self.addresses = arrays, addresses
        outs, pairs, distances = aliasing or (0, (), ())
        self.inputs = len(operands) - outs
        self.distances = dict(zip(pairs, distances, strict=True))
        self.adapter, self.device = operands[0].adapter, operands[0].info.device
        self.staged: list[tuple[DenseTensor, CallArray, int]] = []  # to be copied back

    def run(self, attrs: Attrs, scalars: Term) -> Term:
        """Run the operator, and return its results."""
        op, operands = self.op, self.operands
        on_host = self._left_on_host(attrs, scalars)
        metas = op.placed(attrs, [operand.meta for operand in operands], scalars)
        target = self._target(metas)
        with using(target):
            results = op.infer_meta(op.name, *metas)
            written = op.writes(*metas) if op.writes else ()
        self._start(target)
        others = self._wait_for_other_streams(on_host)
        tensors = self._inputs(on_host, written)
        is_many = isinstance(results, tuple | list)
        outputs, arrays = self._outputs(results if is_many else [results] if results else [])
        out = [type(results)(outputs)] if is_many else outputs
        op.kernel(self.dev_ctx, *op.placed(attrs, tensors, scalars), *out)
        for staged in self.staged:
            self._copy_back(*staged)
        for k in *written, *range(self.inputs, len(operands)):
            self.dev_ctx.call(operands[k].adapter.mark_written, self.arrays[k])
        if others is not None:
            self.dev_ctx.call(_signal, self.dev_ctx.gpu, self.dev_ctx.stream, others)
        return type(results)(arrays) if is_many else arrays[0] if arrays else None

    # ---- Devices and streams ----

    def _left_on_host(self, attrs: Attrs, scalars: Term) -> set[int]:
        """Check that the arrays share a device, but for those that may be on the host and are."""
        allowed: set[int] = set()

        def note(parameter: Parameter, k: int) -> None:
            if parameter.name in self.op.on_host and self.operands[k].info.device == HOST:
                allowed.add(k)

        if self.op.on_host:
            self.op.map_arrays(note, self.op.placed(attrs, range(self.inputs), scalars))
        for k, operand in enumerate(self.operands):
            if operand.info.device != self.device and k not in allowed:
                names = " and ".join(map(name_of, (self.device, operand.info.device)))
                raise ValueError(f"{self.op.name}: the arrays must be on one device, got {names}")
        return allowed

    def _target(self, args: Sequence[Any]) -> Target:
        op, info = self.op, self.operands[0].info
        target = op.target(*args) if op.target else target_of(info)
        if self.device != HOST and (own := target_of(info)) is not target:
            raise ValueError(
                f"{op.name}: the arrays must be on the host or on {target.name}, got {own.name}"
            )
        return target

    def _start(self, target: Target) -> None:
        dev_ctx = self.dev_ctx = DeviceContext(target, 0, self.op.name, self.tape)
        dev_ctx.stream = dev_ctx.call(self.adapter.stream(self.device), self.arrays[0])
        self.is_remote = self.device == HOST and dev_ctx.gpu is not None
        if dev_ctx.gpu and self.is_remote:
            dev_ctx.stream, dev_ctx.has_host_arrays = dev_ctx.gpu.own_stream, True
        if self.tape and not self.is_remote:  # scratch memory comes from the library's own pool
            dev_ctx.allocate = self._scratch  # type: ignore[method-assign]
            dev_ctx.allocator = self._allocator  # type: ignore[method-assign]

    def _allocator(self) -> Term:
        dev_ctx = self.dev_ctx
        args = self.adapter, self.device, self.arrays[0], dev_ctx.gpu, dev_ctx.stream
        return dev_ctx.call(functools.partial, _allocate_beside, *args)

    def _scratch(self, size: int) -> Term:
        memory = self._allocate((size,), (1,), UINT8)
        if not self.adapter.pool_knows_graphs:
            self.dev_ctx.keep_for_graph(memory[0])
        return memory

    def _wait_for_other_streams(self, on_host: set[int]) -> Term:
        """Order the call after the other arrays' streams, and return those if there may be any."""
        if isinstance(self.device, str):
            return None
        shared = self.adapter if self.adapter.shares_streams else None
        places: dict[Adapter, list[int]] = {}
        for k, operand in enumerate(self.operands):
            if k and operand.adapter is not shared and k not in on_host:
                places.setdefault(operand.adapter, []).append(k)
        getters = tuple((each.stream(self.device), tuple(ks)) for each, ks in places.items())
        args = self.dev_ctx.gpu, self.dev_ctx.stream, getters, self.arrays
        return self.dev_ctx.call(_wait, *args) if getters else None

    # ---- Inputs ----

    def _inputs(self, on_host: set[int], written: Sequence[int]) -> list[Meta]:
        inputs = self.operands[: self.inputs]
        is_plain = not (self.is_remote or on_host or written or self.tape)
        if is_plain and all([each.is_addressable for each in inputs]):
            return [x.tensor(at) for x, at in zip(inputs, self.addresses, strict=False)]
        tensors: list[Any] = [None] * self.inputs
        for k in written:
            if not self.operands[k].info.writable:
                raise TypeError(
                    f"{self.op.name}: the kernel writes to array {k} of its arguments, so that "
                    "must be a writable array, and not a read-only one or a list"
                )
            if tensors[k] is None and len(group := self._sharing_memory(k)) > 1:
                self._stage_together(group, tensors, written)
        for k, operand in enumerate(inputs):
            if k in on_host:
                values = self.dev_ctx.call(operand.adapter.host_view, self.arrays[k])
                tensors[k] = HostArray(operand.meta.shape, operand.meta.dtype, (), values)
            elif self._is_direct(operand):
                tensors[k] = tensors[k] or operand.tensor(self.addresses[k])
            elif tensors[k] is None:
                if k in written and operand.overlaps_itself():
                    self._stage_together({k: 0}, tensors, written)
                    continue
                tensors[k] = self._staged(operand, self.addresses[k])
                if k in written:
                    self.staged.append((tensors[k], operand, self.addresses[k]))
        return tensors

    def _is_direct(self, operand: CallArray) -> bool:
        return operand.is_addressable and not self.is_remote

    def _staged(self, operand: CallArray, address: int) -> DenseTensor:
        dev_ctx, info = self.dev_ctx, operand.info
        if self._is_direct(operand):
            tensor = operand.tensor(address)
        else:
            tensor = dev_ctx.empty(info.shape, operand.meta.dtype)
            if info.device == HOST:
                dev_ctx.upload(dev_ctx.call(array_at, address, *info[:3]), tensor)
            else:
                copy(dev_ctx, operand.bytes(address), self._bytes(tensor))
        return replace(tensor, writable=info.writable)

    def _bytes(self, scratch: DenseTensor) -> DenseTensor:
        strides = contiguous_strides(scratch.shape, scratch.dtype.itemsize)
        info = ArrayInfo(scratch.shape, strides, scratch.dtype, self.device, 0)
        return CallArray.of(self.adapter, info).bytes(scratch.address)

    def _copy_back(self, tensor: DenseTensor, operand: CallArray, address: int) -> None:
        dev_ctx, info = self.dev_ctx, operand.info
        if self._is_direct(operand):
            copy(dev_ctx, tensor, operand.tensor(address))
            return
        if tensor.offset or not tensor.is_contiguous():
            tensor = convert(dev_ctx, tensor, dev_ctx.empty(info.shape, operand.meta.dtype))
        if info.device == HOST:
            dev_ctx.download(tensor, dev_ctx.call(array_at, address, *info[:3]))
        else:
            copy(dev_ctx, self._bytes(tensor), operand.bytes(address))

    # ---- Inputs that share memory with one that is written ----

    def _sharing_memory(self, first: int) -> dict[int, int]:
        """Return the distance from an array to all that share its memory, if some are staged."""
        group = {first: 0}
        if all(map(self._is_direct, self.operands)):
            return group
        for _ in range(self.inputs):
            for (j, k), distance in self.distances.items():
                one, other = self.operands[j].info[:3], self.operands[k].info[:3]
                if (j in group) != (k in group) and share_memory(one, other, distance):
                    group |= {k: group[j] + distance} if j in group else {j: group[k] - distance}
        return {first: 0} if all(self._is_direct(self.operands[k]) for k in group) else group

    def _stage_together(
        self, group: dict[int, int], tensors: list[Any], written: Sequence[int]
    ) -> None:
        """Stage the span of memory under some arrays once, and make them views of that copy."""
        first, operands = next(iter(group)), self.operands
        info, size = operands[first].info, operands[first].info.dtype.itemsize
        for k, distance in group.items():
            own = operands[k].info
            if own.dtype != info.dtype or any(n % size for n in (distance, *own.strides)):
                raise TypeError(
                    f"{self.op.name}: these arrays have to be copied for the kernel, and it writes "
                    "to memory that they share, so they must have one dtype and line up"
                )
        low = min(distance + operands[k].span[0] for k, distance in group.items())
        high = max(distance + operands[k].span[1] for k, distance in group.items())
        mod_16 = (info.address_mod_16 + low) % 16
        span = ArrayInfo(((high - low) // size,), (size,), info.dtype, info.device, mod_16)
        whole = self._staged(CallArray.of(self.adapter, span), self.addresses[first] + low)
        for k, distance in group.items():
            own = operands[k].info
            view = whole.view(own.shape, [n // size for n in own.strides], (distance - low) // size)
            tensors[k] = replace(view, writable=own.writable)
            if k in written:
                self.staged.append((tensors[k], operands[k], self.addresses[k]))

    # ---- Outputs ----

    def _allocate(self, shape: Shape, strides: Shape, dtype: np.dtype) -> Term:
        allocator = unguarded(self.adapter.allocator) if self.tape else self.adapter.allocator
        return self.dev_ctx.call(allocator(self.device, shape, strides, dtype), self.arrays[0])

    def _outputs(self, metas: Sequence[Meta]) -> tuple[list[DenseTensor], list[Array]]:
        """Return the tensors for the kernel to fill, and the arrays that the call returns."""
        op, given = self.op.name, len(self.operands) - self.inputs
        if given not in (0, len(metas)):
            raise ValueError(f"{op}: returns {len(metas)} values, but out has {given}")
        tensors, arrays = [], []
        for k, meta in enumerate(metas, self.inputs):
            if given:
                operand, array, address = self.operands[k], self.arrays[k], self.addresses[k]
                is_direct = self._check_out(k, meta) and self._is_direct(operand)
                tensor = operand.tensor(address) if is_direct else None
            else:
                shape, dtype, size = meta.shape, meta.dtype, meta.dtype.itemsize
                strides = contiguous_strides(shape) if self.is_remote else meta.dense_strides()
                memory = self._allocate(shape, strides, dtype)
                array, address = memory[0], memory[1]
                tensor = DenseTensor(shape, dtype, strides, address, (0, meta.size))
                if self.is_remote:
                    info = ArrayInfo(shape, contiguous_strides(shape, size), dtype, HOST, 0)
                    operand, tensor = CallArray.of(self.adapter, info), None
            if tensor is None:
                tensor = self.dev_ctx.empty(meta.shape, meta.dtype)
                self.staged.append((tensor, operand, address))
            tensors.append(tensor)
            arrays.append(array)
        return tensors, arrays

    def _check_out(self, k: int, meta: Meta) -> bool:
        """Check an `out`, and tell whether a kernel may write to it while it needs the inputs."""
        op, out = self.op.name, self.operands[k]
        check_out(op, out, meta)
        others = {j: distance for (j, last), distance in self.distances.items() if last == k}
        if any(j >= self.inputs and distance == 0 for j, distance in others.items()):
            raise ValueError(f"{op}: the arrays in out must differ, got the same one twice")
        return all(
            (self.op.in_place and distance == 0 and self.operands[j].info[:3] == out.info[:3])
            or not share_memory(self.operands[j].info[:3], out.info[:3], distance)
            for j, distance in others.items()
        )


def check_out(op: str, out: CallArray, result: Meta) -> None:
    if not out.info.writable:
        raise ValueError(f"{op}: out must be writable, got a read-only array")
    if out.overlaps_itself():
        raise ValueError(f"{op}: out must not overlap itself, got strides {out.info.strides}")
    checks.shape(op, "out", out.meta.shape, result.shape)
    checks.dtype(op, "out", out.meta.dtype, [result.dtype])


def name_of(device: Place) -> str:
    return device if isinstance(device, str) else f"cuda:{device}"


@unguarded
def share_memory(first: tuple[Any, ...], second: tuple[Any, ...], distance: int) -> bool:
    """Tell whether two layouts so many bytes apart have a byte in common. No memory is read."""

    def placed(address: int, shape: Shape, strides: Shape, dtype: np.dtype) -> np.ndarray:
        layout = {"shape": shape, "strides": strides, "typestr": f"|V{dtype.itemsize}"}
        interface = {**layout, "data": (address, True), "version": 3}
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    steps: Any = 10**5  # after which they count as sharing
    try:
        return np.shares_memory(placed(2**62, *first), placed(2**62 + distance, *second), steps)
    except np.exceptions.TooHardError:
        return True


@functools.lru_cache(maxsize=256)
def _allocator_of_bytes(adapter: Adapter, place: Place, size: int) -> Allocator:
    return adapter.allocator(place, (size,), (1,), UINT8)


def _allocate_beside(
    adapter: Adapter, place: Place, beside: Array, device: Device | None, stream: int, size: int
) -> tuple[Array, int]:
    memory = _allocator_of_bytes(adapter, place, size)(beside)
    if device and not adapter.pool_knows_graphs:
        device.keep_for_graph(stream, memory[0])
    return memory


def _wait(device: Device, own: int, getters: Sequence[Any], arrays: Term) -> set[int]:
    others = {stream_of(arrays[k]) for stream_of, places in getters for k in places} - {own}
    for other in others:
        device.order(other, own)
    return others


def _signal(device: Device, own: int, others: set[int]) -> None:
    for other in others:
        device.order(own, other)
