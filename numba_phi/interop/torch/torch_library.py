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
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.checkpoint import CheckpointPolicy

from ...core import adapters, handles
from ...core.generator import Generator, default_generator, is_seeded
from ...core.tensor import Meta, Real, Shape, Size
from ...ops.definition import Args, Parameter, Result, as_list
from ...ops.op import Op
from ...ops.transforms import Call, packed
from . import torch_private
from .torch_arrays import TO_TORCH, numpy_dtype
from .torch_autograd import Context, gradients, in_batch, save
from .torch_random import Default, default_on, words_from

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
    name: str,
    schema: str,
    run: Callable[..., Result],
    fake: Callable[..., Result],
    pure: bool,
    tags: Sequence[torch.Tag] = (),
) -> CustomOp:
    """Register an operator. One that is not pure stays out of the compiler's CUDA graphs."""

    @torch.no_grad()
    def kernel(*args: object) -> Result:
        if torch_private.dual_level() < 0:
            return run(*args)
        with torch_private.seeing_tangents():
            return run(*args)

    custom = torch.library.custom_op(
        f"numba_phi::{name}",
        kernel,
        mutates_args=["handle"] if "(a!) handle" in schema else [],
        schema=schema,
        tags=[*tags] if pure else [*tags, torch.Tag.cudagraph_unsafe],
    )
    custom.register_fake(fake)
    return custom


def _handle(number: int) -> Tensor:
    """Make an ordinary tensor of a number, whatever mode PyTorch is in."""
    with torch.inference_mode(False):
        return torch.frombuffer(array.array("q", [number]), dtype=torch.int64)


handles.make_with(_handle)


def _state(generator: Generator | Default, k: int) -> Tensor:
    if isinstance(generator, Default) and generator.gives_keys():
        raise RuntimeError(
            "numba_phi: a compiled random call cannot be captured in a CUDA graph, since each "
            'replay would repeat the samples: compile with mode="reduce-overhead" instead'
        )
    return torch.tensor(generator._draw(k), dtype=torch.uint64, device="cpu")


define(
    "draw",
    "(Tensor(a!) handle, int increment) -> Tensor",
    lambda handle, k: _state(handles.owner(handle), k),
    lambda handle, k: handle.new_empty(2, dtype=torch.uint64),
    pure=False,
)
define(  # The handle's value is not read. That it counts as written keeps the draws in order.
    "draw_default",
    "(Tensor(a!) handle, int increment, Device device) -> Tensor",
    lambda handle, k, device: _state(default_generator if is_seeded() else default_on(device), k),
    lambda handle, k, device: handle.new_empty(2, dtype=torch.uint64),
    pure=False,
)
key_words = define(
    "key_words",
    "(Tensor state, SymInt[] shape) -> Tensor",
    lambda state, shape: words_from(state.tolist(), shape),
    lambda state, shape: state.new_empty(shape, dtype=torch.int64),
    pure=False,
)


def save_result_of(operator: CustomOp) -> None:
    """Have a compiled checkpoint save what the latest call returned, and not make it again."""
    mode = get_proxy_mode()
    for node in reversed(mode.tracer.graph.nodes) if mode else ():
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        if operator in (node.target, *node.args[:1]):
            break


@torch.compiler.allow_in_graph
def _draw(name: str, *args: object) -> Tensor:
    operator = getattr(torch.ops.numba_phi, name).default
    state = operator(*args)
    save_result_of(operator)
    return state


def draw(generator: Generator | Default, increment: int) -> Tensor:
    """Advance a generator each time that a graph runs, and return its seed and offset."""
    if isinstance(generator, Default):
        return _draw("draw_default", default_generator._handle, increment, generator.device)
    return _draw("draw", generator._handle, increment)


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


def fake(op: Op, *args: object) -> Result:
    empty = op.arrays_in(args)[0].new_empty_strided
    metas = as_list(like := op.infer_meta(op.name, *with_metas(op, args)))
    return packed([empty(x.shape, x.dense_strides(), dtype=TO_TORCH[x.dtype]) for x in metas], like)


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
