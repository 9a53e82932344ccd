"""A call runs the code and the constants that Python would see at that call."""

import contextlib
import copy
import dataclasses
import functools
import gc
import importlib
import math
import pickle
import sys
import types
import typing
import weakref

import numpy as np
import pytest

import numba_phi as phi
from numba_phi.compiler.body import constants
from support import DATA, assert_same_bits, run_python

E, R = phi.ElementwiseKernel, phi.ReduceKernel
SCALE = 1.0
X = np.float64([1, 2])


@pytest.fixture
def edited(tmp_path, monkeypatch):
    """Write a module, and import it or reload it."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def edit(source):
        (tmp_path / "my_kernels.py").write_text(f"import numba_phi as phi\n{source}")
        module = sys.modules.get("my_kernels")
        return importlib.reload(module) if module else importlib.import_module("my_kernels")

    yield edit
    sys.modules.pop("my_kernels", None)


def test_dask_runs_the_code_of_each_call(edited):
    da = pytest.importorskip("dask.array")
    source = "def helper(x): return x * %s\n@phi.ElementwiseKernel\ndef f(x): return helper(x)\n"
    with phi.backend("cpu"):
        before = edited(source % "2.0").f(da.ones(2))
        after = edited(source % "30.0").f(da.ones(2))
        assert (before + after).compute().tolist() == [32, 32]
        shipped = pickle.loads(pickle.dumps(before))
        assert shipped.compute().tolist() == [2, 2]


def test_dask_keeps_the_constants_of_a_call_until_it_is_computed():
    da = pytest.importorskip("dask.array")
    table, x = np.float64([1]), da.ones(4, chunks=2)
    total = R(lambda a, b: a + b + table[0], 0.0)(lambda x: x * table[0])
    with phi.backend("cpu"):
        first = total(x)
        table[0] = 10
        assert [float(y) for y in da.compute(first, total(x))] == [7, 70]


def test_the_disk_cache_sees_an_edited_property(tmp_path):
    source = """
        import typing, numpy as np, numba_phi as phi
        class Config(typing.NamedTuple):
            dim: int
            @property
            def scale(self): return %s
        config = Config(64)
        print(phi.ElementwiseKernel(lambda x: x * config.scale)(np.ones(1))[0])
    """
    settings = {"NUMBA_PHI_CACHE_DIR": tmp_path, "NUMBA_ENABLE_CUDASIM": 0}
    found = [run_python(source % x, **settings) for x in ("1 / self.dim", "self.dim**-0.5")]
    assert list(map(float, found)) == [1 / 64, 1 / 8]


@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy])
@pytest.mark.parametrize("kind", [E, R("sum")])
def test_a_copy_follows_a_global(kind, copied, monkeypatch):
    twin = copied({"activation": kind(lambda x: x * SCALE)})["activation"]
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    assert twin(np.ones(1)) == 5


def test_two_loads_of_a_pickle_follow_the_module_that_they_name(edited):
    edited("def helper(x): return x * 2\n")
    helper = sys.modules["my_kernels"].helper
    pickled = pickle.dumps(E(lambda x: helper(x)))
    assert pickle.loads(pickled)(X).tolist() == [2, 4]
    edited("def helper(x): return x * 3\n")
    assert pickle.loads(pickled)(X).tolist() == [3, 6]


def test_a_kernel_of_another_python_is_refused():
    own = f"kernels_{sys.version_info[0]}.{sys.version_info[1]}.pkl"
    others = [x for x in (DATA / "release_0.2.0").glob("kernels_*.pkl") if x.name != own]
    pickled = pickle.dumps(E(lambda x: x))
    tag = sys.implementation.cache_tag.encode()
    assert others
    released = [pickle.loads(x.read_bytes())["map"] for x in others]
    for each in (*released, pickled.replace(tag, tag[:-2] + b"99")):
        with pytest.raises(pickle.UnpicklingError, match="load it with that Python"):
            pickle.loads(each)


@dataclasses.dataclass
class Config:
    gain: float
    taps: list
    inner: object = None
    mode: str = "add"

    @property
    def half(self):
        return self.gain / 2

    def apply(self, x, shift=0.0):
        return x * self.gain + shift


class Pair(typing.NamedTuple):
    a: float
    b: float

    def mixed(self, x):
        return self.a * x + self.b


def _weighted(x, config):
    return x * config.gain + config.inner.depth


def _idioms():
    config = Config(2.0, [1, 0.5, 3], types.SimpleNamespace(depth=3))
    taps, pair, powers = config.taps, Pair(2.0, 3.0), {1: 10.0, 2: 20.0}
    named = {"scale": 4.0, "f": math.exp, "taps": [1.0, 2.0], "bias": None}
    floored, long = functools.partial(max, 1.5), [k / 2 for k in range(1000)]
    shifted = functools.partial(Config.apply, config, shift=1.0)

    def horner(x):
        total = 0.0
        for c in taps:
            total = total * x + c
        return total

    def literal_horner(x):
        total = 0.0
        for c in 1, 0.5, 3:
            total = total * x + c
        return total

    def over_items(x):
        for key, value in powers.items():
            x += key * value
        return x

    return {
        "field": lambda x: x * config.gain + config.inner.depth,
        "property": lambda x: x * config.half,
        "method": lambda x: config.apply(x, shift=2.0) + pair.mixed(x),
        "passed on": lambda x: _weighted(x, config),
        "mode": lambda x: x + 1 if config.mode == "add" else x - 1,
        "list": horner,
        "literal": literal_horner,
        "subscript": lambda x: taps[int(x)] * len(taps),
        "long list": lambda x: long[int(x * 300)],
        "key": lambda x: named["f"](x) * named["scale"] + named["taps"][1],
        "get": lambda x: x * named.get("other", 7.0) if named["bias"] is None else x,
        "number key": lambda x: powers[int(x)] + (3 in powers) + (int(x) in powers),
        "items": over_items,
        "partial": lambda x: shifted(x) + floored(x),
    }


@pytest.mark.parametrize("name", list(_idioms()))
def test_constants_in_containers_mean_what_they_do_in_python(device, name):
    function = _idioms()[name]
    np.testing.assert_allclose(device.call(E(function), X), [function(x) for x in X], 1e-15)


def test_a_change_inside_a_container_is_noticed():
    config, named = Config(2.0, [1.0]), {"scale": 1.0}
    shifted = functools.partial(Config.apply, config, shift=0.0)

    def body(x):
        return shifted(x) * config.half + sum(config.taps) * named["scale"]

    changes = [
        lambda: None,
        lambda: setattr(config, "gain", 3.0),
        lambda: config.taps.append(5.0),
        lambda: config.taps.__setitem__(0, -1.0),
        lambda: named.update(scale=7.0),
        lambda: shifted.keywords.update(shift=1.0),
    ]
    kernel = E(body)
    with phi.backend("cpu"):
        for change in changes:
            change()
            assert kernel(X).tolist() == [body(x) for x in X]


def test_what_a_container_lacks_is_an_error(device):
    config, powers = Config(2.0, []), {1: 10.0}
    with pytest.raises(TypeError, match="a Config has no attribute 'loss'"):
        device.call(E(lambda x: x * config.loss), X)
    with pytest.raises(TypeError, match="no such key"):
        device.call(E(lambda x: x * powers["a"]), X)
    with pytest.raises(KeyError):
        device.call(E(lambda x: powers[int(x)]), X)


def test_huge_integer_constants_are_exact_or_refused(device):
    c, mask = 299_792_458, (1 << 64) - 1
    assert_same_bits(device.call(E(lambda x: x / c**3), X), X / float(c**3))
    assert_same_bits(device.call(E(lambda x: x * (c**4 // c**3)), X), X * c)
    wrapped = device.call(E(lambda h: (h * (c**3) + 2**64) & mask), np.uint64([3]))
    assert wrapped.tolist() == [3 * c**3 & mask]
    for body in (lambda k: k * c**3), (lambda k: k % 10**30), (lambda k: max(k, 1 << 64)):
        with pytest.raises(TypeError, match="does not fit 64 bits"):
            device.call(E(body), np.int64([3]))


def test_each_constant_is_worked_out_once(monkeypatch):
    """Each step reads `y` three times, so a search with no memory would take 3**steps visits."""
    visits, visit = [], constants.Constants.of
    monkeypatch.setattr(
        constants.Constants, "of", lambda *args: (visits.append(1), visit(*args))[1]
    )
    counts = []
    for steps in 5, 20:
        scope = {}
        exec(
            "def f(x):\n y = x\n" + " y = y * (1.5 - 0.5 * x * y * y)\n" * steps + " return y",
            scope,
        )
        assert E(scope["f"])(np.float32([1])) == 1
        counts.append(len(visits))
        visits.clear()
    assert 0 < counts[1] < 4.5 * counts[0]


def test_an_index_past_a_table_is_never_garbage(device):
    floats, counts, grid = np.arange(4.0), np.arange(4), np.ones((2, 3))
    bodies = (lambda k: floats[k]), (lambda k: grid[1, k]), (lambda k: grid.flat[2 * k])
    for body in bodies:
        assert device.call(E(body), np.int64([2])) == body(2)
        if device.name == "gpu":
            assert np.isnan(device.call(E(body), np.int64([4, -7, 2**40]))).all()
            continue
        for k in 4, -7:
            with pytest.raises(IndexError):
                device.call(E(body), np.int64([k]))
    with pytest.raises(IndexError):
        device.call(E(lambda k: counts[k]), np.int64([4]))
    assert device.call(E(lambda k: counts[k]), np.int64([-1])) == 3


def test_a_variable_that_no_path_has_assigned_raises(device):
    @E
    def sign(x):
        if x > 0:
            y = 1.0
        elif x < 0:
            y = -1.0
        return y

    assert device.call(sign, np.float32([2, -2])).tolist() == [1, -1]
    with pytest.raises(UnboundLocalError, match="'y' is read before"):
        device.call(sign, np.float32([2, 0]))


def test_a_long_list_keeps_its_integers(device):
    keys = [2**64 - 1 - k if k % 2 else k for k in range(300)]
    kernel = phi.ElementwiseKernel(lambda j: keys[j] % 1000)
    assert device.call(kernel, np.arange(4)).tolist() == [k % 1000 for k in keys[:4]]
    keys[0] = -1
    with pytest.raises(TypeError, match="must all fit int64"):
        device.call(kernel, np.arange(4))


def test_a_masked_table_is_refused():
    table = np.ma.array([1.0, 2.0], mask=[0, 1])
    with pytest.raises(TypeError, match="would lose its mask"):
        phi.ElementwiseKernel(lambda x: x * table.sum())(np.ones(1))


def test_a_call_that_raises_keeps_no_array():
    @phi.ElementwiseKernel
    def refuse(x):
        if x > 0:
            raise ValueError("positive")
        return x

    gc.disable()
    try:
        with phi.backend("cpu"):
            refuse(np.zeros(3))
            held = weakref.ref(x := np.ones(3))
            with contextlib.suppress(ValueError):
                refuse(x)
        del x
        assert held() is None
    finally:
        gc.enable()
