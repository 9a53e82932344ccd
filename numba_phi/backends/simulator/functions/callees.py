"""The things that a simulated kernel calls, in a form that the CPU's compiler can type."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numba.core import types

from ....compiler.aliases import NumbaType
from ....compiler.body.calls import Callee, TypedCall
from ....compiler.body.cuda_calls import Atomic


class Intrinsic(Callee):
    """A function of `cuda`. `result` is a type, or gives one from the arguments' types.

    `run` takes the arguments, after a `Site` if `needs_site`. If it `waits`, it returns a `Wait`.
    """

    def __init__(
        self,
        result: NumbaType | Callable[..., NumbaType],
        run: Callable[..., Any],
        waits: bool = False,
        needs_site: bool = False,
        writes: bool = False,
    ) -> None:
        self.name, self.run, self.waits, self.needs_site = "cuda", run, waits, needs_site
        self._result, self._writes = result, writes

    def resolve(self, args: Sequence[NumbaType], keywords: Mapping[str, NumbaType]) -> TypedCall:
        args = [x.type if isinstance(x, types.Optional) else x for x in args]
        try:
            inspect.signature(self.run).bind(*[None] * self.needs_site, *args, **keywords)
            is_fixed = isinstance(self._result, types.Type)
            result = self._result if is_fixed else self._result(*args, **keywords)
        except TypeError:
            result = None
        if result is None:
            name = self.name.removeprefix("simulated ")
            raise TypeError(f"Numba has no {name} for the types ({', '.join(map(str, args))})")
        kinds = [*args, *keywords.values()]
        return TypedCall(kinds, types.unliteral(result), self.run, self.run, is_atomic=self._writes)


class ThreadAtomic(Atomic):
    """In a kernel, Numba converts an index, and unwraps an argument that might be None."""

    def resolve(self, args: Sequence[NumbaType], keywords: Mapping[str, NumbaType]) -> TypedCall:
        kinds = [x.type if isinstance(x, types.Optional) else x for x in args]
        has_index = "idx" in self._parameters.parameters and len(kinds) > 1
        if has_index and isinstance(kinds[1], types.Number | types.Boolean):
            kinds[1] = types.int64
        elif has_index and isinstance(kinds[1], types.BaseTuple):
            kinds[1] = types.UniTuple(types.int64, len(kinds[1]))
        return super().resolve(kinds, keywords)


class Missing(Callee):
    """Something that a GPU may have, and that the simulator does not."""

    def __init__(self, name: str, reason: str = "") -> None:
        self.name, self._reason = name, reason or f"the simulator has no {name}"

    def resolve(self, args: Sequence[NumbaType], keywords: Mapping[str, NumbaType]) -> TypedCall:
        raise TypeError(self._reason)
