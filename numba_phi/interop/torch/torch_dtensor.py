"""A call on `DTensor`s is a call on their local shards.

Axes that move together share a *label*, as in `einsum`. Each axis of the mesh may cut one label
that every result has. An axis whose label is None, or that no rule covers, is gathered.
"""

from collections.abc import Callable, Hashable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from ...compiler.body.entry import Absent
from ...core import adapters
from ...core.generator import Drawn, Generator
from ...core.tensor import Array, Meta, Shape
from ...fused.variables import concrete
from ...fused.version import Fused
from ...ops.definition import Args, Result, as_list
from ...ops.op import Op
from ...ops.transforms import Call, packed
from ...user.lazy import Lazy, LazyType
from ...user.lists import Lists
from ...user.scalar_kernel import ScalarVersion
from ...user.signature import Signature, is_scalar
from . import torch_private
from .torch_autograd import Context
from .torch_library import is_derivable, with_metas
from .torch_operands import check_outs, stored, stored_after_all
from .torch_private import is_strided

Mesh: TypeAlias = Any
Labels: TypeAlias = Sequence[Hashable]  # one for each axis
Parts: TypeAlias = dict[Hashable, tuple[int, int]]  # a rank's start and length along cut labels


class _Rule(NamedTuple):
    inputs: Sequence[Labels]
    results: Sequence[Labels]
    run: Callable[..., Result] | None = None  # (parts, shards, out), if positions matter


# ---- What an operator's rules allow ----


def _aligned(own: Shape, shape: Shape, folded: Sequence[int] = ()) -> Labels:
    """Label the axes of an array with those of the shape that it is broadcast to."""
    pairs = enumerate(own, len(shape) - len(own))
    return [k if n == shape[k] != 1 and k not in folded else None for k, n in pairs]


def _window(parts: Parts, shape: Shape) -> tuple[Shape, Shape]:
    own = [parts.get(k, (0, n)) for k, n in enumerate(shape)]
    return tuple(start for start, _ in own), tuple(n for _, n in own)


def _of_graph(op: Op, args: Args, metas: Sequence[Meta]) -> _Rule:
    _, signature, sizes, scalars = args
    read, results = op.owner.labels(metas, signature, sizes)
    inputs = [own or [None] * x.ndim for own, x in zip(read, metas, strict=True)]

    def run(parts: Parts, shards: Args, out: Array) -> Result:
        axes = [(k, j) for k, own in enumerate(inputs) for j, x in enumerate(own) if x in parts]
        starts = [parts[inputs[k][j]][0] for k, j in axes]
        staged = op.owner.in_chunks(metas, signature, axes)
        return op(shards, staged, (*starts, *sizes), scalars, out=out)

    return _Rule(inputs, results, run)


def _of_scalars(op: Op, args: Args, metas: Sequence[Meta], results: Sequence[Meta]) -> _Rule:
    """A user's map, reduction or scan."""
    _, signature, sizes, scalars = args
    shape = op.owner._shape(metas, signature, sizes)
    axes, axis = range(len(shape)), getattr(signature.options, "axis", ())
    folded = axes if axis is None else [k % len(shape) for k in as_list(axis)]
    own = _aligned(shape, shape, folded)
    kept = [x for k, x in enumerate(own) if k not in folded]

    def run(parts: Parts, shards: Args, out: Array) -> Result:
        positions = signature.positions(op.name, sizes, shape)
        return op(shards, *signature.in_window(positions, *_window(parts, shape)), scalars, out=out)

    return _Rule(
        [_aligned(x.shape, shape, folded) for x in metas],
        [own if x.ndim == len(shape) else kept for x in results],
        run if signature.lazies else None,
    )


def _rule(op: Op, args: Args, metas: Sequence[Meta], results: Sequence[Meta]) -> _Rule:
    if isinstance(op.owner, Fused):
        return _of_graph(op, args, metas)
    if isinstance(op.owner, ScalarVersion) and op.key == "op" and not args[1].stages:
        return _of_scalars(op, args, metas, results)
    if op.owner or not (op.pointwise or op.steps or (op.in_place and op.chunks)):
        return _Rule([[None] * x.ndim for x in metas], [[None] * x.ndim for x in results])
    shape = results[0].shape
    moved = [k for k, x in enumerate(op.steps(len(shape), *args) if op.steps else ()) if x != 1]

    def run(parts: Parts, shards: Args, out: Array) -> Result:
        blocks = SimpleNamespace(map_at=lambda f, _: f(shards[0], _window(parts, shape)[0]))
        return stored(op, op.chunks(blocks, metas[0], *args[1:]), out)  # type: ignore[misc]

    return _Rule(
        [_aligned(x.shape, shape, moved) for x in metas],
        [_aligned(x.shape, shape, moved) for x in results],
        None if op.pointwise or op.steps else run,
    )


# ---- Shards ----


def _placed(x: Any, placements: Args) -> Any:
    return x if x.placements == placements else x.redistribute(placements=placements)


def _summed(placements: Args) -> Args:
    return tuple(Replicate() if p.is_partial() else p for p in placements)


class _Local(torch.autograd.Function):
    """With `_Whole`, PyTorch's conversions, whose own backward passes lose second derivatives."""

    @staticmethod
    def forward(ctx: Context, x: Any, meta: Meta, placements: Args, of_grad: Args) -> Tensor:
        each = zip(x.placements, _summed(x.placements), placements, of_grad, strict=True)
        final = tuple(grad if own == p else back for own, back, p, grad in each)
        ctx.args = x.device_mesh, meta, of_grad, final, ()
        ctx.set_materialize_grads(False)
        return _placed(x.detach(), placements).to_local().detach()

    @staticmethod
    def backward(ctx: Context, grad: Tensor | None) -> Args:
        return grad if grad is None else _Whole.apply(grad, *ctx.args), None, None, None


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, x: Tensor, mesh: Mesh, meta: Meta, own: Args, final: Args, read: Args
    ) -> Tensor:
        """A shard must have its axes in the order that the whole claims, for later views.

        A write to a `DTensor` does not mark its shard, so autograd has to watch those that the
        gradient will `read`, where None stands for this one.
        """
        ctx.args, strides = (meta, _summed(own), own), meta.dense_strides()
        ctx.set_materialize_grads(False)
        order = sorted(range(x.ndim), key=lambda k: -strides[k])
        x = x.detach().permute(order).contiguous().permute([*map(order.index, range(x.ndim))])
        shape = torch.Size(meta.shape)
        whole = _placed(DTensor.from_local(x, mesh, own, shape=shape, stride=strides), final)
        ctx.save_for_backward(*(whole if each is None else each for each in read))
        return whole

    @staticmethod
    def backward(ctx: Context, grad: Tensor | None) -> Args:
        _ = ctx.saved_tensors
        return grad if grad is None else _Local.apply(grad, *ctx.args), *[None] * 5


class _Cuts:
    """The label that each axis of a mesh cuts. An out decides first, and then the largest input."""

    def __init__(self, mesh: Mesh, rule: _Rule, tensors: Args, outs: Args) -> None:
        allowed = {x for own in rule.inputs for x in own}.intersection(*rule.results) - {None}
        inputs = sorted(zip(tensors, rule.inputs, strict=True), key=lambda x: -x[0].numel())
        pairs = [x for x in (*zip(outs, rule.results, strict=False), *inputs) if _is_spread(x[0])]

        def cut(m: int) -> tuple[Hashable, Any]:
            for x, own in pairs:
                p = x.placements[m]
                if (type(p) is Shard or (is_strided(p) and not rule.run)) and own[p.dim] in allowed:
                    return own[p.dim], p
            return None, None

        self.mesh, self._cuts = mesh, [cut(m) for m in range(mesh.ndim)]

    def placements(self, own: Labels, if_lacking: Any = Replicate()) -> tuple[Any, ...]:  # noqa: B008
        def place(label: Hashable, p: Any) -> Any:
            if label is None or label not in own:
                return Replicate() if label is None else if_lacking
            k = own.index(label)
            return Shard(k) if type(p) is Shard else type(p)(k, split_factor=p.split_factor)

        return tuple(place(*each) for each in self._cuts)

    def parts(self, lengths: dict[Hashable, int]) -> Parts:
        """Cut as `torch.chunk` does, along one axis of the mesh after the other."""
        found: Parts = {}
        for m, ((label, _), at) in enumerate(
            zip(self._cuts, self.mesh.get_coordinate(), strict=True)
        ):
            if label is not None:
                start, length = found.get(label, (0, lengths[label]))
                step = -(-length // self.mesh.size(m))
                skipped = min(at * step, length)
                found[label] = start + skipped, min(step, length - skipped)
        return found

    def local(self, x: Tensor, own: Labels, meta: Meta) -> Tensor:
        """An array that all the shards of a label read gets a part of its gradient from each."""
        if not _is_spread(x):
            if not (x.requires_grad or any(each is not None for each in own)):
                return x
            x = _Whole.apply(x, self.mesh, meta, *[self.placements(())] * 2, ())
        return _Local.apply(x, meta, self.placements(own), self.placements(own, Partial()))

    def whole(self, read: Args, x: Tensor, own: Labels, meta: Meta) -> Tensor:
        return _Whole.apply(x, self.mesh, meta, *[self.placements(own)] * 2, read)

    def fits(self, outs: Args, rule: _Rule) -> bool:
        """Tell whether a kernel can write to the shards of the outs."""
        pairs = zip(outs, rule.results, strict=False)
        is_alike = all(x.placements == self.placements(own) for x, own in pairs)
        return bool(outs) and is_alike and not torch_private.mode_is_tracing()


def _is_spread(x: object) -> bool:
    return isinstance(x, DTensor)


def _mesh_of(op: str, tensors: Args, outs: Args) -> Mesh:
    """Check that the arrays may meet in a call, by PyTorch's rule for its own operators."""
    mesh, *others = [x.device_mesh for x in (*tensors, *outs) if _is_spread(x)]
    if any(each != mesh for each in others) or mesh.get_coordinate() is None:
        raise ValueError(f"{op}: the DTensors must be on one mesh, which includes this rank")
    if not all(_is_spread(x) and not any(p.is_partial() for p in x.placements) for x in outs):
        raise TypeError(f"{op}: beside a DTensor, out must be a DTensor that is not Partial")
    is_mixed = not all(_is_spread(x) or x.numel() == 1 for x in tensors)
    if is_mixed and not torch_private.replicates_implicitly():
        raise TypeError(
            f"{op}: beside a DTensor, an array of several elements must be a DTensor too: "
            "use DTensor.from_local or distribute_tensor"
        )
    return mesh


# ---- Random state ----


def _of_first_rank(mesh: Mesh, words: Tensor) -> Tensor:
    own = words.view(torch.int64) * int(not any(mesh.get_coordinate()))
    total = DTensor.from_local(own, mesh, [Partial()] * mesh.ndim).full_tensor()
    return total.cpu().view(torch.uint64)


def _with_one_seed(op: Op, args: Args, mesh: Mesh) -> Args:
    """Draw from the first rank's state, so that the shards are those of one whole sample."""

    def agreed(*state: Any) -> list[Any]:
        if type(state[0]) is Drawn:
            words = _of_first_rank(mesh, state[0].state)
            return [Drawn(words, 0), Drawn(words, 1)]
        with torch_private.outside_modes():
            words = torch.tensor(state, dtype=torch.uint64, device="cpu")
            return _of_first_rank(mesh, words).tolist()

    lazies = args[1].lazies if op.owner and isinstance(args[1], Signature) else []
    is_traced = op.random and torch_private.mode_is_tracing()
    if is_traced or op.key.endswith("_keyed") or any(x.is_keyed for x in lazies):
        raise TypeError(f"{op.name}: the ranks of a DTensor cannot agree on a seed in this graph")
    if op.random:
        return *args[:-1], Generator(*agreed(*args[-1]._draw(op.random)))
    if not any(x.is_seeded for x in lazies):
        return args
    arrays, signature, sizes, [*scalars] = args
    places: Any = range(0, len(scalars), 2)  # a graph has no other scalars
    if not isinstance(op.owner, Fused):
        values = signature.values(op.name, arrays, range(len(scalars)))
        places = [x[0] for x, y in zip(values, signature.given, strict=True) if type(y) is LazyType]
    for k in (k for k, x in zip(places, lazies, strict=True) if x.is_seeded):
        scalars[k : k + 2] = agreed(*scalars[k : k + 2])
    return arrays, signature, sizes, scalars


# ---- Calls ----


def call(op: Op, args: Args, out: Array) -> Result:
    """Run a call whose arrays are all tensors, and some of them `DTensor`s."""
    if op.writes or not (op.owner or is_derivable(op)) or torch_private.is_transforming():
        where = "under torch.func" if torch_private.is_transforming() else "here"
        raise TypeError(
            f"{op.name}: takes no DTensor {where}: pass x.to_local() or x.full_tensor()"
        )
    tensors, outs = op.arrays_in(args), [] if out is None else as_list(out)
    pairs = zip(tensors, Call.of(op, args).parameters(), strict=True)
    mesh = _mesh_of(
        op.name, [x for x, y in pairs if _is_spread(x) or y.name not in op.on_host], outs
    )
    if isinstance(op.owner, Fused):  # whose graph is traced for the sizes of the whole
        args = *args[:2], concrete(args[2]), *args[3:]
    metas = op.arrays_in(with_metas(op, args))
    metas = [Meta(concrete(x.shape), x.dtype, concrete(x.strides)) for x in metas]
    results = as_list(like := Call.of(op, args).infer_meta(metas))
    if outs:
        check_outs(op.name, results, [adapters.meta_of(op.name, x) for x in outs])
    args = _with_one_seed(op, args, mesh)
    rule = _rule(op, args, metas, results)
    cuts = _Cuts(mesh, rule, tensors, outs)
    shards = [cuts.local(*each) for each in zip(tensors, rule.inputs, metas, strict=True)]
    into = packed([x.to_local() for x in outs], out) if cuts.fits(outs, rule) else None
    every = zip([*rule.inputs, *rule.results], [*metas, *results], strict=False)
    lengths = {label: n for own, x in every for label, n in zip(own, x.shape, strict=True)}
    if rule.run and (parts := cuts.parts(lengths)):
        _check_parts(op.name, parts, shards, rule.inputs)
        found = rule.run(parts, shards, into)
    else:
        found = op(*Call.of(op, args).args(shards), out=into)
    if into is not None:
        torch.autograd.graph.increment_version(outs)
        return packed(outs, like)
    read, kept = [*filter(_is_spread, op.read_by_vjp(args))], op.kept_results(args, results)
    reads = ([*read, None] if any(x is y for y in kept) else read for x in results)
    whole = list(map(cuts.whole, reads, as_list(found), rule.results, results))
    return packed(list(map(_store, whole, outs)) if outs else whole, like)


def _store(x: Any, out: Any) -> Tensor:
    """Copy between shards, since `DTensor.copy_` refuses an out that has empty ones."""
    if not _is_spread(out) or torch_private.mode_is_tracing():
        return out.copy_(x)
    x = x if _is_spread(x) else DTensor.from_local(x, out.device_mesh)
    out.to_local().copy_(_placed(x, out.placements).to_local())
    torch.autograd.graph.increment_version(out)
    return out


def _check_parts(op: str, parts: Parts, shards: Args, labels: Sequence[Labels]) -> None:
    for x, own in zip(shards, labels, strict=True):
        if any(y in parts and parts[y][1] != n for y, n in zip(own, x.shape, strict=True)):
            raise ValueError(f"{op}: a DTensor's shards must have the sizes that torch.chunk gives")


# ---- Lists ----


def _is_direct(args: Args, outs: Args) -> bool:
    """Tell whether an item's inputs can take the placements of its outs, and need no positions."""

    def layout(x: Any) -> object:
        return _is_spread(x) and (x.shape, x.placements)

    def fits(x: Any) -> bool:
        if not isinstance(x, Tensor):
            return is_scalar(x) or x is None or type(x) is Absent
        return not x.ndim or (_is_spread(x) and x.shape == outs[0].shape)

    if not _is_spread(outs[0]):
        return not any(_is_spread(x) or type(x) is Lazy for x in (*args, *outs))
    return all(layout(x) == layout(outs[0]) for x in outs) and all(map(fits, args))


def _shard_beside(like: Any, x: Any) -> Any:
    if not _is_spread(x):
        return x
    wanted = like.placements if x.ndim else (Replicate(),) * x.device_mesh.ndim
    shard = _placed(x, wanted).to_local()
    return shard.wait() if hasattr(shard, "wait") and not shard.requires_grad else shard


def _on_shards(kernel: Any, lists: Lists) -> Result:
    def shards(x: Any) -> Any:
        if _is_spread(x) and x.ndim:
            x = [x] * lists.length
        is_list = isinstance(x, list | tuple)
        return list(map(_shard_beside, lists.outs[0], x)) if is_list else _shard_beside(None, x)

    found = kernel.foreach(*map(shards, lists.args), out=tuple(map(shards, lists.outs)))
    torch.autograd.graph.increment_version([x for each in lists.outs for x in each])
    return tuple(lists.outs) if type(found) is tuple else lists.outs[0]


def foreach(kernel: Any, lists: Lists) -> Result:
    """Run an optimizer's items on their shards in one launch. Others store once all have run."""
    items = lists.items()
    outs = [[each[k] for each in lists.outs] for k in range(lists.length)]
    if lists.outs and all(map(_is_direct, items, outs)):
        for args, own in zip(items, outs, strict=True):
            if _is_spread(own[0]):
                _mesh_of(lists.op, [x for x in args if isinstance(x, Tensor)], own)
        return _on_shards(kernel, lists)
    results = [kernel(*args) for args in items]
    if lists.outs:
        for made, own in zip(map(as_list, results), outs, strict=True):
            if any(map(_is_spread, (*made, *own))):
                _mesh_of(lists.op, made, own)
        results = stored_after_all(lists.op, results, outs, _store)
    return tuple(map(list, zip(*results, strict=True))) if type(results[0]) is tuple else results
