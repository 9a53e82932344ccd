"""`Explanation`: the launches of a call and of its gradient, in words."""

import inspect
import math
from collections.abc import Sequence
from typing import Any

from ..backends.gpu import target as gpu
from ..backends.gpu.gpu_compiler import PtxTarget
from ..core import adapters
from ..core.context import DeviceContext
from ..core.dtypes import FLOATS
from ..core.tensor import DenseTensor, Meta
from ..ops.definition import as_list
from ..ops.execution import CallArray
from ..user.signature import Arguments, Signature
from .functions import Ufunc
from .graph import Node
from .schedule.passes import GraphPass
from .schedule.search import Schedule
from .version import Fused, backward_of, first_saved


class Explanation(str):
    """Text that a notebook shows as it is."""

    def __repr__(self) -> str:
        return str(self)


def _size(count: float) -> str:
    power = min(int(math.log10(count or 1)) // 3, 4)
    return f"{count / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def _tensor(x: Meta) -> DenseTensor:
    return DenseTensor(x.shape, x.dtype, x.dense_strides())


def _argument(op: str, x: Any) -> DenseTensor:
    """Describe an array by its own layout, unless it is lazy or a tracer."""
    if isinstance(x, DenseTensor):
        return x
    x = adapters.as_array(op, x)
    if isinstance(adapters.find(x), adapters.RedispatchAdapter):
        return _tensor(adapters.meta_of(op, x))
    array = CallArray.of(*adapters.inspect(op, adapters.values_of(op, x))[:2])
    return array.tensor(0) if array.is_addressable else _tensor(array.meta)


def _results(version: Fused, tensors: Any, signature: Signature, sizes: Any, _: Any) -> list[Meta]:
    return as_list(version.metas(version.traced(tensors, signature, sizes), tensors, signature))


def _lines(
    version: Fused, call: tuple[Any, ...], inputs: Sequence[str], outputs: Sequence[str]
) -> list[str]:
    tensors, signature, sizes, scalars = call
    results = _results(version, *call)
    dev_ctx = DeviceContext(PtxTarget(gpu.capability_for_ptx()))
    nodes = version.traced(tensors, signature, sizes).results
    schedule = Schedule(dev_ctx, nodes, tensors, list(map(_tensor, results)), scalars)
    scratch: dict[Node, str] = {}

    def name(node: Node, place: int | None = None) -> str:
        place = schedule.aliases[node].place if node in schedule.aliases else place
        if place is not None:
            return outputs[place]
        if node.kind in ("input", "table"):
            return inputs[node.detail] if node.kind == "input" else "a constant"
        return scratch.setdefault(node, f"temporary {len(scratch) + 1}")

    def moved(pairs: Sequence[tuple[str, DenseTensor]]) -> str:
        total = sum(
            x.dtype.itemsize
            * math.prod(n for n, step in zip(x.shape, x.strides, strict=True) if step)
            for _, x in pairs
        )
        return f"{', '.join(own for own, _ in pairs) or 'nothing'} ({_size(total)})"

    lines: list[str] = []
    for k, each in enumerate(schedule.passes, 1):
        reads = [
            (name(x), schedule.stored(x)) for x in sorted(each.reads(), key=lambda x: x.number)
        ]
        writes = [(name(x.stored, x.place), schedule.array_of(x)) for x in each.results]
        lines += f"  {k}. {each.loop()}", f"     computes {_computed(each)}"
        lines.append(f"     reads {moved(reads)}, and writes {moved(writes)}")
    return lines or ["  no launch"]


def _computed(each: GraphPass) -> str:
    nodes = sorted(each.lowering.computed, key=lambda x: x.number)
    functions = (getattr(x.detail, "function", x.detail) for x in nodes if x.kind == "apply")
    names = [x.name for x in functions if isinstance(x, Ufunc)]
    names += [x.detail.version.name for x in nodes if x.kind == "call"]
    return ", ".join(dict.fromkeys(names)) or "no function"


def _names(version: Fused, signature: Signature, count: int) -> list[str]:
    parameters = inspect.signature(version.function, follow_wrapped=False).parameters.values()
    own = [x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD]
    named, given = signature.options.names, len(signature.own) - signature.options.draws
    own = [
        *(own[k] if k < len(own) else f"argument {k}" for k in range(given - len(named))),
        *named,
    ]
    found = {place: own[k] for k, place in signature.places.items()}
    return [found.get(k, "a key") for k in range(count)]


def explained(version: Fused, call: Arguments) -> Explanation:
    op, signature = version.name, call.signature
    tensors = [_argument(op, x) for x in call.arrays]
    results = _results(version, tensors, *call[1:])
    count, inputs = first_saved(signature), _names(version, signature, len(tensors))
    outputs = ["the result"] if count == 1 else [f"result {k}" for k in range(count)]
    saved = [f"saved fold {k + 1}" for k in range(len(results) - count)]
    lines = [f"{op}, forward:", *_lines(version, (tensors, *call[1:]), inputs, outputs + saved)]
    are_marked = [getattr(x, "requires_grad", False) for x in call.arrays]
    wanted = are_marked if any(are_marked) else [x.dtype in FLOATS for x in tensors]
    has_grad = [k < count and x.dtype in FLOATS for k, x in enumerate(results)]
    if any(wanted) and any(has_grad):
        backward, targets = backward_of(signature, tuple(wanted), len(saved), tuple(has_grad))
        graded = [k for k, flag in enumerate(has_grad) if flag]
        tensors += [_tensor(results[k]) for k in (*range(count, len(results)), *graded)]
        names = [*inputs, *saved, *(f"the gradient of {outputs[k]}" for k in graded)]
        written = [f"the gradient of {inputs[k]}" for k in targets]
        try:
            found = _lines(version, (tensors, backward, *call[2:]), names, written)
        except TypeError as error:
            found = [f"  {error}"]
        lines += f"{op}, backward:", *found
    return Explanation("\n".join(lines))
