"""Indices as linear forms of a loop's own, through which views cost nothing."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from ...core.symbols import maximum, minimum
from ...core.tensor import Shape, contiguous_strides
from ..graph import is_one, name_of


class Form(NamedTuple):
    """`offset + sum(value * factor)`. A term's value is that of a loop's axis, or of a `Taken`."""

    offset: int = 0
    terms: Mapping[Hashable, int] = {}

    def name(self) -> Hashable:
        return name_of(self.offset), frozenset((key, name_of(x)) for key, x in self.terms.items())

    @property
    def is_taken(self) -> bool:
        return any(isinstance(key, Taken) for key in self.terms)


class Taken(NamedTuple):
    """An index that a step of the formula computes."""

    step: int


class Split(Exception):
    """Asks for a loop's axis to be made two, of which the inner one has the given length."""


class NotLinear(Exception):
    """The indices would need a division."""


def combined(forms: Sequence[Form], factors: Sequence[int], offset: int = 0) -> Form:
    terms: dict[Hashable, Any] = {}
    for form, factor in zip(forms, factors, strict=True):
        if type(factor) is not int or factor:
            offset = offset + form.offset * factor
            terms.update({key: terms.get(key, 0) + x * factor for key, x in form.terms.items()})
    return Form(offset, terms)


def reach(form: Form, lengths: Mapping[Any, int]) -> tuple[int, int]:
    """Return the lowest and the highest value of a form with no `Taken`."""
    moves = [x * (lengths[key] - 1) for key, x in form.terms.items()]
    return form.offset + sum(minimum(x, 0) for x in moves), form.offset + sum(
        maximum(x, 0) for x in moves
    )


def _divided(form: Form, by: int, lengths: Mapping[Any, int]) -> tuple[Form, Form]:
    """Return the quotient and the remainder."""
    whole = {key: 1 if x == by else x // by for key, x in form.terms.items() if x % by == 0}
    rest = {key: x for key, x in form.terms.items() if key not in whole}
    if any(isinstance(key, Taken) for key in rest):
        raise NotLinear
    low, high = reach(remainder := Form(form.offset and form.offset % by, rest), lengths)
    if low >= 0 and high < by:
        return Form(form.offset and form.offset // by, whole), remainder
    for key, step in ((key, abs(x)) for key, x in rest.items()):
        if by % step == 0 and lengths[key] > by // step and lengths[key] % (by // step) == 0:
            raise Split(key, by // step)
    raise NotLinear


def unraveled(form: Form, shape: Shape, lengths: Mapping[Any, int]) -> list[Form]:
    """Return the coordinates of a row-major index."""
    found, moving = [Form()] * len(shape), [k for k, n in enumerate(shape) if not is_one(n)]
    for k in reversed(moving[1:]):
        form, found[k] = _divided(form, shape[k], lengths)
    for k in moving[:1]:
        found[k] = form
    return found


def reshaped(
    forms: Sequence[Form], shape: Shape, to: Shape, lengths: Mapping[Any, int]
) -> list[Form]:
    """Return the coordinates in another shape. Each group of axes of equal size goes by itself."""
    found, start, first = list[Form](), 0, 0
    while first < len(to):
        end, last = start, first + 1
        while (size := math.prod(shape[start:end])) != (wanted := math.prod(to[first:last])):
            end, last = (end + 1, last) if size < wanted else (end, last + 1)
        flat = combined(forms[start:end], contiguous_strides(shape[start:end]))
        found += unraveled(flat, to[first:last], lengths)
        start, first = end, last
    return found
