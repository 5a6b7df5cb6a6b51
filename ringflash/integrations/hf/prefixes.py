"""When a model computes shared prefixes once, and the mask that its layers then get."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

import ringflash
from ringflash.base.model_shape import ModelShape
from ringflash.integrations.hf import families, model_types
from ringflash.integrations.hf.mask_rules import MaskRule
from ringflash.integrations.hf.masks import Extent, ModelMask, ShardMask
from ringflash.integrations.hf.parts import ModelParts
from ringflash.ops.tree_attention import attention_in_windows
from ringflash.ring.batch.packing import IMPLIED
from ringflash.ring.batch.prefixes import Thresholds
from ringflash.ring.batch.sharding import BatchLayout
from ringflash.ring.group import RingGroup

_COMPARED = ("input_ids", "attention_mask", "position_ids", "labels", "shift_labels")
_UNREAD = (*IMPLIED, "num_items_in_batch")  # No layer gets these.

_LAUNCHES = 1e12  # A tree costs the host up to 2.5 ms a layer and step. A GPU does these FLOPs meanwhile.
_STATE_PER_TOKEN = 1 << 14  # A run's copies of so large a state weigh as much as a token's activations.


def is_plain_text(parts: ModelParts, arguments: Mapping[str, Any]) -> bool:
    """Whether ids and positions are all that tells a batch's tokens apart, and none sees a later one.

    Token types of 0 mean just that in the tested models. In PaliGemma they mark a bidirectional prefix.
    """

    def is_plain(name: str, x: Tensor) -> bool:
        if name in _COMPARED:
            return x.ndim == 2
        return x.ndim == 2 and not x.is_floating_point() and families.is_tested(parts) and not x.any()

    return all(
        is_plain(name, x) for name, x in arguments.items() if isinstance(x, Tensor) and name not in _UNREAD
    )


def has_relative_positions(parts: ModelParts) -> bool:
    """Whether a document's results stay the same if all its positions move by one amount, as under RoPE."""
    kinds = {parts.model.config.model_type, parts.decoder.config.model_type}
    return families.is_tested(parts) and kinds.isdisjoint(model_types.WITH_ABSOLUTE_POSITIONS)


def thresholds(shape: ModelShape, ring: RingGroup) -> Thresholds:
    """A fork must save more than its recurrent states take, and a tree more time than its launches take."""
    state = max((layer.state for layer in shape.recurrences), default=0)
    launches = _LAUNCHES * (len(shape.attention_layers) + len(shape.recurrences))
    saving = ring.size * launches / shape.linear_flops if ring.device.type == "cuda" else 1
    return Thresholds(state // _STATE_PER_TOKEN, math.ceil(saving))


class TreeMask(ShardMask):
    """A shard of a tree. Each token sees its own path, along which windows and chunks are counted."""

    def __init__(self, layout: BatchLayout, largest_position: int, whole_ids: Tensor | None) -> None:
        super().__init__(layout, largest_position, whole_ids=whole_ids)
        tree = self.layout.shared.tree
        self._longest_path = int((tree.depths + tree.stops - tree.starts).max())

    def bind(self, extent: Extent, rule: MaskRule) -> ModelMask:
        window, chunk = (n if n and n < self._longest_path else None for n in (rule.window, rule.chunk))
        return super(ShardMask, self).bind(extent, MaskRule(window, chunk))  # Plain text is in no block.

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        if self.rule.window is None and self.rule.chunk is None:
            return ringflash.attention(q, k, v, layout=self.layout, causal=True, **options)
        return attention_in_windows(q, k, v, self.layout, self.rule.window, self.rule.chunk, **options)

    def places_in_documents(self) -> Tensor:
        return self._depths

    @cached_property
    @torch.compiler.disable
    def _depths(self) -> Tensor:
        positions = self.layout.positions
        return self.layout.shared.tree.depth_of(positions.cpu())[None].to(positions.device)
