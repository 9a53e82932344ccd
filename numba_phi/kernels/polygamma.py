"""polygamma and digamma. The mathematics is in `device/`."""

from collections.abc import Sequence
from functools import cache, partial

import numpy as np

from ..compiler.jit import in_bodies_as
from ..compiler.launch import Constant
from ..core import checks
from ..core.context import DeviceContext
from ..core.dtypes import FLOAT32, FLOAT64, FLOATS, INTEGERS, compute_dtype
from ..core.tensor import Array, DenseTensor, Meta
from ..device import _digamma
from ..device import polygamma as _scalar_polygamma
from ..device._polygamma_double import (
    FAST_ORDERS,
    high_order_polygamma,
    low_order_polygamma,
    low_order_polygamma_fast,
    low_order_polygamma_positive,
)
from ..device._polygamma_single import single_polygamma
from ..funcs.mapping import map_elements
from ..funcs.operands import Cast
from ..ops.op import Op
from ..user.elementwise import ElementwiseKernel

MAX_ORDER = 1000
_COMPILED_ORDERS = 32  # each of these has a kernel of its own, and the higher orders share one
_ONE = Constant(1.0)


def polygamma_infer_meta(op: str, x: Meta, n: int) -> Meta:
    if not 0 <= n <= MAX_ORDER:
        raise ValueError(f"{op}: n must be from 0 to {MAX_ORDER}, got {n}")
    checks.dtype(op, "x", x.dtype, FLOATS + INTEGERS)
    return x if x.dtype in FLOATS else x.astype(FLOAT32)


def polygamma_grad_infer_meta(op: str, x: Meta, out_grad: Meta, n: int) -> Meta:
    out = polygamma_infer_meta(op, x, n)
    checks.dtype(op, "out_grad", out_grad.dtype, [out.dtype])
    checks.shape(op, "out_grad", out_grad.shape, out.shape)
    return out


def polygamma_kernel(
    dev_ctx: DeviceContext,
    x: DenseTensor,
    n: int,
    out: DenseTensor,
    factor: DenseTensor | Constant = _ONE,
) -> None:
    """Pick the body, and the fewest registers with which its usual case does not spill."""
    values, is_double = Cast(x, compute_dtype(out.dtype)), out.dtype == FLOAT64
    order = Constant(n) if n <= _COMPILED_ORDERS else n
    inputs = [values, order, factor] if n else [values]
    run = partial(map_elements, dev_ctx, inputs=inputs, outputs=[out])
    if n == 0:
        run(_digamma.digamma, fast_path=_digamma.digamma_fast, registers=64 if is_double else 32)
    elif not is_double:
        run(single_polygamma, registers=32 if n <= _COMPILED_ORDERS else 64)
    elif n <= FAST_ORDERS:
        fast = low_order_polygamma_fast if dev_ctx.target.is_cuda else low_order_polygamma_positive
        run(low_order_polygamma, fast_path=fast, registers=32)
    else:
        run(high_order_polygamma, registers=64)


def _second_gradient(
    grad: Array, x: Array, out_grad: Array, n: int, wanted: Sequence[bool]
) -> list[Array]:
    for_x = polygamma_grad(x, grad * out_grad, n + 1) if wanted[0] else None
    return [for_x, polygamma_grad(x, grad, n) if wanted[1] else None]


@cache
def _of_order(n: int) -> ElementwiseKernel:
    return ElementwiseKernel(lambda x: _scalar_polygamma(x, n))


POLYGAMMA = Op(
    "polygamma",
    polygamma_infer_meta,
    polygamma_kernel,
    vjp=lambda grad, x, n: [POLYGAMMA_GRAD(x, grad, n)],
    in_graph=lambda result, x, n: _of_order(n)(x if x.dtype in FLOATS else x.astype(FLOAT32)),
    pointwise=True,
)
DIGAMMA = POLYGAMMA.alias("digamma")
POLYGAMMA_GRAD: Op = Op(
    "polygamma_grad",
    polygamma_grad_infer_meta,
    lambda dev_ctx, x, out_grad, n, out: polygamma_kernel(dev_ctx, x, n + 1, out, out_grad),
    vjp=_second_gradient,
    pointwise=True,
)


def _as_order(op: str, x: Array, n: int) -> int:
    if type(n) is int:
        return n
    if isinstance(x, int | np.integer) and not isinstance(n, np.integer):
        raise TypeError(
            f"{op}: the arguments are (x, n), not SciPy's (n, x): "
            f"n must be an integer, got {type(n).__name__}"
        )
    return checks.integer(op, "n", n)


@in_bodies_as(lambda x, n: _scalar_polygamma(x, n))
def polygamma(x: Array, n: int, name: str | None = None, *, out: Array = None) -> Array:
    """Compute the n-th derivative of digamma, for n from 0 to 1000. Integer input gives float32.

    It is `scipy.special.polygamma(n, x)`, with the arguments in Paddle's order.

    >>> phi.polygamma([1.0, 2.0], 1)
    array([1.64493407, 0.64493407])
    """
    checks.label("polygamma", name)
    return POLYGAMMA(x, _as_order("polygamma", x, n), out=out)


@in_bodies_as(lambda x: _scalar_polygamma(x, 0))
def digamma(x: Array, name: str | None = None, *, out: Array = None) -> Array:
    """Compute the derivative of `ln Gamma(x)`, which is `polygamma(x, 0)`.

    >>> phi.digamma([1.0, 2.0])
    array([-0.57721566,  0.42278434])
    """
    checks.label("digamma", name)
    return DIGAMMA(x, 0, out=out)


def polygamma_grad(x: Array, out_grad: Array, n: int, *, out: Array = None) -> Array:
    """Compute `out_grad * polygamma(x, n + 1)`, in one pass. For `digamma`, n is 0.

    >>> phi.polygamma_grad([1.0], [2.0], 0)
    array([3.28986813])
    """
    return POLYGAMMA_GRAD(x, out_grad, _as_order("polygamma_grad", x, n), out=out)
