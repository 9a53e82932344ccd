"""Optimizers for the layers of `phi.nn`, which schedulers and `GradScaler` take as PyTorch's."""

import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, TypeAlias

import numpy as np
import torch
from torch import Tensor

from .core import checks
from .interop import torch_embedding
from .interop.torch_layer import Gatherer, TableLayer, finite_or_one, new_scale
from .nn import Embedding, EmbeddingBag, SparseEmbedding
from .sparse import updates

__all__ = ["SGD", "Adagrad", "Adam", "TableStep"]

Group: TypeAlias = dict[str, Any]
Modules: TypeAlias = torch.nn.Module | Iterable[torch.nn.Module | Group]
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


def _has_grad(gatherer: Gatherer) -> bool:
    """Tell whether a dense table's gradient would be a tensor, if only of zeros."""
    if gatherer.was_cleared() and not gatherer.has_stepped:
        warnings.warn(
            "step: an embedding layer's gradient was cleared before it was applied. The zero_grad "
            "of an optimizer that holds model.parameters() clears it too, so call that only after "
            "every optimizer's step",
            RuntimeWarning,
            stacklevel=5,
        )
    if gatherer.missed_a_rescaling():
        warnings.warn(
            "step: the gradients of the model's parameters were scaled or clipped, which does not "
            "reach an embedding layer's table. Scale the loss instead, and clip with this "
            "optimizer's clip_grad_norm_(max_norm, model.parameters())",
            RuntimeWarning,
            stacklevel=5,
        )
    return gatherer.factor is not None


class _Optimizer(torch.optim.Optimizer):
    _kinds: ClassVar[tuple[type[TableLayer], ...]] = Embedding, EmbeddingBag

    def __init__(self, model: Modules, defaults: Group) -> None:
        self._layers: list[TableLayer] = []  # which this keeps alive
        groups = [model] if isinstance(model, torch.nn.Module) else list(model)
        if not groups or not all(isinstance(each, dict) for each in groups):
            groups = [{"params": groups}]
        super().__init__(groups, defaults)

    def _layers_in(self, modules: Any) -> list[TableLayer]:
        op, found = type(self).__name__, dict[int, TableLayer]()
        for module in [modules] if isinstance(modules, torch.nn.Module) else modules:
            if not isinstance(module, torch.nn.Module):
                raise TypeError(f"{op}: takes a model or modules, got a {type(module).__name__}")
            found |= {id(x): x for x in module.modules() if isinstance(x, self._kinds)}
        if not found:
            kinds = " or ".join(f"phi.nn.{kind.__name__}" for kind in self._kinds)
            raise ValueError(f"{op}: found no {kinds} in the modules")
        return list(found.values())

    def add_param_group(self, param_group: Group) -> None:
        """Add a group whose "params" are a module or a list of modules."""
        layers = self._layers_in(param_group["params"])
        self._check({**self.defaults, **param_group})
        for layer in layers:
            if layer._gatherer.scale.anchor is not layer.anchor:  # after a load with `assign=True`
                layer._gatherer.scale = new_scale(layer)
        super().add_param_group({**param_group, "params": [x._gatherer.scale for x in layers]})
        self._adopt(layers)

    def _adopt(self, layers: list[TableLayer]) -> None:
        self._layers += layers
        for layer in layers:
            layer._gatherer.has_optimizer = True
            self.state[layer._gatherer.scale].setdefault("step", 0)

    def __getstate__(self) -> Group:
        return {**super().__getstate__(), "_copied_layers": self._layers}

    def __setstate__(self, state: Group) -> None:
        layers = state.pop("_copied_layers", None)
        super().__setstate__(state)
        if layers is not None:
            self._layers = []
            self._adopt(layers)

    def state_dict(self) -> Group:
        """Return the settings and each layer's number of steps.

        >>> phi.optim.SGD(phi.nn.Embedding(4)).state_dict()["state"]
        {0: {'step': tensor(0)}}
        """
        saved = super().state_dict()
        # `torch.distributed.checkpoint` loads only tensors under keys that are not strings.
        steps = {
            k: {"step": torch.tensor(x["step"], device="cpu")} for k, x in saved["state"].items()
        }
        return {**saved, "state": steps}

    def load_state_dict(self, state_dict: Group) -> None:
        """Take the settings and the numbers of steps. The moments come with the layers' states.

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
        super().load_state_dict(state_dict)
        for layer in self._layers:
            state = self.state[layer._gatherer.scale]
            state["step"] = int(state.get("step", 0))

    def _check(self, group: Group) -> None:
        """Refuse bad settings."""

    def _update(self, layer: Any, group: Group, step: int) -> None:
        """Take a layer's step, whose number counts from 1."""
        raise NotImplementedError

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Apply the gradients that the backward passes have gathered."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            for scale in group["params"]:
                if _has_grad((layer := scale.layer())._gatherer):
                    state = self.state[scale]
                    self._update(layer, group, state.get("step", 0) + 1)
                    state["step"], layer._gatherer.has_stepped = state.get("step", 0) + 1, True
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients."""
        for layer in self._layers:
            layer._gatherer.clear(set_to_none)

    @torch.compiler.disable
    @torch.no_grad()
    def clip_grad_norm_(self, max_norm: float, parameters: Iterable[Tensor] = ()) -> Tensor:
        """Clip the gradients to a 2-norm, with those of any dense `parameters`, and return it.

        >>> embedding = phi.nn.Embedding(4)
        >>> optimizer = phi.optim.SGD(embedding)
        >>> embedding([7, 7]).sum().backward()
        >>> optimizer.clip_grad_norm_(1.0).item()
        4.0
        """
        if not (max_norm := checks.real("clip_grad_norm_", "max_norm", max_norm)) >= 0:
            raise ValueError(f"clip_grad_norm_: max_norm must not be negative, got {max_norm}")
        anchors = {id(layer.anchor) for layer in self._layers}
        parameters = [parameters] if isinstance(parameters, Tensor) else parameters
        grads = [x.grad for x in parameters if x.grad is not None and id(x) not in anchors]
        norms = [torch.nn.utils.get_total_norm(grads).float()] if grads else []
        scales = []
        for layer in self._layers:
            if gradient := layer._gatherer.gradient():
                scales.append(scale := layer._gatherer.factor)
                norm = gradient.squared_norm().sqrt().to(scale.device)
                norms.append((norm * finite_or_one(scale)[0]).float())
        if not norms:
            return torch.tensor(0.0)
        total = torch.linalg.vector_norm(torch.stack([x.to(norms[0].device) for x in norms]))
        factor = (max_norm / (total + 1e-6)).clamp(max=1)  # as `torch.nn.utils` has it
        for grad in grads:
            grad.mul_(factor.to(grad.device))
        for scale in scales:  # a step would take a scale of NaN for 1
            scale.mul_(factor.nan_to_num(0).to(scale.device))
        return total


class _Rule(_Optimizer):
    _rule: ClassVar[int]

    def _numbers(self, group: Group, step: int) -> tuple[float, ...]:
        """Check the settings, and return the first fields of an `updates.Step`."""
        raise NotImplementedError

    def _check(self, group: Group) -> None:
        if unknown := group.keys() - {"params", "name", "initial_lr", *self.defaults}:
            raise TypeError(f"{type(self).__name__}: there is no setting {min(unknown)!r}")
        self._numbers(group, 1)

    def _update(self, layer: Any, group: Group, step: int) -> None:
        numbers = updates.Step(*map(np.float32, self._numbers(group, step)))
        torch_embedding.step(layer.table, layer._gatherer, self._rule, numbers, step)


class SGD(_Rule):
    """`torch.optim.SGD`, with no momentum or weight decay, for the embedding layers of a model.

    `model` is a module, a list of modules, or groups such as `{"params": module, "lr": 0.1}`.

    >>> embedding = phi.nn.Embedding(1, init_range=0)
    >>> optimizer = phi.optim.SGD(embedding, lr=0.25)
    >>> embedding([7, 7]).sum().backward()
    >>> optimizer.step()
    >>> embedding([7]).item()
    -0.5
    """

    _rule = updates.SGD

    def __init__(self, model: Modules, lr: float = 1e-3) -> None:
        super().__init__(model, {"lr": lr})

    def _numbers(self, group: Group, step: int) -> tuple[float, ...]:
        return (_rate("SGD", group),)


class Adagrad(_Rule):
    """`torch.optim.Adagrad`, with no weight decay, for the embedding layers of a model.

    >>> phi.optim.Adagrad(phi.nn.Embedding(4)).param_groups[0]["lr"]
    0.01
    """

    _rule = updates.ADAGRAD

    def __init__(
        self,
        model: Modules,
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


class Adam(_Rule):
    """`torch.optim.SparseAdam` for the embedding layers of a model: only the rows seen move.

    >>> phi.optim.Adam(phi.nn.Embedding(4)).param_groups[0]["betas"]
    (0.9, 0.999)
    """

    _rule = updates.ADAM

    def __init__(
        self,
        model: Modules,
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


class TableStep(_Optimizer):
    """Moves the update of each `SparseEmbedding` in a model from the backward pass to `step`.

    The rule is the table's own, and `param_groups[0]["lr"]`, which starts at 1, multiplies its
    learning rates. A step uses the gradients up, since their shows must count once.

    >>> import torch
    >>> embedding = phi.nn.SparseEmbedding(phi.SparseTable(3))
    >>> optimizer = phi.optim.TableStep(embedding)
    >>> embedding(torch.tensor([7])).sum().backward()
    >>> len(embedding.table), optimizer.step(), len(embedding.table)
    (0, None, 1)
    """

    _kinds = (SparseEmbedding,)

    def __init__(self, model: Modules) -> None:
        super().__init__(model, {"lr": 1.0})

    def _update(self, layer: Any, group: Group, step: int) -> None:
        gatherer = layer._gatherer
        if gradient := gatherer.gradient():
            gradient.push(gatherer.factor, _rate("TableStep", group))
            gatherer.clear(set_to_none=False)
