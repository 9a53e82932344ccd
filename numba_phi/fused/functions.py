"""The functions of scalars in a graph. Each runs on numbers, on traced values, or on duals."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..compiler.aliases import Number
from ..compiler.body.entry import Entry
from ..compiler.primitives import conversion, warps
from ..compiler.primitives.integers import ptx
from ..compiler.rules import chain_rule, duals, scalars
from ..compiler.rules.chain_rule import QUICK, Summand
from ..compiler.rules.rules import RULES
from ..compiler.rules.scalars import Scalar
from ..compiler.tracing import Value, call, current
from ..core.dtypes import FLOAT32, INT32, INT64

COMPARISONS = {"equal": operator.eq, "not_equal": operator.ne, "less": operator.lt}
COMPARISONS |= {"less_equal": operator.le, "greater": operator.gt, "greater_equal": operator.ge}


@dataclass(frozen=True)
class Ufunc:
    """One of NumPy's functions, with the meaning that it has in any kernel."""

    name: str
    exponent: int | None = None  # of a power, if it is compiled in
    which: int | None = None  # of several results

    def __call__(self, *xs: Scalar) -> Scalar:
        function = getattr(np, self.name)
        xs += () if self.exponent is None else (scalars.constant(self.exponent, INT64),)
        result = chain_rule.differentiated(function, RULES[function].function, xs)
        return result if self.which is None else result[self.which]


@dataclass(frozen=True)
class Quick(Ufunc):
    """A quotient or a reciprocal within 2 ulps, which saves a GPU the branches of an exact one."""

    def __call__(self, *xs: Scalar) -> Scalar:
        if not all(
            isinstance(x, Value) and x.dtype == FLOAT32 for x in xs
        ) or not warps.is_at_least(5):
            return super().__call__(*xs)
        instruction = "div.full.f32" if self.name == "divide" else "rcp.approx.f32"
        args = "=f" + ",f" * len(xs), xs[0].value.type, *(x.value for x in xs)
        return Value(xs[0].type, ptx(current.emitter, instruction, *args))


@dataclass(frozen=True)
class Convert:
    """Rounds to a dtype. A half type then comes as float32."""

    dtype: np.dtype

    def __call__(self, x: Scalar) -> Scalar:
        is_narrow = self.dtype.kind in "iu" and self.dtype.itemsize <= 4
        if is_narrow and isinstance(x, Value) and x.dtype == FLOAT32 and warps.is_at_least(5):
            return conversion.saturated(x, self.dtype)
        return chain_rule.convert(x, self.dtype)


@dataclass(frozen=True)
class Literal:
    value: Number
    dtype: np.dtype

    def __call__(self) -> Scalar:
        return scalars.constant(self.value, self.dtype)


@dataclass(frozen=True)
class MaskedProduct:
    """A product of the chain rule, which is 0 where a factor is, whatever the other one is."""

    def __call__(self, a: Scalar, b: Scalar) -> Scalar:
        return chain_rule.times(Summand(a), Summand(b)).value


@dataclass(frozen=True)
class MaskedRatio:
    """Likewise a quotient, which is 0 where its numerator is."""

    def __call__(self, a: Scalar, b: Scalar) -> Scalar:
        return chain_rule.Tangent(a, chain_rule.CAREFUL).over(Summand(b)).value


@dataclass(frozen=True)
class Stop:
    """Gives its operand, and no derivative."""

    def __call__(self, x: Scalar) -> Scalar:
        return duals.without_duals(x)


@dataclass(frozen=True)
class Slope:
    """The derivative of a function by one of its real operands."""

    function: Any
    place: int

    def tangent(self, *xs: Scalar) -> Any:
        """Return the derivative, `duals.ONE`, or None if it is always 0."""
        level, seeded = duals.level_of(xs) + 1, list(xs)
        seeded[self.place] = duals.Dual(level, xs[self.place], {QUICK: duals.ONE})
        return duals.tangents_of(self.function(*seeded), level).get(QUICK)

    def __call__(self, *xs: Scalar) -> Scalar:
        return duals.explicit(self.tangent(*xs), xs[self.place].dtype)


@functools.lru_cache(maxsize=4096)
def rehearsed(function: Any, *dtypes: np.dtype) -> tuple[Any, bool]:
    """Return an example of a function's result, and whether it can fail."""
    with scalars.rehearsing(errors := list[scalars.Error]()):
        return function(*(dtype.type(1) for dtype in dtypes)), bool(errors)


# ---- What only a formula has ----


@dataclass(frozen=True, repr=False)
class Called:
    """A user's function of scalars, which gives a tuple."""

    entry: Entry

    def __repr__(self) -> str:
        return self.entry.content_key

    @property
    def is_portable(self) -> bool:
        return self.entry.is_portable

    def __call__(self, *xs: Number) -> tuple[Number, ...]:
        result = call(self.entry, *xs)
        return result if isinstance(result, tuple) else (result,)


@dataclass(frozen=True)
class Alone:
    """Gives a tuple of its operand, in place of a call that is left out."""

    def __call__(self, x: Scalar) -> tuple[Scalar]:
        return (x,)


@dataclass(frozen=True, repr=False)
class Compiled:
    """One of the library's functions that Numba compiles. It has no derivative."""

    function: Any
    dtype: np.dtype

    def __repr__(self) -> str:
        return f"{self.function.__name__} to {self.dtype}"

    def __call__(self, *xs: Number) -> Scalar:
        return chain_rule.convert(call(self.function, *xs), self.dtype)


@dataclass(frozen=True)
class Pick:
    """Takes one of a user's results, and converts it to a dtype that the graph computes in."""

    which: int
    dtype: np.dtype

    def __call__(self, results: tuple[Scalar, ...]) -> Scalar:
        x = results[self.which]
        return chain_rule.convert(x if hasattr(x, "dtype") else np.asarray(x)[()], self.dtype)


@dataclass(frozen=True)
class Widen:
    """Makes a number of an index, whose own width depends on the launch."""

    dtype: np.dtype

    def __call__(self, index: Number) -> Scalar:
        return conversion.decode(index, INT64, self.dtype)


@dataclass(frozen=True)
class IndexTest:
    """Compares an index, which is operand `place`, with an int64 in the index's own width."""

    name: str
    place: int

    def __call__(self, index: Number, other: Scalar) -> Scalar:
        if getattr(index, "dtype", None) == INT32:  # whose limits no index reaches
            low, high = (scalars.constant(x, INT64) for x in (-(2**31), 2**31 - 1))
            other = scalars.cast(Ufunc("clip")(other, low, high), INT32)
        else:
            index = Widen(INT64)(index)
        return COMPARISONS[self.name](*((other, index) if self.place else (index, other)))


@dataclass(frozen=True)
class Gather:
    """Reads an array at an offset that was computed."""

    def __call__(self, load: Callable[[Scalar], Scalar], offset: Scalar) -> Scalar:
        return load(offset)


@dataclass(frozen=True)
class OrZero:
    """Gives a value where a condition holds, which may be known when the kernel is compiled."""

    def __call__(self, holds: Scalar, x: Scalar) -> Scalar:
        zero = scalars.constant(0, x.dtype)
        return Ufunc("where")(holds, x, zero) if isinstance(holds, Value) else x if holds else zero


@dataclass(frozen=True)
class ToBfloat16:
    """Gives the bits of a result, in one instruction where a GPU has that."""

    def __call__(self, x: Scalar) -> Scalar:
        is_quick = warps.is_at_least(8) and x.dtype == np.float32
        return (
            conversion.round_to_bfloat16(x)
            if is_quick
            else conversion.encode(x, conversion.BFLOAT16)
        )
