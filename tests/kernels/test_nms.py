"""`nms` against a plain reference. Paddle's results are in test_paddle_cases.py."""

import importlib
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import numba_phi as phi
from numba_phi.kernels import _nms_blocks
from support import BFLOAT16, HAS_GPU, LAYOUTS, assert_same_bits, fetch

nms_module = importlib.import_module("numba_phi.kernels.nms")


def reference(boxes, threshold, scores=None, labels=None, categories=None):
    """Take the best box that is left, drop those that it overlaps, and repeat."""
    labels = np.zeros(len(boxes)) if labels is None else labels
    left = [i for i in range(len(boxes)) if categories is None or labels[i] in categories]
    if scores is not None:
        left.sort(key=lambda i: (0, 0) if np.isnan(scores[i]) else (1, -scores[i]))
    left, kept = np.array(left, int), []
    while left.size:
        best, left = left[0], left[1:]
        kept.append(best)
        a, b = boxes[best], boxes[left]
        with np.errstate(all="ignore"):
            both = (np.minimum(a[2:], b[:, 2:]) - np.maximum(a[:2], b[:, :2])).clip(0).prod(1)
            iou = both / ((a[2:] - a[:2]).prod() + (b[:, 2:] - b[:, :2]).prod(1) - both)
        left = left[~(iou > iou.dtype.type(threshold)) | (labels[left] != labels[best])]
    return np.array(kept, np.int64)


def detections(n, dtype="f4", field=12.0, seed=0):
    rng = np.random.default_rng(seed)
    corners, sizes = rng.uniform(0, field, (n, 2)), rng.uniform(2, 8, (n, 2))
    boxes = np.hstack([corners, corners + sizes])
    return boxes.astype(dtype), rng.random(n).astype(dtype), rng.integers(-1, 3, n)


@pytest.fixture
def small_chunks(monkeypatch):
    """Make a hundred boxes take several tiles, chunks and turns of each loop."""
    monkeypatch.setattr(_nms_blocks, "BLOCK", 32)
    monkeypatch.setattr(_nms_blocks, "CHUNK", 64)
    monkeypatch.setattr(_nms_blocks, "MAX_KEPT_GROUPS", 1)
    monkeypatch.setattr(nms_module, "_MAX_SERIAL_BOXES", 40)
    nms_module.NMS.forget_plans()
    yield
    nms_module.NMS.forget_plans()


@settings(max_examples=10)
@given(st.integers(0, 140), st.sampled_from([0, 0.25, 1 / 3, 0.5, 1]), st.integers(0, 2**32))
def test_ties_nans_and_degenerate_boxes(device, small_chunks, n, threshold, seed):
    rng = np.random.default_rng(seed)
    corners = rng.integers(-3, 6, (n, 2))
    boxes = np.hstack([corners, corners + rng.integers(-1, 6, (n, 2))]).astype("f4")
    boxes[rng.random((n, 4)) < 0.02] = rng.choice([np.nan, np.inf, -np.inf])
    scores = rng.choice(np.float32([np.nan, -np.inf, -1, -0.0, 0, 0.5, 2, np.inf]), n)
    args = (boxes, threshold, scores, rng.integers(0, 3, n), [2, 0])[: rng.choice([2, 3, 5])]
    assert_same_bits(device.call(phi.nms, *args), reference(*args))


@pytest.mark.skipif(HAS_GPU, reason="with a GPU the operator does not run in the simulator")
def test_its_kernels_pass_the_checker(small_chunks):
    boxes, scores, labels = detections(150, field=20)
    args = boxes, 0.3, scores, labels, [0, 1, 2]
    with phi.testing.simulate(check=True) as findings:
        assert_same_bits(phi.nms(*args), want := reference(*args))
    assert not findings
    assert "Of 8 launches, 8 were checked in full" in str(findings)
    assert 64 < len(want) < 100


@pytest.mark.parametrize("name", ["sort_tiles", "merge_tiles", "compare_chunk", "keep_chunk"])
def test_a_kernel_of_nms_passes_check(name):
    boxes, scores, labels = detections(40)
    order, flags, kept = np.arange(40, dtype="i4"), np.zeros(40, bool), np.arange(50)[::-1] % 40
    count, masks, threshold = np.array([3]), np.zeros((2, 64), "i4"), np.float32(0.3)
    config, *args = {
        "sort_tiles": ((2, 32), scores, 0 * scores, order),
        "merge_tiles": ((2, 32), -np.sort(-scores), order, labels, count, 0 * order, flags),
        "compare_chunk": (
            ((2, 3), 32),
            boxes,
            labels,
            threshold,
            order,
            kept,
            count,
            masks,
            flags,
            0,
        ),
        "keep_chunk": ((1, 64), order, masks, flags, kept, count, 0),
    }[name]
    assert phi.testing.check(getattr(_nms_blocks, name)[config], *args)["simulator"] == "passed"


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_many_boxes(device, dtype):
    for n, field in (
        (device.size(33, 1024), 30),
        (device.size(70, 1025), 9),
        (device.size(1, 5000), 150),
    ):
        boxes, scores, labels = detections(n, dtype, field)
        for args in (boxes, 0.4, scores), (boxes, 0.1, scores, labels, [-1, 2, 0]):
            assert_same_bits(device.call(phi.nms, *args), reference(*args))


def test_a_chain_in_which_each_box_decides_the_next(device):
    left = np.arange(device.size(70, 2100), dtype="f4")
    boxes = np.stack([left, 0 * left, left + 2, 0 * left + 1], 1)
    assert_same_bits(device.call(phi.nms, boxes), np.arange(0, len(left), 2))


def test_the_iou_is_rounded_as_on_a_cpu(device):
    """Each pair's threshold is its own IoU, which a fused product and sum would move."""
    for pair in detections(device.size(4, 400), field=1)[0].reshape(-1, 2, 4):
        both = (pair[:, 2:].min(0) - pair[:, :2].max(0)).prod()
        iou = both / ((pair[:, 2:] - pair[:, :2]).prod(1).sum() - both)
        assert len(device.call(phi.nms, pair, iou)) == 2
        assert len(device.call(phi.nms, pair, np.nextafter(iou, np.float32(0)))) == 1


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_an_iou_that_equals_the_threshold_is_not_over_it(device, dtype):
    for tenths in 1, 3, 7, 9:  # float32 rounds the first two up, and the others down
        boxes = np.array([[0, 0, 10, 10], [0, 0, tenths, 10]], dtype)
        assert device.call(phi.nms, boxes, tenths / 10).tolist() == [0, 1]
        below = tenths / 10 - (1e-12 if dtype == "f8" else 1e-6)
        assert device.call(phi.nms, boxes, below).tolist() == [0]


def test_top_k_and_categories_in_any_form(device):
    boxes, scores, labels = detections(20)
    want = reference(boxes, 0.3, scores)
    for k in 0, 2, 100:
        assert_same_bits(device.call(phi.nms, boxes, 0.3, scores, top_k=k), want[:k])
    for categories in (2, 0, 2), np.int8([0, 2]), range(0, 3, 2), []:
        got = device.call(phi.nms, boxes, 0.3, None, labels, categories)
        assert_same_bits(got, reference(boxes, 0.3, None, labels, categories))
    assert_same_bits(device.call(phi.nms, np.zeros((0, 4)), 0.3, np.zeros(0)), want[:0])


@pytest.mark.parametrize("form", [*LAYOUTS, "float16", "bfloat16", "list"])
def test_any_form_of_array_gives_the_same_boxes(device, form):
    boxes, scores, labels = detections(20)
    if form in LAYOUTS:
        arrays = [LAYOUTS[form](x) for x in (boxes, scores, labels)]
    elif form == "list":
        arrays = [x.tolist() for x in (boxes, scores, labels)]
    else:
        dtype = BFLOAT16 if form == "bfloat16" else form
        arrays = [boxes.astype(dtype), scores.astype(dtype), labels.astype("i1")]
    boxes, scores, labels = (np.array(x, to) for x, to in zip(arrays, "ffq", strict=True))
    got = device.call(phi.nms, arrays[0], 0.2, *arrays[1:], [0, 1, -1])
    assert_same_bits(got, reference(boxes, 0.2, scores, labels, [0, 1, -1]))


@pytest.mark.parametrize("library", ["torch", "jax.numpy", "cupy"])
def test_the_result_is_of_the_boxes_library(library):
    xp = pytest.importorskip(library)
    boxes, scores, labels = detections(20)
    place = {"device": "cuda"} if library == "torch" and HAS_GPU else {}
    arrays = [xp.asarray(x, **place) for x in (boxes, scores, labels.astype("i4"))]
    if library == "torch":
        arrays[1].requires_grad_()
    got = phi.nms(arrays[0], 0.3, *arrays[1:], xp.asarray([0, 1], **place))
    assert type(got) is type(arrays[0])
    assert fetch(got).tolist() == reference(boxes, 0.3, scores, labels, [0, 1]).tolist()


def test_torch_compile_breaks_its_graph_and_vmap_is_refused():
    torch = pytest.importorskip("torch")
    boxes, scores, _ = detections(20)
    best = torch.compile(lambda b, s: b[phi.nms(b * 2, 0.3, s)], backend="eager")
    got = best(torch.tensor(boxes), torch.tensor(scores))
    assert_same_bits(got.numpy(), boxes[reference(boxes, 0.3, scores)])
    with pytest.raises(TypeError, match="cannot be traced or batched"):
        torch.vmap(phi.nms)(torch.tensor(boxes)[None])


def test_200000_boxes_take_little_memory(device):
    if device.name == "simulator":
        pytest.skip("too slow")
    boxes, scores, _ = detections(200_000, field=15)
    phi.nms(*device.put([boxes[:9], 0.2, scores[:9]]))
    tracemalloc.start()
    got = device.call(phi.nms, boxes, 0.2, scores)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16 << 20
    assert_same_bits(got, reference(boxes, 0.2, scores))


BOXES = np.ones((3, 4), "f4")


@pytest.mark.parametrize(
    ("error", "message", "args"),
    [
        (ValueError, r"boxes must have shape \[N, 4\]", [BOXES.T]),
        (ValueError, "at most 2097152", [np.broadcast_to(BOXES[0], (2**21 + 1, 4))]),
        (ValueError, r"in \[0, 1\]", [BOXES, np.nan]),
        (ValueError, r"in \[0, 1\]", [BOXES, -0.1]),
        (TypeError, "iou_threshold must be a real", [BOXES, BOXES[:, 0]]),
        (ValueError, r"scores must have shape \[3\]", [BOXES, 0.3, [1.0]]),
        (TypeError, "dtype of category_idxs", [BOXES, 0.3, None, BOXES[:, 0], [1]]),
        (TypeError, "categories must be integers", [BOXES, 0.3, None, [0, 0, 0], [0.5]]),
        (ValueError, "categories must have shape", [BOXES, 0.3, None, [0, 0, 0], 3]),
        (ValueError, "top_k must not be negative", [BOXES, 0.3, None, None, None, -1]),
    ],
)
def test_bad_arguments(error, message, args):
    with pytest.raises(error, match=f"^nms: .*{message}"):
        phi.nms(*args)
