"""What `ElementwiseKernel` and `ForRange` share: a user's function, kept fresh and compilable."""

import functools
import inspect
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..backends.launch import Target
from ..backends.simulator import SIMULATOR
from ..backends.user_code import UserCode
from ..core import checks, dtypes, kinds
from ..core.context import DeviceContext
from ..core.tensor import DenseTensor
from .operators import Operator

ARRAY = "array"
NO_ARRAYS = (np.empty(()),)  # stands in when every argument is a scalar, and picks the backend
_INT64_LIMIT = 1 << 63


def _picker(wanted: list[bool]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """What takes the wanted items out of a tuple, as a tuple."""
    places = [place for place, flag in enumerate(wanted) if flag]
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


class UserKernel:
    def __init__(self, function: Callable[..., Any], mutates: bool) -> None:
        function = getattr(function, "py_func", function)  # one that Numba has wrapped already
        if not inspect.isfunction(function):
            raise TypeError(f"{type(self).__name__}: needs a plain function, got {function!r}")
        functools.update_wrapper(self, function, updated=())  # type: ignore[arg-type]
        self._function = function
        self._name = re.sub(r"\W", "", function.__name__, flags=re.ASCII) or "kernel"
        self._snapshots: dict[bool, UserCode] = {}
        self._watched: list[UserCode] = []
        self._shortcuts: dict[tuple[type, ...], Any] = {}  # for types that need no conversion
        self._operator = Operator(function.__name__, self._plan, variadic=True, mutates=mutates)

    def _plan(self, *args: Any) -> Any:
        raise NotImplementedError

    def _compilable(self, target: Target | None = None) -> Callable[..., Any]:
        """The function as `target` runs it, or as the compilers take it."""
        interpreted = target is SIMULATOR
        if interpreted not in self._snapshots:
            code = self._snapshots[interpreted] = UserCode(self._function, interpreted)
            if code.bindings:
                self._watched.append(code)
        return self._snapshots[interpreted].function

    def _check_arguments(self, count: int) -> None:
        try:
            inspect.signature(self._function).bind(*range(count))
        except TypeError as error:
            raise TypeError(f"{self._function.__name__}: {error}") from None

    def _split(self, args: tuple[Any, ...]) -> tuple[Sequence[Any], Sequence[Any], tuple[Any, ...]]:
        """The arrays, the scalars, and each argument's role: `ARRAY` or a scalar's type.

        Every call starts here, so this is also where a redefined helper is noticed.
        """
        for code in self._watched:
            if code.is_stale():
                self._snapshots, self._watched = {}, []
                self._operator.plans.clear()
        types = tuple(map(type, args))
        if shortcut := self._shortcuts.get(types):
            return shortcut[0](args), shortcut[1](args), shortcut[2]
        arrays, scalars, roles = [], [], []
        for arg in args:
            role: Any = type(arg)
            if role is float or role is bool:
                scalars.append(arg)
            elif role in kinds.by_type or not isinstance(arg, int | float | complex | np.generic):
                arrays.append(arg)
                role = ARRAY
            else:
                role = self._add_scalar(arg, scalars)
            roles.append(role)
        if all(each in (float, bool) or each in kinds.by_type for each in types):
            pickers = (
                _picker([(role is ARRAY) == side for role in roles]) for side in (True, False)
            )
            self._shortcuts[types] = *pickers, tuple(roles)
        return arrays, scalars, tuple(roles)

    def _add_scalar(self, value: Any, scalars: list[Any]) -> Any:
        role: Any
        if isinstance(value, np.generic):
            role, value = type(value), value.item()
        else:
            role = next(base for base in (int, float, complex) if isinstance(value, base))
        if role is int and not 0 <= value < _INT64_LIMIT:
            if not -_INT64_LIMIT <= value < 2 * _INT64_LIMIT:
                raise ValueError(f"{self._operator.name}: an integer must fit 64 bits, got {value}")
            role = NegativeInt if value < 0 else LargeInt
        scalars += (value.real, value.imag) if isinstance(value, complex) else (value,)
        return role


class NegativeInt(int):
    """The role of a Python int that only a signed type can hold."""


class LargeInt(int):
    """The role of a Python int that only uint64 can hold."""


def scalar_dtype(op: str, role: Any) -> np.dtype:
    """The dtype in which a scalar travels to the kernel."""
    dtype = np.dtype({NegativeInt: np.int64, LargeInt: np.uint64}.get(role, role))
    checks.dtype(op, "a scalar", dtype, dtypes.ALL)
    return dtypes.compute_dtype(dtype)


def declare_scalars(
    dev_ctx: DeviceContext, tensors: Sequence[DenseTensor], roles: Sequence[Any]
) -> list[Any]:
    """The arguments in order: each tensor as it is, and a placeholder for each scalar."""
    carriers = [scalar_dtype(dev_ctx.op, role) for role in roles if role is not ARRAY]
    arrays, scalars = iter(tensors), iter(dev_ctx.scalars(*carriers))
    return [next(arrays if role is ARRAY else scalars) for role in roles]
