"""`Operator`: any launches as an operator, with any backward pass."""

import contextvars
import functools
import inspect
from collections.abc import Callable, Hashable
from types import FunctionType
from typing import Any, TypeVar

import numpy as np

from ..compiler.kernel_cache import compiling
from ..core import adapters, checks
from ..core.dispatch import body_tracer, hooks, is_compiling
from ..core.saved import restore
from ..core.tensor import Array
from ..fused.kernel import is_size
from ..fused.tracing import Flag
from ..fused.variables import class_of, concrete, is_flag, is_number
from ..ops.definition import Args, Result
from ..user.base import UserKernel
from ..user.lazy import Lazy
from ..user.promotion import ARRAY, as_dtype
from ..user.signature import Arguments, Kind, Signature, checked_array
from .version import Launches

F = TypeVar("F", bound=Callable[..., Any])
_is_pickling = contextvars.ContextVar("is_pickling", default=False)


def _checked(role: str, function: Any, keywords: list[set[str]]) -> FunctionType:
    """Check that a function is plain, and has one of these sets of keyword-only parameters."""
    if not inspect.isfunction(function):
        raise TypeError(f"Operator: {role} must be a plain function, got {function!r}")
    parameters = inspect.signature(function).parameters.values()
    own = {x.name for x in parameters if x.kind in (x.KEYWORD_ONLY, x.VAR_KEYWORD)}
    if own not in keywords:
        tail = ", *, " * bool(keywords[0]) + ", ".join(sorted(keywords[0]))
        raise TypeError(f"Operator: {role} must have the parameters (...{tail})")
    return function


def _kind(op: str, x: Any, found: dict[object, list[Any]], is_member: bool = False) -> Kind:
    """Return an argument's kind, and append its array or its numbers to those of their kind."""
    if type(x) not in adapters.by_type or is_member:
        x = x.item() if isinstance(x, np.generic) else x
        if is_size(x):
            found[cls := class_of(x)].append(x)
            return cls
        if isinstance(x, tuple) or type(x).__name__ == "Size":  # Paddle's shapes are lists
            cls = type(x) if hasattr(x, "_fields") else tuple
            return cls, *[_kind(op, each, found, True) for each in x]
        if is_number(x) or is_flag(x):
            is_dtype = isinstance(x, type) or type(x).__name__ in ("dtype", "DataType")
            x = as_dtype(x) if is_dtype else concrete(x)
            return Flag(x, repr(x))
        is_array = isinstance(x, list) or adapters.find(x) or hasattr(x, "__array__")
        if is_member or type(x) is Lazy or not is_array:
            raise TypeError(
                f"{op}: takes arrays, numbers, strings, dtypes, None and tuples of those that "
                f"are no arrays, got a {type(x).__name__}"
            )
        x = adapters.as_array(op, checked_array(op, x))
    found[ARRAY].append(x)
    return ARRAY


class Operator(UserKernel):
    """Turn any launches into an operator, which allocates its results and works in each framework.

    `infer_meta` takes the arguments, with a `Meta` for each array, and returns the result's `Meta`
    or a tuple of them. The function then fills `out`, which is all zeros if `zeroed`.

    >>> @phi.ForRange
    ... def copy_evens(i, x, out):
    ...     out[i] = x[2 * i]
    >>> @phi.Operator(lambda x: phi.Meta(((x.shape[0] + 1) // 2,), x.dtype))
    ... def evens(x, *, out):
    ...     copy_evens(out.size, x, out)
    >>> evens(np.arange(5))
    array([0, 2, 4])
    """

    IS_TRACED = IS_OPERATOR = True

    def __new__(cls, infer_meta: Callable[..., Any], *, zeroed: bool = False) -> Any:
        _checked("the shape rule", infer_meta, [set()])
        zeroed = checks.flag("Operator", "zeroed", zeroed)
        return functools.partial(made, infer_meta=infer_meta, zeroed=zeroed)

    def gradient(self, function: F) -> F:
        """Set the gradient, `function(*args, out, out_grad)`, which may leave out `out`.

        It gets the framework's arrays, and returns an entry for each argument: its gradient, or
        None if it has none.

        >>> @phi.Operator(lambda x: x)
        ... def backwards(x, *, out):
        ...     out[...] = x[::-1]
        >>> @backwards.gradient
        ... def _(x, *, out_grad):
        ...     return backwards(out_grad)
        >>> phi.testing.check(backwards, np.arange(3.0))["gradient"]
        'passed'
        """
        own = _checked("the gradient", function, [{"out", "out_grad"}, {"out_grad"}])
        with compiling():
            self._options = {**self._options, "grad": own}
            self._take(Launches(self._function, self._options, {}))
        return function

    def __call__(self, /, *args: Array, out: Array = None, **named: Array) -> Result:
        """Run the launches. `out` is an array, or a tuple with one for each result."""
        if is_compiling():
            return hooks.torch_ops().users_kernel(self, args, {**named, "out": out})
        if body_tracer.get():
            raise TypeError(f"a FusedKernel cannot call {self._name}: call it outside")
        return self._present().op(*self._arguments(args, named, out, None), out=out)

    def _arguments(
        self, args: Args, named: dict[str, Array], out: Array, options: Hashable
    ) -> Arguments:
        found: dict[object, list[Any]] = {ARRAY: [], int: [], float: []}
        signature = Signature([_kind(self._name, x, found) for x in self._in_order(args, named)])
        if not found[ARRAY]:
            raise TypeError(f"{self._name}: needs an array, whose library its results take")
        return Arguments(found[ARRAY], signature, (*found[int], *found[float]), ())

    def _in_order(self, args: Args, named: dict[str, object]) -> Args:
        """All three functions get every argument by position, with the body's defaults."""
        code = self._function.__code__
        is_open = code.co_flags & inspect.CO_VARARGS and not hasattr(self._function, "__wrapped__")
        if not named and (len(args) == code.co_argcount or (is_open and args[code.co_argcount :])):
            return args
        try:
            bound = inspect.signature(self._function).bind(*args, **named, out=None)
        except TypeError as error:
            raise TypeError(f"{self._name}: {error}") from None
        bound.apply_defaults()
        return bound.args

    def _maker(self) -> Callable[..., UserKernel]:
        return _MAKER

    def __reduce__(self) -> tuple[Any, ...]:
        """Gradients name each other in circles, so the operators inside share one pickle."""
        if _is_pickling.get():
            return object.__new__, (Operator,), (self._function, self._options)
        token = _is_pickling.set(True)
        try:
            return super().__reduce__()
        finally:
            _is_pickling.reset(token)

    def __setstate__(self, state: tuple[FunctionType, dict[str, Any]]) -> None:
        self._set_up(Launches, *state)


def made(function: FunctionType, **options: Any) -> Operator:
    operator = object.__new__(Operator)
    operator._set_up(Launches, _checked("the body", function, [{"out"}]), options)
    return operator


_MAKER = functools.partial(restore, "operator")
