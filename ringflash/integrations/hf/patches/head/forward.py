"""A causal model's forward: the loss or the targets' log-probabilities, without the whole logits."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast, MoeCausalLMOutputWithPast

from ringflash.integrations.hf import internals
from ringflash.integrations.hf.masks import ShardMask, shard_mask_in
from ringflash.integrations.hf.modules import by_name, override
from ringflash.integrations.hf.patches import backbone
from ringflash.integrations.hf.patches.head.balancing import ring_total, same_on_all_ranks
from ringflash.integrations.hf.patches.head.model_head import ModelHead
from ringflash.integrations.hf.whole_batch import LABELS
from ringflash.ring.batch import IGNORED
from ringflash.ring.group import RingGroup

Forward = Callable[..., Any]


@dataclass(frozen=True)
class ScoreRequest:
    """Given as `ringflash_scores`, it makes the model return `ModelHead.scores` for the whole batch."""

    temperature: float
    entropy: bool


@dataclass(eq=False)
class _Settings:
    tiled: bool


def install(model: PreTrainedModel, tiled: bool) -> None:
    settings = vars(model)["ringflash_head"] = _Settings(tiled)
    override(model, "forward", partial(_forward, settings))


def is_installed(model: PreTrainedModel) -> bool:
    return "ringflash_head" in vars(model)


def token_weights(decoded: backbone.Decoded, arguments: dict[str, Any]) -> Tensor | None:
    """How often each of this rank's tokens counts in the experts' loss, or None for once."""
    if decoded.layout is None:
        return arguments.get("attention_mask")
    return decoded.layout.copies


def _forward(settings: _Settings, model: PreTrainedModel, stock: Forward, *args: Any, **kwargs: Any) -> Any:
    if settings is not vars(model)["ringflash_head"]:  # An earlier `enable`'s, inside someone's wrapper.
        return stock(*args, **kwargs)
    arguments = _with_usual_ignore_index(backbone.with_layout_as_mask(model, by_name(stock, args, kwargs)))
    if request := arguments.pop("ringflash_scores", None):
        return _scores(model, stock, arguments, request)
    labelled = any(arguments.get(name) is not None for name in LABELS)
    if labelled and settings.tiled:
        return _tiled_loss(model, stock, arguments)
    if mask := shard_mask_in(arguments.get("attention_mask")):
        return stock(**_for_stock_on_a_shard(model, arguments, mask, labelled))
    return stock(**backbone.with_document_labels(model, arguments))


def _with_usual_ignore_index(arguments: dict[str, Any]) -> dict[str, Any]:
    if (index := arguments.pop("ignore_index", IGNORED)) == IGNORED:
        return arguments
    if shard_mask_in(arguments.get("attention_mask")):
        raise ValueError(
            f"ignore_index={index} comes too late for a shard, whose targets ring.shard has counted. "
            f"Set those labels to {IGNORED} first."
        )
    labels = {name: x for name in LABELS if (x := arguments.get(name)) is not None}
    return arguments | {name: x.masked_fill(x == index, IGNORED) for name, x in labels.items()}


def _for_stock_on_a_shard(
    model: PreTrainedModel, arguments: dict[str, Any], mask: ShardMask, labelled: bool
) -> dict[str, Any]:
    routers = arguments.get("output_router_logits")
    if getattr(model.config.get_text_config(), "output_router_logits", False) if routers is None else routers:
        raise ValueError(
            "On a shard, output_router_logits=True needs labels and tiled_loss=True: "
            "Transformers' own auxiliary loss would count one rank's tokens alone."
        )
    if not labelled:
        return arguments
    if (targets := arguments.get("shift_labels")) is None:
        raise ValueError(
            "A shard's labels must be shifted before it is split. Make it with ring.shard(batch)."
        )
    count = _divisor(targets, arguments, mask.layout.ring, whole=False)
    return arguments | {"labels": targets, "num_items_in_batch": count}


def _decode(
    model: PreTrainedModel, head: ModelHead, arguments: dict[str, Any], share_prompts: bool = False
) -> backbone.Decoded:
    inputs = dict(arguments)
    if isinstance(keep := inputs.pop("logits_to_keep", None), Tensor) or keep:
        raise ValueError("With labels there are no logits to keep. Leave out logits_to_keep or the labels.")
    inputs |= {"use_cache": bool(inputs.get("use_cache")), "return_dict": True}
    return backbone.decode(head.run_backbone, model, inputs, share_prompts)


def _scores(
    model: PreTrainedModel, stock: Forward, arguments: dict[str, Any], request: ScoreRequest
) -> Tensor:
    head = _head(model, stock, arguments)
    outputs, targets, layout, *_ = _decode(model, head, arguments, share_prompts=True)
    assert targets is not None and layout is not None
    return layout.restore(
        head.scores(outputs.last_hidden_state, targets, request.temperature, request.entropy)
    )


def _tiled_loss(model: PreTrainedModel, stock: Forward, arguments: dict[str, Any]) -> Any:
    """A whole batch's loss is the ring's. A shard's is such that the mean over the ring is."""
    head = _head(model, stock, arguments)
    outputs, targets, layout, whole, _ = decoded = _decode(model, head, arguments)
    assert targets is not None
    ring, routers = None if layout is None else layout.ring, outputs.get("router_logits")
    summed = head.summed_loss(outputs.last_hidden_state, targets, routers)
    count = _divisor(targets, arguments, ring, whole)
    loss = same_on_all_ranks(summed, ring) if whole else summed
    loss = loss / (count.to(loss.device) if isinstance(count, Tensor) else count)
    fields = {internals.CACHE: outputs.get(internals.CACHE), "hidden_states": outputs.get("hidden_states")}
    if layout is not None and whole and (states := fields["hidden_states"]):
        fields["hidden_states"] = tuple(x if x is None else layout.restore(x) for x in states)
    if head.balancing:
        share = head.balancing.share(routers, token_weights(decoded, arguments), ring).to(loss.device)
        balance = same_on_all_ranks(share, ring) if whole else share * (ring.size if ring else 1)
        loss, fields["aux_loss"] = loss + head.balancing.coefficient * balance, balance
    if routers:
        result = MoeCausalLMOutputWithPast(loss=loss, router_logits=None if whole else routers, **fields)
    else:
        result = CausalLMOutputWithPast(loss=loss, **fields)
    return result.to_tuple() if arguments.get("return_dict") is False else result


@torch.compiler.disable
def _head(model: PreTrainedModel, stock: Forward, arguments: dict[str, Any]) -> ModelHead:
    return ModelHead(model, stock, arguments)


def _divisor(
    targets: Tensor, arguments: dict[str, Any], ring: RingGroup | None, whole: bool
) -> Tensor | float:
    """What to divide the summed loss by. It is never 0, so a step without targets gives 0 and not NaN."""
    if (count := arguments.get("num_items_in_batch")) is None:
        count = ring_total((targets != IGNORED).sum(), ring, "count targets")
        count = count if whole or ring is None else count / ring.size
    return torch.where(count > 0, count, 1) if isinstance(count, Tensor) else count or 1
