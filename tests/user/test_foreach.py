"""`foreach` gives what a loop of calls does, in one launch."""

import collections
import contextlib
import math
from unittest import mock

import numpy as np
import pytest

import numba_phi as phi
from numba_phi.funcs import batching
from numba_phi.user import foreach
from support import BFLOAT16, assert_same_bits, sample

E = phi.ElementwiseKernel
SHAPES = [(5,), (), (0, 3), (3, 70), (2, 3, 4), (1,)]
axpy = E(lambda a, x, y: a * x + y)


@E
def adamw(p, g, m, v, lr, step):
    m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
    change = m / (1 - 0.9**step) / (math.sqrt(v / (1 - 0.999**step)) + 1e-8)
    return p * (1 - lr * 0.01) - lr * change, m, v


def arrays(seed, dtype="f4"):
    return [sample(shape, dtype, seed + k) for k, shape in enumerate(SHAPES)]


def fetched(results):
    return [phi.to_numpy(x) for x in results]


@contextlib.contextmanager
def launches():
    run = batching.JoinedLaunch.run
    with mock.patch.object(batching.JoinedLaunch, "run", autospec=True, side_effect=run) as spy:
        yield spy


def test_any_shapes_strides_and_dtypes_take_one_launch(device):
    whole = sample((20, 24))
    xs = [*arrays(0)[:4], whole.T, whole[::2, 1::3], sample(9, "f8"), sample(40, BFLOAT16)]
    ys = [*arrays(9)[:4], whole[:, 0], whole[:10, :8], np.ones((), "f4"), sample(40, BFLOAT16, 1)]
    rates = [0.5 * k for k in range(len(xs))]
    with launches() as spy:
        got = axpy.foreach(rates, list(map(device.put, xs)), y=list(map(device.put, ys)))
    assert spy.call_count == 1
    with phi.backend("cpu"):
        assert_same_bits(fetched(got), list(map(axpy, rates, xs, ys)))
    np.testing.assert_allclose(fetched(got)[4], 2 * whole.T + whole[:, 0], 1e-6)


def test_an_optimizer_steps_in_place(device):
    state = [arrays(0), arrays(1), [abs(x) + np.zeros_like(x) for x in arrays(2)]]
    state[2] = list(map(np.array, state[2]))
    p, m, v = ([device.put(x.copy()) for x in each] for each in state)
    for step in 1, 2:
        grads = arrays(10 * step)
        found = adamw.foreach(
            p, list(map(device.put, grads)), m, v, 0.1 / step, step, out=(p, m, v)
        )
        assert found[0][0] is p[0]
        rows = zip(state[0], grads, *state[1:], strict=True)
        state = list(zip(*(device.call(adamw, *x, 0.1 / step, step) for x in rows), strict=True))
    for got, want in zip((p, m, v), state, strict=True):
        assert_same_bits(fetched(got), list(want))


def test_one_array_and_numbers_of_any_kind_serve_all_items(device):
    xs, bias = [np.int64([1, 2]), np.int64([[3], [4]])], np.int64([10, 20])
    got = axpy.foreach([-2, 1.5], list(map(device.put, xs)), device.put(bias))
    assert_same_bits(fetched(got), [-2 * xs[0] + bias, 1.5 * xs[1] + bias])
    got = axpy.foreach([1j, np.float32(2)], list(map(device.put, xs)), True)
    assert_same_bits(fetched(got), [1j * xs[0] + 1, np.float32(2) * xs[1] + 1])
    assert axpy.foreach(1, [], []) == []
    with pytest.raises(OverflowError, match="300 out of bounds"):
        axpy.foreach([1, 300], [device.put(np.uint8([1]))] * 2, 0)


def test_noise_goes_on_from_item_to_item_and_an_index_starts_again(device):
    kernel, xs = E(lambda x, u, i: (x + u, i)), [np.zeros(n, "f4") for n in (8, 3, 6)]

    def lazies():
        return phi.lazy.uniform(generator=phi.Generator(3)), phi.lazy.index()

    whole = device.call(kernel, np.zeros(17, "f4"), *lazies())[0]
    for given in [device.put(x) for x in xs], [x.astype(">f4") for x in xs]:
        noise, places = kernel.foreach(given, *lazies())
        assert_same_bits(np.concatenate(fetched(noise)), whole)
        assert [x.tolist() for x in fetched(places)] == [list(range(len(x))) for x in xs]


def test_noise_fills_the_shape_of_another_lazy_operand(device):
    kernel = E(lambda x, i, u: u)
    index, noise = phi.lazy.index(shape=3), phi.lazy.uniform(generator=phi.Generator(3))
    got = kernel.foreach([device.put(np.zeros(1))] * 2, index, noise)
    assert_same_bits(np.concatenate(fetched(got)), device.call(kernel, np.zeros(6), 0, noise))


def test_any_collection_is_a_list_and_not_one_array(device):
    xs = collections.deque([device.put(np.ones(2)), device.put(np.full(2, 2.0))])
    got = axpy.foreach(range(2), xs, dict(enumerate(xs)).values())
    assert [x.tolist() for x in fetched(got)] == [[1, 1], [4, 4]]
    axpy.foreach(3.0, once := iter(xs), 0.0, out=once)
    assert [x.tolist() for x in fetched(xs)] == [[3, 3], [6, 6]]


def test_a_parameter_named_out_is_given_by_position():
    kernel = E(lambda x, out=2.0: x * out)
    with pytest.raises(TypeError, match="both a parameter and an option"):
        kernel.foreach([np.ones(1)], out=[np.ones(1)])
    assert kernel.foreach([np.ones(1)], 5.0)[0].tolist() == [5]


def test_a_body_may_raise_and_read_a_large_table(device):
    table = np.arange(10_000.0)

    @E
    def look_up(k):
        if k < 0:
            raise ValueError("negative")
        return table[k] * 2

    got = look_up.foreach([device.put(np.int32([9_999])), device.put(np.int64([1, 2]))])
    assert [x.tolist() for x in fetched(got)] == [[19_998], [2, 4]]
    with pytest.raises(ValueError, match="negative"):
        look_up.foreach([device.put(np.int32([1])), device.put(np.int32([-1]))])


@pytest.mark.parametrize("order", "=>")  # the second has to be staged, and so takes a loop of calls
def test_bad_lists_change_nothing(order):
    whole = np.ones(8, f"{order}f4")
    a, b, other = whole[:4], whole[4:], np.ones(4, f"{order}f4")
    for error, message, xs, out in [
        (ValueError, r"one length, got \[2, 1\]", [a, b], [a]),
        (ValueError, "item 1 overlaps an out of item 0", [other, other], [a, a]),
        (ValueError, "overlaps an out", [other, other], [a, whole[2:6]]),
        (ValueError, "overlaps an input of item", [a, b], [b, a]),
        (ValueError, "overlaps an input of item 1", [a, a], [a, b]),
        (ValueError, "shape", [a, b], [a, b[:3]]),
        (TypeError, "out must be a list", [a], a),
        (TypeError, "needs a list", a, None),
    ]:
        with pytest.raises(error, match=message), phi.backend("cpu"):
            axpy.foreach(2.0, xs, 1.0, out=out)
    assert whole.tolist() == [1] * 8
    columns = list(whole.reshape(4, 2).T)
    axpy.foreach([2.0, 3.0], columns, 0.0, out=columns)
    assert whole.tolist() == [2, 3] * 4


def test_mixed_devices_are_refused():
    with pytest.raises(ValueError, match="on one device"):
        axpy.foreach(1.0, [phi.to_device(np.ones(2)), np.ones(2)], 0.0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def ones(request):
    torch = pytest.importorskip("torch")
    with phi.backend("cpu"):
        yield lambda *shape, **options: torch.ones(*shape, device=request.param, **options)


def test_a_repeated_call_on_tensors_sees_each_change(ones):
    import torch

    whole, xs = ones(9), [ones(4), ones(2, 2)]
    for k, change in enumerate([None, None, whole[1:5], whole[::2][:4], ones(3), ones(4).double()]):
        xs[0] = xs[0] if change is None else change
        version, want = xs[1]._version, [2 * x + k for x in xs]
        axpy.foreach(2.0, xs, float(k), out=xs)
        torch.testing.assert_close(xs, want)
        assert xs[1]._version > version
    xs[0] = torch.complex(xs[0], xs[0]).conj().imag
    torch.testing.assert_close(axpy.foreach(1.0, xs, 0.0), [x.resolve_neg() for x in xs])


def test_a_parameter_list_is_a_list(ones):
    import torch

    weights = torch.nn.ParameterList([ones(2), 2 * ones(2)])
    with torch.no_grad():
        got = axpy.foreach(1.0, weights, [ones(2), ones(2)])
        assert [x.tolist() for x in got] == [[2, 2], [3, 3]]
        axpy.foreach(3.0, weights.parameters(), 0.0, out=weights)
        with pytest.raises(TypeError, match="list of arrays in place of one"):
            axpy(1.0, weights, 0.0)
    assert [x.tolist() for x in weights] == [[3, 3], [6, 6]]


def test_an_item_that_requires_grad_is_refused_before_any_is_written(ones):
    xs = [ones(1), ones(1, requires_grad=True)]
    with pytest.raises(TypeError, match="item 1 requires grad"):
        axpy.foreach(1.0, xs, 1.0, out=xs)
    assert xs[0].item() == 1


def test_a_seed_repeats_a_run_whether_or_not_its_plan_exists(ones):
    import torch

    kernel = E(lambda x, u: x * u)

    def run(**options):
        torch.manual_seed(0)
        xs = [ones(2, **options), ones(3)]
        return [torch.cat(kernel.foreach(xs, phi.lazy.uniform())).tolist() for _ in range(2)]

    first = run()
    assert first == run() == run(requires_grad=True)
    assert first[0] != first[1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_compiled_noise_differs_from_item_to_item(ones):
    import torch

    kernel = E(lambda x, u: x * u)
    torch.compiler.reset()
    noisy = torch.compile(
        lambda xs: kernel.foreach(xs, phi.lazy.uniform()), fullgraph=True, backend="aot_eager"
    )
    assert len({*torch.cat([y for _ in range(2) for y in noisy([ones(2), ones(2)])]).tolist()}) == 8


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_gradients_flow_and_a_compiled_step_is_whole(ones):
    import torch

    xs = [ones(2, requires_grad=True), ones(3, requires_grad=True)]
    with torch.no_grad():
        axpy.foreach(1.0, xs, 1.0, out=xs)
    with pytest.raises(TypeError, match="requires grad"):
        axpy.foreach(1.0, xs, 1.0, out=xs)
    sum(y.sum() for y in axpy.foreach([2.0, 3.0], xs, 0.0)).backward()
    assert [x.grad.tolist() for x in xs] == [[2] * 2, [3] * 3]
    torch.compiler.reset()
    step = torch.compile(
        lambda: axpy.foreach(0.5, xs, 3.0, out=xs), fullgraph=True, backend="aot_eager"
    )
    with torch.no_grad():
        step()
    assert [x.tolist() for x in xs] == [[4] * 2, [4] * 3]


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_a_step_in_place_under_a_transform(ones):
    import torch

    def step(x):
        xs = [x, ones(3)]
        return torch.cat(axpy.foreach(2.0, xs, 1.0, out=xs))

    def alone(x):
        return axpy.foreach(2.0, [x], 1.0, out=[x])[0]

    assert torch.vmap(step)(ones(4, 2)).tolist() == 4 * [5 * [3]]
    assert torch.func.functionalize(alone)(ones(2)).tolist() == [3, 3]


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_under_a_tracer_no_item_reads_what_another_wrote(ones):
    import torch

    def swap(a, b):
        axpy.foreach(1.0, [a, b], 1.0, out=[b, a])

    torch.compiler.reset()
    compiled = torch.compile(swap, fullgraph=True, backend="aot_eager")
    batched = torch.vmap(swap, out_dims=None)
    for call in compiled, batched, torch.func.functionalize(swap):
        call(a := ones(2, 1), b := 10 * ones(2, 1))
        assert (a.tolist(), b.tolist()) == ([[11], [11]], [[2], [2]])
    with pytest.raises(ValueError, match="out must have shape"):
        torch.vmap(lambda x, y: axpy.foreach(1.0, [x, y], 1.0, out=[x, y[:0]]))(a, b)
    assert a.tolist() == [[11], [11]]


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_a_graph_replays_a_step():
    torch = pytest.importorskip("torch")
    xs = [torch.ones(n, device="cuda") for n in range(1, 400)]
    axpy.foreach(1.0, xs, 1.0, out=xs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        axpy.foreach(2.0, xs, 0.0, out=xs)
    graph.replay(), graph.replay()
    assert set(torch.cat(xs).tolist()) == {8}


def test_groups_of_many_shapes_are_each_planned_once(monkeypatch):
    made, plan = [], foreach.ListPlan
    monkeypatch.setattr(foreach, "ListPlan", lambda *args: made.append(1) or plan(*args))
    double, groups = phi.ElementwiseKernel(lambda x: 2 * x), [[np.ones(n)] for n in range(1, 41)]
    with phi.backend("cpu"):
        for group in 3 * groups:
            double.foreach(group, out=group)
    assert (len(made), set(np.concatenate([x for [x] in groups]))) == (40, {8})
