"""`ElementwiseKernel`: a function of scalars, applied to arrays."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ..compiler.jit import SCALAR_FORM, ScalarForm
from ..core.adapters import by_type
from ..core.context import DeviceContext
from ..core.dispatch import Redispatch, hooks, is_compiling
from ..core.tensor import Array, DenseTensor, Meta, Shape
from ..funcs.mapping import map_elements
from ..ops.op import Args, Blocks, PerCall, Result
from . import lazy, promotion
from .base import ArgumentTypes
from .differentiable import DifferentiableKernel
from .scalar_kernel import OutDtypes

_PLAIN_SCALARS = bool, int, float, np.float32, np.float64


class ElementwiseKernel(DifferentiableKernel):
    """Turn a function of scalars, which returns a scalar or a tuple, into one of arrays.

    The arguments broadcast, and may have any strides. With T their NumPy result type, floating
    inputs arrive as T (half types as float32). A float result has dtype T, or float64 if T is not
    floating; an integer result has T, or int64. `out_dtypes` overrides that, and `like` names
    the parameter whose dtype is T and that of the results. Beside a float32, `0.5` and `2` are
    float32 too, unless the function or one that it calls names float64.

    The gradient is derived from the function. `grad(*args, out_grad)` replaces it: a function of
    scalars that returns a number or None for each argument.

    >>> @phi.ElementwiseKernel
    ... def axpy(a, x, y):
    ...     return a * x + y
    >>> axpy(0.5, np.float32([2, 4]), np.float32([[0], [10]]))
    array([[ 1.,  2.],
           [11., 12.]], dtype=float32)
    """

    def __new__(cls, function: object = None, *args: object, **options: object) -> Any:
        """Make a kernel or, from options alone, a decorator that makes one."""
        if function is None and cls is ElementwiseKernel:
            return functools.partial(cls, **options)  # type: ignore[arg-type]
        return super().__new__(cls)

    def __init__(
        self,
        function: Callable[..., Any] | None = None,
        *,
        out_dtypes: OutDtypes = None,
        like: str | None = None,
        grad: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(function, out_dtypes, like, grad)
        rules = {"vjp": self._sums_vjp, "chunks": self._chunks}
        self._make_op(self._infer_meta, self._kernel, **rules, pointwise=True)
        self._shortcuts: dict[tuple[type, ...], Callable[..., Result] | None] = {}
        setattr(self, SCALAR_FORM, ScalarForm(self._function, self._out_dtypes, self._gradient))

    def __call__(self, /, *args: Array, out: Array = None, **named: Array) -> Result:
        """Apply the function. `out` is an array, or a tuple with one for each result."""
        if is_compiling():
            return hooks.torch_ops().users_kernel(self, args, {**named, "out": out})
        if named:
            args = tuple(self._in_order(args, named))
        classes = tuple(map(type, args))
        if out is None and (shortcut := self._shortcuts.get(classes)):
            for has_changed in self._tests:
                if has_changed():
                    break
            else:
                try:
                    result = shortcut(*args)
                except Redispatch as redispatch:
                    [binding] = redispatch.args
                else:
                    return self._run(args, {}, None) if result is None else result
                arrays, scalars, types = self._sorted(args)
                return binding(self._op, (arrays, types, (), scalars), None)
        result = self._run(args, {}, out)
        if classes not in self._shortcuts:  # the call has found the arrays' adapters
            self._shortcuts[classes] = self._shortcut(classes)
        return result

    def _shortcut(self, classes: tuple[type, ...]) -> Callable[..., Result] | None:
        """Write out `_split` and `Op.run` for arguments of these classes, if none needs converting.

        The function returns None for an integer whose argument type is not `int`, and once the
        library's default float has changed.
        """
        arrays = [k for k, cls in enumerate(classes) if cls in by_type]
        if not arrays or not all(cls in _PLAIN_SCALARS or cls in by_type for cls in classes):
            return None
        scalars = [k for k, cls in enumerate(classes) if cls not in by_type]
        library = next(filter(None, map(promotion.library_of, classes)), "")
        default = (default_now := promotion.default_of(library))()
        types = tuple(promotion.kind_in(library, default) if x in by_type else x for x in classes)
        scope = {f"describe{k}": by_type[classes[k]].describe for k in arrays}

        def listed(name: str, places: Iterable[int]) -> str:
            return "".join(f"{name}{k}, " for k in places)

        lines = [
            f"def shortcut({listed('x', range(len(classes)))}):",
            *["if default_now() != default: return None"] * bool(library),
            *(f"if not 0 <= x{k} < 2**63: return None" for k in scalars if classes[k] is int),
            *(f"spec{k}, address{k} = describe{k}(x{k})" for k in arrays),
            f"plan = kernel._op.plans(attrs, None, {listed('spec', arrays)})",
            f"arrays, addresses = ({listed('x', arrays)}), ({listed('address', arrays)})",
            f"return plan(arrays, addresses, (({listed('x', scalars)}),))",
        ]
        known: dict[str, Any] = {**scope, "kernel": self, "attrs": (range(len(arrays)), types, ())}
        known.update(default_now=default_now, default=default)
        exec(compile("\n ".join(lines), f"<call of {self._op.name}>", "exec"), known)
        return known["shortcut"]

    def grad(self, /, *args: Array, out_grad: Result, **named: Array) -> tuple[Array, ...]:
        """Return the gradient of each argument, given that of the result or a tuple of those.

        It has the argument's shape and dtype, and is None for scalars, integers and lazy operands.

        >>> product = phi.ElementwiseKernel(lambda a, x, y: a * x * y)
        >>> product.grad(2.0, [1.0, 2.0], [10.0], out_grad=[1.0, 1.0])
        (None, array([20., 20.]), array([6.]))
        """
        return self._grad(args, named, out_grad)

    def ptx(self, /, *args: Array, **named: Array) -> str:
        """Return the GPU's code for these arguments, where a dtype may stand for an array.

        It needs the `cu12` or `cu13` extra but no GPU. With none, it compiles for an H100.

        >>> "mul.rn.f32" in phi.ElementwiseKernel(lambda x: x * 0.3).ptx(np.float32)
        True
        """
        return self._listing(args, named)

    def _infer_meta(
        self, op: str, arrays: list[Meta], types: ArgumentTypes, sizes: Shape, scalars: PerCall
    ) -> Meta | tuple[Meta, ...]:
        values = self._values(arrays, types, sizes)
        stored = self._stored_dtypes(self._result_dtypes(values))
        results = tuple(Meta(values.shape, dtype, values.strides) for dtype in stored)
        return results if values.is_tuple else results[0]

    def _kernel(
        self,
        dev_ctx: DeviceContext,
        tensors: list[DenseTensor],
        types: ArgumentTypes,
        sizes: Shape,
        scalars: PerCall,
        out: DenseTensor | tuple[DenseTensor, ...],
    ) -> None:
        outputs = out if isinstance(out, tuple) else [out]
        stored = [x.dtype for x in outputs]
        entry = self._entry(dev_ctx.target, tensors, types, stored)
        with self._inputs(dev_ctx, entry, (tensors, types, sizes, scalars), stored) as inputs:
            map_elements(dev_ctx, entry, inputs, outputs, name=self._symbol)

    def _chunks(
        self, blocks: Blocks, arrays: Args, types: ArgumentTypes, sizes: Shape, scalars: Args
    ) -> Result:
        """Tell each chunk where it lies, if a lazy operand needs that."""
        if not lazy.among(types):
            return None
        shape = self._shape(arrays, types, sizes)
        positions = lazy.positions(self._op.name, types, sizes, shape)
        of_window = functools.partial(self._of_window, (types, positions, scalars))
        return blocks.results(blocks.windows(of_window, arrays, shape))
