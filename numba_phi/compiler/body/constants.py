"""Find the values in a function's IR that are known before it runs, as Python computes them."""

import contextlib
import operator
from types import ModuleType
from typing import Any

import numpy as np
from numba.core import types

from ..compilers import cuda
from . import cuda_calls
from .calls import callee_of, rule_of
from .pipeline import Node, Pipeline, field
from .stand_ins import Attributes, Dictionary

UNKNOWN: Any = object()
PROPERTIES = "_numba_phi_properties"  # of a named tuple's class: those that a snapshot has read

_NAMES = "add sub mul truediv floordiv mod pow lshift rshift and or xor"
_ARITHMETIC = {getattr(operator, f"__{i}{name}__") for name in _NAMES.split() for i in ("", "i")}
_ARITHMETIC |= {operator.neg, operator.invert, pow, abs}
_POWERS = operator.pow, operator.ipow, pow
_COMPARISONS = operator.eq, operator.ne, operator.is_, operator.is_not
_MOST_BITS = 1 << 16  # of an integer power or a shift that is computed here


def is_huge(value: object) -> bool:
    """Tell whether a value is an integer that neither an int64 nor a uint64 holds."""
    return type(value) is int and not -(2**63) <= value < 2**64


class Constants:
    """The variables of one function that are assigned once, and what is known of them."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._ir, self._args = pipeline.ir, pipeline.state.args
        self._definitions: dict[str, Node] = {}
        assignments = [x for x in pipeline.statements() if isinstance(x, self._ir.Assign)]
        for each in assignments:
            name = each.target.name
            self._definitions[name] = None if name in self._definitions else each.value
        self._values: dict[str, object] = {}
        for each in assignments:  # in this order, no recursion is deep
            self.of(each.target)

    def definition(self, variable: Node) -> Node:
        """Return the one expression that gives a variable its value, or None."""
        value = self._definitions.get(variable.name)
        return self.definition(value) if isinstance(value, self._ir.Var) else value

    def of(self, item: Node) -> Any:
        """Return the value of a variable or an expression, or else `UNKNOWN`."""
        ir = self._ir
        if isinstance(item, ir.Var):
            if item.name not in self._values:
                self._values[item.name] = UNKNOWN  # for a variable that is computed from itself
                self._values[item.name] = self.of(self._definitions.get(item.name))
            return self._values[item.name]
        if isinstance(item, ir.Const | ir.Global | ir.FreeVar):
            return cuda_calls.own_form(item.value)
        if isinstance(item, ir.Arg):
            kind = self._args[item.index]
            if isinstance(kind, types.Omitted):
                return kind.value
            return own if isinstance(own := callee_of(kind), Attributes) else UNKNOWN
        op = getattr(item, "op", None)
        if op == "getattr":
            return _attribute(self.of(item.value), item.attr)
        if op == "exhaust_iter":
            return whole if isinstance(whole := self.of(item.value), tuple) else UNKNOWN
        if op in ("static_getitem", "getitem"):
            return _item(
                self.of(item.value), self.of(item.index) if op == "getitem" else item.index
            )
        if op == "build_tuple":
            members = tuple(map(self.of, item.items))
            return members if all(type(x) in (int, float) for x in members) else UNKNOWN
        if op in ("binop", "inplace_binop"):
            return _computed(item.fn, self.of(item.lhs), self.of(item.rhs))
        if op == "unary":
            return _computed(item.fn, self.of(item.value))
        if op == "call" and not (item.vararg or item.kws):
            args, method = list(map(self.of, item.args)), self.definition(item.func)
            if field(method, "attr") == "get":
                return _default_or_item(self.of(method.value), *args)
            return _computed(self.of(item.func), *args)
        return UNKNOWN


def _attribute(whole: Any, name: str) -> object:
    if whole is cuda and name in cuda_calls.NAMESPACES:
        return cuda_calls.NAMESPACES[name]
    if isinstance(whole, Attributes):
        return whole.attributes.get(name, UNKNOWN)
    if isinstance(whole, tuple) and name not in getattr(whole, "_fields", ()):
        return getattr(whole, PROPERTIES, {}).get(name, UNKNOWN)
    return getattr(whole, name, UNKNOWN) if isinstance(whole, ModuleType | tuple) else UNKNOWN


def _item(whole: object, index: Any) -> object:
    with contextlib.suppress(LookupError, TypeError):
        if isinstance(whole, Dictionary):
            return whole.items[index]
        if isinstance(whole, tuple):
            return whole[index]
    return UNKNOWN


def _default_or_item(whole: object, key: object = UNKNOWN, default: object = None, *_: Any) -> Any:
    is_known = isinstance(whole, Dictionary) and key is not UNKNOWN
    return whole.items.get(key, default) if is_known else UNKNOWN  # type: ignore[attr-defined]


def _computed(function: Any, *args: Any) -> object:
    """Apply a function to constants, where a body would get Python's own result."""
    if any(x is UNKNOWN for x in args) or not args:
        return UNKNOWN
    if isinstance(args[0], Dictionary) and function in (len, operator.contains):
        return function(args[0].items, *args[1:])
    if any(function is each for each in _COMPARISONS):
        is_option = any(x is None or type(x) is str for x in args)
        is_plain = not any(isinstance(x, np.ndarray) for x in args) or function in _COMPARISONS[2:]
        return bool(function(*args)) if is_option and is_plain else UNKNOWN
    if not (rule_of(function) and all(type(x) in (int, float) for x in args)):
        return UNKNOWN
    grows = function in (*_POWERS, operator.lshift, operator.ilshift)
    if grows and type(args[0]) is int and args[0].bit_length() * args[-1] > _MOST_BITS:
        return UNKNOWN
    with contextlib.suppress(ArithmeticError, TypeError, ValueError), np.errstate(all="ignore"):
        if function in _ARITHMETIC or getattr(function, "__module__", None) == "math":
            result = function(*args)
            changes_type = function in _POWERS and type(result) not in map(type, args)
            return UNKNOWN if changes_type else result
        if isinstance(function, np.ufunc) and len(args) == 1:
            return float(result) if type(result := function(*args)) is np.float64 else UNKNOWN
    return UNKNOWN
