"""Rules that call a user's functions: the stages of a derivative, and a gradient given by hand."""

import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from numba.core import types

from ..aliases import IRValue, NumbaType
from ..jit import Emitter, Typed
from . import calls, chain_rule, duals, interpreter, scalars
from .calls import Call, Callee, Function
from .scalars import Scalar, Scalars, constant

if TYPE_CHECKING:
    from .program import Program

# Calls a function from a rule. An argument that keeps its default is a `types.Omitted`.
Caller = Callable[..., Any]


def _kind(x: Scalar) -> NumbaType:
    return x if isinstance(x, types.Omitted) else calls.type_of(x)


def composed(program: "Program", rule: Callable[..., Any], kinds: Sequence[NumbaType]) -> Call:
    """Return the call of `rule(caller, *args)`."""
    made: dict[tuple[object, ...], Call] = {}

    def run(make: Callable[[Call, list[Scalar]], Any], values: Sequence[Scalar]) -> Any:
        def caller(function: Function, *args: Scalar) -> Any:
            if (key := (function, *map(_kind, args))) not in made:
                made[key] = program.call(function, key[1:], {})
            return make(made[key], [x for x in args if not isinstance(x, types.Omitted)])

        args: list[Scalar] = []
        for kind, x in zip(kinds, values, strict=True):
            args += x if calls.is_rest(kind) else [kind if isinstance(kind, types.Omitted) else x]
        return rule(caller, *args)

    def emit(e: Emitter, values: Sequence[Typed]) -> IRValue:
        def emitted(call: Call, args: list[Scalar]) -> Any:
            given = [calls.from_symbols(e, x) for x in args]
            bound = calls.bound(call, given, e.context.get_constant_null, e.tuple)
            result = call.emit(e, list(map(Typed, call.args, bound)))
            return calls.to_symbols(e, Typed(call.result, result))

        with scalars.emitting(e, hash):
            return calls.from_symbols(e, run(emitted, [calls.to_symbols(e, x) for x in values]))

    def interpreted(call: Call, args: list[Scalar]) -> Any:
        bound = calls.bound(call, args, lambda kind: kind.value, lambda rest, kind: rest)
        pairs = zip(call.args, bound, strict=True)
        return call.interpret(*(interpreter.converter(kind)(x) for kind, x in pairs))

    with scalars.rehearsing([]):
        example = run(
            lambda call, _: calls.example_of(call.result), [*map(calls.example_of, kinds)]
        )
    failures = {code: each for call in made.values() for code, each in call.failures.items()}
    function = min((call.function for call in made.values()), key=lambda f: f.is_portable)
    result = calls.type_of(example)
    return Call(kinds, result, emit, lambda *xs: run(interpreted, xs), None, failures, function)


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


def by_given_gradient(function: Function, caller: Caller, *args: Scalar) -> Any:
    """Call a kernel that has `grad=` on duals. Its gradient for 1 gives the partial derivatives."""
    level = duals.level_of(args)
    primals = duals.primal_of(args, level)
    returned = caller(function, *primals)
    ys, is_tuple, found = _as_tuple(returned), isinstance(returned, tuple), []
    if any(getattr(x, "dtype", scalars.BOOL).kind == "c" for x in (*args, *ys)):
        raise TypeError(f"there is no derivative through the grad= of {function.name} for complex")
    if not function.results and all(y.dtype.kind != "f" for y in ys):
        # An integer, such as that of `round(x)`, could not carry the gradient that was given.
        dtype = next(x.dtype for x in args if duals.level_of(x))
        ys = tuple(chain_rule.convert(y, dtype) for y in ys)
    for j, y in enumerate(ys):
        if y.dtype.kind == "f":
            unit = tuple(constant(j == k, each.dtype) for k, each in enumerate(ys))
            grads = _given_gradient(caller, function, primals, unit if is_tuple else unit[0])
            partials = tuple(0 if x is None else chain_rule.term(x, y.dtype) for x in grads)
            y = chain_rule.chained(level, y, args, partials)
        found.append(y)
    return tuple(found) if is_tuple else found[0]


class Stage:
    """A change to a body. It takes the body's arguments and more of its own, and gives a tuple.

    A subclass is a frozen dataclass, whose `repr` tells all that it does.
    """

    def __call__(self, body: Callable[..., Scalars], *args: Scalar) -> Scalars:
        raise NotImplementedError


class Root(NamedTuple):
    """The user's function, as the first stage sees it: it takes the given arguments."""

    caller: Caller
    function: Function
    omitted: Mapping[int, NumbaType]  # by position, the parameters that keep their defaults

    def _all(self, args: Scalars) -> Scalars:
        given, count = iter(args), len(args) + len(self.omitted)
        return tuple(self.omitted[k] if k in self.omitted else next(given) for k in range(count))

    def __call__(self, *args: Scalar) -> Scalars:
        return _as_tuple(self.caller(self.function, *self._all(args)))

    def gradient(self, args: Scalars, grads: Mapping[int, Scalar]) -> Scalars:
        """Return what `grad=` gives for each argument, from the gradients of some results."""
        returned = self.caller(self.function, *self._all(args))
        ys = enumerate(_as_tuple(returned))
        each = tuple(grads[j] if j in grads else constant(0, y.dtype) for j, y in ys)
        grad = each if isinstance(returned, tuple) else each[0]
        found = _given_gradient(self.caller, self.function, self._all(args), grad)
        return tuple(x for k, x in enumerate(found) if k not in self.omitted)


class _Staged(Callee):
    name = "derivative"

    def __init__(self, stages: Sequence[Stage], omitted: Mapping[int, NumbaType]) -> None:
        self._stages, self._omitted = stages, omitted

    def resolve(self, args: Sequence[NumbaType], keywords: Mapping[str, NumbaType]) -> Call:
        program = calls.typing_stack[-1].program

        def rule(caller: Caller, *values: Scalar) -> Scalars:
            body: Any = Root(caller, program.snapshot.root, self._omitted)
            for stage in self._stages:
                body = functools.partial(stage, body)
            return body(*values)

        return composed(program, rule, args)


def staged(stages: Sequence[Stage], omitted: Mapping[int, NumbaType]) -> Function:
    """Return a function that runs its program's root through some stages."""
    callee = _Staged(stages, omitted)

    def derivative(*args: Scalar) -> Scalars:
        return callee(*args)  # type: ignore[operator]

    number = hashlib.sha256(repr((stages, list(omitted))).encode()).hexdigest()[:16]
    function: Any = derivative
    return Function(function, function, number, narrows=False)
