"""Record a host function once, on symbolic sizes, as straight-line Python that serves any size.

A `Symbol` acts as the number that it holds, and writes each operation on it to a `Tape`. Whatever
lets the number steer the function, such as a comparison, writes a guard. So the recording is
valid for all sizes that pass its guards. It has two stages:

    def build(sizes):                      # runs for each new shape
        s0, s1 = sizes
        if not s0 > 1: return 0            # the number of the guard that failed
        t2 = s0 * s1
        def plan(arrays, addresses, scalars):  # runs for each call
            t3 = launch(t2, addresses[0])
        return plan
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])
Term: TypeAlias = Any  # a symbol, any plain value, or a tuple or list of terms
_PER_CALL = object()  # stands for a value that only a call knows


def _arithmetic(name: str, sign: str, neutral: int | None = None) -> tuple[Any, Any]:
    """Return the method for `symbol sign other`, and the one for `other sign symbol`."""
    function, template = getattr(operator, name), f"{{}} {sign} {{}}"

    def forward(self: "Symbol", other: Term) -> Term:
        if not isinstance(other, Symbol | int | float):
            return NotImplemented
        if (
            type(other) is int
            and other == neutral
            and not (sign == "//" and type(self.value) is float)
        ):
            return self
        if type(other) is int and other == 0 and sign == "*" and type(self.value) is not float:
            return 0
        return self.tape.compute(template, function, self, other)

    def reflected(self: "Symbol", other: Term) -> Term:
        if sign in ("+", "*"):
            return forward(self, other)
        return self.tape.compute(template, function, other, self)

    return forward, reflected


def _comparison(name: str, sign: str) -> Callable[..., bool]:
    def compare(self: "Symbol", other: Term) -> bool:
        if not isinstance(other, Symbol | int | float):
            return NotImplemented
        return self.tape.guard(sign, getattr(operator, name), self, other)

    return compare


class Symbol:
    """A value in a recording. It is no subclass of int, so nothing can read it without a guard."""

    __slots__ = ("name", "tape", "value")
    __array_ufunc__ = None

    def __init__(self, tape: "Tape", name: str, value: object) -> None:
        self.tape, self.name, self.value = tape, name, value

    __add__, __radd__ = _arithmetic("add", "+", 0)
    __sub__, __rsub__ = _arithmetic("sub", "-", 0)
    __mul__, __rmul__ = _arithmetic("mul", "*", 1)
    __floordiv__, __rfloordiv__ = _arithmetic("floordiv", "//", 1)
    __truediv__, __rtruediv__ = _arithmetic("truediv", "/")
    __mod__, __rmod__ = _arithmetic("mod", "%")
    __pow__, __rpow__ = _arithmetic("pow", "**", 1)
    __lt__, __le__ = _comparison("lt", "<"), _comparison("le", "<=")
    __gt__, __ge__ = _comparison("gt", ">"), _comparison("ge", ">=")
    __eq__, __ne__ = _comparison("eq", "=="), _comparison("ne", "!=")

    def __neg__(self) -> Term:
        return self.tape.compute("-{}", operator.neg, self)

    def __abs__(self) -> Term:
        return self.tape.compute("abs({})", abs, self)

    def __getitem__(self, index: int) -> Term:
        return self.tape.compute("{}[{}]", operator.getitem, self, index)

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        """Return the number, which makes the recording valid for that number alone."""
        self.tape.guard("==", operator.eq, self, self.value)
        return cast(int, self.value)

    __hash__ = __index__
    __iter__ = None  # or Python would iterate for ever through __getitem__

    def __repr__(self) -> str:
        return repr(self.value)


def _symbols_in(term: Term) -> list[Symbol]:
    if isinstance(term, tuple | list):
        return [symbol for item in term for symbol in _symbols_in(item)]
    return [term] if isinstance(term, Symbol) else []


def value_of(term: Term) -> Any:
    """Return the numbers that a term has in this recording, with no guard."""
    if type(term) in (tuple, list):
        return type(term)(map(value_of, term))
    return term.value if isinstance(term, Symbol) else term


def is_per_call(term: Term) -> bool:
    return any(symbol.value is _PER_CALL for symbol in _symbols_in(term))


def unguarded(function: F) -> F:
    """Record a pure function of sizes as one step, so that its branches add no guards."""

    @functools.wraps(function)
    def either(*args: Term) -> Term:
        if symbols := _symbols_in(args):
            return symbols[0].tape.compute("{}(*{})", lambda f, xs: f(*xs), function, args)
        return function(*args)

    return cast(F, either)


minimum, maximum = unguarded(min), unguarded(max)


class Tape:
    """The lines of one recording, and the objects that they name."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = [Symbol(self, f"s{k}", size) for k, size in enumerate(sizes)]
        self.arrays, self.addresses, self.scalars = (
            Symbol(self, name, _PER_CALL) for name in ("arrays", "addresses", "scalars")
        )
        self._build: list[str] = []
        self._plan: list[str] = []
        self._objects: dict[str, Any] = {}
        self._known: dict[str, Any] = {}  # the result of each expression and guard so far

    def _source(self, term: Term) -> str:
        if isinstance(term, Symbol):
            return term.name
        if type(term) is int:
            return f"({term})"
        if type(term) is list or (type(term) is tuple and _symbols_in(term)):
            items = "".join(f"{self._source(item)}, " for item in term)
            if type(term) is list:
                return f"[{items}]"
            return f"({items})" if is_per_call(term) else self._assign(f"({items})", None).name
        assert not _symbols_in(term), "only plain tuples and lists may hold symbols"
        self._objects[name := f"o{id(term)}"] = term
        return name

    def _assign(self, expression: str, value: object) -> Symbol:
        symbol = Symbol(self, f"t{len(self._build) + len(self._plan)}", value)
        (self._plan if value is _PER_CALL else self._build).append(f"{symbol.name} = {expression}")
        return symbol

    def compute(self, template: str, function: Callable[..., object], *args: Term) -> Symbol:
        """Record an expression that has no effect, in the earliest stage that knows its terms."""
        expression = template.format(*map(self._source, args))
        if expression not in self._known:
            value = _PER_CALL if is_per_call(args) else function(*map(value_of, args))
            self._known[expression] = self._assign(expression, value)
        return self._known[expression]

    def guard(self, sign: str, compare: Callable[..., bool], left: Term, right: Term) -> bool:
        """Compare two terms, and make the recording depend on the outcome."""
        assert not is_per_call((left, right)), "a plan cannot branch on an address or a scalar"
        test = f"{self._source(left)} {sign} {self._source(right)}"
        if test not in self._known:
            self._known[test] = holds = bool(compare(value_of(left), value_of(right)))
            if left is not right:
                self._build.append(f"if {'not ' * holds}{test}: return {len(self._build)}")
        return self._known[test]

    def call(self, function: Term, *args: Term) -> Symbol:
        """Record a call that the plan makes each time, such as an allocation or a launch."""
        arguments = ", ".join(map(self._source, args))
        return self._assign(f"{self._source(function)}({arguments})", _PER_CALL)

    def finish(self, name: str, result: Term) -> Callable[[Sequence[int]], Any]:
        """Return `build`, whose plans return `result`."""
        self._plan.append(f"return {self._source(result)}")
        lines = [
            f"[{', '.join(size.name for size in self.sizes)}] = sizes",
            *self._build,
            "def plan(arrays, addresses, scalars):",
            *(f" {line}" for line in self._plan),
            "return plan",
        ]
        source = "\n ".join(["def build(sizes):", *lines])
        exec(compile(source, f"<plan of {name}>", "exec"), self._objects)
        return self._objects.pop("build")
