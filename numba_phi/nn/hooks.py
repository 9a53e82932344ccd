"""Keep PyTorch's optimizers and `DistributedDataParallel` from passing over a table in silence."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import Module
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ..interop.torch.torch_private import is_step_watched
from ..sparse.box.table import SparseTable
from .weight import Weight

_HIDDEN = "_numba_phi_hidden"  # the weights that an optimizer's lists lack while it steps or clears
_Places = list[tuple[list[Any], int, Weight]]


def _check_held(optimizer: Optimizer, weight: Weight) -> None:
    if weight.requires_grad and not weight.optimizers:
        cure = "use phi.optim.Adam(model.parameters()), or add a phi.optim.Adagrad(model)"
        if isinstance(weight.table, SparseTable):
            cure = "add a phi.optim.TableStep(model), and give the layer clicks="
        raise RuntimeError(f"{type(optimizer).__name__} cannot train the {weight!r}: {cure}")


def _others(optimizer: Optimizer) -> _Places:
    """Find the weights that an optimizer holds and cannot step, each after its list and place."""
    return [
        (group["params"], k, x)
        for group in optimizer.param_groups
        for k, x in enumerate(group["params"])
        if type(x) is Weight and optimizer not in x.optimizers
        # An optimizer that wraps one of ours shares its groups.
        if not any(group is y for z in x.optimizers for y in z.param_groups)
    ]


def _hide(optimizer: Optimizer, found: _Places) -> None:
    vars(optimizer)[_HIDDEN] = found
    for params, k, _ in reversed(found):
        del params[k]


def _show(optimizer: Optimizer) -> list[Weight]:
    for params, k, weight in (found := vars(optimizer).pop(_HIDDEN, ())):
        params.insert(k, weight)
    return [weight for _, _, weight in found]


@torch.compiler.disable
def _before_step(optimizer: Optimizer, *args: object) -> None:
    """Hide the weights that other optimizers step, and refuse one that none does."""
    _show(optimizer)  # in case the last step raised
    for _, _, weight in (found := _others(optimizer)):
        _check_held(optimizer, weight)
        optimizer.state.setdefault(weight, {})  # which `set_state_dict` looks for
    _hide(optimizer, found)


@torch.compiler.disable
def _after_step(optimizer: Optimizer, *_: object) -> None:
    for weight in _show(optimizer):
        if not getattr(optimizer, "found_inf", False):  # how a `GradScaler` skips a fused step
            weight.pass_over()


def sparing(zero_grad: Callable[..., None]) -> Callable[..., None]:
    """Make a `zero_grad` leave the gradients that await the step of another optimizer."""

    @torch.compiler.disable
    @functools.wraps(zero_grad)
    def spare(self: Optimizer, set_to_none: bool = True) -> None:
        if not (is_in_step := _HIDDEN in vars(self)):
            _hide(self, _others(self))
        try:
            for _, _, x in vars(self)[_HIDDEN]:
                if x.grad is not None and not x.pass_over():
                    x.grad = None if set_to_none else x.grad.detach().zero_()
            zero_grad(self, set_to_none)
        finally:
            if not is_in_step:
                _show(self)

    return spare


def hooked_if_needed(step: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the step of one of our optimizers as PyTorch does, unless that would do nothing.

    PyTorch's wrapper takes the host as long as the step of a table does.
    """

    @functools.wraps(step)
    def either(self: Any, *args: Any, **named: Any) -> Any:
        is_watched = torch.compiler.is_compiling() or is_step_watched(self, ours)
        if is_watched or _HIDDEN in vars(self) or _others(self):
            return hooked(self, *args, **named)
        return step(self, *args, **named)

    hooked, ours = Optimizer.profile_hook_step(step), [_before_step, _after_step]
    return either


def _on_registration(*args: Any) -> None:
    """Dynamo may trace this while a module is half made, and fails if a local holds that."""
    if args[1] == "module" and isinstance(args[0], DistributedDataParallel):
        _on_wrapping(args[0], args[2])


def _on_wrapping(wrapper: DistributedDataParallel, model: Module) -> None:
    """Keep a sharded table from `DistributedDataParallel`, since it exchanges its own gradient."""
    for key, x in model.named_parameters(remove_duplicate=False):
        if isinstance(x, Weight) and key not in wrapper.parameters_to_ignore:
            ranks, table = dist.get_process_group_ranks, x.table
            sharing = ranks(table._group) if table._is_collective else [dist.get_rank()]
            if not set(ranks(wrapper.process_group)) <= set(sharing):
                raise RuntimeError(
                    f"DistributedDataParallel: its ranks would have different tables for {key}. "
                    "Give an Embedding or an EmbeddingBag a group that has them all, or give a "
                    "SparseEmbedding a phi.distributed.ShardedTable on such a group"
                )
            wrapper.parameters_to_ignore |= {key, f".{key}"}


def install() -> None:
    Optimizer.zero_grad = sparing(Optimizer.zero_grad)  # which has no hook
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    register_module_module_registration_hook(_on_registration)
