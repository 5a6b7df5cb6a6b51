"""The entry to a model's backbone, where a whole batch is split over the ring.

The backbone is the model without its head: the text decoder and, if there is one, the vision tower.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ringflash.integrations.hf import families, internals
from ringflash.integrations.hf.configs import is_multimodal
from ringflash.integrations.hf.masks import BatchMask, ShardMask, document_positions, shard_mask_in
from ringflash.integrations.hf.modules import by_name, decoder_of, is_classifier, override, transformer_in
from ringflash.integrations.hf.patches import attention, vision
from ringflash.integrations.hf.whole_batch import LABELS, BatchSplit, warn_of_unused
from ringflash.ring import Ring
from ringflash.ring.batch.packing import IGNORED, IMPLIED, pack
from ringflash.ring.batch.sharding import BatchLayout

Forward = Callable[..., Any]


class Decoded(NamedTuple):
    """What the head needs. On a ring, the hidden states, router logits and targets are this rank's."""

    outputs: Any
    targets: Tensor | None  # the shifted labels
    layout: BatchLayout | None
    whole: bool  # The caller passed a whole batch, and expects the same results on every rank.
    split: BatchSplit | None = None  # how that batch was divided


@dataclass
class _ShardRequest:
    """Asks the backbone to return this rank's tokens, and gets from it how it split the batch."""

    labels: dict[str, Any]
    share_prompts: bool = False
    split: BatchSplit | None = None


@dataclass
class _Settings:
    ring: Ring | None
    strategy: str
    recomputes: bool
    request: _ShardRequest | None = None


def install(model: PreTrainedModel, ring: Ring | None, strategy: str, recomputes: bool) -> None:
    decoder = decoder_of(model)
    vars(decoder)["ringflash_settings"] = _Settings(ring, strategy, recomputes)
    override(decoder, "forward", _backbone_forward)
    if (backbone := backbone_of(model)) is not decoder:
        override(backbone, "forward", _backbone_forward)
    if is_classifier(model):
        override(model, "forward", _classifier_forward)


def backbone_of(model: PreTrainedModel) -> PreTrainedModel:
    """The module that takes `input_ids`, and images if any, and returns the last hidden states."""
    base = model.base_model
    return base if is_multimodal(base.config) and not base.can_generate() else decoder_of(model)


@contextmanager
def splitting(model: nn.Module, ring: Ring | None) -> Iterator[None]:
    """Split the model's whole batches over `ring` for a while or, with None, keep them on one rank."""
    settings = _settings(transformer_in(model))
    earlier, settings.ring = settings.ring, ring
    try:
        yield
    finally:
        settings.ring = earlier


def decode(
    run: Forward, model: PreTrainedModel, arguments: dict[str, Any], share_prompts: bool = False
) -> Decoded:
    """Call `run`, which returns the backbone's outputs, for a local batch, a shard or a whole batch.

    With `share_prompts`, a token may stand for several of a whole batch's: see `BatchLayout.copies`.
    """
    inputs = {name: x for name, x in arguments.items() if name not in (*LABELS, "num_items_in_batch")}
    if is_whole(model, arguments):
        with _keeping_shard(model, {name: arguments.get(name) for name in LABELS}, share_prompts) as request:
            outputs = run(**inputs)
        assert request.split is not None
        return Decoded(outputs, request.split.targets, request.split.layout, True, request.split)
    mask, targets = shard_mask_in(arguments.get("attention_mask")), arguments.get("shift_labels")
    if targets is None and (labels := arguments.get("labels")) is not None:
        if mask is not None:
            raise ValueError(
                "A shard's labels must be shifted before it is split. Make it with ring.shard(batch)."
            )
        targets = nn.functional.pad(labels[..., 1:], (0, 1), value=IGNORED)
    return Decoded(run(**inputs), targets, mask.layout if mask else None, whole=False)


def is_whole(model: PreTrainedModel, arguments: dict[str, Any]) -> bool:
    """Whether the call, which has been through `with_layout_as_mask`, is still to be split."""
    return _settings(model).ring is not None and shard_mask_in(arguments.get("attention_mask")) is None


def with_layout_as_mask(model: PreTrainedModel, arguments: dict[str, Any]) -> dict[str, Any]:
    """Check a call, and move a shard's `layout` into the mask: some models drop unknown keywords."""
    arguments = dict(arguments)
    layout, settings = arguments.pop("layout", None), _settings(model)
    on_ring = layout is not None or is_whole(model, arguments)
    if on_ring or settings.recomputes:
        families.check_adapters(model)
    if not on_ring:
        return arguments
    _check_ring_call(model, arguments)
    vision.check_inputs(model, arguments, is_shard=layout is not None)
    if layout is None:
        return arguments | {"use_cache": False}
    if arguments.get("attention_mask") is not None or arguments.get("position_ids") is None:
        raise ValueError(
            "A shard needs position_ids and takes no attention_mask. Make it with ring.shard(batch)."
        )
    warn_of_unused(model, arguments)
    return arguments | {"attention_mask": ShardMask(layout, layout.largest_position), "use_cache": False}


def with_document_labels(model: PreTrainedModel, arguments: dict[str, Any]) -> dict[str, Any]:
    """Give stock's loss on a whole batch the ring's targets: none in padding or across documents."""
    labels = arguments.get("labels")
    if labels is None or not is_whole(model, arguments):
        return arguments
    positions = arguments.get("position_ids")
    packed = pack(
        {
            "input_ids": torch.zeros_like(labels),
            "attention_mask": arguments.get("attention_mask"),
            "position_ids": None if positions is None else document_positions(positions),
            "labels": labels,
            "shift_labels": arguments.get("shift_labels"),
        }
    )
    targets = torch.full_like(packed.kept, IGNORED, dtype=torch.int64)
    targets = targets.masked_scatter(packed.kept, packed.columns["shift_labels"]).to(labels.device)
    return arguments | {"labels": targets.roll(1, 1), "shift_labels": targets}


def _check_ring_call(model: PreTrainedModel, arguments: dict[str, Any]) -> None:
    if not attention.is_enabled(model):
        raise ValueError(
            f"The model is called on a ring, but its attention has been set to "
            f"{internals.attention_name(model)!r} since hf.enable. Call hf.enable(model) again."
        )
    if arguments.get("use_cache") or internals.cache_in(arguments) is not None:
        raise ValueError(
            "A call on a ring cannot use a cache. Pass use_cache=False or, to generate, call model.generate."
        )


def _settings(model: PreTrainedModel) -> _Settings:
    return vars(decoder_of(model))["ringflash_settings"]


@contextmanager
def _keeping_shard(
    model: PreTrainedModel, labels: dict[str, Any], share_prompts: bool = False
) -> Iterator[_ShardRequest]:
    settings = _settings(model)
    settings.request = _ShardRequest(labels, share_prompts)
    try:
        yield settings.request
    finally:
        settings.request = None


def _backbone_forward(backbone: PreTrainedModel, stock: Forward, *args: Any, **kwargs: Any) -> Any:
    arguments = with_layout_as_mask(backbone, by_name(stock, args, kwargs))
    mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
    implied = [name for name in IMPLIED if arguments.get(name) is not None]
    if implied and positions is None and attention.is_enabled(backbone):
        raise ValueError(f"{implied[0]} is not read. Pass position_ids that restart in each document.")
    if is_whole(backbone, arguments):
        return _split_forward(backbone, stock, arguments)
    vision.check_taken(backbone, arguments)
    may_be_packed = positions is not None and internals.cache_in(arguments) is None
    if may_be_packed and attention.is_enabled(backbone) and (mask is None or getattr(mask, "ndim", 0) == 2):
        # Some multimodal backbones make the layers' masks themselves, before the decoder is called.
        arguments["attention_mask"] = BatchMask(mask, positions)
    return stock(**arguments)


def _split_forward(backbone: PreTrainedModel, stock: Forward, arguments: dict[str, Any]) -> Any:
    settings = _settings(backbone)
    request = settings.request
    split = _split(backbone, arguments | (request.labels if request else {}))
    outputs = vision.run_backbone(backbone, stock, split, arguments | {"return_dict": True})
    if request is None:
        outputs = split.whole_outputs(outputs)
    else:
        request.split = split
    return outputs.to_tuple() if arguments.get("return_dict") is False else outputs


@torch.compiler.disable
def _split(backbone: PreTrainedModel, arguments: dict[str, Any]) -> BatchSplit:
    settings = _settings(backbone)
    assert settings.ring is not None
    warn_of_unused(backbone, arguments)
    share_prompts = settings.request is not None and settings.request.share_prompts
    return BatchSplit(settings.ring, settings.strategy, backbone, arguments, share_prompts)


def _classifier_forward(model: PreTrainedModel, stock: Forward, *args: Any, **kwargs: Any) -> Any:
    """Transformers' classifiers score every token first, so only the scores need to be gathered."""
    arguments = by_name(stock, args, kwargs)
    if arguments.get("layout") is not None:
        raise ValueError(
            f"{type(model).__name__} got a shard, and its head would see one rank's tokens alone. "
            "Call hf.enable(model, ring=ring), and pass it the whole batch."
        )
    arguments = with_layout_as_mask(model, arguments)
    head = internals.token_scorer(model)
    wants_states = arguments.get("output_hidden_states", model.config.output_hidden_states)
    if head is None or wants_states or not is_whole(model, arguments):
        return stock(**arguments)

    def gather(_: nn.Module, __: Any, scores: Tensor) -> Tensor:
        assert request.split is not None
        return request.split.layout.restore(scores)

    with _keeping_shard(model, {}) as request, head.register_forward_hook(gather):
        return stock(**arguments)
