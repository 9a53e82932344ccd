"""The names that pickles use: public ones in new pickles, and a table of those in old ones."""

import importlib
import sys
from types import ModuleType
from typing import Any

# For each module that a release's pickles name, where its contents are now.
MOVED = {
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


class _Moved(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # tools that go through `sys.modules` must import nothing
            raise AttributeError(name)
        now = MOVED[self.__name__.partition(".")[2]]
        return getattr(importlib.import_module(f"{__package__}.{now}"), name)


sys.modules.update({(name := f"{__package__}.{old}"): _Moved(name) for old in MOVED})
