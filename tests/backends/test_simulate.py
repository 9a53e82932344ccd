"""`simulate` runs Numba's host code unchanged. The file runs again where Numba has no simulator."""

import asyncio
import gc
import importlib.util
import os
import subprocess
import sys
import threading
from pathlib import Path

import numba
import numpy as np
import pytest

import numba_phi as phi
from numba_phi.backends.simulator import session
from numba_phi.compiler.compilers import HAS_GPU_COMPILER, SIMULATED, cuda
from numba_phi.compiler.primitives import memory
from numba_phi.core.tensor import Meta
from numba_phi.funcs.loops import for_blocks
from numba_phi.ops.op import Op
from numba_phi.testing import KernelError, simulate

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*(Grid size|Host array used|'nopython=False')"),
    pytest.mark.unsanitized,
]
needs_dispatcher = pytest.mark.skipif(SIMULATED, reason="NUMBA_ENABLE_CUDASIM replaces it")
needs_numba_cuda = pytest.mark.skipif(not HAS_GPU_COMPILER, reason="needs numba-cuda's compiler")


def add(x, y, out):
    i = cuda.grid(1)
    if i < len(out):
        out[i] = x[i] + y


def applying(function):
    def kernel(x):
        x[0] = function(x[0])

    return kernel


def count(total):
    total[0] += 1


@pytest.mark.skipif(not SIMULATED, reason="this is that run")
def test_all_of_this_holds_without_numbas_simulator():
    options = "-q", "--noconftest", "-p", "no:cacheprovider", "-m", "not gpu", "--tb=short"
    command = [sys.executable, "-m", "pytest", *options, __file__]
    env = {**os.environ, "NUMBA_ENABLE_CUDASIM": "0", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-6000:]


def test_arrays_streams_events_and_the_device():
    with simulate(gpu="sm_86") as findings:
        kernel = cuda.jit("void(f4[:], f4, f4[:])")(add)
        host, stream = cuda.pinned_array(300, np.float32), cuda.stream()
        host[:] = np.arange(300)
        start, end = cuda.event(), cuda.event()
        with cuda.gpus[0], stream.auto_synchronize():
            x = cuda.to_device(host, stream)
            out = cuda.device_array_like(x)
            start.record(stream)
            kernel.forall(300, stream=stream)(x, 0.1, out)
            end.record(stream)
            out[1] = -1
            kernel[1, 32, stream](out[::10], 1, mixed := np.zeros(30, np.float32))
        expected = host + np.float32(0.1)
        expected[1] = -1
        np.testing.assert_array_equal(out.copy_to_host(), expected, strict=True)
        np.testing.assert_array_equal(mixed, expected[::10] + 1)
        assert SIMULATED or start.elapsed_time(end) > 0
        device = cuda.get_current_device()
        assert (device.compute_capability, device.WARP_SIZE) == ((8, 6), 32)
        assert cuda.is_available()
        with pytest.raises(ValueError, match="an sm_86 has"):
            kernel[1, 1, 0, device.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN + 1](x, 0, out)
    assert not findings


def test_numbas_reduction_and_generator_are_not_blamed():
    from numba.cuda import random

    def draw(states, out):
        out[cuda.grid(1)] = random.xoroshiro128p_next(states, cuda.grid(1))

    seeds = np.uint64([[1, 2], [3, 2**63]])
    with simulate(check=True) as findings:
        assert cuda.reduce(lambda a, b: a + b)(np.arange(300), init=1) == 1 + 150 * 299
        states = cuda.to_device(seeds.ravel().view(random.xoroshiro128p_dtype))
        cuda.jit(draw)[1, 2](states, out := np.zeros(2, np.uint64))
    assert out.tolist() == seeds.sum(1).tolist()
    assert not findings


def _state():
    modules = [x for name, x in sys.modules.items() if name.startswith("numba.cuda")]
    classes = [x for m in modules for x in vars(m).values() if isinstance(x, type)]
    owners = [*modules, *classes, phi.ForRange, numba.config._env_reloader]
    return {(id(x), name): item for x in owners for name, item in vars(x).items() if callable(item)}


def test_leaving_puts_numba_back_even_after_an_error():
    with simulate():  # which imports some modules
        pass
    before, was_available = _state(), cuda.is_available()
    with pytest.raises(IndexError, match=r"total\[0\] is out of bounds"), simulate(), simulate():
        cuda.jit(count)[1, 1](np.zeros(0))
    after = _state()
    assert [key for key in before if after.get(key) is not before[key]] == []
    assert cuda.is_available() == was_available


def test_a_finding_is_told_once_with_its_test_and_stops_nothing():
    def stray(x):
        x[0, 0] = x[0, 2]
        x[0, 0] += x[2, 0]

    with simulate(check=True) as findings:
        kernel, total = cuda.jit(count), np.zeros(1)
        for threads in 1, 1, 1, 2, 3:
            kernel[1, threads](total)
        cuda.jit(stray)[1, 1](x := np.array([[1, 2], [3, 4]]))
    assert (total[0], x[0, 0]) == (8, 3)  # as on a GPU, the first read finds the next row
    assert [isinstance(each, KernelError) for each in findings] == [True] * 3
    assert f"total[0] += 1\nreached by tests/backends/{Path(__file__).name}::test_a_" in str(
        findings
    )
    assert str(findings).endswith(
        "3 findings. Of 6 launches, 6 were checked in full and 0 in part."
    )


def tally(bins):
    cuda.atomic.add(bins, cuda.grid(1) % len(bins), 1)


def fill(bins, value):
    bins[cuda.grid(1)] = value


@pytest.mark.parametrize("dtype", ["i4", "u8", "f4", "f8"])
def test_an_atomic_on_a_new_array_is_found(dtype):
    with simulate(check=True) as findings:
        bins = cuda.device_array_like(np.zeros((2, 2), dtype)).reshape(4)
        cuda.jit(fill)[1, 3](bins, 0)
        gc.collect()
        cuda.jit(tally)[2, 4](bins)
        assert bins.copy_to_host()[:3].tolist() == [2, 2, 2]
    [text] = map(str, findings)
    assert text.startswith("global memory was never written\nthread 3 of block 0 updates bins[3]")


@needs_dispatcher
def test_an_argument_that_is_only_copied_back_is_a_new_array():
    with simulate(check=True) as findings:
        cuda.jit(tally)[1, 1](cuda.InOut(np.zeros(1)))
        assert not findings
        cuda.jit(tally)[1, 1](cuda.Out(np.zeros(1)))
    assert "global memory was never written" in str(findings)


def test_a_new_array_may_get_its_values_in_any_way():
    def by_atomics(bins):
        cuda.atomic.exch(bins, 0, 0)
        cuda.atomic.min(bins, 1, 0)
        cuda.atomic.inc(bins, 2, 0)
        for bit in range(32):
            cuda.atomic.and_(bins, 3, ~(1 << bit))

    def unwatched(bins, value):
        with simulate():
            cuda.jit(fill)[1, 4](bins, value)

    def copy(x, out):
        out[cuda.grid(1)] = x[cuda.grid(1)]

    seen = [lambda bins, value: cuda.jit(fill)[1, 4](bins, value), unwatched]
    by_the_host = [
        lambda bins, value: bins.copy_to_device(np.full(4, value, "u4")),
        lambda bins, value: bins.copy_to_device(cuda.to_device(np.full(4, value, "u4"))),
        lambda bins, value: bins.__setitem__(slice(None), value),
    ]
    others = [
        lambda bins, _: cuda.jit(by_atomics)[1, 1](bins),
        lambda bins, _: cuda.jit(fill)[1, 16](bins.view("u1"), 0),
        lambda bins, _: phi.flip(cuda.to_device(np.zeros(4, "u4")), 0, out=bins),
    ]
    with simulate(check=True) as findings:
        mark, kernel = cuda.device_array(1, "u4").copy_to_host()[0], cuda.jit(tally)
        cases = [(start, np.uint32(0)) for start in seen + by_the_host + others]
        cases += [(start, mark) for start in seen + by_the_host * (not SIMULATED)]
        for start, value in cases:
            start(bins := cuda.device_array(4, "u4"), value)
            kernel[2, 4](bins)
            assert bins.copy_to_host().tolist() == [value + 2] * 4
        kernel[1, 1](cuda.to_device(np.array([mark])))
        cuda.jit(copy)[1, 4](cuda.device_array(4), cuda.device_array(4))
        assert cuda.device_array(0).size == 0
    assert not findings, findings


def test_a_waived_race_is_listed_and_without_check_none_is_sought():
    allow = f"{Path(__file__).name}:{count.__code__.co_firstlineno + 1}"
    with simulate() as unchecked:
        cuda.jit(count)[1, 2](np.zeros(1))
    with simulate(check=True, allow=allow) as findings:
        cuda.jit(count)[1, 2](np.zeros(1))
    assert not findings
    assert not unchecked
    assert any("a race is waived" in each for each in findings.skipped)


def test_past_the_budget_launches_still_run_and_the_report_says_so(monkeypatch):
    monkeypatch.setattr(session, "ACCESSES_PER_TEST", 100)
    monkeypatch.setattr(session, "ACCESSES_OF_A_NEW_LAUNCH", 50)
    with simulate(check=True) as findings:
        kernel, x = cuda.jit(add), cuda.to_device(np.zeros(200))
        for _ in range(3):
            kernel[2, 100](x, 1, x)
        assert x.copy_to_host().tolist() == [3] * 200
        assert not findings
        kernel[1, 8](x[1:], 1, x[:8])  # a new block gets checked
    assert len(findings) == 1
    assert "add used up its budget, so a launch was not checked (2 times)" in findings.skipped
    assert "Of 4 launches, 1 were checked in full and 1 in part" in str(findings)


def test_a_launch_that_is_repeated_for_the_check_counts_and_prints_once(capsys):
    def ticket(order):
        cuda.threadfence()
        order[1 + cuda.grid(1)] = cuda.atomic.add(order, 0, 1)
        print(cuda.grid(1), 0.5)

    with simulate(check=True):
        cuda.jit(ticket)[2, 1](order := np.zeros(3, np.int32))
    assert (order.tolist(), capsys.readouterr().out) == ([2, 0, 1], "0 0.500000\n1 0.500000\n")


def test_only_with_debug_an_exception_reaches_the_host():
    def refuse(x):
        if cuda.threadIdx.x == 1:
            raise ValueError("odd")
        x[cuda.threadIdx.x] = 1

    with simulate(check=True) as findings:
        cuda.jit(refuse)[1, 3](x := np.zeros(3))
        with pytest.raises(ValueError, match=r"tid=\[0, 0, 1\].*odd"):
            cuda.jit(debug=True, opt=False)(refuse)[1, 3](x.copy())
    assert x.tolist() == [1, 0, 1]
    assert "ValueError('odd'), which a GPU drops" in str(findings)


def test_a_launch_from_another_thread_is_checked():
    with simulate(check=True) as findings:
        thread = threading.Thread(target=cuda.jit(count)[2, 1], args=[np.zeros(1)])
        thread.start()
        thread.join()
    assert len(findings) == 1


def _rotate(i, thread, threads, shared, out, has_barrier):
    shared[thread] = thread
    if has_barrier:
        memory.barrier()
    out[thread] = shared[(thread + 1) % threads]


def _rotate_meta(op: str, x: Meta, has_barrier: bool) -> Meta:
    return x


def _rotate_kernel(dev_ctx, x, has_barrier, out):
    for_blocks(dev_ctx, _rotate, 1, out, int(has_barrier), shared=(3, out.dtype))


def test_our_own_kernels_are_checked_too():
    rotate, x = Op("rotate", _rotate_meta, _rotate_kernel), np.arange(600.0).reshape(2, 300)
    last_wins = phi.ForRange(lambda i, total: cuda.atomic.exch(total, 0, i) + total[0] and None)
    with simulate(check=True) as findings:
        moved = phi.to_device(x)
        assert type(moved) is type(cuda.to_device(x))
        got = phi.ScanKernel("sum")(lambda x: x)(moved, axis=1).copy_to_host()
        np.testing.assert_array_equal(got, x.cumsum(1))
        assert rotate(cuda.to_device(np.zeros(3)), True).copy_to_host().tolist() == [1, 2, 0]
        assert not findings
        rotate(cuda.to_device(np.zeros(3)), False)
        phi.Kernel(cuda.jit(count))[1, 2](cuda.to_device(np.zeros(1)))
        last_wins(2, np.zeros(1, np.int64))
    signs = "in _rotate", "total[0] += 1", "two indices"
    assert [sign in str(each) for sign, each in zip(signs, findings, strict=True)] == [True] * 3


def test_a_for_range_never_runs_out_of_bounds_though_the_fault_is_known():
    @phi.ForRange
    def fill_next(i, x):
        x[i + 1] = 7

    whole = np.zeros(8)
    with simulate(check=True) as findings:
        for _ in range(2):
            with pytest.raises(IndexError, match=r"x\[4\] is out of bounds"):
                fill_next(4, whole[:4])
        fill_next(2, whole[:4])
    assert whole.tolist() == [0, 7, 7, 0, 0, 0, 0, 0]
    assert len(findings) == 1


def test_a_host_array_must_be_one_region_as_on_a_gpu():
    def copy(x, out):
        i, j = cuda.grid(2)
        out[i, j] = x[i, j]

    def mark(x):
        x[2, 1, 3] = 1

    x, out = np.arange(4.0).reshape(2, 2), np.zeros((2, 2))
    with simulate():
        launch = cuda.jit(copy)[1, (2, 2)]
        for scattered in np.zeros((2, 3))[:, :2], np.zeros((2, 4))[:, ::2], x[::-1]:
            with pytest.raises(ValueError, match="copy: Numba cannot copy a non-contiguous"):
                launch(scattered, out)
        for whole in x, x.T, np.broadcast_to(x[1], (2, 2)):
            launch(whole, out)
            np.testing.assert_array_equal(out, whole)
        cube = np.zeros((2, 3, 4))
        cuda.jit(mark)[1, 1](cube.transpose(1, 0, 2))
    assert np.argwhere(cube).tolist() == [[1, 2, 3]]


@needs_dispatcher
def test_the_report_mentions_integers_that_a_signature_takes_as_floats():
    with simulate(check=True) as findings:
        cuda.jit("void(u8[:])")(count)[1, 1](same := np.zeros(1, np.int64))
        cuda.jit("void(f8[:])")(count)[1, 1](other := np.zeros(1, np.int64))
    assert (same[0], other.view(np.float64)[0]) == (1, 1.0)
    assert not findings
    assert "count took the bytes of an array of int64 as float64" in findings.skipped
    assert "uint64" not in str(findings)


@needs_dispatcher
def test_mapped_arrays_callbacks_and_what_needs_a_driver():
    async def wait(stream):
        return await stream.async_done()

    with simulate():
        for make in cuda.mapped_array, cuda.managed_array:
            cuda.jit(count)[1, 1](x := make(1))
            assert x[0] == 1
        assert asyncio.run(wait(stream := cuda.stream())) is stream
        with pytest.raises(NotImplementedError, match="the simulator has no get_ipc_handle"):
            cuda.device_array(1).get_ipc_handle()
        with pytest.raises(TypeError, match="would misread"):
            cuda.jit("void(f8[:])")(count)[1, 1](np.zeros(1, np.float32))


@needs_numba_cuda
def test_numba_compiles_for_the_card_when_it_is_asked_or_when_checking():
    def allocate(x):
        x[0] = np.zeros(1)[0]

    with simulate(gpu="sm_80"):
        twice = cuda.jit("f8(f8)", device=True)(lambda v: 2 * v)
        kernel = cuda.jit("void(f8[:])")(applying(twice))
        assert ".target sm_80" in kernel.inspect_asm(kernel.signatures[0])
    with simulate(check=True), pytest.raises(numba.core.errors.NumbaError, match=r"zeros|NRT"):
        cuda.jit(allocate)[1, 1](np.zeros(1))


@needs_numba_cuda
def test_overloads_run_in_place_of_python_and_the_rest_is_refused_by_name():
    extending = importlib.import_module("numba.cuda.extending")

    def which(v):
        return 1.0

    extending.overload(which)(lambda v: (lambda v: 2.0) if v.bitwidth == 64 else lambda v: 3.0)
    extending.overload_attribute(numba.types.Array, "last_item")(lambda x: lambda x: x[-1])

    @extending.overload_method(numba.types.Array, "set_first")
    def _(x, value):
        def set_first(x, value):
            x[0] = value

        return set_first

    def kernel(x):
        x.set_first(which(x[0]) + 10 * which(np.float32(1)) + x.last_item)

    emitted = extending.intrinsic(lambda typing, x: (x(x), lambda c, b, s, args: args[0]))
    linked = cuda.declare_device("linked", "f8(f8)")
    with simulate(check=True) as findings:
        cuda.jit(kernel)[1, 1](x := np.array([0.0, 100]))
        for reason, function in ("intrinsics", emitted), ("linked code", linked):
            with pytest.raises(TypeError, match=f"the simulator has no {reason}"):
                cuda.jit(applying(function))[1, 1](x)
    assert (x[0], findings) == (132, [])


@pytest.mark.gpu
def test_beside_a_real_gpu_each_array_stays_on_its_side():
    real = cuda.to_device(np.zeros(1))
    with simulate():
        kernel = cuda.jit("void(f8[:])")(count)
        kernel[1, 1](x := np.zeros(1))
        with pytest.raises(TypeError, match="a real GPU's memory"):
            kernel[1, 1](real)
    kernel[1, 1](real)
    assert x[0] == real.copy_to_host()[0] == 1


def test_only_a_launch_that_is_slow_throughout_is_stopped(monkeypatch):
    monkeypatch.setattr("numba_phi.backends.simulator.scheduler._TRIAL_SECONDS", 0.05)
    monkeypatch.setattr("numba_phi.backends.simulator.scheduler._MOST_SECONDS", 2)

    def count(visits, busy):
        for _ in range(90 if cuda.blockIdx.x < busy else 0):
            cuda.syncthreads()
        if cuda.threadIdx.x == 0:
            visits[cuda.blockIdx.x % len(visits)] += 1

    with phi.testing.simulate():
        kernel, visits = cuda.jit(count), np.zeros(1000, np.int32)
        kernel[1000, 32](visits, 30)
        assert (visits == 1).all()
        with pytest.raises(ValueError, match="count: the simulator has no time for so large"):
            kernel[10**6, 32](visits, 10**6)
