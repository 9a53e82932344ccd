"""grid_sample against PyTorch's. The cases recorded from Paddle are with the row operators'."""

import numpy as np
import pytest

import numba_phi as phi
from frameworks import Torch
from support import LAYOUTS, assert_same_bits, sample


def both_passes(function, x, grid, *options):
    f = Torch()
    given = [f.put(each).requires_grad_() for each in (x, grid)]
    with phi.backend("cpu"):  # which leaves a GPU's tensors where they are
        y = function(*given, *options)
        y.backward(f.put(sample(y.shape, x.dtype, 2)))
    return f.get([y, *(each.grad for each in given)])


@pytest.mark.parametrize(
    ("shape", "layout", "options"),
    [
        ((2, 16, 9, 40), "fortran", ("bilinear", "zeros", True)),
        ((1, 3, 1, 5), "sliced", ("bilinear", "reflection", True)),
        pytest.param(
            (3, 6, 33, 20), "reversed", ("nearest", "border", False), marks=pytest.mark.slow
        ),
        pytest.param(
            (2, 8, 2, 2), "late start", ("bilinear", "border", False), marks=pytest.mark.slow
        ),
    ],
)
def test_both_passes_equal_pytorchs_and_repeat(shape, layout, options):
    theirs = pytest.importorskip("torch").nn.functional.grid_sample
    x, grid = LAYOUTS[layout](sample(shape, "f8")), sample((shape[0], 31, 50, 2), "f8", 1)
    found = both_passes(phi.grid_sample, x.copy("K"), grid, *options)
    for got, want in zip(found, both_passes(theirs, x.copy(), grid, *options), strict=True):
        np.testing.assert_allclose(got, want, 1e-10, 1e-11)
    for got, want in zip(
        both_passes(phi.grid_sample, x.copy("K"), grid, *options), found, strict=True
    ):
        assert_same_bits(got, want)


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
def test_points_that_are_not_finite(device, mode):
    x = np.float32([[[[np.inf, 2], [3, 4]]]])
    grid = np.float32([[[[-np.inf, 0], [1e30, 1], [np.nan, 0]]]])
    assert_same_bits(
        abs(device.call(phi.grid_sample, x, grid, mode)[0, 0, 0, :2]), np.float32([0, 0])
    )
    found = device.call(phi.grid_sample, x, grid, mode, "border")[0, 0, 0]
    assert found[1] == 4 and np.isnan(found[2])


def test_empty_arrays_and_bad_arguments():
    x, grid = np.ones((2, 3, 4, 5), "f2"), np.zeros((2, 0, 6, 2), "f4")
    found = phi.grid_sample(x, grid)
    assert (found.shape, found.dtype) == ((2, 3, 0, 6), x.dtype)
    for args, reason in [
        ((x[0], grid), "x"),
        ((x, grid[:1]), "grid"),
        ((x[:, :, :0], grid), "a pixel"),
        ((x, grid, "bicubic"), "mode"),
        ((x, grid, "nearest", "wrap"), "padding_mode"),
    ]:
        with pytest.raises(ValueError, match=f"grid_sample: .*{reason}"):
            phi.grid_sample(*args)
