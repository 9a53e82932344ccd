"""`FusedKernel`: a function of arrays in NumPy, as few launches in both passes."""

import inspect
import math
import sys
from collections.abc import Callable, Hashable, Sequence
from types import NoneType
from typing import Any

import numpy as np

from ..core import adapters
from ..core.adapters import by_type
from ..core.dispatch import body_tracer, hooks, is_compiling
from ..core.tensor import Array
from ..ops import calls
from ..ops.definition import Args, Result
from ..user import lazy
from ..user.base import UserKernel
from ..user.lazy import Lazy
from ..user.signature import Arguments, Signature
from .explanation import Explanation, explained
from .tracing import Flag, FusedOptions, Recount, Redraw
from .variables import class_of, concrete, is_flag, is_number
from .version import Fused

_BY_VALUE = {bool, str}


def is_size(x: Any) -> bool:
    """Tell whether a number may be symbolic. A plan would take -0.0 for 0.0, and never find NaN."""
    if type(x) is float:
        return x == x and (x != 0 or math.copysign(1, x) > 0)
    return -(2**63) <= x < 2**63 if type(x) is int else class_of(x) in (int, float)


def _may_need_gradient(args: Args) -> bool:
    for x in args:
        if getattr(x, "requires_grad", False):  # which Paddle's tensors have too
            return hasattr(x, "stop_gradient") or sys.modules["torch"].is_grad_enabled()
        if hasattr(type(x), "_trace"):  # a tracer of JAX's
            return True
    return False


def _own_results(result: Result, count: int | None) -> Result:
    """Leave out the folds that were saved for the gradient."""
    if count is None or type(result) is not tuple:
        return result
    return result[:count] if count else result[0]


class FusedKernel(UserKernel):
    """Turn a function of whole arrays, written in NumPy, into few launches in both passes.

    The body may use maps, folds, views, slices and indexing, other kernels, and any Python that
    depends only on shapes, dtypes and flags. What shares its rows runs in one launch, which reads
    each row once. A new size or a new number compiles nothing.

    >>> @phi.FusedKernel
    ... def rms_norm(x, weight, eps=1e-6):
    ...     return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight
    >>> rms_norm(np.float32([[3, 4]]), np.float32([1, 2])).round(3)
    array([[0.849, 2.263]], dtype=float32)
    """

    IS_TRACED = True

    def __init__(self, function: Callable[..., Any]) -> None:
        if not inspect.isfunction(function):
            raise TypeError(f"FusedKernel: needs a plain function, got {function!r}")
        self._set_up(Fused, function, {})

    def _take(self, version: Any) -> None:
        super()._take(version)
        self._needs: dict[Signature, tuple[int, list[Any]]] = {}  # its results, and its draws

    def __call__(self, /, *args: Array, out: Array = None, **named: Array) -> Result:
        """Run the body. `out` is an array, or a tuple with one for each result."""
        if is_compiling():
            return hooks.torch_ops().users_kernel(self, args, {**named, "out": out})
        values = (*args, *named.values()) if named else args
        saves = out is None and _may_need_gradient(values)
        key: Any = *named, saves, *[x if type(x) in _BY_VALUE else type(x) for x in values]
        found = self._calls.get(key)
        if found and (result := found(values, out, ())) is not NotImplemented:
            return _own_results(result, found.count) if saves else result  # type: ignore[attr-defined]
        if body_tracer.get() and out is None:
            return self._present().body().snapshot.root.clone(*args, **named)
        version = self._present()
        call = self._arguments(args, named, out, None)
        call, result = self._settled(call, saves, lambda call: version.op(*call, out=out), values)
        if not call.signature.options.draws and (
            generated := self._generate(version, tuple(map(type, values)), call, key)
        ):
            generated.count = call.signature.options.results  # type: ignore[attr-defined]
        return _own_results(result, call.signature.options.results)

    def _recorded(
        self, args: Args, named: dict[str, Array], out: Array, options: Hashable, run: Any
    ) -> Result:
        values, op = (*args, *named.values()), self._present().op
        saves = out is None and _may_need_gradient(values)
        call, result = self._settled(
            self._arguments(args, named, out, None), saves, lambda call: run(op, call, out), values
        )
        return _own_results(result, call.signature.options.results)

    def _settled(
        self, call: Arguments, saves: bool, run: Callable[[Arguments], Result], beside: Args = ()
    ) -> tuple[Arguments, Result]:
        """Run a call with what only a trace can tell: its results' count, and what it draws."""
        first = call.signature
        count, draws = self._needs.get(first, (0, []))
        while True:
            for kind, generator, increment in draws[call.signature.options.draws :]:
                call = _with_operand(
                    call, lazy.random(kind, generator, None, increment).beside(*beside)
                )
            call = call.with_options(results=count if saves else None)
            try:
                return call, run(call)
            except Recount as recount:
                [count] = recount.args
            except Redraw as redraw:
                draws = [*draws, redraw.args]
            self._needs[first] = count, draws

    # ---- A call's arguments ----

    def _check_namesakes(self, count: int, out: Array, options: Any) -> None:
        if self._namesakes:
            raise TypeError(f"{self._name}: out is an option of the call: rename the parameter")

    def _ordered(
        self, args: Args, named: dict[str, Array], out: Array, options: Hashable
    ) -> Arguments:
        operands, kinds, numbers = list[Any](), list[Any](), {int: [], float: list[Any]()}
        for x in (*args, *named.values()):
            x = x.item() if isinstance(x, np.floating | np.bool_) else x
            x = x if not is_number(x) or is_size(x) else concrete(x)
            if is_number(x) and is_size(x):
                kinds.append(class_of(x))
                numbers[kinds[-1]].append(x)
            elif is_flag(x):
                kinds.append(Flag(x, repr(x)))
            elif isinstance(x, Lazy | list) or adapters.find(x) or hasattr(x, "__array__"):
                kinds.append(None)  # which `Arguments.of` tells
            else:
                raise TypeError(
                    f"{self._name}: takes arrays, numbers, strings, dtypes, None and tuples of "
                    f"those that are no arrays, got a {type(x).__name__}"
                )
            operands.append(None if kinds[-1] else x)
        arrays, signature, sizes, scalars = Arguments.of(self._name, operands, out)
        kinds = [own or other for own, other in zip(kinds, signature.own, strict=True)]
        signature = Signature(kinds, FusedOptions(tuple(named)))
        return Arguments(arrays, signature, (*sizes, *numbers[int], *numbers[float]), scalars)

    def _numbers(
        self, classes: Sequence[type], signature: Signature
    ) -> tuple[str, str, list[str]] | None:
        for cls, kind in zip(classes, signature.own, strict=True):
            is_symbolic = cls is kind and cls in (int, float)
            if not (is_symbolic or cls in by_type or cls in (NoneType, *_BY_VALUE)):
                return None
        ints, floats = (
            [f"x{k}" for k, cls in enumerate(classes) if cls is own] for own in (int, float)
        )
        changes = [f"not -2**63 <= {x} < 2**63" for x in ints]
        changes += [f"not ({x} > 0 or {x} < 0 or str({x}) == '0.0')" for x in floats]
        return calls.listed(ints + floats), "()", changes

    # ---- Besides a call ----

    def grad(self, /, *args: Array, out_grad: Result, **named: Array) -> tuple[Array, ...]:
        """Return the gradient of each argument, as `ElementwiseKernel.grad` does.

        >>> phi.FusedKernel(lambda x: (x * x).sum()).grad([1.0, 3.0], out_grad=1.0)
        (array([2., 6.]),)
        """
        version, call = self._present(), self._arguments(args, named, None, None)
        found = self._settled(call, False, lambda call: version.gradients(call, out_grad), args)[1]
        by_name = dict(zip(named, found[len(args) :], strict=True))
        parameters = inspect.signature(self._function, follow_wrapped=False).parameters
        order = list(parameters)[len(args) :]
        order += [name for name in named if name not in order]
        last = max((k for k, name in enumerate(order) if name in named), default=-1)
        return *found[: len(args)], *map(by_name.get, order[: last + 1])

    def ptx(self, /, *args: Array, **named: Array) -> str:
        """Return the GPU's code for the launches that run the body, for arrays like these.

        >>> softmax = phi.FusedKernel(lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True))
        >>> "shfl.sync" in softmax.ptx(np.zeros((64, 1024), np.float32))
        True
        """
        version = self._present()
        call = self._ordered(args, named, None, None)
        return "\n".join(self._settled(call, False, version.ptx, args)[1])

    def explain(self, /, *args: Array, **named: Array) -> Explanation:
        """Describe each launch of both passes on a GPU, for arrays like these. Nothing runs.

        >>> center = phi.FusedKernel(lambda x: x - x.mean(-1, keepdims=True))
        >>> center.explain(np.zeros((4096, 256), np.float32)).splitlines()[1]
        '  1. 4,096 rows of 256 (sum), each held by 8 threads'
        """
        version, call = self._present(), self._arguments(args, named, None, None)
        return self._settled(call, True, lambda call: explained(version, call), args)[1]

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        """Show Jupyter the launches too, once a call has told what the arrays are like."""
        version = self._present()
        printer.text(repr(self))
        if call := version.planned:
            arrays = ", ".join(f"{x.dtype}{list(x.shape)}" for x in call.arrays)
            launches = self._settled(call, True, lambda call: explained(version, call))[1]
            printer.text(f"\nOn a GPU, for an earlier call's {arrays}:\n{launches}")


def _with_operand(call: Arguments, x: Lazy) -> Arguments:
    signature = call.signature
    options = signature.options._replace(draws=signature.options.draws + 1)
    signature = signature.replace(own=(*signature.own, x.type), options=options)
    return Arguments([*call.arrays, *x.key], signature, call.sizes, (*call.scalars, *x.state))
