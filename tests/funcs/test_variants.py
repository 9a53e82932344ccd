"""Every kernel variant, with both index widths, and the arithmetic under them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from numba_phi.compiler.primitives.memory import CheckedPointer
from numba_phi.core.adapters import NUMPY, SIMULATED_DEVICE, ArrayInfo
from numba_phi.funcs.indexing import Divisor, divide, divisor, merge_axes
from numba_phi.funcs.variants import Access, OffsetMode
from numba_phi.kernels.flip import FLIP
from support import assert_same_bits, launches
from variant_table import VARIANTS, traits


def test_the_table_has_every_access_and_offset_mode():
    assert set().union(*(variant.traits for variant in VARIANTS.values())) >= {*Access, *OffsetMode}


@pytest.mark.parametrize("width", [32, 64])
@pytest.mark.parametrize("name", VARIANTS)
def test_variant(device, name, width):
    call, reference, arrays, wanted, forced = VARIANTS[name]
    want = reference(*arrays)
    with launches(index_width=width, **forced) as made:
        assert_same_bits(device.call(call, *arrays), want)
    if device.name != "cpu":
        assert wanted <= traits(made[0])


@pytest.mark.parametrize(
    ("length", "stride", "width"),
    [(2**30, 1, 32), (2**31 - 1, 1, 64), (2**31 + 5, 0, 64), (3, 2**30, 64), (3, -(2**30), 64)],
)
def test_indices_widen_before_they_could_overflow(length, stride, width):
    """Only planned, so it takes no memory."""
    x = ArrayInfo((length,), (stride,), np.dtype("u1"), SIMULATED_DEVICE, 1)
    with launches() as made:
        FLIP.plans(((0,),), 0, (NUMPY, *x))
    assert 8 * made[0].args[0].space.size.dtype.itemsize == width


@pytest.mark.parametrize("width", [32, 64])
@given(data=st.data())
def test_division_by_multiplication(width, data):
    top = 2 ** (width - 1) - 1
    value = data.draw(st.integers(1, top) | st.integers(1, 300))
    _, multiplier, shift = divisor(value, width)
    by = Divisor(value, multiplier.type.dtype.type(*multiplier.values), *shift.values)
    multiple = top // value * value
    for index in 0, multiple - 1, multiple, top, data.draw(st.integers(0, top)):
        assert divide(by, index) == index // value


def test_axes_merge_only_where_every_operand_allows():
    strides = [(12, 12, 4, 1), (0, 0, 4, 1)]
    assert merge_axes((2, 1, 3, 4), strides, (3, 2, 1, 0)) == ([12, 2], [[1, 12], [1, 0]])


def test_the_simulators_pointers_catch_what_a_gpu_would_not_survive():
    memory = np.zeros(12, "f4")
    pointer = CheckedPointer(memory.ctypes.data + -memory.ctypes.data % 16, memory.dtype, 0, 7)
    with pytest.raises(MemoryError, match="misaligned"):
        pointer.vector(2, 4)
    for access in lambda: pointer.vector(4, 4), lambda: pointer[-1], lambda: pointer[7]:
        with pytest.raises(IndexError):
            access()
