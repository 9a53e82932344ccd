"""Random state beside PyTorch: its generators, recomputation, `vmap` and a loader's workers."""

import inspect
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch._C import _current_graph_task_id, _is_fwd_grad_enabled
from torch._C._autograd import _top_saved_tensors_default_hooks
from torch._functorch.pyfunctorch import retrieve_all_functorch_interpreters
from torch.utils import _python_dispatch as modes
from torch.utils import checkpoint

from ..core.dispatch import hooks
from ..core.generator import Generator, Key, State, mixed, seed_worker
from .torch_arrays import mode_is_tracing


class _Region:
    """The states that a checkpointed function drew, which each recomputation takes again."""

    def __init__(self) -> None:
        self.drawn: list[tuple[weakref.ref[Generator], State]] = []
        self.replays: dict[object, Iterator[tuple[weakref.ref[Generator], State]]] = {}


def _regions() -> Iterator[tuple[_Region, object]]:
    """Yield the checkpoints around this call, innermost first, each with its recomputation or None.

    PyTorch restores only its own generators, and has no hook for others. So this reads the frames
    of `torch.utils.checkpoint`, where both passes hold the same object.
    """
    frame: FrameType | None = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals is vars(checkpoint):
            name, known = frame.f_code.co_name, frame.f_locals
            if name == "checkpoint" and "gen" in known:
                holder, replay = known["gen"].gi_frame.f_locals.get("new_frame"), None
            elif name == "unpack_hook":
                holder, replay = known["frame"], known["gid"]
            else:
                holder, replay = (
                    known.get("ctx"),
                    _current_graph_task_id() if name == "backward" else None,
                )
            if holder is not None:
                yield vars(holder).setdefault("numba_phi_region", _Region()), replay


def advance(generator: Generator, k: int) -> State:
    """Advance a generator, unless a checkpoint is recomputing what it gave before."""
    if generator._is_inherited and (worker := torch.utils.data.get_worker_info()):
        seed_worker(worker.seed)
    is_plain = _is_fwd_grad_enabled() and _current_graph_task_id() < 0
    if is_plain and _top_saved_tensors_default_hooks(True) is None:
        return generator._advance(k)
    recording, state = [], None
    for region, replay in _regions():
        if replay is not None:
            logged = next(region.replays.setdefault(replay, iter(region.drawn)), None)
            state = logged[1] if logged and logged[0]() is generator else None
            break
        recording.append(region)
    state = state or generator._advance(k)
    for region in recording:
        region.drawn.append((weakref.ref(generator), state))
    return state


def for_operand(op: str, generator: Generator | torch.Generator, k: int) -> State | Key:
    """Draw the state of a lazy operand, which a tracer or `vmap` may have to see."""
    if modes._is_in_torch_dispatch_mode and mode_is_tracing():
        return hooks.torch_ops().draw_in_graph(op, generator, k)
    state = (
        advance(generator, k) if isinstance(generator, Generator) else _from_theirs(generator, k)
    )
    if not torch._C._are_functorch_transforms_active():
        return state
    levels: list[Any] = [
        x for x in retrieve_all_functorch_interpreters() if hasattr(x, "randomness")
    ]
    if any(each.randomness() == "error" for each in levels):
        raise RuntimeError(f'{op}: under torch.vmap, randomness must be "different" or "same"')
    levels = [each for each in levels if each.randomness() == "different"]
    if not levels or isinstance(state, Key):
        return state
    shape = *(each.batch_size() for each in levels), 2
    with torch._C._DisableFuncTorch():
        words = torch.from_numpy(
            mixed(state, (), np.prod(shape), np.uint32).astype("i8").reshape(shape)
        )
    for each in levels:
        words = torch._C._functorch._add_batch_dim(words, 0, each.level())
    return Key(*words.unbind())


def _from_theirs(generator: torch.Generator, k: int) -> State | Key:
    """A CUDA generator is Philox too. Another gives a seed, as does one in a CUDA graph."""
    if generator.device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
        offset = generator.get_offset()
        generator.set_offset(offset + k)
        return generator.initial_seed(), offset
    with torch._C._DisableFuncTorch():
        words = torch.randint(2**32, (2,), generator=generator, device=generator.device)
        high, low = words.unbind() if words.is_cuda else words.tolist()
    return Key(high, low) if words.is_cuda else (high << 32 | low, 0)
