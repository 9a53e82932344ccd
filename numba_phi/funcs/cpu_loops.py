"""How a CPU runs `map_elements` over long rows: in plain loops, which LLVM vectorises.

This module is traced, like `vectors`, whose job it runs one element at a time.
"""

from collections.abc import Callable

from ..compiler.primitives.memory import copy_run
from ..compiler.tracing import branch, every, loop, select, smaller
from .indexing import divide
from .vectors import Job, Offsets, Positions, Space


def each_row(space: Space, start: int, stop: int, run: Callable[[int, int], None]) -> None:
    """Call `run(first, count)` for the part of each row that lies between two indices."""

    def clipped(row: int) -> None:
        first, last = row * length.value, (row + 1) * length.value
        first = select(first > start, first, start)
        run(first, smaller(last, stop) - first)

    if not space.axes:
        return run(start, stop - start)
    length = space.stretch
    loop(divide(length, start), divide(length, stop - 1) + 1, 1, clipped)


def row_from(space: Space, start: int) -> Space:
    """Return a space of one axis, whose index 0 is `start`. It holds until that row ends."""
    straight = (
        Positions(Offsets(which).of(start, space), positions.step, ())
        for which, positions in enumerate(space.positions)
    )
    return space._replace(axes=(), positions=tuple(straight))


def _run_row(job: Job, start: int, count: int, is_plain_copy: bool) -> None:
    row = job._replace(space=row_from(job.space, start))
    if is_plain_copy:
        (source,), (target,) = job.inputs, job.outputs
        to, at = (row.space.positions[x.offsets.which].origin for x in (target, source))
        copy_run(target.data, source.data, to, at, count)
        return
    plain = row._replace(fast_path=None)
    if job.fast_path is None:
        loop(0, count, 1, lambda j: plain.run([j], True))
        return
    # The fast path is checked for the whole row before any store, since `out` may be the input.
    branch(
        every(count, lambda j: row.attempt([j], True)[0]),
        lambda: loop(0, count, 1, lambda j: row.attempt([j], True)[1]()),
        lambda: loop(0, count, 1, lambda j: plain.run([j], True)),
    )


def run_in_rows(piece: int, job: Job, elements: int, is_plain_copy: bool) -> None:
    """Run one piece, which is a fixed number of elements that may lie in several rows."""
    start = piece * elements
    stop = smaller(start + elements, job.space.size)
    each_row(job.space, start, stop, lambda at, n: _run_row(job, at, n, is_plain_copy))
