"""The Paddle binding: a call whose tensors need a gradient is a `PyLayer`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from ..core import adapters
from ..core.adapters import Adapter, ViewRule
from ..core.tensor import Array, Meta, Shape
from ..ops.definition import Args, Residuals, Result, as_list
from ..ops.op import Op
from ..ops.transforms import Call
from .foreign_arrays import Borrowed, ForeignAdapter

# A `vjp` calls functions by their names in the array API standard.
_xp: Any = SimpleNamespace(**vars(paddle))
_xp.expand_dims, _xp.device_of = paddle.unsqueeze, lambda x: x.device
_xp.astype = lambda x, dtype, device=None: (x if device is None else x.to(device)).astype(dtype)
_xp.promote_types = lambda a, b: paddle.float64 if paddle.float64 in (a, b) else paddle.float32


def _needs_gradient(x: Array) -> bool:
    return isinstance(x, Tensor) and not x.stop_gradient and paddle.is_grad_enabled()


def _unshared(found: Args, others: Args) -> list[Any]:
    """Copy each gradient that shares its memory, since Paddle adds to one in place."""
    seen, own = [x for x in others if x is not None], []
    for x in found:
        is_shared = x is not None and any(x._is_shared_buffer_with(y) for y in seen)
        own.append(x.clone() if is_shared else x)
        seen += [x] * (x is not None)
    return own


class _Once:
    """A hook that refuses a second backward pass, in which a `PyLayer` of Paddle 3.3.1 crashes."""

    def __init__(self, name: str) -> None:
        self.name, self.is_spent = name, False

    def __call__(self, grad: Tensor) -> None:
        if self.is_spent:
            raise RuntimeError(
                f"{self.name}: Paddle can take only one backward pass through this call, even "
                "with retain_graph=True: add the losses up, or make the call again"
            )


class _Layer(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, call: Call, once: _Once, *tensors: Tensor) -> Result:
        op, args = call.op, call.args(tensors)
        result = op(*args)
        # A saved result would hold this context, in a cycle that Python cannot see.
        kept, ctx.shapes = op.residuals(args, [x.detach() for x in as_list(result)])
        ctx.op, ctx.call, ctx.once = op, call, once
        ctx.wanted = [not x.stop_gradient for x in tensors]
        ctx.inputs = [(x.shape, x.dtype, x.device) for x in tensors]
        ctx.save_for_backward(*kept)
        ctx.versions = [x is not None and x.inplace_version for x in kept]
        if constant := [
            x for x in as_list(result) if not (x.is_floating_point() or x.is_complex())
        ]:
            ctx.mark_non_differentiable(*constant)
        ctx.set_materialize_grads(not op.owner)
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Args:
        """Paddle takes None for exactly those tensors that need no gradient."""
        ctx.once.is_spent = True
        kept = ctx.saved_tensor()
        if ctx.versions != [x is not None and x.inplace_version for x in kept]:
            raise RuntimeError(  # a `PyLayer` does not check this itself
                f"{ctx.op.name}: a tensor that its gradient needs has been changed in place"
            )
        if ctx.op.keeps_result and paddle.is_grad_enabled():  # the gradient has one of its own
            inputs = kept[: len(ctx.wanted)]
            kept = [*inputs, *ctx.op.kept_results(ctx.shapes, ctx.call(inputs))]
        found = ctx.op.gradients(grads, Residuals(kept, ctx.shapes), ctx.wanted, _xp)
        if ctx.op.owner:
            found = _unshared(found, [*grads, *kept])
        return tuple(
            None if not is_wanted else paddle.zeros(shape, dtype, device=device) if x is None else x
            for x, is_wanted, (shape, dtype, device) in zip(
                found, ctx.wanted, ctx.inputs, strict=True
            )
        )


class _PaddleAdapter(ForeignAdapter):
    def binding(self, op: Op, args: Args, out: Array) -> Result:  # type: ignore[override]
        arrays = op.arrays_in(args)
        if op.stops_gradient or not any(map(_needs_gradient, [*arrays, *as_list(out)])):
            return super().binding(op, args, out)
        if out is not None or not op.vjp:
            raise TypeError(
                f"{op.name}: a tensor needs a gradient, which would be lost "
                f"{'with out=' if op.vjp else 'here'}: pass x.detach() or use paddle.no_grad()"
            )
        call = Call.of(op, args)
        tensors = [
            x
            if isinstance(x, Tensor)
            else paddle.to_tensor(adapters.as_array(op.name, x), place="cpu")
            for x in arrays
        ]
        pairs = zip(tensors, call.parameters(), strict=True)
        inputs = (x.detach() if each.name in op.unread else x for x, each in pairs)
        result = _Layer.apply(call, once := _Once(op.name), *inputs)
        for x in filter(_needs_gradient, as_list(result)):
            x.register_hook(once)
        return result

    def mark_written(self, *arrays: Tensor) -> None:
        for x in arrays:
            x._bump_inplace_version()

    def meta(self, op: str, x: Tensor) -> Meta:
        return Meta(tuple(x.shape), np.dtype(str(x.dtype).removeprefix("paddle.")))

    def view(self, op: str, x: Tensor, rule: ViewRule) -> Tensor | None:
        """Views are Paddle's own. It deadlocks if freeing one imported tensor frees another."""
        layout = rule(tuple(x.shape), tuple(x.strides))
        return layout and x.reshape(layout[0])

    def split(self, joined: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
        parts = paddle.split(joined, [math.prod(shape[:-1]) for shape in shapes])
        return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]

    def borrowed(self, x: Tensor) -> Borrowed:
        return replace(super().borrowed(x.detach()), original=x)


_ADAPTER = _PaddleAdapter()


def adapter_for(cls: type) -> Adapter:
    return _ADAPTER
