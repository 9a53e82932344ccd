"""What a launch of a plain kernel is given: its configuration, and the types of its arguments."""

import functools
import math
import numbers
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
from numba.core import types
from numba.core.registry import cpu_target
from numba.np.numpy_support import as_dtype, from_dtype

from ...compiler import compat
from ...compiler.aliases import NumbaType, Number
from ...compiler.binding import array_at, bind
from ...compiler.compat import Dispatcher
from ...compiler.compilers import HAS_GPU_COMPILER, cuda
from ...compiler.kernel_cache import compiling
from ...compiler.launch import ArrayType, ScalarType, Tree, map_leaves, scalar_type
from ...compiler.primitives.conversion import BFLOAT16, FLOAT16

Config = tuple[int, ...]  # the grid's x, y and z, the block's, and the dynamic shared bytes
Types = tuple[NumbaType, ...]

# Every GPU has these limits: see "Technical Specifications" in the CUDA C++ Programming Guide.
_MAX_GRID, _MAX_BLOCK, _MAX_THREADS = (2**31 - 1, 65535, 65535), (1024, 1024, 64), 1024
MAX_STATIC_BYTES = 48 << 10
_FORALL_THREADS = 128


class FortranType(ArrayType):
    """A column-major array."""


@dataclass(frozen=True, eq=False)
class ObjectType(ScalarType):
    """A value that travels as a number: None, the member of an enum, or a record's address."""

    of: Any  # None, the enum, or the record's dtype


fortran_type, object_type = functools.cache(FortranType), functools.cache(ObjectType)


def bound_argument(leaf: Tree, values: Iterator[Number]) -> Any:
    """Make the Python object that stands for an argument in host memory, from its values."""
    value: Any = bind(leaf, values)
    if not isinstance(leaf, ObjectType):
        return value
    if isinstance(leaf.of, np.dtype):
        return array_at(int(value), (), (), leaf.of)[()]
    return None if leaf.of is None else leaf.of(value.item())


def _is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _dimensions(name: str, what: str, given: Any, limits: Config) -> Config:
    sizes = given if isinstance(given, tuple) else (given,)
    if not (1 <= len(sizes) <= 3 and all(map(_is_integer, sizes))):
        raise TypeError(f"{name}: the {what} must be one to three integers, got {given!r}")
    if not all(1 <= n <= limit for n, limit in zip(sizes, limits, strict=False)):
        raise ValueError(f"{name}: the {what} must be from (1, 1, 1) to {limits}, got {given}")
    return (*map(int, sizes), 1, 1)[:3]


@functools.lru_cache(maxsize=1024, typed=True)
def configuration(name: str, grid: object, block: object, shared: Any) -> Config:
    """Check a launch against the limits that all GPUs share."""
    blocks = _dimensions(name, "grid", grid, _MAX_GRID)
    threads = _dimensions(name, "block", block, _MAX_BLOCK)
    if math.prod(threads) > _MAX_THREADS:
        raise ValueError(f"{name}: a block has at most {_MAX_THREADS} threads, got {block}")
    if not _is_integer(shared):
        raise TypeError(f"{name}: the bytes of shared memory must be an integer, got {shared!r}")
    if shared < 0:
        raise ValueError(f"{name}: the bytes of shared memory must not be negative, got {shared}")
    return *blocks, *threads, int(shared)


def forall_configuration(name: str, count: Any, threads: Any, bounds: Any) -> tuple[int, int]:
    """Return the grid and the block of a `forall`. Any kernel has registers for this default."""
    if not (_is_integer(count) and _is_integer(threads)):
        raise TypeError(f"{name}: forall needs integers, got {count!r} and {threads!r}")
    if count < 0 or threads < 0:
        raise ValueError(
            f"{name}: forall needs counts that are not negative, got {count}, {threads}"
        )
    most = bounds[0] if isinstance(bounds, tuple) else bounds
    threads = threads or min(_FORALL_THREADS, most or _FORALL_THREADS)
    return int(-(-int(count) // threads)), int(threads)


def check_shared(name: str, static: int, dynamic: int, device: str, limit: int) -> None:
    if static + dynamic > limit:
        raise ValueError(
            f"{name}: a block needs {static} bytes of static and {dynamic} of dynamic shared "
            f"memory, and {device} has {limit} in all"
        )


def stream_handle(name: str, stream: Any) -> int:
    """Return the driver's handle for a stream of Numba, PyTorch, CuPy or `cuda.core`."""
    if hasattr(stream, "__cuda_stream__"):
        described = stream.__cuda_stream__
        stream = (described() if callable(described) else described)[1]
    stream = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if type(stream).__module__.endswith("simulator.api"):
        return 0
    if not (_is_integer(stream) and 0 <= stream < 2**64):
        raise TypeError(f"{name}: the stream must be a CUDA stream or its handle, got {stream!r}")
    return int(stream)


def _element(dtype: np.dtype) -> NumbaType:
    if dtype == BFLOAT16 and HAS_GPU_COMPILER:
        return cuda.types.bfloat16
    return types.float16 if dtype in (FLOAT16, BFLOAT16) else from_dtype(dtype)


def numba_type(tree: Tree) -> NumbaType:
    if isinstance(tree, tuple):
        return types.BaseTuple.from_types(list(map(numba_type, tree)), type(tree))
    if isinstance(tree, ObjectType):
        if isinstance(tree.of, np.dtype):
            return from_dtype(tree.of)
        return types.none if tree.of is None else numba.typeof(next(iter(tree.of)))
    if not isinstance(tree, ArrayType):
        return _element(tree.dtype)
    layout = "F" if isinstance(tree, FortranType) else "C" if tree.contiguous else "A"
    return types.Array(_element(tree.dtype), tree.ndim, layout, readonly=not tree.writable)


def _flat(kinds: Types) -> Iterator[NumbaType]:
    for kind in kinds:
        yield from _flat(kind) if isinstance(kind, types.BaseTuple) else [kind]


def declared_types(kernel: Dispatcher, kinds: Types) -> Types:
    """Return the types to compile for: the arguments' own, unless the kernel has signatures."""
    function, declared, _ = compat.unwrap_jitted(kernel) or (None, [], None)
    if not declared:
        return kinds
    with compiling():
        found = cpu_target.typing_context.resolve_overload(function, declared, kinds, {})
    if found is None:
        wanted = " or ".join(str(each.args) for each in declared)
        raise TypeError(f"{kernel.__name__}: is declared for {wanted}, got {kinds}")
    return tuple(found.args)


def signature(kernel: Dispatcher, args: Tree) -> tuple[Types, Tree]:
    """Return the types to compile for, and the arguments with each number of such a type."""
    own = tuple(map(numba_type, args))
    if (kinds := declared_types(kernel, own)) is own:
        return kinds, args
    members = _flat(kinds)

    def declared_as(leaf: Tree) -> Tree:
        kind = next(members)
        is_number = isinstance(kind, types.Number | types.Boolean)
        return scalar_type(as_dtype(kind), False) if is_number else leaf

    return kinds, map_leaves(declared_as, args)
