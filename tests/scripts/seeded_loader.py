"""Check that a seeded run with a data loader's workers repeats, and that they share no samples."""

import sys

import numpy as np
import torch

import numba_phi as phi


class Counts(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        with phi.backend("cpu"):
            return phi.poisson(np.full(3, 1e6))


def run():
    torch.manual_seed(1)
    phi.seed(2)
    loader = torch.utils.data.DataLoader(
        Counts(), num_workers=2, multiprocessing_context=sys.argv[1]
    )
    return torch.cat([batch for _ in range(2) for batch in loader])


if __name__ == "__main__":
    Counts()[0]  # so that the workers find the kernel compiled
    first = run()
    assert torch.equal(first, run())
    assert len(first.unique(dim=0)) == 8
