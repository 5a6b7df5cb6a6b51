"""The text decoder's forward: it checks the arguments, and makes a `ModelMask` their attention mask."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from ringflash.integrations.hf import families, internals
from ringflash.integrations.hf.mask_rules import MaskRule
from ringflash.integrations.hf.masks import BatchMask, Extent, ModelMask, ShardMask, shard_mask_in
from ringflash.integrations.hf.modules import by_name
from ringflash.integrations.hf.patches import attention, rope


def decoder_forward(decoder: PreTrainedModel, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The stack of layers, on a local batch or on this rank's tokens."""
    arguments = by_name(stock, args, kwargs)
    if not attention.is_enabled(decoder):
        return stock(**arguments)
    if arguments.get("output_attentions"):
        raise ValueError("output_attentions=True needs the attention weights, which are never stored.")
    if "logits_to_keep" in arguments:  # Gemma 4's last layers would run on these tokens alone.
        arguments["logits_to_keep"] = 0
    arguments["attention_mask"] = _mask(decoder, arguments)
    if "chunked_attention" in (getattr(decoder.config, "layer_types", None) or ()):
        arguments["attention_mask"] = _chunked_masks(decoder, arguments)
    if (mask := shard_mask_in(arguments["attention_mask"])) is None:
        return stock(**arguments)
    families.check_position(decoder.config, mask.largest_position)
    with rope.with_largest_position(decoder, mask.largest_position):
        return stock(**arguments)


def _mask(decoder: PreTrainedModel, arguments: dict[str, Any]) -> Any:
    mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
    if isinstance(mask, ModelMask | dict):  # `generate` and some backbones make one for each kind of layer.
        return mask
    if mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2):
        raise ValueError(
            f"attention_mask has shape {tuple(mask.shape)}, but must be (batch, tokens). "
            "To pack documents, pass position_ids that restart in each."
        )
    if positions is None and (mask is not None or families.counts_positions_from_mask(decoder.config)):
        return mask  # Some models count positions from it, and make one up to do so if it is None.
    return BatchMask(mask, positions)


def _chunked_masks(decoder: PreTrainedModel, arguments: dict[str, Any]) -> Any:
    """Each kind of layer's mask. Transformers makes a chunked one only from a tensor."""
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
