"""`ForRange`: a body that runs once for each index."""

from collections.abc import Callable, Hashable, Sequence
from types import FunctionType
from typing import Any

import numpy as np

from ..backends.cpu.target import CPU
from ..backends.simulator.races import check_accesses, watch_only
from ..compiler.body.entry import Absent, ArgumentType, Entry
from ..compiler.launch import Target
from ..core import adapters, checks
from ..core.backend import current_target
from ..core.context import DeviceContext
from ..core.dispatch import hooks, is_compiling
from ..core.dtypes import INT64
from ..core.tensor import Array, DenseTensor, Meta, Shape
from ..funcs.loops import for_range
from ..funcs.operands import MAX_OPERANDS
from ..ops.definition import Args, PerCall
from ..ops.op import Op
from .base import UserKernel, plain_function
from .promotion import ArrayKind
from .signature import Arguments, Signature, bits_of, scalar_dtype
from .version import Bodies, Version, launching, metas_of


class Loop(Version):
    """The last of a call's sizes is its number of indices."""

    def __init__(self, function: FunctionType, options: dict[str, Any], bodies: Bodies) -> None:
        super().__init__(function, options, bodies)
        rules = self._infer_meta, self._kernel
        self.op = Op(self.name, *rules, writes=self._writes, owner=self, key="op")

    def entry(self, target: Target, arrays: Sequence[Meta], signature: Signature) -> Entry:
        op, metas = self.name, iter(arrays)
        args: list[ArgumentType | Absent] = [ArgumentType(INT64)]
        for cls in signature.own:
            if type(cls) is ArrayKind:
                args.append(ArgumentType((x := next(metas)).dtype, x.ndim))
            elif isinstance(cls, Absent):
                args.append(cls)
            else:
                args.append(ArgumentType(dtype := scalar_dtype(op, cls), bits=bits_of(cls, dtype)))
        with self.explaining():
            return Entry(self.body(), target, args)

    def check_accesses(self, args: Args, call: Arguments) -> None:
        arrays, signature, n = call.arrays, call.signature, call.sizes[-1]
        self._infer_meta(self.name, [], *call[1:])
        entry = self.entry(CPU, metas_of(self.name, arrays), signature)
        written = [args[position - 1] for position in entry.summary.written]
        watch_only(written, arrays)
        values = [
            x for x, cls in zip(args, signature.own, strict=True) if not isinstance(cls, Absent)
        ]
        check_accesses(entry, ((i, *values) for i in range(n)))

    def _infer_meta(
        self, op: str, arrays: list[Meta], signature: Signature, sizes: Shape, scalars: PerCall
    ) -> None:
        if (n := sizes[-1]) < 0:
            raise ValueError(f"{op}: n must not be negative, got {n}")
        if signature.lazies:
            raise TypeError(f"{op}: a ForRange takes no lazy operand: use i, or phi.device.uniform")
        self._check_arguments(1 + len(signature.own))
        checks.at_most(op, "the number of arguments", len(signature.own), MAX_OPERANDS)

    def _writes(
        self, arrays: list[Meta], signature: Signature, sizes: Shape, scalars: PerCall
    ) -> list[int]:
        summary = self.entry(current_target(), arrays, signature).summary
        are_arrays = [type(cls) is ArrayKind for cls in signature.own]
        return [sum(are_arrays[: position - 1]) for position in summary.written]

    def _kernel(
        self,
        dev_ctx: DeviceContext,
        tensors: list[DenseTensor],
        signature: Signature,
        sizes: Shape,
        scalars: PerCall,
    ) -> None:
        given = signature.values(dev_ctx.op, tensors, scalars)
        args = [x.array() if isinstance(x, DenseTensor) else x for x in given]
        entry = self.entry(dev_ctx.target, tensors, signature)
        with launching(dev_ctx, entry) as addresses, self.explaining():
            for_range(dev_ctx, entry, sizes[-1], *args, *addresses, name=self.symbol)


class ForRange(UserKernel):
    """Turn `body(i, *args)` into `kernel(n, *args)`, which runs it for every i in `range(n)`.

    The body sees arrays with their shapes and strides, and its writes reach the caller's arrays.
    Indices run in parallel and in no order. Bounds and overlap are the body's concern.

    >>> @phi.ForRange
    ... def shift(i, x, out):
    ...     out[i] = x[(i + 1) % x.size]
    >>> out = np.zeros(3, int)
    >>> shift(3, np.array([1, 2, 3]), out)
    >>> out
    array([2, 3, 1])
    """

    _SKIPPED = 1

    def __init__(self, function: Callable[..., None]) -> None:
        self._set_up(Loop, plain_function(type(self).__name__, function), {})

    def __call__(self, n: int | None = None, /, *args: Array, **named: Array) -> None:
        """Run the body for every i in `range(n)`."""
        if is_compiling():
            return hooks.torch_ops().outside_the_graph(self.__call__, n, *args, **named)
        return self._run(args, named, None, None, self._sizes(n, named))

    def ptx(self, n: int | None = None, /, *args: Array, **named: Array) -> str:
        """Return the GPU's code, as `ElementwiseKernel.ptx` does.

        >>> @phi.ForRange
        ... def count(i, out):
        ...     out[i] = i
        >>> "st.global" in count.ptx(8, np.int32)
        True
        """
        return self._present().ptx(self._with_count(n, args, named)[1])[0]

    def _sizes(self, n: int | None, named: dict[str, Array]) -> Shape:
        return (checks.integer(self._name, "n", named.pop("n", None) if n is None else n),)

    def _sorted(self, args: Args, out: Array, options: Hashable) -> Arguments:
        call = super()._sorted(args, out, options)
        arrays = [x if adapters.find(x) else as_argument(self._name, x) for x in call.arrays]
        return call._replace(arrays=arrays)

    def _with_count(self, n: Any, args: Args, named: dict[str, Array]) -> tuple[Args, Arguments]:
        sizes, ordered = self._sizes(n, named), self._in_order(args, named)
        return ordered, Arguments.of(self._name, ordered)._replace(sizes=sizes)

    def _check_accesses(self, n: Array = None, /, *args: Array, **named: Array) -> None:
        self._present().check_accesses(*self._with_count(n, args, named))


def as_argument(op: str, x: Array) -> np.ndarray:
    """Make an array of `x`. A copy is read-only, since writes to it would never reach `x`."""
    array = adapters.as_array(op, x)
    if isinstance(x, list | tuple) or not np.may_share_memory(array, np.asarray(x)):
        array = array.view()
        array.flags.writeable = not array.size
    return array
