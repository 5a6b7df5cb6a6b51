"""Kernels for the steps between a layer's matmuls. Each computes in fp32, and rounds once."""

from ringflash.kernels.tokenwise.gate import gated, gated_backward_
from ringflash.kernels.tokenwise.norm import WIDEST_NORM, rms_norm
from ringflash.kernels.tokenwise.rope import rotated

__all__ = ["WIDEST_NORM", "gated", "gated_backward_", "rms_norm", "rotated"]
