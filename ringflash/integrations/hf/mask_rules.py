"""Which keys a kind of layer sees, read from the mask function that the model builds for it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringflash.integrations.hf import internals


class MaskRule(NamedTuple):
    """Causal attention within a document, changed by any of these.

    Attributes:
        window: a query sees only so many keys, itself included.
        chunk: a query sees only its own chunk. Chunks are counted from the document's start.
        blocks: (rows, tokens). Neighbours with one number, such as an image's tokens, see each other in
            both directions. Other tokens have -1.
        window_cuts_blocks: the window also hides a block's earlier tokens.
    """

    window: int | None = None
    chunk: int | None = None
    blocks: Tensor | None = None
    window_cuts_blocks: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether `causal` and `window` say it all, so that no spans are needed."""
        return self.chunk is None and self.blocks is None

    def bounds(self, starts: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's `lo` and `hi`, given where its document starts. All are (rows, tokens), on the CPU."""
        own = torch.arange(starts.shape[1], device="cpu")
        lo, hi = starts, own + 1
        if self.chunk is not None:
            lo = own - (own - starts) % self.chunk
        if self.window is not None:
            lo = torch.maximum(lo, own - self.window + 1)
        if self.blocks is not None:
            first, hi = _block_bounds(self.blocks.cpu()[:, : len(own)], own == starts)
            lo = lo if self.window_cuts_blocks else torch.minimum(lo, first)
        return torch.broadcast_tensors(lo.clamp(min=0), hi)


def read_rule(mask_function: Callable[..., Any], window: int | None) -> MaskRule:
    if internals.is_plain_mask(mask_function, window):
        return MaskRule(window)
    return _read_overlays(mask_function)


@torch.compiler.disable
def _read_overlays(function: Callable[..., Any]) -> MaskRule:
    """Transformers joins the causal function with one overlay at a time, by `and` or `or`."""
    kind, parts = internals.mask_parts(function)
    if kind == "causal":
        return MaskRule()
    if kind in ("and", "or") and len(parts) == 2:
        for base, overlay in (parts, parts[::-1]):
            match kind, *internals.mask_parts(overlay):
                case "and", "window", size if (rule := _read_overlays(base)).window is None:
                    return rule._replace(window=size, window_cuts_blocks=rule.blocks is not None)
                case "and", "chunk", size if (rule := _read_overlays(base)).is_plain:
                    return rule._replace(chunk=size)
                case "or", "blocks", numbers if (rule := _read_overlays(base)).is_plain:
                    return rule._replace(blocks=numbers)
    raise ValueError(
        "The model asks for a mask that is not causal, sliding or chunked attention, with or without "
        "bidirectional images. If it is such a decoder, call hf.enable(model) first."
    )


def _block_bounds(blocks: Tensor, starts_document: Tensor) -> tuple[Tensor, Tensor]:
    """Where each token's block starts and ends. A token outside all blocks is a block by itself."""
    tokens = blocks.shape[1]
    own = torch.arange(tokens, device="cpu")
    begins = (blocks < 0) | (blocks != blocks.roll(1, 1)) | starts_document | (own == 0)
    ends = torch.where(begins.roll(-1, 1), own + 1, tokens)
    return torch.where(begins, own, 0).cummax(1).values, ends.flip(1).cummin(1).values.flip(1)
