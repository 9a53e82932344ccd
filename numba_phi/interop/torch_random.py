"""Random state beside PyTorch: its generators, recomputation, `vmap` and a loader's workers."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _current_graph_task_id,
    _DisableFuncTorch,
    _functorch,
    _is_fwd_grad_enabled,
)
from torch._C._autograd import _top_saved_tensors_default_hooks
from torch._functorch.pyfunctorch import retrieve_all_functorch_interpreters
from torch.utils import _python_dispatch as modes

from ..core.dispatch import hooks
from ..core.generator import Generator, Key, State, mixed, seed_worker
from ..core.tensor import Array, Shape
from .checkpoints import AnyState, Checkpoint, frames_of, has_drawn, repeatably
from .torch_arrays import mode_is_tracing


def _checkpoints() -> Iterator[Checkpoint]:
    """Yield the checkpoints around this call, innermost first."""
    for frame in frames_of("torch.utils.checkpoint"):
        name, known, replay = frame.f_code.co_name, frame.f_locals, None
        if "gen" in known:  # the function that holds it differs between versions
            holder = known["gen"].gi_frame.f_locals.get("new_frame")
        elif name == "unpack_hook":
            holder, replay = known["frame"], known["gid"]
            if not has_drawn(holder):
                raise RuntimeError(
                    "a checkpoint's recomputation draws random numbers, but its forward pass was "
                    f"not seen to: the two differ, or PyTorch {torch.__version__} is too new"
                )
        else:
            holder = known.get("ctx")
            replay = _current_graph_task_id() if name == "backward" else None
        if holder is not None:
            yield holder, replay


def _may_be_checkpointed() -> bool:
    is_plain = _is_fwd_grad_enabled() and _current_graph_task_id() < 0
    return not is_plain or _top_saved_tensors_default_hooks(True) is not None


def _repeatably(generator: object, draw: Callable[[], AnyState]) -> AnyState:
    is_restored = generator in (torch.default_generator, *torch.cuda.default_generators)
    return repeatably(_checkpoints(), generator, draw, is_restored)


def advance(generator: Generator, k: int) -> State:
    """Advance a generator of ours."""
    if generator._is_inherited and (worker := torch.utils.data.get_worker_info()):
        seed_worker(worker.seed)
    if _may_be_checkpointed():
        return _repeatably(generator, lambda: generator._advance(k))
    return generator._advance(k)


def for_operand(op: str, generator: Generator | torch.Generator, k: int) -> State | Key:
    """Draw the state of a lazy operand, which a tracer or `vmap` may have to see."""
    if modes._is_in_torch_dispatch_mode and mode_is_tracing():
        return hooks.torch_ops().draw_in_graph(op, generator, k)
    is_keyed = _are_functorch_transforms_active() and needs_keys(op)
    if isinstance(generator, Generator):
        state = generator._draw(k)
        return keys(lambda shape: words_from(state, shape)) if is_keyed else state
    if is_keyed:
        return _repeatably(generator, lambda: keys(lambda shape: _their_words(generator, shape)))
    if _may_be_checkpointed():
        return _repeatably(generator, lambda: _from_theirs(generator, k))
    return _from_theirs(generator, k)


def _their_words(generator: torch.Generator, shape: Shape) -> Tensor:
    return torch.randint(2**32, shape, generator=generator, device=generator.device)


def _from_theirs(generator: torch.Generator, k: int) -> State | Key:
    """A CUDA generator is Philox too. Another gives a seed, as does one in a CUDA graph."""
    if generator.device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
        offset = generator.get_offset()
        generator.set_offset(offset + k)
        return generator.initial_seed(), offset
    with _DisableFuncTorch():
        words = _their_words(generator, (2,))
        high, low = words.unbind() if words.is_cuda else words.tolist()
    return Key(high, low) if words.is_cuda else (high << 32 | low, 0)


# ---- Under torch.vmap ----


def _batches(randomness: str) -> list[Any]:
    """Return the levels of `vmap` that have this option, outermost first."""
    levels: list[Any] = retrieve_all_functorch_interpreters()
    return [x for x in levels if hasattr(x, "randomness") and x.randomness() == randomness]


def needs_keys(op: str) -> bool:
    """Tell whether `vmap` asks for a seed for each sample."""
    if _batches("error"):
        raise RuntimeError(f'{op}: under torch.vmap, randomness must be "different" or "same"')
    return bool(_batches("different"))


def words_from(state: State, shape: Sequence[int]) -> Tensor:
    return torch.from_numpy(
        mixed(state, (), math.prod(shape), np.uint32).astype("i8").reshape(shape)
    )


def _for_samples(levels: list[Any], make: Callable[[Shape], Tensor]) -> Tensor:
    """Make an ordinary tensor that has a first axis for each level, and hand those to `vmap`."""
    shape = tuple(each.batch_size() for each in levels)
    with _DisableFuncTorch():
        x = make(shape)
    for each in levels:
        x = _functorch._add_batch_dim(x, 0, each.level())
    return x


def keys(make_words: Callable[[Shape], Tensor]) -> Key:
    """Give each sample a key, out of 32-bit words."""
    return Key(*_for_samples(_batches("different"), lambda shape: make_words((*shape, 2))).unbind())


def for_each_sample(x: Array) -> Array:
    """Repeat a random operator's input along the batches that lack it and want different noise."""
    if not (_are_functorch_transforms_active() and isinstance(x, Tensor)):
        return x
    own, inner = set(), x
    while _functorch.is_functorch_wrapped_tensor(inner):
        own.add(_functorch.maybe_get_level(inner))
        inner = _functorch.get_unwrapped(inner)
    if not (lacking := [each for each in _batches("different") if each.level() not in own]):
        return x
    return torch.where(_for_samples(lacking, lambda n: torch.ones(n, device=x.device) > 0), x, x)
