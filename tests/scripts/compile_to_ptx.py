"""Print the PTX of every variant and operator as JSON. The simulator must be off.

Usage: compile_to_ptx.py CAPABILITY [quick]. Quick is float32 and 32-bit indices, without the table.
"""

import importlib.util
import json
import sys
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np

import numba_phi as phi
from fold_table import FOLDS
from numba_phi.backends.cpu.target import CPU
from numba_phi.backends.gpu.gpu_compiler import PtxTarget
from numba_phi.bench import gather_cases, row_cases
from numba_phi.core.backend import using
from numba_phi.sparse.storage import table as upkeep
from operator_table import TABLE
from support import BFLOAT16, force, gradients
from variant_table import VARIANTS


class AlsoOnTheCpu(PtxTarget):
    """A table's upkeep reads results back, so its kernels have to run."""

    def prepare(self, launch):
        super().prepare(launch)
        return CPU.prepare(launch)

    header = CPU.header


def use_a_table(target):
    with (
        mock.patch.object(upkeep, "host_target", lambda name: target),
        TemporaryDirectory() as folder,
    ):
        for name, optimizer in ("a", phi.SparseAdagrad()), ("b", phi.SparseAdam()):
            used = phi.SparseTable(5, optimizer=optimizer)
            used.save(f"{folder}/base")
            for step in range(2):
                phi.push_box_sparse(
                    used, [1, 2, 2], gradients(3, 5) * [1, 0, 1, 1, 1], batch_size=1
                )
                used.save_delta(f"{folder}/{name}{step}")
                used.shrink(delete_threshold=0.15)
            loaded = phi.SparseTable.load(f"{folder}/base")
            for step in range(2):
                loaded.load_delta(f"{folder}/{name}{step}")
    with using(target):
        pooled = phi.fused_seqpool_cvm(rows := phi.pull_box_sparse(used, [2]), None)
        phi.fused_seqpool_cvm_grad(rows, None, pooled[:, :2], pooled)
        phi.cvm_grad(rows, pooled[:, :2], offsets=[0, 1])


def use_a_layer(target):
    import torch

    with mock.patch.object(upkeep, "host_target", lambda name: target):
        layer = phi.nn.EmbeddingBag(5, "sum", min_count=2, max_device_bytes=2000)
    optimizer, weights = phi.optim.Adam(layer), torch.ones(100, 2, requires_grad=True)
    for each in None, weights:
        layer(torch.arange(200).view(-1, 2) % 30, None, each).sum().backward()
        optimizer.step()


def fused_kernels():
    """Yield bodies with long and short rows, shifts, gathers, scatters and a scan."""
    x, w, long = (np.empty(shape, BFLOAT16) for shape in [(64, 768), 768, (16, 1 << 17)])
    images, grid = np.empty((2, 8, 9, 16), "f4"), np.empty((2, 5, 16, 2), "f4")
    yield row_cases.layer_norm, [x, w, w]
    yield row_cases.distillation, [long, long]
    yield gather_cases.causal_conv, [x[None], x[:, :4]]
    yield gather_cases.segment_sum, [x, np.zeros(64, int)]
    yield lambda x, grid: phi.grid_sample(x, grid), [images, grid]
    yield lambda x: np.cumprod(x, 1), [x]


def in_both_passes(body, *arrays):
    kernel = phi.FusedKernel(body)
    kernel.grad(*arrays, out_grad=kernel(*arrays))


def main(capability, everything):
    target, listings = PtxTarget(divmod(capability, 10)), {}

    def add(name, call, arrays, **forced):
        target.listings.clear()
        with using(target), force(**forced):
            call(*arrays)
        listings[name] = "\n".join(target.listings)

    for name, variant in VARIANTS.items():
        for width in (32, 64)[: 1 + everything]:
            add(
                f"{name} {width}", variant.call, variant.arrays, index_width=width, **variant.forced
            )
    for op in TABLE:
        for dtype in ("float32", "bfloat16", "float64")[: 3 if everything else 1]:
            add(
                f"{op.name} {dtype}",
                op.call,
                op.arrays(op.shape, dtype),
                in_shared=dtype != "float64",
            )
    for name, (call, arrays) in FOLDS.items():
        for width in (32, 64)[: 1 + everything]:
            add(f"{name} {width}", call, arrays, index_width=width)
    sum_rows, [matrix] = FOLDS["reduce rows"]
    add("reduce rows of float64", sum_rows, [matrix.astype("f8")])
    if everything:
        for k, (body, arrays) in enumerate(fused_kernels()):
            add(f"fused {k}", in_both_passes, [body, *arrays])
        use_a_table(both := AlsoOnTheCpu(target.capability))
        if importlib.util.find_spec("torch"):
            use_a_layer(both)
        listings["table"] = "\n".join(both.listings)
    json.dump(listings, sys.stdout)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:] != ["quick"])
