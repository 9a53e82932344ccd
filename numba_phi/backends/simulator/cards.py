"""The limits of the GPUs that the simulator can stand for.

They are those of "Technical Specifications" in the CUDA C++ Programming Guide.
"""

import math
from typing import NamedTuple


class Card(NamedTuple):
    capability: tuple[int, int]
    shared_bytes: int  # the most that a block can opt in to
    threads: int  # that a multiprocessor holds at once
    blocks: int  # likewise
    multiprocessors: int  # on a common card of this kind

    @property
    def name(self) -> str:
        return "sm_{}{}".format(*self.capability)

    @property
    def shared_bytes_of_a_multiprocessor(self) -> int:
        return self.shared_bytes + (1 << 10) * (self.capability >= (8, 0))

    def resident_blocks(self, block: int | tuple[int, ...], shared: int) -> int:
        """Return how many blocks run at once, if registers and static shared memory allow it."""
        warps = -(-math.prod(block if isinstance(block, tuple) else [block]) // 32)
        by_memory = self.shared_bytes // max(shared, 1)
        return self.multiprocessors * min(self.blocks, self.threads // 32 // warps, by_memory)


_CARDS = {
    card.name: card
    for card in (
        Card((7, 5), 64 << 10, 1024, 16, 40),
        Card((8, 0), 163 << 10, 2048, 32, 108),
        Card((8, 6), 99 << 10, 1536, 16, 82),
        Card((8, 7), 163 << 10, 1536, 16, 16),
        Card((8, 9), 99 << 10, 1536, 24, 128),
        Card((9, 0), 227 << 10, 2048, 32, 132),
        Card((10, 0), 227 << 10, 2048, 32, 148),
        Card((12, 0), 99 << 10, 1536, 24, 170),
    )
}
H100 = _CARDS["sm_90"]


def card_named(op: str, name: str | None) -> Card:
    if name is None:
        return H100
    if not isinstance(name, str) or name not in _CARDS:
        raise ValueError(f"{op}: gpu must be one of {', '.join(_CARDS)}, got {name!r}")
    return _CARDS[name]
