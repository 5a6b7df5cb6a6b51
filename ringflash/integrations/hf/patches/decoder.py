"""The text decoder's forward: it checks the arguments, and makes a `ModelMask` their attention mask."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from ringflash.integrations.hf import families, internals
from ringflash.integrations.hf.masks import BatchMask, ModelMask, ShardMask
from ringflash.integrations.hf.modules import by_name
from ringflash.integrations.hf.patches import attention, rope


def decoder_forward(decoder: PreTrainedModel, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The stack of layers, without the head."""
    arguments = with_layout_as_mask(decoder, by_name(stock, args, kwargs))
    if not attention.is_enabled(decoder):
        return stock(**arguments)
    if arguments.get("output_attentions"):
        raise ValueError("output_attentions=True needs the attention weights, which are never stored.")
    mask = arguments["attention_mask"] = _mask(decoder, arguments)
    if not isinstance(mask, ShardMask):
        return stock(**arguments)
    families.check_position(decoder.config, mask.largest_position)
    with rope.with_largest_position(decoder, mask.largest_position):
        return stock(**arguments)


def with_layout_as_mask(model: PreTrainedModel, arguments: dict[str, Any]) -> dict[str, Any]:
    """Move `layout` into the mask: some models drop keywords that they do not know."""
    arguments = dict(arguments)
    layout = arguments.pop("layout", None)
    if layout is None:
        return arguments
    if not attention.is_enabled(model):
        raise ValueError(
            f"The model got a shard, but its attention has been set to {internals.attention_name(model)!r} "
            "since hf.enable. Call hf.enable(model) again."
        )
    if arguments.get("attention_mask") is not None or arguments.get("position_ids") is None:
        raise ValueError(
            "A shard needs position_ids and takes no attention_mask. Make it with ring.shard(batch)."
        )
    if arguments.get("use_cache") or internals.cache_in(arguments) is not None:
        raise ValueError("A shard cannot fill a cache. To generate, call model.generate(..., ring=ring).")
    return arguments | {"attention_mask": ShardMask(layout, layout.largest_position), "use_cache": False}


def _mask(decoder: PreTrainedModel, arguments: dict[str, Any]) -> Any:
    mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
    if isinstance(mask, ModelMask | dict):  # `generate` makes a dict of them, by kind of layer
        return mask
    if mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2):
        raise ValueError(
            f"attention_mask has shape {tuple(mask.shape)}, but must be (batch, tokens). "
            "To pack documents, pass position_ids that restart in each."
        )
    if positions is None and arguments.get("cu_seq_lens_q") is not None:
        raise ValueError("cu_seq_lens_q is not read. Pass position_ids that restart in each document.")
    if positions is None and (mask is not None or decoder.config.model_type == "opt"):
        return mask  # Some models count positions from it, and OPT makes one up to do so.
    return BatchMask(mask, positions)
