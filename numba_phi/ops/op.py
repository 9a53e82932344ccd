"""`Op`: an operator that can be called."""

import dataclasses
import functools
import operator
import sys
from typing import Any

from ..core.dispatch import hooks, is_autocasting, is_compiling
from ..core.tensor import Array
from . import calls, plans
from .definition import Definition, Result

registry: dict[str, "Op"] = {}  # the library's operators, by `key`


@dataclasses.dataclass(eq=False, repr=False)
class Op(Definition):
    """A `Definition` with the plans of its calls."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.owner is None:
            registry[self.key] = self
        self.forget_plans()

    def forget_plans(self) -> None:
        self.plans = functools.lru_cache(plans.MAX_PLANS)(plans.Recorder(self).plan)
        vars(self).pop("call", None)  # which has the recent ones

    def alias(self, name: str, key: str = "") -> "Op":
        """Return the same operator under another name, which its errors and kernels carry."""
        return dataclasses.replace(self, name=name, key=key)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.owner is None:
            return _registered, (self.key,)
        return operator.attrgetter(self.key), (self.owner,)

    @functools.cached_property
    def call(self) -> calls.Generated:
        return calls.of_operator(self)

    def __call__(self, *args: Any, out: Array = None) -> Result:
        """Run the operator. Attributes must be checked for type, as a plan for 1 would take 1.0."""
        if self.autocast and is_autocasting():
            args = tuple(hooks.torch_ops().autocast(self, args))
        if is_compiling():
            return hooks.torch_ops().while_compiling(self, args, out)
        if self.random and "torch" in sys.modules:
            args = hooks.interop("torch.torch_random").for_each_sample(args[0]), *args[1:]
        return self.call(args, out)


def _registered(key: str) -> Op:
    return registry[key]
