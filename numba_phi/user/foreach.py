"""`ElementwiseKernel.foreach`: a call for each item of some lists, and all in one launch.

A `ListPlan` holds the items' launches for arrays of given layouts.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..backends.gpu.target import Gpu
from ..compiler.body.entry import Entry
from ..compiler.launch import scalar_type
from ..core import adapters
from ..core.adapters import HOST, Allocator, RedispatchAdapter, Spec, Watcher
from ..core.backend import using
from ..core.context import DeviceContext
from ..core.dispatch import Redispatch, hooks, is_compiling, is_dtensor
from ..core.dtypes import INT64
from ..core.tensor import Argument, Array, DenseTensor, Shape
from ..funcs.batching import MAX_LOOPS, Blank, Held, HoldingContext, JoinedLaunch
from ..funcs.mapping import map_elements
from ..ops import calls, plans
from ..ops.definition import Args, Result, as_list
from ..ops.execution import CallArray, check_out, name_of, target_of
from . import promotion
from .lists import FlatLists, Lists, Overlaps, flattened, places_in
from .signature import Arguments, Signature
from .version import launching

_RECENT = 4  # watchers, which are tried before the arrays are described one by one
_SAMPLED = 16  # one in so many of the calls that no watcher takes makes its own


class _Item(NamedTuple):
    held: Held | None  # unless it is empty
    entry: Entry
    results: Result
    checks: Sequence[Callable[[DeviceContext, Args], None]]


def _item(version: Any, signature: Signature, sizes: Shape, outs: int, *specs: Spec) -> _Item:
    """Plan one item's launch, with blanks for its addresses and its scalars."""
    op, known = f"{version.name}.foreach", [plans.array_of(version.name, spec) for spec in specs]
    inputs, target = known[: len(known) - outs], target_of(known[0].info)
    with using(target):
        results = version.op.infer_meta(op, [x.meta for x in inputs], signature, sizes, ())
    metas = as_list(results)
    if outs not in (0, len(metas)):
        raise ValueError(f"{op}: returns {len(metas)} values, but out has {outs}")
    tensors = [x.tensor(Blank("addresses", k)) for k, x in enumerate(known)]  # type: ignore[arg-type]
    for k, meta in enumerate(metas, len(inputs)):
        if outs:
            check_out(op, known[k], meta)
        else:
            blank: Any = Blank("addresses", k)
            tensors.append(
                DenseTensor(meta.shape, meta.dtype, meta.dense_strides(), blank, (0, meta.size))
            )
    stored, own = [x.dtype for x in metas], tensors[: len(inputs)]
    entry = version.entry(target, own, signature, stored)
    call = Arguments(
        own, signature, sizes, [Blank("scalars", k) for k in range(2 * len(signature.own))]
    )
    extras = [
        Argument(scalar_type(INT64, True), (Blank("scalars", k),)) for k in range(-entry.extras, 0)
    ]
    holder = HoldingContext(target, op=op)
    operands = [*version.operands(op, call), *extras]
    map_elements(holder, entry, operands, tensors[len(inputs) :], name=version.symbol)
    return _Item(holder.held, entry, results, version.checks(op, entry, call, stored))


class ListPlan:
    def __init__(self, version: Any, lists: Lists, flat: FlatLists, specs: Sequence[Spec]) -> None:
        self._op, self._version, outs = lists.op, version, len(lists.outs)
        known = [plans.array_of(lists.op, spec) for spec in specs]
        self._adapter, self._device = specs[0][0], known[0].info.device
        self._target, places = target_of(known[0].info), places_in(lists, flat)
        plan_item = functools.cache(functools.partial(_item, version))
        items, count = [], len(specs)
        for args, (arrays, _) in zip(lists.items(), places, strict=True):
            _, signature, sizes, _ = Arguments.of(lists.op, args)
            items.append(plan_item(signature, sizes, outs, *(specs[at] for at in arrays)))
        self._is_tuple, self._allocators = isinstance(items[0].results, tuple), list[Allocator]()
        for each, (arrays, _) in zip(items, places, strict=True) if not outs else ():
            for x in as_list(each.results):
                arrays.append(count + len(self._allocators))
                self._allocators.append(
                    self._adapter.allocator(self._device, x.shape, x.dense_strides(), x.dtype)
                )
        self._results = len(as_list(items[0].results))
        self._overlaps = outs and Overlaps(lists.op, known, [x for x, _ in places], outs)
        pairs = zip(items, places, strict=True)
        self._checks = list({(check, tuple(own)): 0 for x, (_, own) in pairs for check in x.checks})
        self._batches = self._batched(items, places)

    def _batched(
        self, items: Sequence[_Item], places: Sequence[Any]
    ) -> list[tuple[Entry, JoinedLaunch]]:
        """Share the items out among few launches. A body that may raise has one for each dtype."""
        keys = {id(x): x.held.launch.key() for x in items if x.held}
        groups: dict[object, dict[object, list[int]]] = {}
        for k, x in enumerate(items):
            if x.held:
                family = x.entry.summary.can_raise and x.entry.content_key
                groups.setdefault(family, {}).setdefault(keys[id(x)], []).append(k)
        batches = []
        for loops in (list(each.values()) for each in groups.values()):
            for start in range(0, len(loops), MAX_LOOPS):
                chosen = sorted(itertools.chain(*loops[start : start + MAX_LOOPS]))
                entry = items[chosen[0]].entry
                extras = range(-entry.extras, 0)
                own = [
                    {"addresses": places[k][0], "scalars": [*places[k][1], *extras]} for k in chosen
                ]
                launches = [held for k in chosen if (held := items[k].held)]
                batches.append((entry, JoinedLaunch(self._target, launches, own)))
        return batches

    def run(self, lists: Lists, flat: FlatLists, addresses: np.ndarray) -> Result:
        first, stream_of = flat.arrays[0], self._adapter.stream(self._device)
        if self._overlaps:
            self._overlaps.check(addresses)
        if not self._adapter.shares_streams and len(set(map(stream_of, flat.arrays))) > 1:
            return NotImplemented
        dev_ctx = DeviceContext(self._target, stream_of(first), self._op)
        for check, places in self._checks:
            check(dev_ctx, [flat.scalars[k] for k in places])
        outs = lists.outs
        if not outs:
            made, own = zip(*[allocate(first) for allocate in self._allocators], strict=True)
            outs = [list(made[k :: self._results]) for k in range(self._results)]
            addresses = np.append(addresses, own)
        with self._version.explaining():
            for entry, batch in self._batches:
                with launching(dev_ctx, entry) as extras:
                    batch.run(dev_ctx, addresses, flat.scalars + extras)
        for each in lists.outs:
            self._adapter.mark_written(*each)
        return tuple(outs) if self._is_tuple else outs[0]


class ListPlans:
    """The plans of one version of a kernel."""

    def __init__(self, version: Any) -> None:
        self._version, self._plans = version, dict[object, ListPlan]()
        self._recent: list[tuple[object, Watcher, ListPlan]] = []
        self._misses = itertools.count()

    def run(self, lists: Lists) -> Result:
        """Run the items in one launch, or return `NotImplemented` if their arrays forbid that."""
        if (flat := flattened(lists)) is None:
            return NotImplemented
        cls: type = type(flat.arrays[0])
        form = flat.form, promotion.default_of(promotion.library_of(cls))()
        for known, addresses_if_alike, plan in self._recent:
            if known == form and (addresses := addresses_if_alike(flat.arrays)):
                return plan.run(lists, flat, np.array(addresses, INT64))
        try:
            specs, found = calls.described(flat.arrays)
            key = flat.form, Arguments.of(lists.op, flat.arrays[:1]).signature, *specs
            if key not in self._plans and not _are_direct(lists.op, specs):
                return NotImplemented
        except Redispatch:
            return NotImplemented
        if (kept := self._plans.get(key)) is None:
            if len(self._plans) >= plans.MAX_PLANS:
                self._plans = {}
            kept = self._plans[key] = ListPlan(self._version, lists, flat, specs)
        if next(self._misses) % _SAMPLED == 0 and (watcher := adapters.watcher_of(flat.arrays)):
            self._recent = [(form, watcher, kept), *self._recent][:_RECENT]
        return kept.run(lists, flat, np.array(found, INT64))


def _are_direct(op: str, specs: Sequence[Spec]) -> bool:
    """Tell whether the arrays are of one library, and kernels can take them where they lie."""
    known = [plans.array_of(op, spec) for spec in set(specs)]
    if len({(x.adapter, x.info.device) for x in known}) > 1:
        return False
    is_remote = known[0].info.device == HOST and isinstance(target_of(known[0].info), Gpu)
    return not is_remote and all(x.is_addressable for x in known)


def _device_of(op: str, x: Array) -> str | None:
    """Name the device of an array that a kernel could read now."""
    if isinstance(adapters.find(x), RedispatchAdapter):
        return None
    try:
        return name_of(adapters.inspect(op, adapters.values_of(op, x))[1].device)
    except (Redispatch, TypeError):  # which the item's own call sees to
        return None


def _is_tracked(arrays: Sequence[Array]) -> bool:
    try:
        return any(spec[0].is_tracking for spec in calls.described(arrays)[0])
    except Redispatch:  # which the item's own call sees to
        return False


def _check_before_the_first(kernel: Any, lists: Lists, items: Sequence[Args]) -> None:
    """Refuse now what an item's own call would, and what only all the items together show."""
    op, known, addresses, places, devices = lists.op, list[CallArray](), list[int](), [], set()
    for k, args in enumerate(items):
        arrays, *rest = call = Arguments.of(op, args)
        outs, start = [each[k] for each in lists.outs], len(known)
        own = [call.arrays[at] for at in call.signature.places.values()]
        if not outs:  # so the arrays may be tracers, or lazy
            devices |= {_device_of(op, x) for x in own if adapters.shape_of(x)} - {None}
            continue
        if _is_tracked(own + outs):
            raise TypeError(
                f"{op}: a tensor of item {k} requires grad, and its gradient would be lost with "
                "out=: pass x.detach() or call under torch.no_grad()"
            )
        for x in own + outs:
            adapter, info, address = adapters.inspect(op, adapters.values_of(op, x))
            known.append(CallArray.of(adapter, info))
            addresses.append(address)
            devices |= {name_of(info.device)} if info.shape else set()
        places.append(range(start, len(known)))
        metas = [adapters.meta_of(op, x) for x in arrays]
        results = as_list(kernel._present().op.infer_meta(op, metas, *rest))
        for out, meta in zip(known[-len(outs) :], results, strict=False):
            check_out(op, out, meta)
    if len(devices) > 1:
        raise ValueError(
            f"{op}: the arrays must be on one device, got {' and '.join(sorted(map(str, devices)))}"
        )
    if lists.outs:
        Overlaps(op, known, places, len(lists.outs)).check(np.array(addresses, INT64))


def foreach(kernel: Any, args: Args, out: Any) -> Result:
    lists = Lists.of(f"{kernel._name}.foreach", args, out)
    if not lists.length:
        return [] if out is None else out
    if not is_compiling():
        result = kernel._present().lists.run(lists)
        if result is not NotImplemented:
            return result
    items, is_traced = lists.items(), is_compiling()
    if not is_traced:
        if any(is_dtensor(x) for each in (*items, *lists.outs) for x in each):
            return hooks.interop("torch.torch_dtensor").foreach(kernel, lists)
        try:
            _check_before_the_first(kernel, lists, items)
        except Redispatch:  # as under `torch.vmap`, whose tensors have no memory to compare
            is_traced = True
    outs = [tuple([each[k] for each in lists.outs]) or None for k in range(lists.length)]
    if is_traced and lists.outs:
        results = hooks.torch_ops().items_with_outs(lists.op, kernel, items, outs)
    else:
        results = [kernel(*args, out=own) for args, own in zip(items, outs, strict=True)]
    return tuple(map(list, zip(*results, strict=True))) if type(results[0]) is tuple else results
