"""The stages that turn a user's body into the bodies of its gradients.

Each is a rule (see `compiler.rules.scalars`) on numbers that may be duals, so a gradient has a
gradient too. A stage's own arguments follow the `arity` arguments of the body that it wraps.
"""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..compiler.body.composed import Root, Stage
from ..compiler.rules import duals
from ..compiler.rules.chain_rule import Summand, apply, term, times
from ..compiler.rules.derivatives import exp, is_same, where
from ..compiler.rules.scalars import Scalar, Scalars, constant, require
from ..core.dtypes import compute_dtype
from ..funcs.fold.monoids import exponent_of
from .seeding import SeedWeight, gradients

Body = Callable[..., Scalars]
_CONJUGATE = functools.partial(apply, np.conjugate)


def _one(x: Summand) -> Summand:
    return Summand(constant(1, x.value.dtype))


def _rounded(x: Summand, dtype: np.dtype) -> Summand:
    """Return a value as a result of this dtype holds it."""
    return term(apply(dtype.type, x).value, x.value.dtype)


def _share(name: str, value: Summand, result: Summand, dtype: np.dtype) -> Summand:
    """Return a value's part in a maximum, a minimum or a logsumexp, before it is normalised."""
    if name != "logsumexp":
        return where(is_same(_rounded(value, dtype), result), _one(value), 0)
    return where(value == -math.inf, 0, exp(where(value == math.inf, 0, value - result)))


def _scaled(x: Summand, exponent: Summand) -> Summand:
    if not x.is_complex:
        return apply(np.ldexp, x, exponent)
    return apply(complex, *(_scaled(apply(part, x), exponent) for part in (np.real, np.imag)))


def _split(x: Summand) -> tuple[Summand, Summand]:
    """Return a number near 1, and the exponent of the power of two that scales it to `x`."""
    exponent = Summand(exponent_of(duals.without_duals(x.value)))
    return _scaled(x, -exponent), exponent


def _order(x: Scalar) -> int:
    """Return how many derivatives a number carries, one within another."""
    return 1 + _order(x.primal) if duals.level_of(x) else 0


def _of_zeros(value: Summand) -> list[Summand]:
    """Return a value's part in the zeros' count, in their sum, and in that of their squares."""
    zero = where(value == 0, value, 0)
    return [where(value == 0, _one(value), 0), zero, zero * zero]


def _others(value: Summand, product: Summand, exponent: Summand, *tallies: Summand) -> Summand:
    """Return the product of the other factors, from that of all those that are not zero.

    The sums give the product of one or two zeros among the others, with its derivatives.
    """
    count, total, squares = map(operator.sub, tallies, _of_zeros(value))
    if (order := _order(total.value)) > 2:
        message = f"prod has no derivative of order {order + 1} where three values are zero"
        zeros = apply(np.real, count)
        require(((zeros < 3) | (zeros > order)).value, ValueError, message)
    zeros = where(count == 1, total, where(count == 2, (total * total - squares) * 0.5, 0))
    (whole, more), (own, less) = _split(product), _split(where(value == 0, 1, value))
    rest = where(count == 0, whole / own, times(whole / own, zeros))
    return _scaled(rest, exponent.given + more - less)


def _weighted(
    name: str, dtype: np.dtype, value: Summand, grad: Summand, *known: Summand
) -> Summand:
    """Return the gradient of a body's value, from that of the result that a fold made of it."""
    if name == "prod":
        return times(grad, _CONJUGATE(_others(value, *known)))
    if name == "scaled prod":
        return times(grad, _CONJUGATE(known[0] / value))
    share = _share(name, value, known[0], dtype)
    return times(grad * (1 / where(known[1] == 0, 1, known[1])) if known[1:] else grad, share)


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

    def _weights(self, values: Callable[[], Scalars], added: Scalars) -> dict[int, SeedWeight]:
        size, found = len(added) // len(self.results), {}
        for k, j in enumerate(self.results):
            own = added[k * size : (k + 1) * size]
            grad = own[0]
            if self.fold == "mean":
                whole, count = (term(x, np.result_type(grad.dtype, np.float32)) for x in own)
                grad = (whole * (1 / count)).value
            elif self.fold != "sum":
                terms = [term(x, compute_dtype(self.dtypes[k])) for x in (values()[j], *own)]
                grad = _weighted(self.fold, self.dtypes[k], *terms).value
            found[j] = SeedWeight(grad, own[0] if self.fold == "logsumexp" else grad)
        return found

    def __call__(self, body: Body, *args: Scalar) -> Scalars:
        own, added = args[: self.arity], args[self.arity :]
        if isinstance(body, Root) and body.function.gradient:
            weights = self._weights(functools.cache(lambda: body(*own)), added)
            given = body.gradient(own, {j: each.grad for j, each in weights.items()})
            return tuple(_for(own[k], given[k]) for k in self.targets)
        level = duals.level_of(args) + 1
        return gradients(
            body, own, self.targets, level, lambda ys: self._weights(lambda: ys, added)
        )


def _for(x: Scalar, grad: Scalar) -> Scalar:
    return constant(0, x.dtype) if grad is None else duals.as_dtype(grad, x.dtype)


@dataclass(frozen=True)
class Tally(Stage):
    """Gives what is to be summed beside some results of a fold, each of which it takes.

    That is a value's share, or for a product its three parts in the sums over the zeros.
    """

    arity: int
    results: tuple[int, ...]
    fold: str
    dtypes: tuple[np.dtype, ...]

    @property
    def targets(self) -> tuple[int, ...]:
        each = 3 if self.fold == "prod" else 1
        return tuple(self.arity + k // each for k in range(each * len(self.results)))

    def __call__(self, body: Body, *args: Scalar) -> Scalars:
        ys, found = body(*args[: self.arity]), list[Summand]()
        for j, result, dtype in zip(self.results, args[self.arity :], self.dtypes, strict=True):
            value, folded = (term(x, compute_dtype(dtype)) for x in (ys[j], result))
            if self.fold == "prod":
                found += _of_zeros(value)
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
    """Gives the body's values, with 1 in place of 0. Their product keeps its exponent apart."""

    def __call__(self, body: Body, *args: Scalar) -> Scalars:
        return tuple(where(Summand(y) == 0, 1, Summand(y)).value for y in body(*args))
