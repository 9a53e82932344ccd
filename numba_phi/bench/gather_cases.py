"""Cases that read arrays at other positions than their own, and a whole decoder."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.ndimage

import numba_phi as phi

from ..core.dtypes import FLOAT32
from ..core.tensor import Array
from .cases import Case
from .machines import Machine, library, to_host
from .row_cases import Function, RowProgram, case, rms_norm, values


def rope(q: Array, cos: Array, sin: Array) -> Array:
    half = q.shape[-1] // 2
    return (q * cos + np.concatenate([-q[..., half:], q[..., :half]], -1) * sin).astype(q.dtype)


def stencil(u: Array, roll: Function = np.roll) -> Array:
    return roll(u, 1, 0) + roll(u, -1, 0) + roll(u, 1, 1) + roll(u, -1, 1) - 4 * u**3


def swiglu(a: Array, b: Array) -> Array:
    return a / (1 + np.exp(-a)) * b


def causal_conv(x: Array, w: Array) -> Array:
    padded = np.pad(x, [(0, 0), (0, 0), (3, 0)])
    return swiglu(sum(padded[..., k : k + x.shape[-1]] * w[:, k, None] for k in range(4)), 1)


def segment_sum(x: Array, ids: Array) -> Array:
    total = np.zeros_like(x, shape=(len(x) // 16, x.shape[1]))
    np.add.at(total, ids % len(total), x)
    return total


def _torch_rope(t: Any, q: Array, cos: Array, sin: Array) -> Array:
    first, second = q.chunk(2, -1)
    return (q * cos + t.cat([-second, first], -1) * sin).to(q.dtype)


def _torch_conv(t: Any, x: Array, w: Array) -> Array:
    f = t.nn.functional
    return f.silu(f.conv1d(x, w[:, None], padding=3, groups=len(w))[..., : x.shape[-1]])


def _rope(m: Machine) -> Case:
    arrays = values(m, (16, 4096, 32, 128)) + values(m, *[(4096, 1, 128)] * 2, dtype=FLOAT32)
    return case(m, RowProgram(rope, _torch_rope), arrays, 4, 1)


def _stencil(m: Machine) -> Case:
    program = RowProgram(stencil, lambda t, u: stencil(u, t.roll))
    return case(m, program, values(m, (8192, 8192), dtype=FLOAT32), 5, 1)


def _conv(m: Machine) -> Case:
    arrays = values(m, (16, 4096, 4096), (4096, 4))
    return case(m, RowProgram(causal_conv, _torch_conv), arrays, 5, 2)


def _sampled(x: Array, grid: Array) -> Array:
    points = (np.moveaxis(grid, -1, 1)[:, ::-1] + 1) * (x.shape[-1] - 1) / 2
    sample = functools.partial(scipy.ndimage.map_coordinates, order=1, mode="grid-constant")
    return np.array([[sample(x, at) for x in each] for each, at in zip(x, points, strict=True)])


def _grid_sample(m: Machine) -> Case:
    [x] = values(m, (16, 64, 256, 256), dtype=FLOAT32)
    grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, 256)] * 2), -1)
    grid = grid + np.random.default_rng(0).normal(0, 0.01, (len(x), *grid.shape))
    program = RowProgram(
        _sampled,
        lambda t, x, grid: t.nn.functional.grid_sample(x, grid, align_corners=True),
        phi.grid_sample,
    )
    return case(m, program, [x, m.put(grid.astype("f4"))], 5, 2)


def _segment_sum(equal: float, m: Machine) -> Case:
    """A forward pass, in which some share of the indices is one and the same."""
    [x], rng = values(m, (1 << 20, 128), dtype=FLOAT32), np.random.default_rng(0)
    ids = np.where(rng.random(len(x)) < equal, 7, rng.integers(len(x) // 16, size=len(x)))
    program = RowProgram(
        segment_sum, lambda t, x, ids: x.new_zeros(len(x) // 16, x.shape[1]).index_add_(0, ids, x)
    )
    return case(m, program, [x, m.put(ids)], 17 / 16)


class _Decoder:
    """Of Llama's kind: 16 layers, 2,048 wide, with 128,256 words, on 8,192 tokens in bfloat16."""

    def __init__(self) -> None:
        self.torch, width = (torch := library("torch")), 2048

        def weight(*shape: int) -> Array:
            x = torch.randn(shape, device="cuda") * 0.02 + (len(shape) == 1)
            return x.bfloat16().requires_grad_()

        shapes = [(width,), *[(width, width)] * 4, (width,), *[(4 * width, width)] * 2]
        self.layers = [[weight(*x) for x in (*shapes, (width, 4 * width))] for _ in range(16)]
        self.words, self.last = weight(128256, width), weight(width)
        self.ids = torch.randint(128256, (4, 2048), device="cuda")
        angles = torch.randn(1, 2048, 32, device="cuda").repeat(1, 1, 2)
        self.turns = angles.cos().bfloat16(), angles.sin().bfloat16()

    def step(
        self, norm: Function, turn: Function, gate: Function, loss: Function, wrap: Any = None
    ) -> Callable[[], Any]:
        """Return a forward and a backward pass, which gives the loss and one gradient."""
        f = self.torch.nn.functional

        def block(x: Array, n1: Array, *weights: Array) -> Array:
            (*qkv, wo, n2, w1, w2, w3), h = weights, norm(x, n1)
            q, k, v = (f.linear(h, w).unflatten(-1, (32, -1)).transpose(1, 2) for w in qkv)
            h = f.scaled_dot_product_attention(*turn(q, k, *self.turns), v, is_causal=True)
            h = norm(x := x + f.linear(h.transpose(1, 2).flatten(2), wo), n2)
            return x + f.linear(gate(f.linear(h, w1), f.linear(h, w2)), w3)

        def head(x: Array) -> Array:
            return loss(f.linear(norm(x, self.last), self.words).flatten(0, 1), self.ids.flatten())

        own_block, own_head = map(wrap, (block, head)) if wrap else (block, head)

        def run() -> list[Array]:
            x = f.embedding(self.ids, self.words)
            for layer in self.layers:
                x = own_block(x, *layer)
            weights = [self.last, self.words, *(w for layer in self.layers for w in layer)]
            return [(y := own_head(x)).detach(), self.torch.autograd.grad(y, weights)[0]]

        return run

    def peak(self, run: Callable[[], Any]) -> float:
        self.torch.cuda.reset_peak_memory_stats()
        run()
        return round(self.torch.cuda.max_memory_allocated() / 1e9, 1)


def _decoder(m: Machine) -> Case:
    if "torch" not in m.peers:
        return Case([], list, 0, bool, {}, calls=0)
    model, torch = _Decoder(), library("torch")
    f, our_rope = torch.nn.functional, phi.FusedKernel(rope)
    ours = model.step(
        phi.FusedKernel(rms_norm),
        lambda q, k, *turns: (our_rope(q, *turns), our_rope(k, *turns)),
        phi.FusedKernel(swiglu),
        phi.cross_entropy,
    )
    plain = (
        lambda x, w: f.rms_norm(x, w.shape, w, 1e-6),
        lambda q, k, *turns: (_torch_rope(torch, q, *turns), _torch_rope(torch, k, *turns)),
        lambda a, b: f.silu(a) * b,
        lambda x, labels: f.cross_entropy(x.float(), labels),
    )
    peers = {"torch": model.step(*plain)}
    if "compile" in m.peers:
        torch.compiler.reset()
        peers["torch compiled"] = model.step(*plain, torch.compile)
    if importlib.util.find_spec("liger_kernel"):
        liger = importlib.import_module("liger_kernel.transformers.functional")
        peers["torch with Liger"] = model.step(
            lambda x, w: liger.liger_rms_norm(x, w, 1e-6),
            *(liger.liger_rope, liger.liger_swiglu, liger.liger_cross_entropy),
        )
    wanted = [np.float32(x) for x in to_host(peers["torch"]())]

    def is_right(found: list[np.ndarray]) -> bool:
        pairs = zip(map(np.float32, found), wanted, strict=True)
        return all(abs(a - b).mean() < 0.1 * abs(b).mean() for a, b in pairs)

    notes = {
        f"GB at the peak of {name}": model.peak(x) for name, x in {"ours": ours, **peers}.items()
    }
    return Case([], ours, 0, is_right, peers, notes=notes)


WORKLOADS: dict[str, Callable[[Machine], Case]] = {
    "gather_rope": _rope,
    "gather_stencil": _stencil,
    "gather_causal_conv": _conv,
    "gather_grid_sample": _grid_sample,
    "scatter_segments": functools.partial(_segment_sum, 0.0),
    "scatter_segments_skewed": functools.partial(_segment_sum, 0.9),
    "model_decoder": _decoder,
}
