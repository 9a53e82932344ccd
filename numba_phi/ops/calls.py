"""The one way of every call: describe the arrays, find their plan, and run it.

That is written out as Python for each form of call, since a loop would take as long as the launch.
Arrays like those of a run of calls are not described again, if their library has a quicker test.
"""

import functools
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

from ..core import adapters
from ..core.adapters import Adapter, Spec, Watcher, by_type, listed
from ..core.dispatch import Redispatch
from ..core.tensor import Array
from .definition import Args, Definition, Outputs, Result

Generated = Callable[..., Result]
_REPEATS = 16  # A watcher takes as long to make as several calls, so a plan must repeat this often.
_WATCHED_PLANS = 4  # for the same arrays with other attributes

_TEMPLATE = """
def call({parameters}):
    {preamble}
    try:
        if out is None:{without_out}
        if not isinstance(out, many):{with_one}
        else:{with_many}
    except Redispatch as redispatch:
        [binding] = redispatch.args
    return binding(op, {args}, out)
"""
_RUN = """
            every = {arrays}
            for addresses_if_alike, plans in {recent}.watched:
                if addresses := addresses_if_alike(every):
                    return plans({attrs}, {outs})(every, addresses, {scalars})
                {recent}.watched = ()
            {describe}
            plan = op.plans({attrs}, {outs}, *specs)
            if plan is not {recent}.plan:
                {recent}.plan, {recent}.repeats = plan, 0
            elif {recent}.repeats < _REPEATS:
                {recent}.repeats += 1
            else:
                {recent}.watch(op.plans, every, specs)
            return plan(every, addresses, {scalars})"""


class _Recent:
    """What a form of call has lately been given.

    It keeps one watcher until that fails, since trying several is slower than describing a few
    arrays. A call loops over `watched`, which reads it once, as another thread may empty it.
    """

    def __init__(self) -> None:
        self.watched: Sequence[tuple[Watcher, Any]] = ()
        self.plan, self.repeats = None, 0

    def watch(self, plans: Any, arrays: Sequence[Array], specs: Sequence[Spec]) -> None:
        self.repeats = 0
        if watcher := adapters.watcher_of(arrays):
            keep = functools.lru_cache(_WATCHED_PLANS)
            self.watched = [(watcher, keep(lambda attrs, outs: plans(attrs, outs, *specs)))]


def _run(arrays: Sequence[str], outs: str, recent: str, **parts: str) -> str:
    """Return the source of a run on some arrays, where "*name" stands for any number of them."""
    if any(name.startswith("*") for name in arrays):
        lines = ["specs, addresses = described(every)"]
    else:
        lines = [
            f"spec{k}, at{k} = adapter(type({x}), unknown).describe({x})"
            for k, x in enumerate(arrays)
        ]
        specs, addresses = (listed(f"{x}{k}" for k in range(len(arrays))) for x in ("spec", "at"))
        lines.append(f"specs, addresses = {specs}, {addresses}")
    describe = "; ".join(lines)
    return _RUN.format(arrays=listed(arrays), outs=outs, recent=recent, describe=describe, **parts)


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
    run = functools.partial(_run, attrs=attrs, scalars=scalars)
    source = _TEMPLATE.format(
        parameters=parameters,
        preamble="\n    ".join(preamble),
        without_out=run(arrays, "0", "recent0"),
        with_one=run([*arrays, "out"], "1", "recent1"),
        with_many=run([*arrays, "*out"], "len(out)", "recent2"),
        args=args,
    )
    scope: dict[str, Any] = {"op": op, "many": (tuple, list) if op.owner else Outputs, **known}
    scope.update(adapter=by_type.get, unknown=_UNKNOWN, described=described, Redispatch=Redispatch)
    scope.update(recent0=_Recent(), recent1=_Recent(), recent2=_Recent(), _REPEATS=_REPEATS)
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
