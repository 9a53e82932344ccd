"""partial_concat through shared memory: every shape of tile, beside NumPy."""

import numpy as np
import pytest

import numba_phi as phi
from support import LAYOUTS, assert_same_bits, fetch, sample


@pytest.mark.parametrize("layout", ["late start", "fortran", "reversed"])
@pytest.mark.parametrize(("count", "dtype"), [(1, "u1"), (3, "u1"), (2, "f2"), (9, "u1")])
def test_windows_of_any_length_meet_exactly(device, count, dtype, layout):
    rng, size = np.random.default_rng(count), device.size(400, 60_000)
    for length in 1, 3, 16, 21, 64, size // 3, size // 2 + 1:
        rows, start = size // length + 1, int(rng.integers(3))
        xs = [LAYOUTS[layout](sample((rows, length + 2), dtype, seed)) for seed in range(count)]
        want = np.hstack([x[:, start : start + length] for x in xs])
        assert_same_bits(device.call(phi.partial_concat, xs, start, length), want)


@pytest.mark.parametrize("dtype", ["u1", "f2"])
def test_the_memory_around_the_rows_of_out_is_kept(device, dtype):
    cases = [(70, 5, 1, 0), (3, 150, 3, 2), (9, 8, 0, 16), (1, 1, 7, 1)]
    for rows, length, before, after in [*cases, (device.size(40, 40_000), 1, 2, 11)]:
        xs = [sample((rows, length), dtype, seed) for seed in range(3)]
        want = sample((rows, before + 3 * length + after), dtype, 9)
        whole, window = device.put(want.copy()), np.s_[:, before : before + 3 * length]
        phi.partial_concat(device.put(xs), out=whole[window])
        want[window] = np.hstack(xs)
        assert_same_bits(fetch(whole), want)


def test_inputs_may_each_have_a_layout_of_their_own(device):
    xs = [layout(sample((9, 7), "u1", seed)) for seed, layout in enumerate(LAYOUTS.values())]
    assert_same_bits(device.call(phi.partial_concat, xs, 2), np.hstack([x[:, 2:] for x in xs]))
