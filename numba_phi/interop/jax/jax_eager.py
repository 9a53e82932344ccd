"""Run an eager call on a GPU as a computation of XLA's.

XLA then owns the results and orders the kernels with its other work, so any array may be donated or
dropped at once. What is compiled depends only on the shapes and dtypes: it calls Python back, and
is handed the call there. The caller waits for that callback, and not for the GPU.
"""

import contextvars
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.core import Tracer
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import take_current_trace

from ...core import adapters
from ...core.tensor import Array, Meta, Shape
from ...ops.definition import Args, Result, as_list
from ...ops.op import Op
from ...ops.plans import MAX_PLANS
from ...ops.transforms import Call, packed
from .jax_buffers import Layouts
from .jax_narrowing import warn_if_rounded

PLATFORMS = {"gpu"}  # on the CPU, a computation inside one of JAX's own callbacks may deadlock
_POLL_SECONDS = 0.05
Forms = tuple[tuple[Shape, np.dtype], ...]

# For the plans of an operator: its results' forms, and the computations of its usual calls.
_known: weakref.WeakKeyDictionary[object, dict[object, Any]] = weakref.WeakKeyDictionary()


class _Mailbox:
    """Where a callback finds its job, and leaves the job's exception."""

    def __init__(self) -> None:
        self.job: Any = None
        self.errors: list[BaseException] = []
        self.is_done = threading.Lock()  # which the callback releases
        self.is_done.acquire()

    def run(self, context: Any, outputs: Args, *inputs: Any) -> None:
        try:
            self.job(context, outputs, inputs)
        except BaseException as error:
            self.errors.append(error)
        self.job = None
        self.is_done.release()


class _Computation:
    """Runs any job on buffers of some shapes and dtypes. Each thread takes a mailbox of its own."""

    def __init__(self, inputs: Forms, results: Forms, has_x64: bool) -> None:
        self.layouts = Layouts([Meta(*x) for x in inputs], [Meta(*x) for x in results])
        self._idle: list[tuple[_Mailbox, Callable[..., list[Array]]]] = []

    def __call__(self, job: Callable[..., None], arrays: Sequence[Array]) -> list[Array]:
        try:
            box, function = self._idle.pop()
        except IndexError:
            box = _Mailbox()
            function = jax.jit(buffer_callback(box.run, self.layouts.results))
        box.job = functools.partial(contextvars.copy_context().run, job)
        with take_current_trace():
            results = function(*arrays)
        while not box.is_done.acquire(timeout=_POLL_SECONDS):
            if results[0].is_ready():
                results[0].block_until_ready()  # which raises if XLA failed before the callback
        errors, box.errors = box.errors, []
        self._idle.append((box, function))  # not after an interruption, when it may yet run
        if errors:
            raise errors.pop()
        return results


_computation = functools.lru_cache(4 * MAX_PLANS)(_Computation)


def _forms(arrays: Sequence[Array]) -> Forms:
    return tuple([(x.shape, x.dtype) for x in arrays])


def _infer_meta(call: Call, arrays: Sequence[Array]) -> Result:
    """Apply the shape rule, which is slow for a user's kernel, once for each kind of call."""
    op = call.op
    metas = [adapters.meta_of(op.name, x) for x in arrays]
    if not op.recorded:
        return call.infer_meta(metas)
    attrs = [tuple(x) if type(x) is list else x for x in call.blanks[: op.fixed]]
    key = _forms(metas), *attrs
    return _known.get(op.plans, {}).get(key) or _keep(op, key, call.infer_meta(metas))


def _keep(op: Op, key: object, value: Any) -> Any:
    known = _known.setdefault(op.plans, {})
    if len(known) >= MAX_PLANS:
        known.clear()
    known[key] = value
    return value


def _key_of(op: Op, args: Args, arrays: Sequence[Array]) -> object:
    """Return all that decides the computation of a call on concrete JAX arrays alone, or None."""
    if not (op.recorded and (op.is_flat or op.is_listed)):
        return None
    key = [jax.config.jax_enable_x64, jax.sharding.get_abstract_mesh().empty]
    for x in arrays:
        if isinstance(x, Tracer) or not isinstance(x, jax.Array) or x.weak_type:
            return None
        key += x.shape, x.dtype, x.sharding
    return *key, *args[op.inputs : op.fixed]


def run_again(op: Op, args: Args, arrays: Sequence[Array]) -> Result:
    """Run a call like one that `run_if_fit` has taken, or else return None."""
    if not (found := _known.get(op.plans, {}).get(_key_of(op, args, arrays))):
        return None
    (computation, like), count, rest = found, len(arrays), args[op.inputs :]

    def args_of(buffers: Args) -> Args:
        return (*buffers[:count], *rest) if op.is_flat else (buffers[:count], *rest)

    job = functools.partial(computation.layouts.run, op, args_of)
    return packed(computation(job, arrays), like)


def run(op: Op, args: Args, operands: Sequence[Array]) -> Result:
    """Run a call on the device of the operands, which begin with its JAX arrays in their order.

    Return None if XLA would not call back exactly once: with nothing to compute, or under a mesh.
    """
    call, arrays = Call.of(op, args), op.arrays_in(args)
    metas = as_list(like := _infer_meta(call, arrays))
    if (
        not any(x is not None and x.size for x in metas)
        or not jax.sharding.get_abstract_mesh().empty
    ):
        return None
    for each in metas:
        warn_if_rounded(each.dtype)
    computation = _computation(_forms(operands), _forms(metas), jax.config.jax_enable_x64)
    if not computation.layouts.is_narrowed and (key := _key_of(op, args, arrays)):
        _keep(op, key, (computation, like))

    def args_of(buffers: Args) -> Args:
        rest = iter(buffers)
        return call.args([next(rest) if isinstance(x, jax.Array) else x for x in arrays])

    return packed(
        computation(functools.partial(computation.layouts.run, op, args_of), operands), like
    )


def run_if_fit(op: Op, args: Args) -> Result:
    """Run a call that only reads JAX's arrays on one GPU, and perhaps host arrays after those."""
    first, *_ = arrays = op.arrays_in(args)
    if op.writes or op.target or not isinstance(first, jax.Array):
        return None
    device, *others = place = first.sharding.device_set
    if others or device.platform not in PLATFORMS:
        return None
    operands = [x for x in arrays if not isinstance(x, np.ndarray | list | tuple)]
    if not all(isinstance(x, jax.Array) and x.sharding.device_set == place for x in operands):
        return None
    return run(op, args, operands)


@functools.cache
def stream_of(device: Any) -> int:
    """Return the stream on which XLA computes on a GPU."""
    seen: list[int] = []

    def ask() -> None:
        x = jax.device_put(np.zeros(1, np.uint8), device)
        _Computation(_forms([x]), _forms([x]), False)(lambda at, *_: seen.append(at.stream), [x])

    with ThreadPoolExecutor(1) as thread:  # which is in no trace and under no mesh
        thread.submit(ask).result()
    return seen[0]
