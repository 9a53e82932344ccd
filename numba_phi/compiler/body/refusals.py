"""Refuse, on every target, what only the CPU's compiler could do."""

import dis
import inspect
import operator
import re
from collections.abc import Sequence
from types import FunctionType

import numpy as np
from numba.core import types

from ..aliases import NumbaType
from ..compile_errors import Refusal
from ..rules.rules import RULES
from .calls import callee_of
from .pipeline import Node, Pipeline

# The functions of NumPy, and the methods of an array, that only read it and that a GPU has.
READERS = {
    *("sum", "prod", "mean", "var", "std", "any", "all", "argmin", "argmax", "count_nonzero"),
    *("nansum", "nanprod", "nanmean", "nanvar", "nanstd", "searchsorted", "array_equal"),
    *("item", "view", "reshape", "transpose", "shape", "size", "ndim"),
    *("iinfo", "finfo", "dtype", "ndindex", "ndenumerate", "nditer", "isscalar"),
}
# A GPU has these ufuncs for whole arrays, if it is given the array to write.
_GPU_UFUNCS = re.compile(
    r"(arc)?(sin|cos|tan)h?|arctan2|hypot|log(2|10)?|deg2rad|rad2deg|degrees|radians|invert|equal"
    r"|(greater|less|not)(_equal)?|(logical|bitwise)_(and|or|xor|not)"
    r"|m(ax|in)imum|fm(ax|in)|divide|conjugate|isnan|\w+_shift"
)
_NO_CONTAINERS = "a GPU has no lists, sets or dictionaries: use a tuple"
_UNSUPPORTED = {
    "PUSH_EXC_INFO": "a GPU has no `try` or `with`",
    "YIELD_VALUE": "a GPU has no generators",
}
_ALLOCATED = types.List, types.Set, types.DictType, types.ListType, types.LiteralList


def origin(callee: NumbaType) -> tuple[str, str]:
    """Return the package and the name of a function that Numba implements."""
    key = getattr(callee, "typing_key", None)
    if isinstance(callee, types.BoundFunction):
        name = str(key[1] if isinstance(key, tuple) else key).rpartition(".")[2]
        return "numpy" if isinstance(callee.this, types.Array) else "", name
    module = getattr(key, "__module__", None) or type(getattr(key, "__self__", key)).__module__
    return module.partition(".")[0], getattr(key, "__name__", "")


def _reason(pipeline: Pipeline, statement: Node) -> str | None:
    ir, value, type_of = pipeline.ir, getattr(statement, "value", None), pipeline.type_of
    is_store = isinstance(statement, ir.SetItem | ir.StaticSetItem)
    if is_store and isinstance(type_of(value), types.Array | types.BaseTuple):
        return "a GPU cannot assign many values at once: use a loop"
    if not isinstance(statement, ir.Assign):
        return None
    op, result = getattr(value, "op", None), type_of(statement.target)
    if isinstance(result, _ALLOCATED):
        return _NO_CONTAINERS
    if isinstance(result, types.FunctionType | types.ExternalFunctionPointer):
        return "a GPU cannot call a pointer to the host's code: call the Python function"
    signature = pipeline.state.calltypes.get(value) if op else None
    if op in ("getitem", "static_getitem") and signature and isinstance(result, types.Array):
        index = signature.args[1]
        parts = index if isinstance(index, types.BaseTuple) else [index]
        if any(isinstance(part, types.Array) for part in parts):
            return "a GPU cannot index with an array: use a loop"
    return None


def check_call(callee: NumbaType, args: Sequence[NumbaType]) -> None:
    """Raise `TypeError` for a function of Numba's that only a CPU has, or that allocates."""
    (package, name), key = origin(callee), getattr(callee, "typing_key", None)
    if isinstance(key, np.ufunc):
        is_fine = len(args) > key.nin and _GPU_UFUNCS.fullmatch(name) is not None
    elif key in RULES and package == "_operator" and name != "contains":
        is_fine = not any(isinstance(each, types.Array) for each in args)
    else:
        is_fine = package not in ("numpy", "scipy", "random") or name in (*READERS, "fill")
    if not is_fine:
        raise TypeError(f"there is no {name}({', '.join(map(str, args))}) on a GPU")


def check_code(function: FunctionType) -> None:
    """Raise a `Refusal` for a function whose bytecode shows that a GPU cannot run it."""
    code = function.__code__
    if code.co_kwonlyargcount or code.co_flags & inspect.CO_VARKEYWORDS:
        raise Refusal("a function cannot have keyword-only parameters", function)
    for step in dis.get_instructions(code):
        if reason := _UNSUPPORTED.get(step.opname):
            lines = (line for _, end, line in code.co_lines() if line and end > step.offset)
            raise Refusal(reason, function, next(lines, None))


def _tests_a_wrapped_sign(pipeline: Pipeline, value: Node, definitions: dict[str, Node]) -> bool:
    """Tell whether an expression is `j >= 0` or `j < 0`, for a uint64 j from a subtraction."""

    def rule(node: Node) -> object:
        is_call = getattr(node, "op", None) == "call"
        return is_call and getattr(callee_of(pipeline.type_of(node.func)), "original", None)

    if rule(value) not in (operator.ge, operator.lt):
        return False
    kinds = list(map(pipeline.type_of, value.args))
    sources, seen = value.args[:1] * (kinds == [types.uint64, types.literal(0)]), set()
    while sources:
        node: Node = definitions.get(name := sources.pop().name)
        if rule(node) in (operator.sub, operator.isub):
            return True
        if name not in seen:
            seen.add(name)
            sources += (
                [node]
                if isinstance(node, pipeline.ir.Var)
                else node.list_vars()
                if getattr(node, "op", None) == "phi"
                else []
            )
    return False


def check_types(pipeline: Pipeline, function: FunctionType) -> None:
    """Raise a `Refusal` at a statement that a GPU cannot run, or that is surely a mistake."""
    definitions = pipeline.definitions()
    for statement in pipeline.statements():
        if reason := _reason(pipeline, statement):
            raise Refusal(reason, function, statement.loc.line)
        if _tests_a_wrapped_sign(pipeline, getattr(statement, "value", None), definitions):
            reason = "a uint64 is never negative: convert it with np.int64 before you subtract"
            raise Refusal(reason, function, statement.loc.line)
