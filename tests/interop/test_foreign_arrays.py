"""JAX, Paddle, pandas, and any array with DLPack or `__cuda_array_interface__`."""

import gc
import sys
import types
import weakref

import numpy as np
import pytest

import numba_phi as phi
from operator_table import TABLE
from support import (
    BFLOAT16,
    EVERY_DTYPE,
    LAYOUTS,
    assert_same_bits,
    fetch,
    gradients,
    listed,
    sample,
)

JAX_ON_GPU = pytest.mark.gpu, pytest.mark.unsanitized


class Exporter:
    """An array whose library can export and nothing else."""

    def __init__(self, array):
        self.array, self.shape = array, array.shape

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class OldExporter(Exporter):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


@pytest.fixture(params=["jax cpu", pytest.param("jax gpu", marks=JAX_ON_GPU), "paddle", "own"])
def wrap(request, monkeypatch):
    """From NumPy to another library."""
    name, _, place = request.param.partition(" ")
    if name == "own":
        cls = type("Array", (Exporter,), {"__module__": "own_library"})
        library = types.SimpleNamespace(from_dlpack=lambda x: cls(np.from_dlpack(x).copy()))
        monkeypatch.setitem(sys.modules, "own_library", library)
        return cls
    library = pytest.importorskip(name)
    if name == "paddle":
        return library.to_tensor
    return lambda x: library.device_put(x, library.devices(place)[0])


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


@pytest.mark.parametrize("op", TABLE, ids=lambda op: op.name)
def test_each_operator_gives_its_kind_back(wrap, op):
    arrays = op.arrays(op.shape, "f4")
    with phi.backend("cpu"):
        theirs = list(map(wrap, arrays))
        got, want = op.call(*theirs), op.call(*arrays)
    for part, wanted in zip(listed(got), listed(want), strict=True):
        assert type(part) is type(theirs[0])
        assert part.__dlpack_device__() == theirs[0].__dlpack_device__()
        np.testing.assert_allclose(phi.to_numpy(part), wanted, 1e-5, 1e-6)


def test_users_kernels_and_a_table(wrap):
    x, table = wrap(np.float32([[1, 0, 2]] * 3)), phi.SparseTable(3)
    halves = phi.ElementwiseKernel(lambda v: (v / 2, v > 0))(x)
    assert_same_bits(fetch(halves), (fetch(x) / 2, fetch(x) > 0))
    pooled = phi.fused_seqpool_cvm([x, x], [[0, 3], [0, 3]], use_cvm=False)
    assert [(type(each), fetch(each).tolist()) for each in pooled] == [(type(x), [[6]])] * 2
    phi.push_box_sparse(table, Exporter(np.array([4])), Exporter(gradients(1, 3)), batch_size=1)
    assert phi.pull_box_sparse(table, [Exporter(np.array([4]))])[0][0, 0] == 1


@pytest.mark.parametrize("cls", [Exporter, OldExporter])
def test_every_dtype_and_layout_goes_in_with_no_copy(device, cls):
    for dtype in set(EVERY_DTYPE) - {BFLOAT16}:
        x = sample((3, 4), dtype)
        assert_same_bits(phi.flip(cls(x), 0), x[::-1])
    for layout in "fortran", "sliced", "reversed", "late start":
        x = LAYOUTS[layout](sample((3, 4)))
        assert_same_bits(phi.flip(cls(x), 0), x[::-1])
        assert np.shares_memory(phi.flatten(cls(x), 1), x)
    assert phi.digamma(cls(np.ones(()))).shape == ()
    assert phi.tril(cls(np.ones((0, 2)))).shape == (0, 2)


def test_out_is_written_unless_it_is_read_only():
    out = Exporter(np.zeros(2))
    assert phi.flip([1.0, 2.0], 0, out=out) is out
    assert out.array.tolist() == [2, 1]
    if np.lib.NumpyVersion(np.__version__) >= "2.1.0":  # which can export such an array
        with pytest.raises(ValueError, match="out must be writable"):
            phi.flip([1.0, 2.0], 0, out=Exporter(LAYOUTS["read-only"](np.zeros(2))))


def test_a_view_keeps_its_source_alive_and_nothing_else_does():
    x = np.arange(4.0)
    source, view = weakref.ref(x), phi.flatten(Exporter(x))
    del x
    gc.collect()
    assert source() is not None
    del view
    gc.collect()
    assert source() is None


def test_other_devices_are_refused_by_name():
    elsewhere = type("Array", (Exporter,), {"__dlpack_device__": lambda self: (10, 0)})
    with pytest.raises(TypeError, match=r"^flip: cannot take this Array: .* CUDA device, got 10"):
        phi.flip(elsewhere(np.ones(2)), 0)
    with pytest.raises(ValueError, match=r"one device, got the host and (cuda:0|the simulator)"):
        phi.partial_sum([Exporter(np.ones((1, 1))), phi.to_device(np.ones((1, 1)))])


def test_jax_takes_bfloat16_both_ways_and_stays_immutable(jax):
    x = jax.numpy.arange(1, 7, dtype=BFLOAT16).reshape(2, 3)
    assert (phi.flip(x, 1) == x[:, ::-1]).all()
    with pytest.raises(ValueError, match="out must be writable"):
        phi.flip(x, 1, out=x)


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_jax_on_a_gpu_may_drop_and_reuse_its_arrays_at_once(jax):
    totals = []
    for k in range(1, 60):
        flipped = phi.flip(jax.numpy.full(1 << 25, k, "i4"), 0)
        totals.append(jax.numpy.sort(flipped)[::4096].max() - phi.flip(flipped, 0).min())
    assert not any(totals)


def test_pandas_counts_as_numpy():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"a": [1.0, 2.0], "b": [3.0, 4.0]})
    assert_same_bits(phi.flip(frame, 0), frame.to_numpy()[::-1])
    assert_same_bits(phi.ElementwiseKernel(lambda x: -x)(frame["a"]), -frame["a"].to_numpy())
    assert phi.pull_box_sparse(phi.SparseTable(3), pandas.Series([1, 2])).shape == (2, 3)


@pytest.mark.gpu
@pytest.mark.parametrize("protocol", ["dlpack", "interface"])
@pytest.mark.unsanitized
def test_a_producers_stream_is_waited_for(protocol):
    torch = pytest.importorskip("torch")
    x, side = torch.zeros(4, 2, device="cuda").T, torch.cuda.Stream()
    interface = {**x.__cuda_array_interface__, "version": 3, "stream": side.cuda_stream}
    given = Exporter(x) if protocol == "dlpack" else Interface(interface)
    phi.flip(given, 0)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        x.fill_(1)
        result = phi.flip(given, 0)
    assert not side.query()
    assert result.copy_to_host().tolist() == [[1] * 4] * 2


class Interface:
    def __init__(self, interface):
        self.__cuda_array_interface__ = interface
