"""A table's state as a tensor, and what `torch.distributed.checkpoint` needs to load one."""

import functools
import io
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..interop.torch.torch_private import no_torch_function

_WEIGHT = re.compile(r"(?<![^.])weight(?=(\.step|\.moments)?$)")  # which 0.2.0 called "anchor"


def load(table: Any, state: Tensor) -> None:
    op = "load_state_dict"
    if not isinstance(state, Tensor) or state.dtype != torch.uint8:
        raise TypeError(f"{op}: the state of an embedding layer must be a uint8 tensor")
    table._guard.run(op, table._from_bytes, op, state.cpu().contiguous().numpy().data)


class TableState(Tensor):
    """A table's file as bytes, which `torch.distributed.checkpoint` takes for an object.

    It would load a tensor only into one of the same size.
    """

    __torch_function__ = no_torch_function
    table: Callable[[], Any] = staticmethod(lambda: None)  # which a copy does not refer to

    def __create_write_items__(self, name: str, _: object) -> list[object]:
        from torch.distributed.checkpoint import metadata, planner

        return [planner.WriteItem(metadata.MetadataIndex(name), planner.WriteItemType.BYTE_IO)]

    def __reduce_ex__(self, protocol: object) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> "TableState":
        return self.clone().as_subclass(TableState)

    def new_empty(self, *args: Any, **options: Any) -> "TableState":
        """Keep the class in the copy that `async_save` makes."""
        return super().new_empty(*args, **options).as_subclass(TableState)


@functools.cache
def extend_planner() -> None:
    """Make the default planner fill a table in place, and read the names of release 0.2.0.

    It only puts a loaded object in the dictionary, and has no hook for either.
    """
    if not torch.distributed.is_available():
        return
    from torch.distributed.checkpoint import DefaultLoadPlanner as Planner

    @functools.wraps(set_up := Planner.set_up_planner)
    def set_up_planner(self: Any, *args: Any, **named: Any) -> None:
        set_up(self, *args, **named)
        saved = self.metadata.state_dict_metadata if self.metadata and self.mappings else {}
        for key in [key for key in self.mappings if key not in saved]:
            if (old := _WEIGHT.sub("anchor", key)) in saved and old not in self.mappings:
                self.state_dict[old] = self.state_dict.pop(key)
                self.mappings[old] = self.mappings.pop(key)

    @functools.wraps(replace := Planner.load_bytes)
    def load_bytes(self: Any, read_item: Any, value: io.BytesIO) -> None:
        state = self.state_dict.get(key := read_item.dest_index.fqn)
        if isinstance(state, TableState) and (table := state.table()) is not None:
            load(table, torch.load(value, weights_only=True))
            value.seek(0)
        elif key.endswith(".params") and isinstance(state, list):  # an optimizer's group
            now = {_WEIGHT.sub("anchor", x): x for x in state if type(x) is str}
            saved = torch.load(value, weights_only=False)
            torch.save([x if x in state else now.get(x, x) for x in saved], value := io.BytesIO())
            value.seek(0)
        replace(self, read_item, value)

    Planner.set_up_planner, Planner.load_bytes = set_up_planner, load_bytes
