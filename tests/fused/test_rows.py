"""The loop over rows, in each way that it shares a row out among threads."""

from unittest import mock

import numpy as np
import pytest

import numba_phi as phi
from numba_phi.funcs.rows import launch
from support import (
    BFLOAT16,
    LAYOUTS,
    Device,
    assert_close,
    assert_same_bits,
    fetch,
    launches,
    sample,
)


def body(x, w, axis):
    centered = x - x.mean(axis, keepdims=True)
    y = centered / np.sqrt((centered * centered).mean(axis, keepdims=True) + 0.01) * w
    return y, x.argmax(axis), abs(x).max(axis)


def gradients(x, w, axis, grad):
    """Those of the first result, by hand."""
    centered = x - x.mean(axis, keepdims=True)
    scale = ((centered**2).mean(axis, keepdims=True) + 0.01) ** -0.5
    unit, weighted = centered * scale, grad * w
    own = weighted - weighted.mean(axis, keepdims=True)
    others = tuple(k for k in range(x.ndim) if k != axis % x.ndim)
    for_x = scale * (own - unit * (weighted * unit).mean(axis, keepdims=True))
    return for_x, (grad * unit).sum(others, keepdims=True)


NORM = phi.FusedKernel(body)


def check(device, shape, axis, dtype="f4", layout=lambda x: x):
    x, grad = layout(sample(shape, dtype)), sample(shape, dtype, 1)
    w = sample([n if k == axis % len(shape) else 1 for k, n in enumerate(shape)], dtype, 2)
    wide = [each.astype("f8") for each in (x, w, grad)]
    ulps = 1 if x.itemsize == 2 else 32
    (y, places, sizes), wanted = device.call(NORM, x, w, axis), body(*wide[:2], axis)
    assert_close(y, wanted[0], ulps, 1)
    assert (places == wanted[1]).all() and (sizes == wanted[2]).all()
    found = device.call(NORM.grad, x, w, axis, out_grad=(grad, None, None))
    for got, want in zip(found, gradients(*wide[:2], axis, wide[2]), strict=False):
        assert_close(got, want, ulps, abs(want).max())


@pytest.mark.parametrize(
    ("simulated", "compiled"),
    [
        ((9, 2), (1001, 3)),
        ((5, 8), (300, 128)),
        ((3, 16), (70, 4096)),
        ((3, 31), (67, 1001)),
        ((2, 67), (9, 50257)),
        ((2, 72), (3, 400_000)),
    ],
    ids=["tiny", "short", "block", "ragged", "long", "longest"],
)
def test_rows_of_any_length(device, simulated, compiled):
    check(device, device.size(simulated, compiled), -1)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BFLOAT16, "f2", "f4", "f8"], ids=str)
@pytest.mark.parametrize(
    "shape",
    [(40_000, 7), (5000, 96), (3000, 768), (1500, 5120), (700, 16384), (300, 30001), (70, 131072)],
    ids=str,
)
def test_many_rows_in_warps_blocks_and_clusters(shape, dtype):
    check(Device("gpu"), shape, -1, dtype)


@pytest.mark.parametrize("axis", [0, 1])
def test_rows_along_an_outer_axis(device, axis):
    check(device, device.size((3, 5, 4), (19, 300, 70)), axis)


@pytest.mark.parametrize("layout", ["fortran", "sliced", "reversed", "late start", "broadcast"])
def test_rows_in_any_layout(device, layout):
    check(device, device.size((3, 8), (37, 512)), -1, BFLOAT16, LAYOUTS[layout])


@pytest.mark.parametrize("shape", [(65536, 4096), (8192, 8192), (64, 1024, 768)], ids=str)
def test_each_pass_of_a_norm_is_one_loop(shape):
    kernel = phi.FusedKernel(lambda x, w: x / np.sqrt((x * x).mean(-1, keepdims=True)) * w)
    forward, backward = kernel.explain(np.empty(shape, "f2"), np.empty(shape[-1], "f2")).split(
        "backward"
    )
    assert " 2. " not in forward + backward
    assert "writes the result, saved fold 1" in forward and "1 sum across them" in backward


def test_the_simulator_sums_across_rows_as_a_gpu_does(device):
    with (
        mock.patch.object(launch, "_SMALL", 0),
        mock.patch.object(launch, "_ENOUGH_THREADS", 1),
        launches() as made,
    ):
        check(device, (21, 16), -1)
    assert ("sum_rows" in {x.name for x in made}) == (device.name != "cpu")


def test_a_long_softmax_merges_its_maximum_and_its_sum(device):
    x = sample((5, device.size(70, 70_001)), "f4") * 20
    x[1, :-3], x[2], x[3, 9], x[4] = -np.inf, -np.inf, np.nan, np.sort(x[4])
    with np.errstate(invalid="ignore"):
        wanted = np.exp(x - x.astype("f8").max(-1, keepdims=True))
    assert_close(device.call(phi.softmax, x), wanted / wanted.sum(-1, keepdims=True), 64, 1e-6)


def test_a_weights_gradient_has_the_same_bits_on_every_run(device):
    shape = device.size((9, 8), (5000, 512))
    x, w = device.put([sample(shape), sample((1, shape[1]))])
    first, second = (fetch(NORM.grad(x, w, -1, out_grad=(x, None, None))[1]) for _ in range(2))
    assert_same_bits(first, second)


def test_a_new_batch_size_or_number_compiles_nothing():
    kernel = phi.FusedKernel(lambda x, eps: x / (abs(x).sum(-1, keepdims=True) + eps))
    with launches() as made:
        for rows, eps in (50, 0.1), (70, 0.1), (91, 0.25):
            x = sample((rows, 64))
            assert_close(kernel(x, eps), x / (abs(x).sum(-1, keepdims=True) + eps), 4)
    assert len(made) == 1


@pytest.mark.parametrize("shape", [(0, 4), (4, 0)], ids=str)
def test_empty_arrays(device, shape):
    kernel = phi.FusedKernel(lambda x, w: (x * w - x.sum(-1, keepdims=True), (x * w).sum(-1) + 1))
    x, w = np.ones(shape, "f4"), np.ones(shape[1], "f4")
    y, sums = device.call(kernel, x, w)
    assert y.shape == shape and sums.tolist() == [1] * shape[0]
    assert device.call(kernel.grad, x, w, out_grad=(x, sums))[1].tolist() == [0] * shape[1]


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_more_than_two_to_the_31_elements():
    torch = pytest.importorskip("torch")
    x = torch.randn((2**19 + 3, 4096), dtype=torch.bfloat16, device="cuda", requires_grad=True)
    w = torch.ones(4096, device="cuda", requires_grad=True)
    y = phi.rms_norm(x, 4096, w)
    for_x, for_w = torch.autograd.grad(y, [x, w], x.detach().flip(1))
    last = x[-4:].detach().float().requires_grad_()
    wanted = torch.nn.functional.rms_norm(last, [4096], eps=1e-5)
    torch.testing.assert_close(y[-4:], wanted.bfloat16())
    torch.testing.assert_close(
        for_x[-4:], torch.autograd.grad(wanted, last, last.flip(1))[0].bfloat16()
    )
    column = (y[:, 7].double() * x[:, -8].double()).sum()
    assert for_w[7].item() == pytest.approx(column.item(), abs=10)


def test_a_map_takes_in_the_sum_for_a_bias(device):
    kernel = phi.FusedKernel(lambda x, b: np.tanh(x + b))
    assert "2." not in kernel.explain(np.empty((1 << 17, 156), "f4"), np.empty(156, "f4")).split()
    x, grad, b = *(sample(device.size((9, 6), (5001, 156)), "f4", k) for k in range(2)), 0.25
    wanted = grad * (1 - np.tanh(x.astype("f8") + b) ** 2)
    found = device.call(kernel.grad, x, np.full(x.shape[1], b, "f4"), out_grad=grad)
    assert_close(found[0], wanted, 8, 1)
    assert_close(found[1], wanted.sum(0), 8, len(x) ** 0.5)
