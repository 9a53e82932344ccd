"""What happens to a user's function: float32, errors, staleness, `ptx` and `testing.check`."""

import collections
import gc
import importlib.util
import json
import math
import pickle
import types
import weakref

import numpy as np
import pytest

import numba_phi as phi
from float32_bodies import BODIES
from numba_phi.backends.cpu.target import CPU
from numba_phi.backends.gpu import offline
from numba_phi.compiler import compilers
from numba_phi.compiler.body import pipeline
from support import HAS_GPU, LAYOUTS, ROOT, assert_close, assert_same_bits, run_python, sample

needs_compiler = pytest.mark.skipif(
    not importlib.util.find_spec("numba_cuda"), reason="needs numba-cuda"
)
TINY = np.float64(2.0**-30)
NAMED = collections.namedtuple("Named", "tiny")(TINY)
TABLE = np.array([2.0**-30])


@pytest.mark.parametrize("name", BODIES)
def test_float32_bodies_agree_with_numpy(device, name):
    x = sample(9, "f4", 0, 0.1, 2)
    got = device.call(phi.ElementwiseKernel(BODIES[name]), x)
    assert got.dtype == np.float32
    assert_close(got, [BODIES[name](value) for value in x.astype("f8")], 8, floor=1)


@needs_compiler
def test_float32_bodies_have_no_float64_in_their_ptx():
    printed = run_python(
        """
        import json, sys, numpy as np, numba_phi as phi
        sys.path.append(sys.argv[1])
        from float32_bodies import BODIES
        BODIES["asks"] = lambda x: np.float64(x) * x * 0.1
        found = {k: phi.ElementwiseKernel(f).ptx(np.float32) for k, f in BODIES.items()}
        print(json.dumps([name for name, ptx in found.items() if ".f64" in ptx]))
        """,
        str(ROOT / "tests" / "helpers"),
        NUMBA_ENABLE_CUDASIM=0,
    )
    assert json.loads(printed) == ["asks"]


def test_arithmetic_has_numpys_bits_in_every_layout(device):
    """No product is fused with a sum, which a GPU would do in one variant and not in another."""

    def body(a, x, y):
        return a * x + y * y * 0.1 - x * y

    kernel = phi.ElementwiseKernel(body)
    for dtype in "f4", "f8":
        x, y = sample((2, 5, 9), dtype)
        for layout in np.asarray, LAYOUTS["sliced"], LAYOUTS["late start"]:
            assert_same_bits(device.call(kernel, 0.3, layout(x), y), body(0.3, x, y))


def _widened(x):
    return np.double(x) + 2.0**-30


def _difference(a, b):
    return a - b


@pytest.mark.parametrize(
    ("body", "dtype"),
    [
        (lambda x: np.float64(x) + 2.0**-30 - x, "f4"),
        (lambda x: _widened(x) - x, "f4"),
        (lambda x: _difference(np.float64(x) + 2.0**-30, x), "f4"),
        (lambda x: x + TINY - x, "f4"),
        (lambda x: x + NAMED.tiny - x, "f4"),
        (lambda x: x + TABLE[0] - x, "f4"),
        (lambda x: (x + 2.0**-30) * np.float32(1) - x, "f8"),
    ],
)
def test_precision_that_was_asked_for_is_kept(device, body, dtype):
    kernel = phi.ElementwiseKernel(body)
    assert device.call(kernel, np.ones(1, dtype)) == 2.0**-30


def test_a_float64_result_asks_for_precision_too():
    kernel = phi.ElementwiseKernel(lambda x: x + 2.0**-30, out_dtypes="f8")
    with phi.backend("cpu"):
        assert kernel(np.ones(1, "f4")) == 1 + 2.0**-30


def _misspelt(x):
    return math.sqroot(x)


def _calls_a_bad_helper(x):
    y = x + 1
    return _misspelt(y)


def _unknown_name(x):
    return x + missing  # noqa: F821


def _bad_operands(x):
    return x << 1


def _imports(x):
    import cmath

    return cmath.exp(x)


def _walrus(x):
    a = b = x
    return y if (y := abs(a)) < 3 else b


@pytest.mark.parametrize(
    ("body", "reason", "line"),
    [
        (_calls_a_bad_helper, "module 'math' has no attribute 'sqroot'", "return math.sqroot(x)"),
        (_unknown_name, "name 'missing' is not defined", "return x + missing  # noqa: F821"),
        (_bad_operands, "there is no lshift(float32, Literal[int](1))", "return x << 1"),
        (_imports, "Use of unsupported opcode (IMPORT_NAME) found", "import cmath"),
        (
            _walrus,
            "Numba may lose the value of a := b: assign it first",
            "return y if (y := abs(a)) < 3 else b",
        ),
    ],
)
def test_a_compile_error_is_short_and_shows_the_line(device, body, reason, line):
    with pytest.raises(TypeError) as caught:
        device.call(phi.ElementwiseKernel(body), np.ones(1, "f4"))
    first, place, source = str(caught.value).split("\n")
    assert (first, source.strip()) == (f"{body.__name__}: cannot be compiled: {reason}", line)
    assert place.startswith(f'  File "{__file__}", line ')
    chain = [caught.value]
    while earlier := chain[-1].__cause__ or chain[-1].__context__:
        assert earlier not in chain  # or a program that logs the causes would never end
        chain.append(earlier)
    assert len(chain) > 1


def test_a_for_range_body_gets_such_errors_too():
    with phi.backend("cpu"), pytest.raises(TypeError, match=r"(?s)sqroot.*in _misspelt"):
        phi.ForRange(lambda i, x: _misspelt(x[i]))(1, np.ones(1))


def test_no_change_to_what_a_kernel_uses_runs_stale_code(device):
    cells, results = {"phi": phi, "np": np, "__name__": "__main__"}, []
    for cell in (
        "c, table = 1, np.zeros(1)\n"
        "def g(x): return x + c\n"
        "def f(x): return g(x) + table[0]\n"
        "def body(x): return f(x)\n"
        "kernel = phi.ElementwiseKernel(body)",
        "c = 2",
        "def g(x, nested=((np.zeros(1),),)): return x + c + 1 + nested[0][0][0]",
        "table[0] = 1",
        "g.__defaults__[0][0][0][0] = 0.5",
        "g.__code__, g.__defaults__ = (lambda x: x + 4).__code__, None",  # as a reloader does
        "body.__code__ = (lambda x: f(x) + 1).__code__",
        "def body(x): return x + 7\nkernel = phi.ElementwiseKernel(body)",
    ):
        exec(cell, cells)
        results.append(device.call(cells["kernel"], np.zeros(1))[0])
    assert results == [1, 2, 3, 4, 4.5, 5, 6, 7]


def test_a_table_reshaped_in_place_and_an_attribute_added_late(device):
    table, settings = np.arange(6000.0).reshape(2, -1).copy(), types.ModuleType("settings")
    kernel = phi.ElementwiseKernel(lambda k: table[k, 0] + settings.offset)
    with pytest.raises(TypeError, match="no attribute 'offset'"):
        device.call(kernel, np.array([1]))
    settings.offset = 0.5
    assert device.call(kernel, np.array([1])) == 3000.5
    table.resize((3, 2000), refcheck=False)
    assert device.call(kernel, np.array([1])) == 2000.5
    table[1, 0] = 7
    assert device.call(kernel, np.array([1])) == 7.5


def test_an_equal_value_compiles_nothing(device, monkeypatch, tmp_path):
    (tmp_path / "a file").touch()
    monkeypatch.setenv("NUMBA_PHI_CACHE_DIR", str(tmp_path / "a file"))  # so the disk cannot help
    cells, x = {"np": np}, np.array([1.0, -1.0])
    cell = "c, t = float('2.5'), np.ones(2)\nclass E(Exception): pass\n"
    cell += "def g(x):\n if x < 0: raise E\n return x * c * t[0]"
    exec(cell + "\ndef body(x): return g(x)", cells)
    kernel = phi.ElementwiseKernel(cells["body"])
    assert device.call(kernel, x[:1]) == 2.5
    exec(cell, cells)
    with monkeypatch.context() as patch:
        patch.setattr(pipeline.Pipeline, "run", None)
        assert device.call(kernel, x[:1]) == 2.5
    with pytest.raises(cells["E"]):
        device.call(kernel, x)


def test_values_that_only_compare_equal_are_told_apart():
    cells, results = {"math": math}, []
    exec("def body(x): return math.copysign(x, c) + (c + 2**53 + 1) % 2", cells)
    kernel = phi.ElementwiseKernel(cells["body"])
    with phi.backend("cpu"):
        for cells["c"] in 0.0, -0.0, 0:
            results.append(float(kernel(4.0)))
    assert results == [4, -4, 5]


def test_a_second_process_compiles_nothing(tmp_path):
    script = """
        import sys, numpy as np, numba_phi as phi
        from numba_phi.compiler.body import pipeline
        table, run = np.arange(9000.0), pipeline.Pipeline.run
        pipeline.Pipeline.run = lambda *args: passes.append(run(*args))
        def helper(k):
            assert k != 5
            return table[k] * scale
        fill = phi.ForRange(lambda i, out: out.fill(helper(2)))
        times = phi.ElementwiseKernel(lambda k: helper(k))
        with phi.backend(sys.argv[1]):
            for scale in map(int, sys.argv[2:]):
                passes = []
                fill(1, out := np.zeros(1))
                print(out[0], times(3), bool(passes))
        """
    args = script, "cuda" if HAS_GPU else "cpu", "2"
    assert run_python(*args, NUMBA_PHI_CACHE_DIR=tmp_path) == "4.0 6.0 True\n"
    assert run_python(*args, "3", NUMBA_PHI_CACHE_DIR=tmp_path) == "4.0 6.0 False\n6.0 9.0 True\n"


def test_a_dropped_kernel_is_freed(device, monkeypatch, tmp_path):
    monkeypatch.setenv("NUMBA_PHI_CACHE_DIR", str(tmp_path))  # so that it is compiled here
    table = np.full(9000, 1.25)
    kernel = phi.ElementwiseKernel(lambda k, table=table: _difference(table[k], 0.0625))
    assert device.call(kernel, np.array([1])) == 1.1875
    parts = [kernel, kernel._version.body(), *kernel._version.body()._programs.values()]
    parts += [
        code
        for key, code in CPU.cache._users.items()
        if kernel._version.body().snapshot.digest in str(key)
    ]
    assert len(parts) == 3 + (device.name == "cpu")
    references = list(map(weakref.ref, parts))
    del kernel, parts
    gc.collect()
    assert not any(each() for each in references)


def test_a_kernel_pickles_by_value_and_is_compiled_once():
    offset = 3
    kernel = phi.ElementwiseKernel(lambda x: _difference(x, offset), out_dtypes="i2")
    first, second = (pickle.loads(pickle.dumps(kernel)) for _ in range(2))
    assert first is second
    assert_same_bits(first(np.arange(2)), np.int16([-3, -2]))


@needs_compiler
def test_ptx_takes_arrays_scalars_and_dtypes():
    def axpy(a, x, y):
        return a * x + y

    ptx = phi.ElementwiseKernel(axpy).ptx(0.5, np.float16, phi.to_device(np.ones(1, "f2")))
    assert all(word in ptx for word in (".entry", "axpy", "cvt.f32.f16", "mul.rn.f32"))


@needs_compiler
def test_check_passes_a_sound_kernel_of_either_kind():
    @phi.ForRange
    def fill(i, out):
        out[i] = math.sqrt(i)

    out, other = np.zeros(5), "gpu" if HAS_GPU else "simulator"
    assert phi.testing.check(fill, 5, out) == {
        "cpu": "passed",
        other: "passed",
        "compile": "passed",
    }
    assert not out.any()


def test_check_finds_what_only_a_gpus_compiler_refuses():
    with pytest.raises(TypeError, match=r"(?s)cannot be compiled: there is no ones.*np\.ones"):
        phi.testing.check(phi.ElementwiseKernel(lambda x: x * np.ones(2)[0]), np.ones(2))


def test_check_finds_backends_that_disagree(monkeypatch):
    kernel, real = phi.ElementwiseKernel(lambda x: x + 1), phi.testing.checks.on_copies

    def off_by_one(function, args, named, name):
        return [x + (name == "cuda") for x in real(function, args, named, name)]

    monkeypatch.setattr(phi.testing.checks, "on_copies", off_by_one)
    with pytest.raises(AssertionError, match=r"differs between the \w+ and the cpu"):
        phi.testing.check(kernel, np.array([2**20]))


def _scatter(i, x, out):
    out[x[i]] = 1


def _through_a_row(i, x, out):
    out.reshape(2, 2)[1][x[i]] = 1


@pytest.mark.parametrize(
    ("kernel", "args", "message"),
    [
        (
            phi.ForRange(_scatter),
            (2, [0, 10**12], np.zeros(4)),
            r"out\[10+\].*\(4,\).*out\[x\[i\]\] = 1",
        ),
        (phi.ForRange(_scatter), (3, [0, 1], np.zeros(4)), r"x\[2\].*in _scatter"),
        (phi.ForRange(_through_a_row), (1, [-3], np.zeros(4)), r"\[-3\].*in _through_a_row"),
        (phi.ElementwiseKernel(lambda k: TABLE[k]), ([0, 10**12],), r"TABLE\[10+\].*line"),
    ],
)
def test_check_names_an_index_out_of_bounds(kernel, args, message):
    with pytest.raises(IndexError, match=f"(?s){message}"):
        phi.testing.check(kernel, *args)


def _histogram(i, x, out):
    out[x[i]] += 1


def _shift(i, x, out):
    out.flat[i] = out[i + 1]


def _last_one_wins(i, x, out):
    out[x[i] :][:1] = i


@pytest.mark.parametrize("body", [_histogram, _shift, _last_one_wins])
def test_check_finds_a_race(body):
    with pytest.raises(AssertionError, match=rf"(?s)a race.*i = 0.*i = [12] .*{body.__name__}"):
        phi.testing.check(phi.ForRange(body), 3, np.array([1, 0, 1]), np.arange(4.0) + 5)


@pytest.mark.parametrize(("body", "x"), [(_histogram, [1, 0, 2]), (_scatter, [1, 0, 1])])
def test_check_does_not_blame_own_elements_or_equal_writes(body, x, monkeypatch):
    monkeypatch.setattr(phi.ForRange, "ptx", lambda *args, **named: "")
    assert phi.testing.check(phi.ForRange(body), 3, x=x, out=np.zeros(4))["cpu"] == "passed"


def test_without_a_compiler_ptx_says_what_to_install_and_check_skips(monkeypatch):
    monkeypatch.setattr(compilers, "installed_version", lambda name: None)
    monkeypatch.setattr(offline.gpu, "has_nvvm", lambda: False)
    kernel = phi.ElementwiseKernel(lambda x: (x, x > 0))
    with pytest.raises(RuntimeError, match=r'pip install ".\[cu13\]"'):
        kernel.ptx(1.0)
    assert phi.testing.check(kernel, np.ones(2))["compile"].startswith("skipped: ")


def test_a_kernels_repr_has_its_parameters_and_options():
    def merge(p, q):
        return p + q

    def huber(x: float, y, delta=1.0):
        return x - y

    assert repr(phi.ForRange(lambda i, *xs: None)) == "<ForRange lambda(i, *xs)>"
    assert repr(phi.ElementwiseKernel(huber, like="x")) == (
        "<ElementwiseKernel huber(x, y, delta), like=x>"
    )
    assert repr(phi.ReduceKernel("sum", out_dtypes="f4")(huber)) == (
        "<ReduceKernel huber(x, y, delta), out_dtypes=(float32), combine=sum>"
    )
    assert repr(phi.ScanKernel(merge, 0.0)(huber)) == (
        "<ScanKernel huber(x, y, delta), combine=merge, identity=0.0>"
    )
