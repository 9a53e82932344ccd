"""Loads and stores for traced code, and what the threads of a block share."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.targetconfig import ConfigStack
from numba.np.numpy_support import as_dtype, from_dtype

from ..aliases import Int, IRValue, Number, Ptr
from ..jit import Emitter, Typed, primitive
from ..tracing import Value, boxed, traced

VECTOR_BYTES = 16
_WORD = ir.IntType(32)


class _Watcher(threading.local):
    """What a race detector sets, to be told of the accesses of a simulated thread."""

    note: Callable[["CheckedPointer", int, np.ndarray, str], None] | None = None


watcher = _Watcher()


class CheckedPointer:
    """The simulator's pointer. It raises where a GPU would read or write astray."""

    def __init__(self, address: int, dtype: np.dtype, low: int, high: int) -> None:
        self.address, self.dtype, self.low, self.high = address, dtype, low, high
        memory: Any = ctypes.c_char * ((high - low) * dtype.itemsize)
        self._elements = np.frombuffer(memory.from_address(address + low * dtype.itemsize), dtype)

    def _position(self, offset: int, count: int = 1) -> int:
        if not self.low <= offset <= self.high - count:
            raise IndexError(f"{count} elements at {offset} leave [{self.low}, {self.high})")
        return offset - self.low

    def __getitem__(self, offset: int) -> Any:
        self.tell(offset, 1, "reads")
        return self._elements[self._position(offset)]

    def __setitem__(self, offset: int, value: Number) -> None:
        self._elements[self._position(offset)] = value
        self.tell(offset, 1, "writes")

    def tell(self, offset: int, count: int, verb: str) -> None:
        if note := watcher.note:
            start = self._position(offset, count)
            note(self, offset, self._elements[start : start + count], verb)

    def update(self, offset: int, change: Callable[[Any], Any]) -> Any:
        """Change an element as an atomic operation does, and return what was there."""
        before = self._elements[position := self._position(offset)]
        self._elements[position] = change(before)
        self.tell(offset, 1, "updates")
        return before

    def vector(self, offset: int, lanes: int) -> np.ndarray:
        size = self.dtype.itemsize
        if (self.address + offset * size) % min(lanes * size, VECTOR_BYTES):
            raise MemoryError(f"misaligned vector of {lanes} {self.dtype} at {offset}")
        start = self._position(offset, lanes)
        return self._elements[start : start + lanes]


class _VectorAccess:
    """The machine accesses that cover `lanes` elements.

    On the GPU, parts narrower than a word travel packed in 32-bit words, because the compiler
    splits a vector of bytes into several loads. A complex element is two parts.
    """

    def __init__(self, e: Emitter, pointer: Typed, offset: Typed, lanes: int) -> None:
        element = pointer.type.dtype
        self.is_complex = isinstance(element, types.Complex)
        part = element.underlying_float if self.is_complex else element
        self.part, self.part_bits = e.context.get_data_type(part), part.bitwidth
        total = lanes * as_dtype(element).itemsize
        size = min(total, VECTOR_BYTES) if e.on_gpu else total
        self.align = size if e.on_gpu else 1
        packed = e.on_gpu and part.bitwidth < 32
        word_bits = min(32, size * 8) if packed else part.bitwidth
        self.word = ir.IntType(word_bits) if packed else self.part
        self.parts_per_word = word_bits // part.bitwidth
        self.vector = ir.VectorType(self.word, size * 8 // word_bits)
        start = e.builder.bitcast(address_of(e, pointer, offset), self.vector.as_pointer())
        self.addresses = [e.builder.gep(start, [_WORD(i)]) for i in range(total // size)]


def _emit_load_vector(e: Emitter, pointer: Typed, offset: Typed, lanes: int) -> Any:
    b, access = e.builder, _VectorAccess(e, pointer, offset, lanes)
    parts = []
    for address in access.addresses:
        vector = b.load(address, align=access.align)
        for i in range(access.vector.count):
            word = b.extract_element(vector, _WORD(i))
            if access.parts_per_word == 1:
                parts.append(word)
                continue
            for j in range(access.parts_per_word):
                parts.append(b.trunc(b.lshr(word, access.word(j * access.part_bits)), access.part))
    if access.is_complex:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [cgutils.make_anonymous_struct(b, pair) for pair in pairs]
    return tuple(Value(pointer.type.dtype, part) for part in parts)


@traced(_emit_load_vector)
def load_vector(pointer: Ptr, offset: int, lanes: int) -> tuple[Any, ...]:
    """Read adjacent elements. On a GPU they must be aligned to their size, up to 16 bytes."""
    pointer.tell(offset, lanes, "reads")
    return tuple(pointer.vector(offset, lanes))


def _emit_store_vector(e: Emitter, pointer: Typed, offset: Typed, values: Sequence[Value]) -> None:
    b, access = e.builder, _VectorAccess(e, pointer, offset, len(values))
    parts = [value.value for value in values]
    if access.is_complex:
        parts = [b.extract_value(value, half) for value in parts for half in (0, 1)]
    remaining = iter(parts)
    for address in access.addresses:
        vector = access.vector(ir.Undefined)
        for i in range(access.vector.count):
            word = next(remaining)
            for j in range(1, access.parts_per_word):
                high = b.shl(
                    b.zext(next(remaining), access.word), access.word(j * access.part_bits)
                )
                word = b.or_(b.zext(word, access.word), high)
            vector = b.insert_element(vector, word, _WORD(i))
        b.store(vector, address, align=access.align)


@traced(_emit_store_vector)
def store_vector(pointer: Ptr, offset: int, values: Sequence[Any]) -> None:
    """Write adjacent elements, aligned as for `load_vector`."""
    pointer.vector(offset, len(values))[:] = values
    pointer.tell(offset, len(values), "writes")


def _emit_to_words(e: Emitter, values: Sequence[Value]) -> tuple[Value, ...]:
    b, width = e.builder, values[0].value.type.width
    words = [_WORD(0)] * (len(values) * width // 32)
    for k, value in enumerate(values):
        word, bit = divmod(k * width, 32)
        words[word] = b.or_(words[word], b.shl(b.zext(value.value, _WORD), _WORD(bit)))
    return tuple(Value(types.int32, word) for word in words)


@traced(_emit_to_words)
def to_words(values: Sequence[Number]) -> tuple[int, ...]:
    """Pack integers of one or two bytes into 32-bit words, with the first in the lowest bits."""
    return tuple(np.array(values).view(np.int32).tolist())


def _emit_from_words(e: Emitter, words: Sequence[Value], like: Value) -> list[Value]:
    b, element = e.builder, like.value.type
    return [
        Value(like.type, b.trunc(b.lshr(e.cast(word, types.int32), _WORD(bit)), element))
        for word in words
        for bit in range(0, 32, element.width)
    ]


@traced(_emit_from_words)
def from_words(words: Sequence[int], like: Any) -> list[Number]:
    """Unpack the low 32 bits of each word into integers of the type of `like`."""
    return list(np.array(words).astype(np.int32).view(like.dtype))


def _emit_rotated(e: Emitter, values: Sequence[Value], count: Value) -> list[Value]:
    """Rotate whole words by each bit of the count, and then shift them by the rest."""
    b, width, pair = e.builder, values[0].value.type.width, ir.IntType(64)
    words, by = [word.value for word in _emit_to_words(e, values)], e.cast(count, types.int32)
    for step in (1 << bit for bit in range(len(words).bit_length() - 1)):
        is_set = b.icmp_unsigned("!=", b.and_(by, _WORD(step * 32 // width)), _WORD(0))
        moved = words[step:] + words[:step]
        words = [b.select(is_set, *each) for each in zip(moved, words, strict=True)]
    rest, shifted = b.zext(b.and_(b.mul(by, _WORD(width)), _WORD(31)), pair), []
    for low, high in zip(words, words[1:] + words[:1], strict=True):
        both = b.or_(b.zext(low, pair), b.shl(b.zext(high, pair), pair(32)))
        shifted.append(Value(types.int32, b.trunc(b.lshr(both, rest), _WORD)))
    return _emit_from_words(e, shifted, values[0])


@traced(_emit_rotated)
def rotated(values: Sequence[Number], count: int) -> Sequence[Number]:
    """Move the first `count` of 8 or 16 integers, of one or two bytes each, to the end."""
    return [*values[count:], *values[:count]]


def address_of(e: Emitter, pointer: Typed, offset: Typed | int) -> Any:
    return e.builder.gep(pointer.value, [e.cast(boxed(e, offset), types.int64)])


def in_space(e: Emitter, address: IRValue, space: int) -> Any:
    """Return a GPU address as PTX takes it. Space 1 is global memory, and 3 is shared."""
    pointer = e.builder.addrspacecast(address, ir.IntType(8).as_pointer(space))
    return e.builder.ptrtoint(pointer, ir.IntType(64))


def _emit_load(e: Emitter, pointer: Typed, offset: Typed, streaming: bool = False) -> Value:
    element, address = pointer.type.dtype, address_of(e, pointer, offset)
    if not (streaming and e.on_gpu and as_dtype(element).char in "ifIldL"):
        return Value(element, e.builder.load(address))
    width, place = element.bitwidth, in_space(e, address, 1)
    signature, register = (
        ir.FunctionType(ir.IntType(width), [place.type]),
        {32: "r", 64: "l"}[width],
    )
    assembly = ir.InlineAsm(signature, f"ld.global.cs.b{width} $0, [$1];", f"={register},l", True)
    return Value(
        element, e.builder.bitcast(e.builder.call(assembly, [place]), address.type.pointee)
    )


@traced(_emit_load)
def load(pointer: Ptr, offset: int, streaming: bool = False) -> Any:
    """Read an element. With `streaming`, a GPU's caches drop it before anything else."""
    return pointer[offset]


@traced(
    lambda e, pointer, offset, item: e.builder.store(item.value, address_of(e, pointer, offset))
)
def store(pointer: Ptr, offset: int, value: Number) -> None:
    pointer[offset] = value


@primitive(
    lambda typing, address, like, count: like,
    lambda e, address, like, count: e.builder.inttoptr(address.value, like.value.type),
)
def pointer_at(address: int, like: Ptr, count: int) -> Any:
    """Make a pointer of the type of `like`, to `count` elements whose address was data."""
    if address % like.dtype.itemsize:
        raise MemoryError(f"misaligned {like.dtype} at {address}")
    return CheckedPointer(int(address), like.dtype, 0, int(count))


@primitive(
    lambda typing, pointer, offset, count: pointer,
    lambda e, pointer, offset, count: address_of(e, pointer, offset),
)
def pointer_into(pointer: Ptr, offset: Int, count: int) -> Any:
    """Point to `count` of a pointer's elements, from `offset` on."""
    pointer._position(offset, count)
    address = pointer.address + int(offset) * pointer.dtype.itemsize
    return CheckedPointer(address, pointer.dtype, 0, int(count))


def _emit_region(e: Emitter, memory: Typed, start: Int, dtype: np.dtype, count: Int) -> Value:
    pointer, address = types.CPointer(from_dtype(dtype)), address_of(e, memory, start)
    return Value(pointer, e.builder.bitcast(address, e.context.get_value_type(pointer)))


@traced(_emit_region)
def region(memory: Ptr, start: Int, dtype: np.dtype, count: Int) -> Ptr:
    """Point to `count` elements of a dtype, which begin at byte `start` of some bytes."""
    memory.vector(start, -(-count * dtype.itemsize // VECTOR_BYTES) * VECTOR_BYTES)
    return CheckedPointer(memory.address + start, dtype, 0, count)


def _emit_copy_run(
    e: Emitter, target: Typed, source: Typed, to: Typed, at: Typed, n: Typed
) -> None:
    places = address_of(e, target, to), address_of(e, source, at)
    cgutils.raw_memmove(e.builder, *places, n.value, as_dtype(source.type.dtype).itemsize)


@traced(_emit_copy_run)
def copy_run(target: Ptr, source: Ptr, to: int, at: int, count: int) -> None:
    """Do `target[to : to + count] = source[at : at + count]`."""
    for j in range(count):
        target[to + j] = source[at + j]


@traced(lambda e, p: Value(p.type.dtype, e.context.get_constant_null(p.type.dtype)))
def zero_for(pointer: Ptr) -> Any:
    """Return an element of the pointer's type with no bit set."""
    return pointer.dtype.type(0)


def shared_memory(e: Emitter, dtype: np.dtype) -> Value:
    """Return a pointer to a GPU block's dynamic shared memory."""
    module, pointer = e.builder.module, types.CPointer(from_dtype(dtype))
    memory = ir.GlobalVariable(module, ir.ArrayType(ir.IntType(8), 0), "phi_shared", addrspace=3)
    memory.linkage, memory.align = "external", VECTOR_BYTES
    generic = e.builder.addrspacecast(memory, ir.IntType(8).as_pointer())
    return Value(pointer, e.builder.bitcast(generic, e.context.get_value_type(pointer)))


def _copies_in_background(e: Emitter) -> bool:
    return e.on_gpu and ConfigStack().top().compute_capability[:2] >= (8, 0)


def with_side_effect(e: Emitter, assembly: str, constraints: str, *args: IRValue) -> None:
    signature = ir.FunctionType(ir.VoidType(), [arg.type for arg in args])
    e.builder.call(ir.InlineAsm(signature, assembly, constraints + "~{memory}", True), args)


def _emit_start_copy(e: Emitter, shared: Typed, to: Typed, source: Typed, offset: Typed) -> None:
    b, target, origin = e.builder, address_of(e, shared, to), address_of(e, source, offset)
    if not _copies_in_background(e):
        b.store(b.load(origin), target)
        return
    places = in_space(e, target, 3), in_space(e, origin, 1)
    size = as_dtype(source.type.dtype).itemsize
    with_side_effect(e, f"cp.async.ca.shared.global [$0], [$1], {size};", "l,l,", *places)


@primitive(lambda typing, shared, to, source, offset: types.none, _emit_start_copy)
def start_copy(shared: Ptr, to: int, source: Ptr, offset: int) -> None:
    """Begin `shared[to] = source[offset]` for 4 or 8 bytes. It is done by the next `barrier`."""
    shared[to] = source[offset]


def _emit_barrier(e: Emitter) -> None:
    if _copies_in_background(e):
        with_side_effect(e, "cp.async.wait_all;", "")
    if e.on_gpu:  # on the CPU a block is one thread
        signature = ir.FunctionType(ir.VoidType(), [])
        name = "llvm.nvvm.barrier0"
        e.builder.call(cgutils.get_or_insert_function(e.builder.module, signature, name), [])


@primitive(lambda typing: types.none, _emit_barrier)
def barrier() -> None:
    """Wait for every thread of the block, and for their copies."""
    thread: Any = threading.current_thread()
    thread.syncthreads()
