"""Derive a PyTorch custom operator from an `Op`: its schema, shapes, gradient and batching.

They are `torch.ops.numba_phi.*`, the form in which PyTorch's compiler, tracers and `vmap` see a
call. Their names and schemas are private.
"""

import array
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.checkpoint import CheckpointPolicy

from ..core import adapters, handles
from ..core.generator import Generator
from ..core.tensor import Meta, Real, Shape, Size
from ..funcs.op import Args, Op, Parameter, Result, as_list
from .torch_arrays import TO_TORCH, numpy_dtype
from .torch_autograd import Context, gradients, in_batch, save
from .torch_random import words_from
from .transforms import Call

CustomOp: TypeAlias = Any

_SCHEMA_TYPES = {
    Meta: "Tensor",
    Meta | None: "Tensor?",
    list[Meta]: "Tensor[]",
    list[Meta | None]: "Tensor?[]",
    Generator: "Tensor",  # a seed and an offset from `draw`, which keeps the operator pure
    Size: "SymInt",
    Real: "float",
    Shape: "SymInt[]",
    **{each: each.__name__ for each in (int, float, bool, str)},
    **{tuple[each, ...]: f"{each.__name__}[]" for each in (int, float)},  # type: ignore
    tuple[float, ...] | None: "float[]?",
}


def define(
    name: str, schema: str, run: Callable[..., Result], fake: Callable[..., Result], pure: bool
) -> CustomOp:
    """Register an operator. One that is not pure stays out of the compiler's CUDA graphs."""

    @torch.no_grad()
    def kernel(*args: object) -> Result:
        if forward_ad._current_level < 0:
            return run(*args)
        # Looking for a tangent needs this key, which a dispatch mode has turned off.
        with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
            return run(*args)

    custom = torch.library.custom_op(
        f"numba_phi::{name}",
        kernel,
        mutates_args=["handle"] if "(a!) handle" in schema else [],
        schema=schema,
        tags=[] if pure else [torch.Tag.cudagraph_unsafe],
    )
    custom.register_fake(fake)
    return custom


def _handle(number: int) -> Tensor:
    """Make an ordinary tensor of a number, whatever mode PyTorch is in."""
    with torch.inference_mode(False):
        return torch.frombuffer(array.array("q", [number]), dtype=torch.int64)


handles.make_with(_handle)
_draw = define(
    "draw",
    "(Tensor(a!) handle, int increment) -> Tensor",
    lambda handle, k: torch.tensor(
        handles.owner(handle)._draw(k), dtype=torch.uint64, device="cpu"
    ),
    lambda handle, k: handle.new_empty(2, dtype=torch.uint64),
    pure=False,
)
key_words = define(
    "key_words",
    "(Tensor state, SymInt[] shape) -> Tensor",
    lambda state, shape: words_from(state.tolist(), shape),
    lambda state, shape: state.new_empty(shape, dtype=torch.int64),
    pure=False,
)


@torch.compiler.allow_in_graph
def draw(handle: Tensor, increment: int) -> Tensor:
    """Advance a generator. A compiled checkpoint must save the state, and not draw another."""
    state, mode = _draw(handle, increment), get_proxy_mode()
    for node in reversed(mode.tracer.graph.nodes) if mode else ():
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        if torch.ops.numba_phi.draw.default in (node.target, *node.args[:1]):
            break
    return state


# ---- Shapes ----


def _frozen(op: Op, args: Args) -> Args:
    """Turn the lists that PyTorch makes of attributes back into tuples."""
    n = len(op.arrays)
    return *args[:n], *(tuple(each) if isinstance(each, list) else each for each in args[n:])


def with_metas(op: Op, args: Args) -> Args:
    def meta(parameter: Parameter, x: Tensor) -> Meta:
        adapters.check_array(op.name, x.shape, numpy_dtype(x.dtype))
        return Meta(tuple(x.shape), numpy_dtype(x.dtype), x.stride())

    return op.map_arrays(meta, _frozen(op, args))


def _each(function: Callable[..., Tensor], *results: Result) -> Result:
    """Apply a function to one result, or to each of a tuple or a list of them."""
    if isinstance(results[0], tuple | list):
        return type(results[0])(map(function, *results))
    return function(*results)


def fake(op: Op, *args: object) -> Result:
    first = op.arrays_in(args)[0]
    return _each(
        lambda x: first.new_empty_strided(x.shape, x.dense_strides(), dtype=TO_TORCH[x.dtype]),
        op.infer_meta(op.name, *with_metas(op, args)),
    )


# ---- Gradients ----


def _register_autograd(op: Op, custom: CustomOp) -> None:
    has_lists = op.gives_list or any(each.is_list for each in op.arrays)

    def setup_context(ctx: Context, inputs: Args, output: Result) -> None:
        save(op, ctx, _frozen(op, inputs), output)
        ctx.wanted = [x.requires_grad for x in op.arrays_in(inputs)]

    def backward(ctx: Context, grad: Result) -> tuple[Result, ...]:
        grads = iter(gradients(op, ctx, as_list(grad), ctx.wanted))
        found = op.map_arrays(lambda *_: next(grads), ctx.shapes)[: len(op.arrays)]
        if not has_lists:
            return *found, *[None] * (len(ctx.shapes) - len(found))
        # Here PyTorch takes a list that holds None for an attribute, and an empty one for tensors.
        pairs = zip(found, op.arrays, ctx.shapes, strict=False)
        found = [None if each.is_list and None in shapes else x for x, each, shapes in pairs]
        return *found, *([] if each == () else None for each in ctx.shapes[len(found) :])

    custom.register_autograd(backward, setup_context=setup_context)


# ---- Batching ----


def _batched(op: Op, custom: CustomOp, info: Context, axes: Args, *given: object) -> Result:
    def run(call: Call, tensors: Sequence[Tensor]) -> list[Tensor]:
        return as_list(custom(*call.args(tensors)))

    args = _frozen(op, given)
    flat = [each for k, p in enumerate(op.arrays) for each in _axes_of(p, args[k], axes[k])]
    results = in_batch(run, Call.of(op, args), info, flat, op.arrays_in(args))
    return results if op.gives_list else results[0] if len(results) == 1 else tuple(results), 0


def _axes_of(parameter: Parameter, arg: Result, axes: Result) -> list[int | None]:
    pairs = zip(arg, axes, strict=True) if parameter.is_list else [(arg, axes)]
    return [axis for x, axis in pairs if x is not None]


# ---- The operator ----


@functools.cache
def custom_op(op: Op) -> CustomOp:
    def run(*args: Tensor) -> Result:
        if op.random:
            args = *args[:-1], Generator(*args[-1].tolist())
        return op(*_frozen(op, args))

    results = op.infer_meta.__annotations__["return"]
    returns = {Meta: "Tensor", list[Meta]: "Tensor[]", tuple[Meta, Meta]: "(Tensor, Tensor)"}
    parameters = ", ".join(f"{_SCHEMA_TYPES[p.annotation]} {p.name}" for p in op.parameters)
    schema = f"({parameters}) -> {returns[results]}"
    custom = define(op.key, schema, run, functools.partial(fake, op), pure=not op.random)
    custom.register_vmap(functools.partial(_batched, op, custom))
    if op.vjp:
        _register_autograd(op, custom)
    return custom


def is_derivable(op: Op) -> bool:
    """Tell whether a schema can hold all the operator's parameters."""
    return all(each.annotation in _SCHEMA_TYPES for each in op.parameters)
