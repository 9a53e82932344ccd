"""Launch a compilable body once for each index, or once for each thread of some blocks."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..backends.launch import Block, Constant, Launch
from ..backends.tracing import call
from ..core.context import DeviceContext
from ..core.tensor import DenseTensor
from . import variants


def _each_index(i: int, body: Callable[..., Any], *args: Any) -> None:
    call(body, i, *args)


def _each_thread(i: int, thread: int, threads: int, shared: Any, body: Any, *args: Any) -> None:
    call(body, i, thread, threads, shared, *args)


def _arguments(body: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Any, ...]:
    return Constant(body), *(arg.array() if isinstance(arg, DenseTensor) else arg for arg in args)


def for_range(
    dev_ctx: DeviceContext,
    body: Callable[..., Any],
    count: int,
    *args: Any,
    cost: int = 1,
    name: str | None = None,
) -> None:
    """`body(i, *args)` for each i below `count`. Tensors arrive as arrays.

    `cost` is roughly the number of elements that one index handles.
    """
    name, args = name or body.__name__.strip("_"), _arguments(body, args)
    dev_ctx.launch(Launch(name, _each_index, count, args, None, variants.range_threads(cost), cost))


def for_blocks(
    dev_ctx: DeviceContext,
    body: Callable[..., Any],
    count: int,
    *args: Any,
    shared: tuple[int, np.dtype],
    cost: int = 1,
) -> None:
    """`body(i, thread, threads, shared, *args)` for each thread of `count` blocks.

    `shared` is given as a length and a dtype. The body must work for any number of threads, by
    stepping in strides of `threads`: the simulator has three, and the CPU has one.
    """
    elements, dtype = shared
    block = Block(variants.block_threads(elements * dtype.itemsize), dtype, max(elements, 1))
    name = body.__name__.strip("_")
    dev_ctx.launch(Launch(name, _each_thread, count, _arguments(body, args), block, cost=cost))
