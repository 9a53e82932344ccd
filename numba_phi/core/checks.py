"""Checks of arguments. Each error names the operator, the argument and what is allowed."""

import inspect
import numbers
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np


def integer(op: str, name: str, value: object) -> int:
    """Return a Python or NumPy integer as an int. A bool or a whole float is refused."""
    if type(value) is int:
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{op}: {name} must be an integer, got {value!r}")
    return operator.index(value)


def word(op: str, name: str, value: object, multiple: int = 1) -> int:
    """Return an unsigned 64-bit integer, such as a seed."""
    number = integer(op, name, value)
    if not 0 <= number < 2**64 or number % multiple:
        rule = f"a multiple of {multiple} " if multiple > 1 else ""
        raise ValueError(f"{op}: {name} must be {rule}in [0, 2**64), got {number}")
    return number


def real(op: str, name: str, value: object) -> float:
    if type(value) is float or type(value) is int:
        return float(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{op}: {name} must be a real number, got {value!r}")
    return float(value)


def reals(op: str, name: str, values: object, takes_one: bool = False) -> tuple[float, ...]:
    """Return a list of numbers as floats. With `takes_one`, a lone number counts as a list."""
    if type(values) is list or type(values) is tuple:
        for value in values:
            if type(value) is not float:
                break
        else:
            return tuple(values)
    if isinstance(values, np.ndarray):
        values = values.tolist()
    elif takes_one and isinstance(values, numbers.Real):
        values = [values]
    if not isinstance(values, list | tuple):
        raise TypeError(f"{op}: {name} must be a list of real numbers, got {values!r}")
    return tuple([real(op, f"each of {name}", value) for value in values])


def label(op: str, name: object) -> None:
    """Check Paddle's `name`, which has no effect."""
    if name is not None and not isinstance(name, str):
        raise TypeError(f"{op}: name must be a string, got {type(name).__name__}")


def either(op: str, names: str, value: Any, alias: Any, default: object = None) -> Any:
    """Return an argument that has a second name, as it has in Paddle."""
    if alias is not None and value is not default:
        raise TypeError(f"{op}: got both {names}")
    if alias is None and value is None and default is None:
        raise TypeError(f"{op}: needs one of {names}")
    return value if alias is None else alias


def flag(op: str, name: str, value: object) -> bool:
    if value is True or value is False:
        return value
    if not isinstance(value, numbers.Integral | np.bool_) or value not in (0, 1):
        raise TypeError(f"{op}: {name} must be True or False, got {value!r}")
    return bool(value)


def axis(op: str, name: str, value: int, rank: int) -> int:
    """Return an axis, counted from the front."""
    if not -rank <= value < rank:
        raise ValueError(f"{op}: {name} must be in [{-rank}, {rank}), got {value}")
    return value + rank if value < 0 else value


def at_most(op: str, name: str, count: int, limit: int) -> None:
    if count > limit:
        raise ValueError(f"{op}: {name} must be at most {limit}, got {count}")


def dtype(op: str, name: str, value: np.dtype, allowed: Sequence[np.dtype]) -> None:
    if value not in allowed:
        names = ", ".join(map(str, allowed))
        choice = "one of " if len(allowed) > 1 else ""
        raise TypeError(f"{op}: the dtype of {name} must be {choice}{names}, got {value}")


def shape(op: str, name: str, value: Sequence[int], wanted: Sequence[int | str]) -> None:
    """Check a shape. A string in `wanted` names a length that is free."""
    fits = len(value) == len(wanted)
    for k in range(len(value) if fits else 0):
        if type(wanted[k]) is not str and wanted[k] != value[k]:
            fits = False
    if not fits:
        pattern = ", ".join(map(str, wanted))
        raise ValueError(f"{op}: {name} must have shape [{pattern}], got {list(value)}")


def broadcast(op: str, shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """Return the shape that these broadcast to. Unlike NumPy's function, it takes symbols."""
    result = [1] * max([0, *map(len, shapes)])  # `torch.compile` takes no `default=`
    for each in shapes:
        for k, length in enumerate(each, len(result) - len(each)):
            if result[k] == 1:
                result[k] = length
            elif length != result[k] and length != 1:
                listed = ", ".join(str(list(each)) for each in shapes)
                raise ValueError(f"{op}: the shapes must broadcast, got {listed}")
    return tuple(result)


def arguments(
    op: str, function: Callable[..., object], count: int, names: Iterable[str] = ()
) -> list[str]:
    """Check that a function takes `count` arguments and then these, and name its parameters."""
    signature = inspect.signature(function, follow_wrapped=False)
    try:
        signature.bind(*range(count), **dict.fromkeys(names))
    except TypeError as error:
        raise TypeError(f"{op}: {error}") from None
    return list(signature.parameters)
