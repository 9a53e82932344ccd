"""What the bindings of PyTorch, JAX and Paddle share: a call without its arrays, and its batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, Self

from ..core import adapters
from ..core.tensor import Array, Meta, Shape
from .definition import Args, Parameter, Result, as_list
from .op import Op


@dataclass(frozen=True, eq=False, repr=False)
class Call:
    """An operator and its attributes, which takes its arrays as one flat list."""

    op: Op
    blanks: Args

    @classmethod
    def of(cls, op: Op, args: Args) -> Self:
        return cls(op, op.map_arrays(lambda *_: 0, args))

    def __repr__(self) -> str:
        return self.op.name

    def args(self, arrays: Sequence[Array]) -> Args:
        remaining = iter(arrays)
        return self.op.map_arrays(lambda *_: next(remaining), self.blanks)

    def parameters(self) -> list[Parameter]:
        """Return the parameter that each array belongs to."""
        return self.op.arrays_in(self.op.map_arrays(lambda parameter, _: parameter, self.blanks))

    def infer_meta(self, metas: Sequence[Meta]) -> Result:
        return self.op.infer_meta(self.op.name, *self.args(metas))

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        return as_list(self.op(*self.args(arrays)))


def for_tangents(op: Op, args: Args) -> Args:
    """Return a call's arguments for forward mode, which needs a gradient that is linear."""
    return op.owner.for_tangents(args) if op.owner else args


def packed(results: Sequence[Array], like: Result) -> Result:
    """Return a flat list of results in the form that the shape rule gave."""
    return type(like)(results) if isinstance(like, tuple | list) else results[0]


class Batcher(Protocol):
    """A framework's own operators, which a batch needs."""

    def asarray(self, x: Array) -> Array: ...

    def broadcast_to(self, x: Array, shape: Shape) -> Array: ...

    def empty(self, beside: Array, meta: Meta) -> Array: ...

    def run(self, call: Call, arrays: Sequence[Array]) -> list[Array]: ...

    def map(self, run: Callable[[Sequence[Array]], list[Array]], arrays: Args) -> list[Array]:
        """Run one sample at a time, and stack each result."""


def batched(
    xp: Batcher, call: Call, size: int, arrays: Sequence[Array], are_batched: Sequence[bool]
) -> list[Array]:
    """Run a batch through the operator's rule, or where that has none a sample at a time.

    The batch is the first axis of the arrays that have one, and of each result.
    """
    op, pairs = call.op, list(zip(arrays, are_batched, strict=True))
    own = [(adapters.meta_of(op.name, x), is_batched) for x, is_batched in pairs]
    metas = as_list(call.infer_meta([Meta(x.shape[skip:], x.dtype) for x, skip in own]))
    if size == 0:
        return [xp.empty(arrays[0], Meta((0, *x.shape), x.dtype)) for x in metas]

    def in_front(count: int) -> list[Array]:
        return [x if has_one else xp.broadcast_to(x, (count, *x.shape)) for x, has_one in pairs]

    are_kept = [each.name in op.unbatched for each in call.parameters()]
    if op.batch and not any(a and b for a, b in zip(are_kept, are_batched, strict=True)):
        fronted = zip(arrays, in_front(1 if op.broadcasts else size), are_kept, strict=True)
        if args := op.batch(size, *call.args([x if kept else y for x, y, kept in fronted])):
            results = xp.run(Call.of(op, args), list(map(xp.asarray, op.arrays_in(args))))
            return [_unfolded(xp, x, size, meta) for x, meta in zip(results, metas, strict=True)]
    return xp.map(lambda sample: xp.run(call, sample), in_front(size))


def _unfolded(xp: Batcher, x: Array, size: int, meta: Meta) -> Array:
    """Give a batch's result its own axis. A result of one sample's shape serves them all."""
    shape = size, *meta.shape
    return xp.broadcast_to(x, shape) if tuple(x.shape) == meta.shape else x.reshape(shape)
