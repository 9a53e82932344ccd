"""The names that pickles use: public ones in new pickles, and a table of those in old ones."""

import importlib
import pkgutil
import sys
from types import FunctionType, ModuleType
from typing import Any

# For each module that a release's pickles name, where its contents are now.
_MOVED = {
    "funcs.elementwise": "user.elementwise",
    "funcs.fold_kernel": "user.fold_kernel",
    "funcs.for_range": "user.for_range",
    "funcs.lazy": "user.lazy",
    "funcs.plain_kernel": "user.plain_kernel",
    "funcs.reduce_kernel": "user.reduce_kernel",
    "funcs.scan_kernel": "user.scan_kernel",
    "funcs.transfer": "ops.transfer",
    "funcs.user_kernel": "user.base",
    "interop.torch_layer": "nn.layer",
    "sparse.box_sparse": "sparse.box.box_sparse",
    "sparse.embedding_table": "sparse.embedding.embedding_table",
    "sparse.optimizers": "sparse.box.optimizers",
    "sparse.table": "sparse.box.table",
    "sparse.upkeep": "sparse.storage.table",
}

# What makes each kind of object again. A new pickle names the kind, which must never change.
_MAKERS = {
    "embedding table": "sparse.embedding.embedding_table:unpickled_table",
    "fold kernel": "user.fold_kernel:_made",
    "kernel": "user.base:_unpickled",
    "lazy operand": "user.lazy:unpickled",
    "operator": "custom.operator:made",
    "plain kernel": "user.plain_kernel:_unpickled",
    "table": "sparse.storage.table:unpickled",
    "weight": "nn.weight:restored",
}


def restore(kind: str, /, *args: object, **options: object) -> Any:
    """Make a pickled object again. A pickle calls this `numba_phi._restore`."""
    return pkgutil.resolve_name(f"numba_phi.{_MAKERS[kind]}")(*args, **options)


restore.__module__, restore.__qualname__ = "numba_phi", "_restore"


def publish(scope: dict[str, Any]) -> None:
    """Make pickles name the classes and functions in a module's `__all__` by that module."""
    for item in (scope[name] for name in scope["__all__"]):
        if isinstance(item, type | FunctionType):
            item.__module__ = scope["__name__"]


class _Moved(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # tools that go through `sys.modules` must import nothing
            raise AttributeError(name)
        now = _MOVED[self.__name__.partition(".")[2]]
        return getattr(importlib.import_module(f"numba_phi.{now}"), name)


sys.modules.update({(name := f"numba_phi.{old}"): _Moved(name) for old in _MOVED})
