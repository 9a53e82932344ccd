"""The result of `round`, `math.floor`, `ceil` or `trunc`: an int64 that remembers its float.

No int64 holds a NaN, an infinity or a huge value. So such an integer carries the float beside it,
through integer arithmetic too, and gives that float wherever it becomes one again.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numba.core import types

from ..aliases import NumbaType
from ..jit import COMPILERS
from ..rules import arithmetic
from ..rules.duals import like
from ..rules.scalars import (
    BOOL,
    INT64,
    Rounded,
    Scalar,
    cast,
    constant,
    libm,
    plain,
    rounded,
    select,
)

_ROUNDINGS = {round: "rint", math.floor: "floor", math.ceil: "ceil", math.trunc: "trunc"}
_POWERS = {operator.pow, operator.ipow, pow, np.power}
_OPERATORS = "add sub mul floordiv mod neg pos abs lt le gt ge eq ne iadd isub imul ifloordiv imod"
_UFUNCS = "add subtract multiply floor_divide remainder negative absolute square sign"
# The functions that mean the same for a whole float as for an integer.
_CARRYING = {abs, min, max, np.minimum, np.maximum, np.clip, np.where, *_POWERS}
_CARRYING |= {*operator.attrgetter(*_OPERATORS.split())(operator)}
_CARRYING |= {*operator.attrgetter(*_UFUNCS.split())(np)}


def applied(function: object, rule: Callable[..., Any], *args: Scalar) -> Any:
    """Return `rule(*args)`, which is the rule of a function, with the floats that it carries."""
    result = _plain(rule(*args))
    if function in _ROUNDINGS and result.dtype == INT64:
        if (x := args[0]).dtype.kind != "f":
            return x if isinstance(x, Rounded) else result
        whole = libm(_ROUNDINGS[function], x)
        return rounded(result, whole, abs(whole) < 2.0**63)
    marked = [x for x in args if isinstance(x, Rounded)]
    if not (marked and function in _CARRYING):
        return result
    fits = functools.reduce(operator.and_, (x.fits for x in marked))
    if not arithmetic.is_integer(*(x for x in args if x is not None)):
        if function in _POWERS and marked[0] is args[1]:  # which has stayed an integer
            return select(fits, result, rule(args[0], cast(args[1], result.dtype)))
        return result
    dtype = np.result_type(*(x.whole.dtype for x in marked))
    of_floats = rule(*(None if x is None else cast(x, dtype) for x in args))
    if result.dtype == BOOL:
        return select(fits, result, of_floats)
    return rounded(result, of_floats, fits) if result.dtype == INT64 else result


def _plain(x: Any) -> Any:
    return like(x, list(map(_plain, x))) if isinstance(x, tuple) else plain(x)


def conform(x: Scalar, dtype: np.dtype) -> Scalar:
    """Make any integer into one that carries a float of this dtype."""
    if isinstance(x, Rounded):
        return rounded(plain(x), cast(x.whole, dtype), x.fits)
    return rounded(cast(x, INT64), constant(0, dtype), constant(True, BOOL))


class RoundedType(types.Type):
    """Such an integer in compiled code, where it is a tuple of its parts."""

    number = types.int64

    def __init__(self, whole: NumbaType) -> None:
        self.whole, self.stored = whole, types.Tuple([types.int64, whole, types.boolean])
        super().__init__("int64")

    @property
    def key(self) -> NumbaType:
        return self.whole

    @property
    def mangling_args(self) -> tuple[str, tuple[NumbaType]]:
        return "rounded", (self.whole,)


for _compiler in COMPILERS:
    _compiler.extending.register_model(RoundedType)(lambda models, kind: models[kind.stored])
