"""Faults to plant in the gallery, each as one edit of its source."""

import functools
import linecache
import re
from pathlib import Path
from typing import NamedTuple

import gallery

SHARED, GLOBAL = "a race in shared memory", "a race in global memory"
MISSED, BOUNDS = "some live threads do not reach a barrier", "is out of bounds"
UNWRITTEN = "memory was never written"


class Fault(NamedTuple):
    kernel: str
    old: str
    new: str
    verdict: str  # what `check` says
    names: str  # a pattern for the array or the barrier that it names
    tool: str | None = None  # of compute-sanitizer, if one can see the fault


def _without(kernel, barrier, array, tool="racecheck"):
    [line] = (x for x in Path(gallery.__file__).read_text().splitlines() if f"# {barrier}" in x)
    return Fault(kernel, line.strip(), "pass", SHARED, rf"{array}\[", tool)


# fmt: off
FAULTS = {
    "transpose with no barrier": _without("transpose", "the tile is full", "tile"),
    "transpose with a warp's barrier": Fault(
        "transpose", "threads()  # the tile is", "warp()  #", SHARED, "tile", "racecheck"),
    "transpose that reads past the edge": Fault(
        "transpose", "top + k < x.shape[0] and ", "", BOUNDS, r"x\[40, 0\]", "memcheck"),
    "transpose that writes past the edge": Fault(
        "transpose", "out[left + j,", "out[left + j + 1,", BOUNDS, r"out\[50, 0\]", "memcheck"),
    "transpose with a small tile": Fault(
        "transpose", "(32, 33)", "(16, 33)", BOUNDS, r"tile\[16, 0\]", "memcheck"),
    "transpose whose blocks collide": Fault(
        "transpose", "out[left + j, top + tx]", "out[j, tx]", GLOBAL, r"out\[0, 0\]"),
    "matmul that does not wait to read": _without("matmul", "the tiles are loaded", "(left|right)"),
    "matmul that does not wait to load": _without("matmul", "the tiles are used", "(left|right)"),
    "matmul with no zero": Fault("matmul", "total[0] = 0", "pass", UNWRITTEN, r"reads total\[0\]"),
    "matmul with a barrier for some": Fault(
        "matmul", "cuda.syncthreads()  # the tiles are used", "if row < len(a): cuda.syncthreads()",
        SHARED, "(left|right)"),
    "matmul with no padding": Fault(
        "matmul", "left[ty, tx] = a[", "if row < len(a): left[ty, tx] = a[", UNWRITTEN,
        r"reads left\["),
    "reduction with no barrier": _without("reduction", "each warp has a sum", "sums"),
    "reduction in which all lanes write": Fault(
        "reduction", "if lane == 0:\n        sums", "if lane >= 0:\n        sums", SHARED, "sums",
        "racecheck"),
    "reduction of warps that do not exist": Fault(
        "reduction", "lane < cuda.blockDim.x // 32", "lane < 8", UNWRITTEN, r"reads sums\[3\]"),
    "reduction with no atomic": Fault(
        "reduction", "cuda.atomic.add(out, 0, own)", "out[0] += own", GLOBAL,
        "block 0(.|\n)*block 1"),
    "reduction with half a mask": Fault(
        "reduction", "shfl_down_sync(FULL,", "shfl_down_sync(0xFFFF,", "leaves out its own thread",
        "thread 16 .* 0x0000ffff"),
    "reduction that some lanes skip": Fault(
        "reduction", "own = warp_sum(own)", "own = warp_sum(own) if lane < 20 else own", MISSED,
        "shfl_down_sync(.|\n)*syncthreads"),
    "scan with half a mask": Fault(
        "scan", "syncwarp()  # the warp's", "syncwarp(cuda.ballot_sync(FULL, cuda.laneid < 16))  #",
        "leaves out its own thread", "thread 16 .* 0x0000ffff", "synccheck"),
    "scan in lockstep": _without("scan", "all have read", "partial", None),
    "scan that reads early": _without("scan", "all have written", "partial"),
    "scan with no block's barrier": _without("scan", "each warp is scanned", "partial"),
    "scan past its dynamic memory": Fault(
        "scan", "shared.array(0, int32)", "shared.array(0, np.int64)", BOUNDS, r"partial\[48\]",
        "memcheck"),
    "scan with two barriers": Fault(
        "scan", "cuda.syncthreads()  # each warp is scanned",
        "cuda.syncthreads() if t < 48 else cuda.syncthreads_or(1)", MISSED, "syncthreads_or"),
    "scan with a barrier that a warp skips": Fault(
        "scan", "result += partial[last]", "result += partial[last]; cuda.syncthreads()", MISSED,
        "thread 32 .* waits(.|\n)*thread 0 of block 0 went around"),
    "histogram with no zeros": Fault(
        "histogram", "counts[t] = 0", "pass", UNWRITTEN, r"updates counts\["),
    "histogram that counts early": _without("histogram", "the counts are zero", "counts", None),
    "histogram that adds up early": _without("histogram", "all are counted", "counts", None),
    "histogram with no shared atomic": Fault(
        "histogram", "cuda.atomic.add(counts, x[i] % BINS, 1)", "counts[x[i] % BINS] += 1", SHARED,
        "counts", "racecheck"),
    "histogram with no global atomic": Fault(
        "histogram", "cuda.atomic.add(bins, t, counts[t])", "bins[t] += counts[t]", GLOBAL, "bins"),
    "histogram with too few bins": Fault(
        "histogram", "x[i] % BINS,", "x[i],", BOUNDS, r"counts\[\d+\]", "memcheck"),
    "histogram with a barrier in its loop": Fault(
        "histogram", "x[i] % BINS, 1)", "x[i] % BINS, 1); cuda.syncthreads()", MISSED,
        "syncthreads"),
    "stencil with no barrier": _without("stencil", "the window and its halo", "window"),
    "stencil with no halo": Fault(
        "stencil", "t < 2 * RADIUS and", "t < RADIUS and", UNWRITTEN, r"reads window\["),
    "stencil past the end": Fault(
        "stencil", " and i + 64 < len(x)", "", BOUNDS, r"x\[128\]"),
    "stencil in place": Fault("stencil", "out[i] = window", "x[i] = window", GLOBAL, r"x\[64\]"),
}
# fmt: on


def symbol(name):
    """Return the name of a planted kernel, as a sanitizer reports it."""
    return re.sub(r"\W", "_", name) + "_planted"


@functools.cache
def planted(name):
    """Return the gallery's kernel with a fault in it."""
    fault, source = FAULTS[name], Path(gallery.__file__).read_text()
    assert source.count(fault.old) == 1
    source = source.replace(fault.old, fault.new).replace(
        f"def {fault.kernel}(", f"def {symbol(name)}("
    )
    scope = {"__name__": "planted"}
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    exec(compile(source, name, "exec"), scope)
    return scope[symbol(name)]
