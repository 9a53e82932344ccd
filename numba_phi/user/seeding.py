"""Run a body on duals, and weigh the tangents of its values with their gradients.

Tangents are multiplied from the arguments on, and the gradient comes last. So a tangent may leave
the range of floats although the product is in it. Nearly every element needs only a quick pass (see
`compiler.rules.chain_rule`). The others take careful ones, with another seed if they need it.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..compiler.body.composed import afresh, repeat
from ..compiler.rules import duals
from ..compiler.rules.chain_rule import CAREFUL, MARK, QUICK, Summand, apply, term, times
from ..compiler.rules.derivatives import where
from ..compiler.rules.duals import ONE, Dual
from ..compiler.rules.scalars import BOOL, Scalar, Scalars, cast, constant, reinterpret, select
from ..core.dtypes import INT32

# A careful pass has the seed `2**exponent`. That is 1 at first, and is squared from `_FIRST` on.
_FIRST, _DONE, _UNDECIDED = -4, -1, -2
_finite = functools.partial(apply, np.isfinite)


class SeedWeight(NamedTuple):
    grad: Scalar  # of one of the body's values
    use: Scalar  # which is 0 only where nothing depends on the value, and not from a limit


def _reach(dtype: np.dtype) -> int:
    """Return the largest exponent of a seed, whose square is then about the largest float."""
    return np.finfo(dtype).maxexp // 2


def _power_of_two(exponent: Scalar, dtype: np.dtype) -> Scalar:
    limits, reach = np.finfo(dtype), _reach(dtype)
    limited = select(exponent < -reach, -reach, select(exponent > reach, reach, exponent))
    biased = cast(limited + (limits.maxexp - 1), np.dtype(f"i{limits.bits // 8}"))
    return reinterpret(biased << limits.nmant, limits.dtype)


class _Pass:
    """One run of the body, in directions of one kind, with the seed 1 or else `2**exponent`."""

    def __init__(self, call: "_Call", kind: int, exponent: Scalar = None) -> None:
        self._call, self._kind, self._exponent = call, kind, exponent
        seeded = list(call.args)
        for k in call.targets:
            x = call.args[k]
            first = ONE if exponent is None else cast(_power_of_two(exponent, x.dtype), x.dtype)
            tangents = {kind + 2 * k: first}
            if x.dtype.kind == "c":
                tangents[kind + 2 * k + 1] = (Summand(duals.explicit(first, x.dtype)) * 1j).value
            seeded[k] = Dual(call.level, x, tangents)
        ys = call.body(*seeded)
        self.weights = call.weigh(duals.primal_of(ys, call.level))
        self.tangents = {j: duals.tangents_of(ys[j], call.level) for j in self.weights}

    def _part(self, j: int, direction: int, dtype: np.dtype) -> Summand:
        weight, tangents = self.weights[j], self.tangents[j]
        g = apply(np.conjugate, term(weight.grad, dtype))
        if (tangent := tangents[direction]) is ONE:
            return g
        t = term(tangent, dtype)
        if self._kind == QUICK:
            return g * t
        if (mark := tangents.get(MARK + direction)) is not None:
            is_singular = Summand(mark) != 0
            is_lost = _finite(t) | (g == 0) & (Summand(weight.use) != 0)
            t = t * where(is_singular & is_lost, math.nan, Summand(constant(1, t.value.dtype)))
            g = where(is_singular & (g == 0), term(weight.use, dtype), g)
        if self._exponent is None:
            return times(g, t)
        inverse = Summand(_power_of_two(-self._exponent, dtype))
        size = apply(abs, t * inverse)
        fits = (size > float(np.finfo(dtype).tiny)) & (size < math.inf)
        return where(fits, times(g, t * inverse), times(g, t) * inverse)

    def _along(self, direction: int, dtype: np.dtype) -> Summand:
        used = [j for j, each in self.tangents.items() if direction in each]
        parts = [apply(np.real, self._part(j, direction, dtype)) for j in used]
        zero = Summand(constant(0, np.finfo(dtype).dtype))
        return functools.reduce(operator.add, parts) if parts else zero

    def gradients(self) -> list[Summand]:
        found = []
        for k in self._call.targets:
            dtype, first = self._call.args[k].dtype, self._kind + 2 * k
            parts = [self._along(first + step, dtype) for step in range(1 + (dtype.kind == "c"))]
            found.append(apply(complex, *parts) if parts[1:] else parts[0])
        return found


class _Call(NamedTuple):
    body: Callable[..., Scalars]
    args: Scalars
    targets: Sequence[int]
    level: int
    weigh: Callable[[Scalars], Mapping[int, SeedWeight]]


def _all(conditions: Sequence[Summand]) -> Scalar:
    return functools.reduce(operator.and_, (x.value for x in conditions), constant(True, BOOL))


def _again(call: _Call, exponent: Scalar, *so_far: Scalar) -> Scalars:
    """Take a careful pass. One with a seed other than 1 mends only what it can."""
    large = constant(_reach(so_far[0].dtype), INT32)
    first = select(_all([_finite(Summand(x)) for x in so_far]), large, 0)
    exponent = select(exponent == _UNDECIDED, first, exponent)
    again = _Pass(call._replace(args=tuple(map(afresh, call.args))), CAREFUL, exponent)
    kept = []
    for old, new in zip(map(Summand, so_far), again.gradients(), strict=True):
        mends = _finite(new) & (Summand(exponent > 0) | ~_finite(old))
        kept.append(where(Summand(exponent == 0) | mends, new, old))
    is_last = (exponent > 0) | (exponent <= -max(_reach(x.dtype) for x in so_far))
    following = select(exponent == 0, _FIRST, exponent + exponent)
    following = select(is_last | _all(list(map(_finite, kept))), _DONE, following)
    return following, *(x.value for x in kept)


def gradients(
    body: Callable[..., Scalars],
    args: Scalars,
    targets: Sequence[int],
    level: int,
    weigh: Callable[[Scalars], Mapping[int, SeedWeight]],
) -> Scalars:
    """Return the gradients of some arguments. `weigh` gives those of the body's values.

    Above level 1 this is itself being differentiated, and the outermost gradient takes the passes.
    """
    call = _Call(body, args, targets, level, weigh)
    first = _Pass(call, QUICK if level == 1 else CAREFUL)
    found = first.gradients()
    if level > 1 or all(t is ONE for each in first.tangents.values() for t in each.values()):
        return tuple(x.value for x in found)
    # Beside a modest gradient, a tangent that has underflowed leaves next to nothing out.
    sizes = [apply(abs, term(x.grad, found[0].value.dtype)) for x in first.weights.values()]
    is_modest = _all([x < 2.0 ** (_reach(x.value.dtype) // 2) for x in sizes])
    is_done = is_modest & _all(list(map(_finite, found)))
    exponent = select(is_done, _DONE, constant(_UNDECIDED, INT32))
    state = exponent, *(x.value for x in found)
    return repeat(lambda k, *_: k != _DONE, functools.partial(_again, call), *state)[1:]
