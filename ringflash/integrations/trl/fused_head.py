"""TRL's fused head on a ring: it runs on this rank's hidden states, and its per-token results are gathered.

TRL's trainers call `model(..., fused_lm_head=True)`, a forward that runs the backbone and then scores the
targets in tiles. Here that forward runs twice: up to the backbone's end, and then from there on the shard.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ringflash.integrations.hf.modules import by_name, replaced_forward, transformer_in
from ringflash.integrations.hf.patches import backbone
from ringflash.integrations.hf.patches.head.balancing import Balancing, same_on_all_ranks
from ringflash.integrations.hf.patches.head.forward import token_weights
from ringflash.integrations.hf.patches.head.hooks import answering, run_until
from ringflash.ring import Ring

Forward = Callable[..., Any]

_CANDIDATES = ("support_ids", "score_ids")  # (rows, tokens, k), in the labels' places


@contextmanager
def on_ring(model: nn.Module, ring: Ring, share_prompts: bool) -> Iterator[None]:
    """Split the model's batches over the ring for a while, also in calls of TRL's fused head."""
    core = transformer_in(model)
    forward = update_wrapper(partial(_forward, share_prompts, core, core.forward), core.forward, updated=())
    with backbone.splitting(core, ring), replaced_forward(core, forward):
        yield


def _forward(share_prompts: bool, model: PreTrainedModel, stock: Forward, *args: Any, **kwargs: Any) -> Any:
    if not kwargs.get("fused_lm_head"):
        return stock(*args, **kwargs)
    arguments = dict(by_name(stock, args, kwargs))
    candidates = {name: x for name in _CANDIDATES if (x := arguments.pop(name, None)) is not None}
    decoded = _decode(model, stock, arguments, share_prompts and not candidates)
    assert decoded.layout is not None and decoded.split is not None
    shifted = arguments.get("shift_labels") is not None
    candidates = {
        name: decoded.split.select(x if shifted else x.roll(-1, 1)) for name, x in candidates.items()
    }
    own = _score(model, stock, decoded, candidates)
    columns = slice(None if shifted else -1)  # Unless the labels came shifted, the last token has none.
    fields = {name: decoded.layout.restore(x)[:, columns] for name, x in own.items() if name != "loss"}
    return type(own)(**_losses(model, decoded, arguments, fields), **fields)


@torch.compiler.disable
def _decode(
    model: PreTrainedModel, stock: Forward, arguments: dict[str, Any], share_prompts: bool
) -> backbone.Decoded:
    return backbone.decode(partial(run_until, model.base_model, stock), model, arguments, share_prompts)


@torch.compiler.disable
def _score(
    model: PreTrainedModel, stock: Forward, decoded: backbone.Decoded, candidates: dict[str, Tensor]
) -> Any:
    with answering(model.base_model, lambda *_, **__: decoded.outputs):
        return stock(
            fused_lm_head=True, shift_labels=decoded.targets, output_router_logits=False, **candidates
        )


def _losses(
    model: PreTrainedModel, decoded: backbone.Decoded, arguments: dict[str, Any], fields: dict[str, Tensor]
) -> dict[str, Tensor]:
    """The model's own loss and balancing loss, which the head could only have taken over one shard."""
    count = arguments.get("num_items_in_batch")
    loss = -fields["log_probs"].sum() / (fields["label_mask"].sum().clamp(min=1) if count is None else count)
    by_default = getattr(model.config.get_text_config(), "output_router_logits", False)
    if not arguments.get("output_router_logits", by_default):
        return {"loss": loss}
    balancing, balance = Balancing.of(model), loss.new_zeros(())
    if routers := decoded.outputs.get("router_logits"):
        assert decoded.layout is not None
        ring = decoded.layout.ring
        balance = same_on_all_ranks(balancing.share(routers, token_weights(decoded, arguments), ring), ring)
    coefficient = arguments.get("router_aux_loss_coef")
    coefficient = balancing.coefficient if coefficient is None else coefficient
    return {"loss": loss + coefficient * balance, "aux_loss": balance}
