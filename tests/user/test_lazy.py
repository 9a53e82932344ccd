"""`phi.lazy`, against its definition in the docs and against the distributions."""

import hashlib
import pickle

import numpy as np
import pytest
import scipy.special
import scipy.stats

import numba_phi as phi
from fold_table import reduction, samples, scan
from numba_phi.bench import references
from numba_phi.device import _samples
from support import LAYOUTS, assert_close, assert_same_bits

SEED, OFFSET = 2**63 + 2026, 2**40 + 8


def made(kind, **options):
    return getattr(phi.lazy, kind)(generator=phi.Generator(SEED, OFFSET), **options)


def assert_as_defined(got, kind, offset=OFFSET, positions=None):
    positions = np.arange(got.size).reshape(got.shape) if positions is None else positions
    if got.dtype == np.float64:
        u = fine = references.uniforms(SEED, offset, positions)
    else:
        words = references.words(SEED, offset, positions)
        u, fine = ((words >> 9) + 0.5) / 2**23, (words + 0.5) / 2**32
    if kind == "uniform":
        assert_same_bits(got, np.broadcast_to(u, got.shape).astype(got.dtype))
    else:
        assert_close(got, scipy.special.ndtri(fine), 4)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("kind", ["uniform", "normal"])
def test_samples_follow_the_definition_in_any_layout(device, kind, dtype):
    like = np.zeros((device.size(6, 1001), 12), dtype)
    got = device.call(samples, made(kind), like)
    assert_as_defined(got, kind)
    assert_same_bits(device.call(samples, made(kind), LAYOUTS["fortran"](like)).copy(), got)
    with phi.backend("cpu"):
        assert_same_bits(samples(made(kind), like), got)


@pytest.mark.parametrize(
    ("dtype", "digest"), [("f4", "d818552ecb451ad9"), ("f8", "499e0b85b3be0c3e")]
)
def test_a_seed_keeps_its_normal_samples_bit_for_bit(device, dtype, digest):
    if device.name == "simulator":  # a million take too long there; the test above compares it
        device = type(device)("cpu")
    with phi.backend(device.backend):
        got = device.call(samples, made("normal"), np.zeros(1 << 20, dtype))
    assert hashlib.sha256(got.tobytes()).hexdigest()[:16] == digest


@pytest.mark.parametrize(("word", "bits"), [(np.uint32, 32), (np.uint64, 52)])
def test_the_normal_quantile_is_accurate_to_the_last_bit_taken(word, bits):
    small = np.unique(np.geomspace(1, 2 ** (bits - 1), 400).astype(np.uint64)) - np.uint64(1)
    spare = 8 * word().itemsize - bits
    for k in map(int, small):
        low, high = (_samples.normal(word(each << spare)) for each in (k, 2**bits - 1 - k))
        assert low == -high
        assert_close(np.array(low), scipy.special.ndtri((k + 0.5) / 2**bits), 4)


def _second_normal(d):
    return d.normal(1)


@phi.ElementwiseKernel
def some_draws(d, k, like):
    return d.uniform(0), d.uniform(k), d.normal(k), _second_normal(d)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_draws_follow_the_definition(device, dtype):
    last, like = 2**20 - 1, np.zeros((3, 5), dtype)
    got = device.call(some_draws, made("draws"), last, like)
    places = ("uniform", 0), ("uniform", last), ("normal", 2**20 + last), ("normal", 2**20 + 1)
    for each, (kind, block) in zip(got, places, strict=True):
        assert_as_defined(each, kind, OFFSET + 4 * block)
    for k in -1, 2**20:
        with pytest.raises(ValueError, match=r"k must be in \[0, 2\*\*20\)"):
            device.call(some_draws, made("draws"), k, like)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_distributions_and_independence_across_operands_calls_and_k(dtype):
    generator, like = phi.Generator(5), np.zeros(200_000, dtype)
    with phi.backend("cpu"):
        uniforms, normals = [], []
        for _ in range(2):
            uniforms.append(samples(phi.lazy.uniform(generator=generator), like))
            normals.append(samples(phi.lazy.normal(generator=generator), like))
            drawn = some_draws(phi.lazy.draws(generator=generator), 2, like)
            uniforms, normals = uniforms + list(drawn[:2]), normals + list(drawn[2:])
    assert generator.offset == 2 * (4 + 4 + 2**23)
    columns = np.array([*uniforms, *scipy.special.ndtr(normals)], "f8")
    columns = np.vstack([columns, *(np.roll(columns[:2], lag, 1) for lag in (1, 2, 4))])
    assert min(scipy.stats.kstest(each, "uniform").pvalue for each in columns) > 1e-3
    for power in 1, 2:
        correlations = np.corrcoef((columns - 0.5) ** power) - np.eye(len(columns))
        assert abs(correlations).max() < 4.5 / np.sqrt(like.size)


def test_indices_shapes_and_promotion(device):
    kernel = phi.ElementwiseKernel(lambda x, i, j, p: x + 100 * i + 10 * j + p)
    lazies = phi.lazy.index(0), phi.lazy.index(-1), phi.lazy.index(shape=(3, 1))
    i, j, k = np.indices((2, 3, 4))
    want = (100 * i + 10 * k + j).astype("f2")
    assert_same_bits(device.call(kernel, np.zeros((2, 1, 4), "f2"), *lazies), want)
    rows = device.call(samples, made("uniform", shape=(3, 1)), np.zeros((3, 4), "i4"))
    assert_as_defined(rows, "uniform", positions=np.arange(3)[:, None])


def test_a_random_operand_is_a_value_in_every_kind_of_kernel(device):
    u = made("uniform", shape=(4, 6))
    want = references.uniforms(SEED, OFFSET, np.arange(24).reshape(4, 6))
    for axis in 0, 1:
        assert_same_bits(device.call(reduction("max"), u, axis=axis), want.max(axis))
    backwards = np.maximum.accumulate(want[:, ::-1], 1)[:, ::-1]
    assert_same_bits(
        device.call(scan("max"), pickle.loads(pickle.dumps(u)), reverse=True), backwards
    )


def test_an_estimate_of_pi_needs_no_array(device):
    inside = phi.ReduceKernel("mean")(lambda x, y: x * x + y * y < 1)
    count, generator = device.size(400, 4_000_000), phi.Generator(3)
    x, y = (phi.lazy.uniform(generator=generator, shape=count) for _ in range(2))
    assert abs(4 * device.call(inside, x, y) - np.pi) < 4 * 1.65 / np.sqrt(count)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "needs a shape", lambda: samples(phi.lazy.uniform(), 1.0)),
        (ValueError, "must broadcast", lambda: samples(phi.lazy.index(shape=2), np.ones(3))),
        (ValueError, "axis of a lazy index", lambda: samples(phi.lazy.index(1), np.ones(3))),
        (ValueError, "axis of a lazy index", lambda: phi.lazy.index(2, shape=(2, 2))),
        (ValueError, "no negative length", lambda: phi.lazy.normal(shape=(2, -1))),
        (ValueError, "number of elements", lambda: phi.lazy.normal(shape=(2**40, 2**40))),
        (TypeError, "must be an integer", lambda: phi.lazy.uniform(shape=1e6)),
        (TypeError, "numba_phi.Generator", lambda: phi.lazy.uniform(generator=1)),
        (TypeError, "must return a number", lambda: samples(made("draws"), np.ones(3))),
        (TypeError, "has no memory", lambda: phi.flip(phi.lazy.index(shape=3), 0)),
        (TypeError, "no lazy operand", lambda: phi.ForRange(lambda i, u: None)(1, made("normal"))),
        (TypeError, "uniform.*float64", lambda: some_draws(made("draws"), 0.5, np.ones(3))),
    ],
)
def test_bad_input_is_refused(error, message, call):
    with pytest.raises(error, match=message):
        call()
