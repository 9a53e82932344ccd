"""Copy and fill, for any strides and any dtype, bit for bit."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..compiler.launch import Constant
from ..core.context import DeviceContext
from ..core.dtypes import bits_dtype, compute_dtype
from ..core.tensor import DenseTensor
from .indexing import ceil_div, merge_axes
from .mapping import map_elements
from .operands import MAX_OPERANDS, Masked


def _divides(unit: int, numbers: Sequence[int]) -> bool:
    return all(number % unit == 0 for number in numbers)


def _widened(pair: list[DenseTensor]) -> list[DenseTensor]:
    """View several narrow elements as one word, where both sides have rows of them."""
    shape, itemsize = pair[0].shape, pair[0].dtype.itemsize
    order = sorted(range(len(shape))[::-1], key=lambda axis: abs(pair[1].strides[axis]))
    lengths, merged = merge_axes(shape, [x.strides for x in pair], order)
    if any(strides[0] != 1 for strides in merged):
        return pair
    counts = [lengths[0], *(x.offset for x in pair), *(s for each in merged for s in each[1:])]
    addresses = [x.address_mod_16 for x in pair]
    for word in (8, 4, 2):
        group = word // itemsize
        if group > 1 and _divides(group, counts) and _divides(word, addresses):
            return [
                replace(
                    x,
                    shape=(*lengths[:0:-1], lengths[0] // group),
                    strides=(*(stride // group for stride in strides[:0:-1]), 1),
                    offset=x.offset // group,
                    bounds=(ceil_div(x.bounds[0], group), x.bounds[1] // group),
                    dtype=bits_dtype(word),
                )
                for x, strides in zip(pair, merged, strict=True)
            ]
    return pair


def copy(dev_ctx: DeviceContext, source: DenseTensor | Masked, target: DenseTensor) -> DenseTensor:
    """Copy between tensors of one shape and element size, and return `target`."""
    if isinstance(source, Masked):
        copy_many(dev_ctx, [source], [target])
    else:
        words_in, words_out = _widened([source.as_bits(), target.as_bits()])
        map_elements(dev_ctx, None, [words_in], [words_out])
    return target


def copy_many(
    dev_ctx: DeviceContext,
    sources: Sequence[DenseTensor | Masked],
    targets: Sequence[DenseTensor],
) -> None:
    """Copy each source to its target, or one source to all of them. All share a shape."""
    for first in range(0, len(targets), MAX_OPERANDS):
        group = slice(first, first + MAX_OPERANDS)
        inputs = [source.as_bits() for source in (sources[group] if sources[1:] else sources)]
        map_elements(dev_ctx, None, inputs, [target.as_bits() for target in targets[group]])


def convert(dev_ctx: DeviceContext, source: DenseTensor, target: DenseTensor) -> DenseTensor:
    """Copy values into another dtype, and return `target`."""
    map_elements(dev_ctx, None, [source], [target])
    return target


def _plain(dev_ctx: DeviceContext, x: DenseTensor) -> DenseTensor:
    wide = compute_dtype(x.dtype)
    is_plain = x.is_contiguous() and x.dtype == wide and not x.offset
    return x if is_plain else dev_ctx.empty(x.shape, wide)


def plain_input(dev_ctx: DeviceContext, x: DenseTensor) -> DenseTensor:
    """Return `x` if it is contiguous and not of a half type, and otherwise a copy that is."""
    plain = _plain(dev_ctx, x)
    return x if plain is x else convert(dev_ctx, x, plain)


@contextlib.contextmanager
def plain_output(dev_ctx: DeviceContext, out: DenseTensor) -> Iterator[DenseTensor]:
    """Do as `plain_input` does, for a tensor that the launches inside the block fill."""
    plain = _plain(dev_ctx, out)
    yield plain
    if plain is not out:
        convert(dev_ctx, plain, out)


def fill_zeros(dev_ctx: DeviceContext, target: DenseTensor) -> None:
    map_elements(dev_ctx, None, [Constant(0)], [target.as_bits()])
