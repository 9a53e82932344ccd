"""The one way of every call: describe the arrays, find their plan, and run it.

That is written out as Python for each form of call, since a loop would take as long as the launch.
"""

import functools
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

from ..core import adapters
from ..core.adapters import Adapter, Spec, by_type
from ..core.dispatch import Redispatch
from ..core.tensor import Array
from .definition import Args, Definition, Outputs, Result

Generated = Callable[..., Result]

_TEMPLATE = """
def call({parameters}):
    {preamble}
    try:
        if out is None:
            {without_out}
        if isinstance(out, many):
            {with_many}
        {with_one}
    except Redispatch as redispatch:
        [binding] = redispatch.args
    return binding(op, {args}, out)
"""


def listed(names: Sequence[str]) -> str:
    """Return the source of a tuple."""
    return f"({''.join(f'{name}, ' for name in names)})"


def _run(arrays: Sequence[str], outs: str, attrs: str, scalars: str) -> str:
    """Return the source of a run on some arrays, where "*name" stands for any number of them."""
    if any(name.startswith("*") for name in arrays):
        lines, specs = [f"specs, addresses = described(every := {listed(arrays)})"], "*specs"
        given = "every, addresses"
    else:
        lines = [
            f"spec{k}, at{k} = adapter(type({x}), unknown).describe({x})"
            for k, x in enumerate(arrays)
        ]
        specs = ", ".join(f"spec{k}" for k in range(len(arrays)))
        given = f"{listed(arrays)}, {listed([f'at{k}' for k in range(len(arrays))])}"
    return "; ".join([*lines, f"return op.plans({attrs}, {outs}, {specs})({given}, {scalars})"])


@functools.lru_cache(maxsize=1024)
def _compiled(source: str) -> CodeType:
    return compile(source, "<a call>", "exec")


def generate(
    op: Definition,
    preamble: Sequence[str],
    arrays: Sequence[str],
    *,
    attrs: str,
    scalars: str,
    args: str = "args",
    parameters: str = "args, out",
    **known: object,
) -> Generated:
    """Make a call from the source of its parts, which may use the names in `known`.

    `args` gives the operator's arguments, for a binding that asks for the call.
    """
    source = _TEMPLATE.format(
        parameters=parameters,
        preamble="\n    ".join(preamble),
        without_out=_run(arrays, "0", attrs, scalars),
        with_many=_run([*arrays, "*out"], "len(out)", attrs, scalars),
        with_one=_run([*arrays, "out"], "1", attrs, scalars),
        args=args,
    )
    scope: dict[str, Any] = {"op": op, "many": tuple | list if op.owner else Outputs, **known}
    scope.update(adapter=by_type.get, unknown=_UNKNOWN, described=described, Redispatch=Redispatch)
    exec(_compiled(source), scope)
    return scope.pop("call")


def of_operator(op: Definition) -> Generated:
    """Make the call that takes an operator's own arguments."""
    names = [f"x{k}" for k in range(len(op.parameters))]
    preamble, attrs = [f"{listed(names)} = args"], names[op.inputs : op.fixed]
    if op.is_flat:
        arrays, fixed = names[: op.inputs], listed(attrs)
    elif op.is_listed:
        arrays, fixed = ["*x0"], listed(["range(len(x0))", *attrs])
    else:
        arrays, fixed = ["*arrays"], "attrs"
        preamble.append("attrs = op.numbered(args, arrays := [])")
    return generate(op, preamble, arrays, attrs=fixed, scalars=listed(names[op.fixed :]))


def described(arrays: Sequence[Array]) -> tuple[list[Spec], list[int]]:
    """Return the specs and the addresses of some arrays."""
    specs, addresses = [], []
    for x in arrays:
        spec, address = by_type.get(type(x), _UNKNOWN).describe(x)
        specs.append(spec)
        addresses.append(address)
    return specs, addresses


def _as_arrays(op: Any, args: Args, out: Array) -> Result:
    """Make a call again with NumPy's arrays in place of lists and the like."""
    is_many = isinstance(out, tuple | list if op.owner else Outputs)
    for each in () if out is None else out if is_many else [out]:
        if adapters.find(each) is None:
            raise TypeError(f"{op.name}: out must be an array, got {type(each).__name__}")
    return op(*op.map_arrays(lambda _, x: adapters.as_array(op.name, x), args), out=out)


class _UnknownAdapter(Adapter):
    """For the first array of its class, and for what is no array yet."""

    def describe(self, x: Array) -> tuple[Spec, int]:
        if (adapter := adapters.find(x)) is None:
            raise Redispatch(_as_arrays)
        return adapter.describe(x)


_UNKNOWN = _UnknownAdapter()
