"""Random state beside PyTorch: its generators, recomputation, `vmap` and a loader's workers."""

import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core import generator as ours
from ...core.dispatch import hooks
from ...core.generator import Drawn, Generator, Key, State, Theirs, Undrawn, mixed
from ...core.tensor import Array, Shape
from .. import recompute
from ..recompute import AnyState, history
from . import torch_private
from .torch_private import (
    Level,
    batches,
    is_transforming,
    may_be_checkpointed,
    mode_is_tracing,
    outside_transforms,
)

_offset_lock = threading.Lock()

# ---- PyTorch's generators ----


def _their_words(generator: torch.Generator, shape: Shape) -> Tensor:
    return torch.randint(2**32, shape, generator=generator, device=generator.device)


def _from_theirs(generator: torch.Generator, k: int) -> State | Key:
    """A CUDA generator is Philox too. Another gives a seed, as does one in a CUDA graph."""
    if generator.device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
        with _offset_lock:
            offset = generator.get_offset()
            generator.set_offset(offset + k)
        return generator.initial_seed(), offset
    with outside_transforms():
        words = _their_words(generator, (2,))
        high, low = words.unbind() if words.is_cuda else words.tolist()
    return Key(high, low) if words.is_cuda else (high << 32 | low, 0)


class Default(Theirs):
    """PyTorch's default generator for a device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @functools.cached_property
    def generator(self) -> torch.Generator:
        is_cuda = self.device.type == "cuda"
        return (
            torch.cuda.default_generators[self.device.index] if is_cuda else torch.default_generator
        )

    def gives_keys(self) -> bool:
        if self.device.type != "cuda" or torch.compiler.is_dynamo_compiling() or mode_is_tracing():
            return False
        return torch.cuda.is_current_stream_capturing()

    def _advance(self, k: int) -> State | Key:
        return _from_theirs(self.generator, k)


default_on = functools.cache(Default)


def device_of(tensors: Sequence[Tensor]) -> torch.device:
    """Return where a call runs, whose 0-d tensors may be on the host."""
    for x in tensors:
        if not x.is_cpu:
            return x.device
    return torch.device("cpu")


def default_for(tensors: Sequence[Tensor]) -> Default:
    return default_on(device_of(tensors))


def seed_if_in_worker() -> None:
    if worker := torch.utils.data.get_worker_info():
        ours.seed_worker(worker.seed)


# ---- Recomputation ----


def repeatably(generator: Any, advance: Callable[[int], AnyState], k: int) -> AnyState:
    """Advance any generator, or give a recomputation what its forward pass got."""
    if not (is_inside := may_be_checkpointed()) and torch.is_grad_enabled():
        return advance(k)
    theirs = generator.generator if isinstance(generator, Default) else generator
    watch: Callable[[State], None] | None = None
    if torch_private.backward_pass_id() < 0:
        seed = id(theirs) if isinstance(theirs, torch.Generator) else None
        is_awaited = is_inside and torch_private.is_in_recorded_function()
        watch = functools.partial(history.add, seed=seed, is_awaited=is_awaited)
    elif torch.is_grad_enabled() or torch_private.is_in_recorded_function():
        watch = history.check
    is_restored = theirs in (torch.default_generator, *torch.cuda.default_generators)
    around = torch_private.checkpoints() if is_inside else ()
    return recompute.repeatably(around, generator, lambda: advance(k), watch, is_restored)


# ---- Lazy operands ----


def for_operand(op: str, generator: Generator | Default | torch.Generator, k: int) -> State | Key:
    """Draw the state of a lazy operand, which a tracer or `vmap` may have to see."""
    if mode_is_tracing():
        return hooks.torch_ops().draw_in_graph(op, generator, k)
    depth = is_transforming() and keyed_depth(op)
    if not isinstance(generator, torch.Generator):
        state = generator._draw(k)
        return _for_samples_of(state, depth) if depth else state
    if depth:
        return repeatably(generator, lambda _: keys(lambda n: _their_words(generator, n), depth), k)
    return repeatably(generator, functools.partial(_from_theirs, generator), k)


def surroundings(op: str) -> tuple[int, bool]:
    """Return the `keyed_depth` of an operand that is being made, and whether that is traced."""
    return keyed_depth(op) if is_transforming() else 0, mode_is_tracing()


def for_undrawn(undrawn: Undrawn, tensors: Sequence[Tensor]) -> State | Key:
    """Draw as the operand would have where it was made, which may be outside `vmap` or a trace."""
    generator = default_for(tensors)
    if not mode_is_tracing():
        return undrawn.draw(generator, _for_samples_of)
    if undrawn.is_traced:
        return hooks.torch_ops().undrawn_in_graph(undrawn, tensors)
    with torch_private.outside_modes():
        return undrawn.draw(generator, _for_samples_of)


def is_concrete(x: Tensor) -> bool:
    """Tell whether a tensor that a graph has made on the host may be read now."""
    return type(x) is Tensor and not mode_is_tracing()


def settled(scalars: Sequence[Any]) -> list[Any]:
    """Put numbers in place of the states that a graph has drawn, where those are known."""
    return [
        x.state.tolist()[x.word] if type(x) is Drawn and is_concrete(x.state) else x
        for x in scalars
    ]


# ---- Under torch.vmap ----


def keyed_depth(op: str) -> int:
    """Count the levels of `vmap` that ask for a seed for each sample."""
    if batches("error"):
        raise RuntimeError(f'{op}: under torch.vmap, randomness must be "different" or "same"')
    return len(batches("different"))


def words_from(state: State, shape: Sequence[int]) -> Tensor:
    return torch.from_numpy(
        mixed(state, (), math.prod(shape), np.uint32).astype("i8").reshape(shape)
    )


def _for_samples_of(state: State | Key, depth: int) -> Key:
    """Derive a key for each sample from one state. Philox needs only that the keys differ."""

    def words(shape: Shape) -> Tensor:
        if not isinstance(state, Key):
            return words_from(state, shape)
        steps = torch.arange(math.prod(shape), device=state.low.device).view(shape)
        return (torch.stack(state) + steps) % 2**32

    return keys(words, depth)


def _for_samples(levels: list[Level], make: Callable[[Shape], Tensor]) -> Tensor:
    """Make an ordinary tensor that has a first axis for each level, and hand those to `vmap`."""
    shape = tuple(each.batch_size() for each in levels)
    with outside_transforms():
        x = make(shape)
    for each in levels:
        x = torch_private.add_batch(x, 0, each.level())
    return x


def keys(make_words: Callable[[Shape], Tensor], depth: int) -> Key:
    """Give each sample of the outermost levels a key, out of 32-bit words."""
    levels = batches("different")[:depth]
    return Key(*_for_samples(levels, lambda shape: make_words((*shape, 2))).unbind())


def for_each_sample(x: Array) -> Array:
    """Repeat a random operator's input along the batches that lack it and want different noise."""
    if not (is_transforming() and isinstance(x, Tensor)):
        return x
    own, outer = set(), x
    while (inner := torch.func.debug_unwrap(outer, recurse=False)) is not outer:
        own.add(torch_private.level_of(outer))
        outer = inner
    if not (lacking := [each for each in batches("different") if each.level() not in own]):
        return x
    return torch.where(_for_samples(lacking, lambda n: torch.ones(n, device=x.device) > 0), x, x)
