"""How a GPU's types differ from those that the CPU's compiler would infer."""

import dataclasses
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from numba.core import errors, types
from numba.core.typing.templates import signature

from ...compiler.aliases import NumbaContext, NumbaType, Signature
from ...compiler.body import calls
from ...compiler.body.calls import Callee, TypedCall
from . import overloads
from .functions.arithmetic import BRAIN_FLOAT, HALVES
from .functions.callees import Intrinsic, Missing
from .names import Overloaded

_OPERATORS = "add", "sub", "mul", "truediv"
_KEEP_HALVES = {
    *(getattr(operator, prefix + name) for name in _OPERATORS for prefix in ("", "i")),
    *(operator.neg, operator.pos, abs, float, max, min),
    *(getattr(math, x) for x in ("sin", "cos", "sqrt", "exp", "exp2", "fabs")),
    *(math.log, math.log2, math.log10),
}
_FIT_A_HALF = types.int8, types.uint8, types.boolean
_PLAIN = types.Number, types.Boolean, types.Array, types.UniTuple
_SUMS = "sum", "prod", "mean", "var", "std", "min", "max", "any", "all", "argmin", "argmax"


def replacing(kind: NumbaType, name: str, new: NumbaType) -> NumbaType:
    """Put a number type in place of the one with some name, also in arrays and in tuples."""
    if isinstance(kind, types.BaseTuple):
        members = [replacing(each, name, new) for each in kind]
        cls = getattr(kind, "instance_class", tuple)
        return kind if members == list(kind) else types.BaseTuple.from_types(members, cls)
    if isinstance(kind, types.Array) and kind.dtype.name == name:
        return kind.copy(dtype=new)
    return new if kind.name == name else kind


def _widened(kind: NumbaType) -> NumbaType:
    for half in HALVES:
        kind = replacing(kind, half.name, types.float32)
    return kind


def _function_of(callee: NumbaType) -> Any:
    """Return the function or the operator that a callee stands for, if Numba implements it."""
    if isinstance(callee, types.Function):
        return callee.typing_key
    return None if isinstance(callee, types.Type) else callee


class BitCount(Intrinsic):
    """The method of an integer."""

    def __init__(self, owner: NumbaType) -> None:
        super().__init__(owner, lambda: None)


class Method(Overloaded):
    """Its calls list no parameters, so any argument counts as written if one is, and the owner."""

    def resolve(
        self, args: Sequence[NumbaType], keywords: Mapping[str, NumbaType]
    ) -> TypedCall | None:
        call = super().resolve(args, keywords)
        return call and dataclasses.replace(call, parameters=None)


class KernelTyping:
    """Stands in for the CPU's typing context. A method's variable holds the method's owner."""

    def __init__(self, context: NumbaContext) -> None:
        self._context = context
        self._signatures: dict[object, Signature] = {}
        self._callees: dict[object, Callee] = {}
        self.attributes: dict[tuple[NumbaType, str], TypedCall] = {}  # that an overload computes

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def resolve_function_type(
        self, callee: NumbaType, args: Sequence[NumbaType], keywords: Mapping
    ) -> Signature:
        """Type inference asks the same many times over, so the answers for numbers are kept."""
        if (
            keywords
            or not (function := _function_of(callee))
            or not all(isinstance(x, _PLAIN) for x in args)
        ):
            return self._resolve(callee, args, keywords)
        if (key := (function, *args)) not in self._signatures:
            found = self._resolve(callee, args, keywords)
            if calls.call_of(found):
                return found
            self._signatures[key] = found
        return self._signatures[key]

    def _resolve(
        self, callee: NumbaType, args: Sequence[NumbaType], keywords: Mapping
    ) -> Signature:
        is_numbas = (function := _function_of(callee)) is not None
        if is_numbas and (templates := overloads.overloads_of(function, users_only=True)):
            own = self._callees.setdefault(function, Overloaded(str(function), templates))
            if call := own.resolve(args, dict(keywords)):
                return calls.signature_of(call, False)
        if function is isinstance and len(args) == 2:
            classes = args[1] if isinstance(args[1], types.BaseTuple) else args[1:]
            named = [getattr(x, "instance_type", None) for x in classes]
            if BRAIN_FLOAT in (args[0], *named):  # for which the CPU cannot compile even this
                return signature(types.literal(args[0] in named), *args)
        if not is_numbas or (wide := tuple(map(_widened, args))) == tuple(args):
            return self._context.resolve_function_type(callee, args, keywords)
        for half in HALVES:
            keeps = function in _KEEP_HALVES or (function is math.tanh and half == BRAIN_FLOAT)
            if keeps and all(x in (half, *_FIT_A_HALF) for x in args):
                return signature(half, *[half] * len(args))
        try:
            found = self._context.resolve_function_type(callee, args, keywords)
        except (errors.NumbaError, NotImplementedError):  # the CPU cannot compile for halves
            found = None
        return found or self._context.resolve_function_type(callee, wide, keywords)

    def resolve_static_getitem(self, value: NumbaType, index: object) -> Signature:
        if isinstance(value, types.Array) and isinstance(index, int):
            return None  # Numba then asks for a plain subscript, and only after a long search
        return self._context.resolve_static_getitem(value, index)

    def resolve_getattr(self, kind: NumbaType, name: str) -> NumbaType:
        owner = types.unliteral(kind)
        if isinstance(missing := calls.callee_of(kind), Missing):
            missing.resolve((), {})
        if name == "bit_count" and isinstance(owner, types.Integer):
            return self._callees.setdefault((owner, name), BitCount(owner))._numba_type_
        if templates := overloads.attribute_overloads(owner, name):
            own = self._callees.setdefault((owner, name), Method(name, templates, owner))
            if overloads.is_method(templates[0]):
                return own._numba_type_
            if call := own.resolve((), {}):
                self.attributes[owner, name] = call
                return call.result
        return self._context.resolve_getattr(_widened(kind) if name in _SUMS else kind, name)
