"""`Layout.gather` and its gradient, as custom operators. Tokens are the first dimension."""

from typing import Any

import torch
from torch import Tensor

from ringflash.handles import host_operator, lookup
from ringflash.ring.facts import Topic, facts_of
from ringflash.ring.plan import Planner


@host_operator("ringflash::gather")
def gather(x: Tensor, layout: Tensor, tokens: int) -> Tensor:
    planner: Planner = lookup(layout)
    _agree(planner, x)
    parts, x = x.new_empty(tokens, *x.shape[1:]), x.contiguous()
    topic = Topic.of("gather a tensor in the forward pass")
    planner.link.all_to_all([x] * planner.link.size, parts.split(planner.placement.counts), topic)
    return parts[_by_rank(planner, x.device).argsort()]


@host_operator("ringflash::gather_backward")
def _scatter_sum(whole: Tensor, layout: Tensor, held: int) -> Tensor:
    planner: Planner = lookup(layout)
    parts = whole[_by_rank(planner, whole.device)].contiguous().split(planner.placement.counts)
    shares = whole.new_empty(planner.link.size, held, *whole.shape[1:])
    planner.link.all_to_all(
        parts, shares.unbind(), Topic.of("sum a gathered tensor's gradient in the backward pass")
    )
    return shares.sum(0)


def _shape(x: Tensor, layout: Tensor, tokens: int) -> Tensor:
    return x.new_empty(tokens, *x.shape[1:])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.held, ctx.layout = inputs[0].shape[0], inputs[1]


def _differentiate(ctx: Any, whole: Tensor) -> tuple[Tensor, None, None]:
    return _scatter_sum(whole, ctx.layout, ctx.held), None, None


gather.register_fake(_shape)
_scatter_sum.register_fake(_shape)
gather.register_autograd(_differentiate, setup_context=_save)


def _agree(planner: Planner, x: Tensor) -> None:
    link, complaint = planner.link, None
    if len(x) != len(planner.positions):
        complaint = (
            f"rank {link.ranks[link.rank]} passed {len(x)} tokens to layout.gather, but the layout gives it "
            f"{len(planner.positions)} of {planner.placement.tokens}. Check dim."
        )
    facts = facts_of(shape=tuple(x.shape[1:]), dtype=x.dtype, device=x.device.type)
    link.agree({**planner.facts, **facts}, complaint)


def _by_rank(planner: Planner, device: torch.device) -> Tensor:
    """Every position, in the order of the ranks' shards laid end to end."""
    deal = planner.placement.deal
    return torch.cat([deal.share(team).numbers() for team in range(deal.ranks)]).to(device)
