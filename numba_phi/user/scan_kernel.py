"""`ScanKernel`: a function of scalars, applied to arrays and accumulated along one axis."""

import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ..core import adapters, checks
from ..core.context import DeviceContext
from ..core.dispatch import hooks, is_compiling
from ..core.dtypes import HALVES
from ..core.tensor import Array, DenseTensor, Meta, Shape
from ..funcs.fold.reduce import reduce_elements
from ..funcs.fold.scan import scan_elements
from ..ops.definition import Args, Blocks, PerCall, Result, as_list
from .adjoint import Folded
from .elementwise import ElementwiseKernel
from .fold_gradient import Chain, DifferentiableFold
from .fold_kernel import FoldKernel
from .pullback import Tally, Unrounded
from .signature import Arguments, Signature
from .version import metas_of


class ScanOptions(NamedTuple):
    axis: int
    reverse: bool
    exclusive: bool
    gives: str = "results"  # or for a chunk, its "states" or their "totals"

    def in_batch(self, rank: int) -> "ScanOptions":
        return self._replace(axis=self.axis % rank + 1)

    def backwards(self, exclusive: bool = False) -> dict[str, Any]:
        """Return the options of a call that runs the other way."""
        return {"axis": self.axis, "reverse": not self.reverse, "exclusive": exclusive}

    def in_order(self, x: Array) -> Array:
        """View a chunk with the scan's axis in front, running in its direction."""
        return x.swapaxes(0, self.axis)[:: -1 if self.reverse else 1]

    def in_place(self, x: Array) -> Array:
        """Undo `in_order`."""
        return x[:: -1 if self.reverse else 1].swapaxes(0, self.axis)


class Scan(DifferentiableFold):
    _FORGETFUL: ClassVar[Sequence[str | None]] = ("sum",)

    def _chain(self, how: ScanOptions, rank: int) -> Chain:
        return Chain([how.axis % rank], how.reverse, "exclusive" if how.exclusive else "inclusive")

    def _steps(self, rank: int, *args: object) -> list[int]:
        return [1] * rank

    def _infer_meta(
        self,
        op: str,
        arrays: list[Meta],
        signature: Signature,
        sizes: Shape,
        scalars: PerCall,
    ) -> Meta | tuple[Meta, ...]:
        values, how = self.values(arrays, signature, sizes), signature.options
        if not values.shape:
            raise ValueError(f"{op}: a scan needs an axis, and the arguments have none")
        axis = checks.axis(op, "axis", how.axis, len(values.shape))
        folded = self.folded(values, signature.stages)
        if how.gives != "results":
            is_total = how.gives == "totals"
            shape = tuple(1 if is_total and k == axis else n for k, n in enumerate(values.shape))
            return tuple(Meta(shape, dtype) for dtype in folded.states)
        results = tuple(Meta(values.shape, dtype, values.strides) for dtype in folded.results)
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
        how = signature.options
        with self._source(dev_ctx, tensors, signature, sizes, scalars) as (source, accumulator):
            axis, outputs = how.axis % len(source.shape), out if isinstance(out, tuple) else [out]
            if how.reverse:
                source, outputs = source.flipped([axis]), [x.flipped([axis]) for x in outputs]
            if how.gives == "totals":
                reduce_elements(dev_ctx, source, [axis], accumulator, outputs, None, self.symbol)
            else:
                flags = how.exclusive, how.gives == "results"
                scan_elements(dev_ctx, source, [axis], accumulator, outputs, *flags, self.symbol)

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
        """A value's gradient is a scan of the results' gradients, which runs the other way."""
        call, how = Arguments(arrays, signature, sizes, scalars), signature.options
        grads = {j: each for j, each in enumerate(as_list(grad)) if each is not None}
        if self._name not in ("sum", "logsumexp"):
            return self._by_adjoint(call, wanted, grads, result)
        if self._name == "sum" or not grads:
            added = {j: [SUM(x, **how.backwards(how.exclusive))] for j, x in grads.items()}
            return self._pull_back(call, wanted, added)
        halves = [j for j in grads if self._dtype_of(as_list(result)[j]) in HALVES]
        grads.update({j: _SINGLE(grads[j]) for j in halves})
        if how.exclusive or halves:
            result = self.op(*call.through(self.name, Unrounded()).with_options(exclusive=False))
        if how.exclusive:
            grads = {j: _SHIFT(x, **how.backwards(True)) for j, x in grads.items()}
        ys = [as_list(result)[j] for j in grads]
        dtypes, added = tuple(map(self._dtype_of, ys)), {}
        shares = self._through(
            call, Tally(len(signature.given), tuple(grads), "logsumexp", dtypes), ys
        )
        for (j, x), y, share in zip(grads.items(), ys, shares, strict=True):
            # The shares so far add up to 1 only as far as the result was not rounded.
            total = _DECAYED(share, y, -1, axis=how.axis, reverse=how.reverse)[0]
            added[j] = [_DECAYED(_PER(x, total), y, 1, **how.backwards())[0], y]
        return self._pull_back(call, wanted, added, "logsumexp", dtypes)

    def _chunks(
        self,
        blocks: Blocks,
        arrays: Args,
        signature: Signature,
        sizes: Shape,
        scalars: Args,
    ) -> Result:
        """Reduce each chunk, scan those totals, and then scan each chunk from the one before it."""
        values, how = self.values(metas_of(self.name, arrays), signature, sizes), signature.options
        shape, folded, axis = values.shape, self.folded(values), how.axis % len(values.shape)
        positions, how = signature.positions("", sizes, shape), how._replace(axis=axis)
        call = signature.replace(options=how._replace(gives="totals")), positions, scalars
        of_window = functools.partial(self._of_window, call)
        totals = blocks.windows(of_window, arrays, shape, [axis], folded.states)
        whole = [x.rechunk({axis: -1}) for x in totals]
        shifted = functools.partial(self._totals_before, folded, how)
        before = blocks.windows(shifted, whole, whole[0].shape, (), folded.states)
        call = signature.replace(options=how), positions, scalars
        of_chunk = functools.partial(self._of_chunk, folded, shape, call)
        beside = [x.rechunk({axis: 1}) for x in before]
        return blocks.results(blocks.windows(of_chunk, arrays, shape, beside=beside))

    def _joined(self, folded: Folded, count: int, first: Args, second: Args) -> list[Array]:
        """Combine two arrays of states. With a `count`, finish them."""
        pairs = [np.stack(np.broadcast_arrays(*pair)) for pair in zip(first, second, strict=True)]
        return [x[0] for x in self._merge(pairs, (0,), folded, count)]

    def _totals_before(
        self, folded: Folded, how: ScanOptions, origin: Shape, *totals: Array
    ) -> Result:
        """Give each chunk but the first the total of those before it, by doubling."""
        states, step = [how.in_order(x).copy() for x in totals], 1
        while step < len(states[0]):
            joined = self._joined(
                folded, 0, [x[:-step] for x in states], [x[step:] for x in states]
            )
            for x, longer in zip(states, joined, strict=True):
                x[step:] = longer
            step *= 2
        return tuple(how.in_place(np.roll(x, 1, 0)) for x in states)

    def _of_chunk(
        self, folded: Folded, shape: Shape, call: Args, origin: Shape, *arrays: Array
    ) -> Result:
        (signature, *others), how = call, call[0].options
        chunks, totals = arrays[: -len(folded.states)], arrays[-len(folded.states) :]
        start, length = origin[how.axis], chunks[0].shape[how.axis]
        if start == (shape[how.axis] - length if how.reverse else 0):
            return self._of_window(call, origin, *chunks)
        inclusive = (
            signature.replace(options=how._replace(exclusive=False, gives="states")),
            *others,
        )
        own = [how.in_order(x) for x in self._of_window(inclusive, origin, *chunks)]
        before = [how.in_order(x) for x in totals]
        results = self._joined(folded, 1, before, own)
        if how.exclusive:
            pairs = zip(self._merge(before, (), folded, 1), results, strict=True)
            results = [np.concatenate([first, rest[:-1]]) for first, rest in pairs]
        return tuple(map(how.in_place, results))


_options = functools.lru_cache(maxsize=256)(ScanOptions)


class ScanKernel(FoldKernel):
    """Make a decorator that turns a function of scalars into the running totals of its values.

    `combine` is "sum", "prod", "max", "min" or "logsumexp". Or it is an associative function
    `combine(so_far, next)`, which need not commute, and comes with its `identity`. Arguments,
    dtypes and options are those of `ReduceKernel`.

    >>> @phi.ScanKernel(lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), (1.0, 0.0))
    ... def recurrence(a, b):  # h[t] = a[t] * h[t - 1] + b[t]
    ...     return a, b
    >>> recurrence(0.5, np.array([4.0, 0.0, 1.0]))[1]
    array([4., 2., 2.])
    """

    _NAMES = "sum", "prod", "max", "min", "logsumexp"
    _VERSION = Scan
    _CALL_OPTIONS = "axis", "reverse", "exclusive"

    def __call__(
        self,
        /,
        *args: Array,
        axis: int = -1,
        reverse: bool = False,
        exclusive: bool = False,
        out: Array = None,
        **named: Array,
    ) -> Result:
        """Scan an axis, or with `reverse` from its end. `exclusive` leaves out each own value."""
        if is_compiling():
            options = {"axis": axis, "reverse": reverse, "exclusive": exclusive, "out": out}
            return hooks.torch_ops().users_kernel(self, args, {**named, **options})
        return self._run(args, named, out, self._call_options(axis, reverse, exclusive))

    def grad(
        self,
        /,
        *args: Array,
        out_grad: Result,
        axis: int = -1,
        reverse: bool = False,
        exclusive: bool = False,
        **named: Array,
    ) -> tuple[Array, ...]:
        """Return the gradient of each argument, as `ElementwiseKernel.grad` does.

        >>> phi.ScanKernel("sum")(lambda x: x * x).grad([1.0, 3.0], out_grad=[1.0, 1.0])
        (array([4., 6.]),)
        """
        grads = out_grad if isinstance(out_grad, tuple) else [out_grad]
        if not all(x is None or adapters.shape_of(x) for x in grads):
            raise TypeError(f"{self._name}.grad: out_grad must be an array, like the result")
        return self._grad(args, named, out_grad, self._call_options(axis, reverse, exclusive))

    def ptx(
        self,
        /,
        *args: Array,
        axis: int = -1,
        reverse: bool = False,
        exclusive: bool = False,
        **named: Array,
    ) -> str:
        """Return the GPU's code, as `ElementwiseKernel.ptx` does.

        >>> "bar.sync" in phi.ScanKernel("sum")(lambda x: x).ptx(np.float32)
        True
        """
        return self._listing(args, named, self._call_options(axis, reverse, exclusive))

    def _call_options(self, axis: int, reverse: bool, exclusive: bool) -> ScanOptions:  # type: ignore[override]
        if type(axis) is int and type(reverse) is type(exclusive) is bool:
            return _options(axis, reverse, exclusive)
        op = self._name
        flags = checks.flag(op, "reverse", reverse), checks.flag(op, "exclusive", exclusive)
        return ScanOptions(checks.integer(op, "axis", axis), *flags)


# ---- The scans that gradients are made of ----


def _decayed_sum(p: tuple[float, float], q: tuple[float, float]) -> tuple[float, float]:
    return q[0] + p[0] * (1.0 if p[1] == q[1] else math.exp(q[1] - p[1])), q[1]


class _Decayed(Scan):
    """Gives the running sum of `x[t] * exp(sign * (y[s] - y[t]))` at s, where that never grows."""

    _FORGETFUL = (None,)

    def _vjp(self, grad: Result, arrays: Args, signature: Signature, scalars: Args) -> Result:  # type: ignore[override]
        if grad[0] is None:
            return []
        how = signature.options
        (x, y), [sign], options = arrays, scalars, how._replace(reverse=not how.reverse).backwards()
        for_x = _DECAYED(grad[0], y, -sign, **how.backwards())[0]
        both = for_x, _DIFFERENCE(sign, grad[0], _DECAYED(x, y, sign, **options)[0], x, for_x)
        # In a batch, x and y may have been broadcast.
        return [list(both if x.shape == y.shape else _PAIR.grad(x, y, out_grad=both))]


class _Shift(Scan):
    """With `exclusive`, moves each element one place on, and puts a zero first."""

    _FORGETFUL = (None,)

    def _vjp(self, grad: Result, signature: Signature) -> Result:  # type: ignore[override]
        return [] if grad[0] is None else [[_SHIFT(grad[0], **signature.options.backwards(True))]]


class _DecayedKernel(ScanKernel):
    _VERSION = _Decayed


class _ShiftKernel(ScanKernel):
    _VERSION = _Shift


SUM: Any = ScanKernel("sum")(lambda x: x)
_SHIFT: Any = _ShiftKernel(lambda p, q: q, 0.0)(lambda x: x)
_DECAYED: Any = _DecayedKernel(_decayed_sum, (0.0, 0.0))(lambda x, y, sign: (x, sign * y))
_SINGLE = ElementwiseKernel(lambda x: x, out_dtypes="float32")
_PER = ElementwiseKernel(lambda x, total: x / total if total != 0 else 0.0)
_PAIR = ElementwiseKernel(lambda x, y: (x, y))
_DIFFERENCE = ElementwiseKernel(lambda sign, a, b, c, d: sign * (a * b - c * d))
