"""How the loop over rows folds values. This module is traced (see `compiler.tracing`)."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...compiler.aliases import Number
from ...compiler.primitives import warps
from ...compiler.primitives.floats import in_any_order
from ...compiler.primitives.integers import ptx
from ...compiler.rules import scalars
from ...compiler.rules.arithmetic import convert
from ...compiler.tracing import Value, current, select
from ...core.dtypes import FLOAT32, FLOAT64, INT64
from ..fold.monoids import NAMED, State, limit
from ..formula import SHIFTED_SUM, Total
from ..vectors import Lanes

Terms = Sequence[tuple[Any, Sequence[Lanes]]]  # whether each vector counts, and its operands


class Folder:
    """A named monoid on a row. A CPU's one thread adds in double precision."""

    def __init__(self, total: Total, is_cpu: bool) -> None:
        self.name, self._result, self._named = total.monoid, total.dtype, NAMED[total.monoid]
        self._is_cpu = is_cpu
        self._has_position = self._named.second == "position"
        is_wide = is_cpu and total.dtype == FLOAT32 and total.monoid == "sum"
        self.dtypes = (FLOAT64 if is_wide else total.dtype, INT64)[: 1 + self._has_position]
        self._is_idempotent = total.monoid not in ("sum", "prod")

    def identity(self) -> State:
        values = self._named.identity(self.dtypes[0])
        if self._has_position:
            values = limit(self.dtypes[0], -1 if self.name == "argmax" else 1), limit(INT64, 1)
        return tuple(map(scalars.constant, values, self.dtypes))

    def _lift(self, *values: Number) -> State:
        return tuple(map(convert, values, self.dtypes))

    def combine(self, a: State, b: State) -> State:
        if self.name in ("max", "min") and self.dtypes[0] == FLOAT32 and warps.is_at_least(8):
            args = "=f,f,f", a[0].value.type, a[0].value, b[0].value
            return (Value(a[0].type, ptx(current.emitter, f"{self.name}.NaN.f32", *args)),)
        if (
            self._is_cpu
            and current.emitter
            and self.name in ("sum", "max", "min")
            and self.dtypes[0].kind == "f"
        ):
            return (in_any_order(self.name, a[0], b[0]),)
        return self._named.combine(a, b)

    def in_pairs(self, states: Sequence[State]) -> State:
        if len(states) == 1:
            return states[0]
        half = len(states) // 2
        return self.combine(self.in_pairs(states[:half]), self.in_pairs(states[half:]))

    def added(self, state: State | None, terms: Terms) -> State:
        """Fold some vectors into a thread's state, if it has one yet."""
        found = [] if state is None else [state]
        for counts, operands in terms:
            own = self.in_pairs(list(map(self._lift, *operands)))
            pairs = zip(own, self.identity(), strict=True)
            found.append(
                own
                if self._is_idempotent or counts is True
                else tuple(select(counts, *x) for x in pairs)
            )
        return self.in_pairs(found)

    def finish(self, state: State) -> Number:
        return state[1] if self._has_position else convert(state[0], self._result)


class _ShiftedSum(Folder):
    """`sum(exp(a - max(b)))` in one read, for `a <= b`: the sum shrinks as the maximum grows.

    See Milakov and Gimelshein, "Online normalizer calculation for softmax" (2018).
    """

    def __init__(self, dtype: np.dtype) -> None:
        self.dtypes = dtype, dtype
        self._max, self._sum = (Folder(Total(x, dtype), False) for x in ("max", "sum"))

    def identity(self) -> State:
        return *self._max.identity(), *self._sum.identity()

    def _shift(self, top: Number) -> Number:
        return select(top == self._max.identity()[0], self._sum.identity()[0], top)

    def combine(self, a: State, b: State) -> State:
        shift = self._shift(top := self._max.combine(a[:1], b[:1])[0])
        first, second = (x[1] * scalars.libm("exp", x[0] - shift) for x in (a, b))
        return top, first + second

    def added(self, state: State | None, terms: Terms) -> State:
        [top] = self._max.added(state and state[:1], [(x, operands[1:]) for x, operands in terms])
        shift = self._shift(top)
        powers = [(x, [[scalars.libm("exp", a - shift) for a in own[0]]]) for x, own in terms]
        earlier = state and (state[1] * scalars.libm("exp", state[0] - shift),)
        return top, *self._sum.added(earlier, powers)

    def finish(self, state: State) -> Number:
        return state[1] + (state[0] - state[0])  # which is NaN if the maximum is not finite


def folder_of(total: Total, is_cpu: bool) -> Folder:
    return _ShiftedSum(total.dtype) if total.monoid == SHIFTED_SUM else Folder(total, is_cpu)
