"""Philox, and the generator that holds its seed and offset."""

import csv
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import numba_phi as phi
from numba_phi.bench.references import uniforms
from support import DATA, run_python

with open(DATA / "curand_philox.csv") as file:
    CURAND = np.array([list(map(int, row)) for row in list(csv.reader(file))[1:]], np.uint64)


def test_philox_matches_every_row_from_curand(device):
    """A row whose offset is no multiple of 4 starts inside a block."""
    kernel = phi.ElementwiseKernel(lambda *args: phi.device.philox(*args), out_dtypes=["u4"] * 4)
    seed, subsequence, offset = CURAND[:, :3].T[..., None]
    skipped = offset % np.uint64(4)
    blocks = offset - skipped + np.arange(0, 16, 4, np.uint64)
    words = np.stack(device.call(kernel, seed, subsequence, blocks), -1).reshape(len(CURAND), -1)
    got = np.take_along_axis(words, skipped.astype(int) + np.arange(10), 1)
    np.testing.assert_array_equal(got, CURAND[:, 3:])


def test_the_independent_philox_matches_curand():
    rows = [row for row in CURAND.tolist() if row[2] % 4 == 0 and row[1] < 2**63]
    assert len(rows) > 10
    for seed, subsequence, offset, a, b, c, d, *_ in rows:
        want = [(((high << 32 | low) >> 12) + 0.5) / 2**52 for high, low in ((a, b), (c, d))]
        positions = np.array([2 * subsequence, 2 * subsequence + 1], np.uint64)
        assert uniforms(seed, offset, positions).tolist() == want


def test_uniform_matches_the_independent_philox(device):
    kernel = phi.ElementwiseKernel(lambda i: phi.device.uniform(2**63 + 5, i, 2**35))
    positions = np.r_[0:9, 2**32 - 2 : 2**32 + 2, 2**40 + 1]
    want = uniforms(2**63 + 5, 2**35, positions)
    np.testing.assert_array_equal(device.call(kernel, positions), want)


def test_state_offsets_and_pickling():
    generator = phi.Generator(np.uint64(2**64 - 1), 2**64 - 4)
    assert generator.increment_offset(12) == (2**64 - 1, 2**64 - 4)
    assert (generator.seed, generator.offset) == generator.get_state() == (2**64 - 1, 8)
    assert pickle.loads(pickle.dumps(generator)).get_state() == generator.get_state()


@pytest.mark.parametrize(
    ("error", "change"),
    [
        (ValueError, lambda g: g.set_state((-1, 0))),
        (ValueError, lambda g: g.set_state((2**64, 0))),
        (ValueError, lambda g: g.set_state((7, 2))),
        (TypeError, lambda g: g.set_state((1.0, 0))),
        (TypeError, lambda g: g.set_state(3)),
        (ValueError, lambda g: g.increment_offset(3)),
        (ValueError, lambda g: g.increment_offset(-4)),
    ],
)
def test_a_bad_state_changes_nothing(error, change):
    generator = phi.Generator(1, 4)
    with pytest.raises(error, match=r"^Generator"):
        change(generator)
    assert generator.get_state() == (1, 4)


def test_threads_never_get_one_offset_twice():
    generator = phi.Generator(0)

    def take(_):
        return [generator.increment_offset(4)[1] for _ in range(5000)]

    with ThreadPoolExecutor(8) as pool:
        offsets = np.sort(np.ravel(list(pool.map(take, range(8)))))
    np.testing.assert_array_equal(offsets, 4 * np.arange(40_000))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_draws_its_own_samples_on_its_own_threads():
    printed = run_python(
        """
        import os, warnings, numpy as np, numba_phi as phi
        rates = np.full(1 << 20, 1e6)
        phi.seed(1)
        phi.poisson(rates)
        warnings.simplefilter("ignore", DeprecationWarning)
        if os.fork():
            os.wait()
        print(phi.poisson(rates)[-4:].tolist(), flush=True)
        """,
        NUMBA_PHI_BACKEND="cpu",
        NUMBA_NUM_THREADS=3,
    )
    child, parent = printed.splitlines()
    assert child != parent


def test_spawned_generators_are_new_repeatable_and_independent():
    parent = phi.Generator(7)
    children = parent.spawn(2) + pickle.loads(pickle.dumps(parent)).spawn(2)
    children += [*children[0].spawn(1), *phi.Generator(7, 4).spawn(1)]
    assert parent.get_state() == (7, 0)
    assert [x.seed for x in phi.Generator(7).spawn(4)] == [x.seed for x in children[:4]]
    samples = [phi.poisson(np.full(400, 1e3), generator=x) for x in (parent, *children)]
    assert abs(np.corrcoef(samples) - np.eye(7)).max() < 0.2
    with pytest.raises(ValueError, match="must not be negative"):
        parent.spawn(-1)


def test_paddles_names_for_arguments():
    x = np.arange(8.0).reshape(2, 2, 2)
    assert phi.flatten(input=x, start_dim=0, end_dim=1, name="f").shape == (4, 2)
    assert phi.tril(input=x, name="t").tolist() == np.tril(x).tolist()
    assert phi.flip(x, 0, "name").tolist() == x[::-1].tolist()
    for call in lambda: phi.triu(x, input=x), lambda: phi.triu(), lambda: phi.digamma(x, x):
        with pytest.raises(TypeError, match=r"x and input|name must be a string"):
            call()
