"""The arrays that a body names as constants: where a large one lies, and what an index may be.

Only these are read-only in a body's types, and so are the views of them.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from numba.core import cgutils, types

from ..aliases import IRValue, NumbaType, Signature
from ..jit import Emitter, Typed
from ..rules.scalars import Scalar, require
from .calls import Callee, TypedCall


class LargeConstant(Callee):
    """A large table, or a tuple that holds one. Its memory comes as a function's last argument."""

    name = "table"

    def __init__(self, value: object, kind: NumbaType, offsets: Mapping[int, int]) -> None:
        self._value, self._kind, self._offsets = value, kind, offsets

    def resolve(self, args: Sequence[NumbaType], keywords: Mapping[str, NumbaType]) -> TypedCall:
        emit = lambda e, args: self._emit(e, self._value, self._kind)  # noqa: E731
        return TypedCall((), self._kind, emit, lambda: self._value)

    def _emit(self, e: Emitter, value: Any, kind: NumbaType) -> IRValue:
        context, builder = e.context, e.builder
        if isinstance(value, tuple):
            return e.tuple([self._emit(e, *pair) for pair in zip(value, kind, strict=True)], kind)
        if id(value) not in self._offsets:
            return context.get_constant_generic(builder, kind, value)
        array, base = context.make_array(kind)(context, builder), builder.function.args[-1]
        address = builder.add(base, base.type(self._offsets[id(value)]))
        shape, strides = (list(map(base.type, each)) for each in (value.shape, value.strides))
        data = builder.inttoptr(address, array.data.type)
        context.populate_array(
            array, data=data, shape=shape, strides=strides, itemsize=value.itemsize, meminfo=None
        )
        return array._getvalue()


def is_table(kind: NumbaType) -> bool:
    """Tell whether a value is a table, a view of one, or the `flat` of either."""
    array = kind.array_type if isinstance(kind, types.NumpyFlatType) else kind
    return isinstance(array, types.Array) and not array.mutable


def _lengths(e: Emitter, table: Typed) -> list[IRValue]:
    fields = e.context.make_helper(e.builder, table.type, table.value)
    return cgutils.unpack_tuple(e.builder, fields.shape)


def _is_inside(e: Emitter, table: Typed, index: Typed, is_flat: bool) -> IRValue:
    b, lengths = e.builder, _lengths(e, table)
    if is_flat:
        lengths = [e.context.make_helper(b, table.type, table.value).nitems]
    parts = e.members(index) if isinstance(index.type, types.BaseTuple) else [index]
    parts = [x for x in parts if x.type != types.none]
    inside, axis = cgutils.true_bit, 0
    for k, part in enumerate(parts):
        if isinstance(part.type, types.EllipsisType):
            axis = len(lengths) - len(parts) + k
        elif isinstance(part.type, types.Integer):
            at, length = e.cast(part, types.int64), lengths[axis]
            if part.type.signed and not is_flat:  # Numba counts from the end only on an axis
                at, length = b.add(at, length), b.add(length, length)
            inside = b.and_(inside, b.icmp_unsigned("<", at, length))
        axis += 1
    return inside


class IsInside(Callee):
    """Tells whether an index is in a table. The simulator says yes, and raises its own error."""

    name = "is_inside"

    def __init__(self, index: NumbaType, is_flat: bool) -> None:
        self._index, self._is_flat = index, is_flat

    def resolve(self, args: Sequence[NumbaType], keywords: Mapping[str, NumbaType]) -> TypedCall:
        emit = lambda e, xs: _is_inside(e, xs[0], xs[1], self._is_flat)  # noqa: E731
        return TypedCall([args[0], self._index], types.boolean, emit, lambda *_: True)


def must_be_inside(is_inside: Scalar) -> None:
    require(is_inside, IndexError, "an index is out of bounds for a table that the body names")


class ReadOrNan(Callee):
    """Reads a float from a table on a GPU, or gives NaN, so that the host need not wait."""

    name = "read"

    def __init__(self, getitem: NumbaType, signature: Signature) -> None:
        self._getitem, self._signature = getitem, signature

    def resolve(self, args: Sequence[NumbaType], keywords: Mapping[str, NumbaType]) -> TypedCall:
        signature, kind = self._signature, self._signature.return_type

        def emit(e: Emitter, values: Sequence[Typed]) -> IRValue:
            (is_inside, *operands), b = (x.value for x in values), e.builder
            result = cgutils.alloca_once_value(b, e.context.get_constant(kind, math.nan))
            with b.if_then(is_inside, likely=True):
                b.store(e.context.get_function(self._getitem, signature)(b, operands), result)
            return b.load(result)

        return TypedCall([types.boolean, *signature.args], kind, emit, emit)
