"""The gradients of a user's map, reduction or scan, and how a batch of its calls becomes one.

A gradient's call is the forward one with a stage (see `pullback`) and that stage's own arguments.
The operator `sums` runs it, and its gradient is made alike.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..compiler.body.composed import Linear
from ..compiler.body.entry import Absent
from ..compiler.launch import Tree
from ..core import adapters, checks
from ..core.context import DeviceContext
from ..core.dtypes import compute_dtype
from ..core.tensor import Array, DenseTensor, Meta, Shape
from ..funcs.fold.summing import sum_to
from ..funcs.operands import Index
from ..funcs.vectors import Body
from ..ops.definition import Args, PerCall, Result, as_list
from ..ops.op import Op
from .promotion import ARRAY, INEXACT, ZERO_D
from .pullback import Pullback, Tally
from .scalar_kernel import ScalarVersion
from .signature import Arguments, Signature

Method = Callable[..., Any]


class Differentiable(ScalarVersion):
    """A subclass gives `op` a `vjp` that ends in `_pull_back`, and `_batch` as its `batch`."""

    def _make_op(self, infer_meta: Method, kernel: Method, **options: Any) -> None:
        operator = functools.partial(Op, batch=self._batch, owner=self)
        self.op = operator(self.name, infer_meta, kernel, broadcasts=True, key="op", **options)
        self.sums = operator(
            f"{self.name}_grad",
            self._sums_infer_meta,
            self._sums_kernel,
            vjp=self._sums_vjp,
            key="sums",
        )

    # ---- For the bindings ----

    def for_tangents(self, args: Args) -> Args:
        """Make the gradient of a call refuse a `grad=` that is not linear."""
        arrays, signature, *rest = args
        if self.gradient is None or signature.stages:
            return args
        return arrays, signature.through(Linear()), *rest

    # ---- The sums of a stage's values ----

    def _targets(self, arrays: Sequence[Meta], signature: Signature) -> list[Meta]:
        places, stage = signature.places, signature.stages[-1]
        assert isinstance(stage, Pullback | Tally)
        targets = [arrays[places[k]] for k in stage.targets]
        is_tally = isinstance(stage, Tally)
        return [x.astype(compute_dtype(x.dtype) if is_tally else x.dtype) for x in targets]

    def _sums_infer_meta(
        self, op: str, arrays: list[Meta], signature: Signature, sizes: Shape, scalars: PerCall
    ) -> tuple[Meta, ...]:
        self._shape(arrays, signature, sizes)
        return tuple(self._targets(arrays, signature))

    def _sums_kernel(
        self,
        dev_ctx: DeviceContext,
        tensors: list[DenseTensor],
        signature: Signature,
        sizes: Shape,
        scalars: PerCall,
        out: tuple[DenseTensor, ...],
    ) -> None:
        *earlier, last = signature.stages

        @contextlib.contextmanager
        def prepare(which: Sequence[int]) -> Iterator[tuple[Body, list[Tree]]]:
            own = last
            if isinstance(last, Pullback):
                own = dataclasses.replace(last, targets=tuple(last.targets[k] for k in which))
            entry = self.entry(dev_ctx.target, tensors, signature.replace(stages=(*earlier, own)))
            with self._inputs(dev_ctx, entry, (tensors, signature, sizes, scalars), ()) as inputs:
                yield entry, inputs

        shape = self._shape(tensors, signature, sizes)
        sum_to(dev_ctx, prepare, shape, list(out), f"{self.symbol}_grad")

    def _through(self, call: Arguments, stage: Pullback | Tally, added: Args) -> Result:
        """Run a call through one more stage, which takes these arguments."""
        arrays, signature, *rest = call.through(self.name, stage, added)
        return self.sums(arrays, signature.replace(options=None), *rest)

    # ---- Gradients ----

    def _pull_back(
        self, call: Arguments, wanted: Sequence[bool], added: Mapping[int, Args], *fold: Any
    ) -> list[list[Array]]:
        """Return what a `vjp` does, given the arguments that `Pullback` takes for each result."""
        grads: list[Array] = [None] * len(call.arrays)
        stage, places = _pullback(call.signature, tuple(wanted), tuple(added), *fold)
        if places and added:
            found = self._through(call, stage, [x for each in added.values() for x in each])
            for place, grad in zip(places, found, strict=True):
                grads[place] = grad
        return [grads]

    def _sums_vjp(
        self,
        grad: Result,
        wanted: Sequence[bool],
        arrays: Args,
        signature: Signature,
        sizes: Shape,
        scalars: Args,
    ) -> list[list[Array]]:
        is_usual = len(grad) == 1 and type(grad[0]) in adapters.by_type and all(wanted)
        if is_usual and (backward := _whole_backward(signature, len(arrays))):
            return [self.sums([*arrays, *grad], backward, sizes, scalars)]
        added = {j: [each] for j, each in enumerate(grad) if each is not None}
        return self._pull_back(Arguments(arrays, signature, sizes, scalars), wanted, added)

    def gradients(self, call: Arguments, grad: Result) -> tuple[Array, ...]:
        """Return a gradient or None for each of a user's arguments."""
        signature = call.signature
        if not call.arrays:
            return (None,) * len(signature.own)
        call, grads, wanted = checked_gradients(self.op, call, grad)
        out = self.op(*call) if self.op.keeps_result else None
        xp: Any = None
        found = self.op.gradients(grads, self.op.residuals(call, out), wanted, xp)
        places = iter(signature.places.get(k) for k in range(len(signature.own)))
        own = (None if isinstance(cls, Absent) else next(places) for cls in signature.own)
        return tuple(None if place is None else found[place] for place in own)

    # ---- Batches ----

    def _batch(
        self, size: int, arrays: Args, signature: Signature, sizes: Shape, scalars: Args
    ) -> Args:
        """Line the arrays up behind the batch's axis, along which lazy operands do not move."""
        shape = self._shape(
            [Meta(tuple(x.shape[1:]), np.dtype(bool)) for x in arrays], signature, sizes
        )
        positions = signature.positions(self.name, sizes, shape)
        still = [Index((0, *each.strides), each.offset) for each in positions]
        lined = [
            x.reshape((x.shape[0], *[1] * (len(shape) + 1 - x.ndim), *x.shape[1:])) for x in arrays
        ]
        signature = signature.marked([x.ndim == 1 for x in arrays], ZERO_D, ("torch", "paddle"))
        if signature.options:
            signature = signature.replace(options=signature.options.in_batch(len(shape)))
        return lined, *signature.in_window(still, (0,) * (1 + len(shape)), (size, *shape)), scalars


@functools.lru_cache(maxsize=1024)
def _pullback(signature: Signature, wanted: Sequence[bool], *rest: Any) -> tuple[Pullback, Args]:
    """Return the stage for the wanted arrays, and their places."""
    places = {k: place for k, place in signature.places.items() if wanted[place]}
    return Pullback(len(signature.given), tuple(places), *rest), tuple(places.values())


@functools.lru_cache(maxsize=1024)
def _whole_backward(signature: Signature, arrays: int) -> Signature | None:
    """Return the signature that gives all the arrays' gradients from that of the one result."""
    stage, places = _pullback(signature, (True,) * arrays, (0,))
    return (
        signature.through(stage, [ARRAY]).replace(options=None) if len(places) == arrays else None
    )


def checked_gradients(
    op: Op, call: Arguments, grad: Result
) -> tuple[Arguments, list[Array], list[bool]]:
    """Return a call with real arrays, each result's `out_grad`, and which arrays get a gradient."""
    name = f"{op.name}.grad"
    call = call._replace(arrays=[adapters.as_array(name, x) for x in call.arrays])
    metas = [adapters.meta_of(name, x) for x in call.arrays]
    results = op.infer_meta(op.name, metas, *call[1:])
    grads = as_list(grad) if isinstance(results, tuple) else [grad]
    if len(grads) != len(results := as_list(results)):
        raise ValueError(f"{name}: out_grad must be a tuple of {len(results)}, like the result")
    grads = [_checked(name, *pair) for pair in zip(grads, results, strict=True)]
    return call, grads, [x.dtype in INEXACT for x in metas]


def _checked(op: str, grad: Array, result: Meta) -> Array:
    """Check the gradient of one result. A result that is not a float has none."""
    if grad is None or result.dtype not in INEXACT:
        return None
    if not isinstance(grad, int | float | complex | np.generic):
        grad = adapters.as_array(op, grad)
        checks.shape(op, "out_grad", adapters.shape_of(grad), result.shape)
    return grad
