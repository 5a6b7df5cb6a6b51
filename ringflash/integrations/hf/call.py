"""`ModelCall`: one call of an enabled model, checked, and what is known about it as it runs."""

import inspect
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ringflash.integrations.hf import adapters, families, internals
from ringflash.integrations.hf.masks import ShardMask, shard_mask_in
from ringflash.integrations.hf.patches import attention
from ringflash.integrations.hf.patching import Arguments, Forward, by_name
from ringflash.integrations.hf.record import Record
from ringflash.integrations.hf.split import FOR_THE_LOSS, LABELS, BatchSplit
from ringflash.integrations.hf.vision import features
from ringflash.ring import Ring
from ringflash.ring.batch.packing import IGNORED, masked_labels, target_masks
from ringflash.ring.batch.sharding import BatchLayout, NoCache
from ringflash.ring.group import RingGroup


@dataclass(frozen=True)
class ScoreRequest:
    """Passed to the model as `score_request`, it asks for `hf.log_probs`' results in place of a loss."""

    ring: Ring
    temperature: float
    entropy: bool


class ModelCall:
    """A call is of one of three kinds.

    - A local batch stays on this rank, as in stock Transformers.
    - A shard comes from `ring.shard`, with a `layout`. That moves into the attention mask, the one argument
      that reaches every layer, also when a checkpoint recomputes.
    - A whole batch is the same on all ranks of a ring. `shard_inputs` makes a shard of it at the backbone's
      entry, with shared prefixes stored once. `split` can then gather results back into the batch's shape.

    Attributes:
        arguments: the call's arguments, as the stock forward may take them.
        has_tiled_head: whether the result comes from this rank's hidden states, without whole logits.
        layout: where the ring's tokens are. It is None for a local batch, and a whole one until it is split.
        split: how a whole batch was divided, once it has been.
    """

    split: BatchSplit

    def __init__(self, record: Record, stock: Forward, arguments: Arguments) -> None:
        self._record, self._parts, self.model = record, record.parts, record.parts.model
        self.arguments = dict(arguments)
        self.score_request: ScoreRequest | None = self.arguments.pop("score_request", None)
        self._ring = self.score_request.ring if self.score_request else record.ring

        layout, mask = self.arguments.pop("layout", None), shard_mask_in(arguments.get("attention_mask"))
        self.layout: BatchLayout | None = layout if mask is None else mask.layout
        self.is_whole = self._ring is not None and self.layout is None
        self.is_language_model = self.model.can_generate()
        if self.is_language_model:
            self._apply_ignore_index()
        if layout is not None or self.is_whole:
            self._enter_ring(stock, layout)
        elif record.recomputed_modules:
            adapters.refuse_alora(self._parts)

        wants_tiled_loss = self.is_language_model and record.options.tiled_loss and bool(self.labels)
        self.has_tiled_head = wants_tiled_loss or self.score_request is not None

    @property
    def ring(self) -> RingGroup | None:
        return self._ring if self.layout is None else self.layout.ring

    @property
    def labels(self) -> dict[str, Tensor]:
        return {name: self.arguments[name] for name in LABELS if self.arguments.get(name) is not None}

    @property
    def targets(self) -> Tensor:
        """The shifted labels of this rank's tokens. In a tree, its forks' further targets follow."""
        if self.is_whole:
            return self.split.targets.labels
        if "shift_labels" in self.labels:
            return self.labels["shift_labels"]
        if self.layout is not None:
            raise ValueError(
                "A shard's labels must be shifted before it is split. Make it with ring.shard(batch)."
            )
        return nn.functional.pad(self.labels["labels"][..., 1:], (0, 1), value=IGNORED)

    @property
    def needs_our_loss(self) -> bool:
        """Whether a stock loss would predict across documents, or count only this rank's router logits."""
        return self.is_whole or (self.layout is not None and self.setting("output_router_logits"))

    def setting(self, name: str) -> bool:
        """A switch such as `output_router_logits`, which the config sets unless the call does."""
        given = self.arguments.get(name)
        return bool(getattr(self.model.config.get_text_config(), name, False) if given is None else given)

    def backbone_inputs(self) -> Arguments:
        """The arguments for running the backbone alone."""
        keep = self.arguments.get("logits_to_keep")
        if isinstance(keep, Tensor) or keep:
            raise ValueError(
                "With labels there are no logits to keep. Leave out logits_to_keep or the labels."
            )
        inputs = {name: x for name, x in self.arguments.items() if name not in FOR_THE_LOSS}
        return inputs | {"use_cache": bool(inputs.get("use_cache")), "return_dict": True}

    @torch.compiler.disable
    def shard_inputs(self, backbone: PreTrainedModel, inputs: Arguments) -> Arguments:
        """Divide a whole batch over the ring, and return the backbone's arguments for this rank's tokens."""
        assert self._ring is not None
        labels = self.labels if self.has_tiled_head else {}
        self.split = BatchSplit(self._record, self._ring, inputs | labels)
        self.layout = self.split.layout
        return self.split.arguments(backbone, inputs)

    def split_hook(self) -> AbstractContextManager[object]:
        """Split a whole batch when the backbone is called, ahead of its hooks. So those see a shard."""

        def hook(backbone: PreTrainedModel, args: tuple[Any, ...], kwargs: Arguments) -> Any:
            return (), self.shard_inputs(backbone, by_name(backbone.forward, args, kwargs))

        if not self.is_whole:
            return nullcontext()
        return self._parts.backbone.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)

    def gather_hook(self) -> AbstractContextManager[object]:
        """Gather a whole batch's hidden states for the stock head, after the backbone's own hooks."""
        if not self.is_whole:
            return nullcontext()
        scorer = self._parts.token_scorer
        if scorer is not None and not self.setting("output_hidden_states"):  # Its scores are far smaller.
            return scorer.register_forward_hook(lambda _, __, scores: self.split.layout.restore(scores))
        return self._parts.backbone.register_forward_hook(lambda _, __, x: self.split.whole_outputs(x))

    def as_asked(self, outputs: Any) -> Any:
        return outputs.to_tuple() if self.arguments.get("return_dict") is False else outputs

    def _apply_ignore_index(self) -> None:
        index = self.arguments.pop("ignore_index", IGNORED)
        if index == IGNORED:
            return
        if self.layout is not None:
            raise ValueError(
                f"ignore_index={index} comes too late for a shard, whose targets ring.shard has counted. "
                f"Set those labels to {IGNORED} first."
            )
        self.arguments |= {name: x.masked_fill(x == index, IGNORED) for name, x in self.labels.items()}

    def _enter_ring(self, stock: Forward, layout: BatchLayout | None) -> None:
        """Refuse what cannot be exact on a ring. Only the outermost wrapper of a call gets here."""
        arguments, model = self.arguments, self.model
        attention.check_enabled(model)
        use_cache = arguments.get("use_cache")
        if (not isinstance(use_cache, NoCache) and use_cache) or internals.cache_in(arguments) is not None:
            raise ValueError(
                "A call on a ring cannot use a cache. Pass use_cache=False or, to generate, call "
                "model.generate."
            )
        arguments["use_cache"] = False
        assert self.ring is not None
        families.check_parallelism(self._parts, self.ring)
        adapters.refuse_alora(self._parts)
        features.check_inputs(model, arguments, is_shard=layout is not None)
        read = {*self._parts.keywords, *internals.COMMON_KEYWORDS, *FOR_THE_LOSS}
        if any(isinstance(x, Tensor) and name not in read for name, x in arguments.items()):
            read |= inspect.signature(stock).parameters.keys()  # A user's wrapper may name more.
            self._honour_or_refuse(
                {k: x for k, x in arguments.items() if isinstance(x, Tensor) and k not in read}
            )
        if layout is not None:
            if arguments.get("attention_mask") is not None or arguments.get("position_ids") is None:
                raise ValueError(
                    "A shard needs position_ids and takes no attention_mask. Make it with ring.shard(batch)."
                )
            arguments["attention_mask"] = ShardMask(layout, layout.largest_position)

    def _honour_or_refuse(self, unread: dict[str, Tensor]) -> None:
        """Transformers accepts any keyword, so a tensor that no forward names would have no effect.

        Masks such as `assistant_masks` are applied to the labels here, unless `ring.shard` has done so.
        """
        masks = target_masks(unread) if self.is_language_model or not self.is_whole else {}
        if self.layout is not None:
            masks = {name: x for name, x in masks.items() if name in self.layout.entries}
        if names := [name for name in unread if name not in masks]:
            raise ValueError(
                f"{type(self.model).__name__} does not read the batch's {', '.join(names)}, so it would be "
                f"ignored. Remove it. To leave tokens out of the loss, set their labels to {IGNORED}."
            )
        for name, x in masks.items():
            del self.arguments[name]
            if self.labels and not self.score_request and ((x != 0) & (x != 1)).any():
                raise ValueError(
                    f"{name} holds values other than 0 and 1, and the model's loss weighs every target the "
                    "same. For a weighted loss, take each token's log-probability from hf.log_probs."
                )
        if masks and self.labels and self.is_whole:
            self.arguments["labels"] = masked_labels(self.labels | masks)
