"""How the shows and clicks that `cvm` and `fused_seqpool_cvm` are given reach a pull's push.

They travel in the first two columns of the gradient, where autograd adds the derivatives of any
other use of the rows. So where one of the two operators takes the rows of a pull as they are, its
backward pass hands the counts to that `Pull` itself.
"""

import warnings
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..funcs.op import Args, Op, Result
from ..kernels import fused_seqpool_cvm as seqpool
from ..kernels._offsets import CountsPassedBack
from ..kernels.cvm import CVM
from ..sparse.optimizers import EMBED_W
from ..sparse.table import SparseTable
from .torch_autograd import Context, as_tensor
from .torch_pooling import Pooling, pool_slots, stacked_offsets

_FUSED, _CPU = seqpool.FUSED_SEQPOOL_CVM, torch.device("cpu")


def _are_only_counts(counts: Tensor, given: Tensor) -> Tensor:
    """Tell whether some shows and clicks are whole, with no more shows in all than were given."""
    shows, clicks = counts.unbind(1)
    are_whole = (counts == counts.round()).all() & ((clicks >= 0) & (clicks <= shows)).all()
    return are_whole & (shows.sum(dtype=torch.float64) <= given.to(counts.device))


class Detour:
    """What is known of the counts that reach one table only through its rows' gradient."""

    # `CountsPassedBack.calls` after the last call on rows of no known pull, and the shows it gave.
    last_call: ClassVar[tuple[int, Tensor] | None] = None

    def __init__(self) -> None:
        # The least show given so far, negated, and the greatest, on each device that gives them.
        self._bounds: dict[torch.device, Tensor] = {}
        self._has_warned = False

    @torch.inference_mode(False)
    def add_device(self, device: torch.device) -> None:
        for place in {device, _CPU} - self._bounds.keys():
            self._bounds[place] = torch.tensor([-1, 1], dtype=torch.float32, device=place)
        self._alarm = torch.zeros((), dtype=torch.bool, device=_CPU, pin_memory=device != _CPU)

    def counts_in(self, grad: Tensor, calls: int) -> Tensor:
        """Read the counts from a gradient, after so many backward calls of the two operators.

        Shows are kept within those that were given, and the clicks in proportion to them. But a row
        that was repeated for one call, as by `rows[inverse]`, has the counts of all its samples.
        """
        if calls <= 0 and not CountsPassedBack.may_be_replayed:
            return torch.eye(1, 2, dtype=grad.dtype, device=grad.device).expand(len(grad), 2)
        bounds = [each.to(grad.device, non_blocking=grad.is_cuda) for each in self._bounds.values()]
        (shows, clicks), (negated, most) = grad[:, :2].unbind(1), bounds[0].maximum(bounds[-1])
        if calls == 1 and (last := self.last_call) and last[0] == CountsPassedBack.calls:
            most = most.where(~_are_only_counts(grad[:, :2], last[1]), torch.inf)
        is_kept = (shows >= -negated) & (shows <= most) & (clicks >= 0) & (clicks <= most)
        kept = shows.nan_to_num().clamp(-negated, most)
        rates = torch.where(shows > 0, clicks / shows, 0).nan_to_num().clamp(0, 1)
        # Several calls, or none, leave whole shows, of which all or none are clicks.
        is_repeat = (shows == shows.round()) & (shows >= 0) & ((clicks == 0) | (clicks == shows))
        self._warn_if((~is_kept & ~is_repeat).any() & grad.isfinite().all())
        return torch.stack([kept, torch.where(is_kept, clicks, rates * kept)], 1)

    def _warn_if(self, is_mixed: Tensor) -> None:
        """Warn once, perhaps in a later call, since this does not wait for the device."""
        if not self._has_warned and (self._alarm or self._alarm.copy_(is_mixed, True)):
            self._has_warned = True
            warnings.warn(
                "SparseEmbedding: other gradients were added to the counts that cvm passed back, "
                "so the clicks are an estimate. For exact clicks, give cvm the layer's rows or "
                "views of them, outside torch.compile",
                RuntimeWarning,
                stacklevel=2,
            )


_detours: weakref.WeakKeyDictionary[SparseTable, Detour] = weakref.WeakKeyDictionary()


def detour_to(table: SparseTable, device: torch.device) -> Detour:
    """Return a table's `Detour`, ready for rows on a device."""
    detour = _detours.get(table) or _detours.setdefault(table, Detour())
    if device not in detour._bounds:
        detour.add_device(device)
    return detour


def note_shows(op: Op, args: Args) -> None:
    """Note the shows that an operator is given for rows whose pull is unknown."""
    if _detours and (op is CVM or op is _FUSED) and (cvm := args[len(op.arrays) - 1]) is not None:
        cvm = as_tensor(cvm).detach()
        if cvm.ndim == 2 and cvm.numel():
            least, most = cvm[:, 0].float().nan_to_num(1, 1, 1).aminmax()
            given = torch.stack([-least, most])
            for detour in list(_detours.values()):
                if (bounds := detour._bounds.get(cvm.device)) is not None:
                    torch.maximum(bounds, given, out=bounds)


class Pull:
    """One forward call of a `SparseEmbedding` that autograd has recorded."""

    def __init__(self, table: SparseTable, ids: Tensor, lengths: list[int], samples: int) -> None:
        self.table, self.ids, self.lengths, self.samples = table, ids, lengths, samples
        self.guessed_samples = False  # from slots that may be ragged, so pooling knows better
        # A reentrant checkpoint pulls inside a backward pass, and starts another for its part.
        self.outer_task = torch._C._current_graph_task_id()  # or -1
        self.counts: Tensor | None = None  # the most that any backward pass has brought
        self.pushed: Tensor | None = None  # the counts that the table has taken
        self._notes: list[tuple[slice, Tensor]] = []
        self._calls, self._detour = CountsPassedBack.calls, detour_to(table, ids.device)

    def note(self, positions: slice, grad: Tensor) -> None:
        self._notes.append((positions, grad.detach()[:, :2]))

    def note_samples(self, samples: int) -> None:
        if self.guessed_samples and samples:
            self.samples, self.guessed_samples = samples, False

    def count(self, grad: Tensor) -> None:
        """Update `counts` at the end of a backward pass."""
        notes, self._notes = self._notes, []
        calls, self._calls = CountsPassedBack.calls - self._calls, CountsPassedBack.calls
        if len(notes) == 1 and notes[0][0] == slice(0, len(grad), 1):
            counts = notes[0][1]
        elif notes:
            counts = grad.new_full((len(grad), 2), -torch.inf)
            for positions, some in notes:
                counts[positions] = counts[positions].maximum(some)
            is_left = counts.isneginf()
            counts = counts.where(~is_left, self._detour.counts_in(grad * is_left[:, :1], calls))
        else:
            counts = self._detour.counts_in(grad, calls)
        self.counts = counts if self.counts is None else counts.maximum(self.counts)

    def for_push(self, grad: Tensor) -> Tensor:
        """Put the counts in a gradient. Its clicks are those that the table has yet to take."""
        counts, pushed = self.counts, self.pushed
        assert counts is not None
        if pushed is not None:
            counts = torch.stack([counts[:, 0], counts[:, 1] - pushed[:, 1]], 1)
        return torch.cat([counts, grad[:, EMBED_W:]], 1).contiguous()


def _pull_of(x: object) -> Pull | None:
    base = getattr(x, "_base", None)
    return None if base is None else getattr(base.grad_fn, "pull", None)


def _place_of(x: Tensor) -> tuple[Pull, slice] | None:
    """Return the pull and its positions, if a tensor is a view of whole rows of one."""
    if (pull := _pull_of(x)) and x.requires_grad and x.ndim == 2 and len(x):
        size, (step, inner) = pull.table.size, x.stride()
        start, step = x.storage_offset(), step if len(x) > 1 else size
        if (x.shape[1], inner, start % size, step % size) == (size, 1, 0, 0) and step:
            return pull, slice(
                start // size, (start + (len(x) - 1) * step) // size + 1, step // size
            )
    return None


class _Watch(torch.autograd.Function):
    """Passes rows on to one operator, and notes the counts that come back from it."""

    @staticmethod
    def forward(ctx: Context, places: list[Any], *rows: Tensor) -> tuple[Tensor, ...]:
        ctx.places = places
        ctx.mark_non_differentiable(*(x for x in rows if not x.requires_grad))
        return rows

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Context, *grads: Tensor) -> tuple[Tensor | None, ...]:
        pairs = list(zip(ctx.places, grads, strict=True))
        CountsPassedBack.calls -= all(place or not len(grad) for place, grad in pairs)
        for place, grad in pairs:
            if place:
                place[0].note(place[1], grad)
        if others := [grad.detach()[:, 0] for place, grad in pairs if not place and len(grad)]:
            Detour.last_call = CountsPassedBack.calls, torch.cat(others).sum(dtype=torch.float64)
        return None, *grads


def on_pulled_rows(op: Op, args: Args, run: Callable[[Op, Args], Result]) -> Result:
    """Run a call of any operator under autograd, and see to its counts if it passes some back."""
    if op is not CVM and op is not _FUSED:
        return run(op, args)
    slots = args[0] if op is _FUSED else args[:1]
    if op is _FUSED and (pull := _pull_of(slots[0])) and args[-1] == 2:
        offsets = stacked_offsets(pull, slots, args[1])
        if offsets is not None:
            cvm = None if args[2] is None else as_tensor(args[2]).detach()
            pull.note_samples(offsets.shape[1] - 1)
            return pool_slots(Pooling(pull, offsets, cvm, *args[3:5]), *slots)
    places = list(map(_place_of, slots))
    if not all(places):
        note_shows(op, args)
    may_be_pulled = _detours and any(getattr(x, "grad_fn", None) for x in slots)
    if not may_be_pulled or (op is _FUSED and args[-1] < 2):
        return run(op, args)
    watched = _Watch.apply(places, *map(as_tensor, slots))
    result = run(op, (list(watched) if op is _FUSED else watched[0], *args[1:]))
    for place, x in zip(places, slots, strict=True):
        if op is _FUSED and place and len(x) in place[0].lengths:
            place[0].note_samples(len(result) // len(slots))
    return result
