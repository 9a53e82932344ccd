"""`sort_by_bits`: a stable radix sort of int64 words, from the lowest digit up.

For each digit, a block counts the values in its tile, a scan of all counts gives each its first
place, and the block then moves its words in order. The kernels are traced, like `vectors`.
"""

from typing import NamedTuple

from ...backends.simulator.target import SIMULATOR
from ...compiler.aliases import Int, Ptr
from ...compiler.launch import Constant, Grid, Launch
from ...compiler.primitives import memory
from ...compiler.primitives.atomics import atomic_add
from ...compiler.primitives.integers import count_bits
from ...compiler.rules.scalars import cast, constant
from ...compiler.tracing import branch, call, loop, smaller
from ...core.context import DeviceContext
from ...core.dtypes import INT32, INT64, UINT8
from ...core.symbols import maximum
from ...core.tensor import DenseTensor
from ..fold.folding import FoldSource
from ..fold.monoids import Accumulator
from ..fold.scan import scan_elements
from ..indexing import ceil_div
from ..variants import WARP

_DIGIT_BITS = 8
_DIGITS = 1 << _DIGIT_BITS
_MOST_TILES = 4096  # which fill a GPU with one warp each


class _Digit(NamedTuple):
    words: Ptr
    size: int
    shift: int
    values: int  # that the digit can have
    span: int  # of a tile, in words
    tiles: int
    table: Ptr  # a number for each value, and in it for each tile

    def of(self, word: Int) -> Int:
        return (word >> self.shift) & (self.values - 1)

    def ends(self, tile: Int) -> tuple[Int, Int]:
        return tile * self.span, smaller((tile + 1) * self.span, self.size)


def _count(tile: Int, thread: Int, threads: Int, shared: Ptr, digit: _Digit, alone: bool) -> None:
    counts, (first, stop) = memory.region(shared, 0, INT32, _DIGITS), digit.ends(tile)

    def add(k: Int) -> None:
        value = digit.of(memory.load(digit.words, k))
        if alone:
            memory.store(counts, value, memory.load(counts, value) + 1)
        else:
            call(atomic_add, counts, value, 1)

    def publish(value: Int) -> None:
        memory.store(
            digit.table, value * digit.tiles + tile, cast(memory.load(counts, value), INT64)
        )

    loop(thread, digit.values, threads, lambda k: memory.store(counts, k, constant(0, INT32)))
    call(memory.barrier)
    loop(first + thread, stop, threads, add)
    call(memory.barrier)
    loop(thread, digit.values, threads, publish)


def _move(
    tile: Int, thread: Int, threads: Int, shared: Ptr, digit: _Digit, alone: bool, out: Ptr
) -> None:
    places = memory.region(shared, 0, INT64, _DIGITS)  # of each value's next word
    holders = memory.region(shared, 8 * _DIGITS, INT32, _DIGITS)  # a bit for each thread
    (first, stop), none = digit.ends(tile), constant(0, INT32)

    def begin(value: Int) -> None:
        memory.store(places, value, memory.load(digit.table, value * digit.tiles + tile))
        memory.store(holders, value, none)

    def move_one(k: Int) -> None:
        place = memory.load(places, value := digit.of(word := memory.load(digit.words, k)))
        memory.store(out, place, word)
        memory.store(places, value, place + 1)

    def move_together(k: Int) -> None:
        """The threads that hold one value find each other, and take its next places in turn."""
        counts, word = k + thread < stop, memory.load(digit.words, smaller(k + thread, stop - 1))
        value = digit.of(word)
        branch(counts, lambda: call(atomic_add, holders, value, 1 << thread))
        call(memory.barrier)
        place, fellows = memory.load(places, value), memory.load(holders, value)
        turn = call(count_bits, fellows & ((1 << thread) - 1))
        call(memory.barrier)

        def advance() -> None:
            memory.store(places, value, place + call(count_bits, fellows))
            memory.store(holders, value, none)

        branch(counts, lambda: memory.store(out, place + turn, word))
        branch(counts & (turn == 0), advance)
        call(memory.barrier)

    loop(thread, digit.values, threads, begin)
    call(memory.barrier)
    loop(first, stop, threads, move_one if alone else move_together)


def sort_by_bits(dev_ctx: DeviceContext, words: DenseTensor, low: int, bits: int) -> DenseTensor:
    """Sort a vector by so many bits from bit `low` on. It may be overwritten, or be returned."""
    target, count = dev_ctx.target, words.size
    threads, least, most_bits = WARP, 8 * WARP, _DIGIT_BITS
    if target is SIMULATOR:
        threads, least, most_bits = 3, 16, 4
    elif not target.is_cuda:
        threads, least = 1, 1 << 16
    if not (passes := int(ceil_div(bits, most_bits))):
        return words
    span, width = maximum(ceil_div(count, _MOST_TILES * WARP) * WARP, least), ceil_div(bits, passes)
    tiles, values, alone = ceil_div(count, span), 2**width, Constant(threads == 1)
    out, counts, firsts = dev_ctx.carve((count, INT64), *[(values * tiles, INT64)] * 2)
    grid, adding = (
        Grid(tiles, threads, 12 * _DIGITS, span),
        Accumulator.named("sum", (INT64,), (INT64,)),
    )
    for k in range(passes):
        digit = _Digit(words, count, low + k * width, values, span, tiles, counts)
        dev_ctx.launch(Launch("count_digits", _count, (digit, alone), UINT8), grid)
        source = FoldSource(None, [counts], counts.shape)
        scan_elements(dev_ctx, source, [0], adding, [firsts], True, True, "place_digits")
        args = digit._replace(table=firsts), alone, out
        dev_ctx.launch(Launch("move_by_digit", _move, args, UINT8), grid)
        words, out = out, words
    return words
