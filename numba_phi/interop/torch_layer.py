"""`TableLayer`: a module whose parameter stands for a table, and whose state is its file."""

import functools
import io
import weakref
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from . import torch_hooks
from .torch_memory import device_of
from .torch_weight import Weight, restored, weight_of

torch_hooks.install()


def scale_of(layer: "TableLayer") -> Weight:
    """Return the parameter that the pickled optimizers of release 0.2.0 name in this way."""
    return layer.weight


def _load(table: Any, state: Tensor) -> None:
    op = "load_state_dict"
    if not isinstance(state, Tensor) or state.dtype != torch.uint8:
        raise TypeError(f"{op}: the state of an embedding layer must be a uint8 tensor")
    table._guard.run(op, table._from_bytes, op, state.cpu().contiguous().numpy().data)


class _State(Tensor):
    """A table's file as bytes, which `torch.distributed.checkpoint` takes for an object.

    It would load a tensor only into one of the same size.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl
    table: Callable[[], Any] = staticmethod(lambda: None)  # which a copy does not refer to

    def __create_write_items__(self, name: str, _: object) -> list[object]:
        from torch.distributed.checkpoint import metadata, planner

        return [planner.WriteItem(metadata.MetadataIndex(name), planner.WriteItemType.BYTE_IO)]

    def __reduce_ex__(self, protocol: object) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> "_State":
        return self.clone().as_subclass(_State)

    def new_empty(self, *args: Any, **options: Any) -> "_State":
        """Keep the class in the copy that `async_save` makes."""
        return super().new_empty(*args, **options).as_subclass(_State)


@functools.cache
def _load_states_in_place() -> None:
    """Extend the default planner, which only puts a loaded object in the dictionary.

    It has no hook for that, and a table must be filled as the model's other weights are.
    """
    from torch.distributed.checkpoint import DefaultLoadPlanner

    @functools.wraps(replace := DefaultLoadPlanner.load_bytes)
    def load_bytes(self: Any, read_item: Any, value: io.BytesIO) -> None:
        state = self.state_dict.get(read_item.dest_index.fqn)
        if isinstance(state, _State) and (table := state.table()) is not None:
            _load(table, torch.load(value, weights_only=True))
            value.seek(0)
        replace(self, read_item, value)

    DefaultLoadPlanner.load_bytes = load_bytes


class TableLayer(torch.nn.Module):
    weight: Weight

    def __init__(self, table: Any) -> None:
        super().__init__()
        self.table = table
        self._take(weight_of(table, device_of(table._target)))

    def _take(self, weight: Weight) -> None:
        self.weight = weight
        self._non_persistent_buffers_set.add("weight")  # so `set_state_dict` wants no such key

    def register_parameter(self, name: str, param: Any) -> None:
        """Tie this layer to the table of another one's weight."""
        if name == "weight":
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
            self._take(restored(self.table, anchor, anchor.requires_grad, anchor))

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._save_to_state_dict(destination, prefix, *args)
        del destination[f"{prefix}weight"]

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        state, missing = {k: x for k, x in state.items() if k != f"{prefix}anchor"}, args[2]
        if f"{prefix}weight" in state:
            raise RuntimeError(f"load_state_dict: {prefix}weight is a dense table: use assign")
        super()._load_from_state_dict(state, prefix, *args)
        missing[:] = [key for key in missing if key != f"{prefix}weight"]

    def extra_repr(self) -> str:
        return repr(self.table)

    def get_extra_state(self) -> Tensor:
        """Return the bytes of the file that `save` would write."""
        if torch.distributed.is_available():
            _load_states_in_place()
        content = self.table._content("state_dict")
        state = torch.frombuffer(content, dtype=torch.uint8).as_subclass(_State)
        state.table = weakref.ref(self.table)
        return state

    def set_extra_state(self, state: Tensor) -> None:
        """Replace the table's rows with those of a table of the same kind and size."""
        _load(self.table, state)
