"""`Definition`: an operator's parameters, and the rules that frameworks are bound through."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Annotated, Any, NamedTuple, Protocol, TypeAlias, get_origin

import numpy as np

from ..compiler.launch import Target
from ..core.generator import Generator
from ..core.tensor import Array, Meta, Shape

Attrs: TypeAlias = tuple[Hashable, ...]  # all that a plan depends on, besides its arrays
Args: TypeAlias = Sequence[Any]  # a value for each of an operator's parameters
Result: TypeAlias = Any  # one item, a tuple or a list of them, or None
PerCall = Annotated[Any, "per call"]  # a value that a plan takes anew in each call
_ARRAYS = Meta, Meta | None, list[Meta], list[Meta | None]


class Parameter(NamedTuple):
    name: str
    annotation: object
    is_list: bool = False
    is_optional: bool = False


class Outputs(tuple):
    """An `out` for each result, which a binding may give to any operator."""


class Residuals(NamedTuple):
    """What a gradient needs of a call."""

    arrays: Args  # those that `vjp` reads, which may be None, and then the results if it reads them
    args: Args  # with each array as its shape


class Blocks(Protocol):
    """What a rule for chunked arrays builds its lazy results from."""

    def map(self, function: Callable[..., Array], *arrays: Array) -> Array:
        """Apply `function(*chunks)` to arrays that broadcast."""

    def map_at(self, function: Callable[[Array, Shape], Array], x: Array) -> Array:
        """Apply `function(chunk, origin)`, where `origin` is the chunk's first index in `x`."""

    def windows(
        self,
        function: Callable[..., Result],
        arrays: Sequence[Array],
        shape: Shape,
        collapsed: Sequence[int] = (),
        dtypes: Sequence[np.dtype] = (),
        beside: Sequence[Array] = (),
    ) -> list[Array]:
        """Apply `function(origin, *chunks)` to arrays that are broadcast to a shape.

        It returns chunks of these dtypes, by default the results'. `collapsed` axes get length 1.
        The arrays `beside` have as many chunks, of any size, which come last.
        """

    def labelled(
        self, function: Callable[..., Result], arrays: Args, labels: Args, results: Args
    ) -> list[Array]:
        """Apply `function(origins, *chunks)` to arrays whose axes have labels, as in `einsum`.

        The `results` have labels too. An axis whose label is None is taken whole.
        """

    def results(self, arrays: Sequence[Array]) -> Result:
        """Return one array for each result as the call does: alone, or in a tuple."""

    def reverse(self, x: Array, axes: Sequence[int]) -> Array:
        """Reverse some axes, as views of the chunks."""

    def concatenate(self, arrays: Sequence[Array], axis: int) -> Array: ...

    def reshape(self, x: Array) -> Array:
        """Give `x` the shape of the result."""


@dataclasses.dataclass(eq=False, repr=False)
class Definition:
    """An operator: its shape rule, its kernel, and the rules that frameworks are bound through.

    `infer_meta(name, *args)` checks the arguments and returns the results' `Meta`. Its annotations
    declare the parameters: arrays first, then attributes, and last any `PerCall` or `Generator`.
    `kernel(dev_ctx, *args, out)` then fills the results.

    `vjp` returns the gradients of the first array parameters, from other operators. The names of
    its parameters select what it receives: `grad`, any parameter, `x_shape` for only the shape of
    `x`, `wanted` for which arrays need a gradient, `result` with `keeps_result`, and `xp` for the
    framework's array functions. Only the arrays that it names are saved.

    `batch` takes the batch's size and the arguments, each array with the batch in front, and
    returns the arguments of one call for all of them. The result is reshaped to fit. With no rule,
    or None, the samples run one by one.

    `chunks` takes `Blocks` and the arguments with Dask arrays, and returns the lazy result, or None
    for `pointwise` to apply. `steps` takes the rank and the arguments, and xarray's labels follow
    what it returns. `in_place` lets `out` be an input without a copy.
    """

    name: str
    infer_meta: Callable[..., Result]
    kernel: Callable[..., object]
    _: dataclasses.KW_ONLY
    vjp: Callable[..., Sequence[Array]] | None = None
    keeps_result: bool = False  # for `vjp`
    first_kept: Callable[[Args], int] = lambda args: 0  # of the results that it keeps
    stops_gradient: bool = False  # it takes tensors that require grad, and its results never do
    batch: Callable[..., Args | None] | None = None
    unbatched: tuple[str, ...] = ()  # arrays that `batch` needs the samples to share
    broadcasts: bool = False  # `batch` takes a shared array with a batch of 1
    chunks: Callable[..., Array] | None = None
    in_graph: Callable[..., Array] | None = None  # (result, *args) in NumPy, for a `FusedKernel`
    in_place: bool = False  # an element of the result depends only on the inputs at its position
    pointwise: bool = False  # and not on that position itself, which gives `batch` and `chunks`
    steps: Callable[..., list[int]] | None = None  # along each axis: 1, -1, or 0 if it is folded
    autocast: str = ""  # under autocast, half types become float32 "always", or if they are "mixed"
    random: int = 0  # how far a call advances its generator
    on_host: tuple[str, ...] = ()  # arrays that may stay on the host, and arrive as a `HostArray`
    unread: tuple[str, ...] = ()  # arrays that only `vjp` reads, and that arrive as None
    recorded: bool = True  # False for many arrays of changing lengths, which no plan would fit
    planner: Callable[..., Any] | None = None  # (attrs, specs, general) gives its own plan, or None
    target: Callable[..., Target] | None = None  # where it runs, if the arrays do not decide that
    writes: Callable[..., Sequence[int]] | None = None  # the positions of inputs that it writes
    owner: Any = None  # the version of a user's kernel that this is, if any
    key: str = ""  # in the registry and in PyTorch's graphs, or its attribute in the owner

    def __post_init__(self) -> None:
        _, *declared = inspect.signature(self.infer_meta).parameters.values()
        self.parameters = [_parameter(each) for each in declared]
        self.arrays = [each for each in self.parameters if each.annotation in _ARRAYS]
        self.gives_list = self.infer_meta.__annotations__.get("return") == list[Meta]
        self.inputs = len(self.arrays)
        self.fixed = sum(each.annotation not in (PerCall, Generator) for each in self.parameters)
        if not self.recorded:
            self.fixed = self.inputs
        self.is_flat = all(each.annotation is Meta for each in self.arrays)
        self.is_listed = [each.annotation for each in self.arrays] == [list[Meta]]
        self.in_place |= self.pointwise
        self.batch = self.batch or (unchanged if self.pointwise else None)
        self.key = self.key or self.name

    # ---- The arrays among the arguments ----

    def map_arrays(self, function: Callable[[Parameter, Any], Any], args: Args) -> list[Any]:
        """Return the arguments with `function(parameter, x)` in place of each array."""
        mapped = list(args)
        for k, each in enumerate(self.arrays):
            items = args[k] if each.is_list else [args[k]]
            items = [None if each.is_optional and x is None else function(each, x) for x in items]
            mapped[k] = items if each.is_list else items[0]
        return mapped

    def arrays_in(self, args: Args) -> list[Array]:
        """Return the arrays among the arguments, in order."""
        if self.is_flat or self.is_listed:
            return list(args[: self.inputs] if self.is_flat else args[0])
        found: list[Array] = []
        self.map_arrays(lambda _, x: found.append(x), args)
        return found

    def numbered(self, args: Args, arrays: list[Array]) -> tuple[Hashable, ...]:
        """Move the arrays to a list, and return the attributes after the arrays' places in it."""
        attrs = list(args[: self.fixed])
        for k, each in enumerate(self.arrays):
            start, items = len(arrays), args[k] if each.is_list else [args[k]]
            if each.is_optional:
                items = [x for x in items if x is not None and each.name not in self.unread]
            arrays += items
            if each.is_list and len(items) < len(args[k]):
                places = iter(range(start, len(arrays)))
                attrs[k] = tuple(None if x is None else next(places) for x in args[k])
            else:
                attrs[k] = range(start, len(arrays)) if each.is_list else start if items else None
        return tuple(attrs)

    def placed(self, attrs: Attrs, items: Sequence[Any], scalars: Args) -> list[Any]:
        """Undo `numbered`: return the arguments, with these items in place of the arrays."""
        args: list[Any] = [*range(self.inputs), *attrs] if self.is_flat else list(attrs)
        args += [scalars[k] for k in range(len(self.parameters) - len(args))]
        places = args[: self.inputs]
        if all(type(each) is range for each in places):  # a slice is much quicker for many arrays
            return [*(items[each.start : each.stop] for each in places), *args[self.inputs :]]
        return self.map_arrays(lambda _, k: items[k], args)

    # ---- The gradient ----

    @functools.cached_property
    def _vjp_reads(self) -> tuple[list[int], list[int]]:
        """The array parameters that `vjp` reads, and the places of all its arguments."""
        names = list(inspect.signature(self.vjp).parameters) if self.vjp else []
        known = [*(each.name for each in self.parameters), "grad", "wanted", "xp", "result"]
        read = [k for k, each in enumerate(self.arrays) if each.name in names]
        return read, [known.index(name.removesuffix("_shape")) for name in names]

    def read_by_vjp(self, args: Args) -> list[Any]:
        """Return the arrays among the arguments that `vjp` reads, which may be None."""
        lists = (args[k] if self.arrays[k].is_list else [args[k]] for k in self._vjp_reads[0])
        return [x for each in lists for x in each]

    def residuals(self, args: Args, result: Result) -> Residuals:
        kept = self.read_by_vjp(args)
        shapes = self.map_arrays(lambda _, x: x if x is None else x.shape, args)
        return Residuals(kept + self.kept_results(args, result), shapes)

    def kept_results(self, args: Args, result: Result) -> list[Array]:
        return as_list(result)[self.first_kept(args) :] if self.keeps_result else []

    @functools.cached_property
    def gradients(self) -> Callable[..., list[Array]]:
        """A function that returns a gradient or None for each array in a call.

        It takes a gradient for each result, the `Residuals`, which arrays are `wanted`, and `xp`.
        It is written out, since its loops would cost a backward pass as much as its launch.
        """
        (read, places), names = self._vjp_reads, [f"x{k}" for k in range(len(self.parameters))]
        lines = ["kept, shapes = residuals", f"[{', '.join(names)}] = shapes"]
        for k in read:
            own, rest = (f":len(x{k})", f"len(x{k}):") if self.arrays[k].is_list else ("0", "1:")
            lines.append(f"x{k}, kept = kept[{own}], kept[{rest}]")
        names += (
            "[*grads]" if self.owner or self.gives_list else "grads[0]",
            "wanted",
            "xp",
            "[*kept]",
        )
        given = ", ".join(names[place] for place in places)
        lines.append(f"own, found = [*op.vjp({given}), {'None, ' * self.inputs}], []")
        for k, each in enumerate(self.arrays):
            if each.is_list:
                lines.append(f"found += own[{k}] or [None for x in shapes[{k}] if x is not None]")
            else:
                lines.append(f"if shapes[{k}] is not None: found.append(own[{k}])")
        head = "def gradients(grads, residuals, wanted, xp):"
        source = "\n ".join([head, *lines, "return found"])
        scope: dict[str, Any] = {"op": self}
        exec(compile(source, "<a gradient>", "exec"), scope)
        return scope.pop("gradients")


def as_list(results: Result) -> list[Any]:
    return list(results) if isinstance(results, tuple | list) else [results]


def _parameter(declared: inspect.Parameter) -> Parameter:
    annotation = declared.annotation
    is_optional = annotation in (Meta | None, list[Meta | None])
    return Parameter(declared.name, annotation, get_origin(annotation) is list, is_optional)


def unchanged(size: int, *args: object) -> Args:
    """Pass a batch on as it is, for an operator that treats all leading axes alike."""
    return args


def as_rows(x: Array) -> Array:
    """Merge a batch's axis with the next one, for a batching rule. None stays None."""
    return None if x is None else x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])
