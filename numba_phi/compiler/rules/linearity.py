"""Prove that a `grad=` is linear in `out_grad`, by calling it on probes.

A probe is a dual of a level of its own, which stands for `offset + (a linear function of out_grad)`
and holds only the offset. Its directions are the results whose gradients it depends on, and one of
them is `ONE` if the offset is 0 on every path. Any rule that would not give such a number refuses.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from . import arithmetic
from .duals import ONE, Dual, level_of, numbers_in, primal_of, tangents_of
from .scalars import Scalar, Scalars, constant, require, select

LEVEL = 99
_NEEDED = "forward mode and a calling body need a grad= that is linear in out_grad"


class NoDerivative(TypeError):
    pass


_SUMS = {
    operator.add,
    operator.iadd,
    operator.sub,
    operator.isub,
    np.add,
    np.subtract,
    sum,
    complex,
}
_PRODUCTS = {operator.mul, operator.imul, np.multiply}
SCALINGS: set[object] = set()  # the functions that are linear in their first argument


def probe(result: int, dtype: np.dtype) -> Dual:
    """Return what stands for the gradient of one result."""
    return Dual(LEVEL, constant(0, dtype), {result: ONE})


def is_pure(x: Scalar) -> bool:
    return any(t is ONE for t in tangents_of(x, LEVEL).values())


def probed(function: object, plain: Callable[..., Any], args: Scalars) -> Dual:
    """Apply the rule of a function to arguments with probes among them."""
    numbers = numbers_in(args)
    places = [k for k, x in enumerate(numbers) if level_of(x)]
    is_sum = function in _SUMS or (function is np.where and 0 not in places)
    is_scaling = (len(places) == 1 and function in _PRODUCTS) or (
        places == [0] and function in SCALINGS
    )
    y = plain(*primal_of(args, LEVEL)) if is_sum or is_scaling else None
    if y is None or y.dtype.kind not in "fc":
        name = getattr(function, "__name__", function)
        raise NoDerivative(f"{_NEEDED}, and this one gives out_grad to {name}")
    terms = numbers[function is np.where :] if is_sum else [numbers[places[0]]]
    directions, zero = [k for x in terms for k in tangents_of(x, LEVEL)], constant(0, y.dtype)
    if all(map(is_pure, terms)):
        return Dual(LEVEL, zero, dict.fromkeys(directions, ONE))
    if is_scaling:  # so that the compiler sees an offset of 0 stay 0
        offset = terms[0].primal
        y = select(arithmetic.equal(offset, constant(0, offset.dtype)), zero, y)
    return Dual(LEVEL, y, dict.fromkeys(directions, zero))


def check(grads: Scalars) -> set[int]:
    """Take what a `grad=` made of probes, and return the results whose gradients it reads."""
    for x in grads:
        if x is not None and not is_pure(x):
            size = arithmetic.absolute(primal_of(x, LEVEL))
            is_offset = arithmetic.greater(size, constant(0, size.dtype))
            require(~is_offset, TypeError, f"{_NEEDED}, and this one is not 0 where that is 0")
    return {k for x in grads for k in tangents_of(x, LEVEL)}
