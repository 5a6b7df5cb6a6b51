"""A language model's loss, with the experts' auxiliary loss, for a local batch, a shard or a whole batch.

For a whole batch, every rank returns the full loss. For a shard, the ranks' losses average to it. Either way,
the mean of the ranks' gradients is the loss's gradient.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast, MoeCausalLMOutputWithPast

from ringflash.integrations.hf import internals
from ringflash.integrations.hf.call import ModelCall
from ringflash.integrations.hf.head.model_head import ModelHead
from ringflash.integrations.hf.head.router_loss import RouterLoss
from ringflash.integrations.hf.head.totals import ring_size, ring_total, total_loss
from ringflash.integrations.hf.patching import Arguments
from ringflash.integrations.hf.split import document_targets
from ringflash.ring.batch.packing import IGNORED


def tiled_output(call: ModelCall, head: ModelHead, outputs: Any) -> Any:
    """The model's result, with a loss and no logits, from its backbone's `outputs`."""
    routers = outputs.get("router_logits")
    summed, router_loss = head.summed_loss(outputs)
    fields = mean_loss(call, summed, routers, router_loss)
    fields[internals.CACHE], states = outputs.get(internals.CACHE), outputs.get("hidden_states")
    if states and call.is_whole:
        states = call.split.whole_hidden_states(states)
    if not routers:
        return call.as_asked(CausalLMOutputWithPast(hidden_states=states, **fields))
    own_routers = None if call.is_whole else routers
    return call.as_asked(MoeCausalLMOutputWithPast(hidden_states=states, router_logits=own_routers, **fields))


def mean_loss(
    call: ModelCall, summed: Tensor, routers: Sequence[Tensor], router_loss: RouterLoss | None
) -> dict[str, Tensor]:
    """The fields `loss` and `aux_loss`, given the cross-entropy summed over this rank's targets."""
    count = _count_of_targets(call)
    loss = total_loss(summed, call.ring) if call.is_whole else summed
    loss = loss / (count.to(loss.device) if isinstance(count, Tensor) else count)
    if router_loss is None:
        return {"loss": loss}
    weights = call.arguments.get("attention_mask") if call.layout is None else call.layout.copies
    share = router_loss.share(routers, weights, call.ring).to(loss.device)
    aux_loss = total_loss(share, call.ring) if call.is_whole else share * ring_size(call.ring)
    return {"loss": loss + router_loss.coefficient * aux_loss, "aux_loss": aux_loss}


def stock_arguments(call: ModelCall) -> Arguments:
    """The call's arguments, changed so that the stock forward's own loss is the right one."""
    if call.ring is None:
        return call.arguments
    if call.is_whole:
        if not (call.is_language_model and "labels" in call.labels):
            return call.arguments
        targets = document_targets(call.arguments)
        return call.arguments | {"labels": targets.roll(1, 1), "shift_labels": targets}
    if not call.is_language_model:
        raise ValueError(
            f"{type(call.model).__name__} got a shard, and its head would see one rank's tokens alone. "
            "Call hf.enable(model, ring=ring), and pass it the whole batch."
        )
    if call.setting("output_router_logits"):
        raise ValueError(
            "On a shard, output_router_logits=True needs labels and tiled_loss=True: "
            "Transformers' own auxiliary loss would count one rank's tokens alone."
        )
    if not call.labels:
        return call.arguments
    return call.arguments | {"labels": call.targets, "num_items_in_batch": _count_of_targets(call)}


def _count_of_targets(call: ModelCall) -> Tensor | float:
    """What to divide the summed loss by. It is never 0, so a step without targets gives 0 and not NaN."""
    count = call.arguments.get("num_items_in_batch")
    if count is None and call.is_whole:
        count = call.split.count_of_targets
    elif count is None:
        own = (call.targets != IGNORED).sum()
        count = ring_total(own, call.ring, "count targets") / ring_size(call.ring)
    return torch.where(count > 0, count, 1) if isinstance(count, Tensor) else count or 1
