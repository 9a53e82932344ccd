"""The CPU target: `njit(nogil=True)` loops over chunks of the index range."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.registry import cpu_target
from numba.np.numpy_support import from_dtype

from ...compiler import compat, disk_cache
from ...compiler.aliases import IRValue, NumbaType, Number
from ...compiler.body.calls import Emitted
from ...compiler.jit import Emitter, Typed
from ...compiler.kernel_cache import KernelCache, compiling, renamed
from ...compiler.launch import (
    Grid,
    Launch,
    Launcher,
    parameter_layout,
    parameter_type,
    traced_arguments,
)
from ...compiler.tracing import Value, tracing
from . import slices, thread_pool

# An entry point takes a range of indices, and the addresses of the packed arguments and of a
# block's shared memory. It is a `thread_pool.Work`.
_SIGNATURE = types.Optional(types.int64)(types.int64, types.int64, types.uintp, types.uintp)


def _entry_point(launch: Launch) -> Callable[..., int | None]:
    def emit(e: Emitter, values: Sequence[Typed]) -> IRValue:
        (start, stop, packed, shared), builder, context = (
            (x.value for x in values),
            e.builder,
            e.context,
        )
        args = traced_arguments(e, launch.args, _unpack(e, parameter_type(launch.args), packed))
        if launch.shared is not None:
            pointer = types.CPointer(from_dtype(launch.shared))
            memory = Value(pointer, builder.inttoptr(shared, context.get_value_type(pointer)))
            args = 0, 1, memory, *args
        with tracing(e):
            return slices.emit_loop(
                builder, start, stop, lambda i: launch.body(Value(types.int64, i), *args)
            )

    run: Any = Emitted(types.int64(*_SIGNATURE.args), emit)

    def entry(start: int, stop: int, packed: int, shared: int) -> int | None:
        reached = run(start, stop, packed, shared)
        return reached if reached < stop else None

    return entry


def _unpack(e: Emitter, parameters: NumbaType, address: IRValue) -> Typed:
    """Read back what a launcher packed."""
    packer = e.context.get_arg_packer([parameters])
    layout = ir.LiteralStructType(packer.argument_types)
    struct = e.builder.inttoptr(address, layout.as_pointer())
    places = [cgutils.gep_inbounds(e.builder, struct, 0, i) for i in range(len(layout))]
    fields = [e.builder.load(place, align=1) for place in places]
    return Typed(parameters, packer.from_arguments(e.builder, fields)[0])


def _require_jit() -> None:
    if numba.config.DISABLE_JIT:
        raise RuntimeError(
            "numba_phi has to compile for the CPU, and NUMBA_DISABLE_JIT forbids that: unset it. "
            "To step through a kernel in Python, set NUMBA_ENABLE_CUDASIM=1 instead"
        )


def _build(launch: Launch) -> Callable[..., int | None]:
    """Load a kernel or compile it. Numba's own cache would not see that a helper changed."""
    _require_jit()
    name = disk_cache.entry_name(launch, cpu_target.target_context.codegen().magic_tuple())
    if not (record := disk_cache.load(name)):
        entry = renamed(_entry_point(launch), name or launch.name)
        record, is_portable = compat.compile_cpu_kernel(entry, _SIGNATURE)
        disk_cache.store(name if is_portable else None, record)
    return compat.load_cpu_kernel(record)


class Cpu:
    name = "cpu"
    is_cuda = False
    shared_bytes = 1 << 20
    capability = None

    def __init__(self) -> None:
        self.cache = KernelCache(_build, frees=True)

    def prepare(self, launch: Launch) -> Launcher:
        kernel, pack = self.cache.get(launch), parameter_layout(launch.args).pack

        def run(values: Sequence[Number]) -> None:
            count, elements, cost, *arguments = values
            packed = np.frombuffer(pack(*arguments), "u1")

            def work(start: int, stop: int) -> int | None:
                shared = np.empty(elements, launch.shared) if elements else packed
                return kernel(start, stop, packed.ctypes.data, shared.ctypes.data)

            thread_pool.run_chunks(work, count, cost)

        return run

    def header(self, launch: Launch, grid: Grid, stream: int) -> Sequence[int]:
        return grid.size, grid.shared, grid.cost

    def typing(self) -> contextlib.AbstractContextManager[None]:
        _require_jit()
        return compiling()


CPU = Cpu()
