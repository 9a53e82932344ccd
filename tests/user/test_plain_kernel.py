"""`Kernel`: its arguments, limits and streams, and that the simulator computes what a GPU does."""

import collections
import enum
import math
import pickle

import numba
import numpy as np
import pytest
from numba import cuda, float32, int32

import gallery
import numba_phi as phi
from support import (
    BFLOAT16,
    HAS_GPU,
    LAYOUTS,
    assert_same_bits,
    capturing,
    fetch,
    run_python,
    sample,
)

FULL = 0xFFFFFFFF
LANES = np.arange(32)


def run(device, kernel, config, *args):
    """Launch on the device's arrays, and return their values afterwards."""
    moved = device.put(args)
    kernel[config](*moved)
    return [fetch(x) for x, given in zip(moved, args, strict=True) if isinstance(given, np.ndarray)]


@phi.Kernel
@cuda.jit
def scale(x, factor, out):
    i, j = cuda.grid(2)
    if i < x.shape[0] and j < x.shape[1]:
        out[i, j] = x[i, j] * factor


@pytest.mark.parametrize("name", gallery.EXAMPLES)
def test_the_gallery_gives_right_results(device, name):
    example = gallery.EXAMPLES[name]
    *_, got = run(device, getattr(gallery, name), example.config, *example.arrays())
    assert_same_bits(got, example.reference(*example.inputs))


# ---- The meaning of a kernel ----


@phi.Kernel
@cuda.jit
def warp_functions(x, out):
    lane, own = cuda.laneid, x[cuda.threadIdx.y, cuda.threadIdx.x]
    row = out[cuda.threadIdx.y * cuda.blockDim.x + cuda.threadIdx.x]
    row[0], row[1] = cuda.shfl_sync(FULL, own, 35), cuda.shfl_up_sync(FULL, own, 3)
    row[2], row[3] = cuda.shfl_down_sync(-1, own, 5), cuda.shfl_xor_sync(FULL, own / 4, 9) * 4
    row[4], row[5] = cuda.ballot_sync(FULL, own % 3 == 1), cuda.match_any_sync(FULL, own % 3)
    row[6] = cuda.all_sync(FULL, own < 40) + 2 * cuda.any_sync(FULL, own == 40)
    row[7], row[8] = cuda.eq_sync(FULL, own < 40), cuda.match_all_sync(FULL, own // 40)[1]
    row[9], row[10] = cuda.lanemask_lt(), cuda.syncthreads_count(own % 5)
    row[11] = cuda.syncthreads_and(own) + 2 * cuda.syncthreads_or(own // 63)
    half = 0xFFFF if lane < 16 else 0xFFFF0000
    row[12] = cuda.shfl_sync(half, own, lane | 15)
    if lane == 7:
        row[13] = cuda.activemask()


def test_shuffles_and_votes(device):
    arrays = np.arange(64).reshape(4, 16), np.zeros((64, 14), "i8")
    _, got = run(device, warp_functions, (1, (16, 4)), *arrays)
    for warp, own in enumerate([LANES, LANES + 32]):
        ballots = [np.packbits(own % 3 == k, bitorder="little").view("i4")[0] for k in range(3)]
        columns = [
            own[3],
            np.where(LANES >= 3, own - 3, own),
            np.where(LANES < 27, own + 5, own),
            own ^ 9,
            ballots[1],
            np.array(ballots)[own % 3],
            [1, 2][warp],
            1 - warp,
            1 - warp,
            2**LANES - 1,
            51,
            2,
            own | 15,
            (LANES == 7) << 7,
        ]
        np.testing.assert_array_equal(got[own].T, np.broadcast_arrays(*columns))


@phi.Kernel
@cuda.jit
def numbas_types(words, singles, out):
    big, zero = words[0], words[1]
    out[0], out[1], out[2] = big + big, int32(big + big), np.uint32(big) * np.uint32(4)
    out[3], out[4], out[5] = singles[0] * 0.1, singles[0] * float32(0.1), math.floor(singles[1])
    out[6], out[7], out[8] = math.log(zero), 1 / float32(zero), max(singles[2], singles[0])
    out[9], out[10], out[11] = -big // 2, -big % 5, (zero + 3) ** 2
    out[12], out[13] = cuda.popc(int32(-big)), cuda.clz(big) + 100 * cuda.ffs(zero + 8)
    out[14], out[15] = cuda.brev(np.uint32(6)), cuda.selp(zero > 0, big, zero)
    out[16] = cuda.fma(singles[0] * 0.1, 10.0, -3.0)
    out[17] = np.uint64(big) << 33 >> 62


@phi.Kernel
@cuda.jit
def edges(x, out):
    zero, huge = x[0], x[1]
    out[0], out[1], out[2] = zero**-1, pow(-zero, -3), int32(zero + 0x3FC00000).view(float32)
    out[3], out[4] = cuda.fma(huge, 2.0, -huge), cuda.fma(huge, -3.0, huge)
    out[5] = cuda.fma(huge, huge, -math.inf)


def test_numbers_at_their_edges(device):
    *_, got = run(device, edges, (1, 1), np.float64([0, 1e308]), np.zeros(6))
    assert got.tolist() == [np.inf, -np.inf, 1.5, 1e308, -np.inf, -np.inf]


def test_a_kernel_has_numbas_types(device):
    big, singles = 2**31 - 1, np.float32([3, 1e30, np.nan])
    *_, got = run(device, numbas_types, (1, 1), np.int32([big, 0]), singles, np.zeros(18))
    floats = [3 * 0.1, singles[0] * np.float32(0.1), singles[1], -np.inf, np.inf, 3]
    bits = [2, 401, 0x60000000, 0, 2.0**-51]
    assert got.tolist() == [2 * big, -2, 4 * big, *floats, -big // 2, -big % 5, 9, *bits, 3]


def test_the_maths_that_only_a_gpus_compiler_has(device):
    @phi.Kernel
    @cuda.jit
    def parts(x, out):
        out[0], out[1] = math.modf(x[0])
        out[2], out[3] = math.fmod(x[0], x[1]), math.remainder(x[0], x[1])
        out[4] = math.pow(x[1], int32(200))

    _, got = run(device, parts, (1, 1), np.float32([-3.5, 2]), np.zeros(5))
    assert got.tolist() == [-0.5, -3, -1.5, 0.5, np.inf]


TABLE = np.float32([1, 10, 100])
Pair = collections.namedtuple("Pair", "array number")


@cuda.jit(device=True)
def _reversed_in_block(value, shift=0):
    box = numba.cuda.shared.array(8, dtype=np.float32)
    box[numba.cuda.threadIdx.x] = value
    cuda.syncthreads()
    value = box[7 - cuda.threadIdx.x]
    cuda.syncthreads()
    return value + shift


@phi.Kernel
@cuda.jit
def idioms(pair, sizes, out):
    t, memory = cuda.threadIdx.x, cuda.shared.array(0, np.uint8)
    floats, counts = memory[:32].view(np.float32), memory[32:].view(np.int32)
    first, second, third = pair.array[t]
    floats[t], counts[t] = _reversed_in_block(_reversed_in_block(first), 1), len(counts)
    for k, weight in enumerate(cuda.const.array_like(TABLE)):
        floats[t] += weight * sizes[k]
    cuda.syncthreads()
    out[t] = (
        floats[t] + counts[7 - t] + (second - third) * pair.number + phi.device.uniform(1, t, 0)
    )


def test_tuples_device_functions_and_views_of_dynamic_memory(device):
    x, out = np.arange(24, dtype="f4").reshape(8, 3), device.put(np.zeros(8))
    idioms[1, 8, 0, 72](Pair(device.put(x), np.int8(2)), (3, 2, 1), out)
    draws = [phi.device.uniform(1, t, 0) for t in range(8)]
    np.testing.assert_allclose(fetch(out), x[:, 0] + 1 + 123 + 10 - 2 + np.array(draws), 1e-15)


@pytest.mark.filterwarnings("ignore:The keyword argument 'nopython=False'")
def test_the_states_of_numbas_generator(device):
    from numba.cuda.random import xoroshiro128p_dtype, xoroshiro128p_next

    @phi.Kernel
    @cuda.jit
    def draw(states, out):
        out[cuda.grid(1)] = xoroshiro128p_next(states, cuda.grid(1))

    states = sample(6, "u8").view(xoroshiro128p_dtype)
    moved = states.copy() if device.name == "cpu" else cuda.to_device(states.copy())
    out = device.put(np.zeros(3, "u8"))
    for _ in range(2):
        draw[1, 3](moved, out)
        s0, s1 = states["s0"].copy(), states["s1"] ^ states["s0"]
        assert_same_bits(fetch(out), s0 + states["s1"])
        states["s0"], states["s1"] = (s0 << 55 | s0 >> 9) ^ s1 ^ s1 << 14, s1 << 36 | s1 >> 28


def test_all_blocks_of_a_grid_can_meet(device):
    @phi.Kernel
    @cuda.jit
    def reverse(x, out):
        i = cuda.grid(1)
        x[i] += 1
        cuda.cg.this_grid().sync()
        out[i] = x[len(x) - 1 - i]

    assert run(device, reverse, (3, 2), np.arange(6), np.zeros(6))[1].tolist() == [6, 5, 4, 3, 2, 1]


def test_a_kernel_with_debug_raises(device):
    @phi.Kernel
    @cuda.jit(debug=True, opt=False)
    def positive(x, least):
        if x[cuda.threadIdx.x] < least:
            raise ValueError("too small")

    positive[1, 2](device.put(np.ones(2)), 0.5)
    with pytest.raises(ValueError, match="too small"):
        positive[1, 2](device.put(np.ones(2)), 2)


@pytest.mark.parametrize("is_true", [True, False])
def test_only_with_debug_a_division_by_zero_raises(device, is_true):
    def kernel(x):
        x[0] = x[1] / x[2] if is_true else int(x[1]) // int(x[2])

    x = np.float64([5, 1, 0])
    assert run(device, phi.Kernel(cuda.jit(kernel)), (1, 1), x)[0][0] == (np.inf if is_true else 0)
    with pytest.raises(ZeroDivisionError):
        run(device, phi.Kernel(cuda.jit(debug=True, opt=False)(kernel)), (1, 1), x)


def test_rounding_counting_and_converting(device):
    @phi.Kernel
    @cuda.jit
    def parts(x, k, out):
        out[0], out[1], out[2] = round(x[0], 3), round(x[1]), k[0].bit_count()
        out[3], out[4], out[5] = int32(x[2]), np.uint32(-x[2]), int32(x[3])

    arrays = np.float32([0.3425, 2.5, 1e20, np.nan]), np.int32([-2]), np.zeros(6)
    assert run(device, parts, (1, 1), *arrays)[2].tolist() == [
        np.float32(0.343),
        2,
        31,
        2**31 - 1,
        0,
        0,
    ]


def test_an_index_that_may_be_none_serves_an_atomic(device):
    @cuda.jit(device=True)
    def slot(v):
        return None if v < 0 else int(v)

    @phi.Kernel
    @cuda.jit
    def count(x, counts):
        cuda.atomic.add(counts, slot(x[cuda.threadIdx.x]), 1)

    assert run(device, count, (1, 3), np.array([0.5, 1.5, 1.2]), np.zeros(2, "i4"))[1].tolist() == [
        1,
        2,
    ]


def test_a_plain_helper_is_refused_as_by_numba():
    def helper(v):
        return v

    def kernel(x):
        x[0] = helper(x[0])

    with pytest.raises(TypeError, match=r"cannot be compiled(.|\n)*helper"):
        phi.Kernel(cuda.jit(kernel))[1, 1](np.zeros(1))


def test_a_declared_signature_converts_numbers_and_refuses_other_arrays(device):
    @phi.Kernel
    @cuda.jit("void(float64[::1, :], float32, int32)")
    def declared(out, x, k):
        out[1, 0] = x + k

    out = np.zeros((2, 2), order="F")
    assert run(device, declared, (1, 1), out, 0.1, 2)[0][1, 0] == float(np.float32(0.1)) + 2
    assert run(device, declared, (1, 1), out, 0, 0xFFFFFFFF)[0][1, 0] == -1  # a mask's bits
    with pytest.raises(ValueError, match=r"declared: .* 4294967296 does not fit .* int32"):
        declared[1, 1](device.put(out), 0.1, 2**32)
    with pytest.raises(TypeError, match="declared: is declared for"):
        declared[1, 1](device.put(np.zeros((2, 2))), 0.1, 2)


def test_with_no_gpu_and_no_simulator_set_it_is_still_simulated():
    code = """
        import gallery, numba_phi as phi
        example = gallery.EXAMPLES["reduction"]
        gallery.reduction[example.config](*(arrays := example.arrays()))
        print(arrays[1] == arrays[0].sum(), phi.testing.check(gallery.reduction[2, 96], *arrays))
    """
    printed = run_python(code, NUMBA_ENABLE_CUDASIM=0, CUDA_VISIBLE_DEVICES="")
    assert printed.startswith("[ True] {'simulator': 'passed'")


# ---- Arguments ----


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(device, layout):
    x, out = LAYOUTS[layout](sample((3, 5))), LAYOUTS[layout](np.zeros((3, 5), "f4"))
    if not out.flags.writeable:
        with pytest.raises(TypeError, match="scale: the kernel writes to array 1"):
            scale[1, (4, 8)](x, 2, out)
        out = np.zeros((3, 5), "f4")
    np.testing.assert_array_equal(run(device, scale, (1, (4, 8)), x, 2, out)[1], 2 * x)


def test_lists_overlapping_arrays_and_numbers(device):
    out = np.zeros((1, 2), "c16")
    for factor in True, -3, 2**63, np.float16(0.5), np.uint8(200), 1j, np.complex64(2 - 1j):
        scale[[1], [1, 2]]([[1.0, 2.0]], factor, out)
        assert out.tolist() == [[complex(factor), 2 * complex(factor)]]
    x = np.arange(4.0).reshape(2, 2).astype(">f8")
    scale[1, (2, 2)](x, 3, x)
    assert x.tolist() == [[0, 3], [6, 9]]
    phi.Kernel(cuda.jit(lambda: None))[1, 1]()


class Mode(enum.Enum):
    ADD, SCALE = 1, 2


class Level(enum.IntEnum):
    HIGH = 10


def test_none_enums_and_records_are_arguments(device):
    @phi.Kernel
    @cuda.jit
    def apply(bias, mode, settings, level, x):
        if bias is not None:
            x[0] += bias[0]
        x[0] = x[0] * settings.gain if mode == Mode.SCALE else x[0] + level.value
        settings.calls += 1

    settings = np.array([(0, 2.5)], np.dtype([("calls", "i4"), ("gain", "f8")], align=True))[0]
    x = device.put(np.ones(1))
    apply[1, 1](None, Mode.SCALE, settings, Level.HIGH, x)
    apply[1, 1](device.put(np.ones(1)), Mode.ADD, settings, Level.HIGH, x)
    assert (fetch(x)[0], settings["calls"]) == (13.5, 2)


def test_host_arrays_may_stand_beside_device_arrays(device):
    x, out = sample((2, 3)), np.zeros((2, 3), "f4", order="F")
    scale[1, (2, 3)](device.put(x), 2, out)
    scale[1, (2, 3)](out.tolist(), 2, result := device.put(np.zeros((2, 3), "f4")))
    assert_same_bits(fetch(result), 4 * x)
    with pytest.raises(TypeError, match="must be a writable array"):
        scale[1, (2, 3)](result, 2, LAYOUTS["read-only"](out))


@pytest.mark.parametrize(("count", "threads"), [(0, 0), (1, 0), (129, 0), (7, 3)])
def test_forall_covers_its_tasks(device, count, threads):
    @phi.Kernel
    @cuda.jit
    def mark(x):
        if cuda.grid(1) < len(x):
            x[cuda.grid(1)] += cuda.blockDim.x

    mark.forall(count, threads)(x := device.put(np.zeros(count)))
    assert fetch(x).tolist() == [threads or 128] * count
    with pytest.raises(ValueError, match="negative"):
        mark.forall(-1)


def test_one_kernel_takes_both_half_types(device):
    @phi.Kernel
    @cuda.jit
    def square(x):
        x[cuda.threadIdx.x] = x[cuda.threadIdx.x] * x[cuda.threadIdx.x]

    for x in sample(4, "f2"), sample(4, BFLOAT16):
        assert_same_bits(run(device, square, (1, 4), x.copy())[0], x * x)


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_other_libraries(library):
    xp = pytest.importorskip(library)
    place = {"device": "cuda"} if library == "torch" and HAS_GPU else {}
    x, out = (xp.asarray(each, **place) for each in (sample((5, 3)), np.zeros((3, 5), "f4")))
    scale[1, (4, 8)](x.T, 2, out)
    assert_same_bits(fetch(out), 2 * sample((5, 3)).T)


def test_an_array_of_jax_may_be_read_but_not_written():
    x = pytest.importorskip("jax.numpy").ones((2, 2))
    out = phi.to_device(np.zeros((2, 2))) if HAS_GPU else np.zeros((2, 2))
    scale[1, (2, 2)](x, 2, out)
    assert fetch(out).tolist() == [[2, 2], [2, 2]]
    with pytest.raises(TypeError, match="must be a writable array"):
        scale[1, (2, 2)](out, 2, x)


def test_pytorch_learns_of_writes_and_of_nothing_else():
    torch = pytest.importorskip("torch")
    x, out = (torch.ones(2, 2, device="cuda" if HAS_GPU else "cpu") for _ in range(2))
    scale[1, (2, 2)](x, 2, out)
    assert (x._version, out._version) == (0, 1)

    def step(x):
        scale[1, (2, 2)](x + 1, 2, out)
        return out + 1

    assert torch.compile(step, backend="eager")(x).tolist() == [[5, 5], [5, 5]]
    with pytest.raises(TypeError, match="gradient would be lost"):
        scale[1, (2, 2)](x.requires_grad_(), 2, out)


def test_it_pickles():
    out = np.zeros((1, 1))
    pickle.loads(pickle.dumps(scale))[1, 1](np.ones((1, 1)), 2, out)
    assert out == 2


@pytest.mark.parametrize(
    ("error", "message", "config"),
    [
        (ValueError, "grid must be from", (0, 1)),
        (ValueError, "grid must be from", (2**31, 1)),
        (ValueError, "grid must be from", ((1, 65536), 1)),
        (ValueError, "block must be from", (1, 1025)),
        (ValueError, "block must be from", (1, (1, 1, 65))),
        (ValueError, "at most 1024 threads", (1, (32, 33))),
        (ValueError, "1048576 of dynamic shared memory", (1, 1, 0, 1 << 20)),
        (ValueError, "must not be negative", (1, 1, 0, -1)),
        (TypeError, "one to three integers", (2.0, 1)),
        (TypeError, "one to three integers", (1, (1, 1, 1, 1))),
        (TypeError, "must be a CUDA stream", (1, 1, "fast")),
        (TypeError, r"needs \[grid, block", 1),
    ],
)
def test_a_launch_past_the_limits_is_refused(device, error, message, config):
    out = device.put(np.zeros((1, 1)))
    with pytest.raises(error, match=f"^scale: .*{message}"):
        scale[config](device.put(np.ones((1, 1))), 2, out)
    assert not fetch(out).any()


def test_large_shared_memory(device):
    @phi.Kernel
    @cuda.jit
    def both(out):
        static, dynamic = cuda.shared.array(10000, int32), cuda.shared.array(0, int32)
        static[out[0]], dynamic[len(dynamic) - 1] = 1, len(dynamic)
        out[0] = static[out[1]] + dynamic[len(dynamic) - 1 - out[1]]

    assert run(device, both, (1, 1, 0, 20000), np.zeros(2, int))[0][0] == 5001
    with pytest.raises(ValueError, match="40000 bytes of static and 200000 of dynamic"):
        both[1, 1, 0, 200000](device.put(np.zeros(2, int)))


def test_other_mistakes_are_named():
    x = np.ones((1, 1))
    for message, call in {
        "needs a kernel from @cuda.jit": lambda: phi.Kernel(len),
        "is a device function": lambda: phi.Kernel(gallery.warp_sum),
        "a launch needs its size": lambda: scale(x, 2, x),
        "missing a required argument": lambda: scale[1, 1](x, 2),
        "dtype of an array": lambda: scale[1, 1](x, object(), x),
        r"cannot be compiled(.|\n)*in scale\n.*x": lambda: scale[1, 1](x[0], 2, x),
    }.items():
        with pytest.raises(TypeError, match=message):
            call()
    with pytest.raises(ValueError, match="does not fit"):
        scale[1, 1](x, 2**64, x)


# ---- On a GPU ----


@pytest.mark.gpu
def test_what_only_a_gpu_has_still_launches():
    rsqrt = cuda.extending.intrinsic(lambda typing, x: (x(x), emit))

    def emit(context, builder, signature, args):
        return context.compile_internal(builder, lambda x: 1 / math.sqrt(x), signature, args)

    @phi.Kernel
    @cuda.jit(launch_bounds=64)
    def root(x, out):
        out[0] = rsqrt(x[0])

    x, out = LAYOUTS["read-only"](np.array([4.0])), np.zeros(1)
    root[1, 1](x, out)
    assert out == 0.5
    with pytest.raises(TypeError, match="cannot be compiled"):
        root[1, 1](out, x)
    with pytest.raises(ValueError, match="allow 64 threads"):
        root[1, 128](x, out)


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_it_runs_on_the_current_stream_or_a_given_one_without_waiting():
    torch, cupy = pytest.importorskip("torch"), pytest.importorskip("cupy")
    x, out = torch.zeros(2, 2, device="cuda"), torch.zeros(2, 2, device="cuda")
    scale[1, (2, 2)](x, 2, out)
    others = torch.cuda.Stream(), cupy.cuda.Stream(non_blocking=True), cuda.stream()
    for k, given in enumerate([0, *others, others[0].cuda_stream], 1):
        scale[1, (2, 2), given](x, 2, out)
        torch.cuda.synchronize()
        with torch.cuda.stream(current := torch.cuda.Stream()):
            torch.cuda._sleep(200_000_000)
            x.fill_(k)
            scale[1, (2, 2), given](x, 2, out)
            assert not current.query()
            assert out.sum().item() == 8 * k


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_a_first_launch_can_be_captured_in_a_graph():
    torch = pytest.importorskip("torch")
    x, out = torch.ones(2, 2, device="cuda"), torch.zeros(2, 2, device="cuda")
    kernel = phi.Kernel(cuda.jit(scale.__wrapped__))
    with capturing() as graph:
        kernel[1, (2, 2)](x, 2, out)
        kernel[1, (2, 2), others := torch.cuda.Stream()](out, 5, x)
    del others
    assert not out.any()
    graph.replay()
    graph.replay()
    assert x.tolist() == [[100, 100], [100, 100]]


def test_a_kernel_of_numba_cuda_mlir_is_refused_by_name():
    theirs = type("MLIRDispatcher", (), {"__module__": "numba_cuda_mlir.descriptor"})
    with pytest.raises(TypeError, match="numba-cuda-mlir are not supported"):
        phi.Kernel(theirs())
