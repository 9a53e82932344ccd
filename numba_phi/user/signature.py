"""`Signature`: all that a call of a user's kernel is, but for its values.

The `Op` of such a kernel takes `Arguments`: the arrays, the signature, the sizes that a plan
depends on, and the scalars that each call brings anew.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, NoReturn, Self, TypeAlias

import numpy as np

from ..compiler.aliases import Number
from ..compiler.body.composed import Stage
from ..compiler.body.entry import Absent
from ..compiler.launch import scalar_type
from ..core import adapters, checks, dtypes
from ..core.tensor import Argument, Array, DenseTensor, Shape
from ..funcs.operands import Index
from ..ops.definition import Args
from . import lazy, promotion
from .lazy import Lazy, LazyType
from .promotion import ARRAY, ArrayKind

Kind: TypeAlias = Any  # of an argument: an `ArrayKind`, a scalar's class, a `LazyType` or `Absent`
SYMBOLIC: dict[type, type] = {}  # for the classes of a tracer's scalars, those of Python's
NO_ARRAYS = (np.empty(()),)  # stands in when every argument is a scalar, and picks the backend
_INT64_LIMIT = 1 << 63


class NegativeInt(int):
    """The kind of a Python int that only a signed type can hold."""


class LargeInt(int):
    """The kind of a Python int that only uint64 can hold."""


class Signature:
    """It is immutable, and equal ones are one object, so that a plan is quick to find."""

    own: tuple[Kind, ...]  # of the function's arguments
    options: Any  # of the call, such as a reduction's axes
    stages: tuple[Stage, ...]  # which turn the function into that of a gradient
    added: tuple[Kind, ...]  # of the stages' arguments, which follow the function's

    def __new__(
        cls,
        own: Sequence[Kind],
        options: Hashable = None,
        stages: Sequence[Stage] = (),
        added: Sequence[Kind] = (),
    ) -> "Signature":
        return _interned(tuple(own), options, tuple(stages), tuple(added))

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("a Signature cannot change")

    def _fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("own", "options", "stages", "added")}

    def __reduce__(self) -> tuple[Any, ...]:
        return Signature, tuple(self._fields().values())

    def __repr__(self) -> str:
        return f"Signature{tuple(self._fields().values())}"

    def replace(self, **changes: Any) -> "Signature":
        return Signature(**{**self._fields(), **changes})

    @functools.cached_property
    def given(self) -> tuple[Kind, ...]:
        """The kinds of the arguments that have a value."""
        return tuple(x for x in (*self.own, *self.added) if not isinstance(x, Absent))

    @functools.cached_property
    def places(self) -> dict[int, int]:
        """For each given argument that is an array, its place among the call's arrays."""
        places, count = {}, 0
        for k, kind in enumerate(self.given):
            if type(kind) is ArrayKind:
                places[k] = count
            count += 1 if k in places else 2 * getattr(kind, "is_keyed", False)
        return places

    @functools.cached_property
    def lazies(self) -> list[LazyType]:
        return lazy.among(self.own)

    @functools.cached_property
    def array_kind(self) -> ArrayKind:
        return next((x for x in self.given if type(x) is ArrayKind), ARRAY)

    def through(self, stage: Stage, added: Sequence[Kind] = ()) -> "Signature":
        """Add a stage, which takes arguments of these kinds."""
        return Signature(self.own, self.options, (*self.stages, stage), (*self.added, *added))

    def with_arrays(self, change: Callable[[int, ArrayKind], ArrayKind]) -> "Signature":
        """Give each array another kind, from its place and its present one."""
        places = iter(self.places.values())
        own, added = (
            [change(next(places), x) if type(x) is ArrayKind else x for x in kinds]
            for kinds in (self.own, self.added)
        )
        return self.replace(own=own, added=added)

    def marked(
        self, chosen: Sequence[bool], strength: int, libraries: Sequence[str] = ("jax",)
    ) -> "Signature":
        """Give some arrays of these libraries another strength in type promotion."""
        return self.with_arrays(
            lambda k, x: (
                x._replace(strength=strength) if chosen[k] and x.library in libraries else x
            )
        )

    def positions(self, op: str, sizes: Shape, shape: Shape) -> list[Index]:
        """Return the position that each lazy operand has at each element of the broadcast shape."""
        return lazy.positions(op, self.own, sizes, shape)

    def in_window(
        self, positions: Sequence[Index], origin: Shape, shape: Shape
    ) -> tuple["Signature", Shape]:
        """Return the signature and the sizes for a part of the broadcast shape."""
        own, sizes = lazy.in_window(self.own, positions, origin, shape)
        return self.replace(own=own), sizes

    def values(
        self, op: str, tensors: Sequence[DenseTensor], scalars: Args
    ) -> list[DenseTensor | Argument | Args]:
        """Put the tensors, the scalars and the lazy operands' states in the parameters' order."""
        found: list[DenseTensor | Argument | Args] = []
        arrays, used = iter(tensors), 0
        for kind in self.given:
            if type(kind) is ArrayKind:
                found.append(next(arrays))
            elif isinstance(kind, LazyType):
                key = itertools.islice(arrays, 2 * kind.is_keyed)
                found.append((scalars[used], scalars[used + 1], *key))
                used += 2
            else:
                dtype = scalar_dtype(op, kind)
                parts = tuple(scalars[used + k] for k in range(1 + (dtype.kind == "c")))
                found.append(Argument(scalar_type(dtype, False), parts))
                used += len(parts)
        return found


@functools.lru_cache(maxsize=None, typed=True)
def _interned(own: object, options: object, stages: object, added: object) -> Signature:
    signature = object.__new__(Signature)
    vars(signature).update(own=own, options=options, stages=stages, added=added)
    return signature


class Arguments(NamedTuple):
    arrays: Args
    signature: Signature
    sizes: Shape
    scalars: Args

    @classmethod
    def of(cls, op: str, args: Args, out: Array = None, options: Hashable = None) -> Self:
        """Sort a user's arguments."""
        library = next(filter(None, map(promotion.library_of, map(type, args))), "")
        array_kind = promotion.kind_in(library, promotion.default_of(library)())
        arrays, scalars, kinds = list[Array](), list[Number](), list[Kind]()
        for arg in args:
            if is_scalar(arg):
                kinds.append(add_scalar(op, arg, scalars))
            elif arg is None or arg is Absent.DEFAULT:
                kinds.append(arg or Absent.NONE)
            elif type(arg) is Lazy:
                arg = arg.beside(*args, out)
                kinds.append(arg.type)
                scalars += arg.state
                arrays += arg.key
            else:
                arrays.append(checked_array(op, arg))
                kinds.append(array_kind)
        return cls(arrays, Signature(kinds, options), lazy.sizes_of(args), scalars)

    def through(self, op: str, stage: Stage, added: Args = ()) -> "Arguments":
        """Add a stage, which takes these arguments."""
        more, kinds, _, numbers = Arguments.of(op, added)
        signature = self.signature.through(stage, kinds.own)
        return Arguments([*self.arrays, *more], signature, self.sizes, (*self.scalars, *numbers))

    def with_options(self, **changes: object) -> "Arguments":
        options = self.signature.options._replace(**changes)
        return self._replace(signature=self.signature.replace(options=options))


def is_scalar(x: object) -> bool:
    return isinstance(x, int | float | complex | np.generic) or type(x) in SYMBOLIC


def checked_array(op: str, x: Array) -> Array:
    """Refuse a list of tensors, which NumPy would take away from their device and autograd."""
    items: Any = list(x) if adapters.is_collection(x) and hasattr(x, "__len__") else ()
    while items and isinstance(items[0], list | tuple):
        items = [each for row in items for each in (row if type(row) in (list, tuple) else ())]
    for cls in set(map(type, items)):
        if promotion.library_of(cls) or hasattr(cls, "__cuda_array_interface__"):
            raise TypeError(
                f"{op}: got a list of arrays in place of one array: stack them, or apply an "
                "ElementwiseKernel to each with its method foreach"
            )
    return x


def add_scalar(op: str, value: Number, scalars: list[Number]) -> type:
    """Append a scalar, or a complex one's two parts, and return its kind."""
    cls: type
    if isinstance(value, np.generic):
        cls, value = type(value), value.item()
    elif type(value) in SYMBOLIC:
        cls = SYMBOLIC[type(value)]
    else:
        cls = next(base for base in (bool, int, float, complex) if isinstance(value, base))
    if cls is int and not 0 <= value < _INT64_LIMIT:
        if not -_INT64_LIMIT <= value < 2 * _INT64_LIMIT:
            raise ValueError(f"{op}: an integer must fit 64 bits, got {value}")
        cls = NegativeInt if value < 0 else LargeInt
    scalars += (value.real, value.imag) if isinstance(value, complex) else (value,)
    return cls


def scalar_dtype(op: str, cls: type) -> np.dtype:
    """Return the dtype in which a scalar of this kind travels to the kernel."""
    dtype = np.dtype(np.int64 if cls is NegativeInt else np.uint64 if cls is LargeInt else cls)
    checks.dtype(op, "a scalar", dtype, dtypes.ALL)
    return dtypes.compute_dtype(dtype)


def bits_of(kind: Kind, dtype: np.dtype) -> int:
    """Return `ArgumentType.bits` for an argument that has this dtype before any conversion."""
    is_narrow = dtype.kind == "u" and dtype.itemsize < 8
    return 63 if kind is int else 8 * dtype.itemsize * is_narrow
