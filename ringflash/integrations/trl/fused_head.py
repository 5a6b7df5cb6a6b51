"""TRL's fused head on a ring: it runs on this rank's hidden states, and its per-token results are gathered.

TRL's trainers call `model(..., fused_lm_head=True)`, a forward that runs the backbone and then scores the
targets in tiles. Here that forward runs twice: up to the backbone's end, and then from there on the shard.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn

from ringflash.integrations.hf.call import ModelCall
from ringflash.integrations.hf.head.loss import mean_loss
from ringflash.integrations.hf.head.router_loss import RouterLoss
from ringflash.integrations.hf.hooks import Hooks
from ringflash.integrations.hf.patching import Forward, by_name, replaced_call, replaced_method, run_until
from ringflash.integrations.hf.record import Record, required_record
from ringflash.ring import Ring
from ringflash.ring.batch.targets import Targets

_CANDIDATES = ("support_ids", "score_ids")  # (rows, tokens, k), in the labels' places


@contextmanager
def on_ring(model: nn.Module, ring: Ring) -> Iterator[None]:
    """Split the model's batches over the ring for a while, also in calls of TRL's fused head."""
    record = required_record(model, "A trainer")
    record.reapply_lost_patches()
    core = record.parts.model
    forward = update_wrapper(partial(_forward, record, core.forward), core.forward, updated=())
    with record.using_ring(ring), replaced_method(core, "forward", forward):
        yield


def _forward(record: Record, stock: Forward, *args: Any, **kwargs: Any) -> Any:
    if not kwargs.get("fused_lm_head"):
        return stock(*args, **kwargs)
    arguments = dict(by_name(stock, args, kwargs))
    candidates = {name: arguments.pop(name) for name in _CANDIDATES if arguments.get(name) is not None}
    call = ModelCall(record, stock, arguments)
    call.has_tiled_head = True
    outputs = _run_backbone(call, stock)

    is_shifted = "shift_labels" in call.labels
    targets = call.split.separate_targets() if candidates else call.split.targets
    for name, x in candidates.items():
        candidates[name] = call.split.select(x if is_shifted else x.roll(-1, 1), targets)
    own = _score(record, call, stock, outputs, targets, candidates)

    columns = slice(None if is_shifted else -1)  # Unless the labels came shifted, the last token has none.
    fields = {name: targets.restore(x)[:, columns] for name, x in own.items() if name != "loss"}
    summed = -(own.log_probs.float() * (1 if targets.copies is None else targets.copies)).sum()
    return type(own)(**mean_loss(call, summed, outputs.get("router_logits"), _router_loss(call)), **fields)


@torch.compiler.disable
def _run_backbone(call: ModelCall, stock: Forward) -> Any:
    with call.split_hook():
        return run_until(call.model.base_model, stock, **call.backbone_inputs())


@torch.compiler.disable
def _score(
    record: Record,
    call: ModelCall,
    stock: Forward,
    outputs: Any,
    targets: Targets,
    candidates: dict[str, Tensor],
) -> Any:
    """TRL reads the head's weight without calling the head. An engine must still see a call of it.

    Otherwise TRL would gather a weight under FSDP2 by itself, and its gradient would be this rank's alone.
    """

    def from_hidden(hidden: Tensor) -> Any:
        with replaced_call(call.model.base_model, lambda *_, **__: type(outputs)(last_hidden_state=hidden)):
            return stock(
                fused_lm_head=True, shift_labels=targets.labels, output_router_logits=False, **candidates
            )

    return Hooks(record.parts.head_modules).with_weights(
        from_hidden, targets.hidden_states(outputs.last_hidden_state)
    )


def _router_loss(call: ModelCall) -> RouterLoss | None:
    if not call.setting("output_router_logits"):
        return None
    of_model, coefficient = RouterLoss.of(call.model), call.arguments.get("router_aux_loss_coef")
    return of_model if coefficient is None else of_model._replace(coefficient=coefficient)
