"""Copy and fill, for any strides and any dtype, bit for bit."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..backends.launch import Constant
from ..core.context import DeviceContext
from ..core.dtypes import bits_dtype, compute_dtype
from ..core.tensor import DenseTensor
from .indexing import merge_axes
from .mapping import MAX_OPERANDS, Masked, map_elements


def _widened(pair: list[DenseTensor]) -> list[DenseTensor]:
    """Where both sides have runs of narrow elements, move several as one word."""
    shape, itemsize = pair[0].shape, pair[0].dtype.itemsize
    order = sorted(range(len(shape))[::-1], key=lambda axis: abs(pair[1].strides[axis]))
    lengths, merged = merge_axes(shape, [x.strides for x in pair], order)
    if any(strides[0] != 1 for strides in merged):
        return pair
    counts = [lengths[0], *(x.offset for x in pair), *(s for each in merged for s in each[1:])]
    for word in (8, 4, 2):
        group = word // itemsize
        if group > 1 and not any([n % group for n in counts] + [x.phase % word for x in pair]):
            return [
                replace(
                    x,
                    shape=(*lengths[:0:-1], lengths[0] // group),
                    strides=(*(stride // group for stride in strides[:0:-1]), 1),
                    offset=x.offset // group,
                    dtype=bits_dtype(word),
                )
                for x, strides in zip(pair, merged, strict=True)
            ]
    return pair


def copy(dev_ctx: DeviceContext, source: DenseTensor, target: DenseTensor) -> DenseTensor:
    """Copy between tensors of one shape and element size. Returns `target`."""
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
    """Copy values into another dtype. Returns `target`."""
    map_elements(dev_ctx, None, [source], [target])
    return target


def _plain(dev_ctx: DeviceContext, x: DenseTensor) -> DenseTensor:
    wide = compute_dtype(x.dtype)
    return x if x.is_contiguous() and x.dtype == wide else dev_ctx.scratch(x.shape, wide)


def plain_input(dev_ctx: DeviceContext, x: DenseTensor) -> DenseTensor:
    """`x` if it is contiguous and not of a half type, and otherwise a copy that is."""
    plain = _plain(dev_ctx, x)
    return x if plain is x else convert(dev_ctx, x, plain)


@contextlib.contextmanager
def plain_output(dev_ctx: DeviceContext, out: DenseTensor) -> Iterator[DenseTensor]:
    """Like `plain_input`, for a tensor that the launches inside the block fill."""
    plain = _plain(dev_ctx, out)
    yield plain
    if plain is not out:
        convert(dev_ctx, plain, out)


def fill_zeros(dev_ctx: DeviceContext, target: DenseTensor) -> DenseTensor:
    """Returns `target`."""
    map_elements(dev_ctx, None, [Constant(0)], [target.as_bits()])
    return target
