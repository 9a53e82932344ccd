"""What each rank of `test_dtensor.py` runs: scenarios, a folder, a rank and their number."""

import contextlib
import datetime
import functools
import itertools
import math
import random
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor import init_device_mesh as new_mesh
from torch.distributed.tensor import parallel as tp
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.experimental import implicit_replication
from torch.utils.checkpoint import checkpoint

import numba_phi as phi
import tiny_decoder as decoder

close = functools.partial(torch.testing.assert_close, rtol=1e-10, atol=1e-12)
product = phi.ElementwiseKernel(lambda x, y: math.sin(x) * y)
plus = phi.ElementwiseKernel(lambda x, y: x + y)
dot = phi.ReduceKernel("sum")(lambda x, y: x * y)
products = phi.ScanKernel(lambda a, b: a * b, 1.0)(lambda x, w: x * w)
running = phi.ScanKernel("sum")(lambda x: x * x)


@phi.FusedKernel
def placed(x, w, scale):
    rows = np.arange(x.shape[0])[:, None]
    return np.tril(x) * (rows + scale * w) / x.shape[0] - x.mean(-1, keepdims=True)


def plain_placed(x, w):
    rows = torch.arange(len(x), device=x.device)[:, None]
    return x.tril() * (rows + 0.3 * w) / len(x) - x.mean(-1, keepdim=True)


two = phi.FusedKernel(lambda x, w: (x * w, w * w))
outer = phi.FusedKernel(lambda x, w: (x.T[:, :, None] * w).reshape(4, x.shape[0], 2, 2))
shifted = phi.FusedKernel(lambda x, w: np.roll(x, 1, 0) * np.flip(w) - x.mean(0))
repeated = phi.FusedKernel(lambda w: np.broadcast_to(w, (5, 4)))
shaken = phi.FusedKernel(lambda x, scale, noise: x * scale + noise)
dropout = phi.FusedKernel(lambda x: x * (phi.lazy.uniform() < 0.5) + phi.lazy.normal())


@phi.Operator(lambda x: x)
def upside_down(x, *, out):
    phi.flip(x, 0, out=out)


@upside_down.gradient
def _(x, *, out_grad):
    return upside_down(out_grad)


@phi.FusedKernel
def looked_up(x, w, ids):
    total = np.zeros_like(x, shape=(4, x.shape[1]))
    np.add.at(total, ids, x)
    return total[ids] * w[ids][:, None]


def plain_looked_up(x, w):
    ids = labels(x)
    return x.new_zeros(4, 4).index_add(0, ids, x)[ids] * w[ids][:, None]


def labels(x):
    found = torch.arange(len(x), device=x.device) % 4
    return spread(found, x.device_mesh, Shard(0)) if isinstance(x, DTensor) else found


def positions(x):
    return torch.arange(x.numel(), device=x.device).view(x.shape)


CASES = {  # each takes a matrix and a row: on DTensors, and then the reference
    "map": (product, lambda x, w: x.sin() * w),
    "index": (lambda x, w: product(x, phi.lazy.index()), lambda x, w: x.sin() * positions(x)),
    "rows": (lambda x, w: dot(x, w, axis=1), lambda x, w: (x * w).sum(1)),
    "columns": (lambda x, w: dot(x, w, axis=0, keepdims=True), lambda x, w: (x * w).sum(0, True)),
    "total": (dot, lambda x, w: (x * w).sum()),
    "weighed": (
        lambda x, w: dot(x, phi.lazy.index(), axis=0),
        lambda x, w: (x * positions(x)).sum(0),
    ),
    "scan": (lambda x, w: running(x, axis=0), lambda x, w: (x * x).cumsum(0)),
    "combine": (lambda x, w: products(x, w, axis=1), lambda x, w: (x * w).cumprod(1)),
    "placed": (lambda x, w: placed(x, w, 0.3), plain_placed),
    "two": (two, lambda x, w: (x * w, w * w)),
    "outer": (outer, lambda x, w: (x.T[:, :, None] * w).reshape(4, len(x), 2, 2)),
    "shifted": (shifted, lambda x, w: x.roll(1, 0) * w.flip(0) - x.mean(0)),
    "norm": (lambda x, w: phi.layer_norm(x, [4], w), lambda x, w: F.layer_norm(x, [4], w)),
    "loss": (
        lambda x, w: phi.cross_entropy(x, labels(x)),
        lambda x, w: F.cross_entropy(x, labels(x)),
    ),
    "losses": (
        lambda x, w: phi.cross_entropy(x, labels(x), reduction="none"),
        lambda x, w: F.cross_entropy(x, labels(x), reduction="none"),
    ),
    "indexed": (lambda x, w: looked_up(x, w, labels(x)), plain_looked_up),
    "tril": (lambda x, w: phi.tril(x.clone(), -1), lambda x, w: x.tril(-1)),
    "flip": (lambda x, w: phi.flip(x, 0), lambda x, w: x.flip(0)),
    "operator": (lambda x, w: upside_down(x), lambda x, w: x.flip(0)),
    "digamma": (lambda x, w: phi.digamma(x), lambda x, w: phi.digamma(x)),
    "flatten": (lambda x, w: 1 * phi.flatten(x), lambda x, w: x.flatten()),
    "no rule": (lambda x, w: phi.partial_sum([x, x], 1, 2), lambda x, w: 2 * x[:, 1:3]),
}


def sample(mesh, *shape, seed=0):
    found = 1 + torch.rand(
        shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)
    )
    return found.to(mesh.device_type)


def spread(x, mesh, *placements):
    """Place a tensor that all ranks have. The last placement serves the mesh's other axes."""
    placements = [*placements, *placements[-1:] * mesh.ndim][: mesh.ndim]
    whole = [Replicate() if p.is_partial() else p for p in placements]
    local = distribute_tensor(x.detach(), mesh, whole, src_data_rank=None).to_local().clone()
    for m in (m for m, p in enumerate(placements) if p.is_partial() and mesh.size(m) > 1):
        local *= (0.25, 0.75)[mesh.get_coordinate()[m]]
    return DTensor.from_local(local, mesh, placements, shape=x.shape, stride=x.stride())


def results_and_gradients(f, args):
    args = [x.detach().requires_grad_() for x in args]
    results = y if isinstance(y := f(*args), tuple) else (y,)
    results = [y.full_tensor() if isinstance(y, DTensor) else y for y in results]
    sum((y * (1 + positions(y))).sum() for y in results).backward()
    grads = [x.grad.full_tensor() if isinstance(x.grad, DTensor) else x.grad for x in args]
    return results, grads


def check(name, mesh, rows, of_x, of_w, wrap=lambda f: f):
    (ours, theirs), x, w = CASES[name], sample(mesh, rows, 4), sample(mesh, 4, seed=1)
    got = results_and_gradients(wrap(ours), [spread(x, mesh, *of_x), spread(w, mesh, *of_w)])
    want = results_and_gradients(theirs, [x, w])
    close(got, want, msg=lambda text: f"{name}, {rows} rows, {of_x}, {of_w}: {text}")


def values(mesh):
    """Five rows are uneven, and with one or two some shards are empty."""
    of_x, of_w = (
        list(itertools.product([*map(Shard, range(n)), Replicate(), Partial()], repeat=mesh.ndim))
        for n in (2, 1)
    )
    choose = random.Random(0).choice
    for name, x in itertools.product(CASES, of_x):
        for rows in (5, 1) if mesh.ndim == 1 else [choose([2, 5])]:
            check(name, mesh, rows, x, choose(of_w))


def second_derivatives(mesh):
    def penalty(f, x, w):
        y = f(x, w)
        grads = torch.autograd.grad(square(y), [x, w], create_graph=True)
        return square(grads[0]) + square(grads[1])

    square = phi.ReduceKernel("sum")(lambda x: x * x)
    for name, p, q in itertools.product(
        ["map", "placed"], [Shard(0), Shard(1)], [Shard(0), Replicate()]
    ):
        (ours, theirs), x, w = CASES[name], sample(mesh, 5, 4), sample(mesh, 4)
        got = results_and_gradients(
            functools.partial(penalty, ours), [spread(x, mesh, p), spread(w, mesh, q)]
        )
        close(got, results_and_gradients(functools.partial(penalty, theirs), [x, w]))


def placements(mesh):
    """What is not folded or shifted stays where it is, and nothing is sent in either pass."""
    for name in "map", "index", "rows", "placed", "norm", "losses", "tril", "digamma":
        x = spread(sample(mesh, 5, 4), mesh, Shard(0)).requires_grad_()
        w = spread(sample(mesh, 4), mesh, Replicate()).requires_grad_()
        with CommDebugMode() as sent:
            (y := CASES[name][0](x, w)).backward(torch.ones_like(y))
        assert sent.get_total_counts() == 0, name
        assert y.placements == x.grad.placements == x.placements
        assert w.grad is None or w.grad.placements == (Partial(),) * mesh.ndim
    x, w = sample(mesh, 5, 4), sample(mesh, 4)
    given = spread(x, mesh, Shard(0)), spread(w, mesh, Replicate())
    for kernel, rest in (product, ()), (placed, (0.3,)):
        got = kernel.grad(*given, *rest, out_grad=given[0])[:2]
        close([y.full_tensor() for y in got], kernel.grad(x, w, *rest, out_grad=x)[:2])
    turned = spread(sample(mesh, 6, 4), mesh, Shard(1)).T
    close(plus(turned, 1.0).T.view(6, 4, 1).full_tensor(), sample(mesh, 6, 4, 1) + 1)
    with contextlib.suppress(RuntimeError):  # a view with gaps, which older versions refuse
        turned = spread(sample(mesh, 6, 4), mesh, Shard(1), Replicate()).view(-1)
    close(plus(turned, 1.0).full_tensor(), turned.full_tensor() + 1)
    for scale in sample(mesh), w:
        with implicit_replication():
            got = results_and_gradients(product, [spread(x, mesh, Shard(1)), scale])
        close(got, results_and_gradients(CASES["map"][1], [x, scale]))


NOISY = [
    lambda x: plus(x, phi.lazy.normal()),
    lambda x: dot(x, phi.lazy.uniform(), axis=1),
    dropout,
    lambda x: checkpoint(lambda y: y * phi.poisson(9 * y) * dropout(y), x, use_reentrant=False),
    lambda x: phi.poisson(100 * x),
]


def noise(mesh, functions=NOISY, wrap=lambda f: f):
    """Whatever the ranks' seeds, the result is the first rank's sample of the whole."""
    x = sample(mesh, 5, 3)
    for f, p in itertools.product(functions, [Shard(0), Shard(1), Replicate()]):
        torch.manual_seed(7)
        want = results_and_gradients(f, [x])
        torch.manual_seed(7 + dist.get_rank())
        close(results_and_gradients(wrap(f), [spread(x, mesh, p, Replicate())]), want)


def outs(mesh):
    x, w = sample(mesh, 5, 4), sample(mesh, 4)
    for p, q in itertools.product([Shard(0), Shard(1), Replicate()], repeat=2):
        out, given = spread(x * 0, mesh, q), spread(x, mesh, p)
        version = out._version
        assert phi.softmax(given, out=out) is out and out._version > version
        close(out.full_tensor(), x.softmax(-1))
        close(phi.triu(given, out=out).full_tensor(), x.triu())
        product(given, spread(w, mesh, Partial()), out=given)
        close(given.full_tensor(), x.sin() * w)
        close(repeated(spread(w, mesh, Shard(0)), out=out).full_tensor(), w.expand(5, 4))
        plus(1.0, phi.lazy.index(shape=(5, 4)), out=out)
        close(out.full_tensor(), positions(x).double() + 1)


def lists(mesh):
    whole = [sample(mesh, *shape) for shape in [(5, 4), (1, 3), (4,), ()]]
    kinds = [Shard(0), Shard(0), Replicate(), Replicate()]
    scale = sample(mesh, seed=1)

    def sharded():
        return [*(spread(x, mesh, p) for x, p in zip(whole, kinds, strict=True)), whole[0] + 0]

    def gathered(found):
        return [x.full_tensor() if isinstance(x, DTensor) else x for x in found]

    every = [*whole, whole[0]]
    partial = [*(spread(x, mesh, Partial()) for x in whole), whole[0]]
    product.foreach(p := sharded(), partial, out=p)
    close(gathered(p), [x.sin() * x for x in every])
    product.foreach(p := sharded()[:-1], spread(scale, mesh, Partial()), out=p)
    close(gathered(p), [x.sin() * scale for x in whole])
    close(gathered(product.foreach(sharded(), scale)), [x.sin() * scale for x in every])
    plus.foreach(p := sharded(), phi.lazy.normal(generator=phi.Generator(3)), out=p)
    close(gathered(p), plus.foreach(every, phi.lazy.normal(generator=phi.Generator(3))))
    for other in 1.0, phi.lazy.index():
        p = sharded()
        with pytest.raises(TypeError, match="dtype of out"):
            plus.foreach(p, other, out=[*p[:-1], p[-1].float()])
        close(gathered(p), every)


def refusals(mesh):
    plain = sample(mesh, 4, 4)
    x = spread(plain, mesh, Shard(0))
    fill = phi.ForRange(lambda i, x: None)
    for error, text, call in [
        (TypeError, "must be a DTensor too", lambda: plus(x, plain)),
        (TypeError, "must be a DTensor too", lambda: plus(x, np.ones(4))),
        (TypeError, "out must be a DTensor", lambda: plus(x, x, out=plain)),
        (TypeError, "not Partial", lambda: plus(x, x, out=spread(plain, mesh, Partial()))),
        (TypeError, "would be lost", lambda: plus(x.detach().requires_grad_(), x, out=x)),
        (TypeError, "takes no DTensor", lambda: fill(4, x)),
        (TypeError, "under torch.func", lambda: torch.func.grad(lambda y: plus(y, y).sum())(x)),
        (ValueError, "shape", lambda: plus(x, x, out=x[:, :2])),
        (
            ValueError,
            "one mesh",
            lambda: plus(
                x, spread(plain, new_mesh(mesh.device_type, (1, mesh.size())), Replicate())
            ),
        ),
    ]:
        with pytest.raises(error, match=text):
            call()
    close(x.full_tensor(), plain)
    largest = phi.ReduceKernel("max")(lambda x, y: x * y)
    for write in lambda y: x.mul_(2), lambda y: plus(x, 1.0, out=x), lambda y: y.mul_(2):
        write(y := largest(x.detach().requires_grad_() + 0, x, axis=1))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def parallel_decoder(mesh):
    model = decoder.Decoder(decoder.OURS, mesh.device_type)
    columns = functools.partial(tp.ColwiseParallel, input_layouts=Shard(1), use_local_output=False)
    rows = functools.partial(tp.RowwiseParallel, output_layouts=Shard(1), use_local_output=False)
    plan = {
        "words": rows(input_layouts=Replicate()),
        "last": tp.SequenceParallel(),
        "head": columns(),
    }
    plan |= {f"blocks.*.{x}": tp.SequenceParallel() for x in ("n1", "n2")}
    plan |= {f"blocks.*.{x}": columns() for x in "qkvab"}
    plan |= {f"blocks.*.{x}": rows() for x in ("o", "down")}
    given = [spread(x, mesh, Replicate()) for x in decoder.batch(mesh.device_type)]
    return tp.parallelize_module(model, mesh, plan), given


def tensor_parallel(mesh, wrap=lambda f: f):
    decoder.check_losses(*parallel_decoder(mesh), mesh.device_type, wrap)


def fully_sharded(mesh):
    """The weights' shards have gaps, which a position has to see through."""
    model, given = parallel_decoder(mesh["tp"])
    decoder.check_losses(fully_shard(model, mesh=mesh["dp"]), given, mesh.device_type)
    with torch.no_grad():
        whole = (x := model.blocks[0].q.weight).full_tensor()
        assert plus(x, 1.0).placements == x.placements
        close(plus(x, 1.0).full_tensor(), whole + 1)
        close(dot(x, x, axis=1).full_tensor(), (whole * whole).sum(1))
        close(phi.softmax(x).full_tensor(), whole.softmax(-1))
        close(plus(x, phi.lazy.index(), out=x).full_tensor(), whole + positions(whole))


def compiled(mesh):
    def wrap(f, **options):
        torch.compiler.reset()
        return torch.compile(f, **{"backend": "aot_eager", "fullgraph": True, **options})

    first, second = sample(mesh, 4, 4), 2 * sample(mesh, 4, 4)
    pair = [spread(each.clone(), mesh, Shard(0)) for each in (first, second)]
    wrap(lambda a, b: plus.foreach([a, b], 1.0, out=[b, a]))(*pair)
    close([each.full_tensor() for each in pair], [second + 1, first + 1])

    for name in "map", "index", "placed", "two", "tril", "flatten", "operator", "no rule":
        for dynamic in False, True:
            check(
                name, mesh, 6, [Shard(0)], [Replicate()], functools.partial(wrap, dynamic=dynamic)
            )
    noise(mesh, [lambda x: shaken(x, 0.5, phi.lazy.normal())], wrap)
    noise(mesh, NOISY[:1], functools.partial(wrap, backend="inductor"))
    noise(mesh, NOISY[-1:], functools.partial(wrap, fullgraph=False))
    tensor_parallel(mesh, wrap)


def on_a_gpu(mesh):
    for scenario in tensor_parallel, placements, noise, outs, lists:
        scenario(mesh)


if __name__ == "__main__":
    scenarios, folder, *place = sys.argv[1:]
    rank, ranks = map(int, place)
    backend, device = ("nccl", "cuda") if scenarios == "on_a_gpu" else ("gloo", "cpu")
    dist.init_process_group(
        backend, f"file://{folder}/meeting", datetime.timedelta(seconds=120), ranks, rank
    )
    shape, names = ((2, 2), ("dp", "tp")) if ranks == 4 else ((ranks,), ("tp",))
    mesh = new_mesh(device, shape, mesh_dim_names=names)
    for scenario in scenarios.split(","):
        globals()[scenario](mesh)
    dist.barrier()
    dist.destroy_process_group()
