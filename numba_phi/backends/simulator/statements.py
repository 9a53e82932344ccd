"""The steps that a thread's generated code calls, other than arithmetic and plain accesses."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...compiler.aliases import NumbaType
from ...compiler.body.calls import TypedCall
from ...compiler.body.interpreter import Step
from ...compiler.primitives.conversion import BFLOAT16
from ...compiler.rules.scalars import Interpreted
from .functions.arithmetic import converting
from .functions.intrinsics import Site, numpy_dtype
from .threads import Steps, Thrown, running

_VERBS = {"exch": "exchanges", "and_": "masks", "or_": "masks"}


def throw(kind: type[Exception] | None, *args: object) -> None:
    raise Thrown((kind or RuntimeError)(*args))


def _text(x: Interpreted) -> str:
    if isinstance(x, tuple):
        return f"({', '.join(map(_text, x))}{',' * (len(x) == 1)})"
    return f"{float(x):f}" if isinstance(x, np.floating | BFLOAT16.type) else str(x)


def show(*items: Interpreted) -> None:
    """Print as a GPU does, which gives a float six decimals."""
    if not running.thread.block.grid.is_quiet:
        print(*map(_text, items))


def stepped_range(start: Interpreted, stop: Interpreted, step: Interpreted) -> range:
    if step == 0:
        throw(ValueError, "the step of a range must not be zero")
    return range(start, stop, step)


def view(x: np.ndarray | np.generic, dtype: Any) -> Interpreted:
    return x.view(numpy_dtype(dtype))


def entering(start: Step, parameters: inspect.Signature, kinds: Sequence[NumbaType]) -> Step:
    """Return what starts a device function's generator, from its caller's path and arguments."""
    start = converting(start, kinds)
    is_plain = all(x.kind is not x.VAR_POSITIONAL for x in parameters.parameters.values())

    def step(path: str, /, *args: Interpreted, **keywords: Interpreted) -> Steps:
        running.thread.path = f"{path}/{id(step)}"
        if is_plain and len(args) == len(kinds):
            return start(*args)
        bound = parameters.bind(*args, **keywords)
        bound.apply_defaults()
        return start(*bound.arguments.values())

    return step


def _absorbing(name: str, dtype: np.dtype) -> int | None:
    """Return the operand that makes an atomic's result the same for any old value, if one does."""
    if dtype.kind == "f":
        return None
    return {"min": np.iinfo(dtype).min, "max": np.iinfo(dtype).max, "inc": 0, "dec": 0}.get(name)


def atomic(name: str, call: TypedCall, site: Site) -> Step:
    """Return an atomic operation, which tells its site of the element that it updates."""
    parameters = call.parameters
    assert parameters is not None
    has_index, absorbing = (
        "idx" in parameters.parameters,
        _absorbing(name, numpy_dtype(call.result)),
    )
    access, exchange = site(_VERBS.get(name, "updates")), site("exchanges")

    def update(*args: Interpreted) -> Interpreted:
        array, index = args[0], args[1] if has_index else 0
        if any(x is None for x in args):
            raise Thrown(TypeError("an atomic operation got None"))
        is_store = absorbing is not None and args[-1] == absorbing
        old = (exchange if is_store else access)(array, index)
        try:
            return call.interpret(lambda *_: old, *args)
        except (IndexError, OverflowError):  # which the access has reported
            return old

    step = converting(update, call.args)
    return lambda *args, **named: step(*(parameters.bind(*args, **named).args if named else args))
