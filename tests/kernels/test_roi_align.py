"""roi_align: Paddle's cases, odd boxes, and its gradient. The operators' table has the rest."""

import importlib
import json
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import numba_phi as phi
from frameworks import Torch
from numba_phi.bench import references
from support import DATA, HAS_GPU, assert_same_bits, sample

MODULE = importlib.import_module("numba_phi.kernels.roi_align")
with np.load(DATA / "paddle_roi_align.npz") as archive:
    ARRAYS = dict(archive)
CASES = json.loads(str(ARRAYS["index"]))


def both_passes(x, boxes, counts, grad, *options, **named):
    f = Torch()
    x, boxes, counts = f.put(x).requires_grad_(), f.put(boxes), f.put(np.int32(counts))
    out = phi.roi_align(x, boxes, counts, *options, **named)
    with phi.backend("cpu"):
        out.backward(f.put(grad))
    return f.get([out, x.grad])


@pytest.fixture(autouse=True)
def _compiled():
    with phi.backend("cpu"):
        yield


def test_the_cases_recorded_from_paddle():
    for k, options in enumerate(CASES):
        arrays = [ARRAYS[f"{k} {name}"] for name in ("x", "boxes", "boxes_num", "out_grad")]
        tolerance = 2e-5 if arrays[0].dtype == "f4" else 1e-6  # Paddle's samples are float32
        for got, name in zip(both_passes(*arrays, **options), ["out", "x_grad"], strict=True):
            want = ARRAYS[f"{k} {name}"]
            np.testing.assert_allclose(got, want, tolerance, tolerance, strict=True, err_msg=f"{k}")


@given(
    counts=st.lists(st.sampled_from([0, 1, 5, 70]), min_size=1, max_size=3),
    shape=st.tuples(st.sampled_from([1, 7, 8, 19, 32, 37]), st.integers(1, 20), st.integers(1, 20)),
    size=st.tuples(st.integers(1, 7), st.integers(1, 7)),
    options=st.tuples(st.sampled_from([1.0, 0.3]), st.integers(-1, 3), st.booleans()),
    spread=st.sampled_from([0.01, 1, 10, 100]),
)
def test_random_boxes_in_both_passes(counts, shape, size, options, spread):
    x, corners = sample((len(counts), *shape), "f8"), sample((sum(counts), 2), "f8", 1, -5, 25)
    boxes = np.hstack([corners, corners + spread * sample(corners.shape, "f8", 2, -0.2, 1)])
    grad = sample((len(boxes), shape[0], *size), "f8", 3)
    found = both_passes(x, boxes, counts, grad, size, *options)
    for got, given_grad in zip(found, [None, grad], strict=True):
        want = references.roi_align(x, boxes, counts, size, *options, given_grad)
        np.testing.assert_allclose(got, want, 1e-11, 1e-11, strict=True)


@pytest.mark.parametrize("side", [1, 12], ids=["small", "wide enough for a copy"])
def test_each_order_of_the_threads_gives_the_same_bits(device, side):
    x, corners = sample((1, 17, 5, 13)), sample((20, 2), "f4", 1, -1, 2)
    args = np.hstack([corners, corners + side]), [20], (3, 1 + (side == 1)), 1.0, -1, True
    got = device.call(phi.roi_align, x, *args)
    last = x.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)
    assert_same_bits(device.call(phi.roi_align, last, *args), got)
    np.testing.assert_allclose(got, references.roi_align(x, *args, None), 1e-5, 1e-6)
    x_grad = device.call(MODULE._ROI_ALIGN_GRAD, got, x.shape, args[0], (20,), *args[2:])
    np.testing.assert_allclose(x_grad, references.roi_align(x, *args, got), 1e-5, 1e-5)


@pytest.mark.parametrize("ratio", [-1, 2])
def test_odd_boxes(ratio):
    x, inf = np.arange(20, dtype="f4").reshape(1, 1, 4, 5), np.inf
    odd = [[2, 1.5, 2, 1.5], [2, 1.5, 0, 1], [0, np.nan, 3, 3], [0, 0, 1e30, 1e30]]
    boxes = np.float32([*odd, [-inf, -inf, inf, inf], [inf, 0, inf, 3], [-1e12, 0, 1e12, 3]])
    out, x_grad = both_passes(x, boxes, [7], np.ones((7, 1, 2, 2), "f4"), 2, 1.0, ratio)
    want = np.float32([6.5, 6.5, np.nan, 0, 0, 0, 0])
    np.testing.assert_allclose(out, np.broadcast_to(want[:, None, None, None], out.shape), 0, 1e-9)
    np.testing.assert_allclose(x_grad, 4 * ((x == 6) | (x == 7)), 0, 1e-9)


@pytest.mark.slow
def test_both_passes_pass_a_check_on_odd_boxes():
    boxes = np.float32([[2, 1.5, 0, 1], [0, np.nan, 3, 3], [-1e12, 0, np.inf, 3], [-2, 0, 4, 9]])
    args = sample((2, 9, 4, 5)), boxes, np.int32([1, 3]), (2, 3), 1.0, -1, True
    assert phi.testing.check(MODULE._ROI_ALIGN, *args)["gradient"] == "passed"


def test_a_sample_on_the_border_counts():
    """The rows' samples are -7, -6, ..., 3. Paddle rounds -1 down, but not in its gradient."""
    out = phi.roi_align(np.ones((1, 1, 3, 9), "f4"), np.float32([[2, -7, 3, 4]]), None, 1)
    assert out.item() == pytest.approx(5 / 11)


def test_a_nan_stays_in_the_bins_that_sample_it():
    x = np.zeros((1, 1, 8, 8), "f4")
    x[..., 3, 3] = np.nan
    boxes = np.float32([[0, 0, 8, 8]])
    assert np.isnan(phi.roi_align(x, boxes, None, 2)).ravel().tolist() == [1, 0, 0, 0]
    assert not np.isnan(phi.roi_align(x, boxes, None, 1, sampling_ratio=2)).any()


def test_no_pixels_and_no_channels():
    for shape in (1, 2, 0, 3), (1, 0, 3, 3):
        grad = np.ones((1, shape[1], 2, 2), "f4")
        out, x_grad = both_passes(np.ones(shape, "f4"), np.float32([[0, 0, 1, 1]]), [1], grad, 2)
        assert_same_bits([out, x_grad], [0 * grad, np.ones(shape, "f4")])


def test_wrong_counts_on_a_device_give_nan_in_both_passes(device):
    x, boxes = device.put([sample((2, 1, 3, 3)), np.float32([[0, 0, 2, 2]] * 2)])
    for wrong in [1, 2], [3, -1], [2**62, 2**62]:
        counts, options = device.put(np.int64(wrong)), ((1, 1), 1.0, -1, True)
        if device.backend == "cpu":
            with pytest.raises(ValueError, match="add up to the 2 boxes"):
                phi.roi_align(x, boxes, counts, 1)
            continue
        out = phi.roi_align(x, boxes, counts, 1)
        x_grad = MODULE._ROI_ALIGN_GRAD(phi.poisson_grad(out), x.shape, boxes, counts, *options)
        assert np.isnan(phi.to_numpy(out)).all()
        assert np.isnan(phi.to_numpy(x_grad)).all()


def test_the_gradient_of_overlapping_boxes_has_the_same_bits_on_each_run_and_backend():
    x, corners = sample((1, 33, 12, 12)), sample((500, 2), "f4", 1, 0, 3)
    args = np.hstack([corners, corners + 8]), (500,), (7, 7), 1.0, -1, True
    grad = sample((500, 33, 7, 7), "f4", 2)
    first = MODULE._ROI_ALIGN_GRAD(grad, x.shape, *args)
    for _ in range(3):
        with phi.backend("cuda" if HAS_GPU else "cpu"):
            assert_same_bits(MODULE._ROI_ALIGN_GRAD(grad, x.shape, *args), first)


def test_boxes_that_need_a_gradient_are_refused_and_counts_may_stay_on_the_host():
    f = Torch()
    x, boxes = f.put(sample((1, 1, 3, 3))), f.put(np.float32([[0, 0, 2, 2]])).requires_grad_()
    out = phi.roi_align(x, boxes, f.xp.tensor([1]), 1)
    with pytest.raises(TypeError, match="roi_align: has no gradient for boxes"):
        out.sum().backward()


@pytest.mark.slow
def test_a_copy_of_the_file_runs_on_public_names(tmp_path):
    source = Path(MODULE.__file__).read_text("utf-8")
    source = re.sub(r"from \S+ import cuda", "from numba import cuda", source)
    (tmp_path / "mine.py").write_text(re.sub(r"from \.\S+", "from numba_phi", source), "utf-8")
    mine = runpy.run_path(str(tmp_path / "mine.py"))["roi_align"]
    args = sample((1, 2, 5, 5)), np.float32([[0, 1, 4, 4]]), None, 2
    assert_same_bits(mine(*args), phi.roi_align(*args))
