"""A whole batch, as stock Transformers takes it, cut down to this rank's tokens and put together again."""

import dataclasses
import inspect
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ringflash.integrations.hf import families, internals
from ringflash.integrations.hf.configs import window_of
from ringflash.integrations.hf.masks import ShardMask, document_positions
from ringflash.integrations.hf.shared_prompts import SharedPromptMask, can_share_prompts
from ringflash.ring import Ring
from ringflash.ring.batch.packing import IMPLIED
from ringflash.ring.batch.sharding import shard_sharing_prompts, shard_uncounted

LABELS = ("labels", "shift_labels")
_READ_BY_THE_LOSS = (*LABELS, "num_items_in_batch", "logits_to_keep")


class BatchSplit:
    """How the tokens of one call are divided over a ring. Making it sends nothing.

    Attributes:
        layout: the layout of the batch's tokens, packed into one row without their padding.
        targets: (1, shard), the shifted labels of this rank's tokens, or None without labels.
    """

    def __init__(
        self,
        ring: Ring,
        strategy: str,
        model: PreTrainedModel,
        arguments: Mapping[str, Any],
        share_prompts: bool = False,
    ) -> None:
        self.shape = _shape(arguments)
        self._positions = _positions(model, arguments, self.shape)
        batch = {name: arguments.get(name) for name in ("input_ids", "attention_mask", *LABELS)}
        if batch["input_ids"] is None:
            batch["input_ids"] = torch.zeros(self.shape, dtype=torch.int64, device="cpu")
        batch["position_ids"] = document_positions(self._positions)
        batch["index"] = torch.arange(self.shape.numel(), device="cpu").view(self.shape)
        window = window_of(model.config.get_text_config())
        sharing = share_prompts and can_share_prompts(model, arguments)
        shard = (shard_sharing_prompts if sharing else shard_uncounted)(
            ring, batch, strategy=strategy, window=window
        )
        self.layout, self._index, self._input_ids = shard["layout"], shard["index"], shard["input_ids"]
        self.targets = shard["shift_labels"] if any(batch[name] is not None for name in LABELS) else None

    def select(self, x: Tensor) -> Tensor:
        """This rank's tokens: (rows, tokens, ...) gives (1, shard, ...), on the ring's device."""
        return x.flatten(0, 1)[self._index.to(x.device)].to(self._index.device)

    def arguments(self, whole: Mapping[str, Any]) -> dict[str, Any]:
        """The call's arguments for this rank's tokens."""
        shard = {name: x for name, x in whole.items() if name not in (*IMPLIED, *_READ_BY_THE_LOSS)}
        for name, x in shard.items():
            if name not in ("input_ids", "attention_mask", "position_ids") and self.is_per_token(x):
                shard[name] = self.select(x)
        if whole.get("input_ids") is not None:
            shard["input_ids"] = self._input_ids
        positions = self._positions.expand(*self._positions.shape[:-2], *self.shape).flatten(-2)
        mask = ShardMask if self.layout.shared is None else SharedPromptMask
        return shard | {
            "position_ids": positions[..., self._index.to(positions.device)].to(self._index.device),
            "attention_mask": mask(self.layout, self._largest_position()),
            "use_cache": False,
        }

    def is_per_token(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.shape[:2] == self.shape

    def whole_outputs(self, outputs: Any) -> Any:
        """A backbone's outputs in the batch's own shape, with zeros for padding, on every rank."""
        whole = {"last_hidden_state": self.layout.restore(outputs.last_hidden_state)}
        if states := outputs.get("hidden_states"):
            whole["hidden_states"] = tuple(x if x is None else self.layout.restore(x) for x in states)
        if routers := outputs.get("router_logits"):
            whole["router_logits"] = tuple(self._whole_router_logits(x) for x in routers)
        required = [field.name for field in dataclasses.fields(outputs)][:1]
        return type(outputs)(**dict.fromkeys(required) | whole)

    def _whole_router_logits(self, logits: Tensor) -> Tensor:
        if logits.ndim == 2:  # Most routers merge the rows and the tokens.
            return self.layout.restore(logits[None]).flatten(0, 1)
        return self.layout.restore(logits)

    def _largest_position(self) -> int:
        return self.layout.largest_position if self._positions.ndim == 2 else int(self._positions.max())


@torch.compiler.disable
def warn_of_unused(model: PreTrainedModel, arguments: Mapping[str, Any]) -> None:
    """Transformers accepts any keyword, so a misspelt or unsupported one would have no effect."""
    forwards = type(model).forward, model.forward  # The instance's may be a wrapper.
    known = {name for forward in forwards for name in inspect.signature(forward).parameters}
    known |= {*internals.COMMON_KEYWORDS, *_READ_BY_THE_LOSS}
    if unused := [name for name, x in arguments.items() if isinstance(x, Tensor) and name not in known]:
        warnings.warn(
            f"{type(model).__name__} does not read the batch's {', '.join(unused)}, which therefore "
            "cannot change the loss. To leave tokens out of it, set their labels to -100.",
            stacklevel=2,
        )


def _shape(arguments: Mapping[str, Any]) -> torch.Size:
    for name, dimensions in (("input_ids", 2), ("inputs_embeds", 3)):
        if isinstance(x := arguments.get(name), Tensor) and x.ndim == dimensions:
            return x.shape[:2]
    raise ValueError(
        "A whole batch needs input_ids of shape (rows, tokens), or inputs_embeds of (rows, tokens, width)."
    )


def _positions(model: PreTrainedModel, arguments: Mapping[str, Any], shape: torch.Size) -> Tensor:
    """The positions that stock would use: (rows, tokens), or (3 or 4, rows, tokens) for multimodal RoPE."""
    positions, mask = arguments.get("position_ids"), arguments.get("attention_mask")
    has_images = any(arguments.get(name) is not None for name in ("image_grid_thw", "video_grid_thw"))
    if has_images and hasattr(model, "get_rope_index"):
        if positions is None:
            return internals.multimodal_positions(model, arguments)
        if positions.ndim == 2:
            warnings.warn(
                f"position_ids has shape {tuple(positions.shape)}, so the images' tokens get the positions "
                "of text, as in Transformers. To keep their rows and columns, pass (4, rows, tokens): the "
                "text positions, then get_rope_index's three for each document.",
                stacklevel=2,
            )
    if positions is not None:
        return positions
    if isinstance(mask, Tensor) and mask.ndim == 2 and families.counts_positions_from_mask(model.config):
        return mask.long().cumsum(1) - 1
    return torch.arange(shape[1], device="cpu")[None]
