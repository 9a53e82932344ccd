"""softmax, log_softmax, layer_norm, rms_norm and cross_entropy."""

import json
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import scipy.special

import numba_phi as phi
from frameworks import Torch
from support import BFLOAT16, DATA, HAS_GPU, assert_close, assert_same_bits, sample

with np.load(DATA / "paddle_rows.npz") as archive:
    ARRAYS = dict(archive)
CASES = list(enumerate(json.loads(str(ARRAYS["index"]))))
INF = np.inf


def arrays_of(k, case):
    return {name: ARRAYS[f"{k} {name}"] for name in case["arrays"]}


@pytest.mark.parametrize(
    ("k", "case"),
    [
        pytest.param(*x, marks=[pytest.mark.slow] * (x[0] % 5 > 0), id=f"{x[0]}-{x[1]['op']}")
        for x in CASES
    ],
)
def test_a_case_recorded_from_paddle(k, case):
    f, arrays = Torch(), arrays_of(k, case)
    moving = [name for name in arrays if f"{k} grad {name}" in ARRAYS]
    tensors = {name: f.put(x).requires_grad_(name in moving) for name, x in arrays.items()}
    out = getattr(phi, case["op"])(**tensors, **case["options"])
    if "label_smoothing" in case["options"] and out.ndim == 1:  # Paddle then keeps the class axis
        out = out[:, None]
    np.testing.assert_allclose(*f.get(out), ARRAYS[f"{k} out"], 1e-6, 1e-9, strict=True)
    out.backward(f.put(ARRAYS[f"{k} out_grad"]))
    for name in moving:
        np.testing.assert_allclose(
            *f.get(tensors[name].grad), ARRAYS[f"{k} grad {name}"], 1e-6, 1e-9
        )


def test_masked_rows_and_rows_that_have_no_softmax(device):
    x = np.float32(
        [[0, -INF, 1], [-1e9, -1e9, -1e9], [-INF] * 3, [0, INF, 1], [0, np.nan, 1], [0, -1e9, -200]]
    )
    with np.errstate(invalid="ignore"):
        wanted = scipy.special.log_softmax(x.astype("f8"), -1)
    wanted[2:5] = np.nan
    assert_close(device.call(phi.softmax, x), np.exp(wanted).astype("f4"), 4)
    found = device.call(phi.log_softmax, x)
    assert_close(found[[0, 1, 2, 4, 5]], wanted[[0, 1, 2, 4, 5]], 4, 1e-30)
    assert np.isnan(found[3]).all()


def test_a_number_an_empty_array_and_a_cast():
    assert (phi.softmax(np.array(3.0)), phi.log_softmax(np.array(3.0))) == (1, 0)
    for shape in (0, 3), (3, 0):
        x = np.zeros(shape, "f4")
        assert phi.softmax(x).shape == phi.layer_norm(x, shape[1]).shape == shape
    assert phi.softmax(np.int32([1, 1]), dtype="float16").tolist() == [0.5, 0.5]
    assert np.isnan(phi.cross_entropy(np.zeros((0, 3)), np.zeros(0, int)))
    assert phi.cross_entropy(np.full((2, 3), np.nan), [-100, -100]) == 0


def test_a_large_mean_with_a_small_variance(device):
    x = (1e4 + sample(device.size((2, 12), (5, 1000)), "f8") * 0.01).astype("f4")
    centered = x - x.astype("f8").mean(-1, keepdims=True)
    wanted = centered / centered.std(-1, keepdims=True)
    assert_close(device.call(phi.layer_norm, x, x.shape[1], epsilon=0.0), wanted, 8, 1)


def test_a_confident_row_keeps_its_tiny_loss_and_gradient():
    f = Torch()
    x = f.put([[30.0, 2.0, -1.0], [0.0, -INF, -200.0], [1.0, INF, 0.0]]).bfloat16().requires_grad_()
    loss = phi.cross_entropy(x, f.put([0, 0, -100]), reduction="sum")
    loss.backward()
    others = np.exp([-28.0, -31.0])
    assert_close(*f.get(loss), others.sum(), 1)
    assert_close(*f.get(x.grad), [[-others.sum(), *others], [0, 0, 0], [0, 0, 0]], 1)


def test_a_loss_that_is_subnormal_has_a_finite_gradient():
    f = Torch()
    x = f.put([[95.0, 0, 0]]).requires_grad_()
    phi.cross_entropy(x, f.put([0])).backward()
    np.testing.assert_allclose(*f.get(x.grad), np.exp(-95) * np.array([[-2, 1, 1]]), 1e-3)


@pytest.mark.parametrize("label", [3, -1])
def test_a_label_out_of_range(device, label):
    x, labels = sample((2, 3)), np.array([0, label])
    with pytest.raises(IndexError, match="out of bounds"):
        phi.cross_entropy(x, labels)
    if device.name == "gpu":
        found = device.call(phi.cross_entropy, x, labels, reduction="none")
        assert np.isnan(found).tolist() == [False, True]


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_the_mean_leaves_ignored_rows_out_as_pytorch_does(smoothing):
    f = Torch()
    x, labels = f.put(sample((5, 7), "f8")), f.put([1, -100, 6, -100, 0])
    wanted = f.xp.nn.functional.cross_entropy(x, labels, label_smoothing=smoothing)
    f.xp.testing.assert_close(phi.cross_entropy(x, labels, label_smoothing=smoothing), wanted)


def test_rms_norm_and_its_gradients_equal_pytorchs():
    f = Torch()
    xs, grad = (
        [f.put(sample(s, "f8")) for s in [(3, 4, 5), (4, 5)]],
        f.put(sample((3, 4, 5), "f8", 1)),
    )
    ours, theirs = (
        [
            norm(xs[0], [4, 5], xs[1], 0.1),
            *f.vjp(lambda x, w, norm=norm: norm(x, [4, 5], w, 0.1), xs, [grad]),
        ]
        for norm in (phi.rms_norm, f.xp.nn.functional.rms_norm)
    )
    f.xp.testing.assert_close(ours, theirs)


def test_a_result_has_the_dtype_of_the_input_or_float32_under_autocast():
    x, w = sample((2, 4), BFLOAT16), np.ones(4, "f4")
    assert phi.layer_norm(x, 4, w, w).dtype == phi.rms_norm(x, 4, w).dtype == BFLOAT16
    f = Torch()
    x, w = f.put(x.astype("f4")).bfloat16(), f.put(w)
    with f.xp.autocast("cuda" if HAS_GPU else "cpu", f.xp.bfloat16):
        found = phi.softmax(x), phi.layer_norm(x, 4, w), phi.cross_entropy(x, f.put([0, 1]))
        found += (phi.grid_sample(x[None, None], x.reshape(1, 2, 2, 2)),)
    assert {y.dtype for y in found} == {f.xp.float32}


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda x: phi.softmax(x, 2), ValueError, r"softmax: axis must be in \[-2, 2\)"),
        (lambda x: phi.softmax(x.astype(int)), TypeError, "softmax: the dtype of x must be"),
        (lambda x: phi.layer_norm(x, 2), ValueError, "must end in normalized_shape"),
        (lambda x: phi.layer_norm(x, 3, x[0, :1]), ValueError, r"weight must have shape \[3\]"),
        (lambda x: phi.rms_norm(x, 3, eps=-1), ValueError, "must not be negative"),
        (lambda x: phi.cross_entropy(x, [0]), ValueError, r"label must have shape \[2\]"),
        (lambda x: phi.cross_entropy(x, x), TypeError, "the dtype of label"),
        (lambda x: phi.cross_entropy(x, [0, 1], reduction="all"), ValueError, "reduction must"),
    ],
)
def test_bad_arguments(call, error, text):
    with pytest.raises(error, match=text) as raised:
        call(np.zeros((2, 3)))
    assert "traced" not in str(raised.value)


@pytest.mark.parametrize(
    ("file", "name", "args"),
    [
        ("softmax", "log_softmax", []),
        ("norms", "layer_norm", [2]),
        ("cross_entropy", "cross_entropy", [np.zeros((1, 2, 2), int)]),
        ("grid_sample", "grid_sample", [sample((1, 2, 2, 2))]),
    ],
)
def test_a_copy_of_the_file_runs_on_public_names(tmp_path, file, name, args):
    source = (Path(phi.__file__).parent / "kernels" / f"{file}.py").read_text("utf-8")
    (tmp_path / "mine.py").write_text(re.sub(r"from \.\S+", "from numba_phi", source), "utf-8")
    mine, x = runpy.run_path(str(tmp_path / "mine.py"))[name], sample((1, 2, 2, 2))
    assert_same_bits(mine(x, *args), getattr(phi, name)(x, *args))
