"""What a back end of recurrent layers computes. It knows nothing of ranks."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad


class ScanInputs(NamedTuple):
    """The per-token arguments of `ringflash.recurrence`, for one row: each is (1, tokens, heads, ...)."""

    q: Tensor
    k: Tensor
    v: Tensor
    decay: Tensor
    beta: Tensor | None


class Offsets(NamedTuple):
    """Where each sequence of a varlen row starts, and where the last one ends."""

    host: Tensor
    device: Tensor

    @staticmethod
    def of(lengths: Tensor, device: torch.device) -> "Offsets":
        offsets = pad(lengths.cumsum(0), (1, 0))
        return Offsets(offsets, offsets.to(device))


class RecurrentBackend(Protocol):
    def scan_refusal(self, v: Tensor, key_dim: int) -> str | None:
        """Why `scan` cannot take these inputs, or None."""

    def scan(
        self, inputs: ScanInputs, offsets: Offsets, first: Tensor | None, scale: float, normalize: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The output and, if `first` is given, each sequence's last state. Both are differentiable.

        States are fp32 (sequences, heads, key_dim, value_dim). Without `first`, they start from zeros.
        """

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, dilation: int, silu: bool) -> Tensor:
        """A causal depthwise convolution of (1, tokens, channels), with zeros before the first token."""
