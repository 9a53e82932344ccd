"""PyTorch tensors, on the CPU and on GPUs."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..core import dtypes
from ..core.backend import chosen
from ..core.kinds import HOST, Allocator, ArrayInfo, ArrayKind, Spec
from ..core.tensor import Shape

_TO_TORCH = {dtype: getattr(torch, dtype.name) for dtype in dtypes.ALL}
_FROM_TORCH = {theirs: ours for ours, theirs in _TO_TORCH.items()}


class TorchKind(ArrayKind):
    def describe(self, x: Any) -> tuple[Spec, int]:
        address, place = x.data_ptr(), x.get_device()
        if not x.is_cuda:
            place = x.device.type, chosen.get()
        recorded = x.requires_grad and torch.is_grad_enabled()
        lazy = x.is_conj() or x.is_neg()
        return (self, x.shape, x.stride(), x.dtype, place, address & 15, recorded, lazy), address

    def info(self, spec: Spec) -> ArrayInfo:
        _, shape, strides, their_dtype, place, phase, recorded, lazy = spec
        if recorded:
            raise TypeError(
                "a tensor requires grad, and its gradient would be lost: "
                "pass x.detach() or call under torch.no_grad()"
            )
        if lazy:
            raise TypeError("a tensor is a lazy view: pass x.resolve_conj().resolve_neg()")
        if their_dtype not in _FROM_TORCH:
            raise TypeError(f"tensors of {their_dtype} are not supported")
        dtype = _FROM_TORCH[their_dtype]
        layout = tuple(shape), tuple(stride * dtype.itemsize for stride in strides), dtype
        if isinstance(place, int):
            return ArrayInfo(*layout, place, phase)
        if place[0] != "cpu":
            raise TypeError(f"a tensor must be on the CPU or a CUDA device, not on {place[0]}")
        return ArrayInfo(*layout, HOST, phase, backend=place[1])

    def allocator(self, place: int | str, shape: Shape, dtype: np.dtype) -> Allocator:
        empty, their_dtype = torch.empty, _TO_TORCH[dtype]
        device = torch.device("cpu") if place == HOST else torch.device("cuda", place)

        def allocate(beside: Any) -> tuple[Any, int]:
            tensor = empty(shape, dtype=their_dtype, device=device)
            return tensor, tensor.data_ptr()

        return allocate

    def stream(self, place: int | str) -> Callable[[Any], int]:
        if place == HOST:
            return super().stream(place)
        raw = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # private, and 50 times faster
        if raw is None:
            return lambda x: torch.cuda.current_stream(place).cuda_stream
        return lambda x: raw(place)

    def values(self, x: Any) -> Any:
        return x.detach().resolve_conj().resolve_neg()

    def host_view(self, x: Any) -> np.ndarray:
        if x.dtype == torch.bfloat16:
            return x.detach().view(torch.int16).numpy().view(dtypes.BFLOAT16)
        return x.detach().numpy()

    def mark_written(self, x: Any) -> None:
        if not x.is_inference():
            torch.autograd.graph.increment_version(x)


KIND = TorchKind()
