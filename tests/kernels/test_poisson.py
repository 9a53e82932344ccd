"""poisson's samples, each checked with an independent Philox and a CDF."""

import math
from concurrent.futures import ThreadPoolExecutor

import mpmath
import numpy as np
import pytest
import scipy.special
import scipy.stats

import numba_phi as phi
from numba_phi.bench.accuracy import goodness_of_fit
from numba_phi.bench.references import is_poisson_quantile, uniforms
from numba_phi.device import _normal, _poisson
from support import BFLOAT16, assert_same_bits, sample

both_precisions = pytest.mark.parametrize("dtype", ["float32", "float64"])
quantile = phi.ElementwiseKernel(lambda u, rate: phi.device.poisson_quantile(u, rate))
single_quantile = phi.ElementwiseKernel(
    lambda u, rate: phi.device.poisson_quantile(u, np.float32(rate))
)
QUANTILES = {"float32": single_quantile, "float64": quantile}
SMALLEST_U = 2.0**-53


def draw(device, rates, seed=1, offset=0):
    return device.call(phi.poisson, rates, generator=phi.Generator(seed, offset))


def log_uniform(count, low, high, dtype="f8", seed=0):
    return (10 ** sample(count, "f8", seed, low, high)).astype(dtype)


def tails(count):
    """Values that u can take, ever nearer to 0 and to 1."""
    small = (np.floor(2 ** sample(count, "f8", 5, -1, 51)) + 0.5) / 2**52
    return np.where(np.arange(count) % 2, small, 1 - small)


def assert_exact(samples, u, rates):
    right = is_poisson_quantile(samples, u, rates)
    assert right.all(), np.c_[samples, u, rates][~right][:5].tolist()


def nearer_tail(k, rate, lower):
    """`P(X <= k)` if `lower`, else `P(X > k)`, as an integral of the gamma density."""
    scale, sign = mpmath.loggamma(k + 1), 1 if lower else -1
    cuts = [rate + sign * step * mpmath.sqrt(rate) for step in (0, 1, 3, 8, 20)]
    area = mpmath.quad(
        lambda t: mpmath.exp(k * mpmath.log(t) - t - scale),
        cuts,
        method="gauss-legendre",
        maxdegree=3,
    )
    return sign * area


@both_precisions
@pytest.mark.parametrize("decades", [(-10, 0), (0, 1.1), (0.9, 2), (2, 5)])
def test_every_sample_is_the_quantile_of_its_uniform(device, dtype, decades):
    rates = log_uniform(device.size(201, 300_001), *decades, dtype)
    seed, offset = 2**64 - 59, 2**40 + 4
    u = uniforms(seed, offset, np.arange(rates.size))
    assert_exact(draw(device, rates, seed, offset), u, rates)


@both_precisions
def test_the_far_tails_of_u(device, dtype):
    count = device.size(200, 100_000)
    u, rates = tails(count), log_uniform(count, -1, 5, dtype)
    u[:2], rates[::5] = (SMALLEST_U, 1 - SMALLEST_U), log_uniform(count // 5, -17, 0)
    assert_exact(device.call(QUANTILES[dtype], u, rates), u, rates)


@both_precisions
def test_u_just_either_side_of_a_step(device, dtype):
    """Here a fast path that trusted itself too much would be caught."""
    count = device.size(200, 200_000)
    rates = log_uniform(count, -2, 5, dtype).astype("f8")
    steps = np.floor(np.maximum(rates + np.sqrt(rates) * sample(count, "f8", 1, -5.5, 5.5), 0))
    edge = scipy.special.pdtr(steps, rates)
    nudge = log_uniform(count, -9.5, -3, seed=2) * np.where(np.arange(count) % 2, 1, -1)
    u = np.clip(edge + nudge * np.minimum(edge, 1 - edge), SMALLEST_U, 1 - SMALLEST_U)
    assert_exact(device.call(QUANTILES[dtype], u, rates), u, rates)


@both_precisions
@pytest.mark.parametrize("decades", [(5, 8), (8, 16), (16, 34)])
def test_large_rates_against_mpmath(device, dtype, decades):
    """The true quantile lies among the integers that round to the sample."""
    rates = log_uniform(16, *decades, dtype)
    u = np.r_[uniforms(1, 0, np.arange(8)), tails(8)]
    far = device.call(QUANTILES[dtype], u[8:], rates[8:]).astype(dtype)
    samples = np.r_[draw(device, rates[:8]), far]
    with mpmath.workdps(30 + decades[1]):
        for k, rate, p in zip(samples, rates.tolist(), u, strict=True):
            below, above = (
                (int(k) + mpmath.mpf(float(np.nextafter(k, end)))) / 2 for end in (0, k * 2)
            )
            if above - below > 40 * math.sqrt(rate):
                assert k == rate
                continue
            ends = mpmath.ceil(below) - 1, mpmath.floor(above)
            low, high = sorted(nearer_tail(end, rate, p <= 0.5) for end in ends)
            assert low * (1 - 1e-10) <= min(p, 1 - p) <= high * (1 + 1e-10), (rate, p)


@both_precisions
def test_a_step_at_a_large_rate_is_where_mpmath_puts_it(device, dtype):
    rates = log_uniform(12, 5, 7, dtype).astype("f8")
    steps = np.floor(rates + np.sqrt(rates) * np.linspace(-4.5, 0, 12))
    with mpmath.workdps(40):
        edge = np.array(
            [float(nearer_tail(*pair, True)) for pair in zip(steps, rates, strict=True)]
        )
    for side in 0, 1:
        got = device.call(QUANTILES[dtype], edge * (1 + (side - 0.5) * 4e-10), rates)
        np.testing.assert_array_equal(got, steps + side)


@both_precisions
def test_special_rates(device, dtype):
    info = np.finfo(dtype)
    rates = np.array([0, -0.0, info.smallest_subnormal, info.max, info.max / 3, np.inf], dtype)
    np.testing.assert_array_equal(draw(device, rates), np.where(rates < 1, 0, rates))
    bad = np.array([-1, -info.smallest_subnormal, -np.inf, np.nan], dtype)
    assert np.isnan(draw(device, bad)).all()


@both_precisions
def test_the_fast_path_takes_odd_rates(dtype):
    rates = np.array([0, 1e-40, -1, -np.inf, np.nan, np.inf, *10.0 ** np.arange(5, 38)], dtype)
    with np.errstate(all="ignore"):
        for u, rate in zip(uniforms(1, 0, np.arange(rates.size)), rates, strict=True):
            assert _poisson.poisson_quantile_fast(u, rate)[1], rate


@both_precisions
def test_rates_of_millions_seldom_need_float64_and_then_not_the_slow_path(dtype, monkeypatch):
    rates, doubles = np.linspace(2e6, 1e7, 2000, dtype=dtype), []
    expand = _poisson._by_double_expansion
    monkeypatch.setattr(
        _poisson, "_by_double_expansion", lambda *x: doubles.append(x) or expand(*x)
    )
    u = uniforms(1, 0, np.arange(rates.size))
    got, are_exact = zip(*map(_poisson.poisson_quantile_fast, u, rates), strict=True)
    assert all(are_exact) and 0 < len(doubles) < 20
    np.testing.assert_array_equal(got, scipy.stats.poisson.ppf(u, rates.astype("f8")))


@both_precisions
def test_the_fast_path_gives_the_slow_paths_samples_at_huge_rates(device, dtype):
    """A seed keeps its samples, even where either side of a step would be exact enough."""
    rates = log_uniform(device.size(60, 1 << 20), 5, 36, dtype)
    u = uniforms(1, 0, np.arange(rates.size))
    slow = phi.ElementwiseKernel(lambda u, rate: _poisson._exact(u, rate))
    assert_same_bits(draw(device, rates), device.call(slow, u, rates.astype("f8")).astype(dtype))


def test_the_fast_normal_quantile_is_within_its_bound():
    for u in np.r_[np.geomspace(4e-6, 0.5, 200), 1 - np.geomspace(4e-6, 0.4, 200)]:
        w, is_valid = _normal.double_normal_quantile_fast(u)
        assert is_valid
        assert abs(w - scipy.special.ndtri(u)) < 1e-13
    assert not _normal.double_normal_quantile_fast(np.float64(3e-6))[1]


def test_a_seed_keeps_its_samples(device):
    """These were found with SciPy. They hold for every release."""
    rates = np.array([0.5, 3, 9.5, 16, 50, 1000, 1e5])
    kept = [0, 2, 5, 17, 55, 1021, 100012]
    assert scipy.stats.poisson.ppf(uniforms(2026, 20, np.arange(7)), rates).tolist() == kept
    assert draw(device, rates, 2026, 20).tolist() == kept


@both_precisions
def test_backends_agree(device, dtype):
    rates = log_uniform(device.size(300, 1 << 20), -3, 12, dtype)
    with phi.backend("cpu"):
        want = phi.poisson(rates, generator=phi.Generator(1))
    assert_same_bits(draw(device, rates), want)


@pytest.mark.parametrize("dtype", [np.dtype("float16"), BFLOAT16], ids=str)
def test_half_types_round_the_sample(device, dtype):
    rates = log_uniform(101, -1, 4.5).astype(dtype)
    assert_same_bits(draw(device, rates), draw(device, rates.astype("f4")).astype(dtype))


def test_integers_give_float64(device):
    rates = np.array([0, 3, 40, 2**40 + 1])
    assert_same_bits(draw(device, rates), draw(device, rates.astype("f8")))


def test_set_state_repeats_the_samples(device):
    generator, rates = phi.Generator(3), np.full(50, 30.0)
    state = generator.get_state()
    first, second = (device.call(phi.poisson, rates, generator=generator) for _ in range(2))
    assert generator.offset == 40
    assert (first != second).any()
    generator.set_state(state)
    assert_same_bits(device.call(phi.poisson, rates, generator=generator), first)


def test_a_refused_call_leaves_the_generator_alone(device):
    generator = phi.Generator(3)
    with pytest.raises(ValueError, match="out must have shape"):
        device.call(phi.poisson, np.ones(3), generator=generator, out=np.ones(4))
    assert generator.offset == 0


@pytest.mark.parametrize("rate", [1, 16, 50, 1000])
def test_calls_are_uncorrelated_and_fit_the_law(device, rate):
    generator, rates = phi.Generator(rate), np.full(device.size(400, 1 << 20), rate, "f4")
    first, second = (device.call(phi.poisson, rates, generator=generator) for _ in range(2))
    for pair in (first, second), (first[1:], first[:-1]):
        assert abs(np.corrcoef(*pair)[0, 1]) < 4 / math.sqrt(rates.size)
    assert goodness_of_fit(np.bincount(first.astype(int)), rate) > 1e-4


def test_the_test_of_fit_rejects_a_rounded_normal():
    rounded = np.random.default_rng(0).normal(50, math.sqrt(50), 1 << 20).round().astype(int)
    assert goodness_of_fit(np.bincount(rounded), 50) < 1e-10


def test_threads_that_share_a_generator_get_an_offset_each(device):
    generator, rates = phi.Generator(9), device.put(np.full(4, 1e9))

    def call(_):
        with phi.backend("cpu"):
            return phi.to_numpy(phi.poisson(rates, generator=generator)).tolist()

    with ThreadPoolExecutor(8) as pool:
        got = sorted(pool.map(call, range(64)))
    assert got == sorted(draw(device, np.full(4, 1e9), 9, 20 * i).tolist() for i in range(64))
