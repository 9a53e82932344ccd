"""Plans: what an operator does for arrays of given layouts, as a function of their addresses.

A host function is recorded on symbolic sizes (see `core.symbols`). A new shape then gets its plan
from a recording whose guards it passes, and the host function does not run again.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ..core import adapters
from ..core.adapters import Spec
from ..core.symbols import Symbol, Tape
from ..core.tensor import Array, Real, Shape, Size
from .execution import Aliasing, CallArray, Execution

if TYPE_CHECKING:
    from .op import Op

Plan = Callable[[Sequence[Array], Sequence[int], Sequence[Any]], Any]  # arrays, addresses, scalars
Attrs = tuple[Hashable, ...]
MAX_RECORDINGS = 512  # of one operator
_SYMBOLIC = Size, Shape, Real


class _Recording(NamedTuple):
    build: Callable[[Sequence[int]], Plan | int]
    others: dict[int, "_Recording"]  # for each guard, the recording to try when it fails


class Recorder:
    """Keeps the recordings of one operator, and makes plans from them."""

    def __init__(self, op: "Op") -> None:
        self._op, self._count = op, 0
        self._recordings: dict[Any, _Recording] = {}
        parameters = op.parameters[len(op.arrays) :] if op.is_flat else op.parameters
        self._symbolic = [k for k, each in enumerate(parameters) if each.annotation in _SYMBOLIC]

    def plan(self, attrs: Attrs, aliasing: Aliasing | None, *specs: Spec) -> Plan:
        """Return the plan for a call, and record the host function if no recording fits."""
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
        sizes = [n if type(n) in (int, float) else int(n) for n in sizes]  # NumPy's would overflow
        recordings: dict[Any, _Recording] = self._recordings
        name: Hashable = tuple(key)
        while recording := recordings.get(name):
            plan = recording.build(sizes)
            if not isinstance(plan, int):
                return plan
            recordings, name = recording.others, plan
        count = len(specs) - (aliasing.outs if aliasing else 0)
        for adapter in {spec[0] for spec in specs}:
            adapter.check_devices(specs[:count], specs[count:])
        build = self._record(Tape(sizes), attrs, aliasing, specs)
        recordings[name] = _Recording(build, {})
        self._count += 1
        if self._count > MAX_RECORDINGS:
            self._recordings, self._count = {}, 0
        return build(sizes)

    def _record(
        self, tape: Tape, attrs: Attrs, aliasing: Aliasing | None, specs: Sequence[Spec]
    ) -> Callable[[Sequence[int]], Any]:
        """Put symbols in place of the sizes, in the order of `plan`, and run the host function."""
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
def _operand(op: str, spec: Spec) -> CallArray:
    return CallArray.of(spec[0], adapters.read_spec(op, spec))


def direct(op: "Op", attrs: Attrs, aliasing: Aliasing | None, *specs: Spec) -> Plan:
    """Return a plan that runs the host function itself, on plain numbers."""
    operands = [_operand(op.name, spec) for spec in specs]

    def plan(arrays: Sequence[Array], addresses: Sequence[int], scalars: Sequence[Any]) -> Any:
        return Execution(op, operands, aliasing, arrays, addresses, None).run(attrs, scalars)

    return plan


def aliasing(op: "Op", specs: Sequence[Spec], addresses: Sequence[int], outs: int) -> Aliasing:
    """Find the arrays whose bytes may meet those of an array that the call may write."""
    spans: list[tuple[int, int]] = []
    pairs, distances = [], []
    for k, (spec, address) in enumerate(zip(specs, addresses, strict=True)):
        low, high = _operand(op.name, spec).span
        low, high = address + low, address + high
        if op.writes or k >= len(specs) - outs:
            for j, (start, end) in enumerate(spans):
                if max(start, low) < min(end, high):
                    pairs.append((j, k))
                    distances.append(address - addresses[j])
        spans.append((low, high))
    return Aliasing(outs, tuple(pairs), tuple(distances))
