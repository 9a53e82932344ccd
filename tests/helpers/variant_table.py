"""A small call for each kernel variant, with the rules that it forces and what it should get."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import numba_phi as phi
from numba_phi.compiler.launch import Constant, leaves
from numba_phi.funcs import cpu_loops, vectors
from numba_phi.funcs.variants import Access, OffsetMode
from support import LAYOUTS, sample

subtract = phi.ElementwiseKernel(lambda x, y: x - y)


class Variant(NamedTuple):
    call: Callable
    reference: Callable
    arrays: list
    traits: set  # what the GPU's launch must show
    forced: dict = {}  # noqa: RUF012


def traits(launch):
    """The loop, and the offset mode and accesses that were compiled in."""
    constants = (leaf.value for leaf in leaves(launch.args) if isinstance(leaf, Constant))
    return {launch.body, *(value for value in constants if isinstance(value, Access | OffsetMode))}


def flip(shape, dtype, axes, traits, **forced):
    x = sample(shape, dtype)
    return Variant(lambda x: phi.flip(x, axes), lambda x: np.flip(x, axes), [x], traits, forced)


def tril(shape, dtype, traits, **forced):
    return Variant(phi.tril, np.tril, [sample(shape, dtype)], traits, forced)


def transposed(shape, dtype, traits=(vectors.run_in_tiles,)):
    return Variant(phi.flatten, np.ravel, [LAYOUTS["fortran"](sample(shape, dtype))], set(traits))


def joined(shape, dtype, count, traits):
    return Variant(
        lambda *xs: phi.partial_concat(xs, 4),
        lambda *xs: np.hstack([x[:, 4:] for x in xs]),
        [sample(shape, dtype, seed) for seed in range(count)],
        traits,
    )


def difference(first, second, traits, **forced):
    arrays = [sample(first), sample(second, seed=1)]
    return Variant(subtract, np.subtract, arrays, traits, forced)


def on_the_cpu(function):
    def reference(x):
        with phi.backend("cpu"):
            return function(np.repeat(x, 2)[::2])

    return reference


def poisson(x):
    return phi.poisson(x, generator=phi.Generator(1))


def trigamma(x):
    return phi.polygamma(x, 1)


IN_ROWS = {"piece": 16}
MIXED = np.where(np.arange(43) == 21, -2.5, 1 + np.arange(43)).astype("f2")

VARIANTS = {
    "flat, with a tail": difference((45,), (45,), {Access.FLAT, vectors.run_in_order}),
    "splat": difference((5, 8), (5, 1), {Access.SPLAT}),
    "forward": difference((5, 8), (8,), {Access.FORWARD}),
    "backward": flip((3, 16), "f2", 1, {Access.BACKWARD, OffsetMode.ROW}),
    "backward bytes": flip((3, 32), "u1", 1, {Access.BACKWARD}),
    "backward, 8 bytes": flip((3, 4), "f8", 1, {Access.BACKWARD}),
    "ragged rows": flip((3, 37), "f4", 1, {Access.GATHER, OffsetMode.ROW}, mode=OffsetMode.ROW),
    "carry": flip((401, 3), "u1", 1, {Access.GATHER, OffsetMode.CARRY}),
    "carry across planes": flip((3, 7, 5), "f4", (0, 2), {OffsetMode.CARRY}, mode=OffsetMode.CARRY),
    "two rows": flip((3, 3, 15), "u1", (0, 2), {Access.GATHER, OffsetMode.TWO_ROWS}),
    "exact": flip((5, 3, 3), "f4", (0, 2), {OffsetMode.EXACT}),
    "fewer lanes": flip((5, 3, 4), "u1", (0, 2), {OffsetMode.ROW}),
    "unrolled": flip((1101,), "f4", 0, {Access.GATHER}, unroll=4),
    "one lane": flip((7, 41), "f4", 1, set(), lanes=1),
    "streamed": Variant(
        lambda *xs: phi.partial_sum(xs, 1),
        lambda *xs: sum(x[:, 1:] for x in xs),
        [sample((7, 4), "f4", seed) for seed in range(9)],
        {Access.GATHER},
    ),
    "many inputs in tiles": Variant(
        lambda *xs: phi.partial_sum(xs, 1),
        lambda *xs: sum(x[:, 1:] for x in xs),
        [LAYOUTS["fortran"](sample((7, 10), "f4", seed)) for seed in range(9)],
        {Access.GATHER, vectors.run_in_tiles},
    ),
    "copies in batches": joined((3, 20), "f4", 17, {Access.FORWARD}),
    "joined in shared memory": joined((50, 11), "u1", 3, set()),
    "masked vectors": tril((2, 9, 8), "f4", {Access.FLAT, OffsetMode.ROW}),
    "masked in two rows": tril((3, 5, 17), "u1", {Access.FLAT, OffsetMode.TWO_ROWS}),
    "masked by words": tril((2, 19, 32), "u1", {Access.FLAT, OffsetMode.ROW}),
    "masked and misaligned": Variant(
        phi.tril, np.tril, [LAYOUTS["late start"](sample((3, 9, 7), "u1"))], {Access.MISALIGNED}
    ),
    "masked in many rows": tril((3, 7, 3), "u1", {Access.FLAT, OffsetMode.EXACT}),
    "masked or cleared": Variant(
        phi.triu, np.triu, [sample((41, 3), "u1")], {Access.FLAT, OffsetMode.CARRY}
    ),
    "masked across rows": tril((4, 7, 5), "f2", {Access.FLAT, OffsetMode.EXACT}),
    "tiles": transposed((12, 24), "f4"),
    "ragged tiles": transposed((67, 19), "f4"),
    "tiles of bytes": transposed((5, 3, 67), "u1", [vectors.run_in_tiles, Access.ROTATED]),
    "tiles in two rows": transposed((67, 3, 17), "u1", [Access.ROTATED, OffsetMode.TWO_ROWS]),
    "tall tiles of halves": transposed((33, 75), "f2", [vectors.run_in_tiles, Access.ROTATED]),
    "interleaved bytes": transposed((50, 3), "u1", [vectors.run_in_order, Access.ROTATED]),
    "fast path": Variant(trigamma, on_the_cpu(trigamma), [MIXED], {Access.FLAT}),
    "fast path in pairs": Variant(poisson, on_the_cpu(poisson), [abs(MIXED)], {Access.FLAT}),
    "rows": difference((5, 7), (5, 1), {cpu_loops.run_in_rows}, **IN_ROWS),
    "rows that are copied": flip((5, 7), "f4", 0, {cpu_loops.run_in_rows}, **IN_ROWS),
    "masked rows": tril((2, 5, 7), "f4", {cpu_loops.run_in_rows}, **IN_ROWS),
    "fast path in rows": Variant(
        trigamma, on_the_cpu(trigamma), [MIXED], {cpu_loops.run_in_rows}, IN_ROWS
    ),
}
