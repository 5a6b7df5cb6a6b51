"""ringflash as one of Transformers' attention implementations, and the mask that the decoder gets for it."""

import copy
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from ringflash.integrations.hf import internals, model_types
from ringflash.integrations.hf.configs import is_multimodal
from ringflash.integrations.hf.mask_rules import MaskRule
from ringflash.integrations.hf.masks import BatchMask, Extent, ModelMask, ShardMask, build_mask
from ringflash.integrations.hf.parts import ModelParts, decoder_of
from ringflash.integrations.hf.patching import Arguments
from ringflash.kernels import BACKENDS
from ringflash.ring.batch.packing import refuse_implied

# The registered name for each back end and precision. Transformers refuses one with "flash" in it.
_NAMES: dict[tuple[str | None, str | None], str] = {(None, None): "ring", (None, "fp8"): "ring_fp8"}
_NAMES |= {(backend, None): f"ring_{backend}" for backend in BACKENDS}

# Keywords that do not change attention's result, or that the mask already covers.
_HARMLESS = {
    *internals.COMMON_KEYWORDS,
    *internals.CACHE_NAMES,
    *("cache_position", "deterministic", "position_embeddings", "sliding_window", "use_cache"),
}
_BIASES = ("alibi", "head_mask", "position_bias")  # These are refused even if the caller passed them.


def install(
    parts: ModelParts,
    backend: str | None,
    precision: str | None,
    sampled_backward: bool | float,
    callers_keywords: set[str],
) -> None:
    """Attention is set in the config, which other models may share. So the model first gets its own copy.

    A model passes its caller's keywords all the way down. `attend` refuses any other that it does not know.
    """
    for module in parts.attentions:
        vars(module)["callers_keywords"] = callers_keywords
    copies: dict[int, Any] = {}
    originals = {module: module.config for module in parts.model.modules() if "config" in vars(module)}
    for module, config in originals.items():
        module.config = copy.deepcopy(config, copies)
    for module in {*originals, *parts.attentions}:
        vars(module)["sampled_backward"] = sampled_backward
    use(parts.model, _NAMES[None if precision else backend, precision])


def use(model: PreTrainedModel, name: str) -> None:
    """Set the attention of the model's text decoder."""
    model.set_attn_implementation({"text_config": name} if is_multimodal(model.config) else name)
    decoder = decoder_of(model)
    if internals.attention_name(decoder) != name:  # Some versions skip a decoder that another model made.
        decoder.set_attn_implementation(name)


def is_enabled(model: PreTrainedModel) -> bool:
    return internals.attention_name(model) in _NAMES.values()


def check_enabled(model: PreTrainedModel) -> None:
    if not is_enabled(model):
        raise ValueError(
            f"The model is called on a ring, but its attention has been set to "
            f"{internals.attention_name(model)!r} since hf.enable. Call hf.enable(model) again."
        )


def attend(
    backend: str | None,
    precision: str | None,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Transformers' `AttentionInterface`: (batch, heads, tokens, dim) in, (batch, tokens, heads, dim) out."""
    _check(module, attention_mask, others)
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    options = {"scale": scaling, "softcap": softcap or None, "sinks": s_aux, "dropout": dropout}
    options["sampled_backward"] = getattr(module, "sampled_backward", False)
    return attention_mask.attend(q, k, v, backend=backend, precision=precision, **options), None


def with_documents(arguments: Arguments) -> Arguments:
    """Put a local batch's positions into its mask, so that attention can tell packed documents apart."""
    mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
    refuse_implied(arguments)
    is_plain_mask = mask is None or (isinstance(mask, Tensor) and mask.ndim == 2)
    if is_plain_mask and positions is not None and internals.cache_in(arguments) is None:
        return arguments | {"attention_mask": BatchMask(mask, positions)}
    return arguments


def decoder_arguments(decoder: PreTrainedModel, arguments: Arguments) -> Arguments:
    """Check the text decoder's arguments, and give it a mask from which it can make each layer's."""
    if arguments.get("output_attentions"):
        raise ValueError("output_attentions=True needs the attention weights, which are never stored.")
    arguments = arguments | {"attention_mask": _decoder_mask(decoder, arguments)}
    if "logits_to_keep" in arguments:  # Gemma 4's last layers would run on these tokens alone.
        arguments["logits_to_keep"] = 0
    if "chunked_attention" in (getattr(decoder.config, "layer_types", None) or ()):
        arguments["attention_mask"] = _chunked_masks(decoder, arguments)
    return arguments


def _decoder_mask(decoder: PreTrainedModel, arguments: Arguments) -> Any:
    mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
    if isinstance(mask, ModelMask | dict):  # `generate` and some backbones make one for each kind of layer.
        return mask
    if mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2):
        raise ValueError(
            f"attention_mask has shape {tuple(mask.shape)}, but must be (batch, tokens). "
            "To pack documents, pass position_ids that restart in each."
        )
    if positions is None and (
        mask is not None or decoder.config.model_type in model_types.WITH_POSITIONS_FROM_MASK
    ):
        return mask  # Some models count positions from it, and make one up to do so if it is None.
    return BatchMask(mask, positions)


def _chunked_masks(decoder: PreTrainedModel, arguments: Arguments) -> Any:
    """Make each kind of layer's mask here, since Transformers makes a chunked one only from a tensor."""
    mask = arguments["attention_mask"]
    if isinstance(mask, BatchMask) and (mask.positions is None or internals.cache_in(arguments) is not None):
        return mask.real
    if not isinstance(mask, BatchMask | ShardMask):
        return mask
    tokens = arguments["position_ids"].shape[-1]
    rules = {
        "full_attention": MaskRule(),
        "chunked_attention": MaskRule(chunk=decoder.config.attention_chunk_size),
    }
    return {kind: mask.bind(Extent(tokens, tokens, 0, 0), rule) for kind, rule in rules.items()}


def _check(module: nn.Module, mask: Any, others: Arguments) -> None:
    name = type(module).__name__
    if not isinstance(mask, ModelMask):
        raise ValueError(
            f"{name} got a {type(mask).__name__} as its mask, so it cannot tell which keys a query sees. "
            "Call the whole model, with a 2-D attention_mask or position_ids that restart in each document."
        )
    if "layout" in others:
        raise ValueError(f"{name} got a shard, but its model is not enabled. Call hf.enable(model) first.")
    if not getattr(module, "is_causal", True) or others.get("is_causal") is False:
        raise ValueError(f"{name} is not causal, and only causal attention is supported.")
    for keyword, value in others.items():
        is_known = keyword in _HARMLESS or keyword in vars(module).get("callers_keywords", ())
        if value is not None and (keyword in _BIASES or not is_known):
            raise ValueError(
                f"{name} passes {keyword} to attention, which ringflash does not take and so cannot honour. "
                "Run this model without hf.enable."
            )


for _choice, _name in _NAMES.items():
    AttentionInterface.register(_name, partial(attend, *_choice))
    AttentionMaskInterface.register(_name, build_mask)
