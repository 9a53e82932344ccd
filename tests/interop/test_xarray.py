"""xarray's arrays keep their labels, and stay lazy over Dask."""

import numpy as np
import pytest
import scipy.special

import numba_phi as phi
from support import sample

xr = pytest.importorskip("xarray")
pytest.importorskip("dask")
COORDS = {"time": [10, 20, 30], "site": ["a", "b"], "height": ("site", [5, 7])}


@pytest.fixture(params=["eager", "lazy"])
def x(request):
    x = xr.DataArray(sample((3, 2), "f8", 0, 1, 2), COORDS, ["time", "site"], "rain")
    with phi.backend("cpu"):
        yield x.chunk(time=2) if request.param == "lazy" else x


def test_results_have_the_labels_that_xarray_gives(x):
    product, total = phi.ElementwiseKernel(lambda x, y: x * y), phi.ReduceKernel("sum")(lambda x: x)
    for got, want in [
        (phi.digamma(x), x.copy(data=scipy.special.digamma(x.data))),
        (phi.flip(x, 0), x[::-1]),
        (phi.tril(x), x.copy(data=np.tril(x.values))),
        (product(x, x.T), x * x),
        (product(x, x.time), x * x.time),
        (total(x, axis=1), x.sum("site")),
        (total(x, axis=0, keepdims=True), x.sum("time", keepdims=True)),
        (phi.ScanKernel("sum")(lambda x: x)(x, axis=0), x.copy(data=x.values.cumsum(0))),
    ]:
        assert (got.chunks is None, got.name) == (x.chunks is None, want.name)
        xr.testing.assert_allclose(got, want, rtol=1e-14)
    np.testing.assert_array_equal(phi.flatten(x), x.values.ravel())
    with pytest.raises(ValueError, match="cannot align"):
        product(x, x[::-1])


def test_out_must_have_the_coordinates_of_the_result(x):
    x, square = x.compute(), phi.ElementwiseKernel(lambda x: x * x)
    for call, want in (square, x * x), (lambda x, out: phi.flip(x, 0, out=out), x[::-1]):
        out = xr.zeros_like(want.T)
        call(x, out=out)
        xr.testing.assert_equal(out, want.T)
        with pytest.raises(ValueError, match="cannot align"):
            call(x, out=xr.zeros_like(want[::-1]))


def test_a_gradient_is_refused_since_it_would_ignore_the_names(x):
    with pytest.raises(TypeError, match="by name"):
        phi.ElementwiseKernel(lambda x, y: x * y).grad(x[:2], x[:2].T, out_grad=1.0)


def test_a_reduction_fills_an_out_that_has_the_dimensions_that_it_keeps():
    x = xr.DataArray(np.arange(12.0).reshape(3, 2, 2), dims=("i", "j", "k"))
    total, out = (
        phi.ReduceKernel("sum")(lambda x: x),
        xr.DataArray(np.zeros((2, 2)), dims=("k", "j")),
    )
    with phi.backend("cpu"):
        xr.testing.assert_equal(total(x, axis=0, out=out), x.sum("i").T)
        with pytest.raises(ValueError, match="dimensions"):
            total(x, axis=0, out=out.rename(k="i"))


def test_an_operator_that_goes_by_position_refuses_labels_that_it_would_mix_up():
    x = xr.DataArray(np.arange(4.0).reshape(2, 2), {"row": [0, 1], "feature": ["a", "b"]})
    for other in x.T, x[::-1], x[:, ::-1], x.assign_coords(row=[1, 2]):
        with pytest.raises(ValueError, match="goes by position"):
            phi.partial_sum([x, other])
        with pytest.raises(ValueError, match="goes by position"):
            phi.partial_sum([x, x], out=other.copy())
    joined = phi.partial_concat([x, x.assign_coords(feature=["c", "d"])])
    np.testing.assert_array_equal(joined, np.hstack([x, x]))


def test_a_fused_body_may_not_add_along_another_dimension_than_the_named_one():
    x = xr.DataArray(sample((3, 3)), dims=("a", "b"))
    along_a, along_b = x.isel(b=0), x.isel(a=0)
    rows = phi.FusedKernel(lambda x, y: x - x.mean(-1, keepdims=True) + y)
    with pytest.raises(ValueError, match="would line 'a' up with another"):
        rows(x, along_a)
    np.testing.assert_allclose(rows(x, along_b), x - x.mean("b") + along_b, 0, 1e-6)
    columns = phi.FusedKernel(lambda x, y: x + y[:, None])
    np.testing.assert_allclose(columns(x, along_a), x + along_a)
