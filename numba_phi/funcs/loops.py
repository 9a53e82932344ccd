"""Launch a compilable body once for each index, or once for each thread of some blocks."""

from collections.abc import Callable

import numpy as np

from ..backends.simulator.target import SIMULATOR
from ..compiler.aliases import Ptr
from ..compiler.launch import Constant, Grid, Launch, Tree
from ..compiler.tracing import call
from ..core.context import DeviceContext

Body = Callable[..., None]


def _each_index(i: int, body: Body, *args: Tree) -> None:
    call(body, i, *args)


def _each_thread(i: int, thread: int, threads: int, shared: Ptr, body: Body, *args: Tree) -> None:
    call(body, i, thread, threads, shared, *args)


def for_range(
    dev_ctx: DeviceContext,
    body: Body,
    count: int,
    *args: Tree,
    cost: int = 1,
    name: str = "",
    registers: int | None = None,
) -> None:
    """Run `body(i, *args)` for each i below `count`, as PHI's ForRange does.

    Tensors arrive as pointers. `cost` is roughly the number of elements that one index handles,
    and `registers` the most that a GPU thread may use.
    """
    # Small blocks even out long bodies, but a GPU cannot start them as fast as short ones end.
    threads = 128 if cost > 1 else 256
    launch = Launch(
        name or body.__name__.strip("_"), _each_index, (Constant(body), *args), None, registers
    )
    dev_ctx.launch(launch, Grid(count, threads, 0, cost))


def for_blocks(
    dev_ctx: DeviceContext,
    body: Body,
    count: int,
    *args: Tree,
    shared: tuple[int, np.dtype],
    cost: int = 0,
) -> None:
    """Run `body(i, thread, threads, shared, *args)` for each thread of `count` blocks.

    `shared` is given as a length and a dtype. The body must work for any number of threads, by
    stepping in strides of `threads`: the simulator has three, and the CPU has one.
    """
    elements, dtype = shared
    # A block that takes more shared memory gets more threads, since fewer such blocks fit.
    size = elements * dtype.itemsize
    threads = 128 if size <= 20 << 10 else 256 if size <= 40 << 10 else 512
    threads = 3 if dev_ctx.target is SIMULATOR else threads
    launch = Launch(body.__name__.strip("_"), _each_thread, (Constant(body), *args), dtype)
    dev_ctx.launch(launch, Grid(count, threads, elements or 1, cost or elements))
