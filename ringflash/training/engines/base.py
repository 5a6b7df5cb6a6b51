"""What the loop and the checkpoints ask of an engine."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn

from ringflash.training.settings import Settings

Shard = dict[str, Any]

WEIGHT = "weight"  # A parameter's state is its fp32 weight and its optimizer's moments, each a `kind`.


class Engine(ABC):
    """Plain data parallelism over all ranks. Every rank makes every call."""

    name: str
    module: nn.Module
    optimizer: torch.optim.Optimizer
    micro_batch = 1

    def __init__(self, model: nn.Module, settings: Settings) -> None:
        self.settings = settings
        self.shapes = {name: list(parameter.shape) for name, parameter in model.named_parameters()}

    def step(self, shards: list[Shard], lr: float) -> tuple[Tensor, float]:
        """Learn from the micro-batches. Returns this rank's mean loss, and the gradient's norm.

        If the norm is not finite, it is so on all ranks, and nothing has been updated.
        """
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        losses = [self._backward(shard, len(shards), last=shard is shards[-1]) for shard in shards]
        return torch.stack(losses).mean(), self._update()

    @torch.no_grad()
    def evaluate(self, shards: list[Shard]) -> Tensor:
        self.module.eval()
        loss = torch.stack([self.module(**shard).loss for shard in shards]).mean()
        self.module.train()
        return loss

    def lr_at(self, step: int) -> float:
        return self.settings.lr_at(step)

    def moments(self) -> list[str]:
        """The kinds of state that the optimizer keeps for each weight, once it has stepped."""
        states = [item for state in self.optimizer.state.values() for item in state.items()]
        return sorted({kind for kind, value in states if kind != "step" and torch.is_tensor(value)})

    def set_updates(self, updates: int) -> None:
        """Tell the optimizer how many updates it has made, which Adam's bias correction needs."""
        for state in (*self.optimizer.state.values(), *self.optimizer.param_groups):
            if "step" in state:
                step = state["step"]
                state["step"] = torch.full_like(step, updates) if torch.is_tensor(step) else updates

    @abstractmethod
    def read(self, name: str, kind: str) -> Tensor:
        """A parameter's whole fp32 state of one kind."""

    @abstractmethod
    def write(self, name: str, kind: str, whole: Tensor) -> None:
        """The reverse of `read`. The model sees a new weight after the next step."""

    @abstractmethod
    def _backward(self, shard: Shard, count: int, last: bool) -> Tensor:
        """Add the gradient of one of `count` micro-batches, and return its loss."""

    @abstractmethod
    def _update(self) -> float: ...


def propagating_nonfinite(loss: Tensor) -> Tensor:
    """The same loss. If it is not finite, its gradient is NaN, so that all ranks skip the step."""
    return loss * (loss - loss + 1).detach()


def parameter_groups(parameters: list[Any]) -> list[dict[str, Any]]:
    """Matrices take the optimizer's weight decay; biases and norms take none."""
    groups: list[dict[str, Any]] = [
        {"params": [parameter for parameter in parameters if parameter.ndim > 1]},
        {"params": [parameter for parameter in parameters if parameter.ndim <= 1], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]
