"""`Formula`: a function of scalars as a list of steps, which a loop traces in place of a body."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..compiler.aliases import Number

SHIFTED_SUM = "sum of powers"  # a `Total` of `exp(a - max(b))`, from its two operands


@dataclass(frozen=True)
class Read:
    """Gives one of the loop's inputs."""

    place: int


@dataclass(frozen=True)
class Total:
    """Folds its operand along a row. An arg fold's second is each element's position."""

    monoid: str
    dtype: np.dtype  # of the operand


Known = dict[Any, Any]  # what one vector's lanes have computed so far


def once(known: Known, function: Any, *args: Number) -> Number:
    """Apply a function, unless another lane or shift has applied it to the very same values."""
    if (key := (function, *map(id, args))) not in known:
        known[key] = function(*args), args  # which keeps those ids in use
    return known[key][0]


class FormulaStep(NamedTuple):
    function: Any  # a `Read`, a `Total`, or a traced function whose `repr` tells all that it does
    operands: tuple[int, ...]  # earlier steps


class Formula:
    """Only a loop over rows takes one that has a `Total`."""

    is_traced = True

    def __init__(self, steps: Sequence[FormulaStep], results: Sequence[int]) -> None:
        self.steps, self.results = tuple(steps), tuple(results)
        self.content_key = hashlib.sha256(repr((self.steps, self.results)).encode()).hexdigest()
        self.is_portable = all(getattr(x.function, "is_portable", True) for x in steps)

    def __hash__(self) -> int:
        return hash(self.content_key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and other.content_key == self.content_key

    def __call__(self, *inputs: Number) -> tuple[Number, ...]:
        return tuple(x for [x] in self.on_lanes([[x] for x in inputs], 1))

    def on_lanes(self, inputs: Sequence[Sequence[Number]], count: int) -> list[Sequence[Number]]:
        values, known = list[Sequence[Number]](), Known()
        for function, operands in self.steps:
            if isinstance(function, Read):
                values.append(inputs[function.place])
            else:
                lanes = ([values[k][j] for k in operands] for j in range(count))
                values.append([once(known, function, *args) for args in lanes])
        return [values[k] for k in self.results]

    def pruned(self) -> "Formula":
        """Leave out the steps that no result needs."""
        needed = set(self.results)
        for k in reversed(range(len(self.steps))):
            needed.update(self.steps[k].operands if k in needed else ())
        new = {old: k for k, old in enumerate(sorted(needed))}
        steps = (self.steps[k] for k in new)
        moved = [FormulaStep(f, tuple(new[j] for j in operands)) for f, operands in steps]
        return Formula(moved, [new[k] for k in self.results])

    def varying(self, inputs: Sequence[bool]) -> list[bool]:
        """Tell which steps change along a row, given which inputs do."""
        found: list[bool] = []
        for function, operands in self.steps:
            follows = not isinstance(function, Total) and any(found[k] for k in operands)
            found.append(inputs[function.place] if isinstance(function, Read) else follows)
        return found

    def levels(self) -> list[int]:
        """Count for each step the totals that come one after the other, up to its own."""
        found: list[int] = []
        for function, operands in self.steps:
            found.append(max((found[k] for k in operands), default=0) + isinstance(function, Total))
        return found
