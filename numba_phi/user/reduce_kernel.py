"""`ReduceKernel`: a function of scalars, applied to arrays and reduced over some of their axes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core import adapters, checks
from ..core.context import DeviceContext
from ..core.dispatch import hooks, is_compiling
from ..core.dtypes import BOOL, HALVES
from ..core.tensor import Array, DenseTensor, Meta, Shape
from ..funcs.fold.monoids import NAMED, SCALED_PROD
from ..funcs.fold.reduce import reduce_elements
from ..funcs.operands import Index
from ..ops.definition import Args, Blocks, PerCall, Result, as_list
from ..ops.plans import MAX_PLANS
from .fold_gradient import Chain, DifferentiableFold, position_among
from .fold_kernel import FoldKernel
from .pullback import Nonzero, Tally, Unrounded
from .signature import Arguments, Signature
from .version import metas_of

Axis = int | Sequence[int] | None
_NEED_ELEMENTS = "max", "min", "argmax", "argmin"
_MERGED = 16  # chunks at a time


class ReduceOptions(NamedTuple):
    axis: tuple[int, ...] | None
    keepdims: bool
    is_chunk: bool = False  # it gives states, and its sizes end with its positions' layout

    def in_batch(self, rank: int) -> "ReduceOptions":
        axes = range(rank) if self.axis is None else self.axis
        return self._replace(axis=tuple(axis % rank + 1 for axis in axes))


_WHOLE = ReduceOptions(None, False)


class Reduction(DifferentiableFold):
    AUTOCASTS = True
    _FORGETFUL = "sum", "mean", None

    def _chain(self, how: ReduceOptions, rank: int) -> Chain:
        return Chain(self._axes(how, rank), False, "last")

    def _axes(self, how: ReduceOptions, rank: int) -> list[int]:
        if how.axis is None:
            return list(range(rank))
        axes = sorted(checks.axis(self.name, "axis", k, rank) for k in how.axis)
        if len(set(axes)) < len(axes):
            raise ValueError(f"{self.name}: axis must name each axis once, got {how.axis}")
        return axes

    def _steps(self, rank: int, *args: Any) -> list[int]:
        return [int(k not in self._axes(args[1].options, rank)) for k in range(rank)]

    def _infer_meta(
        self,
        op: str,
        arrays: list[Meta],
        signature: Signature,
        sizes: Shape,
        scalars: PerCall,
    ) -> Meta | tuple[Meta, ...]:
        values, how = self.values(arrays, signature, sizes), signature.options
        axes, folded = self._axes(how, len(values.shape)), self.folded(values, signature.stages)
        if self._name in _NEED_ELEMENTS and any(values.shape[axis] == 0 for axis in axes):
            raise ValueError(
                f"{op}: {self._name} of no elements has no value: the shape is "
                f"{list(values.shape)}, and the axes are {axes}"
            )
        for dtype in self._out_dtypes if self._name in ("argmax", "argmin") else ():
            count = math.prod(values.shape[axis] for axis in axes)
            if dtype.kind not in "iu" or count - 1 > np.iinfo(dtype).max:
                raise TypeError(f"{op}: out_dtypes must hold {count} positions, got {dtype}")
        kept = [k for k in range(len(values.shape)) if how.keepdims or k not in axes]
        shape = tuple(1 if k in axes else values.shape[k] for k in kept)
        strides = tuple(values.strides[k] for k in kept if values.strides)
        if how.is_chunk:
            return tuple(Meta(shape, dtype) for dtype in folded.states)
        results = tuple(Meta(shape, dtype, strides) for dtype in folded.results)
        return results if values.is_tuple else results[0]

    def _kernel(
        self,
        dev_ctx: DeviceContext,
        tensors: list[DenseTensor],
        signature: Signature,
        sizes: Shape,
        scalars: PerCall,
        out: DenseTensor | tuple[DenseTensor, ...],
    ) -> None:
        with self._source(dev_ctx, tensors, signature, sizes, scalars) as (source, accumulator):
            shape, outputs = source.shape, list(out) if isinstance(out, tuple) else [out]
            axes = self._axes(how := signature.options, len(shape))
            for axis in () if how.keepdims else axes:
                outputs = [x.expanded(axis) for x in outputs]
            if self._name and NAMED[self._name].second == "position":
                own = Index(sizes[-len(shape) - 1 : -1], sizes[-1]) if how.is_chunk else None
                source = source._replace(position=own or position_among(shape, axes))
                if not how.is_chunk and math.prod(shape[axis] for axis in axes) < 2**31:
                    accumulator = accumulator.with_short_positions()
            count = None if how.is_chunk else math.prod(shape[axis] for axis in axes)
            reduce_elements(dev_ctx, source, axes, accumulator, outputs, count, self.symbol)

    def _folding(self, signature: Signature, sizes: Shape, *shapes: Shape) -> tuple[int, Shape]:
        """Count the values in a result, and give any shape that it needs to line up with them."""
        shape = self._shape([Meta(tuple(x), BOOL) for x in shapes], signature, sizes)
        axes = self._axes(signature.options, len(shape))
        is_lined_up = signature.options.keepdims or len(axes) == len(shape)
        in_place = () if is_lined_up else [1 if k in axes else n for k, n in enumerate(shape)]
        return math.prod(shape[axis] for axis in axes), tuple(in_place)

    @functools.cached_property
    def _kept_folding(self) -> Callable[..., tuple[int, Shape]]:
        return functools.lru_cache(MAX_PLANS)(self._folding)

    def _vjp(
        self,
        grad: Result,
        wanted: Sequence[bool],
        result: Result,
        arrays: Args,
        signature: Signature,
        sizes: Shape,
        scalars: Args,
    ) -> Result:
        """Tell `Pullback` what it needs to share each result's gradient out among its values."""
        call, name = Arguments(arrays, signature, sizes, scalars), str(self._name)
        layout: Any = signature, sizes, *[x.shape for x in arrays]
        try:
            count, in_place = self._kept_folding(*layout)
        except TypeError:  # a tracer's sizes have no hash
            count, in_place = self._folding(*layout)

        def kept(x: Array) -> Array:
            return adapters.reshaped(x, in_place) if in_place and getattr(x, "shape", ()) else x

        added = {j: [kept(each)] for j, each in enumerate(as_list(grad)) if each is not None}
        if self._name is None:
            return self._by_adjoint(call, wanted, {j: x for j, [x] in added.items()}, ())
        if name in ("any", "all"):  # whose truth values `out_dtypes` may have made floats
            return self._pull_back(call, wanted, {j: [0.0] for j in added})
        if name == "sum" or not added:
            return self._pull_back(call, wanted, added)
        if name == "mean":
            return self._pull_back(call, wanted, {j: [*x, count] for j, x in added.items()}, name)
        results = as_list(result)
        if Nonzero() in signature.stages:  # whose results are pairs, of a number and its exponent
            added = {j // 2: [*x, kept(results[j])] for j, x in added.items() if j % 2 == 0}
            dtypes = tuple(self._dtype_of(results[2 * j]) for j in added)
            return self._pull_back(call, wanted, added, SCALED_PROD, dtypes)
        exponents: Args = ()
        if name == "prod":
            pairs = self.op(*call.through(self.name, Nonzero()).with_options(is_chunk=True))
            results, exponents = pairs[::2], pairs[1::2]
        elif name == "logsumexp" and any(self._dtype_of(results[j]) in HALVES for j in added):
            results = self.op(*call.through(self.name, Unrounded()))
        used = [kept(results[j]) for j in added]
        dtypes = tuple(map(self._dtype_of, used))
        # The shares of a logsumexp add up to 1 only as far as its result was not rounded.
        tallies = self._through(call, Tally(len(signature.given), tuple(added), name, dtypes), used)
        size = len(tallies) // len(added)
        for k, (j, each) in enumerate(added.items()):
            each += used[k], *map(kept, exponents[j : j + 1]), *tallies[k * size : (k + 1) * size]
        return self._pull_back(call, wanted, added, name, dtypes)

    def _chunks(
        self,
        blocks: Blocks,
        arrays: Args,
        signature: Signature,
        sizes: Shape,
        scalars: Args,
    ) -> Result:
        """Reduce each chunk to states, and merge those in a tree, from the last axis on."""
        values = self.values(metas_of(self.name, arrays), signature, sizes)
        shape, folded, how = values.shape, self.folded(values), signature.options
        axes, positions = self._axes(how, len(shape)), signature.positions("", sizes, shape)
        if count := math.prod(shape[axis] for axis in axes):
            first = tuple(axes if self._name else axes[-1:])  # a chunk's rows are not adjacent
            for_chunk = signature.replace(options=ReduceOptions(first, True, True))
            call = for_chunk, [*positions, position_among(shape, axes)], scalars
            of_window = functools.partial(self._of_window, call)
            states = blocks.windows(of_window, arrays, shape, first, folded.states)
            for axis in reversed(axes):
                merged = functools.partial(self._merged, (axis,), folded, 0)
                while states[0].shape[axis] > 1:
                    if max(states[0].chunks[axis]) == 1:
                        states = [x.rechunk({axis: _MERGED}) for x in states]
                    states = blocks.windows(merged, states, states[0].shape, [axis], folded.states)
            finished = functools.partial(self._merged, (), folded, count)
            results = blocks.windows(finished, states, states[0].shape)
        else:
            call = signature.replace(options=ReduceOptions(tuple(axes), True)), positions, scalars
            results = blocks.windows(functools.partial(self._of_window, call), arrays, shape, axes)
        firsts = [slice(1) if how.keepdims else 0] * len(shape)
        index = tuple(firsts[k] if k in axes else slice(None) for k in range(len(shape)))
        return blocks.results([x[index] for x in results])


_options = functools.lru_cache(maxsize=256)(ReduceOptions)


class ReduceKernel(FoldKernel):
    """Make a decorator that turns a function of scalars into a reduction of its values.

    `combine` is "sum", "mean", "prod", "max", "min", "argmax", "argmin", "any", "all" or
    "logsumexp". Or it is an associative function of two values, which need not commute, and comes
    with its `identity`. A body that returns a tuple gives several results in one pass. Arguments,
    dtypes and options are those of `ElementwiseKernel`, but sums of integers have 64 bits.

    >>> @phi.ReduceKernel("sum")
    ... def squared_distance(x, y):
    ...     return (x - y) ** 2
    >>> squared_distance(np.float32([[1, 2], [3, 4]]), np.float32([1, 1]), axis=1)
    array([ 1., 13.], dtype=float32)
    """

    _NAMES = tuple(name for name in NAMED if name != SCALED_PROD)
    _VERSION = Reduction
    _CALL_OPTIONS = "axis", "keepdims"

    def __call__(
        self,
        /,
        *args: Array,
        axis: Axis = None,
        keepdims: bool = False,
        out: Array = None,
        **named: Array,
    ) -> Result:
        """Reduce some axes of the broadcast shape, by default all of them."""
        if is_compiling():
            options = {"axis": axis, "keepdims": keepdims, "out": out}
            return hooks.torch_ops().users_kernel(self, args, {**named, **options})
        return self._run(args, named, out, self._call_options(axis, keepdims))

    def grad(
        self,
        /,
        *args: Array,
        out_grad: Result,
        axis: Axis = None,
        keepdims: bool = False,
        **named: Array,
    ) -> tuple[Array, ...]:
        """Return the gradient of each argument, as `ElementwiseKernel.grad` does.

        >>> phi.ReduceKernel("mean")(lambda x: x * x).grad([1.0, 3.0], out_grad=1.0)
        (array([1., 3.]),)
        """
        return self._grad(args, named, out_grad, self._call_options(axis, keepdims))

    def ptx(
        self, /, *args: Array, axis: Axis = None, keepdims: bool = False, **named: Array
    ) -> str:
        """Return the GPU's code for the launch that runs the body, as `ElementwiseKernel.ptx` does.

        >>> "bar.sync" in phi.ReduceKernel("max")(lambda x: abs(x)).ptx(np.float32)
        True
        """
        return self._listing(args, named, self._call_options(axis, keepdims))

    def _call_options(self, axis: Axis, keepdims: bool) -> ReduceOptions:  # type: ignore[override]
        if axis is None and keepdims is False:
            return _WHOLE
        if type(axis) is int and type(keepdims) is bool:
            return _options((axis,), keepdims)
        op, axes = self._name, axis if isinstance(axis, tuple | list) else [axis]
        checked = None if axis is None else tuple([checks.integer(op, "axis", k) for k in axes])
        return ReduceOptions(checked, checks.flag(op, "keepdims", keepdims))
