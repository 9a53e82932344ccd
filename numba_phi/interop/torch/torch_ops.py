"""The PyTorch binding: what happens to a call that autograd, a tracer or `vmap` has to see."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...core import adapters
from ...core.adapters import Adapter
from ...core.dispatch import hooks, is_dtensor
from ...core.generator import AnyGenerator, Drawn, Generator, Key, Undrawn, default_generator, draw
from ...core.tensor import Array, Shape, Size
from ...ops.definition import Args, Parameter, Result, as_list
from ...ops.op import Op, registry
from ...user import base, signature
from ...user.lazy import Lazy, LazyType
from . import torch_kernels, torch_library, torch_private, torch_random, torch_table
from .torch_arrays import ADAPTER, has_tangent
from .torch_autograd import as_tensor, in_legacy_batch, transformed, with_backward
from .torch_operands import is_host_scalar, stored, stored_after_all
from .torch_private import dual_level, is_transforming, is_zero_tensor
from .torch_random import Default, device_of

signature.SYMBOLIC.update({torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool})
_HALVES = torch.float16, torch.bfloat16
_LAZY = "a lazy operand of numba_phi"
_FAR = 2**62  # a size beyond any array, which a schema can still hold


def _tensors(op: Op, args: Args) -> list[Tensor]:
    return [x for x in op.arrays_in(args) if isinstance(x, Tensor)]


def _has_dtensor(op: Op, args: Args, out: Array) -> bool:
    tensors = [*_tensors(op, args), *as_list(out)]
    if is_transforming() and not torch.compiler.is_dynamo_compiling():
        tensors = [torch.func.debug_unwrap(x) for x in tensors if isinstance(x, Tensor)]
    return any(is_dtensor(x) for x in tensors)


def _has_legacy_batch(op: Op, args: Args) -> bool:
    return any(map(torch_private.is_legacy_batched, _tensors(op, args)))


def _as_tensors(op: Op, args: Args, out: Array) -> Args:
    """Make tensors of all the arrays, and refuse a call whose gradient would be lost."""

    def convert(parameter: Parameter, x: Array) -> Tensor:
        is_constant = op.stops_gradient or parameter.name in op.unread
        return as_tensor(x).detach() if is_constant else as_tensor(x)

    if out is not None or not (op.vjp or op.stops_gradient):
        tensors = [*_tensors(op, args), *as_list(out)]
        if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in tensors):
            cause = "with out=" if op.vjp else "in a kernel that writes" if op.owner else "here"
            raise TypeError(
                f"{op.name}: a tensor requires grad, and its gradient would be lost {cause}: "
                "pass x.detach() or call under torch.no_grad()"
            )
    return op.map_arrays(convert, args)


def differentiate(op: Op, args: Args, out: Array) -> Result:
    """Run a call in which an ordinary tensor requires grad, and which no plan records as it is."""
    if is_transforming() or dual_level() >= 0:
        return record(op, args, out)
    args = _as_tensors(op, args, out)
    return op(*args) if op.stops_gradient else with_backward(op, args, op.arrays_in(args))


def _is_transformed(op: Op, args: Args) -> bool:
    """Tell whether `torch.func` or forward mode has to see a call, and can do so as a function."""
    if is_transforming():
        if not torch_private.is_functionalizing():
            return True
        if dual_level() >= 0 and not op.stops_gradient:
            raise TypeError(f"{op.name}: there is no forward mode under torch.func.functionalize")
        return False
    return dual_level() >= 0 and any(map(has_tangent, _tensors(op, args)))


def record(op: Op, args: Args, out: Array) -> Result:
    """Run a call for a transform or a tracer, or on tensors with no memory of their own."""
    args = _as_tensors(op, args, out)
    if _has_dtensor(op, args, out):
        return hooks.interop("torch.torch_dtensor").call(op, args, out)
    args = _on_one_device(op, args, out)
    if op.writes:
        return _writing_kernel(op, args)
    if _has_legacy_batch(op, args):
        return stored(op, in_legacy_batch(op, args), out)
    is_function = (op.vjp or op.stops_gradient) and _is_transformed(op, args)
    return stored(op, transformed(op, args) if is_function else _as_custom(op, args), out)


def items_with_outs(op: str, kernel: Any, items: Args, outs: Args) -> Args:
    """Run a `foreach` whose overlaps cannot be seen, so that no item reads what another wrote."""
    are_plain = all(isinstance(x, Tensor) and not is_dtensor(x) for own in outs for x in own)
    if not are_plain or not all(any(isinstance(x, Tensor) for x in args) for args in items):
        copies = [[x.clone() if isinstance(x, Tensor) else x for x in args] for args in items]
        return [kernel(*args, out=own) for args, own in zip(copies, outs, strict=True)]
    return stored_after_all(op, [kernel(*args) for args in items], outs, lambda x, y: y.copy_(x))


def _on_one_device(op: Op, args: Args, out: Array) -> Args:
    """Put 0-d tensors on the host, such as the keys that `vmap` drew, beside the others."""
    device = device_of([x for x in (*_tensors(op, args), *as_list(out)) if isinstance(x, Tensor)])
    if device.type == "cpu" or op.writes:
        return args
    return op.map_arrays(lambda _, x: x.to(device) if is_host_scalar(x) else x, args)


def _as_custom(op: Op, args: Args) -> Result:
    if torch.jit.is_tracing() and any(each.annotation is Shape for each in op.parameters):
        raise TypeError(f"{op.name}: torch.jit.trace cannot record it: use torch.export")
    if op.owner:
        return torch_kernels.recorded(op, args)
    if op.key in torch_table.CALLS:
        return torch_table.CALLS[op.key](*args)
    args = [_for_schema(op, *pair) for pair in zip(op.parameters, args, strict=True)]
    _register(op.key)
    return getattr(torch.ops.numba_phi, op.key).default(*args)


def _for_schema(op: Op, parameter: Parameter, arg: Result) -> Result:
    if op.random and parameter is op.parameters[-1]:
        return torch_library.draw(arg, op.random)
    return max(-_FAR, min(arg, _FAR)) if parameter.annotation is Size else arg


def _writing_kernel(op: Op, args: Args) -> Result:
    """Refuse, unless the cause is zeros that autograd has left without memory."""
    tensors = op.arrays_in(args)
    if not any(is_zero_tensor(x) for x in tensors):
        raise TypeError(
            f"{op.name}: a kernel that writes needs tensors that have memory, and so works "
            "neither under torch.func nor under a tracer other than torch.compile"
        )
    written = op.writes(*torch_library.with_metas(op, args)) if op.writes else ()
    if any(is_zero_tensor(tensors[k]) for k in written):
        raise TypeError(f"{op.name}: autograd's zeros have no memory, and so are not writable")
    return op(*op.map_arrays(lambda _, x: x.clone() if is_zero_tensor(x) else x, args))


def autocast(op: Op, args: Args) -> Args:
    """Widen the half tensors of a call under autocast, as far as the operator asks."""
    floats = [x for x in _tensors(op, args) if x.is_floating_point()]
    if not floats or not torch.is_autocast_enabled(floats[0].device.type):
        return args
    if op.autocast == "mixed" and all(x.dtype == floats[0].dtype for x in floats):
        return args
    return op.map_arrays(lambda _, x: x.float() if getattr(x, "dtype", 0) in _HALVES else x, args)


# ---- Under torch.compile ----


@torch.compiler.assume_constant_result
def _register(key: str) -> bool:
    return bool(torch_library.custom_op(registry[key]))


# A saved graph may name any of them.
for _op in filter(torch_library.is_derivable, list(registry.values())):
    torch_library.custom_op(_op)


@torch.compiler.assume_constant_result
def _dual_level() -> int:
    return dual_level()


@torch.compiler.disable
def outside_the_graph(function: Callable[..., Result], *args: object, **kwargs: object) -> Result:
    return function(*args, **kwargs)


def while_compiling(op: Op, args: Args, out: Array) -> Result:
    """Record a call that `torch.compile` is reading. One with no tensor breaks the graph."""
    if not _tensors(op, args):
        return outside_the_graph(op, *args, out=out)
    if _has_dtensor(op, args, out):
        if op.random or op.key in torch_table.CALLS:
            return outside_the_graph(op, *args, out=out)
        return _operator_in_graph(op.key, _dual_level(), *args, out=out)
    args = _on_one_device(op, _as_tensors(op, args, out), out)
    level, is_active = _dual_level(), is_transforming()
    if op.random and is_active:
        args = _for_each_sample(args[0]), *args[1:]
    if (is_active or level >= 0) and op.vjp and not op.random:
        return stored(op, _operator_in_graph(op.key, level, *args), out)
    return stored(op, _as_custom(op, args), out)


@torch.compiler.allow_in_graph
def _for_each_sample(x: Tensor) -> Tensor:
    return torch_random.for_each_sample(x)


def _record_at(level: int, op: Op, args: Args, out: Array) -> Result:
    if level <= dual_level():
        return record(op, args, out)
    with torch_private.at_dual_level(level):
        return record(op, args, out)


@torch.compiler.allow_in_graph
def _operator_in_graph(key: str, level: int, *args: object, out: Array = None) -> Result:
    return _record_at(level, registry[key], args, out)


@torch.compiler.assume_constant_result
def _is_stale(token: str) -> bool:
    """Tell whether the compiled function has changed what a kernel reads, or a body may draw."""
    snapshots = base.by_token[token]._present().snapshots()
    return any(x.may_draw or torch_private.has_written(x.globals, x.holders) for x in snapshots)


def users_kernel(kernel: Any, args: Args, named: dict[str, Any]) -> Result:
    """Record a call of a user's kernel. The compiler does not read past `_kernel_in_graph`."""
    values = [*args, *[x for name, x in named.items() if name not in kernel._CALL_OPTIONS]]
    if not any(isinstance(x, Tensor) for x in values) or _is_stale(kernel._token):
        return outside_the_graph(kernel, *args, **named)
    flags = (str, tuple, torch.dtype) if kernel.IS_TRACED else ()
    positional = [_plain(x, values, flags) for x in args]
    plain = {
        name: x if name in (*kernel._CALL_OPTIONS, "out") else _plain(x, values, flags)
        for name, x in named.items()
    }
    return _kernel_in_graph(kernel._token, _dual_level(), *positional, **plain)


def _plain(x: Any, beside: Args, flags: tuple[type, ...]) -> Any:
    """Return an argument as a graph can hold it, where a lazy operand is a tuple after a mark."""
    if isinstance(x, Lazy):
        x = x.beside(*beside)
        state = x.state[0].state if isinstance(x.state[0], Drawn) else x.state
        return _LAZY, tuple(x.type), x.sizes, state, x.key
    is_array = not isinstance(x, (int, float, complex, *flags))
    return as_tensor(x) if is_array and x is not None else x


def _restored(x: Any) -> Any:
    if not (isinstance(x, tuple) and x[:1] == (_LAZY,)):
        return x
    _, cls, sizes, state, key = x
    words = (
        (Drawn(state, 0), Drawn(state, 1)) if isinstance(state, Tensor) else tuple(map(int, state))
    )
    return Lazy(LazyType(*cls), tuple(sizes), words, tuple(key))  # type: ignore[arg-type]


@torch.compiler.allow_in_graph
def _kernel_in_graph(
    token: str, level: int, /, *args: Any, out: Array = None, **named: Any
) -> Result:
    kernel = base.by_token[token]
    options = kernel._call_options(**{name: named.pop(name) for name in kernel._CALL_OPTIONS})
    restored = tuple(map(_restored, args)), {name: _restored(x) for name, x in named.items()}
    return kernel._recorded(*restored, out, options, functools.partial(_record_at, level))


# ---- Random state in a graph ----


def default_in_graph(arrays: Sequence[object]) -> Generator | Default:
    tensors = [x for x in arrays if isinstance(x, Tensor)]
    if default_generator.is_seeded or not tensors:
        return default_generator
    return Default(device_of(tensors))


def draw_in_graph(op: str, generator: AnyGenerator, k: int) -> Any:
    """Advance a generator each time that a graph runs."""
    if not isinstance(generator, Generator):
        if not torch.compiler.is_dynamo_compiling():
            raise TypeError(f"{op}: in a graph, generator must be a numba_phi.Generator")
        return outside_the_graph(draw, op, generator, k)
    return _for_operand(generator, k, keyed_depth(op))


def undrawn_in_graph(undrawn: Undrawn, arrays: Sequence[object]) -> Any:
    """Do as `Undrawn.draw` does, each time that a graph runs."""
    generator = Default(device_of([x for x in arrays if isinstance(x, Tensor)]))
    state = _for_operand(generator, undrawn.k, undrawn.depth)
    if undrawn.state is None:
        undrawn.state = state
    return undrawn.state


def _for_operand(generator: Generator | Default, k: int, depth: int) -> Any:
    state = torch_library.draw(generator, k)
    return Key(*_keys_in_graph(state, depth)) if depth else (Drawn(state, 0), Drawn(state, 1))


def keyed_depth(op: str) -> int:
    return _keyed_depth(op) if is_transforming() else 0


@torch.compiler.assume_constant_result
def _keyed_depth(op: str) -> int:
    return torch_random.keyed_depth(op)


@torch.compiler.allow_in_graph
def _keys_in_graph(state: Tensor, depth: int) -> tuple[Tensor, ...]:
    return tuple(torch_random.keys(lambda shape: torch_library.key_words(state, shape), depth))


def adapter_of(x: Array) -> Adapter:
    return ADAPTER if isinstance(x, Tensor) else outside_the_graph(adapters.of, x)
