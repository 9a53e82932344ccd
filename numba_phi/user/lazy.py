"""`Lazy`: an operand of a user's kernel that is computed from each element's position.

A call passes it in three parts. Its `LazyType` is among the argument types, its `sizes` may be
symbolic, and its seed and offset are two of the scalars. A seed from a framework's key is not
on the host, so its two words are among the arrays.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ..compiler.aliases import Int, Number
from ..compiler.body.calls import apply_rule
from ..compiler.body.entry import ArgumentType
from ..compiler.launch import constants
from ..compiler.primitives.conversion import decode
from ..compiler.rules.rules import Draws
from ..compiler.rules.scalars import constant
from ..core import checks
from ..core.dispatch import body_tracer, hooks, is_compiling
from ..core.dtypes import INT64, UINT64
from ..core.generator import AnyGenerator, Drawn, Key, State, Undrawn, draw_or_wait
from ..core.saved import restore
from ..core.tensor import Array, DenseTensor, Shape, contiguous_strides, scalar
from ..device import _samples
from ..funcs.operands import Cast, Computed, Index
from ..funcs.vectors import Lanes, Offsets, Operand, Vector

_INCREMENTS = {"uniform": 4, "normal": 4, "draws": 8 * _samples.MAX_DRAWS}
_MAX_RANK, _MAX_SIZE = 64, 2**62


class LazyType(NamedTuple):
    kind: str  # "index", "uniform", "normal" or "draws"
    axis: int | None  # of an index that has no shape of its own
    rank: int | None  # of its own shape
    is_keyed: bool = False

    @property
    def is_seeded(self) -> bool:
        """Whether its launch takes a seed from the host."""
        return self.kind != "index" and not self.is_keyed


@dataclass(frozen=True, repr=False)
class Lazy:
    """An operand from `phi.lazy`."""

    type: LazyType
    sizes: Shape = ()  # with a shape of its own: that, its positions' strides, and the first one
    state: tuple[int, int] = 0, 0  # the seed and the offset
    key: tuple[Array, ...] = ()  # or the high and the low word of the seed
    undrawn: Undrawn | None = None  # or what gives one of those, once there is a call

    def beside(self, *others: object) -> "Lazy":
        """Return the operand as a call with these arguments and outputs takes it."""
        lazy = self
        if self.undrawn is not None:
            arrays = [x for each in others for x in (each if type(each) is tuple else (each,))]
            lazy = _with_state(self.type, self.sizes, self.undrawn.beside(arrays))
        if type(lazy.state[0]) is Drawn and not is_compiling():  # it may have outlived its graph
            state = tuple(hooks.interop("torch.torch_random").settled(lazy.state))
            lazy = Lazy(lazy.type, lazy.sizes, state)
        return lazy

    def placed(self, sizes: Shape) -> "Lazy":
        """Give the operand a shape of its own, with its positions' strides and the first one."""
        kind = LazyType(self.type.kind, None, len(sizes) // 2, self.type.is_keyed)
        return Lazy(kind, sizes, self.state, self.key)

    def __deepcopy__(self, memo: object) -> "Lazy":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Draw first, so that a pickle has the same samples."""
        lazy = self.beside()
        return restore, ("lazy operand", tuple(lazy.type), lazy.sizes, lazy.state, lazy.key)

    def __repr__(self) -> str:
        rank = self.type.rank
        return f"<lazy {self.type.kind}{'' if rank is None else list(self.sizes[:rank])}>"

    def __array__(self, *args: object, **options: object) -> NoReturn:
        raise TypeError(
            f"{self} has no memory, and only a kernel of your own takes it. "
            "For an array, pass it to phi.ElementwiseKernel(lambda x: x)"
        )


def _checked_shape(op: str, shape: object) -> Shape:
    lengths = shape if isinstance(shape, Iterable) else [shape]
    lengths = tuple(checks.integer(op, "each length of shape", n) for n in lengths)
    if any(n < 0 for n in lengths):
        raise ValueError(f"{op}: shape must have no negative length, got {list(lengths)}")
    checks.at_most(op, "the rank of shape", len(lengths), _MAX_RANK)
    checks.at_most(op, "the number of elements", math.prod(n or 1 for n in lengths), _MAX_SIZE)
    return lengths


def _strides(op: str, axis: int | None, shape: Shape) -> Shape:
    if axis is None:
        return contiguous_strides(shape)
    axis = checks.axis(op, "the axis of a lazy index", axis, len(shape))
    return tuple(int(k == axis) for k in range(len(shape)))


def _layout(kind: str, axis: int | None, shape: object) -> tuple[LazyType, Shape]:
    if shape is None:
        return LazyType(kind, axis, None), ()
    lengths = _checked_shape(op := f"lazy.{kind}", shape)
    return LazyType(kind, None, len(lengths)), (*lengths, *_strides(op, axis, lengths), 0)


def index(axis: int | None, shape: object) -> Lazy:
    axis = None if axis is None else checks.integer("lazy.index", "axis", axis)
    return Lazy(*_layout("index", axis, shape))


def random(kind: str, generator: AnyGenerator, shape: object, increment: int = 0) -> Lazy:
    increment = increment or _INCREMENTS[kind]
    if not is_compiling() and (tracer := body_tracer.get()):
        return tracer.drawn(kind, generator, increment, shape)
    cls, sizes = _layout(kind, None, shape)
    state = draw_or_wait(f"lazy.{kind}", generator, increment)
    if isinstance(state, Undrawn):
        return Lazy(cls, sizes, (0, 0), (), state)
    return _with_state(cls, sizes, state)


def _with_state(cls: LazyType, sizes: Shape, state: State | Key) -> Lazy:
    if isinstance(state, Key):
        keyed = LazyType(cls.kind, None, cls.rank, True)
        return Lazy(keyed, sizes, (0, 0), (state.high, state.low))
    return Lazy(cls, sizes, state)


# ---- The lazy operands among a call's arguments ----


def among(types: Sequence[object]) -> list[LazyType]:
    return [each for each in types if isinstance(each, LazyType)]


def sizes_of(args: Sequence[object]) -> Shape:
    return tuple([n for x in args if type(x) is Lazy for n in x.sizes])


def own_layouts(types: Sequence[object], sizes: Shape) -> Iterator[tuple[Shape, Index] | None]:
    rest = iter(sizes)
    for rank in (each.rank for each in among(types)):
        if rank is None:
            yield None
        else:
            shape, strides = (tuple(itertools.islice(rest, rank)) for _ in range(2))
            yield shape, Index(strides, next(rest))


def own_shapes(types: Sequence[object], sizes: Shape) -> list[Shape]:
    return [own[0] for own in own_layouts(types, sizes) if own]


def positions(op: str, types: Sequence[object], sizes: Shape, shape: Shape) -> list[Index]:
    """Return the position that each lazy operand has at each element of the broadcast shape."""
    found = []
    for each, own in zip(among(types), own_layouts(types, sizes), strict=True):
        lengths, at = own or (shape, Index(_strides(op, each.axis, shape)))
        strides = (0 if n == 1 else step for n, step in zip(lengths, at.strides, strict=True))
        found.append(Index((*[0] * (len(shape) - len(lengths)), *strides), at.offset))
    return found


def in_window(
    types: Sequence[Any], indices: Sequence[Index], origin: Shape, shape: Shape
) -> tuple[tuple[Any, ...], Shape]:
    """Return the types and the sizes for a part of the broadcast shape, given the `positions`."""
    rank, sizes = len(shape), list[int]()
    for each in indices:
        sizes += *shape, *each.strides, sum(map(operator.mul, origin, each.strides), each.offset)
    own = (x._replace(axis=None, rank=rank) if isinstance(x, LazyType) else x for x in types)
    return tuple(own), tuple(sizes)


# ---- In a kernel ----


class LazyReader(NamedTuple):
    """What computes a lazy operand's lanes, in traced code."""

    offsets: Offsets
    in_order: bool
    key: tuple[Operand, ...]
    kind: str
    dtype: np.dtype
    state: tuple[Int, ...]

    def value(self, position: Int) -> Number:
        if self.kind == "index":
            return position
        if self.kind == "draws":
            seed, offset = self.state
            return Draws(seed, offset, position, apply_rule(lambda: constant(0, self.dtype)))
        return self._apply(_samples.sample, position)

    def _apply(self, rule: Any, position: Int) -> Any:
        bound = functools.partial(rule, _samples.DISTRIBUTIONS[self.kind], self.dtype)
        return apply_rule(bound, *self.state, position)

    def read(self, at: Vector) -> Lanes:
        places = [decode(x, INT64, INT64) for x in self.offsets.read(at)]
        readers = [self] * len(places)
        if self.key:
            seeds = (
                apply_rule(_joined, *x) for x in zip(*(x.read(at) for x in self.key), strict=True)
            )
            readers = [self._replace(state=(seed, self.state[1])) for seed in seeds]
        lanes = list(zip(readers, places, strict=True))
        if self.kind in _samples.DISTRIBUTIONS and self.in_order and at.regular:
            count = _samples.per_block(self.dtype)
            if len(places) % count == 0:
                return sum((x._apply(_samples.block_of_samples, i) for x, i in lanes[::count]), ())
        return [reader.value(place) for reader, place in lanes]


def _joined(high: Number, low: Number) -> Number:
    return high << 32 | low


def argument_type(cls: LazyType, dtype: np.dtype) -> ArgumentType:
    members = Draws(UINT64, UINT64, INT64, dtype) if cls.kind == "draws" else None
    return ArgumentType(dtype, members=members)


def operand(kind: str, dtype: np.dtype, at: Index, state: Sequence[int | DenseTensor]) -> Computed:
    """Return an input for a loop, given its positions, its seed and offset, and any key."""
    words = () if kind == "index" else tuple(scalar(word, UINT64) for word in state[:2])
    key = tuple(Cast(word, UINT64) for word in state[2:])  # type: ignore[arg-type]
    return Computed(at, LazyReader, (*constants(kind, dtype), words), key)


def values(x: Lazy, dtype: np.dtype, at: Index, shape: Shape) -> Iterator[Number]:
    """Compute an operand's elements in Python, in row-major order."""
    x = x.beside()
    state = (int(x.key[0]) << 32 | int(x.key[1]), 0) if x.key else x.state
    reader = LazyReader(Offsets(0), False, (), x.type.kind, dtype, tuple(map(np.uint64, state)))
    for place in np.ndindex(shape):
        yield reader.value(np.int64(sum(map(operator.mul, place, at.strides), at.offset)))


def unpickled(fields: tuple[Any, ...], *others: Any) -> Lazy:
    return Lazy(LazyType(*fields), *others)
