"""What a body calls besides NumPy: users' kernels, the library's operators, and lazy operands."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core import adapters, checks
from ..core.adapters import RedispatchAdapter, ViewRule
from ..core.backend import using
from ..core.dtypes import BOOL, INT64, compute_dtype
from ..core.tensor import Argument, Array, Meta, Shape, contiguous_strides
from ..funcs.operands import Index
from ..ops.definition import Args, Result
from ..ops.op import Op
from ..user import lazy
from ..user.elementwise import ElementwiseKernel, Map
from ..user.lazy import Lazy, LazyType
from ..user.promotion import WEAK
from ..user.reduce_kernel import Reduction
from ..user.scan_kernel import Scan
from ..user.signature import Arguments, Signature
from .arrays import GraphArray, Tracer, held
from .functions import Pick
from .graph import Calling, Folding, Node
from .routines import axes_of, reduced, routine, scanned, tracer_of
from .variables import concrete, is_number, term_of, variable


def lazy_array(
    tracer: Tracer, kind: str, shape: Shape, at: Index, state: Args, dtype: np.dtype
) -> GraphArray:
    """Make a lazy operand, from its seed, its offset and the nodes of any key."""
    graph = tracer.graph
    if kind == "index":
        return GraphArray(
            tracer, graph.make("index", (), shape, INT64, (at.strides, at.offset)), INT64, WEAK
        )
    key = [graph.broadcast(x, shape) for x in state[2:]]
    node = graph.make("random", key, shape, dtype, (kind, *state[:2], at.strides, at.offset))
    return GraphArray(tracer, node, dtype, WEAK)


@routine("lazy")
def _named_lazy(tracer: Tracer, x: Lazy) -> GraphArray:
    if x.type.kind != "index" or x.type.rank is None:
        raise TypeError(f"{x} has to be one of its arguments, or else an index with a shape")
    [shape] = lazy.own_shapes([x.type], x.sizes)
    return lazy_array(
        tracer, "index", shape, lazy.positions(tracer.op, [x.type], x.sizes, shape)[0], (), INT64
    )


# ---- Users' kernels ----


def _sorted(tracer: Tracer, op: str, call: Arguments) -> tuple[Signature, list[Meta], list[Any]]:
    """Return a call as the kernel would see it on real arrays, and each argument that is given."""
    signature, arrays = call.signature, list(map(tracer.array, call.arrays))
    given: list[Any] = signature.values(op, arrays, call.scalars)  # type: ignore[arg-type]
    kinds, metas, values = list(signature.own), [], iter(given)
    for k in (k for k, kind in enumerate(kinds) if kind in signature.given):
        if type(x := next(values)) is not GraphArray:
            if isinstance(kinds[k], LazyType) and kinds[k].kind != "index":
                raise TypeError("a random operand has to be one of its arguments, or made in it")
        elif x.node.kind == "random" and x.node.detail[0] == "draws":
            kinds[k] = LazyType("draws", None, None)
        else:
            kinds[k] = tracer.kind._replace(strength=x.strength, is_autocast=False)
            metas.append(Meta(x.node.shape, x.dtype))
    return signature.replace(own=kinds), metas or [Meta((), BOOL)], given


def _called(
    tracer: Tracer, version: Any, call: Arguments, on_host: bool = False
) -> tuple[Any, list[GraphArray]]:
    """Apply a kernel's function, and return its `Values` and each of them as it is computed."""
    op, graph = version.name, tracer.graph
    signature, metas, given = _sorted(tracer, op, call)
    shapes = [x.node.shape for x in given if type(x) is GraphArray]
    shape = checks.broadcast(op, [*shapes, *lazy.own_shapes(call.signature.own, call.sizes)])
    positions = iter(call.signature.positions(op, call.sizes, shape))
    values = version.values(metas, signature, call.sizes)
    nodes, seen = [], version.promoted(metas, signature).seen
    for x, wanted in zip(given, seen, strict=True):
        if type(x) is Argument:
            number = complex(*x.values) if len(x.values) > 1 else x.values[0]
            x = tracer.array(number, wanted.dtype)
        elif type(x) is not GraphArray:
            x = lazy_array(tracer, "index", shape, next(positions), (), INT64)
        node = x.node if wanted.members else graph.convert(x.node, wanted.dtype)
        nodes.append(graph.broadcast(node, shape))
    layouts = tuple((x.dtype, x.ndim > 0) for x in metas)
    detail = Calling(version, signature.replace(options=None), layouts, on_host)
    called, found = graph.make("call", nodes, shape, BOOL, detail), []
    strength = min((x.strength for x in given if type(x) is GraphArray), default=WEAK)
    for k, (own, dtype) in enumerate(zip(values.own, version.result_dtypes(values), strict=True)):
        pick = Pick(k, held(own if own.kind in "iu" and dtype.kind in "iu" else dtype))
        node = graph.make("apply", [called], shape, pick.dtype, pick)
        found.append(GraphArray(tracer, node, dtype, strength))
    return values, found


def _combined(
    version: Any, folded: Any, terms: list[GraphArray], axes: Sequence[int], scan: Any
) -> list[Node]:
    """Fold with a user's `combine`."""
    graph, shape = terms[0].tracer.graph, terms[0].node.shape
    operands = [graph.convert(x.node, dtype) for x, dtype in zip(terms, folded.states, strict=True)]
    kept = tuple(1 if k in axes and not scan else n for k, n in enumerate(shape))
    return [
        graph.make(
            "fold",
            operands,
            kept,
            compute_dtype(dtype),
            Folding((version, folded), tuple(axes), scan, k),
        )
        for k, dtype in enumerate(folded.results)
    ]


def _folded(version: Any, values: Any, terms: list[GraphArray], how: Any) -> list[GraphArray]:
    folded, name = version.folded(values), version.options["combine"]
    axes, is_scan = axes_of(terms[0], how.axis), isinstance(version, Scan)
    if not isinstance(name, str):
        scan = (how.reverse, how.exclusive) if is_scan else None
        nodes = _combined(version, folded, terms, sorted(axes), scan)
        found = list(map(GraphArray.like, terms, nodes, folded.results))
        return found if is_scan or how.keepdims else [x.squeeze(axes) for x in found]
    size = len(folded.states) // len(terms)
    for k, (x, state) in enumerate(zip(terms, folded.states[::size], strict=True)):
        terms[k] = x.like(x.tracer.graph.convert(x.node, state), state) if state.kind in "fc" else x
    if is_scan:
        found = [scanned(name, x, how.axis, None, how.reverse, how.exclusive) for x in terms]
    else:
        found = [reduced(name, x, axes, keepdims=how.keepdims) for x in terms]
    return [x.like(x.node, dtype) for x, dtype in zip(found, folded.results, strict=True)]


def _of_kernel(tracer: Tracer, version: Any, call: Arguments, on_host: bool = False) -> Result:
    if not isinstance(version, Map | Reduction | Scan):
        raise TypeError(f"it cannot call {version.name}, which writes to arrays")
    with using(tracer.backend):
        values, found = _called(tracer, version, call, on_host)
        if not isinstance(version, Map):
            found = _folded(version, values, found, call.signature.options)
    if "out_dtypes" in version.options:
        found = list(map(GraphArray.astype, found, version.stored_dtypes([x.dtype for x in found])))
    found = [x.like(_as_held(x)) for x in found]
    return tuple(found) if values.is_tuple else found[0]


def _as_held(x: GraphArray) -> Node:
    is_alike = x.node.dtype.kind in "iu" and x.dtype.kind in "iu"
    return x.node if is_alike else x.tracer.graph.convert(x.node, held(x.dtype))


def as_operands(args: Args) -> list[Any]:
    """Make arrays of the symbolic numbers among a kernel's arguments, and keep them so."""
    if not any(type(x) is GraphArray for x in args):
        return concrete(list(args))
    tracer = tracer_of(*args)
    return [
        tracer.array(x) if is_number(t := term_of(x)) and variable(t) is not t else x for x in args
    ]


@functools.cache
def _kernel_of(name: str, count: int) -> ElementwiseKernel:
    names = ", ".join("abcd"[:count])
    exec(
        f"def {name}_({names}): return np.{name}({names})",
        scope := {"np": np, "__name__": __name__},
    )
    return ElementwiseKernel(scope[f"{name}_"])  # type: ignore[arg-type]


@routine("failing")
def _as_kernel(tracer: Tracer, name: str, *args: Any) -> Any:
    """Apply a function that may raise, such as the power of an integer, as a kernel does."""
    return _kernel_of(name, len(args))(*as_operands(args))


@ElementwiseKernel
def indexing(index: int, length: int) -> int:
    if not -length <= index < length:
        raise IndexError("an index is out of bounds for its axis")
    return index


@routine("checked")
def _checked(index: GraphArray, length: int, is_float: bool) -> GraphArray:
    """A GPU does not wait for this check where it can give NaN instead."""
    wide = index.like(index.tracer.graph.convert(index.node, own := held(index.dtype)), own)
    call = Arguments.of("indexing", [wide, index.tracer.array(length)])  # which wraps a narrow one
    return _of_kernel(index.tracer, indexing._present(), call, is_float)


# ---- The binding ----


def _call(op: Op, args: Args, out: Array) -> Result:
    tracer = tracer_of(*op.arrays_in(args), out)
    if out is not None:
        raise TypeError(f"{op.name} takes no out in a FusedKernel")
    if op.owner:
        return _of_kernel(tracer, op.owner, Arguments(*args))
    if not op.in_graph:
        raise TypeError(f"a FusedKernel cannot call {op.name}: call it outside")
    args = op.map_arrays(lambda _, x: tracer.array(x), args)
    result = op.infer_meta(op.name, *op.map_arrays(lambda _, x: Meta(x.node.shape, x.dtype), args))
    return op.in_graph(result, *args).copy()


class _GraphAdapter(RedispatchAdapter):
    binding = staticmethod(_call)

    def meta(self, op: str, x: GraphArray) -> Meta:
        return Meta(x.node.shape, x.dtype)

    def view(self, op: str, x: GraphArray, rule: ViewRule) -> GraphArray | None:
        layout = rule(x.shape, contiguous_strides(x.shape))
        return layout and x.reshape(layout[0])


adapters.by_type[GraphArray] = _GraphAdapter()
