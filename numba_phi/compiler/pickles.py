"""Pickle functions by value, as a notebook's need, and refuse another Python's bytecode."""

import dis
import io
import pickle
import sys
from types import CodeType
from typing import Any

from numba import cloudpickle

_PYTHON = sys.implementation.cache_tag.encode()
_CODE_ARGUMENT = 6  # the place of the bytecode among the arguments of `CodeType`


def dumps(item: object) -> bytes:
    return _PYTHON + b"\n" + cloudpickle.dumps(item)


def loads(pickled: bytes) -> Any:
    """Release 0.2.0 wrote a bare pickle, which does not name its Python."""
    is_bare = pickled.startswith(pickle.PROTO)
    python, _, rest = (b"", b"", pickled) if is_bare else pickled.partition(b"\n")
    return _Unpickler(rest, python).load()


def _is_this_pythons(bytecode: bytes) -> bool:
    """Tell whether all operations are known, and have the zeroed caches that they have here."""
    offsets = {step[0] for step in dis._unpack_opargs(bytecode)}  # type: ignore[attr-defined]
    operations = {bytecode[k] for k in offsets}
    caches = (bytecode[k : k + 2] for k in range(0, len(bytecode), 2) if k not in offsets)
    known = {code for name, code in dis.opmap.items() if name != "CACHE"}
    return dis.opmap["RESUME"] in operations and operations <= known and not any(map(any, caches))


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, python: bytes) -> None:
        super().__init__(io.BytesIO(pickled))
        self._python = python

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if name != "_builtin_type":
            return found
        return lambda kind: self._code if kind == "CodeType" else found(kind)

    def _code(self, *args: Any) -> CodeType:
        if self._python != _PYTHON and (self._python or not _is_this_pythons(args[_CODE_ARGUMENT])):
            raise pickle.UnpicklingError(
                f"a kernel was pickled by {self._python.decode() or 'another Python'}, whose "
                f"bytecode {_PYTHON.decode()} cannot run: load it with that Python, or define the "
                "kernel again and load only the model's state_dict"
            )
        return CodeType(*args)
