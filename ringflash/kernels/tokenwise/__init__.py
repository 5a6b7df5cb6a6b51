"""Kernels for the steps between a layer's matmuls. Each computes in fp32, and rounds once."""

from ringflash.kernels.tokenwise.gate import ExpertRows, gated, gated_backward_
from ringflash.kernels.tokenwise.norm import WIDEST_NORM, rms_norm
from ringflash.kernels.tokenwise.rope import rotated
from ringflash.kernels.tokenwise.routing import from_experts, to_experts

__all__ = [
    "WIDEST_NORM",
    "ExpertRows",
    "from_experts",
    "gated",
    "gated_backward_",
    "rms_norm",
    "rotated",
    "to_experts",
]
