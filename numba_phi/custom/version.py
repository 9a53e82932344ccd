"""`Launches`: the `Op` of an `Operator`.

Its sizes are the call's ints and then its floats. A plan allocates the results, and then runs the
body in Python, so the body's own calls find their plans as any others do.
"""

import dis
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any

import numpy as np

from ..compiler.launch import Target
from ..core import adapters, checks
from ..core.backend import chosen
from ..core.context import DeviceContext
from ..core.dispatch import running_operator
from ..core.dtypes import FLOATS, native
from ..core.symbols import Symbol, unguarded, value_of
from ..core.tensor import Array, DenseTensor, Meta, Shape
from ..funcs.copy import copy
from ..fused.tracing import Flag
from ..ops.definition import Args, PerCall, Result, as_list
from ..ops.op import Op
from ..user.promotion import INEXACT, ArrayKind, as_dtype
from ..user.signature import SYMBOLIC, Kind, Signature
from ..user.version import Bodies, Version
from .scope import HostScope
from .views import Frame, View, clear

_Form = tuple[bool, tuple[tuple[int, np.dtype], ...]]  # whether a tuple, and each rank and dtype


def _count_ints(kinds: Sequence[Kind]) -> int:
    return sum([_count_ints(x[1:]) if type(x) is tuple else x is int for x in kinds])


def _value(kind: Kind, arrays: Iterator[Any], ints: Iterator[Any], floats: Iterator[Any]) -> Any:
    if type(kind) is tuple:
        return tuple.__new__(kind[0], [_value(x, arrays, ints, floats) for x in kind[1:]])
    if type(kind) is Flag:
        return kind.value
    return next(ints if kind is int else floats if kind is float else arrays)


def arguments_of(signature: Signature, arrays: Sequence[Any], sizes: Sequence[Any]) -> list[Any]:
    """Return a call's arguments as the user gave them, with these items for the arrays."""
    count = _count_ints(signature.own)
    sources = iter(arrays), iter(sizes[:count]), iter(sizes[count:])
    return [_value(kind, *sources) for kind in signature.own]


def _rebinds_out(body: FunctionType) -> bool:
    steps = dis.get_instructions(body)
    return any(x.opname.startswith("STORE_") and "out" in as_list(x.argval) for x in steps)


def _layout(x: DenseTensor) -> tuple[Any, ...]:
    size = x.dtype.itemsize
    return x.shape, tuple(n * size for n in x.strides), x.dtype, x.address + x.offset * size


class Launches(Version):
    CAN_BE_FOLLOWED, SNAPSHOT = False, HostScope

    def __init__(self, function: FunctionType, options: dict[str, Any], bodies: Bodies) -> None:
        super().__init__(function, options, bodies)
        names = inspect.signature(self.gradient).parameters if self.gradient else ()
        rules = self._infer_meta, self._kernel
        self.op = Op(
            self.name, *rules, vjp=self._vjp, keeps_result="out" in names, owner=self, key="op"
        )

    def _functions(self) -> dict[str, FunctionType]:
        return {"infer_meta": self.options["infer_meta"]}

    def _scope(self, function: FunctionType) -> Any:
        """Return a function's snapshot. Only the first use takes the compiler's lock."""
        if len(self._bodies) < 2:
            self.snapshots()
        scope: Any = self._bodies[function].snapshot
        scope.check_classes(self.name)
        return scope

    # ---- The results ----

    def _results(
        self, signature: Signature, dtypes: Args, shapes: Args, sizes: Shape
    ) -> tuple[_Form, tuple[Shape, ...]]:
        """Apply the user's shape rule, and check what it returns."""
        op, metas = self.name, list(map(Meta, shapes, dtypes))
        found = self._scope(self.options["infer_meta"]).root.clone(
            *arguments_of(signature, metas, sizes)
        )
        if not (results := as_list(found)) or not all(isinstance(x, Meta) for x in results):
            raise TypeError(
                f"{op}: its shape rule must return a phi.Meta or a tuple of them, got {found!r}"
            )
        forms, lengths = [], []
        for x in results:
            shape = tuple(
                n if SYMBOLIC.get(type(n)) is int else checks.integer(op, "a result's length", n)
                for n in as_list(x.shape)
            )
            if any(n < 0 for n in shape):
                raise ValueError(f"{op}: a result's length must not be negative, got {shape}")
            if x.dtype is None:
                raise TypeError(f"{op}: a result needs a dtype, got None")
            adapters.check_array(op, shape, dtype := native(as_dtype(x.dtype)))
            forms.append((len(shape), dtype))
            lengths.append(shape)
        return (not isinstance(found, Meta), tuple(forms)), tuple(lengths)

    def _infer_meta(
        self, op: str, arrays: list[Meta], signature: Signature, sizes: Shape, scalars: PerCall
    ) -> Meta | tuple[Meta, ...]:
        """The user's rule sees plain numbers, and a recording depends only on the results' form."""
        dtypes, shapes = tuple(x.dtype for x in arrays), tuple(tuple(x.shape) for x in arrays)
        found: Any = _results_of(self, signature, dtypes, shapes, tuple(sizes))
        is_tuple, forms = form = value_of(found)[0]
        if type(found) is Symbol:
            found.tape.guard("==", operator.eq, found[0], form)
        results = tuple(
            Meta(tuple(found[1][k][axis] for axis in range(rank)), dtype)
            for k, (rank, dtype) in enumerate(forms)
        )
        return results if is_tuple else results[0]

    def _check_rule(self, signature: Signature, sizes: Shape, inputs: Args, outputs: Args) -> None:
        """Refuse a plan that a setting of a framework, such as its default dtype, has outdated."""
        shapes, _, dtypes, _ = zip(*inputs, strict=True)
        (_, forms), lengths = self._results(signature, dtypes, shapes, sizes)
        if list(zip(lengths, (x[1] for x in forms), strict=True)) != [x[:3:2] for x in outputs]:
            raise ValueError(
                f"{self.name}: its shape rule has changed its results for the same arguments: "
                "pass it what it reads from a library"
            )

    # ---- The body ----

    def _kernel(
        self,
        dev_ctx: DeviceContext,
        tensors: list[DenseTensor],
        signature: Signature,
        sizes: Shape,
        scalars: PerCall,
        out: DenseTensor | tuple[DenseTensor, ...],
    ) -> None:
        outs = as_list(out)
        if not any(x.size for x in outs):
            return
        dense = [x if x.is_contiguous() else dev_ctx.empty(x.shape, x.dtype) for x in outs]
        place = dev_ctx.target, dev_ctx.stream, dev_ctx.allocator()
        layouts = [list(map(_layout, each)) for each in (tensors, dense)]
        body = self._scope(self.function).root.clone
        dev_ctx.call(self._run, body, *place, signature, sizes, *layouts, isinstance(out, tuple))
        for written, given in zip(dense, outs, strict=True):
            if written is not given:
                copy(dev_ctx, written, given)

    def _run(
        self,
        body: FunctionType,
        target: Target,
        stream: int,
        allocate: Callable[[int], Any],
        signature: Signature,
        sizes: Shape,
        inputs: Args,
        outputs: Args,
        is_tuple: bool,
    ) -> None:
        if self._scope(self.options["infer_meta"]).is_live:
            self._check_rule(signature, sizes, inputs, outputs)
        frame = Frame(self.name, target, stream, allocate)
        args = arguments_of(signature, [frame.view(*x) for x in inputs], sizes)
        outs = [frame.fresh(shape, dtype, address) for shape, _, dtype, address in outputs]
        for x in outs if self.options["zeroed"] else ():
            clear(x)
        tokens = chosen.set(target), running_operator.set(self.name)
        try:
            returned = body(*args, out=tuple(outs) if is_tuple else outs[0])
        finally:
            frame.is_open = False
            chosen.reset(tokens[0])
            running_operator.reset(tokens[1])
        for x in () if returned is None else as_list(returned):
            if not (isinstance(x, View) and any(x.block is own.block for own in outs)):
                raise TypeError(f"{self.name}: its body must write to out, but returns {x!r}")
        for k, x in enumerate(outs):
            is_missing = x.size and not x.block.is_written
            if is_missing and (not self.options["zeroed"] or _rebinds_out(body)):
                name = f"out[{k}]" if is_tuple else "out"
                raise RuntimeError(
                    f"{self.name}: no launch wrote to {name}: pass it to a kernel, or assign to "
                    f"{name}[...]"
                )

    # ---- For the bindings ----

    def can_raise(self, arrays: Sequence[Meta], signature: Signature, sizes: Shape) -> bool:
        """Only a run of the body would tell whether it waits for a GPU."""
        return True

    def weakened(self, args: Args, are_weak: Sequence[bool]) -> Args:
        return args

    def for_tangents(self, args: Args) -> Args:
        if self._scope(self.function).is_operator:  # one of the library's own
            return args
        raise TypeError(
            f"{self.name}: an Operator has no forward mode, since nothing proves its gradient "
            "linear: use reverse mode, as jacrev does"
        )

    # ---- The gradient ----

    def pull_back(self, args: Args, out: Result, out_grad: Result) -> list[Array]:
        """Call the user's gradient, and check its entry for each argument."""
        op = f"{self.name}.gradient"
        if not (gradient := self._scope(self.function).root.gradient):
            raise TypeError(
                f"{self.name}: has no gradient: give it one with @{op}, or stop the gradient "
                "before it"
            )
        named = {"out": out} if self.op.keeps_result else {}
        found = gradient.clone(*args, **named, out_grad=out_grad)
        entries = as_list(found)
        if len(entries) != len(args):
            raise TypeError(
                f"{op}: must return an entry for each of the {len(args)} arguments, got "
                f"{len(entries)}"
            )
        for k, (x, grad) in enumerate(zip(args, entries, strict=True)):
            if grad is None:
                continue
            name = f"the entry for {self.parameter(k)}"
            if not adapters.find(x) or (own := adapters.meta_of(op, x)).dtype not in INEXACT:
                raise TypeError(f"{op}: {name} must be None, since that is no array of floats")
            if not adapters.find(grad) and not isinstance(grad, np.generic):
                raise TypeError(f"{op}: {name} must be an array, got a {type(grad).__name__}")
            given = adapters.meta_of(op, grad)
            checks.shape(op, name, given.shape, own.shape)
            checks.dtype(op, name, given.dtype, FLOATS if own.dtype in FLOATS else INEXACT)
        return entries

    def parameter(self, k: int) -> str:
        code = self.function.__code__
        return code.co_varnames[k] if k < code.co_argcount else f"argument {k}"

    def _vjp(
        self,
        grad: Result,
        wanted: Sequence[bool],
        xp: Any,
        result: Result,
        arrays: Args,
        signature: Signature,
        sizes: Shape,
    ) -> list[list[Array]]:
        metas = [adapters.meta_of(self.name, x) for x in arrays]
        like, grads = self._infer_meta(self.name, metas, signature, sizes, ()), list(grad)
        for k, x in enumerate(as_list(like)):
            if x.dtype not in INEXACT:
                grads[k] = None
            elif grads[k] is None:  # the result was not used
                dtype = getattr(xp, x.dtype.name)
                grads[k] = xp.zeros(x.shape, dtype=dtype, device=xp.device_of(arrays[0]))
        out, out_grad = (
            tuple(each) if isinstance(like, tuple) else each[0] if each else None
            for each in (result, grads)
        )
        entries = self.pull_back(arguments_of(signature, arrays, sizes), out, out_grad)
        places = [k for k, kind in enumerate(signature.own) if type(kind) is ArrayKind]
        found: list[Array] = []
        for k, x, is_wanted in zip(places, arrays, wanted, strict=True):
            own = entries[k] if is_wanted else None
            if is_wanted and own is None:
                raise TypeError(
                    f"{self.name}: has no gradient for {self.parameter(k)}, which needs one: stop "
                    "the gradient before it, as detach() does"
                )
            found.append(own if own is None or own.dtype == x.dtype else xp.astype(own, x.dtype))
        return [found]


_results_of = unguarded(Launches._results)
