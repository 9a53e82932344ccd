"""Shifts along rows that are made of whole vectors, and along rows that are not."""

import numpy as np
import pytest

import numba_phi as phi
from frameworks import along
from numba_phi.backends.simulator.target import SIMULATOR
from numba_phi.bench.gather_cases import causal_conv, rope, stencil
from numba_phi.core.backend import using
from numba_phi.funcs import indexing, space
from support import BFLOAT16, LAYOUTS, assert_same_bits, sample


def shifted(x, by):
    n = x.shape[-1]
    return np.roll(x, by, -1), np.pad(x, [(1, 0), (9, 2)])[:-1, 4 : n + 4], np.roll(x, -3, -1)


@pytest.mark.parametrize("dtype", ["f4", BFLOAT16, "i1"])
@pytest.mark.parametrize("width", [32, 13])
def test_a_shift_moves_the_bits(device, dtype, width):
    x = sample((device.size(2, 300), width), dtype)
    x[0, :2] = -0.0
    for by in 16, -5:
        found = device.call(phi.FusedKernel(shifted), x, by)
        for got, want in zip(found, shifted(x, by), strict=True):
            assert_same_bits(got, want)


def test_a_dictionary_names_the_axes_to_pad():
    x = sample((2, 3, 2))
    found = phi.FusedKernel(lambda x: np.pad(x, {0: (1, 2), -1: 3}))(x)
    assert_same_bits(found, np.pad(x, [(1, 2), (0, 0), (3, 3)]))


def test_the_gradient_of_one_row_that_is_broadcast(device):
    x, y, grad = sample((3, 4)), sample((5, 4), seed=1), sample((5, 4), seed=2)
    found = device.call(phi.FusedKernel(lambda x, y: y * x[0]).grad, x, y, out_grad=grad)
    np.testing.assert_allclose(found[0], np.pad([(y * grad).sum(0)], [(0, 2), (0, 0)]), 1e-5)
    assert_same_bits(found[1], grad * x[0])


PROGRAMS = {
    rope: lambda n: [(2, 3, 2, n), (3, 1, n), (3, 1, n)],
    stencil: lambda n: [(3, n)],
    causal_conv: lambda n: [(2, 3, n), (3, 4)],
}


@pytest.mark.parametrize("body", PROGRAMS)
@pytest.mark.parametrize(
    ("simulated", "compiled", "layout"),
    [
        (24, 20_000, None),
        pytest.param(8, 128, None, marks=pytest.mark.slow),
        pytest.param(38, 9_998, None, marks=pytest.mark.slow),
        *(
            pytest.param(8, 64, x, marks=pytest.mark.slow)
            for x in ("reversed", "late start", "fortran")
        ),
    ],
)
def test_both_passes(device, body, simulated, compiled, layout):
    shapes = PROGRAMS[body](device.size(simulated, compiled))
    args = [LAYOUTS.get(layout, np.copy)(sample(x, "f4", k)) for k, x in enumerate(shapes)]
    kernel, wide = phi.FusedKernel(body), [x.astype("f8") for x in args]
    np.testing.assert_allclose(device.call(kernel, *args), body(*wide), 1e-5, 1e-5)
    grad = sample(shapes[0], "f4", 5)
    for k, found in enumerate(device.call(kernel.grad, *args, out_grad=grad)):
        steps = [sample(x.shape, "f8", 9) * (j == k) for j, x in enumerate(wide)]
        terms = along(body, wide, steps, 1e-6)[0] * grad
        assert abs((found * steps[k]).sum() - terms.sum()) < 1e-5 * np.linalg.norm(terms)


def test_a_convolution_reads_its_input_once_in_each_pass():
    x, w = np.empty((16, 512, 4096), BFLOAT16), np.empty((512, 4), BFLOAT16)
    assert phi.FusedKernel(causal_conv).explain(x, w).count("reads x") == 2


@pytest.mark.parametrize("step", [1, -1])
def test_a_short_window_of_a_huge_array_fits_its_indices(monkeypatch, step):
    def index_of(value, width):
        assert -(2 ** (width - 1)) <= value < 2 ** (width - 1)  # or a GPU's launch would fail
        return indexing.index_of(value, width)

    monkeypatch.setattr(space, "index_of", index_of)
    x = np.zeros(2**31 + 64, "i1")[::step]  # whose other pages are never touched
    x[:3] = 1, 2, 3
    with using(SIMULATOR):
        assert phi.FusedKernel(lambda x: np.pad(x, 1)[:4])(x).tolist() == [0, 1, 2, 3]
