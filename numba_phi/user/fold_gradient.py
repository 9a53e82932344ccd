"""The operator that runs the adjoint of a fold (see `adjoint`), and its own gradient."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from ..compiler.body.composed import Stage
from ..compiler.body.entry import ArgumentType
from ..compiler.launch import Target, Tree
from ..compiler.rules.scalars import Scalar, Scalars
from ..core import adapters
from ..core.backend import using
from ..core.context import DeviceContext
from ..core.dtypes import INT64, compute_dtype
from ..core.tensor import Argument, Array, DenseTensor, Meta, Shape, contiguous_strides
from ..funcs.fold.folding import Finisher, FoldSource
from ..funcs.fold.monoids import Accumulator
from ..funcs.fold.scan import scan_elements
from ..funcs.fold.summing import sum_to
from ..funcs.operands import Cast, Index, Windowed
from ..ops.definition import Args, PerCall, Result, as_list
from ..ops.op import Op
from . import lazy
from .adjoint import (
    Adjoint,
    Folded,
    Maps,
    NamedStep,
    Pushforward,
    Shares,
    Sparsity,
    TangentStep,
    UsersStep,
    floats_of,
)
from .fold_kernel import Fold
from .promotion import ArrayKind
from .pullback import Body
from .signature import Arguments, Signature, scalar_dtype
from .version import Bodies, launching


class Chain(NamedTuple):
    axes: Sequence[int]
    reverse: bool
    gives: str  # see `Adjoint`


@dataclass(frozen=True)
class _Backward(Stage):
    """Takes the gradients of some results, and then any results that were kept."""

    arity: int
    targets: tuple[int, ...]
    results: tuple[int, ...]
    kept: int

    def __call__(self, body: Body, *args: Scalar) -> Scalars:
        return body(*args[: self.arity])


def position_among(shape: Shape, axes: Sequence[int]) -> Index:
    """Return the row-major position among some axes."""
    steps = dict(zip(axes, contiguous_strides([shape[axis] for axis in axes]), strict=True))
    return Index(tuple(steps.get(axis, 0) for axis in range(len(shape))))


def _forward(op: str, call: Arguments) -> Arguments:
    """Return the call of the fold, from that of its adjoint."""
    *stages, last = (signature := call.signature).stages
    kinds = signature.given[last.arity :]  # type: ignore[attr-defined]
    numbers = [1 + (scalar_dtype(op, x).kind == "c") for x in kinds if type(x) is not ArrayKind]
    return Arguments(
        call.arrays[: len(call.arrays) - len(kinds) + len(numbers)],
        signature.replace(stages=stages, added=signature.added[: -len(kinds)]),
        call.sizes,
        call.scalars[: -sum(numbers)] if numbers and type(call.scalars) is tuple else call.scalars,
    )


class DifferentiableFold(Fold):
    _chain: Callable[[Any, int], Chain]  # of a call's options and its rank

    def __init__(self, function: FunctionType, options: dict[str, Any], bodies: Bodies) -> None:
        super().__init__(function, options, bodies)
        rules: Any = {"vjp": self._back_vjp, "batch": self._batch, "owner": self, "key": "back"}
        self.back = Op(f"{self.name}_grad", self._back_infer_meta, self._back_kernel, **rules)

    def can_raise(self, arrays: Sequence[Meta], signature: Signature, sizes: Shape) -> bool:
        if signature.stages and isinstance(signature.stages[-1], _Backward):
            arrays, signature, *_ = _forward(self.name, Arguments(arrays, signature, sizes, ()))
        return super().can_raise(arrays, signature, sizes)

    # ---- What is known before a launch ----

    def _with_step(self, folded: Folded) -> Folded:
        if folded.step:
            return folded
        if folded.name:  # whose state is one number for each value
            identity = Accumulator.named(folded.name, folded.states, folded.results).identity
            return folded._replace(step=NamedStep(folded.name), identity=identity)
        if self.body(self._combine).snapshot.large_tables:
            raise TypeError(f"{self.name}: a combine with over 32 KB of tables has no derivative")
        step = UsersStep(isinstance(self._identity, tuple))
        return folded._replace(step=step, identity=self._identity_for(folded))

    def adjoint(
        self, target: Target, folded: Folded, results: Sequence[int], gives: str
    ) -> Adjoint:
        folded = self._with_step(folded)
        pair = [ArgumentType(folded.states[0], members=folded.states)] * 2
        sparsity = self._of_stages(target, (Sparsity(folded.step),), pair).summary  # type: ignore[arg-type]
        return Adjoint.of(folded, results, gives, sparsity)

    def _folded_in(self, call: Arguments) -> Folded:
        return self.folded(self.values(*call[:3]), call.signature.stages)

    def _folded_for(self, call: Arguments) -> Folded:
        metas = [adapters.meta_of(self.name, x) for x in call.arrays]
        return self._folded_in(call._replace(arrays=metas))

    # ---- The operator ----

    def _back_infer_meta(
        self, op: str, arrays: list[Meta], signature: Signature, sizes: Shape, scalars: PerCall
    ) -> tuple[Meta, ...]:
        self._shape(arrays, signature, sizes)
        targets = [arrays[signature.places[k]] for k in signature.stages[-1].targets]  # type: ignore[attr-defined]
        return tuple(x.astype(x.dtype) for x in targets)

    def _states_before(
        self, dev_ctx: DeviceContext, call: Arguments, chain: Chain, kept: Sequence[DenseTensor]
    ) -> list[Tree]:
        """Return the total of the places before each, from the results if they hold that."""
        with self._source(dev_ctx, *call) as (source, accumulator):
            states, flipped = accumulator.dtypes, chain.axes if chain.reverse else ()
            if tuple(x.dtype for x in kept) != states:
                found = [dev_ctx.empty(source.shape, x) for x in states]
                outputs = [x.flipped(flipped) for x in found]
                how = accumulator, outputs, True, False, self.symbol
                scan_elements(dev_ctx, source.flipped(flipped), chain.axes, *how)
                return found
        if chain.gives == "exclusive":
            return list(kept)
        [axis], shift = chain.axes, 1 if chain.reverse else -1
        length = source.shape[axis]
        inside = (Index.along(kept[0], axis).within(-shift, length),)  # type: ignore[arg-type]
        return [Windowed(Cast(x.narrowed(axis, shift, length), x.dtype), inside, x) for x in kept]

    def _back_kernel(
        self,
        dev_ctx: DeviceContext,
        tensors: list[DenseTensor],
        signature: Signature,
        sizes: Shape,
        scalars: PerCall,
        out: tuple[DenseTensor, ...],
    ) -> None:
        """Scan the affine maps, and make the gradients of their totals in the same launch."""
        call, target = Arguments(tensors, signature, sizes, scalars), dev_ctx.target
        forward, name = _forward(self.name, call), f"{self.symbol}_grad"
        last: Any = signature.stages[-1]
        shape, count = self._shape(tensors, signature, sizes), len(signature.given) - last.kept
        chain = self._chain(signature.options, len(shape))
        with using(target):
            adjoint = self.adjoint(target, self._folded_in(forward), last.results, chain.gives)
        before = self._states_before(dev_ctx, forward, chain, tensors[len(tensors) - last.kept :])
        done, length = position_among(shape, chain.axes), math.prod(shape[k] for k in chain.axes)
        ends = [done, Index(tuple(-step for step in done.strides), length - 1)]
        places = [lazy.operand("index", INT64, x, (0, 0)) for x in ends[:: 1 - 2 * chain.reverse]]
        inputs = [*self.operands(dev_ctx.op, call)[:count], *before, *places]

        def entry(stage: Stage, *more: np.dtype) -> Any:
            added = signature.added[: len(signature.added) - last.kept]
            own = signature.replace(stages=(*forward.signature.stages, stage), added=added)
            dtypes = *adjoint.folded.states, INT64, INT64, *more
            return self.entry(target, tensors, own, (), list(map(ArgumentType, dtypes)))

        totals = adjoint.linear.states[-len(adjoint.parts) :]
        maps = entry(Maps(last.arity, adjoint))
        shares = entry(Shares(last.arity, last.targets, adjoint), *totals)
        are_whole = [math.prod(x.shape) == math.prod(shape) for x in out]
        whole = [
            x.broadcast_to(shape) if is_whole else dev_ctx.empty(shape, compute_dtype(x.dtype))
            for x, is_whole in zip(out, are_whole, strict=True)
        ]
        with (
            self.accumulator(dev_ctx, adjoint.linear) as accumulator,
            launching(dev_ctx, shares) as extras,
            launching(dev_ctx, maps) as addresses,
            self.explaining(),
        ):
            finisher = Finisher(shares, len(inputs), len(totals), extras, whole)
            source = FoldSource(maps, [*inputs, *addresses], shape, finisher=finisher)
            source = source.flipped(() if chain.reverse else chain.axes)
            scan_elements(dev_ctx, source, chain.axes, accumulator, (), True, False, name)
        if summed := [k for k, is_whole in enumerate(are_whole) if not is_whole]:

            @contextlib.contextmanager
            def prepare(which: Sequence[int]) -> Iterator[tuple[Any, list[Tree]]]:
                yield None, [whole[summed[k]] for k in which]

            sum_to(dev_ctx, prepare, shape, [out[k] for k in summed], name)

    # ---- Gradients ----

    def _by_adjoint(
        self, call: Arguments, wanted: Sequence[bool], grads: Mapping[int, Array], result: Result
    ) -> list[list[Array]]:
        """Return what a `vjp` does. A scan's results only spare it computing them again."""
        if grads and (self._out_dtypes or self._like is not None):  # which may store an integer
            floats = floats_of(self._folded_for(call).states)
            if not any(j in floats for j in grads):
                return self._pull_back(call, wanted, {j: [0.0] for j in grads})
            grads = {j: x for j, x in grads.items() if j in floats}
        found: list[Array] = [None] * len(call.arrays)
        places = {k: place for k, place in call.signature.places.items() if wanted[place]}
        if places and grads:
            kept = as_list(result)
            stage = _Backward(len(call.signature.given), tuple(places), tuple(grads), len(kept))
            each = self.back(*call.through(self.name, stage, [*grads.values(), *kept]))
            for place, grad in zip(places.values(), each, strict=True):
                found[place] = grad
        return [found]

    def _back_vjp(
        self,
        grad: Result,
        wanted: Sequence[bool],
        arrays: Args,
        signature: Signature,
        sizes: Shape,
        scalars: Args,
    ) -> list[list[Array]]:
        """`u @ (J.T @ g)` is `g @ (J @ u)`, and `J @ u` comes from a fold that carries tangents."""
        last: Any = signature.stages[-1]
        call = _forward(self.name, Arguments(arrays, signature, sizes, tuple(scalars)))
        moves = {k: x for k, x in zip(last.targets, grad, strict=True) if x is not None}
        found: list[Array] = [None] * len(arrays)
        if not moves:
            return [found]
        folded = self._with_step(self._folded_for(call))
        size, floats = len(folded.states), floats_of(folded.states)
        states = *folded.states, *(folded.states[k] for k in floats)
        results, grads, places = list(states), {}, {}
        given: list[Any] = signature.values(self.name, arrays, scalars)
        for k, j in enumerate((size + floats.index(j) for j in last.results), last.arity):
            grads[j] = x = given[k]
            if type(x) is Argument:
                grads[j] = complex(*x.values) if x.values[1:] else x.values[0]
            elif wanted[signature.places[k]]:
                places[j], results[j] = signature.places[k], self._dtype_of(x)
        identity = *folded.identity, *[0] * len(floats)
        longer = Folded(states, (*results,), None, TangentStep(folded.step, size), identity)  # type: ignore[arg-type]
        stage = Pushforward(last.arity, tuple(moves), folded.states, longer)
        pushed = call.through(self.name, stage, list(moves.values()))
        tangents = self.op(*pushed) if places else ()
        for j, place in places.items():
            found[place] = adapters.reshaped(tangents[j], tuple(arrays[place].shape))
        count = len(call.arrays)
        [own] = self._by_adjoint(pushed, [*wanted[:count], *[False] * len(moves)], grads, ())
        return [own[:count] + found[count:]]
