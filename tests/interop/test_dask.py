"""Dask arrays give the in-memory results, bit for bit, however they are chunked."""

import math
import threading
import time

import numpy as np
import pytest
import scipy.special
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st

import numba_phi as phi
from fold_table import composed, compositions, reduction, samples, scan
from numba_phi.backends.cpu import thread_pool
from operator_table import TABLE
from support import BFLOAT16, assert_same_bits, fetch, listed, run_python, sample

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")

NOT_LAZY = "flatten_", "partial_sum_", "partial_concat_", "prior", "box", "psroi", "roi", "cvm"
LAZY = [op for op in TABLE if not op.name.startswith(NOT_LAZY)]


@phi.ElementwiseKernel
def polar(scale, x, y):
    return scale * math.sqrt(x * x + y * y), x < y


@pytest.fixture(params=["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
def put(request):
    """From NumPy to the kind of the chunks."""
    with phi.backend("cpu"), dask.config.set(scheduler="synchronous"):
        yield pytest.importorskip(request.param).asarray


@st.composite
def chunked(draw, x):
    """Some chunks may have length 0."""
    cuts = [sorted([0, *draw(st.lists(st.integers(0, n), max_size=3)), n]) for n in x.shape]
    return da.from_array(x, [tuple(np.diff(each).tolist()) for each in cuts], asarray=False)


def check(lazy, want):
    assert isinstance(lazy, da.Array)
    assert (lazy.shape, lazy.dtype, type(lazy._meta)) == (want.shape, want.dtype, type(want))
    got = lazy.compute()
    assert type(got) is type(want)
    assert_same_bits(fetch(got), fetch(want))


@pytest.mark.parametrize("op", LAZY, ids=lambda op: op.name)
@given(data=st.data())
def test_any_chunking_gives_the_same_bits(put, op, data):
    arrays = list(map(put, op.arrays(op.shape, "f4")))
    check(op.call(*(data.draw(chunked(x)) for x in arrays)), op.call(*arrays))


@pytest.mark.parametrize("op", LAZY, ids=lambda op: op.name)
def test_empty_arrays_half_types_and_errors(op):
    with phi.backend("cpu"), dask.config.set(scheduler="synchronous"):
        for shape in op.shape, (0, *op.shape[1:]), *[()] * (0 in op.ranks):
            arrays = op.arrays(shape, BFLOAT16)
            lazy = [da.from_array(x, 2) for x in arrays]
            assert_same_bits(fetch(op.call(*lazy)), op.call(*arrays))
        for error, message, call in op.errors:
            with pytest.raises(error, match=f"^{op.name}: .*{message}"):
                call(*(da.from_array(x, 2) for x in op.arrays(op.shape, "f4")))


@given(data=st.data())
def test_a_users_kernel_broadcasts_over_chunks_and_plain_arrays(put, data):
    x, y = put(sample((4, 1, 9))), put(sample((5, 9), seed=1))
    for other in data.draw(chunked(y)), y:
        for pair in zip(polar(0.5, data.draw(chunked(x)), other), polar(0.5, x, y), strict=True):
            check(*pair)


def test_poisson_draws_when_it_is_called_and_not_when_it_is_computed(put):
    rates = put(10 ** sample((41, 7, 5), "f8", 0, -1, 15))
    lazy, eager = phi.Generator(3), phi.Generator(3)
    calls = [phi.poisson(da.from_array(rates, (9, 3, 2)), generator=lazy) for _ in range(2)]
    assert lazy.offset == 40
    for call, want in zip(calls, [phi.poisson(rates, generator=eager) for _ in calls], strict=True):
        check(call, want)
        check(call, want)


def test_poisson_far_into_a_huge_array_and_nothing_runs_early(device):
    rates = da.full((2**20, 2**20 + 1), 50.0, chunks=(2**20 - 1, 2**20 - 2))
    with dask.config.set(scheduler="synchronous"):
        corner = phi.poisson(rates, generator=phi.Generator(9)).blocks[1, 1].compute()
    u = [phi.device.uniform(9, rates.size - back, 0) for back in (3, 2, 1)]
    assert corner.tolist() == [[phi.device.poisson_quantile(each, 50.0) for each in u]]


def test_a_lazy_kernel_keeps_the_constants_that_it_was_called_with(put):
    def scaled(x):
        return x * factor

    kernel, x, calls = phi.ElementwiseKernel(scaled), da.ones(2, chunks=1), []
    for factor in 1, 2:  # noqa: B007
        calls.append(kernel(x))
    assert [call.compute().tolist() for call in calls] == [[1, 1], [2, 2]]


def test_what_cannot_be_lazy_is_refused():
    x = da.ones((4, 4), chunks=2)
    for error, message, call in (
        (TypeError, "^cvm: does not take Dask", lambda: phi.cvm(x)),
        (TypeError, "does not take Dask", lambda: phi.ForRange(lambda i, v: None)(1, x)),
        (TypeError, "^flip: out must be None", lambda: phi.flip(x, 0, out=np.ones((4, 4)))),
        (ValueError, "compute_chunk_sizes", lambda: phi.flip(x[x > 0], 0)),
        (ValueError, "^polar: the shapes must broadcast", lambda: polar(1, x, x[:, :3])),
    ):
        with pytest.raises(error, match=message):
            call()


def test_threads_of_the_scheduler_share_the_cpus(monkeypatch):
    """However many call at once, no more than the pool's size compute."""
    running, most, lock = [], [], threading.Lock()

    def work(start, stop):
        with lock:
            running.append(start)
            most.append(len(running))
        time.sleep(0.002)
        with lock:
            running.pop()

    tasks = [dask.delayed(thread_pool.run_chunks)(work, 64 + k, 1 << 16) for k in range(24)]
    dask.compute(*tasks, scheduler="threads", num_workers=4 * thread_pool.size)
    assert max(most) <= thread_pool.size


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::DeprecationWarning")
def test_threads_and_a_cluster_of_two_processes(monkeypatch):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setenv("NUMBA_PHI_BACKEND", "cpu")
    shift = 0.25
    local = phi.ElementwiseKernel(lambda v: v * 0.5 + shift)

    def pipeline(x):
        y = phi.tril(phi.flip(phi.poisson(x, generator=phi.Generator(1)), [0, 1]), 3)
        parts = [local(phi.polygamma(x, 2)), phi.triu(y)]
        return phi.flatten(phi.partial_concat([phi.partial_sum(parts), y], 5, 200))

    x = sample((60, 300), "f4", 0, 1, 50)
    with phi.backend("cpu"):
        want, lazy = pipeline(x), pipeline(da.from_array(x, (17, 101)))
    assert_same_bits(lazy.compute(scheduler="threads", num_workers=8), want)
    options = {"threads_per_worker": 2, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(2, **options) as cluster, distributed.Client(cluster):
        assert_same_bits(lazy.compute(), want)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::DeprecationWarning")
def test_an_array_ten_times_the_workers_memory(monkeypatch):
    """A worker that passed its limit would be killed, and that would fail the sum."""
    distributed = pytest.importorskip("distributed")
    monkeypatch.setenv("NUMBA_PHI_BACKEND", "cpu")
    limit, rate = 600e6, 20.0
    rates = da.full((40_000, 40_000), rate, chunks=(1000, 2000))
    assert rates.nbytes > 10 * 2 * limit
    with phi.backend("cpu"):
        total = phi.polygamma(phi.poisson(rates, generator=phi.Generator(0)) + 1, 1).sum()
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        distributed.LocalCluster(2, memory_limit=limit, **options) as cluster,
        distributed.Client(cluster),
    ):
        mean = total.compute() / rates.size
    counts = np.arange(200)
    weights, values = scipy.stats.poisson.pmf(counts, rate), scipy.special.polygamma(1, counts + 1)
    want = weights @ values
    assert abs(mean - want) < 5 * math.sqrt(weights @ (values - want) ** 2 / rates.size)


@settings(max_examples=10)
@given(data=st.data())
def test_reductions_and_scans_keep_their_order_under_any_chunking(put, data):
    x = put(sample((5, 6, 4), "i8", 0, 0, 9))
    lazy, axis = data.draw(chunked(x)), data.draw(st.integers(-3, 2))
    axes = data.draw(st.sampled_from([None, (), 1, (0, 2), (2, 1)]))
    for kernel in composed, reduction("argmax"):
        options = {"axis": axes, "keepdims": data.draw(st.booleans())}
        pairs = zip(listed(kernel(lazy, **options)), listed(kernel(x, **options)), strict=True)
        for got, want in pairs:
            assert_same_bits(fetch(got.compute()), fetch(want))
    flags = {name: data.draw(st.booleans()) for name in ("reverse", "exclusive")}
    for got, want in zip(*(compositions(y, axis=axis, **flags) for y in (lazy, x)), strict=True):
        check(got, want)


def test_many_chunks_merge_in_a_tree_and_round_once(put):
    x = np.ones(600, BFLOAT16 if put is np.asarray else "f2")
    lazy = da.from_array(put(x), 2, asarray=False)
    assert fetch(reduction("sum")(lazy).compute()) == 600
    assert np.isnan(fetch(reduction("mean")(lazy[:0]).compute()))
    assert_same_bits(fetch(scan("sum")(lazy.rechunk(301)).compute()), scan("sum")(x))


@settings(max_examples=10)
@given(data=st.data())
def test_lazy_operands_give_the_same_samples_under_any_chunking(put, data):
    x, shape = put(np.zeros((5, 12), "f4")), data.draw(st.sampled_from([None, 12, (2, 5, 1)]))
    operand, lazy = phi.lazy.normal(shape=shape), data.draw(chunked(x))
    check(samples(operand, lazy), samples(operand, x))
    for kernel in _highest, _highest_so_far:
        check(kernel(operand, lazy, axis=-1), kernel(operand, x, axis=-1))


_highest, _highest_so_far = (
    cls("max")(lambda z, x: z) for cls in (phi.ReduceKernel, phi.ScanKernel)
)


@pytest.mark.parametrize("reverse", [False, True])
def test_an_exclusive_scan_never_combines_the_identity(put, reverse):
    previous, x = phi.ScanKernel(lambda a, b: b, -1)(lambda x: x), put(np.arange(11))
    options = {"exclusive": True, "reverse": reverse}
    for chunks in 2, -1:
        check(previous(da.from_array(x, chunks, asarray=False), **options), previous(x, **options))
    check(previous(da.from_array(x[:0], asarray=False), **options), x[:0])


def test_a_pointwise_operator_takes_chunks_of_unknown_size():
    x = da.arange(-3.0, 5.0, chunks=2)
    positive, product = x[x > 0], phi.ElementwiseKernel(lambda a, b: a * b)
    with phi.backend("cpu"), dask.config.set(scheduler="synchronous"):
        assert_same_bits(phi.digamma(positive).compute(), phi.digamma(np.arange(1.0, 5)))
        assert product(positive, positive).compute().tolist() == [1, 4, 9, 16]


def test_with_query_planning():
    run_python(
        """
        import dask.array as da, numpy as np, numba_phi as phi
        x = np.arange(12.0).reshape(3, 4)
        lazy, total = da.from_array(x, chunks=2), phi.ReduceKernel("sum")(lambda x: x)
        np.testing.assert_array_equal(phi.flip(lazy, 0).compute(), x[::-1])
        np.testing.assert_array_equal(total(lazy, axis=0).compute(), x.sum(0))
        """,
        **{"DASK_ARRAY__QUERY_PLANNING": "True", "NUMBA_PHI_BACKEND": "cpu"},
    )
