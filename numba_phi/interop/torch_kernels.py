"""Users' kernels in PyTorch's graphs, where they are all the custom operator `kernel`.

Its key stands for a kernel and its static arguments. The compiler keeps graphs on disk, so the key
is a digest of those, and means the same in every process.
"""

import itertools
import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends import disk_cache
from ..core import adapters
from ..core.generator import Drawn
from ..funcs.op import Args, Op, Result, as_list
from ..funcs.user_kernel import ArgumentTypes, stages_among
from .torch_autograd import Context, gradients, in_batch, save
from .torch_library import define, fake
from .transforms import Call, packed

_WORDS = 2**64
_PROCESS = secrets.token_hex(8)  # in place of a digest, while the package's source is being edited


class _Static(NamedTuple):
    kernel: Any
    key: str  # of the operator in the kernel, which makes a new one when its body changes
    types: ArgumentTypes
    how: Args
    kinds: str  # of the scalars: a "n"umber, a "w"ord that wrapped, or a state's word "0" or "1"


_statics: dict[str, _Static] = {}


def _args(key: str, arrays: Args, sizes: Args, numbers: Args, states: Args) -> tuple[Op, Args]:
    if key not in _statics:
        raise ReferenceError("the kernel that this graph uses does not exist in this process")
    (kernel, name, types, how, kinds), given, drawn = _statics[key], iter(numbers), iter(states)
    scalars = [
        Drawn(next(drawn), int(kind))
        if kind in "01"
        else next(given) + _WORDS * (kind == "w")
        if kind != "n"
        else next(given)
        for kind in kinds
    ]
    return getattr(kernel, name), (list(arrays), types, tuple(sizes), *how, scalars)


def _run(key: str, *given: Any) -> list[Tensor]:
    """A gradient keeps the body of the latest forward pass."""
    if (static := _statics.get(key)) and not stages_among(static.types):
        static.kernel._notice_changes()
    op, (*args, scalars) = _args(key, *given)
    return as_list(
        op(*args, [x.state.tolist()[x.word] if type(x) is Drawn else x for x in scalars])
    )


def _fake(*given: Any) -> list[Tensor]:
    op, args = _args(*given)
    return as_list(fake(op, *args))


def _setup_context(ctx: Context, inputs: Args, output: list[Tensor]) -> None:
    ctx.op, args = _args(*inputs)
    ctx.wanted, ctx.inputs = [x.requires_grad for x in inputs[1]], list(map(len, inputs[2:]))
    save(ctx.op, ctx, args, output)


def _backward(ctx: Context, grads: list[Tensor]) -> Args:
    sizes, numbers, states = ctx.inputs
    others: Args = None if sizes else [], None if numbers else [], [None] * states
    return None, gradients(ctx.op, ctx, grads, ctx.wanted), *others


def _batched(info: Context, axes: Args, *given: Any) -> tuple[list[Tensor], int]:
    def run(call: Call, tensors: Sequence[Tensor]) -> list[Tensor]:
        return as_list(recorded(call.op, call.args(tensors)))

    return in_batch(run, Call.of(*_args(*given)), info, axes[1], given[1]), 0


_SCHEMA = (
    "(str key, Tensor[] arrays, SymInt[] sizes, Scalar[] numbers, Tensor[] states) -> Tensor[]"
)
_kernel = define("kernel", _SCHEMA, _run, _fake, pure=True)
_random_kernel = define("random_kernel", _SCHEMA, _run, _fake, pure=False)
for _each in _kernel, _random_kernel:
    _each.register_autograd(_backward, setup_context=_setup_context)
    _each.register_vmap(_batched)


def _key(static: _Static) -> str:
    """Kernels with equal content get a key each, since what they read may change apart."""
    facts = static.kernel._content(), *static[1:]
    digest = disk_cache.name_for(getattr(static.kernel, static.key).name, facts) or repr(
        (_PROCESS, facts)
    )
    keys = (f"{digest}_{k}" for k in itertools.count())
    return next(key for key in keys if _statics.setdefault(key, static) == static)


def _kind(x: Any) -> str:
    return str(x.word) if type(x) is Drawn else "w" if type(x) is int and x >= 2**63 else "n"


def recorded(op: Op, args: Args) -> Result:
    """Run a call of a user's kernel as the custom operator."""
    arrays, types, sizes, *how, scalars = args
    like = Call.of(op, args).infer_meta([adapters.meta_of(op.name, x) for x in arrays])
    kinds = "".join(map(_kind, scalars))
    pairs = [(x, kind) for x, kind in zip(scalars, kinds, strict=True) if kind in "nw"]
    numbers = [x - _WORDS if kind == "w" else x for x, kind in pairs]
    states = [x.state for x in scalars if type(x) is Drawn]
    is_random = any(getattr(each, "is_seeded", False) for each in types)
    custom = getattr(torch.ops.numba_phi, "random_kernel" if is_random else "kernel").default
    key = _key(_Static(op.owner, op.key, types, tuple(how), kinds))
    return packed(custom(key, arrays, sizes, numbers, states), like)
