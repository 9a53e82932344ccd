"""`ForRange`: a body that runs once for each index."""

from collections.abc import Callable, Sequence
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
from ..core.tensor import Array, DenseTensor, Meta, Size
from ..funcs.loops import for_range
from ..funcs.operands import MAX_OPERANDS
from ..ops.op import Args, Op, PerCall
from . import lazy
from .base import NO_ARRAYS, ArgumentTypes, UserKernel, arguments, bits_of, metas_of, scalar_dtype
from .promotion import ArrayKind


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

    def __init__(self, function: Callable[..., None]) -> None:
        super().__init__(function)
        rules = self._function.__name__, self._infer_meta, self._kernel
        self._op = Op(*rules, writes=self._writes, owner=self, key="_op")

    def __call__(self, n: int | None = None, /, *args: Array, **named: Array) -> None:
        """Run the body for every i in `range(n)`."""
        if is_compiling():
            return hooks.torch_ops().outside_the_graph(self.__call__, n, *args, **named)
        op = self._op.name
        if named:
            n, args = self._by_position(n, args, named)
        arrays, scalars, types = self._split(args)
        arrays = [x if adapters.find(x) else as_argument(op, x) for x in arrays or NO_ARRAYS]
        return self._op(arrays, checks.integer(op, "n", n), types, scalars)

    def ptx(self, n: int | None = None, /, *args: Array, **named: Array) -> str:
        """Return the GPU's code, as `ElementwiseKernel.ptx` does.

        >>> @phi.ForRange
        ... def count(i, out):
        ...     out[i] = i
        >>> "st.global" in count.ptx(8, np.int32)
        True
        """
        n, args = self._by_position(n, args, named)
        arrays, _, types = self._split(args)
        return self._ptx(arrays, (checks.integer(self._op.name, "n", n), types))

    def _by_position(self, n: Any, args: Args, named: dict[str, Array]) -> tuple[int, Any]:
        n = named.pop("n", None) if n is None else n
        return n, self._in_order(args, named, 1) if named else args

    def _entry(self, target: Target, arrays: Sequence[Meta], types: ArgumentTypes) -> Entry:
        op, metas = self._op.name, iter(arrays)
        args: list[ArgumentType | Absent] = [ArgumentType(INT64)]
        for cls in types:
            if type(cls) is ArrayKind:
                args.append(ArgumentType((x := next(metas)).dtype, x.ndim))
            elif isinstance(cls, Absent):
                args.append(cls)
            else:
                args.append(ArgumentType(dtype := scalar_dtype(op, cls), bits=bits_of(cls, dtype)))
        with self._explaining():
            return Entry(self._body(), target, args)

    def _check_accesses(self, n: Array = None, /, *args: Array, **named: Array) -> None:
        n, args = self._by_position(n, args, named)
        arrays, _, types = self._split(args)
        n = checks.integer(self._op.name, "n", n)
        self._infer_meta(self._op.name, [], n, types, ())
        entry = self._entry(CPU, metas_of(self._op.name, arrays), types)
        written = [args[position - 1] for position in entry.summary.written]
        watch_only(written, arrays)
        values = [x for x, cls in zip(args, types, strict=True) if not isinstance(cls, Absent)]
        check_accesses(entry, ((i, *values) for i in range(n)))

    def _infer_meta(
        self, op: str, arrays: list[Meta], n: Size, types: ArgumentTypes, scalars: PerCall
    ) -> None:
        if n < 0:
            raise ValueError(f"{op}: n must not be negative, got {n}")
        if lazy.among(types):
            raise TypeError(f"{op}: a ForRange takes no lazy operand: use i, or phi.device.uniform")
        self._check_arguments(1 + len(types))
        checks.at_most(op, "the number of arguments", len(types), MAX_OPERANDS)

    def _writes(
        self, arrays: list[Meta], n: int, types: ArgumentTypes, scalars: PerCall
    ) -> list[int]:
        summary = self._entry(current_target(), arrays, types).summary
        are_arrays = [type(cls) is ArrayKind for cls in types]
        return [sum(are_arrays[: position - 1]) for position in summary.written]

    def _kernel(
        self,
        dev_ctx: DeviceContext,
        tensors: list[DenseTensor],
        n: int,
        types: ArgumentTypes,
        scalars: PerCall,
    ) -> None:
        given = arguments(dev_ctx.op, tensors, types, scalars)
        args = [x.array() if isinstance(x, DenseTensor) else x for x in given]
        entry = self._entry(dev_ctx.target, tensors, types)
        with self._launching(dev_ctx, entry) as addresses, self._explaining():
            for_range(dev_ctx, entry, n, *args, *addresses, name=self._symbol)


def as_argument(op: str, x: Array) -> np.ndarray:
    """Make an array of `x`. A copy is read-only, since writes to it would never reach `x`."""
    array = adapters.as_array(op, x)
    if isinstance(x, list | tuple) or not np.may_share_memory(array, np.asarray(x)):
        array = array.view()
        array.flags.writeable = not array.size
    return array
