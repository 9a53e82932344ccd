"""cvm: turn the show and click counts of pulled rows into features, or drop them.

`cvm_grad` is not a derivative in those two columns. It puts each sample's counts there, which is
how they reach `push_box_sparse`.
"""

from types import ModuleType

from ..compiler.aliases import KernelArray
from ..compiler.jit import jitable
from ..core import adapters, checks
from ..core.context import DeviceContext
from ..core.dtypes import FLOATS, INT64
from ..core.tensor import Array, DenseTensor, HostArray, Meta
from ..funcs.copy import copy, plain_input, plain_output
from ..funcs.loops import for_range
from ..funcs.mapping import map_elements
from ..funcs.operands import Index
from ..ops.definition import as_rows
from ..ops.op import Op
from . import _offsets
from ._offsets import log_counts, rows_of
from .fused_seqpool_cvm import FUSED_SEQPOOL_CVM

_COUNTS = 2


def _check_matrix(op: str, name: str, x: Meta, columns: int) -> None:
    checks.dtype(op, name, x.dtype, FLOATS)
    checks.shape(op, name, x.shape, "NE")
    if x.shape[1] < columns:
        raise ValueError(f"{op}: {name} must have {columns} columns or more, got {x.shape[1]}")


def cvm_infer_meta(op: str, x: Meta, cvm: Meta | None, use_cvm: bool) -> Meta:
    _check_matrix(op, "x", x, _COUNTS)
    return Meta((x.shape[0], x.shape[1] - _COUNTS * (not use_cvm)), x.dtype)


def cvm_grad_infer_meta(
    op: str, out_grad: Meta, cvm: Meta, offsets: Meta | None, use_cvm: bool
) -> Meta:
    _check_matrix(op, "out_grad", out_grad, _COUNTS * use_cvm)
    rows, columns = out_grad.shape
    _offsets.count_samples(op, "offsets", offsets, rows)
    checks.dtype(op, "cvm", cvm.dtype, [out_grad.dtype])
    checks.shape(op, "cvm", cvm.shape, [rows if offsets is None else "B", _COUNTS])
    return Meta((rows, columns + _COUNTS * (not use_cvm)), out_grad.dtype)


def cvm_kernel(
    dev_ctx: DeviceContext, x: DenseTensor, cvm: None, use_cvm: bool, out: DenseTensor
) -> None:
    if use_cvm:
        map_elements(dev_ctx, log_counts, [x, x.narrowed(1, 0, 1), Index.along(x, 1)], [out])
    else:
        copy(dev_ctx, x.narrowed(1, _COUNTS, out.shape[1]), out)


@jitable
def _spread_counts(sample: int, cvm: KernelArray, offsets: KernelArray, out: KernelArray) -> None:
    start, stop = rows_of(sample, len(cvm), offsets[sample], offsets[sample + 1], len(out))
    for row in range(start, stop):
        out[row, 0], out[row, 1] = cvm[sample, 0], cvm[sample, 1]


def cvm_grad_kernel(
    dev_ctx: DeviceContext,
    out_grad: DenseTensor,
    cvm: DenseTensor,
    offsets: DenseTensor | HostArray | None,
    use_cvm: bool,
    x_grad: DenseTensor,
) -> None:
    rows, rest = x_grad.shape[0], x_grad.shape[1] - _COUNTS
    if isinstance(offsets, HostArray):
        values = dev_ctx.call(_offsets.checked_offsets, dev_ctx.op, "offsets", offsets.values, rows)
        offsets = dev_ctx.upload(values, dev_ctx.empty(offsets.shape, INT64))
    if offsets:  # after the offsets' values, which explain more if both are wrong
        dev_ctx.call(checks.shape, dev_ctx.op, "cvm", cvm.shape, (offsets.size - 1, _COUNTS))
    copy(dev_ctx, out_grad.narrowed(1, _COUNTS * use_cvm, rest), x_grad.narrowed(1, _COUNTS, rest))
    if offsets is None:
        copy(dev_ctx, cvm, x_grad.narrowed(1, 0, _COUNTS))
        return
    with plain_output(dev_ctx, x_grad.narrowed(1, 0, _COUNTS)) as result:
        arrays = (each.array() for each in (plain_input(dev_ctx, cvm), offsets, result))
        for_range(dev_ctx, _spread_counts, cvm.shape[0], *arrays)


def _gradient(grad: Array, xp: ModuleType, x: Array, cvm: Array, use_cvm: bool) -> list[Array]:
    if cvm is None and use_cvm:
        return [_offsets.log_counts_grad(xp, grad, x)]
    return [CVM_GRAD(grad, _offsets.counts_for(xp, cvm, grad, _COUNTS), None, use_cvm)]


def _second_gradient(grad: Array, xp: ModuleType, offsets: Array, use_cvm: bool) -> list[Array]:
    for_counts, rest = _offsets.counts_and_rest(xp, grad, use_cvm, _COUNTS)
    return [rest, FUSED_SEQPOOL_CVM([for_counts], [offsets], None, 0.0, False, 0)]


CVM = Op(
    "cvm",
    cvm_infer_meta,
    cvm_kernel,
    vjp=_gradient,
    batch=lambda size, x, cvm, use_cvm: (as_rows(x), as_rows(cvm), use_cvm),
    unread=("cvm",),
)
CVM_GRAD: Op = Op(
    "cvm_grad",
    cvm_grad_infer_meta,
    cvm_grad_kernel,
    vjp=_second_gradient,
    batch=lambda size, out_grad, cvm, offsets, use_cvm: (
        (as_rows(out_grad), as_rows(cvm), None, use_cvm) if offsets is None else None
    ),
    on_host=("offsets",),
)


def cvm(x: Array, use_cvm: bool = True, *, cvm: Array = None, out: Array = None) -> Array:
    """Replace `[show, click]` in each row with `[ln(show + 1), ln(click + 1) - ln(show + 1)]`.

    Without `use_cvm`, those two columns are dropped. Autograd gives the true derivative. With
    `cvm`, which is each row's `(show, click)`, it gives what `cvm_grad` does.

    >>> phi.cvm([[3.0, 1.0, 0.5]])
    array([[ 1.38629436, -0.69314718,  0.5       ]])
    """
    if cvm is not None:
        checks.shape("cvm", "cvm", adapters.shape_of(cvm), (*adapters.shape_of(x)[:1], _COUNTS))
    return CVM(x, cvm, checks.flag("cvm", "use_cvm", use_cvm), out=out)


def cvm_grad(
    out_grad: Array, cvm: Array, use_cvm: bool = True, *, offsets: Array = None, out: Array = None
) -> Array:
    """Return `out_grad` with each sample's `cvm`, normally `(1, label)`, as its first two columns.

    Sample b has the rows from `offsets[b]` to `offsets[b + 1]`, or without offsets row b.

    >>> phi.cvm_grad([[0.25], [0.5]], [[1.0, 0.0]], False, offsets=[0, 2])
    array([[1.  , 0.  , 0.25],
           [1.  , 0.  , 0.5 ]])
    """
    return CVM_GRAD(out_grad, cvm, offsets, checks.flag("cvm_grad", "use_cvm", use_cvm), out=out)
