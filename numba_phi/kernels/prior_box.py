"""prior_box: SSD's default boxes for each cell of a feature map."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..compiler.aliases import Float
from ..compiler.jit import jitable
from ..compiler.primitives.floats import like, unfused_product
from ..core import adapters, checks
from ..core.context import DeviceContext
from ..core.dtypes import FLOATS, compute_dtype
from ..core.tensor import Array, DenseTensor, Meta, Shape, scalar
from ..funcs.copy import fill_zeros
from ..funcs.mapping import map_elements
from ..funcs.operands import Index
from ..ops.op import Op

Reals = tuple[float, ...]
Lanes = tuple[int, ...]
Floats = tuple[Float, ...]
MAX_PRIORS = 1024
_TABLE_SIZES = 8, 64  # priors whose extents travel as kernel arguments; more take more launches


class PriorAttrs(NamedTuple):
    min_sizes: Reals
    max_sizes: Reals
    aspect_ratios: Reals
    variance: Reals
    steps: Reals
    offset: float
    flip: bool
    clip: bool
    min_max_aspect_ratios_order: bool


def _checked(op: str, attrs: PriorAttrs) -> PriorAttrs:
    """Round every number to float32, as Paddle holds them, and check the values."""
    with np.errstate(over="ignore"):
        lists = [tuple(np.array(values, np.float32).tolist()) for values in attrs[:5]]
        attrs = PriorAttrs(*lists, float(np.float32(attrs.offset)), *attrs[6:])  # type: ignore
    low, high = attrs.min_sizes, attrs.max_sizes
    rules = [
        ("min_sizes", "one or more positive numbers", low and min(low) > 0),
        (
            "max_sizes",
            "empty, or one for each min size and above it",
            not high
            or (len(high) == len(low) and all(a < b for a, b in zip(low, high, strict=True))),
        ),
        ("aspect_ratios", "positive", all(ratio > 0 for ratio in attrs.aspect_ratios)),
        ("variance", "four numbers", len(attrs.variance) == 4),
        ("steps", "two numbers, not negative", len(attrs.steps) == 2 and min(attrs.steps) >= 0),
        ("offset", "a number", True),
    ]
    for name, rule, holds in rules:
        value = getattr(attrs, name)
        if not (holds and np.isfinite(value).all()):
            raise ValueError(f"{op}: {name} must be finite and {rule}, got {value}")
    return attrs


def _half_extents(attrs: PriorAttrs) -> list[tuple[float, float]]:
    """Return half the width and half the height of each prior."""
    ratios = [1.0]
    for ratio in attrs.aspect_ratios:
        if all(abs(ratio - known) >= 1e-6 for known in ratios):
            ratios += [ratio, float(np.float32(1 / ratio))] if attrs.flip else [ratio]
        if len(ratios) > MAX_PRIORS:
            break
    count = len(attrs.min_sizes) * len(ratios) + len(attrs.max_sizes)
    checks.at_most("prior_box", "the number of priors in a cell", count, MAX_PRIORS)
    extents = []
    for k, size in enumerate(attrs.min_sizes):
        boxes = [(size * math.sqrt(ratio) / 2, size / math.sqrt(ratio) / 2) for ratio in ratios]
        if attrs.max_sizes:
            half = math.sqrt(size * attrs.max_sizes[k]) / 2
            boxes.insert(1 if attrs.min_max_aspect_ratios_order else len(boxes), (half, half))
        extents += boxes
    return extents


def prior_box_infer_meta(
    op: str,
    input: Meta,
    image: Shape,
    min_sizes: Reals,
    max_sizes: Reals,
    aspect_ratios: Reals,
    variance: Reals,
    steps: Reals,
    offset: float,
    flip: bool,
    clip: bool,
    order: bool,
) -> tuple[Meta, Meta]:
    checks.dtype(op, "input", input.dtype, FLOATS)
    checks.shape(op, "input", input.shape, "NCHW")
    checks.shape(op, "image", image, "NCHW")
    attrs = PriorAttrs(
        min_sizes, max_sizes, aspect_ratios, variance, steps, offset, flip, clip, order
    )
    boxes = Meta((*input.shape[2:], len(_half_extents(_checked(op, attrs))), 4), input.dtype)
    return boxes, boxes


class _Axis(NamedTuple):
    step: Float  # between cells, in pixels
    size: Float  # of the image


@jitable
def _span(cell: int, offset: Float, axis: _Axis, half: Float, limits: Floats) -> Floats:
    (step, size), (low, high) = axis, limits
    centre = unfused_product(like(step, cell) + offset, step)
    return min(max((centre - half) / size, low), high), min(max((centre + half) / size, low), high)


@jitable
def _prior(
    row: Lanes,
    column: Lanes,
    prior: Lanes,
    extents: tuple[Floats, ...],
    offset: Float,
    across: _Axis,
    down: _Axis,
    limits: Floats,
    variance: Floats,
) -> tuple[Floats, Floats]:
    """Compute one box. Its four lanes share their row, column and prior."""
    half_width, half_height = extents[prior[0]]
    x1, x2 = _span(column[0], offset, across, half_width, limits)
    y1, y2 = _span(row[0], offset, down, half_height, limits)
    return (x1, y1, x2, y2), variance


def prior_box_kernel(
    dev_ctx: DeviceContext,
    input: DenseTensor,
    image: Shape,
    attrs: PriorAttrs,
    out: Sequence[DenseTensor],
) -> None:
    if 0 in input.shape + image:
        for each in out:
            fill_zeros(dev_ctx, each)
        return

    def floats(*items: float) -> Floats:
        return tuple(scalar(item, compute_dtype(input.dtype)) for item in items)

    attrs, (rows, columns), (height, width) = (
        _checked(dev_ctx.op, attrs),
        input.shape[2:],
        image[2:],
    )
    step_x, step_y = attrs.steps if all(attrs.steps) else (width / columns, height / rows)
    axes = _Axis(*floats(step_x, width)), _Axis(*floats(step_y, height))
    limits = floats(0, 1) if attrs.clip else floats(-math.inf, math.inf)
    indices, extents = [Index.along(out[0], axis) for axis in range(3)], _half_extents(attrs)
    capacity = _TABLE_SIZES[len(extents) > _TABLE_SIZES[0]]
    for first in range(0, len(extents), capacity):
        some = [floats(*extent) for extent in extents[first : first + capacity]]
        table = (*some, *some[:1] * (capacity - len(some)))
        inputs = [*indices, table, *floats(attrs.offset), *axes, limits, floats(*attrs.variance)]
        outputs = [each.narrowed(2, first, len(some)) for each in out]
        map_elements(dev_ctx, _prior, inputs, outputs, group=4)


PRIOR_BOX = Op(
    "prior_box",
    prior_box_infer_meta,
    lambda ctx, x, image, *rest: prior_box_kernel(ctx, x, image, PriorAttrs(*rest[:-1]), rest[-1]),
    stops_gradient=True,
    batch=lambda size, input, *attrs: (input[0], *attrs),
    autocast="always",
)


def prior_box(
    input: Array,
    image: Array,
    min_sizes: float | Sequence[float],
    max_sizes: float | Sequence[float] | None = None,
    aspect_ratios: float | Sequence[float] = (1.0,),
    variance: Sequence[float] = (0.1, 0.1, 0.2, 0.2),
    flip: bool = False,
    clip: bool = False,
    steps: Sequence[float] = (0.0, 0.0),
    offset: float = 0.5,
    min_max_aspect_ratios_order: bool = False,
    name: str | None = None,
) -> tuple[Array, Array]:
    """Make boxes `(x1, y1, x2, y2)` as fractions of the image, and variances, as `[H, W, P, 4]`.

    Only the shapes of `input` (`[N, C, H, W]`) and `image` are read. Each min size gives a box for
    ratio 1 and for each other aspect ratio (and its inverse, with `flip`), and a square box with
    its max size. `steps` is the distance between cells in pixels; zeros derive it from the shapes.

    >>> boxes, variances = phi.prior_box(np.zeros((1, 1, 1, 2)), np.zeros((1, 3, 8, 16)), [4])
    >>> boxes[0, :, 0]
    array([[0.125, 0.25 , 0.375, 0.75 ],
           [0.625, 0.25 , 0.875, 0.75 ]])
    """
    op = "prior_box"
    checks.label(op, name)
    return PRIOR_BOX(
        input,
        adapters.shape_of(image),
        checks.reals(op, "min_sizes", min_sizes, True),
        () if max_sizes is None else checks.reals(op, "max_sizes", max_sizes, True),
        checks.reals(op, "aspect_ratios", aspect_ratios, True),
        checks.reals(op, "variance", variance),
        checks.reals(op, "steps", steps),
        checks.real(op, "offset", offset),
        checks.flag(op, "flip", flip),
        checks.flag(op, "clip", clip),
        checks.flag(op, "min_max_aspect_ratios_order", min_max_aspect_ratios_order),
    )
