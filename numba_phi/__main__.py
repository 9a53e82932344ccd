"""`python -m numba_phi`: the tour, and the commands `info`, `bench` and `accuracy`."""

import argparse
import os
import platform
import sys
from pathlib import Path

import numba_phi as phi

from .backends.cpu import thread_pool
from .backends.gpu import driver
from .backends.gpu import target as gpu
from .bench import accuracy, machines, runner
from .bench.sweep import sweep
from .bench.tour import tour
from .bench.workloads import WORKLOADS
from .compiler import compilers, disk_cache
from .core.backend import chosen


def info() -> None:
    facts = {"numba_phi": phi.__version__, "Python": platform.python_version()}
    for name in ("numpy", "scipy", "numba", "numba-cuda", "ml_dtypes"):
        facts[name] = compilers.installed_version(name) or "not installed"
    if reason := gpu.why_unusable():
        facts["GPU"] = f"cannot be used: {reason}"
    else:
        target = gpu.current_gpu()
        facts["GPU"] = "{}, compute capability {}.{}".format(
            target.device.name(), *target.capability
        )
        facts["driver"] = "CUDA {}.{}".format(*driver.version())
    facts["host arrays"] = f"{chosen.get()} backend; the CPU has {thread_pool.size} threads"
    facts["kernel cache"] = str(disk_cache.directory())
    for name, fact in facts.items():
        print(f"{name:13} {fact}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m numba_phi", description="With no command, run and check each operator."
    )
    commands = parser.add_subparsers(dest="command")
    commands.add_parser("info", help="print the versions and the device")
    bench = commands.add_parser("bench", help="time workloads beside the floor and the peers")
    bench.add_argument("names", nargs="*", help='starts of workloads\' names, or "sweep"')
    bench.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    bench.add_argument("--seed", type=int, default=0, help="of the sweep (default 0)")
    bench.add_argument("--cases", type=int, default=200, help="of the sweep (default 200)")
    report = commands.add_parser("accuracy", help="measure errors beside the peers, as Markdown")
    report.add_argument("--quick", action="store_true", help="use far fewer samples")
    for command in (bench, report):
        command.add_argument("--cpu", action="store_true", help="use the CPU even beside a GPU")
        command.add_argument(
            "--peers",
            nargs="*",
            choices=machines.GPU_PEERS + machines.CPU_PEERS,
            help="default: all that are installed; compile is torch.compile",
        )
    return parser


def _bench(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    is_sweep, starts = options.names == ["sweep"], tuple(options.names) or ("",)
    unknown = [start for start in starts if not any(name.startswith(start) for name in WORKLOADS)]
    if unknown and not is_sweep:
        known = " ".join(WORKLOADS)
        parser.error(f"no workload starts with {unknown[0]}; give sweep alone, or some of: {known}")
    if options.cases < 1 or options.seed < 0:
        parser.error("--cases must be positive, and --seed not negative")
    path = options.json
    if path and (path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK)):
        parser.error(f"cannot write {path}")
    if is_sweep:
        workloads, peers = sweep(options.seed, options.cases), ["torch", "numpy"]
    else:
        workloads, peers = {n: w for n, w in WORKLOADS.items() if n.startswith(starts)}, None
    machine = machines.best_machine(options.cpu, peers if options.peers is None else options.peers)
    runner.run(workloads, machine, is_sweep, path)


def main(arguments: list[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.command is None:
        return 0 if tour() else 1
    if options.command == "info":
        info()
        return 0
    with phi.backend("cpu"):
        if options.command == "bench":
            _bench(parser, options)
        elif compilers.installed_version("mpmath") is None:
            parser.error("accuracy needs its oracle: pip install mpmath")
        else:
            accuracy.report(machines.best_machine(options.cpu, options.peers), options.quick)
    return 0


if __name__ == "__main__":
    sys.exit(main())
