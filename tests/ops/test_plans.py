"""Recordings on symbolic sizes, and the plans that they make."""

import operator
import re
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import numba_phi as phi
from numba_phi.backends.cpu.target import CPU
from numba_phi.backends.gpu.gpu_compiler import PtxTarget
from numba_phi.compiler.launch import Grid, parameter_layout
from numba_phi.core import context
from numba_phi.core.backend import using
from numba_phi.core.dtypes import INT64
from numba_phi.core.generator import Generator
from numba_phi.core.symbols import Tape, minimum
from numba_phi.core.tensor import Meta, scalar
from numba_phi.funcs.mapping import map_elements
from numba_phi.ops import plans
from numba_phi.ops.definition import PerCall
from numba_phi.ops.op import Op
from operator_table import TABLE, boxes
from support import force, launches, listed, sample, strided_like


def arithmetic(a, b):
    if a % 3 == 0 or not b:
        return -(-a // 4) * 0 + abs(1 - b), minimum(a, b)
    return (7 + a * b - 2) // b, [a, b][int(b > 2)] / 2, len(range(a % 3))


@given(st.lists(st.tuples(st.integers(-9, 9), st.integers(0, 5)), min_size=2, max_size=40))
def test_a_recording_gives_the_functions_result_or_names_a_guard(inputs):
    tape = Tape(inputs[0])
    build = tape.finish("test", arithmetic(*tape.sizes))
    assert callable(build(inputs[0]))
    for sizes in inputs:
        plan = build(sizes)
        assert isinstance(plan, int) or plan(None, None, None) == arithmetic(*sizes)


@pytest.mark.parametrize("escape", [int, hash, float, np.int32, range, lambda n: [0] * n])
def test_a_size_cannot_leave_a_recording_unguarded(escape):
    tape = Tape([5])
    escape(tape.sizes[0])
    assert isinstance(tape.finish("test", None)([6]), int)


class Listener(PtxTarget):
    """Plans as a GPU does, and notes each launch and its values, but for addresses."""

    def __init__(self):
        super().__init__(CPU.capability)
        self.heard = []

    def prepare(self, launch):
        codes = re.sub(
            r"(\d+)(\w)", lambda m: int(m[1]) * m[2], parameter_layout(launch.args).format
        )

        def note(values):
            pairs = zip(len(Grid._fields) * "q" + codes, values, strict=True)
            self.heard.append((launch.key(), [v for code, v in pairs if code != "Q"]))

        return note

    typing = CPU.typing


def heard(target, call):
    """The layouts of a call's results, and what it launches."""
    target.heard.clear()
    with using(target):
        layouts = [(x.shape, x.strides) for x in listed(call())]
    return layouts, list(target.heard)


RESIZED = [op for op in TABLE if op.ranks and "_grad" not in op.name]


@pytest.mark.parametrize("op", RESIZED, ids=lambda op: op.name)
@settings(max_examples=4, phases=[Phase.generate])
@given(data=st.data())
def test_a_plan_from_an_old_recording_equals_a_fresh_one(op, data):
    lengths, target = st.sampled_from([1, 2, 3, 4, 8, 12, 17, 64, 67]), Listener()
    shapes = data.draw(st.lists(st.tuples(*[lengths] * 3), min_size=6, max_size=6))
    calls = []
    for shape in shapes:
        arrays = [data.draw(strided_like(x)) for x in op.arrays(shape, "f4")]
        calls += [lambda xs=xs: op.call(*xs) for xs in (arrays, op.arrays(shape, "f4"))]
    warm = [heard(target, call) for call in calls]
    for call, got in zip(calls, warm, strict=True):
        with force():
            assert got == heard(target, call)


axpy = phi.ElementwiseKernel(lambda a, x, y: a * x + y)
shift = phi.ForRange(lambda i, x: None)
IMAGE = np.ones((1, 4, 9, 9), "f4")
GROWING = {
    "flip": lambda n: phi.flip(np.ones((n, 48), "f4"), 0),
    "tril and its diagonal": lambda n: phi.tril(np.ones((n, 48), "f4"), n - 70),
    "axpy": lambda n: axpy(0.5, np.ones((n, 48), "f4"), np.ones(48, "f4")),
    "ForRange": lambda n: shift(n, np.ones(n)) or [],
    "partial_sum": lambda n: phi.partial_sum([np.ones((n, 9), "f4")] * 3, 1, 4),
    "psroi_pool and its scale": lambda n: phi.psroi_pool(IMAGE, boxes(n, "f4", 0), [n], 2, 1 / n),
    "prior_box": lambda n: phi.prior_box(np.ones((1, 1, n, 5), "f4"), np.ones((1, 1, n, n)), 4.0),
}


@pytest.mark.parametrize("name", GROWING)
def test_new_sizes_share_a_few_recordings(name):
    record = plans.Recorder._record
    with force(), mock.patch.object(plans.Recorder, "_record", autospec=True) as recording:
        recording.side_effect, target = record, Listener()
        for n in range(40, 140):
            assert heard(target, lambda n=n: GROWING[name](n))[1]
    assert 1 <= recording.call_count <= 4


def test_sizes_may_be_numpys_integers():
    shaped = SimpleNamespace(shape=tuple(np.int32([2, 3])))
    assert phi.flatten_grad(shaped, np.ones(6)).shape == (2, 3)


def test_a_plan_in_use_outlasts_idle_ones(monkeypatch):
    monkeypatch.setattr(plans, "MAX_PLANS", 4)
    kernel, busy = phi.ElementwiseKernel(lambda x: x), np.ones(99)
    with phi.backend("cpu"):
        for size in range(1, 21):
            assert (kernel(busy).size, kernel(np.ones(size)).size) == (99, size)
    info = kernel._version.op.plans.cache_info()
    assert (info.hits, info.currsize) == (19, 4)


def test_recordings_are_bounded(monkeypatch):
    monkeypatch.setattr(plans, "MAX_RECORDINGS", 3)

    def infer_meta(op, x: Meta):
        return Meta((int(x.shape[0]),), x.dtype)  # which ties each recording to its size

    op = Op("each_its_own", infer_meta, lambda *args: None, owner=object())
    for size in range(2, 30):
        assert op(np.ones(size)).size == size
        assert op.plans.__wrapped__.__self__._recordings._count <= 3


def test_a_repeated_call_is_recorded_once(device):
    x = device.put(sample(5))
    with launches() as made:
        for _ in range(3):
            phi.flip(x, 0)
    assert len(made) == 1


def test_a_kernel_may_draw_twice_beside_its_callers_scalars(device):
    def infer_meta(op, x: Meta, k: PerCall, generator: Generator):
        return Meta((3,), INT64)

    def kernel(dev_ctx, x, k, generator, out):
        numbers = dev_ctx.philox(generator, 4)[1], k, dev_ctx.philox(generator, 8)[1]
        for at, number in enumerate(numbers):
            inputs = [scalar(number, INT64)]
            map_elements(dev_ctx, operator.pos, inputs, [out.narrowed(0, at, 1)])

    op, generator = Op("twice", infer_meta, kernel, owner=object()), phi.Generator(0, 100)
    for k, want in (7, [100, 7, 104]), (9, [112, 9, 116]):
        assert device.call(op, np.ones(1), k, generator).tolist() == want


def test_an_immediate_launch_is_prepared_once(device):
    table = device.table(3)
    device.call(phi.pull_box_sparse, table, np.arange(3))
    misses = context._prepare_once.cache_info().misses
    device.call(phi.pull_box_sparse, table, np.arange(50))
    assert context._prepare_once.cache_info().misses == misses
