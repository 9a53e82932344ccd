"""What a snapshot puts in the place of an object, a dictionary or a partial function.

Each is a constant of compiled code. Its type names it, so it stays one when a helper takes it.
"""

import functools
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from ..aliases import NumbaType, Number
from .calls import Callee, Function, TypedCall


@dataclass(eq=False)
class PartialStandIn(Callee):
    """A function with some of its arguments given: a `functools.partial`, or a method."""

    function: object
    args: tuple[object, ...]
    keywords: Mapping[str, object]
    number: int | str  # as for a `Function`
    narrows: bool
    name = "partial"

    @functools.cached_property
    def _callers(self) -> dict[str, Function]:
        return {}

    def resolve(
        self, args: Sequence[NumbaType], keywords: Mapping[str, NumbaType]
    ) -> TypedCall | None:
        """Write out a function that takes these arguments, and passes them on with the others."""
        taken = [f"_taken{k}" for k in range(len(args))]
        scope: dict[str, Any] = {f"_given{k}": x for k, x in enumerate(self.args)}
        passed = [*scope, *taken, *(f"{name}={name}" for name in {**self.keywords, **keywords})]
        source = f"def partial({', '.join([*taken, *keywords])}): return _f({', '.join(passed)})"
        if source not in self._callers:
            made: dict[str, Any] = {}
            exec(
                source, {"__name__": __name__, **scope, **self.keywords, "_f": self.function}, made
            )
            [caller], number = made.values(), f"{self.number}_{zlib.crc32(source.encode())}"
            self._callers[source] = Function(caller, caller, number, self.narrows)
        return self._callers[source].resolve(args, keywords)


class Attributes(Callee):
    """An object, such as a dataclass, with those of its attributes that some function names."""

    def __init__(self, name: str) -> None:
        self.name, self.attributes = name, dict[str, object]()

    def resolve(self, args: Sequence[NumbaType], keywords: Mapping[str, NumbaType]) -> NoReturn:
        raise TypeError(f"a body cannot call a {self.name}: call one of its methods")

    def __eq__(self, other: object) -> bool:
        """Numba compares two constants itself, and would not do as the object's class does."""
        if isinstance(other, Attributes) and other is not self:
            raise TypeError(f"a body cannot compare two of {self.name}: compare their attributes")
        return other is self

    __hash__ = Callee.__hash__


def _subscript(keys: Any, values: Any, key: Number) -> Any:
    for k in range(len(keys)):
        if keys[k] == key:
            return values[k]
    raise KeyError("the dictionary has no such key")


def _get(keys: Any, values: Any, key: Number, default: Any = None) -> Any:
    for k in range(len(keys)):
        if keys[k] == key:
            return values[k]
    return default


def _itself(items: Any) -> Any:
    return items


class Dictionary(Attributes):
    """A key that is a constant finds its value at once, and a number searches for it."""

    def __init__(self, items: Mapping[Any, object], number: str) -> None:
        super().__init__("dictionary")
        self.items, keys, values = items, tuple(items), tuple(items.values())

        def method(name: str, function: Any, *args: object) -> PartialStandIn:
            own = Function(function, function, function.__name__, narrows=False)
            return PartialStandIn(own, args, {}, f"{number}_{name}", narrows=False)

        self.subscript = method("subscript", _subscript, keys, values)
        self.attributes = {
            "get": method("get", _get, keys, values),
            "keys": method("keys", _itself, keys),
            "values": method("values", _itself, values),
            "items": method("items", _itself, tuple(items.items())),
        }

    def __len__(self) -> int:
        return len(self.items)
