"""`TableLayer`: a module whose parameter stands for a table, and whose state is its file."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from . import hooks, states
from .memory import device_of
from .weight import Weight, restored, weight_of

hooks.install()


def scale_of(layer: "TableLayer") -> Weight:
    """Return the parameter that the pickled optimizers of release 0.2.0 name in this way."""
    return layer.weight


class TableLayer(torch.nn.Module):
    weight: Weight
    _checksum: int | None = None  # of the last state that it loaded

    def __init__(self, table: Any) -> None:
        super().__init__()
        self.table = table
        self.weight = weight_of(table, device_of(table._target))

    def register_parameter(self, name: str, param: Any) -> None:
        """Tie this layer to the table of another one's weight.

        A loader such as `from_pretrained` assigns the placeholder of the state that it has set.
        """
        if name == "weight":
            if states.is_placeholder(param, self._checksum):
                return
            if not isinstance(param, Weight) or type(param.table) is not type(self.table):
                raise TypeError("weight must be that of a like layer: use assign to set rows")
            self.table = param.table
        super().register_parameter(name, param)

    def _trains(self) -> bool:
        """Tell whether autograd has to record a call."""
        weight = self.weight
        if type(weight) is not Weight or (weight.requires_grad and weight.table is not self.table):
            raise RuntimeError("the layer's weight or its table was replaced: make a new layer")
        return weight.requires_grad and torch.is_grad_enabled()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow `to` and its like. The rows stay float32."""
        probe = fn(torch.zeros(1, device=self.weight.device))
        if probe.is_cpu and probe.is_shared():
            raise RuntimeError("share_memory: processes cannot share a table: shard it")
        self.weight.move(probe.device)
        weight, self._parameters["weight"] = self.weight, None
        try:
            return super()._apply(fn, recurse)
        finally:
            self._parameters["weight"] = weight

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if (anchor := self._parameters.pop("anchor", None)) is not None:  # of release 0.2.0
            self.weight = restored(self.table, anchor, anchor.requires_grad, anchor)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._save_to_state_dict(destination, prefix, *args)
        file = destination[f"{prefix}_extra_state"]
        destination[f"{prefix}weight"] = states.weight_beside(file, self.table)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        key, missing = f"{prefix}weight", args[2]
        weight, file = state.get(key), state.get(f"{prefix}_extra_state")
        if weight is not None and weight.shape[:1] != (1,):
            raise RuntimeError(f"load_state_dict: {key} is a dense table: use assign")
        if weight is not None and (
            file is None
            or not (weight.ndim == 1 or states.is_placeholder(weight, states.checksum(file)))
        ):
            states.refuse(f"load_state_dict of {key}")
        state = {k: x for k, x in state.items() if k not in (key, f"{prefix}anchor")}
        super()._load_from_state_dict(state, prefix, *args)
        missing[:] = [each for each in missing if each != key]

    def extra_repr(self) -> str:
        return repr(self.table)

    def get_extra_state(self) -> Tensor:
        """Return the bytes of the file that `save` would write."""
        return states.file_of(self.table)

    def set_extra_state(self, state: Tensor) -> None:
        """Replace the table's rows with those of a table of the same kind and size."""
        states.load(self.table, state)
        self._checksum = states.checksum(state)
