"""The routers' auxiliary loss, which balances the experts' load. Each rank computes its tokens' share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ringflash.integrations.hf.head.totals import ring_total
from ringflash.ring.group import RingGroup


class RouterLoss(NamedTuple):
    coefficient: float
    experts_per_token: int

    @classmethod
    def of(cls, model: PreTrainedModel) -> "RouterLoss":
        coefficient = _setting(model, "router_aux_loss_coef", "aux_loss_coef")
        return cls(coefficient or 0.0, _setting(model, "num_experts_per_tok") or 1)

    def share(self, routers: Sequence[Tensor], weights: Tensor | None, ring: RingGroup | None) -> Tensor:
        """This rank's part of the loss, without the coefficient. The parts of a ring add up to stock's.

        Args:
            routers: each layer's router logits, (tokens, experts).
            weights: how often each token counts, so 0 for padding. The default is once.
        """
        if not routers:  # Some models of a family with experts have none.
            return torch.zeros(())
        device, experts = routers[0].device, routers[0].shape[-1]
        if weights is None:
            weights = torch.ones(routers[0].shape[:-1], device=device)
        weights = weights.flatten().to(device, torch.int64)
        chosen = torch.zeros(experts, dtype=torch.int64, device=device)
        mass = torch.zeros(experts, dtype=torch.float32, device=device)
        for logits in routers:
            probabilities = logits.to(device).flatten(0, -2).softmax(-1)
            choices = probabilities.topk(self.experts_per_token).indices
            chosen.index_add_(0, choices.flatten(), weights.repeat_interleave(self.experts_per_token))
            mass = mass + (probabilities.float() * weights[:, None]).sum(0)
        chosen = ring_total(chosen, ring, "count the experts' tokens")
        rows = (chosen.sum() / self.experts_per_token).clamp(min=1)
        return (chosen / rows * mass / rows).sum() * experts


def _setting(model: PreTrainedModel, *names: str) -> Any:
    values = (getattr(x, name, None) for x in (model, model.config.get_text_config()) for name in names)
    return next((value for value in values if value is not None), None)


def without_router_loss(model: PreTrainedModel) -> dict[str, bool]:
    """The arguments that leave this loss out of a call, since it is no sum over tokens."""
    is_default = getattr(model.config.get_text_config(), "output_router_logits", False)
    return {"output_router_logits": False} if is_default else {}
