"""The xarray binding: a call runs on the data, which may be lazy, and its results get labels."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from ..core import adapters
from ..core.adapters import Adapter, RedispatchAdapter, ViewRule
from ..core.tensor import Array, Meta, Shape
from ..fused.version import Fused
from ..ops.definition import Args, Result, as_list
from ..ops.op import Op
from ..ops.transforms import packed


def _labels(
    op: Op, args: Args, arrays: Sequence[xr.DataArray], dims: list[Any]
) -> tuple[xr.Dataset, set[Any]]:
    """Return the coordinates of the results, and the dimensions that the operator folds."""
    coords = xr.merge([x.coords for x in arrays], join="exact", compat="minimal")
    steps = op.steps(len(dims), *args) if op.steps else [1] * len(dims)
    folded = {dim for dim, step in zip(dims, steps, strict=True) if not step}
    backwards = {
        dim: slice(None, None, -1) for dim, step in zip(dims, steps, strict=True) if step < 0
    }
    coords = coords.drop_vars([name for name, x in coords.variables.items() if folded & {*x.dims}])
    return coords.isel(backwards, missing_dims="ignore"), folded


def _labelled(
    op: Op, args: Args, arrays: Sequence[xr.DataArray], dims: list[Any], data: Array
) -> Array:
    """Give a result the labels of the axes that the operator keeps."""
    labels, folded = _labels(op, args, arrays, dims)
    kept = [dim for dim in dims if dim not in folded or data.ndim == len(dims)]
    names = {x.name for x in arrays}
    result = xr.DataArray(data, labels.coords, kept)
    result.name = names.pop() if len(names) == 1 else None
    return result


def _check_positions(op: Op, arrays: Sequence[Array]) -> None:
    """Refuse arrays whose labels say that an operator which goes by position would mix them up."""
    labelled = [x for x in arrays if isinstance(x, xr.DataArray)]
    for x, y in itertools.combinations(labelled, 2):
        shared = [dim for dim in x.dims if dim in y.dims]
        if shared != [dim for dim in y.dims if dim in shared]:
            raise ValueError(
                f"{op.name}: goes by position, but got the dimensions {x.dims} and {y.dims}: "
                "transpose one array, or pass x.data"
            )
        for dim in shared if op.recorded else ():  # else the rows are ragged, and unrelated
            a, b = x.indexes.get(dim), y.indexes.get(dim)
            if a is None or b is None or len(a) != len(b) or a.equals(b):
                continue
            if a[np.asarray(a, object) != np.asarray(b, object)].isin(b).any():
                raise ValueError(
                    f"{op.name}: goes by position, but the labels of {dim!r} are in different "
                    "places: align the arrays, or pass x.data"
                )


def _check_meetings(op: Op, arrays: Sequence[Array], signature: Any, sizes: Shape, _: Any) -> None:
    """Refuse a fused body that lines a dimension up with another one than its namesake."""
    metas = [adapters.meta_of(op.name, adapters.as_array(op.name, x)) for x in arrays]
    each = zip(arrays, op.owner.labels(metas, signature, sizes, False)[0], strict=True)
    named = [
        dict(zip(x.dims, own, strict=True))
        for x, own in each
        if own and isinstance(x, xr.DataArray)
    ]
    for x, y in itertools.permutations(named, 2):
        for dim in (dim for dim in y if dim in x and x[dim] != y[dim] and y[dim] in x.values()):
            raise ValueError(
                f"{op.name}: goes by position, and would line {dim!r} up with another of the "
                f"dimensions {tuple(x)}: add an axis in the body, or pass x.data"
            )


class _XarrayAdapter(RedispatchAdapter):
    def binding(self, op: Op, args: Args, out: Array) -> Result:  # type: ignore[override]
        if op.key in ("sums", "back"):
            raise TypeError(f"{op.name}: does not line dimensions up by name: pass x.data")
        given = op.arrays_in(args)
        arrays = (
            xr.align(*(x for x in given if isinstance(x, xr.DataArray)), join="exact", copy=False)
            if op.in_place or op.steps
            else ()
        )
        if not arrays and not op.writes:  # a loop's body does its own indexing
            _check_positions(op, [*given, *as_list(out)])
        if isinstance(op.owner, Fused):
            _check_meetings(op, *args)
        dims = list(
            dict.fromkeys(dim for x in sorted(arrays, key=lambda x: -x.ndim) for dim in x.dims)
        )

        def data(x: Array, dims: list[Any] = dims) -> Array:
            if not isinstance(x, xr.DataArray):
                return x
            return (x.variable.set_dims(dims) if arrays else x).data

        kept = dims
        if arrays and (labelled := [x for x in as_list(out) if isinstance(x, xr.DataArray)]):
            labels, folded = _labels(op, args, arrays, dims)
            xr.align(labels, *labelled, join="exact", copy=False)
            kept = [dim for dim in dims if dim not in folded or labelled[0].ndim == len(dims)]
        outs = packed([data(x, kept) for x in as_list(out)], out)
        result = op(*op.map_arrays(lambda _, x: data(x), args), out=outs)
        if out is not None:
            return packed(as_list(out), result)
        if not arrays or any(len(adapters.shape_of(x)) > len(dims) for x in given):
            return result
        return packed([_labelled(op, args, arrays, dims, x) for x in as_list(result)], result)

    def values(self, x: xr.DataArray) -> Array:
        return adapters.values_of("xarray", x.data)

    def meta(self, op: str, x: xr.DataArray) -> Meta:
        return adapters.meta_of(op, x.data)

    def view(self, op: str, x: xr.DataArray, rule: ViewRule) -> Array | None:
        return adapters.of(x.data).view(op, x.data, rule)


_ADAPTER = _XarrayAdapter()


def adapter_for(cls: type) -> Adapter:
    return _ADAPTER
