"""What release 0.2.0 saved loads, and works. `data/record_release.py` wrote the files."""

import pickle
import re
import sys

import numpy as np
import pytest

import numba_phi as phi
from support import DATA, HAS_GPU, assert_same_bits

FOLDER = DATA / "release_0.2.0"
IDS = [[[1, 2], [1, 3], [-4, 2]], [[1, 3], [5, 3], [-4, 6]]]
X = np.float32([0, 1, 2])
MODELS = ["sgd", "adagrad", "adam", "table_step"]


def unpickled(name):
    return pickle.loads((FOLDER / name).read_bytes())


def filled(launch, out):
    launch(out)
    return out


KERNELS = {
    "map": (lambda k: k(X, np.int8([2, 1, 0])), np.logaddexp(0, X) * np.float32([100, 10, 1])),
    "typed_map": (lambda k: k(X), np.int8([0, 0, 1])),
    "named_reduction": (lambda k: k(X, 1.0), np.float32(2 / 3)),
    "own_reduction": (lambda k: k(X), np.float32(5**0.5)),
    "named_scan": (lambda k: k(X), np.float32([0, 1, 5])),
    "own_scan": (lambda k: k(X, 0.5)[1], np.float32([0, 1, 2.5])),
    "loop": (lambda k: filled(lambda y: k(3, X / 2, y), np.zeros(2, "i4")), np.int32([2, 1])),
    "plain": (lambda k: filled(lambda y: k[1, 4](X, y), np.zeros(3, "f4")), 2 * X),
}


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_from_this_version_of_python(name):
    file = "kernels_{}.{}.pkl".format(*sys.version_info)
    if not (FOLDER / file).exists():
        pytest.skip("no kernels were recorded with this version of Python")
    if name == "plain" and HAS_GPU:
        pytest.skip("its pickle holds a kernel of Numba's simulator")
    call, want = KERNELS[name]
    got = call(pickle.loads(unpickled(file)[name]))
    np.testing.assert_allclose(got, want, 1e-6, strict=True)


def test_a_generator_and_lazy_operands():
    saved, generator = unpickled("objects.pkl"), phi.Generator(7)
    values = phi.ElementwiseKernel(lambda x: x)
    assert values(saved["index"]).tolist() == [[0, 1, 2]] * 2
    for name in "uniform", "normal":
        made = getattr(phi.lazy, name)(generator=generator, shape=3)
        assert_same_bits(values(saved[name]), values(made))
    assert saved["draws"] == phi.lazy.draws(generator=generator, shape=3)
    assert (saved["generator"].seed, saved["generator"].offset) == (7, generator.offset)


@pytest.mark.parametrize(
    ("name", "optimizer"),
    [
        ("adagrad", phi.SparseAdagrad(learning_rate=0.25, mf_initial_g2sum=2)),
        ("adam", phi.SparseAdam(beta1=0.5)),
    ],
)
def test_a_table_keeps_its_settings_and_its_optimizers_state(name, optimizer):
    def push(table, ids):
        phi.push_box_sparse(table, np.ravel(ids), np.ones((6, 4), "f4"), batch_size=3)

    saved = unpickled("objects.pkl")
    assert saved[name] == optimizer
    loaded = saved[f"{name}_table"]
    made = phi.SparseTable(4, optimizer=optimizer, embedx_threshold=0, seed=3, device="cpu")
    for ids in IDS:
        push(made, ids)
    for table in loaded, made:
        push(table, np.add(IDS[0], 4))
    for got, want in zip(loaded.export(), made.export(), strict=True):
        np.testing.assert_allclose(got, want, 1e-6)
    assert ("device_bytes" in loaded.stats()) == (name == "adam")


def test_the_objects_of_release_0_1():
    saved = unpickled("../release_0.1.0/objects.pkl")
    assert (saved["generator"].seed, saved["generator"].offset) == (7, 20)
    assert saved["adagrad"] == phi.SparseAdagrad(learning_rate=0.25)
    assert saved["adam"] == phi.SparseAdam(beta1=0.5)


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="they hold that Python's bytecode")
def test_the_kernels_of_release_0_1():
    saved = unpickled("../release_0.1.0/kernels_3.11.pkl")
    assert_same_bits(saved["map"](X * X), np.float64(X + 1))
    assert_same_bits(filled(lambda y: saved["loop"](3, X, y), np.zeros(3, "f4")), 2 * X)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def fresh(torch, name):
    """Make a model that has another seed than the saved one, and its two optimizers."""
    options, table = {"seed": 9, "device": "cpu"}, phi.SparseTable(4, device="cpu")
    layer, make = {
        "sgd": lambda: (phi.nn.Embedding(4, padding_idx=3, **options), phi.optim.SGD),
        "adagrad": lambda: (phi.nn.EmbeddingBag(4, "sum", **options), phi.optim.Adagrad),
        "adam": lambda: (phi.nn.Embedding(4, features=2, min_count=2, **options), phi.optim.Adam),
        "table_step": lambda: (phi.nn.SparseEmbedding(table), phi.optim.TableStep),
    }[name]()
    model = torch.nn.Sequential(layer, torch.nn.Linear(4, 1, bias=False))
    return model, torch.optim.Adam(model.parameters()), make(model)


def assert_resumes(torch, name, model, *optimizers):
    """Compare with the saved rows, and with those that the release had one step later."""
    with np.load(FOLDER / "rows.npz") as file:
        keys, saved, later, head = (file[f"{name}_{x}"] for x in ("keys", "saved", "next", "head"))
    assert_same_bits(model[0].table.export(), (keys, saved))
    model.zero_grad()
    counts = {"clicks": np.zeros(len(IDS[0]))} if name == "table_step" else {}
    (model[1](model[0](torch.tensor(IDS[0]), **counts)) - 1).square().mean().backward()
    for optimizer in optimizers:
        optimizer.step()
    np.testing.assert_allclose(model[0].table.export()[1], later, 1e-5)
    if optimizers[1:]:
        np.testing.assert_allclose(model[1].weight.detach(), head, 1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_the_states_of_a_model_and_its_optimizers(torch, name):
    made = fresh(torch, name)
    for each, state in zip(made, torch.load(FOLDER / f"{name}_states.pt"), strict=True):
        each.load_state_dict(state)
    assert_resumes(torch, name, *made)


@pytest.mark.parametrize("name", MODELS)
def test_a_whole_model_with_its_optimizers(torch, name):
    assert_resumes(torch, name, *torch.load(FOLDER / f"{name}_whole.pt", weights_only=False))


def test_new_pickles_name_only_public_modules(torch):
    from numba_phi import digamma
    from numba_phi.device import polygamma

    file = FOLDER / "kernels_{}.{}.pkl".format(*sys.version_info)
    kernels = unpickled(file.name).items() if file.exists() else ()
    saved = [pickle.loads(x) for name, x in kernels if name != "plain"], unpickled("objects.pkl")
    saved += tuple(torch.load(FOLDER / f"{name}_whole.pt", weights_only=False) for name in MODELS)
    pickled = pickle.dumps((saved, phi.ElementwiseKernel(lambda x: digamma(x) + polygamma(x, 1))))
    named = set(re.findall(rb"numba_phi(?:\.\w+)*", pickled))
    assert named == {b"numba_phi", b"numba_phi.device", b"numba_phi.nn", b"numba_phi.optim"}
    assert pickle.loads(pickled)[1](X + 1).shape == X.shape


def test_a_layer_alone(torch):
    layer, model = unpickled("layer.pkl"), torch.load(FOLDER / "adam_whole.pt", weights_only=False)
    ids = torch.arange(12).view(6, 2)
    assert torch.equal(layer(ids), model[0][0](ids))


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
def test_a_distributed_checkpoint(torch):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    model, _, optimizer = fresh(torch, "adam")
    state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=FOLDER / "adam_distributed")
    set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
    assert_resumes(torch, "adam", model, optimizer)


@pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::FutureWarning")
def test_an_exported_program(torch):
    if torch.__version__ < "2.13":
        pytest.skip("PyTorch reads only the programs of earlier versions")
    phi.flip(torch.ones(1, requires_grad=True), 0)  # which defines the operators
    x = torch.arange(1.0, 13).view(3, 4)
    rows = torch.polygamma(1, x).flip(0).tril()[:, 2:]
    got = torch.export.load(FOLDER / "operators.pt2").module()(x)
    torch.testing.assert_close(got, torch.stack([rows[0], rows[1:].sum(0)]))
