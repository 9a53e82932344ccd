"""`Generator`: the seed and offset behind random operators."""

import multiprocessing
import os
import secrets
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from . import checks, handles
from .dispatch import hooks, is_compiling, running_operator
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
        return repeatably(self, self._advance, k)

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
            self._state, self._spawned = checked, 0

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._state, {"_spawned": self._spawned} if self._spawned else None

    def __repr__(self) -> str:
        return f"Generator(seed={self.seed}, offset={self.offset})"


class Theirs:
    """A framework's default generator for one device."""

    def gives_keys(self) -> bool:
        """Tell whether its next state is a `Key`."""
        raise NotImplementedError

    def _advance(self, k: int) -> State | Key:
        raise NotImplementedError

    def _draw(self, k: int) -> State | Key:
        return repeatably(self, self._advance, k)


def repeatably(generator: object, advance: Callable[[int], Any], k: int) -> Any:
    """Advance for a random operator, which a framework may be running for the second time."""
    if "torch" in sys.modules:
        draw, args = hooks.interop("torch.torch_random").repeatably, (generator, advance, k)
    else:
        draw, args = advance, (k,)  # type: ignore[assignment]
    if "paddle" in sys.modules:
        return hooks.interop("paddle_random").repeatably(generator, lambda: draw(*args))
    return draw(*args)


# ---- The default generator ----


class _Default(Generator):
    is_seeded = False  # by `seed`, so that it serves a framework's tensors too
    is_inherited = True  # nothing has restarted it in this process


_generators: weakref.WeakSet[Generator] = weakref.WeakSet()
default_generator = _Default(secrets.randbits(64))
_parents_state: tuple[int, ...] = ()  # that of a seeded default generator at a fork
_SEEDED = "numba_phi_is_seeded"


def _bequest() -> dict[str, Any]:
    """Return the settings that `multiprocessing` hands to a child, however that is started."""
    return multiprocessing.current_process()._config  # type: ignore[attr-defined]


def is_seeded() -> bool:
    """Tell whether `seed` has been called, in this process or before it became a worker."""
    if default_generator.is_inherited and "torch" in sys.modules:
        hooks.interop("torch.torch_random").seed_if_in_worker()
    return default_generator.is_seeded


_FRAMEWORKS = {"torch": "torch.torch_random", "paddle": "paddle_random"}


def _tensors_among(arrays: Sequence[object], framework: str) -> list[Array]:
    module = sys.modules.get(framework)
    return [x for x in arrays if isinstance(x, module.Tensor)] if module else []


def _refuse_in_operator() -> None:
    if name := running_operator.get():
        raise TypeError(
            f"{name}: a framework may run the body of an Operator again, so it cannot draw from "
            "the default generator: pass it a seed, and make a Generator of that"
        )


def default_for(*arrays: object) -> Generator | Theirs:
    """Return the generator for a call on these arrays that was given none."""
    if is_compiling():
        return hooks.torch_ops().default_in_graph(arrays)
    _refuse_in_operator()
    for framework, module in () if is_seeded() else _FRAMEWORKS.items():
        if tensors := _tensors_among(arrays, framework):
            return hooks.interop(module).default_for(tensors)
    return default_generator


class Undrawn:
    """The state of an operand that waits for its first call, whose arrays pick the generator."""

    def __init__(self, op: str, k: int, depth: int = 0, is_traced: bool = False) -> None:
        """`depth` counts the levels of `torch.vmap` whose samples each get a key."""
        self.op, self.k, self.depth, self.is_traced = op, k, depth, is_traced
        self.state: Any = None

    def beside(self, arrays: Sequence[object]) -> State | Key:
        """Return the state for a call on these arrays, which is the same for every call."""
        if is_compiling():
            return hooks.torch_ops().undrawn_in_graph(self, arrays)
        if (tensors := _tensors_among(arrays, "torch")) or self.depth:
            return hooks.interop("torch.torch_random").for_undrawn(self, tensors)
        if tensors := _tensors_among(arrays, "paddle"):
            return self.draw(hooks.interop("paddle_random").default_for(tensors))
        # The samples of a seed must not depend on an operand from before it.
        return self.draw(Generator(secrets.randbits(64)) if is_seeded() else default_generator)

    def draw(self, generator: Generator | Theirs, keys: Any = None) -> State | Key:
        """Advance in each call, so that a recomputation of the first one advances as that did."""

        def advance(k: int) -> State | Key | None:
            state = generator._advance(k)
            return None if self.state else keys(state, self.depth) if self.depth else state

        state = repeatably(generator, advance, self.k)
        self.state = self.state or state
        return self.state


def draw_or_wait(op: str, generator: AnyGenerator, k: int) -> State | Key | Undrawn:
    """Draw for a lazy operand, unless the generator depends on the arrays of its call."""
    if generator is not None:
        return draw(op, generator, k)
    if is_compiling():
        if default_generator.is_seeded:
            return draw(op, default_generator, k)
        return Undrawn(op, k, hooks.torch_ops().keyed_depth(op), True)
    _refuse_in_operator()
    if is_seeded() or not ("torch" in sys.modules or "paddle" in sys.modules):
        return draw(op, default_generator, k)
    if "jax" in sys.modules:
        hooks.interop("jax.jax_arrays").refuse_stateful(op)
    if "torch" in sys.modules:
        return Undrawn(op, k, *hooks.interop("torch.torch_random").surroundings(op))
    return Undrawn(op, k)


def draw(op: str, generator: AnyGenerator, k: int) -> State | Key:
    """Take `k` words of each subsequence from any kind of generator, for a later call."""
    if is_compiling():
        return hooks.torch_ops().draw_in_graph(op, generator, k)
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if jax and isinstance(generator, jax.Array):
        return hooks.interop("jax.jax_arrays").words_of(op, generator)
    is_known = isinstance(generator, (Generator, Theirs))
    if not (is_known or (torch and isinstance(generator, torch.Generator))):
        kinds = "a numba_phi.Generator, a torch.Generator or a JAX key"
        raise TypeError(f"{op}: generator must be {kinds}, got {generator!r}")
    if jax:
        hooks.interop("jax.jax_arrays").refuse_stateful(op)
    if torch:
        return hooks.interop("torch.torch_random").for_operand(op, generator, k)
    return generator._draw(k)


def _restart(seed: int, *, is_seeded: bool, is_inherited: bool = False) -> None:
    default_generator.set_state((seed, 0))
    default_generator.is_seeded, default_generator.is_inherited = is_seeded, is_inherited


def seed_worker(worker_seed: int) -> None:
    """Restart the default generator in a data loader's worker, so that a seeded run repeats."""
    [own] = mixed((*_parents_state, worker_seed % _LIMIT), (), 1, np.uint64)
    _restart(int(own), is_seeded=_SEEDED in _bequest())


def seed(seed: int) -> None:
    """Restart the default generator, and use it for all arrays from now on.

    Until then, a call on PyTorch's or Paddle's tensors draws from that framework's generator, and
    any other from one that starts from the system's entropy.

    >>> phi.seed(2026)
    >>> first = phi.poisson([4.0, 40.0])
    >>> phi.seed(2026)
    >>> bool((phi.poisson([4.0, 40.0]) == first).all())
    True
    """
    _restart(checks.word("seed", "seed", seed), is_seeded=True)
    _bequest()[_SEEDED] = True


def _after_fork() -> None:
    global _parents_state
    for generator in _generators:
        generator._lock = threading.Lock()  # its holder did not survive the fork
    was_seeded = default_generator.is_seeded
    _parents_state = default_generator.get_state() if was_seeded else ()
    _restart(secrets.randbits(64), is_seeded=was_seeded, is_inherited=True)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
