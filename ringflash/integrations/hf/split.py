"""A whole batch, as stock Transformers takes it, cut down to this rank's tokens and put together again."""

import dataclasses
import inspect
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ringflash.integrations.hf import internals, model_types, prefixes
from ringflash.integrations.hf.masks import ShardMask, document_positions
from ringflash.integrations.hf.parts import ModelParts
from ringflash.integrations.hf.patching import Arguments
from ringflash.integrations.hf.record import Record
from ringflash.integrations.hf.vision.towers import modalities, tower_inputs
from ringflash.ring import Ring
from ringflash.ring.batch.packing import IGNORED, IMPLIED, pack, refuse_implied
from ringflash.ring.batch.prefixes import SharedPrefixes, find_prefixes
from ringflash.ring.batch.sharding import BatchLayout
from ringflash.ring.batch.targets import Targets, find_targets

LABELS = ("labels", "shift_labels")
FOR_THE_LOSS = (*LABELS, "num_items_in_batch", "logits_to_keep")


class BatchSplit:
    """How the tokens of one call are divided over a ring. Making it sends nothing.

    Attributes:
        layout: the layout of the batch's tokens, packed into one row without their padding.
        count_of_targets: how many the whole batch has.
    """

    def __init__(self, record: Record, ring: Ring, arguments: Arguments) -> None:
        self._shape = _shape(arguments)
        self._positions = _positions(record.parts, arguments, self._shape)
        largest = int(self._positions.max())  # Stock's dynamic RoPE counts the padding too.
        batch = {name: arguments.get(name) for name in ("input_ids", "attention_mask", *LABELS)}
        if batch["input_ids"] is None:
            batch["input_ids"] = torch.zeros(self._shape, dtype=torch.int64, device="cpu")
        self._packed = pack(batch | {"position_ids": document_positions(self._positions)})
        self.count_of_targets = self._packed.targets

        shared = self._find_prefixes(record, ring, arguments)
        options = {"strategy": record.options.strategy, "window": record.shape.window}
        self.layout = BatchLayout(
            ring, self._packed, options, shared, **{"the batch's padding": self._packed.kept}
        )
        self._index = self.layout.take(self.layout.origins)
        self._input_ids = self.layout.take(self._packed.columns["input_ids"])
        mask = ShardMask if shared is None else prefixes.TreeMask
        self._mask = mask(self.layout, largest, whole_ids=batch["input_ids"])

    @cached_property
    @torch.compiler.disable
    def targets(self) -> Targets:
        """What this rank's head scores."""
        return find_targets(self.layout, self._packed, merges=True)

    def separate_targets(self) -> Targets:
        """Like `targets`, for a head whose scores depend on more than a token and its label."""
        return find_targets(self.layout, self._packed, merges=False)

    def select(self, x: Tensor, targets: Targets | None = None) -> Tensor:
        """From (rows, tokens, ...) to (1, ...) on the ring's device: this rank's tokens, or its `targets`."""
        index = self._index if targets is None else targets.origins
        return x.flatten(0, 1)[index.to(x.device)].to(index.device)

    def arguments(self, backbone: PreTrainedModel, whole: Arguments) -> Arguments:
        """The backbone's arguments for this rank's tokens. A tower's inputs stay whole, for `vision`."""
        for_towers = {name for kind in modalities(backbone) for name in tower_inputs(backbone, kind, whole)}
        stay = {*for_towers, "input_ids", "attention_mask", "position_ids", "second_per_grid_ts"}
        shard = {name: x for name, x in whole.items() if name not in (*IMPLIED, *FOR_THE_LOSS)}
        for name, x in shard.items():
            if name in stay or not (isinstance(x, Tensor) and x.ndim):
                continue
            if x.shape[:2] == self._shape:
                shard[name] = self.select(x)
            elif name in inspect.signature(backbone.forward).parameters:
                raise ValueError(
                    f"{name} has shape {tuple(x.shape)}, which does not start with the batch's "
                    f"{tuple(self._shape)}, so it cannot be split over the ring. Leave it out."
                )
        if whole.get("input_ids") is not None:
            shard["input_ids"] = self._input_ids
        positions = self._positions.expand(*self._positions.shape[:-2], *self._shape).flatten(-2)
        return shard | {
            "position_ids": positions[..., self._index.to(positions.device)].to(self._index.device),
            "attention_mask": self._mask,
            "use_cache": False,
            "return_dict": True,
        }

    def whole_outputs(self, outputs: Any) -> Any:
        """A backbone's outputs in the batch's own shape, with zeros for padding, on every rank."""
        whole: dict[str, Any] = {"last_hidden_state": self.layout.restore(outputs.last_hidden_state)}
        if states := outputs.get("hidden_states"):
            whole["hidden_states"] = self.whole_hidden_states(states)
        if routers := outputs.get("router_logits"):
            whole["router_logits"] = tuple(self._whole_router_logits(x) for x in routers)
        required = [field.name for field in dataclasses.fields(outputs)][:1]
        return type(outputs)(**dict.fromkeys(required) | whole)

    def whole_hidden_states(self, states: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        return tuple(x if x is None else self.layout.restore(x) for x in states)

    def _find_prefixes(self, record: Record, ring: Ring, arguments: Arguments) -> SharedPrefixes | None:
        """Stock's default positions count the padding before a row, which would keep equal rows apart.

        So where only distances matter, the rows of a tree are numbered from their first real token.
        """
        packed, positions = self._packed, self._positions
        if len(packed.documents) < 2 or not prefixes.is_plain_text(record.parts, arguments):
            return None
        counts_padding = arguments.get("position_ids") is None and not _counts_from_mask(record.parts)
        if counts_padding and prefixes.has_relative_positions(record.parts):
            positions = (positions - packed.kept.int().argmax(1, keepdim=True)).clamp(min=0)
            packed = packed._replace(columns=packed.columns | {"position_ids": positions[packed.kept]})
        shared = find_prefixes(packed, prefixes.thresholds(record.shape, ring))
        if shared is not None:
            self._positions = positions
        return shared

    def _whole_router_logits(self, logits: Tensor) -> Tensor:
        if logits.ndim == 2:  # Most routers merge the rows and the tokens.
            return self.layout.restore(logits[None]).flatten(0, 1)
        return self.layout.restore(logits)


def document_targets(batch: Mapping[str, Any]) -> Tensor:
    """(rows, tokens): the shifted labels that a split finds. None is in padding or in the next document."""
    labels, positions = batch["labels"], batch.get("position_ids")
    read = {name: batch.get(name) for name in ("attention_mask", *LABELS)}
    read["position_ids"] = None if positions is None else document_positions(positions)
    packed = pack({"input_ids": torch.zeros_like(labels), **read})
    targets = torch.full_like(packed.kept, IGNORED, dtype=torch.int64)
    return targets.masked_scatter(packed.kept, packed.columns["shift_labels"]).to(labels.device)


def _shape(arguments: Mapping[str, Any]) -> torch.Size:
    for name, dimensions in (("input_ids", 2), ("inputs_embeds", 3)):
        if isinstance(x := arguments.get(name), Tensor) and x.ndim == dimensions:
            return x.shape[:2]
    raise ValueError(
        "A whole batch needs input_ids of shape (rows, tokens), or inputs_embeds of (rows, tokens, width)."
    )


def _positions(parts: ModelParts, arguments: Mapping[str, Any], shape: torch.Size) -> Tensor:
    """The positions that stock would use: (rows, tokens), or (3 or 4, rows, tokens) for multimodal RoPE."""
    positions, mask = arguments.get("position_ids"), arguments.get("attention_mask")
    refuse_implied(arguments)
    has_images = any(arguments.get(name) is not None for name in ("image_grid_thw", "video_grid_thw"))
    if has_images and hasattr(parts.backbone, "get_rope_index"):
        if positions is None:
            return internals.multimodal_positions(parts.backbone, arguments)
        if positions.ndim == 2:
            warnings.warn(
                f"position_ids has shape {tuple(positions.shape)}, so the images' tokens get the positions "
                "of text, as in Transformers. To keep their rows and columns, pass (4, rows, tokens): the "
                "text positions, then get_rope_index's three for each document.",
                stacklevel=2,
            )
    if positions is not None:
        return positions
    if isinstance(mask, Tensor) and mask.ndim == 2 and _counts_from_mask(parts):
        return mask.long().cumsum(1) - 1
    return torch.arange(shape[1], device="cpu")[None]


def _counts_from_mask(parts: ModelParts) -> bool:
    """Whether stock's default positions skip the padding."""
    return parts.model.config.model_type in model_types.WITH_POSITIONS_FROM_MASK
