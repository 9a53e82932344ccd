"""The gradients of a user's map, reduction or scan, and how a batch of its calls becomes one.

A gradient's call is the forward one with more argument types: a stage (see `stages`), and then the
types of that stage's own arguments. The operator `_sums` runs it, and its gradient is made alike.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..compiler.body.composed import Linear
from ..compiler.kernel_cache import compiling
from ..compiler.launch import Tree
from ..core import adapters, checks
from ..core.context import DeviceContext
from ..core.dtypes import COMPLEXES, FLOATS, compute_dtype
from ..core.tensor import Array, DenseTensor, Meta, Shape
from ..funcs.fold.summing import sum_to
from ..funcs.operands import Index
from ..funcs.vectors import Body
from ..ops.op import Args, Op, PerCall, Result, as_list
from . import lazy
from .base import ArgumentTypes, array_places, given, own_types, stages_among
from .promotion import ARRAY, WEAK, ZERO_D, ArrayKind
from .pullback import Pullback, Tally
from .scalar_kernel import ScalarKernel

Method = Callable[..., Any]


class Arguments(NamedTuple):
    """A call of a kernel, without the options of its kind."""

    arrays: Args
    types: ArgumentTypes
    sizes: Shape
    scalars: Args


class DifferentiableKernel(ScalarKernel):
    """A subclass gives `_op` a `vjp` that ends in `_pull_back`, and `_batch` as its `batch`."""

    _earlier_bodies: dict[Any, Any]  # during a refresh, `_latest` as it was before

    def _make_op(self, infer_meta: Method, kernel: Method, **options: Any) -> None:
        name = self._function.__name__
        operator = functools.partial(Op, batch=self._batch, owner=self)
        self._op = operator(name, infer_meta, kernel, broadcasts=True, key="_op", **options)
        self._sums = operator(
            f"{name}_grad",
            self._sums_infer_meta,
            self._sums_kernel,
            vjp=self._sums_vjp,
            key="_sums",
        )

    def _refresh(self) -> None:
        with compiling():
            self._earlier_bodies = dict(self._latest)
            super()._refresh()
            self._earlier_bodies = {}

    def _forget_plans(self) -> None:
        """Make new operators, and leave the old ones to a copy that keeps the earlier bodies.

        So a call that a framework holds, for its backward pass or in a trace, keeps its meaning.
        """
        earlier = object.__new__(type(self))
        vars(earlier).update(vars(self), _latest=self._earlier_bodies)
        self._op, self._sums = dataclasses.replace(self._op), dataclasses.replace(self._sums)
        earlier._op.move_to(earlier)
        earlier._sums.move_to(earlier)

    # ---- For the bindings ----

    def _key_places(self, args: Args) -> set[int]:
        """Return the places of the keys' words among the arrays of a call."""
        is_keyed = any(each.is_keyed for each in lazy.among(args[1]))
        return set(range(len(args[0]) * is_keyed)) - set(array_places(args[1]).values())

    def _weakened(self, args: Args, are_weak: Sequence[bool]) -> Args:
        """Take some arrays out of type promotion, unless that would leave none."""
        arrays, types, *rest = args
        marked = _marked(types, are_weak, WEAK)
        has_others = any(type(x) is ArrayKind and x.strength != WEAK for x in marked)
        return arrays, marked if has_others and own_types(types) == types else types, *rest

    def _for_tangents(self, args: Args) -> Args:
        """Make the gradient of a call refuse a `grad=` that is not linear."""
        arrays, types, *rest = args
        if self._gradient is None or stages_among(types):
            return args
        return arrays, (*types, Linear()), *rest

    # ---- The sums of a stage's values ----

    def _targets(self, arrays: Sequence[Meta], types: ArgumentTypes) -> list[Meta]:
        places, stage = array_places(types), stages_among(types)[-1]
        targets = [arrays[places[k]] for k in stage.targets]
        is_tally = isinstance(stage, Tally)
        return [x.astype(compute_dtype(x.dtype) if is_tally else x.dtype) for x in targets]

    def _sums_infer_meta(
        self, op: str, arrays: list[Meta], types: ArgumentTypes, sizes: Shape, scalars: PerCall
    ) -> tuple[Meta, ...]:
        self._shape(arrays, types, sizes)
        return tuple(self._targets(arrays, types))

    def _sums_kernel(
        self,
        dev_ctx: DeviceContext,
        tensors: list[DenseTensor],
        types: ArgumentTypes,
        sizes: Shape,
        scalars: PerCall,
        out: tuple[DenseTensor, ...],
    ) -> None:
        last = stages_among(types)[-1]

        @contextlib.contextmanager
        def prepare(which: Sequence[int]) -> Iterator[tuple[Body, list[Tree]]]:
            own = last
            if isinstance(last, Pullback):
                own = dataclasses.replace(last, targets=tuple(last.targets[k] for k in which))
            entry = self._entry(
                dev_ctx.target, tensors, tuple(own if x is last else x for x in types)
            )
            with self._inputs(dev_ctx, entry, (tensors, types, sizes, scalars), ()) as inputs:
                yield entry, inputs

        shape = self._shape(tensors, types, sizes)
        sum_to(dev_ctx, prepare, shape, list(out), f"{self._symbol}_grad")

    def _through(self, call: Arguments, stage: Pullback | Tally, added: Args) -> Result:
        """Run a call through one more stage, which takes these arguments."""
        (arrays, types, sizes, scalars), (more, numbers, kinds) = call, self._sorted(added)
        return self._sums([*arrays, *more], (*types, stage, *kinds), sizes, (*scalars, *numbers))

    # ---- Gradients ----

    def _pull_back(
        self, call: Arguments, wanted: Sequence[bool], added: Mapping[int, Args], *fold: Any
    ) -> list[list[Array]]:
        """Return what a `vjp` does, given the arguments that `Pullback` takes for each result."""
        grads: list[Array] = [None] * len(call.arrays)
        stage, places = _pullback(call.types, tuple(wanted), tuple(added), *fold)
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
        types: ArgumentTypes,
        sizes: Shape,
        scalars: Args,
    ) -> list[list[Array]]:
        if len(grad) == 1 and type(grad[0]) in adapters.by_type and all(wanted):  # the usual case
            stage, places = _pullback(types, tuple(wanted), (0,))
            if len(places) == len(arrays):
                return [self._sums([*arrays, *grad], (*types, stage, ARRAY), sizes, scalars)]
        added = {j: [each] for j, each in enumerate(grad) if each is not None}
        return self._pull_back(Arguments(arrays, types, sizes, scalars), wanted, added)

    def _grad(self, args: Args, named: dict[str, Array], grad: Result, *how: object) -> Result:
        name, args = f"{self._op.name}.grad", self._in_order(args, named) if named else args
        arrays, scalars, types = self._split(args)
        if not arrays:
            return (None,) * len(args)
        arrays = [adapters.as_array(name, x) for x in arrays]
        call = arrays, types, lazy.sizes_of(args), *how, scalars
        metas = [adapters.meta_of(name, x) for x in arrays]
        results = self._op.infer_meta(self._op.name, metas, *call[1:])
        grads = as_list(grad) if isinstance(results, tuple) else [grad]
        if len(grads) != len(results := as_list(results)):
            raise ValueError(f"{name}: out_grad must be a tuple of {len(results)}, like the result")
        grads = [_checked(name, *pair) for pair in zip(grads, results, strict=True)]
        out = self._op(*call) if self._op.keeps_result else None
        wanted = [x.dtype in FLOATS + COMPLEXES for x in metas]
        xp: Any = None
        found = self._op.gradients(grads, self._op.residuals(call, out), wanted, xp)
        places = iter(array_places(types).get(k) for k in range(len(types)))
        own = (next(places) if given((cls,)) else None for cls in types)
        return tuple(None if place is None else found[place] for place in own)

    # ---- Batches ----

    def _batch(
        self, size: int, arrays: Args, types: ArgumentTypes, sizes: Shape, *rest: Any
    ) -> Args:
        """Line the arrays up behind the batch's axis, along which lazy operands do not move."""
        shape = self._shape(
            [Meta(tuple(x.shape[1:]), np.dtype(bool)) for x in arrays], types, sizes
        )
        positions = lazy.positions(self._op.name, types, sizes, shape)
        still = [Index((0, *each.strides), each.offset) for each in positions]
        lined = [
            x.reshape((x.shape[0], *[1] * (len(shape) + 1 - x.ndim), *x.shape[1:])) for x in arrays
        ]
        *how, scalars = rest
        types = _marked(types, [x.ndim == 1 for x in arrays], ZERO_D, ("torch", "paddle"))
        window = lazy.in_window(types, still, (0,) * (1 + len(shape)), (size, *shape))
        return lined, *window, *(each.in_batch(len(shape)) for each in how), scalars


def _marked(
    types: ArgumentTypes, chosen: Sequence[bool], strength: int, libraries: Sequence[str] = ("jax",)
) -> ArgumentTypes:
    """Give some of a call's arrays another strength in type promotion."""
    places = iter(array_places(types).values())
    return tuple(
        cls._replace(strength=strength)
        if type(cls) is ArrayKind and chosen[next(places)] and cls.library in libraries
        else cls
        for cls in types
    )


@functools.lru_cache(maxsize=1024)
def _pullback(types: ArgumentTypes, wanted: Sequence[bool], *rest: Any) -> tuple[Pullback, Args]:
    """Return the stage for the wanted arrays, and their places."""
    places = {k: place for k, place in array_places(types).items() if wanted[place]}
    return Pullback(len(given(types)), tuple(places), *rest), tuple(places.values())


def _checked(op: str, grad: Array, result: Meta) -> Array:
    """Check the gradient of one result. A result that is not a float has none."""
    if grad is None or result.dtype not in FLOATS + COMPLEXES:
        return None
    if not isinstance(grad, int | float | complex | np.generic):
        grad = adapters.as_array(op, grad)
        checks.shape(op, "out_grad", adapters.shape_of(grad), result.shape)
    return grad
