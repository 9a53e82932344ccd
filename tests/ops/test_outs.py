"""An `out` is written in place unless it shares a byte with another array of the call."""

import numpy as np
import pytest

import numba_phi as phi
from support import fetch, launches, sample

both = phi.ElementwiseKernel(lambda a: (a + 1, a * 2))
PARTS = {
    "halves": (np.s_[:, :64], np.s_[:, 64:128], np.s_[:, 128:]),
    "interleaved": (np.s_[:, 0::3], np.s_[:, 1::3], np.s_[:, 2::3]),
}


@pytest.mark.parametrize("parts", PARTS)
def test_parts_of_one_array_that_share_no_byte_need_no_temporary_array(device, parts):
    for rows in 2, 3:
        want = sample((rows, 192))
        first, second, source = PARTS[parts]
        y = device.put(want.copy())
        with launches() as made:
            both(y[source], out=(y[first], y[second]))
        want[first], want[second] = want[source] + 1, want[source] * 2
        np.testing.assert_array_equal(fetch(y), want)
        assert len(made) == 1


def test_one_recording_tells_parts_that_overlap_from_parts_that_do_not():
    for shift in 64, 63, 64, 1:
        y = sample((3, 192))
        want = y.copy()
        with phi.backend("cpu"):
            phi.flip(y[:, :64], 1, out=y[:, shift : shift + 64])
        want[:, shift : shift + 64] = want[:, 63::-1].copy()
        np.testing.assert_array_equal(y, want)
