"""Run seeded random bodies on the backends present, and compare them with the documented rules.

    python tests/scripts/check_random_bodies.py 2000 --seed 0

Set NUMBA_ENABLE_CUDASIM=1 for the simulator. `--backends ptx` only compiles them for a GPU, and
`--show` prints the source of the kernel that has a seed. `--derivatives` checks smooth bodies'
first and second derivatives against mpmath instead, and needs PyTorch.
"""

import argparse
import functools
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "helpers"))

from numba_phi.core.backend import has_cuda
from random_bodies import Batch
from smooth_bodies import SmoothBody

BODIES_IN_A_KERNEL = 10


def check(make, backends, seed):
    batch, found = make(seed), []
    for backend in backends:
        try:
            if backend == "ptx":
                batch.kernel().ptx(*batch.arguments())
            else:
                found += batch.differences(backend)
        except Exception as error:
            found.append(f"seed {seed}, {backend}: {error!r:.600}")
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, nargs="?", default=500)
    parser.add_argument("--seed", type=int, default=0, help="of the first kernel")
    parser.add_argument("--backends", nargs="+", choices=["cpu", "cuda", "ptx"])
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--show", action="store_true")
    parser.add_argument("--derivatives", action="store_true")
    options = parser.parse_args()
    size = 1 if options.derivatives else BODIES_IN_A_KERNEL
    make = SmoothBody if options.derivatives else functools.partial(Batch, size=size)
    if options.show:
        return print(make(options.seed).source)
    backends = options.backends or ["cpu", "cuda"][: 1 + has_cuda()]
    seeds = range(options.seed, options.seed - (-options.count // size))
    failures, context = 0, multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as os.environ["NUMBA_PHI_CACHE_DIR"]:  # noqa: SIM117
        with ProcessPoolExecutor(options.processes, context) as pool:
            for found in pool.map(functools.partial(check, make, backends), seeds):
                failures += len(found)
                print(*found, sep="\n", end="\n" * bool(found), flush=True)
    print(f"{len(seeds) * size} bodies on {', '.join(backends)}: {failures} failures")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
