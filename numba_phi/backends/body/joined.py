"""Give the members of a tuple one type again, where only their derivatives make them differ."""

from collections.abc import Mapping, Sequence

from numba.core import types

from ..aliases import IRBuilder, IRValue, NumbaContext, NumbaType
from ..jit import COMPILERS, Emitter, Typed
from . import interpreter
from .calls import Call, Callee, typing_stack
from .duals import has_duals


class _Joined(Callee):
    """Passes anything else on as it is."""

    name = "joined"

    def resolve(self, args: Sequence[NumbaType], keywords: Mapping[str, NumbaType]) -> Call:
        kind = result = args[0]
        if isinstance(kind, types.Tuple) and has_duals(kind):
            member = typing_stack[-1].pipeline.state.typingctx.unify_types(*kind)
            result = kind if member is None else types.UniTuple(member, len(kind))
        return Call(
            args, result, lambda e, xs: e.cast(xs[0], result), interpreter.converter(result)
        )


JOINED = _Joined()


def _cast_members(
    context: NumbaContext, builder: IRBuilder, source: NumbaType, to: NumbaType, value: IRValue
) -> IRValue:
    e = Emitter(context, builder)
    return e.tuple(list(map(e.cast, e.members(Typed(source, value)), to)), to)


for _compiler in COMPILERS:  # Numba converts no named tuple
    _compiler.extending.lower_cast(types.BaseNamedTuple, types.BaseNamedTuple)(_cast_members)
