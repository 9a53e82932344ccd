"""JAX's arrays and keys.

Outside a trace a call runs at once: on a GPU through `jax_eager`, and else on borrowed arrays.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.extend.core import find_top_trace, take_current_trace

from ...core import adapters
from ...core.adapters import HOST, Adapter, ViewRule
from ...core.dispatch import hooks
from ...core.generator import Generator, Key
from ...core.tensor import Array, Meta, Shape, contiguous_strides
from ...ops.definition import Args, Result
from ...ops.op import Op
from ...ops.transfer import clone
from .. import dlpack
from ..foreign_arrays import ALIGNMENT, Borrowed, ForeignAdapter, given_back
from . import jax_eager
from .jax_narrowing import check_fits, warn_if_rounded

_RUN_AT_ONCE = "EvalTrace", "JVPTrace", "LinearizeTrace"

# ---- Random state ----


def refuse_stateful(op: str) -> None:
    """Refuse to advance a generator in a function that JAX will run again, or for a batch."""
    trace = find_top_trace(())
    while trace is not None:
        if type(trace).__name__ not in _RUN_AT_ONCE:
            raise TypeError(
                f"{op}: under jax.jit, jax.vmap or a loop of JAX's, every run would repeat the "
                "samples: pass a JAX key as generator="
            )
        trace = getattr(trace, "parent_trace", None)


def words_of(op: str, key: Array) -> Key:
    """Return a key's two words. Another kind of key draws them."""
    is_typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    if key.shape != (() if is_typed else (2,)) or not (is_typed or key.dtype == np.uint32):
        raise TypeError(f"{op}: generator must be one JAX key, got {jax.typeof(key)}")
    words = jax.random.key_data(key)
    return Key(*(words if words.shape == (2,) else jax.random.bits(key, (2,), np.uint32)))


# ---- The arrays ----


def _imported(beside: Array, x: Borrowed) -> Array:
    """Make a result an array on the device of another, and committed to it only if that is."""
    [device], on_gpu = beside.devices(), x.memory.device != HOST
    with take_current_trace(), jax.default_device(device):
        if on_gpu and (copy := jax_eager.run(clone, (x,), [beside])) is not None:
            return copy  # XLA cannot donate a GPU's memory that it does not own
        if x.memory.address % ALIGNMENT:
            return given_back(clone(x))
        if (narrow := jax.dtypes.canonicalize_dtype(x.memory.dtype)) != x.memory.dtype:
            warn_if_rounded(x.memory.dtype)
            check_fits(x, narrow)
        if on_gpu:
            return jax.device_put(jax.dlpack.from_dlpack(x), device, may_alias=False)
        values = x.memory.as_numpy(True).view(x.memory.dtype)
        return jax.device_put(values, device if beside.committed else None, may_alias=True)


def _weakened(op: Op, args: Args, arrays: Sequence[Array]) -> Args:
    """Keep weakly typed arrays, such as JAX makes of Python's numbers, out of type promotion."""
    are_weak = [isinstance(x, jax.Array) and x.weak_type for x in arrays]
    if not op.owner or op.writes or not any(are_weak):
        return args
    return op.owner.weakened(args, are_weak)


def _together(op: Op, args: Args, own: Sequence[Array]) -> Args:
    """Let uncommitted arrays follow a committed one to its device, as in JAX's own operators."""
    places = [x.sharding.device_set for x in own if x.committed]
    if not places or len(places) == len(own) or len(places[0]) > 1:
        return args
    [device] = places[0]

    def moved(_: object, x: Any) -> Array:
        is_free = isinstance(x, jax.Array) and not x.committed
        follows = is_free and next(iter(x.devices())).platform == device.platform
        return jax.device_put(x, device) if follows else x

    with take_current_trace():
        return op.map_arrays(moved, args)


class _JaxAdapter(ForeignAdapter):
    def binding(self, op: Op, args: Args, out: Array) -> Result:  # type: ignore[override]
        if op.random and isinstance(args[-1], Generator):
            refuse_stateful(op.name)
        arrays = op.arrays_in(args)
        if out is None and (result := jax_eager.run_again(op, args, arrays)) is not None:
            return result
        args = _weakened(op, args, arrays)
        if any(isinstance(x, Tracer) for x in arrays):
            return hooks.interop("jax.jax_ops").traced(op, args, out)
        args = _together(op, args, [x for x in arrays if isinstance(x, jax.Array)])
        result = jax_eager.run_if_fit(op, args) if out is None else None
        return super().binding(op, args, out) if result is None else result

    def meta(self, op: str, x: Array) -> Meta:
        if not isinstance(x.dtype, np.dtype):
            raise TypeError(f"{op}: arrays of {x.dtype} are not supported")
        adapters.check_array(op, x.shape, x.dtype)
        return Meta(x.shape, x.dtype)

    def view(self, op: str, x: Array, rule: ViewRule) -> Array | None:
        """Let JAX reshape. Two of its arrays must not share memory, since one may be donated."""
        layout = rule(self.meta(op, x).shape, contiguous_strides(x.shape))
        return layout and x.reshape(layout[0])

    def split(self, joined: Array, shapes: Sequence[Shape]) -> list[Array]:
        if not isinstance(joined, Tracer):
            return super().split(joined, shapes)
        parts = jax.lax.split(joined, [int(np.prod(shape[:-1])) for shape in shapes])
        return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]

    def borrowed(self, x: Array) -> Borrowed:
        """An array is immutable, whatever it reports. Results go to its device."""
        device, *others = x.devices()
        if others:
            raise TypeError("it is on several devices, so call under jax.jit or jax.shard_map")
        memory = dlpack.borrow(x)._replace(writable=False)
        importer = functools.partial(_imported, x)
        if memory.device == HOST:
            return Borrowed(memory, importer, x)
        # JAX cannot donate an array while a capsule of it lives, so XLA's stream waits for us.
        return Borrowed(memory._replace(owner=x), importer, x, jax_eager.stream_of(device))


ADAPTER = _JaxAdapter()


def adapter_for(cls: type) -> Adapter:
    return ADAPTER
