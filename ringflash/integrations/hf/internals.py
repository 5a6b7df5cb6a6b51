"""Every private or version-dependent name of Transformers that ringflash uses."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import fields
from types import FunctionType
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn
from transformers import PreTrainedModel, masking_utils
from transformers.integrations import moe
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import TransformersKwargs

CACHE_NAMES = ("cache", "past_key_values")  # the argument's new name and its old one
CACHE = next(field.name for field in fields(CausalLMOutputWithPast) if field.name in CACHE_NAMES)
COMMON_KEYWORDS = tuple(TransformersKwargs.__annotations__)  # what every model's **kwargs may hold
KERNELIZING = ("set_use_kernels", "reset_kernels")  # methods that replace the layers' forwards
SET_CHECKPOINTING = "_set_gradient_checkpointing"
APPLY_GATE = "_apply_gate"  # the experts' method between their two matmuls
EXPAND_LATENTS = "expand_kv"  # latent attention's method that makes its keys and values
GROUPED_EXPERTS = ("auto", "grouped_mm")  # the implementations that train on grouped matmuls
DEFAULT_EXPERTS = next(name for name in GROUPED_EXPERTS if name in moe.ALL_EXPERTS_FUNCTIONS)
BATCHED_EXPERTS = moe.batched_mm_experts_forward
_CHECKPOINTING = ("activation_checkpointing", "gradient_checkpointing")  # the new name and the old


def cache_in(arguments: dict[str, Any]) -> Any:
    return next((arguments[name] for name in CACHE_NAMES if arguments.get(name) is not None), None)


def attention_name(model: PreTrainedModel) -> str:
    return model.config.get_text_config()._attn_implementation


def attention_is_replaceable(model: PreTrainedModel) -> bool:
    return model._can_set_attn_implementation()


def register_experts(name: str, function: Callable[..., Tensor]) -> None:
    moe.ExpertsInterface.register(name, function)


def uses_experts_registry(experts: nn.Module) -> bool:
    variables = inspect.getclosurevars(type(experts).forward).nonlocals
    return variables.get("experts_interface") is moe.ALL_EXPERTS_FUNCTIONS


def experts_name(experts: Any) -> str | None:
    return experts.config._experts_implementation


def set_experts_name(experts: Any, name: str) -> None:
    experts.config._experts_implementation_internal = name


def stock_experts(is_decoding_on_gpu: bool) -> Callable[..., Tensor]:
    """The implementation that runs by default. Before "auto", `generate` switched to another for decoding."""
    is_switched = is_decoding_on_gpu and DEFAULT_EXPERTS != "auto"
    return BATCHED_EXPERTS if is_switched else moe.ALL_EXPERTS_FUNCTIONS[DEFAULT_EXPERTS]


def has_hub_kernel(module: nn.Module) -> bool:
    return "_kernel_repo" in vars(module)


def plain_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """The PyTorch function under the wrapper that calls another package's kernel in its place."""
    if isinstance(function, nn.Module):  # The package `kernels` makes a module of the wrapper.
        function = inspect.getclosurevars(type(function).forward).nonlocals["func"]
    return inspect.unwrap(function)


def is_transformers_own(model: PreTrainedModel) -> bool:
    return type(model).forward.__module__.startswith("transformers.")


def mesh_of(model: PreTrainedModel) -> Any:
    """The mesh that a `DistributedConfig` has spread the model over, or None."""
    return getattr(model, "_device_mesh", None)


def is_ligers(function: Callable[..., Any]) -> bool:
    return function.__module__.startswith("liger_kernel.")


def has_own_loss(model: PreTrainedModel) -> bool:
    return "_loss_function" in vars(model)


def own_loss(model: PreTrainedModel, function: Callable[..., Any]) -> AbstractContextManager[object]:
    """Give the model this `loss_function` for a while."""
    return patch.object(model, "_loss_function", function, create=True)


def can_checkpoint(model: PreTrainedModel) -> bool:
    return any(hasattr(module, "gradient_checkpointing") for module in model.modules())


def set_checkpointing(model: PreTrainedModel, function: Callable[..., Any] | None) -> None:
    """Have every layer called as `function(layer, *inputs)` in training, or, with None, plainly."""
    model._set_gradient_checkpointing(enable=function is not None, gradient_checkpointing_func=function)


def checkpointing_of(layer: nn.Module) -> Any:
    return layer._gradient_checkpointing_func if getattr(layer, "gradient_checkpointing", False) else None


def wants_plain_checkpointing(training_arguments: Any) -> bool:
    """Whether Trainer is or was asked to checkpoint every layer, with no options of its own."""
    if getattr(training_arguments, "ringflash_checkpointing", False):
        return True
    asked = any(getattr(training_arguments, name, False) for name in _CHECKPOINTING)
    return asked and not any(getattr(training_arguments, f"{name}_kwargs", None) for name in _CHECKPOINTING)


def turn_off_checkpointing(training_arguments: Any) -> None:
    """Remember that checkpointing was asked for, so that later models get it too.

    `model_init` makes several models, and trainers may share their arguments.
    """
    training_arguments.ringflash_checkpointing = wants_plain_checkpointing(training_arguments)
    for name in _CHECKPOINTING:
        if hasattr(training_arguments, name):
            setattr(training_arguments, name, False)


def set_deepspeed_batch(hf_config: Any, size: int) -> None:
    """Change the batch size in Trainer's DeepSpeed config, and drop the mismatch that it recorded."""
    hf_config.config["train_batch_size"] = size
    hf_config.mismatches[:] = [line for line in hf_config.mismatches if "ds train_batch_size=" not in line]


def forget_preparation(model: nn.Module) -> None:
    """Accelerate prepares a model only once: after an evaluation, training would get no DDP wrapper."""
    vars(model).pop("_is_accelerate_prepared", None)
    if "_original_forward" in vars(model):
        model.forward = vars(model).pop("_original_forward")


def multimodal_positions(backbone: PreTrainedModel, arguments: Mapping[str, Any]) -> Tensor:
    """The (3, rows, tokens) positions that a model with multimodal RoPE gives a batch."""
    names = inspect.signature(backbone.get_rope_index).parameters
    if "mm_token_type_ids" in names and arguments.get("mm_token_type_ids") is None:
        raise ValueError("Images and video need the processor's mm_token_type_ids too, or position_ids.")
    return backbone.get_rope_index(**{name: arguments[name] for name in names if name in arguments})[0]


def gather_as_one(module: nn.Module) -> None:
    """Make ZeRO 3 gather all of a module's weights when it is entered, and none inside it.

    This is `deepspeed.utils.set_z3_leaf_module`, without needing DeepSpeed to be installed.
    """
    vars(module)["_z3_leaf"] = True


def is_plain_mask(function: Callable[..., Any], window: int | None) -> bool:
    """Whether a mask function says "causal, within this window" and nothing else."""
    if window is None:
        return function is masking_utils.causal_mask_function
    return _structure(function) == _structure(masking_utils.sliding_window_causal_mask_function(window))


def mask_parts(function: Callable[..., Any]) -> tuple[str | None, Any]:
    """Which of Transformers' mask functions this is, if any, and the value that it was made from."""
    unused: Any = None
    known = {
        masking_utils.causal_mask_function: ("causal", ""),
        masking_utils.and_masks(): ("and", "mask_functions"),
        masking_utils.or_masks(): ("or", "mask_functions"),
        masking_utils.sliding_window_overlay(unused): ("window", "sliding_window"),
        masking_utils.chunked_overlay(unused, unused): ("chunk", "chunk_size"),
        masking_utils.blockwise_overlay(unused): ("blocks", "block_sequence_ids"),
    }
    for example, (kind, variable) in known.items():
        if getattr(function, "__code__", None) is example.__code__:
            return kind, inspect.getclosurevars(function).nonlocals.get(variable)
    return None, None


def _structure(value: Any) -> Any:
    if isinstance(value, FunctionType):
        return value.__code__, [_structure(cell.cell_contents) for cell in value.__closure__ or ()]
    if isinstance(value, tuple):
        return [_structure(item) for item in value]
    return value if isinstance(value, int) else id(value)
