"""The stages that turn a user's body into the bodies of its gradients.

Each is a rule (see `backends.body.scalars`) on numbers that may be duals, so a gradient has a
gradient too. A stage's own arguments follow the `arity` arguments of the body that it wraps.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..backends.body import duals
from ..backends.body.chain_rule import Term, apply, term, times
from ..backends.body.composed import Root, Stage
from ..backends.body.derivatives import exp, is_same, where
from ..backends.body.duals import ONE, Dual
from ..backends.body.scalars import Scalar, Scalars, constant
from ..core.dtypes import compute_dtype

Body = Callable[..., Scalars]
_CONJUGATE = functools.partial(apply, np.conjugate)


def _one(x: Term) -> Term:
    return Term(constant(1, x.value.dtype))


def _rounded(x: Term, dtype: np.dtype) -> Term:
    """Return a value as a result of this dtype holds it."""
    return term(apply(dtype.type, x).value, x.value.dtype)


def _share(name: str, value: Term, result: Term, dtype: np.dtype) -> Term:
    """Return a value's part in a maximum, a minimum or a logsumexp, before it is normalised."""
    if name == "logsumexp":
        return exp(value - result)
    return where(is_same(_rounded(value, dtype), result), _one(value), 0)


def _others(value: Term, product: Term, zeros: Term, their_sum: Term) -> Term:
    """Return the product of the other factors, from that of all those that are not zero.

    The sum of the zeros stands for the one among the others, and so has its derivative.
    """
    is_zero = value == 0
    zeros, their_sum = (
        where(is_zero, zeros - 1, zeros),
        where(is_zero, their_sum - value, their_sum),
    )
    rest = product / where(is_zero, 1, value)
    return where(zeros == 0, rest, where(zeros == 1, rest * their_sum, 0))


def _weighted(name: str, dtype: np.dtype, value: Term, grad: Term, *known: Term) -> Term:
    """Return the gradient of a body's value, from that of the result that a fold made of it."""
    if name == "prod":
        return times(grad, _CONJUGATE(_others(value, *known)))
    share = _share(name, value, known[0], dtype)
    return times(grad * (1 / known[1]) if known[1:] else grad, share)


@dataclass(frozen=True)
class Pullback(Stage):
    """Gives the gradients of some arguments. A complex one follows PyTorch's convention.

    For each of the `results` it takes its gradient, and then what the `fold` needs to know.
    """

    arity: int
    targets: tuple[int, ...]  # the arguments
    results: tuple[int, ...]
    fold: str = "sum"
    dtypes: tuple[np.dtype, ...] = ()  # of the fold's results

    def _grads(self, values: Callable[[], Scalars], added: Scalars) -> dict[int, Scalar]:
        size, found = len(added) // len(self.results), {}
        for k, j in enumerate(self.results):
            own = added[k * size : (k + 1) * size]
            if self.fold == "mean":
                grad, count = (term(x, np.result_type(own[0].dtype, np.float32)) for x in own)
                own = ((grad * (1 / count)).value,)
            elif self.fold != "sum":
                terms = [term(x, compute_dtype(self.dtypes[k])) for x in (values()[j], *own)]
                own = (_weighted(self.fold, self.dtypes[k], *terms).value,)
            found[j] = own[0]
        return found

    def __call__(self, body: Body, *args: Scalar) -> Scalars:
        own, added = args[: self.arity], args[self.arity :]
        if isinstance(body, Root) and body.function.gradient:
            given = body.gradient(own, self._grads(functools.cache(lambda: body(*own)), added))
            return tuple(_for(own[k], given[k]) for k in self.targets)
        level, seeded = duals.level_of(args) + 1, list(own)
        for k in self.targets:
            seeds = {2 * k: ONE}
            if own[k].dtype.kind == "c":
                seeds[2 * k + 1] = constant(1j, own[k].dtype)
            seeded[k] = Dual(level, own[k], seeds)
        ys = body(*seeded)
        grads = self._grads(lambda: duals.primal_of(ys, level), added)

        def along(direction: int, like: Scalar) -> Term:
            parts = []
            for j, grad in grads.items():
                if (tangent := duals.tangents_of(ys[j], level).get(direction)) is not None:
                    g = _CONJUGATE(term(grad, like.dtype))
                    part = g if tangent is ONE else times(g, term(tangent, like.dtype))
                    parts.append(apply(np.real, part))
            zero = Term(constant(0, np.finfo(like.dtype).dtype))
            return functools.reduce(operator.add, parts) if parts else zero

        def gradient(k: int) -> Scalar:
            real = along(2 * k, x := own[k])
            return (
                apply(complex, real, along(2 * k + 1, x)) if x.dtype.kind == "c" else real
            ).value

        return tuple(map(gradient, self.targets))


def _for(x: Scalar, grad: Scalar) -> Scalar:
    return constant(0, x.dtype) if grad is None else duals.as_dtype(grad, x.dtype)


@dataclass(frozen=True)
class Tally(Stage):
    """Gives what is to be summed beside some results of a fold, each of which it takes.

    That is a value's share, or for a product whether it is zero, and then itself if it is.
    """

    arity: int
    results: tuple[int, ...]
    fold: str
    dtypes: tuple[np.dtype, ...]

    @property
    def targets(self) -> tuple[int, ...]:
        each = 1 + (self.fold == "prod")
        return tuple(self.arity + k // each for k in range(each * len(self.results)))

    def __call__(self, body: Body, *args: Scalar) -> Scalars:
        ys, found = body(*args[: self.arity]), list[Term]()
        for j, result, dtype in zip(self.results, args[self.arity :], self.dtypes, strict=True):
            value, folded = (term(x, compute_dtype(dtype)) for x in (ys[j], result))
            if self.fold == "prod":
                found += where(value == 0, _one(value), 0), where(value == 0, value, 0)
            else:
                found.append(_share(self.fold, value, folded, dtype))
        return tuple(x.value for x in found)


@dataclass(frozen=True)
class Unrounded(Stage):
    """Gives the body's values. A fold of any stage's values does not round to a half type."""

    def __call__(self, body: Body, *args: Scalar) -> Scalars:
        return body(*args)


@dataclass(frozen=True)
class Nonzero(Stage):
    """Gives the body's values, with 1 in place of 0."""

    def __call__(self, body: Body, *args: Scalar) -> Scalars:
        return tuple(where(Term(y) == 0, 1, Term(y)).value for y in body(*args))
