"""A decoder of Llama's kind, with our kernels or with PyTorch's own."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor

import numba_phi as phi

BATCH, TOKENS, WIDTH, HEADS, WORDS, STEPS, RATE = 3, 6, 16, 4, 22, 6, 0.02


@phi.FusedKernel
def rope(q, cos, sin):
    half = q.shape[-1] // 2
    return q * cos + np.concatenate([-q[..., half:], q[..., :half]], -1) * sin


@phi.FusedKernel
def swiglu(a, b):
    return a / (1 + np.exp(-a)) * b


@phi.ElementwiseKernel
def adamw(p, g, m, v, rate, c1, c2):
    m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
    return p * (1 - rate * 0.01) - rate * m / c1 / (math.sqrt(v / c2) + 1e-8), m, v


def plain_rope(q, cos, sin):
    a, b = q.chunk(2, -1)
    return q * cos + torch.cat([-b, a], -1) * sin


def attention(q, k, v):
    """Written out, since PyTorch 2.11's Inductor fails or warns on its own in float64."""
    is_later = torch.ones(TOKENS, TOKENS, dtype=torch.bool, device=q.device).triu(1)
    weights = (q @ k.mT * q.shape[-1] ** -0.5).exp().masked_fill(is_later, 0)
    return weights / weights.sum(-1, keepdim=True) @ v


OURS = phi.rms_norm, rope, swiglu, phi.cross_entropy
PLAIN = F.rms_norm, plain_rope, lambda a, b: F.silu(a) * b, F.cross_entropy


class Norm(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm, self.weight = norm, nn.Parameter(1 + torch.randn(WIDTH) / 10)

    def forward(self, x):
        return self.norm(x, [WIDTH], self.weight, 1e-5)


class Block(nn.Module):
    def __init__(self, norm, turn, gate):
        super().__init__()
        self.turn, self.gate, self.n1, self.n2 = turn, gate, Norm(norm), Norm(norm)
        self.q, self.k, self.v, self.o, self.a, self.b, self.down = (
            nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(7)
        )

    def forward(self, x, cos, sin):
        h = self.n1(x)
        q, k, v = (f(h).view(BATCH, TOKENS, HEADS, -1) for f in (self.q, self.k, self.v))
        heads = self.turn(q, cos, sin), self.turn(k, cos, sin), v
        heads = [(y.to_local() if isinstance(y, DTensor) else y).transpose(1, 2) for y in heads]
        x = x + self.o(attention(*heads).transpose(1, 2).flatten(2))
        h = self.n2(x)
        return x + self.down(self.gate(self.a(h), self.b(h)))


class Decoder(nn.Module):
    def __init__(self, kernels, device):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        self.blocks = nn.ModuleList(Block(*kernels[:3]) for _ in range(2))
        self.last, self.loss = Norm(kernels[0]), kernels[3]
        self.to(device, torch.float64)

    def forward(self, ids, labels, cos, sin):
        x = self.words(ids)
        for block in self.blocks:
            x = block(x, cos, sin)
        return self.loss(self.head(self.last(x)).flatten(0, 1), labels)


def batch(device):
    text = torch.randint(WORDS, (BATCH, TOKENS + 1), generator=torch.Generator().manual_seed(1))
    angles = torch.arange(TOKENS)[:, None, None] * torch.tensor([1, 0.1, 1, 0.1]).double()
    given = text[:, :-1].contiguous(), text[:, 1:].flatten(), angles.cos(), angles.sin()
    return [x.to(device) for x in given]


def plain_losses(device):
    model, losses = Decoder(PLAIN, device), []
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0.01)
    for _ in range(STEPS):
        optimizer.zero_grad()
        (loss := model(*batch(device))).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.7 * losses[0]
    return losses


def check_losses(model, given, device, wrap=lambda f: f):
    """Train with one `foreach` in each step, and compare with the plain model's losses."""
    p, losses = list(model.parameters()), []
    m, v = ([torch.zeros_like(x) for x in p] for _ in range(2))
    forward, update = (
        wrap(model),
        wrap(lambda g, *rest: adamw.foreach(p, g, m, v, RATE, *rest, out=(p, m, v))),
    )
    for step in range(1, STEPS + 1):
        model.zero_grad()
        (loss := forward(*given)).backward()
        corrections = (torch.tensor(1 - x**step, dtype=torch.float64) for x in (0.9, 0.999))
        with torch.no_grad():
            update([x.grad for x in p], *corrections)
        losses.append(loss.item())
    np.testing.assert_allclose(losses, plain_losses(device), rtol=1e-9)
