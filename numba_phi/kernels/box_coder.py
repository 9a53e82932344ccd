"""box_coder: express boxes relative to priors, and back."""

import numbers
from types import ModuleType

import numpy as np

from ..compiler.aliases import Float
from ..compiler.jit import jitable
from ..compiler.primitives.floats import exp, like, log, quick_quotient
from ..core import checks
from ..core.context import DeviceContext
from ..core.dtypes import FLOATS, compute_dtype
from ..core.tensor import Array, DenseTensor, Meta
from ..funcs.mapping import map_elements
from ..ops.definition import Args, as_rows
from ..ops.op import Op

ENCODE, DECODE = "encode_center_size", "decode_center_size"
Box = tuple[Float, Float, Float, Float]
Shared = tuple[float, ...] | None  # the variance of all priors, unless each has its own


def box_coder_infer_meta(
    op: str,
    prior: Meta,
    variance: Meta | None,
    target: Meta,
    shared: Shared,
    code_type: str,
    normalized: bool,
    axis: int,
) -> Meta:
    checks.dtype(op, "prior_box", prior.dtype, FLOATS)
    checks.dtype(op, "target_box", target.dtype, [prior.dtype])
    checks.shape(op, "prior_box", prior.shape, ["M", 4])
    count, shape = prior.shape[0], target.shape
    if code_type == ENCODE:
        checks.shape(op, "target_box", shape, ["N", 4])
        shape = shape[0], count, 4
    elif axis in (0, 1):
        checks.shape(op, "target_box", shape, [count, "B", 4] if axis else ["A", count, 4])
    else:
        raise ValueError(f"{op}: axis must be 0 or 1, got {axis}")
    if variance is None:
        checks.shape(op, "prior_box_var", [len(shared or ())], [4])
    else:
        checks.dtype(op, "prior_box_var", variance.dtype, [prior.dtype])
        checks.shape(op, "prior_box_var", variance.shape, prior.shape)
    return Meta(shape, prior.dtype)


@jitable
def _centre_and_size(prior: Box, extra: Float) -> Box:
    """Measure a box. `extra` is 1 for boxes in pixels, which include their last row and column."""
    x1, y1, x2, y2 = prior
    width, height, half = x2 - x1 + extra, y2 - y1 + extra, like(extra, 0.5)
    return x1 + half * width, y1 + half * height, width, height


@jitable
def _encode(prior: Box, variance: Box, target: Box, extra: Float) -> Box:
    """Encode a box. As in Paddle, a target's centre leaves `extra` out, unlike a prior's."""
    x, y, width, height = _centre_and_size(prior, extra)
    (x1, y1, x2, y2), half, one = target, like(extra, 0.5), like(extra, 1)
    return (
        quick_quotient(half * (x1 + x2) - x, width * variance[0]),
        quick_quotient(half * (y1 + y2) - y, height * variance[1]),
        log(abs((x2 - x1 + extra) / width)) * quick_quotient(one, variance[2]),
        log(abs((y2 - y1 + extra) / height)) * quick_quotient(one, variance[3]),
    )


@jitable
def _decode(prior: Box, variance: Box, code: Box, extra: Float) -> Box:
    x, y, width, height = _centre_and_size(prior, extra)
    x, y = x + variance[0] * code[0] * width, y + variance[1] * code[1] * height
    reach_x = like(extra, 0.5) * exp(variance[2] * code[2]) * width
    reach_y = like(extra, 0.5) * exp(variance[3] * code[3]) * height
    return x - reach_x, y - reach_y, x + reach_x - extra, y + reach_y - extra


def box_coder_kernel(
    dev_ctx: DeviceContext,
    prior: DenseTensor,
    variance: DenseTensor | None,
    target: DenseTensor,
    shared: Shared,
    code_type: str,
    normalized: bool,
    axis: int,
    out: DenseTensor,
) -> None:
    number, body = compute_dtype(prior.dtype).type, _decode
    if code_type == ENCODE:
        body, axis, target = _encode, 0, target.expanded(1)  # type: ignore[assignment]
    factors = variance.expanded(axis) if variance else tuple(map(number, np.array(shared, "f4")))
    inputs = [prior.expanded(axis), factors, target, number(not normalized)]
    map_elements(dev_ctx, body, inputs, [out], group=4)


def _vjp(
    grad: Array,
    xp: ModuleType,
    prior: Array,
    variance: Array,
    target: Array,
    shared: Shared,
    code_type: str,
    normalized: bool,
    axis: int,
) -> list[Array]:
    """Differentiate in the framework's own operators, `xp`, since Paddle has no such kernel."""

    def halves(boxes: Array) -> tuple[Array, Array]:
        return boxes[..., :2], boxes[..., 2:]

    def corners(for_centre: Array, for_size: Array) -> Array:
        return xp.concat([for_centre / 2 - for_size, for_centre / 2 + for_size], axis=-1)

    axis, extra = 0 if code_type == ENCODE else axis, int(not normalized)
    dtype, wide = grad.dtype, xp.promote_types(grad.dtype, xp.float32)
    if variance is None:
        numbers = [
            xp.full((), v, dtype=xp.float32, device=xp.device_of(grad)) for v in shared or ()
        ]
    factors = xp.stack(numbers) if variance is None else xp.expand_dims(variance, axis)
    arrays = grad, xp.expand_dims(prior, axis), factors, target
    grad, prior, factors, target = (xp.astype(x, wide) for x in arrays)
    size = prior[..., 2:] - prior[..., :2] + extra
    if code_type == ENCODE:
        (low, high), (for_shift, for_log) = halves(target[:, None]), halves(grad / factors)
        shift, extent = ((low + high - size) / 2 - prior[..., :2]) / size, high - low + extra
        code = xp.concat([shift, xp.log(abs(extent / size))], axis=-1) / factors
        for_prior = corners(-for_shift / size, -(for_shift * shift + for_log) / size)
        for_factors = -grad * code / factors
        for_target = corners(for_shift / size, for_log / extent).sum(1)
    else:
        (for_low, for_high), (shift, log) = halves(grad), halves(factors * target)
        for_centre, for_extent = for_low + for_high, (for_high - for_low) / 2 * xp.exp(log)
        for_product = xp.concat([for_centre * size, for_extent * size], axis=-1)
        for_prior = corners(for_centre, for_centre * shift + for_extent)
        for_factors, for_target = for_product * target, for_product * factors
    return [xp.astype(x, dtype) for x in (for_prior.sum(axis), for_factors.sum(axis), for_target)]


def _batch(size: int, prior: Array, variance: Array, target: Array, *attrs: object) -> Args | None:
    """Take a batch of targets as more targets, if they lie along the first axis."""
    _, code_type, _, axis = attrs
    return None if code_type == DECODE and axis else (prior, variance, as_rows(target), *attrs)


BOX_CODER = Op(
    "box_coder",
    box_coder_infer_meta,
    box_coder_kernel,
    vjp=_vjp,
    batch=_batch,
    unbatched=("prior", "variance"),
    autocast="always",
)


def box_coder(
    prior_box: Array,
    prior_box_var: Array,
    target_box: Array,
    code_type: str = ENCODE,
    box_normalized: bool = True,
    axis: int = 0,
    name: str | None = None,
    *,
    out: Array = None,
) -> Array:
    """Encode boxes as offsets from `[M, 4]` priors, or decode such offsets.

    `prior_box_var` is `[M, 4]`, or a list of four numbers for all priors, or None for ones.
    Encoding takes `[N, 4]` boxes and gives `[N, M, 4]`. `"decode_center_size"` takes and gives
    `[A, M, 4]` if `axis` is 0, and `[M, B, 4]` if it is 1.

    >>> prior = [[0.0, 0.0, 0.5, 0.5]]
    >>> code = phi.box_coder(prior, [0.5, 0.5, 1, 1], [[0.25, 0.0, 0.75, 0.5]])
    >>> code
    array([[[1., 0., 0., 0.]]])
    >>> phi.box_coder(prior, [0.5, 0.5, 1, 1], code, "decode_center_size")
    array([[[0.25, 0.  , 0.75, 0.5 ]]])
    """
    op, shared = "box_coder", None
    checks.label(op, name)
    if not isinstance(code_type, str) or code_type not in (ENCODE, DECODE):
        raise ValueError(f'{op}: code_type must be "{ENCODE}" or "{DECODE}", got {code_type!r}')
    variance = (1.0,) * 4 if prior_box_var is None else prior_box_var
    if isinstance(variance, list | tuple) and all(isinstance(v, numbers.Real) for v in variance):
        variance, shared = None, checks.reals(op, "prior_box_var", variance)
    attrs = checks.flag(op, "box_normalized", box_normalized), checks.integer(op, "axis", axis)
    return BOX_CODER(prior_box, variance, target_box, shared, code_type, *attrs, out=out)
