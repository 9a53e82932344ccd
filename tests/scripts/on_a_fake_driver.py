"""Check what we ask of the driver, and print each check's traceback or None as JSON.

The simulator must be off. The arguments are a folder for the fake driver and the disk cache, and
the number of GPUs.
"""

import contextlib
import ctypes
import gc
import json
import os
import re
import struct
import sys
import threading
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import fake_driver

fake = fake_driver.install(sys.argv[1], int(sys.argv[2]))
os.environ["NUMBA_PHI_CACHE_DIR"] = sys.argv[1]

import numba_phi as phi  # noqa: E402
from numba_phi.backends.gpu import driver, numba_arrays  # noqa: E402
from numba_phi.backends.gpu import target as gpu  # noqa: E402
from numba_phi.backends.gpu.pool import Allocation  # noqa: E402
from numba_phi.compiler.compilers import cuda  # noqa: E402
from numba_phi.compiler.launch import Grid, Launch  # noqa: E402
from numba_phi.interop import dlpack  # noqa: E402

DEVICE = gpu.gpu(0).device
SIDE, OTHER = 0x5100, 0x5200
LARGE = 1 << 19  # float32 elements, too many to be kept as a spare
FREES = "cuMemFree", "cuMemFreeAsync"
ORDERING = "cuEventRecordWithFlags", "cuStreamWaitEvent", "cuCtxWaitEvent", "cuLaunchKernelEx"
WAITS = "cuCtxSynchronize", "cuStreamSynchronize", "cuEventSynchronize", "cuMemFree"


def ones(size=8, stream=0):
    array = phi.to_device(np.ones(size, "f4"))
    return array.bind(cuda.external_stream(stream)) if stream else array


class Interface:
    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


class Managed(Interface):
    """As dlpack.h has it, the device's id of managed memory is 0."""

    def __dlpack_device__(self):
        return dlpack.CUDA_MANAGED, 0

    def __dlpack__(self, stream, max_version):
        x = self.array
        memory = numba_arrays.address_of(x), x.shape, x.strides, x.dtype, 0, True, x
        return dlpack.export(dlpack.Memory(*memory), max_version)


@cuda.jit
def numbas_own_kernel(array):
    array[0] = 1


def on_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def finish_background_work():
    DEVICE.in_background((done := threading.Event()).set)
    assert done.wait(20)


def ordering():
    """The launches, and each wait as the stream that waits and the one that it waits for."""
    recorded, steps = {}, []
    for name, args in fake.calls:
        if name == "cuEventRecordWithFlags":
            recorded[args[0]] = args[1]
        elif name in ORDERING:
            waiter = "all" if name == "cuCtxWaitEvent" else args[0]
            steps.append("launch" if "Launch" in name else (waiter, recorded[args[1]]))
    return steps


def check_the_packed_launch_matches_the_bindings_struct_and_the_kernels_parameters():
    @phi.ForRange
    def body(i, small, out, z):
        out[i] = small + z.real

    out = ones(1000, SIDE)
    arguments = 1000, np.int8(-3), out, np.complex64(1 + 2j)
    body(*arguments)
    [launch] = fake.launches
    assert (launch.stream, launch.shared, launch.grid[1:] + launch.block[1:]) == (SIDE, 0, [1] * 4)
    assert launch.grid[0] == -(-1000 // launch.block[0])
    widths = re.findall(
        r"\.param \.[a-z](\d+) [^\n;]*_param_\d+", body.ptx(*arguments).split(".entry")[1]
    )
    codes = "".join({"8": "b", "16": "h", "32": "f", "64": "q"}[width] for width in widths)
    array = 0, 0, 1000, 4, numba_arrays.address_of(out), 1000, 4
    assert struct.unpack(codes, launch.parameters) == (1000, -3, *array, 1.0, 2.0)


def check_a_plain_kernel_gets_numbas_parameters_and_waits_for_nothing():
    @cuda.jit
    def plain(small, pair, z):
        pair[0][0] = small + pair[1] + z.real

    out, kernel = ones(1000, SIDE), phi.Kernel(plain)
    arguments = np.int8(-3), (out, True), np.complex64(1 + 2j)
    kernel[(2, 3, 4), (5, 6), 0, 70000](*arguments)
    [launch], [ptx] = fake.launches, plain.inspect_asm().values()
    assert (launch.grid, launch.block, launch.shared) == ([2, 3, 4], [5, 6, 1], 70000)
    widths = re.findall(r"\.param \.[a-z](\d+) [^\n;]*_param_\d+", ptx.split(".entry")[1])
    codes = "".join({"8": "b", "32": "f", "64": "q"}[width] for width in widths)
    array = 0, 0, 1000, 4, numba_arrays.address_of(out), 1000, 4
    assert struct.unpack(codes, launch.parameters) == (-3, *array, 1, 1.0, 2.0)
    fake.calls.clear()
    kernel[1, 1](*arguments)
    kernel[1, 1, cuda.external_stream(OTHER)](*arguments)
    assert ordering() == ["launch", (OTHER, SIDE), "launch", (SIDE, OTHER)]
    assert [launch.stream for launch in fake.launches] == [SIDE, SIDE, OTHER]
    assert not fake.names(*WAITS, "cuMemAllocFromPoolAsync")
    with pytest.raises(ValueError, match=r"plain: .* 300000 of dynamic shared memory"):
        kernel[1, 1, 0, 300000](*arguments)


def check_a_launch_is_ordered_with_the_other_arrays_streams():
    x, out = ones(stream=SIDE), ones(stream=OTHER)
    fake.calls.clear()
    phi.flip(x, 0, out=out)
    assert ordering() == [(SIDE, OTHER), "launch", (OTHER, SIDE)]
    assert fake.launches[-1].stream == SIDE


def check_all_streams_wait_for_work_on_an_array_known_only_through_dlpack():
    class Producer:
        def __dlpack_device__(self):
            return dlpack.CUDA, 0

        def __dlpack__(self, stream, max_version):
            assert stream == 1
            memory = numba_arrays.address_of(x), (8,), (4,), np.dtype("f4"), 0, True, x
            return dlpack.export(dlpack.Memory(*memory), max_version)

    x = ones()
    result = phi.flip(Producer(), 0)
    assert ordering() == ["launch", ("all", 0)]
    address = numba_arrays.address_of(result)
    del result
    finish_background_work()
    assert numba_arrays.address_of(phi.flip(x, 0)) != address


def check_private_memory_is_freed_in_its_streams_order():
    for owner in 0, cuda.external_stream(driver.LEGACY_STREAM), cuda.stream():
        stream = numba_arrays.stream_of(x := ones(LARGE).bind(owner))
        address = numba_arrays.address_of(result := phi.flip(x, 0))
        fake.calls.clear()
        del result
        assert [args[:2] for args in fake.arguments("cuMemFreeAsync")] == [(address, stream)]
        assert not fake.names(*WAITS)


def check_a_repeated_small_call_asks_the_driver_only_to_launch():
    addresses = []
    queries = {"cuStreamIsCapturing", "cuStreamGetId", "cuThreadExchangeStreamCaptureMode"}
    for stream, allowed in (0, set()), (SIDE, queries):
        x = ones(stream=stream)
        [phi.flip(x, 0) for _ in range(2)]
        fake.calls.clear()
        addresses += map(numba_arrays.address_of, [phi.flip(x, 0) for _ in range(2)])
        assert {name for name, _ in fake.calls} <= {"cuLaunchKernelEx", "cuCtxGetCurrent", *allowed}
    assert len(set(addresses)) == 4


def check_a_new_stream_gets_no_block_of_a_destroyed_one_with_the_same_handle():
    x = ones(stream=0x5300)
    late, address = phi.flip(x, 0), numba_arrays.address_of(phi.flip(x, 0))
    assert numba_arrays.address_of(phi.flip(x, 0)) == address
    addresses = {address, numba_arrays.address_of(late)}
    fake.stream_ids[0x5300] = 1
    del late
    assert addresses.isdisjoint(map(numba_arrays.address_of, [phi.flip(x, 0) for _ in range(2)]))


def check_the_spare_blocks_of_many_streams_are_bounded():
    before = len(fake.memory)
    for stream in range(0x9000, 0x9000 + 1000):
        Allocation(DEVICE.pool, 100, stream)
    finish_background_work()
    DEVICE.pool.reclaim()
    assert len(fake.memory) <= before + 128


def check_memory_that_others_have_seen_is_freed_only_after_all_work():
    x = ones(LARGE)
    for share in (
        lambda box: box[0].__cuda_array_interface__,
        lambda box: box[0][1:],
        lambda box: numbas_own_kernel[128, 1](box[0]),
        lambda box: box[0].gpu_data.device_pointer,
        lambda box: phi.flip(box[0].bind(cuda.stream()), 0),
        lambda box: on_another_thread(box.clear),
    ):
        box = [phi.flip(x, 0)]
        address = numba_arrays.address_of(box[0])
        share(box)
        box.clear()
        assert address in fake.memory
        token = int(DEVICE.pool._token)
        fake.calls.clear()
        DEVICE.pool.reclaim()
        assert [args[0] for args in fake.arguments("cuMemFree")] == [token, address]


def assert_freed_only_after_all_work(box):
    """Drop the array in a list, which must not make us use its stream."""
    address = numba_arrays.address_of(box[0])
    fake.calls.clear()
    box.clear()
    assert not fake.calls
    DEVICE.pool.reclaim()
    assert fake.arguments("cuMemFree")[-1][0] == address


def check_memory_on_the_per_thread_stream_is_freed_only_after_all_work():
    for size in 8, LARGE:
        box = [phi.flip(ones(size).bind(cuda.per_thread_default_stream()), 0)]
        on_another_thread(lambda box=box: phi.flip(box[0], 0))
        assert_freed_only_after_all_work(box)


def check_a_result_may_outlive_another_librarys_stream():
    assert_freed_only_after_all_work([phi.flip(ones(LARGE, SIDE), 0)])
    results = [phi.flip(x, 0) for x in [ones(stream=SIDE)] * 20]  # more than are kept as spares
    fake.calls.clear()
    results.clear()
    assert not fake.calls


def check_retired_memory_is_bounded_without_any_further_call():
    before = sum(map(len, fake.memory.values()))
    results = [phi.flip(ones(LARGE), 0) for _ in range(40)]
    assert all(result.__cuda_array_interface__ for result in results)
    results.clear()
    finish_background_work()
    assert sum(map(len, fake.memory.values())) < before + fake.capacity // 16


def check_nothing_that_is_collected_spoils_a_capture():
    for blocks in False, True:
        for run in on_another_thread, lambda function: function():
            garbage = [phi.SparseTable(4), ones(), ones(LARGE), phi.flip(ones(LARGE, SIDE), 0)]
            fake.calls.clear()
            fake.captured, fake.capture_blocks = SIDE, blocks
            run(lambda garbage=garbage: (garbage.clear(), gc.collect(), DEVICE.pool.reclaim()))
            fake.captured = None
            streams = {args[1] for args in fake.arguments("cuMemFreeAsync")}
            assert streams <= (set() if blocks else {0})
            assert len(fake.names(*FREES)) > 6 and fake.names("cuMemFreeHost")


@contextlib.contextmanager
def capturing():
    fake.captured = SIDE
    yield
    fake.captured = None


def collect():
    gc.collect()
    DEVICE.graphs.sweep()
    finish_background_work()
    DEVICE.pool.reclaim()


def check_memory_from_a_capture_is_reused_only_there_and_lasts_as_long_as_graph_and_array():
    x = ones(stream=SIDE)
    phi.flip(x, 0)
    fake.calls.clear()
    with capturing():
        dropped = {numba_arrays.address_of(phi.flip(x, 0)) for _ in range(3)}
        result = phi.flip(phi.flip(x, 0), 0)
    assert not fake.names("cuMemAllocFromPoolAsync", *FREES)  # which a replay would repeat
    [scratch], kept = dropped, numba_arrays.address_of(result)
    collect()
    assert scratch != kept and {scratch, kept} <= fake.memory.keys()
    assert numba_arrays.address_of(phi.flip(x, 0)) not in (scratch, kept)
    fake.destroy_graphs()
    collect()
    assert scratch not in fake.memory and kept in fake.memory
    del result
    collect()
    assert kept not in fake.memory


def check_a_graph_keeps_what_it_uploads():
    x, values = ones(stream=SIDE), np.arange(8, dtype="f4")
    fake.calls.clear()
    with capturing():
        DEVICE.upload(numba_arrays.address_of(x), values.ctypes.data, 32, SIDE)
    want, values[:] = values.tobytes(), 0
    litter = [bytes([k]) * 32 for k in range(256)]
    [(_, source, *_)] = fake.arguments("cuMemcpyHtoDAsync")
    assert ctypes.string_at(source, 32) == want not in litter
    assert fake.arguments("cuGraphRetainUserObject")[0][0] == 0x6A


def check_a_graph_keeps_a_kernels_table():
    table, x = np.arange(LARGE, dtype="f4"), ones(stream=SIDE)
    kernels, before = [phi.ElementwiseKernel(lambda x: table[int(x) % LARGE])], set(fake.memory)
    with capturing():
        kernels[0](x, out=x)
    [address] = [at for at in fake.memory.keys() - before if len(fake.memory[at]) > 4 * LARGE][:1]
    assert struct.pack("Q", address) in fake.launches[-1].parameters
    kernels.clear()
    collect()
    assert ctypes.string_at(address, table.nbytes) == table.tobytes()
    assert any(
        getattr(each, "address", 0) == address
        for graph in DEVICE.graphs._graphs.values()
        for each in graph._kept.values()
    )


def check_a_graph_keeps_a_plain_kernels_code_until_it_is_destroyed_with_no_further_call():
    def body(array):
        array[0] = 1

    x, kernel = ones(stream=SIDE), phi.Kernel(cuda.jit(body))
    with capturing():
        kernel[1, 1](x)
    [code], gone = kernel._kernel.overloads.values(), threading.Event()
    [graph] = DEVICE.graphs._graphs.values()
    assert code in graph._kept.values()
    weakref.finalize(graph, gone.set)
    del graph
    collect()
    assert not gone.is_set()
    fake.destroy_graphs()
    assert gone.wait(20)


def check_the_source_of_a_small_upload_lasts_until_it_has_been_read():
    address, values = numba_arrays.address_of(x := ones()), np.arange(600 * 8, dtype="f4")
    DEVICE.in_background((is_read := threading.Event()).wait)
    fake.calls.clear()
    for row in values.reshape(-1, 8):
        DEVICE.upload(address, row.ctypes.data, x.nbytes, SIDE)
    seen = [ctypes.string_at(args[1], 32) for args in fake.arguments("cuMemcpyHtoDAsync")]
    is_read.set()
    assert b"".join(seen) == values.tobytes()
    for stream in range(0x9000, 0x9000 + 1000):
        DEVICE.upload(address, values.ctypes.data, x.nbytes, stream)
    assert sum(map(len, DEVICE._uploader._sources.values())) < 400


def check_a_thread_with_no_context_fails_at_most_one_launch():
    x, out = ones(), ones()
    phi.flip(x, 0, out=out)
    fake.calls.clear()
    on_another_thread(lambda: [phi.flip(x, 0, out=out) for _ in range(5)])
    assert len(fake.names("cuLaunchKernelEx")) <= 6 and not fake.names("cuCtxPushCurrent")


def check_a_copy_does_not_run_in_another_context():
    address, contexts = numba_arrays.address_of(x := ones()), []
    fake.cuCtxPushCurrent(0xF0)
    with mock.patch.object(fake, "cuMemsetD8Async", lambda *_: contexts.append(fake.context)):
        DEVICE.clear(address, x.nbytes, 0)
    assert (contexts, fake.context) == ([fake_driver.CONTEXT], 0xF0)
    fake.cuCtxPopCurrent(0)


def check_each_array_is_computed_on_its_own_gpu_and_the_thread_keeps_its_context():
    last = fake.gpus - 1
    with gpu.gpu(last).device.current():
        x, empties = ones(), [ones(0), cuda.device_array(0, "f4")]
    loop = phi.ForRange(lambda i, a, b: None)

    def run():
        context = fake.context
        phi.flip(x, 0)
        for empty in *empties, Interface(empties[0]):
            loop(1, empty, x)
            loop(1, x, empty)
        loop(1, Managed(x), x)
        assert not last or fake.context == context

    run()
    on_another_thread(run)
    assert [launch.gpu for launch in fake.launches] == [last] * 16
    assert len(fake.names("cuLaunchKernelEx")) <= 17


def check_an_upload_neither_waits_nor_reuses_a_buffer_that_is_still_to_be_read():
    for size in 1, 4096, 4097, LARGE + 5:
        values = np.arange(size, dtype="f4")
        assert (phi.to_numpy(phi.to_device(values)) == values).all()
    huge = np.arange(1 << 23, dtype="f4")
    for fake.is_busy in True, False:
        memory = Allocation(DEVICE.pool, huge.nbytes, 0)
        fake.calls.clear()
        DEVICE.upload(memory.address, huge.ctypes.data, huge.nbytes, 0)
        assert bool(fake.names(*WAITS)) != fake.is_busy
        assert ctypes.string_at(memory.address, huge.nbytes) == huge.tobytes()
    address = numba_arrays.address_of(target := ones(65537))
    for fake.is_busy in True, False:
        fake.calls.clear()
        for _ in range(26):
            DEVICE.upload(address, values.ctypes.data, target.nbytes, SIDE)
        sources = {args[1] for args in fake.arguments("cuMemcpyHtoDAsync")}
        assert sources <= fake.memory.keys() and not fake.names(*WAITS)
        assert len(sources) == 26 if fake.is_busy else not fake.names("cuMemHostAlloc")


def check_the_bindings_get_the_legacy_stream_by_its_own_handle():
    """They take 0 for the per-thread stream if CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM is 1."""
    x, host = ones(), np.empty(8, "f4")
    fake.calls.clear()
    DEVICE.download(host.ctypes.data, numba_arrays.address_of(x), host.nbytes, 0)
    DEVICE.is_idle(0)
    for name, position in (
        ("cuMemcpyDtoHAsync", 3),
        ("cuStreamSynchronize", 0),
        ("cuStreamQuery", 0),
    ):
        assert [args[position] for args in fake.arguments(name)] == [driver.LEGACY_STREAM]


def check_idle_memory_is_given_up_before_an_allocation_fails():
    used = sum(map(len, fake.memory.values()))
    with mock.patch.object(fake, "capacity", used + (10 << 20)):
        cached = [Allocation(DEVICE.pool, 3 << 20, None) for _ in range(2)]
        Allocation(DEVICE.pool, 3 << 20, 0).is_shared = True
        torch, cupy = mock.Mock(), mock.Mock()
        torch.cuda.empty_cache = cupy.get_default_memory_pool().free_all_blocks = cached.pop
        with mock.patch.dict(sys.modules, torch=torch, cupy=cupy):
            assert Allocation(DEVICE.pool, 9 << 20, None).address
        assert fake.names("cuMemPoolTrimTo")
        with pytest.raises(MemoryError):
            Allocation(DEVICE.pool, 11 << 20, 0)


def check_managed_memory_is_used_in_place_beside_a_device_array():
    x, managed = ones(stream=SIDE), cuda.managed_array(16, "f4")
    managed[:] = range(16)
    out = managed[8:]
    assert phi.flip(x, 0, out=out) is out
    assert struct.pack("Q", out.ctypes.data) in fake.launches[-1].parameters
    assert (ordering()[-1], fake.arguments("cuStreamSynchronize")[-1][0]) == ((0, SIDE), 1)
    assert cuda.is_cuda_array(phi.ElementwiseKernel(lambda a, b, c: a * b * c)(out, x, 2))
    assert cuda.is_cuda_array(phi.partial_sum([out.reshape(1, 8), x.reshape(1, 8)]))
    assert phi.flip(managed, 0).tolist() == phi.to_numpy(phi.flatten(managed)).tolist()[::-1]
    with pytest.raises(ValueError, match="one device"):
        phi.flip(x, 0, out=out.copy())


def check_the_host_waits_for_a_managed_arrays_stream_before_it_touches_the_array():
    managed, values = (
        cuda.managed_array(8, "f4", stream=cuda.external_stream(SIDE)),
        np.ones(8, "f4"),
    )
    plain = cuda.managed_array(8, "f4")
    for call in (
        lambda x: phi.flip(x[2:], 0),
        lambda x: phi.flip(values, 0, out=x),
        phi.flatten,
        phi.to_numpy,
    ):
        for x, fake.captured, waited in (
            (managed, None, {SIDE}),
            (managed, SIDE, set()),
            (plain, None, set()),
        ):
            fake.calls.clear()
            with phi.backend("cpu"):
                call(x)
            assert {args[0] for args in fake.arguments("cuStreamSynchronize")} == waited


def check_host_arrays_and_tables_keep_off_the_default_stream():
    fake.captured = SIDE
    with phi.backend("cuda"):
        phi.flip(np.ones(8, "f4"), 0)
    phi.SparseTable(4)._store.reserve(100)
    copies = [args[3] for name, args in fake.calls if name.startswith(("cuMemcpy", "cuMemset"))]
    assert {*copies, *(launch.stream for launch in fake.launches)} == {DEVICE.own_stream}


def check_a_table_orders_its_calls_and_only_the_default_stream_skips_the_wait():
    def waits(*streams):
        fake.calls.clear()
        for stream in streams:
            phi.pull_box_sparse(table, slots[stream])
        return [args[0] for args in fake.arguments("cuStreamWaitEvent")]

    table, ids = phi.SparseTable(4), phi.to_device(np.ones(8, "i8"))
    slots = {0: ids, SIDE: ids.bind(cuda.external_stream(SIDE))}
    assert waits(0, 0, SIDE, SIDE, 0, 0) == [0, SIDE, SIDE, 0]
    assert not fake.names("cuMemcpyHtoDAsync")  # a lone slot needs no table
    with capturing():
        waits(SIDE)
    assert waits(0, 0) == [0, 0]  # since a replay may come between them


def check_limits_are_named_before_anything_is_launched():
    target, x = gpu.gpu(0), phi.to_device(np.ones((1,) * 32))
    with (
        mock.patch.object(driver, "version", lambda: (12, 0)),
        pytest.raises(ValueError, match=r"take \d+ bytes, and this GPU takes 4096: .* CUDA 12.1"),
    ):
        phi.ForRange(lambda i, a, b, c, d, e, f, g, h: None)(1, *[x] * 8)
    with pytest.raises(ValueError, match=r"240000 bytes of shared memory .* has 232448: use"):
        target.header(Launch("tile", print, (), np.dtype("f4")), Grid(1, shared=60_000), 0)
    with (
        mock.patch.object(driver, "capability", lambda ordinal: (6, 1)),
        pytest.raises(RuntimeError, match=r"cannot use the GPU: .* compute capability 6.1"),
    ):
        gpu.gpu.__wrapped__(0)
    assert not fake.launches


def check_our_arrays_have_the_fields_that_numbas_constructor_gives():
    for shape in (), (0, 3), (2, 3, 4):
        values = np.arange(np.prod(shape), dtype="i2").reshape(shape)
        whole = phi.to_device(values)
        parts = [numba_arrays.part(whole, 2, (2, 2), (4, 2))] if shape and values.size else []
        for ours in whole, phi.flatten(whole), *parts:
            layout = ours.shape, ours.strides, ours.dtype, ours.stream, ours.gpu_data
            numbas = type(ours)(*layout)
            assert vars(ours).keys() == vars(numbas).keys()
            for name in "ndim", "size", "alloc_size", "flags", "__cuda_array_interface__":
                assert getattr(ours, name) == getattr(numbas, name), name
    assert whole[1].copy_to_host().tolist() == values[1].tolist()
    assert parts[0].reshape(4).copy_to_host().tolist() == [1, 2, 3, 4]


def check_a_compile_does_not_keep_the_arrays_of_its_call():
    gc.disable()
    try:
        phi.nms(boxes := phi.to_device(np.ones((2, 4), "f4")))
        alive = weakref.ref(boxes)
        del boxes
        assert alive() is None
    finally:
        gc.enable()


def outcome(check):
    fake.captured = None
    fake.destroy_graphs()
    collect()
    for record in fake.calls, fake.launches, fake.errors:
        record.clear()
    try:
        check()
        assert not fake.errors, fake.errors
    except BaseException:
        return traceback.format_exc() + "\n".join(fake.errors)
    return None


assert DEVICE.name() == "Fake"
cuda.current_context()
checks = {name: check for name, check in globals().items() if name.startswith("check_")}
print(json.dumps({name: outcome(check) for name, check in checks.items()}), flush=True)
os._exit(0)  # the driver's functions are Python's, so nothing may call them during its shutdown
