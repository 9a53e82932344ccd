"""Plans: what an operator does for arrays of given layouts, as a function of their addresses.

A host function is recorded on symbolic sizes (see `core.symbols`). A new shape then gets its plan
from a recording whose guards it passes, and the host function does not run again.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from ..core import adapters
from ..core.adapters import Spec
from ..core.symbols import Symbol, Tape
from ..core.tensor import Array, Real, Shape, Size
from .definition import Attrs, Definition
from .execution import Aliasing, CallArray, Execution

Plan = Callable[[Sequence[Array], Sequence[int], Sequence[Any]], Any]  # arrays, addresses, scalars
MAX_PLANS = 256  # of one operator
MAX_RECORDINGS = 512  # of one host function
_SYMBOLIC = Size, Shape, Real
_PLAIN = {int, float}


class _Recording(NamedTuple):
    build: Callable[[Sequence[int]], Plan | int]
    others: dict[int, "_Recording"]  # for each guard, the recording to try when it fails


class Recordings:
    """The recordings of one host function: for each key, a tree that branches at their guards."""

    def __init__(self) -> None:
        self._roots, self._count = dict[Any, _Recording](), 0

    def plan(self, key: Hashable, sizes: Sequence[Any], record: Callable[[Tape], Any]) -> Any:
        """Build a plan from a recording, and have `record` make one if none fits."""
        recordings: dict[Any, _Recording] = self._roots
        while recording := recordings.get(key):
            plan = recording.build(sizes)
            if not isinstance(plan, int):
                return plan
            recordings, key = recording.others, plan
        build = record(Tape(sizes))
        recordings[key] = _Recording(build, {})
        self._count += 1
        if self._count > MAX_RECORDINGS:
            self._roots, self._count = {}, 0
        return build(sizes)


class Recorder:
    """Makes the plans of one operator, and keeps its recordings."""

    def __init__(self, op: Definition) -> None:
        self._op, self._recordings = op, Recordings()
        parameters = op.parameters[len(op.arrays) :] if op.is_flat else op.parameters
        self._symbolic = [k for k, each in enumerate(parameters) if each.annotation in _SYMBOLIC]

    def plan(self, attrs: Attrs, outs: int, *specs: Spec) -> Plan:
        """Return the plan for a call, the last `outs` of whose arrays are for its results."""
        op = self._op
        make = self.recorded if op.recorded else self._direct
        if outs or op.writes:
            arrays = [array_of(op.name, spec) for spec in specs]
            if outs or not all(x.is_addressable and type(x.info.device) is int for x in arrays):
                first = 0 if op.writes else len(specs) - outs
                return _by_overlap(functools.partial(make, attrs, specs), arrays, first, outs)
            return make(attrs, specs)
        for spec in specs:
            if spec[0].is_tracking:
                return spec[0].tracked(op, attrs, specs, functools.partial(make, attrs))
        own = op.planner and op.planner(attrs, specs, functools.partial(make, attrs, specs))
        return own or make(attrs, specs)

    def _direct(
        self, attrs: Attrs, specs: Sequence[Spec], aliasing: Aliasing | None = None
    ) -> Plan:
        """Return a plan that runs the host function itself, on plain numbers."""
        op, known = self._op, [array_of(self._op.name, spec) for spec in specs]

        def plan(arrays: Sequence[Array], addresses: Sequence[int], scalars: Sequence[Any]) -> Any:
            return Execution(op, known, aliasing, arrays, addresses, None).run(attrs, scalars)

        return plan

    def recorded(
        self, attrs: Attrs, specs: Sequence[Spec], aliasing: Aliasing | None = None
    ) -> Plan:
        """Return a plan that replays a recording of the host function."""
        key: list[Hashable] = list(attrs)  # all that is not a size
        sizes: list[int] = []
        for k in self._symbolic:
            own: Any = attrs[k] if isinstance(attrs[k], tuple) else (attrs[k],)
            key[k] = len(own)
            sizes += own
        for spec in specs:
            try:
                shape, strides, dtype, device, address_mod_16, *others = spec[0].info(spec)
            except TypeError:
                adapters.read_spec(self._op.name, spec)  # which names the operator
            key += spec[0], len(shape), dtype, device, *others
            sizes += *shape, *strides, address_mod_16
        if aliasing:
            key += aliasing.outs, aliasing.pairs
            sizes += aliasing.distances
        if not _PLAIN.issuperset(map(type, sizes)):  # NumPy's integers would overflow
            sizes = [n if type(n) in _PLAIN else int(n) for n in sizes]
        record = functools.partial(self._record, attrs, aliasing, specs)
        return self._recordings.plan(tuple(key), sizes, record)

    def _record(
        self, attrs: Attrs, aliasing: Aliasing | None, specs: Sequence[Spec], tape: Tape
    ) -> Callable[[Sequence[int]], Any]:
        """Put symbols in place of the sizes, in the order of `recorded`, and run the operator."""
        count = len(specs) - (aliasing.outs if aliasing else 0)
        for adapter in {spec[0] for spec in specs}:
            adapter.check_devices(specs[:count], specs[count:])
        op, sizes, symbolic = self._op, iter(tape.sizes), list(attrs)
        for k in self._symbolic:
            symbolic[k] = _like(attrs[k], sizes)
        operands = []
        for spec in specs:
            info = adapters.read_spec(op.name, spec)
            layout = {name: _like(getattr(info, name), sizes) for name in _SIZES}
            operands.append(CallArray.of(spec[0], info._replace(**layout)))
        if aliasing:
            aliasing = aliasing._replace(distances=_like(aliasing.distances, sizes))
        execution = Execution(op, operands, aliasing, tape.arrays, tape.addresses, tape)
        return tape.finish(op.name, execution.run(tuple(symbolic), tape.scalars))


_SIZES = "shape", "strides", "address_mod_16"


def _like(sizes: object, symbols: Iterator[Symbol]) -> Any:
    """Take a symbol for a size, or a tuple of them for a tuple."""
    if isinstance(sizes, tuple):
        return tuple(itertools.islice(symbols, len(sizes)))
    return next(symbols)


@functools.lru_cache(maxsize=4096)
def array_of(op: str, spec: Spec) -> CallArray:
    return CallArray.of(spec[0], adapters.read_spec(op, spec))


def _by_overlap(
    make: Callable[[Aliasing], Plan], known: Sequence[CallArray], first: int, outs: int
) -> Plan:
    """Return a plan that picks another by how the arrays overlap, from the `first` written on."""
    spans, plans = [x.span for x in known], functools.lru_cache(16)(make)

    @functools.lru_cache(maxsize=64)
    def plan_at(*addresses: int) -> Plan:
        pairs = meeting(spans, addresses, first)
        return plans(Aliasing(outs, pairs, tuple([addresses[k] - addresses[j] for j, k in pairs])))

    return lambda arrays, addresses, scalars: plan_at(*addresses)(arrays, addresses, scalars)


def meeting(
    spans: Sequence[tuple[int, int]], addresses: Sequence[int], first: int
) -> tuple[tuple[int, int], ...]:
    """Find the pairs j < k of arrays whose spans of bytes meet, where k is at least `first`."""
    placed = enumerate(zip(spans, addresses, strict=True))
    pairs, written, others, reach = list[tuple[int, int]](), list[Any](), list[Any](), 0
    for start, end, k in sorted([(at + a, at + b, k) for k, ((a, b), at) in placed if a < b]):
        if start < reach:  # the lists hold the end and the position of each span that may be open
            written = [x for x in written if x[0] > start]
            others = [x for x in others if x[0] > start] if k >= first else others
            met = written + others if k >= first else written
            pairs += [(min(j, k), max(j, k)) for _, j in met]
        else:
            written, others = [], []
        (written if k >= first else others).append((end, k))
        reach = max(reach, end)
    return tuple(sorted(pairs))
