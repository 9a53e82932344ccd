"""The Dask binding: a call becomes a lazy graph that runs the same operator on the chunks."""

import functools
import itertools
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph

from ..core import adapters
from ..core.adapters import Adapter, RedispatchAdapter, ViewRule
from ..core.dtypes import native
from ..core.tensor import Array, Meta, Shape, contiguous_strides
from ..ops.definition import Args, Parameter, Result
from ..ops.op import Op
from ..ops.transforms import Call

_UNKNOWN = 2**40 + 1  # stands for a length that only computing would tell


def _lazy(op: str, x: Array, takes_unknown: bool = False) -> da.Array:
    """Make a Dask array with no chunks of length 0, which Dask would take for a broadcast."""
    if not isinstance(x, da.Array):
        x = adapters.as_array(op, x)
        if not hasattr(x, "__array_function__"):
            raise TypeError(f"{op}: beside Dask's, arrays must be NumPy's or CuPy's, got {type(x)}")
        x = da.from_array(x, chunks=-1, asarray=False)
    adapters.check_array(op, x.shape, x.dtype)
    if np.isnan(x.shape).any():
        if not takes_unknown:
            raise ValueError(f"{op}: the chunk sizes must be known: call x.compute_chunk_sizes()")
    elif any(0 in lengths[1:] or 0 in lengths[:-1] for lengths in x.chunks):
        x = x.rechunk(tuple(tuple(filter(None, lengths)) or (0,) for lengths in x.chunks))
    return x


def _reshaped(x: da.Array, shape: Shape) -> da.Array:
    return da.reshape(x, shape) if x.size else da.empty_like(x, shape=shape)


def _with_origin(function: Callable[..., Result], rank: int, *arrays: Array) -> Result:
    return function(tuple(int(start[0]) for start in arrays[:rank]), *arrays[rank:])


def _chunk_first(function: Callable[[Array, Shape], Array], origin: Shape, chunk: Array) -> Array:
    return function(chunk, origin)


def _member(k: int, result: Result) -> Array:
    return result[k] if isinstance(result, tuple) else result


class _Blocks:
    """The `Blocks` of one call."""

    def __init__(self, op: str, first: da.Array, results: Meta | tuple[Meta, ...]) -> None:
        self._op, self._example, self._is_tuple = op, first._meta, isinstance(results, tuple)
        listed = results if isinstance(results, tuple) else [results]
        self._shapes = [x.shape for x in listed]
        self._shape, self.dtypes = listed[0].shape, [x.dtype for x in listed]

    def _options(self, rank: int, dtype: np.dtype) -> dict[str, Any]:
        return {"token": self._op, "meta": np.empty_like(self._example, dtype, shape=(0,) * rank)}

    def map(
        self, function: Callable[..., Array], *arrays: da.Array, dtype: np.dtype | None = None
    ) -> da.Array:
        rank = max(x.ndim for x in arrays)
        pairs = [item for x in arrays for item in (x, tuple(range(rank - x.ndim, rank)))]
        options = self._options(rank, self.dtypes[0] if dtype is None else dtype)
        return da.blockwise(function, tuple(range(rank)), *pairs, **options)

    def members(self, lazy: da.Array, dtypes: Sequence[np.dtype]) -> list[da.Array]:
        """Take apart an array whose chunks may be tuples."""
        parts = enumerate(dtypes)
        return [self.map(functools.partial(_member, k), lazy, dtype=dtype) for k, dtype in parts]

    def _at_origins(
        self, function: Callable[..., Result], arrays: Sequence[da.Array], collapsed: Sequence[int]
    ) -> da.Array:
        axes, chunks = tuple(range(arrays[0].ndim)), dict(enumerate(arrays[0].chunks))
        starts = [da.from_array(np.cumsum((0, *chunks[axis][:-1])), chunks=1) for axis in axes]
        pairs = [item for axis in axes for item in (starts[axis], (axis,))]
        pairs += [item for x in arrays for item in (x, axes)]
        options = self._options(len(axes), self.dtypes[0])
        options.update(align_arrays=False, adjust_chunks=chunks | dict.fromkeys(collapsed, 1))
        of_chunks = functools.partial(_with_origin, function, len(axes))
        return da.blockwise(of_chunks, axes, *pairs, **options)

    def map_at(self, function: Callable[[Array, Shape], Array], x: da.Array) -> da.Array:
        return self._at_origins(functools.partial(_chunk_first, function), [x], ())

    def windows(
        self,
        function: Callable[..., Result],
        arrays: Sequence[da.Array],
        shape: Shape,
        collapsed: Sequence[int] = (),
        dtypes: Sequence[np.dtype] = (),
        beside: Sequence[da.Array] = (),
    ) -> list[da.Array]:
        aligned = arrays
        if any((x.shape, x.chunks) != (shape, arrays[0].chunks) for x in arrays):
            aligned = [da.broadcast_to(x, shape) for x in da.broadcast_arrays(*arrays)]
        lazy = self._at_origins(function, [*aligned, *beside], collapsed)
        return self.members(lazy, dtypes or self.dtypes)

    def labelled(
        self, function: Callable[..., Result], arrays: Args, labels: Args, results: Args
    ) -> list[da.Array]:
        cuts: dict[object, set[int]] = {}  # where any array has the end of a chunk
        for x, own in zip(arrays, labels, strict=True):
            for label, lengths in zip(own, x.chunks, strict=True):
                cuts.setdefault(label, {0}).update(itertools.accumulate(lengths))
        starts = {x: sorted(ends) for x, ends in cuts.items() if x is not None and len(ends) > 2}

        def chunks(own: Args, shape: Shape) -> tuple[Shape, ...]:
            each = (np.diff(starts.get(x, [0, n])) for x, n in zip(own, shape, strict=True))
            return tuple(tuple(x.tolist()) for x in each)

        arrays = [x.rechunk(chunks(own, x.shape)) for x, own in zip(arrays, labels, strict=True)]
        name, tasks = f"{self._op}-{uuid.uuid4().hex}", {}
        for index in np.ndindex(*(len(x) - 1 for x in starts.values())):
            at = dict(zip(starts, index, strict=True))
            origins = [tuple(starts[x][at[x]] if x in at else 0 for x in own) for own in labels]
            keys = [
                (x.name, *(at.get(y, 0) for y in own))
                for x, own in zip(arrays, labels, strict=True)
            ]
            tasks[name, *index] = functools.partial(function, origins), *keys
            for k, own in enumerate(results):
                key = f"{name}-{k}", *(at.get(x, 0) for x in own)
                tasks.setdefault(key, (functools.partial(_member, k), (name, *index)))
        graph = HighLevelGraph.from_collections(name, tasks, arrays)
        each = enumerate(zip(results, self._shapes, self.dtypes, strict=True))
        return [
            da.Array(
                dict(graph),
                f"{name}-{k}",
                chunks(own, shape),
                meta=self._options(len(shape), dtype)["meta"],
            )
            for k, (own, shape, dtype) in each
        ]

    def results(self, arrays: Sequence[da.Array]) -> Result:
        return tuple(arrays) if self._is_tuple else arrays[0]

    def reverse(self, x: da.Array, axes: Sequence[int]) -> da.Array:
        steps = [-1 if k in axes or k - x.ndim in axes else 1 for k in range(x.ndim)]
        return x[tuple(slice(None, None, step) for step in steps)] if steps else x

    def concatenate(self, arrays: Sequence[da.Array], axis: int) -> da.Array:
        return da.concatenate(arrays, axis)

    def reshape(self, x: da.Array) -> da.Array:
        return _reshaped(x, self._shape)


def _of_chunks(call: Call, *chunks: Array) -> Result:
    return call.op(*call.args(chunks))


def _call(op: Op, args: Args, out: Array) -> Result:
    def meta(parameter: Parameter, x: da.Array) -> Meta:
        return Meta(tuple(_UNKNOWN if n != n else n for n in x.shape), native(x.dtype))

    if out is not None:
        raise TypeError(f"{op.name}: out must be None beside a Dask array, whose result is lazy")
    if not (op.pointwise or op.chunks):
        raise TypeError(f"{op.name}: does not take Dask arrays: compute them, or use map_blocks")
    if op.owner:  # the chunks run later, and perhaps elsewhere
        op = getattr(op.owner.frozen(), op.key)
    is_local = op.pointwise and not (op.owner and args[1].lazies)  # no chunk needs its place
    args = op.map_arrays(lambda _, x: _lazy(op.name, x, is_local), args)
    arrays, results = op.arrays_in(args), op.infer_meta(op.name, *op.map_arrays(meta, args))
    blocks = _Blocks(op.name, arrays[0], results)
    if op.chunks and (lazy := op.chunks(blocks, *args)) is not None:
        return lazy
    lazy = blocks.map(functools.partial(_of_chunks, Call.of(op, args)), *arrays)
    return tuple(blocks.members(lazy, blocks.dtypes)) if isinstance(results, tuple) else lazy


class _DaskAdapter(RedispatchAdapter):
    binding = staticmethod(_call)

    def meta(self, op: str, x: da.Array) -> Meta:
        return Meta(_lazy(op, x).shape, native(x.dtype))

    def values(self, x: da.Array) -> Array:
        return x.compute()

    def view(self, op: str, x: da.Array, rule: ViewRule) -> da.Array | None:
        """Reshape a lazy array, which is never written to, so that a view and a copy are alike."""
        x = _lazy(op, x)
        layout = rule(x.shape, contiguous_strides(x.shape))
        return layout and _reshaped(x, layout[0])


_ADAPTER = _DaskAdapter()


def adapter_for(cls: type) -> Adapter:
    return _ADAPTER
