"""What `ReduceKernel` and `ScanKernel` share: a monoid, its dtypes, and the merging of states."""

import contextlib
import functools
import inspect
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any, ClassVar, Self

import numpy as np

from ..compiler.aliases import Number
from ..compiler.body.composed import Stage
from ..compiler.body.entry import ArgumentType, Entry, UserFunction
from ..compiler.launch import Target
from ..core import adapters, dtypes
from ..core.backend import current_target, using
from ..core.context import DeviceContext
from ..core.dtypes import BOOL, FLOAT64, INT64, UINT64, compute_dtype
from ..core.saved import restore
from ..core.tensor import Array, DenseTensor, Meta, Shape, Size
from ..funcs.fold.folding import FoldSource
from ..funcs.fold.monoids import NAMED, SCALED_PROD, Accumulator, limit, summed
from ..funcs.fold.reduce import reduce_elements
from ..ops.definition import Result
from ..ops.op import Op
from .adjoint import Combined, Folded, Pushforward
from .base import UserKernel, plain_function
from .differentiable import Differentiable
from .pullback import Nonzero
from .scalar_kernel import DOUBLES, OutDtypes, Values, scalar_options
from .signature import Signature
from .version import Bodies, launching

Combine = Callable[[Any, Any], Any]
_KINDS = "bifc"  # each holds those before it


def _plain(combine: Any) -> FunctionType:
    """Return a function that Numba compiles, also for `max`, a ufunc or another kernel."""
    return combine if inspect.isfunction(combine) else lambda a, b: combine(a, b)  # type: ignore[return-value]


def _held(op: str, value: Number, dtype: np.dtype) -> Number:
    """Return a number of the identity in some dtype. An infinity is its limit."""
    if value in (-math.inf, math.inf) and dtype.kind in "biu":
        return limit(dtype, -1 if value < 0 else 1)
    is_real = dtype.kind == "c" or not value.imag
    if is_real and dtype.kind not in "biu":
        return value if dtype.kind == "c" else value.real
    if is_real and limit(dtype, -1) <= value.real <= limit(dtype, 1) and value.real % 1 == 0:
        return int(value.real)
    if value == -1 and dtype.kind == "u":  # all bits set, as for `a & b`
        return limit(dtype, 1)
    raise ValueError(f"{op}: the identity must fit {dtype}, got {value}")


class Fold(Differentiable):
    """A subclass gives the rules of its `Op`, whose signatures have options of its own."""

    _infer_meta: Callable[..., Result]
    _kernel: Callable[..., None]
    _chunks: Callable[..., Result]
    _vjp: Callable[..., Result]
    _steps: Callable[..., list[int]]
    _FORGETFUL: ClassVar[Sequence[str | None]]  # the monoids whose gradients need no results

    def __init__(self, function: FunctionType, options: dict[str, Any], bodies: Bodies) -> None:
        super().__init__(function, options, bodies)
        combine, self._identity = options["combine"], options["identity"]
        self._name = combine if isinstance(combine, str) else None
        # An earlier version's function is kept, so that its body is found again.
        self._combine = next((x for x in bodies if x is not function), None) or _plain(combine)
        rules = {"vjp": self._vjp, "chunks": self._chunks, "steps": self._steps}
        keeps = self._name not in self._FORGETFUL
        self._make_op(self._infer_meta, self._kernel, **rules, keeps_result=keeps)
        self._merge = Op(self.name, self._merge_infer_meta, self._merge_kernel, owner=self)

    def _functions(self) -> dict[str, FunctionType]:
        return {} if self._name else {"combine": self._combine}

    def can_raise(self, arrays: Sequence[Meta], signature: Signature, sizes: Shape) -> bool:
        if self._name is None:
            folded = self.folded(self.values(arrays, signature, sizes), signature.stages)
            if self.combiner(current_target(), folded).summary.can_raise:
                return True
        return super().can_raise(arrays, signature, sizes)

    def fitting_int32(self, arrays: Sequence[Meta], signature: Signature, sizes: Shape) -> set[int]:
        values = self.values(arrays, signature, sizes)
        if math.prod(values.shape) >= 2**31:
            return set()
        is_position = self._name in ("argmax", "argmin")
        each = enumerate(values.kinds)
        return {k for k, kind in each if is_position or (self._name and kind == "b")}

    def _for_stages(self) -> UserFunction | None:
        return None if self._name else self.body(self._combine)

    def _of_stages(
        self, target: Target, stages: Sequence[Stage], args: Sequence[ArgumentType]
    ) -> Entry:
        """Return the entry of stages that do not call the body."""
        with self.explaining(None if self._name else self._combine):
            return Entry(self.body(), target, (), False, (), stages, args, self._for_stages())

    def entry(
        self, target: Target, arrays: Sequence[Meta], signature: Signature, *rest: Any
    ) -> Entry:  # type: ignore[override]
        """A graph has computed the body's values, so its calls have only stages."""
        if signature.own:
            return super().entry(target, arrays, signature, *rest)
        return self._of_stages(target, signature.stages, [ArgumentType(x.dtype) for x in arrays])

    # ---- Dtypes ----

    def _dtype_of(self, x: Array) -> np.dtype:
        return adapters.meta_of(self.name, x).dtype

    def folded(self, values: Values, stages: Sequence[object] = ()) -> Folded:
        if stages and isinstance(stages[-1], Pushforward):
            return stages[-1].folded
        if self._name is None:
            return self._folded_by_user(values)
        name = SCALED_PROD if Nonzero() in stages else self._name
        op, named = self.name, NAMED[name]
        own = self.result_dtypes(values)
        if named.is_ordering and "c" in values.kinds:
            raise TypeError(
                f"{op}: {self._name} needs real numbers, and the body gives complex ones"
            )
        if named.dtype is summed:
            own = list(map(_unwrapped, values.own, own))
        results = tuple(self.stored_dtypes(list(map(named.result, own))))
        if self._out_dtypes and named.second != "position":
            own = list(map(_accumulated, own, results))
        if named.is_ordering and any(x.kind == "c" for x in own):
            raise TypeError(f"{op}: out_dtypes must be real for {self._name}")
        if named.is_ordering:
            own = list(map(_unwrapped, values.own, own))
        if values.is_staged:
            results = tuple(map(compute_dtype, results))
        return Folded(sum(map(named.states, own), ()), results, name)

    def _folded_by_user(self, values: Values) -> Folded:
        """Widen each number of the state until it holds what `combine` returns."""
        op, identity = self.name, self._identity
        shape = _described(len(values.kinds), values.is_tuple)
        if shape != _described(np.size(identity), isinstance(identity, tuple)):
            raise ValueError(
                f"{op}: the identity must be {shape}, as the body's is, got {identity}"
            )
        while True:
            own = self.result_dtypes(values)
            results = tuple(self.stored_dtypes(own))
            wide = map(_accumulated, own, results)
            states = tuple(map(_state, values.kinds, wide, own))
            summary = self.combiner(current_target(), Folded(states, results)).summary
            if shape != _described(len(summary.kinds), summary.is_tuple):
                raise TypeError(
                    f"{op}: combine must return {shape}, as the body does, got {summary.result}"
                )
            pairs = zip(values.kinds, summary.kinds, strict=True)
            kinds = "".join(max(pair, key=_KINDS.index) for pair in pairs)
            are_common = list(values.are_common)
            for k, (sources, *_) in enumerate(summary.origins):
                are_common[k] &= all(values.are_common[j % len(kinds)] for j in sources)
            if (kinds, are_common) == (values.kinds, values.are_common):
                self._identity_for(folded := Folded(states, results))
                return folded
            values = values._replace(kinds=kinds, are_common=are_common)

    def _identity_for(self, folded: Folded) -> tuple[Number, ...]:
        members = self._identity if isinstance(self._identity, tuple) else (self._identity,)
        pairs = zip(folded.states, folded.results, strict=True)
        fitted = (y if y.kind in "iu" and x != BOOL else x for x, y in pairs)
        return tuple(_held(self.name, *pair) for pair in zip(members, fitted, strict=True))

    def combiner(self, target: Target, folded: Folded) -> Entry:
        states = folded.states
        if folded.step:
            pair = [ArgumentType(states[0], members=states)] * 2
            return self._of_stages(target, (Combined(folded.step),), pair)
        is_tuple, narrows = isinstance(self._identity, tuple), not any(x in DOUBLES for x in states)
        state = ArgumentType(states[0], members=states if is_tuple else None)
        with self.explaining(self._combine):
            try:
                inspect.signature(self._combine, follow_wrapped=False).bind(0, 0)
            except TypeError as error:
                raise TypeError(f"{self.name}: combine must take two values: {error}") from None
            return Entry(self.body(self._combine), target, [state, state], narrows)

    # ---- Launches ----

    @contextlib.contextmanager
    def accumulator(self, dev_ctx: DeviceContext, folded: Folded) -> Iterator[Accumulator]:
        if folded.name:
            yield Accumulator.named(folded.name, folded.states, folded.results)
            return
        entry = self.combiner(dev_ctx.target, folded)
        takes_tuples = bool(folded.step) or isinstance(self._identity, tuple)
        with launching(dev_ctx, entry) as addresses:
            held = folded.identity or self._identity_for(folded)
            yield Accumulator(None, folded.states, held, entry, takes_tuples, addresses)

    @contextlib.contextmanager
    def _source(
        self, dev_ctx: DeviceContext, *args: Any
    ) -> Iterator[tuple[FoldSource, Accumulator]]:
        """Yield what a loop folds, given the `Arguments` of a call."""
        tensors, signature, sizes, scalars = args
        with using(dev_ctx.target):
            values = self.values(tensors, signature, sizes)
            folded = self.folded(values, signature.stages)
        size = len(folded.states) // len(values.kinds)
        pairs = zip(values.own, folded.states[::size], strict=True)
        taken = [state if state.kind in "fc" else own for own, state in pairs]
        entry = self.entry(dev_ctx.target, tensors, signature, taken)
        with (
            self.accumulator(dev_ctx, folded) as accumulator,
            self._inputs(
                dev_ctx, entry, (tensors, signature, sizes, scalars), folded.results
            ) as inputs,
        ):
            yield FoldSource(entry, inputs, values.shape), accumulator

    # ---- The states of chunks ----

    def _merge_infer_meta(
        self, op: str, states: list[Meta], axes: object, folded: Folded, count: Size
    ) -> tuple[Meta, ...]:
        """Reduce states along some axes. A `count` of elements that is not 0 gives results."""
        shape = tuple(1 if k in axes else n for k, n in enumerate(states[0].shape))  # type: ignore[operator]
        return tuple(Meta(shape, dtype) for dtype in (folded.results if count else folded.states))

    def _merge_kernel(
        self,
        dev_ctx: DeviceContext,
        states: list[DenseTensor],
        axes: tuple[int, ...],
        folded: Folded,
        count: int,
        out: tuple[DenseTensor, ...],
    ) -> None:
        with self.accumulator(dev_ctx, folded) as accumulator:
            source = FoldSource(None, states, states[0].shape)
            reduce_elements(dev_ctx, source, axes, accumulator, out, count or None, "merge")

    def _merged(
        self, axes: tuple[int, ...], folded: Folded, count: int, origin: Shape, *states: Array
    ) -> tuple[Array, ...]:
        return self._merge(states, axes, folded, count)


def _made(cls: type["FoldKernel"], function: Callable[..., Any], **options: Any) -> "FoldKernel":
    kernel, plain = object.__new__(cls), plain_function(cls.__name__, function)
    shared = (options.get(name) for name in ("out_dtypes", "like", "grad"))
    own = {name: options[name] for name in ("combine", "identity")}
    kernel._set_up(cls._VERSION, plain, {**scalar_options(cls.__name__, plain, *shared), **own})
    kernel.__signature__ = kernel._signature()
    return kernel


class FoldKernel(UserKernel):
    _NAMES: ClassVar[Sequence[str]]
    _VERSION: ClassVar[type[Fold]]
    __signature__: inspect.Signature

    def __new__(  # type: ignore[misc]
        cls,
        combine: str | Combine,
        identity: Number | Sequence[Number] = None,
        *,
        out_dtypes: OutDtypes = None,
        like: str | None = None,
        grad: Callable[..., Any] | None = None,
    ) -> Callable[[Callable[..., Any]], Self]:
        """Return the decorator that makes a kernel of a body."""
        op, choices = cls.__name__, f"one of {', '.join(cls._NAMES)}"
        if isinstance(combine, str):
            if combine not in cls._NAMES:
                raise ValueError(f"{op}: the name must be {choices}, got {combine!r}")
            if identity is not None:
                raise TypeError(f"{op}: {combine} has an identity of its own, got {identity!r}")
        elif not callable(combine) or identity is None:
            raise TypeError(
                f"{op}: needs {choices}, or a function and its identity. The body comes after "
                f'those, as in {op}("sum")(body)'
            )
        else:
            is_tuple = isinstance(identity, tuple | list)
            members = tuple(identity) if is_tuple else (identity,)
            if not members or not all(isinstance(x, numbers.Number | np.bool_) for x in members):
                raise TypeError(
                    f"{op}: the identity must be a number or a tuple of numbers, got {identity!r}"
                )
            members = tuple(x.item() if isinstance(x, np.generic) else x for x in members)
            identity = members if is_tuple else members[0]
        options: Any = {"identity": identity, "out_dtypes": out_dtypes, "like": like, "grad": grad}
        return functools.partial(_made, cls, combine=combine, **options)  # type: ignore[return-value]

    def _signature(self) -> inspect.Signature:
        """Add a call's options to the body's parameters, so that `jax.jit` can make them static."""
        own = inspect.signature(self._function, follow_wrapped=False).parameters
        call = inspect.signature(self.__call__).parameters
        options = [call[name] for name in self._CALL_OPTIONS if name not in own]
        return inspect.Signature([*own.values(), *options])

    def _maker(self) -> Callable[..., "FoldKernel"]:
        return functools.partial(restore, "fold kernel", type(self))


def _described(count: int, is_tuple: bool) -> str:
    return f"a tuple of {count}" if is_tuple else "one number" if count else "no number"


def _unwrapped(computed: np.dtype, result: np.dtype) -> np.dtype:
    """Integers are summed and compared as they are computed, before a narrow dtype wraps them."""
    return computed if computed.kind in "iu" and result.kind in "iu" else result


def _accumulated(own: np.dtype, stored: np.dtype) -> np.dtype:
    """Return the dtype in which values are accumulated, if they are stored as another."""
    if stored.kind not in "biu":
        return dtypes.result_type([own, stored])
    return stored if own.kind in "iu" and stored.kind in "iu" else own


def _state(kind: str, dtype: np.dtype, own: np.dtype) -> np.dtype:
    """Return the dtype in which a user's `combine` sees a number. Integers have 64 bits."""
    if kind in "bi":
        return BOOL if kind == "b" else UINT64 if UINT64 in (dtype, own) else INT64
    return FLOAT64 if dtype.kind in "iu" else compute_dtype(dtype)
