"""`ElementwiseKernel`: a function of scalars, applied to arrays."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, Self

from ..compiler.jit import SCALAR_FORM, ScalarForm
from ..core.context import DeviceContext
from ..core.dispatch import hooks, is_compiling
from ..core.tensor import Array, DenseTensor, Meta, Shape
from ..funcs.mapping import map_elements
from ..ops.definition import Args, Blocks, PerCall, Result
from .base import UserKernel, plain_function
from .differentiable import Differentiable
from .foreach import ListPlans, foreach
from .scalar_kernel import OutDtypes, scalar_options
from .signature import Signature
from .version import Bodies


class Map(Differentiable):
    def __init__(self, function: FunctionType, options: dict[str, Any], bodies: Bodies) -> None:
        super().__init__(function, options, bodies)
        rules = {"vjp": self._sums_vjp, "chunks": self._chunks}
        self._make_op(self._infer_meta, self._kernel, **rules, pointwise=True)
        self.lists = ListPlans(self)

    def _infer_meta(
        self, op: str, arrays: list[Meta], signature: Signature, sizes: Shape, scalars: PerCall
    ) -> Meta | tuple[Meta, ...]:
        values = self.values(arrays, signature, sizes)
        stored = self.stored_dtypes(self.result_dtypes(values))
        results = tuple(Meta(values.shape, dtype, values.strides) for dtype in stored)
        return results if values.is_tuple else results[0]

    def _kernel(
        self,
        dev_ctx: DeviceContext,
        tensors: list[DenseTensor],
        signature: Signature,
        sizes: Shape,
        scalars: PerCall,
        out: DenseTensor | tuple[DenseTensor, ...],
    ) -> None:
        outputs = out if isinstance(out, tuple) else [out]
        stored = [x.dtype for x in outputs]
        entry = self.entry(dev_ctx.target, tensors, signature, stored)
        with self._inputs(dev_ctx, entry, (tensors, signature, sizes, scalars), stored) as inputs:
            map_elements(dev_ctx, entry, inputs, outputs, name=self.symbol)

    def _chunks(
        self, blocks: Blocks, arrays: Args, signature: Signature, sizes: Shape, scalars: Args
    ) -> Result:
        """Tell each chunk where it lies, if a lazy operand needs that."""
        if not signature.lazies:
            return None
        shape = self._shape(arrays, signature, sizes)
        positions = signature.positions(self.name, sizes, shape)
        of_window = functools.partial(self._of_window, (signature, positions, scalars))
        return blocks.results(blocks.windows(of_window, arrays, shape))


class ElementwiseKernel(UserKernel):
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

    def __new__(
        cls,
        function: Callable[..., Any] | None = None,
        *,
        out_dtypes: OutDtypes = None,
        like: str | None = None,
        grad: Callable[..., Any] | None = None,
    ) -> Self:
        """Make a kernel or, from options alone, a decorator that makes one."""
        if function is None and cls is ElementwiseKernel:
            return functools.partial(cls, out_dtypes=out_dtypes, like=like, grad=grad)  # type: ignore[return-value]
        return super().__new__(cls)

    def __init__(
        self,
        function: Callable[..., Any] | None = None,
        *,
        out_dtypes: OutDtypes = None,
        like: str | None = None,
        grad: Callable[..., Any] | None = None,
    ) -> None:
        plain = plain_function(op := type(self).__name__, function)
        self._set_up(Map, plain, options := scalar_options(op, plain, out_dtypes, like, grad))
        form = ScalarForm(plain, options.get("out_dtypes", []), options.get("grad"))
        setattr(self, SCALAR_FORM, form)

    def __call__(self, /, *args: Array, out: Array = None, **named: Array) -> Result:
        """Apply the function. `out` is an array, or a tuple with one for each result."""
        if is_compiling():
            return hooks.torch_ops().users_kernel(self, args, {**named, "out": out})
        return self._run(args, named, out, None)

    def foreach(self, /, *args: Array, out: Any = None, **named: Array) -> Result:
        """Apply the function to each item of some lists of arrays, in one launch.

        An argument is a list of arrays or of numbers, or else one for all items. The result is a
        list, or a tuple with one for each of the function's results, and so is `out`.

        >>> step = phi.ElementwiseKernel(lambda weight, grad, rate: weight - rate * grad)
        >>> weights = [np.ones(2), np.ones((1, 1))]
        >>> step.foreach(weights, [np.full(2, 2.0), np.full((1, 1), 4.0)], 0.25, out=weights)
        [array([0.5, 0.5]), array([[0.]])]
        """
        self._check_namesakes(len(args), out, None)
        return foreach(self, self._in_order(args, named), out)

    def grad(self, /, *args: Array, out_grad: Result, **named: Array) -> tuple[Array, ...]:
        """Return the gradient of each argument, given that of the result or a tuple of those.

        It has the argument's shape and dtype, and is None for scalars, integers and lazy operands.

        >>> product = phi.ElementwiseKernel(lambda a, x, y: a * x * y)
        >>> product.grad(2.0, [1.0, 2.0], [10.0], out_grad=[1.0, 1.0])
        (None, array([20., 20.]), array([6.]))
        """
        return self._grad(args, named, out_grad, None)

    def ptx(self, /, *args: Array, **named: Array) -> str:
        """Return the GPU's code for these arguments, where a dtype may stand for an array.

        It needs the `cu12` or `cu13` extra but no GPU. With none, it compiles for an H100.

        >>> "mul.rn.f32" in phi.ElementwiseKernel(lambda x: x * 0.3).ptx(np.float32)
        True
        """
        return self._listing(args, named)
