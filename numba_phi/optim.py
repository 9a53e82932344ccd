"""Optimizers for the layers of `phi.nn`, and for the dense parameters beside them."""

import math
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.optim.adagrad import adagrad
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from .core import checks
from .nn import box, hooks, lookup, states
from .nn.keyed import Keyed
from .nn.layer import TableLayer
from .nn.weight import Gradient, Weight
from .sparse.box.table import SparseTable
from .sparse.embedding import updates
from .sparse.embedding.embedding_table import EmbeddingTable

__all__ = ["SGD", "Adagrad", "Adam", "TableStep"]

Group: TypeAlias = dict[str, Any]
Model: TypeAlias = torch.nn.Module | Iterable[torch.nn.Module | Tensor | Group]
Step: TypeAlias = Callable[[], None]  # which has been checked, and has yet to be taken
_ONLY_PYTORCH = "momentum", "amsgrad", "maximize"  # settings that code may put in a group later
_LARGEST = float(np.finfo(np.float32).max)


def _setting(op: str, name: str, value: Any, below: float = _LARGEST) -> float:
    number = checks.real(op, name, value.item() if isinstance(value, Tensor) else value)
    if not 0 <= number < below:
        raise ValueError(f"{op}: {name} must be in [0, {below:g}), got {number}")
    return number


def _rate(op: str, group: Group) -> float:
    """Return a group's `lr`. A schedule that ends at 0 may round to just below it."""
    try:
        return _setting(op, "lr", group["lr"])
    except ValueError:
        if -1e-6 * group.get("initial_lr", 0) < group["lr"] < 0:
            return 0.0
        raise


def _gradient_of(weight: Weight) -> Keyed | None:
    """Return the gradient that a step is to apply, unless there is none."""
    grad = weight.grad
    if grad is None:
        return None
    if not isinstance(grad, Gradient) or grad.table is not weight.table:
        raise RuntimeError(f"step: the grad of the {weight!r} was not made from its own gradients")
    content = grad.box[0]
    if content.rest is not None:
        raise RuntimeError(
            f"step: the {grad!r} would change every id's row, since something was added to it or "
            "it was scaled by a number that is not finite. Skip this step"
        )
    return content


class _Optimizer(torch.optim.Optimizer):
    _table_type: ClassVar[type] = EmbeddingTable
    _layer_names: ClassVar[str] = "phi.nn.Embedding or phi.nn.EmbeddingBag"
    _dense_state: ClassVar[tuple[str, ...]] = ()  # the names of a dense parameter's moments
    profile_hook_step = staticmethod(hooks.hooked_if_needed)

    def __init__(self, model: Model, defaults: Group) -> None:
        groups = [model] if isinstance(model, torch.nn.Module | Tensor) else list(model)
        if groups and not all(isinstance(each, dict) for each in groups):
            groups = [{"params": groups}]
        super().__init__(groups, defaults)

    def _is_own(self, x: object) -> bool:
        return isinstance(x, Weight) and isinstance(x.table, self._table_type)

    def add_param_group(self, param_group: Group) -> None:
        """Add a group whose "params" are parameters, or modules that stand for their tables."""
        given = param_group["params"]
        given = [given] if isinstance(given, torch.nn.Module | Tensor) else given
        params = given if isinstance(given, set) else list(given)  # a set is refused below
        if modules := [x for x in params if isinstance(x, torch.nn.Module)]:
            layers = [x for each in modules for x in each.modules() if isinstance(x, TableLayer)]
            if not (found := [x.weight for x in layers if self._is_own(x.weight)]):
                raise ValueError(
                    f"{type(self).__name__}: found no {self._layer_names} in the modules"
                )
            others = [x for x in params if not isinstance(x, torch.nn.Module)]
            params = list(dict.fromkeys([*found, *others]))
        known = {"params", "param_names", "name", "initial_lr", "weight_decay", *self.defaults}
        if unknown := param_group.keys() - known:
            raise TypeError(f"{type(self).__name__}: there is no setting {min(unknown)!r}")
        self._check({**self.defaults, **param_group, "params": params})
        super().add_param_group({**param_group, "params": params})
        self._adopt()

    def _adopt(self) -> None:
        for weight in (x for each in self.param_groups for x in each["params"] if self._is_own(x)):
            weight.optimizers.add(self)
            weight.is_passed_over = False
            state = self.state[weight]
            state.update({name: int(x) for name, x in {"step": 0, **state}.items()})

    def __setstate__(self, state: Group) -> None:
        super().__setstate__({k: x for k, x in state.items() if k != "_copied_layers"})
        self._adopt()

    def _state_of(self, x: Tensor, group: Group) -> Group:
        """Return a dense parameter's state as PyTorch's optimizer has it, or else a first one."""
        if (state := self.state.get(x)) or not self._dense_state:
            return state or {}
        start = group.get("initial_accumulator_value", 0)
        start = complex(start, start) if x.is_complex() else start
        moments = {name: torch.full_like(x, start) for name in self._dense_state}
        return {"step": torch.zeros((), dtype=torch.float32, device="cpu"), **moments}

    def state_dict(self) -> Group:
        """Return the settings, each table's number of steps, and the dense parameters' moments.

        >>> phi.optim.SGD(phi.nn.Embedding(4)).state_dict()["state"]
        {0: {'step': tensor(0)}}
        """
        states.extend_planner()
        saved = super().state_dict()
        # `torch.distributed.checkpoint` loads only what a fresh optimizer's state has, and under
        # keys that are not strings only tensors.
        for group, packed in zip(self.param_groups, saved["param_groups"], strict=True):
            for x, k in zip(group["params"], packed["params"], strict=True):
                if isinstance(x, Weight):
                    state = self.state[x].items()
                    saved["state"][k] = {name: torch.tensor(n, device="cpu") for name, n in state}
                elif x.requires_grad:
                    saved["state"][k] = self._state_of(x, group)
        return saved

    def load_state_dict(self, state_dict: Group) -> None:
        """Take an optimizer's state. A table's moments come with the state of its layer.

        >>> optimizer = phi.optim.Adam(embedding := phi.nn.Embedding(4))
        >>> optimizer.load_state_dict(phi.optim.Adam(embedding, lr=0.5).state_dict())
        >>> optimizer.param_groups[0]["lr"]
        0.5
        """
        if any("maximize" in group for group in state_dict["param_groups"]):
            raise ValueError(
                f"{type(self).__name__}: the state is, at least in part, that of one of PyTorch's "
                "optimizers. If one of them holds model.parameters() too, call get_state_dict and "
                "set_state_dict for each optimizer by itself"
            )
        for group in state_dict["param_groups"]:
            if missing := self.defaults.keys() - group.keys() - {"differentiable"}:
                raise ValueError(
                    f"{type(self).__name__}: the state has no {min(missing)!r}, and so is that of "
                    "another kind of optimizer"
                )
        states = {  # since PyTorch would round a tensor to the parameter's dtype
            k: {**x, "moments": int(x["moments"])} if "moments" in x else x
            for k, x in state_dict["state"].items()
        }
        super().load_state_dict({**state_dict, "state": states})

    def _check(self, group: Group) -> None:
        """Refuse bad settings."""
        raise NotImplementedError

    def _table_step(self, weight: Weight, content: Keyed, group: Group) -> Step:
        raise NotImplementedError

    def _dense_step(self, params: list[Tensor], group: Group) -> Step:
        raise NotImplementedError

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Apply the gradients. All is checked before anything changes."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        tables, others = [], []
        for group in self.param_groups:
            for name in filter(group.get, _ONLY_PYTORCH):
                raise ValueError(f"step: {type(self).__name__} has no setting {name!r}")
            for x in group["params"]:
                if not self._is_own(x):
                    continue
                x.is_passed_over = False
                if content := _gradient_of(x):
                    if group.get("weight_decay"):
                        raise ValueError(f"step: the {x!r} needs a group with no weight_decay")
                    tables.append((x, self._table_step(x, content, group)))
            if dense := [
                x for x in group["params"] if type(x) is not Weight and x.grad is not None
            ]:
                others.append(self._dense_step(dense, group))
        for weight, step in tables:
            step()
            self.state[weight]["step"] += 1
            weight.is_due = False
        for step in others:
            step()
        return loss

    @hooks.sparing
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients."""
        for group in self.param_groups:
            for x in group["params"]:
                if self._is_own(x):
                    x.is_due = x.is_passed_over = False
                if set_to_none:
                    x.grad = None
                elif x.grad is not None:
                    x.grad = x.grad.detach().zero_()

    @torch.compiler.disable
    @torch.no_grad()
    def clip_grad_norm_(self, max_norm: float, parameters: Iterable[Tensor] = ()) -> Tensor:
        """Clip the gradients to a 2-norm, with those of any other `parameters`, and return it.

        >>> embedding = phi.nn.Embedding(4)
        >>> optimizer = phi.optim.SGD(embedding)
        >>> embedding([7, 7]).sum().backward()
        >>> optimizer.clip_grad_norm_(1.0).item()
        4.0
        """
        if not (max_norm := checks.real("clip_grad_norm_", "max_norm", max_norm)) >= 0:
            raise ValueError(f"clip_grad_norm_: max_norm must not be negative, got {max_norm}")
        params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        params += [x for group in self.param_groups for x in group["params"]]
        grads = [x.grad for x in dict.fromkeys(params) if x.grad is not None]
        total = torch.nn.utils.get_total_norm(grads)
        factor = (max_norm / (total + 1e-6)).clamp(max=1)  # as `torch.nn.utils` has it
        for grad in grads:  # a `GradScaler` skips only the optimizer that has the overflow
            grad.mul_((factor.nan_to_num(0) if type(grad) is Gradient else factor).to(grad.device))
        return total


class _Rule(_Optimizer):
    _rule: ClassVar[int]

    def _numbers(self, group: Group, step: int) -> tuple[float, ...]:
        """Check the settings, and return the first fields of an `updates.Step`."""
        raise NotImplementedError

    def _update(self, group: Group, *lists: list[Tensor], **options: Any) -> None:
        """Step dense parameters, from their gradients, each kind of moment, and their steps."""
        raise NotImplementedError

    def _check(self, group: Group) -> None:
        self._numbers(group, 1)

    def _table_step(self, weight: Weight, content: Keyed, group: Group) -> Step:
        state = self.state[weight]
        numbers = updates.StepNumbers(*map(np.float32, self._numbers(group, state["step"] + 1)))
        return lookup.prepare_step(content, self._rule, numbers, state)

    def _dense_step(self, params: list[Tensor], group: Group) -> Step:
        op, grads = type(self).__name__, [x.grad for x in params]
        self._numbers(group, 1)
        if self._rule == updates.ADAM and any(x.is_sparse for x in grads):
            raise RuntimeError(f"{op}: PyTorch's sparse gradients need torch.optim.SparseAdam")
        self.state.update({x: self._state_of(x, group) for x in params})
        names = (*self._dense_state, "step") if self._dense_state else ()
        lists = [[self.state[x][name] for x in params] for name in names]
        options = {"lr": _rate(op, group), "weight_decay": group.get("weight_decay", 0)}
        update = torch.no_grad()(self._update)
        return lambda: update(group, params, grads, *lists, **options, maximize=False)


class SGD(_Rule):
    """`torch.optim.SGD`, with no momentum, for embedding layers and dense parameters.

    `model` is parameters, or modules that stand for their tables alone, or groups of either, such
    as `{"params": module, "lr": 0.1}`.

    >>> embedding = phi.nn.Embedding(1, init_range=0)
    >>> optimizer = phi.optim.SGD(embedding, lr=0.25)
    >>> embedding([7, 7]).sum().backward()
    >>> optimizer.step()
    >>> embedding([7]).item()
    -0.5
    """

    _rule = updates.SGD

    def __init__(self, model: Model, lr: float = 1e-3) -> None:
        super().__init__(model, {"lr": lr})

    def _numbers(self, group: Group, step: int) -> tuple[float, ...]:
        return (_rate("SGD", group),)

    def _update(self, group: Group, *lists: list[Tensor], **options: Any) -> None:
        options |= {"momentum": 0, "dampening": 0, "nesterov": False}
        is_sparse = any(x.is_sparse for x in lists[1])
        sgd(*lists, [None] * len(lists[0]), has_sparse_grad=is_sparse, **options)


class Adagrad(_Rule):
    """`torch.optim.Adagrad` for embedding layers and dense parameters.

    >>> phi.optim.Adagrad(phi.nn.Embedding(4)).param_groups[0]["lr"]
    0.01
    """

    _rule, _dense_state = updates.ADAGRAD, ("sum",)

    def __init__(
        self,
        model: Model,
        lr: float = 1e-2,
        lr_decay: float = 0,
        *,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
    ) -> None:
        start = {"initial_accumulator_value": initial_accumulator_value}
        super().__init__(model, {"lr": lr, "lr_decay": lr_decay, "eps": eps, **start})

    def _numbers(self, group: Group, step: int) -> tuple[float, ...]:
        names = "lr_decay", "eps", "initial_accumulator_value"
        decay, *others = (_setting("Adagrad", name, group[name]) for name in names)
        return _rate("Adagrad", group) / (1 + (step - 1) * decay), *others

    def _update(self, group: Group, *lists: list[Tensor], **options: Any) -> None:
        options |= {"lr_decay": group["lr_decay"], "eps": group["eps"]}
        options["has_sparse_grad"] = any(x.is_sparse for x in lists[1])
        adagrad(*lists, has_complex=any(x.is_complex() for x in lists[0]), **options)


class Adam(_Rule):
    """`torch.optim.Adam` for dense parameters, and `torch.optim.SparseAdam` for embedding layers.

    >>> phi.optim.Adam(phi.nn.Embedding(4)).param_groups[0]["betas"]
    (0.9, 0.999)
    """

    _rule, _dense_state = updates.ADAM, ("exp_avg", "exp_avg_sq")

    def __init__(
        self,
        model: Model,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        super().__init__(model, {"lr": lr, "betas": betas, "eps": eps})

    def _numbers(self, group: Group, step: int) -> tuple[float, ...]:
        if len(group["betas"]) != 2:
            raise ValueError(f"Adam: betas must be two numbers, got {group['betas']}")
        lr, eps = _rate("Adam", group), _setting("Adam", "eps", group["eps"])
        beta1, beta2 = (_setting("Adam", "each of betas", beta, 1) for beta in group["betas"])
        return lr * math.sqrt(1 - beta2**step) / (1 - beta1**step), eps, 0, 1 - beta1, 1 - beta2

    def _update(self, group: Group, *lists: list[Tensor], **options: Any) -> None:
        options |= {"beta1": group["betas"][0], "beta2": group["betas"][1], "eps": group["eps"]}
        options["has_complex"] = any(x.is_complex() for x in lists[0])
        adam(*lists[:4], [], lists[4], amsgrad=False, **options)


class TableStep(_Optimizer):
    """Steps each `SparseEmbedding` in a model.

    The rule is the table's own, and `param_groups[0]["lr"]`, which starts at 1, multiplies its
    learning rates. A step uses the gradients up, since their shows must count once.

    >>> import torch
    >>> embedding = phi.nn.SparseEmbedding(phi.SparseTable(3))
    >>> optimizer = phi.optim.TableStep(embedding)
    >>> embedding(torch.tensor([[7]]), clicks=[0]).sum().backward()
    >>> len(embedding.table), optimizer.step(), len(embedding.table)
    (0, None, 1)
    """

    _table_type, _layer_names = SparseTable, "phi.nn.SparseEmbedding"

    def __init__(self, model: Model) -> None:
        super().__init__(model, {"lr": 1.0})

    def _check(self, group: Group) -> None:
        if not all(map(self._is_own, group["params"])):
            raise TypeError("TableStep: has no rule for other parameters: give it the model itself")

    def _table_step(self, weight: Weight, content: Keyed, group: Group) -> Step:
        def step() -> None:
            push()
            if weight.grad is not None:
                weight.grad.box[0] = Keyed(weight.table)

        push = box.prepare_step(content, _rate("TableStep", group))
        return step
