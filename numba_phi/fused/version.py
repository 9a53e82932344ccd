"""`Fused`: the `Op` of a body on arrays.

Its sizes are those of the lazy operands, then the call's ints, and then its floats.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from types import FunctionType
from typing import Any

from ..compiler.body.composed import Linear
from ..core import adapters, checks
from ..core.backend import current_target
from ..core.context import DeviceContext
from ..core.symbols import Symbol, Tape, value_of
from ..core.tensor import Array, DenseTensor, Meta, Shape
from ..ops.definition import Args, Blocks, PerCall, Result, as_list
from ..ops.op import Op
from ..user.differentiable import checked_gradients
from ..user.elementwise import ElementwiseKernel
from ..user.promotion import ARRAY
from ..user.scalar_kernel import refuse_capture
from ..user.signature import Arguments, Signature, is_scalar
from ..user.version import Bodies, Version, metas_of
from . import chunks
from .graph import Node, ancestors, name_of
from .ranges import value_range
from .schedule.search import Schedule
from .scope import Scope
from .tracing import Chunk, Reverse, Traced, Tracing, Vmap

_MAX_RESULTS = 64


def _terms(arrays: Sequence[Meta], sizes: Shape) -> list[Any]:
    return [*(n for x in arrays for n in x.shape), *sizes]


def _tape(*terms: Any) -> Tape:
    return Tape(terms)


def first_saved(signature: Signature) -> int:
    """Return the place of the first result that is only there for the gradient."""
    count = signature.options.results
    is_forward = not any(isinstance(x, Reverse) for x in signature.stages)
    return max(count, 1) if count is not None and is_forward else 2 * _MAX_RESULTS


def _strides(result: Node, inputs: Sequence[Meta]) -> Shape:
    """Follow the layout of an argument that reaches a result in its shape."""
    own = (inputs[x.detail] for x in ancestors([result]) if x.kind == "input")
    return next((x.strides for x in own if x.shape == result.shape), ())


_filled = ElementwiseKernel(lambda y, value: value, like="y")


class Fused(Version):
    AUTOCASTS, CAN_BE_FOLLOWED, SNAPSHOT = True, False, Scope

    def __init__(self, function: FunctionType, options: dict[str, Any], bodies: Bodies) -> None:
        super().__init__(function, options, bodies)
        self.op = Op(
            self.name,
            self._infer_meta,
            self._kernel,
            vjp=self._vjp,
            keeps_result=True,
            first_kept=lambda args: first_saved(args[1]),
            batch=lambda size, arrays, signature, *rest: (
                arrays,
                signature.through(Vmap()),
                *rest,
            ),
            broadcasts=True,
            chunks=self._chunks,
            owner=self,
            key="op",
        )
        self._tapes = functools.lru_cache(maxsize=16, typed=True)(_tape)
        self._traces = functools.lru_cache(maxsize=16)(lambda *key: [])
        self._labels = functools.lru_cache(maxsize=16)(chunks.labels)
        self.planned: Arguments | None = None  # the latest call that made a plan, with no memory

    def traced(self, arrays: Sequence[Meta], signature: Signature, sizes: Shape) -> Traced:
        """Trace a call, or find it again if it has the same numbers, or the very same symbols."""
        tapes = {x.tape for x in _terms(arrays, sizes) if type(x) is Symbol}
        key = signature, name_of([(x.shape, x.dtype) for x in arrays]), name_of(sizes), *tapes
        if not (slot := self._traces(*key)):
            with self.explaining():
                scope: Any = self.body().snapshot
            slot.append(Tracing(self.name, scope, signature, sizes).of(arrays))
        return slot[0]

    def _on_symbols(
        self, arrays: Sequence[Meta], signature: Signature, sizes: Shape
    ) -> tuple[Traced, Sequence[Meta]]:
        """Trace as a plan does. Equal numbers would merge some of the folds that are saved."""
        terms = _terms(arrays, sizes)
        if not any(type(x) is Symbol for x in terms):
            is_plain = all(type(x) in (int, float) for x in terms)
            symbols: Any = iter((self._tapes if is_plain else _tape)(*terms).sizes)
            arrays = [replace(x, shape=tuple(itertools.islice(symbols, x.ndim))) for x in arrays]
            sizes = tuple(symbols)
        return self.traced(arrays, signature, sizes), arrays

    def _infer_meta(
        self, op: str, arrays: list[Meta], signature: Signature, sizes: Shape, scalars: PerCall
    ) -> Meta | tuple[Meta, ...]:
        traced, own = self._on_symbols(arrays, signature, sizes)
        found = self.metas(traced, own, signature)
        if own is arrays:
            return found
        results = tuple(replace(x, shape=value_of(x.shape)) for x in as_list(found))
        return results if isinstance(found, tuple) else results[0]

    def metas(self, traced: Traced, arrays: Sequence[Meta], signature: Signature) -> Result:
        op, (nodes, dtypes, is_tuple) = self.name, traced
        checks.at_most(op, "the number of results", len(nodes), _MAX_RESULTS)
        first = first_saved(signature)
        each = enumerate(zip(nodes, dtypes, strict=True))
        results = tuple(
            Meta(x.shape, y, _strides(x, arrays) if k < first else ()) for k, (x, y) in each
        )
        for x in results:
            adapters.check_array(op, x.shape, x.dtype)
        return results if is_tuple else results[0]

    def _kernel(
        self,
        dev_ctx: DeviceContext,
        tensors: list[DenseTensor],
        signature: Signature,
        sizes: Shape,
        scalars: PerCall,
        out: DenseTensor | tuple[DenseTensor, ...],
    ) -> None:
        results = self.traced(tensors, signature, sizes).results
        if any(each.is_seeded for each in signature.lazies):
            refuse_capture(dev_ctx, scalars)
        suffix = "_grad" * any(isinstance(x, Reverse) for x in signature.stages)
        with self.explaining():
            schedule = Schedule(dev_ctx, results, tensors, as_list(out), scalars)
            schedule.launch(self.symbol + suffix)
        if not signature.stages:
            own = [DenseTensor(value_of(x.shape), x.dtype, value_of(x.strides)) for x in tensors]
            self.planned = Arguments(own, signature, value_of(sizes), ()).with_options(results=None)

    def can_raise(self, arrays: Sequence[Meta], signature: Signature, sizes: Shape) -> bool:
        """Tell whether the host has to wait for a GPU."""
        nodes = ancestors(self._on_symbols(arrays, signature, sizes)[0].results)
        target = current_target()
        calls = [x.detail for x in nodes if x.kind == "call" and not x.detail.is_on_host]
        monoids = [x.detail.monoid for x in nodes if x.kind == "fold"]
        entries = [x.entry(target) for x in calls]
        entries += [x[0].combiner(target, x[1]) for x in monoids if not isinstance(x, str)]
        return any(x.summary.can_raise for x in entries)

    def fitting_int32(self, arrays: Sequence[Meta], signature: Signature, sizes: Shape) -> set[int]:
        results = self.traced(arrays, signature, sizes).results[: first_saved(signature)]
        ranges = {k: value_range(x) for k, x in enumerate(results) if x.dtype.kind == "i"}
        return {k for k, (low, high) in ranges.items() if low >= -(2**31) and high < 2**31}

    def check_accesses(self, args: Args, call: Arguments) -> None:
        """A body has no accesses of its own."""

    # ---- Chunks and shards ----

    def labels(
        self, arrays: Sequence[Meta], signature: Signature, sizes: Shape, marks_whole: bool = True
    ) -> tuple[Args, Args]:
        """Label the axes of the inputs, where an unread one has None, and of the own results."""
        results = self.traced(arrays, signature, sizes).results
        found = self._labels(tuple(results), marks_whole)
        own = {x.detail: found[x] for x in found if x.kind == "input"}
        inputs = [own.get(k) for k in range(len(arrays))]
        return inputs, [found[x] for x in results[: first_saved(signature)]]

    def in_chunks(self, arrays: Args, signature: Signature, axes: Args) -> Signature:
        """Split some axes, each of an array. A chunk's starts along them come before its sizes."""
        return signature.through(Chunk(tuple(x.shape for x in arrays), tuple(axes)))

    def _chunks(
        self, blocks: Blocks, arrays: Args, signature: Signature, sizes: Shape, scalars: Args
    ) -> Result:
        own, results = self.labels(metas_of(self.name, arrays), signature, sizes)
        labels = [y or [chunks.WHOLE] * x.ndim for x, y in zip(arrays, own, strict=True)]
        pairs = [(k, j) for k, x in enumerate(arrays) for j in range(x.ndim)]
        for k, j in pairs:
            if own[k] and len(arrays[k].chunks[j]) > 1 and labels[k][j] is chunks.WHOLE:
                raise ValueError(
                    f"{self.name}: no chunk may split an axis that the body folds, shifts or "
                    f"reshapes: call rechunk({{{j}: -1}}) on array {k} of its arguments"
                )
        split = {labels[k][j] for k, j in pairs if len(arrays[k].chunks[j]) > 1} - {chunks.WHOLE}
        pairs = [(k, j) for k, j in pairs if labels[k][j] in split]
        staged = self.in_chunks(arrays, signature, pairs)
        of_chunks = functools.partial(self._of_chunks, pairs, (staged, sizes, scalars))
        return blocks.results(blocks.labelled(of_chunks, arrays, labels, results))

    def _of_chunks(
        self, split: Args, call: Args, origins: Sequence[Shape], *arrays: Array
    ) -> Result:
        signature, sizes, scalars = call
        return self.op(arrays, signature, (*(origins[k][j] for k, j in split), *sizes), scalars)

    # ---- Gradients ----

    def for_tangents(self, args: Args) -> Args:
        arrays, signature, *rest = args
        return arrays, signature.through(Linear()), *rest

    def _vjp(
        self,
        grad: Result,
        wanted: Sequence[bool],
        result: Result,
        arrays: Args,
        signature: Signature,
        sizes: Shape,
        scalars: Args,
    ) -> list[list[Array]]:
        grads = [x for x in grad if x is not None]
        has_grad = tuple([x is not None for x in grad])
        backward, targets = backward_of(signature, tuple(wanted), len(result), has_grad)
        found: list[Array] = [None] * len(arrays)
        if grads and targets:
            each = self.op([*arrays, *result, *grads], backward, sizes, scalars)
            for k, x in zip(targets, each, strict=True):
                found[k] = x
        return [found]

    def gradients(self, call: Arguments, grad: Result) -> tuple[Array, ...]:
        """Return a gradient or None for each of a user's arguments."""
        signature = call.signature
        call, grads, wanted = checked_gradients(self.op, call, grad)
        if any(map(is_scalar, grads)):
            pairs = zip(as_list(self.op(*call)), grads, strict=True)
            grads = [_filled(y, x) if is_scalar(x) else x for y, x in pairs]
        [found] = self._vjp(grads, wanted, [], *call)
        count = len(signature.own) - signature.options.draws
        return tuple(
            found[signature.places[k]] if k in signature.places else None for k in range(count)
        )


@functools.lru_cache(maxsize=1024)
def backward_of(
    signature: Signature, wanted: Sequence[bool], saved: int, has_grad: Sequence[bool]
) -> tuple[Signature, Sequence[int]]:
    """Return the signature of a call's gradient, and the arrays whose gradients that gives."""
    targets, results = (tuple(k for k, x in enumerate(each) if x) for each in (wanted, has_grad))
    stage = Reverse(len(wanted), targets, saved, results)
    return signature.through(stage, [ARRAY] * (saved + len(results))), targets
