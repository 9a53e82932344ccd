"""What a target is told about a kernel, and how the kernel's arguments become types and bytes.

The arguments are a tree of tuples, whose leaves are constants and the three types below. A call
gives the values of those leaves as one flat sequence of numbers.
"""

import contextlib
import functools
import inspect
import itertools
import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numba.core import types
from numba.np.numpy_support import from_dtype

from .aliases import NumbaType, Number
from .jit import Emitter, Typed
from .primitives.halves import HALF_TYPES
from .tracing import Value

Tree: TypeAlias = Any  # a leaf, or a tuple of trees
Launcher = Callable[[Sequence[Number]], None]  # takes the target's header, and then the values


class Constant:
    """Anything hashable that is compiled into the kernel. The body sees the value itself."""

    def __init__(self, value: Hashable) -> None:
        self.value: Any = value

    def __eq__(self, other: object) -> bool:
        is_alike = isinstance(other, Constant) and type(self.value) is type(other.value)
        return is_alike and self.value == other.value  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash(self.value)


def constants(*values: Hashable) -> tuple[Any, ...]:
    """Wrap each value in a `Constant`, to stand where the body expects the value itself."""
    return tuple(map(Constant, values))


@dataclass(frozen=True, eq=False)
class ScalarType:
    """A number. Its value is that number, or a complex number's two parts."""

    dtype: np.dtype
    is_index: bool  # the simulator makes it a Python int, which cannot overflow


@dataclass(frozen=True, eq=False)
class PointerType:
    """An address. For the simulator, the lowest offset allowed and the one past the end follow."""

    dtype: np.dtype


@dataclass(frozen=True, eq=False)
class ArrayType:
    """An array. Its values are Numba's: 0, 0, size, item size, address, shape, byte strides."""

    dtype: np.dtype
    ndim: int
    contiguous: bool
    writable: bool

    def layout(self, values: Iterator[int]) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
        """Take this array's values, and return its address, shape and strides."""
        _, _, _, _, address, *sizes = itertools.islice(values, 5 + 2 * self.ndim)
        return address, tuple(sizes[: self.ndim]), tuple(sizes[self.ndim :])


# Types compare by identity, which is quick, so these three make each one once.
scalar_type, pointer_type, array_type = map(functools.cache, (ScalarType, PointerType, ArrayType))


class Launch(NamedTuple):
    """A kernel that runs `body(i, *args)` for each index i. The body is traced: see `tracing`.

    With a dtype for `shared` memory, it runs `body(i, thread, threads, shared, *args)` for each
    thread of block i.
    """

    name: str
    body: Callable[..., Any]
    args: tuple[Tree, ...]
    shared: np.dtype | None = None
    registers: int | None = None  # the most that a GPU thread may use

    def key(self) -> Hashable:
        """Return a value that is equal for launches that can share one compiled kernel."""
        return self.name, self.shared, self.registers, structure((Constant(self.body), self.args))

    def _users_code(self) -> list[Callable[..., Any]]:
        """Return the functions in the kernel that the package's sources do not decide."""
        values = (leaf.value for leaf in leaves(self.args) if isinstance(leaf, Constant))
        functions = [self.body, *filter(callable, values)]
        return [function for function in functions if not is_library_function(function)]

    def is_library_code(self) -> bool:
        return not self._users_code()

    def is_portable(self) -> bool:
        """Tell whether the key describes the kernel in any process."""
        return all(getattr(each, "is_portable", False) for each in self._users_code())


class Grid(NamedTuple):
    """The size of one run of a kernel."""

    size: int  # the number of indices, or of blocks if the kernel has shared memory
    threads: int = 256  # in a GPU's block
    shared: int = 0  # the elements of shared memory in a block
    cost: int = 1  # roughly the elements that one index handles, which tells a CPU if threads pay
    cluster: int = 1  # the blocks that can reach each other's shared memory, from sm_90 on


class Target(Protocol):
    """A place where kernels run."""

    name: str
    is_cuda: bool  # a GPU or the simulator
    shared_bytes: int  # the most that one block may ask for

    @property
    def capability(self) -> tuple[int, int] | None:
        """The compute capability to compile for, or None if the CPU's compiler is used."""

    def prepare(self, launch: Launch) -> Launcher:
        """Compile if need be, and return the function that runs the kernel."""

    def header(self, launch: Launch, grid: Grid, stream: int) -> Sequence[int]:
        """Return the numbers that a launcher takes ahead of the arguments' values."""

    def typing(self) -> contextlib.AbstractContextManager[None]:
        """Return the context in which this target's compiler may work on a user's function."""


def leaves(tree: Tree) -> Iterator[Any]:
    for item in tree:
        if isinstance(item, tuple):
            yield from leaves(item)
        else:
            yield item


def map_leaves(function: Callable[[Any], Any], tree: Tree) -> Tree:
    if not isinstance(tree, tuple):
        return function(tree)
    return tuple.__new__(type(tree), [map_leaves(function, item) for item in tree])


def is_library_function(function: Callable[..., Any]) -> bool:
    scope = getattr(inspect.unwrap(function), "__globals__", {})
    return (scope.get("__package__") or "").startswith("numba_phi.")


def structure(tree: Tree) -> Tree:
    """Return all that compiled code depends on, with a `repr` that is the same in every process."""
    if isinstance(tree, tuple):
        return type(tree).__name__, *map(structure, tree)
    if isinstance(tree, Constant):
        value = tree.value
        if hasattr(value, "content_key"):  # the digest of a user's function
            return value.content_key
        named = callable(value) and is_library_function(value)
        return f"{value.__module__}.{value.__qualname__}" if named else (type(value), value)
    return tree


def parameter_type(tree: Tree) -> NumbaType:
    """Return one flat Numba tuple of the arguments that exist at run time."""
    return types.Tuple(
        [_numba_type(leaf) for leaf in leaves(tree) if not isinstance(leaf, Constant)]
    )


def _numba_type(leaf: ScalarType | PointerType | ArrayType) -> NumbaType:
    element = HALF_TYPES.get(leaf.dtype) or from_dtype(leaf.dtype)
    if isinstance(leaf, ArrayType):
        return types.Array(element, leaf.ndim, "C" if leaf.contiguous else "A", not leaf.writable)
    return types.CPointer(element) if isinstance(leaf, PointerType) else element


def traced_arguments(e: Emitter, tree: Tree, parameters: Typed) -> Tree:
    """Return the tree again, with its leaves taken from a value of `parameter_type(tree)`."""
    members = (Value(member.type, member.value) for member in e.members(parameters))
    return map_leaves(
        lambda leaf: leaf.value if isinstance(leaf, Constant) else next(members), tree
    )


def parameter_layout(tree: Tree) -> struct.Struct:
    """Return the C struct of the arguments' values, in the order that Numba flattens them."""
    codes = ""
    for leaf in leaves(tree):
        if isinstance(leaf, ScalarType):
            codes += 2 * leaf.dtype.char.lower() if leaf.dtype.kind == "c" else leaf.dtype.char
        elif isinstance(leaf, PointerType):
            codes += "Q"
        elif isinstance(leaf, ArrayType):
            codes += f"4qQ{2 * leaf.ndim}q"
    return struct.Struct(codes)
