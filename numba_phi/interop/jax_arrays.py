"""JAX's arrays and keys. Outside a trace, a call borrows the arrays and runs at once."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.core import trace_ctx
from jax.core import Tracer

from ..core import adapters
from ..core.adapters import Adapter, ViewRule
from ..core.dispatch import hooks
from ..core.generator import Generator, Key
from ..core.tensor import Array, Meta, Shape, contiguous_strides
from ..funcs.op import Args, Op, Result
from ..funcs.transfer import clone
from . import dlpack
from .foreign_arrays import ALIGNMENT, Borrowed, ForeignAdapter, given_back

_RUN_AT_ONCE = "EvalTrace", "JVPTrace", "LinearizeTrace"

# ---- Random state ----


def refuse_stateful(op: str) -> None:
    """Refuse to advance a generator in a function that JAX will run again, or for a batch."""
    trace = trace_ctx.trace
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


def warn_if_narrowed(dtype: np.dtype) -> None:
    if (narrow := jax.dtypes.canonicalize_dtype(dtype)) != dtype:
        message = f"a result of {dtype} is cut to {narrow}, since jax_enable_x64 is off"
        warnings.warn(f"numba_phi: {message}", stacklevel=1)


def _imported(device: Any, x: Borrowed) -> Array:
    if x.memory.address % ALIGNMENT:
        return given_back(clone(x))
    warn_if_narrowed(x.memory.dtype)
    result = jax.dlpack.from_dlpack(x)
    return result if result.device == device else jax.device_put(result, device)


class _JaxAdapter(ForeignAdapter):
    def binding(self, op: Op, args: Args, out: Array) -> Result:  # type: ignore[override]
        if op.random and isinstance(args[-1], Generator):
            refuse_stateful(op.name)
        if not any(isinstance(x, Tracer) for x in op.arrays_in(args)):
            return super().binding(op, args, out)
        return hooks.interop("jax_ops").traced(op, args, out)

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
        return Borrowed(memory, functools.partial(_imported, device), x)


ADAPTER = _JaxAdapter()


def adapter_for(cls: type) -> Adapter:
    return ADAPTER
