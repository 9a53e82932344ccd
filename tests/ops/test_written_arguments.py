"""What a kernel writes reaches the caller's memory, whatever the dtype, overlap and backend."""

import array

import numpy as np
import pytest

import numba_phi as phi
from support import BFLOAT16, LAYOUTS, assert_same_bits, fetch

DTYPES = ["f2", BFLOAT16, "f8", ">f8"]


@phi.ForRange
def next_column(i, out, m):
    out[i] = m[i, 1] + 1


@phi.ForRange
def through_both(i, a, b):
    a[i] = 3
    b[i] += 4


@phi.ForRange
def fill(i, x, out):
    out[i] = x[i]


def views(device, base, *keys):
    """Views of one array on the device, or under the GPU's backend of one on the host."""
    there = device.put(base) if device.name == "gpu" and base.dtype.isnative else base
    return there, [device.put(there[key]) if there is base else there[key] for key in keys]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_write_to_a_view_of_another_argument(device, dtype):
    m = np.zeros((3, 2), dtype)
    next_column(3, m[:, 0], m)  # host arrays, which a GPU works on through copies
    assert m.tolist() == [[1, 0]] * 3
    if device.name == "simulator" or m.dtype.isnative:
        there, (column,) = views(device, np.zeros((3, 2), dtype), np.s_[:, 0])
        next_column(3, column, device.put(there))
        assert fetch(there).tolist() == [[1, 0]] * 3


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_write_through_one_name_is_seen_through_another(device, dtype):
    x = np.zeros(9, dtype)
    through_both(4, x[1::2], x[1:8:2])
    assert x.tolist() == [0, 7] * 4 + [0]
    through_both(9, x, x)
    assert x.tolist() == [7] * 9


def test_an_argument_that_overlaps_itself(device):
    x = np.zeros(3, BFLOAT16)
    twice = np.lib.stride_tricks.as_strided(x.view("u2"), (3, 2), (2, 0)).view(BFLOAT16)

    @phi.ForRange
    def both_names(i, m):
        m[i, 0] = 3
        m[i, 1] += 4

    both_names(3, twice)
    assert x.tolist() == [7] * 3


def test_fields_of_one_record_are_written_apart(device):
    records = np.zeros(3, [("a", "f2"), ("b", "f2"), ("c", "f4")])
    through_both(3, records["a"], records["c"])
    assert records.tolist() == [(3, 0, 4)] * 3


def test_copies_of_shared_memory_in_two_dtypes_are_refused(device):
    x = np.zeros(4, ">f4")
    with pytest.raises(TypeError, match="must have one dtype"):
        through_both(4, x, x.view(">i4"))
    assert not x.any()


def test_an_argument_that_is_only_read_keeps_its_bits(device):
    x = np.array([0x7FC1, 0xFFFF], "u2").view(BFLOAT16)
    fill(2, x, np.zeros(2))
    assert x.view("u2").tolist() == [0x7FC1, 0xFFFF]


@pytest.mark.parametrize(
    "out", [[0.0, 0.0], (0.0, 0.0), range(2), LAYOUTS["read-only"](np.ones(2))]
)
def test_what_cannot_be_written_is_refused(device, out):
    with pytest.raises(TypeError, match=r"^fill: the kernel writes to array 1 .* writable"):
        fill(2, np.ones(2), out)
    fill(2, out, landing := np.full(2, 9.0))
    assert landing.tolist() == list(out)


def test_an_object_that_shares_its_memory_is_written_and_one_that_copies_is_refused(device):
    class Copies:
        def __array__(self, dtype=None, copy=None):
            return np.zeros(2)

    fill(2, [5.0, 6.0], out := array.array("d", [0, 0]))
    assert_same_bits(np.array(out), np.array([5.0, 6.0]))
    with pytest.raises(TypeError, match="writable"):
        fill(2, [5.0, 6.0], Copies())
