"""Users' kernels in PyTorch's graphs, where they are all the custom operator `kernel`.

Its key stands for a kernel and its static arguments. The compiler keeps graphs on disk, so the key
is a digest of those, and means the same in every process. A call that no CUDA graph may replay is
the operator `random_kernel`, whose states end with a version if the graph follows the kernel.
"""

import contextvars
import dataclasses
import functools
import itertools
import operator
import secrets
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...compiler import disk_cache
from ...core import adapters
from ...core.generator import Drawn
from ...core.tensor import Meta
from ...ops.definition import Args, Result, as_list
from ...ops.op import Op
from ...ops.transforms import Call, packed
from ...user.signature import Signature
from . import torch_versions
from .torch_autograd import Context, gradients, in_batch, save
from .torch_library import define, fake, save_result_of
from .torch_random import is_concrete, settled

_WORDS = 2**64
_PROCESS = secrets.token_hex(8)  # in place of a digest, while the package's source is being edited


class _Static(NamedTuple):
    op: Op  # as the tracer saw it
    kernel: Any  # which had it then, unless that is gone
    signature: Signature
    kinds: str  # of the scalars: a "n"umber, a "w"ord that wrapped, or a state's word "0" or "1"
    probe: tuple[tuple[Meta, ...], int] | None  # if it follows: tiny arrays, and a count of sizes


_statics: dict[str, _Static] = {}
_fitting: weakref.WeakKeyDictionary[Op, set[str]] = weakref.WeakKeyDictionary()
# While a backward pass or a batch is being traced, the version that its call had.
_version: contextvars.ContextVar[Tensor | None] = contextvars.ContextVar("version", default=None)


def _static(key: str) -> _Static:
    if key not in _statics:
        raise ReferenceError("the kernel that this graph uses does not exist in this process")
    return _statics[key]


def _fits(key: str, op: Op) -> bool:
    """Tell whether a later version of a kernel has the results that a graph expects."""
    if key in (known := _fitting.setdefault(op, set())):
        return True
    traced, _, signature, _, probe = _statics[key]
    metas, count = probe or ((), 0)

    def dtypes(each: Op) -> object:
        results = each.infer_meta(each.name, list(metas), signature, (1,) * count, ())
        return type(results) is tuple, [x.dtype for x in as_list(results)]

    if dtypes(op) == dtypes(traced):
        known.add(key)
    return key in known


def _args(key: str, arrays: Args, sizes: Args, numbers: Args, states: Args) -> tuple[Op, Args]:
    (op, _, signature, kinds, probe), given, drawn = _static(key), iter(numbers), iter(states)
    if probe and is_concrete(states[-1]):
        op = getattr(torch_versions.op_of(states[-1]).owner, op.key)
        if not _fits(key, op):
            raise TypeError(
                f"{op.name}: the dtypes of its results have changed since this graph was traced"
            )
    scalars = [
        Drawn(next(drawn), int(kind))
        if kind in "01"
        else next(given) + _WORDS
        if kind == "w"
        else next(given)
        for kind in kinds
    ]
    return op, (list(arrays), signature, (*sizes, *given), settled(scalars) if states else scalars)


def _run(*given: Any) -> list[Tensor]:
    op, args = _args(*given)
    return as_list(op(*args))


def _fake(*given: Any) -> list[Tensor]:
    op, args = _args(*given)
    return as_list(fake(op, *args))


def _with_version(key: str, states: Args) -> contextvars.Context:
    """Return a context in which calls of the kernel are recorded with the version of this one."""
    context = contextvars.copy_context()
    if _statics[key].probe and not is_concrete(states[-1]):
        context.run(_version.set, states[-1])
    return context


def _setup_context(ctx: Context, inputs: Args, output: list[Tensor]) -> None:
    ctx.op, args = _args(*inputs)
    ctx.wanted, ctx.inputs = [x.requires_grad for x in inputs[1]], list(map(len, inputs[2:]))
    ctx.key, ctx.states = inputs[0], inputs[-1]
    save(ctx.op, ctx, args, output)


def _backward(ctx: Context, grads: list[Tensor]) -> Args:
    sizes, numbers, states = ctx.inputs
    others: Args = None if sizes else [], None if numbers else [], [None] * states
    found = _with_version(ctx.key, ctx.states).run(gradients, ctx.op, ctx, grads, ctx.wanted)
    return None, found, *others


def _batched(info: Context, axes: Args, *given: Any) -> tuple[list[Tensor], int]:
    def run(call: Call, tensors: Sequence[Tensor]) -> list[Tensor]:
        return as_list(recorded(call.op, call.args(tensors)))

    call, context = Call.of(*_args(*given)), _with_version(given[0], given[-1])
    return context.run(in_batch, run, call, info, axes[1], given[1]), 0


_SCHEMA = (
    "(str key, Tensor[] arrays, SymInt[] sizes, Scalar[] numbers, Tensor[] states) -> Tensor[]"
)
_kernel = define("kernel", _SCHEMA, _run, _fake, pure=True)
_random_kernel = define("random_kernel", _SCHEMA, _run, _fake, pure=False)
for _each in _kernel, _random_kernel:
    _each.register_autograd(_backward, setup_context=_setup_context)
    _each.register_vmap(_batched)


def _present_version(key: str) -> Tensor:
    return torch_versions.version_of(torch_versions.present(_static(key).kernel))


define(
    "version",
    "(str key) -> Tensor",
    _present_version,
    lambda key: torch.empty(1, dtype=torch.int64, device="cpu"),
    pure=False,
    tags=[torch.Tag.nondeterministic_seeded],  # so that no compiler takes it for a constant
)


def _key(static: _Static) -> str:
    """Kernels with equal content get a key each, since what they read may change apart."""
    facts = static.op.owner.content(), static.op.key, *static[2:]
    digest = disk_cache.name_for(static.op.name, facts) or repr((_PROCESS, facts))
    keys = (f"{digest}_{k}" for k in itertools.count())
    return next(key for key in keys if _statics.setdefault(key, static) == static)


def _kind(x: Any) -> str:
    return str(x.word) if type(x) is Drawn else "w" if type(x) is int and x >= 2**63 else "n"


def recorded(op: Op, args: Args) -> Result:
    """Run a call of a user's kernel as the custom operator."""
    kernel, (arrays, signature, sizes, scalars) = op.owner.kernel(), args
    metas = [adapters.meta_of(op.name, x) for x in arrays]
    like = Call.of(op, args).infer_meta(metas)
    kinds = "".join(map(_kind, scalars))
    pairs = [(x, kind) for x, kind in zip(scalars, kinds, strict=True) if kind in "nw"]
    numbers = [x - _WORDS if kind == "w" else x for x, kind in pairs]
    floats = [x for x in sizes if isinstance(x, float | torch.SymFloat)]  # which come last
    states = [x.state for x in scalars if type(x) is Drawn]
    is_live, version = torch_versions.is_live(op), _version.get()
    follows = version is not None or (
        is_live and op.owner.CAN_BE_FOLLOWED and torch_versions.follows(kernel)
    )
    tiny = tuple(dataclasses.replace(x, shape=(1,) * x.ndim) for x in metas)
    probe = (tiny, len(sizes)) if follows else None
    key = _key(_Static(op, kernel, signature, kinds, probe))
    if follows:
        states.append(_ask_for_version(key) if version is None else version)
    if is_live and not signature.stages:
        fits = functools.partial(_fits, key) if follows else functools.partial(operator.is_, op)
        torch_versions.guard(kernel, key if follows else op, fits)
    is_random = any(each.is_seeded for each in signature.lazies)
    is_replayable = not (follows or is_random or _can_raise(op, metas, signature, sizes))
    custom = getattr(torch.ops.numba_phi, "kernel" if is_replayable else "random_kernel").default
    return packed(
        custom(key, arrays, sizes[: len(sizes) - len(floats)], numbers + floats, states), like
    )


def _ask_for_version(key: str) -> Tensor:
    version = torch.ops.numba_phi.version.default(key)
    save_result_of(torch.ops.numba_phi.version.default)
    return version


def _can_raise(op: Op, metas: list[Meta], signature: Signature, sizes: Args) -> bool:
    """Tell whether the host has to wait for a call, or refuses it, as it may a gradient."""
    try:
        return op.owner.can_raise(metas, signature, sizes)
    except TypeError:
        return True
