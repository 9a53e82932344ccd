"""The JAX binding: a traced call is a primitive, whose rules all come from the `Op`.

Its tangent is a second primitive, whose transpose is the operator's `vjp`. So reverse mode runs the
gradient's kernels and nothing else.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ...core import adapters
from ...core.tensor import Array, Meta
from ...ops.definition import Args, Residuals, Result, as_list
from ...ops.op import Op
from ...ops.transforms import Call, batched, for_tangents, packed
from . import jax_buffers
from .jax_arrays import ADAPTER
from .jax_narrowing import warn_if_rounded

_call_p, _tangent_p = Primitive("numba_phi"), Primitive("numba_phi_tangent")
_call_p.multiple_results = _tangent_p.multiple_results = True

# A `vjp` may ask for an array's device, which a tracer does not have.
_xp: Any = SimpleNamespace(**vars(jnp), device_of=lambda x: None)


def _is_inexact(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def _metas(op: Op, arrays: Sequence[Array]) -> list[Meta]:
    return [ADAPTER.meta(op.name, x) for x in arrays]


# ---- A call ----


@_call_p.def_abstract_eval
def _results(*arrays: ShapedArray, call: Call) -> list[ShapedArray]:
    """Inside `shard_map`, a result varies over the mesh as the arguments do."""
    metas, first = as_list(call.infer_meta(_metas(call.op, arrays))), arrays[0]
    whole = first.sharding.update(spec=jax.P())
    return [
        first.update(x.shape, jax.dtypes.canonicalize_dtype(x.dtype), False, sharding=whole)
        for x in metas
    ]


def _in_a_callback(*arrays: Array, call: Call) -> list[Array]:
    return jax_buffers.callback(call, _metas(call.op, arrays))(*arrays)


def _gathered(x: Array) -> Array:
    """Gather an array whose type says that it is sharded. Its gradient is then sharded again."""
    sharding = jax.typeof(x).sharding
    return jax.reshard(x, sharding.update(spec=jax.P())) if any(sharding.spec) else x


def _run(call: Call, arrays: Sequence[Array]) -> list[Array]:
    arrays = list(map(_gathered, arrays))
    varying = [set(jax.typeof(x).mat.varying) for x in arrays]
    lacking = [tuple(set().union(*varying) - own) for own in varying]
    pairs = zip(arrays, lacking, strict=True)
    return _call_p.bind(
        *(jax.lax.pcast(x, a, to="varying") if a else x for x, a in pairs), call=call
    )


class _Batcher:
    asarray, broadcast_to, run = map(staticmethod, (jnp.asarray, jnp.broadcast_to, _run))

    def empty(self, beside: Array, meta: Meta) -> Array:
        return jnp.empty(meta.shape, jax.dtypes.canonicalize_dtype(meta.dtype))

    def map(self, run: Callable[[Sequence[Array]], list[Array]], arrays: Args) -> list[Array]:
        return jax.lax.map(run, arrays)


def _batch(arrays: Args, axes: Args, *, call: Call) -> tuple[list[Array], list[int]]:
    moved = [x if k is None else jnp.moveaxis(x, k, 0) for x, k in zip(arrays, axes, strict=True)]
    size = next(x.shape[0] for x, k in zip(moved, axes, strict=True) if k is not None)
    xp: Any = _Batcher()
    results = batched(xp, call, size, moved, [k is not None for k in axes])
    return results, [0] * len(results)


# ---- Its derivative ----


@dataclass(frozen=True, eq=False, repr=False)
class _Linear:
    """A call's derivative. Its primitive takes the residuals, and then the wanted tangents."""

    op: Op
    shapes: Args
    are_given: Sequence[bool]  # for each residual
    wanted: Sequence[bool]
    results: Sequence[ShapedArray]

    def __repr__(self) -> str:
        return self.op.name

    def split(self, arrays: Args) -> tuple[Args, Args]:
        rest = iter(arrays)
        kept = [jnp.asarray(next(rest)) if is_given else None for is_given in self.are_given]
        return kept, list(rest)

    def pull_back(self, kept: Args, grads: Args) -> list[Array]:
        """Return the wanted gradients. JAX's complex ones are the conjugates of the operator's."""
        given = (_conjugate(x, self.op) for x in grads)
        listed = [next(given) if _is_inexact(x) else None for x in self.results]
        found = self.op.gradients(listed, Residuals(kept, self.shapes), self.wanted, _xp)
        return [_conjugate(x) for x, is_wanted in zip(found, self.wanted, strict=True) if is_wanted]


def _conjugate(x: Array, op: Op | None = None) -> Array:
    if x is None or (type(x) is ad.Zero and op and op.owner):  # which skips an unused result
        return None
    x = jnp.asarray(ad.instantiate_zeros(x))
    return jnp.conj(x) if jnp.iscomplexobj(x) else x


def _jvp(arrays: Args, tangents: Args, *, call: Call) -> tuple[list[Array], list[Array]]:
    arrays = list(map(jnp.asarray, arrays))  # a primitive may be given NumPy's, or plain numbers
    op, results = call.op, _call_p.bind(*arrays, call=call)
    pairs = zip(tangents, call.parameters(), strict=True)
    wanted = [type(t) is not ad.Zero and each.name not in op.unread for t, each in pairs]
    avals = [jax.typeof(x) for x in results]
    if op.stops_gradient or not any(wanted) or not any(map(_is_inexact, results)):
        return results, [ad.Zero(x.to_tangent_aval()) for x in avals]
    kept, shapes = op.residuals(call.args(arrays), results)
    live = (t for t, is_wanted in zip(tangents, wanted, strict=True) if is_wanted)
    linear = _Linear(op, shapes, [x is not None for x in kept], wanted, avals)
    pushed = iter(_tangent_p.bind(*(x for x in kept if x is not None), *live, linear=linear))
    return results, [
        next(pushed) if _is_inexact(x) else ad.Zero(x.to_tangent_aval()) for x in avals
    ]


def _transpose(grads: Args, *arrays: Array, linear: _Linear) -> list[Array]:
    kept, tangents = linear.split(arrays)
    pairs = zip(linear.pull_back(kept, grads), tangents, strict=True)
    return [None] * sum(linear.are_given) + [
        x if ad.is_undefined_primal(t) else None for x, t in pairs
    ]


def _push_forward(*arrays: Array, linear: _Linear) -> list[Array]:
    """The gradient is linear in the results' gradients, so its own gradient is the tangent."""
    linear = replace(linear, shapes=for_tangents(linear.op, linear.shapes))
    kept, tangents = linear.split(arrays)

    def pull_back(*grads: Array) -> list[Array]:
        pairs = zip(linear.pull_back(kept, grads), tangents, strict=True)
        return [jnp.zeros_like(t) if x is None else x for x, t in pairs]

    zeros = [ad.zeros_like_aval(x) for x in linear.results if _is_inexact(x)]
    return list(jax.vjp(pull_back, *zeros)[1](list(tangents)))


def _tangent_jvp(arrays: Args, tangents: Args, *, linear: _Linear) -> tuple[Args, Args]:
    live = {k: t for k, t in enumerate(tangents) if type(t) is not ad.Zero}

    def push(moved: dict[int, Array]) -> list[Array]:
        return _push_forward(*(moved.get(k, x) for k, x in enumerate(arrays)), linear=linear)

    return jax.jvp(push, [{k: arrays[k] for k in live}], [live])


def _tangent_batch(arrays: Args, axes: Args, *, linear: _Linear) -> tuple[Args, list[int]]:
    results = jax.vmap(functools.partial(_push_forward, linear=linear), tuple(axes))(*arrays)
    return results, [0] * len(results)


_call_p.def_impl(lambda *arrays, call: call(list(map(jnp.asarray, arrays))))
_tangent_p.def_impl(_push_forward)
_tangent_p.def_abstract_eval(lambda *_, linear: list(filter(_is_inexact, linear.results)))
mlir.register_lowering(_call_p, mlir.lower_fun(_in_a_callback))
mlir.register_lowering(_tangent_p, mlir.lower_fun(_push_forward))
ad.primitive_jvps.update({_call_p: _jvp, _tangent_p: _tangent_jvp})
ad.primitive_transposes[_tangent_p] = _transpose
batching.primitive_batchers[_call_p] = _batch
batching.primitive_batchers[_tangent_p] = _tangent_batch

# ---- The binding ----


def _as_jax(op: str, x: Array) -> Array:
    if isinstance(x, jax.Array):
        return x
    own = np.asarray(adapters.as_array(op, x))
    narrow = own.astype(jax.dtypes.canonicalize_dtype(own.dtype.newbyteorder("=")))
    if own.dtype.kind in "iu" and (narrow != own).any():
        raise OverflowError(f"{op}: an array's integers need 64 bits: turn on jax_enable_x64")
    return jnp.asarray(narrow)


def traced(op: Op, args: Args, out: Array) -> Result:
    """Run a call that has a tracer among its arrays."""
    if out is not None or op.writes or op.target:
        raise TypeError(f"{op.name}: cannot write to an array or use a table while JAX traces")
    arrays = [_as_jax(op.name, x) for x in op.arrays_in(args)]
    call = Call.of(op, args)
    like = call.infer_meta(_metas(op, arrays))
    for each in as_list(like):
        warn_if_rounded(each.dtype)
    return packed(_run(call, arrays), like)
