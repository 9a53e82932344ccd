"""The `cuda` module as a simulated kernel sees it, with the types that Numba gives its members.

The warp's functions follow `shfl.sync`, `vote.sync` and `match.sync` in NVIDIA's PTX ISA.
"""

import functools
import math
import operator
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np
from numba import literal_unroll
from numba.core import types
from numba.core.typing.npydecl import parse_dtype, parse_shape
from numba.np.numpy_support import as_dtype

from ....compiler.aliases import NumbaType
from ....compiler.body.calls import dtype_of
from ....compiler.body.cuda_calls import NAMESPACES
from ....compiler.primitives.conversion import BFLOAT16
from ....compiler.rules.scalars import Interpreted
from ...gpu.arguments import MAX_STATIC_BYTES, check_shared
from .. import memory
from ..scheduler import from_absent_lane
from ..session import current_card
from ..threads import WARP_SIZE, Lanes, Wait, running
from .arithmetic import HALVES
from .callees import Intrinsic, ThreadAtomic
from .libdevice import remainder
from .rounding import fused
from .vectors import VECTORS

Site: TypeAlias = Any  # stands for one call in the source, and gives the accesses made there
_ALL_LANES = 2**WARP_SIZE - 1
_WORDS = types.int32, types.int64, types.float32, types.float64  # which lanes can exchange


def _namespace(name: str, **members: object) -> ModuleType:
    """Make a module, in which a property reads the running thread."""
    module = type("Namespace", (ModuleType,), members)(name)
    for key, member in members.items():
        if isinstance(member, Intrinsic):
            member.name = f"{name}.{key}"
    return module


@functools.cache
def returning(module: ModuleType) -> Intrinsic:
    return Intrinsic(types.Module(module), lambda: module)


# ---- Where a thread is ----


def _register(read: Callable[[Any], Any]) -> property:
    """While a kernel is being typed no thread runs, and any int32 will do."""
    return property(lambda _: read(running.thread) if running.thread else np.int32(0))


def _dim3(name: str, path: str) -> ModuleType:
    get = operator.attrgetter(path)
    axes = {axis: _register(lambda t, k=k: get(t)[k]) for k, axis in enumerate("xyz")}  # type: ignore[misc]
    return _namespace(f"cuda.{name}", **axes, __str__=lambda own: f"({own.x}, {own.y}, {own.z})")


def _coordinates_type(ndim: NumbaType) -> NumbaType:
    count = getattr(ndim, "literal_value", None)
    if count in (2, 3):
        return types.UniTuple(types.int64, count)
    return types.int64 if count == 1 else None


def _grid(ndim: int) -> Interpreted:
    thread = running.thread
    if ndim == 1:
        return int(thread.block.index[0]) * thread.block.grid.block_dim[0] + int(thread.index[0])
    axes = zip(thread.block.index[:ndim], thread.block.grid.block_dim, thread.index, strict=False)
    return tuple(int(block) * size + int(own) for block, size, own in axes)


def _gridsize(ndim: int) -> Interpreted:
    grid = running.thread.block.grid
    sizes = tuple(map(operator.mul, grid.grid_dim[:ndim], grid.block_dim))
    return sizes[0] if ndim == 1 else sizes


# ---- Memory ----


def _array_type(shape: NumbaType, dtype: NumbaType, alignment: NumbaType = None) -> NumbaType:
    lengths = shape if isinstance(shape, types.BaseTuple) else [shape]
    ndim, element = parse_shape(shape), parse_dtype(dtype)
    if not ndim or element is None or not all(isinstance(n, types.Integer) for n in lengths):
        return None
    return types.Array(element, ndim, "C")


def _allocated(
    arrays: dict[object, Any], space: str, site: Site, shape: Any, dtype: Any, alignment: Any
) -> Any:
    """Return the array of a call in the source, which is the same each time that the call runs."""
    if site not in arrays:
        shape = tuple(map(int, shape if isinstance(shape, tuple) else [shape]))
        dtype = numpy_dtype(dtype)
        arrays[site] = memory.allocate(
            space, math.prod(shape) * dtype.itemsize, alignment and int(alignment)
        )
        arrays[site] = arrays[site].view(dtype).reshape(shape)
    return arrays[site]


def numpy_dtype(dtype: Any) -> np.dtype:
    if getattr(dtype, "name", None) == "__nv_bfloat16":
        return BFLOAT16
    return as_dtype(dtype) if isinstance(dtype, types.Type) else np.dtype(dtype)


def _shared_array(site: Site, shape: Any, dtype: Any, alignment: object = None) -> np.ndarray:
    block = running.thread.block
    if site in block.static:
        return block.static[site]
    if shape in (0, (0,)):
        size = numpy_dtype(dtype).itemsize
        return block.dynamic[: block.dynamic.size // size * size].view(numpy_dtype(dtype))
    array, name = _allocated(block.static, "shared", site, shape, dtype, alignment), block.grid.name
    if (static := sum(each.nbytes for each in block.static.values())) > MAX_STATIC_BYTES:
        raise ValueError(
            f"{name}: static shared memory is at most {MAX_STATIC_BYTES} bytes, got {static}: "
            "use dynamic shared memory"
        )
    card = current_card()
    check_shared(name, static, block.dynamic.size, f"an {card.name}", card.shared_bytes)
    return array


def _local_array(site: Site, shape: Any, dtype: Any, alignment: object = None) -> np.ndarray:
    array = _allocated(running.thread.locals, "local", site, shape, dtype, alignment)
    array.region.is_written = bytearray(array.nbytes)  # as each call of a device function finds it
    return array


def _fence(whole_grid: bool) -> Intrinsic:
    def run() -> None:
        thread = running.thread
        block, clock = thread.block, {**thread.clock, thread: thread.block.grid.tick()}
        scopes = [block, block.grid] if whole_grid else [block]
        thread.released = {**thread.released, **dict.fromkeys(scopes, clock)}

    return Intrinsic(types.none, run)


def _load() -> Intrinsic:
    def run(site: Site, array: np.ndarray, i: Interpreted) -> Interpreted:
        return site("reads")(array, i)

    return Intrinsic(lambda array, i: getattr(array, "dtype", None), run, needs_site=True)


def _store() -> Intrinsic:
    def run(site: Site, array: np.ndarray, i: Interpreted, value: Interpreted) -> None:
        site("writes")(array, i, np.asarray(value).astype(array.dtype)[()])

    return Intrinsic(types.none, run, needs_site=True, writes=True)


# ---- Barriers and the warp's functions ----


def _barrier(name: str, scope: str) -> Intrinsic:
    return Intrinsic(types.none, lambda: Wait(name, scope), waits=True)


def _counting_barrier(name: str, combine: Callable[[Any], int]) -> Intrinsic:
    def run(predicate: Interpreted) -> Wait:
        counts = int(predicate) & _ALL_LANES != 0  # Numba passes it as an int32
        return Wait(name, "block", 0, lambda _, values: combine(values.values()), counts)

    def result(predicate: NumbaType) -> NumbaType:
        return types.int32 if isinstance(predicate, types.Integer) else None

    return Intrinsic(result, run, waits=True)


def _syncwarp(mask: int = _ALL_LANES) -> Wait:
    return Wait("syncwarp", "warp", int(mask) & _ALL_LANES)


def _exchange(name: str, mask: int, result: Callable[[int, Lanes], Any], value: object) -> Wait:
    """Exchange values within a warp, which CUDA does not promise to order any access by."""
    return Wait(name, "warp", int(mask) & _ALL_LANES, result, value, orders=False)


def _shuffle(name: str, source_of: Callable[[int, int], int]) -> Intrinsic:
    def result(lane: int, values: Lanes) -> Interpreted:
        own, operand = values[lane]
        source = source_of(lane, operand % WARP_SIZE)
        if not 0 <= source < WARP_SIZE:
            return own
        return values[source][0] if source in values else from_absent_lane(source, own.dtype)

    def run(mask: int, value: Interpreted, operand: int) -> Wait:
        return _exchange(name, mask, result, (value, int(operand)))

    def same(mask: NumbaType, value: NumbaType, operand: NumbaType) -> NumbaType:
        return value if types.unliteral(value) in _WORDS else None

    return Intrinsic(same, run, waits=True)


def _bits(lanes: Any) -> int:
    return sum(1 << lane for lane in lanes)


def _vote(name: str, kind: NumbaType, decide: Callable[[Lanes], object]) -> Intrinsic:
    def run(mask: int, predicate: Interpreted) -> Wait:
        return _exchange(name, mask, lambda _, votes: decide(votes), bool(predicate))

    return Intrinsic(kind, run, waits=True)


def _match_any(mask: int, value: Interpreted) -> Wait:
    def peers(lane: int, values: Lanes) -> int:
        return _bits(other for other in values if values[other] == values[lane])

    return _exchange("match_any_sync", mask, peers, value.tobytes())


def _match_all(mask: int, value: Interpreted) -> Wait:
    def result(_: int, values: Lanes) -> tuple[int, bool]:
        is_same = len(set(values.values())) == 1
        return _bits(values) * is_same, is_same

    return _exchange("match_all_sync", mask, result, value.tobytes())


def _activemask() -> Wait:
    return Wait("activemask", "active", 0, lambda _, lanes: _bits(lanes), orders=False)


# ---- Numbers ----


def _of_bits(rule: Callable[[int, int], int], result: NumbaType = None) -> Intrinsic:
    """Make a function of an integer's bits and of their count."""

    def run(x: Interpreted) -> int:
        return rule(int(x) % 2 ** (8 * x.itemsize), 8 * x.itemsize)

    return Intrinsic(lambda x: (result or x) if isinstance(x, types.Integer) else None, run)


def _float_type(*kinds: NumbaType) -> NumbaType:
    if any(dtype_of(kind) is None for kind in kinds):
        return None
    return types.float32 if set(kinds) <= {*HALVES, types.float32} else types.float64


def _of_floats(function: Callable[..., Any], result: Any = _float_type) -> Intrinsic:
    def run(*args: Interpreted) -> Interpreted:
        return function(*map(np.float64, args))

    return Intrinsic(result, run)


def _power_type(base: NumbaType, exponent: NumbaType) -> NumbaType:
    return _float_type(base) if exponent == types.int32 else _float_type(base, exponent)


def _fma(a: Interpreted, b: Interpreted, c: Interpreted) -> Interpreted:
    is_single = all(x.dtype in (*HALVES.values(), np.float32) for x in (a, b, c))
    return fused(a, b, c, np.dtype(np.float32 if is_single else np.float64))


def _to_whole(name: str) -> Intrinsic:
    pythons = getattr(math, name)

    def run(x: Interpreted) -> float:
        return math.copysign(pythons(float(x)), x) if math.isfinite(x) else x

    return Intrinsic(_whole_type, run)


def _whole_type(x: NumbaType) -> NumbaType:
    return x if x in HALVES else _float_type(x)


_ATOMICS = [name for name in vars(NAMESPACES["atomic"]) if not name.startswith("__")]
_GRID_GROUP = _namespace("cuda.cg.this_grid()", sync=_barrier("the grid's sync", "grid"))
_MEMBERS: dict[str, Any] = {
    **VECTORS,
    "threadIdx": _dim3("threadIdx", "index"),
    "blockIdx": _dim3("blockIdx", "block.index"),
    "blockDim": _dim3("blockDim", "block.grid.block_dim"),
    "gridDim": _dim3("gridDim", "block.grid.grid_dim"),
    "laneid": _register(lambda thread: np.int32(thread.lane)),
    "warpsize": np.int32(WARP_SIZE),
    "lanemask_lt": Intrinsic(types.uint32, lambda: (1 << running.thread.lane) - 1),
    "grid": Intrinsic(_coordinates_type, _grid),
    "gridsize": Intrinsic(_coordinates_type, _gridsize),
    "shared": _namespace("cuda.shared", array=Intrinsic(_array_type, _shared_array, False, True)),
    "local": _namespace("cuda.local", array=Intrinsic(_array_type, _local_array, False, True)),
    "const": _namespace("cuda.const", array_like=Intrinsic(lambda x: x, lambda x: x)),
    "atomic": _namespace("cuda.atomic", **{name: ThreadAtomic(name) for name in _ATOMICS}),
    **{f"ld{hint}": _load() for hint in ("ca", "cg", "cs", "lu", "cv")},
    **{f"st{hint}": _store() for hint in ("cg", "cs", "wb", "wt")},
    "threadfence_block": _fence(whole_grid=False),
    "threadfence": _fence(whole_grid=True),
    "threadfence_system": _fence(whole_grid=True),
    "nanosleep": Intrinsic(types.none, lambda nanoseconds: None),
    "cg": _namespace("cuda.cg", this_grid=returning(_GRID_GROUP)),
    "syncthreads": _barrier("syncthreads", "block"),
    "syncthreads_count": _counting_barrier("syncthreads_count", sum),
    "syncthreads_and": _counting_barrier("syncthreads_and", all),
    "syncthreads_or": _counting_barrier("syncthreads_or", any),
    "syncwarp": Intrinsic(types.none, _syncwarp, waits=True),
    "activemask": Intrinsic(types.uint32, _activemask, waits=True),
    "shfl_sync": _shuffle("shfl_sync", lambda lane, source: source),
    "shfl_up_sync": _shuffle("shfl_up_sync", operator.sub),
    "shfl_down_sync": _shuffle("shfl_down_sync", operator.add),
    "shfl_xor_sync": _shuffle("shfl_xor_sync", operator.xor),
    "all_sync": _vote("all_sync", types.boolean, lambda votes: all(votes.values())),
    "any_sync": _vote("any_sync", types.boolean, lambda votes: any(votes.values())),
    "eq_sync": _vote("eq_sync", types.boolean, lambda votes: len(set(votes.values())) == 1),
    "ballot_sync": _vote("ballot_sync", types.int32, lambda votes: _bits(filter(votes.get, votes))),
    "match_any_sync": Intrinsic(types.int32, _match_any, waits=True),
    "match_all_sync": Intrinsic(types.Tuple([types.int32, types.boolean]), _match_all, waits=True),
    "popc": _of_bits(lambda x, width: x.bit_count()),
    "clz": _of_bits(lambda x, width: width - x.bit_length()),
    "ffs": _of_bits(lambda x, width: (x & -x).bit_length(), types.uint32),
    "brev": Intrinsic(
        lambda x: types.uint32 if x == types.uint32 else types.uint64,
        lambda x: _reversed(x if x.dtype == np.uint32 else x.astype(np.uint64)),
    ),
    "fma": Intrinsic(_float_type, _fma),
    "cbrt": _of_floats(np.cbrt),
    "literal_unroll": staticmethod(literal_unroll),
    "selp": Intrinsic(lambda test, a, b: a, lambda test, a, b: a if test else b),
}
CUDA = _namespace("simulated cuda", **_MEMBERS)
# The CPU's compiler lacks these, or gives their results other types than a GPU's does.
MATH = {
    **{name: _to_whole(name) for name in ("floor", "ceil", "trunc")},
    "fmod": _of_floats(np.fmod),
    "modf": _of_floats(np.modf, lambda x: _float_type(x) and types.UniTuple(_float_type(x), 2)),
    "pow": _of_floats(np.power, _power_type),
    "remainder": _of_floats(remainder),
}


def _reversed(x: Interpreted) -> int:
    return int(f"{x:0{8 * x.itemsize}b}"[::-1], 2)
