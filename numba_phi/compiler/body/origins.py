"""Find what a typed function's results are made from, which decides an integer result's dtype."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numba.core import types

from ..aliases import NumbaType
from ..rules.scalars import UINT64
from .calls import call_of, callee_of, dtype_of
from .pipeline import Node, Pipeline, field

_CHOICES = {min, max, np.minimum, np.maximum, np.fmin, np.fmax, np.clip, np.where}
_PASSED_ON = "cast", "phi", "getiter", "iternext", "pair_first"


class Origin(NamedTuple):
    """Where a number may come from. The kernel's arguments are numbered, a tuple's one by one."""

    made_from: frozenset[int] = frozenset()  # the integer arguments, by integer operations
    low: int = 0  # the range of the values that it may have besides, as a constant or a count
    high: int = 0
    is_int64: bool = False  # a rounded float or the `int` of a uint64 is among its terms
    reads: frozenset[int] = frozenset()  # all the arguments that it depends on
    stated: frozenset[np.dtype] = frozenset()  # the dtypes of its casts, tables and NumPy's numbers

    def __or__(self, other: "Origin") -> "Origin":
        return Origin(
            self.made_from | other.made_from,
            min(self.low, other.low),
            max(self.high, other.high),
            self.is_int64 or other.is_int64,
            self.reads | other.reads,
            self.stated | other.stated,
        )

    def limits(self) -> tuple[int, int]:
        """Return a range that a dtype must hold, if the number is to have it."""
        ends = [end for x in map(np.iinfo, self.stated) for end in (x.min, x.max)]
        return min(self.low, *ends, 0), max(self.high, *ends, 0)


Tree: TypeAlias = Any  # an `Origin`, or for a tuple a plain tuple of trees


def leaves(tree: Tree) -> Iterator[Origin]:
    if isinstance(tree, Origin):
        yield tree
    else:
        for member in tree:
            yield from leaves(member)


def any_of(trees: Iterable[Tree]) -> Origin:
    return functools.reduce(Origin.__or__, leaves(trees), Origin())


def _joined(a: Tree, b: Tree) -> Tree:
    return a | b if isinstance(a, Origin) else tuple(map(_joined, a, b))


def _as_type(tree: Tree, kind: NumbaType) -> Tree:
    """Give a tree the form of a type. A float or a bool is made from no integer."""
    kind = kind.type if isinstance(kind, types.Optional) else kind
    if isinstance(kind, types.BaseTuple):
        is_alike = not isinstance(tree, Origin) and len(tree) == len(kind)
        return tuple(map(_as_type, tree if is_alike else [any_of([tree])] * len(kind), kind))
    origin, dtype = any_of([tree]), dtype_of(kind)
    if dtype is None or dtype.kind in "iu":
        return origin
    return Origin(is_int64=dtype.kind != "b", reads=origin.reads)


def _unknown(dtype: np.dtype | None, like: Origin) -> Origin:
    """Return the origin of any number of a dtype, which is made from no argument."""
    limits = np.iinfo(dtype if dtype is not None and dtype.kind in "iu" else np.int64)
    return like._replace(made_from=frozenset(), low=limits.min, high=limits.max)


def _stating(dtype: np.dtype | None, origin: Origin) -> Origin:
    is_integer = dtype is not None and dtype.kind in "iu"
    return origin._replace(stated=frozenset([dtype] * is_integer))  # type: ignore[list-item]


def _of_constant(value: object) -> Tree:
    if isinstance(value, tuple):
        return tuple(map(_of_constant, value))
    if isinstance(value, int | np.integer):
        return _stating(getattr(value, "dtype", None), Origin(low=int(value), high=int(value)))
    return _unknown(value.dtype, Origin()) if isinstance(value, np.ndarray) else Origin()


def of_arguments(kinds: Sequence[NumbaType]) -> Tree:
    """Number the arguments that are given."""
    numbers = iter(range(1 << 30))

    def numbered(kind: NumbaType) -> Tree:
        if isinstance(kind, types.BaseTuple):
            return tuple(map(numbered, kind))
        own = frozenset([] if isinstance(kind, types.Omitted) else [next(numbers)])
        return Origin(own, reads=own)

    return tuple(map(numbered, kinds))


class Flow:
    """The assignments of a typed function, while each variable still has only one."""

    def __init__(self, pipeline: Pipeline) -> None:
        ir, state = pipeline.ir, pipeline.state
        self._ir, self._args, self._result = ir, state.args, state.return_type
        self._definitions, self._types = pipeline.definitions(), dict(state.typemap)
        self._signatures = dict(state.calltypes)
        self._returned = [x.value for x in pipeline.statements() if isinstance(x, ir.Return)]
        self._tested = [x.cond for x in pipeline.statements() if isinstance(x, ir.Branch)]
        self._found: dict[Tree, Tree] = {}

    def result(self, args: Tree) -> Tree:
        """Return the origin of the function's result, given one for each parameter."""
        if args not in self._found:
            known = {name: _as_type(Origin(), self._types[name]) for name in self._definitions}
            before = None
            while known != before:
                before = dict(known)
                for name, value in self._definitions.items():
                    found = _as_type(self._of(value, known, args, name), self._types[name])
                    known[name] = _joined(known[name], found)
            tests = Origin(reads=any_of(known[x.name] for x in self._tested).reads)
            returned = [tests, *(known[x.name] for x in self._returned)]
            self._found[args] = functools.reduce(
                _joined, (_as_type(x, self._result) for x in returned)
            )
        return self._found[args]

    def _of(self, value: Node, known: dict[str, Tree], args: Tree, name: str) -> Tree:
        ir, op, kind = self._ir, getattr(value, "op", None), self._types[name]
        if isinstance(value, ir.Arg):
            given = self._args[value.index]
            is_given = not isinstance(given, types.Omitted)
            return args[value.index] if is_given else _of_constant(given.value)
        if isinstance(value, ir.Const | ir.Global | ir.FreeVar):
            return _of_constant(value.value)
        variables = [value] if isinstance(value, ir.Var) else value.list_vars()
        operands = [known.get(x.name, Origin()) for x in variables]
        if op is None or op in _PASSED_ON or op == "exhaust_iter":
            return functools.reduce(_joined, (_as_type(x, kind) for x in [Origin(), *operands]))
        if op == "build_tuple":
            return tuple(known[x.name] for x in value.items)
        if op == "call":
            return self._of_call(value, known, dtype_of(kind))
        reads = Origin(reads=any_of(operands).reads)
        whole = self._types[value.value.name] if field(value, "value") else None
        if not isinstance(whole, types.BaseTuple):
            is_element = isinstance(whole, types.Array) and op != "getattr"
            return _stating(dtype_of(kind) if is_element else None, _unknown(dtype_of(kind), reads))
        members = known[value.value.name]
        if op == "getattr" and value.attr in getattr(whole, "fields", ()):
            return members[whole.fields.index(value.attr)]
        return members[value.index] if op == "static_getitem" else any_of([members, reads])

    def _of_call(self, node: Node, known: dict[str, Tree], dtype: np.dtype | None) -> Tree:
        call, args = call_of(self._signatures[node]), [known[x.name] for x in node.args]
        args += known[node.vararg.name] if node.vararg else ()
        keywords = {name: known[x.name] for name, x in dict(node.kws).items()}
        if call and call.function and call.parameters:
            given = call.parameters.bind(*args, **keywords).arguments
            each = (given.get(name, Origin()) for name in call.parameters.parameters)
            return call.function.flow.result(tuple(each))
        operands = any_of([*args, *keywords.values()])
        if not call or (call.numbas and dtype is not None):  # one of Numba's, such as `range`
            is_cast = hasattr(self._types[node.func.name], "instance_type")
            return _stating(
                dtype if is_cast else None, _unknown(dtype, Origin(reads=operands.reads))
            )
        function = getattr(callee_of(self._types[node.func.name]), "original", None)
        if function is np.where:
            return any_of([*args[1:], Origin(reads=operands.reads)])
        if function in _CHOICES or call.numbas:
            return operands
        if function is int and dtype_of(call.args[0]) == UINT64:
            return operands._replace(is_int64=True)
        return operands._replace(low=0, high=0) if operands.made_from else _unknown(dtype, operands)
