"""The things that a body calls, as values that both of Numba's compilers can type and lower."""

import functools
import inspect
import itertools
import weakref
import zlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
from numba.core import types
from numba.np.numpy_support import as_dtype, from_dtype

from ..aliases import IRBuilder, IRValue, NumbaContext, NumbaType, Signature
from ..jit import COMPILERS, Emitter, Typed
from ..launch import is_library_function
from ..rules import arithmetic, chain_rule, duals, scalars
from ..rules.chain_rule import NoDerivative
from ..rules.derivatives import OWN_RULES
from ..rules.duals import Dual, DualType
from ..rules.rules import RULES, Rule
from ..rules.scalars import FLOAT32, INT64, UINT64, Error, Raised, Rounded, Scalar
from ..tracing import Traced, Value, boxed, traced, tracing, unboxed
from . import rounded
from .rounded import RoundedType

FIRST_CODE = 1 << 16  # Numba's own errors have lower status codes

# The functions whose types are being inferred, innermost last. Numba's lock guards it.
typing_stack: list[Any] = []
_serials = itertools.count()


class Failure(NamedTuple):
    """An error, and the line that raises it."""

    error: Error
    function: FunctionType
    line: int


@dataclass(eq=False)
class TypedCall:
    """One call with its types decided, in the form that each kind of target needs."""

    args: Sequence[NumbaType]
    result: NumbaType
    emit: Callable[[Emitter, Sequence[Typed]], IRValue]
    interpret: Callable[..., Any]
    parameters: inspect.Signature | None = None
    failures: Mapping[int, Failure] = field(default_factory=dict)  # by status code
    function: Any = None  # the typed function that it runs, if it runs one
    numbas: NumbaType = None  # the type of the function, if the call is left to Numba
    is_atomic: bool = False  # it updates its first argument, and `interpret` takes an access first
    is_local: bool = False  # it makes an array that lasts only as long as the calling function


class Callee:
    """A value that compiled code can call."""

    name: str

    def resolve(
        self, args: Sequence[NumbaType], keywords: Mapping[str, NumbaType]
    ) -> TypedCall | None:
        raise NotImplementedError

    @functools.cached_property
    def _numba_type_(self) -> NumbaType:
        return _CalleeType(self, self.name)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what is cached, which has a private name."""
        return {name: x for name, x in vars(self).items() if not name.startswith("_")}


class _CalleeType(types.Callable, types.Opaque):
    """The type of a `Callee`. With a `TypedCall` in its place, it is a signature's receiver."""

    def __init__(self, target: Callee | TypedCall, name: str) -> None:
        # Numba keeps the types that it has seen, and they must not keep a dropped kernel alive.
        self._target, self._serial = weakref.ref(target), next(_serials)
        super().__init__(name)

    @property
    def target(self) -> Any:
        return self._target()

    @property
    def key(self) -> int:
        return self._serial

    def get_call_type(
        self, context: NumbaContext, args: Sequence[NumbaType], keywords: Mapping[str, NumbaType]
    ) -> Signature:
        with tracing(None):  # a loop that is being traced may have asked
            call = self.target.resolve(args, dict(keywords))
        return call and signature_of(call, "cuda" in type(context).__module__)

    def get_call_signatures(self) -> tuple[list[Signature], bool]:
        return [], True

    def get_impl_key(self, signature: Signature) -> object:
        return _lower


def signature_of(call: TypedCall, on_gpu: bool) -> Signature:
    """Return a signature that leads back to the call, which the function being typed keeps."""
    if typing_stack:
        typing_stack[-1].calls.append(call)
    receiver = _CalleeType(call, "call")
    return COMPILERS[on_gpu].templates.Signature(call.result, call.args, receiver, call.parameters)


def call_of(signature: Signature) -> TypedCall | None:
    receiver = getattr(signature, "recvr", None)
    return receiver.target if isinstance(receiver, _CalleeType) else None


def callee_of(kind: NumbaType) -> Callee | None:
    return kind.target if isinstance(kind, _CalleeType) else None


def _lower(
    context: NumbaContext, builder: IRBuilder, signature: Signature, values: Sequence[IRValue]
) -> IRValue:
    call = signature.args[0].target
    args = list(map(Typed, call.args, values[len(values) - len(call.args) :]))
    return call.emit(Emitter(context, builder, call.result), args)


for _compiler in COMPILERS:
    _compiler.extending.register_model(_CalleeType)(
        lambda models, kind: models[types.Opaque("callee")]
    )
    _compiler.extending.lower_builtin(_lower, types.VarArg(types.Any))(_lower)


class Emitted(Callee):
    """Like a Numba intrinsic of one signature, but registered nowhere, so that it can be freed."""

    name = "emitted"

    def __init__(
        self, signature: Signature, emit: Callable[[Emitter, Sequence[Typed]], IRValue]
    ) -> None:
        self._call = TypedCall(signature.args, signature.return_type, emit, emit)

    def resolve(self, args: Sequence[NumbaType], keywords: Mapping[str, NumbaType]) -> TypedCall:
        return self._call


def fold(
    parameters: inspect.Signature, args: Sequence[NumbaType], keywords: Mapping[str, NumbaType]
) -> list[NumbaType]:
    """Return one type for each parameter, as Numba's lowering expects."""
    given, folded = parameters.bind(*args, **keywords).arguments, []
    for name, parameter in parameters.parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL:
            folded.append(types.StarArgTuple([types.unliteral(x) for x in given.get(name, ())]))
        else:
            is_given = name in given
            folded.append(
                types.unliteral(given[name]) if is_given else types.Omitted(parameter.default)
            )
    return folded


def is_rest(kind: NumbaType) -> bool:
    return isinstance(kind, types.StarArgTuple | types.StarArgUniTuple)


def bound(
    call: TypedCall,
    given: Sequence[Any],
    missing: Callable[..., object],
    pack: Callable[..., object],
) -> list[Any]:
    """Return one value for each parameter, from the values of the arguments that are given."""
    values, found = iter(given), []
    for kind in call.args:
        if isinstance(kind, types.Omitted):
            found.append(missing(kind))
        else:
            found.append(pack(list(values), kind) if is_rest(kind) else next(values))
    return found


# ---- Between Numba's values and those of a rule ----


def dtype_of(kind: NumbaType) -> np.dtype | None:
    """Return the dtype in which a rule sees a number of this type, or None for other types."""
    kind = types.unliteral(kind)
    if isinstance(kind, types.IntEnumMember):
        kind = kind.dtype
    if isinstance(kind, RoundedType):
        return INT64
    if not isinstance(kind, types.Number | types.Boolean):
        return None
    return FLOAT32 if kind.name in ("float16", "__nv_bfloat16") else as_dtype(kind)


def _tuple_of(kind: NumbaType, members: list[Any]) -> Any:
    return getattr(getattr(kind, "instance_class", None), "_make", tuple)(members)


def example_of(kind: NumbaType) -> Any:
    """Return a value of this type for a rule. Raises `LookupError` if rules take no such type."""
    if isinstance(kind, types.BaseTuple):
        return _tuple_of(kind, list(map(example_of, kind)))
    if isinstance(kind, DualType):
        return kind.holding(example_of(kind.stored))
    if isinstance(kind, RoundedType):
        return scalars.rounded(*example_of(kind.stored))
    if isinstance(kind, types.Omitted | types.NoneType):
        return getattr(kind, "value", None)
    if (dtype := dtype_of(kind)) is None:
        raise LookupError(kind)
    return dtype.type(1)


def type_of(value: Scalar) -> NumbaType:
    if isinstance(value, tuple):
        return types.BaseTuple.from_types(list(map(type_of, value)), type(value))
    if isinstance(value, Dual):
        return DualType(duals.layout_of(value), type_of(value.stored()))
    if isinstance(value, Rounded):
        return RoundedType(from_dtype(value.whole.dtype))
    return types.none if value is None else from_dtype(value.dtype)


def to_symbols(e: Emitter, item: Typed) -> Any:
    if isinstance(item.type, types.BaseTuple):
        return _tuple_of(item.type, [to_symbols(e, member) for member in e.members(item)])
    if isinstance(item.type, DualType):
        return item.type.holding(to_symbols(e, Typed(item.type.stored, item.value)))
    if isinstance(item.type, RoundedType):
        return scalars.rounded(*to_symbols(e, Typed(item.type.stored, item.value)))
    dtype = dtype_of(item.type)
    return (
        example_of(item.type) if dtype is None else Value.of(dtype, e.cast(item, from_dtype(dtype)))
    )


def from_symbols(e: Emitter, value: Scalar) -> IRValue:
    if isinstance(value, Dual):
        value = value.stored()
    if isinstance(value, Rounded):
        value = scalars.plain(value), value.whole, value.fits
    if isinstance(value, tuple):
        return e.tuple([from_symbols(e, member) for member in value], type_of(value))
    return e.context.get_dummy_value() if value is None else scalars.typed(value).value


def conform(x: Scalar, example: Scalar) -> Scalar:
    """Convert a number to the type of an example, as an assignment does."""
    if isinstance(example, Rounded):
        return rounded.conform(x, example.whole.dtype)
    return scalars.plain(duals.conform(x, example))


def _cast(
    context: NumbaContext, builder: IRBuilder, source: NumbaType, to: NumbaType, value: IRValue
) -> IRValue:
    example = example_of(to)
    with scalars.emitting(e := Emitter(context, builder), hash):
        return from_symbols(e, conform(to_symbols(e, Typed(source, value)), example))


for _compiler in COMPILERS:
    for _other in types.Number, types.Boolean, RoundedType:
        _compiler.extending.lower_cast(_other, DualType)(_cast)
        _compiler.extending.lower_cast(_other, RoundedType)(_cast)
    for _other in types.Number, types.Boolean:
        _compiler.extending.lower_cast(RoundedType, _other)(_cast)
    _compiler.extending.lower_cast(DualType, DualType)(_cast)


def _emit_rule(e: Emitter, rule: Callable[..., Scalar], *args: Traced) -> Traced:
    with scalars.emitting(e, hash):
        result = rule(*(to_symbols(e, boxed(e, arg)) for arg in args))
        return unboxed(e, Typed(type_of(result), from_symbols(e, result)))


@traced(_emit_rule)
def apply_rule(rule: Callable[..., Scalar], *args: Traced) -> Traced:
    """Apply a rule that cannot fail in traced code, to numbers and tuples of them."""
    return rule(*args)


def converted(value: Scalar, dtypes: Sequence[np.dtype]) -> Any:
    """Convert a number, or each number of a tuple. One dtype serves for all of them."""
    if not isinstance(value, tuple):
        [found] = converted((value,), dtypes)
        return found
    if len(dtypes) not in (1, len(value)):
        raise TypeError(
            f"a kernel that is called does not return the {len(dtypes)} values of its out_dtypes"
        )
    return tuple(map(scalars.plain, map(chain_rule.convert, value, itertools.cycle(dtypes))))


def rule_of(item: object) -> Rule | None:
    return RULES.get(item) if callable(item) and isinstance(item, Hashable) else None


def own_rule_of(item: object) -> Rule | None:
    """Return the rule of a function that needs one only where there are duals."""
    item = item.original if isinstance(item, Function) else item
    return OWN_RULES.get(item) if callable(item) and isinstance(item, Hashable) else None


class RuleCall(Callee):
    """A use of a function of `RULES`, or of some other rule. Numba keeps what is not a number."""

    def __init__(
        self, function: Any, line: int = 0, narrows: bool = False, is_index: bool = False
    ) -> None:
        self.original, self._line, self._narrows = function, line, narrows
        self._may_overflow = not is_index
        self._rule = rule_of(function) or own_rule_of(function) or Rule(function)
        self.name = getattr(function, "__name__", "rule")

    def __reduce__(self) -> tuple[Any, ...]:
        return RuleCall, (self.original, self._line, self._narrows, not self._may_overflow)

    def _apply(self, *args: Scalar) -> Any:
        if self.original is reversed:
            return self._rule.function(*args)  # it takes duals as they are
        return chain_rule.differentiated(self.original, self._on_numbers, args)

    def _on_numbers(self, *args: Scalar) -> Any:
        if self._narrows and all(hasattr(x, "dtype") or x is None for x in args[self._rule.mixes]):
            places = [k for k in range(len(args))[self._rule.mixes] if args[k] is not None]
            singles = dict(
                zip(places, arithmetic.narrowed(*(args[k] for k in places)), strict=True)
            )
            args = tuple(singles.get(k, x) for k, x in enumerate(args))
        if not self._may_overflow:  # so an index that goes below zero counts from the end
            args = tuple(scalars.cast(x, INT64) if x.dtype == UINT64 else x for x in args)
        return rounded.applied(self.original, self._rule.function, *args)

    def resolve(
        self, args: Sequence[NumbaType], keywords: Mapping[str, NumbaType]
    ) -> TypedCall | None:
        caller, parameters = typing_stack[-1], None
        kinds = [
            types.unliteral(getattr(x, "type", x) if isinstance(x, types.Optional) else x)
            for x in args
        ]
        errors: list[Error] = []
        try:
            list(map(example_of, [*kinds, *keywords.values()]))
        except LookupError:
            return self._left_to_numba(caller.pipeline.state.typingctx, args, keywords)
        try:
            if keywords:
                parameters = inspect.signature(self._rule.function)
                kinds = fold(parameters, kinds, keywords)
            with scalars.rehearsing(errors):
                result = type_of(self._apply(*map(example_of, kinds)))
        except NoDerivative:
            raise
        except (TypeError, AttributeError):
            if any(isinstance(kind, types.BaseTuple) for kind in args):  # as in `a + b` of tuples
                return self._left_to_numba(caller.pipeline.state.typingctx, args, keywords)
            listed = ", ".join([*map(str, args), *(f"{k}={v}" for k, v in keywords.items())])
            raise TypeError(f"there is no {self.name}({listed})") from None
        owner = caller.function
        first = owner.clone.__code__.co_firstlineno
        line = self._line or first

        def code_of(error: Error) -> int:
            text = repr((owner.number, line - first, error.kind.__qualname__, error.args))
            return FIRST_CODE + zlib.crc32(text.encode()) // 4

        def emit(e: Emitter, values: Sequence[Typed]) -> IRValue:
            with scalars.emitting(e, code_of, self._may_overflow):
                return from_symbols(e, self._apply(*(to_symbols(e, x) for x in values)))

        def interpret(*values: Scalar) -> Any:
            try:
                return self._apply(*values)
            except Raised as raised:
                raised.code = code_of(raised.error)
                raise

        failures = {code_of(error): Failure(error, owner.original, line) for error in errors}
        return TypedCall(kinds, result, emit, interpret, parameters, failures)

    def _left_to_numba(
        self, typing: NumbaContext, args: Sequence[NumbaType], keywords: Mapping[str, NumbaType]
    ) -> TypedCall | None:
        if not (rule_of(self.original) or own_rule_of(self.original)) or keywords:
            return None
        kind = typing.resolve_value_type(self.original)
        signature = typing.resolve_function_type(kind, tuple(args), {})

        def emit(e: Emitter, values: Sequence[Typed]) -> IRValue:
            result = e.context.get_function(kind, signature)(e.builder, [x.value for x in values])
            return e.context.get_dummy_value() if result is None else result

        return signature and TypedCall(
            signature.args, signature.return_type, emit, self.original, numbas=kind
        )


class ConversionLike(RuleCall):
    """`type(like)(x)` where there are duals. It takes `x` and then `like`."""

    def __init__(self) -> None:
        super().__init__(type)

    def _apply(self, *args: Scalar) -> Any:
        return converted(args[0], [args[1].dtype])


@dataclass(eq=False)
class Function(Callee):
    """A user's function, in the form that the snapshot gave it."""

    original: FunctionType
    clone: FunctionType
    number: int | str  # its place in the snapshot, or else a name that is as stable
    narrows: bool  # False for a helper with its own `@njit`, and for what that calls
    signatures: Sequence[Signature] = ()  # those that such a helper was declared with
    pinned: Mapping[str, NumbaType] = field(default_factory=dict)  # and its `locals`
    results: Sequence[np.dtype] = ()  # the `out_dtypes` of a kernel that is called
    gradient: "Function | None" = None  # and its `grad`

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.clone.__name__

    def __getstate__(self) -> dict[str, Any]:
        """Leave a user's original behind, since it names what the clone has copies of."""
        is_ours = is_library_function(self.original)
        return {**super().__getstate__(), "original": self.original if is_ours else self.clone}

    def resolve(
        self, args: Sequence[NumbaType], keywords: Mapping[str, NumbaType]
    ) -> TypedCall | None:
        return typing_stack[-1].program.call(self, args, keywords)
