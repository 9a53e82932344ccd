"""Random state beside Paddle: its generator, and its recomputation."""

import functools
from collections.abc import Callable, Iterator, Sequence

import paddle
from paddle import Tensor

from ..core.generator import Key, State, Theirs
from . import recompute
from .recompute import AnyState, Checkpoint, frames_of, history


class _Default(Theirs):
    """Paddle's generator for its current device. It gives a seed, which stays beside a GPU."""

    def __init__(self, gpu: int | None) -> None:
        self._gpu = gpu

    def gives_keys(self) -> bool:
        return self._gpu is not None

    def _advance(self, k: int) -> State | Key:
        words = paddle.randint(-(2**31), 2**31 - 1, [2], "int64")  # its bounds are int32
        if self.gives_keys():
            return Key(*(words + 2**31).to(f"gpu:{self._gpu}").unbind())
        high, low = (word + 2**31 for word in words.tolist())
        return high << 32 | low, 0


_ON_HOST = _Default(None)


def default_for(tensors: Sequence[Tensor]) -> Theirs:
    places = [x.place for x in tensors if x.place.is_gpu_place()]
    return _Default(places[0].gpu_device_id()) if places else _ON_HOST


def _checkpoints() -> Iterator[Checkpoint]:
    """Paddle recomputes a whole function each time, so one cycle through its states serves."""
    for frame in frames_of("paddle.distributed.fleet.recompute"):
        name, known = frame.f_code.co_name, frame.f_locals
        if (holder := known.get("ctx", known.get("storage"))) is not None:
            yield holder, 0 if name in ("backward", "unpack") else None


def repeatably(generator: object, draw: Callable[[], AnyState]) -> AnyState:
    is_theirs = isinstance(generator, _Default)
    watch: Callable[[State], None] | None = None
    if not paddle.is_grad_enabled():  # as in the forward pass of a `PyLayer`
        watch = functools.partial(history.add, seed="paddle" if is_theirs else None)
    elif any(frame.f_code.co_name in ("backward", "grad") for frame in frames_of("paddle.")):
        watch = history.check
    return recompute.repeatably(_checkpoints(), generator, draw, watch, is_theirs)
