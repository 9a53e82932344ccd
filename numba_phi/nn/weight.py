"""`Weight` and `Gradient`: the tensors that stand for a table and for its gradient.

Neither has memory of its own. An operator either gives what it would for a dense table, or raises.
"""

import copy
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from ..core.saved import restore
from ..interop.torch.torch_private import no_torch_function, without_memory
from .keyed import Keyed, width_of
from .memory import device_of

_aten = torch.ops.aten
_lock = threading.RLock()  # for the content of gradients, to which any thread may add
_weights: "weakref.WeakValueDictionary[int, Weight]" = weakref.WeakValueDictionary()


class _StandIn(Tensor):
    __torch_function__ = no_torch_function
    table: Any

    def __new__(cls, table: Any, device: torch.device, dtype: torch.dtype = torch.float32) -> Self:
        self = without_memory(cls, (1, width_of(table)), dtype=dtype, device=device)
        self.table = table
        return self

    def __repr__(self) -> str:
        return f"<{type(self).__name__.lower()} of {self.table!r}>"

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), named: Any = None) -> Any:
        if op is _aten.detach.default or op is _aten.alias.default:
            if torch.is_inference_mode_enabled() and not args[0].is_inference():
                with torch.inference_mode(False):
                    return args[0]._alias()
            return args[0]._alias()
        with _lock:
            return _run(op, args, named or {})


class Weight(_StandIn):
    """A table as a parameter."""

    grad: Any
    optimizers: "weakref.WeakSet[torch.optim.Optimizer]"  # those that can step the table
    is_due = False  # a backward pass has come since the last step
    is_passed_over = False  # since then, an optimizer that cannot step it has stepped or cleared

    def _alias(self) -> "Weight":
        return Weight(self.table, self.device)

    @property
    def data(self) -> "Weight":
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if not (isinstance(value, Weight) and value.table is self.table):
            _refuse_weight("assigning data")
        Tensor.data.__set__(self, value)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        beside = torch.empty(0, device=self.device)
        return restore, ("weight", self.table, beside, self.requires_grad)

    def __deepcopy__(self, memo: dict[int, object]) -> "Weight":
        weight = weight_of(copy.deepcopy(self.table, memo), self.device)
        return weight.requires_grad_(self.requires_grad)

    def move(self, device: torch.device) -> None:
        """Move to a device, with the gradient. So does the table, unless it is a `SparseTable`."""
        if device != self.device:
            grad, table = self.grad, self.table
            if moves := hasattr(table, "_move"):
                table._guard.run("to", table._move, str(device))
            self.grad, self.data = None, Weight(table, device)
            if grad is not None:
                self.grad = gradient(grad.box[0].to(device) if moves else grad.box[0], device)

    def passed_back(self, content: Keyed) -> "Gradient":
        """Return what a backward pass gives autograd."""
        if self.is_passed_over:
            raise RuntimeError(
                f"the {self!r} is in an optimizer that cannot train it, which has stepped or "
                "cleared since the last backward pass, while no phi.optim optimizer has. Call that "
                "one's step or zero_grad too, or give the other only the dense parameters"
            )
        self.is_due = True
        return gradient(content, self.device)

    def pass_over(self) -> bool:
        """Tell whether a gradient awaits its step. If so, it must get one, or be dropped."""
        content = self.grad.box[0] if self.is_due and isinstance(self.grad, Gradient) else None
        if awaits := bool(self.optimizers and content and (content.terms or content.pulls)):
            self.is_passed_over = True
        return awaits


@torch.inference_mode(False)
def weight_of(table: Any, device: torch.device, in_place_of: Tensor | None = None) -> Weight:
    """Return a table's one weight. A new one may take over the identity of another parameter."""
    if (weight := _weights.get(id(table))) is None:
        weight = torch.nn.Parameter(Weight(table, device))
        if in_place_of is not None:
            torch.utils.swap_tensors(in_place_of, weight)
            weight = in_place_of
        weight.optimizers, _weights[id(table)] = weakref.WeakSet(), weight
    return weight


def restored(table: Any, beside: Tensor, requires_grad: bool, *old: Tensor) -> Weight:
    """Make a pickled weight again, where `torch.load` has put the other tensors."""
    device = beside.device
    if hasattr(table, "_move") and device.type != "meta" and device != device_of(table._target):
        table._guard.run("to", table._move, str(device))
    return weight_of(table, device, *old).requires_grad_(requires_grad)


class Gradient(_StandIn):
    """A table's gradient, or what pointwise operators have made of one."""

    box: list[Keyed]  # whose one item its aliases share

    def _alias(self) -> "Gradient":
        alias = Gradient(self.table, self.device, self.dtype)
        alias.box = self.box
        return alias

    @property
    def data(self) -> "Gradient":
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        self.detach().copy_(value)

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        _refuse("pickle")

    def __deepcopy__(self, memo: dict[int, object]) -> "Gradient":
        return self.detach().clone()

    def merged(self) -> Keyed:
        with _lock:
            self.box[0] = content = self.box[0].merged()
        return content


def gradient(content: Keyed, device: torch.device) -> Gradient:
    dtype = torch.float32 if content.rest is None else content.rest.dtype
    result = Gradient(content.table, device, dtype)
    result.box = [content]
    return result


# ---- The operators ----


def _refuse_weight(op: object) -> NoReturn:
    raise RuntimeError(
        f"{op} cannot run on the weight of a phi.nn layer, which has a row for every id. Leave "
        "layer.weight out of averages, penalties and initializers, and use the layer's export and "
        "assign. For fully_shard, pass ignored_params={layer.weight} and give the layer a group"
    )


def _refuse(op: object) -> NoReturn:
    raise RuntimeError(
        f"{op} cannot run on the gradient of a phi.nn layer, which has a row for every id. Use "
        "pointwise operators with scalars or the same layer's gradients, and whole sums and norms"
    )


def _run(op: Any, args: Any, named: dict[str, Any]) -> Any:
    name, first = op.overloadpacket.__name__, args[0]
    if name in ("zeros_like", "empty_like", "new_empty_strided"):
        if named.get("dtype") in (None, torch.float32):
            return gradient(Keyed(first.table), named.get("device") or first.device)
    elif name == "full_like" and isinstance(first, Weight):  # for the state of PyTorch's Adagrad
        return torch.full(first.shape, args[1], device=first.device)
    elif name == "_has_compatible_shallow_copy_type":
        return True
    if (result := op.decompose(*args, **named)) is not NotImplemented:  # as in inference mode
        return result
    operands = [y for x in (*args, *named.values()) for y in (x if type(x) is list else [x])]
    if any(isinstance(x, Weight) for x in operands):
        _refuse_weight(op)
    if name == "_amp_foreach_non_finite_check_and_unscale_":
        op([x for x in first if not isinstance(x, Gradient)], *args[1:])
        for grad in (x for x in first if isinstance(x, Gradient)):
            _unscale(grad, *args[1:])
        return None
    if name.startswith("_foreach_"):
        rows = zip(*(x if type(x) is list else [x] * len(first) for x in args), strict=True)
        results = [getattr(x, name.removeprefix("_foreach_"))(*y, **named) for x, *y in rows]
        return None if name.endswith("_") else results
    if name in _FOLDS:
        return _folded(op, _FOLDS[name], args, named)
    target = named.get("out", first if name.endswith("_") else None)
    tensors = [x for x in (target, *operands) if isinstance(x, Tensor)]
    grads = list({id(x): x for x in tensors if isinstance(x, Gradient)}.values())
    if (
        not isinstance(target, Gradient | None)
        or any(x.ndim > 1 and not isinstance(x, Gradient) for x in tensors)
        or any(x.table is not grads[0].table for x in grads)
    ):
        _refuse(op)
    device = named.pop("device", None) or grads[0].device
    content = _pointwise(op, name.removesuffix("_"), grads, args, named)
    if target is None:
        return gradient(content, device)
    target.box[0] = content
    return target


def _pointwise(op: Any, name: str, grads: list[Gradient], args: Any, named: Any) -> Keyed:
    def function(*matrices: Tensor) -> Tensor:
        def plain(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return x
            return by_id[id(x)] if id(x) in by_id else x.to(matrices[0].device)

        by_id = dict(zip(map(id, grads), matrices, strict=True))
        return op(*map(plain, args), **{key: plain(x) for key, x in named.items()})

    if name == "zero" or (name == "fill" and not isinstance(args[1], Tensor) and args[1] == 0):
        dtype, table = grads[0].dtype, grads[0].table
        zeros = None if dtype is torch.float32 else torch.zeros(1, width_of(table), dtype=dtype)
        return Keyed(table, rest=zeros)
    if all(x.box[0].rest is None for x in grads):  # these need no merge, and no wait
        boxes = [x.box[0] for x in args if isinstance(x, Gradient)]
        if name == "clone" or (name == "copy" and len(boxes) == 2):
            return boxes[-1]
        if name == "add" and len(boxes) == 2 and not named:
            return boxes[0].plus(boxes[1])
    twins = getattr(_aten, name)  # since an operator that writes in place may lack the tag
    tags = [tag for each in twins.overloads() for tag in getattr(twins, each).tags]
    if name not in ("_to_copy", "copy", "fill") and (
        torch.Tag.pointwise not in tags or name == "frexp"
    ):
        _refuse(op)
    first, *others = (x.merged() for x in grads)
    return first.map(function, *others)


def _unscale(grad: Gradient, found_inf: Tensor, factor: Tensor) -> None:
    """Unscale only once, though a `GradScaler` comes for each optimizer that holds the weight."""
    found_inf.masked_fill_(~torch.linalg.vector_norm(grad, torch.inf).isfinite(), 1)
    earlier = grad.box[0].unscaled_by
    earlier = torch.ones_like(factor) if earlier is None else earlier.to(factor.device)
    factor = factor.where(earlier == 1, 1)
    grad.box[0] = grad.mul_(factor).box[0]._replace(unscaled_by=earlier * factor)


_FOLDS: dict[str, Callable[..., Tensor]] = {
    "sum": functools.partial(torch.sum, dtype=torch.float64),
    "linalg_vector_norm": functools.partial(torch.linalg.vector_norm, dtype=torch.float64),
    **{name: getattr(torch, name) for name in ("all", "any", "amax", "amin")},
    **{"max": torch.amax, "min": torch.amin},
}


def _folded(op: Any, fold: Callable[..., Tensor], args: Any, named: Any) -> Tensor:
    grad, *options = args
    like = op(torch.zeros(2, 2, dtype=grad.dtype, device=grad.device), *options, **named)
    order = (options or [2])[:1] if fold is _FOLDS["linalg_vector_norm"] else []
    rest, adds = grad.box[0].rest, isinstance(fold, functools.partial)
    is_endless = adds and rest is not None and (rest.isfinite() & (rest != 0)).any()
    if is_endless or not isinstance(like, Tensor) or like.numel() > 1 or min(order, default=1) <= 0:
        _refuse(op)
    return like.copy_(grad.merged().fold(lambda x, dim: fold(x, *order, dim=dim)))
