"""Every rule that picks a kernel variant, in one place.

A thread of a pack kernel handles `parts` packs of `lanes` adjacent output elements. The rules
below choose those numbers, how a pack finds its elements, and the order in which threads take
packs. They depend on the layout alone.
"""

import contextlib
import enum
import math
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..backends.launch import Target
from ..backends.primitives.memory import VECTOR_BYTES

WARP = 32
_MAX_LANES = 16
_CACHE_LINE = 64
_MAX_32_BIT = 2**31 - 2**20  # leaves room for the threads beyond the last element


class Walk(enum.Enum):
    """How the lanes of a pack find their offsets. Packs that do not fit take a slow path."""

    ROW = "the pack lies in one row"
    CARRY = "the pack may run on into the next rows of one plane"
    EXACT = "each lane divides its own index"


class Access(enum.Enum):
    """How a pack reaches one operand's memory."""

    FLAT = "one vector, at the pack's own index"
    FORWARD = "one vector"
    BACKWARD = "one vector, reversed"
    SPLAT = "one element, repeated"
    GATHER = "an element for each lane"


class Layout(NamedTuple):
    """An operand on the merged axes, innermost first."""

    strides: Sequence[int]
    itemsize: int
    phase: int  # the first element's address modulo 16


class Tile(NamedTuple):
    """Threads go down `rows` rows of `row_length` elements, `packs` packs wide, and then across."""

    row_length: int
    rows: int
    packs: int


class Variant(NamedTuple):
    lanes: int
    careful_lanes: int
    parts: int
    walk: Walk
    tile: Tile | None
    threads: int


_forced: dict[str, Any] = {}
plan_owners: weakref.WeakSet[Any] = weakref.WeakSet()


@contextlib.contextmanager
def force(**choices: Any) -> Iterator[None]:
    """Override rules by name, for tests and tuning. Not for use beside other threads."""

    def replace(new: dict[str, Any]) -> None:
        _forced.clear()
        _forced.update(new)
        for owner in plan_owners:
            owner.plans.clear()

    before = dict(_forced)
    replace({**before, **choices})
    try:
        yield
    finally:
        replace(before)


def choose(
    target: Target,
    lengths: Sequence[int],
    inputs: Sequence[Layout],
    outputs: Sequence[Layout],
    group: int,
) -> Variant:
    widest = max(operand.itemsize for operand in (*inputs, *outputs))
    pack_bytes = VECTOR_BYTES if target.is_cuda else _CACHE_LINE
    lanes = max(_forced.get("lanes", min(pack_bytes // widest, _MAX_LANES)), group)
    tile = _tile(lengths, inputs, lanes)
    parts = 1 if tile else _forced.get("parts", 1)
    walk = _forced.get("walk") or _walk(target, lengths, lanes)
    careful_lanes = max(min(lanes, _forced.get("careful", 4)) if target.is_cuda else 1, group)
    return Variant(lanes, careful_lanes, parts, walk, tile, _forced.get("threads", 256))


def _walk(target: Target, lengths: Sequence[int], lanes: int) -> Walk:
    """The cheapest walk that leaves few warps with a pack that does not fit."""
    long = lanes * (8 * WARP if target.is_cuda else 4)
    for walk, axes in (Walk.ROW, 1), (Walk.CARRY, 2):
        run = math.prod(lengths[:axes])
        if len(lengths) <= axes or run % lanes == 0 or run >= long:
            return walk
    return Walk.EXACT


def _tile(lengths: Sequence[int], inputs: Sequence[Layout], lanes: int) -> Tile | None:
    """A tile if some input is dense along an outer axis, which the plain order would waste."""
    if _forced.get("tiled") is False:
        return None
    for strides, itemsize, _ in inputs:
        for axis in range(1, len(lengths)):
            step, row_length = abs(strides[axis]), math.prod(lengths[:axis])
            transposed = 0 < step < max(map(abs, strides[:axis]))
            wasteful = step * itemsize < _CACHE_LINE < row_length * itemsize
            if transposed and (wasteful or _forced.get("tiled")):
                rows = min(_forced.get("tile_rows", 64), math.prod(lengths[axis:]))
                packs = _forced.get("tile_packs", 4 if itemsize >= 4 else 2)
                return Tile(row_length, 1 << (rows - 1).bit_length(), packs)
    return None


def access(target: Target, lengths: Sequence[int], operand: Layout, variant: Variant) -> Access:
    """The widest access that the operand's strides and alignment allow."""
    strides, itemsize, phase = operand
    lanes = variant.lanes
    unit = min(lanes * itemsize, VECTOR_BYTES) if target.is_cuda else 1
    dense = all(stride == math.prod(lengths[:axis]) for axis, stride in enumerate(strides))
    if dense and phase % unit == 0:
        return Access.FLAT
    if variant.walk is not Walk.ROW:
        return Access.GATHER
    if strides[0] == 0:
        return Access.SPLAT
    row_steps = [lengths[0], *strides[1:]] if len(lengths) > 1 else []
    if all(step * itemsize % unit == 0 for step in row_steps):
        if strides[0] == 1 and phase % unit == 0:
            return Access.FORWARD
        if strides[0] == -1 and (phase + itemsize) % unit == 0:
            return Access.BACKWARD
    return Access.GATHER


def index_width(target: Target, largest: int) -> int:
    """32 bits where every index and offset fits, since a GPU has no 64-bit integer unit."""
    return _forced.get("index_width", 32 if target.is_cuda and largest < _MAX_32_BIT else 64)


def stages_planes(target: Target, plane_bytes: int, reads_per_plane: float) -> bool:
    """Whether a block should copy a plane into shared memory before reading parts of it."""
    fits = 0 < plane_bytes <= target.shared_bytes
    worthwhile = target.is_cuda and reads_per_plane >= WARP
    return fits and _forced.get("staged", worthwhile)


def block_threads(shared_bytes: int) -> int:
    """More threads for a block that takes more shared memory, since fewer such blocks fit."""
    return _forced.get(
        "block_threads",
        128 if shared_bytes <= 12 << 10 else 256 if shared_bytes <= 24 << 10 else 512,
    )


def channels_together(channels: int) -> int:
    """How many channels a thread of `psroi_pool_grad` sums: the least work, in whole vectors."""
    return min((4, 8, 12), key=lambda count: -(-channels // count) * (count + 8))


def registers(wanted: int | None) -> int | None:
    return _forced.get("registers", wanted)
