"""`HostScope`: a snapshot of an `Operator`'s functions, which run on real arrays in each call."""

import functools
from types import FunctionType, MethodType, ModuleType

import numpy as np

from ..compiler import compat
from ..compiler.body import snapshot
from ..compiler.body.snapshot import Named, package_of
from ..core.generator import Generator
from ..fused.scope import Scope, StandIn, is_stateful
from ..user.base import Pinned, UserKernel
from ..user.plain_kernel import Configured, Kernel

_LIBRARIES = {"torch", "jax", "jaxlib", "paddle", "cupy", "numba_phi"}
_LIBRARIES |= {"functools", "itertools", "logging", "warnings"}
_IMPURE = "a framework may run it again, so it cannot use a clock or draw: pass it a seed"


def _is_librarys(item: Named) -> bool:
    """Tell whether a module or a callable holds nothing that a user changes between calls."""
    if isinstance(item, MethodType):
        return package_of(type(item.__self__)) == "logging"
    if not isinstance(item, ModuleType) and (
        isinstance(item, functools.partial) or not callable(item) or hasattr(item, "parameters")
    ):
        return False
    is_known = snapshot.is_known(item) or compat.unwrap_jitted(item)
    return bool(is_known or _LIBRARIES & {package_of(item), package_of(type(item))})


class HostScope(Scope):
    is_live = False  # whether it names a library's function, which may read what we cannot watch

    def __init__(self, function: FunctionType, gradient: FunctionType | None = None) -> None:
        super().__init__(function, gradient)
        self.may_draw = False

    def _adopt(self, item: Named, attributes: list[str], narrows: bool) -> object:
        if type(item) in (Pinned, StandIn):  # in the copy of an operator that another one names
            return item
        draws = item is np and "random" in attributes
        if draws or is_stateful(item) or isinstance(item, Generator):
            raise self._refusal(_IMPURE)
        if isinstance(item, UserKernel):
            return self._operator(item) if item.IS_OPERATOR else self._pinned(item)
        if isinstance(item, MethodType) and isinstance(item.__self__, UserKernel | Kernel):
            return getattr(self._adopt(item.__self__, attributes, narrows), item.__name__)
        if isinstance(item, Kernel | Configured) or _is_librarys(item):
            self.is_live |= not (snapshot.is_known(item) or package_of(item) == "numba_phi")
            self._note(item.__name__ if isinstance(item, ModuleType) else self._describe(item))
            return item
        return super()._adopt(item, attributes, narrows)

    def _operator(self, kernel: UserKernel) -> object:
        """Copy its functions along with the others, since gradients name each other in circles."""
        if (key := (id(kernel), "operator")) not in self._copies:
            held = self._copies[key] = Pinned()
            options = kernel._options
            self.tests.append(lambda: kernel._options is not options)
            function = self._adopt(kernel._function, [], False)
            own = {name: self._adopt(x, [], False) for name, x in options.items()}
            held._recipe = functools.partial(kernel._maker(), function, **own)
        self._note("operator", list(self._copies).index(key))
        return self._copies[key]
