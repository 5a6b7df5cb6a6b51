"""Every private or version-dependent name of DeepSpeed that ringflash uses."""

from typing import Any

import deepspeed
import torch
from deepspeed.monitor.config import WandbConfig
from deepspeed.runtime import constants
from deepspeed.runtime.precision_config import DeepSpeedBF16Config, DeepSpeedFP16Config
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
from deepspeed.runtime.zero.offload_config import (
    DeepSpeedZeroOffloadOptimizerConfig,
    DeepSpeedZeroOffloadParamConfig,
)

# DeepSpeed ignores a top-level key that it does not know, and keeps no list of those it does.
_SECTIONS = """
    activation_checkpointing aio amp autotuning bf16 bfloat16 checkpoint comet comms_logger compile
    compression_training csv_monitor curriculum_learning data_efficiency data_parallel_size data_types
    datastates deterministic eigenvalue elasticity expert_parallel flops_profiler fp16 graph_harvesting
    hybrid_engine nebula optimizer pipeline progressive_layer_drop quantization quantize_training scheduler
    sequence_parallel_size sparse_attention sparse_gradients tensor_parallel tensorboard timers
    torch_autocast wandb weight_quantization zero_optimization
"""
# Each of its other settings has a constant for its key and another for its default.
_SETTINGS = {
    key
    for name, key in vars(constants).items()
    if isinstance(key, str) and hasattr(constants, f"{name}_DEFAULT") and "_" in key
}
TOP_LEVEL_KEYS = sorted({*_SECTIONS.split(), *_SETTINGS, constants.USE_DATA_BEFORE_EXPERT_PARALLEL})


def _keys(section: Any) -> list[str]:
    return [key for name, field in section.model_fields.items() for key in (name, field.alias) if key]


_SECTION_MODELS = {
    "bf16": DeepSpeedBF16Config,
    "bfloat16": DeepSpeedBF16Config,
    "fp16": DeepSpeedFP16Config,
    "zero_optimization": DeepSpeedZeroConfig,
    "zero_optimization.offload_optimizer": DeepSpeedZeroOffloadOptimizerConfig,
    "zero_optimization.offload_param": DeepSpeedZeroOffloadParamConfig,
    "wandb": WandbConfig,
}
SECTION_KEYS = {
    "optimizer": ["type", "params", "legacy_fusion"],
    "scheduler": ["type", "params"],
    **{path: _keys(section) for path, section in _SECTION_MODELS.items()},
}
# The switches and whole numbers that DeepSpeed converts, so that "true" and "3" mean what they say.
CONVERTED = {
    f"{path}.{key}": field.annotation
    for path, section in _SECTION_MODELS.items()
    for name, field in section.model_fields.items()
    for key in (name, field.alias)
    if key and field.annotation in (bool, int)
} | {"zero_optimization.stage": int}

# Where "auto" is one of DeepSpeed's own values.
OWN_AUTO = (
    "data_types.keep_in_fp32_modules",
    "pipeline.stages",
    "zero_optimization.zenflow.select_interval",
    "zero_optimization.zenflow.select_strategy",
    "zero_optimization.zenflow.update_interval",
)


def avoid_compiling(settings: dict[str, Any]) -> None:
    """On CPU, use PyTorch's Adam and collectives: DeepSpeed's own take a compiler and a minute each."""
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    optimizer = settings.get("optimizer") or {}
    if str(optimizer.get("type")).lower() in ("adam", "adamw"):
        optimizer.setdefault("params", {}).setdefault("torch_adam", True)


def link_optimizer_state(zero: Any) -> None:
    """ZeRO 1 and 2 link weights to their moments once, when only the first group of weights has any."""
    if hasattr(zero, "_hp_optimizer_states_linked"):
        zero._hp_optimizer_states_linked = False
        zero._lazy_init_hp_params_optimizer_state()


def fragment_span(parameter: Any) -> range:
    """The places in a flattened parameter whose fp32 state this rank holds under ZeRO 1 or 2."""
    if parameter._hp_mapping is None:
        return range(0)
    address = parameter._hp_mapping.lp_fragment_address
    return range(address.start, address.start + address.numel)


def fragment(parameter: Any, moment: str | None) -> torch.Tensor:
    """A view of that state: the weight's or, by its name, that of one of the optimizer's moments."""
    mapping = parameter._hp_mapping
    return torch.empty(0) if mapping is None else mapping.get_hp_fragment(moment).detach()
