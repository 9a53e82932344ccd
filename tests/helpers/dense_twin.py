"""An embedding layer beside PyTorch's own, which is dense and starts with the same rows."""

import numpy as np
import torch

import numba_phi as phi

IDS = torch.tensor([0, 1, 2, -1, -(2**63), 2**63 - 1, *(k << 40 for k in range(1, 7))])
RULES = {
    "SGD": (torch.optim.SGD, {"lr": 0.3}),
    "Adagrad": (
        torch.optim.Adagrad,
        {"lr": 0.3, "lr_decay": 0.1, "initial_accumulator_value": 0.1},
    ),
    "Adam": (torch.optim.SparseAdam, {"lr": 0.1, "betas": (0.8, 0.9), "eps": 1e-3}),
}
torch.sparse.check_sparse_tensor_invariants.disable()  # or PyTorch warns that it was not told


def place_of(layer):
    return layer.weight.device


class Twins:
    """Both layers take numbers into `IDS`. A mode of None makes them plain embeddings."""

    def __init__(self, rule, dim=3, mode=None, features=None, padding=None, **options):
        self.mode, self.features, self.padding = mode, features or 1, padding
        options |= {"features": features, "padding_idx": padding and int(IDS[padding])}
        make = phi.nn.EmbeddingBag if mode else phi.nn.Embedding
        self.layer = make(dim, *[mode] * bool(mode), **options)
        self.weight = torch.nn.Parameter(self.rows().clone())
        theirs, settings = RULES[rule]
        self.ours = getattr(phi.optim, rule)(self.layer, **settings)
        self.theirs = theirs([self.weight], **settings)

    @torch.no_grad()
    def rows(self):
        """Every key's row, and then one for padding."""
        ids = IDS[:, None].expand(-1, self.features)
        rows = self.layer(ids.reshape(-1, 1) if self.mode else ids).flatten(0, -2)
        return torch.nn.functional.pad(rows, (0, 0, 0, 1))

    def dense(self, numbers, offsets=None, weights=None):
        features = torch.arange(self.features)
        if self.mode:
            bags = torch.arange(len(numbers if offsets is None else offsets))
            if offsets is not None:
                bags = bags.repeat_interleave(offsets.diff(append=torch.tensor([len(numbers)])))
            features = (bags if offsets is not None else bags[:, None]) % self.features
        rows, last = numbers * self.features + features, len(self.weight) - 1
        rows = rows if self.padding is None else rows.where(numbers != self.padding, last)
        if not self.mode:
            return torch.nn.functional.embedding(rows, self.weight, last, sparse=True)
        options = {"mode": self.mode, "per_sample_weights": weights, "padding_idx": last}
        return torch.nn.functional.embedding_bag(rows, self.weight, offsets, sparse=True, **options)

    def hashed(self, numbers, *others):
        ids, *others = (
            x if x is None else x.to(place_of(self.layer)) for x in (IDS[numbers], *others)
        )
        return self.layer(ids, *others).cpu()

    def batch(self, seed, samples=3):
        """The arguments of a call: ragged bags for an odd seed, and weights for every third."""
        rng, bags = np.random.default_rng(seed), samples * self.features
        if not self.mode:
            return (torch.tensor(rng.zipf(1.3, (samples, self.features)) % len(IDS)),)
        lengths = rng.integers(0, 4, bags) if seed % 2 else np.full(bags, 2)
        numbers = torch.tensor(rng.zipf(1.3, lengths.sum()) % len(IDS))
        offsets = torch.tensor(lengths.cumsum() - lengths) if seed % 2 else None
        numbers = numbers if seed % 2 else numbers.view(bags, 2)
        has_weights = self.mode == "sum" and seed % 3 == 0
        return (
            numbers,
            offsets,
            torch.tensor(rng.random(numbers.shape, "f4")) if has_weights else None,
        )

    def sides(self):
        return (self.hashed, self.ours), (self.dense, self.theirs)

    def assert_equal(self):
        torch.testing.assert_close(self.rows(), self.weight.detach(), rtol=1e-4, atol=1e-5)


def loss_of(out):
    ramp = torch.arange(out.numel(), device=out.device).view(out.shape)
    return (3 * out + ramp.cos()).square().sum() / 8
