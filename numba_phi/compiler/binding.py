"""The Python objects that stand for a launch's arguments, where no compiled code takes them."""

import ctypes
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .aliases import Number
from .launch import ArrayType, Constant, PointerType, Tree
from .primitives.memory import CheckedPointer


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
