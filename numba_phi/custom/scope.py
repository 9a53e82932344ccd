"""`HostScope`: a snapshot of an `Operator`'s functions, which run on real arrays in each call."""

import functools
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from ..compiler import compat
from ..compiler.body import snapshot
from ..compiler.body.snapshot import Named
from ..compiler.compile_errors import Refusal
from ..core import adapters
from ..core.generator import Generator
from ..fused.scope import Scope, StandIn, is_stateful
from ..user.base import UserKernel
from ..user.plain_kernel import Configured, Kernel
from ..user.version import Version

_LIBRARIES = {"torch", "jax", "jaxlib", "paddle", "cupy", "numba_phi"}
_LIBRARIES |= {"functools", "itertools", "logging", "warnings"}
_IMPURE = "a framework may run it again, so it cannot use a clock or draw: pass it a seed"


def _is_librarys(item: Named) -> bool:
    """Tell whether a module or a callable holds nothing that a user changes between calls."""
    names: list[object]
    if isinstance(item, ModuleType):
        names = [item.__name__]
    elif isinstance(item, MethodType):
        return type(item.__self__).__module__ == "logging"
    elif isinstance(item, FunctionType):
        names = [item.__globals__.get("__name__")]
    elif isinstance(item, functools.partial) or not callable(item) or hasattr(item, "parameters"):
        return False
    else:
        names = [getattr(item, "__module__", None), type(item).__module__]
    is_known = snapshot.is_known(item) or compat.unwrap_jitted(item)
    return bool(is_known) or any(str(x).partition(".")[0] in _LIBRARIES for x in names)


def _is_ours(item: Named) -> bool:
    name = item.__name__ if isinstance(item, ModuleType) else getattr(item, "__module__", "")
    return str(name).partition(".")[0] == "numba_phi"


class _Held:
    """A kernel that a function names, as it was in the snapshot. It is made at its first use."""

    def __init__(self, recipe: Any = None) -> None:
        self._recipe = recipe

    def __reduce__(self) -> tuple[Any, ...]:
        return _Held, (), {"_recipe": self._recipe}

    @functools.cached_property
    def _kernel(self) -> UserKernel:
        return self._recipe()

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        return self._kernel(*args, **named)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in ("_recipe", "_kernel"):
            raise AttributeError(name)
        return getattr(self._kernel, name)


def _at_version(cls: type[UserKernel], version: Version) -> UserKernel:
    """Make a kernel that never changes. It shares its compiled code with the version."""
    kernel = object.__new__(cls)
    twin = type(version)(version.function, version.options, {**version._bodies})
    twin.tests.clear()
    kernel._bind(version.function, version.options)
    kernel._take(twin)
    kernel._present = lambda: twin  # type: ignore[method-assign]
    return kernel


class HostScope(Scope):
    is_live = False  # whether it names a library's function, which may read what we cannot watch

    def __init__(self, function: FunctionType, *args: Any) -> None:
        super().__init__(function, *args)
        self.may_draw = False

    def _adopt(self, item: Named, attributes: list[str], narrows: bool) -> object:
        if type(item) in (_Held, StandIn):  # in the copy of an operator that another one names
            return item
        draws = item is np and "random" in attributes
        if draws or is_stateful(item) or isinstance(item, Generator):
            raise Refusal(_IMPURE, self.functions[-1].original)
        if isinstance(item, UserKernel):
            return self._operator(item) if item.IS_OPERATOR else self._pinned(item)
        if isinstance(item, MethodType) and isinstance(item.__self__, UserKernel | Kernel):
            return getattr(self._adopt(item.__self__, attributes, narrows), item.__name__)
        if isinstance(item, Kernel | Configured) or _is_librarys(item):
            self.is_live |= not (snapshot.is_known(item) or _is_ours(item))
            self._note(item.__name__ if isinstance(item, ModuleType) else self._describe(item))
            return item
        if adapters.find(item) not in (None, adapters.NUMPY):
            kind = type(item).__name__
            reason = f"it names a {kind}, whose changes and gradient would be lost: pass that to it"
            raise Refusal(reason, self.functions[-1].original)
        return super()._adopt(item, attributes, narrows)

    def _pinned(self, kernel: UserKernel) -> object:
        return _Held(functools.partial(_at_version, type(kernel), self._version_of(kernel)))

    def _operator(self, kernel: UserKernel) -> object:
        """Copy its functions along with the others, since gradients name each other in circles."""
        if (key := (id(kernel), "operator")) not in self._copies:
            held = self._copies[key] = _Held()
            options = kernel._options
            self.tests.append(lambda: kernel._options is not options)
            function = self._adopt(kernel._function, [], False)
            own = {name: self._adopt(x, [], False) for name, x in options.items()}
            held._recipe = functools.partial(kernel._maker(), function, **own)
        self._note("operator", list(self._copies).index(key))
        return self._copies[key]
