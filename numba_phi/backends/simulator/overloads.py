"""Find the Python code that a GPU runs for a function or a method made with Numba's `extending`."""

import inspect
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any, TypeAlias

from numba.core import errors, types

from ...compiler.aliases import NumbaType

Template: TypeAlias = Any  # Numba's record of one extension

_MODULES = "numba.cuda.typing.templates", "numba.core.typing.templates"
_TARGETS = "cuda", "gpu", "generic"  # from the one that a GPU prefers
_by_function: dict[int, list[Template]] = defaultdict(list)  # by `id`; a registry keeps it alive
_read: dict[str, int] = defaultdict(int)  # how much of each registry is in the above


def _registries() -> Iterator[tuple[str, Any]]:
    for name in _MODULES:
        if registry := getattr(sys.modules.get(name), "builtin_registry", None):
            yield name, registry


def _for_a_gpu(templates: Iterable[Template]) -> list[Template]:
    ranked = [(getattr(x, "metadata", {}).get("target", "generic"), x) for x in templates]
    return [x for target in _TARGETS for own, x in ranked if own == target]


def _is_a_users(function: Any) -> bool:
    """Tell whether some code is neither Numba's nor ours. Numba's tests are its users."""
    parts = str(getattr(function, "__module__", "")).split(".")
    return parts[0] not in ("numba", "numba_cuda", "numba_phi") or "tests" in parts


def templates_of(function: object) -> list[Template]:
    """List all that has been registered for a GPU's calls of a function."""
    for name, registry in _registries():
        for item, kind in registry.globals[_read[name] :]:
            _by_function[id(item)] += getattr(kind, "templates", ())
        _read[name] = len(registry.globals)
    return _for_a_gpu(_by_function.get(id(function), ()))


def overloads_of(function: object, users_only: bool = False) -> list[Template]:
    found = [x for x in templates_of(function) if hasattr(x, "_overload_func")]
    return [x for x in found if not users_only or _is_a_users(x._overload_func)]


def attribute_overloads(kind: NumbaType, name: str) -> list[Template]:
    """List the users' overloads of a method or an attribute."""
    return _for_a_gpu(
        template
        for _, registry in _registries()
        for template in registry.attributes
        if getattr(template, "_attr", None) == name and _is_a_users(template._overload_func)
        if (
            isinstance(kind, template.key)
            if isinstance(template.key, type)
            else kind == template.key
        )
    )


def is_method(template: Template) -> bool:
    return any(base.__name__ == "_OverloadMethodTemplate" for base in template.__mro__)


def implementation(
    templates: Sequence[Template], args: Sequence[NumbaType], keywords: Mapping[str, NumbaType]
) -> tuple[FunctionType, Any] | None:
    """Return the function that the first overload to accept the types gives, and any signature."""
    for template in templates:
        forms = [types.unliteral, lambda kind: kind]
        for form in forms[:: -1 if getattr(template, "prefer_literal", False) else 1]:
            given, named = list(map(form, args)), {k: form(x) for k, x in keywords.items()}
            try:
                inspect.signature(template._overload_func).bind(*given, **named)
                found = template._overload_func(*given, **named)
            except (TypeError, errors.NumbaError):
                continue
            if found is not None:
                return (found[1], found[0]) if isinstance(found, tuple) else (found, None)
    return None
