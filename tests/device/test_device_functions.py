"""`phi.device` inside each kind of code that a user may write."""

import numba
import numpy as np
import pytest
import scipy.special

import numba_phi as phi
from numba_phi.bench.references import is_poisson_quantile, uniforms
from numba_phi.compiler.compilers import cuda
from numba_phi.device import philox, poisson_quantile, polygamma, uniform
from support import assert_close

X = np.array([0.25, 3.0, 40.0, -2.25, 700.0])


def check(values, u, samples, words):
    want = scipy.special.polygamma(np.arange(5) * 4, X)
    assert_close(values, want, 32)
    np.testing.assert_array_equal(u, uniforms(7, 8, np.arange(5)))
    assert is_poisson_quantile(samples, u, abs(X)).all()
    assert (words == 1713891541).all()


def test_in_plain_python():
    rows = [
        (polygamma(x, 4 * i), u, poisson_quantile(u, abs(x)), philox(0, 0, 0)[0])
        for i, x in enumerate(X.tolist())
        for u in [uniform(7, i, 8)]
    ]
    check(*np.transpose(rows))


def test_in_njit():
    @numba.njit
    def row(i, x):
        u = phi.device.uniform(7, i, 8)
        return polygamma(x, 4 * i), u, poisson_quantile(u, abs(x)), philox(0, 0, 0)[0]

    check(*np.transpose([row(*pair) for pair in enumerate(X)]))


@pytest.mark.filterwarnings("ignore:.*Grid size")
def test_in_cuda_jit():
    @cuda.jit
    def kernel(x, out):
        i = cuda.grid(1)
        out[0, i] = phi.device.polygamma(x[i], 4 * i)
        out[1, i] = uniform(7, i, 8)
        out[2, i] = poisson_quantile(out[1, i], abs(x[i]))
        out[3, i] = philox(0, 0, 0)[0]

    out = cuda.to_device(np.zeros((4, 5)))
    kernel[1, 5](cuda.to_device(X), out)
    check(*out.copy_to_host())


def test_in_an_elementwise_kernel(device):
    @phi.ElementwiseKernel
    def row(i, x):
        u = phi.device.uniform(7, i, 8)
        return polygamma(x, 4 * i), u, poisson_quantile(u, abs(x)), philox(0, 0, 0)[0]

    check(*device.call(row, np.arange(5), X))


def test_in_for_range(device):
    @phi.ForRange
    def fill(i, x, out):
        out[0, i] = phi.device.polygamma(x[i], 4 * i)
        out[1, i] = uniform(7, i, 8)
        out[2, i] = poisson_quantile(out[1, i], abs(x[i]))
        out[3, i] = philox(0, 0, 0)[0]

    out = device.put(np.zeros((4, 5)))
    fill(5, device.put(X), out)
    check(*phi.to_numpy(out))


@pytest.mark.parametrize("wrap", [lambda f: f, numba.njit], ids=["python", "njit"])
def test_misuse_is_refused(wrap):
    for function in wrap(lambda k: uniform(1, 2, k)), wrap(lambda k: philox(1, 2, k)):
        with pytest.raises(ValueError, match="offset must be a multiple of 4"):
            function(1)
    with pytest.raises(TypeError, match=r"\(x, n\), not SciPy's"):
        wrap(lambda x: polygamma(1, x))(2.5)


def test_float32_stays_float32():
    single = np.float32(2.5)
    assert type(polygamma(single, 1)) is type(poisson_quantile(0.5, single)) is np.float32
    assert type(polygamma(2, 1)) is type(poisson_quantile(0.5, 2)) is np.float64


def test_arguments_out_of_range_give_nan():
    results = polygamma(1.0, -1), polygamma(1.0, 1024), poisson_quantile(np.nan, 3.0)
    assert np.isnan([*results, poisson_quantile(0.5, -3.0)]).all()
