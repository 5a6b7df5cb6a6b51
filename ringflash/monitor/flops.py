"""The two terms of MFU: a model's FLOPs, and a GPU's peak rate."""

import math

import torch
from torch import nn

from ringflash.monitor.model_shape import config_of, experts_per_token, recurrences, text_modules

# The makers' dense bf16 TFLOP/s. The first entry whose words are all in a device's name counts.
_PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "GH200": 989,
    "GB200": 2500,
    "B200": 2250,
    "A100": 312,
    "A10": 125,
    "L40S": 362,
    "L4": 121,
    "RTX 4090": 165,
    "MI300X": 1307,
}


def peak_flops(device: torch.device) -> float | None:
    """The device's FLOP/s on 16-bit matrices, if it is a known one."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    words = set(name.replace("-", " ").split())
    return next((1e12 * peak for kind, peak in _PEAK_TFLOPS.items() if words >= set(kind.split())), None)


def linear_flops_per_token(model: nn.Module) -> float:
    """Forward and backward through everything but attention, without recomputation."""
    return dense_flops_per_token(model) + sum(layer.flops_per_token for layer in recurrences(model))


def dense_flops_per_token(model: nn.Module) -> float:
    """The part of that in the weight matrices. Of the experts, only those that a token is routed to count."""
    modules = text_modules(model)
    routed = experts_per_token(config_of(model))
    shares: dict[nn.Module, float] = {}
    for module in modules if routed else ():
        if isinstance(experts := getattr(module, "experts", None), nn.ModuleList):
            shares |= dict.fromkeys(experts.modules(), (routed or 0) / len(experts))
    return sum(shares.get(module, 1) * _own_flops(module, routed) for module in modules)


def _own_flops(module: nn.Module, routed: int | None) -> int:
    total = 0
    for name, weight in () if isinstance(module, nn.Embedding) else module.named_parameters(recurse=False):
        shape = getattr(weight, "ds_shape", weight.shape)  # ZeRO 3 leaves the weight itself empty.
        if isinstance(module, nn.Linear) and name == "weight":  # A quantized weight is packed.
            shape = (module.out_features, module.in_features)
        elif stacked := getattr(module, "moe_num_experts", None):  # DBRX lays its experts end to end.
            shape = (stacked, shape[0] // stacked, *shape[1:])
        if len(shape) == 3 and not isinstance(module, nn.Conv1d):  # a stack of experts
            shape = (routed or shape[0], *shape[1:])
        if len(shape) > 1 and not name.endswith("bias"):
            total += (6 if weight.requires_grad else 4) * math.prod(shape)
    return total
