"""The two terms of MFU: a model's FLOPs, and a GPU's peak rate."""

import math
from typing import Any

import torch
from torch import nn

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


def dense_flops_per_token(model: nn.Module) -> float:
    """Forward and backward through the weight matrices, without attention and recomputation."""
    config = config_of(model)
    total = 0.0
    for module in model.modules():
        for weight in () if isinstance(module, nn.Embedding) else module.parameters(recurse=False):
            shape = getattr(weight, "ds_shape", weight.shape)  # ZeRO 3 leaves the weight itself empty.
            if len(shape) == 3:  # a stack of experts
                shape = (getattr(config, "num_experts_per_tok", shape[0]), *shape[1:])
            if len(shape) > 1:
                total += (6 if weight.requires_grad else 4) * math.prod(shape)
    return total


def config_of(model: nn.Module) -> Any:
    """The Transformers configuration inside any wrappers, or None."""
    configs: Any = (getattr(module, "config", None) for module in model.modules())
    return next((config.get_text_config() for config in configs if hasattr(config, "get_text_config")), None)
