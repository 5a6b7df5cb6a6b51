"""PyTorch's own engines: DDP, which copies the model to every rank, and FSDP2, which shards it."""

import math
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from ringflash.integrations import hf
from ringflash.training.engines.base import WEIGHT, Engine, Shard, parameter_groups, propagating_nonfinite
from ringflash.training.settings import Settings


class _Native(Engine):
    """AdamW on fp32 weights, whole or sharded."""

    def _optimize(self, weights: dict[str, Tensor]) -> None:
        self._weights = weights
        self.optimizer = torch.optim.AdamW(
            parameter_groups(list(weights.values())),
            betas=(self.settings.betas[0], self.settings.betas[1]),
            weight_decay=self.settings.weight_decay,
            fused=True,
        )

    def read(self, name: str, kind: str) -> Tensor:
        return _whole(self._state(name, kind).detach())

    @torch.no_grad()
    def write(self, name: str, kind: str, whole: Tensor) -> None:
        state = self._state(name, kind)
        if isinstance(state, DTensor):
            whole = distribute_tensor(whole, state.device_mesh, state.placements, src_data_rank=None)
        state.copy_(whole)

    def _state(self, name: str, kind: str) -> Tensor:
        weight = self._weights[name]
        return weight if kind == WEIGHT else self.optimizer.state[weight][kind]

    def _backward(self, shard: Shard, count: int, last: bool) -> Tensor:
        loss = self.module(**shard).loss
        (propagating_nonfinite(loss) / count).backward()
        return loss.detach()

    def _update(self) -> float:
        norm = float(_whole(nn.utils.clip_grad_norm_(self._weights.values(), self.settings.clip or math.inf)))
        if math.isfinite(norm):
            self.optimizer.step()
        self.optimizer.zero_grad()
        return norm


class Ddp(_Native):
    name = "DDP"
    module: nn.parallel.DistributedDataParallel

    def __init__(self, model: nn.Module, settings: Settings, device: torch.device) -> None:
        super().__init__(model, settings)
        self.module = nn.parallel.DistributedDataParallel(model.to(device))
        # In fp32 the two share their memory, and the copies below do nothing.
        weights = {name: parameter.detach().float() for name, parameter in model.named_parameters()}
        self._pairs = list(zip(model.parameters(), weights.values(), strict=True))
        self._optimize(weights)

    def _backward(self, shard: Shard, count: int, last: bool) -> Tensor:
        with nullcontext() if last else self.module.no_sync():
            return super()._backward(shard, count, last)

    @torch.no_grad()
    def _update(self) -> float:
        for parameter, weight in self._pairs:
            weight.grad = None if parameter.grad is None else parameter.grad.float()
            parameter.grad = None
        norm = super()._update()
        for parameter, weight in self._pairs:
            parameter.copy_(weight)
        return norm


class Fsdp(_Native):
    name = "FSDP2"

    def __init__(self, model: nn.Module, settings: Settings, device: torch.device) -> None:
        super().__init__(model, settings)
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        policy = MixedPrecisionPolicy(getattr(torch, settings.dtype), reduce_dtype=torch.float32)
        for module in (*hf.layers(model), model):  # One at a time: no rank holds all in fp32.
            for parameter in module.parameters():
                if not isinstance(parameter, DTensor):
                    parameter.data = parameter.data.float()
            fully_shard(module, mesh=mesh, mp_policy=policy)
        self.module = model
        self._optimize(dict(model.named_parameters()))


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
