"""The objects that an enabled model passes to its layers in place of an attention mask tensor.

The mask is the one argument that every model hands to every attention call, also when a checkpoint
recomputes. So these objects carry the layout or the padding, and call `ringflash.attention` with it.
"""

import copy
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

import ringflash
from ringflash.integrations.hf.mask_rules import MaskRule, read_rule
from ringflash.kernels.decode.contract import FEW_QUERIES
from ringflash.ring.batch.packing import document_starts


class Extent(NamedTuple):
    """Where a call's queries and keys stand in the whole sequence."""

    queries: int
    keys: int
    first_query: int | Tensor
    first_key: int


class ModelMask:
    # Transformers reshapes and casts masks of fewer dimensions, and looks at nothing else.
    ndim = 4
    shape = (0, 0, 0, 0)
    rule = MaskRule()

    def __getitem__(self, index: Any) -> "ModelMask":
        """Gemma 4 slices its masks for the layers that share keys. We ask it to keep all tokens."""
        if any(part.start or part.stop for part in index):
            raise ValueError("The model slices its attention mask, which is not supported.")
        return self

    def bind(self, extent: Extent, rule: MaskRule) -> "ModelMask":
        """The mask for one kind of layer in one forward call."""
        bound = copy.copy(self)
        bound.rule = rule
        return bound

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        """Attention over (batch, tokens, heads, dim), with `ringflash.attention`'s options."""
        raise NotImplementedError

    def places_in_documents(self) -> Tensor | None:
        """(rows, tokens): how many of its document's tokens precede each, or None if rows are documents."""
        return None


def build_mask(
    *,
    q_length: int,
    kv_length: int,
    mask_function: Callable[..., Any],
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    attention_mask: ModelMask | Tensor | None = None,
    local_size: int | None = None,
    **_: Any,
) -> ModelMask:
    """Transformers' `AttentionMaskInterface`."""
    mask = attention_mask if isinstance(attention_mask, ModelMask) else BatchMask(attention_mask)
    return mask.bind(Extent(q_length, kv_length, q_offset, kv_offset), read_rule(mask_function, local_size))


class ShardMask(ModelMask):
    """This rank's part of a sequence that a ring shares.

    Attributes:
        whole_ids: the `input_ids` of the whole batch, if the model has split it. They place its images.
    """

    def __init__(
        self,
        layout: Any,
        largest_position: int,
        spans: ringflash.Spans | None = None,
        whole_ids: Tensor | None = None,
    ) -> None:
        self.layout, self.largest_position = layout, largest_position
        self.spans, self.whole_ids = spans, whole_ids

    def bind(self, extent: Extent, rule: MaskRule) -> ModelMask:
        return super().bind(extent, rule) if rule.is_plain else self._with_spans(rule)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        if self.rule.is_plain:
            options |= {"causal": True, "window": self.rule.window}
        return ringflash.attention(q, k, v, layout=self.layout, spans=self.spans, **options)

    def places_in_documents(self) -> Tensor:
        positions = self.layout.positions
        return (positions - self._starts().to(positions.device)[positions])[None]

    @torch.compiler.disable
    def _with_spans(self, rule: MaskRule) -> ModelMask:
        if rule.blocks is not None:
            # The model has numbered the blocks within this shard. Only which tokens are in one is of use.
            in_block = self.layout.gather((rule.blocks >= 0).int())
            rule = rule._replace(blocks=in_block - 1 if in_block.any() else None)
        bound = copy.copy(self)
        bound.rule = rule
        if not rule.is_plain:
            bound.spans = ringflash.Spans(*rule.bounds(self._starts()[None]))
        return bound

    def _starts(self) -> Tensor:
        """Where the document of each token of the whole sequence starts."""
        fillers = self.layout.tokens - self.layout.real_tokens
        lengths = torch.tensor([*self.layout.documents, fillers], device="cpu")
        return (lengths.cumsum(0) - lengths).repeat_interleave(lengths)


def shard_mask_in(mask: Any) -> ShardMask | None:
    """The `ShardMask` in a call's `attention_mask`, which may be a dict with one for each kind of layer."""
    candidates = mask.values() if isinstance(mask, dict) else [mask]
    return next((x for x in candidates if isinstance(x, ShardMask)), None)


def padding_in(mask: Any) -> Tensor | None:
    """The caller's own 2-D mask, from a call's `attention_mask` on one device, in any of its forms."""
    for x in mask.values() if isinstance(mask, dict) else [mask]:
        batch = x.batch if isinstance(x, LayerMask) else x
        if isinstance(batch, BatchMask):
            return batch.real
    return mask if isinstance(mask, Tensor) else None


def document_positions(positions: Tensor) -> Tensor:
    """(rows, tokens) numbers that rise within a document, from plain or multimodal `position_ids`.

    Multimodal RoPE has three axes, whose positions repeat inside an image. A fourth, first axis holds the
    text positions. Without it, a document starts where all three are 0, unless (1, 0, 0) follows: that is
    how HunYuan-VL numbers a row's first image.
    """
    if positions.ndim < 3:
        return positions
    if len(positions) == 4:
        return positions[0]
    following = torch.nn.functional.pad(positions[..., 1:], (0, 1))
    starts_image = (following[0] == 1) & (following[1:] == 0).all(0) & (len(positions) == 3)
    continues = positions.any(0) | starts_image
    return torch.arange(1, positions.shape[2] + 1, device=positions.device) * continues


class BatchMask(ModelMask):
    """A batch on one device, as the caller describes it: its padding and its positions."""

    def __init__(self, real: Tensor | None, positions: Tensor | None = None) -> None:
        self.real = None if real is None else real.bool()
        self.positions = positions

    def bind(self, extent: Extent, rule: MaskRule) -> ModelMask:
        return LayerMask(self, extent, rule)

    @cached_property
    def starts(self) -> Tensor | None:
        """Each row's first real token."""
        return None if self.real is None else (self.real.cumsum(1) == 0).sum(1)

    @torch.compiler.disable
    def documents(self) -> Tensor | None:
        """(rows, documents): their lengths, padding included, or None if no row holds several."""
        if self.positions is None or (tokens := self.positions.shape[-1]) == 1:
            return None
        real = torch.ones(1, tokens, dtype=torch.bool) if self.real is None else self.real[:, -tokens:]
        starts = _restarts(document_positions(self.positions).cpu(), real.cpu())
        lengths = [row.unique_consecutive(return_counts=True)[1] for row in starts]
        return torch.nn.utils.rnn.pad_sequence(lengths, batch_first=True) if starts.any() else None

    @cached_property
    def only_left_padded(self) -> bool:
        return self.real is None or not (self.real[:, :-1] & ~self.real[:, 1:]).any()


class LayerMask(ModelMask):
    """`BatchMask`, for one kind of layer. No query sees padding, and a padded query sees earlier keys."""

    def __init__(self, batch: BatchMask, extent: Extent, rule: MaskRule) -> None:
        self.batch, self.rule, self._extent = batch, rule, extent
        # Worked out now: a static cache advances `first_query` in place.
        self._filled = extent.first_query + (extent.queries - extent.first_key)
        # In training these are too, since that would break a compiled layer's graph.
        self._spans = self._find_spans() if torch.is_grad_enabled() else None

    def bind(self, extent: Extent, rule: MaskRule) -> ModelMask:
        return LayerMask(self.batch, extent, rule)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        few = q.shape[1] <= FEW_QUERIES and q.shape[1] < k.shape[1]
        if few and self.rule.is_plain and can_decode(q, k, v, options) and self.batch.only_left_padded:
            options |= {"starts": self._starts, "window": self.rule.window}
            return attend_to_cache(q, k, v, self._filled, **options)[0]
        if self._spans is None:
            self._spans = self._find_spans()
        filled, spans, order = self._spans
        if filled < k.shape[1]:
            k, v = k[:, :filled], v[:, :filled]
        if order is not None:
            k, v = (torch.take_along_dim(x, order.to(x.device)[:, :, None, None], 1) for x in (k, v))
        if spans is not None:
            return ringflash.attention(q, k, v, spans=spans, **options)
        return ringflash.attention(q, k, v, causal=True, window=self.rule.window, **options)

    @cached_property
    def _starts(self) -> Tensor | None:
        return (
            None if self.batch.starts is None else (self.batch.starts - self._extent.first_key).clamp(min=0)
        )

    @torch.compiler.disable
    def _find_spans(self) -> tuple[int, ringflash.Spans | None, Tensor | None]:
        """The number of keys, the spans (None if plainly causal), and the order to put the keys in."""
        keys, queries = int(self._filled), self._extent.queries
        real = self._real_keys(keys)
        starts = self._document_starts(real)
        if real.all() and not (starts > 0).any() and self.rule.is_plain:
            return keys, None, None
        lo, hi = self.rule.bounds(starts)
        return keys, *_skipping_padding(lo[:, keys - queries :], hi[:, keys - queries :], real)

    def places_in_documents(self) -> Tensor | None:
        if self._extent.queries != self._extent.keys or self.batch.positions is None:
            return None
        starts = self._document_starts(self._real_keys(self._extent.keys))
        is_packed = (starts > (0 if self.batch.starts is None else self.batch.starts.cpu()[:, None])).any()
        return torch.arange(self._extent.keys, device="cpu") - starts if is_packed else None

    def _document_starts(self, real: Tensor) -> Tensor:
        """Where each key's document starts. It is negative if a cache has dropped the first keys."""
        own = torch.arange(real.shape[1], device="cpu")[None]
        first = 0 if self.batch.starts is None else self.batch.starts.cpu()[:, None]
        starts = own.clamp(max=first - self._extent.first_key)
        if self.batch.positions is None or self._extent.queries != real.shape[1]:
            return starts
        return torch.maximum(starts, _restarts(document_positions(self.batch.positions).cpu(), real))

    def _real_keys(self, keys: int) -> Tensor:
        if self.batch.real is None:
            return torch.ones(1, keys, dtype=torch.bool, device="cpu")
        first, given = self._extent.first_key, self.batch.real.shape[1]
        if given < first + keys:
            raise ValueError(
                f"attention_mask covers {given} tokens, but with the cache there are {first + keys}."
            )
        return self.batch.real[:, first : first + keys].cpu()


def can_decode(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> bool:
    """Whether the decoding kernel can take the call. It has no backward pass and no dropout."""
    return not (options["dropout"] or q.requires_grad or k.requires_grad or v.requires_grad)


def attend_to_cache(q: Tensor, k: Tensor, v: Tensor, lengths: Any, **options: Any) -> tuple[Tensor, Tensor]:
    """`ringflash.decode` on a Transformers cache, with `ringflash.attention`'s options."""
    del options["dropout"], options["sampled_backward"]
    del options["precision"]  # Decoding is bound by memory, so FP8 products gain nothing.
    if options["backend"] not in (None, "eager"):  # One decoding kernel serves all GPUs.
        options["backend"] = "portable"
    if options["sinks"] is not None:
        options["sinks"] = options["sinks"].detach().float()
    if options["starts"] is not None:
        options["starts"] = options["starts"].to(q.device)
    if isinstance(lengths, Tensor):
        lengths = lengths.to(q.device)
    # Under autocast, RoPE leaves queries and keys in float32 while values are in 16 bits.
    cache = ringflash.Cache(k.to(v.dtype), v)
    return ringflash.decode(q.to(v.dtype), cache, lengths, causal=True, return_lse=True, **options)


def _restarts(positions: Tensor, real: Tensor) -> Tensor:
    """Where each token's document starts. It is 0 in a row's first document, with any padding before it."""
    positions, real = torch.broadcast_tensors(positions, real)
    restarts = document_starts(positions, real) & (real.cumsum(1) > 1)
    return torch.where(restarts, torch.arange(real.shape[1], device="cpu"), 0).cummax(1).values


def _skipping_padding(lo: Tensor, hi: Tensor, real: Tensor) -> tuple[ringflash.Spans, Tensor | None]:
    """Spans that cover only real keys. If padding lies between those, also the order that moves it last."""
    rows = max(len(lo), len(real))
    before = torch.nn.functional.pad(real.cumsum(1), (1, 0)).expand(rows, -1)
    lo, hi = (before.gather(1, x.expand(rows, -1)) for x in (lo, hi))
    if (real[:, 1:] & ~real[:, :-1] & (before[:, 1:-1] > 0)).any():
        return ringflash.Spans(lo, hi), real.logical_not().argsort(dim=1, stable=True)
    leading = (before[:, 1:] == 0).sum(1, keepdim=True)
    return ringflash.Spans(lo + leading, hi + leading), None
