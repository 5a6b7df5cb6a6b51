"""The head of a causal model: its loss and log-probabilities, from the last hidden states."""

from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast, MoeCausalLMOutputWithPast

from ringflash.integrations.hf import families, internals
from ringflash.integrations.hf.masks import ShardMask
from ringflash.integrations.hf.modules import by_name, evaluating, replaced_forward, transformer_in
from ringflash.integrations.hf.patches import backbone
from ringflash.memory.loss import Head, summed_loss, target_log_probs
from ringflash.ring import Ring
from ringflash.ring.batch import IGNORED
from ringflash.ring.batch.sharding import shard_uncounted

Forward = Callable[..., Any]

_HEAD_ARGUMENTS = ("return_log_probs", "logits_to_keep")
_WAY_OUT = "Use hf.enable(model, tiled_loss=False)."


def log_probs(model: nn.Module, batch: Mapping[str, Any], ring: Ring) -> Tensor:
    """Each token's log-probability given those before it, (batch, tokens), on every rank of the ring.

    It is 0 where there is no target: at padding, at a document's first token and at a label of -100.
    `model` may be wrapped by an engine. Every rank computes the same loss from it and runs backward.
    """
    if "ringflash_enabled" not in vars(transformer_in(model)):
        raise ValueError("hf.log_probs needs an enabled model. Call hf.enable(model) first.")
    if "shift_labels" in batch:
        raise ValueError(
            "hf.log_probs gives each label's value in its own place. Pass labels, not shift_labels."
        )
    shard = shard_uncounted(ring, batch)
    of_next = shard["layout"].restore(model(**shard, return_log_probs=True))
    real = torch.ones_like(of_next, dtype=torch.bool)
    if batch.get("attention_mask") is not None:
        real = torch.as_tensor(batch["attention_mask"], device=real.device).bool().view_as(real)
    return torch.zeros_like(of_next).masked_scatter(real, of_next[real].roll(1))


def model_forward(tiled: bool, model: PreTrainedModel, stock: Forward, *args: Any, **kwargs: Any) -> Any:
    """The whole model. With labels it returns the loss and, if `tiled`, no logits."""
    arguments = backbone.with_layout_as_mask(model, by_name(stock, args, kwargs))
    if arguments.get("return_log_probs"):
        outputs = _decode(model, stock, arguments).outputs
        return _through_head(model, target_log_probs, outputs, _targets(arguments))
    labelled = arguments.get("labels") is not None or arguments.get("shift_labels") is not None
    if labelled and tiled:
        return _tiled_forward(model, stock, arguments)
    if _ring(arguments) is not None and _wants_routers(model, arguments):
        raise ValueError(
            "On a shard, output_router_logits=True needs labels and tiled_loss=True: "
            "Transformers' own auxiliary loss would count one rank's tokens alone."
        )
    if labelled and _ring(arguments) is not None:
        targets = _targets(arguments)
        arguments |= {"labels": targets, "num_items_in_batch": _target_count(targets, arguments)}
    return stock(**backbone.with_document_labels(model, arguments))


def _tiled_forward(model: PreTrainedModel, stock: Forward, arguments: dict[str, Any]) -> Any:
    outputs, targets, layout, whole = _decode(model, stock, arguments)
    assert targets is not None
    loss = _through_head(model, summed_loss, outputs, targets)
    if layout is not None and whole:  # From here on the call is a shard's.
        arguments = arguments | {"attention_mask": ShardMask(layout, layout.largest_position)}
        if arguments.get("num_items_in_batch") is not None:
            loss = loss * layout.ring.size
    count = _target_count(targets, arguments)
    loss = loss / (count.to(loss.device) if isinstance(count, Tensor) else count)
    kept = {name: outputs.get(name) for name in (internals.CACHE, "hidden_states")}
    ring = _ring(arguments) if whole else None
    loss = _ring_mean(loss, ring)
    if layout is not None and whole and kept["hidden_states"]:
        kept["hidden_states"] = tuple(map(layout.restore, kept["hidden_states"]))
    if routers := outputs.get("router_logits"):
        balance = _ring_mean(_balance_loss(model, routers, arguments), ring)
        loss = loss + model.config.router_aux_loss_coef * balance
        result = MoeCausalLMOutputWithPast(loss=loss, aux_loss=balance, router_logits=routers, **kept)
    else:
        result = CausalLMOutputWithPast(loss=loss, **kept)
    return result.to_tuple() if arguments.get("return_dict") is False else result


def _ring(arguments: dict[str, Any]) -> Ring | None:
    mask = arguments.get("attention_mask")
    return mask.layout.ring if isinstance(mask, ShardMask) else None


def _ring_total(x: Tensor, ring: Ring | None, purpose: str) -> Tensor:
    return x if ring is None else torch.stack(ring.comm.all_gather(x, purpose)).sum(0)


def _ring_mean(loss: Tensor, ring: Ring | None) -> Tensor:
    """The mean of the ranks' losses, with the gradient of this rank's own."""
    if ring is None:
        return loss
    return _ring_total(loss.detach()[None], ring, "average the loss")[0] / ring.size + (loss - loss.detach())


def _targets(arguments: dict[str, Any]) -> Tensor:
    if arguments.get("shift_labels") is not None:
        return arguments["shift_labels"]
    if _ring(arguments) is not None:
        raise ValueError(
            "A shard's labels must be shifted before it is split. Make it with ring.shard(batch)."
        )
    if arguments.get("labels") is None:
        raise ValueError("return_log_probs=True needs labels.")
    return nn.functional.pad(arguments["labels"][..., 1:], (0, 1), value=IGNORED)


def _target_count(targets: Tensor, arguments: dict[str, Any]) -> Tensor | float:
    """What to divide the summed loss by. It is never 0, so a step without targets gives 0 and not NaN."""
    count, ring = arguments.get("num_items_in_batch"), _ring(arguments)
    if count is None:
        count = _ring_total((targets != IGNORED).sum()[None], ring, "count targets")[0]
        count = count / (ring.size if ring else 1)
    return torch.where(count > 0, count, 1) if isinstance(count, Tensor) else count or 1


def _decode(model: PreTrainedModel, stock: Forward, arguments: dict[str, Any]) -> backbone.Decoded:
    if not families.is_tested(model) and "ringflash_head_checked" not in vars(model):
        with backbone.splitting(model, None):
            _check_head(model, stock)
        vars(model)["ringflash_head_checked"] = True
    if internals.has_own_loss(model):
        raise ValueError(
            f"The model has a loss_function of its own, which needs the whole logits. {_WAY_OUT}"
        )
    if _wants_routers(model, arguments) and not families.is_tested(model):
        raise ValueError("output_router_logits=True: this model's auxiliary loss is untested. Turn it off.")
    keep = arguments.get("logits_to_keep")
    if isinstance(keep, Tensor) or keep:
        raise ValueError("With labels there are no logits to keep. Leave out logits_to_keep or the labels.")
    inputs = {name: value for name, value in arguments.items() if name not in _HEAD_ARGUMENTS}
    inputs |= {"use_cache": bool(inputs.get("use_cache")), "return_dict": True}
    return backbone.decode(backbone.backbone_of(model), model, inputs)


@torch.compiler.disable  # Torch 2.11 loses a replaced method at a graph break.
def _through_head(
    model: PreTrainedModel, function: Callable[..., Tensor], outputs: Any, targets: Any
) -> Tensor:
    """`function(hidden, targets, head)`, run as the head's forward so that engines gather its weight."""
    linear = model.get_output_embeddings()
    if type(linear).forward is not nn.Linear.forward:
        raise ValueError(f"The model's head is a {type(linear)}, but tiles need torch.nn.Linear. {_WAY_OUT}")
    softcap = getattr(model.config, "final_logit_softcapping", None)

    def forward(hidden: Tensor) -> Tensor:
        return function(hidden.to(linear.weight.device), targets, Head(linear.weight, linear.bias, softcap))

    with replaced_forward(linear, forward):
        return linear(outputs.last_hidden_state)


@torch.no_grad()
def _check_head(model: PreTrainedModel, stock: Forward) -> None:
    """Raise if an untested model does anything to its logits or its loss that the tiled loss does not."""
    ids = torch.arange(8, device=model.device)[None]
    inputs = {"input_ids": ids, "use_cache": False, "return_dict": True}
    targets = _targets({"labels": ids})
    with evaluating(model):
        theirs = stock(**inputs, labels=ids)
        ours = _through_head(model, target_log_probs, model.get_decoder()(**inputs), targets)[0, :-1]
    expected = theirs.logits[0, :-1].float().log_softmax(-1).gather(1, targets[0, :-1, None])[:, 0]
    tolerance = 1e-4 + 0.02 * (expected - expected.mean()).abs().max() + 0.01 * theirs.logits.float().std()
    if max((ours - expected).abs().max(), (theirs.loss + ours.mean()).abs()) > tolerance:
        raise ValueError(f"{type(model).__name__} changes its logits or its loss after the head. {_WAY_OUT}")


def _wants_routers(model: PreTrainedModel, arguments: dict[str, Any]) -> bool:
    wanted = arguments.get("output_router_logits")
    return getattr(model.config, "output_router_logits", False) if wanted is None else wanted


def _balance_loss(model: PreTrainedModel, routers: tuple[Tensor, ...], arguments: dict[str, Any]) -> Tensor:
    """The experts' load-balancing loss. Its mean over a ring's ranks is that of the whole sequence."""
    ring, mask = _ring(arguments), cast(Any, arguments.get("attention_mask"))
    if ring is not None:
        mask = mask.layout.positions < mask.layout.real_tokens
    real = slice(None) if mask is None else mask.flatten().bool()
    probabilities = torch.cat([logits[real] for logits in routers]).softmax(-1)
    experts, per_token = probabilities.shape[1], model.config.num_experts_per_tok
    chosen = probabilities.topk(per_token).indices.flatten().bincount(minlength=experts)
    chosen = _ring_total(chosen, ring, "count the experts' tokens")
    rows = (chosen.sum() / per_token).clamp(min=1)
    return (chosen / rows * probabilities.float().sum(0) / rows).sum() * experts * (ring.size if ring else 1)
