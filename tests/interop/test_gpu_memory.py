"""Memory that we free or reuse is safe against other streams, threads and captures of graphs."""

import gc
import threading
import weakref

import numpy as np
import pytest

import numba_phi as phi
from numba_phi.backends.gpu import driver
from numba_phi.backends.gpu import target as gpu
from numba_phi.backends.gpu.pool import Allocation
from numba_phi.compiler.compilers import cuda
from support import SCRIPTS, capturing, fetch, gradients, on_another_thread, run_python

from .test_foreign_arrays import Exporter, Interface

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.gpu, pytest.mark.unsanitized]
SIZES = [1 << 10, 1 << 22]  # small blocks are reused in another way


def stall():
    """Keep PyTorch's current stream busy for some 0.2 s."""
    torch.cuda._sleep(400_000_000)


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def pool():
    return gpu.gpu(0).device.pool


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("source", ["result", "upload", "slice", "of DLPack"])
@pytest.mark.parametrize("reclaimed", [False, True])
def test_an_array_may_be_dropped_while_another_stream_has_yet_to_read_it(
    size, source, reclaimed, pool, monkeypatch
):
    if reclaimed:
        monkeypatch.setattr(pool, "max_retired_bytes", 0)
    arrays = {value: phi.to_device(np.full(size, value, "f4")) for value in (1, 2)}
    make = {
        "result": lambda value: phi.flip(arrays[value], 0),
        "upload": lambda value: phi.to_device(np.full(size, value, "f4")),
        "slice": lambda value: phi.flip(arrays[value], 0)[1:],
        "of DLPack": lambda value: phi.flip(
            Exporter(torch.as_tensor(arrays[value], device="cuda")), 0
        ),
    }[source]
    side = torch.cuda.Stream()
    for _ in range(2):  # the first round compiles and allocates
        array = make(1)
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            stall()
            copy = torch.as_tensor(array, device="cuda").clone()
        del array
        if reclaimed:
            pool.reclaim()
            assert side.query()
        others = [make(2) for _ in range(3)]
        torch.cuda.synchronize()
        del others
        assert bool((copy == 1).all())


def test_exporting_and_dropping_results_does_not_block_the_host():
    x = phi.to_device(np.ones(1 << 16, "f4"))
    for _ in range(2):
        torch.cuda.synchronize()
        gpu.gpu(0).device.pool.reclaim()
        stall()
        total = sum(torch.as_tensor(phi.flip(x, 0), device="cuda").sum() for _ in range(20))
        is_waiting = not torch.cuda.current_stream().query()
    assert (is_waiting, float(total)) == (True, 20 << 16)


@pytest.mark.parametrize("size", SIZES)
def test_a_result_bound_to_another_stream_may_be_dropped(size):
    ones, twos = (phi.to_device(np.full(size, value, "f4")) for value in (1, 2))
    side = torch.cuda.Stream()
    for _ in range(2):
        result = phi.flip(ones, 0).bind(cuda.external_stream(side.cuda_stream))
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            stall()
        copy = phi.flip(result, 0)
        del result
        others = [phi.flip(twos, 0) for _ in range(3)]
        assert (fetch(copy) == 1).all() and (fetch(others[0]) == 2).all()


@pytest.mark.parametrize("size", SIZES)
def test_a_result_on_a_per_thread_stream_may_be_dropped_by_another_thread(size):
    stream = cuda.per_thread_default_stream()
    ones, twos = (cuda.to_device(np.full(size, value, "f4")).bind(stream) for value in (1, 2))
    for _ in range(2):
        results = [phi.flip(ones, 0)]
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.ExternalStream(int(stream.handle))):
            stall()
        copy = phi.flip(results[0], 0)
        on_another_thread(lambda: (results.clear(), fetch(phi.flip(twos, 0))))  # noqa: B023
        assert (fetch(copy) == 1).all()


@pytest.mark.parametrize("protocol", ["dlpack", "interface"])
@pytest.mark.parametrize("has_out", [False, True])
def test_a_producers_later_work_waits_for_ours_and_the_host_does_not(cupy, protocol, has_out):
    def foreign(x):
        return Exporter(x) if protocol == "dlpack" else Interface(x.__cuda_array_interface__)

    with cupy.cuda.Stream(non_blocking=True):
        x, out, seen = (cupy.zeros(1024, "f4") for _ in range(3))
        for _ in range(2):
            out.fill(0)
            x.fill(1)
            torch.cuda.synchronize()
            stall()
            result = phi.flip(foreign(x), 0, out=foreign(out) if has_out else None)
            cupy.copyto(seen, out)
            x.fill(7)
            is_waiting = not torch.cuda.current_stream().query()
            torch.cuda.synchronize()
        assert (is_waiting, float(seen[0]), fetch(result)[0]) == (True, has_out, 1)


@pytest.mark.usefixtures("cupy")
def test_our_threads_and_destructors_spoil_no_capture():
    run_python(None, "-m", "pytest", "-q", str(SCRIPTS / "global_captures.py"))


def test_a_result_may_be_collected_while_its_own_stream_is_captured():
    side, x = torch.cuda.Stream(), torch.arange(8.0, device="cuda")
    garbage = [phi.flip(cuda.as_cuda_array(x).bind(cuda.external_stream(side.cuda_stream)), 0)]
    with capturing(side) as graph:
        garbage.clear()
        result = phi.flip(x, 0)
    for _ in range(2):
        graph.replay()
    assert torch.equal(result, x.flip(0))


def overwrite_what_is_free(pool):
    pool.release_idle_memory()
    sizes = [1 << 20, 1 << 17, 1 << 12] * 8
    litter = [Allocation(pool, 8 * n, None) for n in sizes]
    for block in litter:
        pool._device.clear(block.address, block.size, 0)
    return litter, [phi.to_device(np.full(n, -7.0)) for n in sizes]


@pytest.mark.parametrize("kind", ["map", "reduction", "loop", "plain", "edited"])
@pytest.mark.parametrize("is_warm", [False, True])
def test_a_graph_outlives_its_kernel(kind, is_warm, pool):
    table, i = np.full(1 << 20, 3.0), torch.arange(1 << 20, device="cuda")
    out = torch.zeros(len(i), device="cuda")

    def look_up(k, out):
        out[k] = table[k]

    def fill(out):
        out[cuda.grid(1)] = 3

    make, run = {
        "map": (lambda: phi.ElementwiseKernel(lambda i: table[i % len(table)]), None),
        "edited": (lambda: phi.ElementwiseKernel(lambda i: table[i % len(table)]), None),
        "reduction": (
            lambda: phi.ReduceKernel("max")(lambda i: table[i % len(table)]),
            lambda kernel: kernel(i[:, None], axis=1, out=out),
        ),
        "loop": (
            lambda: phi.ForRange(lambda k, out: look_up(k % len(table), out)),
            lambda kernel: kernel(len(i), out),
        ),
        "plain": (lambda: phi.Kernel(cuda.jit(fill)), lambda kernel: kernel[4096, 256](out)),
    }[kind]
    kernel, run = make(), run or (lambda kernel: kernel(i, out=out))
    if is_warm:
        run(kernel)
    with capturing() as graph:
        run(kernel)
    if kind == "edited":
        table = np.full(1 << 20, 5.0)
        assert kernel(i)[0] == 5
    else:
        del kernel
    litter = overwrite_what_is_free(pool)
    out.zero_()
    graph.replay()
    assert out.unique().tolist() == [3]
    del litter


def test_a_captured_call_on_numba_arrays_replays_and_its_memory_goes_with_the_graph(pool):
    side, source = torch.cuda.Stream(), torch.ones(1 << 22, device="cuda")
    x = cuda.as_cuda_array(source).bind(cuda.external_stream(side.cuda_stream))
    total = phi.ReduceKernel("sum")(lambda x: x)
    total(phi.flip(x, 0))
    with capturing(side) as graph:
        result = total(phi.flip(phi.flip(x, 0), 0))
    held = weakref.ref([*pool._device.graphs._graphs.values()][-1])
    litter = overwrite_what_is_free(pool)
    for value in 1, 2, 4:
        source.fill_(value)
        graph.replay()
        torch.cuda.synchronize()
        assert fetch(result) == value << 22
    weakref.finalize(held(), (is_gone := threading.Event()).set)
    del graph, litter
    assert is_gone.wait(20) and fetch(result) == 4 << 22


def test_cupy_gives_no_one_else_the_scratch_memory_of_a_graph(cupy):
    total, memory = phi.ReduceKernel("sum")(lambda x: x), cupy.get_default_memory_pool()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, out = cupy.ones(1 << 22, "f4"), cupy.zeros((), "f4")
        total(x, out=out)
        gc.collect()
        used = memory.used_bytes()
        stream.begin_capture()
        total(x, out=out)
        graph = stream.end_capture()
        assert memory.used_bytes() > used
        litter = [cupy.full(1 << k, 255, "u1") for k in range(8, 20) for _ in range(4)]
        x *= 2
        graph.launch()
        assert out.item() == 2 << 22 and all((each == 255).all() for each in litter)


@pytest.mark.parametrize("rows", [1 << 9, 1 << 12, 1 << 16])
def test_large_offsets_on_the_host_do_not_block_it_and_may_change_at_once(rows):
    xs = [torch.arange(rows * 3.0, device="cuda").reshape(rows, 3)] * 26
    offsets = [torch.arange(rows + 1).pin_memory().numpy() for _ in xs]
    phi.fused_seqpool_cvm(xs, offsets, use_cvm=False)
    for _ in range(2):
        torch.cuda.synchronize()
        stall()
        results = [phi.fused_seqpool_cvm(xs, offsets, use_cvm=False) for _ in range(3)]
        assert not torch.cuda.current_stream().query()
    for each in offsets:
        each[:] = 0
    assert all(torch.equal(part, xs[0][:, 2:]) for result in results for part in result)


@pytest.mark.parametrize("holder", ["torch", "cupy", "our pool", "our retired memory"])
def test_idle_memory_is_given_up_before_an_allocation_fails(cupy, pool, holder, monkeypatch):
    """Allocations are made to fail while the memory is held: a full GPU would stop others."""
    size, allocate = 1 << 29, pool._allocate
    reserved = driver.bindings.CUmemPool_attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT

    def held():
        if holder in ("torch", "cupy"):
            return torch.cuda.memory_reserved() + cupy.get_default_memory_pool().total_bytes()
        return int(driver.call("cuMemPoolGetAttribute", pool.handle.value, reserved))

    def allocate_if_room(*args):
        if held() > limit:
            raise MemoryError
        return allocate(*args)

    table, grads = phi.SparseTable(4), gradients(1000, 4)
    torch.cuda.synchronize()
    pool.release_idle_memory()
    limit = held() + size // 2
    if holder == "torch":
        torch.empty(size, dtype=torch.uint8, device="cuda")
    elif holder == "cupy":
        cupy.empty(size, "u1")
    else:
        Allocation(gpu.gpu(0).device.pool, size, 0).is_shared = holder != "our pool"
    assert held() > limit
    monkeypatch.setattr(pool, "_allocate", allocate_if_room)
    phi.push_box_sparse(table, np.arange(1, 1001), grads, batch_size=1)
    assert len(table) == 1000


def test_a_cupy_result_may_take_the_memory_in_pytorchs_cache(cupy):
    def allocate_if_room(size):
        if torch.cuda.memory_reserved() > limit:
            raise MemoryError
        return cupy.get_default_memory_pool().malloc(size)

    x = cupy.arange(3)
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved()
    torch.empty(1 << 29, dtype=torch.uint8, device="cuda")
    assert torch.cuda.memory_reserved() > limit
    with cupy.cuda.using_allocator(allocate_if_room):
        assert phi.flip(x, 0).tolist() == [2, 1, 0]


@pytest.mark.parametrize("make", ["managed_array", "mapped_array"])
@pytest.mark.parametrize("library", ["numba", "torch"])
def test_managed_and_mapped_arrays_work_beside_device_arrays_and_alone(make, library):
    values, both = np.arange(8, dtype="f4").reshape(2, 4), getattr(cuda, make)((2, 4), "f4")
    x = phi.to_device(values) if library == "numba" else torch.tensor(values, device="cuda")
    for _ in range(2):
        both[:] = 0
        stall()
        assert phi.flip(x, 1, out=both) is both
        assert both.tolist() == values[:, ::-1].tolist()
    for arrays in [x, both], [both, x], [both[::-1], x]:
        total = phi.partial_sum(arrays)
        assert hasattr(total, "__cuda_array_interface__") and not isinstance(total, np.ndarray)
        assert fetch(total).tolist() == sum(map(fetch, arrays)).tolist()
    with phi.backend("cpu"):
        assert type(phi.flip(both, 1)) is np.ndarray
        assert phi.flip(values, 0, out=both) is both and both.tolist() == values[::-1].tolist()
    assert np.shares_memory(phi.flatten(both), both)
    with pytest.raises(ValueError, match="one device"):
        phi.flip(x, 1, out=both.copy())
