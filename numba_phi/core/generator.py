"""`Generator`: the seed and offset behind random operators."""

import os
import secrets
import sys
import threading
import weakref
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from . import checks, handles
from .dispatch import hooks, is_compiling
from .tensor import Array

_LIMIT = 1 << 64
State = tuple[int, int]  # a seed and an offset
AnyGenerator: TypeAlias = Any  # None, a `Generator`, a `torch.Generator` or a JAX key


class Key(NamedTuple):
    """A seed that the host may not know, as two arrays of 32-bit words. Its offset is 0."""

    high: Array
    low: Array


class Drawn(NamedTuple):
    """The seed or the offset in a state that a graph draws each time that it runs."""

    state: Array
    word: int


def mixed(entropy: tuple[int, ...], child: tuple[int, ...], count: int, dtype: type) -> np.ndarray:
    """Hash some 64-bit numbers to new seeds, with NumPy's `SeedSequence`."""
    words = np.array(entropy, "<u8").view("<u4").tolist()
    return np.random.SeedSequence(words, spawn_key=child).generate_state(count, dtype)


class Generator:
    """A Philox seed and offset, both 64 bits wide. Threads may share one, and it pickles.

    >>> generator = phi.Generator(2026)
    >>> generator.increment_offset(20)
    (2026, 0)
    >>> generator
    Generator(seed=2026, offset=20)
    """

    _state: tuple[int, int]
    _handle: Any
    _is_inherited = False  # it is the default one, and nobody has seeded it in this process

    def __init__(self, seed: int, offset: int = 0) -> None:
        self._lock = threading.Lock()
        self.set_state((seed, offset))
        handles.register(self)
        _generators.add(self)

    @property
    def seed(self) -> int:
        """The Philox key."""
        return self._state[0]

    @property
    def offset(self) -> int:
        """The 32-bit words of each subsequence that the next call skips."""
        return self._state[1]

    def increment_offset(self, k: int) -> tuple[int, int]:
        """Advance by `k`, a multiple of 4, and return the `(seed, offset)` from before.

        >>> phi.Generator(7, 4).increment_offset(8)
        (7, 4)
        """
        return self._draw(checks.word("Generator.increment_offset", "k", k, 4))

    def spawn(self, n: int) -> list["Generator"]:
        """Return `n` independent generators. Each call gives new ones, and this one does not move.

        >>> first, second = phi.Generator(7).spawn(2)
        >>> first.seed != second.seed
        True
        """
        if (n := checks.integer("Generator.spawn", "n", n)) < 0:
            raise ValueError(f"Generator.spawn: n must not be negative, got {n}")
        with self._lock:
            state, children = self._state, range(self._spawned, self._spawned + n)
            self._spawned += n
        return [Generator(int(mixed(state, (k,), 1, np.uint64)[0])) for k in children]

    def _draw(self, k: int) -> State:
        """Advance for a random operator, which a framework may be running for the second time."""
        if "paddle" in sys.modules:
            return hooks.interop("checkpoints").beside_paddle(self, lambda: self._beside_torch(k))
        return self._beside_torch(k)

    def _beside_torch(self, k: int) -> State:
        if "torch" in sys.modules:
            return hooks.interop("torch_random").advance(self, k)
        return self._advance(k)

    def _advance(self, k: int) -> tuple[int, int]:
        with self._lock:
            seed, offset = before = self._state
            self._state = seed, (offset + k) % _LIMIT
        return before

    def get_state(self) -> tuple[int, int]:
        """Return the pair `(seed, offset)`.

        >>> phi.Generator(7).get_state()
        (7, 0)
        """
        return self._state

    def set_state(self, state: tuple[int, int]) -> None:
        """Go back to a pair from `get_state`.

        >>> generator = phi.Generator(7)
        >>> generator.set_state((8, 20))
        >>> generator.seed, generator.offset
        (8, 20)
        """
        if not isinstance(state, tuple | list) or len(state) != 2:
            raise TypeError(f"Generator: state must be a pair (seed, offset), got {state!r}")
        checked = (
            checks.word("Generator", "seed", state[0]),
            checks.word("Generator", "offset", state[1], 4),
        )
        with self._lock:
            self._state, self._spawned, self._is_inherited = checked, 0, False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._state, {"_spawned": self._spawned} if self._spawned else None

    def __repr__(self) -> str:
        return f"Generator(seed={self.seed}, offset={self.offset})"


_generators: weakref.WeakSet[Generator] = weakref.WeakSet()
default_generator = Generator(secrets.randbits(64))
default_generator._is_inherited = True
_parents_state: tuple[int, ...] = ()  # that of the default generator at a fork


def draw(op: str, generator: AnyGenerator, k: int) -> State | Key:
    """Take `k` words of each subsequence from any kind of generator, for a later call."""
    if is_compiling():
        return hooks.torch_ops().draw_in_graph(op, generator, k)
    generator = default_generator if generator is None else generator
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if jax and isinstance(generator, jax.Array):
        return hooks.interop("jax_arrays").words_of(op, generator)
    if not (isinstance(generator, Generator) or (torch and isinstance(generator, torch.Generator))):
        kinds = "a numba_phi.Generator, a torch.Generator or a JAX key"
        raise TypeError(f"{op}: generator must be {kinds}, got {generator!r}")
    if jax:
        hooks.interop("jax_arrays").refuse_stateful(op)
    if torch:
        return hooks.interop("torch_random").for_operand(op, generator, k)
    return generator._draw(k)


def seed_worker(worker_seed: int) -> None:
    """Restart the default generator in a data loader's worker, so that a seeded run repeats."""
    seed(int(mixed((*_parents_state, worker_seed % _LIMIT), (), 1, np.uint64)[0]))


def seed(seed: int) -> None:
    """Restart the default generator, which otherwise starts from the system's entropy.

    >>> phi.seed(2026)
    >>> first = phi.poisson([4.0, 40.0])
    >>> phi.seed(2026)
    >>> bool((phi.poisson([4.0, 40.0]) == first).all())
    True
    """
    default_generator.set_state((checks.word("seed", "seed", seed), 0))


def _after_fork() -> None:
    global _parents_state
    for generator in _generators:
        generator._lock = threading.Lock()  # its holder did not survive the fork
    _parents_state = default_generator.get_state()
    seed(secrets.randbits(64))
    default_generator._is_inherited = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
