"""Atomic updates of integers in memory. Each returns what was there before."""

import threading
from collections.abc import Callable
from typing import Any

from ..jit import Emitter, Typed, primitive
from .memory import address_of

_lock = threading.Lock()


def _element_type(typing: Any, pointer: Any, *others: Any) -> Any:
    return pointer.dtype


def _emit_update(operation: str) -> Callable[..., Any]:
    def emit(e: Emitter, pointer: Typed, offset: Typed, value: Typed) -> Any:
        place, operand = address_of(e, pointer, offset), e.cast(value, e.result_type)
        return e.builder.atomic_rmw(operation, place, operand, "monotonic")

    return emit


def _update(pointer: Any, offset: Any, change: Callable[[Any], Any]) -> Any:
    with _lock:
        before = pointer[offset]
        pointer[offset] = change(before)
    return before


@primitive(_element_type, _emit_update("add"))
def atomic_add(pointer: Any, offset: Any, value: Any) -> Any:
    return _update(pointer, offset, lambda before: before + value)


@primitive(_element_type, _emit_update("max"))
def atomic_max(pointer: Any, offset: Any, value: Any) -> Any:
    return _update(pointer, offset, lambda before: max(before, value))


def _emit_claim(e: Emitter, pointer: Typed, offset: Typed, value: Typed) -> Any:
    place, new = address_of(e, pointer, offset), e.cast(value, e.result_type)
    pair = e.builder.cmpxchg(place, new.type(0), new, "monotonic", "monotonic")
    return e.builder.extract_value(pair, 0)


@primitive(_element_type, _emit_claim)
def atomic_claim(pointer: Any, offset: Any, value: Any) -> Any:
    """Store `value` if the element is zero."""
    return _update(pointer, offset, lambda before: before or value)
