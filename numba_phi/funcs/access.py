"""Wide and batched memory accesses for the bodies of `for_range` and `for_blocks`."""

import functools
import operator
from typing import Any

from ..compiler.aliases import Int, Number, Ptr
from ..compiler.jit import jitable
from ..compiler.primitives import memory
from ..compiler.primitives.memory import barrier, start_copy
from ..compiler.tracing import (
    call,
    element_type,
    for_bodies,
    no_result,
    pair_type,
    quad_type,
    same_type,
    when,
)

STRIP = 4


@for_bodies(pair_type)
def load_pair(pointer: Ptr, index: int) -> tuple[Number, ...]:
    """Read elements `2 * index` and the next, in one access."""
    return memory.load_vector(pointer, 2 * index, 2)


@for_bodies(quad_type)
def load_quad(pointer: Ptr, offset: Int) -> Any:
    """Read four adjacent elements, which start on 16 bytes, in one access."""
    return memory.load_vector(pointer, offset, 4)


@for_bodies(no_result)
def store_vector(pointer: Ptr, offset: int, values: tuple[Number, ...]) -> None:
    """Write adjacent elements, which start on 16 bytes, in one access."""
    memory.store_vector(pointer, offset, values)


@for_bodies(same_type)
def add_vector(totals: tuple[Number, ...], pointer: Ptr, offset: int) -> tuple[Number, ...]:
    """Add adjacent elements, which start on 16 bytes, to as many totals."""
    terms = memory.load_vector(pointer, offset, len(totals))
    return tuple(call(operator.add, *pair) for pair in zip(totals, terms, strict=True))


@for_bodies(element_type)
def sum_strip(pointer: Ptr, offset: Int, count: Int) -> Number:
    """Add up `min(count, STRIP)` adjacent elements, without a loop."""
    zero = memory.zero_for(pointer)
    loads = [functools.partial(memory.load, pointer, offset + j) for j in range(STRIP)]
    terms = [when(count > j, load, zero) for j, load in enumerate(loads)]
    return functools.reduce(functools.partial(call, operator.add), terms)


@jitable
def copy_to_shared(
    shared: Ptr, source: Ptr, start: int, count: int, thread: int, threads: int
) -> None:
    """Fill shared memory with all threads of the block, and wait until that is done."""
    i = thread
    while i < count:
        start_copy(shared, i, source, start + i)
        i += threads
    barrier()
