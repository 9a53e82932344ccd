"""Make plain Python functions callable from compiled code, on every target.

A `jitable` function is compiled from its own bytecode. A `primitive` has a Python body for
the simulator and emits LLVM IR for the compilers. Both stay ordinary functions.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from numba.core import types

from .aliases import IRBuilder, IRValue, NumbaContext, NumbaType, Signature
from .compilers import HAS_GPU_COMPILER

F = TypeVar("F", bound=Callable[..., Any])

_CPU_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}


class Compiler(NamedTuple):
    """One of Numba's compilers, by the modules through which it is extended."""

    target: str
    extending: ModuleType
    templates: ModuleType
    options: dict[str, object]  # of an overload


def _compiler(target: str, package: str, options: dict[str, object]) -> Compiler:
    extending = importlib.import_module(f"{package}.extending")
    templates = importlib.import_module(f"{package}.typing.templates")
    return Compiler(target, extending, templates, options)


COMPILERS = [_compiler("cpu", "numba.core", _CPU_OPTIONS)]
if HAS_GPU_COMPILER:
    COMPILERS.append(_compiler("cuda", "numba.cuda", {}))

# The attributes that mark a function, or a kernel, for a user's body that names it.
REGISTERED, IS_DOUBLE = "_numba_phi_jitable", "_numba_phi_is_double"
SCALAR_FORM = "_numba_phi_scalar_form"


class ScalarForm(NamedTuple):
    """The plain function that a user's body runs where it calls a kernel or an operator."""

    function: Any
    results: Sequence[np.dtype] = ()  # the dtypes to which its results are converted, if any
    gradient: Any = None  # the function that replaces its derivative, if any


def _register(function: F, implementation: Callable[..., Any], inline: bool) -> F:
    for target, extending, _, options in COMPILERS:
        extending.overload(
            function, target=target, strict=False, jit_options={**options, "forceinline": inline}
        )(lambda *args, **kwargs: implementation)
    setattr(function, REGISTERED, True)
    return function


def jitable(function: F) -> F:
    """Let compiled code call `function`, which is always inlined."""
    return _register(function, function, inline=True)


def subroutine(function: F) -> F:
    """Like `jitable`, but the compiler decides whether to inline."""
    return _register(function, function, inline=False)


def device_function(function: F) -> F:
    """Like `jitable`, for public functions: when interpreted, overflow gives no warning."""

    @functools.wraps(function)
    def quiet(*args: object, **kwargs: object) -> object:
        with np.errstate(all="ignore"):
            return function(*args, **kwargs)

    return _register(cast(F, quiet), function, inline=True)


def in_bodies_as(function: Callable[..., Any]) -> Callable[[F], F]:
    """Make users' bodies run a plain function, under their own rules, in place of this one."""

    def decorate(public: F) -> F:
        setattr(public, SCALAR_FORM, ScalarForm(function))
        return public

    return decorate


def checked_device_function(function: F) -> F:
    """Like `device_function`, for one that raises. A body that calls it passes the error on."""
    return in_bodies_as(function)(device_function(function))


def double_precision(function: F) -> F:
    """Mark a public function whose float64 result must not be narrowed in a user's kernel."""
    setattr(function, IS_DOUBLE, True)
    return function


@dataclass(frozen=True, eq=False)
class Typed:
    """An LLVM value with its Numba type."""

    type: NumbaType
    value: IRValue


class Emitter:
    """What a primitive needs to emit code: Numba's target context and an IR builder."""

    def __init__(
        self, context: NumbaContext, builder: IRBuilder, result_type: NumbaType = None
    ) -> None:
        self.context, self.builder, self.result_type = context, builder, result_type
        self.on_gpu = "nvptx" in builder.module.triple

    def cast(self, item: Typed, to: NumbaType) -> IRValue:
        return self.context.cast(self.builder, item.value, item.type, to)

    def members(self, items: Typed) -> list[Typed]:
        return [
            Typed(member, self.builder.extract_value(items.value, position))
            for position, member in enumerate(items.type)
        ]

    def tuple(self, values: Sequence[IRValue], of: NumbaType) -> IRValue:
        return self.context.make_tuple(self.builder, of, values)

    def call(self, function: object, args: Sequence[Typed]) -> Typed:
        """Call a function given as a Python object or by its Numba type."""
        callee, signature = _resolve(self.context.typing_context, function, [a.type for a in args])
        values = []
        for position, wanted in enumerate(signature.args):
            if isinstance(wanted, types.StarArgTuple | types.StarArgUniTuple):
                rest = [self.cast(*pair) for pair in zip(args[position:], wanted, strict=True)]
                values.append(self.tuple(rest, wanted))
            elif isinstance(wanted, types.Omitted):
                values.append(self.context.get_constant_null(wanted))
            else:
                values.append(self.cast(args[position], wanted))
        result = self.context.get_function(callee, signature)(self.builder, values)
        if result is None:
            result = self.context.get_dummy_value()
        return Typed(signature.return_type, result)


def _resolve(
    typing: NumbaContext, function: object, args: Sequence[NumbaType]
) -> tuple[NumbaType, Signature]:
    if not isinstance(function, types.Type):
        function = typing.resolve_value_type(function)
    return function, typing.resolve_function_type(function, tuple(args), {})


def result_of(typing: NumbaContext, function: object, args: Sequence[NumbaType]) -> NumbaType:
    """Return the Numba type that `function` returns for these argument types."""
    return types.unliteral(_resolve(typing, function, args)[1].return_type)


def primitive(typer: Callable[..., Any], emit: Callable[..., Any]) -> Callable[[F], F]:
    """Give a function its compiled form.

    `typer(typing_context, *types)` returns the result type, or None if the types do not fit.
    `emit(emitter, *typed_values)` returns the LLVM value of the result.
    """

    def lower(
        context: NumbaContext, builder: IRBuilder, signature: Signature, values: Sequence[IRValue]
    ) -> IRValue:
        emitter = Emitter(context, builder, signature.return_type)
        result = emit(emitter, *map(Typed, signature.args, values))
        return context.get_dummy_value() if result is None else result

    def register(function: F) -> F:
        for target, extending, templates, _ in COMPILERS:

            def generic(
                self: Any,
                args: Sequence[NumbaType],
                kwargs: object,
                templates: ModuleType = templates,
            ) -> Signature:
                result = typer(self.context, *args)
                return None if result is None else templates.signature(result, *args)

            members = {"key": staticmethod(function), "generic": generic}
            members["metadata"] = {"target": target}
            template = type(function.__name__, (templates.AbstractTemplate,), members)
            templates.infer_global(function, types.Function(template))
            extending.lower_builtin(function, types.VarArg(types.Any))(lower)
        setattr(function, REGISTERED, True)
        return function

    return register
