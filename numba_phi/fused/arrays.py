"""`GraphArray`: what a body gets for an array. It follows NumPy's protocols, and makes nodes.

Its `dtype` is what a result would be stored as. Its node may be wider: a half type is computed in
float32, and an integer in 64 bits.
"""

import functools
import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ..compiler.rules.rules import RULES
from ..core import adapters, checks, dtypes
from ..core.backend import chosen
from ..core.dtypes import BOOL, FLOAT64, INT64, UINT64, compute_dtype
from ..core.tensor import Shape
from ..user import promotion
from ..user.promotion import STRONG, WEAK, ArrayKind, real_of
from .functions import Convert, Ufunc, rehearsed
from .graph import ArrayGraph, Node, TableData
from .variables import class_of, concrete, is_number, term_of, variable

ROUTINES: dict[Any, Callable[..., Any]] = {}  # NumPy's functions, which `routines` defines
_FOLDS = {np.add: "sum", np.multiply: "prod", np.maximum: "max", np.minimum: "min"}
_FOLDS |= {np.logical_and: "all", np.logical_or: "any", np.logaddexp: "logsumexp"}  # type: ignore[dict-item]
_METHODS = "sum mean var std prod max min argmax argmin any all cumsum cumprod clip round take "
_METHODS += "squeeze swapaxes ravel copy conj conjugate repeat"
_AS_THEY_ARE = {"where": 0, "ldexp": 1}  # the operands that take no part in promotion
_EXPONENTS = range(-4, 9)  # that are compiled in, as products
_SCALAR_ADVICE = "use np.where or NumPy's functions, or put scalar code in an ElementwiseKernel"


def held(dtype: np.dtype) -> np.dtype:
    """Return the dtype in which arithmetic takes a value."""
    return INT64 if dtype.kind in "iu" and dtype != UINT64 else compute_dtype(dtype)


class Tracer:
    """What the arrays of one trace share."""

    def __init__(self, graph: ArrayGraph, op: str, kind: ArrayKind) -> None:
        self.graph, self.op, self.kind = graph, op, kind
        self.means: set[Node] = set()
        self.backend = chosen.get()  # of the call

    def array(self, x: Any, like: np.dtype | None = None) -> "GraphArray":
        """Make an array of a number or a constant. A number is rounded for the dtype `like`."""
        if type(x) is GraphArray:
            if x.tracer is not self:
                raise TypeError("it keeps an array from another call")
            return x
        if is_number(x := term_of(x)):
            own = np.dtype(UINT64 if class_of(x) is int and x >= 2**63 else class_of(x))
            is_exact = like is None or (own.kind == "i" and like.kind != "f" and like.kind != "c")
            dtype = own if is_exact or like is None else compute_dtype(like)
            dtype = UINT64 if like == UINT64 and own.kind == "i" and x >= 0 else dtype
            return GraphArray(self, self.graph.number(x, dtype), own, WEAK)
        if hasattr(x, "beside"):  # a lazy operand that the body names
            return ROUTINES["lazy"](self, x)
        if isinstance(x, list | tuple) and any(type(each) is GraphArray for each in x):
            return np.stack(x)  # type: ignore[return-value]
        if adapters.find(x) not in (None, adapters.NUMPY):
            raise TypeError(f"it reads a {type(x).__name__}, which has to be one of its arguments")
        values = np.array(adapters.as_array(self.op, concrete(x)), order="C")
        checks.dtype(self.op, "a constant", dtypes.native(values.dtype), dtypes.ALL)
        values = values.astype(dtypes.native(values.dtype), copy=False)
        dtype = compute_dtype(values.dtype)
        if values.ndim:
            digest = hashlib.sha256(values.tobytes()).hexdigest() + values.dtype.name
            node = self.graph.make("table", (), values.shape, dtype, TableData(values, digest))
        else:
            node = self.graph.number(values.astype(dtype).item(), dtype)
        return GraphArray(self, node, values.dtype, WEAK)

    def common(self, operands: Sequence[Any]) -> tuple[np.dtype, int]:
        """Return the dtype and the strength in which arrays and numbers meet."""
        pairs = [(np.dtype(class_of(x)), WEAK) if is_number(x) else x.pair for x in operands]
        strength = min(own for _, own in pairs)
        if all(dtype.kind in "biu" for dtype, _ in pairs):  # where constant arrays count too
            each = zip(pairs, operands, strict=True)
            pairs = [(d, own if is_number(x) or own != WEAK else STRONG) for (d, own), x in each]
        common = promotion.common_dtype(pairs, self.kind)
        if common.kind in "iu" and common.itemsize < 8:
            low, high = np.iinfo(common).min, np.iinfo(common).max
            fits = all(low <= x <= high for x in operands if class_of(x) is int)
            return common if fits else INT64, strength
        if real_of(common) is None or any(
            real_of(d) is not None and own != WEAK for d, own in pairs
        ):
            return common, strength
        is_given = any(real_of(d) is None and own != WEAK for d, own in pairs)
        return self.kind.default if is_given and common.kind == "f" else common, strength

    def operands(self, args: Sequence[Any]) -> list[Any]:
        """Return each argument as an array, or as a number."""
        return [x if is_number(x) else self.array(x) for x in map(term_of, args)]

    def broadcast(self, nodes: Sequence[Node]) -> list[Node]:
        shape = checks.broadcast(self.op, [x.shape for x in nodes])
        return [self.graph.broadcast(x, shape) for x in nodes]

    def real(self, strength: int) -> np.dtype:
        """Return the dtype of a float that is made from integers."""
        return FLOAT64 if strength == WEAK else self.kind.default

    def mapped(self, name: str, *args: Any) -> Any:
        """Apply a function that has a rule to arrays and numbers."""
        operands, function, graph = self.operands(args), Ufunc(name), self.graph
        if name == "power" and type(operands[1]) in (int, float) and operands[1] in _EXPONENTS:
            common, strength = self.common(operands)
            if real_of(common) is not None or operands[1] >= 0:
                operands, function = operands[:1], Ufunc(name, int(operands[1]))
        apart = _AS_THEY_ARE.get(name)
        if function.exponent is None:
            common, strength = self.common([x for k, x in enumerate(operands) if k != apart])
        example = rehearsed(
            function, *[INT64 if k == apart else held(common) for k in range(len(operands))]
        )[0]
        if real_of(common) is None and np.ravel(example)[0].dtype.kind == "f":
            common = self.real(strength)
        nodes = []
        for k, x in enumerate(operands):
            node = self.array(x, None if k == apart else common).usable
            is_kept = k == apart or (real_of(common) is None and node.dtype != BOOL)
            nodes.append(graph.convert(node, held(node.dtype if is_kept else common)))
        nodes = self.broadcast(nodes)
        example, can_fail = rehearsed(function, *(x.dtype for x in nodes))
        if can_fail:
            return ROUTINES["failing"](self, name, *args)
        found = []
        for which in range(len(example)) if isinstance(example, tuple) else [None]:
            node = graph.apply(Ufunc(name, function.exponent, which), *nodes)
            kind = node.dtype.kind
            own = real_of(common) if kind == "f" else common if kind in "iuc" else BOOL
            is_alike = own is not None and (kind not in "iu" or own.kind in "iu")
            found.append(GraphArray(self, node, own if is_alike else node.dtype, strength))  # type: ignore[arg-type]
        return tuple(found) if isinstance(example, tuple) else found[0]


def _refused(reason: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **named: object) -> NoReturn:
        raise TypeError(reason)

    return refuse


class GraphArray(NDArrayOperatorsMixin):
    tracer: Tracer = None  # type: ignore[assignment]
    copy: Any  # like the other methods in `_METHODS`
    squeeze: Any
    sum: Any
    max: Any

    def __init__(self, tracer: Tracer, node: Node, dtype: np.dtype, strength: int = STRONG) -> None:
        self.tracer, self.node, self.dtype, self.strength = tracer, node, dtype, strength
        self.is_shared = False  # NumPy would have another array on the same memory

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return np.ndarray

    @property
    def pair(self) -> tuple[np.dtype, int]:
        """Its dtype and its strength, as type promotion takes them."""
        return self.dtype, self.strength

    @property
    def usable(self) -> Node:
        if self.node.kind == "random" and self.node.detail[0] == "draws":
            raise TypeError("only an ElementwiseKernel takes lazy draws, as they are")
        return self.node

    def like(self, node: Node, dtype: np.dtype | None = None) -> "GraphArray":
        return GraphArray(self.tracer, node, self.dtype if dtype is None else dtype, self.strength)

    def viewed(self, node: Node) -> "GraphArray":
        view = self.like(node)
        self.is_shared = view.is_shared = True
        return view

    # ---- Shape ----

    @property
    def shape(self) -> Shape:
        return tuple(map(variable, self.node.shape))

    ndim = property(lambda self: self.node.ndim)
    size = property(lambda self: variable(math.prod(self.node.shape)))
    itemsize = property(lambda self: self.dtype.itemsize)
    T = property(np.transpose)
    mT = property(lambda self: self.swapaxes(-1, -2))
    real, imag = property(np.real), property(np.imag)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of a 0-d array")
        return int(self.shape[0])

    def __iter__(self) -> Iterator["GraphArray"]:
        return (self[k] for k in range(len(self)))

    def __repr__(self) -> str:
        return f"<{self.dtype}{list(self.node.shape)}, which is being traced>"

    def __getitem__(self, index: Any) -> "GraphArray":
        return ROUTINES["subscript"](self, index)

    def reshape(self, *shape: Any, order: str = "C") -> "GraphArray":
        return ROUTINES[np.reshape](self, shape[0] if len(shape) == 1 else shape, order)

    def transpose(self, *axes: Any) -> "GraphArray":
        return ROUTINES[np.transpose](self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self) -> "GraphArray":
        return self.like(self.tracer.graph.reshape(self.usable, (self.node.size,)))

    def astype(self, dtype: Any, copy: bool = True) -> "GraphArray":
        dtype, node = dtypes.native(promotion.as_dtype(dtype)), self.usable
        checks.dtype(self.tracer.op, "a cast", dtype, dtypes.ALL)
        if not (node.dtype == dtype or (node.kind == "input" and self.dtype == dtype)):
            node = self.tracer.graph.apply(Convert(dtype), node)
        result = GraphArray(self.tracer, node, dtype)
        if not copy and dtype == self.dtype:
            self.is_shared = result.is_shared = True
        return result

    # ---- NumPy's protocols ----

    def __array_function__(self, function: Any, types: object, args: Any, named: Any) -> Any:
        if function not in ROUTINES:
            raise TypeError(f"a FusedKernel has no {function.__module__}.{function.__name__}")
        return ROUTINES[function](*args, **named)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **named: Any) -> Any:
        name, [out] = ufunc.__name__, named.pop("out", [None])
        if method in ("reduce", "accumulate") and ufunc in _FOLDS and out is None:
            return ROUTINES[method](_FOLDS[ufunc], *args, **{"axis": 0, **named})
        if (ufunc, method) in ROUTINES and out is None:
            return ROUTINES[ufunc, method](*args, **named)
        if ufunc.signature:
            raise TypeError(f"a FusedKernel has no {name}: for short rows, write (a * b).sum(-1)")
        if method != "__call__" or ufunc not in RULES or getattr(np, name, None) is not ufunc:
            called = name if method == "__call__" else f"{name}.{method}"
            raise TypeError(f"a FusedKernel has no {called}: {_SCALAR_ADVICE}")
        if named:
            raise TypeError(f"{name} takes no {', '.join(named)}: use .astype or np.where")
        result = self.tracer.mapped(name, *args)
        if name == "invert" and result.dtype.kind == "u":  # which has only its own bits
            result = result.like(result.astype(result.dtype).node)
        is_scalar = type(out) is GraphArray and not out.ndim  # which `+=` replaces, as in NumPy
        return result if out is None or is_scalar else assigned(out, result)

    __array__ = _refused(
        "its arrays have no values yet, which this function of NumPy's needs. "
        "To index a constant with one, use np.take"
    )
    __bool__ = _refused(f"an `if` cannot depend on an array's values: {_SCALAR_ADVICE}")
    __float__ = __int__ = __index__ = __complex__ = item = tolist = _refused(
        f"an array has no value as a Python number: {_SCALAR_ADVICE}"
    )
    __setitem__ = fill = _refused("it cannot assign to an array's elements: use np.where")
    __hash__ = None  # type: ignore[assignment]


def assigned(out: Any, result: GraphArray) -> GraphArray:
    """Do what `out += x` does, for an array that no other one shares."""
    if type(out) is not GraphArray or out.is_shared:
        raise TypeError(
            "it cannot change an argument, a constant or what has a view: write x = x + y"
        )
    checks.shape(out.tracer.op, "the result of an operation in place", result.shape, out.shape)
    kinds = ["f" if x.dtype in dtypes.FLOATS else x.dtype.kind for x in (result, out)]
    if "buifc".index(kinds[0].replace("u", "i")) > "buifc".index(kinds[1].replace("u", "i")):
        raise TypeError(f"{out.dtype} cannot take a {result.dtype} in place: write x = x + y")
    if out.strength == WEAK:
        out.dtype, out.strength = result.pair
    out.node = out.tracer.graph.convert(result.node, held(out.dtype))
    return out


def _routine(x: GraphArray, name: str, /, *args: Any, **named: Any) -> Any:
    return getattr(np, name)(x, *args, **named)


for _name in _METHODS.split():
    setattr(GraphArray, _name, functools.partialmethod(_routine, _name))
