"""Numba's `cuda.atomic.*` and `cuda.local.array`, written for all three targets."""

import inspect
import math
import operator
import threading
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.np.numpy_support import from_dtype

from ..aliases import IRValue, NumbaType
from ..jit import Emitter, Typed
from ..primitives.halves import Half
from ..rules import scalars
from ..rules.arithmetic import convert, largest, smallest
from ..rules.scalars import Interpreted, Scalar, select, select_exactly
from ..tracing import Value
from .calls import Callee, TypedCall, dtype_of, fold, to_symbols
from .typing_context import for_numba

MAX_LOCAL_BYTES = 256 << 10  # half of what a GPU's thread may have
_INTEGERS = tuple(map(np.dtype, ("int32", "int64", "uint32", "uint64")))
_NUMBERS = (*_INTEGERS, *map(np.dtype, ("float32", "float64")))
_lock = threading.Lock()


class Update(NamedTuple):
    """An atomic operation."""

    rule: Callable[..., Scalar]  # the new value, from the old one and the operands
    dtypes: Sequence[np.dtype]
    instruction: str = ""  # of LLVM, for integers; without one, it compares and swaps in a loop
    parameters: str = "ary idx val"


def _skipping_nan(extreme: Callable[..., Scalar]) -> Callable[[Scalar, Scalar], Scalar]:
    return lambda old, x: select_exactly((old != old) & (x == x), x, extreme(old, x))


def _swap(current: Scalar, old: Scalar, x: Scalar) -> Scalar:
    return select(current == old, x, current)


# The meanings are those of numba-cuda's manual, under "Supported Atomic Operations".
_UPDATES = {
    "add": Update(operator.add, _NUMBERS, "add"),
    "sub": Update(operator.sub, _NUMBERS, "sub"),
    "and_": Update(operator.and_, _INTEGERS, "and"),
    "or_": Update(operator.or_, _INTEGERS, "or"),
    "xor": Update(operator.xor, _INTEGERS, "xor"),
    "exch": Update(lambda old, x: x, _INTEGERS, "xchg"),
    "inc": Update(lambda old, x: select(old >= x, 0, old + 1), _INTEGERS[2:]),
    "dec": Update(lambda old, x: select((old == 0) | (old > x), x, old - 1), _INTEGERS[2:]),
    "max": Update(largest, _NUMBERS, "max"),
    "min": Update(smallest, _NUMBERS, "min"),
    "nanmax": Update(_skipping_nan(largest), _NUMBERS, "max"),
    "nanmin": Update(_skipping_nan(smallest), _NUMBERS, "min"),
    "cas": Update(_swap, _INTEGERS, parameters="ary idx old val"),
    "compare_and_swap": Update(_swap, _INTEGERS, parameters="ary old val"),
}


def _signature(names: str) -> inspect.Signature:
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Signature([inspect.Parameter(name, kind) for name in names.split()])


def _emit_loop(e: Emitter, place: IRValue, dtype: np.dtype, rule: Callable[..., Scalar]) -> IRValue:
    """Apply a rule until no other thread has come between, or it leaves the element as it is."""
    b, word, element = e.builder, ir.IntType(8 * dtype.itemsize), place.type.pointee
    place = b.bitcast(place, word.as_pointer())
    if e.on_gpu:
        register, signature = "rl"[word.width // 64], ir.FunctionType(word, [place.type])
        load = f"ld.relaxed.gpu.b{word.width} $0, [$1];"
        first = b.asm(signature, load, f"={register},l,~{{memory}}", [place], True)
    else:
        first = b.load_atomic(place, "monotonic", dtype.itemsize)
    before, (again, swap, done) = b.block, map(b.append_basic_block, ("again", "swap", "done"))
    b.branch(again)
    b.position_at_end(again)
    old = b.phi(word)
    new = b.bitcast(rule(Value.of(dtype, b.bitcast(old, element))).value, word)
    b.cbranch(b.icmp_unsigned("==", new, old), done, swap)
    b.position_at_end(swap)
    found = b.extract_value(b.cmpxchg(place, old, new, "monotonic", "monotonic"), 0)
    b.cbranch(b.icmp_unsigned("==", found, old), done, again)
    old.add_incoming(first, before)
    old.add_incoming(found, swap)
    b.position_at_end(done)
    return b.bitcast(old, element)


def _emit_update(e: Emitter, update: Update, place: IRValue, operands: Sequence[Value]) -> IRValue:
    b, x, instruction = e.builder, operands[-1], update.instruction
    if update.rule is _swap:
        pair = b.cmpxchg(place, operands[0].value, x.value, "monotonic", "monotonic")
        return b.extract_value(pair, 0)
    if x.dtype.kind != "f" and instruction:
        is_unsigned = x.dtype.kind == "u" and instruction in ("max", "min")
        return b.atomic_rmw("u" * is_unsigned + instruction, place, x.value, "monotonic")
    if e.on_gpu and instruction in ("add", "sub"):
        value, register = (x if instruction == "add" else -x).value, "fd"[x.dtype.itemsize // 8]
        text = f"atom.add.f{8 * x.dtype.itemsize} $0, [$1], $2;"
        signature = ir.FunctionType(value.type, [place.type, value.type])
        return b.asm(signature, text, f"={register},l,{register},~{{memory}}", [place, value], True)
    return _emit_loop(e, place, x.dtype, lambda old: update.rule(old, x))


class Atomic(Callee):
    """One of `cuda.atomic.*`. It returns the element's old value, and orders no other access."""

    def __init__(self, name: str) -> None:
        self.name, self._update = f"cuda.atomic.{name}", _UPDATES[name]
        self._parameters = _signature(self._update.parameters)

    def _split(self, args: Sequence[Any], first: object) -> tuple[Any, Any, Sequence[Any]]:
        """Return the array, the index and the operands. With no index, it is `first`."""
        if "idx" in self._parameters.parameters:
            return args[0], args[1], args[2:]
        return args[0], first, args[1:]

    def resolve(self, args: Sequence[NumbaType], keywords: Mapping[str, NumbaType]) -> TypedCall:
        kinds = fold(self._parameters, args, keywords)
        array, index, operands = self._split(kinds, types.int64)
        self._check(array, list(index) if isinstance(index, types.BaseTuple) else [index], operands)
        dtype, update = np.dtype(array.dtype.name), self._update

        def emit(e: Emitter, values: Sequence[Typed]) -> IRValue:
            whole, at, given = self._split(values, Typed(types.int64, ir.IntType(64)(0)))
            parts = e.members(at) if isinstance(at.type, types.BaseTuple) else [at]
            data = e.context.make_array(array)(e.context, e.builder, whole.value)
            indices = [e.cast(part, types.int64) for part in parts]
            place = cgutils.get_item_pointer(e.context, e.builder, array, data, indices, True)
            with scalars.emitting(e, hash):
                converted = [convert(to_symbols(e, x), dtype) for x in given]
                return _emit_update(e, update, place, converted)

        def interpret(access: Callable[..., Scalar], *values: Interpreted) -> Scalar:
            whole, at, given = self._split(values, 0)
            with _lock:
                old = access(whole, at)
                whole[at] = update.rule(old, *(convert(x, dtype) for x in given))
            return old

        return TypedCall(kinds, array.dtype, emit, interpret, self._parameters, is_atomic=True)

    def _check(
        self, array: NumbaType, indices: Sequence[NumbaType], operands: Sequence[NumbaType]
    ) -> None:
        allowed = self._update.dtypes
        if isinstance(element := getattr(array, "dtype", None), Half):
            raise TypeError(f"cuda.atomic takes no {element.half} array: use float32")
        if not isinstance(array, types.Array) or array.dtype not in map(from_dtype, allowed):
            names = ", ".join(map(str, allowed))
            raise TypeError(f"{self.name} needs an array of one of {names}, got {array}")
        if not array.mutable:
            raise TypeError(f"{self.name} needs an array among the arguments, and not a table")
        if len(indices) != array.ndim or not all(
            isinstance(for_numba(x), types.Integer) for x in indices
        ):
            raise TypeError(f"{self.name} needs one integer for each of {array.ndim} axes")
        if any(dtype_of(x) is None or isinstance(x, types.Complex) for x in operands):
            raise TypeError(f"{self.name} needs a real number, got {', '.join(map(str, operands))}")


class Local(np.ndarray):
    """In the simulator, an array that belongs to one index."""


class LocalArray(Callee):
    """`cuda.local.array`, with the shape that `Rewrite` found, if it did. It starts as zeros."""

    name = "cuda.local.array"
    parameters = _signature("shape dtype")

    def __init__(self, shape: object = None) -> None:
        self._shape: Any = shape if isinstance(shape, tuple) else (shape,)

    def resolve(self, args: Sequence[NumbaType], keywords: Mapping[str, NumbaType]) -> TypedCall:
        kinds = fold(self.parameters, args, keywords)
        if not all(isinstance(n, int | np.integer) and n >= 0 for n in self._shape):
            raise TypeError(f"{self.name} needs a constant shape: a count, or a tuple of counts")
        element = (
            getattr(kinds[1], "dtype", None) if isinstance(kinds[1], types.DTypeSpec) else None
        )
        if (dtype := dtype_of(element)) is None:
            raise TypeError(f"{self.name} needs a dtype such as np.float32, got {kinds[1]}")
        shape = tuple(map(int, self._shape))
        if (size := math.prod(shape) * dtype.itemsize) > MAX_LOCAL_BYTES:
            raise TypeError(f"{self.name} takes at most {MAX_LOCAL_BYTES} bytes, got {size}")
        kind = types.Array(from_dtype(dtype), len(shape), "C")

        def emit(e: Emitter, values: Sequence[Typed]) -> IRValue:
            array, wide = e.context.make_array(kind)(e.context, e.builder), ir.IntType(64)
            memory = cgutils.alloca_once(e.builder, array.data.type.pointee, math.prod(shape) or 1)
            cgutils.memset(e.builder, memory, wide(size), 0)
            strides = [math.prod(shape[k + 1 :]) * dtype.itemsize for k in range(len(shape))]
            layout = {"shape": list(map(wide, shape)), "strides": list(map(wide, strides))}
            e.context.populate_array(
                array, data=memory, **layout, itemsize=dtype.itemsize, meminfo=None
            )
            return array._getvalue()

        def interpret(*values: Interpreted) -> Local:
            return np.zeros(shape, dtype).view(Local)

        return TypedCall(kinds, kind, emit, interpret, self.parameters, is_local=True)


def _namespace(name: str, members: Mapping[str, Callee]) -> ModuleType:
    module = ModuleType(f"cuda.{name}")
    vars(module).update(members)
    return module


# The simulator's `cuda` has these only inside a kernel, so they are found by name.
NAMESPACES = {
    "atomic": _namespace("atomic", {name: Atomic(name) for name in _UPDATES}),
    "local": _namespace("local", {"array": LocalArray()}),
}


def own_form(item: object) -> object:
    """Return ours in place of a namespace of Numba's, or of one of its members. Else the item."""
    if not (isinstance(item, type) and item.__module__.endswith("cuda.stubs")):
        return item
    space, _, member = item.__qualname__.partition(".")
    if space not in NAMESPACES:
        return item
    return getattr(NAMESPACES[space], member) if member else NAMESPACES[space]
