"""The PyTorch binding: what happens to a call that autograd, a tracer or `vmap` has to see."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..core import adapters, checks
from ..core.adapters import Adapter
from ..core.tensor import Array, Meta, Shape, Size
from ..funcs.op import Args, Op, Parameter, Result, registry
from . import torch_counts, torch_library, torch_table
from .torch_arrays import ADAPTER
from .torch_library import Context, as_tensor

_FAR = 2**62  # a size beyond any array, which a schema can still hold


def _tensors(op: Op, args: Args) -> list[Tensor]:
    return [x for x in op.arrays_in(args) if isinstance(x, Tensor)]


def _as_tensors(op: Op, args: Args, out: Array) -> Args:
    """Make tensors of all the arrays, and refuse a call whose gradient would be lost."""

    def convert(parameter: Parameter, x: Array) -> Tensor:
        is_constant = op.stops_gradient or parameter.name in op.unread
        return as_tensor(x).detach() if is_constant else as_tensor(x)

    if out is not None or not (op.vjp or op.stops_gradient):
        tensors = [*_tensors(op, args), *(out if isinstance(out, tuple) else [out])]
        if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in tensors):
            cause = "in a kernel of your own" if op.owner else "with out=" if op.vjp else "here"
            raise TypeError(
                f"{op.name}: a tensor requires grad, and its gradient would be lost {cause}: "
                "pass x.detach() or call under torch.no_grad()"
            )
    return op.map_arrays(convert, args)


@functools.cache
def _function(op: Op) -> Callable[..., Result]:
    """Make an `autograd.Function`, which costs a third of what a custom operator does."""
    is_list = op.infer_meta.__annotations__["return"] == list[Meta]

    def forward(ctx: Context, args: Args, *tensors: Tensor) -> Result:
        torch_library.save(op, ctx, args)
        return tuple(op(*args)) if is_list else op(*args)

    def backward(ctx: Context, *grads: Tensor) -> Args:
        grad = list(grads) if is_list else grads[0]
        return None, *torch_library.gradients(op, ctx, grad, ctx.needs_input_grad[1:])

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    cls = type(op.name.title().replace("_", ""), (torch.autograd.Function,), methods)
    apply = super(torch.autograd.Function, cls).apply  # type: ignore[arg-type]
    return (lambda *args: list(apply(*args))) if is_list else apply


def differentiate(op: Op, args: Args, out: Array) -> Result:
    """Run a call in which an ordinary tensor requires grad."""
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return record(op, args, out)

    def run(args: Args) -> Result:
        args = _as_tensors(op, args, out)
        return op(*args) if op.stops_gradient else _function(op)(args, *op.arrays_in(args))

    return torch_counts.on_pulled_rows(op, args, run) if out is None else run(args)


def record(op: Op, args: Args, out: Array) -> Result:
    """Run a call as a custom operator, for tracers and for tensors with no memory of their own."""
    if forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(x).tangent is not None for x in _tensors(op, args)
    ):
        raise TypeError(f"{op.name}: forward-mode differentiation is not supported")
    args = _as_tensors(op, args, out)
    if op.owner is not None:
        return _users_kernel(op, args, out)
    if torch.jit.is_tracing() and any(each.annotation is Shape for each in op.parameters):
        raise TypeError(f"{op.name}: torch.jit.trace cannot record it: use torch.export")
    if op.key in torch_table.CALLS:
        return torch_table.CALLS[op.key](*args)
    args = [_for_schema(op, *pair) for pair in zip(op.parameters, args, strict=True)]
    _register(op.key)
    result = getattr(torch.ops.numba_phi, op.key).default(*args)
    if out is None:
        return result
    checks.shape(op.name, "out", out.shape, result.shape)
    if out.dtype != result.dtype:
        raise TypeError(f"{op.name}: the dtype of out must be {result.dtype}, got {out.dtype}")
    return out.copy_(result)


def _for_schema(op: Op, parameter: Parameter, arg: Result) -> Result:
    if op.random and parameter is op.parameters[-1]:
        return torch_library.draw(arg._handle, op.random)
    return max(-_FAR, min(arg, _FAR)) if parameter.annotation is Size else arg


def _users_kernel(op: Op, args: Args, out: Array) -> Result:
    """Refuse, unless the cause is zeros that autograd has left without memory."""
    tensors, outs = op.arrays_in(args), out or ()
    if not any(x._is_zerotensor() for x in (*tensors, *outs) if isinstance(x, Tensor)):
        raise TypeError(
            f"{op.name}: a kernel of your own needs tensors that have memory, and so works "
            "neither under torch.vmap nor under a tracer other than torch.compile"
        )
    written = op.writes(*torch_library.with_metas(op, args)) if op.writes else ()
    if any(as_tensor(x)._is_zerotensor() for x in (*outs, *(tensors[k] for k in written))):
        raise TypeError(f"{op.name}: autograd's zeros have no memory, and so are not writable")
    return op(*op.map_arrays(lambda _, x: x.clone() if x._is_zerotensor() else x, args), out=out)


@torch.compiler.assume_constant_result
def _register(key: str) -> bool:
    return bool(torch_library.custom_op(registry[key]))


# A saved graph may name any of them.
for _op in filter(torch_library.is_derivable, list(registry.values())):
    torch_library.custom_op(_op)


@torch.compiler.disable
def outside_the_graph(function: Callable[..., Result], *args: object, **kwargs: object) -> Result:
    return function(*args, **kwargs)


def while_compiling(op: Op, args: Args, out: Array) -> Result:
    """Record a call that `torch.compile` is reading. One with no tensor breaks the graph."""
    if _tensors(op, args):
        return record(op, args, out)
    return outside_the_graph(op, *args, out=out)


def adapter_of(x: Array) -> Adapter:
    return ADAPTER if isinstance(x, Tensor) else outside_the_graph(adapters.of, x)
