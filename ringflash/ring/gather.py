"""`Layout.gather` and its gradient, as custom operators. Tokens are the first dimension."""

from typing import Any

import torch
from torch import Tensor

from ringflash.base.handles import host_operator, lookup
from ringflash.base.masks.spec import upload
from ringflash.distributed.consistency import check_agreement
from ringflash.distributed.signatures import MessageTag, signature_of
from ringflash.ring.plan.cache import PlanCache


@host_operator("ringflash::gather")
def gather(x: Tensor, layout: Tensor, tokens: int) -> Tensor:
    plans: PlanCache = lookup(layout)
    _check(plans, x)
    padded = x.new_zeros(max(plans.partition.counts), *x.shape[1:])
    padded[: len(x)] = x
    shards = torch.cat(plans.comm.all_gather(padded, "gather a tensor in the forward pass"))
    return shards[upload(plans.partition.gathered_rows, x.device)]


@host_operator("ringflash::gather_backward")
def _scatter_sum(whole: Tensor, layout: Tensor, held: int) -> Tensor:
    plans: PlanCache = lookup(layout)
    parts = whole.new_zeros(plans.comm.size, max(plans.partition.counts), *whole.shape[1:])
    parts.flatten(0, 1)[upload(plans.partition.gathered_rows, whole.device)] = whole
    tag = MessageTag.of("sum a gathered tensor's gradient in the backward pass")
    return plans.comm.reduce_scatter(parts, tag)[:held]


def _shape(x: Tensor, layout: Tensor, tokens: int) -> Tensor:
    return x.new_empty(tokens, *x.shape[1:])


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, int], output: Tensor) -> None:
    ctx.held, ctx.layout = inputs[0].shape[0], inputs[1]


def _differentiate(ctx: Any, whole: Tensor) -> tuple[Tensor, None, None]:
    return _scatter_sum(whole, ctx.layout, ctx.held), None, None


gather.register_fake(_shape)
_scatter_sum.register_fake(_shape)
gather.register_autograd(_differentiate, setup_context=_save)


def _check(plans: PlanCache, x: Tensor) -> None:
    comm, error = plans.comm, None
    if len(x) != len(plans.positions):
        error = (
            f"rank {comm.ranks[comm.rank]} passed {len(x)} tokens to layout.gather, but the layout gives it "
            f"{len(plans.positions)} of {plans.partition.tokens}. Check dim."
        )
    signature = signature_of(shape=tuple(x.shape[1:]), dtype=x.dtype, device=x.device.type)
    check_agreement(comm, {**plans.signature, **signature}, error)
