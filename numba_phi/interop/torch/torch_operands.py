"""Tensors that PyTorch's own operators take, and that a kernel cannot take as they are."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...core import adapters, checks
from ...core.tensor import Array
from ...ops.definition import Args, Result, as_list
from ...ops.op import Op
from ...ops.transforms import packed


def _written(op: Op, args: Args) -> list[Array]:
    """Return the inputs that a call writes."""
    if not op.writes:
        return []
    arrays = op.arrays_in(args)
    metas = op.map_arrays(lambda _, x: adapters.meta_of(op.name, x), args)
    return [arrays[k] for k in op.writes(*metas)]


def resolved(op: Op, args: Args, out: Array) -> Result:
    """Run a call on copies of its conjugate and negative views, and copy back what it writes."""
    copies = {
        id(x): x.resolve_conj().resolve_neg()
        for x in (*op.arrays_in(args), *as_list(out))
        if isinstance(x, Tensor) and (x.is_conj() or x.is_neg())
    }
    outs = [copies.get(id(x), x) for x in as_list(out)]
    plain = op.map_arrays(lambda _, x: copies.get(id(x), x), args)
    result = op(*plain, out=packed(outs, out))
    for x in (*_written(op, args), *as_list(out)):
        if id(x) in copies:
            x.copy_(copies[id(x)])
    return result if out is None else packed(as_list(out), result)


def on_one_device(op: Op, args: Args, out: Array) -> Args:
    """Put the 0-d inputs on the host beside the tensors on a GPU, and wait for nothing."""
    tensors = [x for x in (*op.arrays_in(args), *as_list(out)) if isinstance(x, Tensor)]
    device = next(x.device for x in tensors if x.is_cuda)
    if any(map(is_host_scalar, _written(op, args))):
        raise ValueError(
            f"{op.name}: the kernel writes to a tensor on the host, which must be on {device} too"
        )

    def moved(x: Tensor) -> Tensor:
        return torch.empty((), dtype=x.dtype, device=device).fill_(x)

    return op.map_arrays(lambda _, x: moved(x) if is_host_scalar(x) else x, args)


def check_outs(op: str, results: Args, outs: Args) -> None:
    if len(outs) != len(results):
        raise ValueError(f"{op}: returns {len(results)} values, but out has {len(outs)}")
    for x, into in zip(results, outs, strict=True):
        checks.shape(op, "out", into.shape, x.shape)
        if into.dtype != x.dtype:
            raise TypeError(f"{op}: the dtype of out must be {x.dtype}, got {into.dtype}")


def stored(op: Op, result: Result, out: Array) -> Result:
    """Copy a call's results to any `out`, with PyTorch's own operator."""
    if out is None:
        return result
    check_outs(op.name, results := as_list(result), outs := as_list(out))
    copies = [into.copy_(x) for x, into in zip(results, outs, strict=True)]
    return tuple(copies) if isinstance(result, tuple) else copies[0]


def stored_after_all(
    op: str, results: Args, outs: Args, store: Callable[..., Tensor]
) -> list[Result]:
    """Check the outs of all the items of a `foreach`, and only then `store(result, out)`."""
    for made, own in zip(map(as_list, results), outs, strict=True):
        check_outs(op, made, own)
        if torch.is_grad_enabled() and any(x.requires_grad for x in (*made, *own)):
            raise TypeError(f"{op}: a gradient would be lost with out=: use torch.no_grad()")
    pairs = zip(results, outs, strict=True)
    return [packed(list(map(store, as_list(x), own)), x) for x, own in pairs]


def is_host_scalar(x: Array) -> bool:
    return isinstance(x, Tensor) and x.is_cpu and x.ndim == 0
