"""Run a body on `GraphArray`s, and take the graph through the stages of a call."""

import contextlib
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..compiler.body.composed import Linear, Stage
from ..compiler.compile_errors import place
from ..core import checks
from ..core.backend import using
from ..core.dispatch import body_tracer
from ..core.dtypes import FLOAT64, compute_dtype
from ..core.tensor import Meta, Shape, contiguous_strides
from ..funcs.operands import Index
from ..ops.definition import Args
from ..user import lazy, promotion
from ..user.lazy import LazyType
from ..user.promotion import STRONG, WEAK, ZERO_D, ArrayKind
from ..user.signature import Signature
from . import batches, chunks, subscripts  # noqa: F401  (which adds its routines)
from .arrays import GraphArray, Tracer
from .calls import lazy_array
from .cancelling import without_shifts
from .functions import Compiled, Stop
from .graph import ArrayGraph, Node, ancestors
from .reverse import gradients
from .routines import shape_of
from .scope import Scope
from .variables import concrete, variable

MAX_NODES = 20_000
_MOST_SAVED = 8


class FusedOptions(NamedTuple):
    names: tuple[str, ...] = ()  # of the arguments that are given by name, which come last
    draws: int = 0  # the lazy operands after those, which stand for what the body draws itself
    results: int | None = None  # if folds are saved after them: how many, or 0 for no tuple


class Flag(NamedTuple):
    """The kind of an argument whose value decides the graph."""

    value: Any
    text: str  # which tells 1 from True


class Recount(Exception):
    """Asks for the call to be made again, with this count of `FusedOptions.results`."""


class Redraw(Exception):
    """Asks for one more lazy operand, of this kind, from this generator, with this increment."""


@dataclass(frozen=True)
class Reverse(Stage):
    """Gives the gradients of some arrays. After those it takes the saved results, and gradients."""

    arrays: int
    targets: tuple[int, ...]
    saved: int
    results: tuple[int, ...]  # that have a gradient


@dataclass(frozen=True)
class Vmap(Stage):
    """Runs a batch, which is each array's first axis. An array that the samples share has 1."""


@dataclass(frozen=True)
class Chunk(Stage):
    """Runs on chunks of arrays. The sizes begin with a chunk's start along each split axis."""

    shapes: tuple[Shape, ...]  # of the whole arrays
    split: tuple[tuple[int, int], ...]  # each an array and one of its axes


class Traced(NamedTuple):
    results: list[Node]
    dtypes: list[np.dtype]
    is_tuple: bool


class _Run:
    """One run of a body. The library's random functions find it in `body_tracer`."""

    def __init__(self, tracer: Tracer, signature: Signature, sizes: Shape) -> None:
        self.tracer, self._signature, self._sizes = tracer, signature, sizes
        self._arrays: list[GraphArray] = []
        self._states: list[Args] = []  # of the operands that the body may still draw

    def _shape(self, what: str) -> Shape:
        try:
            return checks.broadcast("", [x.node.shape for x in self._arrays] or [(0,), (2,)])
        except ValueError:
            reason = "needs shape=, since the arguments do not broadcast to one"
            raise ValueError(f"{self.tracer.op}: a lazy {what} {reason}") from None

    def _real(self) -> np.dtype:
        ranks, kind = [x.pair for x in self._arrays], self.tracer.kind
        return compute_dtype(
            promotion.float_dtype(ranks, promotion.common_dtype(ranks, kind), kind)
        )

    def arguments(self, inputs: Sequence[Node], dtypes: Sequence[np.dtype]) -> list[Any]:
        own, tracer = self._signature.own, self.tracer
        found, states = list[Any](), dict[int, Args]()
        count = sum(2 * x.rank + 1 for x in lazy.among(own) if x.rank is not None)
        ints = iter(self._sizes[count:])
        floats = iter(self._sizes[count + own.count(int) :])
        arrays = zip(inputs, dtypes, strict=True)
        for k, kind in enumerate(own):
            if type(kind) is ArrayKind:
                node, dtype = next(arrays)
                is_zero_d = kind.library in ("torch", "paddle") and not node.shape
                strength = kind.strength or (ZERO_D if is_zero_d else STRONG)
                found.append(x := GraphArray(tracer, node, dtype, strength))
                x.is_shared = True
                self._arrays.append(x.like(node))
            elif isinstance(kind, LazyType):
                words = 2 * len(states), 2 * len(states) + 1  # their places among the scalars
                states[k] = *words, *(next(arrays)[0] for _ in range(2 * kind.is_keyed))
                found.append(None)
            elif kind in (int, float):
                found.append(variable(next(ints if kind is int else floats)))
            else:
                found.append(kind.value)
        given = len(own) - self._signature.options.draws
        self._states = [state for k, state in states.items() if k >= given]
        for k, layout in zip(states, lazy.own_layouts(own, self._sizes), strict=True):
            if k < given:
                shape, at = layout or (
                    shape := self._shape(own[k].kind),
                    lazy.positions(tracer.op, [own[k]], (), shape)[0],
                )
                found[k] = lazy_array(tracer, own[k].kind, shape, at, states[k], self._real())
        return found[:given]

    def drawn(
        self, kind: str, generator: Any, increment: int, shape: Any, dtype: Any = None
    ) -> GraphArray:
        if not self._states:
            raise Redraw(kind, generator, increment)
        shape = self._shape(kind) if shape is None else shape_of(self.tracer.op, shape)
        at = Index(contiguous_strides(shape))
        return lazy_array(self.tracer, kind, shape, at, self._states.pop(0), dtype or self._real())

    def sampled(
        self, quantile: Any, x: Any, dtype: np.dtype, generator: Any, increment: int
    ) -> GraphArray:
        """Apply `quantile(u, x)` to a uniform float64 for each element. It has no gradient."""
        x, graph = self.tracer.array(x), self.tracer.graph
        u = self.drawn("uniform", generator, increment, x.shape, FLOAT64)
        given = graph.apply(Stop(), graph.convert(x.usable, own := compute_dtype(dtype)))
        return GraphArray(
            self.tracer,
            graph.make("apply", [u.node, given], given.shape, own, Compiled(quantile, own)),
            dtype,
        ).astype(dtype)


class Tracing:
    """The graph of a call."""

    def __init__(self, op: str, scope: Scope, signature: Signature, sizes: Shape) -> None:
        self.graph, self._op, self._scope = ArrayGraph(op, MAX_NODES), op, scope
        self._signature, self._sizes = signature, sizes

    def of(self, arrays: Sequence[Meta]) -> Traced:
        inputs = [self.graph.input(k, x.shape, x.dtype) for k, x in enumerate(arrays)]
        return self._through(self._signature.stages, inputs, [x.dtype for x in arrays])

    # ---- The body ----

    def _explained(self, error: Exception) -> Exception:
        if self._scope.is_operator:
            return error
        functions = {x.clone.__code__: x.clone for x in self._scope.functions}
        frames = [
            (functions[x.f_code], line)
            for x, line in traceback.walk_tb(error.__traceback__)
            if x.f_code in functions
        ]
        reason = str(error).removeprefix(f"{self._op}: ")
        if isinstance(error, AttributeError):
            reason = f"its arrays have no {error.name}: write NumPy code"
        return TypeError(
            f"{self._op}: cannot be traced: {reason}\n{place(*frames[-1])}"
            if frames
            else f"{self._op}: {reason}"
        )

    def _once(self, inputs: Sequence[Node], dtypes: Sequence[np.dtype]) -> tuple[Traced, set[Node]]:
        signature = self._signature
        tracer = Tracer(self.graph, self._op, signature.array_kind)
        run, names = _Run(tracer, signature, self._sizes), signature.options.names
        args = run.arguments(inputs, dtypes)
        count, token = len(args) - len(names), body_tracer.set(run)
        try:
            with using("cpu"):  # for calls on constants, as the call's target may only compile
                result = self._scope.root.clone(
                    *args[:count], **dict(zip(names, args[count:], strict=True))
                )
            items = result if isinstance(result, tuple) else (result,)
            if not items or any(
                x is None or isinstance(x, list | tuple | dict | str) for x in items
            ):
                raise TypeError(f"must return an array or a tuple of arrays, got {result!r}")
            arrays = list(map(tracer.array, items))
            nodes = [x.usable for x in arrays]
        except TypeError as error:
            raise self._explained(error) from None
        except AttributeError as error:
            if type(error.obj) is not GraphArray:
                raise
            raise self._explained(error) from None
        finally:
            body_tracer.reset(token)
        stored = [
            run._real() if x.strength == WEAK and x.dtype == FLOAT64 else x.dtype for x in arrays
        ]
        return Traced(nodes, stored, isinstance(result, tuple)), tracer.means

    def _body(self, inputs: Sequence[Node], dtypes: Sequence[np.dtype]) -> Traced:
        self._scope.check_classes(self._op)
        traced, means = self._once(inputs, dtypes)
        if self._once(inputs, dtypes)[0] != traced:
            raise TypeError(
                f"{self._op}: cannot be traced: two runs on the same arguments compute different "
                f"things. Pass what changes as an argument\n{place(self._scope.root.clone)}"
            )
        traced = traced._replace(results=without_shifts(self.graph, traced.results, means))
        if (expected := self._signature.options.results) is None:
            return traced
        if expected != (count := len(traced.results) * traced.is_tuple):
            raise Recount(count)
        saved = self._worth_saving(traced.results, inputs)
        dtypes = [*traced.dtypes, *(x.dtype for x in saved)]
        return Traced([*traced.results, *saved], dtypes, traced.is_tuple or bool(saved))

    def _worth_saving(self, results: Sequence[Node], inputs: Sequence[Node]) -> list[Node]:
        """Return the reductions that the gradient would otherwise have to compute again."""
        graph = self.graph
        seeds = [(y, graph.input(None, y.shape, y.dtype)) for y in results if y.dtype.kind == "f"]
        pending: list[Node] = []
        for x in (x for x in inputs if x.dtype.kind == "f"):
            with contextlib.suppress(TypeError):  # which a backward pass that wants it reports
                pending += gradients(graph, self._op, seeds, [x])
        folds = {x for x in ancestors(results) if x.kind == "fold" and not x.detail.scan}
        seen = set[Node]()
        while pending:
            if (x := pending.pop()) not in seen:
                seen.add(x)
                pending += () if x in folds else x.operands
        return sorted(folds & seen, key=lambda x: x.number)[:_MOST_SAVED]

    # ---- Stages ----

    def _through(
        self, stages: Sequence[Stage], inputs: Sequence[Node], dtypes: Sequence[np.dtype]
    ) -> Traced:
        if not stages:
            return self._body(inputs, dtypes)
        (*inner, stage), graph = stages, self.graph
        if isinstance(stage, Reverse):
            return self._reversed(stage, inner, inputs, dtypes)
        if isinstance(stage, Chunk):
            sizes, count = self._sizes, len(stage.split)
            self._sizes = concrete(sizes[count:])  # as when the axes were chosen
            whole = [
                graph.input(None, n, x.dtype) for n, x in zip(stage.shapes, inputs, strict=True)
            ]
            origins = {
                (whole[k], j): x for (k, j), x in zip(stage.split, sizes[:count], strict=True)
            }
            traced = self._through(inner, whole, dtypes)
            given = dict(zip(whole, inputs, strict=True))
            return traced._replace(results=chunks.resized(graph, traced.results, given, origins))
        if isinstance(stage, Vmap):
            samples = [graph.input(None, x.shape[1:], x.dtype) for x in inputs]
            traced = self._through(inner, samples, dtypes)
            given = dict(zip(samples, inputs, strict=True))
            return traced._replace(results=batches.batched(graph, traced.results, given))
        traced = self._through(inner, inputs, dtypes)

        def linear(x: Node, operands: list[Node]) -> Node | None:
            if x.kind != "call" or not x.detail.version.gradient or x.detail.signature.stages:
                return None
            return graph.make(x.kind, operands, x.shape, x.dtype, x.detail.through(Linear()))

        return traced._replace(results=graph.rewritten(traced.results, linear))

    def _reversed(
        self,
        stage: Reverse,
        inner: Sequence[Stage],
        inputs: Sequence[Node],
        dtypes: Sequence[np.dtype],
    ) -> Traced:
        first = stage.arrays + stage.saved
        results = self._through(inner, inputs[: stage.arrays], dtypes[: stage.arrays]).results
        seeds = [
            (results[j], self.graph.broadcast(x, results[j].shape))
            for j, x in zip(stage.results, inputs[first:], strict=True)
        ]
        found = gradients(self.graph, self._op, seeds, [inputs[k] for k in stage.targets])
        saved = dict(
            zip(results[len(results) - stage.saved :], inputs[stage.arrays : first], strict=True)
        )
        found = self.graph.rewritten(found, lambda x, _: saved.get(x))
        return Traced(found, [dtypes[k] for k in stage.targets], True)
