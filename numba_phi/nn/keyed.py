"""`Keyed`: a matrix with a row for every key, which is what a table's gradient is."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..core.dtypes import FLOAT32
from ..interop.torch.torch_private import outermost_node
from ..sparse.box.optimizers import EMBED_W
from ..sparse.box.table import SparseTable
from ..sparse.keys.lanes import padded
from . import tensor_bags
from .memory import context_for, plain
from .shards import Route, Sharded
from .tensor_bags import Merged, TensorBags, TensorKeys

T = TypeVar("T")
# Terms wait to be merged until they outgrow this, and four times the first. So accumulation takes
# linear time. A term counts for at least a thousandth of it.
_WAITING_BYTES = 64 << 20


def width_of(table: Any) -> int:
    """Return the numbers in a row that have a gradient."""
    return table.size - EMBED_W if isinstance(table, SparseTable) else table._dim


def merge_on_owners(table: Any, bags: TensorBags, grad: Tensor, divisor: float) -> Merged:
    """Merge a gradient by key. The ranks of a sharded table add up theirs, each over a divisor."""
    ctx = context_for(table._target)
    merged = tensor_bags.merge(ctx, bags, plain(grad, ctx.device, torch.float32))
    if not isinstance(table, Sharded):
        return merged
    route, counted = Route(table, ctx, merged.keys, 0), merged.counted(width_of(table))
    counted[:, :-1] /= divisor
    keys = route.keys_to_owners(bags.features > 1)
    return tensor_bags.merge_counted(ctx, [keys], [route.to_owners(counted)])


def original(call: T, ids: Tensor) -> T:
    """Return a call, or else the one that it repeats.

    A reentrant checkpoint makes its calls anew in each backward pass, and their ids count once.
    It also makes any checkpoints inside it anew, so the outermost one remembers them all.
    """
    node, task = outermost_node()
    if node is None:
        return call
    made = node.metadata.setdefault(__name__, [])
    if made and made[0][0] != task:
        _, first, known = made.pop(0)
        call = first if type(first) is type(call) and torch.equal(known, ids) else call
    made.append((task, call, ids))
    return call


@dataclasses.dataclass(eq=False)
class LayerCall:
    """What a `SparseEmbedding` was given."""

    ids: Tensor
    counts: Tensor  # a show and a click for each id
    samples: int
    batch: object  # which is equal for calls that were given the same clicks, unchanged
    clicks: object  # kept so that no others come to be in their place
    check: Callable[[], None]  # which waits for the device to have looked at the counts
    is_counted: bool = False  # by an earlier step


class Pull(NamedTuple):
    """What one backward pass brought for a `LayerCall`."""

    call: LayerCall
    task: int  # which names the backward pass
    rows: Tensor | None  # the counts and the gradient of each id, until that is in the terms
    weighed_by: tuple[int, ...] = ()  # from then on, the samples that each rank had at that time


class Keyed(NamedTuple):
    """The sum of some terms and pulls. None of its tensors is ever written to."""

    table: Any
    terms: tuple[Merged, ...] = ()  # of the keys that this rank owns
    pulls: tuple[Pull, ...] = ()
    rest: Tensor | None = None  # the row of all other keys, unless that is float32 zeros
    unscaled_by: Tensor | None = None  # what a `GradScaler` has multiplied it by
    waiting_bytes: int = 0
    look_ups: frozenset[object] = frozenset()  # whose ids the terms' counts include

    def plus(self, other: "Keyed") -> "Keyed":
        """Add a gradient to this one. Neither may have a `rest`."""
        if not self.look_ups.isdisjoint(other.look_ups):
            return self.merged().map(torch.add, other.merged())
        added = sum(max(x.values.nbytes, _WAITING_BYTES >> 10) for x in other.terms)
        terms, waiting = self.terms + other.terms, self.waiting_bytes + added
        if waiting > _WAITING_BYTES and waiting > 4 * terms[0].values.nbytes:
            terms, waiting = (self._sum_of(terms),), 0
        pulls, look_ups = self.pulls + other.pulls, self.look_ups | other.look_ups
        return Keyed(self.table, terms, pulls, waiting_bytes=waiting, look_ups=look_ups)

    def _sum_of(self, terms: Sequence[Merged]) -> Merged:
        ctx, width = context_for(self.table._target), width_of(self.table)
        if not terms:
            return Merged(TensorKeys.with_room(ctx, 0), ctx.tensor((0, padded(width)), FLOAT32))
        if len(terms) == 1:
            return terms[0]
        terms = [each.trimmed() for each in terms]
        keys, counted = [x.keys.keys for x in terms], [x.counted(width) for x in terms]
        return tensor_bags.merge_counted(ctx, keys, counted).trimmed()

    def merged(self) -> "Keyed":
        """Return the same as one term."""
        terms, pulls = self.terms, self.pulls
        if len(terms) == 1 and not (pulls or self.waiting_bytes):
            return self
        if raw := [each for each in pulls if each.rows is not None]:
            ids = torch.cat([x.call.ids for x in raw])
            grad = torch.cat([x.rows for x in raw])[:, EMBED_W:]
            samples = self.samples_of_ranks()
            divisor = sum(samples) / max(samples[self.table._rank], 1)
            bags = TensorBags(ids, len(ids), padding=0)
            terms += (merge_on_owners(self.table, bags, grad, divisor),)
            pulls = tuple(Pull(x.call, x.task, None, x.weighed_by or samples) for x in pulls)
        return self._replace(terms=(self._sum_of(terms),), pulls=pulls, waiting_bytes=0)

    def samples(self) -> int:
        """Count the samples of the pulls. A batch has its own clicks, and its own passes."""
        passes: dict[int, set[LayerCall]] = {}
        for call, task, _, _ in self.pulls:
            passes.setdefault(task, set()).add(call)
        sizes, seen = dict[object, int](), set[LayerCall]()
        for calls in passes.values():
            (batch, size), *others = {call.batch: call.samples for call in calls}.items()
            if others or (sizes.get(batch) and seen.isdisjoint(calls)):  # empty ones are all alike
                raise ValueError(
                    "SparseEmbedding: cannot tell which calls have the same samples. Give calls on "
                    "the same samples one clicks tensor and one backward pass. Give each other "
                    "batch a clicks tensor and a backward pass of its own"
                )
            sizes[batch] = size
            seen |= calls
        return sum(sizes.values())

    def samples_of_ranks(self) -> tuple[int, ...]:
        return tuple(self._of_each_rank(torch.tensor(self.samples(), device="cpu")).tolist())

    def _of_each_rank(self, number: Tensor) -> Tensor:
        if not isinstance(table := self.table, Sharded):
            return number[None]
        return table._exchange(number.expand(table._ranks), *[[1] * table._ranks] * 2)

    def to(self, device: torch.device) -> "Keyed":
        """Follow a table that has moved."""
        return self._replace(terms=tuple(each.to(device) for each in self.terms))

    # ---- Arithmetic, once it is `merged` ----

    def _rows(self) -> tuple[TensorKeys, Tensor, Tensor]:
        """Wait for the keys, and return them, their rows, and the row of all others."""
        (keys, values), width = self.terms[0].trimmed(), width_of(self.table)
        rest = values.new_zeros(1, width) if self.rest is None else self.rest.to(values.device)
        return keys, values[:, :width], rest

    def map(self, function: Callable[..., Tensor], *others: "Keyed") -> "Keyed":
        """Apply a pointwise function to copies of the rows, with the `rest` as the last row."""
        operands, look_ups = (self, *others), self.look_ups
        parts = [each._rows() for each in operands]
        keys, matrices = parts[0][0], [torch.cat(each[1:]) for each in parts]
        if others:
            bags = TensorBags.of_keys(torch.cat([each[0].keys for each in parts]))
            keys, numbers = tensor_bags.number_keys(context_for(self.table._target), bags)
            keys.counts.zero_()
            places = (numbers.long() - 1).split([len(each[1]) for each in parts])
            for k, ((own, values, rest), at) in enumerate(zip(parts, places, strict=True)):
                matrices[k] = rest.repeat(int(keys.total) + 1, 1).index_copy_(0, at, values)
                is_new = look_ups.isdisjoint(operands[k].look_ups)  # or else they count once
                keys.counts.scatter_reduce_(0, at, own.counts, "sum" if is_new else "amax")
                look_ups |= operands[k].look_ups
        values, rest = function(*matrices).split([len(matrices[0]) - 1, 1])
        rest = None if rest.dtype is torch.float32 and not rest.any() else rest
        pulls = tuple(dict.fromkeys(x for each in operands for x in each.pulls))
        # A gradient that has met a scaled one has to be unscaled again.
        marks = [x.unscaled_by for x, part in zip(operands, parts, strict=True) if len(part[1])]
        mark = marks[0] if marks and all(x is not None for x in marks) else None
        terms = (Merged(keys, values).trimmed(),)
        return Keyed(self.table, terms, pulls, rest, mark, look_ups=look_ups)

    def fold(self, function: Callable[..., Tensor]) -> Tensor:
        """Fold all values on all ranks, with a `function(x, dim)` that may be taken in stages.

        Sorting keeps the keys' order out of the bits.
        """
        rows = torch.cat([function(x, 1).double() for x in self._rows()[1:]])
        return function(self._of_each_rank(function(rows.sort().values, 0).double()), 0)
