"""The xarray binding: a call runs on the data, which may be lazy, and its results get labels."""

from collections.abc import Sequence
from typing import Any

import xarray as xr

from ..core import adapters
from ..core.adapters import Adapter, RedispatchAdapter, ViewRule
from ..core.tensor import Array, Meta
from ..funcs.op import Args, Op, Result, as_list
from .transforms import packed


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


class _XarrayAdapter(RedispatchAdapter):
    def binding(self, op: Op, args: Args, out: Array) -> Result:  # type: ignore[override]
        if op.key == "_sums":
            raise TypeError(f"{op.name}: does not line dimensions up by name: pass x.data")
        given = op.arrays_in(args)
        arrays = (
            xr.align(*(x for x in given if isinstance(x, xr.DataArray)), join="exact", copy=False)
            if op.in_place or op.steps
            else ()
        )
        dims = list(
            dict.fromkeys(dim for x in sorted(arrays, key=lambda x: -x.ndim) for dim in x.dims)
        )

        def data(x: Array) -> Array:
            if not isinstance(x, xr.DataArray):
                return x
            return (x.variable.set_dims(dims) if arrays else x).data

        if arrays and (labelled := [x for x in as_list(out) if isinstance(x, xr.DataArray)]):
            xr.align(_labels(op, args, arrays, dims)[0], *labelled, join="exact", copy=False)
        outs = packed([data(x) for x in as_list(out)], out)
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
