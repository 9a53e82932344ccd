"""The rules that hold for every operator, on every backend."""

import inspect

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import numba_phi as phi
from operator_table import TABLE
from support import (
    EVERY_DTYPE,
    LAYOUTS,
    assert_close,
    assert_same_bits,
    fetch,
    sample,
    strided_like,
)


def each(condition=lambda op: True):
    return pytest.mark.parametrize("op", list(filter(condition, TABLE)), ids=lambda op: op.name)


def check(op, got, arrays):
    want = op.reference(*arrays)
    if op.ulps is None:
        assert_same_bits(got, want)
    else:
        assert got.dtype == arrays[0].dtype
        assert_close(got, want, 1 if got.itemsize == 2 else op.ulps, floor=1)


def test_the_table_has_every_dense_operator():
    functions = {name for name in phi.__all__ if inspect.isfunction(getattr(phi, name))}
    ragged = {"pull_box_sparse", "push_box_sparse", "fused_seqpool_cvm", "fused_seqpool_cvm_grad"}
    fused = {"softmax", "log_softmax", "layer_norm", "rms_norm", "cross_entropy", "grid_sample"}
    helpers = {"backend", "seed", "to_device", "to_numpy"}
    assert functions - {op.name for op in TABLE} == ragged | helpers | fused | {"nms"}


@each()
def test_dtypes(device, op):
    for dtype in op.dtypes:
        arrays = op.arrays(op.shape, dtype)
        check(op, device.call(op.call, *arrays), arrays)


@each(lambda op: len(op.dtypes) < len(EVERY_DTYPE))
def test_other_dtypes_are_refused(device, op):
    for dtype in "bool", "complex64":
        with pytest.raises(TypeError, match=f"^{op.name}: the dtype of .* got {dtype}"):
            device.call(op.call, *(x.astype(dtype) for x in op.arrays(op.shape, "f4")))


@each()
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_the_same_bits(device, op, layout):
    arrays = [LAYOUTS[layout](x) for x in op.arrays(op.shape, "f4")]
    plain = [np.array(x, "f4", order="C") for x in arrays]
    assert_same_bits(device.call(op.call, *arrays), device.call(op.call, *plain))


@each()
def test_empty_arrays(device, op):
    arrays = op.arrays((0, *op.shape[1:]), "f4")
    check(op, device.call(op.call, *arrays), arrays)


@each(lambda op: op.ranks)
def test_the_lowest_rank_and_rank_9(device, op):
    for shape in (1,) * op.ranks[0], (2, 1, 2, 2, 1, 2, 2, 2, 3):
        arrays = op.arrays(shape, "f8")
        check(op, device.call(op.call, *arrays), arrays)


@each()
def test_the_result_has_the_kind_of_the_input_which_is_unchanged(device, op):
    arrays = op.arrays(op.shape, "f4")
    there = device.put([x.copy() for x in arrays])
    result = op.call(*there)
    for part in result if isinstance(result, list | tuple) else [result]:
        assert type(part) is type(there[0])
    assert_same_bits(fetch(there), arrays)


@each()
def test_host_arrays_go_to_the_chosen_backend_and_come_back(device, op):
    arrays = [LAYOUTS["reversed"](x) for x in op.arrays(op.shape, "f4")]
    check(op, op.call(*arrays), arrays)


@each(lambda op: op.takes_out)
@pytest.mark.parametrize("layout", ["sliced", "fortran", "swapped"])
def test_out(device, op, layout):
    arrays = op.arrays(op.shape, "f4")
    want = device.call(op.call, *arrays)
    out = device.put(LAYOUTS[layout](np.full_like(want, 7)))
    assert op.call(*device.put(arrays), out=out) is out
    assert_same_bits(fetch(out).astype("f4"), want)


@each(lambda op: op.takes_out)
def test_a_bad_out_is_refused_untouched(device, op):
    arrays = device.put(op.arrays(op.shape, "f4"))
    good = np.full(op.call(*arrays).shape, 7, "f4")
    for error, bad in (ValueError, good[None]), (TypeError, good.astype("f8")):
        out = device.put(bad)
        with pytest.raises(error, match=f"^{op.name}: .*out must"):
            op.call(*arrays, out=out)
        assert (fetch(out) == 7).all()
    with pytest.raises(ValueError, match="out must"):
        op.call(*arrays, out=device.put(np.broadcast_to(np.float32(7), good.shape)))
    with pytest.raises(TypeError, match="out must be an array"):
        op.call(*arrays, out=good.tolist())


@each(lambda op: op.takes_out)
@pytest.mark.parametrize("shift", [0, 1])
def test_an_out_that_overlaps_the_input(device, op, shift):
    first, *others = op.arrays(op.shape, "f4")
    want = device.call(op.call, first, *others)
    memory = device.put(np.r_[first.ravel(), np.zeros(want.size, "f4")])
    x, out = device.view(memory, first.shape, 0), device.view(memory, want.shape, shift)
    assert_same_bits(fetch(op.call(x, *device.put(others), out=out)), want)


@each()
def test_errors_name_the_operator_and_the_argument(device, op):
    arrays = device.put(op.arrays(op.shape, "f4"))
    for error, message, call in op.errors:
        with pytest.raises(error, match=f"^{op.name}: .*{message}"):
            call(*arrays)


def test_numpys_integers_are_integers():
    x = sample((3, 4), low=1, high=2)
    for function in phi.flip, phi.tril, phi.flatten, phi.polygamma, phi.partial_sum:
        assert_same_bits(function(x, np.int8(1)), function(x, 1))


@each(lambda op: op.gradient)
def test_gradients_match_finite_differences(device, op):
    arrays = op.arrays(op.shape, "f8")
    weights = sample(device.call(op.call, *arrays).shape, "f8", 9)
    for k, gradient in enumerate(device.call(op.gradient, weights, *arrays)):
        step = 1e-6 * sample(arrays[k].shape, "f8", 10 + k)
        ahead, behind = (
            device.call(op.call, *arrays[:k], arrays[k] + move, *arrays[k + 1 :])
            for move in (step, -step)
        )
        assert np.vdot(gradient, step) == pytest.approx(np.vdot(weights, ahead - behind) / 2, 1e-6)


@each(lambda op: op.ranks and op.name in ("flip", "tril", "triu", "flatten", "digamma", "poisson"))
@given(data=st.data())
def test_random_shapes_and_strides(device, op, data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 4, 7, 16]), min_size=2, max_size=3))
    dtype = data.draw(st.sampled_from(["f4"] if op.dtypes is not EVERY_DTYPE else ["u1", "f8"]))
    shape[0] = min(shape[0], device.size(3, 16))
    arrays = [data.draw(strided_like(x)) for x in op.arrays(shape, dtype)]
    check(op, device.call(op.call, *arrays), arrays)
