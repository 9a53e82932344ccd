"""An `Op` as an `autograd.Function`: a quick one for backward passes, and one for `torch.func`."""

import functools
import operator
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from ...core import adapters
from ...core.dispatch import Binding, Redispatch
from ...core.tensor import Meta, Shape
from ...ops.definition import Args, Attrs, Residuals, Result, as_list
from ...ops.op import Op
from ...ops.plans import Plan
from ...ops.transforms import Call, batched, for_tangents, packed
from . import torch_private
from .torch_arrays import TO_TORCH
from .torch_private import dual_level, is_transforming, save_for_backward

Context: TypeAlias = Any  # what autograd keeps between the two passes
_LEGACY_LEVELS = 64  # PyTorch's limit on the nesting of its first `vmap`

# A `vjp` calls functions by their names in the array API standard.
_xp: Any = SimpleNamespace(**vars(torch))
_xp.astype, _xp.expand_dims = lambda x, dtype, device=None: x.to(device, dtype), torch.unsqueeze
_xp.device_of = lambda x: x.device


def as_tensor(x: Result) -> Tensor:
    """Make a tensor of another array. A list counts as NumPy's, so its floats are float64."""
    if isinstance(x, Tensor):
        return x
    if isinstance(x, list | tuple) and x and all(type(each) is int for each in x):
        return torch.tensor(x, device="cpu")  # which lets the compiler keep them symbolic
    if hasattr(x, "__dlpack__") and not isinstance(x, np.ndarray):
        return torch.from_dlpack(x)
    if hasattr(x, "__cuda_array_interface__"):
        return torch.as_tensor(x)
    return torch.from_numpy(np.array(x))


def save(op: Op, ctx: Context, args: Args, result: Result) -> Residuals:
    """Keep what the gradient needs. A user's kernel gets None for a result that is not used."""
    residuals = op.residuals(args, result)
    ctx.save_for_backward(*residuals.arrays)
    ctx.shapes = residuals.args
    if op.owner and not isinstance(result, Tensor):
        ctx.set_materialize_grads(False)
    return residuals


def gradients(op: Op, ctx: Context, grads: Args, wanted: Sequence[bool]) -> list[Tensor | None]:
    residuals = ctx.saved_tensors, ctx.shapes
    try:
        return op.gradients(grads, residuals, wanted, _xp)
    except TypeError:  # autograd may give a sparse tensor, which is rare
        plain = [x if x is None else x.to_dense() for x in grads]
        if all(map(operator.is_, plain, grads)):
            raise
    return op.gradients(plain, residuals, wanted, _xp)


@functools.lru_cache(maxsize=1024)
def _function(name: str) -> Callable[..., Result]:
    """Make an `autograd.Function`, which costs a third of what a custom operator does.

    It takes the parts of a call that `tracking` lists, and then the tensors.
    """

    def forward(ctx: Context, call: Args, *tensors: Tensor) -> Result:
        op, plan, read, fixed, addresses, scalars = call
        result = plan(tensors, addresses, scalars)
        if read is not None:
            tensors = (
                *[k if k is None else tensors[k] for k in read],
                *op.kept_results(fixed, result),
            )
        save_for_backward(ctx, tensors)
        ctx.op, ctx.shapes = op, (*fixed, *scalars)
        if type(result) is tuple and op.owner:
            ctx.set_materialize_grads(False)
        return tuple(result) if op.gives_list else result

    return _quick_function(name, forward)


@functools.lru_cache(maxsize=1024)
def _converting_function(name: str) -> Callable[..., Result]:
    def forward(ctx: Context, call: tuple[Op, Args], *tensors: Tensor) -> Result:
        op, args = call
        ctx.op, result = op, op(*args)
        save(op, ctx, args, result)
        return tuple(result) if op.gives_list else result

    return _quick_function(name, forward)


def _quick_function(name: str, forward: Callable[..., Result]) -> Callable[..., Result]:
    def backward(ctx: Context, *grads: Tensor) -> Args:
        return None, *gradients(ctx.op, ctx, grads, ctx.needs_input_grad[1:])

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    cls = type(name.title().replace("_", ""), (torch.autograd.Function,), methods)
    torch_private.call_backward_directly(cls)
    return quick_apply(cls)


def quick_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return `function.apply` without its wrapper in Python, which only `torch.func` needs."""
    return super(torch.autograd.Function, function).apply  # type: ignore[arg-type]


def with_backward(op: Op, args: Args, tensors: Sequence[Tensor]) -> Result:
    """Record a call that has no plan for that, since its arguments had to be converted."""
    result = _converting_function(op.name)((op, args), *tensors)
    return list(result) if op.gives_list else result


def tracking(op: Op, attrs: Attrs, shapes: Sequence[Shape], plan: Plan, record: Binding) -> Plan:
    """Make a plan record its call for autograd. `record` takes a call under a transform."""
    apply, blanks = _function(op.name), [None] * len(op.parameters)
    fixed = op.placed(attrs, shapes, blanks)[: op.fixed]
    read: Any = op.read_by_vjp(op.placed(attrs, range(len(shapes)), blanks))
    if read == list(range(len(shapes))) and not op.keeps_result:
        read = None  # which stands for just the tensors

    def tracked(tensors: Sequence[Tensor], addresses: Sequence[int], scalars: Args) -> Result:
        if is_transforming() or dual_level() >= 0:
            raise Redispatch(record)
        result = apply((op, plan, read, fixed, addresses, scalars), *tensors)
        return list(result) if op.gives_list else result

    return tracked


class _Batcher:
    asarray, broadcast_to = staticmethod(as_tensor), staticmethod(torch.broadcast_to)

    def __init__(self, run: Callable[[Call, Sequence[Tensor]], list[Tensor]]) -> None:
        self.run = run

    def empty(self, beside: Tensor, meta: Meta) -> Tensor:
        return beside.new_empty(meta.shape, dtype=TO_TORCH[meta.dtype])

    def map(self, run: Callable[[Sequence[Tensor]], list[Tensor]], arrays: Args) -> list[Tensor]:
        samples = map(run, zip(*(x.unbind() for x in arrays), strict=True))
        return [torch.stack(each) for each in zip(*samples, strict=True)]


def in_batch(
    run: Callable[..., list[Tensor]], call: Call, info: Context, axes: Args, tensors: Args
) -> list[Tensor]:
    """Run a call under `torch.vmap`, and return results with the batch in front."""
    if call.op.random and info.randomness != "different":
        raise RuntimeError(f'{call.op.name}: under torch.vmap, randomness must be "different"')
    moved = [x if k is None else x.movedim(k, 0) for x, k in zip(tensors, axes, strict=True)]
    xp: Any = _Batcher(run)
    return batched(xp, call, info.batch_size, moved, [k is not None for k in axes])


def in_legacy_batch(op: Op, args: Args) -> Result:
    """Run a call on the batched gradients of `is_grads_batched=True` or `vectorize=True`."""
    call, tensors = Call.of(op, args), op.arrays_in(args)
    like = call.infer_meta([adapters.meta_of(op.name, x) for x in tensors])
    for level in range(1, _LEGACY_LEVELS):
        bare = [torch_private.remove_legacy_batch(x, level, 0, 0) for x in tensors]  # or empty
        if size := max(map(len, bare)):
            break
    are_batched = [len(x) > 0 for x in bare]
    arrays = [x if len(x) else given for x, given in zip(bare, tensors, strict=True)]
    xp: Any = _Batcher(Call.__call__)
    results = batched(xp, call, size, arrays, are_batched)
    return packed([torch_private.add_legacy_batch(x, 0, level) for x in results], like)


class _Transformed(torch.autograd.Function):
    @staticmethod
    def forward(call: Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(call(tensors))

    @staticmethod
    def setup_context(ctx: Context, inputs: Args, output: tuple[Tensor, ...]) -> None:
        call, *tensors = inputs
        ctx.op, ctx.results = call.op, [(x.shape, x.dtype, x.device) for x in output]
        if call.op.stops_gradient:
            return ctx.mark_non_differentiable(*output)
        ctx.save_for_forward(*save(call.op, ctx, call.args(tensors), output).arrays)

    @staticmethod
    def backward(ctx: Context, *grads: Tensor) -> Args:
        return None, *gradients(ctx.op, ctx, grads, ctx.needs_input_grad[1:])

    @staticmethod
    def jvp(ctx: Context, _: None, *tangents: Tensor | None) -> Args:
        """The gradient is linear in the results' gradients, so its own gradient is the tangent."""
        zeros = {j: _zeros(*each) for j, each in enumerate(ctx.results) if _is_inexact(each[1])}
        wanted = [t is not None and _is_inexact(t.dtype) for t in tangents]
        if ctx.op.stops_gradient or not zeros:
            return (None,) * len(ctx.results)
        # A graph enters forward mode's only level without telling `forward_ad`.
        unpack = functools.partial(forward_ad.unpack_dual, level=0)
        primals = [x if x is None else unpack(x).primal for x in ctx.saved_tensors]
        residuals = Residuals(primals, for_tangents(ctx.op, ctx.shapes))

        def pull_back(grads: dict[int, Tensor]) -> dict[int, Tensor]:
            listed = [grads.get(j) for j in range(len(ctx.results))]
            found = ctx.op.gradients(listed, residuals, wanted, _xp)
            return {k: x for k, x in enumerate(found) if x is not None and wanted[k]}

        with torch_private.forward_mode_enabled(True):  # or an outer `jvp` would get zeros
            found, push = torch.func.vjp(pull_back, zeros)[:2]
            [pushed] = push({k: tangents[k] for k in found}) if found else [zeros]
        return tuple(pushed.get(j) for j in range(len(ctx.results)))

    @staticmethod
    def vmap(info: Context, axes: Args, call: Call, *tensors: Tensor) -> tuple[Result, int]:
        return tuple(in_batch(Call.__call__, call, info, axes[1:], tensors)), 0


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _zeros(shape: Shape, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros((), dtype=dtype, device=device).expand(shape)


@torch.compiler.disable  # or `torch.func` around a compiled function would trace the library
def transformed(op: Op, args: Args) -> Result:
    """Run a call under `torch.func`, or with a tangent of forward mode."""
    call, tensors = Call.of(op, args), op.arrays_in(args)
    like = call.infer_meta([adapters.meta_of(op.name, x) for x in tensors])
    return packed(as_list(_Transformed.apply(call, *tensors)), like)
