"""The gradient of any fold, as stages of its body (see `pullback`).

A fold is the loop `y[t] = step(y[t - 1], v[t])`, from `y[0] = v[0]` on. With A and B the Jacobians
of a step by its two operands, the gradient of y is `d[t] = g[t] + A[t + 1].T @ d[t + 1]`, and that
of v is `B[t].T @ d[t]`. The first is a scan of affine maps that runs the other way. Nothing is
divided, so zeros are exact. Each part of a complex number counts as a real one.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..compiler.aliases import Number
from ..compiler.body.calls import converted
from ..compiler.body.composed import Stage, root_of
from ..compiler.body.entry import Summary
from ..compiler.compile_errors import Refusal
from ..compiler.rules import duals, linearity
from ..compiler.rules.chain_rule import CAREFUL, MARK, QUICK, Summand, apply, times
from ..compiler.rules.derivatives import where
from ..compiler.rules.duals import ONE, Dual
from ..compiler.rules.scalars import Scalar, Scalars, constant
from ..core.dtypes import BOOL, FLOAT32, FLOAT64
from ..funcs.fold.monoids import Dtypes
from .pullback import Body, Pullback

Step = Callable[[Body, Scalars, Scalars], Scalars]  # a frozen dataclass, as a stage is
Part = tuple[int, int]  # a number of the state, and 0 for its real part or 1 for its imaginary one
_ZERO, _UNIT, _LINEAR, _COMPUTED = BOOL, FLOAT32, FLOAT64, np.dtype("c8")  # see `Sparsity`


class Folded(NamedTuple):
    """The dtypes of a call's states and of its results."""

    states: Dtypes
    results: Dtypes
    name: str | None = None  # of the monoid
    step: Step | None = None  # of a fold that a gradient is made of
    identity: tuple[Number, ...] = ()  # of that step


def floats_of(dtypes: Dtypes) -> list[int]:
    return [k for k, x in enumerate(dtypes) if x.kind in "fc"]


def _parts_of(dtypes: Dtypes) -> list[Part]:
    return [(k, j) for k in floats_of(dtypes) for j in range(1 + (dtypes[k].kind == "c"))]


def _part(x: Scalar, which: int) -> Summand:
    return apply((np.real, np.imag)[which], Summand(x)) if x.dtype.kind == "c" else Summand(x)


def _tangent(y: Scalar, level: int, direction: int) -> Scalar:
    """Return a derivative, which may be `ONE`, or None for 0. Past a singular point it is NaN."""
    tangents = duals.tangents_of(y, level)
    if MARK + direction not in tangents:
        return tangents.get(direction)
    t = Summand(duals.explicit(tangents.get(direction), y.dtype))
    return where(
        (Summand(tangents[MARK + direction]) != 0) & apply(np.isfinite, t), math.nan, t
    ).value


def _dot(pairs: Iterable[tuple[Any, Any]]) -> Summand | None:
    """Add up products, whose factors may be `ONE`, or None for 0."""
    terms = [b if a is ONE else a if b is ONE else times(a, b) for a, b in pairs if a and b]
    return functools.reduce(operator.add, terms) if terms else None


# ---- Steps ----


def _stepped(step: Step, body: Body, p: Scalars, q: Scalars) -> Scalars:
    return converted(step(body, p, q), [x.dtype for x in p])


@dataclass(frozen=True)
class UsersStep:
    takes_tuples: bool

    def __call__(self, body: Body, p: Scalars, q: Scalars) -> Scalars:
        return root_of(body).combine(*((p, q) if self.takes_tuples else (*p, *q)))


@dataclass(frozen=True)
class NamedStep:
    """The later of equal values wins, as in PyTorch's `cummax`."""

    name: str

    def _of_two(self, a: Summand, b: Summand) -> Summand:
        if self.name in ("prod", "logsumexp"):
            return a * b if self.name == "prod" else apply(np.logaddexp, a, b)
        return where(((b > a) if self.name == "max" else (b < a)) | (b == a) | (b != b), b, a)

    def __call__(self, body: Body, p: Scalars, q: Scalars) -> Scalars:
        return tuple(x.value for x in map(self._of_two, map(Summand, p), map(Summand, q)))


@dataclass(frozen=True)
class AffineStep:
    """Applies one map `x -> M @ x + b` after another. A state is some entries of M, and then b."""

    entries: tuple[tuple[int, int], ...]
    ones: tuple[int, ...]  # on the diagonal. All else is 0

    def _split(self, state: Scalars) -> tuple[dict[tuple[int, int], Any], list[Summand]]:
        terms = list(map(Summand, state))
        matrix = {(k, k): ONE for k in self.ones} | dict(zip(self.entries, terms, strict=False))
        return matrix, terms[len(self.entries) :]

    def __call__(self, body: Body, p: Scalars, q: Scalars) -> Scalars:
        (first, a), (second, b) = self._split(p), self._split(q)
        ks = range(len(a))
        found: Any = [
            _dot((second.get((i, k)), first.get((k, j))) for k in ks) for i, j in self.entries
        ]
        found += [_dot([(ONE, b[i]), *((second.get((i, k)), a[k]) for k in ks)]) for i in ks]
        zero = constant(0, p[0].dtype)
        return tuple(x.value if x else zero for x in found)


def _with_tangents(ys: Scalars, level: int) -> Scalars:
    moving = [ys[k] for k in floats_of(tuple(y.dtype for y in ys))]
    tangents = (duals.explicit(_tangent(y, level, CAREFUL), y.dtype) for y in moving)
    return *duals.primal_of(ys, level), *tangents


def _moved(xs: Scalars, places: Sequence[int], tangents: Scalars, level: int) -> Scalars:
    given = {k: duals.as_dtype(t, xs[k].dtype) for k, t in zip(places, tangents, strict=True)}
    return tuple(Dual(level, x, {CAREFUL: given[k]}) if k in given else x for k, x in enumerate(xs))


@dataclass(frozen=True)
class TangentStep:
    """A state is one of another step, and then a derivative of each of its floats."""

    step: Step
    size: int  # of that step's state

    def __call__(self, body: Body, p: Scalars, q: Scalars) -> Scalars:
        n, level = self.size, duals.level_of((p, q)) + 1
        places = floats_of(tuple(x.dtype for x in p[:n]))
        pair = (_moved(x[:n], places, x[n:], level) for x in (p, q))
        return _with_tangents(_stepped(self.step, body, *pair), level)


@dataclass(frozen=True)
class Combined(Stage):
    """Takes two states in place of the body's arguments, and makes a step."""

    step: Step

    def __call__(self, body: Body, *args: Scalar) -> Scalars:
        return _stepped(self.step, body, *args)


@dataclass(frozen=True)
class Pushforward(Stage):
    """Gives the states of a `TangentStep`, from a derivative of some arguments."""

    arity: int
    targets: tuple[int, ...]
    states: Dtypes  # of the fold that is differentiated
    folded: Folded

    def __call__(self, body: Body, *args: Scalar) -> Scalars:
        level = duals.level_of(args) + 1
        ys = body(*_moved(args[: self.arity], self.targets, args[self.arity :], level))
        return _with_tangents(converted(ys, self.states), level)


# ---- Jacobians ----


def _jacobian(
    step: Step, body: Body, pair: Sequence[Scalars], side: int
) -> dict[tuple[Part, int], Scalar]:
    """Return the derivatives that are not known to be 0, by a part of one operand and a result."""
    level, seeded = duals.level_of(tuple(pair)) + 1, list(pair[side])
    parts = _parts_of(tuple(x.dtype for x in seeded))
    for k in {k for k, _ in parts}:
        seeds = {2 * k + j: constant(1j, seeded[k].dtype) if j else ONE for i, j in parts if i == k}
        seeded[k] = Dual(level, seeded[k], seeds)
    ys = _stepped(step, body, *(tuple(seeded) if k == side else pair[k] for k in range(2)))
    found = {
        (part, k): _tangent(y, level, 2 * part[0] + part[1])
        for part in parts
        for k, y in enumerate(ys)
    }
    return {key: t for key, t in found.items() if t is not None}


def _real_entry(tangent: Scalar, which: int) -> Any:
    if tangent is None or tangent is ONE:
        return None if which else tangent
    return _part(tangent, which)


@dataclass(frozen=True)
class Sparsity(Stage):
    """Takes two states, and is only typed. A dtype tells the kind of each entry of A.

    That is 0, 1, a linear function of the second state, or anything else.
    """

    step: Step

    def _linear(self, body: Body, p: Scalars, q: Scalars) -> set[tuple[int, int]]:
        """Return each pair of an operand and a result whose entry is proved to be linear."""
        floats, level = floats_of(tuple(x.dtype for x in p)), linearity.LEVEL + 1
        p = tuple(Dual(level, x, {QUICK + k: ONE}) if k in floats else x for k, x in enumerate(p))
        q = tuple(linearity.probe(k, x.dtype) if k in floats else x for k, x in enumerate(q))
        try:
            rows = [duals.tangents_of(y, level) for y in self.step(body, p, q)]
        except (TypeError, Refusal):
            return set()
        pairs = itertools.product(floats, floats)
        return {(i, j) for i, j in pairs if linearity.is_pure(rows[j].get(QUICK + i))}

    def __call__(self, body: Body, *args: Scalar) -> Scalars:
        jacobian, linear = _jacobian(self.step, body, args, 0), self._linear(body, *args)

        def kind(part: Part, result: Part) -> np.dtype:
            entry = _real_entry(jacobian.get((part, result[0])), result[1])
            if entry is None or entry is ONE:
                return _UNIT if entry else _ZERO
            return _LINEAR if (part[0], result[0]) in linear else _COMPUTED

        parts = _parts_of(tuple(x.dtype for x in args[0]))
        return tuple(constant(0, kind(*x)) for x in itertools.product(parts, parts))


def _closure(entries: set[tuple[int, int]]) -> set[tuple[int, int]]:
    longer = entries | {(i, j) for i, k in entries for m, j in entries if k == m}
    return entries if longer == entries else _closure(longer)


class Adjoint(NamedTuple):
    """The scan that runs the other way, for the gradients of some of a fold's results."""

    folded: Folded  # with its step
    results: tuple[int, ...]
    gives: str  # "inclusive" or "exclusive" totals, or only the "last" one
    parts: tuple[Part, ...]  # of the state, which those gradients reach
    linear: Folded  # of the affine maps
    takes_anything: bool  # whether a step is plain arithmetic, which is safe on any numbers

    @classmethod
    def of(cls, folded: Folded, results: Sequence[int], gives: str, sparsity: Summary) -> "Adjoint":
        """Leave out what is known of the maps. `sparsity` is what that stage gives.

        Along a row, the roundings of computed entries add up, as those of `1 - 1 / n` do in a
        running mean. A forward pass does not make them, so such maps are held in float64.
        """
        every = _parts_of(folded.states)
        pairs = itertools.product(range(len(every)), range(len(every)))
        each = zip(pairs, map(np.dtype, sparsity.own), strict=True)
        kinds = {pair: x for pair, x in each if x != _ZERO}
        paths, given = _closure(set(kinds)), {k for k, x in enumerate(every) if x[0] in results}
        live = sorted(given | {i for i, j in paths if j in given})
        cycles = {(i, j): x for (i, j), x in kinds.items() if (j, i) in paths and j in live}
        ones = [
            k for k in live if [(j, x) for (i, j), x in cycles.items() if i == k] == [(k, _UNIT)]
        ]
        entries = tuple(
            (live.index(i), live.index(j))
            for i, j in sorted(paths)
            if j in live and not (i == j and i in ones)
        )
        is_rounded = _COMPUTED in cycles.values() and folded.name not in ("max", "min")
        reals = (np.finfo(folded.states[every[k][0]]).dtype for k in live)
        states = (FLOAT64 if is_rounded else max(reals),) * (len(entries) + len(live))
        step = AffineStep(entries, tuple(map(live.index, ones)))
        identity = *(int(i == j) for i, j in entries), *[0] * len(live)
        linear = Folded(states, states, None, step, identity)
        is_plain = _LINEAR in kinds.values() and not sparsity.can_raise
        return cls(folded, tuple(results), gives, tuple(every[k] for k in live), linear, is_plain)


class _Element:
    """One place of a fold, from the arguments that `Maps` and `Shares` have in common.

    After the body's own, those are the results' gradients, the state before this place, and the
    numbers of places before it and after it.
    """

    def __init__(self, adjoint: Adjoint, body: Body, own: Scalars, added: Scalars) -> None:
        folded, count = adjoint.folded, len(adjoint.results)
        self._adjoint, self._body, self.dtype = adjoint, body, adjoint.linear.states[0]
        *before, done, left = map(Summand, added[count:])
        self.is_first = done == 0
        values = converted(body(*own), folded.states)
        if not adjoint.takes_anything:  # the first place has no state before it
            pairs = zip(map(Summand, values), before, strict=True)
            before = [where(self.is_first, *pair) for pair in pairs]
        wide = [np.result_type(x, self.dtype) if x.kind in "fc" else x for x in folded.states]
        self._pair = [converted(x, wide) for x in (tuple(y.value for y in before), values)]
        given = dict(zip(adjoint.results, added, strict=False))
        self.grads: list[Any] = []
        for k, which in adjoint.parts:
            grad = _part(converted(given[k], [wide[k]]), which) if k in given else None
            grad = grad and Summand(duals.as_dtype(grad.value, self.dtype))
            self.grads.append(
                where(left == 0, grad, 0) if grad and adjoint.gives == "last" else grad
            )

    def transposed(self, side: int) -> dict[Part, list[Any]]:
        """Return the rows of A.T or of B.T, in the columns that gradients reach."""
        adjoint = self._adjoint
        jacobian = _jacobian(adjoint.folded.step, self._body, self._pair, side)  # type: ignore[arg-type]
        return {
            part: [_real_entry(jacobian.get((part, k)), which) for k, which in adjoint.parts]
            for part in _parts_of(adjoint.folded.states)
        }

    def number(self, x: Any) -> Scalar:
        return duals.explicit(x.value if isinstance(x, Summand) else x, self.dtype)


@dataclass(frozen=True)
class Maps(Stage):
    """Gives the affine map from what later places send to this one to what it sends on."""

    arity: int
    adjoint: Adjoint

    def __call__(self, body: Body, *args: Scalar) -> Scalars:
        adjoint, step = self.adjoint, self.adjoint.linear.step
        assert isinstance(step, AffineStep)
        at = _Element(adjoint, body, args[: self.arity], args[self.arity :])
        rows = list(map(at.transposed(0).__getitem__, adjoint.parts))
        offsets = at.grads
        if adjoint.gives != "exclusive":
            offsets = [_dot(zip(row, at.grads, strict=True)) for row in rows]
        return tuple(map(at.number, [*(rows[i][j] for i, j in step.entries), *offsets]))


@dataclass(frozen=True)
class Shares(Stage):
    """Gives the gradients of some arguments. Last, it takes what later places send to this one."""

    arity: int
    targets: tuple[int, ...]
    adjoint: Adjoint

    def __call__(self, body: Body, *args: Scalar) -> Scalars:
        adjoint, own, count = self.adjoint, args[: self.arity], len(self.adjoint.parts)
        at = _Element(adjoint, body, own, args[self.arity : -count])
        totals = list(map(Summand, args[-count:]))
        if adjoint.gives != "exclusive":
            totals = [x + grad if grad else x for x, grad in zip(totals, at.grads, strict=True)]
        whole, parts = dict(zip(adjoint.parts, totals, strict=True)), dict[Part, Summand]()
        for part, row in at.transposed(1).items():
            both = whole.get(part), _dot(zip(row, totals, strict=True))
            if any(both):
                parts[part] = where(at.is_first, *(Summand(at.number(x)) for x in both))
        grads = {}
        for k in dict.fromkeys(k for k, _ in parts):
            dtype = adjoint.folded.states[k]
            real, imag = (Summand(at.number(parts.get((k, which)))) for which in range(2))
            grad = apply(complex, real, imag) if dtype.kind == "c" else real
            grads[k] = duals.as_dtype(grad.value, dtype)
        return Pullback(self.arity, self.targets, tuple(grads))(body, *own, *grads.values())


@dataclass(frozen=True)
class Precomputed(Stage):
    """Stands for a body whose values are its arguments."""

    def __call__(self, body: Body, *args: Scalar) -> Scalars:
        return args
