"""The arguments of `foreach`. An *item* is one of the calls that its lists stand for."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..compiler.aliases import Number
from ..compiler.body.entry import Absent
from ..core import adapters, checks
from ..core.tensor import Array, Shape, contiguous_strides
from ..ops import plans
from ..ops.definition import Args
from ..ops.execution import CallArray, share_memory
from .lazy import Lazy, LazyType
from .signature import add_scalar, is_scalar


class Lists(NamedTuple):
    """The arguments of a call, each of which is a list or one for all items."""

    op: str
    args: Args
    outs: Sequence[Sequence[Array]]
    length: int

    @classmethod
    def of(cls, op: str, args: Args, out: Any) -> "Lists":
        made: dict[int, list[Any]] = {}  # an iterator may be given twice, and yields only once

        def as_list(x: Any) -> Any:
            if _is_list(x) or not adapters.is_collection(x):
                return x
            if id(x) not in made:
                made[id(x)] = list(x)
            return made[id(x)]

        args, outs = [as_list(x) for x in args], [] if out is None else [as_list(out)]
        if outs and _is_list(outs[0]) and outs[0] and adapters.is_collection(outs[0][0]):
            outs = [as_list(x) for x in outs[0]]
        if not all(map(_is_list, outs)):
            raise TypeError(
                f"{op}: out must be a list of arrays, or a tuple with one for each result"
            )
        lengths = [len(x) for x in (*args, *outs) if _is_list(x)]
        if not lengths:
            raise TypeError(f"{op}: needs a list among its arguments")
        if min(lengths) < max(lengths):
            raise ValueError(f"{op}: the lists must have one length, got {lengths}")
        if lengths[0] and any(type(x) is Lazy for x in args):  # one draw serves all items
            first = [x[0] if _is_list(x) else x for x in (*args, *outs)]
            args = [x.beside(*first) if type(x) is Lazy else x for x in args]
        return cls(op, args, outs, lengths[0])

    def items(self) -> list[Args]:
        """Return each item's arguments. Random numbers go on from one item to the next."""
        found: list[Args] = []
        done, shared = 0, [j for j, x in enumerate(self.args) if _is_shared_noise(x)]
        for k in range(self.length):
            own = [x[k] if _is_list(x) else x for x in self.args]
            own = [x.beside(*own) if type(x) is Lazy else x for x in own]
            if shared:
                shape = checks.broadcast(self.op, [_shape_of(x) for x in own])
                for j in shared:
                    own[j] = own[j].placed((*shape, *contiguous_strides(shape), done))
                done += math.prod(shape)
            found.append(own)
        return found


def _is_list(x: object) -> bool:
    return isinstance(x, list | tuple)


def _shape_of(x: Any) -> Shape:
    if type(x) is Lazy:
        return x.sizes[: x.type.rank or 0]
    return () if x is None or x is Absent.DEFAULT or is_scalar(x) else adapters.shape_of(x)


def _is_shared_noise(x: object) -> bool:
    return type(x) is Lazy and x.type.kind != "index" and x.type.rank is None


class FlatLists(NamedTuple):
    """A call's values, in which a list that is given twice comes once."""

    form: tuple[Any, ...]  # for each argument and out: where its values begin, and what they are
    arrays: list[Array]
    scalars: list[Number]


def flattened(lists: Lists) -> FlatLists | None:
    """Return None if the items have to be called one by one."""
    form, arrays, scalars, starts = list[Any](), list[Array](), list[Number](), dict[int, int]()
    for x in (*lists.args, *lists.outs):
        first, start = x[0] if _is_list(x) else x, len(scalars)
        if x is None or x is Absent.DEFAULT:
            form.append((0, x))
        elif type(x) is Lazy:
            if x.key or not all(type(word) is int for word in x.state):
                return None
            form.append((start, (x.type, x.sizes)))
            scalars += x.state
        elif is_scalar(first):
            if not all(map(is_scalar, values := x if _is_list(x) else [x])):
                return None
            form.append((start, tuple([add_scalar(lists.op, each, scalars) for each in values])))
        else:
            if id(x) not in starts:
                starts[id(x)] = len(arrays)
                arrays += x if _is_list(x) else [x]
            form.append((starts[id(x)], "arrays"))
        form.append(_is_list(x))
    return FlatLists((lists.length, len(lists.outs), *form), arrays, scalars) if arrays else None


def places_in(lists: Lists, flat: FlatLists) -> list[tuple[list[int], list[int]]]:
    """Return for each item the places of its arrays, outs included, and of its scalars."""
    found = [(list[int](), list[int]()) for _ in range(lists.length)]
    for (start, what), is_list in zip(flat.form[2::2], flat.form[3::2], strict=True):
        for k, (arrays, scalars) in enumerate(found):
            if what == "arrays":
                arrays.append(start + k * is_list)
            elif isinstance(what, tuple):
                kind = what[k * is_list]
                is_pair = isinstance(kind, LazyType) or issubclass(
                    kind, complex | np.complexfloating
                )
                count = 1 + is_pair
                scalars += range(start, start + count)
                start += count * is_list
    return found


class Overlaps:
    """Refuses an out that shares memory with any array but an input of its own, as it lies."""

    def __init__(
        self, op: str, known: Sequence[CallArray], items: Sequence[Sequence[int]], outs: int
    ) -> None:
        self._op, self._known, self._items, self._outs = op, known, items, outs
        self._low, self._high = np.transpose([x.span for x in known])
        self._passed = b""
        self._check_each_use(np.cumsum(self._high - self._low + 1) - self._high)  # as if apart

    def check(self, addresses: np.ndarray) -> None:
        if self._passed != (content := addresses.tobytes()):
            order = np.argsort(starts := addresses + self._low)
            if (
                np.maximum.accumulate((addresses + self._high)[order])[:-1] > starts[order][1:]
            ).any():
                self._check_each_use(addresses)
            self._passed = content

    def _check_each_use(self, addresses: np.ndarray) -> None:
        inputs = [(k, at) for k, own in enumerate(self._items) for at in own[: -self._outs]]
        uses = inputs + [(k, at) for k, own in enumerate(self._items) for at in own[-self._outs :]]
        known, where = [self._known[at] for _, at in uses], [int(addresses[at]) for _, at in uses]
        for j, k in plans.meeting([x.span for x in known], where, len(inputs)):
            one, other, distance = known[j].info[:3], known[k].info[:3], where[k] - where[j]
            is_in_place = j < len(inputs) and uses[j][0] == uses[k][0] and not distance
            if not (is_in_place and one == other) and share_memory(one, other, distance):
                what = "an input" if j < len(inputs) else "an out"
                raise ValueError(
                    f"{self._op}: an out of item {uses[k][0]} overlaps {what} of item {uses[j][0]}"
                )
