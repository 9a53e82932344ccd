"""`check` on plain kernels: it finds each fault, and never blames a right kernel."""

import importlib.util
import itertools
import re
import shutil
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numba import cuda, float32, from_dtype, int32, literal_unroll

import gallery
import numba_phi as phi
from gallery_faults import FAULTS, GLOBAL, MISSED, SHARED, UNWRITTEN, planted, symbol
from numba_phi.backends.gpu import offline
from numba_phi.backends.simulator.races import MemoryAccess
from numba_phi.testing import KernelError, check
from support import SCRIPTS

FULL = 0xFFFFFFFF
needs_compiler = pytest.mark.skipif(
    not importlib.util.find_spec("numba_cuda"), reason="needs numba-cuda"
)


def verdict(function, config, *args, **options):
    """Return what `check` finds in a function, or "", without the seconds of its last step."""
    kernel = function if isinstance(function, phi.Kernel) else phi.Kernel(cuda.jit(function))
    with mock.patch.object(offline, "with_gpu_compiler"):
        try:
            check(kernel[config], *args, **options)
        except KernelError as error:
            return str(error)
    return ""


@pytest.mark.parametrize("name", gallery.EXAMPLES)
def test_the_gallery_passes(name):
    example = gallery.EXAMPLES[name]
    assert not verdict(getattr(gallery, name), example.config, *example.arrays())


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(name):
    fault = FAULTS[name]
    example = gallery.EXAMPLES[fault.kernel]
    found = verdict(planted(name), example.config, *example.arrays())
    assert fault.verdict in found
    assert re.search(fault.names, found)
    assert re.search(rf'thread .+ of block (.|\n)+File "{name}", line \d+', found)


def test_a_race_is_told_in_full():
    def swap(x):
        tile = cuda.shared.array((2, 2), float32)
        tile[cuda.threadIdx.y, cuda.threadIdx.x] = 1
        x[0] = tile[cuda.threadIdx.x, cuda.threadIdx.y] != 0

    line = swap.__code__.co_firstlineno
    assert verdict(swap, (1, (2, 2)), np.zeros(1)).replace(__file__, "here").splitlines()[:7] == [
        "a race in shared memory: nothing orders these accesses",
        "thread (1, 0) of block 0 reads tile[1, 0]",
        f'  File "here", line {line + 3}, in swap',
        "    x[0] = tile[cuda.threadIdx.x, cuda.threadIdx.y] != 0",
        "thread (0, 1) of block 0 writes tile[1, 0]",
        f'  File "here", line {line + 2}, in swap',
        "    tile[cuda.threadIdx.y, cuda.threadIdx.x] = 1",
    ]


@needs_compiler
def test_check_also_compiles_and_leaves_the_arrays_alone():
    x, out = gallery.EXAMPLES["reduction"].arrays()
    assert check(gallery.reduction[2, 96], x, out) == {"simulator": "passed", "compile": "passed"}
    assert not out.any()
    with pytest.raises(TypeError, match=r"or kernel\[grid, block\], got <Kernel reduction\("):
        check(gallery.reduction, x, out)


@needs_compiler
def test_check_refuses_what_only_a_gpus_compiler_refuses():
    @phi.Kernel
    @cuda.jit
    def sized(x):
        cuda.shared.array(len(x), float32)[0] = 1

    with pytest.raises(TypeError, match=r"sized: cannot be compiled(.|\n)*len\(x\)"):
        check(sized[1, 1], np.zeros(2))


def test_a_for_range_raises_the_same_class():
    with pytest.raises(KernelError, match=r"i = 2: x\[2\] is out of bounds"):
        check(phi.ForRange(lambda i, x: cuda.atomic.add(x, i, 1) and None), 3, np.zeros(2))


# ---- Every finding, once ----


def _has_four_faults(edge, total):
    t = cuda.threadIdx.x
    edge[t] = t + 10
    edge[0] = 7
    cuda.syncthreads()
    total[0] += 1
    edge[t] = cuda.shared.array(4, float32)[t] + edge[t + 4]


def test_each_distinct_fault_is_told_once():
    found = verdict(_has_four_faults, (1, 4), np.zeros(4), np.zeros(1)).split("\n\n")
    signs = "writes edge[0]", "edge[4] is out of bounds", "total[0]", UNWRITTEN
    assert len(found) == 4
    assert all(sign in each for sign, each in zip(signs, found, strict=True))


@pytest.mark.parametrize("form", ["test_checker.py:{}", __file__ + ":{}", "tuple"])
def test_a_waiver_hides_only_the_races_of_its_line(form):
    line = _has_four_faults.__code__.co_firstlineno + 3
    allow = ("backends/test_checker.py", line) if form == "tuple" else form.format(line)
    found = verdict(_has_four_faults, (1, 4), np.zeros(4), np.zeros(1), allow=[allow])
    assert found.count("\n\n") == 2
    assert "writes edge[0]" not in found
    with pytest.raises(ValueError, match="needs a file and a line"):
        verdict(_has_four_faults, (1, 4), allow=["test_checker.py"])


def test_a_comment_waives_a_race_but_no_other_on_that_element():
    def flag(x, reads):
        x[0] = cuda.threadIdx.x + 1  # phi: allow-race
        if reads:
            x[0] += x[cuda.threadIdx.x + 1]

    found = verdict(flag, (1, 2), np.ones(2), True)
    assert not verdict(flag, (1, 2), np.ones(2), False)
    assert (found.count(GLOBAL), found.count("out of bounds"), "allow" in found) == (1, 1, False)


def test_a_for_range_tells_of_each_fault_and_takes_waivers():
    @phi.ForRange
    def body(i, x, y, z):
        x[0] = i  # phi: allow-race
        y[0] = i
        z[i] = z[0]

    with pytest.raises(KernelError, match=r"writes y\[0\](.|\n)*z\[3\] is out") as caught:
        check(body, 5, np.zeros(1), np.zeros(1), np.arange(3))
    assert str(caught.value).count("\n\n") == 1


def test_another_card_has_its_own_limits_and_target():
    kernel, x = phi.Kernel(cuda.jit(_sets_one_flag)), np.zeros(1)
    assert not verdict(kernel, (1, 1, 0, 100 << 10), x)
    with pytest.raises(ValueError, match="an sm_86 has 101376"):
        verdict(kernel, (1, 1, 0, 100 << 10), x, gpu="sm_86")
    with pytest.raises(ValueError, match="gpu must be one of sm_75"):
        verdict(kernel, (1, 1), x, gpu="A100")
    with mock.patch.object(offline, "with_gpu_compiler") as compiler:
        check(kernel[1, 1], x, gpu="sm_86")
    assert (8, 6) in compiler.call_args.args[0]._job


@needs_compiler
def test_a_module_may_ask_for_a_gpu_before_it_defines_its_functions(tmp_path, monkeypatch):
    (tmp_path / "guarded_helpers.py").write_text(
        "from numba import cuda\n"
        "if cuda.is_available():\n"
        "    twice = cuda.jit('f8(f8)', device=True)(lambda v: 2 * v)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    helpers = importlib.import_module("guarded_helpers")

    @phi.Kernel
    @cuda.jit
    def double(x):
        x[0] = helpers.twice(x[0])

    assert set(check(double[1, 1], np.ones(1)).values()) == {"passed"}


# ---- Any pattern of accesses, against a graph of what orders them ----

THREADS, NOTHING, READ, WRITE, UPDATE = 34, 0, 1, 2, 3
BUSY = 0, 1, 2, 32, 33  # the threads of each block that make accesses


@phi.Kernel
@cuda.jit
def scripted(script, barriers, memory):
    t = cuda.threadIdx.x
    for step in range(len(barriers)):
        verb, cell, value = script[cuda.blockIdx.x, t, step]
        if verb == READ:
            value = memory[cell]
        elif verb == WRITE:
            memory[cell] = value
        elif verb == UPDATE:
            cuda.atomic.add(memory, cell, 1)
        if barriers[step] == 1:
            cuda.syncthreads()
        elif barriers[step] > 1 and t < 3 and barriers[step] >> t & 1:
            cuda.syncwarp(barriers[step])


def _has_race(accesses, barriers):
    """Follow each access through the later barriers, to the threads that know of it."""
    for first, second in itertools.combinations(sorted(accesses.items()), 2):
        (start, block, t), (verb, cell, value) = first
        (end, other_block, other), (other_verb, other_cell, other_value) = second
        knowing = {t}
        for barrier in barriers[start:end]:
            group = {k for k in BUSY if barrier == 1 or barrier >> k & 1}
            knowing |= group if knowing & group else set()
        commute = verb == other_verb and (verb != WRITE or value == other_value)
        if cell == other_cell and not commute and not (block == other_block and other in knowing):
            return True
    return False


@settings(max_examples=100)
@given(st.integers(0, 2**32))
def test_the_verdict_depends_only_on_the_accesses_and_the_barriers(seed):
    rng = np.random.default_rng(seed)
    barriers = rng.choice([0, 1, 0b011, 0b110, 0b101, 0b111], 5)
    script, accesses = np.zeros((2, THREADS, 5, 3), int), {}
    for _ in range(rng.integers(2, 6)):
        step, block, t = rng.integers(5), int(rng.random() < 0.1), int(rng.choice(BUSY))
        verb, cell = rng.integers([1, 0], [4, 2])
        value = 100 * (1 + len(accesses) + 10 * step + 100 * t)  # which no cell holds yet
        script[block, t, step] = accesses[step, block, t] = verb, cell, value
    found = verdict(scripted, (2, THREADS), script, barriers, np.zeros(2, "i4"))
    assert found.startswith(GLOBAL) if _has_race(accesses, barriers.tolist()) else not found


# ---- Right kernels beside their wrong twins ----


@pytest.mark.parametrize("fence", ["device", "each thread's", "block", None])
def test_the_last_block_may_read_what_the_others_wrote_before_a_fence(fence):
    is_device, is_block = fence == "device", fence == "block"
    is_early = fence == "each thread's"

    def total(parts, tickets, out):
        is_last = cuda.shared.array(1, int32)
        parts[cuda.grid(1)] = cuda.grid(1)
        if is_early:
            cuda.threadfence()
        cuda.syncthreads()
        if cuda.threadIdx.x == 0:
            if is_device:
                cuda.threadfence()
            if is_block:
                cuda.threadfence_block()
            is_last[0] = cuda.atomic.add(tickets, 0, 1) == cuda.gridDim.x - 1
        cuda.syncthreads()
        if is_last[0]:
            out[cuda.threadIdx.x] = parts.sum()
            tickets[0] = 0

    found = verdict(total, (3, 4), np.zeros(12), np.zeros(1, "i4"), np.zeros(4))
    assert not found if is_device or is_early else found.startswith(GLOBAL)


@pytest.mark.parametrize("config", [(3, 1), (1, 3)])
def test_the_highest_index_need_not_come_last(config):
    def total(parts, tickets):
        parts[cuda.grid(1)] = 1
        cuda.threadfence()
        cuda.atomic.add(tickets, 0, 1)
        if cuda.grid(1) == 2:
            parts[3] = parts[0]

    assert verdict(total, config, np.zeros(4), np.zeros(1, "i4")).startswith(GLOBAL)


@pytest.mark.parametrize("reads_the_result", [False, True])
def test_a_plain_read_may_guess_for_a_swap(reads_the_result):
    def maximum(x, out):
        own, old = x[cuda.grid(1)], out[0]
        while old < own:
            old = cuda.atomic.cas(out, 0, old, own)
        if reads_the_result:
            x[cuda.grid(1)] = out[0]

    found = verdict(maximum, (2, 2), np.arange(4), np.zeros(1, int))
    assert found.startswith(GLOBAL) if reads_the_result else not found


def test_a_count_that_all_threads_read_takes_linear_time():
    def count(total, out):
        cuda.atomic.add(total, 0, 1)
        cuda.syncthreads()
        out[cuda.threadIdx.x] = total[0]

    with mock.patch.object(
        MemoryAccess, "precedes", autospec=True, side_effect=MemoryAccess.precedes
    ) as spy:
        assert not verdict(count, (1, 64), np.zeros(1, "i4"), np.zeros(64))
    assert spy.call_count == 64


def test_a_grid_waits_for_a_block_that_has_ended():
    def meet(x):
        if cuda.grid(1) < len(x):
            cuda.cg.this_grid().sync()

    assert verdict(meet, (3, 2), np.zeros(4)).endswith("block 2 has ended")


PADDED = np.dtype([("flag", "i1"), ("pair", "f8", (2,))], align=True)
Padded = from_dtype(PADDED)


def test_each_field_of_a_record_is_an_element():
    def reverse(x, fields):
        tile, t = cuda.shared.array(2, Padded), cuda.threadIdx.x
        tile[t].pair[:] = t
        if fields > 1:
            tile[t]["flag"] = t
        cuda.syncthreads()
        x[t] = tile[1 - t]

    def count(x):
        x[0].flag += 1

    x = np.zeros(2, PADDED)
    assert not verdict(reverse, (1, 2), x, 2)
    assert UNWRITTEN in verdict(reverse, (1, 2), x, 1)
    assert "writes x[...].flag" in verdict(count, (1, 2), x)


@pytest.mark.parametrize("has_fence", [True, False])
def test_a_lock(has_fence):
    def count(lock, out):
        while cuda.atomic.cas(lock, 0, 0, 1) != 0:
            pass
        for _ in range(150):  # long enough for other threads to find it locked
            out[0] += 1
        if has_fence:
            cuda.threadfence()
        cuda.atomic.exch(lock, 0, 0)

    found = verdict(count, (2, 2), np.zeros(1, "i4"), np.zeros(1))
    assert not found if has_fence else found.startswith(GLOBAL)


def test_a_block_may_wait_for_a_later_one():
    def relay(flags, x):
        block = cuda.blockIdx.x
        while block < 2 and cuda.atomic.add(flags, block + 1, 0) == 0:
            cuda.nanosleep(10)
        x[0] = 10 * x[0] + block
        cuda.threadfence()
        cuda.atomic.exch(flags, block, 1)

    assert not verdict(relay, (3, 1), np.zeros(3, "i4"), np.zeros(1))


def _returns_in_a_loop(x):
    t = cuda.threadIdx.x
    for k in range(4):
        if k > t:
            return
        cuda.syncthreads()
        for _ in range(t):
            x[t] += 1


def _has_nothing_more_to_do(x):
    t = cuda.threadIdx.x
    if t < 3:
        x[t] = t
        cuda.syncthreads()
        x[t + 4] = x[2 - t]


def _shuffles_among_some_lanes(x):
    t = cuda.threadIdx.x
    mask = cuda.ballot_sync(FULL, t < 5)
    if t < 5:
        other = cuda.shfl_down_sync(mask, x[t], 2)
        x[t] = other if t < 3 else 0
    x[t] += 1


def _skips_work_in_turns_with_no_barrier(x):
    t = cuda.threadIdx.x
    for k in range(4):
        if k % 2:
            cuda.syncthreads()
        elif t % 2:
            continue
        x[t] += 1


def _sets_one_flag(x):
    x[0] = 1


def _shares_a_word_but_no_byte(x):
    x.view(np.uint8)[cuda.threadIdx.x] = cuda.threadIdx.x


def _loops_long_over_zeros(x):
    zeros = cuda.local.array(500, int32)
    zeros[:] = 0
    for value in zeros:
        if value:
            x[0] = 1


def _unrolls_a_mixed_tuple(x):
    for term in literal_unroll((1, 2.5)):
        x[cuda.threadIdx.x] += term


def _starts_with_an_exchange(x):
    cell = cuda.shared.array(1, int32)
    cuda.atomic.exch(cell, 0, 5)
    cuda.syncthreads()
    x[cuda.threadIdx.x] = cell[0]


@cuda.jit(device=True)
def _sync_unless(skips):
    if skips:
        return
    cuda.syncthreads()


def _ends_after_another_call_of_a_device_function(x):
    t = cuda.threadIdx.x
    if t > 3:
        _sync_unless(t > 0)
        return
    x[t] = t
    _sync_unless(t < 0)
    x[t + 4] = x[3 - t]


def _stores_and_ends_in_a_loop(x):
    t = cuda.threadIdx.x
    for k in range(8):
        cuda.syncthreads()
        if k == t:
            x[t] = k
            return


def _stores_what_is_there(x):
    x[cuda.threadIdx.x] = x[0]


def _reads_the_flag_that_it_set_too(x):
    x[0] = 5
    if cuda.threadIdx.x:
        x[cuda.threadIdx.x] = x[0]


def _skips_a_syncwarp_and_only_exits(x):
    t = cuda.threadIdx.x
    if t < 2:
        x[t] = t + 1
        cuda.syncwarp()
    if t == 0:
        x[2] = x[0] + x[1]


@pytest.mark.parametrize(
    "kernel",
    [
        _returns_in_a_loop,
        _has_nothing_more_to_do,
        _shuffles_among_some_lanes,
        _skips_work_in_turns_with_no_barrier,
        _sets_one_flag,
        _shares_a_word_but_no_byte,
        _loops_long_over_zeros,
        _unrolls_a_mixed_tuple,
        _starts_with_an_exchange,
        _ends_after_another_call_of_a_device_function,
        _stores_and_ends_in_a_loop,
        _stores_what_is_there,
        _reads_the_flag_that_it_set_too,
        _skips_a_syncwarp_and_only_exits,
    ],
)
def test_a_right_kernel_is_not_blamed(kernel):
    assert not verdict(kernel, (1, 8), np.zeros(8))


def _halves_with_a_barrier_for_some(x):
    t, half = cuda.threadIdx.x, 4
    while half:
        if t < half:
            cuda.syncthreads()
        half //= 2


def _goes_around_a_barrier_and_a_return(x):
    t = cuda.threadIdx.x
    if t < 4:
        cuda.syncthreads()
        if x[t] < 0:
            return
    x[t] = 1


def _skips_in_a_device_function(x):
    _sync_unless(cuda.threadIdx.x == 3)
    x[cuda.threadIdx.x] = 1


def _meets_in_different_turns(x):
    for k in range(2):
        if k == cuda.threadIdx.x % 2:
            cuda.syncthreads()


def _spins_on_what_follows_the_barrier(x):
    if cuda.threadIdx.x == 0:
        while cuda.atomic.add(x, 0, 0) == 0:
            pass
    cuda.syncthreads()
    cuda.atomic.add(x, 0, 1)


def _spins_for_ever(x):
    while x[0] == 0:
        pass


def _names_lanes_that_go_around(x):
    if cuda.threadIdx.x < 4:
        cuda.syncwarp()
    x[cuda.threadIdx.x] = 1


def _trusts_a_shuffle_to_order_memory(x):
    t = cuda.threadIdx.x
    x[t] = t + 1
    if cuda.shfl_xor_sync(FULL, t, 1) == 0:
        x[t] = x[0]


def _adds_up_lanes_that_have_ended(x):
    if cuda.threadIdx.x < 5:
        x[cuda.threadIdx.x] += cuda.shfl_down_sync(FULL, 1, 4)


def _races_through_another_dtype(x):
    memory = cuda.shared.array(2, np.float64)
    if cuda.threadIdx.x == 0:
        memory[0] = 1
    elif cuda.threadIdx.x == 1:
        memory.view(np.int16)[3] = 1


def _races_in_a_loop_over_an_array(x):
    x[cuda.threadIdx.x] = 1
    for value in x:
        if value:
            return


def _races_in_a_copy_of_a_slice(x):
    t = cuda.threadIdx.x
    x[t : t + 1] = x[7 - t : 8 - t]


def _races_in_an_operator_on_an_array(x):
    x += 1


@cuda.jit(device=True)
def _remembered(value, stores):
    cell = cuda.local.array(1, float32)
    if stores:
        cell[0] = value
    return cell[0]


def _counts_on_an_earlier_call(x):
    x[cuda.threadIdx.x] = _remembered(1, True) + _remembered(1, False)


def _misaligns_a_view(x):
    cuda.shared.array(8, int32)[1:5].view(np.float64)[0] = 1


def _reads_before_another_thread_sets_the_same(x):
    if cuda.threadIdx.x == 0:
        x[1] = x[0]
    x[0] = 5


def _restores_what_another_thread_changes(x):
    x[0] = cuda.threadIdx.x == 7


def _counts_down_from_garbage(x):
    if cuda.threadIdx.x == 0:
        count = cuda.local.array(1, np.uint64)[0]
        while count:
            count -= np.uint64(1)


def _overruns_a_tuple(x):
    weights = 1.0, 2.0
    x[cuda.threadIdx.x] = weights[cuda.threadIdx.x]


def _overruns_a_row(x):
    cuda.shared.array((4, 4), float32)[0, cuda.threadIdx.x] = 0


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (_halves_with_a_barrier_for_some, MISSED),
        (_skips_in_a_device_function, "thread 3 of block 0 went around"),
        (_goes_around_a_barrier_and_a_return, "thread 4 of block 0 went around"),
        (_meets_in_different_turns, MISSED),
        (_spins_on_what_follows_the_barrier, "thread 0 of block 0 loops"),
        (_spins_for_ever, "never ends"),
        (_names_lanes_that_go_around, MISSED),
        (_trusts_a_shuffle_to_order_memory, GLOBAL),
        (_adds_up_lanes_that_have_ended, "such as lane 5\nthread 1 of block 0"),
        (_races_through_another_dtype, SHARED),
        (_races_in_a_loop_over_an_array, GLOBAL),
        (_races_in_a_copy_of_a_slice, GLOBAL),
        (_races_in_an_operator_on_an_array, GLOBAL),
        (_counts_on_an_earlier_call, f"local {UNWRITTEN}"),
        (_misaligns_a_view, "misaligned for float64"),
        (_reads_before_another_thread_sets_the_same, GLOBAL),
        (_restores_what_another_thread_changes, GLOBAL),
        (_counts_down_from_garbage, "loops on after a bad access"),
        (_overruns_a_tuple, "thread 2 of block 0: weights[2] is out of bounds"),
        (_overruns_a_row, "[0, 4] is out of bounds"),
    ],
)
def test_a_wrong_kernel_is(kernel, message):
    assert message in verdict(kernel, (1, 8), np.zeros(8))


@pytest.mark.parametrize(("dtype", "first"), [("f4", 1), ("f4", -9), ("i8", -9), ("u4", 1)])
@pytest.mark.parametrize("extreme", [min, max])
def test_an_extreme_does_not_hide_a_lane_that_takes_no_part(extreme, dtype, first):
    def fold(x):
        own = x[cuda.laneid]
        x[cuda.laneid] = extreme(own, x.dtype.type(cuda.shfl_down_sync(FULL, own + 0, 4)))

    assert "take no part" in verdict(fold, (1, 8), np.arange(first, first + 8, dtype=dtype))


def test_arguments_that_overlap_race():
    def shift(x, out):
        out[cuda.grid(1)] = x[cuda.grid(1)] + 1

    x = np.zeros(5)
    assert not verdict(shift, (2, 2), x, x)
    assert verdict(shift, (2, 2), x[1:], x[:-1]).startswith(GLOBAL)
    repeated = np.lib.stride_tricks.as_strided(x, (4,), (0,))
    assert verdict(shift, (2, 2), np.arange(4.0), repeated).startswith(GLOBAL)


def test_a_write_to_a_list_is_refused_as_in_a_launch():
    with pytest.raises(TypeError, match="must be a writable array"):
        verdict(_sets_one_flag, (1, 1), [0.0])


@pytest.mark.gpu
@pytest.mark.unsanitized
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_compute_sanitizer_agrees(tool):
    """A tool reports each fault that it can see, and nothing in the gallery or in `nms`."""
    names = [name for name, fault in FAULTS.items() if fault.tool == tool]
    options = ["--report-api-errors=no", "--print-limit=0", "--destroy-on-device-error=kernel"]
    script = [sys.executable, SCRIPTS / "launch_gallery.py", *names]
    command = ["compute-sanitizer", "--tool", tool, *options, "--show-backtrace=device", *script]
    log = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False).stdout
    right, _, wrong = log.partition("The faults follow.")
    assert wrong
    assert right.count("=========") == 1  # the tool's own name
    assert [name for name in names if symbol(name) not in wrong] == []


def _moving_average(i, x):
    x[i] = x[max(i - 1, 0) : i + 2].mean()


def _by_a_loop(i, x):
    total = 0.0
    for value in x:
        total += value
    x[i] = total


def _by_a_function(i, x):
    x[i] = np.searchsorted(x, 3.5)


def _by_unpacking(i, x):
    a, b = x[:2]
    x[i] = a + b + 1


@pytest.mark.parametrize("body", [_moving_average, _by_a_loop, _by_a_function, _by_unpacking])
def test_a_read_with_no_subscript_can_race(body):
    with pytest.raises(phi.testing.KernelError, match="race"):
        phi.testing.check(phi.ForRange(body), 8, np.arange(8.0) ** 2)


def test_whole_reads_of_separate_rows_do_not_race():
    @phi.ForRange
    def centre(i, x):
        x[i, 0] -= x[i].mean() + len(x) + x.size

    assert phi.testing.check(centre, 3, np.ones((3, 4)))["cpu"] == "passed"
