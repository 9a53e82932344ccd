"""What reductions and scans accumulate: the ten named monoids, and a user's own.

A *state* is a tuple of numbers. A body's values are lifted to a state, states are combined, and
the last one is finished into results. The named monoids are rules (see `compiler.rules.scalars`).
No loop combines a state with the identity, which serves only where there is nothing to combine.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from ...compiler.aliases import Float, Int, Number
from ...compiler.body.calls import apply_rule
from ...compiler.launch import constants
from ...compiler.primitives.conversion import decode
from ...compiler.rules.arithmetic import add, convert, multiply
from ...compiler.rules.rules import RULES
from ...compiler.rules.scalars import Scalar, Scalars, constant, from_parts, libm, quick_exp, select
from ...compiler.tracing import call
from ...core.dtypes import BOOL, FLOAT64, INT32, INT64, UINT64, compute_dtype

State = tuple[Number, ...]
Dtypes = tuple[np.dtype, ...]
Order = Callable[[Scalar, Scalar], Scalar]
SCALED_PROD = "scaled prod"  # which only the gradient of a product uses
_FAR = 1 << 29  # the limit of its exponents, so that their sums fit an int32


def summed(dtype: np.dtype) -> np.dtype:
    return INT64 if dtype.kind in "biu" and dtype != UINT64 else dtype


def _inexact(dtype: np.dtype) -> np.dtype:
    return FLOAT64 if dtype.kind in "biu" else dtype


def limit(dtype: np.dtype, sign: int) -> Number:
    """Return the lowest value of a dtype for a negative sign, and else the highest."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if sign < 0 else np.iinfo(dtype).max
    return sign > 0 if dtype == BOOL else sign * math.inf


def _extreme(beats: Order) -> Callable[[Scalars, Scalars], Scalars]:
    return lambda a, b: (select(beats(b[0], a[0]) | (b[0] != b[0]), b[0], a[0]),)


def _extreme_at(beats: Order) -> Callable[[Scalars, Scalars], Scalars]:
    """A NaN beats every number, and the lower position wins a tie, in whichever order they meet."""

    def combine(a: Scalars, b: Scalars) -> Scalars:
        (x, i), (y, j) = a, b
        keeps, takes = beats(x, y) | (x != x), beats(y, x) | (y != y)
        is_b = select(keeps ^ takes, takes, j < i)
        return select(is_b, y, x), select(is_b, j, i)

    return combine


def _add_exponentials(a: Scalars, b: Scalars) -> Scalars:
    """A state `(top, rest)` stands for `exp(top) * (1 + rest)`, which never overflows."""
    is_b = (b[0] > a[0]) | (b[0] != b[0])
    ratio = quick_exp(select(a[0] == b[0], 0, -abs(a[0] - b[0])))
    kept, scaled = select(is_b, b[1], a[1]), select(is_b, a[1], b[1])
    return select(is_b, b[0], a[0]), kept + (scaled + 1) * ratio


def exponent_of(x: Scalar) -> Scalar:
    """Return the exponent that `frexp` gives, of the larger part if there are two."""
    if x.dtype.kind == "c":
        x = select(abs(x.real) < abs(x.imag), x.imag, x.real)
    parts: Any = RULES[math.frexp].function(x)
    return convert(parts[1], INT32)


def _scaled(x: Scalar, exponent: Scalar) -> Scalar:
    if x.dtype.kind == "c":
        return from_parts(_scaled(x.real, exponent), _scaled(x.imag, exponent))
    return libm("ldexp", x, exponent)


def _multiply_scaled(a: Scalars, b: Scalars) -> Scalars:
    """A state `(x, exponent)` stands for `x * 2**exponent`, which stays in range."""
    first, second = exponent_of(a[0]), exponent_of(b[0])
    total = a[1] + b[1] + first + second
    total = select(total > _FAR, _FAR, select(total < -_FAR, -_FAR, total))
    return multiply(_scaled(a[0], -first), _scaled(b[0], -second)), total


def _mean(state: Scalars, count: Scalar) -> Scalar:
    [total] = state
    if total.dtype.kind == "c":
        return from_parts(_mean((total.real,), count), _mean((total.imag,), count))
    return total / convert(count, total.dtype)


class NamedMonoid(NamedTuple):
    """A named monoid, for one of a body's values."""

    dtype: Callable[[np.dtype], np.dtype]  # in which values of some dtype are accumulated
    combine: Callable[[Scalars, Scalars], Scalars]
    identity: Callable[[np.dtype], State]
    finish: Callable[[Scalars, Scalar], Scalar] = lambda state, count: state[0]
    second: str = ""  # what else a state holds: a "position", a "rest" or an "exponent"
    is_ordering: bool = False  # it takes no complex numbers

    def states(self, value: np.dtype) -> Dtypes:
        first = compute_dtype(self.dtype(value))
        second = {"": (), "position": (INT64,), "rest": (first,), "exponent": (INT32,)}
        return first, *second[self.second]

    def result(self, value: np.dtype) -> np.dtype:
        return INT64 if self.second == "position" else self.dtype(value)


def _each(function: Callable[[Scalar, Scalar], Scalar]) -> Callable[[Scalars, Scalars], Scalars]:
    return lambda a, b: (function(a[0], b[0]),)


def _by_value(beats: Order, sign: int) -> NamedMonoid:
    return NamedMonoid(np.dtype, _extreme(beats), lambda x: (limit(x, sign),), is_ordering=True)


def _by_position(beats: Order) -> NamedMonoid:
    rules = _extreme_at(beats), lambda _: (0, 0), lambda state, count: state[1]
    return NamedMonoid(np.dtype, *rules, "position", True)


def _logarithm(state: Scalars, count: Scalar) -> Scalar:
    return state[0] + libm("log1p", state[1])


NAMED = {
    "sum": NamedMonoid(summed, _each(add), lambda _: (0,)),
    "mean": NamedMonoid(_inexact, _each(add), lambda _: (0,), _mean),
    "prod": NamedMonoid(summed, _each(multiply), lambda _: (1,)),
    "max": _by_value(operator.gt, -1),
    "min": _by_value(operator.lt, 1),
    "argmax": _by_position(operator.gt),
    "argmin": _by_position(operator.lt),
    "any": NamedMonoid(lambda _: BOOL, _each(operator.or_), lambda _: (False,)),
    "all": NamedMonoid(lambda _: BOOL, _each(operator.and_), lambda _: (True,)),
    "logsumexp": NamedMonoid(
        _inexact, _add_exponentials, lambda _: (-math.inf, 0), _logarithm, "rest", True
    ),
    SCALED_PROD: NamedMonoid(_inexact, _multiply_scaled, lambda _: (1, 0), second="exponent"),
}


def _converted(dtypes: Dtypes, values: Scalars) -> Scalars:
    return tuple(convert(x, dtype) for x, dtype in zip(values, dtypes, strict=True))


def _as_tuple(values: Number | State) -> State:
    return values if isinstance(values, tuple) else (values,)


class Monoid(NamedTuple):
    """A monoid in traced code. On the host, its first four fields are each a `Constant`."""

    name: str | None  # of a named one
    function: Any  # or else the user's, which takes numbers or tuples
    takes_tuples: bool
    dtypes: Dtypes  # of a state
    addresses: tuple[Int, ...]  # the last arguments of the user's function

    def _parts(self, state: State) -> list[State]:
        """Split a named monoid's state into one for each of the body's values."""
        size = 1 + bool(NAMED[str(self.name)].second)
        return [state[k : k + size] for k in range(0, len(state), size)]

    @property
    def is_idempotent(self) -> bool:
        """Whether a state may be taken twice."""
        return self.name in ("max", "min", "argmax", "argmin", "any", "all")

    def zeros(self) -> State:
        return apply_rule(lambda: tuple(constant(0, dtype) for dtype in self.dtypes))

    def lift(self, values: Number | State, position: Int) -> State:
        state = _as_tuple(values)
        if self.name and (second := NAMED[self.name].second):
            other = decode(position, INT64, INT64) if second == "position" else self.zeros()[1]
            state = tuple(item for value in state for item in (value, other))
        return apply_rule(functools.partial(_converted, self.dtypes), state)

    def combine(self, a: State, b: State) -> State:
        if self.name:
            combine = functools.partial(apply_rule, NAMED[self.name].combine)
            return sum(map(combine, self._parts(a), self._parts(b)), ())
        pair = (a, b) if self.takes_tuples else (a[0], b[0])
        combined = _as_tuple(call(self.function, *pair, *self.addresses))
        return apply_rule(functools.partial(_converted, self.dtypes), combined)

    def finish(self, state: State, count: Float, results: Dtypes) -> State:
        if self.name:
            finish = NAMED[self.name].finish
            state = tuple(apply_rule(finish, part, count) for part in self._parts(state))
        return apply_rule(functools.partial(_converted, tuple(map(compute_dtype, results))), state)


class Accumulator(NamedTuple):
    """A monoid on the host, for the dtypes of one call."""

    name: str | None
    dtypes: Dtypes
    identity: State
    function: Any = None
    takes_tuples: bool = False
    addresses: Sequence[int] = ()

    @classmethod
    def named(cls, name: str, dtypes: Dtypes, results: Dtypes) -> Self:
        """The identity of integers is a limit that both the states and the results can hold."""
        named = NAMED[name]
        pairs = zip(dtypes[:: 1 + bool(named.second)], results, strict=True)
        firsts = [y if y.kind in "iu" and np.can_cast(y, x) else x for x, y in pairs]
        return cls(name, dtypes, sum(map(named.identity, firsts), ()))

    @property
    def commutes(self) -> bool:
        return self.name is not None

    @property
    def nbytes(self) -> int:
        return sum(dtype.itemsize for dtype in self.dtypes)

    def with_short_positions(self) -> Self:
        """Hold positions in 32 bits, which a GPU compares and moves twice as fast."""
        return self._replace(dtypes=tuple(x for first in self.dtypes[::2] for x in (first, INT32)))

    def argument(self) -> Monoid:
        known = constants(self.name, self.function, self.takes_tuples, self.dtypes)
        return Monoid._make((*known, tuple(self.addresses)))

    def of_nothing(self, results: Dtypes) -> State:
        """Return the results for no elements at all."""
        state = tuple(x.type(each) for x, each in zip(self.dtypes, self.identity, strict=True))
        with np.errstate(all="ignore"):
            return Monoid(self.name, None, False, self.dtypes, ()).finish(
                state, np.float64(0), results
            )
