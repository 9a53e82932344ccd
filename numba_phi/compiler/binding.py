"""Make a launch's arguments of their values, for the simulator or from a table in memory."""

import ctypes
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numba.core import cgutils, types
from numba.np.numpy_support import from_dtype

from .aliases import IRValue, NumbaType, Number, Ptr
from .jit import Emitter
from .launch import ArrayType, Constant, PointerType, ScalarType, Tree, map_leaves
from .primitives.memory import CheckedPointer, address_of
from .tracing import Value, traced


def array_at(
    address: int, shape: Sequence[int], strides: Sequence[int], dtype: np.dtype
) -> np.ndarray:
    """Return a NumPy array over host memory that something else keeps alive."""
    if 0 in shape:
        return np.empty(shape, dtype)
    reaches = [(n - 1) * stride for n, stride in zip(shape, strides, strict=True)]
    low = sum(reach for reach in reaches if reach < 0)
    size = sum(map(abs, reaches)) + dtype.itemsize
    memory: Any = (ctypes.c_char * size).from_address(address + low)
    return np.ndarray(shape, dtype, memory, -low, strides)


def bind(leaf: Tree, values: Iterator[Number]) -> object:
    """Make the Python object that stands for an argument of compiled code, from its values."""
    if isinstance(leaf, Constant):
        return leaf.value
    if isinstance(leaf, PointerType):
        return CheckedPointer(next(values), leaf.dtype, next(values), next(values))
    if isinstance(leaf, ArrayType):
        array = array_at(*leaf.layout(values), leaf.dtype)
        array.flags.writeable = leaf.writable
        return array
    if leaf.dtype.kind == "c":
        return leaf.dtype.type(complex(next(values), next(values)))
    return (int if leaf.is_index else leaf.dtype.type)(next(values))


def _emit_from_words(e: Emitter, table: Value, start: Value, tree: Tree) -> Tree:
    b, places = e.builder, itertools.count()

    def word(kind: NumbaType) -> IRValue:
        address = address_of(e, table, start + next(places))
        stored = b.load(b.bitcast(address, e.context.get_data_type(kind).as_pointer()))
        return e.context.data_model_manager[kind].from_data(b, stored)

    def argument(leaf: Tree) -> Any:
        if isinstance(leaf, PointerType):
            kind = types.CPointer(from_dtype(leaf.dtype))
            generic = e.context.get_value_type(kind)
            own = b.inttoptr(word(types.int64), generic.pointee.as_pointer(int(e.on_gpu)))
            return Value(kind, b.addrspacecast(own, generic) if e.on_gpu else own)  # global memory
        if not isinstance(leaf, ScalarType):
            return leaf
        kind = from_dtype(leaf.dtype)
        if leaf.dtype.kind == "c":
            parts = [word(kind.underlying_float) for _ in range(2)]
            return Value(kind, cgutils.make_anonymous_struct(b, parts))
        return Value(kind, word(kind))

    return map_leaves(argument, tree)


@traced(_emit_from_words)
def from_words(table: Ptr, start: int, tree: Tree) -> Tree:
    """Read an argument for each type in a tree, from a table with an int64 for each value."""
    words = (table[k] for k in itertools.count(start))

    def argument(leaf: Tree) -> Any:
        if isinstance(leaf, PointerType):
            return bind(leaf, map(int, words))
        if not isinstance(leaf, ScalarType):
            return leaf
        part = np.finfo(leaf.dtype).dtype if leaf.dtype.kind == "c" else leaf.dtype
        return bind(leaf, (np.array([word]).view(part)[0] for word in words))

    return map_leaves(argument, tree)
