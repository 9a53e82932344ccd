"""A layer's two entries in a `state_dict`, and what `torch.distributed.checkpoint` needs for them.

One entry is the table's file. The other is a `weight`, which PyTorch's tools want for each
parameter. Its values follow from the file's checksums, so it shows when it was changed by itself.
"""

import functools
import io
import re
import weakref
import zlib
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from ..interop.torch.torch_private import leaves_of
from ..sparse.embedding.embedding_table import MAX_DIM
from .keyed import width_of
from .weight import Weight

_WEIGHT = re.compile(r"(?<![^.])weight(?=(\.step|\.moments)?$)")  # which 0.2.0 called "anchor"
# The table of each entry that a layer has made. Views share its memory, and copies do not.
_tables: "weakref.WeakKeyDictionary[torch.UntypedStorage, Any]" = weakref.WeakKeyDictionary()


def refuse(op: str) -> NoReturn:
    raise RuntimeError(
        f"{op}: the weight in the state of a phi.nn layer is a placeholder, and its rows are in "
        "the _extra_state beside it. Keep or drop the two together, leave them out of averages "
        "and edits, and use the layer's export and assign"
    )


def checksum(file: Tensor) -> int:
    """Sum up the end of some bytes, which is where a table's file has its own checksums."""
    return zlib.crc32(file.as_subclass(Tensor)[-512:].cpu().contiguous().numpy())


def _placeholder(width: int, seed: int) -> Tensor:
    return torch.from_numpy(np.random.RandomState(seed).rand(1, width).astype(np.float32))


def is_placeholder(weight: object, seed: int | None) -> bool:
    """Tell whether this is the weight beside a file with some checksum, in any precision."""
    if seed is None or not isinstance(weight, Tensor) or isinstance(weight, Weight):
        return False
    own, dtypes = _placeholder(weight.numel(), seed), (torch.float32, torch.half, torch.bfloat16)
    return any(torch.equal(weight.detach().cpu().float(), own.to(x).float()) for x in dtypes)


def _entry(x: Tensor, table: Any) -> Tensor:
    _tables[_memory(x)] = weakref.ref(table)
    return x.as_subclass(TableState)


def file_of(table: Any) -> Tensor:
    extend_planner()
    return _entry(torch.frombuffer(table._content("state_dict"), dtype=torch.uint8), table)


def weight_beside(file: Tensor, table: Any) -> Tensor:
    return _entry(_placeholder(width_of(table), checksum(file)), table)


def load(table: Any, file: Tensor) -> None:
    op = "load_state_dict"
    if not isinstance(file, Tensor) or file.dtype != torch.uint8:
        raise TypeError(f"{op}: the state of an embedding layer must be a uint8 tensor")
    table._guard.run(op, table._from_bytes, op, file.cpu().contiguous().numpy().data)


def _memory(x: Tensor) -> torch.UntypedStorage:
    return x.as_subclass(Tensor).untyped_storage()


def _bytes(memory: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(memory)


def _table_of(x: object) -> Any:
    table = _tables.get(_memory(x)) if isinstance(x, TableState) else None
    return table and table()


class TableState(Tensor):
    """A write to a dense layer's state changes the layer. Here it loads a whole file, or raises."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), named: Any = None) -> Any:
        def ends() -> list[bytes]:
            return [_bytes(x)[-4 * MAX_DIM :].numpy().tobytes() for x in watched]

        watched = [_memory(x) for x in leaves_of((args, named)) if _table_of(x) is not None]
        before, result = ends(), super().__torch_function__(func, types, args, named)
        table = _table_of(args[0]) if func is Tensor.copy_ else None
        if table is not None and result.dtype is torch.uint8:
            load(table, _bytes(watched[0]))
        elif ends() != before:
            refuse(func.__name__)
        return result

    def __reduce_ex__(self, protocol: object) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.clone()


def _make_room(state: dict[str, Any], key: str, saved: dict[str, Any]) -> None:
    """Let a file's entry take the size of the saved one, and let its weight be written to."""
    file, name = state[key], key.removesuffix("_extra_state") + "weight"
    if (size := getattr(saved[key], "size", file.shape)) != file.shape:
        table = _tables.get(_memory(file))
        file.set_(file.new_empty(size))
        _tables[_memory(file)] = table
    if isinstance(weight := state.get(name), TableState):
        if name not in saved:  # which leaves it as release 0.2.0 had it
            weight.set_(weight.new_zeros(1))
        state[name] = weight.as_subclass(Tensor)


@functools.cache
def extend_planner() -> None:
    """Make the default planner load a table of any size, and the checkpoints of release 0.2.0.

    Those have other names, and hold a table as an object. The planner has no hook for any of this.
    """
    if not torch.distributed.is_available():
        return
    from torch.distributed.checkpoint import DefaultLoadPlanner as Planner

    @functools.wraps(set_up := Planner.set_up_planner)
    def set_up_planner(self: Any, *args: Any, **named: Any) -> None:
        set_up(self, *args, **named)
        saved = self.metadata.state_dict_metadata if self.metadata else {}
        for key, x in list(self.state_dict.items()):
            if isinstance(x, TableState) and x.dtype is torch.uint8 and key in saved:
                _make_room(self.state_dict, key, saved)
        for key in [key for key in self.mappings if key not in saved]:
            if (old := _WEIGHT.sub("anchor", key)) in saved and old not in self.mappings:
                self.state_dict[old] = self.state_dict.pop(key)
                self.mappings[old] = self.mappings.pop(key)

    @functools.wraps(replace := Planner.load_bytes)
    def load_bytes(self: Any, read_item: Any, value: io.BytesIO) -> None:
        state = self.state_dict.get(key := read_item.dest_index.fqn)
        if (table := _table_of(state)) is not None:
            load(table, torch.load(value, weights_only=True))
            value.seek(0)
        elif key.endswith(".params") and isinstance(state, list):  # an optimizer's group
            now = {_WEIGHT.sub("anchor", x): x for x in state if type(x) is str}
            saved = torch.load(value, weights_only=False)
            torch.save([x if x in state else now.get(x, x) for x in saved], value := io.BytesIO())
            value.seek(0)
        replace(self, read_item, value)

    Planner.set_up_planner, Planner.load_bytes = set_up_planner, load_bytes
