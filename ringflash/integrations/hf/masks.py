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
from ringflash.integrations.hf import internals

FEW_QUERIES = 16  # up to here, queries against a cache go to the decoding kernel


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
    window: int | None = None

    def bind(self, extent: Extent, window: int | None) -> "ModelMask":
        """The mask for one kind of layer in one forward call."""
        bound = copy.copy(self)
        bound.window = window
        return bound

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        """Attention over (batch, tokens, heads, dim), with `ringflash.attention`'s options."""
        raise NotImplementedError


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
    if not internals.is_plain_mask(mask_function, local_size):
        raise ValueError(
            "The model asks for a mask other than a causal or sliding one, such as bidirectional or chunked "
            "attention, which is not supported. If it is a plain decoder, call hf.enable(model) first."
        )
    mask = attention_mask if isinstance(attention_mask, ModelMask) else BatchMask(attention_mask)
    return mask.bind(Extent(q_length, kv_length, q_offset, kv_offset), local_size)


class ShardMask(ModelMask):
    """This rank's part of a sequence that a ring shares."""

    def __init__(self, layout: Any, largest_position: int, spans: ringflash.Spans | None = None) -> None:
        self.layout, self.largest_position, self.spans = layout, largest_position, spans

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        return ringflash.attention(
            q, k, v, causal=True, window=self.window, layout=self.layout, spans=self.spans, **options
        )


class BatchMask(ModelMask):
    """A batch on one device, as the caller describes it: its padding and its positions."""

    def __init__(self, real: Tensor | None, positions: Tensor | None = None) -> None:
        self.real = None if real is None else real.bool()
        self.positions = positions

    def bind(self, extent: Extent, window: int | None) -> ModelMask:
        return LayerMask(self, extent, window)

    @cached_property
    def starts(self) -> Tensor | None:
        """Each row's first real token."""
        return None if self.real is None else (self.real.cumsum(1) == 0).sum(1)

    @cached_property
    def only_left_padded(self) -> bool:
        return self.real is None or not (self.real[:, :-1] & ~self.real[:, 1:]).any()


class LayerMask(ModelMask):
    """`BatchMask`, for one kind of layer. No query sees padding, and a padded query sees earlier keys."""

    def __init__(self, batch: BatchMask, extent: Extent, window: int | None) -> None:
        self.batch, self.window, self._extent = batch, window, extent
        # Worked out now: a static cache advances `first_query` in place.
        self._filled = extent.first_query + (extent.queries - extent.first_key)

    def bind(self, extent: Extent, window: int | None) -> ModelMask:
        return LayerMask(self.batch, extent, window)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        few = q.shape[1] <= FEW_QUERIES and q.shape[1] < k.shape[1]
        if few and can_decode(q, k, v, options) and self.batch.only_left_padded:
            return decode(q, k, v, self._filled, starts=self._starts, window=self.window, **options)[0]
        filled, spans, order = self._spans
        if filled < k.shape[1]:
            k, v = k[:, :filled], v[:, :filled]
        if order is not None:
            k, v = (torch.take_along_dim(x, order.to(x.device)[:, :, None, None], 1) for x in (k, v))
        if spans is not None:
            return ringflash.attention(q, k, v, spans=spans, **options)
        return ringflash.attention(q, k, v, causal=True, window=self.window, **options)

    @cached_property
    def _starts(self) -> Tensor | None:
        return (
            None if self.batch.starts is None else (self.batch.starts - self._extent.first_key).clamp(min=0)
        )

    @cached_property
    @torch.compiler.disable
    def _spans(self) -> tuple[int, ringflash.Spans | None, Tensor | None]:
        """The number of keys, the spans (None if plainly causal), and the order to put the keys in."""
        keys, queries = int(self._filled), self._extent.queries
        real = self._real_keys(keys)
        own = torch.arange(keys - queries, keys, device="cpu")[None]
        first = torch.zeros_like(own)
        if self.batch.positions is not None and self.batch.positions.ndim == 2 and queries == keys:
            first = _document_starts(self.batch.positions.cpu(), real)
        if real.all() and not first.any():
            return keys, None, None
        if self.window is not None:
            first = torch.maximum(first, own - self.window + 1)
        return keys, *_skipping_padding(first, own + 1, real)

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
    """The decoding kernel has no backward pass and no dropout."""
    return not (options["dropout"] or q.requires_grad or k.requires_grad or v.requires_grad)


def decode(q: Tensor, k: Tensor, v: Tensor, lengths: Any, **options: Any) -> tuple[Tensor, Tensor]:
    """`ringflash.decode` on a Transformers cache, with `ringflash.attention`'s options."""
    del options["dropout"], options["precision"]  # Decoding is bound by memory, so FP8 products gain nothing.
    if options["backend"] == "hopper":  # One decoding kernel serves all GPUs.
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


def _document_starts(positions: Tensor, real: Tensor) -> Tensor:
    """Where each token's document starts: at a position no greater than the last real token's."""
    positions, real = torch.broadcast_tensors(positions, real)
    index = torch.arange(real.shape[1], device="cpu")
    last_real = torch.where(real, index, -1).cummax(1).values
    previous = torch.nn.functional.pad(last_real[:, :-1], (1, 0), value=-1)
    restarts = real & (previous >= 0) & (positions <= positions.gather(1, previous.clamp(min=0)))
    return torch.where(restarts, index, 0).cummax(1).values


def _skipping_padding(lo: Tensor, hi: Tensor, real: Tensor) -> tuple[ringflash.Spans, Tensor | None]:
    """Spans over real keys alone. Where padding lies between them, they must be moved together."""
    rows = max(len(lo), len(real))
    before = torch.nn.functional.pad(real.cumsum(1), (1, 0)).expand(rows, -1)
    lo, hi = (before.gather(1, x.expand(rows, -1)) for x in (lo, hi))
    if (real[:, 1:] & ~real[:, :-1] & (before[:, 1:-1] > 0)).any():
        return ringflash.Spans(lo, hi), real.logical_not().argsort(dim=1, stable=True)
    leading = (before[:, 1:] == 0).sum(1, keepdim=True)
    return ringflash.Spans(lo + leading, hi + leading), None
