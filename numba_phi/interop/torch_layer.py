"""`TableLayer`: a module with a table, whose gradient waits for an optimizer as a parameter's does.

A table's gradient is no tensor, so two tensors stand in for it:

- The *anchor* is the module's one parameter. Autograd reaches the layer through it, and its
  gradient is a negative number too small to matter. Whoever clears that, such as
  `Module.zero_grad`, clears the table's gradient too.
- The *scale* is the parameter that our optimizers hold. Its gradient multiplies the table's, and is
  infinite if any of that is not finite. So `GradScaler` checks and unscales it once, even if an
  optimizer of the dense parameters holds the anchor as well.
"""

import copy
import functools
import math
import warnings
import weakref
from typing import Any, Protocol, Self, cast

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ..sparse.upkeep import Table


class Gradient(Protocol):
    """What one or more backward passes gave a table."""

    @property
    def scale(self) -> Tensor:
        """One float32: 1, or infinity if a value is not finite."""

    def plus(self, others: list[Any], factor: Tensor | None) -> Self:
        """Add later gradients to this one times a factor."""

    def squared_norm(self) -> Tensor:
        """Return the sum of squares over all ranks, in float64."""


class Scale(torch.nn.Parameter):
    """In a dictionary it equals the anchor, which is how checkpoints find its name in the model."""

    layer: "weakref.ref[TableLayer]"
    anchor: Tensor

    @property
    def grad(self) -> Tensor | None:
        """The gatherer's `factor`, which does not outlive a `zero_grad` of the model."""
        gatherer = self.gatherer()
        gatherer.gradient()
        return gatherer.factor

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        self.gatherer().factor = value

    def gatherer(self) -> Any:
        return cast("TableLayer", self.layer())._gatherer

    def __hash__(self) -> int:
        return hash(self.anchor)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.anchor

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return scale_of, (self.layer(),)

    def __deepcopy__(self, memo: dict[int, object]) -> "Scale":
        return scale_of(copy.deepcopy(self.layer(), memo))


def new_scale(layer: "TableLayer") -> Scale:
    scale = Scale(torch.zeros(1, dtype=torch.float32, device="cpu"))
    scale.layer, scale.anchor = weakref.ref(layer), layer.anchor
    return scale


def scale_of(layer: Any) -> Scale:
    return layer._gatherer.scale


def _marker_value(dtype: torch.dtype) -> float:
    return -(2.0**-24) if dtype is torch.float16 else -(2.0**-100)


@functools.cache
def _marker(device: torch.device, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return torch.full((1,), _marker_value(dtype), device=device, dtype=dtype)


def finite_or_one(scale: Tensor) -> Tensor:
    return scale.nan_to_num(1, 1, 1)


class Gatherer:
    """Keeps a layer's gradient from the backward passes until it is cleared."""

    def __init__(self, layer: "TableLayer") -> None:
        self.scale, self._anchor = new_scale(layer), layer.anchor
        self.factor: Any = None  # the scale's gradient or None, as of the last `was_cleared`
        self.has_optimizer, self.has_stepped, self._has_warned = False, False, False
        self._watched: dict[str, Any] | None = None  # the `vars` of the tensor with our hooks
        self._version = 0
        self._markers, self._rescaling = 0, 1.0  # added to the anchor's gradient, and what is left
        self._gradient: Gradient | None = None
        self._passes: dict[int, list[Gradient]] = {}  # what each running backward pass has brought

    def watch(self, anchor: Tensor) -> None:
        """Hear when autograd adds to the anchor's gradient, as `autograd.grad` does not."""
        if vars(anchor) is self._watched:
            return
        if anchor is not self._anchor or self._watched is None:
            ref = weakref.ref(self)
            anchor.register_hook(lambda grad: (own := ref()) and own._prepare(grad))
            anchor.register_post_accumulate_grad_hook(lambda _: (own := ref()) and own._commit())
            hooks = anchor._post_accumulate_grad_hooks
            for key in list(hooks)[:-1]:  # ours goes first, since a user's may step or clear
                hooks[key] = hooks.pop(key)
        # `swap_tensors` gives a parameter new `vars`, and its hooks run only once set again.
        anchor._backward_hooks = anchor._backward_hooks
        anchor._post_accumulate_grad_hooks = anchor._post_accumulate_grad_hooks
        self._anchor, self._watched = anchor, vars(anchor)

    def gather(self, gradient: Gradient) -> Tensor:
        """Take a gradient in a backward pass, and return the anchor's."""
        is_plain = torch.autograd._is_checkpoint_valid()
        if (task := torch._C._current_graph_task_id()) not in self._passes:
            self._passes[task], engine = [], torch.autograd.Variable._execution_engine
            # A plain `backward()` always reaches `_commit`. It does without the callback, which
            # autograd's thread would need the GIL to free while the caller's thread runs on.
            if not is_plain:
                engine.queue_callback(functools.partial(self._passes.pop, task, None))
        self._passes[task].append(gradient)
        marker = _marker(self._anchor.device, self._anchor.dtype)  # which all layers share
        return marker if is_plain else marker.clone()  # since `autograd.grad` hands it out

    @torch.compiler.disable
    def _prepare(self, grad: Tensor | None) -> Tensor | None:
        """See whether the gradient was cleared, and return what autograd is to add to the anchor's.

        That is only ever the marker, since a penalty on the model's parameters could cancel it.
        """
        self._version = -1  # a write through `.data` leaves the version as it was
        if self.was_cleared() and not (self.has_optimizer or self._has_warned):
            self._has_warned = True
            warnings.warn(
                "an embedding layer's gradient was cleared, and no optimizer has the layer. "
                "PyTorch's cannot train it: add one such as phi.optim.Adagrad(model)",
                RuntimeWarning,
                stacklevel=2,
            )
        if grad is not None and (self._gradient or self._passes):
            marker = _marker(grad.device, grad.dtype)
            return marker if grad is marker else marker.clone()
        return None

    @torch.compiler.disable
    def _commit(self) -> None:
        new = self._passes.pop(torch._C._current_graph_task_id(), None)
        self._markers += 1
        if not new or self._anchor.grad is None:  # as after a freeze since the forward pass
            return
        if self._gradient:
            self.keep(self._gradient.plus(new, finite_or_one(self.factor)))
        else:
            self._markers, self._rescaling = 1, 1.0
            self.keep(new[0].plus(new[1:], None) if new[1:] else new[0])

    def keep(self, gradient: Gradient) -> None:
        self._gradient, self.factor = gradient, gradient.scale
        self._version = self._anchor.grad._version

    def was_cleared(self) -> bool:
        """Follow a clearing of the anchor's gradient, and tell whether that dropped the table's.

        This waits for the device if the anchor's gradient has been written to.
        """
        grad, had_one = self._anchor.grad, self._gradient is not None
        if grad is None or self.factor is None:
            self._gradient = self.factor = None
        elif had_one and grad._version != self._version:
            value, self._version = grad.item(), grad._version
            if grad.dtype is torch.float32:  # in which the markers add up exactly
                self._rescaling = value / (self._markers * _marker_value(grad.dtype))
            if value == 0 and math.copysign(1, value) > 0:
                self._gradient, self.factor = None, torch.zeros_like(self.factor)
        return had_one and self._gradient is None

    def missed_a_rescaling(self) -> bool:
        """Tell whether code other than a `GradScaler` has shrunk the anchor's gradient."""
        if not (self._gradient and 0 < (rescaling := self._rescaling) < 0.999):
            return False
        factor = self.factor.item()
        is_a_scalers = math.frexp(rescaling)[0] == 0.5 or math.isclose(
            rescaling, factor, rel_tol=1e-5
        )
        return factor == 1 or not is_a_scalers

    def gradient(self) -> Any:
        """Return the gradient, unless it was cleared. If `factor` is a tensor, None means zeros."""
        self.was_cleared()
        return self._gradient

    def clear(self, set_to_none: bool) -> None:
        self._gradient = None
        self._passes.clear()  # of those that raised
        if set_to_none:
            self._anchor.grad = self.factor = None
        elif self._anchor.grad is not None and self.factor is not None:
            self._anchor.grad.zero_()
            self.factor.zero_()


class _State(Tensor):
    """A table's file as bytes, which `torch.distributed.checkpoint` takes for an object.

    It would load a tensor only into one of the same size.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __create_write_items__(self, name: str, _: object) -> list[object]:
        from torch.distributed.checkpoint import metadata, planner

        return [planner.WriteItem(metadata.MetadataIndex(name), planner.WriteItemType.BYTE_IO)]

    def __reduce_ex__(self, protocol: object) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> "_State":
        return self.clone().as_subclass(_State)

    def new_empty(self, *args: Any, **options: Any) -> "_State":
        """Keep the class in the copy that `async_save` makes."""
        return super().new_empty(*args, **options).as_subclass(_State)


def warn_if_replicated(table: Table) -> None:
    """Warn if a table that is not sharded is about to train on several ranks."""
    parallel = DistributedDataParallel._active_ddp_module
    if parallel and not table._is_collective and parallel.process_group.size() > 1:
        warnings.warn(
            "under DistributedDataParallel, each rank trains its own copy of a table that is not "
            "sharded, and the copies drift apart. Give an Embedding or an EmbeddingBag a group, or "
            "give a SparseEmbedding a phi.distributed.ShardedTable",
            RuntimeWarning,
            stacklevel=2,
        )


class TableLayer(torch.nn.Module):
    def __init__(self, table: Any, device: torch.device | None) -> None:
        super().__init__()
        self.table = table
        # Autograd visits only parameters, and the compiler would drop an empty one's gradient.
        self.anchor = torch.nn.Parameter(torch.zeros(1, device=device))
        self._gatherer = Gatherer(self)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_gatherer": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._gatherer = Gatherer(self)

    def extra_repr(self) -> str:
        return repr(self.table)

    def get_extra_state(self) -> Tensor:
        """Return the bytes of the file that `save` would write."""
        content = self.table._content("state_dict")
        return torch.frombuffer(content, dtype=torch.uint8).as_subclass(_State)

    def set_extra_state(self, state: Tensor) -> None:
        """Replace the table's rows with those of a table of the same kind and size."""
        op = "load_state_dict"
        if not isinstance(state, Tensor) or state.dtype != torch.uint8:
            raise TypeError(f"{op}: the state of a {type(self).__name__} must be a uint8 tensor")
        self.table._guard.run(op, self.table._from_bytes, op, state.cpu().contiguous().numpy().data)
