"""tril and triu: keep one triangle of each matrix. A GPU skips the loads of the other."""

import numpy as np

from ..core import checks
from ..core.context import DeviceContext
from ..core.symbols import maximum, minimum
from ..core.tensor import Array, DenseTensor, Meta, Shape, Size
from ..funcs.copy import copy
from ..funcs.operands import Index, where
from ..ops.definition import Blocks, unchanged
from ..ops.op import Op


def tril_triu_infer_meta(op: str, x: Meta, diagonal: Size) -> Meta:
    if x.ndim < 2:
        raise ValueError(f"{op}: x must have rank 2 or more, got shape {list(x.shape)}")
    return x


def tril_triu_kernel(
    dev_ctx: DeviceContext, x: DenseTensor, diagonal: int, lower: bool, out: DenseTensor
) -> None:
    height, width = x.shape[-2:]
    diagonal = maximum(-height, minimum(diagonal, width))
    row, column = Index.along(x, -2), Index.along(x, -1)
    keep = column - row <= diagonal if lower else column - row >= diagonal  # PHI's TrilTriuCompute
    copy(dev_ctx, where(keep, x), out)


def _triangle(name: str, lower: bool) -> Op:
    def chunks(blocks: Blocks, x: Array, diagonal: int) -> Array:
        def of_chunk(chunk: Array, origin: Shape) -> Array:
            return op(chunk, diagonal + origin[-2] - origin[-1])

        return blocks.map_at(of_chunk, x)

    op = Op(
        name,
        tril_triu_infer_meta,
        lambda dev_ctx, x, diagonal, out: tril_triu_kernel(dev_ctx, x, diagonal, lower, out),
        vjp=lambda grad, diagonal: [(TRIL_GRAD if lower else TRIU_GRAD)(grad, diagonal)],
        batch=unchanged,
        chunks=chunks,
        in_graph=lambda result, x, diagonal: (np.tril if lower else np.triu)(x, diagonal),
        in_place=True,
    )
    return op


TRIL, TRIU = _triangle("tril", True), _triangle("triu", False)
TRIL_GRAD, TRIU_GRAD = TRIL.alias("tril_grad"), TRIU.alias("triu_grad")
_EITHER, _EITHER_GRAD = (
    {True: TRIL.alias(name, f"{name}_lower"), False: TRIU.alias(name, f"{name}_upper")}
    for name in ("tril_triu", "tril_triu_grad")
)


def tril(
    x: Array = None,
    diagonal: int = 0,
    name: str | None = None,
    *,
    out: Array = None,
    input: Array = None,
) -> Array:
    """Keep `x[..., i, j]` where `j - i <= diagonal`. The rest becomes +0, even NaN.

    >>> phi.tril([[1, 2], [3, 4]])
    array([[1, 0],
           [3, 4]])
    """
    checks.label("tril", name)
    x = checks.either("tril", "x and input", x, input)
    return TRIL(x, checks.integer("tril", "diagonal", diagonal), out=out)


def triu(
    x: Array = None,
    diagonal: int = 0,
    name: str | None = None,
    *,
    out: Array = None,
    input: Array = None,
) -> Array:
    """Keep `x[..., i, j]` where `j - i >= diagonal`. The rest becomes +0, even NaN.

    >>> phi.triu([[1, 2], [3, 4]], 1)
    array([[0, 2],
           [0, 0]])
    """
    checks.label("triu", name)
    x = checks.either("triu", "x and input", x, input)
    return TRIU(x, checks.integer("triu", "diagonal", diagonal), out=out)


def tril_triu(x: Array, diagonal: int, lower: bool, *, out: Array = None) -> Array:
    """Compute `tril` if `lower`, and otherwise `triu`.

    >>> phi.tril_triu([[1, 2, 3]], 1, True)
    array([[1, 2, 0]])
    """
    op = _EITHER[checks.flag("tril_triu", "lower", lower)]
    return op(x, checks.integer(op.name, "diagonal", diagonal), out=out)


def tril_grad(out_grad: Array, diagonal: int = 0, *, out: Array = None) -> Array:
    """Compute the gradient of `tril`, which is the same mask.

    >>> phi.tril_grad([[1.0, 2.0]], 0)
    array([[1., 0.]])
    """
    return TRIL_GRAD(out_grad, checks.integer("tril_grad", "diagonal", diagonal), out=out)


def triu_grad(out_grad: Array, diagonal: int = 0, *, out: Array = None) -> Array:
    """Compute the gradient of `triu`, which is the same mask.

    >>> phi.triu_grad([[1.0, 2.0]], 1)
    array([[0., 2.]])
    """
    return TRIU_GRAD(out_grad, checks.integer("triu_grad", "diagonal", diagonal), out=out)


def tril_triu_grad(out_grad: Array, diagonal: int, lower: bool, *, out: Array = None) -> Array:
    """Compute the gradient of `tril_triu`, which is the same mask.

    >>> phi.tril_triu_grad([[1.0, 2.0]], 0, True)
    array([[1., 0.]])
    """
    op = _EITHER_GRAD[checks.flag("tril_triu_grad", "lower", lower)]
    return op(out_grad, checks.integer(op.name, "diagonal", diagonal), out=out)
