"""Check each workload, time it beside its floor and its peers, and report."""

import functools
import json
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..backends.cpu import thread_pool
from .cases import Case
from .machines import Machine, library, to_host
from .workloads import Workload

Row = dict[str, Any]
Timed = Callable[[], object]


def _is_right(case: Case, machine: Machine) -> bool:
    result = case.ours(*case.arrays)
    if case.exact and "torch" in machine.peers:  # on the device, which is much quicker
        return bool(result.equal(case.peers["torch"](*case.arrays)))
    return case.check(to_host(result), *map(to_host, case.arrays))


def _peer_call(peer: str, function: Callable[..., Any], case: Case, machine: Machine) -> Timed:
    if peer == "compile":
        library("torch").compiler.reset()
        function = library("torch").compile(function, dynamic=False)
    elif peer == "jax":
        function = library("jax").jit(function)
    return functools.partial(function, *(machine.given_to(peer, x) for x in case.arrays))


def _on_one_thread(measure: Callable[[], float]) -> float:
    threads, thread_pool.size = thread_pool.size, 1
    try:
        return measure()
    finally:
        thread_pool.size = threads


def measure(name: str, case: Case, machine: Machine) -> Row:
    """Time a case, in microseconds. `also` holds our own times under other conditions."""
    if case.measured:
        own, others = case.measured
        return {"name": name, "floor": 0, "ours": own, "also": {}, "peers": others, "notes": {}}
    if not _is_right(case, machine):
        raise SystemExit(f"bench: {name} gave a wrong result")
    ours = functools.partial(case.ours, *case.arrays)
    also: dict[str, Timed] = {}
    if case.per_call and case.arrays and machine.on_gpu:
        for peer in ["numba"] + ["cupy"] * ("cupy" in machine.peers):
            also[f"{peer} arrays"] = _peer_call(peer, case.ours, case, machine)
    peers: dict[str, Timed] = dict(case.rivals)
    row: Row = {"name": name, "floor": case.traffic / machine.bytes_per_us, "also": {}, "peers": {}}
    if not case.per_call:
        row["ours"] = machine.time(ours)
        if not machine.on_gpu:
            row["also"]["one thread"] = _on_one_thread(lambda: machine.time(ours))
        elif case.wall_too:
            [row["also"]["the wall clock"]] = machine.time_calls([ours])
    for label, function in case.peers.items():
        peer = label.split()[0]
        if peer in machine.peers and not (case.per_call and peer in ("jax", "compile")):
            try:
                call = _peer_call(peer, function, case, machine)
                if case.per_call:
                    call()
                    peers[label] = call
                else:
                    row["peers"][label] = machine.time(call, peer)
            except Exception as error:  # a peer's failure is no reason to lose the other figures
                print(f"{name}: {label} failed: {error!r:.200}", file=sys.stderr)
    if case.per_call:
        times = (
            t / case.calls for t in machine.time_calls([ours, *also.values(), *peers.values()])
        )
        row["ours"] = next(times)
        row["also"], row["peers"] = ({label: next(times) for label in x} for x in (also, peers))
    return {**row, "notes": case.notes}


def _line(row: Row, width: int) -> str:
    ours, floor = row["ours"], row["floor"]
    against = f"{floor:9.1f} {ours / floor:7.2f}" if floor else f"{'':17}"
    others = [f"ours on {label} {time:.1f}" for label, time in row["also"].items()]
    others += [f"{label} {time:.1f}" for label, time in row["peers"].items()]
    others += [f"{value} {label}" for label, value in row["notes"].items()]
    return f"{row['name']:{width}} {ours:9.1f} {against}  {', '.join(others)}"


def summary(rows: list[Row]) -> dict[str, Any]:
    """Compare each part of a sweep with its floors, and with eager PyTorch or NumPy."""
    parts: dict[str, list[Row]] = {}
    for row in rows:
        first = row["name"].split()[0]
        parts.setdefault("" if first.isdigit() else f"{first}' ", []).append(row)
    result: dict[str, Any] = {}
    for part, own in parts.items():
        for base in "floor", "torch", "numpy":
            times = [(row["ours"], {**row, **row["peers"]}.get(base)) for row in own]
            if ratios := [ours / theirs for ours, theirs in times if theirs]:
                result[f"{part}median over {base}"] = statistics.median(ratios)
                result[f"{part}worst over {base}"] = max(ratios)
                limit = 1.5 if base == "floor" else 1.1
                slow = [ratio for ratio in ratios if ratio > limit]
                result[f"{part}cases over {limit} times {base}"] = len(slow)
    return result


def run(
    workloads: dict[str, Workload], machine: Machine, summarise: bool, path: Path | None
) -> None:
    speed, width = machine.bytes_per_us / 1e3, max(map(len, workloads))
    print(f"{machine.description()}, copying {speed:.0f} GB/s. Times in microseconds.")
    print(f"{'':9} {'workload':{width}} {'ours':>9} {'floor':>9} {'ratio':>7}  others", flush=True)
    rows: list[Row] = []
    report: dict[str, Any] = {"machine": machine.description(), "copy GB/s": speed, "rows": rows}
    try:
        for number, (name, workload) in enumerate(workloads.items(), 1):
            print(f"[{number:3}/{len(workloads):3}] ", end="", flush=True)
            if (case := workload(machine)).calls:
                rows.append(measure(name, case, machine))
            print(_line(rows[-1], width) if case.calls else f"{name} needs its peer on a GPU")
            del case
            machine.release_memory()
        if summarise:
            report["summary"] = summary(rows)
            print(", ".join(f"{key}: {value:.3g}" for key, value in report["summary"].items()))
    finally:  # an interrupted run keeps what it measured
        if path:
            path.write_text(json.dumps(report, indent=1) + "\n")
