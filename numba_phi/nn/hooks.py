"""Keep PyTorch's optimizers and `DistributedDataParallel` from passing over a table in silence."""

import functools
from collections.abc import Callable
from typing import Any

import torch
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
from .weight import Gradient, Weight

_HIDDEN = "_numba_phi_hidden"  # the weights that an optimizer's lists lack while it steps


def _check_held(optimizer: Optimizer, weight: Weight) -> None:
    if weight.requires_grad and not weight.optimizers:
        cure = "use phi.optim.Adam(model.parameters()), or add a phi.optim.Adagrad(model)"
        if isinstance(weight.table, SparseTable):
            cure = "add a phi.optim.TableStep(model), and give the layer clicks="
        raise RuntimeError(f"{type(optimizer).__name__} cannot train the {weight!r}: {cure}")


@torch.compiler.disable
def _before_step(optimizer: Optimizer, *args: object) -> None:
    """Hide the weights that other optimizers step, and refuse one that none does."""
    if _HIDDEN in vars(optimizer):  # the last step raised
        _after_step(optimizer)
    found = [
        (group["params"], k, x)
        for group in optimizer.param_groups
        for k, x in enumerate(group["params"])
        if type(x) is Weight and optimizer not in x.optimizers
        # An optimizer that wraps one of ours shares its groups.
        if not any(group is y for z in x.optimizers for y in z.param_groups)
    ]
    for _, _, weight in found:
        _check_held(optimizer, weight)
    for params, k, weight in reversed(found):
        is_due = weight.is_due and isinstance(weight.grad, Gradient)
        weight.kept = weight.grad.box[0] if is_due else weight.kept
        optimizer.state.setdefault(params.pop(k), {})  # which `set_state_dict` looks for
    vars(optimizer)[_HIDDEN] = found


@torch.compiler.disable
def _after_step(optimizer: Optimizer, *_: object) -> None:
    for params, k, weight in vars(optimizer).pop(_HIDDEN, ()):
        params.insert(k, weight)


def hooked_if_needed(step: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the step of one of our optimizers as PyTorch does, unless that would do nothing.

    PyTorch's wrapper takes the host as long as the step of a table does.
    """

    @functools.wraps(step)
    def either(self: Any, *args: Any, **named: Any) -> Any:
        if torch.compiler.is_compiling() or _HIDDEN in vars(self) or is_step_watched(self, ours):
            return hooked(self, *args, **named)
        for group in self.param_groups:
            for x in group["params"]:
                if type(x) is Weight and self not in x.optimizers:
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
            if not x.table._is_collective and wrapper.process_group.size() > 1:
                raise RuntimeError(
                    f"DistributedDataParallel: each rank would have its own table for {key}. "
                    "Give an Embedding or an EmbeddingBag a group, or give a SparseEmbedding a "
                    "phi.distributed.ShardedTable"
                )
            wrapper.parameters_to_ignore |= {key, f".{key}"}


def install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    register_module_module_registration_hook(_on_registration)
