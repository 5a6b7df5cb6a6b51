"""DeepSpeed's ZeRO as an engine."""

import math
from typing import Any

import deepspeed.utils
import torch.distributed as dist
from torch import Tensor, nn

from ringflash import Ring
from ringflash.integrations.deepspeed import initialize
from ringflash.integrations.deepspeed.internals import link_optimizer_state
from ringflash.training.engines import zero_config
from ringflash.training.engines.base import WEIGHT, Engine, Shard, parameter_groups, propagating_nonfinite
from ringflash.training.settings import Settings


class Zero(Engine):
    module: Any

    def __init__(self, model: nn.Module, settings: Settings, ring: Ring, file: dict[str, Any]) -> None:
        super().__init__(model, settings)
        config = zero_config.completed(file, settings, ring.data_size)
        self._parameters = dict(model.named_parameters())
        self.module, *_ = initialize(
            model=model,
            config=config,
            ring=ring,
            auto=zero_config.auto_values(settings),
            model_parameters=parameter_groups(list(model.parameters())),
        )
        self.optimizer = self.module.basic_optimizer
        self.micro_batch = config["train_micro_batch_size_per_gpu"]
        self.name = f"DeepSpeed ZeRO {config['zero_optimization']['stage']}"
        self._first_lr = self.optimizer.param_groups[0]["lr"]

    def lr_at(self, step: int) -> float:
        """The file's own scheduler, if it has one, as DeepSpeed would have stepped it."""
        if self.module.lr_scheduler is None:
            return super().lr_at(step)
        if step == 1:
            return self._first_lr
        self.module.lr_scheduler.step(step - 2)
        return self.optimizer.param_groups[0]["lr"]

    def moments(self) -> list[str]:
        link_optimizer_state(self.module.optimizer)
        return super().moments()

    def read(self, name: str, kind: str) -> Tensor:
        if kind == WEIGHT:
            return deepspeed.utils.safe_get_full_fp32_param(self._parameters[name])
        return deepspeed.utils.safe_get_full_optimizer_state(self._parameters[name], kind)

    def write(self, name: str, kind: str, whole: Tensor) -> None:
        parameter, utils = self._parameters[name], deepspeed.utils
        set_weight, set_moment = utils.safe_set_full_fp32_param, utils.safe_set_full_optimizer_state
        if self.module.zero_optimization_partition_weights():
            # Stage 3's setters of whole tensors fail on sizes that the ranks do not divide.
            set_weight, set_moment = utils.safe_set_local_fp32_param, utils.safe_set_local_optimizer_state
            whole = _my_partition(whole.flatten())
        if kind == WEIGHT:
            set_weight(parameter, whole)
        else:
            set_moment(parameter, whole, kind)

    def _backward(self, shard: Shard, count: int, last: bool) -> Tensor:
        self.module.set_gradient_accumulation_boundary(last)
        loss = self.module(**shard).loss
        self.module.backward(propagating_nonfinite(loss))
        return loss.detach()

    def _update(self) -> float:
        self.module.step()
        norm = float(self.module.get_global_grad_norm())
        if self.module.was_step_applied() and not 0 <= norm < math.inf:
            raise FloatingPointError(
                f"DeepSpeed {deepspeed.__version__} applied a gradient that is not finite. "
                "Upgrade it, and --resume from the last checkpoint."
            )
        return norm


def _my_partition(flat: Tensor) -> Tensor:
    size = math.ceil(len(flat) / dist.get_world_size())
    part = flat[dist.get_rank() * size :][:size]
    return nn.functional.pad(part, (0, size - len(part)))
