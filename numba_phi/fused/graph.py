"""A graph of arrays, whose sizes may be symbolic. Equal nodes are one object.

| Kind | Its operands | Its `detail` |
|---|---|---|
| input | | Its place among the call's arrays |
| table | | A `TableData` |
| number | | A number that a plan is built with |
| index | | The `strides` and the `offset` of an `operands.Index` |
| random | Any words of a key | Its kind, its state's two places, and an index's details |
| apply | Of its own shape | A function of scalars |
| call | Of its own shape | A `Calling`. It gives a tuple |
| fold | Of one shape | A `Folding` |
| arrange | One | For each axis, the operand's or None; and the axes that are reversed |
| reshape | One | |
| window | One | An axis, and the operand's index at its start. Beyond the operand it is 0 |
| take | An array, and indices | For each of the array's axes, its own or None for an index |
| scatter | Terms and indices of one shape | For each of its axes, theirs or None for an index |
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..backends.simulator.target import SIMULATOR
from ..compiler.body.composed import Stage
from ..compiler.body.entry import Entry
from ..compiler.compilers import SIMULATED
from ..compiler.launch import Target
from ..core.dtypes import BOOL, INT64, compute_dtype
from ..core.symbols import Symbol, unguarded
from ..core.tensor import Meta, Shape
from ..user.promotion import ARRAY
from ..user.signature import Signature
from .functions import Convert, Literal, Ufunc, rehearsed

_LITERALS = 0, 1, -1, 2, 0.5, math.inf, -math.inf  # the numbers that are compiled in


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    kind: str
    operands: tuple["Node", ...]
    shape: Shape
    dtype: np.dtype  # in which it is computed, and so never a half type
    detail: Any
    number: int  # which is higher than those of its operands

    def __repr__(self) -> str:
        return f"<{self.kind} {self.number}>"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Folding(NamedTuple):
    monoid: Any  # a name, or a user's version with its `Folded`
    axes: tuple[int, ...]  # which a reduction keeps with length 1
    scan: tuple[bool, bool] | None = None  # whether it is reversed, and whether exclusive
    which: int = 0  # of a user's results


class Calling(NamedTuple):
    """A call of a user's function of scalars."""

    version: Any
    signature: Signature
    arrays: tuple[tuple[np.dtype, bool], ...]  # the dtype of each, and whether it has any axis
    is_on_host: bool = False  # it only checks its first operand, which a GPU does not wait for

    def through(self, stage: Stage, added: Sequence[np.dtype] = ()) -> "Calling":
        arrays = self.arrays[: len(self.signature.places)] + tuple((x, True) for x in added)
        return self._replace(
            signature=self.signature.through(stage, [ARRAY] * len(added)), arrays=arrays
        )

    def entry(self, target: Target) -> Entry:
        metas = [Meta((1,) * has_axes, dtype) for dtype, has_axes in self.arrays]
        target = SIMULATOR if SIMULATED and target.is_cuda else target  # also for an explanation
        return self.version.entry(target, metas, self.signature)


@dataclass(frozen=True)
class TableData:
    """A constant array, which is known by its content."""

    values: np.ndarray = field(compare=False)
    digest: str
    copies: dict[Target, Any] = field(default_factory=dict, compare=False)


def name_of(term: Any) -> Any:
    """Return a hashable form of a term. Hashing a symbol itself would fix its value."""
    if isinstance(term, tuple | list):
        return tuple(map(name_of, term))
    if isinstance(term, Symbol):
        return term.name
    return repr(term) if isinstance(term, float | complex) or type(term).__hash__ is None else term


def is_one(length: int) -> bool:
    return bool(length == 1)


def ancestors(nodes: Iterable[Node]) -> list[Node]:
    """Return some nodes and all that they depend on, operands first."""
    found, pending = set[Node](), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.operands
    return sorted(found, key=lambda node: node.number)


@unguarded
def rounded(value: complex, dtype: np.dtype) -> complex:
    with np.errstate(over="ignore"):
        return np.array(value).astype(dtype).item()


class ArrayGraph:
    """Makes nodes."""

    def __init__(self, op: str, limit: int) -> None:
        self._op, self._limit = op, limit
        self._nodes: dict[object, Node] = {}
        self._placeholders = itertools.count(-1, -1)

    def make(
        self,
        kind: str,
        operands: Sequence[Node],
        shape: Sequence[int],
        dtype: np.dtype,
        detail: Any = None,
    ) -> Node:
        key = kind, *operands, name_of(shape), dtype, name_of(detail)
        if key not in self._nodes:
            if len(self._nodes) >= self._limit:
                raise ValueError(
                    f"{self._op}: its graph must have at most {self._limit} nodes: put a long "
                    "loop over scalars in an ElementwiseKernel, or split the function"
                )
            self._nodes[key] = Node(
                kind, tuple(operands), tuple(shape), dtype, detail, len(self._nodes)
            )
        return self._nodes[key]

    def rewritten(
        self, nodes: Sequence[Node], rule: Callable[[Node, list[Node]], Node | None]
    ) -> list[Node]:
        """Make some nodes again. The rule gets each with its new operands, and None keeps it."""
        new: dict[Node, Node] = {}
        for x in ancestors(nodes):
            operands = [new[each] for each in x.operands]
            is_same = all(a is b for a, b in zip(operands, x.operands, strict=True))
            new[x] = rule(x, operands) or (
                x if is_same else self.make(x.kind, operands, x.shape, x.dtype, x.detail)
            )
        return [new[x] for x in nodes]

    # ---- Leaves ----

    def input(self, place: int | None, shape: Shape, dtype: np.dtype) -> Node:
        """Make an input. One with no place has to be replaced later."""
        place = next(self._placeholders) if place is None else place
        return self.make("input", (), shape, compute_dtype(dtype), place)

    def number(self, value: Any, dtype: np.dtype, shape: Shape = ()) -> Node:
        if type(value) in (bool, int, float) and value in _LITERALS and repr(value) != "-0.0":
            node = self.make("apply", (), (), dtype, Literal(rounded(value, dtype), dtype))
        else:
            node = self.make("number", (), (), dtype, value)
        return self.broadcast(node, shape)

    def index(self, shape: Shape, axis: int, dtype: np.dtype = INT64) -> Node:
        """Make the coordinate along one axis."""
        return self.make(
            "index", (), shape, dtype, (tuple(int(k == axis) for k in range(len(shape))), 0)
        )

    # ---- Maps ----

    def apply(self, function: Any, *operands: Node) -> Node:
        """Apply a function of scalars to nodes of one shape."""
        dtype = rehearsed(function, *(x.dtype for x in operands))[0].dtype
        return self.make("apply", operands, operands[0].shape, dtype, function)

    def ufunc(self, name: str, *operands: Any) -> Node:
        """Apply one of NumPy's functions. A Python number takes the dtype of the last node."""
        nodes = [x for x in operands if isinstance(x, Node)]
        shape = max((x.shape for x in nodes), key=lambda each: sum(not is_one(n) for n in each))
        each = (x if isinstance(x, Node) else self.number(x, nodes[-1].dtype) for x in operands)
        return self.apply(Ufunc(name), *(self.broadcast(x, shape) for x in each))

    def convert(self, x: Node, dtype: np.dtype) -> Node:
        return x if x.dtype == dtype else self.apply(Convert(dtype), x)

    def fold(self, monoid: str, x: Node, axes: Sequence[int]) -> Node:
        """Reduce some axes to length 1."""
        axes = tuple(sorted(k for k in axes if not is_one(x.shape[k])))
        has_position = monoid.startswith("arg")
        x = self.convert(x, BOOL) if monoid in ("any", "all") else x
        if not axes:
            return self.number(0, INT64, x.shape) if has_position else x
        shape = tuple(1 if k in axes else n for k, n in enumerate(x.shape))
        return self.make(
            "fold", [x], shape, INT64 if has_position else x.dtype, Folding(monoid, axes)
        )

    def scan(
        self, monoid: str, x: Node, axis: int, reverse: bool = False, exclusive: bool = False
    ) -> Node:
        return self.make(
            "fold", [x], x.shape, x.dtype, Folding(monoid, (axis,), (reverse, exclusive))
        )

    # ---- Views ----

    def arrange(
        self, x: Node, shape: Sequence[int], axes: Sequence[int | None], flipped: Sequence[int] = ()
    ) -> Node:
        """Reorder, add, broadcast or reverse axes. Those that are left out have length 1."""
        axes = [None if k is None or is_one(x.shape[k]) else k for k in axes]
        if x.kind == "arrange":
            inner, before = x.detail
            flipped = [j for j, k in enumerate(axes) if (j in flipped) != (k in before)]
            x, axes = x.operands[0], [k if k is None else inner[k] for k in axes]
        flipped = sorted(k for k in flipped if axes[k] is not None)
        same = (
            k == j or (k is None and is_one(n) and is_one(x.shape[j]))
            for j, (k, n) in enumerate(zip(axes, shape, strict=True))
        )
        if len(shape) == x.ndim and not flipped and all(same):
            return x
        return self.make("arrange", [x], shape, x.dtype, (tuple(axes), tuple(flipped)))

    def broadcast(self, x: Node, shape: Shape) -> Node:
        return self.arrange(x, shape, [*[None] * (len(shape) - x.ndim), *range(x.ndim)])

    def reshape(self, x: Node, shape: Shape) -> Node:
        old, new = ([k for k, n in enumerate(each) if not is_one(n)] for each in (x.shape, shape))
        if [x.shape[k] for k in old] == [shape[k] for k in new]:
            return self.arrange(
                x, shape, list(map(dict(zip(new, old, strict=True)).get, range(len(shape))))
            )
        return self.make("reshape", [x], shape, x.dtype)

    def window(self, x: Node, axis: int, start: int, length: int) -> Node:
        if start == 0 and length == x.shape[axis]:
            return x
        shape = (*x.shape[:axis], length, *x.shape[axis + 1 :])
        if length == 0 or start >= x.shape[axis] or start + length <= 0 or x.shape[axis] == 0:
            return self.number(0, x.dtype, shape)
        return self.make("window", [x], shape, x.dtype, (axis, start))

    def is_inside(self, length: int, start: int, shape: Shape, axis: int) -> Node:
        """Tell where a window of this shape lies inside an operand of some length."""
        inside = self.window(self.number(True, BOOL, (length,)), 0, start, shape[axis])
        return self.arrange(inside, shape, [0 if k == axis else None for k in range(len(shape))])
