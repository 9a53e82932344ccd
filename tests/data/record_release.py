"""Save each public object as release 0.2.0 does, into `release_0.2.0`, for `test_released_files`.

Run it with that release on the path. A kernel's pickle holds bytecode, so it is written once for
each version of Python. With the argument `kernels`, nothing else is written.
"""

import math
import pickle
import sys
from pathlib import Path

import numpy as np
from numba import cuda

import numba_phi as phi

FOLDER = Path(__file__).parent / "release_0.2.0"
IDS = [[[1, 2], [1, 3], [-4, 2]], [[1, 3], [5, 3], [-4, 6]]]  # of the two steps that were taken


def kernels():
    table = np.float32([1, 10, 100])

    def softplus(x):
        return max(x, 0) + math.log1p(math.exp(-abs(x)))

    def gated(x, k):
        return softplus(x) * table[k]

    def histogram(i, x, bins):
        cuda.atomic.add(bins, int(x[i]), 1)

    def double(x, out):
        i = cuda.grid(1)
        if i < len(x):
            out[i] = 2 * x[i]

    def compose(p, q):
        return p[0] * q[0], p[1] * q[0] + q[1]

    return {
        "map": phi.ElementwiseKernel(gated),
        "typed_map": phi.ElementwiseKernel(lambda x: x > 1, out_dtypes=np.int8),
        "named_reduction": phi.ReduceKernel("mean")(lambda x, y: (x - y) ** 2),
        "own_reduction": phi.ReduceKernel(lambda a, b: math.hypot(a, b), 0.0)(lambda x: x),
        "named_scan": phi.ScanKernel("sum")(lambda x: x * x),
        "own_scan": phi.ScanKernel(compose, (1.0, 0.0))(lambda x, gamma: (gamma, x)),
        "loop": phi.ForRange(histogram),
        "plain": phi.Kernel(cuda.jit(double)),
    }


def objects():
    generator, settings = phi.Generator(7), {"embedx_threshold": 0, "seed": 3, "device": "cpu"}
    found = {
        "generator": generator,
        "index": phi.lazy.index(1, shape=(2, 3)),
        "uniform": phi.lazy.uniform(generator=generator, shape=3),
        "normal": phi.lazy.normal(generator=generator, shape=3),
        "draws": phi.lazy.draws(generator=generator, shape=3),
        "adagrad": phi.SparseAdagrad(learning_rate=0.25, mf_initial_g2sum=2),
        "adam": phi.SparseAdam(beta1=0.5),
    }
    for name, budget in ("adagrad", None), ("adam", 4000):
        table = phi.SparseTable(4, optimizer=found[name], max_device_bytes=budget, **settings)
        for ids in IDS:
            phi.push_box_sparse(table, np.ravel(ids), np.ones((6, 4), "f4"), batch_size=3)
        found[f"{name}_table"] = table
    return found


def trained():
    """Yield models that have taken two steps, each with a dense optimizer and a table's."""
    import torch

    options = {"seed": 5, "device": "cpu"}
    table = phi.SparseTable(4, embedx_threshold=0, device="cpu")
    for name, layer, make in [
        ("sgd", phi.nn.Embedding(4, padding_idx=3, **options), phi.optim.SGD),
        ("adagrad", phi.nn.EmbeddingBag(4, "sum", **options), phi.optim.Adagrad),
        ("adam", phi.nn.Embedding(4, features=2, min_count=2, **options), phi.optim.Adam),
        ("table_step", phi.nn.SparseEmbedding(table), phi.optim.TableStep),
    ]:
        model = torch.nn.Sequential(layer, torch.nn.Linear(4, 1, bias=False))
        model[1].weight.data = torch.tensor([[0.0, 0.0, 0.5, -1.0]])
        optimizers = torch.optim.Adam(model.parameters(), 0.1), make(model)
        optimizers[1].param_groups[0]["lr"] = 0.5
        for ids in IDS:
            step(model, optimizers, torch.tensor(ids))
        yield name, model, optimizers


def step(model, optimizers, ids):
    model.zero_grad()
    (model(ids) - 1).square().mean().backward()
    for optimizer in optimizers:
        optimizer.step()


def record_pytorchs():
    import torch
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict

    rows = {}
    for name, model, optimizers in trained():
        model.zero_grad()
        torch.save([x.state_dict() for x in (model, *optimizers)], FOLDER / f"{name}_states.pt")
        torch.save((model, *optimizers), FOLDER / f"{name}_whole.pt")
        if name == "adam":
            (FOLDER / "layer.pkl").write_bytes(pickle.dumps(model[0]))
            state = dict(zip("mo", get_state_dict(model, optimizers[1]), strict=True))
            dcp.save(state, checkpoint_id=FOLDER / "adam_distributed")
        rows[f"{name}_keys"], rows[f"{name}_saved"] = model[0].table.export()
        step(model, optimizers, torch.tensor(IDS[0]))
        rows[f"{name}_next"] = model[0].table.export()[1]
        rows[f"{name}_head"] = model[1].weight.detach().numpy()
    np.savez(FOLDER / "rows.npz", **rows)

    class Operators(torch.nn.Module):
        def forward(self, x):
            y = phi.tril(phi.flip(phi.polygamma(x, 1), 0))
            return phi.fused_seqpool_cvm([phi.cvm(y)], [[0, 1, 3]], use_cvm=False)[0]

    program = torch.export.export(Operators(), (torch.ones(3, 4),))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # which holds the paths of the machine
    torch.export.save(program, FOLDER / "operators.pt2")


if __name__ == "__main__":
    assert phi.__version__ == "0.2.0"
    FOLDER.mkdir(exist_ok=True)
    pickles = {name: pickle.dumps(kernel) for name, kernel in kernels().items()}
    (FOLDER / "kernels_{}.{}.pkl".format(*sys.version_info)).write_bytes(pickle.dumps(pickles))
    if sys.argv[1:] != ["kernels"]:
        (FOLDER / "objects.pkl").write_bytes(pickle.dumps(objects()))
        record_pytorchs()
