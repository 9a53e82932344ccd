"""`Operator`: its calls, the arrays in its body, and its checks."""

import copy
import functools
import gc
import pickle
import random
import subprocess
import sys
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numba import cuda

import numba_phi as phi
from support import LAYOUTS, assert_same_bits, fetch, sample
from top_k import reference, top

add = phi.ElementwiseKernel(lambda x, y: x + y)
total = phi.ReduceKernel("sum")(lambda x: x)


@pytest.fixture
def _no_compile(monkeypatch):
    """With no GPU, that step of a check starts another process."""
    monkeypatch.setattr("numba_phi.testing.operators.with_gpu_compiler", lambda job: None)


def like_x(body, **options):
    return phi.Operator(lambda x, *_: x, **options)(body)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_of_the_argument(device, layout):
    x = LAYOUTS[layout](sample((2, 3, 5)))
    assert_same_bits(device.call(top, x), reference(np.array(x, "f4")))


def test_lists_names_defaults_sizes_and_empty_arrays(device):
    assert top([[1.0, 3.0, 2.0]])[1].tolist() == [[1, 2]]
    for shape, k in ((3, 4), 1), ((2, 6), np.int8(6)), ((5,), 2), ((0, 4), 3):
        x = sample(shape)
        assert_same_bits(fetch(top(k=k, x=device.put(x))), reference(x, k))
    with pytest.raises(ValueError, match="k is out of range"):
        top(device.put(sample((3, 4))), 5)


def test_an_out_that_is_strided_or_is_the_argument(device):
    @phi.Operator(lambda x: x, zeroed=True)
    def shifted(x, *, out):
        add(x.ravel()[:-1], 1, out=out.ravel()[1:])

    x = np.arange(6.0).reshape(2, 3)
    there = device.put(x.copy())
    for out in device.put(np.full((3, 2), 7.0).T), there:
        assert shifted(there, out=out) is out
        assert_same_bits(fetch(out), x)


@pytest.mark.slow
def test_a_body_may_call_any_kernel_and_take_scratch_memory(device):
    center = phi.FusedKernel(lambda x: x - x.mean(-1, keepdims=True))
    made = functools.cache(lambda n: phi.ElementwiseKernel(lambda x: x * n))

    @phi.Operator(lambda x, options: phi.Meta(x.shape[0], options[1]))
    def mixed(x, options, *, out):
        scratch = np.zeros_like(x, shape=(len(x), 4))
        scratch[:, ::3] = top(center(phi.flip(x, 1)))[0]
        scratch[0, 1:3] = [10, 20]
        [ones] = add.foreach([np.ones_like(x[:, 0])], [phi.flatten(x[:, :1])])
        out[...] = made(options[0])(add(total(scratch, axis=1), ones))

    x = sample((2, 5))
    want = reference(x - x.mean(1, keepdims=True))[0].sum(1) + [30, 0] + 1 + x[:, 0]
    np.testing.assert_allclose(fetch(mixed(device.put(x), (3, "f8"))), 3 * want, 1e-5)
    if device.backend == "cpu":
        assert phi.testing.check(mixed, x, (3, np.float32))["cpu"] == "passed"


@phi.Operator(lambda x, index, order, shape: phi.Meta(shape, x.dtype))
def viewed(x, index, order, shape, *, out):
    out[...] = x[eval(index)].transpose(order).reshape(out.shape)


_BOUND = st.none() | st.integers(-5, 5)
_ITEM = st.integers(-3, 2) | st.builds(slice, _BOUND, _BOUND, st.sampled_from([None, 2, -1, -3]))


@given(items=st.lists(_ITEM, max_size=3), data=st.data())
def test_views_follow_numpy(items, data):
    for extra in data.draw(st.sets(st.sampled_from([None, ...]))):
        items.insert(data.draw(st.integers(0, len(items))), extra)
    x = sample((4, 5, 3)).transpose(2, 0, 1)
    order = tuple(data.draw(st.permutations(range(x[*items].ndim))))
    want = np.ravel(x[*items].transpose(order))
    assert_same_bits(viewed(x, repr(tuple(items)), order, want.shape), want)


def test_numbers_arrive_as_they_were_given():
    @phi.Operator(lambda x, *values: phi.Meta(50, "u1"))
    def shown(x, *values, out):
        out[...] = list(repr(values).ljust(50).encode())

    for values in (1, 0.0), (1.0, -0.0), (True, np.nan), (2**70, (1, (2.5, "a"))), (None, 1j), ():
        assert bytes(shown([0], *values)).decode().strip() == repr(values)


OFFSET = 1


def test_a_call_sees_each_change(monkeypatch):
    @like_x
    def inner(x, *, out):
        add(x, OFFSET, out=out)

    @like_x
    def outer(x, *, out):
        inner(x, out=out)

    assert outer([1]) == 2
    monkeypatch.setitem(globals(), "OFFSET", 5)
    assert outer([1]) == 6
    monkeypatch.setitem(globals(), "add", phi.ElementwiseKernel(lambda x, y: x - y))
    assert outer([1]) == -4
    for step in 1, 2:
        kernel = phi.Kernel(cuda.jit(_filling(step)))
        inner = inner if step == 2 else like_x(lambda x, *, out: kernel[1, 1](out))  # noqa: B023
        assert outer([1]) == step


def _filling(value):
    def fill(out):
        out[0] = value

    return fill


@pytest.mark.usefixtures("_no_compile")
def test_operators_whose_gradients_name_each_other_pickle():
    def pair(first):
        there = like_x(lambda x, *, out: add(x[::-1], first, out=out))
        back = like_x(lambda x, *, out: phi.flip(x, 0, out=out))
        there.gradient(lambda x, *, out_grad: back(out_grad))
        back.gradient(lambda x, *, out_grad: there(out_grad) - first)
        return there

    operator = pair(10)
    assert copy.deepcopy(operator) is operator
    loaded = pickle.loads(pickle.dumps(operator))
    assert loaded([1.0, 2.0]).tolist() == [12, 11]
    assert phi.testing.check(loaded, np.array([1.0, 2.0]))["gradient"] == "passed"


@pytest.mark.slow
def test_an_operator_loads_in_another_process():
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer)([1.0, 3.0, 2.0])[1])"
    run = subprocess.run([sys.executable, "-c", code], input=pickle.dumps(top), capture_output=True)
    assert run.stdout.strip() == b"[1 2]"


GENERATOR = phi.Generator(0)


@pytest.mark.parametrize(
    ("body", "error", "text"),
    [
        (lambda x, *, out: add(x, 1), TypeError, "must write to out, but returns"),
        (lambda x, *, out: None, RuntimeError, "no launch wrote to out"),
        (lambda x, *, out: add(x, 1, out=x), ValueError, "out must be writable"),
        (lambda x, *, out: x.fill(0), TypeError, "read-only"),
        (lambda x, *, out: x.T.ravel().fill(0), TypeError, "read-only"),
        (lambda x, *, out: out.T.ravel(), ValueError, "writes to the copy would be lost"),
        (lambda x, *, out: x * 2, TypeError, "only kernels can compute"),
        (lambda x, *, out: x == 0, TypeError, "only kernels can compute"),
        (lambda x, *, out: np.exp(x, out=out), TypeError, "only kernels can compute"),
        (lambda x, *, out: np.asarray(out), TypeError, "only kernels can compute"),
        (lambda x, *, out: x[[0, 1]], TypeError, "a subscript may hold"),
        (lambda x, *, out: x[2], IndexError, "out of bounds"),
        (lambda x, *, out: out.fill(random.random()), TypeError, "cannot use a clock or draw"),
        (lambda x, *, out: out.fill(np.random.rand()), TypeError, "cannot use a clock or draw"),
        (lambda x, *, out: phi.poisson(x, generator=GENERATOR), TypeError, "pass it a seed"),
        (lambda x, *, out: phi.poisson(x, out=out), TypeError, "pass it a seed"),
        (lambda x, *, out: add(x, phi.lazy.uniform(), out=out), TypeError, "pass it a seed"),
    ],
)
def test_a_body_that_would_give_a_wrong_result_is_refused(body, error, text):
    with pytest.raises(error, match=text):
        like_x(body)(np.ones((2, 2)))


def test_a_body_that_only_rebinds_a_zeroed_out_is_refused():
    def body(x, *, out):
        out = add(x, 1)  # noqa: F841

    assert like_x(lambda x, *, out: None, zeroed=True)([1]) == 0
    with pytest.raises(RuntimeError, match="no launch wrote to out"):
        like_x(body, zeroed=True)([1])


def test_a_call_frees_its_arrays_with_the_collector_off():
    x = sample((2, 3))
    top(x)
    gc.disable()
    try:
        held = [weakref.ref(each) for each in (x, *top(x))]
        del x
        assert [each() for each in held] == [None] * 3
    finally:
        gc.enable()


def test_bad_definitions_and_calls():
    def body(x, *, out):
        out.fill(0)

    for error, text, call in [
        (TypeError, "the shape rule must", lambda: phi.Operator(body)),
        (TypeError, r"\(\.\.\., \*, out\)", lambda: like_x(lambda x, out: None)),
        (TypeError, "the gradient must", lambda: like_x(body).gradient(lambda x, grad: grad)),
        (TypeError, "must return a phi.Meta", lambda: phi.Operator(lambda x: x.shape)(body)([1])),
        (TypeError, "integer", lambda: phi.Operator(lambda x: phi.Meta([1.5], "f4"))(body)([1])),
        (ValueError, "negative", lambda: phi.Operator(lambda x: phi.Meta(-1, "f4"))(body)([1])),
        (TypeError, "needs an array", lambda: like_x(body)(1.0)),
        (TypeError, "got a ndarray", lambda: like_x(body)((np.ones(1),))),
        (TypeError, "too many", lambda: like_x(body)([1], 2)),
        (TypeError, "cannot call the Operator", lambda: phi.FusedKernel(lambda x: top(x))([1.0])),
    ]:
        with pytest.raises(error, match=text):
            call()


# ---- phi.testing.check ----


def test_a_sound_operator_passes_every_check():
    report = phi.testing.check(top, sample((2, 4)), k=3)
    assert report["cpu"] == report["gradient"] == "passed"


@phi.ForRange
def move(i, x, out, step, shift):
    out[i * step + shift] = x[i]


@phi.Kernel
@cuda.jit
def racing(x, out):
    out[0] = x[cuda.threadIdx.x]


larger = phi.ElementwiseKernel(lambda x, y: max(x + 9, y))


def _from_scratch(x, *, out):
    add(x, np.empty_like(x), out=out)


@pytest.mark.parametrize(
    ("body", "text"),
    [
        (lambda x, *, out: move(3, x, out, 1, 0), r"element \[3\] of result 0 was never written"),
        (lambda x, *, out: larger(x, out, out=out), "depends on memory that was never written"),
        (_from_scratch, "depends on memory that was never written"),
        (lambda x, *, out: move(4, x, out, 1, 1), "out of bounds"),
        (lambda x, *, out: move(4, x, out, 0, 0), "a race"),
        (lambda x, *, out: racing[1, 4](x, out), "a race"),
    ],
)
@pytest.mark.parametrize("place", ["body", "inner operator", "gradient"])
def test_a_check_finds_the_faults_of_each_launch(body, text, place):
    faulty = operator = like_x(body)
    if place == "inner operator":
        operator = like_x(lambda x, *, out: faulty(x, out=out))
    if place == "gradient":
        operator = like_x(lambda x, *, out: add(x, 0, out=out))
        operator.gradient(lambda x, *, out_grad: faulty(out_grad))
    with pytest.raises(phi.testing.KernelError, match=text):
        phi.testing.check(operator, sample(4, "f8"))


@pytest.mark.parametrize("dtype", ["f4", "c16"])
@pytest.mark.usefixtures("_no_compile")
def test_a_check_compares_the_gradient_with_finite_differences(dtype):
    square = phi.ElementwiseKernel(lambda x: x * x)
    operator, x = like_x(lambda x, *, out: square(x, out=out)), sample(50, dtype)
    operator.gradient(lambda x, *, out_grad: 2 * x.conj() * out_grad)
    assert phi.testing.check(operator, x)["gradient"] == "passed"
    for factor in 1.02, np.arange(50) != 7, 0, np.nan:
        operator.gradient(lambda x, *, out_grad: 2 * x.conj() * out_grad * factor)  # noqa: B023
        with pytest.raises(AssertionError, match="gradient for x differs from finite differences"):
            phi.testing.check(operator, x)
