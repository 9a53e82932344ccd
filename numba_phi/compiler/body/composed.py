"""Rules that call a user's functions: the stages of a derivative, and a gradient given by hand."""

import contextlib
import contextvars
import dataclasses
import functools
import hashlib
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from llvmlite import ir
from numba.core import types

from ..aliases import IRValue, NumbaType
from ..jit import Emitter, Typed
from ..rules import chain_rule, duals, linearity, scalars
from ..rules.chain_rule import Partial, Summand, Tangent, apply
from ..rules.scalars import Error, Raised, Scalar, Scalars, constant
from ..tracing import Value
from . import calls, interpreter
from .calls import FIRST_CODE, Callee, Failure, Function, TypedCall
from .snapshot import Snapshot

# Calls a function from a rule. An argument that keeps its default is a `types.Omitted`.
Caller = Callable[..., Any]

_DOUBLES = scalars.FLOAT64, np.dtype("c16")
_is_rehearsal = contextvars.ContextVar("is_rehearsal", default=False)
_emitter = contextvars.ContextVar[Emitter | None]("emitter", default=None)
_without_gradient = weakref.WeakKeyDictionary[Function, Function]()


def repeat(test: Callable[..., Scalar], step: Callable[..., Scalars], *state: Scalar) -> Scalars:
    """Do as `scalars.repeat` does, for a step that calls a function, which must first be typed."""
    return step(*state) if _is_rehearsal.get() else scalars.repeat(test, step, *state)


def afresh(x: Scalar) -> Scalar:
    """Return a number so that a GPU keeps no register for what was computed from it elsewhere."""
    e = _emitter.get()
    if not (e and e.on_gpu and isinstance(x, Value) and x.dtype.kind == "f"):
        return x
    name, registers = ("f32", "=f,f") if x.dtype == scalars.FLOAT32 else ("f64", "=d,d")
    kind = ir.FunctionType(x.value.type, [x.value.type])
    return Value.of(x.dtype, e.builder.asm(kind, f"mov.{name} $0, $1;", registers, [x.value], True))


@contextlib.contextmanager
def _setting(variable: contextvars.ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _code_of(error: Error) -> int:
    return FIRST_CODE + zlib.crc32(repr(error).encode()) // 4


def _kind(x: Scalar) -> NumbaType:
    return x if isinstance(x, types.Omitted) else calls.type_of(x)


class Typer(Protocol):
    """What a rule needs of the program that it is part of."""

    snapshot: Snapshot

    def call(
        self, function: Function, args: Sequence[NumbaType], keywords: Mapping[str, NumbaType]
    ) -> Any: ...


Combining = Callable[[bool], Typer]  # the program of a fold's `combine`, by whether it narrows


def composed(program: Typer, rule: Callable[..., Any], kinds: Sequence[NumbaType]) -> TypedCall:
    """Return the call of `rule(caller, *args)`."""
    made: dict[tuple[object, ...], TypedCall] = {}

    def run(make: Callable[[TypedCall, list[Scalar]], Any], values: Sequence[Scalar]) -> Any:
        def caller(function: Function, *args: Scalar, owner: Typer = program) -> Any:
            if (key := (owner, function, *map(_kind, args))) not in made:
                made[key] = owner.call(function, key[2:], {})
            return make(made[key], [x for x in args if not isinstance(x, types.Omitted)])

        args: list[Scalar] = []
        for kind, x in zip(kinds, values, strict=True):
            args += x if calls.is_rest(kind) else [kind if isinstance(kind, types.Omitted) else x]
        return rule(caller, *args)

    def emit(e: Emitter, values: Sequence[Typed]) -> IRValue:
        def emitted(call: TypedCall, args: list[Scalar]) -> Any:
            given = [calls.from_symbols(e, x) for x in args]
            bound = calls.bound(call, given, e.context.get_constant_null, e.tuple)
            result = call.emit(e, list(map(Typed, call.args, bound)))
            return calls.to_symbols(e, Typed(call.result, result))

        with scalars.emitting(e, _code_of), _setting(_emitter, e):
            return calls.from_symbols(e, run(emitted, [calls.to_symbols(e, x) for x in values]))

    def interpreted(call: TypedCall, args: list[Scalar]) -> Any:
        bound = calls.bound(call, args, lambda kind: kind.value, lambda rest, kind: rest)
        pairs = zip(call.args, bound, strict=True)
        return call.interpret(*(interpreter.converter(kind)(x) for kind, x in pairs))

    def interpret(*values: Scalar) -> Any:
        try:
            return run(interpreted, values)
        except Raised as raised:
            raised.code = raised.code or _code_of(raised.error)
            raise

    errors: list[Error] = []
    with scalars.rehearsing(errors), _setting(_is_rehearsal, True):
        example = run(
            lambda call, _: calls.example_of(call.result), [*map(calls.example_of, kinds)]
        )
    failures = {code: each for call in made.values() for code, each in call.failures.items()}
    root = program.snapshot.root.original
    failures |= {_code_of(x): Failure(x, root, root.__code__.co_firstlineno) for x in errors}
    called = (call.function for call in made.values())
    function = min(called, key=lambda f: f.is_portable, default=None)
    return TypedCall(kinds, calls.type_of(example), emit, interpret, None, failures, function)


def _as_tuple(values: Scalar) -> Scalars:
    return values if isinstance(values, tuple) else (values,)


def _given_gradient(caller: Caller, function: Function, args: Scalars, grad: Scalar) -> Scalars:
    assert function.gradient is not None
    grads = _as_tuple(caller(function.gradient, *args, grad))
    if len(grads) != len(args) or any(isinstance(each, tuple) for each in grads):
        raise TypeError(
            f"grad must return a number or None for each of the {len(args)} parameters of "
            f"{function.name}, got {calls.type_of(grads)}"
        )
    return grads


def _prove_linear(
    caller: Caller, function: Function, args: Scalars, dtypes: Sequence[np.dtype], is_tuple: bool
) -> set[int]:
    """Refuse a `grad=` that is not linear, and return the results whose gradients it reads."""
    probes = tuple(linearity.probe(j, dtype) for j, dtype in enumerate(dtypes))
    bare = duals.without_duals(args)
    return linearity.check(
        _given_gradient(caller, function, bare, probes if is_tuple else probes[0])
    )


def _partial(dtype: np.dtype, *grads: Scalar) -> Partial:
    """Make a partial derivative of an argument's gradients for 1, and for 1j if that is given."""
    if grads[0] is None:
        return 0

    def along(t: Tangent, grad: Scalar) -> Summand:
        factor = apply(np.conjugate, chain_rule.term(grad, dtype))
        return apply(np.real, apply(np.where, factor == 0, 0, t.times(factor)))

    if len(grads) == 1:
        return lambda t: along(t, grads[0])
    return lambda t: apply(complex, *(along(t, each) for each in grads))


def by_given_gradient(function: Function, caller: Caller, *args: Scalar) -> Any:
    """Call a kernel that has `grad=` on duals. Its gradient for 1 gives the partial derivatives."""
    if (level := duals.level_of(args)) == linearity.LEVEL:  # where only its values matter
        plain = dataclasses.replace(function, gradient=None)
        return caller(_without_gradient.setdefault(function, plain), *args)
    primals = duals.primal_of(args, level)
    returned = caller(function, *primals)
    ys, is_tuple, found = _as_tuple(returned), isinstance(returned, tuple), []
    real = np.finfo(next(x.dtype for x in args if duals.level_of(x))).dtype
    dtypes = [y.dtype if y.dtype.kind in "fc" else real for y in ys]
    _prove_linear(caller, function, primals, dtypes, is_tuple)
    for j, y in enumerate(ys):
        if y.dtype.kind in "fc":
            rows = []
            for unit in (1, 1j) if y.dtype.kind == "c" else (1,):
                each = tuple(constant(unit if j == k else 0, x) for k, x in enumerate(dtypes))
                grad = each if is_tuple else each[0]
                rows.append(_given_gradient(caller, function, primals, grad))
            partials = tuple(_partial(y.dtype, *grads) for grads in zip(*rows, strict=True))
            y = chain_rule.chained(level, y, args, partials)
        found.append(y)
    return tuple(found) if is_tuple else found[0]


class Stage:
    """A change to a body. It takes the body's arguments and more of its own, and gives a tuple.

    A subclass is a frozen dataclass, whose `repr` tells all that it does.
    """

    def __call__(self, body: Callable[..., Scalars], *args: Scalar) -> Scalars:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Linear(Stage):
    """As the first stage, it makes the root refuse a `grad=` that is not linear."""


class Root(NamedTuple):
    """The user's function, as the first stage sees it: it takes the given arguments."""

    caller: Caller
    function: Function
    omitted: Mapping[int, NumbaType]  # by position, the parameters that keep their defaults
    is_linear: bool = False
    combining: Combining | None = None

    def combine(self, *args: Scalar) -> Scalars:
        """Call a fold's `combine` on two numbers or two tuples."""
        assert self.combining is not None
        is_double = (x.dtype in _DOUBLES for x in duals.numbers_in(args))
        owner = self.combining(not any(is_double))
        return _as_tuple(self.caller(owner.snapshot.root, *args, owner=owner))

    def _all(self, args: Scalars) -> Scalars:
        given, count = iter(args), len(args) + len(self.omitted)
        return tuple(self.omitted[k] if k in self.omitted else next(given) for k in range(count))

    def __call__(self, *args: Scalar) -> Scalars:
        return _as_tuple(self.caller(self.function, *self._all(args)))

    def gradient(self, args: Scalars, grads: Mapping[int, Scalar]) -> Scalars:
        """Return what `grad=` gives for each argument, from the gradients of some results."""
        returned = self.caller(self.function, *self._all(duals.without_duals(args)))
        ys = enumerate(_as_tuple(returned))
        each = tuple(grads[j] if j in grads else constant(0, y.dtype) for j, y in ys)
        grad = each if isinstance(returned, tuple) else each[0]
        if self.is_linear:
            dtypes = [x.dtype if x.dtype.kind in "fc" else scalars.FLOAT32 for x in each]
            _prove_linear(self.caller, self.function, self._all(args), dtypes, grad is each)
        found = _given_gradient(self.caller, self.function, self._all(args), grad)
        return tuple(x for k, x in enumerate(found) if k not in self.omitted)


def root_of(body: Any) -> Root:
    """Return the user's function, from the body that a stage is given."""
    return body if isinstance(body, Root) else root_of(body.args[0])


class _Staged(Callee):
    name = "derivative"

    def __init__(
        self, stages: Sequence[Stage], omitted: Mapping[int, NumbaType], combining: Combining | None
    ) -> None:
        self._stages, self._omitted, self._combining = stages, omitted, combining

    def resolve(self, args: Sequence[NumbaType], keywords: Mapping[str, NumbaType]) -> TypedCall:
        program = calls.typing_stack[-1].program

        def rule(caller: Caller, *values: Scalar) -> Scalars:
            is_linear = self._stages[0] == Linear()
            body: Any = Root(
                caller, program.snapshot.root, self._omitted, is_linear, self._combining
            )
            for stage in self._stages[is_linear:]:
                body = functools.partial(stage, body)
            return body(*values)

        return composed(program, rule, args)


def staged(
    stages: Sequence[Stage], omitted: Mapping[int, NumbaType], combining: Combining | None
) -> Function:
    """Return a function that runs its program's root through some stages."""
    callee = _Staged(stages, omitted, combining)

    def derivative(*args: Scalar) -> Scalars:
        return callee(*args)  # type: ignore[operator]

    digest = combining and combining(False).snapshot.digest
    number = hashlib.sha256(repr((stages, list(omitted), digest)).encode()).hexdigest()[:16]
    function: Any = derivative
    return Function(function, function, number, narrows=False)
