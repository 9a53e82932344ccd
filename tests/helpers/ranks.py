"""Run a script with a process for each rank, on loopback."""

import sys
from concurrent.futures import ThreadPoolExecutor

from support import SCRIPTS, run_python

INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": INTERFACE, "NCCL_SOCKET_IFNAME": INTERFACE}


def run_ranks(scenarios, folder, ranks, script="sharded_ranks.py"):
    def run(rank):
        args = scenarios, str(folder), str(rank), str(ranks)
        run_python(None, str(SCRIPTS / script), *args, NUMBA_PHI_BACKEND="cpu", **ON_LOOPBACK)

    with ThreadPoolExecutor(ranks) as pool:
        list(pool.map(run, range(ranks)))
