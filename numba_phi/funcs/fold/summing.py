"""`sum_to`: sum each value of a function down to the shape of its output, in few launches."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from ...compiler.launch import Tree
from ...core.context import DeviceContext
from ...core.dtypes import compute_dtype
from ...core.tensor import DenseTensor, Shape
from ..mapping import map_elements
from ..vectors import Body
from .folding import FoldSource
from .monoids import Accumulator
from .reduce import reduce_elements

# Yields a function that gives the values of these outputs, and its inputs.
Prepare = Callable[[Sequence[int]], AbstractContextManager[tuple[Body, Sequence[Tree]]]]


def sum_to(
    dev_ctx: DeviceContext, prepare: Prepare, shape: Shape, outputs: list[DenseTensor], name: str
) -> None:
    """Fill outputs that broadcast to a shape, with one launch for each set of axes to sum over.

    Those that have the whole shape are written in passing, so the inputs are not read for them.
    """
    groups: dict[tuple[int, ...], list[int]] = {}
    for k, x in enumerate(outputs):
        while x.ndim < len(shape):
            outputs[k] = x = x.expanded(0)
        groups.setdefault(tuple(a for a, n in enumerate(shape) if x.shape[a] != n), []).append(k)
    whole = groups.pop((), [])
    if not groups:
        with prepare(whole) as (function, inputs):
            map_elements(dev_ctx, function, inputs, outputs, name=name)
    for axes, summed in groups.items():
        sums, count = [outputs[k] for k in summed], math.prod(shape[axis] for axis in axes)
        states = tuple(compute_dtype(x.dtype) for x in sums)
        with prepare([*whole, *summed]) as (function, inputs):
            source = FoldSource(function, inputs, shape, stores=[outputs[k] for k in whole])
            accumulator = Accumulator.named("sum", states, states)
            reduce_elements(dev_ctx, source, axes, accumulator, sums, count, name)
        whole = []
