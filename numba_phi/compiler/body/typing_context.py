"""How a body's types differ from those that Numba would infer."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from numba.core import types

from ..aliases import IRBuilder, IRValue, NumbaContext, NumbaType, Signature
from ..jit import COMPILERS, Emitter, Typed
from ..rules import arithmetic, duals
from ..rules.duals import DualType, has_duals
from ..rules.scalars import COMPLEX64, FLOAT32, FLOAT64, INT64
from . import calls, refusals
from .calls import dtype_of
from .rounded import RoundedType

# Numba's functions that only pass the members of a tuple on.
_TAKE_DUALS = {"len", "zip", "enumerate", "getitem", "static_getitem", "is_", "is_not", "tuple"}
_TAKE_DUALS |= {"iter", "next", "literal_unroll", "add", "iadd"}
_NEED_ONE_TYPE = "getiter", operator.getitem, zip, enumerate  # for the members of a tuple


class _Wide(types.Float):
    """A float64 that has to hold both a float32 and an integer, and so is never narrowed."""

    number = types.float64

    @property
    def mangling_args(self) -> tuple[str, tuple[()]]:
        return "wide", ()


_WIDE = _Wide("float64")


def for_numba(kind: NumbaType) -> NumbaType:
    """Return the type in which Numba's own functions get a value. Duals stay as they are."""
    if isinstance(kind, types.Tuple | types.UniTuple):
        members = list(map(for_numba, kind))
        return kind if members == list(kind) else types.Tuple(members)
    return kind if isinstance(kind, DualType) else getattr(kind, "number", kind)


class TypingContext:
    """Stands in for Numba's. It joins types by the rules of a body, and lacks what a GPU lacks."""

    def __init__(self, context: NumbaContext, narrows: bool) -> None:
        self._context, self._narrows = context, narrows

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def resolve_function_type(
        self, callee: NumbaType, args: Sequence[NumbaType], keywords: Mapping
    ) -> Signature:
        if not calls.callee_of(callee):
            if any(getattr(callee, "typing_key", callee) == each for each in _NEED_ONE_TYPE):
                count = None if getattr(callee, "typing_key", None) is zip else 1
                args = *map(self._of_one_type, args[:count]), *args[count or len(args) :]
            args = tuple(map(for_numba, args))
            keywords = {name: for_numba(x) for name, x in dict(keywords).items()}
        if isinstance(callee, types.Function | types.BoundFunction):
            refusals.check_call(callee, args)
            if has_duals(args) and refusals.origin(callee)[1] not in _TAKE_DUALS:
                raise TypeError(f"there is no derivative of {refusals.origin(callee)[1]}")
        return self._context.resolve_function_type(callee, args, keywords)

    def _of_one_type(self, kind: NumbaType) -> NumbaType:
        member = self.unify_types(*kind) if isinstance(kind, types.Tuple) and len(kind) else None
        return kind if member is None else types.UniTuple(member, len(kind))

    def resolve_setitem(self, target: NumbaType, index: NumbaType, value: NumbaType) -> Signature:
        if has_duals(value):
            raise TypeError("there is no derivative through an array: keep the values in variables")
        return self._context.resolve_setitem(target, for_numba(index), for_numba(value))

    def unify_types(self, *kinds: NumbaType) -> NumbaType:
        return type(self._context).unify_types(self, *kinds)

    def unify_pairs(self, first: NumbaType, second: NumbaType) -> NumbaType:
        if first == second:
            return first
        cls = getattr(first, "instance_class", None)
        if cls and cls is getattr(second, "instance_class", None):
            members = list(map(self.unify_pairs, first, second))
            return None if None in members else types.BaseTuple.from_types(members, cls)
        dtypes: Any = [dtype_of(getattr(kind, "number", kind)) for kind in (first, second)]
        if dtypes[0] is None or dtypes[1] is None:
            return type(self._context).unify_pairs(self, first, second)
        dtype = arithmetic.join(*dtypes)
        wholes = [kind.whole for kind in (first, second) if isinstance(kind, RoundedType)]
        if wholes and dtype == INT64:
            return RoundedType(max(wholes))
        is_wide = _WIDE in (first, second)
        if self._narrows and any(each in (FLOAT32, COMPLEX64) for each in dtypes):
            # Every double here is a Python float, which gives way. An integer does not.
            is_wide |= any(each.kind in "iu" for each in dtypes) and not has_duals([first, second])
            dtype = dtype if is_wide else COMPLEX64 if dtype.kind == "c" else FLOAT32
        if is_wide and dtype == FLOAT64 and not has_duals([first, second]):
            return _WIDE
        return calls.type_of(duals.union(calls.example_of(first), calls.example_of(second), dtype))


def _cast_members(
    context: NumbaContext, builder: IRBuilder, source: NumbaType, to: NumbaType, value: IRValue
) -> IRValue:
    e = Emitter(context, builder)
    return e.tuple(list(map(e.cast, e.members(Typed(source, value)), to)), to)


for _compiler in COMPILERS:
    _compiler.extending.register_model(_Wide)(lambda models, kind: models[types.float64])
    # Numba converts no named tuple.
    _compiler.extending.lower_cast(types.BaseNamedTuple, types.BaseNamedTuple)(_cast_members)
